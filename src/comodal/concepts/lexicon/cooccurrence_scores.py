"""The edge weights of the conceptual-systems paper, each a function of the window counts.

The naming scores take `label_word` (labels, words), `label_windows` (labels,) and `word_windows` (words,),
and return a matrix with the shape and the sparsity pattern of `label_word`.
"""

import numpy as np
from scipy.sparse import csr_array

from comodal.compute.sparse import divide_or_zero, normalize_column_sums, normalize_row_sums, replace_entries
from comodal.concepts.counting.counts import Counts
from comodal.errors import check_minimum


def find_frequent_words(counts: Counts, min_count: int) -> np.ndarray:
    """Return the ascending indices of the words that occur at least `min_count` times."""
    check_minimum("min_count", min_count, 1)
    return np.flatnonzero(counts.word_occurrences >= min_count)


def compute_edge_weights(
    pair_counts: csr_array, row_counts: np.ndarray, column_counts: np.ndarray | None = None
) -> csr_array:
    """Return Equation 1, c² / (d · d), for each entry. `column_counts` defaults to `row_counts`."""
    if column_counts is None:
        column_counts = row_counts
    cooccurrences = pair_counts.data.astype(np.float64)
    row_fractions = divide_or_zero(cooccurrences, np.repeat(row_counts, np.diff(pair_counts.indptr)))
    column_fractions = divide_or_zero(cooccurrences, column_counts[pair_counts.indices])
    return replace_entries(pair_counts, row_fractions * column_fractions)


def compute_label_side_weights(
    label_word: csr_array, label_windows: np.ndarray, word_windows: np.ndarray
) -> csr_array:
    """Return Equation 2's a_o (Table 1's "w/o a_w"): the edge weights, normalized for each label."""
    return normalize_row_sums(compute_edge_weights(label_word, label_windows, word_windows))


def compute_word_side_weights(
    label_word: csr_array, label_windows: np.ndarray, word_windows: np.ndarray
) -> csr_array:
    """Return Equation 2's a_w (Table 1's "w/o a_o"): the edge weights, normalized for each word."""
    return normalize_column_sums(compute_edge_weights(label_word, label_windows, word_windows))


def compute_cross_weights(
    label_word: csr_array, label_windows: np.ndarray, word_windows: np.ndarray
) -> csr_array:
    """Return Equation 2: a_o · a_w."""
    edges = compute_edge_weights(label_word, label_windows, word_windows)
    return replace_entries(edges, normalize_row_sums(edges).data * normalize_column_sums(edges).data)


def compute_prior_weights(
    label_word: csr_array, label_windows: np.ndarray, word_windows: np.ndarray
) -> csr_array:
    """Return section 5.2's baseline: p(label | word) = c / d, normalized for each label."""
    probabilities = divide_or_zero(label_word.data, word_windows[label_word.indices])
    return normalize_row_sums(replace_entries(label_word, probabilities))


PAPER_SCORES = {
    "cross": compute_cross_weights,
    "label-side": compute_label_side_weights,
    "word-side": compute_word_side_weights,
    "prior": compute_prior_weights,
}
