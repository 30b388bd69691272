"""Time and memory of the `train` command, for labels of several kinds and sizes."""

import argparse
from pathlib import Path

import numpy as np
import pyogrio.raw
import rasterio
import shapely
from data import read_corner, write_raster
from operations import make_eight_bands, make_twenty_classes, remove_path
from timing import measure_command

from mrhmm_geo.tables import format_text_table

SQUARE = 16


def write_squares(labels, count, path):
    """Write `count` squares that each lie within one class, equally many per class."""
    with rasterio.open(labels) as dataset:
        codes, transform, crs = dataset.read(1), dataset.transform, dataset.crs.to_wkt()
    cells = codes.reshape(len(codes) // SQUARE, SQUARE, -1, SQUARE)
    pure = cells.min(axis=(1, 3)) * (cells.min(axis=(1, 3)) == cells.max(axis=(1, 3)))
    rng, classes = np.random.default_rng(0), np.unique(pure[pure > 0])
    chosen = [rng.permutation(np.argwhere(pure == c))[: count // len(classes)] for c in classes]
    rows, columns = np.concatenate(chosen).T
    corners = (transform @ ((columns + n) * SQUARE, (rows + n) * SQUARE) for n in (0, 1))
    boxes = shapely.to_wkb(shapely.box(*np.concatenate(list(corners))))
    fields = [pure[rows, columns].astype(np.int32)], ["code"]
    pyogrio.raw.write(remove_path(path), boxes, *fields, geometry_type="Polygon", crs=crs)
    return path


def iter_cases(mosaic, labels, work_directory):
    def write_pair(pixels, classes):
        return write_raster(work_directory / "image.tif", pixels), write_raster(
            work_directory / "truth.tif", classes, nodata=0
        )

    pixels, classes = read_corner(mosaic, 2048), read_corner(labels, 2048)
    small = write_pair(pixels[:, ::3, ::3], classes[:, ::3, ::3])
    yield "warming up", *small
    yield "label raster, 0.5 Mpx", *small
    yield "label raster, 4 Mpx", *write_pair(pixels, classes)
    yield "label raster, all of the mosaic", mosaic, labels
    yield "4 Mpx, 8 bands of uint16", *write_pair(make_eight_bands(pixels), classes)
    yield "4 Mpx, 20 classes", *write_pair(pixels, make_twenty_classes(pixels, classes))
    pixels, classes = read_corner(mosaic, 6144), read_corner(labels, 6144)
    many = np.where(classes, (classes + 5 * (pixels[:1] // 16) - 1) % 64 + 1, 0).astype(np.uint8)
    sixteen = np.concatenate([make_eight_bands(pixels), make_eight_bands(pixels[::-1] // 2 + 9)])
    yield "38 Mpx, 16 bands of uint16, 64 classes", *write_pair(sixteen, many)
    for count in 20, 200, 2000, 20_000:
        yield (
            f"{count:,} polygons",
            mosaic,
            write_squares(labels, count, work_directory / "squares.gpkg"),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mosaic", type=Path)
    parser.add_argument("labels", type=Path, help="the mosaic's label raster")
    parser.add_argument("work", type=Path, help="a directory for models")
    mosaic, labels, work_directory = vars(parser.parse_args()).values()
    rows = []
    for name, image, reference in iter_cases(mosaic, labels, work_directory):
        usage = measure_command(
            "train", image, "--labels", reference, "-o", remove_path(work_directory / "timed.npz")
        )
        rows.append([name, *(f"{value:.0f}" for value in usage)])
        print(*rows[-1], flush=True)
    usage = measure_command(
        "review", image, "--labels", reference, "-o", remove_path(work_directory / "review.gpkg")
    )
    rows.append([f"review, {name}", *(f"{value:.0f}" for value in usage)])
    print(format_text_table(["", "Wall s", "CPU s", "Peak MB"], rows[1:]))


if __name__ == "__main__":
    main()
