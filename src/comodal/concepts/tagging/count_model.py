"""From words to labels: the explaining-away regression, inverted.

The regression says x = μ + Bᵀ(y - p) + noise, for a text's words x and its scene's labels y. Take the
labels as Gaussian with covariance Σ, and the noise as independent with variances D. Then

    E[y | x] = p + (Σ⁻¹ + B D⁻¹ Bᵀ)⁻¹ B D⁻¹ (x - μ),

which needs only the counts, and one (labels, labels) solve. The noise of synonyms (couch, sofa) is not
independent, so a word that nearly always indicates a label also adds to its log-odds directly.
"""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from comodal.compute.arrays import apply_logistic, split_range
from comodal.compute.sparse import divide_or_zero, get_entry_rows, mask_columns, mask_entries, replace_entries
from comodal.concepts.counting.counts import Counts
from comodal.concepts.counting.indexing import IndexedLists, index_tokens
from comodal.concepts.lexicon.cooccurrence_scores import find_frequent_words
from comodal.concepts.lexicon.partial_regression import MAX_EXACT_LABELS, LabelRegression

# Added to each word's residual sum of squares, so that a rare word gets less weight.
_NOISE_PSEUDO_COUNT = 12
_INDICATOR_PSEUDO_COUNT = 5
_MIN_INDICATOR_GAIN = 0.15
# The link to log-odds: a logistic fit on COCO's training photos and on AudioCaps.
_LINK_POWER = 1.28
_LINK_SLOPE = 2.7
_LINK_INTERCEPT = -0.7
_LINK_INDICATOR_WEIGHT = 2.6
# A label with this many scenes has its probabilities shrunk halfway to its prior.
_HALF_SHRINKAGE_SCENES = 3
_MIN_PRIOR = 1e-7
_KNOWN_PSEUDO_COUNT = 2
# With very many labels, those of similar frequency are solved together in groups of this size.
_LABEL_GROUP_SIZE = 256
_MAX_DENSE_WEIGHTS = 1 << 23
_MIN_DENSE_FRACTION = 0.1


class CountModel:
    """Estimates the probability of every label from a scene's texts.

    Attributes:
        labels: The graph's labels.
        words: The words that occur at least `min_count` times.
        priors: The fraction of texts with each label.
        weights: B D⁻¹, sparse (words, labels).
        indicator_weights: Sparse (words, labels), near 1 where a word nearly always has the label.
    """

    def __init__(
        self, counts: Counts, min_count: int, arrays: Mapping[str, np.ndarray] | None = None
    ) -> None:
        """Fit the model, unless `arrays` holds the result of its `pack`."""
        vocabulary = find_frequent_words(counts, min_count)
        self.labels = pl.Series("label", counts.labels, pl.String)
        self.words = pl.Series("word", counts.words, pl.String).gather(vocabulary)
        self.priors = counts.label_texts / max(counts.texts, 1)
        self._tokenizer = counts.settings.tokenizer
        scene_counts = np.minimum(counts.label_scenes, counts.label_texts)
        self._shrinkages = (1 / (1 + (scene_counts / _HALF_SHRINKAGE_SCENES) ** 2)).astype(np.float32)

        self._arrays = arrays = arrays or _fit_arrays(counts, vocabulary)
        shape = len(self.words), len(self.labels)
        self.weights = _unpack_matrix(arrays, "weights", shape)
        self.indicator_weights = _unpack_matrix(arrays, "indicator_weights", shape)
        self._explained_fractions, self._intercepts = arrays["explained_fractions"], arrays["intercepts"]
        groups = _group_labels(counts.label_texts)
        blocks = np.split(
            arrays["posteriors"], np.cumsum([len(group) ** 2 for group in groups[:-1]], dtype=int)
        )
        self._posterior_covariances = [
            (
                group if len(groups) > 1 else slice(None),
                block.reshape(len(group), len(group)),
            )  # a slice copies nothing
            for group, block in zip(groups, blocks, strict=True)
        ]

    def pack(self) -> Mapping[str, np.ndarray]:
        return self._arrays

    @cached_property
    def _dense_weights(self) -> np.ndarray | None:
        """A dense copy multiplies three times as fast."""
        return self.weights.toarray() if np.prod(self.weights.shape) <= _MAX_DENSE_WEIGHTS else None

    def extract_features(self, texts: pl.Series) -> tuple[csr_array, np.ndarray]:
        """Return the features of each scene's list of texts, and the smoothed fraction of unknown words.

        The features are (scenes, words): the square root of the fraction of a scene's texts with the word.
        """
        tokens = index_tokens(texts.explode(empty_as_null=False), self._tokenizer)
        scene_indices = np.repeat(np.arange(len(texts)), texts.list.len().to_numpy())
        text_indices = np.arange(len(scene_indices))
        nonempty_text_counts = np.bincount(scene_indices, np.diff(tokens.offsets) > 0)
        text_weights = divide_or_zero(np.ones(1), nonempty_text_counts)[scene_indices].astype(np.float32)
        averaging = csr_array((text_weights, (scene_indices, text_indices)), (len(texts), len(text_indices)))
        scene_token = averaging @ build_presence_matrix(tokens, tokens.names)
        token_lists = IndexedLists(
            tokens.names, np.arange(len(tokens.names)), np.arange(len(tokens.names) + 1)
        )
        features = scene_token @ build_presence_matrix(token_lists, self.words)
        token_totals = scene_token.sum(axis=1)
        return features.sqrt(), (token_totals - features.sum(axis=1)) / (token_totals + _KNOWN_PSEUDO_COUNT)

    def estimate_labels(self, features: csr_array) -> np.ndarray:
        """Return E[y | x], shape (scenes, labels). It can lie outside 0 to 1."""
        if self._dense_weights is None:
            estimates = (features @ self.weights).toarray()
        else:
            estimates = features @ self._dense_weights
        for columns, posterior in self._posterior_covariances:
            estimates[:, columns] = estimates[:, columns] @ posterior
        estimates += self._intercepts
        return estimates

    def predict_probabilities(self, features: csr_array) -> np.ndarray:
        """Return (scenes, labels) probabilities. Those of a label with few scenes stay near its prior."""
        priors = np.clip(self.priors, _MIN_PRIOR, 1 - _MIN_PRIOR)
        # A label whose variance the words hardly explain keeps its prior odds.
        link_errors = np.log(priors / (1 - priors)) - _compute_log_odds(priors, priors)
        corrections = ((1 - self._explained_fractions) ** 3 * link_errors).astype(np.float32)
        log_odds = _compute_log_odds(self.estimate_labels(features), priors.astype(np.float32)) + corrections
        indicators = (features @ self.indicator_weights).tocoo()
        log_odds[indicators.coords] += _LINK_INDICATOR_WEIGHT * indicators.data
        probabilities = apply_logistic(log_odds)
        return probabilities + self._shrinkages * (self.priors.astype(np.float32) - probabilities)


def _fit_arrays(counts: Counts, vocabulary: np.ndarray) -> dict[str, np.ndarray]:
    """Return the parameters for the words `vocabulary`, as they are stored in a model file."""
    regression = LabelRegression(counts)
    priors = regression.label_fractions
    label_word, word_totals = counts.text_label_word[:, vocabulary], counts.word_texts[vocabulary]
    coefficients, noise_variances = _fit_word_model(regression, label_word, word_totals)
    weights = replace_entries(coefficients, coefficients.data / noise_variances[coefficients.indices])
    mean_evidence = weights @ (word_totals / regression.text_count)
    explained_fractions, intercepts, posteriors = np.zeros(len(priors)), priors.astype(np.float32), []
    for group in _group_labels(counts.label_texts):
        joint_probabilities = counts.text_label_label[group][:, group].toarray() / regression.text_count
        covariance = joint_probabilities - np.outer(priors[group], priors[group])
        information = _compute_information(coefficients[group], noise_variances)
        posterior = np.linalg.solve(np.eye(len(group)) + covariance @ information, covariance)
        variances = covariance.diagonal()
        explained_fractions[group] = divide_or_zero(variances - posterior.diagonal(), variances)
        intercepts[group] -= posterior @ mean_evidence[group]
        posteriors.append(posterior.astype(np.float32).ravel())
    return {
        **_pack_matrix("weights", weights.T.tocsr()),
        **_pack_matrix("indicator_weights", _compute_indicator_weights(label_word, word_totals, priors)),
        "explained_fractions": explained_fractions,
        "intercepts": intercepts,
        "posteriors": np.concatenate(posteriors),
    }


def _compute_information(coefficients: csr_array, noise_variances: np.ndarray) -> np.ndarray:
    """Return B D⁻¹ Bᵀ. Words with many coefficients are multiplied as a dense matrix, which is faster."""
    scaled = replace_entries(coefficients, coefficients.data / np.sqrt(noise_variances[coefficients.indices]))
    is_dense = np.bincount(scaled.indices, minlength=scaled.shape[1]) > _MIN_DENSE_FRACTION * scaled.shape[0]
    dense, sparse = scaled[:, np.flatnonzero(is_dense)].toarray(), mask_columns(scaled, ~is_dense)
    return dense @ dense.T + (sparse @ sparse.T).toarray()


def _pack_matrix(name: str, matrix: csr_array) -> dict[str, np.ndarray]:
    return {
        f"{name}.values": matrix.data.astype(np.float32),
        f"{name}.columns": matrix.indices.astype(np.min_scalar_type(matrix.shape[1])),
        f"{name}.starts": matrix.indptr,
    }


def _unpack_matrix(arrays: Mapping[str, np.ndarray], name: str, shape: tuple[int, int]) -> csr_array:
    return csr_array((arrays[f"{name}.values"], arrays[f"{name}.columns"], arrays[f"{name}.starts"]), shape)


def _compute_log_odds(estimates: np.ndarray, priors: np.ndarray) -> np.ndarray:
    """Return power · log(s) + slope · s + intercept for an estimate s far above its prior.

    arcsinh replaces the logarithm, so that the result is finite for s ≤ 0.
    """
    ratios = estimates / priors
    arcsinh = np.copysign(np.log(np.abs(ratios) + np.sqrt(ratios * ratios + 1)), ratios)  # NumPy's is slower
    intercepts = _LINK_POWER * np.log(priors / 2) + _LINK_INTERCEPT
    return _LINK_POWER * arcsinh + _LINK_SLOPE * estimates + intercepts


def _compute_indicator_weights(
    label_word: csr_array, word_totals: np.ndarray, priors: np.ndarray
) -> csr_array:
    """Return gain⁴, shape (words, labels), for the smoothed gain (p(label | word) - prior) / (1 - prior)."""
    entry_priors, entry_totals = priors[get_entry_rows(label_word)], word_totals[label_word.indices]
    excess_counts = label_word.data - entry_priors * entry_totals
    gains = divide_or_zero(excess_counts, (1 - entry_priors) * (entry_totals + _INDICATOR_PSEUDO_COUNT))
    weights = mask_entries(replace_entries(label_word, gains), gains > _MIN_INDICATOR_GAIN).power(4)
    return weights.T.tocsr()


def _fit_word_model(
    regression: LabelRegression, label_word: csr_array, word_totals: np.ndarray
) -> tuple[csr_array, np.ndarray]:
    """Return B, sparse (labels, words) without coefficients under one standard error, and D (words,)."""
    labels = np.arange(label_word.shape[0])
    coefficients, precisions = regression.compute_sparse_coefficients(
        labels, label_word, label_word, word_totals
    )
    rows, columns = get_entry_rows(coefficients), coefficients.indices
    total_squares = word_totals * (1 - word_totals / regression.text_count)
    centered_counts = label_word.data - regression.label_fractions[rows] * word_totals[columns]
    explained_squares = np.bincount(columns, coefficients.data * centered_counts, len(word_totals))
    residual_squares = np.clip(total_squares - explained_squares, 0.05 * total_squares, total_squares)
    # If every scene has one label, `precisions` alone would make every standard error huge.
    label_variances = 1 / (regression.compute_uniqueness(labels, precisions) * regression.label_scatter)
    squared_errors = label_variances[rows] * residual_squares[columns] / regression.text_count
    coefficients.data[coefficients.data**2 < squared_errors] = 0
    coefficients.eliminate_zeros()
    return coefficients, (residual_squares + _NOISE_PSEUDO_COUNT) / regression.text_count


def _group_labels(text_counts: np.ndarray) -> list[np.ndarray]:
    """Return the sorted label indices of each group that is solved together."""
    if len(text_counts) <= MAX_EXACT_LABELS:
        return [np.arange(len(text_counts))]
    order = np.argsort(-text_counts, kind="stable")
    return [np.sort(order[group_slice]) for group_slice in split_range(len(order), _LABEL_GROUP_SIZE)]


def build_presence_matrix(lists: IndexedLists, known_names: pl.Series) -> csr_array:
    """Return boolean (lists, known names): whether a list holds each of the sorted `known_names`."""
    name_columns = known_names.search_sorted(lists.names).to_numpy().astype(np.int32)
    # A name that sorts after every known name indexes the appended null.
    is_known = (known_names.extend_constant(None, 1).gather(name_columns) == lists.names).fill_null(False)
    mask = is_known.to_numpy()[lists.indices]
    lengths = np.diff(lists.offsets)
    rows = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)[mask]
    columns = name_columns[lists.indices[mask]]
    return csr_array((np.ones(len(rows), bool), (rows, columns)), (len(lengths), len(known_names)))
