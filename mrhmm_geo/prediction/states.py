"""The most probable hidden state of each block at every level, for inspecting a model."""

import numpy as np

from mrhmm_geo.features.kernels import layout
from mrhmm_geo.features.pyramid import Pyramid
from mrhmm_geo.hmm.classifier import Classifier
from mrhmm_geo.hmm.default import DefaultClassifier
from mrhmm_geo.hmm.inference import allocate_beliefs, run_upward_pass
from mrhmm_geo.hmm.kernels.beliefs import NO_LEVEL, multiply_by_table, update_beliefs
from mrhmm_geo.hmm.paper import (
    NO_STATE,
    PaperClassifier,
    decode_joint_states,
    decode_progressive_states,
)
from mrhmm_geo.window import Window, get_block_side

NODATA = np.int16(NO_STATE)


def decode_states(
    classifier: Classifier, pixels: np.ndarray, valid: np.ndarray, interior: Window, decoder: str
) -> np.ndarray:
    """Return int16 (level, y, x): the state of the block over each pixel of `interior`.

    The arguments are those of `classify_tile`. A pixel is `NODATA` if it is invalid, or if the
    paper's progressive decoder did not reach its block.
    """
    pyramid = classifier.extractor.build_pyramid(pixels, valid, len(classifier.levels))
    if isinstance(classifier, PaperClassifier):
        grids = _decode_paper_states(classifier, pyramid, decoder)
    else:
        assert isinstance(classifier, DefaultClassifier)
        grids = _decode_default_states(classifier, pyramid, valid.shape)
    rows, columns = np.ogrid[interior.slices]
    states = np.empty((len(grids), *interior.shape), np.int16)
    for level_index, grid in enumerate(grids):
        side = get_block_side(level_index)
        states[level_index] = grid[rows // side, columns // side]
    np.copyto(states, NODATA, where=~valid[interior.slices])
    return states


def _decode_default_states(
    classifier: DefaultClassifier, pyramid: Pyramid, shape: tuple[int, ...]
) -> list[np.ndarray]:
    """Return the mode (rows, columns) of each level's beliefs, with every block refined."""
    levels = classifier.levels
    upward = run_upward_pass(
        levels, classifier.compute_vectors(pyramid), allocate_beliefs(levels, shape)
    )
    grids: list[np.ndarray] = []
    parent_messages = NO_LEVEL
    for index in reversed(range(len(levels))):
        beliefs = upward[index]
        for table in levels[index].tables.neighbours:
            beliefs = update_beliefs(beliefs, parent_messages, table)
            parent_messages = NO_LEVEL  # only the first round receives them
        grids.insert(0, layout.to_grid(beliefs, pyramid.columns >> index).argmax(axis=-1))
        if index:
            child = levels[index - 1]
            parent_messages = multiply_by_table(beliefs, child.tables.prior, child.state_count)
    return grids


def _decode_paper_states(
    classifier: PaperClassifier, pyramid: Pyramid, decoder: str
) -> list[np.ndarray]:
    levels = classifier.levels

    def score_blocks(level_index: int, blocks: np.ndarray) -> np.ndarray:
        vectors = layout.gather_blocks(pyramid.vectors[level_index], *blocks.T)
        return levels[level_index].gaussians.score(vectors)

    valid_masks = [pyramid.get_valid_mask(level_index) for level_index in range(len(levels))]
    decode = decode_joint_states if decoder == "joint" else decode_progressive_states
    return decode(levels, valid_masks, score_blocks, classifier.round_count)
