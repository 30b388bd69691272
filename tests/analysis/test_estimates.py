"""Stratified estimators of accuracy and area."""

import json

import numpy as np
import pytest
import shapely
from class_maps import write_class_map
from rasters import make_transform, write_features
from scipy.stats import beta

import mrhmm_geo as mg
from mrhmm_geo.analysis.estimates import Strata, StratifiedEvaluation
from mrhmm_geo.legend import Legend


@pytest.mark.slow
def test_evaluate_reproduces_the_example_of_olofsson_et_al(tmp_path):
    pixels = [200_000, 150_000, 3_200_000, 6_450_000]
    counts = np.array([[66, 0, 5, 4], [0, 55, 8, 12], [1, 0, 153, 11], [2, 1, 9, 313]])
    indices = np.repeat(np.arange(4, dtype=np.uint8), pixels).reshape(-1, 2500)
    legend = Legend.from_names({code: str(code) for code in (1, 2, 3, 4)})
    path = write_class_map(tmp_path / "map.tif", indices, legend, transform=make_transform(size=30))
    rows = np.repeat([0, 80, 140, 1420], counts.sum(axis=1))
    points = shapely.points(30 * np.arange(640) + 15, 30 * rows + 15)
    codes = np.repeat([1, 2, 3, 4] * 4, counts.ravel())
    labels = write_features(tmp_path / "points.gpkg", points, code=codes)

    result = mg.evaluate(path, labels, stratified=True, interval_method="wald")
    assert (result.square_metres / 1e4).round().tolist() == [21_158, 11_686, 285_770, 581_386]
    assert (result.square_metres_interval / 1e4).round().tolist() == [6158, 3756, 15_510, 16_282]
    assert "21,158 ± 6,158" in str(result)
    assert "intervals of 2 may be too narrow" in result.note

    # The paper's closed forms, in which rows are mapped classes.
    weights = np.array(pixels) / sum(pixels)
    sample_sizes = counts.sum(axis=1)
    row_fractions = counts / sample_sizes[:, None]
    area_fractions = weights[:, None] * row_fractions
    variances = (weights**2 / (sample_sizes - 1))[:, None] * row_fractions * (1 - row_fractions)
    diagonal_variances = np.diag(variances)
    omission_variances = variances.sum(axis=0) - diagonal_variances
    true_fractions = area_fractions.sum(axis=0)
    recall = np.diag(area_fractions) / true_fractions
    recall_variances = (1 - recall) ** 2 * diagonal_variances + recall**2 * omission_variances
    assert result.shares == pytest.approx(area_fractions.T)
    assert result.accuracy == pytest.approx(np.trace(area_fractions))
    assert result.accuracy_interval == pytest.approx(1.96 * diagonal_variances.sum() ** 0.5)
    assert result.precision == pytest.approx(np.diag(row_fractions))
    assert result.recall == pytest.approx(recall)
    assert result.precision_interval == pytest.approx(1.96 * diagonal_variances**0.5 / weights)
    assert result.recall_interval == pytest.approx(1.96 * recall_variances**0.5 / true_fractions)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["stratified"]

    default = mg.evaluate(path, labels, stratified=True)
    assert default.square_metres == pytest.approx(result.square_metres)
    assert default.note is None
    assert default.square_metres_interval[1] > result.square_metres_interval[1]

    unweighted = mg.evaluate(path, labels)
    assert unweighted.accuracy == np.trace(counts) / 640
    assert "unweighted" in str(unweighted)


def test_estimate_ratio_has_nominal_coverage_for_arbitrary_strata():
    rng = np.random.default_rng(0)
    sizes = np.array([100.0, 900.0])
    stratum_indices = np.repeat([0, 1], 200)
    # By stratum: the probability that a point is mapped as a class, and that this is correct.
    probabilities = np.array([[0.8, 0.7], [0.3, 0.5]])
    expected = (sizes @ probabilities.prod(axis=1)) / (sizes @ probabilities[:, 0])
    is_mapped, is_correct = rng.random((2, 400, 2000)) < probabilities[stratum_indices].T[..., None]
    strata = Strata(stratum_indices, sizes, True)
    wald = strata.estimate_ratio(is_mapped & is_correct, is_mapped)
    mover = strata.estimate_fraction(is_mapped & is_correct, is_mapped & ~is_correct, True, True)
    for _, lower, upper in wald, mover:
        assert np.mean((lower <= expected) & (expected <= upper)) == pytest.approx(0.95, abs=0.015)


def test_mover_bounds_equal_their_closed_forms():
    sizes = np.array([9000.0, 1000.0])
    mapped = np.repeat([0, 1], 50)
    labelled = np.repeat([0, 1, 0, 1], [49, 1, 10, 40])
    result = StratifiedEvaluation(Strata(mapped, sizes, True), labelled, mapped, ["a", "b"])
    fractions = np.array([1, 40]) / 50
    jeffreys = np.array(beta.interval(0.95, [1.5, 40.5], [49.5, 10.5]))
    distances = np.linalg.norm(sizes * (jeffreys - fractions), axis=1) * [-1, 1]
    assert result.square_metres_bounds[:, 1] == pytest.approx(sizes @ fractions + distances)
    assert result.square_metres_interval[1] == pytest.approx(distances[1])
    assert result.share_bounds == pytest.approx(result.square_metres_bounds / sizes.sum())
    assert result.precision_bounds[:, 1] == pytest.approx(jeffreys[:, 1])
    assert f"80.0% ({jeffreys[0, 1]:.1%} to {jeffreys[1, 1]:.1%})" in str(result)


def test_mover_bounds_cover_a_rare_class_that_is_omitted_in_a_large_stratum():
    sizes = np.array([97.0, 3.0])
    probabilities = np.array([0.008, 0.8])
    strata = Strata(np.repeat([0, 1], 100), sizes, True)
    is_member = np.random.default_rng(0).random((200, 2000)) < probabilities.repeat(100)[:, None]
    is_mapped = strata.stratum_indices[:, None] == 1

    def measure_coverage(estimate, expected):
        return np.mean((estimate.lower <= expected) & (expected <= estimate.upper))

    area = sizes @ probabilities
    assert measure_coverage(strata.estimate_total(is_member), area) < 0.7
    assert measure_coverage(strata.estimate_area(is_member, True), area) > 0.93
    recall = strata.estimate_fraction(
        is_member & is_mapped, is_member & ~is_mapped, is_mapped, ~is_mapped
    )
    assert measure_coverage(recall, sizes[1] * probabilities[1] / area) > 0.93


@pytest.mark.slow
def test_estimate_total_has_nominal_coverage_for_unequal_pixel_areas():
    rng = np.random.default_rng(0)
    areas = np.cos(np.radians(np.linspace(35, 70, 10_000))) ** 2
    is_forest = rng.random(len(areas)) < np.linspace(0.1, 0.9, len(areas))
    stratum_of_pixel = (rng.random(len(areas)) < np.where(is_forest, 0.8, 0.2)).astype(int)
    populations = [np.flatnonzero(stratum_of_pixel == stratum) for stratum in (0, 1)]
    sizes = np.bincount(stratum_of_pixel, areas)
    expected = areas[is_forest].sum()
    is_covered = []
    for _ in range(2000):
        selected = np.concatenate([rng.choice(population, 200) for population in populations])
        strata = Strata(stratum_of_pixel[selected], sizes, True, areas[selected])
        wald = strata.estimate_total(is_forest[selected, None])
        mover = strata.estimate_area(is_forest[selected, None], True)
        is_covered.append([lower <= expected <= upper for _, lower, upper in (wald, mover)])
    assert np.mean(is_covered, axis=0) == pytest.approx(0.95, abs=0.015)
