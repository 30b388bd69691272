"""`train` with an initial model: updates from a map, corrections, and the yearly job."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
from models import generate_scene
from rasters import make_box, write_features, write_raster

import mrhmm_geo as mg
from mrhmm_geo.training.optimizer import LevelOptimizer

pytestmark = pytest.mark.slow

PIXELS, CLASSES = generate_scene(384, 640, 3)
CODES = np.array([1, 2, 5], np.uint8)
TRUTH = CODES[CLASSES]
STEPS = {"step_count": 120}


def read_map(images, model, path):
    mg.classify(images, model, path, overwrite=True)
    with rasterio.open(path) as dataset:
        return dataset.read(1)


def write_next_season(path):
    """Write the scene with the colour and the texture that forest and field have in the other."""
    rng = np.random.default_rng(0)
    pixels = PIXELS.copy()
    for target, source in (1, 2), (2, 1):
        donors = rng.choice(np.flatnonzero(source == CLASSES), np.count_nonzero(target == CLASSES))
        pixels[:, target == CLASSES] = PIXELS.reshape(3, -1)[:, donors]
    return write_raster(path, pixels)


@pytest.fixture(scope="module")
def first_year(tmp_path_factory):
    """A directory with the scene, its labels, its model and its map."""
    directory = tmp_path_factory.mktemp("first_year")
    image = write_raster(directory / "image.tif", PIXELS)
    labels = write_raster(directory / "labels.tif", TRUTH)
    (legend := directory / "legend.csv").write_text("code,name\n1,water\n2,forest\n5,field\n")
    model = mg.train(image, labels, directory / "model.npz", legend=legend, levels=2, **STEPS)
    mg.classify(image, model, directory / "map.tif")
    return directory


@pytest.fixture
def year(first_year, tmp_path):
    return shutil.copytree(first_year, tmp_path / "year")


def test_update_from_part_of_the_map_recovers_another_season(year):
    image = write_next_season(year / "next.tif")
    initial = mg.Model.load(year / "model.npz")
    old_map = read_map(year / "image.tif", initial, year / "old.tif")
    part = write_raster(year / "part.tif", old_map[:, :448])
    unadapted = read_map(image, initial, year / "new.tif")
    mg.Model.load(year / "model.npz").save(year / "bare.npz", omit_sample=True)
    model = mg.train(image, part, initial_model=year / "bare.npz", label_kind="map", **STEPS)
    assert np.mean(unadapted == TRUTH) < 0.6
    assert np.mean(read_map(image, model, year / "new.tif") == TRUTH) > 0.85
    assert model.legend == initial.legend
    metadata = model.to_dict()
    assert metadata["initial_model"] == initial.digest
    assert metadata["held_out"] is None
    assert metadata["agreement"]["overall"] > 0.85
    assert "not an accuracy" in str(model)


def test_update_finds_a_class_that_the_map_lacks_in_one_area(year):
    outdated = TRUTH.copy()
    outdated[:, :160][outdated[:, :160] == 2] = 5
    labels = write_raster(year / "outdated.tif", outdated)
    model = mg.train(year / "image.tif", labels, initial_model=year / "model.npz", **STEPS)
    classes = read_map(year / "image.tif", model, year / "new.tif")
    assert np.mean(classes[outdated != TRUTH] == 2) > 0.85
    assert 0.2 < model.to_dict()["agreement"]["changed"] < 0.5


def test_reference_labels_are_scored_and_not_treated_as_a_map(year):
    options = {"initial_model": year / "model.npz", "label_kind": "reference", "step_count": 20}
    metadata = mg.train(year / "image.tif", year / "labels.tif", **options).to_dict()
    assert metadata["agreement"] is None
    assert metadata["held_out"]["accuracy"] > 0.85


def test_train_from_scratch_reports_agreement_with_a_map(year):
    metadata = mg.train(year / "image.tif", year / "map.tif", levels=1, step_count=60).to_dict()
    assert metadata["held_out"] is None
    assert metadata["agreement"]["overall"] > 0.85


@pytest.mark.parametrize("has_sample", [True, False])
@pytest.mark.parametrize("is_on_map", [True, False])
def test_correction_changes_its_area_and_little_else(year, has_sample, is_on_map):
    pixels = PIXELS.copy()
    noise = np.random.default_rng(0).normal(0, 10, (3, 64, 64))
    pixels[:, 32:96, 32:96] = (np.reshape([150, 90, 150], (3, 1, 1)) + noise).clip(1, 255)
    image = write_raster(year / "unfamiliar.tif", pixels)
    mg.Model.load(year / "model.npz").save(initial := year / "a.npz", omit_sample=not has_sample)
    old = read_map(image, initial, year / "old.tif")
    code = min(CODES, key=lambda code: np.mean(old[40:88, 40:88] == code))
    labels = [write_features(year / "fix.gpkg", [make_box(40, 40, 88, 88)], code=[int(code)])]
    if is_on_map:
        labels.insert(0, year / "old.tif")
    model = mg.train(image, labels, initial_model=initial, **STEPS)
    new = read_map(image, model, year / "new.tif")
    assert np.mean(new[40:88, 40:88] == code) > 0.95
    assert np.mean(new[:, 160:] != old[:, 160:]) < (0.05 if is_on_map else 0.02)
    assert is_on_map or model.to_dict()["correction"]["right_after"] > 0.95


def test_step_count_is_exact_for_few_labels(year, monkeypatch):
    optimizers = []
    take_step = LevelOptimizer.take_step

    def record_step(optimizer, *batches):
        optimizers.append(optimizer)
        take_step(optimizer, *batches)

    monkeypatch.setattr(LevelOptimizer, "take_step", record_step)
    labels = write_raster(year / "few.tif", TRUTH[:96, :96])
    mg.train(year / "image.tif", labels, step_count=170, levels=1)
    assert max(map(optimizers.count, optimizers)) == 170


def test_sample_is_saved_unless_omitted_and_changes_no_map(year):
    model = mg.Model.load(year / "model.npz")
    model.save(year / "bare.npz", omit_sample=True)
    bare = mg.Model.load(year / "bare.npz")
    assert model.to_dict()["sample_crops"] > 0
    assert bare.sample is None
    assert bare.digest == model.digest
    with np.load(year / "bare.npz") as archive:
        assert [name for name in archive if "sample" in name] == []
    options = {"initial_model": model, "omit_sample": True, "step_count": 2}
    mg.train(year / "image.tif", year / "map.tif", year / "next.npz", **options)
    assert mg.Model.load(year / "next.npz").sample is None


def test_fine_tuning_onto_the_initial_model_runs_once(year):
    path = year / "model.npz"
    options = {"initial_model": path, "overwrite": "own", "step_count": 2}
    models = [mg.train(year / "image.tif", year / "map.tif", path, **options) for _ in range(2)]
    assert [model.up_to_date for model in models] == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levels": 3}, "`levels` is 3, but the initial model has 2"),
        ({"wavelet": "db2"}, "`wavelet` is 'db2'"),
        ({"preset": "paper"}, "cannot be fine-tuned"),
        ({"step_count": 0}, "`step_count` is 0"),
        ({"step_count": 10**7}, "the limit is 100,000"),
        ({"initial_model": 3}, "expected a Model or its path"),
    ],
)
def test_train_rejects_options_that_fine_tuning_cannot_honour(year, options, message):
    with pytest.raises(mg.InputError, match=message):
        mg.train(
            year / "image.tif", year / "map.tif", **{"initial_model": year / "model.npz"} | options
        )


def test_train_rejects_a_class_that_the_initial_model_lacks(year):
    boxes = [make_box(0, 0, 20, 20), make_box(40, 40, 60, 60)]
    labels = write_features(year / "new.gpkg", boxes, name=["Water", "glacier"])
    with pytest.raises(mg.InputError, match=r"'glacier'.*cannot add a class"):
        mg.train(year / "image.tif", labels, initial_model=year / "model.npz")


def test_update_follows_a_renaming_legend_and_rejects_a_merging_one(year):
    image, initial, path = year / "image.tif", year / "model.npz", year / "renamed.tif"
    (legend := year / "other.csv").write_text(
        "label,code,name\nwater,30,lake\nforest,10,wood\nfield,20,crop\n"
    )
    mg.classify(image, initial, path, legend=legend)
    model = mg.train(image, path, initial_model=initial, step_count=2)
    assert model.to_dict()["agreement"]["overall"] > 0.9
    legend.write_text("label,code,name\nwater,30,lake\nforest,10,land\nfield,10,land\n")
    mg.classify(image, initial, path, legend=legend, overwrite=True)
    with pytest.raises(mg.InputError, match="'land' merges forest, field"):
        mg.train(image, path, initial_model=initial)


def test_review_saves_its_fine_tuned_model(year):
    labels = write_features(year / "fix.gpkg", [make_box(40, 40, 88, 88)], name=["water"])
    options = {"initial_model": year / "model.npz", "save_model": year / "saved.npz", "count": 2}
    digests = []
    for expected_status in False, True:
        review = mg.review(year / "image.tif", labels, year / "r.gpkg", step_count=4, **options)
        assert review.up_to_date is expected_status
        digests.append(mg.Model.load(year / "saved.npz").digest)
        (year / "saved.npz").unlink()
    assert digests[0] == digests[1]


def test_yearly_job_updates_from_its_published_map_once(year):
    job = {"images": year / "image.tif", "model": year / "model.npz", "output": year / "out.tif"}
    assert mg.run(job).status == "published"
    shutil.copy(year / "model.npz", year / "base.npz")
    write_next_season(year / "image.tif")
    job["train"] = {"initial_model": year / "base.npz", "labels": job["output"], **STEPS}
    results = [mg.run(job) for _ in range(2)]
    assert [result.status for result in results] == ["published", "up to date"]
    assert [result.training for result in results] == ["trained", "up to date"]
    assert mg.evaluate(job["output"], year / "labels.tif").accuracy > 0.85


@pytest.mark.parametrize("name", ["dense", "small"])
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_released_model_learns_an_update_and_a_correction(tmp_path, release, name):
    directory = Path(__file__).parents[1] / "stored" / release
    image, initial = directory / "scene.tif", directory / f"{name}.npz"
    old = read_map(image, initial, tmp_path / "old.tif")
    updated = mg.train(image, tmp_path / "old.tif", initial_model=initial, step_count=30)
    assert np.mean(read_map(image, updated, tmp_path / "new.tif") == old) > 0.85

    with rasterio.open(image) as dataset:
        grid = {"crs": dataset.crs, "transform": dataset.transform}
    area = np.s_[8:32, 8:32]
    code = min(updated.legend.codes, key=lambda code: np.mean(old[area] == code))
    labels = np.full(old.shape, 255, np.uint8)
    labels[area] = code
    path = write_raster(tmp_path / "fix.tif", labels, nodata=255, **grid)
    legend = tmp_path / "legend.csv"
    legend.write_text(
        f"code,name\n{code},{updated.legend.names[updated.legend.codes.index(code)]}\n"
    )
    corrected = mg.train(image, path, initial_model=initial, legend=legend, step_count=100)
    new = read_map(image, corrected, tmp_path / "new.tif")
    assert np.mean(new[area] == code) > np.mean(old[area] == code)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.roll(TRUTH, (-8, 20), (0, 1)), "20 px right and 8 px up"),
        (CODES[[0, 2, 1]][CLASSES], "maps forest as field, field as forest"),
        (CODES[generate_scene(384, 640, 9)[1]], "cannot learn the map"),
    ],
    ids=["displaced", "swapped", "unrelated"],
)
def test_update_rejects_a_map_that_does_not_belong_to_the_imagery(year, labels, message):
    path = write_raster(year / "wrong.tif", labels)
    with pytest.raises(mg.InputError, match=message):
        mg.train(year / "image.tif", path, initial_model=year / "model.npz", step_count=10)


def test_fine_tuning_rejects_swapped_bands(year):
    options = {"initial_model": year / "model.npz", "bands": (3, 2, 1)}
    with pytest.raises(mg.InputError, match="does not suit the initial model"):
        mg.train(year / "image.tif", year / "map.tif", **options)


def test_points_that_agree_with_a_map_leave_a_fine_grained_model_alone(year):
    image = year / "image.tif"
    y, x = np.random.default_rng(0).integers(384, size=(2, 90))
    points = [make_box(*corner, *np.add(corner, 1)) for corner in zip(y, x, strict=True)]
    labels = write_features(year / "points.gpkg", points, code=TRUTH[y, x].tolist())
    initial = mg.train(image, labels, step_count=40)
    old = read_map(image, initial, year / "old.tif")
    is_water = old[y, x] == 1
    water = write_features(
        year / "water.gpkg", np.array(points)[is_water], code=[1] * is_water.sum()
    )
    model = mg.train(image, [year / "old.tif", water], initial_model=initial, step_count=40)
    assert initial.classifier.fine_grained
    assert np.mean(read_map(image, model, year / "new.tif") == 1) == pytest.approx(
        np.mean(old == 1), abs=0.02
    )
