"""Running the fits of one training at the same time, on a cluster's workers or on local threads."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import numpy as np

from mrhmm_geo.execution import progress
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.training.dataset import TaskContext, TrainingChip

log = logging.getLogger(__name__)

FitTask = Callable[[TaskContext], Any]

_PROGRESS_INTERVAL_SECONDS = 0.2

_WORKER_BASE_BYTES = 500e6
_COPIES_PER_WORKER = 4
_COPIES_PER_FIT = 2
"""A worker's memory: its libraries, and copies of the chips in transit, at rest and in each fit."""

_USABLE_MEMORY_FRACTION = 0.8
"""Dask pauses a worker above this fraction of its memory limit."""


def run_fits(tasks: Sequence[FitTask], chips: list[TrainingChip], executor: Executor) -> list[Any]:
    """Return the result of each of the `tasks`, which all hold the `chips`."""
    if executor.client is not None:
        chip_bytes = sum(array.nbytes for chip in chips for array in chip)
        replies = executor.call_workers(_has_enough_memory, chip_bytes, len(tasks))
        if all(reply is True for reply in replies):
            indices = range(len(tasks))
            results = dict(executor.map(_run_fit, indices, tasks, "Fitting", is_long_running=True))
            return [results[index] for index in indices]
        log.info("The fits run on the client, because a worker's memory limit is too low for them.")
    return _run_on_threads(tasks, executor.local_thread_count)


def _has_enough_memory(chip_bytes: int, task_count: int, dask_worker: Any) -> bool:
    copy_count = _COPIES_PER_WORKER + _COPIES_PER_FIT * min(dask_worker.state.nthreads, task_count)
    limit = dask_worker.memory_manager.memory_limit or np.inf
    return bool(_WORKER_BASE_BYTES + copy_count * chip_bytes <= _USABLE_MEMORY_FRACTION * limit)


def _run_fit(index: int, tasks: Sequence[FitTask]) -> Any:
    return tasks[index](TaskContext())


def _run_on_threads(tasks: Sequence[FitTask], thread_count: int) -> list[Any]:
    """Run the `tasks` in a thread pool, and return their results in order.

    The calling thread displays their mean progress. If it is interrupted, each task is cancelled
    at its next progress report.
    """
    completed_fractions = [0.0] * len(tasks)
    is_cancelled = threading.Event()

    def record_progress(task_index: int, fraction: float) -> None:
        completed_fractions[task_index] = fraction
        if is_cancelled.is_set():
            raise CancelledError

    with (
        ThreadPoolExecutor(thread_count) as pool,
        progress.report_step("Fitting", 100) as show_progress,
    ):
        futures = [
            pool.submit(task, TaskContext(partial(record_progress, task_index), pool))
            for task_index, task in enumerate(tasks)
        ]
        try:
            while wait(futures, _PROGRESS_INTERVAL_SECONDS).not_done:
                show_progress(int(99 * np.mean(completed_fractions)))
        finally:
            is_cancelled.set()
            pool.shutdown(cancel_futures=True)
        results = [future.result() for future in futures]
        show_progress(100)
    return results
