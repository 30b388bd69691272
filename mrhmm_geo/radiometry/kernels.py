"""Kernels of radiometric normalization: the vectors of cells, and the mixture's E step.

`radiometry/model.py` defines cells, vectors and states, and `radiometry/likelihood.py` patches.
A state's log-density is a quadratic form z' Q z of z = [vector, 1]. Each saturation group of cells
has separate forms. The kernels evaluate them for one patch at a time, which fits the CPU's cache.
"""

from typing import NamedTuple

import numpy as np

from mrhmm_geo._numba.jit import inline, kernel
from mrhmm_geo._numba.simd import (
    LANES,
    Vector,
    accumulate_four,
    compute_fast_exp,
    fma,
    load,
    load_four,
    load_scalar,
    make_four_sums,
    maximum,
    pad_last_axis,
    select_greater,
    splat,
    store,
    suppress_masked_store,
)

_QUADRANT_SIDE = 4


@kernel
def write_cell_moments(cells: np.ndarray, out: np.ndarray) -> None:
    """Write the moments of float32 `cells` (cell, band, 8, 8) to `out` (cell, band + 2).

    They are each band's mean in the top-left quadrant, and then the variances within and between
    the four quadrants, averaged over the bands.
    """
    band_count = cells.shape[1]
    for index in range(len(cells)):
        within = between = 0.0
        for band in range(band_count):
            # Values are taken relative to the first, so that a large mean costs no precision.
            origin = cells[index, band, 0, 0]
            mean_sum = mean_square_sum = 0.0
            for quadrant in range(4):
                top, left = _QUADRANT_SIDE * (quadrant >> 1), _QUADRANT_SIDE * (quadrant & 1)
                total = square_total = 0.0
                for y in range(_QUADRANT_SIDE):
                    for x in range(_QUADRANT_SIDE):
                        value = np.float64(cells[index, band, top + y, left + x] - origin)
                        total += value
                        square_total += value * value
                mean = total / _QUADRANT_SIDE**2
                within += (square_total / _QUADRANT_SIDE**2 - mean * mean) / 4
                mean_sum += mean
                mean_square_sum += mean * mean
                if not quadrant:
                    out[index, band] = origin + mean
            between += mean_square_sum / 4 - (mean_sum / 4) ** 2
        out[index, band_count] = within / band_count
        out[index, band_count + 1] = between / band_count


class MixturePrior(NamedTuple):
    """How the E step estimates the mixture weights of each patch."""

    global_weights: np.ndarray
    """(state,): the initial mixture weights of every patch."""
    global_fraction: float
    """The fraction of `global_weights` that each update keeps."""
    outlier_log_density: float
    """The log-density of a further, uniform component."""
    update_count: int
    """The EM updates of each patch's mixture weights."""


def run_expectation_step(
    vectors: np.ndarray,
    group_weights: np.ndarray,
    forms: np.ndarray,
    prior: MixturePrior,
    responsibilities: np.ndarray | None = None,
) -> np.ndarray:
    """Return the log-likelihoods (..., patch, cell) of the cells.

    Parameters
    ----------
    vectors : (..., patch, cell, dimension)
        The cells. Their count must be a multiple of 8.
    group_weights : (..., patch, group, cell)
        The weight of each cell in the estimate of its patch's mixture weights. It is positive in
        at most one group, whose forms then apply. Otherwise those of the first group do.
    forms : (..., group, state, dimension + 1, dimension + 1)
        The quadratic forms of the log-densities.
    prior : MixturePrior
        The estimate of the mixture weights.
    responsibilities : float32 (..., patch, state, cell), optional
        A C-contiguous array that receives the responsibilities.
    """
    arguments = _pack_arguments(vectors, group_weights, forms)
    shape = arguments[0].shape[:3]
    log_scales, totals = np.empty((2, *shape), np.float32)
    if responsibilities is None:
        responsibilities = np.empty(0, np.float32)
    _write_likelihoods(
        *arguments,
        prior.global_weights.astype(np.float32),
        prior.global_fraction,
        prior.outlier_log_density,
        prior.update_count,
        log_scales,
        totals,
        responsibilities.reshape(-1, shape[1], len(prior.global_weights), shape[2]),
    )
    return (np.log(totals) + log_scales).reshape(vectors.shape[:-1])


def compute_max_forms(
    vectors: np.ndarray, group_weights: np.ndarray, forms: np.ndarray
) -> np.ndarray:
    """Return the maximum (..., patch, cell) of `forms` over the states.

    The parameters are those of `run_expectation_step`.
    """
    arguments = _pack_arguments(vectors, group_weights, forms)
    maxima = np.empty(arguments[0].shape[:3], np.float32)
    _write_max_forms(*arguments, forms.shape[-3], maxima)
    return maxima.reshape(vectors.shape[:-1])


def _pack_arguments(
    vectors: np.ndarray, group_weights: np.ndarray, forms: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return float32 arrays with one leading axis, and `forms` as (fit, group, term, state).

    The terms are the products z[i] * z[j] with i <= j. The states are padded to whole vectors.
    """
    if vectors.shape[-2] % LANES:
        raise ValueError(f"vectors has {vectors.shape[-2]} cells; expected a multiple of {LANES}.")
    rows, columns = np.nonzero(np.tri(forms.shape[-1], dtype=bool).T)
    symmetric = forms[..., rows, columns] + forms[..., columns, rows] * (rows != columns)
    coefficients = pad_last_axis(symmetric.swapaxes(-1, -2))
    vectors, group_weights, coefficients = (
        np.ascontiguousarray(array, np.float32).reshape(-1, *array.shape[-3:])
        for array in (vectors, group_weights, coefficients)
    )
    return vectors, group_weights, coefficients


@inline
def _store_selected(out: np.ndarray, row: int, column: int, sums: tuple, weights: Vector) -> None:
    """Write four `sums` to four rows of `out`, in the lanes where `weights` is positive."""
    for offset in range(4):
        index = row + offset, column
        selected = select_greater(weights, 0.0, sums[offset], load(out, index))
        store(out, index, suppress_masked_store(selected))


@inline
def _write_forms(
    vectors: np.ndarray,
    group_weights: np.ndarray,
    coefficients: np.ndarray,
    terms: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the forms of one patch to `out` (state, cell). `terms` (term, lane) is scratch."""
    cell_count, dimension = vectors.shape
    term_count, state_count = coefficients.shape[1:]
    for cell in range(0, cell_count, LANES):
        # The terms z[i] * 1 are written first, because the others are their products.
        last = -1
        for row in range(dimension):
            last += dimension + 1 - row
            for lane in range(LANES):
                terms[last, lane] = load_scalar(vectors, (cell + lane, row))
        store(terms, (term_count - 1, 0), splat(1.0))
        term = 0
        for row in range(dimension):
            last = term + dimension - row
            factor = load(terms, (last, 0))
            for column in range(row, dimension):
                store(terms, (term, 0), factor * load(terms, (last, 0)))
                term += 1
                last += dimension - column
            term += 1

        for group in range(len(coefficients)):
            is_used = group == 0
            for lane in range(LANES):
                is_used |= load_scalar(group_weights, (group, cell + lane)) > 0
            if not is_used:
                continue
            weights = load(group_weights, (group, cell)) if group else splat(1.0)
            factors = coefficients[group]
            for state in range(0, state_count, 8):
                low = high = make_four_sums(splat(0.0))
                for term in range(term_count):
                    values = load(terms, (term, 0))
                    low = accumulate_four(low, load_four(factors, term, state), values)
                    high = accumulate_four(high, load_four(factors, term, state + 4), values)
                _store_selected(out, state, cell, low, weights)
                _store_selected(out, state + 4, cell, high, weights)


@inline
def _write_column_maxima(
    scores: np.ndarray, state_count: int, floor: float, out: np.ndarray
) -> None:
    """Write the maximum of `floor` and the first `state_count` rows of `scores` to `out`."""
    for cell in range(0, len(out), LANES):
        highest = splat(floor)
        for state in range(state_count):
            highest = maximum(load(scores, (state, cell)), highest)
        store(out, (cell,), highest)


@kernel
def _write_max_forms(
    vectors: np.ndarray,
    group_weights: np.ndarray,
    coefficients: np.ndarray,
    state_count: int,
    out: np.ndarray,
) -> None:
    """Do the work of `compute_max_forms`, on the results of `_pack_arguments`."""
    terms = np.empty((coefficients.shape[2], LANES), np.float32)
    scores = np.zeros((coefficients.shape[3], vectors.shape[2]), np.float32)
    for fit in range(len(vectors)):
        for patch in range(vectors.shape[1]):
            weights = group_weights[fit, patch]
            _write_forms(vectors[fit, patch], weights, coefficients[fit], terms, scores)
            _write_column_maxima(scores, state_count, -np.inf, out[fit, patch])


@kernel
def _write_likelihoods(
    vectors: np.ndarray,
    group_weights: np.ndarray,
    coefficients: np.ndarray,
    global_weights: np.ndarray,
    global_fraction: float,
    outlier_log_density: float,
    update_count: int,
    all_log_scales: np.ndarray,
    all_totals: np.ndarray,
    responsibilities: np.ndarray,
) -> None:
    """Do the work of `run_expectation_step`. A cell's likelihood is totals * exp(log_scales).

    `responsibilities` is skipped if it is empty.
    """
    fit_count, patch_count, cell_count, _ = vectors.shape
    state_count = len(global_weights)
    terms = np.empty((coefficients.shape[2], LANES), np.float32)
    scores = np.zeros((coefficients.shape[3], cell_count), np.float32)
    state_weights = np.empty(state_count, np.float32)
    cell_weights = np.empty(cell_count, np.float32)
    ratios = np.empty(cell_count, np.float32)
    lane_sums = np.empty(LANES, np.float32)
    for index in range(fit_count * patch_count):
        fit, patch = divmod(index, patch_count)
        weights = group_weights[fit, patch]
        log_scales = all_log_scales[fit, patch]
        totals = all_totals[fit, patch]
        _write_forms(vectors[fit, patch], weights, coefficients[fit], terms, scores)
        patch_weight = 0.0
        for cell in range(cell_count):
            cell_weights[cell] = 0
            for group in range(len(weights)):
                cell_weights[cell] += weights[group, cell]
            patch_weight += cell_weights[cell]

        # Densities are relative to each cell's highest, which avoids underflow.
        _write_column_maxima(scores, state_count, outlier_log_density, log_scales)
        for state in range(state_count):
            state_weights[state] = global_weights[state]
            for cell in range(0, cell_count, LANES):
                score = load(scores, (state, cell)) - load(log_scales, (cell,))
                store(scores, (state, cell), compute_fast_exp(score))

        for update in range(update_count + 1):
            for cell in range(0, cell_count, LANES):
                outlier = compute_fast_exp(outlier_log_density - load(log_scales, (cell,)))
                store(totals, (cell,), outlier)
            for state in range(state_count):
                weight = state_weights[state]
                for cell in range(0, cell_count, LANES):
                    density = load(scores, (state, cell))
                    store(totals, (cell,), fma(density, weight, load(totals, (cell,))))
            if update == update_count:
                break
            for cell in range(0, cell_count, LANES):
                store(ratios, (cell,), load(cell_weights, (cell,)) / load(totals, (cell,)))
            scale = (1 - global_fraction) / max(patch_weight, 1e-6)
            for state in range(state_count):
                count = splat(0.0)
                for cell in range(0, cell_count, LANES):
                    count += load(scores, (state, cell)) * load(ratios, (cell,))
                store(lane_sums, (0,), count)
                frequency = 0.0
                for lane in range(LANES):
                    frequency += lane_sums[lane]
                frequency *= state_weights[state] * scale
                state_weights[state] = frequency + global_fraction * global_weights[state]

        if len(responsibilities):
            for cell in range(0, cell_count, LANES):
                store(ratios, (cell,), splat(1.0) / load(totals, (cell,)))
            for state in range(state_count):
                weight = state_weights[state]
                for cell in range(0, cell_count, LANES):
                    value = load(scores, (state, cell)) * load(ratios, (cell,)) * weight
                    store(responsibilities, (fit, patch, state, cell), value)


@kernel
def assign_groups(
    evidence: np.ndarray,
    rows: np.ndarray,
    file_weights: np.ndarray,
    prior_weight: float,
    groups: np.ndarray,
) -> float:
    """Assign each file to one of the candidates `rows` of `evidence` (candidate, file).

    The assignment and a prior from the groups' sizes are updated in turn, four times. Write each
    file's candidate to `groups`, and return the sum of the files' log-posteriors.
    """
    log_prior = np.zeros(len(rows))
    total = 0.0
    for _ in range(5):
        sizes = np.zeros(len(rows))
        total = 0.0
        for file in range(len(file_weights)):
            weight = max(file_weights[file], 1e-3)
            best_index, best_score = 0, -np.inf
            for index in range(len(rows)):
                score = evidence[rows[index], file] + log_prior[index] * weight
                if score > best_score:
                    best_index, best_score = index, score
            groups[file] = rows[best_index]
            sizes[best_index] += file_weights[file]
            total += best_score
        size_sum = 0.0
        for index in range(len(rows)):
            size_sum += sizes[index] + 1e-3
        for index in range(len(rows)):
            log_prior[index] = np.log((sizes[index] + 1e-3) / size_sum) * prior_weight
    return total
