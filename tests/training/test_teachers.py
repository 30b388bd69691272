"""The kernel regression teacher, and the whitening of descriptors."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.training.dataset import TrainingChip, TrainingSettings
from mrhmm_geo.training.fitting import fit_extractor
from mrhmm_geo.training.teachers import (
    _compute_exponential_kernel,
    fit_kernel_teacher,
    normalize_descriptors,
)


def test_compute_exponential_kernel_decays_with_the_euclidean_distance():
    rows = np.random.default_rng(0).normal(size=(40, 9)).astype(np.float32)
    expected = np.exp(-cdist(rows, rows[:25]))
    np.testing.assert_allclose(_compute_exponential_kernel(rows, rows[:25]), expected, atol=3e-3)


def test_normalize_descriptors_equalizes_the_variance_and_ignores_a_constant():
    rng = np.random.default_rng(0)
    rows = np.c_[rng.normal(size=(500, 4)) @ rng.normal(size=(4, 4)) * 30, np.full(500, 7)]
    covariance = np.cov(normalize_descriptors(rows, 1e-7).T, bias=True)
    np.testing.assert_allclose(covariance, np.diag([0, 1, 1, 1, 1]) / 4, atol=1e-3)


@pytest.mark.slow
def test_fit_kernel_teacher_generalizes_from_a_small_polygon_despite_large_ones():
    """Class 0 is smooth and green, or rough and red. Class 1 lies between the two."""
    rng = np.random.default_rng(0)
    colours = np.repeat([[40, 120, 200], [140, 120, 60], [50, 90, 70]], 128, axis=1)[:, None]
    pixels = (colours + rng.normal(0, np.repeat([2, 5, 12], 128), (3, 128, 384))).astype(np.uint8)
    labels = np.full((128, 384), NO_CLASS, np.uint8)
    labels[8:120, 8:120] = 0
    labels[8:120, 136:248] = 1
    labels[60:68, 316:324] = 0
    valid = np.ones((128, 384), bool)
    valid[:4, :4] = False
    chip = TrainingChip(pixels, valid, labels, valid)
    teacher = fit_kernel_teacher(fit_extractor([chip], TrainingSettings()), [chip], 2, rng)
    probabilities = teacher(chip)[chip.interior.to_cells(4).slices]
    assert not probabilities[0, 0].any()
    for columns, expected_class in (np.s_[4:28], 0), (np.s_[36:60], 1), (np.s_[68:], 0):
        assert np.mean(probabilities[:, columns].argmax(axis=-1) == expected_class) > 0.9
