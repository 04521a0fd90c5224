"""The galleries of a server, each of which follows its file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from threading import Lock
from time import monotonic
from typing import Any

from comodal.errors import ComodalError
from comodal.io.files import expand_glob
from comodal.io.inputs import is_path
from comodal.media.inputs import MediaLike
from comodal.media.item_lookup import find_row_images
from comodal.progress import log
from comodal.spaces.querying.gallery import Gallery
from comodal.spaces.querying.query_encoding import infer_name_modality
from comodal.spaces.space import Space

_RETRY_SECONDS = 10


@dataclass(frozen=True)
class Snapshot:
    """A gallery as it was when its file was read, and the image file of each id that has one."""

    gallery: Gallery
    image_paths: Mapping[str, str]


class WatchedGallery:
    """A gallery that is opened again when one of `sources` changes. Those that are not paths never do.

    Attributes:
        error: why the latest version of the files could not be opened, or None.
    """

    def __init__(self, open_snapshot: Callable[[], Snapshot], sources: list[Any]) -> None:
        self._open_snapshot = open_snapshot
        self._patterns = [source for source in sources if is_path(source)]
        self._lock = Lock()
        self._file_states = self._read_file_states()
        self._snapshot = open_snapshot()
        self._retry_time = 0.0
        self.error: str | None = None

    def get_snapshot(self) -> Snapshot:
        """Return the latest snapshot. While one request opens a new file, the others get the previous one."""
        if self._is_outdated() and self._lock.acquire(blocking=False):
            try:
                self._reload()
            finally:
                self._lock.release()
        return self._snapshot

    def _is_outdated(self) -> bool:
        """A failure is retried too, since its cause may be outside the files, as a lack of memory is."""
        should_retry = self.error is not None and monotonic() >= self._retry_time
        return should_retry or self._read_file_states() != self._file_states

    def _reload(self) -> None:
        if not self._is_outdated():
            return
        self._file_states = self._read_file_states()
        try:
            self._snapshot, self.error = self._open_snapshot(), None
            log.info(f"reloaded {self._snapshot.gallery!r}")
        except Exception as error:  # a partly written file can raise any decoder's error
            self._retry_time = monotonic() + _RETRY_SECONDS
            self.error = str(error)
            log.warning(f"still serving the previous {self._snapshot.gallery!r}: {error}")

    def _read_file_states(self) -> list[tuple[int, ...]] | None:
        try:
            statuses = [path.stat() for pattern in self._patterns for path in expand_glob(pattern)]
        except ComodalError, OSError:
            return None
        return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses]


def watch_galleries(
    space: Space,
    sources: Mapping[str, Any],
    images: MediaLike | None,
    texts: MediaLike | None,
    open_options: Mapping[str, Any],
) -> dict[str, WatchedGallery]:
    """Open each of `sources`. `images` and `texts` go to the galleries of that modality, or else to all."""
    modalities = {
        name: space.encoders.get(name, {}).get("modality") or infer_name_modality(name) for name in sources
    }

    def select_previews(previews: MediaLike | None, modality: str, name: str) -> MediaLike | None:
        return previews if modalities[name] == modality or modality not in modalities.values() else None

    def watch_gallery(name: str) -> WatchedGallery:
        own_images, own_texts = select_previews(images, "image", name), select_previews(texts, "text", name)
        if own_images is None and modalities[name] == "image":
            log.info(f"{name!r} is shown by id; for thumbnails, add --images DIRECTORY")

        def open_snapshot() -> Snapshot:
            gallery = space.open_gallery({name: sources[name]}, texts=own_texts, **open_options)
            paths = [] if own_images is None else find_row_images(gallery.data, own_images).to_list()
            paths_by_id = zip(gallery.ids.to_list(), paths, strict=False)
            return Snapshot(gallery, {item: path for item, path in paths_by_id if path is not None})

        ids = open_options.get("ids")
        return WatchedGallery(
            open_snapshot, [sources[name], own_texts, ids.get(name) if isinstance(ids, Mapping) else ids]
        )

    return {name: watch_gallery(name) for name in sources}
