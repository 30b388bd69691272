"""Label noise detection: how well each label feature agrees with the others.

A classifier learns a wrong label along with the right ones, and then doubts similar features too.
Its held-out predictions are therefore combined with a vote by kernel ridge regression on one
descriptor per feature. Each feature has one vote, whatever its size, and loses it if it is
outvoted. A feature is contradicted if another class is both much more probable and nearer.
"""

from __future__ import annotations

from pathlib import PurePath
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter
from scipy.spatial.distance import cdist
from scipy.special import softmax

from mrhmm_geo.features.pyramid import FeatureExtractor
from mrhmm_geo.labels.class_field import read_keep_flags
from mrhmm_geo.labels.source import Labels
from mrhmm_geo.model.record import ContradictedFeature
from mrhmm_geo.training.cross_validation import FoldResult, Folds
from mrhmm_geo.training.teachers import (
    compute_descriptors,
    compute_log_std,
    compute_spectral_features,
    normalize_descriptors,
)
from mrhmm_geo.window import BLOCK_SIDE

_MAX_BATCH_SIZE = 1000
"""The features that are compared with each other. The time grows with the cube of this number."""

_KERNEL_DECAY = 0.13
"""The decay of the kernel per unit of descriptor distance. A higher one makes votes more local."""

_RIDGE = 0.03
"""The ridge penalty of a feature with a full vote. A higher one trusts single features less."""

_VOTE_ITERATION_COUNT = 3
"""The rounds of voting. After each, the outvoted features lose weight."""

_VOTE_INVERSE_TEMPERATURE = 5
"""Scales the regression's outputs to logits. A higher one gives more confident votes."""

_NEIGHBOUR_COUNT = 3
"""The nearest features of a class that determine the distance to that class."""

_MIN_PROBABILITY_RATIO = 6
"""How much more probable another class must be. A lower ratio finds more errors and false ones."""

_MIN_DISTANCE_RATIO = 1.15
"""How much nearer the other class must be. This spares the only example of a rare kind of land
cover, which is just as improbable and is the most informative."""

_AREA_EXPONENT = 0.5
"""Each class is weighted by this power of its predicted area. A common class has more to lose:
a whole desert becomes road if one patch of it is labelled so."""

_CLASSIFIER_WEIGHT = 0.15
"""The weight of a fold's classifier against the vote. It has learnt the other wrong labels."""

_MIN_CLASS_SIZE = 6
"""The features that a class needs before one of them can be contradicted."""


class LabelQuality(NamedTuple):
    """The quality of each part of each label feature, in the order of the labels' classes."""

    probabilities: np.ndarray
    """(part, class): the probabilities from models that did not train on the part, or NaN."""
    contradicted: np.ndarray
    """bool (part,): whether the part is probably mislabelled."""


class _Votes(NamedTuple):
    probabilities: np.ndarray
    """(feature, class): the leave-one-out class probabilities."""
    distances: np.ndarray
    """(feature, class): the mean distance to the class's nearest other features, or infinity if
    it has too few."""


def estimate_label_quality(
    results: list[FoldResult],
    folds: Folds,
    extractor: FeatureExtractor,
    feature_classes: np.ndarray,
    class_count: int,
) -> LabelQuality:
    """Score each feature by a weighted geometric mean of its held-out prediction and the vote.

    `feature_classes` holds the labelled class of each feature id.
    """
    shape = len(feature_classes), class_count
    quality = LabelQuality(np.full(shape, np.nan), np.zeros(len(feature_classes), bool))
    predictions = np.zeros(shape)
    for result in results:
        for feature_id, probability_sums in result.feature_probabilities.items():
            predictions[feature_id] += probability_sums
    feature_ids = np.flatnonzero(predictions.any(axis=1))
    if not len(feature_ids):
        return quality

    classes = feature_classes[feature_ids]
    descriptors = _compute_descriptors(folds, extractor, feature_ids)
    votes = _compute_votes(descriptors, classes, class_count)
    class_sizes = np.bincount(classes, minlength=class_count)[classes]
    is_large_class = class_sizes >= _MIN_CLASS_SIZE
    # All features of a very small class would be outvoted, so they use the classifier alone.
    weights = np.where(is_large_class, _CLASSIFIER_WEIGHT, 1)[:, None]
    probabilities = predictions[feature_ids] ** weights * votes.probabilities ** (1 - weights)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    quality.probabilities[feature_ids] = probabilities

    class_areas = np.sum([result.predicted_counts for result in results], axis=0)
    scores = probabilities * (class_areas + 1) ** _AREA_EXPONENT
    rows = np.arange(len(feature_ids))
    labelled = rows, classes
    best = rows, scores.argmax(axis=1)
    is_contradicted = (
        (scores[best] > _MIN_PROBABILITY_RATIO * scores[labelled])
        & (probabilities[best] > probabilities[labelled])
        & (votes.distances[labelled] > _MIN_DISTANCE_RATIO * votes.distances[best])
        & is_large_class
    )
    is_minority = 2 * np.bincount(classes, is_contradicted, class_count)[classes] < class_sizes
    quality.contradicted[feature_ids] = is_contradicted & is_minority & folds.by_feature
    return quality


def _compute_descriptors(
    folds: Folds, extractor: FeatureExtractor, feature_ids: np.ndarray
) -> np.ndarray:
    """Return a descriptor (feature, dimension) for each of the sorted `feature_ids`.

    It covers the feature's colour and texture, their variation, their difference from those of its
    chip, and its shape. None of these depends on the feature's class.
    """
    scaling = extractor.scaling
    band_count = scaling.band_count
    # Sums over each feature's pixels. A block's vector ends in 1, which gives the pixel count.
    block_sums = np.zeros((len(feature_ids), 3, extractor.feature_count + 1))
    pixel_sums = np.zeros((len(feature_ids), 2 * band_count + 1))
    for chip, ids in zip(folds.chips, folds.feature_ids, strict=True):
        y, x = np.nonzero(np.isin(ids, feature_ids) & chip.counted_mask)
        rows = np.searchsorted(feature_ids, ids[y, x])

        # Each pair of a feature and a block is added once, weighted by their common pixels.
        grid = chip.pad().build_pyramid(extractor, 1).to_grid(0)
        blocks = (y + chip.interior.top) // BLOCK_SIDE * grid.shape[1] + (
            x + chip.interior.left
        ) // BLOCK_SIDE
        pairs, pixel_counts = np.unique(rows * grid.size + blocks, return_counts=True)
        chip_vectors = grid.reshape(-1, grid.shape[-1])
        chip_mean = chip_vectors.sum(axis=0) / max(chip_vectors[:, -1].sum(), 1)
        vectors = chip_vectors[pairs % grid.size]
        terms = np.stack(np.broadcast_arrays(vectors, vectors**2, chip_mean), axis=1)
        np.add.at(block_sums, pairs // grid.size, terms * pixel_counts[:, None, None])

        centred_pixels = chip.pixels[:, y, x].T - scaling.mean[:band_count]
        spectra = compute_spectral_features(centred_pixels / scaling.std[:band_count])
        is_edge = (minimum_filter(ids, 3) != maximum_filter(ids, 3))[y, x]
        for sums, values in zip(pixel_sums.T, [*spectra.T, *spectra.T**2, is_edge], strict=True):
            sums += np.bincount(rows, values, len(feature_ids))

    sizes = block_sums[:, 0, -1:].clip(1)
    means, mean_squares, chip_means = (block_sums[..., :-1] / sizes[..., None]).swapaxes(0, 1)
    spectral_means, spectral_mean_squares, edge_fractions = np.split(
        pixel_sums / sizes, [band_count, 2 * band_count], axis=1
    )
    appearances = compute_descriptors(means, band_count)
    chip_appearances = compute_descriptors(chip_means, band_count)
    shapes = np.log(np.c_[sizes, (edge_fractions**2 * sizes).clip(1)])  # area and elongation
    # Each component has a weight in the distance, and an epsilon for its whitening.
    return np.c_[
        normalize_descriptors(means, 0.1),
        0.8 * normalize_descriptors(appearances, 0.1),
        0.5 * normalize_descriptors(compute_log_std(means, mean_squares, 0.03), 0.3),
        0.7
        * normalize_descriptors(compute_log_std(spectral_means, spectral_mean_squares, 0.01), 0.3),
        0.6 * normalize_descriptors(chip_means, 0.3),
        0.5 * normalize_descriptors(appearances - chip_appearances, 0.3),
        0.5 * normalize_descriptors(shapes, 0.3),
    ]


def _compute_votes(descriptors: np.ndarray, classes: np.ndarray, class_count: int) -> _Votes:
    """Predict each feature's class from the others, in batches that are stratified by class."""
    votes = _Votes(*np.zeros((2, len(classes), class_count)))
    batch_count = len(classes) // _MAX_BATCH_SIZE + 1
    order = np.argsort(classes, kind="stable")
    for batch_index in range(batch_count):
        batch = order[batch_index::batch_count]
        batch_classes = classes[batch]
        batch_descriptors = descriptors[batch]
        kernel = np.exp(-_KERNEL_DECAY * cdist(batch_descriptors, batch_descriptors)) + 0.1
        targets = np.eye(class_count)[batch_classes]
        weights = np.ones(len(batch))
        for _ in range(_VOTE_ITERATION_COUNT):
            predictions = predict_leave_one_out(kernel, targets, _RIDGE / weights)
            probabilities = softmax(_VOTE_INVERSE_TEMPERATURE * predictions, axis=1)
            label_probabilities = probabilities[np.arange(len(batch)), batch_classes]
            weights = np.clip(4 * label_probabilities / probabilities.max(axis=1), 0.01, 1)
        votes.probabilities[batch] = probabilities

        distances = _compute_mahalanobis_distances(batch_descriptors, probabilities.argmax(axis=1))
        np.fill_diagonal(distances, np.inf)
        padding = np.full((len(batch), _NEIGHBOUR_COUNT), np.inf)
        for class_index in range(class_count):
            sorted_distances = np.sort(np.c_[distances[:, batch_classes == class_index], padding])
            nearest_distances = sorted_distances[:, :_NEIGHBOUR_COUNT]
            votes.distances[batch, class_index] = nearest_distances.mean(axis=1)
    return votes


def _compute_mahalanobis_distances(descriptors: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return all pairwise distances under the regularized within-class covariance."""
    is_same_class = classes[:, None] == classes
    class_means = is_same_class @ descriptors / is_same_class.sum(axis=1, keepdims=True)
    residuals = descriptors - class_means
    variances, axes = np.linalg.eigh(residuals.T @ residuals / len(descriptors))
    projected = descriptors @ axes / np.sqrt(variances + 0.3 * variances.mean() + 1e-9)
    return cdist(projected, projected)


def predict_leave_one_out(
    kernel: np.ndarray, targets: np.ndarray, ridges: np.ndarray
) -> np.ndarray:
    """Return for each row of `targets` the prediction of kernel ridge regression on all others."""
    inverse = np.linalg.inv(kernel + np.diag(ridges))
    return targets - inverse @ targets / np.diag(inverse)[:, None]


def collect_keep_flags(labels: Labels) -> np.ndarray:
    """Return for each feature part whether its field `keep` is set, which suppresses its report."""
    flags = (read_keep_flags(layer)[rows] for layer, rows, _ in labels.origins)
    return np.concatenate([np.empty(0, bool), *flags])


def list_contradicted_features(quality: LabelQuality, labels: Labels) -> list[ContradictedFeature]:
    """Return one entry for each feature that has a contradicted part."""
    class_names = labels.legend.names
    part_classes = labels.part_classes
    parts = [(layer, row) for layer, rows, _ in labels.origins for row in rows.tolist()]
    features: dict[tuple[str, int], ContradictedFeature] = {}
    for part_index in np.flatnonzero(quality.contradicted):
        layer, row = parts[part_index]
        features[layer.name, row] = {
            "file": PurePath(layer.name).name,
            "fid": int(layer.ids[row]),
            "label": class_names[part_classes[part_index]],
            "likely": class_names[quality.probabilities[part_index].argmax()],
        }
    return list(features.values())
