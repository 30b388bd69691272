"""Reading the CRS and the geotransform of an xarray object from its coordinates and metadata.

The coordinates are authoritative, because slicing updates them and leaves the metadata as it was.
A saved transform is more precise, so it is used wherever it agrees with them. Coordinates are
pixel centres, except that stackstac writes pixel corners by default.
"""

from __future__ import annotations

import json
from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import rioxarray  # noqa: F401 - adds the `.rio` accessor
import xarray as xr
from affine import Affine
from rasterio.crs import CRS
from rioxarray.crs import crs_from_user_input

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.alignment import ALIGNMENT_TOLERANCE
from mrhmm_geo.geo.georeference import Georeference

COORDINATE_TOLERANCE = ALIGNMENT_TOLERANCE / 10
"""Difference between coordinates, in pixels, below which it is a rounding error."""

_ORIGIN_TOLERANCE = 1e-4
"""Distance in pixels, beyond the rounding error, by which an origin may be snapped or rounded."""

_CRS_COORDINATES = "epsg", "proj:code", "proj:epsg", "proj:wkt2"
"""Coordinates that may hold the CRS, by priority.

stackstac's `epsg` is the array's CRS, and its `proj:*` coordinates are those of the source files.
"""

_CRS_ATTRIBUTES = "crs", "crs_wkt", "spatial_ref", *_CRS_COORDINATES
"""Attributes that may hold the CRS, by priority."""

_GRID_MAPPING_ATTRIBUTES = {"crs_wkt", "spatial_ref", "grid_mapping_name", "GeoTransform"}
"""Attributes that identify a variable as a CF grid mapping."""


def read_georeference(array: xr.DataArray, parent: xr.DataArray | xr.Dataset) -> Georeference:
    """Return the grid of `array` (band, y, x), which is `parent` or one of its variables."""
    y, x = array.dims[1:]
    array = _attach_grid_mapping(array, parent)
    mapping = array.coords.get(array.rio.grid_mapping)
    mapping_attrs = {} if mapping is None else mapping.attrs
    metadata = parent.attrs | array.attrs
    coordinates = [_get_coordinates(array, dim) for dim in (x, y)]
    # rioxarray derives a GeoTransform from stackstac's corners as if they were centres, so
    # stackstac's `spec` has priority, until a reprojection writes new coordinates with an `axis`.
    has_spec = hasattr(metadata.get("spec"), "transform") and "axis" not in array[x].attrs
    if has_spec:
        metadata["transform"] = metadata["spec"].transform
    if "GeoTransform" in mapping_attrs and not has_spec:
        saved = Affine.from_gdal(*map(float, mapping_attrs["GeoTransform"].split()))
        has_corners = False
    else:
        saved, has_corners = _read_transform_attribute(array, metadata, coordinates)
    # The coordinates of a rotated grid count pixels, so the fit is relative to the saved transform.
    prior = Affine.identity() if is_rotated(saved) else saved
    x_step, x_origin = _fit_axis(x, coordinates[0], prior.a, prior.c, has_corners)
    y_step, y_origin = _fit_axis(y, coordinates[1], prior.e, prior.f, has_corners)
    fitted = Affine(x_step, 0, x_origin, 0, y_step, y_origin)
    saved_gcps = array.rio.get_gcps() if "gcps" in mapping_attrs else None
    crs = _read_crs(array, metadata)
    has_valid_rpcs = "rpcs" in mapping_attrs and fitted == prior  # an offset or stride voids them
    grid = Georeference(
        shape=(array.sizes[y], array.sizes[x]),
        transform=saved @ fitted if is_rotated(saved) else fitted,
        crs=crs.to_wkt() if crs else None,
        rpcs=json.loads(mapping_attrs["rpcs"]) if has_valid_rpcs else None,
        pixel_is_point=array.attrs.get("AREA_OR_POINT") == "Point",
    )
    if not saved_gcps:
        return grid
    gcps = tuple(
        ((gcp.row - y_origin) / y_step, (gcp.col - x_origin) / x_step, gcp.x, gcp.y, gcp.z or 0.0)
        for gcp in saved_gcps
    )
    return replace(grid, transform=Affine.identity(), gcps=gcps)


def is_rotated(transform: Affine) -> bool:
    """Return whether `transform` has rotation or shear terms."""
    return bool(transform.b or transform.d)


def _attach_grid_mapping(array: xr.DataArray, parent: xr.DataArray | xr.Dataset) -> xr.DataArray:
    """Make the CF grid mapping a coordinate that rioxarray finds.

    `open_zarr` and `open_dataset` leave it a data variable, and arithmetic can drop its name.
    """
    variables = parent.variables if isinstance(parent, xr.Dataset) else parent.coords.variables
    spatial_dims = set(array.dims[1:])
    mappings = {
        name: xr.Variable((), 0, variable.attrs)
        for name, variable in variables.items()
        if _GRID_MAPPING_ATTRIBUTES & set(variable.attrs) and spatial_dims.isdisjoint(variable.dims)
    }
    name = array.rio.grid_mapping
    if name not in mappings and len(mappings) == 1:
        (name,) = mappings
    if name not in mappings:
        return array
    array = array.assign_coords({name: mappings[name]})
    array.encoding = array.encoding | {"grid_mapping": name}
    return array


def _read_crs(array: xr.DataArray, metadata: dict) -> CRS | None:
    """Return the CRS of the grid mapping, else of an attribute, else of a constant coordinate."""
    mapping = array.coords.get(array.rio.grid_mapping)
    if mapping is not None and (crs := mapping.rio.write_grid_mapping(str(mapping.name)).rio.crs):
        return crs
    for key in _CRS_ATTRIBUTES:
        value = metadata.get(key)
        if value is None and key in _CRS_COORDINATES and key in array.coords:
            values = array[key].values
            value = values.flat[0] if (values == values.flat[0]).all() else None
        if isinstance(value, np.generic):
            value = value.item()
        if not value:
            continue
        try:
            return crs_from_user_input(value)
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"The array's {key} is {value!r}, which is not a CRS. Set one with "
                ".rio.write_crs()."
            ) from error
    return None


def _get_coordinates(array: xr.DataArray, dim: Hashable) -> np.ndarray | None:
    """Return the coordinates along `dim`, or None unless it has numeric ones."""
    return array[dim].values if dim in array.coords and array[dim].dtype.kind in "iuf" else None


def _read_transform_attribute(
    array: xr.DataArray, metadata: dict, coordinates: list[np.ndarray | None]
) -> tuple[Affine, bool]:
    """Return the attribute `transform`, and whether `coordinates` (x, y) are its pixel corners."""
    saved = Affine(*tuple(metadata.get("transform", Affine.identity()))[:6])
    is_stackstac = "epsg" in array.coords
    x, y = coordinates
    if x is None or y is None or is_rotated(saved):
        return saved, False
    steps = [(float(axis[-1]) - float(axis[0])) / max(len(axis) - 1, 1) for axis in (x, y)]
    if "transform" not in metadata:
        if not (is_stackstac and all(steps)):
            return saved, False
        # A reduction dropped the attributes. stackstac snaps its bounds to the resolution.
        saved = Affine.scale(*steps)
    for axis, step, pixel_size, origin in (
        (x, steps[0], saved.a, saved.c),
        (y, steps[1], saved.e, saved.f),
    ):
        edges = origin + np.round((axis.astype(float) - origin) / pixel_size) * pixel_size
        tolerance = max(abs(pixel_size) * COORDINATE_TOLERANCE, _compute_rounding_error(axis))
        # The centres of blocks of an even size, as from `coarsen`, also lie on pixel edges.
        may_be_coarsened = step and round(step / pixel_size) % 2 == 0
        distances = abs(axis - edges)
        is_on_edges = distances.max() <= tolerance and distances.mean() < abs(pixel_size) / 3
        if (may_be_coarsened and not is_stackstac) or not is_on_edges:
            return saved, False
    return saved, True


def _fit_axis(
    dim: Hashable, coordinates: np.ndarray | None, step: float, origin: float, has_corners: bool
) -> tuple[float, float]:
    """Return the pixel size along an axis, and the coordinate of its first pixel's outer edge.

    The saved `step` and `origin` are exact, so they are preferred to a fit wherever they explain
    the coordinates. Raise an InputError if the coordinates are not evenly spaced.
    """
    if coordinates is None:
        return step, origin
    rounding_error = _compute_rounding_error(coordinates)
    centres = coordinates.astype(float) + (step / 2 if has_corners else 0)
    indices = np.arange(len(centres))
    span = centres[-1] - centres[0]
    if abs(span - indices[-1] * step) > abs(step) * COORDINATE_TOLERANCE + 2 * rounding_error:
        step = span / indices[-1] if indices[-1] else step
        if rounding_error:
            step = _estimate_step(centres, rounding_error)
    origins = centres - (indices + 0.5) * step  # the origin that each coordinate implies
    is_regular = abs(origins - origins[0]).max() <= abs(step) / 2 + 2 * rounding_error
    if not step or not is_regular:
        raise InputError(
            f"The {dim} coordinates are not evenly spaced, so the array is not a raster. "
            "Select with slices, or interpolate it to a regular grid."
        )
    estimate = (origins.min() + origins.max()) / 2 if rounding_error else origins[0]
    tolerance = max(rounding_error - np.ptp(origins) / 2, 0) + abs(step) * _ORIGIN_TOLERANCE
    snapped = origin + round((estimate - origin) / step) * step
    if origin and abs(snapped - estimate) < tolerance:
        return float(step), float(snapped)
    if rounding_error:  # take the origin with the fewest decimals that fits
        candidates = (round(estimate, digits) for digits in range(16))
        estimate = next(value for value in candidates if abs(value - estimate) < tolerance)
    return float(step), float(estimate)


def _compute_rounding_error(coordinates: np.ndarray) -> float:
    """Return the largest error of coordinates that were rounded to float32, and otherwise 0."""
    as_float32 = coordinates.astype(np.float32)
    # float64 coordinates were once float32 if they are all representable and unevenly spaced.
    is_widened = np.array_equal(as_float32, coordinates) and np.diff(coordinates, 2).any()
    if coordinates.dtype == np.float32 or (coordinates.dtype.kind == "f" and is_widened):
        return float(np.spacing(abs(as_float32).max())) / 2
    return 0.0


def _estimate_step(centres: np.ndarray, rounding_error: float) -> float:
    """Return the step with the fewest digits that fits `centres`, else the least-squares one."""
    indices = np.arange(len(centres))
    fitted = np.polyfit(indices, centres - centres[0], 1)[0]
    for digits in range(1, 9):
        step = float(f"{fitted:.{digits}g}")
        if np.ptp(centres - indices * step) <= 2.001 * rounding_error:
            return step
    return float(fitted)
