"""Writing, updating, validating and reading a feature store."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import rioxarray  # noqa: F401 - adds the `.rio` accessor
import xarray as xr
from affine import Affine
from mosaics import (
    SHAPE,
    TRANSFORM,
    assert_expected_map,
    get_mosaic_model,
    get_mosaic_pixels,
    pad_pixels,
    replace_mosaic_file,
)

import mrhmm_geo as mg
from mrhmm_geo.feature_store.reader import Layout, open_store, read_record
from mrhmm_geo.features.config import FeatureConfig
from mrhmm_geo.features.pyramid import compute_features
from mrhmm_geo.hmm.default import DefaultClassifier
from mrhmm_geo.imagery.source import Profile
from mrhmm_geo.window import MAX_LEVELS, Window, get_block_side

pytestmark = pytest.mark.slow


@pytest.fixture
def store(ortho, tmp_path):
    path = tmp_path / "store.zarr"
    mg.featurize(ortho, path, tile_size=256)
    return path


def read_files(store):
    paths = (path for path in store.rglob("*") if path.is_file())
    return {path.relative_to(store): path.read_bytes() for path in paths}


def read_chunk_files(store):
    return {path: data for path, data in read_files(store).items() if "c" in path.parts}


@pytest.mark.parametrize("wavelet", ["haar", "db2"])
def test_featurize_writes_pixels_and_features_that_xarray_reads(ortho, tmp_path, wavelet):
    mg.featurize(ortho, tmp_path / "store.zarr", wavelet=wavelet, tile_size=100)
    tree = xr.open_datatree(tmp_path / "store.zarr", engine="zarr")
    np.testing.assert_array_equal(tree["imagery/pixels"], get_mosaic_pixels())
    np.testing.assert_array_equal(tree["imagery/valid"], get_mosaic_pixels().any(0))
    config = FeatureConfig(wavelet)
    padded, interior = pad_pixels(config.halo)
    levels = tree.attrs["multiscales"]["layout"]
    for level, features in enumerate(compute_features(padded, padded.any(0), config, MAX_LEVELS)):
        stored = tree[levels[level]["asset"]]["features"]
        side = get_block_side(level)
        np.testing.assert_array_equal(stored, features[interior.to_cells(side).slices])
        assert stored.rio.crs == "EPSG:32617"
        assert stored.rio.transform() == TRANSFORM * Affine.scale(side)


def test_classify_uses_the_stored_features(store, tmp_path, monkeypatch):
    monkeypatch.setattr(DefaultClassifier, "_run_fused_upward_pass", None)
    mg.classify(store, get_mosaic_model(), tmp_path / "map.tif")
    assert_expected_map(tmp_path / "map.tif")


@pytest.mark.parametrize(
    "key", ["imagery/valid/c/1/1", "level_3/features/c/1/1/0", "ledger/c/0/0/0"]
)
@pytest.mark.parametrize("is_truncated", [False, True])
def test_featurize_repairs_a_lost_chunk_that_classify_rejects(
    ortho, store, tmp_path, key, is_truncated
):
    original = read_files(store)
    assert mg.featurize(ortho, store).up_to_date
    (store / key).write_bytes((store / key).read_bytes()[:-1])
    if not is_truncated:
        (store / key).unlink()
    with pytest.raises(mg.InputError, match="lost chunks"):
        mg.classify(store, get_mosaic_model(), tmp_path / "map.tif")
    assert mg.featurize(ortho, store, tile_size=256).tiles_run == (9 if "ledger" in key else 1)
    repaired = read_files(store)
    root = Path("zarr.json")
    assert json.loads(repaired.pop(root)) == json.loads(original.pop(root))
    assert repaired == original


def test_read_raises_for_a_chunk_that_is_lost_after_opening(store):
    opened = open_store(store)
    (store / "imagery/valid/c/1/1").unlink()
    with pytest.raises(OSError, match="valid/c/1/1"):
        opened.read(Window.from_shape(SHAPE))


@pytest.mark.parametrize("change", ["replace", "remove"])
def test_featurize_incrementally_equals_a_full_run(ortho, store, tmp_path, change):
    options = {"tile_size": 128, "keep_tiles": True, "overwrite": "own"}
    mg.classify(store, get_mosaic_model(), tmp_path / "map.tif", **options)
    if change == "replace":
        replace_mosaic_file(ortho, 5)
    else:
        (ortho / "5.tif").unlink()
    with pytest.raises(mg.InputError, match="overwrite=True"):
        mg.featurize(ortho, store)
    assert mg.featurize(ortho, store, tile_size=256, overwrite="own").tiles_reused == 5
    mg.featurize(ortho, tmp_path / "new.zarr", tile_size=256)
    assert read_chunk_files(store) == read_chunk_files(tmp_path / "new.zarr")
    summary = mg.classify(store, get_mosaic_model(), tmp_path / "map.tif", **options)
    assert summary.tiles_reused > 0
    assert summary.tiles_run > 0


def test_featurize_replaces_a_store_whose_wavelet_classify_rejects(ortho, tmp_path):
    store = tmp_path / "store.zarr"
    mg.featurize(ortho, store, wavelet="db2", tile_size=256)
    with pytest.raises(mg.InputError, match="db2"):
        mg.classify(store, get_mosaic_model(), tmp_path / "map.tif")
    assert "feature" in mg.featurize(ortho, store, model=get_mosaic_model(), overwrite=True).reason
    mg.classify(store, get_mosaic_model(), tmp_path / "map.tif")
    assert_expected_map(tmp_path / "map.tif")


def test_classify_selects_stored_bands_by_their_numbers_in_the_files(ortho, tmp_path):
    store = tmp_path / "store.zarr"
    mg.featurize(ortho, store, bands=[3, 1, 2])
    mg.classify(store, get_mosaic_model(), tmp_path / "map.tif", bands=[1, 2, 3])
    assert_expected_map(tmp_path / "map.tif")
    with pytest.raises(mg.InputError, match="bands"):
        mg.classify(store, get_mosaic_model(), tmp_path / "other.tif", bands=[1, 2, 4])


def test_featurize_never_replaces_what_is_not_a_store(ortho, store, tmp_path):
    foreign = tmp_path / "foreign.zarr"
    foreign.mkdir()
    (foreign / "zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')
    copy = shutil.copytree(ortho, tmp_path / "copy")
    before = read_files(tmp_path)
    for target in foreign, copy, copy / "0.tif", ortho, tmp_path:
        with pytest.raises(mg.InputError):
            mg.featurize(ortho, target, overwrite=True)
    with pytest.raises(mg.InputError, match="not a feature store"):
        mg.classify(foreign, get_mosaic_model(), tmp_path / "map.tif")
    with pytest.raises(mg.InputError, match="reads or writes"):
        mg.classify(store, get_mosaic_model(), store / "zarr.json", overwrite=True)
    assert read_files(tmp_path) == before


def test_open_store_rejects_a_newer_format(store):
    root = store / "zarr.json"
    root.write_text(root.read_text().replace('"format": 5', '"format": 6'))
    with pytest.raises(mg.InputError, match="format 6"):
        open_store(store)


def test_featurize_writes_the_keys_of_format_5(store):
    record = read_record(str(store))
    layout = record["layout"]
    assert record["format"] == 5
    assert " ".join(sorted(record)) == (
        "checksum complete footprints format kind layout making pinned settings"
    )
    assert " ".join(layout) == "georeference profile recipe chunk block_offset"
    assert " ".join(layout["georeference"]) == "shape transform crs gcps rpcs pixel_is_point"
    assert " ".join(layout["profile"]) == (
        "dtype names file_bands selection pixel_size scaling layers mask rgb_numbers"
    )


def test_layout_survives_a_json_round_trip(store):
    layout = open_store(store).layout
    layers = ("a", 1), ("b", 1)
    mask = 3, (2.0, 4.0), ("c", 1)
    scaling = (0.5, 1.0), (1.0, 0.0)
    profile = Profile("uint16", ("red", None), 3, (2, 1), (0.3, 0.3), scaling, layers, mask, (1, 0))
    grid = replace(layout.georeference, gcps=((0, 0, 1, 2, 3),), rpcs={"a": [1.0]})
    layout = replace(layout, georeference=grid, profile=profile, block_offset=(3, 30))
    assert Layout.from_json(json.loads(json.dumps(layout.to_json()))) == layout
