"""64-bit content hashes that are stable across versions, and a set of them."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import polars as pl
import xxhash

NO_HASHES = np.zeros(0, np.uint64)


def hash_strings(strings: pl.Series) -> np.ndarray:
    """Return the hash of each string, shape (strings,). polars' own hash changes between versions."""
    encoded = strings.cast(pl.Binary).to_list()
    return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(encoded))


def sum_string_hashes(strings: Iterable[str]) -> int:
    """Return the sum modulo 2^64 of the hashes that `hash_strings` gives `strings`."""
    return sum(xxhash.xxh3_64_intdigest(string.encode()) for string in strings) % 2**64


def sum_hash_lists(hashes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the sum modulo 2^64 of each list `hashes[offsets[i]:offsets[i + 1]]`, whatever its order."""
    return np.diff(np.cumulative_sum(hashes, include_initial=True)[offsets])


def combine_hashes(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return one hash for each ordered pair of hashes, using SplitMix64's finalizer."""
    mixed = left * np.uint64(0x9E3779B97F4A7C15) + right
    mixed = (mixed ^ mixed >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> 27) * np.uint64(0x94D049BB133111EB)
    return mixed ^ mixed >> 31


class _Segment:
    """Consecutively inserted hashes."""

    def __init__(self, hashes: np.ndarray) -> None:
        self.hashes = hashes

    @cached_property
    def sorted_hashes(self) -> np.ndarray:
        return np.sort(self.hashes)


class HashSet:
    """An immutable set of hashes in insertion order. A lookup or an insertion takes logarithmic time.

    It is a log-structured merge tree: each segment is over twice as long as the next.
    """

    def __init__(self, segments: tuple[_Segment, ...] = ()) -> None:
        self._segments = segments

    def __len__(self) -> int:
        return sum(len(segment.hashes) for segment in self._segments)

    def to_array(self) -> np.ndarray:
        return np.concatenate([NO_HASHES, *(segment.hashes for segment in self._segments)])

    def insert(self, hashes: np.ndarray) -> HashSet:
        """Return this set plus `hashes`, which must be distinct and new."""
        if not len(hashes):
            return self
        segments = list(self._segments)
        while segments and len(segments[-1].hashes) <= 2 * len(hashes):
            hashes = np.concatenate([segments.pop().hashes, hashes])
        return HashSet((*segments, _Segment(hashes)))

    def mask_new(self, hashes: np.ndarray) -> np.ndarray:
        """Return the mask of the `hashes` that are neither in this set nor at a lower index."""
        if not len(hashes):
            return np.zeros(0, bool)
        distinct = np.sort(hashes)  # sorted queries are several times as fast
        is_repeated = np.append(distinct[1:] == distinct[:-1], False)
        is_known = np.zeros(len(hashes), bool)
        for segment in self._segments:
            indices = segment.sorted_hashes.searchsorted(distinct)
            is_known |= segment.sorted_hashes.take(indices, mode="clip") == distinct
        if not (is_known.any() or is_repeated.any()):
            return np.ones(len(hashes), bool)
        is_new = np.empty(len(hashes), bool)
        is_new[hashes.argsort(kind="stable")] = ~is_known & ~np.roll(is_repeated, 1)
        return is_new
