"""The native scene file: JSON Lines, one scene a line.

msgspec and Arrow decode it, because polars would read a misspelt key as an empty scene and `true` as a label.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
from arro3.core import DataType, Field, Schema
from arro3.io import read_json

from comodal.data.columns import ID_COLUMN_NAMES, SCENE_COLUMN_NAMES, find_column, find_similar_column
from comodal.data.scenes import SCENE_SCHEMA, check_scene_limits
from comodal.errors import ComodalError
from comodal.io.files import read_head, read_line_blocks
from comodal.io.options import MIN_CONFIDENCE, SceneReadOptions
from comodal.io.scenes.base import HAS_LABELS, HAS_TEXTS, SceneInput
from comodal.io.scenes.labels import LabelDecoder
from comodal.io.scenes.table import SceneTable, open_scene_table
from comodal.io.scenes.tabular.columns import CONFIDENCE_COLUMN_NAMES, VERDICT_COLUMN_NAMES, VERDICTS
from comodal.io.tables.json_records import JSON_ERRORS, RECORD_DECODER, decode_json_line
from comodal.io.tables.nested_columns import find_nested_names
from comodal.progress import log
from comodal.storage import JsonObject

_BLOCK_BYTES = 1 << 22
_MAX_THREADS = 4
_MAX_DETECTION_LINES = 100


class _Line(msgspec.Struct, gc=False):
    """Any valid line. Other keys are skipped."""

    id: str | int | None = None
    labels: list[str | int | float] | None = None
    texts: list[str] | None = None


class _CanonicalLine(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """A line with only the native keys, whose lists hold strings. Nearly every line is one."""

    id: str | int | None = None
    labels: msgspec.Raw = msgspec.Raw()
    texts: msgspec.Raw = msgspec.Raw()


_LINE_DECODER = msgspec.json.Decoder(_Line)
_CANONICAL_LINE_DECODER = msgspec.json.Decoder(_CanonicalLine)
_STRING_LIST = DataType.list(Field("item", DataType.string(), nullable=False))
_LIST_SCHEMA = Schema([Field(name, _STRING_LIST) for name in ("labels", "texts")])


class NativeFile(SceneInput):
    """A native file. Its batches have `SCENE_SCHEMA`, and its lines never join.

    Attributes:
        table: the same file as a table that can join, if it has ids and only one of `labels` and `texts`.
    """

    format_name = "native"
    content_flags = HAS_LABELS | HAS_TEXTS
    uses_names = True

    def __init__(self, path: Path, options: SceneReadOptions, table: SceneTable | None = None) -> None:
        super().__init__(path, options)
        self.table = table

    @classmethod
    def detect(cls, path: Path, head: bytes) -> bool:
        return head.startswith(b"{") and bool(decode_first_records(head))

    @classmethod
    def open_file(cls, path: Path, options: SceneReadOptions) -> NativeFile | SceneTable:
        """Open JSON Lines as a native file if it has the native keys, and otherwise as a table."""
        records = decode_first_records(read_head(path))
        keys = {key for record in records for key in record}
        has_other_id_key = "id" not in keys and find_column(keys, ID_COLUMN_NAMES)
        has_requested_key = find_column(keys - set(SCENE_SCHEMA), options.columns) or find_nested_names(
            list(keys), options.columns
        )
        if has_other_id_key or has_requested_key or _has_label_filter(records, options):
            return SceneTable.open_file(path, options)
        if keys.issuperset(SCENE_COLUMN_NAMES):
            return cls(path, options)

        # The other key may first appear on a late line, and opening the table scans them all.
        table = open_scene_table(path, options)
        if set(table.columns).issuperset(SCENE_COLUMN_NAMES):
            return cls(path, options)
        scene_table = SceneTable(table, options)
        key = [*scene_table.columns.labels, *scene_table.columns.one_hot, *scene_table.columns.texts][0]
        holds_lists = all(isinstance(record.get(key), list | None) for record in records)
        if key in SCENE_SCHEMA and holds_lists and not scene_table.is_complete:
            return cls(path, options, scene_table if scene_table.id_column else None)
        return scene_table

    def describe(self) -> JsonObject:
        keys = dict.fromkeys(key for record in decode_first_records(read_head(self.path)) for key in record)
        return super().describe() | {
            "id_column": "id" if "id" in keys else None,
            "label_columns": [key for key in keys if key == "labels"],
            "text_columns": [key for key in keys if key == "texts"],
            "other_columns": [],
            "unread_columns": [key for key in keys if key not in SCENE_SCHEMA],
        }

    def read_batches(self) -> Iterator[pl.DataFrame]:
        decoder = LabelDecoder(self.path, self._read_labels, self.options.names)
        for batch in self._parse_blocks(log_extra_keys=True):
            yield batch.with_columns(decoder.decode(batch["labels"]))
        decoder.check_labels()

    def _read_labels(self) -> Iterator[pl.Series]:
        return (batch["labels"] for batch in self._parse_blocks(log_extra_keys=False))

    def _parse_blocks(self, *, log_extra_keys: bool) -> Iterator[pl.DataFrame]:
        parser = _BlockParser(self.path, log_extra_keys=log_extra_keys)
        thread_count = min(pl.thread_pool_size(), _MAX_THREADS)
        blocks = read_line_blocks(self.path, _BLOCK_BYTES)
        with ThreadPoolExecutor(thread_count) as pool:
            yield from filter(len, pool.map(parser.parse_block, blocks, buffersize=thread_count))


def decode_first_records(head: bytes) -> list[dict[str, object]]:
    """Return the JSON objects among the first lines of `head`, skipping the lines that are not one."""
    records = []
    for line in head.split(b"\n", _MAX_DETECTION_LINES)[:_MAX_DETECTION_LINES]:
        with suppress(*JSON_ERRORS):
            records.append(msgspec.json.decode(line, type=dict))
    return records


def _has_label_filter(records: list[dict[str, object]], options: SceneReadOptions) -> bool:
    """Return whether the lines have confidences or verdicts, which only the table reader applies."""
    for record in records:
        is_filtered = "labelled_by" in record and options.min_confidence == MIN_CONFIDENCE
        has_confidence_list = any(isinstance(record.get(key), list) for key in CONFIDENCE_COLUMN_NAMES)
        has_confidence = has_confidence_list or isinstance(record.get("confidence"), int | float)
        if "labels" in record and has_confidence and not is_filtered:
            return True
        if any(str(record.get(key)).lower() in VERDICTS for key in VERDICT_COLUMN_NAMES):
            return True
    return False


def _convert_canonical_block(block: bytes) -> pl.DataFrame | None:
    """Return the batch if every line is one `_CanonicalLine`, and otherwise None.

    Arrow decodes the lists without a Python object for each string. It ignores unknown keys and missing
    commas, so msgspec checks the keys and the syntax first.
    """
    # Both decoders ignore line boundaries. A line that ends with "}" ends an object, since none is nested.
    characters = np.frombuffer(block, np.uint8)
    line_ends = np.flatnonzero(characters == ord("\n"))
    if not (characters[line_ends - 1] == ord("}")).all():
        return None
    try:
        lines = _CANONICAL_LINE_DECODER.decode_lines(block)
        lists = read_json(BytesIO(block), _LIST_SCHEMA, batch_size=len(line_ends)).read_all()
    except Exception:  # Arrow's errors have no type of their own
        return None
    if len(lines) != len(line_ends):
        return None
    ids = pl.Series("id", [None if line.id is None else str(line.id) for line in lines], pl.String)
    return pl.DataFrame(lists).select(ids, pl.all().fill_null([]))


def _convert_scenes(scenes: list[_Line]) -> pl.DataFrame:
    """Convert any scenes, through JSON, which polars decodes faster than it converts nested lists."""
    return pl.read_json(msgspec.json.encode(scenes), schema=SCENE_SCHEMA)


class _BlockParser:
    """Converts the blocks of one file to batches. It logs the first extra key, once."""

    def __init__(self, path: Path, *, log_extra_keys: bool) -> None:
        self._path = path
        self._log_extra_keys = log_extra_keys
        self._accepted_keys: set[tuple[tuple[str, ...], tuple[str, ...]]] = set()

    def parse_block(self, numbered_block: tuple[int, bytes]) -> pl.DataFrame:
        """Convert (first line number, whole lines) to a frame of `SCENE_SCHEMA`, without the blank lines."""
        first_line_number, block = numbered_block
        line_numbers: Sequence[int]
        if (batch := _convert_canonical_block(block)) is not None:
            line_numbers = range(first_line_number, first_line_number + batch.height)
        else:
            lines = enumerate(block.split(b"\n"), first_line_number)
            non_blank_lines = {number: line for number, line in lines if line.strip()}
            line_numbers = list(non_blank_lines)
            batch = _convert_scenes(self._decode_lines(non_blank_lines))
        check_scene_limits(batch, lambda row_index: f"{self._path}, line {line_numbers[row_index]}")
        return batch

    def _decode_lines(self, lines: dict[int, bytes]) -> list[_Line]:
        """Decode lines, by line number, that may be invalid or have extra keys, nulls or integer labels."""
        scenes: list[_Line] = []
        for line_number, line in lines.items():
            scene: _Line = decode_json_line(_LINE_DECODER, line, self._path, line_number)
            if scene.labels is None or scene.texts is None or not scenes:
                self._check_extra_keys(scene, line, line_number)
            if any(isinstance(label, float) and not label.is_integer() for label in scene.labels or ()):
                raise ComodalError(f"{self._path}, line {line_number}: labels are strings or whole numbers")
            scene_id = None if scene.id is None else str(scene.id)
            scenes.append(_Line(scene_id, [str(label) for label in scene.labels or ()], scene.texts or []))
        return scenes

    def _check_extra_keys(self, scene: _Line, line: bytes, line_number: int) -> None:
        """Raise ComodalError if a key that is not native seems to replace `labels` or `texts`."""
        record = decode_json_line(RECORD_DECODER, line, self._path, line_number)
        extra_keys = tuple(key for key in record if key not in SCENE_SCHEMA)
        missing_keys = tuple(key for key in SCENE_COLUMN_NAMES if getattr(scene, key) is None)
        if not extra_keys or (extra_keys, missing_keys) in self._accepted_keys:
            return
        location = f"{self._path}, line {line_number}"
        for missing_key in missing_keys:
            if similar_key := find_similar_column(extra_keys, SCENE_COLUMN_NAMES[missing_key]):
                raise ComodalError(f"{location}: unknown key {similar_key!r}; did you mean {missing_key!r}?")
        if len(missing_keys) == len(SCENE_COLUMN_NAMES):
            raise ComodalError(f"{location} has {extra_keys[0]!r}, but neither 'labels' nor 'texts'; add one")
        self._accepted_keys.add((extra_keys, missing_keys))
        if self._log_extra_keys:
            log.info(f"{self._path.name}: only id, labels and texts are read, and not {extra_keys[0]!r}")
            self._log_extra_keys = False
