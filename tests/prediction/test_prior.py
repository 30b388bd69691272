"""The rule by which a previous map keeps or changes a pixel's class."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.prediction.prior import Prior


def apply_prior(probabilities, previous, change_probability=0.05, tolerance=2):
    classes = probabilities.argmax(axis=0).astype(np.uint8)
    padded = np.pad(previous.astype(np.uint8), tolerance, constant_values=NO_CLASS)
    prior = Prior(None, change_probability, tolerance)
    is_retained = prior.find_retained_pixels(classes, probabilities.astype(np.float32), padded)
    return np.where(is_retained, previous, classes)


def apply_reference_prior(probabilities, previous, change_probability, tolerance):
    """Apply the documented rule with SciPy's filters, one pair of classes at a time."""
    classes = probabilities.argmax(axis=0)
    old_probabilities = np.take_along_axis(probabilities, previous[None], 0)[0]
    evidence = np.ceil(32 * np.minimum(np.log(probabilities.max(axis=0) / old_probabilities), 4))
    threshold = round(32 * 48 * np.log((1 - change_probability) / change_probability))

    def mark_nearby(first, second, radius):
        """Mark the pixels whose class in `first` occurs near them in `second`."""
        nearby = [ndimage.maximum_filter(second == index, 2 * radius + 1) for index in range(3)]
        return np.choose(first, nearby)

    has_remnant = mark_nearby(previous, classes, tolerance + 6)
    evidence[mark_nearby(classes, previous, tolerance) & has_remnant] = 0
    transitions = [
        ((previous == old) & (classes == new), (previous == old) | (classes == new))
        for old, new in permutations(range(len(probabilities)), 2)
    ]
    is_changed = np.zeros(classes.shape, bool)
    for is_member, is_related in transitions:
        sums = ndimage.correlate(evidence * is_related, np.ones((17, 17)), mode="constant")
        is_changed |= is_member & (evidence > 0) & (sums >= threshold)
    for _ in range(tolerance + 6):
        grown = [
            is_member & ndimage.maximum_filter(is_changed & is_related, 3)
            for is_member, is_related in transitions
        ]
        is_changed = np.any(grown, axis=0)
    return np.where(is_changed, classes, previous)


def create_probabilities(mask, probability):
    """Return two classes' probabilities, with `probability` for class 1 inside `mask`."""
    second = np.where(mask, probability, 0.01)
    return np.stack([1 - second, second])


def create_square(top, left, side):
    mask = np.zeros((60, 60), bool)
    mask[top : top + side, left : left + side] = True
    return mask


@given(
    seed=st.integers(0, 99),
    change_probability=st.sampled_from([0.01, 0.05, 0.3]),
    tolerance=st.integers(0, 3),
)
def test_find_retained_pixels_matches_the_reference(seed, change_probability, tolerance):
    noise = np.random.default_rng(seed).normal(size=(2, 3, 70, 80))
    old_logits, change = 25 * ndimage.gaussian_filter(noise, (0, 0, 4, 4))
    probabilities = np.exp(old_logits + change).astype(np.float32)
    probabilities /= probabilities.sum(axis=0)
    arguments = probabilities, old_logits.argmax(axis=0), change_probability, tolerance
    np.testing.assert_array_equal(apply_prior(*arguments), apply_reference_prior(*arguments))


def test_prior_ignores_a_confident_shift_within_the_tolerance():
    previous = create_square(10, 10, 40)
    probabilities = create_probabilities(create_square(12, 8, 40), 0.99)
    np.testing.assert_array_equal(apply_prior(probabilities, previous), previous)


def test_prior_removes_an_object_narrower_than_the_tolerance():
    previous = np.zeros((60, 60), bool)
    previous[:, 30:33] = True
    assert not apply_prior(create_probabilities(previous, 0.01), previous).any()


def test_prior_joins_an_extension_to_the_old_object():
    previous = create_square(10, 10, 20)
    extended = previous | create_square(10, 30, 15)
    probabilities = create_probabilities(extended, 0.95)
    np.testing.assert_array_equal(apply_prior(probabilities, previous), extended)


@pytest.mark.parametrize(
    ("side", "probability", "is_changed"),
    [(8, 0.95, True), (8, 0.7, False), (4, 0.999, False), (40, 0.7, True), (40, 0.55, False)],
)
def test_prior_weighs_the_size_and_certainty_of_a_change(side, probability, is_changed):
    mask = create_square(10, 10, side)
    result = apply_prior(create_probabilities(mask, probability), np.zeros(mask.shape, int))
    np.testing.assert_array_equal(result, mask & is_changed)


def test_prior_does_not_apply_where_the_previous_map_has_no_class():
    mask = create_square(10, 10, 3)
    result = apply_prior(create_probabilities(mask, 0.51), np.full(mask.shape, NO_CLASS))
    np.testing.assert_array_equal(result, mask)


def test_prior_accepts_a_small_object_inside_a_larger_change():
    classes = create_square(10, 10, 40).astype(int) + create_square(25, 25, 4)
    probabilities = np.where(np.arange(3)[:, None, None] == classes, 0.9, 0.05)
    np.testing.assert_array_equal(apply_prior(probabilities, np.zeros_like(classes)), classes)
