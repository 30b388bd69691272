"""Aligned arrays for the kernels, with a per-thread buffer pool that the next tile reuses.

The operating system maps new memory one page fault at a time, which costs a fifth of a tile's
time. Inside `reuse_buffers`, a buffer returns to its thread's pool when the last array that refers
to it is garbage-collected.
"""

import math
import threading
import weakref
from bisect import bisect_left, insort
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

_MIN_POOLED_BYTES = 1 << 18
"""Smaller arrays bypass the pool, because the system allocator already reuses their memory."""

_MAX_FREE_BUFFERS = 40
"""Free buffers that a thread keeps. This covers one tile; more would only hold memory."""

_MAX_OVERSIZE = 3
"""A buffer serves requests down to this factor below its size. Higher values waste more memory."""

_CACHE_LINE_BYTES = 64
"""Size of a cache line, which is also the size of the widest SIMD vector."""

_IDLE_SECONDS = 2
"""A thread that starts no tile for this long releases its pool to the operating system."""


class _BufferPool:
    """The uint8 buffers of one thread that no array refers to."""

    def __init__(self) -> None:
        self.free: list[np.ndarray] = []
        """Sorted by size, smallest first."""
        self.returned: list[np.ndarray] = []
        """Not yet sorted into `free`. Finalizers append to this from any thread at any time."""

    def clear(self) -> None:
        self.free = []
        self.returned = []

    def acquire(self, size: int) -> np.ndarray:
        """Return the smallest suitable buffer of at least `size` bytes, or allocate one."""
        free = self.free  # local references, because the idle timer may call `clear` meanwhile
        returned = self.returned
        while returned:
            insort(free, returned.pop(), key=len)
        del free[:-_MAX_FREE_BUFFERS]
        index = bisect_left(free, size, key=len)
        if index < len(free) and len(free[index]) <= _MAX_OVERSIZE * size:
            return free.pop(index)
        # The new buffer supersedes those that were slightly too small for this request.
        del free[bisect_left(free, size // 2, key=len) : index]
        return _allocate_aligned(size)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.pool = _BufferPool()
        self.is_reusing = False
        self.expiry = threading.Timer(_IDLE_SECONDS, self.pool.clear)


_thread = _ThreadState()


@contextmanager
def reuse_buffers() -> Iterator[None]:
    """Serve this thread's allocations from its pool, for the work on one tile.

    Arrays that are allocated inside the context should not outlive it.
    """
    _thread.expiry.cancel()
    _thread.is_reusing = True
    try:
        yield
    finally:
        _thread.is_reusing = False
        _thread.expiry = threading.Timer(_IDLE_SECONDS, _thread.pool.clear)
        _thread.expiry.daemon = True
        _thread.expiry.start()


def allocate_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Allocate an uninitialized array that starts on a cache line.

    Padding follows it, so a SIMD load that starts at its last element stays in allocated memory.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _MIN_POOLED_BYTES or not _thread.is_reusing:
        return _allocate_aligned(size).view(dtype).reshape(shape)
    buffer = _thread.pool.acquire(size)
    # Wrapping a memoryview makes `owner` the base of all views, so they delay its finalizer.
    owner = np.frombuffer(buffer.data, dtype, math.prod(shape))
    weakref.finalize(owner, _thread.pool.returned.append, buffer)
    return owner.reshape(shape)


def allocate_filled(shape: tuple[int, ...], value: float, dtype: DTypeLike) -> np.ndarray:
    """Allocate an array like `allocate_array` and fill it with `value`."""
    array = allocate_array(shape, dtype)
    array.fill(value)
    return array


def _allocate_aligned(size: int) -> np.ndarray:
    """Allocate `size` bytes that start on a cache line and are followed by one line of padding."""
    memory = np.empty(size + 2 * _CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES
    return memory[start : start + size]
