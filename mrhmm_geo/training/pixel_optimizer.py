"""Sampling pixels, and fitting the pixel level of the default model to them.

The pixel level has Gaussian states over a pixel's bands and their 3 x 3 means. A pixel's posterior
is its prior, which the blocks supply, times the density of each class's best state. The states
start from maximum likelihood, and gradient descent then minimizes the cross-entropy of that
posterior.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from mrhmm_geo.features.pyramid import Scaling
from mrhmm_geo.hmm.classifier import REFINEMENT_THRESHOLDS, Classifier
from mrhmm_geo.hmm.gaussians import (
    Gaussians,
    apply_whitening,
    fit_gaussians,
    fit_whitening,
    select_varying_features,
)
from mrhmm_geo.hmm.pixels import (
    PIXEL_PRECISION_RANK,
    PIXEL_STATES_PER_CLASS,
    extract_pixel_vectors,
    interpolate_pixel_priors,
)
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.training.adam import Adam
from mrhmm_geo.training.augmentation import AugmentedBatches
from mrhmm_geo.training.dataset import TaskContext, TrainingChip
from mrhmm_geo.training.viterbi import initialize_states

PIXEL_LIKELIHOOD_WEIGHT = 0.75
"""The exponent of a pixel's likelihood. Its block has already used part of the same evidence."""

DENSE_NOISE_STD = 0.05
"""The `noise_std` for dense labels, which need little regularization."""

_FINE_TUNING_STEP_COUNT = 200

_CORRECTION_FRACTIONS = 0.005, 0.015, 0.05, 0.15, 0.5
"""The numbers of corrected pixels that `correct_pixel_states` tries, relative to the anchors'."""

_MAX_SAMPLE_SIZE = 200_000
"""Pixels that `sample_labelled_pixels` takes, on average, if all classes are frequent."""

_PIXELS_PER_CROP_BATCH = 10_000
"""Labelled pixels that `sample_uncertain_pixels` draws from each batch, before it filters them."""

_CONFIDENT_PRIOR = 0.9
"""A pixel is confident if one class has this prior. Higher values spend more of the sample on
pixels that inference rarely consults."""

_CONFIDENT_STRIDE = 20
"""One in this many confident pixels stays in the sample, so that the states also cover those."""

_INITIAL_EXPONENT = 0.2
"""Gradient descent starts from the maximum likelihood densities raised to this power. Higher values
start overconfident, because the priors already contain much of the same evidence."""

_BATCH_SIZE = 512
"""Pixels in each step of gradient descent."""

_PIXEL_LEARNING_RATE = 0.01
_PIXEL_WEIGHT_DECAY = 0.1


class PixelSample(NamedTuple):
    """A sample of labelled pixels."""

    vectors: np.ndarray
    """(pixel, 2 * band): the standardized bands and their 3 x 3 means."""
    priors: np.ndarray
    """(pixel, class): the class probabilities before the pixel's values are seen."""
    labels: np.ndarray
    """(pixel,): class indices."""


def _join_samples(samples: Sequence[PixelSample]) -> PixelSample:
    return PixelSample(*map(np.concatenate, zip(*samples, strict=True)))


def sample_labelled_pixels(
    chips: list[TrainingChip], scaling: Scaling, class_count: int, rng: np.random.Generator
) -> PixelSample:
    """Return the labelled pixels of `chips` with uniform priors. Frequent classes are thinned."""
    pixel_counts = sum(chip.count_class_pixels(class_count) for chip in chips)
    keep_probability = np.zeros(NO_CLASS + 1)
    keep_probability[:class_count] = _MAX_SAMPLE_SIZE / class_count / np.maximum(pixel_counts, 1)
    samples = []
    for chip in chips:
        pixels, valid, labels, _ = chip.pad()
        y, x = np.nonzero(labels != NO_CLASS)
        keep = rng.random(len(y)) < keep_probability[labels[y, x]]
        y, x = y[keep], x[keep]
        vectors = extract_pixel_vectors(pixels, valid, scaling, y, x)
        priors = np.full((len(y), class_count), 1 / class_count, np.float32)
        samples.append(PixelSample(vectors, priors, labels[y, x]))
    return _join_samples(samples)


def sample_uncertain_pixels(
    classifier: Classifier,
    batches: AugmentedBatches,
    batch_count: int,
    rng: np.random.Generator,
    context: TaskContext,
) -> PixelSample:
    """Sample labelled pixels from `batches`, mostly where the blocks of `classifier` are uncertain.

    The priors are the blocks' class probabilities, interpolated at the pixels.
    """
    samples = []
    for batch in context.map_with_prefetch(batches.__getitem__, batch_count):
        chip = batch.pad()
        block_probabilities = batch.compute_block_probabilities(
            classifier, REFINEMENT_THRESHOLDS["balanced"][1:]
        )
        indices = rng.choice(np.flatnonzero(chip.labels != NO_CLASS), _PIXELS_PER_CROP_BATCH)
        y, x = np.unravel_index(indices, chip.labels.shape)
        priors = interpolate_pixel_priors(block_probabilities, y, x)
        is_uncertain = priors.max(axis=1) < _CONFIDENT_PRIOR
        keep = is_uncertain | (np.arange(len(y)) % _CONFIDENT_STRIDE == 0)
        y, x = y[keep], x[keep]
        vectors = extract_pixel_vectors(chip.pixels, chip.valid, classifier.scaling, y, x)
        samples.append(PixelSample(vectors, priors[keep], chip.labels[y, x]))
    return _join_samples(samples)


def fit_generative_pixel_states(sample: PixelSample, use_neighbours: bool = True) -> Gaussians:
    """Fit the states of each class by maximum likelihood.

    If `use_neighbours` is false, the states model only the pixel's bands, without the 3 x 3 means.
    """
    class_count = sample.priors.shape[1]
    states = initialize_states(
        sample.vectors, sample.labels, np.full(class_count, PIXEL_STATES_PER_CLASS)
    )
    basis = select_varying_features(sample.vectors)
    if not use_neighbours:
        basis = basis[:, : (basis.shape[1] + 1) // 2]
    whitening = fit_whitening(sample.vectors, basis)
    return fit_gaussians(
        sample.vectors,
        states,
        PIXEL_STATES_PER_CLASS * class_count,
        whitening,
        PIXEL_PRECISION_RANK,
    )


def fit_discriminative_pixel_states(
    sample: PixelSample, step_count: int, noise_std: float, balance: float, rng: np.random.Generator
) -> Gaussians:
    """Fit the states that best correct the priors of `sample`, by gradient descent.

    Gaussian noise of `noise_std` on the whitened vectors regularizes the fit. With a `balance` of 0
    every pixel has the same weight in the loss, and with 1 every class has.
    """
    initial = fit_generative_pixel_states(sample).raise_to_power(_INITIAL_EXPONENT)
    return _optimize_states(initial, sample, step_count, noise_std, balance, rng)


def fine_tune_pixel_states(
    classifier: Classifier, samples: Sequence[PixelSample], rng: np.random.Generator
) -> Gaussians:
    """Continue the gradient descent of the `classifier`'s pixel level on the `samples`."""
    assert classifier.pixel_gaussians
    exponent = 1 if classifier.fine_grained else PIXEL_LIKELIHOOD_WEIGHT
    initial = classifier.pixel_gaussians.raise_to_power(1 / exponent)
    sample = _join_samples(samples)
    states = _optimize_states(initial, sample, _FINE_TUNING_STEP_COUNT, DENSE_NOISE_STD, 0, rng)
    return states.raise_to_power(exponent)


def correct_pixel_states(
    classifier: Classifier,
    corrections: PixelSample,
    anchors: Sequence[PixelSample],
    max_error: float,
    max_change: float,
    rng: np.random.Generator,
) -> Gaussians:
    """Fine-tune the pixel level with the smallest fraction of `corrections` that satisfies them.

    They are satisfied if at most `max_error` of them are wrong. The search stops before the error
    on the first of the `anchors` rises by more than `max_change`.
    """
    states = classifier.pixel_gaussians
    assert states
    error_limit = _compute_error(states, anchors[0]) + max_change if anchors else 1
    for fraction in _CORRECTION_FRACTIONS:
        if _compute_error(states, corrections) <= max_error:
            break
        count = round(fraction * max(sum(len(anchor.labels) for anchor in anchors), _BATCH_SIZE))
        rows = rng.integers(len(corrections.labels), size=count)
        subsample = PixelSample(*(array[rows] for array in corrections))
        candidate = fine_tune_pixel_states(classifier, [subsample, *anchors], rng)
        if anchors and _compute_error(candidate, anchors[0]) > error_limit:
            break
        states = candidate
    return states


def _compute_error(states: Gaussians, sample: PixelSample) -> float:
    """Return the fraction of `sample` whose most probable class is not its label."""
    scores = states.score(sample.vectors)[:, : states.state_count]
    class_scores = scores.reshape(len(scores), -1, PIXEL_STATES_PER_CLASS).max(axis=2)
    predicted = (class_scores + np.log(sample.priors + 1e-9)).argmax(axis=1)
    return float(np.mean(predicted != sample.labels))


def _optimize_states(
    initial: Gaussians,
    sample: PixelSample,
    step_count: int,
    noise_std: float,
    balance: float,
    rng: np.random.Generator,
) -> Gaussians:
    z = apply_whitening(sample.vectors, initial.whitening)
    pixel_counts = np.bincount(sample.labels, minlength=sample.priors.shape[1])
    class_weights = (pixel_counts + 1e-4 * len(z)) ** -balance
    # Row c is the weighted one-hot target of class c. A batch's targets sum to 1 on average.
    class_targets = np.diag(class_weights / (class_weights @ pixel_counts) * len(z) / _BATCH_SIZE)
    class_targets = class_targets.astype(np.float32)
    # Each step adds a random slice of this array, which is faster than drawing new noise.
    noise = noise_std * rng.standard_normal((16 * _BATCH_SIZE, z.shape[1]), np.float32)
    optimizer = Adam([initial.weights], [1], step_count, _PIXEL_LEARNING_RATE, _PIXEL_WEIGHT_DECAY)
    (weights,) = optimizer.parameters
    for _ in range(step_count):
        rows = rng.integers(len(z), size=_BATCH_SIZE)
        noise_start = rng.integers(15 * _BATCH_SIZE)
        batch = z[rows] + noise[noise_start : noise_start + _BATCH_SIZE]
        targets = class_targets[sample.labels[rows]]
        gradient = compute_pixel_gradient(weights, batch, sample.priors[rows], targets)
        optimizer.apply_gradients([gradient])
    return Gaussians(initial.whitening, weights, initial.shared_precision)


def compute_pixel_gradient(
    weights: np.ndarray, z: np.ndarray, priors: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Return the gradient of -sum(targets * log(posterior)) with respect to `weights`.

    `weights` is (dimension + 1, term, state), as in `Gaussians`. `z` (n, dimension) holds whitened
    vectors, and `priors` and `targets` are (n, class). The posterior of class c is proportional to
    priors[c] * max_{s in c} b_s(z).
    """
    z = np.c_[z, np.ones(len(z), z.dtype)]
    # `y` is (term, class, state, n). With the pixels last, reductions over states are vectorized.
    y = (weights.reshape(len(weights), -1).T @ z.T).reshape(
        weights.shape[1], -1, PIXEL_STATES_PER_CLASS, len(z)
    )
    scores = y[0] - np.einsum("rcsn,rcsn->csn", y[1:], y[1:])
    class_scores = scores.max(axis=1, keepdims=True)
    posterior = softmax(class_scores[:, 0] + np.log(priors.T + 1e-9), axis=0) + 1e-12
    grad_logits = posterior * targets.sum(axis=1) - targets.T
    grad_scores = grad_logits[:, None] * (scores == class_scores)
    grad_y = np.multiply(y, -2 * grad_scores, out=y)
    grad_y[0] = grad_scores
    return (grad_y.reshape(-1, len(z)) @ z).T.reshape(weights.shape)
