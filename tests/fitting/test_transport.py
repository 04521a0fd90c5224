"""Sinkhorn's plan against a literal float64 iteration."""

import numpy as np
import pytest

from comodal.compute.linalg import normalize_rows
from comodal.compute.transport import compute_transport_plan, compute_transported_moment


def draw_unit_rows(row_count, seed):
    return normalize_rows(np.random.default_rng(seed).standard_normal((row_count, 4), np.float32))


@pytest.mark.parametrize("sharpness", [5, 50])
def test_the_plan_equals_alternating_normalization(sharpness):
    left, right = draw_unit_rows(30, 0), draw_unit_rows(20, 1)
    expected = np.exp(sharpness * left.astype(np.float64) @ right.T)
    for _ in range(8):
        expected /= 30 * expected.sum(axis=1, keepdims=True)
        expected /= 20 * expected.sum(axis=0, keepdims=True)
    plan = compute_transport_plan(left, right, sharpness, step_count=8)
    identities = np.eye(30, dtype=np.float32), np.eye(20, dtype=np.float32)
    np.testing.assert_allclose(plan.compute_cross_moment(*identities), expected, atol=1e-6)


def test_batches_of_unequal_sides_recover_the_second_moment():
    left, right = draw_unit_rows(2000, 0), draw_unit_rows(700, 1)
    moment = compute_transported_moment(left, right, left, right, 50, batch_rows=400)
    np.testing.assert_allclose(moment, np.eye(4) / 4, atol=0.03)
