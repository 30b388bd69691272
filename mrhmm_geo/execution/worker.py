"""The code that runs on a Dask worker: the task wrapper, and the probes that the client sends.

A *lazy item* is a Dask collection, which must be computed before a task function receives it.

Tasks supply the parallelism, so a reference count limits BLAS to one thread while any of them runs.
"""

import logging
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from mrhmm_geo import _version
from mrhmm_geo.errors import InputError

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_lock = threading.RLock()  # reentrant: the garbage collector may close a generator in a block
_reference_count = 0
_original_thread_counts: dict[str, int] = {}
"""The thread count of each library, by file path, before it was limited."""


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit the loaded BLAS libraries to one thread until the last overlapping block exits.

    Overlapping `threadpool_limits` blocks would instead restore each other's limit of 1.
    """
    global _reference_count
    controller = _find_blas_libraries(len(sys.modules))
    with _lock:
        _reference_count += 1
        for library in controller.lib_controllers:
            _original_thread_counts.setdefault(library.filepath, library.num_threads)
        _set_thread_counts(controller, dict.fromkeys(_original_thread_counts, 1))
    try:
        yield
    finally:
        controller = _find_blas_libraries(len(sys.modules))
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                _set_thread_counts(controller, _original_thread_counts)
                _original_thread_counts.clear()


@lru_cache(maxsize=1)
def _find_blas_libraries(module_count: int) -> ThreadpoolController:
    """Scan the loaded libraries, which takes milliseconds, once for each `module_count`."""
    return ThreadpoolController().select(user_api="blas")


def _set_thread_counts(controller: ThreadpoolController, thread_counts: dict[str, int]) -> None:
    # threadpoolctl 3.8 reserves OpenBLAS for the thread that sets its limit, until that thread
    # exits a `limit` block. This block selects no library, so it only ends the reservation.
    with controller.select(filepath=[]).limit():
        for library in controller.lib_controllers:
            if library.filepath in thread_counts:
                library.set_num_threads(thread_counts[library.filepath])


LAZY_ITEMS_PER_GRAPH = 64
"""Lazy items in one Dask graph compute their common chunks once. More of them save reads but cost
memory, because Dask holds a chunk until the last item that needs it has run."""

_running_tasks: dict[int, tuple[Any, float]] = {}
"""The Dask key and the start time of the current task of each busy thread, by thread id."""


class TaskFunction:
    """A function and its shared argument, which stay pickled until the version is checked."""

    def __init__(self, payload: bytes, client_version: str) -> None:
        self._payload = payload
        self._client_version = client_version

    def __reduce__(self) -> tuple:
        return TaskFunction, (self._payload, self._client_version)

    def __call__(self, argument: Any) -> tuple[float, list[Any]]:
        """Return the duration in seconds, and the result for each item.

        `argument` is either a pickled list of items, or the computed value of one lazy item.
        """
        from distributed import get_worker

        start_time = time.monotonic()
        _running_tasks[threading.get_ident()] = get_worker().get_current_task(), start_time
        try:
            function, shared = self._function_and_shared
            items = pickle.loads(argument) if isinstance(argument, bytes) else [argument]
            with limit_blas_threads():
                results = [function(_compute_item(item), shared) for item in items]
            return time.monotonic() - start_time, results
        finally:
            del _running_tasks[threading.get_ident()]

    @cached_property
    def _function_and_shared(self) -> tuple[Callable, Any]:
        # The worker may have joined the cluster after `Executor.check_workers` ran.
        if self._client_version != _version.VERSION:
            message = describe_version_mismatch("A worker", _version.VERSION, self._client_version)
            raise InputError(message)
        import numpy  # noqa: F401 - BLAS must be loaded before its threads can be limited

        return pickle.loads(self._payload)


class StorageAccess:
    """Calls functions that need a storage which this worker may lack, until one of them fails.

    Each worker unpickles its own copy, so it waits for an unreachable storage only once.
    """

    def __init__(self) -> None:
        self._has_failed = False

    def call_if_accessible(self, function: Callable[..., Result], *arguments: Any) -> Result | None:
        """Return `function(*arguments)`, or None if the client must make the call instead."""
        if self._has_failed:
            return None
        try:
            return function(*arguments)
        except Exception:  # each storage library has its own exception types
            log.debug("This worker leaves the storage access to the client:", exc_info=True)
            self._has_failed = True
            return None


def is_lazy(item: Any) -> bool:
    """Return whether `item` is a Dask collection."""
    return hasattr(item, "__dask_graph__")


def _compute_item(item: Any) -> Any:
    return item.compute(scheduler="sync") if is_lazy(item) else item


def list_running_tasks() -> list[tuple[Any, float]]:
    """Return the Dask key and the elapsed seconds of each task that runs in this process."""
    now = time.monotonic()
    return [(key, now - start_time) for key, start_time in _running_tasks.copy().values()]


def inspect_environment(paths: list[str]) -> tuple[str, list[str]]:
    """Return the package version in this process, and those of `paths` that do not exist for it."""
    return _version.VERSION, [path for path in paths if not Path(path).exists()]


def describe_version_mismatch(process_name: str, actual: str, expected: str) -> str:
    """Return the error message for a worker whose package version is not the client's."""
    return (
        f"{process_name} has mrhmm-geo {actual}, but the client has {expected}. "
        "Install the same version."
    )
