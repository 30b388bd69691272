"""A bounded random sample of a mosaic, and the fingerprints of its imagery at such a sample.

A map stores these fingerprints in its record. A later run can then estimate the fraction of the
map's area whose imagery has been replaced, without reading a pixel.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mrhmm_geo.geo.alignment import compute_covering_window, crop_grid
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.source import Source
from mrhmm_geo.storage.gdal import configure_rasterio
from mrhmm_geo.window import Window

SAMPLE_KEY = "imagery_sample"
"""The key of the result of `sample_fingerprints` in a map's record."""

_POINT_COUNT = 64
"""Pixels whose fingerprint is stored. More estimate a fraction better, but enlarge the record."""

_FINGERPRINT_LENGTH = 8


def sample_cells(windows: Iterable[Window], area: Window, side: int, count: int) -> list[Window]:
    """Return up to `count` distinct random cells of `side` pixels that `windows` touch in `area`.

    The cells are clipped to `area`. Their order is random, so every prefix is a sample too. The
    result is reproducible, and does not depend on the order of `windows`.
    """
    parts = {window.intersect(area) for window in windows}
    cell_ranges = sorted({part.to_cells(side) for part in parts if part.size})
    offsets = np.cumsum([0, *(cell_range.size for cell_range in cell_ranges)])
    indices = np.random.default_rng(0).choice(offsets[-1], min(count, offsets[-1]), replace=False)
    cells = []
    for index, range_index in zip(indices, offsets.searchsorted(indices, "right") - 1, strict=True):
        cell_range = cell_ranges[range_index]
        row, column = divmod(int(index - offsets[range_index]), cell_range.shape[1])
        cell = Window(0, 0, 1, 1).shift(cell_range.top + row, cell_range.left + column)
        cells.append(cell.scale(side).intersect(area))
    return list(dict.fromkeys(cells))


def sample_fingerprints(source: Source, area: Window) -> list[tuple[int, int, str]]:
    """Return the row and column within `area`, and the imagery's fingerprint, of random pixels.

    The list is empty for an array, which has no files to compare in a later run.
    """
    if not source.paths:
        return []
    return [
        (
            int(pixel.top - area.top),
            int(pixel.left - area.left),
            _compute_fingerprint(source, pixel),
        )
        for pixel in sample_cells(source.occupied_windows, area, 1, _POINT_COUNT)
    ]


def estimate_replaced_fraction(
    record: Mapping[str, Any], map_grid: Georeference, source: Source
) -> float:
    """Return the fraction of a map's area where `source` differs from the map's imagery.

    `record` and `map_grid` are those of the map. Without a stored sample, any difference counts
    for the whole area.
    """
    if record["settings"].get("imagery") == source.compute_fingerprint():
        return 0.0
    if not (sample := record.get(SAMPLE_KEY)):
        return 1.0
    replaced_count = 0
    with configure_rasterio():
        for row, column, fingerprint in sample:
            pixel_grid = crop_grid(map_grid, Window(row, column, row + 1, column + 1))
            window = compute_covering_window(pixel_grid, source.georeference)
            replaced_count += _compute_fingerprint(source, window) != fingerprint
    return replaced_count / len(sample)


def _compute_fingerprint(source: Source, window: Window) -> str:
    return source.crop(window).compute_fingerprint()[:_FINGERPRINT_LENGTH]
