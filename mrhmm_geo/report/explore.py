"""The public function `explore_map`: an interactive page of a map, its imagery and its labels.

The page embeds everything that it shows, so it needs no server and no network.
"""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from affine import Affine
from rasterio import warp
from rasterio.crs import CRS

from mrhmm_geo.analysis.class_map import ClassMap, MapLike
from mrhmm_geo.errors import InputError
from mrhmm_geo.geo import alignment
from mrhmm_geo.geo.area_of_interest import open_area_of_interest
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.labels.classes import match_classes
from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.labels.source import Labels
from mrhmm_geo.legend import NO_CLASS, Legend, choose_default_colour
from mrhmm_geo.options import (
    ExploreOptions,
    LabelOptions,
    LabelsLike,
    PathLike,
    accept_options,
    parse_options,
)
from mrhmm_geo.prediction.inputs import open_source
from mrhmm_geo.report.plot import compute_step, read_class_preview, render_classes, render_imagery
from mrhmm_geo.storage.filesystem import write_atomically
from mrhmm_geo.storage.gdal import configure_rasterio
from mrhmm_geo.window import Window

if TYPE_CHECKING:
    import shapely

_MAX_SIDE = 2048
"""Pixels along the longer side of each layer. More show more detail, and enlarge the notebook."""

_ANY_CRS = CRS.from_epsg(3857).to_wkt()
_POINT_OUTLINE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1)]) / 2

_LABEL_STRIP_HEIGHT = 64
"""Rows of the preview for which raster labels are read at once. It trades memory for reads."""


@dataclass(frozen=True, repr=False)
class MapView:
    """The result of `explore_map`. A notebook displays it.

    Attributes
    ----------
    html : str
        The complete page.
    """

    html: str

    def save(self, path: PathLike) -> None:
        """Write the page, atomically replacing any file at `path`."""
        with write_atomically(path) as partial_path:
            partial_path.write_text(self.html, "utf-8")

    def _repr_html_(self) -> str:
        return (
            f'<iframe title="Map" sandbox="allow-scripts" srcdoc="{escape(self.html)}" '
            'style="width: 100%; height: 600px; border: 1px solid #ccc"></iframe>'
        )


@accept_options(ExploreOptions)
def explore_map(
    map: MapLike,
    images: Any = None,
    labels: LabelsLike = None,
    *,
    bounds: Sequence[float] | None = None,
    **options: Unpack[ExploreOptions],
) -> MapView:
    """Show a map over its imagery and labels, on an interactive page.

    Each layer has at most 2,048 pixels a side. All imagery within `bounds` is read.

    Parameters
    ----------
    map : str, path-like or xarray.DataArray
        A map file, or the classes from `predict`.
    images : optional
        Any `images` of `classify`. The first three of `bands` are shown as red, green and blue.
    labels : optional
        Any `labels` of `train`, in the colours of the map's classes.
    bounds : sequence of float or shapely geometry or GeoDataFrame, optional
        The part to show: left, bottom, right and top in the map's CRS, or the extent of features.

    Returns
    -------
    MapView
        A notebook displays it, and its `save` writes an HTML file that works offline.

    Raises
    ------
    InputError
        If an input is invalid, or does not overlap the map.

    Examples
    --------
    ::

        view = mg.explore_map("map.tif", "ortho/", "training.gpkg", field="name")
        view.save("map.html")
    """
    import jinja2

    class_map = ClassMap.open(map)
    window = class_map.grid.window
    if bounds is not None:
        window = open_area_of_interest(bounds, class_map.grid).window
    grid = alignment.crop_grid(class_map.grid, window)
    indices = read_class_preview(class_map, window, _MAX_SIDE)
    legend = class_map.legend
    layers = {}
    if images is not None:
        layers["Imagery"] = _render_aligned_imagery(images, options, grid, indices.shape)
    layers["Classes"] = render_classes(indices, legend)
    outlines = []
    if labels is not None:
        opened = open_labels(labels, class_map.grid, **parse_options(LabelOptions, options))
        legend, lookup_table = _extend_legend(class_map, opened)
        outlines = _trace_outlines(opened, lookup_table, window)
        if not opened.is_vector:
            label_indices = lookup_table[_read_label_preview(opened, window)]
            layers["Labels"] = render_classes(label_indices, legend)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mrhmm_geo.report", "."), autoescape=True
    )
    html = environment.get_template("explore.html").render(
        shape=grid.shape,
        layers={name: _encode_png(rgba) for name, rgba in layers.items()},
        outlines=outlines,
        names=legend.names,
        colours=legend.hex_colours,
        indices=_encode_png(np.dstack([indices] * 3)),
        transform=grid.transform[:6],
        crs=alignment.format_crs(grid.crs) if grid.crs else "",
        step=compute_step(window, _MAX_SIDE),
    )
    return MapView(html)


def _render_aligned_imagery(
    images: Any, options: ExploreOptions, grid: Georeference, shape: tuple[int, ...]
) -> np.ndarray:
    """Return uint8 (y, x, RGBA) of `shape`: the imagery over the extent of `grid`."""
    source = open_source(images, options)
    image_grid = source.georeference
    with configure_rasterio():
        if not (grid.crs and image_grid.crs):  # they are taken to share one coordinate system
            grid, image_grid = (replace(each, crs=_ANY_CRS) for each in (grid, image_grid))
        window = alignment.compute_covering_window(grid, image_grid).intersect(image_grid.window)
        if not window.size:
            raise InputError("`images` do not overlap the map. Pass the map's own imagery.")
    rgba = render_imagery(source, window, _MAX_SIDE)
    step = compute_step(window, _MAX_SIDE)
    source_transform = alignment.crop_grid(image_grid, window).transform @ Affine.scale(step)
    target_transform = grid.transform @ Affine.scale(*np.divide(grid.shape, shape)[::-1])
    if source_transform == target_transform and rgba.shape[:2] == shape:
        return rgba
    aligned = np.zeros((4, *shape), np.uint8)
    with configure_rasterio():
        warp.reproject(
            np.ascontiguousarray(rgba.transpose(2, 0, 1)),
            aligned,
            src_transform=source_transform,
            src_crs=image_grid.crs,
            dst_transform=target_transform,
            dst_crs=grid.crs,
        )
    return aligned.transpose(1, 2, 0)


def _extend_legend(class_map: ClassMap, labels: Labels) -> tuple[Legend, np.ndarray]:
    """Return the map's legend plus the labels' other classes, and a lookup table into it."""
    names, indices = match_classes(labels, class_map.legend)
    colours = class_map.legend.colours
    colours += tuple(choose_default_colour(names[i], i) for i in range(len(colours), len(names)))
    lookup_table = np.full(256, NO_CLASS, np.uint8)
    lookup_table[: len(indices)] = indices
    return Legend(tuple(range(len(names))), tuple(names), colours), lookup_table


def _trace_outlines(
    labels: Labels, lookup_table: np.ndarray, window: Window
) -> list[tuple[int, str]]:
    """Return the legend index and the SVG path of each part of a feature in `window`."""
    if not labels.origins:
        return []
    import shapely

    parts = np.concatenate([origin.geometries for origin in labels.origins])
    indices = lookup_table[labels.part_classes]
    extent = shapely.box(window.left, window.top, window.right, window.bottom)
    is_shown = shapely.intersects(parts, extent) & (indices != NO_CLASS)
    parts = shapely.simplify(parts[is_shown], 0.25)
    return [
        (int(index), _format_path(part, window))
        for index, part in zip(indices[is_shown], parts, strict=True)
    ]


def _format_path(geometry: shapely.Geometry, window: Window) -> str:
    import shapely

    lines = geometry.boundary if shapely.get_dimensions(geometry) == 2 else geometry
    paths = []
    for line in shapely.get_parts(lines):
        points = shapely.get_coordinates(line) - (window.left, window.top)
        # A point becomes a small square.
        points = points + _POINT_OUTLINE if len(points) == 1 else points
        paths.append("M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in points.tolist()))
    return "".join(paths)


def _read_label_preview(labels: Labels, window: Window) -> np.ndarray:
    step = compute_step(window, _MAX_SIDE)
    height = _LABEL_STRIP_HEIGHT * step
    strips = (
        window._replace(top=top, bottom=min(top + height, window.bottom))
        for top in range(window.top, window.bottom, height)
    )
    return np.concatenate([labels.read(strip)[::step, ::step].copy() for strip in strips])


def _encode_png(pixels: np.ndarray) -> str:
    """Return the data URL of uint8 `pixels` (y, x, RGB or RGBA)."""
    from matplotlib.image import imsave

    file = io.BytesIO()
    imsave(file, np.ascontiguousarray(pixels), format="png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
