"""Radiometric normalization and anomaly detection, through the API functions."""

import json
from pathlib import Path

import dask
import numpy as np
import pytest
import rioxarray
from distributed import Client
from mosaics import (
    FILE_WINDOWS,
    TRANSFORM,
    assert_expected_map,
    fail_on_compute,
    get_expected_map,
    get_mosaic_model,
    get_mosaic_pixels,
    read_first_band,
    replace_mosaic_file,
    write_mosaic_file,
)

import mrhmm_geo as mg
from mrhmm_geo.maps.metadata import read_record
from mrhmm_geo.radiometry import estimation
from mrhmm_geo.radiometry.grouping import find_groups

pytestmark = pytest.mark.slow


def build_shift(gain, offset=0):
    """Return a function that applies `gain` and `offset` to the valid pixels of an 8-bit image."""

    def shift_values(values):
        shifted = (values * gain + offset).round().clip(1, 255)
        return np.where(values > 0, shifted, 0).astype("uint8")

    return shift_values


HAZE = build_shift(0.7, 60)
DUSK = build_shift(0.6)
CLOUD = build_shift(0.05, 235)


def swap_bands(values):
    return values[::-1]


def replace_third_band(values):
    return np.concatenate([values[:2], np.full_like(values[2:], 255)])


@pytest.fixture
def shifted_mosaic(ortho):
    """A mosaic of two hazy files, two dark ones, and two like the training imagery."""
    for index, change in enumerate([HAZE, HAZE, DUSK, DUSK]):
        replace_mosaic_file(ortho, index, change)
    return ortho


@pytest.fixture
def job(ortho, model_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = {"images": "ortho", "model": model_file, "output": "map.tif", "tile_size": 128}
    mg.run(job)
    return job


def test_classify_corrects_each_radiometric_group_separately(shifted_mosaic, tmp_path):
    summary = mg.classify(shifted_mosaic, get_mosaic_model(), tmp_path / "map.tif")
    groups = {
        tuple(Path(name).stem for name in group["files"]): group for group in summary.corrections
    }
    assert set(groups) == {("0", "1"), ("2", "3")}
    assert not summary.unusual
    assert groups["0", "1"]["gain"] == pytest.approx([1 / 0.7] * 3, rel=0.06)
    assert groups["2", "3"]["gain"] == pytest.approx([1 / 0.6] * 3, rel=0.06)
    assert read_record(summary.output)["corrections"] == summary.corrections
    assert np.mean(read_first_band(summary.output) == get_expected_map()[0]) > 0.98
    uncorrected = mg.classify(shifted_mosaic, get_mosaic_model(), tmp_path / "off.tif", adapt="off")
    assert not uncorrected.corrections
    assert np.mean(read_first_band(uncorrected.output) == get_expected_map()[0]) < 0.9


def test_correction_is_independent_of_route_tile_size_and_aoi(shifted_mosaic, tmp_path):
    untiled = read_first_band(
        mg.classify(shifted_mosaic, get_mosaic_model(), tmp_path / "map.tif").output
    )
    store = tmp_path / "store.zarr"
    mg.featurize(shifted_mosaic, store, tile_size=160)
    for index, images in enumerate(
        [shifted_mosaic, store, mg.open_mosaic(shifted_mosaic, chunks=200)]
    ):
        tiled = mg.classify(
            images, get_mosaic_model(), tmp_path / f"{index}.tif", tile_size=96 + 64 * index
        )
        np.testing.assert_array_equal(read_first_band(tiled.output), untiled)
        with dask.config.set(scheduler=fail_on_compute):
            lazy = mg.predict(images, get_mosaic_model(), tile_size=256)
        np.testing.assert_array_equal(lazy, untiled)
    aoi = *TRANSFORM * (200, 300), *TRANSFORM * (300, 200)
    part = mg.classify(shifted_mosaic, get_mosaic_model(), tmp_path / "part.tif", aoi=aoi)
    np.testing.assert_array_equal(read_first_band(part.output), untiled[200:300, 200:300])


def test_predict_corrects_a_modified_array_as_one_file(ortho):
    array = mg.open_mosaic(ortho)
    hazy = array.copy(data=HAZE(get_mosaic_pixels()))
    assert np.mean(mg.predict(hazy, get_mosaic_model()).values == get_expected_map()[0]) > 0.98


def test_classify_does_not_correct_a_file_of_one_class(tmp_path):
    water = np.random.default_rng(0).normal([[[60]], [[90]], [[120]]], 15, (3, 256, 256))
    image = write_mosaic_file(tmp_path / "lake.tif", water.astype("uint8"))
    summary = mg.classify(image, get_mosaic_model(), tmp_path / "map.tif")
    assert not summary.corrections
    assert not summary.unusual


def test_run_recomputes_only_the_tiles_of_a_hazy_file(job, ortho):
    replace_mosaic_file(ortho, 5, HAZE)
    result = mg.run(job | {"hold_unusual": True})
    assert result.status == "published"
    assert result.map.tiles_reused >= 10
    assert [group["files"] for group in result.map.corrections] == [[str(ortho / "5.tif")]]
    np.testing.assert_array_equal(
        read_first_band("map.tif"),
        read_first_band(mg.classify(ortho, get_mosaic_model(), "b.tif").output),
    )
    assert all(abs(row["change"]) < 0.02 for row in result.area_change)
    assert "Radiometry corrected" in str(result.map)
    assert "Radiometric normalization" in Path(result.report).read_text()
    assert mg.run(job).area_change == result.area_change


@pytest.mark.parametrize(
    ("change", "file_count", "cause"),
    [
        (swap_bands, 1, "order 3,2,1"),
        (lambda values: values[[2, 0, 1]], 1, "order 2,3,1"),
        (replace_third_band, 5, "band 3"),
        (lambda values: values[[1, 1, 1]], 5, "are the same"),
        (CLOUD, 5, "clouds"),
    ],
)
def test_run_holds_a_severe_anomaly_until_it_is_published_once(
    job, ortho, change, file_count, cause
):
    for index in range(len(FILE_WINDOWS) - file_count, len(FILE_WINDOWS)):
        replace_mosaic_file(ortho, index, change)
    held = mg.run(job)
    assert held.status == "held"
    assert cause in held.map.held
    assert len(held.map.unusual) == file_count
    assert_expected_map("map.tif")
    page = Path(held.report).read_text()
    assert "The map that was held" in page
    assert "Against the last published map" in page
    assert json.loads(Path("map.summary.json").read_text())["area_change"]
    assert mg.run(job, skip_gates=True).map.tiles_run == 0
    replace_mosaic_file(ortho, 0, np.copy)
    assert mg.run(job | {"hold_unusual": True}).status == "published"
    replace_mosaic_file(ortho, 5, change)
    assert mg.run(job).status == "held"


def test_run_ranks_cloudy_files_and_publishes_by_default(job, ortho):
    replace_mosaic_file(ortho, 4, CLOUD)
    replace_mosaic_file(
        ortho, 1, lambda values: np.where(np.arange(250) < 160, CLOUD(values), values)
    )
    result = mg.run(job)
    assert result.status == "published"
    assert [Path(name).name for name in result.map.unusual] == ["4.tif", "1.tif"]


def test_classify_is_up_to_date_only_for_an_unmodified_array(ortho, tmp_path):
    options = {"model": get_mosaic_model(), "output": tmp_path / "map.tif", "overwrite": True}
    mg.classify(ortho, **options)
    array = mg.open_mosaic(ortho)
    assert mg.classify(array, **options).up_to_date
    moved = array.assign_coords(x=array.x + 5)
    for other in array[:, :-1], array.copy(data=array.data // 2), array.rio.write_nodata(9), moved:
        assert not mg.classify(other, **options).up_to_date
        mg.classify(ortho, **options)


def test_areas_of_a_lazy_map_estimates_the_radiometry_once(shifted_mosaic, tmp_path, monkeypatch):
    samples = []

    def record_sample(sample):
        samples.append(sample)
        return find_groups(sample)

    monkeypatch.setattr(estimation, find_groups.__name__, record_sample)
    lazy = mg.predict(shifted_mosaic, get_mosaic_model(), tile_size=256)
    pixels_by_class = mg.areas(lazy).pixels
    assert len(samples) == 1
    assert sum(pixels_by_class) > 0
    assert pixels_by_class == mg.areas(lazy.compute()).pixels


@pytest.mark.parametrize("adapt", ["auto", "off"])
def test_predict_logs_anomalies_when_computed(ortho, adapt, caplog):
    array = mg.open_mosaic(ortho)
    classes = mg.predict(
        array.copy(data=swap_bands(get_mosaic_pixels())), get_mosaic_model(), adapt=adapt
    )
    assert "swapped" not in caplog.text
    classes.compute()
    assert "its bands look swapped" in caplog.text


def test_predict_forwards_anomalies_from_worker_processes(ortho, model_file):
    replace_mosaic_file(ortho, 5, swap_bands)
    with (
        Client(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"),
        pytest.warns(UserWarning, match="5.tif looks unlike the training imagery"),
    ):
        mg.predict(ortho, model_file).compute()


def test_predict_corrects_a_masked_array_with_saturated_pixels_like_its_file(tmp_path):
    image = write_mosaic_file(tmp_path / "bright.tif", build_shift(1.7)(get_mosaic_pixels()))
    summary = mg.classify(image, get_mosaic_model(), tmp_path / "map.tif")
    assert summary.corrections
    array = rioxarray.open_rasterio(image, masked=True)
    assert array.dtype == "float32"
    np.testing.assert_array_equal(
        mg.predict(array, get_mosaic_model()), read_first_band(summary.output)
    )
