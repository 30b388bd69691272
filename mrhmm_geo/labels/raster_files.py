"""Validating class rasters, locating them on the imagery's grid, and scanning them for classes.

A class raster has one band of codes, or three bands of colours. The *key* of a pixel is its code,
or its colour as the integer 0xRRGGBB.

Anti-aliasing, resizing and lossy compression create *blended* values along the edges between
classes. They would become classes, so label rasters that have them are rejected.

Class names and colours come from the legend of a map that this package wrote, or else from the
colour palette, GDAL's category names and the raster attribute table (RAT). ArcGIS stores the latter
in a `.vat.dbf` sidecar, its value attribute table (VAT).
"""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, NamedTuple
from xml.etree import ElementTree

import numpy as np
import rasterio
import rasterio.shutil
from rasterio.io import DatasetReader

from mrhmm_geo.errors import InputError, InvalidFilesError
from mrhmm_geo.geo import alignment
from mrhmm_geo.geo.alignment import find_raster_window, find_source_windows
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.header import Header
from mrhmm_geo.imagery.header_reader import read_headers
from mrhmm_geo.imagery.mosaic_layout import sort_by_precedence
from mrhmm_geo.imagery.raster_source import RasterSource, list_stored_tiles
from mrhmm_geo.labels.classes import FileClasses, LabelClass
from mrhmm_geo.labels.source import SUPPORTED_FORMATS
from mrhmm_geo.legend import MAX_CLASSES, Colour, make_name_key, normalize_name
from mrhmm_geo.maps.metadata import read_legend
from mrhmm_geo.storage.gdal import configure_rasterio
from mrhmm_geo.storage.listing import has_suffix
from mrhmm_geo.storage.paths import is_remote, redact_urls, to_gdal_path
from mrhmm_geo.storage.provenance import InputFile, read_signature
from mrhmm_geo.window import Window

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

log = logging.getLogger(__name__)


_VAT_SUFFIX = ".vat.dbf"
_NAME_HEADING = re.compile("class.?name|name|label")
_NAME_KEYWORD = re.compile("class|name|label|cover")

# Values of GDAL's enumerations GDALRATFieldUsage and GDALRATFieldType.
_NAME_USAGE = "2"
_VALUE_USAGE = "5"
_STRING_TYPE = "2"


class StoredLegend(NamedTuple):
    """Class names and colours by code. Either may lack any code."""

    names: dict[int, str]
    colours: dict[int, Colour]


def read_stored_legend(header: Header) -> StoredLegend:
    """Read a raster's names and colours. Call `add_vat_sidecar` on `header` first.

    A name that is empty or only repeats its code is omitted.
    """
    if not header.path.startswith("/vsi") and (legend := read_legend(header.path)):
        names = dict(zip(legend.codes, legend.names, strict=True))
        colours = dict(zip(legend.codes, legend.colours, strict=True))
    else:
        names = _read_category_names(header)
        rgba = header.palette or b""
        colours = dict(enumerate(zip(rgba[0::4], rgba[1::4], rgba[2::4], strict=True)))
        if any(file.path == header.path + _VAT_SUFFIX for file in header.files):
            vat_names, vat_colours = _read_vat(header.path + _VAT_SUFFIX)
            names |= vat_names
            colours |= vat_colours
    names = {
        code: text
        for code, name in names.items()
        if (text := normalize_name(name)) and text != str(code)
    }
    # Classes with equal names would be merged, so a shared name gets the code as a suffix.
    name_counts = Counter(map(make_name_key, names.values()))
    unique_names = {
        code: name if name_counts[make_name_key(name)] == 1 else f"{name} ({code})"
        for code, name in names.items()
    }
    return StoredLegend(unique_names, colours)


def add_vat_sidecar(header: Header) -> Header:
    """Return `header` with its `.vat.dbf`, if there is one, among its files.

    GDAL reads this sidecar only from version 3.11.
    """
    path = header.path + _VAT_SUFFIX
    is_signed_url = is_remote(path) and "?" in path
    if is_signed_url or path.startswith("/vsi") or any(file.path == path for file in header.files):
        return header
    with suppress(OSError):
        return replace(header, files=(*header.files, InputFile(path, read_signature(path))))
    return header


def _read_vat(path: str) -> tuple[dict[int, str], dict[int, Colour]]:
    """Return the names and the colours of a `.vat.dbf`, each keyed by pixel value."""
    import pyogrio

    from mrhmm_geo.geo.vector_reader import handle_read_errors

    with handle_read_errors(path, redact_urls(path)):
        metadata, _, _, arrays = pyogrio.raw.read(to_gdal_path(path), read_geometry=False)
    columns = dict(zip(map(make_name_key, metadata["fields"]), arrays, strict=True))
    if "value" not in columns or columns["value"].dtype.kind not in "iuf":
        return {}, {}
    has_code = np.isfinite(columns["value"])
    columns = {heading: values[has_code] for heading, values in columns.items()}
    codes = columns["value"].astype(int).tolist()
    names: dict[int, str] = {}
    colours: dict[int, Colour] = {}
    text_headings = [heading for heading, values in columns.items() if values.dtype == object]
    if heading := _select_name_column(text_headings):
        names = {code: name or "" for code, name in zip(codes, columns[heading], strict=True)}
    if columns.keys() >= {"red", "green", "blue"}:
        rgb = np.column_stack([columns["red"], columns["green"], columns["blue"]])
        # Tables that come from ERDAS store colours as fractions.
        if np.isin(rgb, range(256)).all() and rgb.max(initial=0) > 1:
            colours = dict(zip(codes, map(tuple, rgb.astype(int).tolist()), strict=True))
    return names, colours


def _select_name_column(text_headings: list[str]) -> str | None:
    """Return the only text column, or else the only one whose heading denotes class names."""
    selections = (
        text_headings,
        [heading for heading in text_headings if _NAME_HEADING.fullmatch(make_name_key(heading))],
        [heading for heading in text_headings if _NAME_KEYWORD.search(make_name_key(heading))],
    )
    return next((headings[0] for headings in selections if len(headings) == 1), None)


def _read_category_names(header: Header) -> dict[int, str]:
    """Return the names by code that GDAL finds in the file, its `.aux.xml` or its ENVI header."""
    try:
        root = ElementTree.fromstring(header.open(_export_vrt))
    except ElementTree.ParseError:
        raise InputError(
            f"{header.name} has class names or other text that is not UTF-8. "
            "Save its .hdr or .aux.xml again as UTF-8."
        ) from None
    names = dict(enumerate(entry.text or "" for entry in root.iterfind(".//Category")))
    if (table := root.find(".//GDALRasterAttributeTable")) is not None:
        names |= _parse_attribute_table(table)
    return names


def _export_vrt(dataset: DatasetReader) -> bytes:
    """Return a VRT copy, which holds the category names and the RAT that rasterio cannot read."""
    with rasterio.MemoryFile(ext=".vrt") as copy:
        rasterio.shutil.copy(dataset, copy.name, driver="VRT")
        return copy.read()


def _parse_attribute_table(table: ElementTree.Element) -> dict[int, str]:
    """Return the names by code in the XML of a RAT."""
    fields = list(table.iterfind("FieldDefn"))

    def find_columns(tag: str, text: str) -> list[int]:
        return [
            index for index, field in enumerate(fields) if field.findtext(tag, "").lower() == text
        ]

    # ArcGIS declares no column's usage, so the type and the heading are fallbacks.
    name_columns = find_columns("Usage", _NAME_USAGE) or find_columns("Type", _STRING_TYPE)
    value_columns = find_columns("Usage", _VALUE_USAGE) or find_columns("Name", "value")
    columns_by_heading = {fields[index].findtext("Name", ""): index for index in name_columns}
    heading = _select_name_column(list(columns_by_heading))
    if heading is None:
        return {}
    # ERDAS has no value column: its rows are the consecutive codes from Row0Min.
    first_code = int(float(table.get("Row0Min", 0)))
    names = {}
    for implicit_code, row in enumerate(table.iterfind("Row"), first_code):
        cells = [cell.text or "" for cell in row]
        code = int(float(cells[value_columns[0]])) if value_columns else implicit_code
        names[code] = cells[columns_by_heading[heading]]
    return names


_MIN_BLENDED_VALUES = 2
"""Blended values that reveal smoothing. A single one may be a deliberate class for boundaries."""

_MIN_RINGING_VALUES = 12
"""This many values that never fill 3 x 3 pixels, with one that does, are the ringing of JPEG. A
lower count would reject masks with several thin classes."""

_MIN_BLENDED_PIXELS = 8
_MIN_INTERMEDIATE_FRACTION = 0.9
"""A blended value has at least `_MIN_BLENDED_PIXELS` pixels, and more than this fraction of them
lie between a lower and a higher neighbour. Lower limits would mistake thin classes for blends."""

_MIN_UNIFORM_FRACTION = 0.25
"""A tile with a smaller fraction of uniform 3 x 3 neighbourhoods is too noisy to test."""

_GREY_KEY_FACTOR = 0x010101
"""The key of a grey RGB pixel is its grey level times this factor."""

_EXPORT_HINT = "Export it again as PNG or GeoTIFF, without smoothing or lossy compression."


class RasterFile(NamedTuple):
    """A class raster on the imagery's grid, with the classes that it has there."""

    source: RasterSource
    keys: list[int]
    """The key of each class of `file_classes`."""
    file_classes: FileClasses
    ignored_keys: list[float]
    """The keys that mean no label, in addition to nodata."""
    is_fully_labelled: bool
    """Whether all of its pixels over the imagery have a label."""

    @property
    def path(self) -> str:
        return self.source.header.path


class _TileStatistics(NamedTuple):
    keys: set[float]
    valid_count: int
    is_smoothed: bool


def read_label_rasters(
    paths_by_argument: dict[int, list[str]], grid: Georeference, unlabelled: float | str | None
) -> dict[int, list[RasterFile]]:
    """Return the files of each `labels` argument that overlap `grid`, by ascending precedence.

    Within an argument, precedence is that of a mosaic, and does not depend on file names.
    """
    argument_indices = {path: index for index, paths in paths_by_argument.items() for path in paths}
    groups: dict[int, list[RasterFile]] = {index: [] for index in paths_by_argument}
    for file in scan_raster_files(list(argument_indices), grid, unlabelled, is_labels=True):
        groups[argument_indices[file.path]].append(file)
    groups = {index: _sort_by_precedence(files, grid)[::-1] for index, files in groups.items()}
    for files in groups.values():
        _check_none_hidden(files)
    return groups


def scan_raster_files(
    paths: list[str], grid: Georeference, unlabelled: float | str | None, *, is_labels: bool
) -> list[RasterFile]:
    """Read every pixel of `paths` that lies over `grid`, and return those files with their classes.

    If `is_labels` is false, the files are maps: every key is a class, and blending is not tested.
    """
    headers, sources = _locate_files(paths, grid)
    tiles_by_file = [list(_iter_stored_tiles(source, grid)) for source in sources]
    pool = ThreadPoolExecutor(2)
    try:
        legends = list(pool.map(read_stored_legend, headers))
        is_lossy = list(
            pool.map(lambda source: is_labels and source.header.open(_is_jpeg), sources)
        )
        scans = [pool.map(partial(_scan_tile, is_labels), tiles) for tiles in tiles_by_file]
        files = [
            _collect_classes(source, grid, legend, scan, unlabelled, is_labels)
            for source, legend, scan in zip(sources, legends, scans, strict=True)
        ]
    finally:
        pool.shutdown(cancel_futures=True)
    for file, is_file_lossy in zip(files, is_lossy, strict=True):
        if is_file_lossy and len(file.keys) > 2:
            raise InputError(
                f"{file.source.header.name} is compressed as JPEG, which changes the values along "
                f"every edge; they would become classes. {_EXPORT_HINT}"
            )
    return files


def locate_class_raster(header: Header, grid: Georeference) -> RasterSource:
    """Return a reader of a class raster on `grid`, by nearest neighbour if it is not aligned.

    A raster without a geotransform covers the grid. One without a CRS is in the grid's CRS.
    """
    crs = resolve_label_crs(header.georeference.crs, grid.crs)
    file_grid = replace(header.georeference, crs=crs)
    # The palette must not be expanded to colours, because its indices are the codes.
    header = replace(header, georeference=file_grid, palette=None)
    source = RasterSource(header, grid.window, _get_data_bands(header), header.alpha)
    if not alignment.has_geotransform(file_grid):
        return source
    if not file_grid.crs or not grid.crs:
        file_grid = replace(file_grid, crs=grid.crs)
    window, is_aligned = find_raster_window(file_grid, grid)
    return replace(source, window=window, resampling=None if is_aligned else "nearest")


def resolve_label_crs(label_crs: str | None, imagery_crs: str | None) -> str | None:
    """Return the CRS, as WKT, in which the labels' coordinates are interpreted.

    An engineering CRS has no datum, so PROJ cannot transform to or from it. GDAL also reports one
    for GeoTIFF keys that it does not recognise. If only one side has one, the labels are taken to
    be in `imagery_crs`, as labels without a CRS are.
    """
    if label_crs and imagery_crs and _is_engineering(label_crs) != _is_engineering(imagery_crs):
        return imagery_crs
    return label_crs


def compute_pixel_keys(pixels: np.ndarray) -> np.ndarray:
    """Return the keys (y, x) of `pixels` (band, y, x), which have one band or three."""
    if len(pixels) == 1:
        return pixels[0]
    red, green, blue = pixels.astype(np.int32)
    return red << 16 | green << 8 | blue


def _is_engineering(wkt: str) -> bool:
    return wkt.startswith(("LOCAL_CS", "ENGCRS"))


def _get_data_bands(header: Header) -> tuple[int, ...]:
    return tuple(band for band in range(1, len(header.dtypes) + 1) if band != header.alpha)


def _locate_files(paths: list[str], grid: Georeference) -> tuple[list[Header], list[RasterSource]]:
    """Validate `paths`, and return the headers and the readers of the files that overlap `grid`."""
    headers, errors = read_headers(paths)
    if errors:
        errors[-1] += f" Labels may be {SUPPORTED_FORMATS}."
    with ThreadPoolExecutor(16) as pool:
        headers = list(pool.map(add_vat_sidecar, headers))
    with configure_rasterio():
        errors += [error for header in headers for error in _iter_header_errors(header, grid)]
        if errors:
            raise InvalidFilesError(errors)
        sources = [locate_class_raster(header, grid) for header in headers]
    is_inside = [source.window.intersect(grid.window).size > 0 for source in sources]
    if not any(is_inside):
        file_grid = headers[0].georeference
        raise alignment.build_no_overlap_error(
            headers[0].name, alignment.compute_grid_bounds(file_grid), file_grid.crs, grid
        )
    if not all(is_inside):
        log.warning(
            "%d label raster(s) lie outside the imagery, first %s.",
            is_inside.count(False),
            headers[is_inside.index(False)].name,
        )
    return list(compress(headers, is_inside)), list(compress(sources, is_inside))


def _iter_header_errors(header: Header, grid: Georeference) -> Iterator[str]:
    band_count = len(_get_data_bands(header))
    if band_count != 1 and (band_count != 3 or header.dtypes[0] != "uint8"):
        yield (
            f"{header.name} has {band_count} bands of {header.dtypes[0]}; expected one band of "
            "class codes, or 8-bit colours. Check that it holds classes and is not the imagery."
        )
    height, width = header.georeference.shape
    if not alignment.has_geotransform(header.georeference) and (height, width) != grid.shape:
        yield (
            f"{header.name} has no geotransform, so it must have the imagery's size, "
            f"{grid.shape[1]} x {grid.shape[0]} px; it has {width} x {height}. "
            "Georeference it, or export it at that size."
        )


def _sort_by_precedence(files: list[RasterFile], grid: Georeference) -> list[RasterFile]:
    """Sort like the files of a mosaic, but with fully labelled ones after others of equal size."""
    files_by_path = {file.path: file for file in files}
    sources = sort_by_precedence([file.source for file in files], grid)
    sorted_files = (files_by_path[source.header.path] for source in sources)
    return sorted(sorted_files, key=lambda file: (file.source.window.size, file.is_fully_labelled))


def _check_none_hidden(files: list[RasterFile]) -> None:
    """Raise an error if one raster of an argument hides another, as one mask per class would."""
    covering_files: dict[Window, str] = {}
    for file in reversed(files):
        header = file.source.header
        if len(files) > 1 and not alignment.has_geotransform(header.georeference):
            raise InputError(
                f"{header.name} has no geotransform, so it cannot be located among the other label "
                "rasters. Georeference them, or name only the one that belongs to the imagery."
            )
        if covering_file := covering_files.get(file.source.window):
            raise InputError(
                f"{covering_file} labels every pixel of {header.name}, which would be ignored. "
                "Leave one out, or pass `unlabelled` with the value of their background. Masks of "
                "different classes need different values."
            )
        if file.is_fully_labelled:
            covering_files[file.source.window] = header.name


def _collect_classes(
    source: RasterSource,
    grid: Georeference,
    legend: StoredLegend,
    scan: Iterator[_TileStatistics],
    unlabelled: float | str | None,
    is_labels: bool,
) -> RasterFile:
    """Combine the statistics of a file's tiles into its classes. Fail at the first invalid tile."""
    name = source.header.name
    ignored_keys = _find_ignored_keys(unlabelled, legend) if is_labels else set()
    is_rgb = len(source.bands) == 3
    # GDAL expands the single-band tiles of a GeoPackage to RGBA unless it records its band count.
    may_be_expanded = is_rgb and has_suffix(name, ".gpkg")
    if may_be_expanded:
        ignored_keys |= {code * _GREY_KEY_FACTOR for code in ignored_keys if code < 256}
    all_keys: set[float] = set()
    valid_count = 0
    for tile in scan:
        all_keys |= tile.keys
        valid_count += tile.valid_count
        class_keys = all_keys - ignored_keys
        if len(class_keys) > MAX_CLASSES or not all(float(key).is_integer() for key in class_keys):
            raise InputError(
                f"{name} holds fractions or more than {MAX_CLASSES} different values; expected "
                "classes. Check that it holds classes, is not the imagery, and was saved "
                "without smoothing or lossy compression such as JPEG."
            )
        if tile.is_smoothed:
            raise InputError(
                f"{name} has smoothed edges: most of its {len(all_keys)} values only blend one "
                f"class into the next, and would become classes. {_EXPORT_HINT}"
            )
    keys = sorted(map(int, all_keys - ignored_keys))
    is_expanded = may_be_expanded and all(key == (key & 255) * _GREY_KEY_FACTOR for key in keys)
    has_colour_classes = is_rgb and not is_expanded
    if has_colour_classes:
        classes = [
            LabelClass(None, f"#{key:06x}", (key >> 16, key >> 8 & 255, key & 255)) for key in keys
        ]
    else:
        codes = [key // _GREY_KEY_FACTOR for key in keys] if is_expanded else keys
        classes = [
            LabelClass(code, legend.names.get(code), legend.colours.get(code)) for code in codes
        ]
    pixel_count = sum(window.size for window in _find_overlap_windows(source, grid))
    is_fully_labelled = valid_count == pixel_count and all_keys.isdisjoint(ignored_keys)
    file_classes = FileClasses(name, classes, has_colour_classes)
    return RasterFile(source, keys, file_classes, sorted(ignored_keys), is_fully_labelled)


def _find_ignored_keys(unlabelled: float | str | None, legend: StoredLegend) -> set[float]:
    """Return the keys that mean no label. `unlabelled` is a colour, a number or a class name."""
    # ENVI and ERDAS give this name to the pixels that have no class.
    keys: set[float] = {0} if make_name_key(legend.names.get(0, "")) == "unclassified" else set()
    if unlabelled is None:
        return keys
    text = str(unlabelled)
    if re.fullmatch("#[0-9a-fA-F]{6}", text):
        if not legend.colours:
            return keys | {int(text[1:], 16)}
        rgb = tuple(bytes.fromhex(text[1:]))
        return keys | {code for code, colour in legend.colours.items() if colour == rgb}
    try:
        return keys | {float(unlabelled)}
    except ValueError:
        key = make_name_key(text)
        return keys | {code for code, name in legend.names.items() if make_name_key(name) == key}


def _find_overlap_windows(source: RasterSource, grid: Georeference) -> list[Window]:
    """Return the windows of a file that lie over `grid`, in the file's pixel coordinates."""
    file_grid = source.header.georeference
    if source.resampling:
        return [window for window, _ in find_source_windows(grid, file_grid)]
    return [grid.window.relative_to(source.window).intersect(file_grid.window)]


def _iter_stored_tiles(
    source: RasterSource, grid: Georeference
) -> Iterator[tuple[RasterSource, Window]]:
    """Yield the file's tiles over `grid`, each with a reader on the file's grid."""
    native_source = replace(source, window=source.header.georeference.window, resampling=None)
    for window in _find_overlap_windows(source, grid):
        for tile in list_stored_tiles(source.header, window):
            yield native_source, tile


def _scan_tile(should_test_smoothing: bool, task: tuple[RasterSource, Window]) -> _TileStatistics:
    source, window = task
    pixels = np.empty((len(source.bands), *window.shape), source.header.dtypes[0])
    valid = source.read(window, source.header.georeference, pixels).ravel()
    image = compute_pixel_keys(pixels)
    flat_keys = image.ravel()
    # Sorting only the first pixel of each run is much faster than sorting all.
    is_run_start = valid.copy()
    is_run_start[1:] &= (flat_keys[1:] != flat_keys[:-1]) | ~valid[:-1]
    # The slice bounds memory, and still exceeds the limit after ignored keys are removed.
    keys = np.unique(flat_keys[is_run_start])[: MAX_CLASSES + 3]
    is_smoothed = should_test_smoothing and _is_smoothed(image, keys)
    return _TileStatistics(set(keys.tolist()), int(np.count_nonzero(valid)), is_smoothed)


def _is_jpeg(dataset: DatasetReader) -> bool:
    structure = dataset.tags(ns="IMAGE_STRUCTURE")
    compression = structure.get("COMPRESSION", structure.get("TILE_FORMAT"))
    return dataset.driver == "JPEG" or compression in ("JPEG", "YCbCr JPEG")


def _is_smoothed(image: np.ndarray, keys: np.ndarray) -> bool:
    """Return whether some of the sorted distinct `keys` of `image` (y, x) are edge artefacts.

    A thin class also occurs only on edges, but not always between a lower and a higher key.
    """
    if len(keys) < 2 + _MIN_BLENDED_VALUES or min(image.shape) < 3:
        return False
    # Between nearly consecutive codes, a blended value cannot be told from a class.
    if float(keys[-1]) - float(keys[0]) < 2 * len(keys):
        return False
    centre = image[1:-1, 1:-1]
    local_min = _reduce_neighbourhoods(np.minimum, image)
    local_max = _reduce_neighbourhoods(np.maximum, image)
    is_uniform = local_min == local_max
    if is_uniform.mean() < _MIN_UNIFORM_FRACTION:
        return False
    is_run_start = is_uniform.copy()
    is_run_start[:, 1:] &= ~is_uniform[:, :-1]
    edge_only_keys = keys[~np.isin(keys, centre[is_run_start])]
    edge_pixels = centre[~is_uniform]
    is_intermediate = ((local_min < centre) & (centre < local_max))[~is_uniform]
    blended_count = 0
    for key in edge_only_keys:
        flags = is_intermediate[edge_pixels == key]
        if len(flags) >= _MIN_BLENDED_PIXELS and flags.mean() > _MIN_INTERMEDIATE_FRACTION:
            blended_count += 1
    has_ringing = _MIN_RINGING_VALUES <= len(edge_only_keys) < len(keys)
    return blended_count >= _MIN_BLENDED_VALUES or has_ringing


def _reduce_neighbourhoods(operation: np.ufunc, image: np.ndarray) -> np.ndarray:
    """Return (y - 2, x - 2): `operation` over the 3 x 3 neighbourhood of each interior pixel."""
    rows = operation(operation(image[:-2], image[1:-1]), image[2:])
    return operation(operation(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])
