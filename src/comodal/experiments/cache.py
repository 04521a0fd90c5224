"""An experiment's intermediate results, cached on disk so that an interrupted run resumes."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import polars as pl
import xxhash

from comodal import __version__
from comodal.io.table_writer import write_table

type CacheKey = Mapping[str, object]


class _Saveable(Protocol):
    def save(self, path: Path) -> None: ...


@dataclass(frozen=True)
class ResultCache:
    """A directory of results, each named by the hash of its key and of comodal's version."""

    directory: Path

    def get_table(self, kind: str, key: CacheKey, compute: Callable[[], pl.DataFrame]) -> pl.DataFrame:
        """Return the table for `key`, calling `compute` only if it is not cached."""
        path = self._build_path(kind, key, "parquet")
        if not path.exists():
            write_table(compute(), path)
        return pl.read_parquet(path, glob=False)

    def get_model[M: _Saveable](
        self, kind: str, key: CacheKey, compute: Callable[[], M], load: Callable[[Path], M]
    ) -> M:
        """Return the model for `key`, calling `compute` only if it is not cached."""
        path = self._build_path(kind, key, "comodal")
        if not path.exists():
            compute().save(path)
        return load(path)

    def _build_path(self, kind: str, key: CacheKey, suffix: str) -> Path:
        digest = xxhash.xxh3_64_hexdigest(json.dumps([__version__, key], sort_keys=True).encode())
        return self.directory / f"{kind}-{digest}.{suffix}"
