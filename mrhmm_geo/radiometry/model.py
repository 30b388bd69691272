"""The radiometric model: a Gaussian mixture over small cells of the training imagery.

Radiometric normalization finds the gains and offsets that make new imagery most likely under this
mixture. The classifier's states cannot serve for that: they are trained discriminatively, so they
are not densities. The mixture is fitted by maximum likelihood, and needs no labels.

A *cell* is a square of 8 x 8 pixels. Its *vector* holds the mean of each optical band, and then two
log variances that describe its texture. An *optical band* is one that illumination affects, unlike
a height, an index or a flag. A *state* is a component of the mixture.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mrhmm_geo.errors import InputError
from mrhmm_geo.radiometry.kernels import write_cell_moments

CELL_SIDE = 8
"""Side of a cell in pixels."""

MAX_CELL_COUNT = 16_000
"""The maximum number of cells in a fit. The fitting time is proportional to it."""

_MIN_CELL_COUNT = 200
"""With fewer cells, no model is fitted, and so no imagery is normalized."""

_MAX_STATE_COUNT = 48
"""More states describe rarer land cover, and slow down every normalization."""

_MIN_CELLS_PER_STATE = 100
"""Limits the number of states for a small sample. Lower values risk overfitting."""

_EM_ITERATION_COUNT = 25

_VARIANCE_EPSILON = 2e-4
"""Added to a cell's variances before the logarithm, in units of `unit` squared. Lower values
resolve fainter textures, and also amplify noise."""

_BRIGHTNESS_VARIANCE_FLOOR = 3e-4
"""Added to each state's variance of the band means. Lower values allow sharper, less robust
states."""

_TEXTURE_VARIANCE_FLOOR = 0.02
"""Added to each state's variance of the two log variances, with the same effect."""

_MAX_ABSOLUTE_MEAN = 30
"""Beyond this multiple of `unit`, float32 products of vectors are too imprecise for a model."""

_MIN_SHADING_CORRELATION = 0.08
"""A band is optical if its fine shading correlates this much with another band's. Lower values
admit noisier optical bands, and also more height layers."""

_MAX_MAGNITUDE_RATIO = 8
"""A band whose values are this much smaller than the median band's is an index, not optical."""

_CLOUD_PERCENTILE = 92
"""A cloud is brighter than this percentile of the training imagery. Lower values find thinner
clouds, and mistake more bright surfaces for them."""

_SIMULATED_CELL_COUNT = 4000


@dataclass(frozen=True, eq=False)
class RadiometricModel:
    """A Gaussian mixture over the vectors of cells."""

    bands: tuple[int, ...]
    """The zero-based indices of the optical bands. Normalization leaves the others unchanged."""
    unit: float
    """The training imagery's standard deviation. Pixel values are divided by it in vectors."""
    cell_side: int
    """Side of a cell in pixels. Models of release 0.1.0 have larger cells, without variances."""
    weights: np.ndarray
    """(state,): the mixture weights."""
    means: np.ndarray
    """(state, dimension)"""
    covariances: np.ndarray
    """(state, dimension, dimension)"""

    def __post_init__(self) -> None:
        state_count = len(self.weights)
        dimension = len(self.bands) + 2 * (self.cell_side == CELL_SIDE)
        for name, array, expected_shape in (
            ("weights", self.weights, (state_count,)),
            ("means", self.means, (state_count, dimension)),
            ("covariances", self.covariances, (state_count, dimension, dimension)),
        ):
            if array.shape != expected_shape:
                raise InputError(
                    f"The radiometric model's {name} have shape {array.shape}; "
                    f"expected shape {expected_shape}."
                )
            if not np.isfinite(array).all():
                raise InputError(
                    f"The radiometric model's {name} contain NaN or infinity; "
                    "expected finite values."
                )
        if not self.unit > 0:
            raise InputError(
                f"The radiometric model's unit is {self.unit}; expected a positive number."
            )
        if not (np.linalg.eigvalsh(self.covariances) > 0).all():
            raise InputError("The radiometric model's covariances are not positive definite.")

    @classmethod
    def fit(
        cls, samples: Sequence[np.ndarray], excluded_bands: Sequence[int] = ()
    ) -> RadiometricModel | None:
        """Fit the mixture to `samples`, which are arrays of training cells (cell, band, y, x).

        `excluded_bands` are known not to be optical. Return None if the cells are too few, are
        constant, or have a mean that is too far from zero.
        """
        rng = np.random.default_rng(0)
        cells = rng.permutation(np.concatenate(samples))[:MAX_CELL_COUNT]
        if len(cells) < _MIN_CELL_COUNT:
            return None
        bands = _detect_optical_bands(cells.astype(np.float32), excluded_bands)
        if not bands:
            return None
        cells = cells[:, bands]
        unit = float(cells.std(axis=(0, 2, 3), dtype=float).mean())
        if not unit:
            return None
        vectors = compute_cell_vectors(cells, unit)[~find_saturated_bands(cells).any(axis=1)]
        if len(vectors) < _MIN_CELL_COUNT or abs(vectors.mean(axis=0)).max() > _MAX_ABSOLUTE_MEAN:
            return None
        return cls(bands, unit, CELL_SIDE, *_fit_mixture(vectors.astype(float), len(bands), rng))

    def extend(self, samples: Sequence[np.ndarray]) -> RadiometricModel:
        """Return a mixture of this distribution and that of `samples` (cell, band, y, x)."""
        rng = np.random.default_rng(0)
        cells = rng.permutation(np.concatenate(samples))[: MAX_CELL_COUNT // 2, self.bands]
        vectors = compute_cell_vectors(cells, self.unit)[~find_saturated_bands(cells).any(axis=1)]
        simulated = self._simulate_vectors(max(len(vectors), _SIMULATED_CELL_COUNT))
        mixture = _fit_mixture(np.vstack([simulated, vectors]), len(self.bands), rng)
        return RadiometricModel(self.bands, self.unit, self.cell_side, *mixture)

    @classmethod
    def from_band_means(
        cls, means: np.ndarray, covariances: np.ndarray, cell_side: int
    ) -> RadiometricModel | None:
        """Build a model of equally likely states over the band means of larger cells.

        `means` (state, band) and `covariances` (state, band, band) are in pixel values. Return
        None if the means are too far from zero.
        """
        state_count, band_count = means.shape
        unit = float(np.sqrt(means.var(axis=0).mean())) or 1.0
        if abs(means).max() > _MAX_ABSOLUTE_MEAN * unit:
            return None
        covariances = covariances / unit**2 + _BRIGHTNESS_VARIANCE_FLOOR * np.eye(band_count)
        weights = np.full(state_count, 1 / state_count)
        return cls(tuple(range(band_count)), unit, cell_side, weights, means / unit, covariances)

    @cached_property
    def band_means(self) -> np.ndarray:
        """(band,): the mixture's mean of each optical band, in multiples of `unit`."""
        return self.weights @ self.means[:, : len(self.bands)]

    @cached_property
    def band_stds(self) -> np.ndarray:
        """(band,): the standard deviation of the cells' band means, in multiples of `unit`."""
        band_count = len(self.bands)
        state_variances = np.diagonal(self.covariances, axis1=1, axis2=2)[:, :band_count]
        squared_deviations = (self.means[:, :band_count] - self.band_means) ** 2
        return np.sqrt(self.weights @ (state_variances + squared_deviations))

    def is_cloudy(self, vectors: np.ndarray, log_variance_gap: float = 0) -> np.ndarray:
        """Return whether each cell of `vectors` (..., dimension) is both bright and smooth.

        A bright cell exceeds most training imagery in every band. A smooth cell has both log
        variances more than `log_variance_gap` below the mixture's mean.
        """
        band_count = len(self.bands)
        features = np.moveaxis(vectors, -1, 0)
        is_cloudy = np.ones(vectors.shape[:-1], bool)
        for values, mean in zip(features[:band_count], self.band_means, strict=True):
            is_cloudy &= values / mean > self._cloud_brightness
        mean_log_variances = self.weights @ self.means[:, band_count:]
        for values, mean in zip(features[band_count:], mean_log_variances, strict=True):
            is_cloudy &= values < mean - log_variance_gap
        return is_cloudy

    def compute_tail_means(self, limits: np.ndarray) -> np.ndarray:
        """Return each band's mean above its entry of `limits`, or that limit if none exceeds it."""
        excess = (self.simulated_means - limits).clip(min=0)
        return limits + excess.sum(axis=0) / np.maximum(np.count_nonzero(excess, axis=0), 1)

    @cached_property
    def _cloud_brightness(self) -> float:
        brightness = (self.simulated_means / self.band_means).min(axis=-1)
        return float(np.percentile(brightness, _CLOUD_PERCENTILE))

    @cached_property
    def simulated_means(self) -> np.ndarray:
        """(cell, band): the band means of cells that are drawn from the mixture, with a seed."""
        return self._simulate_vectors(_SIMULATED_CELL_COUNT)[:, : len(self.bands)]

    def _simulate_vectors(self, count: int) -> np.ndarray:
        rng = np.random.default_rng(0)
        states = rng.choice(len(self.weights), count, p=self.weights)
        noise = rng.normal(size=(count, self.means.shape[1], 1))
        deviations = (np.linalg.cholesky(self.covariances)[states] @ noise)[..., 0]
        return self.means[states] + deviations


def compute_cell_vectors(cells: np.ndarray, unit: float) -> np.ndarray:
    """Return the vectors (cell, dimension) of `cells` (cell, band, y, x), divided by `unit`.

    The band means are those of the cell's top-left 4 x 4 quadrant. The variances are those within
    and between the quadrants, averaged over the bands. Cells of another size than `CELL_SIDE` give
    only their band means.
    """
    values = np.ascontiguousarray(cells, np.float32) / np.float32(unit)
    if cells.shape[-1] != CELL_SIDE:
        return values.mean(axis=(2, 3))
    vectors = np.empty((len(values), values.shape[1] + 2), np.float32)
    write_cell_moments(values, vectors)
    vectors[:, -2:] = np.log(vectors[:, -2:] + np.float32(_VARIANCE_EPSILON))
    return vectors


def find_saturated_bands(cells: np.ndarray) -> np.ndarray:
    """Return bool (cell, band), true where over 16 pixels of `cells` equal the dtype's maximum.

    Such saturated values do not respond to a change in gain. Floating-point cells never saturate.
    """
    if cells.dtype.kind == "f":
        return np.zeros(cells.shape[:2], bool)
    is_max = cells == np.iinfo(cells.dtype).max
    if not is_max.any():  # the usual case, which needs no slow reduction over short axes
        return np.zeros(cells.shape[:2], bool)
    return is_max.sum(axis=(2, 3)) > CELL_SIDE**2 / 4


def compute_outer_products(vectors: np.ndarray) -> np.ndarray:
    """Return the flattened outer product of z = [vector, 1] with itself, for each of `vectors`.

    These are the sufficient statistics of a Gaussian: its log-density is linear in them.
    """
    z = np.concatenate([vectors, np.ones_like(vectors[..., :1])], axis=-1)
    return np.einsum("...i,...j->...ij", z, z).reshape(*z.shape[:-1], -1)


def compute_quadratic_forms(means: np.ndarray, covariances: np.ndarray) -> np.ndarray:
    """Return matrices Q (state, d + 1, d + 1) for which z' Q z is the log-density at z = [x, 1].

    `means` is (state, d) and `covariances` is (state, d, d). The term -d log(2 pi) / 2 is omitted.
    """
    state_count, dimension = means.shape
    identities = np.tile(np.eye(dimension), (state_count, 1, 1))
    centring = np.concatenate([identities, -means[..., None]], axis=2)  # maps z to x - mean
    forms = -0.5 * centring.swapaxes(1, 2) @ np.linalg.inv(covariances) @ centring
    forms[:, -1, -1] -= 0.5 * np.linalg.slogdet(covariances)[1]
    return forms


def _fit_mixture(
    vectors: np.ndarray, band_count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the weights, means and covariances of a mixture, by expectation maximization."""
    dimension = vectors.shape[1]
    state_count = min(_MAX_STATE_COUNT, len(vectors) // _MIN_CELLS_PER_STATE)
    is_band = np.arange(dimension) < band_count
    covariance_floor = np.diag(
        np.where(is_band, _BRIGHTNESS_VARIANCE_FLOOR, _TEXTURE_VARIANCE_FLOOR)
    )
    statistics = compute_outer_products(vectors)
    weights = np.full(state_count, 1 / state_count)
    means = rng.permutation(vectors)[:state_count]
    covariances = np.tile(np.cov(vectors.T) / 2 + covariance_floor, (state_count, 1, 1))
    for _ in range(_EM_ITERATION_COUNT):
        forms = compute_quadratic_forms(means, covariances).reshape(state_count, -1)
        scores = statistics @ forms.T + np.log(weights)
        unnormalized = np.exp(np.maximum(scores - scores.max(axis=1, keepdims=True), -30))
        responsibilities = unnormalized / unnormalized.sum(axis=1, keepdims=True)
        sums = (responsibilities.T @ statistics).reshape(state_count, dimension + 1, -1)
        counts = sums[:, -1, -1]
        weights = counts / counts.sum()
        means = sums[:, -1, :-1] / counts[:, None]
        second_moments = sums[:, :-1, :-1] / counts[:, None, None]
        covariances = second_moments - means[:, :, None] * means[:, None] + covariance_floor
    return weights, means, covariances


def _detect_optical_bands(cells: np.ndarray, excluded_bands: Sequence[int]) -> tuple[int, ...]:
    """Return the bands whose fine shading is correlated and whose values have a similar magnitude.

    If no two bands are correlated, return the first band that is not constant, if there is one.
    """
    differences = np.diff(cells).swapaxes(0, 1)
    # Signs give little weight to a few common edges, such as those of roofs in a height layer.
    signs = np.sign(differences.reshape(len(differences), -1))
    signs[list(excluded_bands)] = 0
    varying_bands = np.flatnonzero(signs.any(axis=1))
    if not varying_bands.size:
        return ()
    # The arcsine law converts the correlation of the signs to that of Gaussian values.
    correlations = np.sin(np.pi / 2 * (signs @ signs.T) / signs.shape[1]) * (1 - np.eye(len(signs)))
    correlated_bands = np.flatnonzero(correlations.max(axis=1) >= _MIN_SHADING_CORRELATION)
    if not correlated_bands.size:
        return (int(varying_bands[0]),)
    magnitudes = abs(cells[:, correlated_bands]).mean(axis=(0, 2, 3))
    is_similar = magnitudes >= np.median(magnitudes) / _MAX_MAGNITUDE_RATIO
    return tuple(correlated_bands[is_similar].tolist())
