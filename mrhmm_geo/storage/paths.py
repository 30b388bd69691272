"""Resolve paths and URLs, remove credentials from them, and hash values into short digests.

A *resolved path* is an absolute local path, a GDAL virtual path such as /vsizip/..., or an s3://,
gs://, az://, http:// or https:// URL, or a `MemoryPath`. Every other module of this package expects
resolved paths.
"""

import hashlib
import os
import re
from pathlib import Path

from mrhmm_geo.errors import InputError
from mrhmm_geo.objects import MemoryPath
from mrhmm_geo.options import PathLike

_OBJECT_SCHEMES = "s3://", "gs://", "az://"
_SCHEME_BY_GDAL_PREFIX = {
    "/vsis3/": "s3://",
    "/vsigs/": "gs://",
    "/vsiaz/": "az://",
    "/vsicurl/": "",
}
_REMOTE_PREFIXES = *_OBJECT_SCHEMES, "http://", "https://", *_SCHEME_BY_GDAL_PREFIX
_UNSUPPORTED_PREFIX_PATTERN = r"(?!(s3|gs|az|https?):)[a-z][a-z0-9]+://|/vsi(adls|oss|swift)/"

_USER_INFO_PATTERN = r"(?<=://)[^/\s]*@"
_BEFORE_QUERY_PATTERN = r"(\w://[^\s?]*|/vsi\w+[^\s?]*|\w(?=\?[\w.-]+=))"
"""A URL, a GDAL virtual path, or a bare file name with a query, which GDAL also quotes."""
_QUERY_PATTERN = r"""\?[^\s"<>]*[^\s"'<>.,:;)]"""
"""A query, without the punctuation of the sentence around it."""


def is_remote(path: PathLike) -> bool:
    """Return whether `path` is a supported URL, in the ordinary or in GDAL's spelling."""
    return os.fspath(path).startswith(_REMOTE_PREFIXES)


def is_object_url(path: str) -> bool:
    """Return whether the resolved `path` is in object storage, which can be listed and written."""
    return path.startswith(_OBJECT_SCHEMES)


def resolve_path(path: PathLike) -> str:
    """Return `path` as an absolute path or a URL, independent of the working directory."""
    if isinstance(path, MemoryPath):
        return path
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected a path or a URL, but got the type {type(path).__name__}.")
    text = os.fspath(path)
    if os.name == "posix" and text.startswith("/") and not text.startswith("/vsi"):
        return os.path.normpath(text)  # the common case, at a tenth of the cost
    for prefix, scheme in _SCHEME_BY_GDAL_PREFIX.items():
        if text.startswith(prefix):
            return scheme + text.removeprefix(prefix)
    if match := re.match(_UNSUPPORTED_PREFIX_PATTERN, text):
        raise InputError(
            f"{redact_urls(text)} is in a storage that is not supported ({match[0]}). Use a local "
            "path, s3:// (with AWS_ENDPOINT_URL for another service), gs://, az://, or a public or "
            "signed https:// URL."
        )
    # `Path` collapses the two slashes of a URL into one.
    text = re.sub(r"^(s3|gs|az|https?):/(?!/)", r"\1://", text)
    if is_remote(text) or text.startswith("/vsi"):
        return text
    # Symbolic links are not followed, because sidecar files are in the directory of the link.
    return os.path.normpath(Path(text).expanduser().absolute())


def to_gdal_path(path: str) -> str:
    """Convert a resolved path to the name under which GDAL opens it."""
    if is_object_url(path):
        return "/vsi" + path.replace("://", "/", 1)
    return f"/vsicurl/{path}" if is_remote(path) else path


def redact_urls(text: object) -> str:
    """Return `str(text)` without the user name, password and query of any URL in it."""
    text = str(text)
    if "@" not in text and "?" not in text:
        return text
    without_user_info = re.sub(_USER_INFO_PATTERN, "", text)
    return re.sub(_BEFORE_QUERY_PATTERN + _QUERY_PATTERN, r"\1", without_user_info)


def compute_digest(*values: object) -> str:
    """Return 32 hexadecimal digits of the SHA-256 of `values`.

    Pass built-in values only: strings, bytes, numbers, None, lists, tuples and dicts. They are
    encoded as Python literals. That encoding is part of the file formats, because the checksum of
    a feature store and the cross-validation group ids of a model are such digests.
    """
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
