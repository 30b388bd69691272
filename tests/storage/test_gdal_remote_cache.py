"""A replaced object is read again, whatever other code in the process left in GDAL's caches."""

import os
from urllib.parse import urlsplit

import numpy as np
import pyogrio
import pytest
import rasterio
from rasterio.session import DummySession
from rasters import make_box, make_noise, make_transform, write_features, write_raster, write_vrt
from servers import BUCKET, run_http_server, run_s3_server

from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.storage import gdal
from mrhmm_geo.storage.paths import to_gdal_path

pytestmark = pytest.mark.slow


@pytest.fixture(params=["http", "s3"])
def upload(request, tmp_path, monkeypatch):
    """A function that publishes a file of `tmp_path` and returns its URL."""
    monkeypatch.setattr(gdal, "MAX_DOWNLOAD_BYTES", 0)  # a download would bypass GDAL's caches
    if request.param == "http":
        with run_http_server(tmp_path) as url:
            yield lambda path: f"{url}/{path.name}"
        return
    with run_s3_server() as s3:

        def upload_object(path):
            s3.put(str(path), f"{BUCKET}/{path.name}")
            return f"s3://{BUCKET}/{path.name}"

        yield upload_object


def get_host_options():
    """Return the settings with which a host program reaches the test servers."""
    return {
        "AWS_S3_ENDPOINT": urlsplit(os.environ.get("AWS_ENDPOINT_URL", "//127.0.0.1:1")).netloc,
        "AWS_HTTPS": "NO",
        "AWS_VIRTUAL_HOSTING": "FALSE",
    }


def read_as_host(url):
    with (
        rasterio.Env(session=DummySession(), **get_host_options()),
        rasterio.open(to_gdal_path(url)) as dataset,
    ):
        dataset.read(masked=True)


def read_mosaic(mosaic):
    return mosaic.read(mosaic.georeference.window)


def test_read_raster_reads_the_header_of_a_replaced_object(tmp_path, upload):
    read_as_host(upload(write_raster(tmp_path / "a.tif", make_noise((40, 50)))))
    url = upload(write_raster(tmp_path / "a.tif", make_noise((60, 70))))
    assert scan_mosaic(url).georeference.shape == (60, 70)


@pytest.mark.parametrize("through_vrt", [False, True])
def test_read_raster_reads_the_pixels_of_a_replaced_object(tmp_path, upload, through_vrt):
    expected = make_noise((40, 50))
    url = upload(write_raster(tmp_path / "a.tif", expected))
    os.link(tmp_path / "a.tif", tmp_path / "original.tif")
    vrt = write_vrt(tmp_path / "all.vrt", (40, 50), [(to_gdal_path(url), 0, 0, 40, 50)])
    mosaic = scan_mosaic(vrt if through_vrt else url, nodata="none")
    read_mosaic(mosaic)
    # The signature is the same again when the original is restored, but the cache is not.
    (tmp_path / "a.tif").unlink()
    read_as_host(upload(write_raster(tmp_path / "a.tif", make_noise((40, 50), seed=1))))
    upload((tmp_path / "original.tif").replace(tmp_path / "a.tif"))
    assert np.array_equal(read_mosaic(mosaic)[0][0], expected)


def test_read_raster_finds_a_new_sidecar(tmp_path, upload):
    url = upload(write_raster(tmp_path / "a.tif", make_noise((40, 50))))
    read_as_host(url)
    mask = np.tri(40, 50, dtype=bool)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        upload(write_raster(tmp_path / "a.tif", make_noise((40, 50)), mask=mask))
    upload(tmp_path / "a.tif.msk")
    assert np.array_equal(read_mosaic(scan_mosaic(url))[1], mask)


def test_scan_lists_the_sidecar_of_a_remote_vrt_source(tmp_path, upload):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        url = upload(
            write_raster(tmp_path / "a.tif", make_noise((8, 8)), mask=np.tri(8, dtype=bool))
        )
    mask_url = upload(tmp_path / "a.tif.msk")
    vrt = write_vrt(tmp_path / "all.vrt", (8, 8), [(to_gdal_path(url), 0, 0, 8, 8)])
    assert scan_mosaic(vrt).paths == [str(vrt), url, mask_url]


@pytest.mark.parametrize("is_cached_by_host", [False, True])
def test_read_raster_reads_tiles_added_to_a_remote_index(tmp_path, upload, is_cached_by_host):
    tiles = [make_noise((40, 50), seed=n) for n in range(2)]
    for count in 1, 2:
        transform = make_transform(0, 50 * (count - 1))
        upload(write_raster(tmp_path / f"{count - 1}.tif", tiles[count - 1], transform=transform))
        (index := tmp_path / "all.gti.gpkg").unlink(missing_ok=True)
        outlines = [make_box(0, 50 * n, 40, 50 * (n + 1)) for n in range(count)]
        url = upload(write_features(index, outlines, location=[f"{n}.tif" for n in range(count)]))
        pixels, valid = read_mosaic(scan_mosaic(url))
        assert valid.all()
        assert np.array_equal(pixels[0], np.hstack(tiles[:count]))
        assert pyogrio.get_gdal_config_option("AWS_S3_ENDPOINT") is None
        if is_cached_by_host:
            read_as_host(url)
            pyogrio.set_gdal_config_options(get_host_options())
            try:
                pyogrio.raw.read(to_gdal_path(url))
            finally:
                pyogrio.set_gdal_config_options(dict.fromkeys(get_host_options()))
