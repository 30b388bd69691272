"""False change between xbd's dates with and without a prior, and how much real change is found.

Nothing was built between the dates, so every difference between their maps is false. Real change is
simulated by erasing objects from the previous map.
"""

import argparse
from pathlib import Path

import numpy as np
import rasterio
from data import train_model
from fine_tuning import BUILDING, score_buildings, update_model
from scipy import ndimage

import mrhmm_geo as mg
from mrhmm_geo.tables import format_text_table

ERASED_FRACTION = 0.2
SMALL_OBJECT_PIXELS = 400


def classify_images(images, model, path, **options):
    """Write a map, and return its pixels."""
    mg.classify(images, model, path, overwrite=True, **options)
    with rasterio.open(path) as dataset:
        return dataset.read(1)


def erase_buildings(map_path, output):
    """Write the map without a fifth of its buildings. Return the object size at erased pixels."""
    with rasterio.open(map_path) as dataset:
        classes, profile = dataset.read(1), dataset.profile
    objects, object_count = ndimage.label(classes == BUILDING)
    is_erased = np.random.default_rng(0).random(object_count + 1) < ERASED_FRACTION
    is_erased[0] = False
    sizes = (np.bincount(objects.ravel()) * is_erased)[objects]
    with rasterio.open(output, "w", **profile) as dataset:
        dataset.write(np.where(sizes > 0, 0, classes), 1)
    return sizes


def measure_maps(first, second, initial_model, work_directory):
    """Yield a row without the prior, and one with it."""
    old_path = work_directory / "june.tif"
    erased_path = work_directory / "erased.tif"
    new_path = work_directory / "october.tif"
    old_classes = classify_images(first / "images", initial_model, old_path)
    erased_sizes = erase_buildings(old_path, erased_path)
    model = update_model(second, initial_model, old_path)
    erased_model = update_model(second, initial_model, erased_path)
    for has_prior in False, True:
        previous_map = old_path if has_prior else None
        classes = classify_images(second / "images", model, new_path, previous_map=previous_map)
        is_shared = (classes != 255) & (old_classes != 255)
        false_change = 100 * np.mean((classes != old_classes)[is_shared])
        iou = score_buildings(new_path, second / "labels")
        previous_map = erased_path if has_prior else None
        classes = classify_images(
            second / "images", erased_model, new_path, previous_map=previous_map
        )
        is_small = (erased_sizes > 0) & (erased_sizes < SMALL_OBJECT_PIXELS)
        recalls = (
            100 * np.mean(classes[mask] == BUILDING) for mask in (erased_sizes > 0, is_small)
        )
        figures = (f"{value:.2f}" for value in (false_change, iou, *recalls))
        yield "With the prior" if has_prior else "The updated model alone", *figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path, help="a directory for models and maps")
    parser.add_argument("--split", choices=["train", "test"], default="test")
    arguments = parser.parse_args()
    arguments.work.mkdir(exist_ok=True)
    model = mg.Model.load(train_model(arguments.data, "xbd", arguments.work))
    first = arguments.data / "xbd" / arguments.split
    rows = measure_maps(first, first.with_name(f"{first.name}_date2"), model, arguments.work)
    header = ["xbd, in %", "False change", "Building IoU", "Erased area found", "Of small objects"]
    print(format_text_table(header, list(rows)))


if __name__ == "__main__":
    main()
