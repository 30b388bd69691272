"""The functions that analyse a map skip its empty tiles. Reading all of this map would time out."""

import numpy as np
import pytest
import rasterio
from rasters import UTM, make_box, make_transform, write_features

import mrhmm_geo as mg

pytestmark = pytest.mark.slow

SIDE = 200_000


@pytest.fixture(scope="module")
def map_path(tmp_path_factory):
    """A sparse map with 10 by 10 pixels of a class in each of two opposite corners."""
    path = tmp_path_factory.mktemp("sparse") / "map.tif"
    profile = {
        "crs": UTM,
        "transform": make_transform(),
        "nodata": 255,
        "dtype": "uint8",
        "sparse_ok": True,
    }
    layout = {"tiled": True, "blockxsize": 512, "blockysize": 512, "compress": "zstd"}
    with rasterio.open(path, "w", "GTiff", SIDE, SIDE, 1, **profile, **layout) as dataset:
        for code, start in (1, 0), (2, SIDE - 10):
            dataset.write(np.full((10, 10), code, "uint8"), 1, window=((start, start + 10),) * 2)
    return path


def test_areas_skips_empty_tiles(tmp_path, map_path):
    assert mg.areas(map_path).pixels == (100, 100)
    zones = write_features(tmp_path / "zones.gpkg", [make_box(0, 5, SIDE, SIDE)])
    _, zone_areas = mg.areas(map_path, zones=zones).zones[0]
    assert zone_areas.pixels == (50, 100)


def test_evaluate_skips_empty_tiles(map_path):
    assert mg.evaluate(map_path, map_path).confusion.tolist() == [[100, 0], [0, 100]]


def test_polygons_skips_empty_tiles(tmp_path, map_path):
    assert mg.polygons(map_path, tmp_path / "cover.gpkg").polygons == 2


def test_sample_skips_empty_tiles(tmp_path, map_path):
    assert mg.sample(map_path, tmp_path / "sample.gpkg", per_class=5).points == 10


def test_compare_skips_empty_tiles(tmp_path, map_path):
    assert mg.compare(map_path, map_path, tmp_path / "change.tif").pixels == [[100, 0], [0, 100]]
