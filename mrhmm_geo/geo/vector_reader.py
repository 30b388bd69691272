"""Reading and selecting the layers of a vector file, or of the vector files in an archive.

Files are read with pyogrio (GDAL). Where GDAL silently drops data, as for a truncated Shapefile,
this module detects the loss and raises `InputError`.
"""

from __future__ import annotations

import json
import logging
import os
import re
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from rasterio.crs import CRS

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.csv_points import read_csv
from mrhmm_geo.geo.vector_layer import Layer, is_outside_degree_range
from mrhmm_geo.geo.vector_objects import read_geoparquet
from mrhmm_geo.legend import make_name_key
from mrhmm_geo.objects import MemoryPath
from mrhmm_geo.storage import filesystem
from mrhmm_geo.storage.gdal import configure_pyogrio
from mrhmm_geo.storage.listing import (
    ARCHIVE_SUFFIXES,
    JSON_SUFFIXES,
    KML_SUFFIXES,
    PARQUET_SUFFIXES,
    TABLE_SUFFIXES,
    has_suffix,
    select_vectors,
)
from mrhmm_geo.storage.paths import is_remote, redact_urls, to_gdal_path

log = logging.getLogger(__name__)

_SIDECAR_SUFFIXES = {
    ".shp": (".shx", ".dbf", ".prj", ".cpg"),
    ".tab": (".dat", ".map", ".id"),
    ".mif": (".mid",),
    ".csv": (".prj",),
    # Edits stay in SQLite's write-ahead log while a GIS has the file open.
    ".gpkg": (".gpkg-wal",),
    ".sqlite": (".sqlite-wal",),
}
"""The sidecar files that store part of a dataset's content, by the suffix of its main file."""


class LayerEntry(NamedTuple):
    """A reference to a layer that has not been read yet."""

    source: str
    """GDAL's name for the dataset that contains the layer."""
    file: str
    """The name of that dataset in messages, without credentials."""
    layer: str
    """The name of the layer."""


@dataclass(frozen=True)
class VectorFile:
    """A vector file, or an archive of vector files, with the list of its layers."""

    path: str
    entries: list[LayerEntry]
    """The layers that have geometries."""

    @classmethod
    def open(cls, path: str) -> VectorFile:
        """List the layers at `path`. Raise `InputError` if none has geometries."""
        if isinstance(path, MemoryPath):
            return cls(path, [LayerEntry(path, path, path.content.title)])
        if Path(path).is_file() and not Path(path).stat().st_size:
            raise InputError(f"{path} is empty. Save or copy it again.")
        entries = []
        for source, file in _list_datasets(path):
            if has_suffix(file, *TABLE_SUFFIXES) or has_suffix(path, *PARQUET_SUFFIXES):
                entries.append(LayerEntry(source, file, PurePosixPath(file).stem))
                continue
            with handle_read_errors(path, file):
                layers = pyogrio.list_layers(source)
            entries += [LayerEntry(source, file, name) for name, geometry in layers if geometry]
        if not entries:
            raise InputError(
                f"{redact_urls(path)} holds no layer of features. Draw some, and save it."
            )
        return cls(path, entries)

    @property
    def name(self) -> str:
        """The path without credentials, for messages."""
        return redact_urls(self.path)

    @property
    def paths(self) -> list[str]:
        """The path of the file and, for a local file, those of its non-empty sidecars."""
        if isinstance(self.path, MemoryPath):
            return []
        if is_remote(self.path):
            return [self.path]
        file = Path(self.path)
        sidecars = (
            file.with_suffix(variant)
            for suffix in _SIDECAR_SUFFIXES.get(file.suffix.lower(), ())
            for variant in (suffix, suffix.upper())
        )
        return [
            self.path,
            *(str(path) for path in sidecars if path.exists() and path.stat().st_size),
        ]

    def read(self, entry: LayerEntry) -> Layer:
        """Read all features of one of `entries`."""
        if isinstance(self.path, MemoryPath):
            return self.path.content
        if has_suffix(self.path, *PARQUET_SUFFIXES):
            return read_geoparquet(self.path, entry.layer)
        name = entry.file
        title = PurePosixPath(entry.file).stem
        if sum(other.source == entry.source for other in self.entries) > 1:
            name = f"{name} ({entry.layer})"
            # GDAL appends " (#2)" and so on to KML folders that share a name.
            title = re.sub(r" \(#\d+\)$", "", entry.layer)
        with handle_read_errors(self.path, entry.file):
            if has_suffix(entry.file, *TABLE_SUFFIXES):
                return read_csv(entry.source, name, title)
            layer = _read_features(entry, name, title)
        if has_suffix(self.path, *JSON_SUFFIXES) and not is_remote(self.path):
            _check_geojson_feature_count(self.path, len(layer.ids))
        if has_suffix(self.path, ".shp") and shapely.is_missing(layer.geometries).any():
            _check_shapefile_size(self.path)
        return layer

    def find_entries(self, layer: str | None) -> list[LayerEntry]:
        """Return the entries that the `layer` option names, in file order; all if it is unset."""
        if not layer:
            return self.entries
        names = select_names([entry.layer for entry in self.entries], layer)
        return [entry for entry in self.entries if entry.layer in names]

    def build_layer_error(self, problem: str) -> InputError:
        """Return an error that states `problem` and lists the values that `layer` accepts."""
        names = ", ".join(entry.layer for entry in self.entries)
        return InputError(f"{self.name} {problem}. Pass `layer` with one of: {names}.")


def select_names(names: list[str], requested: str | None) -> list[str]:
    """Return the layer or field `names` that an option's value selects, in the requested order.

    An exact match selects that name alone. Otherwise `requested` is one name or a comma-separated
    list, and case and extra whitespace are ignored.
    """
    if requested is None or requested in names:
        return [requested] if requested else []
    keys = dict.fromkeys(map(make_name_key, [requested, *requested.split(",")]))
    return [name for key in keys for name in names if make_name_key(name) == key]


def read_layer(
    path: str, layer: str | None = None, *, has_layer_option: bool = False
) -> tuple[Layer, list[str]]:
    """Read the layer named `layer`, or else the only layer. Return it and the file's paths.

    `has_layer_option` says whether the user can choose a layer, which the error then suggests.
    """
    file = VectorFile.open(path)
    entries = file.find_entries(layer)
    if len(entries) == 1:
        return file.read(entries[0]), file.paths
    problem = f"has the layers {', '.join(entry.layer for entry in file.entries)}"
    if has_layer_option:
        raise file.build_layer_error(problem if entries else f"has no layer {layer!r}")
    raise InputError(f"{file.name} {problem}; expected one. Save that layer as a separate file.")


def _list_datasets(path: str) -> list[tuple[str, str]]:
    """Return GDAL's name and the display name of the file, or of each dataset in an archive."""
    if not has_suffix(path, *ARCHIVE_SUFFIXES) or path.startswith("/vsi"):
        # pyogrio splits a path at "!" or ";" as it does a URI, unless it starts with /vsi.
        source = to_gdal_path(path)
        if re.search("[!;]", source) and not source.startswith("/vsi"):
            source = source if has_suffix(path, *TABLE_SUFFIXES) else f"/vsisubfile/0,{source}"
        return [(source, redact_urls(path))]
    archive_type = "zip" if has_suffix(path, ".zip") else "tar"
    root = f"/vsi{archive_type}/{{{to_gdal_path(path)}}}/"
    members = _list_archive_members(path, archive_type)
    # A file geodatabase is a directory, for which an archive need not have an entry.
    members = [re.sub(r"(?i)(?<=\.gdb)/.*", "", member) for member in members]
    visible = {member for member in members if not re.search(r"(^|/)(\.\w|__MACOSX)", member)}
    datasets = [
        name for name in select_vectors(list(visible)) if not has_suffix(name, *ARCHIVE_SUFFIXES)
    ]
    if not datasets:
        raise InputError(
            f"{redact_urls(path)} holds no vector file. Unpack it, and name its files."
        )
    return [(root + member, f"{redact_urls(path)}/{member}") for member in datasets]


def _list_archive_members(path: str, archive_type: str) -> list[str]:
    """List an archive without GDAL, which treats an archive of one file as that file."""
    try:
        with filesystem.open_bytes(path) as file:
            if archive_type == "zip":
                return zipfile.ZipFile(file).namelist()
            with tarfile.open(fileobj=file) as archive:
                return [name.removeprefix("./") for name in archive.getnames()]
    except Exception as error:  # error types differ between archive and storage libraries
        raise InputError(
            f"{redact_urls(path)} cannot be read as a {archive_type} archive: "
            f"{redact_urls(error).rstrip('.')}. Check the path, or pack the files again."
        ) from None


@contextmanager
def handle_read_errors(path: str, file: str) -> Iterator[None]:
    """Configure GDAL for `path`, and convert its errors to an `InputError` that names `file`."""
    try:
        with configure_pyogrio(path):
            yield
    except (DataSourceError, DataLayerError) as error:
        if has_suffix(file, ".json") and "not recognized" in str(error):
            raise InputError(
                f"{file} is not GeoJSON. COCO, LabelMe and other annotation formats in pixel "
                "coordinates are not supported. Export the annotations as a mask for each image "
                "(PNG or GeoTIFF, with the image's georeferencing), or convert them to GeoJSON."
            ) from None
        raise InputError(
            f"{file} cannot be read as a vector file: {redact_urls(error).rstrip('.')}. "
            "Check the path, or save the layer again."
        ) from None
    except UnicodeDecodeError as error:
        hint = "Save it again as UTF-8 (in a spreadsheet: CSV UTF-8)."
        if has_suffix(file, ".shp"):
            cpg_name = PurePosixPath(file).with_suffix(".cpg").name
            hint = f"Write its true encoding, such as ISO-8859-1 or 1252, into {cpg_name}."
        raise InputError(
            f"{file} holds text that is not {error.encoding.upper()}: {error.object[:40]!r}. "
            + hint
        ) from None


def _read_features(entry: LayerEntry, name: str, title: str) -> Layer:
    metadata, ids, wkb, columns = pyogrio.raw.read(
        entry.source, layer=entry.layer, force_2d=True, return_fids=True
    )
    # A GeoPackage without a CRS declares a placeholder CRS named "Undefined".
    has_crs = metadata["crs"] and '["undefined' not in metadata["crs"][:30].lower()
    crs = CRS.from_user_input(metadata["crs"]).to_wkt() if has_crs else None
    geometries = shapely.from_wkb(wkb, on_invalid="fix")
    fields = dict(zip(metadata["fields"], columns, strict=True))
    layer = Layer(name, title, crs, ids, geometries, fields, has_suffix(entry.file, *KML_SUFFIXES))
    # GDAL reports EPSG:4326 for any GeoJSON that declares no CRS, whatever its coordinates.
    if metadata["crs"] == "EPSG:4326" and is_outside_degree_range(geometries):
        log.warning("%s cannot be in degrees; it is taken to have no CRS.", name)
        return replace(layer, crs=None)
    return layer


def _check_shapefile_size(path: str) -> None:
    """Raise an error if a `.shp` is smaller than its header states.

    GDAL reads the records beyond the end of the file as features without a geometry.
    """
    with filesystem.open_bytes(path) as file:
        # Bytes 24 to 27 hold the file's length in 16-bit words.
        expected_size = 2 * int.from_bytes(file.read(28)[24:], "big")
        actual_size = file.seek(0, os.SEEK_END)
    if actual_size < expected_size:
        raise InputError(
            f"{redact_urls(path)} is truncated: it has {actual_size:,} of {expected_size:,} bytes. "
            "Copy it again."
        )


def _check_geojson_feature_count(path: str, read_count: int) -> None:
    """Raise an error if the file lists more than `read_count` features.

    GDAL silently skips a feature whose "type" is missing or misspelt.
    """
    try:
        listed_count = len(json.loads(Path(path).read_bytes(), strict=False)["features"])
    except (ValueError, LookupError, TypeError):  # not a plain FeatureCollection
        return
    if listed_count > read_count:
        raise InputError(
            f"{path} lists {listed_count} features, of which only {read_count} can be read. "
            'Give each one "type": "Feature".'
        )
