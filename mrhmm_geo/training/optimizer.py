"""Gradient descent for the block levels of the default model.

All block levels are trained together, by backpropagation through the decoder. The loss is the
cross-entropy between the labels and the class probabilities of every level. The forward pass runs
the kernels of inference, and the backward pass those of `training/kernels.py`.

The optimizer's *parameters* are a flat list with five arrays for each level, finest first, in the
order of `LevelGradients`. They equal the fields of `Level`, except that the two probability tables,
the prior and the composition, are stored as logits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from mrhmm_geo.features.kernels import layout
from mrhmm_geo.features.pyramid import FeatureExtractor
from mrhmm_geo.hmm.gaussians import (
    Gaussians,
    fit_whitening,
    select_varying_features,
)
from mrhmm_geo.hmm.inference import DIRECTIONS, Level, allocate_beliefs, run_upward_pass
from mrhmm_geo.hmm.kernels.beliefs import NO_LEVEL, multiply_by_table, to_table, update_beliefs
from mrhmm_geo.training.adam import Adam
from mrhmm_geo.training.augmentation import AugmentedBatches
from mrhmm_geo.training.dataset import TaskContext, TrainingSettings
from mrhmm_geo.training.kernels import (
    accumulate_outer_products,
    backward_child_means,
    backward_gaussians,
    backward_parent_messages,
    backward_table_product,
    backward_update,
    count_labels,
)
from mrhmm_geo.window import BLOCK_SIDE

LOSS_EPSILON = 1e-5
"""Added to a class probability before its logarithm, which bounds the gradient of a wrong label."""

LEARNING_RATE = 0.012
"""The peak learning rate. Higher values converge sooner and less precisely."""

WEIGHT_DECAY = 0.01
"""AdamW's decoupled weight decay. Higher values trade training accuracy for generalization."""

_RATE_MULTIPLIERS = (1, 3, 3, 3, 2)
"""Factors on the learning rate, in the order of `LevelGradients`. Tables learn fastest."""

_PRECISION_RANK = 2
"""Rank of a state's precision above the shared part. Each further rank costs inference time."""

COARSE_LOSS_WEIGHT = 0.4
"""The weight of each coarser level in the loss, relative to the finest. Progressive decoding stops
at coarse levels, so higher values trade accuracy at full depth for accuracy at low effort."""

_MIN_TABLE_PROBABILITY = 1e-9
"""Added to a table of probabilities before its logarithm, so that its logits are finite."""

_WHITENING_BATCH_COUNT = 12
"""Batches from which the whitening is estimated before the first step."""

_MONITORED_BATCH_COUNT = 4
_MONITOR_INTERVAL = 100
"""The loss is measured on this many fixed batches, at this interval of steps."""

_SETTLED_LOSS = 0.1
_SETTLED_GAIN = 0.004
"""The loss has settled if it is below the first value, in nats per pixel, and fell by less than the
second over two intervals. A higher loss falls too slowly and noisily for such a test."""

_ANNEALING_FRACTION = 0.3
"""The steps in which the learning rate then falls to zero, relative to those already taken."""


class LevelGradients(NamedTuple):
    """The gradients of the loss with respect to the fields of a `Level`, in the same shapes."""

    gaussians: np.ndarray
    """With respect to `Gaussians.weights`."""
    children: np.ndarray
    prior: np.ndarray
    neighbours: np.ndarray
    composition: np.ndarray


class _Activations(NamedTuple):
    """The blocked arrays of one level that the forward pass saves for the backward pass."""

    parent_messages: np.ndarray
    """sum_p q(p) P(l | p) over the parents' blocks, or `NO_LEVEL` at the coarsest level."""
    beliefs: list[np.ndarray]
    """The upward beliefs, and then the beliefs after each round of messages."""


class Batch(NamedTuple):
    """The input of one step. Each list has one blocked array for each level, finest first."""

    vectors: list[np.ndarray]
    """The blocks' feature vectors, followed by their validity."""
    targets: list[np.ndarray]
    """The weight of each block and class in the loss."""


class LevelOptimizer:
    """Gradient descent on the block levels, for `settings.step_count` steps."""

    def __init__(
        self,
        initial: Sequence[np.ndarray],
        whitenings: Sequence[np.ndarray],
        settings: TrainingSettings,
        learning_rate: float,
        weight_decay: float,
    ) -> None:
        rate_multipliers = _RATE_MULTIPLIERS * len(whitenings)
        self.adam = Adam(
            initial, rate_multipliers, settings.step_count, learning_rate, weight_decay
        )
        self._whitenings = whitenings
        self._use_neighbours = settings.use_neighbours

    def take_step(self, first_batch: Batch, *other_batches: Batch) -> None:
        """Update the parameters with the gradient of the summed loss of the batches."""
        levels = build_levels(self.adam.parameters, self._whitenings)
        gradients = compute_gradients(levels, *first_batch)
        for batch in other_batches:
            for totals, terms in zip(gradients, compute_gradients(levels, *batch), strict=True):
                for total, term in zip(totals, terms, strict=True):
                    total += term
        if not self._use_neighbours:
            for level_gradients in gradients:
                level_gradients.neighbours[:, 1:] = 0
        self.adam.apply_gradients(to_parameter_gradients(levels, gradients))

    def get_levels(self) -> tuple[Level, ...]:
        """Return a copy of the current levels, finest first."""
        return build_levels([array.copy() for array in self.adam.parameters], self._whitenings)


def fit_levels(
    extractor: FeatureExtractor,
    batches: AugmentedBatches,
    settings: TrainingSettings,
    rng: np.random.Generator,
    context: TaskContext,
) -> tuple[Level, ...]:
    """Minimize the loss with one Adam step for each of `batches`. Return levels, finest first.

    Unless the step count is exact, the descent ends early once the loss has settled.
    """
    level_count = settings.level_count
    class_count = len(batches.class_pixel_counts)

    def prepare_batch(step: int) -> Batch:
        chip = batches[step]
        counts = count_labels(chip.labels, class_count)
        if settings.balance_classes:
            counts /= np.maximum(counts.sum(axis=(0, 1, 3)), 1)[:, None]
        counts /= counts.sum()
        vectors = chip.build_pyramid(extractor, level_count).vectors
        return Batch(vectors, build_targets(counts, level_count))

    sample_count = min(_WHITENING_BATCH_COUNT, settings.step_count)
    sample = [prepare_batch(step) for step in range(sample_count)]
    whitenings = [
        _fit_level_whitening(np.concatenate(level))
        for level in zip(*(batch.vectors for batch in sample), strict=True)
    ]
    initial = _initialize_parameters(whitenings, batches.class_pixel_counts, settings, rng)
    optimizer = LevelOptimizer(initial, whitenings, settings, LEARNING_RATE, WEIGHT_DECAY)
    losses = []
    for step, batch in enumerate(context.map_with_prefetch(prepare_batch, settings.step_count)):
        if step and step % _MONITOR_INTERVAL == 0 and not settings.is_step_count_exact:
            losses.append(_compute_loss(optimizer.get_levels(), sample[:_MONITORED_BATCH_COUNT]))
            if has_settled(losses):
                optimizer.adam.shorten_schedule(round(_ANNEALING_FRACTION * step))
        optimizer.take_step(batch)
        if optimizer.adam.is_finished:
            break
    return optimizer.get_levels()


def has_settled(losses: Sequence[float]) -> bool:
    """Return whether the last two of `losses` are small, and hardly below the others."""
    previous, recent = losses[:-2], losses[-2:]
    is_small = max(recent) < _SETTLED_LOSS
    return bool(previous) and is_small and min(previous) - min(recent) < _SETTLED_GAIN


def _compute_loss(levels: Sequence[Level], batches: Sequence[Batch]) -> float:
    """Return the finest level's cross-entropy, as the mean over the `batches`."""
    total = 0.0
    for vectors, targets in batches:
        probabilities = compute_class_probabilities(levels, vectors)[0]
        total -= float(np.vdot(targets[0], np.log(probabilities + LOSS_EPSILON)))
    return total / len(batches)


def build_targets(finest_targets: np.ndarray, level_count: int) -> list[np.ndarray]:
    """Return `Batch.targets`, from the blocked (class) label weights of the finest level."""
    targets = [finest_targets]
    for index in range(1, level_count):
        targets.append(layout.downsample_blocked(targets[-1]))
        # The factor 4 turns the children's mean into their sum. Coarser levels keep the weight.
        targets[-1] *= 4 * (COARSE_LOSS_WEIGHT if index == 1 else 1)
    return targets


def compute_class_probabilities(
    levels: Sequence[Level], vectors: list[np.ndarray]
) -> list[np.ndarray]:
    """Return the blocked class probabilities that enter the loss, for each level, finest first."""
    class_count = levels[0].composition.shape[1]
    return [
        multiply_by_table(activations.beliefs[-1], level.tables.composition, class_count)
        for level, activations in zip(levels, _run_forward_pass(levels, vectors), strict=True)
    ]


def to_parameters(levels: Sequence[Level]) -> list[np.ndarray]:
    """Return the optimizer's parameters from which `build_levels` builds `levels`."""
    parameters = []
    for level in levels:
        prior_logits = np.log(level.prior + _MIN_TABLE_PROBABILITY)
        composition_logits = np.log(level.composition + _MIN_TABLE_PROBABILITY)
        weights = level.gaussians.weights
        parameters += [weights, level.children, prior_logits, level.neighbours, composition_logits]
    return parameters


def build_levels(
    parameters: Sequence[np.ndarray], whitenings: Sequence[np.ndarray]
) -> tuple[Level, ...]:
    """Build the levels from the optimizer's `parameters` and each level's fixed whitening."""
    array_count = len(LevelGradients._fields)
    levels = []
    for index, whitening in enumerate(whitenings):
        arrays = parameters[array_count * index : array_count * (index + 1)]
        weights, children, prior_logits, neighbours, composition_logits = arrays
        tables = children, softmax(prior_logits, 1), neighbours, softmax(composition_logits, 1)
        levels.append(Level(Gaussians(whitening, weights, 1.0), *tables))
    return tuple(levels)


def to_parameter_gradients(
    levels: Sequence[Level], gradients: Sequence[LevelGradients]
) -> list[np.ndarray]:
    """Backpropagate `gradients` through `build_levels`. Return one array for each parameter."""

    def backward_softmax(output: np.ndarray, grad_output: np.ndarray) -> np.ndarray:
        return output * (grad_output - (grad_output * output).sum(axis=1, keepdims=True))

    arrays: list[np.ndarray] = []
    for level, level_gradients in zip(levels, gradients, strict=True):
        arrays += level_gradients._replace(
            prior=backward_softmax(level.prior, level_gradients.prior),
            composition=backward_softmax(level.composition, level_gradients.composition),
        )
    return arrays


def compute_gradients(
    levels: Sequence[Level], vectors: list[np.ndarray], targets: list[np.ndarray]
) -> list[LevelGradients]:
    """Differentiate -sum(targets * log(q @ composition + LOSS_EPSILON)), summed over the levels.

    For each level, finest first, `vectors` is blocked (feature + 1) and `targets` is blocked
    (class). q is the level's final beliefs, with every block refined.
    """
    activations = _run_forward_pass(levels, vectors)

    # Reverse the downward pass, which ended at the finest level.
    downward_gradients = []
    grad_upward_logits = []
    grad_messages = NO_LEVEL  # of the messages that this level sent to the finer one
    for index, level in enumerate(levels):
        parent_messages, beliefs = activations[index]
        grad_logits, grad_composition = _backward_loss(level, beliefs[-1], targets[index])
        if index:
            transposed = to_table(levels[index - 1].prior.T)
            backward_table_product(beliefs[-1], grad_messages, transposed, grad_logits)
        grad_prior = np.empty_like(level.prior)  # it has no rows at the coarsest level
        grad_neighbours = np.empty_like(level.neighbours)
        for n in reversed(range(len(level.neighbours))):
            if n == 0 and len(parent_messages):  # the parents take part in the first round only
                grad_messages = backward_parent_messages(parent_messages, grad_logits)
                parent_beliefs = activations[index + 1].beliefs[-1]
                grad_prior = accumulate_outer_products(parent_beliefs, grad_messages)
            transposed = to_table(level.neighbours[n].swapaxes(1, 2).reshape(-1, level.state_count))
            grad_logits, grad_table = backward_update(beliefs[n], grad_logits, transposed)
            grad_neighbours[n] = grad_table.reshape(
                level.state_count, -1, level.state_count
            ).swapaxes(0, 1)
        grad_upward_logits.append(grad_logits)
        downward_gradients.append((grad_prior, grad_neighbours, grad_composition))

    # Reverse the upward pass, which ended at the coarsest level.
    gradients: list[LevelGradients] = []
    for index, level in reversed(list(enumerate(levels))):
        grad_logits = grad_upward_logits[index]
        grad_children = np.empty_like(level.children)  # it has no rows at the finest level
        if index:
            child_beliefs = activations[index - 1].beliefs[0]
            grad_children[:] = accumulate_outer_products(
                layout.downsample_blocked(child_beliefs), grad_logits
            )
            grad_means = multiply_by_table(
                grad_logits, to_table(level.children.T), len(level.children)
            )
            backward_child_means(child_beliefs, grad_means, grad_upward_logits[index - 1])
        grad_weights = _backward_log_densities(level, vectors[index], grad_logits)
        gradients.insert(0, LevelGradients(grad_weights, grad_children, *downward_gradients[index]))
    return gradients


def _run_forward_pass(levels: Sequence[Level], vectors: list[np.ndarray]) -> list[_Activations]:
    """Decode every block of every level, and return the activations, finest first."""
    rows, run_count, _, lanes = vectors[0].shape
    pixel_shape = rows * BLOCK_SIDE, run_count * lanes * BLOCK_SIDE
    upward = run_upward_pass(levels, vectors, allocate_beliefs(levels, pixel_shape))
    activations: list[_Activations] = []
    for level, upward_beliefs in zip(levels[::-1], upward[::-1], strict=True):
        parent_messages = NO_LEVEL
        if activations:
            parent_messages = multiply_by_table(
                activations[0].beliefs[-1], level.tables.prior, level.state_count
            )
        beliefs = [upward_beliefs]
        for n, table in enumerate(level.tables.neighbours):
            beliefs.append(update_beliefs(beliefs[-1], NO_LEVEL if n else parent_messages, table))
        activations.insert(0, _Activations(parent_messages, beliefs))
    return activations


def _backward_loss(
    level: Level, beliefs: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradients of one level's loss: for the final logits, and for the composition."""
    probabilities = multiply_by_table(beliefs, level.tables.composition, targets.shape[2])
    # This computes -targets / (probabilities + LOSS_EPSILON) in place.
    denominator = np.subtract(-LOSS_EPSILON, probabilities, out=probabilities)
    grad_probabilities = np.divide(targets, denominator, out=denominator)
    grad_logits = layout.allocate_like(beliefs, level.state_count)
    grad_logits.view(np.uint8).fill(0)  # filling bytes is a memset, which is faster
    backward_table_product(beliefs, grad_probabilities, to_table(level.composition.T), grad_logits)
    return grad_logits, accumulate_outer_products(beliefs, grad_probabilities)


def _backward_log_densities(
    level: Level, vectors: np.ndarray, grad_output: np.ndarray
) -> np.ndarray:
    """Return the gradient of `level.gaussians.weights`, from that of the log-densities."""
    gaussians = level.gaussians
    grad_folded = backward_gaussians(
        vectors, level.tables.gaussians, gaussians.term_count, grad_output
    )
    grad_weights = np.vstack([gaussians.whitening.T @ grad_folded, grad_folded[-1]])
    return grad_weights.reshape(gaussians.weights.shape)


def _fit_level_whitening(vectors: np.ndarray) -> np.ndarray:
    """Fit the whitening to the valid blocks of `vectors`, which is blocked (feature + 1)."""
    blocks = vectors.swapaxes(2, 3)
    valid_vectors = blocks[blocks[..., -1] > 0, :-1]
    return fit_whitening(valid_vectors, select_varying_features(valid_vectors), epsilon=0.003)


def _initialize_parameters(
    whitenings: list[np.ndarray],
    class_pixel_counts: np.ndarray,
    settings: TrainingSettings,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Return small random parameters. Each state's composition starts out favouring one class.

    The classes are assigned to the states round-robin, starting with the most frequent.
    """

    def draw_uniform(limit: float, *shape: int) -> np.ndarray:
        return rng.uniform(-limit, limit, shape)

    class_count = len(class_pixel_counts)
    classes_by_frequency = np.argsort(-class_pixel_counts, kind="stable")
    state_counts = [
        max(count, class_count + 4) for count in settings.state_counts[: len(whitenings)]
    ]
    state_counts = [0, *state_counts, 0]  # for the missing levels at both ends
    direction_mask = np.array([True, settings.use_neighbours, settings.use_neighbours])[
        :, None, None
    ]
    parameters = []
    for index, whitening in enumerate(whitenings):
        child_states, states, parent_states = state_counts[index : index + 3]
        dimension = whitening.shape[1]
        round_count = 1 if parent_states else 2
        parameters += [
            draw_uniform(0.8 / dimension**0.5, dimension + 1, _PRECISION_RANK + 1, states),
            draw_uniform(0.2, child_states, states),
            draw_uniform(0.2, parent_states, states),
            draw_uniform(0.05, round_count, len(DIRECTIONS), states, states) * direction_mask,
            (0.7 + np.log(class_count))
            * np.eye(class_count)[np.resize(classes_by_frequency, states)],
        ]
    return parameters
