"""A generated scene with three classes, and small models trained on it."""

from functools import cache

import numpy as np
from rasters import make_box
from scipy.ndimage import gaussian_filter, minimum_filter

from mrhmm_geo.imagery.source import Profile
from mrhmm_geo.legend import Legend
from mrhmm_geo.model.model import Model
from mrhmm_geo.model.record import TrainingRecord
from mrhmm_geo.training.dataset import TaskContext, TrainingChip, TrainingSettings
from mrhmm_geo.training.fitting import fit_classifier, fit_extractor

LEGEND = Legend.from_names({1: "water", 2: "forest", 5: "field"})
CLASS_MEANS = np.array([[60, 90, 120, 30], [70, 110, 70, 170], [110, 130, 80, 140]])
"""(class, band): the mean pixel values."""
TEXTURE_AMPLITUDES = np.array([5, 26, 14])
"""(class,): the standard deviation of the noise that all bands share."""


def generate_scene(height, width, seed, bands=3):
    """Return uint8 pixels (band, y, x) and class indices: noisy regions with curved boundaries."""
    rng = np.random.default_rng(seed)
    labels = gaussian_filter(rng.normal(size=(3, height, width)), (0, 14, 14)).argmax(axis=0)
    texture = rng.normal(size=(height, width)) * TEXTURE_AMPLITUDES[labels]
    means = np.resize(CLASS_MEANS.T, (bands, 3))[:, labels]
    pixels = means + texture + rng.normal(0, 14, (bands, height, width))
    return np.ascontiguousarray(pixels.clip(0, 255), np.uint8), labels.astype(np.uint8)


def create_chip(pixels, labels):
    """Return a training chip whose pixels are all valid."""
    valid = np.ones(labels.shape, bool)
    return TrainingChip(pixels, valid, labels, valid)


def fit_image_classifier(pixels, labels, settings):
    """Fit a classifier of three classes to one image, without cross-validation."""
    chips = [create_chip(pixels, labels)]
    return fit_classifier(fit_extractor(chips, settings), chips, 3, settings, TaskContext())


@cache
def train_small_model(bands=3, settings=TrainingSettings(step_count=150)):  # noqa: B008
    """Return a model of a generated scene. It is trained once per process."""
    pixels, labels = generate_scene(512, 512, 0, bands)
    record = TrainingRecord(pixel_counts=tuple(np.bincount(labels.ravel()).tolist()))
    profile = Profile("uint8", (None,) * bands, bands)
    return Model(fit_image_classifier(pixels, labels, settings), LEGEND, profile, record)


def sample_label_squares(labels, side, count_per_class):
    """Return squares that touch neither a class boundary nor each other, and their classes."""
    rng = np.random.default_rng(0)
    squares = []
    classes = []
    for label in np.unique(labels):
        is_available = minimum_filter(labels == label, side + 2, mode="constant")
        for _ in range(count_per_class):
            y, x = rng.choice(np.argwhere(is_available))
            is_available[max(y - side, 0) : y + side + 1, max(x - side, 0) : x + side + 1] = False
            top, left = y - side // 2, x - side // 2
            squares.append(make_box(top, left, top + side, left + side))
            classes.append(int(label))
    return squares, classes
