"""Rasterization of geometries, with a result that does not depend on the requested window.

Geometries are in pixel coordinates: x is the column and y the row. A *part* is a single polygon,
line or point of a feature, which may be multipart.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import shapely
from affine import Affine
from rasterio.features import rasterize
from shapely import GeometryType

from mrhmm_geo.storage.gdal import configure_rasterio
from mrhmm_geo.storage.paths import compute_digest
from mrhmm_geo.window import Window, find_intersecting

CELL_SIZE = 256
"""Side in pixels of the cells of a fixed grid. Parts are always rasterized into complete cells, so
that GDAL's rounding does not depend on the requested window."""

_MAX_TESTED_CENTRES = 1 << 16
"""Largest bounding box, in pixels, that is searched for a pixel centre inside a thin polygon. A
polygon with a larger box is assumed to contain one, which bounds the time of the search."""

_MAX_LINE_OFFSET = 1.5
"""Upper bound on the distance in pixels between a line and the pixels that it is rasterized to."""


@dataclass(frozen=True, eq=False)
class Shapes:
    """Parts of features, ready to be rasterized. Each array has one entry for each part."""

    parts: np.ndarray
    feature_indices: np.ndarray
    """The index of the feature that each part belongs to."""
    classes: np.ndarray
    """The class index of each part."""
    extent: Window
    """The window outside which nothing is rasterized."""
    global_offset: tuple[int, int] = (0, 0)
    """That of the grid, if the cells must not depend on its corner."""

    @classmethod
    def from_geometries(
        cls,
        geometries: np.ndarray,
        classes: np.ndarray,
        extent: Window,
        global_offset: tuple[int, int] = (0, 0),
    ) -> Shapes:
        """Split features into parts. `classes` holds the class index of each feature."""
        parts, feature_indices = split_multipart(_replace_subpixel_polygons(geometries))
        is_nonempty = ~shapely.is_empty(parts)
        feature_indices = feature_indices[is_nonempty]
        return cls(
            parts[is_nonempty], feature_indices, classes[feature_indices], extent, global_offset
        )

    @cached_property
    def boxes(self) -> np.ndarray:
        """The bounding window (part, 4) of each part."""
        return compute_pixel_boxes(self.parts)

    def select(self, indices: np.ndarray) -> Shapes:
        """Return the parts at `indices`, in that order."""
        return replace(
            self,
            parts=self.parts[indices],
            feature_indices=self.feature_indices[indices],
            classes=self.classes[indices],
        )

    def crop(self, window: Window) -> Shapes:
        """Return the parts whose bounding windows intersect `window`."""
        return self.select(find_intersecting(self.boxes, window))

    def has_overlap(self, window: Window) -> bool:
        """Return whether any part may be rasterized to a pixel of `window`."""
        box = shapely.box(window.left, window.top, window.right, window.bottom)
        nearby_parts = self.parts[find_intersecting(self.boxes, window)]
        return bool(shapely.dwithin(nearby_parts, box, _MAX_LINE_OFFSET).any())

    def rasterize(self, window: Window, values: np.ndarray, fill: int) -> np.ndarray:
        """Return an image (y, x) of the entry in `values` of the last part that covers each pixel.

        Pixels that no part covers get `fill`.
        """
        image = np.full(window.shape, fill, values.dtype)
        clipped_window = window.intersect(self.extent)
        lookup_table = np.append(values, values.dtype.type(fill))  # index -1 selects `fill`
        rows, columns = self.global_offset
        with configure_rasterio():
            for tile in clipped_window.shift(rows, columns).iter_tiles(CELL_SIZE, CELL_SIZE):
                cell = tile.shift(-rows, -columns)
                overlap = cell.intersect(clipped_window)
                if len(indices := find_intersecting(self.boxes, overlap)):
                    part_image = self._rasterize_cell(cell, indices)[
                        overlap.relative_to(cell).slices
                    ]
                    image[overlap.relative_to(window).slices] = lookup_table[part_image]
        return image

    def compute_fingerprint(self) -> str:
        """Return a digest of the parts, their classes and the extent."""
        wkb = shapely.to_wkb(self.parts).tolist()
        return compute_digest(wkb, self.classes.tolist(), list(self.extent))

    def _rasterize_cell(self, cell: Window, indices: np.ndarray) -> np.ndarray:
        """Return int32 (y, x): the last of the part `indices` that covers each pixel, or -1."""
        top, left, bottom, right = cell.pad(2)
        clipped = shapely.clip_by_rect(self.parts[indices], left, top, right, bottom)
        pairs = zip(clipped, indices.tolist(), strict=True)
        shapes = [(part.__geo_interface__, index) for part, index in pairs if not part.is_empty]
        # Extra rows keep the transform from being the identity, for which rasterio emits a warning.
        padding = 2 if cell.top == 1 else 1
        image = np.full((CELL_SIZE + padding, CELL_SIZE), -1, np.int32)
        if shapes:
            rasterize(
                shapes, out=image, transform=Affine.translation(cell.left, cell.top - padding)
            )
        return image[padding:]


def split_multipart(geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split `geometries` into parts. Return the parts and the index of each part's geometry."""
    parts, geometry_indices = shapely.get_parts(geometries, return_index=True)
    while (shapely.get_type_id(parts) > GeometryType.POLYGON).any():  # nested collections
        parts, parent_indices = shapely.get_parts(parts, return_index=True)
        geometry_indices = geometry_indices[parent_indices]
    return parts, geometry_indices


def compute_pixel_boxes(geometries: np.ndarray) -> np.ndarray:
    """Return int64 (geometry, 4): top, left, bottom and right of the pixels that each may cover."""
    left, top, right, bottom = shapely.bounds(geometries).T
    starts = np.floor([top, left])
    ends = np.array([bottom, right])
    is_polygon = np.isin(
        shapely.get_type_id(geometries), (GeometryType.POLYGON, GeometryType.MULTIPOLYGON)
    )
    ends = np.where(is_polygon, np.maximum(np.ceil(ends), starts + 1), np.floor(ends) + 1)
    return np.ascontiguousarray(np.concatenate([starts, ends]).T, np.int64)


def _replace_subpixel_polygons(geometries: np.ndarray) -> np.ndarray:
    """Replace each polygon that contains no pixel centre with a point inside it."""
    points = shapely.point_on_surface(geometries)
    x, y = np.floor([shapely.get_x(points), shapely.get_y(points)]) + 0.5
    is_polygon = shapely.get_dimensions(geometries) == 2
    needs_search = is_polygon & ~shapely.contains_xy(geometries, x, y)
    boxes = compute_pixel_boxes(geometries[needs_search])
    result = geometries.copy()
    for index, box in zip(np.flatnonzero(needs_search), boxes, strict=True):
        window = Window(*box.tolist())
        if window.size <= _MAX_TESTED_CENTRES:
            rows, columns = np.mgrid[window.slices] + 0.5
            if not shapely.contains_xy(geometries[index], columns, rows).any():
                result[index] = points[index]
    return result
