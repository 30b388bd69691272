"""Compiled loops that downsample a tile of class indices and convert the indices to class codes."""

import numpy as np

from mrhmm_geo._numba.jit import kernel
from mrhmm_geo._numba.simd import prefetch
from mrhmm_geo.legend import NO_CLASS

_CACHE_LINE_BYTES = 64

_PREFETCH_ROWS = 8
"""Prefetch distance in rows. A longer one hides more latency, but may evict lines before use."""


@kernel
def downsample_by_two(indices: np.ndarray, top: int, left: int) -> np.ndarray:
    """Return a contiguous copy of `indices[top::2, left::2]`."""
    height, width = indices.shape
    downsampled = np.empty(((height - top + 1) // 2, (width - left + 1) // 2), np.uint8)
    for y in range(downsampled.shape[0]):
        source = np.ascontiguousarray(indices[top + 2 * y, left:])
        target = downsampled[y]
        for x in range(target.size):
            target[x] = source[2 * x]
    return downsampled


@kernel
def look_up_codes(
    indices: np.ndarray,
    top: int,
    left: int,
    bottom: int,
    right: int,
    code_table: np.ndarray,
    codes: np.ndarray,
) -> bool:
    """Write `code_table[indices[top:bottom, left:right]]` to the top left corner of `codes`.

    Return whether any index in that window differs from `NO_CLASS`.
    """
    # Classes are few, so vectorized passes are faster than a table lookup for each pixel. The first
    # pass writes index + first code, which may wrap around and is final for consecutive codes. Each
    # other index then gets a pass in which XOR turns that value into its code, without a branch.
    first_code = code_table[0]
    consecutive_codes = (np.arange(256) + first_code).astype(code_table.dtype)
    used_indices = [n for n in range(256) if n == NO_CLASS or code_table[n] != code_table[NO_CLASS]]
    nonconsecutive_indices = [n for n in used_indices if code_table[n] != consecutive_codes[n]]
    common_bits = np.uint8(NO_CLASS)  # 0xFF, which the AND of all indices equals only if each does
    for y in range(bottom - top):
        for x in range(left, right, _CACHE_LINE_BYTES):
            prefetch(indices, (top + y + _PREFETCH_ROWS, x))
        source = np.ascontiguousarray(indices[top + y, left:right])
        target = codes[y]
        for x in range(source.size):
            target[x] = source[x] + first_code
            common_bits &= source[x]
        for nonconsecutive_index in nonconsecutive_indices:
            index = np.uint8(nonconsecutive_index)
            xor_mask = code_table[nonconsecutive_index] ^ consecutive_codes[nonconsecutive_index]
            for x in range(source.size):
                target[x] ^= xor_mask * (source[x] == index)
    return common_bits != NO_CLASS
