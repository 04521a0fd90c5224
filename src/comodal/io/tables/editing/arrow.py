"""Editing Parquet and Arrow files, one record batch at a time, with their Arrow types and metadata."""

from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from arro3 import io as arrow_io
from arro3.core import Array, ChunkedArray, RecordBatch, RecordBatchReader

from comodal.errors import ComodalError
from comodal.io.tables.arrow import ArrowTable
from comodal.io.tables.editing.text import RowChanges
from comodal.io.tables.table import Table


def edit_parquet(table: Table, changes: RowChanges, target: Path) -> None:
    reader = arrow_io.read_parquet(table.path, batch_size=1 << 13)
    metadata = {key: value for key, value in getattr(table, "metadata", {}).items() if key != "ARROW:schema"}
    batches = RecordBatchReader.from_batches(reader.schema, list(_edit_batches(table, reader, changes)))
    arrow_io.write_parquet(batches, target, compression="snappy", key_value_metadata=metadata)


def edit_arrow(table: Table, changes: RowChanges, target: Path) -> None:
    assert isinstance(table, ArrowTable)
    reader = table.open_reader()
    batches = RecordBatchReader.from_batches(reader.schema, list(_edit_batches(table, reader, changes)))
    (arrow_io.write_ipc_stream if table.is_stream else arrow_io.write_ipc)(batches, target)


def _edit_batches(table: Table, reader: RecordBatchReader, changes: RowChanges) -> Iterator[RecordBatch]:
    row_numbers, start = sorted(changes), 1
    for batch in reader:
        stop = start + batch.num_rows
        changed_numbers = row_numbers[bisect_left(row_numbers, start) : bisect_left(row_numbers, stop)]
        yield _edit_batch(table, batch, {number - start: changes[number] for number in changed_numbers})
        start = stop


def _edit_batch(table: Table, batch: RecordBatch, changes: RowChanges) -> RecordBatch:
    """Apply `changes`, whose keys are row indices in `batch`."""
    if not changes:
        return batch
    copy_counts = np.ones(batch.num_rows, np.int64)
    copy_counts[list(changes)] = list(map(len, changes.values()))
    first_indices = np.cumsum(copy_counts) - copy_counts
    cells_by_column: dict[str, dict[int, str | None]] = {}
    for row_index, copies in changes.items():
        for new_index, cells in enumerate(copies, first_indices[row_index]):
            for column, cell in cells.items():
                cells_by_column.setdefault(column, {})[new_index] = cell
    batch = batch.take(Array.from_numpy(np.repeat(np.arange(batch.num_rows), copy_counts)))
    for column, new_cells in cells_by_column.items():
        field = batch.schema.field(column)
        values = pl.Series(batch.column(column))
        values = values.cast(_to_plain_type(values.dtype))
        indices = np.arange(len(values))
        indices[list(new_cells)] = len(values) + np.arange(len(new_cells))
        try:
            values = values.append(_parse_cells(list(new_cells.values()), values.dtype)).gather(indices)
            array = ChunkedArray.from_arrow(values).combine_chunks().cast(field)
            batch = batch.set_column(table.columns.index(column), field, array)
        except Exception as error:  # arro3 raises plain exceptions
            raise ComodalError(
                f"{table.path}: the column {column!r} has the type {table.schema[column]}, which cannot hold "
                "the fixed labels; convert it to strings, or to lists of strings"
            ) from error
    return batch


def _to_plain_type(dtype: pl.DataType) -> pl.DataType:
    """Return `dtype` with strings for categories and lists for arrays, so that it can take new values."""
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(_to_plain_type(dtype.inner))  # type: ignore[arg-type]
    return pl.String() if dtype in (pl.Categorical, pl.Enum, pl.Null) else dtype


def _parse_cells(cells: list[str | None], dtype: pl.DataType) -> pl.Series:
    texts = pl.Series(cells, dtype=pl.String)
    if isinstance(dtype, pl.List):
        is_boolean = dtype.inner == pl.Boolean
        return texts.str.json_decode(dtype if is_boolean else pl.List(pl.String)).cast(dtype)
    if dtype == pl.Boolean:
        return texts.replace_strict({"true": True, "1": True, "false": False, "0": False})
    return texts.cast(dtype)
