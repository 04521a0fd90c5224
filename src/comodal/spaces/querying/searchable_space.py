"""The methods of `Space` that search. What needs polars is imported at its first use."""

from __future__ import annotations  # `inspect.signature` would evaluate the type-only imports

from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, Unpack

from comodal.compute.devices import Device
from comodal.errors import UnknownNameError
from comodal.outputs import StrPath
from comodal.spaces.arguments import ReadKeywords, open_view, split_named_view
from comodal.spaces.fitted_space import FittedSpace
from comodal.spaces.projected_view import NamedView

if TYPE_CHECKING:
    import polars as pl

    from comodal.media.inputs import MediaLike
    from comodal.media.queries import QueryLike
    from comodal.spaces.querying.gallery import Gallery, IdsLike


class SearchableSpace(FittedSpace):
    """A space that can be searched."""

    def search(
        self,
        queries: NamedView | Gallery | None = None,
        gallery: NamedView | Gallery | None = None,
        *,
        text: str | Iterable[str] | None = None,
        image: QueryLike | Iterable[QueryLike] | None = None,
        audio: QueryLike | Iterable[QueryLike] | None = None,
        k: int = 10,
        items: str | Iterable[object] | None = None,
        among: IdsLike | None = None,
        texts: MediaLike | None = None,
        with_rows: bool = False,
        hub_correction: bool = True,
        prepared: bool = False,
        device: str = "cpu",
        **read_options: Unpack[ReadKeywords],
    ) -> pl.DataFrame:
        """Return each query's exact k nearest gallery items, as the columns query, rank, item and score.

        Args:
            queries: {view: data}, an open gallery, or the name of a view whose items the space carries.
                Beside `text`, `image` or `audio`, the name of the view whose encoder to use.
            gallery: the same. An id with several rows is listed once, with its best score.
            text: one typed query or several, for the space's encoder, which then stays loaded.
            image: likewise paths, bytes, open files, PIL images or arrays of pixels.
            audio: likewise paths, bytes, open files or (samples, sample rate).
            k: the number of results for each query.
            items: the ids of the queries to use; all by default.
            among: the ids of the gallery items that may be returned; all by default.
            texts: the gallery's texts, as `encode` took them. This adds the columns row and text.
            with_rows: add the column row, the index of the item's best row in the gallery.
            hub_correction: lower the scores of items that are close to every query from another view.
            prepared: the gallery came from `transform`, although it has no metadata that says so.
        """
        import polars as pl

        batches = self.search_batches(
            queries,
            gallery,
            text=text,
            image=image,
            audio=audio,
            k=k,
            items=items,
            among=among,
            texts=texts,
            with_rows=with_rows,
            hub_correction=hub_correction,
            prepared=prepared,
            device=device,
            **read_options,
        )
        return pl.concat(batches)

    def search_batches(
        self,
        queries: NamedView | Gallery | None = None,
        gallery: NamedView | Gallery | None = None,
        **options: Any,
    ) -> Iterator[pl.DataFrame]:
        """Yield `search` a batch of queries at a time, for results that do not fit in memory."""
        from comodal.spaces.querying.request import SearchRequest

        keywords = {
            field.name: options.pop(field.name) for field in fields(SearchRequest) if field.name in options
        }
        return SearchRequest(self, queries, gallery, options, **keywords).iter_results()

    def open_gallery(
        self,
        gallery: NamedView,
        *,
        texts: MediaLike | None = None,
        prepared: bool = False,
        device: str = "cpu",
        **read_options: Unpack[ReadKeywords],
    ) -> Gallery:
        """Transform a gallery once and hold it in memory, or on `device`, for many calls of `search`.

        The arguments are those of `search`. It takes 4 bytes for each row and dimension.
        """
        from comodal.media.item_lookup import find_row_texts
        from comodal.spaces.querying.gallery import build_gallery

        name, data = split_named_view(self, gallery, "gallery")
        view = open_view(self, name, data, read_options, Device(device), prepared=prepared)
        row_texts = None if texts is None else find_row_texts(view.data, texts)
        return replace(build_gallery(view), texts=row_texts)

    def set_encoder(self, view: str, model: StrPath) -> None:
        """Declare the model that made the vectors of `view`, or say where its recorded model has moved.

        `model` is a Hugging Face name or a directory. For a dual encoder such as CLIP, it may start with the
        modality, as in "text:MODEL". `save` keeps the change.
        """
        from comodal.spaces.querying.query_encoding import identify_encoder

        if view not in self.projections:
            raise UnknownNameError("view", view, self.views)
        identity = identify_encoder(view, self.projections[view].width, self.encoders.get(view), model)
        self.encoders = self.encoders | {view: identity}
