"""Compression of tiles into TIFF blocks, and their layout in a Cloud Optimized GeoTIFF (COG).

GDAL generates the tags for georeferencing, palette and nodata. The file has a header with one image
file directory (IFD) for each level, an array of the blocks' offsets, an array of their byte counts,
and the blocks. Those are in *COG order*: from the coarsest overview to the full resolution, and row
by row. Each block is *framed* by a 4-byte leader and a 4-byte trailer, as GDAL expects.

A *tile* is the window that one task computes. A *block* is the square that a TIFF compresses as a
unit. A *fragment* is one tile's part of one block. Level 0 is the full resolution, and each further
level is an overview at half the resolution of the previous one. Only the blocks that several tiles
share are compressed twice.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import rasterio
import tifffile
from isal import isal_zlib
from numcodecs import Zstd
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC
from tifffile import COMPRESSION

from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.legend import NO_CLASS, Legend
from mrhmm_geo.maps.kernels import downsample_by_two, look_up_codes
from mrhmm_geo.storage.gdal import configure_rasterio
from mrhmm_geo.window import Window

TIFF_BLOCK_SIDE = 512
"""Default side of a block, and maximum side of the coarsest overview, in pixels."""


class Codec(NamedTuple):
    """A compression method for blocks."""

    tag: int
    """The value of the TIFF's Compression tag."""
    encode: Callable[[np.ndarray], bytes]
    decode: Callable[[bytes], Any]


CODECS = {
    "deflate": Codec(
        COMPRESSION.ADOBE_DEFLATE, partial(isal_zlib.compress, level=1), isal_zlib.decompress
    ),
    "zstd": Codec(COMPRESSION.ZSTD, Zstd(level=1).encode, Zstd().decode),
}


class Fragment(NamedTuple):
    """One tile's compressed part of one block."""

    level: int
    window: Window
    """In pixels of `level`. A block's only fragment is padded to the size of the block."""
    data: bytes


def compute_level_windows(shape: tuple[int, int]) -> list[Window]:
    """Return the extent of each level, down to at most `TIFF_BLOCK_SIDE` pixels a side."""
    levels = [Window.from_shape(shape)]
    while max(levels[-1].shape) > TIFF_BLOCK_SIDE:
        levels.append(levels[-1].to_cells(2))
    return levels


def choose_block_side(shape: tuple[int, int]) -> int:
    """Return `TIFF_BLOCK_SIDE`, or less if a tall level would be exactly one block wide.

    COG validators mistake such a level for a striped image.
    """
    widths = {
        level.right for level in compute_level_windows(shape) if level.bottom > TIFF_BLOCK_SIDE
    }
    return next(
        (side for side in (TIFF_BLOCK_SIDE, 256, 128, 64) if side not in widths), TIFF_BLOCK_SIDE
    )


def compress_tile(
    indices: np.ndarray,
    code_table: np.ndarray,
    tile: Window,
    map_shape: tuple[int, int],
    compress: str,
) -> Iterator[Fragment]:
    """Yield the fragments of `code_table[indices]`, the pixels of `tile`, at every level.

    An overview holds every 2nd, 4th, ... pixel of the map, so it does not depend on the tiling.
    Fragments that contain only `NO_CLASS` are omitted.
    """
    side = choose_block_side(map_shape)
    for level, level_window in enumerate(compute_level_windows(map_shape)):
        if level:
            indices = downsample_by_two(indices, tile.top % 2, tile.left % 2)
            tile = Window(*((edge + 1) // 2 for edge in tile))
        for block in tile.iter_tiles(side, side):
            overlap = block.intersect(tile)
            window = block if overlap == block.intersect(level_window) else overlap
            codes = np.empty(window.shape, code_table.dtype)
            if window != overlap:
                codes.fill(code_table[NO_CLASS])
            if look_up_codes(indices, *overlap.relative_to(tile), code_table, codes):
                yield Fragment(level, window, CODECS[compress].encode(codes))


def merge_fragments(
    fragments: Sequence[Fragment], target: Window, code_table: np.ndarray, compress: str
) -> bytes:
    """Return the compressed pixels of `fragments` in `target`, with nodata in the gaps."""
    return CODECS[compress].encode(decode_fragments(fragments, target, code_table, compress))


def decode_fragments(
    fragments: Sequence[Fragment], target: Window, code_table: np.ndarray, compress: str
) -> np.ndarray:
    """Return the pixels (y, x) of `fragments` in `target`, with nodata in the gaps."""
    codes = np.full(target.shape, code_table[NO_CLASS])
    for _, window, data in fragments:
        decoded = np.frombuffer(CODECS[compress].decode(data), code_table.dtype)
        overlap = window.intersect(target)
        pixels = decoded.reshape(window.shape)[overlap.relative_to(window).slices]
        codes[overlap.relative_to(target).slices] = pixels
    return codes


CLASSIC_TIFF_MAX_BYTES = 2**32
"""The address range of a classic TIFF. A file that exceeds it is written as a BigTIFF."""

FRAME_BYTES = 8
"""The combined size of a block's leader and trailer."""

_TAG_CODES = tifffile.TIFF.TAGS
_TIFF_TYPE = tifffile.DATATYPE
_NUMPY_DTYPES: dict[int, str] = {
    _TIFF_TYPE.SHORT: "<u2",
    _TIFF_TYPE.LONG: "<u4",
    _TIFF_TYPE.LONG8: "<u8",
}
_STRIP_TAGS = [_TAG_CODES[name] for name in ("StripOffsets", "RowsPerStrip", "StripByteCounts")]
_OVERVIEW_TAGS = [
    _TAG_CODES[name]
    for name in (
        "BitsPerSample",
        "Compression",
        "PhotometricInterpretation",
        "SamplesPerPixel",
        "PlanarConfiguration",
        "ColorMap",
        "SampleFormat",
        "GDAL_NODATA",
    )
]
_STRUCTURAL_METADATA = (
    b"LAYOUT=IFDS_BEFORE_DATA\nBLOCK_ORDER=ROW_MAJOR\nBLOCK_LEADER=SIZE_AS_UINT4\n"
    b"BLOCK_TRAILER=LAST_4_BYTES_REPEATED\nKNOWN_INCOMPATIBLE_EDITION=NO\n "
)
"""The text after the header by which GDAL detects a COG, and fetches a block in one request."""


class Tag(NamedTuple):
    """The value of a TIFF tag, encoded in little-endian byte order."""

    tiff_type: int
    value_count: int
    data: bytes
    """The values, or the offset of values that are stored after the header."""


class Header(NamedTuple):
    """The start of a COG, up to its arrays of offsets and byte counts."""

    data: bytes
    entry_dtype: np.dtype
    """The type of an entry of either array. It has 8 bytes in a BigTIFF, and otherwise 4."""


def add_frame(block: bytes) -> bytes:
    """Prepend the block's size as its leader, and repeat its last four bytes as its trailer."""
    return struct.pack("<I", len(block)) + block + block[-4:]


def remove_frame(framed_block: bytes | memoryview) -> bytes:
    return bytes(framed_block[4:-4])


def build_geotiff_tags(
    grid: Georeference, legend: Legend | None, description: str, compress: str
) -> dict[int, Tag]:
    """Return the tags, by code, of a map with `legend`, or of a confidence raster if it is None.

    The tags are copied from a one-pixel GeoTIFF that GDAL writes to memory.
    """
    with configure_rasterio(), rasterio.MemoryFile() as memory_file:
        with memory_file.open(
            driver="GTiff",
            width=1,
            height=1,
            count=1,
            dtype=legend.dtype if legend else "uint8",
            nodata=legend.nodata if legend else 255,
            crs=grid.crs or (rasterio.CRS() if grid.gcps else None),
            transform=None if grid.transform.is_identity else grid.transform,
            gcps=[GroundControlPoint(*point) for point in grid.gcps] or None,
            rpcs=RPC(**grid.rpcs) if grid.rpcs else None,
            endianness="little",
        ) as dataset:
            if grid.pixel_is_point:
                dataset.update_tags(AREA_OR_POINT="Point")
            if legend:
                dataset.write_colormap(1, dict(zip(legend.codes, legend.colours, strict=True)))
            dataset.set_band_description(1, "class" if legend else "confidence")
            dataset.update_tags(TIFFTAG_IMAGEDESCRIPTION=description)
        content = memory_file.read()
    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        tags = {
            tag.code: Tag(tag.dtype, tag.count, content[tag.valueoffset :][: tag.valuebytecount])
            for tag in tiff.pages.first.tags
            if tag.code not in _STRIP_TAGS
        }
    return tags | {_TAG_CODES["Compression"]: _encode_tag(_TIFF_TYPE.SHORT, CODECS[compress].tag)}


def compute_level_ranges(shape: tuple[int, int]) -> list[range]:
    """Return the indices, in COG order, of the blocks of each level."""
    side = choose_block_side(shape)
    ranges: list[range] = []
    for level in reversed(compute_level_windows(shape)):
        start = ranges[-1].stop if ranges else 0
        ranges.append(range(start, start + level.to_cells(side).size))
    return ranges[::-1]


def build_header(
    shape: tuple[int, int],
    tags: dict[int, Tag],
    data_size: int,
    single_blocks: Mapping[int, range],
) -> Header:
    """Return the header of a COG that has `data_size` bytes after its two arrays.

    A level of one block has that block's location in its IFD. For each such level, `single_blocks`
    has the byte range of the framed block after the arrays, which is empty if it is omitted.
    """
    levels = compute_level_windows(shape)
    level_ranges = compute_level_ranges(shape)
    block_count = level_ranges[0].stop
    side = choose_block_side(shape)

    def encode_header(entry_type: int, header_size: int) -> bytes:
        entry_size = np.dtype(_NUMPY_DTYPES[entry_type]).itemsize
        array_size = block_count * entry_size
        ifds = []
        for level, blocks in enumerate(level_ranges):
            if len(blocks) > 1:  # The tags point into the arrays.
                pointer = header_size + blocks.start * entry_size
                values = pointer, pointer + array_size
            elif framed := single_blocks[level]:
                offset = header_size + 2 * array_size + framed.start + FRAME_BYTES // 2
                values = offset, len(framed) - FRAME_BYTES
            else:
                values = 0, 0
            offsets, byte_counts = (
                _encode_tag(entry_type, value)._replace(value_count=len(blocks)) for value in values
            )
            ifds.append(_build_ifd(tags, levels[level], side, level > 0, offsets, byte_counts))
        return _pack_header(ifds, entry_type == _TIFF_TYPE.LONG8)

    classic_size = len(encode_header(_TIFF_TYPE.LONG, 0)) + 2 * 4 * block_count + data_size
    entry_type = _TIFF_TYPE.LONG8 if classic_size >= CLASSIC_TIFF_MAX_BYTES else _TIFF_TYPE.LONG
    header_size = len(encode_header(entry_type, 0))
    return Header(encode_header(entry_type, header_size), np.dtype(_NUMPY_DTYPES[entry_type]))


def _encode_tag(tiff_type: int, value: int) -> Tag:
    return Tag(tiff_type, 1, np.array(value).astype(_NUMPY_DTYPES[tiff_type]).tobytes())


def _build_ifd(
    tags: dict[int, Tag],
    level: Window,
    block_side: int,
    is_overview: bool,
    offsets: Tag,
    byte_counts: Tag,
) -> dict[int, Tag]:
    """Return the tags of one level: its block layout, and those of `tags` that apply to it."""
    layout_tags = {
        "NewSubfileType": _encode_tag(_TIFF_TYPE.LONG, int(is_overview)),
        "ImageWidth": _encode_tag(_TIFF_TYPE.LONG, level.right),
        "ImageLength": _encode_tag(_TIFF_TYPE.LONG, level.bottom),
        "TileWidth": _encode_tag(_TIFF_TYPE.SHORT, block_side),
        "TileLength": _encode_tag(_TIFF_TYPE.SHORT, block_side),
        "TileOffsets": offsets,
        "TileByteCounts": byte_counts,
    }
    ifd = {code: tag for code, tag in tags.items() if not is_overview or code in _OVERVIEW_TAGS}
    return ifd | {_TAG_CODES[name]: tag for name, tag in layout_tags.items()}


def _pack_header(ifds: list[dict[int, Tag]], is_bigtiff: bool) -> bytes:
    """Serialize the TIFF header, all IFDs, and then the tag values that do not fit in an entry."""
    if is_bigtiff:
        magic, count_format, offset_format = b"II+\0\x08\0\0\0", "Q", "Q"
    else:
        magic, count_format, offset_format = b"II*\0", "H", "I"
    count_struct = struct.Struct(f"<{count_format}")
    offset_struct = struct.Struct(f"<{offset_format}")
    entry_struct = struct.Struct(f"<HH{offset_format}{offset_struct.size}s")

    size_line = b"GDAL_STRUCTURAL_METADATA_SIZE=%06d bytes\n" % len(_STRUCTURAL_METADATA)
    preamble = _pad_to_even_length(size_line + _STRUCTURAL_METADATA)
    first_ifd_offset = len(magic) + offset_struct.size + len(preamble)
    header = bytearray(magic + offset_struct.pack(first_ifd_offset) + preamble)
    values_offset = first_ifd_offset + sum(
        count_struct.size + entry_struct.size * len(ifd) + offset_struct.size for ifd in ifds
    )
    values = bytearray()
    for ifd in ifds:
        header += count_struct.pack(len(ifd))
        for code, (tiff_type, value_count, data) in sorted(ifd.items()):
            value_or_offset = data
            if len(data) > offset_struct.size:
                value_or_offset = offset_struct.pack(values_offset + len(values))
                values += _pad_to_even_length(data)
            header += entry_struct.pack(code, tiff_type, value_count, value_or_offset)
        next_ifd_offset = 0 if ifd is ifds[-1] else len(header) + offset_struct.size
        header += offset_struct.pack(next_ifd_offset)
    return bytes(header + values)


def _pad_to_even_length(data: bytes) -> bytes:
    return data + bytes(len(data) % 2)
