"""Recognizing GeoTIFFs whose headers differ only in their position, without GDAL.

GDAL builds the CRS anew for each file, which is most of the cost of a small file's header. The
*layout* of a TIFF is the raw value of every tag in all of its directories, except the addresses of
its blocks, its date and the coordinates of its tie point. No other tag is interpreted here: GDAL
reads one file of each layout, and its header applies to the others.
"""

import math
import struct
from collections.abc import Hashable
from typing import NamedTuple

from affine import Affine

from mrhmm_geo.geo.georeference import Georeference

PREFIX_BYTES = 1 << 14
"""The start of a file that must hold its tags. More admits larger files, but costs transfer."""

_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_FORMATS_BY_VERSION = {42: ("H", "I"), 43: ("Q", "Q")}
"""The `struct` formats of a directory's tag count and of an offset, in TIFF and in BigTIFF."""

_BYTES_BY_TYPE = {
    **dict.fromkeys((1, 2, 6, 7), 1),
    **dict.fromkeys((3, 8), 2),
    **dict.fromkeys((4, 9, 11), 4),
    **dict.fromkeys((5, 10, 12, 16, 17), 8),
}

_IGNORED_TAGS = {273, 279, 306, 324, 325}
"""StripOffsets, StripByteCounts, DateTime, TileOffsets and TileByteCounts."""

_COMPRESSION_TAG = 259
_SUBDIRECTORY_TAG = 330
_TIE_POINT_TAG = 33922

_SELF_DESCRIBING_CODECS = 50001, 50002, 52546
"""WebP and JPEG XL, for which the blocks, and not the tags, show whether they are lossless."""

_MAX_DIRECTORY_COUNT = 64
"""Overviews and masks of one file. A longer chain of directories may be a cycle."""


class TiffLayout(NamedTuple):
    key: Hashable
    """Equal for files whose metadata differs only in `origin`."""
    origin: tuple[float, float]
    """The x and y coordinates of the tie point, which is at the first pixel."""

    def compute_transform(self, similar: Georeference) -> Affine:
        """Return the geotransform, given the georeference of a file with the same `key`."""
        a, b, _, d, e, _ = similar.transform[:6]
        shift = 0.5 * similar.pixel_is_point
        return Affine(a, b, self.origin[0] - shift * a, d, e, self.origin[1] - shift * e)


def parse_tiff_layout(prefix: bytes) -> TiffLayout | None:
    """Return the layout of the file that starts with `prefix`.

    Return None unless it is a TIFF with one tie point, and all of its tags lie within `prefix`.
    """
    try:
        order = _BYTE_ORDERS[prefix[:2]]
        directories = _parse_directories(prefix, order)
        tags = directories[0]
        column, row, level, x, y, z = struct.unpack(f"{order}6d", tags.pop(_TIE_POINT_TAG)[1])
        (codec,) = struct.unpack(f"{order}H", tags[_COMPRESSION_TAG][1])
    except (LookupError, OverflowError, ValueError, struct.error):
        return None
    if column or row or not math.isfinite(x + y):
        return None
    if codec in _SELF_DESCRIBING_CODECS or _SUBDIRECTORY_TAG in tags:
        return None
    key = order, level, z, *(tuple(directory.items()) for directory in directories)
    return TiffLayout(key, (x, y))


def _parse_directories(prefix: bytes, order: str) -> list[dict[int, tuple[int, bytes]]]:
    """Return the type and the raw value of each tag that is not ignored, for each directory."""
    count_format, offset_format = _FORMATS_BY_VERSION[struct.unpack_from(f"{order}H", prefix, 2)[0]]
    tag_count = struct.Struct(order + count_format)
    offset = struct.Struct(order + offset_format)
    entry = struct.Struct(f"{order}HH{offset_format}{offset.size}s")
    (position,) = offset.unpack_from(prefix, offset.size)
    directories: list[dict[int, tuple[int, bytes]]] = []
    while position:
        if len(directories) == _MAX_DIRECTORY_COUNT:
            raise ValueError(f"The TIFF has more than {_MAX_DIRECTORY_COUNT} directories.")
        start = position + tag_count.size
        stop = start + tag_count.unpack_from(prefix, position)[0] * entry.size
        (position,) = offset.unpack_from(prefix, stop)
        tags = {}
        for code, value_type, value_count, field in entry.iter_unpack(prefix[start:stop]):
            if code in _IGNORED_TAGS:
                continue
            size = value_count * _BYTES_BY_TYPE[value_type]
            if size <= offset.size:
                value = field[:size]
            else:
                (address,) = offset.unpack(field)
                value = prefix[address : address + size]
            if len(value) < size or code in tags:
                raise ValueError(f"The TIFF tag {code} is repeated, or lies outside `prefix`.")
            tags[code] = value_type, value
        directories.append(tags)
    return directories
