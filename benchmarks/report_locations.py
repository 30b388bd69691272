"""The errors that a job's report lists on `naip/test`.

A model of release 0.2.0 maps a stubble field as its largest building, which must be listed.

    python benchmarks/report_locations.py DATA_DIRECTORY WORK_DIRECTORY MODEL.npz [MODEL.npz ...]
"""

import argparse
from pathlib import Path

import pyogrio.raw
import shapely

import mrhmm_geo as mg

CLASS_NAMES = "background", "building", "road", "bare land", "forest", "water"


def print_locations(split: Path, model: Path, directory: Path) -> None:
    legend = directory / "legend.csv"
    rows = (f"{code},{name}\n" for code, name in enumerate(CLASS_NAMES))
    legend.write_text("code,name\n" + "".join(rows))
    job = {
        "images": split / "images",
        "model": model,
        "legend": legend,
        "output": directory / "map.tif",
        "confidence": directory / "confidence.tif",
        "reference": {"labels": split / "labels"},
        "polygons": {"output": directory / "buildings.gpkg", "classes": ["building"]},
        "cluster": {"workers": 1},
    }
    result = mg.run(job)
    _, _, wkb, (areas,) = pyogrio.raw.read(
        result.polygons["output"], layer=0, columns=["square_metres"]
    )
    largest_building = shapely.from_wkb(wkb[areas.argmax()])
    print(f"{model}: accuracy {result.evaluation['accuracy']:.1%}; see {result.report}")
    listed_names = []
    for rank, error in enumerate(result.locations["errors"], 1):
        print(
            f"  E{rank}: {error['square_metres']:,.0f} m2 mapped as {error['mapped']}, "
            f"labelled {error['other']}, at {error['x']}, {error['y']}"
        )
        if largest_building.contains(shapely.Point(error["x"], error["y"])):
            listed_names.append(f"E{rank}")
    status = f"listed as {', '.join(listed_names)}" if listed_names else "not listed"
    print(f"  The largest mapped building has {areas.max():,.0f} m2, and is {status}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    arguments = parser.parse_args()
    for model in arguments.models:
        directory = arguments.work_directory / model.stem
        directory.mkdir(parents=True, exist_ok=True)
        print_locations(arguments.data_directory / "naip" / "test", model, directory)


if __name__ == "__main__":
    main()
