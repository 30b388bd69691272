"""A map that the user has edited is replaced only with `overwrite=True`."""

import shutil
from pathlib import Path

import pytest
import rasterio
from mosaics import assert_expected_map, replace_mosaic_file
from servers import BUCKET, run_s3_server

import mrhmm_geo as mg

pytestmark = pytest.mark.slow

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.fixture
def job(ortho, model_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"images": "ortho", "model": model_file, "output": "map.tif", "confidence": "conf.tif"}


def replace_pixels(path):
    with rasterio.open(path, "r+", IGNORE_COG_LAYOUT_BREAK="YES") as dataset:
        values = dataset.read(1)
        values[:50, :50] = values.min()
        dataset.write(values, 1)


@pytest.mark.parametrize("name", ["map.tif", "conf.tif"])
@pytest.mark.parametrize("sidecar_state", ["kept", "rewritten", "deleted"])
def test_run_needs_overwrite_for_an_edited_raster(job, name, sidecar_state):
    mg.run(job)
    replace_pixels(name)
    if sidecar_state == "rewritten":
        Path(f"{name}.aux.xml").write_text("<PAMDataset/>")
    elif sidecar_state == "deleted":
        Path(f"{name}.aux.xml").unlink()
    edited_bytes = Path(name).read_bytes()
    for settings in job, job | {"effort": "fast"}:
        for force in False, True:
            with pytest.raises(mg.InputError, match=f"{name} was edited"):
                mg.run(settings, force=force)
            with pytest.raises(mg.InputError, match=f"{name} was edited"):
                mg.classify(**settings, overwrite="own", force=force)
    assert Path(name).read_bytes() == edited_bytes
    assert mg.run(job, overwrite=True).status == "published"
    assert mg.run(job).status == "up to date"
    assert_expected_map("map.tif")


def test_run_ignores_added_statistics_and_overviews(job, ortho):
    mg.run(job)
    with rasterio.open("map.tif") as dataset:
        dataset.stats()
    assert "STATISTICS_MEAN" in Path("map.tif.aux.xml").read_text()
    shutil.copy("conf.tif", "map.tif.ovr")
    assert mg.run(job).status == "up to date"
    replace_mosaic_file(ortho, 0)
    assert mg.run(job).status == "published"
    assert not Path("map.tif.ovr").exists()


def test_run_restores_a_missing_or_stale_sidecar(job):
    mg.run(job)
    expected = (sidecar := Path("map.tif.aux.xml")).read_bytes()
    Path("conf.tif.aux.xml").replace(sidecar)
    assert mg.run(job).status == "published"
    assert sidecar.read_bytes() == expected
    assert Path("conf.tif.aux.xml").exists()


def test_run_needs_overwrite_for_an_edited_map_in_s3(job):
    with run_s3_server() as s3:
        job |= {"output": f"s3://{BUCKET}/map.tif", "work_dir": "work"}
        mg.run(job)
        s3.get_file(f"{BUCKET}/map.tif", "copy.tif")
        replace_pixels("copy.tif")
        s3.put_file("copy.tif", f"{BUCKET}/map.tif")
        with pytest.raises(mg.InputError, match="was edited"):
            mg.run(job | {"effort": "fast"})
        assert s3.cat(f"{BUCKET}/map.tif") == Path("copy.tif").read_bytes()


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_run_replaces_an_unedited_map_of_a_previous_release(job, release):
    for path in (STORED_DIRECTORY / release).glob("map.tif*"):
        shutil.copy(path, ".")
    assert mg.run(job, skip_gates=True).status == "published"


def test_run_verifies_a_map_without_trailer_by_its_sidecar(job):
    for path in (STORED_DIRECTORY / "0.2.0").glob("map.tif*"):
        shutil.copy(path, ".")
    replace_pixels("map.tif")
    with pytest.raises(mg.InputError, match="was edited"):
        mg.run(job)
    Path("map.tif.aux.xml").unlink()
    with pytest.raises(mg.InputError, match="may have been edited"):
        mg.run(job)
