"""Scoring of a map by object, tile by tile.

An *object* is a 4-connected set of pixels of one class, among the pixels that have both a label and
a mapped class. A labelled and a mapped object of one class *match* if their IoU is over 0.5, so
each object has at most one match. Workers match the objects that lie within one tile. The client
stitches the others, and tests a pair when the later of its two objects is complete.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.analysis.stitching import PartialPatch, PatchStitcher, find_links
from mrhmm_geo.analysis.tracing import compute_patches
from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.labels.source import Labels
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.metrics import ObjectScores
from mrhmm_geo.prediction.tiling import list_occupied_tiles
from mrhmm_geo.window import Window

_TILE_SIDE = 2048
"""Side of a tile in pixels. Larger tiles need more memory and less stitching."""

_MAX_ISOLATED_FRACTION = 0.5
"""Labels are sparse if a larger fraction of their objects is *isolated*: without an adjacent
label of another class. A lower value also rejects dense chips that often have a single class."""

_LABELLED, _MAPPED, _MATCHED, _ISOLATED = range(4)
"""The rows of an array of object counts (row, class). The first two also index the two sides."""


@dataclass(eq=False)
class _CompleteObject:
    """An object whose size is final. Instances are compared by identity."""

    pixel_count: int


@dataclass(eq=False)
class _Overlap:
    """The pixels in one tile that a labelled and a mapped object share."""

    pixel_count: int
    complete_object: _CompleteObject | None
    """The first of the two objects to be complete."""


class _ObjectPart(NamedTuple):
    class_index: int
    pixel_count: int
    is_isolated: bool
    overlaps: list[_Overlap]


@dataclass(eq=False)
class _TileObjects:
    """The objects of the labels or of the map in one tile."""

    patches: np.ndarray
    classes: np.ndarray
    pixel_counts: np.ndarray
    is_isolated: np.ndarray
    is_complete: np.ndarray
    partial_patches: dict[int, PartialPatch[_ObjectPart]] = field(default_factory=dict)

    @classmethod
    def from_image(cls, image: np.ndarray, tile: Window) -> _TileObjects:
        """Find the objects of `image`, which covers `tile` with a halo of one pixel."""
        patches, classes = compute_patches(image)
        centre = image[1:-1, 1:-1]
        pixel_counts = np.bincount(patches[centre != NO_CLASS], minlength=len(classes))
        is_isolated = np.ones(len(classes), bool)
        for neighbour in image[:-2, 1:-1], image[2:, 1:-1], image[1:-1, :-2], image[1:-1, 2:]:
            is_boundary = (centre != neighbour) & (np.maximum(centre, neighbour) != NO_CLASS)
            is_isolated[patches[is_boundary]] = False
        objects = cls(patches, classes, pixel_counts, is_isolated, np.ones(len(classes), bool))
        for patch, links in find_links(image, patches, tile).items():
            part = _ObjectPart(
                int(classes[patch]), int(pixel_counts[patch]), is_isolated[patch], []
            )
            objects.partial_patches[patch] = PartialPatch([part], links)
            objects.is_complete[patch] = False
        return objects


def score_objects(
    class_map: ClassMap,
    labels: Labels,
    class_indices: list[int],
    names: list[str],
    executor: Executor,
) -> ObjectScores:
    """Count the labelled, mapped and matched objects of each class of `names`.

    `class_indices` holds the index in `names` of each class of `labels`. Raise InputError if the
    labels are sparse.
    """
    lookup_table = np.full(NO_CLASS + 1, NO_CLASS, np.uint8)
    lookup_table[: len(class_indices)] = class_indices
    tiles = list_occupied_tiles(labels.footprints, (_TILE_SIDE, _TILE_SIDE), class_map.grid.window)
    counts = np.zeros((4, len(names)), np.int64)
    stitchers = PatchStitcher[_ObjectPart](), PatchStitcher[_ObjectPart]()
    for tile_counts, partial_patches in class_map.map_tiles(
        executor,
        _match_tile,
        "Matching objects",
        lookup_table,
        len(names),
        windows=[tile.pad(1) for tile in tiles],
        get_tile_arguments=lambda window: (labels.crop(window),),
    ):
        counts += tile_counts
        for side in _LABELLED, _MAPPED:
            for parts in stitchers[side].add_tile(partial_patches[side]):
                class_index = parts[0].class_index
                counts[side, class_index] += 1
                counts[_MATCHED, class_index] += _finalize_object(parts)
                if side == _LABELLED:
                    counts[_ISOLATED, class_index] += all(part.is_isolated for part in parts)

    labelled_count, isolated_count = counts[[_LABELLED, _ISOLATED]].sum(axis=1)
    if isolated_count > _MAX_ISOLATED_FRACTION * labelled_count:
        raise InputError(
            f"`objects` needs labels that cover an area completely, but {isolated_count:,} of "
            f"{labelled_count:,} labelled objects touch no other class, so their outlines are "
            "unknown. If they are complete footprints, add a polygon of the background class "
            "around each surveyed area."
        )
    return ObjectScores(counts[_LABELLED], counts[_MAPPED], counts[_MATCHED])


def _is_match(shared_pixels: Any, first_pixels: Any, second_pixels: Any) -> Any:
    """Return whether the IoU of two objects is over 0.5, for scalars or arrays."""
    return 2 * shared_pixels > first_pixels + second_pixels - shared_pixels


def _finalize_object(parts: list[_ObjectPart]) -> bool:
    """Mark an object as complete, and return whether it matches one that was complete before."""
    complete = _CompleteObject(sum(part.pixel_count for part in parts))
    shared_pixels: Counter[_CompleteObject] = Counter()
    for part in parts:
        for overlap in part.overlaps:
            if overlap.complete_object:
                shared_pixels[overlap.complete_object] += overlap.pixel_count
            else:
                overlap.complete_object = complete
    return any(
        _is_match(count, complete.pixel_count, other.pixel_count)
        for other, count in shared_pixels.items()
    )


def _match_tile(
    mapped_image: np.ndarray,
    window: Window,
    labels: Labels,
    lookup_table: np.ndarray,
    class_count: int,
) -> tuple[np.ndarray, list[list[PartialPatch[_ObjectPart]]]]:
    """Return the counts of the objects within a tile, and the partial objects of both sides."""
    labelled_image = lookup_table[labels.read(window)]
    is_excluded = (labelled_image == NO_CLASS) | (mapped_image == NO_CLASS)
    labelled_image[is_excluded] = NO_CLASS
    mapped_image[is_excluded] = NO_CLASS
    sides = [
        _TileObjects.from_image(image, window.pad(-1)) for image in (labelled_image, mapped_image)
    ]
    labelled, mapped = sides

    is_shared = ((labelled_image == mapped_image) & ~is_excluded)[1:-1, 1:-1]
    keys = labelled.patches[is_shared].astype(np.int64) << 32 | mapped.patches[is_shared]
    keys, shared_pixels = np.unique(keys, return_counts=True)
    pairs = np.stack([keys >> 32, keys & 0xFFFFFFFF])
    sizes = np.stack([side.pixel_counts[row] for side, row in zip(sides, pairs, strict=True)])
    is_complete = np.stack([side.is_complete[row] for side, row in zip(sides, pairs, strict=True)])
    # An object that is complete cannot match one of twice its size, which can only grow.
    is_too_large = (is_complete & (sizes[::-1] >= 2 * sizes)).any(axis=0)
    complete_objects: dict[tuple[int, int], _CompleteObject] = {}
    for index in np.flatnonzero(~is_complete.all(axis=0) & ~is_too_large):
        overlap = _Overlap(int(shared_pixels[index]), None)
        for side, patch in enumerate(pairs[:, index].tolist()):
            if is_complete[side, index]:
                complete = _CompleteObject(int(sizes[side, index]))
                overlap.complete_object = complete_objects.setdefault((side, patch), complete)
            else:
                sides[side].partial_patches[patch].parts[0].overlaps.append(overlap)

    is_matched = is_complete.all(axis=0) & _is_match(shared_pixels, *sizes)
    counted_classes = (
        labelled.classes[labelled.is_complete],
        mapped.classes[mapped.is_complete],
        labelled.classes[pairs[_LABELLED, is_matched]],
        labelled.classes[labelled.is_complete & labelled.is_isolated],
    )
    counts = np.array([np.bincount(row, minlength=class_count) for row in counted_classes])
    return counts, [list(side.partial_patches.values()) for side in sides]
