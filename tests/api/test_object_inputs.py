"""GeoDataFrames, geometries, GeoParquet, DataArrays and dicts act as the files that they equal."""

import geopandas
import numpy as np
import pandas as pd
import pytest
import rioxarray
import shapely
from class_maps import LEGEND, generate_patches, write_class_map
from labelled import BOX_NAMES, BOXES, GRID, STRIPES
from mosaics import get_expected_map, read_first_band
from rasters import make_transform, write_features, write_raster

import mrhmm_geo as mg
from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.options import LegendOptions, parse_options

AREA = shapely.Point(500_400, 3_999_800).buffer(90)


def assert_equal_labels(actual, expected):
    assert actual.legend == expected.legend
    np.testing.assert_array_equal(actual.read(GRID.window), expected.read(GRID.window))


@pytest.fixture
def label_file(tmp_path):
    return write_features(tmp_path / "labels.gpkg", BOXES, name=BOX_NAMES)


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_open_labels_reads_a_geodataframe(label_file, dtype):
    frame = geopandas.read_file(label_file).astype({"name": dtype}).to_crs(4326)
    assert_equal_labels(open_labels(frame, GRID), open_labels(label_file, GRID))


def test_open_labels_gives_a_geodataframe_the_fingerprint_of_its_file(label_file):
    labels = open_labels(geopandas.read_file(label_file), GRID)
    assert labels.compute_fingerprint() == open_labels(label_file, GRID).compute_fingerprint()


def test_open_labels_reads_geoparquet(label_file, tmp_path):
    geopandas.read_file(label_file).to_parquet(path := tmp_path / "labels.parquet")
    assert_equal_labels(open_labels(path, GRID), open_labels(label_file, GRID))


def test_open_labels_skips_a_null_class_of_a_geodataframe(label_file):
    frame = geopandas.read_file(label_file).assign(name=pd.array([3, None, 7], "Int64"))
    assert open_labels(frame, GRID).legend.codes == (3, 7)


def test_open_labels_overlays_objects_in_order(label_file):
    frame = geopandas.read_file(label_file)
    labels = open_labels([frame, frame[:1].assign(name="eau")], GRID)
    assert labels.legend.names[labels.read(GRID.window)[1, 1]] == "eau"


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("pixel_size", [1, 2])
def test_open_labels_reads_a_data_array(tmp_path, pixel_size, masked):
    transform = make_transform(size=pixel_size)
    path = write_raster(tmp_path / "labels.tif", STRIPES, nodata=2, transform=transform)
    array = rioxarray.open_rasterio(path, masked=masked)
    assert_equal_labels(open_labels(array, GRID), open_labels(path, GRID))


@pytest.mark.parametrize(
    "legend",
    [
        {7: "eau", 9: "forêt"},
        {"eau": 7, "forêt": 9},
        {7: ("eau", "#000001"), 9: ("forêt", (0, 0, 2))},
        {"eau": {"code": 7, "name": "eau"}, "forêt": {"code": 9, "name": "forêt"}},
        pd.DataFrame({"code": [7, 9], "name": ["eau", "forêt"]}),
        pd.DataFrame({"code": [7, 9], "name": ["eau", "forêt"]}).set_index("code"),
    ],
)
def test_open_labels_applies_a_legend_object(label_file, legend):
    result = open_labels(label_file, GRID, **parse_options(LegendOptions, {"legend": legend}))
    assert dict(zip(result.legend.codes, result.legend.names, strict=True)) == {
        7: "eau",
        9: "forêt",
    }


@pytest.mark.slow
@pytest.mark.parametrize("option", ["aoi", "mask"])
def test_classify_accepts_vector_objects(ortho, model_file, tmp_path, option):
    frame = geopandas.GeoDataFrame(geometry=[AREA], crs=32617)
    frame.to_file(tmp_path / "area.gpkg")
    frame.to_parquet(tmp_path / "area.parquet")
    values = [tmp_path / "area.gpkg", tmp_path / "area.parquet", frame, frame.geometry, AREA]
    for index, value in enumerate(values):
        mg.classify(ortho, model_file, tmp_path / f"{index}.tif", **{option: value})
        np.testing.assert_array_equal(
            read_first_band(tmp_path / f"{index}.tif"), read_first_band(tmp_path / "0.tif")
        )


@pytest.mark.slow
def test_classify_sends_a_mask_array_to_workers(ortho, model_file, tmp_path, local_client):
    band = mg.open_mosaic(ortho).isel(band=0)
    mask = (band.x > 500_300) & (band.y < 3_999_900)
    mask = mask.transpose("y", "x").rio.write_crs(32617)
    mg.classify(ortho, model_file, tmp_path / "map.tif", mask=mask, client=local_client)
    is_nodata = mask.values | (get_expected_map()[0] == 255)
    np.testing.assert_array_equal(read_first_band(tmp_path / "map.tif") == 255, is_nodata)
    assert mg.classify(ortho, model_file, tmp_path / "map.tif", mask=mask).up_to_date


@pytest.mark.slow
def test_evaluate_matches_a_predicted_array_by_name(ortho, model_file):
    classes = mg.predict(ortho, model_file).compute()
    scores = mg.evaluate(classes, classes)
    assert (scores.names, scores.accuracy) == (("water", "forest", "field"), 1)


@pytest.mark.slow
def test_areas_accepts_a_geodataframe_of_zones(label_file, tmp_path):
    path = write_class_map(tmp_path / "map.tif", generate_patches(GRID.shape))
    frame = geopandas.read_file(label_file)
    result = mg.areas(path, zones=frame, id="name")
    assert result == mg.areas(path, zones=label_file, id="name")
    assert result.legend == LEGEND


@pytest.mark.parametrize(
    ("call", "accepted_type"),
    [
        (lambda path: mg.evaluate(path, pd.DataFrame({"code": [1]})), "GeoDataFrame"),
        (lambda path: mg.evaluate(path, AREA), "GeoDataFrame"),
        (lambda path: mg.areas(np.zeros((2, 2))), "DataArray"),
        (lambda path: mg.areas(path, zones=3), "shapely"),
        (lambda path: mg.featurize({"a": 1}, path.with_suffix(".zarr")), "STAC Item"),
        (lambda path: mg.evaluate(path, path, legend=[1]), "DataFrame"),
    ],
)
def test_functions_list_the_accepted_types(tmp_path, call, accepted_type):
    with pytest.raises(mg.InputError, match=accepted_type):
        call(write_class_map(tmp_path / "map.tif", generate_patches((8, 8))))
