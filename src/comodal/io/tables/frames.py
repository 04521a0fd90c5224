"""In-memory frames as tables: pandas, polars, Arrow and whatever else narwhals supports."""

import json
from collections.abc import Iterator, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeIs

import numpy as np
import polars as pl

from comodal.errors import ComodalError
from comodal.io.tables.table import (
    BATCH_ROWS,
    EMPTY_NAME_REPLACEMENT,
    PANDAS_INDEX,
    Table,
    add_row_numbers,
    select_columns,
)

if TYPE_CHECKING:
    import pandas as pd
    from narwhals.typing import IntoFrame

_NUMERIC_KINDS = "fiub"
_COLLECTION_TYPES = (list, tuple, set, frozenset, np.ndarray)


def is_frame(data: object) -> TypeIs[IntoFrame]:
    """Return whether `data` is a pandas, polars or Arrow table, eager or lazy."""
    if not hasattr(type(data), "columns"):  # spares paths and arrays the import of narwhals
        return False
    from narwhals import dependencies

    return dependencies.is_into_dataframe(data) or dependencies.is_into_lazyframe(data)


class FrameTable(Table):
    """A frame in memory. Its rows are numbered from 0, as in Python.

    Attributes:
        frame: the whole table in polars, with its original types and without `ROW_NUMBER`. A polars frame
            is not copied.
    """

    def __init__(self, data: IntoFrame, name: str = "the frame") -> None:
        self.path, self._name = Path(name), name
        frame, self.named_index_columns = _convert_frame(data, name)
        self.frame = frame.rename(EMPTY_NAME_REPLACEMENT) if "" in frame else frame
        self.schema = self.frame.schema

    @property
    def name(self) -> str:
        return self._name

    def read(self, columns: Sequence[str] | None = None) -> pl.DataFrame:
        rows = add_row_numbers(self.frame, 0)
        return rows if columns is None else select_columns(rows, list(dict.fromkeys(columns)))

    def _batches(self, columns: list[str]) -> Iterator[pl.DataFrame]:
        return self.read(columns).iter_slices(BATCH_ROWS)


def parse_pandas_metadata(metadata: str | bytes | None) -> tuple[tuple[str, ...], range | None]:
    """Parse the "pandas" metadata of a Parquet file or an Arrow table.

    Returns:
        The columns that hold a named index, and the index itself if it is a range, which pandas stores
        without a column.
    """
    indexes = json.loads(metadata or "{}").get("index_columns", [])
    named_columns = [index for index in indexes if isinstance(index, str) and not index.startswith("__index")]
    ranges = [range(index["start"], index["stop"], index["step"]) for index in indexes if type(index) is dict]
    return tuple(named_columns), ranges[0] if ranges else None


def _convert_frame(data: Any, name: str) -> tuple[pl.DataFrame, tuple[str, ...]]:
    """Return `data` in polars, and the columns that hold its named pandas index."""
    if isinstance(data, pl.DataFrame):
        return data, ()
    import narwhals as nw

    # narwhals converts pandas through pyarrow, which is optional and rejects columns of mixed objects.
    if nw.dependencies.is_pandas_dataframe(data):
        return _convert_pandas_frame(data, name)
    try:
        frame = nw.from_native(data).lazy().collect().to_polars()
    except (nw.exceptions.NarwhalsError, pl.exceptions.PolarsError) as error:
        raise ComodalError(f"{name} cannot be read: {' '.join(str(error).split())[:200]}") from error
    metadata = None
    if nw.dependencies.is_pyarrow_table(data):
        frame.columns = data.column_names  # polars renames a column without a name
        metadata = data.schema.metadata
    named_columns, index = parse_pandas_metadata((metadata or {}).get(b"pandas"))
    if index is not None and len(index) == frame.height:
        frame = frame.with_columns(pl.int_range(index.start, index.stop, index.step).alias(PANDAS_INDEX))
    return frame, tuple(column for column in named_columns if column in frame)


def _convert_pandas_frame(frame: pd.DataFrame, name: str) -> tuple[pl.DataFrame, tuple[str, ...]]:
    """Convert column by column, with the index last. The levels of a MultiIndex are joined by "/"."""
    columns: dict[str, pl.Series] = {}
    for key, values in frame.items():
        column = str(key) or "Unnamed: 0"
        if column in columns:
            raise ComodalError(f"{name} has two columns named {column!r}; rename one")
        columns[column] = _convert_pandas_column(values, f"{name}, column {column!r}")
    index = frame.index
    is_named = any(level is not None for level in index.names)
    if index.nlevels > 1:
        index = index.map(lambda levels: "/".join(map(str, levels)))
    index_column = PANDAS_INDEX if index.name is None or str(index.name) in columns else str(index.name)
    columns[index_column] = _convert_pandas_column(index.to_series(), f"{name}, index")
    return pl.DataFrame(columns), (index_column,) if is_named else ()


def _convert_pandas_column(values: pd.Series, location: str) -> pl.Series:
    """Convert to numbers, strings, lists of numbers or lists of strings. Categories become strings."""
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in _NUMERIC_KINDS:
        return pl.Series(values.to_numpy())
    cells = values.tolist()
    for row_index in np.flatnonzero(values.isna()):
        cells[row_index] = None
    cell_types = set(map(type, cells)) - {type(None)}
    if any(map(_is_collection_type, cell_types)):
        return _convert_lists(cells, location)
    if cell_types == {str}:
        return pl.Series(cells, dtype=pl.String)
    if values.dtype.name != "category" and all(issubclass(cell_type, Real) for cell_type in cell_types):
        numbers = [cell.item() if isinstance(cell, np.generic) else cell for cell in cells]
        return pl.Series(numbers, strict=False)
    return pl.Series(list(map(_format_scalar, cells)), dtype=pl.String)


def _is_collection_type(cell_type: type) -> bool:
    is_array = hasattr(cell_type, "__array__") and not issubclass(cell_type, np.generic)
    return is_array or issubclass(cell_type, _COLLECTION_TYPES)


def _convert_lists(cells: list[Any], location: str) -> pl.Series:
    """Convert cells to lists: of numbers if the first element is a number, and otherwise of strings."""
    lists = list(map(_to_sequence, cells))
    first = next((elements for elements in lists if len(elements)), [None])
    if isinstance(first[0], Real | np.bool_):
        try:
            return _convert_number_lists(lists, getattr(first, "dtype", type(first[0])))
        except (TypeError, ValueError) as error:
            if not isinstance(first[0], Integral):  # integers may be labels, mixed with strings
                raise ComodalError(f"{location} holds more than numbers: {error}") from error
    strings = [list(map(_format_scalar, elements)) for elements in lists]
    return pl.Series(strings, dtype=pl.List(pl.String))


def _to_sequence(cell: Any) -> Sequence[object] | np.ndarray:
    """Return a cell's elements. A set is sorted, a scalar is one element, and None is no element."""
    if isinstance(cell, list | tuple):
        return cell
    if isinstance(cell, set | frozenset):
        return sorted(cell, key=str)
    if _is_collection_type(type(cell)):
        return np.asarray(cell).ravel()
    return [] if cell is None else [cell]


def _convert_number_lists(lists: list[Sequence[object] | np.ndarray], first_dtype: type) -> pl.Series:
    """Convert to lists of Int64 if every element is an integer, and otherwise of Float32 or Float64."""
    dtype: type = np.float32 if first_dtype in (np.float16, np.float32) else np.float64
    if np.issubdtype(first_dtype, np.integer):
        arrays = (np.asarray(elements) for elements in lists if len(elements))
        kinds = {array.dtype.kind for array in arrays}
        if "U" in kinds:
            raise ValueError("a list has strings")
        dtype = np.int64 if kinds <= {"i", "u"} else dtype
    return pl.Series([np.asarray(elements, dtype).ravel() for elements in lists])


def _format_scalar(value: object) -> str | None:
    """Format a Python value as `to_strings` formats a column: 7.0 is "7", and None and NaN are missing."""
    if isinstance(value, float):
        return None if np.isnan(value) else str(int(value) if value.is_integer() else value)
    return None if value is None or type(value).__name__ == "NAType" else str(value)
