"""Scores that are derived from a confusion matrix."""

import json

import pytest

from mrhmm_geo.metrics import Evaluation

EVALUATION = Evaluation([[20, 5, 0], [10, 15, 0], [0, 0, 0]], ["a", "<b>", "absent"])


def test_evaluation_computes_overall_scores():
    assert EVALUATION.accuracy == pytest.approx(0.7)
    assert EVALUATION.kappa == pytest.approx(0.4)
    assert EVALUATION.mean_iou == pytest.approx((20 / 35 + 15 / 30) / 2)


def test_evaluation_mean_iou_includes_a_class_that_is_only_mapped():
    assert Evaluation([[3, 1], [0, 0]], ["a", "b"]).mean_iou == pytest.approx((3 / 4 + 0) / 2)


def test_to_dict_gives_class_scores_as_json_values():
    first, _, absent = json.loads(json.dumps(EVALUATION.to_dict(), allow_nan=False))["classes"]
    assert first["precision"] == 20 / 30
    assert first["recall"] == 20 / 25
    assert first["f1"] == 40 / 55
    assert absent["iou"] is None


def test_evaluation_displays_as_text_and_escaped_html():
    assert "70.0%" in str(EVALUATION)
    assert "&lt;b&gt;" in EVALUATION._repr_html_()
