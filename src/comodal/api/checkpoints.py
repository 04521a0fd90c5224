"""The partial counts of a `learn` run, stored beside its output so that the same command can resume."""

import glob
import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path

import xxhash

from comodal import __version__
from comodal.concepts.counting.count_tables import CountTables, get_empty_tables, pack_tables, unpack_tables
from comodal.concepts.counting.counts import Counts
from comodal.concepts.counting.sources import IdentifiedShard
from comodal.errors import ComodalError
from comodal.progress import log
from comodal.storage import ModelFile, write_arrays

_MAX_SAVE_TIME_FRACTION = 0.1


class Checkpoint:
    """The counts of the first new scenes of one run.

    Use it only while holding the lock of `output`. It never includes the graph that is being updated. It
    holds no content hash, so a resumed run reads and hashes those scenes again, but does not count them.

    Attributes:
        initial_tables: the counts that an interrupted attempt at the same run saved, or empty tables.
    """

    def __init__(
        self, output: Path, counts: Counts, shards: Sequence[IdentifiedShard], interval_seconds: float
    ) -> None:
        self.path = output.with_name(f".{output.name}.checkpoint")
        self.initial_tables = get_empty_tables()
        self._interval_seconds = interval_seconds
        self._next_save_time = time.monotonic() + interval_seconds
        # A shard's reader holds its options, such as the selected columns, which also determine the counts.
        readers = [(shard.shard.batches, repr(shard.sources)) for shard in shards]
        # The graph's history determines which scenes are new.
        self._run_inputs = (__version__, repr(counts.settings), repr(counts.sources), readers)
        self._history = counts.history
        # In-memory scenes have no file hash, so a later run could not recognize them.
        self._is_enabled = all(shard.sources for shard in shards)
        if self._is_enabled and self.path.exists():
            self._restore()

    @cached_property
    def _run_hash(self) -> str:
        hasher = xxhash.xxh3_128(pickle.dumps(self._run_inputs))
        hasher.update(self._history.keys.to_array().data)
        return hasher.hexdigest()

    def _restore(self) -> None:
        try:
            with closing(ModelFile(self.path, "checkpoint")) as file:
                if file.meta["run"] != self._run_hash:
                    log.info("ignoring the checkpoint: its inputs or settings differ")
                    return
                self.initial_tables = dict(unpack_tables(file))
        except ComodalError:
            log.warning("ignoring the checkpoint: it is damaged")
            return
        log.info(f"resuming from a checkpoint, after {self.initial_tables['scenes']:,} scenes")

    def save_if_due(self, compute_tables: Callable[[], CountTables]) -> None:
        """Save the result of `compute_tables`, which must be the counts of the run's first new scenes."""
        start_time = time.monotonic()
        if not self._is_enabled or start_time < self._next_save_time:
            return
        meta = {"run": self._run_hash}
        write_arrays(self.path, "checkpoint", meta, pack_tables(compute_tables()), private=True)
        end_time = time.monotonic()
        min_interval = (end_time - start_time) / _MAX_SAVE_TIME_FRACTION if self._interval_seconds else 0
        self._next_save_time = end_time + max(self._interval_seconds, min_interval)

    def delete_files(self) -> None:
        for path in (self.path, *self.path.parent.glob(f".{glob.escape(self.path.name)}.*.partial")):
            path.unlink(missing_ok=True)
