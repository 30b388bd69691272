"""Storage of QGIS styles: in a `.qml` sidecar, or in the table `layer_styles` of a GeoPackage.

A style of this package ends in a comment with its checksum and the suffix of the file that it
describes. Any other style, or one that fails its checksum, is the user's and is never replaced.
"""

import logging
import posixpath
import re
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote
from xml.etree.ElementTree import Element

import numpy as np

from mrhmm_geo.maps.metadata import serialize_xml
from mrhmm_geo.maps.sidecars import PendingSidecar, replace_sidecars
from mrhmm_geo.storage import multipart
from mrhmm_geo.storage.file_groups import list_file_groups
from mrhmm_geo.storage.filesystem import exists, read_files
from mrhmm_geo.storage.listing import RASTER_SUFFIXES, has_suffix
from mrhmm_geo.storage.paths import redact_urls

log = logging.getLogger(__name__)

STYLE_SUFFIX = ".qml"
STYLE_TABLE = "layer_styles"

_SIGNED_STYLE = re.compile(rb"(.*\n<!-- mrhmm-geo style 1 for \*(\S*)) (\w{8}) -->\n", re.DOTALL)
"""Matches the checksummed bytes, the suffix within them, and the CRC-32. 1 is the version."""

_TEXT_COLUMNS = (
    *("f_table_catalog", "f_table_schema", "f_table_name", "f_geometry_column"),
    *("styleName", "styleQML", "styleSLD", "description", "owner", "ui"),
)


def get_style_path(path: str) -> str:
    """Return the path at which QGIS looks for the style of the file at `path`."""
    return _split_suffix(path)[0] + STYLE_SUFFIX


def serialize_style(style: Element, suffix: str) -> bytes:
    """Return the QML document of a file with `suffix`, followed by its checksum."""
    quoted_suffix = quote(suffix).replace("-", "%2D")  # A comment must not contain "--".
    content = serialize_xml(style) + f"\n<!-- mrhmm-geo style 1 for *{quoted_suffix}".encode()
    return content + f" {zlib.crc32(content):08x} -->\n".encode()


@contextmanager
def prepare_style_file(
    path: str, style: Element, scratch_directory: Path
) -> Iterator[list[PendingSidecar]]:
    """Yield the pending `.qml` file of the file at `path`, or none if it must not be written."""
    style_path = get_style_path(path)
    suffix = _split_suffix(path)[1]
    content = serialize_style(style, suffix)
    if _read_style_file(path) == content or not can_write_style_file(path):
        yield []
        return
    with multipart.prepare_file(style_path, content, scratch_directory) as file:
        yield [PendingSidecar(file, serialize_style(Element("qgis"), suffix))]


@contextmanager
def replace_style_file(path: str, style: Element | None, scratch_directory: Path) -> Iterator[None]:
    """Publish `style`, if there is one, with the file at `path` that the `with` block replaces."""
    with ExitStack() as stack:
        if style is not None:
            multipart.discard_pending_files(get_style_path(path), scratch_directory)
            sidecars = stack.enter_context(prepare_style_file(path, style, scratch_directory))
            stack.enter_context(replace_sidecars(path, sidecars, scratch_directory))
        yield


def can_write_style_file(path: str) -> bool:
    """Return whether the `.qml` file of `path` is neither the user's nor another file's."""
    stem, suffix = _split_suffix(path)
    style_path = get_style_path(path)
    if style_path == path or has_user_style_file(path):
        return False
    described_suffix = _parse_described_suffix(_read_style_file(path) or b"")
    if described_suffix == suffix:
        return True
    other_paths = []
    if described_suffix is not None and exists(stem + described_suffix):
        other_paths.append(stem + described_suffix)
    # QGIS would also apply the style to imagery with the same stem, such as scene.jp2.
    other_paths += [
        sibling
        for sibling, _ in list_file_groups([path])[path].siblings or ()
        if has_suffix(sibling, *RASTER_SUFFIXES) and _split_suffix(sibling)[0] == stem
    ]
    if other_paths:
        message = "%s gets no QGIS style, which would also apply to %s. Choose another stem."
        log.warning(message, redact_urls(path), redact_urls(other_paths[0]))
    return not other_paths


def has_user_style_file(path: str) -> bool:
    """Return whether the file at `path` has a `.qml` file that the user wrote or edited."""
    content = _read_style_file(path)
    return content is not None and _parse_described_suffix(content) is None


def read_user_styles(geopackage: Path, layer: str) -> list[dict[str, Any]]:
    """Return the rows of the styles that the user saved for `layer` in a local GeoPackage."""
    try:
        uri = f"{geopackage.absolute().as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, uri=True)) as database:
            database.row_factory = sqlite3.Row
            query = f"SELECT * FROM {STYLE_TABLE} WHERE f_table_name = ?"
            rows = list(map(dict, database.execute(query, (layer,))))
    except sqlite3.DatabaseError:  # no such file, no GeoPackage, or no table of styles
        return []
    return [
        row for row in rows if _parse_described_suffix(str(row.get("styleQML")).encode()) is None
    ]


def build_style_table(
    styles: Mapping[str, Element], user_styles: Sequence[Mapping[str, Any]] = ()
) -> dict[str, np.ndarray]:
    """Return the columns of `layer_styles`, for a style by layer name and rows to be preserved.

    A default among `user_styles` remains the default.
    """
    rows = list(user_styles)
    for layer, style in styles.items():
        has_default = any(row.get("useAsDefault") for row in rows if row["f_table_name"] == layer)
        row = {
            "f_table_name": layer,
            "f_geometry_column": "geom",
            "styleName": "mrhmm-geo",
            "styleQML": serialize_style(style, ".gpkg").decode(),
            "useAsDefault": not has_default,
        }
        rows.append(row)
    columns = {
        name: np.array([row.get(name) or "" for row in rows], object) for name in _TEXT_COLUMNS
    }
    return columns | {
        "useAsDefault": np.array([bool(row.get("useAsDefault")) for row in rows]),
        "update_time": np.zeros(len(rows), "datetime64[ms]"),
    }


def _read_style_file(path: str) -> bytes | None:
    """Return the content of the `.qml` file of `path`, or None if it has none."""
    style_path = get_style_path(path)
    return read_files([style_path])[0] if exists(style_path) else None


def _parse_described_suffix(content: bytes) -> str | None:
    """Return the suffix in an unedited style of this package, and None for any other content."""
    match = _SIGNED_STYLE.fullmatch(content)
    is_unedited = match and match[3] == b"%08x" % zlib.crc32(match[1])
    return unquote(match[2].decode()) if match and is_unedited else None


def _split_suffix(path: str) -> tuple[str, str]:
    """Split a path or a URL before the last dot of its file name."""
    suffix = posixpath.splitext(Path(path).name)[1]
    return path.removesuffix(suffix), suffix
