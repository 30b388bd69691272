"""Stability of the cross-validated score, detection of label noise, and active learning."""

import argparse
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyogrio.raw
import shapely
from data import POLYGON_DATASETS, UNLABELLED

import mrhmm_geo as mg
from mrhmm_geo.active_learning.layers import build_agreement_layer
from mrhmm_geo.api.train import TrainStep
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.window import Window

NOISY_LABEL_COUNT, TOP_RANK_COUNT = 8, 20
INITIAL_POLYGON_COUNT, ROUND_COUNT, QUERY_COUNT = 5, 3, 30
MIN_PURITY = 0.8
"""Fraction of a query window that one class must cover for the window to be labelled."""


class Experiment:
    def __init__(self, directory, work_directory, workers):
        self.directory, self.work_directory, self.run = (
            directory,
            work_directory,
            {"workers": workers},
        )
        self.images = directory / "train/images"
        self.mosaic = scan_mosaic(self.images)
        self.grid = self.mosaic.georeference
        self.reference = open_labels(directory / "train/labels", self.grid)
        meta, _, self.shapes, (self.codes,) = pyogrio.raw.read(
            directory / "train/polygons.gpkg", columns=["code"]
        )
        self.crs = meta["crs"]

    def write_labels(self, name, shapes, codes, crs):
        path = self.work_directory / f"{name}.gpkg"
        pyogrio.raw.write(path, shapes, [codes], ["code"], crs=crs, geometry_type="Unknown")
        return path

    def run_review(self, labels, seed):
        """Return the review's model, the feature ids by label quality, and the query windows."""
        path, options = (
            self.work_directory / "review.gpkg",
            {"seed": seed, "overwrite": True, **self.run},
        )
        with patch.object(TrainStep, "run", autospec=True, side_effect=TrainStep.run) as run:
            mg.review(self.images, labels, path, count=QUERY_COUNT, force=True, **options)
        ids = pyogrio.raw.read(path, layer="labels", columns=["source_fid"])[3][0]
        boxes = shapely.bounds(shapely.from_wkb(pyogrio.raw.read(path, layer="next")[2]))
        left, top = np.rint(~self.grid.transform @ (boxes[:, 0], boxes[:, 3])).astype(int).tolist()
        side = round((boxes[0, 2] - boxes[0, 0]) / self.grid.transform.a)
        queries = [Window(y, x, y + side, x + side) for y, x in zip(top, left, strict=True)]
        return run.call_args.args[0].model, list(dict.fromkeys(ids)), queries

    def train(self, labels, seed):
        """Return a model, and the feature ids in the order in which a review would list them."""
        with patch.object(TrainStep, "run", autospec=True, side_effect=TrainStep.run) as run:
            model = mg.train(self.images, labels, seed=seed, **self.run)
        step = run.call_args.args[0]
        return model, build_agreement_layer(step.labels, step.result.label_quality).fields[
            "source_fid"
        ]

    def measure_error(self, model, split="test"):
        images, path = self.directory / split / "images", self.work_directory / "map.tif"
        mg.classify(images, model, path, overwrite=True, **self.run)
        return 100 * mg.evaluate(path, self.directory / split / "labels", **self.run).error

    def label_queries(self, name, queries):
        """Write the query windows that are mostly of one class, labelled from the rasters."""
        shapes, codes = [], []
        for query in queries:
            counts = np.bincount(self.reference.read(query).ravel(), minlength=256)[:UNLABELLED]
            if counts.max() >= MIN_PURITY * query.size:
                x, y = self.grid.transform @ (np.array(query[1::2]), np.array(query[::2]))
                shapes.append(shapely.box(x[0], y[0], x[1], y[1]).wkb)
                codes.append(self.reference.legend.codes[counts.argmax()])
        path = self.write_labels(name, np.array(shapes, object), np.array(codes), self.grid.crs)
        return path, len(codes)

    def draw_random_queries(self, count, side, rng):
        files = [file.window for file in self.mosaic.footprints]
        sizes = np.array([file.size for file in files])
        for n in rng.choice(len(files), count, p=sizes / sizes.sum()):
            y, x = (int(rng.integers(length - side + 1)) for length in files[n].shape)
            yield Window(y, x, y + side, x + side).shift(files[n].top, files[n].left)


def measure_label_noise(experiment, seed):
    """Train on all polygons, and again after giving some of them a wrong class."""
    clean = experiment.write_labels("clean", experiment.shapes, experiment.codes, experiment.crs)
    model, ids, queries = experiment.run_review(clean, seed)
    error, overall = experiment.measure_error(model), experiment.measure_error(model, "train")
    mapped = open_labels(experiment.work_directory / "map.tif", experiment.grid)
    references = np.concatenate([experiment.reference.read(query) for query in queries])
    maps = np.concatenate([mapped.legend.code_table[mapped.read(query)] for query in queries])
    inside = 100 * np.mean(
        (experiment.reference.legend.code_table[references] != maps)[references != UNLABELLED]
    )

    rng, codes, classes = (
        np.random.default_rng(seed),
        experiment.codes.copy(),
        np.unique(experiment.codes),
    )
    noisy_indices = rng.choice(len(codes), NOISY_LABEL_COUNT, replace=False)
    codes[noisy_indices] = [rng.choice(classes[classes != code]) for code in codes[noisy_indices]]
    noisy_model, ranked_ids = experiment.train(
        experiment.write_labels("spoilt", experiment.shapes, codes, experiment.crs), seed
    )
    contradicted_ids = [row["fid"] for row in noisy_model.training.contradicted]
    print("most doubtful as given:", *ids[:8])
    return {
        "score": 100 * model.training.held_out["accuracy"],
        "interval": 100 * model.training.held_out["accuracy_interval"],
        "test error": error,
        "error in squares": inside,
        "error around": overall,
        "squares of one class": experiment.label_queries("answers", queries)[1],
        "wrong ones found": np.isin(noisy_indices + 1, ranked_ids[:TOP_RANK_COUNT]).sum(),
        "wrong ones reported": np.isin(noisy_indices + 1, contradicted_ids).sum(),
        "others reported": np.isin(contradicted_ids, noisy_indices + 1, invert=True).sum(),
        "rise in error": experiment.measure_error(noisy_model) - error,
    }


def measure_query_loop(experiment, seed):
    """Starting from a few polygons, compare rounds of queries with as many random windows."""
    rng = np.random.default_rng(seed)
    indices_by_class = [
        np.flatnonzero(experiment.codes == code) for code in np.unique(experiment.codes)
    ]
    first = np.concatenate(
        [rng.choice(indices, INITIAL_POLYGON_COUNT, replace=False) for indices in indices_by_class]
    )
    labels = [
        experiment.write_labels(
            "first", experiment.shapes[first], experiment.codes[first], experiment.crs
        )
    ]
    rows = {"suggested answered": 0}
    for n in range(ROUND_COUNT):
        model, _, queries = experiment.run_review(labels, seed)
        rows[f"error after {n}"] = experiment.measure_error(model)
        answers, count = experiment.label_queries(f"round{n}", queries)
        labels.append(answers)
        rows["suggested answered"] += count
    rows[f"error after {ROUND_COUNT}"] = experiment.measure_error(experiment.train(labels, seed)[0])
    queries = experiment.draw_random_queries(ROUND_COUNT * QUERY_COUNT, queries[0].shape[0], rng)
    answers, rows["random answered"] = experiment.label_queries("random", queries)
    return rows | {
        "error after random": experiment.measure_error(
            experiment.train([labels[0], answers], seed)[0]
        )
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", default=POLYGON_DATASETS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--only", choices=["polygons", "loop"])
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()

    def print_row(title, row):
        print(
            f"{title}:", ", ".join(f"{key} {value:.2f}" for key, value in row.items()), flush=True
        )

    benchmarks = {"polygons": measure_label_noise, "loop": measure_query_loop}
    for benchmark in [benchmarks[arguments.only]] if arguments.only else benchmarks.values():
        for name in arguments.sets:
            rows = []
            for seed in arguments.seeds:
                with tempfile.TemporaryDirectory() as work_directory:
                    rows.append(
                        benchmark(
                            Experiment(
                                arguments.data / name, Path(work_directory), arguments.workers
                            ),
                            seed,
                        )
                    )
                print_row(f"{name}, seed {seed}", rows[-1])
            print_row(
                f"{name}, mean", {key: np.mean([row[key] for row in rows]) for key in rows[0]}
            )


if __name__ == "__main__":
    main()
