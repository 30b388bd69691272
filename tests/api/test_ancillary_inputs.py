"""The options `overrides` and `previous_map` of `classify` and of jobs."""

import geopandas
import numpy as np
import pytest
import rasterio
from mosaics import (
    SHAPE,
    TRANSFORM,
    get_expected_map,
    get_mosaic_model,
    read_first_band,
    write_mosaic_file,
)
from rasters import make_box

import mrhmm_geo as mg

pytestmark = pytest.mark.slow

BOXES = [make_box(10, 10, 40, 60), make_box(250, 240, 280, 270)]


def classify_mosaic(ortho, name="map.tif", **options):
    """Return the summary and the pixels of a map next to `ortho`."""
    summary = mg.classify(ortho, get_mosaic_model(), ortho.parent / name, **options)
    return summary, read_first_band(summary.output)


def write_corrections(path, boxes=BOXES):
    """Write `boxes`, in pixels of the mosaic, with the model's first class."""
    geometries = geopandas.GeoSeries(boxes, crs="EPSG:32617").affine_transform(
        TRANSFORM.to_shapely()
    )
    codes = [get_mosaic_model().legend.codes[0]] * len(boxes)
    geopandas.GeoDataFrame({"code": codes}, geometry=geometries).to_file(path)
    return path


def write_previous_map(path, classes, top=0):
    """Write `classes` as another program's map, with codes but no names."""
    write_mosaic_file(path, classes[None], top)
    with rasterio.open(path, "r+") as dataset:
        dataset.nodata = 255
    return path


def create_previous_classes():
    """Return the expected map moved by a pixel, with a large square of one class."""
    classes = np.roll(get_expected_map()[0], 1, axis=1)
    classes[200:330, 200:330] = get_mosaic_model().legend.codes[0]
    return classes


def test_classify_marks_overridden_pixels(tmp_path, ortho):
    path = write_corrections(tmp_path / "fix.gpkg")
    options = {"overrides": path, "confidence": tmp_path / "confidence.tif", "tile_size": 256}
    summary, classes = classify_mosaic(ortho, **options)
    expected_classes, expected_confidence = get_expected_map()
    is_overridden = np.zeros(SHAPE, bool)
    is_overridden[10:40, 10:60] = True
    is_overridden[250:280, 240:270] = True
    is_overridden &= expected_classes != 255
    code = get_mosaic_model().legend.codes[0]
    np.testing.assert_array_equal(classes, np.where(is_overridden, code, expected_classes))
    confidence = read_first_band(tmp_path / "confidence.tif")
    np.testing.assert_array_equal(confidence, np.where(is_overridden, 101, expected_confidence))
    assert summary.overridden == [{"file": str(path), "pixels": is_overridden.sum()}]
    assert classify_mosaic(ortho, **options)[0].overridden == summary.overridden
    frame = geopandas.read_file(path)
    np.testing.assert_array_equal(classify_mosaic(ortho, "b.tif", overrides=frame)[1], classes)


def test_run_repeats_only_the_tiles_of_an_edited_override(tmp_path, ortho, model_file):
    write_corrections(tmp_path / "fix.gpkg")
    job = tmp_path / "job.toml"
    job.write_text(
        f'images = "ortho"\nmodel = "{model_file.as_posix()}"\noutput = "map.tif"\n'
        'tile_size = 256\noverrides = ["fix.gpkg,field=code"]\n'
    )
    mg.run(job)
    write_corrections(tmp_path / "fix.gpkg", BOXES[::-1])
    assert mg.run(job).map.tiles_run == 0
    write_corrections(tmp_path / "fix.gpkg", [make_box(10, 10, 40, 90), BOXES[1]])
    assert mg.run(job).map.tiles_run == 1
    expected = classify_mosaic(ortho, "expected.tif", overrides=tmp_path / "fix.gpkg")[1]
    np.testing.assert_array_equal(read_first_band(tmp_path / "map.tif"), expected)


def test_classify_keeps_previous_classes_unless_they_changed(tmp_path, ortho):
    previous = create_previous_classes()
    path = write_previous_map(tmp_path / "old.tif", previous)
    summary, classes = classify_mosaic(ortho, previous_map=path, confidence=tmp_path / "c.tif")
    expected = get_expected_map()[0]
    np.testing.assert_array_equal(classes == 255, expected == 255)
    is_shared = (previous != 255) & (expected != 255)
    assert (classes == previous)[:150][is_shared[:150]].all()
    assert (classes == expected)[210:320, 210:320].mean() > 0.95
    assert summary.changed_share == pytest.approx((classes != previous)[is_shared].mean(), abs=1e-6)
    assert read_first_band(tmp_path / "c.tif")[classes != expected].max() <= 50


def test_classify_with_all_ancillary_inputs_is_independent_of_tiling(tmp_path, ortho, local_client):
    options = {
        "previous_map": write_previous_map(tmp_path / "old.tif", create_previous_classes()),
        "overrides": write_corrections(tmp_path / "fix.gpkg"),
        "min_area": {"*": 30, get_mosaic_model().legend.codes[1]: 0},
    }
    expected = classify_mosaic(ortho, "a.tif", workers=1, tile_size=2048, **options)[1]
    actual = classify_mosaic(ortho, "b.tif", client=local_client, tile_size=256, **options)[1]
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("kind", ["zarr", "array"])
def test_classify_takes_a_previous_map_as_zarr_or_array(tmp_path, ortho, kind):
    if kind == "zarr":
        previous_map = mg.classify(ortho, get_mosaic_model(), tmp_path / "old.zarr").output
    else:
        previous_map = mg.predict(ortho, get_mosaic_model())
    summary, _ = classify_mosaic(ortho, previous_map=previous_map)
    assert summary.changed_share == 0


def test_classify_rejects_a_previous_map_with_other_codes(tmp_path, ortho):
    codes = get_mosaic_model().legend.codes
    table = np.arange(256, dtype=np.uint8)
    table[list(codes)] = np.roll(codes, 1)
    path = write_previous_map(tmp_path / "old.tif", table[get_expected_map()[0]])
    with pytest.raises(mg.InputError, match="of the area differs from `previous_map`"):
        classify_mosaic(ortho, previous_map=path)
    assert not (tmp_path / "map.tif").exists()


def test_classify_rejects_a_previous_map_displaced_beyond_the_tolerance(tmp_path, ortho):
    displaced = np.roll(get_expected_map()[0], (4, -4), axis=(0, 1))
    path = write_previous_map(tmp_path / "old.tif", displaced)
    with pytest.raises(mg.InputError, match=r"read \+4 rows and -4 columns away"):
        classify_mosaic(ortho, previous_map=path)
    assert classify_mosaic(ortho, previous_map=path, shift_tolerance=4)[0].changed_share < 0.01


def test_classify_rejects_a_much_coarser_previous_map(tmp_path, ortho):
    path = write_previous_map(tmp_path / "old.tif", get_expected_map()[0][::10, ::10])
    with rasterio.open(path, "r+") as dataset:
        dataset.transform = TRANSFORM @ TRANSFORM.scale(10)
    with pytest.raises(mg.InputError, match="has pixels of 10 m"):
        classify_mosaic(ortho, previous_map=path)


def test_classify_rejects_a_previous_map_of_another_area(tmp_path, ortho):
    write_previous_map(tmp_path / "old.tif", create_previous_classes(), top=50_000)
    with pytest.raises(mg.InputError, match=r"old\.tif"):
        classify_mosaic(ortho, previous_map=tmp_path / "old.tif")


def test_classify_never_replaces_its_previous_map(tmp_path, ortho):
    classify_mosaic(ortho)
    with pytest.raises(mg.InputError, match="would overwrite"):
        classify_mosaic(ortho, previous_map=tmp_path / "map.tif", overwrite=True)
