"""The ancillary inputs of `classify`: its overrides and its previous map.

Their readers are slow to import, so they are imported only if the option is set.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

import numpy as np

from mrhmm_geo.api.step import Summary
from mrhmm_geo.errors import InputError
from mrhmm_geo.geo import alignment
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.labels.classes import match_map_classes
from mrhmm_geo.legend import Legend
from mrhmm_geo.maps import metadata, zarr_map
from mrhmm_geo.objects import is_data_array
from mrhmm_geo.options import ClassifyOptions
from mrhmm_geo.prediction import registration
from mrhmm_geo.prediction.prior import Prior
from mrhmm_geo.storage.paths import compute_digest
from mrhmm_geo.window import BLOCK_SIDE, Window

if TYPE_CHECKING:
    from mrhmm_geo.labels.aligned_raster import AlignedRaster
    from mrhmm_geo.labels.overrides import Overrides

log = logging.getLogger(__name__)

_MAX_CHANGED_FRACTION = 0.5
"""A previous map that differs in more of its area is taken to have other codes or another
position. A lower limit catches more such maps, and refuses more real change."""

_MIN_CHECKED_PIXELS = 200_000
"""`_MAX_CHANGED_FRACTION` does not apply to a smaller area, which one real change can cover."""


class AncillaryInputs:
    """The overrides and the prior of a map with `legend` on `grid`. Either may be None."""

    def __init__(
        self, options: ClassifyOptions, legend: Legend, grid: Georeference, is_fine_grained: bool
    ) -> None:
        self.overrides: Overrides | None = None
        self.prior: Prior | None = None
        self.paths: list[str] = []
        """All files that were read."""
        self._rasters: list[AlignedRaster] = []
        if options["overrides"]:
            from mrhmm_geo.labels import overrides

            self.overrides = overrides.Overrides.open(options["overrides"], legend, grid)
            self.paths += self.overrides.paths
            self._rasters += self.overrides.rasters
        if options["previous_map"] is not None:
            previous_map = _open_previous_map(options["previous_map"], legend, grid)
            settings = options["change_probability"], options["shift_tolerance"], is_fine_grained
            self.prior = Prior(previous_map, *settings)
            self.paths += previous_map.paths
            self._rasters.append(previous_map)

    @property
    def raster_paths(self) -> list[str]:
        """The files that workers must be able to read."""
        return [path for raster in self._rasters for path in raster.paths]

    def verify(self) -> None:
        """Raise OSError if a raster has changed since it was opened."""
        for raster in self._rasters:
            raster.verify()

    def crop_overrides(self, window: Window) -> Overrides | None:
        """Return the overrides that the task of the tile `window` needs."""
        return self.overrides and self.overrides.crop(window)

    def compute_override_fingerprint(self, window: Window) -> str | None:
        """Return a digest of the overrides of `window`, or None if it has none."""
        parts = self.overrides and self.overrides.compute_fingerprint(window)
        return compute_digest(parts) if parts else None

    def update_summary(self, summary: Summary, tile_statistics: list[dict[str, Any]]) -> None:
        """Fill in the overridden pixels and the change from the previous map.

        Raise InputError if the previous map cannot be of the same land and classes.
        """
        if self.overrides:
            summary.overridden = [{"file": name, "pixels": 0} for name in self.overrides.names]
            for statistics in tile_statistics:
                for index, pixel_count in statistics.get("overridden", ()):
                    summary.overridden[index]["pixels"] += pixel_count
        if self.prior and summary.pixels:
            name = summary.previous_map = self.prior.previous_map.name
            counts = np.sum([tile["changes"] for tile in tile_statistics if tile["pixels"]], axis=0)
            compared_count, changed_count, *mismatch_counts = counts.tolist()
            summary.changed_share = _compute_changed_fraction(name, compared_count, changed_count)
            _check_registration(name, mismatch_counts, self.prior.shift_tolerance)


def _open_previous_map(source: Any, legend: Legend, grid: Georeference) -> AlignedRaster:
    from mrhmm_geo.analysis.class_map import ClassMap
    from mrhmm_geo.labels.aligned_raster import AlignedRaster
    from mrhmm_geo.labels.opening import resolve_labels

    (path,) = resolve_labels([source])  # an array becomes a file in memory
    if not is_data_array(source) and metadata.is_zarr_map(path):
        from mrhmm_geo.imagery.containers import open_container

        ClassMap.open(path)  # verifies the checksum
        (path,) = resolve_labels([open_container(path)[0][zarr_map.ARRAY_NAMES[0]]])
    old_map = ClassMap.open(path)
    old_grid = old_map.grid
    if not alignment.has_geotransform(old_grid) and old_grid.shape != grid.shape:
        raise InputError(
            f"`previous_map` {old_map.name} has no geotransform, and the shape {old_grid.shape}; "
            f"expected that of the imagery, {grid.shape}."
        )
    old_size, new_size = map(alignment.compute_metric_pixel_size, (old_grid, grid))
    if old_size and new_size and max(old_size) > BLOCK_SIDE * max(new_size):
        raise InputError(
            f"`previous_map` {old_map.name} has pixels of {max(old_size):g} m; expected at most "
            f"{BLOCK_SIDE} times the imagery's {max(new_size):g} m. The new map would keep their "
            "steps. Classify without it."
        )
    matches = match_map_classes(old_map.legend, legend)
    if not matches:
        raise InputError(
            f"`previous_map` {old_map.name} has the classes {', '.join(old_map.legend.names)}; "
            f"expected some of {', '.join(legend.names)}. Give both maps the same names with "
            "`legend`, or remove the names from the previous one, so that codes are matched."
        )
    if unknown := [name for index, name in enumerate(old_map.legend.names) if index not in matches]:
        message = "The new map has no class %s, so there %s is not used as a prior."
        log.warning(message, ", ".join(unknown), old_map.name)
    aligned = AlignedRaster.from_matches(old_map.align_to_grid(grid).raster, matches)  # type: ignore[arg-type]
    if aligned.crop(grid.window) is None:
        bounds = alignment.compute_grid_bounds(old_grid)
        raise alignment.build_no_overlap_error(old_map.name, bounds, old_grid.crs, grid)
    return aligned


def _check_registration(name: str, mismatch_counts: list[int], tolerance: int) -> None:
    if shift := registration.find_shift(mismatch_counts, tolerance):
        raise InputError(
            f"`previous_map` {name} is displaced from the imagery by more than `shift_tolerance`, "
            f"{tolerance} px: it fits better if read {shift[0]:+d} rows and {shift[1]:+d} columns "
            "away. Co-register it, or raise `shift_tolerance` to keep its positions."
        )


def _compute_changed_fraction(name: str, compared_count: int, changed_count: int) -> float:
    if not compared_count:
        raise InputError(
            f"`previous_map` {name} has no class where the imagery is valid. Check that it is a "
            "map of this area."
        )
    fraction = changed_count / compared_count
    if fraction > _MAX_CHANGED_FRACTION and compared_count >= _MIN_CHECKED_PIXELS:
        raise InputError(
            f"{fraction:.0%} of the area differs from `previous_map` {name}; expected at most "
            f"{_MAX_CHANGED_FRACTION:.0%}. Check its position and class codes, and that the model "
            "fits the imagery. If the change is real, classify without a previous map."
        )
    return round(fraction, 6)
