"""The pixels of the radiometric sample, anchored to the global grid (see `geo.global_grid`).

The estimate of a correction has sampling noise, and a correction affects entire files. If a crop or
a new file moved the sample, it would therefore change distant pixels of the map.
"""

from functools import cache

import numpy as np

from mrhmm_geo.window import Window

READ_SIDE = 128
"""The side of a read in pixels. Smaller reads cover more land cover, but decode more blocks."""

_ANCHOR_OFFSET = 57
"""The row and column within a planned read that select its square. A read's corner is commonly a
multiple of 8 on the global grid, and a crop of up to 6 px then keeps the square."""

_PRIORITY_PERIOD = 64
"""The cells after which their priorities repeat. It covers the largest square read."""


def snap_read(window: Window, global_offset: tuple[int, int]) -> Window:
    """Return the square of `READ_SIDE` on the global grid that has most of `window`."""
    rows, columns = (min(length // 2, _ANCHOR_OFFSET) for length in window.shape)
    y, x = window.top + rows, window.left + columns
    top = y - (y + global_offset[0]) % READ_SIDE
    left = x - (x + global_offset[1]) % READ_SIDE
    return Window(top, left, top + READ_SIDE, left + READ_SIDE)


def draw_cells(
    pixels: np.ndarray, valid: np.ndarray, corner: tuple[int, int], side: int, max_cells: int
) -> np.ndarray:
    """Return up to `max_cells` cells (cell, band, side, side) that have no invalid pixel.

    `corner` is the global row and column of `pixels` (band, y, x). Cells start on global multiples
    of `side`, and are selected and ordered by a pseudorandom priority of their global position.
    """
    top, left = (-position % side for position in corner)
    rows, columns = (length // side for length in valid[top:, left:].shape)
    slices = np.s_[top : top + rows * side, left : left + columns * side]
    row_keys = np.arange(rows) + (corner[0] + top) // side
    column_keys = np.arange(columns) + (corner[1] + left) // side
    priorities = _get_priorities()[row_keys % _PRIORITY_PERIOD][:, column_keys % _PRIORITY_PERIOD]
    indices = priorities.argsort(axis=None, kind="stable")
    if not valid.all():
        is_complete = valid[slices].reshape(rows, side, columns * side).all(axis=1)
        indices = indices[is_complete.reshape(rows, columns, side).all(axis=2).ravel()[indices]]
    y, x = np.divmod(indices[:max_cells], max(columns, 1))
    if not y.size:
        return np.empty((0, len(pixels), side, side), pixels.dtype)
    # NumPy copies the row of a cell faster as one item.
    cell_rows = pixels[:, *slices].view(f"V{side * pixels.itemsize}")
    cells = cell_rows.reshape(len(pixels), rows, side, columns)[:, y, :, x]
    return np.ascontiguousarray(cells)[..., None].view(pixels.dtype)


@cache
def _get_priorities() -> np.ndarray:
    order = np.random.default_rng(0).permutation(_PRIORITY_PERIOD**2)
    return order.astype(np.uint16).reshape(_PRIORITY_PERIOD, _PRIORITY_PERIOD)
