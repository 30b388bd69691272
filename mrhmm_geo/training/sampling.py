"""Selecting and reading the training windows within a memory budget.

A training window is a part of the mosaic that contains labels. Reading it gives a training chip.
This module also caps the fraction of the sample and of the score that one label feature may hold.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.imagery.source import Source
from mrhmm_geo.labels.source import Labels
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.prediction.tile_task import Preprocessor
from mrhmm_geo.prediction.tiling import list_occupied_tiles
from mrhmm_geo.training.dataset import TrainingChip
from mrhmm_geo.window import Window, compute_union, find_intersecting

_PIXEL_BUDGET = 32_000_000
"""The pixels that training holds, for imagery of up to four bands. It trades memory for data."""

_MAX_WINDOW_SIDE = 512
"""Larger windows have more context, and smaller ones spread the budget over more of the mosaic."""

_MIN_WINDOW_COST = 100**2
"""The pixels that a smaller window is charged for, since every window takes some time."""

_MIN_PADDING = 16
_MAX_PADDING = 64
"""The range, in pixels, of the unlabelled imagery that is read around each sparse label."""

_FIRST_SCAN_BATCH_SIZE = 256
"""The windows whose labels are counted first. Each further batch is twice as large."""

_ANCHOR_WINDOW_COUNT = 96
_ANCHOR_WINDOW_SIDE = 256
"""The imagery on which a correction keeps the model's predictions. More of it costs reads."""

_ANCHOR_DISTANCE = 64
_FINE_GRAINED_ANCHOR_DISTANCE = 4
"""Pixels within this distance of a label are no anchors, since they probably share its error."""

_MAX_FEATURE_FRACTION = 0.02
_MAX_MEAN_MULTIPLE = 3
"""A feature is capped at `_MAX_FEATURE_FRACTION` of all capped sizes, or at this multiple of their
mean if that is larger."""

_MIN_SAMPLE_CAP = 64**2
_MAX_SAMPLE_FRACTION = 0.2
"""Training keeps at least `_MIN_SAMPLE_CAP` pixels of a feature, unless they exceed this fraction
of the sample. Many points or small features would otherwise cut every polygon to their size."""

_MAX_CELL_SIDE = 32
"""The largest side of the cells in which a capped feature is subsampled."""

_PRIORITY_TABLE_SHAPE = 1021, 1019
"""The cells' random priorities repeat with these periods, in cells."""


class TrainingWindow(NamedTuple):
    """A window of the mosaic that may contain labels."""

    window: Window
    footprint_index: int
    """The index of the label feature or label raster that the window was derived from."""

    @property
    def cost(self) -> int:
        """The number of pixels that the window takes from the budget."""
        return max(self.window.size, _MIN_WINDOW_COST)


class ChipReader(NamedTuple):
    """Reads windows of the imagery and the labels on an executor's workers."""

    source: Source
    labels: Labels
    preprocessor: Preprocessor
    executor: Executor

    def read_chips(self, windows: list[Window]) -> dict[Window, TrainingChip]:
        """Return the chip of each of the `windows`."""

        def build_task(window: Window) -> Any:
            labels = self.labels.crop(window)
            return self.source.build_task_input(
                window, labels, self.preprocessor.crop(window), window
            )

        distinct_windows = list(dict.fromkeys(windows))
        return dict(self.executor.map(_read_chip, distinct_windows, None, "Sampling", build_task))


ClassCounts = dict[TrainingWindow, np.ndarray]
"""The number of labelled pixels of each class, by window."""


def plan_training_windows(source: Source, labels: Labels) -> list[TrainingWindow]:
    """Return windows that cover all the labels that lie on imagery. No pixels are read."""
    areas = labels.footprints
    if labels.is_vector:
        # Many features get less padding. Snapping gives close neighbours the same window.
        side_per_feature = math.sqrt(_get_pixel_budget(source, labels) / max(len(areas), 1))
        padding = int(np.clip(side_per_feature / 5, _MIN_PADDING, _MAX_PADDING))
        areas = list(dict.fromkeys(area.pad(padding).snap(2 * padding) for area in areas))
    return [
        TrainingWindow(window, footprint_index)
        for footprint_index, area in enumerate(areas)
        for window in _split_area(source, area)
    ]


def sample_chips(
    reader: ChipReader, candidates: list[TrainingWindow], seed: int
) -> tuple[list[Window], list[TrainingChip]]:
    """Read a seeded sample of the `candidates` that fits the budget and contains every class.

    Return each chip's window in the mosaic, and the chips, trimmed to their valid pixels.
    """
    labels = reader.labels
    permutation = np.random.default_rng(seed).permutation(len(candidates))
    shuffled = [candidates[index] for index in permutation]
    if labels.is_vector:
        shuffled = _interleave_features(shuffled)
    elif labels.origins:
        shuffled = _prioritize_features(shuffled, labels)
    chips_by_window = _read_within_budget(reader, shuffled)
    if not chips_by_window:
        raise InputError(
            "No label lies on a valid pixel of the imagery. Check that the two belong together, "
            "and what the imagery and the labels declare as nodata."
        )
    # Features' windows overlap, and which of them counts a feature must not depend on the seed.
    selected = sorted(chips_by_window) if labels.is_vector else list(chips_by_window)
    boxes = np.array([training_window.window for training_window in selected])
    windows = []
    chips = []
    for index, training_window in enumerate(selected):
        window = training_window.window
        counted_mask = np.ones(window.shape, bool)
        for previous_index in find_intersecting(boxes[:index], window):
            counted_mask[
                selected[previous_index].window.intersect(window).relative_to(window).slices
            ] = False
        chip = chips_by_window.pop(training_window)._replace(counted_mask=counted_mask)
        valid_bounds = compute_mask_bounds(chip.valid)
        windows.append(valid_bounds.shift(window.top, window.left))
        chips.append(chip.crop(valid_bounds))
    return windows, chips


def sample_anchor_chips(reader: ChipReader, is_fine_grained: bool, seed: int) -> list[TrainingChip]:
    """Read a seeded sample of the imagery, in which the pixels near a label are not valid."""
    rng = np.random.default_rng(seed)
    footprints = sorted(window for _, window in reader.source.footprints)
    sizes = np.array([footprint.size for footprint in footprints], float)
    windows = []
    for index, count in enumerate(rng.multinomial(_ANCHOR_WINDOW_COUNT, sizes / sizes.sum())):
        footprint = footprints[index]
        rows, columns = (math.ceil(side / _ANCHOR_WINDOW_SIDE) for side in footprint.shape)
        for tile_index in rng.choice(rows * columns, min(count, rows * columns), replace=False):
            top, left = (_ANCHOR_WINDOW_SIDE * n for n in divmod(int(tile_index), columns))
            tile = Window(top, left, top + _ANCHOR_WINDOW_SIDE, left + _ANCHOR_WINDOW_SIDE)
            windows.append(tile.shift(footprint.top, footprint.left).intersect(footprint))
    chips = reader.read_chips(windows)
    anchors = []
    for window in sorted(chips):
        padded = window.pad(_ANCHOR_DISTANCE)
        is_near = dilate_labels(reader.labels.read(padded) != NO_CLASS, is_fine_grained)
        anchors.append(chips[window].remove_pixels(is_near[window.relative_to(padded).slices]))
    return [anchor for anchor in anchors if anchor.valid.any()]


def dilate_labels(is_labelled: np.ndarray, is_fine_grained: bool) -> np.ndarray:
    """Return the mask of the pixels that are too near a correction to be anchors."""
    distance = _FINE_GRAINED_ANCHOR_DISTANCE if is_fine_grained else _ANCHOR_DISTANCE
    return ndimage.maximum_filter(is_labelled, 2 * distance + 1)


def compute_mask_bounds(mask: np.ndarray) -> Window:
    """Return the bounding window of the true pixels of `mask` (y, x), which must have some."""
    rows = np.flatnonzero(mask.any(axis=1)).tolist()
    columns = np.flatnonzero(mask.any(axis=0)).tolist()
    return Window(rows[0], columns[0], rows[-1] + 1, columns[-1] + 1)


def _get_pixel_budget(source: Source, labels: Labels) -> int:
    budget = _PIXEL_BUDGET * 4 // max(source.profile.band_count, 4)
    return budget // 2 if labels.is_vector else budget


def _split_area(source: Source, area: Window) -> list[Window]:
    """Split `area` evenly into windows of up to `_MAX_WINDOW_SIDE`, trimmed to the source files."""
    overlaps = [footprint.window.intersect(area) for footprint in source.crop(area).footprints]
    overlaps = [overlap for overlap in overlaps if overlap.size]
    if not overlaps:
        return []
    area = compute_union(overlaps)
    height, width = (math.ceil(side / math.ceil(side / _MAX_WINDOW_SIDE)) for side in area.shape)
    return list_occupied_tiles(overlaps, (height, width), area)


def _interleave_features(candidates: list[TrainingWindow]) -> list[TrainingWindow]:
    """Order `candidates` round-robin by feature, so that a large one cannot exhaust the budget."""
    window_counts: Counter[int] = Counter()
    ranks = []
    for candidate in candidates:
        ranks.append(window_counts[candidate.footprint_index])
        window_counts[candidate.footprint_index] += 1
    return [candidates[index] for index in np.argsort(ranks, kind="stable")]


def _prioritize_features(candidates: list[TrainingWindow], labels: Labels) -> list[TrainingWindow]:
    """Order first the `candidates` in which features correct a raster, so that they are sampled."""
    import shapely

    tree = shapely.STRtree(np.concatenate([origin.geometries for origin in labels.origins]))
    top, left, bottom, right = np.array([candidate.window for candidate in candidates]).T
    indices = tree.query(shapely.box(left, top, right, bottom))[0]
    lacks_features = ~np.isin(np.arange(len(candidates)), indices)
    return [candidates[index] for index in np.argsort(lacks_features, kind="stable")]


def _read_within_budget(
    reader: ChipReader, candidates: list[TrainingWindow]
) -> dict[TrainingWindow, TrainingChip]:
    """Select windows by their labels and read them, until no selected one lies on nodata."""
    source, labels, _, executor = reader
    budget = _get_pixel_budget(source, labels)
    batches = _scan_labels(labels, candidates, executor)
    class_counts: ClassCounts = {}
    chips: dict[TrainingWindow, TrainingChip] = {}
    while True:
        while not _is_sufficient(class_counts, budget):
            if (batch := next(batches, None)) is None:
                break
            class_counts |= batch
        selected = _select_windows(class_counts, budget)
        chips = {candidate: chips[candidate] for candidate in selected if candidate in chips}
        unread = [candidate for candidate in selected if candidate not in chips]
        if not unread:
            return chips
        chips_by_window = reader.read_chips([candidate.window for candidate in unread])
        for candidate in unread:
            chips[candidate] = chips_by_window[candidate.window]
            # Unlike the scan's counts, these exclude nodata.
            class_counts[candidate] = chips[candidate].count_class_pixels(len(labels.legend))
        class_counts = {key: counts for key, counts in class_counts.items() if counts.any()}


def _scan_labels(
    labels: Labels, candidates: list[TrainingWindow], executor: Executor
) -> Iterator[ClassCounts]:
    """Yield the class counts of the windows that have labels, in batches of doubling size."""

    def build_task(candidate: TrainingWindow) -> tuple[Labels, Window]:
        return labels.crop(candidate.window), candidate.window

    start = 0
    batch_size = _FIRST_SCAN_BATCH_SIZE
    while batch := candidates[start : start + batch_size]:
        counts = dict(executor.map(_count_classes, batch, None, "Scanning labels", build_task))
        yield {candidate: counts[candidate] for candidate in batch if counts[candidate].any()}
        start += batch_size
        batch_size *= 2


def _is_sufficient(class_counts: ClassCounts, budget: int) -> bool:
    """Return whether the windows exceed the `budget` and contain every class."""
    exceeds_budget = sum(candidate.cost for candidate in class_counts) > budget
    return exceeds_budget and bool(np.any(list(class_counts.values()), axis=0).all())


def _select_windows(class_counts: ClassCounts, budget: int) -> list[TrainingWindow]:
    """Select the windows with the most pixels of each class, then others in order, to `budget`."""
    candidates = list(class_counts)
    if sum(candidate.cost for candidate in candidates) <= budget:
        return candidates
    counts = np.array(list(class_counts.values()))
    # Each class gets one to three windows, within half of the budget if possible.
    windows_per_class = max(min(budget // _MAX_WINDOW_SIDE**2 // 2 // counts.shape[1], 3), 1)
    top_indices = np.argsort(-counts, axis=0, kind="stable")[:windows_per_class]
    order = np.array(list(dict.fromkeys([*top_indices.ravel(), *range(len(candidates))])))
    is_within_budget = np.cumsum([candidates[index].cost for index in order]) <= budget
    return [candidates[index] for index in np.union1d(order[is_within_budget], top_indices)]


def _count_classes(task: tuple[Labels, Window], _: None) -> np.ndarray:
    labels, window = task
    return np.bincount(labels.read(window).ravel(), minlength=256)[: len(labels.legend)]


def _read_chip(task: tuple[Source, Labels, Preprocessor, Window], _: None) -> TrainingChip:
    source, labels, preprocessor, window = task
    pixels, valid = preprocessor.read(source, window)
    return TrainingChip(
        pixels, valid, np.where(valid, labels.read(window), np.uint8(NO_CLASS)), valid
    )


def compute_size_cap(sizes: np.ndarray, max_fraction: float = _MAX_FEATURE_FRACTION) -> float:
    """Return the largest `cap` with `cap <= fraction * minimum(sizes, cap).sum()`.

    `fraction` is `max_fraction`, or more for few `sizes`, so that similar sizes are not capped.
    """
    fraction = max(max_fraction, _MAX_MEAN_MULTIPLE / len(sizes))
    # With the k largest sizes capped, cap = fraction * (k * cap + sum of the others).
    uncapped_sums = np.sort(sizes).cumsum()[::-1]
    denominators = 1 - fraction * np.arange(len(sizes))
    solvable = denominators > 0
    return float((fraction * uncapped_sums[solvable] / denominators[solvable]).min())


def find_excess_pixels(
    feature_ids: list[np.ndarray], counted_masks: list[np.ndarray], windows: list[Window]
) -> list[np.ndarray]:
    """Return for each window the mask of labelled pixels to exclude from the sample.

    Bottom-k sampling: a feature above the cap keeps the square cells, of about the median feature's
    size, with the lowest random priority. `feature_ids` is -1 where there is no feature, and
    `counted_masks` select each pixel of overlapping `windows` once. No training seed is used.
    """
    window_data = list(zip(feature_ids, counted_masks, windows, strict=True))
    sizes = np.bincount(np.concatenate([ids[mask & (ids >= 0)] for ids, mask, _ in window_data]))
    sampled_sizes = sizes[sizes > 0]
    min_cap = min(_MIN_SAMPLE_CAP, compute_size_cap(sampled_sizes, _MAX_SAMPLE_FRACTION))
    cap = int(max(compute_size_cap(sampled_sizes), min_cap))
    if not len(large_ids := np.flatnonzero(sizes > cap)):
        return [np.zeros(ids.shape, bool) for ids in feature_ids]
    cell_side = min(2 ** int(np.log2(np.median(sampled_sizes)) / 2), _MAX_CELL_SIDE)
    table = np.random.default_rng(0).random(_PRIORITY_TABLE_SHAPE, np.float32)

    def get_priorities(window: Window) -> np.ndarray:
        rows = np.arange(window.top, window.bottom) // cell_side % table.shape[0]
        columns = np.arange(window.left, window.right) // cell_side % table.shape[1]
        return table[np.ix_(rows, columns)]

    lowest_priorities = defaultdict(list)
    for ids, counted_mask, window in window_data:
        mask = counted_mask & np.isin(ids, large_ids)
        pixel_ids, priorities = ids[mask], get_priorities(window)[mask]
        for feature_id in np.unique(pixel_ids).tolist():
            lowest = np.sort(priorities[pixel_ids == feature_id])[:cap].copy()
            lowest_priorities[feature_id].append(lowest)
    # No priority reaches 1. The last entry serves the id -1.
    thresholds = np.ones(max(int(ids.max()) for ids in feature_ids) + 2, np.float32)
    for feature_id, parts in lowest_priorities.items():
        thresholds[feature_id] = np.sort(np.concatenate(parts))[cap - 1]
    return [get_priorities(window) > thresholds[ids] for ids, _, window in window_data]
