"""Batches of augmented crops, one for each step of gradient descent.

A batch holds random crops of the training chips, with four augmentations:

- Transposition. Flips are omitted, because the features and message tables are invariant to them.
- Brightness jitter: random gains and offsets.
- Copy-paste, which overwrites a crop with the pixels of one class from a second crop. Classes are
  pasted by their area: a rare class that is often pasted seems to fit any surroundings, and becomes
  the answer for unfamiliar land. Rare classes are instead oversampled in their true surroundings.
- Texture jitter: blur or sharpening, and noise. Without it, the model relies on smooth surfaces
  staying smooth, and fails on another acquisition with more sensor noise or a lower sun.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np
from scipy import ndimage

from mrhmm_geo._numba import buffers
from mrhmm_geo.features.pyramid import compute_band_stds
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.training.dataset import (
    TrainingChip,
    TrainingSettings,
    count_classes,
    sample_valid_pixels,
)
from mrhmm_geo.training.kernels import ALL_CLASSES, copy_crop, jitter_texture

CROP_SIDE = 128
"""Side of a crop in pixels. Larger crops give more context and less variety for the same time."""

_MAX_GAIN_JITTER = 0.08
"""The largest relative change in the gain of all bands together. Higher values, here and in the
next two, trade accuracy on the training imagery for robustness to other radiometry."""

_MAX_BAND_GAIN_JITTER = 0.02
"""The largest relative change in the gain of a single band."""

_MAX_OFFSET_JITTER = 0.12
"""The largest offset that is added to all bands, in standard deviations of each."""

_GAIN_PIVOT_STDS = 2.5
"""Gains leave the value this many standard deviations below a band's mean unchanged. It stands for
black, whatever the band's units."""

_TEXTURE_JITTER_PROBABILITY = 0.6
"""The fraction of crops that get texture jitter. Higher values, here and in the next two, trade
accuracy on the training imagery for robustness to other acquisitions."""

_SHARPENING_RANGE = -0.6, 0.8
"""The multiple of a pixel's difference from its four neighbours' mean that is added to it.
Negative values blur."""

_MAX_NOISE_STDS = 0.13, 0.15
"""The largest fine and coarse noise, in standard deviations of each band. Fine noise imitates the
sensor, and coarse noise the shading of a rough surface."""

_COARSE_NOISE_SIGMA = 1.5
"""The width in pixels of the Gaussian filter that turns white noise into coarse noise."""

_NOISE_ROW_COUNT = 1024
"""The rows of the noise image, of which each crop uses a random range."""

_MAX_TRANSPOSED_BYTES = 200_000_000
"""Memory for transposed copies of chips. Chips beyond it are used in one orientation only."""


class AugmentedBatches:
    """One batch for each training step: a chip that holds augmented crops side by side.

    The crops adjoin, like a pasted area. A gap between them costs a fifth more, and gains nothing.
    All random choices are drawn in the constructor, so a batch depends only on its index, and
    several threads can build batches in any order.
    """

    def __init__(
        self,
        chips: list[TrainingChip],
        class_count: int,
        settings: TrainingSettings,
        rng: np.random.Generator,
    ) -> None:
        shape = settings.step_count, settings.batch_size
        self.class_pixel_counts = np.sum(
            [chip.count_class_pixels(class_count) for chip in chips], axis=0
        )
        """(class,): the number of labelled pixels."""
        cumulative_bytes = np.cumsum([chip.pixels.nbytes + 3 * chip.valid.size for chip in chips])
        self._sources = [
            (chip[:3], chip.transpose()[:3]) if size < _MAX_TRANSPOSED_BYTES else (chip[:3],)
            for chip, size in zip(chips, cumulative_bytes, strict=True)
        ]
        """The pixels, validity and labels, by chip and orientation."""
        labels = [chip.labels for chip in chips]
        self._base_crops = sample_crops(labels, class_count, shape, rng, settings.area_exponent)
        self._is_pasted = rng.random(shape) < settings.copy_paste_probability
        self._paste_crops = self._base_crops
        if self._is_pasted.any():
            self._paste_crops = sample_crops(labels, class_count, shape, rng, area_exponent=1)
        self._is_transposed = rng.random((*shape, 2)) < 0.5
        """Whether each crop's base and pasted layer are transposed, if their chips allow it."""
        pixels = sample_valid_pixels(chips, 100_000)
        self._band_stds = compute_band_stds(pixels).astype(np.float32)
        self._jitter = _sample_jitter(pixels, shape, settings.jitter_strength, rng)
        self._texture_jitter = _sample_texture_jitter(shape, settings.jitter_strength, rng)
        self._noise_rows = rng.integers(_NOISE_ROW_COUNT - CROP_SIDE, size=shape)

    def __len__(self) -> int:
        return len(self._jitter)

    def __getitem__(self, step: int) -> TrainingChip:
        _, crop_count, _, band_count = self._jitter.shape
        shape = CROP_SIDE, CROP_SIDE * crop_count
        batch = (
            buffers.allocate_array((band_count, *shape), np.float32),
            np.zeros(shape, np.bool_),
            np.full(shape, NO_CLASS, np.uint8),
        )
        base_crops = self._base_crops[step].tolist()
        paste_crops = self._paste_crops[step].tolist()
        for n, jitter in enumerate(self._jitter[step]):
            layers = [(*base_crops[n][:-1], ALL_CLASSES)]
            if self._is_pasted[step, n]:
                layers.append(paste_crops[n])
            for layer, is_transposed in zip(layers, self._is_transposed[step, n], strict=False):
                chip_index, top, left, bottom, right, class_index = layer
                source, *transposed_sources = self._sources[chip_index]
                box = top, left, bottom, right
                if is_transposed and transposed_sources:
                    source, box = transposed_sources[0], (left, top, right, bottom)
                copy_crop(source, box, class_index, jitter, batch, n * CROP_SIDE)
            if (strengths := self._texture_jitter[step, n]).any():
                noise = _get_noise()[self._noise_rows[step, n] :]
                jitter_texture(batch[0], batch[1], n * CROP_SIDE, strengths, noise, self._band_stds)
        return TrainingChip(*batch, np.zeros(shape, np.bool_))


def sample_crops(
    label_images: list[np.ndarray],
    class_count: int,
    shape: tuple[int, ...],
    rng: np.random.Generator,
    area_exponent: float,
) -> np.ndarray:
    """Draw crops at random offsets around random labelled pixels of the `label_images`.

    A class's probability is proportional to its area raised to `area_exponent`: 1 makes all
    labelled pixels equally likely, and 0 all classes. The result is (*shape, 6): the image's index,
    top, left, bottom, right, and the pixel's class.
    """
    label_counts = np.array([count_classes(labels, class_count) for labels in label_images])
    weights = label_counts * np.maximum(label_counts.sum(axis=0), 1.0) ** (area_exponent - 1)
    crop_counts = rng.multinomial(math.prod(shape), weights.ravel() / weights.sum())
    crops = []
    for index, crops_per_class in enumerate(crop_counts.reshape(label_counts.shape)):
        labels = label_images[index]
        for class_index in np.flatnonzero(crops_per_class):
            count = crops_per_class[class_index]
            indices = rng.choice(np.flatnonzero(labels == np.uint8(class_index)), count)
            size = np.array(labels.shape)[:, None]
            offsets = rng.integers(CROP_SIDE, size=(2, count))
            corners = np.unravel_index(indices, labels.shape) - offsets
            corners = corners.clip(0, (size - CROP_SIDE).clip(0))
            boxes = np.vstack([corners, np.minimum(corners + CROP_SIDE, size)])
            crops.append(np.c_[np.full(count, index), boxes.T, np.full(count, class_index)])
    return rng.permutation(np.concatenate(crops)).reshape(*shape, -1)


def _sample_jitter(
    pixels: np.ndarray, shape: tuple[int, int], strength: float, rng: np.random.Generator
) -> np.ndarray:
    """Draw the brightness jitter (step, crop, 4, band) that `copy_crop` applies.

    Its rows are the gain, the offset, and the minimum and maximum of the sample `pixels` (band, n).
    `strength` scales all changes. Constant bands stay unchanged.
    """
    stds = compute_band_stds(pixels)
    is_varying = stds > 0
    band_noise = rng.uniform(-1, 1, (*shape, is_varying.sum()))
    gain_noise = rng.uniform(-1, 1, (*shape, 1))
    offset_noise = rng.uniform(-1, 1, (*shape, 1))
    gain = np.ones((*shape, len(pixels)))
    gain[..., is_varying] += strength * _MAX_BAND_GAIN_JITTER * band_noise
    gain[..., is_varying] *= 1 + strength * _MAX_GAIN_JITTER * gain_noise
    pivot = pixels.mean(axis=1, dtype=float) - _GAIN_PIVOT_STDS * stds
    offset = pivot * (1 - gain) + strength * _MAX_OFFSET_JITTER * stds * offset_noise
    rows = np.broadcast_arrays(gain, offset, pixels.min(axis=1), pixels.max(axis=1))
    return np.stack(rows, axis=2).astype(np.float32)


def _sample_texture_jitter(
    shape: tuple[int, int], strength: float, rng: np.random.Generator
) -> np.ndarray:
    """Draw each crop's sharpening, fine noise and coarse noise, as (step, crop, 3)."""
    lows = _SHARPENING_RANGE[0], 0, 0
    highs = _SHARPENING_RANGE[1], *_MAX_NOISE_STDS
    is_jittered = rng.random((*shape, 1)) < _TEXTURE_JITTER_PROBABILITY
    return (strength * is_jittered * rng.uniform(lows, highs, (*shape, 3))).astype(np.float32)


@cache
def _get_noise() -> np.ndarray:
    """Return fine and coarse noise of unit variance, as (y, 2, x) with the width of a crop."""
    fine, coarse = np.random.default_rng(0).standard_normal((2, _NOISE_ROW_COUNT, CROP_SIDE))
    coarse = ndimage.gaussian_filter(coarse, _COARSE_NOISE_SIGMA, mode="wrap")
    return np.stack([fine, coarse / coarse.std()], axis=1).astype(np.float32)
