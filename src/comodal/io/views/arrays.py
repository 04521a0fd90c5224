"""Arrays in NumPy's .npy format, as a whole file or as a member of an .npz archive."""

import io
import math
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Self

import numpy as np
from numpy.lib import format as npy_format

from comodal.compute.arrays import split_range
from comodal.data.view import View, ViewOrigin, squeeze_shape
from comodal.data.view_writer import NPY_METADATA_PREFIX
from comodal.errors import ComodalError
from comodal.io.views.disk_arrays import (
    DecodeCache,
    DecodedArray,
    DiskArray,
    RawArray,
    fits_in_memory,
    get_block_rows,
    read_array,
    transpose_blocks,
)
from comodal.io.views.formats import ViewRequest, attach_metadata, translate_parser_errors

if TYPE_CHECKING:
    import polars as pl

_MAX_METADATA_BYTES = 1 << 20


def matches_file(path: Path, head: bytes) -> bool:
    return head.startswith(npy_format.MAGIC_PREFIX) or path.suffix.lower() == ".npy"


def read_file(path: Path, request: ViewRequest) -> View:
    array = _open_npy_file(path)
    vectors = array.open_vectors(0, request.cache)
    with array.open_stream() as file:
        file.seek(array.header_size + array.nbytes)
        trailer = file.read(_MAX_METADATA_BYTES)
    if trailer.startswith(npy_format.MAGIC_PREFIX):
        raise ComodalError(f"{path} holds several arrays, one after another; save each to its own file")
    metadata = trailer.removeprefix(NPY_METADATA_PREFIX) if trailer.startswith(NPY_METADATA_PREFIX) else None
    return attach_metadata(View(vectors, name=str(path), origin=ViewOrigin(".npy")), metadata)


def read_id_array(path: Path) -> pl.Series:
    """Read a .npy file of strings or numbers as one flat series."""
    return _open_npy_file(path).read_series()


def _open_npy_file(path: Path) -> NpyArray:
    with translate_parser_errors(path, ".npy"), path.open("rb") as file:
        return NpyArray.read_header(file, path.stat().st_size, path)


@dataclass(frozen=True)
class NpyArray:
    """The location and header of a stored array. `member` is its name in an archive, or None."""

    path: Path
    member: str | None
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    header_size: int

    @classmethod
    def read_header(cls, file: IO[bytes], max_size: int, path: Path, member: str | None = None) -> Self:
        """Read the header at the start of `file`, and check that the array fits in `max_size` bytes."""
        if npy_format.read_magic(file) == (1, 0):
            shape, fortran_order, dtype = npy_format.read_array_header_1_0(file)
        else:
            shape, fortran_order, dtype = npy_format.read_array_header_2_0(file)
        array = cls(path.absolute(), member, squeeze_shape(shape), fortran_order, dtype, file.tell())
        if not dtype.hasobject and (min(shape, default=0) < 0 or array.header_size + array.nbytes > max_size):
            raise ValueError("it is truncated")
        return array

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @contextmanager
    def open_stream(self) -> Iterator[IO[bytes]]:
        """Yield the array's bytes as a file, positioned at its header."""
        with translate_parser_errors(self.path, self.path.suffix):
            if self.member is None:
                with self.path.open("rb") as file:
                    yield file
            else:
                with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as member:
                    yield member

    def open_vectors(self, offset: int | None, cache: DecodeCache) -> np.ndarray | DiskArray:
        """Return the array, unread. `offset` is its header's in the file, or None if it is compressed."""
        if self.dtype.hasobject:
            raise self._build_pickle_error("the vectors as one array of numbers, with np.stack")
        if len(self.shape) != 2 or not self.nbytes or self.dtype.kind not in "fiub":
            # A placeholder suffices: View reports what is wrong from the shape and dtype.
            with translate_parser_errors(self.path, self.path.suffix):
                return np.broadcast_to(np.zeros((), self.dtype), self.shape)
        if self.member is not None and fits_in_memory(self.nbytes):
            offset = None  # reading through zipfile verifies the member's CRC
        if offset is not None and self.dtype.isnative and not self.fortran_order:
            return RawArray(self.path, offset + self.header_size, self.shape, self.dtype)
        decode = partial(self._decode_rows, offset)
        return DecodedArray(self.path, decode, cache, self.shape, self.dtype.newbyteorder("="))

    def _read_blocks(self, width: int) -> Iterator[np.ndarray]:
        """Yield the values in their stored order, as blocks of shape (rows, width)."""
        with self.open_stream() as file:
            file.read(self.header_size)
            for rows in split_range(self.size // width, get_block_rows(width, self.dtype)):
                yield read_array(file, (rows.stop - rows.start, width), self.dtype, self.path)

    def _decode_rows(self, offset: int | None) -> Iterator[np.ndarray]:
        """Yield blocks of rows in native byte order."""
        if not self.fortran_order:
            blocks = self._read_blocks(self.shape[1])
        elif offset is None:
            decompressed = DecodedArray(self.path, partial(self._read_blocks, 1), DecodeCache())
            blocks = transpose_blocks(decompressed, self.shape)
        else:
            stored = RawArray(self.path, offset + self.header_size, (self.size, 1), self.dtype)
            blocks = transpose_blocks(stored, self.shape)
        return (block.astype(self.dtype.newbyteorder("="), copy=False) for block in blocks)

    def read_series(self) -> pl.Series:
        """Read all values, in blocks: NumPy pads each string to the longest, at four bytes a character."""
        import polars as pl

        if not self.nbytes:
            return pl.Series(dtype=pl.String)
        with translate_parser_errors(self.path, self.path.suffix):
            if self.dtype.hasobject:
                return pl.Series(self._read_pickled_ids())
            blocks = (block[:, 0] for block in self._read_blocks(1))
            decoded = (np.strings.decode(block) if block.dtype.kind == "S" else block for block in blocks)
            return pl.concat(pl.Series(block.tolist()) for block in decoded)

    def _read_pickled_ids(self) -> list[str]:
        """Read an object array of strings and integers, as `np.savez(ids=frame["id"])` writes."""
        with self.open_stream() as file:
            content = file.read()[self.header_size :]
        error = self._build_pickle_error("the ids as strings, with np.asarray(ids, dtype=str)")
        try:
            values = _ArrayUnpickler(io.BytesIO(content)).load().state[-1]
        except (pickle.UnpicklingError, AttributeError, IndexError, MemoryError) as cause:
            raise error from cause
        if len(values) != self.size or any(type(value) not in (str, int) for value in values):
            raise error
        return list(map(str, values))

    def _build_pickle_error(self, hint: str) -> ComodalError:
        return ComodalError(
            f"{self.path} holds pickled Python objects, which are unsafe to load; save {hint}"
        )


class _Placeholder:
    """Stands in for a pickled ndarray or dtype, and only records its state. An array's ends in its values."""

    def __init__(self, *_: object) -> None:
        self.state: object = None

    def __setstate__(self, state: object) -> None:
        self.state = state


class _ArrayUnpickler(pickle.Unpickler):
    """Unpickles an object array of literals. It imports nothing, so a file cannot run any code."""

    def find_class(self, module: str, name: str) -> type[_Placeholder]:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Placeholder
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed")
