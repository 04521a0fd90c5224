"""Array types and block sizes. This module imports neither SciPy nor torch, which are slow to start."""

import ctypes
import platform
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeIs

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Rows in host memory, dense or sparse.
type Matrix = np.ndarray | csr_array
# A NumPy array or a torch tensor, depending on the `Device`. The array API has no static type for this.
type DeviceArray = Any

# The number of values in a block of rows: 16 MB of float32.
BLOCK_VALUES = 1 << 22


def is_sparse(array: object) -> TypeIs[csr_array]:
    return hasattr(array, "tocsr")


def split_range(count: int, size: int) -> Iterator[slice]:
    """Yield consecutive slices of at most `size` indices that cover `range(count)`."""
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def release_free_memory() -> None:
    """Return freed arrays to the system. glibc otherwise keeps them for the thread that allocated them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def apply_logistic(log_odds: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(np.minimum(-log_odds, 80)))
