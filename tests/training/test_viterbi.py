"""Viterbi training against data that is sampled from a known model."""

import numpy as np
import pytest
from hmm_reference import make_random_level
from models import create_chip

from mrhmm_geo.hmm.reference import sample_model
from mrhmm_geo.training.dataset import TaskContext
from mrhmm_geo.training.viterbi import (
    LabelledBlocks,
    count_transitions,
    fit_initial_states,
    run_viterbi_training,
    sample_crops,
)

COARSE_SIDE = 220


def test_count_transitions_indexes_by_parent_above_left_and_state():
    states = np.array([[0, 1, 1, 1], [1, 0, -1, 0]])
    counts = count_transitions([states], [np.array([[1, 0]])], np.arange(2), 2)
    left_family = [(1, 2, 2, 0), (1, 2, 0, 1), (1, 0, 2, 1), (1, 1, 1, 0)]
    right_family = [(0, 2, 2, 1), (0, 2, 1, 1), (0, 1, 2, 0)]
    assert sorted(map(tuple, np.argwhere(counts).tolist())) == sorted(left_family + right_family)


def test_fit_initial_states_separates_clusters_of_unequal_size():
    expected = np.repeat([0, 1, 2, 3], [90, 10, 20, 80])
    vectors = np.random.default_rng(0).normal(10.0 * (expected[:, None] % 2), 1, (200, 2))
    states = fit_initial_states(vectors, expected // 2, np.array([2, 2]))
    pairs = sorted(set(zip(expected.tolist(), states.tolist(), strict=True)))
    assert [sorted(state for _, state in pairs[n : n + 2]) for n in (0, 2)] == [[0, 1], [2, 3]]
    assert len(pairs) == 4


def test_fit_initial_states_keeps_identical_vectors_in_a_state_of_their_label():
    labels = np.repeat([0, 1], 10)
    states = fit_initial_states(np.ones((20, 2)), labels, np.array([3, 3]))
    np.testing.assert_array_equal(states // 3, labels)


def create_numbered_chips(chip_count):
    """Return chips of class 0, whose pixels hold the chip's index."""
    return [
        create_chip(np.full((1, 301, 512), index, np.uint8), np.zeros((301, 512), np.uint8))
        for index in range(chip_count)
    ]


def test_sample_crops_spreads_the_target_over_all_chips():
    crops = sample_crops(create_numbered_chips(8), 2, 8 * 150 * 256)
    assert [crop.pixels[0, 0, 0] for crop in crops] == list(range(8))


def test_sample_crops_adds_the_crop_of_a_rare_class():
    chips = create_numbered_chips(8)
    chips[-1].labels[-1, -1] = 1
    crops = sample_crops(chips, 2, 150 * 256)
    assert [crop.labels.max() for crop in crops] == [0, 1]


def test_sample_crops_does_not_crop_chips_within_the_target():
    crops = sample_crops(create_numbered_chips(2), 2, 2 * 301 * 512)
    assert [crop.valid.shape for crop in crops] == [(301, 512)] * 2


def sample_labelled_blocks(levels, labelled_fraction, rng):
    """Sample one image from `levels`, and label the top `labelled_fraction` of its rows."""
    states, vectors = sample_model(levels, (COARSE_SIDE, COARSE_SIDE), rng)
    rows, _ = np.indices((COARSE_SIDE, COARSE_SIDE))
    coarse_mask = rows < COARSE_SIDE * labelled_fraction
    image = []
    for level, grid, x in zip(levels, states, vectors, strict=True):
        factor = len(grid) // COARSE_SIDE
        mask = coarse_mask.repeat(factor, axis=0).repeat(factor, axis=1)
        counts = np.where(level.mixed[:, None], 8, 16 * level.composition).astype(np.uint16)
        image.append(LabelledBlocks(mask, x[mask].astype(np.float32), counts[grid[mask]]))
    return image


@pytest.mark.slow
@pytest.mark.parametrize("labelled_fraction", [1.0, 0.6])
def test_run_viterbi_training_recovers_the_sampled_model(labelled_fraction):
    """Each label has two states, which only the features distinguish."""
    rng = np.random.default_rng(3)
    true_levels = [
        make_random_level(rng, 4, 6, 3.0),
        make_random_level(rng, 6, 1, 3.0, mixed_count=2),
    ]
    image = sample_labelled_blocks(true_levels, labelled_fraction, rng)
    levels = run_viterbi_training(
        [image], 2, np.eye(2), iteration_count=4, round_count=2, context=TaskContext()
    )

    # The true states are in ascending order of their first mean.
    orders = [np.argsort(level.gaussians.compute_moments()[0][:, 0]) for level in levels]
    parent_orders = [orders[1], [0]]
    # The floor on variances is proportional to the data's, so compare them after whitening.
    whitening = np.diag(1 / np.sqrt([30, 1]))
    for level, expected, order, parent_order in zip(
        levels, true_levels, orders, parent_orders, strict=True
    ):
        means, covariances = level.gaussians.compute_moments()
        expected_means, expected_covariances = expected.gaussians.compute_moments()
        np.testing.assert_allclose(means[order], expected_means, atol=0.05)
        covariance_error = whitening @ (covariances[order] - expected_covariances) @ whitening
        np.testing.assert_allclose(covariance_error, 0, atol=0.04)
        np.testing.assert_array_equal(level.mixed[order], expected.mixed)
        transitions = level.transitions[np.ix_(parent_order, order, order, order)]
        assert np.abs(transitions - expected.transitions[:, :-1, :-1]).mean() < 0.025
