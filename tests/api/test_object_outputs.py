"""Results as DataFrames and GeoDataFrames, Zarr maps, `write_map` and STAC items."""

import io
import json

import geopandas
import numpy as np
import pandas as pd
import pystac
import pystac.validation
import pytest
import shapely
import xarray as xr
from catalogs import DATE, build_items, write_catalog
from class_maps import LEGEND, generate_patches, write_class_map
from geopandas.testing import assert_geodataframe_equal
from labelled import BOXES
from mosaics import TRANSFORM, get_expected_map, read_first_band, replace_mosaic_file
from rasters import write_features
from rio_cogeo import cog_validate
from servers import BUCKET, run_s3_server

import mrhmm_geo as mg
from mrhmm_geo.io.maps import read_legend
from mrhmm_geo.maps import zarr_writer
from mrhmm_geo.storage.filesystem import get_filesystem

pytestmark = pytest.mark.slow

MAP_CORNER = 500_000, 4_999_990, 500_010, 5_000_000


@pytest.fixture
def map_file(tmp_path):
    return write_class_map(tmp_path / "map.tif", generate_patches((40, 50)))


@pytest.mark.parametrize("has_zones", [False, True])
def test_areas_to_pandas_equals_the_csv(map_file, tmp_path, has_zones):
    zones = write_features(tmp_path / "zones.gpkg", BOXES) if has_zones else None
    result = mg.areas(map_file, zones=zones)
    expected = pd.read_csv(io.StringIO(result.to_csv().replace("'=", "=")))
    pd.testing.assert_frame_equal(result.to_pandas(), expected)


def test_areas_to_geopandas_equals_the_geopackage(map_file, tmp_path):
    zones = write_features(tmp_path / "zones.gpkg", BOXES)
    frame = mg.areas(map_file, tmp_path / "areas.gpkg", zones=zones).to_geopandas()
    expected = geopandas.read_file(tmp_path / "areas.gpkg").explode(ignore_index=True)
    assert_geodataframe_equal(frame, expected)


def test_compare_to_pandas_has_a_row_for_each_transition(map_file, tmp_path):
    new = write_class_map(tmp_path / "new.tif", generate_patches((40, 50), 1))
    frame = mg.compare(map_file, new).to_pandas().set_index(["old", "new"])
    expected = ((read_first_band(map_file) == 1) & (read_first_band(new) == 2)).sum()
    assert frame.loc["water", "forêt"].tolist() == [expected, expected]


def test_evaluate_estimates_areas_from_a_sample_in_memory(map_file):
    points = mg.sample(map_file, per_class=5).to_geopandas()
    points["reference"] = ["water", "forêt", "=field"] * 5
    frame = mg.evaluate(map_file, points).to_pandas()
    assert frame["name"].tolist() == list(LEGEND.names)
    assert frame["square_metres"].sum() == pytest.approx(sum(mg.areas(map_file).square_metres))


@pytest.mark.parametrize("name", ["cover.gpkg", "cover.parquet", "cover.shp"])
def test_polygons_writes_the_features_that_it_holds_in_memory(map_file, tmp_path, name):
    frame = mg.polygons(map_file, tmp_path / name).to_geopandas()
    expected = mg.polygons(map_file).to_geopandas()
    assert_geodataframe_equal(frame, expected, check_dtype=False, normalize=True)
    assert mg.polygons(map_file, tmp_path / name).up_to_date


def test_polygons_keeps_an_edited_shapefile(map_file, tmp_path):
    path = tmp_path / "cover.shp"
    mg.polygons(map_file, path).to_geopandas()[["name", "geometry"]].to_file(path)
    with pytest.raises(mg.InputError, match="overwrite=True"):
        mg.polygons(map_file, path, overwrite="own")


def test_classify_writes_zarr_from_workers(ortho, model_file, tmp_path, local_client, monkeypatch):
    monkeypatch.setattr(zarr_writer, "_CHUNK_SIDE", 256)
    path = tmp_path / "map.zarr"
    confidence = tmp_path / "confidence.tif"
    mg.classify(ortho, model_file, path, confidence=confidence, tile_size=320, client=local_client)
    classes = xr.open_zarr(path, decode_coords="all", mask_and_scale=False)["classes"]
    np.testing.assert_array_equal(classes, get_expected_map()[0])
    np.testing.assert_array_equal(read_first_band(confidence), get_expected_map()[1])
    assert (classes.rio.crs, classes.rio.transform()) == ("EPSG:32617", TRANSFORM)
    for attributes in classes.attrs, mg.predict(ortho, model_file).attrs:
        assert attributes["flag_values"] == [1, 2, 5]
        assert attributes["flag_meanings"] == "water forest field"


def test_classify_applies_the_overwrite_policy_to_zarr(ortho, model_file, tmp_path):
    path = tmp_path / "map.zarr"
    mg.classify(ortho, model_file, path)
    assert mg.classify(ortho, model_file, path).up_to_date
    assert sum(mg.areas(path).pixels) == (get_expected_map()[0] != 255).sum()
    replace_mosaic_file(ortho, 0)
    assert mg.classify(ortho, model_file, path, overwrite="own").tiles_run
    (path / "classes/c/0/0").unlink()
    with pytest.raises(mg.InputError, match="edited or damaged"):
        mg.classify(ortho, model_file, path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["map.zarr", "ortho"]


def test_classify_keeps_the_previous_zarr_map_on_failure(ortho, model_file, tmp_path, monkeypatch):
    def fail_to_write(*arguments):
        raise OSError("The disk is full.")

    mg.classify(ortho, model_file, path := tmp_path / "map.zarr")
    monkeypatch.setattr(zarr_writer, "_write_chunk", fail_to_write)
    with pytest.raises(OSError, match="disk is full"):
        mg.classify(ortho, model_file, path, force=True)
    assert mg.classify(ortho, model_file, path).up_to_date


def test_classify_reads_stac_and_writes_zarr_in_s3(ortho, model_file):
    write_catalog(ortho, build_items(ortho))
    output = f"s3://{BUCKET}/map.zarr"
    arguments = f"s3://{BUCKET}/ortho/catalog.json", model_file, output
    with run_s3_server():
        get_filesystem(output).put(str(ortho), f"{BUCKET}/ortho", recursive=True)
        mg.classify(*arguments, effort="fast")
        mg.classify(*arguments, overwrite="own", stac_item=f"s3://{BUCKET}/map.json")
        assert mg.classify(*arguments).up_to_date
        pixel_counts = mg.areas(output).pixels
    assert pixel_counts == tuple((get_expected_map()[0] == code).sum() for code in (1, 2, 5))


def test_classify_never_replaces_another_zarr_store(ortho, model_file, tmp_path):
    xr.Dataset({"a": ("x", [1])}).to_zarr(tmp_path / "data.zarr", consolidated=False)
    with pytest.raises(mg.InputError, match="never replaced"):
        mg.classify(ortho, model_file, tmp_path / "data.zarr", overwrite=True)


def test_write_map_writes_an_edited_array(ortho, model_file, tmp_path):
    classes = mg.predict(ortho, model_file)
    edited = classes.where(classes.x > 500_100, 9).where(classes.y < 3_999_990)
    path = tmp_path / "edited.tif"
    with pytest.raises(mg.InputError, match="value 9"):
        mg.write_map(edited, path)
    mg.write_map(edited, path, legend={9: "quarry"})
    expected = get_expected_map()[0].copy()
    expected[:, :100] = 9
    expected[:10] = 255
    np.testing.assert_array_equal(read_first_band(path), expected)
    assert read_legend(path).names == ("water", "forest", "field", "quarry")
    assert cog_validate(path)[0]
    with pytest.raises(mg.InputError, match="overwrite=True"):
        mg.classify(ortho, model_file, path, overwrite="own")


def test_classify_writes_a_valid_stac_item(ortho, model_file, tmp_path):
    items = build_items(ortho)
    path = tmp_path / "stac/map.json"
    arguments = items, model_file, tmp_path / "map.tif"
    mg.classify(*arguments)
    assert mg.classify(*arguments, stac_item=path).up_to_date
    # pystac bundles the core schemas, but would download those of the extensions.
    pystac.validation.validate_dict(json.loads(path.read_text()), extensions=[])
    item = pystac.read_file(path)
    asset = item.assets["classes"]
    assert item.datetime == DATE
    assert (item.ext.proj.code, item.ext.proj.shape) == ("EPSG:32617", [530, 700])
    assert [(c.value, c.name) for c in asset.ext.classification.classes][2] == (5, "field")
    assert asset.get_absolute_href() == str(tmp_path / "map.tif")
    assert item.bbox[0] == pytest.approx(items[0].bbox[0])


def test_classify_keeps_another_stac_item(ortho, model_file, tmp_path):
    build_items(ortho)[0].save_object(dest_href=str(path := tmp_path / "item.json"))
    with pytest.raises(mg.InputError, match="overwrite=True"):
        mg.classify(ortho, model_file, tmp_path / "map.tif", stac_item=path)


@pytest.mark.parametrize(
    ("edit_classes", "name", "options", "message"),
    [
        (lambda classes: classes, "ortho/0.tif", {}, "may be the array's own source"),
        (lambda classes: classes, "a.tif", {"legend": {255: "quarry"}}, "array's nodata value"),
        (
            lambda classes: classes.assign_coords(spatial_ref=0),
            "a.tif",
            {},
            "lost its CRS and nodata value",
        ),
    ],
)
def test_write_map_refuses_to_lose_data(ortho, model_file, edit_classes, name, options, message):
    classes = edit_classes(mg.predict(ortho, model_file))
    path = ortho / "0.tif" if name.startswith("ortho") else ortho.parent / name
    with pytest.raises(mg.InputError, match=message):
        mg.write_map(classes, path, overwrite=True, **options)


def test_areas_keeps_large_zone_ids_next_to_a_missing_one(map_file):
    ids = pd.array([2**53 + 1, None], dtype="Int64")
    zones = geopandas.GeoDataFrame({"zone": ids}, geometry=[shapely.box(*MAP_CORNER)] * 2)
    assert mg.areas(map_file, zones=zones, id="zone").to_geopandas().zone[0] == str(2**53 + 1)
