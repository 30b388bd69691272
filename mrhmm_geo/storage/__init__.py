"""Paths, file systems, GDAL access, atomic writes, provenance and the overwrite policy."""
