"""The numba kernels of feature extraction, and the blocked array layout that they use."""
