"""The map writer: it publishes staged tiles as Cloud Optimized GeoTIFFs, or as Zarr groups.

Workers stage the tiles (`staging`), index their blocks (`indexing`) and write the parts of each
file (`assembly`). This module runs those steps, and then replaces the previous files.
"""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.legend import Legend
from mrhmm_geo.maps import cog, metadata, staging, style_files, styles, zarr_writer
from mrhmm_geo.maps.assembly import FileLayout
from mrhmm_geo.maps.indexing import BlockGrid, build_index
from mrhmm_geo.maps.sidecars import PendingSidecar, replace_sidecars
from mrhmm_geo.maps.staging import StagedFile, WorkDirectory
from mrhmm_geo.storage import multipart
from mrhmm_geo.storage.filesystem import (
    exists,
    is_zarr_path,
    remove_files,
    resolve_output_path,
)
from mrhmm_geo.storage.multipart import PendingFile
from mrhmm_geo.storage.paths import redact_urls
from mrhmm_geo.window import Window

log = logging.getLogger(__name__)

CONFIDENCE_TABLE = np.arange(256, dtype=np.uint8)
"""The code table of the confidence layer, whose values are stored unchanged."""


class StagedMap(NamedTuple):
    """A map whose tiles are all staged in an open work directory."""

    work_directory: WorkDirectory
    tiles: Sequence[tuple[Window, StagedFile]]
    """Each tile's window of the map, and its file."""
    grid: Georeference
    legend: Legend
    record: Mapping[str, Any]
    """The metadata to embed, with keys from `metadata.RECORD_KEYS`. "kind" defaults to a map."""
    compress: str

    @contextmanager
    def publish(self, paths: Sequence[str], executor: Executor) -> Iterator[None]:
        """Write layer `i` and its sidecars to `paths[i]` atomically, in tasks of `executor`.

        All files are complete, but pending, when the `with` block starts. They are committed when
        it ends, the map last. If the block raises, the previous outputs stay unchanged.
        """
        work_directory = self.work_directory
        scratch_directory = work_directory.scratch_directory
        code_tables = (self.legend.code_table, CONFIDENCE_TABLE)[: len(paths)]
        block_grid = BlockGrid(self.grid.shape, code_tables, self.compress)
        with ExitStack() as stack:
            stack.callback(work_directory.delete_cells)
            index = None
            commits: list[Callable[[], None]] = []
            for layer, path in enumerate(paths):
                legend = None if layer else self.legend
                if is_zarr_path(path):
                    record = metadata.build_stored_record(self._get_record(legend), legend)
                    group = zarr_writer.prepare_group(
                        path, self, layer, code_tables[layer], record, executor
                    )
                    commits.append(stack.enter_context(group))
                    continue
                index = index or build_index(self.tiles, block_grid, work_directory, executor)
                layout = FileLayout(index, block_grid, layer, self._build_tags(legend))
                raster = stack.enter_context(
                    multipart.open_pending_file(path, layout.size, scratch_directory)
                )
                checksum = layout.write(raster, work_directory, executor)
                content = metadata.build_sidecar(self.grid, legend, checksum)
                sidecar = stack.enter_context(
                    multipart.prepare_file(
                        path + metadata.SIDECAR_SUFFIX, content, scratch_directory
                    )
                )
                commit = partial(
                    _commit_with_sidecars,
                    raster,
                    PendingSidecar(sidecar, metadata.EMPTY_SIDECAR),
                    stack.enter_context(self._prepare_style(paths, layer)),
                    scratch_directory,
                )
                commits.append(commit)
            yield
            work_directory.check_token()
            # External overviews would show the previous map at coarse zoom levels.
            remove_files([f"{path}.ovr" for path in paths if exists(f"{path}.ovr")])
            for commit_layer in reversed(commits):
                commit_layer()

    def _prepare_style(
        self, paths: Sequence[str], layer: int
    ) -> AbstractContextManager[list[PendingSidecar]]:
        """Prepare the QGIS style of `paths[layer]`, unless its `.qml` file is the map's."""
        path = paths[layer]
        style_path = style_files.get_style_path(path)
        if layer and style_path == style_files.get_style_path(paths[0]):
            return nullcontext([])
        if layer:
            style = styles.build_confidence_style(bool(self.record.get("overridden")))
        else:
            style = styles.build_map_style(self.legend)
            if style_files.has_user_style_file(path) and metadata.read_legend(path) != self.legend:
                log.warning(
                    "%s is your own style and is kept, but the map has new classes. Update it, or "
                    "delete it and pass `force=True`.",
                    redact_urls(style_path),
                )
        return style_files.prepare_style_file(path, style, self.work_directory.scratch_directory)

    def _get_record(self, legend: Legend | None) -> dict[str, Any]:
        """Return the record of the map or, if `legend` is None, of its confidence raster."""
        if legend is None:
            return {**self.record, "kind": metadata.CONFIDENCE_KIND}
        return {"kind": metadata.MAP_KIND, **self.record}

    def _build_tags(self, legend: Legend | None) -> dict[int, cog.Tag]:
        """Return the tags of the map or, if `legend` is None, of its confidence raster."""
        record = self._get_record(legend) | {metadata.TRAILER_KEY: True}
        description = metadata.serialize_record(record, legend)
        return cog.build_geotiff_tags(self.grid, legend, description, self.compress)


def _commit_with_sidecars(
    raster: PendingFile,
    sidecar: PendingSidecar,
    style_sidecars: list[PendingSidecar],
    scratch_directory: Path,
) -> None:
    """Commit a raster, its style and then its `.aux.xml`, without which it is not up to date."""
    if style_sidecars and style_files.has_user_style_file(raster.path):  # saved since it was read
        style_sidecars = []
    with replace_sidecars(raster.path, [*style_sidecars, sidecar], scratch_directory):
        try:
            raster.commit()
        except BaseException:
            raster.abort()  # A request that was interrupted can no longer complete the upload.
            raise


def discard_pending_files(paths: Iterable[str], work_directory: WorkDirectory) -> None:
    """Discard what a killed `StagedMap.publish` left for `paths` and their sidecars."""
    for path in filterfalse(is_zarr_path, paths):
        for target in path, path + metadata.SIDECAR_SUFFIX, style_files.get_style_path(path):
            multipart.discard_pending_files(target, work_directory.scratch_directory)


def write_compressed_tiles(
    path: str,
    tiles: Iterable[tuple[Window, list[cog.Fragment]]],
    grid: Georeference,
    legend: Legend,
    record: dict[str, Any],
    compress: str,
) -> None:
    """Stage each tile's fragments in a temporary directory, and publish the map at `path`.

    This serves maps that are too quick to compute to be worth resuming.
    """
    with tempfile.TemporaryDirectory() as directory:
        work_directory = WorkDirectory(directory, Path(directory))
        with work_directory.open():
            staged_tiles = []
            for tile, fragments in tiles:
                name = f"{tile.top}_{tile.left}{staging.TILE_SUFFIX}"
                packed = staging.pack_file(name, [fragments])
                staged_tiles.append((tile, work_directory.save(packed)))
            staged_map = StagedMap(work_directory, staged_tiles, grid, legend, record, compress)
            with staged_map.publish([resolve_output_path(path)], Executor(workers=1)):
                pass
