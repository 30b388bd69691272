"""Previews of imagery, and their alignment with the map in the report."""

import numpy as np
import pytest
from mosaics import SHAPE, get_mosaic_model, get_mosaic_pixels, write_mosaic_file

import mrhmm_geo as mg
from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.report import page
from mrhmm_geo.report.images import encode_data_url
from mrhmm_geo.report.plot import render_imagery
from mrhmm_geo.window import Window


def test_render_imagery_takes_every_nth_pixel(ortho):
    rgba = render_imagery(scan_mosaic(ortho), Window.from_shape(SHAPE), 350)
    np.testing.assert_array_equal(
        rgba[..., :3].transpose(2, 0, 1), get_mosaic_pixels()[:, ::2, ::2]
    )


def test_render_imagery_stretches_one_uint16_band_to_grey(tmp_path):
    path = write_mosaic_file(tmp_path / "uint16.tif", get_mosaic_pixels()[:1].astype("uint16") * 40)
    red, green, _, alpha = render_imagery(
        scan_mosaic(path), Window.from_shape(SHAPE), 700
    ).transpose(2, 0, 1)
    np.testing.assert_array_equal(red, green)
    assert red[alpha > 0].min() == 0
    assert red.max() == 255


@pytest.mark.slow
def test_render_map_preview_aligns_imagery_with_an_area_of_interest(ortho, tmp_path):
    map_path = str(tmp_path / "map.tif")
    imagery = scan_mosaic(ortho)
    mg.classify(ortho, get_mosaic_model(), map_path, aoi=(500_200, 3_999_700, 500_500, 3_999_900))
    rgba = render_imagery(imagery, Window(100, 200, 300, 500), 1024)
    preview = page._render_map_preview(imagery, ClassMap.open(map_path), has_detail=True)
    assert preview["imagery"] == encode_data_url(rgba, "jpeg")
