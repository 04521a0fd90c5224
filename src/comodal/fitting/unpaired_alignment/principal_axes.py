"""A sample of one view's rows, in the coordinates of its own principal axes."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.linalg import aslinearoperator

from comodal.compute.arrays import Matrix, is_sparse
from comodal.compute.devices import CPU
from comodal.compute.linalg import approximate_top_eigenpairs, compute_top_eigenpairs
from comodal.data.duplicates import RowScan
from comodal.data.view import View
from comodal.errors import ComodalError
from comodal.fitting.scaling import compute_column_scales, fit_scaler
from comodal.spaces.projection import Scaler

_MIN_ROWS = 200
_MAX_ROWS = 16_384
_MAX_DENSE_VALUES = 1 << 26
_MIN_AXES = 8
_MAX_AXES = 256
# A rotation of more axes than this allows would fit the sample's noise.
_MIN_ROWS_PER_AXIS = 8
_MIN_RELATIVE_VARIANCE = 1e-5
_MAX_COVARIANCE_WIDTH = 2048


@dataclass(frozen=True, eq=False)
class PrincipalAxes:
    """A view's map onto its principal axes: `(scaler(rows) - mean) @ basis`.

    Attributes:
        scaler, scaling: the view's scaler, and the name of its scaling.
        row_indices: the sampled rows, shape (n,), in an order that depends only on their content.
        mean: of the scaled rows, shape (width,).
        basis: shape (width, axes).
        inverse_basis: maps coordinates back to centred, scaled rows; shape (axes, width).
        variances: each axis's fraction of the view's variance, in descending order; shape (axes,).
        coordinates: of the sampled rows, float32 of shape (n, axes).
    """

    scaler: Scaler
    scaling: str
    row_indices: np.ndarray
    mean: np.ndarray
    basis: np.ndarray
    inverse_basis: np.ndarray
    variances: np.ndarray
    coordinates: np.ndarray


def fit_principal_axes(view: View, scan: RowScan, scaling: str) -> PrincipalAxes:
    """Sample the distinct rows of `view`, scale them as `scaling` names, and find their principal axes."""
    row_indices = _sample_rows(view, scan)
    scaler, resolved_scaling = fit_scaler(view, row_indices, scaling)
    if scaling == "auto" and resolved_scaling == "standard":
        resolved_scaling = "raw"  # standardised columns would distort the distances that identify the rows
    file_order = np.argsort(row_indices)
    rows = scaler(view.read_rows(row_indices[file_order])[0])[np.argsort(file_order)]
    mean = np.asarray(rows.mean(axis=0, dtype=np.float64))
    column_variances = np.asarray((rows * rows).mean(axis=0, dtype=np.float64)) - mean**2
    column_scales = compute_column_scales(scaler, column_variances, resolved_scaling == "standard")
    column_scales = column_scales.astype(np.float32)
    max_count = min(_MAX_AXES, len(row_indices) // _MIN_ROWS_PER_AXIS)
    variances, axes = _compute_axes(rows * column_scales, mean * column_scales, max_count)
    if len(variances) < _MIN_AXES:
        raise ComodalError(
            f"the rows of {view.name} span {len(variances)} dimensions, and --unpaired needs at least "
            f"{_MIN_AXES}; give pairs instead"
        )
    basis = (axes * column_scales[:, None]).astype(np.float32)
    coordinates = rows @ basis - (mean @ basis).astype(np.float32)
    # An eigenvector's sign depends on the order of the columns, and the sign of its skewness does not.
    signs = np.copysign(1, np.sum(coordinates**3, axis=0))
    inverse_basis = (axes * signs).T / np.where(column_scales > 0, column_scales, np.inf)
    return PrincipalAxes(
        scaler,
        resolved_scaling,
        row_indices,
        mean,
        basis * signs,
        inverse_basis,
        variances,
        coordinates * signs,
    )


def _sample_rows(view: View, scan: RowScan) -> np.ndarray:
    """Return the indices of a bounded number of distinct rows: the first in the order of their hashes."""
    present_indices = np.flatnonzero(scan.is_present)
    _, first_occurrences = np.unique(scan.hashes[present_indices], return_index=True)
    row_indices = present_indices[first_occurrences]
    if len(row_indices) < _MIN_ROWS:
        raise ComodalError(
            f"{view.name} has {len(row_indices)} distinct rows, and --unpaired needs at least {_MIN_ROWS}, "
            "and works best from 2,000; add rows, or give pairs instead"
        )
    max_count = _MAX_ROWS
    if not is_sparse(view.read_rows(slice(0, 1))[0]):
        max_count = int(np.clip(_MAX_DENSE_VALUES // view.width, _MIN_ROWS, _MAX_ROWS))
    return row_indices[np.argsort(scan.order_keys[row_indices], kind="stable")[:max_count]]


def _compute_axes(rows: Matrix, mean: np.ndarray, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the top eigenvalues (k,) and eigenvectors (width, k) of the covariance of `rows` (n, width)."""
    row_count, width = rows.shape
    if width <= _MAX_COVARIANCE_WIDTH:
        second_moment = rows.T @ rows / row_count
        covariance = (second_moment.toarray() if is_sparse(rows) else second_moment) - np.outer(mean, mean)
        return compute_top_eigenpairs(covariance, max_count, _MIN_RELATIVE_VARIANCE)
    ones, means = np.ones((row_count, 1), np.float32), mean[None].astype(np.float32)
    centred = aslinearoperator(rows) - aslinearoperator(ones) @ aslinearoperator(means)
    variances, axes = approximate_top_eigenpairs(centred.T @ centred, max_count, _MIN_RELATIVE_VARIANCE, CPU)
    return variances / row_count, axes
