"""Labels of several arguments, overlaid in order."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from labelled import (
    BOXES,
    GRID,
    read_box_names,
    read_codes,
)
from rasters import make_box, make_noise, make_transform, write_features, write_raster

from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.window import Window


@pytest.mark.slow
def test_read_prefers_later_features_and_keeps_part_indices(tmp_path):
    first = write_features(tmp_path / "a.gpkg", BOXES, name=["wood", "wood", "lake"])
    second = write_features(tmp_path / "b.shp", [make_box(11, 11, 13, 30)], cover=["Lake"])
    labels = open_labels([first, second], GRID)
    assert labels.is_vector
    assert read_box_names(labels) == ["wood", "lake", "lake"]
    assert read_box_names(open_labels([second, first], GRID)) == ["wood", "wood", "Lake"]
    assert open_labels([second, first], GRID).compute_fingerprint() != labels.compute_fingerprint()
    regions = labels.read_part_indices(GRID.window)
    assert regions[[2, 10, 22, 12], [2, 10, 22, 12]].tolist() == [0, 1, 2, 3]
    assert np.array_equal(
        np.append(labels.part_classes, NO_CLASS)[regions], labels.read(GRID.window)
    )
    for window in Window(12, 20, 45, 60), Window(30, 0, 40, 9):
        cropped = pickle.loads(pickle.dumps(labels.crop(window)))
        assert np.array_equal(cropped.read_part_indices(window), labels.read_part_indices(window))


def test_read_overlays_features_on_a_raster_and_names_its_codes(tmp_path, caplog):
    values = make_noise((16, 50)) % 3
    raster = write_raster(tmp_path / "a.tif", values)
    vector_path = write_features(tmp_path / "b.gpkg", BOXES[1:], code=[2, 9], name=["wood", "lake"])
    labels = open_labels([raster, vector_path], GRID, field="name")
    expected = np.full(GRID.shape, -1)
    expected[:16], expected[10:14, 10:14], expected[20:24, 20:24] = values, 2, 9
    assert np.array_equal(read_codes(labels), expected)
    assert not labels.is_vector
    assert labels.has_user_codes
    assert labels.legend.names == ("0", "1", "wood", "lake")
    assert labels.footprints == [GRID.window]
    assert labels.raster_paths == [str(raster)]
    assert "replaces" not in caplog.text
    open_labels([vector_path, write_raster(raster, make_noise(GRID.shape) % 3)], GRID, field="name")
    assert "replaces all of" in caplog.text


def test_footprints_of_a_raster_and_features_are_merged_by_cell(tmp_path):
    raster = write_raster(tmp_path / "a.tif", np.ones((100, 600), "uint8"))
    vector_path = write_features(
        tmp_path / "b.gpkg", [BOXES[0], make_box(700, 700, 704, 704)], code=[2, 2]
    )
    labels = open_labels([raster, vector_path], replace(GRID, shape=(900, 900)))
    assert labels.footprints == [(0, 0, 100, 512), (0, 512, 100, 600), (668, 668, 736, 736)]
    assert not labels.crop(Window(300, 0, 400, 900)).crop(Window(300, 0, 400, 9)).footprints


def test_read_prefers_a_later_raster_only_where_it_has_labels(tmp_path):
    values = make_noise(GRID.shape) % 2 + 1
    patch = np.zeros(GRID.shape, "int16")
    patch[5:9] = 300
    paths = write_raster(tmp_path / "a.tif", values), write_raster(tmp_path / "b.tif", patch)
    labels = open_labels(paths, GRID, unlabelled=0)
    assert np.array_equal(read_codes(labels), np.where(patch, patch, values))
    moved = open_labels(paths, replace(GRID, transform=make_transform(-3, -3)), unlabelled=0)
    assert moved.compute_fingerprint() == labels.compute_fingerprint()
    write_raster(paths[1], patch[:-1])
    assert (
        open_labels(paths, GRID, unlabelled=0).compute_fingerprint() != labels.compute_fingerprint()
    )


@pytest.mark.slow
def test_find_hidden_classes_removes_a_class_replaced_everywhere(tmp_path, caplog):
    values = np.ones(GRID.shape, "uint8")
    values[10:14, 10:14] = 2
    vector_path = write_features(tmp_path / "a.gpkg", BOXES, kind=[1, 2, 1])
    for first in vector_path, write_raster(tmp_path / "a.tif", values):
        caplog.clear()
        complete = write_features(tmp_path / "b.gpkg", BOXES[1:2], kind=[3])
        labels = open_labels([first, complete], GRID)
        assert labels.legend.codes == (1, 3)
        assert read_box_names(labels) == ["1", "3", "1"]
        assert "labelled as 2, so it is removed" in caplog.text
        part = write_features(tmp_path / "b.gpkg", [make_box(10, 10, 14, 13)], kind=[3])
        assert open_labels([first, part], GRID).legend.codes == (1, 2, 3)
