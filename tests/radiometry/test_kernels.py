"""The kernels of radiometric normalization, against NumPy."""

import numpy as np
import pytest
from scipy.special import logsumexp

from mrhmm_geo.radiometry.kernels import (
    MixturePrior,
    assign_groups,
    compute_max_forms,
    run_expectation_step,
    write_cell_moments,
)


def test_write_cell_moments_equals_the_moments_of_the_quadrants():
    cells = np.random.default_rng(0).normal(20, 1, (30, 3, 8, 8)).astype(np.float32)
    quadrants = cells.astype(float).reshape(30, 3, 2, 4, 2, 4)
    means = quadrants.mean(axis=(3, 5))
    within = quadrants.var(axis=(3, 5)).mean(axis=(1, 2, 3))
    expected = np.c_[means[..., 0, 0], within, means.var(axis=(2, 3)).mean(axis=1)]
    write_cell_moments(cells, actual := np.empty((30, 5), np.float32))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def generate_patches(dimension):
    """Return the kernels' arguments for 2 fits of 3 patches, and the values of the forms."""
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(2, 3, 16, dimension))
    groups = rng.choice(3, (2, 3, 16), p=(0.8, 0.1, 0.1))
    group_weights = rng.random((2, 3, 1, 16)) * (groups[:, :, None] == np.arange(3)[:, None])
    forms = rng.normal(size=(2, 3, 11, dimension + 1, dimension + 1)) - 2 * np.eye(dimension + 1)
    z = np.concatenate([vectors, np.ones((2, 3, 16, 1))], axis=-1)
    cell_forms = forms[np.arange(2)[:, None, None], groups]
    return (vectors, group_weights, forms), np.einsum("fpci,fpcsij,fpcj->fpsc", z, cell_forms, z)


@pytest.mark.parametrize("dimension", [1, 5])
def test_compute_max_forms_uses_the_forms_of_each_cells_group(dimension):
    arguments, scores = generate_patches(dimension)
    np.testing.assert_allclose(compute_max_forms(*arguments), scores.max(axis=2), atol=1e-4)


def test_run_expectation_step_equals_expectation_maximization_of_each_patch():
    arguments, scores = generate_patches(4)
    cell_weights = arguments[1].sum(axis=2)
    global_weights = np.random.default_rng(0).dirichlet(np.ones(11))
    weights = np.tile(global_weights, (2, 3, 1))
    for _ in range(3):
        joint = scores + np.log(weights)[..., None]
        expected = np.logaddexp(logsumexp(joint, axis=2), -12)
        responsibilities = np.exp(joint - expected[:, :, None])
        counts = np.einsum("fpsc,fpc->fps", responsibilities, cell_weights)
        weights = 0.8 * counts / cell_weights.sum(axis=2, keepdims=True) + 0.2 * global_weights

    prior = MixturePrior(global_weights, 0.2, -12.0, 2)
    out = np.empty(scores.shape, np.float32)
    np.testing.assert_allclose(run_expectation_step(*arguments, prior, out), expected, atol=1e-3)
    np.testing.assert_allclose(out, responsibilities, atol=1e-3)
    np.testing.assert_allclose(run_expectation_step(*arguments, prior), expected, atol=1e-3)


def test_assign_groups_alternates_between_the_assignment_and_its_prior():
    rng = np.random.default_rng(0)
    evidence = rng.normal(0, 0.2, (6, 50))
    file_weights = rng.random(50).round(1)
    rows = np.array([0, 2, 5])
    expected = evidence[rows].argmax(axis=0)
    for _ in range(4):
        sizes = np.bincount(expected, file_weights, len(rows)) + 1e-3
        log_prior = 0.5 * np.log(sizes / sizes.sum())[:, None]
        posterior = evidence[rows] + log_prior * np.maximum(file_weights, 1e-3)
        expected = posterior.argmax(axis=0)

    total = assign_groups(evidence, rows, file_weights, 0.5, actual := np.empty(50, np.int64))
    np.testing.assert_array_equal(actual, rows[expected])
    assert total == pytest.approx(posterior.max(axis=0).sum())
