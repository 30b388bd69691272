"""Tiled classification: opening the inputs, preprocessing, tiling, tile tasks and Dask graphs."""
