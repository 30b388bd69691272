"""Reading and validation of job files."""

import os

import pytest

from mrhmm_geo import InputError
from mrhmm_geo.jobs.job_file import MAX_JOB_BYTES, load_job

JOB = 'images = "ortho/*.tif"\nmodel = "../modèle.npz"\noutput = "s3://bucket/map.tif"\n'


@pytest.fixture
def load_text(tmp_path):
    def write_and_load(text, encoding="utf-8"):
        (tmp_path / "job.toml").write_bytes(text.encode(encoding))
        return load_job(tmp_path / "job.toml")

    return write_and_load


def test_load_job_resolves_paths_against_the_job_file(load_text, tmp_path):
    job = load_text(JOB + 'aoi = "town.gpkg"\n[reference]\nlabels = ["a.tif", "/b.tif"]')
    assert job.images == [f"{tmp_path}/ortho/*.tif"]
    assert job.model == f"{tmp_path.parent}/modèle.npz"
    assert job.aoi == f"{tmp_path}/town.gpkg"
    assert job.reference.labels == [f"{tmp_path}/a.tif", "/b.tif"]
    assert job.summary_path == "s3://bucket/map.summary.json"


def test_load_job_accepts_a_bom_and_crlf(load_text):
    assert load_text(JOB.replace("\n", "\r\n"), "utf-8-sig") == load_text(JOB)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOB + "tilesize = 512", "unknown key 'tilesize'; did you mean 'tile_size'"),
        (JOB + '[train]\nlabels = "a"\nfeild = "b"', "train: unknown key 'feild'; did you mean"),
        (JOB + "[cluster]\nmin_area = 5", "cluster: unknown key 'min_area'; choose from workers"),
        (JOB.replace("model", "#"), "model: missing"),
        (JOB + 'decoder = "quick"', "decoder: .*'progressive' or 'joint'"),
        (JOB + "extent = [1, 2, 3]", "extent: expected left, bottom, right and top"),
        (JOB + "aoi = [1, 2]", "aoi: expected left, bottom, right and top"),
        (JOB + "tile_size = true", "tile_size: "),
        (JOB + 'report = "ortho/1.tif"', "report: .*html"),
        (JOB + '[cluster]\nworkers = 2\nscheduler = "a:1"', "only one of"),
        (JOB + "[cluster]\nscale = 2", "need a class"),
        (JOB + '[cluster]\nscheduler = "a:1"\ntls = {ca_file = "a", cert = "b"}', "tls://"),
        (JOB + "min_area = ", "not valid TOML"),
    ],
)
def test_load_job_names_an_invalid_key(load_text, text, message):
    with pytest.raises(InputError, match=message):
        load_text(text)


def test_load_job_rejects_an_unreadable_file(load_text, tmp_path):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        load_text(JOB, "utf-16")
    with pytest.raises(InputError, match="cannot be read"):
        load_job(tmp_path / "absent.toml")


def test_load_job_leaves_the_tiles_of_a_map_in_s3_next_to_it_by_default(tmp_path):
    keys = 'images = "ortho"\nmodel = "model.npz"\noutput = "s3://maps/map.tif"\n'
    (path := tmp_path / "job.toml").write_text(keys)
    assert load_job(path).work_dir is None
    path.write_text(keys + 'work_dir = "scratch"')
    assert load_job(path).work_dir == str(tmp_path / "scratch")


@pytest.mark.parametrize("path", [r'"maps\new"', r'"C:\Users\maps"', r"'s3://maps\new'"])
@pytest.mark.parametrize(
    "template",
    ["work_dir = {}", "aoi = {}", "[train]\nlabels = [{}]", "[polygons]\noutput = {}"],
)
def test_load_job_explains_a_backslash(load_text, template, path):
    with pytest.raises(InputError, match="backslash"):
        load_text(JOB + template.format(path))


@pytest.mark.skipif(os.name == "nt", reason="These paths are valid on Windows.")
@pytest.mark.parametrize(
    ("path", "message"), [(r"'maps\new'", "backslash"), ('"C:/maps"', "drive letter")]
)
def test_load_job_rejects_a_windows_path_on_other_systems(load_text, path, message):
    with pytest.raises(InputError, match=f"store: .*{message}"):
        load_text(f"{JOB}store = {path}")


def test_load_job_rejects_an_oversized_file(tmp_path):
    with (path := tmp_path / "mosaic.tif").open("wb") as file:
        file.truncate(MAX_JOB_BYTES + 1)
    with pytest.raises(InputError, match="larger than 16 MiB"):
        load_job(path)
