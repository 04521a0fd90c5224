"""Encode typed and uploaded queries with a space's encoders, each of which is loaded only once."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from threading import Lock
from weakref import WeakKeyDictionary

import numpy as np

from comodal.compute.linalg import normalize_rows
from comodal.data.ids import to_ids
from comodal.data.view import View
from comodal.errors import ComodalError, UnknownNameError
from comodal.media.encoders import DEFAULT_ENCODERS, QueryEncoder, load_encoder
from comodal.media.hub import infer_modality, locate_model, resolve_model_name
from comodal.media.queries import QueryLike, list_queries
from comodal.outputs import StrPath
from comodal.spaces.fitted_space import FittedSpace
from comodal.storage import JsonObject

# A dual encoder such as CLIP takes several modalities, so the view's name says which one is meant.
_MODALITY_NAME_PATTERNS = {
    "text": "text|caption|sentence|quer|doc|title|description",
    "image": "image|img|photo|picture|vision",
    "audio": "audio|sound|speech",
}
_UNIT_NORM_TOLERANCE = 0.01

# They are kept outside the space, so that it can still be pickled and copied.
_ENCODERS_BY_SPACE: WeakKeyDictionary[FittedSpace, dict[tuple[str, str], QueryEncoder]] = WeakKeyDictionary()
_ENCODERS_LOCK = Lock()


def encode_queries(
    space: FittedSpace,
    modality: str,
    queries: QueryLike | Iterable[QueryLike],
    *,
    view: str | None = None,
    device: str = "cpu",
) -> tuple[str, View]:
    """Encode texts, images or audio with the encoder that `space` records for `view`, or for `modality`.

    Returns the name of the view that they belong to, and their vectors. The id of a text or a path is
    itself, and that of any other query is its index.
    """
    view_name = select_view(space, modality, view)
    items = list_queries(queries, modality)
    vectors = get_query_encoder(space, view_name, device).encode(items)
    identity = space.encoders[view_name]
    if identity.get("declared") and _had_unit_norms(space, view_name):
        vectors = normalize_rows(vectors)
    names = [str(item) if isinstance(item, str | os.PathLike) else index for index, item in enumerate(items)]
    ids = to_ids(map(str, names), view_name)
    return view_name, View(vectors, ids, f"the {modality} queries", encoder=identity)


def get_query_encoder(space: FittedSpace, view: str, device: str = "cpu") -> QueryEncoder:
    """Return the encoder of `view`. It stays in memory as long as `space` does."""
    with _ENCODERS_LOCK:
        encoders = _ENCODERS_BY_SPACE.setdefault(space, {})
        identity = space.encoders[view]
        if (view, device) not in encoders or encoders[view, device].identity != identity:
            encoders[view, device] = QueryEncoder(identity, repr(view), device)
        return encoders[view, device]


def list_encoded_views(space: FittedSpace, modality: str) -> list[str]:
    """Return the views whose recorded encoder takes `modality`."""
    return [name for name, encoder in space.encoders.items() if encoder.get("modality") == modality]


def select_view(space: FittedSpace, modality: str, requested: str | None) -> str:
    """Return the `requested` view, or the only view whose recorded encoder takes `modality`."""
    if requested is not None and requested not in space.views:
        raise UnknownNameError("view", requested, space.views)
    candidates = list_encoded_views(space, modality)
    if requested in candidates or (requested is None and len(candidates) == 1):
        return requested or candidates[0]
    if requested is None and candidates:
        raise ComodalError(f"the views {candidates} all take {modality}; say which one the query belongs to")
    raise ComodalError(
        f"{'this space' if requested is None else f'view {requested!r}'} records no {modality} encoder; "
        "declare it with --encoder NAME=MODEL (set_encoder), or give the queries as vectors"
    )


def declare_encoders(views: Mapping[str, View], models: Mapping[str, StrPath]) -> dict[str, View]:
    """Return `views`, of which those named in `models` record that model as their encoder."""
    declared = dict(views)
    for name, model in models.items():
        if name not in views:
            raise UnknownNameError("view", name, views)
        view = views[name]
        declared[name] = replace(view, encoder=identify_encoder(name, view.width, view.encoder, model))
    return declared


def identify_encoder(view: str, width: int, recorded: JsonObject | None, model: StrPath) -> JsonObject:
    """Return the identity of `model` as the encoder of `view`, whose vectors have `width` columns.

    If an encoder is `recorded`, `model` is its new location, and its weights are compared when it is loaded.
    `model` may start with a modality, as in "text:openai/clip-vit-base-patch32".
    """
    prefix, _, name = str(model).partition(":")
    modality, name = (prefix, name) if prefix in DEFAULT_ENCODERS and name else (None, str(model))
    name = resolve_model_name(name)
    if recorded and "modality" in recorded and not recorded.get("declared"):
        if name == recorded["model"]:
            return recorded
        locate_model(name)
        return {key: value for key, value in recorded.items() if key != "revision"} | {"model": name}
    modality = modality or infer_modality(locate_model(name)) or infer_name_modality(view)
    if modality is None:
        raise ComodalError(f"{name} encodes several modalities; say which {view!r} holds, as in text:{name}")
    network = load_encoder(name, modality, "cpu", "query", {})
    if (model_width := network.measure_width()) != width:
        raise ComodalError(
            f"{name} gives {model_width:,} columns, but {view!r} has {width:,}; "
            "name the model that made its vectors"
        )
    return network.identity | {"declared": True}


def infer_name_modality(view: str) -> str | None:
    """Return the modality that a view's name suggests, such as "image" for "photos", or None."""
    patterns = _MODALITY_NAME_PATTERNS.items()
    modalities = [modality for modality, pattern in patterns if re.search(pattern, view.lower())]
    return modalities[0] if len(modalities) == 1 else None


def _had_unit_norms(space: FittedSpace, view: str) -> bool:
    """Return whether the training rows were normalised, which other programs often do after the model."""
    profile = space.profiles.get(view)
    norms = [] if profile is None else [profile.min_norm, profile.max_norm]
    return bool(norms) and np.allclose(norms, 1, atol=_UNIT_NORM_TOLERANCE)
