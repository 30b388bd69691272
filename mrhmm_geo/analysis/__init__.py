"""Analysis of finished maps: areas, accuracy assessment, change detection and polygons."""
