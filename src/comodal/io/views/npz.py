"""Views from .npz archives: dense vectors with their ids, or a SciPy sparse matrix."""

import struct
import zipfile
from pathlib import Path
from typing import IO

from comodal.compute.arrays import Matrix
from comodal.data.view import View, ViewOrigin
from comodal.data.view_writer import METADATA_KEY
from comodal.io.views.arrays import NpyArray
from comodal.io.views.formats import ViewRequest, attach_metadata, select_arrays, translate_parser_errors

_MAX_DEFLATE_RATIO = 1032
# A zip member's local header ends with the lengths of the name and the extra field that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")


def matches_file(path: Path, head: bytes) -> bool:
    """Match by suffix, or any zip archive of arrays. An Excel workbook is a zip archive too."""
    if path.suffix.lower() == ".npz":
        return True
    if not head.startswith(b"PK"):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(".npy") for name in archive.namelist())
    except zipfile.BadZipFile, NotImplementedError, ValueError:
        return False


def read_file(path: Path, request: ViewRequest) -> View:
    arrays, offsets = _read_headers(path)
    if {"format", "shape", "data"} <= arrays.keys():
        return View(_read_sparse_matrix(path), name=str(path), origin=ViewOrigin("SciPy sparse"))
    shapes = {name: array.shape for name, array in arrays.items()}
    origin = select_arrays(".npz", shapes, path, request)
    vector_name, id_name = origin.vector_columns[0], origin.id_column
    vectors = arrays[vector_name].open_vectors(offsets.get(vector_name), request.cache)
    with translate_parser_errors(path, ".npz"):
        ids = None if id_name is None else arrays[id_name].read_series()
        metadata = "".join(arrays[METADATA_KEY].read_series()) if METADATA_KEY in arrays else None
        return attach_metadata(View(vectors, ids, str(path), origin=origin), metadata)


def _read_headers(path: Path) -> tuple[dict[str, NpyArray], dict[str, int]]:
    """Return the archive's arrays by name, and the file offsets of those that are not compressed."""
    arrays, offsets = {}, {}
    with translate_parser_errors(path, ".npz"), path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if not entry.filename.endswith(".npy"):
                continue
            name = entry.filename.removesuffix(".npy")
            is_stored = entry.compress_type == zipfile.ZIP_STORED
            max_size = min(entry.file_size, path.stat().st_size * (1 if is_stored else _MAX_DEFLATE_RATIO))
            with archive.open(entry) as member:
                arrays[name] = NpyArray.read_header(member, max_size, path, entry.filename)
            if is_stored:
                offsets[name] = _find_data_offset(file, entry)
    return arrays, offsets


def _find_data_offset(file: IO[bytes], entry: zipfile.ZipInfo) -> int:
    file.seek(entry.header_offset)
    name_size, extra_size = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    return file.tell() + name_size + extra_size


def _read_sparse_matrix(path: Path) -> Matrix:
    from scipy import sparse

    with translate_parser_errors(path, "SciPy sparse"):
        matrix = sparse.load_npz(path)
        if hasattr(matrix, "check_format"):
            matrix.check_format()
        return sparse.csr_array(matrix)
