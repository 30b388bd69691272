"""The transform and the CRS of an array are recovered from its coordinates and metadata."""

from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr
from affine import Affine
from rasterio.crs import CRS

from mrhmm_geo.errors import InputError
from mrhmm_geo.imagery.array_layout import align_with_input, build_georeferenced_array, open_array

TRANSFORM = Affine(0.6, 0, 500_000.4, 0, -0.6, 4_500_000.6)
EPSG = 26917
SIDE = 200


def build_array(transform=TRANSFORM, offset=0.5, dtype="float64"):
    positions = np.arange(SIDE) + offset
    y = (transform.f + positions * transform.e).astype(dtype)
    x = (transform.c + positions * transform.a).astype(dtype)
    return xr.DataArray(np.ones((SIDE, SIDE), "uint8"), {"y": y, "x": x}, ("y", "x"))


def build_stackstac_array(offset=0.0, dtype="float64", transform=TRANSFORM):
    array = build_array(transform, offset, dtype).assign_coords(epsg=EPSG)
    return array.assign_attrs(crs=f"epsg:{EPSG}", transform=transform)


def assert_transform(data, expected):
    actual = open_array(data).georeference.transform
    np.testing.assert_allclose(actual[:6], expected[:6], rtol=0, atol=1e-6)


@pytest.mark.parametrize("offset", [0, 0.5], ids=["corners", "centres"])
@pytest.mark.parametrize(
    ("selection", "relative_transform"),
    [
        (np.s_[:, :], Affine.identity()),
        (np.s_[5:, 7:8], Affine.translation(7, 5)),
        (np.s_[::-1, 3:], Affine(1, 0, 3, 0, -1, SIDE)),
        (np.s_[::2, 1::3], Affine(3, 0, 0, 0, 2, -0.5)),
    ],
)
def test_read_georeference_follows_slices_of_stackstac_arrays(
    offset, selection, relative_transform
):
    assert_transform(build_stackstac_array(offset)[selection], TRANSFORM @ relative_transform)


def test_read_georeference_detects_stackstac_corners_without_attributes():
    snapped = Affine(10, 0, 500_000, 0, -10, 4_500_000)
    assert_transform(build_stackstac_array(transform=snapped).drop_attrs(), snapped)


def test_read_georeference_detects_stackstac_corners_after_write_crs():
    array = build_stackstac_array().assign_attrs(spec=SimpleNamespace(transform=TRANSFORM))
    assert_transform(array.rio.write_crs(EPSG).rio.write_transform(), TRANSFORM)


def test_read_georeference_treats_coarsened_coordinates_as_centres():
    coarsened = build_array().coarsen(y=2, x=2).max().assign_attrs(transform=TRANSFORM)
    assert_transform(coarsened, TRANSFORM @ Affine.scale(2))


@pytest.mark.parametrize(
    ("pixel_size", "dtype"),
    [(0.1, "float32"), (0.6, "float32"), (10, "float32"), (0.1, "float64"), (0.6, "float64")],
)
def test_read_georeference_prefers_saved_transform_to_float32_coordinates(pixel_size, dtype):
    transform = Affine(pixel_size, 0, TRANSFORM.c, 0, -pixel_size, TRANSFORM.f)
    array = build_array(transform, dtype="float32").rio.write_transform(transform)
    array = array.assign_coords(y=array.y.astype(dtype), x=array.x.astype(dtype))
    assert_transform(array[11:, 3:], transform @ Affine.translation(3, 11))


@pytest.mark.parametrize("pixel_size", [0.15, 0.3, 0.6, 30])
def test_read_georeference_recovers_transform_from_float32_centres(pixel_size):
    transform = Affine(pixel_size, 0, 500_000, 0, -pixel_size, 4_500_000)
    assert_transform(build_array(transform, dtype="float32"), transform)


def test_read_georeference_recovers_transform_from_float32_corners():
    assert_transform(build_stackstac_array(dtype="float32"), TRANSFORM)


@pytest.mark.parametrize(
    "array", [build_stackstac_array(), build_array(dtype="float32"), build_array()]
)
def test_align_with_input_keeps_the_transform(array):
    source = open_array(array[5:])
    result = build_georeferenced_array(np.ones(source.georeference.shape), source.georeference)
    result = align_with_input(result, source.coords)
    assert array[5:].where(result == 1).equals(array[5:].assign_coords(spatial_ref=0))
    assert result.rio.transform().almost_equals(source.georeference.transform)
    assert_transform(result[3:], source.georeference.transform @ Affine.translation(0, 3))


def add_grid_mapping_variable(dataset, name):
    return dataset.rio.write_crs(EPSG, grid_mapping_name=name).reset_coords(name)


@pytest.mark.parametrize(
    "add_crs",
    [
        lambda dataset: dataset.assign_attrs(crs=f"EPSG:{EPSG}"),
        lambda dataset: dataset.assign_attrs({"proj:code": f"EPSG:{EPSG}"}),
        lambda dataset: dataset.assign_coords({"proj:code": f"EPSG:{EPSG}"}),
        lambda dataset: dataset.assign_coords({"epsg": EPSG, "proj:code": "EPSG:32617"}),
        lambda dataset: add_grid_mapping_variable(dataset, "spatial_ref"),
        lambda dataset: add_grid_mapping_variable(dataset, "crs"),
        lambda dataset: dataset.rio.write_crs(EPSG, grid_mapping_name="utm").astype("float32"),
    ],
)
def test_read_georeference_finds_the_crs_of_a_dataset(add_crs):
    dataset = add_crs(xr.Dataset({"red": build_array(), "nir": build_array()}))
    georeference = open_array(dataset.isel(x=slice(5, None))).georeference
    assert CRS.from_wkt(georeference.crs).to_epsg() == EPSG


def test_read_georeference_rejects_an_invalid_crs():
    with pytest.raises(InputError, match="crs is 'local', which is not a CRS"):
        open_array(build_array().assign_attrs(crs="local"))
