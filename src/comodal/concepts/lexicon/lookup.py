"""Resolve the labels and words in a query to their indices in a graph."""

from bisect import bisect_left
from collections.abc import Iterable

import numpy as np
import polars as pl

from comodal.concepts.counting.counts import Counts
from comodal.concepts.counting.tokenizers import join_tokens, normalize_label, normalize_word, tokenize
from comodal.concepts.lexicon.cooccurrence_scores import find_frequent_words
from comodal.errors import ComodalError, UnknownNameError

type Names = str | Iterable[str]


def to_name_list(names: Names) -> list[str]:
    """Convert one name or an iterable of names to a list of distinct strings, in order."""
    is_collection = isinstance(names, Iterable) and not isinstance(names, str)
    return list(dict.fromkeys(map(str, names if is_collection else [names])))


def find_name_index(names: list[str], name: str) -> int | None:
    """Return the index of `name` in the sorted list `names`, or None if it is absent."""
    index = bisect_left(names, name)
    return index if names[index : index + 1] == [name] else None


def find_label_indices(counts: Counts, labels: Names | None) -> np.ndarray:
    """Return the indices of `labels`, or of all labels for None. Matching is exact, after NFC."""
    if labels is None:
        return np.arange(len(counts.labels))
    indices = []
    for label in dict.fromkeys(map(normalize_label, to_name_list(labels))):
        index = find_name_index(counts.labels, label)
        if index is None:
            raise UnknownNameError("label", label, counts.labels)
        indices.append(index)
    return np.array(indices, np.int64)


def find_phrase_indices(counts: Counts, phrase: str, min_count: int) -> list[int]:
    """Return the index of each word in `phrase`. Each must occur at least `min_count` times."""
    tokenizer = counts.settings.tokenizer
    tokens = [normalize_word(phrase, tokenizer)]
    if find_name_index(counts.words, tokens[0]) is None:
        tokens = tokenize(pl.Series(tokens), tokenizer)[0].to_list() or tokens
    indices = []
    for token in tokens:
        index = find_name_index(counts.words, token)
        if index is None:
            if (whole := counts.open_state_counts()) is not None:
                find_phrase_indices(whole, phrase, min_count)  # its error gives a rare word's count
            frequent_words = [counts.words[word] for word in find_frequent_words(counts, min_count)]
            raise UnknownNameError("word", token, frequent_words)
        check_frequent(token, counts.word_occurrences[index], min_count)
        indices.append(index)
    return indices


def format_phrase(counts: Counts, words: tuple[int, ...]) -> str:
    """Return the text of a sequence of word indices."""
    if len(words) == 1:
        return counts.words[words[0]]
    return join_tokens([counts.words[word] for word in words])


def check_frequent(name: str, occurrence_count: int, min_count: int) -> None:
    if occurrence_count < min_count:
        raise ComodalError(
            f"{name!r} has a count of {occurrence_count}, under the minimum count of {min_count}; "
            f"pass --min-count {occurrence_count} to see it"
        )
