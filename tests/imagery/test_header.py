"""Headers keep a file's georeferencing, and a damaged or changed file is an error that names it."""

import logging
import os
import threading

import pytest
import rasterio
import tifffile
from rasterio.control import GroundControlPoint
from rasterio.env import get_gdal_config
from rasters import NORTH, WEST, make_noise, read_entire_mosaic, write_index, write_raster

from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.imagery.header_reader import read_headers
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.storage.gdal import cache_datasets

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


@pytest.fixture(params=["default", "disable", "dictConfig", "level"])
def logging_setup(request, monkeypatch):
    """Apply each of the ways in which a host program can disable rasterio's loggers."""
    loggers = [logging.getLogger(f"rasterio.{name}") for name in ("_env", "_err")]
    levels = [logger.level for logger in loggers]
    if request.param == "disable":
        logging.disable(logging.CRITICAL)
    for logger in loggers:
        if request.param == "dictConfig":  # the effect of its `disable_existing_loggers`
            monkeypatch.setattr(logger, "disabled", True)
        if request.param == "level":
            logger.setLevel(logging.ERROR)
    yield
    logging.disable(logging.NOTSET)
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)


def write_damaged_tiff(path, compression):
    """Write a TIFF with a block whose damage libtiff reports only as a warning."""
    pixels = make_noise((512, 512))
    if compression == "ccittfax4":
        write_raster(path, pixels % 2, compress=compression, tiled=True, nbits=1)
    else:
        write_raster(path, pixels, compress=compression, tiled=True)
    with tifffile.TiffFile(path) as tiff:
        block_centre = tiff.pages[0].dataoffsets[1] + tiff.pages[0].databytecounts[1] // 2
    damage = {"jpeg": b"\xff\xd9" * 50, "packbits": b"\x83" * 1000, "ccittfax4": b"\x55" * 1000}
    with path.open("r+b") as file:
        file.seek(block_centre)
        file.write(damage[compression])
    return path


def test_read_headers_keeps_pixel_is_point(tmp_path):
    path = write_raster(tmp_path / "a.tif", make_noise(), tags={"AREA_OR_POINT": "Point"})
    assert scan_mosaic(path).georeference.pixel_is_point


def test_read_headers_keeps_gcps(tmp_path):
    gcps = [
        GroundControlPoint(row, column, WEST + column, NORTH - row)
        for row, column in [(0, 0), (9, 0), (0, 9)]
    ]
    path = write_raster(tmp_path / "a.tif", make_noise(), transform=None, gcps=gcps)
    grid = scan_mosaic(path).georeference
    assert grid.gcps[1] == (9, 0, WEST, NORTH - 9, 0)
    assert "33N" in grid.crs


def test_read_headers_reports_every_unreadable_file(tmp_path):
    write_raster(tmp_path / "valid.tif", make_noise())
    for name in "invalid1.tif", "invalid2.tif":
        (tmp_path / name).write_text("not a raster")
    with pytest.raises(InputError, match=r"(?s)invalid1.*invalid2"):
        scan_mosaic(tmp_path)


@pytest.mark.parametrize("suffix", ["tif", "jpg", "png"])
def test_read_names_a_truncated_file(tmp_path, suffix):
    path = write_raster(tmp_path / f"truncated.{suffix}", make_noise((3, 400, 400)))
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises((OSError, InputError), match=f"truncated.{suffix} cannot be read"):
        read_entire_mosaic(path)


@pytest.mark.parametrize(
    ("name", "profile"), [("a.jpg", {}), ("a.tif", {"compress": "jpeg", "tiled": True})]
)
def test_read_names_a_damaged_jpeg(tmp_path, name, profile):
    path = write_raster(tmp_path / name, make_noise((3, 400, 400)), **profile)
    content = bytearray(path.read_bytes())
    content[20_000:24_096] = bytes(4096)
    path.write_bytes(content)
    with pytest.raises(OSError, match=name):
        read_entire_mosaic(path)


@pytest.mark.parametrize("compression", ["jpeg", "packbits", "ccittfax4"])
def test_read_detects_damage_with_any_logging_setup(
    tmp_path, logging_setup, compression, monkeypatch
):
    monkeypatch.setenv("GDAL_NUM_THREADS", "4")
    path = write_damaged_tiff(tmp_path / "a.tif", compression)
    vrt = write_index(tmp_path, "vrt", ["a.tif"], 512)
    tile_index = write_index(tmp_path, "gpkg", ["a.tif"], 512)
    for images in path, vrt, tile_index:
        with pytest.raises(OSError, match="cannot be read"):
            read_entire_mosaic(images)


def test_read_detects_an_unreadable_tile_with_any_logging_setup(tmp_path, logging_setup):
    write_raster(tmp_path / "0.tif", make_noise((64, 64)))
    (tmp_path / "1.tif").write_bytes(bytes(5000))
    with pytest.raises(OSError, match=r"1\.tif"):
        read_entire_mosaic(write_index(tmp_path, "gpkg", ["0.tif", "1.tif"], 64))


@pytest.mark.slow
def test_read_detects_damage_on_a_dask_worker(tmp_path, local_client, logging_setup):
    mosaic = scan_mosaic(write_damaged_tiff(tmp_path / "a.tif", "jpeg"), nodata="none")
    windows = [mosaic.georeference.window]
    with pytest.raises(OSError, match=r"a\.tif cannot be read"):
        list(
            Executor(local_client).map(lambda window, source: source.read(window), windows, mosaic)
        )


def test_read_does_not_cache_a_damaged_block_of_a_shared_dataset(tmp_path):
    mosaic = scan_mosaic(write_damaged_tiff(tmp_path / "a.tif", "jpeg"), nodata="none")
    with cache_datasets():
        for _ in range(2):
            with pytest.raises(OSError, match=r"a\.tif cannot be read"):
                mosaic.read(mosaic.georeference.window)


def test_read_detects_new_content_with_the_same_size_and_mtime(tmp_path):
    path = write_raster(tmp_path / "a.tif", make_noise())
    mosaic = scan_mosaic(path)
    times = path.stat().st_atime_ns, path.stat().st_mtime_ns
    os.utime(write_raster(path, make_noise(seed=1)), ns=times)
    assert scan_mosaic(path).compute_fingerprint() != mosaic.compute_fingerprint()
    with pytest.raises(OSError, match=r"a\.tif changed during the run"):
        mosaic.read(mosaic.georeference.window)


def test_open_restores_the_gdal_cache_size_after_overlapping_calls(tmp_path):
    (header,), _ = read_headers([str(write_raster(tmp_path / "a.tif", make_noise()))])
    second_is_open = threading.Event()
    first_is_closed = threading.Event()

    def wait_until_first_is_closed(_):
        second_is_open.set()
        first_is_closed.wait()

    second_thread = threading.Thread(target=header.open, args=[wait_until_first_is_closed])

    def start_second_thread(_):
        second_thread.start()
        second_is_open.wait()

    with rasterio.Env(GDAL_CACHEMAX=123 << 20):
        header.open(start_second_thread)
        first_is_closed.set()
        second_thread.join()
        assert get_gdal_config("GDAL_CACHEMAX") == 123 << 20
