"""The kernel that evaluates the Gaussian log-densities log b_s(x) of a list of feature vectors.

Each state has several *terms* y = [x, 1] @ weights, and log b_s(x) = y[0] - sum(y[1:] ** 2), as
`hmm/gaussians.py` explains. Here the SIMD lanes hold states, and terms come in groups of four.
"""

import numpy as np

from mrhmm_geo._numba.jit import inline, kernel
from mrhmm_geo._numba.simd import (
    LANES,
    WIDE,
    Vector,
    accumulate_four,
    allocate_scratch,
    fma,
    gather_four,
    load,
    load_wide,
    make_four_sums,
    pad_last_axis,
    store,
)

LOG_ZERO = -1e9
"""A finite stand-in for log(0): the log-density of a state that is excluded."""

_GROUP_SIZE = 4
"""Terms in a group."""


def pad_terms(weights: np.ndarray) -> np.ndarray:
    """Pad the terms of `weights` (feature + 1, term, state) with zeros to a multiple of four."""
    return np.pad(weights, ((0, 0), (0, -weights.shape[1] % _GROUP_SIZE), (0, 0)))


def pack_weights(weights: np.ndarray) -> np.ndarray:
    """Reorder `weights` (feature + 1, term, state) for sequential reads by `write_log_densities`.

    The result is (state group, term group, feature + 1, 4 terms * 8 states). The states that pad
    the last group get the log-density `LOG_ZERO`.
    """
    padded_weights = pad_last_axis(pad_terms(weights))
    padded_weights[-1, 0, weights.shape[2] :] = LOG_ZERO
    state_group_count = padded_weights.shape[2] // LANES
    grouped = padded_weights.reshape(len(weights), -1, _GROUP_SIZE, state_group_count, LANES)
    ordered = grouped.transpose(3, 1, 0, 2, 4)
    return pad_last_axis(ordered.reshape(*ordered.shape[:3], -1))


@kernel
def write_log_densities(vectors: np.ndarray, weights: np.ndarray, scores: np.ndarray) -> None:
    """Set scores[n, s] = log b_s(vectors[n]), four vectors at a time.

    `vectors` is (n, at least the features), and `weights` comes from `pack_weights`. `scores` is
    (n rounded up to a multiple of 4, states rounded up to a multiple of `LANES`).
    """
    terms = allocate_scratch(4, _GROUP_SIZE * LANES)
    last = len(vectors) - 1
    for first in range(0, len(vectors), 4):
        rows = first, min(first + 1, last), min(first + 2, last), min(first + 3, last)
        for state_group in range(weights.shape[0]):
            for term_group in range(weights.shape[1]):
                for start in range(0, _GROUP_SIZE * LANES, 2 * WIDE):
                    _project_vectors(
                        vectors, rows, weights, (state_group, term_group), start, terms
                    )
                for n in range(4):
                    low = load(terms, (n, 0)), load(terms, (n, LANES))
                    high = load(terms, (n, 2 * LANES)), load(terms, (n, 3 * LANES))
                    index = first + n, state_group * LANES
                    score = accumulate_terms(load(scores, index), low + high, term_group == 0)
                    store(scores, index, score)


@inline
def accumulate_terms(score: Vector, y: tuple, is_first_group: bool) -> Vector:
    """Return score - sum(y ** 2) of four terms, or y[0] - sum(y[1:] ** 2) for the first group."""
    partial = y[0] if is_first_group else score - y[0] * y[0]
    return partial - fma(y[1], y[1], fma(y[2], y[2], y[3] * y[3]))


@inline
def _project_vectors(
    vectors: np.ndarray, rows: tuple, weights: np.ndarray, group: tuple, start: int, out: np.ndarray
) -> None:
    """Write 2 * `WIDE` columns of [vectors[rows], 1] @ weights[group] to `out`, from `start` on.

    Eight independent accumulators hide the latency of the multiply-adds.
    """
    feature_count = weights.shape[2] - 1
    low = make_four_sums(load_wide(weights, (*group, feature_count, start)))
    high = make_four_sums(load_wide(weights, (*group, feature_count, start + WIDE)))
    for feature in range(feature_count):
        x = gather_four(vectors, rows, feature)
        low = accumulate_four(low, x, load_wide(weights, (*group, feature, start)))
        high = accumulate_four(high, x, load_wide(weights, (*group, feature, start + WIDE)))
    for n in range(4):
        store(out, (n, start), low[n])
        store(out, (n, start + WIDE), high[n])
