"""A mosaic of six small files with its model and its expected map, for end-to-end tests."""

import os
from dataclasses import replace
from functools import cache

import numpy as np
import rasterio
from affine import Affine
from models import generate_scene, train_small_model

from mrhmm_geo.hmm.classifier import classify_tile
from mrhmm_geo.hmm.inference import DecodingOptions
from mrhmm_geo.radiometry.model import RadiometricModel
from mrhmm_geo.window import ALIGNMENT, Window

SHAPE = 530, 700
FILE_WINDOWS = [
    tile.intersect(Window.from_shape(SHAPE))
    for tile in Window.from_shape(SHAPE).iter_tiles(270, 250)
]
"""The window of each file."""
TRANSFORM = Affine(1, 0, 500_000, 0, -1, 4_000_000)


@cache
def get_mosaic_model():
    """Return a small model that has a radiometric model."""
    cells = generate_scene(512, 512, 0)[0].reshape(3, 64, 8, 64, 8).transpose(1, 3, 0, 2, 4)
    return replace(
        train_small_model(), radiometry=RadiometricModel.fit([cells.reshape(-1, 3, 8, 8)])
    )


@cache
def get_mosaic_pixels():
    """Return the mosaic's pixels (band, y, x), with a hole and a diagonal collar of nodata."""
    values = np.maximum(generate_scene(*SHAPE, 7)[0], 1)
    rows, columns = np.indices(SHAPE)
    values[:, (rows + columns < 190) | (np.hypot(rows - 300, columns - 400) < 23)] = 0
    return values


def write_mosaic_file(path, values, top=0, left=0):
    """Write `values` as a GeoTIFF at the pixel offset `top`, `left` of the mosaic's grid."""
    path.parent.mkdir(exist_ok=True)
    previous_mtime = path.stat().st_mtime_ns if path.exists() else None
    band_count, height, width = values.shape
    transform = TRANSFORM @ Affine.translation(left, top)
    with rasterio.open(
        path, "w", "GTiff", width, height, band_count, "EPSG:32617", transform, values.dtype, 0
    ) as dataset:
        dataset.write(values)
    if previous_mtime:  # two writes may fall within one tick of the file system's clock
        os.utime(path, ns=(previous_mtime + 10**9,) * 2)
    return path


def write_mosaic(directory):
    """Write the six files into `directory`, and return it."""
    for index, window in enumerate(FILE_WINDOWS):
        values = get_mosaic_pixels()[:, *window.slices]
        write_mosaic_file(directory / f"{index}.tif", values, window.top, window.left)
    return directory


def replace_mosaic_file(directory, index, change=lambda values: values[:, ::-1]):
    """Rewrite the file at `index` with `change` applied to its original pixels."""
    window = FILE_WINDOWS[index]
    values = change(get_mosaic_pixels()[:, *window.slices])
    write_mosaic_file(directory / f"{index}.tif", values, window.top, window.left)


def read_first_band(path):
    """Return the first band of a raster."""
    with rasterio.open(path) as dataset:
        return dataset.read(1)


def pad_pixels(halo):
    """Return the pixels with at least `halo` of nodata around them, and their window in those."""
    extent = Window.from_shape(SHAPE)
    window = extent.pad(halo).snap(ALIGNMENT)
    padded = np.zeros((3, *window.shape), np.uint8)
    padded[:, *extent.relative_to(window).slices] = get_mosaic_pixels()
    return padded, extent.relative_to(window)


@cache
def get_expected_map(decoder="progressive"):
    """Return the map and its confidence, from one call of the classifier with no tiling."""
    classifier = get_mosaic_model().classifier
    padded, interior = pad_pixels(classifier.halo)
    decoding = DecodingOptions(decoder, confidence=True)
    decoded = classify_tile(classifier, padded, padded.any(0), interior, decoding)
    return get_mosaic_model().legend.code_table[decoded.classes], decoded.confidence


def assert_expected_map(path):
    """Assert that the raster at `path` is the mosaic's expected map."""
    np.testing.assert_array_equal(read_first_band(path), get_expected_map()[0])


def fail_on_compute(*args, **kwargs):
    """Act as a Dask scheduler under which nothing may be computed."""
    raise AssertionError("A lazy call computed a Dask collection.")
