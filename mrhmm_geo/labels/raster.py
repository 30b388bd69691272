"""Reading rasters of classes as legend indices, for both labels and maps.

`ClassRaster` is the one reader. It decodes the *key* of each pixel, which is its code or its colour
as 0xRRGGBB, to an index in a legend. `RasterLabels` adapts it to the `Labels` interface.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from mrhmm_geo._numba.jit import kernel
from mrhmm_geo.errors import InputError, InvalidFilesError
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.header import UNREADABLE_FILE_HINT, Header
from mrhmm_geo.imagery.header_reader import read_headers
from mrhmm_geo.imagery.mosaic import Mosaic
from mrhmm_geo.imagery.raster_source import RasterSource
from mrhmm_geo.imagery.source import Profile
from mrhmm_geo.labels.classes import MergedClasses, merge_classes
from mrhmm_geo.labels.raster_files import (
    RasterFile,
    compute_pixel_keys,
    locate_class_raster,
    scan_raster_files,
)
from mrhmm_geo.labels.source import LayerParts
from mrhmm_geo.legend import NO_CLASS, Legend
from mrhmm_geo.maps.metadata import read_legend
from mrhmm_geo.options import PathLike
from mrhmm_geo.storage.filesystem import get_canonical_path
from mrhmm_geo.storage.gdal import read_raster
from mrhmm_geo.storage.paths import compute_digest, redact_urls, resolve_path
from mrhmm_geo.window import Window

if TYPE_CHECKING:
    from rasterio.io import DatasetReader

    from mrhmm_geo.imagery.array_source import ArraySource

SourceT = TypeVar("SourceT", bound="Mosaic | ArraySource", covariant=True)

_ABSENT_KEY = np.iinfo(np.int64).min
"""The key of a class that only other files have. No pixel equals it."""


@dataclass(frozen=True, eq=False)
class ClassRaster(Generic[SourceT]):
    """One raster file or array, read as uint8 legend indices (y, x).

    Nodata and pixels beyond the grid are `NO_CLASS`.
    """

    source: SourceT
    keys: np.ndarray
    """The key of each class, in legend order."""

    def read(self, window: Window, *, is_strict: bool = False) -> np.ndarray:
        """Read `window`. A pixel with an unknown key is `NO_CLASS`, or an error if `is_strict`."""
        pixels, valid = self.source.read(window)
        pixel_keys = compute_pixel_keys(pixels)
        indices = self._decode(pixel_keys, valid)
        if is_strict and (unknown_keys := pixel_keys[valid & (indices == NO_CLASS)]).size:
            raise InputError(
                f"{self.source.footprints[0].name} holds the value {np.unique(unknown_keys)[0]:g}, "
                "which its legend lacks. Drop the legend of an edited map: gdal_translate -mo "
                "TIFFTAG_IMAGEDESCRIPTION= MAP.tif COPY.tif, or .drop_attrs() for an array. "
                "write_map adds classes with `legend`."
            )
        return indices

    def read_decimated(self, window: Window, step: int) -> np.ndarray:
        """Read every `step`-th row and column of `window`.

        A file is read from its overviews, and `window` must be on the file's grid.
        """
        source: Mosaic | ArraySource = self.source
        if not isinstance(source, Mosaic):
            pixels = np.asarray(source.pixels[:, *window.slices][:, ::step, ::step])
            return self._decode(pixels[0], source.compute_validity(pixels))
        file = source.rasters[0]
        bands = list(file.bands)
        ranges = (window.top, window.bottom), (window.left, window.right)
        shape = len(bands), *(-(-length // step) for length in window.shape)

        def read_overview(dataset: DatasetReader) -> np.ndarray:
            pixels = dataset.read(bands, window=ranges, out_shape=shape)
            valid = dataset.read_masks(bands, window=ranges, out_shape=shape).any(axis=0)
            return self._decode(compute_pixel_keys(pixels), valid)

        return read_raster(file.header.path, read_overview)

    def _decode(self, pixel_keys: np.ndarray, valid: np.ndarray) -> np.ndarray:
        indices = np.empty(pixel_keys.shape, np.uint8)
        _look_up_keys(
            pixel_keys.ravel(), valid.ravel(), self.keys.astype(np.int64), indices.ravel()
        )
        return indices


@dataclass(frozen=True, eq=False)
class RasterLabels:
    """`Labels` from one raster file."""

    legend: Legend
    raster: ClassRaster[Mosaic]
    ignored_keys: tuple[float, ...]
    """The keys that mean no label, in addition to nodata."""
    is_named: bool
    has_user_codes: bool
    is_vector: bool = False
    origins: tuple[LayerParts, ...] = ()

    @classmethod
    def from_file(cls, file: RasterFile, merged: MergedClasses, grid: Georeference) -> RasterLabels:
        """Read `file` on `grid` with the legend of `merged`."""
        return cls(
            merged.legend,
            _build_class_raster(file, merged, grid),
            tuple(file.ignored_keys),
            merged.is_named,
            merged.has_user_codes,
        )

    @property
    def footprints(self) -> list[Window]:
        mosaic = self.raster.source
        return [file.window.intersect(mosaic.georeference.window) for file in mosaic.rasters]

    @property
    def paths(self) -> list[str]:
        return self.raster.source.paths

    @property
    def raster_paths(self) -> list[str]:
        return self.paths

    @property
    def part_classes(self) -> np.ndarray:
        return np.empty(0, np.uint8)

    def crop(self, window: Window) -> RasterLabels:
        return replace(self, raster=ClassRaster(self.raster.source.crop(window), self.raster.keys))

    def read(self, window: Window) -> np.ndarray:
        return self.raster.read(window)

    def read_part_indices(self, window: Window) -> np.ndarray:
        return np.full(window.shape, -1, np.int32)

    def compute_fingerprint(self, ignored_path: str | None = None) -> str:
        header = self.raster.source.rasters[0].header
        is_ignored = ignored_path and get_canonical_path(header.path) == ignored_path
        files = () if is_ignored else header.files
        return compute_digest(
            [(redact_urls(file.path), file.signature) for file in files], self.ignored_keys
        )


def read_map_header(path: PathLike) -> Header:
    """Return the header of a map or a confidence raster. Raise InputError if it is unreadable."""
    headers, errors = read_headers([resolve_path(path)])
    if errors:
        raise InvalidFilesError([error.removesuffix(UNREADABLE_FILE_HINT) for error in errors])
    return headers[0]


def open_class_raster(path: PathLike) -> tuple[ClassRaster[Mosaic], Legend]:
    """Open a map on its own grid. Return its reader and its legend.

    A map that this package wrote stores its legend. Any other raster is scanned for its classes.
    """
    header = read_map_header(path)
    grid = header.georeference
    can_store_legend = len(header.dtypes) == 1 and not header.path.startswith("/vsi")
    if can_store_legend and (legend := read_legend(header.path)) is not None:
        mosaic = build_file_mosaic(locate_class_raster(header, grid), grid)
        return ClassRaster(mosaic, np.array(legend.codes)), legend
    (file,) = scan_raster_files([header.path], grid, None, is_labels=False)
    merged = merge_classes([file.file_classes])
    return _build_class_raster(file, merged, grid), merged.legend


def _build_class_raster(
    file: RasterFile, merged: MergedClasses, grid: Georeference
) -> ClassRaster[Mosaic]:
    keys = np.full(len(merged.legend), _ABSENT_KEY)
    keys[merged.get_indices(file.file_classes)] = file.keys
    return ClassRaster(build_file_mosaic(file.source, grid), keys)


def build_file_mosaic(source: RasterSource, grid: Georeference) -> Mosaic:
    """Return a mosaic on `grid` of the single file `source`."""
    band_count = len(source.bands)
    profile = Profile(source.header.dtypes[0], (None,) * band_count, band_count)
    return Mosaic(grid, profile, (source,))


@kernel
def _look_up_keys(
    pixel_keys: np.ndarray, valid: np.ndarray, class_keys: np.ndarray, out: np.ndarray
) -> None:
    """Set `out` to the index of each pixel's key in `class_keys`, or to `NO_CLASS`. All are 1-D."""
    # Classes occur in long runs, so the linear search is repeated only when the key changes.
    index = NO_CLASS
    for pixel in range(pixel_keys.size):
        if pixel == 0 or pixel_keys[pixel] != pixel_keys[pixel - 1]:
            index = NO_CLASS
            for candidate in range(class_keys.size):
                if class_keys[candidate] == pixel_keys[pixel]:
                    index = candidate
        out[pixel] = index if valid[pixel] else NO_CLASS
