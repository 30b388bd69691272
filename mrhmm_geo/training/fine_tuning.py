"""Continuing the gradient descent of a trained default model on new labels.

The feature extractor, the whitening and the shapes of all levels stay fixed. There are two methods:

- An *update* learns from dense labels, such as the previous map. Each step also replays labelled
  crops of the model's training sample, which keep the meaning of the classes from drifting.
- A *correction* learns from few labels, and changes as little else as it can. Each step also
  distils the initial model: on *anchor* crops, that model's class probabilities are the targets.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mrhmm_geo._numba import buffers
from mrhmm_geo.hmm.default import DefaultClassifier
from mrhmm_geo.hmm.inference import Level
from mrhmm_geo.training import map_labels
from mrhmm_geo.training.augmentation import AugmentedBatches
from mrhmm_geo.training.dataset import TaskContext, TrainingChip, TrainingSettings
from mrhmm_geo.training.kernels import count_labels
from mrhmm_geo.training.optimizer import (
    COARSE_LOSS_WEIGHT,
    LEARNING_RATE,
    WEIGHT_DECAY,
    Batch,
    LevelOptimizer,
    build_targets,
    compute_class_probabilities,
    to_parameters,
)
from mrhmm_geo.training.pixel_optimizer import (
    PixelSample,
    correct_pixel_states,
    fine_tune_pixel_states,
    sample_uncertain_pixels,
)

_STEP_FRACTION = 0.15
"""The steps of fine-tuning, as a fraction of those of a full training."""

_UPDATE_CROP_COUNT = 8
_REPLAY_CROP_COUNT = 3
"""The crops of new labels and of the training sample in a step of an update. More of the sample
slow the drift over repeated updates, and fit the new imagery less closely."""

_FIRST_STAGE_FRACTION = 0.3
"""The steps of an update after which the adapted model detects change again. The initial model
cannot tell change from land cover that merely looks different in the new imagery."""

_CORRECTION_LEARNING_RATE = 0.002
"""Higher values adapt further, and add random changes elsewhere."""

_CORRECTION_CROP_COUNT = 3
_ANCHOR_CROP_COUNT = 3
"""The crops of the labels, and of each kind of anchor, in a step of a correction."""

_SATISFIED_PROBABILITY = 0.85
_SATISFIED_RAMP = 0.2
"""A corrected block's weight falls to zero as its label's probability rises, over the ramp, to this
value. Higher values leave fewer labelled pixels wrong, and change more elsewhere."""

_MIN_CORRECTION_WEIGHT = 0.02
_MAX_CORRECTION_WEIGHT = 1.0
"""The range of the corrections' weight in the loss, relative to that of the anchors."""

_TOLERATED_ERROR = 0.05
"""The weight rises while more than this fraction of the corrections is still misclassified."""

_TOLERATED_CHANGE = 0.02
"""The weight falls while more than this fraction of the first anchor has changed its class. Labels
that the model cannot satisfy, such as many outlines of one class, would otherwise spread it."""

_MAX_EXCESS_ERROR = 0.3
"""The limit on the excess error while no anchor has changed. It falls to 0 as they change."""

_WEIGHT_RATE = 40
"""The change in the weight's logarithm over all steps, for each unit of excess error."""

_PIXEL_BATCH_COUNT = 4
"""The batches of each source from which the pixel level's sample is drawn."""


class Update(NamedTuple):
    """The result of `update_classifier`."""

    classifier: DefaultClassifier
    chips: list[TrainingChip]
    """The chips that it learnt from: a map's changed areas are unlabelled in them."""


def update_classifier(
    initial: DefaultClassifier,
    sample_chips: list[TrainingChip],
    chips: list[TrainingChip],
    settings: TrainingSettings,
    context: TaskContext,
    is_map: bool,
) -> Update:
    """Fine-tune on the dense labels of `chips`, and on the labelled ones of `sample_chips`.

    If the labels are a map, its changed areas are ignored and its class areas are preserved.
    """
    rng = np.random.default_rng(settings.seed)
    settings = _limit_steps(settings)
    optimizer = _create_optimizer(initial, settings, LEARNING_RATE, WEIGHT_DECAY)
    replayed_chips = [chip for chip in sample_chips if chip.has_labels]
    first_step_count = round(settings.step_count * _FIRST_STAGE_FRACTION) if is_map else 0
    stages = (0, first_step_count), (first_step_count, settings.step_count)
    classifier = initial
    with buffers.reuse_buffers():
        for start, end in stages[not first_step_count :]:
            used_chips = map_labels.remove_changed_labels(classifier, chips) if is_map else chips
            stage = replace(settings, step_count=end - start, copy_paste_probability=0)
            # The new imagery is the one to be mapped, so it needs no jitter.
            unjittered = replace(stage, batch_size=_UPDATE_CROP_COUNT, jitter_strength=0)
            sources = [_create_batches(initial, used_chips, unjittered, rng)]
            if replayed_chips:
                stage = replace(stage, batch_size=_REPLAY_CROP_COUNT)
                sources.append(_create_batches(initial, replayed_chips, stage, rng))
            fractions = start / settings.step_count, end / settings.step_count
            _descend(optimizer, initial, sources, end - start, context.create_stage(*fractions))
            classifier = replace(initial, levels=optimizer.get_levels())
        if classifier.pixel_gaussians:
            samples = _sample_pixels(classifier, sources, rng)
            gaussians = fine_tune_pixel_states(classifier, samples, rng)
            classifier = replace(classifier, pixel_gaussians=gaussians)
        if is_map:
            classifier = map_labels.match_class_areas(classifier, used_chips)
    return Update(classifier, used_chips)


def _descend(
    optimizer: LevelOptimizer,
    initial: DefaultClassifier,
    sources: list[AugmentedBatches],
    step_count: int,
    context: TaskContext,
) -> None:
    """Take `step_count` steps, each on the joined crops of all `sources`."""

    def prepare_batch(step: int) -> Batch:
        parts = zip(*(source[step] for source in sources), strict=True)
        return _build_labelled_batch(initial, TrainingChip(*(np.concatenate(p, -1) for p in parts)))

    for batch in context.map_with_prefetch(prepare_batch, step_count):
        optimizer.take_step(batch)


def correct_classifier(
    initial: DefaultClassifier,
    anchor_groups: Sequence[list[TrainingChip]],
    chips: list[TrainingChip],
    settings: TrainingSettings,
    context: TaskContext,
) -> DefaultClassifier:
    """Fine-tune on the few labels of `chips`, with the least change that satisfies them.

    There are up to two `anchor_groups`, and the first limits the change. If the labels stay
    unsatisfied, their weight rises and that of the second group falls: the initial model is then
    probably wrong in much of that imagery.
    """
    rng = np.random.default_rng(settings.seed)
    settings = replace(_limit_steps(settings), copy_paste_probability=0, jitter_strength=0)
    optimizer = _create_optimizer(initial, settings, _CORRECTION_LEARNING_RATE, 0)
    with buffers.reuse_buffers():
        correction_settings = replace(settings, batch_size=_CORRECTION_CROP_COUNT)
        corrections = _create_batches(initial, chips, correction_settings, rng)
        anchor_settings = replace(settings, batch_size=_ANCHOR_CROP_COUNT)
        anchors = [
            _create_batches(initial, _label_chips(initial, group), anchor_settings, rng)
            for group in anchor_groups
            if group
        ]

        def prepare_batches(step: int) -> list[Batch]:
            distilled = (_build_distilled_batch(initial, source[step]) for source in anchors)
            return [_build_labelled_batch(initial, corrections[step]), *distilled]

        weight = _MIN_CORRECTION_WEIGHT
        for batch, *anchor_batches in context.map_with_prefetch(
            prepare_batches, settings.step_count
        ):
            levels = optimizer.get_levels()
            excess = _discount_satisfied_targets(levels, batch) - _TOLERATED_ERROR
            if anchor_batches and (excess > 0 or weight > _MIN_CORRECTION_WEIGHT):
                change = _compute_changed_fraction(levels, anchor_batches[0])
                excess = min(excess, (1 - change / _TOLERATED_CHANGE) * _MAX_EXCESS_ERROR)
            weight *= np.exp(_WEIGHT_RATE * excess / settings.step_count)
            weight = np.clip(weight, _MIN_CORRECTION_WEIGHT, _MAX_CORRECTION_WEIGHT)
            second_weight = (1 - weight / _MAX_CORRECTION_WEIGHT) / 2
            anchor_weights = [1 - second_weight, second_weight] if len(anchors) > 1 else [1]
            batches = zip((batch, *anchor_batches), (weight, *anchor_weights), strict=False)
            optimizer.take_step(*(_scale_targets(*pair) for pair in batches))
        classifier = replace(initial, levels=optimizer.get_levels())
        if initial.fine_grained:  # otherwise the pixel level decides too few pixels to matter
            samples = _sample_pixels(classifier, [corrections, *anchors], rng)
            gaussians = correct_pixel_states(
                classifier, samples[0], samples[1:], _TOLERATED_ERROR, _TOLERATED_CHANGE, rng
            )
            classifier = replace(classifier, pixel_gaussians=gaussians)
    return classifier


def _discount_satisfied_targets(levels: Sequence[Level], batch: Batch) -> float:
    """Lower the targets that the `levels` satisfy. Return the misclassified fraction."""
    probabilities = compute_class_probabilities(levels, batch.vectors)
    is_rejected = probabilities[0] < probabilities[0].max(axis=2, keepdims=True)
    error = float(batch.targets[0].sum(where=is_rejected))
    for targets, level_probabilities in zip(batch.targets, probabilities, strict=True):
        targets *= ((_SATISFIED_PROBABILITY - level_probabilities) / _SATISFIED_RAMP).clip(0, 1)
    return error


def _compute_changed_fraction(levels: Sequence[Level], batch: Batch) -> float:
    """Return the fraction of a distilled `batch` whose most probable class the `levels` change."""
    targets = batch.targets[0]
    probabilities = compute_class_probabilities(levels, batch.vectors)[0]
    return float(targets.sum(axis=2).sum(where=probabilities.argmax(2) != targets.argmax(2)))


def _scale_targets(batch: Batch, weight: float) -> Batch:
    return batch._replace(targets=[np.float32(weight) * targets for targets in batch.targets])


def _label_chips(classifier: DefaultClassifier, chips: list[TrainingChip]) -> list[TrainingChip]:
    """Return the `chips` with the `classifier`'s predictions as their labels."""
    return [chip._replace(labels=chip.predict_classes(classifier)) for chip in chips]


def _compute_vectors(classifier: DefaultClassifier, chip: TrainingChip) -> list[np.ndarray]:
    pyramid = chip.build_pyramid(classifier.extractor, len(classifier.levels))
    return classifier.compute_vectors(pyramid)


def _build_labelled_batch(classifier: DefaultClassifier, chip: TrainingChip) -> Batch:
    """Return a batch whose targets are the labels of `chip`, with a total weight of 1."""
    counts = count_labels(chip.labels, classifier.class_count)
    counts /= counts.sum()
    return Batch(_compute_vectors(classifier, chip), build_targets(counts, len(classifier.levels)))


def _build_distilled_batch(classifier: DefaultClassifier, chip: TrainingChip) -> Batch:
    """Return a batch whose loss is least for the `classifier`, with a total weight of 1."""
    vectors = _compute_vectors(classifier, chip)
    targets = compute_class_probabilities(classifier.levels, vectors)
    for level_index, level_targets in enumerate(targets):
        validity = vectors[level_index][:, :, -1:]
        level_targets *= validity * ((COARSE_LOSS_WEIGHT if level_index else 1) / validity.sum())
    return Batch(vectors, targets)


def _limit_steps(settings: TrainingSettings) -> TrainingSettings:
    return settings.limit_step_count(max(round(settings.step_count * _STEP_FRACTION), 1))


def _create_batches(
    classifier: DefaultClassifier,
    chips: list[TrainingChip],
    settings: TrainingSettings,
    rng: np.random.Generator,
) -> AugmentedBatches:
    labelled_chips = [chip for chip in chips if chip.has_labels]
    return AugmentedBatches(labelled_chips, classifier.class_count, settings, rng)


def _create_optimizer(
    initial: DefaultClassifier,
    settings: TrainingSettings,
    learning_rate: float,
    weight_decay: float,
) -> LevelOptimizer:
    whitenings = [level.gaussians.whitening for level in initial.levels]
    parameters = to_parameters(initial.levels)
    return LevelOptimizer(parameters, whitenings, settings, learning_rate, weight_decay)


def _sample_pixels(
    classifier: DefaultClassifier, sources: list[AugmentedBatches], rng: np.random.Generator
) -> list[PixelSample]:
    """Return a sample for the pixel level from each of the `sources`."""
    return [
        sample_uncertain_pixels(
            classifier, source, min(_PIXEL_BATCH_COUNT, len(source)), rng, TaskContext()
        )
        for source in sources
    ]
