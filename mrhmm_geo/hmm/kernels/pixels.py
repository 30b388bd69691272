"""Kernels of the pixel level, which turn the finest blocks' class probabilities into pixel classes.

A *patch* is the 4 x 8 pixels between the centres of 2 x 3 blocks. It is identified by the row and
column of its top-left block, and its 32 values are stored in raster order. A patch is *ambiguous*
unless its blocks agree on one class. Each pixel x of an ambiguous patch gets the class

    argmax_c  log prior(c) + max_{s in c} log b_s(x)

among the patch's *candidate* classes. The prior is interpolated between the six blocks. b_s is the
Gaussian density of state s, and the second term is called the log-likelihood of the class.

A *lane* is one element of a SIMD vector, which has `LANES` (8) or `WIDE` (8 or 16) of them. A
*blocked* array stores the block in column `run * WIDE + lane` at [row, run, channel, lane].

Arguments that several kernels share:

| Argument              | Shape                    | Content                                     |
|-----------------------|--------------------------|---------------------------------------------|
| `block_probabilities` | (row, run, class, lane)  | Blocked class probabilities; 0 if empty     |
| `valid`               | uint8 (y, x)             | 1 for a valid pixel, 0 for nodata           |
| `patches`             | (patch, 2)               | Row and column of the top-left block        |
| `candidates`          | (candidate, 2)           | Index into `patches` and class, by patch    |
| `log_likelihoods`     | (candidate, 32)          | For each pixel of the candidate's patch     |
| `block_weights`       | (6, 32)                  | Weight of each block, by rows, at a pixel   |
| `classes`             | uint8 (y, x)             | Output class indices; `NO_CLASS` for nodata |
"""

import numpy as np

from mrhmm_geo._numba.jit import inline, kernel
from mrhmm_geo._numba.simd import (
    LANES,
    WIDE,
    Vector,
    accumulate_four,
    allocate_scratch,
    compute_fast_exp,
    compute_fast_log,
    extract_shifted,
    fma,
    load,
    load_four,
    load_scalar,
    load_sixteen,
    load_wide,
    make_four_sums,
    maximum,
    minimum,
    prefetch,
    select_greater,
    splat_wide,
    store,
)
from mrhmm_geo.features.kernels.extraction import clip_outliers
from mrhmm_geo.hmm.kernels.gaussians import accumulate_terms
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.window import BLOCK_SIDE

PATCH_WIDTH = LANES
"""Width of a patch in pixels."""

PATCH_SIZE = BLOCK_SIDE * PATCH_WIDTH
"""Pixels in a patch."""

_MIN_CANDIDATE_RATIO = 0.08
"""A class is a candidate if its probability in one of the six blocks reaches this fraction of the
highest probability among them. Lower values let pixels recover more classes, and cost time."""

_PREFETCH_PATCHES = 4
"""Prefetch distance in patches."""

_AMBIGUOUS = 254
"""Replaces the class index of a block or patch that has no confident class."""

_UNSIGNED_WIDE = np.uint64(WIDE)  # unsigned division compiles to a shift
_REPEAT_BYTE = np.uint64(0x0101010101010101)  # a byte times this fills all eight bytes


@inline
def _load_pair(pairs: np.ndarray, n: int) -> tuple[int, int]:
    return load_scalar(pairs, (n, 0)), load_scalar(pairs, (n, 1))


@inline
def _load_probability(blocked: np.ndarray, row: int, column: int, class_index: int) -> float:
    """Return the probability of one class in the block at (row, column)."""
    run, lane = np.uint64(column) // _UNSIGNED_WIDE, np.uint64(column) % _UNSIGNED_WIDE
    return load_scalar(blocked, (row, run, class_index, lane))


@inline
def _get_patch_origin(patches: np.ndarray, n: int) -> tuple[int, int]:
    """Return y and x of the top-left pixel of patch `n`."""
    row, column = _load_pair(patches, n)
    return BLOCK_SIDE * row + BLOCK_SIDE // 2, BLOCK_SIDE * column + BLOCK_SIDE // 2


@kernel
def fill_unambiguous_patches(
    block_probabilities: np.ndarray,
    valid: np.ndarray,
    top: int,
    left: int,
    bottom: int,
    right: int,
    threshold: float,
    classes: np.ndarray,
    ambiguous_patches: np.ndarray,
) -> int:
    """Fill `classes` for each patch whose valid blocks all give one class at least `threshold`.

    The patches are those of block rows [top, bottom) and every second column of [left, right).
    Write the others to `ambiguous_patches` (patch count + 1, 2), and return their number. The
    extra row absorbs a write that is made without a branch.
    """
    block_classes = np.empty((2, block_probabilities.shape[1] * WIDE), np.uint8)  # two block rows
    patch_classes = np.empty((right - left) // 2, np.uint8)
    words = np.empty(len(patch_classes), np.uint64)  # each patch's class in all of its 8 columns
    even_row, odd_row = block_classes[0, left:], block_classes[1, left:]
    pixel_classes = words.view(np.uint8)
    count = 0
    first_x = BLOCK_SIDE * left + BLOCK_SIDE // 2
    _classify_block_row(block_probabilities, top, threshold, block_classes)
    for row in range(top, bottom):
        _classify_block_row(block_probabilities, row + 1, threshold, block_classes)
        # Separate loops, so that the first two are vectorized.
        for n in range(len(patch_classes)):
            patch_classes[n] = _find_common_class(even_row, odd_row, 2 * n)
        for n in range(len(patch_classes)):
            words[n] = patch_classes[n] * _REPEAT_BYTE
        for n in range(len(patch_classes)):  # appends without a branch
            ambiguous_patches[np.uint64(count), 0] = row
            ambiguous_patches[np.uint64(count), 1] = left + 2 * n
            count += patch_classes[n] == _AMBIGUOUS
        for y in range(
            BLOCK_SIDE * row + BLOCK_SIDE // 2, BLOCK_SIDE * (row + 1) + BLOCK_SIDE // 2
        ):
            row_valid, out = valid[y, first_x:], classes[y, first_x:]
            for x in range(len(pixel_classes)):
                # For nodata, 0 - 1 wraps around to `NO_CLASS`, in which all bits are set.
                out[x] = pixel_classes[x] | np.uint8(row_valid[x] - 1)
    return count


@inline
def _classify_block_row(
    block_probabilities: np.ndarray, row: int, threshold: float, out: np.ndarray
) -> None:
    """Write the most probable class of each block in `row` to `out[row % 2]`.

    It is `_AMBIGUOUS` if its probability is below `threshold`, and `NO_CLASS` for an empty block.
    """
    for run in range(block_probabilities.shape[1]):
        max_probability = splat_wide(0.0)
        best_class = splat_wide(NO_CLASS)
        for class_index in range(block_probabilities.shape[2]):
            probability = load_wide(block_probabilities, (row, run, class_index, 0))
            best_class = select_greater(probability, max_probability, class_index, best_class)
            max_probability = maximum(probability, max_probability)
        fallback = select_greater(max_probability, 0.0, _AMBIGUOUS, NO_CLASS)
        best_class = select_greater(threshold, max_probability, fallback, best_class)
        store(out, (row & 1, run * WIDE), best_class)


@inline
def _find_common_class(even_row: np.ndarray, odd_row: np.ndarray, column: int) -> np.uint8:
    """Return the class that the 2 x 3 blocks from `column` on share, or `_AMBIGUOUS`.

    Empty blocks are ignored: `NO_CLASS` cannot lower the minimum, and plus 1 it wraps around to 0.
    """
    lowest = np.uint8(NO_CLASS)
    highest_plus_one = np.uint8(0)
    for step in range(3):
        for block_class in even_row[column + step], odd_row[column + step]:
            lowest = min(lowest, block_class)
            highest_plus_one = max(highest_plus_one, np.uint8(block_class + 1))
    return lowest if highest_plus_one == np.uint8(lowest + 1) else np.uint8(_AMBIGUOUS)


@kernel
def list_candidates(
    block_probabilities: np.ndarray, patches: np.ndarray, class_count: int, out: np.ndarray
) -> int:
    """Write the candidates of `patches` to `out` (patch * class + 1, 2). Return their number.

    The extra row absorbs a write that is made without a branch.
    """
    class_maxima = np.empty(class_count, np.float32)
    count = 0
    for n in range(len(patches)):
        row, column = _load_pair(patches, n)
        patch_maximum = np.float32(0)
        for class_index in range(class_count):
            class_maximum = np.float32(0)
            for block in range(6):
                y, x = row + (block & 1), column + block // 2
                probability = _load_probability(block_probabilities, y, x, class_index)
                class_maximum = max(class_maximum, probability)
            class_maxima[class_index] = class_maximum
            patch_maximum = max(patch_maximum, class_maximum)
        threshold = np.float32(_MIN_CANDIDATE_RATIO) * patch_maximum
        for class_index in range(class_count):  # appends without a branch
            out[count, 0], out[count, 1] = n, class_index
            count += load_scalar(class_maxima, (class_index,)) >= threshold
    return count


@kernel
def extract_patch_features(
    pixels: np.ndarray,
    valid: np.ndarray,
    first_row: int,
    patches: np.ndarray,
    scaling: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the feature vectors of the patches' pixels to `out` (patch, 2 * band * 32).

    The features are each band of `pixels` (band, y, x), and then each band's mean over the valid
    ones of 3 x 3 pixels. They are standardized with the gains and offsets in `scaling` (2, band),
    and clipped. Block row 0 of `patches` starts at pixel row `first_row` of `pixels` and `valid`.
    """
    band_count = len(pixels)
    inverse_counts = allocate_scratch(BLOCK_SIDE, LANES)
    for n in range(len(patches)):
        top, left = _get_patch_origin(patches, n)
        next_y, next_x = _get_patch_origin(patches, min(n + _PREFETCH_PATCHES, len(patches) - 1))
        top, next_y = top + first_row, next_y + first_row
        validity = _load_with_halo(valid, (), top, left)
        for y in range(BLOCK_SIDE):
            valid_count = _add_valid_3x3(validity, validity, y)
            store(inverse_counts, (y, 0), 1.0 / maximum(valid_count, 1.0))
        for band in range(band_count):
            gain, offset = load_scalar(scaling, (0, band)), load_scalar(scaling, (1, band))
            rows = _load_with_halo(pixels, (band,), top, left)
            for y in range(-1, BLOCK_SIDE + 1):
                prefetch(pixels, (band, next_y + y, next_x))
            for y in range(BLOCK_SIDE):
                value = fma(load(pixels, (band, top + y, left)), gain, offset)
                mean = _add_valid_3x3(rows, validity, y) * load(inverse_counts, (y, 0))
                mean = fma(mean, gain, offset)
                index = band * PATCH_SIZE + y * LANES
                store(out, (n, index), clip_outliers(value))
                store(out, (n, band_count * PATCH_SIZE + index), clip_outliers(mean))


@inline
def _load_with_halo(array: np.ndarray, prefix: tuple, top: int, left: int) -> tuple[Vector, ...]:
    """Load the six rows of a patch and its one-pixel halo from `array[prefix]`, in lanes 0 to 9."""
    y, x = top - 1, left - 1
    return (
        load_sixteen(array, (*prefix, y, x)),
        load_sixteen(array, (*prefix, y + 1, x)),
        load_sixteen(array, (*prefix, y + 2, x)),
        load_sixteen(array, (*prefix, y + 3, x)),
        load_sixteen(array, (*prefix, y + 4, x)),
        load_sixteen(array, (*prefix, y + 5, x)),
    )


@inline
def _add_valid_3x3(rows: tuple, validity: tuple, y: int) -> Vector:
    """Sum the valid values among the 3 x 3 pixels around each pixel of a patch's row `y`."""
    column_sums = (
        _mask_row(rows, validity, y)
        + _mask_row(rows, validity, y + 1)
        + _mask_row(rows, validity, y + 2)
    )
    left, centre, right = extract_shifted(column_sums)
    return left + centre + right


@inline
def _mask_row(rows: tuple, validity: tuple, y: int) -> Vector:
    return select_greater(validity[y], 0.0, rows[y], 0.0)


@kernel
def score_candidates(
    vectors: np.ndarray,
    candidates: np.ndarray,
    weights: np.ndarray,
    states_per_class: int,
    out: np.ndarray,
) -> None:
    """Write the log-likelihoods max_{s in c} log b_s(x) of each candidate to `out` (candidate, 32).

    `vectors` comes from `extract_patch_features`. `weights` is (state, (feature + 1) * 4 terms),
    with the states ordered by class; log b_s(x) = z[0] - sum(z[1:] ** 2) for z = [x, 1] @ weights.
    The four *terms* of z are thus one linear projection and three that are squared.
    """
    feature_count = weights.shape[1] // 4 - 1
    zeros = make_four_sums(splat_wide(0.0))
    for candidate in range(len(candidates)):
        n, class_index = _load_pair(candidates, candidate)
        first_state = class_index * states_per_class
        # Two vectors of pixels, `low` and `high`, share each load of weights.
        for pixel in range(0, PATCH_SIZE, 2 * WIDE):
            best_low = best_high = splat_wide(-1e30)
            for state in range(first_state, (class_index + 1) * states_per_class):
                biases = load_four(weights, state, 4 * feature_count)
                low = high = accumulate_four(zeros, biases, splat_wide(1.0))
                for feature in range(feature_count):
                    factors = load_four(weights, state, 4 * feature)
                    index = feature * PATCH_SIZE + pixel
                    low = accumulate_four(low, factors, load_wide(vectors, (n, index)))
                    high = accumulate_four(high, factors, load_wide(vectors, (n, index + WIDE)))
                best_low = maximum(accumulate_terms(best_low, low, True), best_low)
                best_high = maximum(accumulate_terms(best_high, high, True), best_high)
            store(out, (candidate, pixel), best_low)
            store(out, (candidate, pixel + WIDE), best_high)


@kernel
def classify_ambiguous_patches(
    block_probabilities: np.ndarray,
    valid: np.ndarray,
    patches: np.ndarray,
    candidates: np.ndarray,
    log_likelihoods: np.ndarray,
    block_weights: np.ndarray,
    classes: np.ndarray,
) -> None:
    """Give each pixel of `patches` the candidate that maximizes log prior + log-likelihood."""
    patch_classes = allocate_scratch(1, PATCH_SIZE)
    stop = 0
    for n in range(len(patches)):
        start, stop = stop, _find_candidates_end(candidates, stop, n)
        for pixel in range(0, PATCH_SIZE, WIDE):
            max_logit = splat_wide(-np.inf)
            best_class = splat_wide(0.0)
            for candidate in range(start, stop):
                class_index = load_scalar(candidates, (candidate, 1))
                log_prior = _compute_log_prior(
                    block_probabilities, patches, n, class_index, block_weights, pixel
                )
                logit = log_prior + load_wide(log_likelihoods, (candidate, pixel))
                best_class = select_greater(max_logit, logit, best_class, class_index)
                max_logit = maximum(logit, max_logit)
            store(patch_classes, (0, pixel), best_class)
        top, left = _get_patch_origin(patches, n)
        for y in range(BLOCK_SIDE):
            validity = load(valid, (top + y, left))
            row_classes = load(patch_classes, (0, y * LANES))
            store(classes, (top + y, left), select_greater(validity, 0.0, row_classes, NO_CLASS))


@kernel
def write_pixel_probabilities(
    block_probabilities: np.ndarray,
    valid: np.ndarray,
    patches: np.ndarray,
    candidates: np.ndarray,
    log_likelihoods: np.ndarray,
    block_weights: np.ndarray,
    class_count: int,
    inverse_temperature: float,
    confidence: np.ndarray,
    probabilities: np.ndarray,
    first_row: int,
) -> None:
    """Compute softmax(inverse_temperature * (log prior + log-likelihood)) at each patch's pixels.

    A class that is not a candidate gets the lowest log-likelihood of the candidates.

    The result goes to `probabilities` (class, y, x), offset by `first_row` rows, with NaN for
    nodata. Its maximum goes to `confidence`, uint8 (y, x), in percent, with `NO_CLASS` for nodata.
    An output whose first axis has length 0 is skipped.
    """
    scores = allocate_scratch(class_count, PATCH_SIZE)  # logits, and then their exponentials
    totals = allocate_scratch(1, PATCH_SIZE)
    stop = 0
    for n in range(len(patches)):
        start, stop = stop, _find_candidates_end(candidates, stop, n)
        for pixel in range(0, PATCH_SIZE, WIDE):
            for class_index in range(class_count):
                log_prior = _compute_log_prior(
                    block_probabilities, patches, n, class_index, block_weights, pixel
                )
                store(scores, (class_index, pixel), log_prior)
            baseline = splat_wide(np.inf)
            for candidate in range(start, stop):
                baseline = minimum(baseline, load_wide(log_likelihoods, (candidate, pixel)))
            for candidate in range(start, stop):
                index = load_scalar(candidates, (candidate, 1)), pixel
                log_ratio = load_wide(log_likelihoods, (candidate, pixel)) - baseline
                store(scores, index, load_wide(scores, index) + log_ratio)
            max_logit = splat_wide(-np.inf)
            for class_index in range(class_count):
                max_logit = maximum(max_logit, load_wide(scores, (class_index, pixel)))
            total = splat_wide(0.0)
            for class_index in range(class_count):
                logit = load_wide(scores, (class_index, pixel)) - max_logit
                unnormalized = compute_fast_exp(logit * inverse_temperature)
                store(scores, (class_index, pixel), unnormalized)
                total += unnormalized
            store(totals, (0, pixel), total)
        top, left = _get_patch_origin(patches, n)
        for y in range(BLOCK_SIDE):
            validity = load(valid, (top + y, left))
            # The best class has exp(0) = 1, so `scale` is also the highest probability.
            scale = select_greater(validity, 0.0, 1.0 / load(totals, (0, y * LANES)), np.nan)
            if len(confidence):
                percent = select_greater(validity, 0.0, fma(scale, 100.0, 0.5), NO_CLASS)
                store(confidence, (top + y, left), percent)
            for class_index in range(len(probabilities)):
                probability = load(scores, (class_index, y * LANES)) * scale
                store(probabilities, (class_index, first_row + top + y, left), probability)


@inline
def _compute_log_prior(
    block_probabilities: np.ndarray,
    patches: np.ndarray,
    n: int,
    class_index: int,
    block_weights: np.ndarray,
    first_pixel: int,
) -> Vector:
    """Return the log of a class's probability, interpolated at `WIDE` pixels of patch `n`."""
    row, column = _load_pair(patches, n)
    prior = splat_wide(1e-9)
    for block in range(6):
        y, x = row + block // 3, column + block % 3
        probability = _load_probability(block_probabilities, y, x, class_index)
        prior = fma(load_wide(block_weights, (block, first_pixel)), probability, prior)
    return compute_fast_log(prior)


@inline
def _find_candidates_end(candidates: np.ndarray, index: int, n: int) -> int:
    """Return the index after the last candidate of patch `n`, whose first is at `index`."""
    while index < len(candidates) and load_scalar(candidates, (index, 0)) == n:
        index += 1
    return index
