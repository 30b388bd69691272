"""The search for the locations of a map that most need inspection.

These are the largest patches in which the map differs from reference labels or from an old map,
and the cells of lowest mean confidence. Each task returns only its best candidates, and ties are
broken by position, so memory is bounded and the result does not depend on the tiling.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mrhmm_geo._numba.jit import kernel
from mrhmm_geo.analysis.areas import PixelAreas
from mrhmm_geo.analysis.change import MergedClasses
from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.analysis.confidence import NO_CONFIDENCE, ConfidenceRaster
from mrhmm_geo.analysis.evaluation import Reference
from mrhmm_geo.analysis.stitching import PartialPatch, PatchStitcher, find_links
from mrhmm_geo.analysis.tracing import compute_patches
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.labels.source import Labels
from mrhmm_geo.legend import NO_CLASS, Colour, Legend, choose_default_colour
from mrhmm_geo.window import Window, compute_union

CELL_SIDE = 64
"""Side in pixels of the cells over which confidence is averaged, and of a point's neighbourhood.
Smaller cells find single boundaries, and larger ones miss small doubtful areas."""

_TILE_SIDE = 32 * CELL_SIDE
"""Side of a searched tile in pixels. It trades memory for the number of tasks."""

_LARGEST_COUNT = 4
"""The largest patches that are selected whatever their class."""

_MAX_CLASS_COUNT = 8
"""The classes whose largest patch is also selected, so that the errors of a common class do not
hide those of a rare one. More lengthen the report."""

_CELL_COUNT = 4
_CELL_SEPARATION = 3
"""The distance in cells within which only the worst cell is selected, so that pictures differ."""

_MAX_CELL_CANDIDATES = _CELL_COUNT * (2 * _CELL_SEPARATION + 1) ** 2
"""The number of cells that can be selected or suppressed, so that no further one matters."""

_MIN_CELL_PIXELS = CELL_SIDE**2 // 4
"""A cell with fewer valid pixels is a sliver at the edge of the imagery, and is skipped."""


class Patch(NamedTuple):
    """4-connected pixels that have one class in the map, and any other class in another layer."""

    area_units: int
    """The area in the units of `PixelAreas`."""
    pixel_count: int
    class_index: int
    first_pixel: tuple[int, int]
    """The row and the column of the first pixel in row-major order."""
    bounds: Window


class Cell(NamedTuple):
    """A square of `CELL_SIDE` pixels. Cells sort from the lowest confidence to the highest."""

    mean_confidence: float
    bounds: Window


@dataclass(frozen=True, eq=False)
class ComparedLayer:
    """Reference labels or an old map, on the grid and in the classes of a map."""

    source: Labels | ClassMap
    legend: Legend
    """The map's classes, followed by those that only `source` has."""
    class_indices: list[int]
    """The index in `legend` of each class of `source`."""
    is_points: bool = False

    @classmethod
    def from_reference(cls, reference: Reference, class_map: ClassMap) -> ComparedLayer:
        """Match the classes as `evaluate` does. Raise InputError if they cannot be matched."""
        names, indices = reference.match_classes(class_map)
        colours = list(class_map.legend.colours)
        colours += [choose_default_colour(names[i], i) for i in range(len(colours), len(names))]
        return cls(reference.labels, _build_legend(names, colours), indices, reference.is_points)

    @classmethod
    def from_old_map(cls, old: ClassMap, class_map: ClassMap) -> ComparedLayer:
        """Match the classes as `compare` does. Raise InputError if they cannot be matched."""
        merged = MergedClasses.from_legends(old.legend, class_map.legend)
        legend = _build_legend(merged.transitions.names, merged.colours)
        return cls(old.align_to_grid(class_map.grid), legend, merged.old_class_indices)

    @property
    def raster_paths(self) -> list[str]:
        """The files that workers must be able to read."""
        return self.source.paths if isinstance(self.source, ClassMap) else self.source.raster_paths

    def crop(self, window: Window) -> ComparedLayer:
        """Return the part that a task needs to read `window`."""
        if isinstance(self.source, ClassMap):
            return self
        return replace(self, source=self.source.crop(window))

    def clip_tile(self, tile: Window) -> Window:
        """Return the part of `tile` outside of which this layer has no class."""
        if isinstance(self.source, ClassMap):
            return tile
        footprints = self.source.crop(tile).footprints
        return compute_union(footprints).intersect(tile) if footprints else Window(0, 0, 0, 0)

    def read(self, window: Window) -> np.ndarray:
        """Return uint8 indices (y, x) into `legend`, with `NO_CLASS` where there is no class."""
        lookup_table = np.full(NO_CLASS + 1, NO_CLASS, np.uint8)
        lookup_table[: len(self.class_indices)] = self.class_indices
        return lookup_table.take(self.source.read(window))


def mask_agreement(classes: np.ndarray, other_classes: np.ndarray) -> np.ndarray:
    """Return `classes` with `NO_CLASS` wherever `other_classes` is equal or has no class."""
    is_different = (classes != other_classes) & (other_classes != NO_CLASS)
    return np.where(is_different, classes, np.uint8(NO_CLASS))


def find_largest_differences(
    class_map: ClassMap, layer: ComparedLayer, executor: Executor
) -> list[Patch]:
    """Return the largest patches and the largest of each mapped class, by descending area.

    A misclassified point has no area. It is ranked by that of its mapped class in its
    neighbourhood, so that a point inside a wrong object precedes one on a boundary.
    """
    executor.check_workers(layer.raster_paths)
    halo = CELL_SIDE // 2 if layer.is_points else 1
    tiles = map(layer.clip_tile, _list_tiles(class_map))
    stitcher: PatchStitcher[Patch] = PatchStitcher()
    candidates: list[Patch] = []
    for patches, partial_patches in class_map.map_tiles(
        executor,
        _find_tile_points if layer.is_points else _find_tile_patches,
        "Locating differences",
        PixelAreas.from_grid(class_map.grid),
        windows=[tile.pad(halo) for tile in tiles if tile.size],
        get_tile_arguments=lambda window: (layer.crop(window),),
    ):
        merged_patches = map(_merge_parts, stitcher.add_tile(partial_patches))
        candidates = _select_patches([*candidates, *patches, *merged_patches])
    return candidates


def find_lowest_confidence(
    class_map: ClassMap, confidence: ConfidenceRaster, executor: Executor
) -> list[Cell]:
    """Return separate cells by ascending mean confidence. An overridden pixel counts as 100."""
    executor.check_workers(confidence.source.paths)
    candidates: list[Cell] = []
    tiles = _list_tiles(class_map)
    for _, cells in executor.map(_find_tile_cells, tiles, confidence, "Locating low confidence"):
        candidates = sorted(candidates + cells)[:_MAX_CELL_CANDIDATES]
    selected: list[Cell] = []
    for cell in candidates:
        neighbourhood = cell.bounds.pad(_CELL_SEPARATION * CELL_SIDE)
        if not any(neighbourhood.intersect(other.bounds).size for other in selected):
            selected.append(cell)
    return selected[:_CELL_COUNT]


def _build_legend(names: Iterable[str], colours: list[Colour]) -> Legend:
    return Legend(tuple(range(len(colours))), tuple(names), tuple(colours))


def _list_tiles(class_map: ClassMap) -> list[Window]:
    """Return the occupied part of each tile, in whole cells and in row-major order of the tiles.

    The footprints of the source files in a map's record are tighter than its stored blocks.
    """
    footprints = [Window(*edges) for _, *edges in class_map.record.get("files", ())]
    parts: dict[Window, Window] = {}
    for footprint in footprints or class_map.list_tiles():
        cells = footprint.snap(CELL_SIDE).intersect(class_map.grid.window)
        for tile in cells.iter_tiles(_TILE_SIDE, _TILE_SIDE):
            part = cells.intersect(tile)
            parts[tile] = compute_union([part, parts.get(tile, part)])
    return [parts[tile] for tile in sorted(parts)]


def _select_patches(patches: Iterable[Patch]) -> list[Patch]:
    """Return the selection among `patches`. A later call never selects a patch that it drops."""
    selected: list[Patch] = []
    class_indices: set[int] = set()
    for patch in sorted(patches, key=lambda patch: (-patch.area_units, patch.first_pixel)):
        is_first_of_class = patch.class_index not in class_indices
        has_free_slot = len(class_indices) < _MAX_CLASS_COUNT
        if len(selected) < _LARGEST_COUNT or (is_first_of_class and has_free_slot):
            selected.append(patch)
            class_indices.add(patch.class_index)
    return selected


def _merge_parts(parts: list[Patch]) -> Patch:
    return Patch(
        sum(part.area_units for part in parts),
        sum(part.pixel_count for part in parts),
        parts[0].class_index,
        min(part.first_pixel for part in parts),
        compute_union([part.bounds for part in parts]),
    )


def _find_tile_patches(
    classes: np.ndarray, window: Window, layer: ComparedLayer, pixel_areas: PixelAreas
) -> tuple[list[Patch], list[PartialPatch[Patch]]]:
    """Return a tile's candidates and its partial patches. `window` has a halo of one pixel."""
    tile = window.pad(-1)
    differences = mask_agreement(classes, layer.read(window))
    patch_indices, patch_classes = compute_patches(differences)
    patch_count = len(patch_classes)
    pixel_counts, area_units = pixel_areas.compute_totals(patch_indices, tile, patch_count)
    extents = _measure_extents(patch_indices, patch_count)

    def build_patch(index: int) -> Patch:
        *edges, first_column = extents[index].tolist()
        bounds = Window(*edges).shift(tile.top, tile.left)
        first_pixel = bounds.top, tile.left + first_column
        sizes = int(area_units[index]), int(pixel_counts[index])
        return Patch(*sizes, int(patch_classes[index]), first_pixel, bounds)

    links = find_links(differences, patch_indices, tile)
    # Patches are numbered in row-major order, so a stable sort breaks ties by position.
    order = np.argsort(-area_units, kind="stable")
    order = order[~np.isin(order, list(links))]
    _, first_ranks = np.unique(patch_classes[order], return_index=True)
    candidates = np.union1d(order[:_LARGEST_COUNT], order[first_ranks])
    partial_patches = [PartialPatch([build_patch(index)], links[index]) for index in links]
    return list(map(build_patch, candidates)), partial_patches


def _find_tile_points(
    classes: np.ndarray, window: Window, layer: ComparedLayer, pixel_areas: PixelAreas
) -> tuple[list[Patch], list[PartialPatch[Patch]]]:
    """Return a tile's misclassified points. `window` has a halo of half a cell."""
    radius = CELL_SIDE // 2
    tile = window.pad(-radius)
    differences = mask_agreement(classes[tile.relative_to(window).slices], layer.read(tile))
    patches = []
    for row, column in np.argwhere(differences != NO_CLASS).tolist():
        class_index = int(differences[row, column])
        neighbourhood = Window(row, column, row + 1, column + 1).pad(radius).shift(radius, radius)
        pixel_count = np.count_nonzero(classes[neighbourhood.slices] == class_index)
        bounds = neighbourhood.pad(-radius).shift(window.top, window.left)
        patches.append(Patch(int(pixel_count), 1, class_index, (bounds.top, bounds.left), bounds))
    return _select_patches(patches), []


def _find_tile_cells(tile: Window, confidence: ConfidenceRaster) -> list[Cell]:
    """Return the cells of lowest mean confidence in `tile`, which starts at a cell's corner."""
    sums, counts = _sum_cells(confidence.read(tile), CELL_SIDE, NO_CONFIDENCE)
    rows, columns = np.nonzero(counts >= _MIN_CELL_PIXELS)
    means = sums[rows, columns] / counts[rows, columns]
    cells = []
    for index in np.argsort(means, kind="stable")[:_MAX_CELL_CANDIDATES]:
        row, column = int(rows[index]), int(columns[index])
        bounds = Window(row, column, row + 1, column + 1).scale(CELL_SIDE)
        cells.append(Cell(float(means[index]), bounds.shift(tile.top, tile.left)))
    return cells


@kernel
def _measure_extents(patch_indices: np.ndarray, patch_count: int) -> np.ndarray:
    """Return (patch, 5): the edges of each patch's `Window`, and its first pixel's column."""
    extents = np.zeros((patch_count, 5), np.int32)
    for y in range(patch_indices.shape[0]):
        for x in range(patch_indices.shape[1]):
            index = patch_indices[y, x]
            if 0 <= index < patch_count:
                if not extents[index, 2]:
                    extents[index, 0] = y
                    extents[index, 1] = x
                    extents[index, 4] = x
                extents[index, 1] = min(extents[index, 1], x)
                extents[index, 2] = y + 1
                extents[index, 3] = max(extents[index, 3], x + 1)
    return extents


@kernel
def _sum_cells(values: np.ndarray, side: int, nodata: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum and the number of the `values` other than `nodata` in each cell of `side`."""
    height, width = values.shape
    sums = np.zeros((-(-height // side), -(-width // side)), np.int64)
    counts = np.zeros_like(sums)
    for y in range(height):
        for column in range(sums.shape[1]):
            total = 0
            count = 0
            for value in values[y, column * side : (column + 1) * side]:
                total += value if value != nodata else 0
                count += value != nodata
            sums[y // side, column] += total
            counts[y // side, column] += count
    return sums, counts
