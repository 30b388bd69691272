"""The `Georeference` type, and the comparison of the horizontal datums of CRS definitions.

A georeference, also called a grid, is a raster's shape together with the geotransform and CRS
that locate its pixels. Every CRS is held as WKT, so that a grid is cheap to compare and pickle.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from affine import Affine
from rasterio.crs import CRS

from mrhmm_geo.geo.global_grid import compute_global_position, round_position
from mrhmm_geo.storage.paths import compute_digest
from mrhmm_geo.window import ALIGNMENT, Window

_UNNAMED_DATUM = re.compile(r"unknown|unnamed|not.specified", re.IGNORECASE)


@dataclass(frozen=True)
class Georeference:
    """A pixel grid and its position on the Earth. Feature stores hold all of its fields."""

    shape: tuple[int, int]
    """The number of rows and columns."""
    transform: Affine
    """The geotransform from (column, row) to (x, y). It is the identity if the raster has none."""
    crs: str | None = None
    """The CRS as WKT. If there are `gcps`, it is the CRS of their coordinates."""
    gcps: tuple[tuple[float, float, float, float, float], ...] = ()
    """The row, column, x, y and z of each ground control point."""
    rpcs: dict[str, Any] | None = None
    """The rational polynomial coefficients, as returned by rasterio's `RPC.to_dict`."""
    pixel_is_point: bool = False
    """Whether the raster's AREA_OR_POINT tag is "Point"."""

    @property
    def window(self) -> Window:
        """The window that covers the entire grid."""
        return Window.from_shape(self.shape)

    @property
    def global_offset(self) -> tuple[int, int]:
        """The row and column of pixel (0, 0) on the global grid, which `global_grid` describes.

        Without a geotransform, the origin is a ground control point, or else pixel (0, 0).
        """
        if self.gcps and self.transform.is_identity:
            row, column, *_ = min(self.gcps, key=lambda point: point[2:])
            return round_position(-row), round_position(-column)
        row, column = compute_global_position(self.transform)
        return round_position(row), round_position(column)

    @property
    def block_offset(self) -> tuple[int, int]:
        """The row and column of pixel (0, 0) within its coarsest block."""
        row, column = self.global_offset
        return row % ALIGNMENT, column % ALIGNMENT

    def to_global(self, window: Window) -> Window:
        """Return `window` in the rows and columns of the global grid, as Python integers."""
        return Window(*map(int, window)).shift(*self.global_offset)

    def snap_to_blocks(self, window: Window) -> Window:
        """Return `window` with its edges moved outwards to those of the coarsest blocks."""
        rows, columns = self.block_offset
        return window.shift(rows, columns).snap(ALIGNMENT).shift(-rows, -columns)

    def compute_fingerprint(self) -> str:
        """Hash the values that locate the pixels. Maps store the hash, so their order is fixed."""
        return compute_digest(self.shape, tuple(self.transform), self.crs, self.gcps, self.rpcs)


class _Datum(NamedTuple):
    name: str | None
    """The normalized name, or None if only the ellipsoid is known, as in most PROJ strings."""
    semi_major_axis: str


def has_compatible_datum(first_crs: str, second_crs: str) -> bool:
    """Return whether two CRSs name the same datum, or one names none and the ellipsoids match."""
    first = _get_datum(first_crs)
    second = _get_datum(second_crs)
    if first is None or second is None or first.semi_major_axis != second.semi_major_axis:
        return False
    return first.name is None or second.name is None or first.name == second.name


def rank_definition(crs: str) -> tuple[bool, bool]:
    """Return a sort key that prefers a CRS with a named datum, and then one with an EPSG code."""
    datum = _get_datum(crs)
    authority = _parse_projjson(crs).get("id", {}).get("authority")
    return not (datum and datum.name), authority != "EPSG"


@lru_cache(256)
def _get_datum(crs: str) -> _Datum | None:
    """Return the horizontal datum, or None for a CRS that is not tied to an ellipsoid."""
    node = _parse_projjson(crs)
    # Compound, bound and projected CRSs each wrap another CRS.
    while inner := node.get("source_crs") or node.get("base_crs") or node.get("components"):
        node = inner[0] if isinstance(inner, list) else inner
    datum = node.get("datum") or node.get("datum_ensemble") or {}
    if not (ellipsoid := datum.get("ellipsoid")):
        return None
    # Remove ESRI's "D_" prefix, PROJ's "ensemble" suffix and all punctuation.
    name = re.sub(r"^d_| ensemble$|[\W_]", "", datum["name"].casefold())
    return _Datum(
        None if _UNNAMED_DATUM.search(datum["name"]) else name,
        str(ellipsoid.get("semi_major_axis") or ellipsoid.get("radius")),
    )


@lru_cache(256)
def _parse_projjson(crs: str) -> dict[str, Any]:
    return CRS.from_wkt(crs).to_dict(projjson=True)
