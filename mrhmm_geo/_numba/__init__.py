"""JIT options, SIMD vectors and reusable buffers for the numba kernels."""
