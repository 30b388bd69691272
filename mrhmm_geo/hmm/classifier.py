"""The interface of all model types, the validation of their parameters, and `classify_tile`.

A classifier holds every parameter that is needed to classify a tile. Its subclasses differ in how
they turn block features into class probabilities:

- `default.DefaultClassifier` passes messages between distributions over states.
- `paper.PaperClassifier` finds the maximum a posteriori states of Li and Gray's model.
- `default.ContextClassifier` runs the default models of release 0.1.0.

The kernels check no bounds, so a classifier validates every shape and range on construction.

`classify_tile` lets the model decode the blocks, and the pixel level refine them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mrhmm_geo.features.config import FeatureConfig
from mrhmm_geo.features.pyramid import FeatureExtractor, Pyramid, Scaling
from mrhmm_geo.hmm.gaussians import Gaussians
from mrhmm_geo.hmm.inference import (
    BELIEF_RADIUS,
    EFFORTS,
    REFINE_ALWAYS,
    REFINE_NEVER,
    DecodedTile,
    DecodingOptions,
)
from mrhmm_geo.hmm.pixels import (
    PIXEL_PRECISION_RANK,
    PIXEL_STATES_PER_CLASS,
    PixelModel,
    PixelOutputs,
    classify_pixels,
)
from mrhmm_geo.legend import MAX_CLASSES
from mrhmm_geo.window import ALIGNMENT, MAX_LEVELS, Window, get_block_side

MAX_ROUND_COUNT = 16
"""Limit on the message-passing rounds of a level. Each round widens the halo by one block."""

_MAX_MAGNITUDE = 1e30
"""Limit on the magnitude of a parameter, safely inside the range of float32."""

_DTYPE_KINDS = {"b": "a boolean", "i": "an integer", "f": "a float"}


class TileInput(NamedTuple):
    """The imagery of one tile, including its halo."""

    pixels: np.ndarray
    """(band, y, x): the pixel values."""
    valid: np.ndarray
    """bool (y, x): False for nodata."""
    features: list[np.ndarray] | None
    """The raw block features of each level, if a feature store supplied them."""

    def build_pyramid(self, classifier: Classifier, top: int, bottom: int) -> Pyramid:
        """Return the feature pyramid of the pixel rows from `top` to `bottom`."""
        extractor = classifier.extractor
        if self.features:
            return extractor.scale_features(select_block_rows(self.features, top, bottom))
        pixels = self.pixels[:, top:bottom].copy()
        return extractor.build_pyramid(pixels, self.valid[top:bottom], len(classifier.levels))


class DecodedStrip(NamedTuple):
    """The block-level result for a horizontal strip of a tile."""

    top: int
    """The pixel row of the tile at which the strip's arrays and `interior` have their origin."""
    interior: Window
    """The pixels for which the result is final."""
    probabilities: np.ndarray
    """The finest blocks' class probabilities (row, run, class, lane); see `features.kernels`."""
    refined_masks: list[np.ndarray]
    """For each level, finest first, the mask (rows, columns) of the blocks that were decoded."""


def select_block_rows(arrays: list[np.ndarray], top: int, bottom: int) -> list[np.ndarray]:
    """Return views of each level's array that cover the pixel rows from `top` to `bottom`."""
    return [
        array[top // get_block_side(level_index) : bottom // get_block_side(level_index)]
        for level_index, array in enumerate(arrays)
    ]


@dataclass(frozen=True, eq=False)
class Classifier(ABC):
    """A feature extractor, the block levels of one model type, and an optional pixel level."""

    extractor: FeatureExtractor
    levels: tuple[Any, ...]
    """The parameters of each resolution, finest first. Their type depends on the subclass."""
    _: KW_ONLY
    pixel_gaussians: Gaussians | None = None
    """The states of the pixel level, ordered by class."""
    inverse_temperatures: tuple[float, ...] = (1.0,) * len(EFFORTS)
    """For each effort, the exponent that calibrates the class probabilities."""
    fine_grained: bool = False
    """Whether the labelled objects are smaller than a block, so that every pixel is refined."""

    preset: ClassVar[str]
    """The value of the option `preset` that trains this model type."""
    interpolates_blocks: ClassVar[bool]
    """Whether a pixel interpolates the nearest blocks' probabilities, or takes its own block's."""

    def __post_init__(self) -> None:
        _check_extractor(self.extractor)
        check_array("level count", len(self.levels), (), "i", 1, MAX_LEVELS)
        check_array("class count", self.class_count, (), "i", 1, MAX_CLASSES)
        inverse_temperatures = np.array(self.inverse_temperatures)
        check_array("inverse_temperatures", inverse_temperatures, (len(EFFORTS),), "f", 0.01, 100)
        check_array("fine_grained", self.fine_grained, (), "b")
        for level in self.levels:
            shape = level.gaussians.state_count, self.class_count
            # The composition is P(class | state).
            check_probabilities("composition", level.composition, shape)
        self._check_levels()
        if self.pixel_gaussians:
            check_gaussians(self.pixel_gaussians, 2 * self.scaling.band_count)
            check_equal(
                "pixel state count",
                self.pixel_gaussians.state_count,
                PIXEL_STATES_PER_CLASS * self.class_count,
            )
            check_array(
                "pixel precision rank",
                self.pixel_gaussians.term_count - 1,
                (),
                "i",
                0,
                PIXEL_PRECISION_RANK,
            )

    @property
    def feature_config(self) -> FeatureConfig:
        """The extractor's feature configuration, which a feature store must match."""
        return self.extractor.config

    @property
    def scaling(self) -> Scaling:
        """The extractor's feature standardization."""
        return self.extractor.scaling

    @property
    def class_count(self) -> int:
        """The number of classes."""
        return self.levels[0].composition.shape[1]

    @property
    def halo(self) -> int:
        """The distance in pixels up to which the imagery can affect a pixel's class.

        In blocks, it is the radius that interpolating beliefs (distributions over states) between
        levels needs, plus that of the messages between neighbours.
        """
        radius = max(
            (BELIEF_RADIUS + self._get_context_radius(level)) * get_block_side(level_index)
            for level_index, level in enumerate(self.levels)
        )
        return -(-radius // ALIGNMENT) * ALIGNMENT + self.feature_config.halo

    def estimate_working_bytes(self, row_count: int, column_count: int) -> int:
        """Estimate the memory for classifying a window, excluding its pixels and the results."""
        # An empirical bound, in bytes per pixel, on the feature arrays and the low-pass images.
        feature_bytes = 2 * self.extractor.feature_count + 3 * self.scaling.band_count + 2
        return row_count * column_count * (self._belief_values_per_block // 4 + feature_bytes)

    @property
    def _belief_values_per_block(self) -> int:
        """The float32 values held for each finest block. Each is 4 bytes for 16 pixels."""
        return 2 * self.levels[0].state_count + 2 * self.class_count

    @abstractmethod
    def decode_blocks(
        self, tile: TileInput, interior: Window, decoder: str, thresholds: Sequence[float]
    ) -> Iterator[DecodedStrip]:
        """Yield the block-level class probabilities of `interior`, in strips from the top.

        `decoder` is "progressive" or "joint", and `thresholds` are the refinement thresholds of
        the levels, finest first. A model type uses whichever of the two applies to it.
        """

    @abstractmethod
    def _get_context_radius(self, level: Any) -> int:
        """Return the distance in blocks of `level` over which evidence travels within it."""

    @abstractmethod
    def _check_levels(self) -> None:
        """Raise a ValueError if a parameter of this model type has a wrong shape or value."""


def check_equal(name: str, actual: object, expected: object) -> None:
    """Raise a ValueError unless the parameter `name` has the `expected` value."""
    if actual != expected:
        raise ValueError(f"{name} is {actual}; expected {expected}.")


def check_array(
    name: str,
    values: Any,
    shape: tuple[int, ...],
    kind: str,
    minimum: float = -_MAX_MAGNITUDE,
    maximum: float = _MAX_MAGNITUDE,
) -> None:
    """Raise a ValueError unless `values` has this shape, NumPy dtype kind and range.

    `values` must be an array, or a scalar if `shape` is empty. NaN lies in no range.
    """
    if shape and not isinstance(values, np.ndarray):
        raise ValueError(f"{name} is a {type(values).__name__}; expected an array.")
    array = np.asarray(values)
    if array.shape != shape or array.dtype.kind != kind:
        raise ValueError(
            f"{name} has shape {array.shape} and dtype {array.dtype}; expected shape {shape} "
            f"and {_DTYPE_KINDS[kind]} dtype."
        )
    in_range = (array >= minimum) & (array <= maximum)
    if not in_range.all():
        raise ValueError(
            f"{name} has the value {array[~in_range][0]}; expected {minimum:g} to {maximum:g}."
        )


def check_probabilities(name: str, probabilities: np.ndarray, shape: tuple[int, ...]) -> None:
    """Raise a ValueError unless `probabilities` has `shape` and sums to 1 along its last axis."""
    check_array(name, probabilities, shape, "f", 0)
    sums = probabilities.sum(axis=-1)
    if not np.allclose(sums, 1, atol=1e-3):
        raise ValueError(f"{name} has sums from {sums.min():g} to {sums.max():g}; expected 1.")


def check_gaussians(gaussians: Gaussians, feature_count: int) -> None:
    """Raise a ValueError unless `gaussians` are valid for vectors of `feature_count` entries."""
    dimension_count = gaussians.whitening.shape[-1]
    check_array("whitening", gaussians.whitening, (feature_count + 1, dimension_count), "f")
    weights = gaussians.weights
    if weights.ndim != 3 or not weights.size:
        raise ValueError(f"weights has shape {weights.shape}; expected three non-empty axes.")
    check_array("weights", weights, (dimension_count + 1, *weights.shape[1:]), "f")
    check_array("shared precision", gaussians.shared_precision, (), "f", 0)


def _check_extractor(extractor: FeatureExtractor) -> None:
    scaling = extractor.scaling
    check_array("band count", scaling.band_count, (), "i", 1)
    shape = (len(extractor.config.list_feature_names(scaling.band_count)),)
    check_array("feature epsilons", scaling.epsilon, shape, "f", 0)
    check_array("feature means", scaling.mean, shape, "f")
    check_array("feature standard deviations", scaling.std, shape, "f", 1 / _MAX_MAGNITUDE)
    if extractor.luminance_weights is not None:
        check_probabilities("luminance_weights", extractor.luminance_weights, (scaling.band_count,))
    if extractor.log_offset is not None:
        check_array("log_offset", extractor.log_offset, scaling.brightness_channels.shape, "f")


REFINEMENT_THRESHOLDS = {
    "fast": (REFINE_NEVER, REFINE_NEVER, REFINE_NEVER, 0.8),
    "balanced": (0.4, 0.8, 0.85, 0.9),
    "thorough": (0.8, 0.97, REFINE_ALWAYS, REFINE_ALWAYS),
}
"""For each effort, the top class probability below which pixels, and then the blocks of each level
from the finest, are refined. Higher thresholds trade speed for accuracy."""


def classify_tile(
    classifier: Classifier,
    pixels: np.ndarray,
    valid: np.ndarray,
    interior: Window,
    decoding: DecodingOptions,
    features: list[np.ndarray] | None = None,
) -> DecodedTile:
    """Classify the window `interior` of `pixels` (band, y, x).

    `pixels` and `valid` (y, x) must start and end on multiples of `ALIGNMENT` in the mosaic's grid,
    at least the classifier's halo outside `interior`. `features` are the stored raw block features
    of the same extent, if there are any. The joint decoder refines every block, so it ignores the
    requested effort.
    """
    effort = "thorough" if decoding.decoder == "joint" else decoding.effort
    pixel_threshold, *block_thresholds = _get_thresholds(classifier, decoding.decoder, effort)
    if classifier.extractor.luminance_weights is not None:
        features = None  # stored features were measured with equal weights
    pixel_model = PixelModel.from_gaussians(
        classifier.pixel_gaussians if pixel_threshold != REFINE_NEVER else None,
        classifier.scaling,
        classifier.class_count,
        interpolate=classifier.interpolates_blocks,
        threshold=pixel_threshold,
        inverse_temperature=classifier.inverse_temperatures[EFFORTS.index(effort)],
    )
    probability_count = classifier.class_count if decoding.probabilities else 0
    outputs = PixelOutputs.allocate(valid.shape, decoding.confidence, probability_count)
    refined_counts = np.zeros(1 + len(classifier.levels), np.int64)
    tile = TileInput(pixels, valid, features)
    strips = classifier.decode_blocks(tile, interior, decoding.decoder, block_thresholds)
    for top, strip, probabilities, refined_masks in strips:
        refined_counts[0] += classify_pixels(
            probabilities, pixels, valid, strip, pixel_model, outputs, top
        )
        for level_index, mask in enumerate(refined_masks):
            blocks = strip.to_cells(get_block_side(level_index))
            refined_counts[1 + level_index] += np.count_nonzero(mask[blocks.slices])
        del probabilities  # the next strip reuses this buffer
    return DecodedTile(
        outputs.classes[interior.slices],
        outputs.confidence[interior.slices] if decoding.confidence else None,
        outputs.probabilities[:, *interior.slices] if decoding.probabilities else None,
        _count_decided_pixels(refined_counts, int(np.count_nonzero(valid[interior.slices]))),
    )


def _get_thresholds(classifier: Classifier, decoder: str, effort: str) -> tuple[float, ...]:
    """Return the refinement thresholds of the pixels and of each level, finest first."""
    pixel_threshold, *block_thresholds = REFINEMENT_THRESHOLDS[effort]
    if classifier.fine_grained:  # a block's class says too little about its pixels
        pixel_threshold = REFINE_ALWAYS
    if classifier.fine_grained or decoder == "joint":
        block_thresholds = [REFINE_ALWAYS] * len(block_thresholds)
    return pixel_threshold, *block_thresholds


def _count_decided_pixels(refined_counts: np.ndarray, valid_count: int) -> dict[int, int]:
    """Return the number of pixels by the side of the finest refined block that covers them.

    `refined_counts` holds the number of refined pixels, and then of each level's refined blocks.
    Blocks may include nodata, so areas are limited to `valid_count` and the result is an estimate.
    """
    sides = [1, *map(get_block_side, range(len(refined_counts) - 1))]
    areas = refined_counts * np.square(sides)
    cumulative_areas = np.maximum.accumulate(np.minimum(areas, valid_count))
    cumulative_areas[-1] = valid_count
    return dict(zip(sides, np.diff(cumulative_areas, prepend=0).tolist(), strict=True))
