"""The metadata of a map: its record, its sidecar and its checksums.

The *record* is a JSON object in the TIFF's ImageDescription tag, with the legend and the provenance
of the map. The *sidecar* is GDAL's `.aux.xml` file, which holds the class names for a GIS. The
*trailer* is a CRC-32C in the last bytes of the TIFF, by which edits are detected.

The sidecar holds a checksum too, but a GIS may rewrite or delete that file, and a killed run may
leave it empty. The trailer is written atomically with the pixels.
"""

import io
import json
import os
import re
import struct
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

import google_crc32c
import numpy as np
import tifffile

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.legend import Legend
from mrhmm_geo.maps import zarr_map
from mrhmm_geo.options import Overwrite
from mrhmm_geo.storage import filesystem
from mrhmm_geo.storage.paths import is_remote, redact_urls, resolve_path
from mrhmm_geo.storage.provenance import read_signature

FORMAT_VERSION = 1
SIDECAR_SUFFIX = ".aux.xml"
EMPTY_SIDECAR = b"<PAMDataset/>"
TRAILER_BYTES = 8

MAP_KIND = "map"
CONFIDENCE_KIND = "confidence raster"
LAYER_KINDS = MAP_KIND, CONFIDENCE_KIND
"""The record's "kind" for each layer that `classify` writes."""

OVERRIDDEN_CONFIDENCE = 101
"""The value of a confidence raster where an override, not the model, gave the class."""

CLASS_RASTER_KIND = "class raster"
"""The "kind" of a map from `write_map`. It may hold edits, so `classify` must not replace it."""

TRAILER_KEY = "has_checksum_trailer"
"""The key of a map's record that is true if its file was written with a trailer."""

RECORD_KEYS = (
    "format",
    "kind",
    # The provenance digest and its inputs.
    "making",
    "settings",
    # From `classify`: the summary, the source files and the model's classes.
    "pixels",
    "decided",
    "unusual",
    "alarms",
    "corrections",
    "overridden",
    "previous_map",
    "changed_share",
    "files",
    "other_files",
    "imagery_sample",
    "codes_made_up",
    "model_classes",
    "confidence",
    # From `compare`: the classes of both maps and the from-to table.
    "classes",
    "table",
    TRAILER_KEY,
    "mask_reach",
    "legend",
)
"""The schema of a record: all keys that it may have, in stored order. See `docs/formats.md`."""

_NAMESPACE = "mrhmm_geo"
_INVALID_XML_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_READ_BYTES = 1 << 22
_CRC32C_GENERATOR = 0x82F63B78
_POLYNOMIAL_ONE = 1 << 31

_ATTRIBUTE_TABLE_FIELDS = (
    ("Value", 0, 5),
    ("Class", 2, 2),
    ("Red", 0, 6),
    ("Green", 0, 7),
    ("Blue", 0, 8),
)
"""The name, GDALRATFieldType and GDALRATFieldUsage of each raster attribute table column."""


class _FileChecksum(NamedTuple):
    crc32c: str
    """The CRC-32C of the whole file in hexadecimal, as the sidecar stores it."""
    has_valid_trailer: bool


def serialize_record(record: Mapping[str, Any], legend: Legend | None) -> str:
    """Serialize `record` and `legend` for the ImageDescription tag."""
    return json.dumps({_NAMESPACE: build_stored_record(record, legend)})


def build_stored_record(record: Mapping[str, Any], legend: Legend | None) -> dict[str, Any]:
    """Return `record` with the format version and `legend`, in the order of `RECORD_KEYS`."""
    if unknown_keys := record.keys() - set(RECORD_KEYS):
        raise ValueError(f"`record` has the keys {sorted(unknown_keys)}; expected {RECORD_KEYS}.")
    values = {"format": FORMAT_VERSION, **record, "legend": None}
    if legend:
        values["legend"] = {"codes": legend.codes, "names": legend.names, "colours": legend.colours}
    return {key: values[key] for key in RECORD_KEYS if key in values}


def is_zarr_map(path: str) -> bool:
    """Return whether the map at `path` is a Zarr group. Release 0.2.0 wrote a TIFF to any name."""
    return filesystem.is_zarr_path(path) and not Path(path).is_file()


def read_record(path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Return the record of a map or a confidence raster.

    The result is None if the file is missing, truncated or not written by this package.
    """
    if is_zarr_map(resolved_path := resolve_path(path)):
        return zarr_map.read_record(resolved_path)
    try:
        with filesystem.open_bytes(resolved_path) as file, tifffile.TiffFile(file) as tiff:
            page = tiff.pages.first
            if np.add(page.dataoffsets, page.databytecounts).max() > tiff.filehandle.size:
                return None
            return dict(json.loads(page.description)[_NAMESPACE])
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None
    except (ValueError, LookupError, TypeError, struct.error):  # No TIFF, or no record in it.
        return None


def find_confidence_raster(map_path: str) -> str | None:
    """Return the confidence raster that was written with the map at `map_path`.

    The result is None if there was none, or if it has been moved, deleted or made again since.
    """
    record = read_record(map_path) or {}
    if not (stored_path := record.get("confidence")):
        return None
    directory, separator, _ = map_path.rpartition("/" if is_remote(map_path) else os.sep)
    path = resolve_path(
        stored_path if is_remote(stored_path) else directory + separator + stored_path
    )
    other = read_record(path) or {}
    is_same_run = other.get("kind") == CONFIDENCE_KIND and other.get("making") == record["making"]
    return path if is_same_run else None


def format_confidence_path(map_path: str, confidence_path: str) -> str | None:
    """Return how a map's record names its confidence raster: relative to the map, if possible."""
    if is_remote(map_path):
        directory = map_path.rpartition("/")[0] + "/"
        is_url = is_remote(confidence_path)
        return redact_urls(confidence_path.removeprefix(directory)) if is_url else None
    if is_remote(confidence_path):
        return redact_urls(confidence_path)
    try:
        return Path(os.path.relpath(confidence_path, Path(map_path).parent)).as_posix()
    except ValueError:  # another drive on Windows
        return None


def read_legend(path: str | os.PathLike[str]) -> Legend | None:
    """Read the classes of a map that this package wrote.

    Parameters
    ----------
    path : str or path-like
        The path or URL of the map.

    Returns
    -------
    Legend or None
        The `codes`, `names` and RGB `colours` of the classes. None if the file is missing or
        truncated, is a confidence raster, or was written by another program.

    Raises
    ------
    OSError
        If the file exists but cannot be read.

    Examples
    --------
    ::

        legend = read_legend("map.tif")
        names_by_code = dict(zip(legend.codes, legend.names))
    """
    record = read_record(path) or {}
    if not (stored := record.get("legend")):
        return None
    colours = tuple((red, green, blue) for red, green, blue in stored["colours"])
    return Legend(tuple(stored["codes"]), tuple(stored["names"]), colours)


def is_intact(path: str) -> bool:
    """Return False if a local map fails the checksum in its sidecar. S3 verifies its objects."""
    if is_remote(path) or path.startswith("/vsi"):
        return True
    if not (expected := _read_sidecar_checksum(path)):
        return True
    return expected == filesystem.compute_file_checksum(path) or read_record(path) is None


def build_sidecar(grid: Georeference, legend: Legend | None, checksum: str = "") -> bytes:
    """Return the `.aux.xml` content: the checksum, and what a GeoTIFF cannot hold.

    That is the class names, and a CRS that has no encoding as GeoTIFF keys.
    """
    root = ElementTree.Element("PAMDataset")
    domain = ElementTree.SubElement(root, "Metadata", domain=_NAMESPACE)
    ElementTree.SubElement(domain, "MDI", key="crc32c").text = checksum
    if grid.crs and not grid.gcps:
        ElementTree.SubElement(root, "SRS").text = grid.crs
    if legend:
        band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
        categories = ElementTree.SubElement(band, "CategoryNames")
        names = dict(zip(legend.codes, legend.names, strict=True))
        for code in range(max(names) + 1):
            ElementTree.SubElement(categories, "Category").text = names.get(code, "")
        band.append(_build_attribute_table(legend))
    return serialize_xml(root)


def serialize_xml(root: ElementTree.Element) -> bytes:
    """Return `root` in UTF-8, with U+FFFD for each character that XML cannot hold."""
    text = ElementTree.tostring(root, encoding="unicode")
    return _INVALID_XML_CHARACTER.sub("\ufffd", text).encode()


def _build_attribute_table(legend: Legend) -> ElementTree.Element:
    table = ElementTree.Element("GDALRasterAttributeTable", tableType="thematic")
    for index, field in enumerate(_ATTRIBUTE_TABLE_FIELDS):
        definition = ElementTree.SubElement(table, "FieldDefn", index=str(index))
        for tag, value in zip(("Name", "Type", "Usage"), field, strict=True):
            ElementTree.SubElement(definition, tag).text = str(value)
    classes = sorted(zip(legend.codes, legend.names, legend.colours, strict=True))
    for index, (code, name, colour) in enumerate(classes):
        row = ElementTree.SubElement(table, "Row", index=str(index))
        for value in (code, name, *colour):
            ElementTree.SubElement(row, "F").text = str(value)
    return table


def _read_sidecar_checksum(path: str) -> str | None:
    """Return the checksum that the map at `path` had when it was written, from its sidecar."""
    try:
        with filesystem.open_bytes(path + SIDECAR_SUFFIX) as file:
            sidecar_tree = ElementTree.parse(file)
        return sidecar_tree.findtext(f"Metadata[@domain='{_NAMESPACE}']/MDI[@key='crc32c']")
    except (FileNotFoundError, ElementTree.ParseError, LookupError):
        return None


def format_checksum(crc32c: int) -> str:
    """Return a CRC-32C in hexadecimal, as the trailer and the sidecar store it."""
    return f"{crc32c:08x}"


def combine_checksums(first: int, second: int, second_size: int) -> int:
    """Return the CRC-32C of two concatenated byte strings, from the CRC-32C of each."""
    return _multiply_polynomials(first, _compute_shift_polynomial(second_size)) ^ second


@lru_cache(maxsize=8)
def _compute_shift_polynomial(byte_count: int) -> int:
    """Return x ** (8 * `byte_count`) modulo the generator, by repeated squaring."""
    power, square = _POLYNOMIAL_ONE, _POLYNOMIAL_ONE >> 8
    for bit in range(byte_count.bit_length()):
        if byte_count >> bit & 1:
            power = _multiply_polynomials(power, square)
        square = _multiply_polynomials(square, square)
    return power


def _multiply_polynomials(left: int, right: int) -> int:
    """Multiply two bit-reversed polynomials over GF(2), modulo the generator of CRC-32C."""
    product = 0
    for degree in range(32):
        if left & (_POLYNOMIAL_ONE >> degree):
            product ^= right
        right = (right >> 1) ^ (_CRC32C_GENERATOR if right & 1 else 0)
    return product


def verify_map(path: str, record: Mapping[str, Any], overwrite: Overwrite) -> bool:
    """Return whether the map at `path` is unmodified and its sidecar holds its checksum.

    Raise InputError for a modified map unless `overwrite` is True. A map of release 0.2.0 has no
    trailer, so only its sidecar can verify it. One of release 0.1.0 has no checksum at all.
    """
    if is_zarr_map(path):
        return zarr_map.verify_map(path, record, overwrite)
    if filesystem.is_zarr_path(path) or "format" not in record:
        return False
    checksum = (
        _hash_remote_file(path, read_signature(path)) if is_remote(path) else _hash_file(path)
    )
    sidecar_checksum = _read_sidecar_checksum(path)
    matches_sidecar = sidecar_checksum == checksum.crc32c
    has_trailer = record.get(TRAILER_KEY)
    if checksum.has_valid_trailer if has_trailer else matches_sidecar:
        return matches_sidecar
    if overwrite is True:
        return False
    reason = "was edited or damaged after it was written"
    if not has_trailer and sidecar_checksum is None:
        reason = (
            f"may have been edited: its checksum is missing from {Path(path).name}{SIDECAR_SUFFIX}"
        )
    raise InputError(f"{path} {reason}. Move it to keep it, or pass `overwrite=True`.")


@lru_cache(maxsize=8)
def _hash_remote_file(url: str, file_signature: str) -> _FileChecksum:
    """Download and hash the object at `url`, once for each `file_signature`."""
    return _hash_file(url)


def _hash_file(path: str) -> _FileChecksum:
    with filesystem.open_bytes(path) as file:
        file_size = file.seek(0, io.SEEK_END)
        file.seek(0)
        checksum = _hash_bytes(file, file_size - TRAILER_BYTES)
        trailer = file.read(TRAILER_BYTES)
    has_valid_trailer = trailer == checksum.digest().hex().encode()
    checksum.update(trailer)
    return _FileChecksum(checksum.digest().hex(), has_valid_trailer)


def _hash_bytes(file: IO[bytes], byte_count: int) -> google_crc32c.Checksum:
    """Return the running checksum of the next `byte_count` bytes of `file`."""
    checksum = google_crc32c.Checksum()
    for offset in range(0, byte_count, _READ_BYTES):
        checksum.update(file.read(min(_READ_BYTES, byte_count - offset)))
    return checksum
