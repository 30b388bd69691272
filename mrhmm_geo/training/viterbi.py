"""Viterbi training of Li and Gray's model, as in section 3 of their paper (cited in the README).

Each iteration decodes the most probable states, with every block restricted to the states of its
label, and then re-estimates the Gaussians and the transitions as if those states were observed.
The states start as k-means clusters. After the last iteration the model is tempered, because
the features of adjacent blocks and levels are correlated; see `MeshLevel.apply_tempering`.

A block's label is a class index, or the number of classes for the paper's *mixed* class, which
exists above the finest level. Blocks without labelled pixels are treated as missing data.

The *mesh* is the 2-D Markov mesh, in which a state depends on the states above and to the left. To
keep the transition table small, those neighbours are represented by their *group*: the state
itself in a level with few states, and otherwise its class.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mrhmm_geo.features.config import EXTREMES, TEXTURES
from mrhmm_geo.features.kernels import layout
from mrhmm_geo.features.kernels.layout import pad_last_axis
from mrhmm_geo.features.pyramid import FeatureExtractor
from mrhmm_geo.hmm.gaussians import fit_gaussians, fit_whitening, split_along_principal_axis
from mrhmm_geo.hmm.kernels.gaussians import LOG_ZERO
from mrhmm_geo.hmm.paper import NO_STATE, MeshLevel, decode_joint_states, group_states
from mrhmm_geo.training.dataset import TaskContext, TrainingChip
from mrhmm_geo.training.kernels import count_labels
from mrhmm_geo.window import ALIGNMENT, BLOCK_SIDE, Window, get_block_side

MESH_ROUND_COUNT = 8
"""Rounds of message passing in the mesh. Each widens the context, and the halo, by one block."""

_TRAINING_ROUND_COUNT = 2
"""Rounds in training, where the labels supply the wider context. More add training time."""

_MESH_EXPONENT = 0.4
"""The exponent that tempers the coarsest level. Lower values give smoother maps, which omit more
small objects."""

_EXPONENT_RATIO = 0.3
"""Each finer level's exponent as a fraction of its parent level's. A level has four times the
blocks, so much higher values let the finest level overrule all others in joint decoding."""

_RARE_CLASS_FRACTION = 0.02
"""A class is rare below this fraction of an equal split of the target. More adds training time."""

_STATES_PER_CLASS = 4
"""The maximum number of states of a class, which is the paper's number."""

_ITERATION_COUNT = 8
"""Iterations of decoding and re-estimation. The training time is proportional to it."""

_K_MEANS_ITERATION_COUNT = 6
"""Iterations of k-means on the initial states. Each costs less than one of Viterbi training."""

_MIN_PURITY = 0.9
"""A block is mixed unless one class has this fraction of its labelled pixels. Higher values make
progressive decoding refine more blocks, which is more accurate and slower."""

_BLOCKS_PER_STATE = 25
"""A label gets one more state for this many blocks. Lower values risk overfitting."""

_GAUSSIAN_SAMPLE_SIZE = 60_000
"""Blocks from which a level's Gaussians are estimated, roughly. More cost time for little gain."""

_TARGET_PIXEL_COUNT = 400_000 * BLOCK_SIDE**2
"""Labelled pixels beyond which chips are added only for rare classes, to limit training time."""

_MAX_CROP_SIDE = 256
"""Chips that exceed the target are sampled in crops of up to this side, in pixels. Smaller crops
cover more chips, so that the model depends less on the seed, and have fewer neighbouring blocks."""

_BACK_OFF_COUNT = 8.0
"""A transition table of lower order counts as this many observations. Higher values smooth more."""


class LabelledBlocks(NamedTuple):
    """The labelled blocks of one level of one image."""

    is_labelled: np.ndarray
    """bool (row, column): the blocks with a labelled pixel. Their parents are labelled too."""
    vectors: np.ndarray
    """(labelled block, feature), in raster order."""
    pixel_counts: np.ndarray
    """(labelled block, class): the number of labelled pixels."""


def fit_mesh_levels(
    extractor: FeatureExtractor,
    chips: list[TrainingChip],
    class_count: int,
    level_count: int,
    context: TaskContext,
) -> tuple[MeshLevel, ...]:
    """Return the tempered levels of the paper's model, finest first."""
    levels = fit_untempered_levels(extractor, chips, class_count, level_count, context)
    return tuple(
        level.apply_tempering(_MESH_EXPONENT * _EXPONENT_RATIO ** (level_count - 1 - index))
        for index, level in enumerate(levels)
    )


def fit_untempered_levels(
    extractor: FeatureExtractor,
    chips: list[TrainingChip],
    class_count: int,
    level_count: int,
    context: TaskContext,
) -> list[MeshLevel]:
    """Run Viterbi training on each block's mean grey value, DCT energies and extremes."""
    band_count = extractor.scaling.band_count
    luminance_feature_count = len(TEXTURES) + len(EXTREMES)
    basis = np.zeros((extractor.feature_count, 1 + luminance_feature_count))
    basis[:band_count, 0] = 1 / band_count
    basis[band_count:, 1:] = np.eye(luminance_feature_count)
    images = [
        _extract_labelled_blocks(extractor, chip, class_count, level_count)
        for chip in sample_crops(chips, class_count, _TARGET_PIXEL_COUNT)
    ]
    return run_viterbi_training(
        images, _STATES_PER_CLASS, basis, _ITERATION_COUNT, _TRAINING_ROUND_COUNT, context
    )


def sample_crops(
    chips: list[TrainingChip], class_count: int, target_pixel_count: int
) -> list[TrainingChip]:
    """Select crops of the already shuffled `chips` until they have `target_pixel_count` labels.

    After that, select only crops with a class that is still rare. Chips that together have no more
    labelled pixels than the target are not cropped.
    """
    labelled_count = sum(chip.count_class_pixels(class_count).sum() for chip in chips)
    selected = []
    totals = np.zeros(class_count)
    for crop in _iter_crops(chips) if labelled_count > target_pixel_count else chips:
        pixel_counts = crop.count_class_pixels(class_count)
        is_rare = totals < _RARE_CLASS_FRACTION * target_pixel_count / class_count
        if pixel_counts[is_rare | (totals.sum() < target_pixel_count)].any():
            selected.append(crop)
            totals += pixel_counts
    return selected


def _iter_crops(chips: list[TrainingChip]) -> Iterator[TrainingChip]:
    """Split each chip evenly into crops, and yield them round-robin by chip."""
    ranked_windows = []
    for chip_index, chip in enumerate(chips):
        shape = chip.valid.shape
        height, width = (math.ceil(side / math.ceil(side / _MAX_CROP_SIDE)) for side in shape)
        windows = list(Window.from_shape(shape).iter_tiles(height, width))
        # The rotation makes consecutive chips start at different crops.
        ranked_windows += [
            ((index + chip_index) % len(windows), chip_index, window)
            for index, window in enumerate(windows)
        ]
    for _, chip_index, window in sorted(ranked_windows):
        yield chips[chip_index].crop(window)


def _extract_labelled_blocks(
    extractor: FeatureExtractor, chip: TrainingChip, class_count: int, level_count: int
) -> list[LabelledBlocks]:
    """Return the labelled blocks of each level of `chip`, finest first."""
    interior = chip.interior.snap(ALIGNMENT)
    chip = chip.pad()
    pyramid = chip.build_pyramid(extractor, level_count)
    blocked_counts = count_labels(chip.labels, class_count)
    levels = []
    for level in range(level_count):
        blocks = interior.to_cells(get_block_side(level)).slices
        counts = layout.to_grid(blocked_counts, pyramid.columns >> level)[blocks]
        is_labelled = counts.sum(axis=-1) > 0
        vectors = np.ascontiguousarray(
            pyramid.to_grid(level)[blocks][is_labelled, : extractor.feature_count]
        )
        levels.append(LabelledBlocks(is_labelled, vectors, counts[is_labelled].astype(np.uint16)))
        blocked_counts = 4 * layout.downsample_blocked(blocked_counts)
    return levels


def run_viterbi_training(
    images: Sequence[Sequence[LabelledBlocks]],
    max_states: int,
    basis: np.ndarray,
    iteration_count: int,
    round_count: int,
    context: TaskContext,
) -> list[MeshLevel]:
    """Train one `MeshLevel` for each level, finest first, from `images[image][level]`.

    Each label has up to `max_states` states, which model `vectors @ basis`. The mixed label has
    at most one for each class. The mesh is decoded with `round_count` rounds of messages.
    """
    trainers = [
        _LevelTrainer(list(level_images), max_states, basis, is_finest=index == 0)
        for index, level_images in enumerate(zip(*images, strict=True))
    ]
    image_indices = range(len(images))
    states = [[trainer.get_initial_states(n) for trainer in trainers] for n in image_indices]
    levels = _estimate_levels(trainers, states)
    for iteration in range(iteration_count):
        states = [_decode_image(levels, trainers, n, round_count) for n in image_indices]
        levels = _estimate_levels(trainers, states)
        context.report_progress((iteration + 1) / iteration_count)
    return levels


class _LevelTrainer:
    """The labelled blocks of one level in all images, and the states that belong to each label."""

    def __init__(
        self, images: list[LabelledBlocks], max_states: int, basis: np.ndarray, is_finest: bool
    ) -> None:
        self.images = images
        self.vectors = np.concatenate([image.vectors for image in images])
        self.pixel_counts = np.concatenate([image.pixel_counts for image in images])
        self.image_starts = np.cumsum([0, *(len(image.vectors) for image in images)])
        stride = len(self.vectors) // _GAUSSIAN_SAMPLE_SIZE + 1
        self.whitening = fit_whitening(self.vectors[::stride], basis)
        self.labels = _assign_block_labels(self.pixel_counts, is_finest)
        state_counts = choose_state_counts(np.bincount(self.labels), max_states)
        # With two classes, more mixed states were no more accurate, and the mesh's cost is cubic.
        class_count = self.pixel_counts.shape[1]
        state_counts[class_count:] = np.minimum(state_counts[class_count:], class_count)
        self.state_labels = np.repeat(np.arange(len(state_counts)), state_counts)
        self.initial_states = fit_initial_states(self.vectors @ basis, self.labels, state_counts)
        is_allowed = np.arange(len(state_counts) + 1)[:, None] == self.state_labels
        self.penalties = pad_last_axis(np.where(is_allowed, 0, LOG_ZERO))
        """(label, padded state): added to log-densities, this excludes other labels' states."""

    def get_image_slice(self, image_index: int) -> slice:
        """Return the rows of `vectors` and `labels` that belong to one image."""
        return slice(self.image_starts[image_index], self.image_starts[image_index + 1])

    def get_initial_states(self, image_index: int) -> np.ndarray:
        """Return the states (row, column) of one image before the first iteration."""
        is_labelled = self.images[image_index].is_labelled
        states = np.full(is_labelled.shape, NO_STATE)
        states[is_labelled] = self.initial_states[self.get_image_slice(image_index)]
        return states

    def estimate_level(
        self, grids: list, parent_grids: list | None, parent_state_count: int
    ) -> MeshLevel:
        """Estimate the level from each image's states (row, column) and those of their parents."""
        states = np.concatenate([grid[grid != NO_STATE] for grid in grids])
        state_count = len(self.state_labels)
        class_count = self.pixel_counts.shape[1]
        sample = _sample_by_state(states, _GAUSSIAN_SAMPLE_SIZE // state_count)
        gaussians = fit_gaussians(
            self.vectors[sample], states[sample], state_count, self.whitening, None
        )
        # Pixels by (state, class), with pseudo-counts that define the result for an unused state.
        # A mixed state's pseudo-count goes to class 0, which is negligible beside its pixels.
        counts = np.eye(class_count)[self.state_labels % class_count] + 0.01
        counts += np.transpose([np.bincount(states, n, state_count) for n in self.pixel_counts.T])
        composition = (counts / counts.sum(axis=1, keepdims=True)).astype(np.float32)
        is_mixed = self.state_labels >= class_count
        classes = np.where(is_mixed, counts.argmax(axis=1), self.state_labels)
        groups = group_states(classes)
        transitions, prior = _estimate_transitions(grids, parent_grids, groups, parent_state_count)
        return MeshLevel(gaussians, classes, is_mixed, composition, groups, transitions, prior)


def _assign_block_labels(pixel_counts: np.ndarray, is_finest: bool) -> np.ndarray:
    """Return each block's label from its `pixel_counts` (block, class)."""
    class_count = pixel_counts.shape[1]
    labels = pixel_counts.argmax(axis=1)
    if is_finest:
        # A class that is the majority of no block takes the blocks where it has the most pixels.
        for class_index in np.setdiff1d(np.flatnonzero(pixel_counts.any(axis=0)), labels):
            counts = pixel_counts[:, class_index]
            labels[counts == counts.max()] = class_index
        return labels
    is_mixed = pixel_counts.max(axis=1) < _MIN_PURITY * pixel_counts.sum(axis=1)
    return np.where(is_mixed, class_count, labels)


def choose_state_counts(block_counts: np.ndarray, max_states: int) -> np.ndarray:
    """Return each label's number of states: 0 without blocks, else from 1 to `max_states`."""
    return np.minimum(block_counts, np.minimum(1 + block_counts // _BLOCKS_PER_STATE, max_states))


def initialize_states(
    vectors: np.ndarray, labels: np.ndarray, state_counts: np.ndarray
) -> np.ndarray:
    """Assign each of `vectors` (n, feature) to one of its label's `state_counts[label]` states.

    States are numbered consecutively, in the order of the labels.
    """
    states = np.empty(len(labels), np.int64)
    for label in np.unique(labels):
        members = labels == label
        offsets = split_along_principal_axis(vectors[members], state_counts[label])
        states[members] = offsets + state_counts[:label].sum()
    return states


def fit_initial_states(
    vectors: np.ndarray, labels: np.ndarray, state_counts: np.ndarray
) -> np.ndarray:
    """Return the states of `initialize_states`, refined by k-means within each label.

    Viterbi training is slow to leave the equally large slices that `initialize_states` gives.
    """
    states = initialize_states(vectors, labels, state_counts)
    for label in np.unique(labels):
        is_member = labels == label
        members = vectors[is_member]
        member_states = states[is_member]
        for _ in range(_K_MEANS_ITERATION_COUNT):
            used_states = np.flatnonzero(np.bincount(member_states))
            means = np.array([members[member_states == s].mean(axis=0) for s in used_states])
            distances = (means**2).sum(axis=1) - 2 * members @ means.T  # up to a term of the row
            member_states = used_states[distances.argmin(axis=1)]
        states[is_member] = member_states
    return states


def _sample_by_state(states: np.ndarray, max_per_state: int) -> np.ndarray:
    """Return evenly spaced indices into `states`, with up to about `max_per_state` for each."""
    strides = np.bincount(states) // max_per_state + 1
    return np.flatnonzero(np.arange(len(states)) % strides[states] == 0)


def _estimate_levels(
    trainers: list[_LevelTrainer], states: list[list[np.ndarray]]
) -> list[MeshLevel]:
    """Estimate every level from the decoded `states[image][level]`."""
    grids = [list(level_grids) for level_grids in zip(*states, strict=True)]
    # The coarsest level has no parents, and so a single transition table.
    parent_grids = [*grids[1:], None]
    parent_state_counts = [*(len(trainer.state_labels) for trainer in trainers[1:]), 1]
    return [
        trainer.estimate_level(grids[index], parent_grids[index], parent_state_counts[index])
        for index, trainer in enumerate(trainers)
    ]


def _decode_image(
    levels: list[MeshLevel], trainers: list[_LevelTrainer], image_index: int, round_count: int
) -> list[np.ndarray]:
    """Return the most probable states of one image at each level that agree with its labels."""

    def score_blocks(level: int, positions: np.ndarray) -> np.ndarray:
        trainer = trainers[level]
        blocks = trainer.images[image_index]
        scores = levels[level].gaussians.score(blocks.vectors)
        scores += trainer.penalties[trainer.labels[trainer.get_image_slice(image_index)]]
        vector_indices = np.cumsum(blocks.is_labelled).reshape(blocks.is_labelled.shape) - 1
        return scores[vector_indices[*positions.T]]

    masks = [trainer.images[image_index].is_labelled for trainer in trainers]
    return decode_joint_states(levels, masks, score_blocks, round_count)


def _estimate_transitions(
    grids: Sequence[np.ndarray],
    parent_grids: Sequence[np.ndarray] | None,
    groups: np.ndarray,
    parent_state_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return `MeshLevel.transitions` and `MeshLevel.prior`. See `count_transitions`."""
    counts = count_transitions(grids, parent_grids, groups, parent_state_count)
    transitions, prior = _smooth_transitions(counts)
    if parent_grids is None:
        # Few blocks of a mesh lack both neighbours, too few to estimate this row from.
        transitions[:, -1, -1] = prior
    return transitions, prior


def count_transitions(
    grids: Sequence[np.ndarray],
    parent_grids: Sequence[np.ndarray] | None,
    groups: np.ndarray,
    parent_state_count: int,
) -> np.ndarray:
    """Count the transitions (parent's state, group above, group to the left, state) in `grids`.

    Each grid holds one image's states (row, column), and `groups` (state,) gives each state's
    group. Without `parent_grids`, a grid is one mesh. With them, only siblings are neighbours.
    """
    no_neighbour = groups.max() + 1
    shape = parent_state_count, no_neighbour + 1, no_neighbour + 1, len(groups)
    flat_indices = []
    for index, states in enumerate(grids):
        block_groups = np.append(groups, no_neighbour)[states]  # `NO_STATE` is the index -1
        bordered = np.pad(block_groups, ((1, 0), (1, 0)), constant_values=no_neighbour)
        above = bordered[:-1, 1:].copy()
        left = bordered[1:, :-1].copy()
        parents = np.zeros_like(states)
        if parent_grids is not None:
            above[::2] = no_neighbour
            left[:, ::2] = no_neighbour
            parents = parent_grids[index].repeat(2, axis=0).repeat(2, axis=1)
        is_decoded = (states != NO_STATE) & (parents != NO_STATE)
        indices = [array[is_decoded] for array in (parents, above, left, states)]
        flat_indices.append(np.ravel_multi_index(indices, shape))
    return np.bincount(np.concatenate(flat_indices), minlength=np.prod(shape)).reshape(shape)


def _smooth_transitions(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return P(l | p, m, n) and P(l | p) from `counts` (p, m, n, l), with back-off smoothing.

    p is the parent's state, m and n are the groups above and to the left, and l is the state.
    P(l | p, m, n) backs off to P(l | p, m) P(l | p, n) / P(l | p). Those back off to P(l | p),
    that to P(l), and that to the uniform distribution.
    """

    def estimate_conditional(summed_axes: tuple, fallback: np.ndarray | float) -> np.ndarray:
        weights = counts.sum(axis=summed_axes, keepdims=True) + _BACK_OFF_COUNT * fallback
        return weights / weights.sum(axis=-1, keepdims=True)

    marginal = estimate_conditional((0, 1, 2), 1 / counts.shape[-1])
    prior = estimate_conditional((1, 2), marginal)
    pairwise = estimate_conditional((2,), prior) * estimate_conditional((1,), prior) / prior
    transitions = estimate_conditional((), pairwise / pairwise.sum(axis=-1, keepdims=True))
    return np.maximum(transitions, 1e-12).astype(np.float32), prior[:, 0, 0].astype(np.float32)
