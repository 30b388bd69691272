"""Open rasters with GDAL: configuration, retries, cache control and detection of damaged data.

Every raster is read through `read_raster`, which turns each kind of failed read into an OSError,
including those that GDAL reports as a warning and fills with zeros.

For what rasterio and pyogrio do not offer, this module calls GDAL's C API to clear its remote cache
and to configure one thread. The wheels of rasterio and pyogrio each bundle a GDAL, with a separate
configuration and cache.

It also intercepts rasterio's log messages and warnings for each thread. Logger levels and warning
filters belong to the host program and apply to all its threads, so importing this module wraps the
`log` and `warnings` attributes of rasterio's extension modules instead.
"""

import ctypes
import logging
import os
import posixpath
import re
import sys
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, TypeVar

import rasterio
from rasterio import _base, _env, _err, _io
from rasterio._err import CPLE_BaseError
from rasterio.env import get_gdal_config, set_gdal_config
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader
from rasterio.session import DummySession

from mrhmm_geo.objects import MemoryPath
from mrhmm_geo.storage import connection
from mrhmm_geo.storage.filesystem import get_filesystem, needs_signed_reads, read_files
from mrhmm_geo.storage.paths import (
    is_object_url,
    is_remote,
    redact_urls,
    resolve_path,
    to_gdal_path,
)
from mrhmm_geo.storage.provenance import InputFile, verify_signatures

Package = Literal["rasterio", "pyogrio"]


def clear_remote_cache(package: Package, url_prefix: str | None = None) -> None:
    """Drop the bytes, sizes and listings cached for URLs with `url_prefix`, or for all URLs.

    It sends no request. For s3://, the endpoint and signing settings must be in effect.
    """
    if url_prefix is None:
        _load_library(package).VSICurlClearCache()
    else:
        _load_library(package).VSICurlPartialClearCache(to_gdal_path(url_prefix).encode())


@contextmanager
def set_thread_config(package: Package, options: dict[str, str]) -> Iterator[None]:
    """Set GDAL configuration `options` for this thread only."""
    library = _load_library(package)
    encoded = {name.encode(): value.encode() for name, value in options.items()}
    previous = {name: library.CPLGetThreadLocalConfigOption(name, None) for name in encoded}
    try:
        for name, value in encoded.items():
            library.CPLSetThreadLocalConfigOption(name, value)
        yield
    finally:
        for name, value in previous.items():
            library.CPLSetThreadLocalConfigOption(name, value)


@cache
def _load_library(package: Package) -> ctypes.CDLL:
    # `dlsym` searches the dependencies of an extension module. Windows needs the DLL itself.
    path = str(import_module(f"{package}._io").__file__)
    if sys.platform == "win32":
        bundled = Path(path).parent.with_name(f"{package}.libs").glob("gdal*.dll")
        path = str(next(bundled, "gdal.dll"))
    library = ctypes.CDLL(path)
    library.CPLGetThreadLocalConfigOption.restype = ctypes.c_char_p
    return library


class _ThreadState(threading.local):
    messages: list[str] | None = None
    suppression_depth = 0
    has_local_config = False
    """Whether the thread is inside `reuse_local_config`."""


_state = _ThreadState()


@contextmanager
def capture_gdal_messages() -> Iterator[list[str]]:
    """Yield a list that receives GDAL's warnings and errors in this thread, logged or not."""
    outer_messages = _state.messages
    _state.messages = []
    try:
        yield _state.messages
    finally:
        _state.messages = outer_messages


@contextmanager
def suppress_georeference_warnings() -> Iterator[None]:
    """Drop each `NotGeoreferencedWarning` that rasterio issues in this thread."""
    _state.suppression_depth += 1
    try:
        yield
    finally:
        _state.suppression_depth -= 1


class _CapturingLogger(logging.LoggerAdapter):
    """Captures a message before `logging` can discard it. rasterio logs GDAL's errors at INFO."""

    def log(self, level: int, msg: Any, *args: Any, **kwargs: Any) -> None:
        if level >= logging.INFO and _state.messages is not None:
            _state.messages.append(msg % args if args else msg)
        super().log(level, msg, *args, **kwargs)


class _WarningsProxy:
    """Replaces the `warnings` module within rasterio.

    For each array that it warps or rasterizes, rasterio sets an "ignore" filter inside
    `catch_warnings`. Two such blocks that overlap in threads leave that filter in the process.
    """

    catch_warnings = staticmethod(suppress_georeference_warnings)

    def simplefilter(self, action: str) -> None:
        """Do nothing: `catch_warnings` already suppresses the warning."""

    def warn(self, message: Any, category: Any = None, stacklevel: int = 1) -> None:
        if category is not NotGeoreferencedWarning or not _state.suppression_depth:
            warnings.warn(message, category, stacklevel + 1)

    def __getattr__(self, name: str) -> Any:
        return getattr(warnings, name)


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact_urls(record.getMessage()), ()
    return True


for _module in _base, _env, _err, _io:  # GDAL's messages quote URLs
    logging.getLogger(_module.__name__).addFilter(_redact_record)
for _module in _env, _err:
    _module.log = _CapturingLogger(logging.getLogger(_module.__name__))
for _module in _base, _io:
    _module.warnings = _WarningsProxy()


T = TypeVar("T")

GDAL_ERRORS = (RasterioError, CPLE_BaseError)
RETRY_DELAYS = (0.5, 2.0)
"""Seconds before each retry of a remote read. GDAL does not retry an interrupted transfer."""

MAX_DOWNLOAD_BYTES = 1 << 19
"""The largest HTTP file that one request downloads whole. GDAL needs at least three requests for
each open, but transfers only the blocks that are read."""

_BLOCK_CACHE_BYTES = 8 << 20
"""The size of GDAL's block cache. A tile reads each block once, and this fits the CPU's cache."""

_DAMAGE_PATTERN = re.compile(r"Corrupt JPEG data|Premature end of JPEG|PackBitsDecode|Fax\dDecode")
"""The messages about a damaged TIFF block, which GDAL emits as warnings only."""

_TILE_INDEX_DAMAGE_PATTERN = re.compile(f"signalled an error|{_DAMAGE_PATTERN.pattern}")
"""Adds the message of a tile index (GTI) that cannot open a tile and reads it as zeros."""

_REQUIRED_CONFIG = {
    # GDAL's worker threads see none of this configuration, and their errors never reach Python.
    "VRT_NUM_THREADS": "1",
    "GTI_NUM_THREADS": "1",
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",  # the optimized path does not detect a truncated file
}
_DEFAULT_CONFIG = {
    # Probe sidecars by name, since listing a directory of thousands of files on each open is slow.
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",
    "GDAL_HTTP_CONNECTTIMEOUT": "30",
    "GDAL_HTTP_LOW_SPEED_TIME": "60",
    "GDAL_HTTP_LOW_SPEED_LIMIT": "1",
    # A worker outlives a run, and must not cache an object that is replaced afterwards.
    "CPL_VSIL_CURL_NON_CACHED": "/vsis3/:/vsigs/:/vsiaz/:/vsicurl/",
}


def build_config() -> dict[str, Any]:
    """Return the GDAL configuration for reading, without endpoints and credentials.

    Environment variables override the defaults, but not `_REQUIRED_CONFIG`.
    """
    defaults = _DEFAULT_CONFIG | connection.HTTP_RETRY_CONFIG
    config = {name: value for name, value in defaults.items() if name not in os.environ}
    return config | _REQUIRED_CONFIG


def _get_connection_options(*urls: str) -> dict[str, str]:
    is_signed = any(needs_signed_reads(url) for url in urls if url.startswith("s3://"))
    return connection.get_gdal_options(urls, is_signed=is_signed)


_VRT_SOURCE_URL_PATTERN = re.compile(
    rb"<Source(?:Filename|Dataset)\b[^>]*>[^<]*?((?:/vsi(?:s3|gs|az)|https?:/)/[^<]*/)"
)


def _find_vrt_source_urls(path: str) -> list[str]:
    """Return the distinct remote directories of the sources, if `path` is a VRT.

    GDAL opens some sources along with a VRT, so their credentials must be set beforehand.
    """
    if not redact_urls(path).lower().endswith(".vrt"):
        return []
    try:
        (content,) = read_files([path])
    except Exception:  # GDAL describes the error when it opens the file
        return []
    names = set(_VRT_SOURCE_URL_PATTERN.findall(content))
    return sorted(resolve_path(name.decode(errors="replace")) for name in names)


@contextmanager
def configure_rasterio(*urls: str, **overrides: Any) -> Iterator[None]:
    """Apply the configuration for `urls`, with `overrides`, to rasterio in this thread."""
    with (
        rasterio.Env(session=DummySession(), **build_config() | overrides),
        # `rasterio.Env` logs its options, and in the main thread it sets them for all threads.
        set_thread_config("rasterio", _get_connection_options(*urls)),
        suppress_georeference_warnings(),
    ):
        yield


@contextmanager
def configure_pyogrio(path: str) -> Iterator[None]:
    """Apply the configuration for a remote `path` to pyogrio, and drop its cached copy of it."""
    if not is_remote(path):
        yield
        return
    with set_thread_config("pyogrio", build_config() | _get_connection_options(path)):
        clear_remote_cache("pyogrio", _get_parent_url(path))
        yield


@contextmanager
def reuse_local_config() -> Iterator[None]:
    """Configure rasterio once for all reads of local files in the block, and not for each."""
    if _state.has_local_config:
        yield
        return
    with _block_cache_limit, configure_rasterio():
        _state.has_local_config = True
        try:
            yield
        finally:
            _state.has_local_config = False


def _configure_read(urls: list[str], overrides: dict[str, str]) -> AbstractContextManager:
    if _state.has_local_config and not urls:
        return set_thread_config("rasterio", overrides)
    return configure_rasterio(*urls, **overrides)


def _get_parent_url(url: str) -> str:
    return posixpath.dirname(url.partition("?")[0])


_reader_counts: Counter[tuple[str, str]] = Counter()
"""The number of active reads for each URL prefix and file signature."""
_reader_counts_lock = threading.Lock()


@contextmanager
def _invalidate_remote_cache(path: str, files: Sequence[InputFile]) -> Iterator[None]:
    """Drop what other code in the process left in GDAL's cache for `files`, or else near `path`.

    Only the first of several overlapping reads does so. This costs no request, because the data
    of this package's reads is dropped anyway when their datasets close.
    """
    keys = {(file.path, file.signature) for file in files if is_remote(file.path)}
    if not files and ".gti" in path.lower():  # opening it opens a table and a tile, at any URL
        clear_remote_cache("rasterio")
    elif not files and is_remote(path):  # the parent covers sidecars and the directory listing
        keys = {(_get_parent_url(path), "")}
    with _reader_counts_lock:
        for url_prefix, _ in keys - _reader_counts.keys():
            clear_remote_cache("rasterio", url_prefix)
        _reader_counts.update(keys)
    try:
        yield
    finally:
        with _reader_counts_lock:
            _reader_counts.subtract(keys)
            for key in keys:
                if not _reader_counts[key]:
                    del _reader_counts[key]


class _BlockCacheLimit:
    """Limits GDAL's process-wide block cache while at least one thread is inside the context."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reader_count = 0
        self._original_size = 0

    def __enter__(self) -> None:
        with self._lock:
            self._reader_count += 1
            if self._reader_count == 1:
                self._original_size = get_gdal_config("GDAL_CACHEMAX")
                if "GDAL_CACHEMAX" not in os.environ:
                    set_gdal_config("GDAL_CACHEMAX", _BLOCK_CACHE_BYTES)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reader_count -= 1
            if not self._reader_count:
                set_gdal_config("GDAL_CACHEMAX", self._original_size)


_block_cache_limit = _BlockCacheLimit()
_MAX_OPEN_DATASETS = 20
"""Datasets that `cache_datasets` keeps open in a thread. Each holds a file descriptor."""


class _DatasetCache(threading.local):
    """The state of `cache_datasets` in one thread."""

    datasets: dict[Hashable, tuple[Any, ExitStack]] | None = None
    """Each open dataset with the stack that closes it, least recently used first."""
    unverified_files: dict[InputFile, None] | None = None
    """The files that have been read, while their verification is deferred."""


_dataset_cache = _DatasetCache()


@contextmanager
def cache_datasets(*, defer_verification: bool = False) -> Iterator[None]:
    """Keep the datasets that this thread reads open until the outermost such block ends.

    A JPEG or PNG file is decoded from its first row whenever it is opened. With
    `defer_verification`, each signature is verified once, at the end of this block, so no pixels
    may leave the block before then.
    """
    cache = _dataset_cache
    outer_datasets = cache.datasets
    outer_files = cache.unverified_files
    datasets = cache.datasets = {} if outer_datasets is None else outer_datasets
    files = cache.unverified_files = {} if defer_verification else None
    with _block_cache_limit:
        try:
            yield
        finally:
            cache.datasets = outer_datasets
            cache.unverified_files = outer_files
            if outer_datasets is None:
                for _, cleanup in datasets.values():
                    cleanup.close()
    verify_signatures(files or ())


def verify_read(files: Sequence[InputFile]) -> None:
    """Verify the signatures of `files` after a read, unless `cache_datasets` defers that."""
    if _dataset_cache.unverified_files is None:
        verify_signatures(files)
    else:
        _dataset_cache.unverified_files |= dict.fromkeys(files)


@contextmanager
def _open_dataset(
    path: str,
    files: Sequence[InputFile],
    config: dict[str, str],
    vrt: tuple[str, str] | None,
    should_download: bool,
) -> Iterator[Any]:
    """Yield the dataset at `path`. Inside `cache_datasets`, it stays open unless the read fails."""
    datasets = _dataset_cache.datasets
    key = path, vrt, *config.items()
    with ExitStack() as cleanup:
        if datasets and key in datasets:
            dataset, previous_cleanup = datasets.pop(key)
            cleanup.push(previous_cleanup)
        elif should_download:
            file = rasterio.MemoryFile(_download_file(path), filename=_get_file_name(path))
            dataset = DatasetReader(cleanup.enter_context(file).name)
            cleanup.callback(dataset.close)
        else:
            cleanup.enter_context(_invalidate_remote_cache(path, files))
            # `rasterio.open` would set up a second environment, which costs more than the open.
            if vrt:
                dataset = DatasetReader(vrt[0], driver="VRT", ROOT_PATH=vrt[1])
            else:
                dataset = DatasetReader(to_gdal_path(path))
            cleanup.callback(dataset.close)
        yield dataset
        if datasets is not None and key not in datasets:
            datasets[key] = dataset, cleanup.pop_all()
            if len(datasets) > _MAX_OPEN_DATASETS:
                datasets.pop(next(iter(datasets)))[1].close()


def _should_download(path: str, files: Sequence[InputFile]) -> bool:
    """Return whether the raster is one small file on an HTTP server."""
    is_http = is_remote(path) and not is_object_url(path)
    return is_http and len(files) == 1 and files[0].size <= MAX_DOWNLOAD_BYTES


def _download_file(url: str) -> bytes:
    try:
        return get_filesystem(url).cat_file(url)
    except Exception as error:  # aiohttp's errors quote the credentials in the URL
        reason = "it does not exist" if isinstance(error, FileNotFoundError) else error
        message = f"{url} cannot be read: {str(reason) or type(error).__name__}"
        raise OSError(redact_urls(message)) from None


def _get_file_name(url: str) -> str:
    return posixpath.basename(url.partition("?")[0])


def _build_open_config(path: str, sidecars: bool | Sequence[str]) -> dict[str, str]:
    if not sidecars:
        return {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR"}
    if sidecars is True:
        return {}
    # GDAL takes a URL with any other suffix to be missing, and sends no request for it.
    stem = posixpath.splitext(path)[0]
    suffixes = [name.removeprefix(stem) for name in (path, *sidecars)]
    return {"CPL_VSIL_CURL_ALLOWED_EXTENSIONS": ",".join(suffixes)}


def read_raster(
    path: str,
    read: Callable[[Any], T],
    *,
    sidecars: bool | Sequence[str] = True,
    files: Sequence[InputFile] = (),
    georeferencing: bool = True,
    vrt: tuple[str, str] | None = None,
) -> T:
    """Open the raster at `path` and return `read(dataset)`. A remote read is retried.

    Parameters
    ----------
    path : str
        A resolved path or URL.
    read : callable
        Takes the open rasterio dataset. It may be called several times.
    sidecars : bool or sequence of str
        Whether GDAL searches for sidecar files or, for a URL, the only sidecars that it may find.
    files : sequence of InputFile
        The files that the pixels come from. If any are given, their signatures are verified after
        the read, and GDAL's warnings about damaged blocks count as errors.
    georeferencing : bool
        Whether GDAL reads the geotransform, the CRS and the `.aux.xml` file of a TIFF.
    vrt : tuple of str, optional
        XML to open in place of the VRT at `path`, and the directory of its relative names.

    Raises
    ------
    OSError
        If the raster cannot be read, is damaged or has changed. The message names the file.
    """
    if isinstance(path, MemoryPath):
        with (
            configure_rasterio(),
            rasterio.MemoryFile(path.content) as file,
            file.open() as dataset,
        ):
            return read(dataset)
    overrides = _build_open_config(path, sidecars)
    if not georeferencing:
        overrides["GDAL_GEOREF_SOURCES"] = "NONE"
    urls = list(filter(is_remote, (path, *(file.path for file in files))))
    if not files:
        urls += _find_vrt_source_urls(path)
    should_download = not sidecars and not vrt and _should_download(path, files)
    retry_delays = list(RETRY_DELAYS if urls else ())
    while True:
        try:
            with (
                _block_cache_limit,
                _configure_read([] if should_download else urls, overrides),
                _open_dataset(path, files, overrides, vrt, should_download) as dataset,
                capture_gdal_messages() as messages,
            ):
                result = read(dataset)
                pattern = _TILE_INDEX_DAMAGE_PATTERN if dataset.driver == "GTI" else _DAMAGE_PATTERN
                # Raising here closes the dataset, so that its damaged blocks are not cached.
                if files and (damage := next(filter(pattern.search, messages), None)):
                    raise RasterioError(damage)
            verify_read(files)
            return result
        except GDAL_ERRORS as error:
            if not retry_delays:
                # The cause is dropped because it would show the credentials in the URL.
                reason = redact_urls(error.__cause__ or error)
                raise OSError(f"{redact_urls(path)} cannot be read: {reason}") from None
        except OSError:
            if not retry_delays:
                raise
        time.sleep(retry_delays.pop(0))
