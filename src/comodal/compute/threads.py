"""Parallelism from one thread pool, with BLAS limited to a single thread.

BLAS's own threads spin while they wait for each other. When another process occupies a core, each of a fit's
thousands of calls then waits for the scheduler. The pool's threads block instead, and they also run the
reading, scaling and ranking around the products.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from functools import partial
from operator import call
from typing import cast

# This bounds the memory of the tasks in progress.
_MAX_CONCURRENT_TASKS = 8


class _SharedPool:
    """The process's pool. BLAS has one limit a process, so all concurrent and nested callers share this."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.user_count = 0
        self.thread_count = 1
        self.executor: ThreadPoolExecutor | None = None
        self.exit_stack = ExitStack()

    def start(self, max_tasks: int | None) -> None:
        from threadpoolctl import ThreadpoolController

        blas = ThreadpoolController().select(user_api="blas")
        # BLAS's count reflects OMP_NUM_THREADS and the like. threadpoolctl cannot see Apple's Accelerate.
        blas_counts = [library["num_threads"] for library in blas.info()]
        self.thread_count = min(blas_counts, default=os.process_cpu_count() or 1)
        blas_limit = max(self.thread_count // (max_tasks or self.thread_count), 1)
        self.exit_stack.enter_context(blas.limit(limits=blas_limit))
        self.executor = ThreadPoolExecutor(self.thread_count)
        self.exit_stack.callback(self.executor.shutdown, wait=False)

    def stop(self) -> None:
        self.thread_count, self.executor = 1, None
        self.exit_stack.close()


_POOL = _SharedPool()


@contextmanager
def limit_blas_threads(max_tasks: int | None = None) -> Iterator[None]:
    """Move BLAS's threads to the pool of `map_in_threads`. This is re-entrant, and also a decorator.

    With `max_tasks`, BLAS keeps the threads that this many concurrent tasks would leave idle.
    """
    with _POOL.lock:
        if not _POOL.user_count:
            _POOL.start(max_tasks)
        _POOL.user_count += 1
    try:
        yield
    finally:
        with _POOL.lock:
            _POOL.user_count -= 1
            if not _POOL.user_count:
                _POOL.stop()


def get_thread_count() -> int:
    """Return the pool's size, which is 1 outside `limit_blas_threads`."""
    return _POOL.thread_count


class _Job[Output]:
    """A call that its consumer runs itself if no worker has started it, so nested maps cannot deadlock."""

    def __init__(self, executor: ThreadPoolExecutor, function: Callable[[], Output]) -> None:
        # A cancelled job stays in the executor's queue, where it must not keep its arguments alive.
        context = copy_context()
        calls = self._calls = [lambda: context.run(function)]
        self._future = executor.submit(lambda: calls.pop()())

    def get_result(self) -> Output:
        return self._calls.pop()() if self._future.cancel() else self._future.result()

    def cancel(self) -> None:
        if not self._future.cancel():
            wait([self._future])


def map_in_threads[Task, Output](
    function: Callable[[Task], Output], tasks: Sequence[Task], *, min_tasks: int = 6
) -> Generator[Output]:
    """Yield `function(task)` for each task, in order and in bounded memory. `function` may call this too.

    Fewer than `min_tasks` tasks do not repay starting the pool, and use it only if it is already running.
    """
    if len(tasks) < (2 if _POOL.user_count else min_tasks):
        yield from map(function, tasks)
        return
    with limit_blas_threads(_MAX_CONCURRENT_TASKS):
        if _POOL.executor is None or _POOL.thread_count == 1:
            yield from map(function, tasks)
            return
        jobs: deque[_Job[Output]] = deque()
        try:
            for task in tasks:
                jobs.append(_Job(_POOL.executor, partial(function, task)))
                if len(jobs) > min(_POOL.thread_count, _MAX_CONCURRENT_TASKS):
                    yield jobs.popleft().get_result()
            while jobs:
                yield jobs.popleft().get_result()
        finally:
            for job in jobs:
                job.cancel()


def run_concurrently[First, Second](
    first: Callable[[], First], second: Callable[[], Second]
) -> tuple[First, Second]:
    """Return the results of two independent functions."""
    return cast(tuple[First, Second], tuple(map_in_threads(call, [first, second])))
