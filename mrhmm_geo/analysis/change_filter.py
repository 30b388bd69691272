"""The filter that makes `compare` ignore changes which are uncertain or small.

A changed pixel is *uncertain* if its confidence in either map is below the minimum. A *region* is a
4-connected set of the remaining changed pixels, whatever their transitions. A first pass over the
map finds the small regions that span tiles, so the result is exact for any minimum area.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mrhmm_geo.analysis.areas import PixelAreas
from mrhmm_geo.analysis.confidence import ConfidenceRaster
from mrhmm_geo.analysis.stitching import PartialPatch, PatchStitcher, find_links
from mrhmm_geo.analysis.tracing import compute_patches
from mrhmm_geo.errors import InputError
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.storage.paths import compute_digest
from mrhmm_geo.window import Window

REASON_COUNT = 2
_LOW_CONFIDENCE, _SMALL_AREA, NOT_IGNORED = range(REASON_COUNT + 1)
"""The reasons for which a pixel's change is ignored, followed by the value of any other pixel."""

_AREA_TOLERANCE = 1e-6
"""The relative rounding error within which a region has the minimum area."""


class RegionPart(NamedTuple):
    """The piece of a region that lies in one tile."""

    tile: Window
    patch: int
    size: int


@dataclass(frozen=True, eq=False)
class ChangeFilter:
    """The thresholds below which a change is ignored. It is sent to the workers."""

    min_area: int | str
    """A number of pixels, or square metres such as "20m2"."""
    min_confidence: int
    confidence_rasters: Mapping[str, ConfidenceRaster]
    """The rasters of the "old" and the "new" map, on the new map's grid."""
    pixel_areas: PixelAreas

    def __post_init__(self) -> None:
        if isinstance(self.min_area, str) and np.isnan(self.pixel_areas.square_metres_per_unit):
            raise InputError(
                f"`min_area` is {self.min_area}, but the new map has no CRS to give its pixels a "
                "size. Give a number of pixels."
            )

    @property
    def min_size(self) -> float:
        """`min_area` as a pixel count or, if it is in square metres, in area units."""
        if isinstance(self.min_area, int):
            return self.min_area
        units = float(self.min_area.removesuffix("m2")) / self.pixel_areas.square_metres_per_unit
        return units * (1 - _AREA_TOLERANCE)

    @property
    def paths(self) -> list[str]:
        return [path for raster in self.confidence_rasters.values() for path in raster.source.paths]

    def compute_fingerprint(self) -> str:
        """Return a digest of the thresholds and of the confidence rasters."""
        rasters = [
            raster.source.compute_fingerprint() for raster in self.confidence_rasters.values()
        ]
        return compute_digest(self.min_area, self.min_confidence, rasters)

    def list_partial_regions(
        self, is_changed: np.ndarray, window: Window
    ) -> list[PartialPatch[RegionPart]]:
        """Return the regions that continue beyond a tile. `window` has a halo of one pixel."""
        tile = window.pad(-1)
        image = self._select_certain_changes(is_changed, window)
        patches, sizes = self._measure_regions(image, tile)
        return [
            PartialPatch([RegionPart(tile, patch, int(sizes[patch]))], links)
            for patch, links in find_links(image, patches, tile).items()
        ]

    def find_small_parts(
        self, tile_regions: Iterable[list[PartialPatch[RegionPart]]]
    ) -> dict[Window, list[int]]:
        """Stitch the partial regions of all tiles. Return each tile's patches of the small ones."""
        stitcher = PatchStitcher[RegionPart]()
        small_parts: dict[Window, list[int]] = {}
        for partial_regions in tile_regions:
            for parts in stitcher.add_tile(partial_regions):
                if sum(part.size for part in parts) < self.min_size:
                    for part in parts:
                        small_parts.setdefault(part.tile, []).append(part.patch)
        return small_parts

    def compute_reasons(
        self, is_changed: np.ndarray, window: Window, small_parts: list[int]
    ) -> np.ndarray:
        """Return why each pixel of a tile is ignored. `window` has a halo of one pixel."""
        tile = window.pad(-1)
        image = self._select_certain_changes(is_changed, window)
        reasons = np.full(tile.shape, NOT_IGNORED, np.uint8)
        reasons[(is_changed & (image == NO_CLASS))[1:-1, 1:-1]] = _LOW_CONFIDENCE
        if self.min_area:
            patches, sizes = self._measure_regions(image, tile)
            is_small = np.append(sizes < self.min_size, False)  # The last is for unchanged pixels.
            is_small[list(find_links(image, patches, tile))] = False
            is_small[small_parts] = True
            reasons[is_small.take(patches, mode="clip")] = _SMALL_AREA
        return reasons

    def summarize_totals(self, totals: np.ndarray, compared_units: int) -> dict[str, Any]:
        """Return the value of `Comparison.ignored`, from the totals (2, reason) of all tiles."""
        pixels, units = totals
        return {
            "min_area": self.min_area,
            "min_confidence": self.min_confidence,
            "confidence_of": list(self.confidence_rasters),
            "pixels": int(pixels.sum()),
            "square_metres": self.pixel_areas.to_square_metres(units.sum()),
            "share": float(units.sum() / compared_units),
            "low_confidence_pixels": int(pixels[_LOW_CONFIDENCE]),
            "small_area_pixels": int(pixels[_SMALL_AREA]),
        }

    def _select_certain_changes(self, is_changed: np.ndarray, window: Window) -> np.ndarray:
        """Return an image that has class 0 at each certain change, and `NO_CLASS` elsewhere."""
        for raster in self.confidence_rasters.values():
            is_changed = is_changed & (raster.read(window) >= self.min_confidence)
        return np.where(is_changed, np.uint8(0), np.uint8(NO_CLASS))

    def _measure_regions(self, image: np.ndarray, tile: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return each pixel's patch index, and each patch's size in the unit of `min_size`."""
        patches, patch_classes = compute_patches(image)
        pixels, units = self.pixel_areas.compute_totals(patches, tile, len(patch_classes))
        return patches, pixels if isinstance(self.min_area, int) else units
