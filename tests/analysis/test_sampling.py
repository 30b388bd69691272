"""Drawing a stratified sample, and evaluating a map against it once it is labelled."""

import base64

import numpy as np
import pyogrio.raw
import pyproj
import pytest
import shapely
from affine import Affine
from class_maps import (
    LEGEND,
    generate_patches,
    read_features,
    read_point_positions,
    write_class_map,
    write_sample_labels,
)
from rasters import make_box, write_features
from scipy import stats

import mrhmm_geo as mg
from mrhmm_geo.legend import NO_CLASS

NAMES = np.array([*LEGEND.names, *[None] * 253], object)
TRUTH = np.where(
    generate_patches((120, 160), seed=1, sigma=12, has_nodata=False) > 0,
    2,
    generate_patches((120, 160), seed=2, sigma=3, has_nodata=False),
)
MAPPED = np.roll(TRUTH, 4, axis=1).astype(np.uint8)
MAPPED[:10] = NO_CLASS


@pytest.fixture
def map_path(tmp_path):
    return write_class_map(tmp_path / "map.tif", MAPPED)


@pytest.mark.slow
def test_sample_does_not_depend_on_input_type_or_executor(tmp_path, map_path, local_client):
    array = mg.open_mosaic(map_path, chunks=(50, 33))[0]
    from_file = mg.sample(map_path, tmp_path / "a.gpkg", per_class=40, workers=1).output
    from_array = mg.sample(array, tmp_path / "b.gpkg", per_class=40).output
    points, fields, _ = read_features(from_file)
    array_points, array_fields, _ = read_features(from_array)
    assert (points == array_points).all()
    assert (fields["design"] == array_fields["design"]).all()


def test_sample_draws_distinct_points_that_do_not_reveal_their_class(tmp_path, map_path):
    sample = mg.sample(map_path, tmp_path / "sample.gpkg", per_class=40).output
    points, fields, _ = read_features(sample)
    classes = MAPPED[read_point_positions(sample)]
    assert np.bincount(classes).tolist() == [40] * 3
    assert len(set(points)) == 120
    assert set(fields["reference"]) == {None}
    assert len({design[-12:] for design in fields["design"]}) == 120
    assert stats.kruskal(*(np.flatnonzero(classes == index) for index in range(3))).pvalue > 0.01


def test_sample_depends_on_the_seed(tmp_path, map_path):
    first = mg.sample(map_path, tmp_path / "a.gpkg", per_class=40).output
    second = mg.sample(map_path, tmp_path / "b.gpkg", per_class=40, seed=1).output
    assert len(set(read_features(first)[0]) & set(read_features(second)[0])) < 12


@pytest.mark.slow
def test_sample_is_uniform_and_includes_all_of_a_small_class(tmp_path):
    indices = np.zeros((200, 200), np.uint8)
    indices[0, :3] = 1
    path = write_class_map(tmp_path / "map.tif", indices)
    result = mg.sample(path, tmp_path / "sample.gpkg", per_class=4000)
    rows, columns = read_point_positions(result.output)
    assert result.points == 4003
    for bins in rows // 20 * 10 + columns // 20, rows % 8 * 8 + columns % 8:
        assert stats.chisquare(np.bincount(bins)).pvalue > 0.01


@pytest.mark.parametrize("name", [None, "saved.shp", "saved.geojson"])
def test_evaluate_recognizes_a_sample_in_any_format(tmp_path, map_path, name):
    sample = mg.sample(map_path, tmp_path / "sample.gpkg").output
    rows, columns = read_point_positions(sample)
    points = shapely.points(columns + 0.5, rows + 0.5)
    without_design = write_features(
        tmp_path / "without_design.gpkg", points, name=NAMES[TRUTH[rows, columns]]
    )
    result = mg.evaluate(
        map_path, write_sample_labels(sample, NAMES[TRUTH], name and tmp_path / name)
    )
    assert str(result) == str(mg.evaluate(map_path, without_design, stratified=True))
    true_areas = np.bincount(TRUTH[10:].ravel())
    assert (abs(result.square_metres - true_areas) < 1.5 * result.square_metres_interval).all()


@pytest.mark.slow
def test_evaluate_keeps_the_weights_for_another_smaller_map(tmp_path, map_path):
    labels = write_sample_labels(
        mg.sample(map_path, tmp_path / "s.gpkg", per_class=20_000).output, NAMES[TRUTH]
    )
    other = np.roll(TRUTH, 9, axis=0)[:, :100]
    result = mg.evaluate(write_class_map(tmp_path / "other.tif", other), labels)
    assert result.accuracy == pytest.approx(np.mean((other == TRUTH[:, :100])[10:]))
    assert result.square_metres == pytest.approx(np.bincount(TRUTH[10:, :100].ravel()))
    assert "off the map" in result.note


def test_evaluate_omits_and_counts_unlabelled_points(tmp_path, map_path):
    sample = mg.sample(map_path, tmp_path / "sample.gpkg").output
    names = np.where(np.arange(300) < 200, NAMES[TRUTH[read_point_positions(sample)]], None)
    truncated = mg.evaluate(
        map_path, write_sample_labels(sample, NAMES[TRUTH], tmp_path / "a.gpkg", slice(200))
    )
    result = mg.evaluate(map_path, write_sample_labels(sample, NAMES[TRUTH], reference=names))
    assert result.shares == pytest.approx(truncated.shares)
    assert "100 point(s)" in result.note


@pytest.mark.slow
def test_evaluate_rejects_invalid_samples(tmp_path, map_path):
    sample = mg.sample(map_path, tmp_path / "sample.gpkg", per_class=10).output
    assert mg.sample(map_path, sample, per_class=10).up_to_date
    is_water = MAPPED[read_point_positions(sample)] == 0
    names = np.where(is_water, None, NAMES[TRUTH[read_point_positions(sample)]])
    complete = write_sample_labels(sample, NAMES[TRUTH], tmp_path / "complete.gpkg")
    square = write_features(tmp_path / "square.gpkg", [make_box(20, 20, 30, 30)], name=["water"])
    point = write_features(tmp_path / "point.gpkg", [shapely.Point(30.5, 30.5)], name=["water"])
    foreign = mg.sample(write_class_map(tmp_path / "b.tif", TRUTH), tmp_path / "b.gpkg").output
    for labels, message in (
        (sample, "No point .* has a class yet"),
        (
            write_sample_labels(sample, TRUTH, tmp_path / "a.gpkg", reference=names),
            "Label more, such as",
        ),
        (
            write_sample_labels(sample, NAMES[TRUTH], tmp_path / "c.gpkg", ~is_water),
            "lost all points",
        ),
        ([complete, square], "Evaluate it alone"),
        ([complete, write_sample_labels(foreign, NAMES[TRUTH])], "different maps"),
        (square, "needs points"),
        (point, "Fewer than two"),
    ):
        with pytest.raises(mg.InputError, match=message):
            mg.evaluate(map_path, labels, stratified=True)


def test_sample_replaces_a_labelled_file_only_with_overwrite(tmp_path, map_path):
    sample = write_sample_labels(mg.sample(map_path, tmp_path / "sample.gpkg").output, NAMES[TRUTH])
    assert mg.sample(map_path, sample).up_to_date
    for options in {"force": True}, {"seed": 1, "overwrite": "own"}:
        with pytest.raises(mg.InputError, match="has been labelled"):
            mg.sample(map_path, sample, **options)
    mg.sample(map_path, sample, seed=1, overwrite=True)
    assert set(read_features(sample)[1]["reference"]) == {None}


GEOGRAPHIC_GRID = {"crs": 4326, "transform": Affine(0.25, 0, 0, 0, -0.25, 70)}
MERCATOR_GRID = {"crs": 3857, "transform": Affine(50_000, 0, 0, 0, -50_000, 11_100_000)}
NORTH_IS_WATER = np.repeat([0, 1], 70 * 20).reshape(140, 20).astype(np.uint8)


def remove_pixel_area(design):
    """Return a point's field `design` as release 0.2.0 wrote it, without its last 8 bytes."""
    prefix, encoded = design.split("-")
    return f"{prefix}-{base64.b64encode(base64.b64decode(encoded, b'._')[:-8], b'._').decode()}"


def measure_geodesic_areas(grid, shape):
    """Return each pixel's area according to GeographicLib."""
    to_degrees = pyproj.Transformer.from_crs(grid["crs"], 4326, always_xy=True)
    row_areas = []
    for row in range(shape[0]):
        corners = grid["transform"] @ (np.array([0, 1, 1, 0]), row + np.array([1, 1, 0, 0]))
        geodesic = pyproj.Geod(ellps="WGS84")
        row_areas.append(geodesic.polygon_area_perimeter(*to_degrees.transform(*corners))[0])
    return np.broadcast_to(np.array(row_areas)[:, None], shape)


@pytest.mark.slow
@pytest.mark.parametrize("grid", [GEOGRAPHIC_GRID, MERCATOR_GRID], ids=["degrees", "mercator"])
@pytest.mark.parametrize(
    "variants",
    [
        "unchanged",
        "reprojected other_map",
        "user_points",
        "release_0_2",
        "release_0_2 reprojected",
        "release_0_2 other_map",
    ],
)
def test_evaluate_weights_points_by_pixel_area(tmp_path, grid, variants):
    path = write_class_map(tmp_path / "map.tif", np.zeros_like(NORTH_IS_WATER), **grid)
    sample = mg.sample(path, tmp_path / "sample.gpkg", per_class=NORTH_IS_WATER.size).output
    points, fields, _ = read_features(sample)
    _, rows = ~grid["transform"] @ shapely.get_coordinates(points).T
    columns = {"reference": NAMES[NORTH_IS_WATER[rows.astype(int), 0]], "design": fields["design"]}
    crs = f"EPSG:{grid['crs']}"
    if "release_0_2" in variants:
        columns["design"] = np.array(list(map(remove_pixel_area, fields["design"])), object)
    if "reprojected" in variants:
        transformer = pyproj.Transformer.from_crs(crs, crs := "EPSG:3035", always_xy=True)
        points = shapely.transform(points, transformer.transform, interleaved=False)
    if "other_map" in variants:
        equal_area = {"crs": 6933, "transform": Affine(1e4, 0, 0, 0, -1e4, 7.2e6)}
        path = write_class_map(tmp_path / "other.tif", np.zeros((400, 100), np.uint8), **equal_area)
    if "user_points" in variants:
        del columns["design"]
    labels = tmp_path / "labels.gpkg"
    values, wkb = list(columns.values()), shapely.to_wkb(points)
    pyogrio.raw.write(labels, wkb, values, list(columns), geometry_type="Point", crs=crs)

    result = mg.evaluate(path, labels, stratified=True)
    areas = measure_geodesic_areas(grid, NORTH_IS_WATER.shape)
    expected = np.bincount(NORTH_IS_WATER.ravel(), areas.ravel())
    assert result.square_metres[:2] == pytest.approx(expected, rel=1e-4)
    assert result.accuracy == pytest.approx(expected[0] / expected.sum(), rel=1e-4)
