"""A spatial index of windows, so that a query does not visit every file of a mosaic."""

import math
from collections.abc import Sequence

import numpy as np

from mrhmm_geo.window import Window, find_intersecting

UNBOUNDED_WINDOW = Window(0, 0, 0, 0).pad(2**40)
"""The window of an entry that every query returns."""


class WindowIndex:
    """Finds the windows that intersect another. A query scans only those in the same rows."""

    def __init__(self, windows: Sequence[Window] | np.ndarray) -> None:
        boxes = np.array(windows, np.int64).reshape(-1, 4)
        is_unbounded = boxes[:, 0] == UNBOUNDED_WINDOW.top  # these would make every scan complete
        self._unbounded = np.flatnonzero(is_unbounded).tolist()
        self._order = np.argsort(boxes[:, 0])[len(self._unbounded) :]
        self._boxes = boxes[self._order]
        self._tops = self._boxes[:, 0].copy()
        self._max_bottoms = np.maximum.accumulate(self._boxes[:, 2])

    def find_intersecting(self, window: Window) -> list[int]:
        """Return the ascending indices of the windows that intersect `window`."""
        start = self._max_bottoms.searchsorted(window.top, "right")
        stop = self._tops.searchsorted(window.bottom)
        matches = find_intersecting(self._boxes[start:stop], window)
        return sorted(self._unbounded + self._order[start + matches].tolist())


def pack_windows(windows: Sequence[Window], group_size: int) -> list[list[int]]:
    """Return the indices of `windows` in compact groups, by sort-tile-recursive packing."""
    slice_size = group_size * max(math.isqrt(len(windows) // group_size), 1)
    order = sorted(range(len(windows)), key=windows.__getitem__)
    groups = []
    for slice_start in range(0, len(order), slice_size):
        members = sorted(
            order[slice_start : slice_start + slice_size], key=lambda index: windows[index].left
        )
        groups += [
            members[start : start + group_size] for start in range(0, len(members), group_size)
        ]
    return groups
