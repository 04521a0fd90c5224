"""Dense linear algebra on NumPy arrays or torch tensors. `xp` is the array API namespace of the inputs."""

from collections.abc import Callable
from functools import reduce
from operator import iadd
from types import ModuleType

import numpy as np

from comodal.compute.arrays import DeviceArray, split_range
from comodal.compute.devices import Device
from comodal.compute.threads import get_thread_count, map_in_threads

# Added to a divisor that may be zero.
EPSILON = 1e-30
_MAX_DIRECT_CHOLESKY_SIZE = 64
# NumPy decomposes in float64. SciPy's float32 is twice as fast, but holds the GIL.
_MIN_FLOAT32_EIGH_SIZE = 640
# A thread's share of a product: about a millisecond of multiplications, and rows enough for BLAS's kernels.
_MIN_TASK_OPERATIONS = 1 << 25
_MIN_TASK_ROWS = 64


def _split_product(row_count: int, operation_count: int, min_rows: int = _MIN_TASK_ROWS) -> list[slice]:
    """Return a slice of `range(row_count)` for each thread that a product can occupy."""
    task_count = min(get_thread_count(), operation_count // _MIN_TASK_OPERATIONS, row_count // min_rows)
    return list(split_range(row_count, -(-row_count // task_count))) if task_count > 1 else []


def multiply(left: DeviceArray, right: DeviceArray) -> DeviceArray:
    """Return `left @ right` for two matrices. Within `limit_blas_threads`, a large product uses the pool."""
    if not (type(left) is type(right) is np.ndarray):
        return left @ right
    row_slices = _split_product(len(left), left.size * right.shape[1])
    if not row_slices:
        return left @ right
    product = np.empty((len(left), right.shape[1]), np.result_type(left, right))
    list(map_in_threads(lambda rows: np.matmul(left[rows], right, out=product[rows]), row_slices))
    return product


def compute_gram(matrix: DeviceArray) -> DeviceArray:
    """Return `matrix.T @ matrix`, for half the work of `multiply`."""
    if type(matrix) is not np.ndarray:
        return matrix.T @ matrix
    # Each task has a whole output to add, so it gets more rows.
    row_slices = _split_product(len(matrix), matrix.size * matrix.shape[1] // 2, 8 * _MIN_TASK_ROWS)
    grams = map_in_threads(lambda rows: matrix[rows].T @ matrix[rows], row_slices or [slice(None)])
    return reduce(iadd, grams)


def normalize_rows(vectors: DeviceArray, xp: ModuleType = np, length: float = 1.0) -> DeviceArray:
    """Scale each row of `vectors` (n, d) to the Euclidean norm `length`. A zero row stays zero."""
    if type(vectors) is np.ndarray and len(vectors) == 1:  # Python floats are faster for one row
        return vectors * (float(length) / (float(np.vdot(vectors, vectors)) ** 0.5 + EPSILON))
    norms = xp.sqrt(xp.vecdot(vectors, vectors))
    return vectors * (float(length) / (norms + EPSILON))[:, None]


def compute_inverse_root(matrix: DeviceArray, ridge: float, xp: ModuleType = np) -> DeviceArray:
    """Return the upper-triangular W (d, d) with W' (matrix + ridge I) W = I: an inverse Cholesky factor.

    Block recursion puts nearly all the work in matrix products, ten times faster than an eigendecomposition.
    """
    size = matrix.shape[0]
    if size <= _MAX_DIRECT_CHOLESKY_SIZE:
        identity = xp.eye(size, dtype=xp.float64, device=matrix.device)
        factor = xp.linalg.cholesky(xp.astype(matrix, xp.float64) + ridge * identity)
        return xp.astype(xp.linalg.inv(factor).T, matrix.dtype)
    half = size // 2
    upper_root = compute_inverse_root(matrix[:half, :half], ridge, xp)
    coupling = multiply(upper_root.T, matrix[:half, half:])
    schur_complement = matrix[half:, half:] - compute_gram(coupling)
    lower_root = compute_inverse_root(schur_complement, ridge, xp)
    root = xp.zeros_like(matrix)
    root[:half, :half] = upper_root
    root[half:, half:] = lower_root
    root[:half, half:] = multiply(-multiply(upper_root, coupling), lower_root)
    return root


def compute_top_eigenpairs(
    matrix: DeviceArray, max_count: int | None = None, threshold: float = 1e-6, xp: ModuleType = np
) -> tuple[DeviceArray, DeviceArray]:
    """Return a symmetric matrix's eigenvalues (k,) in descending order, and its eigenvectors (d, k).

    Only eigenvalues above `threshold` times the largest are returned, and at most `max_count` of them.
    """
    if xp is np and matrix.dtype == np.float32 and len(matrix) >= _MIN_FLOAT32_EIGH_SIZE:
        from scipy.linalg import eigh

        negated_values, vectors = eigh(-matrix.T, overwrite_a=True, check_finite=False, driver="evd")
    else:
        negated_values, vectors = xp.linalg.eigh(-matrix)
    values = -negated_values
    count = int(xp.count_nonzero(values > max(threshold * float(values[0]), EPSILON)))
    count = min(count, max_count or count)
    return values[:count], vectors[:, :count]


def approximate_top_eigenpairs(
    matrix: DeviceArray,
    max_count: int,
    threshold: float,
    device: Device,
    shift: float = 0,
    draw_start: Callable[[int], DeviceArray] | None = None,
) -> tuple[DeviceArray, DeviceArray]:
    """Approximate `compute_top_eigenpairs` by subspace iteration, where that is much faster.

    `shift` is a lower bound on the eigenvalues: the iteration finds those furthest from it.
    `draw_start(k)` returns the initial basis (d, k), which by default is Gaussian.
    """
    xp, size = device.xp, matrix.shape[0]
    basis_width = max_count + max_count // 4
    if size < 2 * basis_width:
        return compute_top_eigenpairs(matrix, max_count, threshold, xp)
    if draw_start is None:
        start = device.from_numpy(np.random.default_rng(0).standard_normal((size, basis_width), np.float32))
    else:
        start = draw_start(basis_width)
    basis = xp.astype(start, matrix.dtype)
    for _ in range(3):
        for _ in range(2 if shift else 1):
            basis = multiply(matrix, basis) - shift * basis
        basis /= xp.max(xp.abs(basis)) + EPSILON
        gram = compute_gram(xp.astype(basis, xp.float64))
        whitener = compute_inverse_root(gram, 1e-12 * float(xp.max(gram)) + EPSILON, xp)
        basis = multiply(basis, xp.astype(whitener, basis.dtype))
    restricted = multiply(basis.T, multiply(matrix, basis))
    values, vectors = compute_top_eigenpairs(restricted, max_count, threshold, xp)
    return values, multiply(basis, vectors)


def orthonormalize(columns: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis (d, k) of a tall matrix's columns, by descending singular value; k >= 1."""
    values, vectors = compute_top_eigenpairs(compute_gram(columns).astype(np.float64))
    whitener = (vectors / np.sqrt(values)).astype(columns.dtype)
    return multiply(columns, whitener) if len(values) else columns[:, :1]
