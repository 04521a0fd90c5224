"""Items with any subset of a space's views, read a block of items at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from comodal.compute.arrays import BLOCK_VALUES, split_range
from comodal.compute.linalg import normalize_rows
from comodal.data.ids import normalize_ids
from comodal.data.pairs import pair_views
from comodal.io.inputs import PairsLike, to_pair_tables
from comodal.io.paired_views import find_item_rows
from comodal.metrics.association import average_rows
from comodal.spaces.projected_view import ProjectedView

# Maps a view and its row indices (rows,) to values (rows, width), with NaN for a missing row.
type RowFunction = Callable[[ProjectedView, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Items:
    """Made by `index_items`.

    Attributes:
        ids: each item's id, or None if the views pair by position.
        members: for each view, the parallel arrays of item indices, which are sorted, and row indices.
    """

    views: Mapping[str, ProjectedView]
    count: int
    ids: pl.Series | None
    members: dict[str, tuple[np.ndarray, np.ndarray]]

    def find_rows(self, view: str, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the row indices of `items` in a view, and for each the index of its item in `items`."""
        item_indices, row_indices = self.members[view]
        memberships, positions = find_item_rows(item_indices, items)
        return row_indices[memberships], positions

    def compute_means(self, items: np.ndarray, function: RowFunction) -> dict[str, np.ndarray]:
        """Return, by view, the mean of `function` over each item's rows. An item without any gets NaN."""
        means = {}
        for name, view in self.views.items():
            rows, positions = self.find_rows(name, items)
            means[name] = average_rows(function(view, rows), positions, len(items))
        return means

    def split_blocks(self, width: int) -> Iterator[np.ndarray]:
        """Yield ranges of item indices, each of about `BLOCK_VALUES` values at `width` values an item."""
        blocks = split_range(self.count, max(1, BLOCK_VALUES // width))
        return (np.arange(block.start, block.stop) for block in blocks)


def index_items(views: Mapping[str, ProjectedView], pairs: PairsLike | None) -> Items:
    """Pair rows as a fit does, except that a view may share no id with the others."""
    data = {name: view.data for name, view in views.items()}
    ids: pl.Series | None
    if pairs is None and (len(data) == 1 or all(view.ids is not None for view in data.values())):
        ids, row_ids = pl.Series("id", dtype=pl.String), {}
        for name, view in data.items():
            row_ids[name] = normalize_ids(view.get_ids(), ids, view.name) if len(ids) else view.get_ids()
            ids = pl.concat([ids, row_ids[name]]).unique(maintain_order=True)
        count, indices = len(ids), pl.int_range(len(ids), eager=True)
        members = {
            name: (values.replace_strict(ids, indices).to_numpy(), np.arange(len(values)))
            for name, values in row_ids.items()
        }
        if all(view.ids is None for view in data.values()):
            ids = None
    else:
        pairing = pair_views(data, None if pairs is None else to_pair_tables(pairs, data))
        count, ids = pairing.size, pairing.ids
        members = {name: (items, rows) for name, (items, rows, _) in pairing.members.items()}
    for name, (items, rows) in members.items():
        order = np.argsort(items, kind="stable")
        members[name] = items[order], rows[order]
    return Items(views, count, ids, members)


def compute_joint_vectors(items: Items, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the normalised mean of each item's views, and a mask (indices, views) of the views that it has.

    An item without any view gets NaN.
    """
    means = items.compute_means(indices, ProjectedView.read_unit_vectors).values()
    has_view = np.column_stack([~np.isnan(vectors[:, 0]) for vectors in means])
    joint_vectors = normalize_rows(sum(normalize_rows(np.nan_to_num(vectors)) for vectors in means))
    joint_vectors[~has_view.any(axis=1)] = np.nan
    return joint_vectors, has_view


def iter_joint_vectors(items: Items, dim: int) -> Iterator[np.ndarray]:
    return (compute_joint_vectors(items, block)[0] for block in items.split_blocks(dim))
