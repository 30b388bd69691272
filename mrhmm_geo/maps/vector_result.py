"""The base class of results that are vector features, in a file or in memory."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from mrhmm_geo.objects import import_extra
from mrhmm_geo.storage import filesystem
from mrhmm_geo.storage.listing import has_suffix
from mrhmm_geo.storage.provenance import WriteResult

if TYPE_CHECKING:
    import geopandas

_FILE_NAME = "features.gpkg"


@dataclass
class VectorResult(WriteResult):
    """Features that were written to `output`, or that are held in memory if it is None."""

    _geopackage = b""

    @classmethod
    def compute_in_memory(cls, write: Callable[[Path], Self]) -> Self:
        """Call `write` with a temporary GeoPackage, and return its result with that content."""
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, _FILE_NAME)
            result = write(path)
            result._geopackage = path.read_bytes()
        result.output = None
        return result

    def to_geopandas(self) -> geopandas.GeoDataFrame:
        """Return the features, with the columns of the GeoPackage."""
        return self._read_layer(0)  # the second layer of a GeoPackage holds its style

    def _read_layer(self, layer: str | int) -> geopandas.GeoDataFrame:
        from mrhmm_geo.geo.vector_reader import VectorFile, handle_read_errors
        from mrhmm_geo.maps.vector_exports import SHAPEFILE_FIELDS

        geopandas = import_extra("geopandas", "geopandas", "to_geopandas")
        if self.output is None:
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, _FILE_NAME)  # GDAL warns about bytes without a suffix
                path.write_bytes(self._geopackage)
                return geopandas.read_file(path, layer=layer)
        if has_suffix(self.output, ".parquet"):
            with filesystem.open_bytes(self.output) as file:
                return geopandas.read_parquet(file)
        source = VectorFile.open(self.output).entries[0].source
        with handle_read_errors(self.output, self.output):
            frame = geopandas.read_file(source, layer=layer)
        return frame.rename(columns={short: name for name, short in SHAPEFILE_FIELDS.items()})
