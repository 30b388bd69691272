"""Scoring a map pixel by pixel against reference labels."""

import numpy as np
import pytest
from class_maps import write_class_map
from rasters import make_box, make_noise, make_transform, write_features, write_raster

import mrhmm_geo as mg
from mrhmm_geo.legend import NO_CLASS, Legend

LEGEND = Legend.from_names({3: "Wood", 300: "=<b>lake</b>"})


@pytest.fixture
def map_path(tmp_path):
    """A map with wood on the left, lake on the right, and nodata from row 30 on."""
    indices = np.zeros((40, 50), np.uint8)
    indices[:, 25:] = 1
    indices[30:] = NO_CLASS
    return write_class_map(tmp_path / "map.tif", indices, LEGEND)


@pytest.mark.slow
def test_evaluate_matches_numpy_for_files_and_arrays(tmp_path, local_client):
    mapped = make_noise((30, 5000)) % 4
    truth = make_noise((20, 4000), seed=1) % 3
    path = write_raster(tmp_path / "map.tif", mapped, nodata=3, tiled=True)
    labels = write_raster(tmp_path / "truth.tif", truth, transform=make_transform(10, 1000))
    expected = np.zeros((3, 4), int)
    np.add.at(expected, (truth, mapped[10:, 1000:]), 1)
    for source in path, mg.open_mosaic(path, chunks=(16, 3000))[0]:
        for options in {"workers": 1}, {"client": local_client}:
            result = mg.evaluate(source, labels, **options)
            np.testing.assert_array_equal(result.confusion, expected[:, :3])


def test_evaluate_matches_text_by_name_and_numbers_by_code(tmp_path, map_path):
    boxes = [make_box(0, 20, 2, 30), make_box(28, 40, 40, 41), make_box(10, 0, 11, 1)]
    names = ["wood ", LEGEND.names[1], "sand"]
    labels = write_features(tmp_path / "labels.gpkg", boxes, name=names, code=[300, 3, 3])
    by_name = mg.evaluate(map_path, labels, field="name")
    assert by_name.names == (*LEGEND.names, "sand")
    assert by_name.confusion.tolist() == [[10, 10, 0], [0, 2, 0], [1, 0, 0]]
    by_code = mg.evaluate(map_path, labels, field="code")
    assert by_code.confusion.tolist() == [[1, 2], [10, 10]]


def test_evaluate_rejects_labels_without_a_common_class(tmp_path, map_path):
    labels = write_features(tmp_path / "labels.gpkg", [make_box(0, 0, 4, 4)], name=["sand"])
    with pytest.raises(mg.InputError, match=r"sand.*Wood"):
        mg.evaluate(map_path, labels)


def test_evaluate_rejects_labels_that_lie_on_nodata(tmp_path, map_path):
    labels = write_features(tmp_path / "labels.gpkg", [make_box(33, 0, 36, 4)], name=["wood"])
    with pytest.raises(mg.InputError, match="nodata"):
        mg.evaluate(map_path, labels)
