"""The STAC item of a map, with the projection and classification extensions."""

import json
import os
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.crs import CRS
from rasterio.warp import transform_bounds, transform_geom

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.alignment import compute_grid_bounds, has_geotransform
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.legend import NO_CLASS, Legend
from mrhmm_geo.options import Overwrite
from mrhmm_geo.storage import filesystem
from mrhmm_geo.storage.gdal import configure_rasterio
from mrhmm_geo.storage.paths import is_remote
from mrhmm_geo.storage.provenance import check_marked_file

_MARKER = b'"mrhmm_geo:making"'
"""The property that holds the map's provenance digest, and identifies an item of this package."""

_EXTENSIONS = (
    "https://stac-extensions.github.io/projection/v2.0.0/schema.json",
    "https://stac-extensions.github.io/classification/v2.0.0/schema.json",
)
_COG_MEDIA_TYPE = "image/tiff; application=geotiff; profile=cloud-optimized"
_ZARR_MEDIA_TYPE = "application/vnd.zarr; version=3"

_POINTS_PER_EDGE = 8
"""Vertices on each edge of the footprint. More follow its curve in degrees more closely."""


def check_target(path: str, grid: Georeference, overwrite: Overwrite) -> None:
    """Raise InputError if `grid` has no location on the Earth, or `path` must be kept."""
    crs = CRS.from_wkt(grid.crs) if grid.crs and has_geotransform(grid) else None
    if crs is None or not (crs.is_projected or crs.is_geographic):
        raise InputError("`stac_item` needs imagery with a geotransform and a CRS on the Earth.")
    check_marked_file(path, _MARKER, overwrite)


def write_item(
    path: str,
    rasters: Sequence[str],
    grid: Georeference,
    legend: Legend,
    digest: str,
    time_range: tuple[datetime, datetime] | None,
) -> None:
    """Write the item of the map `rasters[0]`, and of its confidence `rasters[1]` if there is one.

    Without the imagery's `time_range`, the item is dated by the map's file. An item that already
    has this content is not written again.
    """
    if time_range is None:
        map_file = rasters[0] + ("/zarr.json" if filesystem.is_zarr_path(rasters[0]) else "")
        modified = filesystem.get_filesystem(map_file).modified(map_file)
        time_range = modified, modified
    start, end = (
        time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        for time in time_range
    )
    properties = {"mrhmm_geo:making": digest, "datetime": start}
    if start != end:
        properties |= {"start_datetime": start, "end_datetime": end}
    assets = {"classes": _build_asset(rasters[0], path, legend.dtype.name, legend.nodata)}
    assets["classes"]["classification:classes"] = _list_classes(legend)
    if len(rasters) > 1:
        assets["confidence"] = _build_asset(rasters[1], path, "uint8", NO_CLASS)
    with configure_rasterio():
        item = {
            "type": "Feature",
            "stac_version": "1.1.0",
            "properties": properties | _build_projection(grid),
            "stac_extensions": _EXTENSIONS,
            "id": Path(rasters[0]).stem,
            "geometry": _build_footprint(grid),
            "bbox": transform_bounds(grid.crs, "EPSG:4326", *compute_grid_bounds(grid)),
            "links": [],
            "assets": assets,
        }
    content = json.dumps(item, indent=2).encode() + b"\n"
    if filesystem.read_prefix(path, len(content) + 1) != content:
        with filesystem.write_atomically(path) as partial_path:
            partial_path.write_bytes(content)


def _build_asset(raster: str, item_path: str, data_type: str, nodata: int) -> dict[str, Any]:
    """Return the asset of `raster`. Between local files its link is relative."""
    href = raster
    if not is_remote(raster) and not is_remote(item_path):
        href = Path(os.path.relpath(raster, Path(item_path).parent)).as_posix()
    return {
        "href": href,
        "type": _ZARR_MEDIA_TYPE if filesystem.is_zarr_path(raster) else _COG_MEDIA_TYPE,
        "roles": ["data"],
        "data_type": data_type,
        "nodata": nodata,
    }


def _list_classes(legend: Legend) -> list[dict[str, Any]]:
    """Return the class objects. The extension limits a name's characters, but not a title's."""
    return [
        {
            "value": code,
            "name": re.sub(r"[^0-9A-Za-z_-]", "_", name),
            "title": name,
            "color_hint": colour.removeprefix("#").upper(),
        }
        for code, name, colour in zip(legend.codes, legend.names, legend.hex_colours, strict=True)
    ]


def _build_projection(grid: Georeference) -> dict[str, Any]:
    crs = CRS.from_wkt(grid.crs)
    authority = crs.to_authority(confidence_threshold=100)
    return {
        "proj:code": authority and ":".join(authority),
        "proj:wkt2": crs.to_wkt(version="WKT2_2019"),
        "proj:shape": grid.shape,
        "proj:transform": grid.transform[:6],
        "proj:bbox": list(compute_grid_bounds(grid)),
    }


def _build_footprint(grid: Georeference) -> dict[str, Any]:
    """Return the counter-clockwise outline in degrees, split at longitude 180."""
    height, width = grid.shape
    positions = np.linspace(0, 4, 4 * _POINTS_PER_EDGE + 1)
    columns = np.interp(positions, range(5), (0, 0, width, width, 0))
    rows = np.interp(positions, range(5), (0, height, height, 0, 0))
    ring = [grid.transform @ point for point in zip(columns.tolist(), rows.tolist(), strict=True)]
    ring = ring if grid.transform.determinant < 0 else ring[::-1]
    return dict(transform_geom(grid.crs, "EPSG:4326", {"type": "Polygon", "coordinates": [ring]}))
