"""Assigning the columns of a table, or the keys of a dict, to the fields of a scene."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import polars as pl

from comodal.data.columns import (
    ID_COLUMN_NAMES,
    LABEL_COLUMN_NAMES,
    PRIMARY_ID_COLUMN_NAMES,
    TEXT_COLUMN_NAMES,
    find_column,
    find_similar_column,
    is_index_column,
    normalize_column_name,
)
from comodal.errors import ComodalError
from comodal.io.options import SceneReadOptions
from comodal.io.scenes.labels import BINARY_DIGITS
from comodal.io.scenes.tabular.ids import (
    find_id_qualifier,
    find_index_column,
    is_identifying_index,
    is_provenance_column,
)
from comodal.io.tables.cells import parse_strings
from comodal.io.tables.nested_columns import find_nested_names
from comodal.io.tables.table import Table

SCENE_LABEL_NAMES = (*LABEL_COLUMN_NAMES, "label_name")  # the last is Open Images'
CONFIDENCE_COLUMN_NAMES = ("confidence", "confidences", "conf", "confidence (%)", "confidence %", "scores")
VERDICT_COLUMN_NAMES = ("answer", "verdict", "decision", "judgement", "judgment", "review", "review_status")
VERDICTS = {
    **dict.fromkeys(("accept", "accepted", "approve", "approved", "correct"), True),
    **dict.fromkeys(("reject", "rejected", "incorrect", "ignore", "ignored", "skip", "skipped"), False),
}
# In a column of one of these names, yes and no are verdicts too.
BOOLEAN_VERDICT_COLUMN_NAMES = ("accept", "accepted", "approved", "is_correct", "verdict")
BOOLEAN_VERDICTS = {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}
# -1 is absent in CelebA, and unlabelled in other data sets.
ONE_HOT_VALUES = [*BINARY_DIGITS, "-1", "-1.0"]

FILE_COLUMN_NAMES = ("file_name", "image_name", "image_path", "image")
_NUMBERED_NAME = re.compile(r"([a-z]+)\.?([0-9]*)")
_PATTERN_NAME = re.compile(r"\*|\^.*\$")  # polars reads such a name as a selection of columns
_MAX_LISTED_COLUMNS = 8


class ColumnFinder:
    """Assigns a table's columns, or a dict's keys, to fields. A column gets at most one field.

    Attributes:
        unclaimed: the columns that have no field yet.
    """

    def __init__(self, columns: Sequence[str], location: str) -> None:
        self.unclaimed = list(columns)
        self._location = location

    def claim(self, names: Sequence[str | None], exclude: Collection[str] = ()) -> str | None:
        """Remove and return the unclaimed column that has the first of `names`, or return None."""
        requested = list(filter(None, names))
        candidates = [column for column in self.unclaimed if column not in exclude] if requested else []
        try:
            column = find_column(candidates, requested)
        except ComodalError as error:
            raise ComodalError(f"{self._location}: {error}") from error
        if column is not None:
            self.unclaimed.remove(column)
        return column

    def claim_numbered(self, names: Sequence[str]) -> list[str]:
        """Remove and return the columns of the first of `names` that has any: caption, caption_1..."""
        matches = {
            column: _NUMBERED_NAME.fullmatch(normalize_column_name(column)) for column in self.unclaimed
        }
        stems = {column: match[1] for column, match in matches.items() if match}
        for name in map(normalize_column_name, names):
            if columns := [column for column, stem in stems.items() if stem == name]:
                find_column(columns, [name])  # raises for two columns of one name
                self.unclaimed = [column for column in self.unclaimed if column not in columns]
                return columns
        return []

    def claim_scene_columns(self, options: SceneReadOptions) -> tuple[str | None, list[str], list[str]]:
        """Return the requested id column, and the requested or conventional label and text columns.

        A requested column that is absent is not an error here, because another input may have it.
        """
        label_column = self.claim([options.label_column])
        text_columns = list(filter(None, [self.claim([name]) for name in options.text_columns]))
        id_column = self.claim([options.id_column])
        try:
            label_columns = [label_column] if label_column else self.claim_numbered(SCENE_LABEL_NAMES)
            return id_column, label_columns, text_columns or self.claim_numbered(TEXT_COLUMN_NAMES)
        except ComodalError as error:
            raise ComodalError(f"{self._location}: {error}") from error


@dataclass
class SceneColumns:
    """The columns of a table by what they hold. A name may be dotted, for a field inside a column.

    Attributes:
        qualifier: a column of directories or splits, if equal ids occur in several of them.
        index: an unnamed index that is not the id. Where it restarts, two tables were appended.
        one_hot: columns of 0 and 1, each named after a label.
        verdict: a column that accepts or rejects each row.
    """

    id: str | None
    labels: list[str]
    texts: list[str]
    file: str | None = None
    qualifier: str | None = None
    index: str | None = None
    one_hot: list[str] = field(default_factory=list)
    confidence: str | None = None
    verdict: str | None = None
    unread: list[str] = field(default_factory=list)

    def list_read_columns(self) -> list[str]:
        scalar_columns = filter(
            None, [self.id, self.qualifier, self.file, self.index, self.confidence, self.verdict]
        )
        return list(dict.fromkeys([*scalar_columns, *self.labels, *self.one_hot, *self.texts]))


def find_scene_columns(
    table: Table, options: SceneReadOptions, class_columns: Sequence[str], *, allow_one_hot: bool
) -> SceneColumns:
    """Identify the columns of `table`, or raise ComodalError if it has neither labels nor text.

    `class_columns` are the columns that the table's metadata declares as class labels.
    """
    nested_names = find_nested_names(table.columns, [*options.columns, *class_columns])
    finder = ColumnFinder([*table.columns, *dict.fromkeys(nested_names)], table.name)
    columns = SceneColumns(*finder.claim_scene_columns(options))
    non_scalar = [
        name for name, dtype in table.schema.items() if dtype.is_nested() or dtype in (pl.Binary, pl.Object)
    ]
    if not columns.labels and len(class_columns) == 1:
        columns.labels = list(filter(None, [finder.claim(class_columns)]))
    if not columns.labels and {"accept", "answer"} <= set(finder.unclaimed):  # Prodigy's choice interface
        finder.unclaimed.remove("accept")
        columns.labels = ["accept"]
    _assign_id_column(table, finder, columns, non_scalar)
    columns.file = finder.claim(FILE_COLUMN_NAMES, non_scalar)
    columns.verdict = _claim_verdict_column(table, finder, non_scalar)
    if columns.labels:
        columns.confidence = finder.claim(CONFIDENCE_COLUMN_NAMES)
    if len(columns.labels) > 1 and _find_binary_columns(table, columns.labels) == columns.labels:
        columns.one_hot, columns.labels = columns.labels, []
    elif allow_one_hot and not columns.labels:
        candidates = [name for name in finder.unclaimed if name in table.schema and name not in non_scalar]
        columns.one_hot = _find_one_hot_columns(table, candidates, has_text=bool(columns.texts))
    roots = {name.partition(".")[0] for name in columns.list_read_columns()}
    ignored = {*columns.one_hot, *nested_names, *roots, find_index_column(table)}
    columns.unread = [name for name in finder.unclaimed if name not in ignored]
    _check_unread_columns(table, columns)
    return columns


def _assign_id_column(
    table: Table, finder: ColumnFinder, columns: SceneColumns, non_scalar: list[str]
) -> None:
    id_names = [*PRIMARY_ID_COLUMN_NAMES, *table.named_index_columns, *ID_COLUMN_NAMES]
    provenance_columns: list[str] = []
    while not columns.id and (column := finder.claim(id_names, non_scalar)):
        if is_provenance_column(table, column):
            provenance_columns.append(column)
        else:
            columns.id = column
    finder.unclaimed += provenance_columns
    if columns.id and columns.id in table.schema:
        columns.id, columns.qualifier = find_id_qualifier(table, columns.id)
        finder.unclaimed = [name for name in finder.unclaimed if name not in (columns.id, columns.qualifier)]
    index_column = find_index_column(table)
    if columns.id and columns.id != index_column:
        columns.index = index_column
    elif index_column is not None and not columns.id and is_identifying_index(table, index_column):
        columns.id = index_column


def _read_distinct_values(table: Table, columns: Sequence[str]) -> dict[str, set[str]]:
    """Return the values of scalar `columns` in the first batch, in lower case."""
    rows = next(table.batches(columns), None) if columns else None
    if rows is None:
        return {}
    distinct = {
        column: parse_strings(table, rows, column).drop_nulls().unique().head(20) for column in columns
    }
    return {column: set(values.str.to_lowercase()) for column, values in distinct.items()}


def _claim_verdict_column(table: Table, finder: ColumnFinder, non_scalar: list[str]) -> str | None:
    boolean_names = set(map(normalize_column_name, BOOLEAN_VERDICT_COLUMN_NAMES))
    names = {*map(normalize_column_name, VERDICT_COLUMN_NAMES), *boolean_names, "status"}
    candidates = [name for name in finder.unclaimed if normalize_column_name(name) in names]
    scalar_candidates = [name for name in candidates if name not in non_scalar]
    for column, values in _read_distinct_values(table, scalar_candidates).items():
        name = normalize_column_name(column)
        if name == "status":
            if values & {"reject", "rejected"} and values & {"accept", "accepted", "approved"}:
                raise ComodalError(
                    f"{table.name}: the column {column!r} accepts and rejects rows, or what they describe; "
                    "rename it to 'verdict' to leave out the rejected labels, or to another name to keep them"
                )
            continue
        vocabulary = VERDICTS.keys() | (BOOLEAN_VERDICTS.keys() if name in boolean_names else set())
        # A few other values are reported by row later. More of them are answers or reviews.
        if len(values & vocabulary) > len(values - vocabulary):
            return finder.claim([column])
    return None


def _find_binary_columns(table: Table, columns: Sequence[str]) -> list[str]:
    scalar_columns = [column for column in columns if not table.schema[column].is_nested()]
    values_by_column = _read_distinct_values(table, scalar_columns)
    return [column for column, values in values_by_column.items() if values and values <= set(ONE_HOT_VALUES)]


def _find_one_hot_columns(table: Table, unclaimed: Sequence[str], *, has_text: bool) -> list[str]:
    """Return the columns of 0 and 1 if there are several. Beside text, they must be most of the others."""
    candidates = [
        column for column in unclaimed if not (is_index_column(column) or _PATTERN_NAME.fullmatch(column))
    ]
    if len(candidates) < 2:
        return []
    binary_columns = _find_binary_columns(table, candidates)
    is_one_hot = len(binary_columns) > 1 and (not has_text or 2 * len(binary_columns) > len(candidates))
    return binary_columns if is_one_hot else []


def format_column_names(columns: Sequence[str]) -> str:
    listing = ", ".join(repr(column[:30]) for column in columns[:_MAX_LISTED_COLUMNS])
    return listing + (", ..." if len(columns) > _MAX_LISTED_COLUMNS else "")


def _check_unread_columns(table: Table, columns: SceneColumns) -> None:
    """Raise ComodalError if there is nothing to read, or a column name seems misspelt."""
    has_labels = bool(columns.labels or columns.one_hot)
    if not (has_labels or columns.texts):
        detail = f", only {format_column_names(columns.unread)}" if columns.unread else ""
        hint = "; if it has no header, pass --no-header and their numbers" if table.delimiter else ""
        raise ComodalError(
            f"{table.path} has no column of labels or of text{detail}; "
            f"name one with --label-column or --text-column{hint}"
        )
    for kind, is_found, names in (
        ("label", has_labels, SCENE_LABEL_NAMES),
        ("text", columns.texts, TEXT_COLUMN_NAMES),
    ):
        if not is_found and (similar_column := find_similar_column(columns.unread, names)):
            raise ComodalError(
                f"{table.path} has no {kind} column, but has {similar_column!r}; "
                f"rename it, or pass --{kind}-column"
            )
