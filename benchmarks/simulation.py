"""A simulation of how planning and writing grow, with many workers in this process.

No imagery is decoded and no kernel runs: stubs supply the headers, the radiometric samples and the
tiles. All else is the real code, on a real Dask scheduler and a real file system.
"""

import argparse
import logging
import math
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import dask
import numpy as np
import rasterio
from data import make_transform, train_model, write_raster
from distributed import Client

import mrhmm_geo as mg
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.execution.worker import TaskFunction
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery import header_reader
from mrhmm_geo.legend import Legend
from mrhmm_geo.maps import cog, staging
from mrhmm_geo.maps.writer import StagedMap
from mrhmm_geo.radiometry import estimation
from mrhmm_geo.radiometry.sample import PatchSample

STUB_LEGEND = Legend.from_names({1: "stub"})
STUB_TILE_SIDE = 4096
STUB_FILE_SIDE = 3072
"""100,000 files of this side cover nearly 10^12 px."""


@contextmanager
def start_cluster(worker_count):
    # The workers share one process, so their monitors would all sample the same memory and threads.
    settings = {
        "distributed.worker.profile.enabled": False,
        "distributed.admin.tick.interval": "5s",
        "distributed.admin.tick.limit": "1h",
        "distributed.admin.system-monitor.interval": "60s",
        "distributed.admin.system-monitor.gil.enabled": False,
    }
    # Hundreds of runnable threads would take the GIL from the scheduler, so tasks run in turn.
    lock, call_task = threading.Lock(), TaskFunction.__call__

    def call_exclusively(*arguments):
        with lock:
            return call_task(*arguments)

    with (
        mock.patch.object(TaskFunction, "__call__", call_exclusively),
        dask.config.set(settings),
        Client(
            processes=False,
            n_workers=worker_count,
            threads_per_worker=1,
            memory_limit=0,
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        ) as client,
    ):
        yield client


def simulate_planning(exponent, client, directory, model):
    """Plan a map of empty files, one for each 10^7 px, whose headers and samples are stubs."""
    file_count = 10 ** (exponent - 7)
    column_count = math.isqrt(file_count)
    example = write_raster(directory / "example.tif", np.ones((3, 512, 512), np.uint8))
    (template,), _ = header_reader.read_headers([str(example)])
    (images := directory / "images").mkdir()
    for index in range(file_count):
        (images / f"{index}.tif").touch()
    vectors = model.radiometry._simulate_vectors(1 << 16).astype(np.float32)

    def read_stub_header(group):
        row, column = divmod(int(Path(group.path).stem), column_count)
        grid = replace(
            template.georeference,
            shape=(STUB_FILE_SIDE,) * 2,
            transform=make_transform(row * STUB_FILE_SIDE, column * STUB_FILE_SIDE),
        )
        return replace(template, path=group.path, georeference=grid, files=tuple(group.files))

    def sample_stub_patches(task_input, _):
        samples = []
        for read in task_input[1]:
            cells = vectors[hash(read.window) % (1 << 15) :][: read.max_cells]
            samples.append((read, PatchSample(cells, np.zeros((len(cells), 3), bool))))
        return samples

    with (
        mock.patch.object(header_reader, "_read_header", read_stub_header),
        mock.patch.object(estimation, "sample_patches", sample_stub_patches),
    ):
        start_time = time.thread_time()
        summary = mg.classify(images, model, directory / "map.tif", client=client, dry_run=True)
        assert summary.pixels == 0 < summary.tiles_run
        return f"{file_count:,} files, {summary.tiles_run:,} tiles", time.thread_time() - start_time


@cache
def compress_uniform_pixels(shape):
    return cog.CODECS["zstd"].encode(np.ones(shape, np.uint8))


def stage_stub_tile(tile, shared):
    """Stage the fragments of a tile of one class, without reading, classifying or compressing."""
    work_directory, level_count = shared
    side = cog.TIFF_BLOCK_SIDE
    fragments = []
    for level in range(level_count):
        top, left, bottom, right = (-(-edge >> level) for edge in tile)
        for row, column in product(range(top, bottom, side), range(left, right, side)):
            shape = min(side, bottom - row), min(side, right - column)
            window = row, column, row + shape[0], column + shape[1]
            fragments.append((level, window, compress_uniform_pixels(shape)))
    name = staging.create_file_name(f"{tile.top}_{tile.left}", staging.TILE_SUFFIX)
    return work_directory.save(staging.pack_file(name, [fragments]))


def simulate_writing(exponent, client, directory, _):
    """Write a square map of 10^`exponent` px from stub tiles, and check its pixels."""
    side = round(10 ** (exponent / 2))
    path, executor = directory / "map.tif", Executor(client)
    start_time = time.thread_time()
    grid = Georeference((side, side), make_transform(0, 0), None)
    tiles = [tile.intersect(grid.window) for tile in grid.window.iter_tiles(*[STUB_TILE_SIDE] * 2)]
    work_directory = staging.WorkDirectory.for_output(str(path))
    shared = work_directory, len(cog.compute_level_windows(grid.shape))
    with work_directory.lock(str(path)), work_directory.open():
        staged = list(executor.map(stage_stub_tile, tiles, shared, None, batch_size=16))
        staged_map = StagedMap(work_directory, staged, grid, STUB_LEGEND, {}, "zstd")
        with staged_map.publish([str(path)], executor):
            pass
        work_directory.clear(executor)
    client_seconds = time.thread_time() - start_time
    with rasterio.open(path) as dataset:
        assert (dataset.read(1, window=((side - 2, side),) * 2) == 1).all()
        assert (dataset.read(1, out_shape=(64, 64)) == 1).all()
    return f"{len(tiles):,} tiles, {path.stat().st_size / 1e6:.1f} MB", client_seconds


def main():
    simulations = {"planning": simulate_planning, "writing": simulate_writing}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path, help="a directory for models and maps")
    parser.add_argument("--only", nargs="+", choices=simulations, default=simulations)
    parser.add_argument("--workers", type=int, default=200)
    parser.add_argument("--exponents", nargs="+", type=int, default=[10, 11, 12], help="10^N px")
    options = parser.parse_args()
    model = mg.Model.load(train_model(options.data, "dubai", options.work))
    with start_cluster(options.workers) as client:
        for name, exponent in product(options.only, options.exponents):
            with TemporaryDirectory(dir=options.work) as directory:
                start_time = time.process_time()
                size, client_seconds = simulations[name](exponent, client, Path(directory), model)
                print(
                    f"Simulated {name} of 10^{exponent} px ({size}): "
                    f"{time.process_time() - start_time:.1f} CPU s, "
                    f"{client_seconds:.1f} in the client's thread",
                    flush=True,
                )


if __name__ == "__main__":
    main()
