"""Sources that read raster files.

A `Mosaic` joins rasters that lie side by side on one grid. A `Stack` joins mosaics of the same
area, its *layers*, as the bands of one image. A *collar* is undeclared fill around a footprint.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np

from mrhmm_geo._numba import buffers
from mrhmm_geo.errors import InvalidFilesError
from mrhmm_geo.imagery import block_cache
from mrhmm_geo.imagery.header import UNREADABLE_FILE_HINT
from mrhmm_geo.imagery.nodata import MaskValues, RasterMask
from mrhmm_geo.imagery.raster_source import WARP_SIDE, RasterSource
from mrhmm_geo.imagery.source import Footprint, Profile, Source
from mrhmm_geo.imagery.window_index import WindowIndex
from mrhmm_geo.storage.file_groups import verify_listed_signatures
from mrhmm_geo.storage.gdal import reuse_local_config
from mrhmm_geo.storage.paths import redact_urls
from mrhmm_geo.window import Window, compute_union

_MAX_SCANNED_FILES = 32
"""Files that `describe_fill` samples. More find rare fill, but slow `info` and `open_mosaic`."""

_MAX_UNINDEXED_FILES = 64
"""Up to this many files, a linear search for those under a window is faster than an index."""

_MAX_PARTIAL_PRELOAD_FRACTION = 0.75
"""The part of the block cache that small files fill if not all fit. The rest is for the seams."""

_MAX_SMALL_FILE_PIXELS = 512**2
"""Any read of a file up to this size decodes most of it, so preloading it costs nothing."""

_MIN_IMAGE_BANDS = 3
"""With this many bands, or single-band layers of one data type, imagery is taken to be spectral."""

_MAX_FLAG_VALUES = 32
"""A band with no more distinct values is taken for flags, in which 0 is data and not fill."""

_MAX_SPECTRAL_RATIO = 50
"""The largest ratio of a spectral band's high to its low values. Heights, which reach down to 0,
exceed it. A higher limit finds collars in darker bands, but takes flat terrain for fill."""


@dataclass(frozen=True, eq=False, repr=False)
class Mosaic(Source):
    """Rasters on one grid. Where they overlap, the first with a valid pixel supplies it."""

    rasters: tuple[RasterSource, ...]

    @property
    def block_shape(self) -> tuple[int, int]:
        pixel_counts: Counter[tuple[int, int]] = Counter()
        for raster in self.rasters:
            has_random_access = raster.resampling or raster.header.uses_decode_cache
            shape = (WARP_SIDE, WARP_SIDE) if has_random_access else raster.header.block_shape
            pixel_counts[shape] += raster.window.size
        return pixel_counts.most_common(1)[0][0] if pixel_counts else (1, 1)

    @cached_property
    def footprints(self) -> list[Footprint]:
        return [
            Footprint(raster.header.name, clipped)
            for raster in self.rasters
            for window in raster.coverage
            if (clipped := window.intersect(self.georeference.window)).size
        ]

    @property
    def occupied_windows(self) -> list[Window]:
        return [window for raster in self.rasters for window in raster.stored_windows]

    @property
    def paths(self) -> list[str]:
        raster_paths = (file.path for raster in self.rasters for file in raster.header.files)
        return [*dict.fromkeys(raster_paths), *super().paths]

    def describe_nodata(self) -> list[str]:
        phrases = set(self.describe_fill())
        for raster in self.rasters:
            phrases.update(f"nodata {value:g}" for value in raster.nodata if value is not None)
            phrases.update(f"mask band {band}" for band, _ in raster.band_masks)
            if raster.alpha:
                phrases.add(f"alpha band {raster.alpha}")
            if raster.header.has_mask:
                phrases.add("mask")
            if raster.header.is_index:
                phrases.add("gaps in an index")
        return sorted(phrases)

    def describe_fill(self) -> list[str]:
        """Return a phrase for each kind of undeclared fill in a sample of the files.

        Raises FaultyFiles if a sampled file cannot be decoded.
        """
        stride = len(self.rasters) // _MAX_SCANNED_FILES + 1
        phrases = set()
        messages = []
        for raster in self.rasters[::stride] + self.rasters[-1:]:
            if not raster.finds_fill:
                continue
            try:
                statistics = raster.get_fill_statistics()
            except OSError as error:
                if error.errno:  # a system error, such as a full disk, and not a damaged file
                    raise
                messages.append(f"{str(error).rstrip('.')}.{UNREADABLE_FILE_HINT}")
                continue
            if raster.collars != "sure":
                statistics = replace(statistics, collars=())
            phrases.add(str(statistics))
        if messages:
            raise InvalidFilesError(list(dict.fromkeys(messages)))
        return sorted(phrases - {""})

    def replace_rasters(self, **changes: Any) -> Mosaic:
        """Return a mosaic in which every raster has the field values `changes`."""
        return replace(self, rasters=tuple(replace(raster, **changes) for raster in self.rasters))

    def share_blocks(self, tile: Window, halo: int) -> Mosaic:
        return self.replace_rasters(
            sharing=block_cache.Sharing(tile, halo, self.georeference.window)
        )

    def preload_files(self) -> Mosaic:
        """If not all files fit, preload the first of the small ones, which the first tiles read."""
        if _fit_in_cache(self.rasters):
            return self.replace_rasters(is_preloaded=True)
        free_bytes = _MAX_PARTIAL_PRELOAD_FRACTION * block_cache.MAX_CACHE_BYTES
        rasters = list(self.rasters)
        for index, raster in enumerate(rasters):
            free_bytes -= _compute_decoded_bytes(raster)
            if free_bytes < 0 or raster.header.georeference.window.size > _MAX_SMALL_FILE_PIXELS:
                break
            rasters[index] = replace(raster, is_preloaded=True)
        return replace(self, rasters=tuple(rasters))

    def as_mask(self, values: MaskValues) -> RasterMask:
        """Return this single-band mosaic as a mask that excludes `values`.

        The band holds codes, so it is never interpolated, and no value is taken for fill.
        """
        rasters = []
        for raster in self.rasters:
            header = replace(raster.header, palette=None, is_lossy=False)
            if values is not None:
                header = replace(header, nodata=(None,) * len(header.nodata))
            resampling = raster.resampling and "nearest"
            rasters.append(
                RasterSource(header, raster.window, raster.bands, raster.alpha, resampling)
            )
        return RasterMask(replace(self, rasters=tuple(rasters)), values)

    def apply_band_mask(self, index: int, values: MaskValues) -> Mosaic:
        """Mask each file separately, so that an overlapping file can replace its cloudy pixels."""
        rasters = (
            replace(raster, band_masks=(*raster.band_masks, (raster.bands[index], values)))
            for raster in self.rasters
        )
        return replace(self, rasters=tuple(rasters))

    def drop_masks(self) -> Mosaic:
        return replace(self.replace_rasters(band_masks=()), masks=())

    def select(self, indices: Sequence[int]) -> Mosaic:
        rasters = tuple(
            replace(raster, bands=tuple(raster.bands[index] for index in indices))
            for raster in self.rasters
        )
        profile = replace(self.profile.select(indices), dtype=find_common_dtype(rasters))
        return replace(self, profile=profile, rasters=rasters)

    def verify(self) -> None:
        super().verify()
        verify_listed_signatures([file for raster in self.rasters for file in raster.header.files])

    def crop(self, window: Window) -> Mosaic:
        return super().crop(window) if self.masks else self._crop(window)

    def _crop(self, window: Window) -> Mosaic:
        rasters = tuple(raster.crop(window) for raster in self._find_rasters(window))
        # Many windows of one file then share its cached footprint and its pickle.
        if len(self.rasters) == len(rasters) == 1 and rasters[0] is self.rasters[0]:
            return self
        return replace(self, rasters=rasters)

    @reuse_local_config()
    def _read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        grid = self.georeference
        rasters = self._find_rasters(window)
        pixels = buffers.allocate_array((self.profile.band_count, *window.shape), self.dtype)
        valid = self._read_first_raster(rasters[0] if rasters else None, window, pixels)
        for raster in rasters[1:]:
            part = window.intersect(grid.window).intersect(raster.window)
            slices = part.relative_to(window).slices
            part_pixels = pixels[:, *slices]
            part_valid = valid[slices]
            if not part_valid.any():
                part_valid[:] = raster.read(part, grid, part_pixels)
            elif not part_valid.all():
                raster_pixels = np.zeros_like(part_pixels)
                is_new = raster.read(part, grid, raster_pixels) & ~part_valid
                np.copyto(part_pixels, raster_pixels, where=is_new)
                part_valid |= is_new
        return pixels, valid

    def _read_first_raster(
        self, raster: RasterSource | None, window: Window, pixels: np.ndarray
    ) -> np.ndarray:
        """Read `raster` into `pixels`, zero the rest of `window`, and return the validity."""
        grid = self.georeference
        if raster is None:
            part = window._replace(bottom=window.top)
        else:
            part = window.intersect(grid.window).intersect(raster.window)
            if part == window:
                return raster.read(window, grid, pixels)
        valid = buffers.allocate_array(window.shape, bool)
        for border in part.get_complement(window):
            slices = border.relative_to(window).slices
            pixels[:, *slices] = 0
            valid[slices] = False
        if raster is not None:
            slices = part.relative_to(window).slices
            valid[slices] = raster.read(part, grid, pixels[:, *slices])
        return valid

    def _list_imagery_signatures(self) -> list[str]:
        signatures = []
        for raster in self.rasters:
            read_settings = raster.settings_signature
            for file in raster.header.files:
                signatures.append(f"{redact_urls(file.path)} {file.signature} {read_settings}")
        return signatures

    @cached_property
    def window_index(self) -> WindowIndex:
        """The spatial index of the windows of `rasters`."""
        return WindowIndex([raster.window for raster in self.rasters])

    def _find_rasters(self, window: Window) -> list[RasterSource]:
        """Return the rasters that touch `window` within the grid, in order of priority."""
        window = window.intersect(self.georeference.window)
        if not window.size:
            return []
        if len(self.rasters) <= _MAX_UNINDEXED_FILES:
            top, left, bottom, right = window
            return [
                raster
                for raster in self.rasters
                if (other := raster.window).left < right
                and other.right > left
                and other.top < bottom
                and other.bottom > top
            ]
        return [self.rasters[index] for index in self.window_index.find_intersecting(window)]


def _fit_in_cache(rasters: Sequence[RasterSource]) -> bool:
    """Return whether the block cache holds all bands of `rasters`."""
    totals = itertools.accumulate(map(_compute_decoded_bytes, rasters))
    return all(total <= block_cache.MAX_CACHE_BYTES for total in totals)


def _compute_decoded_bytes(raster: RasterSource) -> int:
    header = raster.header
    return header.georeference.window.size * sum(np.dtype(each).itemsize for each in header.dtypes)


def find_common_dtype(rasters: Sequence[RasterSource]) -> str:
    """Return the name of a data type that holds the values of all bands that are read."""
    return np.result_type(*{dtype for raster in rasters for dtype in raster.dtypes}).name


@dataclass(frozen=True, eq=False, repr=False)
class Stack(Source):
    """Mosaics that each supply some bands. A pixel is valid only if it is in every layer."""

    layers: tuple[Mosaic, ...]
    band_indices: tuple[tuple[int, ...], ...]
    """For each layer, the 0-based indices of its bands in the stack."""

    @classmethod
    def from_layers(cls, layers: Sequence[Mosaic], names: Sequence[str]) -> Stack:
        """Stack all bands of `layers` in order. `names` has the name of each layer."""
        layers = [_set_collar_mode(layer, layers) for layer in layers]
        profiles = [layer.profile for layer in layers]
        stacked = replace(
            profiles[0],
            names=tuple(name for profile in profiles for name in profile.names),
            file_band_count=sum(profile.band_count for profile in profiles),
            scaling=tuple(scale for profile in profiles for scale in profile.scaling or ()),
            layers=tuple(
                (name, number)
                for name, profile in zip(names, profiles, strict=True)
                for number in profile.band_numbers
            ),
        )
        counter = itertools.count()
        band_indices = [[next(counter) for _ in profile.names] for profile in profiles]
        return cls._build(stacked, layers, band_indices)

    @classmethod
    def _build(
        cls, profile: Profile, layers: Sequence[Mosaic], band_indices: list[list[int]]
    ) -> Stack:
        dtype = np.result_type(*(layer.profile.dtype for layer in layers))
        profile = replace(profile, dtype=dtype.name)
        return cls(layers[0].georeference, profile, tuple(layers), tuple(map(tuple, band_indices)))

    @property
    def rasters(self) -> tuple[RasterSource, ...]:
        """The rasters of all layers."""
        return tuple(raster for layer in self.layers for raster in layer.rasters)

    @cached_property
    def footprints(self) -> list[Footprint]:
        """The footprints of the first layer, clipped to the area that the other layers cover."""
        footprints = self.layers[0].footprints
        for layer in self.layers[1:]:
            clipped = []
            for name, window in footprints:
                overlapping = [other.window for other in layer.crop(window).footprints]
                if overlapping and (part := compute_union(overlapping).intersect(window)).size:
                    clipped.append(Footprint(name, part))
            footprints = clipped
        return footprints

    @property
    def block_shape(self) -> tuple[int, int]:
        return self.layers[0].block_shape

    @property
    def paths(self) -> list[str]:
        return [path for layer in self.layers for path in layer.paths] + super().paths

    @property
    def file_count(self) -> int:
        return len(self.rasters)

    def describe_nodata(self) -> list[str]:
        return sorted({phrase for layer in self.layers for phrase in layer.describe_nodata()})

    def share_blocks(self, tile: Window, halo: int) -> Stack:
        return replace(self, layers=tuple(layer.share_blocks(tile, halo) for layer in self.layers))

    def preload_files(self) -> Stack:
        if not _fit_in_cache(self.rasters):
            return self
        return replace(self, layers=tuple(layer.preload_files() for layer in self.layers))

    def select(self, indices: Sequence[int]) -> Stack:
        """Return a stack of the bands at `indices`, without the layers that supply none of them."""
        selections = []
        for layer, layer_indices in zip(self.layers, self.band_indices, strict=True):
            new_indices = [new for new, old in enumerate(indices) if old in layer_indices]
            if new_indices:
                selected = layer.select([layer_indices.index(indices[new]) for new in new_indices])
                selections.append((new_indices, selected))
        # The footprints follow the first layer, which must not depend on the argument order.
        selections.sort(key=lambda selection: selection[0])
        layers = [layer for _, layer in selections]
        band_indices = [new_indices for new_indices, _ in selections]
        stack = self._build(self.profile.select(indices), layers, band_indices)
        return replace(stack, masks=self.masks)

    def apply_band_mask(self, index: int, values: MaskValues) -> Stack:
        mask = self.select([index]).layers[0].as_mask(values)
        return replace(self, masks=(*self.masks, mask))

    def verify(self) -> None:
        super().verify()
        for layer in self.layers:
            layer.verify()

    def _crop(self, window: Window) -> Stack:
        return replace(self, layers=tuple(layer.crop(window) for layer in self.layers))

    def _read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        pixels = buffers.allocate_array((self.profile.band_count, *window.shape), self.dtype)
        layers = list(zip(self.layers, self.band_indices, strict=True))
        validities = []
        valid_band_counts = np.zeros(window.shape, np.uint8)
        for layer, indices in layers:
            pixels[list(indices)], valid = layer.read(window)
            validities.append(valid)
            valid_band_counts += valid * np.uint8(len(indices))
        # A layer of heights or flags may be 0 where the other layers have data. Its zeros are a
        # collar only where most bands are invalid.
        is_mostly_valid = 2 * valid_band_counts >= self.profile.band_count
        for position, (layer, indices) in enumerate(layers):
            if not any(raster.collars == "tentative" for raster in layer.rasters):
                continue
            is_disputed = is_mostly_valid & ~validities[position]
            if is_disputed.any():
                values, valid = layer.replace_rasters(collars="none").read(window)
                validities[position] = validities[position] | (is_disputed & valid)
                for index, band in zip(indices, values, strict=True):
                    np.copyto(pixels[index], band, where=is_disputed)
        return pixels, reduce(np.logical_and, validities)

    def _list_imagery_signatures(self) -> list[str]:
        return [
            f"{indices} {signature}"
            for layer, indices in zip(self.layers, self.band_indices, strict=True)
            for signature in layer.list_signatures()
        ]


def _set_collar_mode(layer: Mosaic, layers: Sequence[Mosaic]) -> Mosaic:
    """Return `layer` with the collar detection that suits it as one of `layers`.

    Zero is fill in an image and in one of several spectral bands, but data in flags or heights.
    """
    if layer.profile.band_count >= _MIN_IMAGE_BANDS:
        return layer
    similar_count = sum(
        other.profile.band_count < _MIN_IMAGE_BANDS and other.dtype == layer.dtype
        for other in layers
    )
    layer = layer.replace_rasters(collars="tentative")
    if similar_count >= _MIN_IMAGE_BANDS and layer.rasters[0].finds_fill:
        statistics = layer.rasters[0].get_fill_statistics()
        value_range = next(iter(statistics.ranges.values()), None)
        is_spectral = not value_range or value_range[0] > value_range[1] / _MAX_SPECTRAL_RATIO
        if statistics.distinct_count > _MAX_FLAG_VALUES and is_spectral:
            return layer.replace_rasters(collars="sure")
    return layer
