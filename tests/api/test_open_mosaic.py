"""An array from `open_mosaic` or rioxarray gives the same source as its files."""

import pickle
from dataclasses import replace

import dask
import numpy as np
import pytest
import rioxarray
import xarray as xr
from affine import Affine
from mosaics import fail_on_compute
from rasterio.control import GroundControlPoint
from rasters import NORTH, WEST, make_noise, make_transform, write_raster

from mrhmm_geo.api.open_mosaic import open_mosaic
from mrhmm_geo.errors import InputError
from mrhmm_geo.imagery.array_layout import open_array
from mrhmm_geo.imagery.conform import apply_read_options
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.options import ReadOptions, parse_options

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


def assert_equals_files(data, mosaic):
    """Assert that the array `data` equals the files of `mosaic`, and return its source."""
    with dask.config.set(scheduler=fail_on_compute):
        source = open_array(data)
    pixels, valid = mosaic.read(mosaic.georeference.window)
    block = source.pixels.compute()
    assert source.pixels.numblocks[0] == 1
    assert block.dtype == source.pixels.dtype
    template = pickle.loads(pickle.dumps(source.to_template()))
    assert np.array_equal(template.compute_validity(block), valid)
    assert np.array_equal(block[:, valid], pixels[:, valid])
    assert source.georeference == mosaic.georeference
    assert source.profile.dtype == mosaic.profile.dtype
    return source


def generate_scene_with_fill(dtype="uint8", fill=0):
    """Return a scene with `fill` in all bands of a corner, and in one band of another pixel."""
    pixels = make_noise(dtype=dtype)
    pixels[:, :5, :5] = pixels[1, 9, 9] = fill
    return pixels


@pytest.mark.parametrize(
    ("dtype", "nodata", "gap", "opened_as"),
    [
        ("uint8", None, 0, "uint8"),
        ("uint8", None, 7, "float32"),
        ("uint8", 0, 7, "uint8"),
        ("uint8", 255, 7, "uint8"),
        ("int16", -9999, 7, "int16"),
        ("float32", np.nan, 7, "float32"),
        ("float64", -9999, 7, "float32"),
    ],
)
def test_open_mosaic_equals_its_files(tmp_path, dtype, nodata, gap, opened_as):
    for name, column in ("a.tif", 0), ("b.tif", 50 + gap):
        pixels = generate_scene_with_fill(dtype, nodata or 0)
        write_raster(
            tmp_path / name, pixels, nodata=nodata, transform=make_transform(0, column * 0.3, 0.3)
        )
    data = open_mosaic(tmp_path, chunks=(17, 33))
    mosaic = scan_mosaic(tmp_path)
    assert data.dims == ("band", "y", "x")
    assert data.dtype == opened_as
    assert data.rio.crs == "EPSG:32633"
    assert data.rio.transform().almost_equals(make_transform(size=0.3))
    assert assert_equals_files(data, mosaic).profile == mosaic.profile


@pytest.mark.parametrize("options", [{"stack": True}, {"bands": [3, 1]}])
def test_open_mosaic_applies_the_read_options(tmp_path, options):
    write_raster(
        tmp_path / "a.tif", generate_scene_with_fill(), nodata=0, settings={"descriptions": "rgb"}
    )
    write_raster(
        tmp_path / "b.tif",
        generate_scene_with_fill(),
        mask=make_noise((40, 50)) > 9,
        settings={"descriptions": "rgb"},
    )
    mosaic = scan_mosaic(tmp_path, **options)
    assert assert_equals_files(open_mosaic(tmp_path, **options), mosaic).profile == mosaic.profile


GCPS = [GroundControlPoint(r, c, WEST + c, NORTH - r) for r, c in [(0, 0), (9, 0), (0, 9)]]


@pytest.mark.parametrize(
    "profile",
    [
        {"transform": make_transform() @ Affine.rotation(20)},
        {"transform": Affine(0.1, 0, 0, 0, 0.1, 7), "crs": None},
        {"transform": None, "crs": None},
        {"transform": None, "gcps": GCPS},
        {"tags": {"AREA_OR_POINT": "Point"}},
    ],
)
def test_open_mosaic_preserves_the_georeference(tmp_path, profile):
    path = write_raster(tmp_path / "a.tif", make_noise(), **profile)
    assert_equals_files(open_mosaic(path), scan_mosaic(path))


@pytest.mark.parametrize(
    "options",
    [{}, {"chunks": {"band": 1, "x": 13}}, {"mask_and_scale": True}, {"band_as_variable": True}],
)
def test_open_array_of_rioxarray_equals_the_file(tmp_path, options):
    path = write_raster(
        tmp_path / "a.tif", generate_scene_with_fill(), nodata=0, settings={"scales": [0.1] * 3}
    )
    assert_equals_files(rioxarray.open_rasterio(path, **options), scan_mosaic(path))


def test_open_array_accepts_other_dimension_orders_and_names(tmp_path):
    path = write_raster(tmp_path / "a.tif", generate_scene_with_fill(), nodata=0)
    data = open_mosaic(path)
    mosaic = scan_mosaic(path)
    assert_equals_files(data.transpose("x", "band", "y").compute(), mosaic)
    assert_equals_files(data.expand_dims("time").rename(y="lat", x="lon"), mosaic)
    second = scan_mosaic(path, bands=[2])
    assert assert_equals_files(data.sel(band=2), second).profile == second.profile


@pytest.mark.parametrize("angle", [0, 20])
def test_open_array_derives_the_grid_of_a_slice(tmp_path, angle):
    transform = make_transform(size=0.3) @ Affine.rotation(angle)
    data = open_mosaic(write_raster(tmp_path / "a.tif", make_noise(), transform=transform))
    for part, offset in [
        (data[:, 5:, 7:8], Affine.translation(7, 5)),
        (data[:, ::-1, ::2], Affine(2, 0, -0.5, 0, -1, 40)),
    ]:
        assert open_array(part).georeference.transform.almost_equals(transform @ offset, 1e-8)
    with pytest.raises(InputError, match="evenly"):
        open_array(data[:, [0, 1, 2, 30]])


def test_open_array_accepts_an_array_without_georeference():
    source = open_array(xr.DataArray(np.array([[1, np.nan]])))
    assert source.georeference.crs is None
    assert source.georeference.transform.is_identity
    assert source.compute_validity(source.pixels.compute()).tolist() == [[True, False]]


def test_open_array_combines_the_nodata_values_of_a_dataset():
    red = xr.DataArray(np.array([[0, 1, 9]], "uint8"), dims=("y", "x"), attrs={"nodata": 0})
    source = open_array(xr.Dataset({"red": red, "nir": red.assign_attrs(nodata=9)}))
    assert source.compute_validity(source.pixels.compute()).tolist() == [[False, True, False]]
    model_profile = replace(source.profile, names=("NIR", "red"))
    assert apply_read_options(
        source, "", parse_options(ReadOptions, {}), model_profile
    ).profile.selection == (2, 1)


@pytest.mark.parametrize(
    "data",
    [np.ones((4, 4)), xr.DataArray(np.ones(4)), xr.DataArray(np.ones((2, 2, 4, 4))), xr.Dataset()],
)
def test_open_array_rejects_data_that_is_not_an_image(data):
    with pytest.raises(InputError, match=r"[Ee]xpected"):
        open_array(data)


@pytest.mark.parametrize(
    "change",
    [
        lambda array: array.to_dataset("band").rename({1: "red"}),
        lambda array: array.assign_coords(band=["red", "green", "blue"]),
        lambda array: array.drop_vars("band"),
        lambda array: array.rename(band="channel"),
    ],
)
def test_open_array_needs_band_numbers_only_if_the_scales_differ(tmp_path, change):
    equal_scales = write_raster(tmp_path / "a.tif", make_noise(), settings={"scales": (2, 2, 2)})
    assert open_array(change(open_mosaic(equal_scales))).profile.scaling == ((2, 0),) * 3
    unequal_scales = write_raster(tmp_path / "b.tif", make_noise(), settings={"scales": (1, 2, 3)})
    with pytest.raises(InputError, match="different scales"):
        open_array(change(open_mosaic(unequal_scales)))
