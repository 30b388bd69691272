"""A class raster that is read on the mosaic's grid, with the class indices of a new map."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from mrhmm_geo.imagery.mosaic import Mosaic
from mrhmm_geo.labels.raster import ClassRaster
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.storage.paths import compute_digest, redact_urls
from mrhmm_geo.window import Window


@dataclass(frozen=True, eq=False)
class AlignedRaster:
    """One raster file of overrides, or a previous map."""

    raster: ClassRaster[Mosaic]
    lookup_table: np.ndarray
    """uint8 (256,): the new map's index, or `NO_CLASS`, for each class index of `raster`."""

    @classmethod
    def from_matches(cls, raster: ClassRaster[Mosaic], matches: Mapping[int, int]) -> AlignedRaster:
        """Read class `i` of `raster` as `matches[i]`, and any other class as `NO_CLASS`."""
        lookup_table = np.full(256, NO_CLASS, np.uint8)
        lookup_table[list(matches)] = list(matches.values())
        return cls(raster, lookup_table)

    @property
    def name(self) -> str:
        """The path without credentials."""
        return self.raster.source.rasters[0].header.name

    @property
    def paths(self) -> list[str]:
        """The file and its sidecars."""
        return self.raster.source.paths

    def crop(self, window: Window) -> AlignedRaster | None:
        """Return a reader of `window` only, or None if the file does not intersect it."""
        source = self.raster.source.crop(window)
        if not source.rasters:
            return None
        return replace(self, raster=ClassRaster(source, self.raster.keys))

    def read(self, window: Window) -> np.ndarray:
        """Return uint8 class indices (y, x), with `NO_CLASS` for nodata."""
        return self.lookup_table[self.raster.read(window)]

    def verify(self) -> None:
        """Raise OSError if the file has changed since it was opened."""
        self.raster.source.verify()

    def compute_fingerprint(self, window: Window) -> str:
        """Return a digest of the file, its classes and its position relative to `window`."""
        (file,) = self.raster.source.rasters
        return compute_digest(
            [(redact_urls(part.path), part.signature) for part in file.header.files],
            # The window of a resampled file may be clipped to the mosaic's extent.
            None if file.resampling else tuple(map(int, file.window.relative_to(window))),
            self.lookup_table[: len(self.raster.keys)].tolist(),
        )
