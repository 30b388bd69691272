"""A peer: LightGBM on the block features of three levels, mapped over chunks by Dask.

Usage: boosting.py MODEL IMAGE OUTPUT
"""

import sys

import lightgbm
import numpy as np
import rioxarray
from data import UNLABELLED, write_raster
from scipy.ndimage import uniform_filter

from mrhmm_geo.features.config import FeatureConfig
from mrhmm_geo.features.pyramid import compute_features


def compute_block_vectors(pixels):
    """Return each 4 px block's features and its two ancestors', each with its 3 x 3 mean."""
    height, width = pixels.shape[1:]
    padded = np.pad(pixels, ((0, 0), (0, -height % 16), (0, -width % 16)), mode="edge")
    parts = []
    for level, features in enumerate(
        compute_features(padded, np.ones(padded.shape[1:], bool), FeatureConfig(), 3)
    ):
        features = np.log(features + 0.3)
        both = np.concatenate([features, uniform_filter(features, (3, 3, 1))], axis=-1)
        parts.append(both.repeat(1 << level, axis=0).repeat(1 << level, axis=1))
    return np.concatenate(parts, axis=-1)


def fit_trees(chips, path):
    rng = np.random.default_rng(0)
    fraction = 16 * 300_000 / sum(np.count_nonzero(labels != UNLABELLED) for _, labels in chips)
    vectors, classes = [], []
    for pixels, labels in chips:
        centres = labels[2::4, 2::4]
        selection = np.nonzero((centres != UNLABELLED) & (rng.random(centres.shape) < fraction))
        vectors.append(compute_block_vectors(pixels)[selection])
        classes.append(centres[selection])
    trees = lightgbm.LGBMClassifier(n_estimators=80, num_leaves=63, verbose=-1)
    trees.fit(np.concatenate(vectors), np.concatenate(classes)).booster_.save_model(path)
    return path


def classify_chunk(pixels, trees):
    vectors = compute_block_vectors(pixels)
    probabilities = trees.predict(vectors.reshape(-1, vectors.shape[-1]), num_threads=1)
    classes = (
        uniform_filter(probabilities.reshape(*vectors.shape[:2], -1), (3, 3, 1)).argmax(axis=-1) + 1
    )
    height, width = pixels.shape[1:]
    return classes.astype(np.uint8).repeat(4, axis=0).repeat(4, axis=1)[None, :height, :width]


if __name__ == "__main__":
    model, image, output = sys.argv[1:]
    data = rioxarray.open_rasterio(image, chunks={"band": -1, "y": 2048, "x": 2048}).data
    mapped = data.map_blocks(
        classify_chunk,
        lightgbm.Booster(model_file=model),
        chunks=(1, *data.chunks[1:]),
        dtype=np.uint8,
        meta=np.empty((0, 0, 0), np.uint8),
    )
    write_raster(output, mapped.compute(), compress="zstd")
