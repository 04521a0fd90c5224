"""The counting driver: split a stream of scenes into blocks, count them on every core, and sum them."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from copy import copy
from functools import partial, reduce
from itertools import chain

import numpy as np
import polars as pl

from comodal.concepts.counting.count_tables import (
    TABLE_NAMES,
    CountTable,
    CountTables,
    add_tables,
    count_stored_entries,
    get_empty_tables,
)
from comodal.concepts.counting.counts import CountingOptions, Counts
from comodal.concepts.counting.sources import RepeatFilter, identify_shard, select_new_shards
from comodal.concepts.counting.tokenizers import check_tokenizer_installed
from comodal.concepts.counting.windows import count_block
from comodal.data.scenes import SCENE_SCHEMA, measure_scenes
from comodal.errors import ComodalError
from comodal.io.inputs import ScenesLike, to_scenes
from comodal.lazy_mapping import LazyMapping
from comodal.progress import track_progress

# A block's cost is its bytes of text plus its label pairs. Counting takes 25 times as many bytes of memory.
_BLOCK_COST = 9_000_000
# Each label of a scene pairs with each of its words, so more labels than this multiply the text's cost.
_LABELS_PER_TEXT_COST = 8
MAX_LABELS_TIMES_BYTES = 20_000_000
_MAX_PENDING_BATCHES = 500
_THREAD_COUNT = min(pl.thread_pool_size(), 8)
# One pool a process, so that accumulators on the threads of a cluster worker share its cores and memory.
_POOL = ThreadPoolExecutor(_THREAD_COUNT)

# Called after each block, with a function that returns the sum of all finished blocks.
type BlockCallback = Callable[[Callable[[], CountTables]], None]


def update_counts(counts: Counts, scenes: ScenesLike, **read_options: object) -> Counts:
    """Return `counts` plus `scenes`, skipping the files and scenes that `counts` already holds."""
    history = counts.require_whole("an update").history
    shards = to_scenes(scenes, single_pass=True, **read_options).shards
    identified = [identify_shard(shard, history.legacy_sources) for shard in shards]
    new_shards, new_sources = select_new_shards(counts.sources, identified)
    repeat_filter = RepeatFilter(history)
    updated = count_batches(counts, chain.from_iterable(map(repeat_filter.filter_batches, new_shards)))
    repeat_filter.log_repeats()
    return Counts(counts.settings, updated.tables, counts.sources + new_sources, repeat_filter.history)


def count_batches(
    counts: Counts,
    batches: Iterable[pl.DataFrame],
    *,
    on_block: BlockCallback | None = None,
    show_progress: bool = True,
) -> Counts:
    """Return `counts` plus `batches`, which are frames of SCENE_SCHEMA. `counts` never changes.

    The final sum is deferred until a table is read, so many small calls cost as much as one large call.
    """
    check_tokenizer_installed(counts.settings.tokenizer)
    if isinstance(counts.tables, _PendingTables):
        accumulator = copy(counts.tables.accumulator)
    else:
        accumulator = Accumulator(counts.settings, counts.tables)
    with track_progress("counting", unit="scenes") if show_progress else nullcontext() as progress_bar:
        for row_count in accumulator.add_batches(batches):
            if progress_bar is not None:
                progress_bar.update(row_count)
            if on_block is not None:
                on_block(accumulator.sum_finished_blocks)
    return Counts(counts.settings, _PendingTables(accumulator), counts.sources)


class Accumulator:
    """A running total, which does not depend on the batching or the order of the scenes.

    Small batches are buffered until they fill a block, and partial sums are added only when of similar size,
    so one more scene does not cost a pass over the total. Attributes are immutable values, so a shallow copy
    is independent.
    """

    def __init__(self, options: CountingOptions, initial_tables: CountTables | None = None) -> None:
        self._options = options
        self._total = get_empty_tables() if initial_tables is None else initial_tables
        self._partial_sums: tuple[CountTables, ...] = ()
        self._pending_batches: tuple[pl.DataFrame, ...] = ()
        self._pending_cost = 0

    def add_batches(self, batches: Iterable[pl.DataFrame]) -> Iterator[int]:
        """Count the full blocks in `batches` on the thread pool, and yield each one's row count in order."""
        count = partial(count_block, options=self._options)
        for tables in _POOL.map(count, self._split_into_blocks(batches), buffersize=_THREAD_COUNT):
            self._push_partial_sum(tables)
            yield tables["scenes"]

    def sum_finished_blocks(self) -> CountTables:
        """Return the initial tables plus every finished block, without the pending batches."""
        while len(self._partial_sums) > 1:
            self._partial_sums = (*self._partial_sums[:-2], add_tables(*self._partial_sums[-2:]))
        self._total = reduce(add_tables, self._partial_sums, self._total)
        self._partial_sums = ()
        return self._total

    def compute_table(self, name: str) -> CountTable:
        """Count the pending batches, and return one table of the total."""
        flushed = copy(self)  # another thread may be reading the same graph
        if flushed._pending_batches:
            flushed._push_partial_sum(count_block(flushed._pop_pending_block(), self._options))
        total = flushed.sum_finished_blocks()
        vars(self).update(vars(flushed))
        return total[name]

    def _split_into_blocks(self, batches: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        for batch in batches:
            batch = batch.select(SCENE_SCHEMA.names()) if batch.width > len(SCENE_SCHEMA) else batch
            cumulative_costs = _estimate_scene_costs(batch).cumsum()
            start = start_cost = 0
            while start < batch.height:
                cost_limit = start_cost + _BLOCK_COST - self._pending_cost
                stop = min(int(cumulative_costs.searchsorted(cost_limit)) + 1, batch.height)
                stop_cost = int(cumulative_costs[stop - 1])
                self._pending_batches += (batch[start:stop],)
                self._pending_cost += stop_cost - start_cost
                start, start_cost = stop, stop_cost
                if self._pending_cost >= _BLOCK_COST or len(self._pending_batches) >= _MAX_PENDING_BATCHES:
                    yield self._pop_pending_block()

    def _pop_pending_block(self) -> pl.DataFrame:
        block = pl.concat(self._pending_batches)
        self._pending_batches, self._pending_cost = (), 0
        return block

    def _push_partial_sum(self, tables: CountTables) -> None:
        while self._partial_sums:
            if count_stored_entries(self._partial_sums[-1]) > 2 * count_stored_entries(tables):
                break
            tables = add_tables(self._partial_sums[-1], tables)
            self._partial_sums = self._partial_sums[:-1]
        self._partial_sums += (tables,)


class _PendingTables(LazyMapping[CountTable]):
    """The tables of an accumulator, which are summed when the first of them is read."""

    def __init__(self, accumulator: Accumulator) -> None:
        super().__init__(TABLE_NAMES, accumulator.compute_table)
        self.accumulator = accumulator


def _estimate_scene_costs(batch: pl.DataFrame) -> np.ndarray:
    """Return each scene's cost in the units of _BLOCK_COST, shape (scenes,). Refuse an excessive one."""
    label_counts, text_counts, text_bytes = measure_scenes(batch)
    for index in np.flatnonzero(label_counts * text_bytes > MAX_LABELS_TIMES_BYTES).tolist():
        scene_id, label_count = batch["id"][index], batch["labels"][index].n_unique()
        if label_count * int(text_bytes[index]) > MAX_LABELS_TIMES_BYTES:
            raise ComodalError(
                f"{'a scene' if scene_id is None else f'scene {scene_id!r}'} has {label_count:,} labels and "
                f"{text_bytes[index]:,} bytes of text, and their product may be {MAX_LABELS_TIMES_BYTES:,}; "
                "split the scene"
            )
    text_costs = text_bytes * np.maximum(label_counts, _LABELS_PER_TEXT_COST) // _LABELS_PER_TEXT_COST
    return text_costs + (label_counts + 1) * (label_counts // 2 + text_counts) + 8
