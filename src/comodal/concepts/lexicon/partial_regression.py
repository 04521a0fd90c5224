"""The ridge regression of a word's presence in a text on all the labels of the text's scene.

Throughout, a term is a word or a phrase. `label_term` (labels, terms) counts the texts with each label and
term, and `term_texts` (terms,) the texts with each term.
"""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from comodal.compute.arrays import BLOCK_VALUES, split_range
from comodal.compute.sparse import get_entries, get_entry_rows, replace_entries
from comodal.compute.threads import map_in_threads
from comodal.compute.top_k import select_top_k
from comodal.concepts.counting.counts import Counts
from comodal.concepts.lexicon.cooccurrence_scores import compute_edge_weights

# Up to this many labels, the regression is exact. Beyond it, each label competes with its nearest labels.
MAX_EXACT_LABELS = 1500
_MAX_COMPETING_LABELS = 24
_MIN_COMPETITOR_WEIGHT = 0.002  # under Equation 1
_LABELS_PER_BLOCK = 2048
_MAX_PRODUCT_WIDTH = 64  # keeps the dense factor of a sparse product in the L2 cache


class LabelRegression:
    """Minimize Σ (presence - intercept - labels · β)² + penalty ‖β‖² over the texts, for any term.

    The per-text counts are the normal equations, so no second pass over the scenes is needed. Sums of centred
    products (scatter) replace covariances, which makes `penalty` a number of texts.

    Attributes:
        text_count: the number of texts, at least 1.
        label_fractions: the fraction of the texts that have each label, shape (labels,).
        label_scatter: the diagonal of the labels' penalized scatter matrix, shape (labels,).
    """

    def __init__(self, counts: Counts, penalty: float = 1.0) -> None:
        self.penalty = penalty
        self.text_count = max(counts.texts, 1)
        self.label_texts = counts.label_texts
        self.label_fractions = counts.label_texts / self.text_count
        self.label_scatter = counts.label_texts * (1 - self.label_fractions) + penalty
        self._label_label = counts.text_label_label
        self._is_exact = len(counts.label_texts) <= MAX_EXACT_LABELS

    def compute_scatter(self, label_term: csr_array, term_texts: np.ndarray) -> np.ndarray:
        """Return the centred products of labels and terms, shape (labels, terms)."""
        return label_term.toarray() - np.outer(self.label_fractions, term_texts)

    def compute_coefficients(self, label_term: csr_array, term_texts: np.ndarray) -> np.ndarray:
        """Return β as a dense array of shape (labels, terms)."""
        return self.precision @ self.compute_scatter(label_term, term_texts)

    def compute_sparse_coefficients(
        self, labels: np.ndarray, pattern: csr_array, label_term: csr_array, term_texts: np.ndarray
    ) -> tuple[csr_array, np.ndarray]:
        """Return β at the entries of `pattern` (len(labels), terms), and `precision[labels, labels]`."""
        precision_rows = self._compute_precision_rows(labels)
        sample_product = _sample_dense_product if self._is_exact else _sample_sparse_product
        row_offsets = np.repeat(precision_rows @ self.label_fractions, np.diff(pattern.indptr))
        values = (
            sample_product(precision_rows, label_term, pattern) - row_offsets * term_texts[pattern.indices]
        )
        return replace_entries(pattern, values), get_entries(precision_rows, np.arange(len(labels)), labels)

    def fit_single_labels(
        self, label_term: csr_array, term_texts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Regress each term on each label alone.

        Returns the slopes, clipped at zero, and the reductions in squared error, for `label_term`'s entries.
        """
        row_lengths = np.diff(label_term.indptr)
        expected = np.repeat(self.label_fractions, row_lengths) * term_texts[label_term.indices]
        products = np.maximum(label_term.data - expected, 0)
        slopes = products / np.repeat(self.label_scatter, row_lengths)
        return slopes, slopes * products

    def compute_uniqueness(self, labels: np.ndarray, precisions: np.ndarray | None = None) -> np.ndarray:
        """Return the fraction of each label's variance that the other labels leave unexplained.

        If every scene has one label, the absence of the others predicts it perfectly. To exclude that, the
        fraction is also computed without the intercept, and the larger is returned. `precisions` is
        `precision[labels, labels]`, if the caller has it.
        """
        if precisions is None:
            precisions = get_entries(self._compute_precision_rows(labels), np.arange(len(labels)), labels)
        uniqueness = 1 / (precisions * self.label_scatter[labels])
        if not self._is_exact:
            return uniqueness
        # Sherman-Morrison: dropping the intercept is a rank-one update of the scatter matrix.
        solution = self.precision @ self.label_fractions
        denominator = 1 / self.text_count + self.label_fractions @ solution
        uncentred_precisions = precisions - solution[labels] ** 2 / denominator
        return np.maximum(uniqueness, 1 / (uncentred_precisions * (self.label_texts[labels] + self.penalty)))

    @cached_property
    def precision(self) -> np.ndarray | csr_array:
        """The inverse of the labels' penalized scatter matrix: dense, or sparse beyond MAX_EXACT_LABELS."""
        labels = np.arange(len(self.label_texts))
        if not self._is_exact:
            return self._compute_precision_rows(labels)
        scatter = self.compute_scatter(self._label_label, self.label_texts)
        return np.linalg.inv(scatter + self.penalty * np.eye(len(labels)))

    def _compute_precision_rows(self, labels: np.ndarray) -> csr_array:
        """Return `precision[labels]`. Beyond MAX_EXACT_LABELS, a row covers only the competing labels."""
        if self._is_exact:
            return csr_array(self.precision[labels])
        competitors = self._find_competing_labels(labels)
        values = np.empty(competitors.shape)
        for row_slice in split_range(len(labels), _LABELS_PER_BLOCK):
            values[row_slice] = self._solve_local_rows(competitors[row_slice])
        is_valid = competitors >= 0
        coordinates = (np.nonzero(is_valid)[0], competitors[is_valid])
        return csr_array((values[is_valid], coordinates), shape=(len(labels), len(self.label_texts)))

    def _find_competing_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return a row for each label: itself, then the labels that co-occur most with it, padded with -1."""
        cooccurrences = self._label_label[labels]
        edges = compute_edge_weights(cooccurrences, self.label_texts[labels], self.label_texts)
        is_diagonal = edges.indices == labels[get_entry_rows(edges)]
        edges.data[is_diagonal | (cooccurrences.data < 2) | (edges.data < _MIN_COMPETITOR_WEIGHT)] = 0
        nearest = select_top_k(edges, _MAX_COMPETING_LABELS)
        competitors = np.full((len(labels), 1 + _MAX_COMPETING_LABELS), -1)
        competitors[:, 0] = labels
        competitors[nearest.rows, nearest.ranks] = nearest.columns
        return competitors

    def _solve_local_rows(self, competitors: np.ndarray) -> np.ndarray:
        """For each row of `competitors`, return the first row of the inverse scatter of those labels."""
        row_count, size = competitors.shape
        rows, columns = np.triu_indices(size)
        left, right = competitors[:, rows].ravel(), competitors[:, columns].ravel()
        is_valid = (left >= 0) & (right >= 0)
        left, right = left[is_valid], right[is_valid]
        expected = self.label_fractions[left] * self.label_texts[right]
        products = np.zeros(len(is_valid))
        products[is_valid] = get_entries(self._label_label, left, right) - expected
        scatter = np.empty((row_count, size, size))
        scatter[:, rows, columns] = scatter[:, columns, rows] = products.reshape(row_count, len(rows))
        return np.linalg.solve(scatter + self.penalty * np.eye(size), np.eye(size)[0])


def _sample_dense_product(left: csr_array, right: csr_array, pattern: csr_array) -> np.ndarray:
    """Return `left @ right` at the entries of `pattern`, shape (nnz,), for a nearly dense `left`."""
    transposed = replace_entries(right, right.data.astype(np.float64)).T
    rows_per_block = max(1, min(BLOCK_VALUES // max(right.shape[1], 1), _MAX_PRODUCT_WIDTH))
    if left.shape[0] >= _MAX_PRODUCT_WIDTH:
        transposed = transposed.tocsr()  # each row of the product is then summed in the L1 cache

    def sample_rows(row_slice: slice) -> np.ndarray:
        product = transposed @ left[row_slice].toarray().T
        block = pattern[row_slice]
        return product[block.indices, get_entry_rows(block)]

    row_slices = list(split_range(left.shape[0], rows_per_block))
    return np.concatenate([np.zeros(0), *map_in_threads(sample_rows, row_slices)])


def _sample_sparse_product(left: csr_array, right: csr_array, pattern: csr_array) -> np.ndarray:
    """Do as `_sample_dense_product` for a sparse `left`, at a cost proportional to `pattern.nnz`."""
    by_column = left.tocsc()
    samples, dense_row = np.zeros(pattern.nnz), np.zeros(right.shape[1])
    for index in np.flatnonzero(np.diff(by_column.indptr)):
        right_slice = slice(*right.indptr[index : index + 2])
        left_slice = slice(*by_column.indptr[index : index + 2])
        dense_row[right.indices[right_slice]] = right.data[right_slice]
        starts = pattern.indptr[by_column.indices[left_slice]].tolist()
        stops = pattern.indptr[by_column.indices[left_slice] + 1].tolist()
        for start, stop, factor in zip(starts, stops, by_column.data[left_slice].tolist(), strict=True):
            samples[start:stop] += factor * dense_row.take(pattern.indices[start:stop])
        dense_row[right.indices[right_slice]] = 0
    return samples
