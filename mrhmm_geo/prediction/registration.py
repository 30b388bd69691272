"""Detecting a previous map that is displaced from the imagery by more than the tolerance.

Its narrow objects would otherwise be kept at their old position. Each tile counts the sampled
pixels at which the model contradicts the previous map, for a few *probes*: shifts of that map.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np

from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.window import Window

_SAMPLE_STRIDE = 7
"""The distance between sampled pixels. It shares no factor with the side of a block."""

_OUTER_DISTANCES = 2, 6, 24
"""Pixels beyond the tolerance at which the map is probed. A larger shift shows at the last one."""

_MAX_MISMATCH_RATIO = 0.9
"""A probe must leave less than this fraction of the unshifted map's mismatches. A higher value
detects a shift under more noise, but also the parallax of buildings and trees."""

_MIN_MISMATCH_COUNT = 200
"""With fewer sampled mismatches, the ratio is too noisy."""


def list_probes(tolerance: int) -> np.ndarray:
    """Return the shifts (probe, 2) in rows and columns. The first is no shift."""
    directions = [direction for direction in product((-1, 0, 1), repeat=2) if any(direction)]
    distances = tolerance, *(tolerance + distance for distance in _OUTER_DISTANCES)
    return np.concatenate([[(0, 0)], *(np.multiply(directions, length) for length in distances)])


def count_mismatches(
    classes: np.ndarray, padded_previous: np.ndarray, global_window: Window, probes: np.ndarray
) -> list[int]:
    """Return the mismatches under each of `probes`, where all of them find a previous class.

    `classes` (y, x) covers `global_window`, and `padded_previous` is padded by the largest shift.
    """
    height, width = classes.shape
    top = -global_window.top % _SAMPLE_STRIDE
    left = -global_window.left % _SAMPLE_STRIDE
    sample = np.s_[top:height:_SAMPLE_STRIDE, left:width:_SAMPLE_STRIDE]
    previous = np.array(
        [padded_previous[row:, column:][sample] for row, column in probes + probes.max()]
    )
    is_shared = (previous != NO_CLASS).all(axis=0) & (classes[sample] != NO_CLASS)
    return np.count_nonzero((previous != classes[sample]) & is_shared, axis=(1, 2)).tolist()


def find_shift(mismatch_counts: Sequence[int], tolerance: int) -> tuple[int, int] | None:
    """Return the approximate displacement in rows and columns, if it exceeds `tolerance`."""
    best_index = int(np.argmin(mismatch_counts))
    row, column = list_probes(tolerance)[best_index].tolist()
    is_significant = (
        mismatch_counts[0] >= _MIN_MISMATCH_COUNT
        and mismatch_counts[best_index] < _MAX_MISMATCH_RATIO * mismatch_counts[0]
    )
    return (row, column) if is_significant and max(abs(row), abs(column)) > tolerance else None
