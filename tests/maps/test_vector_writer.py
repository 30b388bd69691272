"""Layer names, checksums and CRSs of vector outputs."""

import warnings

import numpy as np
import pyogrio
import pytest
from class_maps import generate_patches, read_features, write_class_map
from rasters import make_box

import mrhmm_geo as mg
from mrhmm_geo.geo.vector_reader import read_layer
from mrhmm_geo.maps import vector_writer


@pytest.fixture
def map_path(tmp_path):
    return write_class_map(tmp_path / "map.tif", generate_patches((80, 110)))


@pytest.mark.parametrize("name", ["cover.gpkg", "cover.fgb"])
@pytest.mark.slow
def test_checksum_does_not_depend_on_the_batch_size(map_path, monkeypatch, name):
    polygon_count = mg.polygons(map_path, map_path.with_name(name)).polygons
    for batch_size in 7, polygon_count:
        monkeypatch.setattr(vector_writer, "_READ_BATCH_SIZE", batch_size)
        assert mg.polygons(map_path, map_path.with_name(name)).up_to_date


def test_checksum_ignores_a_saved_style(map_path):
    output = mg.polygons(map_path, map_path.with_name("cover.gpkg")).output
    pyogrio.raw.write(
        output, None, [np.array(["<qgis/>"], "O")], ["styleQML"], layer="layer_styles"
    )
    assert mg.polygons(map_path, map_path.with_name("cover.gpkg")).up_to_date


@pytest.mark.parametrize(
    "stem",
    [
        "gpkg_cover",
        "GPKG",
        "sqlite_master",
        "SQLite_x",
        "rtree_a_geom",
        "layer_styles",
        "ogr_empty_table",
        "spatial_ref_sys",
        "geometry_columns",
        "st_geometry_columns",
        "(old) cover",
        "-1",
        ".hidden",
        "2024",
        "select",
        "it's; forêt",
        "a!b",
        "a.zip",
        "a#b%20",
    ],
)
@pytest.mark.parametrize("suffix", [".gpkg", ".fgb"])
def test_write_features_gives_a_readable_layer_for_any_file_name(map_path, stem, suffix):
    result = mg.polygons(map_path, map_path.with_name(stem + suffix))
    assert mg.polygons(map_path, map_path.with_name(stem + suffix)).up_to_date
    renamed = map_path.with_name(stem + suffix).rename(map_path.with_name("renamed" + suffix))
    assert len(read_features(renamed)[0]) == result.polygons


@pytest.mark.parametrize("name", ["cover.gpkg", "cover.fgb"])
def test_write_features_without_a_crs_neither_warns_nor_changes_filters(tmp_path, name):
    def generate_batches():
        assert warnings.filters == filters
        yield vector_writer.Features(np.array([make_box(0, 0, 1, 1).wkb], object), {})

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        filters = list(warnings.filters)
        vector_writer.write_features(str(tmp_path / name), generate_batches(), "Polygon", None, {})
    assert read_layer(str(tmp_path / name))[0].crs is None
