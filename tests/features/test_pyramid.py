"""Features and vectors against scipy.fft, PyWavelets and plain NumPy."""

import numpy as np
import pytest
import pywt
from scipy.fft import dctn

from mrhmm_geo.features.config import FeatureConfig
from mrhmm_geo.features.pyramid import (
    Pyramid,
    Scaling,
    compute_features,
    fit_log_offset,
    fit_luminance,
)


def make_image(band_count, height, width, dtype="uint8"):
    low = 0 if np.dtype(dtype).kind == "u" else -100
    return np.random.default_rng(0).integers(low, 255, (band_count, height, width)).astype(dtype)


def compute_reference_features(pixels):
    band_count, height, width = pixels.shape
    blocks = pixels.reshape(band_count, height // 4, 4, width // 4, 4).transpose(1, 3, 0, 2, 4)
    luminance = blocks.mean(axis=2, dtype=float)
    energy = dctn(luminance, axes=(2, 3), norm="ortho") ** 2
    textures = [
        energy[..., 0, 1],
        energy[..., 1, 0],
        (energy[..., 1, 1] + energy[..., 2:, 2:].sum(axis=(2, 3))) / 5,
        energy[..., :2, 2:].mean(axis=(2, 3)),
        energy[..., 2:, :2].mean(axis=(2, 3)),
    ]
    extremes = luminance.min(axis=(2, 3)), luminance.max(axis=(2, 3))
    return np.dstack([blocks.mean(axis=(3, 4)), *textures, *extremes])


@pytest.mark.parametrize(
    ("band_count", "dtype"), [(1, "uint8"), (3, "int16"), (9, "uint16"), (16, "float32")]
)
@pytest.mark.parametrize("width", [32, 96, 288])
def test_compute_features_matches_the_dct_of_the_haar_pyramid(band_count, dtype, width):
    pixels = make_image(band_count, 64, width, dtype)
    levels = compute_features(pixels, np.ones((64, width), bool), FeatureConfig(), 4)
    assert levels[0].shape[2] == len(FeatureConfig().list_feature_names(band_count))
    for features in levels:
        expected = compute_reference_features(pixels)
        np.testing.assert_allclose(features, expected, rtol=1e-3, atol=1e-2)
        pixels = pywt.dwt2(pixels.astype(float), "haar")[0] / 2


@pytest.mark.parametrize("wavelet", ["haar", "db3"])
def test_compute_features_of_a_constant_image_are_constant_up_to_the_nodata_edge(wavelet):
    valid = np.add(*np.indices((96, 96))) > 77  # every level has empty and partly valid blocks
    pixels = np.where(valid, 90, np.nan).astype(np.float32)[None]
    levels = compute_features(pixels, valid, FeatureConfig(wavelet), 4)
    for features, side in zip(levels, (4, 8, 16, 32), strict=True):
        block_valid = valid.reshape(96 // side, side, 96 // side, side).any(axis=(1, 3))
        expected = np.where(block_valid[..., None], [90, 0, 0, 0, 0, 0, 90, 90], np.nan)
        np.testing.assert_allclose(features, expected, rtol=0, atol=1e-3, equal_nan=True)


def test_compute_features_takes_textures_from_the_weighted_luminance():
    pixels = make_image(3, 32, 96)
    weights = np.array([0.7, 0, 0.3], np.float32)
    (features,) = compute_features(pixels, np.ones((32, 96), bool), FeatureConfig(), 1, weights)
    expected = compute_reference_features(np.tensordot(weights, pixels, 1)[None])
    np.testing.assert_allclose(features[..., 3:], expected[..., 1:], rtol=1e-3, atol=1e-2)


def test_pyramid_appends_the_mean_textures_of_the_valid_finest_blocks():
    valid = np.ones((96, 160), bool)
    valid[:8, :8] = valid[40:44, 72:76] = False
    levels = compute_features(make_image(3, 96, 160), valid, FeatureConfig(), 2)
    scaling = Scaling.fit(levels[0][12:].reshape(-1, 10), 3)

    def scale_reference(features):
        logarithms = np.log(features + scaling.epsilon + 1e-9)
        values = np.where(scaling.epsilon > 0, logarithms, features)
        return ((values - scaling.mean) / scaling.std).clip(-8, 8)

    fine, coarse = map(scale_reference, levels)
    pooled = np.ma.masked_invalid(fine).reshape(12, 2, 20, 2, 10).mean(axis=(1, 3))[..., 3:]
    expected = np.dstack([coarse, pooled.filled(np.nan), np.isfinite(coarse[..., 0])])
    actual = Pyramid.from_features(levels, scaling).to_grid(1)
    np.testing.assert_allclose(actual, np.nan_to_num(expected), atol=0.01)


def test_pyramid_takes_logarithms_of_the_brightness_above_the_log_offset():
    levels = compute_features(make_image(3, 64, 96), np.ones((64, 96), bool), FeatureConfig(), 2)
    scaling = Scaling.fit(levels[0].reshape(-1, 10), 3)
    log_offset = fit_log_offset(levels[0].reshape(-1, 10), scaling)
    brightness = [0, 1, 2, 8, 9]
    expected = Pyramid.from_features(levels, scaling).to_grid(0)
    darkest = np.percentile(expected[..., brightness], 0.1, axis=(0, 1))
    np.testing.assert_allclose(darkest - log_offset, 0.5, rtol=1e-3)
    expected[..., brightness] = np.log((expected[..., brightness] - log_offset).clip(0.05))
    actual = Pyramid.from_features(levels, scaling, log_offset).to_grid(0)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def make_scaled_bands(gains):
    return 0.1 + np.outer(gains, np.random.default_rng(0).random(1000))


@pytest.mark.parametrize("gains", [[1, 2, 1], [0, 0]])
def test_fit_luminance_returns_none_for_bands_of_similar_variance(gains):
    assert fit_luminance(make_scaled_bands(gains)) is None


@pytest.mark.parametrize(
    ("gains", "expected"), [([1, 0, 2], [0.5, 0, 0.5]), ([1, 99, 0], [0.99, 0.01, 0])]
)
def test_fit_luminance_drops_constant_bands_and_equalizes_units(gains, expected):
    assert fit_luminance(make_scaled_bands(gains)) == pytest.approx(expected)
