"""Pixel error and mean IoU on the test splits: the default, its ablations, and the peers."""

import argparse
import tempfile
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import rasterio
from data import (
    DENSE_DATASETS,
    POLYGON_DATASETS,
    UNLABELLED,
    format_scores,
    get_label_arguments,
    load_chips,
)
from peers import PEERS, score_peer

import mrhmm_geo as mg
from mrhmm_geo.features.config import FeatureConfig
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.tables import format_text_table
from mrhmm_geo.training.cross_validation import Folds
from mrhmm_geo.training.dataset import TrainingSettings

BUILDING = 1
DECODINGS = {
    "effort fast": {"effort": "fast"},
    "effort thorough": {"effort": "thorough"},
    "joint decoder": {"decoder": "joint"},
}


def measure_calibration(test, classes, confidence):
    """Return the calibration error in ten bins, and mapped buildings' confidence and precision."""
    labels = open_labels(test / "labels", scan_mosaic(classes).georeference)
    gaps, total, buildings = np.zeros(10), 0, []
    with rasterio.open(classes) as mapped, rasterio.open(confidence) as confidence_file:
        for window in labels.footprints:
            area = (window.top, window.bottom), (window.left, window.right)
            reference = labels.read(window)
            is_labelled = reference != UNLABELLED
            codes, percent = (
                file.read(1, window=area)[is_labelled] for file in (mapped, confidence_file)
            )
            is_correct = codes == labels.legend.code_table[reference[is_labelled]]
            gaps += np.bincount(np.minimum(percent // 10, 9), percent / 100 - is_correct, 10)
            total += is_correct.size
            buildings.append(np.c_[percent, np.uint8(100) * is_correct][codes == BUILDING])
    mean_confidence, precision = np.concatenate(buildings).mean(axis=0)
    return f"{np.abs(gaps).sum() / total:.3f}", f"{mean_confidence:.0f}, {precision:.0f}"


def evaluate_package(directory, kind, work_directory, with_ablations, seeds):
    train, test = directory / "train", directory / "test"
    outputs = work_directory / "map.tif", work_directory / "confidence.tif"

    def train_variant(seed, with_folds=False, **changes):
        """Train a model. Its folds set only its confidence, so most variants skip them."""
        settings = TrainingSettings.from_options("default", None, FeatureConfig(), seed)
        with (
            patch.object(TrainingSettings, "from_options", lambda *_: replace(settings, **changes)),
            nullcontext() if with_folds else patch.object(Folds, "fold_count", 0),
        ):
            return mg.train(train / "images", **get_label_arguments(train, kind))

    def evaluate_variant(model, **options):
        mg.classify(
            test / "images", model, outputs[0], confidence=outputs[1], overwrite=True, **options
        )
        return mg.evaluate(outputs[0], test / "labels")

    rows, evaluations = {}, []
    for seed in seeds:
        start_time = time.process_time()
        model = train_variant(seed, with_folds=seed == 0)
        seconds = time.process_time() - start_time
        evaluations.append(evaluate_variant(model))
        rows[f"seed {seed}"] = format_scores(evaluations[-1])
        if seed:
            continue
        rows["training, CPU s"] = f"{seconds:.0f}"
        calibration = measure_calibration(test, *outputs)
        rows["calibration error"], rows["buildings: confidence, precision"] = calibration
        if with_ablations:
            for name, options in DECODINGS.items():
                rows[name] = format_scores(evaluate_variant(model, **options))
            classifier = replace(model.classifier, pixel_gaussians=None)
            variants = {
                "no pixel level": replace(model, classifier=classifier),
                "no coarse levels": train_variant(seed, level_count=1),
                "no messages between neighbours": train_variant(seed, use_neighbours=False),
            }
            rows |= {name: format_scores(evaluate_variant(each)) for name, each in variants.items()}
    error, mean_iou = 100 * np.mean([(each.error, each.mean_iou) for each in evaluations], axis=0)
    return rows | {"mean": f"{error:.2f} / {mean_iou:.1f}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=["default", "ours", "peers"])
    parser.add_argument("--sets", nargs="+", default=DENSE_DATASETS)
    parser.add_argument("--skip", default="", help="a peer to leave out, such as Orfeo")
    parser.add_argument("--labels", nargs="+", default=["rasters", "polygons", "teacher"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    columns = {}
    for kind in arguments.labels:
        for name in arguments.sets:
            if kind != "rasters" and name not in POLYGON_DATASETS:
                continue
            directory, rows = arguments.data / name, {}
            with tempfile.TemporaryDirectory() as work_directory:
                if arguments.only != "peers":
                    rows |= evaluate_package(
                        directory,
                        kind,
                        Path(work_directory),
                        arguments.only != "default",
                        arguments.seeds,
                    )
                if arguments.only in (None, "peers") and kind != "teacher":
                    sets = load_chips(directory / "train", kind), load_chips(directory / "test")
                    for peer in PEERS:
                        if peer.is_installed() and arguments.skip not in peer.name.split():
                            rows[peer.name] = format_scores(
                                score_peer(peer, *sets, Path(work_directory))
                            )
            print(name, kind, rows, flush=True)
            columns[f"{name}, {kind}"] = rows
    table = [[row, *(column.get(row, "") for column in columns.values())] for row in rows]
    print(format_text_table(["error % / mean IoU %", *columns], table))


if __name__ == "__main__":
    main()
