"""Plotting a map with its legend."""

import io
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure
from mosaics import SHAPE, get_expected_map, get_mosaic_model
from rasters import write_raster

import mrhmm_geo as mg

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("input_type", ["file", "array"])
def test_plot_map_draws_the_classes_and_the_legend(ortho, tmp_path, input_type):
    names = (r"$5 or \frac$", "_other", "a & b")
    renamed_model = replace(
        get_mosaic_model(), legend=replace(get_mosaic_model().legend, names=names)
    )
    class_map = tmp_path / "map.tif"
    if input_type == "file":
        mg.classify(ortho, renamed_model, class_map)
    else:
        class_map = mg.predict(ortho, renamed_model)
    ax = mg.plot_map(class_map, Figure().subplots())
    ax.figure.savefig(io.BytesIO())  # Fails if a name is parsed as a formula.
    assert tuple(text.get_text() for text in ax.get_legend().get_texts()) == names
    assert ax.axis() == (500_000, 500_000 + SHAPE[1], 4_000_000 - SHAPE[0], 4_000_000)
    image = ax.images[0].get_array()
    codes = get_expected_map()[0]
    assert (image[codes == 5] == (*renamed_model.legend.colours[2], 255)).all()
    assert not image[codes == 255, 3].any()
    cropped_ax = mg.plot_map(
        class_map, Figure().subplots(), (500_100, 3_999_700, 500_250, 3_999_950)
    )
    assert cropped_ax.axis() == (500_100, 500_250, 3_999_700, 3_999_950)
    assert np.array_equal(cropped_ax.images[0].get_array(), image[50:300, 100:250])


def test_plot_map_rejects_imagery(ortho):
    with pytest.raises(mg.InputError, match="3 bands"):
        mg.plot_map(mg.open_mosaic(ortho))


@pytest.mark.parametrize("band_count", [3, 4])
def test_plot_map_draws_an_rgb_class_raster_in_its_colours(tmp_path, band_count):
    rgba = np.full((40, 60, 4), (200, 30, 30, 255), np.uint8)
    rgba[:, 30:] = 200, 130, 30, 255
    if band_count == 4:
        rgba[:10, :, 3] = 0
    options = {"photometric": "RGB"} | ({"alpha": "YES"} if band_count == 4 else {})
    path = write_raster(tmp_path / "classes.tif", rgba.transpose(2, 0, 1)[:band_count], **options)
    image = mg.plot_map(path, Figure().subplots()).images[0].get_array()
    np.testing.assert_array_equal(image, rgba * (rgba[..., 3:] > 0))
