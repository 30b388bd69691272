"""The statistics that tell a widespread shift in class areas from a local change.

A model that does not transfer to a new acquisition misses or invents a class wherever that class
could occur, whereas real change is confined to part of the area. Both maps are counted in a sample
of square *cells*, which are grouped into *regions* with equal numbers of cells. The *shift* of a
class is the difference between its new and its old area, as a fraction of the larger one. It is
negative if the class shrinks. This module does no I/O.
"""

from typing import NamedTuple

import numpy as np

_REGIONS_PER_AXIS = 4
REGION_COUNT = _REGIONS_PER_AXIS**2

_MIN_SHIFTED_REGIONS = 13
"""A convex third of the area can reach into 12 regions. A higher value misses uneven collapses."""

_MIN_AREA_DIFFERENCE = 0.005
"""The fraction of the compared pixels that a class must gain or lose. A lower value protects rarer
classes, whose areas vary more between two good maps."""

_LOCAL_SHIFT_FACTOR = 0.5
"""A cell or region has shifted from this fraction of `max_shift`. A lower value counts noise."""

_MIN_REGION_CONTRIBUTION = 0.1
"""The fraction of the mean difference in area that a shifted region must have. A lower value counts
regions that a local change only touches, and a higher one omits those where the class is sparse."""

_MIN_CELL_COVER = 0.01
"""The fraction of a cell from which a class occurs in it. A lower value counts isolated pixels."""

_MAX_LOCAL_EXTENT = 0.6
"""The fraction of the area that the cells of a local change may cover. It exceeds the largest local
change, a third, by the cells that lie on its boundary."""

_MIN_REMAINING_FRACTION = 0.25
"""The fraction of a class that must lie outside a flood to show that it is stable. A lower value
mistakes a collapse into one other class for a flood."""


class ClassShift(NamedTuple):
    """The change in one class's area over the sampled cells."""

    class_index: int
    old_fraction: float
    """The class's fraction of the compared pixels in the old map."""
    new_fraction: float
    shift: float
    region_count: int
    """The number of regions that shift in the same direction."""


def compute_shift(counts: np.ndarray) -> np.ndarray:
    """Return the shift (...) of the old and new pixel counts (..., 2). It is 0 if both are 0."""
    return (counts[..., 1] - counts[..., 0]) / np.maximum(counts.max(axis=-1), 1)


def find_shifted_classes(counts: np.ndarray, max_shift: float) -> np.ndarray:
    """Return the indices of the classes whose total area shifts by more than `max_shift`.

    `counts` (cell, class, 2) holds the pixels of each class in the old and in the new map.
    """
    totals = counts.sum(axis=0)
    is_significant = np.ptp(totals, axis=1) >= _MIN_AREA_DIFFERENCE * totals[:, 0].sum()
    return np.flatnonzero(is_significant & (abs(compute_shift(totals)) > max_shift))


def find_widespread_shifts(
    positions: np.ndarray, counts: np.ndarray, max_shift: float
) -> list[ClassShift]:
    """Return the shifts over `max_shift` that no local change explains, the largest first.

    `positions` (cell, 2) holds the row and column of each cell, and `counts` (cell, class, 2) its
    pixels of each class in the old and in the new map. There are at least `REGION_COUNT` cells.
    """
    min_local_shift = _LOCAL_SHIFT_FACTOR * max_shift
    totals = counts.sum(axis=0)
    total_shifts = compute_shift(totals)
    signs = np.sign(total_shifts)
    cell_sizes = counts[..., 0].sum(axis=1)
    fractions = totals / cell_sizes.sum()
    differences = fractions[:, 1] - fractions[:, 0]

    # The masks have the shape (cell, class), and the extents are fractions of the area (class,).
    is_present = counts.max(axis=2) >= _MIN_CELL_COVER * cell_sizes[:, None]
    is_shifted = is_present & (signs * compute_shift(counts) > min_local_shift)
    present_extents = np.average(is_present, axis=0, weights=cell_sizes)
    shifted_extents = np.average(is_shifted, axis=0, weights=cell_sizes)

    region_counts = np.array([counts[cells].sum(axis=0) for cells in _split_regions(positions)])
    region_fractions = region_counts / region_counts[..., 0].sum(axis=1)[:, None, None]
    region_differences = region_fractions[..., 1] - region_fractions[..., 0]
    shifted_region_counts = np.sum(
        (signs * compute_shift(region_counts) > min_local_shift)
        & (signs * region_differences >= _MIN_REGION_CONTRIBUTION * abs(differences)),
        axis=0,
    )

    # A winding flood can reach every region. It is a *conversion*: its class fills most of the
    # cells in which it grows. That explains the shift of each class that is stable in the others.
    is_extensive = shifted_extents > _MAX_LOCAL_EXTENT
    is_conversion = (total_shifts > max_shift) & (differences > shifted_extents / 2) & ~is_extensive
    remainders = counts[~is_shifted[:, is_conversion].any(axis=1)].sum(axis=0)
    is_stable = (remainders[:, 0] >= _MIN_REMAINING_FRACTION * totals[:, 0]) & (
        signs * compute_shift(remainders) <= max_shift
    )

    is_scattered = (shifted_region_counts >= _MIN_SHIFTED_REGIONS) & (
        shifted_extents > present_extents / 2
    )
    is_widespread = (is_extensive | is_scattered) & ~is_conversion & ~is_stable
    shifts = [
        ClassShift(
            index,
            old_fraction=float(fractions[index, 0]),
            new_fraction=float(fractions[index, 1]),
            shift=float(total_shifts[index]),
            region_count=int(shifted_region_counts[index]),
        )
        for index in find_shifted_classes(counts, max_shift).tolist()
        if is_widespread[index]
    ]
    return sorted(shifts, key=lambda class_shift: -abs(class_shift.shift))


def _split_regions(positions: np.ndarray) -> list[np.ndarray]:
    """Return the cell indices of each region, by quantiles of the column and then of the row."""
    rows, columns = positions.T
    strips = np.array_split(np.lexsort((rows, columns)), _REGIONS_PER_AXIS)
    return [
        region
        for strip in strips
        for region in np.array_split(strip[rows[strip].argsort(kind="stable")], _REGIONS_PER_AXIS)
    ]
