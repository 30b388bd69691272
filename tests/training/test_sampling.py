"""One large label feature must not dominate the training sample or the score."""

import numpy as np
import pytest
from models import generate_scene, sample_label_squares
from rasters import make_box, write_features, write_raster

import mrhmm_geo as mg
from mrhmm_geo.training.sampling import compute_size_cap, find_excess_pixels
from mrhmm_geo.window import Window


@pytest.mark.parametrize("sizes", [[5], [5, 10**6], [100] * 4, range(500, 2500, 10)])
def test_compute_size_cap_spares_few_or_similar_sizes(sizes):
    assert compute_size_cap(np.array(sizes)) >= max(sizes)


@pytest.mark.parametrize("large_count", [1, 5, 30])
def test_compute_size_cap_limits_each_size_to_2_percent(large_count):
    sizes = np.array([100] * 300 + [10**6] * large_count)
    capped_sizes = np.minimum(sizes, compute_size_cap(sizes))
    assert capped_sizes.max() / capped_sizes.sum() == pytest.approx(0.02)


def make_feature_ids(side):
    """Return 256 x 512 ids: feature 0 fills the right half, and 64 squares lie in the left."""
    ids = np.full((256, 512), -1, np.int8)
    ids[:, 256:] = 0
    for index, square in enumerate(Window.from_shape((256, 256)).iter_tiles(32, 32)):
        ids[square.slices][:side, :side] = index + 1
    return ids


@pytest.mark.parametrize("side", [1, 16])
def test_find_excess_pixels_subsamples_only_the_large_feature(side):
    ids = make_feature_ids(side)
    (excess_mask,) = find_excess_pixels(
        [ids], [np.ones(ids.shape, bool)], [Window.from_shape(ids.shape)]
    )
    assert np.unique(ids[excess_mask]).tolist() == [0]
    sample = ids[(ids >= 0) & ~excess_mask]
    assert np.mean(sample == 0) == pytest.approx(0.2, abs=0.02)


def test_find_excess_pixels_is_independent_of_the_windows():
    ids = make_feature_ids(16)
    (expected,) = find_excess_pixels(
        [ids], [np.ones(ids.shape, bool)], [Window.from_shape(ids.shape)]
    )
    windows = [Window(0, 0, 256, 400), Window(0, 300, 256, 512)]
    counted_masks = [np.ones(window.shape, bool) for window in windows]
    counted_masks[1][:, :100] = False
    masks = find_excess_pixels([ids[window.slices] for window in windows], counted_masks, windows)
    for window, mask in zip(windows, masks, strict=True):
        np.testing.assert_array_equal(mask, expected[window.slices])


@pytest.mark.slow
@pytest.mark.usefixtures("short_descent")
def test_train_caps_a_large_polygon_in_the_sample_and_the_score(tmp_path, monkeypatch):
    # The polygon's windows alone exceed this budget.
    monkeypatch.setattr("mrhmm_geo.training.sampling._PIXEL_BUDGET", 2_400_000)
    monkeypatch.setattr("mrhmm_geo.training.sampling._MAX_WINDOW_SIDE", 128)
    pixels, labels = generate_scene(256, 256, 2)
    squares, classes = sample_label_squares(labels, 12, 5)
    # The polygon is of class 0 but has the colour of class 1, so its fold misclassifies it.
    image = np.empty((len(pixels), 1536, 1536), pixels.dtype)
    image[:] = np.median(pixels[:, labels == 1], axis=1)[:, None, None]
    image[:, :256, :256] = pixels
    features = write_features(
        tmp_path / "labels.gpkg", [*squares, make_box(0, 512, 1536, 1536)], code=[*classes, 0]
    )
    # The constant colour would otherwise be detected as a nodata collar.
    training = mg.train(
        write_raster(tmp_path / "image.tif", image), features, nodata="none"
    ).training
    assert training.held_out["units"] == len(squares) + 1
    assert training.pixel_counts[0] < 3 * training.pixel_counts[1]
    assert training.held_out["accuracy"] > 0.7
