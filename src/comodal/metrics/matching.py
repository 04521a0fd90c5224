"""One-to-one matching."""

import numpy as np

from comodal.errors import ComodalError

MAX_CELLS = 400_000_000


def check_matching_size(row_count: int, column_count: int) -> None:
    """Raise ComodalError if the similarity matrix would exceed `MAX_CELLS`. Call it before building one."""
    if (cell_count := row_count * column_count) > MAX_CELLS:
        raise ComodalError(
            f"matching {row_count:,} items with {column_count:,} compares {cell_count:,} pairs, and the "
            f"limit is {MAX_CELLS:,}; match smaller groups, or use search, which has no limit"
        )


def solve_assignment(similarity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column indices of the one-to-one matching with the greatest total similarity.

    The rows are ascending. Every item of the shorter axis is matched.
    """
    from scipy.optimize import linear_sum_assignment

    return linear_sum_assignment(np.negative(similarity, dtype=np.float64))
