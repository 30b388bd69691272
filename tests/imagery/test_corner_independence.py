"""Resampled and rasterized pixels do not depend on the mosaic's corner."""

import numpy as np
import shapely
from affine import Affine
from rasters import NORTH, WEST, make_noise, write_features, write_raster

from mrhmm_geo.imagery.scan import scan_mosaic

SIDE = 700


def read_with_margin(images, margin, **options):
    """Read the test area from a mosaic that has `margin` further pixels above and left of it."""
    extent = WEST - margin, NORTH - SIDE, WEST + SIDE, NORTH + margin
    mosaic = scan_mosaic(images, extent=extent, **options)
    pixels, valid = mosaic.read(mosaic.georeference.window)
    return np.where(valid, pixels, 0)[:, margin:, margin:]


def test_read_resamples_equally_for_any_corner(tmp_path):
    write_raster(tmp_path / "a.tif", make_noise())
    transform = Affine(2e-5, 0, 15, 0, -1.4e-5, 45.1534)
    write_raster(tmp_path / "b.tif", make_noise((3, 400, 400)), crs=4326, transform=transform)
    write_raster(tmp_path / "c.tif", make_noise(), transform=Affine(1, 0, WEST + 50, 0, -1, NORTH))
    expected = read_with_margin(tmp_path, 0, resample=True)
    assert expected.any(axis=0).mean() > 0.5
    np.testing.assert_array_equal(read_with_margin(tmp_path, 137, resample=True), expected)


def test_read_masks_a_line_equally_for_any_corner(tmp_path):
    image = write_raster(tmp_path / "a.tif", make_noise((3, SIDE, SIDE)))
    mask = write_features(tmp_path / "a.gpkg", [shapely.LineString([(3.3, 9.6), (690.2, 411.7)])])
    expected = read_with_margin(image, 0, mask=mask)
    assert not expected.all()
    np.testing.assert_array_equal(read_with_margin(image, 137, mask=mask), expected)
