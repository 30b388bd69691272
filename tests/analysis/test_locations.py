"""The search for the worst locations, against SciPy and NumPy on the whole map."""

import numpy as np
import pytest
import shapely
from class_maps import LEGEND, generate_patches, write_class_map
from rasters import write_features, write_raster
from scipy import ndimage

from mrhmm_geo.analysis import locations
from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.analysis.confidence import ConfidenceRaster
from mrhmm_geo.analysis.evaluation import Reference
from mrhmm_geo.analysis.locations import ComparedLayer
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.maps.metadata import OVERRIDDEN_CONFIDENCE
from mrhmm_geo.window import Window

SHAPE = 150, 210


def list_expected_patches(mapped, other):
    """Return the four largest patches and the largest of each class, by descending size."""
    patches = []
    for class_index in range(len(LEGEND)):
        labels, _ = ndimage.label(
            (mapped == class_index) & ~np.isin(other, (class_index, NO_CLASS))
        )
        for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
            pixels = np.argwhere(labels == label)
            bounds = Window(rows.start, columns.start, rows.stop, columns.stop)
            patches.append((len(pixels), len(pixels), class_index, tuple(pixels[0]), bounds))
    patches.sort(key=lambda patch: (-patch[0], patch[3]))
    classes = [patch[2] for patch in patches]
    ranks = {0, 1, 2, 3, *map(classes.index, classes)}
    return [patch for rank, patch in enumerate(patches) if rank in ranks]


def find_errors(class_map, labels):
    layer = ComparedLayer.from_reference(Reference.open(labels, class_map.grid, {}), class_map)
    return locations.find_largest_differences(class_map, layer, Executor(workers=1))


@pytest.mark.parametrize("tile_side", [37, 2048])
@pytest.mark.parametrize(("seed", "sigma"), [(0, 0.5), (1, 4), (2, 15)])
def test_find_largest_differences_equals_scipy_for_any_tiling(
    tmp_path, monkeypatch, tile_side, seed, sigma
):
    monkeypatch.setattr(locations, "_TILE_SIDE", tile_side)
    mapped, old = (generate_patches(SHAPE, seed + offset, sigma) for offset in (0, 10))
    class_map = ClassMap.open(write_class_map(tmp_path / "map.tif", mapped))
    old_indices = np.where(old == NO_CLASS, old, 2 - old)  # the same classes in another order
    old_path = write_class_map(tmp_path / "old.tif", old_indices, LEGEND.select([2, 1, 0]))
    layer = ComparedLayer.from_old_map(ClassMap.open(old_path), class_map)
    actual = locations.find_largest_differences(class_map, layer, Executor(workers=2))
    assert actual == list_expected_patches(mapped, old)


def test_find_largest_differences_stitches_a_reference_polygon(tmp_path, monkeypatch):
    monkeypatch.setattr(locations, "_TILE_SIDE", 32)
    class_map = ClassMap.open(write_class_map(tmp_path / "map.tif", np.zeros(SHAPE, np.uint8)))
    boxes = [shapely.box(20, 10, 100, 64), shapely.box(150, 90, 200, 140)]
    labels = write_features(tmp_path / "labels.gpkg", boxes, name=["forêt", "water"])
    [patch] = find_errors(class_map, labels)
    assert patch == (54 * 80, 54 * 80, 0, (10, 20), Window(10, 20, 64, 100))


def test_find_largest_differences_ranks_points_by_their_neighbourhood(tmp_path, monkeypatch):
    monkeypatch.setattr(locations, "_TILE_SIDE", 64)
    mapped = np.zeros(SHAPE, np.uint8)
    mapped[:, 100:] = 1
    class_map = ClassMap.open(write_class_map(tmp_path / "map.tif", mapped))
    points = shapely.points([(101.5, 60.5), (160.5, 63.5), (40.5, 70.5)])
    labels = write_features(tmp_path / "labels.gpkg", points, name=["water"] * 3)
    assert [patch.first_pixel for patch in find_errors(class_map, labels)] == [(63, 160), (60, 101)]


@pytest.mark.parametrize("tile_side", [128, 2048])
def test_find_lowest_confidence_selects_separate_cells(tmp_path, monkeypatch, tile_side):
    monkeypatch.setattr(locations, "_TILE_SIDE", tile_side)
    values = np.full((128, 1024), 90, np.uint8)
    values[:64, :64] = 255
    values[:4, :4] = 0  # too few valid pixels
    values[64:, 128:192] = 10
    values[64:, 192:256] = 20  # adjacent to a worse cell
    values[:64, 512:576] = OVERRIDDEN_CONFIDENCE
    values[:32, 512:576] = 0
    values[:64, 960:] = 30
    values[:32, 960:] = 255
    class_map = ClassMap.open(write_class_map(tmp_path / "map.tif", np.zeros_like(values)))
    path = write_raster(tmp_path / "confidence.tif", values, nodata=255)
    confidence = ConfidenceRaster.find(class_map, path, class_map.grid)
    cells = locations.find_lowest_confidence(class_map, confidence, Executor(workers=1))
    actual = [(cell.mean_confidence, *cell.bounds[:2]) for cell in cells]
    assert actual == [(10, 64, 128), (30, 0, 960), (50, 0, 512)]
