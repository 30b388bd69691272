"""Rasterized vectors, against a point-in-polygon test of each pixel centre in the layer's CRS."""

import numpy as np
import pyproj
import pytest
import shapely
from affine import Affine
from rasterio.crs import CRS
from shapely.affinity import translate

from mrhmm_geo.geo.area_of_interest import build_layer_shapes
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.geo.reprojection import project_layer, project_points
from mrhmm_geo.geo.vector_layer import Layer

SIDE = 100
MERCATOR_PERIOD = 2 * np.pi * 6378137


def make_grid(epsg, centre_x, centre_y, pixel_size):
    transform = Affine.translation(centre_x, centre_y) @ Affine.scale(pixel_size, -pixel_size)
    transform @= Affine.translation(-SIDE / 2, -SIDE / 2)
    return Georeference((SIDE, SIDE), transform, CRS.from_epsg(epsg).to_wkt())


def make_layer(geometries, epsg):
    crs = CRS.from_epsg(epsg).to_wkt()
    return Layer("layer", "layer", crs, np.arange(len(geometries)), np.array(geometries), {})


def reproject_geometry(geometry, source, target):
    transformer = pyproj.Transformer.from_crs(source, target, always_xy=True)
    return shapely.transform(geometry, transformer.transform, interleaved=False)


def assert_rasterized_as(geometry, epsg, grid, reference=None, reference_epsg=None):
    shapes = build_layer_shapes(make_layer([geometry], epsg), grid)
    actual = shapes.rasterize(grid.window, shapes.classes, 0).astype(bool)
    reference_epsg = reference_epsg or epsg
    rows, columns = np.indices(grid.shape) + 0.5
    transformer = pyproj.Transformer.from_crs(grid.crs, reference_epsg, always_xy=True)
    x, y = transformer.transform(*grid.transform @ (columns, rows))
    period = {4326: 360, 3857: MERCATOR_PERIOD}.get(reference_epsg, 0)
    contained = [shapely.contains_xy(reference or geometry, x + k * period, y) for k in (-1, 0, 1)]
    expected = np.any(contained, axis=0)
    assert expected.sum() > 100
    assert np.count_nonzero(actual != expected) <= 2


ANTIMERIDIAN_GRIDS = {
    "utm_60": make_grid(32760, 819_500, 8_118_000, 300),
    "utm_1": make_grid(32701, 180_500, 8_118_000, 300),
    "degrees_past_180": make_grid(4326, 180.01, -17, 0.003),
    "degrees_before_minus_180": make_grid(4326, -180.01, -17, 0.003),
    "mercator_past_180": make_grid(3857, MERCATOR_PERIOD / 2, -1_920_000, 300),
    "pacific_mercator": make_grid(3832, 3_339_000, -1_908_000, 300),
    "global": Georeference(
        (20, 36_000), Affine(0.01, 0, -180, 0, -0.01, -16.9), CRS.from_epsg(4326).to_wkt()
    ),
}
ISLAND = shapely.Point(180.0137, -17.0041).buffer(0.09) - shapely.Point(179.99, -17).buffer(0.03)
SPLIT_ISLAND = shapely.union(
    ISLAND & shapely.box(0, -90, 180, 90), translate(ISLAND & shapely.box(180, -90, 360, 90), -360)
)
ISLAND_ENCODINGS = {
    "past_180": (ISLAND, 4326),
    "before_minus_180": (translate(ISLAND, -360), 4326),
    "split": (SPLIT_ISLAND, 4326),
    "jumping": (shapely.transform(ISLAND, lambda xy: (xy + 180) % 360 - 180), 4326),
    "split_mercator": (reproject_geometry(SPLIT_ISLAND, 4326, 3857), 3857),
    "jumping_mercator": (reproject_geometry(ISLAND, 4326, 3857), 3857),
    "utm": (reproject_geometry(ISLAND, 4326, 32760), 32760),
}


@pytest.mark.parametrize("grid_name", ANTIMERIDIAN_GRIDS)
@pytest.mark.parametrize("encoding", ISLAND_ENCODINGS)
def test_project_layer_handles_a_polygon_across_the_antimeridian(grid_name, encoding, caplog):
    assert_rasterized_as(*ISLAND_ENCODINGS[encoding], ANTIMERIDIAN_GRIDS[grid_name], ISLAND, 4326)
    assert "invalid" not in caplog.text


UTM_GRID = make_grid(32617, 500_000, 4_427_760, 30)
ANTARCTIC_GRID = make_grid(3031, 100_000, -50_000, 30_000)
LARGE_POLYGONS = {
    "world": (shapely.box(-180, -90, 180, 90), 4326, UTM_GRID),
    "almost_world": (shapely.box(-179, -60, 179, 80), 4326, UTM_GRID),
    "world_from_0": (shapely.box(0, -90, 360, 90), 4326, UTM_GRID),
    "americas": (shapely.box(-170, -56, -30, 72), 4326, UTM_GRID),
    "densified": (shapely.box(-170, -56, -30, 72).segmentize(1), 4326, UTM_GRID),
    "parallel_through_grid": (shapely.box(-120, 40, -60, 49), 4326, UTM_GRID),
    "latitude_band": (shapely.box(-180, 39, 180, 40), 4326, UTM_GRID),
    "mercator_world": (shapely.box(-2e7, -2e7, 2e7, 4_866_000), 3857, UTM_GRID),
    "arctic_square": (shapely.box(-9e6, -9e6, 9e6, 9e6), 3413, UTM_GRID),
    "world_at_180": (shapely.box(-180, -90, 180, 90), 4326, ANTIMERIDIAN_GRIDS["utm_60"]),
    "world_on_pole": (shapely.box(-180, -90, 180, 90), 4326, ANTARCTIC_GRID),
    "polar_cap": (shapely.box(-180, -90, 180, -80), 4326, ANTARCTIC_GRID),
    "polar_sector": (shapely.box(160, -90, 210, -60), 4326, ANTARCTIC_GRID),
    "near_pole": (shapely.box(-180, 80, 180, 89), 4326, make_grid(3413, 160_000, 0, 3000)),
    "pole_in_degrees": (shapely.box(-2e6, -1e6, 1e6, 2e6), 3031, make_grid(4326, 180, -75, 0.3)),
    "pole_in_mercator": (shapely.box(-4e6, -3e6, 3e6, 4e6), 3413, make_grid(3857, 0, 0, 400_750)),
}


@pytest.mark.parametrize("name", LARGE_POLYGONS)
def test_project_layer_clips_a_polygon_far_larger_than_the_grid(name):
    assert_rasterized_as(*LARGE_POLYGONS[name])


def test_project_layer_fills_a_ring_around_a_pole():
    disc = shapely.Point(200_000, 100_000).buffer(900_000, quad_segs=256)
    assert_rasterized_as(reproject_geometry(disc, 3031, 4326), 4326, ANTARCTIC_GRID, disc, 3031)


def test_project_layer_drops_a_polygon_on_the_far_side_of_the_globe():
    layer = make_layer([shapely.box(-82, 39, -80, 41), shapely.box(0, -60, 179, 70)], 4326)
    assert project_layer(layer, UTM_GRID, np.ones(2, bool))[1] is None


def test_project_layer_shifts_points_and_lines_to_longitudes_past_180():
    grid = make_grid(4326, 180, 0, 0.01)
    layer = make_layer(
        [shapely.Point(-179.9, 0), shapely.LineString([(179.9, 0), (-179.8, 0)])], 4326
    )
    bounds = shapely.bounds(project_layer(layer, grid, np.ones(2, bool)))
    assert bounds.tolist() == [[60, 50, 60, 50], [40, 50, 70, 50]]
    assert project_points(np.array([[-179.9, 0]]), layer, grid).tolist() == [[60, 50]]
