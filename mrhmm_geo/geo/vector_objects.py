"""Conversion of GeoDataFrames, GeoSeries, shapely geometries and GeoParquet files to layers."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely
from rasterio.crs import CRS

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.vector_layer import Layer
from mrhmm_geo.objects import MemoryPath, import_extra
from mrhmm_geo.storage import filesystem
from mrhmm_geo.storage.paths import redact_urls, resolve_path

if TYPE_CHECKING:
    import geopandas
    import pandas as pd


def resolve_vector(value: Any, suffix: str = "") -> str:
    """Return the resolved path of a file, or a `MemoryPath` that holds an object's features.

    `suffix` distinguishes the names of several objects. A shapely geometry has no CRS.
    """
    if isinstance(value, str | os.PathLike):
        return resolve_path(value)
    title = type(value).__name__ + suffix
    if isinstance(value, shapely.Geometry):
        geometries = shapely.force_2d(np.array([value], object))
        layer = Layer(f"<{title}>", title, None, np.zeros(1, np.int64), geometries, {})
    else:
        layer = convert_frame(value if value.ndim == 2 else value.to_frame(), f"<{title}>", title)
    return MemoryPath.create(title, layer)


def read_geoparquet(path: str, title: str) -> Layer:
    """Read all features of a GeoParquet file."""
    geopandas = import_extra("geopandas", "geopandas", "GeoParquet")
    import_extra("pyarrow", "geopandas", "GeoParquet")
    name = redact_urls(path)
    try:
        with filesystem.open_bytes(path) as file:
            frame = geopandas.read_parquet(file)
    except (FileNotFoundError, ValueError) as error:
        raise InputError(
            f"{name} cannot be read as GeoParquet: {redact_urls(error).splitlines()[0]} "
            "Check the path, or save the layer again."
        ) from None
    return convert_frame(frame, name, title)


def convert_frame(frame: geopandas.GeoDataFrame, name: str, title: str) -> Layer:
    """Return the features of `frame`, with the column types that GDAL gives those of a file.

    A unique integer index gives the feature ids, and otherwise the row numbers do. A named index
    is also a field.
    """
    if frame.active_geometry_name not in frame.columns:
        raise InputError(f"{name} has no active geometry column. Select one with set_geometry.")
    index = frame.index
    has_ids = index.dtype.kind in "iu" and index.is_unique
    columns = {level: index.get_level_values(level) for level in index.names if level is not None}
    columns |= {key: column for key, column in frame.items() if column.dtype.name != "geometry"}
    return Layer(
        name,
        title,
        CRS.from_user_input(frame.crs.to_string()).to_wkt() if frame.crs else None,
        index.to_numpy(np.int64) if has_ids else np.arange(len(frame)),
        shapely.force_2d(frame.geometry.to_numpy()),
        {str(key): _convert_column(column) for key, column in columns.items()},
    )


def _convert_column(column: pd.Series | pd.Index) -> np.ndarray:
    """Return numbers with NaN for null, dates, or else strings with None for null."""
    import pandas as pd

    series = pd.Series(column.to_numpy(object)).convert_dtypes()
    is_too_large = series.dtype.kind in "iu" and series.hasnans and series.abs().max() > 2**53
    if series.dtype.kind in "biuf" and not is_too_large:  # float64 would round such integers
        if series.hasnans:
            return series.to_numpy(np.float64, na_value=np.nan)
        return series.to_numpy(series.dtype.numpy_dtype)
    if series.dtype.kind == "M":
        return series.to_numpy("datetime64[ms]")
    return np.where(series.isna(), np.array(None), np.array(list(map(str, series)), object))
