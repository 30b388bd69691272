"""The error under changed illumination: normalized, unchanged, and with moments matched."""

import argparse
import logging
from pathlib import Path

import numpy as np
import rasterio
from data import POLYGON_DATASETS, train_model, write_raster

import mrhmm_geo as mg
from mrhmm_geo.tables import format_text_table


def make_band_factors(*values):
    return lambda pixels: np.array([*values, 1.0][: len(pixels)])[:, None, None]


CHANGES = {
    "untouched": lambda p: p,
    "gain 0.7": lambda p: p * 0.7,
    "gain 0.8": lambda p: p * 0.8,
    "gain 1.2": lambda p: p * 1.2,
    "haze": lambda p: p * 0.75 + 50,
    "tint": lambda p: p * make_band_factors(1.08, 1, 0.92)(p),
    "gamma 0.8": lambda p: 255 * (p / 255) ** 0.8,
    "bands 1 and 2 swapped": lambda p: p[[1, 0, *range(2, len(p))]],
    "bands 1 and 3 swapped": lambda p: p[[2, 1, 0, *range(3, len(p))]],
    "clouds": lambda p: np.where(np.arange(p.shape[2]) < 0.7 * p.shape[2], 0.08 * p + 232, p),
}
COVER_CHANGES = {
    "flood": lambda p: 0.3 * p + 0.7 * make_band_factors(135, 125, 100)(p),
    "burn": lambda p: 0.55 * p,
}
FLIGHTS = [
    *([name] for name in CHANGES),
    ["untouched", "haze"],
    ["gain 0.7", "gain 1.2"],
    ["gain 0.8", "tint", "haze"],
]


def iter_images(directory):
    """Yield each image's pixels, and its transform and CRS."""
    for path in sorted(p for p in directory.iterdir() if p.suffix != ".xml"):
        with rasterio.open(path) as file:
            yield file.read(), {"transform": file.transform, "crs": file.crs}


def compute_moments(images):
    values = np.concatenate([p[:, ::4, ::4].reshape(len(p), -1) for p in images], axis=1)
    return values.mean(axis=1)[:, None, None], values.std(axis=1)[:, None, None]


def measure_error(images, grids, model, labels, work_directory, **options):
    """Classify `images`, and return the error in percent and the summary."""
    paths = [
        write_raster(
            work_directory / f"{n:03}.tif",
            p.round().clip(0, 255).astype("uint8"),
            **grid,
            compress=None,
        )
        for n, (p, grid) in enumerate(zip(images, grids, strict=True))
    ]
    summary = mg.classify(paths, model, work_directory / "map.tif", overwrite=True, **options)
    return 100 * mg.evaluate(work_directory / "map.tif", labels).error, summary


def iter_flight_rows(directory, model, work_directory, quick):
    images, grids = zip(*iter_images(directory / "test/images"), strict=True)
    mean, deviation = compute_moments(
        [pixels for pixels, _ in iter_images(directory / "train/images")]
    )
    arguments = grids, model, directory / "test/labels", work_directory
    for group_names in FLIGHTS:
        changes = [
            CHANGES[group_names[n * len(group_names) // len(images)]] for n in range(len(images))
        ]
        changed = [c(p.astype("float32")) for c, p in zip(changes, images, strict=True)]
        error, summary = measure_error(changed, *arguments)
        row = [" + ".join(group_names), f"{error:.1f}", "-", "-", len(summary.corrections)]
        if not quick:
            actual_mean, actual_deviation = compute_moments([p.clip(0, 255) for p in changed])
            matched = [
                (p.clip(0, 255) - actual_mean) * deviation / actual_deviation + mean
                for p in changed
            ]
            row[2:4] = (
                f"{measure_error(ps, *arguments, adapt='off')[0]:.1f}" for ps in (changed, matched)
            )
        yield [*row, len(summary.unusual), any(alarm["severe"] for alarm in summary.alarms)]


def measure_single_class_files(directory, model, work_directory):
    """Describe the mean cost of normalizing, alone, each file that is 90% one class."""
    costs, labels = [], directory / "test/labels"
    for (pixels, grid), (reference, _) in zip(
        iter_images(directory / "test/images"), iter_images(labels), strict=True
    ):
        if np.bincount(reference.ravel()).max() >= 0.9 * reference.size:
            arguments = [pixels], [grid], model, labels, work_directory
            costs.append(measure_error(*arguments)[0] - measure_error(*arguments, adapt="off")[0])
    return f"{len(costs)} files of one class, each alone: {np.mean(costs or [0]):+.2f} points"


def compare_on_unchanged_illumination(directory, model, work_directory):
    """Yield the error with and without normalization where only the land cover is unusual."""
    images, grids = zip(*iter_images(directory / "test/images"), strict=True)
    references = [labels[0] for labels, _ in iter_images(directory / "test/labels")]
    codes, counts = np.unique(np.concatenate([r.ravel() for r in references]), return_counts=True)
    commonest = codes[counts.argsort()[::-1][:2]]
    for name, change in COVER_CHANGES.items():
        changed, label_paths = [], []
        for index, (pixels, labels) in enumerate(zip(images, references, strict=True)):
            is_changed = np.isin(labels, commonest)
            changed.append(np.where(is_changed, change(pixels.astype("float32")), pixels))
            is_scored = ~is_changed & np.isin(labels, model.legend.codes)
            unchanged = np.where(is_scored, labels, np.uint8(255))[None]
            path = work_directory / "unchanged" / f"{index:03}.tif"
            path.parent.mkdir(exist_ok=True)
            label_paths.append(write_raster(path, unchanged, **grids[index], nodata=255))
        arguments = changed, grids, model, label_paths, work_directory
        errors = (measure_error(*arguments, adapt=adapt)[0] for adapt in ("auto", "off"))
        yield "{}: {:.1f}% on unchanged pixels; {:.1f}% with adapt off".format(name, *errors)


def measure_another_year(directory, work_directory):
    """Print the error of the 1999 model on 2002, with clouds and their shadows masked."""
    first, second = sorted(directory.glob("*.gtif"))
    labels = {"labels": directory / "training_data.shp", "field": "class"}
    model = mg.train(first, **labels, bands=range(1, 7), mask=8, mask_values=[2, 4])
    for adapt in "off", "auto":
        summary = mg.classify(
            second, model, work_directory / "map.tif", adapt=adapt, overwrite=True
        )
        error = 100 * mg.evaluate(work_directory / "map.tif", **labels).error
        print(f"chiapas, 1999 on 2002, adapt {adapt}: {error:.1f}%", summary.corrections)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path, help="a directory for models and maps")
    parser.add_argument("--quick", action="store_true", help="only the corrected maps")
    data, work_directory, quick = vars(parser.parse_args()).values()
    logging.disable(logging.WARNING)
    for name in POLYGON_DATASETS:
        model = train_model(data, name, work_directory)
        header = [name, "Corrected", "As it is", "Matched", "Lines", "Unusual", "Held"]
        print(
            format_text_table(header, iter_flight_rows(data / name, model, work_directory, quick))
        )
        print(*compare_on_unchanged_illumination(data / name, model, work_directory), sep="\n")
        print(measure_single_class_files(data / name, model, work_directory), flush=True)
    measure_another_year(data / "chiapas", work_directory)


if __name__ == "__main__":
    main()
