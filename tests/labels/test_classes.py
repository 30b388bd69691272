"""Merging the classes of label files, and matching them to those of a map."""

from types import SimpleNamespace

import numpy as np
import pytest
from labelled import BOXES, GRID, read_box_names
from rasters import make_noise, write_features, write_raster

from mrhmm_geo.errors import InputError
from mrhmm_geo.labels.classes import match_classes, match_map_classes, reuse_codes, select_classes
from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.labels.source import RemappedLabels
from mrhmm_geo.legend import MAX_CODE, Legend

MAP_LEGEND = Legend.from_names({1: "wood", 2: "lake", 3: "bare"})


def make_legend(*names):
    return Legend.from_names(dict(enumerate(names, 1)))


def match_to_map(classes, is_named=False, target=MAP_LEGEND):
    """Return the map's name for each of the label `classes`, or None if it is unmatched."""
    original = SimpleNamespace(is_named=is_named)
    labels = RemappedLabels.from_indices(
        original, Legend.from_names(classes), [], has_user_codes=True
    )
    _, indices = match_classes(labels, target)
    return [dict(enumerate(target.names)).get(index) for index in indices]


def test_merge_classes_matches_names_with_different_codes(tmp_path):
    first = write_features(tmp_path / "a.gpkg", BOXES[:2], code=[1, 2], name=["wood", "lake"])
    second = write_features(tmp_path / "b.gpkg", BOXES[1:], code=[2, 1], name=["wood", "sand"])
    labels = open_labels([first, second], GRID, field="code")
    assert read_box_names(labels) == ["wood", "wood", "sand"]
    assert not labels.has_user_codes
    assert (labels.legend.codes, labels.legend.names) == ((1, 3), ("wood", "sand"))
    with pytest.raises(InputError, match=r"c\.tif has the class 1 without a name"):
        raster = write_raster(tmp_path / "c.tif", np.ones((4, 4), "uint8"))
        open_labels([raster, first, second], GRID, field="code")


def test_merge_classes_rejects_notations_that_cannot_be_matched(tmp_path):
    numbers = write_raster(tmp_path / "a.tif", make_noise(GRID.shape) % 2)
    names = write_features(tmp_path / "b.gpkg", BOXES[:1], name=["wood"])
    colours = write_raster(tmp_path / "c.tif", np.zeros((3, 4, 4), "uint8"))
    for pair in (numbers, names), (numbers, colours), (colours, names):
        with pytest.raises(InputError, match="their classes cannot be matched"):
            open_labels(pair, GRID)


def test_reuse_codes_keeps_the_codes_of_unchanged_names():
    previous = make_legend("alder", "birch", "cedar")
    legend = reuse_codes(make_legend("Birch", "cedar", "willow"), previous)
    assert (legend.codes, legend.names) == ((2, 3, 4), ("Birch", "cedar", "willow"))
    assert legend.colours[:2] == previous.colours[1:]
    assert legend.colours[2] not in previous.colours
    assert reuse_codes(legend, legend) == legend


def test_reuse_codes_fills_a_gap_only_when_codes_run_out():
    assert reuse_codes(make_legend("a", "b"), Legend.from_names({7: "b"})).codes == (8, 7)
    full = Legend.from_names({1: "b", MAX_CODE: "c"})
    assert reuse_codes(make_legend("a", "b"), full).codes == (2, 1)


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        ({1: "1", 3: "3", 4: "4"}, ["wood", "bare", None]),
        ({1: "Lake", 2: "wood", 3: "bare soil"}, ["lake", "wood", None]),
        ({1: "lake", 3: "3"}, ["lake", None]),
        ({1: "wood", 2: "cloud", 3: "bare soil"}, ["wood", None, "bare"]),
        ({1: "Wald", 2: "See"}, ["wood", "lake"]),
    ],
)
def test_match_classes_uses_codes_unless_names_contradict_them(classes, expected):
    assert match_to_map(classes) == expected


@pytest.mark.parametrize(
    ("classes", "is_named"), [({1: "lakes", 2: "woodland"}, False), ({1: "Wald", 2: "See"}, True)]
)
def test_match_classes_rejects_disjoint_names(classes, is_named):
    with pytest.raises(InputError, match="no name is in both"):
        match_to_map(classes, is_named)


def test_match_classes_uses_codes_for_an_unnamed_map():
    unnamed_legend = Legend.from_names({1: "1", 2: "2"})
    assert match_to_map({2: "lake", 1: "wood"}, True, unnamed_legend) == ["2", "1"]


@pytest.mark.parametrize(
    ("old_classes", "expected"),
    [
        ({1: "Lake", 2: "wood"}, {0: 1, 1: 0}),
        ({1: "1", 3: "3", 4: "4"}, {0: 0, 1: 2}),
        ({1: "lake", 2: "2"}, {0: 1}),
        ({1: "forest"}, {}),
    ],
)
def test_match_map_classes_uses_codes_only_for_unnamed_classes(old_classes, expected):
    assert match_map_classes(Legend.from_names(old_classes), MAP_LEGEND) == expected


@pytest.mark.parametrize(
    ("classes", "expected"),
    [(None, [0, 1, 2]), (["LAKE", 7], [0, 2]), ([1], [1]), (["bare", "rock"], [2])],
)
def test_select_classes_accepts_names_and_codes(classes, expected):
    legend = Legend.from_names({1: "lake", 2: "1", 7: "bare,rock"})
    assert select_classes(legend, classes, "map.tif") == expected


def test_select_classes_rejects_an_unknown_class():
    with pytest.raises(InputError, match="no class 'marsh'"):
        select_classes(MAP_LEGEND, ["wood", "marsh"], "map.tif")
