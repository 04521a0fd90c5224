"""Summarising rows by k-means centroids, so that a space holds no training row."""

from functools import partial

import numpy as np
from scipy.sparse import csr_array

from comodal.compute.arrays import split_range
from comodal.compute.threads import map_in_threads

_ITERATIONS = 2
_BLOCK_ROWS = 1024


def _find_nearest(centroids: np.ndarray, points: np.ndarray) -> np.ndarray:
    scores = points @ centroids.T
    scores -= np.vecdot(centroids, centroids) / 2
    return scores.argmax(axis=1)


def compute_centroids(
    points: np.ndarray, max_count: int, *, min_cluster_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `max_count` centroids (k, d) of distinct, shuffled `points` (n, d), and their sizes (k,).

    Each is the mean of at least `min_cluster_size` points, if any cluster has that many.
    """
    centroids = points[: max(1, min(max_count, len(points) // min_cluster_size))]
    blocks = [points[rows] for rows in split_range(len(points), _BLOCK_ROWS)]
    for _ in range(_ITERATIONS):
        clusters = np.concatenate([*map_in_threads(partial(_find_nearest, centroids), blocks)])
        membership = csr_array((np.ones(len(points), points.dtype), (clusters, np.arange(len(points)))))
        sizes = np.bincount(clusters)
        is_large = sizes >= min(min_cluster_size, int(sizes.max()))
        centroids = (membership @ points)[is_large] / sizes[is_large, None].astype(points.dtype)
    return centroids, sizes[is_large]
