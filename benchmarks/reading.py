"""The cost of reading: many small files, a VRT, a repeated run, decoded blocks, and HTTP."""

import argparse
import logging
import sys
from functools import partial
from pathlib import Path

import pytest
import rasterio
from data import make_transform, read_corner, train_model, write_raster, write_vrt
from operations import remove_path
from scaling import WORKER_COUNTS, start_cluster
from timing import measure_call, measure_classify, measure_command, select_median

import mrhmm_geo as mg
from mrhmm_geo.tables import format_text_table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from counting_server import fetch_counts, run_counting_server
from read_counts import count_reads

SIDE = 8192
FILE_SIDE = 256
URL_COUNT = 10_000
URL_SIDE = 64
LATENCY = 0.03


def write_parts(directory, pixels, side, count):
    """Write `count` files of `side` px, row by row, and return them as sources of a VRT."""
    remove_path(directory).mkdir()
    corners = [(y, x) for y in range(0, SIDE, side) for x in range(0, SIDE, side)][:count]
    return [
        (
            write_raster(
                directory / f"{y}_{x}.tif",
                pixels[:, y : y + side, x : x + side],
                transform=make_transform(y, x),
                blockxsize=side,
                blockysize=side,
            ).absolute(),
            y,
            x,
            side,
        )
        for y, x in corners
    ]


def measure_small_files(mosaic, model, work_directory, round_count):
    pixels = read_corner(mosaic, SIDE)
    image = write_raster(work_directory / "image.tif", pixels)
    directory = work_directory / "parts"
    sources = write_parts(directory, pixels, FILE_SIDE, (SIDE // FILE_SIDE) ** 2)
    vrt = write_vrt(work_directory / "parts.vrt", (SIDE, SIDE), sources)
    output = work_directory / "map.tif"
    kept_output = remove_path(work_directory / "kept.tif")
    kept_options = {"keep_tiles": True, "overwrite": "own"}
    loaded_model = mg.Model.load(model)
    mg.classify(directory, loaded_model, kept_output, **kept_options)

    def measure_images(images):
        return (
            measure_call(mg.classify, images, loaded_model, remove_path(output)),
            measure_classify(images, model, output),
        )

    changed_paths = (path for path, *_ in sources[len(sources) // 2 + 5 :])

    def change_file():
        """Flip the pixels of one more file, so that its sample changes with its signature."""
        with rasterio.open(next(changed_paths), "r+") as dataset:
            dataset.write(dataset.read()[:, ::-1])

    def measure_one_change():
        change_file()
        function_usage = measure_call(
            mg.classify, directory, loaded_model, kept_output, **kept_options
        )
        change_file()
        arguments = "--model", model, "-o", kept_output, "--keep-tiles", "--overwrite"
        return function_usage, measure_command("classify", directory, *arguments)

    runs = {
        "One file": partial(measure_images, image),
        f"{len(sources):,} files of {FILE_SIDE} px": partial(measure_images, directory),
        "A VRT of them": partial(measure_images, vrt),
        "One of them changed, tiles kept": measure_one_change,
    }
    # The runs are interleaved, so that a drift in machine speed affects all alike.
    rounds = [[run() for run in runs.values()] for _ in range(round_count)]
    seconds = [
        [select_median(usages).cpu for usages in zip(*results, strict=True)]
        for results in zip(*rounds, strict=True)
    ]
    rows = [
        [
            name,
            *(f"{cpu:.2f} ({cpu / base:.1f}x)" for cpu, base in zip(row, seconds[0], strict=True)),
        ]
        for name, row in zip(runs, seconds, strict=True)
    ]
    print(format_text_table(["CPU s", "Function", "Command"], rows))


def count_blocks(mosaic, model, work_directory):
    with rasterio.open(mosaic) as dataset:
        block_count = len(list(dataset.block_windows()))
    with pytest.MonkeyPatch.context() as monkeypatch:
        counts = count_reads(monkeypatch)
        mg.classify(mosaic, model, remove_path(work_directory / "map.tif"), workers=2)
    print(f"Decoded blocks over the mosaic's: {counts['blocks'] / block_count:.2f}")


def count_requests(mosaic, model, work_directory):
    path = write_raster(work_directory / "served.tif", read_corner(mosaic, 4096))
    with run_counting_server(work_directory) as url:
        mg.classify(f"{url}/{path.name}", model, remove_path(work_directory / "map.tif"))
        counts = fetch_counts(url)
    byte_ratio = counts["bytes"] / path.stat().st_size
    print(f"4,096 px over HTTP: {counts['requests']} requests, {byte_ratio:.2f} times its bytes")


def measure_planning(mosaic, model, work_directory):
    directory = work_directory / "served"
    sources = write_parts(directory, read_corner(mosaic, SIDE), URL_SIDE, URL_COUNT)
    output = remove_path(work_directory / "map.tif")
    with (
        run_counting_server(directory, LATENCY) as url,
        start_cluster(WORKER_COUNTS[-1], work_directory) as (client, _),
    ):
        urls = [f"{url}/{path.name}" for path, *_ in sources]
        usage = measure_call(mg.classify, urls, model, output, dry_run=True, client=client)
        counts = fetch_counts(url)
    print(
        f"Planning {URL_COUNT:,} URLs at {1000 * LATENCY:.0f} ms of latency: {usage.wall:.0f} s, "
        f"{counts['requests'] / URL_COUNT:.1f} requests each, {counts['max_concurrent']} at once"
    )


def main():
    benchmarks = {
        "files": measure_small_files,
        "blocks": count_blocks,
        "requests": count_requests,
        "planning": measure_planning,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("mosaic", type=Path)
    parser.add_argument("work", type=Path, help="a directory for models and maps")
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=benchmarks)
    parser.add_argument("--rounds", type=int, default=3, help="repetitions for `files`")
    data, mosaic, work_directory, only, round_count = vars(parser.parse_args()).values()
    benchmarks["files"] = partial(measure_small_files, round_count=round_count)
    work_directory.mkdir(exist_ok=True)
    logging.disable(logging.WARNING)
    model = train_model(data, "dubai", work_directory)
    for name in only:
        benchmarks[name](mosaic, model, work_directory)


if __name__ == "__main__":
    main()
