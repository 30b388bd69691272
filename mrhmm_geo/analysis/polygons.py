"""Polygonization of a map, tile by tile, with stitching of the patches that span several tiles.

A *patch* is a 4-connected set of pixels of one class, and becomes one polygon. Workers trace each
tile (see `tracing`) and return the polygons that lie entirely within it. The client stitches the
other patches (see `stitching`). The *totals* of a patch are an int64 vector with the entries
`_PIXELS` to `_CONFIDENCE_PIXELS`, so that their sum does not depend on the tiling.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from affine import Affine
from numpy.typing import ArrayLike

from mrhmm_geo.analysis.areas import PixelAreas
from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.analysis.confidence import NO_CONFIDENCE, ConfidenceRaster
from mrhmm_geo.analysis.stitching import PartialPatch, PatchStitcher, find_links
from mrhmm_geo.analysis.tracing import (
    PATCH,
    VERTEX_COUNT,
    build_wkb_polygons,
    classify_corners,
    compute_patches,
    simplify_boundaries,
    trace_chains,
)
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.legend import Legend
from mrhmm_geo.maps.vector_result import VectorResult
from mrhmm_geo.maps.vector_writer import Features
from mrhmm_geo.prediction.tiling import list_occupied_tiles
from mrhmm_geo.window import Window, compute_union

if TYPE_CHECKING:
    import shapely

    from mrhmm_geo.analysis.regularization import Outline, Regularizer

_TILE_SIDE = 2048
"""Side of a traced tile in pixels. Larger tiles need more memory and less stitching. It does not
depend on storage or workers, because simplified boundaries depend on the tiling."""

_BATCH_BYTES = 32 << 20
"""Geometry to buffer before a write. Each write reopens the file, so it trades memory for time."""

_PIXELS, _AREA_UNITS, _CONFIDENCE_SUM, _CONFIDENCE_PIXELS = range(4)

_Cutouts = dict[tuple[int, int], "shapely.Polygon"]
"""The squared outlines to subtract from a polygon, by the first pixel of their buildings."""


@dataclass
class PolygonFile(VectorResult):
    """The file that `polygons` wrote.

    Attributes
    ----------
    output : str or None
        The path or URL of the file, or None if only `to_geopandas` gives the features.
    up_to_date : bool
        Whether the file was already up to date, so that nothing was written.
    polygons : int
        The number of polygons.

    Examples
    --------
    ::

        result = mg.polygons("map.tif", "cover.gpkg")
        print(result.polygons)
    """

    polygons: int

    def describe_content(self) -> str:
        return f"{self.polygons:,} polygons."


class _TraceSettings(NamedTuple):
    transform: Affine
    pixel_areas: PixelAreas
    class_indices: list[int]
    tolerance: float
    confidence: ConfidenceRaster | None
    regularizer: Regularizer | None


class _Polygons(NamedTuple):
    """Finished polygons, as arrays of equal length."""

    wkb: np.ndarray
    class_indices: np.ndarray
    area_units: np.ndarray
    confidence: np.ndarray

    @classmethod
    def from_totals(cls, wkb: np.ndarray, class_indices: ArrayLike, totals: ArrayLike) -> _Polygons:
        columns = np.reshape(totals, (-1, 4)).T
        with np.errstate(invalid="ignore"):
            confidence = (columns[_CONFIDENCE_SUM] / columns[_CONFIDENCE_PIXELS]).round(1)
        return cls(wkb, np.asarray(class_indices, np.uint8), columns[_AREA_UNITS], confidence)

    @classmethod
    def from_groups(cls, groups: Iterable[_Polygons]) -> _Polygons:
        empty = cls.from_totals(np.empty(0, object), [], [])
        return cls(*map(np.concatenate, zip(empty, *groups, strict=True)))


class _PatchPart(NamedTuple):
    class_index: int
    totals: np.ndarray
    vertices: np.ndarray
    chains: np.ndarray
    cutouts: _Cutouts


def polygonize_map(
    class_map: ClassMap,
    executor: Executor,
    class_indices: list[int],
    tolerance: float,
    confidence: ConfidenceRaster | None,
    regularized_indices: list[int],
) -> Iterator[Features]:
    """Yield the polygons of the classes `class_indices` of a map file, in at least one batch.

    `tolerance` is the maximum distance in pixels by which simplification may move a boundary. The
    outlines of the classes `regularized_indices` are squared.
    """
    grid = class_map.grid
    pixel_areas = PixelAreas.from_grid(grid)
    regularizer = None
    if regularized_indices:
        from mrhmm_geo.analysis.regularization import Regularizer

        regularizer = Regularizer(class_map, regularized_indices, tolerance)
    settings = _TraceSettings(
        grid.transform, pixel_areas, class_indices, tolerance, confidence, regularizer
    )
    tiles = list_occupied_tiles(class_map.list_tiles(), (_TILE_SIDE, _TILE_SIDE), grid.window)
    windows = [tile.pad(1) for tile in tiles]
    stitcher = PatchStitcher[_PatchPart]()

    def generate_polygons() -> Iterator[_Polygons]:
        if confidence:
            executor.check_workers(confidence.source.paths)
        for polygons, partial_patches in class_map.map_tiles(
            executor, _polygonize_tile, "Tracing polygons", settings, windows=windows
        ):
            yield polygons
            yield _build_stitched_polygons(stitcher.add_tile(partial_patches), grid.transform)
        if confidence:
            confidence.source.verify()

    return _generate_batches(generate_polygons(), class_map.legend, settings)


def _generate_batches(
    groups: Iterable[_Polygons], legend: Legend, settings: _TraceSettings
) -> Iterator[Features]:
    """Concatenate `groups` into batches of about `_BATCH_BYTES`, with the output's fields."""
    codes = np.array(legend.codes, np.int32)
    names = np.array(legend.names, object)
    buffer: list[_Polygons] = []

    def flush_buffer() -> Features:
        wkb, class_indices, area_units, confidence = _Polygons.from_groups(buffer)
        buffer.clear()
        fields = {
            "code": codes[class_indices],
            "name": names[class_indices],
            "square_metres": area_units * settings.pixel_areas.square_metres_per_unit,
        }
        return Features(wkb, fields | ({"confidence": confidence} if settings.confidence else {}))

    buffered_bytes = 0
    for polygons in groups:
        buffer.append(polygons)
        buffered_bytes += sum(map(len, polygons.wkb))
        if buffered_bytes > _BATCH_BYTES:
            buffered_bytes = 0
            yield flush_buffer()
    yield flush_buffer()


def _polygonize_tile(
    map_classes: np.ndarray, window: Window, settings: _TraceSettings
) -> tuple[_Polygons, list[PartialPatch[_PatchPart]]]:
    """Return a tile's complete and partial patches. `window` includes a halo of one pixel."""
    tile = window.pad(-1)
    classes = map_classes
    outlines: list[Outline] = []
    if settings.regularizer:
        classes, outlines = settings.regularizer.regularize_tile(tile)
    patches, patch_classes = compute_patches(classes)
    confidence = settings.confidence.read(tile) if settings.confidence else None
    if confidence is not None:
        confidence[(classes != map_classes)[1:-1, 1:-1]] = NO_CONFIDENCE
    totals = _measure_patches(patches, len(patch_classes), tile, confidence, settings.pixel_areas)
    corner_types = classify_corners(classes, fix_tile_border=settings.tolerance > 0)
    if settings.tolerance:
        vertices, chains = trace_chains(classes, patches, corner_types, 0, 0)
        simplify_boundaries(corner_types, vertices, chains, settings.tolerance)
    vertices, chains = trace_chains(classes, patches, corner_types, tile.top, tile.left)

    order = np.argsort(chains[:, PATCH], kind="stable")
    vertex_starts = (chains[:, VERTEX_COUNT].cumsum() - chains[:, VERTEX_COUNT])[order]
    chains = chains[order]

    def select_chains(rows: slice | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the concatenated vertices of `chains[rows]`, and a copy of those chains."""
        lengths = chains[rows, VERTEX_COUNT]
        output_starts = lengths.cumsum() - lengths
        shifts = np.repeat(vertex_starts[rows] - output_starts, lengths)
        return vertices[shifts + np.arange(len(shifts))], chains[rows].copy()

    chain_starts = np.searchsorted(chains[:, PATCH], np.arange(len(patch_classes) + 1))
    cutouts = _find_cutouts(patches, len(patch_classes), tile, outlines, settings.tolerance)

    def build_part(patch: int) -> _PatchPart:
        boundary = select_chains(slice(chain_starts[patch], chain_starts[patch + 1]))
        patch_totals = totals[patch].copy()
        return _PatchPart(patch_classes[patch], patch_totals, *boundary, cutouts.get(patch, {}))

    is_pending = np.isin(patch_classes, settings.class_indices)
    links = find_links(classes, patches, tile)
    partial_patches = [
        PartialPatch([build_part(patch)], links[patch]) for patch in links if is_pending[patch]
    ]
    is_pending[list(links)] = False
    cut_patches = [[build_part(patch)] for patch in cutouts if is_pending[patch]]
    is_pending[list(cutouts)] = False
    wkb = build_wkb_polygons(*select_chains(is_pending[chains[:, PATCH]]), settings.transform)
    groups = [_Polygons.from_totals(wkb, patch_classes[is_pending], totals[is_pending])]
    if outlines:
        groups.append(_build_stitched_polygons(cut_patches, settings.transform))
        groups += _build_squared_polygons(outlines, tile, settings)
    return _Polygons.from_groups(groups), partial_patches


def _measure_patches(
    patches: np.ndarray,
    patch_count: int,
    window: Window,
    confidence: np.ndarray | None,
    pixel_areas: PixelAreas,
) -> np.ndarray:
    """Return the totals (patch, 4) of the patch indices `patches`, which cover `window`."""
    totals = np.zeros((patch_count, 4), np.int64)
    totals[:, [_PIXELS, _AREA_UNITS]] = pixel_areas.compute_totals(patches, window, patch_count).T
    if confidence is not None:
        is_known = (patches < patch_count) & (confidence != NO_CONFIDENCE)
        indices = patches[is_known]
        totals[:, _CONFIDENCE_SUM] = np.bincount(indices, confidence[is_known], patch_count)
        totals[:, _CONFIDENCE_PIXELS] = np.bincount(indices, minlength=patch_count)
    return totals


def _find_cutouts(
    patches: np.ndarray, patch_count: int, tile: Window, outlines: list[Outline], tolerance: float
) -> dict[int, _Cutouts]:
    """Return the outlines that each patch of `tile` may overlap once it is simplified."""
    cutouts: dict[int, _Cutouts] = {}
    for outline in outlines:
        if outline.bounds.intersect(tile).size:
            window = outline.bounds.pad(math.ceil(tolerance)).intersect(tile)
            nearby = np.unique(patches[window.relative_to(tile).slices])
            for patch in nearby[nearby < patch_count].tolist():
                cutouts.setdefault(patch, {})[outline.first_pixel] = outline.polygon
    return cutouts


def _build_stitched_polygons(patches: list[list[_PatchPart]], transform: Affine) -> _Polygons:
    """Return the polygons of complete `patches`. Their lists of parts are emptied."""
    class_indices = np.array([parts[0].class_index for parts in patches], np.uint8)
    totals = np.array([sum(part.totals for part in parts) for parts in patches]).reshape(-1, 4)
    cutouts: list[_Cutouts] = [{} for _ in patches]
    vertex_arrays = [np.empty(0, np.int64)]
    chain_arrays = [np.empty((0, 4), np.int64)]
    for index, parts in enumerate(patches):
        while parts:
            part = parts.pop()
            part.chains[:, PATCH] = index
            vertex_arrays.append(part.vertices)
            chain_arrays.append(part.chains)
            cutouts[index] |= part.cutouts
    vertices, chains = np.concatenate(vertex_arrays), np.concatenate(chain_arrays)
    del vertex_arrays, chain_arrays  # A large patch dominates the peak memory.
    wkb = build_wkb_polygons(vertices, chains, transform)

    is_cut = np.array(list(map(bool, cutouts)), bool)
    groups = [_Polygons.from_totals(wkb[~is_cut], class_indices[~is_cut], totals[~is_cut])]
    for index in np.flatnonzero(is_cut).tolist():
        outlines = [cutouts[index][key] for key in sorted(cutouts[index])]
        groups.append(
            _build_fragments(wkb[index], outlines, class_indices[index], totals[index], transform)
        )
    return _Polygons.from_groups(groups)


def _build_squared_polygons(
    outlines: list[Outline], tile: Window, settings: _TraceSettings
) -> Iterator[_Polygons]:
    """Yield the polygons of those of `outlines` whose first pixel lies in `tile`."""
    from mrhmm_geo.analysis.regularization import list_preceding_neighbours, transform_geometries

    window = compute_union([outline.box for outline in outlines])
    confidence = settings.confidence.read(window) if settings.confidence else None
    for outline, neighbours in zip(outlines, list_preceding_neighbours(outlines), strict=True):
        if tile.contains(*outline.first_pixel):
            slices = outline.box.relative_to(window).slices
            values = None if confidence is None else confidence[slices]
            patches = (~outline.mask).astype(np.int32)
            (totals,) = _measure_patches(patches, 1, outline.box, values, settings.pixel_areas)
            wkb = transform_geometries(outline.polygon, settings.transform).wkb
            cutouts = [neighbour.polygon for neighbour in neighbours]
            yield _build_fragments(wkb, cutouts, outline.class_index, totals, settings.transform)


def _build_fragments(
    wkb: bytes,
    outlines: list[shapely.Polygon],
    class_index: int,
    totals: np.ndarray,
    transform: Affine,
) -> _Polygons:
    """Return the fragments of a polygon outside `outlines`, each with the area of its geometry."""
    from mrhmm_geo.analysis.regularization import subtract_outlines

    fragments, pixel_counts = subtract_outlines(wkb, outlines, transform)
    fragment_totals = np.tile(totals.astype(float), (len(fragments), 1))
    fragment_totals[:, _AREA_UNITS] *= pixel_counts / totals[_PIXELS]
    return _Polygons.from_totals(fragments, [class_index] * len(fragments), fragment_totals)
