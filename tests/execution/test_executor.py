"""The executor gives the same results on local threads and on an in-process cluster."""

import asyncio
import threading
import time
from contextlib import closing, nullcontext

import dask
import numpy  # noqa: F401 - loads BLAS
import pytest
from threadpoolctl import threadpool_info

from mrhmm_geo.errors import InputError
from mrhmm_geo.execution import progress
from mrhmm_geo.execution.executor import Executor, has_running_tasks


@pytest.fixture(params=["threads", pytest.param("cluster", marks=pytest.mark.slow)])
def executor(request):
    if request.param == "threads":
        return Executor(workers=2)
    client = request.getfixturevalue("local_client")
    assert Executor().client is client
    return Executor()


def test_map_yields_each_item_with_its_result_and_reports_progress(executor):
    reports = []
    with progress.register_listener(lambda *report: reports.append(report)):
        results = dict(executor.map(lambda item, shared: item * shared, range(20), 3, "Tripling"))
    assert results == {item: 3 * item for item in range(20)}
    assert reports == [("Tripling", completed, 20) for completed in range(21)]


def test_map_yields_batched_items_individually(executor):
    results = executor.map(lambda item, _: -item, range(101), batch_size=4)
    assert sorted(results) == [(item, -item) for item in range(101)]


def test_map_computes_lazy_items(executor):
    results = executor.map(lambda item, _: item + 1, [-1, -2], prepare=dask.delayed(abs))
    assert dict(results) == {-1: 2, -2: 3}


def test_map_reuses_chunks_between_lazy_items_on_threads():
    calls = []
    chunks = [dask.delayed(lambda n: calls.append(n) or n)(n) for n in range(71)]
    results = Executor(workers=2).map(
        lambda total, _: total, range(70), prepare=lambda n: chunks[n] + chunks[n + 1]
    )
    assert dict(results) == {n: 2 * n + 1 for n in range(70)}
    assert sorted(calls) == sorted([*range(71), 64])  # where two graphs meet


@pytest.mark.parametrize("should_fail", [False, True])
def test_map_stops_lazy_items_when_it_ends(should_fail):
    calls = []

    def run_slow_task(item, _):
        calls.append(item)
        time.sleep(0.05)
        return 1 / (not should_fail)

    results = Executor(workers=2).map(run_slow_task, range(60), prepare=dask.delayed(abs))
    with closing(results), pytest.raises(ZeroDivisionError) if should_fail else nullcontext():
        next(results)
    assert len(calls) < 60
    assert not has_running_tasks()


def test_map_does_not_wait_for_a_hanging_chunk_when_closed(monkeypatch):
    monkeypatch.setattr("mrhmm_geo.execution.executor._SHUTDOWN_TIMEOUT_SECONDS", 0.1)
    barrier = threading.Barrier(2)
    release = threading.Event()

    def compute_chunk(item):
        barrier.wait(30)
        return release.wait(30 * item)

    with closing(
        Executor(workers=2).map(max, [0, 1], 0, prepare=dask.delayed(compute_chunk))
    ) as results:
        next(results)
    assert has_running_tasks()
    release.set()
    while has_running_tasks():
        time.sleep(0.01)


def test_map_bounds_the_tasks_in_flight_and_stops_after_a_failure(executor):
    submitted = []
    with pytest.raises(ZeroDivisionError):
        list(executor.map(lambda *_: 1 / 0, range(10_000), prepare=submitted.append))
    assert len(submitted) <= (300 if executor.client else 4)


def test_map_limits_blas_to_one_thread(executor):
    ((_, pools),) = executor.map(lambda *_: threadpool_info(), [0])
    assert {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"} == {1}


@pytest.mark.slow
def test_map_uses_every_worker(local_client):
    from distributed import get_worker

    def get_worker_address(*_):
        time.sleep(0.02)
        return get_worker().address

    assert (
        len({worker for _, worker in Executor().map(get_worker_address, range(24), "model")}) == 2
    )


@pytest.mark.slow
def test_map_releases_its_keys_before_the_next_graph(local_client):
    def make_keyed_task(value):
        return dask.delayed(abs)(value, dask_key_name="reused")

    for value in range(1, 11):
        assert dict(Executor().map(max, [value], 0, prepare=make_keyed_task)) == {value: value}
        assert local_client.get({"reused": (abs, 0), "next": (str, "reused")}, "next") == "0"
        local_client.nthreads()


@pytest.mark.slow
def test_map_submits_a_backlog_for_adaptive_scaling(local_client):
    """An adaptive cluster requests as many workers as would finish it in five seconds."""
    scheduler = local_client.cluster.scheduler
    results = Executor().map(lambda *_: time.sleep(0.25), range(1000))
    with closing(results):
        next(results)
        assert scheduler.adaptive_target() >= 8


@pytest.mark.slow
def test_map_times_out_without_workers(local_client, caplog):
    local_client.retire_workers(list(local_client.nthreads()))
    with pytest.raises(TimeoutError, match="1 s, waiting for a worker"):
        list(Executor(timeout=1).map(max, [1], 2))
    assert "Waiting for a worker, since the cluster has none" in caplog.text


@pytest.mark.slow
def test_map_measures_the_timeout_from_the_last_result(local_client):
    results = Executor(timeout=2).map(lambda *_: time.sleep(0.4), range(14))
    assert len(list(results)) == 14


def test_thread_count_respects_the_cpu_quota(monkeypatch, tmp_path):
    (quota := tmp_path / "cpu.max").write_text("50000 100000\n")
    monkeypatch.setattr("mrhmm_geo.execution.executor._CPU_QUOTA_PATH", quota)
    assert Executor().thread_count == 1


def test_executor_rejects_zero_workers():
    with pytest.raises(InputError, match="`workers` is 0; expected at least 1"):
        Executor(workers=0)


@pytest.mark.slow
def test_executor_accepts_an_asynchronous_client_only_outside_its_event_loop():
    from distributed import Client

    def add_one(client):
        return dict(Executor(client, timeout=10).map(lambda item, _: item + 1, range(3)))

    async def use_client():
        async with Client(
            asynchronous=True,
            processes=False,
            n_workers=1,
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address="127.0.0.1:0",
        ) as client:
            for argument in client, None:
                with pytest.raises(InputError, match=r"asyncio\.to_thread"):
                    add_one(argument)
            return await asyncio.to_thread(add_one, client)

    assert asyncio.run(use_client()) == {0: 1, 1: 2, 2: 3}
