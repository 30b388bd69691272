"""`Model.to_xarray`, the decoded states, `plot_model` and `explore_map` show what the model has."""

import base64
import io
import re
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from class_maps import LEGEND, generate_patches, write_class_map
from hmm_reference import compute_reference_beliefs
from labelled import BOXES
from models import generate_scene
from mosaics import get_expected_map, get_mosaic_model, pad_pixels
from rasters import make_noise, make_transform, write_features, write_raster

import mrhmm_geo as mg
from mrhmm_geo.hmm.reference import compute_gaussian_log_densities, compute_log_densities

pytestmark = pytest.mark.slow

PAPER_MODEL = Path(__file__).parents[1] / "stored/0.2.0/paper.npz"


def read_layer(view, name):
    from matplotlib.image import imread

    encoded = re.search(f'class="{name}" href="data:image/png;base64,([^"]+)', view.html)[1]
    return np.rint(imread(io.BytesIO(base64.b64decode(encoded))) * 255)


def test_to_xarray_gives_the_gaussians_that_the_decoder_uses():
    model = get_mosaic_model()
    level = model.to_xarray()["level_0"]
    vectors = np.random.default_rng(0).normal(size=(5, level.sizes["feature"]))
    actual = compute_gaussian_log_densities(
        level["mean"].values, level["covariance"].values, vectors
    )
    expected = compute_log_densities(model.classifier.levels[0].gaussians, vectors)
    # Training learns a weight for each state, which is not a part of its density.
    differences = actual - expected
    np.testing.assert_allclose(np.diff(np.diff(differences, axis=0), axis=1), 0, atol=1e-2)
    assert level["composition"]["class_name"].values.tolist() == ["water", "forest", "field"]
    np.testing.assert_allclose(level["prior"].sum("state"), 1, atol=1e-3)


def test_predict_gives_the_states_of_the_reference_beliefs(ortho):
    classifier = get_mosaic_model().classifier
    states = mg.predict(ortho, get_mosaic_model(), output="states", tile_size=256)
    pixels, interior = pad_pixels(classifier.halo)
    pyramid = classifier.extractor.build_pyramid(pixels, pixels.any(0), len(classifier.levels))
    indices = range(len(classifier.levels))
    beliefs = compute_reference_beliefs(
        classifier.levels,
        [pyramid.to_grid(index)[..., :-1] for index in indices],
        [pyramid.get_valid_mask(index) for index in indices],
    )
    valid = get_expected_map()[0] != 255
    for actual, side, belief in zip(states.values, states.block_side.values, beliefs, strict=True):
        expected = belief.argmax(axis=-1).repeat(side, 0).repeat(side, 1)[interior.slices]
        assert (actual == expected)[valid].mean() > 0.999  # float32 may break a near tie
        assert (actual[~valid] == -1).all()


def test_predict_gives_the_paper_states_that_decide_the_classes(tmp_path):
    model = mg.Model.load(PAPER_MODEL)
    pixels, _ = generate_scene(96, 96, 0, model.profile.band_count)
    image = write_raster(tmp_path / "image.tif", pixels)
    options = {"decoder": "joint", "allow_mismatch": True}
    states = mg.predict(image, model, output="states", **options).sel(level=0).values
    codes = np.array(model.legend.codes)[model.classifier.levels[0].classes[states]]
    np.testing.assert_array_equal(codes, mg.predict(image, model, **options))


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_plot_model_draws_the_prior_of_the_finest_level(preset):
    matplotlib.use("agg")
    model = mg.Model.load(PAPER_MODEL) if preset == "paper" else get_mosaic_model()
    axes = [ax for ax in mg.plot_model(model).axes if ax.get_title() == "P(state | parent state)"]
    drawn = axes[-1].images[0].get_array()
    prior = model.classifier.levels[0].prior
    np.testing.assert_array_equal(np.sort(drawn, axis=None), np.sort(prior, axis=None))


def test_explore_map_aligns_its_layers(tmp_path):
    indices = generate_patches((20, 30), has_nodata=False)
    path = write_class_map(tmp_path / "map.tif", indices, transform=make_transform(5, 10))
    image = write_raster(tmp_path / "image.tif", pixels := make_noise())
    labels = write_features(tmp_path / "labels.gpkg", BOXES[1:], name=["water", "<b>pond</b>"])
    view = mg.explore_map(path, image, labels)
    expected = pixels[:, 5:25, 10:40].transpose(1, 2, 0)
    np.testing.assert_array_equal(read_layer(view, "Imagery")[..., :3], expected)
    np.testing.assert_array_equal(
        read_layer(view, "Classes")[..., :3], np.array(LEGEND.colours)[indices]
    )
    assert re.search(f'stroke="{LEGEND.hex_colours[0]}"[^>]* d="M[^"]*4.0,9.0', view.html)
    assert "<b>" not in view.html
    assert "://" not in view.html


def test_explore_map_draws_raster_labels_in_the_map_colours(tmp_path):
    path = write_class_map(tmp_path / "map.tif", generate_patches((20, 30)))
    view = mg.explore_map(path, labels=path)
    np.testing.assert_array_equal(read_layer(view, "Labels"), read_layer(view, "Classes"))
