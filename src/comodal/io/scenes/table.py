"""Scenes from a table of ids, labels and text: a file or a frame.

Open Images, Localized Narratives, Hugging Face data sets, and Prodigy's and Label Studio's exports are such
tables.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl
from xxhash import xxh3_64_hexdigest

from comodal.data.columns import ID_COLUMN_NAMES, TEXT_COLUMN_NAMES, normalize_column_name
from comodal.data.scenes import IMAGE_COLUMN
from comodal.io.options import LABEL_SEPARATOR, MIN_CONFIDENCE, SceneReadOptions
from comodal.io.scenes.base import (
    HAS_LABELS,
    HAS_TEXTS,
    SceneInput,
)
from comodal.io.scenes.labels import (
    find_distinct_labels,
    is_label_code,
)
from comodal.io.scenes.tabular.columns import (
    SCENE_LABEL_NAMES,
    find_scene_columns,
    format_column_names,
)
from comodal.io.scenes.tabular.ids import (
    RowCounter,
    check_fused_row_count,
    check_ids_are_not_provenance,
    check_ids_do_not_restart,
    parse_ids,
)
from comodal.io.scenes.tabular.rows import RowReader
from comodal.io.tables.cells import parse_string_lists
from comodal.io.tables.nested_columns import parse_class_names, read_nested_batches
from comodal.io.tables.reader import open_table
from comodal.io.tables.table import ROW_NUMBER, Table
from comodal.outputs import StrPath
from comodal.progress import log
from comodal.storage import JsonObject, SourceFile

if TYPE_CHECKING:
    from narwhals.typing import IntoFrame


def open_scene_table(source: StrPath | IntoFrame, options: SceneReadOptions) -> Table:
    expected = [*options.columns, *ID_COLUMN_NAMES, *SCENE_LABEL_NAMES, *TEXT_COLUMN_NAMES]
    return open_table(source, expected=expected, options=options)


class SceneTable(SceneInput):
    """A table whose id, label and text columns have been identified.

    Args:
        metadata: Hugging Face's description of the columns, if `table` does not carry it.
        allow_one_hot: whether columns of 0 and 1 may be the labels.
    """

    format_name = "table"

    def __init__(
        self,
        table: Table,
        options: SceneReadOptions,
        *,
        metadata: bytes | None = None,
        allow_one_hot: bool = True,
    ) -> None:
        super().__init__(table.path, options)
        self.table = table
        self.class_names = parse_class_names(metadata or getattr(table, "metadata", {}).get("huggingface"))
        self.columns = find_scene_columns(table, options, list(self.class_names), allow_one_hot=allow_one_hot)
        if self.columns.verdict and self.columns.labels and self.columns.texts and not self.columns.id:
            # Each row judges one label of a text, so the text identifies the scene.
            self.columns.id = self.columns.texts[0]
        if "labelled_by" in table.schema and options.min_confidence == MIN_CONFIDENCE:
            self.columns.confidence = None  # `detect` has applied the threshold that the user chose
        self.marks_rejected_labels = self.is_complete and bool(
            self.columns.verdict or self.columns.confidence
        )
        self.uses_names = bool(options.names) and self._has_label_codes()

    @classmethod
    def detect(cls, path: Path, head: bytes) -> bool:
        """Accept any file. The table reader reports one that it cannot parse."""
        return True

    @classmethod
    def open_file(cls, path: Path, options: SceneReadOptions) -> SceneTable:
        return cls(open_scene_table(path, options), options)

    @property
    def id_column(self) -> str | None:
        return self.columns.id

    @cached_property
    def content_flags(self) -> int:
        has_labels = bool(self.columns.labels or self.columns.one_hot)
        return HAS_LABELS * has_labels | HAS_TEXTS * bool(self.columns.texts)

    @property
    def is_complete(self) -> bool:
        """Whether the table has both labels and text."""
        return self.content_flags == HAS_LABELS | HAS_TEXTS

    def describe(self) -> JsonObject:
        columns = self.columns
        return super().describe() | {
            "format": f"table ({self.table.format_name})",
            "id_column": columns.id,
            "label_columns": columns.labels or columns.one_hot,
            "text_columns": columns.texts,
            "other_columns": list(
                filter(None, [columns.qualifier, columns.file, columns.confidence, columns.verdict])
            ),
            "unread_columns": columns.unread,
        }

    def log_columns(self) -> None:
        """Report which columns are read, unless that is all of them under their conventional names."""
        unread = f"; not read: {format_column_names(self.columns.unread)}" if self.columns.unread else ""
        if unread or self.columns.one_hot:
            log.info(f"{self.path.name}: {self._describe_columns()}{unread}")

    def hash_content(self) -> SourceFile:
        header_hash = xxh3_64_hexdigest(repr(sorted(self.table.columns)).encode())
        return replace(super().hash_content(), layout=header_hash, reading=self._describe_columns())

    def read_ids(self) -> Iterator[pl.Series]:
        assert self.id_column
        qualifier = self.columns.qualifier
        for rows in read_nested_batches(self.table, list(filter(None, [self.id_column, qualifier]))):
            yield parse_ids(self.table, rows, self.id_column, qualifier)

    def check_grouping(self, row_count: int, scene_count: int) -> None:
        if row_count == scene_count or not self.id_column:
            return
        # One Open Images photo often has ten labels.
        is_open_images = "labelname" in map(normalize_column_name, self.columns.labels)
        is_confirmed = normalize_column_name(self.options.id_column or "") == normalize_column_name(
            self.id_column
        )
        if not (is_confirmed or is_open_images):
            check_fused_row_count(self.table, self.id_column, row_count, scene_count)
            if self.is_complete:
                check_ids_are_not_provenance(
                    self.table, self.id_column, row_count / scene_count, self.read_batches()
                )
            if self.is_complete and not self.table.section_starts:
                check_ids_do_not_restart(self.table, self.id_column, self.read_batches())
        log.info(f"{self.path.name}: {row_count:,} rows became {scene_count:,} scenes, by {self.id_column!r}")

    def read_rows(self, *, unique_labels: bool = False) -> Iterator[pl.DataFrame]:
        """Yield each row as a scene, in frames of `SCENE_SCHEMA`. This is for a table that needs no join."""
        labels = pl.col("labels").list.unique(maintain_order=True) if unique_labels else pl.col("labels")
        image_column = {IMAGE_COLUMN: "file"} if self.id_column and self.columns.file else {}
        return (batch.select("id", labels, "texts", **image_column) for batch in self.read_batches())

    def read_batches(self) -> Iterator[pl.DataFrame]:
        return (batch for _, batch in self._read_sections(mark_rejected=False))

    def read_sections(self) -> Iterator[tuple[int, pl.DataFrame]]:
        return self._read_sections(mark_rejected=self.marks_rejected_labels)

    def read_numbered_sections(self) -> Iterator[tuple[int, pl.DataFrame]]:
        """Like `read_sections`, with the further column `ROW_NUMBER`."""
        return self._read_sections(mark_rejected=False, extra_columns=[ROW_NUMBER])

    def _read_sections(
        self, *, mark_rejected: bool, extra_columns: Sequence[str] = ()
    ) -> Iterator[tuple[int, pl.DataFrame]]:
        reader = RowReader(self, self.table, self.columns, self.class_names, mark_rejected=mark_rejected)
        index_counter = RowCounter()
        for rows in read_nested_batches(self.table, self.columns.list_read_columns()):
            sections = self.table.get_section_indices(rows).cast(pl.Int64)
            if self.columns.index:
                sections += index_counter.assign_runs(rows[self.columns.index])
            batch = reader.convert_rows(rows).with_columns(
                *map(rows.get_column, extra_columns), section=sections
            )
            if self.id_column:
                batch = batch.drop_nulls("id")
            if sections[0] == sections[-1]:
                yield sections[0], batch.drop("section")
            else:
                for (section,), part in batch.partition_by(
                    "section", as_dict=True, include_key=False
                ).items():
                    yield section, part
        reader.finish()

    def _has_label_codes(self) -> bool:
        if not self.columns.labels:
            return False
        column = self.columns.labels[0]
        for rows in read_nested_batches(self.table, [column]):
            labels = find_distinct_labels(
                parse_string_lists(self.table, rows, column, self.options.label_separator)
            )
            if labels:
                return any(is_label_code(label.partition(",")[0]) for label in labels)
        return False

    def _describe_columns(self) -> str:
        """Return which columns are read. Models store this text and compare it, so it must not change."""
        fields = [("ids", self.id_column), *(("labels", column) for column in self.columns.labels)]
        fields += [("text", column) for column in sorted(self.columns.texts)]
        descriptions = [f"{field} from {column!r}" for field, column in fields if column]
        if self.columns.one_hot:
            descriptions.append(
                f"labels from the one-hot columns {format_column_names(self.columns.one_hot)}"
            )
        if self.columns.labels and self.options.label_separator != LABEL_SEPARATOR:
            descriptions.append(f"labels split at {self.options.label_separator!r}")
        return ", ".join(descriptions)
