"""The feature vectors of each level of the wavelet pyramid, and their standardization.

Level 0 is the image, and each further level is the wavelet LL band of the previous one. The *raw
features* of a 4 x 4 block are its band means, five textures and two luminance extremes. The means
and extremes together are the *brightness features*. A *feature vector*, which the Gaussian states
model, holds the standardized features. An *empty* block has no valid pixel.

`FeatureExtractor` is the fitted preprocessing that turns pixels into the feature vectors of a
model.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mrhmm_geo.features.config import EXTREMES, TEXTURES, FeatureConfig
from mrhmm_geo.features.kernels import layout
from mrhmm_geo.features.kernels.extraction import (
    apply_log_transform,
    compute_block_features,
    compute_low_band,
    fill_nodata,
    scale_features,
    write_pooled_features,
)
from mrhmm_geo.window import BLOCK_SIDE, Window

POOLED_FEATURE_COUNT = len(TEXTURES) + len(EXTREMES)
"""Number of finest-level features whose means are appended to the vector of each coarser block.
They are the textures and extremes, which the low bands lose."""

_TEXTURE_NOISE = 0.012
"""Texture amplitudes below this fraction of the imagery's contrast count as flat. Lower values
resolve fainter textures, and also amplify sensor and compression noise."""

_MAX_STD_RATIO = 4.0
"""Bands whose standard deviations differ by less than this factor are assumed to have the same
units, and get equal luminance weights. Higher values let one band dominate the textures."""

_LOG_OFFSET_GAP = 0.5
"""Distance from the log offset up to the darkest training value, in standard deviations. Lower
values stretch the dark values further, including their noise."""


def compute_features(
    pixels: np.ndarray,
    valid: np.ndarray,
    config: FeatureConfig,
    level_count: int,
    luminance: np.ndarray | None = None,
) -> list[np.ndarray]:
    """Return the raw features (row, column, feature) of each level, finest first.

    `pixels` (band, y, x) must consist of complete blocks of the coarsest level. Its pixels that
    are not `valid` (y, x) are overwritten. `luminance` (band,) holds each band's weight in the
    luminance, or is None for equal weights. An empty block's features are NaN.
    """
    weights = resolve_band_weights(luminance, len(pixels))
    all_valid = valid.all()
    image = pixels
    features = []
    for level in range(level_count):
        grid_shape = Window.from_shape(image.shape).to_cells(BLOCK_SIDE).shape
        block_valid = np.ones(grid_shape, np.bool_) if all_valid else fill_nodata(image, valid)
        features.append(compute_block_features(image, block_valid, weights))
        if level < level_count - 1:
            image = compute_low_band(image, block_valid, config)
            if not all_valid:
                valid = _upsample_mask(block_valid)  # a block becomes 2 x 2 pixels of the low band
    return features


def resolve_band_weights(luminance: np.ndarray | None, band_count: int) -> np.ndarray:
    """Return the weights `luminance` (band,), or equal weights if it is None."""
    return np.full(band_count, 1 / band_count, np.float32) if luminance is None else luminance


def _upsample_mask(mask: np.ndarray) -> np.ndarray:
    """Repeat each entry of a boolean matrix 2 x 2 times."""
    # Writing each byte twice through a uint16 is faster than `np.repeat` along the last axis.
    return np.repeat((mask * np.uint16(0x0101)).view(np.bool_), 2, axis=0)


@dataclass(frozen=True, eq=False)
class Scaling:
    """The standardization of raw features, which is fitted once, at training.

    A texture x becomes (log(x + epsilon) - mean) / std, and any other feature (x - mean) / std.
    """

    band_count: int
    """The number of bands, whose means are the first features."""
    epsilon: np.ndarray
    """(feature,): the epsilon that is added before the logarithm; 0 for a feature without one."""
    mean: np.ndarray
    """(feature,): the mean, after any logarithm."""
    std: np.ndarray
    """(feature,): the standard deviation, after any logarithm."""

    @classmethod
    def fit(
        cls, features: np.ndarray, band_count: int, luminance: np.ndarray | None = None
    ) -> Scaling:
        """Fit the standardization to raw `features` (block, feature) of the finest level."""
        values = features.astype(np.float64)
        low, high = np.percentile(values[:, :band_count], [0.1, 99.9], axis=0)
        values[:, :band_count] = values[:, :band_count].clip(low, high)
        contrast = np.average(values[:, :band_count].std(axis=0), weights=luminance)
        contrast = contrast or np.abs(values).max() or 1.0  # the imagery may be constant

        textures = slice(band_count, band_count + len(TEXTURES))
        epsilon = np.zeros(values.shape[1])
        epsilon[textures] = (_TEXTURE_NOISE * contrast) ** 2
        values[:, textures] = np.log(values[:, textures] + epsilon[textures])

        # A constant feature gets a nominal deviation, so that rounding errors are not amplified.
        std = values.std(axis=0)
        magnitude = np.abs(values).max(axis=0) + contrast * (epsilon == 0)
        is_constant = std < 1e-6 * magnitude + 1e-30
        std[is_constant] = np.where(epsilon > 0, 1.0, contrast)[is_constant]
        return cls(band_count, epsilon, values.mean(axis=0), std)

    @cached_property
    def table(self) -> np.ndarray:
        """float32 (3, feature): the epsilon, gain and offset that the kernels apply."""
        return np.array([self.epsilon, 1 / self.std, -self.mean / self.std], np.float32)

    @cached_property
    def brightness_channels(self) -> np.ndarray:
        """The indices of the brightness features, which are all but the textures."""
        return np.flatnonzero(self.epsilon == 0)

    def apply(self, features: np.ndarray, extra_count: int = 0) -> np.ndarray:
        """Standardize raw `features` (row, column, feature) into a blocked array.

        Its channels are the features, `extra_count` uninitialized ones, and a constant 1. The
        features and the constant are 0 for an empty block.
        """
        return scale_features(features, self.table, extra_count)


class Pyramid(NamedTuple):
    """The feature vectors of a window, as one blocked array for each level, finest first."""

    vectors: list[np.ndarray]
    """The channels are the standardized features, the pooled features (except at the finest
    level), and the validity: 1 for a valid block and 0 for an empty one."""
    pooled: list[np.ndarray]
    """The mean of the finest level's vectors over each block, empty ones included."""
    columns: int
    """The number of block columns at the finest level."""

    @classmethod
    def from_features(
        cls, features: list[np.ndarray], scaling: Scaling, log_offset: np.ndarray | None = None
    ) -> Pyramid:
        """Build the vectors from the raw `features` that `compute_features` returns.

        With a `log_offset` from `fit_log_offset`, a standardized brightness feature x becomes
        log(x - log_offset).
        """
        pooled = [scaling.apply(features[0])]
        for _ in features[1:]:
            pooled.append(layout.downsample_blocked(pooled[-1]))
        vectors = [
            pooled[0],
            *(scaling.apply(level, POOLED_FEATURE_COUNT) for level in features[1:]),
        ]
        for level_vectors, level_pooled in zip(vectors[1:], pooled[1:], strict=True):
            write_pooled_features(level_pooled, POOLED_FEATURE_COUNT, level_vectors)
        if log_offset is not None:
            for level_vectors in vectors:
                apply_log_transform(level_vectors, scaling.brightness_channels, log_offset)
        return cls(vectors, pooled, features[0].shape[1])

    def to_grid(self, level: int) -> np.ndarray:
        """Return the vectors of `level` as (row, column, channel)."""
        return layout.to_grid(self.vectors[level], self.columns >> level)

    def get_valid_mask(self, level: int) -> np.ndarray:
        """Return bool (row, column), which is true for the blocks of `level` with a valid pixel."""
        return layout.to_grid(self.vectors[level][:, :, -1:], self.columns >> level)[..., 0] > 0


def fit_luminance(pixels: np.ndarray) -> np.ndarray | None:
    """Return each band's weight in the luminance, from `pixels` (band, n); None for equal weights.

    A constant band gets the weight 0. Bands in different units are divided by their standard
    deviations, so that none of them dominates the texture features.
    """
    stds = compute_band_stds(pixels)
    is_varying = stds > 0
    if not is_varying.any():
        return None
    weights = is_varying / is_varying.sum()
    if stds.max() > _MAX_STD_RATIO * stds[is_varying].min():
        weights[is_varying] /= stds[is_varying]
    elif is_varying.all():
        return None
    return (weights / weights.sum()).astype(np.float32)


def compute_band_stds(pixels: np.ndarray) -> np.ndarray:
    """Return the standard deviation of each band of `pixels` (band, n).

    Outliers are clipped first, unless the band is constant without them.
    """
    values = pixels.astype(np.float64)
    values -= values[:, :1]  # leaves exact zeros in a constant band
    clipped = values.clip(*np.percentile(values, [0.1, 99.9], axis=1, keepdims=True))
    return np.where(np.ptp(clipped, axis=1) > 0, clipped.std(axis=1), values.std(axis=1))


def fit_log_offset(features: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Return the log offset of each brightness feature, from raw `features` (block, feature).

    It is a standardized value somewhat below the darkest of `features`. The logarithm of the
    distance from it stretches the dark values, where shadow and water differ.
    """
    darkest = (np.percentile(features, 0.1, axis=0) - scaling.mean) / scaling.std
    return (darkest[scaling.brightness_channels] - _LOG_OFFSET_GAP).astype(np.float32)


@dataclass(frozen=True, eq=False)
class FeatureExtractor:
    """Computes the standardized block features of a window. It is fitted without labels."""

    config: FeatureConfig
    scaling: Scaling
    luminance_weights: np.ndarray | None = None
    """(band,): the weights of the luminance on which texture is measured. None for equal ones."""
    log_offset: np.ndarray | None = None
    """(brightness feature,): the standardized values that are subtracted from the brightness
    features before their logarithm is taken. None leaves those features linear."""

    @property
    def feature_count(self) -> int:
        """The number of features of one block of the finest level."""
        return len(self.scaling.mean)

    def build_pyramid(self, pixels: np.ndarray, valid: np.ndarray, level_count: int) -> Pyramid:
        """Return the feature pyramid of `pixels` (band, y, x), in whole coarsest-level blocks.

        Pixels that are not `valid` are overwritten in place.
        """
        features = compute_features(pixels, valid, self.config, level_count, self.luminance_weights)
        return self.scale_features(features)

    def scale_features(self, features: list[np.ndarray]) -> Pyramid:
        """Return the pyramid of raw `features`, one (rows, columns, feature) array per level."""
        return Pyramid.from_features(features, self.scaling, self.log_offset)
