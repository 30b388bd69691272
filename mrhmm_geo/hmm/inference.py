"""The levels of the default model and inference in them, and the options and result of decoding.

The upward pass computes each block's belief, a distribution over states, from its features and its
children. The downward pass adds the messages of parents and neighbours. It refines only blocks
whose class is uncertain, which generalizes the fast algorithm of section 3 of the paper.

Training runs the same kernels. Beliefs and class probabilities are in the blocked layout of
`features/kernels/layout.py`.

A `Level` holds the parameters of one resolution. A log-potential is a table that turns another
block's belief into a term of this block's logits. `reference.py` has the equations.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mrhmm_geo.features.kernels import layout
from mrhmm_geo.hmm.gaussians import Gaussians
from mrhmm_geo.hmm.kernels.beliefs import (
    NO_LEVEL,
    compute_upward_beliefs,
    inherit_probabilities,
    to_table,
    update_beliefs,
    update_selected_blocks,
)
from mrhmm_geo.window import Window, get_block_side

DIRECTIONS = ("self", "horizontal", "vertical")
"""The sources of a block's messages in each round: its own previous belief, its left and right
neighbours, and its upper and lower neighbours."""


class KernelTables(NamedTuple):
    """A level's parameters as the padded float32 matrices that the kernels read."""

    gaussians: np.ndarray
    children: np.ndarray
    prior: np.ndarray
    neighbours: list[np.ndarray]
    composition: np.ndarray


@dataclass(frozen=True, eq=False)
class Level:
    """The emission densities and message tables of one resolution."""

    gaussians: Gaussians
    """The emission density of each state, the paper's b_s(x)."""
    children: np.ndarray
    """(child state, state): log-potentials. The finest level has no rows."""
    prior: np.ndarray
    """(parent state, state): P(state | parent state). The coarsest level has no rows."""
    neighbours: np.ndarray
    """(round, direction, neighbour state, state): log-potentials. Together with `prior` they
    replace the paper's transition probabilities a_{m,n,l}(s)."""
    composition: np.ndarray
    """(state, class): the fraction of each class among the pixels of the state's blocks."""

    @property
    def state_count(self) -> int:
        """The number of states."""
        return self.gaussians.state_count

    @cached_property
    def tables(self) -> KernelTables:
        """The parameters in the layout of the kernels."""
        weights = self.gaussians.folded_weights
        return KernelTables(
            to_table(weights.reshape(len(weights), -1)),
            to_table(self.children),
            to_table(self.prior),
            [to_table(table.reshape(-1, self.state_count)) for table in self.neighbours],
            to_table(self.composition),
        )


EFFORTS = ("fast", "balanced", "thorough")

REFINE_NEVER = 0.0
"""The refinement threshold that no probability is below."""

REFINE_ALWAYS = np.inf
"""The refinement threshold that every probability is below."""

BELIEF_RADIUS = 2
"""The distance in blocks, at every level, up to which final beliefs affect a pixel's class."""


@dataclass(frozen=True)
class DecodingOptions:
    """The choice of decoder, and of the outputs besides the classes."""

    decoder: str = "progressive"
    """Either "progressive", which stops early where a class is certain, or "joint"."""
    effort: str = "balanced"
    """One of `EFFORTS`: how certain the progressive decoder must be to skip the finer levels."""
    confidence: bool = False
    probabilities: bool = False


class DecodedTile(NamedTuple):
    """The result for the interior of one tile."""

    classes: np.ndarray
    """uint8 (y, x): indices into the legend, or `NO_CLASS` where the imagery is not valid."""
    confidence: np.ndarray | None
    """uint8 (y, x): the probability of the class in percent, or `NO_CLASS`."""
    probabilities: np.ndarray | None
    """float32 (class, y, x): NaN where the imagery is not valid."""
    decided_counts: dict[int, int]
    """The approximate number of pixels decided at each block side. Side 1 is the pixel level."""


def allocate_beliefs(levels: Sequence[Level], shape: tuple[int, ...]) -> list[np.ndarray]:
    """Allocate uninitialized beliefs for each level of a window of `shape` pixels."""
    window = Window.from_shape(shape)
    return [
        layout.allocate_blocked(
            *window.to_cells(get_block_side(level_index)).shape, level.state_count
        )
        for level_index, level in enumerate(levels)
    ]


def run_upward_pass(
    levels: Sequence[Level], vectors: list[np.ndarray], upward: list[np.ndarray]
) -> list[np.ndarray]:
    """Fill and return `upward`: each block's belief given its own and its descendants' vectors."""
    child_beliefs = NO_LEVEL
    for level, level_vectors, beliefs in zip(levels, vectors, upward, strict=False):
        tables = level.tables
        term_count = level.gaussians.term_count
        compute_upward_beliefs(
            level_vectors, tables.gaussians, term_count, child_beliefs, tables.children, beliefs
        )
        child_beliefs = beliefs
    return upward


def run_downward_pass(
    levels: Sequence[Level], upward: list[np.ndarray], interior: Window, thresholds: Sequence[float]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Run the downward pass over the blocks that affect the pixels of `interior`.

    A block of level i is refined if its parent was, and if every class probability that it inherits
    is below `thresholds[i]`. It then gets the belief that refining all blocks would give it.

    Return the finest blocks' class probabilities, and each level's mask of refined blocks.
    """
    coarsest = len(levels) - 1
    class_count = levels[0].composition.shape[1]
    probabilities = layout.allocate_like(upward[coarsest], class_count)
    probabilities.fill(0)
    needs_refinement = upward[coarsest][:, :, 0].reshape(len(probabilities), -1) > 0
    refined_masks: list[np.ndarray] = []
    parent_messages = NO_LEVEL
    for index, level in reversed(list(enumerate(levels))):
        beliefs = upward[index]
        if index < coarsest:
            probabilities, needs_refinement = inherit_probabilities(
                probabilities, needs_refinement, beliefs, thresholds[index]
            )
        extent = Window.from_shape(needs_refinement.shape)
        relevant_blocks = (
            interior.to_cells(get_block_side(index)).pad(BELIEF_RADIUS).intersect(extent)
        )
        for border in relevant_blocks.get_complement(extent):
            needs_refinement[border.slices] = False
        refined_masks.insert(0, needs_refinement)

        *round_tables, last_round_table = level.tables.neighbours
        for table in round_tables:
            beliefs = update_beliefs(beliefs, parent_messages, table)
            parent_messages = NO_LEVEL  # only the first round receives them
        child_level = levels[max(index - 1, 0)]
        child_messages = NO_LEVEL
        if index and thresholds[index - 1] != REFINE_NEVER:
            child_messages = layout.allocate_like(beliefs, child_level.state_count)
        tables = last_round_table, level.tables.composition, child_level.tables.prior
        update_selected_blocks(
            beliefs, parent_messages, tables, needs_refinement, probabilities, child_messages
        )
        parent_messages = child_messages
    return probabilities, refined_masks
