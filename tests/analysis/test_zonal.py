"""Class areas within zones."""

import csv
import json

import numpy as np
import pytest
import shapely
from class_maps import LEGEND, generate_patches, read_features, write_class_map
from rasters import make_box, write_features

import mrhmm_geo as mg

INDICES = generate_patches((80, 110))
ZONE_NAMES = ["=1+1", "Süd, 2"]
FIRST_ZONE_PIXELS = np.bincount(INDICES[:40, :50].ravel())[:3].tolist()


@pytest.fixture
def map_path(tmp_path):
    return write_class_map(tmp_path / "map.tif", INDICES)


@pytest.fixture
def zones_path(tmp_path):
    boxes = [make_box(0, 0, 40, 50), make_box(20, 0, 80, 110)]
    return write_features(tmp_path / "zones.gpkg", boxes, crs="EPSG:3857", Name=ZONE_NAMES)


def get_pixel_counts(result):
    return np.array([areas.pixels for _, areas in result.zones])


@pytest.mark.slow
def test_areas_of_overlapping_reprojected_zones_match_shapely(tmp_path, map_path, local_client):
    rng = np.random.default_rng(0)
    discs = shapely.buffer(shapely.points(rng.uniform(-10, 120, (60, 2))), rng.uniform(1, 30, 60))
    zones = [*shapely.symmetric_difference(discs[:30], discs[30:]), make_box(500, 0, 510, 9), None]
    zones = shapely.set_precision(zones, 1 / 37)
    path = write_features(tmp_path / "zones.gpkg", zones, crs="EPSG:4326")
    rows, columns = np.indices(INDICES.shape) + 0.5
    masks = [shapely.contains_xy(zone, columns, rows) for zone in zones]
    expected = np.array([np.bincount(INDICES[mask], minlength=3)[:3] for mask in masks])
    # Reprojection may move a boundary across the pixel centres that almost touch it.
    tolerances = [
        shapely.dwithin(boundary, shapely.points(columns, rows), 2e-3).sum()
        for boundary in shapely.boundary(zones)
    ]
    assert sum(tolerances) < 40

    counts = get_pixel_counts(mg.areas(map_path, zones=path, workers=1))
    assert (abs(counts - expected).sum(axis=1) <= tolerances).all()
    array = mg.open_mosaic(map_path, chunks=(17, 40))[0]
    array_counts = get_pixel_counts(mg.areas(array, zones=path, client=local_client))
    np.testing.assert_array_equal(array_counts, counts)


def test_areas_counts_each_pixel_once_if_zones_partition_the_map(tmp_path, map_path):
    centres = shapely.multipoints(np.random.default_rng(1).integers(0, 110, (90, 2)) + 0.5)
    cells = shapely.get_parts(
        shapely.voronoi_polygons(centres, extend_to=make_box(-9, -9, 130, 130))
    )
    result = mg.areas(map_path, zones=write_features(tmp_path / "zones.fgb", cells))
    assert tuple(get_pixel_counts(result).sum(axis=0)) == mg.areas(map_path).pixels


@pytest.mark.parametrize("suffix", [".csv", ".json", ".gpkg"])
def test_areas_keeps_an_existing_table(tmp_path, map_path, zones_path, suffix):
    output = tmp_path / f"areas{suffix}"
    mg.areas(map_path, output, zones=zones_path, id="name")
    modification_time = output.stat().st_mtime_ns
    mg.areas(map_path, output, zones=zones_path, id="name")
    assert output.stat().st_mtime_ns == modification_time
    with pytest.raises(mg.InputError, match="made from other inputs"):
        mg.areas(map_path, output, zones=zones_path)


def test_areas_writes_zones_to_csv(tmp_path, map_path, zones_path):
    mg.areas(map_path, tmp_path / "areas.csv", zones=zones_path, id="name")
    rows = list(csv.DictReader((tmp_path / "areas.csv").read_text("utf-8").splitlines()))
    assert [row["zone"] for row in rows] == ["'=1+1"] * 3 + ["Süd, 2"] * 3
    assert [float(row["square_metres"]) for row in rows[:3]] == FIRST_ZONE_PIXELS


def test_areas_writes_zones_to_json(tmp_path, map_path, zones_path):
    result = mg.areas(map_path, tmp_path / "areas.json", zones=zones_path, id="name")
    assert json.loads((tmp_path / "areas.json").read_text())["zones"] == result.to_dict()["zones"]
    assert "Süd, 2" in str(result)


def test_areas_writes_zones_to_a_geopackage_in_their_crs(tmp_path, map_path, zones_path):
    mg.areas(map_path, tmp_path / "areas.gpkg", zones=zones_path, id="name")
    geometries, fields, crs = read_features(tmp_path / "areas.gpkg")
    assert crs == "EPSG:3857"
    assert shapely.equals(geometries, read_features(zones_path)[0]).all()
    assert [fields[f"{name}_m2"][0] for name in LEGEND.names] == FIRST_ZONE_PIXELS
    assert fields["zone"].tolist() == ZONE_NAMES


def test_areas_rejects_invalid_zones_and_outputs(tmp_path, map_path):
    zones = write_features(tmp_path / "zones.gpkg", [make_box(0, 0, 9, 9)], parcel=[7])
    points = write_features(tmp_path / "points.gpkg", [shapely.Point(3, 3)])
    disjoint = write_features(tmp_path / "disjoint.gpkg", [make_box(900, 0, 909, 9)])
    (tmp_path / "foreign.csv").write_text("a,b")
    for options, message in (
        ({"zones": zones, "id": "plot"}, "no field 'plot'.*parcel"),
        ({"zones": zones, "layer": "plots"}, "Pass `layer`"),
        ({"zones": points}, "not polygons"),
        ({"zones": disjoint}, "misses"),
        ({"id": "parcel"}, "Pass `zones`"),
        ({"output": tmp_path / "a.gpkg"}, "ends in .csv or .json"),
        ({"output": tmp_path / "foreign.csv"}, "overwrite=True"),
        ({"zones": zones, "output": zones, "overwrite": True}, "would overwrite"),
    ):
        with pytest.raises(mg.InputError, match=message):
            mg.areas(map_path, **options)
