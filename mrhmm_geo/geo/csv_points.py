"""Reading features from a CSV or TSV file.

GDAL splits the file into cells. This module finds the header row and the coordinate columns, which
are longitude and latitude, x and y, or one column of WKT or GeoJSON. It then builds the geometries
and determines the CRS.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyogrio
import shapely
from rasterio.crs import CRS
from rasterio.errors import CRSError

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.vector_layer import Layer, is_outside_degree_range
from mrhmm_geo.legend import make_name_key, normalize_name

# Each tuple has one pattern for each coordinate column. A heading is matched in lower case, with
# only its letters and digits.
_UNIT_SUFFIX = "(dd|deg|degrees|wgs84|m|utm|[en])?"
_LON_LAT_PATTERNS = tuple(
    f"(decimal|gps)?({axis}){_UNIT_SUFFIX}" for axis in ("lon|lng|long|longitude?", "lat|latitude?")
)
_XY_PATTERNS = tuple(
    f"(point|pos|coord|utm)?({axis})(coord|coordinate)?{_UNIT_SUFFIX}"
    for axis in ("x|east|easting", "y|north|northing")
)
_GEOMETRY_PATTERNS = ("wkt|wktgeom|(the)?geom|geometry|geojson",)

_EARTH_ENGINE_COLUMN = ".geo"
_EMPTY_GEOJSON = re.compile(r'\{.*"(coordinates|geometries)": ?\[ ?\].*\}')
"""Earth Engine writes an empty MultiPoint for a feature without a geometry."""
_GEOJSON_CRS = re.compile(r'"crs": ?\{.*?"name": ?"([^"]+)"')

_OPEN_OPTIONS = {"HEADERS": "NO", "encoding": "UTF-8"}
"""Every row is read as data. Without `encoding`, pyogrio would use that of the locale."""
_NON_WORD_BYTE = re.compile(rb"\W")
_NULL_VALUES = "NA", "N/A", "n/a", "#N/A", "NULL", "null", "NaN", "nan", "\\N", "-"


def read_csv(source: str, name: str, title: str) -> Layer:
    """Read the file that GDAL calls `source` as a layer with this `name` and `title`.

    Feature ids are row numbers, counted from 1. Rows without coordinates are skipped.
    """
    _, ids, _, columns = pyogrio.raw.read(f"CSV:{source}", return_fids=True, **_OPEN_OPTIONS)
    cells = np.array(
        [[normalize_name(cell or "") for cell in column] for column in columns], object
    ).T
    _normalize_earth_engine_column(name, cells)
    crs = _read_sidecar_crs(source)
    if crs and not CRS.from_user_input(crs).is_geographic:
        layouts = _GEOMETRY_PATTERNS, _XY_PATTERNS, _LON_LAT_PATTERNS
    else:
        layouts = _GEOMETRY_PATTERNS, _LON_LAT_PATTERNS, _XY_PATTERNS
    header_row, coordinate_columns = _find_header(name, cells, layouts)
    if Path(source).is_file():
        _check_fully_read(source, columns)

    header = cells[header_row]
    cells = cells[header_row + 1 :]
    cells[np.isin(cells, _NULL_VALUES)] = ""
    is_data_row = (cells != "").any(axis=1) & (cells != header).any(axis=1)
    cells = cells[is_data_row]
    ids = ids[header_row + 1 :][is_data_row]

    geometries = _parse_geometries(name, ids, cells[:, coordinate_columns])
    has_geometry = ~shapely.is_missing(geometries)
    crs = _find_geojson_crs(name, cells[has_geometry, coordinate_columns[0]]) or crs
    if not crs and not is_outside_degree_range(geometries):
        crs = "EPSG:4326"
    fields = {
        heading: cells[:, column]
        for column, heading in enumerate(_make_headings_unique(header))
        if header[column] and not _is_coordinate_heading(header[column])
    }
    layer = Layer(name, title, crs and CRS.from_user_input(crs).to_wkt(), ids, geometries, fields)
    # These are rows such as totals and footnotes, whose text must not become classes.
    layer.log_features(~has_geometry, "have no coordinates and are skipped")
    return layer.select(has_geometry)


def _read_sidecar_crs(source: str) -> str | None:
    """Return the CRS in the file's `.prj`, which GDAL reads only if the layer has a geometry."""
    options = _OPEN_OPTIONS | {"X_POSSIBLE_NAMES": "field_1", "Y_POSSIBLE_NAMES": "field_2"}
    return pyogrio.read_info(f"CSV:{source}", **options)["crs"]


def _normalize_earth_engine_column(name: str, cells: np.ndarray) -> None:
    """Clear the empty geometries of a `.geo` column in place, and its heading if all are empty."""
    positions = np.argwhere(cells == _EARTH_ENGINE_COLUMN)
    if not len(positions):
        return
    row, column = positions[0]
    values = cells[row + 1 :, column]
    values[[bool(_EMPTY_GEOJSON.fullmatch(value)) for value in values]] = ""
    if any(values):
        return
    cells[row, column] = ""
    if not any(map(_is_coordinate_heading, cells[row])):
        raise InputError(
            f"{name} has no geometry in its column {_EARTH_ENGINE_COLUMN}. Export it from "
            "Earth Engine again, with `geometries: true` in `sample` or `sampleRegions`."
        )


def _find_geojson_crs(name: str, values: np.ndarray) -> str | None:
    """Return the CRS that the GeoJSON geometries among `values` declare, if they do."""
    declared = {match[1] if (match := _GEOJSON_CRS.search(value)) else None for value in values}
    if len(declared) > 1:
        names = ", ".join(sorted(crs or "none" for crs in declared))
        raise InputError(f"{name} has geometries in several CRSs ({names}). Export it in one CRS.")
    crs = next(iter(declared), None)
    if crs is None or crs.endswith("CRS84"):
        return None
    if match := re.search(r"EPSG:+(\d+)$", crs):
        with suppress(CRSError):
            return CRS.from_epsg(int(match[1])).to_wkt()
    raise InputError(f"{name} has the unknown CRS {crs!r}. Export it in EPSG:4326.")


def _find_header(
    name: str, cells: np.ndarray, layouts: tuple[tuple[str, ...], ...]
) -> tuple[int, list[int]]:
    """Return the index of the first row that names coordinate columns, and those columns' indices.

    `layouts` lists the accepted sets of heading patterns in order of preference.
    """
    for row_index, row in enumerate(cells):
        for patterns in layouts:
            matches = [
                [column for column, cell in enumerate(row) if _match_heading(pattern, cell)]
                for pattern in patterns
            ]
            if all(matches):
                return row_index, [columns[0] for columns in matches]
    first_row = ", ".join(cells[0]) if len(cells) else "empty"
    raise InputError(
        f"{name} has no columns of coordinates; its first row is: {first_row}. Start the file with "
        "a row that names the columns: longitude and latitude, x and y, WKT, or .geo."
    )


def _check_fully_read(path: str, columns: list[np.ndarray]) -> None:
    """Raise an error unless `columns` contain every letter and digit of the file, in order.

    GDAL silently drops surplus cells, and everything after an unclosed quotation mark.
    """
    text = "".join(cell or "" for row in zip(*columns, strict=True) for cell in row)
    parsed_bytes = _NON_WORD_BYTE.sub(b"", text.encode())
    offset = 0
    for line_number, line in enumerate(Path(path).read_bytes().splitlines(), 1):
        line_bytes = _NON_WORD_BYTE.sub(b"", line)
        if not parsed_bytes.startswith(line_bytes, offset):
            raise InputError(
                f"{path} cannot be read completely: line {line_number} has more cells than the "
                "first, or a quotation mark that is not closed. Correct that line, or delete the "
                "lines above the header."
            )
        offset += len(line_bytes)


def _match_heading(pattern: str, heading: str) -> bool:
    """Match `heading` without its case, its punctuation and any unit in parentheses."""
    if (
        make_name_key(heading) == _EARTH_ENGINE_COLUMN
    ):  # without its dot, `geo` is an ordinary field
        heading = "geometry"
    return bool(re.fullmatch(pattern, re.sub(r"\(.*\)|[\W_]", "", make_name_key(heading))))


def _is_coordinate_heading(heading: str) -> bool:
    patterns = *_GEOMETRY_PATTERNS, *_LON_LAT_PATTERNS, *_XY_PATTERNS, "z"
    return _match_heading("|".join(patterns), heading)


def _make_headings_unique(header: np.ndarray) -> list[str]:
    """Append the column number to each heading that occurs more than once."""
    counts = Counter(header)
    return [
        heading if counts[heading] == 1 else f"{heading}_{number}"
        for number, heading in enumerate(header, 1)
    ]


def _parse_geometries(name: str, ids: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Parse one column of WKT or GeoJSON, or two of numbers. An empty cell gives None."""
    if cells.shape[1] == 1:
        is_geojson = any(cell.startswith("{") for cell in cells[:, 0])
        parse = shapely.from_geojson if is_geojson else shapely.from_wkt
        geometries = shapely.force_2d(parse(cells[:, 0], on_invalid="ignore"))
        expected = "valid WKT or GeoJSON"
    else:
        xy = np.array([_parse_number(cell) for cell in cells.ravel()]).reshape(-1, 2)
        geometries = np.where(np.isfinite(xy).all(axis=1), shapely.points(xy), np.array(None))
        expected = "two plain numbers, such as -83.695"
    invalid_rows = np.flatnonzero(shapely.is_missing(geometries) & (cells != "").all(axis=1))
    if len(invalid_rows):
        actual = " and ".join(repr(cell[:60]) for cell in cells[invalid_rows[0]])
        raise InputError(
            f"{name} has {len(invalid_rows)} row(s) whose coordinates cannot be read. Row "
            f"{ids[invalid_rows[0]]} holds {actual}; expected {expected}. Correct or delete them."
        )
    return geometries


def _parse_number(cell: str) -> float:
    """Parse a number with a decimal point or a decimal comma. Return NaN for other text."""
    try:
        return float(make_name_key(cell).replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan
