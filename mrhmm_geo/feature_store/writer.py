"""Writing a feature store. `layout` defines its record and manifest.

Workers write the chunks, and only the client writes the metadata, the manifest and the record. A
*fencing token* is a file that identifies the current run, so that a worker of an earlier run cannot
write into the store. Zarr and xarray are imported only when a store's arrays are created.
"""

from __future__ import annotations

import json
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
from affine import Affine

from mrhmm_geo._numba import buffers
from mrhmm_geo.feature_store.reader import (
    CODEC,
    MANIFEST_ARRAY,
    MANIFEST_KEY,
    RECORD_ATTRIBUTE,
    SIZE_ENTRY,
    Layout,
    compute_record_checksum,
    encode_chunk,
    get_chunk_checksum,
    read_root_metadata,
)
from mrhmm_geo.features import pyramid
from mrhmm_geo.geo.alignment import crop_grid
from mrhmm_geo.geo.cf_coordinates import build_coordinates
from mrhmm_geo.imagery.source import Source, WindowReader
from mrhmm_geo.storage import filesystem
from mrhmm_geo.window import MAX_LEVELS, Window, compute_union

_TOKEN_FILE = "fencing-token"

_warning_filters_lock = threading.Lock()
"""Overlapping `catch_warnings` blocks would leave a filter in the host program."""


# Chunks, written by workers


def get_input_window(chunks: Sequence[Window], layout: Layout) -> Window:
    """Return the window of all pixels that the features of `chunks` depend on."""
    return layout.georeference.snap_to_blocks(compute_union(chunks)).pad(layout.feature_config.halo)


@buffers.reuse_buffers()
def write_tile(
    task_input: tuple[Source, list[Window]], shared: tuple[str, Layout, bytes, WindowReader]
) -> list[list[int]]:
    """Compute and write the chunks of one tile. `shared` has the store's path and fencing token.

    Returns the result of `write_chunk` for each chunk, or [] for one without a valid pixel.
    """
    source, chunks = task_input
    path, layout, token, read_window = shared
    window = get_input_window(chunks, layout)
    pixels, valid = read_window(source, window)
    if not valid.any():
        return [[] for _ in chunks]
    values = [pixels, valid, *compute_pyramid_features(pixels, valid, layout)]
    if not valid.all():
        np.copyto(pixels, 0, where=~valid)
    before_commit = partial(check_token, path, token)

    def has_valid_pixels(chunk: Window) -> bool:
        parts = chunk, layout.feature_arrays[0].get_chunk_window(chunk)
        return any(valid[part.relative_to(window).slices].any() for part in parts)

    return [
        write_chunk(path, layout, chunk, window, values, before_commit)
        if has_valid_pixels(chunk)
        else []
        for chunk in chunks
    ]


def compute_pyramid_features(
    pixels: np.ndarray, valid: np.ndarray, layout: Layout
) -> Sequence[np.ndarray]:
    """Return the values (y, x, feature) of each of `layout.feature_arrays`."""
    return pyramid.compute_features(pixels, valid, layout.feature_config, MAX_LEVELS)


def write_chunk(
    path: str,
    layout: Layout,
    chunk: Window,
    window: Window,
    values: Sequence[np.ndarray],
    before_commit: Callable[[], None],
) -> list[int]:
    """Write `chunk` of each of `layout.arrays`, whose `values` cover `window`.

    Nothing is replaced if `before_commit` raises. Returns the entries from `SIZE_ENTRY` on.
    """
    row, column = layout.get_chunk_index(chunk)
    files = {}
    checksums = []
    for array, array_values in zip(layout.arrays, values, strict=True):
        part = array.get_chunk_window(chunk)
        data = b""
        # The features can have one more row and column of chunks than the pixels.
        if part.intersect(array.get_extent(layout.georeference)).size:
            data = encode_chunk(array_values[array.get_slices(part, window)])
            files[f"{path}/{array.get_chunk_key(row, column)}"] = data
        checksums.append(get_chunk_checksum(data))
    filesystem.write_files(files, before_commit)
    return [sum(map(len, files.values())), *checksums]


@contextmanager
def acquire_token(path: str) -> Iterator[bytes]:
    """Yield a fencing token that is valid until the block ends or another run takes the store."""
    token = uuid.uuid4().hex.encode()
    filesystem.write_files({f"{path}/{_TOKEN_FILE}": token})
    try:
        yield token
    finally:
        filesystem.remove_files([f"{path}/{_TOKEN_FILE}"])


def check_token(path: str, token: bytes) -> None:
    """Raise OSError unless `token` is current. A suspended worker may resume after its run."""
    with suppress(FileNotFoundError):
        if filesystem.read_files([f"{path}/{_TOKEN_FILE}"]) == [token]:
            return
    raise OSError(
        f"A worker cannot find this run's {_TOKEN_FILE} in {path}. Let one run at a time write a "
        "store, and mount the same file system at that path on every worker, or use s3://."
    )


# The manifest and the record, written by the client


def write_manifest(path: str, manifest: np.ndarray) -> None:
    with filesystem.write_atomically(f"{path}/{MANIFEST_KEY}") as temporary:
        temporary.write_bytes(encode_chunk(manifest))


def remove_manifest(path: str) -> None:
    manifest_path = f"{path}/{MANIFEST_KEY}"
    if filesystem.exists(manifest_path):
        filesystem.remove_files([manifest_path])


def write_record(path: str, record: dict[str, Any], manifest: np.ndarray | None = None) -> None:
    """Write `record` into the root group. With the final `manifest`, mark the store complete."""
    record = record | {"complete": manifest is not None}
    record["checksum"] = compute_record_checksum(record, manifest)
    root = read_root_metadata(path) or {"zarr_format": 3, "node_type": "group", "attributes": {}}
    root["attributes"][RECORD_ATTRIBUTE] = record
    with filesystem.write_atomically(f"{path}/zarr.json") as temporary:
        temporary.write_text(json.dumps(root))


def remove_unlisted_chunks(path: str, layout: Layout, manifest: np.ndarray) -> None:
    """Remove partly written chunks, and those of areas that no longer have imagery."""
    arrays = layout.arrays
    listed_keys = {
        array.get_chunk_key(row, column)
        for row, column in np.argwhere(manifest[..., SIZE_ENTRY]).tolist()
        for array in arrays
    }
    prefixes = tuple(f"{array.path}/c/" for array in arrays)
    chunk_keys = (key for key in filesystem.list_file_sizes(path) if key.startswith(prefixes))
    filesystem.remove_files([f"{path}/{key}" for key in chunk_keys if key not in listed_keys])


# The Zarr and CF metadata, by which xarray reads a store


def reset_arrays(path: str, layout: Layout) -> None:
    """Replace all arrays under the root group at `path` with empty ones."""
    keys = filesystem.list_file_sizes(path)
    for directory in dict.fromkeys([MANIFEST_ARRAY, *(array.group for array in layout.arrays)]):
        filesystem.remove_files(
            [f"{path}/{key}" for key in keys if key.startswith(f"{directory}/")]
        )
    _create_arrays(path, layout)


def _create_arrays(path: str, layout: Layout) -> None:
    """Add the coordinates and the empty arrays to the root group, and consolidate its metadata."""
    import zarr
    from zarr.codecs import BloscCodec, Crc32cCodec

    root = zarr.open_group(filesystem.get_zarr_store(path), mode="r+", use_consolidated=False)
    grid = layout.georeference
    for group, array in {array.group: array for array in layout.arrays}.items():
        coordinates = build_coordinates(crop_grid(grid, array.get_extent(grid)), array.cell_side)
        coordinates.to_zarr(root.store, group=group, mode="w", zarr_format=3, consolidated=False)
    blosc = BloscCodec(cname=CODEC.cname, clevel=CODEC.clevel, shuffle="shuffle")
    compressors = blosc, Crc32cCodec()
    for array in layout.arrays:
        attributes: dict[str, Any] = {"grid_mapping": "spatial_ref", "coordinates": "spatial_ref"}
        if array.feature_shape:
            attributes["features"] = layout.feature_config.list_feature_names(
                layout.profile.band_count
            )
        root.create_array(
            array.path,
            shape=array.get_shape(array.get_extent(grid)),
            chunks=array.get_shape(Window(0, 0, layout.chunk_side, layout.chunk_side)),
            dtype=array.dtype,
            fill_value=array.fill_value,
            dimension_names=array.dimensions,
            attributes=attributes,
            compressors=compressors,
        )
    root.create_array(
        MANIFEST_ARRAY,
        shape=layout.manifest_shape,
        chunks=layout.manifest_shape,
        dtype="uint64",
        dimension_names=["chunk_y", "chunk_x", "entry"],
        compressors=compressors,
    )
    root.attrs["multiscales"] = _build_multiscales(layout)
    with _warning_filters_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
        zarr.consolidate_metadata(root.store)


def _build_multiscales(layout: Layout) -> dict[str, Any]:
    """Return the GeoZarr `multiscales` attribute, which lists the feature levels."""
    levels: list[dict[str, Any]] = []
    for array in layout.feature_arrays:
        grid = crop_grid(layout.georeference, array.get_extent(layout.georeference))
        level: dict[str, Any] = {"asset": array.group}
        if levels:
            level["derived_from"] = levels[-1]["asset"]
        scale = 2.0 if levels else 1.0
        level["transform"] = {"scale": [scale, scale], "translation": [0.0, 0.0]}
        level["spatial:transform"] = list((grid.transform @ Affine.scale(array.cell_side))[:6])
        level["spatial:shape"] = list(grid.window.to_cells(array.cell_side).shape)
        levels.append(level)
    return {"layout": levels}
