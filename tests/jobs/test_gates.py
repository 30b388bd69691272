"""Renaming, renumbering or merging classes is neither an area change nor a lost class."""

from pathlib import Path

import pytest
from models import generate_scene
from mosaics import FILE_WINDOWS, SHAPE, get_mosaic_model, write_mosaic_file

import mrhmm_geo as mg

pytestmark = pytest.mark.slow


@pytest.fixture
def job(ortho, model_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"images": "ortho", "model": model_file, "output": "map.tif"}


@pytest.fixture
def training_job(job):
    window = FILE_WINDOWS[4]
    classes = get_mosaic_model().legend.code_table[generate_scene(*SHAPE, 7)[1]]
    write_mosaic_file(Path("labels.tif"), classes[None, *window.slices], window.top, window.left)
    return job | {"model": "trained.npz", "train": {"labels": "labels.tif", "preset": "paper"}}


def write_legend(codes, names):
    rows = zip(get_mosaic_model().legend.codes, codes, names, strict=True)
    lines = ["label,code,name", *(f"{label},{code},{name}" for label, code, name in rows)]
    Path("legend.csv").write_text("\n".join(lines))
    return {"legend": "legend.csv"}


def get_changes(result):
    return {row["name"]: row["change"] for row in result.area_change}


def test_compute_area_change_matches_renamed_and_renumbered_classes(job):
    mg.run(job)
    for codes, names in (
        (get_mosaic_model().legend.codes, "abc"),
        ((30, 20, 10), "def"),
        ((10, 20, 30), "ghi"),
    ):
        assert get_changes(mg.run(job | write_legend(codes, names))) == dict.fromkeys(names, 0)
    assert get_changes(mg.run(job)) == dict.fromkeys(get_mosaic_model().legend.names, 0)


def test_compute_area_change_sums_merged_classes(job):
    mg.run(job)
    merged = mg.run(job | write_legend((10, 10, 20), "aab"))
    assert get_changes(merged) == pytest.approx({"a": 0, "b": 0}, abs=0.01)
    split = mg.run(job | write_legend((10, 11, 20), "xyb"))
    assert get_changes(split) == pytest.approx({"x + y": 0, "b": 0}, abs=0.01)


def test_class_loss_gate_accepts_classes_merged_for_training(training_job):
    mg.run(training_job)
    training_job["train"] |= write_legend((10, 10, 20), "aab")
    result = mg.run(training_job)
    assert result.status == "published"
    assert get_changes(result) == pytest.approx({"a": 0, "b": 0}, abs=0.1)


def test_class_loss_gate_detects_a_class_hidden_by_the_map_legend(training_job):
    training_job |= write_legend((10, 10, 20), "aab")
    mg.run(training_job)
    training_job["train"]["unlabelled"] = 5
    assert "lose the class 5." in mg.run(training_job).map.held
