"""The option `legend` of `classify` and `predict`."""

import numpy as np
import pytest
from mosaics import get_expected_map, get_mosaic_model, read_first_band

import mrhmm_geo as mg
from mrhmm_geo.maps.metadata import read_legend

pytestmark = pytest.mark.slow


def write_legend(directory, text):
    (directory / "legend.csv").write_bytes(text.encode())
    return directory / "legend.csv"


def test_classify_applies_new_codes_without_retraining(tmp_path, ortho):
    a, b, c = get_mosaic_model().legend.codes
    legend = write_legend(tmp_path, f"label,code,name\n{a},30,x\n{b},20,y\n{c},10,z")
    mg.classify(ortho, get_mosaic_model(), tmp_path / "map.tif", legend=legend)
    old = get_expected_map()[0]
    new = np.select([old == a, old == b, old == c], [30, 20, 10], 255)
    assert np.array_equal(read_first_band(tmp_path / "map.tif"), new)
    stored = read_legend(str(tmp_path / "map.tif"))
    assert (stored.codes, stored.names) == ((30, 20, 10), ("x", "y", "z"))


def test_predict_and_classify_sum_the_probabilities_of_merged_classes(tmp_path, ortho):
    a, b, c = get_mosaic_model().legend.codes
    legend = write_legend(tmp_path, f"label,code,name\n{a},8,both\n{b},9,other\n{c},8,both")
    probabilities = mg.predict(ortho, get_mosaic_model(), output="probabilities").values
    sums, valid = (
        np.stack([probabilities[0] + probabilities[2], probabilities[1]]),
        ~np.isnan(probabilities[0]),
    )
    merged = mg.predict(
        ortho, get_mosaic_model(), output="probabilities", legend=legend, tile_size=256
    )
    np.testing.assert_allclose(merged.values, sums, atol=1e-6)

    map_path = tmp_path / "map.tif"
    confidence_path = tmp_path / "confidence.tif"
    mg.classify(ortho, get_mosaic_model(), map_path, legend=legend, confidence=confidence_path)
    assert np.array_equal(read_first_band(map_path), np.where(valid, 8 + (sums[1] > sums[0]), 255))
    assert np.array_equal(
        read_first_band(confidence_path), np.where(valid, np.rint(100 * sums.max(axis=0)), 255)
    )
    assert ((get_expected_map()[0] == b) & (read_first_band(map_path) == 8)).any()
    write_legend(tmp_path, legend.read_text().replace("both", "either"))
    with pytest.raises(mg.InputError, match="the legend changed"):
        mg.classify(ortho, get_mosaic_model(), map_path, legend=legend, confidence=confidence_path)
