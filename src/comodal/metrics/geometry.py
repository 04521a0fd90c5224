"""How much of a point set's geometry survives a projection."""

import numpy as np

from comodal.compute.arrays import Matrix, is_sparse


def compute_distances(points: Matrix) -> np.ndarray:
    """Return the Euclidean distance of every pair of rows, in SciPy's condensed order."""
    gram = _compute_centred_gram(points)
    squared_norms = np.diag(gram)
    squared_distances = squared_norms[:, None] + squared_norms - 2 * gram
    upper_triangle = ~np.tri(len(gram), dtype=bool)
    return np.sqrt(np.maximum(squared_distances[upper_triangle], 0))


def compute_distance_stress(original: np.ndarray, projected: np.ndarray, *, rescale: bool = False) -> float:
    """Return sqrt(sum (d - d')^2 / sum d^2) for two arrays of distances (AlignXpert, section 3.1).

    With `rescale`, d' is first multiplied by the factor that fits d best, so that units do not count.
    """
    if rescale and projected.any():
        projected = projected * (original @ projected / (projected @ projected))
    errors = original - projected
    return float(np.sqrt(errors @ errors / (original @ original))) if original.any() else 0.0


def compute_principal_coordinates(points: Matrix) -> np.ndarray:
    """Return `points` (n, d) on their principal axes, shape (n, min(n, d)), by descending variance."""
    if points.shape[1] > points.shape[0]:
        values, vectors = np.linalg.eigh(_compute_centred_gram(points))
        return (vectors * np.sqrt(np.maximum(values, 0)))[:, ::-1]
    centred = _centre_columns(points.toarray() if is_sparse(points) else points)
    _, axes = np.linalg.eigh(centred.T @ centred)
    return (centred @ axes)[:, ::-1]


def compute_effective_rank(points: np.ndarray) -> float:
    """Return the exponential of the entropy of the principal axes' fractions of the variance.

    It is n for points spread evenly over n axes, 1 for points on a line, and 0 for a single point.
    """
    centred = _centre_columns(points)
    gram = centred.T @ centred if len(centred) > centred.shape[1] else centred @ centred.T
    variances = np.linalg.eigvalsh(gram)
    fractions = variances[variances > 0] / variances[variances > 0].sum()
    return float(np.exp(-fractions @ np.log(fractions))) if len(fractions) else 0.0


def _centre_columns(points: np.ndarray) -> np.ndarray:
    return points - points.mean(axis=0, dtype=np.float64)


def _compute_centred_gram(points: Matrix) -> np.ndarray:
    """Return the inner products (n, n) of the centred rows, without making sparse rows dense."""
    if not is_sparse(points):
        centred = _centre_columns(points)
        return centred @ centred.T
    exact = points.astype(np.float64)
    gram = (exact @ exact.T).toarray()
    means = gram.mean(axis=0)
    return gram - means - means[:, None] + means.mean()
