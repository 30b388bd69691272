"""Widespread shifts in class areas, and the local changes that must not be taken for one."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from mrhmm_geo.jobs.class_shift import find_widespread_shifts

BACKGROUND, BUILDING, FOREST, WATER = range(4)
SIDE = 1024
CELL_SIDE = 64
ROWS, COLUMNS = np.indices((SIDE, SIDE)) / SIDE
DISTANCES = {
    "edge": COLUMNS,
    "band": abs(ROWS - 0.5),
    "diagonal": abs(ROWS - COLUMNS),
    "disc": np.hypot(ROWS - 0.5, COLUMNS - 0.5),
    "square": np.maximum(abs(ROWS - 0.5), abs(COLUMNS - 0.5)),
    "meander": abs(ROWS - 0.5 - 0.3 * np.sin(10 * COLUMNS)),
}
"""For each shape of a local change, each pixel's distance from its centre."""


def select_lowest(values, fraction):
    return values < np.quantile(values, fraction)


def generate_field(seed, sigma):
    return gaussian_filter(np.random.default_rng(seed).normal(size=(SIDE, SIDE)), sigma)


IS_FOREST = select_lowest(generate_field(0, 30), 0.3)
BUILDING_FIELD = generate_field(1, 5)


def generate_map(building_fraction=0.15):
    """Return class indices (y, x): large forests, and small buildings between them."""
    classes = np.where(select_lowest(BUILDING_FIELD, building_fraction), BUILDING, BACKGROUND)
    return np.where(IS_FOREST, FOREST, classes)


def find_shifts(old, new, max_shift=0.22):
    """Return the widespread shift of each class that has one."""
    cell_count = SIDE // CELL_SIDE
    cells = np.stack([old, new], axis=-1).reshape(cell_count, CELL_SIDE, cell_count, CELL_SIDE, 2)
    counts = np.stack([(cells == index).sum(axis=(1, 3)) for index in range(4)], axis=2)
    positions = np.indices((cell_count, cell_count)).reshape(2, -1).T
    shifts = find_widespread_shifts(positions, counts.reshape(-1, 4, 2), max_shift)
    return {shift.class_index: shift.shift for shift in shifts}


@pytest.mark.parametrize(
    ("fraction", "expected"), [(0, -1), (0.045, -0.7), (0.105, -0.3), (0.215, 0.3), (0.3, 0.5)]
)
def test_find_widespread_shifts_finds_a_class_that_shrinks_or_grows(fraction, expected):
    shifts = find_shifts(generate_map(), generate_map(fraction))
    assert shifts == pytest.approx({BUILDING: expected}, abs=0.02)


@pytest.mark.parametrize("fraction", [0.127, 0.15, 0.173])
def test_find_widespread_shifts_accepts_a_shift_under_the_threshold(fraction):
    assert not find_shifts(generate_map(), generate_map(fraction))


def test_find_widespread_shifts_uses_max_shift():
    assert BUILDING in find_shifts(generate_map(), generate_map(0.127), max_shift=0.1)


def test_find_widespread_shifts_finds_a_class_that_appears_everywhere():
    assert find_shifts(generate_map(0), generate_map(0.05)) == {BUILDING: 1}


def test_find_widespread_shifts_finds_large_patches_that_vanish():
    old = generate_map(0)
    assert FOREST in find_shifts(old, np.full_like(old, BACKGROUND))


def test_find_widespread_shifts_ignores_a_rare_class():
    assert not find_shifts(generate_map(0.001), generate_map(0.005))


@pytest.mark.parametrize("shape", DISTANCES)
@pytest.mark.parametrize("building_fraction", [0.15, 0.13])
def test_find_widespread_shifts_accepts_a_flood_over_a_third(shape, building_fraction):
    is_flooded = select_lowest(DISTANCES[shape], 1 / 3)
    new = np.where(is_flooded, WATER, generate_map(building_fraction))
    assert not find_shifts(generate_map(), new)


def test_find_widespread_shifts_finds_a_collapse_outside_a_flood():
    new = np.where(select_lowest(DISTANCES["disc"], 1 / 3), WATER, generate_map(0.05))
    assert list(find_shifts(generate_map(), new)) == [BUILDING]


@pytest.mark.parametrize("shape", ["edge", "band", "diagonal", "disc"])
@pytest.mark.parametrize("building_fraction", [0, 0.02])
def test_find_widespread_shifts_accepts_a_new_estate(shape, building_fraction):
    old = generate_map(building_fraction)
    new = np.where(select_lowest(DISTANCES[shape], 1 / 4), generate_map(0.4), old)
    assert not find_shifts(old, new)


@pytest.mark.parametrize("shape", ["edge", "diagonal", "disc"])
def test_find_widespread_shifts_accepts_the_loss_of_the_only_lake(shape):
    new = generate_map()
    assert not find_shifts(np.where(select_lowest(DISTANCES[shape], 1 / 4), WATER, new), new)


def test_find_widespread_shifts_finds_an_extensive_conversion():
    new = np.where(select_lowest(DISTANCES["edge"], 0.7), WATER, generate_map())
    assert WATER in find_shifts(generate_map(), new)
