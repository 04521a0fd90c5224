"""Turning label edits into changes to a table's rows, in the layout that the table has.

A row holds its labels as lists in one or more cells, as one-hot columns, or as a multi-hot list. In long
form a scene has a row for each label, so rows are added and deleted too.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from pkgutil import resolve_name

import polars as pl

from comodal.data.columns import normalize_column_name
from comodal.errors import ComodalError
from comodal.io.options import LABEL_SEPARATOR
from comodal.io.scenes.base import SceneInput
from comodal.io.scenes.editing.base import (
    NO_BOX_REASON,
    LabelEdit,
    LabelEditor,
    find_class_code,
    normalize_label,
)
from comodal.io.scenes.editing.list_cells import format_collection, has_objects, split_collection
from comodal.io.scenes.editing.unread_columns import find_varying_columns, has_geometry
from comodal.io.scenes.labels import BINARY_DIGITS
from comodal.io.scenes.tabular.columns import (
    BOOLEAN_VERDICTS,
    CONFIDENCE_COLUMN_NAMES,
    VERDICTS,
    SceneColumns,
)
from comodal.io.scenes.tabular.rows import RowReader
from comodal.io.tables.cells import parse_string_lists
from comodal.io.tables.editing.text import CellChanges, RowChanges
from comodal.io.tables.nested_columns import read_nested_batches
from comodal.io.tables.table import ROW_NUMBER, Table

_WRITERS = {
    "Parquet": "arrow:edit_parquet",
    "Arrow": "arrow:edit_arrow",
    "Excel": "excel:edit_workbook",
    "JSON": "text:edit_json_array",
    "JSON Lines": "text:edit_json_lines",
    "CSV": "text:edit_csv",
}
_BINARY_SPELLINGS = [("0", "1"), ("0.0", "1.0"), ("false", "true"), ("False", "True"), ("FALSE", "TRUE")]
_MAX_EXAMPLES = 20


@dataclass
class _Row:
    """A row of an edited scene.

    Attributes:
        cells: the row as text, by column.
        codes: for each label column, its labels as the file spells them. One-hot columns count as one.
        scores: the confidence of each of the first column's codes, if the row lists them.
        labels: the decoded labels that its confidence and verdict accept.
        changes: new cells, other than those of `codes` and `scores`.
    """

    number: int
    cells: dict[str, str | None]
    codes: list[list[str]]
    scores: list[str] | None
    labels: list[str]
    texts: list[str]
    changes: dict[str, str | None] = field(default_factory=dict)

    def copy(self) -> _Row:
        codes, scores = list(map(list, self.codes)), None if self.scores is None else list(self.scores)
        return replace(self, codes=codes, scores=scores, labels=list(self.labels), changes=dict(self.changes))


class TableEditor(LabelEditor):
    """The editor of a table, or of a native file read as one.

    Args:
        row_scenes: the `ROW_NUMBER` and the `scene_index` of each row.
    """

    def __init__(
        self,
        source: SceneInput,
        table: Table,
        columns: SceneColumns,
        class_names: dict[str, list[str]],
        row_scenes: pl.DataFrame,
    ) -> None:
        if nested := [column for column in columns.labels if column not in table.schema]:
            raise ComodalError(
                f"{table.path}: the labels are inside a column, as {nested[0]!r}, and cannot be fixed there; "
                "give them a column of their own"
            )
        self._table, self._columns, self._row_scenes = table, columns, row_scenes
        self._reader = RowReader(source, table, columns, class_names, mark_rejected=False)
        self._scene_indices = set(row_scenes["scene_index"])
        names = {normalize_column_name(column): column for column in table.columns}
        self._has_geometry = has_geometry(columns.unread)
        score_columns = (names.get(normalize_column_name(name)) for name in CONFIDENCE_COLUMN_NAMES)
        self._score_column = next(filter(None, score_columns), None)
        self._examples: dict[str, list[str]] = defaultdict(list)  # some cells of each column, to imitate
        self._codes: dict[str, str] = {}
        self._is_long_form = False

    @cached_property
    def _varying_columns(self) -> list[str]:
        return find_varying_columns(self._table, self._columns.unread, self._row_scenes)

    def check_addition(self, scene_index: int) -> str | None:
        if scene_index not in self._scene_indices:
            return f"{self._table.path.name} has no row for it"
        return NO_BOX_REASON if self._has_geometry else None

    def write(self, edits: Mapping[int, LabelEdit], target: Path) -> None:
        changes: dict[int, list[CellChanges]] = {}
        for scene_index, rows in self._read_rows(list(edits)).items():
            old_rows = {row.number: row.copy() for row in rows}
            changes |= {number: [] for number in old_rows}
            for row in self._edit_scene(rows, edits[scene_index]):
                changes[row.number].append(self._format_changes(row, old_rows[row.number]))
        write_table: Callable[[Table, RowChanges, Path], None]
        write_table = resolve_name(f"comodal.io.tables.editing.{_WRITERS[self._table.format_name]}")
        write_table(
            self._table, {number: copies for number, copies in changes.items() if copies != [{}]}, target
        )

    def _read_rows(self, scene_indices: list[int]) -> dict[int, list[_Row]]:
        """Return the rows of these scenes, and learn the layout from all rows."""
        columns, table = self._columns, self._table
        extra_columns = list(filter(None, [self._score_column, columns.verdict]))
        edited_columns = [*columns.labels, *columns.one_hot, *extra_columns]
        selected = self._row_scenes.filter(pl.col("scene_index").is_in(scene_indices))
        row_scenes = dict(selected.select(ROW_NUMBER, "scene_index").iter_rows())
        rows_by_scene: dict[int, list[_Row]] = defaultdict(list)
        first_labels, has_lists = [], False
        for batch in read_nested_batches(table, [*columns.list_read_columns(), *extra_columns]):
            scenes = self._reader.convert_rows(batch)
            first_labels.append(batch.select(ROW_NUMBER, label=scenes["labels"].list.first().hash()))
            has_lists |= bool((scenes["labels"].list.len() > 1).any())
            for column in edited_columns:
                self._collect_examples(batch[column])
            is_selected = batch[ROW_NUMBER].is_in(selected[ROW_NUMBER].implode())
            batch, scenes = batch.filter(is_selected), scenes.filter(is_selected)
            cells = zip(*(map(_to_text, batch[column].to_list()) for column in edited_columns), strict=True)
            fields = batch[ROW_NUMBER], cells, *self._parse_codes(batch), scenes["labels"].to_list()
            for *values, texts in zip(*fields, scenes["texts"].to_list(), strict=True):
                number, row_cells, codes, scores, labels = values
                cells_by_column = dict(zip(edited_columns, row_cells, strict=True))
                row = _Row(
                    number, cells_by_column, list(codes), scores, list(map(normalize_label, labels)), texts
                )
                rows_by_scene[row_scenes[number]].append(row)
        if (
            len(columns.labels) == 1
            and columns.id
            and not (has_lists or self._find_collections(columns.labels[0]))
        ):
            variants = (
                pl.concat(first_labels).join(self._row_scenes, ROW_NUMBER).unique(["scene_index", "label"])
            )
            is_numeric = table.schema[columns.labels[0]].is_numeric()
            is_judged = bool(columns.confidence or columns.verdict)
            self._is_long_form = variants.height > len(self._scene_indices) or is_numeric or is_judged
        return rows_by_scene

    def _collect_examples(self, cells: pl.Series) -> None:
        """Keep the longest cells near the start of the column: they show the most of their notation."""
        if len(self._examples[cells.name]) < _MAX_EXAMPLES:
            sample = self._examples[cells.name] + cells.drop_nulls().head(100 * _MAX_EXAMPLES).to_list()
            texts = sorted(dict.fromkeys(filter(None, map(_to_text, sample))), key=len, reverse=True)
            self._examples[cells.name] = texts[:_MAX_EXAMPLES]

    def _find_collections(self, column: str) -> list[str]:
        """Return the column's examples that are in brackets, if most are. Otherwise brackets are in names."""
        if self._table.schema[column].is_nested():
            return self._examples[column] or ["[]"]
        collections = list(filter(_is_collection, self._examples[column]))
        return collections if 2 * len(collections) >= len(self._examples[column]) else []

    def _parse_codes(self, batch: pl.DataFrame) -> tuple[list[Sequence[list[str]]], list[list[str] | None]]:
        """Return each row's `codes` and `scores`."""
        if batch.is_empty():
            return [], []
        if self._columns.one_hot:
            lists = [self._reader.parse_one_hot(batch)]
        else:
            lists = self._reader.parse_label_columns(batch)
            lists = [self._reader.decoder.expand_multi_hot(cells) for cells in lists]
        codes: list[Sequence[list[str]]] = list(zip(*(cells.to_list() for cells in lists), strict=True))
        column = self._score_column
        if not column or not (
            self._find_collections(column) or LABEL_SEPARATOR in "".join(self._examples[column])
        ):
            return codes, [None] * len(codes)
        scores = parse_string_lists(self._table, batch, column, LABEL_SEPARATOR).to_list()
        is_aligned = (len(values) == len(row[0]) for values, row in zip(scores, codes, strict=True))
        return codes, [
            values if aligned else None for values, aligned in zip(scores, is_aligned, strict=True)
        ]

    def _decode(self, code: str) -> str | None:
        label = code if self._columns.one_hot else self._reader.decoder.decode_label(code)
        return label and normalize_label(label)

    def _encode(self, label: str) -> str:
        if self._columns.one_hot:
            for column in self._columns.one_hot:
                if normalize_label(column) == label:
                    return column
            raise ComodalError(
                f"{self._table.path} has no one-hot column for {label!r}; add a column, or rename one"
            )
        if label not in self._codes:
            names, needs_code = self._reader.decoder.list_codes()
            has_code = needs_code or label in map(normalize_label, names.values())
            self._codes[label] = find_class_code(label, names, self._table.path) if has_code else label
        return self._codes[label]

    def _edit_scene(self, rows: list[_Row], edit: LabelEdit) -> list[_Row]:
        """Return the scene's new rows. A new row is a copy of another, and has its number."""
        if self._is_long_form and not self._has_geometry:
            return self._edit_long_form(rows, edit)
        for row in rows:
            self._replace_labels(row, edit.replacements)
        if self._is_long_form:  # each row is an object, and goes with its label
            return self._drop_emptied_rows(rows)
        # Where a scene's rows repeat its labels, each of them gets the new ones.
        receivers = (
            rows
            if all(row.labels == rows[0].labels for row in rows)
            else [max(rows, key=lambda row: len(row.labels))]
        )
        for row in receivers:
            for label in edit.additions:
                self._add_label(row, label)
        return rows

    def _edit_long_form(self, rows: list[_Row], edit: LabelEdit) -> list[_Row]:
        rows_by_code: dict[str | None, list[_Row]] = defaultdict(list)
        for row in rows:
            rows_by_code[next(iter(row.codes[0]), None)].append(row)
        groups = list(rows_by_code.values())
        # If each label has a row for each text, a label's rows can come and go without changing the texts.
        is_product = (
            len({tuple(sorted({text for row in group for text in row.texts})) for group in groups}) == 1
        )
        templates = [row.copy() for row in (groups[0] if is_product and rows[0].texts else rows[:1])]
        present = {label for row in rows for label in row.labels if label not in edit.replacements}
        replacements = dict(edit.replacements)
        # Merging deletes rows, so it requires a table of only the id, the label and the texts.
        can_merge = is_product and len(self._table.columns) <= len(self._columns.texts) + 2
        for label, new_label in edit.replacements.items():
            if new_label and any(label in row.labels for row in rows):
                if new_label in present and can_merge:
                    replacements[label] = None
                present.add(new_label)
        for row in rows:
            self._replace_labels(row, replacements)
        for label in edit.additions:
            unaccepted = [row for row in rows if not row.labels]
            receivers = [row for row in unaccepted if label in map(self._decode, row.codes[0])]
            receivers = receivers or [row for row in unaccepted if not any(map(self._decode, row.codes[0]))]
            if receivers and is_product:
                receivers = receivers[: len(templates)]
            elif not receivers:
                receivers = [row.copy() for row in templates]
                rows += receivers
                for row in receivers:
                    row.codes, row.labels = [[]], []
                    row.changes |= dict.fromkeys(self._varying_columns)
                    row.changes |= {} if is_product else dict.fromkeys(self._columns.texts)
            for row in receivers:
                self._add_label(row, label)
        return self._drop_emptied_rows(rows)

    def _drop_emptied_rows(self, rows: list[_Row]) -> list[_Row]:
        """Drop the rows that have lost their label, unless they hold the only copy of the scene or a text."""
        is_emptied = [bool(row.cells[self._columns.labels[0]]) and not row.codes[0] for row in rows]
        remaining = [row for row, emptied in zip(rows, is_emptied, strict=True) if not emptied]
        for row in compress(rows, is_emptied):
            if not remaining or not set(row.texts) <= {text for other in remaining for text in other.texts}:
                remaining.append(row)
        return remaining

    def _replace_labels(self, row: _Row, replacements: Mapping[str, str | None]) -> None:
        """Replace or remove the row's accepted labels in place. A merged label is listed once."""
        replacements = {label: replacements[label] for label in row.labels if label in replacements}
        listed = {label for label in row.labels if label not in replacements}
        row.labels = LabelEdit(replacements).apply(row.labels)
        for column_index, codes in enumerate(row.codes):
            for index, code in reversed(list(enumerate(codes))):
                if (label := self._decode(code)) not in replacements:
                    continue
                new_label = replacements[label]
                if new_label and (self._has_geometry or new_label not in listed):
                    codes[index] = self._encode(new_label)
                    listed.add(new_label)
                    continue
                if self._has_geometry and not self._is_long_form and len(codes) > 1:
                    location = self._table.format_location(row.number)
                    raise ComodalError(f"{location}: removing {label!r} would misalign the row's boxes")
                del codes[index]
                if row.scores and not column_index:
                    del row.scores[index]

    def _add_label(self, row: _Row, label: str) -> None:
        certainty = str(self._reader.confidence_scale or 1)
        if not row.labels and row.scores is None:  # accepting the row must not revive its rejected labels
            row.codes = [[] for _ in row.codes]
            row.changes |= self._format_acceptance(certainty)
        row.labels.append(label)
        listed_labels = list(map(self._decode, row.codes[0]))
        if row.scores and label in listed_labels:
            row.scores[listed_labels.index(label)] = certainty
        elif row.scores is not None:
            row.codes[0].append(self._encode(label))
            row.scores.append(certainty)
        else:
            next((codes for codes in row.codes if not codes), row.codes[-1]).append(self._encode(label))

    def _format_acceptance(self, certainty: str) -> dict[str, str | None]:
        """Return the confidence and the verdict of a row whose label is certain."""
        cells: dict[str, str | None] = {}
        if self._columns.confidence and normalize_column_name(self._columns.confidence) != "scores":
            cells[self._columns.confidence] = certainty
        if column := self._columns.verdict:
            verdicts = VERDICTS | BOOLEAN_VERDICTS
            cells[column] = next(
                (cell for cell in self._examples[column] if verdicts.get(cell.lower())), None
            )
        return cells

    def _format_changes(self, row: _Row, old_row: _Row) -> CellChanges:
        changes = dict(row.changes)
        if self._columns.one_hot:
            examples = [cell for column in self._columns.one_hot for cell in self._examples[column]]
            for column in set(row.codes[0]) ^ set(old_row.codes[0]):
                changes[column] = _format_binary(column in row.codes[0], [*self._examples[column], *examples])
            return changes
        for column, codes, old_codes in zip(self._columns.labels, row.codes, old_row.codes, strict=True):
            if codes != old_codes:
                if has_objects(row.cells[column] or ""):
                    raise ComodalError(
                        f"{self._table.format_location(row.number)}: the column {column!r} holds objects, "
                        "which cannot be fixed; export the labels as a list of names"
                    )
                changes[column] = self._format_list(
                    column, row, self._to_elements(column, codes), self._reader.separator
                )
        if self._score_column and row.scores is not None and row.scores != old_row.scores:
            changes[self._score_column] = self._format_list(
                self._score_column, row, row.scores, LABEL_SEPARATOR
            )
        return changes

    def _to_elements(self, column: str, codes: list[str]) -> list[str]:
        """Return `codes`, or the zeros and ones that stand for them if the lists are multi-hot."""
        width = self._reader.decoder.multi_hot_width
        if not width:
            return codes
        digits = re.findall(r"[\w.]+", " ".join(self._examples[column]))
        return [_format_binary(str(index) in codes, digits) for index in range(width)]

    def _format_list(self, column: str, row: _Row, elements: list[str], separator: str) -> str | None:
        old_cell, examples = row.cells[column] or "", self._find_collections(column)
        if examples or (old_cell.startswith('["') and _is_collection(old_cell)):
            return format_collection(elements, [old_cell] * _is_collection(old_cell) + examples)
        if any(separator in element for element in elements):
            return format_collection(elements, ["[]"])
        gaps = re.findall(rf" ?{re.escape(separator)} ?", "\0".join([old_cell, *self._examples[column]]))
        return (gaps[0] if gaps else separator).join(elements) or None


def _is_collection(cell: str) -> bool:
    """Return whether `cell` is a collection, and not a name in brackets such as "[unknown]"."""
    return split_collection(cell) is not None and not re.fullmatch(
        r"\[[^\W\d][^,'\"]*\]", cell.replace("np.", "'")
    )


def _to_text(value: object) -> str | None:
    """Return a typed cell as the text that a CSV file or JSON would have."""
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False, default=str)


def _format_binary(value: bool, examples: Sequence[str]) -> str:
    """Return 0 or 1 in the spelling of the first of `examples` that is one, or -1 as CelebA has."""
    example = next((cell for cell in examples if cell.lower() in BINARY_DIGITS), "0")
    spellings = next((pair for pair in _BINARY_SPELLINGS if example in pair), _BINARY_SPELLINGS[0])
    return "-1" if not value and "-1" in examples and "0" not in examples else spellings[value]
