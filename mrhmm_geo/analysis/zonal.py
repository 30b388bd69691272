"""Zonal statistics: the area of each class within polygons such as parcels or districts.

A *zone* is one feature of a vector layer, and a *part* is one of its single polygons. A pixel
counts for every zone that contains its centre. This module imports shapely and pyogrio, so callers
import it only when they have zones.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import shapely
from shapely import GeometryType

from mrhmm_geo._numba.jit import kernel
from mrhmm_geo.analysis.areas import PixelAreas, ZoneAreas, accumulate_span, build_zone_fields
from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.geo.reprojection import project_layer
from mrhmm_geo.geo.shapes import compute_pixel_boxes, split_multipart
from mrhmm_geo.geo.vector_layer import Layer
from mrhmm_geo.geo.vector_objects import resolve_vector
from mrhmm_geo.geo.vector_reader import read_layer
from mrhmm_geo.legend import make_name_key
from mrhmm_geo.maps.vector_writer import Features, write_features
from mrhmm_geo.storage.paths import compute_digest
from mrhmm_geo.window import Window, find_intersecting

_ZONE_TYPES = GeometryType.MISSING, GeometryType.POLYGON, GeometryType.MULTIPOLYGON


@dataclass(frozen=True, eq=False)
class Zones:
    """A layer of zones, projected to the pixel grid of a map."""

    layer: Layer
    paths: list[str]
    """The files that the layer was read from."""
    id_column: np.ndarray
    """The value that identifies each zone."""
    parts: np.ndarray
    """The non-empty parts of all zones, as shapely polygons in pixel coordinates."""
    zone_indices: np.ndarray
    """The index of each part's zone."""

    @classmethod
    def open(
        cls, zones: Any, id_field: str | None, layer_name: str | None, grid: Georeference
    ) -> Zones:
        """Read zones from a vector file or object. `id_field` defaults to the feature id."""
        layer, paths = read_layer(resolve_vector(zones), layer_name, has_layer_option=True)
        invalid_ids = layer.ids[~np.isin(shapely.get_type_id(layer.geometries), _ZONE_TYPES)]
        if len(invalid_ids):
            raise InputError(
                f"{layer.name} has {len(invalid_ids)} feature(s) that are not polygons, first id "
                f"{invalid_ids[0]}. Remove them, or buffer points and lines."
            )
        id_column = _get_id_column(layer, id_field)
        parts, zone_indices = split_multipart(
            project_layer(layer, grid, np.ones(len(layer.ids), bool))
        )
        has_area = shapely.area(parts) > 0
        return cls(layer, paths, id_column, parts[has_area], zone_indices[has_area])

    @property
    def ids(self) -> list[Any]:
        """The id of each zone as a JSON value: dates become text, and NaN becomes None."""
        column = self.id_column
        values = column if column.dtype.kind in "biufO" else column.astype(str)
        return [None if value != value else value for value in values.tolist()]

    def compute_fingerprint(self) -> str:
        """Return a digest of the zones' geometries, CRS and ids."""
        return compute_digest(
            shapely.to_wkb(self.layer.geometries).tolist(), self.layer.crs, self.ids
        )

    def measure_areas(self, class_map: ClassMap, executor: Executor) -> ZoneAreas:
        """Sum the pixels and the area of each class in each zone. Only touched tiles are read."""
        pixel_areas = PixelAreas.from_grid(class_map.grid)
        legend = class_map.legend
        boxes = compute_pixel_boxes(self.parts)
        tiles = [tile for tile in class_map.list_tiles() if len(find_intersecting(boxes, tile))]

        def build_tile_arguments(tile: Window) -> tuple:
            part_indices = find_intersecting(boxes, tile)
            return self.zone_indices[part_indices], *_extract_edges(self.parts[part_indices], tile)

        totals = np.zeros((len(self.id_column), 2, len(legend)), np.int64)
        for zone_indices, part_totals in class_map.map_tiles(
            executor,
            _measure_tile,
            "Measuring zones",
            pixel_areas,
            len(legend),
            windows=tiles,
            get_tile_arguments=build_tile_arguments,
        ):
            np.add.at(totals, zone_indices, part_totals)
        areas = [pixel_areas.to_areas(legend, zone_totals) for zone_totals in totals]
        crs = self.layer.crs or class_map.grid.crs
        layer = replace(self.layer, crs=crs, fields={"zone": self.id_column})
        return ZoneAreas(legend, list(zip(self.ids, areas, strict=True)), layer)

    def write_geopackage(self, path: str, result: ZoneAreas, record: dict[str, Any]) -> None:
        """Write the zones in their original CRS, with a total and a field for each class."""
        fields = build_zone_fields(result, self.id_column)
        features = Features(shapely.to_wkb(self.layer.geometries), fields)
        write_features(path, [features], "MultiPolygon", self.layer.crs, record)


def _get_id_column(layer: Layer, id_field: str | None) -> np.ndarray:
    columns = {"fid": layer.ids} | {
        make_name_key(name): column for name, column in layer.fields.items()
    }
    if not (key := make_name_key(id_field or "")):
        return layer.ids
    if key not in columns:
        raise InputError(
            f"{layer.name} has no field {id_field!r}. Pass `id` with one of: "
            f"{', '.join([*layer.fields, 'fid'])}."
        )
    return columns[key]


def _extract_edges(polygons: np.ndarray, tile: Window) -> tuple[np.ndarray, np.ndarray]:
    """Return `offsets` and `edges`, where polygon i has `edges[offsets[i]:offsets[i + 1]]`.

    An edge is x and y of its upper end, then of its lower end. Only edges that overlap the rows of
    `tile` are kept. Two zones that share an edge get identical values for it, and therefore never
    share a pixel.
    """
    rings, polygon_indices = shapely.get_rings(polygons, return_index=True)
    xy, ring_indices = shapely.get_coordinates(rings, return_index=True)
    edges = np.hstack([xy[:-1], xy[1:]])
    edges = np.where(edges[:, 1:2] < edges[:, 3:], edges, np.roll(edges, 2, axis=1))
    is_kept = (np.diff(ring_indices) == 0) & (edges[:, 1] < tile.bottom) & (edges[:, 3] > tile.top)
    edge_polygons = polygon_indices[ring_indices[1:][is_kept]]
    return np.searchsorted(edge_polygons, np.arange(len(polygons) + 1)), edges[is_kept]


def _measure_tile(
    classes: np.ndarray,
    tile: Window,
    zone_indices: np.ndarray,
    offsets: np.ndarray,
    edges: np.ndarray,
    pixel_areas: PixelAreas,
    class_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return `zone_indices`, and the totals (part, 2, class) of the parts that touch `tile`."""
    totals = np.zeros((len(zone_indices), 2, class_count), np.int64)
    weights = pixel_areas.compute_weights(tile)
    strip_width = pixel_areas.strip_width
    _accumulate_polygons(totals, classes, offsets, edges, tile.top, weights, tile.left, strip_width)
    return zone_indices, totals


@kernel
def _accumulate_polygons(
    totals: np.ndarray,
    classes: np.ndarray,
    offsets: np.ndarray,
    edges: np.ndarray,
    top: int,
    weights: np.ndarray,
    left: int,
    strip_width: int,
) -> None:
    """Scanline fill: in each row, a polygon's interior lies between pairs of edge crossings."""
    height, width = classes.shape
    for polygon in range(len(totals)):
        crossings = []  # Each is row * (width + 1) + column, so that one sort orders both.
        for edge in range(offsets[polygon], offsets[polygon + 1]):
            x0, y0, x1, y1 = edges[edge]
            for y in range(max(math.ceil(y0 - 0.5), top), min(math.ceil(y1 - 0.5), top + height)):
                x = math.ceil(x0 + (y + 0.5 - y0) * (x1 - x0) / (y1 - y0) - 0.5) - left
                crossings.append((y - top) * (width + 1) + min(max(x, 0), width))
        sorted_crossings = np.sort(np.array(crossings))
        for index in range(0, len(sorted_crossings), 2):
            y, start = divmod(sorted_crossings[index], width + 1)
            stop = sorted_crossings[index + 1] % (width + 1)
            accumulate_span(totals[polygon], classes, y, start, stop, weights, left, strip_width)
