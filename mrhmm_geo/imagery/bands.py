"""Deciding which bands to read: the user's selection, a model's bands, and the role of alpha.

A band number counts from 1, as in the file. A band index counts from 0 within the bands that a
`Profile` describes. `model_profile` is always the profile of a model's training imagery.
"""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mrhmm_geo.errors import InvalidFilesError
from mrhmm_geo.imagery.decode_cache import to_ranges
from mrhmm_geo.imagery.header import Header
from mrhmm_geo.imagery.scales import UNTAGGED
from mrhmm_geo.imagery.source import Layers, Profile, find_layers
from mrhmm_geo.window import Window

log = logging.getLogger(__name__)

MAX_BANDS = 256
"""The largest number of bands that can be read at once."""

MAX_MODEL_BANDS = 16
"""The largest number of bands that a classifier takes. More are projected to fewer."""

PIXEL_SIZE_TOLERANCE = 0.1
"""Relative difference from a model's pixel size that is accepted without resampling.

A larger value accepts more imagery, whose textures then differ more from the training data.
"""

_ALPHA_PATCH_SIDE = 64
"""Side in pixels of the nine patches that are read from each file to examine its alpha band."""

_ALPHA_SAMPLE_FILE_COUNT = 8
"""Files with a nonzero alpha band after which sampling stops. More cost start-up time."""

_MAX_ALPHA_FILE_COUNT = 64
"""Files to read at most while looking for nonzero alpha, as in a mosaic that is mostly water."""


class Mismatch(NamedTuple):
    """A difference between imagery and a model's training imagery."""

    description: str
    """The predicate of a sentence whose subject is the imagery, such as "is uint16, but ..."."""
    hint: str
    """An imperative clause that says how to resolve the difference."""


def find_band_indices(profile: Profile, name: str, band_numbers: Sequence[int]) -> list[int]:
    """Return the index in `profile` of each band number. `name` names the imagery in errors."""
    if not set(band_numbers) <= set(profile.band_numbers):
        message = (
            f"{name} has the bands {_format_list(profile.band_numbers)}, and not all of "
            f"{_format_list(band_numbers)}. Check `bands` and `mask`; an alpha band counts only "
            "with `alpha='data'`."
        )
        raise InvalidFilesError([message])
    return [profile.band_numbers.index(number) for number in band_numbers]


def match_model_bands(
    profile: Profile, name: str, model_profile: Profile, is_user_ordered: bool
) -> list[int]:
    """Return the index in `profile` of each of a model's bands.

    Bands are matched by name, by layer or by colour tag, and otherwise by number. If
    `is_user_ordered`, the user has put them in the model's order, so numbers and tags are ignored.
    """
    names = _normalize_names(profile.names)
    model_names = _normalize_names(model_profile.names)
    if model_names and set(model_names) <= set(names):
        return [names.index(model_name) for model_name in model_names]
    layer_indices = [index for index in _match_layers(profile, model_profile) if index is not None]
    if len(set(layer_indices)) == model_profile.band_count:
        return layer_indices
    if profile.file_band_count == model_profile.file_band_count and not is_user_ordered:
        numbers = profile.band_numbers
        indices = [
            numbers.index(number) for number in model_profile.band_numbers if number in numbers
        ]
    else:
        indices = list(range(profile.band_count))
    if len(indices) != model_profile.band_count:
        raise InvalidFilesError([_describe_band_count_mismatch(profile, name, model_profile)])
    return indices if is_user_ordered else _match_colour_tags(profile, name, model_profile, indices)


def _describe_band_count_mismatch(profile: Profile, name: str, model_profile: Profile) -> str:
    expected = str(model_profile.band_count)
    hint = "Select the matching bands with `bands`"
    if model_profile.selection:
        numbers = _format_list(model_profile.band_numbers)
        expected += f" (bands {numbers} of {model_profile.file_band_count})"
    if model_profile.layers:
        expected += f" in the layers {_format_list(dict(model_profile.layers))}"
        hint = "Pass them with `stack=True`"
    return (
        f"{name} has {profile.band_count} band(s), but the model was trained on {expected}. "
        f"{hint}, or train on this imagery."
    )


def _match_colour_tags(
    profile: Profile, name: str, model_profile: Profile, indices: list[int]
) -> list[int]:
    """Replace each of `indices` by the band of its layer that has the model's colour tag.

    The model's colours are unknown if it recorded no tags: it may have been trained on BGR files.
    """
    if not profile.rgb_numbers:
        return indices
    layers = profile.layers or [("", number) for number in profile.band_numbers]
    bands = list(zip(layers, profile.rgb_numbers, strict=True))
    if not model_profile.rgb_numbers:
        if any(rgb_number not in (0, number) for (_, number), rgb_number in bands):
            log.warning(
                "%s is not tagged in RGB order, and the model recorded no colour tags, so the "
                "bands are read in file order. Pass `bands` to reorder them, or train again.",
                name,
            )
        return indices
    keys = [(layer_name, rgb_number) for (layer_name, _), rgb_number in bands]
    matches = []
    for index, rgb_number in zip(indices, model_profile.rgb_numbers, strict=True):
        key = keys[index][0], rgb_number
        matches.append(keys.index(key) if rgb_number and keys.count(key) == 1 else index)
    return matches if len(set(matches)) == len(matches) else indices


def _match_layers(profile: Profile, model_profile: Profile) -> list[int | None]:
    """Return the index in `profile` of each model band that its layer's name identifies.

    The named variables of a Dataset count as layers of one band each.
    """
    layers = _get_layers(profile, model_profile)
    layers = layers or tuple((name, 1) for name in _normalize_names(profile.names))
    if not (layers and model_profile.layers):
        return []
    return find_layers(layers, _get_layers(model_profile, profile))


def _get_layers(profile: Profile, other: Profile) -> Layers:
    """Return the layers of `profile`, with bands numbered as in RGB files if both have tags."""
    if not (profile.layers and profile.rgb_numbers and other.rgb_numbers):
        return profile.layers or ()
    pairs = zip(profile.layers, profile.rgb_numbers, strict=True)
    return tuple((name, rgb_number or number) for (name, number), rgb_number in pairs)


def _normalize_names(names: Sequence[str | None]) -> list[str]:
    """Return case-folded band names, or an empty list unless every band has a distinct name."""
    normalized = [name.strip().casefold() for name in names if name]
    return normalized if len(set(normalized)) == len(names) else []


def find_mismatches(
    profile: Profile, model_profile: Profile, is_user_ordered: bool
) -> list[Mismatch]:
    """Compare the band names, bit depth and pixel size of matched bands with a model's.

    `is_user_ordered` says that the user listed the layers or bands one by one.
    """
    mismatches = []
    if mismatch := _find_name_mismatch(profile, model_profile, is_user_ordered):
        mismatches.append(mismatch)
    is_model_tagged = bool(set(model_profile.scaling or ()) - {UNTAGGED})
    has_same_tags = is_model_tagged and profile.scaling == model_profile.scaling
    if is_8_bit(profile.dtype) != is_8_bit(model_profile.dtype) and not has_same_tags:
        description = (
            f"is {profile.dtype}, but the model was trained on {model_profile.dtype}, so their "
            "values are unlikely to be on one scale"
        )
        mismatches.append(Mismatch(description, "Rescale the values, or train on this imagery"))
    size, model_size = profile.pixel_size, model_profile.pixel_size
    if size and model_size and not is_similar_pixel_size(size, model_size):
        actual, expected = format_pixel_size(size), format_pixel_size(model_size)
        description = f"has pixels of {actual}, but the model was trained on {expected}"
        hint = "Pass files with `resample=True` to read them at that size"
        mismatches.append(Mismatch(description, hint))
    return mismatches


def _find_name_mismatch(
    profile: Profile, model_profile: Profile, is_user_ordered: bool
) -> Mismatch | None:
    """Return the mismatch if band or layer names contradict the order of the model's bands."""
    names = _normalize_names(profile.names)
    model_names = _normalize_names(model_profile.names)
    if any(name in model_names and name != model_names[index] for index, name in enumerate(names)):
        return Mismatch(
            f"has the bands {_format_list(profile.names)}, but the model was trained on "
            f"{_format_list(model_profile.names)}",
            "Use imagery with those bands",
        )
    if not (profile.layers and model_profile.layers) or (model_names and model_names == names):
        return None
    indices = _match_layers(profile, model_profile)
    is_out_of_order = any(actual not in (None, expected) for expected, actual in enumerate(indices))
    unmatched_names = dict.fromkeys(
        layer_name
        for (layer_name, _), index in zip(model_profile.layers, indices, strict=True)
        if index is None
    )
    if is_out_of_order and unmatched_names:
        description = f"has no layer named like the model's {_format_list(unmatched_names)}"
        return Mismatch(description, "Add that layer")
    numbers = [number for _, number in _get_layers(profile, model_profile)]
    model_numbers = [number for _, number in _get_layers(model_profile, profile)]
    can_match_by_position = is_user_ordered and numbers == model_numbers
    if is_out_of_order or (unmatched_names and not can_match_by_position):
        return Mismatch(
            f"has the layers {_format_list(dict(profile.layers))}, whose names do not identify "
            f"the model's layers {_format_list(dict(model_profile.layers))}",
            "List each layer as an argument, in that order",
        )
    return None


def is_8_bit(dtype: str) -> bool:
    """Return whether `dtype` takes one byte."""
    return np.dtype(dtype).itemsize == 1


def is_similar_pixel_size(actual: tuple[float, float], expected: tuple[float, float]) -> bool:
    """Return whether two pixel sizes agree within `PIXEL_SIZE_TOLERANCE` in width and height."""
    return np.allclose(actual, expected, rtol=PIXEL_SIZE_TOLERANCE, atol=0)


def format_pixel_size(size: tuple[float, float]) -> str:
    """Format a pixel's width and height in metres for a message."""
    return f"{size[0]:.4g} x {size[1]:.4g} m"


def _format_list(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def is_alpha_mask(
    headers: Sequence[Header], alpha_mode: str, model_profile: Profile | None = None
) -> bool:
    """Decide for all files at once whether a band tagged as alpha is a mask, and log the reason.

    Near infrared is often tagged as alpha. `alpha_mode` is the option `alpha`: "mask", "data", or
    "auto" to decide from a sample of the pixels.
    """
    tagged = [header for header in headers if header.alpha]
    if not tagged:
        return False
    if alpha_mode == "auto":
        is_mask, reason = _classify_alpha(tagged, model_profile)
    else:
        is_mask, reason = alpha_mode == "mask", "as requested"
    log.info(
        "Band %d is tagged as alpha and is read as %s, %s; `alpha='%s'` overrides this.",
        tagged[0].alpha,
        "a mask" if is_mask else "data",
        reason,
        "data" if is_mask else "mask",
    )
    return is_mask


def _classify_alpha(headers: Sequence[Header], model_profile: Profile | None) -> tuple[bool, str]:
    """Return whether the alpha band is a mask, and the reason.

    A mask is mostly opaque where it is nonzero, and its feathered edges are monotonic, whereas
    imagery has many local extrema. Zeros are no evidence, because water is 0 in the near infrared.
    """
    nonzero_count = opaque_count = translucent_count = extremum_count = nonzero_file_count = 0
    has_image_content = False
    for index in np.random.default_rng(0).permutation(len(headers))[:_MAX_ALPHA_FILE_COUNT]:
        header = headers[index]
        try:
            alpha, image_band = header.read(partial(_sample_alpha, alpha_number=header.alpha))
        except OSError:  # the run reports the error if it needs these pixels
            continue
        opaque_values = (1, 255) if alpha.dtype.kind == "f" else (255, 4095, 32767, 65535)
        nonzero_count += int(np.count_nonzero(alpha))
        opaque_count += int(np.isin(alpha, opaque_values).sum())
        is_translucent = (alpha[1:-1] > 0.05 * alpha.max()) & (alpha[1:-1] < 0.95 * alpha.max())
        differences = np.diff(alpha.astype(np.float32))
        is_extremum = differences[1:] * differences[:-1] < 0
        translucent_count += int(is_translucent.sum())
        extremum_count += int((is_translucent & is_extremum).sum())
        has_image_content |= bool(image_band.min() < image_band.max())
        nonzero_file_count += bool(alpha.any())
        if nonzero_file_count == _ALPHA_SAMPLE_FILE_COUNT:
            break
    model_uses_alpha = bool(
        model_profile and model_profile.file_band_count == len(headers[0].dtypes)
    )
    if nonzero_count:
        is_mostly_opaque = 2 * opaque_count > nonzero_count
        is_monotonic = extremum_count < max(translucent_count / 8, 20)
        if is_mostly_opaque and is_monotonic and not (model_uses_alpha and translucent_count):
            return True, "since it is opaque or transparent"
        return False, "since it varies like imagery"
    if model_profile:
        return not model_uses_alpha, "to match the model"
    if has_image_content:
        return False, "since it is 0 over imagery"
    return True, "since it is 0 over constant pixels"


def _sample_alpha(dataset: Any, alpha_number: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the flattened pixels of the alpha band and of one other band, in 3 x 3 patches."""
    rows, columns = ([side * sixths // 6 for sixths in (1, 3, 5)] for side in dataset.shape)
    patches = [
        Window(y, x, y, x).pad(_ALPHA_PATCH_SIDE // 2).intersect(Window.from_shape(dataset.shape))
        for y in rows
        for x in columns
    ]
    band_numbers = alpha_number, (2 if alpha_number == 1 else 1)
    samples = [
        [dataset.read(number, window=to_ranges(patch)).ravel() for number in band_numbers]
        for patch in patches
    ]
    alpha, image_band = np.concatenate(samples, axis=1)
    return alpha, image_band
