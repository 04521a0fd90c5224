"""Scenes from Python dicts."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import date
from functools import partial
from itertools import batched, starmap
from numbers import Integral, Real
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

import msgspec
import polars as pl

from comodal.data.columns import ID_COLUMN_NAMES, TEXT_COLUMN_NAMES, find_column, find_similar_column
from comodal.data.scenes import (
    IMAGE_COLUMN,
    MAX_LABELS,
    MAX_TEXT_BYTES,
    MAX_TEXTS,
    SCENE_SCHEMA,
    Scenes,
    SceneShard,
    check_scene_limits,
)
from comodal.errors import ComodalError, UnknownNameError
from comodal.io.options import SceneReadOptions
from comodal.io.scenes.labels import LabelDecoder
from comodal.io.scenes.tabular.columns import FILE_COLUMN_NAMES, SCENE_LABEL_NAMES, ColumnFinder

_SCENES_PER_BATCH = 20_000
_SCHEMA_WITH_IMAGES = pl.Schema({**SCENE_SCHEMA, IMAGE_COLUMN: pl.String()})
# A scene of at most this many bytes of JSON cannot exceed a limit.
_MAX_UNCHECKED_BYTES = min(MAX_LABELS, MAX_TEXTS, MAX_TEXT_BYTES)
_EXAMPLE = "a scene is like {'labels': ['dog'], 'texts': ['A dog runs.']}"


class _RecordKeys(NamedTuple):
    """The keys of a dict that hold the fields of a scene."""

    id: str | None
    labels: list[str]
    texts: list[str]
    image: str | None


def read_records(data: object, options: SceneReadOptions, *, single_pass: bool = False) -> Scenes:
    """Convert a dict or an iterable of dicts to scenes, one a dict.

    The keys are those that `options` names, or the conventional column names; other keys are ignored.
    A string is one label or text, a number becomes its digits, and None, NaN and "" are dropped.
    With `single_pass` the iterable is streamed, so it takes no memory but can be read only once.
    """
    if not isinstance(data, Iterable):
        raise ComodalError(
            f"expected scenes as paths, dicts or a DataFrame, got {type(data).__name__}; {_EXAMPLE}"
        )
    if replace(options, id_column=None, label_column=None, text_column=None) != SceneReadOptions():
        raise ComodalError(
            "label_separator, names and min_confidence do not apply to dicts; pass a DataFrame"
        )
    batches = _RecordConverter(options).convert_records([data] if isinstance(data, Mapping) else data)
    return Scenes((SceneShard(partial(iter, batches if single_pass else list(batches))),))


class _RecordConverter:
    """Converts dicts to batches, and finds the fields once for each distinct tuple of keys."""

    def __init__(self, options: SceneReadOptions) -> None:
        self._options = options
        self._keys_by_layout: dict[tuple[object, ...], _RecordKeys] = {}
        self._has_binary_labels = False

    def convert_records(self, records: Iterable[object]) -> Iterator[pl.DataFrame]:
        documents = starmap(self._encode_record, enumerate(records))
        decoder = LabelDecoder(Path("the dicts"), tuple)
        for batch_index, chunk in enumerate(batched(documents, _SCENES_PER_BATCH, strict=False)):
            has_images = any(keys.image for keys in self._keys_by_layout.values())
            schema = _SCHEMA_WITH_IMAGES if has_images else SCENE_SCHEMA
            batch = pl.read_json(b"[" + b",".join(chunk) + b"]", schema=schema)
            if max(map(len, chunk)) > _MAX_UNCHECKED_BYTES:
                check_scene_limits(batch, partial(_describe_scene, batch_index * _SCENES_PER_BATCH))
            if self._has_binary_labels:
                batch = batch.with_columns(decoder.expand_multi_hot(batch["labels"]))
            yield batch
        self._check_options_applied()

    def _encode_record(self, scene_index: int, record: object) -> bytes:
        """Return one scene as JSON, which polars decodes several times as fast as it converts lists."""
        if not isinstance(record, dict | Mapping):  # `dict` is the faster test
            raise ComodalError(f"scene {scene_index} is a {type(record).__name__}, not a dict; {_EXAMPLE}")
        layout = tuple(record)
        if layout not in self._keys_by_layout:
            self._keys_by_layout[layout] = self._find_keys(layout, scene_index)
        keys = self._keys_by_layout[layout]
        try:
            scene_id = _convert_id(record[keys.id]) if keys.id else None
            stripped_labels = [label.strip() for key in keys.labels for label in _convert_field(record[key])]
            labels = list(filter(None, stripped_labels))
            if not scene_index:
                self._has_binary_labels = len(labels) > 1 and set(labels) <= {"0", "1"}
            texts = [text for key in keys.texts for text in _convert_field(record[key])]
            scene = {"id": scene_id, "labels": labels, "texts": texts}
            if keys.image:
                scene[IMAGE_COLUMN] = _convert_id(record[keys.image])
            return msgspec.json.encode(scene)
        except UnicodeEncodeError as error:
            raise ComodalError(f"scene {scene_index} holds a lone surrogate; remove it") from error
        except TypeError as error:
            raise ComodalError(f"scene {scene_index}: {error}; {_EXAMPLE}") from error

    def _find_keys(self, layout: tuple[object, ...], scene_index: int) -> _RecordKeys:
        finder = ColumnFinder([key for key in layout if isinstance(key, str)], f"scene {scene_index}")
        id_key, label_keys, text_keys = finder.claim_scene_columns(self._options)
        for field, key, names in (
            ("labels", label_keys, SCENE_LABEL_NAMES),
            ("texts", text_keys, TEXT_COLUMN_NAMES),
        ):
            if not key and (similar_key := find_similar_column(finder.unclaimed, names)):
                raise ComodalError(
                    f"scene {scene_index} has no {field!r}, but has {similar_key!r}; rename it"
                )
        if not (label_keys or text_keys):
            raise ComodalError(
                f"scene {scene_index} has neither 'labels' nor 'texts', only {list(layout)[:8]}; {_EXAMPLE}"
            )
        # Beside both native keys, `id` takes precedence over `image_id`, as in a native file.
        is_native = {"id", "labels", "texts"}.issubset(layout)
        id_key = id_key or finder.claim(["id"] if is_native else ID_COLUMN_NAMES)
        image_key = finder.claim(FILE_COLUMN_NAMES) if id_key and not is_native and finder.unclaimed else None
        return _RecordKeys(id_key, label_keys, text_keys, image_key)

    def _check_options_applied(self) -> None:
        """Raise UnknownNameError if no record had a key that the options name."""
        keys = dict.fromkeys(str(key) for layout in self._keys_by_layout for key in layout)
        for requested in self._options.columns:
            if keys and not any(find_column([key], [requested]) for key in keys):
                raise UnknownNameError("key", requested, keys)


def _describe_scene(first_scene_index: int, row_index: int) -> str:
    return f"scene {first_scene_index + row_index}"


def _convert_field(value: object) -> list[str]:
    """Convert a value, or a collection of values, to its non-empty strings."""
    if type(value) is list or (isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)):
        strings = [item if type(item) is str else convert_scalar(item) for item in value]
    else:
        strings = [convert_scalar(value)]
    return list(filter(None, strings))


def _convert_id(value: object) -> str | None:
    """Convert an id. An object of another type, such as a picture under the key `image`, is no id."""
    try:
        return convert_scalar(value)
    except TypeError:
        return str(value) if isinstance(value, os.PathLike | date | UUID | tuple) else None


def convert_scalar(value: object) -> str | None:
    """Convert one Python value as `data.ids.to_strings` converts a column, without trimming.

    Raises:
        TypeError: `value` is not a string, a number or a missing value.
    """
    if isinstance(value, str):
        return str.__str__(value)  # an exact `str`, also for NumPy's strings and enumerations
    if value is None or value is getattr(sys.modules.get("pandas"), "NA", None):
        return None
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"expected a string or a number, got {type(value).__name__}")
    if value != value:
        return None
    # pandas converts a column of integers to floats when one is missing.
    is_integer = isinstance(value, Integral) or float(value).is_integer()
    return str(int(value) if is_integer else value)  # type: ignore[call-overload]
