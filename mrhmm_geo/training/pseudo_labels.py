"""Completing sparse labels, so that the model can learn mixed blocks and class boundaries.

Pseudo-labelling: scattered polygons show neither. The simple models of `teachers.py`, fitted to
those polygons alone, together label all other pixels of the training chips, and the full model
learns from the result. It never changes the user's own labels.

Line buffering: a centre line labels a tenth of a road. Next to polygons, which label all of their
objects, its class gets a tenth of its prior and no example of its boundary, and is hardly ever
predicted. Lines are therefore buffered to the width that their objects have in the imagery.
"""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from mrhmm_geo.features.kernels import layout
from mrhmm_geo.features.pyramid import FeatureExtractor, Scaling
from mrhmm_geo.hmm.gaussians import Gaussians
from mrhmm_geo.hmm.inference import REFINE_ALWAYS
from mrhmm_geo.hmm.pixels import PixelModel, PixelOutputs, classify_pixels
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.training.dataset import TaskContext, TrainingChip, TrainingSettings
from mrhmm_geo.training.kernels import count_labels
from mrhmm_geo.training.pixel_optimizer import fit_generative_pixel_states, sample_labelled_pixels
from mrhmm_geo.training.pretrained import Embeddings
from mrhmm_geo.training.teachers import (
    fit_hmm_teacher,
    fit_kernel_teacher,
    fit_mixture_teacher,
    fit_pretrained_teacher,
    normalize_probabilities,
)
from mrhmm_geo.window import BLOCK_SIDE

MAX_INVERSE_TEMPERATURES = 0.95, 0.7, 0.52
"""The limit for each effort after training on pseudo-labels, which make a model overconfident."""

_TEACHER_WEIGHTS = 0.55, 0.3, 0.15
"""The weights of the kernel regression, the Gaussian mixture and the small HMM in the ensemble."""

_MIXTURE_OFFSET = 0.1
"""The pretrained teacher's probabilities are multiplied by the mixture's plus this value. The
mixture sees every band and finer detail, and a lower value gives it more influence."""

_PIXEL_LIKELIHOOD_WEIGHT = 0.2
"""The exponent of a pixel's likelihood. A higher one gives finer detail and more noise."""

_PRIOR_ITERATION_COUNT = 3
"""The EM iterations for the class priors. More would erase narrow classes, such as roads."""

_MAX_PRIOR_RATIO = 6
"""The limit on the ratio of two class priors, which also protects narrow classes."""

_MIN_RELATIVE_PROBABILITY = 0.1
"""This fraction of a block's top probability is added to every class, to keep it a candidate."""

_MAX_BUFFER_RADIUS = 24
"""Length in pixels of a contrast profile. Its outer half is taken as the background."""

_SEGMENT_SIDE = 32
"""The labelled pixels of one class in a grid cell of this side share one buffer radius."""


def has_dense_labels(chips: list[TrainingChip]) -> bool:
    """Return whether at least a third of the labels' outline borders another class.

    The rest borders unlabelled pixels. Dense labels need no pseudo-labelling.
    """
    class_edge_count = 0
    unlabelled_edge_count = 0
    for chip in chips:
        labels = chip.labels[::BLOCK_SIDE]
        valid = chip.valid[::BLOCK_SIDE]
        is_edge = (labels[:, 1:] != labels[:, :-1]) & valid[:, 1:] & valid[:, :-1]
        is_unlabelled = (labels[:, :-1][is_edge] == NO_CLASS) | (labels[:, 1:][is_edge] == NO_CLASS)
        class_edge_count += int(np.count_nonzero(~is_unlabelled))
        unlabelled_edge_count += int(np.count_nonzero(is_unlabelled))
    return 2 * class_edge_count >= unlabelled_edge_count


def has_block_sized_labels(chips: list[TrainingChip]) -> bool:
    """Return whether at least a third of the labelled pixels lie in fully labelled blocks."""
    full_block_pixel_count = 0
    labelled_count = 0
    for chip in chips:
        # Labelled pixels become class 0, the only class that is counted.
        is_unlabelled = (chip.pad().labels == NO_CLASS).view(np.uint8)
        block_counts = count_labels(is_unlabelled, 1)
        full_block_pixel_count += int(block_counts[block_counts == BLOCK_SIDE**2].sum())
        labelled_count += int(block_counts.sum())
    return 3 * full_block_pixel_count >= labelled_count


def generate_pseudo_labels(
    extractor: FeatureExtractor,
    chips: list[TrainingChip],
    class_count: int,
    settings: TrainingSettings,
    rng: np.random.Generator,
    context: TaskContext,
    embeddings: Embeddings | None = None,
) -> list[TrainingChip]:
    """Return the `chips` with a class for every valid pixel.

    With `embeddings`, the pretrained teacher replaces the kernel regression and the small HMM.
    """
    mixture = fit_mixture_teacher(extractor, chips, class_count)
    if embeddings:
        pretrained = fit_pretrained_teacher(extractor, embeddings, chips, class_count, rng)
    else:
        kernel = fit_kernel_teacher(extractor, chips, class_count, rng)
        stage = context.create_stage(0, 0.6)
        hmm = fit_hmm_teacher(extractor, chips, class_count, settings, rng, stage)

    def predict_blocks(chip_index: int) -> np.ndarray:
        chip = chips[chip_index]
        if embeddings:
            return normalize_probabilities(pretrained(chip) * (mixture(chip) + _MIXTURE_OFFSET))
        ensemble = zip(_TEACHER_WEIGHTS, (kernel, mixture, hmm), strict=True)
        return np.sum([weight * teacher(chip) for weight, teacher in ensemble], axis=0)

    predictions = list(context.create_stage(0.6, 0.8).map_with_prefetch(predict_blocks, len(chips)))
    priors = _estimate_class_priors(predictions)
    sample = sample_labelled_pixels(chips, extractor.scaling, class_count, rng)
    gaussians = fit_generative_pixel_states(sample, use_neighbours=False).raise_to_power(
        _PIXEL_LIKELIHOOD_WEIGHT
    )

    def label_chip(chip_index: int) -> TrainingChip:
        posteriors = _smooth_probabilities(
            normalize_probabilities(predictions[chip_index] * priors)
        )
        return fill_unlabelled_pixels(chips[chip_index], posteriors, gaussians, extractor.scaling)

    return list(context.create_stage(0.8, 1).map_with_prefetch(label_chip, len(chips)))


def _estimate_class_priors(predictions: list[np.ndarray]) -> np.ndarray:
    """Estimate the class priors by EM from grids (rows, columns, class) of block probabilities.

    The labelled area of a class does not say how common it is.
    """
    sample = np.concatenate([grid[grid.any(axis=-1)][::5].copy() for grid in predictions])
    priors = np.ones(sample.shape[1], np.float32)
    for _ in range(_PRIOR_ITERATION_COUNT):
        priors = normalize_probabilities(sample * priors).mean(axis=0)
        priors = priors.clip(priors.max() / _MAX_PRIOR_RATIO)
    return priors


def _smooth_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Combine the 3 x 3 mean of `probabilities` (rows, columns, class) with a wider mean."""
    local_means = ndimage.uniform_filter(probabilities, (3, 3, 1)).clip(0)
    wide_means = ndimage.uniform_filter(local_means, (9, 9, 1)).clip(0)
    is_valid = probabilities.any(axis=-1, keepdims=True)
    return normalize_probabilities(local_means * np.sqrt(wide_means + 0.02)) * is_valid


def fill_unlabelled_pixels(
    chip: TrainingChip,
    block_probabilities: np.ndarray,
    pixel_gaussians: Gaussians,
    scaling: Scaling,
) -> TrainingChip:
    """Return `chip` with the pixel level's prediction at every valid pixel that has no label.

    `block_probabilities` broadcast to (rows, columns, class) over the padded chip. Blocks cannot
    resolve narrower objects, so every pixel is scored for every class: clear evidence, such as a
    lane of the same asphalt as a labelled polygon, overrides them.
    """
    class_count = block_probabilities.shape[-1]
    grid = np.broadcast_to(
        block_probabilities, (*chip.padded_extent.to_cells(BLOCK_SIDE).shape, class_count)
    )
    priors = layout.from_grid(grid + _MIN_RELATIVE_PROBABILITY * grid.max(axis=-1, keepdims=True))
    pixel_model = PixelModel.from_gaussians(
        pixel_gaussians,
        scaling,
        class_count,
        interpolate=True,
        threshold=REFINE_ALWAYS,
        inverse_temperature=1.0,
    )
    pixels, valid, *_ = chip.pad()
    outputs = PixelOutputs.allocate(valid.shape, with_confidence=False, probability_count=0)
    classify_pixels(priors, pixels, valid, chip.interior, pixel_model, outputs)
    predicted = outputs.classes[chip.interior.slices]
    return chip._replace(labels=np.where(chip.labels == NO_CLASS, predicted, chip.labels))


def buffer_thin_labels(
    chip: TrainingChip, class_indices: Sequence[int], band_scales: np.ndarray
) -> TrainingChip:
    """Return `chip` with the labels of `class_indices` buffered where under 3 pixels wide.

    The buffer replaces unlabelled pixels and the class that the line runs through, but no other.
    `band_scales` is the standard deviation of each band.
    """
    labels = chip.labels.copy()
    for class_index in class_indices:
        in_class = chip.labels == class_index
        seeds = in_class & ~ndimage.binary_opening(in_class, np.ones((3, 3)))
        if not seeds.any():
            continue
        distances, nearest = ndimage.distance_transform_edt(~seeds, return_indices=True)
        y, x = np.nonzero((distances < _MAX_BUFFER_RADIUS) & chip.valid)
        seed_y, seed_x = nearest[:, y, x]
        differences = chip.pixels[:, y, x].astype(np.float32) - chip.pixels[:, seed_y, seed_x]
        contrasts = np.linalg.norm(differences.T / band_scales, axis=1)
        cells = seed_y // _SEGMENT_SIDE * labels.shape[1] + seed_x // _SEGMENT_SIDE
        segments = np.unique(cells, return_inverse=True)[1]
        rings = np.rint(distances[y, x]).astype(np.intp)
        in_buffer = rings < _estimate_radii(segments, rings, contrasts)[segments]
        # The minimum of a seed's neighbourhood is the enclosing class, or MISSING if there is none.
        enclosing = ndimage.minimum_filter(np.where(in_class, np.uint8(NO_CLASS), chip.labels), 3)
        previous = chip.labels[y, x]
        in_buffer &= (previous == NO_CLASS) | (previous == enclosing[seed_y, seed_x])
        in_buffer &= ~np.isin(previous, class_indices)
        labels[y[in_buffer], x[in_buffer]] = class_index
    return chip._replace(labels=labels)


def _estimate_radii(segments: np.ndarray, rings: np.ndarray, contrasts: np.ndarray) -> np.ndarray:
    """Return each segment's first ring whose mean contrast is half of the background's.

    The arguments have one entry per pixel: the segment of its nearest seed, its rounded distance
    to that seed, and its spectral distance from it.
    """
    sums, counts = np.zeros((2, segments.max() + 1, _MAX_BUFFER_RADIUS + 1))
    np.add.at(sums, (segments, rings), contrasts)
    np.add.at(counts, (segments, rings), 1)
    outer = np.s_[:, _MAX_BUFFER_RADIUS // 2 :]
    background = sums[outer].sum(axis=1) / counts[outer].sum(axis=1).clip(1)
    return (2 * sums >= background[:, None] * counts).argmax(axis=1)
