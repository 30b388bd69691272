"""Backpropagation through the decoder against finite differences of the NumPy reference."""

import numpy as np
import pytest
from hmm_reference import (
    CLASS_COUNT,
    MODEL_SIZES,
    compute_reference_beliefs,
    make_default_problem,
    to_blocked_vectors,
)

from mrhmm_geo.features.kernels import layout
from mrhmm_geo.training.optimizer import (
    LOSS_EPSILON,
    build_levels,
    compute_gradients,
    to_parameter_gradients,
)


@pytest.mark.parametrize(
    "size", [*MODEL_SIZES[:2], pytest.param(MODEL_SIZES[2], marks=pytest.mark.slow)]
)
def test_compute_gradients_matches_finite_differences_for_every_parameter(size):
    parameters, whitenings, vectors, valid_masks = make_default_problem(*size)
    rng = np.random.default_rng(1)
    targets = [rng.random((*mask.shape, CLASS_COUNT)) * mask[..., None] for mask in valid_masks]

    def compute_loss(index, step):
        perturbed = list(parameters)
        perturbed[index] = parameters[index] + step
        levels = build_levels(perturbed, whitenings)
        beliefs = compute_reference_beliefs(levels, vectors, valid_masks)
        return -sum(
            (target * np.log(q @ level.composition + LOSS_EPSILON)).sum()
            for level, q, target in zip(levels, beliefs, targets, strict=True)
        )

    levels = build_levels(parameters, whitenings)
    blocked_targets = [layout.from_grid(target) for target in targets]
    gradients = compute_gradients(levels, to_blocked_vectors(vectors, valid_masks), blocked_targets)
    for index, gradient in enumerate(to_parameter_gradients(levels, gradients)):
        for step in rng.normal(0, 1e-6, (2, *gradient.shape)):
            difference = (compute_loss(index, step) - compute_loss(index, -step)) / 2
            tolerance = 2e-3 * np.linalg.norm(gradient * step)
            assert difference == pytest.approx((gradient * step).sum(), abs=tolerance)
