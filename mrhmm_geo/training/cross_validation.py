"""Spatial cross-validation: the folds, the held-out score, calibration, and model comparison.

A group is the unit that is held out whole: a label feature if the labels are sparse, and otherwise
a square block of the mosaic. A group's fold depends only on its location, not on the seed or on the
other labels, so the scores of successive models are comparable.
"""

from __future__ import annotations

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np
from scipy.special import stdtrit

from mrhmm_geo._numba import buffers
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.hmm.classifier import Classifier
from mrhmm_geo.hmm.inference import EFFORTS, DecodingOptions
from mrhmm_geo.labels.source import Labels
from mrhmm_geo.legend import NO_CLASS, make_name_key
from mrhmm_geo.metrics import Evaluation
from mrhmm_geo.model.model import Model
from mrhmm_geo.model.record import (
    BLOCK_GROUPS,
    FEATURE_GROUPS,
    ConfusionCounts,
    HeldOutScore,
    ScoreComparison,
)
from mrhmm_geo.storage.paths import compute_digest
from mrhmm_geo.training.dataset import (
    Fit,
    TaskContext,
    TrainingChip,
    TrainingSettings,
    count_unique_class_pixels,
)
from mrhmm_geo.training.pseudo_labels import has_dense_labels
from mrhmm_geo.training.sampling import compute_mask_bounds, compute_size_cap, find_excess_pixels
from mrhmm_geo.window import Window

log = logging.getLogger(__name__)

_FEATURE_FOLD_COUNT = 5
_BLOCK_FOLD_COUNT = 3
"""More folds leave more labels to each fit, and take more time. Dense labels can spare more."""

_FEATURE_STEP_FRACTION = 0.24
_BLOCK_STEP_FRACTION = 0.2
"""A fold's fraction of the final model's steps. Fewer steps are faster but give a noisier score."""

_FOLD_CELL_SIDE = 32
"""Features whose centres share a cell of this side share a fold, since they are correlated."""

_CONTEXT_PADDING = 64
"""Pixels of imagery kept around the sample of a large feature. The class priors come from them."""

_BLOCK_SIDES = 256, 128, 64, 32, 16
_MIN_BLOCK_COUNT = 16
"""The largest side that gives this many labelled blocks is used. Smaller blocks are more numerous,
but less independent."""

_CALIBRATION_EXPONENTS = np.geomspace(0.25, 2, 37)
"""The candidate factors of a classifier's inverse temperature."""

_CALIBRATION_CHIP_COUNT = 32
_CALIBRATION_PIXELS_PER_CHIP = 1000
"""The limits on each fold's calibration sample. They trade time for precision."""

_MIN_SPARSE_CALIBRATION_FACTOR = 0.9
"""Sparse labels lack difficult pixels, so they may lower an inverse temperature only by this
factor, and never raise it."""

_MAX_STORED_GROUP_COUNT = 2000
"""The groups whose results a model file keeps. It trades file size for a precise comparison."""


@dataclass(frozen=True, eq=False)
class Folds:
    """The training chips, and the assignment of their labelled pixels to groups and folds."""

    chips: list[TrainingChip]
    """The training sample. If `by_feature`, large features are subsampled in it."""
    feature_ids: list[np.ndarray]
    """For each chip, the feature (y, x) that labels each pixel, or -1. Empty for raster labels."""
    group_ids: list[np.ndarray]
    """For each chip, the group (y, x) of each pixel, or -1."""
    group_keys: list[str]
    """For each group, a hash of its location."""
    group_folds: np.ndarray
    """The fold of each group, followed by -1 for the group id -1."""
    by_feature: bool
    """Whether the groups are label features instead of square blocks."""

    @classmethod
    def from_chips(
        cls, chips: list[TrainingChip], windows: list[Window], labels: Labels, grid: Georeference
    ) -> Folds:
        """Assign the labels of the `chips`, which lie at `windows` of `grid`, to folds."""
        # Locations count from the CRS's origin, so they survive a change of the mosaic's extent.
        # They are rounded at an arbitrary fraction, on which no real grid's origin lies.
        left, top = (-math.floor(pixel + 0.37) for pixel in ~grid.transform @ (0, 0))
        feature_ids = _read_feature_ids(chips, windows, labels)
        if not labels.is_vector or has_dense_labels(chips):
            absolute_windows = [window.shift(top, left) for window in windows]
            group_ids, blocks = _group_by_block(chips, absolute_windows)
            group_keys = list(map(_hash_location, blocks))
            group_folds = _assign_folds(blocks, _BLOCK_FOLD_COUNT)
            return cls(chips, feature_ids, group_ids, group_keys, group_folds, by_feature=False)
        chips, feature_ids = cap_large_features(chips, feature_ids, windows)
        boxes = [footprint.shift(top, left) for footprint in labels.footprints]
        divisor = 2 * _FOLD_CELL_SIDE  # the sum of two edges is twice the centre
        cells = [
            ((box.top + box.bottom) // divisor, (box.left + box.right) // divisor) for box in boxes
        ]
        group_keys = list(map(_hash_location, boxes))
        group_folds = _assign_folds(cells, _FEATURE_FOLD_COUNT)
        return cls(chips, feature_ids, feature_ids, group_keys, group_folds, by_feature=True)

    @property
    def fold_count(self) -> int:
        return _FEATURE_FOLD_COUNT if self.by_feature else _BLOCK_FOLD_COUNT

    def get_fold_mask(self, chip_index: int, fold_index: int) -> np.ndarray:
        """Return the mask (y, x) of a chip's pixels that belong to a fold."""
        return (self.group_folds == fold_index)[self.group_ids[chip_index]]


def _read_feature_ids(
    chips: list[TrainingChip], windows: list[Window], labels: Labels
) -> list[np.ndarray]:
    """Return `Folds.feature_ids`. A feature's pixel that has another class or none gets -1."""
    feature_classes = labels.part_classes
    if not len(feature_classes):
        return []
    feature_ids = []
    for chip, window in zip(chips, windows, strict=True):
        ids = labels.read_part_indices(window)
        is_effective = (feature_classes[ids] == chip.labels) & (chip.labels != NO_CLASS)
        feature_ids.append(_to_smallest_dtype(np.where(is_effective, ids, -1)))
    return feature_ids


def cap_large_features(
    chips: list[TrainingChip], feature_ids: list[np.ndarray], windows: list[Window]
) -> tuple[list[TrainingChip], list[np.ndarray]]:
    """Unlabel the excess pixels of large features, and crop their chips to the remaining labels.

    Return the chips that still have labels, and their feature ids.
    """
    excess_masks = find_excess_pixels(feature_ids, [chip.counted_mask for chip in chips], windows)
    capped_chips = []
    capped_ids = []
    for chip, ids, excess_mask in zip(chips, feature_ids, excess_masks, strict=True):
        if excess_mask.any():
            chip = chip.remove_labels(excess_mask)
            is_labelled = chip.labels != NO_CLASS
            if not is_labelled.any():
                continue
            window = compute_mask_bounds(is_labelled).pad(_CONTEXT_PADDING)
            window = window.intersect(Window.from_shape(ids.shape))
            chip = chip.crop(window)
            ids = np.where(excess_mask, -1, ids)[window.slices]
        capped_chips.append(chip)
        capped_ids.append(ids)
    return capped_chips, capped_ids


def _group_by_block(
    chips: list[TrainingChip], windows: list[Window]
) -> tuple[list[np.ndarray], list[Window]]:
    """Return each chip's block ids (y, x), and the windows of the blocks that have labels."""
    for side in _BLOCK_SIDES:
        ids_by_block: dict[Window, int] = {}
        group_ids = []
        for chip, window in zip(chips, windows, strict=True):
            ids = np.full(window.shape, -1, np.int32)
            for block in window.iter_tiles(side, side):
                slices = block.intersect(window).relative_to(window).slices
                if chip.labels[slices].min() != NO_CLASS:
                    ids[slices] = ids_by_block.setdefault(block, len(ids_by_block))
            group_ids.append(_to_smallest_dtype(ids))
        if len(ids_by_block) >= _MIN_BLOCK_COUNT:
            break
    return group_ids, list(ids_by_block)


def _to_smallest_dtype(ids: np.ndarray) -> np.ndarray:
    return ids.astype(np.min_scalar_type(-2 - int(ids.max())))


def _hash_location(location: tuple[int, ...]) -> str:
    """Return the key of a window or a cell. Model files store it, so it must never change."""
    return compute_digest(list(map(int, location)))[:12]


def _assign_folds(locations: Sequence[tuple[int, ...]], fold_count: int) -> np.ndarray:
    """Return `Folds.group_folds` for groups at these `locations`."""
    fold_indices = [int(_hash_location(location), 16) % fold_count for location in locations]
    return np.array([*fold_indices, -1])


@dataclass(frozen=True, eq=False)
class FoldResult:
    """A classifier fitted without one fold, and its results on that fold."""

    classifier: Classifier
    confusion_counts: Counter[tuple[int, int, int]]
    """The number of pixels by group id, labelled class and predicted class."""
    feature_probabilities: dict[int, np.ndarray]
    """For each feature id, the class probabilities summed over the feature's pixels."""
    brier_losses: np.ndarray
    """(effort, calibration exponent): the summed Brier loss."""
    predicted_counts: np.ndarray
    """(class,): the predicted pixels, labelled or not, in the chips that hold the fold's labels."""


def fit_and_score_fold(
    fold_index: int,
    folds: Folds,
    fit: Fit,
    class_count: int,
    settings: TrainingSettings,
    context: TaskContext,
) -> FoldResult | None:
    """Fit a classifier to the other folds on a shortened schedule, and evaluate it on this one.

    A class that occurs only in this fold is not scored. Return None if the fold has no labels to
    score, or if the other folds have fewer than two classes.
    """
    training_chips = [
        chip.remove_labels(folds.get_fold_mask(chip_index, fold_index))
        for chip_index, chip in enumerate(folds.chips)
    ]
    training_chips = [chip for chip in training_chips if chip.has_labels]
    if not training_chips:
        return None
    is_trained_class = np.zeros(NO_CLASS + 1, bool)
    is_trained_class[:class_count] = count_unique_class_pixels(training_chips, class_count) > 0
    if is_trained_class.sum() < 2:
        return None

    def get_test_mask(chip_index: int) -> np.ndarray:
        chip = folds.chips[chip_index]
        fold_mask = folds.get_fold_mask(chip_index, fold_index)
        return fold_mask & chip.counted_mask & is_trained_class[chip.labels]

    test_indices = [index for index in range(len(folds.chips)) if get_test_mask(index).any()]
    if not test_indices:
        return None
    step_fraction = _FEATURE_STEP_FRACTION if folds.by_feature else _BLOCK_STEP_FRACTION
    # The score measures the labels. It cannot identify a good seed, so it must not vary with it.
    fold_settings = replace(
        settings, seed=0, step_count=max(round(settings.step_count * step_fraction), 4)
    )
    classifier = fit(training_chips, fold_settings, context.create_stage(0, 0.9))
    del training_chips
    result = FoldResult(
        classifier=classifier,
        confusion_counts=Counter(),
        feature_probabilities={},
        brier_losses=np.zeros((len(EFFORTS), len(_CALIBRATION_EXPONENTS))),
        predicted_counts=np.zeros(class_count, np.int64),
    )
    calibration_indices = test_indices[:: len(test_indices) // _CALIBRATION_CHIP_COUNT + 1]
    scoring_context = context.create_stage(0.9, 1)
    with buffers.reuse_buffers():
        for done_count, chip_index in enumerate(test_indices, 1):
            test_mask = get_test_mask(chip_index)
            _accumulate_predictions(result, folds, chip_index, test_mask)
            if chip_index in calibration_indices:
                chip = folds.chips[chip_index]
                result.brier_losses[:] += _compute_brier_losses(classifier, chip, test_mask)
            scoring_context.report_progress(done_count / len(test_indices))
    return result


def _accumulate_predictions(
    result: FoldResult, folds: Folds, chip_index: int, test_mask: np.ndarray
) -> None:
    """Classify one chip, and add the predictions at `test_mask` to `result`."""
    chip = folds.chips[chip_index]
    class_count = result.classifier.class_count
    decoded = chip.classify(
        result.classifier, DecodingOptions(probabilities=bool(folds.feature_ids))
    )
    result.predicted_counts[:] += np.bincount(decoded.classes[chip.valid], minlength=class_count)

    # Each pixel's group, label and prediction are packed into one integer, for a fast count.
    group_ids = folds.group_ids[chip_index][test_mask].astype(np.int64)
    packed = (group_ids * class_count + chip.labels[test_mask]) * class_count
    packed += decoded.classes[test_mask]
    for value, count in zip(*np.unique(packed, return_counts=True), strict=True):
        group_id, class_pair = divmod(int(value), class_count**2)
        result.confusion_counts[group_id, *divmod(class_pair, class_count)] += int(count)

    if decoded.probabilities is None:
        return
    feature_ids, rows = np.unique(folds.feature_ids[chip_index][test_mask], return_inverse=True)
    sums = np.stack([np.bincount(rows, band[test_mask]) for band in decoded.probabilities], axis=1)
    totals = result.feature_probabilities
    for feature_id, feature_sums in zip(feature_ids.tolist(), sums, strict=True):
        if feature_id >= 0:
            totals[feature_id] = totals.get(feature_id, 0) + feature_sums


def _compute_brier_losses(
    classifier: Classifier, chip: TrainingChip, test_mask: np.ndarray
) -> np.ndarray:
    """Estimate the summed Brier loss (effort, calibration exponent) from a subsample of pixels.

    Unlike the log loss, it cannot be dominated by a few confident errors.
    """
    stride = np.count_nonzero(test_mask) // _CALIBRATION_PIXELS_PER_CHIP + 1
    y, x = (indices[::stride] for indices in np.nonzero(test_mask))
    one_hot_labels = np.arange(classifier.class_count)[:, None] == chip.labels[y, x]
    exponents = _CALIBRATION_EXPONENTS[:, None, None].astype(np.float32)
    losses = []
    for effort in EFFORTS:
        decoded = chip.classify(classifier, DecodingOptions(effort=effort, probabilities=True))
        assert decoded.probabilities is not None
        calibrated = decoded.probabilities[:, y, x] ** exponents
        calibrated /= calibrated.sum(axis=1, keepdims=True)
        losses.append(stride * ((calibrated - one_hot_labels) ** 2).sum(axis=(1, 2)))
    return np.array(losses)


def fit_inverse_temperatures(results: list[FoldResult], folds: Folds) -> tuple[float, ...]:
    """Return for each effort the inverse temperature with the lowest held-out Brier loss."""
    classifier = results[0].classifier
    initial = np.array(classifier.inverse_temperatures)
    losses = np.sum([result.brier_losses for result in results], axis=0)
    fitted = _CALIBRATION_EXPONENTS[losses.argmin(axis=1)] * initial
    if folds.by_feature and classifier.preset == "default" and not classifier.fine_grained:
        fitted = fitted.clip(_MIN_SPARSE_CALIBRATION_FACTOR * initial, initial)
    return tuple(fitted.tolist())


def compute_held_out_score(
    results: list[FoldResult], folds: Folds, class_names: Sequence[str]
) -> HeldOutScore | None:
    """Pool the folds' `results` into one score. Return None if there are none."""
    if not results:
        return None
    confusions = _collect_confusions(results)
    group_confusions = [confusions[group_id] for group_id in sorted(confusions)]
    totals = _aggregate_groups(group_confusions, len(class_names), folds.by_feature)
    score = Evaluation(totals.confusion, class_names).to_dict() | {
        "accuracy_interval": compute_interval(totals.correct_counts, totals.pixel_counts),
        "of": FEATURE_GROUPS if folds.by_feature else BLOCK_GROUPS,
        "units": len(group_confusions),
    }
    return cast(HeldOutScore, score)


def select_stored_confusions(results: list[FoldResult], folds: Folds) -> dict[str, ConfusionCounts]:
    """Return the held-out results by group key, for the groups with the smallest keys."""
    confusions_by_key = defaultdict(list)
    for group_id, rows in _collect_confusions(results).items():
        confusions_by_key[folds.group_keys[group_id]].extend(rows)
    return dict(sorted(confusions_by_key.items())[:_MAX_STORED_GROUP_COUNT])


def _collect_confusions(results: list[FoldResult]) -> dict[int, ConfusionCounts]:
    """Return the confusion counts of each scored group, by group id."""
    confusions = defaultdict(list)
    for result in results:
        for (group_id, labelled, predicted), count in sorted(result.confusion_counts.items()):
            confusions[group_id].append((labelled, predicted, count))
    return confusions


class _GroupTotals(NamedTuple):
    confusion: np.ndarray
    """(labelled class, predicted class): the pixels of all groups."""
    correct_counts: np.ndarray
    """(group,): the correctly predicted pixels."""
    pixel_counts: np.ndarray
    """(group,): all scored pixels."""


def _aggregate_groups(
    group_confusions: list[ConfusionCounts], class_count: int, cap_sizes: bool
) -> _GroupTotals:
    """Sum the groups' counts. With `cap_sizes`, a group above the size cap is scaled down to it."""
    table = [(index, *row) for index, rows in enumerate(group_confusions) for row in rows]
    groups, labelled, predicted, counts = np.array(table).T
    if cap_sizes:
        sizes = np.bincount(groups, counts)
        counts = counts * np.minimum(compute_size_cap(sizes) / sizes, 1)[groups]
    confusion = np.zeros((class_count, class_count))
    np.add.at(confusion, (labelled, predicted), counts)
    correct_counts = np.bincount(groups, counts * (labelled == predicted))
    return _GroupTotals(confusion.round(), correct_counts, np.bincount(groups, counts))


def compute_interval(correct_counts: np.ndarray, pixel_counts: np.ndarray) -> float:
    """Return the half-width of the 95% confidence interval of the accuracy.

    This is the interval of a ratio estimator whose independent samples are the groups. One correct
    and one wrong group of the mean size are added, so that a few flawless groups give no certainty.
    """
    mean_size = pixel_counts.mean()
    correct_counts = np.r_[correct_counts, 0, mean_size]
    pixel_counts = np.r_[pixel_counts, mean_size, mean_size]
    group_count = len(pixel_counts)
    residuals = correct_counts - pixel_counts * correct_counts.sum() / pixel_counts.sum()
    standard_error = residuals.std(ddof=1) / np.sqrt(group_count) / pixel_counts.mean()
    return min(float(stdtrit(group_count - 1, 0.975) * standard_error), 1.0)


def compare_with_previous(
    previous_model: Model,
    group_confusions: dict[str, ConfusionCounts],
    class_names: tuple[str, ...],
    cap_sizes: bool,
) -> ScoreComparison | None:
    """Compare a new model's held-out results, `group_confusions`, with those of `previous_model`.

    Only groups that both models scored, with the same labels, count. Classes match by name. If no
    such group exists, log a warning and return None.
    """
    previous_names = previous_model.legend.names
    names_by_key = {make_name_key(name): name for name in previous_names + class_names}
    names = list(names_by_key.values())
    name_keys = list(names_by_key)
    previous = _convert_class_indices(
        previous_model.training.group_confusions, previous_names, name_keys
    )
    current = _convert_class_indices(group_confusions, class_names, name_keys)
    shared_keys = [
        key
        for key in sorted(previous.keys() & current.keys())
        if _count_by_label(previous[key]) == _count_by_label(current[key])
    ]
    if not shared_keys:
        log.warning("The previous model is not compared: it shares no held-out label by name.")
        return None
    before = _aggregate_groups([previous[key] for key in shared_keys], len(names), cap_sizes)
    after = _aggregate_groups([current[key] for key in shared_keys], len(names), cap_sizes)
    # A group's change in accuracy, from -1 to 1, is mapped to the range of an accuracy, 0 to 1.
    rescaled_changes = (after.correct_counts - before.correct_counts + before.pixel_counts) / 2
    return {
        "units": len(shared_keys),
        "before": Evaluation(before.confusion, names).to_dict(),
        "now": Evaluation(after.confusion, names).to_dict(),
        "change_interval": 2 * compute_interval(rescaled_changes, before.pixel_counts),
    }


def _convert_class_indices(
    group_confusions: dict[str, ConfusionCounts], class_names: Sequence[str], name_keys: list[str]
) -> dict[str, ConfusionCounts]:
    """Convert class indices into `class_names` to indices into `name_keys`."""
    indices = [name_keys.index(make_name_key(name)) for name in class_names]
    return {
        key: [(indices[labelled], indices[predicted], count) for labelled, predicted, count in rows]
        for key, rows in group_confusions.items()
    }


def _count_by_label(rows: ConfusionCounts) -> Counter[int]:
    counts: Counter[int] = Counter()
    for labelled, _, count in rows:
        counts[labelled] += count
    return counts
