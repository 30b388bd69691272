"""The model of Li and Gray's paper, and its two maximum a posteriori decoders.

Where to find the paper's definitions:

- b_s(x), the Gaussian density of state s (section 2): `MeshLevel.gaussians`.
- a_{m,n,l}(s), the probability of state l given the states m above, n to the left and s of the
  parent (section 2): `MeshLevel.transitions`.
- D(k, l), the children of a block (section 2): `_list_children`.
- The factorization of P(s, x) over resolutions and parents (section 2): `reference.py`.
- The joint search over all resolutions (section 3): `decode_joint_states`.
- The fast algorithm, which refines only `mixed` blocks (section 3): `decode_progressive_states`.
- Viterbi training (section 3): `training/viterbi.py`.

`MeshLevel.apply_tempering` is not in the paper. It scales the terms of log P(s, x).

The paper counts resolutions from the coarsest, r = 1. Here level 0 is the finest.

Below the coarsest level the model is a tree of 2 x 2 families, so one upward and one downward pass
are exact, except that a beam search tries only each child's most likely states.

The coarsest level is a 2-D Markov mesh, in which exact inference costs states ** width. Loopy
belief propagation replaces it: in each round, every block receives messages from the three
transitions that it takes part in. After n rounds a belief depends only on the blocks within n
steps, so a halo of n blocks removes all seams. On a single row or column the result is exact once
the rounds cover its length.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mrhmm_geo.features.kernels.layout import from_grid, gather_blocks, pad_last_axis, round_up
from mrhmm_geo.hmm.classifier import (
    MAX_ROUND_COUNT,
    Classifier,
    DecodedStrip,
    TileInput,
    check_array,
    check_gaussians,
    check_probabilities,
)
from mrhmm_geo.hmm.gaussians import Gaussians
from mrhmm_geo.hmm.kernels.paper import (
    MIN_MESSAGE,
    NO_STATE,
    add_best_family_scores,
    decode_children,
    select_beams,
    send_factor_messages,
    send_variable_messages,
)
from mrhmm_geo.window import Window

_MAX_UNGROUPED_STATE_COUNT = 12
"""A level with more states groups them by class, which trades detail for smaller tables."""

_MAX_GROUP_COUNT = 16
"""Classes beyond this number share groups, since a transition table grows with its square."""

_BEAM_WIDTH = 6
"""The states tried for each child block. A wider beam is slower and closer to exact."""

_LABEL_SMOOTHING = 0.1
"""The probability that is spread evenly over all classes, since decoding gives a single state."""

_SCORE_BATCH_SIZE = 8192
"""Blocks whose vectors are gathered at once. It trades memory for call overhead."""

Scorer = Callable[[int, np.ndarray], np.ndarray]
"""Maps a level index and block coordinates (n, 2) to log b_s(x), with shape (n, padded states)."""


@dataclass(frozen=True, eq=False)
class MeshLevel:
    """The parameters of one resolution of the paper's model."""

    gaussians: Gaussians
    """The emission density of each state, the paper's b_s(x), or its power if tempered."""
    classes: np.ndarray
    """(state,): the class of each state. For a `mixed` state, its most frequent class."""
    mixed: np.ndarray
    """(state,): whether the state belongs to the paper's `mixed` class."""
    composition: np.ndarray
    """(state, class): the fraction of each class among the pixels of the state's blocks."""
    groups: np.ndarray
    """(state,): the index under which a state conditions its neighbours' transitions."""
    transitions: np.ndarray
    """(parent state, group above, group to the left, state): the paper's a_{m,n,l}(s).

    The last group means "no neighbour". The coarsest level has one parent state, and its table is
    that of the mesh. In the other levels, only siblings are neighbours. In a tempered level, the
    values are weights of at most 1, whose sum over the states is at least 1.
    """
    prior: np.ndarray
    """(parent state, state): the transitions, marginalized over the neighbours."""

    @property
    def state_count(self) -> int:
        """The number of states."""
        return len(self.classes)

    def apply_tempering(self, exponent: float) -> MeshLevel:
        """Return the level with its evidence discounted by an `exponent` from 0 to 1.

        The model assumes that features are independent given the states. They are correlated, so
        their product overrules the context. With c as the label (a class, or `mixed`) of state l,
        a block's factor P(c | m, n, p) * P(l | c, m, n, p) * b_l(x) becomes

            P(c | m, n, p) * (P(l | c, m, n, p) * b_l(x)) ** exponent

        Tempering b_l(x) alone, or normalizing the result, would favour the class whose sequence of
        states is the most predictable, whatever the features.
        """
        labels = np.where(self.mixed, -1, self.classes)
        label_probabilities = self.transitions @ (labels[:, None] == labels).astype(np.float32)
        weights = label_probabilities ** (1 - exponent) * self.transitions**exponent
        return replace(
            self, gaussians=self.gaussians.raise_to_power(exponent), transitions=weights.clip(max=1)
        )

    @cached_property
    def log_transitions(self) -> np.ndarray:
        """The logarithms as (above, left, state, padded parent state), for the kernels.

        An extra last state stands for an empty block.
        """
        table = np.log(self.transitions).transpose(1, 2, 3, 0)
        return pad_last_axis(np.pad(table, ((0, 0), (0, 0), (0, 1), (0, 0))))


@dataclass(frozen=True, eq=False, kw_only=True)
class PaperClassifier(Classifier):
    """The paper's multiresolution 2-D HMM, which assigns a single state to each block."""

    round_count: int
    """The rounds of belief propagation in the mesh of the coarsest level."""

    preset = "paper"
    interpolates_blocks = False

    def decode_blocks(
        self, tile: TileInput, interior: Window, decoder: str, thresholds: Sequence[float]
    ) -> Iterator[DecodedStrip]:
        """Yield one strip. Each block gets the class of the finest state decoded over it."""
        levels = self.levels
        pyramid = tile.build_pyramid(self, 0, len(tile.valid))
        valid_masks = [pyramid.get_valid_mask(level_index) for level_index in range(len(levels))]

        def score_blocks(level_index: int, blocks: np.ndarray) -> np.ndarray:
            gaussians = levels[level_index].gaussians
            vectors = pyramid.vectors[level_index]
            batches = np.array_split(blocks, len(blocks) // _SCORE_BATCH_SIZE + 1)
            return np.concatenate(
                [gaussians.score(gather_blocks(vectors, *batch.T)) for batch in batches]
            )

        decode_states = decode_joint_states if decoder == "joint" else decode_progressive_states
        states = decode_states(levels, valid_masks, score_blocks, self.round_count)
        refined_masks = [level_states != NO_STATE for level_states in states]
        classes = levels[-1].classes[states[-1]].astype(np.uint8)
        for index in reversed(range(len(levels) - 1)):
            classes = classes.repeat(2, axis=1).repeat(2, axis=0)
            is_refined = refined_masks[index]
            classes[is_refined] = levels[index].classes[states[index][is_refined]]

        # The table has the probabilities for each class, and a last row of zeros for empty blocks.
        class_count = self.class_count
        one_hot = np.eye(class_count + 1, class_count, dtype=np.float32)
        table = one_hot * (1 - _LABEL_SMOOTHING) + _LABEL_SMOOTHING / class_count
        table[class_count] = 0
        rows = np.where(valid_masks[0], classes, class_count)
        yield DecodedStrip(0, interior, from_grid(table.take(rows, axis=0)), refined_masks)

    def _get_context_radius(self, level: MeshLevel) -> int:
        return self.round_count + 1  # one block for each round, and the outermost are left out

    def _check_levels(self) -> None:
        check_array("round_count", self.round_count, (), "i", 0, MAX_ROUND_COUNT)
        parent_counts = [*(level.gaussians.state_count for level in self.levels[1:]), 1]
        for level, parent_count in zip(self.levels, parent_counts, strict=True):
            check_gaussians(level.gaussians, self.extractor.feature_count)
            check_mesh_level(level, parent_count)


def check_mesh_level(level: MeshLevel, parent_state_count: int) -> None:
    """Raise a ValueError if a table of `level` has a wrong shape or value."""
    state_count = level.gaussians.state_count
    class_count = level.composition.shape[1]
    check_array("classes", level.classes, (state_count,), "i", 0, class_count - 1)
    check_array("mixed", level.mixed, (state_count,), "b")
    check_array("groups", level.groups, (state_count,), "i", 0, state_count - 1)
    check_probabilities("prior", level.prior, (parent_state_count, state_count))
    group_count = level.groups.max() + 2  # including "no neighbour"
    shape = parent_state_count, group_count, group_count, state_count
    check_array("transitions", level.transitions, shape, "f", 0, 1)
    if (min_sum := level.transitions.sum(axis=-1).min()) < 1 - 1e-3:
        raise ValueError(f"transitions has the sum {min_sum:g}; expected at least 1.")
    if not level.transitions.all():
        raise ValueError("transitions has the value 0; expected positive probabilities.")


def group_states(classes: np.ndarray) -> np.ndarray:
    """Return `MeshLevel.groups` for states of these `classes`: one per state, or one per class."""
    if len(classes) <= _MAX_UNGROUPED_STATE_COUNT:
        return np.arange(len(classes))
    return np.unique(classes % _MAX_GROUP_COUNT, return_inverse=True)[1]


def compute_mesh_beliefs(
    scores: np.ndarray,
    valid_mask: np.ndarray,
    transitions: np.ndarray,
    groups: np.ndarray,
    round_count: int,
    max_product: bool,
) -> np.ndarray:
    """Run loopy belief propagation in the mesh, and return beliefs (rows, columns, state).

    `scores` is log b_s(x) as (rows, columns, padded states), and `transitions` is a_{m,n,l} as
    (group above, group to the left, state). The beliefs are marginals or, with `max_product`, the
    relative probability of the best assignment that contains each state.
    """
    row_count, column_count = valid_mask.shape
    group_count = len(transitions)
    state_count = len(groups)
    interior = np.s_[..., 1 : row_count + 1, 1 : column_count + 1]

    def create_array(channel_count: int, value: float) -> np.ndarray:
        return np.full(
            (channel_count, row_count + 2, round_up(column_count) + 2), value, np.float32
        )

    is_valid = create_array(1, 0)[0]
    is_valid[interior] = valid_mask
    likelihoods = create_array(state_count, -1e9)
    likelihoods[interior] = scores[..., :state_count].transpose(2, 0, 1)
    likelihoods -= likelihoods.max(axis=0)
    np.exp(np.maximum(likelihoods, np.log(MIN_MESSAGE), out=likelihoods), out=likelihoods)
    likelihoods *= is_valid

    # Each block's transition is a factor of three variables: the block and its two neighbours.
    factor_messages = (
        create_array(state_count, 0),
        create_array(group_count, 1),
        create_array(group_count, 1),
    )
    variable_messages = (
        create_array(state_count, 1),
        create_array(group_count, 0),
        create_array(group_count, 0),
    )
    factor_messages[0][:] = transitions[-1, -1, :, None, None]
    variable_messages[1][-1] = variable_messages[2][-1] = 1 - is_valid
    for _ in range(round_count):
        send_variable_messages(
            likelihoods, is_valid, groups, max_product, *factor_messages, *variable_messages
        )
        send_factor_messages(transitions, max_product, *variable_messages, *factor_messages)
    send_variable_messages(
        likelihoods, is_valid, groups, max_product, *factor_messages, *variable_messages
    )
    beliefs = variable_messages[0][interior] * factor_messages[0][interior]
    return (beliefs / np.maximum(beliefs.sum(axis=0), 1e-37)).transpose(1, 2, 0)


def decode_joint_states(
    levels: Sequence[MeshLevel],
    valid_masks: Sequence[np.ndarray],
    score_blocks: Scorer,
    round_count: int,
    beam_width: int = _BEAM_WIDTH,
) -> list[np.ndarray]:
    """Return the jointly most probable states (rows, columns) of all levels, finest first.

    `valid_masks` selects each level's blocks that have data. The others get the state `NO_STATE`.
    """
    coarsest = len(levels) - 1
    blocks = [_list_blocks(valid_masks[coarsest])]
    for _ in range(coarsest):
        blocks.insert(0, _list_children(blocks[0]))
    scores = score_blocks(0, blocks[0])
    beams = []
    for index, level in enumerate(levels[:coarsest]):
        beam = _select_beam(level, scores, valid_masks[index][*blocks[index].T], beam_width)
        beams.append(beam)
        scores = score_blocks(index + 1, blocks[index + 1])
        add_best_family_scores(*beam, level.log_transitions, scores)
    states = [_decode_mesh(levels[coarsest], scores, valid_masks[coarsest], round_count)]
    for index in reversed(range(coarsest)):
        parents = blocks[index + 1]
        states.insert(0, _decode_children(levels[index], beams[index], states[0], parents))
    return states


def decode_progressive_states(
    levels: Sequence[MeshLevel],
    valid_masks: Sequence[np.ndarray],
    score_blocks: Scorer,
    round_count: int,
) -> list[np.ndarray]:
    """Return the states (rows, columns) of the paper's fast algorithm, finest level first.

    Only the children of `mixed` blocks are decoded. All others get the state `NO_STATE`.
    """
    coarsest = len(levels) - 1
    scores = score_blocks(coarsest, _list_blocks(valid_masks[coarsest]))
    states = [_decode_mesh(levels[coarsest], scores, valid_masks[coarsest], round_count)]
    for index in reversed(range(coarsest)):
        parent_states = states[0]
        parents = _list_blocks(levels[index + 1].mixed[parent_states] & (parent_states != NO_STATE))
        children = _list_children(parents)
        scores = score_blocks(index, children)
        beam = _select_beam(levels[index], scores, valid_masks[index][*children.T], _BEAM_WIDTH)
        states.insert(0, _decode_children(levels[index], beam, parent_states, parents))
    return states


class _Beam(NamedTuple):
    """The most likely states of each block, in the order of the kernels' parameters."""

    states: np.ndarray
    """(block, beam width)."""
    groups: np.ndarray
    """(state + 1,): the group of each state of the level, and last that of an empty block."""
    scores: np.ndarray
    """(block, beam width): the log-probability of each state's subtree."""
    state_counts: np.ndarray
    """(block,): the number of entries that are in use."""


def _list_blocks(mask: np.ndarray) -> np.ndarray:
    """Return the row and column (n, 2) of each block in `mask`."""
    return np.ascontiguousarray(np.argwhere(mask))


def _list_children(parents: np.ndarray) -> np.ndarray:
    """Return the paper's D(k, l) for each parent in turn, as (4 * n, 2) in raster order."""
    return (2 * parents[:, None] + [[0, 0], [0, 1], [1, 0], [1, 1]]).reshape(-1, 2)


def _decode_mesh(
    level: MeshLevel, scores: np.ndarray, valid_mask: np.ndarray, round_count: int
) -> np.ndarray:
    """Return the coarsest level's states, from the `scores` of its valid blocks."""
    score_grid = np.zeros((*valid_mask.shape, scores.shape[1]), np.float32)
    score_grid[valid_mask] = scores
    beliefs = compute_mesh_beliefs(
        score_grid, valid_mask, level.transitions[0], level.groups, round_count, max_product=True
    )
    return np.where(valid_mask, beliefs.argmax(axis=-1), NO_STATE)


def _select_beam(level: MeshLevel, scores: np.ndarray, is_valid: np.ndarray, width: int) -> _Beam:
    no_neighbour_group = level.transitions.shape[1] - 1
    beam = _Beam(
        states=np.zeros((len(scores), width), np.uint16),
        groups=np.append(level.groups, no_neighbour_group).astype(np.uint16),
        scores=np.empty((len(scores), width), np.float32),
        state_counts=np.empty(len(scores), np.uint8),
    )
    select_beams(scores, is_valid, level.state_count, beam.states, beam.scores, beam.state_counts)
    return beam


def _decode_children(
    level: MeshLevel, beam: _Beam, parent_states: np.ndarray, parents: np.ndarray
) -> np.ndarray:
    """Return the level's grid of states, with the best four children for each of `parents`."""
    child_states = np.empty(4 * len(parents), np.int64)
    decode_children(*beam, level.log_transitions, parent_states[*parents.T], child_states)
    states = np.full((2 * parent_states.shape[0], 2 * parent_states.shape[1]), NO_STATE)
    states[*_list_children(parents).T] = np.where(
        child_states == level.state_count, NO_STATE, child_states
    )
    return states
