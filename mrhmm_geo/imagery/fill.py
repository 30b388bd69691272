"""Detection of fill: pixels without data that a file or an array does not declare as nodata.

There are four kinds:

- A sentinel is a value far outside the data, such as -9999. See `nodata`.
- A collar is a constant colour around the image's footprint. See `collars`.
- A dropout is a pixel that is 0 in every band of imagery with more than 8 bits.
- An unwritten block is a strip or a square of zeros that the file's writer skipped.

`FillStatistics` are computed once for each raster, from fixed sample windows. Every other rule
reads a bounded distance from a pixel, so the result does not depend on the window being read.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from mrhmm_geo.imagery.collars import (
    ARTEFACT_WIDTH,
    JPEG_TOLERANCE,
    Collar,
    Colour,
    RasterLayout,
    Reader,
    add_jpeg_artefacts,
    match_colour,
    plan_samples,
)
from mrhmm_geo.imagery.nodata import ValueRange, estimate_data_range, find_sentinels
from mrhmm_geo.window import Window

log = logging.getLogger(__name__)

_MIN_FILL_LENGTH = 256
"""Length in pixels from which a component of a collar's colour is fill, wherever it lies.

Shorter components are fill only at the raster's edge. A larger value spares larger areas of glare
and shadow, but needs a wider halo. It is also the side of an unwritten square.
"""

_MIN_DECLARED_FILL_LENGTH = 32
"""The same length for a colour that is declared as nodata, and is therefore rarely data."""

DETECTION_RADIUS = _MIN_FILL_LENGTH + ARTEFACT_WIDTH
"""Distance in pixels within which other pixels affect a pixel's validity, given the statistics."""

_MIN_UNWRITTEN_SIZE = 64**2
"""Pixels that a square clipped by the raster's edge must have. A smaller one may be shadow."""

_MAX_ROWS_PER_READ = 64
"""Full rows that are read at once to test for unwritten strips. More take more memory."""

_MIN_DROPOUT_FRACTION = 1e-3
"""The fraction of all-zero pixels above which they are dropouts. Fewer are deep shadow."""

_MAX_DYNAMIC_RANGE = 50
"""The ratio of a band's high to low typical value from which 0 is plausible as data."""

_SAMPLE_STRIDE = 3
"""Rows and columns between the pixels that enter the statistics. A larger stride is faster."""


@dataclass(frozen=True)
class FillStatistics:
    """The fill and the value ranges that samples of a raster's corners and centre show."""

    collars: Sequence[Collar]
    ranges: dict[int, ValueRange | None]
    """The typical values of each band, by band number. They are not estimated for 8-bit data."""
    sentinels: tuple[float, ...]
    distinct_count: int = 0
    """The number of distinct values in the first band."""
    has_dropouts: bool = False
    """Whether too many pixels are 0 in every band for them to be shadow."""

    def __str__(self) -> str:
        sentinels = [f"undeclared {value:g}" for value in self.sentinels]
        return ", ".join([*map(str, self.collars), *sentinels])


def compute_fill_statistics(
    layout: RasterLayout, read: Reader, parts: Sequence[Window], collars: Sequence[Collar]
) -> FillStatistics:
    """Compute the value statistics of samples of `parts`, excluding the colours of `collars`."""
    if layout.dtype == np.uint8 and not collars:
        return FillStatistics((), {}, ())
    samples = (read(window) for part in parts for window in plan_samples(part))
    strided = np.s_[::_SAMPLE_STRIDE, ::_SAMPLE_STRIDE]
    bands = np.hstack([values[:, *strided][:, valid[strided]] for values, valid in samples])
    is_zero = ~bands.any(axis=0)
    is_data = ~is_zero
    for collar in collars:
        is_data &= ~match_colour(bands, collar.get_colour(layout.band_numbers))
    data = bands[:, is_data]
    ranges = {
        number: estimate_data_range(band) if band.itemsize > 1 else None
        for number, band in zip(layout.band_numbers, data, strict=True)
    }
    sentinels = {
        float(band[mask][0])
        for number, band in zip(layout.band_numbers, bands, strict=True)
        for mask in find_sentinels(band, partial(ranges.get, number))
        if mask.any()
    }
    return FillStatistics(
        collars=collars,
        ranges=ranges,
        sentinels=tuple(sorted(sentinels)),
        distinct_count=len(np.unique(data[0])),
        has_dropouts=bool(bands.size and np.mean(is_zero) > _MIN_DROPOUT_FRACTION),
    )


@dataclass(frozen=True)
class NodataDetector:
    """Finds the fill in windows of one raster.

    Each method takes the `values` (band, y, x) of a window, which are the bands `band_numbers`,
    and yields boolean masks (y, x) that are true at fill.
    """

    layout: RasterLayout
    read: Reader
    """Reads the surroundings of a window, where a rule needs them."""
    get_statistics: Callable[[], FillStatistics]
    """May read the raster's samples, so it is called only if a window holds suspect values."""

    def find_sentinel_pixels(
        self, values: np.ndarray, band_numbers: Sequence[int]
    ) -> Iterator[np.ndarray]:
        """Yield a mask for each sentinel in each band."""
        for number, band in zip(band_numbers, values, strict=True):
            yield from find_sentinels(band, partial(self._get_data_range, number))

    def find_zero_fill(
        self,
        values: np.ndarray,
        window: Window,
        band_numbers: Sequence[int],
        collars: Sequence[Collar],
    ) -> Iterator[np.ndarray]:
        """Yield the masks of dropouts and unwritten blocks."""
        if self.layout.has_complete_nodata:
            return
        yield from self._find_dropouts(values, band_numbers)
        # The mask of a black collar already includes the unwritten blocks.
        if all(any(collar.values.values()) for collar in collars):
            yield from self._find_unwritten_blocks(values, window)

    def find_collar_pixels(
        self,
        values: np.ndarray,
        window: Window,
        band_numbers: Sequence[int],
        collars: Sequence[Collar],
    ) -> Iterator[np.ndarray]:
        """Yield the masks of `collars`, and of the JPEG artefacts around a declared nodata value.

        If a collar may be blurred, `values` must extend `ARTEFACT_WIDTH` pixels beyond `window`.
        """
        layout = self.layout
        if layout.is_lossy:
            declared_collars = [
                Collar(dict.fromkeys(layout.band_numbers, value), is_blurred=True)
                for value in (0, 255)
                if value in layout.nodata
            ]
            collars = [*collars, *(collar for collar in declared_collars if collar not in collars)]
        for collar in collars:
            colour = collar.get_colour(layout.band_numbers)
            is_declared = layout.is_declared_colour(colour)
            min_length = _MIN_DECLARED_FILL_LENGTH if is_declared else _MIN_FILL_LENGTH
            if _can_contain_collar(values, collar.get_colour(band_numbers), min_length):
                yield self._compute_collar_mask(window, colour, min_length, collar.is_blurred)

    def _get_data_range(self, band_number: int) -> ValueRange | None:
        return self.get_statistics().ranges[band_number]

    def _find_dropouts(
        self, values: np.ndarray, band_numbers: Sequence[int]
    ) -> Iterator[np.ndarray]:
        """Yield the mask of all-zero pixels, if the typical values of a band lie far above 0."""
        if values.itemsize == 1 or len(values) < 3 or values[0].all():
            return
        is_zero = np.asarray(~values.any(axis=0))
        if not is_zero.any() or not self.get_statistics().has_dropouts:
            return
        ranges = filter(None, map(self._get_data_range, band_numbers))
        if any(low > high / _MAX_DYNAMIC_RANGE for low, high in ranges):
            yield is_zero

    def _find_unwritten_blocks(self, values: np.ndarray, window: Window) -> Iterator[np.ndarray]:
        """Yield the mask of full rows, or of aligned squares, that hold only zeros."""
        layout = self.layout
        list_candidates = _list_zero_rows if layout.is_striped else _list_zero_squares
        candidates = list_candidates(values, window, layout.window)
        if not candidates or 0 in layout.nodata:
            return
        # A candidate is zero within the window. Read all of it, and test it row by row or as one.
        axes = (0, 2) if layout.is_striped else (0, 1, 2)
        mask = np.zeros(window.shape, bool)
        for candidate in candidates:
            is_zero = np.reshape(~self.read(candidate)[0].any(axis=axes), (-1, 1))
            mask[candidate.intersect(window).relative_to(window).slices] = is_zero
        if mask.any():
            log.info("%s has unwritten parts, which are read as nodata.", layout.name)
        yield mask

    def _compute_collar_mask(
        self, window: Window, colour: Colour, min_length: int, is_blurred: bool
    ) -> np.ndarray:
        """Return the components of `colour` that touch the raster's edge or span `min_length`."""
        from scipy import ndimage

        halo = min_length + (ARTEFACT_WIDTH if is_blurred else 0)
        padded = window.pad(halo).intersect(self.layout.window)
        values, _ = self.read(padded)
        tolerance = JPEG_TOLERANCE if is_blurred else 0
        components, _ = ndimage.label(match_colour(values, colour, tolerance))
        boxes = np.array(
            [(y.start, x.start, y.stop, x.stop) for y, x in ndimage.find_objects(components)]
        ).reshape(-1, 2, 2)
        starts, stops = boxes[:, 0], boxes[:, 1]
        # A component from the window to the halo's edge is long enough, or at the raster's edge.
        touches_edge = (starts == 0) | (stops == padded.shape)
        is_fill = (touches_edge | (stops - starts >= min_length)).any(axis=1)
        mask = np.append(False, is_fill)[components]
        if is_blurred:
            mask = add_jpeg_artefacts(mask, values, colour)
        return mask[window.relative_to(padded).slices]


def _list_zero_rows(values: np.ndarray, window: Window, raster_window: Window) -> list[Window]:
    """Return the runs of rows that are zero within `window`, extended to the raster's width."""
    rows = np.flatnonzero(values[0, :, 0] == 0)
    if not rows.size:
        return []
    rows = rows[~values[:, rows].any(axis=(0, 2))] + window.top
    starts_run = (np.diff(rows) > 1) | (rows[1:] % _MAX_ROWS_PER_READ == 0)
    runs = np.split(rows, np.flatnonzero(starts_run) + 1)
    return [Window(run[0], 0, run[-1] + 1, raster_window.right) for run in runs if run.size]


def _list_zero_squares(values: np.ndarray, window: Window, raster_window: Window) -> list[Window]:
    """Return the aligned squares of the raster whose part within `window` is zero."""
    squares = []
    for tile in window.iter_tiles(_MIN_FILL_LENGTH, _MIN_FILL_LENGTH):
        tile_values = values[:, *tile.intersect(window).relative_to(window).slices]
        if tile_values[0, 0, 0] or tile_values.any():  # the first value usually decides
            continue
        if (square := tile.intersect(raster_window)).size >= _MIN_UNWRITTEN_SIZE:
            squares.append(square)
    return squares


def _can_contain_collar(values: np.ndarray, colour: Colour, min_length: int) -> bool:
    """Search the border of `values` and every `min_length`-th line, one of which fill crosses."""
    rows = values[:, ::min_length], values[:, -1:]
    columns = values[:, :, ::min_length], values[:, :, -1:]
    return any(match_colour(lines, colour, JPEG_TOLERANCE).any() for lines in (*rows, *columns))
