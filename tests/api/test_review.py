"""`review`, and reading its answered query windows as labels."""

import shutil
import sqlite3
from contextlib import closing
from xml.etree import ElementTree

import numpy as np
import pyogrio.raw
import pytest
import shapely
from labelled import (
    GRID,
)
from models import generate_scene, sample_label_squares
from rasters import make_box, make_transform, write_features, write_raster

import mrhmm_geo as mg
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.training.dataset import TrainingSettings
from mrhmm_geo.window import Window

pytestmark = pytest.mark.slow

NAMES = np.array(["water", "<forest>", "field"], object)
PIXELS, LABELS = generate_scene(256, 256, 2)
SQUARES, CLASSES = sample_label_squares(LABELS, 12, 7)
NOVEL_STRIP = Window(0, 256, 256, 304)
REVIEW_GRID = Georeference((256, 304), make_transform(), GRID.crs)


def read_review_layer(path, layer):
    """Return the fields of a layer, and the pixel window of each feature."""
    metadata, _, shapes, columns = pyogrio.raw.read(path, layer=layer)
    left, bottom, right, top = shapely.bounds(shapely.from_wkb(shapes)).T
    (left, top), (right, bottom) = (
        ~make_transform() @ (left, top),
        ~make_transform() @ (right, bottom),
    )
    boxes = np.rint(np.c_[top, left, bottom, right]).astype(int).tolist()
    return dict(zip(metadata["fields"], columns, strict=True)), [
        Window(*window) for window in boxes
    ]


def write_answers(path, answers):
    with closing(sqlite3.connect(path)) as file:
        for name in "ST_IsEmpty", "ST_MinX", "ST_MaxX", "ST_MinY", "ST_MaxY":
            file.create_function(name, 1, lambda _: 0)  # named by triggers that do not fire
        file.executemany("UPDATE next SET class = ? WHERE rank = ?", answers)
        file.commit()


@pytest.fixture(scope="module")
def review_run(tmp_path_factory):
    """Review labels whose sixth feature is wrong, on an image with a strip unlike any label."""
    directory = tmp_path_factory.mktemp("review")
    names = NAMES[CLASSES]
    names[5] = "field"
    strip = np.random.default_rng(0).normal([[[230]], [[40]], [[200]]], 3, (3, *NOVEL_STRIP.shape))
    image = write_raster(directory / "a.tif", np.dstack([PIXELS, strip.astype("uint8")]))
    labels = write_features(directory / "a.gpkg", SQUARES, crs="EPSG:4326", cover=list(names))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingSettings, "from_options", lambda *_: TrainingSettings(step_count=200))
        result = mg.review(image, labels, directory / "review.gpkg", count=12)
        repeated = mg.review(image, labels, directory / "review.gpkg", count=12)
    assert repeated.up_to_date
    assert repeated.to_dict() == result.to_dict() | {"up_to_date": True}
    return image, labels, directory / "review.gpkg", result


def test_review_lists_the_mislabelled_feature_first(review_run):
    *_, path, result = review_run
    fields, boxes = read_review_layer(path, "labels")
    assert sorted(fields["source_fid"]) == list(range(1, 22))
    assert [fields[name][0] for name in ("source_fid", "label", "likely")] == [6, "field", "water"]
    assert fields["agreement"][0] < 0.2
    assert np.nanmedian(fields["agreement"]) > 0.8
    assert make_box(*boxes[0]).equals(SQUARES[5])
    assert result.doubtful[0]["source_fid"] == 6
    assert "a.gpkg    6" in str(result)


def test_review_suggests_separate_unlabelled_windows_of_one_class(review_run):
    fields, boxes = read_review_layer(review_run[2], "next")
    assert fields["rank"].tolist() == list(range(1, 13))
    assert not fields["class"].any()
    assert fields["keep"].dtype == bool
    assert not fields["keep"].any()
    shapes = [make_box(*window) for window in boxes]
    assert not shapely.union_all(shapes).intersection(shapely.union_all(SQUARES)).area
    assert len(shapely.union_all(shapes).geoms) == 12
    true_classes = [LABELS[window.slices] for window in boxes if window.right <= 256]
    assert (
        np.mean([np.bincount(classes.ravel()).max() / classes.size for classes in true_classes])
        > 0.8
    )
    assert len(true_classes) < 12
    assert "unlike any label" in fields["reason"]


def test_review_answers_are_labels_and_are_not_overwritten(review_run, tmp_path):
    image, labels, path, _ = review_run
    path = shutil.copy(path, tmp_path)
    boxes = read_review_layer(path, "next")[1]
    assert len(open_labels([labels, path], REVIEW_GRID).part_classes) == 21
    write_answers(path, [("Water", 1), ("froest", 3)])
    with pytest.raises(mg.InputError, match="'froest', which the other labels lack"):
        open_labels([labels, path], REVIEW_GRID)
    write_answers(path, [("field", 3)])
    for field in None, "cover":
        both = open_labels([labels, path], REVIEW_GRID, field=field)
        names = dict(enumerate(both.legend.names))
        actual = [names.get(both.read(window).max()) for window in boxes[:3]]
        assert actual == ["water", None, "field"]
        assert len(both.part_classes) == 23
    with pytest.raises(mg.InputError, match="has been labelled"):
        mg.review(image, labels, path, count=3)
    with pytest.raises(mg.InputError, match="would overwrite"):
        mg.review(image, [labels, path], path, overwrite=True)


def test_review_escapes_class_names_in_styles(review_run):
    with closing(sqlite3.connect(review_run[2])) as file:
        styles = dict(file.execute("SELECT f_table_name, styleQML FROM layer_styles"))
    assert len(ElementTree.fromstring(styles["labels"]).findall(".//rule")) == 4
    menu = ElementTree.fromstring(styles["next"]).findall(".//editWidget//Option[@value]")
    assert [option.get("value") for option in menu][1:] == sorted(NAMES)


@pytest.mark.usefixtures("short_descent")
def test_review_does_not_repeat_a_skipped_query(review_run, tmp_path):
    image, _, path, _ = review_run
    path = shutil.copy(path, tmp_path)
    first_windows = read_review_layer(path, "next")[1]
    write_answers(path, [("0", 1)])
    raster = write_raster(tmp_path / "dense.tif", LABELS[:64])
    result = mg.review(image, [raster, path], tmp_path / "second.gpkg", count=200)
    assert result.squares > 20
    assert not {*first_windows} & {*read_review_layer(result.output, "next")[1]}
    assert read_review_layer(result.output, "labels")[0]["source_fid"].tolist() == [1]


@pytest.mark.usefixtures("short_descent")
def test_review_suggests_nothing_for_dense_labels(tmp_path, local_client):
    files = (
        write_raster(tmp_path / "a.tif", PIXELS[:, :90]),
        write_raster(tmp_path / "b.tif", LABELS[:90]),
    )
    result = mg.review(*files, tmp_path / "review.gpkg", client=local_client)
    assert (result.squares, result.doubtful) == (0, [])
    assert result.held_out["accuracy"] > 0.9
