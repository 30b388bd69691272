"""Selecting query windows: the small unlabelled squares whose labels would help the model most.

*Candidates* come from a random sample of tiles, so the cost does not grow with the mosaic. They are
scored by the final classifier and by the *fold classifiers* of cross-validation. Selection is
greedy. It mostly picks *uncertain* candidates, whose mapped class has a low probability, and
sometimes a *novel* one, whose descriptor is far from those of all labelled windows. A *descriptor*
is the mean feature vector of a window's blocks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from mrhmm_geo._numba import buffers
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.features.pyramid import Scaling
from mrhmm_geo.hmm.classifier import Classifier, classify_tile
from mrhmm_geo.hmm.inference import DecodingOptions
from mrhmm_geo.imagery.source import Source
from mrhmm_geo.labels.source import Labels
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.prediction.tile_task import Preprocessor
from mrhmm_geo.training.dataset import TrainingChip
from mrhmm_geo.training.teachers import normalize_descriptors
from mrhmm_geo.window import ALIGNMENT, BLOCK_SIDE, Window

_TILE_SIZE = 256
"""Side in pixels of a sampled tile."""

_TILES_PER_BATCH = 256
_MAX_BATCHES = 8
"""Batches of tiles are sampled until half a batch has candidates, because some tiles are nodata or
fully labelled. More tiles find rarer land cover, and take longer."""

_MAX_CANDIDATES_PER_TILE = 256
"""It trades the choice within a tile against memory and the time of the selection."""

_MIN_PURITY = 0.8
"""Fraction of a candidate that the map must give to one class. A lower value admits windows on
class boundaries, which the user cannot label."""

_ROUGH_CLASS_QUANTILE = 0.25
"""Fraction of each class's candidates that is eligible however rough the class is. It keeps
textured classes in the selection, at the risk of windows that contain a boundary."""

_NOVELTY_INTERVAL = 6
"""One query in this many is selected by novelty. It trades finding unlabelled kinds of land cover
against correcting known classes."""

_SIMILARITY_PENALTY = 0.15
_CLASS_PENALTY = 0.5
"""Subtracted from a candidate's uncertainty for an equal descriptor among the selected queries, and
in proportion to its class's fraction of all queries. Both trade uncertainty against diversity."""

_MAX_SPACING = 256
"""Pixels that must separate two queries; fewer if the candidates cover only a small area."""

_MAX_LABELLED_DESCRIPTORS = 20_000
"""Labelled descriptors that novelty is measured against. It trades accuracy against time."""


class Candidates(NamedTuple):
    """Candidate query windows. Each array has one row for each."""

    corners: np.ndarray
    """(candidate, 2): the top row and the left column."""
    mapped_classes: np.ndarray
    """The class index that the final classifier gives most of the window."""
    probabilities: np.ndarray
    """(candidate, class): the average of the final classifier's and the fold classifiers' mean."""
    roughness: np.ndarray
    """The variance of the imagery between 4 x 4 subwindows, summed over standardized bands."""
    descriptors: np.ndarray
    """(candidate, feature)."""

    def select(self, rows: np.ndarray) -> Candidates:
        """Return the candidates at `rows`, given as indices or as a boolean mask."""
        return Candidates(*(column[rows] for column in self))


class Query(NamedTuple):
    """A selected query window."""

    top: int
    left: int
    mapped_class: int
    runner_up_class: int | None
    """The most probable other class, or None if the window was selected by novelty."""


def get_query_size(classifier: Classifier) -> int:
    """Return the side of query windows in pixels.

    Larger windows seldom both contain a single class and are misclassified.
    """
    return BLOCK_SIDE if classifier.fine_grained else 4 * BLOCK_SIDE


def find_candidates(
    source: Source,
    preprocessor: Preprocessor,
    labels: Labels,
    classifiers: Sequence[Classifier],
    seed: int,
    executor: Executor,
) -> Candidates | None:
    """Return the candidates in a random sample of tiles, or None if there are none.

    `classifiers` is the final classifier followed by the fold classifiers.
    """

    def prepare_task(tile: Window) -> Any:
        window = _add_halo(source, tile, classifiers)
        return source.build_task_input(window, preprocessor.crop(window), labels.crop(tile), tile)

    by_tile: list[Candidates] = []
    for tiles in _sample_tiles([footprint.window for footprint in source.footprints], seed):
        results = dict(
            executor.map(_find_in_tile, tiles, classifiers, "Selecting queries", prepare_task)
        )
        by_tile += [candidates for tile in tiles if (candidates := results[tile]) is not None]
        if len(by_tile) >= _TILES_PER_BATCH // 2:
            break
    return Candidates(*map(np.concatenate, zip(*by_tile, strict=True))) if by_tile else None


def compute_labelled_descriptors(chips: list[TrainingChip], classifier: Classifier) -> np.ndarray:
    """Return the descriptors (window, feature) of the labelled query-sized windows of `chips`.

    A window counts if it has at least half as many labelled pixels as the best one in its chip.
    """
    size = get_query_size(classifier)
    descriptors = []
    for chip in map(TrainingChip.pad, chips):
        labelled_fraction = _downsample_mean(chip.labels != NO_CLASS, size)
        is_labelled = labelled_fraction >= labelled_fraction.max() / 2
        descriptors.append(_compute_descriptors(chip, classifier)[is_labelled])
    return np.concatenate(descriptors)


def select_queries(
    candidates: Candidates, labelled_descriptors: np.ndarray, count: int, size: int
) -> list[Query]:
    """Greedily select up to `count` homogeneous candidates of `size` pixels, the best first.

    Each selection excludes its neighbours, and penalizes similar candidates and its class.
    """
    spacing = np.clip(size * np.sqrt(len(candidates.corners) / count) / 3, size, _MAX_SPACING)
    corners, mapped, probabilities, _, descriptors = candidates.select(_is_homogeneous(candidates))
    stride = len(labelled_descriptors) // _MAX_LABELLED_DESCRIPTORS + 1
    all_descriptors = normalize_descriptors(
        np.concatenate([descriptors, labelled_descriptors[::stride]]), 0.1
    )
    descriptors, labelled_descriptors = np.split(all_descriptors, [len(descriptors)])
    novelty = KDTree(labelled_descriptors).query(descriptors)[0]
    bandwidth = max(np.median(novelty), 1e-6)
    is_mapped_class = np.arange(probabilities.shape[1]) == mapped[:, None]
    uncertainty = 1 - probabilities[is_mapped_class]
    runners_up = np.where(is_mapped_class, -1, probabilities).argmax(axis=1)
    is_available = np.ones(len(descriptors), bool)
    similarity = np.zeros(len(descriptors))
    queries: list[Query] = []
    while len(queries) < count and is_available.any():
        is_novelty_step = len(queries) % _NOVELTY_INTERVAL == _NOVELTY_INTERVAL - 1
        scores = novelty if is_novelty_step else uncertainty - _SIMILARITY_PENALTY * similarity
        best = int(np.where(is_available, scores, -np.inf).argmax())
        top, left = corners[best].tolist()
        runner_up = None if is_novelty_step else int(runners_up[best])
        queries.append(Query(top, left, int(mapped[best]), runner_up))
        distances = np.linalg.norm(descriptors - descriptors[best], axis=1)
        novelty = np.minimum(novelty, distances)
        similarity = np.maximum(similarity, np.exp(-((distances / bandwidth) ** 2)))
        uncertainty[mapped == mapped[best]] -= _CLASS_PENALTY / count
        is_available &= abs(corners - corners[best]).max(axis=1) > spacing
    return queries


def _is_homogeneous(candidates: Candidates) -> np.ndarray:
    """Return a mask of the smoother half of `candidates`, and of the smoothest of each class.

    These are unlikely to contain a class boundary that the map missed.
    """
    roughness = candidates.roughness
    is_homogeneous = roughness <= np.median(roughness)
    for class_index in np.unique(candidates.mapped_classes):
        is_member = candidates.mapped_classes == class_index
        threshold = np.quantile(roughness[is_member], _ROUGH_CLASS_QUANTILE)
        is_homogeneous |= is_member & (roughness <= threshold)
    return is_homogeneous


def _sample_tiles(footprints: list[Window], seed: int) -> Iterator[list[Window]]:
    """Yield batches of distinct tiles of one grid, drawn uniformly from those over `footprints`."""
    # The tiles of all footprints are numbered consecutively, and their numbers are sampled.
    tile_ranges = [footprint.to_cells(_TILE_SIZE) for footprint in footprints]
    ends = np.cumsum([tile_range.size for tile_range in tile_ranges])
    sample_size = min(ends[-1], _MAX_BATCHES * _TILES_PER_BATCH)
    numbers = np.random.default_rng(seed).choice(ends[-1], sample_size, replace=False)
    tiles = []
    for number, index in zip(
        numbers.tolist(), np.searchsorted(ends, numbers, "right"), strict=True
    ):
        tile_range = tile_ranges[index]
        row, column = divmod(int(ends[index]) - 1 - number, tile_range.shape[1])
        top = (tile_range.top + row) * _TILE_SIZE
        left = (tile_range.left + column) * _TILE_SIZE
        tiles.append(Window(top, left, top + _TILE_SIZE, left + _TILE_SIZE))
    tiles = list(dict.fromkeys(tiles))  # adjacent footprints share tiles
    for start in range(0, len(tiles), _TILES_PER_BATCH):
        yield tiles[start : start + _TILES_PER_BATCH]


def _add_halo(source: Source, tile: Window, classifiers: Sequence[Classifier]) -> Window:
    halo = max(classifier.halo for classifier in classifiers)
    return source.georeference.snap_to_blocks(tile.pad(halo))


@buffers.reuse_buffers()
def _find_in_tile(
    task: tuple[Source, Preprocessor, Labels, Window], classifiers: Sequence[Classifier]
) -> Candidates | None:
    """Return the candidates of one tile, or None if it has no valid and unlabelled window."""
    source, preprocessor, labels, tile = task
    final_classifier = classifiers[0]
    size = get_query_size(final_classifier)
    window = _add_halo(source, tile, classifiers)
    pixels, valid = preprocessor.read(source, window)
    interior = tile.relative_to(window)
    tile_pixels = pixels[:, *interior.slices]
    tile_valid = valid[interior.slices]
    tile_labels = labels.read(tile)
    is_unlabelled = _downsample_mean(tile_valid & (tile_labels == NO_CLASS), size) == 1
    if not is_unlabelled.any():
        return None
    probabilities = []
    for classifier in classifiers:
        result = classify_tile(
            classifier, pixels, valid, interior, DecodingOptions(probabilities=True)
        )
        probabilities.append(_downsample_mean(result.probabilities, size))
        if classifier is final_classifier:
            is_class = np.arange(final_classifier.class_count)[:, None, None] == result.classes
            class_fractions = _downsample_mean(is_class, size)
    positions = np.argwhere(is_unlabelled & (class_fractions.max(axis=0) >= _MIN_PURITY))
    y, x = np.random.default_rng(0).permutation(positions)[:_MAX_CANDIDATES_PER_TILE].T
    fold_mean = np.mean(probabilities[1:] or probabilities, axis=0)
    roughness = _compute_roughness(
        np.where(tile_valid, tile_pixels, 0), final_classifier.scaling, size
    )
    padded_chip = TrainingChip(tile_pixels, tile_valid, tile_labels, tile_valid).pad()
    padding = ALIGNMENT // size
    return Candidates(
        np.c_[y, x] * size + tile[:2],
        class_fractions[:, y, x].argmax(axis=0),
        (probabilities[0] + fold_mean)[:, y, x].T / 2,
        roughness[y, x],
        _compute_descriptors(padded_chip, final_classifier)[y + padding, x + padding],
    )


def _compute_roughness(pixels: np.ndarray, scaling: Scaling, size: int) -> np.ndarray:
    """Return `Candidates.roughness` (y, x) for each window of `size` in `pixels` (band, y, x)."""
    means = (
        _downsample_mean(pixels.astype(float), size // 4) / scaling.std[: len(pixels), None, None]
    )
    return (_downsample_mean(means**2, 4) - _downsample_mean(means, 4) ** 2).sum(axis=0)


def _compute_descriptors(padded_chip: TrainingChip, classifier: Classifier) -> np.ndarray:
    """Return the descriptor (y, x, feature) of each query-sized window of a chip."""
    blocks = np.moveaxis(padded_chip.build_pyramid(classifier.extractor, 1).to_grid(0), -1, 0)
    means = _downsample_mean(blocks, get_query_size(classifier) // BLOCK_SIDE)
    # The last channel is the blocks' weight, which is 0 for nodata.
    return np.moveaxis(means[:-1] / means[-1].clip(1e-6), 0, -1)


def _downsample_mean(array: Any, size: int) -> np.ndarray:
    """Average `array` (..., y, x) over non-overlapping squares of `size` by `size`."""
    *leading_shape, height, width = array.shape
    strips = array.reshape(*leading_shape, height // size, size, width).mean(axis=-2)
    return strips.reshape(*leading_shape, height // size, width // size, size).mean(axis=-1)
