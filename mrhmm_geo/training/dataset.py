"""The inputs of a fit: training chips, settings and the task context.

A chip is a window of training imagery, held in memory together with its labels.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mrhmm_geo.errors import InputError
from mrhmm_geo.features.config import FeatureConfig
from mrhmm_geo.features.pyramid import FeatureExtractor, Pyramid
from mrhmm_geo.hmm.classifier import Classifier, classify_tile
from mrhmm_geo.hmm.inference import (
    DecodedTile,
    DecodingOptions,
    allocate_beliefs,
    run_downward_pass,
    run_upward_pass,
)
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.window import ALIGNMENT, MAX_LEVELS, Window

_PAPER_LEVEL_COUNT = 2
"""The number of resolutions in the experiments of the paper (section 4)."""

_MAX_STEP_COUNT = 100_000
"""The random choices of all steps are drawn at once, so their memory grows with this limit."""

_PREFETCH_COUNT = 4
"""Items that `TaskContext.map_with_prefetch` computes ahead. It trades memory for throughput."""

Item = TypeVar("Item")


@dataclass(frozen=True)
class TrainingSettings:
    """The hyperparameters of training."""

    feature_config: FeatureConfig = field(default_factory=FeatureConfig)
    level_count: int = 0
    """The number of block levels. With 0, it is chosen from the amount of labels."""
    preset: str = "default"
    """The model type: "default" or "paper"."""
    seed: int = 0
    step_count: int = 6000
    """The maximum number of gradient descent steps. Small training sets use fewer."""
    is_step_count_exact: bool = False
    """Whether the user chose `step_count`, so that it is not reduced for a small training set."""
    use_neighbours: bool = True
    """Whether neighbours send messages. It is disabled only to measure what they add."""
    state_counts: tuple[int, ...] = (16, 24, 24, 32)
    """The minimum number of states of each level. The finer levels take most of the time."""
    batch_size: int = 6
    """The maximum number of crops in a batch."""
    balance_classes: bool = False
    """Whether every class has the same weight in the loss, instead of every labelled pixel."""
    area_exponent: float = 1.0
    """Crops are centred on a class in proportion to this power of its area."""
    copy_paste_probability: float = 0.15
    """The fraction of crops that get copy-paste augmentation."""
    jitter_strength: float = 1.0
    """The strength of the brightness jitter and of the texture jitter."""
    line_class_indices: tuple[int, ...] = ()
    """The classes whose labels include lines, which are buffered before the fit."""
    teacher_weights: str | None = None
    """The name or the absolute directory of the pretrained teacher's network, if it is used."""

    @classmethod
    def from_options(
        cls, preset: str, level_count: int | None, config: FeatureConfig, seed: int
    ) -> TrainingSettings:
        """Validate the options of `train`, and return the settings that they select."""
        if level_count is not None and not 1 <= level_count <= MAX_LEVELS:
            raise InputError(f"`levels` is {level_count}; expected 1 to {MAX_LEVELS}.")
        if seed < 0:
            raise InputError(f"`seed` is {seed}; expected a non-negative integer.")
        if preset not in ("default", "paper"):
            raise InputError(f"`preset` is {preset!r}; expected 'default' or 'paper'.")
        if level_count is None:
            level_count = _PAPER_LEVEL_COUNT if preset == "paper" else 0
        return cls(config, level_count, preset, seed)

    def set_step_count(self, step_count: int | None) -> TrainingSettings:
        """Validate the option `step_count`, and return the settings with it, if it is given."""
        if step_count is None:
            return self
        if step_count > _MAX_STEP_COUNT:
            raise InputError(f"`step_count` is {step_count:,}; the limit is {_MAX_STEP_COUNT:,}.")
        if self.preset == "paper":
            raise InputError("`step_count` does not apply to the paper preset: omit one of them.")
        return replace(self, step_count=step_count, is_step_count_exact=True)

    def limit_step_count(self, step_count: int) -> TrainingSettings:
        """Return the settings with at most `step_count` steps, unless their count is exact."""
        if self.is_step_count_exact:
            return self
        return replace(self, step_count=min(self.step_count, step_count))

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as built-in values with fixed keys, for the provenance digest."""
        return {
            "wavelet": self.feature_config.wavelet,
            "level_count": self.level_count,
            "preset": self.preset,
            "seed": self.seed,
            "step_count": self.step_count,
            "is_step_count_exact": self.is_step_count_exact,
            "use_neighbours": self.use_neighbours,
            "state_counts": self.state_counts,
            "batch_size": self.batch_size,
            "balance_classes": self.balance_classes,
            "area_exponent": self.area_exponent,
            "copy_paste_probability": self.copy_paste_probability,
            "jitter_strength": self.jitter_strength,
            "line_class_indices": self.line_class_indices,
            "teacher_weights": self.teacher_weights,
        }


class TaskContext(NamedTuple):
    """The progress callback of a fit, and a thread pool whose idle threads it may use."""

    report_progress: Callable[[float], object] = lambda fraction: None
    """Receives the completed fraction of the task. It may raise to cancel the task."""
    thread_pool: Executor | None = None

    def create_stage(self, start: float, end: float) -> TaskContext:
        """Return the context of a stage that advances the progress from `start` to `end`."""
        return self._replace(
            report_progress=lambda fraction: self.report_progress(start + fraction * (end - start))
        )

    def map_with_prefetch(self, function: Callable[[int], Item], count: int) -> Iterator[Item]:
        """Yield `function(0)` to `function(count - 1)`, and report the progress.

        Idle threads compute items in advance. An item that no thread has started is computed by
        the caller, so a busy pool cannot cause a deadlock.
        """
        futures: deque[Future[Item]] = deque()
        for index in range(count):
            while self.thread_pool and len(futures) < min(_PREFETCH_COUNT, count - index):
                futures.append(self.thread_pool.submit(function, index + len(futures)))
            future = futures.popleft() if futures else None
            yield future.result() if future and not future.cancel() else function(index)
            self.report_progress((index + 1) / count)


class TrainingChip(NamedTuple):
    """A window of training imagery with its labels."""

    pixels: np.ndarray
    """(band, y, x): the pixel values."""
    valid: np.ndarray
    """bool (y, x): False for nodata."""
    labels: np.ndarray
    """uint8 (y, x): class indices, or `NO_CLASS` where a pixel is unlabelled or not valid."""
    counted_mask: np.ndarray
    """bool (y, x): the pixels that this chip contributes to counts and scores. A pixel that lies
    in several chips is counted in the first only."""

    @property
    def interior(self) -> Window:
        """The window that this chip occupies in its padded copy."""
        return Window.from_shape(self.valid.shape).shift(ALIGNMENT, ALIGNMENT)

    @property
    def has_labels(self) -> bool:
        """Whether any pixel is labelled."""
        return bool(self.labels.min() != NO_CLASS)

    @property
    def padded_extent(self) -> Window:
        """The extent of the padded copy."""
        return self.interior.snap(ALIGNMENT).pad(ALIGNMENT)

    def pad(self) -> TrainingChip:
        """Return a copy padded with nodata to whole coarsest blocks, plus one on every side."""
        arrays = []
        for array, fill_value in zip(self, (0, False, NO_CLASS, False), strict=True):
            padded_array = np.full(
                (*array.shape[:-2], *self.padded_extent.shape), fill_value, array.dtype
            )
            padded_array[..., *self.interior.slices] = array
            arrays.append(padded_array)
        return TrainingChip(*arrays)

    def crop(self, window: Window) -> TrainingChip:
        """Return a copy of the pixels in `window`, which is relative to this chip."""
        return TrainingChip(*(array[..., *window.slices].copy() for array in self))

    def transpose(self) -> TrainingChip:
        """Return a copy with rows and columns swapped."""
        return TrainingChip(*(np.ascontiguousarray(array.swapaxes(-1, -2)) for array in self))

    def remove_labels(self, mask: np.ndarray) -> TrainingChip:
        """Return the chip with no labels where `mask` is true."""
        if not mask.any():
            return self
        return self._replace(labels=np.where(mask, np.uint8(NO_CLASS), self.labels))

    def remove_pixels(self, mask: np.ndarray) -> TrainingChip:
        """Return the chip with nodata where `mask` is true."""
        return self.remove_labels(mask)._replace(valid=self.valid & ~mask)

    def count_class_pixels(self, class_count: int) -> np.ndarray:
        """Return the number of labelled pixels of each class."""
        return count_classes(self.labels, class_count)

    def build_pyramid(self, extractor: FeatureExtractor, level_count: int) -> Pyramid:
        """Return the feature pyramid. The chip must consist of whole coarsest blocks."""
        return extractor.build_pyramid(self.pixels, self.valid, level_count)

    def compute_block_probabilities(
        self, classifier: Classifier, thresholds: Sequence[float]
    ) -> np.ndarray:
        """Return the class probabilities of the padded chip's finest blocks, in blocked layout.

        `classifier` must be a default model. `thresholds` are its levels' refinement thresholds.
        """
        levels = classifier.levels
        vectors = self.pad().build_pyramid(classifier.extractor, len(levels)).vectors
        upward = run_upward_pass(
            levels, vectors, allocate_beliefs(levels, self.padded_extent.shape)
        )
        return run_downward_pass(levels, upward, self.interior, thresholds)[0]

    def predict_classes(self, classifier: Classifier) -> np.ndarray:
        """Return a new array of the class indices (y, x) that the default decoder predicts."""
        return self.classify(classifier, DecodingOptions()).classes.copy()

    def classify(self, classifier: Classifier, decoding: DecodingOptions) -> DecodedTile:
        """Classify the chip as if it were surrounded by nodata."""
        padded_chip = self.pad()
        return classify_tile(
            classifier, padded_chip.pixels, padded_chip.valid, self.interior, decoding
        )


Fit = Callable[[list[TrainingChip], TrainingSettings, TaskContext], Classifier]
"""Fits a classifier to chips, from scratch or from an initial model."""


def count_classes(classes: np.ndarray, class_count: int) -> np.ndarray:
    """Return the number of pixels of each class in an image of uint8 class indices."""
    # For the usual few classes, this is several times as fast as `np.bincount`.
    return np.array([np.count_nonzero(classes == index) for index in range(class_count)])


def count_unique_class_pixels(chips: list[TrainingChip], class_count: int) -> np.ndarray:
    """Return the number of labelled pixels of each class, counting overlaps of chips once."""
    return np.sum(
        [chip.remove_labels(~chip.counted_mask).count_class_pixels(class_count) for chip in chips],
        axis=0,
    )


def sample_valid_pixels(chips: list[TrainingChip], count: int) -> np.ndarray:
    """Return about `count` evenly spaced valid pixels of the `chips`, as (band, pixel)."""
    valid_count = sum(int(np.count_nonzero(chip.valid)) for chip in chips)
    stride = valid_count // count | 1  # odd, so that it does not select the same few columns
    samples = []
    for chip in chips:
        indices = np.flatnonzero(chip.valid)[::stride]
        samples.append(chip.pixels.reshape(len(chip.pixels), -1)[:, indices])
    return np.hstack(samples)
