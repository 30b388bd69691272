"""Polygonization: tracing, stitching across tiles, simplification and the output file."""

from unittest import mock

import numpy as np
import pytest
import shapely
from affine import Affine
from class_maps import LEGEND, generate_patches, read_features, write_class_map
from hypothesis import example, given
from hypothesis import strategies as st
from rasterio.features import rasterize, shapes
from rasters import UTM, make_transform, write_raster

import mrhmm_geo as mg
from mrhmm_geo.analysis import polygons
from mrhmm_geo.legend import NO_CLASS

MAP_STRATEGIES = {
    "seed": st.integers(0, 999),
    "sigma": st.sampled_from([0, 0.6, 1.5, 4]),
    "tile_side": st.sampled_from([7, 16, 17, 2048]),
}


@pytest.fixture
def map_path(tmp_path):
    return write_class_map(tmp_path / "map.tif", generate_patches((30, 30)))


def polygonize_indices(directory, indices, tile_side, transform=None, **options):
    """Return the geometries and the fields that `polygons` writes for a map of `indices`."""
    path = write_class_map(directory / "map.tif", indices, transform=transform or make_transform())
    with mock.patch.multiple(polygons, _TILE_SIDE=tile_side, _BATCH_BYTES=20_000):
        mg.polygons(path, directory / "out.gpkg", overwrite=True, **options)
    return read_features(directory / "out.gpkg")[:2]


def normalize_geometries(geometries):
    return sorted(shapely.to_wkb(shapely.normalize(shapely.simplify(geometries, 0))))


@pytest.mark.slow
@given(**MAP_STRATEGIES)
@example(seed=0, sigma=0, tile_side=1)
def test_polygons_equal_gdal_and_rasterize_to_the_map(tmp_path_factory, seed, sigma, tile_side):
    indices = generate_patches((29, 35) if tile_side > 1 else (9, 9), seed, sigma)
    geometries, fields = polygonize_indices(tmp_path_factory.mktemp("map"), indices, tile_side)
    assert shapely.is_valid(geometries).all()
    assert shapely.coverage_is_valid(geometries)
    pairs = zip(geometries, fields["code"].tolist(), strict=True)
    rasterized = rasterize(pairs, indices.shape, 255, transform=make_transform())
    np.testing.assert_array_equal(rasterized, LEGEND.code_table[indices])
    np.testing.assert_array_equal(shapely.area(geometries), fields["square_metres"])
    gdal_shapes = shapes(indices, indices != NO_CLASS, transform=make_transform())
    expected = [shapely.geometry.shape(geometry) for geometry, _ in gdal_shapes]
    assert normalize_geometries(geometries) == normalize_geometries(expected)


@pytest.mark.slow
@given(**MAP_STRATEGIES, metres=st.sampled_from([0.8, 2, 50]))
def test_polygons_simplify_preserves_topology(tmp_path_factory, seed, sigma, tile_side, metres):
    has_nodata = seed % 2
    indices = generate_patches((29, 35), seed, sigma, has_nodata)
    directory = tmp_path_factory.mktemp("map")
    exact, exact_fields = polygonize_indices(directory, indices, tile_side)
    simplified, fields = polygonize_indices(directory, indices, tile_side, simplify=metres)
    assert shapely.is_valid(simplified).all()
    assert shapely.coverage_is_valid(simplified)
    np.testing.assert_equal(fields, exact_fields)
    np.testing.assert_array_equal(
        shapely.get_num_interior_rings(simplified), shapely.get_num_interior_rings(exact)
    )
    assert shapely.hausdorff_distance(exact, simplified).max() <= metres + 1e-9
    union = shapely.union_all(simplified)
    assert union.area == pytest.approx(shapely.area(simplified).sum())
    if not has_nodata:  # Simplification must not open a gap.
        assert union.geom_type == "Polygon"
        assert not union.interiors


def test_polygons_simplify_removes_pixel_steps(tmp_path):
    rows, columns = np.indices((90, 90))
    indices = np.uint8(rows > columns)
    geometries, _ = polygonize_indices(
        tmp_path, indices, 2048, make_transform(size=0.5), simplify=0.5
    )
    assert shapely.get_num_coordinates(geometries).max() <= 7


@pytest.mark.slow
def test_polygons_do_not_depend_on_input_type_or_executor(tmp_path, local_client, monkeypatch):
    monkeypatch.setattr(polygons, "_TILE_SIDE", 32)
    path = write_class_map(tmp_path / "map.tif", generate_patches((70, 90)))
    array = mg.open_mosaic(path, chunks=(25, 40))[0].assign_attrs(LEGEND.to_attributes())
    cases = (path, {"workers": 1}), (path, {}), (array, {"workers": 3}), (array, {})
    results = []
    for index, (source, options) in enumerate(cases):
        output = tmp_path / f"{index}.gpkg"
        mg.polygons(source, output, simplify=1, **options)
        geometries, fields, _ = read_features(output)
        results.append((shapely.to_wkb(geometries).tolist(), fields["name"].tolist()))
    assert results == results[:1] * len(cases)
    assert set(results[0][1]) == set(LEGEND.names)


@pytest.mark.parametrize("suffix", [".gpkg", ".fgb", ".parquet", ".shp"])
def test_polygons_have_the_mean_confidence_of_their_pixels(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(polygons, "_TILE_SIDE", 16)
    indices = generate_patches((29, 35))
    values = np.random.default_rng(0).choice(np.uint8([0, 30, 100, 101, 255]), indices.shape)
    values[indices == 0] = 255
    confidence = write_raster(tmp_path / "confidence.tif", values, nodata=255)
    arguments = write_class_map(tmp_path / "map.tif", indices), tmp_path / f"out{suffix}"
    frame = mg.polygons(*arguments, confidence=confidence).to_geopandas()
    expected = []
    for geometry in frame.geometry:
        is_inside = rasterize([geometry], indices.shape, transform=make_transform()) == 1
        known = np.minimum(values[is_inside & (values != 255)], 100)
        expected.append(known.mean() if known.size else np.nan)
    np.testing.assert_allclose(frame["confidence"], expected, atol=0.051)
    assert mg.polygons(*arguments, confidence=confidence).up_to_date
    assert "confidence" not in mg.polygons(*arguments, overwrite="own").to_geopandas()


def test_polygons_writes_selected_classes_of_a_rotated_grid_to_flatgeobuf(tmp_path):
    indices = generate_patches((60, 60))
    transform = make_transform(size=2) @ Affine.rotation(30)
    path = write_class_map(tmp_path / "map.tif", indices, transform=transform)
    result = mg.polygons(path, tmp_path / "out.fgb", classes="FORÊT,5")
    geometries, fields, crs = read_features(tmp_path / "out.fgb")
    assert crs == UTM
    assert len(geometries) == result.polygons
    assert set(fields["code"]) == {2, 5}
    rasterized = rasterize(geometries, indices.shape, transform=transform)
    np.testing.assert_array_equal(rasterized, np.isin(indices, (1, 2)))
    assert fields["square_metres"] == pytest.approx(shapely.area(geometries))
    assert mg.polygons(path, tmp_path / "out.fgb", classes=[2, 5]).up_to_date


@pytest.mark.parametrize("name", ["out.gpkg", "out.fgb"])
def test_polygons_writes_an_empty_layer_for_a_nodata_map(tmp_path, name):
    path = write_class_map(tmp_path / "map.tif", np.full((5, 5), NO_CLASS))
    assert mg.polygons(path, tmp_path / name).polygons == 0
    assert len(read_features(tmp_path / name)[0]) == 0


def test_polygons_rewrites_an_up_to_date_file_only_with_force(tmp_path, map_path):
    output = tmp_path / "out.gpkg"
    first = mg.polygons(map_path, output)
    assert mg.polygons(map_path, output).to_dict() == first.to_dict() | {"up_to_date": True}
    assert not mg.polygons(map_path, output, force=True).up_to_date


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out.gpkg", {"simplify": 1}, "made from other inputs"),
        ("foreign.gpkg", {}, "is no polygon file"),
        ("map.tif", {"overwrite": True}, "would overwrite"),
        ("out.dxf", {}, "ends in .gpkg or .fgb"),
        ("new.gpkg", {"classes": "sand"}, "no class 'sand'.*water"),
        ("new.gpkg", {"simplify": -1}, "distance in metres"),
    ],
)
def test_polygons_rejects_invalid_arguments(tmp_path, map_path, name, options, message):
    mg.polygons(map_path, tmp_path / "out.gpkg")
    (tmp_path / "foreign.gpkg").write_text("notes")
    with pytest.raises(mg.InputError, match=message):
        mg.polygons(map_path, tmp_path / name, **options)


def test_polygons_rejects_simplify_without_a_crs(tmp_path):
    path = write_class_map(tmp_path / "map.tif", generate_patches((9, 9)), crs=None)
    with pytest.raises(mg.InputError, match="no CRS"):
        mg.polygons(path, tmp_path / "out.gpkg", simplify=1)


def test_polygons_failure_keeps_the_previous_output(tmp_path, map_path, monkeypatch):
    output = tmp_path / "out.gpkg"
    mg.polygons(map_path, output)
    content = output.read_bytes()
    files = set(tmp_path.iterdir())
    monkeypatch.setattr(polygons.PatchStitcher, "add_tile", mock.Mock(side_effect=OSError("disk")))
    with pytest.raises(OSError, match="disk"):
        mg.polygons(map_path, output, force=True)
    assert output.read_bytes() == content
    assert set(tmp_path.iterdir()) == files


def test_polygons_removes_the_scratch_directory_of_a_killed_run(tmp_path, map_path):
    scratch_directory = tmp_path / ".out.gpkg.partial"
    scratch_directory.mkdir()
    (scratch_directory / "features.gpkg").write_text("truncated")
    assert mg.polygons(map_path, tmp_path / "out.gpkg").polygons > 0
    assert not scratch_directory.exists()
