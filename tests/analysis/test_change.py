"""The from-to table and the change map of two maps."""

import json

import numpy as np
import pytest
import rasterio
from class_maps import LEGEND, generate_patches, write_class_map, write_sample_labels
from rasters import make_transform, write_raster
from rio_cogeo.cogeo import cog_validate

import mrhmm_geo as mg
from mrhmm_geo.io.maps import read_legend
from mrhmm_geo.legend import NO_CLASS, Legend

OLD = generate_patches((90, 120), seed=0, sigma=5)
NEW = generate_patches((90, 120), seed=1, sigma=5)
TRUTH = generate_patches((90, 120), seed=2, sigma=5, has_nodata=False)
IS_CLASSIFIED_IN_BOTH = (OLD != NO_CLASS) & (NEW != NO_CLASS)


def count_transitions(old, new):
    return np.histogram2d(old.ravel(), new.ravel(), [np.arange(4)] * 2)[0].tolist()


def read_codes(path):
    with rasterio.open(path) as dataset:
        return dataset.read(1)


def write_map_pair(directory, old, new):
    return write_class_map(directory / "old.tif", old), write_class_map(directory / "new.tif", new)


@pytest.fixture
def map_paths(tmp_path):
    return write_map_pair(tmp_path, OLD, NEW)


@pytest.mark.slow
def test_compare_gives_the_same_result_for_files_and_arrays(tmp_path, map_paths, local_client):
    arrays = [
        mg.open_mosaic(path, chunks=37)[0].assign_attrs(LEGEND.to_attributes())
        for path in map_paths
    ]
    codes = LEGEND.code_table.astype(int)
    expected_codes = np.where(IS_CLASSIFIED_IN_BOTH, 100 * codes[OLD] + codes[NEW], 65535)
    for index, (old, new) in enumerate([map_paths, arrays, (map_paths[0], arrays[1])]):
        result = mg.compare(old, new, tmp_path / f"{index}.tif")
        assert result.pixels == count_transitions(OLD, NEW)
        assert result.square_metres == count_transitions(OLD, NEW)
        np.testing.assert_array_equal(read_codes(result.output), expected_codes)


def test_compare_writes_a_cog_with_a_legend_of_transitions(tmp_path, map_paths):
    output = mg.compare(*map_paths, tmp_path / "change.tif").output
    legend = read_legend(output)
    assert legend.names[legend.codes.index(201)] == "forêt to water"
    assert cog_validate(output)[0]


def test_compare_reports_the_changed_area_with_a_caveat(map_paths):
    result = mg.compare(*map_paths)
    assert result.changed_square_metres == np.sum((OLD != NEW) & IS_CLASSIFIED_IN_BOTH)
    assert "errors of either map" in str(result)
    assert "errors of either map" in result.to_dict()["note"]


def test_compare_restores_the_table_from_an_up_to_date_change_map(tmp_path, map_paths):
    first = mg.compare(*map_paths, tmp_path / "change.tif")
    second = mg.compare(*map_paths, tmp_path / "change.tif")
    assert second.to_dict() == first.to_dict() | {"up_to_date": True}


def test_compare_matches_classes_by_name_on_a_shifted_grid(tmp_path, map_paths):
    legend = Legend.from_names({300: "Water", 7: "forêt", 1: "sand"})
    old = write_class_map(
        tmp_path / "part.tif", OLD[20:, 30:], legend, transform=make_transform(20, 30)
    )
    result = mg.compare(old, map_paths[1])
    assert result.names == [*LEGEND.names, "sand"]
    assert "resampled" not in result.note
    expected = count_transitions(OLD[20:, 30:], NEW[20:, 30:])
    assert np.array(result.pixels)[[0, 1, 3], :3].tolist() == expected


def test_compare_resamples_a_coarser_old_map(tmp_path, map_paths):
    coarse = OLD[::2, ::2]
    old = write_raster(
        tmp_path / "a.tif", LEGEND.code_table[coarse], transform=make_transform(size=2), nodata=255
    )
    result = mg.compare(old, map_paths[1])
    assert result.pixels == count_transitions(coarse.repeat(2, 0).repeat(2, 1), NEW)
    assert "resampled" in result.note


def test_compare_merges_the_rarest_changes_if_there_are_too_many(tmp_path):
    old, new = np.random.default_rng(0).integers(0, 12, (2, 80, 80), np.uint8)
    paths = write_raster(tmp_path / "old.tif", old), write_raster(tmp_path / "new.tif", new)
    result = mg.compare(*paths, tmp_path / "change.tif")
    assert np.count_nonzero(result.pixels) == 144
    assert read_legend(result.output).names[63] == "other change"
    codes = read_codes(result.output)
    is_other_change = (codes == 10_000) & (old != new)
    assert ((codes == 100 * old.astype(int) + new) | is_other_change).all()


def test_compare_names_the_better_map_for_each_class(tmp_path):
    old = np.where(TRUTH == 0, 1, TRUTH)
    new = np.where(TRUTH == 2, 1, TRUTH)
    old[:5] = NO_CLASS
    new[5:10] = NO_CLASS
    labels = write_class_map(tmp_path / "truth.tif", TRUTH)
    scores = mg.compare(*write_map_pair(tmp_path, old, new), labels=labels).scores
    assert scores["classes"][0]["better"] == "new"
    assert scores["classes"][2]["better"] == "old"
    assert scores["old"]["pixels"] == 80 * 120
    assert scores["new"]["pixels"] == 80 * 120
    assert scores["old"]["accuracy"] == pytest.approx(np.mean(TRUTH[10:] != 0))


def test_compare_reports_a_difference_within_its_interval_as_unclear(tmp_path):
    old = np.where(TRUTH == 0, 1, TRUTH)
    new = np.where(TRUTH == 2, 1, TRUTH)
    old[:5] = NO_CLASS
    new[5:10] = NO_CLASS
    old[10:] = np.roll(TRUTH, 1, axis=0)[10:]
    new[10:] = np.roll(TRUTH, -1, axis=0)[10:]
    paths = write_map_pair(tmp_path, old, new)
    sample = mg.sample(paths[1], tmp_path / "sample.gpkg", per_class=60).output
    result = mg.compare(*paths, labels=write_sample_labels(sample, LEGEND.code_table[TRUTH]))
    assert {row["better"] for row in result.scores["classes"]} == {"unclear"}
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["scores"]["new"]["stratified"]


@pytest.mark.slow
def test_evaluate_estimates_true_change_from_a_sample_of_the_change_map(tmp_path):
    before = generate_patches((150, 150), seed=3, sigma=8, has_nodata=False)
    after = before.copy()
    after[40:80, 40:90] = 0
    true_change = np.sum(before != after)
    paths = write_map_pair(tmp_path, np.roll(before, 3, axis=0), np.roll(after, 3, axis=1))
    change_map = tmp_path / "change.tif"
    assert mg.compare(*paths, change_map).changed_square_metres > 2 * true_change

    sample = mg.sample(change_map, tmp_path / "sample.gpkg").output
    names = np.array(LEGEND.names, object)
    labels = write_sample_labels(sample, names[before] + " to " + names[after])
    estimate = mg.evaluate(change_map, labels).change
    assert abs(estimate["square_metres"] - true_change) < estimate["square_metres_interval"]
    assert estimate["square_metres_interval"] < true_change / 2
    with pytest.raises(mg.InputError, match="as in 'water to water' or 101"):
        mg.evaluate(
            change_map, write_sample_labels(sample, np.where(before, "water to water", "water"))
        )


def test_compare_rejects_unrelated_maps_and_protected_outputs(tmp_path, map_paths):
    disjoint = write_class_map(tmp_path / "disjoint.tif", OLD, transform=make_transform(5000))
    renamed = write_class_map(
        tmp_path / "renamed.tif", OLD, Legend.from_names({1: "a", 2: "b", 5: "c"})
    )
    for old, output, message in (
        (disjoint, None, "no classified pixels in common"),
        (renamed, None, "no name is in both"),
        (map_paths[0], map_paths[0], "would overwrite"),
        (map_paths[0], disjoint, "is no change map"),
    ):
        with pytest.raises(mg.InputError, match=message):
            mg.compare(old, map_paths[1], output)
