"""Regularization: squaring the outlines of buildings, without gaps or overlaps among polygons.

A *building* is a patch of a regularized class, and its *outline* is the squared polygon. A tile
reads a halo that holds all of each building near it, so adjacent tiles compute equal outlines. The
pixels of each squared building take the nearest other class before the tile is traced, and the
outlines are then cut out of the traced polygons. Of two outlines that overlap, the later in
row-major order is cut by the earlier.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import shapely
from affine import Affine
from scipy import ndimage

from mrhmm_geo.analysis import outline_fit
from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.analysis.tracing import (
    build_wkb_polygons,
    classify_corners,
    compute_patches,
    trace_chains,
)
from mrhmm_geo.geo.alignment import compute_pixel_vectors, get_projected_unit_length
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.storage.gdal import configure_rasterio
from mrhmm_geo.window import Window, compute_union, find_intersecting

MAX_BUILDING_SIDE = 1000
"""The largest height and width of a building in pixels. The halo of a tile grows with it."""

_MAX_PROTRUSION = 12
"""The pixels by which an outline may extend beyond its building's bounding box."""

_INITIAL_HALO = 96
_MAX_HALO_STEP = 512

_MIN_IOU = 0.6
"""The IoU with its building below which an outline is rejected. A higher value leaves more of the
irregular patches as they were traced."""

_MIN_HOLE_PIXELS = 16
"""The smallest hole that an outline keeps. A higher value fills more noise, and more courtyards."""

_MIN_RING_POINTS, _MAX_RING_POINTS = 16, 600
"""The points at which a ring is sampled. The time of a fit is quadratic in their number."""

_MIN_CIRCLE_RADIUS = 7
"""The smallest round building, in pixels. The classifier rounds smaller ones of any shape."""

_MAX_CIRCLE_DEVIATION = 0.05
"""The relative standard deviation of a round building's radius. That of a square is 0.11."""

_ROUNDING_TOLERANCE = 1e-6
"""The distance or area in pixels below which a gap or a fragment is rounding error."""


class Outline(NamedTuple):
    """The squared polygon of one building."""

    first_pixel: tuple[int, int]
    """The building's first row and column in row-major order, which identify it."""
    class_index: int
    box: Window
    mask: np.ndarray
    """Whether each pixel of `box` belongs to the building."""
    polygon: shapely.Polygon
    """The outline in pixel coordinates of the map."""

    @property
    def bounds(self) -> Window:
        """A window that contains both the building and its outline."""
        return self.box.pad(_MAX_PROTRUSION)


@dataclass(frozen=True, eq=False)
class Regularizer:
    """Squares the buildings of a map file. It is sent to the workers."""

    class_map: ClassMap
    class_indices: list[int]
    tolerance: float
    """The tolerance in pixels with which the other polygons are simplified."""

    def regularize_tile(self, tile: Window) -> tuple[np.ndarray, list[Outline]]:
        """Return the classes to trace, with a halo of one pixel, and the outlines near `tile`.

        The outlines are in row-major order. They include all that touch `tile` or its buildings.
        """
        window, classes, buildings = self._read_buildings(tile)
        erased = classes.copy()
        outlines = []
        for (box, mask), metric in zip(buildings, self._compute_metrics(buildings), strict=True):
            is_nodata = classes[box.pad(_MAX_PROTRUSION).relative_to(window).slices] == NO_CLASS
            nodata = shapely.multipolygons(_trace_mask(is_nodata, -_MAX_PROTRUSION))
            polygon = fit_outline(_trace_mask(mask)[0], nodata or shapely.Polygon(), metric)
            if polygon is None:
                continue
            column = int(mask[0].argmax())
            surroundings = classes[box.pad(1).relative_to(window).slices]
            replacement = self._find_replacement_classes(surroundings, polygon)
            np.copyto(erased[box.relative_to(window).slices], replacement, where=mask)
            shifted = transform_geometries(polygon, Affine.translation(box.left, box.top))
            class_index = int(surroundings[1, column + 1])
            outlines.append(Outline((box.top, box.left + column), class_index, box, mask, shifted))
        return erased[tile.pad(1).relative_to(window).slices].copy(), outlines

    def _read_buildings(
        self, tile: Window
    ) -> tuple[Window, np.ndarray, list[tuple[Window, np.ndarray]]]:
        """Return a window, its classes, and the box and mask of each building near `tile`.

        The halo grows until it truncates no such building.
        """
        is_regularized = np.isin(np.arange(NO_CLASS + 1), self.class_indices)
        halo = _INITIAL_HALO
        while True:
            window = tile.pad(halo)
            classes = self.class_map.read(window.pad(1))
            patches, patch_classes = compute_patches(
                np.where(is_regularized[classes], classes, np.uint8(NO_CLASS))
            )
            patches = np.where(patches < len(patch_classes), patches, -1) + 1
            boxes = {
                label: Window(y.start, x.start, y.stop, x.stop).shift(window.top, window.left)
                for label, (y, x) in enumerate(ndimage.find_objects(patches), 1)
                if max(y.stop - y.start, x.stop - x.start) <= MAX_BUILDING_SIDE
            }
            area = compute_union(
                [tile, *(box for box in boxes.values() if box.intersect(tile).size)]
            )
            area = area.pad(2 * _MAX_PROTRUSION)
            boxes = {label: box for label, box in boxes.items() if box.intersect(area).size}
            required = compute_union([area, *boxes.values()]).pad(_MAX_PROTRUSION)
            if required.intersect(window) == required:
                buildings = [
                    (box, patches[box.relative_to(window).slices] == label)
                    for label, box in boxes.items()
                ]
                return window.pad(1), classes, buildings
            halo += min(halo, _MAX_HALO_STEP)

    def _compute_metrics(self, buildings: list[tuple[Window, np.ndarray]]) -> np.ndarray:
        """Return a matrix (2, 2) for each building, from pixels to a frame with true angles.

        Angles are those of a projected CRS, and otherwise those on the ellipsoid.
        """
        grid = self.class_map.grid
        if buildings and math.isnan(get_projected_unit_length(grid)):
            rows, columns = np.array([box[:2] for box, _ in buildings], float).T
            with configure_rasterio():
                vectors = compute_pixel_vectors(grid, rows, columns)
            if vectors is not None and np.linalg.det(vectors.T).all():
                return vectors.transpose(2, 0, 1)
        matrix = np.reshape(grid.transform[:6], (2, 3))[:, :2]
        return np.broadcast_to(matrix, (len(buildings), 2, 2))

    def _find_replacement_classes(
        self, surroundings: np.ndarray, polygon: shapely.Polygon
    ) -> np.ndarray:
        """Return the nearest other class for each pixel of a box, given with a halo of one pixel.

        Pixels deep inside `polygon` get no class, so that no patches merge beneath it.
        """
        is_missing = np.isin(surroundings, [*self.class_indices, NO_CLASS])
        if is_missing.all():
            return np.full_like(surroundings[1:-1, 1:-1], NO_CLASS)
        nearest = ndimage.distance_transform_edt(is_missing, None, False, True)
        replacement = surroundings[tuple(nearest)][1:-1, 1:-1]
        rows, columns = np.indices(replacement.shape) + 0.5
        interior = polygon.buffer(-1 - self.tolerance)
        shapely.prepare(interior)
        replacement[shapely.contains_xy(interior, columns, rows)] = NO_CLASS
        return replacement


def _trace_mask(mask: np.ndarray, origin: int = 0) -> np.ndarray:
    """Return the polygons of `mask`, whose first row and column have the coordinate `origin`."""
    if not mask.any():
        return np.empty(0, object)
    classes = np.pad(np.where(mask, 0, NO_CLASS).astype(np.uint8), 1, constant_values=NO_CLASS)
    patches, _ = compute_patches(classes)
    vertices, chains = trace_chains(classes, patches, classify_corners(classes, False), 0, 0)
    return shapely.from_wkb(
        build_wkb_polygons(vertices, chains, Affine.translation(origin, origin))
    )


def fit_outline(
    polygon: shapely.Polygon, nodata: shapely.Geometry, metric: np.ndarray
) -> shapely.Polygon | None:
    """Return the outline of a traced polygon, or None if it is round or no outline fits it.

    All geometries are in pixel coordinates. The walls are at right angles after the linear map
    `metric`, and the outline is clipped so that it does not extend into `nodata`.
    """
    (a, b), (d, e) = metric / math.sqrt(abs(np.linalg.det(metric)))
    to_frame = Affine(a, b, 0, d, e, 0)
    boundaries = shapely.get_rings(transform_geometries(polygon, to_frame))
    nodata_in_frame = transform_geometries(nodata, to_frame)
    shell = _sample_ring(boundaries[0], nodata_in_frame)
    if _is_round(shell.points):
        return None
    angle = outline_fit.find_orientation(shell)

    def fit_polygon(ring: outline_fit.Ring) -> shapely.Geometry:
        fitted = shapely.Polygon(outline_fit.fit_ring(ring, angle))
        return shapely.make_valid(fitted, method="structure", keep_collapsed=False)

    outline = fit_polygon(shell)
    for hole in boundaries[1:]:
        if round(shapely.Polygon(hole).area) >= _MIN_HOLE_PIXELS:
            outline -= fit_polygon(_sample_ring(hole, nodata_in_frame))
    outline = shapely.make_valid(transform_geometries(outline, ~to_frame), method="structure")
    parts = shapely.get_parts(outline - nodata)
    if not len(parts):
        return None
    outline = parts[shapely.area(parts).argmax()]
    if not polygon.envelope.buffer(_MAX_PROTRUSION).contains(outline):
        return None
    shared_area = outline.intersection(polygon).area
    iou = shared_area / (outline.area + polygon.area - shared_area)
    return outline if iou >= _MIN_IOU else None


def _sample_ring(ring: shapely.LinearRing, nodata: shapely.Geometry) -> outline_fit.Ring:
    vertices = shapely.get_coordinates(ring)[:: 1 if ring.is_ccw else -1]
    distances = np.append(0, np.hypot(*np.diff(vertices, axis=0).T).cumsum())
    count = int(np.clip(round(distances[-1]), _MIN_RING_POINTS, _MAX_RING_POINTS))
    spacing = distances[-1] / count
    positions = (np.arange(count) + 0.5) * spacing
    points = np.column_stack([np.interp(positions, distances, axis) for axis in vertices.T])
    is_truncated = shapely.dwithin(nodata, shapely.points(points), _ROUNDING_TOLERANCE)
    return outline_fit.Ring(points, spacing, is_truncated)


def _is_round(points: np.ndarray) -> bool:
    radii = np.hypot(*(points - points.mean(axis=0)).T)
    return radii.mean() >= _MIN_CIRCLE_RADIUS and radii.std() < _MAX_CIRCLE_DEVIATION * radii.mean()


def transform_geometries(geometries: Any, transform: Affine) -> Any:
    """Apply `transform` to one geometry or to an array of them."""
    return shapely.transform(geometries, lambda x, y: transform @ (x, y), interleaved=False)


def list_preceding_neighbours(outlines: list[Outline]) -> list[list[Outline]]:
    """Return for each of `outlines` the earlier ones that it may overlap."""
    bounds = np.array([outline.bounds for outline in outlines])
    return [
        [outlines[other] for other in find_intersecting(bounds[:index], outline.bounds)]
        for index, outline in enumerate(outlines)
    ]


def subtract_outlines(
    wkb: bytes, outlines: list[shapely.Polygon], transform: Affine
) -> tuple[np.ndarray, np.ndarray]:
    """Return the WKB of each fragment of a polygon outside `outlines`, and its area in pixels.

    `transform` maps the pixel coordinates of `outlines` to the CRS of `wkb` and of the result.
    """
    cutouts = transform_geometries(np.array(outlines, object), transform)
    geometries = np.array([shapely.from_wkb(wkb), *cutouts], object)
    # Rounding the coordinates can make a ring touch itself.
    is_invalid = ~shapely.is_valid(geometries)
    geometries[is_invalid] = shapely.make_valid(geometries[is_invalid], method="structure")
    remainder = geometries[0] - shapely.union_all(geometries[1:]) if outlines else geometries[0]
    fragments = shapely.get_parts(shapely.orient_polygons(remainder))
    pixel_counts = shapely.area(fragments) / abs(transform.determinant)
    is_kept = pixel_counts > _ROUNDING_TOLERANCE
    return shapely.to_wkb(fragments[is_kept]), pixel_counts[is_kept]
