"""Areas of interest from a bounding box and from a vector file."""

import pytest
from labelled import BOXES, GRID
from rasters import NORTH, WEST, write_features

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.area_of_interest import open_area_of_interest
from mrhmm_geo.window import Window


def test_open_area_of_interest_from_bounds():
    area = open_area_of_interest((WEST + 2.5, NORTH - 9.5, WEST + 99, NORTH - 3), GRID)
    assert area.window == (3, 2, 10, 50)
    assert area.compute_mask(area.window) is None
    assert area.has_overlap(Window(9, 0, 20, 3))
    assert not area.has_overlap(Window(10, 0, 20, 50))
    for bounds in (0, 0, 9, 9), (9, 0, 0, 9), (1, 2, 3):
        with pytest.raises(InputError, match="area of interest"):
            open_area_of_interest(bounds, GRID)


def test_open_area_of_interest_from_a_vector_file(tmp_path):
    area = open_area_of_interest(
        write_features(tmp_path / "a.geojson", BOXES[::2], crs="EPSG:4326"), GRID
    )
    assert area.window == (0, 0, 24, 24)
    assert area.compute_mask(GRID.window).sum() == 32
    assert area.has_overlap(Window(0, 0, 2, 2))
    assert not area.has_overlap(Window(8, 8, 16, 16))
    other = open_area_of_interest(write_features(tmp_path / "b.gpkg", BOXES), GRID)
    assert other.window == area.window
    assert other.compute_fingerprint() != area.compute_fingerprint()
