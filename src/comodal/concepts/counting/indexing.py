"""Encode lists of strings as flat arrays of vocabulary indices, which is the input of counting."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.sparse import csc_array, csr_array

from comodal.concepts.counting.tokenizers import normalize_unicode, tokenize

_MAX_SLOT_BITS = 18  # the table stays in the CPU cache
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, so that distinct hashes stay distinct


@dataclass(frozen=True)
class IndexedLists:
    """List i is `indices[offsets[i]:offsets[i + 1]]`. The indices refer to the sorted `names`."""

    names: pl.Series
    indices: np.ndarray
    offsets: np.ndarray

    def sum_by_name(self, weights: np.ndarray) -> csr_array:
        """Sum `weights`, one for each of `indices`, into a matrix of shape (names, lists)."""
        shape = (len(self.names), len(self.offsets) - 1)
        matrix = csc_array((weights, self.indices, self.offsets), shape).tocsr()
        matrix.sum_duplicates()
        return matrix


def index_lists(lists: pl.Series) -> IndexedLists:
    """Encode a series of lists of strings."""
    strings = lists.explode(empty_as_null=False)
    slots, positions = _assign_slots(strings.hash().to_numpy())
    used_slots = np.flatnonzero(positions >= 0)
    names = strings.gather(positions[used_slots])
    order = names.arg_sort()
    ranks = np.empty(len(positions), np.int32)
    ranks[used_slots[order.to_numpy()]] = np.arange(len(names))
    return IndexedLists(names[order], ranks.take(slots), compute_offsets(lists.list.len().to_numpy()))


def _assign_slots(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each distinct hash a slot of its own. It is twice as fast as casting strings to a categorical.

    Each hash is written to a table at its highest bits. Those that were overwritten go to a further table.

    Returns:
        The slot of each hash, and for each slot the index of one hash that has it, or -1.
    """
    bit_count = min(len(hashes).bit_length(), _MAX_SLOT_BITS)
    slots = (hashes >> np.uint64(64 - bit_count)).view(np.int64)
    positions = np.full(1 << bit_count, -1, np.int32)
    positions[slots] = np.arange(len(hashes), dtype=np.int32)
    if len(hashes):
        overwritten = np.flatnonzero(hashes.take(positions).take(slots) != hashes)
        if len(overwritten):
            further_slots, further_positions = _assign_slots(hashes[overwritten] * _HASH_MULTIPLIER)
            slots[overwritten] = len(positions) + further_slots
            positions = np.append(
                positions, np.where(further_positions < 0, -1, overwritten[further_positions])
            )
    return slots, positions


def index_labels(lists: pl.Series) -> IndexedLists:
    """Encode lists of labels, merging the labels that have the same NFC form."""
    labels = index_lists(lists)
    normalized_names = normalize_unicode(labels.names)
    if normalized_names.equals(labels.names):
        return labels
    merged = index_lists(normalized_names.implode())
    return IndexedLists(merged.names, merged.indices.take(labels.indices), labels.offsets)


def index_tokens(texts: pl.Series, tokenizer: str = "default") -> IndexedLists:
    """Return `index_lists(tokenize(texts))`, several times as fast except for NLTK's tokenizer."""
    if tokenizer == "nltk":
        return index_lists(tokenize(texts, tokenizer))
    # No other token spans a space, so each distinct chunk between spaces is tokenized only once.
    chunks = index_lists(texts.str.split(" "))
    tokens = index_lists(tokenize(chunks.names, tokenizer))
    offsets = compute_offsets(np.diff(tokens.offsets).take(chunks.indices))
    positions = concatenate_ranges(tokens.offsets.take(chunks.indices), offsets)
    return IndexedLists(tokens.names, tokens.indices.take(positions), offsets[chunks.offsets])


def compute_offsets(lengths: np.ndarray) -> np.ndarray:
    """Return the cumulative sum of `lengths` (n,) after a leading zero, shape (n + 1,)."""
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:], dtype=np.int32)
    return offsets


def concatenate_ranges(starts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return an array whose slice `offsets[i]:offsets[i + 1]` counts up from `starts[i]`."""
    values = np.repeat(starts - offsets[:-1], np.diff(offsets))
    values += np.arange(len(values), dtype=values.dtype)
    return values
