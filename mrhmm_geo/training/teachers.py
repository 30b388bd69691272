"""Teachers: simple classifiers that can learn from a few labelled polygons.

They make different errors, so `pseudo_labels.py` combines them. There is a short fit of the default
model, a Gaussian mixture for each class, a kernel ridge regression, and a logistic regression on
the tokens of a pretrained network.

A *descriptor* is a vector of spectral and texture features in which, after whitening, Euclidean
distance measures how different two areas appear.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import linalg, ndimage, optimize
from scipy.special import log_softmax, softmax

from mrhmm_geo.features.kernels import layout
from mrhmm_geo.features.pyramid import FeatureExtractor
from mrhmm_geo.hmm.default import DefaultClassifier
from mrhmm_geo.hmm.gaussians import fit_gaussians, fit_whitening, select_varying_features
from mrhmm_geo.hmm.inference import REFINE_ALWAYS
from mrhmm_geo.training.augmentation import AugmentedBatches
from mrhmm_geo.training.dataset import TaskContext, TrainingChip, TrainingSettings
from mrhmm_geo.training.kernels import count_labels
from mrhmm_geo.training.optimizer import fit_levels
from mrhmm_geo.training.pretrained import Embeddings, interpolate_tokens
from mrhmm_geo.training.viterbi import choose_state_counts, initialize_states
from mrhmm_geo.window import BLOCK_SIDE

Teacher = Callable[[TrainingChip], np.ndarray]
"""Maps a chip to class probabilities (row, column, class) of the padded chip's finest blocks."""

_HMM_STEP_FRACTION = 0.05
_HMM_STEP_RANGE = 60, 300
"""Gradient steps of the HMM teacher, relative to a full fit's. More overfit the few labels."""

_HMM_EXPONENT = 0.7
"""The HMM teacher's probabilities are raised to this power. Lower values reduce its influence."""

_MIXTURE_STATES_PER_CLASS = 4
"""Gaussians for each class, at most. More of them fit more variants, each from fewer blocks."""

_MIXTURE_ITERATIONS = 3
"""Iterations of hard-assignment expectation maximization."""

_MIXTURE_EXPONENT = 0.5
"""The mixture's densities are raised to this power, because a block's features are redundant."""

_EXAMPLES_PER_REGION = 12
"""Blocks that the kernel regression draws from each connected labelled region."""

_MAX_EXAMPLES = 1500
"""Examples that the kernel regression keeps. The time to solve it grows with their cube."""

_CONTEXT_SIDES = (1, 3, 7, 15)
"""Sides, in blocks, of the squares over which the kernel regression averages descriptors."""

_DESCRIPTOR_WEIGHTS = (0.5, 1, 0.8, 0.5, 0.4, 0.7, 0.4)
"""The weight in the distance of each group that `_compute_descriptor_groups` returns."""

_KERNEL_INVERSE_TEMPERATURE = 5
"""Scales the regression's outputs to logits. Higher values increase that teacher's influence."""

_MAX_REGRESSION_EXAMPLES = 6000
_REGRESSION_PENALTY = 0.2
"""The examples of the logistic regression, and the penalty on its squared weights."""

_TEXTURE_SUMS = np.eye(4, dtype=np.float32)[[0, 0, 1, 2, 2, 3, 3], :3]
"""(7, 3): sums a block's five textures to coarse, diagonal and fine, and drops the two extremes."""


def compute_spectral_features(bands: np.ndarray) -> np.ndarray:
    """Return the mean of `bands` (..., band), and then the differences between adjacent bands.

    The differences are small, but they separate classes.
    """
    return np.concatenate([bands.mean(axis=-1, keepdims=True), np.diff(bands)], axis=-1)


def compute_descriptors(vectors: np.ndarray, band_count: int) -> np.ndarray:
    """Return the spectral features and three texture sums of standardized `vectors` (..., n)."""
    textures = vectors[..., band_count:] @ _TEXTURE_SUMS
    return np.concatenate([compute_spectral_features(vectors[..., :band_count]), textures], axis=-1)


def compute_log_std(means: np.ndarray, mean_squares: np.ndarray, epsilon: float) -> np.ndarray:
    """Return log(standard deviation + epsilon) from the first two moments."""
    return np.log(np.sqrt((mean_squares - means**2).clip(0)) + epsilon)


def normalize_descriptors(rows: np.ndarray, epsilon: float) -> np.ndarray:
    """Centre `rows` (n, feature), and whiten them as `_fit_whitening_matrix` describes."""
    return (rows - rows.mean(axis=0)) @ _fit_whitening_matrix(rows, epsilon)


def _fit_whitening_matrix(rows: np.ndarray, epsilon: float) -> np.ndarray:
    """Return the matrix that gives `rows` a total variance of 1, equally in all directions.

    Directions with less than `epsilon` times the variance of a column are not amplified to that.
    """
    stds = rows.std(axis=0, dtype=float).clip(1e-3)
    rows = (rows - rows.mean(axis=0, dtype=float)) / stds
    variances, axes = np.linalg.eigh(rows.T @ rows / len(rows))
    total_variance = max(np.sum(variances / (variances + epsilon)), 1e-6)
    return axes / np.sqrt((variances + epsilon) * total_variance) / stds[:, None]


def normalize_probabilities(weights: np.ndarray) -> np.ndarray:
    """Scale `weights` (..., class) to sum to 1 along the last axis. All-zero rows stay zero."""
    return weights / np.maximum(weights.sum(axis=-1, keepdims=True), 1e-30)


def fit_hmm_teacher(
    extractor: FeatureExtractor,
    chips: list[TrainingChip],
    class_count: int,
    settings: TrainingSettings,
    rng: np.random.Generator,
    context: TaskContext,
) -> Teacher:
    """Fit two levels of the default model in a few steps, with equal weight on every class."""
    step_count = int(np.clip(_HMM_STEP_FRACTION * settings.step_count, *_HMM_STEP_RANGE))
    settings = replace(
        settings,
        level_count=2,
        step_count=min(step_count, settings.step_count),
        balance_classes=True,
        area_exponent=0,
        copy_paste_probability=0,
    )
    batches = AugmentedBatches(chips, class_count, settings, rng)
    levels = fit_levels(extractor, batches, settings, rng, context)
    classifier = DefaultClassifier(extractor, levels)

    def predict_probabilities(chip: TrainingChip) -> np.ndarray:
        blocked = chip.compute_block_probabilities(classifier, [REFINE_ALWAYS])
        return normalize_probabilities(
            layout.to_grid(blocked, chip.padded_extent.right // BLOCK_SIDE) ** _HMM_EXPONENT
        )

    return predict_probabilities


def fit_mixture_teacher(
    extractor: FeatureExtractor, chips: list[TrainingChip], class_count: int
) -> Teacher:
    """Fit a Gaussian mixture to the labelled blocks of each class, with uniform class priors."""
    samples = []
    for chip in chips:
        padded_chip = chip.pad()
        counts = _count_block_labels(padded_chip, class_count)
        is_labelled = counts.any(axis=-1)
        grid, _ = _compute_local_features(extractor, padded_chip)
        samples.append((grid[is_labelled], counts[is_labelled].argmax(axis=1)))
    vectors, labels = map(np.concatenate, zip(*samples, strict=True))

    block_counts = np.bincount(labels, minlength=class_count)
    state_counts = choose_state_counts(block_counts, _MIXTURE_STATES_PER_CLASS)
    state_classes = np.repeat(np.arange(class_count), state_counts)
    state_count = len(state_classes)
    states = initialize_states(vectors, labels, state_counts)
    whitening = fit_whitening(vectors, select_varying_features(vectors))
    for _ in range(_MIXTURE_ITERATIONS):
        gaussians = fit_gaussians(vectors, states, state_count, whitening, None)
        scores = gaussians.score(vectors)[:, :state_count]
        states = np.where(state_classes == labels[:, None], scores, -np.inf).argmax(axis=1)
    # These are log P(state | class), with add-one smoothing.
    log_weights = np.log(
        (np.bincount(states, minlength=state_count) + 1)
        / (block_counts + state_counts)[state_classes]
    )

    def predict_probabilities(chip: TrainingChip) -> np.ndarray:
        grid, block_valid = _compute_local_features(extractor, chip.pad())
        log_densities = gaussians.score(grid[block_valid])[:, :state_count]
        state_probabilities = softmax(_MIXTURE_EXPONENT * log_densities + log_weights, axis=1)
        probabilities = np.zeros((*block_valid.shape, class_count), np.float32)
        probabilities[block_valid] = state_probabilities @ np.eye(class_count)[state_classes]
        return probabilities

    return predict_probabilities


def _compute_local_features(
    extractor: FeatureExtractor, chip: TrainingChip
) -> tuple[np.ndarray, np.ndarray]:
    """Return the finest blocks' features followed by their 3 x 3 means, and their validity."""
    grid = chip.build_pyramid(extractor, 1).to_grid(0)  # the last channel is the validity
    smoothed = ndimage.uniform_filter(grid, (3, 3, 1))
    means = smoothed / np.maximum(smoothed[..., -1:], 0.1)
    return np.dstack([grid[..., :-1], means[..., :-1]]), grid[..., -1] > 0


def fit_kernel_teacher(
    extractor: FeatureExtractor,
    chips: list[TrainingChip],
    class_count: int,
    rng: np.random.Generator,
) -> Teacher:
    """Fit a kernel ridge regression to the descriptors of blocks and their surroundings.

    A small labelled region supplies as many examples as a large one, and each example affects only
    the blocks whose descriptors are close to its descriptor.
    """
    stride = sum(chip.valid.size for chip in chips) // 200_000 | 1
    samples = []
    for chip in chips:
        padded_chip = chip.pad()
        groups, block_valid = _compute_descriptor_groups(extractor, padded_chip)
        y, x, labels = _sample_examples(padded_chip, class_count, rng)
        # The whitening is fitted to a regular sample of all valid blocks, labelled or not.
        background = [group[*np.argwhere(block_valid)[::stride].T] for group in groups]
        samples.append((np.hstack([group[y, x] for group in groups]), labels, *background))
    examples, labels, *background = map(np.concatenate, zip(*samples, strict=True))
    matrices = [
        weight * _fit_whitening_matrix(group, 0.1)
        for weight, group in zip(_DESCRIPTOR_WEIGHTS, background, strict=True)
    ]
    projection = linalg.block_diag(*matrices) / np.linalg.norm(_DESCRIPTOR_WEIGHTS)
    projection = projection.astype(np.float32)

    kept = _select_examples(labels, _MAX_EXAMPLES, rng)
    mean = examples.mean(axis=0)
    examples = (examples[kept] - mean) @ projection
    labels = labels[kept]
    ridges = np.bincount(labels)[labels] * class_count / len(labels)  # equal weight on each class
    targets = np.eye(class_count)[labels] - 1 / class_count
    gram = _compute_exponential_kernel(examples, examples) + np.diag(ridges)
    coefficients = linalg.solve(gram, targets, assume_a="pos")
    coefficients = (_KERNEL_INVERSE_TEMPERATURE * coefficients).astype(np.float32)

    def predict_probabilities(chip: TrainingChip) -> np.ndarray:
        groups, block_valid = _compute_descriptor_groups(extractor, chip.pad())
        # One block represents 2 x 2, because neighbours have most of their surroundings in common.
        descriptors = np.dstack([group[::2, ::2] for group in groups])
        any_valid = block_valid.reshape(len(descriptors), 2, -1, 2).any(axis=(1, 3))
        queries = (descriptors[any_valid] - mean) @ projection
        logits = _compute_exponential_kernel(queries, examples) @ coefficients
        probabilities = np.zeros((*descriptors.shape[:2], class_count), np.float32)
        probabilities[any_valid] = softmax(logits, 1)
        return probabilities.repeat(2, axis=0).repeat(2, axis=1) * block_valid[..., None]

    return predict_probabilities


def fit_pretrained_teacher(
    extractor: FeatureExtractor,
    embeddings: Embeddings,
    chips: list[TrainingChip],
    class_count: int,
    rng: np.random.Generator,
) -> Teacher:
    """Fit a logistic regression to the descriptors and the interpolated tokens of blocks."""
    samples = []
    for chip in chips:
        padded_chip = chip.pad()
        groups, _ = _compute_descriptor_groups(extractor, padded_chip)
        y, x, labels = _sample_examples(padded_chip, class_count, rng)
        tokens = interpolate_tokens(embeddings.get_tokens(chip), chip, y, x)
        samples.append((np.hstack([*(group[y, x] for group in groups), tokens]), labels))
    examples, labels = map(np.concatenate, zip(*samples, strict=True))
    kept = _select_examples(labels, _MAX_REGRESSION_EXAMPLES, rng)
    weights, biases = fit_logistic_regression(
        examples[kept], labels[kept], class_count, _REGRESSION_PENALTY
    )

    def predict_probabilities(chip: TrainingChip) -> np.ndarray:
        groups, block_valid = _compute_descriptor_groups(extractor, chip.pad())
        descriptors = np.dstack(groups)
        descriptor_weights, token_weights = np.split(weights, [descriptors.shape[2]])
        token_logits = embeddings.get_tokens(chip) @ token_weights
        logits = interpolate_tokens(token_logits, chip, *np.indices(block_valid.shape))
        logits += descriptors @ descriptor_weights + biases
        return softmax(logits, axis=2) * block_valid[..., None]

    return predict_probabilities


def fit_logistic_regression(
    examples: np.ndarray, labels: np.ndarray, class_count: int, penalty: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights (feature, class) and biases (class,) that give logits of `examples`.

    They minimize the cross-entropy, with equal weight on each class, plus `penalty` times the
    squared weights of the standardized features.
    """
    mean, std = examples.mean(axis=0, dtype=float), examples.std(axis=0, dtype=float).clip(1e-3)
    inputs = np.c_[(examples - mean) / std, np.ones(len(examples))]
    class_sizes = np.bincount(labels, minlength=class_count)
    targets = (np.eye(class_count) / class_sizes.clip(1) / np.count_nonzero(class_sizes))[labels]
    penalties = np.append(np.full(len(mean), penalty), 0)[:, None]

    def compute_loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(-1, class_count)
        log_probabilities = log_softmax(inputs @ weights, axis=1)
        grad_logits = np.exp(log_probabilities) * targets.sum(axis=1, keepdims=True) - targets
        loss = np.sum(penalties * weights**2) - np.sum(targets * log_probabilities)
        return loss, (inputs.T @ grad_logits + 2 * penalties * weights).ravel()

    initial = np.zeros(inputs.shape[1] * class_count)
    result = optimize.minimize(compute_loss, initial, jac=True, method="L-BFGS-B")
    solution = result.x.reshape(-1, class_count)
    weights = solution[:-1] / std[:, None]
    return weights.astype(np.float32), (solution[-1] - mean @ weights).astype(np.float32)


def _select_examples(labels: np.ndarray, max_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of up to `max_count` examples. A rare class keeps all of its own."""
    return np.argsort(rng.random(len(labels)) * np.bincount(labels)[labels])[:max_count]


def _compute_descriptor_groups(
    extractor: FeatureExtractor, chip: TrainingChip
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return seven groups of descriptors (row, column, n) of the finest blocks, and their validity.

    The groups are the mean descriptor over each of the four `_CONTEXT_SIDES`, the mean over the
    chip, the 3 x 3 mean minus the 15 x 15 mean, and the log standard deviation of the spectral
    features over 3 x 3 blocks.
    """
    grid = chip.build_pyramid(extractor, 1).to_grid(0)
    band_count = extractor.scaling.band_count
    vectors, block_valid = grid[..., :-1], grid[..., -1] > 0
    descriptors = compute_descriptors(vectors, band_count)
    relative_extremes = vectors[..., -2:] - descriptors[..., :1]
    descriptors = np.concatenate([descriptors, relative_extremes], axis=-1)

    # Dividing by the smoothed validity gives means over the valid blocks.
    squares = descriptors[..., :band_count] ** 2
    stacked = np.dstack([descriptors, squares, block_valid]).astype(np.float32)
    smoothed = [ndimage.uniform_filter(stacked, (side, side, 1)) for side in _CONTEXT_SIDES]
    moments = [array[..., :-1] / array[..., -1:].clip(1e-3) for array in smoothed]
    means = [array[..., :-band_count] for array in moments]
    log_stds = compute_log_std(moments[1][..., :band_count], moments[1][..., -band_count:], 0.01)
    chip_mean = np.broadcast_to(descriptors[block_valid].mean(axis=0), descriptors.shape)
    return [*means, chip_mean, means[1] - means[3], log_stds], block_valid


def _sample_examples(
    chip: TrainingChip, class_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Draw equally many blocks from each connected labelled region. Return row, column, class."""
    counts = _count_block_labels(chip.remove_labels(~chip.counted_mask), class_count)
    regions, _ = ndimage.label(counts.any(axis=-1))
    positions = [np.empty((2, 0), int)]
    for indices in ndimage.value_indices(regions, ignore_value=0).values():
        weights = counts[indices].sum(axis=1, dtype=float)
        chosen = rng.choice(len(weights), _EXAMPLES_PER_REGION, p=weights / weights.sum())
        positions.append(np.array(indices)[:, chosen])
    y, x = np.hstack(positions)
    return y, x, counts[y, x].argmax(axis=1)


def _compute_exponential_kernel(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return exp(-|a[i] - b[j]|) by a matrix product, which is many times as fast as `cdist`."""
    squares = a @ (-2 * b.T)
    squares += (a**2).sum(axis=1, keepdims=True)
    squares += (b**2).sum(axis=1)
    distances = np.sqrt(squares.clip(0, out=squares), out=squares)
    return np.exp(np.negative(distances, out=distances), out=distances)


def _count_block_labels(chip: TrainingChip, class_count: int) -> np.ndarray:
    """Return the number of labelled pixels (row, column, class) in each finest block."""
    return layout.to_grid(
        count_labels(chip.labels, class_count), chip.labels.shape[1] // BLOCK_SIDE
    )
