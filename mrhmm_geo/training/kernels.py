"""Kernels of training: backpropagation through the decoder, and the assembly of batches.

Each `backward_*` function differentiates one step of `hmm/kernels/beliefs.py`, whose terms it uses:
blocked arrays, runs and tables. `grad_output` is the gradient of the loss with respect to that
step's output, and has the same shape. A *chunk* is `_RUNS_PER_CHUNK` consecutive runs, whose
intermediate values stay in the CPU's cache.

Beliefs are q = softmax(logits), and their gradient `grad_logits` is always taken with respect to
the logits. A gradient g with respect to q becomes

    backward_softmax(q, g) = q * (g - sum_states(q * g))
"""

import threading

import numpy as np

from mrhmm_geo._numba.jit import inline, kernel, no_alloc_kernel
from mrhmm_geo._numba.simd import (
    WIDE,
    Vector,
    accumulate_four,
    fma,
    interleave_high,
    interleave_low,
    load_wide,
    load_wide_quads,
    make_four_sums,
    prefetch,
    round_up,
    select_equal,
    select_even,
    select_odd,
    shift_from_left,
    shift_from_right,
    splat_wide,
    store,
)
from mrhmm_geo.features.kernels import layout
from mrhmm_geo.features.kernels.layout import find_run, load_channel, load_or_zero, store_channel
from mrhmm_geo.hmm.kernels.beliefs import (
    MIN_BELIEF,
    gather_neighbours,
    interpolate_parents,
    multiply_run,
)
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.window import BLOCK_SIDE

ALL_CLASSES = -1
"""The `class_index` for which `copy_crop` copies every pixel."""

_RUNS_PER_CHUNK = 32
"""Runs whose products are summed in registers. More would save stores, but overflow the cache."""

_BLOCK_ROWS = 4 if WIDE == 16 else 2
"""Rows of four sums that fit in the vector registers: AVX-512 has 32 of them, and AVX2 has 16."""

_PREFETCH_ROWS = 6
"""Prefetch distance of `copy_crop` in pixel rows."""


class _ThreadScratch(threading.local):
    """One buffer (channel, lane) for each thread. A step calls about 40 short kernels, so new
    scratch arrays for each would take a tenth of its time, and would miss the CPU's cache."""

    buffer = layout.allocate_blocked(1, WIDE, 0)[0, 0]


_thread_scratch = _ThreadScratch()


def _get_scratch(*shapes: tuple[int, int]) -> list[np.ndarray]:
    """Return an uninitialized array (*shape, lane) for each shape, valid until the next call."""
    size = sum(rows * columns for rows, columns in shapes)
    if len(_thread_scratch.buffer) < size:
        _thread_scratch.buffer = layout.allocate_blocked(1, WIDE, size)[0, 0]
    arrays = []
    end = 0
    for rows, columns in shapes:
        start, end = end, end + rows * columns
        arrays.append(_thread_scratch.buffer[start:end].reshape(rows, columns, WIDE))
    return arrays


def _get_lane_sums_shape(matrix: np.ndarray) -> tuple[int, int]:
    """Return the shape of `matrix` with both axes padded to multiples of four."""
    return round_up(matrix.shape[0], 4), round_up(matrix.shape[1], 4)


def _get_runs(blocked: np.ndarray) -> np.ndarray:
    """Return a view (run, channel, lane) of all rows of a blocked array."""
    return blocked.reshape(-1, *blocked.shape[2:])


def accumulate_outer_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the matrix (i, j) of a[i] * b[j] summed over all blocks, for blocked `a` and `b`.

    This is the gradient of a table whose input is `a` and whose `grad_output` is `b`.
    """
    total = np.empty((a.shape[2], b.shape[2]), np.float32)
    (lane_sums,) = _get_scratch(_get_lane_sums_shape(total))
    _add_outer_products(_get_runs(a), _get_runs(b), True, lane_sums)
    _sum_lanes(lane_sums, total)
    return total


@no_alloc_kernel
def _add_outer_products(a: np.ndarray, b: np.ndarray, is_first: bool, sums: np.ndarray) -> None:
    """Add sum_run a[run, i, lane] * b[run, j, lane] to sums[i, j, lane], in blocks of 4 columns.

    `sums` is cleared beforehand if `is_first`. Its first two axes are padded to multiples of four.
    """
    for i in range(sums.shape[0] if is_first else 0):
        for j in range(sums.shape[1]):
            store(sums, (i, j, 0), splat_wide(0.0))
    for start in range(0, len(a), _RUNS_PER_CHUNK):
        for j in range(0, b.shape[1], 4):
            for i in range(0, a.shape[1], _BLOCK_ROWS):
                row0 = row1 = row2 = row3 = make_four_sums(splat_wide(0.0))
                for run in range(start, min(start + _RUNS_PER_CHUNK, len(a))):
                    x, y = _load_four_channels(a, run, i), _load_four_channels(b, run, j)
                    row0, row1 = accumulate_four(row0, y, x[0]), accumulate_four(row1, y, x[1])
                    if _BLOCK_ROWS == 4:
                        row2 = accumulate_four(row2, y, x[2])
                        row3 = accumulate_four(row3, y, x[3])
                _add_to_row(sums, i, j, row0)
                _add_to_row(sums, i + 1, j, row1)
                if _BLOCK_ROWS == 4:
                    _add_to_row(sums, i + 2, j, row2)
                    _add_to_row(sums, i + 3, j, row3)


@no_alloc_kernel
def _sum_lanes(sums: np.ndarray, out: np.ndarray) -> None:
    """Set out[i, j] = sum_lane sums[i, j, lane]."""
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            total = np.float32(0)
            for lane in range(WIDE):
                total += sums[i, j, lane]
            out[i, j] = total


@inline
def _load_four_channels(runs: np.ndarray, run: int, first: int) -> tuple[Vector, ...]:
    """Load four channels of `runs[run]` from `first` on. The last channel repeats as padding."""
    last = runs.shape[1] - 1
    channels = runs[run]
    return (
        load_channel(channels, first),
        load_channel(channels, min(first + 1, last)),
        load_channel(channels, min(first + 2, last)),
        load_channel(channels, min(first + 3, last)),
    )


@inline
def _add_to_row(sums: np.ndarray, row: int, first: int, values: tuple) -> None:
    for n in range(4):
        store(sums, (row, first + n, 0), load_wide(sums, (row, first + n, 0)) + values[n])


@inline
def _backward_softmax(
    beliefs: np.ndarray, grad_beliefs: np.ndarray, addend: np.ndarray, out: np.ndarray
) -> None:
    """Set out = backward_softmax(beliefs, grad_beliefs) + addend, for runs (state, lane)."""
    mean = splat_wide(0.0)
    for state in range(len(out)):
        mean = fma(load_channel(beliefs, state), load_channel(grad_beliefs, state), mean)
    for state in range(len(out)):
        belief = load_channel(beliefs, state)
        centred = load_channel(grad_beliefs, state) - mean
        store_channel(out, state, fma(belief, centred, load_channel(addend, state)))


def backward_table_product(
    beliefs: np.ndarray, grad_output: np.ndarray, transposed: np.ndarray, grad_logits: np.ndarray
) -> None:
    """Backpropagate through output = beliefs @ table.

    Add backward_softmax(beliefs, grad_output @ transposed) to `grad_logits`. `transposed` is the
    table (output, state), `grad_output` is blocked (output), and the others are blocked (state).
    """
    (scratch,) = _get_scratch((1, transposed.shape[1]))
    _backward_table_product(beliefs, grad_output, transposed, scratch, grad_logits)


@no_alloc_kernel
def _backward_table_product(
    beliefs: np.ndarray,
    grad_output: np.ndarray,
    transposed: np.ndarray,
    scratch: np.ndarray,
    grad_logits: np.ndarray,
) -> None:
    """Do the work of `backward_table_product`, which describes the arguments."""
    for row in range(grad_logits.shape[0]):
        for run in range(grad_logits.shape[1]):
            multiply_run(grad_output[row, run], transposed, scratch[0], False)
            out = grad_logits[row, run]
            _backward_softmax(beliefs[row, run], scratch[0], out, out)


def backward_update(
    beliefs: np.ndarray, grad_output: np.ndarray, transposed: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Backpropagate through the messages between neighbours in `update_beliefs`.

    The round computes new_logits = logits + gather_neighbours(beliefs) @ table. Being a neighbour
    is symmetric, so the backward pass gathers the neighbours of `grad_output`.

    Parameters
    ----------
    beliefs : blocked (state)
        The beliefs before the round.
    grad_output : blocked (state)
        The gradient with respect to new_logits.
    transposed : table (3 * state, state)
        The log-potentials O, H and V, each transposed, stacked.

    Returns
    -------
    grad_logits : blocked (state)
        grad_output + backward_softmax(beliefs, gather_neighbours(grad_output) @ transposed).
    grad_table : (neighbour's state, direction * state)
        The gradient of the log-potentials.
    """
    grad_logits = layout.allocate_like(grad_output, grad_output.shape[2])
    grad_table = np.empty((beliefs.shape[2], len(transposed)), np.float32)
    scratch, gathered, lane_sums = _get_scratch(
        (1, transposed.shape[1]),
        (_RUNS_PER_CHUNK, len(transposed)),
        _get_lane_sums_shape(grad_table),
    )
    _backward_update(
        _get_runs(beliefs), grad_output, transposed, scratch, gathered, grad_logits, lane_sums
    )
    _sum_lanes(lane_sums, grad_table)
    return grad_logits, grad_table


@no_alloc_kernel
def _backward_update(
    beliefs: np.ndarray,
    grad_output: np.ndarray,
    transposed: np.ndarray,
    scratch: np.ndarray,
    gathered: np.ndarray,
    grad_logits: np.ndarray,
    lane_sums: np.ndarray,
) -> None:
    """Write `grad_logits` of `backward_update`, and each lane's part of its `grad_table`.

    `beliefs` is (run, state, lane). `gathered` holds gather_neighbours(grad_output) of one chunk.
    """
    for start in range(0, len(beliefs), _RUNS_PER_CHUNK):
        chunk = beliefs[start : start + _RUNS_PER_CHUNK]
        for n in range(len(chunk)):
            row, run = divmod(start + n, grad_output.shape[1])
            gather_neighbours(grad_output, row, run, gathered[n])
            multiply_run(gathered[n], transposed, scratch[0], False)
            _backward_softmax(chunk[n], scratch[0], grad_output[row, run], grad_logits[row, run])
        _add_outer_products(chunk, gathered, start == 0, lane_sums)


def backward_parent_messages(parent_messages: np.ndarray, grad_output: np.ndarray) -> np.ndarray:
    """Backpropagate through output = log(interpolate_parents(parent_messages) + MIN_BELIEF).

    That is the parents' term in the logits of `update_beliefs`. `grad_output` is blocked (state)
    over the children. `parent_messages` and its returned gradient are blocked (state) over parents.
    """
    grad_prior = layout.allocate_like(grad_output, grad_output.shape[2])
    grad_messages = layout.allocate_like(parent_messages, parent_messages.shape[2])
    (scratch,) = _get_scratch((4, grad_output.shape[2]))
    _backward_parent_messages(parent_messages, grad_output, grad_prior, scratch, grad_messages)
    return grad_messages


@no_alloc_kernel
def _backward_parent_messages(
    parent_messages: np.ndarray,
    grad_output: np.ndarray,
    grad_prior: np.ndarray,
    scratch: np.ndarray,
    grad_messages: np.ndarray,
) -> None:
    """Write `grad_prior` = grad_output / prior, and its transposed interpolation `grad_messages`.

    A parent contributes to 4 x 4 children, with the weights [1, 3, 3, 1] / 4 along each axis.
    """
    for row in range(grad_output.shape[0]):
        for run in range(grad_output.shape[1]):
            out = grad_prior[row, run]
            interpolate_parents(parent_messages, row, run, out)
            for n in range(len(out)):
                prior = load_channel(out, n) + MIN_BELIEF
                store_channel(out, n, load_channel(grad_output[row, run], n) / prior)
    for row in range(grad_messages.shape[0]):
        for run in range(grad_messages.shape[1]):
            # Runs 1 and 2 of `scratch` lie under the parents, and runs 0 and 3 on either side.
            for step in range(4):
                _add_child_rows(grad_prior, row, 2 * run - 1 + step, scratch[step])
            for n in range(grad_messages.shape[2]):
                a, b = load_channel(scratch[1], n), load_channel(scratch[2], n)
                previous, following = load_channel(scratch[0], n), load_channel(scratch[3], n)
                far = select_even(shift_from_left(previous, a), shift_from_left(a, b))
                far += select_odd(shift_from_right(a, b), shift_from_right(b, following))
                near = select_even(a, b) + select_odd(a, b)
                store_channel(grad_messages[row, run], n, fma(near, 3.0, far) * (1 / 16))


@inline
def _add_child_rows(fine: np.ndarray, parent_row: int, run: int, out: np.ndarray) -> None:
    """Sum one run of the four rows of `fine` around `parent_row`, with the weights [1, 3, 3, 1]."""
    a, b = find_run(fine, 2 * parent_row - 1, run), find_run(fine, 2 * parent_row, run)
    c, d = find_run(fine, 2 * parent_row + 1, run), find_run(fine, 2 * parent_row + 2, run)
    for n in range(fine.shape[2]):
        near = load_or_zero(b, n) + load_or_zero(c, n)
        far = load_or_zero(a, n) + load_or_zero(d, n)
        store_channel(out, n, fma(near, 3.0, far))


def backward_child_means(
    beliefs: np.ndarray, grad_output: np.ndarray, grad_logits: np.ndarray
) -> None:
    """Backpropagate through the mean of the `beliefs` of each 2 x 2 children.

    Add backward_softmax(beliefs, the parent's grad_output / 4) to `grad_logits`. All arrays are
    blocked (child state), and `grad_output` covers the blocks of the next coarser level.
    """
    (scratch,) = _get_scratch((1, grad_output.shape[2]))
    _backward_child_means(beliefs, grad_output, scratch, grad_logits)


@no_alloc_kernel
def _backward_child_means(
    beliefs: np.ndarray, grad_output: np.ndarray, scratch: np.ndarray, grad_logits: np.ndarray
) -> None:
    """Do the work of `backward_child_means`, which describes the arguments."""
    for row in range(grad_logits.shape[0]):
        for run in range(grad_logits.shape[1]):
            for n in range(grad_logits.shape[2]):
                grad = load_channel(grad_output[row >> 1, run >> 1], n) * 0.25
                grad = interleave_high(grad, grad) if run & 1 else interleave_low(grad, grad)
                store_channel(scratch[0], n, grad)
            out = grad_logits[row, run]
            _backward_softmax(beliefs[row, run], scratch[0], out, out)


def backward_gaussians(
    vectors: np.ndarray, table: np.ndarray, term_count: int, grad_output: np.ndarray
) -> np.ndarray:
    """Backpropagate through log b(x) = y[0] - sum(y[1:] ** 2), where y = [x, 1] @ table.

    `vectors` is blocked (feature + 1) and `grad_output` is blocked (state). Return the gradient
    (feature + 1, term * state) of `table`.
    """
    grad_table = np.empty((vectors.shape[2], term_count * grad_output.shape[2]), np.float32)
    scratch, grad_terms, lane_sums = _get_scratch(
        (1, table.shape[1]),
        (_RUNS_PER_CHUNK, grad_table.shape[1]),
        _get_lane_sums_shape(grad_table),
    )
    _backward_gaussians(
        _get_runs(vectors), table, _get_runs(grad_output), scratch, grad_terms, lane_sums
    )
    _sum_lanes(lane_sums, grad_table)
    return grad_table


@no_alloc_kernel
def _backward_gaussians(
    vectors: np.ndarray,
    table: np.ndarray,
    grad_output: np.ndarray,
    scratch: np.ndarray,
    grad_terms: np.ndarray,
    lane_sums: np.ndarray,
) -> None:
    """Write each lane's part of the result of `backward_gaussians` to `lane_sums`.

    `vectors` and `grad_output` are (run, channel, lane). `grad_terms` (run, term * state, lane)
    holds grad_output * [1, -2 y[1], -2 y[2], ...] of one chunk.
    """
    state_count = grad_output.shape[1]
    for start in range(0, len(vectors), _RUNS_PER_CHUNK):
        chunk = vectors[start : start + _RUNS_PER_CHUNK]
        for n in range(len(chunk)):
            multiply_run(chunk[n], table, scratch[0], False)
            for state in range(state_count):
                grad = load_channel(grad_output[start + n], state)
                store_channel(grad_terms[n], state, grad)
                for channel in range(state_count + state, grad_terms.shape[1], state_count):
                    term = load_channel(scratch[0], channel)
                    store_channel(grad_terms[n], channel, term * (grad * -2.0))
        _add_outer_products(chunk, grad_terms, start == 0, lane_sums)


@no_alloc_kernel
def copy_crop(
    source: tuple, box: tuple, class_index: int, jitter: np.ndarray, target: tuple, target_x: int
) -> None:
    """Copy the pixels of one class from a window of `source` to `target`, with brightness jitter.

    Parameters
    ----------
    source, target : tuple of pixels (band, y, x), bool valid (y, x) and uint8 labels (y, x)
        The pixels of `target` are float32.
    box : (top, left, bottom, right)
        The window of `source`.
    class_index : int
        Only pixels with this label are copied, or all of them for `ALL_CLASSES`.
    jitter : (4, band)
        Gain, offset, low and high. A value x becomes clip(gain * x + offset, low, high).
    target_x : int
        The window's top-left pixel goes to row 0 and this column of `target`.
    """
    top, left, bottom, right = box
    copy_all = class_index == ALL_CLASSES
    label = np.uint8(class_index)
    for y in range(bottom - top):
        labels = source[2][top + y, left:right]
        next_y = top + y + _PREFETCH_ROWS
        for x in range(left, right + 15, 16):
            prefetch(source[1], (next_y, x))
            prefetch(source[2], (next_y, x))
            for band in range(len(source[0])):
                prefetch(source[0], (band, next_y, x))
        for band in range(len(source[0])):
            values, out = source[0][band, top + y, left:], target[0][band, y, target_x:]
            gain, offset = jitter[0, band], jitter[1, band]
            low, high = jitter[2, band], jitter[3, band]
            for x in range(len(labels)):
                value = min(max(np.float32(values[x]) * gain + offset, low), high)
                # Adding 0 avoids a masked store; see `simd.suppress_masked_store`.
                out[x] = (value if copy_all | (labels[x] == label) else out[x]) + np.float32(0)
        valid = source[1][top + y, left:]
        out_valid, out_labels = target[1][y, target_x:], target[2][y, target_x:]
        for x in range(len(labels)):
            is_copied = copy_all | (labels[x] == label)
            out_valid[x] |= valid[x] & is_copied
            out_labels[x] ^= (out_labels[x] ^ labels[x]) * is_copied  # a select without a branch


@kernel
def jitter_texture(
    pixels: np.ndarray,
    valid: np.ndarray,
    left: int,
    strengths: np.ndarray,
    noise: np.ndarray,
    band_stds: np.ndarray,
) -> None:
    """Sharpen or blur one crop of a batch in place, and add noise to it.

    Parameters
    ----------
    pixels, valid : float32 (band, y, x) and bool (y, x)
        The batch. A pixel on the crop's border or next to nodata gets only the noise.
    left : int
        The crop's first column.
    strengths : float32 (3,)
        The multiple of a pixel's difference from the mean of its four neighbours that is added to
        it, and the multiples of the fine and the coarse noise.
    noise : float32 (y, 2, x)
        The fine and the coarse noise, which all bands share. Its width is the crop's.
    band_stds : float32 (band,)
        The factor on the noise of each band.
    """
    height, width = len(valid), noise.shape[2]
    sharpening, fine_strength, coarse_strength = strengths[0], strengths[1], strengths[2]
    differences = np.zeros((height, width), np.float32)
    for band in range(len(pixels)):
        for y in range(1, height - 1):
            above, below = pixels[band, y - 1, left + 1 :], pixels[band, y + 1, left + 1 :]
            is_above_valid, is_below_valid = valid[y - 1, left + 1 :], valid[y + 1, left + 1 :]
            row, is_row_valid, out = pixels[band, y, left:], valid[y, left:], differences[y, 1:]
            for x in range(width - 2):
                mean = (above[x] + below[x] + row[x] + row[x + 2]) * np.float32(0.25)
                is_valid = is_above_valid[x] & is_below_valid[x]
                is_valid &= is_row_valid[x] & is_row_valid[x + 2]
                difference = row[x + 1] - mean
                out[x] = difference if is_valid else np.float32(0)
        fine_gain, coarse_gain = fine_strength * band_stds[band], coarse_strength * band_stds[band]
        for y in range(height):
            row, out = pixels[band, y, left:], differences[y]
            fine, coarse = noise[y, 0], noise[y, 1]
            for x in range(width):
                row[x] += sharpening * out[x] + fine_gain * fine[x] + coarse_gain * coarse[x]


def count_labels(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Count each class's pixels in each finest block of `labels` (y, x), as blocked (class)."""
    if padding := -labels.shape[1] % (BLOCK_SIDE * WIDE):
        labels = np.pad(labels, ((0, 0), (0, padding)), constant_values=NO_CLASS)
    counts = layout.allocate_blocked(
        len(labels) // BLOCK_SIDE, labels.shape[1] // BLOCK_SIDE, class_count
    )
    _write_label_counts(labels, layout.allocate_blocked(1, WIDE, BLOCK_SIDE**2)[0, 0], counts)
    return counts


@no_alloc_kernel
def _write_label_counts(labels: np.ndarray, block_labels: np.ndarray, counts: np.ndarray) -> None:
    """Write the result of `count_labels` to `counts`. `block_labels` (16, lane) is scratch."""
    for row in range(counts.shape[0]):
        for run in range(counts.shape[1]):
            for y in range(BLOCK_SIDE):
                columns = load_wide_quads(labels, (BLOCK_SIDE * row + y, BLOCK_SIDE * WIDE * run))
                for x in range(BLOCK_SIDE):
                    store_channel(block_labels, BLOCK_SIDE * y + x, columns[x])
            for class_index in range(counts.shape[2]):
                total = splat_wide(0.0)
                for n in range(BLOCK_SIDE**2):
                    total += select_equal(load_channel(block_labels, n), class_index, 1.0, 0.0)
                store_channel(counts[row, run], class_index, total)
