"""Projection of vector geometries to the pixel coordinates of a raster grid.

Pixel coordinates have the column as x and the row as y. Geometries are repaired, clipped to the
surroundings of the grid, densified and reprojected, in that order.

In a geographic or cylindrical CRS, x is periodic; its *period* is the x distance of 360 degrees of
longitude. *Unwrapping* removes the jumps in x of a geometry that crosses the antimeridian.
"""

from __future__ import annotations

import logging
import math
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import shapely
from rasterio import warp
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.transform import GCPTransformer
from shapely.affinity import translate

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo import alignment
from mrhmm_geo.geo.alignment import (
    EQUATORIAL_RADIUS,
    Bounds,
    compute_metric_pixel_size,
    get_unit_length,
)
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.geo.shapes import compute_pixel_boxes, split_multipart
from mrhmm_geo.geo.vector_layer import Layer, is_outside_degree_range
from mrhmm_geo.window import find_intersecting

_CYLINDRICAL_PROJECTIONS = "merc", "webmerc", "eqc", "cea", "mill"
_MAX_WRAPPED_EDGE = 20 / 360
"""Longest edge, as a fraction of the period, of a ring that may jump across the antimeridian.

This distinguishes a parcel from longitude 179 to -179 from a world box from -179 to 179.
"""

_STEPS_PER_PIXEL = 1024
"""Vertices are rounded to this many steps per pixel, which removes the noise of reprojection."""

_UNDEFINED = -1e15
"""Sentinel coordinate of a vertex that is undefined in a CRS. It is finite so that rings close."""

_MAX_SAGITTA = 0.005
"""Distance in pixels by which a reprojected edge may deviate from its true curve. A smaller value
adds vertices."""

_PADDING_FRACTION = 0.05
_MIN_PADDING_METRES = 10_000
"""Geometries are clipped to the grid's bounds, padded by the larger of this distance and
`_PADDING_FRACTION` of their side. More padding moves the clipped edges farther from the grid, but
reaches farther into regions where the projection may be undefined."""


def project_layer(layer: Layer, grid: Georeference, selected: np.ndarray) -> np.ndarray:
    """Return the features of `layer` as valid geometries in the pixel coordinates of `grid`.

    The result has one entry for each feature. It is None for a feature that is not in the boolean
    mask `selected`, is empty, or lies outside the grid. If all are None, `InputError` is raised.
    """
    is_empty = shapely.is_missing(layer.geometries) | shapely.is_empty(layer.geometries)
    layer.log_features(selected & is_empty, "have no geometry and are skipped")
    selected = selected & ~is_empty
    if not selected.any():
        raise InputError(f"{layer.name} holds no usable feature. Draw some, and save the layer.")
    geometries = _transform_to_grid_crs(layer, grid, selected)
    geometries = shapely.transform(geometries, lambda xy: _apply_grid_transform(xy, layer, grid))
    geometries = _drop_undefined(geometries)
    _repair_geometries(geometries)
    indices = np.flatnonzero(~shapely.is_missing(geometries) & ~shapely.is_empty(geometries))
    is_on_grid = np.zeros(len(geometries), bool)
    is_on_grid[
        indices[find_intersecting(compute_pixel_boxes(geometries[indices]), grid.window)]
    ] = True
    if not is_on_grid.any():
        _check_not_swapped(layer.select(selected), grid)
        extent = shapely.total_bounds(layer.geometries[selected])
        raise alignment.build_no_overlap_error(layer.name, extent, layer.crs, grid)
    layer.log_features(selected & ~is_on_grid, "lie outside the imagery", logging.INFO)
    geometries[~is_on_grid] = None
    return geometries


def _check_not_swapped(layer: Layer, grid: Georeference) -> None:
    """Raise an error if `layer` would lie on the grid with x and y exchanged."""
    swapped = shapely.get_coordinates(layer.geometries)[:, ::-1]
    is_in_degrees = not layer.crs and not is_outside_degree_range(shapely.points(swapped))
    crs = _get_wgs84() if is_in_degrees else layer.crs
    pixels = project_points(swapped, replace(layer, crs=crs), grid)
    if grid.crs and ((pixels >= 0) & (pixels < grid.shape[::-1])).all(axis=1).any():
        raise InputError(
            f"{layer.name} misses the imagery, but lies on it with x and y swapped. x is the "
            "longitude or easting: swap the two columns' names, or the coordinates."
        )


def project_points(xy: np.ndarray, layer: Layer, grid: Georeference) -> np.ndarray:
    """Transform points (point, 2) from the CRS of `layer` to columns and rows of `grid`."""
    xy = _reproject_points(xy, layer.crs, grid.crs)
    if grid.crs and _get_source_crs(layer, grid) and (period := get_x_period(grid.crs)):
        period_counts = np.round((xy[:, :1] - _sample_grid(grid)[:, 0].mean()) / period)
        xy = xy - period_counts * (abs(period_counts) <= 1) * (period, 0)
    return _apply_grid_transform(xy, layer, grid)


def _get_source_crs(layer: Layer, grid: Georeference) -> str | None:
    """Return the CRS of the layer's coordinates, or None if `grid` does not locate that CRS."""
    if grid.crs and (alignment.has_geotransform(grid) or (grid.gcps and layer.crs)):
        return layer.crs or grid.crs
    return None


def _transform_to_grid_crs(layer: Layer, grid: Georeference, selected: np.ndarray) -> np.ndarray:
    """Return the `selected` geometries in the CRS of `grid`, and None for the others.

    They are clipped to the grid's surroundings first, because a projection is undefined or
    discontinuous far from its origin. Edges are straight in the layer's CRS.
    """
    geometries = _drop_undefined(np.where(selected, layer.geometries, np.array(None)))
    crs = _get_source_crs(layer, grid)
    period = get_x_period(crs) if crs else None
    if period:
        geometries = unwrap_geometries(geometries, period, is_densified=False)
    is_invalid = _repair_geometries(geometries)
    layer.log_features(is_invalid, "cross themselves or are otherwise invalid, and are repaired")
    if not crs or not grid.crs:
        return geometries
    if not alignment.is_same_crs(crs, grid.crs):
        if bounds := _compute_footprint(grid, crs):
            geometries = clip_geometries(geometries, bounds, period)
            geometries = _densify_geometries(geometries, crs, grid)
        geometries = shapely.transform(geometries, lambda xy: _reproject_points(xy, crs, grid.crs))
        geometries = _drop_undefined(geometries)
        if period := get_x_period(grid.crs):
            geometries = unwrap_geometries(geometries, period, is_densified=True)
            _repair_geometries(geometries)
    if period and (bounds := _compute_footprint(grid, grid.crs)):
        geometries = clip_geometries(geometries, bounds, period)
    return geometries


def _drop_undefined(geometries: np.ndarray) -> np.ndarray:
    """Replace geometries that have an undefined vertex with None."""
    xy, indices = shapely.get_coordinates(geometries, return_index=True)
    geometries[indices[~(abs(xy) < -_UNDEFINED).all(axis=1)]] = None
    return geometries


def _repair_geometries(geometries: np.ndarray) -> np.ndarray:
    """Repair invalid geometries in place, and return their mask."""
    is_invalid = ~shapely.is_valid(geometries) & ~shapely.is_missing(geometries)
    geometries[is_invalid] = shapely.make_valid(geometries[is_invalid], method="structure")
    return is_invalid


def _densify_geometries(geometries: np.ndarray, crs: str, grid: Georeference) -> np.ndarray:
    """Subdivide edges, so that reprojection bends none by more than about `_MAX_SAGITTA`."""
    pixel_size = min(compute_metric_pixel_size(grid) or (1.0,))
    max_length = math.sqrt(8 * EQUATORIAL_RADIUS * _MAX_SAGITTA * pixel_size) / get_unit_length(crs)
    is_long = shapely.length(geometries) > max_length
    geometries[is_long] = shapely.segmentize(geometries[is_long], max_length)
    return geometries


def _sample_grid(grid: Georeference, padding: float = 0) -> np.ndarray:
    """Return regular points (point, 2) in the grid's CRS. `padding` is relative to its size."""
    fractions = np.linspace(-padding, 1 + padding, 33)
    rows, columns = (axis.ravel() for axis in np.meshgrid(*np.outer(grid.shape, fractions)))
    if alignment.has_geotransform(grid):
        return np.column_stack(grid.transform @ (columns, rows))
    with GCPTransformer([GroundControlPoint(*point) for point in grid.gcps]) as transformer:
        return np.column_stack(transformer.xy(rows, columns, offset="ul"))


def _compute_footprint(grid: Georeference, crs: str) -> Bounds | None:
    """Return padded bounds of `grid` in `crs`, or None if it is undefined there.

    Across the antimeridian, x continues past 180. The padding never exceeds one period of x.
    """
    is_grid_crs = alignment.is_same_crs(crs, grid.crs)
    samples = _sample_grid(grid, 0 if is_grid_crs else _PADDING_FRACTION)
    xy = _reproject_points(samples, grid.crs, crs)
    x, y = xy[(xy > _UNDEFINED).all(axis=1)].T
    if not len(x):
        return None
    period = get_x_period(crs)
    if period and not is_grid_crs:  # the largest gap between longitudes is outside the grid
        x = np.sort(x % period)
        x[: np.diff(x, prepend=x[-1] - period).argmax()] += period
    min_padding = _MIN_PADDING_METRES / get_unit_length(crs)
    x_padding, y_padding = np.maximum(_PADDING_FRACTION * np.ptp([x, y], axis=1), min_padding)
    bottom, top = y.min() - y_padding, y.max() + y_padding
    if not period:
        return x.min() - x_padding, bottom, x.max() + x_padding, top
    max_padding = max((period - np.ptp(x)) / 2, 0)
    left = x.min() - min(x_padding, max_padding)
    right = x.max() + min(x_padding, max_padding)
    pole_y = period / 4 if CRS.from_wkt(crs).is_geographic else period
    if not is_grid_crs:
        poles = _reproject_points(np.array([[0.0, -90], [0, 90]]), _get_wgs84(), grid.crs)
        has_south, has_north = ((poles >= samples.min(0)) & (poles <= samples.max(0))).all(axis=1)
        bottom = -pole_y if has_south else bottom
        top = pole_y if has_north else top
        if has_south or has_north or x_padding >= max_padding:
            left, right = -period / 2, period / 2
    return left, max(bottom, -pole_y), right, min(top, pole_y)


def _get_wgs84() -> str:
    return CRS.from_epsg(4326).to_wkt()


def _reproject_points(xy: np.ndarray, source: str | None, target: str | None) -> np.ndarray:
    """Transform points (point, 2) between CRSs. Undefined coordinates become `_UNDEFINED`."""
    if source and target and not alignment.is_same_crs(source, target):
        import pyproj

        try:
            transformer = pyproj.Transformer.from_crs(source, target, always_xy=True)
            xy = np.column_stack(transformer.transform(*xy.T))
        except pyproj.exceptions.ProjError:
            xy = np.full_like(xy, np.inf)
    return np.where(np.isfinite(xy), xy, _UNDEFINED)


def _apply_grid_transform(xy: np.ndarray, layer: Layer, grid: Georeference) -> np.ndarray:
    """Transform points (point, 2) from the CRS of `grid` to its columns and rows."""
    if not len(xy):
        return xy
    x, y = np.where(xy > _UNDEFINED, xy, np.inf).T
    with np.errstate(invalid="ignore"):
        if grid.gcps and layer.crs:
            with GCPTransformer([GroundControlPoint(*point) for point in grid.gcps]) as transformer:
                y, x = transformer.rowcol(x, y, op=float)
        elif alignment.has_geotransform(grid):
            x, y = ~grid.transform @ (x, y)
        elif (y <= 0).mean() > 0.5:  # a GIS shows a raster without georeferencing at negative y
            y = -y
        pixels = np.round(np.column_stack([x, y]) * _STEPS_PER_PIXEL) / _STEPS_PER_PIXEL
    return np.where(np.isfinite(pixels), pixels, _UNDEFINED)


@lru_cache(256)
def get_x_period(wkt: str) -> float | None:
    """Return the x distance of 360 degrees of longitude, or None if x is not periodic."""
    crs = CRS.from_wkt(wkt)
    if crs.is_geographic:
        return round(math.tau / crs.units_factor[1], 6)
    if crs.to_dict().get("proj") not in _CYLINDRICAL_PROJECTIONS:
        return None
    x, _ = warp.transform("EPSG:4326", crs, [0, 90, 180], [0, 0, 0])
    return 4 * float(abs(np.diff(x)).min())  # the larger difference may span the discontinuity


def unwrap_geometries(geometries: np.ndarray, period: float, is_densified: bool) -> np.ndarray:
    """Make x continuous along rings and lines that jump across the antimeridian.

    If `is_densified`, every edge longer than half of `period` is such a jump.
    """
    left, _, right, _ = shapely.bounds(geometries).T
    unwrapped = geometries.copy()
    for index in np.flatnonzero(right - left > period / 2):
        parts = split_multipart(geometries[index : index + 1])[0]
        new_parts = [_unwrap_part(part, period, is_densified) for part in parts]
        if any(new is not old for new, old in zip(new_parts, parts, strict=True)):
            unwrapped[index] = shapely.union_all(shapely.make_valid(new_parts, method="structure"))
    return unwrapped


def clip_geometries(geometries: np.ndarray, bounds: Bounds, period: float | None) -> np.ndarray:
    """Shift valid geometries by multiples of `period` into `bounds`, and clip them to `bounds`.

    Geometries within `bounds` are returned unchanged, and those outside become None.
    """
    offsets = period * np.array([0, 1, -1, 2, -2]) if period else np.zeros(1)
    left, bottom, right, top = shapely.bounds(geometries).T[..., None]
    left, right = left + offsets, right + offsets
    min_x, min_y, max_x, max_y = bounds
    is_within = (left >= min_x) & (right <= max_x) & (bottom >= min_y) & (top <= max_y)
    overlaps = (right >= min_x) & (left <= max_x) & (top >= min_y) & (bottom <= max_y)
    clipped = np.where(is_within[:, 0], geometries, np.array(None))
    for offset, is_within_after_shift in zip(offsets[1:], is_within.T[1:], strict=True):
        selected = is_within_after_shift & shapely.is_missing(clipped)
        add_offset = partial(np.add, (offset, 0))
        clipped[selected] = shapely.transform(geometries[selected], add_offset)
    box = shapely.box(*bounds)
    for index in np.flatnonzero(overlaps.any(axis=1) & shapely.is_missing(clipped)):
        copies = [translate(geometries[index], offset) for offset in offsets[overlaps[index]]]
        parts = split_multipart(np.array(copies))[0]
        fragments, part_indices = split_multipart(shapely.intersection(parts, box))
        # A polygon that only touches the box intersects it in a line or a point.
        keep = shapely.get_dimensions(fragments) == shapely.get_dimensions(parts)[part_indices]
        union = shapely.union_all(fragments[keep])
        clipped[index] = None if union.is_empty else union
    return clipped


def _unwrap_part(part: shapely.Geometry, period: float, is_densified: bool) -> shapely.Geometry:
    """Unwrap one polygon, line or point. Return `part` itself if it has no jump."""
    is_polygon = isinstance(part, shapely.Polygon)
    lines = shapely.get_rings(part) if is_polygon else [part]
    paths = [shapely.get_coordinates(line) for line in lines]
    unwrapped = [_unwrap_path(path, period, is_densified) for path in paths]
    if all(map(np.array_equal, paths, unwrapped)):
        return part
    if not is_polygon:
        return shapely.LineString(unwrapped[0])
    shell, *holes = (_fill_ring(ring, period) for ring in unwrapped)
    copies = [translate(hole, offset) for hole in holes for offset in (-period, 0, period)]
    return shapely.difference(shell, shapely.union_all(copies))


def _unwrap_path(xy: np.ndarray, period: float, is_densified: bool) -> np.ndarray:
    """Unwrap the vertices (vertex, 2) of one ring or line."""
    edges = np.diff(xy, axis=0)
    period_counts = np.round(edges[:, 0] / period)
    edges[:, 0] -= period_counts * period
    if not is_densified:
        if (abs(edges) > _MAX_WRAPPED_EDGE * period).any():
            return xy
        period_counts[abs(edges[:, 0]) < 1e-9 * period] = (
            0  # an edge from -180 to 180 spans the globe
        )
    unwrapped = xy.copy()
    unwrapped[1:, 0] -= period * period_counts.cumsum()
    return unwrapped


def _fill_ring(xy: np.ndarray, period: float) -> shapely.Geometry:
    """Return the polygon of an unwrapped ring. A ring around a pole is closed beyond that pole."""
    if xy[0, 0] != xy[-1, 0]:
        beyond_pole = math.copysign(period, xy[:, 1].mean())
        # The closing edges start at the vertex nearest to the pole, so they cross no other edge.
        start = (xy[:, 1] * beyond_pole).argmax()
        xy = np.vstack([xy[start:], xy[1 : start + 1] + xy[-1] - xy[0]])
        xy = np.vstack([xy, (xy[-1, 0], beyond_pole), (xy[0, 0], beyond_pole)])
    return shapely.make_valid(shapely.Polygon(xy), method="structure", keep_collapsed=False)
