"""Label Studio's JSON and JSON-MIN exports, as a table with one row a task.

Each data field and each control is a column, which the column options can select. `labels` combines the
labelling controls, and `texts` the text areas and text fields. Predictions, drafts and cancelled
annotations are not read.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

import msgspec
import polars as pl

from comodal.data.columns import LABEL_COLUMN_NAMES, TEXT_COLUMN_NAMES, normalize_column_name
from comodal.io.files import read_head
from comodal.io.options import SceneReadOptions
from comodal.io.scenes.table import SceneTable
from comodal.io.tables.json_records import decode_json_file
from comodal.io.tables.reader import open_table

_ANNOTATIONS_KEY = re.compile(rb'"(annotations|completions)"\s*:\s*\[')
_RESULT_KEY = re.compile(rb'"(from_name|was_cancelled|completed_by)"\s*:')
_MIN_KEYS = (b'"annotation_id"', b'"annotator"', b'"lead_time"')
_METADATA_FIELDS = {"annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement"}
_MEDIA_FIELDS = ("image", "img", "image_url", "audio", "video", "captioning", "ocr", "url")
# JSON-MIN writes a single choice as a bare string. These are the control names in the built-in templates.
_LABEL_FIELDS = (*LABEL_COLUMN_NAMES, "choice", "choices", "sentiment")

# A string, or a taxonomy's path from its root.
type _Value = str | tuple[str, ...]


class _Result(msgspec.Struct, gc=False):
    from_name: str = ""  # a relation between regions has none
    value: dict[str, object] = {}


class _Annotation(msgspec.Struct, gc=False):
    result: list[_Result] = []
    was_cancelled: bool = False
    skipped: bool = False


class _Task(msgspec.Struct, gc=False):
    data: dict[str, object]
    id: int | str | None = None
    annotations: list[_Annotation] = []
    completions: list[_Annotation] = []  # the key before version 1.0


class LabelStudioFile(SceneTable):
    """An export of one project. Its task ids are local, so other inputs match its media files first."""

    format_name = "label-studio"
    has_local_ids = True

    @classmethod
    def detect(cls, path: Path, head: bytes) -> bool:
        return head.startswith(b"[") and (is_full_export(head) or _is_min_export(head))

    @classmethod
    def open_file(cls, path: Path, options: SceneReadOptions) -> SceneTable:
        tasks = _TaskTable()
        if is_full_export(read_head(path)):
            tasks.add_full_export(decode_json_file(path, list[_Task]))
        else:
            tasks.add_min_export(decode_json_file(path, list[dict[str, object]]))
        table = open_table(tasks.build_frame(), name=str(path))
        table.path, table.format_name = path, "Label Studio"
        export = cls(table, options)
        if not (options.label_column or options.text_columns):
            export.columns.unread = [name for name in export.columns.unread if not tasks.is_combined(name)]
        return export


def is_full_export(head: bytes) -> bool:
    return bool(_ANNOTATIONS_KEY.search(head) and _RESULT_KEY.search(head))


def _is_min_export(head: bytes) -> bool:
    return sum(key in head for key in _MIN_KEYS) > 1


class _TaskTable:
    """Collects the distinct values of each field of each task, over all its annotations."""

    def __init__(self) -> None:
        self._tasks: dict[str, dict[str, list[_Value]]] = defaultdict(dict)
        self._label_fields: set[str] = set()
        self._text_fields: set[str] = set()

    def add_full_export(self, tasks: list[_Task]) -> None:
        for index, task in enumerate(tasks):
            task_id = str(index if task.id is None else task.id)
            self._add_values(task_id, "id", [str(task.data.get("id", task_id))])
            for field, value in task.data.items():
                # A label in the imported data, such as a pre-annotation, is not an annotator's.
                is_label = normalize_column_name(field) in _LABEL_FIELDS
                self._add_values(task_id, f"data.{field}" if is_label else field, _list_scalars(value))
            for annotation in task.annotations + task.completions:
                if annotation.was_cancelled or annotation.skipped:
                    continue
                for result in annotation.result:
                    self._add_region(task_id, result.from_name, result.value)

    def add_min_export(self, records: list[dict[str, object]]) -> None:
        for index, record in enumerate(records):
            task_id = str(record.get("id", index))
            self._add_values(task_id, "id", [task_id])
            for field, value in record.items():
                if field in _METADATA_FIELDS:
                    continue
                if normalize_column_name(field) in _LABEL_FIELDS:
                    self._label_fields.add(field)
                self._add_values(task_id, field, _list_scalars(value))
                for region in value if isinstance(value, list) else [value]:
                    if isinstance(region, dict):
                        self._add_region(task_id, field, region)

    def _add_region(self, task_id: str, field: str, region: dict[str, object]) -> None:
        """Add one result's `value`. A text area's `text` is a list, and a labelled span's is a string."""
        for key, values in region.items():
            if not isinstance(values, list):
                continue
            if key == "text":
                self._text_fields.add(field)
            elif key in ("choices", "taxonomy") or key.endswith("labels"):
                self._label_fields.add(field)
            else:
                continue
            paths = [tuple(map(str, value)) for value in values if isinstance(value, list) and value]
            self._add_values(task_id, field, [*_list_scalars(values), *paths])

    def _add_values(self, task_id: str, field: str, values: Iterable[_Value]) -> None:
        for value in values:
            known_values = self._tasks[task_id].setdefault(field, [])
            if value not in known_values:
                known_values.append(value)

    def is_combined(self, field: str) -> bool:
        """Return whether `field` is part of the frame's column `labels` or `texts`."""
        return field in self._label_fields or self._is_text(field)

    def _is_text(self, field: str) -> bool:
        return field in self._text_fields or normalize_column_name(field) in TEXT_COLUMN_NAMES

    def build_frame(self) -> pl.DataFrame:
        fields = dict.fromkeys(field for task in self._tasks.values() for field in task)
        columns = {field: self._build_column(field) for field in fields}
        label_fields = [field for field in fields if field in self._label_fields]
        text_fields = list(filter(self._is_text, fields))
        frame = pl.DataFrame(columns, dict.fromkeys(fields, pl.List(pl.String)))
        combined_fields = {"labels": label_fields, "texts": text_fields}
        combined = {name: pl.concat_list(sources) for name, sources in combined_fields.items() if sources}
        scalar_fields = [
            field
            for field in fields
            if field == "id"
            or (field not in label_fields + text_fields and max(map(len, columns[field])) < 2)
        ]
        frame = frame.with_columns(**combined)
        frame = frame.with_columns(pl.col(field).list.first() for field in scalar_fields)
        media_field = next((field for field in _MEDIA_FIELDS if field in scalar_fields), None)
        if media_field and "file_name" not in fields:
            paths = [url and _convert_url(url) for url in frame[media_field]]
            frame = frame.with_columns(file_name=pl.Series(paths, dtype=pl.String))
        return frame

    def _build_column(self, field: str) -> list[list[str]]:
        """Return each task's strings. A taxonomy's path becomes its leaf, unless another path shares it."""
        cells = [task.get(field, []) for task in self._tasks.values()]
        paths = {value for cell in cells for value in cell if isinstance(value, tuple)}
        leaf_counts = Counter(path[-1] for path in paths)
        names = {path: path[-1] if leaf_counts[path[-1]] == 1 else "/".join(path) for path in paths}
        return [[value if isinstance(value, str) else names[value] for value in cell] for cell in cells]


def _list_scalars(value: object) -> Iterator[str]:
    """Yield a string or a number, or each one in a list, as a string."""
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str | int | float) and item != "":
            yield str(item)


def _convert_url(url: str) -> str:
    """Return the path of a media file, without local storage's prefix or a signed URL's query."""
    return unquote(url.rpartition("/local-files/?d=")[2].partition("?")[0])
