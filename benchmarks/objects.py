"""Squared building outlines against labels, scores by object, and the effect of change filters."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyogrio.raw
import shapely
from rasterio.features import rasterize, shapes

import mrhmm_geo as mg
from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.geo.alignment import compute_metric_pixel_size
from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.maps.metadata import find_confidence_raster
from mrhmm_geo.tables import format_percent, format_text_table

RIGHT_ANGLE_TOLERANCE = 5
"""A corner is a right angle if it is within this many degrees of one."""

CHANGE_FILTERS = (0, 0), ("20m2", 0), ("50m2", 0), (0, 70), (0, 80), ("20m2", 70), ("20m2", 80)
"""The values of `min_area` and `min_confidence` to measure."""


def compute_corner_angles(polygons):
    """Return the change of direction in degrees at every corner of every ring."""
    angles = []
    for ring in shapely.get_rings(polygons):
        edges = np.diff(shapely.get_coordinates(ring) @ [1, 1j])
        edges = edges[abs(edges) > 1e-6]
        angles.append(abs(np.angle(edges / np.roll(edges, 1), deg=True)))
    angles = np.concatenate(angles)
    return angles[angles > 1e-3]


class LabelledClass:
    """The pixels of one class in label rasters, and their exact polygons."""

    def __init__(self, labels, grid, code):
        reference = open_labels(labels, grid)
        index = reference.legend.codes.index(code)
        self.chips = [
            (reference.read(w) == index, grid.transform @ grid.transform.translation(w.left, w.top))
            for w in reference.footprints
        ]
        self.polygons = np.array(
            [
                shapely.geometry.shape(geometry)
                for mask, transform in self.chips
                for geometry, _ in shapes(mask.view(np.uint8), mask, transform=transform)
            ]
        )

    def compute_area_iou(self, polygons):
        first, second = shapely.STRtree(self.polygons).query(polygons)
        shared = shapely.area(shapely.intersection(polygons[first], self.polygons[second])).sum()
        return shared / (shapely.area([*polygons, *self.polygons]).sum() - shared)

    def compute_pixel_iou(self, polygons):
        tree = shapely.STRtree(polygons)
        shared_count = union_count = 0
        for mask, transform in self.chips:
            box = shapely.box(*transform @ (0, 0), *transform @ mask.shape[::-1])
            nearby = polygons[tree.query(box)]
            mapped = rasterize(nearby, mask.shape, transform=transform) if len(nearby) else 0
            shared_count += np.count_nonzero(mask & mapped)
            union_count += np.count_nonzero(mask | mapped)
        return shared_count / union_count

    def score_polygons(self, polygons):
        angles = compute_corner_angles(polygons)
        return [
            len(polygons),
            f"{len(angles) / len(polygons):.1f}",
            format_percent(np.mean(abs(angles - 90) <= RIGHT_ANGLE_TOLERANCE)),
            f"{self.compute_pixel_iou(polygons):.2%}",
            f"{self.compute_area_iou(polygons):.2%}",
        ]


def measure_outlines(map_path, labels, code):
    """Score the polygons of class `code`. Pixel steps are right angles, so they are simplified."""
    grid = ClassMap.open(map_path).grid
    reference = LabelledClass(labels, grid, code)
    simplify = 1.5 * max(compute_metric_pixel_size(grid))
    variants = {
        "pixel outlines": {},
        f"--simplify {simplify:g}": {"simplify": simplify},
        f"--simplify {simplify:g} --regularize": {"simplify": simplify, "regularize": [code]},
    }
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for index, (name, options) in enumerate(variants.items()):
            result = mg.polygons(map_path, Path(directory, f"{index}.gpkg"), **options)
            wkb = pyogrio.raw.read(result.output, layer=0, where=f"code = {code}")[2]
            rows.append([name, *reference.score_polygons(shapely.from_wkb(wkb))])
    header = "", "Polygons", "Corners each", "Right angles", "IoU by pixel", "IoU by area"
    print(format_text_table(header, rows))


def measure_change_filters(old, new):
    """Print the changed fraction for each filter. Those of confidence need `new` to have one."""
    rows = []
    for min_area, min_confidence in CHANGE_FILTERS:
        if min_confidence and not find_confidence_raster(new):
            continue
        comparison = mg.compare(old, new, min_area=min_area, min_confidence=min_confidence)
        rows.append([min_area, min_confidence, f"{comparison.changed_share:.2%}"])
    print(format_text_table(["--min-area", "--min-confidence", "Changed"], rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["outlines", "scores", "change"])
    parser.add_argument("map")
    parser.add_argument("other", help="label rasters or, for change, a later map")
    parser.add_argument("--code", type=int, default=1, help="for outlines: the buildings' class")
    arguments = parser.parse_args()
    if arguments.what == "outlines":
        measure_outlines(arguments.map, arguments.other, arguments.code)
    elif arguments.what == "scores":
        print(mg.evaluate(arguments.map, arguments.other, objects=True))
    else:
        measure_change_filters(arguments.map, arguments.other)


if __name__ == "__main__":
    main()
