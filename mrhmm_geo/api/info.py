"""The `info` command for imagery: a mosaic's grid, bands and faults, and the cost of a run."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich.filesize import decimal

from mrhmm_geo.errors import InvalidFilesError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.feature_store.reader import MAX_CHUNK_SIDE, Layout
from mrhmm_geo.features.config import FeatureConfig
from mrhmm_geo.geo import alignment
from mrhmm_geo.imagery.bands import format_pixel_size
from mrhmm_geo.imagery.source import Source
from mrhmm_geo.options import Paths
from mrhmm_geo.prediction import tiling
from mrhmm_geo.prediction.inputs import open_source
from mrhmm_geo.window import Window, count_covered_pixels

_MAP_BYTES_PER_PIXEL = 2 * 4 / 3
"""The disk space for an incompressible 8-bit map: staged and assembled, each with overviews."""


@dataclass(frozen=True, repr=False)
class MosaicDescription:
    """The result of `describe_mosaic`."""

    metadata: dict[str, Any]
    """JSON values. It is empty if the faults leave no mosaic to describe."""
    faults: list[str]
    """The error messages that a run with the same options would give."""

    def to_dict(self) -> dict[str, Any]:
        return {**self.metadata, "faults": self.faults}

    def __repr__(self) -> str:
        rows = _format_rows(self.metadata) if self.metadata else {}
        rows["Faults"] = str(len(self.faults) or "none")
        lines = [f"{label:<12}{text}" for label, text in rows.items()]
        return "\n".join([*lines, *(f"- {fault}" for fault in self.faults)])


def describe_mosaic(images: Paths, **options: Any) -> MosaicDescription:
    """Describe files or a feature store. Files off the common grid are described as resampled."""
    try:
        return MosaicDescription(_collect_metadata(open_source(images, options)), [])
    except OSError as error:
        return MosaicDescription({}, [str(error)])
    except InvalidFilesError as error:
        with suppress(InvalidFilesError):
            resampled = open_source(images, options | {"resample": True})
            return MosaicDescription(_collect_metadata(resampled), error.faults)
        return MosaicDescription({}, error.faults)


def _collect_metadata(source: Source) -> dict[str, Any]:
    grid = source.georeference
    profile = source.profile
    covered = count_covered_pixels([file.window for file in source.footprints])
    tile_shape = tiling.choose_tile_shape(source, thread_count=Executor().thread_count)
    return {
        "files": source.file_count,
        "height": grid.shape[0],
        "width": grid.shape[1],
        "crs": alignment.format_crs(grid.crs) if grid.crs else None,
        "transform": list(grid.transform[:6]),
        "bounds": list(alignment.compute_grid_bounds(grid))
        if alignment.has_geotransform(grid)
        else None,
        "pixel_size_m": list(profile.pixel_size) if profile.pixel_size else None,
        "bands": profile.band_count,
        "band_names": list(profile.names),
        "dtype": profile.dtype,
        "missing": source.describe_nodata(),
        "covered_pixels": covered,
        "coverage": covered / grid.window.size,
        "tile_shape": list(tile_shape),
        "tiles": len(tiling.list_occupied_tiles(source.occupied_windows, tile_shape, grid.window)),
        "tiles_total": tiling.count_tiles(tile_shape, grid.window),
        "map_bytes": round(covered * _MAP_BYTES_PER_PIXEL),
        "store_bytes": round(covered * _estimate_store_bytes_per_pixel(source)),
    }


def _estimate_store_bytes_per_pixel(source: Source) -> float:
    """Return the uncompressed size of a feature store of `source`, for each pixel."""
    chunk = Window(0, 0, MAX_CHUNK_SIDE, MAX_CHUNK_SIDE)
    chunk_bytes = sum(
        math.prod(array.get_shape(chunk)) * np.dtype(array.dtype).itemsize
        for array in Layout(source.georeference, source.profile, FeatureConfig()).arrays
    )
    return chunk_bytes / chunk.size


def _format_rows(metadata: dict[str, Any]) -> dict[str, str]:
    """Return the label and the text of each printed row."""
    bands = f"{metadata['bands']} of {metadata['dtype']}"
    if any(metadata["band_names"]):
        bands += f" ({', '.join(name or 'unnamed' for name in metadata['band_names'])})"
    pixel_size = metadata["pixel_size_m"]
    tile_rows, tile_columns = metadata["tile_shape"]
    return {
        "Files": f"{metadata['files']:,}",
        "Grid": f"{metadata['width']:,} x {metadata['height']:,} px, {metadata['crs'] or 'no CRS'}",
        "Bounds": ", ".join(f"{edge:.10g}" for edge in metadata["bounds"] or ()) or "unknown",
        "Pixel": format_pixel_size(pixel_size) if pixel_size else "unknown size",
        "Bands": bands,
        "Missing": ", ".join(metadata["missing"]) or "nothing declared",
        "Coverage": f"{metadata['covered_pixels']:,} px, {metadata['coverage']:.2%} of the grid",
        "Tiles": f"about {metadata['tiles']:,} to run, of {metadata['tiles_total']:,}, "
        f"at {tile_columns} x {tile_rows} px",
        "Disk": f"before compression, {decimal(metadata['map_bytes'])} to write a map and "
        f"{decimal(metadata['store_bytes'])} for a feature store",
    }
