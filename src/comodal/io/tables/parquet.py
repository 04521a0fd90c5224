"""Parquet files as tables."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from comodal.compute.arrays import split_range
from comodal.data.view_writer import METADATA_KEY
from comodal.io.tables.frames import parse_pandas_metadata
from comodal.io.tables.table import (
    EMPTY_NAME_REPLACEMENT,
    PANDAS_INDEX,
    ROW_NUMBER,
    Table,
    add_row_numbers,
    select_columns,
    translate_table_errors,
)

if TYPE_CHECKING:
    from arro3.core import RecordBatchReader

# polars otherwise panics on a whole file if any column has a fixed-offset time zone, such as +05:30.
os.environ.setdefault("POLARS_IGNORE_TIMEZONE_PARSE_ERROR", "1")

_STREAM_BATCH_BYTES = 1 << 22
_MAX_STREAM_ROWS = 1 << 13
_MIN_BATCH_BYTES = 1 << 24
_MAX_BATCH_BYTES = 1 << 27
_MAX_BATCH_ROWS = 1 << 18
# polars reads a row group's whole column for any slice of it, and pandas writes groups of a million rows.
# So a file from another program is read in few batches.
_TARGET_BATCH_COUNT = 4
# What polars and the JSON parser raise for invalid metadata, besides polars' own errors.
_METADATA_ERRORS = (ValueError, TypeError, KeyError, AttributeError, OverflowError)


@contextmanager
def translate_arrow_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert arro3's errors, which are plain exceptions or Rust panics, like `translate_table_errors`."""
    with translate_table_errors(path, format_name, Exception):
        try:
            yield
        except BaseException as error:
            if type(error).__name__ == "PanicException":  # each Rust library has its own, unexported class
                raise OSError(error) from error
            raise


def convert_record_batches(reader: RecordBatchReader, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
    """Yield `columns` of each record batch in polars, with `ROW_NUMBER` from 1."""
    start = 1
    stored_names = {EMPTY_NAME_REPLACEMENT.get(name, name): name for name in reader.schema.names}
    for record_batch in reader:
        batch = pl.DataFrame(record_batch.select([stored_names[column] for column in columns]))
        batch.columns = list(columns)
        yield add_row_numbers(batch, start)
        start += batch.height


class ParquetTable(Table):
    """A Parquet file.

    Attributes:
        height: the row count.
        metadata: the file's key-value metadata.
        range_index: a pandas RangeIndex, which is stored as its bounds. Unless it is 0, 1, 2..., it is also
            the column `PANDAS_INDEX`.
    """

    format_name = "Parquet"

    def __init__(self, path: Path) -> None:
        self.path = path
        with translate_table_errors(path, "Parquet file", *_METADATA_ERRORS):
            scan = self._scan()
            self._stored_schema = scan.collect_schema()
            self.height: int = scan.select(pl.len()).collect().item()
            with path.open("rb") as file:  # polars would read "[" or "*" in a path as a glob
                self.metadata = pl.read_parquet_metadata(file)
            named_columns, index = parse_pandas_metadata(self.metadata.get("pandas"))
            self.range_index = index if index is not None and len(index) == self.height else None
        self.schema = pl.Schema(self._stored_schema)
        self.named_index_columns = tuple(column for column in named_columns if column in self.schema)
        if self.range_index not in (None, range(self.height)):
            self.schema.setdefault(PANDAS_INDEX, pl.Int64())

    def _scan(self) -> pl.LazyFrame:
        scan = pl.scan_parquet(self.path, glob=False, hive_partitioning=False)
        return scan.rename(EMPTY_NAME_REPLACEMENT, strict=False)

    def read(self, columns: Sequence[str] | None = None) -> pl.DataFrame:
        selected = self.columns if columns is None else list(dict.fromkeys(columns))
        return self.read_slice(selected, slice(0, self.height))

    def read_slice(self, columns: Sequence[str], rows: slice) -> pl.DataFrame:
        """Return the distinct `columns` and `ROW_NUMBER`, for the row indices in `rows`."""
        column_indices = {column: index for index, column in enumerate(self._stored_schema)}
        stored_indices = [column_indices[column] for column in columns if column in column_indices]
        query = self._scan().select(pl.nth(stored_indices or [0])).slice(rows.start, rows.stop - rows.start)
        with translate_table_errors(self.path, "Parquet file"):
            batch = add_row_numbers(query.collect(), rows.start + 1)
        if self.range_index is not None and len(stored_indices) < len(columns):
            index = self.range_index.start + self.range_index.step * (pl.col(ROW_NUMBER) - 1)
            batch = batch.with_columns(index.alias(PANDAS_INDEX))
        return select_columns(batch, columns)

    def stream_batches(
        self, columns: Sequence[str], max_rows: int = _MAX_STREAM_ROWS
    ) -> Iterator[pl.DataFrame]:
        """Yield stored `columns` like `batches`, in bounded memory however large a row group is.

        Every column is decoded, so this suits columns that are most of the file, such as vectors.
        """
        from arro3.io import read_parquet

        batch_rows = min(max_rows, _STREAM_BATCH_BYTES * self.height // self.path.stat().st_size + 1)
        with translate_arrow_errors(self.path, "Parquet file"):
            reader = read_parquet(self.path, batch_size=batch_rows)
            yield from convert_record_batches(reader, columns)

    def _batches(self, columns: list[str]) -> Iterator[pl.DataFrame]:
        file_bytes = self.path.stat().st_size
        batch_bytes = _MIN_BATCH_BYTES
        if METADATA_KEY not in self.metadata:
            batch_bytes = min(max(batch_bytes, file_bytes // _TARGET_BATCH_COUNT), _MAX_BATCH_BYTES)
        batch_rows = min(_MAX_BATCH_ROWS, batch_bytes * self.height // file_bytes + 1)
        for rows in split_range(self.height, batch_rows):
            batch = self.read_slice(columns, rows)
            yield batch
            if batch.height < batch_rows:  # a damaged footer can overstate the row count
                return
