"""The gaps of a sparse mosaic are skipped in a derived array only if they are certainly nodata."""

import numpy as np
import pytest
import xarray as xr
from mosaics import get_mosaic_model, get_mosaic_pixels, read_first_band, write_mosaic_file

import mrhmm_geo as mg
from mrhmm_geo.imagery.array_layout import open_array
from mrhmm_geo.window import Window

EXTENT = Window(0, 0, 1024, 1024)
FILE_CHUNKS = [Window(0, 0, 256, 256), Window(768, 768, 1024, 1024)]


@pytest.fixture
def image(tmp_path):
    for index, corner in enumerate((0, 824)):
        values = get_mosaic_pixels()[:, 300:500, :200]
        write_mosaic_file(tmp_path / f"in/{index}.tif", values, corner, corner)
    return mg.open_mosaic(tmp_path / "in", chunks=256)


def mask_nodata(image):
    return image.astype("float32").where(image != 0)


def add_index(image):
    red, green = (mask_nodata(image).isel(band=index, drop=True) for index in (0, 1))
    index = (green - red) / (green + red)
    return xr.concat([image, index.expand_dims(band=[4])], "band")


def build_dataset(image):
    return xr.Dataset(
        {"red": image.sel(band=1, drop=True), "half": image.sel(band=2, drop=True) // 2}
    )


@pytest.mark.parametrize("derive", [add_index, mask_nodata, build_dataset])
def test_occupied_windows_omit_the_gaps(image, derive):
    assert open_array(derive(image), 0.0).occupied_windows == FILE_CHUNKS


@pytest.mark.parametrize(
    "derive",
    [
        lambda image: mask_nodata(image).fillna(7),
        lambda image: image.copy(data=image.data[:, ::-1]),
        lambda image: image.copy(data=image.data[:, np.roll(np.arange(1024), 9)]),
        lambda image: image.copy(data=image.data.transpose(0, 2, 1)),
        lambda image: image.shift(x=300, fill_value=0),
        lambda image: image + (image.x > image.x[600]),
        lambda image: image.copy(data=image.data.map_blocks(np.flip)),
        lambda image: image.chunk(x=512),
    ],
    ids=["fillna", "flip", "permute", "transpose", "shift", "coordinate", "map_blocks", "rechunk"],
)
def test_occupied_windows_cover_gaps_that_may_be_valid(image, derive):
    assert open_array(derive(image), 0.0).occupied_windows == [EXTENT]


def test_occupied_windows_follow_the_selected_bands(image):
    source = open_array(xr.concat([mask_nodata(image), image + 1], "band"), "none")
    assert source.select([0, 4]).occupied_windows == FILE_CHUNKS
    assert source.select([3, 4]).occupied_windows == [EXTENT]


@pytest.mark.slow
def test_classify_skips_the_gaps_of_a_derived_array(image, tmp_path):
    derived = image.copy(data=image.data * 1)
    summary = mg.classify(derived, get_mosaic_model(), tmp_path / "map.tif", tile_size=256)
    assert summary.tiles_run == 2
    mg.classify(derived.compute(), get_mosaic_model(), tmp_path / "all.tif", tile_size=256)
    assert np.array_equal(*(read_first_band(tmp_path / name) for name in ("map.tif", "all.tif")))
