"""The optimizer's schedule, and the test for a settled loss."""

import numpy as np
import pytest

from mrhmm_geo.training.adam import Adam
from mrhmm_geo.training.optimizer import has_settled


def test_shorten_schedule_lowers_the_steps_linearly_from_their_present_size():
    adam = Adam([np.zeros(1)], [1], 1000, 0.1, 0)
    positions = []
    while not adam.is_finished:
        if len(positions) == 200:
            adam.shorten_schedule(50)
        adam.apply_gradients([np.ones(1, np.float32)])  # a constant gradient moves by the rate
        positions.append(float(adam.parameters[0][0]))
    steps = -np.diff(positions)
    np.testing.assert_allclose(steps[199:], np.linspace(1, 0.01, 50) * steps[198], atol=3e-4)


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([0.2, 0.052, 0.051, 0.05], True),
        ([0.2, 0.07, 0.06, 0.05], False),
        ([0.3, 0.3, 0.3], False),
        ([0.05, 0.05], False),
    ],
)
def test_has_settled_needs_a_small_loss_that_no_longer_falls(losses, expected):
    assert has_settled(losses) is expected
