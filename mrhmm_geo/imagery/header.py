"""Raster headers: a file's metadata as plain values.

A `Header` is immutable and picklable, so a task can use it to reopen the file on any worker. It
records the signature of each file that the raster depends on, and every read verifies them.
"""

from __future__ import annotations

import itertools
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from affine import Affine
from rasterio.enums import ColorInterp, MaskFlags

from mrhmm_geo.errors import InputError, InvalidFilesError
from mrhmm_geo.geo.alignment import find_aligned_window
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.block_cache import CachedRaster, Sharing
from mrhmm_geo.imagery.decode_cache import DecodedRaster, decoded_rasters, needs_decode_cache
from mrhmm_geo.imagery.dependencies import (
    apply_prj_sidecar,
    list_dependencies,
)
from mrhmm_geo.imagery.vrt_document import VrtDocument
from mrhmm_geo.imagery.window_index import UNBOUNDED_WINDOW, WindowIndex
from mrhmm_geo.storage.gdal import cache_datasets, read_raster, verify_read
from mrhmm_geo.storage.paths import redact_urls
from mrhmm_geo.storage.provenance import InputFile
from mrhmm_geo.window import Window

T = TypeVar("T")

BandTexts = tuple[str | None, ...]
"""A name or colour for each band of a file, or None where it has none."""

RGB = "red", "green", "blue"

MAX_PIXELS = 10**12
"""The largest raster or mosaic. A larger one usually results from wrong georeferencing."""

UNREADABLE_FILE_HINT = " Replace the file or leave it out."

_TIFF_SUFFIXES = ".tif", ".tiff", ".TIF", ".TIFF"
_COLOUR_BY_NAME = {name: colour for colour in RGB for name in (colour, colour[0])}
_LOSSY_CODEC = re.compile("JPEG|JP2|WEBP|JXL|ECW|MrSID")


class Declaration(NamedTuple):
    """What a catalogue states about a raster."""

    group_key: str
    """A text that is equal for rasters with the same CRS and the same kind of bands."""
    shape: tuple[int, int]
    transform: Affine


@dataclass(frozen=True)
class Header:
    """The metadata of one raster. `dtypes` to `scaling` have one entry for each band."""

    path: str
    georeference: Georeference
    dtypes: tuple[str, ...]
    names: BandTexts
    colours: BandTexts
    """Which bands are "red", "green" and "blue", if the file identifies all three."""
    nodata: tuple[float | None, ...]
    scaling: tuple[tuple[float, float], ...]
    """The scale and offset tags."""
    alpha: int | None
    """The number of the band that is tagged as alpha, counted from 1."""
    has_mask: bool
    """Whether GDAL has a mask band: an internal one, a .msk file or a PNG colour key."""
    palette: bytes | None
    """Four bytes for each colour index: red, green, blue and opacity."""
    block_shape: tuple[int, int]
    """The rows and columns that GDAL decodes at once."""
    files: tuple[InputFile, ...]
    """The raster's file, followed by its sidecars and, for an index, the files of its sources."""
    is_map: bool
    """Whether this package wrote the raster."""
    is_lossy: bool
    """Whether the raster holds 8-bit values with lossy compression."""
    is_index: bool
    """Whether the raster is a VRT or tile index, which has no pixels between its sources."""
    uses_decode_cache: bool
    """Whether the raster is large and cannot be decoded by window, so it is decoded once."""
    vrt: VrtDocument | None = None
    """For a VRT whose sources can be omitted, the text from which its pixels are read."""
    assumed_format: str | None = None
    """If the file was not opened, the `describe_format` of a similar one. Reads verify it."""

    def describe_format(self) -> str:
        """Return all that determines how the pixels are interpreted, except their position."""
        bands = self.dtypes, self.names, self.colours, self.nodata, self.scaling
        return repr((bands, self.alpha, self.has_mask, self.palette, self.is_lossy))

    def _verify_assumptions(self) -> None:
        if self.assumed_format:
            grid = self.georeference
            _verify_header(self.files[0], grid.shape, grid.transform, grid.crs, self.assumed_format)

    @property
    def name(self) -> str:
        """The path without credentials, for messages."""
        return redact_urls(self.path)

    def open(self, function: Callable[[Any], T]) -> T:
        """Return `function(dataset)` for the reopened file. Raise an OSError if it has changed."""
        self._verify_assumptions()
        return read_raster(self.path, function, sidecars=len(self.files) > 1, files=self.files)

    def read(self, function: Callable[[Any], T]) -> T:
        """Like `open`, but `function` only reads windows, so it may get a `DecodedRaster`."""
        if not self.uses_decode_cache:
            return self._open_pixels(function)
        decode = partial(DecodedRaster, name=self.name, has_mask=self.has_mask)
        result = function(decoded_rasters.get(self.files, lambda: self.open(decode)))
        verify_read(self.files)
        return result

    def read_cached(self, function: Callable[[Any], T], sharing: Sharing | None) -> T:
        """Like `read`, through the block cache. Without `sharing`, the entire file is cached."""
        if self.uses_decode_cache or self.is_index:  # the blocks of an index are not its sources'
            return self.read(function)
        with cache_datasets():
            return function(CachedRaster(self, self._open_pixels, sharing))

    def crop(self, window: Window) -> Header:
        """Return a copy without those sources of an index that lie outside `window`."""
        files = tuple(self.files[index] for index in self._file_index.find_intersecting(window))
        return replace(self, files=files, vrt=self.vrt and self.vrt.crop(window))

    def find_source_windows(self, window: Window) -> set[Window]:
        """Return the windows of those sources of an index that intersect `window`."""
        files = (self.files[index] for index in self._file_index.find_intersecting(window))
        return {file.window for file in files if file.window}

    @cached_property
    def _file_index(self) -> WindowIndex:
        return WindowIndex([file.window or UNBOUNDED_WINDOW for file in self.files])

    def _open_pixels(self, function: Callable[[Any], T]) -> T:
        """Like `open`, but skip the georeferencing if possible: it is most of an open's cost."""
        self._verify_assumptions()
        if self.vrt and not self.vrt.uses_source_masks:
            has_other_files = not all(file.path.endswith(_TIFF_SUFFIXES) for file in self.files[1:])
        else:
            has_other_files = self.is_index or len(self.files) > 1
        return read_raster(
            self.path,
            function,
            sidecars=has_other_files,
            files=self.files,
            georeferencing=has_other_files,
            vrt=(self.vrt.text, self.vrt.directory) if self.vrt else None,
        )


@lru_cache(maxsize=4096)
def _verify_header(
    file: InputFile, shape: tuple[int, int], transform: Affine, crs: str | None, band_format: str
) -> None:
    """Raise InputError unless `file` has the grid and the format that were assumed for it."""
    parse = partial(parse_header, file.path, [file], False)
    actual = read_raster(file.path, parse, sidecars=False)
    expected_grid = Georeference(shape, transform, crs)
    if find_aligned_window(actual.georeference, expected_grid) != expected_grid.window:
        problem = "has another shape, transform or CRS than its STAC item states"
    elif actual.describe_format() != band_format:
        problem = "differs from the other files of its STAC asset in its bands, nodata or scale"
    else:
        return
    raise InputError(f"{actual.name} {problem}. Pass the files instead of the items.")


def read_dataset_georeference(dataset: Any) -> Georeference:
    """Return the grid of a rasterio dataset. A geotransform overrides ground control points."""
    gcps, gcp_crs = dataset.gcps if dataset.transform.is_identity else ((), None)
    crs = gcp_crs if gcps else dataset.crs
    return Georeference(
        shape=dataset.shape,
        transform=dataset.transform,
        crs=sys.intern(crs.to_wkt()) if crs else None,  # a mosaic's files share one string
        gcps=tuple((gcp.row, gcp.col, gcp.x, gcp.y, gcp.z or 0.0) for gcp in gcps),
        rpcs=dataset.rpcs.to_dict() if dataset.rpcs else None,
        pixel_is_point=dataset.get_tag_item("AREA_OR_POINT") == "Point",
    )


def list_size_errors(name: str, shape: tuple[int, int]) -> list[str]:
    """Return an error message if the raster `name` is too large, and otherwise an empty list."""
    if math.prod(shape) <= MAX_PIXELS and max(shape) < 2**31:
        return []
    return [
        f"{name} is {shape[1]:,} x {shape[0]:,} px; the limit is {MAX_PIXELS:,} px, and "
        f"{2**31 - 1:,} px on a side. Check its georeferencing, or process it in parts."
    ]


def parse_header(
    path: str, known_files: list[InputFile], needs_sidecars: bool, dataset: Any
) -> Header:
    """Return the header of an open `dataset`. `known_files` have their signatures recorded."""
    _validate_dataset(redact_urls(path), dataset)
    interpretations = dataset.colorinterp
    mask_flags = set(dataset.mask_flag_enums[0])
    has_alpha = dataset.count > 1 and ColorInterp.alpha in interpretations
    # A PNG's transparent colour applies to all bands together, which only its mask expresses.
    has_colour_key = mask_flags == {MaskFlags.per_dataset, MaskFlags.nodata}
    names, colours = _infer_band_names_and_colours(interpretations, dataset.descriptions)
    georeference = read_dataset_georeference(dataset)
    files = tuple(list_dependencies(path, dataset, known_files))
    if needs_sidecars:
        georeference, prj_files = apply_prj_sidecar(path, georeference)
        files += tuple(prj_files)
    return Header(
        path=path,
        georeference=georeference,
        dtypes=tuple(dataset.dtypes),
        names=names,
        colours=colours,
        nodata=(None,) * dataset.count if has_colour_key else tuple(dataset.nodatavals),
        scaling=tuple(zip(dataset.scales, dataset.offsets, strict=True)),
        alpha=interpretations.index(ColorInterp.alpha) + 1 if has_alpha else None,
        # GDAL sets no flag for a mask of a single band.
        has_mask=has_colour_key or mask_flags <= {MaskFlags.per_dataset},
        palette=_read_palette(dataset) if interpretations == (ColorInterp.palette,) else None,
        block_shape=dataset.block_shapes[0],
        files=files,
        is_lossy=_is_lossy(dataset, files),
        # Only the sources of an index have a window.
        is_index=any(file.window for file in files),
        uses_decode_cache=needs_decode_cache(dataset),
        vrt=VrtDocument.read_file(path) if _can_crop_vrt(dataset, files) else None,
        is_map=(dataset.get_tag_item("TIFFTAG_IMAGEDESCRIPTION") or "").startswith('{"mrhmm_geo"'),
    )


def _can_crop_vrt(dataset: Any, files: tuple[InputFile, ...]) -> bool:
    """A VRT's text omits its sidecars, and fill detection reads a striped raster's entire rows."""
    is_striped = dataset.block_shapes[0][1] >= dataset.width
    return dataset.driver == "VRT" and not is_striped and all(file.window for file in files[1:])


def _validate_dataset(name: str, dataset: Any) -> None:
    """Raise an InputError unless the dataset has real-valued bands and a usable grid."""
    if not dataset.count or any("complex" in dtype for dtype in dataset.dtypes):
        content = "complex numbers" if dataset.count else "no bands"
        raise InputError(
            f"{name} holds {content}; expected bands of real numbers. "
            "Open it with xarray and pass the array that holds the imagery."
        )
    if errors := list_size_errors(name, dataset.shape):
        raise InvalidFilesError(errors)
    if dataset.transform.is_degenerate:
        raise InputError(f"{name} has pixels of size 0. Correct its georeferencing.")


def _is_lossy(dataset: Any, files: tuple[InputFile, ...]) -> bool:
    """Return whether an 8-bit dataset, or the first source of an index, has a lossy codec."""
    structure = dataset.tags(ns="IMAGE_STRUCTURE")
    if dataset.dtypes[0] != "uint8" or structure.get("COMPRESSION_REVERSIBILITY") == "LOSSLESS":
        return False
    if source_path := next((file.path for file in files[1:] if file.window), None):
        with suppress(OSError):  # the source is a headerless raw band, or a later read fails
            return read_raster(source_path, partial(_is_lossy, files=()))
    return bool(_LOSSY_CODEC.search(f"{dataset.driver} {structure.get('COMPRESSION')}"))


def _read_palette(dataset: Any) -> bytes | None:
    try:
        return bytes(channel for colour in dataset.colormap(1).values() for channel in colour)
    except ValueError:  # the band is tagged as a palette, but has no colour table
        return None


def _infer_band_names_and_colours(
    interpretations: Sequence[ColorInterp], descriptions: Sequence[str | None]
) -> tuple[BandTexts, BandTexts]:
    """Return each band's name and colour. Colours count only if each of the three occurs once.

    1. Descriptions that name the colours take precedence over colour tags.
    2. GDAL tags 8-bit files as red, green, blue by default. Tags in that order therefore count only
       if the bands have no descriptive names.
    3. Tags in any other order always count, and positional names such as "Band_1" are dropped.
    """
    names = tuple(description or None for description in descriptions)
    no_texts = (None,) * len(names)
    described = tuple(_COLOUR_BY_NAME.get((name or "").strip().casefold()) for name in names)
    if _has_each_colour_once(described):
        return names, described
    tagged = tuple(tag.name if tag.name in RGB else None for tag in interpretations)
    if not _has_each_colour_once(tagged):
        return names, no_texts
    is_positional = [
        not name or bool(re.fullmatch(rf"(?i)(band|layer)[ _]?0*{number}", name))
        for number, name in enumerate(names, 1)
    ]
    if tagged[:3] == RGB:
        return names, (tagged if all(is_positional[:3]) else no_texts)
    # Names such as "Band_1" would match the bands of an RGB file by position.
    return (no_texts if all(is_positional) else names), tagged


def compute_rgb_numbers(colours: BandTexts) -> tuple[int, ...] | None:
    """Return each band's number in the order red, green, blue, others; None without colours."""
    if not _has_each_colour_once(colours):
        return None
    other_numbers = itertools.count(len(RGB) + 1)
    return tuple(RGB.index(colour) + 1 if colour else next(other_numbers) for colour in colours)


def _has_each_colour_once(colours: BandTexts) -> bool:
    return Counter(filter(None, colours)) == Counter(RGB)
