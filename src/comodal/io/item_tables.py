"""Reading the tables about a view's items: which ones pair, and their class labels or groups."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, TypeIs

import polars as pl

from comodal.data.class_labels import DEFAULT_INDEX_COLUMN
from comodal.data.columns import (
    CLASS_COLUMN_NAMES,
    GROUP_COLUMN_NAMES,
    ITEM_ID_COLUMN_NAMES,
    WEIGHT_COLUMN_NAMES,
    find_column,
    is_index_column,
)
from comodal.data.ids import to_ids, to_series, to_strings
from comodal.errors import ComodalError, UnknownNameError
from comodal.io.tables.frames import FrameTable, is_frame
from comodal.io.tables.id_columns import (
    find_id_candidates,
    find_ids,
    find_integer_key_column,
    is_default_index,
    parse_ids,
)
from comodal.io.tables.reader import open_table, read_table
from comodal.io.tables.table import Table
from comodal.io.views.arrays import read_id_array
from comodal.outputs import StrPath

if TYPE_CHECKING:
    from narwhals.typing import IntoFrame

_NUMERIC_PAIR_COLUMN_NAMES = (*WEIGHT_COLUMN_NAMES, "grade")
_PAIR_ID_COLUMN_NAMES = ("query", "query_id", "item", "source", "target")
_OTHER_PAIR_COLUMN_NAMES = ("relevance", "relevant", "label", "rank", *_NUMERIC_PAIR_COLUMN_NAMES)
_MAX_MEAN_SPACES_PER_NAME = 2
_COLUMN_NAMES_BY_KIND = {"label": CLASS_COLUMN_NAMES, "group": GROUP_COLUMN_NAMES}


def read_pairs(source: object, view_names: Iterable[str] = (), *, name: str = "the pairs") -> pl.DataFrame:
    """Read id pairs with optional weights. Reading the result again returns an equal table.

    Args:
        source: a path, a frame, a list of (id, id) or (id, id, weight), or a dict from an id to its partner
            or partners. A file without a header has two id columns, and then the weights.
        view_names: names that the id columns may have.
        name: what messages call a source that is not a file.
    """
    id_names = (*view_names, *_PAIR_ID_COLUMN_NAMES)
    if isinstance(source, str | PathLike):
        table = _open_pair_file(source, (*id_names, *_OTHER_PAIR_COLUMN_NAMES))
    else:
        table = FrameTable(source if is_frame(source) else _build_pair_frame(source, name), name)
    numeric_columns = [
        column for column in (*_NUMERIC_PAIR_COLUMN_NAMES, "column_3") if column not in id_names
    ]
    pairs = read_table(table, numbers=numeric_columns)
    for column in table.named_index_columns:
        if pairs.width > 2 and column in pairs and not find_column([column], id_names):
            pairs = pairs.drop(column)
    if pairs.columns == ["column_1"]:
        # A bilingual dictionary has two words per line, separated by a space.
        words = to_strings(pairs.to_series()).str.extract_all(r"\S+")
        if (words.list.len() == 2).all():
            return pl.DataFrame({"column_1": words.list.first(), "column_2": words.list.last()})
    return pairs.rename({"column_3": "weight"}, strict=False) if "column_1" in pairs else pairs


def _open_pair_file(path: StrPath, expected: Sequence[str]) -> Table:
    table = open_table(path, expected=expected, headerless=True)
    if table.has_header or (batch := next(table.batches(), None)) is None:
        return table
    # A header without an expected name still has an unnamed index, or a word above the weights.
    *cells, _ = batch.row(0)
    is_header = None in cells[:2] or any(cell.isalpha() for cell in cells[2:] if cell)
    return open_table(path, expected=expected) if is_header else table


def _build_pair_frame(pairs: object, name: str) -> pl.DataFrame:
    """Convert a dict or a list of pairs to the columns `column_1`, `column_2` and `weight`."""
    if isinstance(pairs, Mapping):
        partner_lists = {key: value if _is_collection(value) else [value] for key, value in pairs.items()}
        pairs = [(key, partner) for key, partners in partner_lists.items() for partner in partners]
    elif hasattr(pairs, "tolist"):
        pairs = pairs.tolist()
    rows = [tuple(pair) if _is_collection(pair) else () for pair in pairs] if _is_collection(pairs) else []
    if not rows or not set(map(len, rows)) <= {2, 3}:
        raise ComodalError(f"give {name} as a table, or as a list of (id, id) or (id, id, weight)")
    weighted_rows = [row if len(row) == 3 else (*row, 1.0) for row in rows]
    left_ids, right_ids, weights = zip(*weighted_rows, strict=True)
    return pl.DataFrame({"column_1": left_ids, "column_2": right_ids, "weight": weights}, strict=False)


def _is_collection(value: object) -> TypeIs[Iterable[object]]:
    return isinstance(value, Iterable) and not isinstance(value, str)


def read_labels(
    source: object, *, kind: str = "label", id_column: str | None = None, label_column: str | None = None
) -> pl.DataFrame:
    """Read class labels or groups, as `data.class_labels` takes them. Reading the result again is a no-op.

    Args:
        source: a path, a frame, a dict or a pandas Series from id to label, or a sequence in item order.
        kind: "label" or "group", which decides the conventional column names.
        id_column: the id column, if it exists. The option may be meant only for the views' files.
        label_column: the column of labels or groups, if it has no conventional name.
    """
    if isinstance(source, pl.DataFrame) and _is_label_table(source):
        if source.columns[0] == DEFAULT_INDEX_COLUMN:
            return source
        label_column = label_column and (find_column(source.columns, [label_column]) or "label")
    column_names = _COLUMN_NAMES_BY_KIND[kind] if label_column is None else (label_column,)
    if isinstance(source, str | PathLike):
        table = _open_label_file(source, column_names)
    else:
        table = FrameTable(_build_label_frame(source, column_names[0], f"the {kind}s"), f"the {kind}s")
    return _select_labels(table, kind, id_column, label_column)


def _is_label_table(frame: pl.DataFrame) -> bool:
    """Return whether `frame` has the schema that `read_labels` returns."""
    has_columns = frame.columns in (["label"], ["id", "label"], [DEFAULT_INDEX_COLUMN, "label"])
    return has_columns and all(dtype == pl.String for dtype in frame.dtypes)


def _open_label_file(path: StrPath, column_names: Sequence[str]) -> Table:
    """Open a table or a .npy array. Without a header, the first of two columns holds the ids."""
    if Path(path).suffix.lower() == ".npy":
        return FrameTable(pl.DataFrame({column_names[0]: read_id_array(Path(path).expanduser())}), str(path))
    expected = (*ITEM_ID_COLUMN_NAMES, *column_names)
    table = open_table(path, expected=expected, headerless=True)
    if table.has_header:
        return table
    rows = read_table(table)
    last_column = rows.to_series(-1)
    # Classes recur, whereas a column name does not.
    starts_with_name = last_column.is_unique()[0] and not str(last_column[0]).isdigit()
    if rows.width > 2 or rows[0, 0] is None or starts_with_name:
        return open_table(path, expected=expected)
    rows.columns = ["id", column_names[0]][-rows.width :]
    return FrameTable(rows, table.name)


def _build_label_frame(labels: object, column: str, name: str) -> IntoFrame:
    """Return a frame unchanged, or convert a series, a dict or a sequence to a frame with `column`."""
    if is_frame(labels):
        return labels
    if hasattr(labels, "to_frame"):
        return labels.to_frame(name=column)
    if isinstance(labels, Mapping):
        frame = pl.DataFrame({"id": to_series(labels.keys()), column: to_series(labels.values())})
        # Row indices as keys are always ids, and sorted they cannot be mistaken for a shuffled table.
        return frame.sort(pl.col("id").cast(pl.Int64, strict=False), maintain_order=True)
    if not isinstance(labels, Iterable):
        raise ComodalError(f"{name} are {labels!r}; give a table, a dict by id, or one value for each item")
    return to_series(labels).to_frame(column)


def _select_labels(table: Table, kind: str, id_column: str | None, label_column: str | None) -> pl.DataFrame:
    """Return the label column of `table` as `label`, after its id column or default index if it has one."""
    rows = table.read()
    id_column = find_column(table.columns, [id_column]) if id_column else None
    id_columns = find_id_candidates(table.schema, table.name, id_column, table.named_index_columns)
    columns = [column for column in table.columns if not is_index_column(column)]
    if label_column is None:
        columns = [column for column in columns if column not in table.named_index_columns]
        column = find_column(columns, _COLUMN_NAMES_BY_KIND[kind]) or _infer_label_column(
            rows, columns, id_columns
        )
    elif (column := find_column(columns, [label_column])) is None:
        raise ComodalError(f"{table.name}: {UnknownNameError('label column', label_column, columns)}")
    if column is None:
        hint = "choose one with --label-column" if kind == "label" else f"name one {kind!r}"
        raise ComodalError(f"{table.name} has the columns {columns[:12]}; {hint}")
    labels = _normalize_labels(rows[column], table.name)
    columns.remove(column)
    id_columns = [candidate for candidate in id_columns if candidate != column]
    _, ids = find_ids(rows.get_column, id_columns, table.name, is_requested=id_column is not None)
    if ids is None and columns and columns[0] not in id_columns:
        ids = _find_item_names(rows[columns[0]], table.name)
    if ids is not None:
        return pl.DataFrame({"id": ids, "label": labels})
    if id_columns and is_default_index(rows[id_columns[0]]):
        return pl.DataFrame({DEFAULT_INDEX_COLUMN: to_ids(rows[id_columns[0]], table.name), "label": labels})
    return labels.to_frame("label")


def _find_item_names(values: pl.Series, name: str) -> pl.Series | None:
    """Return a label table's first column if it holds distinct names, which must then match the view's ids.

    Integers would match any row numbers by chance, so they are an error.
    """
    if len(values) < 2 or values.has_nulls() or not (values.dtype.is_integer() or values.dtype == pl.String):
        return None
    if not values.is_unique().all():
        return None
    integers = values.cast(pl.Int64, strict=False)
    if integers.has_nulls():
        is_sentences = values.str.count_matches(" ").sum() > _MAX_MEAN_SPACES_PER_NAME * len(values)
        return None if is_sentences else parse_ids(values, name)
    if find_integer_key_column({values.name: pl.Int64()}):
        raise ComodalError(
            f"{name} has no id column, but {values.name!r} could be one; pass --id-column {values.name!r} "
            "or rename it 'id', or remove it to take the rows in order"
        )
    return None


def _infer_label_column(rows: pl.DataFrame, columns: list[str], id_columns: list[str]) -> str | None:
    """Return the only one of `columns` that does not hold the ids, or None."""
    if len(columns) == 1:
        return columns[0]
    excluded = [column for column in id_columns[:1] if find_column([column], ITEM_ID_COLUMN_NAMES)]
    if not excluded and len(columns) == 2:
        excluded = [column for column in columns if rows[column].is_unique().all()] or id_columns[:1]
    remaining = [column for column in columns if column not in excluded]
    return remaining[0] if len(remaining) == 1 else None


def _normalize_labels(values: pl.Series, name: str) -> pl.Series:
    if values.dtype.is_nested() or values.dtype == pl.Object:
        raise ComodalError(f"{name} has lists in the column {values.name!r}; give each item one class")
    return to_strings(values).str.normalize("NFC").str.replace_all("\xa0", " ")
