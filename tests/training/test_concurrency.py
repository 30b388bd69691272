"""Where the fits of a training run, on a cluster of real processes."""

import os
import time

import numpy as np
import pytest
from distributed import Client

from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.training.concurrency import run_fits
from mrhmm_geo.training.dataset import TrainingChip

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client():
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(
        n_workers=1, threads_per_worker=1, memory_limit="2GB", set_as_default=False, **addresses
    ) as client:
        yield client


def create_chips(byte_count):
    return [TrainingChip(*[np.broadcast_to(np.uint8(0), byte_count // 4)] * 4)]


def test_run_fits_uses_the_workers_and_keeps_the_order(client):
    tasks = [lambda _, index=index: (index, os.getpid()) for index in range(3)]
    (worker_pid,) = client.run(os.getpid).values()
    results = run_fits(tasks, create_chips(1000), Executor(client))
    assert results == [(index, worker_pid) for index in range(3)]


def test_run_fits_uses_the_client_if_the_chips_exceed_a_memory_limit(client):
    results = run_fits([lambda _: os.getpid()], create_chips(300_000_000), Executor(client))
    assert results == [os.getpid()]


def test_run_fits_outlasts_the_timeout_while_its_worker_responds(client):
    run_fits([lambda _: None], [], Executor(client))  # imports the package on the worker
    assert run_fits([lambda _: time.sleep(6) or 1], [], Executor(client, timeout=4)) == [1]
