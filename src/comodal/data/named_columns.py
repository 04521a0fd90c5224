"""Matching a view's named columns with those that a space was fitted on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from comodal.compute.arrays import is_sparse
from comodal.data.imputation import ImputedRows, get_unfilled_rows, impute_view
from comodal.data.view import RowSource, View
from comodal.errors import ComodalError
from comodal.progress import log


@dataclass(frozen=True, eq=False)
class SelectedColumns:
    """The columns `indices` of `source`, which is read only when rows are selected."""

    source: RowSource
    indices: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape[0], len(self.indices)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.source.dtype)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self.source[rows].take(self.indices, axis=1)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def select_columns(view: View, indices: np.ndarray) -> View:
    """Return `view` with only the columns `indices`, in that order. A view on disk stays there."""
    if isinstance(view.vectors, ImputedRows):
        return impute_view(select_columns(replace(view, vectors=get_unfilled_rows(view)), indices))
    vectors: RowSource = SelectedColumns(view.vectors, indices)
    if isinstance(view.vectors, np.ndarray):
        vectors = vectors[:]
    elif is_sparse(view.vectors):
        vectors = view.vectors[:, indices]
    columns = view.columns and tuple(view.columns[index] for index in indices)
    return replace(view, vectors=vectors, columns=columns)


def conform_columns(view: View, name: str, fitted_columns: Sequence[str] | None) -> View:
    """Return `view` with the `fitted_columns` of the view `name`, in their order, if both have names."""
    if fitted_columns is None or view.columns is None or tuple(view.columns) == tuple(fitted_columns):
        return view
    if isinstance(view.vectors, ImputedRows):
        return impute_view(
            conform_columns(replace(view, vectors=get_unfilled_rows(view)), name, fitted_columns)
        )
    if view.category_columns:
        view = _add_absent_categories(view, name, fitted_columns)
    indices = {column: index for index, column in enumerate(view.columns or ())}
    missing_columns = [column for column in fitted_columns if column not in indices]
    if not missing_columns:
        return select_columns(view, np.array([indices[column] for column in fitted_columns]))
    column, *other_columns = dict.fromkeys(column.partition("=")[0] for column in missing_columns)
    hint = "add or rename it, or give an array in the fitted order"
    if view.ids is not None and view.ids.is_in(missing_columns).sum() == len(fitted_columns):
        hint = f"its rows have those names, so pass --layout {name}=transposed"
    elif column in view.origin.unused_columns:
        hint = "it was left out, so name the columns with --vector-column"
    elif len(missing_columns) == len(fitted_columns) and view.width != len(fitted_columns):
        return view  # another view or encoder, which the check of the width describes better
    others = f", nor {len(other_columns):,} more" if other_columns else ""
    raise ComodalError(f"{view.name} has no column {column!r}, which {name!r} was fitted on{others}; {hint}")


def _add_absent_categories(view: View, name: str, fitted_columns: Sequence[str]) -> View:
    """Append an indicator for each fitted category that no row has, and warn of new categories."""
    columns, blocks = list(view.columns or ()), [view.vectors[:]]
    for column in view.category_columns:
        present = {indicator for indicator in columns if indicator.startswith(f"{column}=")}
        fitted = {indicator for indicator in fitted_columns if indicator.startswith(f"{column}=")}
        if fitted and present - fitted:
            log.warning(
                f"{view.name}: {name!r} was not fitted on {min(present - fitted)!r}, so it is ignored"
            )
        # Multiplying by zero keeps the NaN of a missing cell.
        zeros = 0 * blocks[0][:, [columns.index(min(present))]]
        blocks += [zeros] * len(fitted - present)
        columns += sorted(fitted - present)
    return replace(view, vectors=np.hstack(blocks), columns=tuple(columns))
