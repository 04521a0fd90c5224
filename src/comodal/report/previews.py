"""The thumbnails and texts that stand for a report's scenes and items."""

import base64
from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from comodal.data.view import View
from comodal.errors import ComodalError, UnknownNameError
from comodal.media.images import render_thumbnail
from comodal.media.inputs import MediaLike
from comodal.media.item_lookup import find_row_images, find_row_texts
from comodal.media.network import UnreadableFileError
from comodal.progress import log
from comodal.spaces.projected_view import ProjectedView
from comodal.spaces.querying.query_encoding import infer_name_modality

type PreviewsLike = MediaLike | Mapping[str, MediaLike]

_THUMBNAIL_SIZE = 240


class PreviewSources(NamedTuple):
    """The images and the texts as `encode` takes them, each for one view or as {view: source}."""

    images: PreviewsLike | None = None
    texts: PreviewsLike | None = None
    text_column: str | None = None


class RowPreviews(NamedTuple):
    """By view, each row's image path and each row's text. A row without one has null."""

    images: dict[str, pl.Series]
    texts: dict[str, pl.Series]


def get_modality(view: ProjectedView) -> str | None:
    """Return the modality of the view's encoder, or else the one that its name suggests."""
    encoder = view.space.encoders.get(view.name) or view.data.encoder or {}
    return encoder.get("modality") or infer_name_modality(view.name)


def match_previews(views: Mapping[str, ProjectedView], sources: PreviewSources) -> RowPreviews:
    """Match `sources` to the rows of `views`. Raise ComodalError for a source that matches no view."""
    if len(views) < 2 and (sources.images is not None or sources.texts is not None):
        raise ComodalError(
            "images and texts are shown in example queries, which need two views; give another"
        )
    images = _match_source(views, sources.images, "image", find_row_images)
    find_texts = partial(find_row_texts, text_column=sources.text_column)
    # Of views that fit equally well, the images go to the first and the texts to the last.
    texts = _match_source(dict(reversed(list(views.items()))), sources.texts, "text", find_texts, images)
    return RowPreviews(images, texts)


def _match_source(
    views: Mapping[str, ProjectedView],
    source: PreviewsLike | None,
    modality: str,
    find_rows: Callable[[View, MediaLike], pl.Series],
    excluded_names: Container[str] = (),
) -> dict[str, pl.Series]:
    """Return each row's preview, for the views that `source` names or else for the one that it fits best.

    One source never serves two views, since a query would then seem to find itself.
    """
    if source is None:
        return {}
    if isinstance(source, Mapping) and source and set(source) <= set(next(iter(views.values())).space.views):
        for name in source.keys() - views.keys():
            raise UnknownNameError("view", name, views)
        return {name: find_rows(views[name].data, own_source) for name, own_source in source.items()}
    modalities = {name: get_modality(view) for name, view in views.items() if name not in excluded_names}
    expected_modality = modality if modality in modalities.values() else None
    candidates = [name for name in modalities if modalities[name] == expected_modality]
    matches, errors = {}, []
    for name in candidates or modalities or views:
        try:
            matches[name] = find_rows(views[name].data, source)
        except ComodalError as error:
            errors.append(error)
    if not matches:
        raise errors[0]
    # The view that was encoded from `source` uses the most of it, and repeats the least.
    scores = {name: (rows.drop_nulls().n_unique(), -rows.count()) for name, rows in matches.items()}
    best_name, *tied_names = (name for name, score in scores.items() if score == max(scores.values()))
    if tied_names:
        log.warning(
            f"the {modality}s fit {tied_names[0]!r} too, but are shown for {best_name!r}; "
            f"name their view with --{modality}s NAME=PATH"
        )
    return {best_name: matches[best_name]}


def render_scene_thumbnails(ids: pl.Series, images: MediaLike | None) -> list[str | None]:
    """Return `render_data_url` of the image among `images` that each of `ids` names."""
    if images is not None:
        try:
            paths = find_row_images(View(np.zeros((len(ids), 1)), ids, "the list of scenes shown"), images)
            return list(map(render_data_url, paths))
        except ComodalError as error:
            log.warning(f"no thumbnails: {error}")
    return [None] * len(ids)


def render_data_url(path: str | None) -> str | None:
    """Return a small JPEG without metadata as a data URL, or None if `path` is no readable image."""
    if path is None:
        return None
    try:
        jpeg = render_thumbnail(path, _THUMBNAIL_SIZE)
    except UnreadableFileError as error:
        log.warning(f"no thumbnail of {path}: {error}")
        return None
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
