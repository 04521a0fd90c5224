"""Streaming vectors to .npy, .npz, Parquet or CSV, with their ids, encoder and role."""

import io
import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.lib import format as npy_format

from comodal.compute.arrays import split_range
from comodal.errors import ComodalError
from comodal.outputs import StrPath, write_atomically
from comodal.progress import log
from comodal.storage import JsonObject

if TYPE_CHECKING:
    import polars as pl

# The Parquet metadata key, or the .npz array, that holds the encoder and role as JSON.
METADATA_KEY = "comodal"
# The Parquet metadata key, or the .npz member, that holds the manifest of `encode`.
MANIFEST_KEY = "comodal_manifest"
# In a .npy file the JSON of METADATA_KEY follows the array, where NumPy ignores it.
NPY_METADATA_PREFIX = b"\ncomodal "
# In a CSV file it ends the name of the last column, so that the table is only ids and numbers.
CSV_METADATA_SEPARATOR = " comodal="

_VECTOR_DTYPE = "<f4"
_IDS_PER_BLOCK = 1 << 14

type Blocks = Iterable[np.ndarray]
type Writer = Callable[[Path, Blocks, pl.Series | None, JsonObject], None]


def check_view_path(path: StrPath) -> str:
    """Return the suffix of `path`, or raise ComodalError if vectors cannot be written in that format."""
    suffix = Path(path).suffix.lower()
    if suffix not in _WRITERS:
        raise ComodalError(f"cannot write vectors to {path}; end its name in .parquet, .npz, .npy or .csv")
    return suffix


def write_view(
    path: StrPath,
    blocks: Blocks,
    *,
    ids: pl.Series | None = None,
    encoder: JsonObject | None = None,
    role: JsonObject | None = None,
    manifest: str | None = None,
) -> None:
    """Atomically write `blocks`, each of shape (rows, width), as float32, without holding them all in memory.

    Parquet has the columns `id` and `vector`, and .npz the arrays `ids` and `vectors`. CSV has `id`,
    `dim_0`, `dim_1`... Without `ids`, only the vectors are written. A .npy file holds no ids.
    Only Parquet and .npz hold the `manifest` of `encode`.
    """
    suffix = check_view_path(path)
    metadata = {
        key: dict(value) for key, value in [("encoder", encoder), ("role", role)] if value is not None
    }
    write: Writer = _WRITERS[suffix]
    if manifest is not None and suffix in _MANIFEST_WRITERS:
        write = partial(_MANIFEST_WRITERS[suffix], manifest=manifest)
    with write_atomically(path) as temporary_path:
        write(temporary_path, _validate_blocks(blocks, ids, path), ids, metadata)
    if suffix == ".npy" and ids is not None:
        log.warning(f"{path} cannot hold the ids; write .npz or .parquet to keep them")


def _validate_blocks(blocks: Blocks, ids: pl.Series | None, path: StrPath) -> Iterator[np.ndarray]:
    """Yield the blocks as contiguous float32, checking that they have one width and one row for each id."""
    row_count, width = 0, None
    for block in blocks:
        if block.ndim != 2 or width not in (None, block.shape[1]):
            raise ComodalError(f"cannot write {path}: the vectors must be rows of one width")
        row_count += len(block)
        width = block.shape[1]
        if ids is not None and row_count > len(ids):
            break
        yield np.ascontiguousarray(block, _VECTOR_DTYPE)
    if width is None:
        raise ComodalError(f"cannot write {path}: there are no vectors")
    if ids is not None and row_count != len(ids):
        raise ComodalError(f"cannot write {path}: there are {len(ids):,} ids, and another number of vectors")


def _write_parquet(
    path: Path, blocks: Blocks, ids: pl.Series | None, metadata: JsonObject, manifest: str = ""
) -> None:
    import polars as pl

    from comodal.data.parquet_writer import write_parquet

    def build_frames() -> Iterator[pl.DataFrame]:
        start = 0
        for block in blocks:
            id_column = {} if ids is None else {"id": ids.slice(start, len(block))}
            yield pl.DataFrame({**id_column, "vector": block})
            start += len(block)

    entries = {METADATA_KEY: json.dumps(metadata)} | ({MANIFEST_KEY: manifest} if manifest else {})
    # Vectors hardly compress, and compression triples the time to write and to read.
    write_parquet(build_frames(), path, entries, compress=False)


def _write_csv(path: Path, blocks: Blocks, ids: pl.Series | None, metadata: JsonObject) -> None:
    import polars as pl

    from comodal.data.formulas import escape_formulas

    start = 0
    with path.open("wb") as file:
        for index, block in enumerate(blocks):
            columns = [f"dim_{column}" for column in range(block.shape[1])]
            columns[-1] += CSV_METADATA_SEPARATOR + json.dumps(metadata)
            frame = pl.from_numpy(block, columns, orient="row")
            if ids is not None:
                id_column = pl.select(id=escape_formulas(pl.lit(ids.slice(start, len(block))))).to_series()
                frame.insert_column(0, id_column)
            frame.write_csv(file, include_header=index == 0)
            start += len(block)


def _build_npy_header(shape: tuple[int, ...], dtype: str = _VECTOR_DTYPE) -> bytes:
    """Return a .npy header. NumPy pads it so that its length does not depend on the row count."""
    header = io.BytesIO()
    npy_format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    return header.getvalue()


def _write_array(file: IO[bytes], blocks: Blocks) -> None:
    """Write one .npy array to a seekable file. Its header is rewritten once the row count is known."""
    row_count = width = 0
    for block in blocks:
        if not file.tell():
            width = block.shape[1]
            file.write(_build_npy_header((0, width)))
        file.write(block.data)
        row_count += len(block)
    file.seek(0)
    file.write(_build_npy_header((row_count, width)))


def _write_npy(path: Path, blocks: Blocks, _ids: pl.Series | None, metadata: JsonObject) -> None:
    with path.open("wb") as file:
        _write_array(file, blocks)
        if metadata:
            file.seek(0, io.SEEK_END)
            file.write(NPY_METADATA_PREFIX + json.dumps(metadata).encode())


def _write_npz(
    path: Path, blocks: Blocks, ids: pl.Series | None, metadata: JsonObject, manifest: str = ""
) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("vectors.npy", "w", force_zip64=True) as member:
            if ids is None:  # the row count is unknown, and a zip member is not seekable
                with tempfile.TemporaryFile(dir=path.parent) as array_file:
                    _write_array(array_file, blocks)
                    array_file.seek(0)
                    shutil.copyfileobj(array_file, member)
            else:
                for index, block in enumerate(blocks):
                    if index == 0:
                        member.write(_build_npy_header((len(ids), block.shape[1])))
                    member.write(block.tobytes())
        if ids is not None:
            with archive.open("ids.npy", "w", force_zip64=True) as member:
                _write_ids(member, ids)
        if metadata:
            with archive.open(f"{METADATA_KEY}.npy", "w") as member:
                npy_format.write_array(member, np.array(json.dumps(metadata)))
        if manifest:
            archive.writestr(MANIFEST_KEY, manifest)


def _write_ids(file: IO[bytes], ids: pl.Series) -> None:
    """Write a .npy string array in blocks: NumPy pads each id to the longest, at four bytes a character."""
    dtype = f"<U{ids.str.len_chars().max() or 1!s}"
    file.write(_build_npy_header((len(ids),), dtype))
    for rows in split_range(len(ids), _IDS_PER_BLOCK):
        file.write(np.array(ids[rows].to_list(), dtype).tobytes())


_WRITERS: dict[str, Writer] = {
    ".npy": _write_npy,
    ".npz": _write_npz,
    ".parquet": _write_parquet,
    ".csv": _write_csv,
}
_MANIFEST_WRITERS = {".npz": _write_npz, ".parquet": _write_parquet}
