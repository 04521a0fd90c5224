"""The lexicon in both directions: the words for a label, and the labels for a word."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.sparse import csr_array, hstack

from comodal.compute.sparse import normalize_row_sums, replace_entries
from comodal.compute.top_k import RankedEntries, select_top_k
from comodal.concepts.counting.counts import MIN_COUNT, Counts
from comodal.concepts.lexicon.candidates import Candidate, find_synonyms, select_word_candidates
from comodal.concepts.lexicon.cooccurrence_scores import PAPER_SCORES, find_frequent_words
from comodal.concepts.lexicon.explaining_away import (
    average_with_cross_weights,
    compute_regression_weight,
    estimate_chance_weight,
    explain_away,
)
from comodal.concepts.lexicon.lookup import (
    Names,
    check_frequent,
    find_label_indices,
    find_phrase_indices,
    format_phrase,
    to_name_list,
)
from comodal.concepts.lexicon.partial_regression import LabelRegression
from comodal.concepts.lexicon.phrases import join_phrases
from comodal.errors import ComodalError, UnknownNameError, check_minimum
from comodal.progress import log

DEFAULT_SCORE = "explain-away"
SCORES = (DEFAULT_SCORE, *PAPER_SCORES)

_COMMON_WORD_TEXT_FRACTION = 0.05
_COMPANION_DISCOUNT = 0.1  # multiplies the weight of a word that is not a name of the label


class LabelCandidates(NamedTuple):
    """The default score's result for some labels.

    Attributes:
        weights: each frequent word's weight, shape (labels, words).
        word_lists: each label's best single words.
        phrase_lists: the same, with phrases replacing their words.
    """

    weights: csr_array
    word_lists: list[list[Candidate]]
    phrase_lists: list[list[Candidate]]


def find_words(
    counts: Counts, labels: Names | None, *, k: int, score: str, min_count: int, phrases: bool
) -> pl.DataFrame:
    """Return each label's `k` likeliest names. A label's probabilities sum to 1 over all its words."""
    indices = find_label_indices(counts, labels)
    table = rank_words(counts, indices, k=k, score=score, min_count=min_count, phrases=phrases)
    named_labels = set(table["label"])
    warn_unnamed_labels(
        counts, indices, [counts.labels[index] in named_labels for index in indices], min_count
    )
    return table


def rank_words(
    counts: Counts, labels: np.ndarray, *, k: int, score: str, min_count: int, phrases: bool
) -> pl.DataFrame:
    """Do as `find_words` for the label indices `labels`, and log no warning."""
    check_minimum("k", k, 1)
    phrases_by_head: dict[tuple[int, int], str] = {}
    if score == DEFAULT_SCORE:
        candidates = find_candidates(counts, labels, min_count=min_count, phrases=phrases)
        weights, phrases_by_head = _discount_companions(counts, labels, candidates)
    else:
        weights = _compute_paper_weights(counts, score, min_count)[labels]
    top = select_top_k(normalize_row_sums(weights), k)
    coordinates = zip(top.rows.tolist(), top.columns.tolist(), strict=True)
    names = [phrases_by_head.get((row, word)) or counts.words[word] for row, word in coordinates]
    return _build_ranking_table(top, "label", [counts.labels[label] for label in labels], "word", names)


def find_labels(counts: Counts, words: Names, *, k: int, score: str, min_count: int) -> pl.DataFrame:
    """Return the `k` likeliest labels for each word or phrase. Its probabilities sum to 1 over all labels."""
    check_minimum("k", k, 1)
    check_minimum("min_count", min_count, 1)
    queries = [tuple(find_phrase_indices(counts, phrase, min_count)) for phrase in to_name_list(words)]
    queries = list(dict.fromkeys(queries))
    if not queries:
        raise ComodalError("give at least one word")
    if score == DEFAULT_SCORE:
        columns, totals = zip(
            *(_count_phrase_texts(counts, query, min_count) for query in queries), strict=True
        )
        label_term = hstack(columns, format="csr")
        cooccurring_labels = np.flatnonzero(np.diff(label_term.indptr))
        weights = explain_away(counts, cooccurring_labels, label_term, np.array(totals)).weights
        # Labels that always co-occur must tie, whatever the solver's rounding error.
        weights.data = weights.data.astype(np.float32).astype(np.float64)
        weights = _scatter_columns(weights.T.tocsr(), cooccurring_labels, len(counts.labels))
    else:
        first_words = [query[0] for query in queries]
        weights = _compute_paper_weights(counts, score, min_count)[:, first_words].T.tocsr()
        if any(len(query) > 1 for query in queries):
            raise ComodalError(f"the score {score!r} is for single words; omit --score to look up a phrase")
    top = select_top_k(normalize_row_sums(weights), k)
    names = [format_phrase(counts, query) for query in queries]
    if unmatched := [names[row] for row in np.setdiff1d(np.arange(len(queries)), top.rows)]:
        log.warning(f"no labelled scene has {_format_names(unmatched)}")
    return _build_ranking_table(top, "word", names, "label", [counts.labels[label] for label in top.columns])


def find_candidates(counts: Counts, labels: np.ndarray, *, min_count: int, phrases: bool) -> LabelCandidates:
    """Score each frequent word for each of the label indices `labels`, and select the best."""
    check_minimum("min_count", min_count, 1)
    is_frequent = counts.word_occurrences >= min_count
    regression = LabelRegression(counts)
    scores = explain_away(counts, labels, counts.text_label_word, counts.word_texts, is_frequent, regression)
    weights = average_with_cross_weights(counts, labels, scores.weights, is_frequent)
    has_name = ~_mask_undersampled_labels(counts, labels, weights, min_count, regression)
    if not has_name.all():
        weights = csr_array(weights * has_name[:, None])
    word_lists = phrase_lists = select_word_candidates(weights, scores)
    if phrases and counts.settings.phrases:
        phrase_lists = join_phrases(counts, regression, labels, scores.weights, word_lists, min_count)
    return LabelCandidates(weights, word_lists, phrase_lists)


def _mask_undersampled_labels(
    counts: Counts, labels: np.ndarray, weights: csr_array, min_count: int, regression: LabelRegression
) -> np.ndarray:
    """Return which labels' best word is common, is within chance, and scores below a rare word.

    With few scenes only words such as "a" and "and" reach the minimum count, and none of them is a name.
    """
    max_weights = _find_row_maxima(weights)
    mask = max_weights < estimate_chance_weight(counts)
    if weights.nnz:
        mask &= counts.word_texts[weights.argmax(axis=1)] >= _COMMON_WORD_TEXT_FRACTION * counts.texts
    if mask.any():
        mask[mask] = compute_rare_maxima(counts, labels[mask], min_count, regression) > max_weights[mask]
    return mask


def compute_rare_maxima(
    counts: Counts, labels: np.ndarray, min_count: int, regression: LabelRegression | None = None
) -> np.ndarray:
    """Return each label's highest weight among the words under `min_count`, shape (len(labels),)."""
    maxima = np.zeros(len(labels)) if counts.summary is None else counts.summary["rare_maxima"][labels]
    words = np.flatnonzero(counts.word_occurrences < min_count)
    if not len(words):
        return maxima
    label_word, word_texts = counts.text_label_word[:, words], counts.word_texts[words]
    scores = explain_away(counts, labels, label_word, word_texts, regression=regression)
    return np.maximum(maxima, _find_row_maxima(scores.weights))


def _find_row_maxima(matrix: csr_array) -> np.ndarray:
    return matrix.max(axis=1).toarray().ravel() if matrix.nnz else np.zeros(matrix.shape[0])


def warn_unnamed_labels(counts: Counts, labels: np.ndarray, has_name: list[bool], min_count: int) -> None:
    """Log why some of the label indices `labels` have no name, or only uninformative words."""
    if not counts.labels:
        log.warning(
            "this graph has no labels; if they are in a column, name it with --label-column (label_column)"
        )
    label_texts = counts.label_texts[labels]
    is_constant = (label_texts == counts.texts) & (counts.word_occurrences >= min_count).any()
    is_unnamed = (label_texts > 0) & ~is_constant & ~np.array(has_name, bool)
    masks_by_message = {
        "no scene with text has {}": label_texts == 0,
        f"no word that occurs {min_count} times is associated with {{}}; lower --min-count, "
        "or learn from more scenes": is_unnamed,
        "every scene with text has {}, so its words are only the most frequent; "
        "add scenes without it": is_constant,
    }
    for message, mask in masks_by_message.items():
        if mask.any():
            log.warning(message.format(_format_names([counts.labels[label] for label in labels[mask]])))


def _format_names(names: list[str]) -> str:
    first_names = ", ".join(map(repr, names[:3]))
    return first_names if len(names) <= 3 else f"{first_names} or {len(names) - 3:,} more"


def _scatter_columns(matrix: csr_array, columns: np.ndarray, width: int) -> csr_array:
    """Return a matrix with `width` columns, whose column `columns[i]` is column i of `matrix`."""
    indices = columns.astype(matrix.indices.dtype)[matrix.indices]
    return csr_array((matrix.data, indices, matrix.indptr), shape=(matrix.shape[0], width))


def _compute_paper_weights(counts: Counts, score: str, min_count: int) -> csr_array:
    """Return one of PAPER_SCORES over the frequent words, shape (labels, all words)."""
    if score not in PAPER_SCORES:
        raise UnknownNameError("score", score, SCORES)
    words = find_frequent_words(counts, min_count)
    weights = PAPER_SCORES[score](
        counts.label_word[:, words], counts.label_windows, counts.word_windows[words]
    )
    return _scatter_columns(weights, words, len(counts.words))


def _discount_companions(
    counts: Counts, labels: np.ndarray, candidates: LabelCandidates
) -> tuple[csr_array, dict[tuple[int, int], str]]:
    """Return the weights with all but each label's names discounted, and the phrases by (row, head word).

    A phrase's weight is stored in its head word's column, and its other words get zero.
    """
    discount = _COMPANION_DISCOUNT ** compute_regression_weight(counts)  # both need many scenes per label
    entries, phrases_by_head = [], {}
    for row, synonyms in enumerate(find_synonyms(counts, labels, candidates.phrase_lists)):
        row_weights = {candidate.head: 0.0 for candidate in candidates.word_lists[row]}
        for index, candidate in enumerate(candidates.phrase_lists[row]):
            is_name = index == 0 or index in synonyms
            row_weights[candidate.head] = candidate.weight * (1 if is_name else discount)
            if len(candidate.words) > 1:
                phrases_by_head[row, candidate.head] = format_phrase(counts, candidate.words)
        entries += [(row, word, weight) for word, weight in row_weights.items()]
    weights = replace_entries(candidates.weights, candidates.weights.data * discount)
    if entries:
        rows, heads, values = map(np.array, zip(*entries, strict=True))
        weights[rows, heads] = values
    return weights, phrases_by_head


def _count_phrase_texts(counts: Counts, words: tuple[int, ...], min_count: int) -> tuple[csr_array, int]:
    """Return the number of texts with the phrase `words`: by label, shape (labels, 1), and in total.

    A phrase of three or more words gets the counts of its rarest bigram.
    """
    if len(words) == 1:
        return counts.text_label_word[:, list(words)], counts.word_texts[words[0]]
    phrase = format_phrase(counts, words)
    if not counts.settings.phrases:
        raise ComodalError(
            f"{phrase!r} is a phrase, but this graph was learned without phrases; give one word"
        )
    bigrams = []
    for first, second in pairwise(words):
        start, stop = np.searchsorted(counts.bigrams[:, 0], [first, first + 1])
        bigrams += (start + np.flatnonzero(counts.bigrams[start:stop, 1] == second)).tolist()
    if len(bigrams) < len(words) - 1:
        if (whole := counts.open_state_counts()) is not None:  # its error gives a rare phrase's count
            _count_phrase_texts(whole, tuple(find_phrase_indices(whole, phrase, min_count)), min_count)
        texts = "no text has" if counts.summary is None else f"fewer than {MIN_COUNT} texts have"
        raise ComodalError(f"{texts} the phrase {phrase!r}; look up its words one at a time")
    total = counts.bigram_texts[bigrams].min()
    check_frequent(phrase, total, min_count)
    return csr_array(counts.label_bigram[:, bigrams].toarray().min(axis=1, keepdims=True)), total


def _build_ranking_table(
    top: RankedEntries, query_column: str, queries: list[str], result_column: str, results: list[str]
) -> pl.DataFrame:
    """Tabulate `top`, given a name for each row and for each entry. Ties are ordered by name."""
    table = pl.DataFrame(
        {
            query_column: pl.Series(queries, dtype=pl.String).gather(top.rows),
            "rank": top.ranks,
            result_column: pl.Series(results, dtype=pl.String),
            "probability": top.values,
        }
    )
    return table.sort(pl.Series(top.rows), -pl.col("probability"), result_column).with_columns(table["rank"])
