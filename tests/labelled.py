"""A small pixel grid, features on it, and functions that read labels as plain values."""

import numpy as np
import shapely
from rasterio.crs import CRS
from rasters import UTM, make_box, make_transform, to_map_coordinates, write_features

from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.legend import NO_CLASS

GRID = Georeference((40, 50), make_transform(), CRS.from_user_input(UTM).to_wkt())
BOXES = [make_box(0, 0, 4, 4), make_box(10, 10, 14, 14), make_box(20, 20, 24, 24)]
BOX_NAMES = ["forêt", "eau", "forêt"]
"""A class name for each of `BOXES`."""
BOX_POINTS = shapely.points([(offset + 0.5, offset + 0.5) for offset in (2, 12, 22)])
"""The centre of one pixel in each of `BOXES`."""
POINTS_LON_LAT = shapely.get_coordinates(to_map_coordinates(BOX_POINTS, "EPSG:4326"))
POINTS_UTM = shapely.get_coordinates(to_map_coordinates(BOX_POINTS, None))
STRIPES = (np.indices(GRID.shape)[1] // 17).astype("uint8")
"""Vertical stripes of the codes 0, 1 and 2."""


def open_features(directory, geometries=BOXES, field=None, **fields):
    """Write `geometries` and `fields` to a GeoPackage, and open it as labels on `GRID`."""
    path = write_features(directory / "a.gpkg", geometries, **fields)
    return open_labels(path, GRID, field=field)


def read_codes(labels, window=GRID.window):
    """Return the class code of each pixel, or -1 where it is unlabelled."""
    indices = labels.read(window)
    return np.where(indices == NO_CLASS, -1, labels.legend.code_table[indices].astype(int))


def read_box_names(labels):
    """Return the class name at each of `BOX_POINTS`, or None where it is unlabelled."""
    names = dict(enumerate(labels.legend.names))
    indices = labels.read(GRID.window)
    return [names.get(indices[offset, offset]) for offset in (2, 12, 22)]


def write_point_table(
    directory, header, row_format, xy=POINTS_LON_LAT, name="a.csv", encoding="utf-8", footer=""
):
    """Write a CSV of `xy` and `BOX_NAMES`. In `row_format`, cx and cy have a decimal comma."""
    rows = [
        row_format.format(
            x=x, y=y, cx=str(x).replace(".", ","), cy=str(y).replace(".", ","), name=class_name
        )
        for (x, y), class_name in zip(xy.tolist(), BOX_NAMES, strict=True)
    ]
    (directory / name).write_text("\n".join([header, *rows, footer]), encoding)
    return directory / name
