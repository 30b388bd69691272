"""The CF coordinates and grid mapping by which xarray and GDAL locate a Zarr array."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from affine import Affine

from mrhmm_geo.geo.georeference import Georeference

if TYPE_CHECKING:
    import xarray as xr


def build_coordinates(grid: Georeference, cell_side: int) -> xr.Dataset:
    """Return the CF grid mapping and the cell centres of `grid` at `cell_side` pixels a cell."""
    import pyproj
    import xarray as xr

    transform = grid.transform @ Affine.scale(cell_side)
    crs = pyproj.CRS(grid.crs) if grid.crs and not grid.gcps else None
    grid_mapping = {**crs.to_cf(), "spatial_ref": grid.crs} if crs else {}
    grid_mapping["GeoTransform"] = " ".join(map(repr, transform.to_gdal()))
    coordinates = {"spatial_ref": xr.Variable((), np.int32(0), grid_mapping)}
    if not (transform.b or transform.d):  # a rotated grid has no 1-D coordinates
        axis_attributes = {axis.get("axis"): axis for axis in crs.cs_to_cf()} if crs else {}
        rows, columns = grid.window.to_cells(cell_side).shape
        for name, centres in (
            ("x", transform.c + transform.a * (np.arange(columns) + 0.5)),
            ("y", transform.f + transform.e * (np.arange(rows) + 0.5)),
        ):
            encoding = {"chunks": centres.shape, "_FillValue": None}
            coordinates[name] = xr.Variable(
                name, centres, axis_attributes.get(name.upper()), encoding
            )
    return xr.Dataset(coords=coordinates)
