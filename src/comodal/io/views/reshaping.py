"""Tables that do not have one item a row: long tables, and tables with their items in columns."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
import polars as pl

from comodal.compute.arrays import is_sparse
from comodal.data.columns import find_column, is_index_column
from comodal.data.ids import to_strings
from comodal.data.view import View, ViewOrigin
from comodal.errors import ComodalError
from comodal.io.tables.cells import parse_numbers
from comodal.io.tables.id_columns import ColumnReader, find_id_candidates, parse_ids
from comodal.io.tables.table import ROW_NUMBER, Table
from comodal.io.views.formats import ViewRequest
from comodal.io.views.layout import Schema, match_columns

_VALUE_COLUMN_NAMES = ("value", "values")
_GENERIC_FEATURE_NAMES = ("feature", "variable", "dimension", "dim")
_FEATURE_COLUMN_NAMES = (*_GENERIC_FEATURE_NAMES, "gene", "measure", "metric", "analyte")
_ITEM_COLUMN_NAMES = ("sample", "cell", "barcode", "subject", "patient")
_MAX_LONG_TABLE_COLUMNS = 8
_MIN_LONG_TABLE_ROWS = 10
_NUMBERED_FEATURE = (
    r"(?i)(?:^|[_. -])(?:feat(?:ure)?|dim(?:ension)?|pc|component|factor|var(?:iable)?)[_. -]?[0-9]+$"
)


def check_not_long(table: Table, schema: Schema, id_columns: Sequence[str], name: str) -> None:
    """Raise ComodalError if two columns of `table` are the keys of a matrix whose values are in a third."""
    columns = [column for column in schema if not is_index_column(column)]
    if not 3 <= len(columns) <= _MAX_LONG_TABLE_COLUMNS:
        return
    numeric_columns = [
        column for column in columns if schema[column].is_numeric() and column not in id_columns
    ]
    value_column = find_column(numeric_columns, _VALUE_COLUMN_NAMES)
    if len(numeric_columns) > 3 and value_column is None:
        return
    key_columns = [column for column in columns if schema[column].is_integer() or schema[column] == pl.String]
    if len(key_columns) < 2:
        return
    rows = table.read(key_columns)
    counts = {column: rows[column].n_unique() for column in key_columns}
    repeating_columns = [column for column in key_columns if 2 <= counts[column] <= rows.height / 2]
    for keys in combinations(repeating_columns if rows.height >= _MIN_LONG_TABLE_ROWS else (), 2):
        has_one_value = len(set(numeric_columns).difference(keys)) == 1 or value_column not in (None, *keys)
        # Pairs of integer measurements can be distinct by chance, but do not fill most of their grid.
        is_grid = 2 * rows.height > counts[keys[0]] * counts[keys[1]] or not set(keys) & set(numeric_columns)
        are_both_ids = set(keys) <= set(id_columns)
        if (has_one_value or are_both_ids) and is_grid and not _has_duplicates(rows, keys):
            raise ComodalError(
                f"{name} looks like a long table, with one value for each {keys[0]!r} and {keys[1]!r}; "
                "pass --layout long (or NAME=long) to pivot it, or --layout wide if each row is a vector"
            )


def _has_duplicates(rows: pl.DataFrame, columns: Sequence[str]) -> bool:
    return pl.DataFrame([rows[column] for column in columns]).n_unique() < rows.height


def pivot_long_table(table: Table, schema: Schema, name: str, request: ViewRequest) -> View:
    """Read rows of (item, feature, value) as a view in memory. The features are in natural order."""
    rows = table.read()
    item_column, feature_column, value_column = _find_long_columns(rows, schema, name, request)
    row_ids = parse_ids(rows[item_column], name)
    row_features = parse_ids(rows[feature_column], name)
    ids = row_ids.unique(maintain_order=True)
    features = sorted(row_features.unique(), key=lambda feature: (len(feature), feature))
    item_indices = row_ids.cast(pl.Enum(ids)).to_physical().to_numpy().astype(np.int64)
    feature_indices = row_features.cast(pl.Enum(features)).to_physical().to_numpy().astype(np.int64)
    cell_indices = pl.Series(item_indices * len(features) + feature_indices)
    for row in (~cell_indices.is_first_distinct()).arg_true().head(1):
        raise ComodalError(
            f"{table.format_location(rows[ROW_NUMBER][row])} is a second value of {row_features[row]!r} for "
            f"{row_ids[row]!r}; keep one, or their mean"
        )
    is_incomplete = np.bincount(item_indices) < len(features)
    for item in () if request.impute else np.flatnonzero(is_incomplete)[:1].tolist():
        absent = set(features).difference(row_features.filter(item_indices == item))
        raise ComodalError(
            f"{name} has no value of {min(absent)!r} for {ids[item]!r}; add a row for each absent value, "
            "with 0 if that is its meaning, or pass --impute"
        )
    vectors = np.full((len(ids), len(features)), np.nan)
    vectors[item_indices, feature_indices] = parse_numbers(table, rows, [value_column])[:, 0]
    used_columns = (item_column, feature_column, value_column)
    unused_columns = tuple(column for column in schema if column not in used_columns)
    origin = ViewOrigin(table.format_name, item_column, used_columns[1:], unused_columns)
    return View(vectors, ids, name, tuple(features), origin=origin)


def _find_long_columns(
    rows: pl.DataFrame, schema: Schema, name: str, request: ViewRequest
) -> tuple[str, str, str]:
    """Return the item, feature and value columns of a long table."""
    columns = [column for column in schema if not is_index_column(column)]
    numeric_columns = [column for column in columns if schema[column].is_numeric()]
    if request.vector_column is not None:
        value_columns = match_columns(numeric_columns, request.vector_column, name)
    elif value_column := find_column(numeric_columns, _VALUE_COLUMN_NAMES):
        value_columns = [value_column]
    else:
        value_columns = [column for column in numeric_columns if schema[column].is_float()]
        value_columns = value_columns or [column for column in numeric_columns if column == columns[-1]]
    if len(value_columns) != 1:
        raise ComodalError(
            f"{name} has the columns {columns[:12]}; name that of the values with --vector-column"
        )

    keys = [column for column in columns if column not in value_columns and not schema[column].is_float()]
    item_names = (request.id_column or "id", *_ITEM_COLUMN_NAMES)  # constant in a table of one item
    keys = [column for column in keys if rows[column].n_unique() > 1 or find_column([column], item_names)]
    feature_column = find_column([key for key in keys if key != request.id_column], _FEATURE_COLUMN_NAMES)
    keys = [column for column in keys if column != feature_column]
    item_columns = find_id_candidates({column: schema[column] for column in keys}, name, request.id_column)
    if request.id_column is not None:
        item_columns = item_columns[:1]
    elif item_column := find_column(keys, _ITEM_COLUMN_NAMES):
        item_columns = [item_column]
    elif feature_column is not None:
        item_columns = item_columns or keys
    if len(item_columns) != 1:
        raise ComodalError(f"{name} has the columns {columns[:12]}; name that of the items with --id-column")

    if feature_column is None:
        others = [
            column for column in keys if column not in item_columns and not rows[column].is_unique().all()
        ]
        unique_keys = [column for column in others if not _has_duplicates(rows, [*item_columns, column])]
        feature_column = next(iter(unique_keys or others), None)
    if feature_column is None:
        raise ComodalError(
            f"{name} has no column that names the features; call it 'feature', or omit --layout"
        )
    return item_columns[0], feature_column, value_columns[0]


def check_not_transposed(view: View, column: str, read_column: ColumnReader) -> None:
    """Raise ComodalError if `column` names the rows of a wide `view` as features, and its header does not.

    Rows are named as features if they are numbered like PC1, or if `column` is called "feature" or the like.
    """
    if (
        view.columns is None
        or not 1 < len(view) < view.width
        or re.search(_NUMBERED_FEATURE, view.columns[-1])
    ):
        return
    row_names = to_strings(read_column(column))
    is_named = find_column([column], _GENERIC_FEATURE_NAMES) and row_names.is_unique().all()
    if is_named or row_names.str.contains(_NUMBERED_FEATURE).fill_null(False).all():
        raise ComodalError(
            f"{view.name} seems to have its items in columns, as its rows are named like {row_names[0]!r}; "
            "pass --layout transposed (or NAME=transposed), or --layout wide if each row is an item"
        )


def transpose_view(view: View) -> View:
    """Exchange the rows and columns of `view`, and its ids and column names, in memory."""
    vectors = view.vectors if is_sparse(view.vectors) else np.asarray(view.vectors)
    transposed = vectors.T if is_sparse(vectors) else np.ascontiguousarray(vectors.T)
    has_feature_names = view.ids is not None and view.ids.is_unique().all()
    columns = tuple(view.get_ids()) if has_feature_names else None
    origin = replace(view.origin, id_column=None)
    ids = None if view.columns is None else pl.Series(view.columns)
    return View(transposed, ids, view.name, columns, view.encoder, origin=origin)
