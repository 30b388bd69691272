"""Decorators that compile functions with this package's numba options, and their disk cache.

A kernel is a compiled loop that Python calls. An inline function is compiled into the kernels that
call it. The cache file of a kernel is named after the CPU and a checksum of its sources.
"""

import os
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

CHECK_BOUNDS = os.environ.get("MRHMM_GEO_CHECKED") == "1"
"""Whether an index out of bounds raises an `IndexError` in kernels. It is slow, and for tests."""

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "boundscheck": CHECK_BOUNDS}

_CPU_CHECKSUM = zlib.crc32(repr(cpu_target.target_context.codegen().magic_tuple()).encode())
_CACHE_SUFFIX = f"_{_CPU_CHECKSUM:08x}{'_checked' * CHECK_BOUNDS}"
"""Suffix of cache file names. Without it, two CPU types that compile at once would share a file."""

_SOURCE_ROOT = Path(__file__).parents[__name__.count(".")]
_IMPORT_PATTERN = re.compile(rb"^from (mrhmm_geo[.\w]*) import (\([^)]*|.*)", re.MULTILINE)


@cache
def _read_module(name: str) -> bytes:
    """Return the source of the module or package `name`, or no bytes if there is none."""
    path = _SOURCE_ROOT.joinpath(*name.split("."))
    files = path.with_suffix(".py"), path / "__init__.py"
    return b"".join(file.read_bytes() for file in files if file.is_file())


@cache
def _hash_sources(module_name: str) -> int:
    """Return a checksum of a module and of all that it imports from this package, transitively.

    numba checks only the kernel's file, although it compiles other files' helpers and constants in.
    """
    names = [module_name]
    checksum = 0
    for name in names:  # the list grows as imports are found
        source = _read_module(name)
        checksum = zlib.crc32(source, checksum)
        for package, members in _IMPORT_PATTERN.findall(source):
            submodules = [b"%s.%s" % (package, word) for word in re.findall(rb"\w+", members)]
            names += [n for n in map(bytes.decode, [package, *submodules]) if n not in names]
    return checksum


class _OptionalCache(FunctionCache):
    """A numba cache that recompiles the kernel if its directory is full, unreadable or corrupt."""

    def _guard_against_spurious_io_errors(self) -> Any:
        return suppress(OSError, EOFError, UnpicklingError)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load a cached kernel, but skip numba's compiler imports: a quarter of start-up time."""
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile a serial loop that releases the GIL: Dask supplies the threads."""
    function.__qualname__ += f"{_CACHE_SUFFIX}_{_hash_sources(function.__module__):08x}"
    compiled: Any = numba.njit(function, nogil=True, **_OPTIONS, **options)
    with suppress(RuntimeError):  # no writable directory: each process compiles for itself
        compiled._cache = _OptionalCache(function)
    return compiled


def no_alloc_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel without reference counting: array views are free, but it cannot allocate."""
    return kernel(function, _nrt=False)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a helper into the kernels that call it. It may not allocate."""
    # These undocumented options omit the Python entry point and the reference counting.
    private_options: dict[str, Any] = {"no_cpython_wrapper": True, "_nrt": False}
    return numba.njit(function, forceinline=True, **_OPTIONS, **private_options)
