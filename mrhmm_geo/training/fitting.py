"""Fitting a feature extractor and a classifier to training chips.

The default model is fitted in one of three ways, depending on the labels:

- Dense labels show class boundaries, and are used as they are.
- Sparse labels, such as scattered polygons, are first completed by pseudo-labelling.
- Labels smaller than a block, such as points, train the pixel level, which then labels the blocks.
"""

import math
from dataclasses import replace

import numpy as np

from mrhmm_geo._numba import buffers
from mrhmm_geo.features.pyramid import (
    FeatureExtractor,
    Scaling,
    compute_features,
    fit_log_offset,
    fit_luminance,
)
from mrhmm_geo.hmm.classifier import Classifier
from mrhmm_geo.hmm.default import DefaultClassifier
from mrhmm_geo.hmm.paper import PaperClassifier
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.training import pseudo_labels, viterbi
from mrhmm_geo.training.augmentation import AugmentedBatches
from mrhmm_geo.training.dataset import (
    TaskContext,
    TrainingChip,
    TrainingSettings,
    sample_valid_pixels,
)
from mrhmm_geo.training.optimizer import fit_levels
from mrhmm_geo.training.pixel_optimizer import (
    DENSE_NOISE_STD,
    PIXEL_LIKELIHOOD_WEIGHT,
    fit_discriminative_pixel_states,
    sample_labelled_pixels,
    sample_uncertain_pixels,
)
from mrhmm_geo.training.pretrained import Embeddings
from mrhmm_geo.window import MAX_LEVELS, get_block_side

_LUMINANCE_SAMPLE_SIZE = 200_000
_SCALING_SAMPLE_SIZE = 4_000_000
"""The pixels whose blocks determine the feature scaling. It trades memory for precision."""

_MIN_BLOCKS_PER_CLASS = 80
"""A level is used if the labels fill this many of its blocks per class. With fewer it overfits."""

_FULL_SCHEDULE_PIXEL_COUNT = 8_000_000
"""The labelled pixels that get all steps and full batches. Fewer pixels train in less time."""

_AREA_EXPONENT = 0.6
"""`TrainingSettings.area_exponent` of a full fit. Lower values find more of a rare class, and map
more of it wrongly."""

_MIN_STEP_COUNT = 150
"""The steps that even the smallest training set needs to converge."""

_SMALL_LABEL_STEP_COUNT = 250
"""The step limit for labels smaller than a block, whose few pixels do not repay more."""


def fit_extractor(chips: list[TrainingChip], settings: TrainingSettings) -> FeatureExtractor:
    """Fit the feature extractor to the imagery of the `chips`. Their labels are not used."""
    is_paper = settings.preset == "paper"
    luminance_weights = None
    if not is_paper:
        luminance_weights = fit_luminance(sample_valid_pixels(chips, _LUMINANCE_SAMPLE_SIZE))
    stride = sum(chip.valid.size for chip in chips) // _SCALING_SAMPLE_SIZE + 1
    samples = []
    for chip in map(TrainingChip.pad, chips):
        (grid,) = compute_features(
            chip.pixels, chip.valid, settings.feature_config, 1, luminance_weights
        )
        samples.append(grid[~np.isnan(grid[..., 0])][::stride].copy())
    features = np.concatenate(samples)
    scaling = Scaling.fit(features, len(chips[0].pixels), luminance_weights)
    log_offset = None if is_paper else fit_log_offset(features, scaling)
    return FeatureExtractor(settings.feature_config, scaling, luminance_weights, log_offset)


def fit_classifier(
    extractor: FeatureExtractor,
    chips: list[TrainingChip],
    class_count: int,
    settings: TrainingSettings,
    context: TaskContext,
    embeddings: Embeddings | None = None,
) -> Classifier:
    """Fit the model type of `settings.preset`, by the method that suits the labels."""
    if settings.preset == "paper":
        levels = viterbi.fit_mesh_levels(
            extractor, chips, class_count, settings.level_count, context
        )
        return PaperClassifier(extractor, levels, round_count=viterbi.MESH_ROUND_COUNT)
    rng = np.random.default_rng(settings.seed)
    # Logarithmic brightness features gave worse maps from few labels.
    linear_extractor = replace(extractor, log_offset=None)
    with buffers.reuse_buffers():
        if not pseudo_labels.has_block_sized_labels(chips):
            return _fit_small_labels(linear_extractor, chips, class_count, settings, rng, context)
        if line_class_indices := settings.line_class_indices:
            band_scales = extractor.scaling.std[: extractor.scaling.band_count]
            chips = [
                pseudo_labels.buffer_thin_labels(chip, line_class_indices, band_scales)
                for chip in chips
            ]
        if pseudo_labels.has_dense_labels(chips):
            return _fit_dense_labels(extractor, chips, class_count, settings, rng, context)
        stage = context.create_stage(0, 0.2)
        chips = pseudo_labels.generate_pseudo_labels(
            linear_extractor, chips, class_count, settings, rng, stage, embeddings
        )
        settings = settings.limit_step_count(settings.step_count // 2)
        classifier = _fit_dense_labels(
            linear_extractor, chips, class_count, settings, rng, context.create_stage(0.2, 1)
        )
        return replace(classifier, inverse_temperatures=pseudo_labels.MAX_INVERSE_TEMPERATURES)


def _fit_dense_labels(
    extractor: FeatureExtractor,
    chips: list[TrainingChip],
    class_count: int,
    settings: TrainingSettings,
    rng: np.random.Generator,
    context: TaskContext,
) -> Classifier:
    """Fit the block levels, and then the pixel level where the blocks are uncertain."""
    labelled_count = sum(int(np.count_nonzero(chip.labels != NO_CLASS)) for chip in chips)
    supported_level_count = sum(
        labelled_count >= _MIN_BLOCKS_PER_CLASS * class_count * get_block_side(level_index) ** 2
        for level_index in range(MAX_LEVELS)
    )
    scale = math.sqrt(min(labelled_count / _FULL_SCHEDULE_PIXEL_COUNT, 1))
    settings = replace(
        settings.limit_step_count(max(round(settings.step_count * scale), _MIN_STEP_COUNT)),
        level_count=settings.level_count or max(supported_level_count, 1),
        batch_size=math.ceil(settings.batch_size * (3 + 2 * scale) / 5),
        area_exponent=_AREA_EXPONENT,
    )
    batches = AugmentedBatches(chips, class_count, settings, rng)
    levels = fit_levels(extractor, batches, settings, rng, context.create_stage(0, 0.95))
    classifier = DefaultClassifier(extractor, levels)

    batch_count = settings.step_count // 100 + 2
    sample = sample_uncertain_pixels(
        classifier, batches, batch_count, rng, context.create_stage(0.95, 1)
    )
    pixel_step_count = settings.step_count // 4 + 50
    class_balance = 0.0
    gaussians = fit_discriminative_pixel_states(
        sample, pixel_step_count, DENSE_NOISE_STD, class_balance, rng
    )
    return replace(classifier, pixel_gaussians=gaussians.raise_to_power(PIXEL_LIKELIHOOD_WEIGHT))


def _fit_small_labels(
    extractor: FeatureExtractor,
    chips: list[TrainingChip],
    class_count: int,
    settings: TrainingSettings,
    rng: np.random.Generator,
    context: TaskContext,
) -> Classifier:
    """Fit the pixel level to the labels, and then the block levels to its predictions."""
    settings = replace(
        settings.limit_step_count(_SMALL_LABEL_STEP_COUNT),
        level_count=settings.level_count or 1,
        copy_paste_probability=0,
        jitter_strength=0,
        batch_size=4,
    )
    sample = sample_labelled_pixels(chips, extractor.scaling, class_count, rng)
    noise_scale = 0.45
    class_balance = 1.0
    gaussians = fit_discriminative_pixel_states(
        sample, settings.step_count, noise_scale, class_balance, rng
    )
    uniform_prior = np.ones(class_count)
    chips = [
        pseudo_labels.fill_unlabelled_pixels(chip, uniform_prior, gaussians, extractor.scaling)
        for chip in chips
    ]
    batches = AugmentedBatches(chips, class_count, settings, rng)
    finest, *coarser = fit_levels(extractor, batches, settings, rng, context)
    # The blocks only repeat the pixel level, so they may add context but never exclude a class.
    finest = replace(finest, composition=0.7 * finest.composition + 0.3 / class_count)
    return DefaultClassifier(
        extractor, (finest, *coarser), pixel_gaussians=gaussians, fine_grained=True
    )
