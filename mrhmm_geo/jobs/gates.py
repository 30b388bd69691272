"""Quality gates that compare a job's new map with the one that it would replace.

A *quality gate* is a check that a map must pass to be published. A map that fails one is *held*:
the published map stays, and the job reports the failure. This module also computes the change in
each class's area between the two maps, for the job's summary.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import mrhmm_geo as mg
from mrhmm_geo.api.classify import MapStep
from mrhmm_geo.geo.alignment import compute_covering_window, crop_grid
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.header import read_dataset_georeference
from mrhmm_geo.imagery.source import Source
from mrhmm_geo.labels.classes import match_names
from mrhmm_geo.labels.legend_table import resolve_map_legend
from mrhmm_geo.legend import GENERATED_CODES_KEY, Legend
from mrhmm_geo.maps.metadata import MAP_KIND, read_record
from mrhmm_geo.storage.gdal import configure_rasterio, read_raster
from mrhmm_geo.storage.paths import redact_urls
from mrhmm_geo.storage.provenance import DIGEST_KEY
from mrhmm_geo.window import Window, count_covered_pixels

_MAX_LISTED_FILES = 10


@dataclass(frozen=True)
class PublishedMap:
    """The metadata of the map that exists at a job's output path."""

    path: str
    grid: Georeference
    record: dict[str, Any]
    footprints: list[tuple[str, Window]]
    """The name of each source file, and the window of `grid` that it covered."""

    @classmethod
    def read(cls, path: str) -> PublishedMap | None:
        """Return the map at `path`, or None if there is none or it has no classified pixel."""
        record = read_record(path)
        if not record or record["kind"] != MAP_KIND or not record["pixels"]:
            return None
        footprints = [(name, Window(*edges)) for name, *edges in record.get("files", ())]
        return cls(path, read_raster(path, read_dataset_georeference), record, footprints)

    def project_windows(self, windows: list[Window], grid: Georeference) -> list[Window]:
        """Return the window of `grid` that covers each of the `windows` of this map."""
        with configure_rasterio():
            return [
                compute_covering_window(crop_grid(self.grid, window), grid) for window in windows
            ]

    def compute_pixel_ratio(self, grid: Georeference) -> float:
        """Return the number of pixels of `grid` for each pixel of this map."""
        with configure_rasterio():
            return compute_covering_window(self.grid, grid).size / self.grid.window.size


@dataclass(frozen=True)
class CoverageGate:
    """Fails a map that loses over `max_loss` of the published map's classified or masked area."""

    published: PublishedMap
    max_loss: float
    """A fraction from 0 to 1."""

    def find_failure(self, step: MapStep) -> str | None:
        """Return why the map of `step` must be held, or None if it passes."""
        return self.find_source_failure(step.source, step.summary.pixels)

    def find_source_failure(self, source: Source, pixel_count: int | None = None) -> str | None:
        """Return why a map of `source` must be held, or None if it passes.

        Without `pixel_count`, the number of classified pixels, only the files are compared.
        """
        lost_fraction = self._compute_lost_fraction(source, pixel_count)
        unmasked_fraction = self.published.record.get("mask_reach", 0) - source.mask_coverage
        if max(lost_fraction, unmasked_fraction) <= self.max_loss:
            return None
        if lost_fraction > unmasked_fraction:
            loss = f"{lost_fraction:.0%} of its classified area"
        else:
            loss = f"its mask over {unmasked_fraction:.0%} of the area"
        return (
            f"The map would lose {loss}, and max_loss allows {self.max_loss:.0%}. "
            f"{self._describe_cause(source)} Restore the imagery, or pass `skip_gates=True`."
        )

    def _compute_lost_fraction(self, source: Source, pixel_count: int | None) -> float:
        """Return the fraction of the published area without a file or, if larger, a class."""
        published = self.published
        grid = source.georeference
        old_windows = published.project_windows(
            [window for _, window in published.footprints], grid
        )
        new_pixels_per_old_pixel = published.compute_pixel_ratio(grid)
        new_windows = [window for _, window in source.footprints]
        uncovered_pixels = count_covered_pixels(old_windows + new_windows) - count_covered_pixels(
            new_windows
        )
        lost_fraction = (
            uncovered_pixels / max(count_covered_pixels(old_windows), 1) if old_windows else 0
        )
        if pixel_count is None:
            return lost_fraction
        old_pixel_count = published.record["pixels"] * new_pixels_per_old_pixel
        return max(lost_fraction, 1 - pixel_count / old_pixel_count if old_pixel_count else 1)

    def _describe_cause(self, source: Source) -> str:
        """Return a sentence that lists the published map's source files that `source` lacks."""
        path_names = {Path(redact_urls(path)).name for path in source.paths}
        present_names = path_names | {Path(name).name for name, _ in source.footprints}
        names = [name for name, _ in self.published.footprints if name not in present_names]
        # Masks, and the further layers of a stack, have no footprints.
        other_names = self.published.record.get("other_files", ())
        names += [name for name in other_names if name not in path_names]
        missing_names = sorted(set(names))
        if not missing_names:
            return "The imagery covers a smaller area, or has more nodata."
        unlisted_count = len(missing_names) - _MAX_LISTED_FILES
        remainder = f" and {unlisted_count:,} more" if unlisted_count > 0 else ""
        return f"Missing: {', '.join(missing_names[:_MAX_LISTED_FILES])}{remainder}."


@dataclass(frozen=True)
class ClassLossGate:
    """Fails a map whose retrained model lost more classes than it gained: labels may be missing."""

    published: PublishedMap
    training_legend: str | None
    """The path of the legend file in the job's `[train]` table."""

    def find_failure(self, step: MapStep) -> str | None:
        """Return why the map of `step` must be held, or None if it passes."""
        match = ClassMatch.from_record(self.published.record, step, self.training_legend)
        if len(match.removed_names) <= match.added_count:
            return None
        return (
            f"The map would lose the class {', '.join(match.removed_names)}. "
            "Restore the labels, or pass `skip_gates=True`."
        )


class ClassGroup(NamedTuple):
    """One class in the published and in the new map, or several that either map merges."""

    old_codes: list[int]
    new_codes: list[int]


@dataclass(frozen=True)
class ClassMatch:
    """The correspondence between the classes of the published map and those of the new one."""

    code_pairs: set[tuple[int, int]]
    """The old and the new map code of each class that both models have."""
    removed_names: list[str]
    """The old model's classes that the new model lacks."""
    added_count: int
    """The number of the new model's classes that the old model lacks."""

    @classmethod
    def from_record(
        cls, record: Mapping[str, Any], step: MapStep, training_legend: str | None
    ) -> ClassMatch:
        """Match the classes in the published map's `record` with those that `step` will write.

        A legend file may rename, renumber or merge classes, so they are matched by the model's
        names first, then by the map's names, and the remaining ones by code.
        """
        legend = record["legend"]
        old_classes = record.get("model_classes") or [  # absent before release 0.3.0
            {"code": code, "name": name, "map_code": code}
            for code, name in zip(legend["codes"], legend["names"], strict=True)
        ]
        old_legend = Legend.from_names({row["code"]: row["name"] for row in old_classes})
        new_classes = step.describe_model_classes()
        # Later candidates take precedence.
        candidate_names = [*step.legend.names, *(row["name"] for row in new_classes)]
        candidate_codes = [*step.legend.codes, *(row["map_code"] for row in new_classes)]
        matches = match_names(_convert_names(old_legend, training_legend), candidate_names)
        matches |= match_names(old_legend.names, candidate_names)
        new_codes = {index: candidate_codes[match] for index, match in matches.items()}
        unmatched_codes = set(step.legend.codes) - set(new_codes.values())
        code_pairs = set()
        removed_names = []
        for index, row in enumerate(old_classes):
            if index in new_codes:
                code_pairs.add((row["map_code"], new_codes[index]))
            elif row["map_code"] in unmatched_codes and not record.get(GENERATED_CODES_KEY):
                code_pairs.add((row["map_code"], row["map_code"]))
            else:
                removed_names.append(row["name"])
        added_codes = set(step.legend.codes) - {new_code for _, new_code in code_pairs}
        return cls(code_pairs, removed_names, len(added_codes))

    def list_groups(self) -> list[ClassGroup]:
        """Return the connected components of `code_pairs`. Unmatched classes are in none."""
        groups: list[ClassGroup] = []
        for old_code, new_code in sorted(self.code_pairs):
            old_codes, new_codes = {old_code}, {new_code}
            for group in groups.copy():
                if old_code in group.old_codes or new_code in group.new_codes:
                    groups.remove(group)
                    old_codes.update(group.old_codes)
                    new_codes.update(group.new_codes)
            groups.append(ClassGroup(sorted(old_codes), sorted(new_codes)))
        return groups


def _convert_names(legend: Legend, legend_path: str | None) -> list[str]:
    """Return each class's name in the legend file, or the unchanged names if it lacks a class."""
    with suppress(mg.InputError):
        translated, indices = resolve_map_legend(legend, legend_path)
        return [translated.names[index] for index in indices or range(len(legend))]
    return list(legend.names)


def measure_published_areas(
    path: str, previous_summary: Mapping[str, Any], workers: int | None
) -> dict[str, Any] | None:
    """Return the class areas of the map at `path` as JSON values, or None if it cannot be read.

    They are taken from the job's `previous_summary` if that describes the same map.
    """
    record = read_record(path)
    if not record or record.get("kind") != MAP_KIND:
        return None
    is_same_map = previous_summary.get("published") == record.get(DIGEST_KEY)
    if is_same_map and previous_summary.get("areas"):
        return previous_summary["areas"]
    try:
        return mg.areas(path, workers=workers).to_dict()
    except (OSError, mg.InputError):  # the map is damaged, and about to be replaced
        return None


def compute_area_change(
    old_areas: Mapping[str, Any] | None, new_areas: Mapping[str, Any], match: ClassMatch | None
) -> list[dict] | None:
    """Return each class's old and new area, in square metres or, if those are unknown, in pixels.

    Classes that either map merges are summed into one row.
    """
    if old_areas is None or match is None:
        return None
    has_metres = old_areas["square_metres"] and new_areas["square_metres"]
    unit = "square_metres" if has_metres else "pixels"
    rows = {("new", row["code"]): row for row in new_areas["classes"]}
    rows |= {("old", row["code"]): row for row in old_areas["classes"]}
    groups = {key: frozenset([key]) for key in rows}
    for old_codes, new_codes in match.list_groups():
        keys = [("old", code) for code in old_codes] + [("new", code) for code in new_codes]
        groups |= dict.fromkeys(keys, frozenset(keys))
    changes = []
    for group in dict.fromkeys(groups.values()):
        old_rows = [row for key, row in rows.items() if key in group and key[0] == "old"]
        new_rows = [row for key, row in rows.items() if key in group and key[0] == "new"]
        old_area = sum(row[unit] for row in old_rows)
        new_area = sum(row[unit] for row in new_rows)
        changes.append(
            {
                "name": " + ".join(row["name"] for row in new_rows or old_rows),
                "unit": unit,
                "before": old_area,
                "now": new_area,
                "change": new_area / old_area - 1 if old_area else None,
            }
        )
    return changes
