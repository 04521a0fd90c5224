"""Excel workbooks."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, time
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import BadZipFile, ZipFile

import polars as pl

from comodal.data.columns import normalize_column_name
from comodal.errors import ComodalError
from comodal.io.tables.header import HEAD_ROWS, Header, HeaderOptions, count_expected_names, find_header
from comodal.io.tables.spreadsheet import SpreadsheetTable
from comodal.io.tables.table import (
    BATCH_ROWS,
    add_row_numbers,
    build_text_schema,
    translate_table_errors,
    trim_cells,
)
from comodal.progress import log

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

_ODS_MERGED_ROWS = re.compile(rb'number-rows-spanned="(?!1")')


@dataclass(frozen=True)
class _Sheet:
    """A sheet that is not empty: its cells as text, from row 1 and `first_column`, and its first rows."""

    name: str
    cells: pl.DataFrame
    head: list[tuple[str, ...]]
    first_column: int


class ExcelTable(SpreadsheetTable):
    """The sheet that `options` names, or else the visible sheets that hold the table, appended.

    Attributes:
        sheet_count: the number of sheets in the workbook, including those that are not read.
    """

    def __init__(self, path: Path, options: HeaderOptions) -> None:
        sheets, self.sheet_count = _read_sheets(path, options.sheet)
        selected = _select_sheets(sheets, path, options)
        first_header = selected[0][1]
        columns = {normalize_column_name(column): column for column in first_header.columns}
        self.path = path
        self.schema = build_text_schema(first_header.columns)
        self.has_header = first_header.is_present
        self._rows: list[pl.DataFrame] = []
        self._first_row_numbers: list[int] = []
        # For each sheet, its name, `ROW_NUMBER` less its own row number, and the index of each column.
        self._locations: list[tuple[str, int, dict[str, int]]] = []
        row_number = first_header.first_data_row + 1
        for sheet, header in selected:
            rows = sheet.cells[header.first_data_row :]
            is_same = header.columns == self.columns
            rows.columns = [
                name if is_same else columns[normalize_column_name(name)] for name in header.columns
            ]
            self._rows.append(add_row_numbers(rows[self.columns], row_number))
            self._first_row_numbers.append(row_number)
            column_indices = {name: index for index, name in enumerate(rows.columns, sheet.first_column)}
            self._locations.append((sheet.name, row_number - header.first_data_row - 1, column_indices))
            row_number += rows.height
        self.section_starts = tuple(sorted(set(self._first_row_numbers[1:])))

    def locate_row(self, row_number: int) -> tuple[str, int, dict[str, int]]:
        """Return the sheet of a value of `ROW_NUMBER`, its row there from 1, and the columns' indices."""
        sheet_index = max(bisect_right(self._first_row_numbers, row_number) - 1, 0)
        sheet_name, offset, column_indices = self._locations[sheet_index]
        return sheet_name, row_number - offset, column_indices

    def format_location(self, row_number: int) -> str:
        sheet_name, sheet_row, _ = self.locate_row(row_number)
        sheet = f", sheet {sheet_name!r}" if self.sheet_count > 1 else ""
        return f"{self.name}{sheet}, row {sheet_row}"

    def _read_parts(self) -> Iterator[Iterator[pl.DataFrame]]:
        return (rows.iter_slices(BATCH_ROWS) for rows in self._rows)


def _select_sheets(sheets: list[_Sheet], path: Path, options: HeaderOptions) -> list[tuple[_Sheet, Header]]:
    """Return the sheets that may hold the table, with their headers. They must have the same columns.

    Those are the sheets with two expected names, or else with one, or else with more than a column of notes.
    """
    name_counts = [max(count_expected_names(row, options.expected) for row in sheet.head) for sheet in sheets]
    min_name_count = min(max(name_counts), 2)
    candidates = [sheet for sheet, count in zip(sheets, name_counts, strict=True) if count >= min_name_count]
    if not min_name_count:
        candidates = [sheet for sheet in sheets if min(sheet.cells.shape) > 1] or sheets
    headers = [find_header(sheet.head, path, options) for sheet in candidates]
    column_sets = {tuple(sorted(map(normalize_column_name, header.columns))) for header in headers}
    has_names = options.no_header or all(header.is_present for header in headers)
    names = [sheet.name for sheet in candidates]
    listing = ", ".join(map(repr, names))
    if len(candidates) > 1 and not (len(column_sets) == 1 and has_names):
        raise ComodalError(
            f"{path}: the sheets {listing} do not have the same header; choose one with --sheet"
        )
    if skipped_names := [sheet.name for sheet in sheets if sheet.name not in names]:
        skipped = ", ".join(map(repr, skipped_names))
        log.warning(f"{path}: the table is in {listing}, so {skipped} is not read; --sheet chooses another")
    return list(zip(candidates, headers, strict=True))


def _read_sheets(path: Path, requested_name: str | None) -> tuple[list[_Sheet], int]:
    """Return the requested sheet or the visible ones, unless empty, and the workbook's sheet count."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    sheets = []
    with translate_table_errors(path, "Excel workbook", CalamineError, BadZipFile):
        content = path.read_bytes()
        workbook = CalamineWorkbook.from_filelike(BytesIO(content))
        # calamine does not report the merged cells of an OpenDocument file.
        is_ods = b"opendocument.spreadsheet" in content[:100]
        if is_ods and _ODS_MERGED_ROWS.search(ZipFile(BytesIO(content)).read("content.xml")):
            raise ComodalError(f"{path} has merged cells; save it as .xlsx")
        for sheet in workbook.sheets_metadata:
            if requested_name is None:
                is_selected = sheet.visible == SheetVisibleEnum.Visible
            else:  # as in Excel, case does not matter
                is_selected = sheet.name.casefold() == requested_name.casefold()
            if is_selected and sheet.typ == SheetTypeEnum.WorkSheet:
                worksheet = workbook.get_sheet_by_name(sheet.name, load_merged_cells=not is_ods)
                cells = _read_cells(worksheet, is_ods)
                if worksheet.start and cells.height:
                    head = cells.head(HEAD_ROWS).fill_null("").rows()
                    sheets.append(_Sheet(sheet.name, cells, head, worksheet.start[1]))
    if not sheets:
        problem = "is empty" if requested_name is None else f"has no data in a sheet {requested_name!r}"
        listing = ", ".join(map(repr, workbook.sheet_names))
        raise ComodalError(f"{path} {problem}; --sheet chooses among {listing}")
    return sheets, len(workbook.sheet_names)


def _read_cells(sheet: CalamineSheet, is_ods: bool) -> pl.DataFrame:
    """Read every cell as trimmed text. Each row that a merged cell spans gets its value."""
    if sheet.start is None:
        return pl.DataFrame()
    rows = sheet.to_python(skip_empty_area=False, empty_as_none=True)
    for (first_row, column), (last_row, _) in () if is_ods else sheet.merged_cell_ranges:
        for row in rows[first_row + 1 : last_row + 1]:
            if column < len(row):
                row[column] = rows[first_row][column]
    columns = list(zip(*rows, strict=True))[sheet.start[1] :]
    return trim_cells(
        pl.DataFrame({str(index): _format_column(cells) for index, cells in enumerate(columns)})
    )


def _format_column(cells: tuple[object, ...]) -> pl.Series:
    """Convert cells to text. Below the first rows most columns have one type, which polars converts."""
    head = pl.Series(list(map(_format_cell, cells[:HEAD_ROWS])), dtype=pl.String)
    body = cells[HEAD_ROWS:]
    cell_types = set(map(type, body)) - {type(None)}
    if cell_types == {float}:
        return head.append(pl.Series(body, dtype=pl.Float64).cast(pl.String).str.strip_suffix(".0"))
    return head.append(
        pl.Series(body if cell_types == {str} else list(map(_format_cell, body)), dtype=pl.String)
    )


def _format_cell(cell: object) -> str | None:
    if cell is None or isinstance(cell, str):
        return cell
    if type(cell) is date:
        cell = datetime.combine(cell, time())
    return str(cell).lower().removesuffix(".0")
