"""Classifying a table's unread columns, which decide how its rows may be copied, merged and deleted."""

import re
from collections.abc import Sequence

import polars as pl

from comodal.data.columns import normalize_column_name
from comodal.io.tables.table import ROW_NUMBER, Table

_SHAPE_COLUMN = re.compile(r"b?box(es)?|bbox\w+|segmentation|polygons?|keypoints")
_COORDINATE_COLUMN = re.compile(r"[xy](min|max|center|1|2)")


def has_geometry(columns: Sequence[str]) -> bool:
    """Return whether `columns` include a column of shapes, or both an x and a y coordinate."""
    names = list(map(normalize_column_name, columns))
    axes = {name[0] for name in names if _COORDINATE_COLUMN.fullmatch(name)}
    return axes == {"x", "y"} or any(map(_SHAPE_COLUMN.fullmatch, names))


def find_varying_columns(table: Table, columns: Sequence[str], row_scenes: pl.DataFrame) -> list[str]:
    """Return those of `columns` whose value differs between two rows of any one scene.

    Args:
        row_scenes: the `ROW_NUMBER` and the `scene_index` of each row of `table`.
    """
    if not columns:
        return []
    # The hashes are named by column index, because `table` may have a column named scene_index.
    hashes = pl.concat(
        batch.select(
            ROW_NUMBER, *(batch[name].hash().alias(str(index)) for index, name in enumerate(columns))
        )
        for batch in table.batches(list(columns))
    )
    value_counts = hashes.join(row_scenes, ROW_NUMBER).group_by("scene_index").n_unique()
    return [name for index, name in enumerate(columns) if (value_counts[str(index)] > 1).any()]
