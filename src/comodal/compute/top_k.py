"""The k largest entries in each row of a dense or sparse matrix."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from comodal.compute.arrays import Matrix, is_sparse


class RankedEntries(NamedTuple):
    """Matrix entries, sorted by row and then by descending value. Ranks start at 1 in each row."""

    rows: np.ndarray
    ranks: np.ndarray
    columns: np.ndarray
    values: np.ndarray


def rank_within_rows(rows: np.ndarray) -> np.ndarray:
    """Number the equal values of the sorted array `rows` from 1: [4, 4, 7] gives [1, 2, 1]."""
    return np.arange(1, len(rows) + 1) - np.searchsorted(rows, rows)


def find_kth_largest(matrix: Matrix, k: int) -> np.ndarray:
    """Return each row's k-th largest stored value, shape (rows,), or -inf for a row with fewer values."""
    if not is_sparse(matrix):
        has_k = matrix.shape[1] >= k
        return np.partition(matrix, -k)[:, -k] if has_k else np.full(len(matrix), -np.inf, matrix.dtype)
    thresholds = np.full(matrix.shape[0], -np.inf)
    for row, (start, stop) in enumerate(pairwise(matrix.indptr.tolist())):
        if stop - start >= k:
            thresholds[row] = np.partition(matrix.data[start:stop], -k)[-k]
    return thresholds


def select_top_k(matrix: Matrix, k: int) -> RankedEntries:
    """Return the `k` largest positive entries of each row. A tie goes to the lower column index."""
    # Selecting by threshold first leaves little to sort.
    if is_sparse(matrix):
        lengths = np.diff(matrix.indptr)
        long_rows = np.flatnonzero(lengths > 2 * k)
        thresholds = np.zeros(len(lengths))
        thresholds[long_rows] = find_kth_largest(matrix[long_rows], k)
        positions = np.flatnonzero((matrix.data >= np.repeat(thresholds, lengths)) & (matrix.data > 0))
        rows = np.searchsorted(matrix.indptr, positions, "right") - 1
        columns, values = matrix.indices[positions], matrix.data[positions]
    else:
        rows, columns = np.nonzero((matrix >= find_kth_largest(matrix, k)[:, None]) & (matrix > 0))
        values = matrix[rows, columns]
    ranks = rank_within_rows(rows)
    selected = np.lexsort((columns, -values, rows))[ranks <= k]
    return RankedEntries(rows[selected], ranks[ranks <= k], columns[selected], values[selected])
