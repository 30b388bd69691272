"""Large sequential files are decoded once, and then read like any other raster."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import rasterio
from rasters import make_noise, write_raster

from mrhmm_geo.imagery import decode_cache
from mrhmm_geo.imagery.decode_cache import decoded_rasters
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.storage import gdal
from mrhmm_geo.window import Window

SHAPE = 2101, 700
CORNER = Window(0, 0, 9, 9)
SINGLE_STRIP = {"compress": "deflate", "tiled": False, "blockysize": SHAPE[0]}
PROFILES = {
    "photo.jpg": {"driver": "JPEG"},
    "picture.png": {"driver": "PNG"},
    "colour_key.png": {"driver": "PNG", "nodata": 7},
    "strip.tif": SINGLE_STRIP,
    "bands.tif": SINGLE_STRIP | {"interleave": "band"},
    "uint16.tif": SINGLE_STRIP,
}


@pytest.fixture(autouse=True)
def empty_cache():
    decoded_rasters.clear()
    yield
    decoded_rasters.clear()


def write_sequential_file(directory, name, seed=0):
    pixels = make_noise((3, *SHAPE), "uint16" if name == "uint16.tif" else "uint8", seed)
    pixels[:, 100:130, 500:600] = 7
    return write_raster(directory / name, pixels, **PROFILES[name])


def get_cached_raster(key, byte_count=1):
    return decoded_rasters.get(key, lambda: SimpleNamespace(byte_count=byte_count))


@pytest.mark.slow
@pytest.mark.parametrize("name", PROFILES)
def test_read_matches_gdal_and_opens_the_file_once(tmp_path, name, monkeypatch):
    path = write_sequential_file(tmp_path, name)
    mosaic = scan_mosaic(path)
    with rasterio.open(path) as dataset:
        expected = dataset.read()
        expected_valid = dataset.read_masks(1) > 0
    assert expected_valid.all() == (name != "colour_key.png")
    mosaic.read(Window(0, 0, 1, 1))
    monkeypatch.setattr(gdal, "DatasetReader", None)
    for window in Window(2000, 3, 2101, 700), Window(97, 511, 140, 513), Window.from_shape(SHAPE):
        pixels, valid = mosaic.read(window)
        np.testing.assert_array_equal(pixels, expected[:, *window.slices])
        np.testing.assert_array_equal(valid, expected_valid[window.slices])


@pytest.mark.parametrize("layout", [{"tiled": True}, {"blockysize": 1}, {"blockysize": 256}])
def test_needs_decode_cache_is_false_for_many_blocks(tmp_path, layout):
    path = write_raster(tmp_path / "a.tif", make_noise(SHAPE), compress="lzw", **layout)
    with rasterio.open(path) as dataset:
        assert not decode_cache.needs_decode_cache(dataset)


@pytest.mark.slow
def test_read_detects_a_replaced_file(tmp_path):
    window = Window.from_shape(SHAPE)
    mosaic = scan_mosaic(write_sequential_file(tmp_path, "picture.png"))
    previous_pixels = mosaic.read(window)[0].copy()
    path = write_sequential_file(tmp_path, "picture.png", seed=1)
    os.utime(path, (1e9, 1e9))
    with pytest.raises(OSError, match=r"picture\.png"):
        mosaic.read(window)
    assert (scan_mosaic(path).read(window)[0] != previous_pixels).any()


@pytest.mark.parametrize("name", ["photo.jpg", "picture.png"])
@pytest.mark.slow
def test_read_fails_for_a_truncated_file_every_time(tmp_path, name):
    path = write_sequential_file(tmp_path, name)
    os.truncate(path, path.stat().st_size // 2)
    for _ in range(2):
        with pytest.raises(OSError, match=name):
            scan_mosaic(path).read(CORNER)


@pytest.mark.slow
def test_read_evicts_the_least_recently_used_file(tmp_path, monkeypatch):
    monkeypatch.setattr(decode_cache, "_MAX_CACHE_BYTES", 1)
    names = "photo.jpg", "strip.tif", "bands.tif"
    first, second, third = (scan_mosaic(write_sequential_file(tmp_path, name)) for name in names)
    for mosaic in first, second, first, third:
        mosaic.read(CORNER)
    monkeypatch.setattr(gdal, "DatasetReader", None)
    assert first.read(CORNER)[1].all()
    assert third.read(CORNER)[1].all()
    with pytest.raises(TypeError):
        second.read(CORNER)


def test_get_limits_the_file_count():
    rasters = [get_cached_raster(key) for key in range(65)]
    assert get_cached_raster(1) is rasters[1]
    assert get_cached_raster(0) is not rasters[0]


def test_get_decodes_once_for_concurrent_threads():
    barrier = threading.Barrier(4)

    def get_concurrently(_):
        barrier.wait(timeout=30)
        return get_cached_raster("key")

    with ThreadPoolExecutor(4) as pool:
        rasters = list(pool.map(get_concurrently, range(4)))
    assert len(set(map(id, rasters))) == 1


def test_get_decodes_again_after_the_idle_timeout(monkeypatch):
    timer = decode_cache.IdleTimer(decoded_rasters.clear)
    monkeypatch.setattr(decoded_rasters, "_idle_timer", timer)
    monkeypatch.setattr(decode_cache, "_IDLE_TIMEOUT_SECONDS", 0)
    raster = get_cached_raster("key")
    timer.thread.join(timeout=30)
    monkeypatch.undo()
    assert get_cached_raster("key") is not raster
