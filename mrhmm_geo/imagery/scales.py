"""Conversion between value scales, and detection of imagery on another scale than a model's.

A band's scale is its pair of scale and offset tags: physical value = stored value * factor +
offset. A conversion is such a pair too, and maps stored values from one scale to another.

A *scale check* compares a sample of the imagery with the value range of a model. `expected` is the
magnitude (band,) of the training imagery, and a sample is an array (band, pixel) of valid pixels. A
check also selects the *conversions*: the factor and offset that bring each band to the model's
scale. It drops them if the values fit only as they are stored.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from mrhmm_geo.errors import InputError, InvalidFilesError
from mrhmm_geo.storage.gdal import cache_datasets
from mrhmm_geo.window import Window, sample_windows

Scale = tuple[float, float]
"""The factor and the offset that turn a band's stored values into physical ones."""

UNTAGGED: Scale = 1.0, 0.0
"""The scale of a band without tags, and the identity conversion."""

_MIN_SAMPLE_SIZE = 64
"""Nonzero pixels needed to compare magnitudes. Fewer would test more windows, less reliably."""

_STRICT_RATIO_LIMITS = 8, 12
"""The factors by which all bands of a sample of the imagery may be brighter, and darker.

Lower limits detect smaller changes of bit depth, but reject unusually bright or dark scenes.
"""

_WINDOW_RATIO_LIMITS = 50, 1000
"""The same factors for a single window, which may be entirely cloud or water."""

_MAX_SINGLE_BAND_RATIO = 50
"""The factor by which any one band of a sample of the imagery may be brighter."""


def compute_conversion(
    source_scale: Scale, source_dtype: str, target_scale: Scale, target_dtype: str
) -> Scale | None:
    """Return the factor and offset that map stored values from `source_scale` to `target_scale`.

    Untagged integers are assumed to be counts whose tags were omitted, so they need no conversion
    to or from a scaled band. Return None if that band has an offset, because it is then unknown
    whether the counts include it.
    """
    for scale, dtype, (other_factor, other_offset) in (
        (source_scale, source_dtype, target_scale),
        (target_scale, target_dtype, source_scale),
    ):
        if scale == UNTAGGED and np.dtype(dtype).kind != "f" and other_factor != 1:
            return None if other_offset else UNTAGGED
    source_factor, source_offset = source_scale
    target_factor, target_offset = target_scale
    factor = source_factor / target_factor
    offset = (source_offset - target_offset) / target_factor
    # Tags that differ only by float32 rounding give the same conversion.
    return float(f"{factor:.6g}"), float(f"{offset:.7g}")


def apply_conversions(pixels: np.ndarray, conversions: Sequence[Scale]) -> None:
    """Apply one conversion to each band of the float32 array `pixels` (band, ...), in place."""
    with np.errstate(over="ignore", invalid="ignore"):  # invalid pixels may hold any value
        for band, (factor, offset) in zip(pixels, conversions, strict=False):
            if (factor, offset) != UNTAGGED:
                band *= factor
                band += offset


def format_scales(scales: Sequence[Scale]) -> str:
    """Format the distinct scale and offset tags of a file's bands for a message."""
    tags = [
        f"scale {factor:g} and offset {offset:g}" for factor, offset in set(scales) - {UNTAGGED}
    ]
    return "; ".join(sorted(tags)) or "no scale tags"


def check_magnitude(name: str, sample: np.ndarray, expected: np.ndarray, strict: bool) -> None:
    """Raise the result of `describe_scale_mismatch` as an InputError, if there is one."""
    if mismatch := describe_scale_mismatch(name, sample, expected, strict):
        raise InputError(mismatch)


def describe_scale_mismatch(
    name: str, sample: np.ndarray, expected: np.ndarray, strict: bool = True
) -> str | None:
    """Return an error message if `sample` (band, pixel) has another magnitude than `expected`.

    A band's magnitude is the 90th percentile of its absolute values. Pass `strict=True` for a
    sample of the entire imagery, and `strict=False` for a single window.
    """
    sample = abs(sample[:, sample.any(axis=0)].astype(np.float32))
    if sample.shape[1] < _MIN_SAMPLE_SIZE:
        return None
    actual = np.percentile(sample, 90, axis=1)
    ratios = actual / expected
    max_brighter, max_darker = _STRICT_RATIO_LIMITS if strict else _WINDOW_RATIO_LIMITS
    is_too_bright = ratios.min() > max_brighter or (
        strict and ratios.max() > _MAX_SINGLE_BAND_RATIO
    )
    is_too_dark = ratios.max() < 1 / max_darker
    if not (is_too_bright or is_too_dark):
        return None
    band = int(ratios.argmax())
    return (
        f"{name} has values around {actual[band]:.3g} in band {band + 1}, where the model's "
        f"imagery had about {expected[band]:.3g}, so it is on another scale. Give both their "
        "scale and offset tags (gdal_edit -scale -offset), convert the values, or train on "
        "this imagery. If the values are correct, pass `allow_mismatch=True`."
    )


MAX_SAMPLED_FILES = 64
"""Files that are sampled at first. More find a single rescaled file sooner, but delay the start."""

_PATCH_SIDE = 64
_DENSE_PATCHES_PER_AXIS = 4
"""Patches along each axis of a suspect file or an array. More are less easily misled by clouds."""

_SMALL_MOSAIC_FILES = 4
"""Up to this many files, each gets four patches instead of one, to make the sample large enough."""

_MAX_OVERLAP = 0.05
"""A file with a larger fraction of its pixels in the model's range is cloudy, not rescaled."""


class ScaleMismatch(InvalidFilesError):
    """The error for files whose values have another magnitude than the training imagery."""


class _File(NamedTuple):
    name: str
    window: Window


class _Readable(Protocol):
    """The part of a `Source` that sampling needs."""

    @property
    def footprints(self) -> Sequence[tuple[str, Window]]: ...

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]: ...


def check_file_scale(
    source: _Readable, conversions: tuple[Scale, ...], expected: np.ndarray
) -> tuple[Scale, ...]:
    """Sample the unconverted `source`, and return `conversions` or none, as fits `expected`.

    Raises ScaleMismatch, which names the files on another scale.
    """
    files = sorted(map(_File._make, source.footprints), key=lambda file: file.window)
    stride = len(files) // (MAX_SAMPLED_FILES + 1) + 1
    read_sample = partial(_read_file_sample, source)
    patches_per_axis = 2 if len(files) <= _SMALL_MOSAIC_FILES else 1
    samples = {file: read_sample(file, patches_per_axis) for file in files[::stride]}
    pooled = np.concatenate(list(samples.values()), axis=1)
    conversions = _select_conversions(pooled, conversions, expected)

    def describe_mismatch(name: str, sample: np.ndarray) -> str | None:
        return describe_scale_mismatch(name, _convert_sample(sample, conversions), expected)

    pooled_mismatch = describe_mismatch(files[0].name if len(files) == 1 else "The mosaic", pooled)
    if pooled_mismatch and stride > 1:
        samples = {file: read_sample(file, 1) for file in files}
    suspects = [file for file, sample in samples.items() if describe_mismatch(file.name, sample)]
    messages = []
    for file in suspects:
        sample = read_sample(file, _DENSE_PATCHES_PER_AXIS)
        in_range = (abs(_convert_sample(sample, conversions)) <= 2 * expected[:, None]).all(axis=0)
        is_too_bright = in_range.sum() < _MAX_OVERLAP * in_range.size
        if (pooled_mismatch or is_too_bright) and (message := describe_mismatch(file.name, sample)):
            messages.append(message)
    if messages:
        raise ScaleMismatch(messages)
    if pooled_mismatch:
        raise ScaleMismatch([pooled_mismatch])
    return conversions


def plan_array_patches(extent: Window) -> list[Window]:
    """Return the windows at which an array that covers `extent` is sampled."""
    return sample_windows(extent, _DENSE_PATCHES_PER_AXIS, _PATCH_SIDE)


def check_array_samples(
    samples: list[np.ndarray], conversions: tuple[Scale, ...], expected: np.ndarray
) -> tuple[Scale, ...]:
    """Return the conversions that fit `expected`, given an array's unconverted `samples`.

    Raises InputError if the array is on another scale.
    """
    sample = np.concatenate(samples, axis=1)
    conversions = _select_conversions(sample, conversions, expected)
    converted = _convert_sample(sample, conversions)
    if message := describe_scale_mismatch("The array", converted, expected):
        raise InputError(message)
    return conversions


def read_valid_pixels(source: _Readable, window: Window) -> np.ndarray:
    """Return the valid pixels (band, pixel) of `window`."""
    pixels, valid = source.read(window)
    return pixels[:, valid]


def _select_conversions(
    sample: np.ndarray, conversions: tuple[Scale, ...], expected: np.ndarray
) -> tuple[Scale, ...]:
    """Return `conversions`, or none if untagged floats fit only as counts, not physical values."""
    are_counts = (
        {offset for _, offset in conversions} == {0}
        and describe_scale_mismatch("", _convert_sample(sample, conversions), expected)
        and not describe_scale_mismatch("", sample, expected)
    )
    return () if are_counts else conversions


def _convert_sample(sample: np.ndarray, conversions: Sequence[Scale]) -> np.ndarray:
    converted = sample.astype(np.float32)
    apply_conversions(converted, conversions)
    return converted


def _read_file_sample(source: _Readable, file: _File, patches_per_axis: int) -> np.ndarray:
    """Return the valid pixels (band, pixel) of a grid of patches over `file`."""
    patches = sample_windows(file.window, patches_per_axis, _PATCH_SIDE)
    with cache_datasets():
        return np.concatenate([read_valid_pixels(source, patch) for patch in patches], axis=1)
