"""Reading the accepted rows of a table of fixes, which a spreadsheet may have changed."""

from typing import NamedTuple

import polars as pl

from comodal.data.columns import find_column
from comodal.errors import ComodalError
from comodal.io.inputs import TableLike
from comodal.io.tables.cells import build_cell_error, parse_numbers, parse_strings
from comodal.io.tables.reader import open_table
from comodal.io.tables.table import ROW_NUMBER, Table
from comodal.progress import log

TEXT_SEPARATOR = " | "  # between a scene's texts in the column text
MAX_FIX_TEXT_LENGTH = 16_000  # an Excel cell holds 32,767 UTF-16 code units
_COLUMNS = ("id", "action", "label", "new_label", "score", "text", "accept", "file")
# With the words that Excel writes for TRUE and FALSE in some other languages.
_ACCEPTED = (
    *("yes", "y", "true", "1", "x", "ok", "accept", "✓", "✔", "ja", "oui", "si", "sí", "sim", "да"),
    *("wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar", "prawda", "истина"),
)
_REJECTED = (
    *("no", "n", "false", "0", "-", "reject", "nein", "non", "não", "nee", "нет"),
    *("falsch", "faux", "falso", "onwaar", "fałsz", "ложь"),
)
_SUBJECT_COLUMNS = ("file", "id", "text", "label")
_SCORE_ROUNDING = 0.02
_RENAME_ACTIONS = ("rename", "merge")


class Fix(NamedTuple):
    """One change. `label` is None to add `new_label`, and `new_label` is None to remove `label`.

    Attributes:
        location: its file and row, for messages.
        id: the scene, or None to replace `label` in every scene.
        text, file: the scene's text and file when it was audited, if the table has them.
        is_exact: the labels are arguments, which no spreadsheet has changed.
    """

    location: str
    id: str | None
    label: str | None
    new_label: str | None
    text: str | None = None
    file: str | None = None
    is_exact: bool = False


def read_fixes(source: TableLike, min_score: float | None) -> list[Fix]:
    """Return the rows marked in `accept`, and those that reach `min_score` unless `accept` rejects them."""
    if min_score is not None and not 0 <= min_score <= 1:
        raise ComodalError(f"min_score must be from 0 to 1, got {min_score}")
    table = open_table(source, expected=_COLUMNS, name="the fixes")
    columns = {name: column for name in _COLUMNS if (column := find_column(table.columns, [name]))}
    for name in ("id", "action", "label", "accept" if min_score is None else "score"):
        if name not in columns:
            hint = ", or pass --min-score" if name == "accept" else ""
            raise ComodalError(
                f"{table.name} has no column {name!r}; add it as `audit --fixes` writes it{hint}"
            )
    rows = table.read(list(columns.values()))
    is_selected = _parse_verdicts(table, rows, columns.get("accept"))
    if min_score is not None:
        scores = pl.Series(parse_numbers(table, rows, [columns["score"]])[:, 0], nan_to_null=True)
        for row_index in ((scores < 0) | (scores > 1)).arg_true().head(1):
            problem = "is not from 0 to 1; a spreadsheet may have dropped its decimal point"
            raise build_cell_error(table, rows, columns["score"], row_index, problem)
        is_chosen = _mask_best_alternatives(table, rows, columns, scores, is_selected)
        is_selected = is_selected.fill_null(is_chosen & (scores >= min_score))
    rows = rows.filter(is_selected)
    log.info(f"{table.path.name}: {rows.height:,} of {len(is_selected):,} fixes are accepted")
    cells = pl.DataFrame({name: parse_strings(table, rows, column) for name, column in columns.items()})
    locations = map(table.format_location, rows[ROW_NUMBER])
    return [
        _parse_fix(location, row)
        for location, row in zip(locations, cells.iter_rows(named=True), strict=True)
    ]


def _mask_best_alternatives(
    table: Table, rows: pl.DataFrame, columns: dict[str, str], scores: pl.Series, verdicts: pl.Series
) -> pl.Series:
    """Return the mask of rows for which no other fix of the same label is marked or scores higher.

    The audit lists several replacements for a label, whose scores add up to at most 1. Other rows about one
    label are not such alternatives, so they all stay in the mask, and contradict each other.
    """
    keys = {name: parse_strings(table, rows, columns[name]) for name in _SUBJECT_COLUMNS if name in columns}
    frame = pl.DataFrame(keys).with_columns(score=scores, verdict=verdicts)
    rank = pl.when(pl.col("verdict").is_null()).then("score").when("verdict").then(2)
    are_alternatives = pl.col("score").sum().over(list(keys)) <= 1 + _SCORE_ROUNDING
    is_best = rank.rank("ordinal", descending=True).over(list(keys)) == 1
    return frame.select(is_best | ~are_alternatives).to_series()


def _parse_verdicts(table: Table, rows: pl.DataFrame, column: str | None) -> pl.Series:
    """Return whether each row is accepted, or null where `column` is empty or absent."""
    if column is None:
        return pl.repeat(None, rows.height, dtype=pl.Boolean, eager=True)
    words = parse_strings(table, rows, column).str.to_lowercase().str.replace(r"[.,]0+$", "")
    meanings = dict.fromkeys(_ACCEPTED, True) | dict.fromkeys(_REJECTED, False)
    verdicts = words.replace_strict(meanings, default=None, return_dtype=pl.Boolean)
    for row_index in (verdicts.is_null() & words.is_not_null()).arg_true().head(1):
        raise build_cell_error(table, rows, column, row_index, "is unclear; write yes, no or nothing")
    return verdicts


def _parse_fix(location: str, row: dict[str, str | None]) -> Fix:
    """Convert one row. A `new_label` that the user typed beside `add` or `remove` is the label they want."""
    label, new_label = row["label"], row.get("new_label")
    action = (row["action"] or ("replace" if label and new_label else "")).lower()
    if action not in ("add", "remove", "replace", *_RENAME_ACTIONS):
        raise ComodalError(f"{location}: the action is {action!r}; write add, remove, replace or rename")
    scene_id = None if action in _RENAME_ACTIONS and row["id"] == "*" else row["id"]
    if scene_id is None and action not in _RENAME_ACTIONS:
        raise ComodalError(f"{location} has no id; add one, or write the action rename to change every scene")
    if action == "add":
        label, new_label = None, new_label or label
    if action != "add" and label is None:
        raise ComodalError(f"{location}: {action} needs a label; fill it in")
    if action != "remove" and new_label is None:
        raise ComodalError(
            f"{location}: {action} needs a {'label' if action == 'add' else 'new_label'}; fill it in"
        )
    return Fix(location, scene_id, label, new_label, row.get("text"), row.get("file"))
