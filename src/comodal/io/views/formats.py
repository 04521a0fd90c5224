"""The registry of view file formats, and what their readers share.

A format is a module with two functions:

    matches_file(path: Path, head: bytes) -> bool    # `head` is the start of the decompressed content
    read_file(path: Path, request: ViewRequest) -> View
"""

import json
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path

from comodal.data.columns import ITEM_ID_COLUMN_NAMES, VECTOR_COLUMN_NAMES, find_column
from comodal.data.view import View, ViewOrigin
from comodal.data.view_writer import METADATA_KEY
from comodal.errors import ComodalError, UnknownNameError
from comodal.io.files import read_byte_chunks
from comodal.io.views.disk_arrays import DecodeCache
from comodal.io.views.options import ViewReadOptions

# The first that matches reads the file. Each is imported when its turn comes, so .npy needs only NumPy.
VIEW_FORMATS = (
    "comodal.io.views.arrays",
    "comodal.io.views.npz",
    "comodal.io.views.safetensors",
    "comodal.io.views.matrix_market",
    "comodal.io.measurements.single_cell",
    "comodal.io.views.numeric_text",
    "comodal.io.views.word2vec",
    "comodal.io.views.table",
)

_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")
_ID_ARRAY_NAMES = (*ITEM_ID_COLUMN_NAMES, "keys", "names", "words")
_PARSER_ERRORS = (
    *(ValueError, TypeError, EOFError, SyntaxError, RuntimeError, KeyError, OverflowError, OSError),
    *(zipfile.BadZipFile, zlib.error, struct.error, tokenize.TokenError),
)


@dataclass(frozen=True, kw_only=True)
class ViewRequest(ViewReadOptions):
    """The options for one view. `cache` holds the decoded rows of its files that have no random access."""

    cache: DecodeCache = field(default_factory=DecodeCache)

    @property
    def requested_columns(self) -> list[str]:
        """The entries of `vector_column`."""
        requested = self.vector_column
        return [requested] if isinstance(requested, str) else list(map(str, requested or ()))


def read_view_file(path: Path, request: ViewRequest) -> View:
    """Read one file, in the first of VIEW_FORMATS that matches it."""
    if path.is_dir():
        raise ComodalError(f"{path} is a directory; give a file, or a quoted glob such as '{path}/*.parquet'")
    head = next(read_byte_chunks(path, 16), b"")
    for view_format in map(import_module, VIEW_FORMATS):
        if view_format.matches_file(path, head):
            return view_format.read_file(path, request)
    if path.suffix.lower() in _PICKLE_SUFFIXES:
        raise ComodalError(f"{path} is a pickle, which is unsafe to load; save the vectors with np.save")
    raise ComodalError(f"{path} is in a binary format that comodal does not read; save it as text or .npz")


def has_binary_suffix(path: Path) -> bool:
    """Return whether the name is that of a pickle or a .bin file, which must not be parsed as text."""
    return path.suffix.lower() in _PICKLE_SUFFIXES or ".bin" in path.suffixes[-2:]


@contextmanager
def translate_parser_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert the many exceptions that parsers raise on a damaged file to one ComodalError."""
    try:
        yield
    except _PARSER_ERRORS as error:
        if isinstance(error, ComodalError) or (isinstance(error, OSError) and error.filename):
            raise
        cause = str(error).partition("\n")[0][:100]
        raise ComodalError(
            f"{path} is not a valid {format_name} file ({cause}); copy it or make it again"
        ) from error


def attach_metadata(view: View, metadata_json: str | bytes | None) -> View:
    """Return `view` with the encoder and role that `write_view` stored in its file."""
    if not metadata_json:
        return view
    with translate_parser_errors(Path(view.name), "view"):
        metadata = {key: value for key, value in dict(json.loads(metadata_json)).items() if value is not None}
        encoder, role = (dict(metadata[key]) if key in metadata else None for key in ("encoder", "role"))
    return replace(view, encoder=encoder, role=role)


def select_arrays(
    format_name: str, shapes: Mapping[str, tuple[int, ...]], path: Path, request: ViewRequest
) -> ViewOrigin:
    """Select the vector array and the id array, if any, from a file's array shapes."""
    matrix_names = [name for name, shape in shapes.items() if len(shape) == 2]
    if len(matrix_names) == 1:
        vector_name: str | None = matrix_names[0]
    elif matrix_names and request.vector_column is not None:
        requested = ",".join(request.requested_columns)
        if (vector_name := find_column(matrix_names, [requested])) is None:
            raise ComodalError(f"{path}: {UnknownNameError('array', requested, matrix_names)}")
    else:
        vector_name = find_column(matrix_names, VECTOR_COLUMN_NAMES)
    if vector_name is None:
        hint = "choose one with --vector-column" if matrix_names else "save a 2-D array as `vectors`"
        raise ComodalError(f"{path} holds the arrays {dict(list(shapes.items())[:8])}; {hint}")

    requested_ids = [] if request.id_column is None else [request.id_column]
    other_names = [name for name in shapes if name != vector_name]
    id_name = find_column(other_names, [*requested_ids, *_ID_ARRAY_NAMES])
    flat_names = [name for name, shape in shapes.items() if len(shape) == 1]
    if id_name is None and requested_ids and flat_names:
        raise ComodalError(f"{path}: {UnknownNameError('array', requested_ids[0], flat_names)}")
    unused_names = tuple(name for name in other_names if name not in (id_name, METADATA_KEY))
    return ViewOrigin(format_name, id_name, (vector_name,), unused_names)
