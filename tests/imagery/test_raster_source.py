"""The pixels and the declared validity of a file are the same in every window."""

import numpy as np
import pytest
import rasterio
from affine import Affine
from rasterio import warp
from rasters import NORTH, UTM, WEST, make_noise, make_transform, read_entire_mosaic, write_raster

from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.window import Window


@pytest.mark.parametrize("shape", [(263, 517), (5, 5), (1, 1)])
def test_read_marks_pixels_outside_the_grid_invalid(tmp_path, shape):
    expected = make_noise((3, *shape))
    mosaic = scan_mosaic(write_raster(tmp_path / "a.tif", expected))
    assert mosaic.georeference.shape == shape
    assert mosaic.georeference.transform == make_transform()
    pixels, valid = mosaic.read(Window.from_shape(shape).pad(2))
    np.testing.assert_array_equal(pixels[:, 2:-2, 2:-2], expected)
    np.testing.assert_array_equal(valid, np.pad(np.ones(shape, bool), 2))
    assert not mosaic.read(Window(-9, -9, -1, -1))[1].any()


def write_with_nodata(directory, encoding, pixels, valid):
    """Write `pixels` so that the file marks those outside `valid` by the given `encoding`."""
    path = directory / "a.tif"
    mask = valid.astype("uint8") * 255
    if encoding in ("0", "255"):
        nodata = int(encoding)
        return write_raster(path, np.where(valid, pixels, nodata).astype("uint8"), nodata=nodata)
    if encoding in ("nan", "undeclared_nan"):
        nodata = np.nan if encoding == "nan" else None
        return write_raster(path, np.where(valid, pixels, np.nan), nodata=nodata)
    if encoding == "float_min":
        nodata = np.finfo(float).min
        return write_raster(path, np.where(valid, pixels, nodata), nodata=nodata)
    if encoding == "alpha":
        rgba = np.concatenate([pixels, mask[None]])
        return write_raster(path, rgba, photometric="RGB", alpha="YES")
    if encoding == "png":
        return write_raster(directory / "a.png", pixels * valid, nodata=0)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=encoding == "internal"):
        return write_raster(path, pixels, mask=mask)


@pytest.mark.parametrize(
    "encoding",
    ["0", "255", "nan", "undeclared_nan", "float_min", "internal", "external", "alpha", "png"],
)
def test_read_applies_every_nodata_encoding(tmp_path, encoding):
    expected = make_noise()
    expected_valid = np.ones((40, 50), bool)
    expected_valid[:10, :20] = False
    path = write_with_nodata(tmp_path, encoding, expected, expected_valid)
    pixels, valid = read_entire_mosaic(path)
    np.testing.assert_array_equal(valid, expected_valid)
    np.testing.assert_array_equal(pixels[:, valid], expected[:, valid])


@pytest.mark.parametrize(
    ("dtype", "nodata", "expected_valid"),
    [("uint8", 0, True), ("uint16", 0, False), ("uint8", 200, False), ("int16", 0, False)],
)
def test_read_allows_nodata_in_one_band_only_for_8_bit_zero(
    tmp_path, dtype, nodata, expected_valid
):
    pixels = make_noise(dtype=dtype)
    pixels[1, 0, 0] = nodata
    pixels[:, 0, 1] = nodata
    _, valid = read_entire_mosaic(write_raster(tmp_path / "a.tif", pixels, nodata=nodata))
    assert valid[0, :3].tolist() == [expected_valid, False, True]


@pytest.mark.parametrize("band_count", [1, 16])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "int32", "float32", "float64"])
def test_read_keeps_the_dtype_or_converts_to_float32(tmp_path, dtype, band_count):
    expected = make_noise((band_count, 8, 8), dtype)
    path = write_raster(tmp_path / "a.tif", expected, settings={"scales": [0.1] * band_count})
    pixels, _ = read_entire_mosaic(path)
    assert pixels.dtype == ("float32" if dtype in ("int32", "float64") else dtype)
    np.testing.assert_array_equal(pixels, expected)
    assert scan_mosaic(path).profile.dtype == dtype


def test_read_expands_a_palette(tmp_path):
    palette = {0: (0, 0, 0), 1: (10, 20, 30), 2: (0, 0, 0)}
    indices = np.array([[0, 1, 2]], "uint8")
    path = write_raster(tmp_path / "a.tif", indices, palette=palette, nodata=0)
    pixels, valid = read_entire_mosaic(path)
    assert pixels[:, 0, 1].tolist() == [10, 20, 30]
    assert valid.tolist() == [[False, True, True]]


def test_read_fails_if_the_mask_file_is_deleted(tmp_path):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        path = write_raster(tmp_path / "a.tif", make_noise(), mask=make_noise((40, 50)) > 9)
        mosaic = scan_mosaic(path)
    (tmp_path / "a.tif.msk").unlink()
    with pytest.raises(OSError, match=r"a\.tif.*its mask"):
        mosaic.read(mosaic.georeference.window)


def test_read_resamples_alike_for_any_corner_of_the_mosaic(tmp_path):
    """GDAL approximates the transformation along each row of the extent that it warps."""
    for index, (row, column) in enumerate([(0, 0), (0, 50), (-45, -51)]):
        write_raster(tmp_path / f"{index}.tif", make_noise(), transform=make_transform(row, column))
    (x,), (y,) = warp.transform(UTM, "EPSG:4326", [WEST], [NORTH - 100])
    transform = Affine(2e-5, 0, x, 0, -2e-5, y)
    write_raster(tmp_path / "3.tif", make_noise((3, 60, 700)), crs="EPSG:4326", transform=transform)
    results = []
    for pattern in "[013].tif", "[0123].tif":
        mosaic = scan_mosaic(tmp_path / pattern, resample=True)
        (window,) = (window for name, window in mosaic.footprints if name.endswith("3.tif"))
        pixels, valid = mosaic.read(window)
        results.append(np.where(valid, pixels, 0))
    assert results[0].any()
    np.testing.assert_array_equal(*results)
