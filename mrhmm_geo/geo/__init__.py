"""Pixel grids, coordinate reference systems and vector files."""
