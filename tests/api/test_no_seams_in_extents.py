"""The mosaic's extent changes no distant pixel, and reruns no distant tile."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import rasterio
import rioxarray  # noqa: F401 - adds the `.rio` accessor
import xarray as xr
from affine import Affine
from mosaics import (
    SHAPE,
    TRANSFORM,
    get_expected_map,
    get_mosaic_model,
    get_mosaic_pixels,
    pad_pixels,
    read_first_band,
    write_mosaic_file,
)
from rasterio.control import GroundControlPoint
from rasters import write_raster
from rio_cogeo.cogeo import cog_validate

import mrhmm_geo as mg
from mrhmm_geo.features.config import FeatureConfig
from mrhmm_geo.features.pyramid import compute_features
from mrhmm_geo.hmm.classifier import classify_tile
from mrhmm_geo.hmm.default import DefaultClassifier
from mrhmm_geo.hmm.inference import DecodingOptions
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.legend import Legend
from mrhmm_geo.prediction import tile_task
from mrhmm_geo.window import MAX_LEVELS, Window, get_block_side

pytestmark = pytest.mark.slow

CROP = Window(2, 37, 514, 549)
"""Its side is a multiple of the stores' chunks, so its features need further chunks."""


def get_bounds(window):
    return *TRANSFORM @ (window.left, window.bottom), *TRANSFORM @ (window.right, window.top)


def pad_crop(halo):
    """Return the result of `pad_pixels` with nodata outside `CROP`, and the window of `CROP`."""
    padded, interior = pad_pixels(halo)
    interior = CROP.shift(interior.top, interior.left)
    for window in interior.get_complement(Window.from_shape(padded.shape)):
        padded[:, *window.slices] = 0
    return padded, interior


def classify_crop():
    """Return the map of `CROP`, from one call of the classifier with the whole mosaic's blocks."""
    model = get_mosaic_model()
    padded, interior = pad_crop(model.classifier.halo)
    decoded = classify_tile(model.classifier, padded, padded.any(0), interior, DecodingOptions())
    return model.legend.code_table[decoded.classes]


@pytest.fixture
def cropped_file(tmp_path):
    pixels = get_mosaic_pixels()[:, *CROP.slices]
    return write_mosaic_file(tmp_path / "cropped.tif", pixels, CROP.top, CROP.left)


@pytest.mark.parametrize("route", ["file", "extent", "slice", "store"])
def test_classify_and_predict_keep_the_blocks_of_a_crop(
    ortho, cropped_file, tmp_path, monkeypatch, route
):
    expected = classify_crop()
    images = cropped_file
    options = {"tile_size": 200}
    if route == "extent":
        images = ortho
        options["extent"] = get_bounds(CROP)
    elif route == "slice":
        images = mg.open_mosaic(ortho)[:, *CROP.slices]
    elif route == "store":
        images = mg.featurize(cropped_file, tmp_path / "store.zarr", tile_size=128).output
        monkeypatch.setattr(DefaultClassifier, "_run_fused_upward_pass", None)
    summary = mg.classify(images, get_mosaic_model(), tmp_path / "map.tif", **options)
    np.testing.assert_array_equal(read_first_band(summary.output), expected)
    np.testing.assert_array_equal(mg.predict(images, get_mosaic_model(), **options), expected)


def test_predict_keeps_the_distant_classes_and_states_of_a_slice(ortho):
    model = get_mosaic_model()
    array = mg.open_mosaic(ortho)
    distant = CROP.pad(-model.classifier.halo)
    for output in "classes", "states":
        uncropped = mg.predict(array, model, output=output).values
        sliced = mg.predict(array[:, *CROP.slices], model, output=output).values
        np.testing.assert_array_equal(
            sliced[..., *distant.relative_to(CROP).slices], uncropped[..., *distant.slices]
        )


@pytest.mark.parametrize("kind", ["rotated", "south-up", "gcps"])
def test_classify_keeps_the_distant_pixels_of_any_georeferencing(tmp_path, kind):
    def classify_window(window):
        axes = Affine.rotation(17) if kind == "rotated" else Affine.identity()
        transform = Affine(0.6, 0, 500_000.1, 0, 0.6, 4_000_000.5) @ axes
        profile = {"transform": transform @ Affine.translation(window.left, window.top)}
        if kind == "gcps":
            gcps = [
                GroundControlPoint(
                    row - window.top, column - window.left, *transform @ (column, row)
                )
                for row, column in [(0.5, 0.5), (0.5, 600.5), (500.5, 0.5)]
            ]
            profile = {"transform": None, "gcps": gcps}
        path = tmp_path / f"{window.top}.tif"
        write_raster(path, get_mosaic_pixels()[:, *window.slices], nodata=0, **profile)
        return mg.predict(path, get_mosaic_model()).values

    distant = CROP.pad(-get_mosaic_model().classifier.halo)
    np.testing.assert_array_equal(
        classify_window(CROP)[distant.relative_to(CROP).slices],
        classify_window(Window.from_shape(SHAPE))[distant.slices],
    )


@pytest.mark.parametrize("wavelet", ["haar", "db2"])
def test_featurize_locates_the_features_of_a_crop(cropped_file, tmp_path, wavelet):
    mg.featurize(cropped_file, tmp_path / "store.zarr", wavelet=wavelet, tile_size=128)
    tree = xr.open_datatree(tmp_path / "store.zarr", engine="zarr")
    np.testing.assert_array_equal(tree["imagery/pixels"], get_mosaic_pixels()[:, *CROP.slices])
    config = FeatureConfig(wavelet)
    padded, interior = pad_crop(config.halo)
    covered = interior._replace(top=interior.top - 2, left=interior.left - 5)
    for level, features in enumerate(compute_features(padded, padded.any(0), config, MAX_LEVELS)):
        stored = tree[f"level_{level}/features"]
        side = get_block_side(level)
        np.testing.assert_array_equal(stored, features[covered.to_cells(side).slices])
        assert stored.rio.transform() == TRANSFORM @ Affine.translation(32, 0) @ Affine.scale(side)


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:32617", Affine(0.3, 0, 500_000.1, 0, -0.3, 4e6)),
        (4326, Affine(3e-6, 0, 9, 0, -3e-6, 48)),
    ],
)
def test_resample_gives_a_crop_the_same_pixel_grid(tmp_path, crs, transform):
    profile = replace(get_mosaic_model().profile, pixel_size=(1.0, 1.0))
    grids = []
    for window in Window.from_shape(SHAPE), CROP:
        path = write_raster(
            tmp_path / f"{window.top}.tif",
            get_mosaic_pixels()[:, *window.slices],
            crs=crs,
            transform=transform @ Affine.translation(window.left, window.top),
        )
        source = scan_mosaic(path, profile, resample=True)
        assert source.profile.pixel_size == pytest.approx((1, 1), rel=0.011)
        grids.append(source.georeference)
    row_shift, column_shift = np.subtract(grids[1].global_offset, grids[0].global_offset)
    relative_transform = ~grids[0].transform @ grids[1].transform
    assert relative_transform.almost_equals(Affine.translation(column_shift, row_shift), 1e-6)


@pytest.fixture
def classified_tiles(monkeypatch):
    """The global window of each tile that is classified."""
    tiles = []
    compute_fragments = tile_task._compute_fragments

    def record_tile(source, preprocessor, tile, *arguments):
        tiles.append(source.georeference.to_global(tile).shift(4_000_000, -500_000))
        return compute_fragments(source, preprocessor, tile, *arguments)

    monkeypatch.setattr(tile_task, "_compute_fragments", record_tile)
    return tiles


def read_all_levels(path):
    with rasterio.open(path) as dataset:
        levels = [dataset.read(1)]
        overview_count = len(dataset.overviews(1))
    for level in range(overview_count):
        with rasterio.open(path, overview_level=level) as dataset:
            levels.append(dataset.read(1))
    return np.concatenate([level.ravel() for level in levels])


def write_polygon(path, corners):
    ring = [TRANSFORM @ corner for corner in [*corners, corners[0]]]
    crs = {"type": "name", "properties": {"name": "EPSG:32617"}}
    path.write_text(json.dumps({"type": "Polygon", "crs": crs, "coordinates": [ring]}))
    return path


@pytest.mark.parametrize(
    ("top", "left", "variant"),
    [
        (-45, -51, None),
        (-45, -51, "min_area"),
        (-45, -51, "mask"),
        (-45, -51, "aoi"),
        (-45, -51, "uint16"),
        (-45, -51, "ancillary"),
        (-601, 333, None),
        (SHAPE[0], SHAPE[1], None),
    ],
)
def test_classify_reruns_only_the_tiles_near_an_added_or_removed_file(
    ortho, tmp_path, classified_tiles, top, left, variant
):
    model = get_mosaic_model()
    polygon = write_polygon(tmp_path / "a.geojson", [(-90.3, -80), (690, 20.2), (400.7, 520)])
    options = {
        "min_area": {"min_area": 20},
        "mask": {"mask": polygon},
        "aoi": {"aoi": polygon},
    }.get(variant, {})
    if variant == "ancillary":
        previous_map = mg.classify(ortho, model, tmp_path / "old.tif", effort="fast").output
        options = {"overrides": f"{polygon},class=water", "previous_map": previous_map}
    if variant == "uint16":
        model = replace(model, legend=Legend.from_names({255: "a", 7: "b", 300: "c"}))

    def classify_as(name, **further_options):
        paths = tmp_path / f"{name}.tif", tmp_path / f"{name}-confidence.tif"
        arguments = options | further_options | {"confidence": paths[1], "overwrite": "own"}
        summary = mg.classify(ortho, model, paths[0], tile_size=128, workers=1, **arguments)
        assert cog_validate(paths[0], strict=True, quiet=True)[0]
        return summary, [read_all_levels(path) for path in paths]

    _, original_layers = classify_as("map", keep_tiles=True)
    added = write_mosaic_file(ortho / "6.tif", get_mosaic_pixels()[:, -45:, -51:], top, left)
    radius = model.classifier.halo + 32 + {"min_area": 20 + 64, "ancillary": 20}.get(variant, 0)
    near = Window(top, left, top + 45, left + 51).pad(radius)
    fresh, fresh_layers = classify_as("fresh")
    classified_tiles.clear()
    summary, layers = classify_as("map", keep_tiles=True)
    np.testing.assert_array_equal(layers, fresh_layers)
    assert summary.pixels == fresh.pixels
    assert summary.tiles_run == len(classified_tiles)
    assert summary.tiles_reused >= 10
    assert summary.tiles_empty >= 0
    assert len(list(tmp_path.glob("map.tif.work/*.tile"))) == (
        summary.tiles_run + summary.tiles_reused
    )

    added.unlink()
    _, layers = classify_as("map", keep_tiles=True)
    np.testing.assert_array_equal(layers, original_layers)
    assert classified_tiles
    assert [tile for tile in classified_tiles if not tile.intersect(near).size] == []


def test_classify_reruns_the_tiles_at_the_edge_of_another_extent(ortho, tmp_path, local_client):
    options = {"client": local_client, "tile_size": 64, "keep_tiles": True, "overwrite": "own"}
    mg.classify(ortho, get_mosaic_model(), tmp_path / "map.tif", **options)
    summary = mg.classify(
        ortho, get_mosaic_model(), tmp_path / "map.tif", extent=get_bounds(CROP), **options
    )
    assert summary.tiles_reused > 0
    np.testing.assert_array_equal(read_first_band(summary.output), classify_crop())


def test_classify_reruns_the_tiles_of_an_edited_aoi(ortho, tmp_path):
    options = {"tile_size": 128, "keep_tiles": True, "overwrite": "own"}
    for corner in (700, 530), (0, 530):  # both triangles have the same bounding box
        aoi = write_polygon(tmp_path / "aoi.geojson", [(0, 0), (700, 0), corner])
        summary = mg.classify(ortho, get_mosaic_model(), tmp_path / "map.tif", aoi=aoi, **options)
    classes = read_first_band(summary.output)
    assert (classes[250:, 400:] == get_mosaic_model().legend.nodata).all()
    np.testing.assert_array_equal(classes[:250, :300], get_expected_map()[0][:250, :300])


def test_classify_starts_the_tiles_at_the_corner_if_none_is_reused(
    ortho, tmp_path, classified_tiles
):
    options = {"tile_size": 256, "keep_tiles": True, "overwrite": "own"}
    mg.classify(ortho, get_mosaic_model(), tmp_path / "map.tif", **options)
    shutil.rmtree(ortho)
    write_mosaic_file(ortho / "0.tif", get_mosaic_pixels(), -3, -5)
    classified_tiles.clear()
    mg.classify(ortho, get_mosaic_model(), tmp_path / "map.tif", **options)
    assert min(classified_tiles) == Window(-3, -5, 253, 251)
