"""Uploads take bounded memory, have a content type, and leave nothing behind if they fail."""

import os
import signal
import subprocess
import sys
import time
import tracemalloc

import pytest
from servers import BUCKET, pop_s3_requests, run_s3_server

from mrhmm_geo.storage import upload
from mrhmm_geo.storage.filesystem import write_atomically

pytestmark = pytest.mark.slow

UPLOAD_SCRIPT = """
from mrhmm_geo.storage.filesystem import write_atomically
with write_atomically("s3://stalled/a.tif") as path:
    path.write_bytes(bytes(40 << 20))
"""


@pytest.fixture(scope="module")
def s3():
    with run_s3_server() as s3:
        yield s3


@pytest.mark.parametrize(
    ("name", "content", "expected_type"),
    [
        ("map.TIF", b"content", "image/tiff"),
        ("report.html", b"content", "text/html; charset=utf-8"),
        ("empty.npz", b"", "application/octet-stream"),
    ],
)
def test_write_atomically_sets_the_content_type(s3, name, content, expected_type):
    with write_atomically(f"s3://{BUCKET}/{name}") as path:
        path.write_bytes(content)
    assert s3.cat_file(f"{BUCKET}/{name}") == content
    assert s3.info(f"{BUCKET}/{name}")["ContentType"] == expected_type


def test_write_atomically_holds_a_few_parts_in_memory(s3, monkeypatch):
    part_bytes = 5 << 20
    monkeypatch.setattr(upload, "_PART_BYTES", part_bytes)
    content = os.urandom(12 * part_bytes + 1)
    with write_atomically(f"s3://{BUCKET}/large.tif") as path:  # also creates the client
        path.touch()
    with write_atomically(f"s3://{BUCKET}/large.tif") as path:
        path.write_bytes(content)
        tracemalloc.start()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 5 * part_bytes
    assert s3.cat_file(f"{BUCKET}/large.tif") == content
    assert s3.info(f"{BUCKET}/large.tif")["ContentType"] == "image/tiff"


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT], ids=lambda s: s.name)
def test_write_atomically_aborts_the_upload_on_a_signal(s3, stop_signal, tmp_path):
    s3.call_s3("create_bucket", Bucket="stalled")
    s3.pipe("stalled/a.tif", b"previous")
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    pop_s3_requests(endpoint)

    def is_stalled():
        return any("partNumber=2" in entry["QUERY_STRING"] for entry in pop_s3_requests(endpoint))

    # A shell starts a background job with SIGINT ignored.
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [sys.executable, "-c", script + UPLOAD_SCRIPT]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        try:
            while not is_stalled():
                assert process.poll() is None
                time.sleep(0.05)
            assert len(s3.list_multipart_uploads("stalled")) == 1
            process.send_signal(stop_signal)
            assert process.wait(60) == -stop_signal
        finally:
            process.kill()
    assert s3.list_multipart_uploads("stalled") == []
    assert s3.cat_file("stalled/a.tif") == b"previous"
    assert list(tmp_path.iterdir()) == []
