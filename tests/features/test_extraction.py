"""Downsampling against PyWavelets, and the filling of nodata pixels."""

import numpy as np
import pytest
import pywt

from mrhmm_geo.features.config import FeatureConfig
from mrhmm_geo.features.kernels.extraction import compute_low_band, fill_nodata


@pytest.mark.parametrize("wavelet", ["haar", "db2", "sym4", "bior2.2", "coif2"])
def test_compute_low_band_matches_pywavelets_in_the_interior(wavelet):
    pixels = np.random.default_rng(0).integers(0, 255, (2, 64, 96)).astype(np.uint8)
    actual = compute_low_band(pixels, np.ones((16, 24), bool), FeatureConfig(wavelet))
    expected = pywt.dwt2(pixels.astype(float), wavelet, mode="periodization")[0] / 2
    np.testing.assert_allclose(actual[:, 3:-3, 3:-3], expected[:, 3:-3, 3:-3], atol=1e-3)


def test_fill_nodata_copies_the_nearest_valid_pixel_of_the_block():
    pixels = np.arange(32, dtype=np.uint8).reshape(1, 4, 8)
    valid = np.zeros((4, 8), bool)
    valid[0, 1] = valid[3, 3] = True
    assert fill_nodata(pixels, valid).tolist() == [[True, False]]
    assert pixels[0, [0, 3], :4].tolist() == [[1] * 4, [27] * 4]
