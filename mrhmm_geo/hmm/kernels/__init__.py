"""The numba kernels of inference. `hmm/reference.py` has the same equations in plain NumPy."""
