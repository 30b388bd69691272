"""The report of a job: one self-contained HTML file, rendered from the adjacent templates."""

from pathlib import Path
from typing import Any

import numpy as np
import pyproj

from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.analysis.estimates import format_area_estimate, format_fraction_estimate
from mrhmm_geo.geo import alignment
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.source import Source
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.report.images import compute_centred_window, encode_data_url, encode_imagery
from mrhmm_geo.report.locations import Location
from mrhmm_geo.report.plot import read_class_preview, render_classes, render_imagery
from mrhmm_geo.storage.gdal import configure_rasterio
from mrhmm_geo.tables import format_hectares, format_percent
from mrhmm_geo.window import Window

REPORT_MARKER = b'<meta name="generator" content="mrhmm-geo '
"""The bytes by which a file is recognized as a report of this package."""

_PREVIEW_SIDE = 1024
"""Maximum side of an embedded image, in pixels. It trades detail for file size."""

_DETAIL_SIDE = 2048
"""Side of the window that is shown as both imagery and map. It trades context for reading time."""

_MAX_THUMBNAILS = 8
_THUMBNAIL_SIDE = 384


def render_report(
    summary: dict[str, Any],
    imagery: Source,
    class_map: ClassMap | None,
    sections: dict[str, list[Location]],
) -> bytes:
    """Return the report for a job's `summary`.

    `class_map` is its published or held map, if any, and `sections` has that map's locations.
    """
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {
        "percent": format_percent,
        "hectares": format_hectares,
        "fraction_estimate": format_fraction_estimate,
        "area_estimate": format_area_estimate,
        "thousands": "{:,}".format,
        "file_name": lambda path: Path(path).name,
    }
    anomalous_files = summary["map"]["unusual"] if summary["map"] else []
    page = environment.get_template("page.html").render(
        **summary,
        grid=_describe_grid(class_map.grid if class_map else imagery.georeference),
        sections=sections,
        preview=class_map and _render_map_preview(imagery, class_map, not any(sections.values())),
        thumbnails=_render_thumbnails(imagery, anomalous_files[:_MAX_THUMBNAILS]),
    )
    return page.encode()


def _describe_grid(grid: Georeference) -> dict[str, Any]:
    """Return the CRS and the pixel size as text, and the pixel size in metres if it is known."""
    with configure_rasterio():
        metres = alignment.compute_metric_pixel_size(grid)
        code = alignment.format_crs(grid.crs)
    crs_text = "None"
    unit = "map units"
    if grid.crs:
        crs = pyproj.CRS(grid.crs)
        crs_text = code if crs.name == code else f"{code}, {crs.name}"
        unit = crs.axis_info[0].unit_name if crs.axis_info else unit
    size_text = "Unknown"
    if alignment.has_geotransform(grid):
        size_text = _format_size(
            alignment.get_resolution(grid), "m" if unit == "metre" else unit, 6
        )
        if metres and size_text != _format_size(metres, "m", 6):
            size_text += f" (about {_format_size(metres, 'm', 3)} on the ground)"
    return {"crs": crs_text, "pixel_size": size_text, "pixel_metres": metres}


def _format_size(size: tuple[float, float], unit: str, digit_count: int) -> str:
    lengths = dict.fromkeys(f"{length:.{digit_count}g}" for length in size)
    return " \N{MULTIPLICATION SIGN} ".join(lengths) + f" {unit}"


def _render_map_preview(imagery: Source, class_map: ClassMap, has_detail: bool) -> dict[str, Any]:
    """Return the template's overview and, if `has_detail`, the imagery and the map in a window.

    That window is centred on the classified pixel that is nearest to their median position.
    """
    grid, legend = class_map.grid, class_map.legend
    overview = read_class_preview(class_map, grid.window, _PREVIEW_SIDE)
    preview: dict[str, Any] = {
        "legend": list(zip(legend.names, legend.hex_colours, strict=True)),
        "window": None,
        "overview": None,
    }
    if has_detail:
        positions = np.argwhere(overview != NO_CLASS)
        if not len(positions):
            positions = np.zeros((1, 2), np.intp)
        centre = positions[abs(positions - np.median(positions, axis=0)).sum(axis=1).argmin()]
        row, column = ((centre + 0.5) * grid.shape / overview.shape).astype(int).tolist()
        window = compute_centred_window(row, column, _DETAIL_SIDE, grid.window)
        window = _crop_to_classes(class_map, window)
        detail = read_class_preview(class_map, window, _PREVIEW_SIDE)
        preview["window"] = window
        preview["imagery"] = encode_imagery(imagery, grid, window, _PREVIEW_SIDE)
        preview["map"] = encode_data_url(render_classes(detail, legend), "png")
    if not has_detail or max(grid.shape) > _DETAIL_SIDE:
        preview["overview"] = encode_data_url(render_classes(overview, legend), "png")
    return preview


def _crop_to_classes(class_map: ClassMap, window: Window) -> Window:
    """Return `window` without its outer rows and columns of nodata, unless it has only nodata."""
    has_class = class_map.read(window) != NO_CLASS
    rows, columns = (np.flatnonzero(has_class.any(axis=axis)).tolist() for axis in (1, 0))
    if not rows:
        return window
    return Window(rows[0], columns[0], rows[-1] + 1, columns[-1] + 1).shift(window.top, window.left)


def _render_thumbnails(imagery: Source, file_names: list[str]) -> dict[str, str]:
    """Return a data URL of the centre of each of the source files `file_names`."""
    thumbnails = {}
    for name, footprint in imagery.footprints:
        if name in file_names and name not in thumbnails:
            row = (footprint.top + footprint.bottom) // 2
            column = (footprint.left + footprint.right) // 2
            window = compute_centred_window(row, column, 2 * _THUMBNAIL_SIDE, footprint)
            rgba = render_imagery(imagery, window, _THUMBNAIL_SIDE)
            thumbnails[name] = encode_data_url(rgba, "jpeg")
    return thumbnails
