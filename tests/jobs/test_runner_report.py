"""The locations and the other sections for quality control in a job's report."""

from pathlib import Path

import numpy as np
import pytest
from mosaics import get_expected_map, replace_mosaic_file, write_mosaic_file

import mrhmm_geo as mg

pytestmark = pytest.mark.slow


@pytest.fixture
def job(ortho, model_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"images": "ortho", "model": model_file, "output": "map.tif"}


def test_run_reports_a_planted_error_and_change(job):
    codes = get_expected_map()[0]
    truth = np.where(codes == 255, 0, codes).astype(np.uint8)
    row, column = 400, 100
    is_planted = np.zeros(codes.shape, bool)
    is_planted[row : row + 3, column : column + 3] = True
    truth[is_planted] = next(code for code in np.unique(truth)[1:] if code != codes[row, column])
    write_mosaic_file(Path("truth.tif"), truth[None])
    write_mosaic_file(Path("fix&<b>.tif"), truth[None, 500:510, 600:620], 500, 600)
    job |= {"confidence": "confidence.tif", "overrides": ["fix&<b>.tif"]}
    job["reference"] = {"labels": "truth.tif", "objects": True}
    job["compare"] = {"old": "truth.tif", "min_area": 20}
    result = mg.run(job)
    assert result.locations["errors"] == result.locations["changes"]
    assert is_planted[result.locations["errors"][0]["row"], result.locations["errors"][0]["column"]]
    assert len(result.locations["low_confidence"]) == 4
    report = Path(result.report).read_text("utf-8")
    texts = "EPSG:32617", "<dd>1 m</dd>", "User's accuracy", "Largest errors", "Lowest confidence"
    offsets = [report.index(text) for text in (*texts, "Largest changes", "fix&amp;&lt;b&gt;.tif")]
    assert offsets == sorted(offsets)
    assert "By object" in report
    assert f"{result.comparison['ignored']['pixels']} px in changes smaller than 20 px" in report
    assert "Overridden" in Path("confidence.qml").read_text()


def test_run_compares_a_held_map_with_the_published_one(job, ortho):
    assert mg.run(job).locations == {}
    replace_mosaic_file(ortho, 4)
    replace_mosaic_file(ortho, 1, np.zeros_like)
    result = mg.run(job)
    assert result.status == "held"
    assert result.locations["changes"]
    assert "differ from the published map" in Path(result.report).read_text("utf-8")
