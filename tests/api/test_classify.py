"""What `classify` reuses, replaces and rejects."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from models import generate_scene
from mosaics import (
    SHAPE,
    TRANSFORM,
    assert_expected_map,
    get_expected_map,
    get_mosaic_model,
    get_mosaic_pixels,
    read_first_band,
    replace_mosaic_file,
    write_mosaic_file,
)
from servers import BUCKET, run_http_server, run_s3_server

import mrhmm_geo as mg
from mrhmm_geo.api.classify import MapStep
from mrhmm_geo.execution import progress
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.legend import Legend
from mrhmm_geo.maps.metadata import read_legend
from mrhmm_geo.options import ClassifyOptions, parse_options

pytestmark = pytest.mark.slow


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out" / "map.tif"


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_classify_is_up_to_date_on_a_second_call(ortho, output):
    first = mg.classify(ortho, get_mosaic_model(), output)
    assert not first.up_to_date
    assert list_names(output.parent) == ["map.qml", "map.tif", "map.tif.aux.xml"]
    assert read_legend(output) == get_mosaic_model().legend
    assert json.loads(json.dumps(first.to_dict()))["tiles_run"] == 1
    mtime = output.stat().st_mtime_ns

    second = mg.classify(ortho, get_mosaic_model(), output, tile_size=64, workers=1)
    assert second.up_to_date
    assert "up to date" in str(second)
    assert (second.tiles_run, second.pixels, second.decided) == (0, first.pixels, first.decided)
    assert output.stat().st_mtime_ns == mtime

    confidence = output.with_name("confidence.tif")
    assert not mg.classify(ortho, get_mosaic_model(), output, confidence=confidence).up_to_date
    np.testing.assert_array_equal(read_first_band(confidence), get_expected_map()[1])


def test_classify_ignores_its_outputs_in_the_imagery_directory(ortho):
    outputs = {"output": ortho / "map.tif", "confidence": ortho / "confidence.tif"}
    mg.classify(ortho, get_mosaic_model(), **outputs)
    assert mg.classify(ortho, get_mosaic_model(), **outputs).up_to_date
    summary = mg.classify(ortho, get_mosaic_model(), **outputs, effort="fast", overwrite=True)
    assert summary.reason == "the effort changed"


def test_classify_replaces_another_file_only_with_overwrite(ortho, output):
    output.parent.mkdir()
    output.write_text("user data")
    for overwrite in False, "own":
        with pytest.raises(mg.InputError, match="overwrite=True"):
            mg.classify(ortho, get_mosaic_model(), output, overwrite=overwrite)
    assert output.read_text() == "user data"
    assert list_names(output.parent) == ["map.tif"]
    mg.classify(ortho, get_mosaic_model(), output, overwrite=True, decoder="joint")
    with pytest.raises(mg.InputError, match="other inputs or settings"):
        mg.classify(ortho, get_mosaic_model(), output)
    mg.classify(ortho, get_mosaic_model(), output, overwrite="own")
    assert_expected_map(output)


def test_classify_never_replaces_inputs_or_directories(ortho, output, tmp_path, model_file):
    link = tmp_path / "link.tif"
    link.symlink_to(ortho / "1.tif")
    directory = tmp_path / "directory"
    directory.mkdir()
    (directory / "file").touch()
    before = {path: path.read_bytes() for path in (*ortho.iterdir(), model_file)}
    for target in ortho / "0.tif", link, model_file, ortho, directory, directory / "file/map.tif":
        with pytest.raises(mg.InputError):
            mg.classify(ortho, model_file, target, overwrite=True)
    with pytest.raises(mg.InputError, match="reads or writes"):
        mg.classify(ortho, model_file, output, confidence=output)
    assert before == {path: path.read_bytes() for path in (*ortho.iterdir(), model_file)}


def test_classify_keeps_a_file_that_appears_during_the_run(ortho, output):
    with (
        progress.register_listener(lambda *_: output.write_text("user data")),
        pytest.raises(mg.InputError, match="overwrite=True"),
    ):
        mg.classify(ortho, get_mosaic_model(), output)
    assert output.read_text() == "user data"
    assert mg.classify(ortho, get_mosaic_model(), output, overwrite=True).tiles_run == 0


def test_classify_rejects_a_concurrent_run_with_the_same_output(ortho, output):
    errors = []

    def start_second_run(*_):
        with pytest.raises(mg.InputError, match="Another run") as error:
            mg.classify(ortho, get_mosaic_model(), output)
        errors.append(error)

    with progress.register_listener(start_second_run):
        mg.classify(ortho, get_mosaic_model(), output)
    assert errors
    assert_expected_map(output)


@pytest.mark.parametrize("change", ["replace", "remove", "add"])
def test_classify_incrementally_equals_a_full_run(ortho, output, tmp_path, change):
    extent = *TRANSFORM * (0, SHAPE[0]), *TRANSFORM * (SHAPE[1], 0)
    options = {"tile_size": 128, "keep_tiles": True, "overwrite": "own", "extent": extent}
    if change == "add":
        shutil.move(ortho / "5.tif", tmp_path)
    mg.classify(ortho, get_mosaic_model(), output, **options)
    previous_map = read_first_band(output)
    if change == "replace":
        replace_mosaic_file(ortho, 5)
    elif change == "remove":
        (ortho / "5.tif").unlink()
    else:
        shutil.move(tmp_path / "5.tif", ortho)

    plan = mg.classify(ortho, get_mosaic_model(), output, dry_run=True, **options)
    np.testing.assert_array_equal(read_first_band(output), previous_map)
    summary = mg.classify(ortho, get_mosaic_model(), output, **options)
    assert summary.tiles_run == plan.tiles_run
    assert summary.tiles_run > 0
    assert summary.tiles_reused >= 10
    full_run = mg.classify(ortho, get_mosaic_model(), tmp_path / "full.tif", extent=extent)
    np.testing.assert_array_equal(read_first_band(output), read_first_band(full_run.output))
    assert (read_first_band(output) != previous_map).any()
    assert summary.pixels == full_run.pixels


def test_classify_detects_a_changed_source_of_a_vrt(ortho, output, tmp_path):
    vrt = tmp_path / "index.vrt"
    rasterio.shutil.copy(ortho / "4.tif", vrt, driver="VRT")
    mg.classify(vrt, get_mosaic_model(), output, keep_tiles=True)
    replace_mosaic_file(ortho, 4)
    assert mg.classify(vrt, get_mosaic_model(), output, overwrite="own").tiles_run == 1


@pytest.mark.parametrize(
    "cause", ["model", "effort", "package version", "georeferencing", "tile size"]
)
def test_classify_reports_why_no_tile_is_reused(ortho, output, monkeypatch, cause):
    options = {
        "model": get_mosaic_model(),
        "output": output,
        "keep_tiles": True,
        "overwrite": "own",
    }
    mg.classify(ortho, **options, tile_size=256)
    output.unlink()
    if cause == "model":
        renumbered = {code + 300: "x" for code in get_mosaic_model().legend.codes}
        options["model"] = replace(get_mosaic_model(), legend=Legend.from_names(renumbered))
    elif cause == "package version":
        monkeypatch.setattr("mrhmm_geo._version.VERSION", "99")
    elif cause == "georeferencing":
        for path in ortho.iterdir():
            with rasterio.open(path, "r+") as dataset:
                dataset.crs = "EPSG:32618"
    elif cause == "effort":
        options["effort"] = "fast"
    else:
        options["tile_size"] = 384
    summary = mg.classify(ortho, **options)
    assert summary.tiles_reused == 0
    assert cause in summary.reason
    assert summary.reason in str(summary)


def test_classify_recomputes_a_damaged_staged_tile(ortho, output, tmp_path):
    work_dir = tmp_path / "work"
    work_dir.mkdir()
    (work_dir / "notes.txt").write_text("user data")
    first = mg.classify(
        ortho, get_mosaic_model(), output, tile_size=256, keep_tiles=True, work_dir=work_dir
    )
    output.unlink()
    tile = next(work_dir.glob("*/256_256.*.tile"))
    tile.write_bytes(tile.read_bytes()[:-7])
    summary = mg.classify(ortho, get_mosaic_model(), output, work_dir=work_dir, workers=3)
    assert (summary.tiles_run, summary.tiles_reused) == (1, first.tiles_run - 1)
    assert_expected_map(output)
    assert list_names(work_dir) == ["notes.txt"]


def test_dry_run_writes_nothing(ortho, output, tmp_path):
    plan = mg.classify(ortho, get_mosaic_model(), output, tile_size=256, dry_run=True)
    assert (plan.tiles_run, plan.published) == (9, False)
    assert "Would write" in str(plan)
    assert mg.featurize(ortho, tmp_path / "store.zarr", tile_size=256, dry_run=True).tiles_run == 9
    assert list_names(tmp_path) == ["ortho"]


def test_classify_with_hold_unusual_holds_the_map_of_an_anomalous_file(ortho, output, caplog):
    options = {"tile_size": 256, "hold_unusual": True, "overwrite": "own"}
    assert mg.classify(ortho, get_mosaic_model(), output, **options).unusual == []
    replace_mosaic_file(ortho, 5, lambda values: np.maximum(255 - values[::-1], 1))
    held = mg.classify(ortho, get_mosaic_model(), output, **options)
    assert held.unusual == [str(ortho / "5.tif")]
    assert not held.published
    assert "5.tif looks unlike" in caplog.text
    assert_expected_map(output)
    released = mg.classify(ortho, get_mosaic_model(), output, overwrite="own")
    assert (released.tiles_run, released.unusual, released.published) == (0, held.unusual, True)
    assert mg.classify(ortho, get_mosaic_model(), output).unusual == held.unusual


class FailingGate:
    def find_failure(self, step):
        return f"{step.summary.pixels} pixels are too few."


@pytest.mark.parametrize("skip_gates", [False, True])
def test_map_step_publishes_after_a_failed_gate_only_with_skip_gates(ortho, output, skip_gates):
    options = parse_options(ClassifyOptions, {})
    step = MapStep(
        ortho, get_mosaic_model(), output, options, gates=[FailingGate()], skip_gates=skip_gates
    )
    step.execute(Executor)
    reason = f"{get_mosaic_pixels().any(0).sum()} pixels are too few."
    assert step.summary.held == (None if skip_gates else reason)
    assert output.exists() == skip_gates


def test_classify_fails_on_a_truncated_file_and_keeps_the_previous_map(ortho, output):
    mg.classify(ortho, get_mosaic_model(), output)
    previous_files = {path: path.read_bytes() for path in output.parent.iterdir()}
    path = ortho / "4.tif"
    path.write_bytes(path.read_bytes()[:100_000])
    new_output = output.with_name("new.tif")
    for target in output, new_output:
        with pytest.raises(OSError, match=r"ortho/4\.tif cannot be read"):
            mg.classify(ortho, get_mosaic_model(), target, tile_size=256, overwrite=True)
    assert {path: path.read_bytes() for path in output.parent.iterdir()} == previous_files

    replace_mosaic_file(ortho, 4, np.copy)
    assert mg.classify(ortho, get_mosaic_model(), new_output, tile_size=256).published
    assert_expected_map(new_output)


def test_classify_skips_the_empty_tiles_between_distant_files(tmp_path, output):
    values = get_mosaic_pixels()[:, -100:, -100:]
    for offset in 0, 199_900:
        write_mosaic_file(tmp_path / "sparse" / f"{offset}.tif", values, offset, offset)
    assert mg.featurize(tmp_path / "sparse", tmp_path / "sparse.zarr").tiles_run <= 5
    for images in tmp_path / "sparse", tmp_path / "sparse.zarr":
        summary = mg.classify(images, get_mosaic_model(), output, overwrite=True)
        assert summary.tiles_run <= 5
        assert summary.pixels == 20_000
        with rasterio.open(output) as dataset:
            assert dataset.shape == (200_000, 200_000)
            corner = dataset.read_masks(1, window=((199_800, 200_000),) * 2)
        assert corner[100:, 100:].all()
        assert not corner[:100].any()


def test_classify_and_featurize_write_to_s3(ortho, tmp_path):
    store = f"s3://{BUCKET}/features"
    target = f"s3://{BUCKET}/maps/map.tif"
    with run_s3_server() as s3:
        mg.featurize(ortho, store, tile_size=384)
        assert mg.featurize(ortho, store).up_to_date
        s3.rm(f"{store}/level_1/features/c/1/1/0")
        with pytest.raises(mg.InputError, match="lost chunks"):
            mg.classify(store, get_mosaic_model(), target)
        assert mg.featurize(ortho, store, tile_size=384).tiles_run == 1
        mg.classify(store, get_mosaic_model(), target, work_dir=tmp_path / "work")
        assert mg.classify(store, get_mosaic_model(), target).up_to_date
        with pytest.raises(mg.InputError, match="overwrite=True"):
            mg.classify(ortho, get_mosaic_model(), target, effort="fast")
        with pytest.raises(mg.InputError, match="not a feature store"):
            mg.featurize(ortho, f"s3://{BUCKET}/maps", overwrite=True)
        assert read_legend(target) == get_mosaic_model().legend
        assert s3.exists(target + ".aux.xml")
        s3.get(target, str(tmp_path / "map.tif"))
    assert_expected_map(tmp_path / "map.tif")


def test_classify_and_featurize_redact_the_token_of_a_url(ortho, output, caplog):
    caplog.set_level("DEBUG", "mrhmm_geo")
    with run_http_server(ortho) as url:
        signed_url = f"{url}/4.tif?token=hunter2"
        summary = mg.classify(signed_url, get_mosaic_model(), output, keep_tiles=True)
        mg.featurize(signed_url, output.with_name("store.zarr"))
    written = b"".join(path.read_bytes() for path in output.parent.rglob("*") if path.is_file())
    assert b"4.tif" in written
    assert b"hunter2" not in written
    assert "hunter2" not in caplog.text
    assert "hunter2" not in str(summary.to_dict())


def run_script(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_classify_of_files_imports_no_heavy_library(ortho, output, model_file):
    script = (
        "import sys, mrhmm_geo; mrhmm_geo.classify(*sys.argv[1:]); "
        "print({'xarray', 'pandas', 'zarr', 'dask', 'distributed', 'fsspec'} & set(sys.modules))"
    )
    assert run_script(script, ortho, model_file, output) == "set()\n"
    assert_expected_map(output)


def test_importing_featurize_and_run_imports_neither_zarr_nor_xarray():
    script = (
        "import sys; from mrhmm_geo import featurize, run; "
        "print({'xarray', 'zarr'} & set(sys.modules))"
    )
    assert run_script(script) == "set()\n"


@pytest.mark.parametrize(("options", "codec"), [({}, "DEFLATE"), ({"compress": "zstd"}, "ZSTD")])
def test_classify_compresses_with_deflate_unless_zstd_is_requested(ortho, output, options, codec):
    mg.classify(ortho, get_mosaic_model(), output, tile_size=320, **options)
    assert_expected_map(output)
    with rasterio.open(output) as dataset:
        assert dataset.compression.value == codec


def test_classify_converts_min_area_from_square_metres(ortho, output):
    mg.classify(ortho, get_mosaic_model(), output, min_area="19.5 m²")
    assert mg.classify(ortho, get_mosaic_model(), output, min_area=20).up_to_date
    with pytest.raises(mg.InputError, match="20m2"):
        mg.classify(ortho, get_mosaic_model(), output, min_area="2ha")


@pytest.mark.parametrize("layout", [{"nodata": 0}, {"interleave": "band"}])
def test_classify_runs_only_the_stored_blocks_of_a_sparse_file(tmp_path, layout):
    options = {"transform": TRANSFORM, "crs": "EPSG:32617", "tiled": True, "sparse_ok": True}
    path = tmp_path / "sparse.tif"
    values = np.maximum(generate_scene(256, 256, 1)[0], 1)
    with rasterio.open(
        path, "w", "GTiff", 40_000, 30_000, 3, dtype="uint8", **options, **layout
    ) as dataset:
        dataset.write(values, window=((20_480, 20_736), (4096, 4352)))
    summary = mg.classify(path, get_mosaic_model(), tmp_path / "map.tif", tile_size=2048)
    assert (summary.tiles_run, summary.pixels) == (1, 256**2)


def test_classify_writes_valid_xml_for_control_characters_in_class_names(ortho, tmp_path):
    legend = Legend.from_names({1: "a\x0bb", 2: "c\x00", 5: "d"})
    mg.classify(ortho, replace(get_mosaic_model(), legend=legend), tmp_path / "map.tif")
    sidecar = ElementTree.parse(tmp_path / "map.tif.aux.xml")
    assert [entry.text for entry in sidecar.iter("Category")][1:3] == ["a\ufffdb", "c\ufffd"]
