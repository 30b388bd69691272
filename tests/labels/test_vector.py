"""Rasterizing vector labels: geometry types, nesting, conflicts and memory use."""

import logging
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import shapely
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st
from labelled import BOXES, GRID, open_features, read_codes
from rasters import NORTH, UTM, WEST, make_box, make_transform, write_features

from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.labels.source import find_line_classes
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.window import Window


@pytest.fixture(scope="module")
def random_labels(tmp_path_factory):
    corners = np.random.default_rng(0).integers(800, 1300, (18, 3, 2)) / 2
    shapes = [*shapely.polygons(corners[:9]), *shapely.linestrings(corners[9:])]
    path = write_features(tmp_path_factory.mktemp("s") / "a.gpkg", shapes, kind=[1, 2, 3] * 6)
    labels = open_labels(path, Georeference((600, 600), GRID.transform, GRID.crs))
    return labels, labels.read_part_indices(Window(0, 0, 800, 800))


@pytest.mark.parametrize("suffix", ["gpkg", "shp", "geojson", "fgb"])
@pytest.mark.parametrize("crs", [UTM, "EPSG:4326"])
def test_read_gives_equal_pixels_for_every_format_and_crs(tmp_path, suffix, crs):
    with_hole = shapely.union(
        make_box(0, 0, 10, 10) - make_box(2, 2, 8, 8), make_box(30, 40, 60, 70)
    )
    features = [with_hole, make_box(20, 20, 22, 23)]
    path = write_features(tmp_path / f"a.{suffix}", features, crs=crs, z=True, kind=[4, 9])
    expected = np.full(GRID.shape, -1)
    expected[:10, :10] = expected[30:, 40:] = 4
    expected[2:8, 2:8], expected[20:22, 20:23] = -1, 9
    labels = open_labels(path, GRID)
    assert labels.is_vector
    assert np.array_equal(read_codes(labels), expected)
    assert sorted(labels.footprints) == [(0, 0, 10, 10), (20, 20, 22, 23), (30, 40, 40, 50)]


def test_read_rasterizes_lines_points_and_subpixel_polygons(tmp_path):
    line = shapely.LineString([(0.5, 5.5), (9.5, 5.5)])
    point = shapely.Point(20, 30)
    labels = open_features(tmp_path, [line, point, make_box(7.1, 8.1, 7.3, 8.3)], kind=[1, 2, 3])
    actual = read_codes(labels)
    assert (actual[5, :10] == 1).all()
    assert (actual[30, 20], actual[7, 8]) == (2, 3)
    assert (actual > 0).sum() == 12
    assert labels.footprints == [(5, 0, 6, 10), (30, 20, 31, 21), (7, 8, 8, 9)]


@pytest.mark.slow
@given(st.integers(380, 620), st.integers(380, 620), st.integers(1, 150))
def test_read_does_not_depend_on_the_window(random_labels, top, left, side):
    labels, regions = random_labels
    window = Window(top, left, top + side, left + side)
    cropped = pickle.loads(pickle.dumps(labels.crop(window)))
    expected = regions[window.slices]
    assert np.array_equal(cropped.read_part_indices(window), expected)
    assert np.array_equal(cropped.read(window), np.append(labels.part_classes, NO_CLASS)[expected])


def test_footprints_omit_a_feature_that_only_touches_the_grid(tmp_path):
    labels = open_features(tmp_path, [make_box(-3, 0, 0, 3), make_box(0, 0, 3, 3)], kind=[1, 2])
    assert labels.footprints == [(0, 0, 3, 3)]
    assert labels.legend.codes == (1, 2)


def test_footprints_on_imagery_without_a_geotransform(tmp_path):
    gcps = tuple((row, x, WEST + x, NORTH - row, 0) for row, x in [(0, 0), (40, 0), (0, 50)])
    path = write_features(tmp_path / "a.gpkg", BOXES[1:2], kind=[1])
    gcp_grid = Georeference(GRID.shape, Affine.identity(), GRID.crs, gcps)
    assert open_labels(path, gcp_grid).footprints == [(10, 10, 14, 14)]
    negative_y_path = write_features(
        tmp_path / "b.gpkg", [make_box(NORTH + 2, 5 - WEST, NORTH + 4, 9 - WEST)], kind=[1]
    )
    plain_grid = Georeference(GRID.shape, Affine.identity())
    assert open_labels(negative_y_path, plain_grid).footprints == [(2, 5, 4, 9)]


def test_from_layers_logs_the_ids_of_invalid_features(tmp_path, caplog):
    bow_tie = shapely.Polygon([(20, 20), (30, 30), (30, 20), (20, 30)])
    features = [
        make_box(30, 0, 34, 4),
        shapely.Polygon(),
        None,
        bow_tie,
        make_box(0, 0, 4, 4),
        make_box(2, 2, 6, 6),
    ]
    with caplog.at_level(logging.WARNING):
        actual = read_codes(open_features(tmp_path, features, kind=[None, "a", "a", "a", "b", "c"]))
    assert (actual[30:34, :4] == -1).all()
    assert actual[25, 21] == actual[25, 28] == 1
    assert (actual[2:4, 2:4] == -1).all()
    assert (actual == 2).sum() == (actual == 3).sum() == 12
    for ids in "skipped (ids 1)", "skipped (ids 2, 3)", "repaired (ids 4)", "unlabelled (ids 5, 6)":
        assert ids in caplog.text


def test_compute_fingerprint_depends_on_features_and_not_on_the_grid(tmp_path):
    def open_variant(shapes=BOXES, kind=(1, 2, 1), grid=GRID):
        return open_labels(write_features(tmp_path / "a.gpkg", shapes, kind=kind), grid)

    first = open_variant()
    moved = open_variant(grid=replace(GRID, transform=make_transform(-7, -9)))
    assert moved.compute_fingerprint() == first.compute_fingerprint()
    assert not np.array_equal(read_codes(moved), read_codes(first))
    edits = (
        first,
        open_variant(kind=[1, 2, 2]),
        open_variant([*BOXES[:2], make_box(20, 20, 24, 25)]),
    )
    assert len({labels.compute_fingerprint() for labels in edits}) == 3


@pytest.mark.parametrize("step", [1, -1])
def test_read_keeps_nested_features_in_any_order(tmp_path, caplog, step):
    line = shapely.LineString([(0.5, 25.5), (49.5, 25.5)])
    geometries = [make_box(0, 0, 30, 30), make_box(5, 5, 20, 20), make_box(8, 8, 10, 10), line]
    geometries.append(shapely.Point(12.5, 12.5))
    labels = open_features(tmp_path, geometries[::step], kind=[2, 1, 2, 3, 4][::step])
    expected = np.full(GRID.shape, -1)
    expected[:30, :30] = 2
    expected[5:20, 5:20] = 1
    expected[8:10, 8:10] = 2
    expected[25] = 3
    expected[12, 12] = 4
    assert np.array_equal(read_codes(labels), expected)
    assert "overlap" not in caplog.text


def test_read_tolerates_a_small_overhang_of_a_nested_feature(tmp_path):
    labels = open_features(tmp_path, [make_box(0, 0, 30, 30), make_box(5, 11, 10, 31)], kind=[1, 2])
    window = Window(6, 28, 7, 31)
    assert read_codes(labels.crop(window), window).tolist() == [[2, 2, 2]]


@pytest.mark.parametrize(
    "other", [make_box(0, 0, 30, 30), make_box(0, 0, 30, 29), make_box(20, 25, 30, 35)], ids=str
)
def test_read_leaves_duplicates_and_partial_overlaps_unlabelled(tmp_path, caplog, other):
    labels = open_features(tmp_path, [make_box(0, 0, 30, 30), other], kind=[1, 2])
    assert (read_codes(labels)[20:30, 25:29] == -1).all()
    assert "2 feature(s) overlap" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [1, 2])
def test_read_uses_bounded_memory_for_coincident_points(tmp_path, class_count):
    points = shapely.points([(5.5, 5.5)] * 6000 + [(9.5, 9.5)])
    path = write_features(tmp_path / "a.fgb", points, kind=np.arange(6001) % class_count)
    tracemalloc.start()
    try:
        image = read_codes(open_labels(path, GRID))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert image[5, 5] == (0 if class_count == 1 else -1)
    assert image[9, 9] == 0
    assert peak_bytes < 100e6  # the indices of all pairs take 576 MB


def test_find_line_classes_returns_only_classes_with_lines(tmp_path):
    geometries = [
        make_box(0, 0, 30, 30),
        shapely.LineString([(1, 1), (9, 9)]),
        shapely.Point(5, 20),
    ]
    assert find_line_classes(open_features(tmp_path, geometries, kind=[1, 2, 3])) == (1,)
