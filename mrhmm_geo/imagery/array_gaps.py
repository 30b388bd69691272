"""The gaps of a sparse mosaic in a Dask array that is derived from `open_mosaic`.

A *gap* is a chunk that no file touches, so all its pixels are nodata. If an array is derived only
by operations on single pixels, such as adding a vegetation index, all its gaps hold equal values.
Computing one of their pixels then tells whether all of them can be skipped.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import dask
import dask.array
import numpy as np

from mrhmm_geo.window import Window, build_chunk_windows

_PIXELWISE_OPERATIONS = {
    *("add", "sub", "subtract", "mul", "multiply", "truediv", "divide", "floordiv", "pow", "neg"),
    *("abs", "absolute", "sqrt", "log", "exp", "clip", "round", "maximum", "minimum", "astype"),
    *("lt", "le", "gt", "ge", "eq", "ne", "and_", "or_", "invert", "isnan", "where"),
    *("getitem", "concatenate", "stack", "broadcast_to"),
}
"""Dask's names of the operations that move no pixel if they keep the rows and columns."""


class MosaicChunks(dict):
    """The graph layer of an array from `open_mosaic`, with the source that its tasks read."""

    def __init__(self, tasks: dict, source: Any, nodata: float | None) -> None:
        super().__init__(tasks)
        self.source = source
        self.nodata = nodata

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class Gaps(NamedTuple):
    """What the gaps of an array hold, and where they are not."""

    pixel: np.ndarray
    """(band, 1, 1): the values of every pixel in a gap."""
    other_chunks: list[Window]


def find_gaps(arrays: Sequence[dask.array.Array]) -> Gaps | None:
    """Return the gaps that `arrays` (band, y, x) share, or None if none is known."""
    shape = arrays[0].shape[1:]
    chunks = arrays[0].chunks[1:]
    chunk_shape = arrays[0].chunksize[1:]
    occupied: set[Window] = set()
    extent = Window.from_shape(shape)
    layers = {name: layer for array in arrays for name, layer in array.dask.layers.items()}
    for name, layer in layers.items():
        annotations = layer.collection_annotations or {}
        layout = [tuple(annotations.get(key, ()))[-2:] for key in ("shape", "chunksize")]
        if layout != [shape, chunk_shape]:
            return None
        if isinstance(mosaic := getattr(layer, "mapping", None), MosaicChunks):
            for raster in mosaic.source.rasters:
                for window in raster.coverage:
                    occupied.update(window.intersect(extent).iter_tiles(*chunk_shape))
        elif not _is_pixelwise(name, layer):
            return None
    if chunks != dask.array.core.normalize_chunks(chunk_shape, shape):
        return None
    other_chunks = sorted(chunk.intersect(extent) for chunk in occupied)
    gaps = set(build_chunk_windows(*chunks).values()).difference(other_chunks)
    if not gaps:
        return None
    top, left, _, _ = max(gaps)
    pixel = dask.array.concatenate([array[:, top : top + 1, left : left + 1] for array in arrays])
    with np.errstate(all="ignore"):
        return Gaps(pixel.compute(scheduler=dask.get), other_chunks)


def _is_pixelwise(name: str, layer: Mapping) -> bool:
    operation = name.rpartition("-")[0]
    if operation != "getitem":
        return operation in _PIXELWISE_OPERATIONS
    # An index that reverses an axis keeps the shape, but moves the chunks.
    return all(
        dependency[-2:] == key[-2:]
        for key, task in layer.items()
        for dependency in getattr(task, "dependencies", None) or [()]
    )
