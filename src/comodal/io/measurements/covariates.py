"""Reading a table of covariates, and attaching its rows to those of a view."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from comodal.data.class_labels import DEFAULT_INDEX_COLUMN, look_up_labels
from comodal.data.columns import ITEM_ID_COLUMN_NAMES, find_column, is_index_column
from comodal.data.named_columns import select_columns
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.io.measurements.categories import is_categorical, to_categories
from comodal.io.tables.cells import build_cell_error, infer_column_types, parse_numbers, parse_strings
from comodal.io.tables.frames import FrameTable, is_frame
from comodal.io.tables.id_columns import find_id_candidates, find_ids
from comodal.io.tables.reader import open_table
from comodal.io.tables.table import Table
from comodal.io.views.layout import match_columns
from comodal.io.views.options import CovariatesLike
from comodal.progress import log

_NAME = "the covariates"


def attach_covariates(
    view: View, source: CovariatesLike, selection: str | Sequence[str] | None, id_column: str | None
) -> View:
    """Return `view` with each row's covariates, and without its own columns of the same names.

    Args:
        source: a table that has the view's ids. For a view without ids, one row for each of its rows.
        selection: names and patterns of the covariates; by default every column but the ids.
        id_column: the table's id column, if it has one of that name.
    """
    table = _open_covariates(source)
    rows = table.read()
    selected = None if selection is None else match_columns(table.columns, selection, table.name, "covariate")
    schema = {column: dtype for column, dtype in table.schema.items() if column not in (selected or ())}
    id_column = find_column(schema, [id_column]) if id_column else None
    id_candidates = find_id_candidates(schema, table.name, id_column, table.named_index_columns)
    id_column, ids = find_ids(rows.get_column, id_candidates, table.name, is_requested=id_column is not None)
    columns = selected or [name for name in schema if name != id_column and not is_index_column(name)]
    covariates = _parse_covariates(table, rows, columns, is_selected=selected is not None)

    row_indices = pl.int_range(rows.height, eager=True).cast(pl.String)
    if ids is None and view.ids is not None and not view.ids.is_in(row_indices.implode()).all():
        raise ComodalError(f"{view.name} has ids, but {table.name} has none; add them as a column 'id'")
    index = pl.DataFrame({DEFAULT_INDEX_COLUMN: row_indices} if ids is None else {"id": ids})
    matches = look_up_labels(
        index.with_columns(label=row_indices), view.ids, len(view), view, "covariate row"
    )
    view = replace(view, covariates=covariates.select(pl.all().gather(matches.cast(pl.Int64))))
    if isinstance(source, str | PathLike):
        view = replace(view, paths=(*view.paths, table.path))
    prefixes = tuple(f"{column}=" for column in view.category_columns if column in covariates)
    is_covariate = [column in covariates or column.startswith(prefixes) for column in view.columns or ()]
    if not any(is_covariate):
        return view
    if all(is_covariate):
        raise ComodalError(f"every column of {view.name} is a covariate; select them with --covariate-column")
    view = replace(
        view, category_columns=tuple(name for name in view.category_columns if name not in covariates)
    )
    return select_columns(view, np.flatnonzero(np.logical_not(is_covariate)))


def _open_covariates(source: Any) -> Table:
    """Open a path or a frame, or convert a series or an array of one or two dimensions."""
    if isinstance(source, str | PathLike) and Path(source).suffix.lower() == ".npy":
        try:
            source = np.load(Path(source).expanduser())
        except (ValueError, EOFError) as error:
            raise ComodalError(
                f"{source} holds Python objects or is damaged; save the covariates as numbers, "
                "as strings with astype(str), or as a .csv table"
            ) from error
    if hasattr(source, "to_frame"):
        source = source.to_frame(name=source.name or "column_0")
    elif not (isinstance(source, str | PathLike) or is_frame(source)):
        source = pl.DataFrame(np.asarray(source).reshape(len(source), -1), orient="row")
    return open_table(source, expected=ITEM_ID_COLUMN_NAMES, name=_NAME)


def _parse_covariates(
    table: Table, rows: pl.DataFrame, columns: list[str], is_selected: bool
) -> pl.DataFrame:
    """Return `columns` as Float64 or as categories, with null for a missing value."""
    types = infer_column_types(rows)
    covariates = []
    for column in columns:
        # A frame has types of its own, so integers as text are a declared categorical column.
        is_coded = (
            isinstance(table, FrameTable) and rows[column].dtype == pl.String and types[column] == pl.Int64
        )
        if types[column].is_numeric() and not is_coded:
            values = parse_numbers(table, rows, [column])[:, 0]
            for row in np.flatnonzero(np.isinf(values))[:1].tolist():
                raise build_cell_error(table, rows, column, row, "is infinite; correct it, or leave it empty")
            covariates.append(pl.Series(column, values, nan_to_null=True))
            continue
        categories = to_categories(parse_strings(table, rows, column))
        if is_selected or is_categorical(categories):
            covariates.append(categories)
        else:
            log.warning(f"{table.name}: {column!r} holds neither numbers nor categories, so it is left out")
    if not covariates:
        raise ComodalError(f"{table.name} has no column of numbers or categories beside the ids")
    return pl.DataFrame(covariates)
