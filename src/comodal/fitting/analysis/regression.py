"""Ridge regressions from each view's principal components to each other view's columns.

The components are unsupervised, so the cross-validated errors here owe nothing to the space's own fit.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from comodal.compute.arrays import Matrix, is_sparse
from comodal.compute.linalg import EPSILON, compute_top_eigenpairs, orthonormalize
from comodal.spaces.analysis.loadings import compute_column_scatters
from comodal.spaces.analysis.prediction import Components
from comodal.spaces.projection import Scaler

_FOLD_COUNT = 5
_MIN_SHARED_ITEMS = 10
_MAX_EXACT_RANK = 512
# Ridge penalties for each item, relative to the variance of the first principal component.
_PENALTIES = 10 ** np.arange(-6, 2.1, 0.5)
# The constant component is this large beside the others, so that the intercept is hardly shrunk.
_INTERCEPT_VALUE = 100.0
# The weight of a feature's own held-out error, against that of all features, in choosing its penalty.
_OWN_ERROR_WEIGHT = 0.4


class ViewSample(NamedTuple):
    """One view's part of a sample of items.

    Attributes:
        is_present: shape (items,).
        inputs: a row for each item that is present, after `get_source_scaler`.
        log_depths: their `compute_log_depths`.
        outputs: the same rows in the view's own units.
        scale: that of the view's scaler, shape (width,).
        max_components: the size of the regressions from and to this view.
    """

    is_present: np.ndarray
    inputs: Matrix
    log_depths: np.ndarray | None
    outputs: Matrix
    scale: np.ndarray
    max_components: int


class _Regression(NamedTuple):
    """Coefficients (components, features) from all items, and from all but each fold's."""

    coefficients: np.ndarray
    fold_coefficients: list[np.ndarray]


@dataclass(frozen=True, eq=False)
class _Target:
    """A view's standardised columns, as `values` - `offsets`, which keeps a sparse view sparse."""

    is_present: np.ndarray
    values: Matrix
    offsets: np.ndarray

    def select_rows(self, mask: np.ndarray) -> Matrix:
        return self.values[np.flatnonzero(mask[self.is_present])]

    def multiply(self, components: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return components' columns (components, features), summed over the items of `mask`."""
        selected = components[mask]
        return selected.T @ self.select_rows(mask) - np.outer(selected.sum(axis=0), self.offsets)

    def sum_squares(self, mask: np.ndarray) -> np.ndarray:
        rows = self.select_rows(mask)
        squares = (rows * rows).sum(axis=0)
        return squares - 2 * self.offsets * rows.sum(axis=0) + rows.shape[0] * self.offsets**2


def fit_regressions(
    samples: Mapping[str, ViewSample], group_indices: np.ndarray, views: list[str]
) -> dict[str, dict[str, np.ndarray]]:
    """Return, by view, the arrays that `Predictor` reads. Sources are keyed by their index in `views`.

    `group_indices` (items,) number the groups from 0, in a random order.
    """
    folds = [group_indices % _FOLD_COUNT == fold for fold in range(_FOLD_COUNT)]
    arrays: dict[str, dict[str, np.ndarray]] = {}
    components = {}
    for name, sample in samples.items():
        encoder = _fit_components(sample.inputs, sample.scale, sample.max_components)
        arrays[name] = encoder._asdict()
        values = encoder(sample.inputs, sample.log_depths)
        components[name] = np.zeros((len(group_indices), values.shape[1]), np.float32)
        components[name][sample.is_present] = values

    @cache
    def decompose(source: str, count: int, mask: bytes) -> tuple[np.ndarray, np.ndarray]:
        """Return the shrinkage factors (penalties, count) and the eigenvectors of some items' scatter."""
        selected = components[source][np.frombuffer(mask, bool), :count].astype(np.float64)
        eigenvalues, eigenvectors = np.linalg.eigh(selected.T @ selected)
        factors = 1 / (eigenvalues.clip(0) + len(group_indices) * _PENALTIES[:, None])
        return factors.astype(np.float32), eigenvectors.astype(np.float32)

    for name, sample in samples.items():
        target, means, deviations = _standardize_target(sample)
        regressions = {}
        for source, source_sample in samples.items():
            is_shared = sample.is_present & source_sample.is_present
            shared_folds = [fold & is_shared for fold in folds]
            if source == name or is_shared.sum() < _MIN_SHARED_ITEMS or sum(map(np.any, shared_folds)) < 2:
                continue
            inputs = components[source][:, : 1 + sample.max_components]
            group_count = len(np.unique(group_indices[is_shared]))
            decompose_items = partial(decompose, source, inputs.shape[1])
            regressions[source] = _fit_ridge(inputs, target, shared_folds, group_count, decompose_items)
            arrays[name][f"coefficients{views.index(source)}"] = regressions[source].coefficients
        products = _compute_products(regressions, components, target, folds, views, views.index(name))
        arrays[name] |= {"means": means, "deviations": deviations, "products": products}
    return arrays


def _fit_components(rows: Matrix, input_scale: np.ndarray, max_count: int) -> Components:
    """Find the principal components of `rows`. The first has variance 1, and follows the constant."""
    scale = np.ones(rows.shape[1], np.float32)
    scaled = rows
    if not is_sparse(rows):
        deviations = np.sqrt(compute_column_scatters(rows))
        is_varying = deviations > 0
        # Pareto scaling lies between raw and standardised columns. The bounds limit the effect of units.
        raw_deviations = deviations / input_scale
        ratios = raw_deviations / (np.median(raw_deviations[is_varying]) if is_varying.any() else 1)
        scale = (np.sqrt(ratios).clip(0.5, 2) / np.where(is_varying, deviations, np.inf)).astype(np.float32)
        scaled = (rows - rows.mean(axis=0)) * scale
    item_count, width = rows.shape
    if width <= min(item_count, _MAX_EXACT_RANK):
        span = np.eye(width, dtype=np.float32)
    elif item_count <= _MAX_EXACT_RANK and not is_sparse(scaled):
        span = orthonormalize(scaled.T)
    else:
        mixing = np.random.default_rng(0).standard_normal((item_count, max_count * 5 // 4), np.float32)
        span = scaled.T @ mixing
        for _ in range(2):
            span = orthonormalize(scaled.T @ orthonormalize(scaled @ span))
    coordinates = (scaled @ span).astype(np.float64)
    eigenvalues, axes = compute_top_eigenpairs(coordinates.T @ coordinates, max_count, 1e-8)
    # The basis is rounded before the regression sees it, so that float16 costs no accuracy.
    basis = np.hstack([np.zeros((width, 1)), span @ axes]).astype(np.float16)
    scale /= np.sqrt(eigenvalues[0] / item_count) if len(eigenvalues) else 1
    offset = (np.asarray(rows.mean(axis=0)).ravel() * scale) @ basis
    offset[0] = -_INTERCEPT_VALUE
    return Components(scale, basis, offset.astype(np.float32))


def _standardize_target(sample: ViewSample) -> tuple[_Target, np.ndarray, np.ndarray]:
    """Return a view as a regression's target, and its raw columns' means and standard deviations."""
    rows, scale = sample.outputs, sample.scale
    if is_sparse(rows):
        centre, scale, rows = np.zeros(len(scale)), np.ones(len(scale)), rows.astype(np.float32)
    else:  # this takes any offset and unit to float32
        centre = rows[0].astype(np.float64)
        rows = Scaler(centre, scale)(rows)
    means = np.asarray(rows.mean(axis=0)).ravel()
    deviations = np.sqrt(compute_column_scatters(rows) / rows.shape[0])
    factors = (1 / np.where(deviations > 0, deviations, np.inf)).astype(np.float32)
    values = (rows * factors).tocsr() if is_sparse(rows) else rows * factors
    return _Target(sample.is_present, values, means * factors), centre + means / scale, deviations / scale


def _fit_ridge(
    inputs: np.ndarray,
    target: _Target,
    folds: list[np.ndarray],
    group_count: int,
    decompose_items: Callable[[bytes], tuple[np.ndarray, np.ndarray]],
) -> _Regression:
    """Regress `target` on `inputs` (items, components), over the items of the masks `folds`.

    A fold's own errors have no say in its penalties, which would flatter its scores.
    """
    is_shared = np.any(folds, axis=0)
    fold_crosses = [target.multiply(inputs, fold) for fold in folds]
    cross = np.sum(fold_crosses, axis=0)
    fold_errors = []
    for fold, fold_cross in zip(folds, fold_crosses, strict=True):
        factors, eigenvectors = decompose_items((is_shared & ~fold).tobytes())
        rotated_cross = eigenvectors.T @ (cross - fold_cross)
        held_out = inputs[fold] @ eigenvectors
        if len(held_out) > held_out.shape[1]:  # the same sums of squares, from fewer rows
            held_out = np.linalg.qr(held_out, "r")
        errors = target.sum_squares(fold) - 2 * factors @ (rotated_cross * (eigenvectors.T @ fold_cross))
        for penalty_errors, penalty_factors in zip(errors, factors, strict=True):
            predictions = (held_out * penalty_factors) @ rotated_cross
            penalty_errors += np.einsum("ij,ij->j", predictions, predictions)
        fold_errors.append(errors)

    def solve(mask: np.ndarray, products: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Average each feature's penalties by the likelihood of their `errors` (penalties, features)."""
        errors = errors.clip(1e-6 * mask.sum())
        mean_errors = errors.mean(axis=1, keepdims=True)
        log_errors = _OWN_ERROR_WEIGHT * np.log(errors) + (1 - _OWN_ERROR_WEIGHT) * np.log(mean_errors)
        likelihoods = np.exp(-group_count / 2 * (log_errors - log_errors.min(axis=0)))
        factors, eigenvectors = decompose_items(mask.tobytes())
        feature_factors = factors.T @ (likelihoods / likelihoods.sum(axis=0))
        return eigenvectors @ (feature_factors * (eigenvectors.T @ products))

    total_errors = np.sum(fold_errors, axis=0)
    fold_coefficients = [
        solve(is_shared & ~fold, cross - fold_cross, total_errors - errors)
        for fold, fold_cross, errors in zip(folds, fold_crosses, fold_errors, strict=True)
    ]
    return _Regression(solve(is_shared, cross, total_errors).astype(np.float16), fold_coefficients)


def _compute_products(
    regressions: Mapping[str, _Regression],
    components: Mapping[str, np.ndarray],
    target: _Target,
    folds: list[np.ndarray],
    views: list[str],
    target_index: int,
) -> np.ndarray:
    """Return the products (views, views, features) of held-out predictions, over the target's variance.

    At `target_index` the true values stand in for a prediction. Any weighted sum's R² follows from these.
    """
    products = np.zeros((len(views), len(views), len(target.offsets)), np.float32)
    disjoint_pairs = []
    for a, b in combinations_with_replacement(regressions, 2):
        i, j = views.index(a), views.index(b)
        is_shared = target.is_present & (components[a][:, 0] != 0) & (components[b][:, 0] != 0)
        if is_shared.sum() < _MIN_SHARED_ITEMS:
            disjoint_pairs.append((i, j))
            continue
        inverse_squares = 1 / np.maximum(target.sum_squares(is_shared), 0.01 * is_shared.sum() + EPSILON)
        coefficient_pairs = zip(
            regressions[a].fold_coefficients, regressions[b].fold_coefficients, strict=True
        )
        for fold, (left, right) in zip(folds, coefficient_pairs, strict=True):
            mask = fold & is_shared
            left_inputs = components[a][:, : len(left)]
            gram = left_inputs[mask].T @ components[b][mask, : len(right)]
            products[i, j] += np.einsum("ij,ij->j", left, gram @ right) * inverse_squares
            if a == b:
                covariances = np.einsum("ij,ij->j", left, target.multiply(left_inputs, mask))
                products[i, target_index] += covariances * inverse_squares
        products[j, i] = products[i, j]
    for i, j in disjoint_pairs:  # sources that never met are assumed to be redundant
        products[i, j] = products[j, i] = np.sqrt(np.abs(products[i, i] * products[j, j]))
    return products
