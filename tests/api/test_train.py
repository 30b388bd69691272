"""`train` on the kinds of imagery and labels that users have."""

import numpy as np
import pytest
import rasterio
import shapely
from models import create_chip, fit_image_classifier, generate_scene
from rasters import make_box, make_transform, write_features, write_raster
from scipy.ndimage import gaussian_filter, minimum_filter

import mrhmm_geo as mg
from mrhmm_geo.execution import progress
from mrhmm_geo.hmm.inference import DecodingOptions
from mrhmm_geo.training import sampling
from mrhmm_geo.training.dataset import TrainingSettings
from mrhmm_geo.window import BLOCK_SIDE, Window

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("short_descent")]

PIXELS, LABELS = generate_scene(260, 300, 0)
TINY_SHAPES = (1, 2), (5, 5), (40, 3)


@pytest.fixture
def files(tmp_path):
    return write_raster(tmp_path / "image.tif", PIXELS), write_raster(
        tmp_path / "labels.tif", LABELS
    )


def classify_image(image, model, **options):
    output = image.with_name("map.tif")
    mg.classify(image, model, output, overwrite=True, **options)
    with rasterio.open(output) as dataset:
        return dataset.read(1)


def sample_interior_squares(labels, side, count_per_class):
    """Return squares that touch no class boundary but may overlap, and their classes."""
    rng = np.random.default_rng(0)
    shapes = []
    classes = []
    for label in np.unique(labels):
        inside = minimum_filter(labels == label, side + 2, mode="constant")
        for y, x in rng.permutation(np.argwhere(inside))[:count_per_class] - side // 2:
            shapes.append(make_box(y, x, y + side, x + side))
            classes.append(int(label))
    return shapes, classes


def test_train_on_rasters_gives_an_accurate_map_and_score(files):
    model = mg.train(*files)
    unseen, truth = generate_scene(260, 300, 1)
    accuracy = np.mean(classify_image(write_raster(files[0], unseen), model) == truth)
    assert accuracy > 0.96
    assert model.training.pixel_counts == tuple(np.bincount(LABELS.ravel()))
    assert model.training.held_out["pixels"] == LABELS.size
    assert model.training.held_out["accuracy"] == pytest.approx(accuracy, abs=0.02)


def test_train_is_deterministic_across_sources_and_executors(files, tmp_path, local_client):
    image, labels = files
    mg.featurize(image, tmp_path / "store.zarr", workers=1)
    first = mg.train(image, labels, workers=1).digest
    for source in image, tmp_path / "store.zarr", mg.open_mosaic(image, chunks=(70, 90)):
        assert mg.train(source, labels, client=local_client).digest == first
    assert mg.train(image, labels, workers=4).digest == first
    assert mg.train(image, labels, seed=1, workers=2).digest != first


def test_train_learns_boundaries_and_a_narrow_road_from_sparse_polygons(tmp_path):
    pixels, labels = generate_scene(400, 400, 2)
    road = np.zeros(labels.shape, bool)
    road[:, 200:205] = road[100:130, 20:380] = True
    labels[road] = 3
    pixels[:, road] = np.random.default_rng(0).normal(190, 8, (3, road.sum()))
    shapes, classes = sample_interior_squares(labels, 14, 8)
    image = write_raster(tmp_path / "image.tif", pixels)
    model = mg.train(image, write_features(tmp_path / "labels.gpkg", shapes, code=classes))
    result = classify_image(image, model)
    assert np.mean(result == labels) > 0.93
    assert np.mean(result[150:, 200:205] == 3) > 0.9
    scored_count = model.training.held_out["pixels"]
    assert scored_count == sum(model.training.pixel_counts)
    assert 0 < scored_count <= 32 * 14**2


@pytest.mark.parametrize("points", [False, True])
def test_train_accepts_labels_smaller_than_a_block(tmp_path, points):
    shapes, classes = sample_interior_squares(LABELS, 2, 30 if points else 10)
    shapes = shapely.point_on_surface(shapes) if points else shapes
    image = write_raster(tmp_path / "image.tif", PIXELS)
    model = mg.train(image, write_features(tmp_path / "labels.gpkg", shapes, code=classes))
    assert model.classifier.fine_grained
    assert np.mean(classify_image(image, model) == LABELS) > 0.9


@pytest.mark.parametrize(
    ("bands", "convert"),
    [
        (1, lambda p: p),
        (3, lambda p: p.astype("uint16") * 200),
        (4, lambda p: p.astype("int16") - 128),
        (3, lambda p: p.astype("float32") / 255),
        (3, lambda p: p * 1e-6 + 0.25),
        (16, lambda p: p.astype("float64")),
        (3, lambda p: p[[1, 1, 1]]),
        (3, lambda p: np.concatenate([p, np.full_like(p[:1], 7)])),
        (3, lambda p: np.where(LABELS == 0, 0, np.where(LABELS == 1, 255, p)).astype("uint8")),
    ],
    ids=["grey", "uint16", "int16", "0..1", "tiny", "16 bands", "R=G=B", "constant", "saturated"],
)
def test_train_accepts_any_dtype_band_count_and_degenerate_imagery(files, bands, convert):
    image = write_raster(
        files[0], convert(generate_scene(260, 300, 0, bands)[0]), photometric="minisblack"
    )
    model = mg.train(image, files[1])
    assert np.mean(classify_image(image, model) == LABELS) > 0.94
    assert np.isfinite(mg.predict(image, model, output="probabilities")).all()


def predict_probabilities(pixels):
    """Return the class probabilities of `pixels` from a classifier that is fitted to them."""
    classifier = fit_image_classifier(pixels, LABELS, TrainingSettings(step_count=100))
    chip = create_chip(pixels, LABELS)
    return chip.classify(classifier, DecodingOptions(probabilities=True)).probabilities


def test_fit_classifier_ignores_a_constant_band():
    with_constant = np.insert(PIXELS, 1, 200, axis=0)
    np.testing.assert_allclose(
        predict_probabilities(with_constant), predict_probabilities(PIXELS), atol=0.01
    )


@pytest.mark.parametrize(
    "convert", [lambda p: p / np.float32(255), lambda p: p * np.int16(40) - 1000]
)
def test_fit_classifier_is_invariant_to_the_scale_of_values(convert):
    maps = [predict_probabilities(pixels).argmax(axis=0) for pixels in (PIXELS, convert(PIXELS))]
    assert np.mean(maps[0] == maps[1]) > 0.998


def test_fit_classifier_keeps_texture_despite_a_band_in_larger_units():
    rng = np.random.default_rng(0)
    texture = rng.normal(100, np.array([3, 9, 27])[LABELS])
    pixels = np.array([texture, texture, rng.normal(0, 2000, LABELS.shape)], np.float32)
    pixels[2] = gaussian_filter(pixels[2], 1)
    assert np.mean(predict_probabilities(pixels).argmax(axis=0) == LABELS) > 0.88


def test_train_reports_progress_and_can_be_interrupted(files, monkeypatch):
    monkeypatch.setattr(
        TrainingSettings, "from_options", lambda *_: TrainingSettings(step_count=100_000)
    )

    def raise_midway(description, done, total):
        if description == "Fitting" and 0 < done < total:
            raise KeyboardInterrupt

    with progress.register_listener(raise_midway), pytest.raises(KeyboardInterrupt):
        mg.train(*files, workers=3)


def train_on_tiny_image(directory, shape, preset):
    """Return the labels and the map of an image whose two classes differ only in brightness."""
    pixel_count = np.prod(shape)
    labels = (np.arange(pixel_count).reshape(shape) >= pixel_count // 2).astype("uint8")
    image = write_raster(directory / "image.tif", 50 + 100 * labels)
    model = mg.train(image, write_raster(directory / "labels.tif", labels), preset=preset)
    assert model.training.pixel_counts == tuple(np.bincount(labels.ravel()))
    return labels, classify_image(image, model)


@pytest.mark.parametrize("shape", TINY_SHAPES)
def test_train_reproduces_the_labels_of_a_tiny_image(tmp_path, shape):
    labels, predicted = train_on_tiny_image(tmp_path, shape, "default")
    np.testing.assert_array_equal(predicted, labels)


@pytest.mark.parametrize("shape", TINY_SHAPES)
def test_train_paper_preset_gives_each_block_of_a_tiny_image_its_majority_class(tmp_path, shape):
    labels, predicted = train_on_tiny_image(tmp_path, shape, "paper")
    assert predicted.shape == shape
    for block in Window.from_shape(shape).iter_tiles(BLOCK_SIDE, BLOCK_SIDE):
        (predicted_class,) = np.unique(predicted[block.slices])
        assert np.mean(labels[block.slices] == predicted_class) >= 0.5


def test_train_accepts_64_classes(tmp_path):
    labels = np.arange(64, dtype="uint8").reshape(8, 8).repeat(32, axis=0).repeat(32, axis=1)
    colours = 30 + 60 * np.array(np.unravel_index(labels, (4, 4, 4)))
    pixels = np.random.default_rng(0).normal(colours, 4).astype("uint8")
    image = write_raster(tmp_path / "image.tif", pixels)
    model = mg.train(image, write_raster(tmp_path / "labels.tif", labels), step_count=400)
    assert np.mean(classify_image(image, model) == labels) > 0.95


def test_train_gives_a_state_to_a_class_of_four_pixels(files):
    labels = LABELS.copy()
    labels[101:103, 101:103] = 9
    pixels = PIXELS.copy()
    pixels[:, 101:103, 101:103] = 255
    model = mg.train(write_raster(files[0], pixels), write_raster(files[1], labels), preset="paper")
    assert model.training.pixel_counts[3] == 4
    assert 3 in model.classifier.levels[0].classes


def test_train_rejects_and_names_a_class_on_nodata(tmp_path):
    pixels = np.maximum(PIXELS, 1)
    pixels[:, :40, :40] = 0
    shapes = [make_box(5, 5, 20, 20), make_box(99, 99, 120, 120), make_box(200, 200, 220, 220)]
    vector_labels = write_features(tmp_path / "labels.gpkg", shapes, name=["marsh", "a", "b"])
    with pytest.raises(mg.InputError, match="marsh"):
        mg.train(write_raster(tmp_path / "image.tif", pixels, nodata=0), vector_labels)


def test_train_accepts_labels_next_to_nan(files):
    pixels = np.where(np.add(*np.indices(LABELS.shape)) > 150, PIXELS, np.float32("nan"))
    predicted = classify_image(files[0], mg.train(write_raster(files[0], pixels), files[1]))
    assert np.mean((predicted == LABELS)[~np.isnan(pixels[0])]) > 0.96


def test_train_accepts_a_stack_with_a_resampled_height_band(files, tmp_path):
    metres = np.random.default_rng(0).normal(9.0 * (LABELS == 1), 0.5)[:240:2, ::2]
    height = write_raster(
        tmp_path / "z.tif", metres.astype("float32"), transform=make_transform(size=2)
    )
    read_options = {"stack": True, "resample": True}
    model = mg.train([files[0], height], files[1], **read_options)
    predicted = mg.predict(mg.open_mosaic([files[0], height], **read_options), model).values
    assert np.mean(predicted[:240] == LABELS[:240]) > 0.96


def test_train_spends_no_pixel_budget_on_nodata(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_PIXEL_BUDGET", 8 * 512**2)
    pixels = np.zeros((1, 4096, 4096), np.uint8)
    pixels[0, 3000:3100, 1000:1100] = 50
    pixels[0, 700:800, 3000:3100] = 200
    image = write_raster(tmp_path / "image.tif", pixels, nodata=0, tiled=True, compress="zstd")
    halves = [make_box(0, 0, 4096, 2048), make_box(0, 2048, 4096, 4096)]
    vector_labels = write_features(tmp_path / "labels.gpkg", halves, code=[1, 2])
    assert mg.train(image, vector_labels, preset="paper").training.pixel_counts == (10_000, 10_000)


def test_train_rejects_a_single_class(files):
    with pytest.raises(mg.InputError, match="two classes"):
        mg.train(files[0], write_raster(files[1], LABELS * 0))


def test_train_samples_a_rare_class_within_the_pixel_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_PIXEL_BUDGET", 4 * 512**2)
    pixels, labels = np.tile(PIXELS, (1, 8, 7)), np.tile(LABELS, (8, 7))
    labels[1700:1710, 900:910] = 7
    files = (
        write_raster(tmp_path / "image.tif", pixels),
        write_raster(tmp_path / "labels.tif", labels),
    )
    counts = mg.train(*files, preset="paper").training.pixel_counts
    assert sum(counts) < labels.size / 3
    assert counts[3] == 100


def test_train_retrains_only_if_a_file_under_the_labels_changes(files, tmp_path):
    image, labels = files
    output = tmp_path / "model.npz"
    assert not mg.train(image, labels, output, preset="paper").up_to_date
    unlabelled_image = write_raster(
        tmp_path / "north.tif", PIXELS, transform=make_transform(row=-5000)
    )
    assert mg.train([image, unlabelled_image], labels, output, preset="paper").up_to_date
    write_raster(image, PIXELS[::-1].copy())
    with pytest.raises(mg.InputError, match="overwrite=True"):
        mg.train(image, labels, output, preset="paper")
    assert not mg.train(image, labels, output, preset="paper", overwrite=True).up_to_date
    with pytest.raises(mg.InputError, match="would overwrite"):
        mg.train(image, labels, labels, overwrite=True)
