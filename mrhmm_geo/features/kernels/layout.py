"""The blocked layout, in which the kernels store several float32 values for each block of a level.

A *blocked array* has the axes (row, run, channel, lane). A *run* is `WIDE` consecutive blocks of a
row, one in each SIMD lane, so block (row, column) is at [row, column // WIDE, :, column % WIDE] and
its arithmetic does not depend on its position. A *channel* is one value of every block, such as a
feature or the belief in a state. An *empty* block has no valid pixel, and is zero in all channels.
Empty blocks also pad the last run of a row.

Modules outside the kernels import the two padding functions of `simd` from here.
"""

import numpy as np

from mrhmm_geo._numba import buffers
from mrhmm_geo._numba.jit import inline, no_alloc_kernel
from mrhmm_geo._numba.simd import (
    WIDE,
    Vector,
    load_wide,
    pad_last_axis,  # noqa: F401
    round_up,
    select_even,
    select_greater,
    select_odd,
    store,
)


def allocate_blocked(rows: int, columns: int, channel_count: int) -> np.ndarray:
    """Allocate an uninitialized blocked array for `rows` x `columns` blocks."""
    return buffers.allocate_array(
        (rows, round_up(columns, WIDE) // WIDE, channel_count, WIDE), np.float32
    )


def allocate_like(blocked: np.ndarray, channel_count: int) -> np.ndarray:
    """Allocate an uninitialized blocked array for the same blocks as `blocked`."""
    return buffers.allocate_array((*blocked.shape[:2], channel_count, WIDE), np.float32)


def from_grid(grid: np.ndarray) -> np.ndarray:
    """Convert an array (row, column, channel) to the blocked layout."""
    rows, columns, channel_count = grid.shape
    blocked = allocate_blocked(rows, columns, channel_count)
    padded_grid = np.pad(grid, ((0, 0), (0, -columns % WIDE), (0, 0)))
    blocked[:] = padded_grid.reshape(rows, -1, WIDE, channel_count).swapaxes(2, 3)
    return blocked


def to_grid(blocked: np.ndarray, columns: int) -> np.ndarray:
    """Convert a blocked array to (row, column, channel), and keep its first `columns` columns."""
    return blocked.swapaxes(2, 3).reshape(len(blocked), -1, blocked.shape[2])[:, :columns]


def gather_blocks(blocked: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the values (n, channel) of the blocks at `rows` (n,) and `columns` (n,)."""
    return blocked[rows, columns // WIDE, :, columns % WIDE]


def downsample_blocked(blocked: np.ndarray) -> np.ndarray:
    """Return the blocked array of the next coarser level: the mean of each 2 x 2 children."""
    rows, run_count, channel_count, _ = blocked.shape
    coarse = allocate_blocked(rows // 2, run_count * WIDE // 2, channel_count)
    write_child_means(blocked, coarse)
    return coarse


@inline
def load_channel(run: np.ndarray, channel: int) -> Vector:
    """Load one channel of `run` (channel, lane)."""
    return load_wide(run, (channel, 0))


@inline
def store_channel(run: np.ndarray, channel: int, value: Vector) -> None:
    """Store `value` in one channel of `run` (channel, lane)."""
    store(run, (channel, 0), value)


@inline
def find_run(blocked: np.ndarray, row: int, run: int) -> tuple[np.ndarray, bool]:
    """Return `blocked[row, run]` and True, or `blocked[0, 0]` and False if it is out of bounds."""
    in_bounds = (0 <= row < blocked.shape[0]) & (0 <= run < blocked.shape[1])
    return blocked[np.uint64(row * in_bounds), np.uint64(run * in_bounds)], in_bounds


@inline
def load_or_zero(lookup: tuple[np.ndarray, bool], channel: int) -> Vector:
    """Load one channel of a result of `find_run`. Blocks out of bounds count as empty."""
    return select_greater(np.float32(lookup[1]), 0.0, load_channel(lookup[0], channel), 0.0)


@inline
def compute_child_means(fine: np.ndarray, row: int, run: int, out: np.ndarray) -> None:
    """Write to `out` (channel, lane) the mean of the 2 x 2 children of each block in a run.

    `row` and `run` index the level that is one coarser than the blocked array `fine`.
    """
    top_left = fine[2 * row, 2 * run]
    bottom_left = fine[2 * row + 1, 2 * run]
    top_right = find_run(fine, 2 * row, 2 * run + 1)
    bottom_right = find_run(fine, 2 * row + 1, 2 * run + 1)
    for channel in range(fine.shape[2]):
        left = load_channel(top_left, channel) + load_channel(bottom_left, channel)
        right = load_or_zero(top_right, channel) + load_or_zero(bottom_right, channel)
        store_channel(out, channel, (select_even(left, right) + select_odd(left, right)) * 0.25)


@no_alloc_kernel
def write_child_means(fine: np.ndarray, coarse: np.ndarray) -> None:
    """Set coarse[i, j] to the mean of fine[2i : 2i + 2, 2j : 2j + 2]. Both arrays are blocked."""
    for row in range(coarse.shape[0]):
        for run in range(coarse.shape[1]):
            compute_child_means(fine, row, run, coarse[row, run])
