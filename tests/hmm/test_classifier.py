"""A classifier rejects invalid parameters on construction, and names them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mrhmm_geo.model.model import Model

CLASSIFIER = Model.load(Path(__file__).parents[1] / "stored/0.2.0/dense.npz").classifier


def test_classifier_rejects_several_rounds_below_the_coarsest_level():
    finest, *coarser = CLASSIFIER.levels
    finest = replace(finest, neighbours=np.concatenate([finest.neighbours] * 2))
    with pytest.raises(ValueError, match="round count has the value 2"):
        replace(CLASSIFIER, levels=(finest, *coarser))


@pytest.mark.parametrize("repeat_count", [0, 5])
def test_classifier_rejects_an_invalid_level_count(repeat_count):
    with pytest.raises(ValueError, match=r"level count .* expected 1 to 4"):
        replace(CLASSIFIER, levels=CLASSIFIER.levels * repeat_count)


def test_classifier_reports_the_actual_and_expected_shape():
    extractor = replace(CLASSIFIER.extractor, log_offset=np.zeros(4, np.int64))
    message = r"log_offset has shape \(4,\) and dtype int64; expected shape \(5,\) and a float"
    with pytest.raises(ValueError, match=message):
        replace(CLASSIFIER, extractor=extractor)
