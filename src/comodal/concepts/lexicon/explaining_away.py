"""The default naming score: the variance of a word's presence that a label explains and no other does,
averaged with the paper's Equation 2. docs/results.md shows how little the two constants matter.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from comodal.compute.sparse import divide_or_zero, get_entry_rows, mask_columns, replace_entries
from comodal.concepts.counting.counts import Counts
from comodal.concepts.lexicon.cooccurrence_scores import compute_edge_weights
from comodal.concepts.lexicon.partial_regression import LabelRegression

# A label and a term that co-occur in this many texts get half of their weight.
_COOCCURRENCE_PSEUDO_COUNT = 2
# With this many scenes for each label, the regression and Equation 2 have equal weight.
_SCENES_PER_LABEL = 100
# Equation 1 at this scale only breaks the regression's ties, as when a label is on every text.
_TIE_BREAK_SCALE = 1e-12


class NamingScores(NamedTuple):
    """Two matrices with one stored entry for each label and term that co-occur in a text.

    Attributes:
        weights: the regression's naming weight, which approximates a squared partial correlation.
        attributions: the fraction of the term's texts that is attributable to the label.
    """

    weights: csr_array
    attributions: csr_array


def explain_away(
    counts: Counts,
    labels: np.ndarray,
    label_term: csr_array,
    term_texts: np.ndarray,
    term_mask: np.ndarray | None = None,
    regression: LabelRegression | None = None,
) -> NamingScores:
    """Score terms (words or phrases) for the label indices `labels`, with shape (len(labels), terms).

    A weight is the reduction in the term's squared error when the label is added last to the regression,
    divided by the term's count, and shrunk if the two seldom co-occur. That reduction comes from the part of
    the label's variance that the other labels leave unexplained, which is small for a broad label. The rest
    of its variance scores the label's margin over the term's second-best single label.

    Args:
        counts: the graph.
        labels: the labels to score.
        label_term: the number of texts with each label and term, shape (all labels, terms).
        term_texts: the number of texts with each term, shape (terms,).
        term_mask: the terms to score; all by default.
        regression: `LabelRegression(counts)`, if the caller has it, so that it is solved once.
    """
    regression = regression or LabelRegression(counts)
    pairs = label_term[labels] if term_mask is None else mask_columns(label_term[labels], term_mask)
    row_lengths = np.diff(pairs.indptr)
    coefficients, precisions = regression.compute_sparse_coefficients(labels, pairs, label_term, term_texts)
    slopes = np.maximum(coefficients.data, 0)
    uniqueness = regression.compute_uniqueness(labels, precisions)
    reductions = slopes**2 * np.repeat(uniqueness * regression.label_scatter[labels], row_lengths)

    best_labels, best_slopes, best_margins = _find_best_single_labels(regression, label_term, term_texts)
    positions = np.flatnonzero(best_labels[pairs.indices] == np.repeat(labels, row_lengths))
    rows, terms = pairs.indptr.searchsorted(positions, "right") - 1, pairs.indices[positions]
    margins = best_margins[terms] * np.maximum(1 - uniqueness[rows], 0)
    slopes[positions] = np.where(margins > reductions[positions], best_slopes[terms], slopes[positions])
    reductions[positions] += margins

    label_texts, pair_texts = np.repeat(regression.label_texts[labels], row_lengths), pairs.data.astype(float)
    inverse_term_texts = divide_or_zero(np.ones(len(term_texts)), term_texts)[pairs.indices]
    reductions *= _compute_shrinkage(pair_texts)
    reductions += _TIE_BREAK_SCALE * pair_texts**2 / np.maximum(label_texts, 1)
    slopes *= label_texts
    return NamingScores(*(replace_entries(pairs, data * inverse_term_texts) for data in (reductions, slopes)))


def average_with_cross_weights(
    counts: Counts, labels: np.ndarray, weights: csr_array, word_mask: np.ndarray
) -> csr_array:
    """Return the weighted root mean square of `weights` (len(labels), words) and Equation 2's root.

    Equation 2 cannot tell a name from a companion, and the regression needs many scenes for each label.
    Squared weights and Equation 2 are both of degree four in a pair's count, so they are averaged as two
    distributions over the words in `word_mask`. Each row keeps its Euclidean norm.
    """
    edges = compute_edge_weights(counts.label_word, counts.label_windows, counts.word_windows)
    word_scales = divide_or_zero(np.ones(len(word_mask)), edges.sum(axis=0))
    # Window counts and text counts are stored for the same pairs, so the matrices' entries align.
    edges, pair_texts = edges[labels], counts.text_label_word[labels]
    edges.data *= _compute_shrinkage(pair_texts.data)
    cross = edges.data**2 * word_scales[edges.indices]  # Equation 2, up to each label's normalization
    cross = cross[word_mask[edges.indices]]

    squares, rows = weights.data**2, get_entry_rows(weights)
    square_sums, cross_sums = (np.bincount(rows, values, len(labels)) for values in (squares, cross))
    regression_weight = compute_regression_weight(counts)
    cross *= ((1 - regression_weight) * divide_or_zero(square_sums, cross_sums))[rows]
    return replace_entries(weights, np.sqrt(regression_weight * squares + cross))


def compute_regression_weight(counts: Counts) -> float:
    """Return the regression's weight against Equation 2: it rises from 0 to 1 with the scenes per label."""
    return counts.scenes / max(counts.scenes + _SCENES_PER_LABEL * len(counts.labels), 1)


def _compute_shrinkage(pair_texts: np.ndarray) -> np.ndarray:
    return pair_texts / (pair_texts + _COOCCURRENCE_PSEUDO_COUNT)


def estimate_chance_weight(counts: Counts) -> float:
    """Return the expected maximum weight for an unrelated label. A weight is about chi-square / texts."""
    return 2 * np.log(max(counts.word_count, 2)) / max(counts.texts, 1)


def _find_best_single_labels(
    regression: LabelRegression, label_term: csr_array, term_texts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Regress each term on each label alone, and return three arrays of shape (terms,).

    They are the best label, its slope, and its reduction in squared error less the second-best label's.
    """
    slopes, reductions = regression.fit_single_labels(label_term, term_texts)
    terms = label_term.indices
    largest, second_largest, best_slopes = np.zeros((3, len(term_texts)))
    np.maximum.at(largest, terms, reductions)
    candidates = np.flatnonzero(reductions == largest[terms])
    best_terms, first_indices = np.unique(terms[candidates], return_index=True)
    positions = candidates[first_indices]
    reductions[positions] = 0
    np.maximum.at(second_largest, terms, reductions)
    best_labels = np.full(len(term_texts), -1)
    best_labels[best_terms] = label_term.indptr.searchsorted(positions, "right") - 1
    best_slopes[best_terms] = slopes[positions]
    return best_labels, best_slopes, largest - second_largest
