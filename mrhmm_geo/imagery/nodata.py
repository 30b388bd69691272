"""Nodata that a pixel's value or a user's mask identifies, for files and arrays alike.

Declared nodata is a value that the metadata names. A sentinel is an undeclared value far outside
the data, such as -9999, that stands for a missing pixel. Rules that depend on a pixel's
surroundings are in `fill` and `collars`.

A mask, such as a cloud mask, is a raster band or a set of polygons on the imagery's grid. The
pixels that it excludes are treated as nodata. `conform.open_mask` opens mask files.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Protocol

import numpy as np

from mrhmm_geo._numba import buffers
from mrhmm_geo.storage.provenance import InputFile, verify_signatures
from mrhmm_geo.window import Window

if TYPE_CHECKING:
    from mrhmm_geo.geo.shapes import Shapes


ValueRange = tuple[float, float]
"""The lower and upper limit of a band's typical values."""

_UNCONDITIONAL_SENTINELS = -9999, -32767, -32768, -99999, -999999, -(2**31)
"""Values that count as sentinels even if the range of the data is unknown."""

_INTEGER_SENTINELS = -999, -1000, 32767, 65535, 2**31 - 1, 2**32 - 1
"""Values of integer bands that count as sentinels only if they are far from the data."""

_FLOAT_SENTINELS = *_INTEGER_SENTINELS, -1, -9, -99, -100, -128, 255, 999, 9999, 99999
"""The same for float bands. Integer data would equal the additional values by coincidence."""

_MAX_DATA_MAGNITUDE = 1e19
"""Magnitude from which every value is a sentinel. It catches 1e20 and the limits of float32."""

_MIN_REFLECTANCE = -2500
"""No reflectance product has valid values below this, so outliers below it are sentinels."""


@cache
def get_working_dtype(stored_dtype: np.dtype | str) -> np.dtype:
    """Return the dtype in which pixels are processed: uint8, uint16, int16, or else float32."""
    name = np.dtype(stored_dtype).name
    return np.dtype(name if name in ("uint8", "uint16", "int16") else "float32")


def compute_valid_mask(
    pixels: np.ndarray, nodata: Sequence[float | None], stored_dtype: np.dtype | str
) -> np.ndarray:
    """Return the mask (y, x) of valid `pixels` (band, y, x), given each band's declared `nodata`.

    In 8-bit data, 0 and 255 are also real values (shadow and glare), so they invalidate a pixel
    only if all bands hold them. Any other declared value, NaN and infinity do so in any band.
    """
    if np.dtype(stored_dtype) == np.uint8 and all(value in (0, 255) for value in nodata):
        valid = pixels[0] != int(nodata[0] or 0)
        for band, value in zip(pixels[1:], nodata[1:], strict=True):
            valid |= band != int(value or 0)
    else:
        valid = buffers.allocate_filled(pixels.shape[1:], True, bool)
        for band, value in zip(pixels, nodata, strict=True):
            if value is not None and not np.isnan(value):
                # A Python number is compared in the band's dtype, with no conversion of the band.
                is_integer = band.dtype.kind != "f" and float(value).is_integer()
                with np.errstate(over="ignore"):
                    valid &= band != (int(value) if is_integer else float(value))
    if pixels.dtype.kind == "f":
        for band in pixels:
            valid &= np.isfinite(band)
    return valid


def find_sentinels(
    band: np.ndarray, get_data_range: Callable[[], ValueRange | None] | None = None
) -> Iterator[np.ndarray]:
    """Yield a boolean mask for each sentinel in `band`, which holds values of one band.

    `get_data_range` returns the typical values of the entire band. It may read the file, so it is
    called only if `band` holds a candidate. Without it, only unconditional sentinels are found.
    """
    if band.dtype.itemsize == 1 or not band.size:
        return
    minimum = 0.0 if band.dtype.kind == "u" else float(np.fmin.reduce(band, axis=None))
    maximum = float(np.fmax.reduce(band, axis=None))
    if max(-minimum, maximum) >= _MAX_DATA_MAGNITUDE:
        yield abs(band) >= _MAX_DATA_MAGNITUDE
    for value in _list_candidates(band.dtype) if get_data_range else _UNCONDITIONAL_SENTINELS:
        if not minimum - 1 <= value <= maximum + 1:
            continue
        matches = _match_sentinel(band, value)
        if matches.any() and (get_data_range is None or _is_outlier(value, get_data_range())):
            yield matches
    if minimum < _MIN_REFLECTANCE and get_data_range and (data_range := get_data_range()):
        low, high = data_range
        yield band < min(low - 3 * (high - low), _MIN_REFLECTANCE)


def estimate_data_range(sample: np.ndarray) -> ValueRange | None:
    """Return the 0.5th and 99.5th percentile of a band's `sample`, excluding possible sentinels.

    Return None if every value could be a sentinel.
    """
    values = sample[abs(sample.astype(float)) < _MAX_DATA_MAGNITUDE]
    for candidate in _list_candidates(values.dtype):
        values = values[~_match_sentinel(values, candidate)]
    if not values.size:
        return None
    # A single value below any reflectance, among non-negative data, is an unlisted sentinel.
    low_values = values[values < _MIN_REFLECTANCE]
    if low_values.size and np.ptp(low_values) == 0 and values.max() >= 0:
        values = values[values >= _MIN_REFLECTANCE]
    low, high = np.percentile(values, (0.5, 99.5))
    return float(low), float(high)


def _list_candidates(dtype: np.dtype) -> tuple[int, ...]:
    conditional = _FLOAT_SENTINELS if dtype.kind == "f" else _INTEGER_SENTINELS
    return *_UNCONDITIONAL_SENTINELS, *conditional


def _match_sentinel(band: np.ndarray, value: int) -> np.ndarray:
    """Return where `band` equals `value`, allowing for rounding by resampling or text formats."""
    if band.dtype.kind == "f" and value in _UNCONDITIONAL_SENTINELS:
        return (band >= value - 1) & (band <= value + 1)
    return band == value


def _is_outlier(value: int, data_range: ValueRange | None) -> bool:
    """Return whether a candidate `value` is too far from `data_range` to be data.

    A high value needs a wider gap than a low one, because glare and clouds are real outliers.
    """
    if data_range is None:
        return value <= -99
    low, high = data_range
    if value > 0:
        return value - high > 3 * max(high - low, abs(high) / 4)
    return low - value > (high - low or abs(value)) or (value <= -999 and low > value / 2)


MaskValues = tuple[float, ...] | None
"""The values of a mask band that exclude a pixel. None stands for every value except 0."""


def match_mask_values(band: np.ndarray, values: MaskValues) -> np.ndarray:
    """Return where `band`, a NumPy or Dask array, holds a value that excludes the pixel."""
    return band != 0 if values is None else np.isin(band, values)


class Mask(Protocol):
    """An area to exclude from imagery. Windows are in pixels of the imagery's grid."""

    @property
    def paths(self) -> list[str]:
        """The files that the mask is read from."""

    @property
    def covered_windows(self) -> list[Window]:
        """The windows for which the mask has data. It excludes nothing outside them."""

    def read_excluded(self, window: Window) -> np.ndarray:
        """Return a boolean array (y, x) that is true at the excluded pixels of `window`."""

    def crop(self, window: Window) -> Mask:
        """Return a mask with only the files or polygons that `window` depends on."""

    def list_signatures(self) -> list[str]:
        """Return strings that change whenever the excluded pixels could."""

    def verify(self) -> None:
        """Raise an OSError if one of the mask's files has changed since it was opened."""


class MaskBand(Protocol):
    """The part of the interface of `source.Source` that a `RasterMask` uses."""

    @property
    def paths(self) -> list[str]: ...

    @property
    def footprints(self) -> Sequence[tuple[str, Window]]: ...

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]: ...

    def crop(self, window: Window) -> MaskBand: ...

    def list_signatures(self) -> list[str]: ...

    def verify(self) -> None: ...


@dataclass(frozen=True, eq=False)
class RasterMask:
    """A `Mask` that is one raster band. It excludes nothing where that band is nodata."""

    band: MaskBand
    values: MaskValues

    @property
    def paths(self) -> list[str]:
        return self.band.paths

    @property
    def covered_windows(self) -> list[Window]:
        return [window for _, window in self.band.footprints]

    def read_excluded(self, window: Window) -> np.ndarray:
        pixels, valid = self.band.read(window)
        return valid & match_mask_values(pixels[0], self.values)

    def crop(self, window: Window) -> RasterMask:
        return replace(self, band=self.band.crop(window))

    def list_signatures(self) -> list[str]:
        return [f"mask {self.values} {signature}" for signature in self.band.list_signatures()]

    def verify(self) -> None:
        self.band.verify()


@dataclass(frozen=True, eq=False)
class ShapeMask:
    """A `Mask` that excludes the pixels inside the features of a vector file."""

    shapes: Shapes
    files: tuple[InputFile, ...]

    @property
    def paths(self) -> list[str]:
        return [file.path for file in self.files]

    @property
    def covered_windows(self) -> list[Window]:
        return [self.shapes.extent]

    def read_excluded(self, window: Window) -> np.ndarray:
        return self.shapes.rasterize(window, self.shapes.classes, 0).view(bool)

    def crop(self, window: Window) -> ShapeMask:
        return replace(self, shapes=self.shapes.crop(window))

    def list_signatures(self) -> list[str]:
        return [f"mask {self.shapes.compute_fingerprint()}"] if len(self.shapes.parts) else []

    def verify(self) -> None:
        verify_signatures(self.files)
