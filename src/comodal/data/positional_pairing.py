"""The checks on views that are about to pair by position, where a wrong order would go unnoticed."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations, product
from typing import TYPE_CHECKING

import numpy as np

from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.progress import log

if TYPE_CHECKING:
    import polars as pl


def check_positional_pairing(views: Mapping[str, View]) -> None:
    """Raise ComodalError if `views`, about to pair by position, have columns that would pair them by name."""
    for (left_name, left), (right_name, right) in combinations(views.items(), 2):
        for left_column, right_column in product(left.candidate_ids, right.candidate_ids):
            left_hashes, right_hashes = left.candidate_ids[left_column], right.candidate_ids[right_column]
            is_integer = left_column == left.integer_column or right_column == right.integer_column
            if is_integer and left_column != right_column:
                continue
            # Integers in the same order are harmless only outside the vectors, where they would be a leak.
            is_feature = left_column in (left.columns or ()) and right_column in (right.columns or ())
            if np.array_equal(left_hashes, right_hashes):
                if not is_feature:
                    continue
            elif not _have_same_names(left_hashes, right_hashes):
                continue
            by_view = f"{left_name}={left_column},{right_name}={right_column}"
            hint = "name the features with --vector-column" if is_integer else "remove one of these columns"
            raise ComodalError(
                f"{left.name} and {right.name} would pair by position, but their columns {left_column!r} and "
                f"{right_column!r} hold the same values{'' if is_feature else ' in another order'}; pass "
                f"--id-column {left_column if left_column == right_column else by_view!r} to pair by them, "
                f"or else {hint}"
            )


def check_unused_ids(view: View, other_ids: pl.Series | None) -> None:
    """Raise ComodalError if `view` has no ids, but a column with `other_ids` in another order.

    `other_ids` are those of the labels, groups or view that it is about to be matched with by position.
    """
    if other_ids is None or view.ids is not None:
        return
    other_hashes = other_ids.hash().to_numpy()
    for column, hashes in view.candidate_ids.items():
        if not np.array_equal(hashes, other_hashes) and _have_same_names(hashes, other_hashes):
            raise ComodalError(
                f"{view.name} has no ids, but its column {column!r} holds another input's ids in another "
                f"order; pass --id-column {column!r}, or NAME=COLUMN for this view alone"
            )


def _have_same_names(left_hashes: np.ndarray, right_hashes: np.ndarray) -> bool:
    """Return whether two columns mostly hold the same values, too many to be categories."""
    left_names, right_names = np.unique(left_hashes), np.unique(right_hashes)
    if len(left_names) ** 2 > len(left_hashes) and np.array_equal(
        np.sort(left_hashes), np.sort(right_hashes)
    ):
        return True
    shared_names = np.intersect1d(left_names, right_names, assume_unique=True)
    if 2 * len(shared_names) <= min(len(left_hashes), len(right_hashes)):
        return False
    # A name that only one view has, such as a misspelling, does not move the others.
    left_rows, right_rows = np.isin(left_hashes, shared_names), np.isin(right_hashes, shared_names)
    return not (np.array_equal(left_rows, right_rows) and (left_hashes == right_hashes)[left_rows].all())


def skip_duplicate_shards(views: Mapping[str, View]) -> dict[str, View]:
    """Set `skip_mask`, in views that pair by position, for rows that copy earlier shards in every view.

    A shard that repeats in only some views is kept, since it pairs with new rows in the others.
    """
    original_rows = [
        view.original_rows for view in views.values() if view.original_rows is not None and view.ids is None
    ]
    if len(original_rows) < len(views) or len(set(map(len, original_rows))) != 1:
        return dict(views)
    _, first_rows = np.unique(np.column_stack(original_rows), axis=0, return_index=True)
    is_copy = np.ones(len(original_rows[0]), bool)
    is_copy[first_rows] = False
    if is_copy.any():
        location = next(iter(views.values())).describe_row(int(is_copy.argmax()))
        log.warning(f"skipped {is_copy.sum():,} rows of shards that copy earlier ones, from {location}")
    return {name: replace(view, skip_mask=is_copy) for name, view in views.items()}
