"""An HTTP server on loopback that counts the requests for the files of a directory.

It runs in a separate process, because GDAL may hold the GIL while it waits for a reply.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock
from urllib.request import urlopen


@contextmanager
def run_counting_server(directory, latency=0.0):
    """Yield the URL of `directory`. Each reply is delayed by `latency` seconds."""
    command = [sys.executable, __file__, str(directory), str(latency)]
    with (
        mock.patch.dict(os.environ, no_proxy="127.0.0.1"),
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process,
    ):
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def fetch_counts(url):
    """Return and reset the `requests`, the `bytes` and the `max_concurrent` requests."""
    with urlopen(f"{url}/.counts") as response:
        return json.load(response)


async def _serve_directory(directory, latency):
    from aiohttp import web

    counts = {"requests": 0, "bytes": 0, "max_concurrent": 0}
    waiting = set()

    async def send_counts(_):
        response = web.json_response(counts)
        counts.update(dict.fromkeys(counts, 0))
        return response

    async def send_file(request):
        counts["requests"] += 1
        waiting.add(id(request))
        counts["max_concurrent"] = max(counts["max_concurrent"], len(waiting))
        await asyncio.sleep(latency)
        waiting.remove(id(request))
        path = Path(directory, request.match_info["name"])
        if not path.is_file():
            return web.Response(status=404)
        status = path.stat()
        start, stop, _ = request.http_range.indices(status.st_size)
        headers = {"ETag": f'"{status.st_mtime_ns}"', "Accept-Ranges": "bytes"}
        if request.method == "HEAD":
            return web.Response(headers=headers | {"Content-Length": str(status.st_size)})
        with path.open("rb") as file:
            file.seek(start)
            body = file.read(stop - start)
        counts["bytes"] += len(body)
        if "Range" not in request.headers:
            return web.Response(body=body, headers=headers)
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        return web.Response(body=body, status=206, headers=headers)

    application = web.Application()
    application.add_routes([web.get("/.counts", send_counts), web.get("/{name:.+}", send_file)])
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(runner, listener, backlog=1024).start()
    print(listener.getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # returns when the parent exits, even if it is killed


if __name__ == "__main__":
    asyncio.run(_serve_directory(sys.argv[1], float(sys.argv[2])))
