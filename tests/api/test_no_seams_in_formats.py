"""The tile size and the route change no pixel, for any data type, band count and kind of nodata."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import generate_scene, train_small_model
from mosaics import read_first_band
from rasters import make_transform, write_raster

import mrhmm_geo as mg

pytestmark = pytest.mark.slow

SHAPE = 330, 410
ROWS, COLUMNS = np.indices(SHAPE)
COLLAR = COLUMNS + ROWS // 3 < 70
COARSE_CLOUD = (np.hypot(ROWS - 200, COLUMNS - 250) < 40)[::2, ::2]
FILL_VALUES = {"uint8": 0, "uint16": 65535, "int16": -9999, "float32": -9999}


def write_imagery(directory, band_count, dtype, nodata_kind, is_stack):
    """Write two overlapping files, or two for each band. Return `images` and the read options."""
    pixels = generate_scene(*SHAPE, 3, band_count)[0].clip(20, 240).astype(dtype)
    options = {"stack": is_stack}
    if nodata_kind == "mask":
        cloud = COARSE_CLOUD.astype("uint8")
        options["mask"] = write_raster(
            directory / "clouds.tif", cloud, transform=make_transform(size=2)
        )
    else:
        pixels[:, COLLAR] = 0 if nodata_kind == "collar" else FILL_VALUES[dtype]
    nodata = FILL_VALUES[dtype] if nodata_kind == "declared" else None
    layers = np.split(pixels, band_count) if is_stack else [pixels]
    for index, layer in enumerate(layers):
        for left in 0, 190:
            path = directory / f"layer{index}/{left}.tif"
            values = layer[..., left : left + 220]
            write_raster(
                path,
                values,
                transform=make_transform(0, left),
                nodata=nodata,
                photometric="minisblack",
            )
    return [directory / f"layer{index}" for index in range(len(layers))], options


@settings(max_examples=40)
@given(
    band_count=st.sampled_from([1, 3, 5]),
    dtype=st.sampled_from(list(FILL_VALUES)),
    nodata_kind=st.sampled_from(["declared", "undeclared", "collar", "mask"]),
    is_stack=st.booleans(),
    route=st.sampled_from(["files", "array", "store"]),
    tile_size=st.integers(90, 300),
)
def test_classify_equals_the_untiled_map_of_the_files(
    tmp_path_factory, band_count, dtype, nodata_kind, is_stack, route, tile_size
):
    directory = tmp_path_factory.mktemp("imagery")
    images, options = write_imagery(directory, band_count, dtype, nodata_kind, is_stack)
    model = train_small_model(band_count)
    model = replace(model, profile=replace(model.profile, dtype=dtype))
    untiled = read_first_band(
        mg.classify(images, model, directory / "untiled.tif", **options).output
    )
    invalid = COARSE_CLOUD.repeat(2, 0).repeat(2, 1) if nodata_kind == "mask" else COLLAR
    np.testing.assert_array_equal(untiled == model.legend.nodata, invalid)
    if route == "array":
        images = mg.open_mosaic(images, chunks=150, **options)
    elif route == "store":
        images = mg.featurize(images, directory / "store.zarr", tile_size=160, **options).output
    read_options = options if route == "files" else {}
    tiled = mg.classify(images, model, directory / "tiled.tif", tile_size=tile_size, **read_options)
    np.testing.assert_array_equal(read_first_band(tiled.output), untiled)
