"""The fit of straight walls to the outline of a building, by dynamic programming.

A ring is divided into *walls*, runs of its points that are each replaced by a line. A wall is
horizontal or vertical in the building's rotated frame, or else oblique. The fit minimizes the
integral of the squared distance between the ring and its walls, plus a penalty for each wall. Where
the edge of the map truncates a building, a wall may have any direction at no further cost. All
lengths are in pixels.
"""

import math
from typing import NamedTuple

import numpy as np

from mrhmm_geo._numba.jit import kernel

WALL_PENALTY = 10.0
"""The cost of a wall. A higher value gives fewer corners, and removes larger recesses and wings."""

OBLIQUE_WALL_PENALTY = 100.0
"""The cost of an oblique wall. A lower value follows more walls that are not at right angles, and
also more of the corners that the classifier rounded."""

_COARSE_ANGLE_STEP = math.radians(6)
_ANGLE_REFINEMENT_COUNT = 5
"""The number of times that the step of the orientation search is halved, down to 0.2 degrees."""

_MIN_SEARCH_POINTS = 64
"""A longer ring is thinned to at least this many points to find its orientation. More points
resolve shorter walls, at a quadratic cost."""

_MIN_INTERSECTION_ANGLE = math.radians(20)
"""Walls at a smaller angle meet where their points do, as their lines may intersect far away."""

_HORIZONTAL, _VERTICAL, _OBLIQUE = range(3)
_MIN_WALL_COUNT = 4


class Ring(NamedTuple):
    """Equally spaced points on a ring, in anticlockwise order."""

    points: np.ndarray
    """Shape (point, 2)."""
    spacing: float
    is_truncated: np.ndarray
    """Whether each point borders on nodata or on the edge of the map."""


def find_orientation(ring: Ring) -> float:
    """Return the angle in radians of the frame in which `ring` has the lowest cost."""
    stride = max(len(ring.points) // _MIN_SEARCH_POINTS, 1)
    sample = Ring(ring.points[::stride], ring.spacing * stride, ring.is_truncated[::stride])

    def compute_cost(angle: float) -> float:
        return _split_ring(sample, angle)[1]

    step = _COARSE_ANGLE_STEP
    cost, angle = min((compute_cost(angle), angle) for angle in np.arange(0, math.pi / 2, step))
    for _ in range(_ANGLE_REFINEMENT_COUNT):
        step /= 2
        candidates = [(compute_cost(other), other) for other in (angle - step, angle + step)]
        cost, angle = min((cost, angle), *candidates)
    return angle


def fit_ring(ring: Ring, angle: float) -> np.ndarray:
    """Return the corners (corner, 2) of the walls of `ring`, in the coordinates of its points."""
    rotated, _, walls = _split_ring(ring, angle)
    lines = [_fit_line(rotated[start:stop], wall_type) for start, stop, wall_type in walls]
    corners = np.empty((len(walls), 2))
    for index, start in enumerate(walls[:, 0]):
        (first_normal, first_offset), (second_normal, second_offset) = (
            lines[index - 1],
            lines[index],
        )
        normals = np.array([first_normal, second_normal])
        if abs(np.linalg.det(normals)) > math.sin(_MIN_INTERSECTION_ANGLE):
            corners[index] = np.linalg.solve(normals, [first_offset, second_offset])
        else:
            corner = (rotated[start - 1] + rotated[start]) / 2
            normal, offset = lines[index if walls[index, 2] != _OBLIQUE else index - 1]
            corners[index] = corner + (offset - corner @ normal) * normal
    return _rotate_points(corners, angle)


def _fit_line(points: np.ndarray, wall_type: int) -> tuple[np.ndarray, float]:
    """Return the unit normal of a wall, and the wall's offset along it."""
    if wall_type == _OBLIQUE:
        centred = points - points.mean(axis=0)
        normal = np.linalg.eigh(centred.T @ centred).eigenvectors[:, 0]
    else:
        normal = np.eye(2)[1 if wall_type == _HORIZONTAL else 0]
    # Unlike the mean, the median is not pulled inwards by corners that the classifier rounded.
    return normal, float(np.median(points @ normal))


def _rotate_points(points: np.ndarray, angle: float) -> np.ndarray:
    cosine, sine = math.cos(angle), math.sin(angle)
    return points @ np.array([[cosine, sine], [-sine, cosine]])


def _split_ring(ring: Ring, angle: float) -> tuple[np.ndarray, float, np.ndarray]:
    """Return the rotated points from the upper right corner on, and the result of `_find_walls`."""
    rotated = _rotate_points(ring.points, -angle)
    order = (np.arange(len(rotated)) + rotated.sum(axis=1).argmax()) % len(rotated)
    points = rotated[order]
    penalties = WALL_PENALTY / ring.spacing, OBLIQUE_WALL_PENALTY / ring.spacing
    return points, *_find_walls(points, ring.is_truncated[order], *penalties)


@kernel
def _find_walls(
    points: np.ndarray, is_truncated: np.ndarray, penalty: float, oblique_penalty: float
) -> tuple[float, np.ndarray]:
    """Return the lowest cost, and the start, stop and type of each wall.

    The first wall is not vertical, the last is not horizontal, and parallel walls never meet.
    """
    count = len(points)
    # `costs[stop, k, t]` covers `points[:stop]` with k walls, of which the last has the type t.
    # The largest k includes any higher number of walls.
    costs = np.full((count + 1, _MIN_WALL_COUNT + 1, 3), np.inf)
    costs[0, 0, _VERTICAL] = 0
    starts = np.zeros(costs.shape, np.int32)
    # `start_costs[start, k, t]` is the lowest cost before a k-th wall of the type t at `start`,
    # and `previous_states` has the wall count and the last type that give it.
    start_costs = np.full(costs.shape, np.inf)
    previous_states = np.zeros((count, _MIN_WALL_COUNT + 1, 3, 2), np.int32)
    for start in range(count):
        for walls in range(_MIN_WALL_COUNT + 1):
            next_walls = min(walls + 1, _MIN_WALL_COUNT)
            for last_type in range(3):
                cost = costs[start, walls, last_type]
                for wall_type in range(3):
                    is_allowed = wall_type != last_type or wall_type == _OBLIQUE
                    if is_allowed and cost < start_costs[start, next_walls, wall_type]:
                        start_costs[start, next_walls, wall_type] = cost
                        previous_states[start, next_walls, wall_type, 0] = walls
                        previous_states[start, next_walls, wall_type, 1] = last_type
        sum_x = sum_y = sum_xx = sum_yy = sum_xy = 0.0
        is_run_truncated = True
        for stop in range(start + 1, count + 1):
            x, y = points[stop - 1, 0] - points[start, 0], points[stop - 1, 1] - points[start, 1]
            sum_x += x
            sum_y += y
            sum_xx += x * x
            sum_yy += y * y
            sum_xy += x * y
            xx = sum_xx - sum_x * sum_x / (stop - start)
            yy = sum_yy - sum_y * sum_y / (stop - start)
            xy = sum_xy - sum_x * sum_y / (stop - start)
            # The residual of total least squares is the smaller eigenvalue of the scatter matrix.
            oblique_residual = (xx + yy) / 2 - math.sqrt((xx - yy) ** 2 / 4 + xy**2)
            if oblique_residual > 2 * oblique_penalty + (stop - start):
                break  # The run has turned a corner, so dividing it is cheaper.
            is_run_truncated &= is_truncated[stop - 1]
            oblique_cost = oblique_residual + (penalty if is_run_truncated else oblique_penalty)
            wall_costs = yy + penalty, xx + penalty, oblique_cost
            for wall_type in range(3):
                wall_cost = wall_costs[wall_type]
                for walls in range(1, _MIN_WALL_COUNT + 1):
                    cost = start_costs[start, walls, wall_type] + wall_cost
                    if cost < costs[stop, walls, wall_type]:
                        costs[stop, walls, wall_type] = cost
                        starts[stop, walls, wall_type] = start

    stop, walls = count, _MIN_WALL_COUNT
    is_vertical = costs[stop, walls, _VERTICAL] <= costs[stop, walls, _OBLIQUE]
    wall_type = _VERTICAL if is_vertical else _OBLIQUE
    total_cost = costs[stop, walls, wall_type]
    result = np.empty((count, 3), np.int64)
    first = count
    while stop:
        first -= 1
        start = starts[stop, walls, wall_type]
        state = previous_states[start, walls, wall_type]
        result[first, 0], result[first, 1], result[first, 2] = start, stop, wall_type
        stop, walls, wall_type = start, state[0], state[1]
    return total_cost, result[first:]
