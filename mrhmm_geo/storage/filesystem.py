"""Read, write, list and lock files, locally and in object storage, and read them over HTTP.

Writes are atomic: data goes to a *partial file*, named `*.partial`, which is then renamed, so a
file under its final name is always complete. Remote access uses fsspec, with the settings that
`connection.py` resolves.
"""

import atexit
import glob
import io
import os
import posixpath
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from mrhmm_geo.errors import InputError
from mrhmm_geo.objects import MemoryPath
from mrhmm_geo.options import PathLike, check_path_characters
from mrhmm_geo.storage import connection
from mrhmm_geo.storage.paths import (
    compute_digest,
    is_object_url,
    is_remote,
    redact_urls,
    resolve_path,
)

_REMOTE_BLOCK_BYTES = 1 << 18
"""The read-ahead for a remote file. More saves requests, but wastes transfer on header reads."""
_CHECKSUM_BLOCK_BYTES = 1 << 20


def get_canonical_path(path: PathLike) -> str:
    """Return the unique spelling of `path`: a URL, or an absolute path with links followed."""
    resolved_path = resolve_path(path)
    if is_remote(resolved_path):
        return resolved_path.rstrip("/")
    return str(Path(resolved_path).resolve())


def list_canonical_paths(paths: Iterable[str]) -> list[str]:
    """Return `get_canonical_path` of each of `paths`. Each local directory is resolved once."""
    resolve_directory = cache(get_canonical_path)
    canonical_paths = []
    for path in map(resolve_path, paths):
        directory, name = os.path.split(path)
        # Windows also has junctions and short names, which only `get_canonical_path` follows.
        is_local_name = os.name == "posix" and path.startswith("/") and not path.startswith("/vsi")
        if is_local_name and not os.path.islink(path):  # noqa: PTH114 (`Path` is slow)
            canonical_paths.append(posixpath.join(resolve_directory(directory), name))
        else:
            canonical_paths.append(get_canonical_path(path))
    return canonical_paths


def resolve_output_path(path: PathLike) -> str:
    """Return the canonical form of an output path. Raise InputError if it is a read-only URL."""
    text = os.fspath(path)
    check_path_characters(text)
    if "://" in text and not is_object_url(text):
        raise InputError(
            f"Cannot write to {text.split('://')[0]}://. Give a path, or a URL that starts with "
            "s3://, gs:// or az://."
        )
    return get_canonical_path(text)


def get_sibling_path(output: str, suffix: str, directory: PathLike | None = None) -> Path:
    """Return a local path with `suffix` for a lock or for scratch data that belongs to `output`.

    It is in `directory` if that is given. Otherwise it is next to a local output, and in the
    system's temporary directory for a URL.
    """
    if directory is None and not is_remote(output):
        return Path(output + suffix)
    parent = Path(directory or tempfile.gettempdir()).expanduser().resolve()
    return parent / f"{Path(output).name}.{compute_digest(output)[:8]}{suffix}"


def exists(path: str) -> bool:
    """Return whether a file, a directory or an object exists at `path`."""
    return get_filesystem(path).exists(path) if is_remote(path) else Path(path).exists()


def is_missing_or_empty(directory: str) -> bool:
    """Return whether `directory` is missing, or holds only partial files of a killed process."""
    if not exists(directory):
        return True
    file_system = get_filesystem(directory)
    names = file_system.ls(directory, detail=False)
    return file_system.isdir(directory) and all(name.endswith(".partial") for name in names)


def list_file_sizes(directory: str) -> dict[str, int]:
    """Return the size in bytes of each file below `directory`, by its relative path."""
    prefix = (directory.partition("://")[2] if is_remote(directory) else directory) + "/"
    entries = get_filesystem(directory).find(directory, detail=True)
    return {name.removeprefix(prefix): entry["size"] for name, entry in entries.items()}


def open_bytes(path: str) -> IO[bytes]:
    """Open a local or remote file for binary reading."""
    if isinstance(path, MemoryPath):
        return io.BytesIO(path.content)
    if is_remote(path):
        return get_filesystem(path).open(path, block_size=_REMOTE_BLOCK_BYTES)
    return Path(path).open("rb")


def read_prefix(path: str, byte_count: int) -> bytes:
    """Return up to `byte_count` bytes from the start of a file, or none if it does not exist."""
    if not exists(path):
        return b""
    with open_bytes(path) as file:  # S3 refuses a range request for an empty object
        return file.read(byte_count)


def read_start(path: str, byte_count: int) -> bytes:
    """Return up to `byte_count` bytes from the start of a non-empty file, in one request."""
    if is_remote(path):
        return get_filesystem(path).cat_file(path, start=0, end=byte_count)
    with open_bytes(path) as file:
        return file.read(byte_count)


def read_files(paths: list[str]) -> list[bytes]:
    """Return the content of each file. Remote files are downloaded concurrently."""
    if paths and is_remote(paths[0]):
        contents = get_filesystem(paths[0]).cat_ranges(paths, None, None, on_error="return")
        for content in contents:
            if isinstance(content, Exception):
                raise content
        return contents
    return [Path(path).read_bytes() for path in paths]


def compute_file_checksum(path: str | Path) -> str:
    """Return the CRC-32C of a local or remote file in hexadecimal."""
    import google_crc32c

    crc = google_crc32c.Checksum()
    with open_bytes(str(path)) as file:
        while block := file.read(_CHECKSUM_BLOCK_BYTES):
            crc.update(block)
    return crc.digest().hex()


def write_files(files: dict[str, bytes], confirm: Callable[[], None] = lambda: None) -> None:
    """Write the content in `files` to each path atomically, without syncing it to the disk.

    Two processes may write the same path at once. `confirm` is called before any file appears, and
    may raise to cancel the write. The partial files exist by then, so another process can also
    cancel a local write by removing them, however long this one has been suspended.
    """
    first_path = next(iter(files))
    if is_remote(first_path):
        confirm()
        get_filesystem(first_path, to_write=True).pipe(files)
        return
    partial_paths = {path: Path(f"{path}.{uuid.uuid4().hex[:8]}.partial") for path in files}
    try:
        for path, partial_path in partial_paths.items():
            partial_path.parent.mkdir(parents=True, exist_ok=True)
            with add_path_to_errors(path):
                partial_path.write_bytes(files[path])
        confirm()
        for path, partial_path in partial_paths.items():
            partial_path.replace(path)
    except BaseException:
        remove_files(list(map(str, partial_paths.values())))
        raise


@contextmanager
def write_atomically(path: PathLike, scratch_directory: Path | None = None) -> Iterator[Path]:
    """Yield a local partial file to write, which replaces `path` if the block succeeds.

    For a URL, the file is created in `scratch_directory` (default: the system's temporary
    directory) and then uploaded. A local file is synced to the disk, and keeps the permissions of
    the file that it replaces.
    """
    target = resolve_output_path(path)
    is_upload = is_remote(target)
    if is_upload:
        directory = scratch_directory or Path(tempfile.gettempdir())
    else:
        directory = Path(target).parent
    directory.mkdir(parents=True, exist_ok=True)
    partial_path = directory / f".{Path(target).name}.{uuid.uuid4().hex[:8]}.partial"
    has_previous_file = not is_upload and Path(target).exists()
    try:
        with add_path_to_errors(partial_path if is_upload else target):
            if has_previous_file:  # private until it gets the permissions of that file
                partial_path.touch(0o600)
            yield partial_path
            if is_upload:
                from mrhmm_geo.storage.upload import unwind_on_sigterm, upload_file

                with unwind_on_sigterm():
                    try:
                        upload_file(get_filesystem(target, to_write=True), partial_path, target)
                    finally:  # the process may end with this block
                        partial_path.unlink(missing_ok=True)
                return
            _flush_to_disk(partial_path, os.O_RDWR)
            if has_previous_file:
                shutil.copymode(target, partial_path)
            partial_path.replace(target)
            if os.name == "posix":  # Windows cannot open a directory
                _flush_to_disk(directory, os.O_RDONLY)
    finally:
        partial_path.unlink(missing_ok=True)


def _flush_to_disk(path: Path, open_flags: int) -> None:
    descriptor = os.open(path, open_flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def add_path_to_errors(path: str | Path) -> Iterator[None]:
    """Add `path` to an OSError without a file name, such as that of a write to a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename:
            raise
        raise OSError(error.errno, error.strerror, redact_urls(path)) from None


def remove_files(paths: list[str]) -> None:
    """Remove each of the files that exists."""
    for path in paths:
        with suppress(FileNotFoundError):
            get_filesystem(path, to_write=True).rm_file(path)


def remove_partial_files(path: str, scratch_directory: Path) -> None:
    """Remove the partial files that a process killed in `write_atomically` left for `path`."""
    directory = scratch_directory if is_remote(path) else Path(path).parent
    for partial_path in directory.glob(f".{glob.escape(Path(path).name)}.????????.partial"):
        partial_path.unlink(missing_ok=True)


@contextmanager
def lock_output(lock_path: Path, output: str) -> Iterator[None]:
    """Hold an exclusive lock for writing `output`, or raise InputError if another run holds it.

    The operating system releases the lock if this process dies, except on a file system without
    `flock`, where the lock is the existence of the file.
    """
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        acquired_lock = FileLock(lock_path).acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another run is writing {output}: it holds the lock {lock_path}. Wait, or write "
            "elsewhere. If no such run exists on any machine, not even a suspended one, the lock "
            "is stale: delete that file."
        ) from None
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise InputError(f"Cannot write {output}: {error}. Choose a writable directory.") from None
    with acquired_lock:
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows, filelock removes the file after closing it
                lock_path.unlink()


def get_filesystem(path: str, *, to_write: bool = False) -> Any:
    """Return the fsspec file system for a resolved path. Writes to S3 are always signed.

    Listings are not cached, because other processes write to the same locations.
    """
    if path.startswith("s3://"):
        return _get_s3_client(is_signed=to_write or needs_signed_reads(path))
    if path.startswith("gs://"):
        # The default class of gcsfs also makes gRPC calls, which need further permissions.
        gcs_class = _import_extra("gcsfs.core", "gs").GCSFileSystem
        return gcs_class(use_listings_cache=False, **connection.get_gcs_options())
    if path.startswith("az://"):
        azure_class = _import_extra("adlfs", "az").AzureBlobFileSystem
        azure = azure_class(use_listings_cache=False, **connection.get_azure_options())
        _register_finalizers(azure)
        return azure
    if is_remote(path):
        from mrhmm_geo.storage.http_client import HttpClient

        return HttpClient(use_listings_cache=False, **connection.get_http_options(path))
    import fsspec

    return fsspec.filesystem("file")


def is_zarr_path(path: str) -> bool:
    """Return whether `path` has the suffix of a Zarr store."""
    return path.rstrip("/").lower().endswith(".zarr")


def get_zarr_store(path: str, *, to_write: bool = True) -> Any:
    """Return a Zarr store for `path` that shares the client of `get_filesystem`."""
    if not is_remote(path):
        return path
    from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
    from zarr.storage import FsspecStore

    file_system = AsyncFileSystemWrapper(get_filesystem(path, to_write=to_write), asynchronous=True)
    return FsspecStore(file_system, path=path.partition("://")[2])


def _import_extra(module_name: str, scheme: str) -> Any:
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{scheme}:// URLs need the package {error.name}. Install mrhmm-geo with its extra "
            f"[{scheme}], on the client and on every worker."
        ) from None


@cache
def _register_finalizers(file_system: Any) -> None:
    """Run adlfs's finalizers at exit before fsspec stops the event loop that they need."""
    for reference in weakref.getweakrefs(file_system):
        if isinstance(reference.__callback__, weakref.finalize):
            atexit.register(reference.__callback__)


def _get_s3_client(*, is_signed: bool) -> Any:
    from mrhmm_geo.storage.s3_client import S3Client

    return S3Client(use_listings_cache=False, **connection.get_s3_options(is_signed=is_signed))


def needs_signed_reads(url: str) -> bool:
    """Return whether requests that read the S3 `url` must carry credentials.

    `AWS_NO_SIGN_REQUEST` is meant for public imagery, so it does not apply to a private bucket.
    """
    if not connection.is_enabled("AWS_NO_SIGN_REQUEST"):
        return True
    bucket, _, key = url.removeprefix("s3://").partition("/")
    top_level_prefix = key.partition("/")[0].partition("*")[0] if "/" in key else ""
    return is_private(bucket, top_level_prefix)


@cache
def is_private(bucket: str, prefix: str) -> bool:
    """Return whether `prefix` in `bucket` can be listed by a signed request only."""
    from botocore.exceptions import BotoCoreError

    for is_signed in False, True:
        s3 = _get_s3_client(is_signed=is_signed)
        try:
            s3.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1, **s3.req_kw)
        except (PermissionError, FileNotFoundError):
            continue
        except BotoCoreError as error:
            if not is_signed:
                raise OSError(f"s3://{bucket} cannot be reached: {error}") from None
        else:
            return is_signed
    return False  # a public bucket that forbids listing
