"""Deciding what identifies a row of a scene table, and refusing ids that would fuse unrelated rows."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from comodal.data.columns import normalize_column_name
from comodal.errors import ComodalError
from comodal.io.tables.cells import MISSING_MARKERS, parse_strings
from comodal.io.tables.table import PANDAS_INDEX, ROW_NUMBER, Table

MISSING_ID_MARKERS = [*MISSING_MARKERS, "-1", "none", "unknown"]

_UNNAMED_COLUMN = re.compile(r"|Unnamed: 0|__UNNAMED__0")
_PROVENANCE_COLUMN_NAMES = ("file", "filename", "path")
_SCOPE_COLUMN_NAMES = ("folder", "directory", "dir", "split", "subset")
_PATH_COLUMN_NAMES = ("imagepath", "filepath", "path")
_TABLE_FILE_NAME = r"(?i)\.(csv|tsv|jsonl|ndjson|parquet|xlsx?)(\.gz)?$"
_DOCUMENT_FILE_NAME = r"(?i)\.(txt|text|log|json|xml|html?|md|pdf|docx?|dat)(\.gz)?$"
_MIN_FUSED_ROWS = 10
# A run of repeated rows over this many ids is an overlap, and not annotators who wrote the same caption.
_MIN_OVERLAP_IDS = 5


def find_index_column(table: Table) -> str | None:
    """Return the unnamed index of a frame, or the unnamed first column that pandas and R write."""
    if PANDAS_INDEX in table.schema:
        return PANDAS_INDEX
    return next(filter(_UNNAMED_COLUMN.fullmatch, table.columns[:1]), None)


def is_identifying_index(table: Table, column: str) -> bool:
    """Return whether an unnamed index holds names, or distinct integers that do not just count the rows."""
    values = table.read([column])[column]
    if values.is_empty() or values.has_nulls() or values.dtype.is_nested():
        return False
    integers = values.cast(pl.Int64, strict=False)
    if integers.has_nulls():
        return True
    is_default = integers[0] in (0, 1) and (integers.diff() == 1).all()
    return not is_default and integers.n_unique() == len(integers)


def is_provenance_column(table: Table, column: str) -> bool:
    """Return whether `column` names the tables that the rows were collected from, and not their items."""
    if normalize_column_name(column) not in _PROVENANCE_COLUMN_NAMES:
        return False
    rows = next(table.batches([column]), None)
    if rows is None:
        return False
    names = parse_strings(table, rows, column)
    return names.n_unique() < len(names) and names.str.contains(_TABLE_FILE_NAME).all()


def find_id_qualifier(table: Table, id_column: str) -> tuple[str, str | None]:
    """Return the id column, and a column of directories or splits that its values are only unique within.

    A column of bare file names gives way to a column of paths, if one name has several paths.
    """
    for column, dtype in table.schema.items():
        name = normalize_column_name(column)
        is_path = name in _PATH_COLUMN_NAMES and normalize_column_name(id_column).endswith("name")
        if column != id_column and not dtype.is_nested() and (is_path or name in _SCOPE_COLUMN_NAMES):
            pairs = table.read([id_column, column]).drop(ROW_NUMBER).drop_nulls().unique()
            if pairs[id_column].n_unique() < pairs.height:
                return (column, None) if is_path else (id_column, column)
    return id_column, None


def parse_ids(table: Table, rows: pl.DataFrame, column: str, qualifier: str | None = None) -> pl.Series:
    """Return the ids of `rows` as strings. With a `qualifier` column, they are like "train/7"."""
    ids = parse_strings(table, rows, column)
    return ids if qualifier is None else (parse_strings(table, rows, qualifier) + "/").fill_null("") + ids


class RowCounter:
    """Follows a column that counts the rows from 0 or 1, and starts again where two tables were appended.

    Attributes:
        is_counting: False once a value has broken that pattern.
        restart_count: how often the count has started again.
    """

    def __init__(self) -> None:
        self.is_counting = True
        self.restart_count = 0
        self._start: int | None = None
        self._last = 0

    def assign_runs(self, values: pl.Series) -> pl.Series:
        """Return the number of restarts up to each of the next `values`, which must not be empty."""
        if self.is_counting:
            integers = values.cast(pl.Int64, strict=False)
            if self._start is None:
                self._start = 0 if integers[0] == 0 else 1
                self._last = self._start - 1
            steps = integers - integers.shift(fill_value=self._last)
            restarts = (integers == self._start) & (steps < 0)
            self.is_counting = not integers.has_nulls() and ((steps == 1) | restarts).all()
        if not self.is_counting:
            return pl.repeat(self.restart_count, len(values), dtype=pl.Int64, eager=True)
        runs = restarts.cum_sum().cast(pl.Int64) + self.restart_count
        self._last, self.restart_count = integers[-1], runs[-1]
        return runs


def check_fused_row_count(table: Table, id_column: str, row_count: int, scene_count: int) -> None:
    """Raise ComodalError if a column that was only found by its name seems not to identify scenes."""
    if row_count >= _MIN_FUSED_ROWS and scene_count == 1:
        outcome = "one scene"
    elif (
        id_column.lower() in ("file", "path")
        and row_count >= _MIN_FUSED_ROWS * scene_count
        and _lacks_extensions(table, id_column)
    ):
        outcome = f"{scene_count:,} scenes"
    else:
        return
    raise ComodalError(
        f"{table.name}: {row_count:,} rows would become {outcome}, by the column {id_column!r}; name the "
        "ids with --id-column, or rename this column so that each row is a scene"
    )


def check_ids_are_not_provenance(
    table: Table, id_column: str, rows_per_scene: float, batches: Iterable[pl.DataFrame]
) -> None:
    """Raise ComodalError if the ids name documents that each hold many rows with other labels and texts.

    The rows of a document that is one scene repeat its labels or its text. `batches` have `SCENE_SCHEMA`.
    """
    if (
        rows_per_scene < _MIN_FUSED_ROWS / 2
        or normalize_column_name(id_column) not in _PROVENANCE_COLUMN_NAMES
    ):
        return
    names = next(_read_ids(table, id_column))
    if not names.str.contains(_DOCUMENT_FILE_NAME).all():
        return
    variants = _count_variants(batches)
    is_unrelated = (variants["labels"] > 1) & (2 * variants["texts"] > variants["len"])
    if 2 * is_unrelated.sum() > len(variants):
        raise ComodalError(
            f"{table.name}: the column {id_column!r} would fuse rows with other labels and text, as in "
            f"{variants['id'][0]!r}; rename it so that each row is a scene, or pass --id-column {id_column}"
        )


def _count_variants(batches: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Return, for each id with several rows, their number `len` and its distinct `labels` and `texts`."""
    hashes = pl.concat(batch.select("id", pl.col("labels", "texts").hash()) for batch in batches)
    by_id = hashes.group_by("id", maintain_order=True)
    return by_id.agg(pl.len(), pl.col("labels", "texts").n_unique()).filter(pl.col("len") > 1)


def hash_rows(batch: pl.DataFrame) -> pl.DataFrame:
    """Return the input of `mask_overlapping_rows`: each row's hash, and whether its id starts a run."""
    row_hashes = batch.select("id", "file", "labels", "texts").hash_rows()
    return batch.select(hash=row_hashes, has_other_id=pl.col("id").ne_missing(pl.col("id").shift()))


def mask_overlapping_rows(rows: pl.DataFrame) -> np.ndarray:
    """Return the mask of the runs that repeat earlier rows in order, as two concatenated windows do."""
    is_first = rows["hash"].is_first_distinct()
    if (rows["has_other_id"] & ~is_first).sum() < _MIN_OVERLAP_IDS - 1:
        return np.zeros(rows.height, bool)
    rows = rows.with_columns(is_first=is_first, run=is_first.rle_id(), index=pl.int_range(pl.len()))
    rows = rows.with_columns(first_index=pl.col("index").first().over("hash"))
    is_id_change = pl.col("has_other_id") & (pl.col("run").diff() == 0)
    # The previous row may repeat one of its own scene, so the first indices need not differ by exactly 1.
    previous_hash = pl.col("hash").shift()
    is_in_order = is_id_change & (previous_hash.gather(pl.col("first_index")) == previous_hash)
    rows = rows.with_columns(is_id_change=is_id_change, is_in_order=is_in_order)
    ordered_count, change_count = (pl.col(name).sum().over("run") for name in ("is_in_order", "is_id_change"))
    is_overlap = (ordered_count >= _MIN_OVERLAP_IDS - 1) & (2 * ordered_count > change_count)
    # The rows before a run's first new id belong to the last scene of the first window.
    has_started = pl.col("has_other_id").cum_sum().over("run") > 0
    return rows.select(is_overlap & has_started & ~pl.col("is_first")).to_series().to_numpy()


def _lacks_extensions(table: Table, column: str) -> bool:
    """Return whether the first values are like "train" and "test", which name no photo or recording."""
    names = parse_strings(table, next(table.batches([column])), column)
    return not names.str.contains(r"\.[A-Za-z]\w{1,4}$").any()


def check_ids_do_not_restart(table: Table, id_column: str, batches: Iterable[pl.DataFrame]) -> None:
    """Raise ComodalError if the ids count the rows twice, and equal ids have other labels and other texts.

    That is two tables appended without a trace of the boundary, unless each scene was annotated twice.
    A melted table also counts twice, but repeats its labels or its texts. `batches` have `SCENE_SCHEMA`.
    """
    counter = RowCounter()
    for ids in _read_ids(table, id_column):
        counter.assign_runs(ids)
        if not counter.is_counting:
            return
    if not counter.restart_count:
        return
    variants = _count_variants(batches)
    is_unrelated = (variants["labels"] > 1) & (variants["texts"] == variants["len"])
    if len(variants) >= _MIN_FUSED_ROWS // 2 and 4 * is_unrelated.sum() > len(variants):
        raise ComodalError(
            f"{table.name}: the ids in {id_column!r} restart, on rows with other labels and text; pass the "
            f"parts as separate files or drop that column, or fuse the rows with --id-column {id_column}"
        )


def _read_ids(table: Table, column: str) -> Iterator[pl.Series]:
    return (parse_strings(table, rows, column) for rows in table.batches([column]))


def is_continuation(previous_ids: pl.Series, ids: pl.Series, row_count: int) -> bool:
    """Return whether one scene's rows were cut in two by the boundary between two tables.

    Args:
        previous_ids: the distinct ids of the first table, or their hashes, in order of first appearance.
        ids: the same for the second table.
        row_count: the rows of both tables. If no id repeats within one, equal ids are only a collision.
    """
    if previous_ids.is_empty() or ids.is_empty() or previous_ids[-1] != ids[0]:
        return False
    is_long_form = row_count > len(previous_ids) + len(ids) or min(len(previous_ids), len(ids)) == 1
    return is_long_form and ids.is_in(previous_ids.implode()).sum() == 1
