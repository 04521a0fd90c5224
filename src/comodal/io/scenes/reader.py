"""`read_scenes`: open the inputs, check them against the options, and group them into shards."""

from __future__ import annotations  # `inspect.signature` would evaluate the type-only imports

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import polars as pl

from comodal.data.columns import find_column
from comodal.data.scenes import SCENE_SCHEMA, Scenes, SceneShard
from comodal.errors import ComodalError, UnknownNameError
from comodal.io.options import SceneReadOptions
from comodal.io.scenes.base import HAS_LABELS, SceneInput
from comodal.io.scenes.join import SceneJoin
from comodal.io.scenes.jsonl import NativeFile
from comodal.io.scenes.registry import open_inputs
from comodal.io.scenes.shards import build_shards
from comodal.io.scenes.table import SceneTable, open_scene_table
from comodal.io.tables.frames import is_frame
from comodal.io.tables.nested_columns import find_nested_names
from comodal.outputs import StrPath
from comodal.progress import log
from comodal.storage import JsonObject

if TYPE_CHECKING:
    from narwhals.typing import IntoFrame


def read_scenes(*sources: StrPath | IntoFrame, **options: Any) -> Scenes:
    """Open scene files or a frame, to be read a batch at a time, as often as needed.

    Inputs that bring different things, such as labels and texts, join by id into one shard. Inputs that
    bring the same things are appended, a shard each.

    Args:
        sources: files, directories or globs of native JSON Lines, tables, Open Images, Localized
            Narratives, COCO, LVIS or YOLO. Or one pandas, polars or Arrow table, which is read as a file is.
        options: the fields of `SceneReadOptions`: `id_column`, `label_column`, `text_column`,
            `label_separator`, `names` and `min_confidence`.
    """
    read_options = SceneReadOptions(**options)
    paths = [source for source in sources if isinstance(source, str | os.PathLike)]
    if len(sources) == 1 and is_frame(sources[0]):
        return _read_frame(sources[0], read_options)
    if not paths or len(paths) < len(sources):
        raise ComodalError("pass one DataFrame, or paths of scene files as separate arguments")

    names_paths = (read_options.names,) if read_options.names else ()
    return Scenes(build_shards(open_scene_inputs(paths, read_options)), names_paths)


def open_scene_inputs(paths: Sequence[StrPath], options: SceneReadOptions) -> list[SceneInput]:
    """Open the inputs that `paths` refer to, and check them against `options` and each other."""
    inputs = adapt_inputs(open_inputs(paths, options))
    if not inputs:
        raise ComodalError(f"{options.names} has only class names; pass the files of labels or text too")
    for table in _select_inputs(inputs, SceneTable):
        table.log_columns()
    _check_options_apply(inputs, options)
    _check_join_ids(inputs)
    return inputs


def adapt_inputs(inputs: list[SceneInput]) -> list[SceneInput]:
    """Return `inputs`, with those replaced whose reading depends on what the others bring."""
    return _ignore_flag_columns(_convert_partial_native_files(inputs))


def describe_scene_inputs(*sources: StrPath | IntoFrame, **options: Any) -> list[JsonObject]:
    """Return the path, the format and the columns by use of each input that `read_scenes` would open."""
    read_options = SceneReadOptions(**options)
    if is_frame(sources[0]):
        return [SceneTable(open_scene_table(sources[0], read_options), read_options).describe()]
    paths = [source for source in sources if isinstance(source, str | os.PathLike)]
    return [scene_input.describe() for scene_input in open_inputs(paths, read_options)]


def _read_frame(frame: IntoFrame, options: SceneReadOptions) -> Scenes:
    arrow_metadata = frame.schema.metadata if hasattr(type(frame), "replace_schema_metadata") else None  # type: ignore[union-attr]
    table = SceneTable(
        open_scene_table(frame, options), options, metadata=(arrow_metadata or {}).get(b"huggingface")
    )
    table.log_columns()
    _check_options_apply([table], options)
    read_batches: Callable[[], Iterator[pl.DataFrame]]
    if not table.id_column:
        read_batches = table.read_rows
    elif _are_distinct(table.read_ids()):
        # With distinct ids, the join would only remove repeated labels, at several times the cost.
        read_batches = partial(table.read_rows, unique_labels=True)
    else:
        read_batches = SceneJoin([table], cache=True).read_batches
    return Scenes((SceneShard(read_batches),))


def _are_distinct(id_batches: Iterator[pl.Series]) -> bool:
    hashes = pl.concat([pl.Series(dtype=pl.UInt64), *(ids.hash() for ids in id_batches)])
    return hashes.n_unique() == len(hashes)


def _ignore_flag_columns(inputs: list[SceneInput]) -> list[SceneInput]:
    """Read no columns of 0 and 1 beside text as labels, if another input brings only labels."""
    tables = [
        table for table in _select_inputs(inputs, SceneTable) if table.is_complete and table.columns.one_hot
    ]
    if not tables or all(scene_input.content_flags != HAS_LABELS for scene_input in inputs):
        return inputs
    reopened: dict[SceneInput, SceneInput] = {
        table: SceneTable(table.table, table.options, allow_one_hot=False) for table in tables
    }
    return [reopened.get(scene_input, scene_input) for scene_input in inputs]


def _select_inputs[Input: SceneInput](inputs: Sequence[SceneInput], input_type: type[Input]) -> list[Input]:
    return [scene_input for scene_input in inputs if isinstance(scene_input, input_type)]


def _have_labels_and_texts(partial_tables: Sequence[SceneTable]) -> bool:
    """Return whether some of these tables have only labels, and others only text."""
    return len({table.content_flags for table in partial_tables}) > 1


def _convert_partial_native_files(inputs: list[SceneInput]) -> list[SceneInput]:
    """Replace native files of only labels or only texts by tables, if another input may complete them."""
    native_files = _select_inputs(inputs, NativeFile)
    tables: dict[SceneInput, SceneTable] = {file: file.table for file in native_files if file.table}
    if len(native_files) == len(inputs) and not _have_labels_and_texts(list(tables.values())):
        return inputs
    return [tables.get(scene_input, scene_input) for scene_input in inputs]


def _check_options_apply(inputs: Sequence[SceneInput], options: SceneReadOptions) -> None:
    """Raise UnknownNameError if no input has a column that `options` names. Warn if `names` is unused."""
    columns = [column for table in _select_inputs(inputs, SceneTable) for column in table.table.columns]
    if _select_inputs(inputs, NativeFile):
        columns += SCENE_SCHEMA.names()
    columns += find_nested_names(columns, options.columns)
    for requested in options.columns:
        if not any(find_column([column], [requested]) for column in columns):
            raise UnknownNameError("column", requested, dict.fromkeys(columns))
    if options.names and not any(scene_input.uses_names for scene_input in inputs):
        log.warning(f"{options.names} is not used: no input has labels that are numbers or codes")


def _check_join_ids(inputs: Sequence[SceneInput]) -> None:
    """Raise ComodalError if a table of only labels or only text should join another input, but has no ids."""
    tables = _select_inputs(inputs, SceneTable)
    native_files = _select_inputs(inputs, NativeFile)
    partial_tables = [table for table in tables if not table.is_complete]
    has_other_formats = len(tables) + len(native_files) < len(inputs)
    if has_other_formats or _have_labels_and_texts(partial_tables):
        for table in partial_tables:
            if not table.id_column:
                raise ComodalError(f"{table.path} has no id column to join by; name one with --id-column")
    elif partial_tables and native_files:
        log.warning(
            f"{native_files[0].path} holds whole scenes, so {partial_tables[0].path.name} does not join it"
        )
