"""Vectors that stay on disk, and are read by slice or by row index.

Rows are copied out with read calls, because the pages of a memory map count as resident memory. Every class
here is thread-safe, and pickles as its paths.
"""

import io
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from comodal.compute.arrays import split_range
from comodal.errors import ComodalError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

IN_MEMORY_BYTES = 64 << 20
BLOCK_BYTES = 8 << 20
# Reading through a gap this small costs less than another system call.
_MAX_GAP_BYTES = 8 << 10

# Returns a file's rows, as blocks of shape (rows, width).
type BlockDecoder = Callable[[], Iterable[np.ndarray]]
# A binary file with `seek` and `readinto`. The standard library's file types share no such interface.
type BinaryFile = Any


def fits_in_memory(byte_count: int) -> bool:
    return byte_count <= IN_MEMORY_BYTES


def get_block_rows(width: int, dtype: np.dtype) -> int:
    """Return how many rows of `width` values make a block of BLOCK_BYTES."""
    return max(1, BLOCK_BYTES // max(1, width * dtype.itemsize))


def _view_bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def read_array(file: BinaryFile, shape: tuple[int, int], dtype: np.dtype, path: Path) -> np.ndarray:
    """Read the next bytes of `file` as an array. `path` is for the error message."""
    array = np.empty(shape, dtype)
    remaining = _view_bytes(array)
    while remaining:
        if not (byte_count := file.readinto(remaining)):
            raise ComodalError(f"{path} is truncated; copy it or make it again")
        remaining = remaining[byte_count:]
    return array


class DiskArray:
    """A read-only 2-D array that is indexed by rows. A subclass implements the two `_read` methods."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, rows: slice | ArrayLike) -> np.ndarray:
        if isinstance(rows, slice):
            start, stop, step = rows.indices(len(self))
            if step == 1:
                return self._read_range(start, max(start, stop))
            rows = np.arange(start, stop, step)
        rows = np.asarray(rows)
        if rows.ndim == 0:
            return self[rows[None]][0]
        indices = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.int64)
        if not len(indices):
            return self._read_range(0, 0)
        if not -len(self) <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"row indices must be below {len(self)}")
        return self._read_indices(indices % len(self))

    def _read_range(self, start: int, stop: int) -> np.ndarray:
        raise NotImplementedError

    def _read_indices(self, indices: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class RawArray(DiskArray):
    """An array stored in row-major order in a file, from the byte `offset` on."""

    def __init__(self, path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.path, self.offset, self.shape, self.dtype = path.absolute(), offset, shape, dtype

    @contextmanager
    def _open(self) -> Iterator[tuple[BinaryFile, int]]:
        """Yield the open file and the offset of the first row."""
        with self.path.open("rb", buffering=0) as file:
            yield file, self.offset

    def _read_range(self, start: int, stop: int) -> np.ndarray:
        width = self.shape[1]
        with self._open() as (file, offset):
            file.seek(offset + start * width * self.dtype.itemsize)
            return read_array(file, (stop - start, width), self.dtype, self.path)

    def _read_indices(self, indices: np.ndarray) -> np.ndarray:
        """Read the rows in file order, with one call for each span of nearby rows."""
        width = self.shape[1]
        row_bytes = width * self.dtype.itemsize
        order = np.argsort(indices)
        sorted_rows = indices[order]
        starts_span = (np.diff(sorted_rows) - 1) * row_bytes > _MAX_GAP_BYTES
        starts_span |= np.diff(sorted_rows // get_block_rows(width, self.dtype)) > 0
        span_bounds = [0, *(np.flatnonzero(starts_span) + 1).tolist(), len(indices)]

        output = np.empty((len(indices), width), self.dtype)
        output_bytes = _view_bytes(output)
        # The loop runs once a row for scattered indices, and lists are faster to index than arrays.
        file_rows, output_offsets = sorted_rows.tolist(), (order * row_bytes).tolist()
        with self._open() as (file, offset):
            for start, stop in pairwise(span_bounds):
                first_row, output_offset = file_rows[start], output_offsets[start]
                file.seek(offset + first_row * row_bytes)
                if stop - start == 1:
                    if file.readinto(output_bytes[output_offset : output_offset + row_bytes]) == row_bytes:
                        continue
                    file.seek(offset + first_row * row_bytes)
                span = read_array(file, (file_rows[stop - 1] - first_row + 1, width), self.dtype, self.path)
                output[order[start:stop]] = span[sorted_rows[start:stop] - first_row]
        return output


class CacheEntry(NamedTuple):
    offset: int
    shape: tuple[int, int]
    dtype: np.dtype


class DecodeCache:
    """Decoded rows: in memory up to IN_MEMORY_BYTES, then in an unnamed temporary file."""

    def __init__(self, token: str = "") -> None:
        self.token = token or uuid.uuid4().hex
        self.file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES, buffering=0)  # noqa: SIM115
        self.lock = threading.Lock()
        self._entries: dict[Path, CacheEntry] = {}
        weakref.finalize(self, self.file.close)

    def __reduce__(self) -> tuple[Callable[[str], DecodeCache], tuple[str]]:
        return _get_worker_cache, (self.token,)

    def get_entry(self, path: Path, decode: BlockDecoder) -> CacheEntry:
        """Return where the rows of `path` are in `file`, decoding them on first use. Hold `lock`."""
        if path not in self._entries:
            offset = self.file.seek(0, io.SEEK_END)
            row_count, width, dtype = 0, 0, np.dtype(np.float32)
            for block in decode():
                self._append_block(block, path)
                row_count += len(block)
                width, dtype = block.shape[1], block.dtype
            self._entries[path] = CacheEntry(offset, (row_count, width), dtype)
        return self._entries[path]

    def _append_block(self, block: np.ndarray, path: Path) -> None:
        remaining = _view_bytes(np.ascontiguousarray(block))
        try:
            while remaining:
                remaining = remaining[self.file.write(remaining) :]
        except OSError as error:
            raise ComodalError(
                f"cannot decode {path} into {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a directory with space for its vectors"
            ) from error


@lru_cache(maxsize=8)
def _get_worker_cache(token: str) -> DecodeCache:
    """Return one cache for all of a worker's tasks on a view, so that it decodes each file once."""
    return DecodeCache(token)


class DecodedArray(RawArray):
    """The rows of a format without random access, which `decode` writes to `cache` once.

    If `shape` and `dtype` are given, decoding is deferred until the first read.
    """

    def __init__(
        self,
        path: Path,
        decode: BlockDecoder,
        cache: DecodeCache,
        shape: tuple[int, ...] | None = None,
        dtype: np.dtype | None = None,
    ) -> None:
        self.path, self.decode, self.cache = path.absolute(), decode, cache
        if shape is None or dtype is None:
            _, shape, dtype = cache.get_entry(self.path, decode)
        self.shape, self.dtype = shape, dtype

    @contextmanager
    def _open(self) -> Iterator[tuple[BinaryFile, int]]:
        with self.cache.lock:
            entry = self.cache.get_entry(self.path, self.decode)
            if entry.shape[0] != len(self):
                raise ComodalError(f"{self.path} should hold {len(self):,} rows, but has {entry.shape[0]:,}")
            yield self.cache.file, entry.offset


def transpose_blocks(values: DiskArray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yield row blocks of a matrix of `shape`, from its `values` in column-major order, shape (size, 1)."""
    row_count, width = shape
    column_starts = range(0, len(values), row_count)
    # Each block takes one read for each column, so larger blocks than usual are faster.
    for rows in split_range(row_count, 4 * get_block_rows(width, values.dtype)):
        columns = [values[start + rows.start : start + rows.stop][:, 0] for start in column_starts]
        yield np.array(columns).T


class SelectedRows(DiskArray):
    """The rows `row_indices` of another array, without reading them."""

    def __init__(self, source: DiskArray, row_indices: np.ndarray) -> None:
        self.source, self.row_indices = source, row_indices
        self.shape, self.dtype = (len(row_indices), source.shape[1]), source.dtype

    def _read_range(self, start: int, stop: int) -> np.ndarray:
        return self.source[self.row_indices[start:stop]]

    def _read_indices(self, indices: np.ndarray) -> np.ndarray:
        return self.source[self.row_indices[indices]]


class StackedArray(DiskArray):
    """Shards of one width, concatenated by rows without being read."""

    def __init__(self, shards: Sequence[np.ndarray | DiskArray]) -> None:
        self.shards = list(shards)
        self.starts = np.cumsum([0, *map(len, shards)])
        self.shape = (int(self.starts[-1]), shards[0].shape[1])
        self.dtype = np.result_type(*{shard.dtype for shard in shards})

    def _read_range(self, start: int, stop: int) -> np.ndarray:
        blocks = []
        for shard, (shard_start, shard_stop) in zip(self.shards, pairwise(self.starts.tolist()), strict=True):
            if max(shard_start, start) < min(shard_stop, stop):
                blocks.append(shard[max(start - shard_start, 0) : stop - shard_start])
        if not blocks:
            return np.empty((0, self.shape[1]), self.dtype)
        rows = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
        return rows.astype(self.dtype, copy=False)

    def _read_indices(self, indices: np.ndarray) -> np.ndarray:
        output = np.empty((len(indices), self.shape[1]), self.dtype)
        shard_indices = np.searchsorted(self.starts, indices, "right") - 1
        for shard_index in np.unique(shard_indices):
            in_shard = np.flatnonzero(shard_indices == shard_index)
            output[in_shard] = self.shards[shard_index][indices[in_shard] - self.starts[shard_index]]
        return output
