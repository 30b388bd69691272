"""The area of interest (AOI): the part of a mosaic that a run is limited to.

It is given as a bounding box or as the features of a vector file. The vector libraries are slow to
import, so they are imported only for a file.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mrhmm_geo.geo import alignment
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.objects import is_vector_object
from mrhmm_geo.storage.paths import compute_digest
from mrhmm_geo.window import Window, compute_union

if TYPE_CHECKING:
    from mrhmm_geo.geo.shapes import Shapes
    from mrhmm_geo.geo.vector_layer import Layer


@dataclass(frozen=True, eq=False)
class AreaOfInterest:
    """An area of interest on the pixel grid of a mosaic."""

    window: Window
    """The bounding window, clipped to the grid."""
    shapes: Shapes | None = None
    """The features of a vector file, or None for a bounding box."""
    paths: tuple[str, ...] = ()
    """The files that the features were read from."""

    def compute_mask(self, window: Window) -> np.ndarray | None:
        """Return a boolean mask (y, x) of the pixels inside the area; None for a bounding box."""
        if self.shapes is None:
            return None
        return self.shapes.rasterize(window, self.shapes.classes, 0).view(bool)

    def has_overlap(self, window: Window) -> bool:
        """Return whether `window` may contain a pixel of the area."""
        overlap = window.intersect(self.window)
        return overlap.size > 0 and (self.shapes is None or self.shapes.has_overlap(overlap))

    def compute_fingerprint(self) -> str:
        """Return a digest of the window and the geometries."""
        return compute_digest(list(self.window), self.shapes and self.shapes.compute_fingerprint())


def open_area_of_interest(aoi: Any, georeference: Georeference) -> AreaOfInterest:
    """Locate an area of interest on the grid of `georeference`.

    `aoi` is (left, bottom, right, top) in the grid's CRS, or a vector file or object in any CRS.
    """
    if isinstance(aoi, str | os.PathLike) or is_vector_object(aoi):
        return _read_vector_area(aoi, georeference)
    bounds = alignment.validate_bounds(aoi, "area of interest")
    window = alignment.compute_bounds_window(bounds, georeference).intersect(georeference.window)
    if not window.size:
        raise alignment.build_no_overlap_error(
            "The area of interest", bounds, georeference.crs, georeference
        )
    return AreaOfInterest(window)


def build_layer_shapes(layer: Layer, grid: Georeference) -> Shapes:
    """Return all features of `layer` in the pixel coordinates of `grid`, each with class 1."""
    from mrhmm_geo.geo.reprojection import project_layer
    from mrhmm_geo.geo.shapes import Shapes

    geometries = project_layer(layer, grid, np.ones(len(layer.ids), bool))
    geometries = geometries[geometries.astype(bool)]
    classes = np.ones(len(geometries), np.uint8)
    return Shapes.from_geometries(geometries, classes, grid.window, grid.global_offset)


def _read_vector_area(aoi: Any, grid: Georeference) -> AreaOfInterest:
    from mrhmm_geo.geo.vector_objects import resolve_vector
    from mrhmm_geo.geo.vector_reader import read_layer

    layer, paths = read_layer(resolve_vector(aoi))
    shapes = build_layer_shapes(layer, grid)
    window = compute_union([Window(*box) for box in shapes.boxes.tolist()])
    return AreaOfInterest(window.intersect(grid.window), shapes, tuple(paths))
