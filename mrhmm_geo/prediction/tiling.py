"""Choosing the shape of a mosaic's tiles, and listing the tiles that have imagery."""

from collections.abc import Callable, Iterable
from functools import partial
from math import ceil, isqrt

from mrhmm_geo.errors import InputError
from mrhmm_geo.hmm.classifier import Classifier
from mrhmm_geo.imagery.source import Source
from mrhmm_geo.window import ALIGNMENT, Window

_MAX_SIDE = 3072
"""The side of the largest square tile. Larger ones save little halo, and take more memory."""

_COLUMN_WIDTH = 16384
"""The width in pixels of the columns in which tiles run. Wider columns have fewer seams at which
blocks are decoded twice, but the seam below one of their rows must fit in the block cache."""

_MIN_PARALLEL_SIDE = 1024
"""Tiles are not made smaller to occupy more threads, because their halos would cost more."""

_TILES_PER_THREAD = 4
"""More tiles balance the load better at the end of a run, but add halos."""

_SIDE_MULTIPLE = 512
"""Planned sides are multiples of this: of the map's blocks, and of most files' blocks."""

MAX_TILE_BYTES = 256 << 20
"""The bytes of memory that one tile may take, including its halo."""


def choose_tile_shape(
    source: Source,
    *,
    halo: int = 0,
    bytes_per_pixel: float = 0,
    classifier: Classifier | None = None,
    thread_count: int = 1,
    tile_size: int | None = None,
    area: Window | None = None,
    side_multiple: int = _SIDE_MULTIPLE,
) -> tuple[int, int]:
    """Return the rows and columns of the largest tile that fits in memory and occupies all threads.

    `bytes_per_pixel` is the working memory besides the pixels that are read and the buffers of
    `classifier`. An explicit `tile_size` is only rounded up to a multiple of `ALIGNMENT`.
    """
    if tile_size is not None:
        if tile_size < 1:
            raise InputError(f"`tile_size` is {tile_size}; expected at least 1 pixel.")
        side = _round_up(tile_size, ALIGNMENT)
        return side, side
    area = area or source.georeference.window
    read_bytes = source.bytes_per_pixel

    def is_within_budget(rows: int, columns: int) -> bool:
        rows += 2 * halo
        columns += 2 * halo
        classifier_bytes = classifier.estimate_working_bytes(rows, columns) if classifier else 0
        return rows * columns * (read_bytes + bytes_per_pixel) + classifier_bytes <= MAX_TILE_BYTES

    max_pixels = _MAX_SIDE**2
    if thread_count > 1:
        covered = min(
            sum(file.window.intersect(area).size for file in source.footprints), area.size
        )
        balanced_pixels = covered // (_TILES_PER_THREAD * thread_count)
        max_pixels = min(max_pixels, max(balanced_pixels, _MIN_PARALLEL_SIDE**2))

    block_rows, block_columns = source.block_shape
    is_striped = block_columns > 2 * side_multiple and block_columns > 4 * block_rows
    if is_striped:
        # Every tile across a strip decodes all of it, so tiles are as wide as possible.
        max_columns = _find_largest_multiple(
            side_multiple,
            _round_up(block_columns, side_multiple),
            partial(is_within_budget, side_multiple),
        )
        tiles_across = ceil(block_columns / max_columns)
        columns = _round_up(ceil(block_columns / tiles_across), side_multiple)
        rows = _find_largest_multiple(
            side_multiple, max_pixels // columns, partial(is_within_budget, columns=columns)
        )
        return rows, columns
    side = _find_largest_multiple(
        side_multiple, isqrt(max_pixels), lambda side: is_within_budget(side, side)
    )
    if block_columns % side_multiple == 0 and block_columns <= side:
        side -= side % block_columns
    return side, side


def list_occupied_tiles(
    windows: Iterable[Window],
    shape: tuple[int, int],
    area: Window,
    offset: tuple[int, int] = (0, 0),
) -> list[Window]:
    """Return the tiles of `shape` that `windows` touch, in row-major order.

    The tiles start `offset` (rows, columns) before the corner of `area`, and are clipped to it.
    """
    outer = area.shift(-offset[0], -offset[1])
    tiles = {
        tile
        for window in windows
        for tile in window.intersect(area).relative_to(outer).iter_tiles(*shape)
    }
    return [tile.shift(outer.top, outer.left).intersect(area) for tile in sorted(tiles)]


def sort_for_sharing(
    tiles: Iterable[Window], shape: tuple[int, int], source: Source
) -> list[Window]:
    """Order `tiles` of `shape` row by row within columns, so that neighbours run close in time."""
    block_width = source.block_shape[1]
    # The cache holds only a few of the blocks that are wider than a tile.
    max_width = min(block_width, _COLUMN_WIDTH) if block_width > shape[1] else _COLUMN_WIDTH
    column_width = max(max_width // shape[1], 1) * shape[1]
    return sorted(tiles, key=lambda tile: (tile.left // column_width, tile))


def count_tiles(shape: tuple[int, int], area: Window, offset: tuple[int, int] = (0, 0)) -> int:
    """Return the number of tiles of `shape` that cover `area`, from `offset` before its corner."""
    height, width = area.shape
    return ceil((height + offset[0]) / shape[0]) * ceil((width + offset[1]) / shape[1])


def _find_largest_multiple(step: int, limit: int, is_allowed: Callable[[int], bool]) -> int:
    """Return the largest allowed multiple of `step` up to `limit`, or `step` if there is none."""
    return next(filter(is_allowed, range(limit // step * step, step, -step)), step)


def _round_up(value: int, step: int) -> int:
    return ceil(value / step) * step
