"""The default model type, which decodes a tile in horizontal strips.

Beliefs take more memory than the pixels that they describe, so only one strip's are held at a time.
`inference.py` has the message passing, and `reference.py` the same equations in NumPy.

`ContextClassifier` runs a migrated default model of release 0.1.0. Such a model takes its spatial
context mostly from longer observation vectors, which include statistics of the 3 x 3 blocks around
each block. `model/migrations.py` converts its parameters.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mrhmm_geo.features.kernels import layout
from mrhmm_geo.features.kernels.extraction import CacheTile
from mrhmm_geo.features.pyramid import POOLED_FEATURE_COUNT, Pyramid, resolve_band_weights
from mrhmm_geo.hmm.classifier import (
    MAX_ROUND_COUNT,
    Classifier,
    DecodedStrip,
    TileInput,
    check_array,
    check_gaussians,
    check_probabilities,
    select_block_rows,
)
from mrhmm_geo.hmm.inference import (
    DIRECTIONS,
    Level,
    allocate_beliefs,
    run_downward_pass,
    run_upward_pass,
)
from mrhmm_geo.hmm.kernels.beliefs import (
    NO_LEVEL,
    allocate_workspace,
    compute_upward_beliefs,
    multiply_by_table,
    run_fused_upward_pass,
    to_table,
)
from mrhmm_geo.hmm.kernels.context import (
    write_local_maxima,
    write_local_means,
    write_root_fractions,
)
from mrhmm_geo.window import ALIGNMENT, MAX_LEVELS, Window

STRIP_HEIGHT = 1024
"""Pixel rows decoded at once. Taller strips take more memory, and repeat less of the halo."""


@dataclass(frozen=True, eq=False)
class DefaultClassifier(Classifier):
    """A multiresolution HMM that keeps a belief, a distribution over states, for every block."""

    levels: tuple[Level, ...]

    preset = "default"
    interpolates_blocks = True

    def estimate_working_bytes(self, row_count: int, column_count: int) -> int:
        if not self._has_local_features:
            return super().estimate_working_bytes(row_count, column_count)
        strip_height = min(row_count, STRIP_HEIGHT + 2 * self.halo)
        return strip_height * column_count * self._belief_values_per_block // 4

    def decode_blocks(
        self, tile: TileInput, interior: Window, decoder: str, thresholds: Sequence[float]
    ) -> Iterator[DecodedStrip]:
        """Yield the strips of `interior`. Each reuses the upward beliefs of the one above."""
        extent = Window.from_shape(tile.valid.shape)
        height = STRIP_HEIGHT if self._has_local_features else extent.bottom
        strips = [
            interior._replace(top=top, bottom=min(top + height, interior.bottom))
            for top in range(interior.top, interior.bottom, height)
        ]
        windows = [strip.pad(self.halo).snap(ALIGNMENT).intersect(extent) for strip in strips]
        max_height = max(window.shape[0] for window in windows)
        beliefs = allocate_beliefs(self.levels, (max_height, extent.right))
        previous = windows[0]._replace(bottom=windows[0].top)
        for strip, window in zip(strips, windows, strict=True):
            # Move the rows that overlap the previous window to the top, and compute the others.
            overlaps = select_block_rows(beliefs, window.top - previous.top, previous.shape[0])
            for level_beliefs, overlap in zip(beliefs, overlaps, strict=True):
                level_beliefs[: len(overlap)] = overlap
            new_rows = select_block_rows(beliefs, previous.bottom - window.top, window.shape[0])
            self._compute_upward_beliefs(tile, previous.bottom, window.bottom, new_rows)
            previous = window
            upward = select_block_rows(beliefs, 0, window.shape[0])
            relative_strip = strip.shift(-window.top, 0)
            yield DecodedStrip(
                window.top,
                relative_strip,
                *run_downward_pass(self.levels, upward, relative_strip, thresholds),
            )

    @property
    def _has_local_features(self) -> bool:
        """Whether a block's vector depends on its own pixels only, as strips require."""
        return not self.feature_config.halo

    def _get_context_radius(self, level: Level) -> int:
        return len(level.neighbours)  # one block for each round of messages

    def _get_vector_length(self, level_index: int) -> int:
        return self.extractor.feature_count + (POOLED_FEATURE_COUNT if level_index else 0)

    def compute_vectors(self, pyramid: Pyramid) -> list[np.ndarray]:
        """Return the observation vectors of each level, in the blocked layout."""
        return pyramid.vectors

    def _compute_upward_beliefs(
        self, tile: TileInput, top: int, bottom: int, upward: list[np.ndarray]
    ) -> None:
        """Fill `upward` with each level's upward beliefs of the pixel rows `top` to `bottom`."""
        if self._has_local_features and not tile.features:
            self._run_fused_upward_pass(tile, top, upward)
        else:
            run_upward_pass(
                self.levels, self.compute_vectors(tile.build_pyramid(self, top, bottom)), upward
            )

    def _run_fused_upward_pass(self, tile: TileInput, top: int, upward: list[np.ndarray]) -> None:
        """Extract features and compute upward beliefs in one kernel, a cache tile at a time."""
        extractor = self.extractor
        band_count = len(tile.pixels)
        level_tables = [
            (level.tables.gaussians, level.gaussians.term_count, level.tables.children)
            for level in self.levels
        ]
        log_offset = extractor.log_offset
        if log_offset is None:
            log_offset = np.empty(0, np.float32)
        # The tuples are padded to MAX_LEVELS, so that one compilation serves any level count.
        run_fused_upward_pass(
            tile.pixels,
            tile.valid,
            top,
            CacheTile.allocate(
                band_count, tile.pixels.dtype, extractor.feature_count, POOLED_FEATURE_COUNT
            ),
            resolve_band_weights(extractor.luminance_weights, band_count),
            (self.scaling.table, self.scaling.brightness_channels[: len(log_offset)], log_offset),
            len(self.levels),
            tuple(level_tables * MAX_LEVELS)[:MAX_LEVELS],
            allocate_workspace(*(level.tables.gaussians.shape[1] for level in self.levels)),
            tuple(upward * MAX_LEVELS)[:MAX_LEVELS],
        )

    def _check_levels(self) -> None:
        state_counts = [0, *(level.state_count for level in self.levels), 0]
        for level_index, level in enumerate(self.levels):
            child_count, state_count, parent_count = state_counts[level_index : level_index + 3]
            check_gaussians(level.gaussians, self._get_vector_length(level_index))
            # A second round would need the parents' messages where early stopping omits them.
            round_count = len(level.neighbours)
            max_round_count = 1 if parent_count else MAX_ROUND_COUNT
            check_array("round count", round_count, (), "i", 1, max_round_count)
            check_array("children", level.children, (child_count, state_count), "f")
            shape = round_count, len(DIRECTIONS), state_count, state_count
            check_array("neighbours", level.neighbours, shape, "f")
            check_probabilities("prior", level.prior, (parent_count, state_count))


_PROTOTYPE_COUNT = 8

_EMPTY_PROJECTION = -30.0
"""The projection of an empty block on every axis. It is below that of any other block."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ContextClassifier(DefaultClassifier):
    """A default model over vectors with context. A fine-grained one has no prototypes or axes."""

    prototypes: np.ndarray | None
    """(feature + 1, 8): the linear map from a finest block to the logits of 8 land cover types."""
    axes: np.ndarray | None
    """(feature, 8): the four directions that best separate the prototypes, and their opposites."""
    stored_round_count: int
    """The rounds of the original Markov mesh. Decoding ignores it, but the digest includes it."""

    @property
    def _has_local_features(self) -> bool:
        return False

    def _get_context_radius(self, level: Level) -> int:
        return super()._get_context_radius(level) + 1  # the vectors cover 3 x 3 blocks

    def _get_vector_length(self, level_index: int) -> int:
        length = 2 * super()._get_vector_length(level_index)
        if self.axes is not None:
            length += _PROTOTYPE_COUNT * (3 if level_index else 1)
        return length

    def compute_vectors(self, pyramid: Pyramid) -> list[np.ndarray]:
        """Return each level's vectors, in the blocked layout.

        They hold the features and their 3 x 3 means, the 3 x 3 maxima of the projections on
        `axes`, and, above the finest level, the square roots of the prototype probabilities.
        """
        finest = pyramid.pooled[0]
        feature_count = finest.shape[2] - 1
        if self.prototypes is not None:
            probabilities = layout.allocate_like(finest, _PROTOTYPE_COUNT)
            no_table = to_table(np.empty((0, 0)))
            compute_upward_beliefs(
                finest, to_table(self.prototypes), 1, NO_LEVEL, no_table, probabilities
            )
        level_vectors = []
        for level_index, features in enumerate(pyramid.vectors):
            pooled_features = pyramid.pooled[level_index]
            vectors = layout.allocate_like(features, self._get_vector_length(level_index) + 1)
            vectors[:, :, -1] = features[:, :, -1]
            write_local_means(features, 0, feature_count, vectors, 0)
            offset = 2 * feature_count
            if level_index:
                write_local_means(
                    pooled_features,
                    feature_count - POOLED_FEATURE_COUNT,
                    feature_count,
                    vectors,
                    offset,
                )
                offset += 2 * POOLED_FEATURE_COUNT
            if self.axes is not None:
                # An empty block holds zeros, so projections are relative to _EMPTY_PROJECTION.
                matrix = np.vstack([self.axes, [-_EMPTY_PROJECTION] * _PROTOTYPE_COUNT])
                projections = multiply_by_table(pooled_features, to_table(matrix), _PROTOTYPE_COUNT)
                if level_index:
                    projections /= np.maximum(pooled_features[:, :, -1:], 1e-6)
                    probabilities = layout.downsample_blocked(probabilities)
                    write_root_fractions(probabilities, vectors, offset + _PROTOTYPE_COUNT)
                write_local_maxima(projections, _EMPTY_PROJECTION, vectors, offset)
            level_vectors.append(vectors)
        return level_vectors

    def _check_levels(self) -> None:
        check_array("stored_round_count", self.stored_round_count, (), "i", 0, MAX_ROUND_COUNT)
        if self.prototypes is not None or self.axes is not None:
            feature_count = self.extractor.feature_count
            check_array("prototypes", self.prototypes, (feature_count + 1, _PROTOTYPE_COUNT), "f")
            check_array("axes", self.axes, (feature_count, _PROTOTYPE_COUNT), "f")
        super()._check_levels()
