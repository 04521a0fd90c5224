"""Aligning a table of class labels or groups with a view's items.

The table, which `io.inputs.to_labels` returns, has the string column `label`. It may also have either `id`
or `DEFAULT_INDEX_COLUMN`.
"""

import numpy as np
import polars as pl

from comodal.data.ids import normalize_ids
from comodal.data.positional_pairing import check_unused_ids
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.progress import log

# A frame's index of 0, 1, 2... identifies the items only if their ids are those numbers, as after a shuffle.
DEFAULT_INDEX_COLUMN = "default_index"


def align_labels(labels: pl.DataFrame, ids: pl.Series | None, item_count: int, view: View) -> pl.Series:
    """Return the result of `look_up_labels`, and warn if some items have no label."""
    item_labels = look_up_labels(labels, ids, item_count, view)
    if item_labels.has_nulls():
        log.warning(f"{view.name}: {item_labels.null_count():,} of {item_count:,} items have no label")
    return item_labels


def look_up_groups(
    groups: pl.DataFrame, ids: pl.Series | None, item_count: int, view: View, indices: np.ndarray
) -> pl.Series:
    """Return the result of `look_up_labels` for the items at `indices`, which must each have a group."""
    names = look_up_labels(groups, ids, item_count, view, "group").gather(indices)
    if names.has_nulls():
        raise ComodalError(
            f"{names.null_count():,} items of {view.name} have no group; give every one a group"
        )
    return names


def look_up_labels(
    labels: pl.DataFrame, ids: pl.Series | None, item_count: int, view: View, kind: str = "label"
) -> pl.Series:
    """Return the label of each item, or null where it has none.

    Items with `ids` take their labels by id. Items without take them by row index if the table's ids are row
    indices, and otherwise by position. `view` holds the items, and `kind` is "label" or "group".
    """
    name = view.name
    label_ids = labels.get_column("id", default=None)
    if ids is None:
        check_unused_ids(view, label_ids)
    default_index = labels.get_column(DEFAULT_INDEX_COLUMN, default=None)
    if ids is not None and default_index is not None and ids.is_in(default_index.implode()).all():
        label_ids = default_index
    if ids is None and label_ids is not None:
        ids = _get_row_indices_as_ids(label_ids, item_count, name, kind)
    if ids is not None and label_ids is not None:
        return _join_labels(labels["label"], label_ids, ids, name, kind)
    if labels.height != item_count:
        raise ComodalError(
            f"{name} has {item_count:,} items, but there are {labels.height:,} {kind}s; "
            f"give one {kind} for each item in order, or give both the same ids"
        )
    return labels["label"]


def _get_row_indices_as_ids(label_ids: pl.Series, item_count: int, name: str, kind: str) -> pl.Series | None:
    """Return "0", "1", "2"... for a view without ids if `label_ids` are among them, and otherwise None."""
    row_indices = pl.int_range(item_count, eager=True).cast(pl.String)
    if not label_ids.is_in(row_indices.implode()).all():
        return None
    if len(label_ids) == item_count and not label_ids.equals(row_indices):
        raise ComodalError(
            f"{name} has no ids, and the {kind}s' ids are row numbers out of order, so they could go by id "
            "or by position; sort the table, or give the view its ids (--ids NAME=FILE)"
        )
    return row_indices


def _join_labels(labels: pl.Series, label_ids: pl.Series, ids: pl.Series, name: str, kind: str) -> pl.Series:
    """Return the label of each of `ids`, where `labels` belong to `label_ids`."""
    table = pl.DataFrame({"id": normalize_ids(label_ids, ids, f"the {kind}s"), "label": labels})
    table = table.drop_nulls().unique(maintain_order=True)
    conflicts = table.filter(pl.col("id").is_duplicated())
    if conflicts.height:
        raise ComodalError(f"the id {conflicts['id'][0]!r} has more than one {kind}; give each item one")
    item_labels = ids.to_frame("id").join(table, "id", "left", maintain_order="left")["label"]
    if item_labels.null_count() == len(ids):
        example = f", and the {kind}s have {table['id'][0]!r}" if table.height else ""
        raise ComodalError(f"no item has a {kind} ({name} has the id {ids[0]!r}{example}); use the same ids")
    return item_labels
