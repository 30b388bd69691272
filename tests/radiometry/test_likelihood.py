"""The radiometric model and its likelihood, against SciPy and known corrections."""

from dataclasses import replace

import numpy as np
import pytest
from models import generate_scene
from scipy.stats import multivariate_normal, truncnorm

from mrhmm_geo import InputError
from mrhmm_geo.radiometry.likelihood import (
    Patches,
    SaturationGroup,
    build_correction_matrices,
    compute_patch_likelihoods,
    maximize_likelihood,
)
from mrhmm_geo.radiometry.model import (
    RadiometricModel,
    compute_cell_vectors,
)

MEAN = np.array([3.0, 2.5, -2, -3])
COVARIANCE = 0.1 * np.eye(4) + 0.15
# Band 1 is uncorrelated, because the likelihood treats a saturated band as independent.
COVARIANCE[1] = COVARIANCE[:, 1] = [0, 0.25, 0, 0]
MODEL = RadiometricModel((0, 1), 1.0, 8, np.ones(1), MEAN[None], COVARIANCE[None])
GAINS = np.array([[1.3, 1.2]])
OFFSETS = np.array([[-0.4, -0.3]])


def split_into_cells(pixels):
    rows, columns = (side // 8 for side in pixels.shape[1:])
    cells = pixels.reshape(-1, rows, 8, columns, 8).transpose(1, 3, 0, 2, 4)
    return cells.reshape(rows * columns, -1, 8, 8)


def sample_uncorrected_vectors(count):
    """Return vectors that `GAINS` and `OFFSETS` map to `MODEL`, and their distribution."""
    inverse = np.linalg.inv(build_correction_matrices(MODEL, GAINS, OFFSETS)[0])
    matrix, shift = inverse[:-1, :-1], inverse[:-1, -1]
    distribution = multivariate_normal(
        matrix @ MEAN + shift, matrix @ COVARIANCE @ matrix.T, seed=0
    )
    return distribution.rvs(count).astype("float32"), distribution


def test_compute_patch_likelihoods_is_the_density_of_the_uncorrected_vectors():
    vectors, distribution = sample_uncorrected_vectors(200)
    patches = Patches(vectors[None], [SaturationGroup(np.ones((1, 200), "float32"))])
    (actual,) = compute_patch_likelihoods(
        MODEL, patches, build_correction_matrices(MODEL, GAINS, OFFSETS)[0]
    )
    omitted_constant = -2 * np.log(2 * np.pi)
    assert actual + omitted_constant == pytest.approx(distribution.logpdf(vectors).mean(), abs=5e-3)


@pytest.mark.parametrize("saturation_level", [np.inf, 2.5])
def test_maximize_likelihood_recovers_the_correction_despite_saturation(saturation_level):
    vectors, _ = sample_uncorrected_vectors(20_000)
    is_saturated = (vectors[:, 1] >= saturation_level)[None, None]
    vectors[:, 1] = np.minimum(vectors[:, 1], saturation_level)
    groups = [SaturationGroup((~is_saturated).astype("float32"))]
    if is_saturated.any():
        groups.append(SaturationGroup(is_saturated.astype("float32"), (1,), saturation_level))
    patches = Patches(vectors[None, None], groups)
    gains, offsets = maximize_likelihood(MODEL, patches, np.ones((1, 2)), np.zeros((1, 2)))
    np.testing.assert_allclose(gains, GAINS, atol=0.06)
    np.testing.assert_allclose(gains * 2.4 + offsets, GAINS * 2.4 + OFFSETS, atol=0.04)


def test_build_correction_matrices_predicts_the_vectors_of_corrected_pixels():
    cells = split_into_cells(generate_scene(64, 64, 0, 2)[0]).astype("float32")
    offsets = np.array([0.2, -0.1])
    matrix = build_correction_matrices(MODEL, np.array([1.5, 1.5]), offsets)
    actual = compute_cell_vectors(cells, 10) @ matrix[:-1, :-1] + matrix[:-1, -1]
    expected = compute_cell_vectors(cells * 1.5 + 10 * offsets[:, None, None], 10)
    np.testing.assert_allclose(actual, expected, atol=0.02)


def test_compute_tail_means_matches_the_truncated_normal():
    expected = [truncnorm(1, np.inf, 3, 0.5).mean(), 9]
    assert MODEL.compute_tail_means(np.array([3.5, 9])) == pytest.approx(expected, abs=0.03)


def test_fit_ignores_height_constant_and_excluded_bands():
    pixels, labels = generate_scene(256, 256, 0)
    heights = 12.0 * labels + np.random.default_rng(0).normal(size=labels.shape)
    layers = np.concatenate([pixels, [heights, np.full(labels.shape, 90)]]).astype("float32")
    cells = split_into_cells(layers)
    assert RadiometricModel.fit([cells]).bands == (0, 1, 2)
    assert RadiometricModel.fit([cells], excluded_bands=[2]).bands == (0, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"means": np.ones((1, 3))}, r"means have shape \(1, 3\); expected shape \(1, 4\)"),
        ({"weights": np.array([np.nan])}, "weights contain NaN"),
        ({"unit": 0.0}, "unit is 0.0"),
        ({"covariances": -COVARIANCE[None]}, "not positive definite"),
    ],
)
def test_radiometric_model_rejects_invalid_parameters(changes, message):
    with pytest.raises(InputError, match=message):
        replace(MODEL, **changes)
