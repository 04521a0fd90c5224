"""Sort a stream of frames that may not fit in memory."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import batched, chain
from tempfile import gettempdir

import polars as pl

from comodal.errors import ComodalError
from comodal.io.spill import SpillStore, estimate_bytes

_SEGMENT_BYTES = 100_000_000
_CHUNKS_PER_SEGMENT = 64
_CHUNKS_PER_MERGE = 16
_POSITION = "__position__"


def sort_batches(batches: Iterable[pl.DataFrame], descending: Mapping[str, bool]) -> Iterator[pl.DataFrame]:
    """Yield the rows of `batches`, stably sorted by the columns that key `descending`, with nulls last.

    This is an external merge sort. Segments of the input are sorted and spilled in chunks, which are read
    back in the order of their first rows. Memory holds one segment, and then about one chunk of each.
    """
    key_columns = [*descending, _POSITION]

    def sort_frames(frames: Iterable[pl.DataFrame]) -> pl.DataFrame:
        return pl.concat(frames).sort(key_columns, descending=[*descending.values(), False], nulls_last=True)

    segments = _split_segments(batches)
    frames, is_last = next(segments)
    if is_last:
        yield from [sort_frames(frames).drop(_POSITION)] if frames else []
        return
    with SpillStore(budget_bytes=0) as store:
        chunks: dict[int, pl.LazyFrame] = {}  # by the position of the first row
        first_keys = []
        for segment_frames, _ in chain([(frames, is_last)], segments):
            segment = sort_frames(segment_frames)
            segment_frames.clear()
            key_rows = []
            for chunk in segment.iter_slices(-(-segment.height // _CHUNKS_PER_SEGMENT)):
                chunks[chunk[_POSITION][0]] = _spill_chunk(store, chunk)
                key_rows.append(chunk.select(key_columns).row(0))
            # Built from Python values, because a slice would keep the segment's buffers alive.
            first_keys.append(pl.DataFrame(key_rows, segment.select(key_columns).schema, orient="row"))
            del segment, chunk

        pending: list[pl.DataFrame] = []
        for positions in batched(sort_frames(first_keys)[_POSITION], _CHUNKS_PER_MERGE, strict=False):
            merged = sort_frames([*pending, *(chunks[position].collect() for position in positions)])
            # Every unread row sorts after the first row of the last chunk that was read.
            final_count = merged[_POSITION].index_of(positions[-1]) or 0
            if 2 * final_count < merged.height:  # read more chunks first, to avoid a tiny batch
                pending = [merged]
                continue
            pending = [merged[final_count:]]
            yield merged[:final_count].drop(_POSITION)
        yield pending[0].drop(_POSITION)


def _split_segments(batches: Iterable[pl.DataFrame]) -> Iterator[tuple[list[pl.DataFrame], bool]]:
    """Yield lists of about `_SEGMENT_BYTES` of frames with row positions, and whether each is the last."""
    frames: list[pl.DataFrame] = []
    byte_count = row_count = 0
    for batch in batches:
        if byte_count > _SEGMENT_BYTES and batch.height:
            yield frames, False
            frames, byte_count = [], 0
        frames.append(batch.with_columns(pl.int_range(row_count, row_count + batch.height).alias(_POSITION)))
        byte_count += estimate_bytes(batch)
        row_count += batch.height
    yield frames, True


def _spill_chunk(store: SpillStore, chunk: pl.DataFrame) -> pl.LazyFrame:
    try:
        return store.add(chunk)
    except OSError as error:
        raise ComodalError(
            f"could not sort in {gettempdir()}: {error}; set TMPDIR to a larger disk"
        ) from error
