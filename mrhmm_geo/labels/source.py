"""The `Labels` interface that training and evaluation use, and two wrappers that implement it.

`RemappedLabels` merges, renames or removes the classes of other labels. `CombinedLabels` overlays
several sets of labels, of which later ones correct the preceding ones. The implementations that
read files are in `vector` and `raster`.

A *part* is a single polygon, line or point of a vector feature. Each part counts as a feature.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from mrhmm_geo.legend import NO_CLASS, Legend
from mrhmm_geo.storage.paths import compute_digest
from mrhmm_geo.window import Window, compute_union, find_intersecting

if TYPE_CHECKING:
    from mrhmm_geo.geo.vector_layer import Layer

SUPPORTED_FORMATS = (
    "GeoPackage, Shapefile, GeoJSON, FlatGeobuf, KML, KMZ, GML, SQLite, file geodatabase, MapInfo "
    "or a CSV of points, also in a zip or tar archive; GeoParquet; "
    "or rasters such as GeoTIFF, PNG and ENVI"
)
"""The formats of label files, as error messages list them."""

_FOOTPRINT_CELL_SIZE = 512
"""Side in pixels of the cells in which the footprints of rasters and features are merged. Smaller
cells fit the labels more tightly, but yield more and smaller training windows."""

_FEATURE_PADDING = 32
"""Pixels of context around a feature that a merged footprint includes."""

_SCAN_TILE_SIZE = 2048
"""Side in pixels of the tiles in which labels are scanned. It trades memory against read count."""


class LayerParts(NamedTuple):
    """The parts of one layer's features that lie on the grid."""

    layer: Layer
    rows: np.ndarray
    """The row in `layer` of the feature that each part belongs to."""
    geometries: np.ndarray
    """The geometry of each part, in pixel coordinates."""


class Labels(Protocol):
    """Labels on the imagery's pixel grid.

    A window may extend beyond the grid, and a pixel's label does not depend on the window.
    """

    @property
    def legend(self) -> Legend:
        """The classes that the labels' indices refer to."""

    @property
    def is_vector(self) -> bool:
        """Whether all labels are vector features."""

    @property
    def is_named(self) -> bool:
        """Whether the user identified the classes by name or colour, rather than by code."""

    @property
    def has_user_codes(self) -> bool:
        """Whether the legend's codes come from the user, so that none was generated."""

    @property
    def footprints(self) -> list[Window]:
        """Windows that together contain all labels. Vector labels have one for each part."""

    @property
    def paths(self) -> list[str]:
        """All files that the labels were read from."""

    @property
    def raster_paths(self) -> list[str]:
        """The files that workers must be able to read. Features are sent with the tasks."""

    @property
    def origins(self) -> Sequence[LayerParts]:
        """The source layers of the parts, in part order. Cropped labels have none."""

    @property
    def part_classes(self) -> np.ndarray:
        """The uint8 legend index of each part. Rasters have no parts."""

    def crop(self, window: Window) -> Labels:
        """Return only the labels that intersect `window`, to be sent with a task."""

    def read(self, window: Window) -> np.ndarray:
        """Return uint8 legend indices (y, x), with `NO_CLASS` for unlabelled pixels."""

    def read_part_indices(self, window: Window) -> np.ndarray:
        """Return int32 (y, x): the index of the part that labels each pixel, or -1.

        Cropping does not change these indices.
        """

    def compute_fingerprint(self, ignored_path: str | None = None) -> str:
        """Return a digest of the features and the rasters' file signatures, whatever the grid.

        The content of a raster at the canonical `ignored_path` does not enter it.
        """


def find_line_classes(labels: Labels) -> tuple[int, ...]:
    """Return the legend indices of the classes that have line features."""
    if not labels.origins:
        return ()
    import shapely

    geometries = np.concatenate([origin.geometries for origin in labels.origins])
    indices = labels.part_classes[shapely.get_dimensions(geometries) == 1]
    return tuple(np.unique(indices[indices != NO_CLASS]).tolist())


@dataclass(frozen=True, eq=False)
class RemappedLabels:
    """`Labels` whose classes are merged, renamed or removed through a lookup table."""

    original: Labels
    legend: Legend
    has_user_codes: bool
    lookup_table: np.ndarray
    """uint8 (256,): the index in `legend`, or `NO_CLASS`, for each index of `original`."""
    legend_paths: tuple[str, ...] = ()
    """The legend files that define the mapping."""

    @classmethod
    def from_indices(
        cls,
        original: Labels,
        legend: Legend,
        indices: list[int],
        has_user_codes: bool,
        legend_paths: tuple[str, ...] = (),
    ) -> RemappedLabels:
        """Map class `i` of `original` to class `indices[i]` of `legend`, or to `NO_CLASS`."""
        lookup_table = np.full(256, NO_CLASS, np.uint8)
        lookup_table[: len(indices)] = indices
        return cls(original, legend, has_user_codes, lookup_table, legend_paths)

    @property
    def is_vector(self) -> bool:
        return self.original.is_vector

    @property
    def is_named(self) -> bool:
        return self.original.is_named

    @property
    def footprints(self) -> list[Window]:
        return self.original.footprints

    @property
    def paths(self) -> list[str]:
        return [*self.original.paths, *self.legend_paths]

    @property
    def raster_paths(self) -> list[str]:
        return self.original.raster_paths

    @property
    def origins(self) -> Sequence[LayerParts]:
        return self.original.origins

    @property
    def part_classes(self) -> np.ndarray:
        return self.lookup_table[self.original.part_classes]

    def crop(self, window: Window) -> RemappedLabels:
        return replace(self, original=self.original.crop(window))

    def read(self, window: Window) -> np.ndarray:
        return self.lookup_table[self.original.read(window)]

    def read_part_indices(self, window: Window) -> np.ndarray:
        return self.original.read_part_indices(window)

    def compute_fingerprint(self, ignored_path: str | None = None) -> str:
        return compute_digest(
            self.original.compute_fingerprint(ignored_path),
            self.legend.to_attributes(),
            self.lookup_table.tolist(),
        )


@dataclass(frozen=True, eq=False)
class CombinedLabels:
    """`Labels` in which each pixel has the label of the last member that labels it."""

    legend: Legend
    is_named: bool
    has_user_codes: bool
    is_vector: bool
    extent: Window
    """The window that footprints are clipped to."""
    members: tuple[Labels, ...]
    """Labels that share `legend`, from the lowest precedence to the highest."""
    boxes: np.ndarray
    """The bounding window (member, 4) of each member's footprints."""
    part_offsets: np.ndarray
    """The index of each member's first part among the parts of all members."""

    @classmethod
    def from_members(cls, members: list[Labels], extent: Window) -> CombinedLabels:
        first = members[0]
        is_vector = all(member.is_vector for member in members)
        boxes = np.array([compute_union(member.footprints) for member in members])
        part_offsets = np.cumsum([0, *(len(member.part_classes) for member in members[:-1])])
        return cls(
            first.legend,
            first.is_named,
            first.has_user_codes,
            is_vector,
            extent,
            tuple(members),
            boxes,
            part_offsets,
        )

    @cached_property
    def footprints(self) -> list[Window]:
        is_mixed = len({member.is_vector for member in self.members}) > 1
        if not is_mixed:
            return [footprint for member in self.members for footprint in member.footprints]
        # Training windows are derived from footprints, and a feature on top of a raster must not
        # add a window. So all footprints in a cell are merged into one.
        windows_by_cell: dict[Window, list[Window]] = {}
        for member in self.members:
            padding = _FEATURE_PADDING if member.is_vector else 0
            for footprint in member.footprints:
                window = footprint.pad(padding).intersect(self.extent)
                for cell in window.iter_tiles(_FOOTPRINT_CELL_SIZE, _FOOTPRINT_CELL_SIZE):
                    windows_by_cell.setdefault(cell, []).append(window.intersect(cell))
        return [compute_union(windows) for windows in windows_by_cell.values()]

    @property
    def part_classes(self) -> np.ndarray:
        return np.concatenate(
            [np.empty(0, np.uint8), *(member.part_classes for member in self.members)]
        )

    @property
    def origins(self) -> list[LayerParts]:
        return [origin for member in self.members for origin in member.origins]

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys(path for member in self.members for path in member.paths))

    @property
    def raster_paths(self) -> list[str]:
        return list(dict.fromkeys(path for member in self.members for path in member.raster_paths))

    def crop(self, window: Window) -> CombinedLabels:
        indices = find_intersecting(self.boxes, window)
        return replace(
            self,
            extent=self.extent.intersect(window),
            members=tuple(self.members[index].crop(window) for index in indices),
            boxes=self.boxes[indices],
            part_offsets=self.part_offsets[indices],
        )

    def read(self, window: Window) -> np.ndarray:
        image = np.full(window.shape, NO_CLASS, np.uint8)
        for index, overlap in self._find_overlaps(window):
            classes = self.members[index].read(overlap)
            np.copyto(image[overlap.relative_to(window).slices], classes, where=classes != NO_CLASS)
        return image

    def read_part_indices(self, window: Window) -> np.ndarray:
        image = np.full(window.shape, -1, np.int32)
        for index, overlap in self._find_overlaps(window):
            local_indices = self.members[index].read_part_indices(overlap)
            part_indices = local_indices + int(self.part_offsets[index])
            np.copyto(
                image[overlap.relative_to(window).slices], part_indices, where=local_indices >= 0
            )
        return image

    def compute_fingerprint(self, ignored_path: str | None = None) -> str:
        return compute_digest([member.compute_fingerprint(ignored_path) for member in self.members])

    def find_hidden_classes(self) -> list[int]:
        """Return the legend indices of the classes whose every pixel a later member replaces."""
        class_count = len(self.legend)
        is_labelled = np.zeros(256, bool)
        is_visible = np.zeros(256, bool)
        for member in reversed(self.members):
            for index, footprint in enumerate(member.footprints):
                # A part has one known class, but a raster may contain any.
                possible_classes = [member.part_classes[index]] if member.is_vector else slice(None)
                for tile in footprint.iter_tiles(_SCAN_TILE_SIZE, _SCAN_TILE_SIZE):
                    if is_visible[:class_count][possible_classes].all():
                        break
                    window = tile.intersect(footprint)
                    is_labelled[member.read(window)] = True
                    is_visible[self.read(window)] = True
        return np.flatnonzero((is_labelled & ~is_visible)[:class_count]).tolist()

    def _find_overlaps(self, window: Window) -> list[tuple[int, Window]]:
        """Return the index of each member whose box intersects `window`, and that intersection."""
        return [
            (index, Window(*self.boxes[index].tolist()).intersect(window))
            for index in find_intersecting(self.boxes, window)
        ]
