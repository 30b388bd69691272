"""Mislabelled features are reported, unless the user marks them with `keep`."""

import numpy as np
import pytest
from models import generate_scene, sample_label_squares
from rasters import write_features, write_raster

import mrhmm_geo as mg
from mrhmm_geo.training.label_noise import predict_leave_one_out


def test_predict_leave_one_out_equals_refitting_without_each_row():
    rng = np.random.default_rng(0)
    points = rng.normal(size=9)
    targets = rng.normal(size=(9, 2))
    ridges = rng.uniform(0.1, 1, 9)
    kernel = np.exp(-(np.subtract.outer(points, points) ** 2))
    for index, actual in enumerate(predict_leave_one_out(kernel, targets, ridges)):
        others = np.arange(9) != index
        matrix = kernel[others][:, others] + np.diag(ridges[others])
        weights = np.linalg.solve(matrix, targets[others])
        np.testing.assert_allclose(actual, kernel[index, others] @ weights)


@pytest.mark.slow
@pytest.mark.usefixtures("short_descent")
def test_train_reports_mislabelled_features_and_compares_the_shared_ones(tmp_path, caplog):
    pixels, true_labels = generate_scene(256, 256, 2)
    squares, classes = sample_label_squares(true_labels, 12, 10)
    image = write_raster(tmp_path / "a.tif", pixels)
    output = tmp_path / "model.npz"
    clean = mg.train(image, write_features(tmp_path / "a.gpkg", squares, code=classes), output)
    assert clean.to_dict()["contradicted"] == []
    assert clean.to_dict()["comparison"] is None
    assert clean.training.held_out["accuracy"] > 0.95
    assert "95% interval" in repr(clean)

    noisy_classes = np.array(classes)
    noisy_classes[[3, 25]] = 1, 0
    labels = write_features(tmp_path / "b.gpkg", squares, code=noisy_classes)
    mg.train(image, labels, output, overwrite=True)
    noisy = mg.Model.load(output)
    assert noisy.to_dict()["contradicted"] == [
        {"file": "b.gpkg", "fid": 4, "label": "1", "likely": "0"},
        {"file": "b.gpkg", "fid": 26, "label": "0", "likely": "2"},
    ]
    assert "contradict 2 feature" in repr(noisy)
    assert np.mean(mg.predict(image, noisy).values == true_labels) > 0.93

    comparison = noisy.to_dict()["comparison"]
    assert comparison["units"] == 28
    assert comparison["before"]["pixels"] == 28 * 144
    assert comparison["now"]["pixels"] == 28 * 144
    accuracy_change = comparison["now"]["accuracy"] - comparison["before"]["accuracy"]
    assert abs(accuracy_change) < comparison["change_interval"]
    assert comparison["change_interval"] < 0.2
    assert "Recall before" in noisy._repr_html_()

    keep_flags = np.full(len(classes), None)
    keep_flags[[0, 3, 4, 25]] = "x", " Yes", "no", "maybe"
    labels = write_features(tmp_path / "c.gpkg", squares, code=noisy_classes, Keep=keep_flags)
    flagged = mg.train(image, labels, output, overwrite=True)
    assert [row["fid"] for row in flagged.training.contradicted] == [26]
    assert "Feature 26 of" in caplog.text
    assert "'maybe'" in caplog.text
    assert "Contradicted, but marked with `keep`: 1 " in repr(flagged)
    assert flagged.digest == noisy.digest  # contradicted features are trained on, flagged or not
    assert "no significant change" in repr(flagged)
