"""The assignment of labels to folds, and the held-out score with its interval."""

from dataclasses import replace

import numpy as np
import pytest
from labelled import GRID
from models import create_chip, generate_scene, sample_label_squares
from rasters import make_transform, write_features, write_raster

import mrhmm_geo as mg
from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.training.cross_validation import Folds, cap_large_features, compute_interval
from mrhmm_geo.window import Window

pytestmark = pytest.mark.usefixtures("short_descent")

PIXELS, LABELS = generate_scene(256, 256, 2)
SQUARES, CLASSES = sample_label_squares(LABELS, 12, 10)


def create_folds(path, offset=0):
    """Return the folds of labels on a grid that extends `offset` pixels further north and west."""
    grid = replace(GRID, shape=(256 + offset,) * 2, transform=make_transform(-offset, -offset))
    labels = open_labels(path, grid)
    window = Window.from_shape((256, 256)).shift(offset, offset)
    return Folds.from_chips([create_chip(PIXELS, labels.read(window))], [window], labels, grid)


def get_pixel_folds(folds):
    return folds.group_folds[folds.group_ids[0]]


def test_feature_folds_are_stable_when_labels_and_imagery_are_added(tmp_path):
    before = create_folds(write_features(tmp_path / "a.gpkg", SQUARES[::2], code=CLASSES[::2]))
    after = create_folds(write_features(tmp_path / "b.gpkg", SQUARES[::-1], code=CLASSES[::-1]), 77)
    assert before.by_feature
    assert len(set(after.group_folds[:-1])) >= 4
    mask = get_pixel_folds(before) >= 0
    np.testing.assert_array_equal(get_pixel_folds(after)[mask], get_pixel_folds(before)[mask])


def test_block_folds_are_stable_when_imagery_is_added(tmp_path):
    path = write_raster(tmp_path / "a.tif", LABELS)
    expected = get_pixel_folds(create_folds(path))
    assert set(expected.ravel()) == {0, 1, 2}
    np.testing.assert_array_equal(get_pixel_folds(create_folds(path, 77)), expected)


def test_cap_large_features_crops_chips_to_the_sample_and_its_context():
    """Twenty chips hold one small feature each, and forty are filled by one large feature."""
    feature_ids = [np.full((32, 32), index + 1, np.int8) for index in range(20)]
    feature_ids += [np.zeros((256, 256), np.int8)] * 40
    windows = [
        Window.from_shape(ids.shape).shift(256 * (n // 4), 256 * (n % 4))
        for n, ids in enumerate(feature_ids)
    ]
    chips = [
        create_chip(np.zeros((1, *ids.shape), np.uint8), np.zeros(ids.shape, np.uint8))
        for ids in feature_ids
    ]
    capped_chips, capped_ids = cap_large_features(chips, feature_ids, windows)
    assert [chip.labels.shape for chip in capped_chips[:20]] == [(32, 32)] * 20
    assert 20 < len(capped_chips) < len(chips)
    for chip, ids in zip(capped_chips[20:], capped_ids[20:], strict=True):
        np.testing.assert_array_equal(ids == 0, chip.labels != NO_CLASS)
        rows, columns = np.nonzero(ids == 0)
        bottom, right = np.subtract(ids.shape, 1)
        paddings = rows.min(), columns.min(), bottom - rows.max(), right - columns.max()
        assert max(paddings) == 64


@pytest.mark.slow
def test_compute_interval_has_95_percent_coverage_with_errors_clustered_by_group():
    rng = np.random.default_rng(0)
    is_covered = []
    for _ in range(1000):
        pixel_counts = rng.integers(100, 3000, 60).astype(float)
        correct_counts = pixel_counts * rng.beta(0.9, 0.1, 60)
        error = abs(correct_counts.sum() / pixel_counts.sum() - 0.9)
        is_covered.append(error <= compute_interval(correct_counts, pixel_counts))
    assert 0.93 < np.mean(is_covered) < 0.99


def test_compute_interval_is_wide_for_few_groups_without_errors():
    assert compute_interval(np.full(10, 500.0), np.full(10, 500.0)) > 0.15


@pytest.mark.slow
def test_train_seed_changes_the_model_but_not_its_score(tmp_path):
    image = write_raster(tmp_path / "a.tif", PIXELS)
    labels = write_features(tmp_path / "a.gpkg", SQUARES, code=CLASSES)
    first, second = (mg.train(image, labels, seed=seed) for seed in (0, 1))
    assert first.digest != second.digest
    assert first.training.held_out == second.training.held_out


@pytest.mark.slow
def test_train_reports_a_class_of_one_feature_as_unscored(tmp_path):
    names = ["pond", *(f"kind {code}" for code in CLASSES[1:])]
    labels = write_features(tmp_path / "a.gpkg", SQUARES, name=names)
    model = mg.train(write_raster(tmp_path / "a.tif", PIXELS), labels)
    assert model.training.held_out["units"] == len(SQUARES) - 1
    assert "Too few separate labels to be scored: pond." in repr(model)
