"""Workers, the CPU time of the client and scheduler, memory, planning and start-up."""

import argparse
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import rasterio
from data import make_transform, read_corner, train_model, write_raster, write_vrt
from distributed import Client
from timing import measure_call, measure_classify, measure_command, measure_median

import mrhmm_geo as mg

DASK = sys.executable, "-m", "dask"
WORKER_COUNTS = [1 << n for n in range(max(psutil.cpu_count(), 2).bit_length())]
"""The powers of two up to the number of cores."""

IDLE_SECONDS = 5


@contextmanager
def start_cluster(workers, work_directory):
    """Start `dask scheduler` and `dask worker` processes. Yield a client and the processes."""
    address = work_directory / "scheduler.json"
    address.unlink(missing_ok=True)
    common = ["--host", "127.0.0.1", "--scheduler-file", address, "--no-dashboard"]
    common += ["--dashboard-address", "127.0.0.1:0"]
    lines = [["scheduler", "--port", "0"], *[["worker", "--nthreads", "1", "--no-nanny"]] * workers]
    with ExitStack() as stack:
        started = [
            psutil.Popen([*DASK, *line, *common], stderr=subprocess.DEVNULL) for line in lines
        ]
        for process in started:
            stack.callback(process.kill)
        client = stack.enter_context(Client(scheduler_file=str(address)))
        client.wait_for_workers(workers)
        yield client, started


def get_cpu_seconds(processes):
    return np.array([sum(process.cpu_times()[:2]) for process in processes])


def measure_workers(mosaic, model, work_directory, options):
    model, round_count = mg.Model.load(model), options.rounds

    warm_up_image = write_raster(work_directory / "warm.tif", read_corner(mosaic, 4096))

    def measure_warm_run(**executor_options):
        """Return the wall time of a run after start-up: kernels, and the first touch of memory."""
        for image in warm_up_image, mosaic:
            (output := work_directory / "map.tif").unlink(missing_ok=True)
            wall = measure_call(mg.classify, image, model, output, **executor_options).wall
        return wall

    def measure_on_threads(count):
        return measure_warm_run(workers=count)

    def measure_on_cluster(count):
        with start_cluster(count, work_directory) as (client, _):
            return measure_warm_run(client=client)

    def print_speedups(title, walls):
        gains = (
            f"{n}: {wall:.2f} s, {walls[0] / wall:.2f}x"
            for n, wall in zip(WORKER_COUNTS, walls, strict=True)
        )
        print(f"{title}:", "; ".join(gains), flush=True)

    # The runs are interleaved, so that a drift in machine speed affects all alike.
    for title, measure in ("Threads", measure_on_threads), ("Processes", measure_on_cluster):
        walls = [list(map(measure, WORKER_COUNTS)) for _ in range(round_count)]
        print_speedups(title, np.median(walls, axis=0))


def write_repeated_mosaic(mosaic, work_directory, count):
    """Return a VRT of `count` copies of the square `mosaic`, in a row."""
    with rasterio.open(mosaic) as dataset:
        side = dataset.width
    sources = [(mosaic, 0, side * n, side) for n in range(count)]
    return write_vrt(work_directory / "repeated.vrt", (side, count * side), sources)


def measure_cpu_ratios(mosaic, model, work_directory, options):
    """Print the workers' CPU time over the client's and the scheduler's, each less its idling."""
    model = mg.Model.load(model)
    with start_cluster(2, work_directory) as (client, processes):
        processes = [psutil.Process(), *processes]

        def measure_run(images):
            with TemporaryDirectory(dir=work_directory) as directory:
                outputs = {
                    name: Path(directory, f"{name}.tif") for name in ("output", "confidence")
                }
                before = get_cpu_seconds(processes)
                wall = measure_call(mg.classify, images, model, client=client, **outputs).wall
                return get_cpu_seconds(processes) - before, wall

        measure_run(write_raster(work_directory / "warm.tif", read_corner(mosaic, 4096)))
        before = get_cpu_seconds(processes)
        time.sleep(IDLE_SECONDS)
        idle_rates = (get_cpu_seconds(processes) - before) / IDLE_SECONDS
        repeated = write_repeated_mosaic(mosaic, work_directory, options.copies)
        for name, images in ("The mosaic", mosaic), (f"{options.copies} of it", repeated):
            seconds, wall = measure_run(images)
            # The kernel counts CPU time in ticks of 10 ms.
            in_client, in_scheduler, *in_workers = np.maximum(seconds - idle_rates * wall, 0.01)
            total = sum(in_workers)
            print(
                f"{name}, with confidence: the workers' {total:.1f} CPU s are "
                f"{total / in_client:.0f}x the client's and "
                f"{total / in_scheduler:.0f}x the scheduler's; "
                f"with idling, {total / seconds[0]:.0f}x and {total / seconds[1]:.0f}x",
                flush=True,
            )


def measure_memory(mosaic, model, work_directory, options):
    repeated = write_repeated_mosaic(mosaic, work_directory, options.copies)
    for name, image in ("The mosaic", mosaic), (f"{options.copies} of it", repeated):
        print(
            f"{name}:", measure_classify(image, model, work_directory / "map.tif", "--workers", 2)
        )
    sieved = measure_classify(
        mosaic, model, work_directory / "map.tif", "--workers", 2, "--min-area", 1000
    )
    print("The mosaic, --min-area 1000:", sieved)


def measure_planning(mosaic, model, work_directory, options):
    pixels = read_corner(mosaic, 256)
    (directory := work_directory / "many").mkdir(exist_ok=True)
    for n in range(5000):
        write_raster(
            directory / f"{n}.tif",
            pixels,
            transform=make_transform(256 * (n // 100), 256 * (n % 100)),
            blockxsize=256,
            blockysize=256,
        )
    square = write_vrt(work_directory / "square.vrt", (200_000, 200_000), [(mosaic, 0, 0, 256)])
    for name, images in ("200,000 px square", square), ("5,000 files", directory):
        print(
            f"Planning {name}:",
            measure_call(mg.classify, images, model, work_directory / "plan.tif", dry_run=True),
        )
    print(
        "Classifying 5,000 files of 256 px:",
        measure_classify(directory, model, work_directory / "map.tif"),
    )


def measure_start_up(mosaic, model, work_directory, options):
    small = write_raster(work_directory / "small.tif", read_corner(mosaic, 1000))
    print("--help:", measure_median(lambda: measure_command("--help")))
    print(
        "1,000 px:",
        measure_median(lambda: measure_classify(small, model, work_directory / "map.tif")),
    )
    with TemporaryDirectory() as cache_directory:
        print(
            "1,000 px, compiling:",
            measure_classify(
                small, model, work_directory / "map.tif", NUMBA_CACHE_DIR=cache_directory
            ),
        )


def main():
    benchmarks = {
        "workers": measure_workers,
        "cpu_ratios": measure_cpu_ratios,
        "memory": measure_memory,
        "planning": measure_planning,
        "start_up": measure_start_up,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("mosaic", type=Path)
    parser.add_argument("work", type=Path, help="a directory for models and maps")
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=benchmarks)
    parser.add_argument("--rounds", type=int, default=3, help="repetitions for `workers`")
    parser.add_argument("--copies", type=int, default=10, help="mosaics in the large input")
    options = parser.parse_args()
    model = train_model(options.data, "dubai", options.work)
    for name in options.only:
        benchmarks[name](options.mosaic.resolve(), model, options.work, options)


if __name__ == "__main__":
    main()
