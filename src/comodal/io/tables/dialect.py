"""Finding the delimiter and the header of a delimited text file, from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from io import StringIO
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from comodal.data.columns import ITEM_ID_COLUMN_NAMES
from comodal.io.files import HEAD_BYTES, MAX_LINE_BYTES, read_line_blocks
from comodal.io.tables.header import (
    HEAD_ROWS,
    UNNAMED_PREFIX,
    Header,
    HeaderOptions,
    count_expected_names,
    find_header,
)

if TYPE_CHECKING:
    from _csv import Reader

# In order of priority. Numbers with decimal commas split consistently at the commas too.
_DELIMITERS = "\t;,|"
_EXCEL_DECLARATION = re.compile(rf'"?sep=([{_DELIMITERS}])"?\n', re.IGNORECASE)
# R's write.table separates cells by spaces unless told otherwise.
_R_HEADER = re.compile(r'"[^"]*"( "[^"]*")+\n')


@dataclass(frozen=True)
class CsvDialect:
    """How to parse a file: its delimiter, its header, and the number and text of the first lines of data."""

    delimiter: str
    header: Header
    first_data_line: int
    sample_lines: list[str]


class _Sample(NamedTuple):
    """The first rows under one delimiter. `start_lines` has each row's line number, and one more."""

    rows: list[list[str]]
    start_lines: list[int]


def detect_dialect(path: Path, options: HeaderOptions) -> CsvDialect:
    """Read the first `HEAD_ROWS` lines of `path`, and detect its dialect."""
    blocks = (block for _, block in read_line_blocks(path, HEAD_BYTES))
    lines = list(islice(chain.from_iterable(map(decode_lines, blocks)), HEAD_ROWS))
    if lines and (declaration := _EXCEL_DECLARATION.fullmatch(lines[0])):
        delimiter, lines[0] = declaration[1], "\n"
    elif lines and _R_HEADER.fullmatch(lines[0]):
        delimiter = " "
    else:
        delimiter = _choose_delimiter(lines, options)
    sample = _parse_sample(lines, delimiter)
    header = find_header(sample.rows, path, options)
    first_data_line = sample.start_lines[header.first_data_row]
    if header.is_present and _has_row_names(sample, lines, header, delimiter):
        header = replace(header, columns=[f"{UNNAMED_PREFIX}0", *header.columns])
    return CsvDialect(delimiter, header, first_data_line, lines[first_data_line - 1 :])


def _has_row_names(sample: _Sample, lines: list[str], header: Header, delimiter: str) -> bool:
    """Return whether each row starts with a distinct name that the header lacks, as R's write.table writes.

    Otherwise the surplus cell could be the last one, or come from a delimiter inside unquoted text.
    """
    rows = [row for row in sample.rows[header.first_data_row :] if any(row)]
    if len(lines) == HEAD_ROWS:  # the sample may end inside a row
        rows = rows[:-1]
    if {len(row) for row in rows} != {len(header.columns) + 1} or not any(row[-1] for row in rows):
        return False
    if len({row[0] for row in rows}) < len(rows):
        return False
    start_lines = sample.start_lines[header.first_data_row - 1 : header.first_data_row + 1]
    if all(lines[line_number - 1].startswith('"') for line_number in start_lines):
        return True
    has_text = any(re.search(r"[^\d.,eENA+-]", cell) for row in rows for cell in row[1:])
    starts_with_ids = count_expected_names(header.columns[:1], ITEM_ID_COLUMN_NAMES)
    return not starts_with_ids and (delimiter == "\t" or not has_text)


def decode_lines(block: bytes) -> Iterator[str]:
    """Split UTF-8 text at line feeds only, and keep them."""
    return StringIO(block.decode(), newline="\n")


def create_csv_reader(lines: Iterable[str], delimiter: str, *, strict: bool) -> Reader:
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_LINE_BYTES))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _parse_sample(lines: list[str], delimiter: str) -> _Sample:
    reader = create_csv_reader(lines, delimiter, strict=False)
    sample = _Sample([], [1])
    for row in reader:
        sample.rows.append([cell.strip() for cell in row])
        sample.start_lines.append(reader.line_num + 1)
    return sample


def _choose_delimiter(lines: list[str], options: HeaderOptions) -> str:
    """Choose the delimiter that separates the most expected names, or else gives the most rows one width."""
    candidates = [delimiter for delimiter in _DELIMITERS if any(delimiter in line for line in lines)]
    if not candidates:
        word_counts = {len(line.split()) for line in lines} - {0}
        return " " if options.headerless and word_counts in ({2}, {3}) else ","
    rows = {delimiter: _parse_sample(lines, delimiter).rows for delimiter in candidates}
    header_scores = {delimiter: _score_header(rows[delimiter], options.expected) for delimiter in candidates}
    best_delimiter = max(candidates, key=header_scores.__getitem__)
    name_count, width = header_scores[best_delimiter]
    if name_count:
        return best_delimiter if width > 1 else ","
    return max(candidates, key=lambda delimiter: _score_consistency(rows[delimiter]))


def _score_header(rows: list[list[str]], expected: Sequence[str]) -> tuple[int, int]:
    """Return the highest number of `expected` names in one row, and that row's width."""
    return max((count_expected_names(row, expected), len(row)) for row in rows)


def _score_consistency(rows: list[list[str]]) -> tuple[int, int]:
    """Return the highest number of rows with one width above 1, and the number of rows without quotes.

    The second breaks ties, since the wrong delimiter leaves the quotes of quoted cells in place.
    """
    width_counts = Counter(len(row) for row in rows if len(row) > 1)
    unquoted_count = sum('"' not in "".join(row) for row in rows)
    return max(width_counts.values(), default=0), unquoted_count
