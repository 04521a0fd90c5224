"""Self-training: alternate between matching unpaired rows in a space and solving that space again.

The matching is an entropic transport plan, as in Wasserstein Procrustes (Grave et al. 2019). Its cross
moment is mixed with that of the known pairs.
"""

from collections.abc import Mapping
from itertools import accumulate, combinations, pairwise
from typing import NamedTuple

import numpy as np

from comodal.compute.linalg import EPSILON, compute_top_eigenpairs, normalize_rows
from comodal.compute.transport import compute_transported_moment
from comodal.fitting.moments import Moments
from comodal.fitting.self_training.unpaired_sample import SemiPairedSet

# Each shared axis is weighted by its singular value to this power.
DEFAULT_POWER = 0.5
_SHARPNESS = 25.0
_SINKHORN_STEPS = 3
_MIN_ROUND_ROWS = 512
# The plan's cross moment has the weight of this many pairs.
_PLAN_PAIR_COUNT = 500
_MOMENTUM = 0.3
_CONTROL_VARIATE_WEIGHT = 0.7

# By pair of views, a matrix (axes of the first, axes of the second).
type CrossMoments = dict[tuple[str, str], np.ndarray]


class Schedule(NamedTuple):
    """The number of rounds, the rows that a round draws from each view, and the most rows in one plan."""

    round_count: int
    row_count: int
    batch_rows: int


class SelfTrainer:
    """Self-trains the views of `semi_paired_set` from the pairs whose moments are `moments`."""

    def __init__(self, semi_paired_set: SemiPairedSet, moments: Moments) -> None:
        self._set = semi_paired_set
        self._moments = moments
        views = semi_paired_set.view_names
        self.paired_moments = {(a, b): self._compute_paired_moment(a, b) for a, b in combinations(views, 2)}
        # How the paired rows' covariance departs from that of all rows, relative to each column's variance.
        self._sampling_errors = {}
        for view, variances in semi_paired_set.variances.items():
            error = self._compute_paired_moment(view, view) - np.diag(variances)
            self._sampling_errors[view] = error / (variances + EPSILON)

    def _compute_paired_moment(self, a: str, b: str) -> np.ndarray:
        """Return the pairs' mean product about the means of all rows, or zeros if there is no pair."""
        weight = self._moments.get_weight(a, b)
        left_offset = self._moments.compute_mean(a, b) - self._set.means[a]
        right_offset = self._moments.compute_mean(b, a) - self._set.means[b]
        scatter = self._moments.compute_scatter(a, b) + weight * np.outer(left_offset, right_offset)
        return (scatter / (weight or 1)).astype(np.float32)

    def _mix_moments(self, a: str, b: str, transported: np.ndarray) -> np.ndarray:
        """Average the plan's cross moment with the pairs', less the part of their error that it predicts."""
        predicted_error = self._sampling_errors[a] @ transported + transported @ self._sampling_errors[b].T
        paired = self.paired_moments[a, b] - _CONTROL_VARIATE_WEIGHT / 2 * predicted_error
        pair_count = self._moments.get_weight(a, b)
        return (pair_count * paired + _PLAN_PAIR_COUNT * transported) / (pair_count + _PLAN_PAIR_COUNT)

    def train(self, unpaired_vectors: Mapping[str, np.ndarray], schedule: Schedule) -> CrossMoments:
        """Return the cross moments after matching the views of `unpaired_vectors` with each other."""
        rng = np.random.default_rng(0)
        cross_moments = dict(self.paired_moments)
        transported: CrossMoments = {}
        view_pairs = [pair for pair in cross_moments if set(pair) <= unpaired_vectors.keys()]
        row_count = max(schedule.row_count // len(view_pairs), _MIN_ROUND_ROWS)
        for _ in range(schedule.round_count):
            weights = solve_shared_axes(cross_moments, DEFAULT_POWER)
            rows, points = {}, {}
            for view, vectors in unpaired_vectors.items():
                rows[view] = vectors[rng.permutation(len(vectors))[:row_count]] - self._set.means[view]
                points[view] = normalize_rows(rows[view] @ weights[view])
            for a, b in view_pairs:
                moment = compute_transported_moment(
                    points[a],
                    points[b],
                    rows[a],
                    rows[b],
                    _SHARPNESS,
                    step_count=_SINKHORN_STEPS,
                    batch_rows=schedule.batch_rows,
                )
                transported[a, b] = _MOMENTUM * transported.get((a, b), moment) + (1 - _MOMENTUM) * moment
                cross_moments[a, b] = self._mix_moments(a, b, transported[a, b])
        return cross_moments


def solve_shared_axes(cross_moments: CrossMoments, power: float) -> dict[str, np.ndarray]:
    """Return each view's map (axes, k) onto the shared axes, weighted by their singular values to `power`."""
    if len(cross_moments) == 1:
        [((a, b), cross)] = cross_moments.items()
        squared_values, axes = compute_top_eigenpairs(cross.T @ cross, threshold=1e-5)
        values = np.sqrt(squared_values)
        directions = {a: cross @ axes / values, b: axes}
    else:
        widths: dict[str, int] = {}
        for pair, cross in cross_moments.items():
            widths.update(zip(pair, cross.shape, strict=True))
        offsets = list(accumulate(widths.values(), initial=0))
        slices = {view: slice(*bounds) for view, bounds in zip(widths, pairwise(offsets), strict=True)}
        joint = np.zeros((offsets[-1], offsets[-1]), np.float32)
        for (a, b), cross in cross_moments.items():
            joint[slices[a], slices[b]] = cross
        values, axes = compute_top_eigenpairs(joint + joint.T, max(widths.values()), threshold=3e-3)
        directions = {view: axes[view_slice] for view, view_slice in slices.items()}
    return {view: axes * (values / values[:1]) ** power for view, axes in directions.items()}
