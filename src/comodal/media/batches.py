"""Running a network over many items: prefetching on threads, skipping unreadable files, and resuming."""

import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import batched
from pathlib import Path

from comodal.errors import ComodalError
from comodal.media.hub import suppress_library_output
from comodal.media.network import Network, UnreadableFileError
from comodal.media.queries import MediaItem
from comodal.outputs import StrPath
from comodal.progress import log, track_progress

_MAX_THREADS = 8


class ResumeCache:
    """One network's serialized results by content hash, in SQLite, so that each batch survives a crash."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._network = ""
        database.executescript(
            "pragma journal_mode = wal; pragma synchronous = normal;"
            "create table if not exists results (key integer primary key, network text, result blob)"
        )

    def __getitem__(self, key: int) -> bytes:
        return self._database.execute("select result from results where key = ?", (key,)).fetchone()[0]

    def select_network(self, network: str) -> None:
        """Keep only the results of `network`, which is any string that identifies it."""
        self._network = network
        with self._database:
            self._database.execute("delete from results where network != ?", (network,))

    def read_keys(self) -> set[int]:
        return {key for (key,) in self._database.execute("select key from results")}

    def update(self, results: dict[int, bytes]) -> None:
        rows = [(key, self._network, result) for key, result in results.items()]
        with self._database:
            self._database.executemany("replace into results values (?, ?, ?)", rows)


@contextmanager
def open_resume_cache(output: StrPath | None) -> Iterator[ResumeCache]:
    """Open the cache file beside `output`, and delete it on success. Without `output` it is temporary."""
    path = None if output is None else Path(output).with_name(f".{Path(output).name}.resume")
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
    should_delete = False
    try:
        with closing(sqlite3.connect(path or "")) as database:
            cache = ResumeCache(database)
            try:
                yield cache
            except ComodalError:
                should_delete = not cache.read_keys()
                raise
        should_delete = True
    except sqlite3.Error as error:
        raise ComodalError(
            f"cannot save progress in {path}: {error}; free some space, or delete it"
        ) from error
    finally:
        if path is not None and should_delete:
            path.unlink(missing_ok=True)


def run_network[Input, Output](network: Network[Input, Output], items: Sequence[MediaItem]) -> list[Output]:
    """Return every item's output. An unreadable item raises ComodalError."""
    outputs: list[Output] = []
    with suppress_library_output():
        for batch in _run_batches(network, items):
            for item, result in batch:
                if isinstance(result, Exception):
                    name = item if isinstance(item, str) else f"query {len(outputs)}"
                    raise ComodalError(f"cannot read {name} as {network.modality}: {result}")
                outputs.append(result)
    return outputs


def run_network_cached[Input, Output](
    network: Network[Input, Output],
    items_by_hash: Mapping[int, str],
    cache: ResumeCache,
    serialize: Callable[[Output], bytes],
) -> dict[int, str]:
    """Store the outputs that `cache` lacks, by content hash. Return the unreadable items' causes by hash."""
    cache.select_network(
        " ".join(str(network.identity.get(key)) for key in ("fingerprint", "role", "layers"))
    )
    cached_hashes = cache.read_keys()
    pending = {item: key for key, item in items_by_hash.items() if key not in cached_hashes}
    if done_count := len(items_by_hash) - len(pending):
        log.info(f"resuming: {done_count:,} of {len(items_by_hash):,} are already done")
    errors = {}
    progress_bar = track_progress(network.identity["model"], total=len(pending), unit="items")
    with suppress_library_output(), progress_bar:
        for batch in _run_batches(network, network.sort_items(list(pending))):
            results = {}
            for item, result in batch:
                if isinstance(result, Exception):
                    errors[pending[item]] = str(result)
                else:
                    results[pending[item]] = serialize(result)
            cache.update(results)
            progress_bar.update(len(batch))
    return errors


def _run_batches[Item: MediaItem, Input, Output](
    network: Network[Input, Output], items: Sequence[Item]
) -> Iterator[list[tuple[Item, Output | Exception]]]:
    """Yield batches of (item, output or error). Threads decode the next batch of files while one runs."""

    def preprocess_item(item: Item) -> tuple[Item, Input | Exception]:
        try:
            with network.translate_model_errors():
                return item, network.preprocess(item)
        except UnreadableFileError as error:
            return item, error

    with ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_THREADS)) as pool:
        if network.modality == "text":
            decoded: Iterator[tuple[Item, Input | Exception]] = map(preprocess_item, items)
        else:
            decoded = pool.map(preprocess_item, items, buffersize=network.batch_size)
        for batch in batched(decoded, network.batch_size, strict=False):
            inputs = [value for _, value in batch if not isinstance(value, Exception)]
            outputs = iter(network.run_batch(inputs) if inputs else ())
            yield [(item, value if isinstance(value, Exception) else next(outputs)) for item, value in batch]
