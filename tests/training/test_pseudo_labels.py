"""Line labels are buffered to the width of their objects."""

import numpy as np
import pytest
from models import create_chip

from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.training.pseudo_labels import buffer_thin_labels

FIELD, ROAD, BUILDING = range(3)


def create_road_chip(radius, road_side_label):
    """Return a chip with a bright vertical road, labelled along its centre at column 48."""
    pixels = np.random.default_rng(0).normal(60, 5, (3, 96, 96))
    labels = np.full((96, 96), FIELD, np.uint8)
    columns = slice(48 - radius, 49 + radius)
    pixels[..., columns] += 100
    labels[:, columns] = road_side_label
    labels[:, 48] = ROAD
    return create_chip(pixels.astype(np.uint8), labels)


@pytest.mark.parametrize("road_side_label", [NO_CLASS, FIELD])
@pytest.mark.parametrize("radius", [0, 2, 9])
def test_buffer_thin_labels_matches_the_road_width(radius, road_side_label):
    buffered = buffer_thin_labels(create_road_chip(radius, road_side_label), [ROAD], np.ones(3))
    assert np.array_equal(buffered.labels, create_road_chip(radius, ROAD).labels)


def test_buffer_thin_labels_keeps_adjacent_labels():
    chip = create_road_chip(6, FIELD)
    chip.labels[10:20, 52:60] = BUILDING
    assert (buffer_thin_labels(chip, [ROAD], np.ones(3)).labels[10:20, 52:60] == BUILDING).all()


def test_buffer_thin_labels_skips_a_line_without_contrast():
    chip = create_road_chip(0, FIELD)
    chip.pixels[..., 48] -= 100
    assert np.array_equal(buffer_thin_labels(chip, [ROAD], np.ones(3)).labels, chip.labels)
