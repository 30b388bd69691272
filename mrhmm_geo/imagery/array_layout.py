"""Conversion between xarray objects and georeferenced (band, y, x) arrays.

`open_array` accepts any DataArray or Dataset of imagery. It finds the spatial dimensions, orders
the bands, and undoes xarray's masking and scaling, so that an array gives the same map as its
file. `build_georeferenced_array` and `align_with_input` convert a result back.
"""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import dask.array
import numpy as np
import rioxarray  # noqa: F401 - adds the `.rio` accessor
import xarray as xr
from affine import Affine
from rasterio.control import GroundControlPoint

from mrhmm_geo.errors import InputError, InvalidFilesError
from mrhmm_geo.geo.alignment import compute_metric_pixel_size
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.array_georeference import COORDINATE_TOLERANCE, is_rotated, read_georeference
from mrhmm_geo.imagery.array_source import ArraySource
from mrhmm_geo.imagery.header import list_size_errors
from mrhmm_geo.imagery.nodata import get_working_dtype
from mrhmm_geo.imagery.scales import Scale
from mrhmm_geo.imagery.source import Layers, Profile
from mrhmm_geo.storage.gdal import configure_rasterio

DEFAULT_CHUNK_SIDE = 2048
"""Side in pixels of the chunks of an unchunked array. Larger ones mean fewer, larger tasks."""

_SPATIAL_DIM_NAMES = (
    ("y", "x"),
    ("latitude", "longitude"),
    ("lat", "lon"),
    ("northing", "easting"),
    ("row", "col"),
    ("row", "column"),
    ("height", "width"),
)
_BAND_DIM_NAMES = "band", "bands", "channel"

_COLOUR_SEQUENCES = ("red", "green", "blue", "nir"), ("r", "g", "b", "nir")
_NUMBERED_NAME = re.compile(r"(\D*)\d+a?")


class VariableOrder(NamedTuple):
    """The order in which the variables of a Dataset are read as bands."""

    names: list[Hashable]
    is_known: bool = True
    """False if the position of a name in `names` says nothing about which band it is."""
    may_be_explicit: bool = False
    """Whether an order that is not known may be one that the caller selected."""


class _BandMetadata(NamedTuple):
    """The fields of a `Profile` that identify an array's bands."""

    names: tuple[str | None, ...]
    selection: tuple[int, ...] | None
    """The bands' numbers in their file, or None if the array has all bands in order."""
    file_band_count: int


def open_array(
    data: xr.DataArray | xr.Dataset, nodata_option: float | str | None = None
) -> ArraySource:
    """Wrap a DataArray, or a Dataset whose variables are bands, as a source. Compute nothing.

    `nodata_option` is the option `nodata`, which overrides the metadata and fill detection.
    """
    y, x = _find_spatial_dims(data)
    arrays = _list_band_arrays(data, y, x)
    if errors := list_size_errors("The array", (data.sizes[y], data.sizes[x])):
        raise InvalidFilesError(errors)
    layers, nodata_values, dtypes = zip(*map(_restore_stored_values, arrays), strict=True)
    if nodata_option is not None:
        nodata_values = (None if nodata_option == "none" else nodata_option,) * len(arrays)
    nodata = nodata_values[0]
    if len(set(nodata_values)) > 1:  # as in a stack of files, nodata in any layer is nodata
        layers = tuple(map(_replace_nodata_with_nan, layers, nodata_values))
        nodata = None
    pixels = dask.array.concatenate(layers).rechunk({0: -1})
    stored_dtype = np.result_type(*dtypes).name
    with configure_rasterio():
        georeference = read_georeference(arrays[0], data)
        pixel_size = compute_metric_pixel_size(georeference)
    return ArraySource(
        pixels=pixels.astype(get_working_dtype(pixels.dtype)),
        georeference=georeference,
        profile=_build_profile(arrays, stored_dtype, pixel_size),
        window=georeference.window,
        input_arrays=layers,
        nodata=nodata,
        stored_dtype=stored_dtype,
        finds_fill=nodata_option is None and not arrays[0].attrs.get("fill_is_marked"),
        declares_nan=nodata_option is None and any(map(_has_nan_nodata, arrays)),
        coords={name: data[dim].values for name, dim in (("y", y), ("x", x)) if dim in data.coords},
    )


def build_georeferenced_array(
    array: Any, georeference: Georeference, dims: Sequence[str] = ("y", "x")
) -> xr.DataArray:
    """Wrap `array` (..., y, x) with the coordinates and rioxarray metadata of `georeference`."""
    transform = georeference.transform
    y, x = dims[-2:]
    # No axis of a rotated grid has map coordinates, so its coordinates count pixels.
    axes = Affine.identity() if is_rotated(transform) else transform
    rows, columns = (np.arange(side) + 0.5 for side in georeference.shape)
    coords = {y: rows * axes.e + axes.f, x: columns * axes.a + axes.c}
    result = xr.DataArray(array, dims=dims, coords=coords).rename(None)
    result.rio.set_spatial_dims(x, y, inplace=True)
    if georeference.crs:
        result.rio.write_crs(georeference.crs, inplace=True)
    if georeference.gcps:
        gcps = [GroundControlPoint(*gcp) for gcp in georeference.gcps]
        result.rio.write_gcps(gcps, georeference.crs, inplace=True)
    result.rio.write_transform(transform, inplace=True)
    if georeference.rpcs:
        result[result.rio.grid_mapping].attrs["rpcs"] = json.dumps(georeference.rpcs)
    if georeference.pixel_is_point:
        result.attrs["AREA_OR_POINT"] = "Point"
    return result


def align_with_input(result: xr.DataArray, coords: Mapping[str, np.ndarray]) -> xr.DataArray:
    """Make a result of `build_georeferenced_array` align with an input that has `coords`.

    rioxarray computes the transform from the coordinates, so pixel corners or rounded values
    would shift it. Such an axis keeps its pixel centres and loses its index: xarray then aligns
    it by position.
    """
    for dim, values in coords.items():
        centres = result[dim].values
        tolerance = COORDINATE_TOLERANCE * abs(np.diff(centres)).max(initial=0)
        if values.dtype.kind in "iuf" and abs(values - centres).max() > tolerance:
            result = result.drop_indexes(dim)
        else:
            result = result.assign_coords({dim: result[dim].copy(data=values)})
    return result


def get_variable_order(data: xr.DataArray | xr.Dataset) -> VariableOrder:
    """Return the variables of a Dataset, or of its `to_dataarray()`, in the order of reading.

    Zarr does not store the order of variables, so the result never depends on a Zarr listing.
    """
    dims = set(_find_spatial_dims(data))
    if isinstance(data, xr.Dataset):
        names = [name for name, array in data.data_vars.items() if dims <= set(array.dims)]
    else:
        names = list(data.indexes.get("variable", ()))
    if len(names) <= 1:
        return VariableOrder(names)
    if "band_order" in data.attrs:
        declared = list(map(str, data.attrs["band_order"]))
        if unlisted := [str(name) for name in names if str(name) not in declared]:
            raise InputError(
                f"The attribute band_order is {declared}, which lacks the variables {unlisted}. "
                "List them, or remove them with drop_vars."
            )
        return VariableOrder(sorted(names, key=lambda name: declared.index(str(name))))
    if not _is_from_zarr(data):
        return VariableOrder(names)
    conventional = _sort_conventionally(names)
    # xarray keeps `_close` through slicing, and resets it in `dataset[[...]]` and in copies.
    # Consolidated metadata lists the variables alphabetically.
    is_listing_order = data._close is not None or names == sorted(names, key=str)
    if conventional and (is_listing_order or names == conventional):
        return VariableOrder(conventional)
    names = sorted(names, key=_get_natural_sort_key)
    return VariableOrder(names, is_known=False, may_be_explicit=not is_listing_order)


def _is_from_zarr(data: xr.DataArray | xr.Dataset) -> bool:
    """Look for Zarr's encoding. Arithmetic removes it from variables, but not from coordinates."""
    variables = data.variables if isinstance(data, xr.Dataset) else data.coords
    return any("filters" in variable.encoding for variable in variables.values())


def _sort_conventionally(names: Sequence[Hashable]) -> list[Hashable] | None:
    """Sort as B1, B2, B8A, B10 or as red, green, blue, nir. Return None for other names."""
    keys = {name: str(name).casefold() for name in names}
    for colours in _COLOUR_SEQUENCES:
        if set(keys.values()) <= set(colours):
            return sorted(names, key=lambda name: colours.index(keys[name]))
    prefixes = {match and match[1] for match in map(_NUMBERED_NAME.fullmatch, keys.values())}
    if len(prefixes) == 1 and None not in prefixes:
        return sorted(names, key=_get_natural_sort_key)
    return None


def _get_natural_sort_key(name: Hashable) -> list[str | int]:
    """Split `name` into text and numbers, so that B2 sorts before B10."""
    parts = re.split(r"(\d+)", str(name).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _find_spatial_dims(data: xr.DataArray | xr.Dataset) -> tuple[Hashable, Hashable]:
    """Return the y and x dimensions: those with known names, else the last two that are no band."""
    if not isinstance(data, xr.DataArray | xr.Dataset):
        raise InputError(
            f"Expected an xarray DataArray or Dataset, but got {type(data).__name__}. Open files "
            "with open_mosaic, or wrap an array in DataArray(array, dims=('band', 'y', 'x'))."
        )
    dims_by_name = {str(dim).lower(): dim for dim in data.dims}
    for y, x in _SPATIAL_DIM_NAMES:
        if y in dims_by_name and x in dims_by_name:
            return dims_by_name[y], dims_by_name[x]
    candidates = [dim for name, dim in dims_by_name.items() if name not in _BAND_DIM_NAMES]
    if len(candidates) < 2:
        raise InputError(f"The array has the dimensions {tuple(data.dims)}; expected y and x.")
    return candidates[-2], candidates[-1]


def _list_band_arrays(
    data: xr.DataArray | xr.Dataset, y: Hashable, x: Hashable
) -> list[xr.DataArray]:
    """Return a DataArray, or each variable of a Dataset, as a chunked (band, y, x) array."""
    names = get_variable_order(data).names
    if isinstance(data, xr.Dataset):
        arrays = [data[name] for name in names]
    else:
        arrays = [data.sel(variable=names) if names else data]
    if not arrays or not all(array.size and array.dtype.kind in "buif" for array in arrays):
        raise InputError(f"Expected pixels that are real numbers over {y} and {x}, but got\n{data}")
    for dim, index in data.indexes.items():
        if len(arrays) > 1 and index.dtype.kind == "M" and arrays[0].sizes.get(dim, 1) > 1:
            raise InputError(
                f"The Dataset has {len(index)} dates; expected one. Select one, as in "
                f".isel({dim}=0), or make a composite, as in .median({dim!r})."
            )
    return [_to_band_first(array, y, x) for array in arrays]


def _to_band_first(array: xr.DataArray, y: Hashable, x: Hashable) -> xr.DataArray:
    """Return `array` as a chunked array with exactly the dimensions (band, y, x)."""
    if array.chunks is None:  # without a token, Dask would read all values to hash them
        chunks = {y: DEFAULT_CHUNK_SIDE, x: DEFAULT_CHUNK_SIDE}
        chunked = array.chunk(chunks, token=uuid.uuid4().hex)
        array = array.copy(deep=False, data=chunked.data)  # the coordinates stay in memory
    other_dims = [dim for dim in array.dims if dim not in (y, x)]
    band_dims = [dim for dim in other_dims if array.sizes[dim] > 1]
    if len(band_dims) > 1:
        raise InputError(
            f"The array has the dimensions {dict(array.sizes)}; expected y, x and at most one "
            f"more. Select one step first, as in .isel({band_dims[0]}=0)."
        )
    array = array.squeeze([dim for dim in other_dims if dim not in band_dims])
    if not band_dims:
        array = array.expand_dims("single_band")
    return array.transpose(..., y, x)


def _restore_stored_values(array: xr.DataArray) -> tuple[dask.array.Array, float | None, np.dtype]:
    """Undo xarray's masking and scaling. Return the values, nodata and dtype as in the file."""
    values = array.data
    encoding = array.encoding
    encoded_dtypes = (encoding.get(key) for key in ("file_dtype", "rasterio_dtype", "dtype"))
    stored_dtype = np.dtype(next(filter(None, encoded_dtypes), array.dtype))
    nodata = _get_nodata_attribute(array)
    factor = encoding.get("scale_factor", 1)
    offset = encoding.get("add_offset", 0)
    if (factor, offset) != (1, 0):
        values = (values - offset) / factor
        values = values if stored_dtype.kind == "f" else values.round()
    # xarray masks each band separately, but an 8-bit 0 or 255 is nodata only if all bands hold it.
    is_masked_8_bit = stored_dtype == np.uint8 and array.dtype.kind == "f"
    if is_masked_8_bit and encoding.get("_FillValue") in (0, 255):
        nodata = encoding["_FillValue"]
        values = dask.array.where(dask.array.isnan(values), float(nodata), values)
    return values, None if nodata is None or np.isnan(nodata) else float(nodata), stored_dtype


def _get_nodata_attribute(array: xr.DataArray) -> float | None:
    keys = "_FillValue", "missing_value", "fill_value", "nodata"
    return next((array.attrs[key] for key in keys if array.attrs.get(key) is not None), None)


def _has_nan_nodata(array: xr.DataArray) -> bool:
    """Return whether NaN stands for a declared nodata value, and not for xarray's default."""
    nodata = _get_nodata_attribute(array)
    if nodata is not None and np.isnan(nodata):
        return True
    encoded = array.encoding.get("_FillValue")
    return encoded is not None and ("rasterio_dtype" in array.encoding or not np.isnan(encoded))


def _replace_nodata_with_nan(layer: dask.array.Array, nodata: float | None) -> dask.array.Array:
    values = layer.astype(np.float32)
    return values if nodata is None else dask.array.where(layer == nodata, np.nan, values)


def _build_profile(
    arrays: list[xr.DataArray], dtype: str, pixel_size: tuple[float, float] | None
) -> Profile:
    """Describe the bands of one array, or of the several variables of a Dataset."""
    scaling = tuple(scale for array in arrays for scale in _read_scaling(array))
    if len(arrays) > 1:
        names = tuple(
            str(array.name) if len(array) == 1 else None
            for array in arrays
            for _ in range(len(array))
        )
        return Profile(dtype, names, len(names), None, pixel_size, scaling)
    (array,) = arrays
    bands = _read_band_metadata(array)
    return Profile(
        dtype,
        bands.names,
        bands.file_band_count,
        bands.selection,
        pixel_size,
        scaling,
        _read_layers(array),
        rgb_numbers=_read_rgb_numbers(array, bands.selection),
    )


def _read_band_metadata(array: xr.DataArray) -> _BandMetadata:
    """Read the bands' names and file numbers from the coordinates and attributes."""
    band_count = len(array)
    all_numbers = list(range(1, band_count + 1))
    band_dim = "band" if band_count == 1 else array.dims[0]
    labels = np.atleast_1d(array.coords.get(band_dim, all_numbers))
    has_numbers = labels.dtype.kind in "iu" and labels.min() >= 1
    numbers = labels.tolist() if has_numbers else all_numbers
    file_band_count = max(int(array.attrs.get("file_bands", 0)), *numbers)
    long_names = np.atleast_1d(array.attrs.get("long_name", ())).tolist()
    if labels.dtype.kind in "UOT":
        names = labels.tolist()
    elif "band_name" in array.coords:
        names = np.atleast_1d(array["band_name"]).tolist()
    elif len(long_names) >= max(numbers):  # rioxarray keeps all names after a selection of bands
        names = [long_names[number - 1] for number in numbers]
        file_band_count = max(file_band_count, len(long_names))
    else:
        names = [None] * band_count
    is_selection = numbers != all_numbers or file_band_count > band_count
    return _BandMetadata(
        names=tuple(str(name) if name else None for name in names),
        selection=tuple(numbers) if is_selection else None,
        file_band_count=file_band_count,
    )


def _read_layers(array: xr.DataArray) -> Layers | None:
    """Return the layers that `open_mosaic` recorded for a stack."""
    if "layer" not in array.coords or "layer_band" not in array.coords:
        return None
    names = np.atleast_1d(array["layer"]).tolist()
    numbers = np.atleast_1d(array["layer_band"]).tolist()
    return tuple(zip(names, numbers, strict=True))


def _read_rgb_numbers(
    array: xr.DataArray, selection: tuple[int, ...] | None
) -> tuple[int, ...] | None:
    """Return the colour tags that `open_mosaic` recorded, as in `Profile.rgb_numbers`."""
    if "rgb_band" in array.coords:
        # Concatenation with untagged bands fills the coordinate with NaN.
        numbers = np.nan_to_num(np.resize(array["rgb_band"].values, len(array)))
        return tuple(numbers.astype(int).tolist())
    # Files in RGB order have an attribute instead, which does not obstruct `xarray.concat`.
    if array.attrs.get("rgb_order"):
        return selection or tuple(range(1, len(array) + 1))
    return None


def _read_scaling(array: xr.DataArray) -> list[Scale]:
    """Return the scale and offset tags that each band had in its file."""
    if scales_by_band := array.encoding.get("file_scaling"):
        if len(distinct_scales := set(scales_by_band.values())) == 1:
            return list(distinct_scales) * len(array)
        numbers = np.atleast_1d(array.coords.get("band", [array.name])).tolist()
        if not set(numbers) <= set(scales_by_band):
            raise InputError(
                "The files' bands have different scales, and the array has lost their numbers. "
                "Keep the coordinate 'band' as open_mosaic created it."
            )
        return [scales_by_band[number] for number in numbers]
    # Attributes survive arithmetic, so on floats they may describe a scale that is already applied.
    metadata = array.encoding if array.dtype.kind == "f" else array.attrs | array.encoding
    factors = np.resize(metadata.get("scales", metadata.get("scale_factor", 1.0)), len(array))
    offsets = np.resize(metadata.get("offsets", metadata.get("add_offset", 0.0)), len(array))
    return list(zip(factors.tolist(), offsets.tolist(), strict=True))
