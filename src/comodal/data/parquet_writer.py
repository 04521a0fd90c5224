"""Writing a stream of frames as one Parquet file, for tables and for views."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

_MIN_ROW_GROUP_SIZE = 1024


def write_parquet(
    batches: Iterable[pl.DataFrame], path: Path, metadata: Mapping[str, str], *, compress: bool = True
) -> None:
    """Write `batches`, holding only a few in memory. Each column gets the common type of its batches."""
    stream = iter(batches)
    first_batch = next(stream, pl.DataFrame())
    queries = [first_batch.lazy()]
    max_height = max(first_batch.height, _MIN_ROW_GROUP_SIZE)
    # polars cannot append to a Parquet file, so the later batches are spilled and then streamed into it.
    with TemporaryDirectory(dir=path.parent, prefix=path.name) as spill_directory:
        for index, batch in enumerate(stream):
            spill_path = Path(spill_directory, f"{index}.arrow")
            batch.write_ipc(spill_path)
            queries.append(pl.scan_ipc(spill_path, glob=False))
            max_height = max(max_height, batch.height)
        pl.concat(queries, how="vertical_relaxed").sink_parquet(
            path,
            compression="zstd" if compress else "uncompressed",
            statistics=compress,
            row_group_size=max_height if len(queries) > 1 else None,
            metadata=dict(metadata),
        )
