"""Change detection between two maps: the from-to table and the change map.

The classes of both maps are merged into one list of n classes. A *transition* is a pair of an old
class i and a new class j, and has the index `i * n + j`. A *change map* has one class for each
transition that occurs, including those with i == j.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mrhmm_geo.analysis.areas import PixelAreas
from mrhmm_geo.analysis.change_filter import NOT_IGNORED, REASON_COUNT, ChangeFilter, RegionPart
from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.analysis.stitching import PartialPatch
from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.labels.classes import match_map_classes
from mrhmm_geo.legend import MAX_CLASSES, NO_CLASS, Colour, Legend, make_name_key
from mrhmm_geo.maps import cog
from mrhmm_geo.maps.writer import write_compressed_tiles
from mrhmm_geo.tables import Table, TabularResult, format_hectares, format_percent
from mrhmm_geo.window import Window

if TYPE_CHECKING:
    import pandas as pd

SmallParts = Mapping[Window, list[int]]
"""The result of `ChangeFilter.find_small_parts`."""

CHANGE_MAP_KIND = "change map"
"""The "kind" in the record of a change map. The record's "classes" has the keys "names" and
"numbers", and its "table" has "names", "pixels", "square_metres", "note" and "ignored"."""

log = logging.getLogger(__name__)

_CODE_BASE = 100
"""A transition's code is `_CODE_BASE * old + new`, so 302 is the change from class 3 to class 2."""

_OTHER_CODE = _CODE_BASE**2
_OTHER_NAME = "other change"
_OTHER_COLOUR = 0, 0, 0

_UNCHANGED_WHITE_WEIGHT = 0.8
"""The weight of white in the colour of unchanged pixels. More makes changes stand out, and the
unchanged classes harder to distinguish."""

_OLD_COLOUR_WEIGHT = 0.2
"""The weight of the old class in the colour of a change. More separates the changes to one class,
and makes that class harder to recognize."""

_ERROR_NOTE = (
    "The errors of either map also show up as change, and often outweigh it. To estimate the true "
    "change, run `sample` on the change map, label the points and pass them to `evaluate`."
)
_RESAMPLING_NOTE = (
    "The old map was resampled to the new one's pixels, which adds change along borders."
)


@dataclass(repr=False)
class Comparison(TabularResult):
    """The from-to table of two maps, as `compare` returns it.

    It covers the pixels that have a class in both maps.

    Attributes
    ----------
    names : list of str
        The classes of the new map, followed by those that only the old map has.
    pixels : list of list of int
        `pixels[i][j]` is the number of pixels of class i in the old map and class j in the new map.
    square_metres : list of list of float or None
        The same table as areas. None if the maps are not georeferenced.
    note : str
        Caveats about the apparent change.
    scores : dict or None
        If `labels` were given: the scores of each map under "old" and "new", and under "classes"
        each class's IoU in both maps and which map is "better" for it.
    output : str or None
        The path or URL of the change map, if one was requested.
    up_to_date : bool
        Whether the change map was already up to date, so that nothing was written.
    ignored : dict or None
        If `min_area` or `min_confidence` was given: their values, and the "pixels",
        "square_metres" and "share" of the changes that the table counts as unchanged.
        "low_confidence_pixels" and "small_area_pixels" divide the pixels by cause, and
        "confidence_of" lists the maps whose confidence was used.

    Examples
    --------
    ::

        comparison = mg.compare("2023.tif", "2024.tif")
        forest = comparison.names.index("forest")
        building = comparison.names.index("building")
        print(comparison.square_metres[forest][building], comparison.changed_share)
    """

    names: list[str]
    pixels: list[list[int]]
    square_metres: list[list[float]] | None
    note: str
    scores: dict[str, Any] | None = None
    output: str | None = None
    up_to_date: bool = False
    ignored: dict[str, Any] | None = None

    @property
    def changed_share(self) -> float:
        """The fraction of the compared area whose class differs."""
        sizes = np.array(self.square_metres or self.pixels)
        return float(_compute_off_diagonal_sum(sizes) / sizes.sum())

    @property
    def changed_square_metres(self) -> float | None:
        """The area whose class differs, or None if the maps are not georeferenced."""
        if not self.square_metres:
            return None
        return float(_compute_off_diagonal_sum(np.array(self.square_metres)))

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as JSON values."""
        return deepcopy(
            {
                "changed_square_metres": self.changed_square_metres,
                "changed_share": self.changed_share,
                **_serialize_table(self),
                "scores": self.scores,
                "output": self.output,
                "up_to_date": self.up_to_date,
            }
        )

    def to_pandas(self) -> pd.DataFrame:
        """Return the columns `old`, `new`, `pixels` and `square_metres` of each transition."""
        import pandas as pd

        frame = pd.DataFrame(product(self.names, repeat=2), columns=["old", "new"])
        areas = np.ravel(self.square_metres) if self.square_metres else np.nan
        return frame.assign(pixels=np.ravel(self.pixels), square_metres=areas)

    def _build_sections(self) -> list[str | Table]:
        sizes = np.array(self.square_metres or self.pixels)
        unit = "Hectares" if self.square_metres else "Pixels"

        def format_size(size: float) -> str:
            return format_hectares(size, 2) if self.square_metres else f"{size:,}"

        rows = [
            [name, *map(format_size, [*row_sizes, row_sizes.sum()])]
            for name, row_sizes in zip(self.names, sizes, strict=True)
        ]
        rows.append(["New total", *map(format_size, [*sizes.sum(axis=0), sizes.sum()])])
        sections: list[str | Table] = [
            f"The maps differ on {format_size(_compute_off_diagonal_sum(sizes))} {unit.lower()}, "
            f"{format_percent(self.changed_share)} of the area that has a class in both.",
            *([_describe_ignored_changes(self.ignored)] if self.ignored else []),
            ([f"{unit}: old \\ new", *self.names, "Old total"], rows),
            self.note,
        ]
        if self.scores:
            old, new = self.scores["old"], self.scores["new"]
            score_rows = [
                [
                    row["name"],
                    format_percent(row["old_iou"]),
                    format_percent(row["new_iou"]),
                    row["better"],
                ]
                for row in self.scores["classes"]
            ]
            sections += [
                f"Accuracy on the same labels: old {format_percent(old['accuracy'])}, "
                f"new {format_percent(new['accuracy'])}. {new.get('note', '')}".strip(),
                (["Class", "Old IoU", "New IoU", "Better"], score_rows),
            ]
        if self.output:
            sections.append(
                f"{self.output} is up to date." if self.up_to_date else f"Wrote {self.output}."
            )
        return sections


def _describe_ignored_changes(ignored: Mapping[str, Any]) -> str:
    causes = []
    if ignored["min_confidence"]:
        causes.append(
            f"{ignored['low_confidence_pixels']:,} pixels with a confidence below "
            f"{ignored['min_confidence']} in the {' or '.join(ignored['confidence_of'])} map"
        )
    if min_area := ignored["min_area"]:
        unit = " pixels" if isinstance(min_area, int) else ""
        causes.append(f"{ignored['small_area_pixels']:,} pixels in regions below {min_area}{unit}")
    size = format_percent(ignored["share"])
    if ignored["square_metres"] is not None:
        size += f" ({format_hectares(ignored['square_metres'], 2)} hectares)"
    return f"A further {size} is ignored, and keeps its old class: {', and '.join(causes)}."


def _compute_off_diagonal_sum(matrix: np.ndarray) -> Any:
    return matrix[~np.eye(len(matrix), dtype=bool)].sum()


def _serialize_table(comparison: Comparison) -> dict[str, Any]:
    return {
        "names": comparison.names,
        "pixels": comparison.pixels,
        "square_metres": comparison.square_metres,
        "note": comparison.note,
        "ignored": comparison.ignored,
    }


def restore_comparison(record: Mapping[str, Any]) -> Comparison:
    """Return the from-to table in the record of an up-to-date change map."""
    table = record["table"]
    return Comparison(
        table["names"],
        table["pixels"],
        table["square_metres"],
        table["note"],
        up_to_date=True,
        ignored=table.get("ignored"),
    )


class Transition(NamedTuple):
    """The class of a change map for one pair of an old and a new class."""

    code: int
    name: str
    is_change: bool


@dataclass(frozen=True)
class Transitions:
    """The merged classes of two maps, which define the codes and names of all transitions."""

    names: Sequence[str]
    numbers: Sequence[int]
    """A unique number below `_CODE_BASE` for each class: its code, or else its position from 1."""

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Transitions | None:
        """Return the classes in the record of a change map, or None for any other map."""
        if record.get("kind") != CHANGE_MAP_KIND:
            return None
        return cls(record["classes"]["names"], record["classes"]["numbers"])

    def list_all(self) -> list[Transition]:
        """Return all transitions in index order."""
        classes = list(zip(self.numbers, self.names, strict=True))
        return [
            Transition(_CODE_BASE * old + new, f"{old_name} to {new_name}", old != new)
            for (old, old_name), (new, new_name) in product(classes, classes)
        ]

    def mark_changes(self, names: Sequence[str]) -> np.ndarray:
        """Return whether each transition in `names`, given by name or by code, is a change."""
        transitions = self.list_all()
        is_change_by_key = {_OTHER_NAME: True}
        for code, name, is_change in transitions:
            is_change_by_key[str(code)] = is_change
            is_change_by_key[make_name_key(name)] = is_change
        if unknown := [name for name in names if make_name_key(name) not in is_change_by_key]:
            example = transitions[0]
            raise InputError(
                f"The labels of a change map have the class {unknown[0]!r}. Give the old and the "
                f"new class, also where they are the same, as in {example.name!r} or "
                f"{example.code}."
            )
        return np.array([is_change_by_key[make_name_key(name)] for name in names])


@dataclass(frozen=True)
class MergedClasses:
    """The union of the classes of two maps. The new map's classes keep their indices."""

    transitions: Transitions
    colours: list[Colour]
    old_class_indices: list[int]
    """The merged index of each class of the old map."""

    @classmethod
    def from_legends(cls, old: Legend, new: Legend) -> MergedClasses:
        """Match classes by name, or by code where a class has no name."""
        names, codes, colours = list(new.names), list(new.codes), list(new.colours)
        matches = match_map_classes(old, new)
        if not matches and min(len(old), len(new)) > 1:
            raise InputError(
                f"The old map has the classes {', '.join(old.names)} and the new one has "
                f"{', '.join(new.names)}: no name is in both. Give both maps the same names."
            )
        old_only = [name for index, name in enumerate(old.names) if index not in matches]
        new_only = [name for index, name in enumerate(new.names) if index not in matches.values()]
        if old_only and new_only:
            log.warning(
                "Only the old map has %s, and only the new one %s, so all their pixels count as "
                "changed. If classes were renamed, give both maps the same names.",
                ", ".join(old_only),
                ", ".join(new_only),
            )
        for index, (code, name) in enumerate(zip(old.codes, old.names, strict=True)):
            if index not in matches:
                matches[index] = len(names)
                names.append(name)
                codes.append(code)
                colours.append(old.colours[index])
            elif names[matches[index]] == str(code):  # Only the old map names this class.
                names[matches[index]] = name
        if len(names) >= MAX_CLASSES:
            raise InputError(
                f"The maps have {len(names)} classes between them; the limit for a comparison is "
                f"{MAX_CLASSES - 1}. Merge some classes."
            )
        are_codes_usable = max(codes) < _CODE_BASE and len(set(codes)) == len(codes)
        numbers = codes if are_codes_usable else list(range(1, len(codes) + 1))
        old_class_indices = [matches[index] for index in range(len(old))]
        return cls(Transitions(names, numbers), colours, old_class_indices)

    def __len__(self) -> int:
        return len(self.colours)

    def build_legend(self, pixel_counts: np.ndarray) -> tuple[Legend, np.ndarray]:
        """Return the change map's legend for the transitions with nonzero `pixel_counts`.

        Also return the legend index of each transition, followed by `NO_CLASS`. If there are too
        many transitions for a legend, the rarest changes share the class "other change".
        """
        transitions = self.transitions.list_all()
        kept = np.flatnonzero(pixel_counts).tolist()
        has_other_class = len(kept) > MAX_CLASSES
        if has_other_class:
            kept.sort(key=lambda index: (transitions[index].is_change, -pixel_counts[index]))
            del kept[MAX_CLASSES - 1 :]
        kept.sort(key=lambda index: transitions[index].code)
        classes = [
            (transitions[index].code, transitions[index].name, self._compute_colour(index))
            for index in kept
        ]
        if has_other_class:
            classes.append((_OTHER_CODE, _OTHER_NAME, _OTHER_COLOUR))
        legend_indices = np.full(len(transitions) + 1, len(kept), np.uint8)
        legend_indices[kept] = range(len(kept))
        legend_indices[-1] = NO_CLASS
        return Legend(*zip(*classes, strict=True)), legend_indices

    def _compute_colour(self, transition_index: int) -> Colour:
        """Blend the new class's colour with the old one's, or with white if they are the same."""
        old, new = divmod(transition_index, len(self))
        if old == new:
            blended, weight = (255, 255, 255), _UNCHANGED_WHITE_WEIGHT
        else:
            blended, weight = self.colours[old], _OLD_COLOUR_WEIGHT
        mean = np.average([self.colours[new], blended], axis=0, weights=[1 - weight, weight])
        red, green, blue = map(int, mean.round())
        return red, green, blue


@dataclass(frozen=True)
class ChangeDetector:
    """Compares the tiles of a new map with an old map. It is sent to the workers."""

    old: ClassMap
    """The old map as a file, on the new map's grid."""
    classes: MergedClasses
    change_filter: ChangeFilter | None = None

    def read_transitions(self, new_classes: np.ndarray, window: Window) -> np.ndarray:
        """Return each pixel's transition index, or n * n where either map has no class."""
        class_count = len(self.classes)
        lookup = np.full((NO_CLASS + 1, NO_CLASS + 1), class_count**2, np.uint16)
        row_starts = np.array(self.classes.old_class_indices) * class_count
        lookup[: len(row_starts), :class_count] = row_starts[:, None] + np.arange(class_count)
        return lookup.ravel()[self.old.read(window).astype(np.uint16) << 8 | new_classes]

    def mark_changes(self, transitions: np.ndarray) -> np.ndarray:
        """Return whether each of the transition indices `transitions` is a change."""
        return np.append(~np.eye(len(self.classes), dtype=bool), False)[transitions]

    def filter_transitions(
        self, new_classes: np.ndarray, window: Window, small_parts: list[int]
    ) -> tuple[Window, np.ndarray, np.ndarray | None]:
        """Return a window's tile, its transitions, and the reason for ignoring each pixel.

        An ignored change becomes the transition from its old class to the same class.
        """
        transitions = self.read_transitions(new_classes, window)
        if not self.change_filter:
            return window, transitions, None
        is_changed = self.mark_changes(transitions)
        reasons = self.change_filter.compute_reasons(is_changed, window, small_parts)
        transitions = transitions[1:-1, 1:-1].copy()
        is_ignored = reasons != NOT_IGNORED
        class_count = len(self.classes)
        transitions[is_ignored] = transitions[is_ignored] // class_count * (class_count + 1)
        return window.pad(-1), transitions, reasons

    def find_small_parts(self, new: ClassMap, executor: Executor) -> SmallParts:
        """Return each tile's parts of the changed regions that span tiles and are too small."""
        if not self.change_filter or not self.change_filter.min_area:
            return {}
        windows = [tile.pad(1) for tile in new.list_tiles()]
        return self.change_filter.find_small_parts(
            new.map_tiles(executor, _list_partial_regions, "Finding regions", self, windows=windows)
        )

    def _map_tiles(
        self,
        new: ClassMap,
        small_parts: SmallParts,
        executor: Executor,
        function: Callable[..., Any],
        description: str,
        *arguments: Any,
    ) -> Iterator[Any]:
        """Yield `function(new_classes, window, small_parts, self, *arguments)` for each tile."""
        halo = 1 if self.change_filter else 0
        yield from new.map_tiles(
            executor,
            function,
            description,
            self,
            *arguments,
            windows=[tile.pad(halo) for tile in new.list_tiles()],
            get_tile_arguments=lambda window: (small_parts.get(window.pad(-halo), []),),
        )
        # An input that changed meanwhile must fail the run.
        self.old.source.verify()
        for raster in self.change_filter.confidence_rasters.values() if self.change_filter else ():
            raster.source.verify()

    def compute_comparison(
        self, new: ClassMap, small_parts: SmallParts, executor: Executor
    ) -> Comparison:
        """Sum the pixels and the area of each transition over all tiles of `new`."""
        pixel_areas = PixelAreas.from_grid(new.grid)
        class_count = len(self.classes)
        tile_totals = self._map_tiles(
            new, small_parts, executor, _measure_tile, "Comparing", pixel_areas
        )
        totals = sum(tile_totals, np.zeros((2, class_count**2 + REASON_COUNT), np.int64))
        pixels, units = totals[:, :-REASON_COUNT].reshape(2, class_count, class_count)
        if not pixels.any():
            raise InputError(
                f"{self.old.name} and {new.name} have no classified pixels in common. Check that "
                "they cover the same area, and that the CRS of each is correct."
            )
        note = f"{_ERROR_NOTE} {_RESAMPLING_NOTE}" if self.old.is_resampled else _ERROR_NOTE
        names = list(self.classes.transitions.names)
        comparison = Comparison(names, pixels.tolist(), pixel_areas.to_square_metres(units), note)
        if self.change_filter:
            ignored_totals = totals[:, -REASON_COUNT:]
            comparison.ignored = self.change_filter.summarize_totals(ignored_totals, units.sum())
        return comparison

    def write_change_map(
        self,
        path: str,
        new: ClassMap,
        small_parts: SmallParts,
        comparison: Comparison,
        record: dict[str, Any],
        executor: Executor,
        compress: str,
    ) -> None:
        """Write the change map on the grid of `new`. `record` holds its kind and provenance."""
        legend, legend_indices = self.classes.build_legend(np.ravel(comparison.pixels))
        transitions = self.classes.transitions
        record = record | {
            "classes": {"names": transitions.names, "numbers": transitions.numbers},
            "table": _serialize_table(comparison),
        }
        arguments = legend_indices, legend.code_table, new.grid.shape, compress
        tiles = self._map_tiles(
            new, small_parts, executor, _compress_tile, "Mapping change", *arguments
        )
        write_compressed_tiles(path, tiles, new.grid, legend, record, compress)


def _list_partial_regions(
    new_classes: np.ndarray, window: Window, detector: ChangeDetector
) -> list[PartialPatch[RegionPart]]:
    assert detector.change_filter
    is_changed = detector.mark_changes(detector.read_transitions(new_classes, window))
    return detector.change_filter.list_partial_regions(is_changed, window)


def _measure_tile(
    new_classes: np.ndarray,
    window: Window,
    small_parts: list[int],
    detector: ChangeDetector,
    pixel_areas: PixelAreas,
) -> np.ndarray:
    """Return the totals of each transition, followed by those of each reason for ignoring one."""
    tile, transitions, reasons = detector.filter_transitions(new_classes, window, small_parts)
    totals = pixel_areas.compute_totals(transitions, tile, len(detector.classes) ** 2)
    if reasons is None:
        return np.pad(totals, ((0, 0), (0, REASON_COUNT)))
    return np.hstack([totals, pixel_areas.compute_totals(reasons, tile, REASON_COUNT)])


def _compress_tile(
    new_classes: np.ndarray,
    window: Window,
    small_parts: list[int],
    detector: ChangeDetector,
    legend_indices: np.ndarray,
    code_table: np.ndarray,
    map_shape: tuple[int, int],
    compress: str,
) -> tuple[Window, list[cog.Fragment]]:
    tile, transitions, _ = detector.filter_transitions(new_classes, window, small_parts)
    indices = legend_indices[transitions]
    return tile, list(cog.compress_tile(indices, code_table, tile, map_shape, compress))
