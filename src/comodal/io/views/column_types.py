"""What the text and binary columns of a view's table hold: numbers, vectors or neither."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import polars as pl

from comodal.data.columns import VECTOR_COLUMN_NAMES, find_column
from comodal.errors import ComodalError
from comodal.io.tables.cells import MISSING_MARKERS, infer_column_types
from comodal.io.tables.parquet import ParquetTable
from comodal.io.tables.table import ROW_NUMBER, Table, select_columns
from comodal.io.views.formats import ViewRequest
from comodal.io.views.vector_cells import detect_byte_dtype, is_printed_vector

_SAMPLE_ROWS = 1000
_VECTOR_SAMPLE_ROWS = 32
# Streaming holds a page of every column, so the text columns of a wide table are read by themselves.
_MAX_STREAMED_COLUMNS = 32


class ColumnTypes(NamedTuple):
    """The type that each column parses to, and the value type of the columns of base64 or raw bytes."""

    schema: dict[str, pl.DataType]
    byte_dtypes: dict[str, np.dtype]


def has_typed_cells(table: Table) -> bool:
    return table.format_name in ("frame", "Parquet", "Arrow")


def infer_types(table: Table, request: ViewRequest) -> ColumnTypes:
    """Infer each text or binary column's type from its first filled cells. Unnamed empty ones are dropped."""
    types = ColumnTypes(dict(table.schema), {})
    is_typed = has_typed_cells(table)
    pending = [column for column, dtype in table.schema.items() if dtype in (pl.String, pl.Binary)]
    if not pending:
        return types
    batches: Iterator[pl.DataFrame]
    if isinstance(table, ParquetTable) and len(table.schema) <= _MAX_STREAMED_COLUMNS:
        batches = islice(table.stream_batches(pending, _SAMPLE_ROWS), 1)
    else:
        batches = table.batches(pending)
    for batch in batches:
        sample = batch.head(_SAMPLE_ROWS)
        first_row = dict(zip(sample.columns, sample.row(0), strict=True))
        filled = [column for column in pending if first_row[column] not in (None, *MISSING_MARKERS)]
        samples = [select_columns(sample, filled)] if filled else []
        for column in set(pending).difference(filled):
            rows = select_columns(batch, [column]).filter(_mask_filled(batch[column]))
            samples += [rows.head(_SAMPLE_ROWS)] if rows.height else []
        for rows in samples:
            _update_types(types, rows, table, request)
        seen = {column for rows in samples for column in rows.columns}
        pending = [column for column in pending if column not in seen]
        if not pending:
            break
    if not is_typed and pending == table.columns:
        raise ComodalError(f"{table.name} holds no vectors")
    for column in pending:
        if column.startswith("Unnamed: ") or not table.has_header:
            del types.schema[column]
    return types


def _mask_filled(cells: pl.Series) -> pl.Series:
    return (
        cells.is_not_null() & ~cells.is_in(MISSING_MARKERS)
        if cells.dtype == pl.String
        else cells.is_not_null()
    )


def _update_types(types: ColumnTypes, sample: pl.DataFrame, table: Table, request: ViewRequest) -> None:
    """Set the types of the columns of `sample`, each of which starts with a filled cell."""
    has_text = pl.String in sample.dtypes
    text_types = infer_column_types(sample) if has_text else sample.schema
    for column in sample.drop(ROW_NUMBER).columns:
        is_named = column in request.requested_columns or bool(find_column([column], VECTOR_COLUMN_NAMES))
        if text_types[column].is_numeric() and not is_named:
            # Where cells have types, integers stored as text are codes.
            if text_types[column].is_float() or not has_typed_cells(table):
                types.schema[column] = text_types[column]
            continue
        cells = sample[column].filter(_mask_filled(sample[column])).head(_VECTOR_SAMPLE_ROWS)
        is_number = text_types[column].is_numeric()
        if cells.dtype == pl.String and is_printed_vector(cells, is_named=is_named and not is_number):
            types.schema[column] = pl.List(pl.Float64)
        elif is_number:
            types.schema[column] = text_types[column]
        elif (dtype := detect_byte_dtype(cells)) is not None:
            types.schema[column] = pl.List(pl.Float32 if dtype == np.float32 else pl.Float64)
            types.byte_dtypes[column] = dtype
