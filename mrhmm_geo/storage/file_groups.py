"""Find the sidecars of many rasters, with one listing for each directory.

A *file group* is a raster's file together with its *siblings*: the files in its directory whose
names start with its stem, among which its sidecars are. HTTP has no listings, so there a few names
are probed instead.
"""

import os
import posixpath
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mrhmm_geo.objects import MemoryPath
from mrhmm_geo.storage.concurrency import map_requests
from mrhmm_geo.storage.filesystem import exists, get_filesystem
from mrhmm_geo.storage.listing import RASTER_SUFFIXES
from mrhmm_geo.storage.paths import is_object_url, is_remote
from mrhmm_geo.storage.provenance import (
    InputFile,
    format_remote_signature,
    read_signature,
    verify_signatures,
)

_MIN_FILES_PER_LISTING = 64
"""Objects in one directory from which they share a listing. A lower count saves requests, but
more often lists a huge directory for a few of its objects."""

_Entries = Mapping[str, str | None]
"""The names in a directory, each with its file signature if the listing provides it."""


class FileGroup(NamedTuple):
    """What the listing of its directory shows of a raster."""

    path: str
    signature: str | None = None
    """The raster's file signature, if the listing provides it."""
    siblings: tuple[tuple[str, str | None], ...] | None = None
    """The path and the listed signature of each sibling, or None if there is no listing."""
    may_have_sidecars: bool = True

    def record_file(self) -> InputFile:
        """Return the raster's file. Raise an OSError if it does not exist."""
        return InputFile(self.path, self.signature or read_signature(self.path))

    def record_siblings(self, candidates: Sequence[str]) -> list[InputFile]:
        """Return all siblings or, without a listing, those of `candidates` that exist."""
        if self.siblings is None:
            return self.record_candidates(candidates)
        return _record_existing(self.siblings)

    def record_candidates(self, candidates: Sequence[str]) -> list[InputFile]:
        """Return those of the paths `candidates` that exist. A listing is matched in any case."""
        if not self.may_have_sidecars:
            return []
        if self.siblings is None:
            return _record_existing((path, None) for path in candidates if _is_present(path))
        expected = {path.lower() for path in candidates}
        return _record_existing(entry for entry in self.siblings if entry[0].lower() in expected)


def _record_existing(entries: Iterable[tuple[str, str | None]]) -> list[InputFile]:
    files = []
    for path, signature in entries:
        try:
            files.append(InputFile(path, signature or read_signature(path)))
        except OSError:
            # GDAL also ignores a dangling link, and a local file that it may not read.
            if is_remote(path):
                raise
    return files


def _is_present(path: str) -> bool:
    try:
        return exists(path)
    except PermissionError:  # S3's response for a missing key, if listing is forbidden
        return False


def list_file_groups(paths: Iterable[str]) -> dict[str, FileGroup]:
    """Return the group of each of the resolved `paths`. No file is opened."""
    groups: dict[str, FileGroup] = {}
    paths_by_directory = defaultdict(list)
    for path in paths:
        if isinstance(path, MemoryPath):
            groups[path] = FileGroup(path, may_have_sidecars=False)
            continue
        is_signed_url = is_remote(path) and "?" in path  # a signature is valid for one file only
        groups[path] = FileGroup(path, may_have_sidecars=not is_signed_url)
        if is_object_url(path) or not (is_remote(path) or path.startswith("/vsi")):
            paths_by_directory[_split_path(path)[0]].append(path)
    batches = []
    for directory, members in paths_by_directory.items():
        is_shared = not is_remote(directory) or len(members) >= _MIN_FILES_PER_LISTING
        batches += [members] if is_shared else [[path] for path in members]
    is_concurrent = any(map(is_remote, paths_by_directory))
    for batch_groups in map_requests(_list_batch, batches, is_concurrent=is_concurrent):
        groups |= {group.path: group for group in batch_groups}
    return groups


def verify_listed_signatures(files: Sequence[InputFile]) -> None:
    """Like `verify_signatures`, but an unchanged object costs only an entry in a listing."""
    groups = list_file_groups({file.path for file in files if is_object_url(file.path)})
    listed = {(group.path, group.signature) for group in groups.values()}
    verify_signatures(file for file in files if (file.path, file.signature) not in listed)


def _split_path(path: str) -> tuple[str, str]:
    """Return the directory, with its trailing separator, and the file name."""
    name = os.path.basename(path)  # noqa: PTH119 (the path may be a URL)
    return path.removesuffix(name), name


def _list_batch(paths: list[str]) -> list[FileGroup]:
    """Return the groups of `paths`, which share a directory, or none if it cannot be listed."""
    directory = _split_path(paths[0])[0]
    names = [path.removeprefix(directory) for path in paths]
    stems = [posixpath.splitext(name)[0] for name in names]
    try:
        entries = _list_entries(directory, stems)
    except Exception:  # listing may be forbidden where reading is allowed
        return []
    # GDAL also knows sidecars with unrelated names, and searching for them locally is cheap.
    has_other_files = not is_remote(directory) and not all(
        name.lower().endswith(RASTER_SUFFIXES) for name in entries
    )
    sorted_names = sorted(entries, key=str.lower)
    keys = [name.lower() for name in sorted_names]

    def find_names(prefix: str) -> list[str]:
        return sorted_names[bisect_left(keys, prefix) : bisect_left(keys, prefix + "\U0010ffff")]

    groups = []
    for path, name, stem in zip(paths, names, stems, strict=True):
        matches = find_names(f"{stem.lower()}.") + find_names(f"{stem.lower()}_rpc")
        siblings = tuple((directory + match, entries[match]) for match in matches if match != name)
        may_have_sidecars = bool(siblings) or has_other_files
        groups.append(FileGroup(path, entries.get(name), siblings, may_have_sidecars))
    return groups


def _list_entries(directory: str, stems: list[str]) -> _Entries:
    """Return at least those entries of `directory` whose names start with one of `stems`."""
    if not is_remote(directory):
        return dict.fromkeys(os.listdir(directory))  # noqa: PTH208 (`Path` costs ten times as much)
    file_system = get_filesystem(directory)
    if prefix := os.path.commonprefix(stems):  # noqa: RUF071 (the stems are not paths)
        objects = file_system.find(directory.rstrip("/"), prefix=prefix, detail=True).values()
    else:
        objects = file_system.ls(directory, detail=True)
    parent = directory.partition("://")[2]
    return {
        entry["name"].removeprefix(parent): format_remote_signature(entry)
        for entry in objects
        if entry["type"] == "file"
    }
