"""Stitching of the patches that span several tiles.

A *patch* is a 4-connected set of pixels of one class, and a *part* is what a worker computes for
one of its connected pieces in a tile. The client joins the parts by their *links*: runs of one
class on both sides of a tile border. The tiles must lie on one regular grid.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.window import Window

Part = TypeVar("Part")

Link = tuple[int, int, int]
"""The axis, the tile border's coordinate on that axis, and the run's start along the border."""


@dataclass(eq=False)
class PartialPatch(Generic[Part]):
    """The parts of a patch that lie in the tiles which have been stitched so far."""

    parts: list[Part]
    links: set[Link]
    """The links to tiles that have not been stitched yet."""


def find_links(classes: np.ndarray, patches: np.ndarray, tile: Window) -> dict[int, set[Link]]:
    """Return the links of each patch that continues beyond `tile`. Its neighbours find them too.

    `classes` has a halo of one pixel, and `patches` is the result of `compute_patches` for it.
    """
    links: dict[int, set[Link]] = {}
    for patch, link in _iter_links(classes, patches, tile):
        links.setdefault(patch, set()).add(link)
    return links


def _iter_links(
    classes: np.ndarray, patches: np.ndarray, tile: Window
) -> Iterator[tuple[int, Link]]:
    views = (classes, patches, tile.top, tile.left), (classes.T, patches.T, tile.left, tile.top)
    for axis, (class_rows, patch_rows, first_row, first_column) in enumerate(views):
        borders = (0, 1, first_row), (-1, -2, first_row + len(patch_rows))
        for outer, inner, coordinate in borders:
            inner_classes = class_rows[inner, 1:-1]
            shared = np.where(inner_classes == class_rows[outer, 1:-1], inner_classes, NO_CLASS)
            is_run_start = np.diff(shared, prepend=NO_CLASS) != 0
            for column in np.flatnonzero(is_run_start & (shared != NO_CLASS)).tolist():
                yield int(patch_rows[outer, column]), (axis, coordinate, first_column + column)


class PatchStitcher(Generic[Part]):
    """Merges partial patches by their links, and holds each only until its last tile arrives."""

    def __init__(self) -> None:
        self._patch_by_link: dict[Link, PartialPatch[Part]] = {}

    def add_tile(self, partial_patches: Iterable[PartialPatch[Part]]) -> list[list[Part]]:
        """Merge one tile's partial patches, and return the parts of each that they complete."""
        complete = []
        for patch in partial_patches:
            for linked in dict.fromkeys(map(self._patch_by_link.get, sorted(patch.links))):
                if linked:
                    patch = self._merge(linked, patch)
            self._patch_by_link.update(dict.fromkeys(patch.links, patch))
            if not patch.links:
                complete.append(patch.parts)
        return complete

    def _merge(self, target: PartialPatch[Part], source: PartialPatch[Part]) -> PartialPatch[Part]:
        """Move `source` into `target`, drop the links between the two, and return `target`."""
        for link in target.links & source.links:
            del self._patch_by_link[link]
        target.links ^= source.links
        target.parts += source.parts
        source.parts = []
        return target
