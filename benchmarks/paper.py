"""Li and Gray's experiment: man-made against natural regions in grey aerial images."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from data import load_chips, score_maps
from timing import measure_call, measure_median

from mrhmm_geo._numba.buffers import reuse_buffers
from mrhmm_geo.hmm.classifier import classify_tile
from mrhmm_geo.hmm.inference import DecodingOptions
from mrhmm_geo.hmm.paper import PaperClassifier
from mrhmm_geo.tables import format_text_table
from mrhmm_geo.training.dataset import TaskContext, TrainingChip, TrainingSettings
from mrhmm_geo.training.fitting import fit_classifier, fit_extractor
from mrhmm_geo.training.viterbi import fit_untempered_levels

CLASS_COUNT = 2
SEEDS = 0, 1, 2
CONTEXT_FREE = 0

CASES = {
    "No context": (CONTEXT_FREE, "joint", ""),
    "One level": (1, "joint", "14.68"),
    "Two levels, joint": (2, "joint", "12.12"),
    "Two levels, progressive": (2, "progressive", "13.01"),
    "Four levels, joint": (4, "joint", ""),
    "Four levels, progressive": (4, "progressive", ""),
}
"""The level count, the decoder, and the error in percent that the paper reports on its images."""


def create_chip(pixels, labels):
    valid = np.ones(labels.shape, bool)
    return TrainingChip(pixels, valid, labels, valid)


def fit_classifiers(chips, seed):
    """Return the classifiers by level count. As in `train`, the `seed` shuffles the `chips`."""
    chips = [chips[index] for index in np.random.default_rng(seed).permutation(len(chips))]
    settings = TrainingSettings(preset="paper")
    extractor = fit_extractor(chips, settings)
    classifiers = {CONTEXT_FREE: fit_context_free_classifier(extractor, chips)}
    for level_count in 1, 2, 4:
        settings = replace(settings, level_count=level_count)
        classifiers[level_count] = fit_classifier(
            extractor, chips, CLASS_COUNT, settings, TaskContext()
        )
    return classifiers


def fit_context_free_classifier(extractor, chips):
    """Fit one level, and replace every transition by the states' overall frequencies."""
    (level,) = fit_untempered_levels(extractor, chips, CLASS_COUNT, 1, TaskContext())
    transitions = np.broadcast_to(level.prior, level.transitions.shape).copy()
    return PaperClassifier(extractor, (replace(level, transitions=transitions),), round_count=0)


def score_classifier(classifier, decoding, chips):
    """Return the error, and the fraction of the pixels that is refined to the finest blocks."""
    maps = []
    refined_count = 0
    for chip in chips:
        decoded = chip.classify(classifier, decoding)
        maps.append(decoded.classes.copy())
        refined_count += decoded.decided_counts[4]
    error = score_maps([chip.labels for chip in chips], maps).error
    return error, refined_count / sum(chip.labels.size for chip in chips)


def measure_cpu_seconds(classifier, decoding, chips):
    """Time one tile that holds all `chips` side by side, from pixels in memory to classes."""
    tile = TrainingChip(*(np.concatenate(arrays, axis=-1) for arrays in zip(*chips, strict=True)))
    padded = tile.pad()
    classify = partial(
        classify_tile, classifier, padded.pixels, padded.valid, tile.interior, decoding
    )
    with reuse_buffers():
        classify()  # allocates the buffers
        return measure_median(partial(measure_call, classify)).cpu


def score_majority_class(chips):
    """Return the error of the best constant map: the most frequent class of the `chips`."""
    pixel_counts = sum(chip.count_class_pixels(CLASS_COUNT) for chip in chips)
    return 1 - pixel_counts.max() / pixel_counts.sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "regions", type=Path, help="has train/ and test/, each with images/ and labels/"
    )
    directory = parser.parse_args().regions
    training_chips, test_chips = (
        [create_chip(*pair) for pair in load_chips(directory / split)]
        for split in ("train", "test")
    )
    classifiers_by_seed = [fit_classifiers(training_chips, seed) for seed in SEEDS]
    seconds = {
        name: measure_cpu_seconds(
            classifiers_by_seed[0][level_count], DecodingOptions(decoder), test_chips
        )
        for name, (level_count, decoder, _) in CASES.items()
    }
    majority_error = score_majority_class(test_chips)
    rows = [["Majority class", f"{100 * majority_error:.1f}", *[""] * 5]]
    for name, (level_count, decoder, published_error) in CASES.items():
        scores = [
            score_classifier(classifiers[level_count], DecodingOptions(decoder), test_chips)
            for classifiers in classifiers_by_seed
        ]
        errors, refined_fractions = np.transpose(scores)
        rows.append(
            [
                name,
                f"{100 * errors.mean():.1f}",
                f"{100 * errors.min():.1f} to {100 * errors.max():.1f}",
                f"{refined_fractions.mean():.0%}",
                published_error,
                f"{seconds[name]:.3f}",
                f"{seconds['One level'] / seconds[name]:.1f}",
            ]
        )
    header = ["", "Error %", "Range", "Refined to 4 px", "In the paper", "CPU s", "Speed-up"]
    print(format_text_table(header, rows))


if __name__ == "__main__":
    main()
