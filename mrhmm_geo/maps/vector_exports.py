"""Writing polygons as GeoParquet or as a Shapefile.

A Shapefile has no metadata, so for both formats a hidden sidecar holds the record and a checksum of
each file. A Shapefile has several files, of which the `.shp` is removed first and written last.
"""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import pyogrio.raw
import pyproj

from mrhmm_geo.maps.style_files import replace_style_file
from mrhmm_geo.maps.vector_writer import UNDEFINED_CRS, Features, create_scratch_directory
from mrhmm_geo.objects import import_extra
from mrhmm_geo.storage import filesystem
from mrhmm_geo.storage.listing import has_suffix

SUFFIXES = ".parquet", ".shp"

SHAPEFILE_FIELDS = {"square_metres": "square_m"}
"""The short names of the fields that exceed a Shapefile's ten characters."""

_FORMAT_VERSION = 1
_SHAPEFILE_SIDECAR_SUFFIXES = ".shx", ".dbf", ".prj", ".cpg", ".qix", ".sbn", ".sbx"


def write_polygons(
    path: str, batches: Iterable[Features], crs: str | None, record: dict[str, Any], style: Element
) -> int:
    """Write at least one batch of polygons and their QGIS `style`, and return their number."""
    is_shapefile = has_suffix(path, ".shp")
    stem, _, suffix = path.rpartition(".")
    with create_scratch_directory(path) as directory:
        main_file = directory / f"features.{suffix.lower()}"
        write = _write_shapefile if is_shapefile else _write_geoparquet
        feature_count = write(main_file, batches, crs)
        targets = {file: stem + file.suffix for file in directory.iterdir() if file != main_file}
        targets[main_file] = path
        checksums = {
            Path(target).name: filesystem.compute_file_checksum(file)
            for file, target in targets.items()
        }
        with replace_style_file(path, style, directory):
            if is_shapefile:
                filesystem.remove_files(
                    [path, *(stem + end for end in _SHAPEFILE_SIDECAR_SUFFIXES)]
                )
            for file, target in targets.items():
                with filesystem.write_atomically(target, directory) as partial_path:
                    shutil.move(file, partial_path)
        stored = {"format": _FORMAT_VERSION, **record, "features": feature_count}
        with filesystem.write_atomically(_get_record_path(path), directory) as partial_path:
            partial_path.write_text(json.dumps(stored | {"checksums": checksums}))
    return feature_count


def read_unmodified_record(path: str) -> dict[str, Any] | None:
    """Return the record of the file at `path`, or None if it has none or was edited."""
    directory = path.removesuffix(Path(path).name)
    try:
        record = json.loads(filesystem.read_files([_get_record_path(path)])[0])
        checksums = {
            name: filesystem.compute_file_checksum(directory + name) for name in record["checksums"]
        }
    except (FileNotFoundError, NotADirectoryError, LookupError, TypeError, ValueError):
        return None
    return record if checksums == record["checksums"] else None


def _write_shapefile(path: Path, batches: Iterable[Features], crs: str | None) -> int:
    feature_count = 0
    for wkb, fields in batches:
        pyogrio.raw.write(
            path,
            wkb,
            list(fields.values()),
            [SHAPEFILE_FIELDS.get(name, name) for name in fields],
            geometry_type="Polygon",
            crs=crs or UNDEFINED_CRS,
            append=path.exists(),
            layer_options={"2GB_LIMIT": "YES"},  # other programs cannot read a larger file
        )
        feature_count += len(wkb)
    return feature_count


def _write_geoparquet(path: Path, batches: Iterable[Features], crs: str | None) -> int:
    arrow = import_extra("pyarrow", "geopandas", "GeoParquet")
    parquet = import_extra("pyarrow.parquet", "geopandas", "GeoParquet")
    column = {
        "encoding": "WKB",
        "geometry_types": ["Polygon"],
        "crs": pyproj.CRS(crs).to_json_dict() if crs else None,
    }
    geo = {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": column}}
    feature_count = 0
    writer = None
    try:
        for wkb, fields in batches:
            columns = {
                name: arrow.array(values, arrow.string() if values.dtype.kind in "OU" else None)
                for name, values in fields.items()
            }
            columns["geometry"] = arrow.array(wkb, arrow.binary())
            table = arrow.table(columns, metadata={"geo": json.dumps(geo)})
            writer = writer or parquet.ParquetWriter(path, table.schema, compression="zstd")
            writer.write_table(table)
            feature_count += len(wkb)
    finally:
        if writer:
            writer.close()
    return feature_count


def _get_record_path(path: str) -> str:
    name = Path(path).name
    return f"{path.removesuffix(name)}.{name}.record"
