"""The manifest in an output of `encode`: which content each row came from, so that an update can skip it."""

import base64
import hashlib
import json
import os
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl
import xxhash

from comodal.data.view_writer import MANIFEST_KEY, check_view_path
from comodal.media.inputs import MediaInputs
from comodal.storage import JsonObject

# pyarrow refuses to open a file with a metadata value of over 100 MB.
_MAX_MANIFEST_BYTES = 90_000_000


@dataclass
class Manifest:
    """The inputs of one run. A hash is a signed 64-bit integer.

    Attributes:
        source: the hash of the input's path, and the options that selected its columns.
        row_hashes: the content hash of each row.
        file_hashes: content hashes by the hash of a file's path, size and times, to avoid reading it again.
        errors: why a file is unreadable, by content hash.
    """

    source: JsonObject = field(default_factory=dict)
    row_hashes: list[int] = field(default_factory=list)
    file_hashes: dict[int, int] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)

    def hash_inputs(self, inputs: MediaInputs, previous: Manifest) -> list[int]:
        """Return each item's content hash. Fill `file_hashes`, and `errors` for files that do not open."""
        if inputs.modality == "text":
            return list(map(hash_text, inputs.items))
        return [self._hash_file(path, previous) for path in inputs.items]

    def record_errors(self, errors: dict[int, str], paths: dict[int, str]) -> None:
        """Keep the `errors` of files that still have that content. Others moved or changed meanwhile."""
        for content_hash, cause in errors.items():
            if Manifest()._hash_file(paths[content_hash], Manifest()) == content_hash:
                self.errors[content_hash] = cause

    def _hash_file(self, path: str, previous: Manifest) -> int:
        try:
            status = os.stat(path)  # noqa: PTH116 (faster than Path)
            times = f"{status.st_mtime_ns} {status.st_ctime_ns}"
            status_hash = hash_text(f"{os.path.abspath(path)} {status.st_size} {times}")  # noqa: PTH100
            content_hash = previous.file_hashes.get(status_hash)
            if content_hash is None:
                with Path(path).open("rb") as file:
                    digest = hashlib.file_digest(file, xxhash.xxh3_64).digest()
                content_hash = int.from_bytes(digest, signed=True)
            self.file_hashes[status_hash] = content_hash
        except OSError as error:
            content_hash = hash_text(path)
            self.errors[content_hash] = error.strerror or str(error)
        if content_hash in previous.errors:
            self.errors.setdefault(content_hash, previous.errors[content_hash])
        return content_hash


def hash_text(text: str) -> int:
    return int.from_bytes(xxhash.xxh3_64_digest(text.encode(errors="surrogatepass")), signed=True)


def read_manifest(path: Path) -> Manifest:
    """Read the manifest of a .parquet or .npz file. It is empty if the file has none."""
    text: str | bytes | None
    if check_view_path(path) == ".parquet":
        text = pl.read_parquet_metadata(path).get(MANIFEST_KEY)
    else:
        with zipfile.ZipFile(path) as archive:
            text = archive.read(MANIFEST_KEY) if MANIFEST_KEY in archive.namelist() else None
    if not text:
        return Manifest()
    stored = json.loads(text)
    rows, statuses, contents = (
        np.frombuffer(base64.b64decode(packed), "<i8").tolist() for packed in stored["hashes"]
    )
    return Manifest(
        stored["source"], rows, dict(zip(statuses, contents, strict=True)), dict(stored["errors"])
    )


def serialize_manifest(manifest: Manifest) -> str:
    hash_lists = (manifest.row_hashes, list(manifest.file_hashes), list(manifest.file_hashes.values()))
    hashes = [base64.b64encode(np.array(values, "<i8").tobytes()).decode() for values in hash_lists]
    text = json.dumps({"source": manifest.source, "hashes": hashes, "errors": list(manifest.errors.items())})
    return text if len(text) <= _MAX_MANIFEST_BYTES else ""
