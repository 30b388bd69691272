"""HTTP and S3 servers on loopback that simulate object storage.

Each runs in a separate process, because GDAL may hold the GIL while it waits for a reply.
"""

import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit
from urllib.request import urlopen

BUCKET = "bucket"


@contextmanager
def run_s3_server():
    """Yield an fsspec file system with an empty `BUCKET`; the environment points at its server.

    Some bucket names have the rules of `_add_bucket_rules`. See also `pop_s3_requests`.
    """
    import s3fs

    from mrhmm_geo.storage.filesystem import is_private

    variables = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    variables |= {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    with (
        mock.patch.dict(os.environ, variables, clear=True),
        start_server_process(__file__, "s3") as url,
    ):
        os.environ["AWS_ENDPOINT_URL"] = url
        s3fs.S3FileSystem.clear_instance_cache()
        try:
            s3 = s3fs.S3FileSystem(use_listings_cache=False)
            s3.mkdir(BUCKET)
            yield s3
        finally:
            is_private.cache_clear()
            s3fs.S3FileSystem.clear_instance_cache()


def pop_s3_requests(endpoint):
    """Return the WSGI variables of each request that the S3 server got since the last call."""
    with urlopen(f"{endpoint}/_requests") as response:
        return json.load(response)


@contextmanager
def run_http_server(directory):
    """Yield the URL of `directory`, served with range requests. See also `inject_faults`.

    A file whose name starts with "undated" gets no ETag, and one that starts with "keyed" needs
    the header `X-Key: a, b`. If `FILE.authorization` exists, it has the required `Authorization`
    header, and `FILE.location` has a URL to redirect to. The server is also a proxy, which answers
    for any host itself.
    """
    with (
        mock.patch.dict(os.environ, no_proxy="127.0.0.1"),
        start_server_process(__file__, "http", directory) as url,
    ):
        yield url


def inject_faults(file, *faults):
    """Make the next downloads of `file` fail, each with an HTTP status or "truncated".

    An empty string lets one download succeed.
    """
    Path(f"{file}.faults").write_text(" ".join(map(str, faults)))


@contextmanager
def start_server_process(script, *arguments):
    """Yield the URL of the server that `script` passes to `serve_until_parent_exits`."""
    command = [sys.executable, script, *map(str, arguments)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def serve_until_parent_exits(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()  # returns when the test process exits, even if it is killed


class _RangeHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        file = Path(sys.argv[2], unquote(urlsplit(self.path).path).lstrip("/"))
        if not file.is_file():
            return self.send_error(404)
        if file.name.startswith("keyed") and self.headers["X-Key"] != "a, b":
            return self.send_error(401)
        authorization = Path(f"{file}.authorization")
        if authorization.exists() and self.headers["Authorization"] != authorization.read_text():
            return self.send_error(401)
        if (location := Path(f"{file}.location")).exists():
            self.send_response(302)
            self.send_header("Location", location.read_text())
            return self.end_headers()
        fault = ""
        fault_file = Path(f"{file}.faults")
        if self.command == "GET" and fault_file.exists():
            fault, _, rest = fault_file.read_text().partition(" ")
            fault_file.write_text(rest)
        if fault.isdigit():
            return self.send_error(int(fault))
        content = body = file.read_bytes()
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start = int(byte_range[1])
            body = content[start : int(byte_range[2] or len(content)) + 1]
            self.send_response(206)
            self.send_header(
                "Content-Range", f"bytes {start}-{start + len(body) - 1}/{len(content)}"
            )
        else:
            self.send_response(200)
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("Content-Length", str(len(body)))
        if not file.name.startswith("undated"):
            self.send_header("ETag", f'"{file.stat().st_mtime_ns}"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault else body)

    do_HEAD = do_GET


def _add_bucket_rules(moto):
    """Wrap the WSGI application `moto`, which enforces no access rules.

    The bucket "public" accepts signed writes and anonymous reads, "payer" only signed requests
    that offer to pay, and any other bucket only signed requests. "unlistable" grants no
    s3:ListBucket permission, and "stalled" never answers for the second part of an upload.
    """
    requests = []
    written_keys = set()

    def handle_request(request, respond):
        bucket, _, key = request["PATH_INFO"][1:].partition("/")
        if bucket == "_requests":
            respond("200 OK", [])
            return [json.dumps([requests.pop(0) for _ in range(len(requests))]).encode()]
        requests.append({name: value for name, value in request.items() if isinstance(value, str)})
        if bucket == "stalled" and "partNumber=2" in request["QUERY_STRING"]:
            threading.Event().wait()
        signed = "HTTP_AUTHORIZATION" in request
        allowed = signed and (bucket != "payer" or "HTTP_X_AMZ_REQUEST_PAYER" in request)
        if request["REQUEST_METHOD"] not in ("GET", "HEAD"):
            allowed = allowed if key else signed
            written_keys.update([(bucket, key)] if key else [])
        elif bucket == "unlistable":  # a missing key is forbidden too
            allowed = signed and (bucket, key) in written_keys
        elif bucket == "public":
            allowed = not signed
            scope = "testing/20000101/us-east-1/s3/aws4_request"
            request["HTTP_AUTHORIZATION"] = f"AWS4-HMAC-SHA256 Credential={scope}, Signature=0"
        if allowed:
            return moto(request, respond)
        respond("403 Forbidden", [("Content-Type", "application/xml")])
        if request["REQUEST_METHOD"] == "HEAD":
            return []
        return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]

    return handle_request


if __name__ == "__main__":
    if sys.argv[1] == "s3":
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        moto = DomainDispatcherApplication(create_backend_app)
        server = make_server("127.0.0.1", 0, _add_bucket_rules(moto), threaded=True)
    else:
        server = ThreadingHTTPServer(("127.0.0.1", 0), _RangeHandler)
    serve_until_parent_exits(server)
