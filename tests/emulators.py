"""Emulators of Google Cloud Storage and Azure Blob Storage on loopback, each in its own process.

They are optional: a test is skipped if its emulator or its client library is not installed.
"""

import base64
import io
import json
import os
import re
import shutil
import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from http.server import ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qs

import pytest
from servers import BUCKET, serve_until_parent_exits, start_server_process

AZURE_ACCOUNT = "account"
AZURE_KEY = base64.b64encode(b"hunter2").decode()


@contextmanager
def _set_environment(**variables):
    """Hide the user's cloud settings, and make any HTTPS request fail at a closed port."""
    prefixes = "AZURE_", "GOOGLE_", "GS_", "CPL_GS_", "CPL_AZURE_"
    others = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    proxies = {"https_proxy": "http://127.0.0.1:1", "no_proxy": "127.0.0.1"}
    with mock.patch.dict(os.environ, others | proxies | variables, clear=True):
        yield


@contextmanager
def run_gcs_emulator(directory):
    """Yield the URL of an empty bucket, which the service account "accepted" may access.

    The environment names a key of that account in `directory`. Anyone may read the bucket "public".
    """
    pytest.importorskip("gcsfs")
    pytest.importorskip("gcp_storage_emulator")
    with (
        start_server_process(__file__) as url,
        _set_environment(
            STORAGE_EMULATOR_HOST=url,
            GOOGLE_APPLICATION_CREDENTIALS=str(directory / "key.json"),
            GO2A_AUD=f"{url}/token",  # GDAL ignores the `token_uri` of a key
        ),
    ):
        write_service_account_key(directory / "key.json", "accepted")
        yield f"gs://{BUCKET}"


def write_service_account_key(path, account):
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    private_key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    key = {
        "type": "service_account",
        "client_email": account,
        "private_key": private_key.decode(),
        "token_uri": os.environ["GO2A_AUD"],
    }
    path.write_text(json.dumps(key))


@contextmanager
def run_azure_emulator(directory):
    """Yield the URL of an empty container in Azurite, whose account the environment names."""
    pytest.importorskip("adlfs")
    from azure.storage.blob import ContainerClient

    program = shutil.which("azurite-blob") or pytest.skip("azurite-blob is not installed")
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", "0", "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    variables = os.environ | {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"}
    with subprocess.Popen(
        command, cwd=directory, env=variables, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            matches = (re.search(r"listens on (\S+)", line) for line in process.stdout)
            endpoint = f"{next(filter(None, matches))[1]}/{AZURE_ACCOUNT}"
            credential = {"account_name": AZURE_ACCOUNT, "account_key": AZURE_KEY}
            with _set_environment(
                CPL_AZURE_ENDPOINT=endpoint,
                AZURE_STORAGE_ACCOUNT=AZURE_ACCOUNT,
                AZURE_STORAGE_ACCESS_KEY=AZURE_KEY,
            ):
                ContainerClient(endpoint, BUCKET, credential).create_container()
                ContainerClient(endpoint, "public", credential).create_container(
                    public_access="container"
                )
                yield f"az://{BUCKET}"
        finally:
            process.kill()


def _create_gcs_server():
    """Extend the emulator by HEAD, cancelled uploads, an OAuth endpoint and access control."""
    from gcp_storage_emulator.handlers.buckets import create_bucket
    from gcp_storage_emulator.server import RequestHandler, Router
    from gcp_storage_emulator.storage import Storage

    storage_lock = threading.Lock()

    class Handler(RequestHandler):
        def handle_request(self):
            if self.path == "/token":
                return self.issue_token()
            is_public = self.command in ("GET", "HEAD") and "public" in self.path
            if not is_public and self.headers["Authorization"] != "Bearer hunter2-accepted":
                return self.send_error(403)
            if self.command == "DELETE" and "upload_id=" in self.path:
                return self.send_error(499)  # the status of a cancelled upload
            if "uploadType=multipart" in self.path:
                self.normalize_last_boundary()
            with storage_lock:
                Router(self).handle(self.command.replace("HEAD", "GET"))

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = handle_request

        def normalize_last_boundary(self):
            """Precede it by CRLF. After gcsfs's LF, the emulator drops a CR that ends the file."""
            body = self.rfile.read(int(self.headers["Content-Length"]))
            content, _, boundary = body.rpartition(b"\n")
            self.rfile = io.BytesIO(content + b"\r\n" + boundary)
            self.headers.replace_header("Content-Length", str(len(body) + 1))

        def issue_token(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            claims = json.loads(base64.urlsafe_b64decode(form["assertion"][0].split(".")[1] + "=="))
            token = {"access_token": f"hunter2-{claims['iss']}", "expires_in": 3600}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(token, indent=1).encode())

    storage = Storage(use_memory_fs=True)
    for bucket in BUCKET, "public":
        create_bucket(bucket, storage)
    return ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, storage))


if __name__ == "__main__":
    serve_until_parent_exits(_create_gcs_server())
