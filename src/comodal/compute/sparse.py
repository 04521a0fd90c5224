"""Operations on the stored entries of CSR matrices."""

import numpy as np
from scipy.sparse import csr_array


def get_entry_rows(matrix: csr_array) -> np.ndarray:
    """Return the row index of each stored entry, shape (nnz,)."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def get_entries(matrix: csr_array, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return `matrix[rows[i], columns[i]]` for each i, by a vectorised binary search within each row.

    SciPy searches only when asked for a tenth of the entries, and otherwise scans a whole row for each.
    """
    if not (len(rows) and matrix.nnz):
        return np.zeros(len(rows), matrix.dtype)
    if len(rows) > matrix.nnz // 10 or not matrix.has_canonical_format:
        return matrix[rows, columns]
    starts = matrix.indptr[rows].astype(np.int64)
    stops = matrix.indptr[np.add(rows, 1)]
    positions = starts - 1
    for power in reversed(range(int((stops - starts).max()).bit_length())):
        probes = np.minimum(positions + (1 << power), stops - 1)
        positions = np.where(matrix.indices[probes] <= columns, probes, positions)
    is_stored = (positions >= starts) & (matrix.indices[positions] == columns)
    return np.where(is_stored, matrix.data[positions], 0)


def mask_columns(matrix: csr_array, mask: np.ndarray) -> csr_array:
    """Return a matrix of the same shape, with entries only in the columns where `mask` is true."""
    return mask_entries(matrix, mask[matrix.indices])


def mask_entries(matrix: csr_array, mask: np.ndarray) -> csr_array:
    """Return a matrix of the same shape, with only the stored entries where `mask` (nnz,) is true."""
    positions = np.flatnonzero(mask)
    indptr = np.searchsorted(positions, matrix.indptr).astype(matrix.indptr.dtype)
    return csr_array((matrix.data[positions], matrix.indices[positions], indptr), shape=matrix.shape)


def replace_entries(matrix: csr_array, values: np.ndarray) -> csr_array:
    """Return a matrix with the same sparsity pattern that holds `values` (nnz,)."""
    return csr_array((values, matrix.indices.copy(), matrix.indptr.copy()), shape=matrix.shape)


def divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return the quotient, or zero where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.inf)


def normalize_row_sums(matrix: csr_array) -> csr_array:
    """Divide each row by its sum."""
    entry_totals = np.repeat(matrix.sum(axis=1), np.diff(matrix.indptr))
    return replace_entries(matrix, divide_or_zero(matrix.data, entry_totals))


def normalize_column_sums(matrix: csr_array) -> csr_array:
    """Divide each column by its sum."""
    return replace_entries(matrix, divide_or_zero(matrix.data, matrix.sum(axis=0)[matrix.indices]))
