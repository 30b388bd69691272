"""Writing a map as a Zarr group, whose chunks workers build from the staged tiles.

A local group is built in a sibling directory and then renamed. Object storage has no rename, so
there the array's metadata is absent until all its chunks are in place.
"""

from __future__ import annotations

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import google_crc32c
import numpy as np

from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.geo.cf_coordinates import build_coordinates
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.maps import cog
from mrhmm_geo.maps.attributes import build_class_attributes
from mrhmm_geo.maps.staging import FragmentTable, StagedFile, WorkDirectory
from mrhmm_geo.maps.zarr_map import ARRAY_NAMES, RECORD_ATTRIBUTE, ROOT_KEY, combine_checksums
from mrhmm_geo.storage import filesystem
from mrhmm_geo.storage.paths import is_remote
from mrhmm_geo.window import Window

if TYPE_CHECKING:
    from mrhmm_geo.maps.writer import StagedMap

_CHUNK_SIDE = 2048
"""Side of a chunk in pixels. Larger chunks mean fewer files, but slower reads of small areas."""


class _ChunkSettings(NamedTuple):
    directory: str
    layer: int
    code_table: np.ndarray
    compress: str
    work_directory: WorkDirectory


@contextmanager
def prepare_group(
    path: str,
    staged: StagedMap,
    layer: int,
    code_table: np.ndarray,
    record: dict[str, Any],
    executor: Executor,
) -> Iterator[Callable[[], None]]:
    """Yield a function that publishes `layer` of the `staged` map at `path`."""
    write = partial(_write_group, staged, layer, code_table, record, executor)
    if is_remote(path):
        yield partial(write, path)
        return
    target = Path(path)
    pending = target.with_name(f".{target.name}.partial")
    shutil.rmtree(pending, ignore_errors=True)  # left by a killed run

    def commit_group() -> None:
        if target.exists():
            target.rename(pending / "previous")
        try:
            (pending / "new").rename(target)
        except BaseException:
            if not target.exists() and (pending / "previous").exists():
                (pending / "previous").rename(target)
            raise

    try:
        write(str(pending / "new"))
        yield commit_group
    finally:
        shutil.rmtree(pending, ignore_errors=True)


def _write_group(
    staged: StagedMap,
    layer: int,
    code_table: np.ndarray,
    record: dict[str, Any],
    executor: Executor,
    directory: str,
) -> None:
    metadata_files = _build_metadata_files(staged, layer, code_table)
    _write_root(directory, record)
    # The array's metadata goes first, because readers take a missing chunk for nodata.
    old_keys = sorted(filesystem.list_file_sizes(directory).keys() - {ROOT_KEY}, reverse=True)
    old_keys.sort(key=lambda key: not key.endswith(ROOT_KEY))
    filesystem.remove_files([f"{directory}/{key}" for key in old_keys])

    files_by_chunk = defaultdict(list)
    for tile, file in staged.tiles:
        for chunk in tile.iter_tiles(_CHUNK_SIDE, _CHUNK_SIDE):
            files_by_chunk[chunk].append(file)
    settings = _ChunkSettings(directory, layer, code_table, staged.compress, staged.work_directory)
    results = executor.map_with_fallback(
        _write_chunk, files_by_chunk.items(), settings, "Writing chunks"
    )
    checksums = dict(result for _, result in results)
    if checksums.keys() - filesystem.list_file_sizes(directory).keys():
        raise OSError(f"Chunks that workers wrote are missing from {directory}. Run again.")
    filesystem.write_files({f"{directory}/{key}": data for key, data in metadata_files.items()})
    checksums |= {key: google_crc32c.value(data) for key, data in metadata_files.items()}
    _write_root(directory, record | {"checksum": combine_checksums(checksums)}, metadata_files)


def _write_chunk(
    item: tuple[Window, Sequence[StagedFile]], settings: _ChunkSettings
) -> tuple[str, int]:
    """Write one chunk from the staged tiles that intersect it. Return its key and checksum."""
    chunk, files = item
    directory, layer, code_table, compress, work_directory = settings
    if not filesystem.exists(f"{directory}/{ROOT_KEY}"):
        raise OSError(f"{directory} is not visible to this process.")
    table = FragmentTable.concatenate(work_directory.iter_tables(files))
    windows = table.rows["window"]
    overlaps = (windows[:, :2] < chunk[2:]).all(axis=1) & (windows[:, 2:] > chunk[:2]).all(axis=1)
    table = table.select(overlaps & (table.rows["layer"] == layer) & (table.rows["level"] == 0))
    fragments = [
        cog.Fragment(0, Window(*edges), cog.remove_frame(framed))
        for edges, framed in zip(
            table.rows["window"].tolist(), work_directory.read_fragments(table), strict=True
        )
    ]
    data = cog.CODECS["zstd"].encode(cog.decode_fragments(fragments, chunk, code_table, compress))
    key = f"{ARRAY_NAMES[layer]}/c/{chunk.top // _CHUNK_SIDE}/{chunk.left // _CHUNK_SIDE}"
    filesystem.write_files({f"{directory}/{key}": data}, work_directory.check_token)
    return key, google_crc32c.value(data)


def _build_metadata_files(
    staged: StagedMap, layer: int, code_table: np.ndarray
) -> dict[str, bytes]:
    """Return the coordinates and the array's metadata, by key."""
    import zarr

    nodata = int(code_table[NO_CLASS])
    attributes: dict[str, Any] = {
        "_FillValue": nodata,
        "grid_mapping": "spatial_ref",
        "coordinates": "spatial_ref",
    }
    if staged.grid.crs:
        attributes["_CRS"] = {"wkt": staged.grid.crs}  # GDAL's convention
    if not layer:
        attributes |= build_class_attributes(staged.legend)
    buffers: dict[str, Any] = {}
    store = zarr.storage.MemoryStore(buffers)
    build_coordinates(staged.grid, 1).to_zarr(store, zarr_format=3, consolidated=False)
    zarr.create_array(
        store,
        name=ARRAY_NAMES[layer],
        shape=staged.grid.shape,
        chunks=(_CHUNK_SIDE, _CHUNK_SIDE),
        dtype=code_table.dtype,
        fill_value=nodata,
        dimension_names=("y", "x"),
        attributes=attributes,
        compressors=zarr.codecs.ZstdCodec(level=1),
    )
    return {key: buffer.to_bytes() for key, buffer in buffers.items() if key != ROOT_KEY}


def _write_root(
    directory: str, record: dict[str, Any], metadata_files: Mapping[str, bytes] | None = None
) -> None:
    """Write the root group, with the consolidated metadata of the arrays in `metadata_files`."""
    arrays = {
        key.removesuffix(f"/{ROOT_KEY}"): json.loads(content)
        for key, content in (metadata_files or {}).items()
        if key.endswith(ROOT_KEY)
    }
    root = {
        "zarr_format": 3,
        "node_type": "group",
        "attributes": {"Conventions": "CF-1.11", RECORD_ATTRIBUTE: record},
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": arrays},
    }
    with filesystem.write_atomically(f"{directory}/{ROOT_KEY}") as partial_path:
        partial_path.write_text(json.dumps(root))
