"""The NumPy reference against SciPy and against special cases that have a closed form."""

import numpy as np
import pytest
from hmm_reference import (
    compute_reference_beliefs,
    iter_assignments,
    make_default_problem,
    make_random_level,
)
from scipy.special import softmax
from scipy.stats import multivariate_normal

from mrhmm_geo.hmm.reference import (
    compute_gaussian_log_densities,
    compute_joint_log_probability,
    compute_log_densities,
)
from mrhmm_geo.training.optimizer import build_levels


def test_compute_gaussian_log_densities_matches_scipy_and_the_factored_form():
    rng = np.random.default_rng(0)
    gaussians = make_random_level(rng, 3, 1).gaussians
    means, covariances = gaussians.compute_moments()
    x = rng.normal(size=(7, 2))
    expected = np.transpose(
        [multivariate_normal(*pair).logpdf(x) for pair in zip(means, covariances, strict=True)]
    )
    np.testing.assert_allclose(compute_gaussian_log_densities(means, covariances, x), expected)
    np.testing.assert_allclose(compute_log_densities(gaussians, x), expected, rtol=1e-4)


def test_compute_joint_log_probability_sums_to_one_over_all_states():
    rng = np.random.default_rng(0)
    levels = [make_random_level(rng, 2, 2), make_random_level(rng, 2, 1)]
    valid_masks = [np.array([[1, 1, 0, 1], [1, 1, 1, 0]], bool), np.ones((1, 2), bool)]
    log_b = [np.zeros((*mask.shape, 2)) for mask in valid_masks]
    probabilities = [
        np.exp(compute_joint_log_probability(levels, log_b, states))
        for states in iter_assignments(levels, valid_masks)
    ]
    assert sum(probabilities) == pytest.approx(1, rel=1e-5)


def test_compute_beliefs_is_bayes_rule_without_neighbour_and_child_messages():
    parameters, whitenings, vectors, valid_masks = make_default_problem((1, 1), [4, 3], [1, 1])
    for index in 3, 6, 8:  # the fine neighbours, the coarse children and the coarse neighbours
        parameters[index] *= 0
    fine, coarse = levels = build_levels(parameters, whitenings)
    child_beliefs, (parent_belief,) = compute_reference_beliefs(levels, vectors, valid_masks)

    expected_parent = softmax(compute_log_densities(coarse.gaussians, vectors[1][0]), 1)
    np.testing.assert_allclose(parent_belief, expected_parent)
    joint = np.exp(compute_log_densities(fine.gaussians, vectors[0])) * (parent_belief @ fine.prior)
    posterior = joint / joint.sum(axis=2, keepdims=True)
    np.testing.assert_allclose(child_beliefs[valid_masks[0]], posterior[valid_masks[0]])
