"""Labels from polygons, lines and points, and the rules for features that overlap.

Where features of different classes overlap, one that is *nested* in a larger one takes precedence.
Any other overlap is a *conflict*, and its pixels are unlabelled. Overlaps are resolved pixel by
pixel, so memory does not grow with the number of overlapping pairs.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import shapely

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.geo.reprojection import project_layer
from mrhmm_geo.geo.shapes import CELL_SIZE, Shapes, compute_pixel_boxes, split_multipart
from mrhmm_geo.labels.class_field import LabelLayer, is_query_layer
from mrhmm_geo.labels.classes import MergedClasses
from mrhmm_geo.labels.raster_files import resolve_label_crs
from mrhmm_geo.labels.source import LayerParts
from mrhmm_geo.legend import NO_CLASS, Legend
from mrhmm_geo.storage.paths import compute_digest
from mrhmm_geo.window import Window, find_intersecting

log = logging.getLogger(__name__)

_NESTED_FRACTION = 0.9
"""A nested polygon has at least this fraction of its area inside the other polygon, and at most
this fraction of the other's area. The first tolerates digitizing error; the second excludes
duplicates."""

_MAX_SLIVER_AREA = 0.5
"""Largest overlap of two polygons, in pixels, that is not logged. It hides digitizing error."""

_MAX_QUERY_PAIRS = 2_000_000
"""Upper bound on the result of one spatial index query. It trades memory against query count."""

_MAX_TESTED_PAIRS = 200_000
"""Pairs of features that are tested for the log of conflicts. It trades time against the log's
completeness, and does not affect any pixel."""


@dataclass(frozen=True, eq=False)
class VectorLabels:
    """`Labels` from vector features. Each part of a multipart feature counts as a feature."""

    legend: Legend
    is_named: bool
    has_user_codes: bool
    shapes: Shapes
    boxes: np.ndarray
    """The bounding window (part, 4) of each part."""
    legend_indices: np.ndarray
    """The class of each part."""
    paths: list[str]
    content_digest: str
    origins: tuple[LayerParts, ...]
    is_vector: bool = True

    @classmethod
    def from_layers(
        cls, layers: list[LabelLayer], merged: MergedClasses, grid: Georeference
    ) -> VectorLabels:
        """Combine `layers`, which have equal precedence, on `grid`.

        A layer without a feature on the grid is skipped with a warning, unless all are such.
        """
        projected = []
        errors = []
        for layer in layers:
            try:
                projected.append(_project_parts(layer, merged, grid))
            except InputError as error:
                errors.append(error)
        if not projected:
            raise errors[0]
        for layer_error in errors:
            log.warning("%s", layer_error)
        origins = tuple(parts for parts, _ in projected)
        geometries = np.concatenate([parts.geometries for parts in origins])
        classes = np.concatenate([part_classes for _, part_classes in projected])
        _log_conflicts(origins, geometries, classes)
        return cls(
            merged.legend,
            merged.is_named,
            merged.has_user_codes,
            Shapes.from_geometries(geometries, classes, grid.window),
            compute_pixel_boxes(geometries),
            classes,
            list(dict.fromkeys(path for layer in layers for path in layer.paths)),
            compute_digest([layer.compute_fingerprint() for layer in layers]),
            origins,
        )

    @property
    def raster_paths(self) -> list[str]:
        return []

    @property
    def part_classes(self) -> np.ndarray:
        return self.legend_indices

    @cached_property
    def footprints(self) -> list[Window]:
        return [Window(*box).intersect(self.shapes.extent) for box in self.boxes.tolist()]

    def crop(self, window: Window) -> VectorLabels:
        indices = find_intersecting(self.boxes, window)
        return replace(
            self,
            shapes=self.shapes.crop(window),
            boxes=self.boxes[indices],
            legend_indices=self.legend_indices[indices],
            origins=(),
        )

    def read(self, window: Window) -> np.ndarray:
        return _rasterize_parts(self.shapes, window, self.shapes.classes, NO_CLASS)

    def read_part_indices(self, window: Window) -> np.ndarray:
        part_indices = self.shapes.feature_indices.astype(np.int32)
        return _rasterize_parts(self.shapes, window, part_indices, -1)

    def compute_fingerprint(self, ignored_path: str | None = None) -> str:
        return self.content_digest


def _project_parts(
    label_layer: LabelLayer, merged: MergedClasses, grid: Georeference
) -> tuple[LayerParts, np.ndarray]:
    """Return the labelled parts of a layer that lie on `grid`, and the legend index of each."""
    layer = label_layer.layer
    has_class = label_layer.class_indices >= 0
    if not is_query_layer(layer):  # query windows may be left unanswered
        layer.log_features(~has_class, "have no class and are skipped")
    is_empty = shapely.is_missing(layer.geometries) | shapely.is_empty(layer.geometries)
    layer.log_features(is_empty & has_class, "have no geometry and are skipped")
    parts, rows = split_multipart(layer.geometries)
    crs = resolve_label_crs(layer.crs, grid.crs)
    part_layer = replace(layer.select(rows), geometries=parts, crs=crs)
    geometries = project_layer(part_layer, grid, has_class[rows] & ~shapely.is_empty(parts))
    is_on_grid = ~shapely.is_missing(geometries)
    rows = rows[is_on_grid]
    classes = merged.get_indices(label_layer.file_classes)[label_layer.class_indices[rows]]
    return LayerParts(layer, rows, geometries[is_on_grid]), classes


def _rasterize_parts(shapes: Shapes, window: Window, values: np.ndarray, fill: int) -> np.ndarray:
    """Return an image (y, x) of the entry in `values` of the part that labels each pixel."""
    image = np.full(window.shape, fill, values.dtype)
    lookup_table = np.append(values, values.dtype.type(fill))  # index -1 selects `fill`
    # Each part becomes a separate feature, so that its index survives cropping.
    indexed = replace(shapes, feature_indices=np.arange(len(values)))
    for cell in window.intersect(shapes.extent).iter_tiles(CELL_SIZE, CELL_SIZE):
        overlap = cell.intersect(window)
        cropped = indexed.crop(overlap)
        if len(cropped.parts):
            image[overlap.relative_to(window).slices] = lookup_table[
                _resolve_overlaps(cropped, overlap)
            ]
    return image


def _resolve_overlaps(shapes: Shapes, window: Window) -> np.ndarray:
    """Return an image (y, x) of the feature index of the smallest part at each pixel.

    A pixel is -1 if no part covers it, or if its smallest part conflicts with the smallest part
    of another class.
    """
    # A part's rank is its index in this order: from large polygons to small ones, lines and points.
    ranked = shapes.select(
        np.lexsort((-shapely.area(shapes.parts), -shapely.get_dimensions(shapes.parts)))
    )
    top_rank, runner_up_rank = np.full((2, *window.shape), -1, np.int32)
    for class_index in np.unique(ranked.classes):
        ranks = np.flatnonzero(ranked.classes == class_index).astype(np.int32)
        class_shapes = ranked.select(ranks)
        class_rank = class_shapes.rasterize(window, ranks, -1)
        np.maximum(runner_up_rank, np.minimum(top_rank, class_rank), out=runner_up_rank)
        np.maximum(top_rank, class_rank, out=top_rank)
    # Each distinct pair of ranks is encoded as one integer, and tested once.
    is_overlap = runner_up_rank >= 0
    part_count = len(ranked.parts)
    pairs = top_rank[is_overlap].astype(np.int64) * part_count + runner_up_rank[is_overlap]
    pairs, pair_indices = np.unique(pairs, return_inverse=True)
    inner, outer = np.divmod(pairs, part_count)
    is_nested = _is_nested(ranked.parts[inner], ranked.parts[outer])
    top_rank[is_overlap] = np.where(is_nested, inner, -1)[pair_indices]
    return np.append(ranked.feature_indices, -1)[top_rank]


def _is_nested(inner: np.ndarray, outer: np.ndarray) -> np.ndarray:
    """Return for each pair of geometries whether `inner` is nested in `outer`.

    A line or point is nested in any geometry of a higher dimension.
    """
    is_nested = shapely.get_dimensions(inner) < shapely.get_dimensions(outer)
    areas = shapely.area(inner)
    is_smaller = ~is_nested & (areas < _NESTED_FRACTION * shapely.area(outer))
    shared_areas = _compute_shared_areas(inner[is_smaller], outer[is_smaller])
    is_nested[is_smaller] = shared_areas >= _NESTED_FRACTION * areas[is_smaller]
    return is_nested


def _log_conflicts(
    origins: tuple[LayerParts, ...], geometries: np.ndarray, classes: np.ndarray
) -> None:
    """Log the ids of each layer's features in conflict. The arrays cover all `origins` in order."""
    is_conflicting, is_complete = _find_conflicts(geometries, classes)
    ends = np.cumsum([len(parts.rows) for parts in origins])
    for parts, mask in zip(origins, np.split(is_conflicting, ends[:-1]), strict=True):
        parts.layer.log_features(
            parts.rows[mask], "overlap one of another class; the shared pixels are left unlabelled"
        )
    if not is_complete:
        log.info("Too many features overlap to list all conflicts; all are left unlabelled.")


def _find_conflicts(geometries: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return a mask of the features in conflict with another, and whether the search completed.

    The search stops after `_MAX_TESTED_PAIRS` pairs with intersecting bounds and different classes.
    """
    is_conflicting = np.zeros(len(classes), bool)
    remaining_pairs = _MAX_TESTED_PAIRS
    for class_index in np.unique(classes)[1:]:
        members = np.flatnonzero(classes == class_index)
        others = np.flatnonzero(classes < class_index)
        tree = shapely.STRtree(geometries[members])
        batch_size = max(_MAX_QUERY_PAIRS // len(members), 1)
        for start in range(0, len(others), batch_size):
            batch = others[start : start + batch_size]
            rows, matches = tree.query(geometries[batch])
            pairs = np.stack([batch[rows[:remaining_pairs]], members[matches[:remaining_pairs]]])
            is_conflicting[_filter_conflicts(geometries, pairs)] = True
            remaining_pairs -= len(rows)
            if remaining_pairs < 0:
                return is_conflicting, False
    return is_conflicting, True


def _filter_conflicts(geometries: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the `pairs` (2, n) that share more than a boundary or sliver and are not nested."""
    pairs = pairs[:, shapely.relate_pattern(*geometries[pairs], "T********")]  # interiors intersect
    pairs = pairs[:, ~(_is_nested(*geometries[pairs]) | _is_nested(*geometries[pairs[::-1]]))]
    has_area = (shapely.get_dimensions(geometries[pairs]) == 2).all(axis=0)
    return pairs[:, ~has_area | (_compute_shared_areas(*geometries[pairs]) > _MAX_SLIVER_AREA)]


def _compute_shared_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the area of each pair's intersection, holding one intersection at a time."""
    return np.array([part.area for part in map(shapely.intersection, first, second)])
