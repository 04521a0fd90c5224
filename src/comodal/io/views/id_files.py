"""A view's ids from outside it: a frame, a file, or one file for each shard."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from comodal.data.columns import ITEM_ID_COLUMN_NAMES, is_index_column
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.io.files import expand_glob, read_names
from comodal.io.tables.id_columns import find_id_candidates, find_ids, parse_ids
from comodal.io.tables.reader import open_table
from comodal.io.views.arrays import read_id_array
from comodal.io.views.shards import drop_repeated_rows
from comodal.outputs import StrPath

if TYPE_CHECKING:
    from narwhals.typing import IntoFrame


def attach_id_files(view: View, pattern: StrPath, id_column: str | None) -> View:
    """Return `view` with the ids of a file, or of a glob's files in natural order."""
    paths = expand_glob(pattern)
    row_counts: list[tuple[str, int | None]] = [(view.name, len(view) if len(paths) == 1 else None)] * len(
        paths
    )
    if len(paths) == len(view.shard_starts):
        stops = [*(start for _, start in view.shard_starts[1:]), len(view)]
        row_counts = [
            (name, stop - start) for (name, start), stop in zip(view.shard_starts, stops, strict=True)
        ]
    shard_ids, shard_starts, start = [], [], 0
    for path, (shard_name, row_count) in zip(paths, row_counts, strict=True):
        ids = read_id_file(path, id_column, row_count)
        _check_id_count(len(ids), str(path), row_count, shard_name)
        shard_ids.append(ids)
        shard_starts.append((str(path), start))
        start += len(ids)
    _check_id_count(start, str(pattern), len(view), view.name)
    all_paths = (*view.paths, *(path.absolute() for path in paths))
    return drop_repeated_rows(replace(view, ids=pl.concat(shard_ids), paths=all_paths), shard_starts)


def _check_id_count(id_count: int, name: str, row_count: int | None, view_name: str) -> None:
    if row_count not in (None, id_count):
        raise ComodalError(
            f"{name} has {id_count:,} ids, but {view_name} has {row_count:,} rows; "
            "give one id a row, and name a table's column of ids with --id-column"
        )


def read_id_file(path: Path, id_column: str | None, row_count: int | None = None) -> pl.Series:
    """Read the ids of `row_count` rows, if that is known. One extra line is the file's header."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return parse_ids(read_id_array(path), str(path))
    if suffix not in ("", ".txt", ".lst", ".ids"):
        return read_id_column(path, str(path), id_column, row_count)
    lines = read_names(path)
    has_header = lines and len(lines) != row_count and lines[0].casefold() in ITEM_ID_COLUMN_NAMES
    return parse_ids(pl.Series(lines[1:] if has_header else lines, dtype=pl.String), str(path))


def read_id_column(
    source: Path | IntoFrame, name: str, id_column: str | None, row_count: int | None
) -> pl.Series:
    """Return a table's id column, or its only column, or without a header its first."""
    expected = ITEM_ID_COLUMN_NAMES if id_column is None else [id_column]
    table = open_table(source, expected=expected, headerless=True)
    if not table.has_header and table.read(table.columns[:1]).height - 1 == row_count:
        table = open_table(source, expected=expected)

    def read_column(column: str) -> pl.Series:
        return table.read([column]).to_series()

    candidates = find_id_candidates(table.schema, name, id_column, table.named_index_columns)
    _, ids = find_ids(read_column, candidates, name, is_requested=id_column is not None)
    if ids is not None:
        return ids
    columns = [column for column in table.columns if not is_index_column(column)] or table.columns
    if len(columns) > 1 and table.has_header:
        raise ComodalError(f"{name} has the columns {columns[:12]}; name that of the ids with --id-column")
    return parse_ids(read_column(columns[0]), name)
