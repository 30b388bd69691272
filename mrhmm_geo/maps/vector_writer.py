"""Atomic writing of GeoPackage and FlatGeobuf outputs, and detection of later edits to them.

Each layer's metadata holds a *record*, a JSON object with the file's "format" version, its "kind"
and its provenance, and a checksum of the features in the file.
"""

import json
import re
import shutil
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import pyogrio.raw

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.alignment import has_geotransform
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.geo.vector_reader import VectorFile, handle_read_errors
from mrhmm_geo.maps import style_files
from mrhmm_geo.storage import filesystem
from mrhmm_geo.storage.paths import is_remote

_FORMAT_VERSION = 1
_RECORD_KEY = "mrhmm_geo"
_GEOPACKAGE_OPTIONS = {"VERSION": "1.2"}
"""Older versions of GDAL warn about any later GeoPackage."""
_CHECKSUM_KEY = "mrhmm_geo_checksum"
_CHECKSUM_PLACEHOLDER = "mrhmm_geo_checksum_placeholder"
_READ_BATCH_SIZE = 20_000
_ARROW_BATCH_SIZE = 4096
UNDEFINED_CRS = 'LOCAL_CS["Undefined SRS"]'
"""GDAL's name for a missing CRS. pyogrio warns if it is passed None instead."""
_RESERVED_LAYER_NAME = re.compile(
    r"\W|gpkg|sqlite_|rtree_|st_|(layer_styles|ogr_empty_table|spatial_ref_sys|geometry_columns)$",
    re.IGNORECASE,
)
"""Matches the names that GDAL, SQLite or QGIS reject or treat as their own tables."""


class Features(NamedTuple):
    """A batch of features in columnar form."""

    wkb: np.ndarray
    """Each feature's geometry as well-known binary."""
    fields: dict[str, np.ndarray]


def get_feature_crs(grid: Georeference, name: str) -> str | None:
    """Return the CRS of the coordinates that `grid.transform` gives, or None if it has none.

    Raise InputError, which mentions `name`, if the grid has GCPs or RPCs but no geotransform.
    """
    if not has_geotransform(grid) and (grid.gcps or grid.rpcs):
        raise InputError(
            f"{name} is georeferenced by GCPs or RPCs only, so its pixels have no coordinates to "
            "write. Warp it first, as with gdalwarp -r near."
        )
    return grid.crs if has_geotransform(grid) else None


def write_features(
    path: str,
    batches: Iterable[Features],
    geometry_type: str,
    crs: str | None,
    record: dict[str, Any],
    style: Element | None = None,
) -> int:
    """Write one layer to a GeoPackage or a FlatGeobuf, and return its number of features.

    `batches` must yield at least one batch, which may be empty. The QGIS `style` is stored in a
    GeoPackage, with those that the user saved in the previous file, or next to a FlatGeobuf.
    """
    name = Path(path).stem
    if _RESERVED_LAYER_NAME.match(name):
        name = f"layer_{name}"
    layer_options = {"layer": name, "geometry_type": geometry_type, "crs": crs or UNDEFINED_CRS}
    metadata = _build_layer_metadata(record)
    is_geopackage = path.lower().endswith(".gpkg")
    create_options = {
        **_GEOPACKAGE_OPTIONS,
        "SPATIAL_INDEX": is_geopackage,
        "layer_metadata": metadata,
    }
    with create_scratch_directory(path) as directory:
        # Appending to a FlatGeobuf rewrites all of it, so batches always go to a GeoPackage first.
        geopackage = directory / "features.gpkg"
        feature_count = 0
        for wkb, fields in batches:
            feature_count += len(wkb)
            pyogrio.raw.write(
                geopackage,
                wkb,
                list(fields.values()),
                list(fields),
                promote_to_multi=geometry_type.startswith("Multi"),
                **layer_options,
                **({"append": True} if geopackage.exists() else create_options),
            )
            del wkb, fields  # Frees this batch before the next one is computed.
        metadata[_CHECKSUM_KEY] = _store_checksum(geopackage, [name])
        if not is_geopackage:
            finished_file = _convert_to_flatgeobuf(geopackage, layer_options, metadata)
        else:
            finished_file = geopackage
            if style is not None:
                user_styles = _read_user_styles(path, name, directory)
                _write_styles(geopackage, style_files.build_style_table({name: style}, user_styles))
        with (
            style_files.replace_style_file(path, None if is_geopackage else style, directory),
            filesystem.write_atomically(path, directory) as temporary,
        ):
            finished_file.replace(temporary)
    return feature_count


def write_layers(
    path: str,
    layers: dict[str, tuple[str, Features]],
    styles: dict[str, np.ndarray],
    crs: str | None,
    record: dict[str, Any],
) -> None:
    """Write a GeoPackage with several layers and their QGIS styles.

    `layers` maps each name to a geometry type and features. `styles` holds the columns of QGIS's
    `layer_styles` table.
    """
    with (
        create_scratch_directory(path) as directory,
        filesystem.write_atomically(path, directory) as temporary,
    ):
        geopackage = directory / "features.gpkg"
        for name, (geometry_type, (wkb, fields)) in layers.items():
            pyogrio.raw.write(
                geopackage,
                wkb,
                list(fields.values()),
                list(fields),
                layer=name,
                geometry_type=geometry_type,
                crs=crs or UNDEFINED_CRS,
                promote_to_multi=geometry_type.startswith("Multi"),
                layer_metadata=_build_layer_metadata(record),
                dataset_options=_GEOPACKAGE_OPTIONS,
            )
        _write_styles(geopackage, styles)
        _store_checksum(geopackage, layers)
        geopackage.replace(temporary)


def _write_styles(geopackage: Path, columns: dict[str, np.ndarray]) -> None:
    layer = style_files.STYLE_TABLE
    pyogrio.raw.write(geopackage, None, list(columns.values()), list(columns), layer=layer)


def _read_user_styles(path: str, layer: str, directory: Path) -> list[dict[str, Any]]:
    """Return the user's styles of `layer` in the GeoPackage at `path`, which may be a URL."""
    if not filesystem.exists(path):
        return []
    local_path = Path(path)
    if is_remote(path):
        local_path = directory / "previous.gpkg"
        with filesystem.open_bytes(path) as source, local_path.open("wb") as target:
            shutil.copyfileobj(source, target)
    return style_files.read_user_styles(local_path, layer)


def _build_layer_metadata(record: dict[str, Any]) -> dict[str, str]:
    return {
        _RECORD_KEY: json.dumps({"format": _FORMAT_VERSION, **record}),
        _CHECKSUM_KEY: _CHECKSUM_PLACEHOLDER,
    }


def _convert_to_flatgeobuf(
    geopackage: Path, layer_options: dict[str, str], metadata: dict[str, str]
) -> Path:
    """Stream the only layer of `geopackage` to a sibling FlatGeobuf, and return its path."""
    flatgeobuf = geopackage.with_suffix(".fgb")
    with pyogrio.raw.open_arrow(geopackage, batch_size=_ARROW_BATCH_SIZE) as (meta, stream):
        pyogrio.raw.write_arrow(
            stream,
            flatgeobuf,
            geometry_name=meta["geometry_name"],
            layer_metadata=metadata,
            **layer_options,
        )
    return flatgeobuf


def _compute_checksum(source: str | Path, layer: str) -> int:
    """Sum the CRC-32 of every feature's geometry and attributes.

    The sum ignores feature order, which FlatGeobuf's index changes. Unlike a checksum of the file,
    it also ignores the bytes that a GIS rewrites when it opens a GeoPackage or saves a style.
    """
    checksum = 0
    for offset in count(0, _READ_BATCH_SIZE):
        meta, _, geometries, columns = pyogrio.raw.read(
            source, layer=layer, skip_features=offset, max_features=_READ_BATCH_SIZE
        )
        rows = zip(geometries, *(column.tolist() for column in columns), strict=True)
        names_crc = zlib.crc32(ascii(meta["fields"].tolist()).encode())
        for wkb, *values in rows:
            checksum += zlib.crc32(ascii(values).encode(), zlib.crc32(wkb or b"", names_crc))
        if len(geometries) < _READ_BATCH_SIZE:
            break
    return checksum


def _store_checksum(geopackage: Path, layers: Iterable[str]) -> str:
    """Replace the placeholder in the layers' metadata with their joint checksum, and return it."""
    checksum = str(sum(_compute_checksum(geopackage, layer) for layer in layers))
    with closing(sqlite3.connect(geopackage)) as database, database:
        statement = "UPDATE gpkg_metadata SET metadata = replace(metadata, ?, ?)"
        database.execute(statement, (_CHECKSUM_PLACEHOLDER, checksum))
    return checksum


@contextmanager
def create_scratch_directory(path: str) -> Iterator[Path]:
    """Lock the output `path`, and yield an empty directory in which to build it.

    A temporary file is not sufficient: GDAL needs the real suffix, and SQLite writes a journal next
    to the file. The temporary files of a killed run are removed first.
    """
    lock = filesystem.get_sibling_path(path, ".lock")
    # pyogrio would take "!" for the separator between an archive and its member.
    directory = lock.with_name(f".{lock.stem}.partial".replace("!", "%21"))
    with filesystem.lock_output(lock, path):
        filesystem.remove_partial_files(path, directory)
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        try:
            yield directory
        finally:
            shutil.rmtree(directory)


def read_record(path: str, layer_count: int = 1) -> dict[str, Any] | None:
    """Return the record of a file with `layers` layers, plus the first one's count of "features".

    The result is None if the file is missing or not from this package. That includes a file to
    which the user added a layer of features, but not one with an added table of styles.
    """
    if not filesystem.exists(path):
        return None
    try:
        file = VectorFile.open(path)
        if len(file.entries) != layer_count:
            return None
        entry = file.entries[0]
        with handle_read_errors(path, file.name):
            info = pyogrio.read_info(entry.source, layer=entry.layer)
        return json.loads(info["layer_metadata"][_RECORD_KEY]) | {"features": info["features"]}
    except (LookupError, TypeError, ValueError):
        return None


def read_unmodified_record(path: str, layer_count: int = 1) -> dict[str, Any] | None:
    """Return the result of `read_record`, or None if the features were edited or are damaged.

    A file of release 0.2.0 has no checksum, and counts as unmodified.
    """
    if (record := read_record(path, layer_count)) is None:
        return None
    try:
        file = VectorFile.open(path)
        with handle_read_errors(path, file.name):
            info = pyogrio.read_info(file.entries[0].source, layer=file.entries[0].layer)
            if (expected := info["layer_metadata"].get(_CHECKSUM_KEY)) is None:
                return record
            actual = sum(_compute_checksum(entry.source, entry.layer) for entry in file.entries)
    except ValueError:
        return None
    return record if str(actual) == expected else None
