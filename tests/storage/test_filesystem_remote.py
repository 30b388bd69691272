"""The environment variables that let GDAL read a URL also apply to listings and signatures."""

import socket

import numpy as np
import pytest
from mosaics import get_expected_map, get_mosaic_model
from rasters import make_noise, write_raster
from servers import BUCKET, run_http_server, run_s3_server

import mrhmm_geo as mg
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.storage import gdal

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_retries(monkeypatch):
    monkeypatch.setattr(gdal, "RETRY_DELAYS", ())


@pytest.fixture(scope="module")
def server_url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("server_url")
    for name in "open.tif", "keyed.tif":
        write_raster(directory / name, make_noise())
    with run_http_server(directory) as url:
        yield url


def assert_scene_is_readable(url):
    source = scan_mosaic(url)
    assert np.array_equal(source.read(source.georeference.window)[0], make_noise())


def upload_directory(s3, directory, bucket):
    s3.call_s3("create_bucket", Bucket=bucket)
    for path in directory.iterdir():
        parameters = {"Key": f"in/{path.name}", "Body": path.read_bytes()}
        s3.call_s3("put_object", Bucket=bucket, RequestPayer="requester", **parameters)


@pytest.mark.parametrize(
    "headers", ["X-Key: a, b", 'Other: 1,"X-Key: a, b"', "Other: 1\r\nX-Key: a, b\r\n", "file"]
)
def test_get_filesystem_sends_gdal_headers(server_url, headers, monkeypatch, tmp_path):
    if headers == "file":
        (tmp_path / "headers").write_text("Other: 1\nX-Key: a, b\n")
        monkeypatch.setenv("GDAL_HTTP_HEADER_FILE", str(tmp_path / "headers"))
    else:
        monkeypatch.setenv("GDAL_HTTP_HEADERS", headers)
    assert_scene_is_readable(f"{server_url}/keyed.tif")


def test_get_filesystem_reports_the_status_for_a_missing_header(server_url):
    with pytest.raises(mg.InputError, match="401"):
        scan_mosaic(f"{server_url}/keyed.tif")


@pytest.mark.parametrize(
    ("name", "scheme"), [("http_proxy", "http://"), ("http_proxy", ""), ("GDAL_HTTP_PROXY", "")]
)
def test_get_filesystem_uses_the_proxy(server_url, name, scheme, monkeypatch):
    for variable in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv(name, scheme + server_url.removeprefix("http://"))
    with socket.socket() as unused_socket:  # only the proxy can answer for this port
        unused_socket.bind(("127.0.0.1", 0))
        assert_scene_is_readable(f"http://127.0.0.1:{unused_socket.getsockname()[1]}/open.tif")


def test_get_filesystem_reads_a_requester_pays_bucket(tmp_path):
    write_raster(tmp_path / "a.tif", make_noise())
    with run_s3_server() as s3, pytest.MonkeyPatch.context() as patch:
        upload_directory(s3, tmp_path, "payer")
        with pytest.raises(mg.InputError, match="AWS_REQUEST_PAYER=requester"):
            scan_mosaic("s3://payer/in")
        patch.setenv("AWS_REQUEST_PAYER", "requester")
        for images in "in", "in/*.tif", "in/a.tif":
            assert_scene_is_readable(f"s3://payer/{images}")
        mg.featurize("s3://payer/in", "s3://payer/store.zarr")
        assert mg.featurize("s3://payer/in", "s3://payer/store.zarr").up_to_date


def test_get_filesystem_names_a_missing_list_permission(ortho):
    write_raster(ortho / "noise.tif", make_noise())
    with run_s3_server() as s3:
        upload_directory(s3, ortho, "unlistable")
        assert_scene_is_readable("s3://unlistable/in/noise.tif")
        with pytest.raises(mg.InputError, match="s3:ListBucket"):
            scan_mosaic("s3://unlistable/in")
        (ortho / "noise.tif").unlink()
        with pytest.raises(mg.InputError, match="s3:ListBucket"):
            mg.classify(ortho, get_mosaic_model(), "s3://unlistable/map.tif")


def test_get_filesystem_reads_a_public_bucket_and_writes_a_private_one(ortho):
    store, output = f"s3://{BUCKET}/out/store.zarr", f"s3://{BUCKET}/map.tif"
    with run_s3_server() as s3, pytest.MonkeyPatch.context() as patch:
        upload_directory(s3, ortho, "public")
        patch.setenv("AWS_NO_SIGN_REQUEST", "YES")
        mg.featurize("s3://public/in", store)
        assert mg.classify(store, get_mosaic_model(), output).published
        assert mg.classify(store, get_mosaic_model(), output).up_to_date
        assert np.array_equal(
            gdal.read_raster(output, lambda dataset: dataset.read(1)), get_expected_map()[0]
        )
        assert mg.classify(
            "s3://public/in", get_mosaic_model(), "s3://public/out/map.tif"
        ).published
