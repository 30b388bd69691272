"""Upload a local file to object storage in bounded memory, and abort the upload on a failure."""

import logging
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

log = logging.getLogger(__name__)

_PART_BYTES = 16 << 20
"""The size of a part. Larger parts save requests, and an upload holds about three in memory."""
_MAX_PART_COUNT = 10_000
"""The limit of S3. A file of more than this many `_PART_BYTES` gets larger parts."""
_COPY_BYTES = 1 << 20

_CONTENT_TYPES = {
    ".csv": "text/csv",
    ".fgb": "application/vnd.flatgeobuf",
    ".geojson": "application/geo+json",
    ".gpkg": "application/geopackage+sqlite3",
    ".html": "text/html; charset=utf-8",
    ".json": "application/json",
    ".png": "image/png",
    ".tif": "image/tiff",
    ".tiff": "image/tiff",
    ".xml": "application/xml",
}


def get_content_type(url: str) -> str:
    """Return the media type to store with the object at `url`."""
    return _CONTENT_TYPES.get(PurePosixPath(url).suffix.lower(), "application/octet-stream")


def upload_file(file_system: Any, path: Path, url: str) -> None:
    """Upload the file at `path`, one part at a time. The object at `url` appears only if complete.

    fsspec's `put_file` holds many parts in memory, and continues in its own thread after a signal.
    """
    min_part_bytes = path.stat().st_size // _MAX_PART_COUNT + 1
    part_bytes = max(_PART_BYTES, -(-min_part_bytes // _COPY_BYTES) * _COPY_BYTES)
    content_type = get_content_type(url)
    options_by_scheme: dict[str, dict[str, Any]] = {
        "s3": {"ContentType": content_type},
        "gs": {"content_type": content_type},
        "az": {"content_settings": {"content_type": content_type}},
    }
    options = options_by_scheme[url.partition("://")[0]]
    with path.open("rb") as source:
        target = file_system.open(url, "wb", block_size=part_bytes, **options)
        try:
            shutil.copyfileobj(source, target, _COPY_BYTES)
            target.close()
        except BaseException:
            target.closed = True  # otherwise its finalizer would publish the incomplete object
            try:
                target.discard()
            except Exception as error:  # each storage library has its own exception types
                log.warning("The upload to %s could not be aborted: %s", url, error)
            raise


class _Terminated(BaseException):
    """Raised on SIGTERM inside `unwind_on_sigterm`."""


def _raise_terminated(signal_number: int, frame: Any) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    raise _Terminated


@contextmanager
def unwind_on_sigterm() -> Iterator[None]:
    """Let the block clean up before SIGTERM ends the process. A second SIGTERM ends it at once.

    It has no effect if the program handles the signal itself, or outside the main thread.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _raise_terminated)
    try:
        yield
    except _Terminated:
        signal.raise_signal(signal.SIGTERM)
        raise  # process 1 of a container ignores a signal that has no handler
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
