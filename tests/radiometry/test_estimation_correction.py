"""The application of per-file gains and offsets to a window of pixels."""

import numpy as np
import pytest
from models import generate_scene

from mrhmm_geo.radiometry.estimation import Correction
from mrhmm_geo.window import Window


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
def test_apply_uses_the_correction_of_the_first_file_that_covers_a_pixel(dtype):
    pixels = generate_scene(40, 64, 0)[0].clip(max=254).astype(dtype)
    # For each file and band: the gain, the offset, and the replacement of a saturated value.
    table = np.array([[[1, 0, 255]] * 3, [[2, -3, 255]] * 3, [[0.5, 1, 140]] * 3], "float32")
    boxes = np.array([(0, 0, 40, 20), (0, 10, 40, 40), (0, 30, 40, 99)])
    expected = pixels.astype("float32")
    expected[..., 20:40] = expected[..., 20:40] * 2 - 3
    expected[..., 40:] = expected[..., 40:] / 2 + 1
    if dtype == "uint8":
        pixels[:, 5, 50] = 255
        expected[:, 5, 50] = 140
    if dtype != "float32":
        expected = expected.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    Correction(boxes, np.arange(3), table).apply(pixels, Window(0, 0, 40, 64))
    np.testing.assert_array_equal(pixels, expected)
