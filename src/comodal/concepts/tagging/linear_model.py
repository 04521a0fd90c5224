"""One-versus-rest linear SVMs, trained for a block of labels at a time by sparse matrix products.

Each label minimises ½‖w‖² + ½(b + 1)² + cost · Σ max(0, 1 - y(x·w + b))², with y = ±1. The solver is
nonlinear conjugate gradients with a diagonal preconditioner and a Newton step along each direction.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array

from comodal.compute.arrays import Matrix, split_range
from comodal.compute.sparse import divide_or_zero
from comodal.compute.threads import map_in_threads
from comodal.concepts.tagging.features import FeatureMatrix

_LABELS_PER_BLOCK = 32
# The typical fraction of scenes inside a label's margin, which scales the preconditioner.
_ACTIVE_FRACTION = 0.05


class LinearModel(NamedTuple):
    """Weights (features, labels) and intercepts (labels,), both float32."""

    weights: np.ndarray
    intercepts: np.ndarray

    def compute_scores(self, features: FeatureMatrix) -> np.ndarray:
        """Return (scenes, labels) scores: about 1 or more for a label that applies, and -1 or less if not."""
        return features @ self.weights + self.intercepts


def fit_linear_model(
    features: FeatureMatrix,
    targets: Matrix,
    *,
    cost: float = 1.0,
    iteration_count: int = 20,
    initial: LinearModel | None = None,
) -> LinearModel:
    """Train an SVM for each column of the boolean `targets` (scenes, labels), which may be sparse.

    A higher `cost` regularises less. The time is proportional to `iteration_count`, and fewer
    iterations suffice from an `initial` model of most of the same scenes.
    """
    label_columns = csc_array(targets, dtype=bool)
    blocks = list(split_range(max(targets.shape[1], 1), _LABELS_PER_BLOCK))
    squares = features.expansion.power(2).T @ features.terms.power(2).sum(axis=0)
    curvatures = 1 / (2 * cost) + _ACTIVE_FRACTION * np.concatenate([squares, [features.shape[0]]])
    preconditioner = (1 / curvatures).astype(np.float32)[:, None]

    def fit_block(block: slice) -> LinearModel:
        start = initial and LinearModel(initial.weights[:, block], initial.intercepts[block])
        return _fit_block(features, label_columns[:, block], preconditioner, cost, iteration_count, start)

    weights, intercepts = zip(*map_in_threads(fit_block, blocks, min_tasks=2), strict=True)
    return LinearModel(np.hstack(weights), np.concatenate(intercepts))


def _fit_block(
    features: FeatureMatrix,
    targets: csc_array,
    preconditioner: np.ndarray,
    cost: float,
    iteration_count: int,
    initial: LinearModel | None,
) -> LinearModel:
    signs = targets.toarray(order="C") * np.float32(2) - 1
    penalty = np.float32(1 / (2 * cost))
    # The last row is the intercept plus 1.
    weights = np.zeros((features.shape[1] + 1, signs.shape[1]), np.float32)
    direction, previous_scaled = np.zeros_like(weights), np.zeros_like(weights)
    previous_squares = np.zeros(signs.shape[1], np.float32)
    slacks = 1 + signs
    if initial is not None:
        weights[:-1], weights[-1] = initial.weights, initial.intercepts + 1
        slacks = 1 - signs * initial.compute_scores(features)
    for _ in range(iteration_count):
        errors = np.maximum(slacks, 0)
        residuals = errors * signs
        descent = weights * -penalty
        descent[:-1] += features.expansion.T @ (features.terms.T @ residuals)
        descent[-1] += residuals.sum(axis=0)
        scaled = descent * preconditioner
        squares = _multiply_columns(descent, scaled)
        polak_ribiere = divide_or_zero(
            squares - _multiply_columns(descent, previous_scaled), previous_squares
        )
        direction *= np.maximum(polak_ribiere, 0)
        direction += scaled
        previous_scaled, previous_squares = scaled, squares

        changes = features @ direction[:-1]
        changes += direction[-1]
        changes *= signs
        weight_slopes = penalty * _multiply_columns(weights, direction)
        weight_curvatures = penalty * _multiply_columns(direction, direction)
        steps = np.zeros_like(squares)
        for _ in range(2):
            slopes = _multiply_columns(errors, changes) - weight_slopes - steps * weight_curvatures
            curvatures = _multiply_columns(changes * (slacks > 0), changes) + weight_curvatures
            increments = divide_or_zero(slopes, curvatures)
            slacks -= changes * increments
            steps += increments
            errors = np.maximum(slacks, 0)
        weights += direction * steps
    return LinearModel(weights[:-1], weights[-1] - 1)


def _multiply_columns(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the dot product of each pair of corresponding columns."""
    return np.einsum("ij,ij->j", left, right)
