"""Matching points to the reference points of which they are rounded or slightly perturbed copies."""

import numpy as np

# How often a new point from the references' distribution may be taken for a copy.
_FALSE_POSITIVE_RATE = 1e-4
# The local spacing is the distance to this neighbour, so that a reference may have a few duplicates.
_NEIGHBOUR_RANK = 3
_MIN_REFERENCES = 8
_DIMENSION_SAMPLE_POINTS = 256
_MAX_DIRECT_COMPARISONS = 1 << 24
_BLOCK_POINTS = 64


def find_near_copies(
    points: np.ndarray, references: np.ndarray, max_distance: float, period: float | None = None
) -> np.ndarray:
    """Return for each of `points` (n, k) the index of the row of `references` that it copies, or -1.

    A copy is within `max_distance`, and far nearer than the references are to each other. In d intrinsic
    dimensions, a ball of t times the radius holds t^d times the probability, which sets how much nearer.
    With a `period`, coordinates are in [0, period) and wrap around.
    """
    matches = np.full(len(points), -1)
    if len(references) < _MIN_REFERENCES or not points.size:
        return matches
    is_small = len(points) * len(references) <= _MAX_DIRECT_COMPARISONS
    if is_small and not _may_have_close_pair(points, references, max_distance, period):
        return matches  # which saves importing scipy.spatial, a third of a small command's time
    from scipy.spatial import KDTree

    tree = KDTree(references, boxsize=period)
    distances, indices = tree.query(points, distance_upper_bound=max_distance)
    candidates = np.flatnonzero(np.isfinite(distances))
    if not len(candidates):
        return matches
    sample = references[:: max(1, len(references) // _DIMENSION_SAMPLE_POINTS)]
    dimension = min(_estimate_dimension(tree.query(sample, [2, 3])[0]), points.shape[1])
    max_ratio = (_FALSE_POSITIVE_RATE / _NEIGHBOUR_RANK) ** (1 / dimension)
    # A bound prunes the search, and a larger spacing than this one accepts every candidate anyway.
    spacing_bound = 2 * distances[candidates].max() / max_ratio + 1e-12
    spacings, _ = tree.query(
        references[indices[candidates]], [_NEIGHBOUR_RANK + 1], distance_upper_bound=spacing_bound
    )
    copies = candidates[distances[candidates] < max_ratio * spacings[:, 0]]
    matches[copies] = indices[copies]
    return matches


def _may_have_close_pair(
    points: np.ndarray, references: np.ndarray, max_distance: float, period: float | None
) -> bool:
    """Return whether some point is within `max_distance` of some reference in every coordinate."""

    def mask_close(differences: np.ndarray) -> np.ndarray:
        gaps = np.abs(differences)
        return gaps <= max_distance if period is None else np.minimum(gaps, period - gaps) <= max_distance

    first_coordinates = np.ascontiguousarray(references[:, 0])
    for start in range(0, len(points), _BLOCK_POINTS):
        block = points[start : start + _BLOCK_POINTS]
        left, right = np.nonzero(mask_close(block[:, :1] - first_coordinates))
        for column in range(1, points.shape[1]):
            is_close = mask_close(block[left, column] - references[right, column])
            left, right = left[is_close], right[is_close]
        if len(left):
            return True
    return False


def _estimate_dimension(distances: np.ndarray) -> float:
    """Return the intrinsic dimension, at least 1, from distances (n, 2) to the two nearest neighbours.

    In d dimensions the ratio of the two distances exceeds t with probability t^-d, so its median is 2^(1/d).
    """
    distances = distances[distances[:, 0] > 0]
    if not len(distances):
        return 1.0
    median_log_ratio = float(np.median(np.log2(distances[:, 1] / distances[:, 0])))
    return max(1.0, 1 / max(median_log_ratio, 1e-3))
