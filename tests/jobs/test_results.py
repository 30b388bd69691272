"""The steps of a job that read its map."""

import threading
from pathlib import Path

import numpy as np
import pytest
from class_maps import read_features, write_sample_labels
from models import LEGEND, generate_scene
from mosaics import SHAPE, TRANSFORM, get_expected_map, replace_mosaic_file, write_mosaic_file
from servers import BUCKET, run_s3_server

import mrhmm_geo as mg
from mrhmm_geo.analysis import class_map
from mrhmm_geo.analysis.estimates import format_fraction_estimate
from mrhmm_geo.execution.executor import Executor

pytestmark = pytest.mark.slow

TRUTH = LEGEND.code_table[generate_scene(*SHAPE, 7)[1]]


@pytest.fixture
def job(ortho, model_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mg.polygons(write_mosaic_file(tmp_path / "old.tif", TRUTH[None]), "parcels.gpkg", simplify=3)
    return {
        "images": "ortho",
        "model": model_file,
        "output": "map.tif",
        "sample": {"output": "points.gpkg", "per_class": 30},
        "polygons": {"output": "water.fgb", "classes": ["water"]},
        "areas": {"zones": "parcels.gpkg", "output": "parcels.csv"},
        "compare": {"old": "old.tif", "output": "change.tif"},
    }


def test_run_recomputes_a_result_only_if_its_file_is_missing(job):
    assert mg.run(job, dry_run=True).status == "planned"
    assert not Path("points.gpkg").exists()
    first = mg.run(job)
    mapped = get_expected_map()[0]
    assert first.sample["points"] == 90
    assert "Polygons: " in str(first)
    assert read_features("water.fgb")[1]["square_metres"].sum() == np.sum(mapped == 1)
    assert first.comparison["changed_square_metres"] == np.sum((mapped != TRUTH) & (mapped != 255))
    assert len(Path("parcels.csv").read_text().splitlines()) == 1 + 3 * first.zones["zones"]
    second = mg.run(job)
    assert set(second.seconds) == {"model", "map"}
    assert second.comparison == first.comparison
    Path("water.fgb").unlink()
    third = mg.run(job)
    assert not third.polygons["up_to_date"]
    assert third.sample["up_to_date"]


def test_run_passes_object_and_change_options_to_its_steps(job):
    job["polygons"] = {"output": "cover.gpkg", "regularize": ["water"]}
    job["compare"] |= {"min_area": "20m2", "min_confidence": 70}
    job["reference"] = {"labels": "old.tif", "objects": True}
    with pytest.raises(mg.InputError, match="needs the top-level key confidence"):
        mg.run(job)
    result = mg.run(job | {"confidence": "confidence.tif"})
    assert result.comparison["ignored"]["low_confidence_pixels"] > 0
    assert sum(row["matched"] for row in result.evaluation["objects"]) > 0
    assert 50 < np.nanmedian(read_features("cover.gpkg")[1]["confidence"]) <= 100
    assert mg.polygons("map.tif", "cover.gpkg", regularize="water").up_to_date


@pytest.mark.parametrize("worker_state", ["shared", "other files", "failing"])
def test_run_computes_results_on_a_cluster_that_can_read_the_files(
    job, local_client, monkeypatch, worker_state
):
    original = class_map.ClassRaster.read
    thread_names = []

    def read_and_record(*arguments, **options):
        name = threading.current_thread().name
        thread_names.append(name)
        if worker_state == "failing" and "Dask" in name:
            raise FileNotFoundError("map.tif")
        return original(*arguments, **options)

    monkeypatch.setattr(class_map.ClassRaster, "read", read_and_record)
    if worker_state == "other files":
        monkeypatch.setattr(Executor, "call_workers", lambda *_: [["another signature"]])
    result = mg.run(job | {"cluster": {"scheduler": local_client.scheduler.address}})
    mapped = get_expected_map()[0]
    assert result.comparison["changed_square_metres"] == np.sum((mapped != TRUTH) & (mapped != 255))
    assert read_features("water.fgb")[1]["square_metres"].sum() == np.sum(mapped == 1)
    assert any("Dask" in name for name in thread_names) == (worker_state != "other files")
    assert any(name.startswith("mrhmm") for name in thread_names) == (worker_state != "shared")


def test_run_keeps_a_labelled_sample_and_reports_its_estimates(job, ortho):
    job["reference"] = {"labels": "points.gpkg"}
    assert mg.run(job).evaluation is None
    before = Path(write_sample_labels("points.gpkg", TRUTH, transform=TRANSFORM)).read_bytes()
    replace_mosaic_file(ortho, 4)
    result = mg.run(job, overwrite=True)
    assert Path("points.gpkg").read_bytes() == before
    scores = result.evaluation
    page = Path("map.report.html").read_text("utf-8")
    headline = format_fraction_estimate(scores, "accuracy")
    assert headline in page
    assert headline in str(result)
    assert "Estimated hectares" in page
    assert result.comparison["scores"]["old"]["accuracy"] == pytest.approx(1)
    assert "Better" in page


def test_check_paths_rejects_errors_before_the_map_is_made(job):
    Path("user.csv").write_text("a,b")
    for table, message in (
        ({"polygons": {"output": "a.dxf"}}, "ends in .gpkg"),
        ({"polygons": {"output": "parcels.gpkg"}}, "would overwrite"),
        ({"areas": {"zones": "parcels.gpkg", "output": "user.csv"}}, "overwrite=True"),
        ({"areas": {"output": "a.csv"}}, "areas.zones: missing"),
        ({"compare": {"old": "map.tif"}}, "would overwrite"),
        ({"compare": {"old": "absent.tif"}}, "does not exist"),
    ):
        with pytest.raises(mg.InputError, match=message):
            mg.run(job | table)
    assert not Path("map.tif").exists()


def test_run_writes_results_to_s3(job):
    with run_s3_server():
        for name in "sample", "polygons", "areas", "compare":
            job[name]["output"] = f"s3://{BUCKET}/{job[name]['output']}"
        first = mg.run(job)
        second = mg.run(job | {"report": "other.html"})
    for name in "sample", "polygons", "comparison":
        assert getattr(second, name) == getattr(first, name) | {"up_to_date": True}
