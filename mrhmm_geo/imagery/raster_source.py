"""Reading the pixels and the validity of one file of a mosaic.

A `RasterSource` is a file's `Header` together with its window on the mosaic's grid and the
settings for reading it. A read has up to four stages: the stored values and their declared
validity, undeclared fill and mask bands, the scale conversion, and resampling to the grid.

The public methods take windows of the mosaic's grid. Private methods take windows of the file's
grid unless they say otherwise, and their `dataset` is a rasterio dataset or a `DecodedRaster`.
"""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import tifffile
from cachetools import LRUCache, cached
from cachetools.keys import hashkey
from rasterio import warp
from rasterio.enums import MaskFlags, Resampling
from rasterio.errors import RasterioIOError

from mrhmm_geo._numba import buffers
from mrhmm_geo.geo.alignment import crop_grid, find_source_windows
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.block_cache import Sharing, has_entire_file
from mrhmm_geo.imagery.collars import ARTEFACT_WIDTH, Collar, RasterLayout, Reader, detect_collars
from mrhmm_geo.imagery.decode_cache import to_ranges
from mrhmm_geo.imagery.fill import (
    DETECTION_RADIUS,
    FillStatistics,
    NodataDetector,
    compute_fill_statistics,
)
from mrhmm_geo.imagery.header import Header
from mrhmm_geo.imagery.nodata import MaskValues, compute_valid_mask, match_mask_values
from mrhmm_geo.imagery.scales import Scale, apply_conversions
from mrhmm_geo.storage.filesystem import open_bytes
from mrhmm_geo.window import Window

log = logging.getLogger(__name__)

WARP_SIDE = 512
"""Side in pixels of the fixed cells in which a file is resampled, unless it is much downsampled.

Larger cells need fewer calls of GDAL, but resample more pixels outside the requested window.
"""

_MIN_AVERAGING_FACTOR = 1.5
"""The downsampling factor from which pixels are averaged. Bilinear is sharper, but aliases."""

_STORED_TILE_SIDE = 2048
"""Approximate side in pixels of the tiles in which an entire file is read. It bounds memory."""

_MIN_SPARSE_CHECK_SIZE = 1 << 28
"""Pixels from which skipping a sparse file's empty blocks repays reading its block table."""

_MAX_SAMPLED_SOURCE_COUNT = 16
"""Sources of an index that are sampled for fill. More find rarer collars, but slow the start."""

_MAX_CACHED_FILE_COUNT = 4096
"""Files whose collars and fill statistics a process keeps, so that their tiles share them."""


def _get_fill_cache_key(source: RasterSource, *_: object) -> Hashable:
    """Return all that the fill of a file depends on. Nodata is a string, because NaN != NaN."""
    return hashkey(source.header.files, source.bands, source.alpha, str(source.header.nodata))


@dataclass(frozen=True)
class RasterSource:
    """One file of a mosaic, with its position and the settings for reading it."""

    header: Header
    window: Window
    """The window of the mosaic's grid that the file covers."""
    bands: tuple[int, ...]
    """The bands to read, counted from 1. For a palette, 1 to 3 are red, green and blue."""
    alpha: int | None = None
    """The number of the alpha band, if it is used as a mask."""
    resampling: str | None = None
    """Either "nearest" or "smooth" if the file is not aligned with the grid, and otherwise None."""
    finds_fill: bool = False
    """Whether fill that the header does not declare is detected and read as nodata."""
    collars: Literal["sure", "tentative", "none"] = "sure"
    """How fill detection treats constant colours, which are collars and zeros.

    "sure" reads them as nodata, and "none" as data. "tentative" reads them as nodata, and lets a
    `Stack` restore them where most of its other bands have data.
    """
    fixed_statistics: FillStatistics | None = None
    """For an index, the statistics that all tiles use, whichever of its sources they depend on."""
    band_masks: tuple[tuple[int, MaskValues], ...] = ()
    """The number of each mask band, with the values that exclude a pixel."""
    conversions: tuple[Scale, ...] = ()
    """The conversion of each band of the file, if its scale is not the mosaic's."""
    sharing: Sharing | None = None
    """The tiling of the mosaic's grid, if neighbouring tiles share their decoded blocks."""
    is_preloaded: bool = False
    """Whether the first read decodes the entire file into the block cache."""

    @property
    def nodata(self) -> tuple[float | None, ...]:
        """The declared nodata value of each stored band that is read."""
        return tuple(self.header.nodata[band - 1] for band in self._stored_bands)

    @property
    def dtypes(self) -> set[str]:
        """The dtypes of the bands, after palette expansion and scale conversion."""
        if self.conversions:
            return {"float32"}
        return {"uint8"} if self.header.palette else self._stored_dtypes

    @cached_property
    def settings_signature(self) -> str:
        """All that determines the pixels except the files and `window`, as text for a digest."""
        statistics = self.fixed_statistics
        collars = statistics.collars if statistics else None
        settings = (
            self.bands,
            self.nodata,
            self.alpha,
            self.band_masks or None,
            self.conversions,
            self.resampling,
            self.finds_fill,
            self.collars,
            [(collar.values, collar.is_blurred) for collar in collars] if collars else collars,
        )
        return str(settings)

    @property
    def is_masked(self) -> bool:
        """Whether validity depends on anything other than the values of the bands that are read."""
        header = self.header
        has_mask = self.alpha or self.band_masks or header.has_mask
        return bool(has_mask or self.resampling or header.palette)

    @property
    def coverage(self) -> list[Window]:
        """The windows that may have valid pixels: `window`, or for an index, its sources."""
        if self.resampling or not self.header.is_index:
            return [self.window]
        return [
            self._to_grid_window(window).intersect(self.window) for window in self._source_windows
        ]

    @property
    def stored_windows(self) -> list[Window]:
        """The `coverage`, without the tiles that a large sparse GeoTIFF does not store."""
        header = self.header
        is_small = self.window.size < _MIN_SPARSE_CHECK_SIZE
        if is_small or self.resampling or header.is_index or header.palette:
            return self.coverage
        zeros_are_fill = self.finds_fill and self.collars == "sure"
        tiles = list_stored_tiles(header, header.georeference.window, zeros_are_fill)
        return [self._to_grid_window(tile) for tile in tiles]

    def get_fill_statistics(self) -> FillStatistics:
        """Return the file's fill statistics. The first call in a process reads its samples."""
        return self.fixed_statistics or self.header.read(self._compute_statistics)

    def crop(self, window: Window) -> RasterSource:
        """Return a copy without those files of an index that `window` does not depend on."""
        if self.resampling or not self.header.is_index:
            return self
        padded = window.relative_to(self.window).pad(DETECTION_RADIUS)
        return replace(self, header=self.header.crop(padded))

    def read(self, window: Window, grid: Georeference, out: np.ndarray) -> np.ndarray:
        """Read `window` of `grid` into `out` (band, y, x), and return its validity (y, x).

        `window` must lie within the source's window.
        """
        if self.resampling:
            return self.header.read(
                partial(self._read_resampled, window=window, grid=grid, out=out)
            )
        source = self.crop(window)
        read_dataset = partial(source._read_native, window=window.relative_to(self.window), out=out)
        if self._uses_block_cache:
            sharing = self.sharing and self.sharing.relative_to(self.window)
            return source.header.read_cached(read_dataset, sharing)
        return source.header.read(read_dataset)

    @property
    def _uses_block_cache(self) -> bool:
        """Whether the file is preloaded, or another tile reads it too. The cache costs time."""
        if self.is_preloaded or not self.sharing:
            return self.is_preloaded
        is_shared = self.sharing.count_readers(self.window) > 1
        return is_shared or has_entire_file(self.header, self._stored_bands)

    def _to_grid_window(self, window: Window) -> Window:
        return window.shift(self.window.top, self.window.left)

    @property
    def _stored_bands(self) -> tuple[int, ...]:
        return (1,) if self.header.palette else self.bands

    @property
    def _stored_dtypes(self) -> set[str]:
        return {self.header.dtypes[band - 1] for band in self._stored_bands}

    @property
    def _source_windows(self) -> list[Window]:
        """The distinct windows that the sources of an index fill."""
        return list(dict.fromkeys(file.window for file in self.header.files if file.window))

    @property
    def _detection_source(self) -> RasterSource:
        """A copy that also reads the file's first three data bands, for fill detection.

        A single band, such as near infrared, can be 0 over land cover.
        """
        band_count = len(self.header.dtypes)
        data_bands = [band for band in range(1, band_count + 1) if band != self.alpha]
        bands = tuple(dict.fromkeys([*self.bands, *data_bands[:3]]))
        return self if bands == self.bands else replace(self, bands=bands)

    @property
    def _layout(self) -> RasterLayout:
        header = self.header
        source = self._detection_source
        return RasterLayout(
            name=header.name,
            window=header.georeference.window,
            dtype=np.result_type(*source._stored_dtypes),
            nodata=header.nodata,
            band_numbers=source.bands,
            is_lossy=header.is_lossy,
            is_striped=header.block_shape[1] >= header.georeference.shape[1],
        )

    @property
    def _sampled_parts(self) -> list[Window]:
        """The windows whose corners are examined: the file, or some of an index's sources."""
        file_window = self.header.georeference.window
        windows = self._source_windows
        stride = len(windows) // _MAX_SAMPLED_SOURCE_COUNT + 1
        parts = [window.intersect(file_window) for window in windows[::stride]]
        return [part for part in parts if part.size] or [file_window]

    def _get_collars(self, dataset: Any, read: Reader | None = None) -> Sequence[Collar]:
        if self.fixed_statistics:
            return self.fixed_statistics.collars
        return self._detect_collars(dataset, read)

    @cached(LRUCache(_MAX_CACHED_FILE_COUNT), key=_get_fill_cache_key, lock=threading.Lock())
    def _detect_collars(self, dataset: Any, read: Reader | None) -> list[Collar]:
        read = read or partial(self._detection_source._read_stored, dataset)
        collars = detect_collars(self._layout, read, self._sampled_parts)
        self._log_fill(", ".join(map(str, collars)))
        return collars

    @cached(LRUCache(_MAX_CACHED_FILE_COUNT), key=_get_fill_cache_key, lock=threading.Lock())
    def _compute_statistics(self, dataset: Any, read: Reader | None = None) -> FillStatistics:
        read = read or partial(self._detection_source._read_stored, dataset)
        collars = self._get_collars(dataset, read)
        statistics = compute_fill_statistics(self._layout, read, self._sampled_parts, collars)
        self._log_fill(str(replace(statistics, collars=())))  # the collars are already logged
        return statistics

    def _log_fill(self, description: str) -> None:
        if description and self.collars == "sure":
            log.info("%s has fill, which is read as nodata: %s.", self.header.name, description)

    def _read_native(self, dataset: Any, window: Window, out: np.ndarray) -> np.ndarray:
        """Read `window` into `out` without resampling, and return its validity."""
        halo = ARTEFACT_WIDTH if self._needs_artefact_halo(dataset, window) else 0
        padded = window.pad(halo).intersect(self.header.georeference.window)
        values, declared = self._read_stored(dataset, padded, out if padded == window else None)
        interior = window.relative_to(padded).slices
        valid = np.ascontiguousarray(declared[interior])
        # `valid` may share memory with `declared`, so find all fill before modifying it.
        for fill_mask in list(self._find_fill(dataset, window, padded, values, declared)):
            valid &= ~fill_mask
        for band, mask_values in self.band_masks:
            valid &= ~match_mask_values(dataset.read(band, window=to_ranges(window)), mask_values)
        if values is not out:
            with np.errstate(over="ignore"):  # float64 sentinels may exceed float32
                out[:] = values[:, *interior]
        if self.conversions:
            apply_conversions(out, [self.conversions[band - 1] for band in self.bands])
        return valid

    def _needs_artefact_halo(self, dataset: Any, window: Window) -> bool:
        """Return whether JPEG artefacts of a collar outside `window` may extend into it."""
        if self.header.is_lossy:
            return True
        return (
            self.finds_fill
            and set(self.header.dtypes) == {"uint8"}
            and window.shape != dataset.shape
            and any(collar.is_blurred for collar in self._get_collars(dataset))
        )

    def _find_fill(
        self, dataset: Any, window: Window, padded: Window, values: np.ndarray, valid: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yield masks of the fill in `window`. `values` and `valid` were read for `padded`."""
        if not self.finds_fill and not self.header.is_lossy:
            return
        detection_source = self._detection_source

        def read_part(part: Window) -> tuple[np.ndarray, np.ndarray]:
            if detection_source.bands != self.bands or part.intersect(padded) != part:
                return detection_source._read_stored(dataset, part)
            slices = part.relative_to(padded).slices
            return values[:, *slices], valid[slices]

        def get_statistics() -> FillStatistics:
            return self.fixed_statistics or self._compute_statistics(dataset, read_part)

        detector = NodataDetector(self._layout, read_part, get_statistics)
        interior = values[:, *window.relative_to(padded).slices]
        collars: Sequence[Collar] = ()
        if self.finds_fill:
            yield from detector.find_sentinel_pixels(interior, self.bands)
        if self.finds_fill and self.collars != "none":
            collars = self._get_collars(dataset, read_part)
            yield from detector.find_zero_fill(interior, window, self.bands, collars)
        yield from detector.find_collar_pixels(values, window, self.bands, collars)

    def _read_stored(
        self, dataset: Any, window: Window, out: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the stored values (band, y, x) of `window`, and their declared validity (y, x).

        The values are read into `out` if it has their dtype. A palette is expanded to colours.
        """
        header = self.header
        ranges = to_ranges(window)
        bands = self._stored_bands
        dtypes = self._stored_dtypes
        stored_dtype = np.result_type(*dtypes)
        if out is None or out.dtype != stored_dtype or header.palette:
            out = buffers.allocate_array((len(bands), *window.shape), stored_dtype)
        values = out
        if len(dtypes) == 1:
            dataset.read(bands, window=ranges, out=values)
        else:  # rasterio reads bands of one dtype at a time
            for band, band_out in zip(bands, values, strict=True):
                band_out[:] = dataset.read(band, window=ranges)
        valid = compute_valid_mask(values, self.nodata, stored_dtype)
        if header.palette:
            rgba = np.frombuffer(header.palette, np.uint8).reshape(-1, 4).T
            valid &= rgba[3].take(values[0], mode="clip") > 0
            values = rgba[[band - 1 for band in self.bands]].take(values[0], axis=1, mode="clip")
        if header.is_index:
            is_covered = np.zeros_like(valid)
            for source_window in header.find_source_windows(window):
                is_covered[source_window.intersect(window).relative_to(window).slices] = True
            valid &= is_covered
        if self.alpha:
            valid &= dataset.read(self.alpha, window=ranges) > 0
        if header.has_mask:
            # GDAL reports a mask that it cannot open as no mask, without an error.
            if MaskFlags.all_valid in dataset.mask_flag_enums[0]:
                raise RasterioIOError("its mask is missing")
            valid &= dataset.read_masks(bands[0], window=ranges) > 0
        return values, valid

    def _read_resampled(
        self, dataset: Any, window: Window, grid: Georeference, out: np.ndarray
    ) -> np.ndarray:
        """Resample `window` of the mosaic's `grid` into `out`, and return its validity.

        GDAL's result depends on the extent that it warps. Entire cells of the global grid are
        therefore warped, so that no pixel depends on `window` or on the mosaic's corner.
        """
        raster = self.header.georeference
        source_windows = find_source_windows(crop_grid(grid, self.window), raster)
        source_size = sum(part.size for part, _ in source_windows) or raster.window.size
        downsampling_factor = math.sqrt(source_size / self.window.size)
        # Smaller cells bound the number of source pixels in each.
        cell_side = max(WARP_SIDE >> max(round(math.log2(downsampling_factor)) - 1, 0), 8)
        valid = np.zeros(window.shape, bool)
        rows, columns = grid.global_offset
        for tile in window.shift(rows, columns).iter_tiles(cell_side, cell_side):
            cell = tile.shift(-rows, -columns).intersect(self.window)
            warped = self._resample_cell(dataset, crop_grid(grid, cell), downsampling_factor)
            overlap = cell.intersect(window)
            values = warped[:, *overlap.relative_to(cell).slices]
            slices = overlap.relative_to(window).slices
            valid[slices] = ~np.isnan(values[0])
            out[:, *slices] = values if out.dtype.kind == "f" else np.rint(np.nan_to_num(values))
        return valid

    def _resample_cell(
        self, dataset: Any, target: Georeference, downsampling_factor: float
    ) -> np.ndarray:
        """Return the float32 values (band, y, x) on the grid `target`, with NaN as nodata."""
        raster = self.header.georeference
        if self.resampling == "nearest":
            method = Resampling.nearest
        elif downsampling_factor >= _MIN_AVERAGING_FACTOR:
            method = Resampling.average
        else:
            method = Resampling.bilinear
        # Unless both have a CRS, their coordinates are assumed to be in the same one.
        has_crss = raster.crs and target.crs
        source_crs, target_crs = (raster.crs, target.crs) if has_crss else ("EPSG:3857",) * 2
        warped = np.full((len(self.bands), *target.shape), np.nan, np.float32)
        padding = math.ceil(downsampling_factor) + 2
        for source_window, transform in find_source_windows(target, raster, padding):
            values = np.empty((len(self.bands), *source_window.shape), np.float32)
            valid = self._read_native(dataset, source_window, values)
            np.copyto(values, np.nan, where=~valid)
            warp.reproject(
                values,
                warped,
                src_transform=transform,
                src_crs=source_crs,
                src_nodata=np.nan,
                dst_transform=target.transform,
                dst_crs=target_crs,
                dst_nodata=np.nan,
                init_dest_nodata=False,
                resampling=method,
            )
        return warped


def list_stored_tiles(header: Header, window: Window, zeros_are_fill: bool = False) -> list[Window]:
    """Split `window` of a file into tiles that are aligned with its blocks.

    Tiles for which a sparse GeoTIFF stores no block are omitted if they would be read as nodata.
    `zeros_are_fill` says that zeros count as nodata although the header does not declare them.
    """
    block_height, block_width = header.block_shape
    width = max(_STORED_TILE_SIDE // block_width, 1) * block_width
    height = max(_STORED_TILE_SIDE**2 // width, 1)
    if height >= block_height:
        height -= height % block_height
    tiles = [tile.intersect(window) for tile in window.iter_tiles(height, width)]
    if window.size <= _STORED_TILE_SIDE**2:
        return tiles
    if (is_stored := _read_stored_block_mask(header, zeros_are_fill)) is None:
        return tiles
    return [
        tile
        for tile in tiles
        if is_stored[
            tile.top // block_height : math.ceil(tile.bottom / block_height),
            tile.left // block_width : math.ceil(tile.right / block_width),
        ].any()
    ]


def _read_stored_block_mask(header: Header, zeros_are_fill: bool) -> np.ndarray | None:
    """Return which blocks (row, column) of a tiled TIFF are stored, if the others are nodata.

    Return None for any other file. GDAL would need one call for each block, so tifffile is used.
    """
    if header.path.startswith("/vsi"):
        return None
    try:
        with open_bytes(header.path) as file, tifffile.TiffFile(file) as tiff:
            page = tiff.pages.first
            sparse_value = float(page.tags.valueof("GDAL_NODATA", 0))
            # Strings are compared, so that NaN equals NaN.
            is_declared = all(str(value) == str(sparse_value) for value in header.nodata)
            if not page.is_tiled or not (is_declared or (zeros_are_fill and sparse_value == 0)):
                return None
            row_count = math.ceil(page.imagelength / page.tilelength)
            column_count = math.ceil(page.imagewidth / page.tilewidth)
            return np.reshape(page.databytecounts, (-1, row_count, column_count)).max(axis=0) > 0
    except tifffile.TiffFileError:  # the file has another format
        return None
