"""Bounds checking in kernels, and the kernels' disk cache."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mrhmm_geo
from mrhmm_geo._numba.jit import kernel

pytestmark = pytest.mark.slow

OUT_OF_BOUNDS_SCRIPT = """
import numpy
from mrhmm_geo._numba import jit, simd

@jit.kernel
def access_array(array, case):
    if case == 0:
        simd.store(array, (1, 0), simd.load(array, (0, 9)))
    if case == 1:
        simd.store(array, (-1, 0), simd.splat(1.0))
    if case == 2:
        array[0, 16] = 1

for case in range(4):
    try:
        access_array(numpy.zeros((4, 16), "float32")[1:3], case)
    except IndexError:
        print(case, end="")
"""


def test_kernel_checks_bounds_on_request_with_a_separate_cache(tmp_path):
    script = tmp_path / "out_of_bounds.py"
    script.write_text(OUT_OF_BOUNDS_SCRIPT)
    for setting, expected_cases in ("0", b""), ("1", b"012"), ("0", b""):
        environment = os.environ | {"MRHMM_GEO_CHECKED": setting}
        assert subprocess.check_output([sys.executable, script], env=environment) == expected_cases


@pytest.mark.parametrize(
    ("method", "error"), [("save", OSError(errno.ENOSPC, "full")), ("load", EOFError())]
)
def test_kernel_runs_despite_a_cache_error(monkeypatch, method, error):
    calls = []

    def raise_error(*arguments):
        calls.append(method)
        raise error

    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile.load", lambda *_: None)
    monkeypatch.setattr(f"numba.core.caching.IndexDataCacheFile.{method}", raise_error)
    assert kernel(lambda x: x + 1)(1) == 2
    assert calls


def test_kernel_cache_is_invalidated_by_a_change_in_an_imported_module(tmp_path):
    package = tmp_path / "mrhmm_geo"
    shutil.copytree(
        Path(mrhmm_geo.__file__).parent, package, ignore=shutil.ignore_patterns("*.nb?")
    )
    (package / "probe.py").write_text(
        f"from mrhmm_geo.constant import VALUE\nfrom {kernel.__module__} import kernel\n"
        "@kernel\ndef get_value():\n    return VALUE\n"
    )
    outputs = []
    for value in 1, 22:
        (package / "constant.py").write_text(f"VALUE = {value}\n")
        code = "from mrhmm_geo.probe import get_value; print(get_value())"
        outputs.append(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))
    assert list(map(int, outputs)) == [1, 22]
