"""The default model's decoder against the equations in `hmm/reference.py`."""

import numpy as np
import pytest
from hmm_reference import (
    MODEL_SIZES,
    compute_reference_beliefs,
    make_default_problem,
    to_blocked_vectors,
)

from mrhmm_geo.features.kernels import layout
from mrhmm_geo.hmm.inference import (
    REFINE_ALWAYS,
    REFINE_NEVER,
    allocate_beliefs,
    run_downward_pass,
    run_upward_pass,
)
from mrhmm_geo.hmm.reference import compute_class_probabilities
from mrhmm_geo.training.optimizer import build_levels
from mrhmm_geo.window import Window


@pytest.mark.parametrize("size", MODEL_SIZES)
@pytest.mark.parametrize(
    "thresholds", [[REFINE_ALWAYS] * 3, [0.45, 0.5, 0.55], [REFINE_NEVER, REFINE_NEVER, 0.5]]
)
def test_upward_and_downward_pass_match_the_reference(size, thresholds):
    parameters, whitenings, vectors, valid_masks = make_default_problem(*size)
    levels = build_levels(parameters, whitenings)
    rows, columns = valid_masks[0].shape
    window = Window(0, 0, 4 * rows, 4 * columns)
    blocked_vectors = to_blocked_vectors(vectors, valid_masks)
    upward = run_upward_pass(levels, blocked_vectors, allocate_beliefs(levels, window.shape))
    probabilities, refined_masks = run_downward_pass(levels, upward, window, thresholds)

    beliefs = compute_reference_beliefs(levels, vectors, valid_masks)
    expected = compute_class_probabilities(levels, beliefs, thresholds)
    np.testing.assert_allclose(layout.to_grid(probabilities, columns), expected, atol=1e-3)
    for refined, valid, threshold in zip(refined_masks, valid_masks[:-1], thresholds, strict=False):
        assert (refined.sum() == valid.sum()) == (threshold == REFINE_ALWAYS)
        assert refined.any() == (threshold != REFINE_NEVER)
