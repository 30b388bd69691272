"""Detection of collars: undeclared fill of one constant colour around an image's footprint.

A collar contains a corner of the raster, and its boundary is a step edge with a straight outline.
Saturated or flat land cover has a gradual, irregular boundary. A collar is blurred if lossy
compression has added ringing to its edge.

This module decides from a few sample windows which colours are collars. `fill` then finds their
pixels in any window. Missing a collar gives it a class, and a false detection removes land cover
from the map; every threshold here trades one of these errors for the other.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mrhmm_geo.imagery.nodata import find_sentinels
from mrhmm_geo.window import Window

Colour = tuple[float, ...]
"""A pixel's value in each band."""

Reader = Callable[[Window], tuple[np.ndarray, np.ndarray]]
"""Returns the values (band, y, x) of a window, and the mask (y, x) of those declared valid."""

_Samples = dict[Window, tuple[np.ndarray, np.ndarray]]
"""The result of a `Reader` for each sample window."""

ARTEFACT_WIDTH = 18
"""Pixels from a collar that JPEG alters: one block of 16, and the blur of the edge."""

JPEG_TOLERANCE = 2
"""Maximum deviation from the colour in the interior of a JPEG-compressed collar."""

_SAMPLE_SIDE = 512
"""Side in pixels of a corner sample. A larger one reaches more boundaries, but reads more."""

_MIN_EDGE_RUN = 32
"""Pixels from the corner that a collar covers along an edge. Shorter runs occur in land cover."""

_FIT_RADIUS = 12
"""Radius in pixels of a line fit to the boundary. A larger one rejects curved outlines."""

_MAX_FIT_COUNT = 200
"""Line fits for each boundary. More estimate its straightness better, but take longer."""

_MAX_RESIDUAL = 0.6
"""RMS distance in pixels of a straight boundary from its line. Rasterization gives up to 0.4."""

_MAX_BLURRED_RESIDUAL = 1.5
"""The median residual that is accepted for a blurred black collar, whose outline JPEG roughens."""

_MAX_IRREGULAR_RESIDUAL = 4
"""The median residual that is accepted for an outline clipped to a polygon. Glare has more."""

_MIN_BOUNDARY_LENGTH = 24
"""Length in pixels below which a boundary is not evidence of a collar."""

_LONG_BOUNDARY_LENGTH = 128
"""Length of straight boundary that suffices where the remainder adjoins saturated pixels."""

_STRAIGHT_STEP_RATIO = 0.6
"""The fraction of the full contrast that a straight boundary reaches 2 px from the collar.

A lower ratio accepts smoother resampling, but also land cover that fades into the colour. The
three following ratios are stricter, because their outlines are weaker evidence.
"""

_BLURRED_STEP_RATIO = 0.75
"""The same fraction for a blurred collar, 2 px beyond its JPEG artefacts."""

_PARTLY_STRAIGHT_STEP_RATIO = 0.8
"""The same fraction at 1 px, for a boundary of which less than half is straight."""

_IRREGULAR_STEP_RATIO = 0.7
"""The same fraction at 1 px, for a boundary without a straight section."""

_MIN_INTEGER_CONTRAST = 4
"""The smallest step in integer values that counts as an edge. Smaller steps are sensor noise."""

_MAX_CODE_COUNT = 32
"""Distinct values up to which a band holds flags or class codes, whose constant areas are data."""

_MIN_TEXTURED_FRACTION = 0.2
"""The fraction of pixels that differ from their diagonal neighbour in imagery. Flags have less."""

_BLACK_AND_WHITE_NAMES = {0: "black", 255: "white", 65535: "white"}


@dataclass(frozen=True)
class RasterLayout:
    """The metadata of a file or an array that fill detection uses."""

    name: str
    window: Window
    """The window that covers the entire raster."""
    dtype: np.dtype
    """The dtype in which the values are stored."""
    nodata: tuple[float | None, ...]
    band_numbers: tuple[int, ...]
    """The bands that the `Reader` returns, counted from 1."""
    is_lossy: bool = False
    is_striped: bool = False
    """Whether the raster is stored in strips of full rows, and not in tiles."""

    @property
    def has_complete_nodata(self) -> bool:
        """Whether the declared nodata is assumed to mark all fill, so that a constant area is data.

        Only integer imagery with three or more bands is searched for a second fill colour.
        """
        is_declared = any(value is not None for value in self.nodata)
        return is_declared and (self.dtype.kind == "f" or len(self.band_numbers) < 3)

    def is_declared_colour(self, colour: Colour) -> bool:
        """Return whether `colour` is a declared nodata value in every band."""
        return len(set(colour)) == 1 and colour[0] in self.nodata


@dataclass(frozen=True)
class Collar:
    """The colour of a detected collar."""

    values: dict[int, float]
    """The fill value by band number."""
    is_blurred: bool
    """Whether the collar's edge has JPEG artefacts."""

    def get_colour(self, band_numbers: Sequence[int]) -> Colour:
        """Return the fill values of the bands `band_numbers`, in that order."""
        return tuple(self.values[number] for number in band_numbers)

    def __str__(self) -> str:
        colour = tuple(self.values.values())
        if _is_black_or_white(colour):
            return f"{_BLACK_AND_WHITE_NAMES[int(colour[0])]} collar"
        return f"collar of ({', '.join(f'{value:g}' for value in colour)})"


class _Region(NamedTuple):
    """The pixels of one colour that are connected to a raster corner, within a sample window."""

    mask: np.ndarray
    """(y, x), true in the region."""
    values: np.ndarray
    """The values (band, y, x) of the sample."""
    valid: np.ndarray
    """The declared validity (y, x) of the sample."""


def detect_collars(layout: RasterLayout, read: Reader, parts: Sequence[Window]) -> list[Collar]:
    """Return the collars at the corners of `parts`, which are a raster or an index's sources."""
    blurred_by_colour: dict[Colour, bool] = {}
    for part in parts:
        colours = dict.fromkeys(_find_corner_colours(layout, read, part))
        if not colours:
            continue
        samples = {window: read(window) for window in plan_samples(part)}
        for colour in colours:
            if (is_blurred := _classify_colour(layout, colour, part, samples)) is not None:
                blurred_by_colour[colour] = is_blurred or blurred_by_colour.get(colour, False)
    return [
        Collar(dict(zip(layout.band_numbers, colour, strict=True)), is_blurred)
        for colour, is_blurred in blurred_by_colour.items()
    ]


def plan_samples(part: Window) -> list[Window]:
    """Return the windows that detection reads: the corners and the centre, or all of `part`."""
    if max(part.shape) <= 2 * _SAMPLE_SIDE:
        return [part]
    rows = part.top, part.bottom
    columns = part.left, part.right
    corners = [Window(y, x, y, x).pad(_SAMPLE_SIDE) for y in rows for x in columns]
    centre_y, centre_x = sum(rows) // 2, sum(columns) // 2
    centre = Window(centre_y, centre_x, centre_y, centre_x).pad(_SAMPLE_SIDE // 4)
    return [window.intersect(part) for window in (*corners, centre)]


def match_colour(values: np.ndarray, colour: Colour, tolerance: int = 0) -> np.ndarray:
    """Return where all bands of `values` equal `colour`; for uint8, within `tolerance`."""
    if tolerance and values.dtype == np.uint8:
        return _compute_deviation(values, colour) <= tolerance
    matches = values[0] == colour[0]
    for band, value in zip(values[1:], colour[1:], strict=True):
        matches &= band == value
    return matches


def add_jpeg_artefacts(mask: np.ndarray, values: np.ndarray, colour: Colour) -> np.ndarray:
    """Extend a collar's `mask` (y, x) over its ringing, by at most `ARTEFACT_WIDTH` pixels.

    Ringing is proportional to the edge contrast and oscillates about `colour`. Dark or bright
    land cover deviates consistently, so the morphological closing does not cover it.
    """
    from scipy import ndimage

    deviation = _compute_deviation(values, colour)
    neighbourhood = np.ones((3, 3), bool)
    # At black or white, clipping sets half of the ringing to `colour` exactly.
    divisor, min_tolerance = (16, 3) if _is_black_or_white(colour) else (6, 6)
    contrast = ndimage.maximum_filter(deviation, 17)
    is_close = deviation <= np.maximum(contrast // divisor, min_tolerance)
    is_ringing = ndimage.minimum_filter(ndimage.maximum_filter(is_close, 5), 5)
    mask = ndimage.binary_dilation(mask, neighbourhood, ARTEFACT_WIDTH - 2, is_ringing)
    # The last two pixels are the blurred step itself, up to 2/5 of its height.
    is_below_step = deviation <= ndimage.maximum_filter(deviation, 5) // 5 * 2
    return ndimage.binary_dilation(mask, neighbourhood, 2, is_below_step)


def _compute_deviation(values: np.ndarray, colour: Colour) -> np.ndarray:
    """Return the largest absolute difference of `values` (band, ...) from `colour` in any band."""
    dtype = np.uint8 if values.dtype == np.uint8 else np.float64
    reference = np.array(colour, dtype).reshape(-1, *[1] * (values.ndim - 1))
    return (np.maximum(values, reference) - np.minimum(values, reference)).max(axis=0)


def _is_black_or_white(colour: Colour) -> bool:
    return len(set(colour)) == 1 and colour[0] in _BLACK_AND_WHITE_NAMES


def _list_corners(part: Window) -> list[tuple[int, int]]:
    return [(y, x) for y in (part.top, part.bottom - 1) for x in (part.left, part.right - 1)]


def _find_corner_colours(layout: RasterLayout, read: Reader, part: Window) -> Iterator[Colour]:
    """Yield the colour of each corner that is constant along an edge. Clean imagery has none."""
    run_length = min(_MIN_EDGE_RUN, max(part.shape) // 8 + 1)
    for y, x in _list_corners(part):
        window = Window(y, x, y + 1, x + 1).pad(run_length - 1).intersect(part)
        values, valid = read(window)
        row, column = y - window.top, x - window.left
        # Nearly all imagery fails this necessary condition, which takes three values of one band.
        value = values.item(0, row, column)
        edge_ends = values.item(0, row, -1 - column), values.item(0, -1 - row, column)
        is_near_limit = layout.dtype == np.uint8 and min(value, 255 - value) <= JPEG_TOLERANCE
        if not is_near_limit and value not in edge_ends:
            continue
        pixel = values[:, row, column]
        colour = tuple(pixel.tolist())
        black_or_white = (0 if colour[0] < 128 else 255,) * len(colour)
        if (
            layout.dtype == np.uint8
            and (layout.is_declared_colour(black_or_white) or not layout.has_complete_nodata)
            and _has_edge_run(values, row, column, black_or_white, JPEG_TOLERANCE)
        ):
            yield black_or_white
        if (
            valid[row, column]
            and not layout.has_complete_nodata
            and _has_edge_run(values, row, column, colour, 0)
            and not any(mask.any() for mask in find_sentinels(pixel[None]))
        ):
            yield colour


def _has_edge_run(
    values: np.ndarray, row: int, column: int, colour: Colour, tolerance: int
) -> bool:
    """Return whether all of `row` or all of `column` in a corner window has `colour`."""
    edges = values[:, row], values[:, :, column]
    run_length = max(values.shape[1:])
    return any(
        # The two ends of the first band reject nearly all imagery, at a tenth of the cost.
        max(abs(edge.item(0, end) - colour[0]) for end in (0, -1)) <= tolerance
        and match_colour(edge, colour, tolerance).sum() == run_length
        for edge in edges
    )


def _classify_colour(
    layout: RasterLayout, colour: Colour, part: Window, samples: _Samples
) -> bool | None:
    """Return whether the collar of `colour` is blurred, or None if `colour` is no collar.

    The pixels decide, since an array or a lossless copy of a JPEG keeps its artefacts. Declared
    nodata counts as a collar only if it is blurred, because it is already invalid.
    """
    is_declared = layout.is_declared_colour(colour)
    if is_declared:
        samples = {key: (values, np.ones_like(valid)) for key, (values, valid) in samples.items()}
    if _has_collar(colour, part, samples, is_blurred=False):
        is_blurred = layout.is_lossy
    elif layout.dtype == np.uint8 and _has_collar(colour, part, samples, is_blurred=True):
        is_blurred = True
    else:
        return None
    return None if is_declared and not is_blurred else is_blurred


def _has_collar(colour: Colour, part: Window, samples: _Samples, is_blurred: bool) -> bool:
    """Return whether the regions of `colour` at the corners of `part` form a collar."""
    from scipy import ndimage

    regions = []
    corner_count = region_size = match_count = 0
    spans_edge = False
    for window, (values, valid) in samples.items():
        matches = match_colour(values, colour, JPEG_TOLERANCE if is_blurred else 0) & valid
        corners = [
            (y - window.top, x - window.left)
            for y, x in _list_corners(part)
            if window.contains(y, x)
        ]
        corners = [corner for corner in corners if matches[corner]]
        if not corners:
            continue
        components, _ = ndimage.label(matches)
        mask = np.isin(components, [components[corner] for corner in corners])
        corner_count += len(corners)
        region_size += int(mask.sum())
        match_count += int(matches.sum())
        spans_edge |= any(mask[y].all() or mask[:, x].all() for y, x in corners)
        regions.append(_Region(mask, values, valid))
    # Land cover of this colour also occurs in many patches that do not touch a corner.
    if not regions or not (corner_count > 2 or spans_edge or 2 * region_size >= match_count):
        return False
    bounded_regions = list(filter(_has_testable_boundary, regions))
    if not bounded_regions:
        return _is_fill_without_boundary(colour, samples, is_blurred)
    return any(_has_collar_boundary(region, colour, is_blurred) for region in bounded_regions)


def _has_testable_boundary(region: _Region) -> bool:
    """Return whether the sample has more than a few valid pixels outside the region."""
    outside_count = (region.valid & ~region.mask).sum()
    return bool(outside_count > min(_MIN_BOUNDARY_LENGTH**2 // 2, region.mask.sum() // 100))


def _is_fill_without_boundary(colour: Colour, samples: _Samples, is_blurred: bool) -> bool:
    """Classify a colour that covers entire samples, so that its boundary is not sampled."""
    if _is_black_or_white(colour):
        return not is_blurred or colour[0] == 0  # nearly white may be cloud or snow
    if is_blurred:
        return False
    other_values = np.hstack(
        [values[:, valid & ~match_colour(values, colour)] for values, valid in samples.values()]
    )
    if not other_values.size:
        return len(colour) >= 3 and other_values.dtype == np.uint8 and min(colour) >= 250
    if len(np.unique(other_values[0])) <= _MAX_CODE_COUNT:
        return False
    return len(colour) >= 3 or not other_values[0].min() <= colour[0] <= other_values[0].max()


def _has_collar_boundary(region: _Region, colour: Colour, is_blurred: bool) -> bool:
    """Return whether the boundary of `region` is straight and abrupt enough for a collar."""
    from scipy import ndimage

    mask, values, valid = region
    if is_blurred:
        mask = add_jpeg_artefacts(mask, values, colour)
    distance = np.where(valid, ndimage.distance_transform_cdt(~mask), 0)
    if (boundary := distance == 1).sum() < _MIN_BOUNDARY_LENGTH:
        return False
    is_black_or_white = _is_black_or_white(colour)
    if (len(colour) < 3 or not is_black_or_white) and not _is_textured(values, distance):
        return False
    if len(colour) < 3 and _count_holes(mask) > 2:  # objects on a flat layer, such as heights
        return False
    min_contrast = np.finfo(np.float32).tiny if values.dtype.kind == "f" else _MIN_INTEGER_CONTRAST

    def is_step(selection: np.ndarray | bool, test_distance: int, min_ratio: float) -> bool:
        """Compare the median deviation at `test_distance` with those at 2 px and at 6 to 8 px."""
        rings = distance == test_distance, distance == 2, (distance > 5) & (distance < 9)
        pixels = [values[:, ring & selection] for ring in rings]
        medians = [np.median(_compute_deviation(ring, colour)) for ring in pixels if ring.size]
        return bool(pixels[0].size and medians[0] >= max(min_ratio * max(medians), min_contrast))

    points, residuals = _fit_boundary_lines(boundary)
    median_residual = float(np.median(residuals))
    is_straight = residuals <= _MAX_RESIDUAL
    straight_length = is_straight.mean() * boundary.sum()
    is_near_straight = np.zeros_like(boundary)
    is_near_straight[*points[is_straight].T] = True
    is_near_straight = ndimage.maximum_filter(is_near_straight, 17)
    if is_straight.mean() >= 0.5 and straight_length >= _MIN_BOUNDARY_LENGTH:
        # Interpolation or compression mixes the first pixel with the fill, so test the second.
        min_ratio = _BLURRED_STEP_RATIO if is_blurred else _STRAIGHT_STEP_RATIO
        return is_step(is_near_straight, 2, min_ratio)
    if is_blurred:
        is_black = is_black_or_white and colour[0] == 0
        is_smooth = median_residual <= _MAX_BLURRED_RESIDUAL
        return is_black and is_smooth and is_step(True, 2, _BLURRED_STEP_RATIO)
    is_partly_straight = straight_length >= _LONG_BOUNDARY_LENGTH
    if is_partly_straight and is_step(is_near_straight, 1, _PARTLY_STRAIGHT_STEP_RATIO):
        return True
    is_saturated = values.dtype.kind != "f" and all(
        0 <= value <= 5 or value >= np.iinfo(values.dtype).max - 5 for value in colour
    )
    if not is_black_or_white and not is_saturated:
        return False
    # A footprint that was clipped to an irregular polygon has no gradual transition anywhere.
    fill_pixel = values[:, mask][:, :1, None]
    deviation = _compute_deviation(np.where(valid, values, fill_pixel), colour)
    local_contrast = np.maximum(ndimage.maximum_filter(deviation, 3)[boundary], min_contrast)
    return bool(
        median_residual <= _MAX_IRREGULAR_RESIDUAL
        and np.median(deviation[boundary] / local_contrast) >= _IRREGULAR_STEP_RATIO
        and is_step(True, 1, _IRREGULAR_STEP_RATIO)
    )


def _fit_boundary_lines(boundary: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return sampled boundary points (n, 2), and the RMS residual of a line fit around each."""
    points = np.argwhere(boundary)
    points = points[:: len(points) // _MAX_FIT_COUNT + 1]
    side = 2 * _FIT_RADIUS + 1
    windows = sliding_window_view(np.pad(boundary, _FIT_RADIUS), (side, side))[*points.T]
    y, x = np.indices((side, side)).reshape(2, -1) - _FIT_RADIUS
    sums = windows.reshape(-1, side**2) @ np.array([y**0, y, x, y * y, x * x, y * x], float).T
    counts = sums[:, 0]
    mean_y, mean_x, mean_yy, mean_xx, mean_yx = sums[:, 1:].T / counts
    variance_y, variance_x = mean_yy - mean_y**2, mean_xx - mean_x**2
    # The smaller eigenvalue of the covariance is the variance perpendicular to the best line.
    half_gap = np.hypot((variance_y - variance_x) / 2, mean_yx - mean_y * mean_x)
    variances = (variance_y + variance_x) / 2 - half_gap
    return points, np.where(counts >= _FIT_RADIUS, np.sqrt(abs(variances)), np.inf)


def _is_textured(values: np.ndarray, distance: np.ndarray) -> bool:
    """Return whether pixels 3 to 31 px from the boundary vary like imagery, and not like flags."""
    differs = (values[:, 1:, 1:] != values[:, :-1, :-1]).any(axis=0)
    differs = differs[(distance[1:, 1:] > 2) & (distance[1:, 1:] < 32)]
    return bool(differs.size and differs.mean() >= _MIN_TEXTURED_FRACTION)


def _count_holes(mask: np.ndarray) -> int:
    """Count the connected components of 9 pixels or more that `mask` encloses."""
    from scipy import ndimage

    components, _ = ndimage.label(np.pad(~mask, 1, constant_values=True), np.ones((3, 3)))
    hole_sizes = np.bincount(components.ravel())[2:]  # 0 is the mask, and 1 is the exterior
    return int((hole_sizes >= 9).sum())
