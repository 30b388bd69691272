"""Validation of the feature configuration."""

import pytest

from mrhmm_geo import InputError
from mrhmm_geo.features.config import FeatureConfig


@pytest.mark.parametrize("wavelet", ["morl", "db20"])
def test_feature_config_rejects_continuous_and_long_wavelets(wavelet):
    with pytest.raises(InputError, match=wavelet):
        FeatureConfig(wavelet)
