"""The keys of the Dask graph of `predict`."""

import numpy as np
import pytest
import xarray as xr
from mosaics import get_expected_map, get_mosaic_model, get_mosaic_pixels, replace_mosaic_file

import mrhmm_geo as mg
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.imagery.array_source import inline_shared_tasks

pytestmark = pytest.mark.slow


def build_array(values):
    return xr.DataArray(values, dims=("band", "y", "x"), attrs={"nodata": 0}).chunk(300)


def test_predict_has_equal_keys_for_equal_calls(ortho):
    for images in ortho, build_array(get_mosaic_pixels()):
        first, second = (
            mg.predict(images, get_mosaic_model(), tile_size=256).data for _ in range(2)
        )
        assert set(first.dask) == set(second.dask)


def test_predict_has_another_name_for_any_other_input(ortho):
    variants = {}, {"adapt": "off"}, {"effort": "fast"}, {"output": "confidence"}, {"nodata": 9}
    names = [
        mg.predict(images, get_mosaic_model(), **options).data.name
        for images in (
            ortho,
            build_array(get_mosaic_pixels()),
            build_array(get_mosaic_pixels() // 2),
        )
        for options in (*variants, {"bands": [3, 2, 1]}, {"tile_size": 256})
    ]
    replace_mosaic_file(ortho, 5)
    names.append(mg.predict(ortho, get_mosaic_model()).data.name)
    assert len(set(names)) == len(names)


def test_inline_shared_tasks_gives_new_keys_to_the_dependent_tasks():
    classes = (
        mg.predict(build_array(get_mosaic_pixels()), get_mosaic_model(), tile_size=256).data[
            :, 100:
        ]
        + 0
    ).T.T
    inlined = inline_shared_tasks(classes, Executor(workers=1))
    common_keys = set(map(str, set(classes.dask) & set(inlined.dask)))
    assert not [key for key in common_keys if "radiometry" in key or "fill-statistics" in key]
    assert inlined.name != classes.name
    assert not [key for key in inlined.dask if str(key).startswith("radiometric-sample")]
    np.testing.assert_array_equal(inlined, get_expected_map()[0][:, 100:])
