"""The locations in a job's report: their descriptions, and their pictures side by side."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pyproj
from rasterio.features import shapes

from mrhmm_geo.analysis import locations
from mrhmm_geo.analysis.areas import PixelAreas
from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.analysis.confidence import ConfidenceRaster
from mrhmm_geo.analysis.locations import Cell, ComparedLayer, Patch
from mrhmm_geo.analysis.tracing import compute_patches
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.geo.alignment import get_resolution, has_geotransform
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.source import Source
from mrhmm_geo.legend import NO_CLASS, Legend
from mrhmm_geo.maps.styles import CONFIDENCE_BINS
from mrhmm_geo.report.images import compute_centred_window, encode_data_url, encode_imagery
from mrhmm_geo.report.plot import compute_step, render_classes
from mrhmm_geo.window import Window, compute_union

_MIN_VIEW_SIDE = 160
_MAX_VIEW_SIDE = 1024
"""The limits in pixels of the window around a location. They trade context for reading time."""

_VIEW_MARGIN = 1.25
"""The ratio of that window's side to the location's."""

_VIEW_SHIFTS = sorted(
    product((0, -0.5, 0.5, -1, 1), repeat=2), key=lambda shift: math.hypot(*shift)
)
"""The candidate shifts of that window, from the smallest, as fractions of its margins."""

_PICTURE_SIDE = 384
"""Maximum side of a picture in pixels. It trades detail for file size."""

_POINT_RADIUS = 5
"""Half the side in pixels of the square that shows a reference point."""

_CONFIDENCE_LEGEND = Legend(
    tuple(each.max_value for each in CONFIDENCE_BINS),
    tuple(each.label for each in CONFIDENCE_BINS),
    tuple(tuple(bytes.fromhex(each.colour[1:])) for each in CONFIDENCE_BINS),  # type: ignore[misc]
)


class Panel(NamedTuple):
    """One picture of a location."""

    title: str
    url: str
    legend: list[tuple[str, str]]
    """The name and the colour of each class that the picture shows."""


class Location(NamedTuple):
    """A location as the report shows it."""

    description: dict[str, Any]
    """The JSON values for the job's summary."""
    view: Window
    """The part of the map that the panels show."""
    outline: str
    """An SVG path in the pixels of `view`."""
    panels: list[Panel]


@dataclass(frozen=True, eq=False)
class Inspection:
    """A map with its imagery, and the layers by which its worst locations are found."""

    class_map: ClassMap
    imagery: Source
    reference: ComparedLayer | None = None
    old_map: ComparedLayer | None = None
    confidence: ConfidenceRaster | None = None

    @property
    def raster_paths(self) -> list[str]:
        """The files that the tasks of `find_locations` read."""
        layers = filter(None, (self.reference, self.old_map))
        paths = [*self.class_map.paths, *(path for each in layers for path in each.raster_paths)]
        return paths + (self.confidence.source.paths if self.confidence else [])

    def find_locations(self, executor: Executor) -> dict[str, list[Location]]:
        """Return the "errors", "low_confidence" and "changes", for those layers that exist."""

        def find_differences(layer: ComparedLayer, title: str) -> list[Location]:
            patches = locations.find_largest_differences(self.class_map, layer, executor)
            return [self._render_patch(patch, layer, title) for patch in patches]

        sections = {}
        if self.reference:
            sections["errors"] = find_differences(self.reference, "Reference")
        if self.confidence:
            cells = locations.find_lowest_confidence(self.class_map, self.confidence, executor)
            sections["low_confidence"] = [self._render_cell(cell) for cell in cells]
        if self.old_map:
            sections["changes"] = find_differences(self.old_map, "Old map")
        return sections

    def _render_patch(self, patch: Patch, layer: ComparedLayer, title: str) -> Location:
        view = self._choose_view(patch.bounds, patch.first_pixel)
        classes = self.class_map.read(view)
        other_classes = layer.crop(view).read(view)
        differences = locations.mask_agreement(classes, other_classes)
        patch_indices, _ = compute_patches(np.pad(differences, 1))
        first_pixel = patch.first_pixel[0] - view.top, patch.first_pixel[1] - view.left
        mask = patch_indices == patch_indices[first_pixel]
        description = self._describe_position(mask, view) | {
            "mapped": layer.legend.names[patch.class_index],
            "other": layer.legend.names[np.bincount(other_classes[mask]).argmax()],
        }
        if layer.is_points:
            other_classes = _enlarge_points(other_classes)
            mask = _enlarge_points(np.where(mask, 0, NO_CLASS)) != NO_CLASS
        else:
            pixel_areas = PixelAreas.from_grid(self.class_map.grid)
            description["pixels"] = patch.pixel_count
            description["square_metres"] = pixel_areas.to_square_metres(np.array(patch.area_units))
        panels = self._render_panels(view, classes)
        panels.append(_render_class_panel(title, other_classes, layer.legend))
        return Location(description, view, _trace_outline(mask), panels)

    def _render_cell(self, cell: Cell) -> Location:
        assert self.confidence is not None
        view = self._choose_view(cell.bounds, (cell.bounds.top, cell.bounds.left))
        classes = self.class_map.read(view)
        slices = cell.bounds.intersect(view).relative_to(view).slices
        mask = np.zeros(view.shape, bool)
        mask[slices] = classes[slices] != NO_CLASS
        description = self._describe_position(mask, view) | {
            "mapped": self.class_map.legend.names[np.bincount(classes[mask]).argmax()],
            "confidence": round(cell.mean_confidence, 1),
        }
        # A value above the last bin is nodata, and gets an index without a colour.
        bin_indices = np.searchsorted(_CONFIDENCE_LEGEND.codes, self.confidence.read(view))
        panels = self._render_panels(view, classes)
        panels.append(_render_class_panel("Confidence", bin_indices, _CONFIDENCE_LEGEND))
        if (layer := self.reference) and not layer.is_points:
            labels = layer.crop(view).read(view)
            if (labels[mask] != NO_CLASS).any():
                panels.append(_render_class_panel("Reference", labels, layer.legend))
        return Location(description, view, _trace_outline(mask), panels)

    def _choose_view(self, bounds: Window, pixel: tuple[int, int]) -> Window:
        """Return a square around `bounds` or, if they are too large, a part that has `pixel`.

        The square is moved off-centre if that shows less nodata.
        """
        side = min(max(round(max(bounds.shape) * _VIEW_MARGIN), _MIN_VIEW_SIDE), _MAX_VIEW_SIDE)
        max_offset = (side - 1) // 2
        centre = np.add(bounds[:2], bounds[2:]) // 2
        centre = np.clip(centre, np.subtract(pixel, max_offset), np.add(pixel, max_offset))
        slack = np.maximum(side - 1 - np.array(bounds.shape), 0) // 2
        views = [
            compute_centred_window(row, column, side, self.class_map.grid.window)
            for shift in _VIEW_SHIFTS
            for row, column in [(centre + (slack * shift).astype(int)).tolist()]
        ]
        union = compute_union(views)
        has_class = self.class_map.read(union) != NO_CLASS
        return max(
            (view for view in views if view.contains(*pixel)),
            key=lambda view: np.count_nonzero(has_class[view.relative_to(union).slices]),
        )

    def _render_panels(self, view: Window, classes: np.ndarray) -> list[Panel]:
        imagery_url = encode_imagery(self.imagery, self.class_map.grid, view, _PICTURE_SIDE)
        map_panel = _render_class_panel("Map", classes, self.class_map.legend)
        return [Panel("Imagery", imagery_url, []), map_panel]

    def _describe_position(self, mask: np.ndarray, view: Window) -> dict[str, Any]:
        """Return the position of the pixel of `mask` that is nearest to its centroid."""
        pixels = np.argwhere(mask)
        nearest = pixels[np.square(pixels - pixels.mean(axis=0)).sum(axis=1).argmin()]
        row, column = (nearest + view[:2]).tolist()
        return {"row": row, "column": column} | _locate_pixel(self.class_map.grid, row, column)


def _locate_pixel(grid: Georeference, row: int, column: int) -> dict[str, float | None]:
    """Return the coordinates of a pixel's centre in the CRS and in WGS 84, or None if unknown."""
    coordinates: dict[str, float | None] = dict.fromkeys(("x", "y", "longitude", "latitude"))
    if not has_geotransform(grid):
        return coordinates
    x, y = grid.transform @ (column + 0.5, row + 0.5)
    decimals = max(0, 1 - math.floor(math.log10(min(get_resolution(grid)))))
    coordinates |= {"x": round(x, decimals), "y": round(y, decimals)}
    try:
        transformer = pyproj.Transformer.from_crs(grid.crs, "EPSG:4326", always_xy=True)
        longitude, latitude = transformer.transform(x, y, errcheck=True)
    except pyproj.exceptions.ProjError:  # no CRS, or a local one
        return coordinates
    return coordinates | {"longitude": round(longitude, 6), "latitude": round(latitude, 6)}


def _enlarge_points(classes: np.ndarray) -> np.ndarray:
    """Return `classes` with a square in place of each pixel that has a class."""
    enlarged = classes.copy()
    extent = Window.from_shape(classes.shape)
    for row, column in np.argwhere(classes != NO_CLASS).tolist():
        square = Window(row, column, row + 1, column + 1).pad(_POINT_RADIUS).intersect(extent)
        enlarged[square.slices] = classes[row, column]
    return enlarged


def _render_class_panel(title: str, indices: np.ndarray, legend: Legend) -> Panel:
    step = compute_step(Window.from_shape(indices.shape), _PICTURE_SIDE)
    indices = indices[::step, ::step]
    entries = list(zip(legend.names, legend.hex_colours, strict=True))
    shown_entries = [entries[index] for index in np.unique(indices) if index < len(entries)]
    return Panel(title, encode_data_url(render_classes(indices, legend), "png"), shown_entries)


def _trace_outline(mask: np.ndarray) -> str:
    """Return the SVG path of the boundary of `mask`, at the resolution of a picture."""
    step = compute_step(Window.from_shape(mask.shape), _PICTURE_SIDE)
    decimated = np.ascontiguousarray(mask[::step, ::step])
    return "".join(
        "M" + " ".join(f"{x * step:.0f},{y * step:.0f}" for x, y in ring)
        for polygon, _ in shapes(decimated.view(np.uint8), decimated)
        for ring in polygon["coordinates"]
    )
