"""Importing and calling the package leaves the host's logging and warning settings unchanged."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rasterio
from affine import Affine
from rasterio.errors import NotGeoreferencedWarning
from rasterio.features import rasterize
from rasters import make_box, make_noise, write_raster

from mrhmm_geo.imagery.scan import scan_mosaic

IMPORT_SCRIPT = """
import logging, warnings
import mrhmm_geo
for name in mrhmm_geo.__all__:
    getattr(mrhmm_geo, name)
loggers = logging.root.manager.loggerDict
print([name for name, logger in loggers.items() if getattr(logger, "level", 0)])
print([entry for entry in warnings.filters if entry[2].__module__.startswith("rasterio")])
"""


@pytest.mark.slow
def test_import_sets_no_logger_level_and_no_warning_filter():
    output = subprocess.check_output([sys.executable, "-c", IMPORT_SCRIPT], text=True)
    assert output.split() == ["[]", "[]"]


def test_suppress_georeference_warnings_does_not_affect_the_host(tmp_path):
    with pytest.warns(NotGeoreferencedWarning):
        path = write_raster(tmp_path / "a.tif", make_noise(), transform=None, crs=None)
    with warnings.catch_warnings(action="error", category=NotGeoreferencedWarning):
        mosaic = scan_mosaic(path)
        assert np.array_equal(mosaic.read(mosaic.georeference.window)[0], make_noise())
    with pytest.warns(NotGeoreferencedWarning):
        rasterio.open(path).close()


@pytest.mark.slow
def test_rasterize_in_threads_leaves_the_warning_filters_unchanged():
    def rasterize_square(_):
        return rasterize([make_box(0, 0, 4, 4)], (8, 8), transform=Affine.identity()).sum()

    warnings.simplefilter("error", NotGeoreferencedWarning)
    expected_filters = list(warnings.filters)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(rasterize_square, range(500))) == {16}
    assert warnings.filters == expected_filters
