"""Entropic optimal transport between two sets of unit rows, by Sinkhorn's iteration (Cuturi 2013)."""

from typing import NamedTuple

import numpy as np

# A plan between two batches of this size takes 64 MB.
MAX_BATCH_ROWS = 4096


class TransportPlan(NamedTuple):
    """The matrix diag(left_scales) kernel diag(right_scales), shape (n, m), whose entries sum to 1."""

    left_scales: np.ndarray
    kernel: np.ndarray
    right_scales: np.ndarray

    def compute_cross_moment(self, left_features: np.ndarray, right_features: np.ndarray) -> np.ndarray:
        """Return left_features' plan right_features, shape (a, b), from features (n, a) and (m, b)."""
        transported = self.kernel @ (right_features * self.right_scales[:, None])
        return (left_features * self.left_scales[:, None]).T @ transported


def compute_transport_plan(
    left: np.ndarray, right: np.ndarray, sharpness: float, step_count: int = 5
) -> TransportPlan:
    """Return the plan that is proportional to exp(sharpness * cosine) and has uniform marginals.

    `left` (n, d) and `right` (m, d) are float32 rows of length at most 1. Up to a `sharpness` of 50,
    nothing overflows float32.
    """
    kernel = (left * np.float32(sharpness)) @ right.T
    np.exp(kernel, out=kernel)
    right_scales = np.ones(len(right), kernel.dtype)
    for _ in range(step_count):
        left_scales = 1 / (kernel @ right_scales) / len(left)
        right_scales = 1 / (left_scales @ kernel) / len(right)
    return TransportPlan(left_scales, kernel, right_scales)


def compute_transported_moment(
    left: np.ndarray,
    right: np.ndarray,
    left_features: np.ndarray,
    right_features: np.ndarray,
    sharpness: float,
    *,
    step_count: int = 5,
    batch_rows: int = MAX_BATCH_ROWS,
) -> np.ndarray:
    """Return the features' cross moment (a, b) under transport plans between batches of `left` and `right`.

    Each side is cut into consecutive batches of at most `batch_rows`, so the rows must be in a random order.
    The side with fewer batches repeats them. The time is linear in the row count.
    """
    left_batches, right_batches = (_split_evenly(len(rows), batch_rows) for rows in (left, right))
    batch_count = max(len(left_batches), len(right_batches))
    moment = np.zeros((left_features.shape[1], right_features.shape[1]), left_features.dtype)
    for batch_index in range(batch_count):
        left_slice = left_batches[batch_index % len(left_batches)]
        right_slice = right_batches[batch_index % len(right_batches)]
        plan = compute_transport_plan(left[left_slice], right[right_slice], sharpness, step_count)
        moment += plan.compute_cross_moment(left_features[left_slice], right_features[right_slice])
    return moment / batch_count


def _split_evenly(count: int, max_size: int) -> list[slice]:
    batch_count = -(-count // max_size)
    return [slice(count * i // batch_count, count * (i + 1) // batch_count) for i in range(batch_count)]
