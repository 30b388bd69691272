"""Alignment of rasters with a pixel grid, the common grid of a mosaic, and pixel sizes in metres.

A raster is aligned with a grid if its pixels coincide with the grid's, so that it can be read
without resampling. The reference grid of a set of rasters is the one that most of them are aligned
with. Bounds are in the units of a CRS, and windows are in pixels.

The overlap of two rasters is found in any CRSs, also across longitude 180 and at global extents.
The period of a geographic CRS is 360 degrees in its unit. A global raster may run from -180 to 180
or from 0 to 360, so longitudes are shifted by multiples of the period until the rasters overlap.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from affine import Affine
from rasterio import warp
from rasterio.crs import CRS

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.georeference import Georeference, has_compatible_datum, rank_definition
from mrhmm_geo.storage.gdal import GDAL_ERRORS
from mrhmm_geo.window import Window, compute_union

Bounds = tuple[float, float, float, float]
"""Left, bottom, right and top, in the units of a CRS."""

ALIGNMENT_TOLERANCE = 0.1
"""Maximum offset in pixels of an aligned raster's corners from the grid.

A larger value accepts more rounding in geotransforms, and misregisters pixels by as much.
"""

MAX_SCALE_DISTORTION = 0.01
"""Relative scale error below which a projection's nominal units count as true metres.

A larger value gives round pixel sizes and areas in more places, with a larger error.
"""

EQUATORIAL_RADIUS = 6378137.0
"""The semi-major axis of the WGS 84 ellipsoid, in metres."""

_ECCENTRICITY_SQUARED = 0.00669437999014
"""The squared first eccentricity of the WGS 84 ellipsoid."""


@lru_cache(256)
def is_same_crs(first: str | None, second: str | None) -> bool:
    """Return whether GDAL considers two WKT definitions equal. None equals only None."""
    if first is None or second is None or first == second:
        return first == second
    return CRS.from_wkt(first) == CRS.from_wkt(second)


def has_equivalent_crs(raster: Georeference, crs: str | None) -> bool:
    """Return whether the raster's coordinates denote the same positions in `crs`.

    This holds for two definitions of one horizontal CRS, such as an EPSG code, a compound CRS,
    ESRI's WKT and a PROJ string. PROJ treats many distinct datums as coincident, so the datums
    are compared as well as the transformed corners.
    """
    if is_same_crs(raster.crs, crs):
        return True
    if not raster.crs or not crs or not has_compatible_datum(raster.crs, crs):
        return False
    height, width = raster.shape
    corners = np.array([[0, width, 0, width], [0, 0, height, height]])
    try:
        xs, ys = warp.transform(raster.crs, crs, *raster.transform @ tuple(corners))
    except GDAL_ERRORS:
        return False
    with np.errstate(invalid="ignore"):
        transformed = ~raster.transform @ (np.array(xs), np.array(ys))
    return np.allclose(transformed, corners, rtol=0, atol=ALIGNMENT_TOLERANCE / 10)


def normalize_equivalent_crss(rasters: Sequence[Georeference]) -> list[Georeference]:
    """Give rasters with equivalent CRSs one definition: the most specific, then the commonest."""
    counts = Counter(raster.crs for raster in rasters if raster.crs)
    if len(counts) < 2:
        return list(rasters)
    candidates = sorted(counts, key=lambda crs: (rank_definition(crs), -counts[crs], crs))
    examples = {raster.crs: raster for raster in rasters}
    preferred = {
        crs: next((other for other in candidates if has_equivalent_crs(example, other)), None)
        for crs, example in examples.items()
    }
    return [replace(raster, crs=preferred[raster.crs]) for raster in rasters]


@lru_cache(256)
def format_crs(crs: str | None) -> str:
    """Return the authority code of a CRS, such as "EPSG:32633", or else the name in its WKT."""
    if crs is None:
        return "no CRS"
    code = CRS.from_wkt(crs).to_authority()
    return ":".join(code) if code else re.findall(r'"([^"]*)"', crs)[0]


def format_extent(bounds: Sequence[float], crs: str | None) -> str:
    """Format `bounds` and their CRS for a message."""
    edges = ", ".join(f"{edge:.10g}" for edge in bounds)
    return f"({edges}) in {format_crs(crs)}"


def build_no_overlap_error(
    name: str, bounds: Sequence[float], crs: str | None, grid: Georeference
) -> InputError:
    """Return the error for the input `name`, whose `bounds` do not overlap the imagery's `grid`."""
    return InputError(
        f"{name} misses the imagery: it covers {format_extent(bounds, crs)}, and the imagery "
        f"covers {format_extent(compute_grid_bounds(grid), grid.crs)}. Check that both have the "
        "correct CRS."
    )


def validate_bounds(bounds: Sequence[float], name: str) -> Bounds:
    """Return `bounds` as floats. Raise an InputError that mentions `name` if they are no box."""
    if len(bounds) == 4 and np.isfinite(bounds).all():
        left, bottom, right, top = map(float, bounds)
        if left < right and bottom < top:
            return left, bottom, right, top
    raise InputError(
        f"The {name} is {tuple(bounds)}; expected left, bottom, right and top in the imagery's "
        "CRS, with left < right and bottom < top."
    )


def has_geotransform(grid: Georeference) -> bool:
    """Return whether `grid` has a geotransform. GDAL reports a missing one as the identity."""
    return not grid.transform.is_identity


def get_resolution(grid: Georeference) -> tuple[float, float]:
    """Return the width and height of a pixel in the units of the CRS."""
    transform = grid.transform  # slicing an `Affine` is slow, and this runs for each file
    return math.hypot(transform.a, transform.d), math.hypot(transform.b, transform.e)


def compute_grid_bounds(grid: Georeference) -> Bounds:
    """Return the bounding box of `grid` in its CRS."""
    return compute_window_bounds(grid.window, grid)


def compute_window_bounds(window: Window, grid: Georeference) -> Bounds:
    """Return the bounding box of a window of `grid` in its CRS."""
    return _apply_transform((window.left, window.top, window.right, window.bottom), grid.transform)


def compute_bounds_window(bounds: Bounds, grid: Georeference, tolerance: float = 1e-6) -> Window:
    """Return the pixels that `bounds` overlap by more than `tolerance` pixels.

    The window may extend beyond the grid.
    """
    left, top, right, bottom = _apply_transform(bounds, ~grid.transform)
    return Window(
        math.floor(top + tolerance),
        math.floor(left + tolerance),
        math.ceil(bottom - tolerance),
        math.ceil(right - tolerance),
    )


def _apply_transform(bounds: Bounds, transform: Affine) -> Bounds:
    """Return the bounding box of the four transformed corners of `bounds`."""
    corners = [transform @ (x, y) for x in bounds[::2] for y in bounds[1::2]]
    xs, ys = zip(*corners, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def crop_grid(grid: Georeference, window: Window) -> Georeference:
    """Return the georeference of a window of `grid`. The window may extend beyond the grid."""
    transform = grid.transform @ Affine.translation(window.left, window.top)
    return replace(grid, shape=window.shape, transform=transform)


def find_aligned_window(raster: Georeference, grid: Georeference) -> Window | None:
    """Return the window of `grid` that `raster` occupies, or None if they are not aligned."""
    if not has_equivalent_crs(raster, grid.crs):
        return None
    # This is `~grid.transform @ raster.transform`, which takes several times as long.
    inverse = _invert_transform(grid.transform)
    transform = raster.transform
    a = inverse.a * transform.a + inverse.b * transform.d
    b = inverse.a * transform.b + inverse.b * transform.e
    d = inverse.d * transform.a + inverse.e * transform.d
    e = inverse.d * transform.b + inverse.e * transform.e
    column, row = inverse @ (transform.c, transform.f)
    height, width = raster.shape
    top, left = round(row), round(column)
    # The offset of the origin, and the drift that scale and rotation cause at the far edges.
    offsets = column - left, row - top, (a - 1) * width, b * height, d * width, (e - 1) * height
    if max(map(abs, offsets)) <= ALIGNMENT_TOLERANCE:
        return Window(top, left, top + height, left + width)
    return None


@lru_cache(8)
def _invert_transform(transform: Affine) -> Affine:
    return ~transform


def compute_covering_window(raster: Georeference, grid: Georeference) -> Window:
    """Return the window of `grid` that covers `raster`, which may be in any CRS.

    The window is empty if the raster's bounds cannot be transformed to the grid's CRS.
    """
    bounds = compute_grid_bounds(raster)
    if raster.crs and grid.crs and not is_same_crs(raster.crs, grid.crs):
        try:
            bounds = warp.transform_bounds(raster.crs, grid.crs, *bounds)
        except GDAL_ERRORS:
            return Window(0, 0, 0, 0)
    return compute_bounds_window(bounds, grid) if np.isfinite(bounds).all() else Window(0, 0, 0, 0)


def select_reference_grid(rasters: Sequence[Georeference]) -> Georeference:
    """Return the raster that most of the others are aligned with. The finest wins a tie."""
    groups = defaultdict(list)
    for raster in normalize_equivalent_crss(rasters):
        groups[raster.crs, f"{get_resolution(raster)[0]:.3g}"].append(raster)
    largest = max(groups.values(), key=lambda group: (len(group), -get_resolution(group[0])[0]))

    def count_aligned(grid: Georeference) -> int:
        return sum(bool(find_aligned_window(raster, grid)) for raster in largest)

    if count_aligned(largest[0]) == len(largest):
        return largest[0]
    # Three candidates keep the cost linear in the number of rasters.
    return max(largest[0], largest[len(largest) // 2], largest[-1], key=count_aligned)


def compute_union_grid(rasters: Sequence[Georeference], reference: Georeference) -> Georeference:
    """Return the smallest grid that is aligned with `reference` and contains all `rasters`."""
    aligned_windows = [find_aligned_window(raster, reference) for raster in rasters]
    windows = [
        window or compute_covering_window(raster, reference)
        for window, raster in zip(aligned_windows, rasters, strict=True)
    ]
    union = compute_union([window for window in windows if window.size])
    if union == reference.window:
        return reference
    grid = replace(crop_grid(reference, union), rpcs=None)
    for raster, window in zip(rasters, aligned_windows, strict=True):
        # A raster at the top left corner gives the origin without the rounding error of a shift.
        if window and (window.top, window.left) == (union.top, union.left):
            a, b, _, d, e, _ = grid.transform[:6]
            transform = Affine(a, b, raster.transform.c, d, e, raster.transform.f)
            return replace(grid, transform=transform)
    return grid


def compute_extent_grid(reference: Georeference, extent: Sequence[float]) -> Georeference:
    """Return the grid that is aligned with `reference` and covers the bounds `extent`.

    The geotransform is rounded, so that it does not depend on which file gave the reference.
    """
    bounds = validate_bounds(extent, "extent")
    grid = crop_grid(reference, compute_bounds_window(bounds, reference, ALIGNMENT_TOLERANCE / 10))
    digits = 5 - math.floor(math.log10(get_resolution(grid)[0]))  # about 1e-5 of a pixel
    a, b, x, d, e, y = (float(f"{value:.13g}") for value in grid.transform[:6])
    transform = Affine(a, b, round(x, digits), d, e, round(y, digits))
    return replace(grid, transform=transform, rpcs=None)


def compute_pixel_vectors(
    grid: Georeference, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray | None:
    """Return the displacement in metres of a step of one pixel, at each of n points of `grid`.

    The result has the shape (2, 2, n): the component (east, north), the direction of the step
    (next column, next row) and the point. It is None if the grid has no position on the Earth.

    The radii of curvature are computed here and not by `pyproj.Geod`, because every command calls
    this function, and importing pyproj would slow their start-up.
    """
    crs = _parse_grid_crs(grid)
    if crs is None or not (crs.is_projected or crs.is_geographic):
        return None
    # Central differences: a quarter of a pixel before and after each point, in each direction.
    shifts = np.array([[-0.25, 0.25, 0, 0], [0, 0, -0.25, 0.25]])[..., None]
    xs, ys = grid.transform @ ((columns + shifts[0]).ravel(), (rows + shifts[1]).ravel())
    try:
        # The axes are (longitude or latitude, direction, before or after, point).
        angles = np.radians(warp.transform(crs, "EPSG:4326", xs, ys)).reshape(2, 2, 2, -1)
    except GDAL_ERRORS:
        return None
    with np.errstate(invalid="ignore"):
        # Wrap the differences to [-pi, pi), for steps across longitude 180.
        east, north = 2 * ((angles[:, :, 1] - angles[:, :, 0] + np.pi) % (2 * np.pi) - np.pi)
        latitude = angles[1].mean(axis=(0, 1))
        curvature_term = 1 - _ECCENTRICITY_SQUARED * np.sin(latitude) ** 2
        east *= np.cos(latitude) / curvature_term**0.5  # the radius of the parallel
    north *= (1 - _ECCENTRICITY_SQUARED) / curvature_term**1.5  # the radius of the meridian
    return np.nan_to_num(EQUATORIAL_RADIUS * np.array([east, north]))


def compute_metric_pixel_size(grid: Georeference) -> tuple[float, float] | None:
    """Return the width and height of the central pixel in metres, or None if they are unknown."""
    centre_row, centre_column = np.array(grid.shape)[:, None] / 2
    if (sizes := compute_local_pixel_sizes(grid, centre_row, centre_column)) is None:
        return None
    width, height = sizes[0]
    return float(f"{width:.6g}"), float(f"{height:.6g}")


def compute_local_pixel_sizes(
    grid: Georeference, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray | None:
    """Return the width and height in metres (point, 2) of pixels, or None if they are unknown."""
    vectors = compute_pixel_vectors(grid, rows, columns)
    if vectors is None or not (true_sizes := np.hypot(*vectors).T).all():
        return None
    nominal_size = np.multiply(get_resolution(grid), get_projected_unit_length(grid))
    is_undistorted = np.isclose(true_sizes, nominal_size, rtol=MAX_SCALE_DISTORTION, atol=0)
    return np.where(is_undistorted.all(axis=1, keepdims=True), nominal_size, true_sizes)


def get_projected_unit_length(grid: Georeference) -> float:
    """Return the length in metres of one unit of the grid's CRS, or NaN if it is not projected."""
    crs = _parse_grid_crs(grid)
    return crs.linear_units_factor[1] if crs and crs.is_projected else math.nan


@lru_cache(256)
def get_unit_length(wkt: str) -> float:
    """Return the length in metres of one unit of a CRS, at the equator if the unit is an angle."""
    crs = CRS.from_wkt(wkt)
    return crs.units_factor[1] * (EQUATORIAL_RADIUS if crs.is_geographic else 1)


def _parse_grid_crs(grid: Georeference) -> CRS | None:
    """Return the CRS of the grid's geotransform, or None if it lacks either."""
    return CRS.from_wkt(grid.crs) if grid.crs and has_geotransform(grid) else None


def find_source_windows(
    target: Georeference, raster: Georeference, padding: int = 0
) -> list[tuple[Window, Affine]]:
    """Return the windows of `raster` that `target` overlaps, padded by `padding` pixels.

    There are two where `target` crosses the seam of a global raster. Each comes with its
    geotransform, whose longitudes are shifted by multiples of the period to those of `target`.
    """
    windows = []
    for bounds, shift in _transform_bounds(compute_grid_bounds(target), target.crs, raster):
        window = compute_bounds_window(bounds, raster).pad(padding).intersect(raster.window)
        if window.size:
            transform = crop_grid(raster, window).transform
            windows.append((window, Affine.translation(-shift, 0) @ transform))
    return windows


def find_raster_window(raster: Georeference, grid: Georeference) -> tuple[Window, bool]:
    """Return the window of `grid` that a mask or label raster covers, and whether it is aligned.

    The window is empty or outside `grid` if they do not overlap. Only the part of a large raster
    near `grid` is projected, because the rest may lie outside the domain of the grid's CRS.
    """
    # The padding covers the curvature between the points at which the edges are transformed.
    padded_grid = crop_grid(grid, grid.window.pad(max(grid.shape) // 100 + 2))
    regions = _transform_bounds(compute_grid_bounds(padded_grid), grid.crs, raster)
    window = find_aligned_window(raster, grid)
    if window and not any(shift for _, shift in regions):
        return window, True
    extent = compute_grid_bounds(raster)
    if _get_longitude_period(raster.crs) or _measure_extent(raster) > _measure_extent(grid):
        parts = [_intersect_bounds(bounds, extent) for bounds, _ in regions]
    else:
        parts = [extent]
    windows = [
        compute_bounds_window(bounds, grid)
        for part in parts
        if part
        for bounds, _ in _transform_bounds(part, raster.crs, grid)
    ]
    union = compute_union(windows) if windows else Window(0, 0, 0, 0)
    return union, False


def _transform_bounds(
    bounds: Bounds, crs: str | None, raster: Georeference
) -> list[tuple[Bounds, float]]:
    """Return `bounds` in the coordinates of `raster`, with the longitude shift that was added.

    A geographic raster gives one entry for each multiple of the period at which the two overlap.
    """
    period = _get_longitude_period(raster.crs)
    if crs and raster.crs and not is_same_crs(crs, raster.crs):
        try:
            boxes = _project_bounds(bounds, crs, raster.crs)
        except GDAL_ERRORS:
            return []
    else:
        boxes = [bounds]
    boxes = [box for box in boxes if np.isfinite(box).all()]
    if not period or not boxes:
        return [(box, 0.0) for box in boxes]
    left, bottom, right, top = boxes[0]
    if right < left:  # GDAL's notation for bounds that cross longitude 180
        right += period
    west, _, east, _ = compute_grid_bounds(raster)
    multiples = range(math.floor((west - right) / period) + 1, math.ceil((east - left) / period))
    shifts = [multiple * period for multiple in multiples]
    return [((left + shift, bottom, right + shift, top), shift) for shift in shifts]


def _project_bounds(bounds: Bounds, source_crs: str, target_crs: str) -> list[Bounds]:
    """Transform `bounds`, and split them if they cross the seam of a world projection."""
    projected = warp.transform_bounds(source_crs, target_crs, *bounds)
    width = (projected[2] - projected[0]) * get_unit_length(target_crs)
    # Bounds that cross the seam span the entire projection, which is wider than this radius.
    if _get_longitude_period(target_crs) or width < EQUATORIAL_RADIUS:
        return [projected]
    west, south, east, north = warp.transform_bounds(source_crs, "EPSG:4326", *bounds)
    west = (west + 180) % 360 - 180  # wrapped to [-180, 180)
    east = 180 - (180 - east) % 360  # wrapped to (-180, 180]
    if west < east:
        return [projected]
    halves = (west, south, 180, north), (-180, south, east, north)
    return [warp.transform_bounds("EPSG:4326", target_crs, *half) for half in halves]


def _intersect_bounds(first: Bounds, second: Bounds) -> Bounds | None:
    left, bottom = max(first[0], second[0]), max(first[1], second[1])
    right, top = min(first[2], second[2]), min(first[3], second[3])
    return (left, bottom, right, top) if left < right and bottom < top else None


def _measure_extent(raster: Georeference) -> float:
    """Return the nominal length in metres of the raster's longer side."""
    left, bottom, right, top = compute_grid_bounds(raster)
    unit_length = get_unit_length(raster.crs) if raster.crs else 1.0
    return max(right - left, top - bottom) * unit_length


@lru_cache(256)
def _get_longitude_period(crs: str | None) -> float | None:
    """Return 360 degrees in the unit of a geographic CRS, or None for any other CRS."""
    if crs is None or not (parsed := CRS.from_wkt(crs)).is_geographic:
        return None
    return round(math.tau / parsed.units_factor[1], 6)
