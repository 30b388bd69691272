"""Imagery on another scale than the training imagery is rejected."""

import re

import dask
import numpy as np
import pytest
import xarray as xr
from models import generate_scene
from mosaics import fail_on_compute, read_first_band
from rasters import make_transform, write_raster

import mrhmm_geo as mg
from mrhmm_geo.prediction.inputs import open_source

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning"),
]

PIXELS, LABELS = generate_scene(256, 256, 0)
COUNTS = PIXELS.astype("uint16") * 8 + 100


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model of 12-bit counts whose scale tag is 0.0001."""
    directory = tmp_path_factory.mktemp("training")
    image = write_raster(directory / "image.tif", COUNTS, settings={"scales": [1e-4] * 3})
    return mg.train(image, write_raster(directory / "labels.tif", LABELS), preset="paper")


def write_tiles(directory, tiles):
    for index, pixels in enumerate(tiles):
        write_raster(directory / f"{index}.tif", pixels, transform=make_transform(0, 256 * index))
    return directory


@pytest.mark.parametrize(
    ("tile_count", "rescaled_indices"), [(2, [0]), (2, [1]), (4, [2]), (13, [5]), (13, [1, 12])]
)
def test_open_source_names_only_the_16_bit_tiles(tmp_path, model, tile_count, rescaled_indices):
    tiles = [COUNTS * (16 if index in rescaled_indices else 1) for index in range(tile_count)]
    with pytest.raises(mg.InputError, match="another scale") as error:
        open_source(write_tiles(tmp_path, tiles), {}, model)
    assert list(map(int, re.findall(r"(\d+)\.tif", str(error.value)))) == rescaled_indices


def test_open_source_accepts_a_partly_cloudy_tile_and_a_dark_tile(tmp_path, model):
    cloudy = COUNTS.copy()
    cloudy[:, 64:] = 30_000
    tiles = [COUNTS] * 11 + [cloudy, COUNTS // 20]
    assert open_source(write_tiles(tmp_path, tiles), {}, model).file_count == 13


def build_array(factor):
    values = (COUNTS * factor).astype("float32")
    values[:, :, 0] = np.nan
    return xr.DataArray(values, dims=("band", "y", "x"))


@pytest.mark.parametrize("adapt", ["auto", "off"])
@pytest.mark.parametrize("factor", [1e-8, 16e-4, 16.0])
def test_predict_and_classify_reject_an_array_on_another_scale(tmp_path, model, factor, adapt):
    with dask.config.set(scheduler=fail_on_compute):
        classes = mg.predict(build_array(factor), model, adapt=adapt)
    with pytest.raises(mg.InputError, match=r"The array .* another scale"):
        classes.compute()
    with pytest.raises(mg.InputError, match=r"The array .* another scale"):
        mg.classify(build_array(factor), model, tmp_path / "map.tif", adapt=adapt)


def test_predict_and_classify_read_untagged_floats_as_counts(tmp_path, model):
    expected = mg.predict(build_array(1e-4), model).values
    mg.classify(build_array(1.0), model, tmp_path / "map.tif")
    np.testing.assert_array_equal(mg.predict(build_array(1.0), model), expected)
    np.testing.assert_array_equal(read_first_band(tmp_path / "map.tif"), expected)
    lazy_areas = mg.areas(mg.predict(build_array(1.0), model))
    assert lazy_areas.pixels == mg.areas(tmp_path / "map.tif").pixels
