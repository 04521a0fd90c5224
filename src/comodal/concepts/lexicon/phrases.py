"""Build phrases from each label's bigram counts, with no word list and in any language.

A word is linked to a neighbour if it is usually adjacent to it in the label's texts, and the neighbour also
has a naming weight for the label. Links chain into longer phrases.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from comodal.compute.sparse import get_entries
from comodal.concepts.counting.count_tables import to_int64
from comodal.concepts.counting.counts import Counts
from comodal.concepts.counting.tokenizers import join_tokens
from comodal.concepts.lexicon.candidates import Candidate
from comodal.concepts.lexicon.explaining_away import explain_away
from comodal.concepts.lexicon.function_words import FunctionWords, find_function_words
from comodal.concepts.lexicon.partial_regression import LabelRegression

_LEFT, _RIGHT = 0, 1
type _Phrase = tuple[int, ...]

# The minimum adjacency: the fraction of a word's texts in which it is adjacent to the neighbour.
_MODIFIER_ADJACENCY = 0.28  # if the neighbour is the more frequent word with this label: "baseball bat"
_DEFAULT_ADJACENCY = 0.45
_CHARACTER_ADJACENCY = 0.6  # to join characters of an unspaced script
_EXTENSION_ADJACENCY = 0.7  # to extend a phrase, and on both sides of a function word: "ours en peluche"
_FUNCTION_CHARACTER_ADJACENCY = 0.85  # to extend a phrase by a character that is also a function word

# The minimum ratio of the neighbour's naming weight to the word's.
_DEFAULT_WEIGHT_RATIO = 0.06
_MODIFIER_WEIGHT_RATIO = 0.15
_TRIGRAM_WEIGHT_RATIO = 0.3

_TRIGRAM_COUNT_RATIO = 0.85  # two bigrams with counts at least this similar are taken for one trigram
_FUNCTION_WORD_DISCOUNT = 0.5


class _Link(NamedTuple):
    """A word's relation to one neighbour, in one label's texts. Links compare by adjacency first."""

    adjacency: float
    neighbour: int
    bigram: int
    text_count: int
    weight_ratio: float
    is_modifier: bool  # the neighbour is the more frequent word with this label
    is_collocation: bool  # the word is usually adjacent to the neighbour over all labels too
    can_extend: bool  # the link is strong enough to extend an existing phrase


@dataclass
class _LabelLinks:
    """The links between words in one label's texts.

    Attributes:
        content: the strongest link to a content word, by word and direction.
        function: the strongest link to a function word, by word and direction.
        reduplicated_words: the words that usually occur twice in a row.
        measure_words: the characters that usually follow the most frequent one, as classifiers follow "one".
    """

    content: dict[tuple[int, int], _Link] = field(default_factory=dict)
    function: dict[tuple[int, int], _Link] = field(default_factory=dict)
    reduplicated_words: set[int] = field(default_factory=set)
    measure_words: set[int] = field(default_factory=set)


def join_phrases(
    counts: Counts,
    regression: LabelRegression,
    labels: np.ndarray,
    weights: csr_array,
    candidate_lists: list[list[Candidate]],
    min_count: int,
) -> list[list[Candidate]]:
    """Return each label's candidates with phrases replacing their words, by descending weight.

    `weights` has shape (len(labels), words). A phrase gets the weight of its best word, or of its strongest
    bigram if that is higher. A function word or a measure word that joins no phrase is discounted.
    """
    function_words = find_function_words(counts)
    neighbours = _find_neighbours(counts, labels, weights, candidate_lists, min_count)
    links_by_row = _classify_links(counts, function_words, neighbours)
    phrase_lists, seed_bigrams = [], []
    for row, candidates in enumerate(candidate_lists):
        links = links_by_row[row]
        _link_across_function_word(links, candidates)
        phrases: dict[_Phrase, Candidate] = {}
        phrases_by_word: dict[int, _Phrase] = {}
        for candidate in candidates:
            word = candidate.head
            words, seed_link = _grow_phrase(word, links, phrases_by_word)
            phrases_by_word[word] = words
            is_function = seed_link is None and (function_words.mask[word] or word in links.measure_words)
            scale = _FUNCTION_WORD_DISCOUNT if is_function else 1
            scores = (scale * candidate.weight, scale * candidate.evidence, candidate.attribution)
            phrase = phrases.setdefault(words, Candidate(words, word, *scores))
            if seed_link:
                seed_bigrams.append((row, seed_link.bigram, phrase))
        phrase_lists.append(list(phrases.values()))
    _apply_bigram_scores(counts, regression, labels, seed_bigrams)
    return [sorted(phrase_list, key=lambda phrase: -phrase.weight) for phrase_list in phrase_lists]


def _find_neighbours(
    counts: Counts,
    labels: np.ndarray,
    weights: csr_array,
    candidate_lists: list[list[Candidate]],
    min_count: int,
) -> list[tuple[int, int, int, _Link]]:
    """Return (row, word, direction, link) for each frequent neighbour of a candidate, weakest link first."""
    label_bigram, label_word = counts.tables["label_bigram"][labels], counts.text_label_word[labels]
    heads = [(row, word.head) for row, candidates in enumerate(candidate_lists) for word in candidates]
    coordinates = tuple(np.array(heads, np.int32).reshape(-1, 2).T)
    candidate_texts = csr_array((get_entries(label_word, *coordinates), coordinates), label_word.shape)
    entries = _find_possible_links(counts, label_bigram, candidate_texts)
    entries = entries[counts.bigram_texts[label_bigram.indices[entries]] >= min_count]
    entry_rows = label_bigram.indptr.searchsorted(entries, "right") - 1
    entry_bigrams, entry_texts = label_bigram.indices[entries], label_bigram.data[entries]
    records = []
    for direction in (_LEFT, _RIGHT):
        words = counts.bigrams[entry_bigrams, 1 - direction]
        word_texts = get_entries(candidate_texts, entry_rows, words)
        adjacency = entry_texts / (word_texts + 1)  # smoothed by one text without the neighbour
        selected = np.flatnonzero((word_texts > 0) & (adjacency >= _MODIFIER_ADJACENCY))
        rows, bigrams, words = entry_rows[selected], entry_bigrams[selected], words[selected]
        neighbours = counts.bigrams[bigrams, direction]
        link_columns = (
            adjacency[selected],
            neighbours,
            bigrams,
            entry_texts[selected],
            get_entries(weights, rows, neighbours) / get_entries(weights, rows, words),
            get_entries(label_word, rows, neighbours) > word_texts[selected],
            counts.bigram_texts[bigrams] >= _DEFAULT_ADJACENCY * counts.word_texts[words],
            adjacency[selected] >= _EXTENSION_ADJACENCY,
        )
        links = map(_Link, *(column.tolist() for column in link_columns), strict=True)
        for row, word, link in zip(rows.tolist(), words.tolist(), links, strict=True):
            records.append((row, word, direction, link))
    return sorted(records, key=lambda record: record[3].adjacency)


def _find_possible_links(counts: Counts, label_bigram: csr_array, candidate_texts: csr_array) -> np.ndarray:
    """Return the positions in `label_bigram.data` of the bigrams that are frequent enough for a candidate.

    `candidate_texts` (rows, words) holds the candidates' text counts. Very few of the bigrams remain.
    """
    no_candidate = np.iinfo(np.int64).max
    min_texts = np.full(len(counts.words), no_candidate, np.int64)
    thresholds = np.maximum(_MODIFIER_ADJACENCY * candidate_texts.data, 2).astype(np.int64)
    positions = [np.zeros(0, np.int64)]
    for row in np.flatnonzero(np.diff(candidate_texts.indptr)).tolist():
        start, stop = label_bigram.indptr[row : row + 2]
        candidate_slice = slice(*candidate_texts.indptr[row : row + 2])
        heads = candidate_texts.indices[candidate_slice]
        min_texts[heads] = thresholds[candidate_slice]
        first, second = min_texts.take(counts.bigrams.take(label_bigram.indices[start:stop], axis=0)).T
        positions.append(start + np.flatnonzero(label_bigram.data[start:stop] >= np.minimum(first, second)))
        min_texts[heads] = no_candidate
    return np.concatenate(positions)


def _classify_links(
    counts: Counts, function_words: FunctionWords, neighbours: list[tuple[int, int, int, _Link]]
) -> defaultdict[int, _LabelLinks]:
    """Group the result of `_find_neighbours` by row. A stronger link overwrites a weaker one."""
    links_by_row: defaultdict[int, _LabelLinks] = defaultdict(_LabelLinks)
    for row, word, direction, link in neighbours:
        links = links_by_row[row]
        if link.neighbour == word:
            if link.adjacency >= _CHARACTER_ADJACENCY:
                links.reduplicated_words.add(word)
        elif " " not in join_tokens([counts.words[word], counts.words[link.neighbour]]):
            _link_characters(links, function_words, word, direction, link)
        elif not function_words.mask[word]:
            if function_words.mask[link.neighbour]:
                links.function[word, direction] = link
            elif _is_content_link(link):
                links.content[word, direction] = link
    return links_by_row


def _is_content_link(link: _Link) -> bool:
    if link.adjacency >= _DEFAULT_ADJACENCY:
        return link.weight_ratio >= _DEFAULT_WEIGHT_RATIO
    return link.is_modifier and link.weight_ratio >= _MODIFIER_WEIGHT_RATIO


def _link_characters(
    links: _LabelLinks, function_words: FunctionWords, word: int, direction: int, link: _Link
) -> None:
    """Add a link in an unspaced script. One character is seldom a word, so no weight ratio is required."""
    if direction == _LEFT and function_words.ubiquitous_mask[link.neighbour]:
        if link.neighbour == function_words.most_frequent and link.adjacency >= _CHARACTER_ADJACENCY:
            links.measure_words.add(word)
        return
    link_threshold = _DEFAULT_ADJACENCY if link.weight_ratio >= 1 else _CHARACTER_ADJACENCY
    if not function_words.ubiquitous_mask[word] and link.adjacency >= link_threshold:
        is_function_word = function_words.mask[link.neighbour]
        extension_threshold = _FUNCTION_CHARACTER_ADJACENCY if is_function_word else _EXTENSION_ADJACENCY
        links.content[word, direction] = link._replace(can_extend=link.adjacency >= extension_threshold)


def _link_across_function_word(links: _LabelLinks, candidates: list[Candidate]) -> None:
    """Link the first two candidates of similar weight that form a trigram around a function word."""
    strong_links = {key: link for key, link in links.function.items() if link.can_extend}
    left_candidates = [candidate for candidate in candidates if (candidate.head, _RIGHT) in strong_links]
    right_candidates = [candidate for candidate in candidates if (candidate.head, _LEFT) in strong_links]
    for left, right in product(left_candidates, right_candidates):
        forward, backward = strong_links[left.head, _RIGHT], strong_links[right.head, _LEFT]
        if (
            left is not right
            and forward.neighbour == backward.neighbour
            and _are_similar(forward.text_count, backward.text_count, _TRIGRAM_COUNT_RATIO)
            and _are_similar(left.evidence, right.evidence, _TRIGRAM_WEIGHT_RATIO)
        ):
            links.content[left.head, _RIGHT] = forward
            links.content[right.head, _LEFT] = backward
            links.content[forward.neighbour, _RIGHT] = backward._replace(neighbour=right.head)
            links.content[forward.neighbour, _LEFT] = forward._replace(neighbour=left.head)
            return


def _are_similar(left: float, right: float, min_ratio: float) -> bool:
    return min(left, right) >= min_ratio * max(left, right)


def _grow_phrase(
    word: int, links: _LabelLinks, phrases_by_word: dict[int, _Phrase]
) -> tuple[_Phrase, _Link | None]:
    """Extend `word` greedily along its strongest links. Return the phrase and the first link used, if any.

    `phrases_by_word` holds the phrase of each word with a higher weight. A link to such a word must give that
    same phrase, a collocation ("polar bear") or another ending ("hot dogs"), which excludes "red bus".
    """
    words, seed_link = [word], None
    has_link = (word, _LEFT) in links.content or (word, _RIGHT) in links.content
    while has_link:
        extensions = []
        for direction in (_LEFT, _RIGHT):
            end_word = words[0] if direction == _LEFT else words[-1]
            link = links.content.get((end_word, direction))
            if link is None or link.neighbour in words or (seed_link and not link.can_extend):
                continue
            if {end_word, link.neighbour} & links.measure_words:
                continue
            existing = phrases_by_word.get(link.neighbour, ())
            if set(words) <= set(existing):
                return existing, seed_link or link
            adjoining_index = -1 if direction == _LEFT else 0
            if not existing or link.is_collocation or existing[adjoining_index] != link.neighbour:
                extensions.append((link, direction))
        if not extensions:
            break
        link, direction = max(extensions)
        words.insert(0 if direction == _LEFT else len(words), link.neighbour)
        seed_link = seed_link or link
    phrase: _Phrase = ()
    for part in words:
        phrase += (part, part) if part in links.reduplicated_words else (part,)
    return phrase, seed_link


def _apply_bigram_scores(
    counts: Counts,
    regression: LabelRegression,
    labels: np.ndarray,
    seed_bigrams: list[tuple[int, int, Candidate]],
) -> None:
    """For each (row, bigram, phrase), raise the phrase's scores in place to those of the bigram."""
    if not seed_bigrams:
        return
    rows, bigrams, phrases = zip(*seed_bigrams, strict=True)
    distinct_bigrams, columns = np.unique(bigrams, return_inverse=True)
    label_bigram = to_int64(counts.tables["label_bigram"][:, distinct_bigrams])
    bigram_texts = counts.bigram_texts[distinct_bigrams]
    scores = explain_away(counts, labels, label_bigram, bigram_texts, regression=regression)
    weights, attributions = (get_entries(matrix, np.array(rows), columns).tolist() for matrix in scores)
    for phrase, weight, attribution in zip(phrases, weights, attributions, strict=True):
        phrase.weight = max(phrase.weight, weight)
        phrase.evidence = max(phrase.evidence, weight)
        phrase.attribution = max(phrase.attribution, attribution)
