"""Editing text files: their encoding and compression, and the rows of CSV and JSON tables."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

import polars as pl
from isal import igzip

from comodal.data.formulas import escape_formulas, unescape_formulas
from comodal.errors import ComodalError
from comodal.io.files import detect_encoding, open_decompressed, read_raw_head
from comodal.io.tables.dialect import create_csv_reader
from comodal.io.tables.editing.json_text import edit_array, edit_object, format_like
from comodal.io.tables.table import ROW_NUMBER, Table

# New cells by column, as the text that a CSV cell would hold. None is an empty cell.
type CellChanges = Mapping[str, str | None]
# By `ROW_NUMBER`, the copies of that row that replace it: none deletes it, and a second adds a row.
type RowChanges = Mapping[int, Sequence[CellChanges]]

# These codecs keep the byte order, and treat the mark as a character.
_BYTE_ORDER_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
_JSON_LITERAL = re.compile(r"[\[{].*[\]}]|-?(0|[1-9]\d*)(\.\d+)?|true|false", re.DOTALL)


def edit_text_file(
    path: Path, target: Path, edit: Callable[[Iterator[str]], Iterable[str]], encoding: str | None = None
) -> None:
    """Write `edit(lines)` to `target` in the encoding of `path`, gzipped if `target` ends in .gz.

    The lines keep their line endings. A byte-order mark is copied, and is not part of the first line.
    """
    head = read_raw_head(path)
    marked_encoding = next(
        (name for name in _BYTE_ORDER_ENCODINGS if head.startswith("\ufeff".encode(name))), None
    )
    encoding = marked_encoding or encoding or detect_encoding(path)
    with (
        open_decompressed(path) as source,
        igzip.IGzipFile(target, "wb", mtime=0)
        if target.suffix.lower() == ".gz"
        else target.open("wb") as sink,
    ):
        lines = io.TextIOWrapper(source, encoding, newline="")
        with io.TextIOWrapper(sink, encoding, newline="") as writer:
            writer.write(lines.read(1) if marked_encoding else "")
            try:
                writer.writelines(edit(lines))
            except UnicodeEncodeError as error:
                characters = error.object[error.start : error.end]
                raise ComodalError(
                    f"{path} is in {encoding}, which has no {characters!r}; save it as UTF-8 first"
                ) from error


def edit_csv(table: Table, changes: RowChanges, target: Path) -> None:
    # A row's lines end where the next row starts, or before.
    starts = pl.concat([pl.Series(dtype=pl.Int64), *(batch[ROW_NUMBER] for batch in table.batches([]))])
    changed_rows = pl.DataFrame({"start": starts, "stop": starts.shift(-1)}).filter(
        starts.is_in(list(changes))
    )

    def edit_lines(lines: Iterator[str]) -> Iterator[str]:
        line_number, newline = 1, "\n"
        for start, stop in changed_rows.iter_rows():
            for line in islice(lines, start - line_number):
                newline = _get_line_ending(line)
                yield line
            row_lines = list(islice(lines, stop and stop - start))
            cells, line_count = _split_raw_cells(row_lines, table.delimiter or ",")
            copies = [_edit_cells(table, cells, row_changes) for row_changes in changes[start]]
            yield _join_rows(copies, row_lines[line_count - 1], newline)
            yield from row_lines[line_count:]
            line_number = start + len(row_lines)
        yield from lines

    edit_text_file(table.path, target, edit_lines)


def _get_line_ending(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]


def _join_rows(rows: list[str], last_line: str, default_newline: str) -> str:
    """Return `rows` as lines that end like `last_line`, which at the end of a file may have no ending."""
    ending = _get_line_ending(last_line)
    return (ending or default_newline).join(rows) + ending if rows else ""


def _split_raw_cells(lines: list[str], delimiter: str) -> tuple[list[str], int]:
    """Return the first row's cells as written, with their padding and quotes, and its number of lines."""
    reader = create_csv_reader(lines, delimiter, strict=True)
    try:
        values = next(reader)
    except csv.Error:  # the table accepted this row, so it is TSV without quoting
        return lines[0].rstrip("\r\n").split(delimiter), 1
    text, starts = "".join(lines), [0]
    for value in values:
        start = len(text) - len(text[starts[-1] :].lstrip(" "))
        quote_count = value.count('"') + 2 if text.startswith('"', start) else 0
        starts.append(start + len(value) + quote_count + 1)
    return [text[start : stop - 1] for start, stop in pairwise(starts)], reader.line_num


def _edit_cells(table: Table, cells: list[str], changes: CellChanges) -> str:
    """Return the row with `changes`. A cell keeps its padding, its quotes and its guard against formulas."""
    cells, delimiter = list(cells), table.delimiter or ","
    for column, value in changes.items():
        index = table.columns.index(column)
        old_text, text = cells[index].strip(), value or ""
        unquoted = old_text.strip('"')
        if unquoted.startswith("'") and pl.select(unescape_formulas(pl.lit(unquoted))).item() != unquoted:
            text = pl.select(escape_formulas(pl.lit(text))).item()
        has_bare_quotes = '"' in old_text and not text.startswith('"')
        needs_quotes = bool({delimiter, "\r", "\n"} & set(text)) or ('"' in text and not has_bare_quotes)
        if old_text.startswith('"') or needs_quotes or (delimiter == " " and not text):
            cells[index] = cells[index][: cells[index].find(old_text)] + '"' + text.replace('"', '""') + '"'
        else:
            cells[index] = cells[index].replace(old_text, text, 1)
    return delimiter.join(cells)


def edit_json_lines(table: Table, changes: RowChanges, target: Path) -> None:
    def edit_line(line_number: int, line: str) -> str:
        if line_number not in changes:
            return line
        return _join_rows(_edit_record(changes, line_number, line.rstrip("\r\n")), line, "\n")

    edit_text_file(table.path, target, lambda lines: (edit_line(*item) for item in enumerate(lines, 1)))


def edit_json_array(table: Table, changes: RowChanges, target: Path) -> None:
    def edit_item(index: int, record: str) -> list[str]:
        return _edit_record(changes, index + 1, record) if index + 1 in changes else [record]

    edit_text_file(table.path, target, lambda lines: [edit_array("".join(lines), edit_item)])


def _edit_record(changes: RowChanges, row_number: int, record: str) -> list[str]:
    return [
        edit_object(record, {key: partial(_format_json_cell, cell, record) for key, cell in cells.items()})
        for cells in changes[row_number]
    ]


def _format_json_cell(cell: str | None, record: str, old_value: str) -> str:
    """Return `cell` as JSON: a string if `old_value` is one, or else a list or a number if it can be."""
    if old_value.startswith('"'):
        return format_like(cell or "", record)
    if cell is None:
        return "null"
    if _JSON_LITERAL.fullmatch(cell):
        try:
            json.loads(cell)
        except json.JSONDecodeError:
            return format_like(cell, record)
        return cell
    return format_like(cell, record)
