"""Training and reference labels, from vector files and rasters, on the imagery's pixel grid.

`opening.open_labels` is the entry point, and `source.Labels` is the interface of its result.
"""
