"""Linear maps from one encoder's vectors to another's: ridge regression, shrunk towards a rotation."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from comodal.compute.linalg import EPSILON, compute_inverse_root

# Singular values below this fraction of the largest are rounding error, and their directions arbitrary.
_MIN_SINGULAR_VALUE = 1e-4


class MapSettings(NamedTuple):
    """One map's hyperparameters. The field names are keys of a space's record.

    Attributes:
        prior: what the regression is shrunk towards: "rotation", "identity" or "zero".
        shrinkage: relative to the source's mean eigenvalue. "unlimited" is the prior itself.
        standardize: give the source's columns equal variances first.
        gain: the factor on a mapped vector's deviation from the mean. At 1 it has the target's spread.
    """

    prior: str = "rotation"
    shrinkage: float | Literal["unlimited"] = "unlimited"
    standardize: bool = False
    gain: float = 1.0


def sort_encoders(first: str, second: str, views: Sequence[str]) -> tuple[str, str]:
    """Return two of `views` as (old, new): by the names "old" and "new", and otherwise in their order."""
    old, new = sorted(
        (first, second), key=lambda view: ((view == "new") - (view == "old"), views.index(view))
    )
    return old, new


class MapSolver:
    """Solves one set of covariances under many settings.

    Args:
        covariance: the source's, shape (d, d).
        cross_covariance: between the source and the target's own columns, shape (d, target width).
        target_mean, target_variance: the target's mean (target width,) and total variance.
        column_scales: factors (d,) that give the source the geometry that a rotation preserves.
        column_count: the source's own width, which exceeds d if it was projected onto a basis.
    """

    def __init__(
        self,
        covariance: np.ndarray,
        cross_covariance: np.ndarray,
        target_mean: np.ndarray,
        target_variance: float,
        column_scales: np.ndarray,
        column_count: int,
    ) -> None:
        self._column_scales = column_scales[:, None]
        self._covariance = (covariance * column_scales * self._column_scales).astype(np.float32)
        self._target_norm = max(target_variance, 0) ** 0.5 or 1.0
        self._trace = max(float(np.trace(self._covariance)), EPSILON)
        # Both views get a covariance of trace 1, so that float32 holds any units.
        self._covariance /= self._trace
        cross_covariance = cross_covariance * (self._column_scales / self._target_norm / self._trace**0.5)
        self._cross_covariance = cross_covariance.astype(np.float32)
        self._column_count = column_count
        self._target_mean = target_mean
        self.has_unit_target = abs(target_variance + np.sum(target_mean.astype(np.float64) ** 2) - 1) < 1e-3

    def _match_spread(self, weights: np.ndarray) -> np.ndarray:
        return weights / max(float(np.vdot(weights, self._covariance @ weights)), EPSILON) ** 0.5

    def _solve_ridge(self, right_side: np.ndarray, ridge: float) -> np.ndarray:
        inverse_root = compute_inverse_root(self._covariance, ridge)
        return inverse_root @ (inverse_root.T @ right_side)

    @cached_property
    def _rotation(self) -> np.ndarray:
        """The rotation nearest to a ridge regression, within the directions that the pairs determine.

        Plain Procrustes takes the cross-covariance instead, whose noise from the strongest directions
        swamps the weak ones.
        """
        regression = self._solve_ridge(self._cross_covariance, 1 / self._column_count)
        left, values, right = np.linalg.svd(regression, full_matrices=False)
        rotation = (left * (values > _MIN_SINGULAR_VALUE * values[0])) @ right
        if self.has_unit_target:  # unit vectors barely vary along a long mean
            rotation -= np.outer(rotation @ self._target_mean, self._target_mean)
        return self._match_spread(rotation)

    def compute_weights(self, settings: MapSettings) -> np.ndarray:
        """Return W (d, target width) that minimises |XW - Y|^2 + ridge |W - prior|^2, times the gain."""
        if settings.prior == "rotation":
            weights = self._rotation
        else:
            weights = np.eye(*self._cross_covariance.shape, dtype=np.float32) * (settings.prior == "identity")
        if settings.shrinkage != "unlimited":
            ridge = settings.shrinkage / self._column_count
            weights = self._solve_ridge(self._cross_covariance + ridge * weights, ridge)
        factor = settings.gain * self._target_norm / self._trace**0.5
        return (factor * self._column_scales * self._match_spread(weights)).astype(np.float32)
