"""Views from tables: frames, Parquet, Arrow, CSV, TSV, JSON Lines and Excel, all by the same rules."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import polars as pl

from comodal.compute.arrays import split_range
from comodal.data.columns import (
    ITEM_ID_COLUMN_NAMES,
    TEXT_COLUMN_NAMES,
    VECTOR_COLUMN_NAMES,
    find_column,
    is_index_column,
)
from comodal.data.ids import to_strings
from comodal.data.view import View, ViewOrigin
from comodal.data.view_writer import CSV_METADATA_SEPARATOR, METADATA_KEY
from comodal.errors import ComodalError
from comodal.io.measurements.categories import encode_categories, is_categorical, is_text_type, to_categories
from comodal.io.tables.arrow import is_arrow
from comodal.io.tables.cells import build_cell_error, parse_numbers
from comodal.io.tables.frames import FrameTable
from comodal.io.tables.id_columns import (
    find_id_candidates,
    find_ids,
    find_integer_key_column,
    is_default_index,
)
from comodal.io.tables.parquet import ParquetTable
from comodal.io.tables.reader import is_text_file, open_table
from comodal.io.tables.table import ROW_NUMBER, Table
from comodal.io.views.column_types import has_typed_cells, infer_types
from comodal.io.views.disk_arrays import (
    DecodeCache,
    DecodedArray,
    fits_in_memory,
    get_block_rows,
    transpose_blocks,
)
from comodal.io.views.formats import ViewRequest, attach_metadata, has_binary_suffix
from comodal.io.views.layout import Schema, VectorLayout, find_vector_layout, is_numeric, split_entries
from comodal.io.views.reshaping import check_not_long, check_not_transposed, pivot_long_table
from comodal.io.views.shards import drop_repeated_rows
from comodal.io.views.vector_cells import parse_vector_cells
from comodal.progress import log

_WIDTH_SAMPLE_ROWS = 256
_MAX_LISTED_COLUMNS = 8

# The batches of some columns, by column name.
type ColumnBatches = dict[str, list[pl.Series]]


def matches_file(path: Path, head: bytes) -> bool:
    return not has_binary_suffix(path)


def may_be_text(path: Path, head: bytes) -> bool:
    """Return whether neither the name nor the first bytes of `path` are those of a binary format."""
    is_binary = has_binary_suffix(path) or path.suffix.lower() == ".parquet" or is_arrow(head)
    return not is_binary and is_text_file(path)


def read_file(path: Path, request: ViewRequest) -> View:
    if path.suffix.lower() == ".parquet":
        table: Table = ParquetTable(path.absolute())
    else:
        requested_columns = filter(None, [request.id_column, *request.requested_columns])
        expected = [*requested_columns, *ITEM_ID_COLUMN_NAMES, *VECTOR_COLUMN_NAMES]
        table = open_table(path, expected=expected, options=request)
    if isinstance(table, ParquetTable):
        metadata = table.metadata.get(METADATA_KEY)
    else:
        metadata = "".join(table.columns[-1:]).partition(CSV_METADATA_SEPARATOR)[2]
    if not metadata:
        return convert_table(table, str(path), request)
    # The options apply to all of a command's views, and a file that comodal wrote needs none.
    view = convert_table(
        table, str(path), ViewRequest(layout="wide", cache=request.cache), is_own_output=True
    )
    return attach_metadata(replace(view, columns=None), metadata)


def convert_table(table: Table, name: str, request: ViewRequest, *, is_own_output: bool = False) -> View:
    """Select a table's id and vector columns, and return them as the view `name`.

    In a table that comodal wrote, the ids are taken as they are, even "NA".
    """
    schema, byte_dtypes = infer_types(table, request)
    if request.layout == "long":
        return pivot_long_table(table, schema, name, request)
    id_columns = _find_id_columns(table, schema, name, request)
    vector_column = request.vector_column or ("*" if request.layout == "transposed" else None)
    categories, vector_column = _read_categories(table, schema, id_columns, vector_column)
    if categories and not vector_column:
        layout = VectorLayout((), False, np.dtype(np.float32))
    else:
        layout = find_vector_layout(schema, name, id_columns, vector_column)
        layout = replace(layout, byte_dtype=byte_dtypes.get(layout.columns[0]))
    if categories and layout.is_nested:
        raise ComodalError(f"{name}: categories cannot join a column of lists; give them as another view")
    if request.layout is None and vector_column is None and not layout.is_nested:
        check_not_long(table, schema, id_columns, name)

    integer_column = find_integer_key_column(schema) if len(schema) > 1 else None
    if vector_column is not None and (integer_column in layout.columns or not layout.is_nested):
        integer_column = None
    name_columns = [
        column for column, dtype in schema.items() if _may_hold_names(dtype) or column == integer_column
    ]
    # Parsing text is slow, so the pass that decodes the vectors also collects the ids.
    collected: ColumnBatches = {}
    if layout.columns and not isinstance(table, FrameTable | ParquetTable):
        collected = {column: [] for column in (*id_columns, ROW_NUMBER)}
    vectors = _open_vectors(table, layout, collected, request.cache) if layout.columns else None
    columns = layout.columns if table.has_header and not layout.is_nested else None
    if categories:
        indicators, indicator_names = encode_categories(list(categories.values()), name)
        vectors = indicators if vectors is None else np.hstack([vectors[:], indicators])
        columns = (*layout.columns, *indicator_names)

    def read_column(column: str) -> pl.Series:
        return pl.concat(collected[column]) if column in collected else table.read([column]).to_series()

    id_column, ids = None, None
    if is_own_output and id_columns:
        id_column, ids = id_columns[0], read_column(id_columns[0])
    elif request.ids is None:
        unnamed_column = None if table.has_header else table.columns[0]
        is_requested = request.id_column is not None
        id_column, ids = find_ids(
            read_column, id_columns, name, is_requested=is_requested, unnamed_column=unnamed_column
        )
    used_columns = {*layout.columns, *categories, id_column}
    unused_columns = [
        column for column in schema if column not in used_columns and not is_index_column(column)
    ]
    _log_unused_columns(unused_columns, layout, name, has_ids=ids is not None or request.ids is not None)
    view = View(
        vectors,
        ids,
        name,
        columns,
        ids_from_index=_has_index_ids(table, id_column, id_columns, read_column),
        origin=ViewOrigin(
            table.format_name, id_column, (*layout.columns, *categories), tuple(unused_columns)
        ),
        category_columns=tuple(categories),
    )
    if request.layout is None and (row_name_column := id_column or next(iter(name_columns), None)):
        check_not_transposed(view, row_name_column, read_column if ids is None else lambda _: view.get_ids())
    if ids is not None:
        if not table.section_starts or request.layout == "transposed":
            return view
        starts = [0, *read_column(ROW_NUMBER).search_sorted(pl.Series(table.section_starts))]
        return drop_repeated_rows(
            view, [(f"{name} (part {index + 1})", start) for index, start in enumerate(starts)]
        )
    if request.ids is None:
        view = _attach_candidate_ids(view, table, name_columns, integer_column)
    # A gap in the line numbers is an empty row, unless a text cell can span lines.
    if not has_typed_cells(table) and not layout.is_nested and pl.String not in schema.values():
        row_numbers = read_column(ROW_NUMBER)
        follows_gap = row_numbers.diff() > 1
        section_rows = set(row_numbers.search_sorted(pl.Series(table.section_starts, dtype=pl.Int64)))
        return replace(
            view, rows_after_empty=tuple(row for row in follows_gap.arg_true() if row not in section_rows)
        )
    return view


def _find_id_columns(table: Table, schema: Schema, name: str, request: ViewRequest) -> list[str]:
    """Return the columns that may be the ids, best first. None of them is a feature."""
    first_column, *other_columns = schema or [""]
    if request.layout == "transposed":  # these name the features, whatever --id-column says of other views
        text_columns = [column for column, dtype in schema.items() if _may_hold_names(dtype)]
        named_columns = find_id_candidates({first_column: schema[first_column]}, name)
        index_columns = [*table.named_index_columns, *filter(is_index_column, schema)]
        return list(dict.fromkeys([*named_columns, *index_columns, *text_columns[:1]]))
    id_columns = find_id_candidates(schema, name, request.id_column, table.named_index_columns)
    if not table.has_header and not id_columns and other_columns:  # an unnamed first column
        precedes_reals = all(schema[column] == pl.Float64 for column in other_columns)
        if schema[first_column] == pl.String or (schema[first_column] == pl.Int64 and precedes_reals):
            return [first_column]
    return id_columns


def _read_categories(
    table: Table, schema: Schema, id_columns: list[str], vector_column: str | Sequence[str] | None
) -> tuple[dict[str, pl.Series], str | Sequence[str] | None]:
    """Return the text columns to encode as categories, and what remains of `vector_column`.

    They are those that `vector_column` names, or without it the categorical ones of a table of only text.
    """
    columns = [column for column in schema if column not in id_columns]
    text_columns = [column for column in columns if is_text_type(schema[column])]
    if vector_column is None:
        has_numbers = any(is_numeric(schema[column]) for column in columns)
        if has_numbers or find_column(columns, [*VECTOR_COLUMN_NAMES, *TEXT_COLUMN_NAMES]):
            return {}, None
        selected, remaining = text_columns, None
    else:
        entries = split_entries(columns, vector_column)
        matches = [find_column(text_columns, [entry]) for entry in entries]
        selected = [column for column in text_columns if column in matches]
        remaining = [entry for entry, match in zip(entries, matches, strict=True) if match is None]
    if not selected:
        return {}, vector_column
    rows = table.read(selected)
    categories = {column: to_categories(rows[column]) for column in selected}
    is_usable = is_categorical if vector_column is None else pl.Series.count
    categories = {column: cells for column, cells in categories.items() if is_usable(cells)}
    return categories, remaining if categories else vector_column


def _may_hold_names(dtype: pl.DataType) -> bool:
    return dtype in (pl.String, pl.Categorical, pl.Enum, pl.Date, pl.Datetime)


def _has_index_ids(
    table: Table, id_column: str | None, id_columns: list[str], read_column: Callable[[str], pl.Series]
) -> bool:
    """Return whether the ids, or without any the row indices, are a frame's index."""
    if id_column is not None:
        return is_index_column(id_column) or id_column in table.named_index_columns
    has_range_index = isinstance(table, ParquetTable) and table.range_index is not None
    return has_range_index or any(is_default_index(read_column(column)) for column in id_columns)


def _attach_candidate_ids(view: View, table: Table, columns: list[str], integer_column: str | None) -> View:
    """Hash the `columns` that might name the rows, for `check_positional_pairing`."""
    columns = [column for column in columns if not is_index_column(column)]
    if not columns or not len(view):
        return view
    blocks = [
        [to_strings(batch[column]).hash().to_numpy() for column in columns]
        for batch in table.batches(columns)
    ]
    hashes = dict(zip(columns, map(np.concatenate, zip(*blocks, strict=True)), strict=True))
    if integer_column is not None and len(np.unique(hashes[integer_column])) < len(view):
        del hashes[integer_column]
        integer_column = None
    return replace(view, candidate_ids=hashes, integer_column=integer_column)


def _open_vectors(
    table: Table, layout: VectorLayout, collected: ColumnBatches, cache: DecodeCache
) -> np.ndarray | DecodedArray:
    """Return the vectors, and append the batches of the columns in `collected` to it."""
    if isinstance(table, FrameTable):
        return _parse_batch(table, layout, table.read(), 0, 0)
    if isinstance(table, ParquetTable):
        return _open_parquet_vectors(table, layout, cache)
    decode = partial(_decode_vectors, table, layout)
    vectors = DecodedArray(table.path, partial(decode, collected), cache)
    vectors.decode = decode  # a cluster worker decodes the file again, and needs no copy of the ids
    return vectors


def _log_unused_columns(unused: list[str], layout: VectorLayout, name: str, *, has_ids: bool) -> None:
    if not unused:
        return
    listing = ", ".join(map(repr, unused[:_MAX_LISTED_COLUMNS]))
    if len(unused) > _MAX_LISTED_COLUMNS:
        listing += f" and {len(unused) - _MAX_LISTED_COLUMNS:,} more"
    if has_ids and not layout.is_nested:
        listing += "; a text column that --vector-column names is used as categories"
    elif not has_ids:
        listing += "; the rows have no ids, unless --id-column names one of these"
    # Beside a column of lists, other columns are expected. Among numeric columns they may be lost features.
    (log.info if layout.is_nested else log.warning)(f"{name}: left out of the vectors: {listing}")


def _decode_vectors(
    table: Table, layout: VectorLayout, collected: ColumnBatches | None = None
) -> Iterator[np.ndarray]:
    """Yield blocks of shape (rows, width), and append the batches of the columns in `collected` to it."""
    collected = collected or {}
    width = row_count = pending_count = 0
    columns = [*layout.columns, *(column for column in collected if column != ROW_NUMBER)]
    is_streamed = isinstance(table, ParquetTable) and layout.is_nested
    for batch in table.stream_batches(columns) if is_streamed else table.batches(columns):  # type: ignore[attr-defined]
        for column, column_batches in collected.items():
            cells = batch[column]
            # A copy, because a string column keeps the buffers of its whole batch alive.
            column_batches.append(
                pl.Series(cells.to_list(), dtype=pl.String) if cells.dtype == pl.String else cells
            )
        block = _parse_batch(table, layout, batch, row_count, width)
        row_count += len(block)
        width = block.shape[1]
        if not width:  # missing rows at the start are pending until a vector gives the width
            pending_count += len(block)
            continue
        for rows in split_range(pending_count, get_block_rows(width, layout.dtype)):
            yield np.full((rows.stop - rows.start, width), np.nan, layout.dtype)
        pending_count = 0
        yield block
    if not width:
        raise ComodalError(f"{table.name} holds no vectors")


def _parse_batch(
    table: Table, layout: VectorLayout, batch: pl.DataFrame, start: int, width: int
) -> np.ndarray:
    """Return the vectors of a batch whose first row has the index `start`. `width` is 0 until it is known."""
    is_typed = has_typed_cells(table)

    def locate_row(row: int) -> str:
        # Typed tables count their rows from 0, as `View.describe_row` does.
        return (
            f"{table.name}, row {start + row}" if is_typed else table.format_location(batch[ROW_NUMBER][row])
        )

    if layout.is_nested:
        column = layout.columns[0]
        lists = parse_vector_cells(
            batch[column], layout.byte_dtype, partial(build_cell_error, table, batch, column)
        )
        return layout.extract_vectors(lists.to_frame(), locate_row, width)
    if not is_typed:
        return parse_numbers(table, batch, layout.columns)
    if text_columns := [column for column in layout.columns if table.schema[column] == pl.String]:
        numbers = parse_numbers(table, batch, text_columns)
        batch = batch.with_columns(map(pl.Series, text_columns, numbers.T, strict=True))
    return layout.extract_vectors(batch, locate_row)


def _open_parquet_vectors(table: ParquetTable, layout: VectorLayout, cache: DecodeCache) -> DecodedArray:
    """Return the vectors with their shape. They are decoded at the first read, which may be on a worker."""
    if table.height < 1:
        raise ComodalError(f"{table.name} holds no vectors")
    decode = partial(_decode_vectors, table, layout)
    width = len(layout.columns)
    if layout.is_nested:
        first_rows = next(table.stream_batches(layout.columns, _WIDTH_SAMPLE_ROWS))
        width = _parse_batch(table, layout, first_rows, 0, 0).shape[1] or next(decode()).shape[1]
    elif not fits_in_memory(table.height * width * layout.dtype.itemsize):
        decode = partial(_decode_by_column, table, layout)
    return DecodedArray(table.path, decode, cache, (table.height, width), layout.dtype)


def _decode_by_column(table: ParquetTable, layout: VectorLayout) -> Iterator[np.ndarray]:
    """Yield blocks of rows after reading a few columns at a time: polars would load a whole row group."""

    def read_values() -> Iterator[np.ndarray]:
        for columns in batched(layout.columns, get_block_rows(table.height, layout.dtype), strict=False):
            block = _parse_batch(table, replace(layout, columns=columns), table.read(columns), 0, 0)
            yield block.T.reshape(-1, 1)

    column_major = DecodedArray(table.path, read_values, DecodeCache())
    return transpose_blocks(column_major, (table.height, len(layout.columns)))
