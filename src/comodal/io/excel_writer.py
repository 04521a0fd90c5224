"""Writing a table to an Excel workbook. Text stays text: never a formula, a link or a number."""

import math
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import polars as pl

if TYPE_CHECKING:
    from xlsxwriter.worksheet import Worksheet

# From Microsoft's "Excel specifications and limits".
_MAX_ROWS = 1_048_576
_MAX_COLUMNS = 16_384
_MAX_CELL_CHARACTERS = 32_767
_MAX_EXACT_INTEGER = 10**15 - 1


class ExcelLimitError(ValueError):
    """The table does not fit in a sheet."""


def write_excel(batches: Iterable[pl.DataFrame], path: Path) -> None:
    """Write `batches`, which have no nested columns, to one sheet, or raise ExcelLimitError."""
    import xlsxwriter

    with (
        TemporaryDirectory(prefix="comodal-") as temporary_directory,
        path.open("wb") as file,
        xlsxwriter.Workbook(file, {"constant_memory": True, "tmpdir": temporary_directory}) as workbook,
    ):
        sheet = workbook.add_worksheet()
        sheet.freeze_panes(1, 0)
        row_index = 0
        for batch in batches:
            if batch.width > _MAX_COLUMNS:
                raise ExcelLimitError(f"a sheet holds {_MAX_COLUMNS:,} columns, not {batch.width:,}")
            if max(row_index, 1) + batch.height > _MAX_ROWS:
                raise ExcelLimitError(
                    f"the table has more than the {_MAX_ROWS - 1:,} rows that a sheet holds"
                )
            columns = batch.columns
            if row_index == 0:
                _write_row(sheet, 0, columns, columns)
                row_index = 1
            # Through text, so that the float32 0.1 does not become 0.100000001490116.
            widened = batch.with_columns(pl.col(pl.Float32).cast(pl.String).cast(pl.Float64))
            for row in widened.iter_rows():
                _write_row(sheet, row_index, columns, row)
                row_index += 1


def _write_row(sheet: Worksheet, row_index: int, columns: list[str], values: Iterable[object]) -> None:
    for column_index, value in enumerate(values):
        if isinstance(value, bool):
            sheet.write_boolean(row_index, column_index, value)
        elif _is_excel_number(value):
            sheet.write_number(row_index, column_index, value)
        elif value is not None:
            text = str(value)
            if (length := len(text.encode("utf-16-le")) // 2) > _MAX_CELL_CHARACTERS:
                raise ExcelLimitError(
                    f"row {row_index + 1}, column {columns[column_index]!r} has {length:,} characters, "
                    f"and a cell holds {_MAX_CELL_CHARACTERS:,}"
                )
            if text.startswith("<r>") and text.endswith("</r>"):  # `write_string` would copy it as XML
                sheet.write_rich_string(row_index, column_index, text[0], text[1], text[2:])
            else:
                sheet.write_string(row_index, column_index, text)


def _is_excel_number(value: object) -> bool:
    """Return whether Excel can store `value` as a number: it has 15 digits, and no NaN or infinity."""
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and abs(value) <= _MAX_EXACT_INTEGER
