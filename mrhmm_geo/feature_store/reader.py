"""The format of a feature store, and opening, validating and reading one.

The functions at the end of this module hold all that only earlier formats need.

A store has a *record* in its root attributes, and a *manifest*: the array `ledger`, with one row of
entries for each chunk. `docs/formats.md` describes both.

Chunks are encoded and decoded here, not by Zarr, because Zarr reads a missing chunk as the fill
value, whereas a failed read has to be an error.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from affine import Affine
from numcodecs import Blosc

from mrhmm_geo.errors import InputError
from mrhmm_geo.features.config import FeatureConfig
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.block_cache import shared_blocks
from mrhmm_geo.imagery.nodata import get_working_dtype
from mrhmm_geo.imagery.source import Footprint, Profile, Source, to_tuples
from mrhmm_geo.options import PathLike
from mrhmm_geo.storage import filesystem
from mrhmm_geo.storage.listing import RASTER_SUFFIXES
from mrhmm_geo.storage.paths import compute_digest, is_object_url, is_remote, resolve_path
from mrhmm_geo.storage.provenance import make_changed_error
from mrhmm_geo.window import MAX_LEVELS, Window, compute_union, find_intersecting, get_block_side

FORMAT_VERSION = 5
"""Format 2 added checksums, format 3 the profile's `rgb_numbers`, format 4 its `transform`, and
format 5 the `block_offset`."""

KIND = "feature store"
RECORD_ATTRIBUTE = "mrhmm_geo"
MANIFEST_ARRAY = "ledger"
MANIFEST_KEY = f"{MANIFEST_ARRAY}/c/0/0/0"

MAX_CHUNK_SIDE = 1024
"""The default side of a chunk in pixels. Larger chunks mean fewer files, but costlier halos."""

CODEC = Blosc("lz4", 5, Blosc.SHUFFLE)
_CHECKSUM_BYTES = 4
_BLOSC_HEADER_BYTES = 16

FINGERPRINT_ENTRY, SIZE_ENTRY, FIRST_CHECKSUM_ENTRY = range(3)
"""Indices of a chunk's manifest entries: the fingerprint of its source files (0 until it is
written), its total bytes in all arrays, and then the checksum of its file in each array."""


class StoredArray(NamedTuple):
    """One array of a store. It has a chunk for each square of `Layout.chunk_side` pixels."""

    path: str
    """The group and the variable, as in "imagery/pixels"."""
    dtype: str
    cell_side: int
    """The pixels of the mosaic across one element of the y and x axes."""
    band_shape: tuple[int, ...] = ()
    """The length of the band axis before y and x, if there is one."""
    feature_shape: tuple[int, ...] = ()
    """The length of the feature axis after y and x, if there is one."""
    offset: tuple[int, int] = (0, 0)
    """The rows and columns of pixels by which the array and its chunks start before the mosaic."""

    @property
    def group(self) -> str:
        return self.path.split("/")[0]

    @property
    def dimensions(self) -> list[str]:
        return ["band"] * len(self.band_shape) + ["y", "x"] + ["feature"] * len(self.feature_shape)

    @property
    def fill_value(self) -> float:
        return np.nan if self.feature_shape else 0

    def get_extent(self, grid: Georeference) -> Window:
        """Return the pixels of the mosaic's `grid` that this array covers."""
        return Window(-self.offset[0], -self.offset[1], *grid.shape)

    def get_chunk_window(self, chunk: Window) -> Window:
        """Return the pixels that this array's file for the square `chunk` covers."""
        return chunk.shift(-self.offset[0], -self.offset[1])

    def get_shape(self, window: Window) -> tuple[int, ...]:
        """Return the shape of the part of this array that covers `window`, from a cell's corner."""
        window = Window.from_shape(window.shape)
        return *self.band_shape, *window.to_cells(self.cell_side).shape, *self.feature_shape

    def get_slices(self, part: Window, outer: Window) -> tuple[slice, ...]:
        """Return the index of the window `part` in an array that covers the window `outer`."""
        cells = part.relative_to(outer).to_cells(self.cell_side)
        return *(slice(None) for _ in self.band_shape), *cells.slices

    def get_chunk_key(self, row: int, column: int) -> str:
        """Return the path of a chunk's file, relative to the store."""
        index = *(0 for _ in self.band_shape), row, column, *(0 for _ in self.feature_shape)
        return f"{self.path}/c/{'/'.join(map(str, index))}"


@dataclass(frozen=True)
class Layout:
    """The parameters that determine the arrays of a store."""

    georeference: Georeference
    profile: Profile
    feature_config: FeatureConfig
    chunk_side: int = MAX_CHUNK_SIDE
    block_offset: tuple[int, int] = (0, 0)
    """The row and column of pixel (0, 0) within the first stored block of the coarsest level."""

    @property
    def pixel_arrays(self) -> list[StoredArray]:
        """The arrays of the pixels and of their validity."""
        dtype = get_working_dtype(self.profile.dtype).name
        return [
            StoredArray("imagery/pixels", dtype, 1, band_shape=(self.profile.band_count,)),
            StoredArray("imagery/valid", "bool", 1),
        ]

    @property
    def feature_arrays(self) -> list[StoredArray]:
        """The array of each level's features, finest first."""
        shape = (len(self.feature_config.list_feature_names(self.profile.band_count)),)
        return [
            StoredArray(
                f"level_{level}/features",
                "float32",
                get_block_side(level),
                feature_shape=shape,
                offset=self.block_offset,
            )
            for level in range(MAX_LEVELS)
        ]

    @property
    def arrays(self) -> list[StoredArray]:
        """All arrays, in the order of their checksums in the manifest."""
        return self.pixel_arrays + self.feature_arrays

    @property
    def chunk_grid(self) -> Window:
        """The rows and columns of all chunks."""
        return self.extend_to_features(self.georeference.window).to_cells(self.chunk_side)

    @property
    def manifest_shape(self) -> tuple[int, int, int]:
        return *self.chunk_grid.shape, FIRST_CHECKSUM_ENTRY + len(self.arrays)

    def extend_to_features(self, window: Window) -> Window:
        """Return the window whose chunks hold both the pixels and the features of `window`."""
        return compute_union([window, window.shift(*self.block_offset)])

    def get_chunk_index(self, chunk: Window) -> tuple[int, int]:
        """Return the row and column of the chunk that covers the pixels `chunk`."""
        return chunk.top // self.chunk_side, chunk.left // self.chunk_side

    def to_json(self) -> dict[str, Any]:
        """Return the record's "layout", as values for `json.dumps`."""
        grid = self.georeference
        return {
            "georeference": {
                "shape": grid.shape,
                "transform": grid.transform[:6],
                "crs": grid.crs,
                "gcps": grid.gcps,
                "rpcs": grid.rpcs,
                "pixel_is_point": grid.pixel_is_point,
            },
            "profile": self.profile.to_json(),
            "recipe": {"wavelet": self.feature_config.wavelet},
            "chunk": self.chunk_side,
            "block_offset": self.block_offset,
        }

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Layout:
        """Build a layout from the parsed JSON of the current format."""
        grid = values["georeference"]
        georeference = Georeference(
            shape=to_tuples(grid["shape"]),
            transform=Affine(*grid["transform"]),
            crs=grid["crs"],
            gcps=to_tuples(grid["gcps"]),
            rpcs=grid["rpcs"],
            pixel_is_point=grid["pixel_is_point"],
        )
        profile = Profile.from_json(values["profile"])
        config = FeatureConfig(values["recipe"]["wavelet"])
        block_offset = to_tuples(values["block_offset"])
        return cls(georeference, profile, config, values["chunk"], block_offset)


def build_record(
    provenance_record: dict[str, Any],
    layout: Layout,
    footprints: Sequence[Footprint],
    is_pinned: bool,
) -> dict[str, Any]:
    """Return a new store's record, to which `write_record` adds "complete" and "checksum"."""
    return provenance_record | {
        "format": FORMAT_VERSION,
        "kind": KIND,
        "pinned": is_pinned,
        "layout": layout.to_json(),
        "footprints": [(name, *map(int, window)) for name, window in footprints],
    }


def compute_record_checksum(record: dict[str, Any], manifest: np.ndarray | None) -> str:
    """Return the checksum of `record` and, if the store is complete, of its `manifest`."""
    text = json.dumps({key: value for key, value in record.items() if key != "checksum"})
    return compute_digest(
        text, None if manifest is None else hashlib.sha256(manifest.data).hexdigest()
    )


def encode_chunk(values: np.ndarray) -> bytes:
    """Return the bytes that Zarr's codecs `blosc` and `crc32c` would write for `values`."""
    data = CODEC.encode(np.ascontiguousarray(values))
    return data + google_crc32c.value(data).to_bytes(_CHECKSUM_BYTES, "little")


def get_chunk_checksum(data: bytes) -> int:
    """Return the CRC-32C that is stored at the end of an encoded chunk."""
    return int.from_bytes(data[-_CHECKSUM_BYTES:], "little")


def decode_chunk(
    data: bytes, dtype: str, shape: Sequence[int], has_checksum: bool = True
) -> np.ndarray:
    """Return the read-only values of an encoded chunk. Raises ValueError if it is damaged."""
    body = data[:-_CHECKSUM_BYTES] if has_checksum else data
    # Blosc trusts the length in its header, and would read past the end of a shorter buffer.
    if len(body) < _BLOSC_HEADER_BYTES or int.from_bytes(body[12:16], "little") != len(body):
        raise ValueError("it has the wrong length")
    if has_checksum and google_crc32c.value(body) != get_chunk_checksum(data):
        raise ValueError("it is damaged")
    try:
        return np.frombuffer(CODEC.decode(body), dtype).reshape(shape)
    except RuntimeError:
        raise ValueError("it is damaged") from None


@dataclass(frozen=True, eq=False, repr=False)
class FeatureStore(Source):
    """A complete feature store, read as imagery."""

    path: str
    layout: Layout
    files: Sequence[Footprint]
    """The footprints of the files that the store was made from."""
    manifest: np.ndarray
    """uint64 (row, column, entry), for the chunks in `chunk_grid`."""
    chunk_grid: Window
    """The rows and columns of the chunks that can be read, which `crop` narrows."""
    band_indices: tuple[int, ...]
    """The 0-based indices of the stored bands that are read."""
    record: dict[str, Any]
    """The record as it is stored, without "layout" and "footprints"."""
    caches_chunks: bool = False
    """Whether decoded chunks go into the block cache, for tiles that are smaller than they are."""

    @property
    def footprints(self) -> Sequence[Footprint]:
        return self.files

    @property
    def feature_config(self) -> FeatureConfig:
        return self.layout.feature_config

    @property
    def block_shape(self) -> tuple[int, int]:
        return self.layout.chunk_side, self.layout.chunk_side

    @property
    def paths(self) -> list[str]:
        return [self.path, *super().paths]

    def is_pinned(self, model_profile: Profile | None) -> bool:
        """Return whether the user put the bands in a model's order, whatever their numbers."""
        if "pinned" in self.record:
            return self.record["pinned"]
        return _is_format_1_pinned(self.profile, model_profile)

    def select(self, indices: Sequence[int]) -> FeatureStore:
        band_indices = tuple(self.band_indices[index] for index in indices)
        return replace(self, profile=self.profile.select(indices), band_indices=band_indices)

    def share_blocks(self, tile: Window, halo: int) -> FeatureStore:
        return replace(self, caches_chunks=max(tile.shape) < self.layout.chunk_side)

    def verify(self) -> None:
        super().verify()
        current = read_record(self.path) or {}
        if any(current.get(key) != value for key, value in self.record.items()):
            raise make_changed_error(self.path)

    def read_features(self, window: Window, level_count: int) -> list[np.ndarray] | None:
        # The features describe all stored bands in their order, unmasked and unconverted.
        if not self._has_all_bands or self.masks or self.conversions:
            return None
        if self.layout.block_offset != self.georeference.block_offset:  # before format 5
            return None
        arrays = self.layout.feature_arrays[:level_count]
        return [self._read_array(array, window) for array in arrays]

    @property
    def _has_all_bands(self) -> bool:
        """Whether all stored bands are read, in their stored order."""
        return self.band_indices == tuple(range(self.layout.profile.band_count))

    @cached_property
    def _boxes(self) -> np.ndarray:
        """(file, 4): the window of each footprint."""
        return np.array([file.window for file in self.files], np.int64)

    def _crop(self, window: Window) -> FeatureStore:
        chunks = self.layout.extend_to_features(window).to_cells(self.layout.chunk_side)
        chunk_grid = chunks.intersect(self.chunk_grid)
        return replace(
            self,
            files=[self.files[index] for index in find_intersecting(self._boxes, window)],
            manifest=self.manifest[chunk_grid.relative_to(self.chunk_grid).slices],
            chunk_grid=chunk_grid,
        )

    def _list_imagery_signatures(self) -> list[str]:
        fingerprints = self.manifest[..., FINGERPRINT_ENTRY]
        return [f"{value} {self.band_indices}" for value in fingerprints[fingerprints > 0].tolist()]

    def _read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        pixels, valid = (self._read_array(array, window) for array in self.layout.pixel_arrays)
        if not self._has_all_bands:
            pixels = pixels[list(self.band_indices)]
        return pixels, valid

    def _read_array(self, array: StoredArray, window: Window) -> np.ndarray:
        """Return `window` of `array`. Raises OSError if a chunk is missing or damaged."""
        values = np.full(array.get_shape(window), array.fill_value, array.dtype)
        for chunk, stored in self._iter_chunks(array, window):
            part = chunk.intersect(window)
            values[array.get_slices(part, window)] = stored[array.get_slices(part, chunk)]
        return values

    def _iter_chunks(
        self, array: StoredArray, window: Window
    ) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield the window and the values of each stored chunk of `array` under `window`."""
        side = self.layout.chunk_side
        checksum_entry = FIRST_CHECKSUM_ENTRY + self.layout.arrays.index(array)
        has_checksum = checksum_entry < self.manifest.shape[2]  # false in format 1
        pending = {}
        stored_part = window.intersect(array.get_extent(self.georeference)).shift(*array.offset)
        for square in stored_part.intersect(self.chunk_grid.scale(side)).iter_tiles(side, side):
            row, column = self.layout.get_chunk_index(square)
            chunk = array.get_chunk_window(square)
            entries = self.manifest[row - self.chunk_grid.top, column - self.chunk_grid.left]
            if not entries[SIZE_ENTRY]:
                continue
            path = f"{self.path}/{array.get_chunk_key(row, column)}"
            checksum = int(entries[checksum_entry]) if has_checksum else None
            if (stored := shared_blocks.get_array((path, checksum))) is not None:
                yield chunk, stored
            else:
                pending[path] = chunk, checksum
        contents = filesystem.read_files(list(pending))
        for (path, (chunk, checksum)), data in zip(pending.items(), contents, strict=True):
            try:
                stored = decode_chunk(data, array.dtype, array.get_shape(chunk), has_checksum)
                if has_checksum and get_chunk_checksum(data) != checksum:
                    raise ValueError("it has been replaced")
            except ValueError as error:
                raise OSError(
                    f"Cannot read {path}: {error}. Delete it and run featurize or the job again."
                ) from None
            if has_checksum and self.caches_chunks:
                shared_blocks.add_array((path, checksum), stored)
            yield chunk, stored


def is_store(path: Any) -> bool:
    """Return whether `path` names a Zarr group. `open_store` checks that it is a feature store."""
    if not isinstance(path, str | os.PathLike):
        return False
    resolved = resolve_path(path)
    is_prefix = is_object_url(resolved) and not resolved.lower().endswith(RASTER_SUFFIXES)
    if is_remote(resolved) and not is_prefix:
        return False
    return filesystem.exists(f"{filesystem.get_canonical_path(resolved)}/zarr.json")


def open_store(path: PathLike) -> FeatureStore:
    """Open the store at `path` with all its bands.

    Raises InputError if it is not a feature store, or is unfinished, damaged or of a newer format.
    """
    path = filesystem.resolve_output_path(path)
    record = read_record(path)
    if record is None:
        raise InputError(f"{path} is not a feature store. Make one with `mrhmm-geo featurize`.")
    if record.get("format") not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has store format {record.get('format')}; this version reads up to "
            f"{FORMAT_VERSION}. Use the version that made it, or run featurize again with "
            "`overwrite=True`."
        )
    hint = "Run the featurize command that made it again; it computes only what is missing."
    if not record.get("complete"):
        raise InputError(f"The feature store {path} is unfinished. {hint}")
    contents = read_layout_and_manifest(path, record)
    if contents is None or find_damaged_chunks(path, *contents).any():
        raise InputError(f"The feature store {path} has lost chunks or is damaged. {hint}")
    layout, manifest = contents
    return FeatureStore(
        layout.georeference,
        layout.profile,
        path=path,
        layout=layout,
        files=[Footprint(name, Window(*edges)) for name, *edges in record["footprints"]],
        manifest=manifest,
        chunk_grid=layout.chunk_grid,
        band_indices=tuple(range(layout.profile.band_count)),
        record={key: record[key] for key in record if key not in ("layout", "footprints")},
    )


def read_root_metadata(path: str) -> dict[str, Any]:
    """Return the Zarr metadata of the root group, or {} if it is missing or not JSON."""
    try:
        return json.loads(filesystem.read_files([f"{path}/zarr.json"])[0])
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}


def read_record(path: str) -> dict[str, Any] | None:
    """Return the record of the store at `path`, or None if there is no feature store."""
    return read_root_metadata(path).get("attributes", {}).get(RECORD_ATTRIBUTE)


def read_layout_and_manifest(path: str, record: dict[str, Any]) -> tuple[Layout, np.ndarray] | None:
    """Return the layout and a writable manifest, or None if either is missing or damaged."""
    try:
        layout = Layout.from_json(_migrate_layout(record["layout"], record["format"]))
        (data,) = filesystem.read_files([f"{path}/{MANIFEST_KEY}"])
        if record["format"] == 1:
            return layout, _decode_format_1_manifest(path, layout, data)
        manifest = decode_chunk(data, "uint64", layout.manifest_shape).copy()
        checksum = compute_record_checksum(record, manifest if record["complete"] else None)
        return (layout, manifest) if record["checksum"] == checksum else None
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return None


def find_damaged_chunks(path: str, layout: Layout, manifest: np.ndarray) -> np.ndarray:
    """Return a mask (row, column) of the chunks whose files differ in size from `manifest`."""
    file_sizes = filesystem.list_file_sizes(path)
    arrays = layout.arrays
    is_damaged = np.zeros(manifest.shape[:2], bool)
    for row, column in np.argwhere(manifest[..., SIZE_ENTRY]).tolist():
        size = sum(file_sizes.get(array.get_chunk_key(row, column), 0) for array in arrays)
        is_damaged[row, column] = size != manifest[row, column, SIZE_ENTRY]
    return is_damaged


# Migrations


def _migrate_layout(layout: dict[str, Any], format_version: int) -> dict[str, Any]:
    """Return the JSON `layout` of any format with the keys that later formats added."""
    defaults: dict[str, None] = {}
    if format_version < 2:
        defaults |= {"scaling": None, "layers": None, "mask": None}
    if format_version < 3:
        defaults |= {"rgb_numbers": None}
    if format_version < 5:
        layout = layout | {"block_offset": [0, 0]}
    return layout | {"profile": defaults | layout["profile"]}


def _decode_format_1_manifest(path: str, layout: Layout, data: bytes) -> np.ndarray:
    """Return a manifest without checksum entries. Raises ValueError if it is damaged.

    Without checksums, only its number of chunks can be checked against the store.
    """
    shape = *layout.chunk_grid.shape, FIRST_CHECKSUM_ENTRY
    manifest = decode_chunk(data, "uint64", shape, has_checksum=False).copy()
    _, validity_array = layout.pixel_arrays
    file_count = len(filesystem.list_file_sizes(f"{path}/{validity_array.path}/c"))
    chunk_count = np.count_nonzero(manifest[..., SIZE_ENTRY])
    if not manifest[..., FINGERPRINT_ENTRY].any() or file_count != chunk_count:
        raise ValueError(f"the manifest lists {chunk_count} chunks; expected {file_count}")
    return manifest


def _is_format_1_pinned(profile: Profile, model_profile: Profile | None) -> bool:
    """Apply the rule of 0.1.0: selected bands are pinned for a model that selects none itself."""
    return bool(profile.selection and model_profile and not model_profile.selection)
