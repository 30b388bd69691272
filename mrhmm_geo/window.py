"""Rectangular windows on a mosaic's pixel grid, and the sizes of the model's blocks.

A *block* is the square of pixels that has one feature vector and one hidden state. Level 0 of the
pyramid is the finest, and each further level doubles the side of a block. This module does no I/O.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, product
from typing import NamedTuple

import numpy as np

BLOCK_SIDE = 4
"""Side of a block, in pixels of its own level."""

MAX_LEVELS = 4
"""Maximum number of block levels in a model."""


def get_block_side(level: int) -> int:
    """Return the side of one block of `level`, in pixels of the mosaic."""
    return BLOCK_SIDE << level


ALIGNMENT = get_block_side(MAX_LEVELS - 1)
"""Side of a coarsest block in pixels. Windows passed to the model are aligned to its multiples."""


class Window(NamedTuple):
    """Rows [top, bottom) and columns [left, right) of a grid. It may extend beyond the grid."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_shape(cls, shape: tuple[int, ...]) -> Window:
        """Return the window that covers an array whose last two axes are rows and columns."""
        return cls(0, 0, shape[-2], shape[-1])

    @property
    def shape(self) -> tuple[int, int]:
        return max(self.bottom - self.top, 0), max(self.right - self.left, 0)

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def contains(self, row: int, column: int) -> bool:
        return self.top <= row < self.bottom and self.left <= column < self.right

    def pad(self, halo: int) -> Window:
        """Return this window extended by `halo` pixels on each of its four sides."""
        return Window(self.top - halo, self.left - halo, self.bottom + halo, self.right + halo)

    def intersect(self, other: Window) -> Window:
        """Return the intersection with `other`. Its size is 0 if the windows are disjoint."""
        top, left = max(self.top, other.top), max(self.left, other.left)
        bottom, right = min(self.bottom, other.bottom), min(self.right, other.right)
        return Window(top, left, max(top, bottom), max(left, right))

    def get_complement(self, outer: Window) -> list[Window]:
        """Return the rest of `outer`, which contains this window: above, below, left and right."""
        return [
            outer._replace(bottom=self.top),
            outer._replace(top=self.bottom),
            self._replace(left=outer.left, right=self.left),
            self._replace(left=self.right, right=outer.right),
        ]

    def shift(self, rows: int, columns: int) -> Window:
        """Return this window moved down by `rows` and right by `columns`."""
        return Window(
            self.top + rows, self.left + columns, self.bottom + rows, self.right + columns
        )

    def relative_to(self, outer: Window) -> Window:
        """Return this window in coordinates whose origin is the top-left corner of `outer`."""
        return self.shift(-outer.top, -outer.left)

    def to_cells(self, side: int) -> Window:
        """Return the cells that this window intersects, on a grid of cells of `side` pixels."""
        return Window(
            self.top // side, self.left // side, -(-self.bottom // side), -(-self.right // side)
        )

    def scale(self, factor: int) -> Window:
        """Return this window with all four coordinates multiplied by `factor`."""
        return Window(*(edge * factor for edge in self))

    def snap(self, side: int) -> Window:
        """Return this window with its edges moved outwards to multiples of `side`."""
        return self.to_cells(side).scale(side)

    def iter_tiles(self, height: int, width: int) -> Iterator[Window]:
        """Yield the uncropped tiles that this window intersects, on a tiling from pixel (0, 0)."""
        if self.size:
            for top in range(self.top // height * height, self.bottom, height):
                for left in range(self.left // width * width, self.right, width):
                    yield Window(top, left, top + height, left + width)


def compute_union(windows: Sequence[Window]) -> Window:
    """Return the smallest window that contains all of `windows`."""
    tops, lefts, bottoms, rights = zip(*windows, strict=True)
    return Window(min(tops), min(lefts), max(bottoms), max(rights))


def sample_windows(window: Window, count: int, side: int) -> list[Window]:
    """Return up to `count` x `count` squares of `side` pixels, evenly spaced in `window`."""

    def compute_starts(start: int, end: int) -> range:
        step = max(-(-(end - start) // count), side)
        return range(start + (step - side) // 2, end, step)

    tops = compute_starts(window.top, window.bottom)
    lefts = compute_starts(window.left, window.right)
    return [Window(y, x, y + side, x + side).intersect(window) for y, x in product(tops, lefts)]


def count_covered_pixels(windows: Sequence[Window]) -> int:
    """Count the pixels that lie in at least one of `windows`.

    The windows' top and bottom edges divide the grid into strips. In each strip, the windows are
    scanned from the left, and each adds the columns beyond those that are already covered.
    """
    top, left, bottom, right = np.array(sorted(windows, key=lambda w: w.left)).reshape(-1, 4).T
    pixel_count = 0
    for start, end in pairwise(np.unique([top, bottom]).tolist()):
        in_strip = (top <= start) & (bottom >= end)
        covered_until = np.maximum.accumulate(right[in_strip])
        covered_before = np.append(left[:1], covered_until)[:-1]
        added_columns = covered_until - np.maximum(left[in_strip], covered_before)
        pixel_count += int(added_columns.sum()) * (end - start)
    return pixel_count


def find_intersecting(boxes: np.ndarray, window: Window) -> np.ndarray:
    """Return the indices of the `boxes` (n, 4), ordered like `Window`, that intersect `window`."""
    top, left, bottom, right = boxes.reshape(-1, 4).T
    rows_overlap = (top < window.bottom) & (bottom > window.top)
    return np.flatnonzero(rows_overlap & (left < window.right) & (right > window.left))


def build_chunk_windows(
    rows: Sequence[int], columns: Sequence[int]
) -> dict[tuple[int, int], Window]:
    """Map each chunk index to its window, from the chunk heights `rows` and widths `columns`."""
    row_ranges = list(pairwise(accumulate(rows, initial=0)))
    column_ranges = list(pairwise(accumulate(columns, initial=0)))
    return {
        (i, j): Window(top, left, bottom, right)
        for i, (top, bottom) in enumerate(row_ranges)
        for j, (left, right) in enumerate(column_ranges)
    }
