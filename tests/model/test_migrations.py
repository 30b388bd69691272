"""The files that each release wrote still open and give its maps. They are never regenerated."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import rasterio
from affine import Affine

import mrhmm_geo as mg
from mrhmm_geo.feature_store import reader, writer
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.io.maps import read_legend
from mrhmm_geo.labels.opening import open_labels

RELEASES = sorted((Path(__file__).parents[1] / "stored").iterdir())
KINDS = "dense", "drawn", "small", "paper"

for_each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
since_release_2 = pytest.mark.parametrize("release", RELEASES[1:], ids=lambda path: path.name)


def assert_matches_release(classes, release, kind):
    with np.load(release / "expected.npz") as expected:
        assert np.mean(classes.values == expected[kind]) > 0.998  # CPUs round differently


@pytest.mark.slow
@for_each_release
@pytest.mark.parametrize("kind", KINDS)
def test_predict_reproduces_the_map_of_a_released_model(release, kind):
    assert mg.Model.load(release / f"{kind}.npz").legend.codes == (1, 2, 3)
    assert_matches_release(
        mg.predict(release / "scene.tif", release / f"{kind}.npz"), release, kind
    )


@for_each_release
@pytest.mark.parametrize("kind", KINDS)
def test_save_preserves_a_migrated_model(release, kind, tmp_path):
    model = mg.Model.load(release / f"{kind}.npz")
    model.save(tmp_path / "model.npz")
    loaded = mg.Model.load(tmp_path / "model.npz")
    assert type(loaded.classifier) is type(model.classifier)
    assert loaded.digest == model.digest
    assert loaded.training == model.training


@pytest.mark.slow
@for_each_release
def test_predict_reads_a_released_feature_store(release, tmp_path):
    shutil.unpack_archive(release / "store.zip", store := tmp_path / "store.zarr")
    assert_matches_release(mg.predict(store, release / "dense.npz"), release, "dense")


@pytest.mark.slow
@for_each_release
def test_predict_recomputes_the_features_of_a_released_store_off_the_blocks(release, tmp_path):
    # The released scenes start at a block's corner, so the scene and its store are moved.
    scene = shutil.copy(release / "scene.tif", tmp_path)
    with rasterio.open(scene, "r+") as dataset:
        dataset.transform = transform = dataset.transform @ Affine.translation(2, 7)
    shutil.unpack_archive(release / "store.zip", store := str(tmp_path / "store.zarr"))
    record = reader.read_record(store)
    _, manifest = reader.read_layout_and_manifest(store, record)
    record["layout"]["georeference"]["transform"] = transform[:6]
    writer.write_record(store, record, manifest)
    expected = mg.predict(scene, release / "dense.npz").values
    np.testing.assert_array_equal(mg.predict(store, release / "dense.npz"), expected)
    assert (expected != mg.predict(release / "scene.tif", release / "dense.npz").values).any()


@for_each_release
def test_areas_reads_a_released_map(release):
    assert read_legend(release / "map.tif").names == ("water", "forest", "field")
    with np.load(release / "expected.npz") as expected:
        counts = np.bincount(expected["drawn"].ravel())[1:4]
    assert mg.areas(release / "map.tif").pixels == tuple(counts)


def copy_and_update(source, directory, statement):
    """Copy a GeoPackage and fill in a field with SQL, as a user does in a GIS."""
    path = Path(shutil.copy(source, directory))
    with closing(sqlite3.connect(path)) as database, database:
        triggers = database.execute("SELECT name FROM sqlite_master WHERE type = 'trigger'")
        for (name,) in triggers.fetchall():  # they call functions that only GDAL provides
            database.execute(f'DROP TRIGGER "{name}"')
        database.execute(statement)
    return path


@since_release_2
def test_evaluate_reads_a_released_sample_file(release, tmp_path):
    statement = "UPDATE sample SET reference = 'forest'"
    path = copy_and_update(release / "sample.gpkg", tmp_path, statement)
    estimates = mg.evaluate(release / "map.tif", path)
    pixel_counts = mg.areas(release / "map.tif").pixels
    assert estimates.accuracy == pytest.approx(pixel_counts[1] / sum(pixel_counts))


@since_release_2
def test_open_labels_reads_a_released_review_file(release, tmp_path):
    path = copy_and_update(release / "review.gpkg", tmp_path, "UPDATE next SET class = 'forest'")
    grid = replace(scan_mosaic(release / "scene.tif").georeference, shape=(384, 384))
    assert open_labels(path, grid).legend.names == ("forest",)
