"""Which columns of a table hold the vectors, and converting them to an array."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np
import polars as pl
from polars.datatypes import DataTypeClass

from comodal.data.columns import CLASS_COLUMN_NAMES, VECTOR_COLUMN_NAMES, find_column
from comodal.data.named_columns import select_columns
from comodal.data.view import View
from comodal.errors import ComodalError, UnknownNameError
from comodal.progress import log

# This many columns named f0, f1, f2... are a vector. Up to two integer columns beside them are left out.
_MIN_NUMBERED_COLUMNS = 8
_MAX_UNNUMBERED_COLUMNS = 2
_EXACT_IN_FLOAT32 = (pl.Float16, pl.Float32, pl.Int8, pl.UInt8, pl.Int16, pl.UInt16, pl.Boolean)

type Schema = Mapping[str, pl.DataType]
# Returns the location, for an error message, of a row index of a batch.
type RowLocator = Callable[[int], str]


@dataclass(frozen=True)
class VectorLayout:
    """Where a table has its vectors: one column of lists if `is_nested`, or else several numeric columns.

    `byte_dtype` is the value type of a column of base64 or raw bytes.
    """

    columns: tuple[str, ...]
    is_nested: bool
    dtype: np.dtype
    byte_dtype: np.dtype | None = None

    def extract_vectors(self, batch: pl.DataFrame, locate_row: RowLocator, width: int = 0) -> np.ndarray:
        """Return the vectors of `batch`, shape (rows, width). Null values, and null or empty lists, are NaN.

        If `width` is 0, the first list sets it. It stays 0 if all lists are missing. Lists are the
        first column of `batch`.
        """
        float_type = pl.Float32 if self.dtype == np.float32 else pl.Float64
        if not self.is_nested:
            return pl.DataFrame([batch[column].cast(float_type) for column in self.columns]).to_numpy(
                order="c"
            )
        lists = batch.to_series()
        if isinstance(lists.dtype, pl.Array):
            lengths = np.where(lists.is_null(), 0, lists.dtype.size)
        else:
            lengths = lists.list.len().fill_null(0).to_numpy()
        is_present = lengths > 0
        if not is_present.any():
            return np.full((len(lists), width), np.nan, self.dtype)
        width = width or int(lengths[is_present.argmax()])
        for row in np.flatnonzero(is_present & (lengths != width)).tolist():
            raise ComodalError(
                f"{locate_row(row)} has {lengths[row]} values, but the rows before it have {width}; "
                "give vectors of one width"
            )
        present_lists = lists if is_present.all() else lists.filter(is_present)
        values = present_lists.explode().cast(float_type).to_numpy().reshape(-1, width)
        if is_present.all():
            return values
        vectors = np.full((len(lists), width), np.nan, self.dtype)
        vectors[is_present] = values
        return vectors


def find_vector_layout(
    schema: Schema, name: str, id_columns: Sequence[str], vector_column: str | Sequence[str] | None
) -> VectorLayout:
    """Select the vectors among the columns that are not `id_columns`. `name` is the table's, for errors."""
    columns = [column for column in schema if column not in id_columns and is_numeric(schema[column])]
    # Beside an unreadable column of vectors, the numeric columns are metadata and must not replace it.
    if vector_column is None and not any(_is_list(schema[column]) for column in columns):
        other_columns = [column for column in schema if column not in (*columns, *id_columns)]
        if column := find_column(other_columns, [name for name in VECTOR_COLUMN_NAMES if name != "features"]):
            raise ComodalError(
                f"{name}: the column {column!r} holds neither lists of numbers nor base64 of float32; "
                "write its cells like [0.5, 2], or name other columns with --vector-column"
            )
    if vector_column is not None:
        columns = match_columns(columns, vector_column, name)
    if not columns:
        raise ComodalError(
            f"{name} has no column of numbers or of number lists; give vectors, which `comodal encode` makes"
        )
    list_columns = [column for column in columns if _is_list(schema[column])]
    if list_columns:
        columns = [_select_list_column(list_columns, name)]
    elif vector_column is None:
        columns = _select_feature_columns(columns, schema)
    fits_float32 = all(_get_value_type(schema[column]) in _EXACT_IN_FLOAT32 for column in columns)
    dtype = np.dtype(np.float32 if fits_float32 else np.float64)
    return VectorLayout(tuple(columns), bool(list_columns), dtype)


def _get_value_type(dtype: pl.DataType | DataTypeClass) -> pl.DataType | DataTypeClass:
    if isinstance(dtype, pl.BaseExtension):
        return _get_value_type(dtype.ext_storage())
    return _get_value_type(dtype.inner) if isinstance(dtype, pl.List | pl.Array) else dtype


def _is_list(dtype: pl.DataType) -> bool:
    return (dtype.ext_storage() if isinstance(dtype, pl.BaseExtension) else dtype).is_nested()


def is_numeric(dtype: pl.DataType) -> bool:
    """Return whether a column holds numbers or booleans, or lists of them."""
    value_type = _get_value_type(dtype)
    return value_type.is_numeric() or value_type == pl.Boolean


def split_entries(columns: list[str], selection: str | Sequence[str]) -> list[str]:
    """Return the names and glob patterns of `selection`. A comma separates them, unless it is in a name."""
    entries: list[str] = []
    for entry in [selection] if isinstance(selection, str) else map(str, selection):
        is_name = "," not in entry or find_column(columns, [entry]) is not None
        entries += [entry] if is_name else map(str.strip, entry.split(","))
    return entries


def find_matches(columns: list[str], entry: str) -> list[str]:
    """Return the column called `entry`, or else the columns that match it as a glob pattern."""
    column = entry if entry in columns else find_column(columns, [entry])
    return [column for column in columns if fnmatchcase(column, entry)] if column is None else [column]


def match_columns(
    columns: list[str], selection: str | Sequence[str], name: str, kind: str = "vector column"
) -> list[str]:
    """Return the `columns`, in their order, that the entries of `selection` match. Each must match one."""
    selected: set[str] = set()
    for entry in split_entries(columns, selection):
        if not (matches := find_matches(columns, entry)):
            raise ComodalError(f"{name}: {UnknownNameError(kind, entry, columns)}")
        selected.update(matches)
    return [column for column in columns if column in selected]


def exclude_columns(view: View, selection: str | Sequence[str]) -> View:
    """Return `view` without the columns that `selection` matches. Columns without names go by number."""
    names = view.columns or [str(number) for number in range(1, view.width + 1)]
    table_columns = [name.partition("=")[0] if view.category_columns else name for name in names]
    known_columns = list(dict.fromkeys([*table_columns, *view.origin.unused_columns]))
    excluded = set()
    for entry in split_entries(known_columns, selection):
        if not (matches := find_matches(known_columns, entry)):  # the option may be meant for another view
            log.warning(f"{view.name} has no column {entry!r} to leave out")
        excluded.update(matches)
    indices = np.flatnonzero([column not in excluded for column in table_columns])
    if not len(indices):
        raise ComodalError(f"--exclude-column leaves {view.name} no column; exclude fewer")
    category_columns = tuple(column for column in view.category_columns if column not in excluded)
    view = replace(view, category_columns=category_columns)
    return view if len(indices) == view.width else select_columns(view, indices)


def _select_list_column(columns: list[str], name: str) -> str:
    column = columns[0] if len(columns) == 1 else find_column(columns, VECTOR_COLUMN_NAMES)
    if column is None:
        raise ComodalError(
            f"{name} has vectors in the columns {columns[:8]}; choose one with --vector-column"
        )
    return column


def _select_feature_columns(columns: list[str], schema: Schema) -> list[str]:
    """Drop the integer columns that are class labels, or metadata beside a numbered series of columns."""
    # Class labels are what the vectors are evaluated on, so they must not leak into them.
    features = [
        column
        for column in columns
        if schema[column].is_float() or not find_column([column], CLASS_COLUMN_NAMES)
    ] or columns
    templates = {column: re.sub(r"\d+\s*$", "#", column) for column in features}
    common_template, count = Counter(templates.values()).most_common(1)[0]
    if count < max(_MIN_NUMBERED_COLUMNS, len(features) - _MAX_UNNUMBERED_COLUMNS):
        return features
    return [
        column for column in features if templates[column] == common_template or schema[column].is_float()
    ]
