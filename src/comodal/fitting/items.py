"""Paired items, each with any number of rows in any view.

Items that share a vector, nearly share one, or are in one user-defined group get one group key, and no
split separates them. The key is a hash of sorted values, so a split depends neither on batching, nor on the
order of rows, columns or views, nor on the views' names.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, NewType, cast

import numpy as np
from xxhash import xxh3_64_intdigest

from comodal.data.duplicates import MAX_DUPLICATES
from comodal.io.paired_views import find_item_rows

# The indices (rows,) of rows that have not been read yet.
RowIndices = NewType("RowIndices", np.ndarray)
# The vectors (rows, width) of rows that have been read.
RowVectors = NewType("RowVectors", np.ndarray)


class ItemRows[Values: np.ndarray](NamedTuple):
    """One view's rows, sorted by item. Every array has one entry a row.

    Attributes:
        values: `RowIndices` or `RowVectors`.
        item_indices: the item that each row belongs to.
        weights: these sum to 1 within an item.
        hashes: of the vectors' content.
        order_keys: the result of `compute_order_keys`.
    """

    values: Values
    item_indices: np.ndarray
    weights: np.ndarray
    hashes: np.ndarray
    order_keys: np.ndarray

    def select(self, key: slice | np.ndarray) -> ItemRows[Values]:
        arrays = [array[key] for array in self[1:]]
        return ItemRows(cast(Values, self.values[key]), *arrays)


@dataclass(frozen=True, eq=False)
class ItemSet[Values: np.ndarray]:
    """Items indexed from 0.

    Attributes:
        rows: each view's rows.
        weights: each item's weight.
        group_keys: equal for the items of one group.
        initial_keys: the keys before duplicates were merged: hashes of the content or of the user's group.
    """

    rows: dict[str, ItemRows[Values]]
    weights: np.ndarray
    group_keys: np.ndarray
    initial_keys: np.ndarray

    def __len__(self) -> int:
        return len(self.group_keys)

    def __getitem__(self, key: slice | np.ndarray) -> ItemSet[Values]:
        """Select a range of items without copying, or the items at an array of indices, in that order."""
        selected_rows = {}
        for view, rows in self.rows.items():
            row_key: slice | np.ndarray
            if isinstance(key, slice):
                start, stop, _ = key.indices(len(self))
                row_key = slice(*np.searchsorted(rows.item_indices, [start, stop]))
                item_indices = rows.item_indices[row_key] - start
            else:
                row_key, item_indices = find_item_rows(rows.item_indices, key)
            selected_rows[view] = rows.select(row_key)._replace(item_indices=item_indices)
        return ItemSet(selected_rows, self.weights[key], self.group_keys[key], self.initial_keys[key])

    def map_values[Output: np.ndarray](self, function: Callable[[str, Values], Output]) -> ItemSet[Output]:
        """Return the same items, with each view's values replaced by `function(view, values)`."""
        rows = {view: ItemRows(function(view, old.values), *old[1:]) for view, old in self.rows.items()}
        return ItemSet(rows, self.weights, self.group_keys, self.initial_keys)

    def count_rows(self) -> np.ndarray:
        """Return each item's row count in each view, shape (views, items)."""
        return np.stack([np.bincount(rows.item_indices, minlength=len(self)) for rows in self.rows.values()])

    def split_blocks(self, block_rows: int) -> Iterator[ItemSet[Values]]:
        """Yield consecutive ranges of whole items, each with about `block_rows` rows in its largest view."""
        row_ends = np.cumsum(self.count_rows().max(axis=0))
        row_limits = np.arange(block_rows, row_ends[-1] if len(self) else 0, block_rows)
        boundaries = np.unique([0, *np.searchsorted(row_ends, row_limits, "right"), len(self)])
        return (self[start:stop] for start, stop in pairwise(boundaries))

    def compute_hashes(self) -> np.ndarray:
        """Return a content hash (items,) that does not depend on the order of rows or views."""
        hashes = np.zeros(len(self), np.uint64)
        for rows, salt in zip(self.rows.values(), hash_strings(self.rows), strict=True):
            np.add.at(hashes, rows.item_indices, mix_bits(rows.hashes ^ salt))
        return hashes

    def compute_order_keys(self) -> np.ndarray:
        """Return a hash (items,) of each item's sorted rows. If all are binary, of them unsorted."""
        keys, unsorted_keys = np.zeros((2, len(self)), np.uint64)
        for rows in self.rows.values():
            np.add.at(keys, rows.item_indices, mix_bits(rows.order_keys))
            np.add.at(unsorted_keys, rows.item_indices, mix_bits(rows.hashes))
        return np.where(keys == 0, unsorted_keys, keys)

    def compute_hash_order(self, seed: int) -> np.ndarray:
        """Return a permutation of the items, with contiguous groups, that depends on content and `seed`."""
        return np.lexsort((self.compute_order_keys(), mix_bits(self.group_keys + np.uint64(seed))))


def concatenate_items(first: ItemSet[RowVectors], second: ItemSet[RowVectors]) -> ItemSet[RowVectors]:
    rows = {}
    for view, left in first.rows.items():
        right = second.rows[view]
        right = right._replace(item_indices=right.item_indices + len(first))
        vectors, *arrays = map(np.concatenate, zip(left, right, strict=True))
        rows[view] = ItemRows(RowVectors(vectors), *arrays)
    return ItemSet(
        rows,
        np.concatenate([first.weights, second.weights]),
        np.concatenate([first.group_keys, second.group_keys]),
        np.concatenate([first.initial_keys, second.initial_keys]),
    )


def hash_strings(strings: Iterable[str]) -> np.ndarray:
    return np.fromiter((xxh3_64_intdigest(string.encode()) for string in strings), np.uint64)


def mix_bits(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finaliser, a fixed permutation of the 64-bit integers."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> 31)


def compute_max_duplicates(item_count: int) -> float:
    """Return how many items may share a vector as duplicates. More make it a class or a placeholder."""
    return max(5, min(item_count / 25, MAX_DUPLICATES), item_count / 200)
