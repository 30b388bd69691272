"""The quality gate against a map whose class areas have shifted all over the shared area.

The *shared area* consists of the pixels that have a class in the published map and in the new one.
The gate classifies a bounded sample of windows in it, reads the published map on the same pixels,
and passes both maps' class counts to `class_shift`. A *group* is a class that both maps have, or
several that a legend merges.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from mrhmm_geo._numba import buffers
from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.api.classify import MapStep
from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.geo.alignment import has_geotransform
from mrhmm_geo.geo.area_of_interest import AreaOfInterest, open_area_of_interest
from mrhmm_geo.hmm.classifier import Classifier
from mrhmm_geo.hmm.inference import DecodedTile, DecodingOptions
from mrhmm_geo.imagery.source import Source
from mrhmm_geo.jobs import class_shift
from mrhmm_geo.jobs.gates import ClassGroup, ClassMatch, PublishedMap
from mrhmm_geo.labels.classes import match_map_classes
from mrhmm_geo.labels.raster import open_class_raster
from mrhmm_geo.legend import NO_CLASS, Legend
from mrhmm_geo.maps.metadata import verify_map
from mrhmm_geo.prediction import sieve
from mrhmm_geo.prediction.imagery_sample import estimate_replaced_fraction, sample_cells
from mrhmm_geo.prediction.tile_task import Preprocessor, classify_window
from mrhmm_geo.radiometry.estimation import find_anomaly_failure
from mrhmm_geo.window import Window, compute_union, find_intersecting

_WINDOW_SIDE = 128
"""The side in pixels of a sampled window. Smaller ones spend more of their time on the halo."""

_CELL_SIDE = 64
"""The side in pixels of a cell. Smaller cells outline a local change better, but are noisier."""

_MAX_WINDOW_COUNT = 384
"""The size of the full sample. More windows estimate a shift better, but take longer."""

_SCREENING_WINDOW_COUNT = 64
_SCREENING_FACTOR = 0.5
"""The map passes without the full sample if no class shifts by this fraction of the threshold in
the first `_SCREENING_WINDOW_COUNT` windows. A higher value saves time, but can miss a shift."""

_MAX_CANDIDATE_COUNT = 1 << 14
"""Windows that are tested for overlap with the published map. More find a smaller shared area."""

_MIN_SHARED_PIXELS = 200_000
"""A smaller shared area passes, because one local change can cover all of it."""

_MIN_REPLACED_FRACTION = 0.5
"""The fraction of the published area that needs new imagery for the gate to apply. With less, a
shift is either local or the intended effect of another model or setting."""

_MAX_LISTED_CLASSES = 3


@dataclass(frozen=True)
class ClassShiftGate:
    """Fails a map of new imagery in which a class shifts by over `max_shift` across the area."""

    published: PublishedMap
    max_shift: float
    """A fraction from 0 to 1 of the larger of a class's old and new area."""
    training_legend: str | None
    """The path of the legend file in the job's `[train]` table."""
    get_executor: Callable[[], Executor]

    def find_failure(self, step: MapStep) -> str | None:
        """Return why the map of `step` must be held, or None if it passes."""
        if not self._is_applicable(step):
            return None
        match = ClassMatch.from_record(self.published.record, step, self.training_legend)
        groups = match.list_groups()
        try:
            shifts = self._find_shifts(_Sampler(step, self.published, groups))
        except (OSError, InputError):
            if verify_map(self.published.path, self.published.record, step.options["overwrite"]):
                raise
            return None  # the published map is damaged, and may be replaced
        if not shifts:
            return None
        names_by_code = dict(zip(step.legend.codes, step.legend.names, strict=True))
        names = [" + ".join(map(names_by_code.__getitem__, new_codes)) for _, new_codes in groups]
        return self._describe_failure(shifts, names)

    def _is_applicable(self, step: MapStep) -> bool:
        """Return whether most imagery is new, and no other gate gives a more specific cause."""
        record = self.published.record
        old_grid = self.published.grid
        new_grid = step.source.georeference
        if step.summary.held or find_anomaly_failure(
            step.summary.alarms, record, hold_unusual=False, hold_severe=True
        ):
            return False
        if not has_geotransform(old_grid) and old_grid.shape != new_grid.shape:
            return False  # the maps cannot be aligned
        return estimate_replaced_fraction(record, old_grid, step.source) > _MIN_REPLACED_FRACTION

    def _find_shifts(self, sampler: _Sampler) -> list[class_shift.ClassShift]:
        """Return the widespread shifts. The sample is extended only if its start suggests one."""
        executor = self.get_executor()
        windows = sampler.select_windows()
        cells = sampler.count_classes(windows[:_SCREENING_WINDOW_COUNT], executor)
        counts = np.array(list(cells.values()))
        screening_shift = _SCREENING_FACTOR * self.max_shift
        if cells and not class_shift.find_shifted_classes(counts, screening_shift).size:
            return []
        cells |= sampler.count_classes(windows[_SCREENING_WINDOW_COUNT:], executor)
        counts = np.array(list(cells.values()))
        if not cells or counts[..., 0].sum() < _MIN_SHARED_PIXELS:
            return []
        return class_shift.find_widespread_shifts(np.array(list(cells)), counts, self.max_shift)

    def _describe_failure(self, shifts: list[class_shift.ClassShift], names: list[str]) -> str:
        figures = "; ".join(
            f"class {names[shift.class_index]} {'grows' if shift.shift > 0 else 'shrinks'} from "
            f"{shift.old_fraction:.1%} to {shift.new_fraction:.1%} of it, a shift of "
            f"{abs(shift.shift):.0%} that shows in {shift.region_count} of "
            f"{class_shift.REGION_COUNT} regions"
            for shift in shifts[:_MAX_LISTED_CLASSES]
        )
        return (
            "Class areas have shifted all over the area shared with the published map: "
            f"{figures}. max_class_shift allows {self.max_shift:.0%}. The model probably does not "
            "fit the new imagery. Fine-tune it with the published map as labels: in the job's "
            "[train] table, set initial_model to a copy of the model, which the job replaces, and "
            "labels to the published map (see "
            '"The yearly update" in the manual\'s page on jobs). If the change is real, pass '
            "`skip_gates=True`."
        )


class _Sampler:
    """Selects windows of the new map's grid, and counts the groups of both maps in them."""

    def __init__(self, step: MapStep, published: PublishedMap, groups: list[ClassGroup]) -> None:
        grid = step.source.georeference
        self._step = step
        self._published = published
        self._group_count = len(groups)
        # `ClassMap.open` would compute the checksum of the whole file, which the job has verified.
        old_map = ClassMap(published.path, *open_class_raster(published.path))
        self._old_map = old_map.align_to_grid(grid)
        self._old_table = _build_group_table(old_map.legend, [old for old, _ in groups])
        self._new_table = _build_group_table(step.legend, [new for _, new in groups])
        aoi = step.options["aoi"]
        self._area = (
            AreaOfInterest(grid.window) if aoi is None else open_area_of_interest(aoi, grid)
        )
        mapping = [
            step.legend.codes.index(row["map_code"]) for row in step.describe_model_classes()
        ]
        # The sample is decoded and sieved as the published map was, so that a change of those
        # settings is no shift.
        old_settings = published.record["settings"]
        old_areas = np.resize(old_settings["min_area"], len(old_map.legend))
        min_areas = np.full(len(step.legend), old_areas.min(), float)
        for old_index, new_index in match_map_classes(old_map.legend, step.legend).items():
            min_areas[new_index] = old_areas[old_index]
        min_areas = np.minimum(min_areas * published.compute_pixel_ratio(grid), sieve.MAX_AREA)
        self._settings = _SampleSettings(
            step.model.classifier,
            DecodingOptions(old_settings["decoder"], old_settings["effort"]),
            class_mapping=() if mapping == list(range(len(mapping))) else mapping,
            min_area=tuple(map(round, min_areas.tolist())),
        )

    def select_windows(self) -> list[Window]:
        """Return windows that both maps' imagery touches, in random order."""
        source = self._step.source
        old_grid = self._published.grid
        # A map of release 0.1.0 lists no files.
        old_windows = [window for _, window in self._published.footprints] or [old_grid.window]
        old_windows = self._published.project_windows(old_windows, source.georeference)
        bounds = compute_union(old_windows).intersect(self._area.window)
        old_boxes = np.array(old_windows)
        shared_windows = (
            window
            for window in sample_cells(
                source.occupied_windows, bounds, _WINDOW_SIDE, _MAX_CANDIDATE_COUNT
            )
            if len(find_intersecting(old_boxes, window)) and self._area.has_overlap(window)
        )
        return list(islice(shared_windows, _MAX_WINDOW_COUNT))

    def count_classes(
        self, windows: list[Window], executor: Executor
    ) -> dict[tuple[int, int], np.ndarray]:
        """Map the corner of each cell with shared pixels to its old and new counts (group, 2)."""
        step = self._step
        windows = sorted(windows)  # striped files are decoded from the top down
        halo = self._settings.classifier.halo + sieve.compute_max_halo(self._settings.min_area)

        def build_input(window: Window) -> Any:
            input_window = step.source.georeference.snap_to_blocks(window.pad(halo))
            preprocessor = step.preprocessor.crop(input_window)
            return step.source.build_task_input(input_window, preprocessor, window)

        new_classes = dict(
            executor.map(_classify_sample, windows, self._settings, "Sampling classes", build_input)
        )
        cells: dict[tuple[int, int], np.ndarray] = {}
        # The client reads the published map, to which a cluster's workers may have no access.
        with ThreadPoolExecutor(executor.local_thread_count) as pool:
            for window, old_classes in zip(
                windows, pool.map(self._old_map.raster.read, windows), strict=True
            ):
                cells |= self._count_cells(window, old_classes, new_classes[window])
        return cells

    def _count_cells(
        self, window: Window, old_classes: np.ndarray, new_classes: np.ndarray
    ) -> dict[tuple[int, int], np.ndarray]:
        """Return the result of `count_classes` for the legend indices (y, x) of one window."""
        groups = np.stack([self._old_table[old_classes], self._new_table[new_classes]])
        is_shared = (groups != NO_CLASS).all(axis=0)
        if (is_inside := self._area.compute_mask(window)) is not None:
            is_shared &= is_inside
        if overrides := self._step.ancillary.crop_overrides(window):
            is_shared &= overrides.apply(new_classes.copy(), window) < 0
        cells = {}
        for cell in window.iter_tiles(_CELL_SIDE, _CELL_SIDE):
            slices = cell.intersect(window).relative_to(window).slices
            pixels = groups[:, *slices][:, is_shared[slices]]
            if pixels.size:
                counts = [np.bincount(row, minlength=self._group_count) for row in pixels]
                cells[cell.top, cell.left] = np.column_stack(counts)
        return cells


def _build_group_table(legend: Legend, group_codes: list[list[int]]) -> np.ndarray:
    """Return the group index of each uint8 index into `legend`, or `NO_CLASS` if it has none."""
    table = np.full(256, NO_CLASS, np.uint8)
    for group_index, codes in enumerate(group_codes):
        table[[legend.codes.index(code) for code in codes]] = group_index
    return table


@dataclass(frozen=True, eq=False)
class _SampleSettings:
    """The settings for classifying a sampled window. They are sent to each worker once."""

    classifier: Classifier
    decoding: DecodingOptions
    class_mapping: Sequence[int]
    min_area: sieve.MinArea


@buffers.reuse_buffers()
def _classify_sample(
    task_input: tuple[Source, Preprocessor, Window], settings: _SampleSettings
) -> np.ndarray:
    """Return the indices (y, x) into the new map's legend of one window."""
    source, preprocessor, window = task_input

    def classify_part(part: Window) -> DecodedTile | None:
        return classify_window(
            source,
            part,
            settings.classifier,
            settings.decoding,
            settings.class_mapping,
            preprocessor,
        )

    decoded = sieve.sieve_tile(classify_part, window, source.georeference.window, settings.min_area)
    return decoded.classes.copy() if decoded else np.full(window.shape, NO_CLASS, np.uint8)
