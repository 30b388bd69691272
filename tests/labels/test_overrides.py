"""Reading overrides from vector files and rasters."""

import numpy as np
import pytest
import shapely
from affine import Affine
from rasterio.crs import CRS
from rasters import UTM, make_box, make_transform, write_features, write_raster

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.labels.overrides import Overrides
from mrhmm_geo.legend import NO_CLASS, Legend

LEGEND = Legend.from_names({0: "field", 1: "building", 7: "Straße"})
GRID = Georeference((60, 80), make_transform(), CRS.from_user_input(UTM).to_wkt())
BOXES = [make_box(0, 0, 10, 10), make_box(20, 20, 30, 40)]
ROAD = shapely.LineString([(-20, 30), (100, 30)])


def apply_overrides(*arguments, grid=GRID):
    """Return the class indices after overriding a map of class index 9."""
    classes = np.full(grid.shape, 9, np.uint8)
    Overrides.open(arguments, LEGEND, grid).crop(grid.window).apply(classes, grid.window)
    return classes


@pytest.mark.parametrize(
    "fields",
    [
        {"class": [" Building", "STRASSE"]},
        {"kind": ["building", "Straße"], "id": [1, 0], "note": ["checked", "new"]},
        {"code": [1, 7], "floors": [0, 1]},
        {"CLASS": ["1", "Straße"]},
        {"class": ["building", None], "code": [1, 7]},
    ],
)
def test_open_finds_the_class_field_by_its_name_or_values(tmp_path, fields):
    classes = apply_overrides(write_features(tmp_path / "a.gpkg", BOXES, **fields))
    expected = np.full(GRID.shape, 9)
    expected[:10, :10] = 1
    expected[20:30, 20:40] = 2
    np.testing.assert_array_equal(classes, expected)


@pytest.mark.parametrize(
    ("name", "settings"), [("Building.geojson", ""), ("a, b.gpkg", ",class=building")]
)
def test_open_takes_one_class_from_the_name_or_a_setting(tmp_path, name, settings):
    path = write_features(tmp_path / name, BOXES, crs="EPSG:4326", floors=[7, 7])
    assert np.count_nonzero(apply_overrides(f"{path}{settings}") == 1) == 300


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        ({"class": ["building", "bulding"]}, "", "Feature 2 .* has 'bulding' in the field 'class'"),
        ({"use": ["building", "bulding"]}, "", "has 'bulding' in the field 'use'"),
        ({"class": ["building", "field"], "code": [1, 1]}, "", "Feature 2 .* different classes"),
        ({"floors": [1, 7]}, "", "no field with the map's classes"),
        ({"floors": [1, 7]}, ",class=lake", "is 'lake'; expected field"),
        ({"floors": [1, 7]}, ",field=use", "no field 'use'"),
        ({"floors": [1, 7]}, ",layer=b", "no layer 'b'"),
    ],
)
def test_open_rejects_ambiguous_classes(tmp_path, fields, settings, message):
    path = write_features(tmp_path / "a.gpkg", BOXES, **fields)
    with pytest.raises(InputError, match=message):
        apply_overrides(f"{path}{settings}")


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"Width": [6.0]}, ""),
        ({"width": ["6,0 m"]}, ",width=2"),
        ({"width": [None]}, ",width=6"),
        ({"width": ["n/a"]}, ",width=6"),
        ({"width_ft": [19.7]}, ""),
        ({"breite": [6]}, ", width=BREITE"),
    ],
)
def test_open_widens_lines(tmp_path, fields, settings):
    path = write_features(tmp_path / "a.gpkg", [ROAD], code=[7], **fields)
    expected = np.full(GRID.shape, 9)
    expected[27:33] = 2
    np.testing.assert_array_equal(apply_overrides(f"{path}{settings}"), expected)


def test_open_rejects_codes_that_contradict_the_file_name(tmp_path):
    path = write_features(tmp_path / "all_buildings.gpkg", BOXES, code=[0, 7])
    with pytest.raises(InputError, match="named after the class 'building'"):
        apply_overrides(path)
    assert np.count_nonzero(apply_overrides(f"{path},field=code") == 2) == 200


def test_open_rejects_equal_polygons_of_different_classes(tmp_path):
    path = write_features(tmp_path / "a.gpkg", [*BOXES, BOXES[0].reverse()], code=[0, 7, 1])
    with pytest.raises(InputError, match=r"features 1 and 3 .* same polygon"):
        apply_overrides(path)


def test_open_reads_a_raster_as_a_mask_of_one_class(tmp_path):
    path = write_raster(tmp_path / "field.tif", np.array([[0, 1]], np.uint8), nodata=0)
    with pytest.raises(InputError, match="named after the class 'field'"):
        apply_overrides(path)
    path = write_raster(tmp_path / "mask.tif", np.array([[0, 1, 255]], np.uint8))
    assert apply_overrides(f"{path},class=field")[0, :4].tolist() == [9, 0, 0, 9]


def test_open_widens_a_line_outside_the_grid(tmp_path):
    line = shapely.LineString([(-20, -2), (100, -2)])
    path = write_features(tmp_path / "a.gpkg", [line], code=[7], width=[10])
    assert np.count_nonzero(apply_overrides(path) == 2) == 3 * 80


def test_open_converts_metres_on_a_grid_in_degrees(tmp_path):
    # At 60 degrees north, 1e-5 degrees are 0.558 m along a parallel and 1.114 m along a meridian.
    grid = Georeference((60, 80), Affine(1e-5, 0, 10, 0, -1e-5, 60), CRS.from_epsg(4326).to_wkt())
    path = tmp_path / "building.geojson"
    path.write_text(shapely.to_geojson(shapely.Point(10.0004, 59.9997)))
    is_building = apply_overrides(f"{path},width=22.3", grid=grid) == 1
    assert (is_building.any(axis=0).sum(), is_building.any(axis=1).sum()) == (40, 20)


def test_open_keeps_a_narrow_line_connected(tmp_path):
    path = write_features(tmp_path / "a.gpkg", [ROAD], code=[7], width=[0.2])
    assert (apply_overrides(path) == 2).any(axis=0).all()


@pytest.mark.parametrize(("width", "message"), [(None, "no width"), ("wide", "the width 'wide'")])
def test_open_rejects_a_line_without_a_width(tmp_path, width, message):
    path = write_features(tmp_path / "a.gpkg", [ROAD], code=[7], width=[width])
    with pytest.raises(InputError, match=message):
        apply_overrides(path)


def test_apply_prefers_smaller_features_and_later_files(tmp_path):
    boxes = [make_box(5, 5, 10, 10), make_box(0, 0, 30, 30)]
    first = write_features(tmp_path / "a.gpkg", boxes, code=[1, 0])
    second = write_features(tmp_path / "b.gpkg", [make_box(8, 0, 60, 80)], code=[7])
    assert apply_overrides(first, second)[[2, 6, 9], 6].tolist() == [0, 1, 2]
    assert apply_overrides(second, first)[[2, 6, 9], 6].tolist() == [0, 1, 1]


def test_apply_keeps_nodata(tmp_path):
    overrides = Overrides.open(
        [write_features(tmp_path / "a.gpkg", BOXES, code=[1, 7])], LEGEND, GRID
    )
    classes = np.full(GRID.shape, NO_CLASS, np.uint8)
    assert (overrides.apply(classes, GRID.window) == -1).all()


def test_open_accepts_a_layer_without_features(tmp_path):
    path = tmp_path / "corrections.geojson"
    path.write_text('{"type": "FeatureCollection", "features": []}')
    assert (apply_overrides(path) == 9).all()


def test_open_resamples_a_raster_and_skips_its_nodata(tmp_path):
    codes = np.array([[0, 255], [255, 7]], np.uint8)
    transform = make_transform(10, 20, size=5)
    path = write_raster(tmp_path / "a.tif", codes, transform=transform, nodata=255)
    expected = np.full(GRID.shape, 9)
    expected[10:15, 20:25] = 0
    expected[15:20, 25:30] = 2
    np.testing.assert_array_equal(apply_overrides(path), expected)


@pytest.mark.parametrize(("code", "message"), [(0, "no nodata value"), (3, "has the class '3'")])
def test_open_rejects_a_raster_with_ambiguous_values(tmp_path, code, message):
    path = write_raster(tmp_path / "a.tif", np.array([[code, 1]], np.uint8))
    with pytest.raises(InputError, match=message):
        apply_overrides(path)
