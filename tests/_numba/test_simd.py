"""The SIMD vector type against NumPy, and on a CPU with narrower registers."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mrhmm_geo._numba import simd
from mrhmm_geo._numba.jit import kernel
from mrhmm_geo._numba.simd import LANES, WIDE

STORED = Path(__file__).parents[1] / "stored" / "0.1.0"


def test_compute_fast_exp_and_log_are_within_their_error_bounds():
    @kernel
    def compute_exp_and_log(x, exponentials, logarithms):
        for n in range(0, len(x), WIDE):
            simd.store(exponentials, (n,), simd.compute_fast_exp(simd.load_wide(x, (n,))))
        for n in range(0, len(x), LANES):
            simd.store(logarithms, (n,), simd.compute_fast_log(simd.load(exponentials, (n,))))

    x = np.linspace(-29, 40, 8000, dtype=np.float32)
    exponentials = np.empty_like(x)
    logarithms = np.empty_like(x)
    compute_exp_and_log(x, exponentials, logarithms)
    np.testing.assert_allclose(exponentials, np.exp(x), rtol=2e-4)
    np.testing.assert_allclose(logarithms, np.log(exponentials), atol=2e-3)


def test_shuffles_select_lanes_from_two_vectors():
    @kernel
    def apply_shuffles(values, out):
        a, b = simd.load_wide(values, (0,)), simd.load_wide(values, (WIDE,))
        even, odd = simd.select_even(a, b), simd.select_odd(a, b)
        interleaved = simd.interleave_low(even, odd), simd.interleave_high(even, odd)
        results = (simd.shift_from_left(a, b), simd.shift_from_right(a, b), even, odd, *interleaved)
        for n in range(6):
            simd.store(out, (n, 0), results[n])

    x = np.arange(2 * WIDE, dtype=np.float32)
    out = np.empty((6, WIDE), np.float32)
    apply_shuffles(x, out)
    expected = x[WIDE - 1 : -1], x[1 : WIDE + 1], x[::2], x[1::2], x[:WIDE], x[WIDE:]
    np.testing.assert_array_equal(out, expected)


@pytest.mark.slow
@pytest.mark.skipif(WIDE == LANES, reason="this CPU has only 8-lane registers")
def test_predict_is_bit_identical_for_both_vector_widths(tmp_path):
    script = f"""
import sys, numpy, mrhmm_geo, mrhmm_geo._numba.simd
result = mrhmm_geo.predict(r"{STORED}/scene.tif", r"{STORED}/dense.npz", output="probabilities")
numpy.save(f"{{sys.argv[1]}}/{{mrhmm_geo._numba.simd.WIDE}}.npy", result.values)
"""
    for cpu in {}, {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}:
        subprocess.run([sys.executable, "-c", script, tmp_path], env=os.environ | cpu, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "8.npy"), np.load(tmp_path / "16.npy"))
