"""When `train` retrains an existing model, and what the new model inherits from it."""

import sqlite3
from contextlib import closing

import pytest
from models import generate_scene
from rasters import make_box, write_features, write_raster

import mrhmm_geo as mg

pytestmark = pytest.mark.slow

PIXELS = generate_scene(128, 128, 0)[0]
SQUARES = [make_box(y, x, y + 20, x + 20) for y in (10, 70) for x in (10, 50, 90)]
NAMES = ["field", "forest", "water"] * 2


@pytest.fixture
def train_model(tmp_path):
    """A function that trains the same output file with the fast `paper` preset."""

    def train_to_output(images, labels, **options):
        output = tmp_path / "model.npz"
        return mg.train(images, labels, output, preset="paper", overwrite="own", **options)

    return train_to_output


def test_train_detects_an_edit_in_the_write_ahead_log(tmp_path, train_model):
    image = write_raster(tmp_path / "a.tif", PIXELS)
    labels = write_features(tmp_path / "labels.gpkg", SQUARES, name=NAMES)
    with closing(sqlite3.connect(labels)) as database:
        database.execute("PRAGMA journal_mode=WAL")
        assert [train_model(image, labels).up_to_date for _ in range(2)] == [False, True]
        database.execute("DELETE FROM labels WHERE fid = 1")
        database.commit()
        assert not train_model(image, labels).up_to_date


def test_train_detects_a_new_order_of_stacked_files(tmp_path, train_model):
    bands = [write_raster(tmp_path / f"{n}.tif", band) for n, band in enumerate(PIXELS)]
    labels = write_features(tmp_path / "labels.gpkg", SQUARES, name=NAMES)
    statuses = [
        train_model(order, labels, stack=True).up_to_date for order in (bands, bands, bands[::-1])
    ]
    assert statuses == [False, True, False]


def test_train_keeps_the_other_codes_when_a_class_is_renamed(tmp_path, train_model):
    image = write_raster(tmp_path / "a.tif", PIXELS)
    legends = []
    for n, names in enumerate([NAMES, [name.replace("field", "yard") for name in NAMES]]):
        legend = train_model(
            image, write_features(tmp_path / f"{n}.gpkg", SQUARES, name=names)
        ).legend
        legends.append(dict(zip(legend.names, legend.codes, strict=True)))
    assert legends == [{"field": 1, "forest": 2, "water": 3}, {"forest": 2, "water": 3, "yard": 4}]
    assert mg.Model.load(tmp_path / "model.npz").legend == legend


def test_evaluate_rejects_bare_codes_for_a_map_with_generated_codes(tmp_path, train_model):
    image = write_raster(tmp_path / "a.tif", PIXELS)
    path = tmp_path / "map.tif"
    named = write_features(tmp_path / "named.gpkg", SQUARES, name=NAMES)
    coded = write_features(tmp_path / "coded.gpkg", SQUARES, code=[3, 1, 2] * 2)
    (table := tmp_path / "codes.csv").write_text("code,name\n3,field\n1,forest\n2,water\n")
    mg.classify(image, model := train_model(image, named), path)
    for class_map in path, mg.predict(image, model):
        with pytest.raises(mg.InputError, match=r"1 is field.*`legend`"):
            mg.evaluate(class_map, coded)
    expected = mg.evaluate(path, named).accuracy
    assert mg.evaluate(path, coded, legend=table).accuracy == expected
    mg.classify(image, model, path, legend=table, overwrite=True)
    assert mg.evaluate(path, coded).accuracy == expected
