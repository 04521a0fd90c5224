"""Loadings: the correlation of each of a view's features with each axis of the space."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from comodal.compute.arrays import BLOCK_VALUES, Matrix, is_sparse, split_range
from comodal.compute.linalg import normalize_rows
from comodal.spaces.projection import Projection

# How many features of each axis and view a model file keeps.
RECORDED_FEATURE_COUNT = 20


class Loadings(NamedTuple):
    """Each axis's strongest features, strongest first: column indices and loadings, both (axes, k).

    The field names are stored keys.
    """

    features: np.ndarray
    loadings: np.ndarray


def compute_loadings(projection: Projection, scaled_rows: Matrix, feature_count: int) -> Loadings:
    """Correlate the columns of `scaled_rows`, the output of the scaler, with those rows' unit vectors."""
    vectors = normalize_rows(np.hstack([part(scaled_rows) for part in projection.parts]))
    vectors -= vectors.mean(axis=0)
    squared_norms = np.square(vectors).sum(axis=0)
    vectors /= np.where(squared_norms > 1e-10, np.sqrt(squared_norms), np.inf)
    scatters = compute_column_scatters(scaled_rows)
    inverse_norms = 1 / np.sqrt(np.where(scatters > 0, scatters, np.inf))
    blocks = (
        (vectors[:, axes].T @ scaled_rows) * inverse_norms.astype(np.float32)
        for axes in split_range(projection.dim, max(1, BLOCK_VALUES // projection.width))
    )
    results = [_select_strongest(block.clip(-1, 1), feature_count) for block in blocks]
    return Loadings(*map(np.vstack, zip(*results, strict=True)))


def approximate_loadings(projection: Projection, feature_count: int) -> Loadings:
    """Return the loadings that uncorrelated features would have, from the projection's weights alone."""
    from scipy.sparse import eye_array

    steps = eye_array(projection.width, dtype=np.float32, format="csr")
    parts = [replace(part, length=None) for part in projection.parts]
    slopes = np.hstack([part(steps) - part(-steps) for part in parts])
    return _select_strongest(normalize_rows(slopes.T), feature_count)


def compute_column_scatters(rows: Matrix) -> np.ndarray:
    """Return each column's sum of squared deviations (width,), which is exactly 0 for a constant column."""
    if not is_sparse(rows):
        deviations = rows - rows[0]
        deviations -= deviations.mean(axis=0)
        return np.einsum("ij,ij->j", deviations, deviations).astype(np.float64)
    rows = rows.astype(np.float64)
    squares = np.asarray(rows.power(2).sum(axis=0)).ravel()
    scatters = squares - np.asarray(rows.sum(axis=0)).ravel() ** 2 / rows.shape[0]
    return np.where(scatters > 1e-9 * squares, scatters, 0)


def _select_strongest(loadings: np.ndarray, feature_count: int) -> Loadings:
    """Keep the `feature_count` largest magnitudes in each row of `loadings` (axes, width)."""
    count = min(feature_count, loadings.shape[1])
    negated_magnitudes = -np.abs(loadings)
    features = np.sort(np.argpartition(negated_magnitudes, count - 1, axis=1)[:, :count], axis=1)
    order = np.take_along_axis(negated_magnitudes, features, axis=1).argsort(axis=1, kind="stable")
    features = np.take_along_axis(features, order, axis=1)
    return Loadings(features.astype(np.int32), np.take_along_axis(loadings, features, axis=1))
