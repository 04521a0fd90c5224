"""One search: from its arguments, in any form, to tables of results."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

from comodal.compute.devices import Device
from comodal.data.words import normalize_query_word
from comodal.errors import ComodalError
from comodal.media.queries import QueryLike, list_queries
from comodal.progress import log
from comodal.spaces.arguments import open_search_views, open_view, split_named_view
from comodal.spaces.fitted_space import FittedSpace
from comodal.spaces.projected_view import NamedView, ProjectedView
from comodal.spaces.querying.gallery import Gallery, IdsLike, build_gallery
from comodal.spaces.search import RESULT_SCHEMA, find_item_rows, find_nearest, validate_k


@dataclass(frozen=True)
class SearchRequest:
    """The arguments of `Space.search`."""

    space: FittedSpace
    queries: NamedView | Gallery | None
    gallery: NamedView | Gallery | None
    read_options: Any
    text: str | Iterable[str] | None = None
    image: QueryLike | Iterable[QueryLike] | None = None
    audio: QueryLike | Iterable[QueryLike] | None = None
    k: int = 10
    items: str | Iterable[object] | None = None
    among: IdsLike | None = None
    texts: Any = None
    with_rows: bool = False
    hub_correction: bool = True
    prepared: bool = False
    device: str = "cpu"

    def iter_results(self) -> Iterator[pl.DataFrame]:
        """Check the arguments at once, and return the tables of successive batches of queries."""
        k = validate_k(self.k)
        source, gallery, items = self._open_views()
        query_rows = find_item_rows(source, items)
        texts = self._find_texts(gallery)
        if self.among is not None and isinstance(gallery, Gallery):
            gallery = gallery.filter(self.among)
        elif self.among is not None:
            gallery = build_gallery(gallery, self.among)
        if len(gallery):
            tables = find_nearest(source, gallery, query_rows, k, self.hub_correction)
        else:
            log.warning(f"no item of {gallery.data.name} has one of the ids to search among")
            tables = iter([RESULT_SCHEMA.to_frame()])
        return (self._name_results(table, source, gallery, texts) for table in tables)

    def _open_views(self) -> tuple[ProjectedView, ProjectedView, str | Iterable[object] | None]:
        """Return the queries, the gallery, and the ids of the queries to use."""
        space, gallery, options = self.space, self.gallery, self.read_options
        if gallery is None:
            raise ComodalError(f"give the gallery to search, as in gallery={{{space.views[0]!r}: vectors}}")
        device = gallery.device if isinstance(gallery, Gallery) else Device(self.device)
        queries, items = self._encode_media(device)
        if any(isinstance(view, Gallery) and view.space is not space for view in (queries, gallery)):
            raise ComodalError("this gallery was opened by another space; open it with this one")
        if not isinstance(queries, Gallery) and not isinstance(gallery, Gallery):
            views = [split_named_view(space, queries, "queries"), split_named_view(space, gallery, "gallery")]
            source, target = open_search_views(space, views, options, device, prepared=self.prepared)
            return source, target, items

        def open_argument(view: NamedView | Gallery, parameter: str, prepared: bool) -> ProjectedView:
            if isinstance(view, Gallery):
                return view
            name, data = split_named_view(space, view, parameter)
            return open_view(space, name, data, options, device, prepared=prepared)

        return (
            open_argument(queries, "queries", False),
            open_argument(gallery, "gallery", self.prepared),
            items,
        )

    def _encode_media(self, device: Device) -> tuple[NamedView | Gallery, str | Iterable[object] | None]:
        """Return the queries as vectors or as carried items, and the ids of those to use."""
        media = {"text": self.text, "image": self.image, "audio": self.audio}
        provided = {modality: values for modality, values in media.items() if values is not None}
        if not provided and self.queries is not None:
            return self.queries, self.items
        if len(provided) != 1 or not isinstance(self.queries, str | None):
            raise ComodalError(
                "give the queries in one way: as vectors (--queries NAME=FILE), or as text, image or audio"
            )
        modality, values = provided.popitem()
        is_word_view = self.queries is None or (self.queries == "word" and "word" not in self.space.encoders)
        if modality == "text" and "word" in self.space.items and is_word_view:
            return "word", [normalize_query_word(str(word)) for word in list_queries(values, "text")]
        from comodal.spaces.querying.query_encoding import encode_queries

        name, view = encode_queries(self.space, modality, values, view=self.queries, device=device.name)
        return {name: view}, self.items

    def _find_texts(self, gallery: ProjectedView) -> pl.Series | None:
        if isinstance(gallery, Gallery):
            if self.texts is not None:
                raise ComodalError("an open gallery gets its texts once; give them to open_gallery")
            return gallery.texts
        if self.texts is None:
            return None
        from comodal.media.item_lookup import find_row_texts

        return find_row_texts(gallery.data, self.texts)

    def _name_results(
        self, table: pl.DataFrame, source: ProjectedView, gallery: ProjectedView, texts: pl.Series | None
    ) -> pl.DataFrame:
        """Replace the query's row index by its id, and keep the best row only where it is requested."""
        columns = table.to_dict()
        columns["query"] = source.get_ids(columns["query"].to_numpy())
        rows = columns.pop("row").to_numpy()
        if self.with_rows or texts is not None:
            rows = gallery.source_rows[rows] if isinstance(gallery, Gallery) else rows
            columns["row"] = pl.Series(rows)
        if texts is not None:
            columns["text"] = texts.gather(rows)
        return pl.DataFrame(columns)
