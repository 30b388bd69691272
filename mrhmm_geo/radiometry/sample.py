"""The radiometric sample of a mosaic, and its likelihood under candidate transforms.

A *cell* is a square of 8 px, described by its band means and two log variances. A *patch* holds the
cells sampled from one part of one file. The *states* are the Gaussian components that the
radiometric model fitted to the cells of the training imagery.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import accumulate, permutations
from typing import NamedTuple

import numpy as np

from mrhmm_geo.radiometry.likelihood import (
    Patches,
    SaturationGroup,
    allocate_responsibilities,
    build_correction_matrices,
    compute_cell_likelihoods,
    compute_patch_likelihoods,
    maximize_likelihood,
)
from mrhmm_geo.radiometry.model import (
    CELL_SIDE,
    RadiometricModel,
    compute_cell_vectors,
    find_saturated_bands,
)

CELLS_PER_PATCH = 256

BATCH_PATCH_COUNT = 64
"""Patches on which transforms are compared. More reduce the noise of a decision, but take time."""

SCORED_PATCH_COUNT = 256
"""Patches that are evaluated at once. It trades memory against call overhead."""

_MIN_CLIPPED_FRACTION = 0.04
"""Fraction of cells from which a pattern of clipped bands is modelled. Each pattern costs time."""

_FULL_DIVERSITY_CONTRAST = 0.4
"""Contrast, relative to the training imagery's, from which a patch counts as mixed land cover."""

_HAZE_LOG_VARIANCE = 1.4
"""Loss of log variance in a haze that halves the contrast. Smoother bright cells are cloud."""

_STRONG_LOSS_NATS, _MAX_STRONG_LOSS_FRACTION = 5.0, 0.03
_WEAK_LOSS_NATS, _MAX_WEAK_LOSS_FRACTION, _MAX_UNCHANGED_FRACTION = 2.0, 0.05, 0.1
"""Limits on the cells that a transform makes less likely. Lower limits protect smaller unchanged
areas from a flood or a burn, but reject more real changes of illumination."""

_WARM_START_STEP = 10
"""First optimizer step for a transform that is already close to its optimum."""


class PatchSample(NamedTuple):
    """The cells that were sampled from one part of one file, in a random order."""

    vectors: np.ndarray
    """(cell, feature): band means, then two log variances."""
    is_clipped: np.ndarray
    """(cell, band): whether the band is saturated."""

    @classmethod
    def from_cells(cls, cells: np.ndarray, unit: float) -> PatchSample:
        """Measure pixels of shape (cell, band, y, x), in multiples of `unit`."""
        return cls(compute_cell_vectors(cells, unit), find_saturated_bands(cells))

    def to_bytes(self) -> bytes:
        """Return `vectors` as little-endian float32, followed by `is_clipped` as bytes."""
        return self.vectors.astype("<f4").tobytes() + self.is_clipped.tobytes()

    @classmethod
    def from_bytes(cls, content: bytes, model: RadiometricModel) -> PatchSample:
        """Parse the result of `to_bytes` for a sample of `model`."""
        feature_count = model.means.shape[1]
        band_count = len(model.bands)
        cell_count = len(content) // (4 * feature_count + band_count)
        vectors = np.frombuffer(content, "<f4", cell_count * feature_count)
        is_clipped = np.frombuffer(content, bool, offset=vectors.nbytes)
        return cls(vectors.reshape(-1, feature_count), is_clipped.reshape(-1, band_count))

    @classmethod
    def from_parts(cls, parts: Sequence[PatchSample]) -> PatchSample:
        """Interleave the cells of `parts`, so that any prefix of the result is representative."""
        if len(parts) == 1:
            return parts[0]
        vectors, is_clipped = map(np.concatenate, zip(*parts, strict=True))
        ranks = np.concatenate([np.arange(len(part.vectors)) for part in parts])
        order = ranks.argsort(kind="stable")
        return cls(vectors[order], is_clipped[order])


class Transform(NamedTuple):
    """`gains * values + offsets`, in the bands and units of the radiometric model."""

    gains: np.ndarray
    offsets: np.ndarray
    band_order: tuple[int, ...] = ()
    """A permutation of the first bands. It is reported as an anomaly and never applied."""

    @classmethod
    def make_identity(cls, model: RadiometricModel) -> Transform:
        return cls(np.ones(len(model.bands)), np.zeros(len(model.bands)))

    @property
    def is_achromatic(self) -> bool:
        """Whether all bands have the same gain and offset."""
        return np.ptp(self.gains) + np.ptp(self.offsets) < 0.01 and not self.band_order

    def list_permutations(self) -> list[Transform]:
        """Return this transform after each other order of the first four bands."""
        orders = list(permutations(range(min(len(self.gains), 4))))[1:]
        return [self._replace(band_order=order) for order in orders]

    def to_matrix(self, model: RadiometricModel) -> np.ndarray:
        """Return the matrix that transforms a cell's vector with a 1 appended."""
        matrix = build_correction_matrices(model, self.gains, self.offsets)
        if self.band_order:
            matrix[:, list(self.band_order)] = matrix[:, : len(self.band_order)].copy()
        return matrix


class Comparison(NamedTuple):
    """How a transform explains a set of cells, relative to a baseline transform."""

    log_likelihood: float
    """Mean over the cells, under the transform."""
    log_likelihood_ratio: float
    is_contradicted: bool
    """Whether part of the cells evidently follow the baseline and not the transform."""
    coverage: float
    """Bhattacharyya coefficient between the states' frequencies in the cells and in training."""
    coverage_gain: float


class MosaicSample:
    """The patches of all files, padded to arrays of shape (patch, cell, ...)."""

    def __init__(self, model: RadiometricModel, files: Sequence[Sequence[PatchSample]]) -> None:
        patches = [patch for file in files for patch in file]
        shape = len(patches), CELLS_PER_PATCH
        self.model = model
        self.file_count = len(files)
        self.file_indices = np.repeat(np.arange(len(files)), [len(file) for file in files])
        """The file of each patch."""
        self._priorities = _compute_priorities(patches)
        self._file_starts = list(accumulate(map(len, files), initial=0))
        self._cell_counts = [len(patch.vectors) for patch in patches]
        self.vectors = np.zeros((*shape, model.means.shape[1]), np.float32)
        self.is_present = np.zeros(shape, np.float32)
        """0 for padding."""
        is_clipped = np.zeros((*shape, len(model.bands)), bool)
        for index, patch in enumerate(patches):
            cell_count = len(patch.vectors)
            self.vectors[index, :cell_count] = patch.vectors
            self.is_present[index, :cell_count] = 1
            is_clipped[index, :cell_count] = patch.is_clipped
        clipped_by_band = is_clipped.transpose(2, 0, 1).copy()  # NumPy reduces short axes slowly
        self.is_white = np.asarray(clipped_by_band.all(axis=0))
        self.is_unclipped = self.is_present * ~clipped_by_band.any(axis=0)
        self.parts = [SaturationGroup(self.is_unclipped), *self._iter_clipped_parts(is_clipped)]
        self.is_usable = np.sum([part.weights for part in self.parts], axis=0)
        self.completeness = np.minimum(self.is_usable.sum(axis=1) / (CELLS_PER_PATCH / 4), 1)
        """For each patch, from 0 to 1: whether it has enough usable cells."""
        self.reliability = self._compute_reliability(is_clipped)
        """For each patch, from 0 to 1: how well it can tell illumination from land cover."""
        self._scores: dict[bytes, np.ndarray] = {}
        """The results of `score_all_patches`, by the matrix of their transform."""

    def get_patches(self, indices: np.ndarray, cell_count: int = CELLS_PER_PATCH) -> Patches:
        """Return the first `cell_count` cells of the patches at `indices`."""
        parts = [part._replace(weights=part.weights[indices, :cell_count]) for part in self.parts]
        return Patches(self.vectors[indices, :cell_count], parts)

    def select_patches(self, indices: np.ndarray, max_count: int) -> np.ndarray:
        """Return a bottom-k sample of the ascending patch `indices`, with at most `max_count`.

        A new patch displaces at most one other, so it hardly changes what is estimated from them.
        """
        order = self._priorities[indices].argsort(kind="stable")
        return np.sort(indices[order[:max_count]])

    def get_patch_indices(self, file_index: int) -> np.ndarray:
        return np.arange(self._file_starts[file_index], self._file_starts[file_index + 1])

    def get_band_means(self, indices: np.ndarray) -> np.ndarray:
        """Return the band means (cell, band) of the patches at `indices`, without padding."""
        band_count = len(self.model.bands)
        return np.concatenate(
            [self.vectors[index, : self._cell_counts[index], :band_count] for index in indices]
        )

    def score_transforms(
        self, transforms: Sequence[Transform], indices: np.ndarray, cell_count: int
    ) -> np.ndarray:
        """Return the mean log-likelihood (transform, patch) of the first `cell_count` cells."""
        matrices = [transform.to_matrix(self.model) for transform in transforms]
        scores = []
        for batch in np.array_split(indices, len(indices) // SCORED_PATCH_COUNT + 1):
            patches = self.get_patches(batch, cell_count)
            scores.append(
                [compute_patch_likelihoods(self.model, patches, matrix) for matrix in matrices]
            )
        return np.concatenate(scores, axis=1)

    def score_all_patches(self, transforms: Sequence[Transform]) -> np.ndarray:
        """Return `score_transforms` for all patches and cells. Each transform is scored once."""
        keys = [transform.to_matrix(self.model).tobytes() for transform in transforms]
        missing = {
            key: each for key, each in zip(keys, transforms, strict=True) if key not in self._scores
        }
        if missing:
            indices = np.arange(len(self.file_indices))
            scores = self.score_transforms(list(missing.values()), indices, CELLS_PER_PATCH)
            self._scores.update(zip(missing, scores, strict=True))
        return np.array([self._scores[key] for key in keys])

    def sum_by_file(self, values: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Sum `values` (row, patch) of the patches at `indices` into (row, file)."""
        files = self.file_indices[indices]
        return np.array([np.bincount(files, row, self.file_count) for row in values])

    def compare_transforms(
        self, transform: Transform, baseline: Transform, indices: np.ndarray
    ) -> Comparison | None:
        """Compare two transforms on the patches at `indices`. None if no cell is usable."""
        patches = self.get_patches(self.select_patches(indices, BATCH_PATCH_COUNT))
        if not (is_usable := patches.weights > 0).any():
            return None
        scores, coverages = [], []
        responsibilities = allocate_responsibilities(self.model, patches)
        for matrix in transform.to_matrix(self.model), baseline.to_matrix(self.model):
            cell_scores = compute_cell_likelihoods(self.model, patches, matrix, responsibilities)
            frequencies = responsibilities.swapaxes(1, 2)[is_usable].mean(axis=0)
            scores.append(cell_scores[is_usable])
            coverages.append(float(np.sqrt(frequencies * self.model.weights).sum()))
        ratios = scores[0] - scores[1]
        return Comparison(
            log_likelihood=float(scores[0].mean()),
            log_likelihood_ratio=float(ratios.mean()),
            is_contradicted=_has_unchanged_cells(ratios),
            coverage=coverages[0],
            coverage_gain=coverages[0] - coverages[1],
        )

    def fit_transforms(self, index_rows: np.ndarray, cell_count: int) -> list[Transform]:
        """Fit one transform to each row of patch indices.

        Each fit starts twice, from the identity and from matched means and standard deviations.
        """
        mean, deviation = self._compute_moments(index_rows)
        matched = (self.model.band_stds / np.maximum(deviation, 1e-3)).clip(0.5, 2)
        gains = np.concatenate([np.ones_like(matched), matched])
        offsets = np.concatenate([np.zeros_like(matched), self.model.band_means - matched * mean])
        patches = self.get_patches(np.concatenate([index_rows, index_rows]), cell_count)
        gains, offsets = maximize_likelihood(self.model, patches, gains, offsets)
        scores = compute_patch_likelihoods(
            self.model, patches, build_correction_matrices(self.model, gains, offsets)
        )
        row_count = len(index_rows)
        best = scores.sum(axis=1).reshape(2, -1).argmax(axis=0) * row_count + range(row_count)
        return [Transform(gains[index], offsets[index]) for index in best]

    def refine_transform(
        self, transform: Transform, is_member: np.ndarray, *, achromatic: bool
    ) -> Transform:
        """Refit `transform` to the files that the mask `is_member` selects."""
        indices = np.flatnonzero(is_member[self.file_indices] & (self.reliability > 0))
        indices = self.select_patches(indices, BATCH_PATCH_COUNT // 2)
        if transform.band_order or not indices.size:
            return transform
        patches = self.get_patches(indices[None])
        for part in patches.groups:
            part.weights[...] *= self.reliability[indices, None].astype(np.float32)
        start = transform.gains[None], transform.offsets[None]
        gains, offsets = maximize_likelihood(
            self.model, patches, *start, _WARM_START_STEP, achromatic
        )
        return Transform(gains[0], offsets[0])

    def _compute_reliability(self, is_clipped: np.ndarray) -> np.ndarray:
        model, cell_counts = self.model, self.is_present.sum(axis=1)
        # One land cover under some illumination looks like any other, so it is weak evidence.
        deviation = self._compute_moments(np.arange(len(self.vectors))[:, None])[1]
        diversity = (deviation / model.band_stds).mean(axis=1) / _FULL_DIVERSITY_CONTRAST
        reliability = np.minimum(diversity, 1) ** 2 * self.completeness
        # A fit would dim clouds until they resemble sand.
        is_cloud = model.is_cloudy(self.vectors, _HAZE_LOG_VARIANCE) | self.is_white
        reliability[2 * (is_cloud * self.is_present).sum(axis=1) > cell_counts] = 0
        if model.cell_side != CELL_SIDE:  # the mean of a large cell hides how much of it is clipped
            clipped_counts = is_clipped.any(axis=2).sum(axis=1)
            reliability[clipped_counts > _MIN_CLIPPED_FRACTION * cell_counts] = 0
        return reliability

    def _iter_clipped_parts(self, is_clipped: np.ndarray) -> Iterator[SaturationGroup]:
        """Yield the three commonest patterns of clipped bands. Cells of other ones are unused."""
        bands = np.arange(is_clipped.shape[2])
        is_any_clipped = self.is_present > self.is_unclipped
        patterns = np.zeros(is_any_clipped.shape, int)
        patterns[is_any_clipped] = is_clipped[is_any_clipped] @ (1 << bands)
        for pattern, cell_count in Counter(patterns[patterns > 0].tolist()).most_common(3):
            if cell_count > _MIN_CLIPPED_FRACTION * self.is_present.sum():
                clipped = np.flatnonzero(pattern >> bands & 1)
                matches = patterns == pattern
                ceiling = float(self.vectors[matches][:, clipped].max())
                yield SaturationGroup(matches.astype(np.float32), tuple(clipped.tolist()), ceiling)

    def _compute_moments(self, index_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each band's mean and standard deviation, for each row of patch indices."""
        band_count = len(self.model.bands)
        values = self.vectors[index_rows, :, :band_count].reshape(len(index_rows), -1, band_count)
        weights = self.is_usable[index_rows].reshape(len(index_rows), 1, -1)
        weights = weights / np.maximum(weights.sum(axis=2, keepdims=True), 1)
        mean = weights @ values
        return mean[:, 0], np.sqrt(weights @ (values - mean) ** 2)[:, 0]


def _has_unchanged_cells(ratios: np.ndarray) -> bool:
    """Whether the cells' log-likelihood `ratios` show a part that a transform does not apply to.

    Strong losses do not occur by chance. Weak ones do where the states overlap, so they count only
    if a mixture of transformed and unchanged cells also needs a sizeable unchanged component.
    """
    if np.mean(ratios < -_STRONG_LOSS_NATS) > _MAX_STRONG_LOSS_FRACTION:
        return True
    # The mixture's log-likelihood is concave in the unchanged fraction, so its derivative at the
    # limit is positive exactly if the maximum lies beyond the limit.
    excess_ratios = np.expm1(-ratios.clip(min=-30))
    derivative = np.mean(excess_ratios / (1 + _MAX_UNCHANGED_FRACTION * excess_ratios))
    return bool(derivative > 0 and np.mean(ratios < -_WEAK_LOSS_NATS) > _MAX_WEAK_LOSS_FRACTION)


def _compute_priorities(patches: Sequence[PatchSample]) -> np.ndarray:
    """Return a hash of the first cell of each patch. Equal cells get unrelated hashes."""
    occurrences: Counter[bytes] = Counter()
    digests = []
    for patch in patches:
        # Only the band means are hashed, because the logarithms' last bits depend on the CPU.
        key = patch.vectors[:1, : patch.is_clipped.shape[1]].astype("<f4").tobytes()
        occurrences[key] += 1
        digests.append(blake2b(b"%d " % occurrences[key] + key, digest_size=8).digest())
    return np.frombuffer(b"".join(digests), "<u8")
