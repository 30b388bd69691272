"""Ignoring small and uncertain changes in `compare`."""

import json

import numpy as np
import pytest
from affine import Affine
from class_maps import generate_patches, write_class_map
from rasters import make_transform, write_raster
from scipy import ndimage

import mrhmm_geo as mg
from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.legend import NO_CLASS

SHAPE = 41, 53
OLD = generate_patches(SHAPE, 0, 2)
NEW = generate_patches(SHAPE, 1, 2)


@pytest.fixture
def maps(tmp_path):
    return write_class_map(tmp_path / "old.tif", OLD), write_class_map(tmp_path / "new.tif", NEW)


def count_transitions(old, new):
    is_valid = (old != NO_CLASS) & (new != NO_CLASS)
    return np.bincount(3 * old[is_valid] + new[is_valid], minlength=9).reshape(3, 3).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(("tile_side", "min_area"), [(7, 12), (16, 90), (64, 12), (16, 0)])
def test_compare_filters_equal_an_untiled_reference(
    maps, tmp_path, monkeypatch, tile_side, min_area
):
    def list_tiles(class_map):
        window = class_map.grid.window
        return [tile.intersect(window) for tile in window.iter_tiles(tile_side, tile_side)]

    monkeypatch.setattr(ClassMap, "list_tiles", list_tiles)
    confidence = np.random.default_rng(0).integers(0, 102, (2, *SHAPE), np.uint8)
    comparison = mg.compare(
        *maps,
        tmp_path / "change.tif",
        min_area=min_area,
        min_confidence=5,
        old_confidence=write_raster(tmp_path / "old-confidence.tif", confidence[0]),
        confidence=write_raster(tmp_path / "new-confidence.tif", confidence[1]),
    )

    is_changed = (OLD != NEW) & (OLD != NO_CLASS) & (NEW != NO_CLASS)
    is_uncertain = is_changed & (confidence.min(axis=0) < 5)
    regions, _ = ndimage.label(is_changed & ~is_uncertain)
    is_small = (regions > 0) & (np.bincount(regions.ravel())[regions] < min_area)
    filtered = np.where(is_uncertain | is_small, OLD, NEW)
    assert comparison.pixels == count_transitions(OLD, filtered)
    assert comparison.ignored["low_confidence_pixels"] == is_uncertain.sum()
    assert comparison.ignored["small_area_pixels"] == is_small.sum()
    assert comparison.ignored["square_metres"] == np.sum(filtered != NEW)
    assert is_small.any() == bool(min_area)
    assert comparison.changed_square_metres > 0

    change_map = ClassMap.open(comparison.output)
    codes = change_map.legend.code_table[change_map.read(change_map.grid.window)]
    class_codes = np.array([1, 2, 5])
    is_valid = (OLD != NO_CLASS) & (NEW != NO_CLASS)
    expected = 100 * class_codes[OLD[is_valid]] + class_codes[filtered[is_valid]]
    np.testing.assert_array_equal(codes[is_valid], expected)


def test_compare_restores_ignored_changes_until_a_threshold_changes(maps, tmp_path):
    output = tmp_path / "change.tif"
    first = mg.compare(*maps, output, min_area=12)
    second = mg.compare(*maps, output, min_area=12)
    assert second.up_to_date
    assert second.ignored == json.loads(json.dumps(first.to_dict()))["ignored"]
    assert "pixels in regions below 12 pixels" in str(second)
    unfiltered = mg.compare(*maps, output, overwrite="own")
    assert unfiltered.ignored is None
    assert unfiltered.changed_share == pytest.approx(first.changed_share + first.ignored["share"])


@pytest.mark.parametrize(
    ("profile", "min_area", "expected"),
    [
        ({"transform": make_transform(size=0.3)}, "0.81m2", 9),
        ({"transform": make_transform(size=0.3)}, "0.82m2", 0),
        ({"transform": Affine(1e-5, 0, 10, 0, -1e-5, 60), "crs": "EPSG:4326"}, "5.5m2", 9),
        ({"transform": Affine(1e-5, 0, 10, 0, -1e-5, 60), "crs": "EPSG:4326"}, "5.7m2", 0),
    ],
)
def test_compare_measures_min_area_in_square_metres(tmp_path, profile, min_area, expected):
    new = np.pad(np.ones((3, 3), np.uint8), 2)
    old_path = write_class_map(tmp_path / "old.tif", 0 * new, **profile)
    new_path = write_class_map(tmp_path / "new.tif", new, **profile)
    assert mg.compare(old_path, new_path, min_area=min_area).pixels[0][1] == expected


def test_compare_keeps_overridden_changes_at_any_min_confidence(maps, tmp_path):
    confidence = write_raster(tmp_path / "confidence.tif", np.full(SHAPE, 101, np.uint8))
    comparison = mg.compare(*maps, min_confidence=100, confidence=confidence)
    assert comparison.pixels == count_transitions(OLD, NEW)
    assert comparison.ignored["confidence_of"] == ["new"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_confidence": 50}, "none was found"),
        ({"min_confidence": 0.5}, "whole number from 0 to 100"),
        ({"min_area": "building=5"}, "whole number of pixels"),
        ({"confidence": "confidence.tif"}, "no effect without"),
    ],
)
def test_compare_rejects_invalid_filters(maps, options, message):
    with pytest.raises(mg.InputError, match=message):
        mg.compare(*maps, **options)


@pytest.mark.parametrize(
    ("pixels", "row", "message"),
    [
        (np.full(SHAPE, 0.5, np.float32), 0, "one band of integer"),
        (np.full(SHAPE, 200, np.uint8), 0, "holds the value 200"),
        (np.full(SHAPE, 50, np.uint8), 3, "differ in size or position"),
    ],
)
def test_compare_rejects_an_invalid_confidence_raster(maps, tmp_path, pixels, row, message):
    confidence = write_raster(tmp_path / "confidence.tif", pixels, transform=make_transform(row))
    with pytest.raises(mg.InputError, match=message):
        mg.compare(*maps, min_confidence=50, confidence=confidence)
