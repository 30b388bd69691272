"""Stratified random samples of a map: drawing the points, and reading them back once labelled.

Each mapped class is one *stratum*. A sample file is a layer of points with three fields: "point"
numbers them, "reference" is for the user's label, and "design" holds the point's `PointDesign`.
Because every point carries its design, it keeps its weight in any file format and for any map of
the same area. The design is obfuscated so that it does not reveal the mapped class to the labeller.

shapely and the vector readers are imported inside functions, so that evaluating against raster
labels does not load them.
"""

from __future__ import annotations

import base64
import hashlib
import struct
import zlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from affine import Affine

from mrhmm_geo._numba.jit import kernel
from mrhmm_geo.analysis.areas import PixelAreas, measure_pixel_areas, normalize_pixel_areas
from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.analysis.estimates import MIN_POINTS_PER_STRATUM, Strata
from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.geo.alignment import get_unit_length
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.labels.opening import find_labels
from mrhmm_geo.legend import make_name_key, normalize_name
from mrhmm_geo.maps.vector_result import VectorResult
from mrhmm_geo.options import Paths
from mrhmm_geo.window import Window

if TYPE_CHECKING:
    from mrhmm_geo.geo.vector_layer import Layer
    from mrhmm_geo.maps.vector_writer import Features

SAMPLE_KIND = "sample"
"""The "kind" in the record of a sample file."""

_NUMBER_FIELD = "point"
_REFERENCE_FIELD = "reference"
_DESIGN_FIELD = "design"

_DESIGN_PREFIX = "mrhmm1-"
"""The start of every encoded design. Its digit is the format version."""

_SALT_BYTES = 5
_BASE64_ALTCHARS = b"._"
_DESIGN_STRUCT = struct.Struct("<IBBQdd")
_DESIGN_STRUCT_WITHOUT_PIXEL_AREA = struct.Struct("<IBBQd")
"""The layout that release 0.2.0 wrote."""

_MAX_PIXEL_CENTRE_OFFSET = 0.05
"""The median distance, in pixels, within which points count as drawn from a grid's pixel centres. A
larger value tolerates more reprojection error, but may mistake another grid for the sampled one."""

_MAX_SUGGESTED_POINTS = 10

_HASH, _ROW, _COLUMN = range(3)
"""The columns of a uint64 array of candidate pixels."""


@dataclass
class SampleFile(VectorResult):
    """The file of points that `sample` wrote.

    Attributes
    ----------
    output : str or None
        The path or URL of the file, or None if only `to_geopandas` gives the features.
    up_to_date : bool
        Whether the file was already up to date, so that nothing was written.
    points : int
        The number of points.
    classes : list of str
        The names of the map's classes, with which the points are to be labelled.

    Examples
    --------
    ::

        result = mg.sample("map.tif", "points.gpkg")
        print(result.points, result.classes)
    """

    points: int
    classes: list[str]

    def describe_content(self) -> str:
        return (
            f"{self.points:,} points. Without looking at the map, give each "
            f"its true class in the field {_REFERENCE_FIELD!r}: {', '.join(self.classes)}.\n"
            "Then pass the file to `evaluate` as its labels."
        )


class PointDesign(NamedTuple):
    """The values from which a point's sampling weight is computed."""

    map_checksum: int
    """A CRC-32 of the sampled map's class totals, which is equal for all points of a sample."""
    stratum_index: int
    stratum_count: int
    stratum_pixels: int
    stratum_square_metres: float
    pixel_area: float | None = None
    """The area of the point's pixel in square metres. NaN if unknown, and None if not stored."""

    def encode(self, salt: int) -> str:
        """Return the text of the "design" field. A unique `salt` makes equal designs differ."""
        payload = _DESIGN_STRUCT.pack(
            self.map_checksum,
            self.stratum_index,
            self.stratum_count,
            self.stratum_pixels,
            self.stratum_square_metres,
            self.pixel_area,
        )
        salt_bytes = (salt % 256**_SALT_BYTES).to_bytes(_SALT_BYTES)
        data = salt_bytes + _apply_xor_mask(payload, salt_bytes)
        return _DESIGN_PREFIX + base64.b64encode(data, _BASE64_ALTCHARS).decode()

    @classmethod
    def decode(cls, text: str) -> PointDesign:
        """Parse a "design" field. Raise ValueError or struct.error if it is malformed."""
        data = base64.b64decode(text.removeprefix(_DESIGN_PREFIX), _BASE64_ALTCHARS)
        payload = _apply_xor_mask(data[_SALT_BYTES:], data[:_SALT_BYTES])
        if len(payload) == _DESIGN_STRUCT.size:
            return cls(*_DESIGN_STRUCT.unpack(payload))
        return cls(*_DESIGN_STRUCT_WITHOUT_PIXEL_AREA.unpack(payload))


def _apply_xor_mask(data: bytes, salt: bytes) -> bytes:
    """XOR up to 32 bytes with the SHA-256 of `salt`. Applying it twice restores `data`."""
    return bytes(a ^ b for a, b in zip(data, hashlib.sha256(salt).digest(), strict=False))


def draw_sample(class_map: ClassMap, executor: Executor, per_class: int, seed: int) -> Features:
    """Draw up to `per_class` pixels of each class, and return their centres in random order.

    This is bottom-k sampling: each pixel's position is hashed with `seed`, and the `per_class`
    smallest hashes of each class are kept. The result therefore does not depend on the tiling.
    """
    import shapely

    from mrhmm_geo.maps.vector_writer import Features

    grid = class_map.grid
    pixel_areas = PixelAreas.from_grid(grid)
    class_count = len(class_map.legend)
    hash_key = np.random.default_rng(seed % 2**64).integers(2**64, dtype=np.uint64)
    totals = np.zeros((2, class_count), np.int64)
    selected = [np.empty((0, 3), np.uint64)] * class_count
    for tile_totals, candidates in class_map.map_tiles(
        executor, _sample_tile, "Sampling", pixel_areas, class_count, per_class, hash_key
    ):
        totals += tile_totals
        selected = [
            _select_smallest_hashes(np.concatenate(pair), per_class)
            for pair in zip(selected, candidates, strict=True)
        ]
    if not totals[0].any():
        raise InputError(f"{class_map.name} has only nodata, so there is nothing to sample.")

    designs = _encode_designs(selected, totals, grid, pixel_areas)
    # The selected hashes are smaller in a larger class, so their order would reveal the class.
    order = np.random.default_rng(hash_key).permutation(len(designs))
    pixels = np.concatenate(selected)[order]
    centres: Any = pixels[:, _COLUMN] + 0.5, pixels[:, _ROW] + 0.5
    fields = {
        _NUMBER_FIELD: np.arange(1, len(order) + 1, dtype=np.int32),
        _REFERENCE_FIELD: np.full(len(order), None),
        _DESIGN_FIELD: np.array(designs, object)[order],
    }
    return Features(shapely.to_wkb(shapely.points(*grid.transform @ centres)), fields)


def _encode_designs(
    selected: list[np.ndarray], totals: np.ndarray, grid: Georeference, pixel_areas: PixelAreas
) -> list[str]:
    """Return the encoded design of each pixel in `selected`, class by class."""
    map_checksum = zlib.crc32(totals.tobytes())
    class_indices = np.flatnonzero(totals[0]).tolist()
    designs = []
    for stratum_index, class_index in enumerate(class_indices):
        pixel_count, units = totals[:, class_index]
        square_metres = units * pixel_areas.square_metres_per_unit
        stratum = map_checksum, stratum_index, len(class_indices), pixel_count, square_metres
        pixels = selected[class_index]
        areas = measure_pixel_areas(grid, pixels[:, _ROW] + 0.5, pixels[:, _COLUMN] + 0.5)
        for area, salt in zip(areas.tolist(), pixels[:, _HASH].tolist(), strict=True):
            designs.append(PointDesign(*stratum, area).encode(salt))
    return designs


def _sample_tile(
    classes: np.ndarray,
    tile: Window,
    pixel_areas: PixelAreas,
    class_count: int,
    per_class: int,
    hash_key: int,
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the class totals of `tile`, and its `per_class` best candidates for each class."""
    totals = pixel_areas.compute_totals(classes, tile, class_count)
    keep_count = min(per_class, max(totals[0].max(), 1))
    candidates = np.empty((class_count, 2 * keep_count, 3), np.uint64)
    counts = np.zeros(class_count, np.int64)
    _collect_candidates(classes, tile.top, tile.left, np.uint64(hash_key), candidates, counts)
    return totals, [
        _select_smallest_hashes(pixels[:count], keep_count)
        for pixels, count in zip(candidates, counts, strict=True)
    ]


@kernel
def _select_smallest_hashes(candidates: np.ndarray, count: int) -> np.ndarray:
    return candidates[np.argsort(candidates[:, _HASH])[:count]]


@kernel
def _collect_candidates(
    classes: np.ndarray,
    top: int,
    left: int,
    hash_key: np.uint64,
    candidates: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Fill `candidates[i, :counts[i]]` with the pixels of class i that have small hashes.

    When a class's buffer is full, the half with the larger hashes is dropped.
    """
    keep_count = candidates.shape[1] // 2
    max_hashes = np.full(len(counts), ~np.uint64(0))
    for y in range(classes.shape[0]):
        for x in range(classes.shape[1]):
            # SplitMix64 is a bijection, so no two pixels have the same hash.
            position = np.uint64((top + y) << 32 | (left + x))
            hashed = hash_key + position * np.uint64(0x9E3779B97F4A7C15)
            hashed = (hashed ^ hashed >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
            hashed = (hashed ^ hashed >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
            hashed ^= hashed >> np.uint64(31)
            index = classes[y, x]
            if index < len(counts) and hashed <= max_hashes[index]:
                count = counts[index]
                candidates[index, count, _HASH] = hashed
                candidates[index, count, _ROW] = top + y
                candidates[index, count, _COLUMN] = left + x
                counts[index] = count + 1
                if counts[index] == 2 * keep_count:
                    smallest = _select_smallest_hashes(candidates[index], keep_count)
                    candidates[index, :keep_count] = smallest
                    counts[index] = keep_count
                    max_hashes[index] = smallest[keep_count - 1, _HASH]


@dataclass(frozen=True, eq=False)
class Sample:
    """The points of a sample file, labelled or not, located on the grid of a map."""

    name: str
    """The layer's name for messages."""
    field: str
    """The field that holds the true classes."""
    point_numbers: np.ndarray
    positions: np.ndarray
    """int64 (point, 2): the row and column of each point, or -1 if it has no position."""
    designs: list[PointDesign]
    pixel_areas: np.ndarray
    """The relative area of each point's pixel in the map that it was drawn from."""

    @classmethod
    def from_labels(
        cls, labels: Paths, layer_name: str | None, field: str | None, grid: Georeference
    ) -> Sample | None:
        """Read the sample in `labels`. Return None if they were not written by `sample`."""
        label_sets = find_labels(labels)
        paths = [
            path for label_set in label_sets if label_set.is_vector for path in label_set.paths
        ]
        if not paths:
            return None
        from mrhmm_geo.geo.vector_reader import VectorFile

        layers = []
        for path in paths:
            file = VectorFile.open(path)
            file_layers = [file.read(entry) for entry in file.find_entries(layer_name)]
            layers += [layer for layer in file_layers if _get_design_texts(layer).any()]
        if not layers:
            return None
        if len(layers) < len(paths) or not all(label_set.is_vector for label_set in label_sets):
            raise InputError(
                f"{layers[0].name} is a random sample, and additional labels would bias its "
                "estimates. Evaluate it alone."
            )
        if field is None and not any(_has_values(layer, _REFERENCE_FIELD) for layer in layers):
            raise InputError(
                f"No point of {layers[0].name} has a class yet. "
                f"Fill in its field {_REFERENCE_FIELD!r}."
            )
        return cls._from_layers(layers, field or _REFERENCE_FIELD, grid)

    @classmethod
    def _from_layers(cls, layers: list[Layer], field: str, grid: Georeference) -> Sample:
        import shapely

        from mrhmm_geo.geo.reprojection import project_layer

        points: dict[str, tuple] = {}  # Keyed by design text, so a copied point counts once.
        for layer in layers:
            texts = _get_design_texts(layer)
            has_design = texts != ""
            layer.log_features(~has_design, "were not drawn at random and are skipped")
            bounds = shapely.bounds(project_layer(layer, grid, has_design))
            positions = np.nan_to_num(np.floor(bounds[:, [1, 0]]), nan=-1).astype(np.int64)
            numbers = _get_field(layer, _NUMBER_FIELD, layer.ids)
            areas = _infer_pixel_areas(layer, grid, has_design)
            points.update(zip(texts, zip(numbers, positions, areas, strict=True), strict=True))
        points.pop("", None)
        numbers, positions, areas = map(np.array, zip(*points.values(), strict=True))
        designs = _decode_designs(list(points), layers[0].name)
        if designs[0].pixel_area is not None:
            areas = np.array([design.pixel_area for design in designs], float)
        return cls(layers[0].name, field, numbers, positions, designs, normalize_pixel_areas(areas))

    def build_strata(
        self, is_labelled: np.ndarray, is_off_map: np.ndarray
    ) -> tuple[Strata, np.ndarray, str | None]:
        """Return the strata of the usable points, the mask of those points, and a caveat or None.

        `is_labelled` marks the points that have both a label and a class in the evaluated map, and
        `is_off_map` those that have no class in it.
        """
        stratum_indices = np.array([design.stratum_index for design in self.designs])
        design_by_stratum = {design.stratum_index: design for design in self.designs}
        stratum_designs = [design_by_stratum[index] for index in sorted(design_by_stratum)]
        is_used = is_labelled.copy()
        for design in stratum_designs:
            is_in_stratum = stratum_indices == design.stratum_index
            is_on_map = is_in_stratum & ~is_off_map
            # Points off the map need no label, so they are used at the labelling rate of the rest.
            labelling_rate = is_labelled[is_on_map].mean() if is_on_map.any() else 1
            off_map_indices = np.flatnonzero(is_in_stratum & is_off_map)
            is_used[off_map_indices[: round(labelling_rate * len(off_map_indices))]] = True
            if is_used[is_in_stratum].sum() < min(design.stratum_pixels, MIN_POINTS_PER_STRATUM):
                suggested = self.point_numbers[is_on_map & ~is_labelled][:_MAX_SUGGESTED_POINTS]
                raise InputError(
                    f"{self.name} has fewer than two labelled points in one of its strata, so "
                    "nothing can be estimated for that stratum. "
                    f"Label more, such as {', '.join(map(str, suggested))}."
                )

        notes = []
        if unlabelled_count := np.count_nonzero(~is_labelled & ~is_off_map):
            notes.append(
                f"{unlabelled_count:,} point(s) have no label, and are assumed to be missing at "
                "random."
            )
        if is_off_map.any():
            notes.append(
                f"{is_off_map.sum():,} point(s) lie off the map; the estimates cover only the "
                "mapped area."
            )
        sizes = np.array([design.stratum_square_metres for design in stratum_designs])
        is_square_metres = not np.isnan(sizes).any()
        if not is_square_metres:
            sizes = np.array([design.stratum_pixels for design in stratum_designs], float)
        strata = Strata(
            stratum_indices[is_used], sizes, is_square_metres, self.pixel_areas[is_used]
        )
        return strata, is_used, " ".join(notes) or None


def is_labelled_sample(path: str) -> bool:
    """Return whether `path` is a sample file in which at least one point has been labelled."""
    from mrhmm_geo.geo.vector_reader import read_layer
    from mrhmm_geo.maps.vector_writer import read_record

    if (read_record(path) or {}).get("kind") != SAMPLE_KIND:
        return False
    try:
        layer = read_layer(path)[0]
    except InputError:  # The file is damaged, and `read_unmodified_record` rejects it too.
        return False
    label_fields = layer.fields.keys() - {_NUMBER_FIELD, _DESIGN_FIELD}
    return any(_has_values(layer, field) for field in label_fields)


def _decode_designs(texts: list[str], layer_name: str) -> list[PointDesign]:
    """Decode the designs of all points, and check that they form one complete sample."""
    try:
        designs = [PointDesign.decode(text) for text in texts]
    except (ValueError, struct.error):
        designs = []
    if len({design.map_checksum for design in designs}) != 1:
        raise InputError(
            f"The points of {layer_name} were drawn from different maps, or their field "
            f"{_DESIGN_FIELD!r} was edited. Evaluate one sample at a time, with that field as it "
            "was written."
        )
    if len({design.stratum_index for design in designs}) < designs[0].stratum_count:
        raise InputError(
            f"{layer_name} has lost all points of a mapped class, so that stratum is not "
            "represented. Use the complete file that `sample` wrote."
        )
    return designs


def _infer_pixel_areas(layer: Layer, grid: Georeference, selected: np.ndarray) -> np.ndarray:
    """Return values proportional to the sampled map's pixel area at each `selected` point.

    This serves samples that store no `pixel_area`. That map has the CRS of `grid` if the points
    lie on its pixel centres, and otherwise the CRS of `layer`, in which `sample` wrote them.
    """
    import shapely

    from mrhmm_geo.geo.reprojection import project_points

    centroids = shapely.centroid(np.where(selected, layer.geometries, np.array(None)))
    xy, indices = shapely.get_coordinates(centroids, return_index=True)
    pixels = project_points(xy, layer, grid)
    if layer.crs and np.median(abs(pixels % 1 - 0.5).max(axis=1)) > _MAX_PIXEL_CENTRE_OFFSET:
        pixel_size = 10 / get_unit_length(layer.crs)  # Any size gives the same ratios.
        grid = Georeference((1, 1), Affine.scale(pixel_size, -pixel_size), layer.crs)
        pixels = xy / (pixel_size, -pixel_size)
    areas = np.full(len(selected), np.nan)
    areas[indices] = measure_pixel_areas(grid, pixels[:, 1], pixels[:, 0])
    return areas


def _has_values(layer: Layer, field: str) -> bool:
    """Return whether `field` exists and has a value other than null, NaN or whitespace."""
    values = _get_field(layer, field, np.empty(0)).tolist()
    return any(
        value is not None and value == value and normalize_name(str(value)) for value in values
    )


def _get_field(layer: Layer, field: str, default: np.ndarray) -> np.ndarray:
    """Return the column `field`, ignoring case, or `default` if `layer` has none."""
    matches = (
        column
        for name, column in layer.fields.items()
        if make_name_key(name) == make_name_key(field)
    )
    return next(matches, default)


def _get_design_texts(layer: Layer) -> np.ndarray:
    """Return each feature's encoded design, or "" if it has none."""
    values = _get_field(layer, _DESIGN_FIELD, np.zeros(len(layer.ids))).tolist()
    texts = [value if str(value).startswith(_DESIGN_PREFIX) else "" for value in values]
    return np.array(texts, object)
