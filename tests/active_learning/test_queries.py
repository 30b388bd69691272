"""Sampling tiles, and selecting query windows among candidates."""

import numpy as np
import pytest

from mrhmm_geo.active_learning.queries import Candidates, _sample_tiles, select_queries
from mrhmm_geo.window import Window


def test_sample_tiles_is_bounded_and_uniform():
    files = [Window(0, 0, 10**6, 10**6), Window(10**6, 0, 2 * 10**6, 3 * 10**6)]
    tiles = [tile for batch in _sample_tiles(files, 0) for tile in batch]
    assert len(tiles) <= 2048
    assert all(any(tile.intersect(footprint).size for footprint in files) for tile in tiles)
    assert np.mean([tile.top < 10**6 for tile in tiles]) == pytest.approx(0.25, abs=0.04)


def test_select_queries_prefers_uncertain_smooth_and_diverse_windows():
    uncertainty = np.array([0.9, 0.6, 0.59, 0.55, 0.1, 0.1])
    descriptors = np.array([[0.0], [1], [1], [-1], [0], [0]])
    rows = (
        np.c_[np.arange(6) * 999, np.zeros(6, int)],
        np.zeros(6, int),
        np.c_[1 - uncertainty, uncertainty],
    )
    candidates = Candidates(*rows, np.array([5.0, 1, 1, 1, 1, 1]), descriptors)
    squares = select_queries(candidates, np.zeros((1, 1)), 3, 16)
    assert [square.top // 999 for square in squares] == [1, 3, 2]
