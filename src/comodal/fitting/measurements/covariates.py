"""Regressing covariates out of the training rows, without making the rows depend on each other.

Least-squares residuals sum to zero within a batch, so in every view a held-out row is minus the sum of its
batch's training rows, and unrelated views then align. Theil's BLUS residuals (1965) are uncorrelated, so any
later split is valid. They have the same cross-products, and one row fewer for each degree of freedom.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.linalg import qr

from comodal.compute.arrays import BLOCK_VALUES, split_range
from comodal.compute.linalg import EPSILON
from comodal.data.ids import to_strings
from comodal.data.view import CovariateEffects, View
from comodal.errors import ComodalError
from comodal.fitting.items import ItemSet, RowIndices
from comodal.fitting.options import FitOptions
from comodal.progress import log
from comodal.spaces.covariates import CovariateModel, build_design, hash_categories
from comodal.spaces.projection import Scaler

_MAX_DESIGN_VALUES = 1 << 26
_MIN_REMAINING_ITEMS = 10
# More distinct integers than this are a measurement, such as a count of genes, even if each one repeats.
_MAX_REPEATED_CODES = 128
_RANK_TOLERANCE = 1e-9
_VARIANCE_TEST_ROW_RANGE = (128, 2048)
_VARIANCE_TEST_LEVEL = 0.01


class CovariateRegression(NamedTuple):
    """The views with their training rows' effects, the items that remain, and the models for later rows."""

    views: dict[str, View]
    items: ItemSet[RowIndices]
    models: dict[str, CovariateModel]


def check_covariate_options(views: Mapping[str, View], options: FitOptions) -> None:
    if all(view.covariates is None for view in views.values()):
        return
    for option in ("updatable", "into", "unpaired"):
        if getattr(options, option):
            raise ComodalError(f"--covariates does not combine with --{option}; omit one of them")
    if options.method not in ("auto", "linear"):
        log.warning(
            f"--covariates removes only mean effects, so --method {options.method} may still align "
            "batches that differ in variance; omit --method to test whether the views are related"
        )


def regress_out_covariates(
    views: Mapping[str, View], items: ItemSet[RowIndices], scalers: Mapping[str, Scaler]
) -> CovariateRegression:
    """Regress the scaled rows of each view that has covariates on them."""
    tables = {
        name: _cast_codes(view.covariates, items.rows[name].values)
        for name, view in views.items()
        if view.covariates is not None
    }
    if not tables:
        return CovariateRegression(dict(views), items, {})
    item_count = len(items)
    is_usable = np.ones(item_count, bool)
    usable_count = 0
    while usable_count != is_usable.sum():  # leaving out one item can leave another alone in its category
        usable_count = int(is_usable.sum())
        for name, table in tables.items():
            rows = items.rows[name]
            rows = rows.select(np.flatnonzero(is_usable[rows.item_indices]))
            has_squares = scalers[name].counts is not None
            is_unusable = _mask_unusable_rows(table[rows.values], rows.item_indices, has_squares=has_squares)
            is_usable[rows.item_indices[is_unusable]] = False
    _check_item_count(np.count_nonzero(is_usable), item_count)
    if not is_usable.all():
        log.warning(
            f"left out {np.count_nonzero(~is_usable):,} items with a missing covariate, "
            "or a category that no other item has"
        )
    items = items[np.flatnonzero(is_usable)]
    adjusted_views, models = dict(views), {}
    is_base = np.zeros(len(items), bool)
    for name, table in tables.items():
        adjusted_views[name], models[name], base_items = _regress_view(
            views[name], table, items, name, scalers[name]
        )
        is_base[base_items] = True
    _check_item_count(np.count_nonzero(~is_base), item_count)
    return CovariateRegression(adjusted_views, items[np.flatnonzero(~is_base)], models)


def has_unequal_variances(view: View, row_indices: np.ndarray, scaler: Scaler) -> bool:
    """Return whether the covariates predict the lengths of the corrected rows at `row_indices`.

    This is an F-test of their log lengths' regression on the covariates.
    """
    from scipy.special import fdtrc  # slow to import, and most fits have no covariates

    if view.covariate_effects is None:
        return False
    row_count = int(np.clip(BLOCK_VALUES // view.width, *_VARIANCE_TEST_ROW_RANGE))
    row_indices = np.sort(row_indices[:row_count])
    residuals = scaler(view.read_rows(row_indices)[0], view.compute_offsets(row_indices))
    lengths = np.log(np.linalg.norm(residuals - residuals.mean(axis=0), axis=1) + EPSILON)
    lengths -= lengths.mean()
    design = view.covariate_effects.design[row_indices]
    design = design - design.mean(axis=0)
    design /= np.linalg.norm(design, axis=0) + EPSILON
    coefficients, _, rank, _ = np.linalg.lstsq(design, lengths, rcond=_RANK_TOLERANCE)
    predictions, residual_degrees = design @ coefficients, len(lengths) - rank - 1
    explained, unexplained = np.square(predictions).sum(), np.square(lengths - predictions).sum()
    statistic = explained * residual_degrees / (unexplained * rank + EPSILON)
    return bool(fdtrc(rank, residual_degrees, statistic) < _VARIANCE_TEST_LEVEL)


def _check_item_count(remaining_count: int, item_count: int) -> None:
    if remaining_count < _MIN_REMAINING_ITEMS:
        raise ComodalError(
            f"the covariates use up all but {remaining_count} of the {item_count:,} items, and a fit needs "
            f"{_MIN_REMAINING_ITEMS}; select fewer with --covariate-column"
        )


def _cast_codes(table: pl.DataFrame, row_indices: np.ndarray) -> pl.DataFrame:
    """Cast to categories the columns whose cells at `row_indices` are codes."""
    return table.with_columns(
        to_strings(table[cells.name]).alias(cells.name) for cells in table[row_indices] if _holds_codes(cells)
    )


def _holds_codes(cells: pl.Series) -> bool:
    """Return whether `cells` are integers with few distinct values or only repeated ones, as batch numbers.

    A numeric covariate loses little as categories, and a batch number taken as numeric is not removed.
    """
    if not cells.dtype.is_float() or not (cells == cells.round()).all():
        return False
    values = cells.drop_nulls()
    max_count = 2 * len(values) ** 0.5
    if values.is_unique().sum() <= 1:  # the last batch may have one item
        max_count = max(max_count, _MAX_REPEATED_CODES)
    return 2 < values.n_unique() <= max_count


def _mask_unusable_rows(table: pl.DataFrame, item_indices: np.ndarray, *, has_squares: bool) -> np.ndarray:
    """Mark the rows with a null, or with a category of one item, whose coefficients would be that item.

    A numeric column counts as categories if it has two values, or three with `has_squares`, since its terms
    then fit each value's mean exactly.
    """
    is_unusable = np.zeros(table.height, bool)
    for cells in table:
        is_unusable |= cells.is_null().to_numpy()
        if cells.dtype == pl.String or cells.drop_nulls().n_unique() <= 2 + has_squares:
            cell_items = pl.DataFrame({"value": cells, "item": item_indices})
            item_counts = cell_items.select(pl.col("item").n_unique().over("value")).to_series()
            is_unusable |= item_counts.to_numpy() == 1
    return is_unusable


def _list_terms(table: pl.DataFrame, width: int, name: str, *, has_squares: bool) -> CovariateModel:
    """Return a model of the training rows' covariates, without coefficients."""
    terms: list[tuple[str, int, float]] = []
    for cells in sorted(table, key=lambda cells: cells.name):
        if cells.dtype != pl.String:
            terms.append((cells.name, 0, cells.to_numpy().mean()))
            if has_squares:
                terms.append((cells.name, 0, cells.to_numpy().var()))
            continue
        categories, counts = np.unique(hash_categories(cells), return_counts=True)
        terms += [(cells.name, *term) for term in zip(categories, counts / len(cells), strict=True)]
    if len(terms) * max(table.height, width) > _MAX_DESIGN_VALUES:
        raise ComodalError(
            f"{len(terms):,} covariates and categories are too many for {name}; "
            "select fewer with --covariate-column"
        )
    columns, hashes, means = zip(*terms, strict=True)
    return CovariateModel(columns, np.array(hashes, np.uint64), np.array(means), np.empty(0))


def _regress_view(
    view: View, table: pl.DataFrame, items: ItemSet[RowIndices], name: str, scaler: Scaler
) -> tuple[View, CovariateModel, np.ndarray]:
    """Return `view` with BLUS effects, the least-squares model, and the items that get no residual."""
    rows = items.rows[name]
    rows = rows.select(np.argsort(items.compute_order_keys()[rows.item_indices], kind="stable"))
    # An effect that is linear in the logarithm of a rate is curved in log(1 + count).
    model = _list_terms(table[rows.values], view.width, view.name, has_squares=scaler.counts is not None)
    design = build_design(model, table, view.name, warns=False)
    terms = np.column_stack([design[rows.values], np.ones(len(rows.values))])
    norms = np.linalg.norm(terms, axis=0)
    norms[norms <= _RANK_TOLERANCE * np.abs(np.r_[model.means, 0])] = np.inf  # a constant covariate
    basis, singular_values, right = np.linalg.svd(terms / norms, full_matrices=False)
    is_significant = singular_values > _RANK_TOLERANCE * singular_values[0]
    basis = basis[:, is_significant]
    to_coefficients = (right[is_significant].T / singular_values[is_significant] / norms[:, None])[:-1]

    is_base = _select_base_rows(basis, rows.item_indices, items.initial_keys)
    left, cosines, right = np.linalg.svd(basis[is_base], full_matrices=False)
    # BLUS adds to the fit a linear function of the base rows' least-squares residuals.
    base_weights = left / (1 + cosines) @ right
    blus_weights = basis - basis @ (basis[is_base].T @ base_weights)
    blus_weights[is_base] += base_weights
    weights = np.hstack([basis @ to_coefficients.T, blus_weights @ to_coefficients.T])
    products = np.zeros((weights.shape[1], view.width))
    file_order = np.argsort(rows.values)
    for part in split_range(len(file_order), max(1, BLOCK_VALUES // view.width)):
        positions = file_order[part]
        products += weights[positions].T @ scaler(view.read_rows(rows.values[positions])[0])
    coefficients, blus_coefficients = np.split(products.astype(np.float32), 2)
    view = replace(view, covariate_effects=CovariateEffects(design, blus_coefficients))
    return view, model._replace(coefficients=coefficients), rows.item_indices[is_base]


def _select_base_rows(basis: np.ndarray, item_indices: np.ndarray, group_keys: np.ndarray) -> np.ndarray:
    """Mark the base rows: well-conditioned ones of `basis` (rows, rank), and the rest of their groups."""
    tie_breakers = np.linspace(1 + 1e-6, 1, len(basis))
    _, pivots = qr(basis.T * tie_breakers, mode="r", pivoting=True)
    base_items = item_indices[pivots[: basis.shape[1]]]
    is_in_base_group = np.isin(group_keys[item_indices], group_keys[base_items])
    # Groups that large hold whole categories, so no category spans a split.
    return is_in_base_group if is_in_base_group.mean() <= 0.5 else np.isin(item_indices, base_items)
