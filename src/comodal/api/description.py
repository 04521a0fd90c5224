"""`describe`: what a model holds, or how a data file would be read."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any

from comodal.api.models import load
from comodal.errors import ComodalError, UnknownNameError
from comodal.io.inputs import TableLike, ViewLike
from comodal.io.options import SceneReadOptions
from comodal.io.views.options import VIEW_READ_OPTION_NAMES
from comodal.outputs import StrPath
from comodal.storage import JsonObject, ModelFile

_EXAMPLE_COUNT = 5
_SCENE_OPTION_NAMES = tuple(field.name for field in fields(SceneReadOptions))
_VIEW_ONLY_SUFFIXES = {".npy", ".npz", ".safetensors", ".vec", ".mtx", ".h5ad", ".h5mu"}


def describe(*sources: Any, **options: Any) -> JsonObject:
    """Check a model, or read data files whole, and return what they hold as JSON values.

    Args:
        sources: one model's path, one input of `read_view`, or the inputs of `read_scenes`.
        options: those of `read_scenes` and `read_view`.

    Returns:
        For a model, its `info()` with "format version" and "recorded", all that the file records. For data,
        the key "scenes" or "view", or both for a table that can be read either way.
    """
    if not sources:
        raise ComodalError("give a model, a view or scene files to describe")
    known_names = dict.fromkeys([*_SCENE_OPTION_NAMES, *VIEW_READ_OPTION_NAMES])
    for name in options.keys() - known_names:
        raise UnknownNameError("option", name, known_names)
    source = sources[0]
    path = Path(source).expanduser() if isinstance(source, str | PathLike) else None
    if path and len(sources) == 1 and _is_model(path):
        return _describe_model(path)

    from comodal.io.tables.frames import is_frame  # a model needs no table reader

    has_scene_options = bool(options.keys() - set(VIEW_READ_OPTION_NAMES))
    has_view_options = bool(options.keys() - set(_SCENE_OPTION_NAMES))
    is_array = not _VIEW_ONLY_SUFFIXES.isdisjoint(path.suffixes) if path else not is_frame(source)
    if has_view_options or is_array:
        if len(sources) > 1:
            raise ComodalError("describe one view at a time; for shards, give one quoted glob")
        return {"view": _describe_view(source, options)}
    if has_scene_options or len(sources) > 1 or (path and path.is_dir()):
        return {"scenes": _describe_scenes(sources, options)}
    return _describe_scenes_or_view(source, options)


def _is_model(path: Path) -> bool:
    """Return whether `path` is a model file, or is named as one, so that damage is reported as a model's."""
    if ".comodal" in path.suffixes:
        return True
    with suppress(ComodalError, OSError):
        ModelFile(path).close()
        return True
    return False


def _describe_model(path: StrPath) -> JsonObject:
    file = ModelFile(path)
    file.verify()
    description = {**load(path).info(), "format version": file.version}
    if file.state is not None:
        file.state.verify()
    if file.state_checksum is not None:
        description["state file"] = "present" if file.state is not None else "missing, or another model's"
    return description | {"recorded": file.meta}


def _describe_scenes_or_view(source: TableLike, options: JsonObject) -> JsonObject:
    """Return each reading of `source` that succeeds. If neither does, the error gives both causes."""
    try:
        scenes = _describe_scenes([source], options)
    except ComodalError as scene_error:
        try:
            view = _describe_view(source, options)
        except ComodalError as view_error:
            if str(view_error) == str(scene_error):
                raise
            causes = [f"as scenes, {scene_error}", f"as a view, {view_error}"]
            if "has no column of labels" in causes[0]:
                causes.reverse()
            raise ComodalError("; and ".join(causes)) from scene_error
        # Neither categories nor a lone numeric column, such as a confidence, make faulty scenes a view.
        if view["width"] == 1 or ("categories" in view and "has no column of labels" not in str(scene_error)):
            raise
        return {"view": view}
    description = {"scenes": scenes}
    if scenes["inputs"][0].get("unread_columns"):
        with suppress(ComodalError):
            if (view := _describe_view(source, options))["width"] > 1:
                description["view"] = view
    return description


def _describe_view(source: ViewLike, options: JsonObject) -> JsonObject:
    from comodal.io.views.description import describe_view

    view_options = {name: value for name, value in options.items() if name in VIEW_READ_OPTION_NAMES}
    return describe_view(source, **view_options)


def _describe_scenes(sources: Sequence[TableLike], options: JsonObject) -> JsonObject:
    """Read the scenes a batch at a time, and return their inputs, their counts and the first few."""
    import polars as pl

    from comodal.io.scenes.reader import describe_scene_inputs, read_scenes

    totals = dict.fromkeys(["scenes", "scenes_with_labels", "scenes_with_texts", "texts"], 0)
    scene_counts = pl.DataFrame(schema={"labels": pl.String, "count": pl.Int64})
    first_scenes: list[JsonObject] = []
    for batch in read_scenes(*sources, **options):
        totals["scenes"] += batch.height
        totals["scenes_with_labels"] += int((batch["labels"].list.len() > 0).sum())
        totals["scenes_with_texts"] += int((batch["texts"].list.len() > 0).sum())
        totals["texts"] += int(batch["texts"].list.len().sum())
        labels = batch["labels"].list.unique().explode().drop_nulls()
        scene_counts = pl.concat([scene_counts, labels.value_counts()], how="vertical_relaxed")
        scene_counts = scene_counts.group_by("labels").sum()
        first_scenes += batch.head(_EXAMPLE_COUNT - len(first_scenes)).to_dicts()
    frequent_labels = scene_counts.sort("count", "labels", descending=[True, False]).head(_EXAMPLE_COUNT)
    return {
        "inputs": describe_scene_inputs(*sources, **options),
        **totals,
        "labels": scene_counts.height,
        "most_frequent_labels": dict(frequent_labels.iter_rows()),
        "first_scenes": first_scenes,
    }
