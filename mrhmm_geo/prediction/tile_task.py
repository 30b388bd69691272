"""The task that a worker runs for one tile: read, preprocess, classify, sieve, compress and stage.

A previous map applies before the sieve, and overrides after it.

A tile's *halo* is the border of pixels around it that its classes depend on. A *class mapping* has
the map's class index for each class of the model, and is empty unless a legend merges classes.

A `Source` returns pixels and their validity. A `Preprocessor` then checks that the values have the
magnitude of the model's training imagery, and applies the radiometric correction.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mrhmm_geo._numba import buffers
from mrhmm_geo.execution.worker import StorageAccess
from mrhmm_geo.hmm.classifier import classify_tile
from mrhmm_geo.hmm.inference import DecodedTile, DecodingOptions
from mrhmm_geo.imagery.scales import check_magnitude
from mrhmm_geo.imagery.source import Source
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.maps import cog, staging
from mrhmm_geo.maps.metadata import OVERRIDDEN_CONFIDENCE
from mrhmm_geo.prediction import sieve
from mrhmm_geo.prediction.prior import Prior, TilePrior
from mrhmm_geo.radiometry.estimation import Correction
from mrhmm_geo.window import Window

if TYPE_CHECKING:
    from mrhmm_geo.geo.area_of_interest import AreaOfInterest
    from mrhmm_geo.geo.georeference import Georeference
    from mrhmm_geo.hmm.classifier import Classifier
    from mrhmm_geo.labels.overrides import Overrides
    from mrhmm_geo.model.model import Model


_RANGE_CHECK_STRIDE = 32
"""Rows and columns between the pixels that the range check samples. A smaller stride checks
smaller parts of files, but costs time in every tile."""


@dataclass(frozen=True, eq=False)
class Preprocessor:
    """The value-range check and the radiometric correction. The default applies neither."""

    expected_magnitudes: np.ndarray | None = None
    """(band,): the magnitude of each band in the training imagery, or None to skip the check."""
    correction: Correction | None = None

    @classmethod
    def from_model(cls, model: Model | None, source: Source, allow_mismatch: bool) -> Preprocessor:
        """Return the range check that `source` needs as input of `model`, with no correction."""
        return cls(None if allow_mismatch else compute_expected_magnitudes(source, model))

    def list_signatures(self) -> list[str]:
        """Return texts that change whenever the effect on the pixels does."""
        return self.correction.list_signatures() if self.correction else []

    def crop(self, window: Window) -> Preprocessor:
        """Return a preprocessor with only the corrections of the files that touch `window`."""
        return replace(self, correction=self.correction and self.correction.crop(window))

    def read(self, source: Source, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the checked and corrected pixels (band, y, x) of `window`, and validity (y, x).

        Raises InputError, which names the file, if its values are far from `expected_magnitudes`.
        """
        pixels, valid = source.read(window)
        if self.expected_magnitudes is not None:
            _check_value_range(source, window, pixels, valid, self.expected_magnitudes)
        if self.correction:
            self.correction.apply(pixels, window)
        return pixels, valid


NO_PREPROCESSING = Preprocessor()


def compute_expected_magnitudes(source: Source, model: Model | None) -> np.ndarray | None:
    """Return the magnitude (band,) of the training imagery: its |mean| plus standard deviation.

    Returns None without a model, and if both are 8-bit, for which no other scale exists.
    """
    if model is None or source.untransformed.dtype == model.profile.input_profile.dtype == "uint8":
        return None
    scaling = model.classifier.scaling
    band_count = model.profile.band_count
    return abs(scaling.mean[:band_count]) + scaling.std[:band_count]


def _check_value_range(
    source: Source, window: Window, pixels: np.ndarray, valid: np.ndarray, expected: np.ndarray
) -> None:
    """Check a sample of each file's valid pixels in `window` against `expected`."""
    subsample = np.s_[::_RANGE_CHECK_STRIDE, ::_RANGE_CHECK_STRIDE]
    for name, footprint in source.crop(window).footprints:
        slices = footprint.intersect(window).relative_to(window).slices
        sample = pixels[:, *slices][:, *subsample][:, valid[slices][subsample]]
        check_magnitude(name, sample, expected, strict=False)


MAP_WINDOW_KEY = "map_window"
"""The key, in a staged tile's statistics, of the `global_edges` of the map that it was made for."""

_RESULT_BYTES_PER_PIXEL = 3
"""Memory for a tile's classes and confidence until they are compressed."""


@dataclass(frozen=True, eq=False)
class MapSettings:
    """The settings that all tiles of a map share. They are sent to each worker once."""

    classifier: Classifier
    decoding: DecodingOptions
    min_area: sieve.MinArea
    area: AreaOfInterest | None
    grid: Georeference
    """The grid of the mosaic."""
    window: Window
    """The part of the mosaic that the map covers."""
    code_tables: tuple[np.ndarray, ...]
    """The lookup table of stored values for the class indices and, if requested, the confidence."""
    compress: str
    class_mapping: Sequence[int] = ()
    prior: Prior | None = None

    @property
    def _unsieved_halo(self) -> int:
        return self.classifier.halo + (self.prior.halo if self.prior else 0)

    @cached_property
    def max_halo(self) -> int:
        """The halo in pixels that suffices for any tile."""
        return self._unsieved_halo + sieve.compute_max_halo(self.min_area)

    @property
    def first_pass_halo(self) -> int:
        """The halo in pixels of the first sieve pass, which suffices for nearly every tile."""
        return self._unsieved_halo + sieve.compute_first_pass_halo(self.min_area)

    @property
    def bytes_per_pixel(self) -> int:
        """The working memory of a tile, besides its pixels and the classifier's buffers."""
        class_count = self.classifier.class_count
        return (
            _RESULT_BYTES_PER_PIXEL
            + estimate_merge_bytes(self.class_mapping)
            + sieve.estimate_bytes_per_pixel(self.min_area)
            + (self.prior.estimate_bytes_per_pixel(class_count) if self.prior else 0)
        )

    @property
    def global_edges(self) -> list[int]:
        """The edges of `window` on the global grid."""
        return list(self.grid.to_global(self.window))

    def compress_layers(
        self, layers: Sequence[np.ndarray], tile: Window
    ) -> list[list[cog.Fragment]]:
        """Return the fragments of the map's blocks for each of `layers`, the indices of `tile`."""
        map_tile = tile.relative_to(self.window)
        return [
            list(cog.compress_tile(layer, table, map_tile, self.window.shape, self.compress))
            for layer, table in zip(layers, self.code_tables, strict=False)
        ]

    def get_input_window(self, tile: Window) -> Window:
        """Return the window of all pixels that `tile` can depend on."""
        return self.grid.snap_to_blocks(tile.pad(self.max_halo))


def classify_window(
    source: Source,
    interior: Window,
    classifier: Classifier,
    decoding: DecodingOptions,
    class_mapping: Sequence[int] = (),
    preprocessor: Preprocessor = NO_PREPROCESSING,
) -> DecodedTile | None:
    """Read `interior` with its halo and classify it. Return None if it has no valid pixel."""
    window = source.georeference.snap_to_blocks(interior.pad(classifier.halo))
    pixels, valid = preprocessor.read(source, window)
    local_interior = interior.relative_to(window)
    if not any(row.any() for row in valid[local_interior.slices]):
        return None
    # Stored features describe the uncorrected pixels.
    features = None
    if not preprocessor.correction:
        features = source.read_features(window, len(classifier.levels))
    if class_mapping:
        decoding = replace(decoding, probabilities=True)
    decoded = classify_tile(classifier, pixels, valid, local_interior, decoding, features)
    return _merge_classes(decoded, class_mapping) if class_mapping else decoded


def _merge_classes(decoded: DecodedTile, class_mapping: Sequence[int]) -> DecodedTile:
    """Sum the probabilities of merged classes, and select the most probable class again."""
    assert decoded.probabilities is not None
    sums = np.zeros((max(class_mapping) + 1, *decoded.classes.shape), np.float32)
    for class_index, probabilities in zip(class_mapping, decoded.probabilities, strict=True):
        sums[class_index] += probabilities
    max_probability = sums.max(axis=0)
    classes = np.full_like(decoded.classes, NO_CLASS)
    for class_index in reversed(range(len(sums))):  # the lowest index wins a tie
        classes[sums[class_index] == max_probability] = class_index
    confidence = None
    if decoded.confidence is not None:
        confidence = np.nan_to_num(np.rint(100 * max_probability), nan=NO_CLASS).astype(np.uint8)
    return decoded._replace(classes=classes, confidence=confidence, probabilities=sums)


def estimate_merge_bytes(class_mapping: Sequence[int]) -> int:
    """Return the memory per pixel for merging classes: float32 probabilities, sums and scratch."""
    return 4 * (len(class_mapping) + max(class_mapping) + 4) if class_mapping else 0


def run_tile(
    task_input: tuple[Source, Preprocessor, Window, str, Overrides | None],
    shared: tuple[MapSettings, staging.WorkDirectory, StorageAccess],
) -> tuple[staging.StagedFile | staging.PackedFile, dict[str, Any]]:
    """Classify one tile, and stage it under the stem that ends `task_input`.

    Return its file and its statistics. If this process cannot stage it, the file is a `PackedFile`.
    """
    source, preprocessor, tile, stem, overrides = task_input
    settings, work_directory, access = shared
    layers, statistics = _compute_fragments(source, preprocessor, tile, settings, overrides)
    statistics[MAP_WINDOW_KEY] = settings.global_edges
    name = staging.create_file_name(stem, staging.TILE_SUFFIX)
    packed = staging.pack_file(name, layers, statistics)
    return access.call_if_accessible(work_directory.save, packed) or packed, statistics


@buffers.reuse_buffers()
def _compute_fragments(
    source: Source,
    preprocessor: Preprocessor,
    tile: Window,
    settings: MapSettings,
    overrides: Overrides | None,
) -> tuple[list[list[cog.Fragment]], dict[str, Any]]:
    """Return the fragments of each layer of `tile`, and its counts of classified pixels."""
    source = source.share_blocks(tile, settings.first_pass_halo)

    def classify_part(window: Window) -> DecodedTile | None:
        return classify_window(
            source,
            window,
            settings.classifier,
            settings.decoding,
            settings.class_mapping,
            preprocessor,
        )

    extent = source.georeference.window
    prior = settings.prior and TilePrior(settings.prior, classify_part, settings.grid, tile)
    classify = prior.classify_window if prior else classify_part
    decoded = sieve.sieve_tile(classify, tile, extent, settings.min_area)
    if decoded is None:
        return [], {"pixels": 0, "decided": []}

    layers = [layer for layer in (decoded.classes, decoded.confidence) if layer is not None]
    if settings.area and (is_inside := settings.area.compute_mask(tile)) is not None:
        layers = [np.where(is_inside, layer, np.uint8(NO_CLASS)) for layer in layers]

    # `decided` also counts halos and pixels outside the area, so it is scaled.
    decoded_count = sum(decoded.decided_counts.values())
    pixel_count = decoded_count
    if settings.area or settings.max_halo > settings.classifier.halo:
        pixel_count = int(np.count_nonzero(layers[0] != NO_CLASS))
    fraction = pixel_count / decoded_count
    decided = [
        (int(side), float(count * fraction)) for side, count in decoded.decided_counts.items()
    ]

    statistics: dict[str, Any] = {"pixels": pixel_count, "decided": decided}
    if prior:
        statistics["changes"] = prior.count_changes(layers[0])
    if overrides and overrides.members:
        statistics["overridden"] = _apply_overrides(overrides, layers, tile)

    return settings.compress_layers(layers, tile), statistics


def _apply_overrides(
    overrides: Overrides, layers: list[np.ndarray], tile: Window
) -> list[tuple[int, int]]:
    """Override `layers` in place, and return each argument's index and pixel count."""
    argument_indices = overrides.apply(layers[0], tile)
    is_overridden = argument_indices >= 0
    for confidence in layers[1:]:
        confidence[is_overridden] = OVERRIDDEN_CONFIDENCE
    return list(enumerate(np.bincount(argument_indices[is_overridden]).tolist()))
