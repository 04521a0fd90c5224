"""Concept vectors in closed form: labels and words as sparse profiles, and their dense factors.

A profile has four groups of columns:

- Name, one column per frequent word. A word is itself, and a label is the words that name it.
- Context, one column per frequent word. A word is its neighbours in text, and a label is the names of itself
  and of the labels that co-occur with it. A label and a word that never co-occur can thus be similar.
- Label context, one column per label. A label is itself and the labels that co-occur with it, and a word is
  the labels that its neighbours name. This links the two when they have different names for their context.
- Remainder, one column per label. It pads the label's profile to unit length, so that a label with few
  counts has a low cosine with everything.
"""

from collections.abc import Iterable

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from comodal.compute.arrays import BLOCK_VALUES, Matrix, is_sparse, split_range
from comodal.compute.linalg import normalize_rows
from comodal.compute.sparse import (
    divide_or_zero,
    get_entries,
    mask_columns,
    normalize_row_sums,
    replace_entries,
)
from comodal.compute.top_k import find_kth_largest
from comodal.concepts.counting.counts import Counts
from comodal.concepts.lexicon.cooccurrence_scores import compute_edge_weights
from comodal.concepts.lexicon.explaining_away import explain_away
from comodal.concepts.lexicon.neighbours import compute_neighbour_weights
from comodal.metrics.matching import solve_assignment

# Each group's part of a cosine.
_NAME_WEIGHT, _CONTEXT_WEIGHT, _LABEL_CONTEXT_WEIGHT = 1 / 2, 1 / 3, 1 / 6
# Added to the sum of a label's naming weights, so that a weakly named label has a shorter name part.
_NAME_SMOOTHING = 0.03
_MAX_NAMES_PER_LABEL = 64
_MAX_CONTEXT_LABELS = 64
_MIN_COOCCURRING_FRACTION = 1 / 3
_LABEL_BLOCK_SIZE = 1024

_DEFAULT_DIM = 256
_RESIDUAL_DIM = 64
_MAX_DEFAULT_DIM = 1024
_MAX_DEFAULT_VALUES = 1 << 27
_PROJECTION_BANDS = 8


class ProfileBuilder:
    """Builds the profiles of a graph's labels and words, as float32 unit rows, for the words `vocabulary`."""

    def __init__(self, counts: Counts, vocabulary: np.ndarray) -> None:
        self._counts, self._vocabulary = counts, vocabulary
        label_word = counts.text_label_word[:, vocabulary]
        self._label_has_words = label_word.sum(axis=1) > 0
        self._word_has_labels = label_word.sum(axis=0) > 0
        # A label without word counts is missing data. As a regressor, it would count against every word.
        regressor_counts = counts.replace(
            label_texts=counts.label_texts * self._label_has_words,
            text_label_label=counts.text_label_label * self._label_has_words * self._label_has_words[:, None],
        )
        labels = np.arange(len(counts.labels))
        scores = explain_away(regressor_counts, labels, label_word, counts.word_texts[vocabulary])
        self._naming_weights = _prune_rows(scores.weights, _MAX_NAMES_PER_LABEL)

    def build_label_profiles(self, labels: np.ndarray) -> csr_array:
        """Return a row for each of the label indices `labels`."""
        label_count, scene_counts = len(self._counts.labels), self._counts.label_scenes
        # Counted by scene and not by window, because a scene without text also shows which labels co-occur.
        edges = compute_edge_weights(
            self._counts.scene_label_label[labels], scene_counts[labels], scene_counts
        )
        self_edges = _build_one_hot(labels, np.ones(len(labels)), label_count)
        edges = _prune_rows(edges, _MAX_CONTEXT_LABELS).sqrt() + self_edges

        naming_fractions = normalize_row_sums(self._naming_weights.sqrt())
        context_blocks = [
            _compute_root_fractions(edges[row_slice] @ naming_fractions, _CONTEXT_WEIGHT)
            for row_slice in split_range(len(labels), _LABEL_BLOCK_SIZE)
        ]
        groups = [
            _compute_root_fractions(self._naming_weights[labels], _NAME_WEIGHT, _NAME_SMOOTHING),
            sparse.vstack(context_blocks),
            _compute_root_fractions(mask_columns(edges, self._label_has_words), _LABEL_CONTEXT_WEIGHT),
        ]
        remainder = _build_one_hot(labels, _compute_missing_norms(groups), label_count)
        return sparse.hstack([*groups, remainder], "csr", np.float32)

    def build_word_profiles(self, words: np.ndarray) -> csr_array:
        """Return a row for each of the word indices `words`, which must all be in `vocabulary`."""
        vocabulary, label_count = self._vocabulary, len(self._counts.labels)
        edges = compute_neighbour_weights(self._counts, "word", words, "paper")[:, vocabulary]
        # A word that co-occurs with no label is in no label's context, so it would only lower every cosine.
        edges.data = np.sqrt(edges.data, dtype=np.float32) * self._word_has_labels[edges.indices]
        word_label = self._naming_weights.T.tocsr().astype(np.float32)
        label_blocks = [
            _prune_rows(edges[row_slice] @ word_label, _MAX_CONTEXT_LABELS)
            for row_slice in split_range(len(words), max(1, BLOCK_VALUES // label_count))
        ]
        groups = [
            _compute_root_fractions(edges, _CONTEXT_WEIGHT),
            _compute_root_fractions(sparse.vstack(label_blocks, "csr"), _LABEL_CONTEXT_WEIGHT),
        ]
        name = _build_one_hot(
            np.searchsorted(vocabulary, words), _compute_missing_norms(groups), len(vocabulary)
        )
        remainder = csr_array((len(words), label_count), dtype=np.float32)
        return sparse.hstack([name, *groups, remainder], "csr", np.float32)


def _compute_missing_norms(groups: list[csr_array]) -> np.ndarray:
    """Return the value that completes each row of the concatenated `groups` to unit length."""
    squared_norms = np.sum([group.power(2).sum(axis=1) for group in groups], axis=0)
    return np.sqrt(np.maximum(1 - squared_norms, 0))


def _prune_rows(matrix: csr_array, k: int) -> csr_array:
    """Keep each row's `k` largest entries. Ties at the cut-off are all dropped, whatever their columns."""
    thresholds = np.repeat(find_kth_largest(matrix, k + 1), np.diff(matrix.indptr))
    pruned = replace_entries(matrix, np.where(matrix.data > thresholds, matrix.data, 0))
    pruned.eliminate_zeros()
    return pruned


def _compute_root_fractions(weights: csr_array, squared_norm: float, smoothing: float = 0.0) -> csr_array:
    """Return sqrt(squared_norm · weight / (row sum + smoothing)) for each entry, as float32."""
    scales = divide_or_zero(np.array(squared_norm), weights.sum(axis=1) + smoothing).astype(np.float32)
    values = weights.data.astype(np.float32) * np.repeat(scales, np.diff(weights.indptr))
    return csr_array((np.sqrt(values), weights.indices, weights.indptr), weights.shape)


def _build_one_hot(columns: np.ndarray, values: np.ndarray, column_count: int) -> csr_array:
    """Return a matrix whose row i holds `values[i]` in column `columns[i]`."""
    indptr = np.arange(len(columns) + 1, dtype=np.int32)
    shape = (len(columns), column_count)
    return csr_array((values.astype(np.float32), columns.astype(np.int32), indptr), shape)


def compute_cosines(left: Matrix, right: Matrix) -> np.ndarray:
    """Return the dense (left rows, right rows) inner products of unit rows, both sparse or both dense."""
    if not (is_sparse(left) and is_sparse(right)):
        return left @ right.T
    cosines = np.empty((left.shape[0], right.shape[0]), np.float32)
    transposed = right.T.tocsr()
    for row_slice in split_range(len(cosines), max(1, BLOCK_VALUES // right.shape[0])):
        cosines[row_slice] = (left[row_slice] @ transposed).toarray()
    return cosines


def compute_matching_scores(
    counts: Counts, labels: np.ndarray, words: np.ndarray, label_profiles: csr_array, word_profiles: csr_array
) -> np.ndarray:
    """Return the (labels, words) cosines of the profiles, or only their context parts.

    If context assigns over two thirds of `labels` to words that they never co-occur with, the graph has not
    seen `words` name them. Direct counts then come from co-occurring labels (a knife's "fork"), so the name
    part is left out.
    """
    name_width = label_profiles.shape[1] // 2 - len(counts.labels)
    scores = compute_cosines(label_profiles[:, name_width:], word_profiles[:, name_width:])
    name_scores = (label_profiles[:, :name_width] @ word_profiles[:, :name_width].T).tocoo()
    if name_scores.nnz:
        rows, columns = solve_assignment(scores)
        cooccurs = get_entries(counts.text_label_word, labels[rows], words[columns]) > 0
        if cooccurs.mean() >= _MIN_COOCCURRING_FRACTION:
            scores[name_scores.coords] += name_scores.data
    return scores


def choose_default_dim(label_count: int, word_count: int) -> int:
    """Return a width that gives exact label-word cosines, unless the space would then be very large."""
    exact_dim = label_count + _RESIDUAL_DIM
    is_small = exact_dim <= _MAX_DEFAULT_DIM and exact_dim * word_count <= _MAX_DEFAULT_VALUES
    return max(exact_dim, _DEFAULT_DIM) if is_small else _DEFAULT_DIM


def has_exact_cosines(label_count: int, dim: int) -> bool:
    return label_count < dim


def factorize_profiles(
    label_profiles: csr_array, word_profile_blocks: Iterable[csr_array], dim: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 unit vectors, (labels, dim) and (words, dim), with about the profiles' cosines."""
    rng = np.random.default_rng(seed)
    if has_exact_cosines(label_profiles.shape[0], dim):
        return _factorize_exactly(label_profiles, sparse.vstack(list(word_profile_blocks), "csr"), dim, rng)
    projection = _build_random_projection(label_profiles.shape[1], dim, rng)
    word_blocks = [normalize_rows((block @ projection).toarray()) for block in word_profile_blocks]
    return normalize_rows((label_profiles @ projection).toarray()), np.concatenate(word_blocks)


def _factorize_exactly(
    label_profiles: csr_array, word_profiles: csr_array, dim: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Factorize so that every cosine with a label is exact.

    The first axes span the label profiles. The others approximate the words' residuals, at their full norm.
    """
    nonzero_columns = np.unique(label_profiles.indices)
    dense_labels = label_profiles[:, nonzero_columns].toarray().astype(np.float64)
    gram = dense_labels @ dense_labels.T
    whitener = _compute_inverse_root(gram, 1e-9)
    residual_dim = dim - len(gram)
    label_vectors = np.pad(gram @ whitener, ((0, 0), (0, residual_dim)))

    projections = word_profiles[:, nonzero_columns] @ (dense_labels.T @ whitener).astype(np.float32)
    residual_norms = np.sqrt(np.maximum(1 - np.vecdot(projections, projections), 0))
    residual_directions = normalize_rows(_factorize_residuals(word_profiles, projections, residual_dim, rng))
    word_vectors = np.hstack([projections, residual_directions * residual_norms[:, None]])
    return label_vectors.astype(np.float32), word_vectors


def _factorize_residuals(
    profiles: csr_array, projections: np.ndarray, dim: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a (words, dim) factor of the residuals' Gram matrix, by the randomised Nyström method."""

    def multiply_by_gram(block: np.ndarray) -> np.ndarray:
        return profiles @ (profiles.T @ block) - projections @ (projections.T @ block)

    sketch = multiply_by_gram(rng.standard_normal((len(projections), dim), np.float32)).astype(np.float64)
    basis = (sketch @ _compute_inverse_root(sketch.T @ sketch, 1e-10)).astype(np.float32)
    product = multiply_by_gram(basis)
    return product @ _compute_inverse_root(basis.T @ product, 1e-5)


def _compute_inverse_root(gram: np.ndarray, tolerance: float) -> np.ndarray:
    """Return the symmetric inverse square root, without eigenvalues under `tolerance` times the largest."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    mask = eigenvalues > tolerance * max(eigenvalues[-1], 1)
    return (eigenvectors[:, mask] / np.sqrt(eigenvalues[mask])) @ eigenvectors[:, mask].T


def _build_random_projection(input_dim: int, dim: int, rng: np.random.Generator) -> csr_array:
    """Return a sparse (input_dim, dim) projection that preserves cosines to about 1 / sqrt(dim).

    Each row has one random sign in each band of columns. Unlike a truncated decomposition, this is as
    accurate for a rare label as for a frequent one.
    """
    band_count = min(_PROJECTION_BANDS, dim)
    band_edges = np.linspace(0, dim, band_count + 1).astype(np.int32)
    columns = rng.integers(band_edges[:-1], band_edges[1:], (input_dim, band_count), np.int32).ravel()
    signs = (2 * rng.integers(0, 2, len(columns), np.int8) - 1).astype(np.float32)
    indptr = np.arange(0, len(columns) + 1, band_count, dtype=np.int32)
    return csr_array((signs, columns, indptr), (input_dim, dim))
