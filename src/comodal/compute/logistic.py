"""Logistic regression with a Gaussian prior, for a few features and many examples."""

import numpy as np

from comodal.compute.arrays import apply_logistic

_MAX_NEWTON_STEPS = 25
_MAX_MARGIN = 30  # keeps float32 probabilities from becoming subnormal, which is slow


def fit_logistic(
    features: np.ndarray,
    weights: np.ndarray,
    prior: np.ndarray,
    *,
    initial: np.ndarray | None = None,
    tolerance: float = 1e-4,
) -> np.ndarray:
    """Return the b that minimises Σ weight · log(1 + exp(-b·x)) + ½‖b - prior‖², by Newton's method.

    Args:
        features: Shape (features, examples), with the columns of negative examples negated.
        weights: Shape (examples,). Dividing them by a constant multiplies the penalty by it.
        prior: Shape (features,).
        initial: The coefficients to start from; by default `prior`.
        tolerance: Stop when a step lowers the loss by less than this fraction.
    """

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        margins = coefficients.astype(features.dtype) @ features
        losses = np.maximum(-margins, 0) + np.log1p(np.exp(-np.abs(margins)))
        return float(np.sum(weights * losses, dtype=float) + np.sum((coefficients - prior) ** 2) / 2), margins

    weights = weights.astype(features.dtype)
    coefficients = prior if initial is None else initial
    loss, margins = compute_loss(coefficients)
    for _ in range(_MAX_NEWTON_STEPS):
        errors = apply_logistic(-np.clip(margins, -_MAX_MARGIN, _MAX_MARGIN))
        descent = features @ (weights * errors) - (coefficients - prior)
        scaled = features * np.sqrt(weights * errors * (1 - errors))
        step = np.linalg.solve(scaled @ scaled.T + np.eye(len(prior)), descent)
        for _ in range(_MAX_NEWTON_STEPS):
            new_loss, margins = compute_loss(coefficients + step)
            if new_loss <= loss * (1 + 1e-6):
                break
            step /= 2
        coefficients, gain, loss = coefficients + step, loss - new_loss, new_loss
        if gain < tolerance * loss:
            break
    return coefficients
