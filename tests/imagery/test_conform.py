"""Imagery is adapted to the options and to a model: its bands, its scale and its masks."""

from dataclasses import replace

import numpy as np
import pytest
from rasters import (
    make_box,
    make_noise,
    make_transform,
    read_entire_mosaic,
    write_features,
    write_raster,
)

from mrhmm_geo.errors import InputError
from mrhmm_geo.imagery.scan import scan_mosaic

PIXELS = make_noise()
CLOUD = np.zeros((40, 50), bool)
CLOUD[10:20, 20:40] = True


def write_scaled(path, pixels, scale, offset=0, **profile):
    tags = {"scales": [scale] * len(pixels), "offsets": [offset] * len(pixels)}
    return write_raster(path, pixels, settings=tags, **profile)


@pytest.fixture
def model_profile(tmp_path):
    return scan_mosaic(write_raster(tmp_path / "training.tif", PIXELS)).profile


def test_apply_read_options_always_rejects_another_band_count(tmp_path, model_profile):
    path = write_raster(tmp_path / "two.tif", make_noise((2, 8, 8)))
    with pytest.raises(InputError, match=r"two.tif has 2 band.* trained on 3"):
        scan_mosaic(path, model_profile, allow_mismatch=True)


def test_apply_read_options_rejects_mismatches_unless_allowed(tmp_path, model_profile, caplog):
    transform = make_transform(size=1.2)
    path = write_raster(tmp_path / "a.tif", make_noise(dtype="uint16"), transform=transform)
    with pytest.raises(InputError, match=r"(?s)uint16.*uint8.*1\.2 x 1\.2 m"):
        scan_mosaic(path, model_profile)
    assert read_entire_mosaic(path, model_profile, allow_mismatch=True)[0].shape == (3, 40, 50)
    assert "is uint16, but the model was trained on uint8" in caplog.text


def test_apply_read_options_accepts_a_similar_pixel_size(tmp_path, model_profile):
    path = write_raster(tmp_path / "a.tif", PIXELS, transform=make_transform(size=1.05))
    assert read_entire_mosaic(path, model_profile)[1].all()


def test_apply_read_options_limits_the_band_count(tmp_path):
    path = write_raster(tmp_path / "a.tif", make_noise((257, 4, 4)))
    with pytest.raises(InputError, match="limit is 256"):
        scan_mosaic(path)
    assert len(read_entire_mosaic(path, bands=[17])[0]) == 1


@pytest.mark.parametrize("band_numbers", [[4], [0], [1, 1], []])
def test_apply_read_options_rejects_invalid_band_numbers(tmp_path, band_numbers):
    with pytest.raises(InputError, match="bands"):
        scan_mosaic(write_raster(tmp_path / "a.tif", PIXELS), bands=band_numbers)


def test_apply_read_options_converts_to_the_model_scale(tmp_path):
    counts = PIXELS.astype("uint16") * 10
    profile = scan_mosaic(write_scaled(tmp_path / "training.tif", counts, 1e-4)).profile
    with_offset = write_scaled(tmp_path / "mosaic/a.tif", counts + 1000, 1e-4, -0.1)
    floats = write_raster(tmp_path / "floats.tif", (counts / 1e4).astype("float32"))
    untagged = write_raster(tmp_path / "untagged.tif", counts)
    for path in with_offset, floats, untagged:
        np.testing.assert_allclose(read_entire_mosaic(path, profile)[0], counts, rtol=1e-6)
    write_scaled(tmp_path / "mosaic/b.tif", counts, 1e-4, transform=make_transform(0, 50))
    pixels, _ = read_entire_mosaic(tmp_path / "mosaic", profile)
    np.testing.assert_allclose(pixels, np.dstack([counts] * 2), rtol=1e-6)
    with pytest.raises(InputError, match="may or may not include that offset"):
        scan_mosaic(with_offset, scan_mosaic(untagged).profile)
    pixels, _ = read_entire_mosaic(with_offset, replace(profile, scaling=None))
    np.testing.assert_array_equal(pixels, counts + 1000)


def write_masked_image(directory, mask_type):
    """Write `PIXELS` and a mask of `CLOUD`. Return the images and the options that apply it."""
    flags = np.where(CLOUD, 4, np.arange(50) // 48).astype("uint8")
    options = {"mask": 4, "mask_values": "2,4"}
    if mask_type == "band":
        bands = np.concatenate([PIXELS, flags[None]])
        return write_raster(directory / "a.tif", bands, photometric="minisblack"), options
    image = write_raster(directory / "a.tif", PIXELS)
    if mask_type == "vector":
        clouds = [make_box(10, 20, 20, 40)]
        return image, {"mask": write_features(directory / "clouds.gpkg", clouds, crs="EPSG:4326")}
    transform = make_transform(size=2)
    coarse = write_raster(directory / "scl.tif", flags[::2, ::2], transform=transform, nodata=0)
    if mask_type == "layer":
        return [image, coarse], options | {"stack": True, "resample": True}
    return image, options | {"mask": coarse}


@pytest.mark.parametrize("mask_type", ["band", "layer", "raster", "vector"])
def test_apply_read_options_applies_every_mask_type(tmp_path, mask_type):
    images, options = write_masked_image(tmp_path, mask_type)
    pixels, valid = read_entire_mosaic(images, **options)
    np.testing.assert_array_equal(pixels, PIXELS)
    np.testing.assert_array_equal(valid, ~CLOUD)


@pytest.mark.parametrize("mask_type", ["band", "layer"])
def test_apply_read_options_applies_the_model_mask_band_unless_disabled(tmp_path, mask_type):
    images, training_options = write_masked_image(tmp_path, mask_type)
    profile = scan_mosaic(images, **training_options).profile
    options = {"stack": mask_type == "layer", "resample": True}
    np.testing.assert_array_equal(read_entire_mosaic(images, profile, **options)[1], ~CLOUD)
    assert read_entire_mosaic(images, profile, **options, mask="none")[1].all()


def test_apply_read_options_fills_masked_pixels_from_an_overlapping_file(tmp_path):
    other_pixels = make_noise(seed=1)
    for name, pixels, flags in ("a", PIXELS, CLOUD), ("b", other_pixels, np.zeros_like(CLOUD)):
        bands = np.concatenate([pixels, flags[None].astype("uint8")])
        write_raster(tmp_path / f"{name}.tif", bands[..., 15:45], photometric="minisblack")
    pixels, valid = read_entire_mosaic(tmp_path, mask=4)
    assert valid.all()
    np.testing.assert_array_equal(pixels, np.where(CLOUD, other_pixels, PIXELS)[..., 15:45])


def test_apply_read_options_rejects_mask_values_without_a_mask(tmp_path):
    with pytest.raises(InputError, match="`mask_values` needs `mask`"):
        scan_mosaic(write_raster(tmp_path / "a.tif", PIXELS), mask_values=[2])


def test_open_mask_changes_the_fingerprint(tmp_path):
    image = write_raster(tmp_path / "a.tif", PIXELS)
    fingerprints = {scan_mosaic(image).compute_fingerprint()}
    for flags in CLOUD, ~CLOUD:
        mask = write_raster(tmp_path / "clouds.tif", flags.astype("uint8"))
        fingerprints.add(scan_mosaic(image, mask=mask).compute_fingerprint())
    assert len(fingerprints) == 3


def test_open_mask_rejects_a_raster_outside_the_imagery(tmp_path):
    image = write_raster(tmp_path / "a.tif", PIXELS)
    transform = make_transform(9000)
    mask = write_raster(tmp_path / "clouds.tif", CLOUD.astype("uint8"), transform=transform)
    with pytest.raises(InputError, match="misses the imagery"):
        scan_mosaic(image, mask=mask)
