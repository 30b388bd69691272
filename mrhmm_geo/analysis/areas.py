"""The area of pixels, the mapped area of each class, and the CSV and JSON files that hold it.

Areas are summed as integer multiples of a small *area unit*, so that no total depends on the order
of summation, and therefore on the tiling. A *totals* array is int64 with shape (2, value_count):
row 0 holds the pixel count of each value, and row 1 its area units.
"""

from __future__ import annotations

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mrhmm_geo._numba.jit import inline, kernel
from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.geo.alignment import (
    MAX_SCALE_DISTORTION,
    compute_pixel_vectors,
    get_projected_unit_length,
)
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.legend import Legend
from mrhmm_geo.objects import import_extra
from mrhmm_geo.storage import filesystem
from mrhmm_geo.storage.gdal import configure_rasterio
from mrhmm_geo.storage.paths import is_remote
from mrhmm_geo.tables import Table, TabularResult, format_csv_table, format_hectares
from mrhmm_geo.window import Window

if TYPE_CHECKING:
    import geopandas
    import pandas as pd

    from mrhmm_geo.geo.vector_layer import Layer

_MAX_MEASURED_ROWS = 513
"""Rows on which a varying pixel area is measured. More trade time for less interpolation error."""

_MAX_STRIPS = 64
"""Strips of columns within which pixel area is taken as constant. More trade time for accuracy."""

_UNITS_PER_LARGEST_PIXEL = 1 << 22
"""The resolution of areas. It is as fine as lets the total of the largest map fit in 63 bits."""

_COLUMNS = "code", "name", "pixels", "square_metres", "share"
_MAX_DISPLAYED_ZONES = 40

_TABLE_HEADERS = b'{"generator": "mrhmm-geo areas"', b"code,name,pixels,", b"zone,code,name,pixels,"
"""The first bytes by which a JSON or CSV file is recognized as a table of areas."""


@dataclass(frozen=True, repr=False)
class Areas(TabularResult):
    """The mapped area of each class, as `areas` returns it.

    Attributes
    ----------
    legend : Legend
        The `codes`, `names` and `colours` of the classes, in the order of the other attributes.
    pixels : tuple of int
        The number of pixels of each class.
    square_metres : tuple of float or None
        The area of each class. None if the map is not georeferenced.

    Examples
    --------
    ::

        result = mg.areas("map.tif")
        area_by_class = dict(zip(result.legend.names, result.square_metres))
    """

    legend: Legend
    pixels: tuple[int, ...]
    square_metres: tuple[float, ...] | None

    def to_dict(self) -> dict[str, Any]:
        """Return the totals and the per-class areas as JSON values."""
        return {
            "pixels": sum(self.pixels),
            "square_metres": sum(self.square_metres) if self.square_metres else None,
            "classes": [dict(zip(_COLUMNS, row, strict=True)) for row in self._build_rows()],
        }

    def to_csv(self) -> str:
        """Return CSV text with a header and one line for each class."""
        return format_csv_table(_COLUMNS, self._build_rows())

    def to_pandas(self) -> pd.DataFrame:
        """Return one row for each class, with the columns of the CSV."""
        return _build_frame(_COLUMNS, self._build_rows())

    def _build_rows(self) -> list[tuple]:
        """Return the values of `_COLUMNS` for each class."""
        sizes = self.square_metres or self.pixels
        total = sum(sizes) or 1
        fractions = [size / total for size in sizes]
        square_metres = self.square_metres or [None] * len(self.legend)
        columns = self.legend.codes, self.legend.names, self.pixels, square_metres, fractions
        return list(zip(*columns, strict=True))

    def _build_sections(self) -> list[str | Table]:
        rows = [
            [name, code, f"{pixels:,}", format_hectares(square_metres), f"{fraction:.1%}"]
            for code, name, pixels, square_metres, fraction in self._build_rows()
        ]
        return [(["Class", "Code", "Pixels", "Hectares", "Share"], rows)]


@dataclass(frozen=True, repr=False)
class ZoneAreas(TabularResult):
    """The mapped area of each class in each zone, as `areas` returns it when given `zones`.

    Attributes
    ----------
    legend : Legend
        The `codes`, `names` and `colours` of the classes.
    zones : list of tuple
        The id and the `Areas` of each zone, in the order of the zones' file.

    Examples
    --------
    ::

        result = mg.areas("map.tif", zones="parcels.gpkg", id="parcel")
        for parcel, parcel_areas in result.zones:
            print(parcel, parcel_areas.square_metres)
    """

    legend: Legend
    zones: list[tuple[Any, Areas]]
    _layer: Layer | None = field(default=None, compare=False)
    """The zones' geometries, with their ids in the field "zone"."""

    def to_dict(self) -> dict[str, Any]:
        """Return the id, the totals and the per-class areas of each zone as JSON values."""
        return {"zones": [{"zone": zone_id, **areas.to_dict()} for zone_id, areas in self.zones]}

    def to_csv(self) -> str:
        """Return CSV text with a header and one line for each zone and class."""
        return format_csv_table(("zone", *_COLUMNS), self._build_rows())

    def to_pandas(self) -> pd.DataFrame:
        """Return one row for each zone and class, with the columns of the CSV."""
        return _build_frame(("zone", *_COLUMNS), self._build_rows())

    def to_geopandas(self) -> geopandas.GeoDataFrame:
        """Return the zones in their own CRS, with the columns of the GeoPackage."""
        geopandas = import_extra("geopandas", "geopandas", "to_geopandas")
        assert self._layer
        fields = build_zone_fields(self, self._layer.fields["zone"])
        return geopandas.GeoDataFrame(fields, geometry=self._layer.geometries, crs=self._layer.crs)

    def _build_rows(self) -> list[tuple]:
        return [(zone_id, *row) for zone_id, areas in self.zones for row in areas._build_rows()]

    def _build_sections(self) -> list[str | Table]:
        rows = []
        for zone_id, areas in self.zones[:_MAX_DISPLAYED_ZONES]:
            if areas.square_metres:
                rows.append([zone_id, *map(format_hectares, areas.square_metres)])
            else:
                rows.append([zone_id, *areas.pixels])
        unit = "Pixels" if self.zones[0][1].square_metres is None else "Hectares"
        title = f"{unit} in {len(self.zones):,} zone(s)."
        if len(rows) < len(self.zones):
            title += f" These are the first {len(rows)}; CSV, JSON and a GeoPackage hold all."
        return [title, (["Zone", *self.legend.names], rows)]


def _build_frame(columns: tuple[str, ...], rows: list[tuple]) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(rows, columns=columns).astype({"square_metres": float})


def build_zone_fields(result: ZoneAreas, id_column: np.ndarray) -> dict[str, np.ndarray]:
    """Return the fields of the zones' features: the id, a total, and one for each class."""
    zone_areas = [areas for _, areas in result.zones]
    if zone_areas[0].square_metres is None:
        total_field, suffix = "pixels", "pixels"
    else:
        total_field, suffix = "square_metres", "m2"
    sizes = np.array([areas.square_metres or areas.pixels for areas in zone_areas])
    fields = {"zone": id_column, total_field: sizes.sum(axis=1)}
    for name, class_sizes in zip(result.legend.names, sizes.T, strict=True):
        fields[f"{name}_{suffix}"] = class_sizes
    return fields


@dataclass(frozen=True, eq=False)
class PixelAreas:
    """The area of every pixel of a grid.

    If the CRS preserves area within 1%, as UTM does, each pixel has its nominal area. Otherwise, as
    in degrees or Web Mercator, pixels are measured on the WGS 84 ellipsoid.
    """

    square_metres_per_unit: float
    """NaN if the grid is not georeferenced."""
    measured_rows: np.ndarray
    """The row coordinates between which `units_per_pixel` is interpolated."""
    strip_width: int
    """The number of columns in a strip, within which pixel area depends on the row only."""
    units_per_pixel: np.ndarray
    """Shape (measured row, strip)."""

    @classmethod
    def from_grid(cls, grid: Georeference) -> PixelAreas:
        height, width = grid.shape
        nominal_area = abs(grid.transform.determinant) * get_projected_unit_length(grid) ** 2
        # Only the interior is probed. Projections whose corners lie off the Earth, such as
        # Mollweide, are mostly equal-area.
        fractions = np.linspace(0.1, 0.9, 5)
        probed_areas = _measure_area_grid(grid, fractions * height, fractions * width)
        if probed_areas is None or np.allclose(
            probed_areas, nominal_area, rtol=MAX_SCALE_DISTORTION, atol=0
        ):
            return cls(nominal_area, np.zeros(1), width, np.ones((1, 1)))

        rows = np.linspace(0, height - 1, min(_MAX_MEASURED_ROWS, height))
        strip_width = -(-width // _MAX_STRIPS)
        strip_starts = np.arange(0, width, strip_width)
        strip_centres = (strip_starts + np.minimum(strip_starts + strip_width, width)) / 2
        areas = _measure_area_grid(grid, rows + 0.5, strip_centres)
        if areas is None:
            raise ValueError("Some pixels of the map lie outside the domain of its CRS.")
        square_metres_per_unit = areas.max() / _UNITS_PER_LARGEST_PIXEL
        return cls(square_metres_per_unit, rows, strip_width, areas / square_metres_per_unit)

    def to_square_metres(self, units: np.ndarray) -> Any:
        """Convert area units to nested lists of square metres; None without georeferencing."""
        if np.isnan(self.square_metres_per_unit):
            return None
        return (units * self.square_metres_per_unit).tolist()

    def to_areas(self, legend: Legend, totals: np.ndarray) -> Areas:
        """Convert the totals of the classes of `legend` to the public result."""
        square_metres = self.to_square_metres(totals[1])
        return Areas(legend, tuple(totals[0].tolist()), square_metres and tuple(square_metres))

    def compute_weights(self, tile: Window) -> np.ndarray:
        """Return the area units of a pixel in each row of `tile`, as int64 (row, strip)."""
        rows = np.arange(tile.top, tile.bottom)
        strips = [np.interp(rows, self.measured_rows, units) for units in self.units_per_pixel.T]
        return np.column_stack(strips).round().astype(np.int64)

    def compute_totals(self, values: np.ndarray, tile: Window, value_count: int) -> np.ndarray:
        """Return the totals of `values`, the pixels of `tile`. Larger values are ignored."""
        totals = np.zeros((2, value_count), np.int64)
        _accumulate_rows(totals, values, self.compute_weights(tile), tile.left, self.strip_width)
        return totals


def measure_class_areas(class_map: ClassMap, executor: Executor) -> Areas:
    """Sum the pixels and the area of each class over all tiles of `class_map`."""
    pixel_areas = PixelAreas.from_grid(class_map.grid)
    class_count = len(class_map.legend)
    tile_totals = class_map.map_tiles(
        executor, _measure_tile, "Measuring areas", pixel_areas, class_count
    )
    totals = sum(tile_totals, np.zeros((2, class_count), np.int64))
    return pixel_areas.to_areas(class_map.legend, totals)


def _measure_tile(
    classes: np.ndarray, tile: Window, pixel_areas: PixelAreas, class_count: int
) -> np.ndarray:
    return pixel_areas.compute_totals(classes, tile, class_count)


def measure_pixel_areas(grid: Georeference, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the area of the pixel at each position, in square metres; NaN where it is unknown."""
    with configure_rasterio():
        jacobians = compute_pixel_vectors(grid, rows, columns) if len(rows) else None
    areas = np.zeros(len(rows)) if jacobians is None else abs(np.linalg.det(jacobians.T))
    return np.where(areas > 0, areas, np.nan)


def normalize_pixel_areas(areas: np.ndarray) -> np.ndarray:
    """Divide `areas` by their mean. NaN becomes 1, as do all if they are within 1% of the mean."""
    if np.isnan(areas).all():
        return np.ones(len(areas))
    areas = np.nan_to_num(areas / np.nanmean(areas), nan=1)
    return (
        np.ones(len(areas)) if np.allclose(areas, 1, rtol=MAX_SCALE_DISTORTION, atol=0) else areas
    )


def _measure_area_grid(
    grid: Georeference, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray | None:
    """Return pixel areas in square metres with shape (row, column), or None if they are unknown."""
    with configure_rasterio():
        jacobians = compute_pixel_vectors(
            grid, np.repeat(rows, len(columns)), np.tile(columns, len(rows))
        )
    return None if jacobians is None else abs(np.linalg.det(jacobians.T)).reshape(len(rows), -1)


@inline
def accumulate_span(
    totals: np.ndarray,
    values: np.ndarray,
    y: int,
    start: int,
    stop: int,
    weights: np.ndarray,
    left: int,
    strip_width: int,
) -> None:
    """Add `values[y, start:stop]` to `totals`, ignoring values that it has no column for.

    `values` is a tile whose first column is `left`. `weights` is from `PixelAreas.compute_weights`.
    """
    while start < stop:
        strip = (left + start) // strip_width
        strip_stop = min(stop, (strip + 1) * strip_width - left)
        weight = weights[y, strip]
        # Runs of equal values are added at once: one increment for each pixel would stall on the
        # previous store to the same counter.
        for x in range(start + 1, strip_stop + 1):
            if x == strip_stop or values[y, x] != values[y, start]:
                if values[y, start] < totals.shape[1]:
                    totals[0, values[y, start]] += x - start
                    totals[1, values[y, start]] += (x - start) * weight
                start = x


@kernel
def _accumulate_rows(
    totals: np.ndarray, values: np.ndarray, weights: np.ndarray, left: int, strip_width: int
) -> None:
    for y in range(values.shape[0]):
        accumulate_span(totals, values, y, 0, values.shape[1], weights, left, strip_width)


def serialize_table(result: Areas | ZoneAreas, path: str) -> bytes:
    """Return `result` as CSV if that is the suffix of `path`, and otherwise as JSON."""
    if path.lower().endswith(".csv"):
        return result.to_csv().encode()
    return json.dumps({"generator": "mrhmm-geo areas", **result.to_dict()}).encode() + b"\n"


def write_table(path: str, content: bytes) -> None:
    """Write a serialized table atomically, and its checksum to a hidden sidecar."""
    with (
        filesystem.write_atomically(_get_checksum_path(path)) as sidecar,
        filesystem.write_atomically(path) as temporary,
    ):
        sidecar.write_bytes(_compute_checksum(content))
        temporary.write_bytes(content)


def is_unmodified_table(path: str) -> bool:
    """Return whether `path` is a table from `write_table` that has not been edited since.

    Without its checksum sidecar, a table is recognized by its header alone.
    """
    if not (filesystem.exists(path) if is_remote(path) else Path(path).is_file()):
        return False
    with filesystem.open_bytes(path) as file:
        header = file.read(max(map(len, _TABLE_HEADERS)))
        if not header.startswith(_TABLE_HEADERS):
            return False
        checksum = _compute_checksum(header + file.read())
    sidecar = _get_checksum_path(path)
    return not filesystem.exists(sidecar) or filesystem.read_files([sidecar]) == [checksum]


def _get_checksum_path(path: str) -> str:
    name = Path(path).name
    return f"{path.removesuffix(name)}.{name}.crc32"


def _compute_checksum(content: bytes) -> bytes:
    return b"%08x" % zlib.crc32(content)
