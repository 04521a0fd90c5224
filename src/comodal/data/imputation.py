"""Filling a view's scattered missing cells from the other cells of their rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import isqrt
from typing import NamedTuple

import numpy as np

from comodal.compute.arrays import BLOCK_VALUES, is_sparse, split_range
from comodal.compute.linalg import compute_top_eigenpairs
from comodal.data.view import RowSource, View
from comodal.errors import ComodalError

_MAX_SAMPLE_ROWS = 1024
_MIN_SAMPLE_ROWS = 256
_MAX_RANK = 32
_ITERATION_COUNT = 4
_MIN_NOISE_VARIANCE = 1e-3


class Imputer(NamedTuple):
    """Probabilistic PCA of a view's columns (Tipping and Bishop 1999). The field names are stored keys.

    Attributes:
        means, deviations: of each column, shape (width,).
        factors: shape (rank, width), for standardised columns, in standard deviations of the noise.
        rounds: 0-D, whether the values are non-negative integers, as the imputed ones then are.
    """

    means: np.ndarray
    deviations: np.ndarray
    factors: np.ndarray
    rounds: np.ndarray

    def fill_cells(self, block: np.ndarray) -> np.ndarray:
        """Return `block` (rows, width) with each NaN at its conditional mean. An all-NaN row stays so."""
        is_missing = np.isnan(block)
        row_indices = np.flatnonzero(is_missing.any(axis=1) & ~is_missing.all(axis=1))
        if not len(row_indices):
            return block
        block, factors, rank = block.copy(), self.factors, len(self.factors)
        outer_products = np.einsum("aw,bw->wab", factors, factors).reshape(block.shape[1], rank**2)
        for part in split_range(len(row_indices), BLOCK_VALUES // max(rank**2, block.shape[1])):
            rows = block[row_indices[part]]
            is_observed = np.isfinite(rows)
            standardized = np.where(is_observed, (rows - self.means) / self.deviations, 0)
            precisions = (is_observed @ outer_products).reshape(len(rows), rank, rank) + np.eye(rank)
            scores = np.linalg.solve(precisions, (standardized @ factors.T)[..., None])[..., 0]
            estimates = scores @ factors * self.deviations + self.means
            estimates = estimates.round().clip(min=0) if self.rounds else estimates
            block[row_indices[part]] = np.where(np.isnan(rows), estimates, rows)
        return block


@dataclass(frozen=True, eq=False)
class ImputedRows:
    """The rows of `source`, filled by `fitted_imputer` or else by one that is fitted to them when needed."""

    source: View
    fitted_imputer: Imputer | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.source.vectors.dtype)

    @cached_property
    def imputer(self) -> Imputer:
        return self.fitted_imputer or fit_imputer(self.source)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        block = self.source.vectors[rows]
        return self.imputer.fill_cells(block) if np.isnan(block).any() else block

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


def get_unfilled_rows(view: View) -> RowSource:
    return view.vectors.source.vectors if isinstance(view.vectors, ImputedRows) else view.vectors


def impute_view(view: View, imputer: Imputer | None = None) -> View:
    """Return `view` with its missing cells filled as they are read: by `imputer`, or from its own rows."""
    if is_sparse(view.vectors):
        return view
    return replace(view, vectors=ImputedRows(replace(view, vectors=get_unfilled_rows(view)), imputer))


def fit_imputer(view: View) -> Imputer:
    """Fit an Imputer to a sample of `view`, by alternating between its factors and the missing cells."""
    sample = _sample_rows(view)
    for index in np.flatnonzero(np.isnan(sample).all(axis=0))[:1].tolist():
        raise ComodalError(
            f"{view.name} has no value in {view.describe_column(index)} to impute from; "
            "leave it out with --exclude-column, or for later rows fit the space with --impute"
        )
    means, deviations = np.nanmean(sample, axis=0), np.nanstd(sample, axis=0)
    deviations[deviations == 0] = 1
    observed = sample[~np.isnan(sample)]
    rounds = np.array((observed == np.abs(observed.round())).all())
    # With at most a quarter as many factors as rows, the stored factors determine no row.
    rank = min(_MAX_RANK, len(sample) // 4, view.width // 2, isqrt(BLOCK_VALUES // view.width))
    imputer = Imputer(means, deviations, np.zeros((0, view.width)), np.array(False))
    for _ in range(_ITERATION_COUNT if rank else 0):
        standardized = (imputer.fill_cells(sample) - means) / deviations
        imputer = imputer._replace(factors=_compute_factors(standardized / np.sqrt(len(sample)), rank))
    return imputer._replace(rounds=rounds)


def _sample_rows(view: View) -> np.ndarray:
    """Return float64 rows that have a value, with NaN for infinity. Their content alone selects them."""
    from comodal.data.duplicates import hash_rows  # imports SciPy, which using an imputer does not need

    hashes, has_values = [], []
    for rows in view.split_rows():
        block = view.vectors[rows]
        hashes.append(hash_rows(np.sort(np.nan_to_num(block), axis=1)))
        has_values.append(np.isfinite(block).any(axis=1))
    order = np.argsort(np.concatenate(hashes), kind="stable")
    sample_size = np.clip(BLOCK_VALUES // view.width, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS)
    row_indices = order[np.concatenate(has_values)[order]][:sample_size]
    sample = view.vectors[np.sort(row_indices)].astype(np.float64)
    return np.where(np.isfinite(sample), sample, np.nan)


def _compute_factors(rows: np.ndarray, rank: int) -> np.ndarray:
    """Return the maximum-likelihood `Imputer.factors` for the covariance `rows.T @ rows`."""
    if len(rows) < rows.shape[1]:
        variances, row_axes = compute_top_eigenpairs(rows @ rows.T, rank)
        axes = rows.T @ row_axes / np.sqrt(variances)
    else:
        variances, axes = compute_top_eigenpairs(rows.T @ rows, rank)
    # The noise is shared among the nonzero eigenvalues, of which a wide sample has few.
    noise_variance = (np.square(rows).sum() - variances.sum()) / (min(rows.shape) - len(variances))
    signal_ratios = variances / max(noise_variance, _MIN_NOISE_VARIANCE) - 1
    return np.ascontiguousarray((axes * np.sqrt(signal_ratios.clip(min=0))).T)
