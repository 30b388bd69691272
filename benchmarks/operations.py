"""CPU time of every API function, and of `classify` on other kinds of input, at two sizes."""

import argparse
import logging
import shutil
from functools import partial
from pathlib import Path

import numpy as np
from data import make_transform, read_corner, train_model, write_raster
from timing import measure_call, measure_command, read_blocks

import mrhmm_geo as mg
from mrhmm_geo.tables import format_text_table

SIDES = 2560, 8192
"""The second has ten times the pixels of the first."""


def remove_path(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    return path


def iter_operations(pixels, labels, model, work_directory):
    image, reference = (
        write_raster(work_directory / "image.tif", pixels),
        write_raster(work_directory / "truth.tif", labels, nodata=0),
    )
    store, out, loaded = (
        work_directory / "store.zarr",
        work_directory / "out.tif",
        mg.Model.load(model),
    )
    job = {
        "images": str(image),
        "model": str(model),
        "output": str(work_directory / "job" / "map.tif"),
    }

    def classify_images(images=image, **options):
        mg.classify(images, loaded, remove_path(out), **options)

    yield "reading alone", partial(read_blocks, image)
    yield "classify", classify_images
    yield (
        "classify, command",
        lambda: measure_command("classify", image, "--model", model, "-o", remove_path(out)),
    )
    yield "joint decoder", partial(classify_images, decoder="joint")
    yield (
        "confidence",
        lambda: classify_images(confidence=remove_path(work_directory / "confidence.tif")),
    )
    yield "minimum mapping unit 100", partial(classify_images, min_area=100)
    yield "minimum mapping unit 1000", partial(classify_images, min_area=1000)
    yield "featurize", lambda: mg.featurize(image, remove_path(store))
    yield (
        "featurize, command",
        lambda: measure_command("featurize", image, "-o", remove_path(store)),
    )
    yield "classify a store", partial(classify_images, store)
    yield "classify a DataArray", lambda: classify_images(mg.open_mosaic(image))
    yield "predict", lambda: mg.predict(mg.open_mosaic(image), loaded).compute()
    yield "evaluate", partial(mg.evaluate, out, reference)
    yield "evaluate, command", partial(measure_command, "evaluate", out, "--labels", reference)
    yield "areas", partial(mg.areas, out)
    yield "areas, command", partial(measure_command, "areas", out)
    points, shapes, change = (
        work_directory / "points.gpkg",
        work_directory / "shapes.gpkg",
        work_directory / "change.tif",
    )
    yield "sample", lambda: mg.sample(out, remove_path(points))
    yield "sample, command", lambda: measure_command("sample", out, "-o", remove_path(points))
    yield "polygons", lambda: mg.polygons(out, remove_path(shapes))
    yield "polygons, command", lambda: measure_command("polygons", out, "-o", remove_path(shapes))
    mg.classify(image, loaded, other := remove_path(work_directory / "other.tif"), effort="fast")
    yield "compare", lambda: mg.compare(out, other, remove_path(change))
    yield (
        "compare, command",
        lambda: measure_command("compare", out, other, "-o", remove_path(change)),
    )
    yield "job with its report", lambda: (remove_path(work_directory / "job"), mg.run(job))
    yield "the same job again", partial(mg.run, job)
    (job_file := work_directory / "job.toml").write_text(
        "\n".join(f"{k} = {v!r}" for k, v in job.items())
    )
    yield (
        "job, command",
        lambda: (remove_path(work_directory / "job"), measure_command("run", job_file)),
    )


def iter_inputs(pixels, models, work_directory):
    """Yield the name, files and model of each kind of input."""
    rgb, deep, many = models
    side, path = pixels.shape[1], work_directory / "kind.tif"
    yield "DEFLATE", [write_raster(path, pixels, compress="deflate", zlevel=1)], rgb
    yield "JPEG", [write_raster(path, pixels, compress="jpeg", photometric="ycbcr")], rgb
    strips = pixels.reshape(3, 4, side // 4, side).transpose(0, 2, 1, 3).reshape(3, side // 4, -1)
    yield "wide strips", [write_raster(path, strips, tiled=False, blockysize=1)], rgb
    corners = [(y, x) for y in range(0, side, 256) for x in range(0, side, 256)]
    small = {"blockxsize": 256, "blockysize": 256}
    files = [
        write_raster(
            work_directory / f"part{y}_{x}.tif",
            pixels[:, y : y + 256, x : x + 256],
            transform=make_transform(y, x),
            **small,
        )
        for y, x in corners
    ]
    yield "files of 256 px", files, rgb
    yield "8 bands of uint16", [write_raster(path, make_eight_bands(pixels))], deep
    yield "20 classes", [write_raster(path, pixels)], many
    yield (
        "95% nodata",
        [write_raster(path, pixels * (np.arange(side)[:, None] < side // 20), nodata=0)],
        rgb,
    )


def make_eight_bands(pixels):
    return np.concatenate([pixels, pixels // 2 + pixels[::-1] // 2, pixels[:2] // 3]) * np.uint16(
        16
    )


def make_twenty_classes(pixels, labels):
    return np.where(labels, labels + 5 * (pixels[:1] // 64), 0).astype(np.uint8)


def train_other_models(pixels, labels, work_directory):
    for name, image, classes in (
        ("8 bands", make_eight_bands(pixels), labels),
        ("20 classes", pixels, make_twenty_classes(pixels, labels)),
    ):
        files = (
            write_raster(work_directory / "image.tif", image),
            write_raster(work_directory / "truth.tif", classes, nodata=0),
        )
        path = remove_path(work_directory / f"{name}.npz")
        mg.train(*files, path)
        yield path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("mosaic", type=Path)
    parser.add_argument("labels", type=Path, help="the mosaic's label raster")
    parser.add_argument("work", type=Path, help="a directory for models and maps")
    parser.add_argument("--only", choices=["operations", "inputs"])
    data, mosaic, labels, work_directory, only = vars(parser.parse_args()).values()
    logging.disable(logging.WARNING)
    models = [train_model(data, "dubai", work_directory)]
    if only != "operations":
        models += train_other_models(
            read_corner(mosaic, 2048), read_corner(labels, 2048), work_directory
        )
    rows = {}
    for side in 512, *SIDES:  # the first size only warms up
        pixels = read_corner(mosaic, side)
        for name, step in (
            iter_operations(pixels, read_corner(labels, side), models[0], work_directory)
            if only != "inputs"
            else ()
        ):
            rows.setdefault(name, []).append(f"{measure_call(step).cpu:.2f}")
        for name, files, model in (
            iter_inputs(pixels, models, work_directory) if only != "operations" else ()
        ):
            usage = measure_call(
                mg.classify, files, model, remove_path(work_directory / "out.tif")
            ).cpu
            rows.setdefault(name, []).append(
                f"{usage:.2f} ({measure_call(read_blocks, *files).cpu:.2f})"
            )
    header = ["CPU s (reading alone)", *(f"{side**2 / 1e6:.1f} Mpx" for side in SIDES)]
    print(format_text_table(header, [[name, *times[1:]] for name, times in rows.items()]))


if __name__ == "__main__":
    main()
