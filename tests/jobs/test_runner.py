"""Complete jobs: incremental runs, quality gates, summaries, reports and clusters."""

import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from models import generate_scene
from mosaics import (
    FILE_WINDOWS,
    SHAPE,
    assert_expected_map,
    get_expected_map,
    get_mosaic_model,
    read_first_band,
    replace_mosaic_file,
    write_mosaic_file,
)
from servers import BUCKET, run_s3_server

import mrhmm_geo as mg
from mrhmm_geo.execution import progress
from mrhmm_geo.jobs.cluster import open_cluster
from mrhmm_geo.jobs.job_file import Cluster
from mrhmm_geo.report import page

pytestmark = pytest.mark.slow

EXTENT = 500_000, 4_000_000 - SHAPE[0], 500_000 + SHAPE[1], 4_000_000
LOCAL_CLUSTER = {
    "class": "distributed.LocalCluster",
    "arguments": {"processes": False, "n_workers": 1},
}


@pytest.fixture
def job(ortho, model_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"images": "ortho", "model": model_file, "output": "map.tif", "tile_size": 128}


def read_summary():
    return json.loads(Path("map.summary.json").read_text())


def write_labels(path, window):
    classes = get_mosaic_model().legend.code_table[generate_scene(*SHAPE, 7)[1]]
    write_mosaic_file(Path(path), classes[None, *window.slices], window.top, window.left)
    return path


def test_run_publishes_and_is_then_up_to_date(job, caplog):
    job |= {"store": "a.zarr", "cluster": LOCAL_CLUSTER}
    job["reference"] = {"labels": write_labels("truth.tif", FILE_WINDOWS[4])}
    caplog.set_level("INFO", "mrhmm_geo")
    first = mg.run(job)
    assert_expected_map("map.tif")
    assert read_summary()["status"] == "published"
    assert read_summary()["evaluation"]["accuracy"] > 0.9
    assert first.areas["pixels"] == np.count_nonzero(get_expected_map()[0] != 255)
    assert "Starting a" in caplog.text
    report = Path("map.report.html").read_bytes()

    caplog.clear()
    second = mg.run(job)
    assert second.status == "up to date"
    assert set(second.seconds) == {"model", "features", "map"}
    assert (second.areas, second.evaluation) == (first.areas, first.evaluation)
    assert second.locations == first.locations
    assert Path("map.report.html").read_bytes() == report
    assert "Starting a" not in caplog.text

    write_labels("truth.tif", FILE_WINDOWS[1])
    assert mg.run(job).evaluation["pixels"] != first.evaluation["pixels"]
    Path("map.report.html").unlink()
    assert Path(mg.run(job).report).exists()


@pytest.mark.parametrize("store", [None, "a.zarr"])
def test_run_incrementally_equals_a_fresh_run(job, ortho, store):
    job |= {"extent": EXTENT, "store": store, "max_loss": 0.5}
    (ortho / "5.tif").rename("5.tif")
    mg.run(job)
    for change in (
        lambda: Path("5.tif").rename(ortho / "5.tif"),
        lambda: replace_mosaic_file(ortho, 0),
        lambda: (ortho / "2.tif").unlink(),
    ):
        change()
        map_summary = mg.run(job).map
        assert map_summary.published
        assert map_summary.tiles_run
        assert map_summary.tiles_reused
    fresh = mg.run(job | {"output": "fresh.tif", "store": None, "tile_size": None})
    np.testing.assert_array_equal(read_first_band("map.tif"), read_first_band("fresh.tif"))
    assert read_summary()["areas"] == fresh.areas


def test_run_reports_why_no_tile_was_reused(job):
    mg.run(job)
    mg.run(job | {"effort": "fast"})
    assert read_summary()["map"]["reason"] == "the effort changed"


def test_run_retrains_only_for_changes_under_the_labels(job, ortho):
    labels = write_labels("labels.tif", FILE_WINDOWS[3])
    job |= {"model": "m.npz", "train": {"labels": labels, "preset": "paper"}}
    before = set(Path().rglob("*"))
    assert mg.run(job, dry_run=True).training == "would train"
    assert set(Path().rglob("*")) == before
    assert mg.run(job).training == "trained"

    replace_mosaic_file(ortho, 2)
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    plan = mg.run(job | {"cluster": LOCAL_CLUSTER}, dry_run=True)
    assert {path: path.stat().st_mtime_ns for path in Path().rglob("*")} == before
    result = mg.run(job)
    assert plan.training == result.training == "up to date"
    assert 0 < plan.map.tiles_run == result.map.tiles_run < result.map.tiles_total

    replace_mosaic_file(ortho, 3)
    result = mg.run(job)
    assert (result.training, result.map.reason) == ("trained", "the model changed")


def test_run_holds_the_map_for_an_anomalous_file(job, ortho):
    mg.run(job | {"hold_unusual": True})
    replace_mosaic_file(ortho, 4, lambda values: values[::-1])
    assert mg.run(job | {"hold_unusual": True}).status == "held"
    assert_expected_map("map.tif")
    assert read_summary()["map"]["unusual"] == [str(ortho / "4.tif")]
    assert "4.tif" in Path("map.report.html").read_text()
    result = mg.run(job | {"hold_unusual": True}, skip_gates=True)
    assert (result.status, result.map.tiles_run) == ("published", 0)


def test_run_keeps_its_tiles_and_a_held_map_in_s3(job, ortho):
    job |= {"output": f"s3://{BUCKET}/map.tif", "hold_unusual": True}
    with run_s3_server() as s3:
        mg.run(job)
        replace_mosaic_file(ortho, 4, lambda values: values[::-1])
        held = mg.run(job)
        assert held.status == "held"
        assert held.area_change
        assert s3.exists(f"{BUCKET}/map.tif.work/held.tif")
        result = mg.run(job, skip_gates=True)
        assert (result.status, result.map.tiles_run) == ("published", 0)
        assert not s3.glob(f"{BUCKET}/map.tif.work/held*")


def test_run_writes_a_summary_and_keeps_the_map_after_a_failure(job, ortho):
    mg.run(job)
    (ortho / "3.tif").write_bytes(b"no raster")
    with pytest.raises(mg.InputError):
        mg.run(job)
    assert read_summary()["status"] == "failed"
    assert "3.tif" in read_summary()["error"]
    assert_expected_map("map.tif")


@pytest.mark.parametrize("name", ["map.tif", "map.summary.json", "map.report.html"])
def test_run_needs_overwrite_for_an_unrelated_file(job, name):
    Path(name).write_text("user data")
    with pytest.raises(mg.InputError, match="overwrite=True"):
        mg.run(job)
    assert Path(name).read_text() == "user data"
    assert mg.run(job, overwrite=True).status == "published"


@pytest.mark.parametrize("output", ["truth.tif", "ortho/1.tif"])
def test_run_never_overwrites_an_input(job, output):
    job["reference"] = {"labels": write_labels("truth.tif", FILE_WINDOWS[4])}
    before = Path(output).read_bytes()
    with pytest.raises(mg.InputError, match="would overwrite"):
        mg.run(job | {"output": output}, overwrite=True)
    assert Path(output).read_bytes() == before


def test_run_accepts_outputs_in_the_imagery_directory(job):
    job |= {"output": "ortho/map.tif", "confidence": "ortho/confidence.tif", "store": "a.zarr"}
    assert [mg.run(job).status for _ in range(2)] == ["published", "up to date"]


def test_run_writes_outputs_to_s3(job):
    with run_s3_server() as s3:
        job |= {"output": f"s3://{BUCKET}/map.tif", "work_dir": "work"}
        assert [mg.run(job).status for _ in range(2)] == ["published", "up to date"]
        assert json.loads(s3.cat(f"{BUCKET}/map.summary.json"))["areas"]["pixels"]
        assert page.REPORT_MARKER in s3.cat(f"{BUCKET}/map.report.html")


def test_run_escapes_class_names_in_the_report(job):
    names = ("<script>a</script>", 'R&D "x"', "=1+1")
    replace(get_mosaic_model(), legend=replace(get_mosaic_model().legend, names=names)).save(
        "renamed.npz"
    )
    result = mg.run(
        job
        | {"model": "renamed.npz", "reference": {"labels": write_labels("a.tif", FILE_WINDOWS[4])}}
    )
    texts = []
    tags = []
    parser = HTMLParser()
    parser.handle_data = texts.append
    parser.handle_starttag = lambda *tag: tags.append(tag)
    parser.feed(Path("map.report.html").read_text())
    assert all(texts.count(name) >= 5 for name in names)  # the legend, and three tables
    assert "script" not in dict(tags)
    links = [value for _, pairs in tags for key, value in pairs if key in ("src", "href")]
    assert len(links) == 1 + 3 * len(result.locations["errors"])
    assert all(link.startswith("data:image/") for link in links)


def test_run_reports_a_detail_and_an_overview_of_a_large_mosaic(job, ortho):
    write_mosaic_file(ortho / "far.tif", generate_scene(64, 64, 1)[0], 30_000, 40_000)
    report = Path(mg.run(job | {"tile_size": None}).report).read_text()
    assert f"rows 0 to {SHAPE[0]} and columns 0 to {SHAPE[1]}" in report
    assert 'viewBox="0 0 40064 30064"' in report
    assert len(report) < 500_000


def test_open_cluster_listens_on_loopback_only():
    import psutil

    def get_listening_addresses():
        sockets = psutil.Process().net_connections()
        return {socket.laddr for socket in sockets if socket.status == "LISTEN"}

    before = get_listening_addresses()
    with open_cluster(Cluster.model_validate(LOCAL_CLUSTER)) as get_executor:
        assert get_executor().client.nthreads()
        assert {address.ip for address in get_listening_addresses() - before} == {"127.0.0.1"}
    assert get_listening_addresses() <= before


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        ({"class": "absent.Cluster"}, "cannot be imported"),
        ({"class": "pathlib.Path"}, "not a Dask cluster class"),
        (LOCAL_CLUSTER | {"arguments": {"security": "yes"}}, "rejected cluster.arguments"),
    ],
)
def test_run_rejects_an_invalid_cluster(job, cluster, message):
    with pytest.raises(mg.InputError, match=message):
        mg.run(job | {"cluster": cluster})


def test_run_connects_to_a_scheduler_with_tls(job):
    from distributed import LocalCluster, Security

    security = Security.temporary()
    Path("cert.pem").write_text(security.tls_client_cert)
    Path("key.pem").write_text(security.tls_client_key)
    tls = {"ca_file": "cert.pem", "cert": "cert.pem", "key": "key.pem"}
    loopback = {"host": "127.0.0.1", "protocol": "tls://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(processes=False, security=security, **loopback) as cluster:
        address = {"scheduler": cluster.scheduler_address}
        with pytest.raises(mg.InputError, match="certificates"):
            mg.run(job | {"cluster": address})
        mg.run(job | {"cluster": address | {"tls": tls}})
        assert cluster.workers[0].state.executed_count
    assert_expected_map("map.tif")


@pytest.mark.parametrize("store", [None, "a.zarr"])
def test_coverage_gate_holds_an_incomplete_upload_without_changing_files(job, ortho, store):
    job["store"] = store
    mg.run(job)
    work_files = {path: path.read_bytes() for path in Path().glob("*.*/**/*") if path.is_file()}
    for number in range(1, 6):
        (ortho / f"{number}.tif").rename(f"{number}.moved")
    held = mg.run(job)
    assert held.status == read_summary()["status"] == "held"
    for text in str(held), read_summary()["map"]["held"], Path("map.report.html").read_text():
        assert "82%" in text
        assert "1.tif, 2.tif" in text
    assert_expected_map("map.tif")
    assert work_files
    assert all(path.read_bytes() == content for path, content in work_files.items())
    for number in range(1, 6):
        Path(f"{number}.moved").rename(ortho / f"{number}.tif")
    assert mg.run(job).status == "up to date"


@pytest.mark.parametrize("override", ["max_loss", "skip_gates"])
def test_coverage_gate_holds_a_loss_to_nodata_until_overridden(job, ortho, override):
    mg.run(job)
    replace_mosaic_file(ortho, 4, lambda values: values * 0)
    assert [mg.run(job).status for _ in range(2)] == ["held", "held"]
    if override == "max_loss":
        result = mg.run(job | {"max_loss": 0.3})
    else:
        result = mg.run(job, skip_gates=True)
    assert (result.status, result.map.tiles_run) == ("published", 0)


def test_coverage_gate_is_overridden_only_by_skip_gates(job, ortho, caplog):
    mg.run(job)
    for number in 2, 5:
        (ortho / f"{number}.tif").unlink()
    result = mg.run(job, overwrite=True, force=True)
    assert result.status == "held"
    assert "`skip_gates=True`" in result.map.held
    assert mg.run(job, skip_gates=True).status == "published"
    assert re.search("Skipped a failed quality gate.*Missing: 2.tif, 5.tif", caplog.text)


def test_coverage_gate_accepts_renamed_files(job, ortho):
    mg.run(job)
    for path in list(ortho.iterdir()):
        path.rename(ortho / f"2027-{path.name}")
    assert mg.run(job).status == "published"


def test_run_rejects_a_concurrent_run_and_keeps_the_summary(job):
    mg.run(job)
    before = read_summary()
    summaries = []

    def start_second_run(*_):
        with pytest.raises(mg.InputError, match="Another run"):
            mg.run(job)
        summaries.append(read_summary())

    with progress.register_listener(start_second_run):
        forced = mg.run(job, force=True)
    assert summaries
    assert all(summary == before for summary in summaries)
    assert (forced.status, forced.map.tiles_reused) == ("published", 0)


def test_coverage_gate_holds_a_mask_with_missing_files(job):
    clear = np.zeros((1, SHAPE[0], SHAPE[1] // 2), "uint8")
    for left in 0, SHAPE[1] // 2:
        write_mosaic_file(Path(f"clouds/{left}.tif"), clear, 0, left)
    assert mg.run(job | {"mask": "clouds"}).status == "published"
    Path("clouds/350.tif").unlink()
    held = mg.run(job | {"mask": "clouds"})
    assert held.status == "held"
    assert "Missing: 350.tif" in held.map.held


def test_class_loss_gate_holds_a_model_that_lost_a_class(job):
    labels = write_labels("labels.tif", FILE_WINDOWS[4])
    job |= {"model": "m.npz", "train": {"labels": labels, "preset": "paper"}}
    mg.run(job)
    job["train"]["unlabelled"] = 5
    assert "lose the class 5" in mg.run(job).map.held
    assert mg.run(job, skip_gates=True).status == "published"
