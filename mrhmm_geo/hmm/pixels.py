"""The pixel level: from the finest blocks' class probabilities to a class for each pixel.

It works on patches of 4 x 8 pixels that lie between the centres of 2 x 3 blocks. Where the six
blocks agree, the patch is filled with their class. In the other, ambiguous patches, their
probabilities are interpolated as a prior, and each pixel's likelihood decides among the candidate
classes. The paper has no such level: it classifies whole blocks.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mrhmm_geo._numba import buffers
from mrhmm_geo.features.kernels.extraction import MAX_Z_SCORE
from mrhmm_geo.features.kernels.layout import gather_blocks, pad_last_axis
from mrhmm_geo.features.pyramid import Scaling
from mrhmm_geo.hmm.gaussians import Gaussians
from mrhmm_geo.hmm.kernels.gaussians import pad_terms
from mrhmm_geo.hmm.kernels.pixels import (
    PATCH_SIZE,
    PATCH_WIDTH,
    classify_ambiguous_patches,
    extract_patch_features,
    fill_unambiguous_patches,
    list_candidates,
    score_candidates,
    write_pixel_probabilities,
)
from mrhmm_geo.window import BLOCK_SIDE, Window

PIXEL_STATES_PER_CLASS = 2
"""The number of Gaussians of each class, over a pixel's bands and their 3 x 3 means."""

PIXEL_PRECISION_RANK = 3
"""The rank of a pixel state's precision beyond the shared part. It trades speed for accuracy."""

_BATCH_PATCH_COUNT = 8192
"""Patches processed at once: few enough to stay in the CPU cache, at the cost of more calls."""

_PIXEL_CENTRES = (np.arange(PATCH_WIDTH) + 0.5) / BLOCK_SIDE
_LINEAR_WEIGHTS = np.maximum(1 - np.abs(_PIXEL_CENTRES - np.arange(3)[:, None]), 0).astype("f4")
"""(3, 8): the interpolation weight of each of three blocks in a row, at the pixels between them."""


class PixelOutputs(NamedTuple):
    """The output arrays of a whole window. Those that were not requested are empty."""

    classes: np.ndarray
    """uint8 (y, x)."""
    confidence: np.ndarray
    """uint8 (y, x)."""
    probabilities: np.ndarray
    """float32 (class, y, x)."""

    @classmethod
    def allocate(cls, shape: tuple, with_confidence: bool, probability_count: int) -> PixelOutputs:
        """Allocate uninitialized outputs. `probability_count` is the class count, or 0."""
        return cls(
            buffers.allocate_array(shape, np.uint8),
            buffers.allocate_array(shape if with_confidence else (0, 0), np.uint8),
            np.empty((probability_count, *shape), np.float32),
        )


class PixelModel(NamedTuple):
    """The parameters of the pixel level, in the layout of the kernels."""

    class_count: int
    weights: np.ndarray | None
    """(state, feature x projection): the Gaussians. None if pixel values are not used."""
    band_scaling: np.ndarray
    """(2, band): the gain and the offset that standardize each band."""
    interpolation_weights: np.ndarray
    """(block, pixel): the weight of each of a patch's six blocks at each of its pixels."""
    threshold: float
    """The top class probability below which a patch is ambiguous even if its blocks agree."""
    inverse_temperature: float

    @classmethod
    def from_gaussians(
        cls,
        gaussians: Gaussians | None,
        scaling: Scaling,
        class_count: int,
        interpolate: bool,
        threshold: float,
        inverse_temperature: float,
    ) -> PixelModel:
        """Build the kernel parameters. Without `interpolate`, a pixel takes its nearest block."""
        weights = None
        if gaussians:
            weights = (
                pad_terms(gaussians.folded_weights).reshape(-1, gaussians.state_count).T.copy()
            )
        row_weights = _LINEAR_WEIGHTS if interpolate else _LINEAR_WEIGHTS.round()
        gain = 1 / scaling.std[: scaling.band_count]
        offset = -scaling.mean[: scaling.band_count] * gain
        return cls(
            class_count,
            weights,
            np.array([gain, offset], np.float32),
            pad_last_axis(np.kron(row_weights[:2, :BLOCK_SIDE], row_weights)),
            threshold,
            inverse_temperature,
        )


def classify_pixels(
    block_probabilities: np.ndarray,
    pixels: np.ndarray,
    valid: np.ndarray,
    interior: Window,
    model: PixelModel,
    outputs: PixelOutputs,
    first_row: int = 0,
) -> int:
    """Fill `interior` of the `outputs`, and return the number of pixels whose values were scored.

    `block_probabilities`, in the blocked layout, and `interior` have their origin at row
    `first_row` of `pixels` (band, y, x), `valid` (y, x) and `outputs`.
    """
    # A patch is addressed by its upper left block, so its column is even.
    half_block = BLOCK_SIDE // 2
    top = (interior.top - half_block) // BLOCK_SIDE
    bottom = -((half_block - interior.bottom) // BLOCK_SIDE)
    left = (interior.left - half_block) // PATCH_WIDTH * 2
    right = -((half_block - interior.right) // PATCH_WIDTH) * 2
    patches_per_row = (right - left) // 2
    batch_height = max(_BATCH_PATCH_COUNT // patches_per_row, 1)
    patch_buffer = np.empty((batch_height * patches_per_row + 1, 2), np.int64)

    inputs = block_probabilities, valid[first_row:].view(np.uint8)
    classes = outputs.classes[first_row:]
    probability_arguments = (
        model.interpolation_weights,
        model.class_count,
        model.inverse_temperature,
        outputs.confidence[first_row:],
        outputs.probabilities,
        first_row,
    )
    scored_count = 0
    for batch_top in range(top, bottom, batch_height):
        batch_bottom = min(batch_top + batch_height, bottom)
        ambiguous_count = fill_unambiguous_patches(
            *inputs, batch_top, left, batch_bottom, right, model.threshold, classes, patch_buffer
        )
        ambiguous = patch_buffer[:ambiguous_count]
        candidates, scores = _score_candidates(
            block_probabilities, pixels, valid, ambiguous, model, first_row
        )
        classify_ambiguous_patches(
            *inputs, ambiguous, candidates, scores, model.interpolation_weights, classes
        )
        if model.weights is not None:
            scored_count += ambiguous_count * PATCH_SIZE
        if outputs.confidence.size or outputs.probabilities.size:
            is_uniform = np.ones((batch_bottom - batch_top, patches_per_row), bool)
            is_uniform[ambiguous[:, 0] - batch_top, (ambiguous[:, 1] - left) // 2] = False
            uniform = np.ascontiguousarray(np.argwhere(is_uniform) * (1, 2) + (batch_top, left))
            write_pixel_probabilities(
                *inputs, uniform, candidates[:0], scores[:0], *probability_arguments
            )
            write_pixel_probabilities(
                *inputs, ambiguous, candidates, scores, *probability_arguments
            )
    return scored_count


def _score_candidates(
    block_probabilities: np.ndarray,
    pixels: np.ndarray,
    valid: np.ndarray,
    patches: np.ndarray,
    model: PixelModel,
    first_row: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the candidate classes of the ambiguous `patches` (n, 2), and their log-likelihoods.

    The results have the shapes (candidate, 2), for patch and class, and (candidate, pixel).
    """
    candidates = np.empty((len(patches) * model.class_count + 1, 2), np.int64)
    candidate_count = list_candidates(block_probabilities, patches, model.class_count, candidates)
    candidates = candidates[:candidate_count]
    scores = buffers.allocate_array((candidate_count, PATCH_SIZE), np.float32)
    if model.weights is None:
        scores.view(np.uint8).fill(0)
    else:
        vectors = buffers.allocate_array((len(patches), 2 * len(pixels) * PATCH_SIZE), np.float32)
        extract_patch_features(
            pixels, valid.view(np.uint8), first_row, patches, model.band_scaling, vectors
        )
        score_candidates(vectors, candidates, model.weights, PIXEL_STATES_PER_CLASS, scores)
    return candidates, scores


def extract_pixel_vectors(
    pixels: np.ndarray, valid: np.ndarray, scaling: Scaling, y: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """Return the standardized bands and their 3 x 3 means at the pixels `y`, `x`, for training.

    The result is float32 with shape (pixel, 2 * band).
    """
    rows = y[:, None] + np.repeat([-1, 0, 1], 3)
    columns = x[:, None] + np.tile([-1, 0, 1], 3)
    is_valid = valid[rows, columns]
    neighbourhoods = np.where(is_valid, pixels[:, rows, columns], 0).astype(np.float32)
    centre_values = neighbourhoods[..., 4]
    means = neighbourhoods.sum(axis=-1) / is_valid.sum(axis=-1)
    bands = np.s_[: scaling.band_count, None]
    scaled = (np.stack([centre_values, means]) - scaling.mean[bands]) / scaling.std[bands]
    scaled = scaled.clip(-MAX_Z_SCORE, MAX_Z_SCORE)
    return np.ascontiguousarray(scaled.reshape(2 * len(pixels), -1).T, np.float32)


def interpolate_pixel_priors(
    block_probabilities: np.ndarray, y: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """Interpolate the blocks' class probabilities at the pixels `y`, `x`, as (pixel, class)."""
    rows, y_offsets = np.divmod(y - BLOCK_SIDE // 2, BLOCK_SIDE)
    columns, x_offsets = np.divmod(x - BLOCK_SIDE // 2, BLOCK_SIDE)
    priors = sum(
        (_LINEAR_WEIGHTS[i, y_offsets] * _LINEAR_WEIGHTS[j, x_offsets])[:, None]
        * gather_blocks(block_probabilities, rows + i, columns + j)
        for i, j in np.ndindex(2, 2)
    )
    return priors / np.maximum(np.sum(priors, axis=1, keepdims=True), 1e-30)
