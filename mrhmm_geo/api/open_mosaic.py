"""`open_mosaic`: raster files as one chunked DataArray."""

from functools import partial
from typing import Unpack

import dask.array
import numpy as np
import xarray as xr
from dask.base import tokenize

from mrhmm_geo.errors import InputError
from mrhmm_geo.imagery.array_gaps import MosaicChunks
from mrhmm_geo.imagery.array_layout import DEFAULT_CHUNK_SIDE, build_georeferenced_array
from mrhmm_geo.imagery.mosaic import Mosaic, Stack
from mrhmm_geo.imagery.nodata import compute_valid_mask
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.imagery.source import Profile
from mrhmm_geo.options import GridOptions, Paths, accept_options
from mrhmm_geo.window import Window, build_chunk_windows, count_covered_pixels

_CHUNK_ROW_MULTIPLE = 256
"""The height of a default chunk is a multiple of this, as that of most files' blocks is."""


@accept_options(GridOptions)
def open_mosaic(
    images: Paths, *, chunks: int | tuple[int, int] | None = None, **options: Unpack[GridOptions]
) -> xr.DataArray:
    """Open raster files as one lazy, georeferenced DataArray.

    Parameters
    ----------
    images : path or list of paths
        Files, globs, directories or URLs that form one mosaic.
    chunks : int or tuple of int, optional
        The side of a chunk in pixels, or its rows and columns. The default suits the files' blocks.

    Returns
    -------
    xarray.DataArray
        The pixels (band, y, x), with the `.rio` accessor. The array keeps the files' data type and
        nodata value if that value can mark every invalid pixel. Otherwise it is float32 with NaN.

    Raises
    ------
    InputError
        If an option is invalid, or the files do not form one mosaic.

    Examples
    --------
    >>> image = mg.open_mosaic("ortho/", chunks=2048)
    >>> band_means = image.mean(["y", "x"]).compute()
    """
    mosaic = scan_mosaic(images, **options)
    grid = mosaic.georeference
    nodata = _choose_nodata(mosaic)
    dtype = np.dtype(np.float32) if nodata is not None and np.isnan(nodata) else mosaic.dtype
    chunk_shape = chunks or _choose_chunk_shape(mosaic)
    rows, columns = dask.array.core.normalize_chunks(chunk_shape, grid.shape)
    name = f"mosaic-{tokenize(mosaic.compute_token(), rows, columns)}"
    tasks = {
        (name, 0, *index): (partial(_read_chunk, mosaic.crop(window), window, dtype, nodata),)
        for index, window in build_chunk_windows(rows, columns).items()
    }
    pixels = dask.array.Array(
        MosaicChunks(tasks, mosaic, nodata),
        name,
        ((mosaic.profile.band_count,), rows, columns),
        dtype,
    )
    array = build_georeferenced_array(pixels, grid, ("band", "y", "x"))
    array.rio.write_nodata(nodata, inplace=True)
    _write_profile(array, mosaic.profile)
    array.attrs["fill_is_marked"] = 1
    return array


def _write_profile(array: xr.DataArray, profile: Profile) -> None:
    """Store `profile` in the coordinates, attributes and encoding of `array`."""
    array.coords["band"] = list(profile.band_numbers)
    if any(profile.names):
        array.coords["band_name"] = "band", [name or "" for name in profile.names]
    if profile.rgb_numbers == profile.band_numbers:
        array.attrs["rgb_order"] = 1  # a coordinate would obstruct `xarray.concat`
    elif profile.rgb_numbers:
        array.coords["rgb_band"] = "band", list(profile.rgb_numbers)
    if profile.layers:
        names, numbers = zip(*profile.layers, strict=True)
        array.coords.update({"layer": ("band", list(names)), "layer_band": ("band", list(numbers))})
    array.attrs["file_bands"] = profile.file_band_count
    # xarray drops the encoding when values are changed, and then the files' data type and scale
    # no longer apply.
    array.encoding["file_dtype"] = profile.dtype
    array.encoding["file_scaling"] = dict(
        zip(profile.band_numbers, profile.scaling or (), strict=True)
    )


def _read_chunk(
    mosaic: Mosaic | Stack, window: Window, dtype: np.dtype, nodata: float | None
) -> np.ndarray:
    """Return the pixels (band, y, x) of `window`, with `nodata` in the invalid ones."""
    pixels, valid = mosaic.read(window)
    pixels = pixels.astype(dtype, copy=False)
    if valid.all():
        return pixels
    if nodata is None and dtype.kind != "f":
        raise InputError(
            f"{mosaic.footprints[0].name} holds undeclared fill, which {dtype} cannot mark. Pass "
            "its value to open_mosaic as `nodata`, or pass the files to the other functions."
        )
    nodata = np.nan if nodata is None else nodata
    # If one band already marks a pixel as invalid, the other bands keep their values.
    is_unmarked = compute_valid_mask(pixels, [nodata] * len(pixels), mosaic.profile.dtype)
    np.copyto(pixels, dtype.type(nodata), where=~valid & is_unmarked)
    return pixels


def _choose_nodata(mosaic: Mosaic | Stack) -> float | None:
    """Return the files' nodata value if it suffices, None if all pixels are valid, or else NaN."""
    rasters = mosaic.rasters
    declared_values = {value for raster in rasters for value in raster.nodata}
    stored_dtypes = {raster.header.dtypes[0] for raster in rasters}
    if (
        mosaic.masks
        or any(raster.conversions or raster.is_masked for raster in rasters)
        or len(declared_values) > 1
        or stored_dtypes != {mosaic.dtype.name}
    ):
        return np.nan
    value = declared_values.pop()
    if value is None:
        covered = count_covered_pixels([file.window for file in mosaic.footprints])
        has_gaps = covered != mosaic.georeference.window.size
        return np.nan if has_gaps or _has_fill(mosaic) else None
    with np.errstate(all="ignore"):
        is_representable = np.array(value).astype(mosaic.dtype) == value
    return value if is_representable and not isinstance(mosaic, Stack) else np.nan


def _has_fill(mosaic: Mosaic | Stack) -> bool:
    """Return whether a sample of the files has undeclared fill."""
    layers = mosaic.layers if isinstance(mosaic, Stack) else [mosaic]
    return any(layer.replace_rasters(collars="sure").describe_fill() for layer in layers)


def _choose_chunk_shape(mosaic: Mosaic | Stack) -> tuple[int, int]:
    """Return a square shape, unless that would decode each strip of a wide file many times."""
    columns = max(mosaic.block_shape[1], DEFAULT_CHUNK_SIDE)
    rows = max(DEFAULT_CHUNK_SIDE**2 // columns // _CHUNK_ROW_MULTIPLE, 1) * _CHUNK_ROW_MULTIPLE
    return rows, columns
