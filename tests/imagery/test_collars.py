"""A collar of any constant colour is nodata on every route, and flat land cover is valid."""

from dataclasses import replace

import dask
import numpy as np
import pytest
import rioxarray
from models import train_small_model
from mosaics import read_first_band
from rasters import write_raster
from scipy.ndimage import gaussian_filter

import mrhmm_geo as mg
from mrhmm_geo.imagery.array_layout import open_array
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.prediction.inputs import open_source
from mrhmm_geo.window import Window

SHAPE = 300, 400
Y, X = np.indices(SHAPE)
COLLAR = (X + Y // 4 < 90) | (Y - X // 4 > 240)


def make_texture(shape=SHAPE, band_count=3, sigma=2):
    """Return smooth noise with mean 0 and standard deviation 1."""
    noise = np.random.default_rng(1).normal(size=(band_count, *shape))
    texture = gaussian_filter(noise, (0, sigma, sigma))
    return texture / texture.std()


def make_image(colour, dtype="uint8", scale=1, collar=COLLAR):
    pixels = (120 + 20 * make_texture(collar.shape, len(colour))).clip(40, 200) * scale
    return np.where(collar, np.reshape(colour, (-1, 1, 1)), pixels).astype(dtype)


def read_nodata_mask(source):
    return ~source.read(source.georeference.window)[1]


@pytest.mark.parametrize(
    ("colour", "dtype", "scale"),
    [
        ((255, 255, 252), "uint8", 1),
        ((128, 128, 128), "uint8", 1),
        ((255, 0, 255), "uint8", 1),
        ((7,), "uint8", 1),
        ((1, 1, 1, 1), "uint16", 20),
        ((-5,), "int16", 20),
        ((0.5, 0.5, 0.5), "float32", 0.002),
    ],
)
@pytest.mark.parametrize("route", ["file", "array"])
def test_detect_collars_finds_any_colour(tmp_path, colour, dtype, scale, route):
    pixels = make_image(colour, dtype, scale)
    path = write_raster(tmp_path / "a.tif", pixels, photometric="minisblack")
    source = scan_mosaic(path) if route == "file" else open_array(rioxarray.open_rasterio(path))
    np.testing.assert_array_equal(read_nodata_mask(source), COLLAR)


def test_detect_collars_finds_a_collar_in_a_stack(tmp_path):
    for index, band in enumerate(make_image((1, 2, 3), "uint16", 20)):
        write_raster(tmp_path / f"B{index}.tif", band)
    np.testing.assert_array_equal(read_nodata_mask(scan_mosaic(tmp_path, stack=True)), COLLAR)


@pytest.mark.slow
def test_detect_collars_finds_a_collar_that_covers_the_corner_samples(tmp_path):
    collar = np.indices((600, 1500))[1] < 700
    path = write_raster(tmp_path / "a.tif", make_image((9, 60, 200), collar=collar))
    np.testing.assert_array_equal(read_nodata_mask(scan_mosaic(path)), collar)


def test_detect_collars_finds_a_black_collar_with_an_irregular_boundary(tmp_path):
    collar = X + 6 * make_texture(band_count=1, sigma=5)[0] < 100
    path = write_raster(tmp_path / "a.tif", make_image((0, 0, 0), collar=collar))
    assert np.mean(read_nodata_mask(scan_mosaic(path)) != collar) < 0.001


@pytest.mark.parametrize("name", ["a.tif", "a.jpg"])
@pytest.mark.parametrize("invert", [False, True])
def test_detect_collars_ignores_saturated_land_cover_at_a_corner(tmp_path, name, invert):
    brightness = 380 - 0.6 * np.hypot(Y, X) + 60 * make_texture(band_count=1)
    pixels = brightness.clip(0, 255).astype("uint8").repeat(3, axis=0)
    path = write_raster(tmp_path / name, 255 - pixels if invert else pixels)
    assert not read_nodata_mask(scan_mosaic(path)).any()


def test_detect_collars_ignores_a_flat_lake_in_a_height_model(tmp_path):
    heights = np.maximum(X + Y + make_texture(band_count=1), 150).astype("float32")
    assert not read_nodata_mask(scan_mosaic(write_raster(tmp_path / "a.tif", heights))).any()


def test_detect_collars_ignores_a_layer_of_flags(tmp_path):
    flags = (X // 100 + Y // 100).astype("uint8")
    assert not read_nodata_mask(scan_mosaic(write_raster(tmp_path / "a.tif", flags))).any()


@pytest.mark.parametrize("nodata", [-9999, np.nan])
@pytest.mark.parametrize("band_count", [1, 3])
def test_detect_collars_ignores_zeros_if_floats_declare_nodata(tmp_path, nodata, band_count):
    pixels = make_image((0,) * band_count, "float32")
    assert not read_nodata_mask(
        scan_mosaic(write_raster(tmp_path / "a.tif", pixels, nodata=nodata))
    ).any()


def test_add_jpeg_artefacts_excludes_adjacent_dark_water(tmp_path):
    pixels = np.where(COLLAR, 0, 20 + 2 * make_texture()).astype("uint8")
    path = write_raster(tmp_path / "a.tif", pixels, nodata=0, compress="jpeg", tiled=True)
    assert read_nodata_mask(scan_mosaic(path))[~COLLAR].mean() < 0.002


@pytest.mark.parametrize("name", ["a.tif", "a.jpg"])
@pytest.mark.parametrize(("chunk_side", "tile_size"), [(130, 128), (1000, 200)])
@pytest.mark.slow
def test_classify_gives_an_array_the_collar_of_its_file(tmp_path, name, chunk_side, tile_size):
    pixels = make_image((255, 255, 252))
    pixels[:, 100:103, 20:330] = np.reshape((255, 255, 252), (3, 1, 1))
    path = write_raster(tmp_path / name, pixels)
    model = train_small_model(3)
    expected = read_first_band(mg.classify(path, model, tmp_path / "file.tif").output)
    assert np.mean(expected[COLLAR] == model.legend.nodata) > 0.99
    array = rioxarray.open_rasterio(path).load().chunk({"y": chunk_side, "x": chunk_side})

    def raise_on_compute(*args, **kwargs):
        raise AssertionError("predict computed a task.")

    with dask.config.set(scheduler=raise_on_compute):
        classes = mg.predict(array, model, tile_size=tile_size)
    np.testing.assert_array_equal(classes, expected)
    mg.classify(array, model, tmp_path / "array.tif", tile_size=tile_size)
    np.testing.assert_array_equal(read_first_band(tmp_path / "array.tif"), expected)


def test_detect_collars_finds_the_collar_of_an_array_slice(tmp_path):
    array = rioxarray.open_rasterio(write_raster(tmp_path / "a.tif", make_image((0, 0, 0))))
    source = open_array(array[:, 20:200, 10:300])
    np.testing.assert_array_equal(read_nodata_mask(source), COLLAR[20:200, 10:300])


def test_detect_collars_ignores_zeros_in_the_only_selected_band_of_an_array(tmp_path):
    pixels = make_image((0, 0, 0), collar=np.zeros(SHAPE, bool))
    pixels[2, COLLAR] = 0
    source = open_array(rioxarray.open_rasterio(write_raster(tmp_path / "a.tif", pixels)))
    assert not read_nodata_mask(source.select([2])).any()


@pytest.mark.slow
def test_classify_excludes_a_collar_from_the_scale_check(tmp_path):
    collar = X < 220
    path = write_raster(tmp_path / "a.tif", make_image((1, 1, 1), "uint16", collar=collar))
    model = train_small_model(3)
    model = replace(model, profile=replace(model.profile, dtype="uint16"))
    classes = read_first_band(mg.classify(path, model, tmp_path / "map.tif").output)
    np.testing.assert_array_equal(classes == model.legend.nodata, collar)


@pytest.mark.parametrize("is_stack", [False, True])
@pytest.mark.parametrize("is_modified", [False, True])
@pytest.mark.parametrize("first_mask", ["raster", "band"])
def test_open_source_adds_a_mask_band_to_an_existing_mask(
    tmp_path, is_stack, is_modified, first_mask
):
    first = abs(X - 100) < 20
    second = abs(Y - 200) < 20
    rgb = make_image((0, 0, 0), collar=np.zeros(SHAPE, bool))
    pixels = np.concatenate([rgb, [second, first]]).astype("uint8")
    parts = pixels if is_stack else [pixels]
    paths = [
        write_raster(tmp_path / f"B{index}.tif", part, photometric="minisblack")
        for index, part in enumerate(parts)
    ]
    mask = 5 if first_mask == "band" else write_raster(tmp_path / "mask.tif", pixels[4])
    array = mg.open_mosaic(paths, stack=is_stack, mask=mask)
    source = open_source(array.chunk(128) if is_modified else array, {"mask": 4})
    np.testing.assert_array_equal(~source.read(Window.from_shape(SHAPE))[1], first | second)
