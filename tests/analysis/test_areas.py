"""Pixel areas and the mapped area of each class."""

import numpy as np
import pyproj
import pytest
from affine import Affine
from class_maps import generate_patches, write_class_map
from rasters import write_raster

import mrhmm_geo as mg
from mrhmm_geo.legend import NO_CLASS, Legend
from mrhmm_geo.maps.metadata import serialize_record

LEGEND = Legend.from_names({3: "Wood", 300: "=<b>lake</b>"})


def test_areas_rejects_a_value_that_the_legend_lacks(tmp_path):
    codes = np.full((40, 50), 3, "uint16")
    codes[5, 5] = 70
    tags = {"TIFFTAG_IMAGEDESCRIPTION": serialize_record({}, LEGEND)}
    with pytest.raises(mg.InputError, match="value 70"):
        mg.areas(write_raster(tmp_path / "edited.tif", codes, tags=tags))


def test_areas_are_nominal_in_utm_and_format_as_tables(tmp_path):
    indices = np.zeros((40, 50), np.uint8)
    indices[:, 25:] = 1
    indices[30:] = NO_CLASS
    result = mg.areas(write_class_map(tmp_path / "map.tif", indices, LEGEND))
    assert result.pixels == (750, 750)
    assert result.square_metres == (750, 750)
    assert result.to_csv().splitlines()[2] == "300,'=<b>lake</b>,750,750.0,0.5"
    assert "<b>" not in result._repr_html_()
    assert "0.0750" in str(result)


@pytest.mark.parametrize(
    ("crs", "transform"),
    [(4326, Affine(0.1, 0, 9, 0, -0.1, 80)), (3857, Affine(9000, 0, 0, 0, -9000, 9e6))],
)
def test_areas_are_ellipsoidal_in_a_distorting_crs(tmp_path, crs, transform):
    codes = np.ones((600, 20), "uint8")
    codes[300:] = 2
    result = mg.areas(write_raster(tmp_path / "map.tif", codes, crs=crs, transform=transform))
    equal_area = pyproj.Transformer.from_crs(crs, 6933, always_xy=True)
    x, y = equal_area.transform(*transform @ (np.array([0, 20, 20]), np.array([0, 300, 600])))
    assert result.square_metres == pytest.approx((x[1] - x[0]) * -np.diff(y), rel=1e-4)


@pytest.mark.slow
def test_areas_on_the_ellipsoid_do_not_depend_on_chunks(tmp_path):
    grid = {"crs": 4326, "transform": Affine(0.1, 0, 9, 0, -0.1, 70)}
    path = write_class_map(tmp_path / "map.tif", generate_patches((80, 110)), **grid)
    expected = mg.areas(path).square_metres
    for side in 13, 64:
        assert mg.areas(mg.open_mosaic(path, chunks=side)[0]).square_metres == expected


def test_areas_without_a_crs_are_pixel_counts(tmp_path):
    result = mg.areas(write_raster(tmp_path / "map.tif", np.ones((4, 4), "uint8"), crs=None))
    assert result.to_dict()["classes"] == [
        {"code": 1, "name": "1", "pixels": 16, "square_metres": None, "share": 1}
    ]
