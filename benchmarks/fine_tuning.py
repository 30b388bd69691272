"""Building IoU on a second acquisition before and after updates, and the effect of corrections."""

import argparse
from pathlib import Path

import numpy as np
import pyogrio
import rasterio
import rasterio.features
import shapely
from data import train_model
from scipy import ndimage

import mrhmm_geo as mg
from mrhmm_geo.tables import format_text_table

BUILDING = 1
UPDATE_COUNT = 5
ERASED_COUNT = 2
CORRECTIONS = {"chip_25269": 3, "chip_39813": 0, "chip_28722": 0}
"""The chips of naip that get a polygon, and its class. The first is a stubble field."""


def classify_split(split, model, path):
    mg.classify(split / "images", model, path, overwrite=True)
    return path


def score_buildings(map_path, label_paths):
    """Return the building IoU in percent."""
    scores = mg.evaluate(map_path, label_paths, unlabelled=255).to_dict()
    return 100 * scores["classes"][BUILDING]["iou"]


def update_model(split, model, map_path):
    return mg.train(split / "images", map_path, initial_model=model)


def read_under(map_path, raster_path):
    """Return the map's pixels under another raster of the same grid, and their window."""
    with rasterio.open(map_path) as dataset, rasterio.open(raster_path) as raster:
        window = dataset.window(*raster.bounds).round_offsets().round_lengths()
        return dataset.read(1, window=window), window


def write_erased_map(map_path, label_paths, output):
    """Write the map as another tool would, with no buildings under the `label_paths`."""
    with rasterio.open(map_path) as dataset:
        classes, profile = dataset.read(1), dataset.profile
    for path in label_paths:
        part = classes[read_under(map_path, path)[1].toslices()]
        part[part == BUILDING] = 0
    with rasterio.open(output, "w", **profile) as dataset:
        dataset.write(classes, 1)
    return output


def measure_updates(data, work_directory):
    """Yield rows for xbd: both dates as they are, repeated updates, and erased buildings."""
    first, second = data / "xbd" / "test", data / "xbd" / "test_date2"
    initial = mg.Model.load(train_model(data, "xbd", work_directory))
    first_map = classify_split(first, initial, work_directory / "first.tif")
    yield "First date", score_buildings(first_map, first / "labels")
    unadapted_map = classify_split(second, initial, work_directory / "unadapted.tif")
    yield "Second date, as it is", score_buildings(unadapted_map, second / "labels")

    model, map_path = initial, first_map
    for count in range(1, UPDATE_COUNT + 1):
        split = second if count % 2 else first
        model = update_model(split, model, map_path)
        map_path = classify_split(split, model, work_directory / f"update-{count}.tif")
        yield f"Update {count}, {split.name}", score_buildings(map_path, split / "labels")

    label_paths = sorted((second / "labels").glob("*.tif"))
    for start in range(ERASED_COUNT):
        fifth = label_paths[start::5]
        erased_map = write_erased_map(first_map, fifth, work_directory / "erased.tif")
        model = update_model(second, initial, erased_map)
        map_path = classify_split(second, model, work_directory / "from-erased.tif")
        intact_score = score_buildings(work_directory / "update-1.tif", fifth)
        yield (
            f"Erased fifth {start + 1}, less intact",
            score_buildings(map_path, fifth) - intact_score,
        )


def write_correction(label_path, code, output):
    """Write a polygon inside a chip's largest area of the class `code`. Return its mask."""
    with rasterio.open(label_path) as dataset:
        labels, transform, crs = dataset.read(1), dataset.transform, dataset.crs
    components, _ = ndimage.label(ndimage.binary_erosion(labels == code, iterations=8))
    mask = components == np.bincount(components[components > 0]).argmax()
    shapes = rasterio.features.shapes(mask.view(np.uint8), mask, transform=transform)
    polygon = shapely.union_all([shapely.geometry.shape(shape) for shape, _ in shapes])
    output.unlink(missing_ok=True)
    geometries = shapely.to_wkb(np.array([polygon]))
    pyogrio.raw.write(
        output, geometries, [np.array([code])], ["code"], geometry_type="Unknown", crs=crs.to_wkt()
    )
    return mask


def measure_corrections(data, work_directory, model_path):
    """Yield a row for each chip of naip: how right its polygon is, and the change elsewhere."""
    test = data / "naip" / "test"
    old_map = classify_split(test, model_path, work_directory / "uncorrected.tif")
    label_paths = sorted((test / "labels").glob("*.tif"))
    for name, code in CORRECTIONS.items():
        label_path, polygon_path = test / "labels" / f"{name}.tif", work_directory / "fix.gpkg"
        mask = write_correction(label_path, code, polygon_path)
        model = mg.train(test / "images", polygon_path, initial_model=model_path)
        new_map = classify_split(test, model, work_directory / "corrected.tif")
        changes = [
            np.mean(read_under(old_map, path)[0] != read_under(new_map, path)[0])
            for path in label_paths
            if path != label_path
        ]
        maps = old_map, new_map
        right = (np.mean(read_under(path, label_path)[0][mask] == code) for path in maps)
        errors = (mg.evaluate(path, test / "labels").error for path in maps)
        percentages = (f"{100 * value:.2f}" for value in (*right, np.mean(changes), *errors))
        yield name, mask.sum(), *percentages


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path, help="a directory for models and maps")
    parser.add_argument("--only", choices=["updates", "corrections"])
    parser.add_argument("--model", type=Path, help="a model of naip, such as an earlier release's")
    arguments = parser.parse_args()
    data, work_directory = arguments.data, arguments.work
    work_directory.mkdir(exist_ok=True)
    if arguments.only != "corrections":
        rows = [[name, f"{iou:.1f}"] for name, iou in measure_updates(data, work_directory)]
        print(format_text_table(["xbd", "Building IoU %"], rows))
    if arguments.only != "updates":
        model_path = arguments.model or train_model(data, "naip", work_directory)
        rows = measure_corrections(data, work_directory, model_path)
        header = [
            "naip, in %",
            "Pixels",
            "Right before",
            "After",
            "Other chips changed",
            "Error before",
            "After",
        ]
        print(format_text_table(header, list(rows)))


if __name__ == "__main__":
    main()
