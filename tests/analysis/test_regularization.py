"""Squaring the outlines of buildings."""

from unittest import mock

import numpy as np
import pytest
import shapely
from affine import Affine
from class_maps import generate_patches, read_features, write_class_map
from rasterio.features import rasterize
from rasters import make_transform, write_raster
from shapely import affinity

import mrhmm_geo as mg
from mrhmm_geo.analysis import polygons, regularization

pytestmark = pytest.mark.slow

SHAPE = 90, 100
RECTANGLE = shapely.box(25, 30, 75, 60)
TRANSFORM = make_transform()


def polygonize_indices(directory, indices, tile_side=2048, profile=None, **options):
    path = write_class_map(directory / "map.tif", indices, **profile or {})
    with mock.patch.object(polygons, "_TILE_SIDE", tile_side):
        mg.polygons(path, directory / "out.gpkg", overwrite=True, regularize=[2], **options)
    return read_features(directory / "out.gpkg")[:2]


def compute_outline(directory, building):
    """Return the outline of a building that is given in pixel coordinates, in those coordinates."""
    indices = rasterize([building], SHAPE, dtype=np.uint8)
    (outline,), _ = polygonize_indices(directory, indices, classes=[2])
    return regularization.transform_geometries(outline, ~TRANSFORM)


def compute_corner_angles(polygon):
    edges = [
        np.diff(shapely.get_coordinates(ring) @ [1, 1j]) for ring in shapely.get_rings(polygon)
    ]
    return np.concatenate([abs(np.angle(ring / np.roll(ring, 1), deg=True)) for ring in edges])


@pytest.mark.parametrize("angle", [0, 17, 45])
@pytest.mark.parametrize(
    ("building", "corner_count"),
    [
        (RECTANGLE, 4),
        (RECTANGLE - shapely.box(55, 45, 75, 60), 6),
        (RECTANGLE - shapely.box(40, 40, 60, 50), 8),
    ],
)
def test_regularize_recovers_a_rectilinear_building(tmp_path, building, corner_count, angle):
    building = affinity.rotate(building, angle)
    outline = compute_outline(tmp_path, building)
    assert compute_corner_angles(outline) == pytest.approx([90] * corner_count, abs=1e-4)
    assert shapely.hausdorff_distance(outline, building) < 1


def test_regularize_keeps_a_long_oblique_wall(tmp_path):
    building = shapely.Polygon([(10, 20), (90, 20), (50, 70), (10, 70)])
    outline = compute_outline(tmp_path, building)
    assert len(compute_corner_angles(outline)) == 4
    assert shapely.hausdorff_distance(outline, building) < 1.5


def test_regularize_clips_a_building_at_the_edge_of_the_map(tmp_path):
    building = affinity.translate(affinity.rotate(RECTANGLE, 30), -45)
    outline = compute_outline(tmp_path, building)
    assert outline.bounds[0] == pytest.approx(0, abs=1e-6)
    assert shapely.hausdorff_distance(outline, building & shapely.box(0, 0, 100, 90)) < 1


def test_regularize_fills_a_small_hole(tmp_path):
    outline = compute_outline(tmp_path, RECTANGLE - shapely.box(40, 40, 43, 43))
    assert shapely.hausdorff_distance(outline, RECTANGLE) < 0.2


def test_regularize_leaves_a_round_building_as_traced(tmp_path):
    building = shapely.Point(50, 45).buffer(12)
    outline = compute_outline(tmp_path, building)
    assert outline.area == rasterize([building], SHAPE).sum()
    assert shapely.hausdorff_distance(outline, building) < 1


def test_regularize_leaves_a_patch_above_the_size_limit_as_traced(tmp_path, monkeypatch):
    monkeypatch.setattr(regularization, "MAX_BUILDING_SIDE", 40)
    outline = compute_outline(tmp_path, affinity.rotate(RECTANGLE, 17))
    assert len(compute_corner_angles(outline)) > 50


def test_regularize_makes_true_right_angles_in_degrees(tmp_path):
    transform = Affine(1e-5, 0, 10, 0, -1e-5, 60)  # A pixel is half as wide as it is high.
    building = affinity.scale(affinity.rotate(shapely.box(35, 35, 65, 50), 30), 2, 1)
    indices = rasterize([building], SHAPE, dtype=np.uint8)
    profile = {"transform": transform, "crs": "EPSG:4326"}
    (outline,), fields = polygonize_indices(tmp_path, indices, profile=profile, classes=[2])
    assert compute_corner_angles(affinity.scale(outline, 1, 2)) == pytest.approx([90] * 4, abs=0.3)
    assert fields["square_metres"] == pytest.approx(building.area * 0.558 * 1.114, rel=0.02)


@pytest.mark.parametrize(("sigma", "simplify"), [(1, 0), (3, 0), (3, 2)])
def test_regularize_leaves_no_gaps_or_overlaps(tmp_path, sigma, simplify):
    indices = np.pad(generate_patches((40, 50), 0, sigma, has_nodata=False), 8)
    geometries, fields = polygonize_indices(tmp_path, indices, 23, simplify=simplify)
    assert shapely.is_valid(geometries).all()
    assert set(shapely.get_type_id(geometries)) == {shapely.GeometryType.POLYGON}
    assert shapely.area(geometries).sum() == pytest.approx(indices.size)
    assert shapely.union_all(geometries).area == pytest.approx(indices.size)
    if not simplify:
        assert fields["square_metres"] == pytest.approx(shapely.area(geometries))


def test_regularize_does_not_depend_on_tiling(tmp_path, monkeypatch, local_client):
    monkeypatch.setattr(regularization, "_INITIAL_HALO", 2)
    indices = generate_patches((60, 130), 1, 3)
    values = np.random.default_rng(0).integers(0, 101, indices.shape, np.uint8)
    confidence = write_raster(tmp_path / "confidence.tif", values)
    results = []
    for tile_side in 29, 2048:
        geometries, fields = polygonize_indices(tmp_path, indices, tile_side, confidence=confidence)
        wkb = shapely.to_wkb(shapely.normalize(geometries))
        results.append(
            sorted(zip(wkb, fields["code"], fields["confidence"].astype(str), strict=True))
        )
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regularize": "barn"}, "Pass `regularize` with some of"),
        ({"regularize": "water", "classes": "2"}, "which `classes` omits"),
    ],
)
def test_regularize_rejects_a_class_that_is_not_written(tmp_path, options, message):
    path = write_class_map(tmp_path / "map.tif", generate_patches((9, 9)))
    with pytest.raises(mg.InputError, match=message):
        mg.polygons(path, **options)
