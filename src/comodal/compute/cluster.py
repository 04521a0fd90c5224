"""Map a function over tasks and merge the results, on this machine's threads or on a Dask cluster."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from functools import reduce
from threading import Thread
from typing import TYPE_CHECKING, Protocol

from comodal.compute.threads import map_in_threads
from comodal.errors import ComodalError, import_optional
from comodal.progress import log, track_progress

if TYPE_CHECKING:
    import distributed
    from distributed import Client

# A scheduler's address, or a client that is already connected.
type Scheduler = str | Client
type Merge[Output] = Callable[[Output, Output], Output]

_CONNECT_TIMEOUT_SECONDS = 3
_DASK_TRIM_THRESHOLD = "65536"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


class MapReduce(Protocol):
    """Computes `functools.reduce(merge, map(function, tasks))` somewhere."""

    def __call__[Task, Output](
        self, function: Callable[[Task], Output], tasks: Sequence[Task], merge: Merge[Output], /
    ) -> Output: ...


def map_reduce_locally[Task, Output](
    function: Callable[[Task], Output], tasks: Sequence[Task], merge: Merge[Output]
) -> Output:
    """The `MapReduce` of this machine's threads."""
    if len(tasks) == 1:
        return function(tasks[0])
    outputs = map_in_threads(function, tasks)
    return reduce(merge, track_progress("Reading vectors", outputs, total=len(tasks), unit="blocks"))


@contextmanager
def connect_client(scheduler: Scheduler) -> Iterator[Client]:
    """Yield a client for a scheduler's address, and close it afterwards. An open client stays open."""
    distributed = import_optional("distributed", "cluster")
    if isinstance(scheduler, distributed.Client):
        yield scheduler
        return
    if not (isinstance(scheduler, str) and scheduler):
        raise ComodalError(f"expected a scheduler's address or a distributed.Client, got {scheduler!r}")
    connection: Future[Client] = Future()

    def connect() -> None:
        try:
            client = distributed.Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
            connection.set_result(client)
        except Exception as error:
            connection.set_exception(error)

    # Dask's own timeout does not cover a port that accepts the connection and then sends nothing.
    Thread(target=connect, daemon=True).start()
    try:
        client = connection.result(timeout=3 * _CONNECT_TIMEOUT_SECONDS)
    except Exception as error:
        raise ComodalError(
            f"no Dask scheduler answers at {scheduler}; start one, and give its address as tcp://HOST:PORT"
        ) from error
    with client:
        yield client


def count_task_slots(client: Client) -> int:
    """Return how many tasks the cluster runs at once."""
    return sum(client.nthreads().values())


def map_reduce_on_cluster[Task, Output](
    scheduler: Scheduler,
    function: Callable[[Task], Output],
    tasks: Iterable[Task],
    merge: Merge[Output],
    *,
    description: str = "working",
) -> Output:
    """The `MapReduce` of a cluster's workers. A worker's exception is raised here.

    Adjacent results merge in a fixed binary tree, so `merge` need only be associative. Neither function may
    mutate its arguments, because the work of a worker that dies is recomputed from them.
    """
    distributed = import_optional("distributed", "cluster")
    with connect_client(scheduler) as client:
        if not count_task_slots(client):
            log.warning("the cluster has no worker yet; waiting for one")
        pending = distributed.as_completed(loop=client.loop)
        try:
            root = _submit_tree(client, pending, function, list(tasks), merge)
            for future in track_progress(description, pending, total=pending.count(), unit="tasks"):
                if future.status in ("error", "cancelled"):
                    future.result()
            return root.result()
        except distributed.KilledWorker as error:
            raise ComodalError(
                "one task killed several workers; give the workers more memory, or use smaller shards"
            ) from error
        except (CancelledError, distributed.comm.CommClosedError) as error:
            raise ComodalError("lost the connection to the scheduler; start it and run again") from error
        except ModuleNotFoundError as error:
            raise ComodalError(f"a worker lacks {error.name}; install the same comodal on all") from error
        finally:
            pending.clear()


def _submit_tree[Task, Output](
    client: Client,
    pending: distributed.as_completed,
    function: Callable[[Task], Output],
    tasks: list[Task],
    merge: Merge[Output],
) -> distributed.Future:
    """Submit the tasks and their merges, and return the root's future.

    Only `pending` references the other futures, so Dask frees each result once it is merged.
    """
    if not tasks:
        raise ComodalError("there is nothing for the cluster to do; give at least one input")
    if len(tasks) == 1:
        future = client.submit(_BoundTask(function, tasks[0]), pure=False)
    else:
        half = len(tasks) // 2
        left = _submit_tree(client, pending, function, tasks[:half], merge)
        right = _submit_tree(client, pending, function, tasks[half:], merge)
        # Merges have priority, so that results do not accumulate on the workers.
        future = client.submit(merge, left, right, pure=False, priority=1)
    pending.add(future)
    return future


class _BoundTask[Task, Output]:
    """A function with its argument. Dask would search a plain argument for keys, and rebuild containers."""

    def __init__(self, function: Callable[[Task], Output], task: Task) -> None:
        self.function, self.task = function, task

    def __call__(self) -> Output:
        _restore_malloc_thresholds()
        return self.function(self.task)


def _restore_malloc_thresholds() -> None:
    """Undo Dask's default glibc thresholds on a worker, unless its owner set others.

    They return every freed array to the system, and faulting the pages in again makes work on large
    temporary arrays 1.5 times as slow.
    """
    if os.environ.get("MALLOC_TRIM_THRESHOLD_") == _DASK_TRIM_THRESHOLD and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
