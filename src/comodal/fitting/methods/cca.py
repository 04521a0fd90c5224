"""Ridge multi-view canonical correlation analysis, solved from moments.

Each view is whitened with shrinkage, and the top eigenvectors of the between-view blocks are the shared
axes. No shrinkage is CCA; unlimited shrinkage is a rotation, which distorts no distance.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import accumulate, combinations, pairwise
from typing import NamedTuple

import numpy as np

from comodal.compute.arrays import DeviceArray
from comodal.compute.devices import Device
from comodal.compute.linalg import (
    EPSILON,
    approximate_top_eigenpairs,
    compute_gram,
    compute_inverse_root,
    compute_top_eigenpairs,
    multiply,
)
from comodal.fitting.moments import MAX_FLOAT64_WIDTH, Moments

# With three or more views the eigenproblem is as large as all of them together, so each view keeps only
# its principal axes.
MAX_JOINT_AXES = 1200
MIN_VIEW_AXES = 96
# As a fraction of the trace: enough to outweigh rounding, which can leave a scatter slightly indefinite.
_MIN_RIDGE = {np.float32: 2e-6, np.float64: 1e-10}

# From a view's name, its column variances and whether to standardise, to its column scales.
type ColumnScaleFunction = Callable[[str, np.ndarray, bool], np.ndarray]


class Whitening(NamedTuple):
    """How to whiten one view. `shrinkage` is relative to its mean eigenvalue after column scaling."""

    shrinkage: float
    standardize: bool = False


class CcaSolver:
    """Solves one set of moments under many whitenings, caching what a change to one view leaves valid."""

    def __init__(
        self,
        moments: Moments,
        compute_scales: ColumnScaleFunction,
        device: Device,
        max_joint_axes: int | None = MAX_JOINT_AXES,
    ) -> None:
        self.moments = moments
        self.device = device
        self.view_names = list(moments.widths)
        self._compute_scales = compute_scales
        widths = list(moments.widths.values())
        self.dtype = np.float64 if max(widths) <= MAX_FLOAT64_WIDTH else np.float32
        self._max_view_axes = max(widths)
        if max_joint_axes and len(widths) > 2:
            self._max_view_axes = _allocate_axes(widths, max_joint_axes)
        self._get_scaled_scatter = cache(self._compute_scaled_scatter)
        self._get_cross_scatter = cache(
            lambda a, b: self._to_device(moments.compute_scatter(a, b, self.dtype))
        )
        self.get_whitener = lru_cache(2 * len(widths) + 2)(self._compute_whitener)
        self._get_half_whitened = lru_cache(len(widths) ** 2)(self._compute_half_whitened)

    @property
    def is_large(self) -> bool:
        """Whether three or more views have too many axes together to solve for all of them."""
        widths = self.moments.widths.values()
        return len(widths) > 2 and sum(min(width, self._max_view_axes) for width in widths) > MAX_JOINT_AXES

    def _clear_caches(self) -> None:
        for cached in (self._get_scaled_scatter, self._get_cross_scatter, self._get_half_whitened):
            cached.cache_clear()
        self.get_whitener.cache_clear()

    def _to_device(self, array: np.ndarray) -> DeviceArray:
        return self.device.from_numpy(array.astype(self.dtype, copy=False))

    def _compute_scaled_scatter(
        self, view: str, standardize: bool
    ) -> tuple[DeviceArray, DeviceArray | None, DeviceArray]:
        """Return a view's column scales (d,), None, and its scaled scatter (d, d).

        A view that is reduced has its principal axes (d, k) and their eigenvalues (k,) as the last two.
        """
        scales = self._to_device(
            self._compute_scales(view, self.moments.compute_variances(view), standardize)
        )
        scatter = self._to_device(self.moments.compute_scatter(view, view, self.dtype))
        scatter *= scales
        scatter *= scales[:, None]
        if scatter.shape[0] <= self._max_view_axes:
            return scales, None, scatter
        eigenvalues, axes = compute_top_eigenpairs(scatter, self._max_view_axes, 1e-9, self.device.xp)
        return scales, axes, eigenvalues

    def _compute_whitener(self, view: str, whitening: Whitening) -> DeviceArray:
        """Return W (d, k) with W' (scatter + ridge I) W = I."""
        xp = self.device.xp
        scales, axes, scatter = self._get_scaled_scatter(view, whitening.standardize)
        # The scales give a total variance of 1, so the scatter's trace is the view's total weight.
        trace = max(self.moments.get_weight(view, view), EPSILON)
        ridge_fraction = whitening.shrinkage / max(int(xp.count_nonzero(scales)), 1)
        ridge = trace * max(ridge_fraction, _MIN_RIDGE[self.dtype])
        if axes is not None:
            return scales[:, None] * axes / xp.sqrt(scatter + ridge)
        whitener = compute_inverse_root(scatter, ridge, xp)
        whitener *= scales[:, None]
        return whitener

    def _compute_half_whitened(self, a: str, b: str, whitening: Whitening) -> DeviceArray:
        return multiply(self.get_whitener(a, whitening).T, self._get_cross_scatter(a, b))

    def _whiten_cross_scatter(self, a: str, b: str, whitenings: Mapping[str, Whitening]) -> DeviceArray:
        """Return W_a' scatter_ab W_b. The product with the wider view's whitener is cached."""
        if self.moments.widths[a] < self.moments.widths[b]:
            return self._whiten_cross_scatter(b, a, whitenings).T
        return multiply(self._get_half_whitened(a, b, whitenings[a]), self.get_whitener(b, whitenings[b]))

    def solve(
        self,
        whitenings: Mapping[str, Whitening],
        max_axes: int | None = None,
        combine_sample: Callable[[str, int], np.ndarray] | None = None,
    ) -> CcaSolution:
        """Return every axis with a positive correlation, or a fast approximation of the first `max_axes`.

        The approximation starts from `combine_sample(view, k)`, a result of `combine_rows`.
        """

        def draw_start(views: Sequence[str], count: int) -> DeviceArray:
            assert combine_sample is not None
            starts = {view: self._to_device(combine_sample(view, count)) for view in views}
            return self.device.xp.concat([multiply(whiteners[view].T, starts[view]) for view in views])

        whiteners = {view: self.get_whitener(view, whitenings[view]) for view in self.view_names}
        widths = {view: whitener.shape[1] for view, whitener in whiteners.items()}
        if len(widths) == 2:
            wide, narrow = sorted(widths, key=lambda view: -widths[view])
            cross = self._whiten_cross_scatter(wide, narrow, whitenings)
            if not max_axes:  # an exact solution ends a search, and its workspace is the peak of memory
                self._clear_caches()
            squared_correlations, axes = approximate_top_eigenpairs(
                compute_gram(cross),
                max_axes or widths[narrow],
                1e-6,
                self.device,
                draw_start=partial(draw_start, [narrow]),
            )
            correlations = self.device.xp.sqrt(squared_correlations)
            directions = {wide: multiply(cross, axes) / correlations, narrow: axes}
        else:
            offsets = list(accumulate(widths.values(), initial=0))
            slices = {view: slice(*bounds) for view, bounds in zip(widths, pairwise(offsets), strict=True)}
            joint = self._to_device(np.zeros((offsets[-1], offsets[-1]), self.dtype))
            for a, b in combinations(widths, 2):
                cross = self._whiten_cross_scatter(a, b, whitenings)
                joint[slices[a], slices[b]] = cross
                joint[slices[b], slices[a]] = cross.T
            correlations, axes = approximate_top_eigenpairs(
                joint,
                max_axes or offsets[-1],
                1e-3,
                self.device,
                shift=-0.5,
                draw_start=partial(draw_start, self.view_names),
            )
            directions = {view: axes[view_slice] for view, view_slice in slices.items()}
        return CcaSolution(
            self.moments, self.device, whiteners, directions, self.device.to_numpy(correlations)
        )


def combine_rows(rows: np.ndarray, count: int, seed: int = 0) -> np.ndarray:
    """Return `count` random combinations of the centred `rows` (n, width), as columns (width, count).

    Unlike Gaussian vectors, these follow a permutation of the columns, and so does an iteration from them.
    """
    coefficients = np.random.default_rng(seed).standard_normal((len(rows), count), np.float32)
    return rows.T @ (coefficients - coefficients.mean(axis=0))


def _allocate_axes(widths: list[int], budget: int) -> int:
    """Return the largest cap on each view's axis count that keeps their total within `budget`."""
    caps = np.arange(MIN_VIEW_AXES, max(MIN_VIEW_AXES, *widths) + 1)
    totals = np.minimum(caps[:, None], widths).sum(axis=1)
    return int(caps[totals <= budget].max(initial=MIN_VIEW_AXES))


class CcaSolution(NamedTuple):
    """Shared axes by descending correlation, as directions in each view's whitened coordinates."""

    moments: Moments
    device: Device
    whiteners: dict[str, DeviceArray]
    directions: dict[str, DeviceArray]
    correlations: np.ndarray

    def compute_affine_maps(self, dim: int) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return each view's weights (width, k) and bias (k,) onto the first k <= `dim` axes."""
        weights = {
            view: self.device.to_numpy(multiply(whitener, self.directions[view][:, :dim]))
            for view, whitener in self.whiteners.items()
        }
        return {view: (weights[view], bias) for view, bias in _compute_biases(self.moments, weights).items()}


def _compute_biases(moments: Moments, weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return biases that centre each view, then align each pair's means over their shared items.

    Views may cover different items, so the second step is a least-squares problem on the graph of views.
    """
    pair_weights = moments.pair_weights - np.diag(np.diag(moments.pair_weights))
    laplacian = np.diag(pair_weights.sum(axis=1)) - pair_weights
    # Entry (i, j) is how far view i's mean in the space moves on the items that it shares with view j.
    offsets = np.stack([moments.mean_offsets[view] @ matrix for view, matrix in weights.items()])
    offsets *= pair_weights[:, :, None]
    shifts = np.linalg.pinv(laplacian, 1e-9) @ (offsets.sum(axis=0) - offsets.sum(axis=1))
    return {
        view: shift - moments.compute_mean(view) @ matrix
        for shift, (view, matrix) in zip(shifts, weights.items(), strict=True)
    }
