"""What the API's routes do, without HTTP."""

import os
from collections.abc import Mapping
from threading import BoundedSemaphore
from typing import Any

import numpy as np
import polars as pl

from comodal.errors import ComodalError, UnknownNameError
from comodal.media.encoders import DEFAULT_ENCODERS
from comodal.progress import log
from comodal.server.galleries import Snapshot, WatchedGallery
from comodal.server.schemas import SearchBody
from comodal.spaces.querying.gallery import Gallery, find_rows_among
from comodal.spaces.querying.query_encoding import get_query_encoder, list_encoded_views
from comodal.spaces.serialization import compute_fingerprint
from comodal.spaces.space import Space
from comodal.storage import JsonObject


class SearchService:
    """Searches the galleries of one space, from any number of threads."""

    def __init__(self, space: Space, name: str, galleries: Mapping[str, WatchedGallery]) -> None:
        self._space = space
        self._name = name
        self._galleries = galleries
        self._fingerprint = compute_fingerprint(space)
        # More searches at once than cores would only add memory.
        self._search_slots = BoundedSemaphore(os.process_cpu_count() or 1)

    def get_snapshot(self, name: str | None) -> Snapshot:
        """Return the gallery `name`, or the first."""
        if name is not None and name not in self._galleries:
            raise UnknownNameError("gallery", name, self._galleries)
        return self._galleries[name or next(iter(self._galleries))].get_snapshot()

    def load_text_encoders(self) -> None:
        """Load them ahead of the first query. The others need torch, so they wait for an upload."""
        for view in list_encoded_views(self._space, "text"):
            try:
                device = self.get_snapshot(None).gallery.device
                get_query_encoder(self._space, view, device.name).encode(["a"])
            except ComodalError as error:
                log.warning(f"typed queries will fail: {error}")

    def search(self, body: SearchBody) -> list[JsonObject]:
        gallery = self.get_snapshot(body.gallery).gallery
        options = {"k": body.k, "among": None if body.among is None else list(map(str, body.among))}
        if body.text is not None:
            return self._run_search(body.view, gallery, text=body.text, **options)
        if body.item is not None:
            source = gallery if body.view in (None, gallery.name) else self.get_snapshot(body.view).gallery
            item_rows = find_rows_among(source, body.item)
            if not len(item_rows):
                raise ComodalError(f"the gallery {source.name!r} has no item {body.item!r}")
            if body.row is not None and body.row in source.source_rows[item_rows]:
                item_rows = item_rows[source.source_rows[item_rows] == body.row]
            return self._run_search(source.select_rows(item_rows[:1]), gallery, **options)
        return self._run_search({body.view: np.array(body.vectors, ndmin=2)}, gallery, **options)

    def search_upload(self, view: str | None, gallery: str | None, **options: Any) -> list[JsonObject]:
        """Search outside `_search_slots`, so that loading an encoder does not block the other queries."""
        return self._space.search(view, self.get_snapshot(gallery).gallery, **options).to_dicts()

    def _run_search(self, queries: Any, gallery: Gallery, **options: Any) -> list[JsonObject]:
        with self._search_slots:
            return self._space.search(queries, gallery, **options).to_dicts()

    def list_items(self, name: str | None, count: int) -> list[JsonObject]:
        """Return up to `count` items that are evenly spaced in the gallery."""
        gallery = self.get_snapshot(name).gallery
        rows = np.linspace(0, len(gallery), count, endpoint=False).astype(np.int64)
        items = pl.DataFrame({"item": gallery.get_ids(rows)})
        if gallery.texts is not None:
            items = items.with_columns(
                gallery.texts.gather(gallery.source_rows[rows]), row=gallery.source_rows[rows]
            )
        return items.unique("item", keep="first", maintain_order=True).to_dicts()

    def describe(self) -> JsonObject:
        """Return the body of the health check."""
        encoders = {modality: list_encoded_views(self._space, modality) for modality in DEFAULT_ENCODERS}
        if "word" in self._space.items:
            encoders["text"] = ["word"]
        statuses = []
        for name, watched in self._galleries.items():
            snapshot = watched.get_snapshot()
            previews = {
                "has_images": bool(snapshot.image_paths),
                "has_texts": snapshot.gallery.texts is not None,
            }
            statuses.append({"name": name, "rows": len(snapshot.gallery), "error": watched.error, **previews})
        return {
            "status": "ok",
            "name": self._name,
            "fingerprint": self._fingerprint,
            "encoders": encoders,
            "galleries": statuses,
        }
