"""Wall time, CPU time and memory of work that may start other processes."""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import rasterio

COMMAND = Path(sys.executable).with_name("mrhmm-geo")


class Usage(NamedTuple):
    wall: float
    cpu: float
    megabytes: float = float("nan")


def measure_call(function, *arguments, **options):
    """Measure a call of `function`, including the child processes that it waited for."""

    def get_cpu_seconds():
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    wall, before = time.perf_counter(), get_cpu_seconds()
    function(*arguments, **options)
    return Usage(time.perf_counter() - wall, get_cpu_seconds() - before)


def measure_command(*arguments, **environment):
    """Measure one `mrhmm-geo` command, from start to exit."""
    # A child starts with its parent's peak memory, so a small process starts and measures it.
    script = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        check=False,
    )
    if process.returncode:
        raise RuntimeError(process.stderr)
    return Usage(*map(float, process.stdout.split()))


def measure_classify(image, model, output, *options, **environment):
    output.unlink(missing_ok=True)  # or it would be up to date
    return measure_command(
        "classify", image, "--model", model, "-o", output, *options, **environment
    )


def read_blocks(*paths):
    for path in paths:
        with rasterio.Env(GDAL_CACHEMAX=8 << 20), rasterio.open(path) as dataset:
            for _, window in dataset.block_windows():
                dataset.read(window=window)


def select_median(usages):
    ordered = sorted(usages, key=lambda usage: usage.cpu)
    return ordered[len(ordered) // 2]


def measure_median(measure, runs=3):
    return select_median(measure() for _ in range(runs))
