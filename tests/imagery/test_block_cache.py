"""Neighbouring tiles decode each block once, and never get pixels of a changed or damaged file."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from counting_server import fetch_counts, run_counting_server
from models import generate_scene
from mosaics import get_mosaic_model, read_first_band
from rasters import make_noise, make_transform, write_raster
from read_counts import count_reads

import mrhmm_geo as mg
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.imagery import block_cache
from mrhmm_geo.imagery.block_cache import shared_blocks
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.radiometry.estimation import estimate_radiometry
from mrhmm_geo.window import Window

HALO = 64
SCENE = make_noise((3, 2048, 2560))


@pytest.fixture(autouse=True)
def empty_cache():
    shared_blocks.clear()
    yield
    shared_blocks.clear()


def list_tiles(mosaic, side):
    extent = mosaic.georeference.window
    return [tile.intersect(extent) for tile in extent.iter_tiles(side, side)]


def read_tile(mosaic, tile):
    return mosaic.crop(tile.pad(HALO)).share_blocks(tile, HALO).read(tile.pad(HALO))


def assert_tiles_match(mosaic, tiles, results):
    for tile, (pixels, valid) in zip(tiles, results, strict=True):
        expected_pixels, expected_valid = mosaic.read(tile.pad(HALO))
        assert np.array_equal(valid, expected_valid)
        assert np.array_equal(pixels[:, valid], expected_pixels[:, valid])


@pytest.mark.parametrize(("side", "thread_count"), [(512, 1), (512, 4), (128, 3)])
def test_share_blocks_decodes_each_block_once(tmp_path, monkeypatch, side, thread_count):
    mosaic = scan_mosaic(write_raster(tmp_path / "a.tif", SCENE, tiled=True), nodata="none")
    tiles = list_tiles(mosaic, side)
    np.random.default_rng(0).shuffle(tiles)
    counts = count_reads(monkeypatch)
    with ThreadPoolExecutor(thread_count) as pool:
        results = list(pool.map(lambda tile: read_tile(mosaic, tile), tiles))
    assert counts["blocks"] == 8 * 10
    assert not shared_blocks.entries
    assert_tiles_match(mosaic, tiles, results)


@pytest.mark.parametrize("max_bytes", [1 << 18, 1 << 26])
@pytest.mark.parametrize(
    "options",
    [
        {"tiled": True, "blockxsize": 48, "blockysize": 80},
        {"tiled": True, "compress": "jpeg", "nodata": 0},
        {"tiled": True, "mask": np.tri(900, 1100, dtype=bool)},
        {},
    ],
    ids=["odd_blocks", "jpeg", "mask", "strips"],
)
def test_share_blocks_changes_no_pixel(tmp_path, monkeypatch, options, max_bytes):
    monkeypatch.setattr(block_cache, "MAX_CACHE_BYTES", max_bytes)
    pixels = SCENE[:, :900, :1100] * np.tri(900, 1100, 700, dtype=np.uint8)
    for offset in 0, 777:
        transform = make_transform(offset, offset // 2)
        write_raster(tmp_path / f"{offset}.tif", pixels, transform=transform, **options)
    mosaic = scan_mosaic(tmp_path)
    tiles = list_tiles(mosaic, 416)
    assert_tiles_match(mosaic, tiles, [read_tile(mosaic, tile) for tile in tiles])
    assert sum(entry.byte_count for entry in shared_blocks.entries.values()) <= max_bytes


def test_share_blocks_stores_nothing_of_a_changed_file(tmp_path):
    path = write_raster(tmp_path / "a.tif", SCENE, tiled=True)
    mosaic = scan_mosaic(path, nodata="none")
    os.utime(write_raster(path, SCENE[::-1], tiled=True), (0, 0))
    with pytest.raises(OSError, match="changed during the run"):
        read_tile(mosaic, Window(0, 0, 512, 512))
    assert not shared_blocks.entries


def test_preload_files_does_not_serve_a_replaced_file(tmp_path):
    path = write_raster(tmp_path / "a.tif", SCENE, tiled=True)
    window = Window(0, 0, 9, 9)
    scan_mosaic(path).preload_files().read(window)
    write_raster(path, SCENE[::-1], tiled=True)
    pixels, _ = scan_mosaic(path).preload_files().read(window)
    assert np.array_equal(pixels, SCENE[::-1, :9, :9])


def test_preload_files_keeps_the_small_files_that_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(block_cache, "MAX_CACHE_BYTES", 4 * make_noise().nbytes)
    for index in range(6):
        pixels = make_noise(seed=index)
        write_raster(tmp_path / f"{index}.tif", pixels, transform=make_transform(0, 50 * index))
    mosaic = scan_mosaic(tmp_path)
    extent = mosaic.georeference.window
    expected, _ = mosaic.preload_files().read(extent)
    counts = count_reads(monkeypatch)
    assert np.array_equal(mosaic.share_blocks(extent, HALO).read(extent)[0], expected)
    assert counts["opens"] == 3


@pytest.mark.slow
def test_classify_downloads_a_geotiff_once(tmp_path):
    pixels = np.tile(np.maximum(generate_scene(512, 512, 7)[0], 1), (8, 8))
    path = write_raster(tmp_path / "a.tif", pixels, tiled=True, blockxsize=512, blockysize=512)
    with run_counting_server(tmp_path) as url:
        mg.classify(f"{url}/a.tif", get_mosaic_model(), tmp_path / "remote.tif", workers=2)
        counts = fetch_counts(url)
    assert counts["requests"] <= 20
    assert counts["bytes"] <= 1.01 * path.stat().st_size
    assert not shared_blocks.entries
    expected = mg.predict(path, get_mosaic_model()).to_numpy()
    assert np.array_equal(read_first_band(tmp_path / "remote.tif"), expected)


@pytest.mark.slow
def test_classify_overlaps_the_samples_of_many_urls(tmp_path):
    for index in range(160):
        write_raster(
            tmp_path / f"{index}.tif", make_noise(), transform=make_transform(0, 50 * index)
        )
    with run_counting_server(tmp_path, latency=0.05) as url:
        source = scan_mosaic([f"{url}/{index}.tif" for index in range(160)])
        fetch_counts(url)
        estimate_radiometry(source, get_mosaic_model().radiometry, Executor(workers=1))
        counts = fetch_counts(url)
    assert counts["requests"] <= 2 * 160
    assert counts["max_concurrent"] >= 5
