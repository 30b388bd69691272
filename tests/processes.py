"""Real scheduler, worker and client processes, on loopback."""

import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from distributed import Client

CLIENT_SCRIPT = Path(__file__).with_name("client_script.py")


@contextmanager
def start_client_process(function_name, *arguments, pause_at=2, setup="", **options):
    """Yield a process that executes the code in `setup` and then calls a public function.

    It pauses once the fraction `pause_at` of its tiles is done, and never if that is above 1.
    """
    call = json.dumps([function_name, arguments, options, pause_at, setup], default=str)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, CLIENT_SCRIPT, call]
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            if pause_at <= 1:
                assert process.stdout.readline() == "paused\n", process.stderr.read()
            yield process
        finally:
            process.kill()


@contextmanager
def suspend_processes(*processes):
    """Stop `processes` for the block. They keep their connections, but reply on none."""
    try:
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        yield
    finally:
        for process in processes:
            process.send_signal(signal.SIGCONT)


@contextmanager
def simulate_missing_package(run):
    """Make importing mrhmm_geo fail remotely. `run` is a client's `run` or `run_on_scheduler`."""
    script = (
        "import sys; sys.hidden = {n: sys.modules.pop(n) for n in [*sys.modules] "
        "if n.startswith('mrhmm_geo')}; sys.modules['mrhmm_geo'] = None"
    )
    run(exec, script, {})
    try:
        yield
    finally:
        run(exec, "import sys; del sys.modules['mrhmm_geo']; sys.modules |= sys.hidden", {})


class Cluster:
    """`dask scheduler` and `dask worker` processes, that run in `directory`."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.workers = []
        self.scheduler_file = self.directory / "scheduler.json"
        self.scheduler = self._start("scheduler", "--port", "0")
        self.client = None

    def _start(self, *arguments):
        loopback = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        command = (
            sys.executable,
            "-m",
            "dask",
            *arguments,
            *loopback,
            "--scheduler-file",
            self.scheduler_file,
        )
        with (self.directory / "log").open("a") as log:
            return subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log)

    def scale(self, count):
        """Start workers until there are `count`, and wait for them."""
        while len(self.workers) < count:
            self.workers.append(self._start("worker", "--no-nanny", "--nthreads", "1"))
        deadline = time.monotonic() + 120
        while self.client is None and not self.scheduler_file.exists():
            assert time.monotonic() < deadline, (self.directory / "log").read_text()
            time.sleep(0.1)
        if self.client is None:
            self.client = Client(scheduler_file=str(self.scheduler_file), set_as_default=False)
        self.client.wait_for_workers(count, timeout=120)

    def kill_workers(self, count):
        for _ in range(count):
            worker = self.workers.pop()
            worker.kill()
            worker.wait()
        while self.client and len(self.client.nthreads()) > len(self.workers):
            time.sleep(0.05)

    def resume_workers(self):
        for worker in self.workers:
            worker.send_signal(signal.SIGCONT)

    def close(self):
        if self.client:
            self.client.close()
        for process in (*self.workers, self.scheduler):
            process.kill()
            process.wait()
