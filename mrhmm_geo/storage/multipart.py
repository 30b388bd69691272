"""Files that several processes write in parts, and reads of byte ranges.

A *pending file* is written under no visible name, and then committed atomically. Its *parts* are
byte ranges that do not overlap, so their writers need no lock. On a file system they are positional
writes to a partial file, and in S3 they are the parts of a multipart upload.

A part may be written twice, with the same content, and its writer may be suspended for any time.
Such a writer never modifies the committed file.
"""

from __future__ import annotations

import glob
import logging
import os
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mrhmm_geo.storage.filesystem import (
    add_path_to_errors,
    get_filesystem,
    remove_files,
    write_atomically,
)
from mrhmm_geo.storage.paths import is_remote, redact_urls
from mrhmm_geo.storage.upload import get_content_type, unwind_on_sigterm

log = logging.getLogger(__name__)

MIN_PART_BYTES = 8 << 20
"""The size of a part. S3 requires 5 MiB; larger parts save requests, but take more memory."""

_MAX_PART_COUNT = 10_000
"""The limit of S3 for one upload."""

_MAX_DELETED_KEYS = 1000
"""The limit of S3 for one DeleteObjects request."""


def choose_part_size(file_size: int) -> int:
    """Return the size in bytes of each part but the last, for a file of `file_size` bytes.

    It is a multiple of `MIN_PART_BYTES`, so no two clients of a network file system share a page.
    """
    return MIN_PART_BYTES * max(-(-file_size // (MIN_PART_BYTES * _MAX_PART_COUNT)), 1)


def _is_s3_url(path: str) -> bool:
    """Return whether `path` is in a storage that has the multipart API of S3."""
    return path.startswith("s3://")


class PendingFile(ABC):
    """The future content of the file at `path`. It can be pickled, to write parts elsewhere."""

    path: str

    @abstractmethod
    def write_part(self, index: int, offset: int, data: bytes) -> str:
        """Write the part with the 0-based `index` at the byte `offset`, and return its ETag."""

    @abstractmethod
    def seal(self, etags: Sequence[str]) -> None:
        """Prepare `commit`, once all parts are written. `etags` is in the order of the parts."""

    @abstractmethod
    def commit(self) -> None:
        """Replace the file at `path` atomically."""

    @abstractmethod
    def abort(self) -> None:
        """Discard the parts. This has no effect after `commit` or after another `abort`."""


class _PartialFile(PendingFile):
    """A partial file on a file system that the writers share.

    An open descriptor would follow the file through its rename. A writer therefore creates a
    *lease* file before it opens the partial file, and `seal` renames the partial file before it
    looks for leases: every writer either fails to open the file, or is detected.
    """

    def __init__(self, path: str, size: int, scratch_directory: Path) -> None:
        self.path = path
        directory = _get_partial_directory(path, scratch_directory)
        directory.mkdir(parents=True, exist_ok=True)
        self._partial_path = directory / f".{Path(path).name}.{uuid.uuid4().hex[:8]}.partial"
        self._sealed_path = Path(f"{self._partial_path}.sealed")
        # The file is private until it gets the permissions of the file that it replaces.
        self._mode = 0o600 if Path(path).exists() else 0o666
        try:
            with add_path_to_errors(path):
                self._partial_path.touch(self._mode)
                os.truncate(self._partial_path, size)
        except BaseException:
            self.abort()
            raise

    def write_part(self, index: int, offset: int, data: bytes) -> str:
        lease_path = Path(f"{self._partial_path}.{uuid.uuid4().hex}.lease")
        lease_path.touch()
        try:
            with add_path_to_errors(self.path), self._partial_path.open("r+b") as file:
                file.seek(offset)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())  # No other host can flush the page cache of this one.
        finally:
            lease_path.unlink(missing_ok=True)
        return ""

    def seal(self, etags: Sequence[str]) -> None:
        self._partial_path.replace(self._sealed_path)
        # A killed or suspended writer keeps the original file.
        if any(path.suffix == ".lease" for path in self._list_files()):
            copy_path = Path(f"{self._partial_path}.copy")
            with add_path_to_errors(self.path):
                copy_path.touch(self._mode)
                shutil.copyfile(self._sealed_path, copy_path)
            copy_path.replace(self._sealed_path)

    def commit(self) -> None:
        with write_atomically(self.path, self._sealed_path.parent) as partial_path:
            self._sealed_path.replace(partial_path)

    def abort(self) -> None:
        for path in self._list_files():
            path.unlink(missing_ok=True)

    def _list_files(self) -> list[Path]:
        """Return the files whose names start with the partial file's. A glob compiles a regex."""
        directory, prefix = self._partial_path.parent, self._partial_path.name
        try:
            names = os.listdir(directory)  # noqa: PTH208 (the directory may hold many files)
        except (FileNotFoundError, PermissionError):
            return []
        return [directory / name for name in names if name.startswith(prefix)]


class _MultipartUpload(PendingFile):
    """A multipart upload in S3, which rejects any part once it is completed or aborted."""

    def __init__(self, path: str) -> None:
        self.path = path
        reply = _call_s3("create_multipart_upload", path, ContentType=get_content_type(path))
        self._upload_id = reply["UploadId"]
        self._parts: list[dict[str, Any]] = []
        self._is_open = True

    def write_part(self, index: int, offset: int, data: bytes) -> str:
        return self._call("upload_part", PartNumber=index + 1, Body=data)["ETag"]

    def seal(self, etags: Sequence[str]) -> None:
        self._parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]

    def commit(self) -> None:
        self._call("complete_multipart_upload", MultipartUpload={"Parts": self._parts})
        self._is_open = False

    def abort(self) -> None:
        if self._is_open:
            self._is_open = False
            _abort_upload(self.path, self._upload_id)

    def _call(self, operation: str, **parameters: Any) -> Any:
        return _call_s3(operation, self.path, UploadId=self._upload_id, **parameters)


@contextmanager
def open_pending_file(path: str, size: int, scratch_directory: Path) -> Iterator[PendingFile]:
    """Yield a pending file of `size` bytes, which is aborted unless the block commits it.

    In an object storage other than S3, it is a local file in `scratch_directory` until `commit`.
    """
    if _is_s3_url(path):
        with unwind_on_sigterm(), _abort_on_exit(_MultipartUpload(path)) as file:
            yield file
    else:
        with _abort_on_exit(_PartialFile(path, size, scratch_directory)) as file:
            yield file


@contextmanager
def prepare_file(path: str, content: bytes, scratch_directory: Path) -> Iterator[PendingFile]:
    """Yield a sealed pending file with `content`, as `open_pending_file` does."""
    with open_pending_file(path, len(content), scratch_directory) as file:
        file.seal([file.write_part(0, 0, content)])
        yield file


@contextmanager
def _abort_on_exit(file: PendingFile) -> Iterator[PendingFile]:
    try:
        yield file
    finally:
        file.abort()


def discard_pending_files(path: str, scratch_directory: Path) -> None:
    """Discard the pending files that a killed process left for `path`."""
    if not _is_s3_url(path):
        pattern = f".{glob.escape(Path(path).name)}.????????.partial*"
        for partial_path in _get_partial_directory(path, scratch_directory).glob(pattern):
            partial_path.unlink(missing_ok=True)
        return
    bucket, key = _split_url(path)
    with suppress(PermissionError):  # Writing does not require s3:ListBucketMultipartUploads.
        s3 = get_filesystem(path, to_write=True)
        reply = s3.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key, **s3.req_kw)
        for upload in reply.get("Uploads", ()):
            if upload["Key"] == key:
                _abort_upload(path, upload["UploadId"])


def read_ranges(ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
    """Return the bytes of each path from its start to its stop, or fewer at the end of the file.

    The paths must be in one storage. Remote ranges are downloaded concurrently.
    """
    if ranges and is_remote(ranges[0][0]):
        paths, starts, stops = map(list, zip(*ranges, strict=True))
        contents = get_filesystem(paths[0]).cat_ranges(paths, starts, stops, on_error="return")
        for content in contents:
            if isinstance(content, Exception):
                raise content
        return contents
    contents = []
    for path, start, stop in ranges:
        with Path(path).open("rb") as file:
            file.seek(start)
            contents.append(file.read(stop - start))
    return contents


def delete_objects(directory_url: str, names: Sequence[str]) -> None:
    """Delete the objects `names` below `directory_url`. In S3, one request deletes many."""
    if not _is_s3_url(directory_url):
        remove_files([f"{directory_url}/{name}" for name in names])
        return
    s3 = get_filesystem(directory_url, to_write=True)
    bucket, prefix = _split_url(directory_url)
    for start in range(0, len(names), _MAX_DELETED_KEYS):
        keys = [{"Key": f"{prefix}/{name}"} for name in names[start : start + _MAX_DELETED_KEYS]]
        request = {"Objects": keys, "Quiet": True}
        reply = s3.call_s3("delete_objects", Bucket=bucket, Delete=request, **s3.req_kw)
        for error in reply.get("Errors", ()):
            raise OSError(f"s3://{bucket}/{error['Key']} cannot be deleted: {error['Code']}")


def _get_partial_directory(path: str, scratch_directory: Path) -> Path:
    return scratch_directory if is_remote(path) else Path(path).parent


def _split_url(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


def _call_s3(operation: str, url: str, **parameters: Any) -> Any:
    s3 = get_filesystem(url, to_write=True)
    bucket, key = _split_url(url)
    return s3.call_s3(operation, Bucket=bucket, Key=key, **parameters, **s3.req_kw)


def _abort_upload(url: str, upload_id: str) -> None:
    """Abort an upload. A failure is only logged, because it would hide the cause of the abort."""
    try:
        with suppress(FileNotFoundError):
            _call_s3("abort_multipart_upload", url, UploadId=upload_id)
    except Exception as error:  # botocore's errors have no common base class with OSError
        log.warning("The upload to %s was not aborted: %s", url, redact_urls(error))
