"""Window arithmetic against pixel masks."""

import numpy as np

from mrhmm_geo.window import Window, count_covered_pixels, sample_windows


def test_count_covered_pixels_counts_overlaps_once():
    rng = np.random.default_rng(0)
    corners = rng.integers(0, 40, (12, 2))
    boxes = np.hstack([corners, corners + rng.integers(1, 20, (12, 2))])
    windows = [Window(*box) for box in boxes.tolist()]
    mask = np.zeros((60, 60), bool)
    for window in windows:
        mask[window.slices] = True
    assert count_covered_pixels(windows) == mask.sum()


def test_sample_windows_centres_the_squares_and_crops_them_to_the_window():
    squares = sample_windows(Window(0, 0, 6, 100), 2, 10)
    assert squares == [Window(0, 20, 6, 30), Window(0, 70, 6, 80)]
