"""The states' log-densities against SciPy."""

import numpy as np
import pytest
from hmm_reference import make_gaussians
from scipy.stats import multivariate_normal

from mrhmm_geo.hmm.gaussians import Gaussians
from mrhmm_geo.hmm.reference import compute_log_densities


def make_moments(rng, state_count, dimension):
    factors = rng.normal(size=(state_count, dimension, 3 * dimension))
    covariances = factors @ factors.transpose(0, 2, 1) / (6 * dimension)
    return rng.normal(size=(state_count, dimension)), covariances


def compute_scipy_log_densities(means, covariances, vectors):
    pairs = zip(means, covariances, strict=True)
    by_state = [multivariate_normal(*pair).logpdf(vectors) for pair in pairs]
    return np.reshape(by_state, (len(means), -1)).T


@pytest.mark.parametrize(
    ("state_count", "dimension", "vector_count"), [(1, 1, 1), (3, 6, 7), (11, 9, 20)]
)
def test_score_returns_gaussian_log_densities(state_count, dimension, vector_count):
    rng = np.random.default_rng(0)
    means, covariances = make_moments(rng, state_count, dimension)
    vectors = rng.normal(size=(vector_count, dimension)).astype(np.float32)
    scores = make_gaussians(means, covariances).score(vectors)
    expected = compute_scipy_log_densities(means, covariances, vectors)
    np.testing.assert_allclose(scores[:, :state_count], expected, rtol=1e-4)
    assert (scores[:, state_count:] < -1e8).all()


def test_score_of_low_rank_states_omits_only_the_shared_term():
    rng = np.random.default_rng(1)
    gaussians = Gaussians.from_moments(np.eye(9, 8), *make_moments(rng, 4, 8), 3)
    vectors = rng.normal(size=(5, 8)).astype(np.float32)
    shared_term = (vectors**2).sum(axis=1, keepdims=True) / 2
    expected = compute_scipy_log_densities(*gaussians.compute_moments(), vectors)
    np.testing.assert_allclose(gaussians.score(vectors)[:, :4] - shared_term, expected, rtol=1e-4)
    reference = compute_log_densities(gaussians, vectors)
    np.testing.assert_allclose(reference - shared_term, expected, rtol=1e-4)


def test_from_moments_with_a_rank_keeps_the_means_and_the_lowest_variances():
    means, covariances = make_moments(np.random.default_rng(1), 4, 8)
    gaussians = Gaussians.from_moments(np.eye(9, 8), means, covariances, 3)
    actual_means, actual_covariances = gaussians.compute_moments()
    np.testing.assert_allclose(actual_means, means, atol=1e-4)
    np.testing.assert_allclose(
        np.linalg.eigvalsh(actual_covariances)[:, :3],
        np.linalg.eigvalsh(covariances)[:, :3],
        rtol=1e-4,
    )
