"""Outputs of the map analysis functions that were edited or damaged after they were written."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
import rasterio
from class_maps import generate_patches, write_class_map
from rasters import make_box, write_features

import mrhmm_geo as mg


@pytest.fixture
def map_path(tmp_path):
    return write_class_map(tmp_path / "map.tif", generate_patches((80, 110)))


def write_output(map_path, name, **options):
    output = map_path.with_name(name)
    if name == "change.tif":
        return mg.compare(map_path, map_path, output, **options)
    if name.startswith("areas"):
        zones = map_path.with_name("zones.fgb")
        if not zones.exists():
            write_features(zones, [make_box(0, 0, 40, 50), make_box(20, 0, 80, 110)])
        return mg.areas(map_path, output, zones=zones, **options)
    return (mg.sample if name == "sample.gpkg" else mg.polygons)(map_path, output, **options)


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        for function in "IsEmpty", "MinX", "MaxX", "MinY", "MaxY":  # used by the R-tree's triggers
            database.create_function(f"ST_{function}", 1, lambda geometry: 0)
        database.execute(statement)


def invert_trailing_bits(path):
    content = path.read_bytes()
    path.write_bytes(content[:-30] + bytes(byte ^ 1 for byte in content[-30:-10]) + content[-10:])


def replace_pixels(path):
    with rasterio.open(path, "r+", IGNORE_COG_LAYOUT_BREAK="YES") as dataset:
        dataset.write(np.full((1, 9, 9), 101, dataset.dtypes[0]), window=((0, 9), (0, 9)))


def replace_pixels_and_delete_sidecar(path):
    replace_pixels(path)
    path.with_name(f"{path.name}.aux.xml").unlink()


def rename_class(path):
    path.write_bytes(path.read_bytes().replace(b"water", b"river"))


MODIFICATIONS = [
    ("change.tif", invert_trailing_bits),
    ("change.tif", replace_pixels),
    ("change.tif", replace_pixels_and_delete_sidecar),
    ("cover.fgb", invert_trailing_bits),
    ("cover.fgb", lambda path: path.write_bytes(path.read_bytes()[:-500])),
    ("cover.gpkg", lambda path: execute_sql(path, "UPDATE cover SET code = 9 WHERE fid = 2")),
    ("cover.gpkg", lambda path: execute_sql(path, "ALTER TABLE cover ADD COLUMN note TEXT")),
    ("sample.gpkg", lambda path: execute_sql(path, "DELETE FROM sample WHERE fid = 2")),
    ("areas.gpkg", lambda path: execute_sql(path, "UPDATE areas SET water_m2 = 0")),
    ("areas.csv", rename_class),
    ("areas.json", rename_class),
]


@pytest.mark.parametrize(("name", "modify"), MODIFICATIONS)
@pytest.mark.slow
def test_modified_output_is_replaced_only_with_overwrite(map_path, name, modify):
    write_output(map_path, name)
    output = map_path.with_name(name)
    modify(output)
    modified = output.read_bytes()
    for options in {}, {"overwrite": "own"}, {"force": True}:
        with pytest.raises(mg.InputError, match="overwrite=True"):
            write_output(map_path, name, **options)
    assert output.read_bytes() == modified
    write_output(map_path, name, overwrite=True)
    assert output.read_bytes() != modified
    modification_time = output.stat().st_mtime_ns
    write_output(map_path, name)
    assert output.stat().st_mtime_ns == modification_time


def test_compare_restores_the_sidecar_of_an_unmodified_change_map(map_path):
    write_output(map_path, "change.tif")
    sidecar = map_path.with_name("change.tif.aux.xml")
    sidecar.unlink()
    write_output(map_path, "change.tif")
    assert sidecar.exists()
