"""Decoded blocks that the neighbouring tiles of one process share.

A tile's halo lies in the blocks of its neighbours, so each block along a seam would be decoded by
two or four tiles. Instead, the first of them stores the part that the others need, with their
number, and the last removes it. Tiles may thus run in any order and at the same time.

A *cell* is the unit of the cache: a block of the file, or several small ones. A file is *preloaded*
as a single cell if its entire mosaic fits in the cache, or if it is one of the first small files,
so that its radiometric sample and its tiles share one read. Keys include the file signatures, which
are verified before a cell is served.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from mrhmm_geo._numba import buffers
from mrhmm_geo.imagery.decode_cache import IdleTimer, Ranges, to_ranges, to_window
from mrhmm_geo.window import ALIGNMENT, Window, compute_union

MAX_CACHE_BYTES = 64 << 20
"""The size of the cache. A larger one holds the seams of more bands, and preloads larger files."""

_MIN_CELL_SIDE = 256
"""Smaller blocks are grouped, because each cell costs time in Python."""

_MAX_CELL_SIDE = 1024
"""Larger blocks, such as the strips of a wide file, would flush the cache and are not stored."""


class Sharing(NamedTuple):
    """The position of one task among tasks that read equal tiles with overlapping halos."""

    tile: Window
    halo: int
    bounds: Window
    """The area that all tiles cover."""

    def relative_to(self, outer: Window) -> Sharing:
        """Return the same tiling in coordinates whose origin is the corner of `outer`."""
        return Sharing(self.tile.relative_to(outer), self.halo, self.bounds.relative_to(outer))

    def count_readers(self, cell: Window) -> int:
        """Return the number of tiles that read `cell`, or 0 if this tile is not among them."""
        reach = cell.pad(self.halo).intersect(self.bounds)
        if not reach.intersect(self.tile).size:
            return 0
        top, left, bottom, right = reach.relative_to(self.tile)
        height, width = self.tile.shape
        row_count = (bottom - 1) // height - top // height + 1
        return row_count * ((right - 1) // width - left // width + 1)

    def find_shared_part(self, cell: Window) -> Window:
        """Return the bounding box of the pixels of `cell` that other tiles read."""
        # A read may exceed its halo by the alignment, or by the width of JPEG artefacts.
        exclusive = cell.intersect(self.tile.pad(-self.halo - ALIGNMENT))
        if not exclusive.size:
            return cell
        return compute_union([part for part in exclusive.get_complement(cell) if part.size])


@dataclass(eq=False)
class _Entry:
    """The stored part of one cell."""

    window: Window
    byte_count: int
    reader_count: float
    """The tasks that have yet to read it."""
    values: np.ndarray | None = None
    """(band, y, x). It stays None if the read failed."""
    is_done: threading.Event = field(default_factory=threading.Event)


class _BlockCache:
    """Entries by key; the oldest are evicted. Callers of `add` and `remove` hold `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.entries: dict[Hashable, _Entry] = {}
        self._byte_count = 0
        self._idle_timer = IdleTimer(self.clear)

    def add(self, key: Hashable, entry: _Entry) -> None:
        self.entries[key] = entry
        self._byte_count += entry.byte_count
        while self._byte_count > MAX_CACHE_BYTES:
            self.remove(next(iter(self.entries)))
        self._idle_timer.restart()

    def remove(self, key: Hashable) -> None:
        if entry := self.entries.pop(key, None):
            self._byte_count -= entry.byte_count

    def get_array(self, key: Hashable) -> np.ndarray | None:
        """Return the array that `add_array` stored, unless it has been evicted."""
        entry = self.entries.get(key)
        return entry.values if entry else None

    def add_array(self, key: Hashable, values: np.ndarray) -> None:
        """Store read-only `values` for any number of readers."""
        with self.lock:
            self.remove(key)
            self.add(key, _Entry(Window(0, 0, 0, 0), values.nbytes, math.inf, values))

    def clear(self) -> None:
        """Drop all entries."""
        with self.lock:
            self.entries = {}
            self._byte_count = 0


shared_blocks = _BlockCache()
"""The cache of this process."""


def has_entire_file(header: Any, bands: Sequence[int]) -> bool:
    """Return whether `bands` of the file of `header` are cached as a single cell."""
    return ((header.files, tuple(bands)), header.georeference.window) in shared_blocks.entries


class CachedRaster:
    """The window reads of a rasterio dataset, which open the file only for uncached cells.

    Parameters
    ----------
    header : Header
        The file.
    open_pixels : callable
        Calls its argument with the open dataset, and then verifies the file.
    sharing : Sharing or None
        The tiling, in the file's coordinates. If it is None, the file is preloaded.
    """

    def __init__(
        self, header: Any, open_pixels: Callable[[Callable], Any], sharing: Sharing | None
    ) -> None:
        self.shape = header.georeference.shape
        self._header = header
        self._open_pixels = open_pixels
        self._sharing = sharing
        self._counted_keys: set[Hashable] = set()
        """The cells that this task has read. Fill detection may read them again."""

    @property
    def mask_flag_enums(self) -> Any:
        return self._open_pixels(attrgetter("mask_flag_enums"))

    def read_masks(self, band: int, window: Ranges) -> np.ndarray:
        """Return the mask (y, x) of `window`. It is cheap to decode, and is not cached."""
        return self._open_pixels(lambda dataset: dataset.read_masks(band, window=window))

    def read(self, bands: Any, window: Ranges, out: np.ndarray | None = None) -> np.ndarray:
        """Read like rasterio: one band number gives (y, x), and a sequence gives (band, y, x)."""
        if not isinstance(bands, Sequence):
            return self.read((bands,), window)[0]
        requested = to_window(window)
        if out is None:
            out = np.empty((len(bands), *requested.shape), self._header.dtypes[bands[0] - 1])
        prefix = self._header.files, tuple(bands)
        with shared_blocks.lock:
            hits, misses = self._claim_cells(prefix, requested, len(bands) * out.itemsize)
        # A task finishes its own entries before it waits for others, so none can deadlock.
        try:
            self._decode_cells(bands, misses, requested, out)
        finally:
            for cell, entry in misses.items():
                if entry:
                    entry.is_done.set()
                if entry and entry.values is None:
                    with shared_blocks.lock:
                        shared_blocks.remove((prefix, cell))
        failures: dict[Window, _Entry | None] = {}
        for cell, entry in hits.items():
            entry.is_done.wait()
            if entry.values is None:
                failures[cell] = None
            else:
                _copy_overlap(entry.values, entry.window, out, requested)
        self._decode_cells(bands, failures, requested, out)
        return out

    def _list_cells(self, prefix: Hashable, window: Window) -> list[Window]:
        """Return the cells under `window` in row-major order."""
        file_window = Window.from_shape(self.shape)
        if self._sharing is None or (prefix, file_window) in shared_blocks.entries:
            return [file_window]
        shape = [math.ceil(_MIN_CELL_SIDE / side) * side for side in self._header.block_shape]
        return [cell.intersect(file_window) for cell in window.iter_tiles(*shape)]

    def _claim_cells(
        self, prefix: Hashable, window: Window, pixel_bytes: int
    ) -> tuple[dict[Window, _Entry], dict[Window, _Entry | None]]:
        """Return the cached cells, and the others, each with the entry to fill if it is shared."""
        hits = {}
        misses: dict[Window, _Entry | None] = {}
        for cell in self._list_cells(prefix, window):
            key = prefix, cell
            is_first_read = key not in self._counted_keys
            self._counted_keys.add(key)
            misses[cell] = None
            if entry := shared_blocks.entries.get(key):
                required = cell.intersect(window)
                if required.intersect(entry.window) == required:
                    hits[cell] = entry
                    del misses[cell]
                entry.reader_count -= is_first_read
                if not entry.reader_count:
                    shared_blocks.remove(key)
            elif is_first_read and (entry := self._plan_entry(cell, pixel_bytes)):
                misses[cell] = entry
                shared_blocks.add(key, entry)
        return hits, misses

    def _plan_entry(self, cell: Window, pixel_bytes: int) -> _Entry | None:
        """Return an empty entry for `cell`, or None if no other task reads it."""
        if self._sharing is None:
            return _Entry(cell, cell.size * pixel_bytes, math.inf)
        reader_count = self._sharing.count_readers(cell)
        if reader_count < 2 or max(cell.shape) > _MAX_CELL_SIDE:
            return None
        part = self._sharing.find_shared_part(cell)
        return _Entry(part, part.size * pixel_bytes, reader_count - 1)

    def _decode_cells(
        self,
        bands: Sequence[int],
        cells: dict[Window, _Entry | None],
        requested: Window,
        out: np.ndarray,
    ) -> None:
        """Read `cells` into `out`, which covers `requested`, and fill their entries."""

        def get_read_window(cell: Window) -> Window:
            entry = cells[cell]
            required = cell.intersect(requested)
            return compute_union([required, entry.window]) if entry else required

        def read_parts(dataset: Any) -> dict[_Entry, np.ndarray]:
            stored = {}
            for window, members in _merge_windows(
                {cell: get_read_window(cell) for cell in cells}, requested
            ):
                entries = [entry for cell in members if (entry := cells[cell])]
                if window.intersect(requested) == window:
                    values = out[:, *window.relative_to(requested).slices]
                    dataset.read(bands, window=to_ranges(window), out=values)
                elif len(entries) == 1 and entries[0].window == window:
                    values = stored[entries.pop()] = dataset.read(bands, window=to_ranges(window))
                    _copy_overlap(values, window, out, requested)
                else:
                    values = buffers.allocate_array((len(bands), *window.shape), out.dtype)
                    dataset.read(bands, window=to_ranges(window), out=values)
                    _copy_overlap(values, window, out, requested)
                for entry in entries:
                    stored[entry] = values[:, *entry.window.relative_to(window).slices].copy()
            return stored

        if cells:
            for entry, values in self._open_pixels(read_parts).items():
                entry.values = values


def _merge_windows(
    windows: dict[Window, Window], requested: Window
) -> list[tuple[Window, list[Window]]]:
    """Join the `windows` of cells in row-major order into a few rectangles, each with its cells.

    Windows within `requested` are not joined with others, so that they can be read in place.
    """
    runs: list[tuple[Window, bool, list[Window]]] = []
    for cell, window in windows.items():
        is_inside = window.intersect(requested) == window
        if runs:
            last, is_last_inside, members = runs[-1]
            is_adjacent = (last.top, last.bottom, last.right) == (
                window.top,
                window.bottom,
                window.left,
            )
            if is_adjacent and is_last_inside == is_inside:
                runs[-1] = last._replace(right=window.right), is_inside, [*members, cell]
                continue
        runs.append((window, is_inside, [cell]))
    rectangles: dict[tuple, tuple[Window, list[Window]]] = {}
    for window, is_inside, members in runs:
        columns = window.left, window.right, is_inside
        above, above_members = rectangles.pop((window.top, columns), (window, []))
        rectangles[window.bottom, columns] = window._replace(top=above.top), above_members + members
    return list(rectangles.values())


def _copy_overlap(
    source: np.ndarray, source_window: Window, target: np.ndarray, target_window: Window
) -> None:
    overlap = source_window.intersect(target_window)
    values = source[:, *overlap.relative_to(source_window).slices]
    target[:, *overlap.relative_to(target_window).slices] = values
