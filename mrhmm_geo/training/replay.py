"""Selecting the training sample that a model keeps, and replaying it as training chips.

The sample has *labelled* crops, which show what the classes mean, and *unlabelled* crops of the
latest imagery that a map labelled. A map's labels are never stored, so that its errors cannot
displace the original labels, however often a model is updated.
"""

from collections.abc import Sequence

import numpy as np

from mrhmm_geo.hmm.classifier import Classifier
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.model.sample import TrainingSample
from mrhmm_geo.training.augmentation import CROP_SIDE, sample_crops
from mrhmm_geo.training.dataset import TrainingChip
from mrhmm_geo.window import Window

_MAX_CROP_COUNT = 96
_MAX_PIXEL_BYTES = 6 * 2**20
"""The limits of a sample. A larger one preserves more of the model, and makes its file larger."""

_MAX_UNLABELLED_FRACTION = 0.25
"""The fraction of a sample that the latest imagery may take from the labelled crops."""

_MAX_NEW_LABEL_FRACTION = 0.25
"""The fraction of a sample that the labels of one fine-tuning may take from earlier crops."""

_MAX_OVERLAP = 0.25
"""A crop is redundant if an earlier one covers more than this fraction of it."""

_CANDIDATES_PER_CROP = 4


def to_chips(sample: TrainingSample | None) -> list[TrainingChip]:
    """Return the crops of `sample` as chips."""
    if sample is None:
        return []
    return list(map(TrainingChip, sample.pixels, sample.valid, sample.labels, sample.valid))


def build_sample(
    classifier: Classifier,
    labelled_chips: list[TrainingChip],
    map_chips: list[TrainingChip],
    previous: TrainingSample | None,
    rng: np.random.Generator,
) -> TrainingSample:
    """Return crops of `labelled_chips`, then of `map_chips`, and then the `previous` crops.

    The `classifier` completes the labels of `labelled_chips`, and those of `map_chips` are dropped.
    """
    pixels = (labelled_chips or map_chips)[0].pixels
    crop_bytes = len(pixels) * pixels.itemsize * CROP_SIDE**2
    capacity = min(max(_MAX_PIXEL_BYTES // crop_bytes, 1), _MAX_CROP_COUNT)
    previous_crops = to_chips(previous)
    if map_chips:
        previous_crops = [crop for crop in previous_crops if crop.has_labels]

    def select_new_crops(chips: list[TrainingChip], max_fraction: float) -> list[TrainingChip]:
        count = max(capacity - len(previous_crops) - len(crops), round(max_fraction * capacity))
        return _select_crops(chips, classifier.class_count, count, rng) if chips else []

    crops: list[TrainingChip] = []
    for crop in select_new_crops(labelled_chips, _MAX_NEW_LABEL_FRACTION):
        predicted = crop.predict_classes(classifier)
        crops.append(
            crop._replace(labels=np.where(crop.labels == NO_CLASS, predicted, crop.labels))
        )
    for crop in select_new_crops(map_chips, _MAX_UNLABELLED_FRACTION):
        crops.append(crop.remove_labels(crop.valid))
    return _stack_crops([*crops, *previous_crops][:capacity])


def _select_crops(
    chips: list[TrainingChip], class_count: int, count: int, rng: np.random.Generator
) -> list[TrainingChip]:
    """Return up to `count` distinct crops. Every other one is drawn with equally likely classes."""
    label_images = [chip.labels for chip in chips]
    shape = (max(_CANDIDATES_PER_CROP * count // 2, 1),)
    draws = [sample_crops(label_images, class_count, shape, rng, power) for power in (0, 1)]
    selected: list[tuple[int, Window]] = []
    for chip_index, *edges, _ in np.stack(draws, axis=1).reshape(-1, draws[0].shape[1]).tolist():
        window = Window(*edges)
        overlaps = (window.intersect(other).size for n, other in selected if n == chip_index)
        if len(selected) < count and max(overlaps, default=0) <= _MAX_OVERLAP * window.size:
            selected.append((chip_index, window))
    return [chips[chip_index].crop(window) for chip_index, window in selected]


def _stack_crops(crops: Sequence[TrainingChip]) -> TrainingSample:
    """Pad the `crops` to squares. Masked values are erased, since a model file may be shared."""
    dtype = np.result_type(*{crop.pixels.dtype for crop in crops})
    shape = len(crops), CROP_SIDE, CROP_SIDE
    sample = TrainingSample(
        np.zeros((len(crops), len(crops[0].pixels), *shape[1:]), dtype),
        np.zeros(shape, bool),
        np.full(shape, NO_CLASS, np.uint8),
    )
    for index, crop in enumerate(crops):
        slices = Window.from_shape(crop.valid.shape).slices
        sample.pixels[index, :, *slices] = np.where(crop.valid, crop.pixels, 0)
        sample.valid[index, *slices] = crop.valid
        sample.labels[index, *slices] = crop.labels
    return sample
