"""Scoring of a map against reference labels.

Labels are scored pixel by pixel into a confusion matrix, unless they are a stratified sample of
points, which is weighted by area (see `estimates`). A *mask map* is a second map on the same grid:
pixels where it has no class are excluded, so that two maps can be scored on the same pixels.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mrhmm_geo._numba.jit import kernel
from mrhmm_geo.analysis.areas import measure_class_areas, measure_pixel_areas, normalize_pixel_areas
from mrhmm_geo.analysis.change import Transitions
from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.analysis.estimates import (
    MIN_POINTS_PER_STRATUM,
    IntervalMethod,
    Strata,
    StratifiedEvaluation,
)
from mrhmm_geo.analysis.sampling import Sample
from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.labels.classes import match_classes
from mrhmm_geo.labels.opening import open_labels, resolve_labels
from mrhmm_geo.labels.source import Labels
from mrhmm_geo.legend import MAX_CLASSES, NO_CLASS
from mrhmm_geo.metrics import Evaluation
from mrhmm_geo.options import LabelOptions, LabelsLike, parse_options
from mrhmm_geo.storage.paths import compute_digest
from mrhmm_geo.tables import to_json_number
from mrhmm_geo.window import Window, compute_union, find_intersecting

_UNWEIGHTED_NOTE = (
    "This score is unweighted: every point counts the same, which is correct only for a simple "
    "random sample of the whole map. If the points were drawn within each mapped class, set the "
    "option `stratified`."
)


@dataclass(frozen=True, eq=False)
class Reference:
    """Reference labels on the grid of a map, with their sampling design if they have one."""

    labels: Labels
    sample: Sample | None
    """The design, if `sample` wrote the labels' file."""
    stratified: bool
    """Whether the user declared the labels to be random points within each mapped class."""
    interval_method: IntervalMethod

    @classmethod
    def open(cls, labels: LabelsLike, grid: Georeference, options: Mapping[str, Any]) -> Reference:
        """Open `labels` with the label options and any other `ReferenceOptions` in `options`."""
        labels = resolve_labels(labels)  # a lazy array is computed once
        label_options = parse_options(LabelOptions, options)
        sample = Sample.from_labels(labels, label_options["layer"], label_options["field"], grid)
        if sample:
            label_options["field"] = sample.field
        stratified = bool(options.get("stratified"))
        interval_method = options.get("interval_method", "mover")
        reference = cls(
            open_labels(labels, grid, **label_options), sample, stratified, interval_method
        )
        if options.get("objects") and reference.is_points:
            raise InputError(
                "`objects=True` needs polygons or rasters that cover an area completely, but the "
                "labels are points, which have no outlines."
            )
        if stratified and not reference.is_points:
            raise InputError(
                "`stratified=True` needs points, but the labels hold polygons, lines or rasters, "
                "whose pixels are not independent draws. Draw points with `sample`."
            )
        return reference

    @property
    def is_points(self) -> bool:
        """Whether the labels are vector features of at most one pixel each."""
        return self.labels.is_vector and all(box.size <= 1 for box in self.labels.footprints)

    def compute_fingerprint(self) -> str:
        """Return a digest of the labels and of the sample's design."""
        designs = [tuple(design) for design in self.sample.designs] if self.sample else None
        return compute_digest(self.labels.compute_fingerprint(), designs)

    def match_classes(self, class_map: ClassMap) -> tuple[list[str], list[int]]:
        """Return the class names of the map and the labels, and each label class's index there."""
        # Whoever labels a sample has access to the map's codes, even if they were generated.
        are_codes_known = bool(self.sample) or not class_map.has_generated_codes
        return match_classes(self.labels, class_map.legend, are_codes_known)

    def score_map(
        self, class_map: ClassMap, executor: Executor, mask_map: ClassMap | None = None
    ) -> tuple[Evaluation, list[int]]:
        """Return the scores of `class_map`, and the index in them of each class of the labels."""
        names, class_indices = self.match_classes(class_map)
        executor.check_workers(self.labels.raster_paths)
        score = self._score_points if self.sample or self.stratified else self._score_pixels
        return score(class_map, executor, mask_map, names, class_indices), class_indices

    def compare_scores(self, old: ClassMap, new: ClassMap, executor: Executor) -> dict[str, Any]:
        """Score two maps on their common pixels, and return the value of `Comparison.scores`.

        For a stratified sample, an IoU difference within its 95% interval is "unclear".
        """
        old_scores, old_indices = self.score_map(old, executor, mask_map=new)
        new_scores, new_indices = self.score_map(new, executor, mask_map=old)
        classes = [
            _compare_class(old_scores, old_index, new_scores, new_index)
            for old_index, new_index in zip(old_indices, new_indices, strict=True)
        ]
        return {"old": old_scores.to_dict(), "new": new_scores.to_dict(), "classes": classes}

    def _score_pixels(
        self,
        class_map: ClassMap,
        executor: Executor,
        mask_map: ClassMap | None,
        names: list[str],
        class_indices: list[int],
    ) -> Evaluation:
        """Accumulate a confusion matrix over the labelled part of each tile."""
        windows = [
            window
            for tile in class_map.list_tiles()
            if (footprints := self.labels.crop(tile).footprints)
            if (window := compute_union(footprints).intersect(tile)).size
        ]
        map_class_count = len(class_map.legend)
        confusion = np.zeros((len(names), len(names)), np.int64)
        for counts in class_map.map_tiles(
            executor,
            _count_window,
            "Evaluating",
            windows=windows,
            get_tile_arguments=lambda window: (self.labels.crop(window), mask_map),
        ):
            used_counts = counts[: len(class_indices), :map_class_count]
            np.add.at(confusion[:, :map_class_count], class_indices, used_counts)
        _check_overlap(confusion)
        return Evaluation(confusion, names, _UNWEIGHTED_NOTE if self.is_points else None)

    def _score_points(
        self,
        class_map: ClassMap,
        executor: Executor,
        mask_map: ClassMap | None,
        names: list[str],
        class_indices: list[int],
    ) -> StratifiedEvaluation:
        """Estimate accuracy and area from the labelled points and their strata."""
        if self.sample:
            positions = self.sample.positions
        else:
            positions = np.unique(np.array(self.labels.footprints)[:, :2], axis=0)
        labelled, mapped = self._read_points(positions, class_map, executor, mask_map)
        is_used = (labelled != NO_CLASS) & (mapped != NO_CLASS)
        _check_overlap(is_used)
        if self.sample:
            strata, is_used, note = self.sample.build_strata(is_used, mapped == NO_CLASS)
        else:
            strata = _build_class_strata(class_map, executor, mapped[is_used], positions[is_used])
            note = None
        transitions = Transitions.from_record(class_map.record)
        is_change = transitions.mark_changes(names) if transitions else None
        # A used point that lies off the map may have no label. Its clipped index is ignored.
        true_classes = np.take(class_indices, labelled[is_used], mode="clip")
        return StratifiedEvaluation(
            strata, true_classes, mapped[is_used], names, note, is_change, self.interval_method
        )

    def _read_points(
        self,
        positions: np.ndarray,
        class_map: ClassMap,
        executor: Executor,
        mask_map: ClassMap | None,
    ) -> np.ndarray:
        """Return the label index and the map index, shape (2, point), at each (row, column)."""
        boxes = np.hstack([positions, positions + 1])
        points_by_window = {
            compute_union(boxes[point_indices].tolist()): point_indices
            for tile in class_map.list_tiles()
            if len(point_indices := find_intersecting(boxes, tile))
        }

        def build_window_arguments(window: Window) -> tuple:
            return self.labels.crop(window), mask_map, positions[points_by_window[window]]

        results = class_map.map_tiles(
            executor,
            _read_window_points,
            "Evaluating",
            windows=points_by_window,
            get_tile_arguments=build_window_arguments,
        )
        values = np.full((2, len(positions)), NO_CLASS)
        for window_values, point_indices in zip(results, points_by_window.values(), strict=True):
            values[:, point_indices] = window_values
        return values


def _compare_class(
    old: Evaluation, old_index: int, new: Evaluation, new_index: int
) -> dict[str, Any]:
    """Return one class's IoU in both maps, and which map is better for it."""
    difference = np.nan_to_num(new.iou[new_index]) - np.nan_to_num(old.iou[old_index])
    interval = None
    if isinstance(old, StratifiedEvaluation) and isinstance(new, StratifiedEvaluation):
        interval = to_json_number(old.estimate_iou_difference_interval(old_index, new, new_index))
    if interval and abs(difference) < interval:
        better = "unclear"
    elif np.isclose(difference, 0):
        better = "neither"
    else:
        better = "new" if difference > 0 else "old"
    is_unnamed_in_new = new.names[new_index].isdigit()
    return {
        "name": old.names[old_index] if is_unnamed_in_new else new.names[new_index],
        "old_iou": to_json_number(old.iou[old_index]),
        "new_iou": to_json_number(new.iou[new_index]),
        "difference_interval": interval,
        "better": better,
    }


def _check_overlap(counts: np.ndarray) -> None:
    """Raise InputError if `counts` shows no pixel with both a label and a mapped class."""
    if not counts.any():
        raise InputError(
            "No labelled pixel has a class in the map: the labels lie on its nodata. "
            "Check that they belong to this map."
        )


def _build_class_strata(
    class_map: ClassMap, executor: Executor, mapped: np.ndarray, positions: np.ndarray
) -> Strata:
    """Return the design of points that were drawn within the classes `mapped` of `class_map`."""
    areas = measure_class_areas(class_map, executor)
    point_counts = np.bincount(mapped, minlength=len(areas.pixels))
    is_undersampled = point_counts < np.minimum(areas.pixels, MIN_POINTS_PER_STRATUM)
    if is_undersampled.any():
        names = ", ".join(np.array(class_map.legend.names)[is_undersampled])
        raise InputError(
            f"Fewer than two labelled points lie on the mapped class(es) {names}, so nothing can "
            "be estimated for that stratum. Add random points there, or draw new ones with "
            "`sample`."
        )
    sizes = np.array(areas.square_metres or areas.pixels, float)
    pixel_areas = normalize_pixel_areas(measure_pixel_areas(class_map.grid, *(positions.T + 0.5)))
    return Strata(mapped, sizes, areas.square_metres is not None, pixel_areas)


def _apply_mask_map(classes: np.ndarray, window: Window, mask_map: ClassMap | None) -> np.ndarray:
    """Set `classes` to `NO_CLASS`, in place, wherever `mask_map` has no class."""
    if mask_map:
        classes[mask_map.read(window) == NO_CLASS] = NO_CLASS
    return classes


def _read_window_points(
    classes: np.ndarray,
    window: Window,
    labels: Labels,
    mask_map: ClassMap | None,
    positions: np.ndarray,
) -> list[np.ndarray]:
    """Return the label indices and the map indices at `positions`, which lie in `window`."""
    rows, columns = (positions - (window.top, window.left)).T
    mapped = _apply_mask_map(classes, window, mask_map)
    return [labels.read(window)[rows, columns], mapped[rows, columns]]


def _count_window(
    classes: np.ndarray, window: Window, labels: Labels, mask_map: ClassMap | None
) -> np.ndarray:
    """Return the pixel counts of `window` by label index and map index."""
    counts = np.zeros((NO_CLASS + 1, NO_CLASS + 1), np.int64)
    mapped = _apply_mask_map(classes, window, mask_map)
    _count_pairs(labels.read(window).ravel(), mapped.ravel(), counts)
    return counts[:MAX_CLASSES, :MAX_CLASSES].copy()


@kernel
def _count_pairs(labelled: np.ndarray, mapped: np.ndarray, counts: np.ndarray) -> None:
    """Increment `counts[labelled[i], mapped[i]]` for every i."""
    # Runs of equal pairs are added at once: one increment for each pixel would stall on the
    # previous store to the same counter.
    start = 0
    for i in range(1, labelled.size + 1):
        if i == labelled.size or labelled[i] != labelled[start] or mapped[i] != mapped[start]:
            counts[labelled[start], mapped[start]] += i - start
            start = i
