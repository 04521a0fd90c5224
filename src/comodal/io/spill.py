"""Holding frames that may not fit in memory."""

from contextlib import AbstractContextManager
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

MEMORY_BUDGET_BYTES = 1 << 28
# What polars' size estimate omits: the strings' views and the lists' offsets.
_ROW_OVERHEAD_BYTES = 64


def estimate_bytes(frame: pl.DataFrame) -> int:
    return int(frame.estimated_size()) + _ROW_OVERHEAD_BYTES * frame.height


class SpillStore(AbstractContextManager["SpillStore"]):
    """Holds frames in memory up to `budget_bytes`, and later ones in a temporary directory until it exits.

    Attributes:
        total_bytes: the estimated size of all frames so far, in memory or not.
    """

    def __init__(self, budget_bytes: int | None = None, parent_directory: Path | None = None) -> None:
        self.budget_bytes = MEMORY_BUDGET_BYTES if budget_bytes is None else budget_bytes
        self.total_bytes = 0
        self._directory = TemporaryDirectory(prefix=".comodal-spill-", dir=parent_directory)

    def __exit__(self, *_: object) -> None:
        self._directory.cleanup()

    @property
    def has_spilled(self) -> bool:
        return self.total_bytes > self.budget_bytes

    def add(self, frame: pl.DataFrame) -> pl.LazyFrame:
        """Store `frame`, and return a query that reads it back."""
        self.total_bytes += estimate_bytes(frame)
        if not (self.has_spilled and frame.height):
            return frame.lazy()
        path = Path(self._directory.name, f"{self.total_bytes}.arrow")
        frame.write_ipc(path, compression="lz4")
        return pl.scan_ipc(path, glob=False)
