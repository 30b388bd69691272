"""The pixel level's gradient against finite differences."""

import numpy as np
import pytest
from scipy.special import log_softmax

from mrhmm_geo.hmm.gaussians import Gaussians
from mrhmm_geo.hmm.reference import compute_log_densities
from mrhmm_geo.training.pixel_optimizer import compute_pixel_gradient


def test_compute_pixel_gradient_matches_finite_differences():
    rng = np.random.default_rng(2)
    weights = rng.normal(0, 0.4, (5, 3, 6))
    z = rng.normal(size=(9, 4))
    priors = rng.dirichlet([1, 1, 1], 9)
    targets = rng.random((9, 3))

    def compute_loss(weights):
        scores = compute_log_densities(Gaussians(np.eye(5, 4), weights, 1.0), z).reshape(9, 3, 2)
        return -(targets * log_softmax(scores.max(axis=2) + np.log(priors), axis=1)).sum()

    gradient = compute_pixel_gradient(weights, z, priors, targets)
    for step in rng.normal(0, 1e-6, (5, *weights.shape)):
        difference = (compute_loss(weights + step) - compute_loss(weights - step)) / 2
        assert difference == pytest.approx((gradient * step).sum(), rel=1e-4)
