"""Finding the header among the first rows of a CSV file or a sheet."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from comodal.data.columns import normalize_column_name
from comodal.errors import ComodalError
from comodal.progress import log

HEAD_ROWS = 40
UNNAMED_PREFIX = "Unnamed: "

_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?|nan", re.IGNORECASE)
_INTEGER = re.compile(r"[+-]?\d+")
_VECTOR_START = re.compile(r"\[\s*[+-]?\d*\.\d[\d.eE+-]*[,\s]+[+-]?\d*\.\d")
# This many full rows, of this many cells, are more than a title or the details of an export.
_MIN_TABLE_SIZE = 3
_MIN_BODY_ROWS = 5
_MAX_CHANCE = 0.001
# This many measurements are in ascending or descending order by chance once in 20,000 rows.
_MIN_SCALE_LENGTH = 8

# Stripped cells, with "" for an empty one.
type TextRows = Sequence[Sequence[str]]


@dataclass(frozen=True)
class HeaderOptions:
    """What the caller knows about a table's header. See `open_table`."""

    expected: Sequence[str] = ()
    headerless: bool = False
    no_header: bool = False
    sheet: str | None = None


@dataclass(frozen=True)
class Header:
    """The column names, the index of the first data row, and whether the names come from the file."""

    columns: list[str]
    first_data_row: int
    is_present: bool


def count_expected_names(cells: Iterable[str], expected: Sequence[str]) -> int:
    """Count the `expected` names that occur among `cells`."""
    return len(set(map(normalize_column_name, cells)) & set(map(normalize_column_name, expected)))


def find_header(rows: TextRows, path: Path, options: HeaderOptions) -> Header:
    """Find the row with the most expected names, or else the first row below any titles.

    A row without an expected name is data if it holds numbers, or if `options.headerless` is set.
    """
    cell_counts = [sum(map(bool, row)) for row in rows]
    if not any(cell_counts):
        raise ComodalError(f"{path} is empty")
    if options.no_header:
        first_row = next(index for index, cell_count in enumerate(cell_counts) if cell_count)
        return Header([str(index + 1) for index in range(len(rows[first_row]))], first_row, False)
    row_index = _find_row_with_names(rows, cell_counts, options.expected)
    is_present = True
    if row_index is None:
        row_index = _find_row_below_titles(rows, cell_counts)
        is_present = not (options.headerless or _is_data_row(rows[row_index], rows[row_index + 1 :], path))
    width = cell_counts[row_index]
    if width >= _MIN_TABLE_SIZE and cell_counts[:row_index][-_MIN_TABLE_SIZE:] == [width] * _MIN_TABLE_SIZE:
        raise ComodalError(
            f"{path}: the rows above the header in row {row_index + 1} are a table too; "
            "remove them or move the header to the top, or pass --no-header if that row is data"
        )
    if skipped_cells := [cell for row in rows[:row_index] for cell in row if cell]:
        log.warning(f"{path}: skipped what is above the table, from {skipped_cells[0][:60]!r}")
    if not is_present:
        return Header([f"column_{index + 1}" for index in range(len(rows[row_index]))], row_index, False)
    columns = [name or f"{UNNAMED_PREFIX}{index}" for index, name in enumerate(rows[row_index])]
    name, count = Counter(columns).most_common(1)[0]
    if count > 1:
        raise ComodalError(
            f"{path} has {count} columns named {name!r}; rename all but one, or pass --no-header"
        )
    return Header(columns, row_index + 1, True)


def _find_row_with_names(rows: TextRows, cell_counts: list[int], expected: Sequence[str]) -> int | None:
    """Return the index of the first row with the most `expected` names, or None."""
    scores = {}
    for index, row in enumerate(rows):
        name_count = count_expected_names(row, expected)
        # A single name could be a value, unless the row is also much wider than the previous one.
        starts_table = index == 0 or 2 * cell_counts[index - 1] <= cell_counts[index]
        if name_count > 1 or (name_count == 1 and starts_table):
            scores[index] = (name_count, cell_counts[index] > 1)
    return max(scores, key=scores.__getitem__, default=None)


def _find_row_below_titles(rows: TextRows, cell_counts: list[int]) -> int:
    """Skip empty rows and titles, which start in the first column and fill at most half of the columns."""
    max_title_cells = max(cell_counts) // 2
    return next(
        index
        for index, cell_count in enumerate(cell_counts)
        if cell_count > max_title_cells or (cell_count and not rows[index][0])
    )


def _is_data_row(row: Sequence[str], body: TextRows, path: Path) -> bool:
    """Return whether the first row, which has no expected name, is data like the `body` below it."""
    indices = [index for index in range(1, len(row)) if row[index]] if len(row) > 1 else [0]
    if any(_VECTOR_START.match(row[index]) for index in indices):
        return True
    numeric_indices = [index for index in indices if _NUMBER.fullmatch(row[index])]
    values = [row[index] for index in numeric_indices]
    default_names = [str(number) for number in range(len(values) + 1)]
    if values in (default_names[:-1], default_names[1:]):  # as pandas names columns
        return False
    body = [cells for cells in body if len(cells) == len(row) and any(cells)]
    if text_indices := [
        index for index in indices if not _NUMBER.fullmatch(row[index]) and row[index] != "NA"
    ]:
        # Text may be a class beside the measurements, but not in a column of numbers.
        is_name = any(_NUMBER.fullmatch(cells[index]) for cells in body for index in text_indices)
        if is_name or all(map(_INTEGER.fullmatch, values)):
            return False
    if not row[0] and body and all(cells[0] for cells in body):  # the unnamed column of row names
        return False
    numbers = [[cells[index] for index in numeric_indices] for cells in body]
    return not _is_numbered_header(values, numbers, path)


def _is_numbered_header(names: list[str], body: TextRows, path: Path) -> bool:
    """Return whether the numbers `names` are a scale, such as years or wavelengths, and `body` is not."""
    if len(body) < _MIN_BODY_ROWS or len(set(names)) < 2:
        return False
    first_row, other_rows = _to_floats([names])[0], _to_floats(body)
    is_integer = ~(other_rows % 1 > 0)
    integer_row_probability = np.prod((is_integer.sum(axis=0) + 1) / (len(body) + 1))
    integer_rows_are_rare = integer_row_probability < _MAX_CHANCE and not is_integer.all(axis=1).any()
    differs_in_type = integer_rows_are_rare and all(map(_INTEGER.fullmatch, names))
    is_scale = len(names) > 2 and _is_monotonic(first_row) and not any(map(_is_monotonic, other_rows))
    is_out_of_range = np.all((first_row < other_rows.min(axis=0)) | (first_row > other_rows.max(axis=0)))
    is_outlying_scale = is_scale and is_out_of_range
    steps = np.diff(first_row)
    is_evenly_spaced = len(names) > 2 and bool(steps[0]) and np.allclose(steps, steps[0])
    if (is_scale and len(names) >= _MIN_SCALE_LENGTH) or (
        is_evenly_spaced and (differs_in_type or (is_outlying_scale))
    ):
        return True
    if differs_in_type or (is_outlying_scale):
        raise ComodalError(
            f"{path}: the first row could be data or a header of numbers; "
            "pass --no-header if it is data, or else put a letter in the column names"
        )
    return False


def _to_floats(rows: TextRows) -> np.ndarray:
    """Convert cells to numbers, with NaN for other text. A comma is a decimal separator."""
    cells = pl.Series([cell for row in rows for cell in row]).str.replace(",", ".", literal=True)
    numbers = cells.cast(pl.Float64, strict=False).to_numpy().reshape(len(rows), -1)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _is_monotonic(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool(np.all(steps > 0) or np.all(steps < 0))
