"""Views from text with a header that CSV lacks: `np.savetxt`'s comments, or names separated by spaces."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import polars as pl

from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.io.files import read_head, read_line_blocks
from comodal.io.tables.table import ROW_NUMBER, Table, build_text_schema, select_columns, split_lines
from comodal.io.views.formats import ViewRequest
from comodal.io.views.table import convert_table, may_be_text

_NUMBER = re.compile(r"(?i)[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?|nan?|inf)")
_SPACED_CELL = r'"[^"]*"|\S+'


class _TextHeader(NamedTuple):
    """`delimiter` is None for any whitespace. `line_count` counts the non-empty lines above the data."""

    delimiter: str | None
    names: list[str] | None
    width: int
    line_count: int


def matches_file(path: Path, head: bytes) -> bool:
    return may_be_text(path, head) and _detect_header(path) is not None


def read_file(path: Path, request: ViewRequest) -> View:
    return convert_table(_NumericTextTable(path.absolute()), str(path), request)


def _split_line(line: str, delimiter: str | None) -> list[str]:
    cells = line.split(delimiter) if delimiter else re.findall(_SPACED_CELL, line)
    return [cell.strip().strip('"') for cell in cells]


def _is_data(cells: list[str]) -> bool:
    """Return whether `cells` are numbers, after a possible name."""
    return len(cells) > 1 and all(map(_NUMBER.fullmatch, cells[1:]))


def _detect_header(path: Path) -> _TextHeader | None:
    """Return the header of `path`, or None if the file is not in this format."""
    lines = [line for line in map(str.strip, read_head(path).decode(errors="replace").split("\n")) if line]
    comment_count = next((index for index, line in enumerate(lines) if not line.startswith("#")), len(lines))
    for delimiter in (",", ";", "\t", "|", None) if comment_count else (None,):
        for line_count in range(max(comment_count, 1), min(comment_count + 2, len(lines))):
            cells = _split_line(lines[line_count], delimiter)
            if not _is_data(cells):
                continue
            header_line = lines[line_count - 1]
            last_cells = _split_line(header_line, delimiter)[-1 - len(cells) // 2 :]
            if _is_data(last_cells) and (len(last_cells) > 2 or line_count > comment_count or len(cells) < 4):
                return None  # a word vector, whose word may be "#", or word2vec's counts
            names = _split_line(header_line.removeprefix("#"), delimiter)
            if len(names) == len(cells) - 1 and (
                line_count > comment_count or not _NUMBER.fullmatch(cells[0])
            ):
                names.insert(0, "")  # R writes no name above the row names
            has_names = len(names) == len(set(names)) == len(cells)
            if line_count == comment_count or (has_names and (comment_count or "\t" not in header_line)):
                return _TextHeader(delimiter, names if has_names else None, len(cells), line_count)
    return None


class _NumericTextTable(Table):
    format_name = "text"
    row_unit = "line"

    def __init__(self, path: Path) -> None:
        header = _detect_header(path)
        if header is None:
            raise ComodalError(f"{path} changed while it was read; run the command again")
        self.path, self._header = path, header
        self.has_header = header.names is not None
        names = header.names or [f"column_{index + 1}" for index in range(header.width)]
        self.schema = build_text_schema([name or "Unnamed: 0" for name in names])

    def _batches(self, columns: list[str]) -> Iterator[pl.DataFrame]:
        delimiter, _, width, skip_count = self._header
        for first_line, block in read_line_blocks(self.path):
            lines = split_lines(block).str.strip_chars(" ").alias("line")
            rows = lines.to_frame().with_row_index(ROW_NUMBER, first_line).filter(pl.col("line") != "")
            rows, skip_count = rows.slice(skip_count), max(0, skip_count - rows.height)
            line = pl.col("line")
            rows = rows.with_columns(
                cells=line.str.split(delimiter) if delimiter else line.str.extract_all(_SPACED_CELL)
            )
            has_width = pl.col("cells").list.len() == width
            ends_in_number = pl.col("cells").list.last().cast(pl.Float64, strict=False).is_not_null()
            rows = rows.filter(~line.str.starts_with("#") | (has_width & ends_in_number))
            for line_number, _, cells in rows.filter(~has_width).head(1).iter_rows():
                raise ComodalError(
                    f"{self.format_location(line_number)} has {len(cells)} values, but the table has "
                    f"{width} columns; correct the line or remove it"
                )
            cells = rows["cells"].list.eval(pl.element().str.strip_chars('" ').replace("", None))
            batch = cells.list.to_struct(fields=self.columns).struct.unnest()
            yield select_columns(batch.with_columns(rows[ROW_NUMBER].cast(pl.Int64)), columns)
