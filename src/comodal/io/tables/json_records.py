"""Tables in JSON: one object per line, or one array of objects."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import msgspec
import polars as pl

from comodal.errors import ComodalError
from comodal.io.files import read_line_blocks, read_utf8_chunks
from comodal.io.tables.table import ROW_NUMBER, Table, build_text_schema, trim_cells

JSON_ERRORS = (msgspec.DecodeError, RecursionError)

Record = dict[str, msgspec.Raw]
RECORD_DECODER = msgspec.json.Decoder(Record)

_STRING_DECODER = msgspec.json.Decoder(str)
_BYTE_OFFSET = re.compile(r" \(byte (\d+)\)")
_ARRAY_BATCH_ROWS = 1 << 14


def decode_json_line[T](
    decoder: msgspec.json.Decoder[T], text: bytes | str, path: Path, line_number: int
) -> T:
    """Decode one line of `path`, or raise a ComodalError that names `line_number`."""
    try:
        return decoder.decode(text)
    except JSON_ERRORS as error:
        raise ComodalError(
            f"{path}, line {line_number}: {_describe_error(error)}; fix the line or remove it"
        ) from error


def decode_json_file[T](path: Path, value_type: type[T]) -> T:
    """Decode one JSON document as `value_type`. Fields that the type lacks are validated but not built."""
    text = bytearray()
    for chunk in read_utf8_chunks(path):
        text += chunk
    try:
        return msgspec.json.decode(text, type=value_type)
    except JSON_ERRORS as error:
        location = str(path)
        if offset := _BYTE_OFFSET.search(str(error)):
            line_number = text.count(b"\n", 0, int(offset[1])) + 1
            location += f", line {line_number} (byte {offset[1]})"
        raise ComodalError(f"{location}: {_describe_error(error)}; fix the file or copy it again") from error


def _describe_error(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "JSON is nested too deeply"
    return _BYTE_OFFSET.sub("", str(error))


class JsonLinesTable(Table):
    """One object per line. The columns are all the keys in the file, so opening it reads it once."""

    row_unit = "line"

    def __init__(self, path: Path) -> None:
        self.path = path
        keys: dict[str, None] = {}
        for _, records in self._read_records():
            keys |= dict.fromkeys(chain.from_iterable(records))
        self.schema = build_text_schema(list(keys))

    def _read_records(self) -> Iterator[tuple[Sequence[int], list[Record]]]:
        """Yield batches of (row numbers, records)."""
        for first_line, block in read_line_blocks(self.path):
            numbered_lines = enumerate(block.split(b"\n"), first_line)
            lines = {number: text for number, text in numbered_lines if text.strip()}
            records = [
                decode_json_line(RECORD_DECODER, text, self.path, number) for number, text in lines.items()
            ]
            yield list(lines), records

    def _batches(self, columns: list[str]) -> Iterator[pl.DataFrame]:
        for row_numbers, records in self._read_records():
            cells = pl.DataFrame([self._extract_column(column, records, row_numbers) for column in columns])
            yield trim_cells(cells).with_columns(pl.Series(ROW_NUMBER, row_numbers, pl.Int64))

    def _extract_column(self, key: str, records: list[Record], row_numbers: Sequence[int]) -> pl.Series:
        """Return the values of `key`. Strings are decoded, and other values stay JSON text, as in CSV."""
        raw_values = [bytes(record.get(key, b"null")) for record in records]
        json_texts = pl.Series(key, raw_values, pl.Binary).cast(pl.String)
        is_string = json_texts.str.starts_with('"')
        # pandas writes a column of integers as 7.0 if one of them is missing.
        other_values = json_texts.str.strip_suffix(".0").set(json_texts == "null", None)
        cells = json_texts.str.strip_chars('"').zip_with(is_string, other_values)
        escaped_indices = (is_string & json_texts.str.contains("\\", literal=True)).arg_true().to_list()
        unescaped = [
            decode_json_line(_STRING_DECODER, raw_values[index], self.path, row_numbers[index])
            for index in escaped_indices
        ]
        return cells.scatter(escaped_indices, unescaped) if unescaped else cells


class JsonArrayTable(JsonLinesTable):
    """One array of objects."""

    row_unit = "item"

    def _read_records(self) -> Iterator[tuple[Sequence[int], list[Record]]]:
        records = decode_json_file(self.path, list[Record])
        for start in range(0, len(records), _ARRAY_BATCH_ROWS):
            batch = records[start : start + _ARRAY_BATCH_ROWS]
            yield range(start + 1, start + 1 + len(batch)), batch
