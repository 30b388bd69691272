"""Kernels of the default model's belief propagation. `hmm/reference.py` has the plain equations.

A block's *belief* is a probability distribution over the states of its level. The upward pass
computes u from the block's feature vector x and the mean belief of its four children:

    u(l) ~ b_l(x) * exp(sum_c mean_children(u)(c) * K[c, l])

The downward pass multiplies in the messages of the parents and of the neighbours:

    q(l) ~ u(l) * sum_p interpolated_parents(q)(p) * P(l | p)
         * exp(sum_m u(m) O[m, l] + (u_left + u_right)(m) H[m, l] + (u_above + u_below)(m) V[m, l])

Here `~` means "proportional to". Arrays over blocks are blocked arrays (row, run, channel, lane),
as `features/kernels/layout.py` defines them, and "blocked (state)" names what the channels are. A
*table* is a matrix from `to_table`. `scratch` is an array from `allocate_workspace`.
"""

import numpy as np

from mrhmm_geo._numba.jit import inline, no_alloc_kernel
from mrhmm_geo._numba.simd import (
    WIDE,
    Vector,
    accumulate_four,
    compute_fast_exp,
    fma,
    interleave_high,
    interleave_low,
    load_four,
    load_wide,
    make_four_sums,
    maximum,
    prefetch,
    round_up,
    select_greater,
    shift_from_left,
    shift_from_right,
    splat_wide,
    store,
    suppress_masked_store,
)
from mrhmm_geo.features.kernels import layout
from mrhmm_geo.features.kernels.extraction import (
    TILE_WIDTH,
    CacheTile,
    compute_tile_vectors,
    load_cache_tile,
)
from mrhmm_geo.features.kernels.layout import (
    compute_child_means,
    find_run,
    load_channel,
    load_or_zero,
    store_channel,
)
from mrhmm_geo.window import ALIGNMENT, BLOCK_SIDE

MIN_BELIEF = 1e-12
"""Added to each belief and each parent message, so that their products never become subnormal."""

_PREFETCH_RUNS = 2
"""Prefetch distance in runs. It must cover the memory latency without evicting data in use."""

NO_LEVEL = layout.allocate_blocked(0, 0, 0)
"""Stands for the blocked array of a level that does not exist, since kernels cannot take None."""


def to_table(matrix: np.ndarray) -> np.ndarray:
    """Convert `matrix` (input, output) to float32, and pad its outputs to a multiple of eight."""
    table = np.zeros((len(matrix), round_up(matrix.shape[1], 8)), np.float32)
    table[:, : matrix.shape[1]] = matrix
    return table


def allocate_workspace(*channel_counts: int) -> np.ndarray:
    """Allocate four scratch runs (4, max(channel_counts), lane)."""
    return layout.allocate_blocked(1, 4 * WIDE, max(channel_counts))[0]


def multiply_by_table(blocked: np.ndarray, table: np.ndarray, output_count: int) -> np.ndarray:
    """Return blocked (output): the channels of each block of `blocked` times `table`."""
    out = layout.allocate_like(blocked, output_count)
    _write_table_product(blocked, table, allocate_workspace(table.shape[1]), out)
    return out


@no_alloc_kernel
def _write_table_product(
    blocked: np.ndarray, table: np.ndarray, scratch: np.ndarray, out: np.ndarray
) -> None:
    """Write the result of `multiply_by_table` to `out`."""
    for row in range(out.shape[0]):
        for run in range(out.shape[1]):
            _multiply_and_trim(blocked[row, run], table, scratch[0], out[row, run])


@inline
def multiply_run(x: np.ndarray, table: np.ndarray, out: np.ndarray, accumulate: bool) -> None:
    """Set out[j] = sum_i x[i] * table[i, j], or add that to out[j] if `accumulate` is true.

    `x` and `out` are runs (channel, lane), and `out` must hold the padded outputs of the table too.
    Eight independent accumulators hide the latency of the multiply-adds.
    """
    for j in range(0, table.shape[1], 8):
        low = high = make_four_sums(splat_wide(0.0))
        for i in range(len(table)):
            low = accumulate_four(low, load_four(table, i, j), load_channel(x, i))
            high = accumulate_four(high, load_four(table, i, j + 4), load_channel(x, i))
        for n in range(4):
            store_channel(out, j + n, low[n] + load_channel(out, j + n) if accumulate else low[n])
            k = j + 4 + n
            store_channel(out, k, high[n] + load_channel(out, k) if accumulate else high[n])


@inline
def _multiply_and_trim(
    x: np.ndarray, table: np.ndarray, product: np.ndarray, out: np.ndarray
) -> None:
    """Apply `multiply_run` for an `out` without padding, by way of the scratch run `product`."""
    multiply_run(x, table, product, False)
    for channel in range(len(out)):
        store_channel(out, channel, load_channel(product, channel))


@inline
def _normalize_beliefs(unnormalized: np.ndarray, total: Vector, out: np.ndarray) -> None:
    """Set out = unnormalized / total + MIN_BELIEF, or 0 for an empty block, whose total is 0."""
    scale = select_greater(total, 0.0, 1.0 / total, 0.0)
    offset = select_greater(total, 0.0, MIN_BELIEF, 0.0)
    for state in range(len(out)):
        store_channel(out, state, fma(load_channel(unnormalized, state), scale, offset))


# The upward pass.


def compute_upward_beliefs(
    vectors: np.ndarray,
    gaussian_table: np.ndarray,
    term_count: int,
    child_beliefs: np.ndarray,
    child_table: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write one level's upward beliefs u = softmax(log b(x) + mean_children(u) @ K) to `out`.

    Parameters
    ----------
    vectors : blocked (feature + 1)
        The feature vectors x. The last channel is 1 for a valid block and 0 for an empty one.
    gaussian_table : table (feature + 1, term * state)
        Gives y = [x, 1] @ gaussian_table, from which log b(x) = y[0] - sum(y[1:] ** 2) over terms.
    term_count : int
        Terms for each state.
    child_beliefs : blocked (child state)
        The upward beliefs of the next finer level, or `NO_LEVEL` at the finest.
    child_table : table (child state, state)
        The log-potentials K.
    out : blocked (state)
        Receives the beliefs, which are 0 for empty blocks.
    """
    scratch = allocate_workspace(gaussian_table.shape[1], len(child_table))
    _write_upward_beliefs(
        vectors, gaussian_table, term_count, child_beliefs, child_table, scratch, out
    )


@no_alloc_kernel
def _write_upward_beliefs(
    vectors: np.ndarray,
    gaussian_table: np.ndarray,
    term_count: int,
    child_beliefs: np.ndarray,
    child_table: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """Do the work of `compute_upward_beliefs`, which describes the arguments."""
    scores, child_means = scratch[0], scratch[1]
    state_count = out.shape[2]
    for row in range(out.shape[0]):
        for run in range(out.shape[1]):
            multiply_run(vectors[row, run], gaussian_table, scores, False)
            if len(child_beliefs):  # the children's message is added to the linear terms y[0]
                compute_child_means(child_beliefs, row, run, child_means)
                multiply_run(child_means, child_table, scores, True)
            max_score = splat_wide(-np.inf)
            for state in range(state_count):
                score = load_channel(scores, state)
                for term in range(1, term_count):
                    projection = load_channel(scores, term * state_count + state)
                    score = fma(projection * -1.0, projection, score)
                store_channel(scores, state, score)
                max_score = maximum(max_score, score)
            total = splat_wide(0.0)
            for state in range(state_count):
                unnormalized = compute_fast_exp(load_channel(scores, state) - max_score)
                store_channel(scores, state, unnormalized)
                total += unnormalized
            validity = load_channel(vectors[row, run], vectors.shape[2] - 1)
            _normalize_beliefs(scores, total * validity, out[row, run])


@no_alloc_kernel
def run_fused_upward_pass(
    pixels: np.ndarray,
    valid: np.ndarray,
    first_row: int,
    tile: CacheTile,
    luminance: np.ndarray,
    scaling: tuple,
    level_count: int,
    tables: tuple,
    scratch: np.ndarray,
    upward: tuple,
) -> None:
    """Compute the features and the upward beliefs of all levels, one cache tile at a time.

    Parameters
    ----------
    pixels, valid : (band, y, x) and bool (y, x)
        The window of imagery.
    first_row : int
        The pixel row at which `upward` starts.
    tile, luminance, scaling, level_count
        As for `compute_tile_vectors`.
    tables : tuple of (gaussian_table, term_count, child_table)
        For each level, as for `compute_upward_beliefs`.
    scratch : array
        Has as many channels as the widest Gaussian table has outputs.
    upward : tuple of blocked (state)
        Receives each level's beliefs. Entries of both tuples beyond `level_count` are ignored.
    """
    for top in range(0, len(upward[0]) * BLOCK_SIDE, ALIGNMENT):
        for left in range(0, valid.shape[1], TILE_WIDTH):
            valid_count = load_cache_tile(pixels, valid, first_row + top, left, tile)
            if valid_count:
                all_valid = valid_count == ALIGNMENT * TILE_WIDTH
                compute_tile_vectors(tile, all_valid, level_count, luminance, scaling)
            child_beliefs = upward[0][:0, :0]  # no rows, with the same numba type as `out`
            for level in range(level_count):
                row_count = ALIGNMENT // BLOCK_SIDE >> level
                run_count = TILE_WIDTH // BLOCK_SIDE // WIDE >> level
                row = top // ALIGNMENT * row_count
                run = left // TILE_WIDTH * run_count
                out = upward[level][row : row + row_count, run : run + run_count]
                gaussian_table, term_count, child_table = tables[level]
                if valid_count:
                    vectors = tile.vectors[level]
                    _write_upward_beliefs(
                        vectors,
                        gaussian_table,
                        term_count,
                        child_beliefs,
                        child_table,
                        scratch,
                        out,
                    )
                else:
                    out[:] = 0
                child_beliefs = out


# The downward pass.


def update_beliefs(
    beliefs: np.ndarray, parent_messages: np.ndarray, table: np.ndarray
) -> np.ndarray:
    """Return the beliefs q, as blocked (state), after one round of mean-field messages.

    Parameters
    ----------
    beliefs : blocked (state)
        The beliefs u before the round.
    parent_messages : blocked (state) over the blocks of the next coarser level
        sum_p q(p) P(l | p) of each parent, or `NO_LEVEL` for a round without parents.
    table : table (3 * state, state)
        The log-potentials O, H and V, stacked.
    """
    out = layout.allocate_like(beliefs, beliefs.shape[2])
    _write_updated_beliefs(beliefs, parent_messages, table, allocate_workspace(*table.shape), out)
    return out


@no_alloc_kernel
def _write_updated_beliefs(
    beliefs: np.ndarray,
    parent_messages: np.ndarray,
    table: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the result of `update_beliefs` to `out`."""
    for row in range(out.shape[0]):
        for run in range(out.shape[1]):
            _update_run(beliefs, parent_messages, table, row, run, scratch, out[row, run])


@inline
def _update_run(
    beliefs: np.ndarray,
    parent_messages: np.ndarray,
    table: np.ndarray,
    row: int,
    run: int,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write `update_beliefs(...)[row, run]` to `out` (state, lane). `scratch[3]` is not used."""
    scores, gathered, priors = scratch[0], scratch[1], scratch[2]
    state_count = len(out)
    gather_neighbours(beliefs, row, run, gathered)
    multiply_run(gathered, table, scores, False)
    # The first `state_count` channels of `gathered` are u. They become u times the prior.
    if len(parent_messages):
        interpolate_parents(parent_messages, row, run, priors)
        for state in range(state_count):
            product = load_channel(gathered, state) * (load_channel(priors, state) + MIN_BELIEF)
            store_channel(gathered, state, product)
    max_score = splat_wide(-np.inf)
    for state in range(state_count):
        max_score = maximum(max_score, load_channel(scores, state))
    total = splat_wide(0.0)
    for state in range(state_count):
        message = compute_fast_exp(load_channel(scores, state) - max_score)
        unnormalized = message * load_channel(gathered, state)
        store_channel(scores, state, unnormalized)
        total += unnormalized
    _normalize_beliefs(scores, total, out)


@inline
def gather_neighbours(blocked: np.ndarray, row: int, run: int, out: np.ndarray) -> None:
    """Write [centre, left + right, above + below] of a run to `out` (3 * channel, lane)."""
    channel_count = blocked.shape[2]
    current = blocked[row, run]
    previous, following = find_run(blocked, row, run - 1), find_run(blocked, row, run + 1)
    above, below = find_run(blocked, row - 1, run), find_run(blocked, row + 1, run)
    for n in range(channel_count):
        centre = load_channel(current, n)
        store_channel(out, n, centre)
        left = shift_from_left(load_or_zero(previous, n), centre)
        right = shift_from_right(centre, load_or_zero(following, n))
        store_channel(out, channel_count + n, left + right)
        store_channel(out, 2 * channel_count + n, load_or_zero(above, n) + load_or_zero(below, n))


@inline
def interpolate_parents(coarse: np.ndarray, row: int, run: int, out: np.ndarray) -> None:
    """Interpolate the blocked array `coarse` bilinearly at the centres of a run of children.

    `row` and `run` index the finer level, and `out` is (channel, lane). Along each axis, a child's
    parent has the weight 3/4, and the parent's neighbour on the child's side has 1/4.
    """
    near_row, near_run = row >> 1, run >> 1
    far_row = near_row + 2 * (row & 1) - 1
    far_run = near_run + 2 * (run & 1) - 1
    parents, vertical = coarse[near_row, near_run], find_run(coarse, far_row, near_run)
    horizontal, diagonal = find_run(coarse, near_row, far_run), find_run(coarse, far_row, far_run)
    for n in range(coarse.shape[2]):
        near = fma(load_channel(parents, n), 3.0, load_or_zero(vertical, n))
        far = fma(load_or_zero(horizontal, n), 3.0, load_or_zero(diagonal, n))
        # The values at each parent's left and right child. A run of children covers half of the
        # parents' lanes, so only the end of `far` that borders that half is used.
        left = fma(near, 3.0, shift_from_left(far, near))
        right = fma(near, 3.0, shift_from_right(near, far))
        children = interleave_high(left, right) if run & 1 else interleave_low(left, right)
        store_channel(out, n, children * (1 / 16))


def update_selected_blocks(
    beliefs: np.ndarray,
    parent_messages: np.ndarray,
    tables: tuple,
    selected: np.ndarray,
    probabilities: np.ndarray,
    child_messages: np.ndarray,
) -> None:
    """Run a level's last round of messages where it is needed, and store what follows from it.

    The new beliefs q, which are those of `update_beliefs`, are not stored themselves.

    Parameters
    ----------
    beliefs, parent_messages
        As for `update_beliefs`.
    tables : tuple of three tables
        The round's log-potentials (3 * state, state), the composition (state, class), and the
        children's prior (state, child state).
    selected : bool (row, run * lane)
        The blocks to refine.
    probabilities : blocked (class)
        The `selected` blocks are overwritten with q @ composition.
    child_messages : blocked (child state), or `NO_LEVEL` if no finer level needs them
        The `selected` blocks and their eight neighbours are overwritten with q @ prior.
    """
    needed = selected
    if len(child_messages):  # children interpolate between their parent and its neighbours
        bordered = np.pad(selected, 1)
        dilated_rows = bordered[:-2] | bordered[1:-1] | bordered[2:]
        needed = dilated_rows[:, :-2] | dilated_rows[:, 1:-1] | dilated_rows[:, 2:]
    # Test eight lanes at a time, because NumPy is slow to reduce a short last axis.
    words = needed.view(np.uint64)
    is_run_needed = np.logical_or.reduce([words[:, n :: WIDE // 8] for n in range(WIDE // 8)])
    scratch = allocate_workspace(*(size for table in tables for size in table.shape))
    _update_selected_runs(
        beliefs,
        parent_messages,
        tables,
        np.argwhere(is_run_needed).copy(),
        selected.view(np.uint8),
        scratch,
        probabilities,
        child_messages,
    )


@no_alloc_kernel
def _update_selected_runs(
    beliefs: np.ndarray,
    parent_messages: np.ndarray,
    tables: tuple,
    runs: np.ndarray,
    selected: np.ndarray,
    scratch: np.ndarray,
    probabilities: np.ndarray,
    child_messages: np.ndarray,
) -> None:
    """Do the work of `update_selected_blocks` for each (row, run) in `runs` (n, 2)."""
    updated = scratch[3, : beliefs.shape[2]]
    for n in range(len(runs)):
        row, run = runs[n]
        # The hardware prefetcher cannot predict which runs are skipped.
        next_row, next_run = runs[min(n + _PREFETCH_RUNS, len(runs) - 1)]
        _prefetch_run(beliefs, next_row + 1, next_run)
        _prefetch_run(probabilities, next_row, next_run)
        _update_run(beliefs, parent_messages, tables[0], row, run, scratch, updated)
        multiply_run(updated, tables[1], scratch[0], False)
        is_selected = load_wide(selected, (row, run * WIDE))
        out = probabilities[row, run]
        for class_index in range(len(out)):
            refined = load_channel(scratch[0], class_index)
            merged = select_greater(is_selected, 0.0, refined, load_channel(out, class_index))
            store_channel(out, class_index, suppress_masked_store(merged))
        if len(child_messages):
            _multiply_and_trim(updated, tables[2], scratch[0], child_messages[row, run])


@inline
def _prefetch_run(blocked: np.ndarray, row: int, run: int) -> None:
    for channel in range(blocked.shape[2]):
        prefetch(blocked, (row, run, channel, 0))


def inherit_probabilities(
    parent_probabilities: np.ndarray,
    parent_refined: np.ndarray,
    beliefs: np.ndarray,
    threshold: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate class probabilities at the next finer level, and select the blocks to refine.

    Parameters
    ----------
    parent_probabilities : blocked (class)
        The class probabilities of the coarser level.
    parent_refined : bool (row, run * lane)
        The blocks of the coarser level that were refined.
    beliefs : blocked (state)
        Any beliefs of the finer level. They only identify its empty blocks.
    threshold : float
        The class probability at which a block needs no refinement.

    Returns
    -------
    probabilities : blocked (class)
        The interpolated probabilities, which are 0 for empty blocks.
    needs_refinement : bool (row, run * lane)
        True for a valid block whose parent was refined and whose classes are all below `threshold`.
    """
    probabilities = layout.allocate_like(beliefs, parent_probabilities.shape[2])
    needs_refinement = np.empty((len(beliefs), beliefs.shape[1] * WIDE), np.bool_)
    _write_inherited(
        parent_probabilities,
        parent_refined.view(np.uint8),
        beliefs,
        threshold,
        probabilities,
        needs_refinement.view(np.uint8),
    )
    return probabilities, needs_refinement


@no_alloc_kernel
def _write_inherited(
    parent_probabilities: np.ndarray,
    parent_refined: np.ndarray,
    beliefs: np.ndarray,
    threshold: float,
    probabilities: np.ndarray,
    needs_refinement: np.ndarray,
) -> None:
    """Write the results of `inherit_probabilities` to the last two arguments. Masks are uint8."""
    for row in range(probabilities.shape[0]):
        for run in range(probabilities.shape[1]):
            validity = select_greater(load_channel(beliefs[row, run], 0), 0.0, 1.0, 0.0)
            max_probability = splat_wide(0.0)
            interpolate_parents(parent_probabilities, row, run, probabilities[row, run])
            for class_index in range(probabilities.shape[2]):
                probability = load_channel(probabilities[row, run], class_index) * validity
                store_channel(probabilities[row, run], class_index, probability)
                max_probability = maximum(max_probability, probability)
            mask = load_wide(parent_refined, (row >> 1, (run >> 1) * WIDE))
            mask = interleave_high(mask, mask) if run & 1 else interleave_low(mask, mask)
            mask = select_greater(threshold, max_probability, mask * validity, 0.0)
            store(needs_refinement, (row, run * WIDE), mask)
