"""gs:// and az:// URLs work as inputs and outputs, against emulators."""

import logging
import os
import re
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from emulators import (
    AZURE_ACCOUNT,
    AZURE_KEY,
    run_azure_emulator,
    run_gcs_emulator,
    write_service_account_key,
)
from mosaics import get_expected_map, get_mosaic_model
from rasters import make_box, make_noise, write_features, write_raster
from servers import BUCKET

import mrhmm_geo as mg
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.storage import filesystem, gdal, upload

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_retries(monkeypatch):
    monkeypatch.setattr(gdal, "RETRY_DELAYS", ())


@pytest.fixture(scope="module")
def bucket_url(request, tmp_path_factory):
    run_emulator = {"gs": run_gcs_emulator, "az": run_azure_emulator}[request.param]
    with run_emulator(tmp_path_factory.mktemp(request.param)) as url:
        yield url


def use_emulators(*schemes):
    return pytest.mark.parametrize("bucket_url", schemes, indirect=True)


def upload_files(paths, url):
    filesystem.write_files({f"{url}/{path.name}": path.read_bytes() for path in paths})


def upload_scene(directory, url):
    raster = write_raster(directory / "a.tif", make_noise())
    write_features(directory / "labels.fgb", [make_box(0, 0, 4, 4)], kind=[3])
    upload_files([raster, directory / "labels.fgb"], url)


def read_pixels(source):
    return source.read(source.georeference.window)[0]


def assert_scene_is_readable(url):
    """Read through fsspec, rasterio's GDAL and pyogrio's GDAL."""
    source = scan_mosaic(f"{url}/a.tif")
    assert np.array_equal(read_pixels(source), make_noise())
    assert open_labels(f"{url}/labels.fgb", source.georeference).legend.codes == (3,)


@use_emulators("gs", "az")
def test_classify_reads_and_writes_the_storage(bucket_url, ortho, caplog):
    caplog.set_level(logging.INFO)
    upload_files(ortho.iterdir(), f"{bucket_url}/ortho")
    store = f"{bucket_url}/store.zarr"
    mg.featurize(f"{bucket_url}/ortho", store)
    assert mg.featurize(f"{bucket_url}/ortho", store).up_to_date
    model = f"{bucket_url}/model.npz"
    get_mosaic_model().save(model)
    for index, images in enumerate([store, f"{bucket_url}/ortho", f"{bucket_url}/ortho/*.tif"]):
        output = f"{bucket_url}/map{index}.tif"
        assert mg.classify(images, model, output).published
        assert mg.classify(images, model, output).up_to_date
        classes = gdal.read_raster(output, lambda dataset: dataset.read(1))
        assert np.array_equal(classes, get_expected_map()[0])
    assert "hunter2" not in caplog.text
    assert AZURE_KEY not in caplog.text


@use_emulators("gs", "az")
def test_scan_mosaic_reads_sidecars_and_detects_a_change(bucket_url, tmp_path):
    url = f"{bucket_url}/sidecars"
    path = write_raster(tmp_path / "orthophoto é.tif", make_noise(), profile="BASELINE")
    upload_files(tmp_path.iterdir(), url)
    mosaic = scan_mosaic(url)
    assert mosaic.georeference == scan_mosaic(path).georeference
    assert scan_mosaic(url).compute_fingerprint() == mosaic.compute_fingerprint()
    assert np.array_equal(read_pixels(mosaic), make_noise())
    upload_files([write_raster(path, make_noise()[::-1], profile="BASELINE")], url)
    with pytest.raises(OSError, match="changed during the run"):
        read_pixels(mosaic)
    assert np.array_equal(read_pixels(scan_mosaic(url)), make_noise()[::-1])
    for name in "nothing", "nothing.tif":
        with pytest.raises(mg.InputError, match=name):
            scan_mosaic(f"{url}/{name}")


@use_emulators("gs", "az")
def test_write_atomically_publishes_only_a_complete_upload(bucket_url, monkeypatch):
    monkeypatch.setattr(upload, "_PART_BYTES", 1 << 20)
    url = f"{bucket_url}/large.tif"
    content = os.urandom(3 << 20)
    with filesystem.write_atomically(url) as path:
        path.write_bytes(content)
    info = filesystem.get_filesystem(url).info(url)
    assert (info.get("contentType") or info["content_settings"]["content_type"]) == "image/tiff"

    def interrupt_copy(source, target, byte_count):
        target.write(source.read(2 << 20))
        raise KeyboardInterrupt

    monkeypatch.setattr(upload.shutil, "copyfileobj", interrupt_copy)
    with pytest.raises(KeyboardInterrupt), filesystem.write_atomically(url) as path:
        path.write_bytes(bytes(3 << 20))
    assert filesystem.read_files([url]) == [content]


@use_emulators("gs", "az")
def test_get_filesystem_reads_public_data_anonymously(bucket_url, tmp_path, monkeypatch):
    url = bucket_url.replace(BUCKET, "public")
    upload_scene(tmp_path, url)
    for name in "GOOGLE_APPLICATION_CREDENTIALS", "AZURE_STORAGE_ACCESS_KEY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GS_NO_SIGN_REQUEST", "YES")
    monkeypatch.setenv("AZURE_NO_SIGN_REQUEST", "YES")
    assert_scene_is_readable(url)


@use_emulators("gs")
def test_get_gcs_options_reads_a_rotated_key_of_gcloud(bucket_url, tmp_path, monkeypatch):
    upload_scene(tmp_path, bucket_url)
    key_path = tmp_path / "application_default_credentials.json"
    write_service_account_key(key_path, "revoked")
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    with pytest.raises(mg.InputError, match=r"a\.tif"):
        scan_mosaic(f"{bucket_url}/a.tif")
    write_service_account_key(key_path, "accepted")
    assert_scene_is_readable(bucket_url)


@use_emulators("az")
@pytest.mark.parametrize("form", ["connection string", "adlfs", "token", "token string"])
def test_get_azure_options_accepts_each_form_of_credentials(
    bucket_url, form, tmp_path, monkeypatch, caplog
):
    from azure.storage.blob import generate_container_sas

    upload_scene(tmp_path, bucket_url)
    expiry = datetime.now(UTC) + timedelta(hours=1)
    token = generate_container_sas(AZURE_ACCOUNT, BUCKET, AZURE_KEY, None, "rl", expiry)
    endpoint = f"BlobEndpoint={os.environ['CPL_AZURE_ENDPOINT']}"
    variables = {
        "connection string": {
            "CONNECTION_STRING": f"AccountName={AZURE_ACCOUNT};AccountKey={AZURE_KEY};{endpoint};"
        },
        "adlfs": {"ACCOUNT_NAME": AZURE_ACCOUNT, "ACCOUNT_KEY": AZURE_KEY},
        "token": {"ACCOUNT": AZURE_ACCOUNT, "SAS_TOKEN": f"?{token}"},
        "token string": {"CONNECTION_STRING": f"{endpoint};SharedAccessSignature={token}"},
    }[form]
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT")
    monkeypatch.delenv("AZURE_STORAGE_ACCESS_KEY")
    with pytest.raises(mg.InputError, match="AZURE_STORAGE_CONNECTION_STRING"):
        scan_mosaic(f"{bucket_url}/a.tif")
    for name, value in variables.items():
        monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
    caplog.set_level(logging.INFO)
    assert_scene_is_readable(bucket_url)
    with pytest.raises(mg.InputError) as failure:
        scan_mosaic(f"{bucket_url}/missing.tif")
    assert token.partition("sig=")[2] not in caplog.text + str(failure.value)


@use_emulators("gs", "az")
def test_featurize_command_prints_no_error_at_exit(bucket_url, ortho):
    command = [sys.executable, "-m", "mrhmm_geo", "featurize", ortho, "-o", f"{bucket_url}/b.zarr"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not re.search("Traceback|Unclosed", result.stderr)


@pytest.mark.parametrize(("scheme", "module_name"), [("gs", "gcsfs.core"), ("az", "adlfs")])
def test_get_filesystem_names_the_missing_extra(scheme, module_name, monkeypatch):
    monkeypatch.setitem(sys.modules, module_name, None)
    with pytest.raises(mg.InputError, match=rf"extra \[{scheme}\]"):
        filesystem.get_filesystem(f"{scheme}://{BUCKET}/a.tif")
