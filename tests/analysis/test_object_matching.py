"""Scores by object."""

import numpy as np
import pytest
import shapely
from class_maps import LEGEND, generate_patches, write_class_map
from rasters import make_box, write_features
from scipy import ndimage

import mrhmm_geo as mg
from mrhmm_geo.analysis import object_matching
from mrhmm_geo.legend import NO_CLASS


def count_objects(labelled, mapped, class_index):
    """Return the labelled, mapped and matched counts, by testing every pair of objects."""
    is_valid = (labelled != NO_CLASS) & (mapped != NO_CLASS)
    masks = []
    for image in labelled, mapped:
        regions, count = ndimage.label(is_valid & (image == class_index))
        masks.append([regions == label for label in range(1, count + 1)])
    matches = [(a & b).sum() / (a | b).sum() > 0.5 for a in masks[0] for b in masks[1]]
    return [len(masks[0]), len(masks[1]), sum(matches)]


@pytest.fixture
def map_path(tmp_path):
    indices = np.zeros((30, 40), np.uint8)
    for left in 2, 12, 22:
        indices[5:9, left : left + 4] = 1
    return write_class_map(tmp_path / "map.tif", indices)


@pytest.mark.slow
@pytest.mark.parametrize("tile_side", [3, 7, 16, 2048])
def test_evaluate_objects_equal_an_untiled_reference(tmp_path, monkeypatch, tile_side):
    monkeypatch.setattr(object_matching, "_TILE_SIDE", tile_side)
    labelled = generate_patches((37, 45), tile_side, 1.5)
    mapped = np.roll(labelled, 1, axis=1)
    mapped[10:14] = 1
    paths = [write_class_map(tmp_path / f"{i}.tif", a) for i, a in enumerate([mapped, labelled])]
    objects = mg.evaluate(*paths, objects=True).objects
    expected = [count_objects(labelled, mapped, index) for index in range(len(LEGEND))]
    assert np.column_stack([objects.labelled, objects.mapped, objects.matched]).tolist() == expected
    assert 0 < objects.matched.sum() < objects.labelled.sum()


def test_evaluate_objects_scores_footprints_within_a_background_polygon(map_path, tmp_path):
    # The IoU of the second footprint is exactly 0.5, and the third mapped object is not surveyed.
    boxes = [(0, 0, 30, 20), (5, 2, 9, 5), (5, 12, 9, 14), (20, 2, 24, 6)]
    polygons = [make_box(*box) for box in boxes]
    labels = write_features(tmp_path / "labels.gpkg", polygons, code=[1, 2, 2, 2])
    evaluation = mg.evaluate(map_path, labels, objects=True)
    _, row, absent = evaluation.to_dict()["objects"]
    assert (row["labelled"], row["mapped"], row["matched"]) == (3, 2, 1)
    assert (row["precision"], row["recall"], row["f1"]) == (1 / 2, 1 / 3, 2 / 5)
    assert absent["f1"] is None
    assert evaluation.to_pandas()["object_f1"][1] == 2 / 5
    assert "Scores by object" in str(evaluation)
    array = mg.open_mosaic(map_path, chunks=(7, 9))[0].assign_attrs(LEGEND.to_attributes())
    assert mg.evaluate(array, labels, objects=True).to_dict() == evaluation.to_dict()


@pytest.mark.parametrize(
    ("geometries", "message"),
    [
        ([make_box(15, 5, 20, 10), make_box(5, 2, 9, 6)], "2 of 2 labelled objects touch no other"),
        (shapely.points([[0.5, 0.5], [3.5, 6.5]]), "labels are points"),
    ],
)
def test_evaluate_objects_rejects_sparse_labels(map_path, tmp_path, geometries, message):
    labels = write_features(tmp_path / "labels.gpkg", geometries, code=[1, 2])
    with pytest.raises(mg.InputError, match=message):
        mg.evaluate(map_path, labels, objects=True)
