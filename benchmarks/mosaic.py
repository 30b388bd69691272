"""Writes the mosaic that the speed benchmarks read, and its labels: random crops of dubai/test."""

import argparse
from pathlib import Path

import numpy as np
import rasterio
from data import UNLABELLED, load_chips, make_transform

BLOCK = 512


def create_raster(path, side, bands, **options):
    blocks = {"tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK, "bigtiff": True}
    options |= blocks | {"compress": "zstd", "zstd_level": 1}
    georeference = "EPSG:32640", make_transform(0, 0)
    return rasterio.open(path, "w", "GTiff", side, side, bands, *georeference, "uint8", **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "data", "mosaic", "labels":
        parser.add_argument(name, type=Path)
    parser.add_argument("--blocks", type=int, default=48, help=f"of {BLOCK} px, along each side")
    data, mosaic, labels, blocks = vars(parser.parse_args()).values()
    scenes = [pair for pair in load_chips(data / "dubai/test") if min(pair[1].shape) >= BLOCK]
    rng, side = np.random.default_rng(0), blocks * BLOCK
    with (
        create_raster(mosaic, side, 3) as image_file,
        create_raster(labels, side, 1, nodata=UNLABELLED) as label_file,
    ):
        for _, window in image_file.block_windows():
            pixels, classes = scenes[rng.integers(len(scenes))]
            crop = [slice(n, n + BLOCK) for n in rng.integers(np.array(classes.shape) - BLOCK + 1)]
            image_file.write(pixels[:, *crop], window=window)
            label_file.write(classes[*crop], 1, window=window)


if __name__ == "__main__":
    main()
