"""A container of several views that scikit-learn's splitters can index by item."""

from copy import copy
from dataclasses import replace
from types import EllipsisType
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from comodal.data.pairs import pair_views
from comodal.io.inputs import ViewsLike, to_views


class PairedViews:
    """Views of the same items, as one sequence of items: the `X` of `cross_val_score` or `GridSearchCV`.

    Rows pair as in `fit`, by id or else by position. Indexing selects whole items, with all their rows in
    every view that has them.

    Args:
        views: by name, each a path, frame, array, tensor or View.
        read_options: `id_column`, `vector_column` and `ids`, as in `fit`.

    Attributes:
        views: the View of each name. A selection omits the views in which it has no row.
        ids: each item's id, in order of first appearance, or None if the rows pair by position.
    """

    def __init__(self, views: ViewsLike, **read_options: object) -> None:
        self.views = to_views(views, **read_options)
        pairing = pair_views(self.views)
        self.ids = pairing.ids
        self.shape = (pairing.size,)
        # By view: sorted item indices, and the row of each.
        self._members = {}
        for name, (item_indices, row_indices, _) in pairing.members.items():
            order = np.argsort(item_indices, kind="stable")
            self._members[name] = item_indices[order], row_indices[order]

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"PairedViews({len(self):,} items in {', '.join(self.views)})"

    def __getitem__(self, key: slice | ArrayLike | tuple[slice | ArrayLike, EllipsisType]) -> Self:
        """Select items by an index, a slice, an array of indices or a mask. scikit-learn appends `...`."""
        selected_items = np.atleast_1d(np.arange(len(self))[key])
        selection = copy(self)
        selection.ids = None if self.ids is None else self.ids.gather(selected_items)
        selection.shape = (len(selected_items),)
        selection.views, selection._members = {}, {}
        for name, (item_indices, row_indices) in self._members.items():
            positions, new_item_indices = find_item_rows(item_indices, selected_items)
            if len(positions):
                row_ids = None if selection.ids is None else selection.ids.gather(new_item_indices)
                selection.views[name] = replace(self.views[name][row_indices[positions]], ids=row_ids)
                selection._members[name] = new_item_indices, np.arange(len(positions))
        return selection


def find_item_rows(row_items: np.ndarray, selected_items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the rows of `selected_items`, where the sorted `row_items` holds each row's item index.

    Returns those rows' indices, and for each the position of its item in `selected_items`.
    """
    source_starts = np.searchsorted(row_items, selected_items)
    row_counts = np.searchsorted(row_items, selected_items, "right") - source_starts
    target_starts = np.cumsum(row_counts) - row_counts
    positions = np.repeat(np.arange(len(selected_items)), row_counts)
    return np.arange(len(positions)) + (source_starts - target_starts)[positions], positions
