"""The texture jitter against SciPy, and the selection of crops."""

import numpy as np
from scipy import ndimage

from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.training.augmentation import CROP_SIDE, sample_crops
from mrhmm_geo.training.kernels import jitter_texture


def test_jitter_texture_equals_a_convolution_plus_noise_and_ignores_nodata():
    rng = np.random.default_rng(0)
    pixels = rng.normal(size=(2, 12, 40)).astype(np.float32)
    valid = np.ones((12, 40), bool)
    valid[5, 20] = False
    pixels[:, 5, 20] = np.nan
    noise = rng.normal(size=(12, 2, 24)).astype(np.float32)
    band_stds = np.array([1, 3], np.float32)

    expected = pixels.copy()
    crop = expected[:, :, 8:32]
    cross = ndimage.generate_binary_structure(2, 1)
    has_neighbours = ndimage.binary_erosion(valid[:, 8:32], cross)
    for band, std in zip(crop, band_stds, strict=True):
        band += np.where(has_neighbours, -0.5 * ndimage.laplace(band) / 4, 0)
        band += std * (0.1 * noise[:, 0] + 0.2 * noise[:, 1])

    jitter_texture(pixels, valid, 8, np.array([0.5, 0.1, 0.2], np.float32), noise, band_stds)
    np.testing.assert_allclose(pixels, expected, atol=1e-5)


def test_sample_crops_contain_their_class_and_balance_the_classes():
    labels = np.full((300, 200), NO_CLASS, np.uint8)
    labels[:150] = 0
    labels[290, 190] = 2
    crops = sample_crops([labels], 3, (400,), np.random.default_rng(0), area_exponent=0)
    for _, top, left, bottom, right, class_index in crops:
        assert labels[top:bottom, left:right].shape == (CROP_SIDE, CROP_SIDE)
        assert class_index in labels[top:bottom, left:right]
    assert 160 < np.count_nonzero(crops[:, -1] == 2) < 240
