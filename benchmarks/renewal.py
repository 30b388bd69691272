"""CPU time of the options for correcting, renewing and inspecting a map, at two sizes."""

import argparse
import logging
from functools import partial
from pathlib import Path

import numpy as np
import pyogrio
import shapely
from data import make_transform, read_corner, train_model, write_raster
from operations import SIDES, remove_path
from timing import measure_call, measure_command

import mrhmm_geo as mg
from mrhmm_geo.tables import format_text_table

BUILDING = 1
ROAD = 3


def write_overrides(path, side):
    """Write a building for every 6,400 px of a square image, and a road every 256 px."""
    left, top = make_transform(0, 0) @ (0, 0)
    x, y = np.random.default_rng(0).uniform(0, side, (2, side**2 // 6400))
    buildings = shapely.box(left + x, top - y, left + x + 20, top - y + 12)
    roads = [
        shapely.LineString([(left, top - row), (left + side, top - row - 100)])
        for row in range(0, side - 100, 256)
    ]
    codes = np.repeat([BUILDING, ROAD], [len(buildings), len(roads)])
    geometries = shapely.to_wkb(np.array([*buildings, *roads]))
    options = {"geometry_type": "Unknown", "crs": "EPSG:32640"}
    pyogrio.raw.write(remove_path(path), geometries, [codes], ["code"], **options)
    return f"{path},width=6"


def iter_operations(pixels, labels, model, directory):
    """Yield the name of each operation, its function and the arguments of its command."""
    image = write_raster(directory / "image.tif", pixels)
    reference = write_raster(directory / "truth.tif", labels, nodata=0)
    old, new, other = (directory / f"{name}.tif" for name in ("old", "new", "other"))
    overrides = write_overrides(directory / "overrides.gpkg", pixels.shape[1])
    mg.classify(image, model, old, effort="fast", overwrite=True)
    mg.classify(image, model, new, confidence=directory / "confidence.tif", overwrite=True)
    shapes = directory / "shapes.gpkg"
    commands = {
        "classify": (
            partial(mg.classify, image, model, other),
            image,
            "--model",
            model,
            "-o",
            other,
        ),
        "polygons": (partial(mg.polygons, new, shapes), new, "-o", shapes),
        "compare": (partial(mg.compare, old, new, other), old, new, "-o", other),
        "evaluate": (partial(mg.evaluate, new, reference), new, "--labels", reference),
    }
    for command, options in (
        ("classify", {}),
        ("classify", {"overrides": overrides}),
        ("classify", {"previous_map": old}),
        ("classify", {"min_area": f"{BUILDING}=100"}),
        ("polygons", {}),
        ("polygons", {"regularize": str(BUILDING)}),
        ("compare", {"min_area": 100, "min_confidence": 70}),
        ("evaluate", {"objects": True}),
    ):
        function, *arguments = commands[command]
        name = " ".join([command, *options])
        if command != "evaluate":
            options |= {"overwrite": True, "force": True}
        for key, value in options.items():
            arguments += [f"--{key.replace('_', '-')}", *([] if value is True else [value])]
        yield name, partial(function, **options), [command, *arguments]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("mosaic", type=Path)
    parser.add_argument("labels", type=Path, help="the mosaic's label raster")
    parser.add_argument("work", type=Path, help="a directory for models and maps")
    data, mosaic, labels, work_directory = vars(parser.parse_args()).values()
    logging.disable(logging.WARNING)
    model = train_model(data, "dubai", work_directory)
    rows = {}
    for side in 512, *SIDES:
        inputs = read_corner(mosaic, side), read_corner(labels, side)
        for name, function, arguments in iter_operations(*inputs, model, work_directory):
            seconds = measure_call(function).cpu
            if side in SIDES:  # the first size only warms up
                cell = f"{seconds:.2f}; {measure_command(*arguments).cpu:.2f}"
                rows.setdefault(name, []).append(cell)
    header = ["CPU s: function; command", *(f"{side**2 / 1e6:.1f} Mpx" for side in SIDES)]
    print(format_text_table(header, [[name, *cells] for name, cells in rows.items()]))


if __name__ == "__main__":
    main()
