"""CSV and TSV files.

polars parses every block in which each line is a well-formed row. It pads short rows silently, rejects
unescaped quotes and reports no line numbers, so any other block goes through the `csv` module.
"""

import csv
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from comodal.data.formulas import unescape_formulas
from comodal.errors import ComodalError
from comodal.io.files import BLOCK_BYTES, read_line_blocks
from comodal.io.tables.dialect import create_csv_reader, decode_lines, detect_dialect
from comodal.io.tables.header import HeaderOptions
from comodal.io.tables.spreadsheet import SpreadsheetTable
from comodal.io.tables.table import ROW_NUMBER, add_row_numbers, build_text_schema, split_lines, trim_cells

_QUOTED_CELL = r'"(?:[^"]|"")*"'
_GROUPED_NUMBER = re.compile(r"\d{1,3},\d{3} ")

type LineBlocks = Iterator[tuple[int, bytes]]


class CsvTable(SpreadsheetTable):
    """Delimited text. Opening it reads only the first lines."""

    row_unit = "line"
    delimiter: str

    def __init__(self, path: Path, options: HeaderOptions) -> None:
        dialect = detect_dialect(path, options)
        columns = pl.select(unescape_formulas(pl.lit(pl.Series(dialect.header.columns)))).to_series()
        self.path = path
        self.schema = build_text_schema(columns.to_list())
        self.delimiter = dialect.delimiter
        self.has_header = dialect.header.is_present
        self._first_data_line = dialect.first_data_line
        self._sample_lines = dialect.sample_lines

    def _batches(self, columns: list[str]) -> Iterator[pl.DataFrame]:
        for batch in super()._batches(columns):
            # Few columns have an apostrophe, and the pattern is slow to compile for each of many.
            is_escaped = batch.select(pl.col(pl.String).str.starts_with("'").any()).row(0) if columns else ()
            indices = [index for index, has_apostrophe in enumerate(is_escaped) if has_apostrophe]
            yield batch.with_columns(unescape_formulas(pl.nth(indices))) if indices else batch

    def _read_parts(self) -> Iterator[Iterator[pl.DataFrame]]:
        yield self._read_rows()

    def _read_rows(self) -> Iterator[pl.DataFrame]:
        blocks = self._read_data_blocks()
        for line_number, block in blocks:
            if self._is_well_formed(block):
                yield trim_cells(self._parse_block(block, line_number))
            else:
                yield from map(trim_cells, self._parse_rows(_LineReader(block, blocks), line_number))

    def _read_data_blocks(self) -> LineBlocks:
        """Yield the blocks of `read_line_blocks`, without the lines above the data."""
        for line_number, block in read_line_blocks(self.path):
            skipped_count = max(0, self._first_data_line - line_number)
            if data := block.split(b"\n", skipped_count)[-1]:
                yield line_number + skipped_count, data

    def _is_well_formed(self, block: bytes) -> bool:
        """Return whether every line is one row, with standard quoting and one cell for each column."""
        lines = split_lines(block)
        if b'"' in block:
            delimiter = f"\\x{ord(self.delimiter):02x}"
            cell = f'(?:{_QUOTED_CELL}|[^"{delimiter}]*)'
            if not lines.str.contains(f"^{cell}(?:{delimiter}{cell})*$").all():
                return False
            lines = lines.str.replace_all(_QUOTED_CELL, "x")
        delimiter_counts = lines.str.count_matches(self.delimiter, literal=True)
        return (delimiter_counts == len(self.schema) - 1).all() and (lines != "").all()

    def _parse_block(self, block: bytes, line_number: int) -> pl.DataFrame:
        # The leading line feed stops polars from decompressing text that starts like a zlib stream.
        batch = pl.read_csv(
            b"\n" + block, skip_lines=1, has_header=False, separator=self.delimiter, infer_schema=False
        )
        batch.columns = self.columns
        return add_row_numbers(batch, line_number)

    def _parse_rows(self, lines: _LineReader, line_number: int) -> Iterator[pl.DataFrame]:
        """Parse rows until one ends where a block ends. `line_number` is that of the first line."""
        reader = create_csv_reader(lines, self.delimiter, strict=True)
        while lines.pending:
            rows, row_numbers, character_count = [], [], 0
            while lines.pending and character_count <= BLOCK_BYTES:
                row = self._parse_row(reader, lines, line_number)
                if any(map(str.strip, row)):
                    rows.append(self._check_width(row, line_number))
                    row_numbers.append(line_number)
                    character_count += sum(map(len, lines.consumed))
                line_number += len(lines.consumed)
            if rows:
                cells = dict(zip(self.columns, zip(*rows, strict=True), strict=True))
                yield pl.DataFrame(cells, self.schema).with_columns(pl.Series(ROW_NUMBER, row_numbers))

    def _parse_row(self, reader: Iterator[list[str]], lines: _LineReader, line_number: int) -> list[str]:
        """Parse one row. TSV often has no quoting, so there a quote that does not close is text."""
        lines.consumed.clear()
        try:
            row = next(reader)
        except csv.Error as error:
            cause = str(error)
        else:
            if len(lines.consumed) == 1 or not self._spans_rows(lines.consumed):
                return row
            cause = f"it would hold the rows down to line {line_number + len(lines.consumed) - 1}"
        row = lines.consumed[0].split("\t")
        if self.delimiter == "\t" and len(row) >= len(self.schema):
            lines.unread_continuation()
            return row
        raise ComodalError(
            f"{self.format_location(line_number)}: a quoted cell does not end at its quote ({cause}); "
            'close the quote, and write a quote inside it as ""'
        )

    def _spans_rows(self, lines: list[str]) -> bool:
        """Return whether `lines`, which a quoted cell joins into one row, are each a row of this table."""
        rows = [line.split(self.delimiter) for line in lines if line.strip()]
        if any(len(row) != len(self.schema) for row in rows):
            return False
        if sum(bool(cell.strip('" \n')) for cell in rows[-1]) < 2:
            return False
        if self.delimiter == "\t":
            return True
        # Prose has commas too, so each line must also have an id or a label like those of other rows.
        key_index = -1 if lines[0].startswith('"') else 0
        other_lines = [
            lines[0],
            *(line for line in self._sample_lines if '"' not in line and line not in lines),
        ]
        known_keys = {_mask_digits(line.split(self.delimiter)[key_index]) for line in other_lines}
        has_known_keys = all(_mask_digits(row[key_index]) in known_keys for row in rows[1:])
        return has_known_keys and not _GROUPED_NUMBER.match(lines[-1])

    def _check_width(self, row: list[str], line_number: int) -> list[str]:
        """Return `row` without its surplus empty cells, or raise ComodalError if its width is wrong."""
        width = len(self.schema)
        if len(row) == width or (len(row) > width and not any(map(str.strip, row[width:]))):
            return row[:width]
        hint = f"quote any cell that holds {self.delimiter!r}" if len(row) > width else "add the missing ones"
        location = self.format_location(line_number)
        raise ComodalError(f"{location}: {len(row)} cells, but the table has {width} columns; {hint}")


def _mask_digits(cell: str) -> str:
    """Replace each decimal or hexadecimal number by "0", so that ids of one pattern are equal."""
    return re.sub(r"[0-9a-f]+", lambda run: run[0] if run[0].isalpha() else "0", cell.strip())


class _LineReader:
    """The lines of a block, and of `next_blocks` if a quoted cell continues past its end.

    Attributes:
        pending: the unread lines of the current block.
        consumed: the lines that were read since the caller last cleared this list.
    """

    def __init__(self, block: bytes, next_blocks: LineBlocks) -> None:
        self.pending = deque(decode_lines(block))
        self.consumed: list[str] = []
        self._next_blocks = next_blocks

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        if not self.pending:
            _, block = next(self._next_blocks)
            self.pending.extend(decode_lines(block))
        self.consumed.append(self.pending.popleft())
        return self.consumed[-1]

    def unread_continuation(self) -> None:
        """Move every consumed line but the first back to `pending`."""
        self.pending.extendleft(reversed(self.consumed[1:]))
        del self.consumed[1:]
