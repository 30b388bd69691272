"""What must not grow with the numbers of workers and files."""

import pytest

from mrhmm_geo.execution import worker
from mrhmm_geo.execution.executor import Executor


@pytest.mark.slow
def test_check_workers_checks_a_sample_of_many_paths(local_client, tmp_path, monkeypatch):
    paths = [tmp_path / f"{index}.tif" for index in range(1000)]
    for path in paths:
        path.touch()
    executor, requests = Executor(local_client), []
    monkeypatch.setattr(executor._monitor, "check_workers", requests.extend)
    executor.check_workers(paths)
    assert len(requests) <= 64
    assert str(paths[-1]) in requests


@pytest.mark.slow
def test_call_workers_probes_again_after_a_timeout_of_the_scheduler(local_client, monkeypatch):
    def raise_timeout(*_, **__):
        raise OSError("Timed out trying to connect")

    executor = Executor(local_client)
    with monkeypatch.context() as patch:
        patch.setattr(local_client, "run", raise_timeout)
        assert executor.call_workers(worker.list_running_tasks) == []
    assert dict(executor.map(pow, [3], 2)) == {3: 9}
