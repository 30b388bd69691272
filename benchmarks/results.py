"""Polygons beside gdal_polygonize, 100,000 zones, and how often intervals cover the true areas."""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pyogrio.raw
import rasterio
import shapely
from pyproj import Transformer
from timing import measure_call, measure_command, measure_median

import mrhmm_geo as mg
from mrhmm_geo.analysis.estimates import Strata, StratifiedEvaluation
from mrhmm_geo.tables import format_percent, format_text_table

ZONES = 100_000
INTERVAL_METHODS = "wald", "mover"


def measure_polygons(map_path, work_directory, gdal=True):
    def measure_package(name, *options):
        return measure_median(
            lambda: measure_command(
                "polygons", map_path, "-o", work_directory / name, "--force", *options
            )
        )

    def measure_gdal():
        (output := work_directory / "gdal.gpkg").unlink(missing_ok=True)
        # The system's Python has the bindings.
        environment = os.environ | {"PATH": os.defpath}
        arguments = ["gdal_polygonize.py", "-q", map_path, "-f", "GPKG", output]
        return measure_call(subprocess.run, arguments, check=True, env=environment)

    rows = {
        "polygons": measure_package("a.gpkg"),
        "polygons --simplify 1.5": measure_package("b.gpkg", "--simplify", 1.5),
        "polygons, FlatGeobuf": measure_package("c.fgb"),
    }
    print_usages(rows | ({"gdal_polygonize": measure_median(measure_gdal)} if gdal else {}))


def measure_zones(map_path, work_directory):
    """Time zonal statistics of parcels in degrees that cover the map, with a vertex every 10 px."""
    with rasterio.open(map_path) as dataset:
        bounds, step = dataset.bounds, 10 * dataset.res[0]
        to_degrees = Transformer.from_crs(dataset.crs, 4326, always_xy=True).transform
    centres = np.random.default_rng(0).uniform(bounds[:2], bounds[2:], (ZONES, 2))
    cells = shapely.get_parts(shapely.voronoi_polygons(shapely.multipoints(centres)))
    cells = shapely.segmentize(shapely.clip_by_rect(cells, *bounds), step)
    wkb = shapely.to_wkb(shapely.transform(cells, to_degrees, interleaved=False))
    file, layer = work_directory / "parcels.gpkg", {"geometry_type": "Polygon", "crs": "EPSG:4326"}
    pyogrio.raw.write(file, wkb, [np.arange(ZONES)], ["parcel"], **layer)
    arguments = "areas", map_path, "--zones", file, "--id", "parcel", "--force", "-o"
    print_usages(
        {
            name: measure_median(lambda n=name: measure_command(*arguments, work_directory / n))
            for name in ("a.csv", "a.gpkg")
        }
    )


def measure_coverage(map_path, labels, per_class, sample_count):
    """Measure how often intervals cover the true values, which labels of the whole map give.

    A simple random sample of a mapped class is a hypergeometric draw from its column of the map's
    confusion matrix, so the samples are drawn from that matrix.
    """
    dense, areas = mg.evaluate(map_path, labels), mg.areas(map_path)
    assert dense.pixels == sum(areas.pixels), "the labels must cover the map"
    class_indices = np.arange(len(dense.names))
    sizes = dense.confusion.sum(axis=0)
    point_counts = np.minimum(sizes, per_class)
    mapped = np.repeat(class_indices, point_counts)
    strata = Strata(mapped, sizes.astype(float), True)
    rng = np.random.default_rng(0)
    bounds = {method: [] for method in INTERVAL_METHODS}
    for _ in range(sample_count):
        draws = map(rng.multivariate_hypergeometric, dense.confusion.T, point_counts)
        labelled = np.concatenate([np.repeat(class_indices, counts) for counts in draws])
        for method, rows in bounds.items():
            result = StratifiedEvaluation(
                strata, labelled, mapped, dense.names, interval_method=method
            )
            parts = result.share_bounds, result.precision_bounds, result.recall_bounds
            rows.append(np.column_stack([*parts, result.accuracy_bounds]))

    fractions = dense.support / dense.pixels
    expected = np.concatenate([fractions, dense.precision, dense.recall, [dense.accuracy]])
    columns = {"True value": expected}
    for method, rows in bounds.items():
        lower, upper = np.swapaxes(rows, 0, 1)
        columns[f"{method}: covered"] = np.mean((lower <= expected) & (expected <= upper), axis=0)
        columns[f"{method}: width"] = np.mean(upper - lower, axis=0)
    quantities = "area fraction", "user's accuracy", "producer's accuracy"
    names = [f"{name}, {quantity}" for quantity in quantities for name in dense.names]
    lines = zip([*names, "overall accuracy"], *columns.values(), strict=True)
    rows = ([name, *map(format_percent, values)] for name, *values in lines)
    print(format_text_table(["", *columns], rows))


def print_usages(costs):
    rows = (
        [name, *(f"{value:,.1f}" for value in values_row)] for name, values_row in costs.items()
    )
    print(format_text_table(["", "Seconds", "CPU-seconds", "MB"], rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["polygons", "zones", "coverage"])
    parser.add_argument("map")
    parser.add_argument("labels", nargs="?", help="for coverage: rasters that label all of the map")
    parser.add_argument("--per-class", type=int, default=100)
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--no-gdal", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.what == "polygons":
            measure_polygons(arguments.map, Path(directory), not arguments.no_gdal)
        elif arguments.what == "zones":
            measure_zones(arguments.map, Path(directory))
        else:
            measure_coverage(
                arguments.map, arguments.labels, arguments.per_class, arguments.samples
            )


if __name__ == "__main__":
    main()
