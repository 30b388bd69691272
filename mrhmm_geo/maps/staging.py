"""The work directory, in which workers stage the compressed blocks of a map.

A *staged file* holds fragments of the map's blocks (see `cog`), for *layer* 0, the map, and layer
1, its confidence. It is immutable, and its name is unique to the task attempt that wrote it, so a
late or duplicated task replaces nothing. It consists of:

1. the fragments, each between a 4-byte leader and trailer, as in a COG;
2. the *index*: a table with a row of `FRAGMENT_DTYPE` for each fragment, and then JSON metadata;
3. the table's row count, the offset of the index, and a CRC-32 of the index and of those two.

The table may also refer to fragments in other staged files, which the metadata lists.
"""

from __future__ import annotations

import json
import logging
import os
import struct
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from isal.isal_zlib import crc32

from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.maps import cog
from mrhmm_geo.maps.metadata import SIDECAR_SUFFIX
from mrhmm_geo.maps.style_files import get_style_path
from mrhmm_geo.options import PathLike
from mrhmm_geo.storage import filesystem, multipart
from mrhmm_geo.storage.paths import compute_digest, is_object_url, redact_urls
from mrhmm_geo.window import Window

log = logging.getLogger(__name__)

FRAGMENT_DTYPE = np.dtype(
    [
        ("layer", "u1"),
        ("level", "u1"),
        ("window", "<i4", 4),
        ("source", "<i4"),
        ("offset", "<i8"),
        ("length", "<u4"),
        ("checksum", "<u4"),
    ]
)
"""A framed fragment. `source` is the index of its file in a list of names, and `checksum` is the
CRC-32 of its `length` bytes at `offset`."""

TILE_SUFFIX = ".tile"
CELL_SUFFIX = ".cell"
_TOKEN_SUFFIX = ".token"
_HELD_MAP_NAME = "held.tif"
_PLAN_NAME = "plan.json"
INPUT_CACHE_NAME = "inputs.npz"

_FORMAT_VERSION = 5
"""The checksum's initial value, so that a tile in another format fails it and is recomputed."""

_FOOTER = struct.Struct("<IQ")
_CHECKSUM = struct.Struct("<I")

_DELETIONS_PER_TASK = 128
"""The tiles that one cluster task deletes. Each can take a millisecond, to free its pages."""

_INDEXES_PER_READ = 64
"""The indexes that are downloaded concurrently. More hide more latency, but take more memory."""


class StagedFile(NamedTuple):
    """The name of a staged file, and the byte range of its index and footer."""

    name: str
    index_offset: int
    size: int


class FragmentTable(NamedTuple):
    """Fragments that are stored in any number of staged files."""

    rows: np.ndarray
    """(fragment,) of `FRAGMENT_DTYPE`."""
    names: list[str]
    """The file name for each value of the column `source`."""

    @classmethod
    def concatenate(cls, tables: Iterable[FragmentTable]) -> FragmentTable:
        """Return one table with the rows of all `tables`."""
        row_arrays = [np.empty(0, FRAGMENT_DTYPE)]
        names: list[str] = []
        for table in tables:
            row_arrays.append(table.rows.copy())
            row_arrays[-1]["source"] += len(names)
            names += table.names
        return cls(np.concatenate(row_arrays, dtype=FRAGMENT_DTYPE), names)

    def select(self, selection: np.ndarray | slice) -> FragmentTable:
        """Return the table of `rows[selection]`."""
        return FragmentTable(self.rows[selection], self.names)

    def drop_unused_names(self) -> FragmentTable:
        """Return an equivalent table with only the names that its rows refer to."""
        rows = self.rows.copy()
        used_sources, rows["source"] = np.unique(rows["source"], return_inverse=True)
        return FragmentTable(rows, [self.names[source] for source in used_sources.tolist()])


_NO_FRAGMENTS = FragmentTable(np.empty(0, FRAGMENT_DTYPE), [])


class PackedFile(NamedTuple):
    """The content of a staged file that is not saved yet, and its complete table."""

    file: StagedFile
    content: bytes
    rows: np.ndarray


def pack_file(
    name: str,
    layers: Sequence[Iterable[cog.Fragment]],
    metadata: dict[str, Any] | None = None,
    references: FragmentTable = _NO_FRAGMENTS,
) -> PackedFile:
    """Serialize the fragments of each layer, JSON `metadata`, and `references` to other files."""
    chunks = []
    new_rows = []
    offset = 0
    for layer, fragments in enumerate(layers):
        for level, window, data in fragments:
            framed = cog.add_frame(data)
            chunks.append(framed)
            new_rows.append((layer, level, tuple(window), 0, offset, len(framed), crc32(framed)))
            offset += len(framed)
    new_table = FragmentTable(np.array(new_rows, FRAGMENT_DTYPE), [name])
    rows, names = FragmentTable.concatenate([new_table, references])
    text = json.dumps({"names": names, "metadata": metadata})
    index = rows.tobytes() + text.encode() + _FOOTER.pack(len(rows), offset)
    content = b"".join([*chunks, index, _CHECKSUM.pack(crc32(index, _FORMAT_VERSION))])
    return PackedFile(StagedFile(name, offset, len(content)), content, rows)


def _parse_index(name: str, tail: bytes) -> tuple[FragmentTable, Any] | None:
    """Return the table and the metadata of the file `name`, or None if it is damaged.

    `tail` must be exactly the file's index and footer.
    """
    index, checksum = tail[: -_CHECKSUM.size], tail[-_CHECKSUM.size :]
    if len(index) < _FOOTER.size or checksum != _CHECKSUM.pack(crc32(index, _FORMAT_VERSION)):
        return None
    row_count, _ = _FOOTER.unpack(index[-_FOOTER.size :])
    rows = np.frombuffer(index, FRAGMENT_DTYPE, row_count)
    header = json.loads(index[rows.nbytes : -_FOOTER.size])
    if header["names"][0] != name:
        return None
    return FragmentTable(rows, header["names"]), header["metadata"]


def format_tile_stem(tile: Window, fingerprint: str) -> str:
    """Return the start of the name of any staged file of `tile` with these inputs."""
    return f"{tile.top}_{tile.left}.{fingerprint}"


def get_tile_fingerprint(name: str) -> str:
    """Return the `fingerprint` of `format_tile_stem` from a stem, or from a staged file's name."""
    return name.partition(".")[2].partition(".")[0]


def create_file_name(stem: str, suffix: str) -> str:
    """Return a file name that no other attempt of a task uses."""
    return f"{stem}.{uuid.uuid4().hex[:8]}{suffix}"


def get_stem(name: str) -> str:
    """Return the `stem` from which `create_file_name` made `name`."""
    return name.rsplit(".", 2)[0]


class WorkDirectory:
    """A local directory or a prefix in object storage, with staged files and their provenance.

    While a run has it open, it holds that run's *token*: an empty file with a unique name. A
    process that does not find the token has another storage at that path, or belongs to a run that
    has ended, and stages nothing.

    Attributes
    ----------
    path : str
        The path or URL of the directory.
    scratch_directory : Path
        A local directory for the client's lock. It is `path`, unless that is a URL.
    held_map_path : str
        The path or URL for a map that was not published because it failed a quality gate.
    """

    def __init__(self, path: str, scratch_directory: Path) -> None:
        self.path = path
        self.scratch_directory = scratch_directory
        self.held_map_path = self._get_path(_HELD_MAP_NAME)
        self.run_id = uuid.uuid4().hex
        self._is_remote = is_object_url(path)

    @classmethod
    def for_output(cls, output: str, parent: PathLike | None = None) -> WorkDirectory:
        """Return the work directory of `output`: next to it, or in `parent` if that is given."""
        parent_url = filesystem.resolve_output_path(parent) if parent else ""
        if is_object_url(parent_url):
            path = f"{parent_url}/{Path(output).name}.{compute_digest(output)[:8]}.work"
            return cls(path, filesystem.get_sibling_path(output, ".work"))
        scratch_directory = filesystem.get_sibling_path(output, ".work", parent)
        if is_object_url(output) and not parent:
            return cls(f"{output}.work", scratch_directory)
        return cls(str(scratch_directory), scratch_directory)

    # The client's methods

    @contextmanager
    def lock(self, output: str) -> Iterator[None]:
        """Exclude other runs on this host that write `output`, and remove an empty directory."""
        try:
            with filesystem.lock_output(self.scratch_directory / "lock", output):
                yield
        finally:
            with suppress(OSError):
                self.scratch_directory.rmdir()

    @contextmanager
    def open(self, retained_names: Iterable[str] = ()) -> Iterator[None]:
        """Hold the token, after deleting other tokens and the staged files not `retained_names`."""
        stale_names = self.list_names(TILE_SUFFIX, CELL_SUFFIX, _TOKEN_SUFFIX)
        self.discard_files(sorted(set(stale_names) - set(retained_names)))
        token_name = self.run_id + _TOKEN_SUFFIX
        try:
            self._write_bytes(token_name, b"")
            yield
        finally:
            self.discard_files([token_name])

    def read_file(self, name: str) -> bytes | None:
        """Return the content of the file `name`, or None if it is missing."""
        try:
            return self.read_bytes(name)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write_file(self, name: str, content: bytes) -> None:
        """Replace the file `name` atomically."""
        with filesystem.write_atomically(self._get_path(name), self.scratch_directory) as partial:
            partial.write_bytes(content)

    def read_plan(self) -> dict[str, Any]:
        """Return the provenance record of the staged tiles, or {} if it is missing or damaged."""
        try:
            return json.loads(self.read_file(_PLAN_NAME) or b"{}")
        except ValueError:
            return {}

    def write_plan(self, plan: dict[str, Any]) -> None:
        self.write_file(_PLAN_NAME, json.dumps(plan).encode())

    def list_names(self, *suffixes: str) -> list[str]:
        """Return the names of the files that end in one of `suffixes`."""
        try:
            if self._is_remote:
                paths = self._get_filesystem().ls(self.path, detail=False)
                names = [path.rpartition("/")[2] for path in paths]
            else:
                names = os.listdir(self.path)  # noqa: PTH208 - a Path for each tile is slow
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [name for name in names if name.endswith(suffixes)]

    def clear(self, executor: Executor) -> None:
        """Delete the staged files, the plan and the cached metadata of the inputs."""
        if executor.client is not None:
            with self._log_failed_deletion():
                names = self.list_names(TILE_SUFFIX)
                starts = range(0, len(names), _DELETIONS_PER_TASK)
                batches = [names[start : start + _DELETIONS_PER_TASK] for start in starts]
                list(executor.map_with_fallback(_delete_tiles, batches, self, None))
        with self._log_failed_deletion():
            self.delete_files(
                self.list_names(TILE_SUFFIX, CELL_SUFFIX, _PLAN_NAME, INPUT_CACHE_NAME)
            )

    def delete_held_map(self) -> None:
        sidecar_names = _HELD_MAP_NAME + SIDECAR_SUFFIX, get_style_path(_HELD_MAP_NAME)
        self.discard_files([_HELD_MAP_NAME, *sidecar_names])

    def discard_files(self, names: Sequence[str]) -> None:
        """Delete the files `names`, and only log a failure."""
        with self._log_failed_deletion():
            self.delete_files(names)

    def delete_cells(self) -> None:
        """Delete the cells that this run has staged."""
        with self._log_failed_deletion():
            names = self.list_names(CELL_SUFFIX)
            self.delete_files([name for name in names if get_stem(name) == self.run_id])

    @contextmanager
    def _log_failed_deletion(self) -> Iterator[None]:
        """Log an error instead of raising it, because no result depends on a deletion."""
        try:
            yield
        except Exception as error:  # each storage library has its own exception types
            log.warning("Files in %s were not deleted: %s", self.path, redact_urls(error))

    def delete_files(self, names: Sequence[str]) -> None:
        """Delete those of the files `names` that exist."""
        if self._is_remote:
            multipart.delete_objects(self.path, names)
        else:
            for name in names:
                Path(self.path, name).unlink(missing_ok=True)

    # The methods for any process

    def check_token(self) -> None:
        """Raise OSError unless the run that created this object has the directory open."""
        if not filesystem.exists(self._get_path(self.run_id + _TOKEN_SUFFIX)):
            raise OSError(f"{self.path} was deleted, or another run is using it. Run again.")

    def save(self, packed: PackedFile) -> StagedFile:
        """Stage a file without fsync: if it is truncated, it fails its checksums."""
        self.check_token()
        self._write_bytes(packed.file.name, packed.content)
        return packed.file

    def read_bytes(self, name: str) -> bytes:
        """Return the content of the file `name`. Raise OSError if it is missing."""
        path = self._get_path(name)
        return self._get_filesystem().cat_file(path) if self._is_remote else Path(path).read_bytes()

    def iter_tables(self, files: Sequence[StagedFile]) -> Iterator[FragmentTable]:
        """Yield the table of each of `files`. Raise OSError if one is missing or damaged."""
        for start in range(0, len(files), _INDEXES_PER_READ):
            batch = files[start : start + _INDEXES_PER_READ]
            for file, tail in zip(batch, self._read_ranges(batch), strict=True):
                if not (parsed := _parse_index(file.name, tail)):
                    raise self._make_changed_error(file.name)
                yield parsed[0]

    def read_fragments(self, table: FragmentTable) -> list[memoryview]:
        """Return the framed fragment for each row. Adjacent fragments are read together."""
        if not len(table.rows):
            return []
        order = np.lexsort((table.rows["offset"], table.rows["source"]))
        rows = table.rows[order]
        sources, starts, stops = rows["source"], rows["offset"], rows["offset"] + rows["length"]
        is_gap = (sources[1:] != sources[:-1]) | (starts[1:] != stops[:-1])
        groups = list(pairwise([0, *(np.flatnonzero(is_gap) + 1).tolist(), len(rows)]))
        ranges = [
            (table.names[sources[first]], int(starts[first]), int(stops[stop - 1]))
            for first, stop in groups
        ]
        entries = rows[["offset", "length", "checksum"]].tolist()
        fragments = []
        contents = self._read_ranges(ranges)
        for (first, stop), (name, start, _), content in zip(groups, ranges, contents, strict=True):
            view = memoryview(content)
            for offset, length, checksum in entries[first:stop]:
                fragments.append(view[offset - start : offset - start + length])
                if crc32(fragments[-1]) != checksum:
                    raise self._make_changed_error(name)
        return [fragments[index] for index in np.argsort(order).tolist()]

    def _read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        return multipart.read_ranges(
            [(self._get_path(name), start, stop) for name, start, stop in ranges]
        )

    def _write_bytes(self, name: str, content: bytes) -> None:
        path = self._get_path(name)
        if self._is_remote:
            filesystem.get_filesystem(path, to_write=True).pipe_file(path, content)
        else:
            with filesystem.add_path_to_errors(path):
                Path(path).write_bytes(content)

    def _get_path(self, name: str) -> str:
        return f"{self.path}/{name}"

    def _get_filesystem(self) -> Any:
        return filesystem.get_filesystem(self.path)

    def _make_changed_error(self, name: str) -> OSError:
        return OSError(f"{self._get_path(name)} changed while the map was written. Run again.")


def _delete_tiles(names: list[str], work_directory: WorkDirectory) -> bool:
    work_directory.check_token()
    work_directory.delete_files(names)
    return True


def verify_tile(name: str, work_directory: WorkDirectory) -> tuple[StagedFile | None, Any]:
    """Return the staged tile `name` and its metadata, or two Nones if any byte is damaged."""
    content = work_directory.read_bytes(name)
    if len(content) < _FOOTER.size + _CHECKSUM.size:
        return None, None
    _, index_offset = _FOOTER.unpack_from(content, -_FOOTER.size - _CHECKSUM.size)
    if not (parsed := _parse_index(name, content[index_offset:])):
        return None, None
    table, metadata = parsed
    view = memoryview(content)
    for offset, length, checksum in table.rows[["offset", "length", "checksum"]].tolist():
        if crc32(view[offset : offset + length]) != checksum:
            return None, None
    return StagedFile(name, index_offset, len(content)), metadata
