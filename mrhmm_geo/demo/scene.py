"""Generate a synthetic aerial image and its ground-truth classes.

The scene has field parcels, a river, roads with villages, and trees. All lengths are in pixels of
about 0.5 m. The result depends on the order of the random draws, so reordering them changes it.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import shapely
from numpy.typing import ArrayLike
from rasterio.features import rasterize
from scipy import ndimage
from shapely import LineString, Polygon, affinity

CLASSES = {1: "building", 2: "field", 3: "forest", 4: "grass", 5: "road", 6: "water"}
BUILDING, FIELD, FOREST, GRASS, ROAD, WATER = CLASSES

_CROP_COLOURS = (196, 176, 118), (150, 122, 92), (176, 160, 116), (124, 134, 74), (166, 164, 92)
_ROOF_COLOURS = (172, 92, 70), (150, 76, 62), (112, 112, 120), (200, 196, 190), (136, 104, 86)
_PARCEL_ANGLE_DEGREES = 14
_SWAP_XY_MATRIX = (0, 1, 1, 0, 0, 0)


def generate_scene(height: int, width: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 RGB pixels (3, height, width) and uint8 codes (height, width) of `CLASSES`."""
    builder = _SceneBuilder(height, width, seed)
    builder.add_parcels()
    builder.add_river()
    builder.add_villages()
    builder.add_trees()
    return builder.render_image(), builder.classes


class _SceneBuilder:
    """Per-pixel colour, class and elevation, which each `add_*` method draws over."""

    def __init__(self, height: int, width: int, seed: int) -> None:
        self.shape = height, width
        self.rng = np.random.default_rng(seed)
        self.colour = np.zeros((height, width, 3), np.float32)
        self.classes = np.zeros(self.shape, np.uint8)
        self.elevation = np.zeros(self.shape, np.float32)
        self.tree_mask = self._sample_noise(260) + 0.2 * self._sample_noise(40) > 0.7

    def add_parcels(self) -> None:
        """Cover the scene with rotated parcels of furrowed crops or grass, some with hedges."""
        extent = sum(self.shape)
        boxes = self._split_box(-extent / 3, -extent / 3, extent, extent)
        parcels = [affinity.rotate(box, _PARCEL_ANGLE_DEGREES, origin=(0, 0)) for box in boxes]
        parcel_ids = self._rasterize_ids(parcels)
        id_count = len(parcels) + 1
        colours = self.rng.choice(_CROP_COLOURS, id_count) + self.rng.normal(0, 5, (id_count, 1))

        angle = np.radians(_PARCEL_ANGLE_DEGREES + self.rng.choice([0, 90], id_count))[parcel_ids]
        rows, columns = np.indices(self.shape)
        furrow_position = columns * np.cos(angle) + rows * np.sin(angle)
        furrows = np.sin(furrow_position * self.rng.uniform(0.7, 1.6, id_count)[parcel_ids])
        brightness = (
            1 + 0.045 * furrows + 0.03 * self._sample_noise(50) + 0.015 * self._sample_noise(7)
        )
        self._fill_class(parcel_ids >= 0, FIELD, colours[parcel_ids], brightness)
        self._fill_grass(self.rng.random(id_count)[parcel_ids] < 0.22)

        boundary_mask = ndimage.morphological_gradient(parcel_ids, 7) > 0
        self.tree_mask |= boundary_mask & (self._sample_noise(130) > 0.8)

    def add_river(self) -> None:
        """Draw a river from west to east, with grass and trees on its banks."""
        centre_line = self._sample_curve(0.62 * self.shape[0], 0.1 * self.shape[0], 95)
        distance = ndimage.distance_transform_edt(self._rasterize_ids([centre_line.buffer(1)]) == 0)
        depth = 25 + 6 * self._sample_noise(170) + self._sample_noise(18) - distance
        self._fill_grass(depth > -22 - 9 * self._sample_noise(70))
        self.tree_mask |= (depth > -16) & (self._sample_noise(80) > 0.5)
        shallowness = np.exp(-np.maximum(depth, 0) / 7)[..., None]
        colour = (44, 76, 88) + shallowness * (44, 30, 2)
        self._fill_class(depth > 0, WATER, colour, 1 + 0.025 * self._sample_noise(40))

    def add_villages(self) -> None:
        """Draw roads with verges, and houses with gardens around the junctions."""
        height, width = self.shape
        roads = [self._sample_curve(y, 22, 210) for y in np.arange(0.2 * height, height, 1000)]
        for x in 0.26 * width, 0.74 * width:
            roads.append(affinity.affine_transform(self._sample_curve(x, 38, 260), _SWAP_XY_MATRIX))
        network = shapely.union_all(roads)
        footprints, shaded_roofs = zip(*self._select_houses(roads, network), strict=True)

        garden_mask = self._rasterize_ids([footprint.buffer(17, 2) for footprint in footprints]) > 0
        self._fill_grass(garden_mask & (self.classes != WATER))
        self.tree_mask = np.where(garden_mask, self._sample_noise(9) > 1.7, self.tree_mask)

        verge_mask = self._rasterize_ids([network.buffer(10)]) > 0
        self._fill_grass(verge_mask & (self.classes != WATER))
        self.tree_mask &= ~verge_mask
        road_markings = self._rasterize_ids([network.buffer(0.5)])
        road_brightness = 1 + 0.03 * self._sample_noise(25) + 0.3 * road_markings
        road_mask = self._rasterize_ids([network.buffer(6.5)]) > 0
        self._fill_class(road_mask, ROAD, (128, 127, 126), road_brightness)

        house_ids = self._rasterize_ids(footprints)
        roof_colour = self.rng.choice(_ROOF_COLOURS, len(footprints) + 1)[house_ids]
        roof_brightness = np.where(self._rasterize_ids(shaded_roofs), 0.8, 1.05)
        self._fill_class(house_ids > 0, BUILDING, roof_colour, roof_brightness)
        self.elevation[house_ids > 0] = 7

    def add_trees(self) -> None:
        """Draw shaded hemispherical crowns on the fields and grass within `tree_mask`."""
        is_plantable = np.isin(self.classes, (FIELD, GRASS))
        trunk_mask = self.tree_mask & is_plantable & (self.rng.random(self.shape) < 0.014)
        distance, nearest_trunk = ndimage.distance_transform_edt(~trunk_mask, return_indices=True)
        radius = self.rng.uniform(5.5, 9, self.shape)[*nearest_trunk]
        crown_height = np.sqrt(np.maximum(radius**2 - distance**2, 0))
        canopy_mask = ndimage.binary_closing(crown_height > 0, iterations=4) | (crown_height > 0)
        hillshade = sum(np.gradient(ndimage.gaussian_filter(crown_height, 0.8)))
        brightness = 0.55 + 0.065 * crown_height + 0.2 * hillshade + 0.07 * self._sample_noise(2)
        colour_offset = self.rng.normal(0, 1, self.shape)[*nearest_trunk, None] * (9, 8, 2)
        forest_mask = canopy_mask & is_plantable
        colour = np.add((62, 88, 52), colour_offset)
        self._fill_class(forest_mask, FOREST, colour, np.clip(brightness, 0.4, 1.5))
        self.elevation[forest_mask] = 8

    def render_image(self) -> np.ndarray:
        """Return uint8 pixels (3, y, x), with shadows to the south-east, blur and sensor noise."""
        shadow_mask = np.zeros(self.shape, bool)
        for shift in range(1, 7):
            height_difference = self.elevation[:-shift, :-shift] - self.elevation[shift:, shift:]
            shadow_mask[shift:, shift:] |= height_difference > shift
        self.colour[shadow_mask] *= (0.52, 0.56, 0.66)
        image = ndimage.gaussian_filter(self.colour, (0.6, 0.6, 0))
        luminance_noise = self.rng.normal(0, 2.5, (*self.shape, 1))
        band_noise = self.rng.normal(0, 1, image.shape)
        image += luminance_noise + band_noise
        return np.ascontiguousarray(image.clip(1, 255).astype(np.uint8).transpose(2, 0, 1))

    def _select_houses(
        self, roads: list[LineString], network: shapely.Geometry
    ) -> list[tuple[Polygon, Polygon]]:
        """Return the candidate houses that are clear of roads, water and each other."""
        height, width = self.shape
        obstacle_mask = (self._rasterize_ids([network.buffer(8)]) > 0) | (self.classes == WATER)
        clearance = ndimage.distance_transform_edt(~obstacle_mask)
        houses: list[tuple[Polygon, Polygon]] = []
        for road in roads:
            for footprint, shaded_roof in self._sample_houses(road, roads):
                x, y = np.array(footprint.centroid.coords[0], int)
                is_clear = 0 <= x < width and 0 <= y < height and clearance[y, x] > 16
                if is_clear and all(footprint.distance(other) > 5 for other, _ in houses):
                    houses.append((footprint, shaded_roof))
        return houses

    def _sample_houses(
        self, road: LineString, roads: list[LineString]
    ) -> Iterator[tuple[Polygon, Polygon]]:
        """Yield the footprint and shaded roof half of houses along `road`, mostly at junctions."""
        other_roads = shapely.union_all([other for other in roads if other is not road])
        for distance in np.arange(0, road.length, 19):
            point = road.interpolate(distance)
            next_point = road.interpolate(distance + 5)
            heading = np.degrees(np.arctan2(next_point.y - point.y, next_point.x - point.x))
            for offset in -78, -30, 30, 78:
                probability = 1.15 - (point.distance(other_roads) + abs(offset)) / 260
                if self.rng.random() >= probability:
                    continue
                half_length = self.rng.uniform(11, 19)
                half_depth = self.rng.uniform(8, 12)
                left, right = point.x - half_length, point.x + half_length
                ridge = point.y + offset
                footprint = shapely.box(left, ridge - half_depth, right, ridge + half_depth)
                shaded_roof = shapely.box(left, ridge, right, ridge + half_depth)
                yield (
                    affinity.rotate(footprint, heading, origin=point),
                    affinity.rotate(shaded_roof, heading, origin=point),
                )

    def _fill_grass(self, mask: np.ndarray) -> None:
        """Set the pixels of `mask` to mottled grass."""
        colour = (108, 134, 76) + self._sample_noise(60)[..., None] * (7, 4, 3)
        self._fill_class(mask, GRASS, colour, 1 + 0.03 * self._sample_noise(4))

    def _fill_class(
        self, mask: np.ndarray, code: int, colour: ArrayLike, brightness: np.ndarray
    ) -> None:
        """Set the pixels of `mask` to class `code`, and to RGB `colour` times `brightness`."""
        colours = np.broadcast_to(colour, self.colour.shape)
        self.colour[mask] = colours[mask] * brightness[mask, None]
        self.classes[mask] = code

    def _sample_noise(self, cell_size: int) -> np.ndarray:
        """Return smooth value noise (y, x) of about unit variance, on a grid of `cell_size`."""
        values = self.rng.normal(size=[length // cell_size + 3 for length in self.shape])
        for axis, length in enumerate(self.shape):
            cell_index, fraction = np.divmod(np.arange(length) / cell_size, 1)
            smoothstep = np.expand_dims(fraction**2 * (3 - 2 * fraction), 1 - axis)
            lower = values.take(cell_index.astype(int), axis)
            upper = values.take(cell_index.astype(int) + 1, axis)
            values = lower + smoothstep * (upper - lower)
        return 1.3 * values

    def _rasterize_ids(self, geometries: Sequence[shapely.Geometry]) -> np.ndarray:
        """Return the 1-based index of the geometry that covers each pixel, or 0 for none."""
        pairs = [(geometry, index) for index, geometry in enumerate(geometries, 1)]
        return rasterize(pairs, self.shape, dtype="int32")

    def _split_box(self, left: float, top: float, right: float, bottom: float) -> list[Polygon]:
        """Split a box recursively across its longer side, into parcels of random size."""
        if max(right - left, bottom - top) < self.rng.uniform(170, 380):
            return [shapely.box(left, top, right, bottom)]
        fraction = self.rng.uniform(0.35, 0.65)
        if right - left > bottom - top:
            x = left + fraction * (right - left)
            return self._split_box(left, top, x, bottom) + self._split_box(x, top, right, bottom)
        y = top + fraction * (bottom - top)
        return self._split_box(left, top, right, y) + self._split_box(left, y, right, bottom)

    def _sample_curve(self, y: float, amplitude: float, x_scale: float) -> LineString:
        """Return a west-to-east line that oscillates about `y`, as a sum of two sinusoids."""
        x = np.arange(-40, max(self.shape) + 40, 6)
        phases = self.rng.uniform(0, 7, 2)
        offsets = 0.5 * np.sin(x / x_scale + phases[0]) + np.sin(x / x_scale / 2.7 + phases[1])
        return LineString(np.column_stack([x, y + amplitude * offsets]))
