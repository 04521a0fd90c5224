"""The items that `classify` works on: their vectors in each view, their labels and their groups."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from comodal.data.class_labels import align_labels, look_up_groups
from comodal.data.duplicates import concatenate_scans, scan_rows
from comodal.data.pairs import pair_views
from comodal.spaces.evaluation.training_items import TRAINED, find_row_statuses
from comodal.spaces.projected_view import ProjectedView, skip_duplicate_rows


@dataclass(frozen=True)
class FusedItems:
    """The items that have a vector in at least one view.

    Attributes:
        vectors: unit vectors, shape (items, views, dim), with zeros for a missing view.
        labels: null where unknown.
        view_hashes: a hash of each item's raw rows in each view, to detect duplicates.
        sketches: a random projection of them, to detect near duplicates.
        is_trained: the space was fitted on one of the item's rows.
        groups: an index that is equal for labelled items that are not independent.
    """

    views: list[str]
    ids: pl.Series
    vectors: np.ndarray
    labels: pl.Series
    view_hashes: np.ndarray
    sketches: np.ndarray
    is_trained: np.ndarray
    groups: np.ndarray

    def filter(self, mask: np.ndarray) -> FusedItems:
        if mask.all():
            return self
        ids, labels = self.ids.filter(mask), self.labels.filter(mask)
        arrays = self.view_hashes[mask], self.sketches[mask], self.is_trained[mask], self.groups[mask]
        return FusedItems(self.views, ids, self.vectors[mask], labels, *arrays)

    def select_views(self, views: list[str]) -> tuple[FusedItems, np.ndarray]:
        """Return the items with only `views`, and a mask of those that have a vector in one of them."""
        indices = slice(None) if views == self.views else [self.views.index(view) for view in views]
        vectors, view_hashes = self.vectors[:, indices], self.view_hashes[:, indices]
        return replace(self, views=views, vectors=vectors, view_hashes=view_hashes), vectors.any(axis=(1, 2))

    @property
    def hashes(self) -> np.ndarray:
        return self.view_hashes.sum(axis=1)

    @property
    def is_labelled(self) -> np.ndarray:
        return self.labels.is_not_null().to_numpy()


def fuse_views(
    views: Mapping[str, ProjectedView], labels: pl.DataFrame | None, groups: pl.DataFrame | None = None
) -> FusedItems:
    """Pair the views' rows into items, and pool each item's rows in each view."""
    views = skip_duplicate_rows(views)
    first_view = next(iter(views.values()))
    data = {name: view.data for name, view in views.items()}
    # Pairing requires partners, so a single view is paired with itself.
    pairing = pair_views(data if len(data) > 1 else {**data, "": first_view.data})
    vectors = np.empty((pairing.size, len(views), first_view.space.dim), np.float32)
    has_vector, is_trained = np.zeros((2, pairing.size), bool)
    hashes = np.zeros((pairing.size, len(views)), np.uint64)
    sketches = []
    for view_index, (name, view) in enumerate(views.items()):
        members = pairing.members[name]
        vectors[:, view_index], is_present = view.pool_rows(members.items, members.rows, pairing.size)
        has_vector |= is_present
        if labels is not None:
            is_trained[members.items[find_row_statuses(view)[members.rows] == TRAINED]] = True
        scan = concatenate_scans(*(scan_rows(view.data, row_slice) for row_slice in view.split_rows()))
        np.add.at(hashes[:, view_index], members.items, scan.hashes[members.rows])
        view_sketches = np.zeros((pairing.size, scan.sketches.shape[1]))
        np.add.at(view_sketches, members.items, scan.sketches[members.rows])
        sketches.append(view_sketches)
    ids = first_view.data.get_ids() if pairing.ids is None else pairing.ids
    if labels is None:
        item_labels = pl.repeat(None, pairing.size, dtype=pl.String, eager=True)
    else:
        item_labels = align_labels(labels, pairing.ids, pairing.size, first_view.data)
    group_indices = np.arange(pairing.size)
    if groups is not None:
        labelled = np.flatnonzero(item_labels.is_not_null().to_numpy() & has_vector)
        names = look_up_groups(groups, pairing.ids, pairing.size, first_view.data, labelled)
        group_indices[labelled] = names.rank("dense").to_numpy() - 1
    arrays = hashes, np.hstack(sketches), is_trained, group_indices
    items = FusedItems(list(views), ids, vectors, item_labels, *arrays)
    return items.filter(has_vector)
