"""The bounds and the content of a model's training sample."""

import numpy as np
import pytest
from models import create_chip, generate_scene, train_small_model

from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.training import replay

pytestmark = pytest.mark.slow


def build_sample(labelled_chips, map_chips=(), previous=None):
    classifier = train_small_model().classifier
    rng = np.random.default_rng(0)
    return replay.build_sample(classifier, labelled_chips, list(map_chips), previous, rng)


def test_repeated_updates_keep_the_sample_bounded_and_its_labelled_crops(monkeypatch):
    monkeypatch.setattr(replay, "_MAX_CROP_COUNT", 8)
    original = sample = build_sample([create_chip(*generate_scene(640, 640, 1))])
    for seed in 2, 3, 4:
        sample = build_sample([], [create_chip(*generate_scene(384, 384, seed))], sample)
    assert len(sample.pixels) == 8
    assert (sample.labels[:2] == NO_CLASS).all()
    np.testing.assert_array_equal(sample.pixels[2:], original.pixels[:6])
    np.testing.assert_array_equal(sample.labels[2:], original.labels[:6])


def test_sample_holds_no_masked_values():
    pixels, labels = generate_scene(100, 100, 1)
    chip = create_chip(pixels, labels)
    chip.valid[:, 50:] = False
    sample = build_sample([chip.remove_labels(~chip.valid)])
    np.testing.assert_array_equal(sample.pixels[0, :, :100, :50], pixels[:, :, :50])
    assert not sample.pixels[..., 50:].any()
    assert (sample.labels[..., 50:] == NO_CLASS).all()
