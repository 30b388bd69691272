"""Random access to rasters that can only be decoded sequentially, such as JPEG and PNG.

Each process decodes such a raster once, into an anonymous temporary file that the operating system
removes even after a crash. The file is divided into uncompressed cells of 16 x 512 pixels, so that
reading a window takes one seek for each band and row of cells.
"""

from __future__ import annotations

import math
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from cachetools import LRUCache
from rasterio.enums import Interleaving

from mrhmm_geo.window import Window

Ranges = tuple[tuple[int, int], tuple[int, int]]
"""A window in rasterio's notation: (top, bottom), (left, right)."""

_MIN_PIXEL_COUNT = 1_000_000
"""Raster size below which decoding the file again for each window is cheaper than caching it."""

_CELL_HEIGHT = 16
"""Rows of a cell. A row of cells must fit GDAL's block cache, from which a PNG's mask is made."""

_CELL_WIDTH = 512
"""Columns of a cell. Wider cells read more pixels outside the window."""

_MAX_CACHE_BYTES = 1 << 30
"""Limit of the temporary files' total size. A lower limit decodes files again more often."""

_MIN_FILE_COUNT = 2
"""Files that stay cached whatever their size, so that tiles on a seam do not evict each other."""

_MAX_FILE_COUNT = 64
"""Limit of the cached files, each of which holds a file descriptor."""

_IDLE_TIMEOUT_SECONDS = 30
"""Time without any read after which the cache is cleared, to free a worker's disk after a run."""

_MASK_BAND = 0
"""The band number under which the dataset's mask is stored."""

_SEQUENTIAL_DRIVERS = "JPEG", "PNG", "GIF", "BIGGIF", "WEBP"


def to_ranges(window: Window) -> Ranges:
    """Convert `window` to the notation that rasterio and `DecodedRaster` read."""
    return (window.top, window.bottom), (window.left, window.right)


def to_window(ranges: Ranges) -> Window:
    """Convert rasterio's notation to a window."""
    (top, bottom), (left, right) = ranges
    return Window(top, left, bottom, right)


def may_need_decode_cache(shape: tuple[int, int], block_shape: tuple[int, int]) -> bool:
    """Return whether a raster of `shape` is large, and its blocks span its width."""
    return math.prod(shape) >= _MIN_PIXEL_COUNT and block_shape[1] >= shape[1]


def needs_decode_cache(dataset: Any) -> bool:
    """Return whether a rasterio dataset is large and consists of few compressed streams."""
    block_height, block_width = dataset.block_shapes[0]
    if not may_need_decode_cache(dataset.shape, (block_height, block_width)):
        return False
    if dataset.driver != "GTiff" or not dataset.compression:
        return dataset.driver in _SEQUENTIAL_DRIVERS
    has_few_strips = 4 * block_height >= dataset.height
    # GDAL presents a single huge strip as one block per row. Its stored size reveals that.
    stored_bytes = int(dataset.get_tag_item("BLOCK_SIZE_0_0", "TIFF", bidx=1) or 0)
    block_bytes = block_height * block_width * dataset.count * np.dtype(dataset.dtypes[0]).itemsize
    return has_few_strips or stored_bytes > 2 * block_bytes + 4096


class DecodedRaster:
    """A raster decoded into a temporary file, with the window reads of a rasterio dataset.

    `name` names the raster in errors. `has_mask` says whether to store the dataset's mask too.
    """

    def __init__(self, dataset: Any, name: str, has_mask: bool) -> None:
        self.shape = dataset.shape
        self.mask_flag_enums = dataset.mask_flag_enums
        self._name = name
        self._dtype = np.dtype(dataset.dtypes[0])
        self._lock = threading.Lock()
        self._cells_per_row = math.ceil(dataset.width / _CELL_WIDTH)
        self._stored_band_count = dataset.count + has_mask
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - the finalizer closes it
        weakref.finalize(self, self._file.close)
        if dataset.interleaving == Interleaving.band:
            band_groups = [[band] for band in dataset.indexes]
        else:
            band_groups = [dataset.indexes]
        for bands in band_groups:
            for top in range(0, dataset.height, _CELL_HEIGHT):
                ranges = (top, min(top + _CELL_HEIGHT, dataset.height)), (0, dataset.width)
                for band, rows in zip(bands, dataset.read(bands, window=ranges), strict=True):
                    self._write_rows(band, top, rows)
                if has_mask and 1 in bands:
                    self._write_rows(_MASK_BAND, top, dataset.read_masks(1, window=ranges))

    @property
    def byte_count(self) -> int:
        """The size of the complete temporary file."""
        return self._compute_offset(1, self.shape[0], 0)

    def read(self, bands: Any, window: Ranges, out: np.ndarray | None = None) -> np.ndarray:
        """Read like rasterio: one band number gives (y, x), and a sequence gives (band, y, x)."""
        if not isinstance(bands, Sequence):
            return self.read([bands], window)[0]
        requested = to_window(window)
        top, _, bottom, _ = requested
        out = np.empty((len(bands), *requested.shape), self._dtype) if out is None else out
        snapped = requested.snap(_CELL_WIDTH)
        cells = np.empty((snapped.shape[1] // _CELL_WIDTH, _CELL_HEIGHT, _CELL_WIDTH), self._dtype)
        for row in range(top - top % _CELL_HEIGHT, bottom, _CELL_HEIGHT):
            cell_row = snapped._replace(top=row, bottom=row + _CELL_HEIGHT)
            overlap = cell_row.intersect(requested)
            source_slices = overlap.relative_to(cell_row).slices
            target_slices = overlap.relative_to(requested).slices
            for band, band_out in zip(bands, out, strict=True):
                with self._lock:
                    self._file.seek(self._compute_offset(band, row, snapped.left))
                    self._file.readinto(cells.data)
                band_out[target_slices] = np.hstack([*cells])[source_slices]
        return out

    def read_masks(self, band: int, window: Ranges) -> np.ndarray:
        """Return the mask (y, x) of `window`, which is the same for every `band`."""
        return self.read(_MASK_BAND, window)

    def _write_rows(self, band: int, top: int, rows: np.ndarray) -> None:
        """Store `rows` (y, x) of one band as the row of cells that starts at `top`."""
        padded = np.zeros((_CELL_HEIGHT, self._cells_per_row * _CELL_WIDTH), self._dtype)
        padded[Window.from_shape(rows.shape).slices] = rows
        try:
            self._file.seek(self._compute_offset(band, top, 0))
            self._file.write(padded.reshape(_CELL_HEIGHT, -1, _CELL_WIDTH).swapaxes(0, 1).tobytes())
            self._file.flush()
        except OSError as error:
            raise OSError(
                error.errno,
                f"{self._name} is decoded into {tempfile.gettempdir()}, and needs "
                f"{self.byte_count >> 20:,} MB there: {error.strerror}. Set TMPDIR to a directory "
                "with enough free space, or convert the file to a tiled GeoTIFF.",
            ) from None

    def _compute_offset(self, band: int, top: int, left: int) -> int:
        """Return the byte offset of a cell. Each row of cells holds the bands, then the mask."""
        band_index = (band - 1) % self._stored_band_count
        row_index = math.ceil(top / _CELL_HEIGHT) * self._stored_band_count + band_index
        column_index = row_index * self._cells_per_row * _CELL_WIDTH + left
        return column_index * _CELL_HEIGHT * self._dtype.itemsize


class IdleTimer:
    """Calls `on_idle` in another thread when `restart` has not been called for a while."""

    def __init__(self, on_idle: Callable[[], None]) -> None:
        self._on_idle = on_idle
        self._lock = threading.Lock()
        self._deadline: float | None = None

    def restart(self) -> None:
        """Postpone the call. No thread is started if one is waiting already."""
        with self._lock:
            if self._deadline is None:
                self.thread = threading.Thread(target=self._wait_until_idle, daemon=True)
                self.thread.start()
            self._deadline = time.monotonic() + _IDLE_TIMEOUT_SECONDS

    def _wait_until_idle(self) -> None:
        while True:
            with self._lock:
                remaining_seconds = (self._deadline or 0) - time.monotonic()
                if remaining_seconds <= 0:
                    self._deadline = None
                    break
            time.sleep(remaining_seconds)
        self._on_idle()


class _DecodeCache:
    """A thread-safe LRU cache of decoded rasters, which a timer clears when it is idle.

    A `TTLCache` would not do: it expires entries only when it is accessed.
    """

    def __init__(self) -> None:
        # A finite `maxsize` would reject one large raster, so `_trim_to_limits` evicts instead.
        self._rasters: LRUCache[Hashable, DecodedRaster] = LRUCache(
            math.inf, getsizeof=lambda raster: raster.byte_count
        )
        self._decode_locks: dict[Hashable, threading.Lock] = {}
        self._lock = threading.Lock()
        self._idle_timer = IdleTimer(self.clear)

    def get(self, key: Hashable, decode: Callable[[], DecodedRaster]) -> DecodedRaster:
        """Return the raster for `key`. One thread calls `decode`, and the others wait for it."""
        with self._decode_locks.setdefault(key, threading.Lock()):
            with self._lock:
                raster = self._rasters.get(key)
            if raster is None:
                raster = decode()
            with self._lock:
                self._rasters[key] = raster
                self._trim_to_limits()
                self._idle_timer.restart()
        return raster

    def clear(self) -> None:
        """Drop all rasters. Each temporary file is closed when its last reader has finished."""
        with self._lock:
            self._rasters.clear()
            self._decode_locks = {}

    def _trim_to_limits(self) -> None:
        rasters = self._rasters
        while len(rasters) > _MAX_FILE_COUNT or (
            len(rasters) > _MIN_FILE_COUNT and rasters.currsize > _MAX_CACHE_BYTES
        ):
            rasters.popitem()


decoded_rasters = _DecodeCache()
"""The cache of this process."""
