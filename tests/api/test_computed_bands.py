"""A model keeps its derived bands and its projection, and applies them on every route."""

import numpy as np
import pytest
import rioxarray
from catalogs import build_item
from models import generate_scene
from mosaics import read_first_band
from rasters import write_raster

import mrhmm_geo as mg
from mrhmm_geo.imagery.scales import ScaleMismatch

pytestmark = pytest.mark.slow

NDVI = "ndvi=(b4-b1)/(b4+b1)"


@pytest.fixture(scope="module", params=[4, 40], ids=["derived", "projected"])
def scene(request, tmp_path_factory):
    """A directory with image.tif, truth.tif, a model of them, and its map."""
    directory = tmp_path_factory.mktemp("scene")
    pixels, labels = generate_scene(192, 224, 0, request.param)
    image = write_raster(directory / "image.tif", pixels.astype("uint16") * 40 + 1)
    truth = write_raster(directory / "truth.tif", labels)
    mg.train(image, truth, directory / "model.npz", derived_bands=NDVI, step_count=100)
    mg.classify(image, directory / "model.npz", directory / "map.tif")
    return directory


def test_train_stores_the_transform(scene):
    description = mg.Model.load(scene / "model.npz").to_dict()
    assert description["derived_bands"] == {"ndvi": "(b4 - b1) / (b4 + b1)"}
    assert description["components"] == (8 if len(description["bands"]) == 40 else 0)
    assert mg.evaluate(scene / "map.tif", scene / "truth.tif").accuracy > 0.9


def test_train_is_up_to_date_only_for_the_same_expression(scene):
    arguments = scene / "image.tif", scene / "truth.tif", scene / "model.npz"
    assert mg.train(*arguments, derived_bands=NDVI, step_count=100).up_to_date
    with pytest.raises(mg.InputError, match="choice of bands"):
        mg.train(*arguments, derived_bands="ndvi=b4/b1", step_count=100)


@pytest.mark.parametrize("route", ["tiles", "store", "array", "predict", "predict array"])
def test_every_route_gives_the_same_map(scene, tmp_path, route):
    images, model = scene / "image.tif", scene / "model.npz"
    if route == "store":
        mg.featurize(images, images := tmp_path / "store.zarr", model=model)
    elif "array" in route:
        images = rioxarray.open_rasterio(images, chunks={"band": -1, "x": 100, "y": 100})
    if "predict" in route:
        classes = mg.predict(images, model, tile_size=128)
    else:
        mg.classify(images, model, tmp_path / "map.tif", tile_size=96)
        classes = read_first_band(tmp_path / "map.tif")
    np.testing.assert_array_equal(classes, read_first_band(scene / "map.tif"))


def test_classify_transforms_an_array_on_a_cluster(scene, tmp_path, local_client):
    array = rioxarray.open_rasterio(scene / "image.tif", chunks={"band": -1}, lock=False)
    mg.classify(array, scene / "model.npz", tmp_path / "map.tif", client=local_client)
    np.testing.assert_array_equal(
        read_first_band(tmp_path / "map.tif"), read_first_band(scene / "map.tif")
    )


def test_classify_checks_the_scale_of_the_input_bands(scene, tmp_path):
    pixels = mg.open_mosaic(scene / "image.tif").values / np.float32(1e4)
    with pytest.raises(ScaleMismatch):
        mg.predict(write_raster(tmp_path / "reflectance.tif", pixels), scene / "model.npz")


def test_classify_refuses_a_store_of_other_derived_bands(scene, tmp_path):
    store = tmp_path / "store.zarr"
    mg.featurize(scene / "image.tif", store, bands=[1, 2, 3, 4], derived_bands="ndvi=b4/b1")
    with pytest.raises(mg.InputError, match="featurize again"):
        mg.predict(store, scene / "model.npz")


def test_train_is_up_to_date_for_the_stac_item_of_its_file(scene):
    item = build_item("scene", image=scene / "image.tif")
    arguments = item, scene / "truth.tif", scene / "model.npz"
    assert mg.train(*arguments, derived_bands=NDVI, step_count=100).up_to_date


def test_train_fine_tunes_with_the_initial_transform(scene):
    initial = mg.Model.load(scene / "model.npz")
    truth = rioxarray.open_rasterio(scene / "truth.tif")
    model = mg.train(scene / "image.tif", truth, initial_model=initial, step_count=10)
    assert model.profile == initial.profile


def test_review_returns_its_layers_in_memory(scene):
    arguments = scene / "image.tif", scene / "truth.tif"
    result = mg.review(*arguments, derived_bands=NDVI, step_count=10, count=3, unlabelled=0)
    assert result.output is None
    assert result.to_geopandas()["rank"].tolist() == [1, 2, 3]
    assert "agreement" in result.to_geopandas("labels")


def test_run_takes_the_new_keys(scene, tmp_path):
    item = build_item("scene", image=scene / "image.tif", copy=scene / "image.tif")
    item.save_object(dest_href=str(tmp_path / "item.json"))
    training = {"labels": scene / "truth.tif", "derived_bands": NDVI, "step_count": 100}
    job = {
        "images": tmp_path / "item.json",
        "assets": ["image"],
        "model": scene / "model.npz",
        "output": tmp_path / "map.tif",
        "stac_item": tmp_path / "map.json",
        "legend": {"0": "water", "1": "forest", "2": "field"},
        "train": training,
    }
    assert mg.run(job).training == "up to date"
    np.testing.assert_array_equal(
        read_first_band(job["output"]), read_first_band(scene / "map.tif")
    )
    assert "forest" in job["stac_item"].read_text()
    assert mg.run(job).status == "up to date"
