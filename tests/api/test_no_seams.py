"""The tile size, the worker count and the route (files, array or store) change no pixel."""

import json
from dataclasses import replace

import dask
import numpy as np
import pytest
import rasterio
from hypothesis import given, settings
from hypothesis import strategies as st
from mosaics import (
    SHAPE,
    TRANSFORM,
    fail_on_compute,
    get_expected_map,
    get_mosaic_model,
    get_mosaic_pixels,
    read_first_band,
    write_mosaic,
    write_mosaic_file,
)
from rio_cogeo.cogeo import cog_validate

import mrhmm_geo as mg
from mrhmm_geo.prediction.sieve import sieve_classes
from mrhmm_geo.window import Window

pytestmark = pytest.mark.slow

ROUTES = ["files", "array", "loaded", "store", "store of an array"]


@pytest.fixture(scope="module")
def routes(tmp_path_factory):
    """The same imagery as the input of each of `ROUTES`."""
    directory = tmp_path_factory.mktemp("routes")
    files = write_mosaic(directory / "ortho")
    array = mg.open_mosaic(files, chunks=(190, 333))
    mg.featurize(files, directory / "files.zarr", tile_size=160)
    mg.featurize(array, directory / "array.zarr")
    return {
        "files": files,
        "array": array,
        "loaded": array.compute().transpose("x", "band", "y"),
        "store": directory / "files.zarr",
        "store of an array": directory / "array.zarr",
    }


@pytest.mark.parametrize("route", ROUTES)
@settings(max_examples=8)
@given(
    tile_size=st.none() | st.integers(90, 600),
    workers=st.integers(1, 3),
    decoder=st.sampled_from(["progressive", "joint"]),
)
def test_classify_equals_the_untiled_map(
    routes, tmp_path_factory, route, tile_size, workers, decoder
):
    directory = tmp_path_factory.mktemp("map")
    output = directory / "map.tif"
    confidence = directory / "confidence.tif"
    options = {"decoder": decoder, "tile_size": tile_size, "workers": workers}
    summary = mg.classify(
        routes[route], get_mosaic_model(), output, confidence=confidence, **options
    )
    for path, values in zip((output, confidence), get_expected_map(decoder), strict=True):
        np.testing.assert_array_equal(read_first_band(path), values)
        assert cog_validate(path, strict=True, quiet=True)[0]
    with rasterio.open(output) as dataset:
        assert (dataset.transform, dataset.crs) == (TRANSFORM, "EPSG:32617")
        np.testing.assert_array_equal(dataset.read_masks(1) > 0, get_mosaic_pixels().any(0))
    assert summary.pixels == get_mosaic_pixels().any(0).sum()
    assert sum(summary.decided.values()) == pytest.approx(1, abs=0.001)


@pytest.mark.parametrize("route", ROUTES)
@settings(max_examples=12)
@given(tile_size=st.none() | st.integers(1, 600))
def test_predict_is_lazy_and_equals_the_untiled_map(routes, route, tile_size):
    with dask.config.set(scheduler=fail_on_compute):
        classes = mg.predict(routes[route], get_mosaic_model(), tile_size=tile_size)
    assert sum(str(key).startswith("model-") for key in classes.data.dask) == 1
    assert classes.dims == ("y", "x")
    assert (classes.rio.transform(), classes.rio.crs) == (TRANSFORM, "EPSG:32617")
    assert classes.rio.nodata == get_mosaic_model().legend.nodata
    assert tuple(classes.attrs["class_names"]) == get_mosaic_model().legend.names
    np.testing.assert_array_equal(classes, get_expected_map()[0])


def test_predict_returns_confidence_and_probabilities(routes):
    array = routes["array"]
    confidence = mg.predict(array, get_mosaic_model(), output="confidence", tile_size=256)
    np.testing.assert_array_equal(confidence, get_expected_map()[1])
    probabilities = mg.predict(
        array, get_mosaic_model(), output="probabilities", tile_size=256
    ).compute()
    assert probabilities.dims == ("class", "y", "x")
    assert tuple(probabilities["class"]) == get_mosaic_model().legend.codes
    expected_sums = np.where(get_mosaic_pixels().any(0), 1, np.nan)
    np.testing.assert_allclose(probabilities.values.sum(0), expected_sums, 1e-3)
    with pytest.raises(mg.InputError, match="probabilities"):
        mg.predict(array, get_mosaic_model(), output="logits")


def test_classify_and_predict_read_a_persisted_array(routes, tmp_path, local_client):
    array = routes["array"].persist()
    mg.classify(array, get_mosaic_model(), tmp_path / "map.tif", tile_size=256)
    np.testing.assert_array_equal(read_first_band(tmp_path / "map.tif"), get_expected_map()[0])
    classes = mg.predict(array, get_mosaic_model(), tile_size=256)
    np.testing.assert_array_equal(classes, get_expected_map()[0])
    assert mg.areas(classes).pixels == mg.areas(tmp_path / "map.tif").pixels


@settings(max_examples=12)
@given(
    route=st.sampled_from(ROUTES),
    window=st.builds(Window, *[st.integers(0, 250)] * 2, *[st.integers(251, min(SHAPE))] * 2),
    tile_size=st.integers(90, 400),
    min_area=st.sampled_from([0, 30, 200]),
)
def test_classify_with_aoi_and_min_area_equals_the_sieved_untiled_map(
    routes, tmp_path_factory, route, window, tile_size, min_area
):
    directory = tmp_path_factory.mktemp("area")
    output = directory / "map.tif"
    confidence_output = directory / "confidence.tif"
    bounds = *TRANSFORM * (window.left, window.bottom), *TRANSFORM * (window.right, window.top)
    options = {"aoi": bounds, "tile_size": tile_size, "min_area": min_area}
    mg.classify(routes[route], get_mosaic_model(), output, confidence=confidence_output, **options)
    classes, confidence = get_expected_map()
    table = get_mosaic_model().legend.code_table
    indices = np.where(
        get_mosaic_pixels().any(0), (classes[..., None] == table).argmax(-1), 255
    ).astype("u1")
    sieved = table[sieve_classes(indices, min_area)[0]] if min_area else classes
    np.testing.assert_array_equal(read_first_band(output), sieved[window.slices])
    sieved_confidence = np.where(sieved == classes, confidence, 0)
    np.testing.assert_array_equal(
        read_first_band(confidence_output), sieved_confidence[window.slices]
    )
    with rasterio.open(output) as dataset:
        assert tuple(dataset.bounds) == bounds


def test_classify_with_a_polygon_aoi_masks_the_map_and_skips_tiles(routes, tmp_path):
    triangle = [TRANSFORM * corner for corner in [(200, 0), (700, 0), (700, 500), (200, 0)]]
    crs = {"type": "name", "properties": {"name": "EPSG:32617"}}
    aoi = tmp_path / "aoi.geojson"
    aoi.write_text(json.dumps({"type": "Polygon", "crs": crs, "coordinates": [triangle]}))
    summary = mg.classify(
        routes["files"], get_mosaic_model(), tmp_path / "map.tif", aoi=aoi, tile_size=128
    )
    with rasterio.open(summary.output) as dataset:
        actual = dataset.read(1)
        left, top = map(round, ~TRANSFORM * (dataset.transform * (0, 0)))
    rows, columns = np.indices(actual.shape)
    above_diagonal = (columns + left - 200) - (rows + top)
    unmasked = get_expected_map()[0][top : top + actual.shape[0], left : left + actual.shape[1]]
    np.testing.assert_array_equal(actual[above_diagonal > 0], unmasked[above_diagonal > 0])
    assert (actual[above_diagonal < 0] == get_mosaic_model().legend.nodata).all()
    assert summary.tiles_empty >= 3


@pytest.mark.parametrize("shape", [(1, 1), (5, 5), (263, 517)])
def test_routes_agree_on_small_and_odd_shapes(tmp_path, shape):
    rows, columns = shape
    image = write_mosaic_file(
        tmp_path / "image.tif", np.maximum(get_mosaic_pixels()[:, -rows:, -columns:], 1)
    )
    mg.classify(image, get_mosaic_model(), tmp_path / "map.tif")
    mg.featurize(image, tmp_path / "store.zarr")
    classes = read_first_band(tmp_path / "map.tif")
    assert classes.shape == shape
    assert np.isin(classes, get_mosaic_model().legend.codes).all()
    for images in tmp_path / "store.zarr", mg.open_mosaic(image):
        np.testing.assert_array_equal(mg.predict(images, get_mosaic_model()), classes)


def test_classify_computes_each_chunk_of_an_array_once(routes, tmp_path):
    calls = []
    array = mg.open_mosaic(routes["files"], chunks=256)
    counted = array.data.map_blocks(lambda block: calls.append(1) or block, meta=array.data._meta)
    without_radiometry = replace(get_mosaic_model(), radiometry=None)
    output = tmp_path / "map.tif"
    mg.classify(array.copy(data=counted), without_radiometry, output, tile_size=128, workers=2)
    assert counted.npartitions > 4
    assert len(calls) == counted.npartitions
    np.testing.assert_array_equal(read_first_band(output), get_expected_map()[0])


def test_areas_rejects_confidence_as_a_map(routes, tmp_path):
    path = tmp_path / "confidence.tif"
    mg.classify(routes["files"], get_mosaic_model(), tmp_path / "map.tif", confidence=path)
    for confidence in path, mg.predict(routes["files"], get_mosaic_model(), output="confidence"):
        with pytest.raises(mg.InputError, match="confidence, not classes"):
            mg.areas(confidence)
