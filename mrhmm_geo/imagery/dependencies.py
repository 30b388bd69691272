"""The files that a raster's pixels and georeferencing depend on.

An index is a VRT or a GDAL tile index (GTI), and its sources are the rasters that it reads. A
sidecar is an auxiliary file next to a raster: a mask, metadata, overviews, a world file or a .prj
file. Each dependency is listed with its file signature, so that a change to it is detected.
"""

import logging
import os
import posixpath
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from rasterio.crs import CRS
from rasterio.errors import CRSError

from mrhmm_geo.geo.alignment import compute_grid_bounds, has_geotransform
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.vrt_document import parse_target_window
from mrhmm_geo.objects import MemoryPath
from mrhmm_geo.storage.concurrency import map_requests
from mrhmm_geo.storage.file_groups import FileGroup, list_file_groups
from mrhmm_geo.storage.filesystem import get_filesystem, open_bytes
from mrhmm_geo.storage.gdal import configure_pyogrio, read_raster
from mrhmm_geo.storage.listing import has_suffix
from mrhmm_geo.storage.paths import is_remote, redact_urls, resolve_path, to_gdal_path
from mrhmm_geo.storage.provenance import InputFile, read_signature
from mrhmm_geo.window import Window

log = logging.getLogger(__name__)

_SELF_CONTAINED_SUFFIXES = ".tif", ".tiff", ".jpg", ".jpeg", ".png", ".jp2", ".xml", ".msk"
"""Sources that need not be opened: they refer to no others, and GDAL detects their truncation."""

_MASK_AND_METADATA_SUFFIXES = ".msk", ".MSK", ".aux.xml"
_OVERVIEW_SUFFIXES = ".ovr", ".OVR"

_MAX_PRJ_BYTES = 1 << 16
"""Bytes of a .prj file that are read, which is far more than any CRS definition takes."""

_MAX_LATITUDE = 100
"""The pole in grads. It also admits a raster in degrees whose last row extends past the pole."""


class _IndexSource(NamedTuple):
    """A raster that a VRT or a tile index reads."""

    path: str
    window: Window | None
    """The pixels of the index that the source fills, or None if they are unknown."""
    uses_overviews: bool = False
    """Whether the source is read below its full resolution."""


def list_dependencies(
    path: str, dataset: Any, known_files: Iterable[InputFile] = ()
) -> list[InputFile]:
    """Return the files of the rasterio `dataset` at `path`, starting with `path` itself.

    The files of an index's sources carry the window that they fill. `known_files` are not recorded
    again. Raise an OSError if a file is missing, or shorter than its header declares.
    """
    if isinstance(path, MemoryPath):
        return [_record_file(path)]
    list_sources = {"VRT": _list_vrt_sources, "GTI": _list_gti_sources}.get(dataset.driver)
    sources = list_sources(path, dataset) if list_sources else []
    source_paths = dict.fromkeys(source.path for source in sources)
    is_gti = dataset.driver == "GTI"
    # The raster's overviews are never read, and a GIS may build them at any time.
    other_paths = [
        resolve_path(file) for file in dataset.files[1:] if not file.lower().endswith(".ovr")
    ]
    if is_gti and (table_path := _read_gti_settings(path)["IndexDataset"]) != path:
        other_paths.append(table_path)
    known = {file.path: file for file in known_files}
    raster_paths = [path, *(other for other in other_paths if other not in source_paths)]
    groups = list_file_groups(source_paths)
    try:
        files = [known.get(file) or _record_file(file) for file in raster_paths]
        source_files = map_requests(
            lambda source: _list_source_files(source, groups[source.path], path, is_gti),
            sources,
            is_concurrent=any(map(is_remote, source_paths)),
        )
    except OSError as error:
        raise OSError(f"{redact_urls(path)} needs a file that cannot be read: {error}") from None
    if not path.startswith("/vsi"):
        size, declared_size = files[0].size, _read_declared_size(path, dataset)
        if size < declared_size:
            raise OSError(
                f"{redact_urls(path)} is truncated: it has {size:,} of {declared_size:,} bytes"
            )
    return files + [
        file._replace(window=source.window or Window.from_shape(dataset.shape))
        for source, dependencies in zip(sources, source_files, strict=True)
        for file in dict.fromkeys(dependencies)
    ]


def _record_file(path: str) -> InputFile:
    """Return `path` with its current signature. Raise an OSError if the file does not exist."""
    return InputFile(path, read_signature(path))


def _list_source_files(
    source: _IndexSource, group: FileGroup, index_path: str, include_world_files: bool
) -> list[InputFile]:
    """Return the files of one source of an index, which may be an index itself."""
    files = [group.record_file()]
    if source.path == index_path:
        return files
    if not has_suffix(source.path, *_SELF_CONTAINED_SUFFIXES):
        try:
            files = read_raster(
                source.path, partial(list_dependencies, source.path, known_files=files)
            )
        except OSError as error:
            if "not recognized as" not in str(error):  # a raw band has no header
                raise
    return files + group.record_candidates(_list_sidecar_paths(source, include_world_files))


def _read_declared_size(path: str, dataset: Any) -> int:
    """Return the size in bytes that a PCIDSK or ENVI header declares, and 0 for other formats.

    GDAL reads the missing end of these two formats as zeros, without an error.
    """
    if dataset.driver == "PCIDSK":
        with open_bytes(path) as file:
            return int(file.read(32)[16:]) * 512
    if dataset.driver != "ENVI" or (tags := dataset.tags(ns="ENVI")).get("file_compression") == "1":
        return 0
    bytes_per_pixel = sum(np.dtype(dtype).itemsize for dtype in dataset.dtypes)
    return int(tags.get("header_offset", 0)) + bytes_per_pixel * dataset.width * dataset.height


def _list_vrt_sources(path: str, dataset: Any) -> list[_IndexSource]:
    """Return the distinct sources of a VRT, except its overviews, which are never read."""
    root = ElementTree.fromstring(dataset.tags(ns="xml:VRT")["xml:VRT"])
    sources = (
        _parse_vrt_source(path, element, element.findall(tag)[0])
        for tag in ("SourceFilename", "SourceDataset")
        for element in root.iterfind(f".//{tag}/..")
        if element.tag != "Overview"
    )
    return list(dict.fromkeys(sources))


def _parse_vrt_source(
    vrt_path: str, element: ElementTree.Element, name_element: ElementTree.Element
) -> _IndexSource:
    name = _extract_path(name_element.text or "") or vrt_path
    is_relative = name_element.get("relativeToVRT") == "1"
    path = _resolve_sibling_path(vrt_path, name) if is_relative else resolve_path(name)
    uses_overviews = element.find("OpenOptions/OOI[@key='OVERVIEW_LEVEL']") is not None
    if (window := parse_target_window(element)) and (source := element.find("SrcRect")) is not None:
        target_width = float(element.findall("DstRect")[0].attrib["xSize"])
        uses_overviews |= float(source.attrib["xSize"]) > target_width
    return _IndexSource(path, window, uses_overviews)


def _extract_path(name: str) -> str | None:
    """Return `name`, or the path within a connection string such as NETCDF:"file":variable."""
    if ":" not in name[2:] or is_remote(name):  # a colon at index 1 ends a Windows drive letter
        return name
    match = re.match(r'vrt://([^?]+)|\w+:"([^"]+)"|\w+:([^:]+\.\w+):', name)
    return match[match.lastindex or 0] if match else None


def _read_gti_settings(path: str) -> dict[str, str]:
    """Return the settings of a tile index: a vector table, or a .gti XML file that names one."""
    if not path.lower().endswith(".gti"):
        return {"IndexDataset": path}
    with open_bytes(path) as file:
        root = ElementTree.parse(file).getroot()
    settings = {element.tag: element.text or "" for element in root}
    return settings | {"IndexDataset": _resolve_sibling_path(path, settings["IndexDataset"])}


def _list_gti_sources(path: str, dataset: Any) -> list[_IndexSource]:
    """Return the sources of a tile index, which `dataset.files` omits."""
    import pyogrio
    import shapely
    from pyogrio.errors import DataLayerError, DataSourceError

    settings = _read_gti_settings(path)
    table_path = settings["IndexDataset"]
    layer = settings.get("IndexLayer")
    try:
        with configure_pyogrio(table_path):
            layer_info = pyogrio.read_info(to_gdal_path(table_path), layer=layer)
            metadata = layer_info["layer_metadata"] or {}
            field = settings.get("LocationField") or metadata.get("LOCATION_FIELD") or "location"
            _, _, footprints, (names,) = pyogrio.raw.read(
                to_gdal_path(table_path), layer=layer, columns=[field]
            )
    except (DataSourceError, DataLayerError) as error:
        message = f"The tile index {redact_urls(table_path)} cannot be read: {redact_urls(error)}"
        raise OSError(message) from None
    table_crs = layer_info["crs"] and CRS.from_user_input(layer_info["crs"])
    has_raster_crs = table_crs == dataset.crs
    sources = []
    for name, bounds in zip(names, shapely.bounds(shapely.from_wkb(footprints)), strict=True):
        (top, bottom), (left, right) = dataset.window(*bounds).toranges()
        window = Window(*map(round, (top, left, bottom, right))) if has_raster_crs else None
        sources.append(_IndexSource(_resolve_sibling_path(path, name), window))
    return sources


def _resolve_sibling_path(index_path: str, name: str) -> str:
    """Resolve `name` relative to the directory of `index_path`, unless it is absolute or a URL."""
    return resolve_path(
        name if is_remote(name) else posixpath.join(posixpath.dirname(index_path), name)
    )


def _list_sidecar_paths(source: _IndexSource, include_world_files: bool) -> list[str]:
    """Return the paths at which GDAL looks for the sidecars of `source`."""
    path = source.path
    if path.startswith("/vsi"):
        return []  # an archive's signature covers its members
    paths = [path + suffix for suffix in _MASK_AND_METADATA_SUFFIXES]
    if source.uses_overviews:
        paths += [path + suffix for suffix in _OVERVIEW_SUFFIXES]
    if include_world_files:  # a VRT holds the position of each source, but a tile index does not
        stem, extension = posixpath.splitext(path)
        for suffix in f"{extension[:2]}{extension[-1:]}w", f"{extension}w", ".wld":
            paths += [stem + suffix.lower(), stem + suffix.upper()]
    return paths


def list_overriding_sidecars(path: str) -> list[str]:
    """Return the paths of the sidecars that matter although the raster is georeferenced itself."""
    legacy_metadata = f"{posixpath.splitext(path)[0]}.aux"
    return [*(path + suffix for suffix in _MASK_AND_METADATA_SUFFIXES), legacy_metadata]


def apply_prj_sidecar(path: str, raster: Georeference) -> tuple[Georeference, list[InputFile]]:
    """Give a raster that has a geotransform but no CRS the CRS of its .prj file, if one exists.

    GDAL ignores that file for TIFF, JPEG and PNG. It is returned too, as a dependency.
    """
    if raster.crs or not has_geotransform(raster) or not (prj_path := _find_prj(path)):
        return raster, []
    files = [_record_file(prj_path)]
    with open_bytes(prj_path) as file:
        crs = _parse_crs(file.read(_MAX_PRJ_BYTES).decode("utf-8-sig", "replace").strip())
    _, bottom, _, top = compute_grid_bounds(raster)
    if crs is None:
        reason = "it holds neither WKT nor a PROJ string"
    elif crs.is_geographic and max(-bottom, top) > _MAX_LATITUDE:
        # The file belongs to a shapefile with the same stem.
        reason = "its CRS is geographic, and the raster's coordinates are not angles"
    else:
        return replace(raster, crs=sys.intern(crs.to_wkt())), files
    log.warning("%s is ignored: %s.", redact_urls(prj_path), reason)
    return raster, files


def _find_prj(path: str) -> str | None:
    stem = os.path.splitext(path)[0]  # noqa: PTH122 (the path may be a URL)
    candidates = f"{stem}.prj", f"{stem}.PRJ", f"{path}.prj"
    with suppress(PermissionError):  # S3's response for a missing key, if listing is forbidden
        return next(filter(get_filesystem(path).exists, candidates), None)
    return None


@lru_cache(256)
def _parse_crs(text: str) -> CRS | None:
    """Parse WKT or a PROJ string. ESRI's WKT has no codes, so look up the EPSG definition."""
    try:
        crs = CRS.from_proj4(text) if text.startswith("+") else CRS.from_wkt(text)
    except CRSError:
        return None
    code = crs.to_epsg(confidence_threshold=90)
    return CRS.from_epsg(code) if code else crs
