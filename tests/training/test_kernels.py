"""Label counting against NumPy. `test_optimizer.py` covers the backward kernels."""

import numpy as np

from mrhmm_geo.features.kernels import layout
from mrhmm_geo.training.kernels import count_labels


def test_count_labels_counts_each_class_in_each_block():
    labels = np.random.default_rng(0).choice(np.array([0, 1, 2, 255], np.uint8), (8, 84))
    counts = layout.to_grid(count_labels(labels, 3), 21)
    expected = (labels[..., None] == np.arange(3)).reshape(2, 4, 21, 4, 3).sum(axis=(1, 3))
    np.testing.assert_array_equal(counts, expected)
