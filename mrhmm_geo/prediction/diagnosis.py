"""Errors that name the cause when imagery has no valid pixel, or a model predicts one class."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from mrhmm_geo.errors import InputError
from mrhmm_geo.hmm.inference import DecodingOptions
from mrhmm_geo.imagery.source import Source
from mrhmm_geo.labels.source import Labels
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.model.model import Model
from mrhmm_geo.prediction.tile_task import classify_window
from mrhmm_geo.window import Window, sample_windows

_PROBED_WINDOWS = 4
_PROBE_SIDE = 128
"""Four patches of this side are read in each probed window. Larger ones find sparser data."""

_MIN_MAJORITY_FRACTION = 0.75
"""The fraction of the labels that one class must have before the model is tested for collapse.
A lower value tests more models, which costs time."""

_MIN_MINORITY_IOU = 0.2
"""The IoU of all other classes together below which the model has collapsed to the majority class.
A higher value also rejects weak models that are still of use."""

_MAX_SEARCHED_WINDOWS = 256
_MAX_SCORED_WINDOWS = 16
"""Windows with a minority class that are classified. More give a steadier IoU, but cost time."""


def check_has_valid_pixels(source: Source, windows: Sequence[Window]) -> None:
    """Raise InputError if a mask or an empty band is why `windows` have no valid pixel."""
    source = source.untransformed
    patches = [
        patch
        for window in windows[:: len(windows) // _PROBED_WINDOWS + 1]
        for patch in sample_windows(window, 2, _PROBE_SIDE)
    ]

    def has_data(variant: Source) -> bool:
        return any(variant.read(patch)[1].any() for patch in patches)

    if not patches or has_data(source):
        return
    unmasked = source.drop_masks()
    if has_data(unmasked):
        raise InputError(
            "`mask` excludes every pixel. Without `mask_values`, every value except 0 is masked."
        )
    profile = source.profile
    empty_bands = []
    for index, number in enumerate(profile.band_numbers):
        if not has_data(unmasked.select([index])):
            layer = f" ({profile.layers[index][0]})" if profile.layers else ""
            empty_bands.append(f"band {number}{layer}")
    if 0 < len(empty_bands) < profile.band_count:
        raise InputError(
            f"The imagery holds only nodata in {' and '.join(empty_bands)}, and a pixel needs all "
            "its bands. Replace that data, select the other bands with `bands`, or pass "
            "`nodata='none'` if the values are valid."
        )


def check_minority_classes(
    model: Model, source: Source, labels: Labels, windows: Sequence[Window]
) -> None:
    """Raise InputError if `model` misses its minority classes even in its training `windows`."""
    pixel_counts = np.array(model.training.pixel_counts)
    majority = int(pixel_counts.argmax())
    if pixel_counts[majority] < _MIN_MAJORITY_FRACTION * pixel_counts.sum():
        return
    searched = windows[:: len(windows) // _MAX_SEARCHED_WINDOWS + 1]
    labelled = ((window, labels.read(window)) for window in searched)
    with_minority = (pair for pair in labelled if not np.isin(pair[1], (majority, NO_CLASS)).all())
    intersection = 0
    union = 0
    for window, reference in islice(with_minority, _MAX_SCORED_WINDOWS):
        if decoded := classify_window(source, window, model.classifier, DecodingOptions()):
            is_scored = (reference != NO_CLASS) & (decoded.classes != NO_CLASS)
            is_labelled_minority = reference[is_scored] != majority
            is_mapped_minority = decoded.classes[is_scored] != majority
            intersection += int((is_labelled_minority & is_mapped_minority).sum())
            union += int((is_labelled_minority | is_mapped_minority).sum())
    if intersection < _MIN_MINORITY_IOU * union:
        name = model.legend.names[majority]
        code = model.legend.codes[majority]
        value = code if name == str(code) else name
        raise InputError(
            f"The model would predict class {name} nearly everywhere; it has "
            f"{pixel_counts[majority] / pixel_counts.sum():.0%} of the labels. If those pixels are "
            f"not labelled, pass `unlabelled={value!r}`. Otherwise the imagery does not separate "
            "the other classes from it: check that the labels are aligned with the imagery."
        )
