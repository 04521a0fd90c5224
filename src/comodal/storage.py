"""The model file format.

A model is one safetensors file, NAME, that is safe to share. A model that can go on learning has a second,
NAME.state, with everything else. The model records its state's checksum, so it accepts no other state.

The two files are replaced in three steps: write the new state under a pending name, replace the model, and
rename the pending state. Replacing the model is the commit. A reader that finds another state at NAME.state
tries the pending name, and the next writer completes the last step.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from comodal.errors import ComodalError
from comodal.lazy_mapping import LazyMapping
from comodal.outputs import StrPath, get_state_path, lock_output, to_output, write_atomically

FORMAT_VERSION = 2

# Metadata as JSON holds it. Its values are checked by whatever reads them.
type JsonObject = dict[str, Any]

_open_files: WeakValueDictionary[int, ModelFile] = WeakValueDictionary()


@dataclass(frozen=True)
class SourceFile:
    """An input file of a model. The field names are keys of the stored metadata.

    Attributes:
        name: the base name.
        digest: the hash of the decompressed content.
        size: the length of that content in bytes.
        marks: for a scene file in a format-1 graph, the hashes of a few scenes, separated by spaces.
        layout: for a table of scenes, the hash of its header.
        reading: for a table of scenes, a description of the columns that were read.
    """

    name: str
    digest: str
    size: int = 0
    marks: str = ""
    layout: str = ""
    reading: str = ""


class ModelState(NamedTuple):
    """The content of a state file."""

    meta: JsonObject
    arrays: Mapping[str, np.ndarray]


def pack_strings(strings: list[str]) -> np.ndarray:
    """Encode strings as a byte array, so that a long list is read only when it is needed."""
    return np.frombuffer(json.dumps(strings, ensure_ascii=False).encode(), np.uint8)


def unpack_strings(array: np.ndarray) -> list[str]:
    return json.loads(array.tobytes())


def _compute_checksum(array: np.ndarray) -> str:
    hasher = xxhash.xxh3_64(f"{array.dtype.name}{array.shape}".encode())
    hasher.update(array.reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()


def _get_pending_state_path(path: StrPath) -> Path:
    state_path = get_state_path(path)
    return state_path.with_name(f".{state_path.name}.pending")


class ModelFile(LazyMapping[np.ndarray]):
    """An open model file, as a mapping from names to arrays. Each access reads one array and verifies it.

    Args:
        path: the file.
        kind: if given, the kind that the file must have: "graph", "space", "state" or "checkpoint".

    Attributes:
        state_checksum: the checksum of the model's state file, or None if it was saved without one.
        state: that file, or None if it is absent, unreadable or another model's. See `require_state`.
    """

    def __init__(self, path: StrPath, kind: str | None = None) -> None:
        self.path = Path(path)
        self.path.open("rb").close()  # a missing or forbidden file raises the system's own error
        try:
            self._file = safe_open(self.path, "numpy", backend="pread")
        except SafetensorError as error:
            raise ComodalError(
                f"{path} is not a comodal model, or is truncated; give a whole file made by learn or fit"
            ) from error
        self._resolved_path = self.path.resolve()
        self._buffered_arrays: dict[str, np.ndarray] | None = None
        self.checksum, header = self._read_header()
        self.version: int = header["format"]
        self.kind: str = header["kind"]
        self.meta: JsonObject = header["meta"]
        self._checksums: dict[str, str] = header["arrays"]
        if kind not in (None, self.kind):
            raise ComodalError(f"{path} is a {self.kind}, but this needs a {kind}")
        super().__init__(self._checksums, self._read_array, cache=False)
        self.state_checksum: str | None = header.get("state")
        # The state is opened now, so that it stays readable if another process then replaces both files.
        self.state = self._open_state() if self.state_checksum else None
        _open_files[id(self)] = self

    def _read_header(self) -> tuple[str, JsonObject]:
        metadata = self._file.metadata() or {}
        if "comodal" not in metadata:
            raise ComodalError(f"{self.path} is not a comodal model; give a file made by learn or fit")
        if metadata.get("checksum") != xxhash.xxh3_64_hexdigest(metadata["comodal"].encode()):
            raise self._build_checksum_error("its metadata")
        header = json.loads(metadata["comodal"])
        if header["format"] > FORMAT_VERSION:
            raise ComodalError(
                f"{self.path} has format version {header['format']}, and this comodal reads up to "
                f"{FORMAT_VERSION}; upgrade comodal"
            )
        return metadata["checksum"], header

    def _open_state(self) -> ModelFile | None:
        # The pending name comes first, because a concurrent writer renames it to the other.
        for path in (_get_pending_state_path(self.path), get_state_path(self.path)):
            with suppress(OSError, ComodalError):
                if (state := ModelFile(path, "state")).checksum == self.state_checksum:
                    return state
                state.close()
        return None

    def require_state(self, purpose: str) -> ModelFile:
        """Return the state file, or raise ComodalError. `purpose` is what needs it, such as "an update"."""
        if self.state is not None:
            return self.state
        state_path = get_state_path(self.path)
        if self.state_checksum is None:
            problem = f"{self.path} was saved without one; use the original model"
        else:
            try:
                ModelFile(state_path, "state").close()
                problem = f"{state_path} belongs to another model or version; restore the matching file"
            except FileNotFoundError:
                problem = f"{state_path} is missing; put it beside the model"
            except (OSError, ComodalError) as error:
                problem = str(error)
        raise ComodalError(f"{purpose} needs the model's state file, but {problem}")

    def _read_array(self, name: str) -> np.ndarray:
        try:
            array = self._read_unverified(name)
        except (SafetensorError, TypeError, KeyError) as error:
            raise self._build_checksum_error(f"array {name!r}") from error
        if _compute_checksum(array) != self._checksums[name]:
            raise self._build_checksum_error(f"array {name!r}")
        return array

    def _read_unverified(self, name: str) -> np.ndarray:
        if self._buffered_arrays is None:
            return self._file.get_tensor(name)
        return self._buffered_arrays[name].copy()

    def _build_checksum_error(self, part: str) -> ComodalError:
        return ComodalError(f"{self.path} is damaged: {part} fails its checksum; restore it or make it again")

    def verify(self) -> None:
        """Read every array, the state's too, and raise ComodalError if one fails its checksum."""
        for name in self:
            self._read_array(name)
        if self.state is not None:
            self.state.verify()

    def close(self) -> None:
        """Release the file and its state. Their arrays can no longer be read."""
        if self.state is not None:
            self.state.close()
        self._release()

    def _release(self) -> None:
        if _open_files.pop(id(self), None) is not None:
            self._file.__exit__(None, None, None)

    def _detach(self) -> None:
        """Copy the arrays into memory and release the file."""
        arrays = {}
        for name in self:
            with suppress(SafetensorError, TypeError):  # reported when the array is read
                arrays[name] = self._file.get_tensor(name)
        self._buffered_arrays = arrays
        self._release()


def _detach_readers(*paths: Path) -> None:
    """Make this process's open models release `paths`, because Windows cannot replace an open file."""
    resolved_paths = {path.resolve() for path in paths}
    for file in list(_open_files.values()):
        if file._resolved_path in resolved_paths:
            file._detach()


def read_model_kind(path: StrPath) -> str:
    """Return "graph" or "space" for a model file."""
    file = ModelFile(path)
    file.close()
    if file.kind not in ("graph", "space"):
        raise ComodalError(f"{path} is a {file.kind} file; give the model that it belongs to")
    return file.kind


def is_model_file(path: Path) -> bool:
    try:
        return bool(read_model_kind(path))
    except ComodalError:
        return False


def write_arrays(
    path: StrPath,
    kind: str,
    meta: JsonObject,
    arrays: Mapping[str, np.ndarray],
    *,
    state_checksum: str | None = None,
    private: bool = False,
) -> str:
    """Atomically write one safetensors file with `arrays` and `meta`, and return its checksum."""
    # safetensors writes an array's buffer as it is, whatever its strides, and reads it back little-endian.
    contiguous = {
        name: np.asarray(array, array.dtype.newbyteorder("<"), "C") for name, array in arrays.items()
    }
    checksums = {name: _compute_checksum(array) for name, array in contiguous.items()}
    header = json.dumps(
        {"format": FORMAT_VERSION, "kind": kind, "meta": meta, "arrays": checksums, "state": state_checksum}
    )
    checksum = xxhash.xxh3_64_hexdigest(header.encode())
    with write_atomically(path, private=private) as temporary_path:
        try:
            save_file(contiguous, temporary_path, {"comodal": header, "checksum": checksum})
        except SafetensorError as error:
            raise ComodalError(f"could not write {path}, which is unchanged: {error}") from error
        _detach_readers(Path(path))
    return checksum


@contextmanager
def lock_model(path: StrPath) -> Iterator[None]:
    """Lock a model for writing, and first complete or undo a write that was interrupted."""
    with lock_output(path):
        _resolve_pending_state(path)
        yield


def _resolve_pending_state(path: StrPath) -> None:
    """Rename the pending state to NAME.state if the model is its owner, and otherwise delete it."""
    pending_path, state_path = _get_pending_state_path(path), get_state_path(path)
    if not pending_path.exists():
        return
    is_committed = False
    with suppress(FileNotFoundError, ComodalError):
        file = ModelFile(path)
        is_committed = file.state is not None and file.state.path == pending_path
        file.close()
    _detach_readers(pending_path)
    if is_committed:
        _detach_readers(state_path)
        pending_path.replace(state_path)
    else:
        pending_path.unlink()


def write_model(
    path: StrPath,
    kind: str,
    meta: JsonObject,
    arrays: Mapping[str, np.ndarray],
    state: ModelState | None = None,
) -> None:
    """Write a model and its state. After a crash at any step, the old pair or the new one is readable.

    A model at `path` is replaced together with its state. Any other file needs an OutputFile with `force`.
    """
    output, state_path = to_output(path), get_state_path(path)
    with lock_model(output):
        output.check_replaceable(is_model_file)
        if state_path.exists() and not output.path.exists() and not output.force:
            raise ComodalError(
                f"{state_path} exists without its model; move it, pass --force, or choose another name"
            )
        try:
            state_checksum = None
            if state is not None:
                state_checksum = write_arrays(_get_pending_state_path(path), "state", *state, private=True)
            write_arrays(output, kind, meta, arrays, state_checksum=state_checksum)
        except ComodalError as error:
            raise ComodalError(str(error).replace(str(_get_pending_state_path(path)), str(output))) from error
        finally:
            _resolve_pending_state(path)
        if state is None:
            _detach_readers(state_path)
            state_path.unlink(missing_ok=True)
