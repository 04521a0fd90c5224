"""Simulated vectors for the benchmarks. Each function writes the same file for the same arguments."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from comodal.data.view_writer import write_view

FACTORS = 64
_BLOCK = 1 << 14


def write_planted(path: Path, *, rows: int, width: int, seed: int = 0) -> None:
    """One view of items that have 64 hidden factors of falling strength: a linear map of them, plus noise.

    Files with one `seed` hold the same items. Files with one `width` share a map.
    """
    write_view(path, _generate_blocks(rows, width, seed))


def _generate_blocks(rows: int, width: int, seed: int) -> Iterator[np.ndarray]:
    items, noise = np.random.default_rng([seed, 0]), np.random.default_rng([seed, width])
    strengths = np.geomspace(1, 0.1, FACTORS)[:, None] / np.sqrt(width)
    mixing = (np.random.default_rng(width).standard_normal((FACTORS, width)) * strengths).astype(np.float32)
    for start in range(0, rows, _BLOCK):
        size = min(_BLOCK, rows - start)
        block = noise.random((size, width), np.float32)
        block += items.standard_normal((size, FACTORS), np.float32) @ mixing * 1.5
        yield block
