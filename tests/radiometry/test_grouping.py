"""Radiometric groups and anomalies, on cells of a generated scene with three land covers."""

from functools import cache

import numpy as np
import pytest
from models import generate_scene
from scipy.stats import norm

from mrhmm_geo.radiometry.anomalies import UNUSUAL_SEVERITY, detect_anomalies
from mrhmm_geo.radiometry.grouping import find_groups
from mrhmm_geo.radiometry.model import RadiometricModel
from mrhmm_geo.radiometry.sample import (
    CELLS_PER_PATCH,
    MosaicSample,
    PatchSample,
    _has_unchanged_cells,
)

WATER, FOREST, FIELD = range(3)


@cache
def generate_cells(seed):
    """Return RGB and infrared cells (cell, band, 8, 8), and their pixels' classes."""
    pixels, labels = generate_scene(768, 768, seed, bands=4)
    cells = np.concatenate([pixels, labels[None]]).reshape(5, 96, 8, 96, 8).transpose(1, 3, 0, 2, 4)
    cells = cells.reshape(-1, 5, 8, 8)
    return cells[:, :4], cells[:, 4:]


@cache
def fit_model():
    return RadiometricModel.fit([generate_cells(0)[0][:, :3]])


def draw_files(count, change=lambda cells, labels: cells, cover=None, bands=(0, 1, 2)):
    """Return the patches of `count` files, of mixed cover or only of `cover`."""
    cells, labels = generate_cells(1)
    eligible = np.flatnonzero((labels == cover).all(axis=(1, 2, 3)) | (cover is None))
    changed = change(cells[:, bands].astype("float32"), labels).round().clip(0, 255).astype("uint8")
    rng = np.random.default_rng(count)
    return [
        [PatchSample.from_cells(changed[rng.choice(eligible, CELLS_PER_PATCH)], fit_model().unit)]
        for _ in range(count)
    ]


def find_gains(files):
    """Return the mean gain that each file gets."""
    grouping = find_groups(MosaicSample(fit_model(), files))
    return np.array([grouping.transforms[n].gains.mean() for n in grouping.group_indices])


def find_anomalies(files):
    sample = MosaicSample(fit_model(), files)
    return detect_anomalies(sample, find_groups(sample))


def make_gain(gain):
    return lambda cells, labels: cells * gain


def test_find_groups_leaves_unchanged_files_alone():
    np.testing.assert_array_equal(find_gains(draw_files(20)), 1)


def test_find_groups_recovers_the_gain_of_each_flight_line():
    files = draw_files(6) + draw_files(5, make_gain(0.7)) + draw_files(4, make_gain(1.25))
    expected = [1] * 6 + [1 / 0.7] * 5 + [0.8] * 4
    np.testing.assert_allclose(find_gains(files), expected, rtol=0.07)


@pytest.mark.parametrize("changed_covers", [(FIELD,), (FOREST, FIELD)])
@pytest.mark.parametrize(
    "change",
    [lambda cells: 0.6 * cells, lambda cells: 0.25 * cells + 110],
    ids=["burn", "flood"],
)
def test_find_groups_does_not_undo_a_change_of_cover(changed_covers, change):
    def change_covers(cells, labels):
        return np.where(np.isin(labels, changed_covers), change(cells), cells)

    np.testing.assert_array_equal(find_gains(draw_files(30, change_covers)), 1)


@pytest.mark.parametrize("cover", [WATER, FOREST, FIELD])
def test_find_groups_does_not_normalize_many_files_of_one_darker_cover(cover):
    files = draw_files(10) + draw_files(60, make_gain(0.8), cover)
    np.testing.assert_array_equal(find_gains(files), 1)


def test_find_groups_keeps_uniform_files_out_of_another_files_group():
    gains = find_gains(draw_files(40, cover=FOREST) + draw_files(2, make_gain(0.7)))
    np.testing.assert_array_equal(gains[:40], 1)


def test_detect_anomalies_reports_nothing_for_unchanged_files():
    anomalies = find_anomalies(draw_files(5) + draw_files(5, cover=WATER))
    assert max(anomaly.severity for anomaly in anomalies) < UNUSUAL_SEVERITY


@pytest.mark.parametrize(
    ("bands", "cover", "cause"),
    [
        ((2, 1, 0), WATER, "the order 3,2,1"),
        ((3, 0, 1), None, "colour infrared"),
        ((1, 1, 2), None, "are the same"),
    ],
)
def test_detect_anomalies_finds_one_file_with_wrong_bands_among_many(bands, cover, cause):
    anomalies = find_anomalies(draw_files(100) + draw_files(1, cover=cover, bands=bands))
    assert [anomaly.has_wrong_bands for anomaly in anomalies] == [False] * 100 + [True]
    assert cause in anomalies[-1].cause


@pytest.mark.parametrize(("unchanged_fraction", "expected"), [(0.0, False), (0.25, True)])
def test_has_unchanged_cells_finds_a_mixture_of_overlapping_gaussians(unchanged_fraction, expected):
    rng, shift = np.random.default_rng(0), 1.8
    values = rng.normal(size=20_000) + shift * (rng.random(20_000) >= unchanged_fraction)
    ratios = norm.logpdf(values, shift) - norm.logpdf(values)
    assert _has_unchanged_cells(ratios) is expected
