"""The paper's decoders, compared with an enumeration of every assignment of states."""

from dataclasses import replace

import numpy as np
import pytest
from hmm_reference import iter_assignments, make_random_level, make_scorer

from mrhmm_geo.hmm.paper import (
    check_mesh_level,
    compute_mesh_beliefs,
    decode_joint_states,
    decode_progressive_states,
)
from mrhmm_geo.hmm.reference import compute_joint_log_probability, compute_log_densities


def create_problem(seed, coarsest_shape, state_counts, empty_blocks=()):
    """Return random levels, log-densities and masks of valid blocks, finest first."""
    rng = np.random.default_rng(seed)
    levels = [
        make_random_level(rng, count, parent_count)
        for count, parent_count in zip(state_counts, [*state_counts[1:], 1], strict=True)
    ]
    shapes = [np.multiply(coarsest_shape, 1 << i) for i in reversed(range(len(state_counts)))]
    scores = [
        rng.normal(0, 1.5, (*shape, n)) for shape, n in zip(shapes, state_counts, strict=True)
    ]
    valid_masks = [np.ones(shape, bool) for shape in shapes]
    for index in empty_blocks:
        valid_masks[0][index] = False
    return levels, scores, valid_masks


def find_best_assignment(levels, scores, valid_masks):
    assignments = iter_assignments(levels, valid_masks)
    return max(assignments, key=lambda grids: compute_joint_log_probability(levels, scores, grids))


def compute_exact_marginals(levels, scores, valid_masks):
    marginals = np.zeros(scores[0].shape)
    for grids in iter_assignments(levels, valid_masks):
        weight = np.exp(compute_joint_log_probability(levels, scores, grids))
        marginals[*np.nonzero(valid_masks[0]), grids[0][valid_masks[0]]] += weight
    return marginals / np.maximum(marginals.sum(axis=-1, keepdims=True), 1e-300)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("coarsest_shape", "state_counts", "empty_blocks"),
    [
        ((1, 6), [3], ()),
        ((6, 1), [3], ()),
        ((2, 2), [4], [(1, 1)]),
        ((1, 1), [4, 3], ()),
        ((1, 1), [3, 10], [(0, 1)]),
        ((1, 2), [2, 3], [(0, 0)]),
        ((1, 1), [2, 2, 2], [np.s_[0, :], np.s_[2, :], np.s_[1::2, 0]]),
    ],
)
def test_decode_joint_states_is_exact_without_loops(
    seed, coarsest_shape, state_counts, empty_blocks
):
    levels, scores, valid_masks = create_problem(seed, coarsest_shape, state_counts, empty_blocks)
    states = decode_joint_states(levels, valid_masks, make_scorer(scores), round_count=6)
    for actual, exact in zip(
        states, find_best_assignment(levels, scores, valid_masks), strict=True
    ):
        np.testing.assert_array_equal(actual, exact)


@pytest.mark.slow
def test_decode_joint_states_is_near_optimal_with_loops():
    gaps = []
    for seed in range(30):
        levels, scores, valid_masks = create_problem(seed, (3, 3), [2])
        states = decode_joint_states(levels, valid_masks, make_scorer(scores), round_count=4)
        exact = find_best_assignment(levels, scores, valid_masks)
        gaps.append(
            compute_joint_log_probability(levels, scores, exact)
            - compute_joint_log_probability(levels, scores, states)
        )
    assert min(gaps) >= 0
    assert np.mean(np.equal(gaps, 0)) >= 0.8
    assert max(gaps) < 2  # under a quarter of a nat for each block


def test_log_joint_probability_is_normalized():
    levels, scores, valid_masks = create_problem(0, (1, 2), [2, 3], [(0, 0)])
    zero_scores = [0 * level for level in scores]
    log_probabilities = [
        compute_joint_log_probability(levels, zero_scores, grids)
        for grids in iter_assignments(levels, valid_masks)
    ]
    assert np.exp(log_probabilities).sum() == pytest.approx(1, abs=1e-5)


def test_decode_joint_states_does_not_overflow_at_256_states():
    """The paper's four states for each of 64 classes, and the state of an empty block."""
    levels, scores, valid_masks = create_problem(0, (1, 1), [4, 2], [(0, 1)])
    table = np.full((2, 2, 2, 256), 1 / 256, np.float32)
    levels[0] = replace(levels[0], classes=np.arange(256) // 4, groups=np.zeros(256, int))
    levels[0] = replace(levels[0], transitions=table)
    scores[0] = np.eye(256)[[[255, 7], [0, 128]]]
    states = decode_joint_states(levels, valid_masks, make_scorer(scores), round_count=1)
    assert states[0].tolist() == [[255, -1], [0, 128]]


def test_decode_joint_states_is_near_optimal_with_a_narrow_beam():
    gaps = []
    for seed in range(30):
        levels, scores, valid_masks = create_problem(seed, (1, 1), [12, 3])
        full, narrow = (
            decode_joint_states(levels, valid_masks, make_scorer(scores), 1, beam)
            for beam in (12, 6)
        )
        gaps.append(
            compute_joint_log_probability(levels, scores, full)
            - compute_joint_log_probability(levels, scores, narrow)
        )
    assert min(gaps) >= 0
    assert np.mean(gaps) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "tolerance"), [((1, 6), 1e-5), ((6, 1), 1e-5), ((3, 3), 0.08)])
def test_compute_mesh_beliefs_matches_exact_marginals(shape, tolerance):
    for seed in range(5):
        (level,), scores, valid_masks = create_problem(seed, shape, [2])
        table = level.transitions[0]
        beliefs = compute_mesh_beliefs(
            scores[0], valid_masks[0], table, level.groups, 6, max_product=False
        )
        np.testing.assert_allclose(
            beliefs, compute_exact_marginals([level], scores, valid_masks), atol=tolerance
        )


@pytest.mark.parametrize("round_count", [1, 2, 3])
def test_compute_mesh_beliefs_propagates_one_block_per_round(round_count):
    (level,), (scores,), (valid_mask,) = create_problem(0, (11, 11), [3])
    changed = scores.copy()
    changed[5, 5] = 9, 0, 0
    before, after = (
        compute_mesh_beliefs(
            grid, valid_mask, level.transitions[0], level.groups, round_count, max_product=False
        )
        for grid in (scores, changed)
    )
    assert np.abs(np.argwhere((before != after).any(axis=-1)) - 5).max() == round_count


@pytest.mark.parametrize("seed", range(5))
def test_decode_progressive_states_refines_exactly_the_mixed_blocks(seed):
    levels, scores, valid_masks = create_problem(seed, (1, 5), [3, 3])
    levels[1] = replace(levels[1], mixed=np.array([False, True, True]))
    fine, coarse = decode_progressive_states(
        levels, valid_masks, make_scorer(scores), round_count=5
    )
    np.testing.assert_array_equal(
        coarse, find_best_assignment(levels[1:], scores[1:], valid_masks[1:])[0]
    )
    for column, parent in enumerate(coarse[0]):
        family = np.s_[:, 2 * column : 2 * column + 2]
        conditional_level = replace(levels[0], transitions=levels[0].transitions[[parent]])
        exact = (
            find_best_assignment(
                [conditional_level], [scores[0][family]], [valid_masks[0][family]]
            )[0]
            if parent
            else -1
        )
        np.testing.assert_array_equal(fine[family], exact)


def test_apply_tempering_scales_every_log_probability_except_that_of_the_label():
    rng = np.random.default_rng(0)
    level = make_random_level(rng, 6, 3, mixed_count=2)
    x = rng.normal(size=2)
    tempered = level.apply_tempering(0.3)
    actual = np.log(tempered.transitions) + compute_log_densities(tempered.gaussians, x)
    log_b = compute_log_densities(level.gaussians, x)
    for states in [0, 2], [1, 3], [4, 5]:  # class 0, class 1 and mixed
        transitions = level.transitions[..., states]
        label_probabilities = transitions.sum(axis=-1, keepdims=True)
        evidence = np.log(transitions / label_probabilities) + log_b[states]
        expected = np.log(label_probabilities) + 0.3 * evidence
        np.testing.assert_allclose(actual[..., states], expected, atol=1e-4)


@pytest.mark.parametrize(("exponent", "expected_state"), [(1.0, 1), (0.3, 0)])
def test_apply_tempering_lets_the_context_overrule_one_block(exponent, expected_state):
    """Two changes of class cost 2 * log(19) = 5.9 nats, and the block's evidence is 10."""
    level = make_random_level(np.random.default_rng(0), 2, 1)
    transitions = np.full((1, 3, 3, 2), 0.5, np.float32)
    transitions[0, -1, :2] = [[0.95, 0.05], [0.05, 0.95]]
    level = replace(level, transitions=transitions).apply_tempering(exponent)
    scores = exponent * 10 * np.eye(2)[[[0, 0, 0, 1, 0, 0, 0]]]
    (states,) = decode_joint_states([level], [np.ones((1, 7), bool)], make_scorer([scores]), 7)
    assert states[0].tolist() == [0, 0, 0, expected_state, 0, 0, 0]


@pytest.mark.parametrize(
    ("weights", "message"),
    [([0.4, 0.4], "sum 0.8"), ([1.5, 0.5], "value 1.5"), ([1, 0], "value 0")],
)
def test_check_mesh_level_rejects_invalid_transitions(weights, message):
    level = make_random_level(np.random.default_rng(0), 2, 1)
    level.transitions[0, 0, 0] = weights
    with pytest.raises(ValueError, match=f"transitions has the {message}"):
        check_mesh_level(level, 1)
