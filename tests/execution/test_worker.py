"""The BLAS thread count of the host program is restored after a run."""

from concurrent.futures import ThreadPoolExecutor

import numpy  # noqa: F401 - loads BLAS
import pytest
from threadpoolctl import threadpool_info

from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.execution.worker import limit_blas_threads


def get_thread_counts(*_):
    return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}


@pytest.fixture
def original_counts():
    if (counts := get_thread_counts()) <= {1}:
        pytest.skip("BLAS is single-threaded on this machine")
    return counts


def test_limit_blas_threads_lasts_until_the_last_block_exits(original_counts):
    first, second = limit_blas_threads(), limit_blas_threads()
    with ThreadPoolExecutor(1) as other_thread:
        first.__enter__()
        other_thread.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert get_thread_counts() == {1}
        other_thread.submit(second.__exit__, None, None, None).result()
        assert get_thread_counts() == original_counts


@pytest.mark.slow
def test_limit_blas_threads_restores_the_count_after_an_in_process_cluster(
    original_counts, local_client
):
    results = Executor(local_client).map(lambda *_: threadpool_info(), range(4))
    blas_info = [info for _, result in results for info in result if info["user_api"] == "blas"]
    assert {info["num_threads"] for info in blas_info} == {1}
    assert get_thread_counts() == original_counts
