"""An in-memory layer of vector features: their ids, geometries and attribute fields."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

import numpy as np
import shapely

log = logging.getLogger(__name__)

_MAX_LOGGED_IDS = 20


@dataclass(frozen=True)
class Layer:
    """The features of one layer of a vector file. Each array has one entry for each feature."""

    name: str
    """The name used in messages: the file's path, with the layer's name if it has several."""
    title: str
    """The file name without its suffix, or the layer's name if the file has several layers."""
    crs: str | None
    """The CRS as WKT, or None if the file declares none."""
    ids: np.ndarray
    """GDAL's feature ids (FIDs). The parts of a multipart feature may repeat one."""
    geometries: np.ndarray
    """Shapely geometries, with None for a feature that has none."""
    fields: dict[str, np.ndarray]
    is_kml: bool = False
    """Whether the layer is a KML folder, whose own name may then be the class."""

    def select(self, rows: np.ndarray) -> Layer:
        """Return a layer of the features at `rows`, given as indices or as a boolean mask."""
        fields = {name: values[rows] for name, values in self.fields.items()}
        return replace(self, ids=self.ids[rows], geometries=self.geometries[rows], fields=fields)

    def log_features(
        self, rows: np.ndarray, description: str, level: int = logging.WARNING
    ) -> None:
        """Log the count and the ids of the features at `rows`, if there are any.

        `description` completes the sentence "3 feature(s) ...".
        """
        ids = np.unique(self.ids[rows])
        if not len(ids):
            return
        id_list = ", ".join(map(str, ids[:_MAX_LOGGED_IDS]))
        if len(ids) > _MAX_LOGGED_IDS:
            id_list += ", ..."
        log.log(level, "%s: %d feature(s) %s (ids %s).", self.name, len(ids), description, id_list)


def is_outside_degree_range(geometries: np.ndarray) -> bool:
    """Return whether most coordinates are too large to be a longitude and a latitude."""
    # Longitudes may run from 0 to 360.
    is_outside = (abs(shapely.get_coordinates(geometries)) > (360, 90)).any(axis=1)
    return 2 * is_outside.sum() > len(is_outside)
