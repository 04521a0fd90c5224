"""Opening a table: a frame, or a file whose format is detected from its content.

To add a file format, subclass `Table` and add one entry to `TABLE_FORMATS`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import polars as pl

from comodal.data.columns import find_column
from comodal.errors import ComodalError
from comodal.io.files import decode_head, read_raw_head
from comodal.io.measurements import single_cell
from comodal.io.options import TableReadOptions
from comodal.io.tables.arrow import ArrowTable, is_arrow
from comodal.io.tables.cells import parse_numbers
from comodal.io.tables.delimited import CsvTable
from comodal.io.tables.excel import ExcelTable
from comodal.io.tables.frames import FrameTable, is_frame
from comodal.io.tables.header import HeaderOptions
from comodal.io.tables.id_columns import is_default_index
from comodal.io.tables.json_records import JsonArrayTable, JsonLinesTable
from comodal.io.tables.observations import open_observations
from comodal.io.tables.parquet import ParquetTable
from comodal.io.tables.table import PANDAS_INDEX, ROW_NUMBER, Table
from comodal.outputs import StrPath

if TYPE_CHECKING:
    from narwhals.typing import IntoFrame

type TableSource = StrPath | IntoFrame | Table

_EXCEL_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# NumPy, PNG, JPEG, PDF, RIFF, bzip2, xz, Zstandard, Arrow IPC and safetensors.
_UNSUPPORTED_SIGNATURE = re.compile(
    rb"\x93NUMPY|\x89PNG|\xff\xd8\xff|%PDF|RIFF|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|ARROW1|.{4}\0{4}\{", re.DOTALL
)


@dataclass(frozen=True)
class FileHead:
    """The start of a file: `raw` is decompressed, and `text` is also converted to UTF-8."""

    path: Path
    raw: bytes

    @cached_property
    def text(self) -> bytes:
        return decode_head(self.path, self.raw)


class TableFormat(NamedTuple):
    """A file format: the test that detects it, the function that opens it, and whether it is text."""

    matches: Callable[[FileHead], bool]
    open: Callable[[Path, HeaderOptions], Table]
    is_text: bool = True


def _is_parquet(head: FileHead) -> bool:
    return head.raw.startswith(b"PAR1")


def _is_excel(head: FileHead) -> bool:
    return head.raw.startswith(_EXCEL_SIGNATURES)


def _is_json_array(head: FileHead) -> bool:
    return bool(re.match(rb"\[\s*[{\]]", head.text))


def _is_json_lines(head: FileHead) -> bool:
    has_json_suffix = not {".json", ".jsonl"}.isdisjoint(head.path.suffixes[-2:])
    return head.text.startswith(b"{") or (has_json_suffix and bool(head.text))


# A file has the first format that matches.
TABLE_FORMATS = {
    "Parquet": TableFormat(_is_parquet, lambda path, _: ParquetTable(path), is_text=False),
    "Arrow": TableFormat(lambda head: is_arrow(head.raw), lambda path, _: ArrowTable(path), is_text=False),
    "AnnData": TableFormat(
        lambda head: single_cell.matches_file(head.path, head.raw),
        lambda path, _: open_observations(path),
        is_text=False,
    ),
    "Excel": TableFormat(_is_excel, ExcelTable, is_text=False),
    "JSON": TableFormat(_is_json_array, lambda path, _: JsonArrayTable(path)),
    "JSON Lines": TableFormat(_is_json_lines, lambda path, _: JsonLinesTable(path)),
    "CSV": TableFormat(lambda _: True, CsvTable),
}


def detect_table_format(path: Path) -> str:
    """Return the name of the format of `path`. A binary file that is not a table is an error."""
    head = FileHead(path, read_raw_head(path))
    is_binary = _UNSUPPORTED_SIGNATURE.match(head.raw)
    for format_name, table_format in TABLE_FORMATS.items():
        if not (is_binary and table_format.is_text) and table_format.matches(head):
            return format_name
    raise ComodalError(f"{path} is not text or a table; use one of the formats {', '.join(TABLE_FORMATS)}")


def is_text_file(path: Path) -> bool:
    """Return whether `path` is text. A binary file that is not a table is an error."""
    return TABLE_FORMATS[detect_table_format(path)].is_text


def open_table(
    source: TableSource,
    *,
    expected: Sequence[str] = (),
    headerless: bool = False,
    name: str = "the frame",
    options: TableReadOptions | None = None,
) -> Table:
    """Open a table for reading in batches.

    Args:
        source: a path, a pandas, polars or Arrow table, or an open table, which is returned unchanged.
            Text may be gzipped, in any common encoding, with any common delimiter and line ending.
        expected: names that the columns may have. They identify the delimiter, and a header below a title.
        headerless: assume that a file without any expected name has no header, as is always assumed if its
            first row is numbers. The columns are then column_1, column_2...
        name: the name of a frame in messages.
        options: `no_header` applies to CSV files and workbooks, and names the columns "1", "2"... `sheet`
            applies to workbooks. Other sources ignore them.
    """
    if isinstance(source, Table):
        return source
    if isinstance(source, str | PathLike):
        path = Path(source).expanduser().absolute()
        options = options or TableReadOptions()
        header_options = HeaderOptions(expected, headerless, options.no_header, options.sheet)
        format_name = detect_table_format(path)
        table = TABLE_FORMATS[format_name].open(path, header_options)
        table.format_name = format_name
        return table
    if not is_frame(source):
        raise ComodalError(f"expected a table as a path or a frame, got {type(source).__name__}")
    return FrameTable(source, name)


def read_table(
    source: TableSource,
    *,
    expected: Sequence[str] = (),
    headerless: bool = False,
    numbers: Sequence[str] = (),
    options: TableReadOptions | None = None,
) -> pl.DataFrame:
    """Read a whole table, without a default pandas index. See `open_table` and `Table`.

    The columns named in `numbers`, if they exist, are converted to Float64 by `parse_numbers`.
    """
    table = open_table(source, expected=expected, headerless=headerless, options=options)
    frame = table.read()
    for name in numbers:
        if column := find_column(table.columns, [name]):
            values = parse_numbers(table, frame, [column])[:, 0]
            frame = frame.with_columns(pl.Series(column, values, nan_to_null=True))
    if PANDAS_INDEX in frame and is_default_index(frame[PANDAS_INDEX]):
        frame = frame.drop(PANDAS_INDEX)
    return frame.drop(ROW_NUMBER)
