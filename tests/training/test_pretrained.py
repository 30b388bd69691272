"""The pretrained teacher. A stub stands for the network, except in the tests that need torch."""

from dataclasses import replace

import numpy as np
import pytest
from models import generate_scene
from rasters import make_box, write_features, write_raster
from scipy.special import softmax

import mrhmm_geo as mg
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.imagery.source import Profile
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.training import pretrained
from mrhmm_geo.training.dataset import TaskContext, TrainingChip, TrainingSettings
from mrhmm_geo.training.fitting import fit_extractor
from mrhmm_geo.training.pseudo_labels import generate_pseudo_labels
from mrhmm_geo.training.teachers import fit_logistic_regression

RGB_PROFILE = Profile("uint8", (None,) * 3, 3, pixel_size=(0.5, 0.5))


def create_unlabelled_chip(pixels):
    valid = np.ones(pixels.shape[1:], bool)
    return TrainingChip(pixels, valid, np.full(valid.shape, NO_CLASS, np.uint8), valid)


def embed_block_means(image, _):
    """Return the band means of squares of 16 px."""
    cropped = image[:, : image.shape[1] // 16 * 16, : image.shape[2] // 16 * 16]
    squares = cropped.reshape(3, cropped.shape[1] // 16, 16, -1, 16)
    return squares.mean(axis=(2, 4)).transpose(1, 2, 0).astype(np.float16)


@pytest.fixture
def files(tmp_path):
    pixels = np.random.default_rng(0).integers(60, 90, (3, 128, 128), np.uint8)
    pixels[0, :, 64:] += 90
    boxes = [make_box(y, x, y + 12, x + 12) for x in (8, 40, 72, 104) for y in (8, 72)]
    labels = write_features(tmp_path / "labels.gpkg", boxes, code=[1] * 4 + [2] * 4)
    return write_raster(tmp_path / "image.tif", pixels), labels


def test_fit_logistic_regression_reaches_the_optimum_of_the_balanced_loss():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], [200, 30, 10])
    examples = 50 + (rng.normal(size=(240, 4)) + np.eye(4)[labels]) * [1, 10, 100, 1]
    weights, biases = fit_logistic_regression(examples, labels, 3, 0.1)
    residuals = softmax(examples @ weights + biases, axis=1) - np.eye(3)[labels]
    residuals /= 3 * np.bincount(labels)[labels, None]
    stds = examples.std(axis=0)
    data_gradient = ((examples - examples.mean(axis=0)) / stds).T @ residuals
    np.testing.assert_allclose(data_gradient, -0.2 * weights * stds[:, None], atol=1e-3)
    np.testing.assert_allclose(residuals.sum(axis=0), 0, atol=1e-3)


def test_interpolate_tokens_reproduces_the_coordinates_of_block_centres():
    chip = create_unlabelled_chip(np.zeros((3, 100, 60), np.uint8))
    token_centres = (np.moveaxis(np.indices((10, 4)), 0, -1) + 0.5) * (10, 15)
    actual = pretrained.interpolate_tokens(token_centres, chip, np.array([13]), np.array([15]))
    np.testing.assert_allclose(actual, [[13.5 * 4 - 32, 15.5 * 4 - 32]])


@pytest.mark.slow
def test_generate_pseudo_labels_follows_the_tokens_where_the_pixels_are_ambiguous(monkeypatch):
    chip = create_unlabelled_chip(np.random.default_rng(0).integers(0, 255, (3, 192, 192), "u1"))
    expected = (np.indices((6, 6)).sum(axis=0) % 2).astype(np.uint8)
    for row, column in np.argwhere(np.ones((3, 6))):
        chip.labels[32 * row + 8 :, 32 * column + 8 :][:16, :16] = expected[row, column]
    tokens = np.kron(expected, np.ones((2, 2)))[..., None].repeat(50, axis=2)
    monkeypatch.setattr(pretrained, "embed_image", lambda *_: tokens)
    embeddings = pretrained.Embeddings.compute([chip], RGB_PROFILE, "", Executor(workers=1))
    settings = TrainingSettings()
    (labelled,) = generate_pseudo_labels(
        fit_extractor([chip], settings),
        [chip],
        2,
        settings,
        np.random.default_rng(0),
        TaskContext(),
        embeddings,
    )
    assert (labelled.labels[16::32, 16::32] == expected).all()


def test_embeddings_compute_orders_and_stretches_the_bands_and_hides_nodata(monkeypatch):
    ramp = np.linspace(1000, 3000, 64, dtype=np.float32)
    chip = create_unlabelled_chip(np.stack(np.broadcast_arrays(ramp, ramp, ramp[:, None])))
    chip.pixels[:, 5, 5], chip.valid[5, 5] = np.nan, False
    monkeypatch.setattr(pretrained, "embed_image", lambda image, _: image)
    profile = replace(RGB_PROFILE, rgb_numbers=(3, 2, 1))
    image = pretrained.Embeddings.compute([chip], profile, "", Executor()).get_tokens(chip)
    assert image[:, -1, 0].tolist() == [255, 0, 0]
    assert image[:, 5, 5].tolist() == [124, 116, 104]


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        (replace(RGB_PROFILE, pixel_size=(30, 30)), "30 m wide"),
        (replace(RGB_PROFILE, names=(None,)), "needs red, green and blue"),
        (replace(RGB_PROFILE, names=(None,) * 8), "needs red, green and blue"),
        (replace(RGB_PROFILE, names=("nir", "r", "g")), "needs red, green and blue"),
        (replace(RGB_PROFILE, rgb_numbers=(4, 1, 2)), "needs red, green and blue"),
    ],
)
def test_select_rgb_indices_rejects_unsuitable_imagery(profile, message):
    with pytest.raises(mg.InputError, match=message):
        pretrained.select_rgb_indices(profile)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher_weights": "hf://a/b"}, "`teacher` must be 'pretrained'"),
        ({"teacher": "pretrained", "preset": "paper"}, "paper preset"),
        ({"teacher": "pretrained", "teacher_weights": "a/b"}, "no directory with a config.json"),
    ],
)
def test_train_rejects_contradictory_teacher_options(files, options, message):
    with pytest.raises(mg.InputError, match=message):
        mg.train(*files, **options)


@pytest.mark.slow
def test_train_rejects_the_pretrained_teacher_for_dense_labels(tmp_path):
    pixels, labels = generate_scene(96, 96, 0)
    paths = write_raster(tmp_path / "a.tif", pixels), write_raster(tmp_path / "b.tif", labels)
    with pytest.raises(mg.InputError, match="these labels are dense"):
        mg.train(*paths, teacher="pretrained")


@pytest.mark.slow
def test_train_embeds_each_chip_once_for_all_folds(files, monkeypatch):
    calls = []

    def record_call(image, name):
        calls.append((image.tobytes(), name))
        return embed_block_means(image, name)

    monkeypatch.setattr(pretrained, "embed_image", record_call)
    model = mg.train(*files, teacher="pretrained", teacher_weights="hf://a/b", step_count=40)
    assert len(set(calls)) == len(calls)
    assert {name for _, name in calls} == {"a/b"}
    assert model.training.held_out["accuracy"] > 0.9


@pytest.mark.slow
def test_embed_image_loads_a_directory_and_keeps_the_position_of_each_token(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=12, num_hidden_layers=0, num_attention_heads=2)
    transformers.Dinov2Model(config).save_pretrained(tmp_path)
    images = np.zeros((2, 3, 28, 42), np.uint8)
    images[1, :, 14:, 14:28] = 255
    before, after = (pretrained.embed_image(image, str(tmp_path)) for image in images)
    assert np.argwhere((before != after).any(axis=2)).tolist() == [[1, 1]]
