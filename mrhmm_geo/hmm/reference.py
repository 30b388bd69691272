"""The equations of both models in plain NumPy. The kernels are tested against this module.

Section 2 of Li and Gray's paper states the model. Its equations, in order, are here:

| In the paper                                               | Function                         |
|------------------------------------------------------------|----------------------------------|
| P(s_{i,j} given context) = a_{m,n,l}                       | `compute_mesh_log_probability`   |
| b_s(x), the Gaussian with mean mu_s and covariance Sigma_s | `compute_gaussian_log_densities` |
| P(s, x), a product over the resolutions r                  | `compute_joint_log_probability`  |
| D(k, l), the children of block (k, l)                      | `get_child_indices`              |
| P(s^(r) given s^(r-1)), a product over the parents (k, l)  | `compute_child_log_probability`  |

Section 3 maximizes P(s, x) over the states s (`hmm/paper.py`) and estimates the parameters by
Viterbi training (`training/viterbi.py`). The default model keeps b_s(x), and replaces the rest by
`compute_beliefs` and `compute_class_probabilities`; see docs/model.md.

Lists have one entry for each resolution and start at the finest, whereas the paper's r = 1 is the
coarsest. Arrays are (i, j, ...) over blocks. `s[r][i, j]` is a state, or `NO_STATE` for an empty
block. `log_b[r][i, j, s]` is log b_s(x_{i,j}), up to a term that is the same for every state s.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from mrhmm_geo.hmm.gaussians import Gaussians
from mrhmm_geo.hmm.inference import Level
from mrhmm_geo.hmm.paper import NO_STATE, MeshLevel

Grids = Sequence[np.ndarray]
"""One array (i, j, ...) for each resolution, finest first."""

_NO_NEIGHBOUR = -1
"""The index m or n of a_{m,n,l} where the neighbour is outside the mesh or empty."""


# The paper's model.


def compute_mesh_log_probability(a: np.ndarray, groups: np.ndarray, s: np.ndarray) -> float:
    """Return log P(s) = sum_{i,j} log a_{m,n,l} for the states `s` (i, j) of one Markov mesh.

    Here m = s_{i-1,j}, n = s_{i,j-1} and l = s_{i,j}. The table `a` (m, n, l) is indexed by the
    neighbours' `groups` (state,), which equal their states in a level with few states.
    """
    group = np.where(s == NO_STATE, _NO_NEIGHBOUR, groups[s])
    total = 0.0
    for i, j in np.argwhere(s != NO_STATE):
        m = group[i - 1, j] if i else _NO_NEIGHBOUR
        n = group[i, j - 1] if j else _NO_NEIGHBOUR
        total += np.log(a[m, n, s[i, j]])
    return total


def compute_gaussian_log_densities(mu: np.ndarray, sigma: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return log b_s(x) (..., state) of the vectors `x` (..., n), as the paper writes it:

        b_s(x) = exp(-(x - mu_s)' Sigma_s^-1 (x - mu_s) / 2) / sqrt((2 pi)^n |Sigma_s|)

    `mu` is (state, n) and `sigma` is (state, n, n).
    """
    deviation = x[..., None, :] - mu
    mahalanobis = np.einsum("...sd,sde,...se->...s", deviation, np.linalg.inv(sigma), deviation)
    return -(mahalanobis + x.shape[-1] * np.log(2 * np.pi) + np.linalg.slogdet(sigma)[1]) / 2


def compute_log_densities(gaussians: Gaussians, x: np.ndarray) -> np.ndarray:
    """Return log b_s(x) (..., state) from the factored parameters that a model stores.

    It differs from `compute_gaussian_log_densities` by a term that is the same for every state.
    """
    z = x @ gaussians.whitening[:-1] + gaussians.whitening[-1]
    y = np.tensordot(z, gaussians.weights[:-1], 1) + gaussians.weights[-1]
    return y[..., 0, :] - (y[..., 1:, :] ** 2).sum(axis=-2)


def compute_joint_log_probability(levels: Sequence[MeshLevel], log_b: Grids, s: Grids) -> float:
    """Return log P(s, x) of all resolutions, which form a Markov chain from coarse to fine:

        P(s, x) = P(s^(1), x^(1)) * P(s^(2), x^(2) | s^(1)) * ... * P(s^(R), x^(R) | s^(R-1))

    Each factor is the probability of the resolution's states times b_s(x) of each of its blocks.
    """
    coarsest = levels[-1]
    total = compute_mesh_log_probability(coarsest.transitions[0], coarsest.groups, s[-1])
    for r, level in enumerate(levels[:-1]):
        total += compute_child_log_probability(level, s[r], s[r + 1])
    for level_log_b, states in zip(log_b, s, strict=True):
        i, j = np.nonzero(states != NO_STATE)
        total += level_log_b[i, j, states[i, j]].sum()
    return total


def get_child_indices(row: int, column: int) -> tuple[slice, slice]:
    """Return D(k, l) = {2k, 2k + 1} x {2l, 2l + 1} for the parent (k, l) = (row, column)."""
    return slice(2 * row, 2 * row + 2), slice(2 * column, 2 * column + 2)


def compute_child_log_probability(level: MeshLevel, s: np.ndarray, parents: np.ndarray) -> float:
    """Return the log-probability of one resolution's states `s`, given those of their `parents`:

        P(s^(r) | s^(r-1)) = prod_{k,l} P(s^(r)_{i,j}; (i, j) in D(k, l) | s^(r-1)_{k,l})

    Each factor is a mesh of 2 x 2 blocks with the transitions a_{m,n,l}(p) of the parent's state p.
    """
    total = 0.0
    for (row, column), p in np.ndenumerate(parents):
        children = s[get_child_indices(row, column)]
        total += compute_mesh_log_probability(level.transitions[p], level.groups, children)
    return total


def sample_model(
    levels: Sequence[MeshLevel], shape: tuple[int, int], rng: np.random.Generator
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Draw states (i, j) and feature vectors (i, j, feature) of each resolution from P(s, x).

    `shape` counts the blocks of the coarsest resolution. The `levels` must not be tempered. Tests
    use the result as ground truth.
    """
    states = [_sample_meshes(levels[-1], np.zeros(shape, np.int64), max(shape), rng)]
    for level in levels[-2::-1]:
        parents = states[0].repeat(2, axis=0).repeat(2, axis=1)
        states.insert(0, _sample_meshes(level, parents, 2, rng))
    vectors = []
    for level, s in zip(levels, states, strict=True):
        mu, sigma = level.gaussians.compute_moments()
        noise = rng.standard_normal((*s.shape, mu.shape[1], 1))
        vectors.append(mu[s] + (np.linalg.cholesky(sigma)[s] @ noise)[..., 0])
    return states, vectors


def _sample_meshes(
    level: MeshLevel, parents: np.ndarray, side: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw independent meshes of `side` x `side` blocks, one anti-diagonal at a time.

    `parents` (i, j) holds the state of each block's parent.
    """
    s = np.zeros_like(parents)
    y, x = np.indices(parents.shape) % side
    for diagonal in range(2 * side - 1):
        i, j = np.nonzero(y + x == diagonal)
        m = np.where(i % side, level.groups[s[i - 1, j]], _NO_NEIGHBOUR)
        n = np.where(j % side, level.groups[s[i, j - 1]], _NO_NEIGHBOUR)
        cumulative = level.transitions[parents[i, j], m, n].cumsum(axis=1)[:, :-1]
        s[i, j] = (rng.random((len(i), 1)) > cumulative).sum(axis=1)
    return s


# The default model.


def compute_beliefs(levels: Sequence[Level], log_b: Grids, block_valid: Grids) -> list[np.ndarray]:
    """Return the beliefs q[r][i, j, s], which are 0 where `block_valid[r][i, j]` is false.

    With `~` for "proportional to", the upward pass computes, from fine to coarse,

        u(l) ~ b_l(x) * exp(sum_c mean_children(u)(c) * K[c, l])

    The downward pass starts from q = u, multiplies it by sum_p interpolated_parents(q)(p) P(l | p),
    and in each round of messages multiplies it by

        exp(sum_m q(m) O[m, l] + (q_left + q_right)(m) H[m, l] + (q_above + q_below)(m) V[m, l])

    The messages of the first round are computed from u, without the parents' factor.
    """
    logits = list(log_b)
    u: list[np.ndarray] = []
    for r, level in enumerate(levels):
        if r:
            logits[r] = logits[r] + _compute_child_means(u[-1]) @ level.children
        u.append(softmax(logits[r], axis=-1) * block_valid[r][..., None])
    q = list(u)
    for r, level in reversed(list(enumerate(levels))):
        if r + 1 < len(levels):
            logits[r] = logits[r] + np.log(_interpolate_parents(q[r + 1]) @ level.prior + 1e-30)
        for centre, horizontal, vertical in level.neighbours:  # O, H and V of each round
            bordered = np.pad(q[r], ((1, 1), (1, 1), (0, 0)))
            logits[r] = logits[r] + q[r] @ centre
            logits[r] += (bordered[1:-1, :-2] + bordered[1:-1, 2:]) @ horizontal
            logits[r] += (bordered[:-2, 1:-1] + bordered[2:, 1:-1]) @ vertical
            q[r] = softmax(logits[r], axis=-1) * block_valid[r][..., None]
    return q


def compute_class_probabilities(
    levels: Sequence[Level], q: Grids, thresholds: Sequence[float]
) -> np.ndarray:
    """Return the class probabilities (i, j, class) of the finest blocks, decoded progressively.

    A block inherits the probabilities that are interpolated between its parents. It is refined to
    q @ composition only if its parent was refined and no inherited value reaches `thresholds[r]`.
    """
    probabilities = q[-1] @ levels[-1].composition
    is_refined = q[-1].any(axis=-1)
    for r in reversed(range(len(levels) - 1)):
        probabilities = _interpolate_parents(probabilities) * q[r].any(axis=-1, keepdims=True)
        is_uncertain = probabilities.max(axis=-1) < thresholds[r]
        is_refined = is_refined.repeat(2, 0).repeat(2, 1) & is_uncertain
        probabilities[is_refined] = q[r][is_refined] @ levels[r].composition
    return probabilities


def _compute_child_means(grid: np.ndarray) -> np.ndarray:
    return (grid[::2, ::2] + grid[::2, 1::2] + grid[1::2, ::2] + grid[1::2, 1::2]) / 4


def _interpolate_parents(grid: np.ndarray) -> np.ndarray:
    """Interpolate `grid` bilinearly at its children's centres, with zeros beyond the edges."""

    def compute_weights(parent_count: int) -> np.ndarray:
        centres = np.arange(2 * parent_count) / 2 - 0.25
        return np.maximum(1 - np.abs(centres[:, None] - np.arange(parent_count)), 0)

    row_weights, column_weights = compute_weights(grid.shape[0]), compute_weights(grid.shape[1])
    return np.einsum("vi,uj,ijs->vus", row_weights, column_weights, grid, optimize=True)
