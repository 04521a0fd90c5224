"""Appending shards: a row that repeats an earlier shard counts once, and an id is never reused."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from comodal.compute.arrays import is_sparse
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.io.views.disk_arrays import DiskArray, SelectedRows
from comodal.progress import log


def drop_repeated_rows(view: View, shard_starts: Sequence[tuple[str, int]]) -> View:
    """Remove the rows whose id and vector are in an earlier shard. Such an id with a new vector is an error.

    Consecutive rows of one id may cross a boundary. `shard_starts` has each shard's name and first row.
    """
    if view.ids is None or len(shard_starts) < 2 or view.ids.n_unique() == len(view):
        return view
    names, starts = zip(*shard_starts, strict=True)
    shard_indices = np.searchsorted(starts, np.arange(len(view)), "right") - 1
    rows = pl.DataFrame({"id": view.ids, "shard": shard_indices}).with_row_index("row")
    rows = rows.with_columns(pl.col("shard").first().over(pl.col("id").rle_id()))
    rows = rows.with_columns(first_shard=pl.col("shard").first().over("id"))
    rows = rows.with_columns(is_repeat=pl.col("shard") > pl.col("first_shard"))
    rows = rows.filter(pl.col("is_repeat").any().over("id"))
    if rows.is_empty():
        return view
    # Checking one id first spares reading every vector of shards that restart.
    for checked in (rows.filter(pl.col("id") == rows["id"][0]), rows):
        checked = checked.with_columns(content=_hash_rows(view, checked["row"].to_numpy()))
        is_new = pl.col("is_repeat").all().over("id", "content")
        for conflict in checked.filter(is_new).head(1).iter_rows(named=True):
            raise ComodalError(
                f"{names[conflict['shard']]} reuses the id {conflict['id']!r} of "
                f"{names[conflict['first_shard']]} for another vector; make the ids unique across them or "
                "remove them, or if such rows are one item, give all the ids in one file with --ids NAME=FILE"
            )
    repeated_rows = rows.filter("is_repeat")["row"].to_numpy()
    location = view.describe_row(repeated_rows[0])
    log.warning(f"skipped {len(repeated_rows):,} rows that copy earlier ones, from {location}")
    selected_rows = np.delete(np.arange(len(view)), repeated_rows)
    is_on_disk = isinstance(view.vectors, DiskArray)
    return replace(
        view,
        vectors=SelectedRows(view.vectors, selected_rows) if is_on_disk else view.vectors[selected_rows],
        ids=view.ids[selected_rows],
        shard_starts=tuple(
            (name, int(selected_rows.searchsorted(start))) for name, start in view.shard_starts
        ),
        original_rows=None,
    )


def _hash_rows(view: View, row_indices: np.ndarray) -> pl.Series:
    hashes: list[int] = []
    for rows in view.split_rows():
        block = view.vectors[row_indices[rows]]
        hashes += (hash(row.tobytes()) for row in (block.toarray() if is_sparse(block) else block))
    return pl.Series(hashes, dtype=pl.Int64)
