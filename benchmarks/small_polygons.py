"""Polygons smaller than blocks, each held out in turn, beside a random forest."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyogrio.raw
from sklearn.ensemble import RandomForestClassifier

import mrhmm_geo as mg
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.tables import format_text_table
from mrhmm_geo.window import compute_union


def measure_errors(images, read_options, polygons, field, work_directory):
    """Return the pixel error in % of this package and of the forest, over all held-out polygons."""
    mosaic = scan_mosaic(images, **read_options)
    labels = open_labels(polygons, mosaic.georeference, field=field)
    window = compute_union(labels.footprints).pad(64).intersect(mosaic.georeference.window)
    pixels, classes, regions = (
        mosaic.read(window)[0],
        labels.read(window),
        labels.read_part_indices(window),
    )
    codes, is_labelled = labels.legend.code_table[classes], classes != NO_CLASS
    array = mg.open_mosaic(images, **read_options)[:, *window.slices].compute()
    meta, _, shapes, columns = pyogrio.raw.read(polygons, columns=[field])
    error_counts = np.zeros(2)
    for test_id in np.unique(regions[is_labelled]):
        keep, rest = np.arange(len(shapes)) != test_id, work_directory / f"without{test_id}.gpkg"
        layer = {"crs": meta["crs"], "geometry_type": "Unknown"}
        pyogrio.raw.write(rest, shapes[keep], [columns[0][keep]], [field], **layer)
        test, training = is_labelled & (regions == test_id), is_labelled & (regions != test_id)
        forest = RandomForestClassifier(random_state=0).fit(pixels[:, training].T, codes[training])
        package_codes = mg.predict(array, mg.train(array, rest, field=field)).values[test]
        error_counts += [
            np.sum(predicted != codes[test])
            for predicted in (package_codes, forest.predict(pixels[:, test].T))
        ]
    return [f"{100 * count / is_labelled.sum():.1f}" for count in error_counts]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    chiapas, carson = data / "chiapas", data / "rachel-carson"
    cases = {
        f"chiapas {image.name[9:13]}": (
            image,
            {"bands": range(1, 7)},
            chiapas / "training_data.shp",
            "id",
        )
        for image in sorted(chiapas.glob("*.gtif"))
    }
    cases[carson.name] = (
        carson / "*.tiff",
        {"stack": True},
        carson / "rcr_landcover.shp",
        "Classvalue",
    )
    rows = []
    for name, case in cases.items():
        with TemporaryDirectory() as work_directory:
            rows.append([name, *measure_errors(*case, Path(work_directory))])
    print(format_text_table(["Error %", "mrhmm-geo", "Random forest"], rows))


if __name__ == "__main__":
    main()
