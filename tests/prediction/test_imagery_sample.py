"""Random cells of a mosaic, and the estimate of the area whose imagery was replaced."""

import pytest
from mosaics import SHAPE, get_mosaic_pixels, replace_mosaic_file, write_mosaic_file

from mrhmm_geo.geo.alignment import crop_grid
from mrhmm_geo.options import ClassifyOptions, parse_options
from mrhmm_geo.prediction.imagery_sample import (
    SAMPLE_KEY,
    estimate_replaced_fraction,
    sample_cells,
    sample_fingerprints,
)
from mrhmm_geo.prediction.inputs import open_source
from mrhmm_geo.window import Window

AREA = Window(20, 30, *SHAPE)


def open_directory(directory):
    return open_source(directory, parse_options(ClassifyOptions, {}))


def describe_map(directory):
    """Return the record and the grid of a map of `AREA` of the imagery in `directory`."""
    source = open_directory(directory)
    record = {
        "settings": {"imagery": source.compute_fingerprint()},
        SAMPLE_KEY: sample_fingerprints(source, AREA),
    }
    return record, crop_grid(source.georeference, AREA)


def test_sample_cells_returns_each_cell_of_a_small_area_once():
    windows = [Window(0, 0, 10, 15), Window(0, 12, 10, 40), Window(50, 0, 60, 10)]
    cells = sample_cells(windows, Window(0, 0, 20, 25), 10, 100)
    assert sorted(cells) == [(0, 0, 10, 10), (0, 10, 10, 20), (0, 20, 10, 25)]


def test_sample_cells_returns_nothing_outside_the_area():
    assert sample_cells([Window(0, 0, 10, 10)], Window(20, 20, 30, 30), 4, 100) == []


def test_sample_cells_samples_a_huge_mosaic_by_area():
    windows = [Window(0, 0, 10**6, 10**6), Window(0, 10**7, 3 * 10**6, 11 * 10**6)]
    area = Window(0, 0, 10**8, 10**8)
    cells = sample_cells(windows, area, 1, 1000)
    assert sum(cell.left < 10**6 for cell in cells) == pytest.approx(250, abs=40)
    assert cells == sample_cells(windows[::-1], area, 1, 1000)


@pytest.mark.parametrize(("indices", "expected"), [((), 0), ((1, 4), 0.37), (range(6), 1)])
def test_estimate_replaced_fraction_measures_replaced_files(ortho, indices, expected):
    record, grid = describe_map(ortho)
    for index in indices:
        replace_mosaic_file(ortho, index)
    fraction = estimate_replaced_fraction(record, grid, open_directory(ortho))
    assert fraction == pytest.approx(expected, abs=0.12)


def test_estimate_replaced_fraction_ignores_a_file_that_moves_the_origin(ortho):
    record, grid = describe_map(ortho)
    write_mosaic_file(ortho / "added.tif", get_mosaic_pixels(), -SHAPE[0], -100)
    assert estimate_replaced_fraction(record, grid, open_directory(ortho)) == 0


def test_estimate_replaced_fraction_is_all_or_nothing_without_a_sample(ortho):
    record, grid = describe_map(ortho)
    del record[SAMPLE_KEY]
    assert estimate_replaced_fraction(record, grid, open_directory(ortho)) == 0
    replace_mosaic_file(ortho, 0)
    assert estimate_replaced_fraction(record, grid, open_directory(ortho)) == 1
