"""The global row and column of a pixel do not depend on the corner of its grid."""

from dataclasses import replace

import numpy as np
import pytest
import shapely
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st

from mrhmm_geo.geo.alignment import crop_grid
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.geo.global_grid import compute_geometry_digests
from mrhmm_geo.imagery.array_georeference import read_georeference
from mrhmm_geo.imagery.array_layout import build_georeferenced_array
from mrhmm_geo.window import Window

TRANSFORMS = {
    "whole metres": Affine(1, 0, 500_003, 0, -1, 4_000_005),
    "half a pixel off": Affine(0.6, 0, 266_115.9, 0, -0.6, 4_303_202.7),
    "a third of a pixel off": Affine(0.3, 0, 612_001, 0, -0.3, 5_320_001),
    "noisy size": Affine(0.6, 0, 266_115.6, 0, -0.600000000599999, 4_303_202.399999988),
    "arbitrary size": Affine(0.49876123457, 0, 612_345.678, 0, -0.49876123457, 9_320_987.654),
    "arc seconds": Affine(1 / 3600, 0, 179 - 1 / 7200, 0, -1 / 3600, -71 + 1 / 7200),
    "small degrees": Affine(2.7e-6, 0, -122.71335, 0, -2.7e-6, 38.44665),
    "south-up": Affine(0.5, 0, 500_000.25, 0, 0.5, 4_000_000.25),
    "rotated": Affine.translation(500_000, 4_000_000) @ Affine.rotation(17) @ Affine.scale(0.6),
    "none": Affine.identity(),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@given(top=st.integers(-100_000, 100_000), left=st.integers(-100_000, 100_000))
def test_global_offset_follows_a_crop(name, top, left):
    grid = Georeference((9, 9), TRANSFORMS[name])
    cropped = crop_grid(grid, grid.window.shift(top, left))
    assert cropped.to_global(cropped.window) == grid.to_global(grid.window.shift(top, left))


def test_global_offset_counts_pixels_from_the_origin_of_the_crs():
    grid = Georeference((9, 9), TRANSFORMS["whole metres"])
    assert grid.global_offset == (-4_000_005, 500_003)
    assert grid.snap_to_blocks(grid.window) == Window(-27, -3, 37, 29)


@pytest.mark.parametrize("fraction", [0, 1 / 2])
@pytest.mark.parametrize("noise", [-0.1, -1e-9, 1e-9, 0.1])
def test_global_offset_ignores_noise_in_the_origin(fraction, noise):
    transform = Affine(1, 0, 500_000 + fraction + noise, 0, -1, 4_000_000 - fraction - noise)
    assert Georeference((9, 9), transform).global_offset == (-4_000_000, 500_000)


@pytest.mark.parametrize(
    ("size", "noisy_size", "origin"),
    [(0.6, 0.6000001, 9e6), (0.3, float(np.float32(0.3)), 9e6), (1 / 3600, 0.000277778, 179)],
)
def test_global_offset_ignores_noise_in_the_pixel_size(size, noisy_size, origin):
    grid = Georeference((9, 9), Affine(noisy_size, 0, origin, 0, -noisy_size, origin))
    assert grid.global_offset == (-round(origin / size), round(origin / size))


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("has_metadata", [True, False])
def test_global_offset_follows_a_slice_of_an_array(name, has_metadata):
    grid = Georeference((90, 80), TRANSFORMS[name])
    array = build_georeferenced_array(np.zeros((1, 90, 80)), grid, ("band", "y", "x"))
    if not has_metadata:
        array = array.drop_vars("spatial_ref")
    sliced = array[:, 7:, 2:]
    full_grid = read_georeference(array, array)
    sliced_grid = read_georeference(sliced, sliced)
    assert sliced_grid.to_global(sliced_grid.window) == full_grid.to_global(Window(7, 2, 90, 80))


def test_global_offset_follows_the_gcps():
    gcps = (0.5, 80, 11, 48, 0), (3.5, 0, 10, 48, 0), (90, 0, 10, 47, 0)
    grid = Georeference((90, 80), Affine.identity(), gcps=gcps)
    shifted = tuple((row - 7, column - 2, *position) for row, column, *position in reversed(gcps))
    cropped = replace(grid, shape=(83, 78), gcps=shifted)
    assert cropped.to_global(cropped.window) == grid.to_global(Window(7, 2, 90, 80))


def test_compute_geometry_digests_detects_an_edit_but_not_another_corner():
    def compute_digests(left, offset):
        return compute_geometry_digests(np.array([shapely.box(left, 0.5, left + 9, 7)]), offset)

    assert compute_digests(0.1, (-5, 7000)) == compute_digests(1000.1 + 1e-9, (-5, 6000))
    assert compute_digests(0.1, (-5, 7000)) != compute_digests(0.101, (-5, 7000))
