"""Derived bands and projections equal their NumPy formulas, and reject anything else."""

import numpy as np
import pytest
from rasters import make_noise, make_transform, write_raster

from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.imagery.band_math import evaluate_expression
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.imagery.transformed_source import apply_transform, fit_projection, plan_transform
from mrhmm_geo.options import FeatureOptions, parse_options
from mrhmm_geo.window import Window

PIXELS = make_noise((4, 40, 50))


def open_transformed(images, derived_bands=None, **options):
    mosaic = scan_mosaic(images, **options)
    expressions = parse_options(FeatureOptions, {"derived_bands": derived_bands})["derived_bands"]
    source = apply_transform(mosaic, plan_transform(mosaic.profile, expressions))
    return fit_projection(source, [source.georeference.window], Executor(workers=1))


@pytest.fixture
def image(tmp_path):
    names = {"descriptions": ("red", "green", "blue", "nir")}
    return write_raster(tmp_path / "image.tif", PIXELS, settings=names, photometric="minisblack")


@pytest.mark.parametrize(
    "derived_bands",
    [
        "ndvi=(b4-b1)/(b4+b1), high=where(b2>=99, sqrt(b3), -1)",
        ["ndvi = (NIR - red) / (nir + red)", "high=where(b2>=99, b3**0.5, -1)"],
        {"ndvi": "(b4-b1)/(b4+b1)", "high": "where(b2>=99, sqrt(b3), -1)"},
    ],
)
def test_read_appends_the_derived_bands(image, derived_bands):
    pixels, _ = open_transformed(image, derived_bands).read(Window(0, 0, 40, 50))
    red, green, blue, nir = PIXELS.astype(float)
    expected = [*PIXELS, (nir - red) / (nir + red), np.where(green >= 99, blue**0.5, -1)]
    np.testing.assert_allclose(pixels, expected, rtol=1e-6)


def test_read_keeps_a_pixel_whose_derived_band_is_undefined(image):
    pixels, valid = open_transformed(image, "ratio=b2/(b1-b1)").read(Window(0, 0, 40, 50))
    assert valid.all()
    assert not pixels[-1].any()


def test_read_numbers_bands_as_the_file_does(image):
    pixels, _ = open_transformed(image, "copy=b4", bands=[4, 2]).read(Window(0, 0, 40, 50))
    np.testing.assert_array_equal(pixels, PIXELS[[3, 1, 3]])


@pytest.mark.parametrize(
    "text",
    [
        "b5",
        "b1.real",
        "len(b1)",
        "b1[0]",
        "'a'",
        "b1 +",
        "2",
        "b1 + 9**9**9",
        "sqrt(b1, b2)",
        "sqrt",
    ],
)
def test_plan_transform_rejects_an_invalid_expression(image, text):
    with pytest.raises(InputError, match="`derived_bands` has x="):
        open_transformed(image, f"x={text}")


@pytest.mark.slow
def test_fit_projection_keeps_the_signal_of_many_bands(tmp_path):
    rng = np.random.default_rng(0)
    signals = rng.normal(size=(3, 60 * 60))
    cube = (rng.normal(size=(256, 3)) @ signals + 9).reshape(256, 60, 60).astype("float32")
    source = open_transformed(write_raster(tmp_path / "cube.tif", cube))
    components, _ = source.read(source.georeference.window)
    design = np.column_stack([*components[:3].reshape(3, -1), np.ones(60 * 60)])
    np.testing.assert_allclose(design @ np.linalg.lstsq(design, signals.T)[0], signals.T, atol=1e-3)
    np.testing.assert_array_equal(source.read(Window(3, 5, 20, 42))[0], components[:, 3:20, 5:42])


@pytest.mark.slow
def test_fit_projection_leaves_the_orthophoto_of_a_stack_unchanged(image, tmp_path):
    embedding = make_noise((64, 8, 10), "float32")
    path = write_raster(tmp_path / "embedding.tif", embedding, transform=make_transform(size=5))
    source = open_transformed([path, image], stack=True, resample=True)
    pixels, _ = source.read(source.georeference.window)
    assert len(pixels) == 4 + 8
    np.testing.assert_array_equal(pixels[:4], PIXELS)


def test_evaluate_expression_keeps_the_squares_of_its_results_finite():
    values = evaluate_expression("exp(b1)", {1: np.array([0, 80, 255], np.uint8)})
    np.testing.assert_allclose(values, [1, 1e12, 0])
