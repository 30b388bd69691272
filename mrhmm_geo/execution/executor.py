"""Run a function over many items, on local threads or on a Dask cluster, through one interface.

`distributed` is imported only if a cluster is used, and `dask` only for that or for lazy items.
"""

from __future__ import annotations

import logging
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from mrhmm_geo.errors import InputError
from mrhmm_geo.execution import progress
from mrhmm_geo.execution.worker import (
    LAZY_ITEMS_PER_GRAPH,
    StorageAccess,
    is_lazy,
    limit_blas_threads,
)
from mrhmm_geo.options import PathLike, RunOptions, parse_options

if TYPE_CHECKING:
    from distributed import Client

    from mrhmm_geo.execution.dispatch import ClusterMonitor

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

_CPU_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")
_THREAD_NAME_PREFIX = "mrhmm-geo"

_TASKS_PER_THREAD = 2
"""Local tasks in flight for each thread. More would hold more prepared items in memory."""

_MAX_CHECKED_PATHS = 64
"""Inputs that each worker looks for. Checking all would take files times workers requests."""

_SHUTDOWN_TIMEOUT_SECONDS = 2
"""How long a failed or stopped run waits for its local tasks before it abandons them."""


class Executor:
    """Runs tasks on a Dask cluster or on local threads.

    Parameters
    ----------
    client : distributed.Client, optional
        The cluster to use. The default is the current Dask client, unless `workers` is given.
    workers : int, optional
        The number of local threads. The default is the number of available cores.
    timeout : int, optional
        Seconds without progress on a cluster after which a call raises TimeoutError.

    Attributes
    ----------
    client : distributed.Client or None
        None if tasks run on local threads.
    local_thread_count : int
        The number of threads for work that runs in this process.
    """

    def __init__(
        self, client: Client | None = None, workers: int | None = None, timeout: int | None = None
    ) -> None:
        if workers is not None and workers < 1:
            raise InputError(f"`workers` is {workers}; expected at least 1.")
        self.client = _get_default_client() if client is None and workers is None else client
        self.local_thread_count = workers or _count_available_cores()
        timeout = parse_options(RunOptions, {"timeout": timeout})["timeout"]
        self._monitor: ClusterMonitor | None = None
        if self.client is not None:
            from mrhmm_geo.execution import dispatch

            self._monitor = dispatch.ClusterMonitor(self.client, timeout)

    @classmethod
    def from_options(cls, options: RunOptions) -> Executor:
        """Create an executor from the options `client`, `workers` and `timeout`."""
        return cls(options["client"], options["workers"], options["timeout"])

    @property
    def thread_count(self) -> int:
        """The number of tasks that can run at once. On a cluster, this may query the scheduler."""
        if self._monitor is None:
            return self.local_thread_count
        self._monitor.reset_deadline()
        return max(sum(self._monitor.fetch_recent_thread_counts().values()), 1)

    def check_workers(self, paths: Iterable[PathLike] = ()) -> None:
        """Raise InputError if a worker has another package version or lacks a local input path.

        Of many `paths`, a sample is checked. A task that cannot read another one fails the run.
        """
        if self._monitor is not None:
            paths = list(paths)
            # The last paths are those of masks and labels, which may be on another file system.
            stride = len(paths) // _MAX_CHECKED_PATHS + 1
            sample = map(Path, paths[::-stride][::-1])
            local_paths = [str(path) for path in sample if path.is_absolute() and path.exists()]
            self._monitor.check_workers(local_paths)

    def call_workers(self, function: Callable, *arguments: Any) -> list[Any]:
        """Return the result or exception of `function` on each responsive worker of a cluster."""
        if self._monitor is None:
            return []
        self._monitor.reset_deadline()
        return list(self._monitor.call_workers(function, *arguments).values())

    def map(
        self,
        function: Callable[[Any, Any], Result],
        items: Iterable[Item],
        shared: Any = None,
        description: str | None = "",
        prepare: Callable[[Item], Any] = lambda item: item,
        batch_size: int = 1,
        taper_batches: bool = True,
        is_long_running: bool = False,
    ) -> Iterator[tuple[Item, Result]]:
        """Yield each item with `function(prepare(item), shared)`, in order of completion.

        Only a bounded number of tasks is in flight, and closing the iterator cancels them.

        Parameters
        ----------
        function : callable
            The task. On a cluster, an item that takes too long may be prepared and run a second
            time. One result is yielded, but the other run may end at any later time.
        items : iterable
            The items to process.
        shared : object
            The second argument of every call. It is sent once to each worker.
        description : str or None
            The label of the progress bar, or None to report no progress.
        prepare : callable
            Runs in this thread just before an item is submitted. If it returns a Dask collection,
            `function` receives the computed value.
        batch_size : int
            The maximum number of items in one task of a cluster. It must be 1 for lazy items.
        taper_batches : bool
            Whether batches shrink towards the end, so that all workers finish at about one time.
            For short items, the additional tasks cost more than that saves.
        is_long_running : bool
            Whether a task may take any time. It then counts as progress while its worker responds,
            and is never run again as a straggler.
        """
        items = list(items)
        if not items:
            return
        if self._monitor is None:
            results = self._run_on_threads(function, enumerate(map(prepare, items)), shared)
        else:
            from mrhmm_geo.execution.dispatch import TaskDispatcher

            dispatcher = TaskDispatcher(
                self._monitor,
                function,
                shared,
                lambda index: prepare(items[index]),
                is_long_running,
            )
            results = dispatcher.run(len(items), batch_size, taper_batches)
        with progress.report_step(description, len(items)) as report_progress, closing(results):
            for completed_count, (index, result) in enumerate(results, 1):
                yield items[index], result
                report_progress(completed_count)

    def map_with_fallback(
        self,
        function: Callable[[Any, Any], Result],
        items: Iterable[Item],
        shared: Any,
        description: str | None,
        prepare: Callable[[Item], Any] = lambda item: item,
        batch_size: int = 1,
    ) -> Iterator[tuple[Item, Result]]:
        """Like `map`, for short tasks that need a storage which only the client is sure to reach.

        An item that fails on a worker of a cluster runs again on local threads, and only a failure
        there raises. `function` must not return None.
        """
        if self._monitor is None:
            yield from self.map(function, items, shared, description, prepare)
            return
        failed_items = []
        task = partial(StorageAccess().call_if_accessible, function)
        for item, result in self.map(
            task, items, shared, description, prepare, batch_size, taper_batches=False
        ):
            if result is None:
                failed_items.append(item)
            else:
                yield item, result
        if failed_items:
            log.info("The client runs %d task(s) that failed on workers.", len(failed_items))
            local_executor = Executor(workers=self.local_thread_count)
            yield from local_executor.map(function, failed_items, shared, description, prepare)

    def _run_on_threads(
        self, function: Callable, arguments: Iterator[tuple[int, Any]], shared: Any
    ) -> Generator[tuple[int, Any], None, None]:
        """Yield the index and the result for each of the indexed `arguments`."""

        def run_task(argument: Any) -> Any:
            return function(argument, shared)

        in_flight: dict[Future, int] = {}
        max_in_flight = _TASKS_PER_THREAD * self.local_thread_count
        pool_name = f"{_THREAD_NAME_PREFIX}-{uuid.uuid4().hex[:8]}"
        pool = ThreadPoolExecutor(self.local_thread_count, pool_name)
        with limit_blas_threads():
            try:
                first = next(arguments)
                arguments = chain([first], arguments)
                if is_lazy(first[1]):
                    yield from _run_lazy_items(run_task, arguments, pool)
                    return
                while True:
                    for index, argument in islice(arguments, max_in_flight - len(in_flight)):
                        in_flight[pool.submit(run_task, argument)] = index
                    if not in_flight:
                        return
                    for future in wait(in_flight, return_when=FIRST_COMPLETED).done:
                        yield in_flight.pop(future), future.result()
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
                deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
                for thread in _find_threads(pool_name):
                    thread.join(max(deadline - time.monotonic(), 0))


def _run_lazy_items(
    function: Callable[[Any], Any], items: Iterator[tuple[int, Any]], pool: ThreadPoolExecutor
) -> Iterator[tuple[int, Any]]:
    """Yield the index and the result for each of the indexed lazy `items`, computed in `pool`.

    `dask.compute` blocks, so it runs in a separate thread and the results arrive through a queue.
    Shutting down `pool` stops it.
    """
    import dask

    results: SimpleQueue = SimpleQueue()

    def run_task(index: int, value: Any) -> None:
        results.put((index, function(value)))

    while tasks := [
        dask.delayed(partial(run_task, index))(item)
        for index, item in islice(items, LAZY_ITEMS_PER_GRAPH)
    ]:
        scheduler_thread = ThreadPoolExecutor(1)
        computation = scheduler_thread.submit(dask.compute, *tasks, scheduler="threads", pool=pool)
        scheduler_thread.shutdown(wait=False)
        computation.add_done_callback(lambda _: results.put(None))
        yield from iter(results.get, None)
        computation.result()


def has_running_tasks() -> bool:
    """Return whether any executor in this process still has live local threads."""
    return bool(_find_threads(_THREAD_NAME_PREFIX))


def _find_threads(name_prefix: str) -> list[threading.Thread]:
    # The current thread is excluded, because any thread may garbage-collect an abandoned run.
    threads = set(threading.enumerate()) - {threading.current_thread()}
    return [each for each in threads if each.name.startswith(name_prefix) and each.is_alive()]


def _get_default_client() -> Client | None:
    if "distributed" not in sys.modules:  # then no client exists, and the import is slow
        return None
    try:
        return sys.modules["distributed"].default_client()
    except ValueError:
        return None


def _count_available_cores() -> int:
    """Return the number of cores that the CPU affinity and the cgroup quota allow."""
    # `dask.system.cpu_count` does the same, but importing it imports all of Dask, which takes
    # 0.1 s and is otherwise unnecessary for a run on local threads.
    core_count = os.cpu_count() or 1
    if sys.platform == "linux":
        core_count = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # there is no cgroup, or its quota is "max"
        quota, period = map(int, _CPU_QUOTA_PATH.read_text().split())
        core_count = min(core_count, -(-quota // period))
    return core_count
