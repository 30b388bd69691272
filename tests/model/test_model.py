"""The text and HTML descriptions of a model and of its training record."""

from dataclasses import replace
from pathlib import Path

import pytest

import mrhmm_geo as mg
from mrhmm_geo.legend import Legend
from mrhmm_geo.model.record import FEATURE_GROUPS, format_score_lines

STORED = Path(__file__).parents[1] / "stored"


def test_repr_html_escapes_class_names():
    legend = Legend.from_names({1: "<b>", 2: "a & b", 3: "c"})
    model = replace(mg.Model.load(STORED / "0.2.0/dense.npz"), legend=legend)
    assert "&lt;b&gt;" in model._repr_html_()
    assert "a & b" in str(model)


def test_repr_omits_the_interval_that_release_1_did_not_store():
    text = repr(mg.Model.load(STORED / "0.1.0/dense.npz"))
    assert "Held-out score: accuracy 99.0%, mean IoU 98.0% on 15,600 pixels of " in text


@pytest.mark.parametrize(
    ("accuracy", "expected"), [(0.98, "68.0% to 100.0%"), (0.1, "0.0% to 40.0%")]
)
def test_format_score_lines_clips_the_interval(accuracy, expected):
    held_out = {"classes": [], "mean_iou": 0.5, "pixels": 9, "of": FEATURE_GROUPS}
    lines = format_score_lines(held_out | {"accuracy": accuracy, "accuracy_interval": 0.3})
    assert expected in lines[0]
