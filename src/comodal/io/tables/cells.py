"""Converting a table's cells to numbers, vectors, strings and lists of strings.

Each function takes a table and one of its batches, so that an error can name the file, row and column.
"""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np
import polars as pl

from comodal.data.ids import to_strings
from comodal.errors import ComodalError
from comodal.io.tables.list_cells import parse_list_cells
from comodal.io.tables.number_formats import NUMBER_PATTERN, parse_formatted_numbers
from comodal.io.tables.table import ROW_NUMBER, Table

_MISSING_VALUES = ["NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "<NA>"]
# Among ids, labels and vectors these mark a missing value too. Among numbers, "?" and "-" are errors.
MISSING_MARKERS = [*_MISSING_VALUES, "NaN", "nan", "NaT", "\\N", "-", "?", ""]
_BOOLEAN_DIGITS = {"true": "1", "True": "1", "TRUE": "1", "false": "0", "False": "0", "FALSE": "0"}
_INTEGER = r"^[+-]?[0-9]{1,18}$"
_PLACEHOLDER = r"^[\-–—?.*]+$"
_AMBIGUOUS_NUMBER = re.compile(r"\D*\d{1,3}[.,]\d{3}\D*")
_VECTOR_START = r"^\[\s*(?:[+\-.0-9]|null|[Nn]a[Nn])"
_TYPE_SAMPLE_ROWS = 1000
_MAX_QUOTED_CHARACTERS = 40


def build_cell_error(
    table: Table, batch: pl.DataFrame, column: str, row_index: int, problem: str
) -> ComodalError:
    """Return the error for one cell of `batch`. `problem` continues a sentence that starts with its value."""
    value = str(batch[column][row_index])
    quoted = repr(value[:_MAX_QUOTED_CHARACTERS]) + ("..." if len(value) > _MAX_QUOTED_CHARACTERS else "")
    location = table.format_location(batch[ROW_NUMBER][row_index])
    return ComodalError(f"{location}, column {column!r}: {quoted} {problem}")


def infer_column_types(batch: pl.DataFrame) -> dict[str, pl.DataType]:
    """Return each column's type. A text column is inferred as Int64, Float64, List(Float64) or String.

    The majority of a column's cells decides, so that one bad cell is an error later, and not a column that
    is silently left out.
    """
    sample = batch.drop(ROW_NUMBER).head(_TYPE_SAMPLE_ROWS)
    types = dict(sample.schema)
    text_columns = [column for column, dtype in types.items() if dtype == pl.String]
    if not text_columns:
        return types
    # One long column, so that each pattern is compiled once.
    cells = pl.concat([sample[column] for column in text_columns])
    is_counted = ~(cells.is_in(_MISSING_VALUES) | cells.str.contains(_PLACEHOLDER))

    def count_by_column(matches: pl.Series) -> np.ndarray:
        mask = (matches & is_counted).fill_null(False).to_numpy()
        return mask.reshape(len(text_columns), sample.height).sum(axis=1)

    cell_counts = count_by_column(is_counted)
    number_counts = count_by_column(cells.str.contains(NUMBER_PATTERN) | cells.is_in(list(_BOOLEAN_DIGITS)))
    integer_counts = count_by_column(cells.str.contains(_INTEGER))
    vector_counts = count_by_column(cells.str.contains(_VECTOR_START))
    for index, column in enumerate(text_columns):
        if 2 * number_counts[index] > cell_counts[index]:
            types[column] = pl.Int64() if integer_counts[index] == cell_counts[index] else pl.Float64()
        elif 2 * vector_counts[index] > cell_counts[index]:
            types[column] = pl.List(pl.Float64)
    return types


def parse_numbers(table: Table, batch: pl.DataFrame, columns: Sequence[str]) -> np.ndarray:
    """Parse `columns` to float64, shape (rows, columns). Missing is NaN. See `number_formats`."""
    if not (batch.height and columns):
        return np.empty((batch.height, len(columns)))
    texts = []
    for column in columns:
        values = batch[column]
        if values.dtype != pl.String and not _is_scalar_type(values.dtype):
            raise build_cell_error(table, batch, column, 0, "is not a number")
        texts.append(values if values.dtype == pl.String else values.cast(pl.String))
    cells = pl.concat(texts)
    numbers = cells.cast(pl.Float64, strict=False)
    if numbers.null_count() > cells.null_count():
        normalized = cells.replace(_MISSING_VALUES, None).replace(_BOOLEAN_DIGITS)
        numbers = parse_formatted_numbers(normalized, batch.height, table.delimiter)
        if invalid_indices := (numbers.is_null() & normalized.is_not_null()).arg_true().head(1).to_list():
            column_index, row_index = divmod(invalid_indices[0], batch.height)
            is_ambiguous = _AMBIGUOUS_NUMBER.fullmatch(cells[invalid_indices[0]])
            problem = (
                "could have decimals or thousands"
                if is_ambiguous
                else "is not a number in the column's format"
            )
            column = columns[column_index]
            raise build_cell_error(table, batch, column, row_index, f"{problem}; write it like 1234.5")
    return numbers.to_numpy().reshape(len(columns), batch.height).T


def _is_scalar_type(dtype: pl.DataType) -> bool:
    return not (dtype.is_nested() or dtype in (pl.Binary, pl.Object))


def parse_strings(table: Table, batch: pl.DataFrame, column: str) -> pl.Series:
    """Convert a column of scalars with `to_strings`."""
    cells = batch[column]
    if not _is_scalar_type(cells.dtype):
        raise ComodalError(
            f"{table.name}: the column {column!r} holds {cells.dtype}, and not text or numbers"
        )
    return to_strings(cells)


def parse_string_lists(
    table: Table, batch: pl.DataFrame, column: str, separator: str | None = None
) -> pl.Series:
    """Convert a column of lists or of scalars to lists of strings. See `parse_list_cells`."""
    cells = batch[column]
    if not isinstance(cells.dtype, pl.List | pl.Array) or cells.dtype.inner.is_nested():
        cells = parse_strings(table, batch, column)
    elif cells.dtype.inner.is_float():
        cells = cells.cast(pl.List(pl.String)).list.eval(
            pl.element().replace("NaN", None).str.strip_suffix(".0")
        )
    else:
        cells = cells.cast(pl.List(pl.String))
    return parse_list_cells(cells, separator, partial(build_cell_error, table, batch, column))
