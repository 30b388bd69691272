"""The training settings and their provenance."""

from dataclasses import fields

import pytest

from mrhmm_geo.errors import InputError
from mrhmm_geo.features.config import FeatureConfig
from mrhmm_geo.training.dataset import TrainingSettings


def test_to_dict_has_a_key_for_every_setting():
    """A setting without a key would not make `train` retrain."""
    assert len(TrainingSettings().to_dict()) == len(fields(TrainingSettings))


@pytest.mark.parametrize(
    ("preset", "level_count", "seed", "message"),
    [
        ("best", None, 0, "`preset` is 'best'"),
        ("default", 0, 0, "`levels` is 0"),
        ("paper", 5, 0, "`levels` is 5"),
        ("default", None, -1, "`seed` is -1"),
    ],
)
def test_from_options_rejects_invalid_values(preset, level_count, seed, message):
    with pytest.raises(InputError, match=message):
        TrainingSettings.from_options(preset, level_count, FeatureConfig(), seed)
