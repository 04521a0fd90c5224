"""Downloading the official COCO and Open Images annotations."""

import hashlib
import os
import shutil
import time
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException, IncompleteRead
from pathlib import Path, PurePosixPath
from ssl import SSLError
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from comodal.errors import ComodalError, UnknownNameError
from comodal.io.files import read_byte_chunks
from comodal.outputs import StrPath, lock_output, write_atomically
from comodal.progress import log, track_progress

_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 20
_MAX_ATTEMPTS_WITHOUT_PROGRESS = 4
_RETRY_DELAY_SECONDS = 1.0
_TRANSIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


@dataclass(frozen=True)
class RemoteFile:
    """A file on a server, with its checksum ("algorithm:digest") or, if none is published, its line count."""

    path: str
    checksum: str | None = None
    line_count: int | None = None

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name


@dataclass(frozen=True)
class DataSet:
    """Scene files by split, and the file of class `names`. With an `archive`, the files are its members."""

    host: str
    splits: dict[str, tuple[RemoteFile, ...]]
    names: RemoteFile | None = None
    archive: RemoteFile | None = None


@dataclass(frozen=True)
class DownloadedFiles:
    """The arguments for `read_scenes`."""

    paths: list[Path]
    names: Path | None


def _list_coco_files(split: str) -> tuple[RemoteFile, ...]:
    return tuple(RemoteFile(f"annotations/{kind}_{split}2017.json") for kind in ("instances", "captions"))


def _list_open_images_files(
    split: str, md5: str, caption_split: str, line_count: int
) -> tuple[RemoteFile, ...]:
    labels = f"openimages/v5/{split}-annotations-human-imagelabels-boxable.csv"
    captions = f"localized-narratives/annotations/open_images_{caption_split}_captions.jsonl"
    return RemoteFile(labels, f"md5:{md5}"), RemoteFile(captions, line_count=line_count)


DATA_SETS = {
    "coco": DataSet(
        "http://images.cocodataset.org",
        {"train": _list_coco_files("train"), "validation": _list_coco_files("val")},
        archive=RemoteFile(
            "annotations/annotations_trainval2017.zip",
            "sha256:113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268",
        ),
    ),
    "open-images": DataSet(
        "https://storage.googleapis.com",
        {
            "train": _list_open_images_files(
                "train", "f2709ae3f91391549c56d45a4a5ffec6", "train_v6", 507_444
            ),
            "validation": _list_open_images_files(
                "validation", "2e129f40a209e65dfe4342ed0e7bd5f2", "validation", 41_691
            ),
            "test": _list_open_images_files("test", "207ed0ce2755ad5a689c8eb6eeb039bf", "test", 126_020),
        },
        names=RemoteFile(
            "openimages/v5/class-descriptions-boxable.csv", "md5:9846fd22fd2e68b45e3f3810a4c2a32a"
        ),
    ),
}


def download(
    data_set: str, folder: StrPath, *, splits: Sequence[str] = (), mirror: str | None = None
) -> DownloadedFiles:
    """Download a data set's annotations. Each file is downloaded once, resumed if cut, and verified.

    Args:
        data_set: "coco" or "open-images".
        folder: the output directory.
        splits: any of "train", "validation" and, for Open Images, "test". By default all of them.
        mirror: the URL of a server with the official host's paths, to use instead of it.
    """
    if data_set not in DATA_SETS:
        raise UnknownNameError("data set", data_set, DATA_SETS)
    source = DATA_SETS[data_set]
    files: list[RemoteFile] = []
    for split in dict.fromkeys(splits or source.splits):
        if split not in source.splits:
            raise UnknownNameError("split", split, source.splits)
        files += source.splits[split]
    host = source.host if mirror is None else mirror.rstrip("/")
    if urlsplit(host).scheme not in ("http", "https"):
        raise ComodalError(f"the mirror must start with http:// or https://, got {mirror!r}")
    directory = Path(folder)
    names_path = None if source.names is None else _download_file(host, source.names, directory)
    if source.archive is None:
        for file in files:
            _download_file(host, file, directory)
    elif missing_files := [file for file in files if not _is_downloaded(directory / file.name, file)]:
        _extract_members(_download_file(host, source.archive, directory), missing_files)
    return DownloadedFiles([directory / file.name for file in files], names_path)


def _download_file(host: str, remote: RemoteFile, directory: Path) -> Path:
    """Download `remote` into `directory` unless it exists there, and return its path."""
    path, url = directory / remote.name, f"{host}/{remote.path}"
    directory.mkdir(parents=True, exist_ok=True)
    with lock_output(path):
        if not _is_downloaded(path, remote):
            log.info(f"fetching {url}")
            partial_path = path.with_name(f".{path.name}.download")
            _fetch_with_retries(url, partial_path, remote)
            partial_path.replace(path)
    return path


def _is_downloaded(path: Path, remote: RemoteFile) -> bool:
    """Return whether `path` exists. If it is not `remote`, that is an error."""
    if not path.exists():
        return False
    if not _is_intact(path, remote):
        raise ComodalError(f"{path} exists, but is incomplete or not the official file; move or delete it")
    log.info(f"{remote.name} is already downloaded")
    return True


def _fetch_with_retries(url: str, path: Path, remote: RemoteFile) -> None:
    """Complete `path` and verify it. After a failure, the bytes that arrived stay for the next run."""
    failure_count = max_size = 0
    while True:
        try:
            is_complete = _fetch_remainder(url, path, remote.name)
        except HTTPError as error:
            error.close()
            cause = f"HTTP {error.code}"
            if error.code < HTTPStatus.INTERNAL_SERVER_ERROR and error.code not in _TRANSIENT_STATUSES:
                break
        except (URLError, HTTPException, ConnectionError, TimeoutError, SSLError) as error:
            cause = str(getattr(error, "reason", type(error).__name__))
        else:
            if _is_intact(path, remote):
                return
            cause = "it is incomplete or not the official file"
            if is_complete:
                path.unlink()
        size = path.stat().st_size if path.exists() else 0
        failure_count = 1 if size > max_size else failure_count + 1
        max_size = max(max_size, size)
        if failure_count == _MAX_ATTEMPTS_WITHOUT_PROGRESS:
            break
        log.info(f"retrying {remote.name} ({cause})")
        time.sleep(_RETRY_DELAY_SECONDS * 2 ** (failure_count - 1))
    raise ComodalError(f"could not fetch {url} ({cause}); run this again to resume, or pass --mirror")


def _fetch_remainder(url: str, path: Path, description: str) -> bool:
    """Append the bytes that `path` lacks, and return whether resuming again would be useless."""
    offset = path.stat().st_size if path.exists() else 0
    request = Request(url, headers={"Range": f"bytes={offset}-"} if offset else {})
    try:
        response = urlopen(request, timeout=_TIMEOUT_SECONDS)
    except HTTPError as error:
        if not offset or error.code != HTTPStatus.RANGE_NOT_SATISFIABLE:
            raise
        error.close()
        return True
    with response:
        is_range = response.status == HTTPStatus.PARTIAL_CONTENT  # a server may ignore Range
        if is_range and not response.headers.get("Content-Range", "").startswith(f"bytes {offset}-"):
            return True
        has_length = response.length is not None or response.chunked
        with (
            track_progress(description, total=response.length, unit="bytes") as progress,
            path.open("ab" if is_range else "wb") as file,
        ):
            # Unlike `read`, `read1` loses no bytes when the connection fails.
            while chunk := response.read1(_CHUNK_BYTES):
                file.write(chunk)
                progress.update(len(chunk))
            file.flush()
            os.fsync(file.fileno())
        if response.length:  # reading does not raise if the connection closes early
            raise IncompleteRead(b"", response.length)
    return has_length


def _is_intact(path: Path, remote: RemoteFile) -> bool:
    """Verify the checksum. Without one, verify that the file is JSON, and ends after enough whole lines."""
    with path.open("rb") as file:
        if remote.checksum is not None:
            algorithm, digest = remote.checksum.split(":")
            return hashlib.file_digest(file, algorithm).hexdigest() == digest
        first_byte = file.read(1)
        file.seek(max(0, path.stat().st_size - 8))
        tail = file.read()
    if first_byte != b"{" or not tail.rstrip().endswith(b"}"):
        return False
    if remote.line_count is None:
        return True
    line_feed_count = sum(chunk.count(b"\n") for chunk in read_byte_chunks(path))
    return line_feed_count + (not tail.endswith(b"\n")) >= remote.line_count


def _extract_members(archive_path: Path, members: Sequence[RemoteFile]) -> None:
    with zipfile.ZipFile(archive_path) as archive:
        for member in members:
            with (
                archive.open(member.path) as source,
                write_atomically(archive_path.with_name(member.name)) as temporary_path,
                temporary_path.open("wb") as file,
            ):
                shutil.copyfileobj(source, file)
