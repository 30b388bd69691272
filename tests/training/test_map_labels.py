"""Change detection and area matching, with a map as labels."""

import numpy as np
import pytest
from models import create_chip, generate_scene, train_small_model

from mrhmm_geo.hmm.inference import DecodingOptions
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.training.map_labels import (
    _add_class_biases,
    compute_confusion,
    match_class_areas,
    remove_changed_labels,
)

pytestmark = pytest.mark.slow

SCENES = [generate_scene(256, 256, seed) for seed in range(1, 6)]
CHIPS = [create_chip(*scene) for scene in SCENES]


@pytest.mark.parametrize("change", ["class erased", "one class everywhere"])
def test_remove_changed_labels_unlabels_only_the_outdated_chip(change):
    pixels, labels = SCENES[0]
    outdated = np.where(labels == 1, 2, labels) if change == "class erased" else 0 * labels
    chips = [create_chip(pixels, outdated.astype(np.uint8)), *CHIPS[1:]]
    first, *others = remove_changed_labels(train_small_model().classifier, chips)
    assert np.mean(first.labels == NO_CLASS) > 0.9
    assert not any((chip.labels == NO_CLASS).any() for chip in others)


def test_remove_changed_labels_keeps_classes_that_are_contradicted_everywhere():
    chips = [chip._replace(labels=(chip.labels + 1) % 3) for chip in CHIPS]
    kept = remove_changed_labels(train_small_model().classifier, chips)
    assert not any((chip.labels == NO_CLASS).any() for chip in kept)


def test_match_class_areas_restores_an_eroded_class():
    classifier = train_small_model().classifier
    # Blends of two scenes have ambiguous areas, whose class a bias can change.
    blends = [chip._replace(pixels=chip.pixels // 2 + CHIPS[0].pixels // 2) for chip in CHIPS[1:]]
    chips = [
        chip._replace(labels=chip.classify(classifier, DecodingOptions()).classes.copy())
        for chip in blends
    ]
    eroded = _add_class_biases(classifier, np.array([0, 0, -0.3]))
    deficits = []
    for candidate in eroded, match_class_areas(eroded, chips):
        confusion = compute_confusion(candidate, chips)
        deficits.append(confusion[2].sum() - confusion[:, 2].sum())
    assert abs(deficits[1]) < 0.7 * deficits[0]
