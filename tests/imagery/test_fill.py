"""Undeclared fill is read as nodata, and land cover with similar values stays valid."""

import numpy as np
import pytest
import rasterio
from hypothesis import given, settings
from hypothesis import strategies as st
from rasters import make_transform, read_entire_mosaic, write_raster, write_vrt
from scipy.ndimage import binary_dilation, gaussian_filter

from mrhmm_geo.api.info import describe_mosaic
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.window import Window

SHAPE = 300, 400
JPEG = {"compress": "jpeg", "photometric": "ycbcr", "tiled": True}


def make_land_cover(shape=SHAPE, band_count=3):
    """Return smooth 8-bit noise from 50 to 200."""
    noise = np.random.default_rng(0).normal(size=(band_count, *shape))
    return (120 + 150 * gaussian_filter(noise, (0, 3, 3))).clip(50, 200).astype("uint8")


def make_collar(shape=SHAPE):
    """Return the mask of the pixels outside a slightly rotated footprint."""
    y, x = (np.indices(shape).T / shape).T - 0.5
    return (abs(x + y / 5) > 0.45) | (abs(y - x / 5) > 0.45)


COLLAR = make_collar()


def read_nodata_mask(images, **options):
    return ~read_entire_mosaic(images, **options)[1]


@pytest.mark.parametrize(
    ("dtype", "factor", "sentinel", "nodata"),
    [
        ("float32", 0.002, -9999, None),
        ("float32", 0.002, -9999.002, -9999),
        ("float32", 0.002, -1, None),
        ("float32", 0.002, 9999, None),
        ("float32", 1, np.finfo("float32").min, -3.4e38),
        ("float64", 1, 1e20, None),
        ("int16", 20, -32768, None),
        ("int16", 5, -28672, None),
        ("uint16", 20, 65535, None),
    ],
)
def test_find_sentinel_pixels_searches_every_band(tmp_path, dtype, factor, sentinel, nodata):
    expected = np.zeros(SHAPE, bool)
    expected[100:110, 200:212] = True
    pixels = (make_land_cover() * float(factor)).astype(dtype)
    pixels[1, expected] = sentinel
    path = write_raster(tmp_path / "a.tif", pixels, nodata=nodata)
    np.testing.assert_array_equal(read_nodata_mask(path), expected)
    assert not read_nodata_mask(path, nodata="none").any()
    assert "undeclared" in str(describe_mosaic(path))


@pytest.mark.parametrize(
    ("dtype", "factor", "offset", "candidate"),
    [("uint16", 320, 0, 65535), ("float32", 0.01, -1.5, -1)],
)
def test_find_sentinel_pixels_ignores_values_near_the_data(
    tmp_path, dtype, factor, offset, candidate
):
    pixels = (make_land_cover() * float(factor) + offset).astype(dtype)
    pixels[:, 100:110, 100:110] = candidate
    assert not read_nodata_mask(write_raster(tmp_path / "a.tif", pixels)).any()


@pytest.mark.parametrize("shape", [SHAPE, pytest.param((1100, 1300), marks=pytest.mark.slow)])
@pytest.mark.parametrize("value", [0, 255])
@pytest.mark.parametrize("is_thin", [False, True])
def test_find_collar_pixels_excludes_interior_glare_and_shadow(tmp_path, shape, value, is_thin):
    collar = np.indices(shape)[1] < 3 if is_thin else make_collar(shape)
    pixels = np.where(collar, np.uint8(value), make_land_cover(shape))
    top = shape[0] // 2
    pixels[:, top : top + 40, 250:300] = value
    path = write_raster(tmp_path / "a.tif", pixels)
    np.testing.assert_array_equal(read_nodata_mask(path), collar)
    assert f"{'white' if value else 'black'} collar" in str(describe_mosaic(path))
    assert not read_nodata_mask(path, nodata="none").any()
    assert read_nodata_mask(path, nodata=value).sum() == collar.sum() + 40 * 50


@pytest.mark.parametrize("name", ["a.tif", "a.jpg"])
def test_find_collar_pixels_excludes_glare_and_shadow_at_edges_and_corners(tmp_path, name):
    glare = (300 - 0.8 * np.hypot(*np.indices(SHAPE))).clip(0, 255)
    pixels = np.maximum(make_land_cover(), glare).astype("uint8")
    pixels[:, -60:, 100:250] = 255
    pixels[:, 100:200, -50:] = 0
    assert not read_nodata_mask(write_raster(tmp_path / name, pixels)).any()


def test_find_collar_pixels_excludes_zeros_in_the_only_selected_band(tmp_path):
    pixels = make_land_cover(band_count=4)
    pixels[3, COLLAR] = 0
    path = write_raster(tmp_path / "a.tif", pixels, photometric="minisblack")
    assert not read_nodata_mask(path, bands=[4]).any()


@pytest.mark.parametrize(("value", "nodata"), [(0, 0), (0, None), (255, None)])
def test_find_collar_pixels_includes_jpeg_artefacts(tmp_path, value, nodata):
    pixels = np.where(COLLAR, np.uint8(value), make_land_cover())
    mask = read_nodata_mask(write_raster(tmp_path / "a.tif", pixels, nodata=nodata, **JPEG))
    assert mask[COLLAR].mean() > 0.995
    assert not mask[~binary_dilation(COLLAR, np.ones((3, 3)), 4)].any()


@pytest.mark.slow
@pytest.mark.parametrize("nodata", [None, 0])
@pytest.mark.parametrize("container", ["vrt", "lossless_copy"])
def test_find_collar_pixels_includes_artefacts_without_jpeg_metadata(tmp_path, container, nodata):
    pixels = make_land_cover()[0] * ~COLLAR
    jpeg_path = write_raster(tmp_path / "a.tif", pixels, compress="jpeg", tiled=True)
    if container == "vrt":
        path = write_vrt(tmp_path / "a.vrt", SHAPE, [("a.tif", 0, 0, *SHAPE)], nodata)
    else:
        with rasterio.open(jpeg_path) as dataset:
            path = write_raster(tmp_path / "b.tif", dataset.read(), nodata=nodata)
    mask = read_nodata_mask(path)
    assert mask[COLLAR].mean() > 0.995
    assert mask[~COLLAR].mean() < 0.05
    mosaic = scan_mosaic(path)
    for window in Window.from_shape(SHAPE).iter_tiles(50, 50):
        np.testing.assert_array_equal(~mosaic.read(window)[1], mask[window.slices])


def test_read_fills_a_collar_from_an_overlapping_file(tmp_path):
    expected = make_land_cover((300, 600))
    write_raster(tmp_path / "a.tif", expected[..., :400] * (np.arange(400) < 300))
    write_raster(tmp_path / "b.tif", expected[..., 200:], transform=make_transform(0, 200))
    pixels, valid = read_entire_mosaic(tmp_path)
    assert valid.all()
    np.testing.assert_array_equal(pixels, expected)


def test_read_masks_gaps_and_collars_of_a_vrt(tmp_path):
    write_raster(tmp_path / "a.tif", make_land_cover()[0])
    write_raster(tmp_path / "b.tif", make_land_cover()[0] * ~COLLAR)
    sources = [("a.tif", 0, 0, *SHAPE), ("b.tif", 0, 403, *SHAPE), ("a.tif", 0, 803, *SHAPE)]
    mask = read_nodata_mask(write_vrt(tmp_path / "all.vrt", (300, 1203), sources))
    first, gap, second, third = np.hsplit(mask, [400, 403, 803])
    assert not first.any()
    assert gap.all()
    assert second[COLLAR].mean() > 0.5
    assert not second[~COLLAR].any()
    assert not third.any()


def test_read_detects_a_collar_if_the_dtype_cannot_hold_the_nodata_option(tmp_path):
    path = write_raster(tmp_path / "a.tif", make_land_cover() * ~COLLAR)
    np.testing.assert_array_equal(read_nodata_mask(path, nodata=-9999), COLLAR)


@pytest.mark.parametrize("is_tiled", [False, True])
def test_find_zero_fill_detects_unwritten_blocks(tmp_path, is_tiled):
    expected = np.zeros((800, 800), bool)
    expected[np.s_[256:512, 256:512] if is_tiled else np.s_[301:377]] = True
    path = write_raster(tmp_path / "a.tif", make_land_cover((800, 800)) * ~expected, tiled=is_tiled)
    np.testing.assert_array_equal(read_nodata_mask(path), expected)


def test_find_zero_fill_detects_dropouts_in_16_bit_imagery(tmp_path):
    stripes = (np.indices(SHAPE)[0] + 9) % 33 < 5
    path = write_raster(tmp_path / "a.tif", make_land_cover().astype("int16") * 9 * ~stripes)
    np.testing.assert_array_equal(read_nodata_mask(path), stripes)


def test_find_zero_fill_detects_an_incomplete_band_file_but_not_flags(tmp_path):
    bands = make_land_cover(band_count=4).astype("uint16") * 9
    bands[1, 130:] = 0
    bands[3] = 0
    bands[3, :50, :50] = 4
    for index, band in enumerate(bands):
        write_raster(tmp_path / f"B{index}.tif", band)
    mask = read_nodata_mask(tmp_path, stack=True)
    assert mask[130:].all()
    assert not mask[:130].any()


@pytest.fixture(scope="module")
def mosaics_with_fill(tmp_path_factory):
    """Return four mosaics with different kinds of fill, each with its entire nodata mask."""
    directory = tmp_path_factory.mktemp("fill")
    shape = 1100, 1200
    with_collar = np.where(make_collar(shape), np.uint8(0), make_land_cover(shape))
    with_collar[:, 500:503, 200:700] = 0
    with_collar[:, 700:760, 700:740] = 0
    with_unwritten_blocks = make_land_cover(shape)
    with_unwritten_blocks[:, 256:768, 512:768] = 0
    paths = [
        write_raster(directory / "lossless.tif", with_collar),
        write_raster(directory / "blurred.tif", with_collar, **JPEG),
        write_raster(directory / "declared.tif", with_collar, nodata=0, **JPEG),
        write_raster(directory / "unwritten.tif", with_unwritten_blocks, tiled=True),
    ]
    return [(scan_mosaic(path), read_nodata_mask(path)) for path in paths]


@pytest.mark.slow
@settings(max_examples=120)
@given(
    index=st.integers(0, 3),
    top=st.integers(0, 1000),
    left=st.integers(0, 1000),
    height=st.sampled_from([1, 7, 40, 99]),
    width=st.sampled_from([1, 7, 40, 99]),
)
def test_read_detects_fill_independently_of_the_window(
    mosaics_with_fill, index, top, left, height, width
):
    mosaic, expected = mosaics_with_fill[index]
    window = Window(top, left, top + height, left + width)
    assert expected.any()
    np.testing.assert_array_equal(~mosaic.crop(window).read(window)[1], expected[window.slices])
