"""The minimum mapping unit: a sieve filter that merges small components into their neighbours.

A *component* is a 4-connected set of pixels of one class. Components of at least `min_area` pixels
are kept, and are dilated into the smaller ones by one pixel in each step. Both rules have a bounded
radius, so a tile with the halo of `compute_max_halo` gets exactly the result of the whole map.

A `min_area` is one pixel count, or a tuple with that of each class.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np

from mrhmm_geo._numba.jit import kernel
from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.alignment import compute_metric_pixel_size
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.hmm.inference import DecodedTile
from mrhmm_geo.labels.classes import match_names
from mrhmm_geo.legend import NO_CLASS, Legend
from mrhmm_geo.option_parsers import OTHER_CLASSES
from mrhmm_geo.window import Window, compute_union, find_intersecting

MinArea = int | tuple[int, ...]

MAX_AREA = 1000
"""The largest `min_area` in pixels. The halo, and so the memory of a tile, grows with it."""

_MAX_DILATION_STEPS = 64
"""Pixels by which a large component may grow. More fill wider speckle, but widen every halo."""

_TYPICAL_COMPONENT_LENGTH = 192
"""The length of small components that the first pass allows for. A higher value widens every
tile's halo; a lower one sends more areas to the second pass."""

_SECOND_PASS_SIDE = 1024
"""The largest side that the second pass classifies at once. It bounds that pass's memory."""

_UNVISITED, _QUEUED, _LARGE, _SMALL, _TRUNCATED = range(5)
"""States of a pixel. A truncated component appears small, but may continue outside the window."""

_NEIGHBOUR_OFFSETS = (-1, 0), (0, -1), (0, 1), (1, 0)


def resolve_min_area(
    option: int | str | Mapping[str, int | str], legend: Legend, grid: Georeference
) -> MinArea:
    """Return the pixel counts of the option `min_area`, whose keys are class names or codes."""
    if not isinstance(option, Mapping):
        return parse_min_area(option, grid)
    areas = [parse_min_area(option.get(OTHER_CLASSES, 0), grid)] * len(legend)
    names = [name for name in option if name != OTHER_CLASSES]
    matches = match_names(names, [*map(str, legend.codes), *legend.names])
    for index, name in enumerate(names):
        if index not in matches:
            raise InputError(
                f"`min_area` names the class {name!r}; expected one of {', '.join(legend.names)}, "
                "or its code."
            )
        areas[matches[index] % len(legend)] = parse_min_area(option[name], grid)
    return tuple(areas) if len(set(areas)) > 1 else areas[0]


def get_largest_area(min_area: MinArea) -> int:
    """Return the largest `min_area` of any class."""
    return min_area if isinstance(min_area, int) else max(min_area)


def parse_min_area(min_area: int | str, grid: Georeference) -> int:
    """Return `min_area`, a pixel count or an area such as "20m2", as a pixel count on `grid`."""
    if isinstance(min_area, int):
        pixel_count = min_area
        description = f"{min_area:,} pixels"
    elif pixel_size := compute_metric_pixel_size(grid):
        square_metres = float(min_area.removesuffix("m2"))
        # The pixel size has six digits, and its rounding must not add a pixel.
        pixel_count = math.ceil(square_metres / math.prod(pixel_size) * (1 - 1e-5))
        description = f"{min_area}, or {pixel_count:,} pixels"
    else:
        raise InputError(
            f"`min_area` is {min_area}, but the imagery has no CRS to give its pixels a size. "
            "Give a number of pixels."
        )
    if pixel_count > MAX_AREA:
        raise InputError(
            f"`min_area` is {description}; expected 0 to {MAX_AREA} pixels. For a larger minimum "
            "mapping unit, run gdal_sieve on the finished map."
        )
    return pixel_count


def estimate_bytes_per_pixel(min_area: MinArea) -> int:
    """Return the working memory: a copy of the classes, their states and small pixels' indices."""
    return 6 if get_largest_area(min_area) > 1 else 0


def compute_max_halo(min_area: MinArea) -> int:
    """Return the distance in pixels within which a pixel's class can affect the result."""
    area = get_largest_area(min_area)
    return area + _MAX_DILATION_STEPS if area > 1 else 0


def compute_first_pass_halo(min_area: MinArea) -> int:
    """Return the halo in pixels that suffices unless a long, thin component crosses it."""
    return compute_max_halo(min(get_largest_area(min_area), _TYPICAL_COMPONENT_LENGTH))


def sieve_tile(
    classify: Callable[[Window], DecodedTile | None],
    tile: Window,
    extent: Window,
    min_area: MinArea,
    halo: int | None = None,
) -> DecodedTile | None:
    """Return the sieved `tile` of a map that covers `extent`, or None if it has no valid pixel.

    `classify` returns any window of the unsieved map. The first pass has a narrow halo, and a
    second pass repeats the areas near truncated components with the full `halo`.
    """
    if get_largest_area(min_area) <= 1:
        return classify(tile)
    window = tile.pad(halo or compute_first_pass_halo(min_area)).intersect(extent)
    decoded = classify(window)
    if decoded is None:
        return None
    # An edge of the window truncates components unless it is an edge of the map.
    edges = zip(window, extent, window.pad(-1), strict=True)
    interior = Window(*(edge if edge == outer else inner for edge, outer, inner in edges))
    sieved, truncated_pixels = sieve_classes(
        decoded.classes, min_area, interior.relative_to(window)
    )
    slices = tile.relative_to(window).slices
    classes = sieved[slices]
    confidence = decoded.confidence
    if confidence is not None:  # the model did not choose the class of a merged pixel
        confidence = np.where(classes == decoded.classes[slices], confidence[slices], np.uint8(0))

    centres = truncated_pixels + np.array([window.top, window.left])
    affected_boxes = np.hstack([centres - _MAX_DILATION_STEPS, centres + _MAX_DILATION_STEPS + 1])
    for cell in tile.iter_tiles(_SECOND_PASS_SIDE, _SECOND_PASS_SIDE):
        part = cell.intersect(tile)
        boxes = affected_boxes[find_intersecting(affected_boxes, part)]
        if not len(boxes):
            continue
        part = compute_union(boxes.tolist()).intersect(part)
        if exact := sieve_tile(classify, part, extent, min_area, compute_max_halo(min_area)):
            classes[part.relative_to(tile).slices] = exact.classes
            if confidence is not None:
                confidence[part.relative_to(tile).slices] = exact.confidence
    return decoded._replace(classes=classes, confidence=confidence)


def sieve_classes(
    classes: np.ndarray, min_area: MinArea, interior: Window | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return a copy of `classes`, uint8 (y, x), without components below `min_area` pixels.

    Also returns the rows and columns (pixel, 2) of the components that were treated as small but
    extend beyond `interior`. What no large component reaches is kept, such as an island in nodata.
    """
    padded = np.pad(classes, 1, constant_values=NO_CLASS)
    padded_interior = (interior or Window.from_shape(classes.shape)).shift(1, 1)
    # `resize` repeats a single value for every class index.
    min_areas = np.resize(np.array(min_area, np.int64), NO_CLASS)
    states = _mark_component_sizes(padded, min_areas, *padded_interior)
    small_indices = np.flatnonzero(states >= _SMALL)
    truncated_indices = small_indices[states.ravel()[small_indices] == _TRUNCATED]
    truncated_pixels = np.transpose(np.divmod(truncated_indices, padded.shape[1])) - 1
    _dilate_large_components(padded, states, small_indices)
    return padded[1:-1, 1:-1], truncated_pixels


@kernel
def _mark_component_sizes(classes: np.ndarray, min_areas: np.ndarray, *interior: int) -> np.ndarray:
    """Return each pixel's state, flood-filling each component only until it proves large."""
    height, width = classes.shape
    states = np.zeros((height, width), np.uint8)
    queue = np.empty((min_areas.max() + len(_NEIGHBOUR_OFFSETS), 2), np.int64)
    for row in range(1, height - 1):
        for column in range(1, width - 1):
            value = classes[row, column]
            if value == NO_CLASS or states[row, column] != _UNVISITED:
                continue
            # A small component is marked all at once, so a visited pixel of this one is large.
            if classes[row, column - 1] == value or classes[row - 1, column] == value:
                states[row, column] = _LARGE
                continue
            queue[0, 0], queue[0, 1] = row, column
            states[row, column] = _QUEUED
            head = 0
            count = 1
            is_large = False
            while head < count and not is_large:
                for row_offset, column_offset in _NEIGHBOUR_OFFSETS:
                    y, x = queue[head, 0] + row_offset, queue[head, 1] + column_offset
                    if classes[y, x] == value:
                        is_large |= states[y, x] == _LARGE
                        if states[y, x] == _UNVISITED:
                            queue[count, 0], queue[count, 1] = y, x
                            states[y, x] = _QUEUED
                            count += 1
                head += 1
                is_large |= count >= min_areas[value]
            state = _LARGE if is_large else _SMALL
            for index in range(0 if is_large else count):
                y, x = queue[index, 0], queue[index, 1]
                if not (interior[0] <= y < interior[2] and interior[1] <= x < interior[3]):
                    state = _TRUNCATED
            for index in range(count):
                states[queue[index, 0], queue[index, 1]] = state
    return states


@kernel
def _dilate_large_components(classes: np.ndarray, states: np.ndarray, pending: np.ndarray) -> None:
    """Give each pixel at the flat indices `pending` the majority class of its large neighbours.

    The lowest class wins a tie. All three arrays are modified in place.
    """
    width = classes.shape[1]
    flat_classes = classes.ravel()
    flat_states = states.ravel()
    offsets = (-width, -1, 1, width)
    new_classes = np.empty(pending.size, np.uint8)
    count = pending.size
    for _ in range(_MAX_DILATION_STEPS):
        for index in range(count):
            pixel = pending[index]
            best_class = NO_CLASS
            max_votes = 0
            for offset in offsets:
                if flat_states[pixel + offset] == _LARGE:
                    value = flat_classes[pixel + offset]
                    votes = 0
                    for other in offsets:
                        neighbour = pixel + other
                        votes += (
                            flat_states[neighbour] == _LARGE and flat_classes[neighbour] == value
                        )
                    if votes > max_votes or (votes == max_votes and value < best_class):
                        best_class = value
                        max_votes = votes
            new_classes[index] = best_class
        remaining = 0
        for index in range(count):
            pixel = pending[index]
            if new_classes[index] == NO_CLASS:
                pending[remaining] = pixel
                remaining += 1
            else:
                flat_classes[pixel] = new_classes[index]
                flat_states[pixel] = _LARGE
        if remaining == count:
            return
        count = remaining
