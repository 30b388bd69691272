"""Arrays against files, formats that decode only sequentially, and a sparse GeoTIFF."""

import argparse
import logging
from pathlib import Path

import rasterio
from data import make_transform, read_corner, train_model, write_raster
from operations import remove_path
from timing import measure_call, measure_classify, select_median

import mrhmm_geo as mg
from mrhmm_geo.tables import format_text_table

STREAMS = {
    "jpg": {"driver": "JPEG", "quality": 85},
    "png": {"driver": "PNG", "zlevel": 1},
    "tif": {"driver": "GTiff", "compress": "deflate", "zlevel": 1, "blockysize": 1 << 20},
}


def build_routes(images, labels, model, output):
    def classify_source(source):
        return mg.classify(source, model, remove_path(output)).output

    return {
        "files": lambda: classify_source(images),
        "open_mosaic": lambda: classify_source(mg.open_mosaic(images)),
        "predict": lambda: mg.predict(mg.open_mosaic(images), model).persist(),
        "evaluate, files": lambda: mg.evaluate(classify_source(images), labels),
        "evaluate, predict": lambda: mg.evaluate(mg.predict(mg.open_mosaic(images), model), labels),
    }


def measure_arrays(data, mosaic, labels, work_directory):
    dense = (
        write_raster(work_directory / "image.tif", read_corner(mosaic, 8192)),
        write_raster(work_directory / "truth.tif", read_corner(labels, 8192), nodata=0),
    )
    cases = {"One file": (*dense, "dubai")} | {
        f"{name}/test": (data / name / "test/images", data / name / "test/labels", name)
        for name in ("dubai", "naip")
    }
    rows = []
    for title, (images, reference, name) in cases.items():
        routes = build_routes(
            images,
            reference,
            mg.Model.load(train_model(data, name, work_directory)),
            work_directory / "map.tif",
        )
        rounds = [[measure_call(route) for route in routes.values()] for _ in range(6)][1:]
        rows.append(
            [title, *(f"{select_median(costs).cpu:.2f}" for costs in zip(*rounds, strict=True))]
        )
    print(format_text_table(["CPU s", *routes], rows))


def measure_streams(data, mosaic, labels, work_directory):
    model = train_model(data, "dubai", work_directory)
    for suffix, options in STREAMS.items():
        for side in 4096, 12288:
            size = {"width": side, "height": side, "count": 3, "dtype": "uint8"}
            path = work_directory / f"stream.{suffix}"
            with rasterio.open(
                path, "w", transform=make_transform(0, 0), **size, **options
            ) as file:
                file.write(read_corner(mosaic, side))
            costs = [
                measure_classify(path, model, work_directory / "map.tif", "--workers", 2)
                for _ in range(3)
            ]
            print(f"{suffix}, {side:,} px square:", select_median(costs))


def measure_sparse(data, mosaic, labels, work_directory):
    pixels, side = read_corner(mosaic, 2048), 317_440
    with rasterio.open(write_raster(path := work_directory / "sparse.tif", pixels)) as file:
        profile = file.profile | {"width": side, "height": side, "nodata": 0}
    with rasterio.open(path, "w", sparse_ok=True, bigtiff=True, **profile) as file:
        for start in range(0, side - 2048, 32_768):
            file.write(pixels, window=((start, start + 2048),) * 2)
    usage = measure_classify(
        path, train_model(data, "dubai", work_directory), work_directory / "map.tif"
    )
    print("42 Mpx of imagery in a file of 10^11 px:", usage)


def main():
    benchmarks = {"arrays": measure_arrays, "streams": measure_streams, "sparse": measure_sparse}
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "data", "mosaic", "labels", "work":
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=benchmarks)
    *paths, only = vars(parser.parse_args()).values()
    logging.disable(logging.WARNING)
    for name in only:
        benchmarks[name](*paths)


if __name__ == "__main__":
    main()
