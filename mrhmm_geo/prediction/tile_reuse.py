"""Recognizing the staged tiles of an earlier run, although the mosaic's extent has changed.

A tile's fingerprint has only positions on the global grid (see `geo.global_grid`), and a later run
keeps the tiling of the staged tiles. A staged tile holds blocks of the map that it was made for, so
for a map with another extent it is *retiled*: decoded, and compressed into the new map's blocks.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from mrhmm_geo.geo import global_grid
from mrhmm_geo.imagery.source import Source
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.maps import cog, staging
from mrhmm_geo.maps.staging import StagedFile, WorkDirectory
from mrhmm_geo.prediction.tile_task import MAP_WINDOW_KEY, MapSettings
from mrhmm_geo.window import Window, compute_union, find_intersecting

StagedTile = tuple[StagedFile, dict[str, Any]]
"""The file and the statistics of a finished tile."""


class TileInputs:
    """Describes the imagery and the area of interest under tiles, in global rows and columns."""

    def __init__(self, source: Source, settings: MapSettings) -> None:
        self._source = source
        self._settings = settings

    def describe_tile(self, tile: Window) -> tuple[Window, list[Any]]:
        """Return the part of `tile` that files cover, and values for a digest of its inputs.

        A tile at the map's edge grows with the map, but that part of it stays the same.
        """
        settings = self._settings
        source = self._source.crop(settings.get_input_window(tile))
        overlaps = [
            part for _, window in source.footprints if (part := window.intersect(tile)).size
        ]
        covered = compute_union(overlaps or [tile])
        input_window = settings.get_input_window(covered)
        if covered != tile:
            source = source.crop(input_window)
        # `extent` may clip a file, which its signature does not show.
        footprints = sorted(window.intersect(input_window) for _, window in source.footprints)
        windows = [covered, *(window for window in footprints if window.size)]
        return covered, [
            [tuple(settings.grid.to_global(window)) for window in windows],
            source.compute_fingerprint(),
            self._list_area_digests(covered),
        ]

    def _list_area_digests(self, window: Window) -> list[str] | None:
        """Return a digest of each geometry of the area of interest that may touch `window`."""
        area = self._settings.area
        if area is None or area.shapes is None:
            return None
        return [self._area_digests[index] for index in find_intersecting(area.shapes.boxes, window)]

    @cached_property
    def _area_digests(self) -> list[str]:
        area = self._settings.area
        assert area is not None
        assert area.shapes is not None
        offset = self._settings.grid.global_offset
        return global_grid.compute_geometry_digests(area.shapes.parts, offset)


def needs_retiling(staged: StagedTile, settings: MapSettings) -> bool:
    """Return whether `staged` holds blocks of a map with another extent than that of `settings`."""
    _, statistics = staged
    return bool(statistics["pixels"]) and statistics[MAP_WINDOW_KEY] != settings.global_edges


def retile_staged_tile(
    task_input: tuple[Window, str, StagedTile], shared: tuple[MapSettings, WorkDirectory]
) -> StagedTile:
    """Stage the pixels of a tile again, under a new stem, as blocks of the map of the settings."""
    tile, stem, (file, statistics) = task_input
    settings, work_directory = shared
    (table,) = work_directory.iter_tables([file])
    previous_tile = settings.grid.to_global(tile).relative_to(Window(*statistics[MAP_WINDOW_KEY]))
    layers = []
    for layer, code_table in enumerate(settings.code_tables):
        selected = table.select((table.rows["layer"] == layer) & (table.rows["level"] == 0))
        fragments = [
            cog.Fragment(0, Window(*edges), cog.remove_frame(framed))
            for edges, framed in zip(
                selected.rows["window"].tolist(),
                work_directory.read_fragments(selected),
                strict=True,
            )
        ]
        codes = cog.decode_fragments(fragments, previous_tile, code_table, settings.compress)
        layers.append(_invert_code_table(code_table)[codes])
    statistics = statistics | {MAP_WINDOW_KEY: settings.global_edges}
    name = staging.create_file_name(stem, staging.TILE_SUFFIX)
    packed = staging.pack_file(name, settings.compress_layers(layers, tile), statistics)
    return work_directory.save(packed), statistics


def _invert_code_table(code_table: np.ndarray) -> np.ndarray:
    """Return the uint8 index into `code_table` of every stored value; `NO_CLASS` for nodata."""
    indices = np.full(int(code_table.max()) + 1, NO_CLASS, np.uint8)
    indices[code_table] = np.arange(len(code_table))
    indices[code_table[NO_CLASS]] = NO_CLASS
    return indices
