"""The Gaussian density of each hidden state, which is the paper's b_s(x), and its estimation.

Throughout, x is a feature vector and z is its whitened form, which has about zero mean and unit
covariance over the training data.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mrhmm_geo._numba import buffers
from mrhmm_geo.features.kernels.layout import round_up
from mrhmm_geo.hmm.kernels.gaussians import pack_weights, write_log_densities

_SHRINKAGE_SAMPLES = 2
"""The pooled covariance counts as this many samples per dimension in each state's covariance.
Higher values stabilize rare states, and make the states more alike."""

_VARIANCE_FLOOR = 0.005
"""Added to each state's variances of z. Lower values allow sharper and less robust states."""


@dataclass(frozen=True, eq=False)
class Gaussians:
    """One Gaussian for each state, over the whitened vector z = [x, 1] @ whitening.

    With the *terms* y = [z, 1] @ weights[..., s], the log-density of state s is

        y[0] - sum(y[1:] ** 2) - shared_precision * |z| ** 2 / 2

    so its precision matrix is `shared_precision` times the identity plus a low-rank matrix. The
    last summand is the same for every state, and the decoders omit it.
    """

    whitening: np.ndarray
    """(feature + 1, dimension): the affine map from x to z."""
    weights: np.ndarray
    """(dimension + 1, rank + 1, state): the affine map from z to the terms."""
    shared_precision: float
    """The isotropic precision that all states have in common. It is 0 at full rank."""

    @classmethod
    def from_moments(
        cls, whitening: np.ndarray, means: np.ndarray, covariances: np.ndarray, rank: int | None
    ) -> Gaussians:
        """Build states from the `means` (state, d) and `covariances` (state, d, d) of z.

        With a `rank`, each state keeps only that many directions of lowest variance, and has unit
        variance in the others.
        """
        state_count, dimension = means.shape
        variances, axes = np.linalg.eigh(covariances)  # in ascending order of variance
        shared_precision = 0.0 if rank is None or rank >= dimension else 1.0
        added_precision = np.maximum(
            1 / variances[:, :rank] - shared_precision, 1e-3 * shared_precision
        )
        factors = axes[:, :, :rank] * np.sqrt(added_precision / 2)[:, None]
        weights = np.zeros((dimension + 1, added_precision.shape[1] + 1, state_count))
        # The squared terms are y[1:] = (z - mean) @ factors.
        weights[:-1, 1:] = factors.transpose(1, 2, 0)
        weights[-1, 1:] = -np.einsum("sd,sdr->rs", means, factors)
        # The linear term y[0] holds the rest of the isotropic part, and the normalization.
        weights[:-1, 0] = shared_precision * means.T
        constant = dimension * np.log(2 * np.pi) + shared_precision * (means**2).sum(axis=1)
        weights[-1, 0] = (np.log(added_precision + shared_precision).sum(axis=1) - constant) / 2
        return cls(whitening.astype(np.float32), weights.astype(np.float32), shared_precision)

    @property
    def state_count(self) -> int:
        """The number of states."""
        return self.weights.shape[2]

    @property
    def term_count(self) -> int:
        """The number of terms of each state: the linear one, and those that are squared."""
        return self.weights.shape[1]

    def compute_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the means (state, feature) and covariances (state, feature, feature) of x."""
        weights = self.weights.astype(np.float64)
        factors, offsets = weights[:-1, 1:], weights[-1, 1:]
        precisions = 2 * np.einsum("drs,ers->sde", factors, factors)
        covariances = np.linalg.inv(precisions + self.shared_precision * np.eye(len(factors)))
        linear = weights[:-1, 0].T - 2 * np.einsum("drs,rs->sd", factors, offsets)
        unwhitening = np.linalg.pinv(self.whitening[:-1].astype(np.float64))
        means = (np.einsum("sde,se->sd", covariances, linear) - self.whitening[-1]) @ unwhitening
        return means, unwhitening.T @ covariances @ unwhitening

    def raise_to_power(self, exponent: float) -> Gaussians:
        """Return the densities raised to `exponent`. Below 1, this discounts redundant evidence."""
        gains = np.r_[exponent, np.full(self.term_count - 1, exponent**0.5)].astype(np.float32)
        return Gaussians(
            self.whitening, self.weights * gains[:, None], self.shared_precision * exponent
        )

    @cached_property
    def folded_weights(self) -> np.ndarray:
        """(feature + 1, term, state): `weights` with the whitening folded in, for [x, 1]."""
        flat = self.weights.reshape(len(self.weights), -1)
        product = self.whitening.astype(np.float64) @ flat[:-1]
        product[-1] += flat[-1]
        return product.reshape(-1, *self.weights.shape[1:]).astype(np.float32)

    @cached_property
    def _packed_weights(self) -> np.ndarray:
        return pack_weights(self.folded_weights)

    def score(self, vectors: np.ndarray) -> np.ndarray:
        """Return log b_s(x) (n, padded state) of float32 `vectors` (n, at least the features).

        The summand that all states share is omitted. The padding states score `LOG_ZERO`.
        """
        scores = buffers.allocate_array(
            (round_up(len(vectors), 4), round_up(self.state_count)), np.float32
        )
        write_log_densities(vectors, self._packed_weights, scores)
        return scores[: len(vectors)]


def apply_whitening(vectors: np.ndarray, whitening: np.ndarray) -> np.ndarray:
    """Return z = [x, 1] @ whitening for `vectors` (n, at least the features)."""
    return vectors[:, : len(whitening) - 1] @ whitening[:-1] + whitening[-1]


def fit_whitening(
    vectors: np.ndarray, basis: np.ndarray | None = None, epsilon: float = 0.02
) -> np.ndarray:
    """Return the affine map (feature + 1, dimension) that whitens `vectors` (n, feature).

    With a `basis` (feature, dimension), the map first projects onto it. `epsilon` is added to the
    variances, so that directions with less variance than that are not amplified to unit variance.
    """
    basis = np.eye(vectors.shape[1]) if basis is None else basis
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(vectors @ basis, rowvar=False, ddof=0)))
    matrix = basis @ (axes / np.sqrt(variances.clip(0) + epsilon)) @ axes.T
    return np.vstack([matrix, -vectors.mean(axis=0) @ matrix]).astype(np.float32)


def select_varying_features(vectors: np.ndarray) -> np.ndarray:
    """Return a basis (feature, dimension) that drops the constant features of `vectors`.

    `vectors` (n, feature) must be standardized. If all features are constant, all are kept.
    """
    is_varying = np.ptp(vectors, axis=0) > 1e-4
    return np.eye(len(is_varying))[:, is_varying | ~is_varying.any()]


def split_along_principal_axis(vectors: np.ndarray, group_count: int) -> np.ndarray:
    """Assign `vectors` (n, feature) to equally large groups by their first principal component."""
    centred = vectors - vectors.mean(axis=0)
    axis = np.linalg.eigh(centred.T @ centred)[1][:, -1]
    ranks = (centred @ axis).argsort(kind="stable").argsort()
    return ranks * group_count // len(vectors)


def fit_gaussians(
    vectors: np.ndarray,
    states: np.ndarray,
    state_count: int,
    whitening: np.ndarray,
    rank: int | None,
) -> Gaussians:
    """Estimate a Gaussian for each state from `vectors` (n, feature) and their `states` (n,).

    The estimate is that of maximum likelihood, with each covariance shrunk towards the pooled one.
    The shrinkage matters only to rare states. `rank` is that of `Gaussians.from_moments`.
    """
    z = apply_whitening(vectors, whitening).astype(np.float64)
    dimension = z.shape[1]
    members = [z[states == state] for state in range(state_count)]
    means = np.array([rows.sum(axis=0) / max(len(rows), 1) for rows in members])
    scatter = np.array(
        [(rows - mean).T @ (rows - mean) for rows, mean in zip(members, means, strict=True)]
    )
    pooled = (scatter.sum(axis=0) + dimension * 0.1 * np.eye(dimension)) / (len(z) + dimension)
    counts = np.array([len(rows) for rows in members])[:, None, None]
    prior_count = _SHRINKAGE_SAMPLES * dimension
    covariances = (scatter + prior_count * pooled) / (counts + prior_count)
    covariances += _VARIANCE_FLOOR * np.eye(dimension)
    return Gaussians.from_moments(whitening, means, covariances, rank)
