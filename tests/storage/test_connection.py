"""GDAL and fsspec get the same endpoint and credentials, which reach no log and no other host."""

import base64
import json
import logging
import os
import pickle
import re
import sys
import traceback
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import rasterio.shutil
from rasterio.vrt import WarpedVRT
from rasters import make_box, make_noise, write_features, write_raster
from servers import BUCKET, inject_faults, pop_s3_requests, run_http_server, run_s3_server

from mrhmm_geo.errors import InputError
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.storage import connection, filesystem, gdal

pytestmark = pytest.mark.slow

SCENE_URL = f"s3://{BUCKET}/a.tif"
BASIC_AUTHORIZATION = "Basic " + base64.b64encode(b"me:hunter2").decode()


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    """The URL of an S3 server with a raster and labels, in a private and in a public bucket."""
    directory = tmp_path_factory.mktemp("objects")
    write_raster(directory / "a.tif", make_noise())
    write_features(directory / "labels.fgb", [make_box(0, 0, 4, 4)], kind=[3])
    with run_s3_server() as s3:
        s3.call_s3("create_bucket", Bucket="public")
        for bucket in BUCKET, "public":
            s3.pipe({f"{bucket}/{path.name}": path.read_bytes() for path in directory.iterdir()})
        yield os.environ["AWS_ENDPOINT_URL"]


@pytest.fixture(scope="module")
def served_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served_directory")
    with run_http_server(directory) as url:
        yield directory, url


@pytest.fixture(autouse=True)
def reset_requests(endpoint, monkeypatch):
    monkeypatch.setattr(gdal, "RETRY_DELAYS", ())
    monkeypatch.setenv("GDAL_HTTP_RETRY_DELAY", "0.01")
    # If a library misses the endpoint, its request to Amazon fails at this closed port.
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    pop_s3_requests(endpoint)


@pytest.fixture
def aws_directory(tmp_path, monkeypatch):
    """A directory for the files `config` and `credentials`, with no keys in the environment."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    # If GDAL searches for credentials itself, it asks this closed port for the instance's role.
    monkeypatch.setenv("CPL_AWS_EC2_API_ROOT_URL", "http://127.0.0.1:1")
    return tmp_path


def write_credentials(directory, access_key):
    (directory / "new").write_text(
        f"[default]\naws_access_key_id = {access_key}\naws_secret_access_key = hunter2\n"
    )
    (directory / "new").replace(directory / "credentials")


def write_credential_process(directory, access_key, lifetime):
    """Configure a program that prints temporary credentials, and adds a line to `calls`."""
    credentials = {
        "Version": 1,
        "AccessKeyId": access_key,
        "SecretAccessKey": "hunter2",
        "SessionToken": f"token-{access_key}",
        "Expiration": (datetime.now(UTC) + lifetime).isoformat(),
    }
    script = directory / "process.py"
    script.write_text(
        f"print(1, file=open({str(directory / 'calls')!r}, 'a'))\n"
        f"print({json.dumps(credentials)!r})\n"
    )
    if not (directory / "config").exists():
        (directory / "config").write_text(
            f"[default]\ncredential_process = {sys.executable} {script}\n"
        )


def read_scene(url):
    source = scan_mosaic(url)
    assert np.array_equal(source.read(source.georeference.window)[0], make_noise())
    return source


def read_scene_and_labels(bucket=BUCKET):
    """Read through fsspec, rasterio's GDAL and pyogrio's GDAL."""
    grid = read_scene(f"s3://{bucket}/a.tif").georeference
    assert open_labels(f"s3://{bucket}/labels.fgb", grid).legend.codes == (3,)


def pop_signers(endpoint):
    """Return the distinct access keys and regions of the requests since the last call."""
    pattern = r"Credential=(\w+)/\d+/([\w-]+)/"
    requests = pop_s3_requests(endpoint)
    return {re.search(pattern, request["HTTP_AUTHORIZATION"]).groups() for request in requests}


def test_get_s3_credentials_reads_rotated_keys_from_the_shared_file(endpoint, aws_directory):
    file_system = filesystem.get_filesystem(SCENE_URL)
    for access_key in "first", "second":
        write_credentials(aws_directory, access_key)
        read_scene_and_labels()
        assert file_system.exists(SCENE_URL)
        assert pop_signers(endpoint) == {(access_key, "us-east-1")}


def test_get_s3_credentials_resolves_once_for_all_libraries(endpoint, aws_directory):
    write_credential_process(aws_directory, "temporary", timedelta(hours=1))
    read_scene_and_labels()
    tokens = {request["HTTP_X_AMZ_SECURITY_TOKEN"] for request in pop_s3_requests(endpoint)}
    assert tokens == {"token-temporary"}
    assert (aws_directory / "calls").read_text() == "1\n"


def test_get_s3_credentials_renews_expiring_keys(endpoint, aws_directory):
    write_credential_process(aws_directory, "expiring", timedelta(minutes=5))
    assert connection.get_s3_credentials().access_key == "expiring"
    write_credential_process(aws_directory, "renewed", timedelta(hours=1))
    read_scene_and_labels()
    assert pop_signers(endpoint) == {("renewed", "us-east-1")}


def test_get_s3_credentials_applies_to_the_source_of_a_local_vrt(endpoint, aws_directory):
    source_path = write_raster(aws_directory / "a.tif", make_noise())
    path = aws_directory / "warped.vrt"  # GDAL opens the source of a warped VRT with its header
    with rasterio.open(source_path) as dataset, WarpedVRT(dataset) as vrt:
        rasterio.shutil.copy(vrt, path, driver="VRT")
    element = f"<SourceDataset>/vsis3/{BUCKET}/a.tif<"
    path.write_text(re.sub("<SourceDataset[^<]*<", element, path.read_text()))
    write_credential_process(aws_directory, "temporary", timedelta(hours=1))
    read_scene(path)
    assert pop_signers(endpoint) == {("temporary", "us-east-1")}


def test_get_s3_credentials_are_those_of_each_worker(endpoint, aws_directory):
    from distributed import Client

    write_credentials(aws_directory, "client")
    (worker_directory := aws_directory / "worker").mkdir()
    source = scan_mosaic(SCENE_URL)
    file_system = filesystem.get_filesystem(SCENE_URL, to_write=True)
    with Client(
        n_workers=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        env={"AWS_SHARED_CREDENTIALS_FILE": str(worker_directory / "credentials")},
    ) as client:
        for access_key in "worker", "rotated":
            write_credentials(worker_directory, access_key)
            pop_s3_requests(endpoint)
            pixels, _ = client.submit(source.read, source.georeference.window, pure=False).result()
            assert np.array_equal(pixels, make_noise())
            client.submit(file_system.pipe, f"{BUCKET}/{access_key}.bin", b"content").result()
            assert pop_signers(endpoint) == {(access_key, "us-east-1")}


@pytest.mark.parametrize("url", [SCENE_URL, f"s3://{BUCKET}/"])
def test_get_s3_credentials_names_missing_credentials(aws_directory, url):
    with pytest.raises(InputError, match="No AWS credentials"):
        scan_mosaic(url)


def test_get_s3_credentials_reach_no_log_and_no_pickle(aws_directory, caplog):
    write_credential_process(aws_directory, "temporary", timedelta(hours=1))
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.INFO, "botocore")  # its debug log is a dump of each request
    caplog.set_level(logging.INFO, "aiobotocore")
    caplog.set_level(logging.DEBUG, "rasterio")
    read_scene_and_labels()
    pickled = pickle.dumps((read_scene(SCENE_URL), filesystem.get_filesystem(SCENE_URL)))
    assert not re.search("hunter2|token-temporary", caplog.text + str(pickled))


@pytest.mark.parametrize("origin", ["AWS_S3_ENDPOINT", "profile", "services"])
def test_get_gdal_options_matches_fsspec_in_endpoint_and_region(
    endpoint, aws_directory, origin, monkeypatch
):
    write_credentials(aws_directory, "static")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    profile = "[default]\nregion = eu-west-3\n"
    if origin == "AWS_S3_ENDPOINT":
        monkeypatch.setenv("AWS_S3_ENDPOINT", endpoint.removeprefix("http://"))
        monkeypatch.setenv("AWS_HTTPS", "NO")
    elif origin == "profile":
        profile += f"endpoint_url = {endpoint}\n"
    else:
        profile += f"services = local\n[services local]\ns3 =\n  endpoint_url = {endpoint}\n"
    (aws_directory / "config").write_text(profile)
    read_scene_and_labels()
    assert pop_signers(endpoint) == {("static", "eu-west-3")}


def test_get_gdal_options_prefers_the_standard_endpoint_variable(monkeypatch):
    monkeypatch.setenv("AWS_S3_ENDPOINT", "127.0.0.1:1")
    read_scene_and_labels()


@pytest.mark.parametrize(
    "variables",
    [
        {"GDAL_HTTP_USERPWD": "me:hunter2"},
        {"GDAL_HTTP_HEADERS": f"Authorization: {BASIC_AUTHORIZATION}"},
        {"GDAL_HTTP_HEADER_FILE": "headers"},
        {"GDAL_HTTP_AUTH": "BEARER", "GDAL_HTTP_BEARER": "hunter2"},
    ],
    ids=lambda variables: list(variables)[-1],
)
def test_get_http_options_sends_credentials_to_http_servers_only(
    endpoint, served_directory, variables, monkeypatch, tmp_path
):
    directory, url = served_directory
    authorization = "Bearer hunter2" if "GDAL_HTTP_BEARER" in variables else BASIC_AUTHORIZATION
    write_raster(directory / "private.tif", make_noise())
    (directory / "private.tif.authorization").write_text(authorization)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "headers").write_text(f"Authorization: {authorization}\n")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    read_scene(f"{url}/private.tif")
    monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "YES")
    read_scene_and_labels("public")
    assert {request.get("HTTP_AUTHORIZATION") for request in pop_s3_requests(endpoint)} == {None}


@pytest.mark.parametrize("is_presigned", [False, True])
@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("GDAL_HTTP_USERPWD", "me:hunter2"),
        ("GDAL_HTTP_HEADERS", f"Authorization: {BASIC_AUTHORIZATION}"),
    ],
)
def test_get_http_options_drops_the_password_on_a_redirect(
    endpoint, served_directory, variable, value, is_presigned, monkeypatch
):
    directory, url = served_directory
    location = f"{endpoint}/public/a.tif"
    if is_presigned:  # GDAL remembers such a location, and requests it directly
        date = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}"
        location += f"?X-Amz-Signature=0&X-Amz-Expires=3600&X-Amz-Date={date}"
    (directory / "moved.tif").touch()
    (directory / "moved.tif.authorization").write_text(BASIC_AUTHORIZATION)
    (directory / "moved.tif.location").write_text(location)
    monkeypatch.setenv(variable, value)
    read_scene(f"{url}/moved.tif")
    assert {request.get("HTTP_AUTHORIZATION") for request in pop_s3_requests(endpoint)} == {None}


@pytest.mark.parametrize("fault", [503, 429, "truncated"])
def test_get_filesystem_retries_http_without_logging_credentials(
    served_directory, fault, caplog, monkeypatch
):
    directory, url = served_directory
    (directory / "data.bin").write_bytes(b"content")
    url += "/data.bin?token=hunter2"
    monkeypatch.setenv("GDAL_HTTP_HEADERS", "X-Key: hunter2")
    caplog.set_level(logging.DEBUG)
    inject_faults(directory / "data.bin", fault, fault)
    assert filesystem.exists(url)
    inject_faults(directory / "data.bin", fault, fault)
    with filesystem.open_bytes(url) as file:
        assert file.read() == b"content"
    assert "retrying" in caplog.text
    assert "hunter2" not in caplog.text


def test_exists_distinguishes_a_failing_http_server_from_a_missing_file(served_directory):
    directory, url = served_directory
    assert not filesystem.exists(f"{url}/failing.bin")
    (directory / "failing.bin").write_bytes(b"content")
    inject_faults(directory / "failing.bin", *[503] * 10)
    url += "/failing.bin?token=hunter2"
    with pytest.raises(OSError, match="503") as failure:
        filesystem.exists(url)
    assert "hunter2" not in "".join(traceback.format_exception(failure.value))
