"""Kernels that decode the paper's model: the Markov mesh, and the families of 2 x 2 children.

The paper's transition a_{m,n,l} is the probability of state l, given m above and n to the left.
Here m and n are *groups* of states, and the last group means "no neighbour".

The coarsest level is decoded by loopy belief propagation on a factor graph. Each block has a
variable, its state, and a factor, its transition. The factor joins three variables: the block's
and those above and to the left. Messages are float32 (state or group, y, x), with a border of one
block and with the inner columns padded to a multiple of `LANES`. Each lane computes one block.

| Array at (y, x)   | From            | To                                 | First axis |
|-------------------|-----------------|------------------------------------|------------|
| `to_factor`       | variable (y, x) | factor (y, x)                      | state      |
| `to_factor_below` | variable (y, x) | factor (y + 1, x)                  | group      |
| `to_factor_right` | variable (y, x) | factor (y, x + 1)                  | group      |
| `to_block`        | factor (y, x)   | variable (y, x)                    | state      |
| `to_block_above`  | factor (y, x)   | variable (y - 1, x)                | group      |
| `to_block_left`   | factor (y, x)   | variable (y, x - 1)                | group      |

Finer levels are decoded by beam search in each *family*: the four children of one parent, listed
in raster order as a, b (top) and c, d (bottom). With "-" for no neighbour and p for the parent's
state, the family's score is the sum of the four children's scores and of

    log a_{-,-,a}(p) + log a_{-,a,b}(p) + log a_{a,-,c}(p) + log a_{b,c,d}(p)
"""

import numpy as np

from mrhmm_geo._numba.jit import inline, kernel
from mrhmm_geo._numba.simd import (
    LANES,
    Vector,
    fma,
    load,
    load_scalar,
    maximum,
    splat,
    store,
    suppress_masked_store,
)
from mrhmm_geo.hmm.kernels.gaussians import LOG_ZERO

MIN_MESSAGE = 1e-12
"""Lower limit of a normalized message, so that products of messages do not underflow."""

NO_STATE = -1
"""The state of a block that has no valid pixel, or that the decoder skipped."""


@kernel
def send_variable_messages(
    likelihoods: np.ndarray,
    validity: np.ndarray,
    groups: np.ndarray,
    maximize: bool,
    to_block: np.ndarray,
    to_block_above: np.ndarray,
    to_block_left: np.ndarray,
    to_factor: np.ndarray,
    to_factor_below: np.ndarray,
    to_factor_right: np.ndarray,
) -> None:
    """Compute the messages from variables to factors, which are the last three arguments.

    The message to each of a variable's three factors is b_l(x) times the incoming messages of the
    other two, summed over the states of a group where the factor sees groups, and normalized.

    `likelihoods` (state, y, x) is proportional to b_l(x), `validity` (y, x) is 1 for a valid block
    and 0 otherwise, and `groups` (state,) gives each state's group. With `maximize`, maxima replace
    the sums (max-product). The messages for the group "no neighbour" are not written.
    """
    group_count = len(to_block_above) - 1
    for y in range(1, likelihoods.shape[1] - 1):
        for x in range(1, likelihoods.shape[2] - 1, LANES):
            block_validity = load(validity, (y, x))
            below, right = (y + 1, x), (y, x + 1)
            for group in range(group_count):
                store(to_factor_below, (group, y, x), splat(0.0))
                store(to_factor_right, (group, y, x), splat(0.0))
            for state in range(len(groups)):
                group = groups[state]
                likelihood = load(likelihoods, (state, y, x))
                from_below = load(to_block_above, (group, *below))
                from_below = _mask_message(from_below, load(validity, below))
                from_right = load(to_block_left, (group, *right))
                from_right = _mask_message(from_right, load(validity, right))
                store(to_factor, (state, y, x), likelihood * from_below * from_right)
                local = likelihood * load(to_block, (state, y, x))
                index = group, y, x
                total = _add_product(load(to_factor_below, index), local, from_right, maximize)
                store(to_factor_below, index, total)
                total = _add_product(load(to_factor_right, index), local, from_below, maximize)
                store(to_factor_right, index, total)
            _normalize_message(to_factor, len(groups), y, x, block_validity)
            _normalize_message(to_factor_below, group_count, y, x, block_validity)
            _normalize_message(to_factor_right, group_count, y, x, block_validity)


@kernel
def send_factor_messages(
    transitions: np.ndarray,
    maximize: bool,
    to_factor: np.ndarray,
    to_factor_below: np.ndarray,
    to_factor_right: np.ndarray,
    to_block: np.ndarray,
    to_block_above: np.ndarray,
    to_block_left: np.ndarray,
) -> None:
    """Compute the messages from factors to variables, which are the last three arguments.

    With `transitions` a (m, n, l), and the incoming messages above(m), left(n) and centre(l):

        to_block(l)       = sum_{m,n} a[m, n, l] * above(m) * left(n)
        to_block_above(m) ~ sum_{n,l} a[m, n, l] * left(n) * centre(l)
        to_block_left(n)  ~ sum_{m,l} a[m, n, l] * above(m) * centre(l)

    The last two are normalized. With `maximize`, maxima replace the sums (max-product).
    """
    group_count, _, state_count = transitions.shape
    for y in range(1, to_factor.shape[1] - 1):
        for x in range(1, to_factor.shape[2] - 1, LANES):
            for state in range(state_count):
                store(to_block, (state, y, x), splat(0.0))
            for n in range(group_count):
                store(to_block_left, (n, y, x), splat(0.0))
            for m in range(group_count):
                above = load(to_factor_below, (m, y - 1, x))
                upward = splat(0.0)
                for n in range(group_count):
                    left = load(to_factor_right, (n, y, x - 1))
                    neighbours = above * left
                    marginal = splat(0.0)  # sum_l a[m, n, l] * centre(l)
                    for state in range(state_count):
                        a = load_scalar(transitions, (m, n, state))
                        index = state, y, x
                        total = _add_product(load(to_block, index), neighbours, a, maximize)
                        store(to_block, index, total)
                        marginal = _add_product(marginal, load(to_factor, index), a, maximize)
                    upward = _add_product(upward, marginal, left, maximize)
                    index = n, y, x
                    total = _add_product(load(to_block_left, index), marginal, above, maximize)
                    store(to_block_left, index, total)
                store(to_block_above, (m, y, x), upward)
            _normalize_message(to_block_above, group_count, y, x, splat(1.0))
            _normalize_message(to_block_left, group_count, y, x, splat(1.0))


@inline
def _add_product(total: Vector, a: Vector, b: Vector, maximize: bool) -> Vector:
    """Return total + a * b for sum-product, or max(total, a * b) for max-product."""
    return suppress_masked_store(maximum(total, a * b)) if maximize else fma(a, b, total)


@inline
def _mask_message(message: Vector, validity: Vector) -> Vector:
    """Return `message` where `validity` is 1, and the uninformative message 1 where it is 0."""
    return fma(message, validity, 1.0 - validity)


@inline
def _normalize_message(messages: np.ndarray, count: int, y: int, x: int, weight: Vector) -> None:
    """Normalize `messages[:count]` at (y, x), clip it at `MIN_MESSAGE` and scale it by `weight`."""
    total = splat(1e-37)
    for n in range(count):
        total += load(messages, (n, y, x))
    scale = 1.0 / total
    for n in range(count):
        store(messages, (n, y, x), maximum(load(messages, (n, y, x)) * scale, MIN_MESSAGE) * weight)


@kernel
def select_beams(
    scores: np.ndarray,
    block_valid: np.ndarray,
    state_count: int,
    beam_states: np.ndarray,
    beam_scores: np.ndarray,
    beam_sizes: np.ndarray,
) -> None:
    """Select the *beam* of each block: its states with the highest scores, best first.

    `scores` is (block, at least `state_count`) and `block_valid` is bool (block,). The outputs are
    `beam_states` and `beam_scores` (block, beam width), and `beam_sizes` (block,), which counts the
    entries in use. An empty block gets the single placeholder state `state_count`, with score 0.
    """
    beam_width = beam_states.shape[1]
    for block in range(len(scores)):
        if not block_valid[block]:
            beam_states[block, 0] = state_count
            beam_scores[block, 0] = 0
            beam_sizes[block] = 1
            continue
        size = 0
        for state in range(state_count):
            score = load_scalar(scores, (block, state))
            if score <= LOG_ZERO / 2:  # in training, the labels exclude most states
                continue
            rank = 0
            for other in range(state_count):  # ranking by counting has no branch to mispredict
                other_score = load_scalar(scores, (block, other))
                rank += (other_score > score) | ((other_score == score) & (other < state))
            if rank < beam_width:
                beam_states[block, rank] = state
                beam_scores[block, rank] = score
                size += 1
        if not size:
            beam_states[block, 0] = scores[block, :state_count].argmax()
            beam_scores[block, 0] = scores[block, :state_count].max()
        beam_sizes[block] = max(size, 1)


@kernel
def add_best_family_scores(
    beam_states: np.ndarray,
    groups: np.ndarray,
    beam_scores: np.ndarray,
    beam_sizes: np.ndarray,
    log_transitions: np.ndarray,
    parent_scores: np.ndarray,
) -> None:
    """Add to `parent_scores[parent, p]` the maximum of the family's score over the four beams.

    The beams come from `select_beams`, with the children of each parent in four consecutive rows.
    `groups` is (state + 1,), `log_transitions` is (m, n, state + 1, padded parent state), and
    `parent_scores` is (parent, padded parent state). Each lane computes one parent state.

    Given b and c, the children a and d are independent, so they are maximized separately.
    """
    for parent in range(len(parent_scores)):
        n = 4 * parent
        for p in range(0, parent_scores.shape[1], LANES):
            best = splat(-np.inf)
            for j in range(beam_sizes[n + 1]):
                for k in range(beam_sizes[n + 2]):
                    b, c = beam_states[n + 1, j], beam_states[n + 2, k]
                    a_score = d_score = splat(-np.inf)
                    for i in range(beam_sizes[n]):
                        a = load_scalar(beam_states, (n, i))
                        path = _add_top_left_transitions(log_transitions, a, groups[a], b, c, p)
                        a_score = maximum(a_score, path + load_scalar(beam_scores, (n, i)))
                    for i in range(beam_sizes[n + 3]):
                        d = load_scalar(beam_states, (n + 3, i))
                        path = load(log_transitions, (groups[b], groups[c], d, p))
                        d_score = maximum(d_score, path + load_scalar(beam_scores, (n + 3, i)))
                    bc_score = beam_scores[n + 1, j] + beam_scores[n + 2, k]
                    best = maximum(best, a_score + d_score + bc_score)
            store(parent_scores, (parent, p), load(parent_scores, (parent, p)) + best)


@inline
def _add_top_left_transitions(
    log_transitions: np.ndarray, a: int, a_group: int, b: int, c: int, p: int
) -> Vector:
    """Sum the three log-transitions that involve child a, for the parent states from `p` on."""
    no_neighbour = len(log_transitions) - 1
    return (
        load(log_transitions, (no_neighbour, no_neighbour, a, p))
        + load(log_transitions, (no_neighbour, a_group, b, p))
        + load(log_transitions, (a_group, no_neighbour, c, p))
    )


@kernel
def decode_children(
    beam_states: np.ndarray,
    groups: np.ndarray,
    beam_scores: np.ndarray,
    beam_sizes: np.ndarray,
    log_transitions: np.ndarray,
    parent_states: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write to `out` (4 * parent,) the children's states that maximize each family's score.

    `parent_states` (parent,) holds the decoded state p of each parent. The other arguments are
    those of `add_best_family_scores`.
    """
    no_neighbour = len(log_transitions) - 1
    for parent in range(len(parent_states)):
        n = 4 * parent
        p = parent_states[parent]
        best = -np.inf
        for j in range(beam_sizes[n + 1]):
            for k in range(beam_sizes[n + 2]):
                b, c = beam_states[n + 1, j], beam_states[n + 2, k]
                bc_score = beam_scores[n + 1, j] + beam_scores[n + 2, k]
                if bc_score + beam_scores[n, 0] + beam_scores[n + 3, 0] < best:
                    break  # transitions only lower a score, and the beams are sorted
                a_score, d_score = -np.inf, -np.inf
                best_a, best_d = 0, 0
                for i in range(beam_sizes[n]):
                    a = beam_states[n, i]
                    path = (
                        log_transitions[no_neighbour, groups[a], b, p]
                        + log_transitions[groups[a], no_neighbour, c, p]
                    )
                    path += log_transitions[no_neighbour, no_neighbour, a, p] + beam_scores[n, i]
                    if path > a_score:
                        a_score, best_a = path, a
                for i in range(beam_sizes[n + 3]):
                    d = beam_states[n + 3, i]
                    path = log_transitions[groups[b], groups[c], d, p] + beam_scores[n + 3, i]
                    if path > d_score:
                        d_score, best_d = path, d
                if a_score + bc_score + d_score > best:
                    best = a_score + bc_score + d_score
                    out[n], out[n + 1], out[n + 2], out[n + 3] = best_a, b, c, best_d
