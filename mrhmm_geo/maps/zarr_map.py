"""Recognizing and verifying maps and confidence rasters that are Zarr groups.

The root attribute `RECORD_ATTRIBUTE` holds the record of `metadata`, and a checksum of all other
files, which is written last.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import google_crc32c

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.options import Overwrite
from mrhmm_geo.storage import filesystem
from mrhmm_geo.storage.paths import compute_digest

RECORD_ATTRIBUTE = "mrhmm_geo_map"
ARRAY_NAMES = "classes", "confidence"
"""The name of the array of each layer."""

ROOT_KEY = "zarr.json"
_FILES_PER_READ = 64


def read_record(path: str) -> dict[str, Any] | None:
    """Return the record of the Zarr map at `path`, or None if there is none."""
    try:
        (content,) = filesystem.read_files([f"{path}/{ROOT_KEY}"])
        return dict(json.loads(content)["attributes"][RECORD_ATTRIBUTE])
    except (FileNotFoundError, NotADirectoryError, LookupError, TypeError, ValueError):
        return None


def check_target(path: str, grid: Georeference) -> None:
    """Raise InputError if Zarr cannot hold `grid`, or if another directory is at `path`."""
    if grid.gcps or grid.rpcs:
        raise InputError(f"{path} cannot hold the imagery's GCPs or RPCs. Write a .tif file.")
    if read_record(path) is None and filesystem.list_file_sizes(path).keys() - {path}:
        raise InputError(
            f"{path} exists and is not a Zarr map of mrhmm-geo, so it is never replaced, even with "
            "`overwrite=True`. Choose another path, or remove it."
        )


def is_intact(path: str, record: Mapping[str, Any]) -> bool:
    """Return whether the files of the group are exactly those that were written."""
    keys = sorted(filesystem.list_file_sizes(path).keys() - {ROOT_KEY})
    checksums: dict[str, int] = {}
    for start in range(0, len(keys), _FILES_PER_READ):
        batch = keys[start : start + _FILES_PER_READ]
        contents = filesystem.read_files([f"{path}/{key}" for key in batch])
        checksums |= dict(zip(batch, map(google_crc32c.value, contents), strict=True))
    return record.get("checksum") == combine_checksums(checksums)


def verify_map(path: str, record: Mapping[str, Any], overwrite: Overwrite) -> bool:
    """Return whether the group is complete and unmodified, as `metadata.verify_map` does."""
    if "checksum" not in record:  # the run that wrote it was interrupted
        return False
    is_unmodified = is_intact(path, record)
    if not is_unmodified and overwrite is not True:
        raise InputError(
            f"{path} was edited or damaged after it was written. Move it to keep it, or pass "
            "`overwrite=True`."
        )
    return is_unmodified


def combine_checksums(checksums: Mapping[str, int]) -> str:
    return compute_digest(sorted(checksums.items()))
