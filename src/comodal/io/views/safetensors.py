"""Views from safetensors files."""

import json
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from comodal.data.view import View, squeeze_shape
from comodal.errors import ComodalError
from comodal.io.views.disk_arrays import DiskArray, RawArray
from comodal.io.views.formats import ViewRequest, select_arrays, translate_parser_errors

# A file starts with the size of its JSON header, as a little-endian integer of this many bytes.
_SIZE_FIELD_BYTES = 8
_NUMPY_DTYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "BOOL": "?",
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
}


def matches_file(path: Path, head: bytes) -> bool:
    return path.suffix.lower() == ".safetensors" or head[4:9] == b"\0\0\0\0{"


def read_file(path: Path, request: ViewRequest) -> View:
    try:
        # safe_open validates the header, but does not expose the offsets that reading by row needs.
        with safe_open(path, "numpy", backend="pread") as tensors, path.open("rb") as file:
            header_size = int.from_bytes(file.read(_SIZE_FIELD_BYTES), "little")
            header = json.loads(file.read(header_size))
            metadata = header.pop("__metadata__", None) or {}
            shapes = {name: squeeze_shape(tuple(entry["shape"])) for name, entry in header.items()}
            origin = select_arrays("safetensors", shapes, path, request)
            vector_name, id_name = origin.vector_columns[0], origin.id_column
            with translate_parser_errors(path, "safetensors"):
                if id_name is None:
                    ids = json.loads(metadata.get("ids", "null"))
                else:
                    ids = tensors.get_tensor(id_name)
                if ids is not None:
                    ids = np.ravel(ids).tolist()
    except SafetensorError as error:
        raise ComodalError(f"{path} is not a valid safetensors file; copy it or make it again") from error
    stored_dtype = header[vector_name]["dtype"]
    if stored_dtype not in _NUMPY_DTYPES:
        raise ComodalError(f"{path} holds {stored_dtype} values; save the vectors as float16 or float32")
    offset = _SIZE_FIELD_BYTES + header_size + header[vector_name]["data_offsets"][0]
    vectors = RawArray(path, offset, shapes[vector_name], np.dtype(_NUMPY_DTYPES[stored_dtype]))
    return View(_Bfloat16Array(vectors) if stored_dtype == "BF16" else vectors, ids, str(path), origin=origin)


class _Bfloat16Array(DiskArray):
    """bfloat16 values as float32, of which they are the upper 16 bits. NumPy has no such dtype."""

    def __init__(self, bits: RawArray) -> None:
        self.bits, self.shape, self.dtype = bits, bits.shape, np.dtype(np.float32)

    def _read_range(self, start: int, stop: int) -> np.ndarray:
        return _widen_to_float32(self.bits[start:stop])

    def _read_indices(self, indices: np.ndarray) -> np.ndarray:
        return _widen_to_float32(self.bits[indices])


def _widen_to_float32(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)
