"""Classification of tiles: the pixel level against plain NumPy, the halo, strips and accuracy."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import fit_image_classifier, generate_scene, train_small_model
from scipy.special import softmax

from mrhmm_geo.features.config import FeatureConfig
from mrhmm_geo.features.kernels import layout
from mrhmm_geo.features.pyramid import compute_features
from mrhmm_geo.hmm.classifier import classify_tile
from mrhmm_geo.hmm.inference import DecodingOptions
from mrhmm_geo.hmm.pixels import (
    PixelModel,
    PixelOutputs,
    classify_pixels,
    extract_pixel_vectors,
    interpolate_pixel_priors,
)
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.model.model import Model
from mrhmm_geo.training.dataset import TrainingSettings
from mrhmm_geo.window import ALIGNMENT, Window

pytestmark = pytest.mark.slow

KINDS = {
    "default": TrainingSettings(step_count=150),
    "one level": TrainingSettings(level_count=1, step_count=50),
    "three levels": TrainingSettings(level_count=3, step_count=50),
    "db2": TrainingSettings(FeatureConfig("db2"), level_count=2, step_count=50),
    "paper": TrainingSettings.from_options("paper", None, FeatureConfig(), 0),
    "paper, one level": TrainingSettings.from_options("paper", 1, FeatureConfig(), 0),
}


def get_classifier(kind="default"):
    """Return the classifier of one of `KINDS`, or the "released" one of 0.1.0."""
    if kind == "released":
        return Model.load(Path(__file__).parents[1] / "stored/0.1.0/dense.npz").classifier
    return train_small_model(3, KINDS[kind]).classifier


def classify_window(model, pixels, valid, interior, decoding):
    """Classify the window `interior` of an image, from only that window and its halo."""
    padding = model.halo + ALIGNMENT
    interior = interior.shift(padding, padding)
    window = interior.pad(model.halo).snap(ALIGNMENT)
    pixels = np.pad(pixels, ((0, 0), (padding, padding), (padding, padding)))[
        :, *window.slices
    ].copy()
    valid = np.pad(valid, padding)[window.slices].copy()
    return classify_tile(model, pixels, valid, interior.relative_to(window), decoding)


def classify_image(model, pixels, valid=None, **decoding):
    valid = np.ones(pixels.shape[1:], bool) if valid is None else valid
    return classify_window(
        model, pixels, valid, Window.from_shape(valid.shape), DecodingOptions(**decoding)
    )


def test_classify_pixels_multiplies_interpolated_priors_by_the_best_likelihood():
    model = get_classifier()
    rng = np.random.default_rng(0)
    pixels = generate_scene(96, 96, 2)[0]
    valid = rng.random((96, 96)) > 0.1
    beliefs = layout.from_grid(rng.dirichlet([8, 8, 8], (24, 24)))
    interior = Window(32, 32, 64, 64)
    outputs = PixelOutputs.allocate((96, 96), with_confidence=True, probability_count=3)
    pixel_model = PixelModel.from_gaussians(
        model.pixel_gaussians,
        model.scaling,
        3,
        interpolate=True,
        threshold=2.0,
        inverse_temperature=0.7,
    )
    classify_pixels(beliefs, pixels, valid, interior, pixel_model, outputs)
    y, x = np.add(np.nonzero(valid[interior.slices]), 32)
    scores = model.pixel_gaussians.score(extract_pixel_vectors(pixels, valid, model.scaling, y, x))
    best_state_scores = scores[:, :6].reshape(-1, 3, 2).max(axis=2)
    logits = np.log(interpolate_pixel_priors(beliefs, y, x)[:, :3]) + best_state_scores
    expected = softmax(0.7 * logits, axis=1)
    np.testing.assert_allclose(outputs.probabilities[:, y, x].T, expected, atol=2e-3)
    np.testing.assert_allclose(outputs.confidence[y, x], 100 * expected.max(axis=1), atol=0.7)
    assert np.mean(outputs.classes[y, x] == expected.argmax(axis=1)) > 0.998
    assert (outputs.classes[interior.slices][~valid[interior.slices]] == NO_CLASS).all()


@pytest.mark.parametrize("kind", [*KINDS, "released"])
@settings(max_examples=8)
@given(
    corner=st.tuples(st.integers(0, 380), st.integers(0, 380)).map(lambda c: np.array(c) // 4 * 4),
    size=st.integers(1, 130),
    decoder=st.sampled_from(["progressive", "joint"]),
    effort=st.sampled_from(["fast", "balanced", "thorough"]),
)
def test_classify_tile_matches_the_full_image_for_any_window_with_halo(
    kind, corner, size, decoder, effort
):
    pixels = generate_scene(512, 512, 3)[0]
    valid = np.hypot(*np.indices((512, 512)) - 300) > 41
    model = get_classifier(kind)
    options = {"decoder": decoder, "effort": effort, "probabilities": True}
    interior = Window(*corner.tolist(), *(corner + size).tolist())
    part = classify_window(model, pixels, valid, interior, DecodingOptions(**options))
    full = classify_image(model, pixels, valid, **options)
    np.testing.assert_array_equal(part.classes, full.classes[interior.slices])
    np.testing.assert_array_equal(part.probabilities, full.probabilities[:, *interior.slices])


@pytest.mark.parametrize("gain", [1, 100])
def test_classify_tile_is_unchanged_by_stored_features(gain):
    """Stored features use equal luminance weights, which the model of gain 100 does not."""
    pixels, labels = generate_scene(512, 512, 3)
    interior = Window(128, 128, 384, 384)
    pixels = pixels * np.array([1, gain, 1], np.uint16)[:, None, None]
    model = fit_image_classifier(pixels, labels, TrainingSettings(step_count=20))
    valid = np.hypot(*np.indices((512, 512)) - 300) > 41
    assert (model.extractor.luminance_weights is None) == (gain == 1)
    actual, expected = (
        classify_tile(model, pixels, valid, interior, DecodingOptions(probabilities=True), features)
        for features in (None, compute_features(pixels.copy(), valid, FeatureConfig(), 4))
    )
    np.testing.assert_array_equal(actual.probabilities, expected.probabilities)


@pytest.mark.parametrize("effort", ["fast", "balanced"])
@pytest.mark.parametrize("strip_height", [96, 200, 288])
def test_classify_tile_is_independent_of_the_strip_height(monkeypatch, effort, strip_height):
    pixels = generate_scene(512, 512, 3)[0]
    valid = np.hypot(*np.indices((512, 512)) - 300) > 41
    options = {"effort": effort, "confidence": True, "probabilities": True}
    expected = classify_image(get_classifier(), pixels, valid, **options)
    monkeypatch.setattr("mrhmm_geo.hmm.default.STRIP_HEIGHT", strip_height)
    actual = classify_image(get_classifier(), pixels, valid, **options)
    np.testing.assert_array_equal(actual.classes, expected.classes)
    np.testing.assert_array_equal(actual.confidence, expected.confidence)
    np.testing.assert_array_equal(actual.probabilities, expected.probabilities)


def test_halo_is_minimal():
    model = get_classifier()
    pixels = generate_scene(512, 512, 3)[0]
    changed = pixels.copy()
    changed[..., : 256 - model.halo + ALIGNMENT] = 255
    before, after = (
        classify_image(model, p, decoder="joint", probabilities=True) for p in (pixels, changed)
    )
    patch = np.s_[..., 250:258]  # these pixels are decided together with the one at 256
    assert (before.probabilities[patch] != after.probabilities[patch]).any()


@pytest.mark.parametrize(
    ("kind", "options", "min_accuracy"),
    [
        ("default", {}, 0.97),
        ("default", {"effort": "thorough"}, 0.97),
        ("default", {"effort": "fast"}, 0.85),
        ("default", {"decoder": "joint"}, 0.97),
        ("paper", {}, 0.85),
        ("paper", {"decoder": "joint"}, 0.88),
    ],
)
def test_classify_tile_is_accurate_on_an_unseen_scene(kind, options, min_accuracy):
    pixels, labels = generate_scene(300, 300, 4)
    decoded = classify_image(get_classifier(kind), pixels, **options)
    assert np.mean(decoded.classes == labels) > min_accuracy
    assert sum(decoded.decided_counts.values()) == labels.size


def test_classify_tile_decides_uniform_land_cover_at_coarse_levels():
    pixels, labels = generate_scene(600, 600, 5)
    forest = np.random.default_rng(0).permutation(pixels[:, labels == 1].T)[: 320 * 320]
    decoded = classify_image(get_classifier(), forest.T.reshape(3, 320, 320))
    assert (decoded.classes == 1).all()
    assert decoded.decided_counts[1] + decoded.decided_counts[4] < 0.3 * 320**2


@pytest.mark.parametrize("fill", [0, 255, np.nan])
def test_classify_tile_ignores_nodata_values_and_is_accurate_next_to_them(fill):
    pixels, labels = generate_scene(200, 200, 6)
    valid = np.add(*np.indices((200, 200))) > 150
    plain = classify_image(get_classifier(), pixels, valid, confidence=True)
    filled = classify_image(
        get_classifier(), np.where(valid, pixels, np.float32(fill)), valid, confidence=True
    )
    np.testing.assert_array_equal(filled.classes, plain.classes)
    np.testing.assert_array_equal(filled.confidence, plain.confidence)
    np.testing.assert_array_equal(filled.classes == NO_CLASS, ~valid)
    near_nodata = valid & (np.add(*np.indices((200, 200))) < 156)
    assert np.mean(filled.classes[near_nodata] == labels[near_nodata]) > 0.93


def test_classify_tile_gives_the_same_classes_with_probabilities():
    model = replace(get_classifier(), inverse_temperatures=(0.6,) * 3)
    pixels = generate_scene(200, 200, 7)[0]
    decoded = classify_image(model, pixels, probabilities=True)
    np.testing.assert_array_equal(decoded.classes, classify_image(model, pixels).classes)
    np.testing.assert_array_equal(decoded.classes, decoded.probabilities.argmax(axis=0))
    np.testing.assert_allclose(decoded.probabilities.sum(axis=0), 1, atol=1e-5)
