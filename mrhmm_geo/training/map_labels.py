"""Using a map as labels: detecting the land that has changed since, and preserving class areas.

A map's pixels are noisy, but its errors are spread over the whole area, and gradient descent
averages them out. Real change is local: there, a classifier contradicts the map far more than it
does in typical places. Such areas are removed from the labels, so that the model maps them by their
appearance.

A classifier predicts the most probable class, and so less of a small class than its labels hold.
Each update from the previous map would shrink that class further, unless its area is preserved.
"""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from mrhmm_geo.hmm.classifier import Classifier
from mrhmm_geo.hmm.default import DefaultClassifier
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.training.dataset import TrainingChip

_PIXEL_STRIDE = 4
"""Rows and columns between the pixels that are compared. The others would add time only."""

_CELL_SIDE = 32
_WINDOW_CELLS = 5
"""Change is detected in windows of this many cells on a side. Smaller windows find smaller changes,
but also remove single objects that the classifier has yet to learn."""

_MIN_LABELLED_FRACTION = 0.25
_MIN_PREDICTED_FRACTION = 0.06
"""The fraction of a window that a class must have in the map to count as lost, and in the
prediction to count as gained. Lower values, too, remove single hard examples."""

_MIN_TYPICAL_AGREEMENT = 0.5
"""A class whose median window agrees less is not recognized well enough to detect its change."""

_MAX_RELATIVE_AGREEMENT = 0.25
"""A window has changed if a class agrees less than this fraction of its median agreement."""

_AREA_ITERATION_COUNT = 5
_AREA_STEP_SIZE = 0.6
"""The change in a class's bias for each unit of the logarithm of its missing area ratio."""

_MAX_BIAS = 0.4
"""The limit on a class's bias. A class that the imagery does not show is not forced into it."""

_MAX_AREA_PIXEL_COUNT = 6_000_000
"""The pixels on which areas are compared. It trades time for precision."""


def remove_changed_labels(classifier: Classifier, chips: list[TrainingChip]) -> list[TrainingChip]:
    """Return the `chips` without labels in the windows where the land cover has changed."""
    counts = [_count_window_classes(classifier, chip) for chip in chips]
    window_size = (_WINDOW_CELLS * _CELL_SIDE / _PIXEL_STRIDE) ** 2
    min_counts = window_size * np.array([[_MIN_LABELLED_FRACTION], [_MIN_PREDICTED_FRACTION]])
    # Each is (row, column, 2, class): the recall and the precision, or NaN for too few pixels.
    agreements = [
        grid[:, :, 2:] / np.where(grid[:, :, :2] >= min_counts, grid[:, :, :2], np.nan)
        for grid in counts
    ]
    pooled = np.concatenate([grid.reshape(-1, *grid.shape[2:]) for grid in agreements])
    typical = np.ma.median(np.ma.masked_invalid(pooled), axis=0).filled(0)
    thresholds = _MAX_RELATIVE_AGREEMENT * typical * (typical >= _MIN_TYPICAL_AGREEMENT)
    unchanged_chips = []
    for chip, grid in zip(chips, agreements, strict=True):
        is_changed = ndimage.maximum_filter((grid < thresholds).any(axis=(2, 3)), _WINDOW_CELLS)
        height, width = chip.valid.shape
        mask = is_changed.repeat(_CELL_SIDE, axis=0).repeat(_CELL_SIDE, axis=1)[:height, :width]
        unchanged_chips.append(chip.remove_labels(mask))
    return unchanged_chips if any(chip.has_labels for chip in unchanged_chips) else chips


def _count_window_classes(classifier: Classifier, chip: TrainingChip) -> np.ndarray:
    """Return the labelled, predicted and agreeing pixels (row, column, 3, class) around cells."""
    y, x, labelled, predicted = _sample_predictions(classifier, chip)
    rows, columns = (-(-side // _CELL_SIDE) for side in chip.valid.shape)
    shape = rows, columns, classifier.class_count
    offsets = (y // _CELL_SIDE * columns + x // _CELL_SIDE) * classifier.class_count
    indices = offsets + labelled, offsets + predicted, (offsets + labelled)[labelled == predicted]
    grids = [np.bincount(index, minlength=np.prod(shape)).reshape(shape) for index in indices]
    window = np.ones((_WINDOW_CELLS, _WINDOW_CELLS, 1, 1), int)
    return ndimage.convolve(np.stack(grids, axis=2), window, mode="constant")


def _sample_predictions(classifier: Classifier, chip: TrainingChip) -> tuple[np.ndarray, ...]:
    """Return the row, column, label and predicted class of a regular sample of labelled pixels."""
    classes = chip.predict_classes(classifier)
    sampled_labels = chip.labels[::_PIXEL_STRIDE, ::_PIXEL_STRIDE]
    y, x = (_PIXEL_STRIDE * indices for indices in np.nonzero(sampled_labels != NO_CLASS))
    return y, x, chip.labels[y, x].astype(np.intp), classes[y, x]


def compute_confusion(classifier: Classifier, chips: list[TrainingChip]) -> np.ndarray:
    """Return (labelled class, predicted class): the counts of a regular sample of pixels."""
    class_count = classifier.class_count
    confusion = np.zeros(class_count**2, np.int64)
    for chip in chips:
        *_, labelled, predicted = _sample_predictions(classifier, chip)
        confusion += np.bincount(labelled * class_count + predicted, minlength=class_count**2)
    return confusion.reshape(class_count, class_count)


def match_class_areas(
    classifier: DefaultClassifier, chips: list[TrainingChip]
) -> DefaultClassifier:
    """Return the `classifier` with the class biases that best reproduce the labelled areas."""
    chips = chips[:: sum(chip.valid.size for chip in chips) // _MAX_AREA_PIXEL_COUNT + 1]
    biases = np.zeros(classifier.class_count)
    candidates = []
    for _ in range(_AREA_ITERATION_COUNT):
        candidate = _add_class_biases(classifier, biases)
        confusion = compute_confusion(candidate, chips)
        # The constant keeps a class of a few pixels from getting a large bias.
        labelled, predicted = (confusion.sum(axis) + 0.002 * confusion.sum() + 1 for axis in (1, 0))
        log_ratios = np.log(labelled / predicted) * confusion.any(axis=1)
        candidates.append((float(log_ratios @ log_ratios), candidate))
        biases = (biases + _AREA_STEP_SIZE * log_ratios).clip(-_MAX_BIAS, _MAX_BIAS)
    return min(candidates, key=lambda pair: pair[0])[1]


def _add_class_biases(classifier: DefaultClassifier, biases: np.ndarray) -> DefaultClassifier:
    """Add to each state's log-density the mean of `biases` (class,) over its composition."""
    levels = []
    for level in classifier.levels:
        weights = level.gaussians.weights.copy()
        weights[-1, 0] += level.composition @ biases
        levels.append(replace(level, gaussians=replace(level.gaussians, weights=weights)))
    return replace(classifier, levels=tuple(levels))
