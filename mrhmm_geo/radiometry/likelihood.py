"""The likelihood of imagery under the radiometric model, and the correction that maximizes it.

A *correction* maps each optical band's value x to gain * x + offset. Cells, vectors and states are
those of `radiometry/model.py`. Cells are grouped in *patches*, each from one part of one file. Each
patch has separate mixture weights, so that a patch of only water is not corrected towards the
average land cover.

A saturated band is a censored observation: it shows only that the true value reaches the
saturation level. Leading axes, written "...", hold independent fits.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mrhmm_geo.radiometry.kernels import MixturePrior, compute_max_forms, run_expectation_step
from mrhmm_geo.radiometry.model import (
    RadiometricModel,
    compute_outer_products,
    compute_quadratic_forms,
)

_OUTLIER_LOG_DENSITY = -12.0
"""The log-density of a uniform outlier component. Higher values limit the influence of cells that
no state explains, and also discard more cells that a correction could explain."""

_GLOBAL_WEIGHT_FRACTION = 0.2
"""The fraction of a patch's mixture weights that comes from the training imagery's. Higher values
bias patches of uniform land cover; lower ones let a wrong correction pass as other land cover."""

_ANNEALING_VARIANCES = (0.1,) * 4 + (0.01,) * 5 + (0.0,) * 7
"""Added to the states' variances in each step of a fit. Without that, it stops at local optima."""

_OVERRELAXATION = 1.6
"""Lengthens the steps, which are short in expectation maximization. High values oscillate."""

_HESSIAN_DAMPING = 0.05
"""Added to the Hessian's diagonal. Higher values shorten the steps where the data are weak."""

_BASE_SATURATION_PROBABILITY = 0.05
"""The probability that a cell of any state saturates, as in glare. It limits such cells' weight."""

_BAND_COUPLING = 0.3
"""The precision of a prior that all bands have one gain and one offset. Higher values resist
spurious colour casts, and correct real ones less."""

_ACHROMATIC_COUPLING = 1e5
"""A value of that precision which acts as a constraint."""

_GAIN_RANGE = 0.25, 4.0

_PROBIT_SCALE = 1.7
"""The logistic function of this multiple of z approximates the normal distribution function."""


class SaturationGroup(NamedTuple):
    """The cells in which one set of bands is saturated.

    If that set is not empty, the textures of the cells are ignored too.
    """

    weights: np.ndarray
    """(..., patch, cell): the weight of each cell, which is 0 for those outside this group."""
    saturated_bands: tuple[int, ...] = ()
    """The saturated bands, as indices among the optical bands."""
    saturation_level: float = 0.0
    """The saturation level, in multiples of the model's `unit`."""


class Patches(NamedTuple):
    """The observed cells of one or more fits."""

    vectors: np.ndarray
    """(..., patch, cell, dimension)"""
    groups: list[SaturationGroup]
    """Disjoint groups of the cells. The first has no saturated band."""

    @property
    def weights(self) -> np.ndarray:
        """(..., patch, cell): the weight of each cell, in whichever group it is."""
        return self.group_weights.sum(axis=-2)

    @property
    def group_weights(self) -> np.ndarray:
        """(..., patch, group, cell): the weights of all groups."""
        return np.stack([group.weights for group in self.groups], axis=-2)


def build_correction_matrices(
    model: RadiometricModel, gains: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Return the matrices (..., dimension + 1, dimension + 1) that correct [vector, 1].

    `gains` and `offsets` are (..., band). The log variances shift by twice the mean log gain.
    """
    band_count = len(model.bands)
    bands = np.arange(band_count)
    matrices = np.tile(np.eye(model.means.shape[1] + 1), (*gains.shape[:-1], 1, 1))
    matrices[..., bands, bands] = gains
    matrices[..., bands, -1] = offsets
    matrices[..., band_count:-1, -1] = 2 * np.log(gains).mean(axis=-1, keepdims=True)
    return matrices


def compute_max_log_densities(
    model: RadiometricModel, patches: Patches, matrices: np.ndarray, added_variance: float
) -> np.ndarray:
    """Return the log-density (..., patch, cell) of each corrected cell under its best state."""
    forms = _compute_corrected_forms(model, patches, matrices, added_variance)
    return compute_max_forms(patches.vectors, patches.group_weights, forms)


def _compute_corrected_forms(
    model: RadiometricModel, patches: Patches, matrices: np.ndarray, added_variance: float
) -> np.ndarray:
    """Return the forms (..., group, state, dimension + 1, dimension + 1) of the log-densities.

    `added_variance` widens every state. With a state's quadratic form Q and the matrix A, the
    log-density of z is z' (A' Q A) z, so the cells themselves are never transformed.
    """
    group_forms = []
    for group in patches.groups:
        forms = _compute_marginal_forms(model, added_variance, group.saturated_bands)
        forms = matrices.swapaxes(-1, -2)[..., None, :, :] @ forms @ matrices[..., None, :, :]
        if group.saturated_bands:
            log_probability, _, _ = _compute_saturation_terms(
                model, group, matrices, added_variance
            )
            forms[..., -1, -1] += log_probability.mean(axis=-1)
        group_forms.append(forms)
    return np.stack(group_forms, axis=-4)


def compute_cell_likelihoods(
    model: RadiometricModel,
    patches: Patches,
    matrices: np.ndarray,
    responsibilities: np.ndarray | None = None,
) -> np.ndarray:
    """Return the log-likelihoods (..., patch, cell), and fill `responsibilities` if it is given.

    The log-likelihoods are those of the uncorrected cells: they include the correction's Jacobian.
    """
    scores = _run_expectation_step(model, patches, matrices, 0.0, 2, responsibilities)
    return _add_log_jacobian(model, patches, matrices, scores)


def allocate_responsibilities(model: RadiometricModel, patches: Patches) -> np.ndarray:
    """Return an uninitialized float32 array (..., patch, state, cell)."""
    *patch_shape, cell_count, _ = patches.vectors.shape
    return np.empty((*patch_shape, len(model.weights), cell_count), np.float32)


def _add_log_jacobian(
    model: RadiometricModel, patches: Patches, matrices: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    log_gains = np.log(abs(matrices[..., : len(model.bands), :-1]).sum(axis=-1))
    for group in patches.groups:
        log_jacobian = np.delete(log_gains, group.saturated_bands, axis=-1).sum(axis=-1)
        scores = scores + log_jacobian[..., None, None] * (group.weights > 0)
    return scores


def compute_patch_likelihoods(
    model: RadiometricModel, patches: Patches, matrices: np.ndarray
) -> np.ndarray:
    """Return the weighted mean (..., patch) of the log-likelihoods of each patch's cells."""
    scores = compute_cell_likelihoods(model, patches, matrices)
    weights = patches.weights
    return (scores * weights).sum(axis=-1) / np.maximum(weights.sum(axis=-1), 1e-6)


def maximize_likelihood(
    model: RadiometricModel,
    patches: Patches,
    gains: np.ndarray,
    offsets: np.ndarray,
    first_step: int = 0,
    achromatic: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gains and offsets (fit, band) that maximize the likelihood of `patches`.

    The method is expectation maximization from the initial `gains` and `offsets`, with one
    Gauss-Newton step as the M step. A start near the optimum may skip the annealing steps before
    `first_step`. An `achromatic` correction has the same gain and offset in all bands.
    """
    band_count = gains.shape[1]
    total_weights = np.maximum(patches.weights.sum(axis=(1, 2)), 1e-6)
    if achromatic:
        gains = gains.mean(axis=1, keepdims=True).repeat(band_count, 1)
        offsets = offsets.mean(axis=1, keepdims=True).repeat(band_count, 1)
    # The prior penalizes each gain's and each offset's deviation from the mean over the bands.
    coupling = _ACHROMATIC_COUPLING if achromatic else _BAND_COUPLING
    prior_precision = coupling * np.kron(np.eye(2), np.eye(band_count) - 1 / band_count)
    outer_products = compute_outer_products(patches.vectors)
    responsibilities = allocate_responsibilities(model, patches)
    for added_variance in _ANNEALING_VARIANCES[first_step:]:
        matrices = build_correction_matrices(model, gains, offsets)
        _run_expectation_step(model, patches, matrices, added_variance, 1, responsibilities)
        gradient = -np.hstack([gains, offsets]) @ prior_precision
        hessian = prior_precision + _HESSIAN_DAMPING * np.eye(2 * band_count)
        for group in patches.groups:
            weights = (group.weights / total_weights[:, None, None]).astype(np.float32)
            group_gradient, group_hessian = _compute_derivatives(
                model,
                (responsibilities @ (outer_products * weights[..., None])).sum(axis=1, dtype=float),
                group,
                matrices,
                added_variance,
            )
            gradient = gradient + group_gradient
            hessian = hessian + group_hessian
        step = _OVERRELAXATION * np.linalg.solve(hessian, gradient[..., None])[..., 0]
        gains = (gains + step[:, :band_count]).clip(*_GAIN_RANGE)
        offsets = offsets + step[:, band_count:]
    return gains, offsets


def _run_expectation_step(
    model: RadiometricModel,
    patches: Patches,
    matrices: np.ndarray,
    added_variance: float,
    weight_update_count: int,
    responsibilities: np.ndarray | None,
) -> np.ndarray:
    """Return the log-likelihoods of the corrected cells, and fill `responsibilities`.

    Each patch's mixture weights start from the model's, and get `weight_update_count` EM updates.
    """
    forms = _compute_corrected_forms(model, patches, matrices, added_variance)
    prior = MixturePrior(
        model.weights, _GLOBAL_WEIGHT_FRACTION, _OUTLIER_LOG_DENSITY, weight_update_count
    )
    return run_expectation_step(
        patches.vectors, patches.group_weights, forms, prior, responsibilities
    )


def _compute_derivatives(
    model: RadiometricModel,
    moments: np.ndarray,
    group: SaturationGroup,
    matrices: np.ndarray,
    added_variance: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Differentiate the expected log-likelihood of one group with respect to [gains, offsets].

    `moments` (fit, state, (dimension + 1) ** 2) are the weighted sums of the cells' outer products.
    Return the gradient (fit, 2 * band) and the Gauss-Newton approximation of the negative Hessian.
    """
    fit_count, size = matrices.shape[:2]
    band_count = len(model.bands)
    state_count = len(model.weights)
    bands = np.arange(band_count)
    gains = matrices[:, bands, bands]

    # The Gaussian terms sum to a' C a, where a is the flattened matrix and C is `curvature`.
    forms = _compute_marginal_forms(model, added_variance, group.saturated_bands).reshape(
        state_count, -1
    )
    curvature = (forms.T @ moments).reshape(fit_count, size, size, size, size).swapaxes(2, 3)
    # `jacobian` holds the derivatives of a with respect to the gains and offsets.
    jacobian: np.ndarray = np.zeros((fit_count, 2 * band_count, size, size))
    jacobian[:, bands, bands, bands] = 1
    jacobian[:, band_count + bands, bands, -1] = 1
    jacobian[:, :band_count, band_count:-1, -1] = 2 / band_count / gains[..., None]
    jacobian = jacobian.reshape(fit_count, 2 * band_count, -1)
    projected = -2 * jacobian @ curvature.reshape(fit_count, size**2, size**2)
    gradient = -(projected @ matrices.reshape(fit_count, -1, 1))[..., 0]
    hessian = projected @ jacobian.swapaxes(1, 2)

    # The change of variables adds log(gain) for each unsaturated band of each cell.
    state_totals = moments[:, :, -1:]
    band_totals = state_totals.sum(axis=1) * ~np.isin(bands, group.saturated_bands)
    gradient[:, :band_count] += band_totals / gains
    hessian[:, bands, bands] += band_totals / gains**2

    if group.saturated_bands:
        # A saturated band's term depends on its corrected level, gain * level + offset.
        identity = np.eye(band_count)
        level_jacobian = np.hstack([group.saturation_level * identity, identity])[
            list(group.saturated_bands)
        ]
        _, first, second = _compute_saturation_terms(model, group, matrices, added_variance)
        first = (state_totals * first).sum(axis=1)
        second = (state_totals * second).sum(axis=1)
        gradient += first @ level_jacobian / len(group.saturated_bands)
        hessian += (
            level_jacobian.T @ (second[..., None] * level_jacobian) / len(group.saturated_bands)
        )
    return gradient, hessian


def _compute_saturation_terms(
    model: RadiometricModel, group: SaturationGroup, matrices: np.ndarray, added_variance: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the log-probability that a band exceeds the corrected saturation level.

    Also return its derivative with respect to that level, and the square of the derivative, which
    approximates the negative second derivative. All are (..., state, saturated band).
    """
    bands = list(group.saturated_bands)
    levels = (
        matrices[..., bands, :-1].sum(axis=-1) * group.saturation_level + matrices[..., bands, -1]
    )
    stds = np.sqrt(model.covariances[:, bands, bands] + added_variance)
    logits = _PROBIT_SCALE * (levels[..., None, :] - model.means[:, bands]) / stds
    tail = 1 / (1 + np.exp(logits.clip(max=50)))
    probability = tail + _BASE_SATURATION_PROBABILITY
    derivative = -_PROBIT_SCALE / stds * tail * (1 - tail) / probability
    return np.log(probability), derivative, derivative**2


@lru_cache(16)
def _compute_marginal_forms(
    model: RadiometricModel, added_variance: float, saturated_bands: tuple[int, ...]
) -> np.ndarray:
    """Return the quadratic forms of the states' marginals over the observed entries of a vector.

    With `saturated_bands`, only the other bands' means are observed. The forms are
    (state, dimension + 1, dimension + 1), with zeros in the unobserved rows and columns.
    """
    dimension = model.means.shape[1]
    observed = np.arange(dimension)
    if saturated_bands:
        observed = np.delete(np.arange(len(model.bands)), saturated_bands)
    covariances = model.covariances[:, observed[:, None], observed]
    covariances = covariances + added_variance * np.eye(len(observed))
    entries = np.append(observed, dimension)
    forms = np.zeros((len(model.weights), dimension + 1, dimension + 1))
    forms[:, entries[:, None], entries] = compute_quadratic_forms(
        model.means[:, observed], covariances
    )
    return forms
