"""Finding the id column of a table: one rule for scenes, views, labels and media."""

import re
import uuid
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import polars as pl

from comodal.data.columns import (
    ID_COLUMN_NAMES,
    ITEM_ID_COLUMN_NAMES,
    PRIMARY_ID_COLUMN_NAMES,
    find_column,
    is_index_column,
)
from comodal.data.ids import to_ids
from comodal.errors import ComodalError, UnknownNameError
from comodal.io.tables.cells import MISSING_MARKERS

type Schema = Mapping[str, pl.DataType]
type ColumnReader = Callable[[str], pl.Series]

_ID_SUFFIX_NAME = re.compile(r"(?i:(.*[ _.-])?(u?u?id|idx))|.*[a-z]I[Dd]")
# This many rows to an id, on average, make a column of file names the rows' source and not their identity.
_MIN_PROVENANCE_ROWS = 10
_FILE_COLUMN_NAMES = ("file", "file_name", "filename", "path")
_TABLE_FILE = r"(?i)\.(csv|tsv|jsonl?|parquet|xlsx?|np[yz]|arrow|feather)(\.gz)?$"
_MEDIA_FILE = r"(?i)\.(jpe?g|png|webp|gif|bmp|tiff?|wav|mp[34]|flac|ogg)$"
_RANK_NAME = re.compile(r"(?i)rank|order|position|score")
_UUID_BYTES = 16


def find_id_column(
    schema: Schema, name: str, id_column: str | None = None, named_index_columns: Sequence[str] = ()
) -> str | None:
    """Return the id column by option or by conventional name, or None.

    The priority is `id_column`, "image_id", "id", a named pandas index, then the rest of `ID_COLUMN_NAMES`.

    Args:
        schema: the columns to choose from. A column of lists is never an id column.
        name: the table's name, for error messages.
        id_column: the column that the user requested. It must exist.
        named_index_columns: the table's attribute of that name.
    """
    columns = _get_scalar_columns(schema)
    if id_column is not None:
        if (column := find_column(columns, [id_column])) is None:
            raise ComodalError(f"{name}: {UnknownNameError('id column', id_column, columns)}")
        return column
    return find_column(columns, [*PRIMARY_ID_COLUMN_NAMES, *named_index_columns, *ID_COLUMN_NAMES])


def find_id_candidates(
    schema: Schema, name: str, id_column: str | None = None, named_index_columns: Sequence[str] = ()
) -> list[str]:
    """Return the columns of a view or a label table that are ids by name, best first. None is a feature.

    `find_id_column` gives the first. The fallbacks are `ITEM_ID_COLUMN_NAMES`, names such as "user_id", and
    a saved unnamed index.
    """
    columns = _get_scalar_columns(schema)
    candidates = [
        find_id_column(schema, name, id_column, named_index_columns),
        *named_index_columns,
        find_column(columns, ITEM_ID_COLUMN_NAMES),
        *(column for column in columns if _ID_SUFFIX_NAME.fullmatch(column.strip())),
        *filter(is_index_column, columns),
    ]
    return [column for column in dict.fromkeys(candidates) if column is not None and column in schema]


def find_ids(
    read_column: ColumnReader,
    id_columns: Sequence[str],
    name: str,
    *,
    is_requested: bool = False,
    unnamed_column: str | None = None,
) -> tuple[str, pl.Series] | tuple[None, None]:
    """Return the name and the values of the first of `id_columns` that identifies items, or (None, None).

    A default index, even one that restarts, and a column that says where the rows came from do not, unless
    the first column `is_requested` by the user. `unnamed_column` is the index of a table without a header.
    """
    for column in id_columns:
        ids = parse_ids(read_column(column), name)
        is_index = is_index_column(column) or column == unnamed_column
        if is_index_column(column) and is_default_index(ids):
            continue
        if not is_requested and ids.n_unique() < len(ids):
            if _is_provenance(column, ids) or (is_index and _is_restarting_counter(ids)):
                continue
            is_integer_index = is_index and not ids.cast(pl.Int64, strict=False).has_nulls()
            # A few long runs are joined tables. Many short ones are classes, and `image_id` refers to images.
            has_long_runs = ids.n_unique() ** 2 > len(ids) and not find_column([column], ["image_id"])
            is_scattered = len(ids.rle()) > ids.n_unique()
            if is_scattered and (is_integer_index or (has_long_runs and _is_restarting_counter(ids))):
                raise ComodalError(
                    f"{name}: the ids in {column!r} restart, as in joined tables, so "
                    f"{ids.filter(ids.is_duplicated())[0]!r} recurs; renumber them (reset_index), or pass "
                    f"--id-column {column!r} if rows with one id are one item"
                )
        return column, ids
    return None, None


def parse_ids(values: pl.Series, name: str) -> pl.Series:
    """Convert a column with `to_ids`. Bytes become text, a UUID or hexadecimal.

    A missing-value marker is an error, unless it occurs once among words, as "null" does in a vocabulary.
    """
    if isinstance(values.dtype, pl.BaseExtension):
        values = values.ext.storage()
    if values.dtype == pl.Binary:
        values = pl.Series([_format_bytes(value) if value else None for value in values], dtype=pl.String)
    ids = to_ids(values, name)
    is_marker = ids.is_in(MISSING_MARKERS)
    if is_marker.any():
        has_digits = ids.filter(~is_marker).str.contains("[0-9]")
        if ids.filter(is_marker).is_duplicated().any() or 2 * has_digits.sum() > len(has_digits) or "" in ids:
            row = is_marker.arg_true()[0]
            raise ComodalError(f"{name}, row {row} has no id, only {ids[row]!r}; give every row one")
    return ids


def _format_bytes(value: bytes) -> str:
    text = value.decode(errors="surrogateescape")
    if text.isprintable():
        return text
    return str(uuid.UUID(bytes=value)) if len(value) == _UUID_BYTES else value.hex()


def _is_provenance(column: str, ids: pl.Series) -> bool:
    """Return whether `ids`, which repeat, are the files or the run that the rows came from."""
    if find_column([column], _FILE_COLUMN_NAMES):
        is_coarse = len(ids) >= _MIN_PROVENANCE_ROWS * ids.n_unique()
        return ids.str.contains(_TABLE_FILE).all() or (is_coarse and not ids.str.contains(_MEDIA_FILE).any())
    is_constant = len(ids) >= _MIN_PROVENANCE_ROWS and ids.n_unique() == 1
    return is_constant and not find_column([column], ITEM_ID_COLUMN_NAMES)


def _is_restarting_counter(ids: pl.Series) -> bool:
    """Return whether `ids` count up from 0 or 1, and start again at least once."""
    integers = ids.cast(pl.Int64, strict=False)
    if len(ids) < 2 or integers.has_nulls() or integers[0] not in (0, 1):
        return False
    values = integers.to_numpy()
    restarts = values[1:] == values[0]
    return bool(restarts.any() and (restarts | (np.diff(values) == 1)).all())


def find_integer_key_column(schema: Schema) -> str | None:
    """Return the first column if it holds integers that could number the items, as a rank does not."""
    column = next((column for column in schema if not is_index_column(column)), None)
    return column if column and schema[column].is_integer() and not _RANK_NAME.search(column) else None


def is_default_index(values: pl.Series) -> bool:
    """Return whether `values`, integers or strings, are 0, 1, 2..."""
    if not (values.dtype.is_integer() or values.dtype == pl.String):
        return False
    return values.equals(pl.int_range(len(values), eager=True).cast(values.dtype, strict=False))


def _get_scalar_columns(schema: Schema) -> list[str]:
    return [column for column, dtype in schema.items() if not dtype.is_nested()]
