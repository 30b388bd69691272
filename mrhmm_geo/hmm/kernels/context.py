"""Kernels for the 3 x 3 context features, which only the models of release 0.1.0 use.

All arrays are blocked (row, run, channel, lane) and cover the same blocks. Each kernel writes
consecutive channels of `out`, starting at `out_channel`. Blocks beyond the edges count as zeros.
"""

import numpy as np

from mrhmm_geo._numba.jit import inline, no_alloc_kernel
from mrhmm_geo._numba.simd import (
    Vector,
    maximum,
    shift_from_left,
    shift_from_right,
    splat_wide,
    sqrt,
)
from mrhmm_geo.features.kernels.layout import find_run, load_channel, load_or_zero, store_channel


@no_alloc_kernel
def write_local_means(
    blocked: np.ndarray, start: int, stop: int, out: np.ndarray, out_channel: int
) -> None:
    """Write x / w, and then sum_3x3(x) / sum_3x3(w), for the channels x in [start, stop).

    The weight w is the last channel of `blocked`: the fraction of the block that is valid.
    """
    for row in range(out.shape[0]):
        for run in range(out.shape[1]):
            centre = blocked[row, run]
            neighbourhood = _find_neighbourhood(blocked, row, run)
            weight_channel = blocked.shape[2] - 1
            centre_scale = 1.0 / maximum(load_channel(centre, weight_channel), 1e-6)
            sum_scale = 1.0 / maximum(_reduce_3x3(neighbourhood, weight_channel, False), 1e-6)
            for n in range(stop - start):
                centre_mean = load_channel(centre, start + n) * centre_scale
                store_channel(out[row, run], out_channel + n, centre_mean)
                local_mean = _reduce_3x3(neighbourhood, start + n, False) * sum_scale
                store_channel(out[row, run], out_channel + stop - start + n, local_mean)


@no_alloc_kernel
def write_local_maxima(
    blocked: np.ndarray, offset: float, out: np.ndarray, out_channel: int
) -> None:
    """Write max_3x3(x) + offset for every channel x of `blocked`."""
    for row in range(out.shape[0]):
        for run in range(out.shape[1]):
            neighbourhood = _find_neighbourhood(blocked, row, run)
            for n in range(blocked.shape[2]):
                local_maximum = _reduce_3x3(neighbourhood, n, True)
                store_channel(out[row, run], out_channel + n, local_maximum + offset)


@no_alloc_kernel
def write_root_fractions(weights: np.ndarray, out: np.ndarray, out_channel: int) -> None:
    """Write 3 * sqrt(x / sum_channels(x)) for x = `weights`, and then for x = sum_3x3(weights)."""
    count = weights.shape[2]
    for row in range(out.shape[0]):
        for run in range(out.shape[1]):
            neighbourhood = _find_neighbourhood(weights, row, run)
            roots = out[row, run, out_channel:]
            centre_total = local_total = splat_wide(1e-6)
            for n in range(count):
                store_channel(roots, count + n, _reduce_3x3(neighbourhood, n, False))
                centre_total = centre_total + load_channel(weights[row, run], n)
                local_total = local_total + load_channel(roots, count + n)
            for n in range(count):
                centre = load_channel(weights[row, run], n)
                store_channel(roots, n, sqrt(centre * (9.0 / centre_total)))
                local_sum = load_channel(roots, count + n)
                store_channel(roots, count + n, sqrt(local_sum * (9.0 / local_total)))


@inline
def _find_neighbourhood(blocked: np.ndarray, row: int, run: int) -> tuple:
    """Return the results of `find_run` for the 3 x 3 runs around a run, as [run][row]."""
    left = _find_column(blocked, row, run - 1)
    return left, _find_column(blocked, row, run), _find_column(blocked, row, run + 1)


@inline
def _find_column(blocked: np.ndarray, row: int, run: int) -> tuple:
    above = find_run(blocked, row - 1, run)
    return above, find_run(blocked, row, run), find_run(blocked, row + 1, run)


@inline
def _reduce_3x3(neighbourhood: tuple, channel: int, use_maximum: bool) -> Vector:
    """Return the sum, or the maximum, of one channel over the 3 x 3 blocks around each lane."""
    centre = _reduce_column(neighbourhood[1], channel, use_maximum)
    previous = _reduce_column(neighbourhood[0], channel, use_maximum)
    following = _reduce_column(neighbourhood[2], channel, use_maximum)
    left, right = shift_from_left(previous, centre), shift_from_right(centre, following)
    return _reduce_three(left, centre, right, use_maximum)


@inline
def _reduce_column(runs: tuple, channel: int, use_maximum: bool) -> Vector:
    above, centre = load_or_zero(runs[0], channel), load_or_zero(runs[1], channel)
    return _reduce_three(above, centre, load_or_zero(runs[2], channel), use_maximum)


@inline
def _reduce_three(a: Vector, b: Vector, c: Vector, use_maximum: bool) -> Vector:
    return maximum(maximum(a, b), c) if use_maximum else a + b + c
