"""Provenance and the overwrite policy: whether an output is up to date, and may be replaced.

A *file signature* is a short string that changes when the file does. The *provenance* of an output
is a set of named JSON values, such as options and digests of signatures. An output is up to date if
the provenance digest in its record equals that of the run.

Every output stores a *record*, a JSON object with its `kind` (such as "map" or "model") and its
provenance. The caller reads the record, because each format stores it differently. An existing file
is then treated as follows:

- Same kind and provenance: it is up to date, and is written again only with `force=True`.
- Same kind, other provenance: replacing it needs `overwrite="own"` or `overwrite=True`.
- Edited, damaged, of another kind or without a record: replacing it needs `overwrite=True`.
- A directory, a device or an input of the run: it is never replaced.
"""

from __future__ import annotations

import json
import os
import stat
import uuid
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from mrhmm_geo import _version
from mrhmm_geo.errors import InputError
from mrhmm_geo.objects import MemoryPath
from mrhmm_geo.options import Overwrite, PathLike
from mrhmm_geo.storage.concurrency import map_requests
from mrhmm_geo.storage.filesystem import (
    exists,
    get_filesystem,
    list_canonical_paths,
    open_bytes,
    read_prefix,
    resolve_output_path,
)
from mrhmm_geo.storage.paths import compute_digest, is_remote, redact_urls
from mrhmm_geo.window import Window

DIGEST_KEY = "making"
"""The key of the provenance digest in a stored record."""
_PARTS_KEY = "settings"

_SAMPLE_COUNT = 4
"""The evenly spaced byte ranges in a signature. More would detect more edits but cost seeks."""
_SAMPLE_BYTES = 1024

_NONCE_SEPARATOR = " #"
"""Precedes the random part of a signature that is valid for one run only."""

_PART_DESCRIPTIONS = {
    "version": "package version",
    "recipe": "feature configuration",
    "grid": "mosaic's grid",
    "area": "area of interest",
    "min_area": "minimum mapping unit",
    "prior": "previous map or its settings",
    "compress": "compression",
    "confidence": "request for confidence",
    "tile_shape": "tile size",
    "adapt": "radiometric normalization",
    "bands": "choice of bands",
    "fit": "training settings",
    "reference": "reference labels",
}
"""The wording in messages for those provenance parts whose stored name would be unclear."""


class InputFile(NamedTuple):
    """A file that a raster is read from: the raster itself, a sidecar, or a source of a VRT."""

    path: str
    signature: str
    """The file signature, from `read_signature`."""
    window: Window | None = None
    """For a source of a VRT or a tile index, the pixels of the raster that it fills."""

    @property
    def size(self) -> int:
        """The size of the file in bytes."""
        return int(self.signature.split()[0])


def read_signature(path: str) -> str:
    """Return the signature of the file at `path`, which starts with its size in bytes.

    Copies and archives can preserve the size and the modification time, so a sample of the content
    is included. Raise OSError if the file does not exist.
    """
    if isinstance(path, MemoryPath):  # its name identifies its content
        return f"{len(path.content)} "
    if is_remote(path):
        return _read_remote_signature(path)
    if path.startswith("/vsi"):  # a member of an archive has the signature of the archive
        member = Path(path.split("/", 2)[2])
        path = str(next((part for part in (member, *member.parents) if part.is_file()), member))
    status = os.stat(path)  # noqa: PTH116 (`Path` would double the cost of a signature)
    if not stat.S_ISREG(status.st_mode):
        return f"{status.st_size} {status.st_mtime_ns} "
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return f"{status.st_size} {status.st_mtime_ns} {_hash_sample(file, status.st_size)}"


def format_remote_signature(info: Mapping[str, Any]) -> str | None:
    """Return the signature in fsspec's `info` or listing entry, or None if it has no version."""
    # Azure quotes its `etag` in an object's properties, but not in a listing.
    version = info.get("ETag") or info.get("Last-Modified") or info.get("etag", "").strip('"')
    return f"{info['size']} {version}" if version else None


def _read_remote_signature(url: str) -> str:
    try:
        info = get_filesystem(url).info(url)
        if signature := format_remote_signature(info):
            return signature
        # Without an ETag or a date, an edit could go unnoticed, so no two runs share a signature.
        with open_bytes(url) as file:
            checksum = _hash_sample(file, info["size"])
        return f"{info['size']} {checksum}{_NONCE_SEPARATOR}{uuid.uuid4().hex}"
    except Exception as error:  # each storage library has its own exception types
        raise OSError(f"{redact_urls(url)}: {redact_urls(error.__cause__ or error)}") from None


def _hash_sample(file: IO[bytes], file_size: int) -> int:
    checksum = 0
    for sample_index in range(_SAMPLE_COUNT):
        file.seek(file_size * sample_index // _SAMPLE_COUNT)
        checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    return checksum


def verify_signatures(files: Iterable[InputFile]) -> None:
    """Raise an OSError that names the first of `files` whose signature has changed."""
    expected = {file.path: file.signature for file in files}
    signatures = map_requests(read_signature, expected, is_concurrent=any(map(is_remote, expected)))
    for path, actual in zip(expected, signatures, strict=True):
        if _remove_nonce(actual) != _remove_nonce(expected[path]):
            raise make_changed_error(path)


def _remove_nonce(signature: str) -> str:
    return signature.partition(_NONCE_SEPARATOR)[0]


def make_changed_error(path: str) -> OSError:
    """Return the error for an input file that changed while a run was reading it."""
    return OSError(
        f"{redact_urls(path)} changed during the run. Run again once nothing writes to it."
    )


class Provenance:
    """The named inputs and settings that determine an output.

    Attributes
    ----------
    parts : dict
        The JSON values given as keywords, and the package version. The keys are stored.
    digest : str
        The digest of `parts`.
    """

    def __init__(self, **parts: Any) -> None:
        self.parts = json.loads(json.dumps({"version": _version.VERSION, **parts}))
        self.digest = compute_digest(self.parts)

    def extend(self, **parts: Any) -> Provenance:
        """Return a provenance with these additional parts."""
        return Provenance(**self.parts | parts)

    def to_record(self) -> dict[str, Any]:
        """Return the entries to store in the record of an output."""
        return {DIGEST_KEY: self.digest, _PARTS_KEY: self.parts}

    def match_record(self, record: Mapping[str, Any] | None) -> bool:
        """Return whether the output with this `record` has this provenance."""
        return record is not None and record.get(DIGEST_KEY) == self.digest

    def describe_changes(self, record: Mapping[str, Any] | None) -> str | None:
        """Describe the parts that have another value in `record`. Return None if none has."""
        previous_parts = (record or {}).get(_PARTS_KEY) or {}
        descriptions = [
            f"the {_PART_DESCRIPTIONS.get(name, name)}"
            for name, value in self.parts.items()
            if previous_parts.get(name, value) != value
        ]
        return f"{' and '.join(descriptions)} changed" if descriptions else None


Verifier = Callable[[str, Mapping[str, Any], Overwrite], bool]
"""Takes a path, its record and `overwrite`, and returns whether the file is unmodified.

It raises InputError for a modified file unless `overwrite` is True.
"""

_MARKER_SEARCH_BYTES = 512
"""The length of the file prefix in which `check_marked_file` searches for the marker."""


@dataclass(frozen=True)
class OutputStatus:
    """The result of `check_output` for a path that may be written."""

    path: str
    record: dict[str, Any]
    """The kind and provenance to store in the new file."""
    previous_record: dict[str, Any]
    """The record of the existing file. It is empty if there is none."""
    up_to_date: bool
    """Whether the existing file is already the requested result."""


def check_output(
    path: str,
    kind: str,
    provenance: Provenance,
    previous_record: dict[str, Any] | None,
    options: Mapping[str, Any],
    verify: Verifier | None = None,
) -> OutputStatus:
    """Determine whether the file at `path` is up to date, and reject one that must be kept.

    Parameters
    ----------
    path : str
        The canonical path or URL of the output.
    kind : str
        The kind of output that the run writes.
    provenance : Provenance
        The inputs and settings of the run.
    previous_record : dict or None
        The record of the existing file, or None if there is no file or it has no record.
    options : mapping
        The options of the run, of which `overwrite` and `force` are used.
    verify : callable, optional
        Checks the content of an existing file of this kind. It is not called for a file that
        will be replaced in any case, because it may read the entire file.

    Returns
    -------
    OutputStatus

    Raises
    ------
    InputError
        If the existing file is not up to date and `overwrite` does not allow replacing it.
    """
    overwrite = options["overwrite"]
    record = previous_record or {}
    is_same_kind = record.get("kind") == kind
    is_same_result = is_same_kind and provenance.match_record(record)
    is_intact = True
    if verify and is_same_kind and (is_same_result or overwrite is not True):
        is_intact = verify(path, record, overwrite)
    if not is_same_result:
        check_replaceable(path, previous_record, kind, overwrite, provenance)
    return OutputStatus(
        path=path,
        record={"kind": kind, **provenance.to_record()},
        previous_record=record,
        up_to_date=is_same_result and is_intact and not options["force"],
    )


def check_replaceable(
    path: str,
    record: dict[str, Any] | None,
    kind: str,
    overwrite: Overwrite,
    provenance: Provenance | None = None,
) -> None:
    """Raise InputError if `path` exists and `overwrite` does not allow replacing it.

    `record` is that of the existing file. With the new `provenance`, the message says what changed.
    """
    if record is None and not exists(path):
        return
    if record is None and not is_remote(path) and not Path(path).is_file():
        raise InputError(f"{path} is a directory or a device. Give the name of a file to write.")
    is_same_kind = record is not None and record.get("kind") == kind
    if overwrite is True or (overwrite == "own" and is_same_kind):
        return
    if is_same_kind:
        reason = "was made from other inputs or settings"
        if provenance and (changes := provenance.describe_changes(record)):
            reason += f": {changes}"
    elif record and record.get("kind"):
        reason = f"is no {kind} of mrhmm-geo, but a {record['kind']}"
    else:
        reason = f"is damaged, or is no {kind} of mrhmm-geo"
    raise InputError(f"{path} exists and {reason}. Choose another path, or pass `overwrite=True`.")


def check_marked_file(path: str, marker: bytes, overwrite: Overwrite) -> None:
    """Apply `check_replaceable` to a format that has a `marker` in place of a record.

    A file that is empty, or has the marker near its start, may always be replaced.
    """
    if not Path(path).is_dir():
        if overwrite is True:
            return
        prefix = read_prefix(path, _MARKER_SEARCH_BYTES)
        if not prefix or marker in prefix:
            return
    check_replaceable(path, None, "output", overwrite)


def protect_inputs(outputs: Iterable[str], inputs: Iterable[str]) -> None:
    """Raise InputError if an output is, contains or is inside an input or another output."""
    protected_paths = set(list_canonical_paths(inputs))
    for output in outputs:
        for path in protected_paths:
            if f"{output}/".startswith(f"{path}/") or path.startswith(f"{output}/"):
                raise InputError(
                    f"Writing {output} would overwrite {redact_urls(path)}, which this run reads "
                    "or writes. Choose another output path."
                )
        protected_paths.add(output)


def validate_output_path(output: PathLike, suffixes: tuple[str, ...], inputs: Iterable[str]) -> str:
    """Return the canonical path of `output`.

    Raise InputError if it has none of `suffixes`, would replace one of `inputs`, or is an SQLite
    database that another program has open.
    """
    path = resolve_output_path(output)
    protect_inputs([path], inputs)
    if Path(path).suffix.lower() not in suffixes:
        raise InputError(f"Cannot write {path}. Give a name that ends in {' or '.join(suffixes)}.")
    if exists(f"{path}-wal"):
        raise InputError(f"{path} is open in another program. Close it there, or write elsewhere.")
    return path


@dataclass
class WriteResult(ABC):
    """The base class of the results of functions that write one file.

    Attributes
    ----------
    output : str or None
        The path or URL of the file, or None if the result is held in memory.
    up_to_date : bool
        Whether the file was already up to date, so that nothing was written.
    """

    output: str | None
    up_to_date: bool

    @abstractmethod
    def describe_content(self) -> str:
        """Return the text that follows "Wrote OUTPUT, " when the result is printed."""

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as JSON values."""
        return asdict(self)

    def __str__(self) -> str:
        if self.up_to_date:
            return f"{self.output} is up to date."
        if self.output is None:
            return f"In memory, {self.describe_content()}"
        return f"Wrote {self.output}, {self.describe_content()}"
