"""Bands are matched by name, layer and colour tag, and an alpha band is a mask or data."""

import logging
from dataclasses import replace

import models
import numpy as np
import pytest
import xarray as xr
from rasterio.enums import ColorInterp
from rasters import make_noise, make_transform, read_entire_mosaic, write_raster

import mrhmm_geo as mg
from mrhmm_geo.errors import InputError
from mrhmm_geo.imagery.scan import scan_mosaic

RGBA = {"photometric": "RGB", "alpha": "YES"}
PIXELS = models.generate_scene(96, 96, 3, bands=4)[0]
TAGS = ColorInterp.red, ColorInterp.green, ColorInterp.blue, ColorInterp.undefined


def write_tagged(path, order, column=0, **settings):
    """Write the bands of `PIXELS` in an order such as "bgrn", with their colour tags."""
    indices = ["rgbn".index(letter) for letter in order]
    settings = {"colorinterp": [TAGS[index] for index in indices]} | settings
    return write_raster(
        path,
        PIXELS[indices],
        transform=make_transform(0, column),
        photometric="MINISBLACK",
        settings=settings,
    )


def read_pixels(paths, model_profile=None, **options):
    return read_entire_mosaic(paths, model_profile, **options)[0]


@pytest.mark.parametrize(
    ("training_order", "order", "bands"),
    [
        ("rgb", "bgr", None),
        ("bgr", "rgb", None),
        ("bgr", "bgr", None),
        ("rgbn", "bgrn", None),
        ("bgrn", "nrgb", None),
        ("rgbn", "bgrn", [4, 1, 2]),
        ("rgbn", "nbgr", [1, 2, 3]),
        ("bgr", "rgb", [3, 2, 1]),
        ("bgrn", "rgb", [1, 2, 3]),
    ],
)
def test_match_model_bands_restores_the_training_order(tmp_path, training_order, order, bands):
    training = write_tagged(tmp_path / "training.tif", training_order)
    profile = scan_mosaic(training, bands=bands).profile
    pixels = read_pixels(write_tagged(tmp_path / "image.tif", order), profile)
    np.testing.assert_array_equal(pixels, read_pixels(training, bands=bands))


@pytest.mark.parametrize("descriptions", [(None,) * 3, ("Band_1", "Band_2", "Band_3")])
@pytest.mark.parametrize("orders", [("bgr", "rgb"), ("bgr", "rgb", "rgb")])
def test_scan_mosaic_reorders_a_bgr_file_among_rgb_files(tmp_path, orders, descriptions):
    for index, order in enumerate(orders):
        write_tagged(tmp_path / f"{index}.tif", order, 96 * index, descriptions=descriptions)
    np.testing.assert_array_equal(read_pixels(tmp_path), np.tile(PIXELS[:3], len(orders)))


def test_match_model_bands_ignores_tags_of_explicit_bands(tmp_path):
    profile = scan_mosaic(write_tagged(tmp_path / "rgb.tif", "rgb")).profile
    pixels = read_pixels(write_tagged(tmp_path / "bgr.tif", "bgr"), profile, bands=[1, 2, 3])
    np.testing.assert_array_equal(pixels, PIXELS[2::-1])


def test_match_model_bands_keeps_file_order_for_a_model_without_tags(tmp_path, caplog):
    pixels = read_pixels(
        write_tagged(tmp_path / "bgr.tif", "bgr"), models.train_small_model().profile
    )
    np.testing.assert_array_equal(pixels, PIXELS[2::-1])
    assert "recorded no colour tags" in caplog.text


@pytest.mark.parametrize("descriptions", [("Blue", "Green", "Red"), ("B2", "B3", "B4")])
def test_match_model_bands_prefers_descriptions_to_default_tags(tmp_path, descriptions):
    profile = scan_mosaic(write_tagged(tmp_path / "bgr.tif", "bgr")).profile
    path = write_raster(
        tmp_path / "default.tif", PIXELS[2::-1], settings={"descriptions": descriptions}
    )
    np.testing.assert_array_equal(read_pixels(path, profile), PIXELS[2::-1])


@pytest.mark.parametrize("name", ["ortho", "unrelated"])
def test_match_model_bands_reorders_a_bgr_layer(tmp_path, name):
    heights = write_raster(tmp_path / "a/ndsm.tif", PIXELS[3])
    profile = scan_mosaic(
        [heights, write_tagged(tmp_path / "a/ortho.tif", "rgb")], stack=True
    ).profile
    paths = [heights, write_tagged(tmp_path / f"b/{name}.tif", "bgr")]
    np.testing.assert_array_equal(read_pixels(paths, profile, stack=True), PIXELS[[3, 0, 1, 2]])


@pytest.mark.parametrize("route", ["file", "array", "loaded_array", "store"])
@pytest.mark.slow
def test_predict_reorders_bgr_input_of_every_type(tmp_path, route):
    rgb, images = (write_tagged(tmp_path / f"{order}.tif", order) for order in ("rgb", "bgr"))
    model = tmp_path / "model.npz"
    replace(models.train_small_model(), profile=scan_mosaic(rgb).profile).save(model)
    if route == "store":
        mg.featurize(images, images := tmp_path / "store.zarr", workers=1)
    elif route != "file":
        images = mg.open_mosaic(images)
        images = images.compute() if route == "loaded_array" else images
    np.testing.assert_array_equal(mg.predict(images, model), mg.predict(rgb, model))


def test_open_mosaic_arrays_with_and_without_tags_can_be_concatenated(tmp_path):
    paths = (
        write_tagged(tmp_path / "rgb.tif", "rgb"),
        write_raster(tmp_path / "ndsm.tif", PIXELS[3]),
    )
    np.testing.assert_array_equal(xr.concat(map(mg.open_mosaic, paths), "band"), PIXELS)


def test_match_model_bands_repeats_the_training_selection(tmp_path):
    path = write_raster(tmp_path / "a.tif", make_noise())
    profile = scan_mosaic(path, bands=[3, 1]).profile
    np.testing.assert_array_equal(read_pixels(path, profile), make_noise()[[2, 0]])
    np.testing.assert_array_equal(read_pixels(path, profile, bands=[1, 2]), make_noise()[:2])


def test_match_model_bands_matches_descriptions(tmp_path):
    def write_named(*names):
        path = tmp_path / f"{names[0]}.tif"
        return write_raster(path, make_noise(), settings={"descriptions": names})

    profile = scan_mosaic(write_named("red", "green", "blue")).profile
    pixels = read_pixels(write_named("Blue", "Green", "Red"), profile)
    np.testing.assert_array_equal(pixels, make_noise()[::-1])
    with pytest.raises(InputError, match="nir, red, green"):
        scan_mosaic(write_named("nir", "red", "green"), profile)


def test_match_model_bands_matches_layer_names(tmp_path):
    pixels = make_noise((4, 40, 50))

    def write_layers(directory, names):
        return [
            write_raster(tmp_path / directory / f"{name}.tif", band)
            for name, band in zip(names, pixels, strict=False)
        ]

    training = write_layers("2026", ["T1_2026_B04", "T1_2026_B03", "T1_2026_B8A"])
    profile = scan_mosaic(training, stack=True).profile
    write_layers("2027", [f"T2_2027_{band}_10m" for band in ("B4", "B3", "B8A", "B8")])
    np.testing.assert_array_equal(read_pixels(tmp_path / "2027", profile, stack=True), pixels[:3])
    unrelated = write_layers("unrelated", ["red", "green", "nir"])
    np.testing.assert_array_equal(read_pixels(unrelated, profile, stack=True), pixels[:3])
    with pytest.raises(InputError, match="names do not identify the model's layers"):
        scan_mosaic(tmp_path / "unrelated", profile, stack=True)
    with pytest.raises(InputError, match=r"no layer named.*B04"):
        scan_mosaic(write_layers("shifted", ["B03", "B02", "B8A"]), profile, stack=True)


def test_is_alpha_mask_detects_near_infrared_among_water(tmp_path, caplog):
    for index in range(12):
        pixels = make_noise((4, 16, 16), seed=index)
        pixels[3] *= index == 5
        transform = make_transform(0, 16 * index)
        write_raster(tmp_path / f"{index}.tif", pixels, transform=transform, **RGBA)
    with caplog.at_level(logging.INFO):
        pixels, valid = read_entire_mosaic(tmp_path)
    assert len(pixels) == 4
    assert valid.all()
    assert "read as data" in caplog.text
    assert len(read_pixels(tmp_path / "0.tif")) == 4
    pixels, valid = read_entire_mosaic(tmp_path, alpha="mask")
    assert len(pixels) == 3
    assert valid.sum() == 16 * 16


@pytest.mark.parametrize("is_fully_saturated", [False, True])
def test_is_alpha_mask_detects_mostly_saturated_near_infrared(tmp_path, is_fully_saturated):
    pixels = make_noise((4, 200, 200))
    pixels[3] = 255 if is_fully_saturated else np.clip((pixels[3] * 0.6 + 130) * 1.2, 0, 255)
    pixels[3, :60] = np.minimum(pixels[3, :60], pixels[0, :60] + 55)
    assert len(read_pixels(write_raster(tmp_path / "a.tif", pixels, **RGBA))) == 4


def test_is_alpha_mask_detects_a_feathered_mask_unless_overridden(tmp_path):
    pixels = make_noise((4, 40, 50))
    pixels[3] = np.clip(np.arange(50) * 60 - 1200, 0, 255)
    path = write_raster(tmp_path / "a.tif", pixels, **RGBA)
    np.testing.assert_array_equal(read_entire_mosaic(path)[1], pixels[3] > 0)
    np.testing.assert_array_equal(read_pixels(path, alpha="data"), pixels)
