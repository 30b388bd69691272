"""The *global grid* of a geotransform: its pixels, numbered from the origin of the CRS.

A pixel has the same global row and column in every crop and every mosaic that contains it. The
model's blocks and the fingerprints of tiles use those numbers, so neither depends on a corner.
"""

import hashlib
import math
from functools import lru_cache

import numpy as np
from affine import Affine

from mrhmm_geo.storage.paths import compute_digest

_ROUNDING_OFFSET = 0.2764
"""Added to a position before it is rounded down. Origins commonly lie at 0, 1/2 or another simple
fraction of a pixel, where noise would decide between two integers. 1 - 0.2764 is far from those."""

_NOMINAL_DIGITS = 4
_NOMINAL_TOLERANCE = 2e-6
"""The relative error up to which a pixel size is taken for a number of `_NOMINAL_DIGITS` digits, or
for its reciprocal. A larger value accepts noisier sizes, but mistakes more arbitrary ones."""

_SUBPIXEL_STEP_COUNT = 1024
"""Grids are distinguished if they are offset by this fraction of a pixel. More steps would take
the rounding noise of an origin for another grid."""

_VERTEX_STEP_COUNT = 2**16
"""A digest detects that a vertex moved by this fraction of a pixel. More steps would take the
rounding noise of another corner for an edit."""


def round_position(position: float) -> int:
    """Return the integer for `position`, which noise around a simple fraction does not change."""
    return math.floor(position + _ROUNDING_OFFSET)


def compute_nominal_axes(transform: Affine) -> Affine:
    """Return `transform` without its translation, and without the noise in its pixel size.

    Millions of pixels from the origin of the CRS, a size of 0.6 in float32 is off by a pixel's
    fraction, so files of one mosaic would disagree about the global grid.
    """
    a, b, _, d, e, _ = transform[:6]
    return Affine(_remove_noise(a), _remove_noise(b), 0, _remove_noise(d), _remove_noise(e), 0)


@lru_cache(256)
def compute_global_position(transform: Affine) -> tuple[float, float]:
    """Return the fractional global row and column of the origin of `transform`."""
    if transform.is_degenerate:
        return 0.0, 0.0
    column, row = ~compute_nominal_axes(transform) @ (transform.c, transform.f)
    return (row, column) if math.isfinite(row + column) else (0.0, 0.0)


def compute_grid_digest(transform: Affine, crs: str | None) -> str:
    """Return a digest of the CRS, the pixel size and the subpixel offset, but not the extent."""
    axes = [f"{value + 0.0:.9g}" for value in compute_nominal_axes(transform)[:6]]
    subpixel_offset = [
        round_position(position * _SUBPIXEL_STEP_COUNT) % _SUBPIXEL_STEP_COUNT
        for position in compute_global_position(transform)
    ]
    return compute_digest(crs, axes, subpixel_offset)


def compute_geometry_digests(geometries: np.ndarray, global_offset: tuple[int, int]) -> list[str]:
    """Return a digest of each of `geometries`, which is the same on every crop of their grid.

    They are in pixel coordinates of a grid whose pixel (0, 0) is at `global_offset` (row, column).
    """
    import shapely

    def quantize_vertices(xy: np.ndarray) -> np.ndarray:
        steps = np.floor(xy * _VERTEX_STEP_COUNT + _ROUNDING_OFFSET)
        return steps + np.multiply(global_offset[::-1], float(_VERTEX_STEP_COUNT))

    encoded = shapely.to_wkb(shapely.transform(geometries, quantize_vertices))
    return [hashlib.sha256(wkb).hexdigest() for wkb in encoded]


def _remove_noise(size: float) -> float:
    """Return the nominal value of `size`, such as 0.6 or 1/3600, or else `size` itself."""
    if not size or not math.isfinite(size):
        return size
    digits = f".{_NOMINAL_DIGITS}g"
    for nominal in float(format(size, digits)), 1 / float(format(1 / size, digits)):
        if math.isclose(nominal, size, rel_tol=_NOMINAL_TOLERANCE):
            return nominal
    return size
