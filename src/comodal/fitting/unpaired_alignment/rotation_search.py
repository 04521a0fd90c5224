"""Find the rotation between two samples of one distribution, when no row has a known partner.

A restart matches k-means centroids by their cosines, as mini-vec2vec does (Dar 2025). It then alternates
optimal transport with orthogonal Procrustes (Grave et al. 2019), on a growing number of principal axes.
Both samples are float32 (rows, axes), centred, with equal spectra, and with their rows in a random order.
A rotation (k, k) maps the first k axes of `source` to those of `target`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from comodal.compute.linalg import EPSILON, normalize_rows
from comodal.compute.transport import compute_transported_moment
from comodal.progress import track_progress

# About one restart in five finds the rotation between two text encoders.
_RESTART_COUNT = 40
_FINALIST_COUNT = 8
_CLUSTER_COUNT = 20
_CLUSTERING_ROWS = 4096
_CLUSTERING_AXES = 64
_KMEANS_ITERATIONS = 12
_ASSIGNMENT_STARTS = 20
_ASSIGNMENT_SHARPNESSES = range(3, 28)
_SCORING_ROWS = 2000
_SINKHORN_STEPS = 3


class _Schedule(NamedTuple):
    """`iteration_count` iterations at each of `axis_counts`, each on `row_count` random rows, or on all."""

    axis_counts: Sequence[int]
    iteration_count: int
    sharpness: float
    row_count: int | None


_RESTART_SCHEDULE = _Schedule((12, 16, 24, 32), 6, 15, 700)
_FINALIST_SCHEDULE = _Schedule((32, 32, 48, 64), 6, 20, 1000)
_FINAL_SCHEDULE = _Schedule((64, 96, 128, 192, 256), 4, 25, None)


def search_rotations(source: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the rotations of the best few of `_RESTART_COUNT` independent restarts, from the best."""

    def sort_rotations(rotations: list[np.ndarray]) -> list[np.ndarray]:
        return sorted(rotations, key=lambda rotation: -_score_rotation(source, target, rotation))

    restarts = [
        _run_schedule(source, target, _initialize_rotation(source, target, rng), _RESTART_SCHEDULE, rng)
        for _ in track_progress("Aligning without pairs", range(_RESTART_COUNT), unit="restarts")
    ]
    finalists = sort_rotations(restarts)[:_FINALIST_COUNT]
    return sort_rotations(
        [_run_schedule(source, target, rotation, _FINALIST_SCHEDULE, rng) for rotation in finalists]
    )


def refine_rotation(
    source: np.ndarray, target: np.ndarray, rotation: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Extend a result of `search_rotations` to every axis, using every row."""
    axis_counts = sorted({min(count, source.shape[1]) for count in _FINAL_SCHEDULE.axis_counts})
    return _run_schedule(source, target, rotation, _FINAL_SCHEDULE._replace(axis_counts=axis_counts), rng)


def _run_schedule(
    source: np.ndarray,
    target: np.ndarray,
    rotation: np.ndarray,
    schedule: _Schedule,
    rng: np.random.Generator,
) -> np.ndarray:
    for axis_count in np.repeat(schedule.axis_counts, schedule.iteration_count):
        source_rows = source[rng.permutation(len(source))[: schedule.row_count], :axis_count]
        target_rows = target[rng.permutation(len(target))[: schedule.row_count], :axis_count]
        cross_moment = _compute_cross_moment(source_rows, target_rows, rotation, schedule.sharpness)
        rotation = _solve_procrustes(cross_moment)
    return rotation


def _compute_cross_moment(
    source: np.ndarray, target: np.ndarray, rotation: np.ndarray, sharpness: float
) -> np.ndarray:
    """Return the unit rows' cross moment on all axes, under a transport plan on the axes of `rotation`."""
    axis_count = len(rotation)
    return compute_transported_moment(
        normalize_rows(source[:, :axis_count]) @ rotation,
        normalize_rows(target[:, :axis_count]),
        normalize_rows(source),
        normalize_rows(target),
        sharpness,
        step_count=_SINKHORN_STEPS,
    )


def _solve_procrustes(cross_moment: np.ndarray) -> np.ndarray:
    """Return the orthogonal matrix R that maximises trace(R' cross_moment)."""
    left_vectors, _, right_vectors = np.linalg.svd(cross_moment)
    return left_vectors @ right_vectors


def _score_rotation(source: np.ndarray, target: np.ndarray, rotation: np.ndarray) -> float:
    """Return the mean cosine between transported rows after one more iteration, always on the same rows."""
    source_rows, target_rows = (rows[:_SCORING_ROWS, : len(rotation)] for rows in (source, target))
    cross_moment = _compute_cross_moment(source_rows, target_rows, rotation, _FINALIST_SCHEDULE.sharpness)
    return float(np.linalg.norm(cross_moment, "nuc"))


def _initialize_rotation(source: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the rotation of the first few axes that superimposes the two samples' matched centroids."""
    source_centroids, target_centroids = _cluster_rows(source, rng), _cluster_rows(target, rng)
    partners = _solve_quadratic_assignment(
        source_centroids @ source_centroids.T, target_centroids @ target_centroids.T, rng
    )
    axis_count = _RESTART_SCHEDULE.axis_counts[0]
    return _solve_procrustes(source_centroids[:, :axis_count].T @ target_centroids[partners, :axis_count])


def _cluster_rows(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `_CLUSTER_COUNT` unit centroids from Lloyd's k-means. An empty cluster's centroid is zero."""
    points = normalize_rows(rows[:_CLUSTERING_ROWS, :_CLUSTERING_AXES])
    centroids = rng.choice(points, _CLUSTER_COUNT, replace=False)
    one_hot = np.eye(_CLUSTER_COUNT, dtype=np.float32)
    for _ in range(_KMEANS_ITERATIONS):
        scores = points @ centroids.T - np.vecdot(centroids, centroids) / 2
        memberships = one_hot[scores.argmax(axis=1)]
        centroids = memberships.T @ points / np.maximum(memberships.sum(axis=0), 1)[:, None]
    return normalize_rows(centroids)


def _solve_quadratic_assignment(left: np.ndarray, right: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a permutation p (k,) under which `right[p][:, p]` resembles `left`. Both are symmetric (k, k).

    This is graduated assignment (Gold and Rangarajan 1996), from several random starts at once.
    """
    from scipy.optimize import linear_sum_assignment  # a slow import, which a fit to pairs does not need

    assignments = rng.random((_ASSIGNMENT_STARTS, *left.shape), np.float32) ** 3
    for sharpness in _ASSIGNMENT_SHARPNESSES:
        gradients = left @ assignments @ right
        gradients /= np.abs(gradients).max(axis=(1, 2), keepdims=True) + EPSILON
        assignments = np.exp(sharpness * gradients)
        for _ in range(4):
            assignments /= assignments.sum(axis=2, keepdims=True)
            assignments /= assignments.sum(axis=1, keepdims=True)
    permutations = [linear_sum_assignment(assignment, maximize=True)[1] for assignment in assignments]
    return max(permutations, key=lambda permutation: np.sum(left * right[np.ix_(permutation, permutation)]))
