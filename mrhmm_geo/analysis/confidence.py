"""Reading the confidence raster of a map, tile by tile."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.mosaic import Mosaic
from mrhmm_geo.labels.raster import build_file_mosaic, read_map_header
from mrhmm_geo.labels.raster_files import locate_class_raster
from mrhmm_geo.maps import metadata
from mrhmm_geo.option_parsers import MAX_CONFIDENCE
from mrhmm_geo.options import PathLike
from mrhmm_geo.storage.gdal import configure_rasterio
from mrhmm_geo.storage.paths import redact_urls
from mrhmm_geo.window import Window

NO_CONFIDENCE = 255
"""The value of a pixel whose confidence is unknown."""

_MAX_GRID_OFFSET = 0.01
"""The distance in pixels within which the corners of two grids are equal, to allow for rounding."""


@dataclass(frozen=True, eq=False)
class ConfidenceRaster:
    """A file with the confidence of each pixel of a map. It is sent to the workers."""

    source: Mosaic

    @classmethod
    def find(
        cls, class_map: ClassMap, path: PathLike | Literal[False] | None, grid: Georeference
    ) -> ConfidenceRaster | None:
        """Open `path` on `grid`, or if it is None the raster that was written with `class_map`.

        Return None if `path` is False or no raster was written. Raise InputError for a file that
        is not a confidence raster on the grid of `class_map`.
        """
        if path is None and class_map.paths:
            path = metadata.find_confidence_raster(class_map.paths[0])
        if not path:
            return None
        name = redact_urls(path)
        header = read_map_header(path)
        kind = (metadata.read_record(header.path) or {}).get("kind", metadata.CONFIDENCE_KIND)
        if kind != metadata.CONFIDENCE_KIND:
            raise InputError(f"{name} is a {kind}; expected a confidence raster.")
        if len(header.dtypes) != 1 or np.dtype(header.dtypes[0]).kind not in "iu":
            raise InputError(
                f"{name} has {len(header.dtypes)} band(s) of {header.dtypes[0]}; expected one band "
                f"of integer confidence from 0 to {MAX_CONFIDENCE}."
            )
        if not _is_same_grid(header.georeference, class_map.grid):
            raise InputError(
                f"{name} and {class_map.name} differ in size or position. Give the confidence "
                "raster of that map."
            )
        with configure_rasterio():
            file = locate_class_raster(header, grid)
        return cls(build_file_mosaic(file, grid))

    def read(self, window: Window) -> np.ndarray:
        """Return uint8 (y, x) from 0 to 100, or `NO_CONFIDENCE`. An override counts as 100."""
        (pixels,), valid = self.source.read(window)
        valid = valid & (pixels != NO_CONFIDENCE)
        is_invalid = valid & ((pixels < 0) | (pixels > metadata.OVERRIDDEN_CONFIDENCE))
        if is_invalid.any():
            raise InputError(
                f"{self.source.footprints[0].name} holds the value {pixels[is_invalid][0]}; "
                f"expected confidence from 0 to {MAX_CONFIDENCE}."
            )
        confidence = np.minimum(pixels, MAX_CONFIDENCE).astype(np.uint8)
        confidence[~valid] = NO_CONFIDENCE
        return confidence


def _is_same_grid(first: Georeference, second: Georeference) -> bool:
    height, width = first.shape
    corners = np.array([[0, width, 0], [0, 0, height]])
    converted = ~second.transform @ (first.transform @ tuple(corners))
    is_aligned = np.allclose(converted, corners, rtol=0, atol=_MAX_GRID_OFFSET)
    return first.shape == second.shape and is_aligned
