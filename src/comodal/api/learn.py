"""Learn a graph into a file: locked against other writers, resumable, and optionally on a cluster."""

from __future__ import annotations  # `inspect.signature` would evaluate the type-only imports

import operator
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial, reduce
from itertools import batched, chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from comodal.api.checkpoints import Checkpoint
from comodal.compute.arrays import release_free_memory
from comodal.compute.cluster import connect_client, count_task_slots, map_reduce_on_cluster
from comodal.concepts.counting.accumulator import count_batches
from comodal.concepts.counting.count_tables import CountTables, add_tables, get_empty_tables, subtract_tables
from comodal.concepts.counting.counts import CountingOptions, Counts
from comodal.concepts.counting.history import SceneHashes, concatenate_hashes, hash_scenes
from comodal.concepts.counting.sample import SceneSample, merge_samples
from comodal.concepts.counting.sources import (
    IdentifiedShard,
    RepeatFilter,
    hash_shard,
    identify_shard,
    select_new_shards,
)
from comodal.concepts.graph import ConceptGraph
from comodal.concepts.serialization import save_graph
from comodal.data.scenes import SceneShard, skip_rows
from comodal.errors import ComodalError, check_minimum
from comodal.io.inputs import ScenesLike, to_scenes
from comodal.outputs import StrPath, to_output
from comodal.progress import log, track_progress
from comodal.storage import SourceFile, lock_model

if TYPE_CHECKING:
    from distributed import Client

# A cluster counts in rounds, with a checkpoint between them. Long rounds leave few workers idle.
_SHARDS_PER_SLOT = 8

# The summed counts of consecutive shards, the hashes of each, and a sample of their scenes.
type _TaskResult = tuple[CountTables, list[SceneHashes], SceneSample | None]


def learn(
    scenes: ScenesLike,
    output: StrPath,
    *,
    update: bool = False,
    force: bool = False,
    window: int | None = None,
    phrases: bool | None = None,
    tagger: bool = True,
    tokenizer: str | None = None,
    scheduler: str | Client | None = None,
    checkpoint_every: float = 30,
    **read_options: object,
) -> ConceptGraph:
    """Count scenes into the graph file `output`, and return the graph.

    Args:
        scenes: A path, a list of paths, a frame, a dict, an iterable of dicts or `read_scenes(...)`.
        output: The graph file. It is replaced atomically, together with its state file `output`.state.
        update: Add to `output` if it exists, with its settings, skipping the scenes that it has counted.
        force: Replace `output` if it exists.
        window: Words in a window; 10 for a new graph.
        phrases: Whether to count adjacent word pairs; True for a new graph.
        tagger: Train a classifier for `tag`, on a sample of scenes that the state keeps. A graph that was
            learned without one gets none from an update, and False removes an updated graph's.
        tokenizer: "default", "nltk", or "legacy", which was the default of format 1.
        scheduler: A Dask scheduler's address, or a `distributed.Client`, whose workers read the files.
        checkpoint_every: Seconds between checkpoints, from which the same call resumes.
        read_options: The keywords of `read_scenes`, such as `label_column`.
    """
    if update and force:
        raise ComodalError("update adds to a graph and force replaces it; choose one")
    check_minimum("checkpoint_every", checkpoint_every, 0)
    settings = {"window": window, "phrases": phrases, "tokenizer": tokenizer}
    overrides: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    counts = Counts.empty(CountingOptions(**overrides), tagger=tagger)
    shards = to_scenes(scenes, single_pass=scheduler is None, **read_options).shards
    output = to_output(output, scenes, read_options, force=force)
    path = Path(output).resolve()
    if path.is_dir():
        raise ComodalError(f"{output} is a directory; give a file name")
    with lock_model(output), nullcontext() if scheduler is None else connect_client(scheduler) as client:
        is_update = update and path.exists()
        if is_update:
            counts = Counts.load(output).require_whole("an update")
            _check_same_settings(output, counts.settings, counts.settings.apply_overrides(**overrides))
        else:
            output.check_unused("--update to add to it, --force to replace it")
        identified = _identify_shards(shards, counts.history.legacy_sources, client)
        new_shards, new_sources = select_new_shards(counts.sources, identified)
        checkpoint = Checkpoint(path, counts, new_shards, checkpoint_every)
        repeat_filter = RepeatFilter(counts.history if tagger else replace(counts.history, sample=None))
        count = _count_locally if client is None else partial(_count_on_cluster, client)
        new_tables = count(counts.settings, new_shards, repeat_filter, checkpoint)
        repeat_filter.log_repeats()
        if new_tables["scenes"]:
            tables = add_tables(counts.tables, new_tables)
            counts = Counts(counts.settings, tables, counts.sources + new_sources, repeat_filter.history)
            release_free_memory()  # saving trains the tagger on other threads than those that counted
            save_graph(counts, output)
        elif not is_update:
            raise ComodalError("the input holds no scene, so there is nothing to learn; check the files")
        checkpoint.delete_files()
    _log_summary(output, counts, new_tables["scenes"])
    return ConceptGraph.from_counts(counts)


def _check_same_settings(output: StrPath, stored: CountingOptions, requested: CountingOptions) -> None:
    if differences := stored.describe_differences(requested):
        raise ComodalError(
            f"{output} was learned with other settings ({differences}); omit them to use the stored ones"
        )


def _identify_shards(
    shards: Sequence[SceneShard], legacy_sources: Sequence[SourceFile], client: Client | None
) -> list[IdentifiedShard]:
    """Hash each shard's files on the machines that will read them."""
    if client is None or not shards:
        tracked_shards = track_progress("checking", shards, unit="files")
        return [identify_shard(shard, legacy_sources) for shard in tracked_shards]
    identify = partial(_identify_on_worker, legacy_sources)
    results = map_reduce_on_cluster(client, identify, shards, operator.add, description="checking")
    return [IdentifiedShard(shard, *result) for shard, result in zip(shards, results, strict=True)]


def _identify_on_worker(
    legacy_sources: Sequence[SourceFile], shard: SceneShard
) -> list[tuple[tuple[SourceFile, ...], int]]:
    return [identify_shard(shard, legacy_sources)[1:]]


def _count_locally(
    options: CountingOptions,
    shards: Sequence[IdentifiedShard],
    repeat_filter: RepeatFilter,
    checkpoint: Checkpoint,
) -> CountTables:
    initial = Counts(options, checkpoint.initial_tables)
    read_new_scenes = partial(chain.from_iterable, map(repeat_filter.filter_batches, shards))
    batches = skip_rows(read_new_scenes, initial.scenes)
    return dict(count_batches(initial, batches, on_block=checkpoint.save_if_due).tables)


def _count_on_cluster(
    client: Client,
    options: CountingOptions,
    shards: Sequence[IdentifiedShard],
    repeat_filter: RepeatFilter,
    checkpoint: Checkpoint,
) -> CountTables:
    """Count whole shards, and then subtract their repeats, so that a shard without any is read only once."""
    worker_count = len(client.nthreads())
    if 0 < len(shards) < worker_count:
        log.info(
            f"only {len(shards)} of {worker_count} workers will have a shard; more files would use them all"
        )
    run_tasks = partial(map_reduce_on_cluster, client)
    total = checkpoint.initial_tables
    restored_count = total["scenes"]
    has_tagger = repeat_filter.history.sample is not None
    round_size = _SHARDS_PER_SLOT * max(count_task_slots(client), 1)
    for round_index, round_shards in enumerate(batched(shards, round_size, strict=False)):
        if round_index:
            checkpoint.save_if_due(partial(dict, total))
        # While a run resumes, its shards are only hashed, and the missing scenes are then added.
        is_resuming = restored_count > 0
        task = _hash_on_worker if is_resuming else partial(_count_on_worker, options, has_tagger)
        description = "checking" if is_resuming else "counting"
        tables, shard_hashes, sample = run_tasks(
            task, [shard.shard for shard in round_shards], _merge_results, description=description
        )
        corrections, new_rows = [], []
        for shard, hashes in zip(round_shards, shard_hashes, strict=True):
            is_new = repeat_filter.mask_new_scenes(shard, hashes)
            new_rows.append((shard.shard, is_new.copy()))
            restored_rows = np.flatnonzero(is_new)[:restored_count]
            is_new[restored_rows] = False
            restored_count -= len(restored_rows)
            if (mask := is_new if is_resuming else ~is_new).any():
                corrections.append((shard.shard, mask))
        if corrections:
            count_rows = partial(_count_rows_on_worker, options)
            correction = run_tasks(count_rows, corrections, add_tables, description="counting")
            tables = correction if is_resuming else subtract_tables(tables, correction)
        if has_tagger and (corrections or is_resuming):  # repeats cannot be subtracted from a sample
            sample = run_tasks(_sample_rows_on_worker, new_rows, SceneSample.merge, description="sampling")
        history = repeat_filter.history
        repeat_filter.history = replace(history, sample=merge_samples(history.sample, sample))
        total = add_tables(total, tables)
    return total


def _hash_on_worker(shard: SceneShard) -> _TaskResult:
    return get_empty_tables(), [hash_shard(shard)], None


def _count_on_worker(options: CountingOptions, has_tagger: bool, shard: SceneShard) -> _TaskResult:
    parts: list[SceneHashes] = []
    sample = SceneSample() if has_tagger else None

    def read_batches() -> Iterator[pl.DataFrame]:
        nonlocal sample
        for batch in shard.batches():
            parts.append(hash_scenes(batch))
            sample = sample and sample.add_batch(batch)
            yield batch

    tables = dict(count_batches(Counts.empty(options), read_batches(), show_progress=False).tables)
    return tables, [concatenate_hashes(parts)], sample and sample.flush()


def _merge_results(left: _TaskResult, right: _TaskResult) -> _TaskResult:
    return add_tables(left[0], right[0]), left[1] + right[1], merge_samples(left[2], right[2])


def _read_rows(shard: SceneShard, mask: np.ndarray) -> Iterator[pl.DataFrame]:
    """Yield the scenes that `mask` selects. Lines that were appended since the mask was made are ignored."""
    for batch in shard.batches():
        yield batch[np.flatnonzero(mask[: batch.height])]
        mask = mask[batch.height :]


def _count_rows_on_worker(options: CountingOptions, task: tuple[SceneShard, np.ndarray]) -> CountTables:
    return dict(count_batches(Counts.empty(options), _read_rows(*task), show_progress=False).tables)


def _sample_rows_on_worker(task: tuple[SceneShard, np.ndarray]) -> SceneSample:
    return reduce(SceneSample.add_batch, _read_rows(*task), SceneSample()).flush()


def _log_summary(output: StrPath, counts: Counts, new_scene_count: int) -> None:
    outcome = f"learned {new_scene_count:,} scenes" if new_scene_count else "nothing is new"
    log.info(
        f"{outcome}; {output} holds {counts.scenes:,} scenes, {counts.texts:,} texts, "
        f"{len(counts.labels):,} labels and {len(counts.words):,} words"
    )
    if not counts.label_texts.any():
        log.warning(
            "no scene has both a label and text yet, so this graph can name nothing; "
            "select a table's columns with --label-column and --text-column"
        )
