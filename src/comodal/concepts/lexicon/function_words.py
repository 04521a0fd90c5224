"""Detect function words from the counts alone, so that no language needs a stop list."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from comodal.compute.sparse import divide_or_zero, replace_entries
from comodal.concepts.counting.counts import Counts
from comodal.concepts.lexicon.partial_regression import LabelRegression

_MIN_TEXT_FRACTION = 0.2
# The bounds on the fraction of a word's variance that a label must explain, for the word to be its name.
_EXPLAINED_VARIANCE_RANGE = (0.1, 0.3)
_MIN_CONTEXT_SIMILARITY = 0.8


class FunctionWords(NamedTuple):
    """The function words of a graph. The masks have shape (words,).

    Attributes:
        most_frequent: the index of the most frequent ubiquitous word, or -1 if there is none.
        ubiquitous_mask: the words that are in many texts, whatever the labels.
        mask: those, and the words with the same left contexts as `most_frequent`, such as "an" for "a".
    """

    most_frequent: int
    ubiquitous_mask: np.ndarray
    mask: np.ndarray


def find_function_words(counts: Counts) -> FunctionWords:
    if counts.summary is not None:
        is_most_frequent, ubiquitous_mask, mask = counts.summary["function_words"]
        return FunctionWords(int(np.flatnonzero(is_most_frequent).max(initial=-1)), ubiquitous_mask, mask)
    common_words = np.flatnonzero(counts.word_texts >= _MIN_TEXT_FRACTION * counts.texts)
    is_ubiquitous = np.zeros(len(counts.words), bool)
    is_ubiquitous[common_words[~_mask_label_names(counts, common_words)]] = True
    if not is_ubiquitous.any():
        return FunctionWords(-1, is_ubiquitous, is_ubiquitous)
    most_frequent = int(np.argmax(counts.word_occurrences * is_ubiquitous))
    is_substitute = _compute_context_similarities(counts, most_frequent) > _MIN_CONTEXT_SIMILARITY
    return FunctionWords(most_frequent, is_ubiquitous, is_ubiquitous | is_substitute)


def _mask_label_names(counts: Counts, words: np.ndarray) -> np.ndarray:
    """Return which `words` a label explains well, or moderately but better than it explains any other."""
    if not (counts.labels and len(words)):
        return np.zeros(len(words), bool)
    regression, word_texts = LabelRegression(counts), counts.word_texts
    word_scatter = word_texts * (1 - word_texts / regression.text_count)
    label_word = counts.text_label_word
    _, reductions = regression.fit_single_labels(label_word, word_texts)
    # One long text makes all of its words common, so the matrices must stay sparse.
    fractions = replace_entries(label_word, divide_or_zero(reductions, word_scatter[label_word.indices]))
    word_fractions = fractions[:, words].tocsc()
    best_labels = word_fractions.argmax(axis=0)
    explained = word_fractions.max(axis=0).toarray()
    max_explained = fractions.max(axis=1).toarray()[best_labels]
    return explained >= np.clip(max_explained, *_EXPLAINED_VARIANCE_RANGE)


def _compute_context_similarities(counts: Counts, word: int) -> np.ndarray:
    """Return the Bhattacharyya coefficient between each word's left contexts and those of `word`."""
    word_count = len(counts.words)
    first_words, second_words = counts.bigrams.T
    preceded_counts = np.bincount(second_words, counts.bigram_texts, word_count)
    # The start of a text is a context too.
    start_roots = np.sqrt(np.maximum(counts.word_occurrences - preceded_counts, 0))
    norms = np.sqrt(preceded_counts + start_roots**2)
    indptr = np.searchsorted(first_words, np.arange(word_count + 1))
    bigram_roots = csr_array((np.sqrt(counts.bigram_texts), second_words, indptr), (word_count, word_count))
    context = bigram_roots @ (np.arange(word_count) == word)
    return divide_or_zero(context @ bigram_roots + start_roots[word] * start_roots, norms * norms[word])
