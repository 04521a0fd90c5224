"""Score every label from a scene's texts or vectors, by models that were trained without its fold.

Each predictor gives several scores, which `error_model` combines. All run from about -1, for a label that
does not apply, to about 1.
"""

from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from comodal.compute.arrays import BLOCK_VALUES, Matrix, is_sparse, split_range
from comodal.compute.sparse import (
    divide_or_zero,
    get_entries,
    get_entry_rows,
    mask_columns,
    normalize_row_sums,
    replace_entries,
)
from comodal.compute.threads import map_in_threads
from comodal.compute.top_k import select_top_k
from comodal.concepts.audit.sampling import SceneVectors
from comodal.concepts.counting.tokenizers import tokenize
from comodal.concepts.tagging.features import FeatureMatrix, fit_features
from comodal.concepts.tagging.linear_model import LinearModel, fit_linear_model
from comodal.errors import ComodalError

_SVM_COST, _SVM_ITERATIONS = 0.5, 6
_MAX_SVM_FEATURES, _MAX_SVM_LABELS = 1 << 15, 1 << 10
_MIN_SVM_LABEL_SCENES = 2
# An SVM's work is its scenes' terms times its labels. More work gets fewer folds, and then fewer scenes.
_MAX_WORK_BY_FOLD_COUNT = {5: 1 << 26, 3: 1 << 29}
_MAX_WORK = 1 << 30
_WORD_PSEUDO_COUNT = 3
_MAX_DENSE_WEIGHTS = 1 << 23
_EVIDENCE_COUNT = 3
_MIN_EVIDENCE_GAIN = 0.05
_MIN_EVIDENCE_FRACTION = 0.3  # of the weight of the best word

_MAX_AXES = 256
_RIDGE = 2.0  # beside vectors with a total variance of 1
_NEIGHBOUR_COUNT = 20
_MIN_REFERENCES, _MAX_REFERENCES, _MAX_DISTANCES = 1 << 12, 1 << 15, 1 << 31


class Prediction(NamedTuple):
    """A predictor's result for some scenes of one fold.

    Attributes:
        scores: Arrays of shape (scenes, labels).
        is_available: Whether each scene has this predictor's input.
        support: What `explain` needs: the scenes' words (scenes, words), or neighbours (scenes, references).
    """

    scores: list[np.ndarray]
    is_available: np.ndarray
    support: csr_array


class _WordModel(NamedTuple):
    """Weights of shape (words, labels). The first two are dense if they are small."""

    centroids: Matrix
    indicators: Matrix
    evidence: csr_array


class TextPredictor:
    """A linear SVM for the frequent labels, and for all labels a centroid and their indicator words.

    Attributes:
        fold_count: As many folds as the SVM's work allows. A scene's fold is its key modulo this.
        training_features: What `extract_features` returns for `scenes`.
    """

    def __init__(self, scenes: pl.DataFrame, presence: csr_array, tokenizer: str) -> None:
        self._tokenizer = tokenizer
        self._vocabulary, features = fit_features(self._split_texts(scenes["texts"]))
        self.training_features = features
        most_frequent = np.argsort(-self._vocabulary.scene_counts, kind="stable")[:_MAX_SVM_FEATURES]
        self._svm_features = np.sort(most_frequent)
        label_counts = presence[:, :_MAX_SVM_LABELS].sum(axis=0)
        self._svm_label_count = int(np.flatnonzero(label_counts >= _MIN_SVM_LABEL_SCENES).max(initial=0)) + 1
        svm_features, words = self._select_svm_features(features), self._vocabulary.select_words(features)
        work = svm_features.terms.indptr[1:].astype(np.int64) * self._svm_label_count
        fold_counts = [count for count, limit in _MAX_WORK_BY_FOLD_COUNT.items() if work[-1] <= limit]
        self.fold_count = max(fold_counts, default=2)

        folds = scenes["key"].to_numpy() % self.fold_count
        has_terms = np.diff(features.terms.indptr) > 0

        def fit_fold(fold: int) -> tuple[LinearModel, _WordModel]:
            rows = np.flatnonzero((folds != fold) & has_terms)
            svm_rows = rows[work[rows] <= _MAX_WORK]
            targets = presence[svm_rows][:, : self._svm_label_count]
            svm = fit_linear_model(
                svm_features[svm_rows], targets, cost=_SVM_COST, iteration_count=_SVM_ITERATIONS
            )
            return svm, _fit_word_model(words[rows], presence[rows])

        models = map_in_threads(fit_fold, range(self.fold_count), min_tasks=3)
        self._svms, self._word_models = zip(*models, strict=True)

    def _split_texts(self, texts: pl.Series) -> pl.Series:
        """Put spaces between the tokens of another tokenizer. The features use the default one."""
        if self._tokenizer == "default":
            return texts
        return tokenize(texts.list.join("\n"), self._tokenizer).list.join(" ")

    def _select_svm_features(self, features: FeatureMatrix) -> FeatureMatrix:
        expansion = features.expansion[:, self._svm_features]
        terms = mask_columns(features.terms, np.diff(expansion.indptr) > 0)
        return FeatureMatrix(terms, expansion).drop_unused_terms()

    def extract_features(self, scenes: pl.DataFrame) -> FeatureMatrix:
        return self._vocabulary.transform(self._split_texts(scenes["texts"]))

    def predict(self, features: FeatureMatrix, fold: int) -> Prediction:
        words, model = self._vocabulary.select_words(features), self._word_models[fold]
        similarities = _to_dense(words @ model.centroids)
        indicators = _to_dense(words.sign() @ model.indicators)
        margins = np.full_like(similarities, -1)
        margins[:, : self._svm_label_count] = self._svms[fold].compute_scores(
            self._select_svm_features(features)
        )
        scores = [margins, 4 * similarities - 1.5, 2 * np.sqrt(indicators) - 1]
        return Prediction(scores, np.diff(features.terms.indptr) > 0, words)

    def explain(self, support: csr_array, labels: np.ndarray, fold: int) -> pl.DataFrame:
        """Return the words in each row of `support` that best indicate its entry of `labels`: row, name."""
        entry_labels = labels[get_entry_rows(support)]
        weights = get_entries(self._word_models[fold].evidence, support.indices, entry_labels)
        contributions = replace_entries(support, weights)
        contributions.eliminate_zeros()
        top = select_top_k(contributions, _EVIDENCE_COUNT)
        best_weights = top.values[np.arange(len(top.values)) - top.ranks + 1]
        mask = top.values >= _MIN_EVIDENCE_FRACTION * best_weights
        return pl.DataFrame({"row": top.rows[mask], "name": self._vocabulary.words.gather(top.columns[mask])})


def _to_dense(matrix: Matrix) -> np.ndarray:
    return matrix.toarray() if is_sparse(matrix) else matrix


def _fit_word_model(words: csr_array, presence: csr_array) -> _WordModel:
    """Fit to TF-IDF `words` (scenes, words) and `presence` (scenes, labels)."""
    centroids = csr_array(words.T @ presence).sorted_indices()
    norms = np.sqrt(centroids.power(2).sum(axis=0))
    centroids.data /= norms[centroids.indices]

    # A word's gain is the smoothed (p(label | word) - p(label)) / (1 - p(label)).
    counts = csr_array(words.sign().T @ presence).sorted_indices()
    word_counts = np.bincount(words.indices, minlength=words.shape[1])[get_entry_rows(counts)]
    priors = presence.sum(axis=0)[counts.indices] / max(presence.shape[0], 1)
    gains = divide_or_zero(
        counts.data - priors * word_counts, (1 - priors) * (word_counts + _WORD_PSEUDO_COUNT)
    )
    gains = np.where(gains > _MIN_EVIDENCE_GAIN, gains, 0).astype(np.float32)
    indicators = replace_entries(counts, gains**4)
    indicators.eliminate_zeros()
    evidence = replace_entries(counts, gains * np.sqrt(centroids.data))
    if np.prod(centroids.shape) <= _MAX_DENSE_WEIGHTS:
        return _WordModel(centroids.toarray(), indicators, evidence)
    return _WordModel(centroids, indicators, evidence)


class VectorPredictor:
    """A ridge regression and the nearest neighbours' vote, on the principal axes of one view."""

    def __init__(
        self,
        scene_vectors: SceneVectors,
        scenes: pl.DataFrame,
        presence: csr_array,
        fold_count: int,
        total_scene_count: int,
    ) -> None:
        self.name, self._vectors = scene_vectors.name, scene_vectors
        rows = np.flatnonzero(scene_vectors.hashes[scenes["scene"].to_numpy()])
        scenes, presence = scenes[rows], presence[rows]
        self._fit_axes(scene_vectors.scene_rows[scenes["scene"].to_numpy()].indices)
        features = self.extract_features(scenes)
        folds = scenes["key"].to_numpy() % fold_count
        reference_count = np.clip(_MAX_DISTANCES // total_scene_count, _MIN_REFERENCES, _MAX_REFERENCES)
        self._ridges, self._references = [], []
        for fold in range(fold_count):
            rows = np.flatnonzero(folds != fold)
            self._ridges.append(_fit_ridge(features[rows], presence[rows]))
            rows = rows[:reference_count]
            self._references.append((features[rows], presence[rows], scenes["id"].gather(rows)))

    def _fit_axes(self, rows: np.ndarray) -> None:
        """Fit the scaling as `fit` does, and a projection to at most `_MAX_AXES` axes."""
        from comodal.fitting.scaling import compute_column_scales, fit_scaler

        view = self._vectors.view
        if not len(rows):
            raise ComodalError(f"{view.name} has no vector of a labelled scene; use the scenes' ids")
        self._scaler, scaling = fit_scaler(view, rows, "auto")
        sample = self._read_scaled(rows[: max(_MAX_AXES, 2 * BLOCK_VALUES // view.width)])
        scales = compute_column_scales(self._scaler, (sample**2).mean(axis=0), scaling == "standard")
        if len(scales) <= _MAX_AXES:
            self._axes = np.diag(scales)
        else:
            from sklearn.utils.extmath import randomized_svd

            scaled = sample * scales.astype(np.float32)
            self._axes = scales[:, None] * randomized_svd(scaled, _MAX_AXES, n_iter=2, random_state=0)[2].T

    def _read_scaled(self, rows: np.ndarray) -> Matrix:
        distinct_rows, positions = np.unique(rows, return_inverse=True)  # a file is read in order
        return self._scaler(self._vectors.view.read_rows(distinct_rows)[0])[positions]

    def extract_features(self, scenes: pl.DataFrame) -> np.ndarray:
        """Return the mean of each scene's projected vectors, or NaN if it has none: (scenes, axes)."""
        features = np.full((scenes.height, self._axes.shape[1]), np.nan, np.float32)
        for block in split_range(scenes.height, max(1, BLOCK_VALUES // self._vectors.view.width)):
            scene_rows = normalize_row_sums(self._vectors.scene_rows[scenes["scene"][block].to_numpy()])
            if scene_rows.nnz:
                averaging = csr_array((scene_rows.data, np.arange(scene_rows.nnz), scene_rows.indptr))
                means = averaging @ (self._read_scaled(scene_rows.indices) @ self._axes)
                features[block] = np.where(np.diff(scene_rows.indptr)[:, None] > 0, means, np.nan)
        return features

    def predict(self, features: np.ndarray, fold: int) -> Prediction:
        references, presence, _ = self._references[fold]
        is_available = ~np.isnan(features[:, 0]) & (len(references) > 0)
        features = np.nan_to_num(features)
        weights, intercepts = self._ridges[fold]
        estimates = (features @ weights + intercepts).astype(np.float32)
        neighbours = _find_neighbours(features, references, is_available)
        votes = (neighbours @ presence).toarray()
        return Prediction([2 * estimates - 1, 2 * np.sqrt(votes) - 1], is_available, neighbours)

    def explain(self, support: csr_array, labels: np.ndarray, fold: int) -> pl.DataFrame:
        """Return the nearest scenes in each row of `support` that have its entry of `labels`: row, name."""
        _, presence, ids = self._references[fold]
        has_label = get_entries(presence, support.indices, labels[get_entry_rows(support)])
        top = select_top_k(replace_entries(support, support.data * has_label), _EVIDENCE_COUNT)
        return pl.DataFrame({"row": top.rows, "name": ids.gather(top.columns)})


def _fit_ridge(features: np.ndarray, presence: csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights (axes, labels) and the intercepts (labels,) that predict `presence`."""
    count = max(len(features), 1)
    mean = features.sum(axis=0, dtype=np.float64) / count
    centered = features - mean
    scatter = centered.T @ centered + _RIDGE * np.eye(len(mean))
    weights = np.linalg.solve(scatter, (presence.T @ centered).T)
    return weights, presence.sum(axis=0) / count - mean @ weights


def _find_neighbours(queries: np.ndarray, references: np.ndarray, is_available: np.ndarray) -> csr_array:
    """Return weights that fall with a neighbour's rank and sum to 1, shape (queries, references)."""
    count = min(_NEIGHBOUR_COUNT, len(references))
    columns = np.zeros((len(queries), count), np.int32)
    half_squares = np.vecdot(references, references) / 2
    for block in split_range(len(queries) if count else 0, BLOCK_VALUES // max(len(references), 1)):
        distances = half_squares - queries[block] @ references.T
        nearest = np.argpartition(distances, count - 1)[:, :count]
        order = np.take_along_axis(distances, nearest, 1).argsort(kind="stable")
        columns[block] = np.take_along_axis(nearest, order, 1)
    rank_weights = 1 / np.arange(2, count + 2, dtype=np.float32)
    weights = np.outer(is_available, rank_weights / rank_weights.sum())
    offsets = count * np.arange(len(queries) + 1)
    return csr_array((weights.ravel(), columns.ravel(), offsets), (len(queries), len(references)))
