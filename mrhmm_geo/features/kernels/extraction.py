"""Kernels that turn pixels into the feature vectors of each level of the wavelet pyramid.

For each level, the steps are: fill the nodata pixels of partly valid blocks, compute the features
of each 4 x 4 block, standardize them, and downsample the image for the next level. A block is
*valid* if it has a valid pixel, and *empty* otherwise. `layout.py` defines blocked arrays and runs.

`features/pyramid.py` calls the steps one by one on a window. For the Haar wavelet,
`compute_tile_vectors` fuses them on a *cache tile*: one run of coarsest blocks, whose intermediate
arrays stay in the CPU's cache. Returning to Python between the steps takes 1.5 times as long, even
for strips thirty times that size.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from mrhmm_geo._numba import buffers
from mrhmm_geo._numba.jit import inline, kernel, no_alloc_kernel
from mrhmm_geo._numba.simd import (
    WIDE,
    Vector,
    compute_fast_log,
    fma,
    load_scalar,
    load_wide,
    load_wide_pairs,
    load_wide_quads,
    maximum,
    minimum,
    select_greater,
    splat_wide,
    store,
)
from mrhmm_geo.features.config import EXTREMES, TEXTURES, FeatureConfig
from mrhmm_geo.features.kernels import layout
from mrhmm_geo.features.kernels.layout import load_channel, store_channel
from mrhmm_geo.window import ALIGNMENT, BLOCK_SIDE, MAX_LEVELS

MAX_Z_SCORE = 8.0
"""Standardized features are clipped to this many standard deviations, which bounds outliers."""

TILE_WIDTH = WIDE * ALIGNMENT
"""Width of a cache tile in pixels. Its height is `ALIGNMENT`."""

_MIN_LOG_ARGUMENT = 0.05
"""Lower limit of a brightness minus its log offset. Lower values stretch dark outliers further."""

_FOUR_VALID = 0x01010101
"""Four true booleans, read as one uint32."""

# The magnitudes of the outer and the inner two entries of the odd 4-point DCT basis functions.
_DCT_OUTER = math.cos(math.pi / 8) / math.sqrt(2)
_DCT_INNER = math.cos(3 * math.pi / 8) / math.sqrt(2)


def fill_nodata(image: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Overwrite each nodata pixel with the nearest valid pixel of its block, if there is one.

    `image` is (band, y, x) and `valid` is bool (y, x). Copying a value is exact in every dtype.
    Return bool (row, column), which is true for the valid blocks.
    """
    block_valid = np.empty((valid.shape[0] // BLOCK_SIDE, valid.shape[1] // BLOCK_SIDE), np.bool_)
    _fill_partial_blocks(image, valid, valid.view(np.uint32), block_valid)
    return block_valid


@no_alloc_kernel
def _fill_partial_blocks(
    image: np.ndarray, valid: np.ndarray, valid_words: np.ndarray, block_valid: np.ndarray
) -> None:
    """Do the work of `fill_nodata`, and write its result to `block_valid` (row, column).

    `valid_words` (y, column) is `valid` viewed as uint32: one word for each row of a block.
    """
    rows, columns = block_valid.shape
    for row in range(rows):
        top = row * BLOCK_SIDE
        all_valid = _FOUR_VALID
        a, b = valid_words[top], valid_words[top + 1]
        c, d = valid_words[top + 2], valid_words[top + 3]
        for column in range(columns):
            all_valid &= a[column] & b[column] & c[column] & d[column]
            block_valid[row, column] = (a[column] | b[column] | c[column] | d[column]) != 0
        if all_valid == _FOUR_VALID:
            continue
        for column in range(columns):
            if (
                block_valid[row, column]
                and a[column] & b[column] & c[column] & d[column] != _FOUR_VALID
            ):
                _fill_block(image, valid, top, column * BLOCK_SIDE)


@inline
def _fill_block(image: np.ndarray, valid: np.ndarray, top: int, left: int) -> None:
    """Copy the nearest valid pixel to each pixel of the block whose corner is (top, left)."""
    for y in range(top, top + BLOCK_SIDE):
        for x in range(left, left + BLOCK_SIDE):
            min_distance = 2 * BLOCK_SIDE**2
            source_y, source_x = y, x
            for other_y in range(top, top + BLOCK_SIDE):
                for other_x in range(left, left + BLOCK_SIDE):
                    distance = (other_y - y) ** 2 + (other_x - x) ** 2
                    if valid[other_y, other_x] and distance < min_distance:
                        min_distance = distance
                        source_y, source_x = other_y, other_x
            for band in range(len(image)):
                image[band, y, x] = image[band, source_y, source_x]


def compute_block_features(
    image: np.ndarray, block_valid: np.ndarray, luminance: np.ndarray
) -> np.ndarray:
    """Return the features (row, column, feature) of the blocks of `image` (band, y, x).

    `luminance` (band,) holds each band's weight in the luminance. The features are in the order of
    `FeatureConfig.list_feature_names`, and are NaN where `block_valid` (row, column) is false. The
    result is a view of a contiguous array (row, feature, column).
    """
    rows, columns = block_valid.shape
    if columns < WIDE:
        padded_image = np.pad(image, ((0, 0), (0, 0), (0, BLOCK_SIDE * (WIDE - columns))))
        padded_valid = np.pad(block_valid, ((0, 0), (0, WIDE - columns)))
        return compute_block_features(padded_image, padded_valid, luminance)[:, :columns]
    feature_count = len(image) + len(TEXTURES) + len(EXTREMES)
    features = buffers.allocate_array((rows, feature_count, columns), np.float32)
    _write_features(image, block_valid.view(np.uint8), luminance, features)
    return features.swapaxes(1, 2)


@no_alloc_kernel
def _write_features(
    image: np.ndarray, block_valid: np.ndarray, luminance: np.ndarray, features: np.ndarray
) -> None:
    """Write each block's band means, textures and extremes to `features` (row, feature, column).

    `image` is (band, y, x), `block_valid` is uint8 (row, column) with at least `WIDE` columns, and
    `luminance` is (band,). Each lane computes one block.
    """
    rows, columns = block_valid.shape
    zero = splat_wide(0.0)
    for row in range(rows):
        for start in range(0, columns, WIDE):
            column = min(start, columns - WIDE)  # the last vector overlaps the previous one
            top, left = row * BLOCK_SIDE, column * BLOCK_SIDE
            nan_if_empty = select_greater(load_wide(block_valid, (row, column)), 0.0, 0.0, np.nan)
            a = b = c = d = zero, zero, zero, zero  # the four rows of the blocks' luminance
            for band in range(len(image)):
                a, total = _add_row(image, (band, top, left), luminance[band], a, nan_if_empty)
                b, total = _add_row(image, (band, top + 1, left), luminance[band], b, total)
                c, total = _add_row(image, (band, top + 2, left), luminance[band], c, total)
                d, total = _add_row(image, (band, top + 3, left), luminance[band], d, total)
                store(features, (row, band, column), total * (1 / BLOCK_SIDE**2))
            textures = _compute_textures((a, b, c, d))
            for n in range(len(textures)):
                store(features, (row, len(image) + n, column), textures[n] + nan_if_empty)


@inline
def _add_row(image: np.ndarray, index: tuple, weight: float, grey: tuple, total: Vector) -> tuple:
    """Load one row of four pixels for each block. Return grey + weight * row, total + sum(row)."""
    a, b, c, d = load_wide_quads(image, index)
    right = fma(c, weight, grey[2]), fma(d, weight, grey[3])
    return (fma(a, weight, grey[0]), fma(b, weight, grey[1]), *right), total + ((a + b) + (c + d))


@inline
def _compute_textures(grey: tuple) -> tuple[Vector, ...]:
    """Return the five `TEXTURES` and the two `EXTREMES` of the 4 x 4 luminance `grey[y][x]`.

    `dVU` is the 2-D DCT coefficient of vertical frequency V and horizontal frequency U.
    """
    a, b, c, d = grey
    high = low = a[0]
    for x in range(BLOCK_SIDE):
        high = maximum(maximum(maximum(a[x], b[x]), maximum(c[x], d[x])), high)
        low = minimum(minimum(minimum(a[x], b[x]), minimum(c[x], d[x])), low)
    a, b, c, d = _compute_dct(*a), _compute_dct(*b), _compute_dct(*c), _compute_dct(*d)
    _, d10, d20, d30 = _compute_dct(a[0], b[0], c[0], d[0])
    d01, d11, d21, d31 = _compute_dct(a[1], b[1], c[1], d[1])
    d02, d12, d22, d32 = _compute_dct(a[2], b[2], c[2], d[2])
    d03, d13, d23, d33 = _compute_dct(a[3], b[3], c[3], d[3])
    diagonal = (d11 * d11 + _add_squares(d22, d23, d32, d33)) * 0.2
    fine_horizontal = _add_squares(d02, d03, d12, d13) * 0.25
    fine_vertical = _add_squares(d20, d30, d21, d31) * 0.25
    return d01 * d01, d10 * d10, diagonal, fine_horizontal, fine_vertical, low, high


@inline
def _compute_dct(a: Vector, b: Vector, c: Vector, d: Vector) -> tuple[Vector, ...]:
    """Return the orthonormal DCT-II of four samples."""
    outer_sum, inner_sum = a + d, b + c
    outer_difference, inner_difference = a - d, b - c
    return (
        (outer_sum + inner_sum) * 0.5,
        fma(outer_difference, _DCT_OUTER, inner_difference * _DCT_INNER),
        (outer_sum - inner_sum) * 0.5,
        fma(outer_difference, _DCT_INNER, inner_difference * -_DCT_OUTER),
    )


@inline
def _add_squares(a: Vector, b: Vector, c: Vector, d: Vector) -> Vector:
    return fma(a, a, b * b) + fma(c, c, d * d)


def compute_low_band(
    image: np.ndarray, block_valid: np.ndarray, config: FeatureConfig
) -> np.ndarray:
    """Return the wavelet LL band (band, y / 2, x / 2) of `image`, as float32 in the same units."""
    band_count, height, width = image.shape
    low_band = buffers.allocate_array((band_count, height // 2, width // 2), np.float32)
    if len(config.taps) == 2 and width >= 2 * WIDE:
        _downsample_haar(image, low_band)
    else:
        _filter_and_downsample(image, block_valid, np.array(config.taps, np.float32), low_band)
    return low_band


@no_alloc_kernel
def _downsample_haar(image: np.ndarray, out: np.ndarray) -> None:
    """Write the mean of each 2 x 2 pixels of `image` (band, y, x) to `out` (band, y / 2, x / 2)."""
    band_count, height, width = out.shape
    for band in range(band_count):
        for y in range(height):
            for start in range(0, width, WIDE):
                x = min(start, width - WIDE)
                a, b = load_wide_pairs(image, (band, 2 * y, 2 * x))
                c, d = load_wide_pairs(image, (band, 2 * y + 1, 2 * x))
                store(out, (band, y, x), ((a + b) + (c + d)) * 0.25)


@kernel
def _filter_and_downsample(
    image: np.ndarray, block_valid: np.ndarray, taps: np.ndarray, out: np.ndarray
) -> None:
    """Filter `image` (band, y, x) with `taps` along both axes into `out` (band, y / 2, x / 2).

    Pixels of the blocks where `block_valid` (row, column) is false count as outside the image.
    """
    band_count, height, width = out.shape
    transposed = np.empty((width, 2 * height), np.float32)  # after the horizontal pass
    for band in range(band_count):
        for y in range(2 * height):
            row, row_valid = image[band, y], block_valid[y // BLOCK_SIDE]
            for x in range(width):
                transposed[x, y] = _apply_filter(row, row_valid, 2 * x, taps)
        for x in range(width):
            column, column_valid = transposed[x], block_valid[:, 2 * x // BLOCK_SIDE]
            for y in range(height):
                out[band, y, x] = _apply_filter(column, column_valid, 2 * y, taps)


@inline
def _apply_filter(
    line: np.ndarray, block_valid: np.ndarray, index: int, taps: np.ndarray
) -> np.float32:
    """Correlate `line` with `taps` around `index`. `line[index]` replaces any missing sample."""
    total = np.float32(0)
    first = index + 1 - len(taps) // 2
    for i in range(first, first + len(taps)):
        is_valid = 0 <= i < len(line) and block_valid[i // BLOCK_SIDE]
        total += taps[i - first] * np.float32(line[i if is_valid else index])
    return total


def scale_features(features: np.ndarray, table: np.ndarray, extra_count: int) -> np.ndarray:
    """Standardize `features` (row, column, feature) with the coefficients in `table` (3, feature).

    Return a blocked array whose channels are the features, `extra_count` uninitialized channels,
    and a validity channel that is 1 for a valid block and 0 for an empty one.
    """
    rows, columns, feature_count = features.shape
    planar = np.ascontiguousarray(features.swapaxes(1, 2))  # no copy, for freshly computed features
    remainder = np.full((rows, feature_count, WIDE), np.nan, np.float32)
    remainder[..., : columns % WIDE] = planar[..., columns - columns % WIDE :]
    vectors = layout.allocate_blocked(rows, columns, feature_count + extra_count + 1)
    _write_standardized(planar, remainder, table, vectors)
    return vectors


@no_alloc_kernel
def _write_standardized(
    features: np.ndarray, remainder: np.ndarray, table: np.ndarray, vectors: np.ndarray
) -> None:
    """Write clip(gain * f(x) + offset) of each feature x, and the validity, to blocked `vectors`.

    The rows of `table` (3, feature) are epsilon, gain and offset. f(x) is log(x + epsilon) where
    epsilon > 0, and x elsewhere. `features` is (row, feature, column), with NaN for empty blocks.
    `remainder` (row, feature, lane) holds the columns of an incomplete last run, padded with NaN.
    """
    for row in range(vectors.shape[0]):
        for run in range(vectors.shape[1]):
            is_complete = (run + 1) * WIDE <= features.shape[2]
            out = vectors[row, run]
            source, column = (features[row], run * WIDE) if is_complete else (remainder[row], 0)
            validity = select_greater(load_wide(source, (0, column)), -np.inf, 1.0, 0.0)
            store_channel(out, len(out) - 1, validity)
            for n in range(len(source)):
                value = load_wide(source, (n, column))
                epsilon = load_scalar(table, (0, n))
                if epsilon > 0:
                    value = compute_fast_log(value + epsilon)
                value = fma(value, load_scalar(table, (1, n)), load_scalar(table, (2, n)))
                store_channel(out, n, select_greater(validity, 0.0, clip_outliers(value), 0.0))


@inline
def clip_outliers(value: Vector) -> Vector:
    """Clip a standardized value to `MAX_Z_SCORE` on either side of zero."""
    return minimum(maximum(value, -MAX_Z_SCORE), MAX_Z_SCORE)


@no_alloc_kernel
def apply_log_transform(vectors: np.ndarray, channels: np.ndarray, log_offset: np.ndarray) -> None:
    """Replace x by log(x - log_offset[n]) in each `channels[n]` of the blocked array `vectors`.

    The last channel is the validity, by which the result is multiplied to keep empty blocks zero.
    """
    for row in range(vectors.shape[0]):
        for run in range(vectors.shape[1]):
            blocks = vectors[row, run]
            for n in range(len(channels)):
                shifted = load_channel(blocks, channels[n]) - log_offset[n]
                logarithm = compute_fast_log(maximum(shifted, _MIN_LOG_ARGUMENT))
                validity = load_channel(blocks, len(blocks) - 1)
                store_channel(blocks, channels[n], logarithm * validity)


@no_alloc_kernel
def write_pooled_features(pooled: np.ndarray, count: int, vectors: np.ndarray) -> None:
    """Write the last `count` features of `pooled` to the channels before the last of `vectors`.

    Both arrays are blocked. `pooled` holds means over all finest blocks, and its last channel is
    the fraction of them that is valid. Dividing by it gives the mean over the valid ones.
    """
    for row in range(vectors.shape[0]):
        for run in range(vectors.shape[1]):
            means = pooled[row, run, -1 - count :]
            out = vectors[row, run, -1 - count :]
            scale = 1.0 / maximum(load_channel(means, count), 1e-6)
            for n in range(count):
                store_channel(out, n, load_channel(means, n) * scale)


class CacheTile(NamedTuple):
    """The buffers for one cache tile. Each tuple has one array for each of `MAX_LEVELS` levels."""

    pixels: np.ndarray
    """(band, y, x): the image of level 0, in the mosaic's dtype."""
    low_bands: tuple
    """(band, y / 2, x / 2): the image of the next level."""
    valid: tuple
    """bool (y, x)."""
    block_valid: tuple
    """bool (row, column)."""
    features: tuple
    """(row, feature, column), before standardization."""
    pooled: tuple
    """Blocked, as `Pyramid.pooled`."""
    vectors: tuple
    """Blocked, as `Pyramid.vectors`."""

    @classmethod
    def allocate(
        cls, band_count: int, dtype: np.dtype, feature_count: int, pooled_count: int
    ) -> CacheTile:
        """Allocate the buffers. Vectors above level 0 have `pooled_count` additional features."""
        shapes = [(ALIGNMENT >> level, TILE_WIDTH >> level) for level in range(MAX_LEVELS)]
        grids = [(height // BLOCK_SIDE, width // BLOCK_SIDE) for height, width in shapes]
        pooled = tuple(layout.allocate_blocked(*grid, feature_count + 1) for grid in grids)
        channel_count = feature_count + pooled_count + 1
        return cls(
            buffers.allocate_filled((band_count, *shapes[0]), 0, dtype),
            tuple(
                buffers.allocate_array((band_count, y // 2, x // 2), np.float32) for y, x in shapes
            ),
            tuple(buffers.allocate_array(shape, np.bool_) for shape in shapes),
            tuple(buffers.allocate_array(grid, np.bool_) for grid in grids),
            tuple(buffers.allocate_array((y, feature_count, x), np.float32) for y, x in grids),
            pooled,
            (pooled[0], *(layout.allocate_blocked(*grid, channel_count) for grid in grids[1:])),
        )


@no_alloc_kernel
def load_cache_tile(
    pixels: np.ndarray, valid: np.ndarray, top: int, left: int, tile: CacheTile
) -> int:
    """Copy `pixels` (band, y, x) and `valid` (y, x) from (top, left) into `tile`.

    Columns beyond the window become invalid. Return the number of valid pixels in the tile.
    """
    width = min(TILE_WIDTH, valid.shape[1] - left)
    valid_count = 0
    for y in range(ALIGNMENT):
        source = valid[top + y, left : left + width]
        target = tile.valid[0][y]
        count_in_row = np.uint16(0)  # a narrow accumulator vectorizes better
        for x in range(width):
            target[x] = source[x]
            count_in_row = np.uint16(count_in_row + source[x])
        target[width:] = False
        valid_count += int(count_in_row)
    for band in range(len(pixels) if valid_count else 0):
        for y in range(ALIGNMENT):
            source_pixels = pixels[band, top + y, left : left + width]
            target_pixels = tile.pixels[band, y]
            for x in range(width):
                target_pixels[x] = source_pixels[x]
    return valid_count


@no_alloc_kernel
def compute_tile_vectors(
    tile: CacheTile, all_valid: bool, level_count: int, luminance: np.ndarray, scaling: tuple
) -> None:
    """Compute `tile.vectors` of the first `level_count` levels from `tile.pixels`.

    The result equals that of `compute_features` and `Pyramid.from_features` for the Haar wavelet.
    `luminance` is (band,). `scaling` holds the table of `scale_features`, and the channels
    and log offsets of `apply_log_transform`.
    """
    table, brightness_channels, log_offset = scaling
    _compute_level_features(tile.pixels, 0, all_valid, luminance, tile)
    _write_standardized(tile.features[0], tile.features[0], table, tile.vectors[0])
    for level in range(1, level_count):
        features, vectors, pooled = tile.features[level], tile.vectors[level], tile.pooled[level]
        _compute_level_features(tile.low_bands[level - 1], level, all_valid, luminance, tile)
        _write_standardized(features, features, table, vectors)
        layout.write_child_means(tile.pooled[level - 1], pooled)
        write_pooled_features(pooled, vectors.shape[2] - pooled.shape[2], vectors)
    for level in range(level_count):
        apply_log_transform(tile.vectors[level], brightness_channels, log_offset)


@inline
def _compute_level_features(
    image: np.ndarray, level: int, all_valid: bool, luminance: np.ndarray, tile: CacheTile
) -> None:
    """Fill the validity, features and low band of `tile` at `level`, from that level's `image`."""
    valid, block_valid = tile.valid[level], tile.block_valid[level]
    if all_valid:
        block_valid[:] = True
    else:
        # Above level 0, a pixel is valid if the finer block that it comes from is.
        for y in range(len(valid) if level else 0):
            for x in range(valid.shape[1]):
                valid[y, x] = tile.block_valid[level - 1][y // 2, x // 2]
        _fill_partial_blocks(image, valid, valid.view(np.uint32), block_valid)
    _write_features(image, block_valid.view(np.uint8), luminance, tile.features[level])
    if level < MAX_LEVELS - 1:
        _downsample_haar(image, tile.low_bands[level])
