"""Errors name the cause of imagery without valid pixels, and of a collapsed model."""

import numpy as np
import pytest
from models import generate_scene, train_small_model
from rasters import make_transform, write_raster

import mrhmm_geo as mg

pytestmark = pytest.mark.slow

PIXELS, LABELS = generate_scene(256, 256, 0)


def test_train_and_classify_name_an_empty_band(tmp_path):
    pixels = PIXELS.astype("int16")
    pixels[1] = -9999
    image = write_raster(tmp_path / "a.tif", pixels, nodata=-9999)
    with pytest.raises(mg.InputError, match="only nodata in band 2"):
        mg.train(image, write_raster(tmp_path / "labels.tif", LABELS))
    with pytest.raises(mg.InputError, match="only nodata in band 2"):
        mg.classify(image, train_small_model(), tmp_path / "map.tif", allow_mismatch=True)


def test_classify_names_a_mask_that_excludes_every_pixel(tmp_path):
    image = write_raster(tmp_path / "a.tif", PIXELS)
    mask = write_raster(tmp_path / "mask.tif", LABELS + 1)
    with pytest.raises(mg.InputError, match="`mask` excludes every pixel"):
        mg.classify(image, train_small_model(), tmp_path / "map.tif", mask=mask)


def test_train_rejects_unlabelled_zeros_but_accepts_a_rare_class(tmp_path):
    image = write_raster(tmp_path / "a.tif", PIXELS)
    squares = (np.indices(LABELS.shape) % 64 < 8).all(axis=0)
    labels = write_raster(tmp_path / "labels.tif", (LABELS + 1) * squares)
    with pytest.raises(mg.InputError, match="unlabelled=0"):
        mg.train(image, labels)
    write_raster(image, np.where(squares, np.uint8(230), PIXELS))
    assert mg.train(image, write_raster(labels, squares.astype("uint8"))).legend.codes == (0, 1)


@pytest.mark.parametrize("factor", [1e-4, 100])
def test_classify_names_a_file_on_another_scale(tmp_path, factor):
    model = mg.train(
        write_raster(tmp_path / "a/0.tif", PIXELS.astype("float32")),
        write_raster(tmp_path / "labels.tif", LABELS),
        preset="paper",
    )
    other = write_raster(tmp_path / "other.tif", PIXELS.astype("float32") * factor)
    with pytest.raises(mg.InputError, match=r"other\.tif .* another scale"):
        mg.classify(other, model, tmp_path / "map.tif")
    assert mg.classify(other, model, tmp_path / "map.tif", allow_mismatch=True).published
    for index in range(1, 8):
        pixels = PIXELS.astype("float32") * (factor if index == 5 else 1)
        write_raster(tmp_path / f"a/{index}.tif", pixels, transform=make_transform(0, 256 * index))
    with pytest.raises(mg.InputError, match=r"5\.tif .* another scale"):
        mg.classify(tmp_path / "a", model, tmp_path / "mosaic.tif")
