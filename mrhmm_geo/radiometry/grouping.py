"""Radiometric groups: which files share a change of illumination, and its transform.

Likelihood proposes the groups, but it cannot tell illumination from land cover: enough files of
one cover always pay for a transform. A group is therefore kept only if every kind of cover shows
its shift alike, which `_is_illumination_change` tests.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mrhmm_geo.radiometry.kernels import assign_groups
from mrhmm_geo.radiometry.model import RadiometricModel
from mrhmm_geo.radiometry.sample import (
    BATCH_PATCH_COUNT,
    CELLS_PER_PATCH,
    MosaicSample,
    Transform,
)

_FULL_COVERAGE, _MIN_COVERAGE, _MIN_COVERAGE_GAIN = 0.85, 0.75, 0.08
"""Coverage of the training imagery's states that counts as every cover, the least that a group
needs, and how much of it the transform must restore. Lower limits normalize smaller groups, and
also some of a single cover."""

_MIN_DENSITY_GAIN = 0.5
"""Nats per cell by which a group without full coverage must move towards the states."""

_GROUP_PENALTY, _ACHROMATIC_GROUP_PENALTY, _PATCH_PENALTY = 3.5, 2.0, 0.12
"""Evidence that a transform needs, in nats per cell: summed over its patches, and in each patch.
An achromatic transform has fewer parameters with which to fit new land cover."""

_MIN_RELIABILITY = 0.25
"""Reliability from which a patch may propose a transform."""

_MAX_INDEPENDENT_CELLS = 8
"""Independent observations that a patch of mixed cover is worth. A uniform patch is worth one."""

_UNCHANGED_PRIOR_WEIGHT = 0.25
"""The vote for the identity that an unreliable file casts, so that few files cannot sway many."""

_EXPOSURES, _HAZE_FRACTIONS = (0.6, 0.7, 0.8, 0.9, 1.1, 1.2, 1.35), (0.15, 0.25, 0.4)
"""Common changes of illumination, which are always among the candidates."""

_SEED_FILE_COUNT, _FIT_PATCH_COUNT, _FIT_CELL_COUNT = 24, 16, 128
"""Limits on the data from which candidates are fitted. They trade time against missed groups."""

_SEARCH_ROUNDS = (96, 0.3), (CELLS_PER_PATCH, 0.7)
"""Cells per patch and weight of the penalty. A candidate from one file is rough, so it is first
selected leniently and then refitted to its group."""

_FINAL_SEARCH_PATCH_COUNT = 256
"""Patches that confirm the transforms of those rounds. More confirm fainter changes in small
groups, but every candidate is scored on each."""

_GAIN_STEP, _LEVEL_STEP = 0.04, 0.06
"""Quantization of a transform. With coarser steps, a new file changes other tiles less often."""


class Grouping(NamedTuple):
    transforms: list[Transform]
    """The first is the identity."""
    group_indices: np.ndarray
    """For each file, the index of its transform."""


def find_groups(sample: MosaicSample) -> Grouping:
    """Return the radiometric groups. Files without evidence of a change get the identity."""
    transforms = [Transform.make_identity(sample.model)]
    if (sample.reliability > _MIN_RELIABILITY).any():
        transforms = _search_transforms(sample)
    while len(transforms) > 1:
        grouping = Grouping(transforms, _assign_files(sample, transforms))
        if (rejected := _find_rejected_group(sample, grouping)) is None:
            quantized = [_quantize_transform(sample.model, each) for each in transforms[1:]]
            return grouping._replace(transforms=[transforms[0], *quantized])
        # Its files may complete another group, so groups are removed one at a time.
        transforms = transforms[:rejected] + transforms[rejected + 1 :]
        group_indices = _assign_files(sample, transforms)
        transforms[1:] = [
            sample.refine_transform(each, group_indices == index, achromatic=each.is_achromatic)
            for index, each in enumerate(transforms[1:], 1)
        ]
    return Grouping(transforms, np.zeros(sample.file_count, int))


def _find_rejected_group(sample: MosaicSample, grouping: Grouping) -> int | None:
    """Return the smallest group that differs from the identity or a larger one by cover alone."""
    transforms, patch_groups = grouping.transforms, grouping.group_indices[sample.file_indices]
    sizes = np.bincount(patch_groups, sample.completeness, len(transforms))
    order = (1 + sizes[1:].argsort(kind="stable")).tolist()
    for rank, group in enumerate(order):
        indices = np.flatnonzero(patch_groups == group)
        for baseline in 0, *order[rank + 1 :]:
            if not _is_illumination_change(
                sample, transforms[group], transforms[baseline], indices
            ):
                return group
    return None


def _is_illumination_change(
    sample: MosaicSample, transform: Transform, baseline: Transform, indices: np.ndarray
) -> bool:
    """Whether the patches at `indices` differ from `baseline` in a way that cover cannot explain.

    A change of cover leaves other covers as they were, and their cells contradict the transform.
    A single cover fits many transforms, but none of them restores the other covers' states.
    """
    comparison = sample.compare_transforms(transform, baseline, indices) if indices.size else None
    if comparison is None or comparison.is_contradicted:
        return False
    if comparison.coverage >= _FULL_COVERAGE:
        # The search can select a minority of files for their cover, but not a majority.
        is_majority = 2 * sample.completeness[indices].sum() > sample.completeness.sum()
        return comparison.coverage_gain >= (0 if is_majority else _MIN_COVERAGE_GAIN)
    # The Jacobian rewards any stretch of a uniform cover, so it is no evidence here.
    log_jacobian = max(np.log(transform.gains / baseline.gains).sum(), 0)
    return (
        comparison.coverage >= _MIN_COVERAGE
        and comparison.coverage_gain >= _MIN_COVERAGE_GAIN
        and comparison.log_likelihood_ratio - log_jacobian >= _MIN_DENSITY_GAIN
    )


def _assign_files(sample: MosaicSample, transforms: Sequence[Transform]) -> np.ndarray:
    """Return each file's most probable transform, under a prior that the reliable files set."""
    if len(transforms) == 1:
        return np.zeros(sample.file_count, int)
    indices = np.arange(len(sample.file_indices))
    scores = sample.score_all_patches(transforms)
    scores[1:] -= _PATCH_PENALTY
    weights = sample.completeness + (_MAX_INDEPENDENT_CELLS - 1) * sample.reliability
    evidence = sample.sum_by_file(scores * weights, indices)
    reliable, complete = sample.sum_by_file(
        np.array([sample.reliability, sample.completeness]), indices
    )
    log_prior = np.zeros((len(transforms), 1))
    for _ in range(4):
        votes = np.bincount((evidence + log_prior).argmax(axis=0), reliable, len(transforms))
        votes[0] += _UNCHANGED_PRIOR_WEIGHT * (complete - reliable).sum()
        log_prior = np.log(np.maximum(votes, 1e-2))[:, None]
    return (evidence + log_prior).argmax(axis=0)


def _search_transforms(sample: MosaicSample) -> list[Transform]:
    """Return the identity, and the transforms whose gain in likelihood exceeds their penalty."""
    candidates, indices = _propose_transforms(sample)
    for cell_count, penalty_weight in _SEARCH_ROUNDS:
        transforms, groups = _select_groups(sample, candidates, indices, cell_count, penalty_weight)
        if len(transforms) == 1:
            return transforms
        candidates = transforms[:1] + [
            sample.refine_transform(transform, groups == index, achromatic=flag)
            for index, transform in enumerate(transforms[1:], 1)
            for flag in (True, False)
        ]
    all_indices = np.arange(len(sample.file_indices))
    indices = np.union1d(indices, sample.select_patches(all_indices, _FINAL_SEARCH_PATCH_COUNT))
    return _select_groups(sample, candidates, indices, CELLS_PER_PATCH, 1).transforms


def _propose_transforms(sample: MosaicSample) -> tuple[list[Transform], np.ndarray]:
    """Return candidate transforms, the identity first, and the patches on which to compare them."""
    model, indices = sample.model, np.arange(len(sample.file_indices))
    identity = Transform.make_identity(model)
    reliable = np.flatnonzero(sample.reliability > _MIN_RELIABILITY)
    haze_level = model.band_means.mean() + model.band_stds.mean()
    changes = [(gain, 0.0) for gain in _EXPOSURES]
    changes += [(1 - fraction, fraction * haze_level) for fraction in _HAZE_FRACTIONS]
    candidates = [identity, *identity.list_permutations()]
    candidates += [
        Transform(identity.gains / gain, identity.offsets - offset / gain)
        for gain, offset in changes
    ]
    pooled = sample.select_patches(reliable, _FIT_PATCH_COUNT)
    candidates += sample.fit_transforms(pooled[None], _FIT_CELL_COUNT)
    if sample.file_count == 1:
        return candidates, indices
    first_patches = reliable[np.unique(sample.file_indices[reliable], return_index=True)[1]]
    scores = sample.score_transforms([identity], first_patches, CELLS_PER_PATCH // 4)[0]
    outliers = first_patches[scores.argsort(kind="stable")[: _SEED_FILE_COUNT // 3]]
    seeds = np.union1d(
        sample.select_patches(first_patches, _SEED_FILE_COUNT - len(outliers)), outliers
    )
    candidates += sample.fit_transforms(seeds[:, None], _FIT_CELL_COUNT)
    return candidates, np.union1d(sample.select_patches(indices, BATCH_PATCH_COUNT), outliers)


def _select_groups(
    sample: MosaicSample,
    candidates: list[Transform],
    indices: np.ndarray,
    cell_count: int,
    penalty_weight: float,
) -> Grouping:
    """Select among `candidates` by greedy search on the penalized log-likelihood.

    Files without a patch among `indices` get the identity.
    """
    if cell_count == CELLS_PER_PATCH and len(indices) == len(sample.file_indices):
        scores = sample.score_all_patches(candidates)
    else:
        scores = sample.score_transforms(candidates, indices, cell_count)
    scores[1:] -= _PATCH_PENALTY
    reliability = sample.reliability[indices]
    searched_files = np.unique(sample.file_indices[indices])
    evidence = sample.sum_by_file(scores * reliability, indices).take(searched_files, axis=1)
    file_weights = np.minimum(sample.sum_by_file(reliability[None], indices)[0, searched_files], 1)
    penalties = penalty_weight * np.array(
        [_ACHROMATIC_GROUP_PENALTY if each.is_achromatic else _GROUP_PENALTY for each in candidates]
    )
    penalties[0] = 0

    def score_subset(subset: set[int]) -> tuple[float, np.ndarray]:
        """Return the penalized log-likelihood of these candidates, and each file's candidate."""
        rows = np.array(sorted(subset))
        groups = np.empty(len(searched_files), np.int64)
        score = assign_groups(evidence, rows, file_weights, 1 / _MAX_INDEPENDENT_CELLS, groups)
        return score - penalties[rows].sum(), groups

    selected = {0}
    best_score, best_groups = score_subset(selected)
    while True:
        # A move adds or removes a candidate, or replaces one or all of the selected ones with it.
        removals = [set(), *({index} for index in selected), selected]
        moves = [(selected - old) ^ {n} for old in removals for n in range(len(candidates))]
        results = [(*score_subset(subset), subset) for subset in moves if subset]
        score, groups, subset = max(results, key=lambda result: result[0])
        if score <= best_score:
            rows = sorted(selected | {0})
            group_indices = np.zeros(sample.file_count, int)
            group_indices[searched_files] = np.searchsorted(rows, best_groups)
            return Grouping([candidates[n] for n in rows], group_indices)
        selected, best_score, best_groups = subset, score, groups


def _quantize_transform(model: RadiometricModel, transform: Transform) -> Transform:
    """Round the part that all bands share, and then each band's deviation from it."""

    def quantize_values(values: np.ndarray, step: float) -> np.ndarray:
        shared = np.round(values.mean() / step) * step
        return shared + np.round((values - values.mean()) / step) * step

    gains = np.exp(quantize_values(np.log(transform.gains), _GAIN_STEP))
    observed_mean = (model.band_means - transform.offsets) / transform.gains
    offsets = quantize_values(model.band_means - gains * observed_mean, _LEVEL_STEP)
    return transform._replace(gains=gains, offsets=offsets)
