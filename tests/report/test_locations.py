"""The descriptions and the pictures of a report's locations."""

import base64
import io

import numpy as np
import pytest
from affine import Affine
from class_maps import LEGEND, write_class_map
from PIL import Image
from rasterio import warp
from rasterio.crs import CRS
from rasters import UTM, make_transform, write_raster

from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.analysis.locations import ComparedLayer
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.report import locations, page


def find_change(directory, mapped):
    """Return the only location at which `mapped` differs from a map of class 0."""
    class_map = ClassMap.open(write_class_map(directory / "map.tif", mapped))
    old_map = ClassMap.open(write_class_map(directory / "old.tif", np.zeros_like(mapped)))
    imagery = scan_mosaic(write_raster(directory / "image.tif", 50 + 150 * mapped, nodata=0))
    layer = ComparedLayer.from_old_map(old_map, class_map)
    inspection = locations.Inspection(class_map, imagery, old_map=layer)
    [location] = inspection.find_locations(Executor(workers=1))["changes"]
    return location


def decode_panel(panel):
    return np.array(Image.open(io.BytesIO(base64.b64decode(panel.url.partition(",")[2]))))


def test_find_locations_gives_coordinates_and_aligned_panels(tmp_path):
    mapped = np.zeros((300, 400), np.uint8)
    mapped[200:231, 300:341] = 1
    location = find_change(tmp_path, mapped)
    x, y = make_transform() @ (320.5, 215.5)
    [longitude], [latitude] = warp.transform(UTM, "EPSG:4326", [x], [y])
    assert location.description == {
        **{"row": 215, "column": 320, "x": x, "y": y},
        "longitude": pytest.approx(longitude, abs=1e-6),
        "latitude": pytest.approx(latitude, abs=1e-6),
        **{"mapped": "forêt", "other": "water", "pixels": 31 * 41, "square_metres": 31 * 41},
    }
    imagery, new, old = map(decode_panel, location.panels)
    expected = mapped[location.view.slices]
    np.testing.assert_array_equal(imagery[..., 0] > 125, expected)
    np.testing.assert_array_equal(new[..., :3], np.array(LEGEND.colours)[expected])
    assert (old[..., :3] == LEGEND.colours[0]).all()


def test_find_locations_moves_the_view_away_from_nodata(tmp_path):
    mapped = np.zeros((400, 400), np.uint8)
    mapped[:, :150] = NO_CLASS
    mapped[200:220, 151:171] = 1
    view = find_change(tmp_path, mapped).view
    assert view == (130, 150, 290, 310)


def test_find_locations_shows_a_part_of_a_patch_larger_than_a_view(tmp_path, monkeypatch):
    monkeypatch.setattr(locations, "_MAX_VIEW_SIDE", 160)
    mapped = np.zeros((400, 400), np.uint8)
    mapped[5:395, 390:395] = mapped[390:395, 5:395] = 1
    location = find_change(tmp_path, mapped)
    assert location.view.shape == (160, 160)
    assert mapped[location.description["row"], location.description["column"]] == 1
    assert location.description["pixels"] == mapped.sum()


@pytest.mark.parametrize(
    ("code", "transform", "expected"),
    [
        (32617, Affine(0.6, 0, 5e5, 0, -0.6, 4e6), "0.6 m"),
        (2263, Affine(2, 0, 1e6, 0, -2, 2e5), "2 US survey foot (about 0.61 m on the ground)"),
        (4326, Affine(1e-4, 0, 9, 0, -1e-4, 60), "0.0001 degree (about 5.58 \xd7 11.1 m on the "),
        (None, Affine.identity(), "Unknown"),
    ],
)
def test_describe_grid_gives_the_pixel_size_with_its_unit(code, transform, expected):
    grid = Georeference((10, 10), transform, code and CRS.from_epsg(code).to_wkt())
    description = page._describe_grid(grid)
    assert description["pixel_size"].startswith(expected)
    assert description["crs"].startswith(f"EPSG:{code}, " if code else "None")
