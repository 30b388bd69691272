"""The previous map as a prior: a pixel keeps its class unless there is evidence of a change.

A pixel is a *candidate* if the model's class differs from the previous one. Its *evidence* is the
log-odds of the two classes, or 0 if it may be misregistered: the previous map has the new class
within the tolerance, and the old class remains nearby. Two candidates are *related* if they share
their old or their new class, as the roofs and roads of an estate on a former field do. A candidate
is a *seed* if the related evidence in a window around it outweighs the prior odds against a change.
Seeds then grow through adjacent related candidates (hysteresis), so that a changed object keeps its
uncertain outline.

Every rule has a bounded radius and sums integers, so the result does not depend on the tiling.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mrhmm_geo._numba.jit import inline, kernel
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.hmm.inference import DecodedTile
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.prediction import registration
from mrhmm_geo.storage.paths import compute_digest
from mrhmm_geo.window import Window

if TYPE_CHECKING:
    from mrhmm_geo.labels.aligned_raster import AlignedRaster

_WINDOW_RADIUS = 8
"""The radius in pixels of the window that sums evidence. A wider one accepts less certain changes
if they are large, and widens the halo."""

_MAX_EVIDENCE = 4.0
"""The limit on a pixel's log-odds. A higher one lets a smaller, overconfident error through."""

_EVIDENCE_SCALE = 32
"""Evidence is stored as uint8, in steps of the inverse of this number."""

_PIXELS_PER_OBSERVATION = 48
_FINE_PIXELS_PER_OBSERVATION = 4
"""Adjacent pixels have correlated errors, so this many count as one observation: three of the
finest blocks, or fewer for a fine-grained model, which decides single pixels. A higher number
removes more false change, and misses more small objects."""

_REMNANT_RADIUS = 6
"""Pixels beyond the tolerance within which a remnant of the old class shows that an object has
moved or shrunk, and not vanished. A wider radius removes more false change, and widens the halo."""

_EXTRA_GROWTH_STEPS = 6
"""Pixels by which seeds grow beyond the tolerance. More complete wider uncertain outlines, and
accept more false change next to a real one."""


@dataclass(frozen=True, eq=False)
class Prior:
    """A previous map, and how readily its classes are changed."""

    previous_map: AlignedRaster
    change_probability: float
    shift_tolerance: int
    """The misregistration in pixels, along each axis, that is not evidence of a change."""
    is_fine_grained: bool = False

    @property
    def halo(self) -> int:
        """The distance in pixels within which the model's result affects a pixel's class."""
        return self.shift_tolerance + _REMNANT_RADIUS + _WINDOW_RADIUS + self._growth_step_count

    @property
    def _growth_step_count(self) -> int:
        return self.shift_tolerance + _EXTRA_GROWTH_STEPS

    def estimate_bytes_per_pixel(self, class_count: int) -> int:
        """Return the working memory: float32 probabilities, and seven planes of bytes."""
        return 4 * class_count + 7

    def compute_fingerprint(self) -> str:
        """Return a digest of the previous map and the settings, whatever the mosaic's extent."""
        (file,) = self.previous_map.raster.source.rasters
        file_digest = self.previous_map.compute_fingerprint(file.window)
        return compute_digest(file_digest, self.change_probability, self.shift_tolerance)

    def find_retained_pixels(
        self, classes: np.ndarray, probabilities: np.ndarray, padded_previous: np.ndarray
    ) -> np.ndarray:
        """Return the mask (y, x) of the candidates that keep their previous class.

        `probabilities` is (class, y, x). `padded_previous` is larger than `classes` (y, x) by the
        tolerance on each side.
        """
        is_candidate, evidence = _measure_evidence(
            classes, probabilities, padded_previous, self.shift_tolerance
        )
        prior_log_odds = math.log((1 - self.change_probability) / self.change_probability)
        pixel_count = (
            _FINE_PIXELS_PER_OBSERVATION if self.is_fine_grained else _PIXELS_PER_OBSERVATION
        )
        threshold = round(_EVIDENCE_SCALE * pixel_count * prior_log_odds)
        tolerance = self.shift_tolerance
        previous = padded_previous[
            Window.from_shape(classes.shape).shift(tolerance, tolerance).slices
        ]
        _accept_changes(
            classes, previous.copy(), evidence, threshold, self._growth_step_count, is_candidate
        )
        return is_candidate


class TilePrior:
    """Applies a prior to the model's result around one tile, and compares the two maps in it.

    `classify` returns the model's classes and probabilities in any window of `grid`.
    """

    def __init__(
        self,
        prior: Prior,
        classify: Callable[[Window], DecodedTile | None],
        grid: Georeference,
        tile: Window,
    ) -> None:
        self._prior = prior
        self._classify = classify
        self._grid = grid
        self._tile = tile
        self._tile_previous = np.empty(0, np.uint8)
        self._mismatch_counts: list[int] = []

    def classify_window(self, window: Window) -> DecodedTile | None:
        """Return the classes of `window` under the prior, or None if it has no valid pixel.

        The first `window` must contain the tile.
        """
        prior = self._prior
        outer = window.pad(prior.halo).intersect(self._grid.window)
        if (decoded := self._classify(outer)) is None:
            return None
        assert decoded.probabilities is not None
        probes = registration.list_probes(prior.shift_tolerance)
        read_window = outer.pad(int(probes.max()))
        previous_classes = prior.previous_map.read(read_window)

        def crop_previous(part: Window) -> np.ndarray:
            return previous_classes[part.relative_to(read_window).slices]

        classes = np.ascontiguousarray(decoded.classes)
        if not self._mismatch_counts:
            tile = self._tile
            self._tile_previous = crop_previous(tile)
            self._mismatch_counts = registration.count_mismatches(
                classes[tile.relative_to(outer).slices],
                crop_previous(tile.pad(int(probes.max()))),
                self._grid.to_global(tile),
                probes,
            )
        padded_previous = crop_previous(outer.pad(prior.shift_tolerance)).copy()
        is_retained = prior.find_retained_pixels(classes, decoded.probabilities, padded_previous)
        np.copyto(classes, crop_previous(outer), where=is_retained)
        slices = window.relative_to(outer).slices
        confidence = decoded.confidence
        if confidence is not None:
            rows, columns = np.nonzero(is_retained)
            probabilities = decoded.probabilities[classes[rows, columns], rows, columns]
            confidence[rows, columns] = np.rint(100 * probabilities)
            confidence = confidence[slices]
        return decoded._replace(classes=classes[slices], confidence=confidence, probabilities=None)

    def count_changes(self, classes: np.ndarray) -> list[int]:
        """Compare the tile's final `classes` with the previous map.

        Return the number of pixels with a class in both maps, the number of those that differ,
        and then the model's mismatches under each probe of `registration`.
        """
        is_shared = (self._tile_previous != NO_CLASS) & (classes != NO_CLASS)
        is_changed = is_shared & (self._tile_previous != classes)
        counts = map(np.count_nonzero, (is_shared, is_changed))
        return [*map(int, counts), *self._mismatch_counts]


@inline
def _is_nearby(classes: np.ndarray, row: int, column: int, radius: int, class_index: int) -> bool:
    """Return whether `class_index` occurs within `radius` rows and columns of a pixel."""
    height, width = classes.shape
    for y in range(max(row - radius, 0), min(row + radius + 1, height)):
        for x in range(max(column - radius, 0), min(column + radius + 1, width)):
            if classes[y, x] == class_index:
                return True
    return False


@kernel
def _measure_evidence(
    classes: np.ndarray, probabilities: np.ndarray, padded_previous: np.ndarray, tolerance: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask (y, x) of the candidates, and their scaled evidence as uint8 (y, x)."""
    height, width = classes.shape
    is_candidate = np.zeros((height, width), np.bool_)
    evidence = np.zeros((height, width), np.uint8)
    for row in range(height):
        for column in range(width):
            new_class = classes[row, column]
            old_class = padded_previous[row + tolerance, column + tolerance]
            if new_class == old_class or NO_CLASS in (new_class, old_class):
                continue
            is_candidate[row, column] = True
            is_displaced = _is_nearby(
                padded_previous, row + tolerance, column + tolerance, tolerance, new_class
            ) and _is_nearby(classes, row, column, tolerance + _REMNANT_RADIUS, old_class)
            if not is_displaced:
                old_probability = max(probabilities[old_class, row, column], 1e-6)
                log_odds = math.log(max(probabilities[new_class, row, column] / old_probability, 1))
                evidence[row, column] = math.ceil(_EVIDENCE_SCALE * min(log_odds, _MAX_EVIDENCE))
    return is_candidate, evidence


@kernel
def _accept_changes(
    classes: np.ndarray,
    previous: np.ndarray,
    evidence: np.ndarray,
    threshold: int,
    step_count: int,
    is_candidate: np.ndarray,
) -> None:
    """Clear `is_candidate` at the seeds, and at the candidates within `step_count` steps of one."""
    height, width = classes.shape
    queue = np.empty((np.count_nonzero(is_candidate), 2), np.int32)
    count = 0
    for row in range(height):
        for column in range(width):
            if not evidence[row, column]:
                continue
            new_class = classes[row, column]
            old_class = previous[row, column]
            total = 0
            left = max(column - _WINDOW_RADIUS, 0)
            right = min(column + _WINDOW_RADIUS + 1, width)
            for y in range(max(row - _WINDOW_RADIUS, 0), min(row + _WINDOW_RADIUS + 1, height)):
                for x in range(left, right):
                    is_related = (classes[y, x] == new_class) | (previous[y, x] == old_class)
                    total += evidence[y, x] * is_related
                if total >= threshold:
                    is_candidate[row, column] = False
                    queue[count, 0] = row
                    queue[count, 1] = column
                    count += 1
                    break
    start = 0
    for _ in range(step_count):
        end = count
        for index in range(start, end):
            row = queue[index, 0]
            column = queue[index, 1]
            for y in range(max(row - 1, 0), min(row + 2, height)):
                for x in range(max(column - 1, 0), min(column + 2, width)):
                    if is_candidate[y, x] and (
                        classes[y, x] == classes[row, column]
                        or previous[y, x] == previous[row, column]
                    ):
                        is_candidate[y, x] = False
                        queue[count, 0] = y
                        queue[count, 1] = x
                        count += 1
        start = end
