"""Classify very large aerial mosaics with a multiresolution 2-D hidden Markov model."""

import lazy_loader as _lazy_loader

from mrhmm_geo._version import VERSION as __version__  # noqa: F401

# The public names are listed in __init__.pyi. Each is imported on first use, so that `--help` and
# Dask workers load only the libraries that they need.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
