"""Files are positioned on one grid, resampled where necessary, and checked for occlusion."""

import pickle

import numpy as np
import pytest
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st
from rasterio import warp
from rasters import NORTH, UTM, WEST, make_noise, make_transform, read_entire_mosaic, write_raster

from mrhmm_geo.errors import InputError
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.window import Window

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

RESAMPLED_WINDOW = Window(-50, -50, 750, 450)


@pytest.mark.parametrize(
    "transform",
    [Affine.identity(), make_transform() @ Affine.rotation(30), Affine(2, 0, 10.1, 0, 2, 20.3)],
)
@pytest.mark.parametrize("crs", [None, UTM])
def test_compute_mosaic_grid_keeps_the_grid_of_a_single_file(tmp_path, transform, crs):
    path = write_raster(tmp_path / "a.tif", make_noise(), transform=transform, crs=crs)
    grid = scan_mosaic(path).georeference
    assert grid.transform == transform
    assert bool(grid.crs) == bool(crs)
    np.testing.assert_array_equal(read_entire_mosaic(path)[0], make_noise())


def test_compute_mosaic_grid_tolerates_rounded_transforms_in_any_order(tmp_path):
    left = make_noise(seed=1)
    left[:, :, 45:] = 0
    right = make_noise(seed=2)
    right_transform = make_transform(7 + 1e-6, 40 - 1e-3, 1 + 1e-9)
    paths = [
        write_raster(tmp_path / "a.tif", left, nodata=0),
        write_raster(tmp_path / "b.tif", right, nodata=0, transform=right_transform),
    ]
    expected = np.zeros((3, 47, 90), "uint8")
    expected[:, 7:, 40:] = right
    expected[:, :40, :45] = left[:, :, :45]
    for images in paths, paths[::-1]:
        pixels, valid = read_entire_mosaic(images)
        assert scan_mosaic(images).georeference.transform == make_transform()
        np.testing.assert_array_equal(pixels, expected)
        np.testing.assert_array_equal(valid, expected[0] > 0)


def test_compute_mosaic_grid_with_an_extent_is_independent_of_the_files(tmp_path):
    extent = WEST - 0.1, NORTH - 30, WEST + 90, NORTH
    transform = make_transform(0, 0.3 * 157, 0.3)
    path = write_raster(tmp_path / "b.tif", make_noise(), transform=transform)
    before = scan_mosaic(path, extent=extent)
    write_raster(tmp_path / "a.tif", make_noise(), transform=make_transform(0, 0, 0.3))
    after = scan_mosaic(tmp_path, extent=extent)
    assert after.georeference == before.georeference
    assert after.georeference.shape == (100, 301)
    window = Window(0, 150, 40, 220)
    assert after.crop(window).compute_fingerprint() == before.crop(window).compute_fingerprint()
    with pytest.raises(InputError, match="misses the imagery"):
        scan_mosaic(path, extent=(0, 0, 9, 9))


def test_compute_mosaic_grid_resamples_to_the_model_pixel_size(tmp_path):
    profile = scan_mosaic(write_raster(tmp_path / "training.tif", make_noise())).profile
    upsampled = make_noise().repeat(2, 1).repeat(2, 2)
    path = write_raster(tmp_path / "fine.tif", upsampled, transform=make_transform(size=0.5))
    np.testing.assert_array_equal(read_entire_mosaic(path, profile, resample=True)[0], make_noise())


@pytest.fixture(scope="module")
def misaligned_directory(tmp_path_factory):
    """Write three aligned files, and one each with another pixel size, origin and CRS."""
    directory = tmp_path_factory.mktemp("misaligned")

    def write_file(name, shape, transform):
        write_raster(directory / name, make_noise((3, *shape)), transform=transform)

    for index in range(3):
        write_file(f"aligned{index}.tif", (200, 50), make_transform(200 * index, 0))
    write_file("coarse.tif", (300, 40), make_transform(0, 50, 2.0))
    write_file("shifted.tif", (600, 40), make_transform(0, 130.4))
    (x,), (y,) = warp.transform(UTM, "EPSG:32634", [WEST + 220], [NORTH])
    pixels = np.full((3, 550, 40), 7, "uint8")
    transform = Affine(1, 0, x, 0, -1, y)
    write_raster(directory / "zone.tif", pixels, crs="EPSG:32634", transform=transform)
    return directory


def test_build_raster_source_reports_every_misaligned_file(misaligned_directory):
    with pytest.raises(InputError) as error:
        scan_mosaic(misaligned_directory)
    coarse, shifted, zone = str(error.value).splitlines()[1:]
    assert "coarse.tif has pixels of 2 x 2" in coarse
    assert "0.40 px" in shifted
    assert "EPSG:32634" in zone
    for line in coarse, shifted, zone:
        assert "`resample=True`" in line
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)


@pytest.fixture(scope="module")
def resampled(misaligned_directory):
    """Return the resampled mosaic, and its pixels and validity in `RESAMPLED_WINDOW`."""
    mosaic = scan_mosaic(misaligned_directory, resample=True)
    return mosaic, *mosaic.read(RESAMPLED_WINDOW)


@pytest.mark.slow
def test_read_preserves_values_and_area_when_resampling(resampled):
    _, pixels, valid = resampled
    reprojected = pixels[:, :, 225:][:, valid[:, 225:]]
    assert (reprojected == 7).all()
    assert reprojected.shape[1] == pytest.approx(550 * 40, rel=0.02)


@pytest.mark.slow
@given(st.integers(0, 600), st.integers(0, 300), st.integers(1, 200), st.integers(1, 200))
def test_read_resamples_independently_of_the_window(resampled, top, left, height, width):
    mosaic, expected, expected_valid = resampled
    relative = Window(top, left, top + height, left + width)
    window = relative.shift(RESAMPLED_WINDOW.top, RESAMPLED_WINDOW.left)
    pixels, valid = mosaic.crop(window).read(window)
    np.testing.assert_array_equal(valid, expected_valid[relative.slices])
    np.testing.assert_array_equal(pixels * valid, expected[:, *relative.slices] * valid)


@pytest.mark.parametrize("offset", [0, 3])
def test_find_occluded_files_detects_a_second_date(tmp_path, offset):
    write_raster(tmp_path / "may.tif", make_noise())
    transform = make_transform(0, offset)
    write_raster(tmp_path / "september.tif", make_noise(seed=1), transform=transform)
    with pytest.raises(InputError, match=r"september.tif would be ignored: .*may.tif.*stack=True"):
        scan_mosaic(tmp_path)


def test_find_occluded_files_accepts_a_copy_and_a_file_that_fills_holes(tmp_path):
    write_raster(tmp_path / "a.tif", make_noise() * (np.arange(50) < 30), nodata=0)
    write_raster(tmp_path / "b.tif", make_noise(seed=1), nodata=0)
    write_raster(tmp_path / "c.tif", make_noise()[..., :20], nodata=0)
    assert read_entire_mosaic(tmp_path)[1].all()
