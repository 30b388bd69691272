"""Run tasks on a Dask cluster whose scheduler or workers may stop responding.

`ClusterMonitor` queries the cluster with a timeout. `TaskDispatcher` submits the tasks of one
`Executor.map` call, collects their results, and resubmits those that are stuck.

- A *batch* is a range of item indices that one Dask task processes.
- A worker is *unresponsive* while its reply to a query is overdue.
- A *straggler* is a task that has run several times as long as the slowest finished one.
- A worker is *stalled* if it is unresponsive or runs a straggler, and *healthy* otherwise.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import inspect
import logging
import math
import operator
import pickle
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import cloudpickle
import dask
from distributed import Future, as_completed, futures_of
from distributed.protocol.pickle import dumps  # it tries `pickle`, at half of cloudpickle's cost

from mrhmm_geo import _version
from mrhmm_geo.errors import InputError
from mrhmm_geo.execution import worker

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger(__name__)

_MAX_REPLY_TIMEOUT_SECONDS = 15
"""The wait for a reply or a result before the cause is diagnosed. A shorter one detects a stalled
worker sooner, but mistakes more busy workers for stalled ones."""

_REMINDER_INTERVAL_SECONDS = 60
"""The interval at which an unchanged "Waiting for ..." message is logged again."""

_WORKER_REFRESH_SECONDS = 2
"""The interval between queries for new workers. Each costs a round trip to the scheduler."""

_MAX_FETCHED_TASKS = 4
"""The tasks whose results are fetched together. More save round trips but cost client memory."""

_STRAGGLER_FACTOR = 4
"""A straggler's running time relative to the slowest finished task. Less duplicates more work."""

_SATURATING_TASKS_PER_THREAD = 3
"""Dask spreads tasks over all workers only once it has more than two for each thread."""
_MIN_SATURATING_TASKS = 4

_BACKLOG_FACTOR = 5
_BACKLOG_EXTRA_TASKS = 256
"""An adaptive cluster grows with the submitted backlog, which these two constants size. A larger
one scales it up sooner, but takes more of the scheduler's memory."""

_LARGE_GRAPH_CONFIG = {"distributed.admin.large-graph-warning-threshold": "1 GB"}
"""Task arguments are bytes that the scheduler only forwards, so Dask's warning does not apply."""

_MAX_LISTED_PATHS = 5
_MAX_LISTED_WORKERS = 3
_NO_WORKERS = "a worker, since the cluster has none"


class ClusterMonitor:
    """Queries a cluster, and raises TimeoutError after `timeout` seconds without progress.

    Attributes
    ----------
    reply_timeout : float
        Seconds that a reply or a result may take before the cause is diagnosed.
    """

    def __init__(self, client: Client, timeout: float) -> None:
        if client.asynchronous:
            raise InputError(
                "The Dask client is asynchronous, and this blocking call would stop its event "
                "loop. Call it in a thread, as in `await asyncio.to_thread(mrhmm_geo.classify, "
                "..., client=client)`, pass a `Client` without `asynchronous=True`, or pass "
                "`workers` instead of `client` to run on local threads."
            )
        self.client = client
        self.timeout = timeout
        self.reply_timeout = min(_MAX_REPLY_TIMEOUT_SECONDS, timeout / 8)
        self._overdue_replies: dict[str, concurrent.futures.Future] = {}
        self._thread_counts: dict[str, int] = {}
        self._thread_count_time = -math.inf
        self.reset_deadline()

    @property
    def unresponsive_workers(self) -> set[str]:
        """The addresses of the workers whose reply is overdue."""
        return set(self._overdue_replies)

    def reset_deadline(self) -> None:
        """Record that the run has made progress."""
        self._last_progress_time = time.monotonic()
        self._logged_cause = ""
        self._next_reminder_time = 0.0

    def check_deadline(self, cause: str, level: int = logging.WARNING) -> None:
        """Log that the run is waiting for `cause`, or raise TimeoutError after the deadline."""
        now = time.monotonic()
        remaining_seconds = self._last_progress_time + self.timeout - now
        if remaining_seconds <= 0:
            raise TimeoutError(
                f"The cluster made no progress for {self.timeout} s, waiting for {cause}. Repair "
                "it and run again, which keeps finished tiles; if it is only slow, raise `timeout`."
            )
        if cause != self._logged_cause or now >= self._next_reminder_time:
            self._logged_cause = cause
            self._next_reminder_time = now + _REMINDER_INTERVAL_SECONDS
            template = "Waiting for %s. Without progress, the run fails in %.0f s."
            log.log(level, template, cause, remaining_seconds)

    def start_call(self, function: Callable[[], Any]) -> concurrent.futures.Future:
        """Call `function` in the client's event loop, where the client's methods do not block."""

        async def run_function() -> Any:
            result = function()
            return await result if inspect.isawaitable(result) else result

        loop: Any = self.client.loop
        return asyncio.run_coroutine_threadsafe(run_function(), loop.asyncio_loop)

    def fetch_recent_thread_counts(self) -> dict[str, int]:
        """Like `fetch_thread_counts`, but reuse a recent reply while the cluster is healthy."""
        is_recent = time.monotonic() - self._thread_count_time < _WORKER_REFRESH_SECONDS
        if is_recent and self._thread_counts and not self._overdue_replies:
            return self._thread_counts
        return self.fetch_thread_counts()

    def fetch_thread_counts(self) -> dict[str, int]:
        """Return each worker's thread count by address, and update `unresponsive_workers`."""
        thread_counts = self._thread_counts = self._call_scheduler(self.client.nthreads)
        self._thread_count_time = time.monotonic()
        for address, reply in list(self._overdue_replies.items()):
            if address not in thread_counts or _has_replied(address, reply):
                self._overdue_replies.pop(address).cancel()
            elif reply.done():  # the scheduler could not reach the worker, so probe it again
                self._overdue_replies[address] = self._call_worker(
                    address, worker.list_running_tasks
                )
        return thread_counts

    def call_workers(self, function: Callable, *arguments: Any) -> dict[str, Any]:
        """Call `function` on each responsive worker, and return its result or exception by address.

        A worker that does not reply within `reply_timeout` is omitted and becomes unresponsive.
        """
        addresses = self.fetch_thread_counts().keys() - self.unresponsive_workers
        replies = {
            address: self._call_worker(address, function, *arguments) for address in addresses
        }
        concurrent.futures.wait(replies.values(), self.reply_timeout)
        results: dict[str, Any] = {}
        for address, reply in replies.items():
            if _has_replied(address, reply):
                results |= reply.result()
            else:
                self._overdue_replies[address] = reply
        return results

    def check_workers(self, paths: list[str]) -> None:
        """Raise InputError if a worker has another package version or lacks one of `paths`."""
        self.reset_deadline()
        errors = []
        for address, reply in sorted(self.call_workers(worker.inspect_environment, paths).items()):
            name = f"Worker {address}"
            if isinstance(reply, Exception):
                errors.append(_describe_import_failure(name, reply))
                continue
            version, missing_paths = reply
            if version != _version.VERSION:
                errors.append(worker.describe_version_mismatch(name, version, _version.VERSION))
            if missing_paths:
                errors.append(
                    f"{name} cannot see {_format_list(missing_paths, _MAX_LISTED_PATHS)}. Mount "
                    "the same file system at the same path on every worker, or use s3://."
                )
        if errors:
            raise InputError("\n".join(errors))
        if self.unresponsive_workers and (
            excluded := self.fetch_thread_counts().keys() & self.unresponsive_workers
        ):
            log.warning("Excluding %s until a reply arrives.", _format_workers(excluded))

    def check_scheduler(self) -> None:
        """Raise InputError unless the scheduler can import the package, as lazy items require."""
        try:
            self._call_scheduler(partial(self.client.run_on_scheduler, worker.list_running_tasks))
        except ImportError as error:
            hint = " The scheduler does not need it for imagery that is given as files."
            raise InputError(_describe_import_failure("The scheduler", error) + hint) from None

    def _call_scheduler(self, function: Callable[[], Any]) -> Any:
        reply = self.start_call(function)
        try:
            while not concurrent.futures.wait([reply], self.reply_timeout).done:
                self.check_deadline("the scheduler, which does not reply")
            return reply.result()
        finally:
            reply.cancel()

    def _call_worker(
        self, address: str, function: Callable, *arguments: Any
    ) -> concurrent.futures.Future:
        return self.start_call(
            partial(self.client.run, function, *arguments, workers=[address], on_error="return")
        )


class TaskDispatcher:
    """Runs `function(prepare(index), shared)` on a cluster for a range of item indices.

    Unless the items are lazy, the scheduler sees only bytes and functions of the standard library,
    so this package need not be installed there.
    """

    def __init__(
        self,
        monitor: ClusterMonitor,
        function: Callable,
        shared: Any,
        prepare: Callable[[int], Any],
        is_long_running: bool = False,
    ) -> None:
        self._monitor = monitor
        self._client = monitor.client
        self._prepare = prepare
        self._pickled_function = cloudpickle.dumps(
            worker.TaskFunction(cloudpickle.dumps((function, shared)), _version.VERSION)
        )
        self._in_flight: dict[Future, range] = {}
        self._is_long_running = is_long_running
        self._straggler_seconds = math.inf if is_long_running else 2 * monitor.reply_timeout
        self._workers_with_stragglers: set[str] = set()
        self._has_restricted_tasks = False
        """Whether a task in flight may run only on certain workers, which may have left."""
        self._resubmission_count = 0
        self._next_resubmission_time = 0.0
        self._has_lazy_items = False

    def run(
        self, item_count: int, batch_size: int, taper_batches: bool
    ) -> Generator[tuple[int, Any], None, None]:
        """Yield each index below `item_count` once, with its result, in order of completion."""
        self._monitor.reset_deadline()
        self._update_workers(self._monitor.fetch_recent_thread_counts())
        if not self._thread_counts:
            self._monitor.check_deadline(_NO_WORKERS)
        self._unfinished = set(
            _split_batches(item_count, batch_size, self._saturating_task_count, taper_batches)
        )
        self._start_attempt(self._unfinished)
        try:
            while self._unfinished:
                self._submit_tasks()
                for batch, (seconds, results) in self._wait_for_results():
                    self._unfinished.remove(batch)
                    self._resubmission_count = 0
                    self._next_resubmission_time = 0.0
                    self._straggler_seconds = max(
                        self._straggler_seconds, _STRAGGLER_FACTOR * seconds
                    )
                    yield from zip(batch, results, strict=True)
                    self._monitor.reset_deadline()
        finally:
            for future in (*self._in_flight, self._function_future):
                future.release()
        if self._has_lazy_items:
            # A round trip sends the releases ahead of the next graph, which may share their keys.
            self._monitor.fetch_thread_counts()

    def _update_workers(self, thread_counts: dict[str, int]) -> None:
        """Divide the workers of `thread_counts` into stalled and healthy ones."""
        self._thread_counts = thread_counts
        self._worker_update_time = time.monotonic()
        addresses = self._thread_counts.keys()
        self._stalled = addresses & (
            self._monitor.unresponsive_workers | self._workers_with_stragglers
        )
        self._healthy = addresses - self._stalled
        # None lets Dask choose among all workers.
        self._allowed_workers = sorted(self._healthy) if self._stalled and self._healthy else None

    @property
    def _saturating_task_count(self) -> int:
        """The number of tasks in flight that keeps every worker busy."""
        thread_count = sum(self._thread_counts.values())
        return max(_SATURATING_TASKS_PER_THREAD * thread_count, _MIN_SATURATING_TASKS)

    @property
    def _max_in_flight(self) -> int:
        if self._allowed_workers:  # a backlog of restricted tasks would idle a recovered worker
            return self._saturating_task_count
        if self._has_lazy_items:  # their chunks take memory
            return max(self._saturating_task_count, worker.LAZY_ITEMS_PER_GRAPH)
        return _BACKLOG_FACTOR * self._saturating_task_count + _BACKLOG_EXTRA_TASKS

    def _start_attempt(self, batches: set[range]) -> None:
        """Queue `batches` under new Dask keys, so that none waits for a stalled worker's data."""
        self._unsubmitted = sorted(batches, key=lambda batch: -batch.start)  # popped from the end
        self._attempt_id = uuid.uuid4().hex
        self._has_restricted_tasks = bool(self._allowed_workers)
        # A task, unlike scattered data, is recomputed when the workers that held it are lost.
        with dask.config.set(_LARGE_GRAPH_CONFIG):
            self._function_future = self._client.submit(
                pickle.loads,
                self._pickled_function,
                key=f"shared-{self._attempt_id}",
                workers=self._allowed_workers,
            )
        self._completed = as_completed(list(self._in_flight), loop=self._client.loop)

    def _submit_tasks(self) -> None:
        """Submit queued batches up to `_max_in_flight`, once half of that capacity is free."""
        seconds_since_update = time.monotonic() - self._worker_update_time
        if self._unsubmitted and seconds_since_update > _WORKER_REFRESH_SECONDS:
            self._update_workers(self._monitor.fetch_thread_counts())
        # A message costs the scheduler more than a task does, so many tasks share one message.
        if not self._unsubmitted or 2 * len(self._in_flight) > self._max_in_flight:
            return
        batches: list[range] = []
        arguments = []
        while self._unsubmitted and len(self._in_flight) + len(batches) < self._max_in_flight:
            if (batch := self._unsubmitted.pop()) in self._unfinished:
                batches.append(batch)
                arguments.append(self._prepare_argument(batch))
        if not batches:
            return
        keys = [(f"tile-{self._attempt_id}", batch.start) for batch in batches]
        if any(map(worker.is_lazy, arguments)):  # one graph computes common chunks once
            tasks = (
                dask.delayed(operator.call)(self._function_future, argument, dask_key_name=key)
                for key, argument in zip(keys, arguments, strict=True)
            )
            graph = dask.optimize(*tasks)[0].dask
            futures = self._client.get(graph, keys, workers=self._allowed_workers, sync=False)
        else:
            with dask.config.set(_LARGE_GRAPH_CONFIG):
                futures = self._client.map(
                    operator.call,
                    [self._function_future] * len(keys),
                    arguments,
                    key=keys,
                    pure=False,
                    workers=self._allowed_workers,
                )
        self._has_restricted_tasks |= bool(self._allowed_workers)
        self._in_flight.update(zip(futures, batches, strict=True))
        self._completed.update(futures)

    def _prepare_argument(self, batch: range) -> Any:
        """Return the argument of `worker.TaskFunction`: pickled items, or one lazy item."""
        items = list(map(self._prepare, batch))
        if not worker.is_lazy(items[0]):
            return dumps(items)
        if not self._has_lazy_items:
            self._has_lazy_items = True
            self._monitor.check_scheduler()
        if self._allowed_workers:
            # Dask would wait for chunks on a stalled worker, so the task computes its own.
            culled_item = dask.optimize(items[0])[0]
            if not _needs_persisted_data(culled_item):
                return cloudpickle.dumps([culled_item])
        return items[0]

    def _wait_for_results(self) -> list[tuple[range, Any]]:
        """Return the next finished batches with their results, or none after a resubmission."""
        fetch = self._monitor.start_call(self._fetch_results)
        try:
            while not concurrent.futures.wait([fetch], self._monitor.reply_timeout).done:
                running = self._poll_running_tasks()
                if fetch.done():
                    break
                if self._is_long_running and running and not self._stalled:
                    self._monitor.reset_deadline()
                else:
                    self._report_delay(running)
                if self._should_resubmit(running):
                    fetch.cancel()
                    self._retry_tasks(running)
                    return []
            futures, results = fetch.result()
        except ModuleNotFoundError as error:
            if not (error.name or "").startswith("mrhmm_geo"):
                raise
            raise InputError(_describe_import_failure("A worker", error)) from None
        finally:
            fetch.cancel()
        for future in futures:
            del self._in_flight[future]
            future.release()
        return list(results.items())

    async def _fetch_results(self) -> tuple[list[Future], dict[range, Any]]:
        """Return completed futures, and the results of the batches that no duplicate finished."""
        completed = self._completed
        futures = [await anext(completed)]
        while len(futures) < _MAX_FETCHED_TASKS and completed.has_ready():
            futures.append(await anext(completed))
        future_by_batch = {
            self._in_flight[future]: future
            for future in futures
            if self._in_flight[future] in self._unfinished
        }
        results = await self._client.gather(list(future_by_batch.values()))
        return futures, dict(zip(future_by_batch, results, strict=True))

    def _poll_running_tasks(self) -> dict[Future, str]:
        """Return the worker address of each running task, and update the stalled workers."""
        future_by_key = {future.key: future for future in self._in_flight}
        running = {}
        workers_with_stragglers = set()
        for address, reply in self._monitor.call_workers(worker.list_running_tasks).items():
            if isinstance(reply, Exception):
                continue
            for key, seconds in reply:
                if key not in future_by_key:
                    continue
                running[future_by_key[key]] = address
                if seconds > self._straggler_seconds or address in self._workers_with_stragglers:
                    workers_with_stragglers.add(address)
        self._workers_with_stragglers = workers_with_stragglers
        self._update_workers(self._monitor.fetch_thread_counts())
        return running

    def _should_resubmit(self, running: dict[Future, str]) -> bool:
        """Return whether a healthy worker is idle while tasks may be stuck elsewhere."""
        has_idle_worker = bool(self._healthy - set(running.values()))
        may_be_stuck = bool(self._stalled) or self._has_restricted_tasks
        return has_idle_worker and may_be_stuck and time.monotonic() > self._next_resubmission_time

    def _retry_tasks(self, running: dict[Future, str]) -> None:
        """Move the unfinished batches to healthy workers. A straggler continues, and may win."""
        log.warning("Resubmitting the remaining tasks to %s.", _format_workers(self._healthy))
        # Both delays double, because a task or a transfer may be slow on every worker.
        self._resubmission_count += 1
        backoff_seconds = self._monitor.reply_timeout * 2**self._resubmission_count
        self._next_resubmission_time = time.monotonic() + backoff_seconds
        if self._workers_with_stragglers:
            self._straggler_seconds *= 2
        for future in (*self._in_flight.keys() - running.keys(), self._function_future):
            future.release()
        self._in_flight = {future: self._in_flight[future] for future in running}
        batches_on_healthy_workers = {
            batch for future, batch in self._in_flight.items() if running[future] in self._healthy
        }
        self._start_attempt(self._unfinished - batches_on_healthy_workers)

    def _report_delay(self, running: dict[Future, str]) -> None:
        """Log the likeliest cause of the delay, or raise TimeoutError after the deadline."""
        level = logging.WARNING
        if not self._thread_counts:
            cause = _NO_WORKERS
        elif self._monitor.unresponsive_workers:
            cause = f"a reply from {_format_workers(self._monitor.unresponsive_workers)}"
        elif self._stalled and self._healthy:
            cause = f"a straggling task on {_format_workers(self._stalled)}"
        elif running:
            cause = f"tasks on {_format_workers(set(running.values()))}"
            level = logging.INFO
        else:
            cause = "the workers to start a task or return a result"
        self._monitor.check_deadline(cause, level)


def _split_batches(
    item_count: int, max_size: int, in_flight_count: int, is_tapered: bool
) -> Iterator[range]:
    """Yield batches of equal size or, if `is_tapered`, batches that shrink towards the end."""
    remaining = range(item_count)
    while remaining:
        size = min((len(remaining) if is_tapered else item_count) // in_flight_count + 1, max_size)
        yield remaining[:size]
        remaining = remaining[size:]


def _needs_persisted_data(item: Any) -> bool:
    """Return whether the lazy `item` depends on futures in the cluster's memory."""
    # In an optimized graph, a future appears only as a dependency that the graph does not define.
    graph = dict(item.__dask_graph__())
    dependencies = {key for task in graph.values() for key in getattr(task, "dependencies", ())}
    return bool(futures_of(item) or dependencies - graph.keys())


def _has_replied(address: str, reply: concurrent.futures.Future) -> bool:
    # A busy scheduler may time out, and it returns an OSError if it could not reach the worker.
    if not reply.done() or isinstance(reply.exception(), OSError):
        return False
    return not isinstance(reply.result()[address], OSError)


def _describe_import_failure(process_name: str, error: Exception) -> str:
    return f"{process_name} cannot run mrhmm-geo {_version.VERSION} ({error!r}). Install it there."


def _format_workers(addresses: set[str]) -> str:
    noun = "workers" if len(addresses) > 1 else "worker"
    return f"{noun} {_format_list(sorted(addresses), _MAX_LISTED_WORKERS)}"


def _format_list(names: list[str], max_count: int) -> str:
    remainder = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + remainder
