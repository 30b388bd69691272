"""The kernels that trace the patches in one tile of a map, and simplify them into valid polygons.

A *patch* is a 4-connected set of pixels of one class. Its boundary runs along pixel *edges* with
the patch on the left: anticlockwise around a shell, and clockwise around a hole. An edge's
*direction* is 0 to 3 for east, north, west and south. A *chain* is a closed boundary, or the part
of one that lies within the tile.

`classes` is the tile with a halo of one pixel, so pixel (y, x) is `classes[y + 1, x + 1]`. All
other arrays cover the tile alone. `corner_types` has one entry for each pixel corner.

A *ring* is a closed boundary that does not touch itself: a polygon's shell or one of its holes. An
*arc* is a boundary between two fixed vertices, and a *chord* is the straight segment that may
replace a part of an arc.

Simplification is Douglas-Peucker, and preserves topology. It removes vertices from the corner types
that both adjacent patches are traced from, so they keep a common boundary. A chord is accepted only
if no other vertex lies between it and the part that it replaces. No boundary can then cross the
chord, because it would have to end in that region.
"""

from itertools import pairwise

import numpy as np
from affine import Affine

from mrhmm_geo._numba.jit import inline, kernel
from mrhmm_geo.legend import NO_CLASS

NO_VERTEX, BEND, FIXED, PINCH = range(4)
"""The corner types. A boundary turns at a bend, which simplification may remove. Three boundaries
meet at a fixed vertex, and four at a pinch, where two pixels of one class touch diagonally."""

TAG_MASK = 3
"""The bits of a packed position that hold its corner type or direction."""

PATCH, VERTEX_COUNT, FIRST_EDGE, NEXT_EDGE = range(4)
"""The columns of an int64 array of chains. `NEXT_EDGE` is the edge after the chain's last one, so
it equals `FIRST_EDGE` if the chain is closed. Edges are packed by `_pack_position`."""

_NO_PATCH = np.iinfo(np.int32).max
_WEST = 2

# By direction: the step along an edge, and the corner of its pixel at which the edge starts.
_ROW_STEPS = 0, -1, 0, 1
_COLUMN_STEPS = 1, 0, -1, 0
_START_ROWS = 1, 1, 0, 0
_START_COLUMNS = 0, 1, 1, 0


@kernel
def compute_patches(classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's patch index, and each patch's class, by two-pass union-find labelling."""
    height, width = classes.shape[0] - 2, classes.shape[1] - 2
    labels = np.empty((height, width), np.int32)
    parents = np.empty(height * width, np.int32)
    label_classes = np.empty(height * width, np.uint8)
    label_count = 0
    for y in range(height):
        above = classes[y, 1:]
        row = classes[y + 1, 1:]
        label = _NO_PATCH
        for x in range(width):
            if row[x] == NO_CLASS:
                label = _NO_PATCH
            elif x == 0 or row[x] != row[x - 1]:
                if y and above[x] == row[x]:
                    label = labels[y - 1, x]
                else:
                    label = label_count
                    parents[label] = label
                    label_classes[label] = row[x]
                    label_count += 1
            elif y and above[x] == row[x] and above[x - 1] != row[x]:
                left_root = _find_root(parents, label)
                upper_root = _find_root(parents, labels[y - 1, x])
                parents[max(left_root, upper_root)] = min(left_root, upper_root)
            labels[y, x] = label

    # Replace each parent by a patch index. A parent precedes its children, so it is already done.
    patch_count = 0
    for label in range(label_count):
        if parents[label] == label:
            parents[label] = patch_count
            label_classes[patch_count] = label_classes[label]
            patch_count += 1
        else:
            parents[label] = parents[parents[label]]
    flat_labels = labels.ravel()
    for index in range(flat_labels.size):
        if flat_labels[index] != _NO_PATCH:
            flat_labels[index] = parents[flat_labels[index]]
    return labels, label_classes[:patch_count].copy()


@inline
def _find_root(parents: np.ndarray, label: int) -> int:
    """Return the root of `label` in a union-find forest, with path halving."""
    while parents[label] != label:
        parents[label] = parents[parents[label]]
        label = parents[label]
    return label


def classify_corners(classes: np.ndarray, fix_tile_border: bool) -> np.ndarray:
    """Return the uint8 type of each pixel corner, with shape (height + 1, width + 1).

    Both patches along a boundary take their vertices from this array, so they share it exactly.
    `fix_tile_border` adds a fixed vertex wherever a boundary meets the border of the tile.
    """
    corner_types = _compute_corner_types(classes)
    if fix_tile_border:
        for types, pixels in (corner_types, classes), (corner_types.T, classes.T):
            for border in 0, -1:
                has_boundary = pixels[border, 1:] != pixels[border, :-1]
                has_boundary |= types[border] != NO_VERTEX
                types[border] = np.maximum(types[border], FIXED * has_boundary)
    return corner_types


@kernel
def _compute_corner_types(classes: np.ndarray) -> np.ndarray:
    corner_types = np.empty((classes.shape[0] - 1, classes.shape[1] - 1), np.uint8)
    for y in range(corner_types.shape[0]):
        above, below = classes[y], classes[y + 1]
        row = corner_types[y]
        for x in range(row.size):
            top_left, top_right = above[x], above[x + 1]
            bottom_left, bottom_right = below[x], below[x + 1]
            # Whether a boundary leaves the corner in each direction.
            up = top_left != top_right
            down = bottom_left != bottom_right
            left = top_left != bottom_left
            right = top_right != bottom_right
            is_vertex = (up | down) & (left | right)
            is_junction = is_vertex & ((up & down) | (left & right))
            has_diagonal = (top_left == bottom_right) | (top_right == bottom_left)
            is_pinch = up & down & left & right & has_diagonal
            row[x] = np.uint8(is_vertex) + np.uint8(is_junction) + np.uint8(is_pinch)
    return corner_types


@kernel
def trace_chains(
    classes: np.ndarray, patches: np.ndarray, corner_types: np.ndarray, top: int, left: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated vertices of all chains in the tile, and the chains.

    A vertex is a packed row, column and corner type. `top` and `left` are added to all positions.
    """
    height, width = patches.shape
    vertices = np.empty(4 * np.count_nonzero(corner_types), np.int64)
    chains = np.empty((vertices.size // 3 + 4 * (height + width), 4), np.int64)
    visited = np.zeros((height, width), np.uint8)  # One bit for each direction.
    vertex_count = 0
    chain_count = 0
    # Open chains start in the outermost pixels. All edges that they do not visit form closed ones.
    for is_closed in False, True:
        for y in range(height):
            step = 1 if is_closed or y == 0 or y == height - 1 else max(width - 1, 1)
            for x in range(0, width, step):
                if classes[y + 1, x + 1] == NO_CLASS:
                    continue
                # Every closed chain has a westward edge, which runs along the top of a pixel.
                if is_closed and classes[y, x + 1] == classes[y + 1, x + 1]:
                    continue
                for direction in range(_WEST if is_closed else 0, _WEST + 1 if is_closed else 4):
                    if visited[y, x] >> direction & 1:
                        continue
                    if not is_closed and not _is_entry_edge(classes, y, x, direction):
                        continue
                    chain_length, next_edge = _trace_chain(
                        classes,
                        corner_types,
                        visited,
                        y,
                        x,
                        direction,
                        top,
                        left,
                        vertices,
                        vertex_count,
                    )
                    row = top + y + _START_ROWS[direction]
                    column = left + x + _START_COLUMNS[direction]
                    chains[chain_count, PATCH] = patches[y, x]
                    chains[chain_count, VERTEX_COUNT] = chain_length
                    chains[chain_count, FIRST_EDGE] = _pack_position(row, column, direction)
                    chains[chain_count, NEXT_EDGE] = next_edge
                    vertex_count += chain_length
                    chain_count += 1
    return vertices[:vertex_count], chains[:chain_count]


@inline
def _pack_position(row: int, column: int, tag: int) -> int:
    """Pack a corner and a 2-bit corner type or direction into an int64 that sorts row-major."""
    return row << 33 | column << 2 | tag


@inline
def unpack_position(packed: int) -> tuple[int, int]:
    """Return the row and the column of a packed vertex or edge."""
    return packed >> 33, packed >> 2 & 0x7FFFFFFF


@inline
def _is_entry_edge(classes: np.ndarray, y: int, x: int, direction: int) -> bool:
    """Return whether this edge of pixel (y, x) is a boundary that continues from another tile."""
    patch_class = classes[y + 1, x + 1]
    right_dy, right_dx = _ROW_STEPS[direction - 1], _COLUMN_STEPS[direction - 1]
    if classes[y + 1 + right_dy, x + 1 + right_dx] == patch_class:
        return False
    # Find the pixel of the previous edge: this one, the one behind it, or the one right of that.
    y, x = y - _ROW_STEPS[direction], x - _COLUMN_STEPS[direction]
    if classes[y + 1, x + 1] != patch_class:
        return False
    if classes[y + 1 + right_dy, x + 1 + right_dx] == patch_class:
        y, x = y + right_dy, x + right_dx
    return not (0 <= y < classes.shape[0] - 2 and 0 <= x < classes.shape[1] - 2)


@inline
def _trace_chain(
    classes: np.ndarray,
    corner_types: np.ndarray,
    visited: np.ndarray,
    y: int,
    x: int,
    direction: int,
    top: int,
    left: int,
    vertices: np.ndarray,
    start: int,
) -> tuple[int, int]:
    """Follow a boundary from an edge of pixel (y, x) until it closes or leaves the tile.

    Write its vertices to `vertices[start:]`. Return their number, and the packed next edge.
    """
    patch_class = classes[y + 1, x + 1]
    height, width = visited.shape
    stop = start
    while True:
        row, column = y + _START_ROWS[direction], x + _START_COLUMNS[direction]
        if not (0 <= y < height and 0 <= x < width) or visited[y, x] >> direction & 1:
            return stop - start, _pack_position(top + row, left + column, direction)
        visited[y, x] |= 1 << direction
        if corner_types[row, column] != NO_VERTEX:
            vertices[stop] = _pack_position(top + row, left + column, corner_types[row, column])
            stop += 1
        if classes[y + 1 + _ROW_STEPS[direction], x + 1 + _COLUMN_STEPS[direction]] != patch_class:
            direction = (direction + 1) & 3  # Turn left.
        else:
            y, x = y + _ROW_STEPS[direction], x + _COLUMN_STEPS[direction]
            right = (direction - 1) & 3
            if classes[y + 1 + _ROW_STEPS[right], x + 1 + _COLUMN_STEPS[right]] == patch_class:
                y, x = y + _ROW_STEPS[right], x + _COLUMN_STEPS[right]
                direction = right


_RING_PATCH, _IS_HOLE, _START, _STOP = range(4)
"""The columns of an int64 array of rings. `_START` and `_STOP` index an array of vertices."""

_WKB_LITTLE_ENDIAN = 1
_WKB_POLYGON = 3
_WKB_POLYGON_HEADER_BYTES = 9
_WKB_RING_HEADER_BYTES = 4
_WKB_POINT_BYTES = 16


def build_wkb_polygons(vertices: np.ndarray, chains: np.ndarray, transform: Affine) -> np.ndarray:
    """Return a well-known binary (WKB) polygon for each patch in `chains`, by patch index.

    `chains` must hold the complete boundary of each patch. `transform` maps pixels to the CRS.
    """
    order = np.argsort(chains[:, FIRST_EDGE])
    successors = order[np.searchsorted(chains[order, FIRST_EDGE], chains[:, NEXT_EDGE])]
    ring_vertices, rings = _assemble_rings(vertices, chains, successors)
    rings = rings[np.lexsort((rings[:, _IS_HOLE], rings[:, _RING_PATCH]))]
    data, offsets = _encode_wkb(ring_vertices, rings, tuple(map(float, transform[:6])))
    view = memoryview(data)
    wkb = np.empty(len(offsets) - 1, object)
    wkb[:] = [bytes(view[start:stop]) for start, stop in pairwise(offsets.tolist())]
    return wkb


@kernel
def _assemble_rings(
    vertices: np.ndarray, chains: np.ndarray, successors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Link each chain to its successor, and return the vertices in ring order and the rings.

    A valid ring may not touch itself, so a loop between two visits of a pinch becomes a ring.
    """
    stops = np.cumsum(chains[:, VERTEX_COUNT])
    is_visited = np.zeros(len(chains), np.bool_)
    output = np.empty_like(vertices)
    output_size = 0
    rings = np.empty((len(vertices) // 3, 4), np.int64)
    ring_count = 0
    path = np.empty_like(vertices)
    pinch_indices = {-1: -1}  # The index of each pinch in `path`. The entry gives numba the types.
    for chain in range(len(chains)):
        patch = chains[chain, PATCH]
        length = 0
        while not is_visited[chain]:
            for vertex in vertices[stops[chain] - chains[chain, VERTEX_COUNT] : stops[chain]]:
                if vertex & TAG_MASK == PINCH:
                    previous = pinch_indices.setdefault(vertex, length)
                    if previous < length and path[previous] == vertex:
                        loop = path[previous:length]
                        output_size = _add_ring(loop, patch, output, output_size, rings[ring_count])
                        ring_count += 1
                        length = previous
                    else:
                        pinch_indices[vertex] = length
                path[length] = vertex
                length += 1
            is_visited[chain] = True
            chain = successors[chain]
        if length:
            output_size = _add_ring(path[:length], patch, output, output_size, rings[ring_count])
            ring_count += 1
    return output, rings[:ring_count]


@kernel
def _add_ring(
    vertices: np.ndarray, patch: int, output: np.ndarray, start: int, ring: np.ndarray
) -> int:
    """Copy `vertices` to `output[start:]`, fill in the row `ring`, and return where the copy stops.

    The copy begins with the first vertex in row-major order, wherever tracing entered the ring.
    """
    first = vertices.argmin()
    signed_area = 0  # Twice the area, by the shoelace formula.
    for index in range(len(vertices)):
        output[start + index] = vertices[index + first - len(vertices)]
        y0, x0 = unpack_position(vertices[index - 1])
        y1, x1 = unpack_position(vertices[index])
        signed_area += (x1 - x0) * (y1 + y0)
    ring[_RING_PATCH] = patch
    ring[_IS_HOLE] = signed_area < 0
    ring[_START] = start
    ring[_STOP] = start + len(vertices)
    return start + len(vertices)


@kernel
def _encode_wkb(
    vertices: np.ndarray, rings: np.ndarray, transform: tuple[float, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated polygons and their offsets. Each shell must precede its holes."""
    a, b, c, d, e, f = transform
    shells = np.append(np.flatnonzero(rings[:, _IS_HOLE] == 0), len(rings))
    polygon_count = len(shells) - 1
    point_count = len(vertices) + len(rings)  # Each ring repeats its first vertex.
    size = (
        _WKB_POLYGON_HEADER_BYTES * polygon_count
        + _WKB_RING_HEADER_BYTES * len(rings)
        + _WKB_POINT_BYTES * point_count
    )
    data = np.empty(size, np.uint8)
    offsets = np.full(polygon_count + 1, size)
    offset = 0
    for polygon in range(polygon_count):
        offsets[polygon] = offset
        data[offset] = _WKB_LITTLE_ENDIAN
        header = data[offset + 1 : offset + _WKB_POLYGON_HEADER_BYTES].view(np.uint32)
        header[0] = _WKB_POLYGON
        header[1] = shells[polygon + 1] - shells[polygon]
        offset += _WKB_POLYGON_HEADER_BYTES
        for ring in range(shells[polygon], shells[polygon + 1]):
            start = rings[ring, _START]
            length = rings[ring, _STOP] - start
            data[offset : offset + _WKB_RING_HEADER_BYTES].view(np.uint32)[0] = length + 1
            offset += _WKB_RING_HEADER_BYTES
            xy = data[offset : offset + _WKB_POINT_BYTES * (length + 1)].view(np.float64)
            offset += _WKB_POINT_BYTES * (length + 1)
            for index in range(length + 1):
                y, x = unpack_position(vertices[start + (index if index < length else 0)])
                xy[2 * index] = a * x + b * y + c
                xy[2 * index + 1] = d * x + e * y + f
    return data, offsets


@kernel
def simplify_boundaries(
    corner_types: np.ndarray, vertices: np.ndarray, chains: np.ndarray, tolerance: float
) -> None:
    """Remove bends from `corner_types`, in place, moving no boundary by over `tolerance` pixels.

    `vertices` and `chains` must have been traced with the tile's origin at (0, 0).
    """
    stops = np.cumsum(chains[:, VERTEX_COUNT])
    width = corner_types.shape[1]
    segments = {(0, 0)}  # The entry gives numba the type.
    # The first pass collects the existing segments, which no chord may duplicate.
    for is_collecting in True, False:
        for chain in range(len(chains)):
            polyline = _build_polyline(
                corner_types,
                vertices[stops[chain] - chains[chain, VERTEX_COUNT] : stops[chain]],
                chains[chain, FIRST_EDGE],
                chains[chain, NEXT_EDGE],
            )
            start = 0
            for end in range(1, len(polyline)):
                row, column = polyline[end, 0], polyline[end, 1]
                if is_collecting:
                    segments.add(_get_segment_key(polyline, end - 1, end, width))
                elif end == len(polyline) - 1 or corner_types[row, column] != BEND:
                    _simplify_arc(corner_types, polyline[start : end + 1], segments, tolerance)
                    start = end


@kernel
def _build_polyline(
    corner_types: np.ndarray, vertices: np.ndarray, first_edge: int, next_edge: int
) -> np.ndarray:
    """Return the (row, column) of a chain's remaining vertices, followed by its end point.

    A closed chain starts at a fixed vertex or a pinch if it has one.
    """
    is_closed = first_edge == next_edge
    start = int(np.argmax(vertices & TAG_MASK)) if is_closed else 0
    polyline = np.empty((len(vertices) + 1, 2), np.int64)
    count = 0
    for index in range(len(vertices)):
        row, column = unpack_position(vertices[(start + index) % len(vertices)])
        if corner_types[row, column] != NO_VERTEX:
            polyline[count, 0], polyline[count, 1] = row, column
            count += 1
    if is_closed:
        polyline[count, 0], polyline[count, 1] = polyline[0, 0], polyline[0, 1]
    else:
        polyline[count, 0], polyline[count, 1] = unpack_position(next_edge)
    return polyline[: count + 1]


@kernel
def _simplify_arc(
    corner_types: np.ndarray, arc: np.ndarray, segments: set, tolerance: float
) -> None:
    """Apply Douglas-Peucker to `arc`, and add the accepted chords to `segments`.

    The retained vertices become fixed, so the adjacent patch does not simplify the arc again.
    """
    height, width = corner_types.shape
    stack = [(0, len(arc) - 1)]
    while stack:
        first, last = stack.pop()
        y0, x0 = arc[first]
        y1, x1 = arc[last]
        corner_types[y0, x0] = max(corner_types[y0, x0], FIXED)
        corner_types[y1, x1] = max(corner_types[y1, x1], FIXED)
        if last - first < 2:
            continue
        farthest, distance = _find_farthest_vertex(arc, first, last)
        chord = _get_segment_key(arc, first, last, width)
        is_degenerate = chord[0] == chord[1] or chord in segments
        # The adjacent tile could put the same chord on the common border.
        is_on_border = (y0 == y1 and y0 in (0, height - 1)) or (x0 == x1 and x0 in (0, width - 1))
        if distance <= tolerance and not is_degenerate and not is_on_border:
            _set_corner_types(corner_types, arc[first + 1 : last], NO_VERTEX)
            if _is_chord_unobstructed(corner_types, arc[first : last + 1]):
                segments.add(chord)
                continue
            _set_corner_types(corner_types, arc[first + 1 : last], BEND)
        stack.append((farthest, last))
        stack.append((first, farthest))


@inline
def _get_segment_key(polyline: np.ndarray, first: int, last: int, width: int) -> tuple[int, int]:
    """Return the sorted flat corner indices of two vertices, so that direction does not matter."""
    first_corner = polyline[first, 0] * width + polyline[first, 1]
    last_corner = polyline[last, 0] * width + polyline[last, 1]
    return min(first_corner, last_corner), max(first_corner, last_corner)


@inline
def _set_corner_types(corner_types: np.ndarray, points: np.ndarray, corner_type: int) -> None:
    for index in range(len(points)):
        corner_types[points[index, 0], points[index, 1]] = corner_type


@inline
def _find_farthest_vertex(arc: np.ndarray, first: int, last: int) -> tuple[int, float]:
    """Return the index and distance of the vertex farthest from the chord `first` to `last`."""
    dy, dx = arc[last, 0] - arc[first, 0], arc[last, 1] - arc[first, 1]
    farthest = first + 1
    max_squared_distance = 0.0
    for index in range(first + 1, last):
        y, x = arc[index, 0] - arc[first, 0], arc[index, 1] - arc[first, 1]
        projection = min(max((y * dy + x * dx) / max(dy**2 + dx**2, 1), 0), 1)
        squared_distance = (y - projection * dy) ** 2 + (x - projection * dx) ** 2
        if squared_distance > max_squared_distance:
            farthest = index
            max_squared_distance = squared_distance
    return farthest, max_squared_distance**0.5


@kernel
def _is_chord_unobstructed(corner_types: np.ndarray, polyline: np.ndarray) -> bool:
    """Return whether no other vertex lies on the chord of `polyline`, or between the two."""
    y0, x0 = polyline[0]
    y1, x1 = polyline[-1]
    min_x, max_x = polyline[:, 1].min(), polyline[:, 1].max()
    for y in range(polyline[:, 0].min(), polyline[:, 0].max() + 1):
        for x in range(min_x, max_x + 1):
            if corner_types[y, x] != NO_VERTEX:
                is_collinear = (y - y0) * (x1 - x0) == (x - x0) * (y1 - y0)
                # For a collinear vertex, this is negative between the ends and zero at either.
                dot_product = (y - y0) * (y - y1) + (x - x0) * (x - x1)
                if is_collinear and dot_product < 0:
                    return False
                is_endpoint = is_collinear and dot_product == 0
                if not is_endpoint and _contains_point(polyline, y, x):
                    return False
    return True


@inline
def _contains_point(ring: np.ndarray, y: int, x: int) -> bool:
    """Return whether the implicitly closed `ring` contains (y, x), by the even-odd rule."""
    is_inside = False
    for index in range(len(ring)):
        y0, x0 = ring[index - 1, 0], ring[index - 1, 1]
        y1, x1 = ring[index, 0], ring[index, 1]
        if (y0 > y) != (y1 > y):
            is_inside ^= ((x - x0) * (y1 - y0) < (y - y0) * (x1 - x0)) == (y1 > y0)
    return is_inside
