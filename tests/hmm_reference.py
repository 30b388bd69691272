"""Small random models of both kinds, with inputs for the kernels and for `hmm/reference.py`.

All lists have one entry for each level, finest first.
"""

import itertools

import numpy as np

from mrhmm_geo.features.kernels import layout
from mrhmm_geo.features.kernels.layout import pad_last_axis
from mrhmm_geo.hmm.gaussians import Gaussians
from mrhmm_geo.hmm.kernels.gaussians import LOG_ZERO
from mrhmm_geo.hmm.paper import NO_STATE, MeshLevel
from mrhmm_geo.hmm.reference import compute_beliefs, compute_log_densities

CLASS_COUNT = 3
FEATURE_COUNT = 5

MODEL_SIZES = [
    ((4, 1), [3], [3]),
    ((3, 17), [5, 9], [1, 2]),
    ((3, 5), [16, 7, 10, 8], [1, 1, 1, 3]),
]
"""Arguments for `make_default_problem`."""


def make_gaussians(means, covariances):
    """Return full-rank Gaussians without whitening."""
    dimension = means.shape[1]
    return Gaussians.from_moments(np.eye(dimension + 1, dimension), means, covariances, None)


def make_random_level(rng, state_count, parent_state_count, concentration=2.0, mixed_count=0):
    """Return a level of the paper's model, whose last `mixed_count` states are mixed.

    The states' means are 4 apart along the first feature, and alternate between two classes.
    """
    shape = parent_state_count, state_count + 1, state_count + 1
    transitions = rng.dirichlet(np.full(state_count, concentration), shape)
    means = np.c_[4.0 * np.arange(state_count), rng.normal(size=state_count)]
    covariances = np.array([[[1, r], [r, 1]] for r in rng.uniform(-0.6, 0.6, state_count)]) / 2
    classes = np.arange(state_count) % 2
    return MeshLevel(
        make_gaussians(means, covariances),
        classes,
        np.arange(state_count) >= state_count - mixed_count,
        np.eye(2, dtype=np.float32)[classes],
        np.arange(state_count),
        transitions.astype(np.float32),
        transitions[:, -1, -1].astype(np.float32),
    )


def iter_assignments(levels, valid_masks):
    """Yield every assignment of states to the valid blocks, as one grid for each level."""
    choices = [
        range(level.state_count)
        for level, mask in zip(levels, valid_masks, strict=True)
        for _ in range(mask.sum())
    ]
    for states in itertools.product(*choices):
        remaining = iter(states)
        grids = []
        for mask in valid_masks:
            grid = np.full(mask.shape, NO_STATE)
            grid[mask] = list(itertools.islice(remaining, mask.sum()))
            grids.append(grid)
        yield grids


def make_scorer(scores):
    """Return a scoring function for the paper's decoders that looks up `scores[level][i, j]`."""
    return lambda level, positions: pad_last_axis(scores[level][*positions.T], LOG_ZERO)


def make_default_problem(coarsest_shape, state_counts, round_counts):
    """Return random parameters, whitenings, vectors and valid masks for the default model."""
    rng = np.random.default_rng(0)
    parameters = []
    padded_counts = [0, *state_counts, 0]
    for index, round_count in enumerate(round_counts):
        child_states, states, parent_states = padded_counts[index : index + 3]
        parameters += [
            rng.normal(0, 0.4, (FEATURE_COUNT, 3, states)),
            rng.normal(0, 0.8, (child_states, states)),
            rng.normal(0, 0.8, (parent_states, states)),
            rng.normal(0, 0.8, (round_count, 3, states, states)),
            rng.normal(0, 2, (states, CLASS_COUNT)),
        ]
    whitenings = [rng.normal(0, 0.5, (FEATURE_COUNT + 1, FEATURE_COUNT - 1)) for _ in state_counts]
    valid_masks = [rng.random(np.multiply(coarsest_shape, 2 ** (len(state_counts) - 1))) > 0.1]
    valid_masks[0][:2, 2:6] = False  # makes two parents empty too
    for _ in state_counts[1:]:
        finer = valid_masks[-1]
        valid_masks.append(finer.reshape(len(finer) // 2, 2, -1, 2).any(axis=(1, 3)))
    vectors = [rng.normal(size=(*mask.shape, FEATURE_COUNT)) for mask in valid_masks]
    return parameters, whitenings, vectors, valid_masks


def to_blocked_vectors(vectors, valid_masks):
    """Convert each level's vectors to a blocked array whose last channel is the validity."""
    pairs = zip(vectors, valid_masks, strict=True)
    return [layout.from_grid(np.dstack([x * mask[..., None], mask])) for x, mask in pairs]


def compute_reference_beliefs(levels, vectors, valid_masks):
    pairs = zip(levels, vectors, strict=True)
    log_b = [compute_log_densities(level.gaussians, x) for level, x in pairs]
    return compute_beliefs(levels, log_b, valid_masks)
