"""Features from the CSV files that spreadsheets and Earth Engine export."""

import csv
import json

import pytest
import shapely
from labelled import (
    BOX_NAMES,
    BOX_POINTS,
    BOXES,
    GRID,
    POINTS_LON_LAT,
    POINTS_UTM,
    read_box_names,
    write_point_table,
)
from rasters import to_map_coordinates, write_features

from mrhmm_geo.errors import InputError
from mrhmm_geo.labels.opening import open_labels

BOX_CENTROIDS = shapely.centroid(BOXES)


def write_csv(path, columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def format_geojson(geometries, crs="EPSG:4326"):
    members = {"geodesic": False}
    if crs != "EPSG:4326":
        members["crs"] = {"type": "name", "properties": {"name": crs}}
    return [
        json.dumps(members | shape.__geo_interface__)
        for shape in to_map_coordinates(geometries, crs)
    ]


@pytest.mark.parametrize(
    ("header", "row", "options"),
    [
        ("longitude,latitude,label", "{x},{y},{name}", {}),
        ("\ufeffLat (°); Lon (°);Klasse;", "{cy}; {cx};{name};", {"footer": ";;;\n"}),
        ("Survey,,,\n,,,\nX,Y,2024,date", "{x},{y},{name},2024-05-01", {"footer": ",,Total,"}),
        (
            "POINT_X\tPOINT_Y\tclass\tndvi",
            "{x}\t{y}\t{name}\t0.5",
            {"xy": POINTS_UTM, "name": "a.txt"},
        ),
        ("WKT,class", '"POINT ({x} {y})",{name}', {"footer": '"POINT (15 45)",NA'}),
    ],
)
def test_read_csv_finds_header_and_coordinates(tmp_path, header, row, options):
    labels = open_labels(write_point_table(tmp_path, header, row, **options), GRID)
    assert read_box_names(labels) == BOX_NAMES
    assert labels.legend.names == ("eau", "forêt")


def test_read_csv_uses_the_crs_of_a_prj(tmp_path):
    write_features(tmp_path / "a.shp", BOXES, crs="EPSG:3857")
    xy = shapely.get_coordinates(to_map_coordinates(BOX_POINTS, "EPSG:3857"))
    labels = open_labels(write_point_table(tmp_path, "x,y,class", "{x},{y},{name}", xy), GRID)
    assert read_box_names(labels) == BOX_NAMES
    assert str(tmp_path / "a.prj") in labels.paths


@pytest.mark.parametrize(
    ("header", "options", "cause"),
    [
        ("a,b,class", {}, "no columns of coordinates"),
        ("lon,lat,class", {"footer": "15°E,45,eau"}, "Row 5 holds '15°E'"),
        ("lon,lat,class", {"encoding": "cp1252"}, "not UTF-8.*CSV UTF-8"),
        ("lon,lat,class", {"footer": '15,45,"eau\n15,45,eau'}, "quotation mark"),
        ("lon,lat,class", {"footer": "15,45,sol, nu"}, "more cells"),
    ],
)
def test_read_csv_rejects_an_invalid_table(tmp_path, header, options, cause):
    with pytest.raises(InputError, match=rf"a\.csv.*{cause}"):
        open_labels(write_point_table(tmp_path, header, "{x},{y},{name}", **options), GRID)


@pytest.mark.parametrize("xy", [POINTS_LON_LAT, POINTS_UTM])
def test_read_csv_with_swapped_coordinates_names_the_cause(tmp_path, xy):
    with pytest.raises(InputError, match="x and y swapped"):
        open_labels(write_point_table(tmp_path, "x,y,class", "{y},{x},{name}", xy), GRID)


def test_read_csv_needs_coordinates_if_earth_engine_geometries_are_empty(tmp_path):
    columns = {"landcover": BOX_NAMES, ".geo": ['{"type":"MultiPoint","coordinates":[]}'] * 3}
    with pytest.raises(InputError, match="geometries: true"):
        open_labels(write_csv(tmp_path / "a.csv", columns), GRID)
    longitudes, latitudes = shapely.get_coordinates(
        to_map_coordinates(BOX_CENTROIDS, "EPSG:4326")
    ).T
    path = write_csv(tmp_path / "a.csv", columns | {"lon": longitudes, "lat": latitudes})
    assert read_box_names(open_labels(path, GRID)) == BOX_NAMES


@pytest.mark.parametrize("geometries", [BOX_CENTROIDS, BOXES], ids=["points", "polygons"])
@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857"])
def test_read_csv_reads_earth_engine_geometries(tmp_path, geometries, crs):
    columns = {"system:index": ["1_0", "1_1", "2_0"], "landcover": BOX_NAMES}
    path = write_csv(tmp_path / "a.csv", columns | {".geo": format_geojson(geometries, crs)})
    assert read_box_names(open_labels(path, GRID)) == BOX_NAMES
