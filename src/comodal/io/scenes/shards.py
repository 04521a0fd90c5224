"""Deciding which inputs join, and which are appended as separate shards.

Ids join inputs that bring different things, such as labels and texts. Inputs that bring the same things,
such as a training and a test split, are appended, whatever their ids.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import polars as pl

from comodal.data.scenes import SceneShard
from comodal.io.scenes.base import HAS_LABELS, HAS_TEXTS, SceneInput
from comodal.io.scenes.join import SceneJoin
from comodal.io.scenes.jsonl import NativeFile
from comodal.io.scenes.table import SceneTable
from comodal.io.scenes.tabular.ids import is_continuation
from comodal.progress import log
from comodal.storage import SourceFile

type InputGroup = list[SceneInput]


def build_shards(inputs: Sequence[SceneInput]) -> tuple[SceneShard, ...]:
    groups, root = group_inputs(inputs), find_root(inputs)
    return tuple(build_shard(group, root, cache=len(groups) == 1) for group in groups)


def find_root(inputs: Sequence[SceneInput]) -> Path:
    """Return the directory that the names of shards are relative to."""
    return Path(os.path.commonpath([scene_input.path.parent for scene_input in inputs]))


def group_inputs(inputs: Sequence[SceneInput]) -> list[InputGroup]:
    """Return each shard's inputs, in input order. Inputs that join take the position of their first."""
    root = find_root(inputs)
    joinable_inputs = list(filter(is_joinable, inputs))
    groups = [[scene_input] for scene_input in inputs if not is_joinable(scene_input)]
    if len(joinable_inputs) > 1:
        groups += [group for job in _split_jobs(joinable_inputs, root) for group in _group_job(job)]
    elif joinable_inputs:
        groups.append(joinable_inputs)
    return sorted(groups, key=lambda group: inputs.index(group[0]))


def build_shard(group: InputGroup, root: Path, *, cache: bool) -> SceneShard:
    first = group[0]
    name = first.path.relative_to(root).as_posix().encode(errors="replace").decode()
    paths = tuple(path for scene_input in group for path in scene_input.paths)
    if is_joinable(first):
        join = SceneJoin(group, cache=cache)
        return SceneShard(join.read_batches, join.describe_sources, name, paths)
    read_batches = first.read_rows if isinstance(first, SceneTable) else first.read_batches
    return SceneShard(read_batches, partial(_describe_source, first), name, paths)


def _describe_source(scene_input: SceneInput) -> tuple[SourceFile, ...]:
    return (scene_input.hash_content(),)


def is_joinable(scene_input: SceneInput) -> bool:
    if isinstance(scene_input, SceneTable):
        return scene_input.id_column is not None
    return not isinstance(scene_input, NativeFile)


def _split_jobs(inputs: InputGroup, root: Path) -> list[InputGroup]:
    """Split by subdirectory of `root`, if each has both labels and text. Two jobs often reuse ids."""
    jobs: dict[tuple[str, ...], InputGroup] = defaultdict(list)
    for scene_input in inputs:
        jobs[scene_input.path.parent.relative_to(root).parts[:1]].append(scene_input)
    if len(jobs) > 1 and all(map(_have_labels_and_texts, jobs.values())):
        return list(jobs.values())
    return [inputs]


def _have_labels_and_texts(inputs: InputGroup) -> bool:
    return all(
        any(scene_input.content_flags & flag for scene_input in inputs) for flag in (HAS_LABELS, HAS_TEXTS)
    )


def _group_job(inputs: InputGroup) -> list[InputGroup]:
    """Return one group if the inputs bring different things, and otherwise one group for each."""
    splits = [scene_input for scene_input in inputs if _is_unlabelled_split(scene_input, inputs)]
    inputs = [scene_input for scene_input in inputs if scene_input not in splits]
    are_appended = len(inputs) > 1 and len({scene_input.content_flags for scene_input in inputs}) == 1
    return [*(_group_appended_inputs(inputs) if are_appended else [inputs]), *([split] for split in splits)]


def _is_unlabelled_split(table: SceneInput, inputs: InputGroup) -> bool:
    """Return whether `table` is like a competition's test.csv: another table without its labels.

    Its ids must be numbers. Other ids, such as file names, mean that it adds texts to that table.
    """
    if not isinstance(table, SceneTable) or table.content_flags != HAS_TEXTS:
        return False
    for other in inputs:
        if isinstance(other, SceneTable) and other.is_complete:
            label_columns = {*other.columns.labels, *other.columns.one_hot}
            if set(other.table.columns) - label_columns == set(table.table.columns):
                ids = next(table.read_ids(), None)
                if ids is not None and ids.str.contains("^[0-9]+$").all():
                    log.warning(
                        f"{table.path.name} is appended as an unlabelled split of {other.path.name}; "
                        "to join it by id instead, rename its text column to 'texts'"
                    )
                    return True
    return False


def _group_appended_inputs(inputs: InputGroup) -> list[InputGroup]:
    """Return a group for each input, except that a table stays with one whose last scene it continues."""
    groups: list[InputGroup] = []
    previous_ids, previous_row_count = pl.Series(dtype=pl.UInt64), 0
    for scene_input in inputs:
        batches = scene_input.read_ids() if isinstance(scene_input, SceneTable) else ()
        row_hashes = pl.concat([pl.Series(dtype=pl.UInt64), *(ids.hash() for ids in batches)])
        ids = row_hashes.unique(maintain_order=True)
        if is_continuation(previous_ids, ids, previous_row_count + len(row_hashes)):
            groups[-1].append(scene_input)
        else:
            groups.append([scene_input])
            if shared_count := ids.is_in(previous_ids.implode()).sum():
                log.info(
                    f"{groups[-2][-1].path.name} and {scene_input.path.name} share {shared_count:,} ids; "
                    "both bring the same columns, so their scenes are appended and not joined"
                )
        previous_ids, previous_row_count = ids, len(row_hashes)
    return groups
