"""The candidate names of a label, and which of them are synonyms.

A speaker uses one name for a thing, so its synonyms co-occur less often than chance.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import xxhash
from scipy.sparse import csr_array

from comodal.compute.sparse import divide_or_zero, get_entries
from comodal.compute.top_k import select_top_k
from comodal.concepts.counting.counts import Counts
from comodal.concepts.lexicon.explaining_away import NamingScores

MAX_SYNONYM_LIFT = 0.4
_MAX_CANDIDATES = 30
_MAX_SYNONYM_CANDIDATES = 10
# As fractions of the best candidate's weight and attribution.
_MIN_RELATIVE_WEIGHT = 0.005
_MIN_RELATIVE_ATTRIBUTION = 0.5


@dataclass(slots=True)
class Candidate:
    """A word or phrase, scored for one label.

    Attributes:
        words: its word indices, in order.
        head: the one of them with the highest weight.
        weight: the naming score, which ranks it.
        evidence: the regression's part of that score, which tests it against chance.
        attribution: the fraction of its texts that is attributable to the label.
    """

    words: tuple[int, ...]
    head: int
    weight: float
    evidence: float
    attribution: float


def select_word_candidates(weights: csr_array, scores: NamingScores) -> list[list[Candidate]]:
    """Return each row's best single words, by descending `weights`. `scores` are the regression's."""
    top = select_top_k(weights, _MAX_CANDIDATES)
    row_maxima = top.values[np.arange(len(top.ranks)) + 1 - top.ranks]
    mask = top.values >= _MIN_RELATIVE_WEIGHT * row_maxima
    rows, words = top.rows[mask], top.columns[mask]
    columns = (rows, words, top.values[mask], *(get_entries(matrix, rows, words) for matrix in scores))
    candidate_lists: list[list[Candidate]] = [[] for _ in range(weights.shape[0])]
    for row, word, *values in zip(*(column.tolist() for column in columns), strict=True):
        candidate_lists[row].append(Candidate((word,), word, *values))
    return candidate_lists


def compute_lifts(counts: Counts, labels: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the ratio of observed to expected windows with the words `left[i]` and `right[i]`.

    The expectation assumes that they are independent given `labels[i]`. Smoothing by one co-occurrence keeps
    the ratio near 1 for rare words. It is infinite for a word and itself.
    """
    upper_triangle = counts.tables["word_word"]  # mirroring it would cost more than the query
    observed = get_entries(upper_triangle, np.minimum(left, right), np.maximum(left, right))
    left_rates = divide_or_zero(get_entries(counts.label_word, labels, left), counts.label_windows[labels])
    expected = left_rates * get_entries(counts.label_word, labels, right)
    pseudo_count = counts.settings.window / 2
    return np.where(left == right, np.inf, (observed + pseudo_count) / (expected + pseudo_count))


def cache_decisions(
    counts: Counts,
    questions: Iterable[tuple[int, list[tuple[int, ...]]]],
    decide: Callable[[list[int]], list[int]],
) -> list[int]:
    """Return the answer to each question, which is a label index and phrases of word indices.

    `decide` computes the answers at the indices that `counts.decisions` lacks. They depend on word pairs met
    once or twice, so a public file stores the answers for default queries instead of those pairs.
    """
    keys = []
    for label, phrases in questions:
        words = "\n".join(" ".join([counts.words[word] for word in phrase]) for phrase in phrases)
        keys.append(xxhash.xxh3_64_intdigest(words.encode(), seed=label))
    if missing := [index for index, key in enumerate(keys) if key not in counts.decisions]:
        counts.decisions.update(zip([keys[index] for index in missing], decide(missing), strict=True))
    return [counts.decisions[key] for key in keys]


def find_synonyms(
    counts: Counts, labels: np.ndarray, candidate_lists: list[list[Candidate]]
) -> list[list[int]]:
    """Return, for each label, the indices in its candidate list of the synonyms of its first candidate."""
    index_lists = list(map(_select_synonym_candidates, candidate_lists))
    eligible_lists, phrase_lists = [], []
    for candidates, indices in zip(candidate_lists, index_lists, strict=True):
        eligible_lists.append([candidates[index] for index in indices])
        phrase_lists.append([(candidate.head, *candidate.words) for candidate in eligible_lists[-1]])

    def decide(rows: list[int]) -> list[int]:
        return _compute_synonym_masks(counts, labels[rows], [eligible_lists[row] for row in rows])

    masks = cache_decisions(counts, zip(labels.tolist(), phrase_lists, strict=True), decide)
    return [
        [index for bit, index in enumerate(indices) if mask >> bit & 1]
        for mask, indices in zip(masks, index_lists, strict=True)
    ]


def _compute_synonym_masks(
    counts: Counts, labels: np.ndarray, candidate_lists: list[list[Candidate]]
) -> list[int]:
    """Return, for each label, a bit mask of the candidates that are synonyms of the first."""

    def compute_candidate_lifts(keys: list[tuple[int, int, int]]) -> dict[tuple[int, int, int], float]:
        word_pairs = [
            (row, *_find_distinguishing_words(candidate_lists[row][left], candidate_lists[row][right]))
            for row, left, right in keys
        ]
        rows, left_words, right_words = np.array(word_pairs, np.int64).reshape(-1, 3).T
        return dict(
            zip(keys, compute_lifts(counts, labels[rows], left_words, right_words).tolist(), strict=True)
        )

    name_pairs = [
        (row, 0, index)
        for row, candidates in enumerate(candidate_lists)
        for index in range(1, len(candidates))
    ]
    alternatives: defaultdict[int, list[int]] = defaultdict(list)
    for (row, _, index), lift in compute_candidate_lifts(name_pairs).items():
        if lift <= MAX_SYNONYM_LIFT:
            alternatives[row].append(index)
    lifts = compute_candidate_lifts(
        [
            (row, left, right)
            for row, indices in alternatives.items()
            for left, right in combinations(indices, 2)
        ]
    )
    masks = [0] * len(candidate_lists)
    for row, indices in alternatives.items():
        synonyms: list[int] = []
        for index in indices:
            # "herd" seldom occurs with "elephant", but only because it occurs with "elephants".
            if not any(lifts[row, synonym, index] > 1 for synonym in synonyms):
                synonyms.append(index)
        masks[row] = sum(1 << index for index in synonyms)
    return masks


def _select_synonym_candidates(candidates: list[Candidate]) -> list[int]:
    threshold = _MIN_RELATIVE_ATTRIBUTION * candidates[0].attribution if candidates else 0
    indices = [index for index, candidate in enumerate(candidates) if candidate.attribution >= threshold]
    return indices[:_MAX_SYNONYM_CANDIDATES]


def _find_distinguishing_words(left: Candidate, right: Candidate) -> tuple[int, int]:
    """Return a word unique to each candidate, or the same word twice if one contains the other."""
    if len(left.words) == len(right.words) == 1:
        return left.head, right.head
    left_only = [word for word in (left.head, *left.words) if word not in right.words]
    right_only = [word for word in (right.head, *right.words) if word not in left.words]
    return (left_only[0], right_only[0]) if left_only and right_only else (left.head, left.head)
