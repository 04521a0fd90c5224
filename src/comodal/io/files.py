"""Input files as bytes and as text: globs, gzip, encodings, line endings and content hashes."""

import codecs
import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash
from isal import igzip, isal_zlib

from comodal.errors import ComodalError
from comodal.outputs import StrPath
from comodal.progress import log
from comodal.storage import SourceFile

BLOCK_BYTES = 1 << 23
HEAD_BYTES = 1 << 16
MAX_LINE_BYTES = 1 << 26

_GZIP_SIGNATURE = b"\x1f\x8b"
_GZIP_ERRORS: tuple[Any, ...] = (EOFError, igzip.BadGzipFile, isal_zlib.error)  # isal's stubs mistype these
# Unicode and Windows' code pages. With the DOS and Mac code pages too, chardet often confuses accents.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
    *("gb18030", "big5hkscs", "cp932", "cp949"),
)
_ENCODING_SAMPLE_CHUNKS = 64


def expand_glob(pattern: StrPath) -> list[Path]:
    """Return the path itself, or a glob's matches in natural order: part-2 before part-10."""
    path = Path(pattern).expanduser()
    if path.exists() or not glob.has_magic(str(path)):
        return [path]
    matches = glob.glob(str(path), recursive=True)  # noqa: PTH207
    if not matches:
        raise ComodalError(f"no file matches {pattern}")
    return [Path(match) for match in sorted(matches, key=_pad_numbers)]


def _pad_numbers(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(40), name)


@contextmanager
def open_decompressed(path: Path) -> Iterator[BinaryIO]:
    """Open a file for reading bytes, and decompress it if it is gzipped."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise ComodalError(f"{path} is a pipe or a device, and input is read twice; save it to a file first")
    with path.open("rb") as file:
        try:
            yield igzip.open(file) if file.peek(2).startswith(_GZIP_SIGNATURE) else file
        except _GZIP_ERRORS as error:
            raise ComodalError(f"{path} is not a complete gzip file ({error}); copy it again") from error


def read_byte_chunks(path: Path, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    """Yield the decompressed content in chunks of `size` bytes, each extended to a nearby line ending."""
    with open_decompressed(path) as file:
        while chunk := file.read(size) + file.readline(HEAD_BYTES):
            yield chunk


def hash_file(path: Path) -> SourceFile:
    """Hash the decompressed content, so that a gzipped copy of a file has the same hash."""
    hasher = xxhash.xxh3_128()
    byte_count = 0
    for chunk in read_byte_chunks(path, 1 << 20):
        hasher.update(chunk)
        byte_count += len(chunk)
    return SourceFile(path.name, hasher.hexdigest(), byte_count)


def detect_encoding(path: Path) -> str:
    """Return the file's text encoding. A code page is logged as a warning, once for each file."""
    status = path.stat()
    return _detect_encoding(path.absolute(), (status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=256)
def _detect_encoding(path: Path, _file_version: tuple[int, int]) -> str:
    import chardet

    chunks = filter(_needs_decoding, read_byte_chunks(path, HEAD_BYTES))
    sample = next(chunks, b"")
    detection = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    encoding = detection["encoding"] or "utf-8"
    if encoding.lower().startswith("utf"):
        return encoding
    # chardet reports a code page for UTF-8 with one invalid byte, which would garble every other accent.
    if _is_mostly_utf8(sample + b"".join(islice(chunks, _ENCODING_SAMPLE_CHUNKS))):
        return "utf-8"
    log.warning(f"{path} is not Unicode, and is read as {encoding}; if that is wrong, save it as UTF-8")
    return encoding


def _needs_decoding(chunk: bytes) -> bool:
    """Return whether `chunk` is not ASCII text. A leading zero byte indicates UTF-16."""
    return not chunk.isascii() or b"\0" in chunk[:2]


def _is_mostly_utf8(sample: bytes) -> bool:
    """Return whether `sample` has at least as many valid multi-byte characters as invalid bytes."""
    text = sample.decode(errors="ignore")
    invalid_byte_count = len(sample) - len(text.encode())
    multibyte_count = len(text) - len(text.encode("ascii", "ignore"))
    return multibyte_count >= invalid_byte_count


def read_utf8_chunks(path: Path, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    """Yield the file's text as UTF-8, without a byte-order mark. An invalid byte is an error."""
    decoder = None
    for chunk_index, chunk in enumerate(chain(read_byte_chunks(path, size), [b""])):
        if decoder is None:
            if not _needs_decoding(chunk):
                yield chunk
                continue
            encoding = detect_encoding(path)
            decoder = codecs.getincrementaldecoder(encoding)()
        try:
            yield decoder.decode(chunk, final=not chunk).encode()
        except UnicodeDecodeError as error:
            valid_chunks = chain(
                islice(read_byte_chunks(path, size), chunk_index), [error.object[: error.start]]
            )
            line_number = 1 + sum(valid_chunk.count(b"\n") for valid_chunk in valid_chunks)
            raise ComodalError(
                f"{path}, line {line_number}: this is not {encoding} text; fix it, or save the file as UTF-8"
            ) from error


def read_line_blocks(path: Path, size: int = BLOCK_BYTES) -> Iterator[tuple[int, bytes]]:
    """Yield (first line number, block of complete lines in UTF-8). Every line ends in a line feed."""
    line_number = 1
    remainder = b""
    for chunk in read_utf8_chunks(path, size):
        text = remainder + chunk
        # A final carriage return stays in the remainder, because its line feed may start the next chunk.
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
        block, remainder = _normalize_line_endings(text[:end]), text[end:]
        if block:
            yield line_number, block
            line_number += int(np.count_nonzero(np.frombuffer(block, np.uint8) == 10))  # 8 times bytes.count
        if len(remainder) > MAX_LINE_BYTES:
            raise ComodalError(
                f"{path}, line {line_number} is over {MAX_LINE_BYTES >> 20} MB long; write one row per line"
            )
    if remainder:
        yield line_number, remainder.removesuffix(b"\r") + b"\n"


def _normalize_line_endings(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text


def read_raw_head(path: Path) -> bytes:
    """Return the first decompressed bytes of a file, for detecting its format."""
    return next(read_byte_chunks(path, HEAD_BYTES), b"")


def decode_head(path: Path, raw_head: bytes) -> bytes:
    """Convert the result of `read_raw_head` to UTF-8, without leading whitespace."""
    if _needs_decoding(raw_head):
        raw_head = raw_head.decode(detect_encoding(path), "replace").encode()
    return _normalize_line_endings(raw_head).lstrip()


def read_head(path: Path) -> bytes:
    """Return the start of a text file in UTF-8, for detecting its format."""
    return decode_head(path, read_raw_head(path))


def read_lines(path: Path) -> list[str]:
    """Return every line of a small file, stripped of whitespace."""
    text = b"".join(block for _, block in read_line_blocks(path)).decode()
    return [line.strip() for line in text.split("\n")[:-1]]


def read_names(path: StrPath) -> list[str]:
    """Return the non-empty lines of a file that lists one name per line."""
    return [line for line in read_lines(Path(path)) if line]
