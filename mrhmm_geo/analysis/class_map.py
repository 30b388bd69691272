"""Reading a classified map tile by tile, from a file or from the DataArray that `predict` returns.

`ClassMap` adds a legend and parallel iteration over tiles to a `ClassRaster`.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

import numpy as np

from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.containers import Container, open_container
from mrhmm_geo.imagery.mosaic import Mosaic
from mrhmm_geo.imagery.raster_source import list_stored_tiles
from mrhmm_geo.labels.raster import ClassRaster, open_class_raster
from mrhmm_geo.labels.raster_files import locate_class_raster
from mrhmm_geo.legend import GENERATED_CODES_KEY, Legend
from mrhmm_geo.maps import cog, metadata, zarr_map
from mrhmm_geo.maps.attributes import parse_class_attributes
from mrhmm_geo.maps.writer import write_compressed_tiles
from mrhmm_geo.objects import build_type_error, has_type
from mrhmm_geo.options import PathLike
from mrhmm_geo.storage.gdal import configure_rasterio
from mrhmm_geo.storage.paths import compute_digest, redact_urls, resolve_path
from mrhmm_geo.window import Window, build_chunk_windows

if TYPE_CHECKING:
    import xarray as xr

    from mrhmm_geo.imagery.array_source import ArraySource

MapLike: TypeAlias = "PathLike | xr.DataArray"
Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class ClassMap:
    """A map whose pixels are read as uint8 indices into `legend`, with `NO_CLASS` for nodata."""

    name: str
    """The name used in messages."""
    raster: ClassRaster[Mosaic | ArraySource]
    legend: Legend
    has_generated_codes: bool = False
    """Whether the model was trained on names alone, so that it generated its codes."""

    @classmethod
    def open(cls, map: MapLike) -> ClassMap:
        """Open a file or a DataArray. Raise `InputError` if it is damaged or holds no classes."""
        if has_type(map, "xarray", "DataArray", "Dataset"):
            return cls._from_array(cast("xr.DataArray", map))
        if not isinstance(map, str | os.PathLike):
            raise build_type_error("map", map, "a path or an xarray DataArray")
        path = resolve_path(map)
        record = metadata.read_record(path) or {}
        if record.get("kind") == metadata.CONFIDENCE_KIND:
            raise InputError(f"{redact_urls(path)} holds confidence, not classes. Give the map.")
        if record and metadata.is_zarr_map(path):
            return cls._from_zarr(path, record)
        raster, legend = open_class_raster(map)
        if not metadata.is_intact(path):
            raise InputError(
                f"{redact_urls(path)} is damaged: it is not the file that was written. Make it "
                "again with `overwrite=True` or, if you have edited it, delete "
                f"{Path(path).name}{metadata.SIDECAR_SUFFIX}."
            )
        return cls(redact_urls(map), raster, legend, record.get(GENERATED_CODES_KEY, False))

    @classmethod
    def _from_zarr(cls, path: str, record: dict[str, Any]) -> ClassMap:
        if not zarr_map.is_intact(path, record):
            raise InputError(
                f"{redact_urls(path)} is unfinished, damaged or edited. Make it again with "
                "`overwrite=True` or, if you have edited it, pass its array from xarray."
            )
        dataset, container = open_container(path)
        class_map = cls._from_array(dataset[zarr_map.ARRAY_NAMES[0]], container)
        has_generated_codes = record.get(GENERATED_CODES_KEY, False)
        return replace(class_map, name=redact_urls(path), has_generated_codes=has_generated_codes)

    @classmethod
    def _from_array(cls, array: xr.DataArray, container: Container | None = None) -> ClassMap:
        """Open a DataArray. If its attributes hold no legend, it is computed to find its codes."""
        import dask.array

        from mrhmm_geo.imagery.array_layout import open_array

        if getattr(array, "name", None) == "confidence":
            raise InputError(
                "The array holds confidence, not classes. Predict with its default output."
            )
        # A uniform area of a map is a class, so it must not be detected as undeclared nodata.
        source = replace(open_array(array), finds_fill=False, container=container)
        if (band_count := source.profile.band_count) != 1:
            raise InputError(f"The map has {band_count} bands; expected one of class codes.")
        legend = parse_class_attributes(array.attrs)
        if legend is None:
            values = dask.array.unique(source.pixels).compute()
            as_image = values.reshape(1, 1, -1)  # (band, y, x)
            values = values[source.compute_validity(as_image)[0]]
            if (values % 1).any():
                raise InputError("The map holds fractions; expected the classes from `predict`.")
            legend = Legend.from_names({code: str(code) for code in map(int, values)})
        raster = ClassRaster(source, np.array(legend.codes))
        return cls("The map", raster, legend, bool(array.attrs.get(GENERATED_CODES_KEY)))

    @property
    def source(self) -> Mosaic | ArraySource:
        return self.raster.source

    @property
    def grid(self) -> Georeference:
        return self.source.georeference

    @property
    def paths(self) -> list[str]:
        return self.source.paths

    @property
    def record(self) -> dict[str, Any]:
        """The metadata record of a file that this package wrote; otherwise empty."""
        return (metadata.read_record(self.paths[0]) if self.paths else None) or {}

    @property
    def is_file(self) -> bool:
        return isinstance(self.source, Mosaic)

    @property
    def is_resampled(self) -> bool:
        """Whether `align_to_grid` had to resample the file."""
        return isinstance(self.source, Mosaic) and bool(self.source.rasters[0].resampling)

    def compute_fingerprint(self) -> str:
        """Return a digest that changes with the map's file or array, and with its legend."""
        return compute_digest(self.source.compute_fingerprint(), self.legend.to_attributes())

    def list_tiles(self) -> list[Window]:
        """Return windows that cover all classified pixels and align with the stored blocks."""
        if isinstance(self.source, Mosaic):
            return list_stored_tiles(self.source.rasters[0].header, self.grid.window)
        return list(build_chunk_windows(*self.source.pixels.chunks[1:]).values())

    def read(self, window: Window) -> np.ndarray:
        """Return legend indices (y, x). Raise `InputError` for a value that the legend lacks."""
        return self.raster.read(window, is_strict=True)

    def read_decimated(self, window: Window, step: int) -> np.ndarray:
        """Return legend indices (y, x) of every `step`-th row and column of `window`."""
        return self.raster.read_decimated(window, step)

    def align_to_grid(self, grid: Georeference) -> ClassMap:
        """Return this file on another grid, resampled by nearest neighbour if it is not aligned."""
        assert isinstance(self.source, Mosaic)
        with configure_rasterio():
            file = locate_class_raster(self.source.rasters[0].header, grid)
        mosaic = replace(self.source, georeference=grid, rasters=(file,))
        return replace(self, raster=ClassRaster(mosaic, self.raster.keys))

    def map_tiles(
        self,
        executor: Executor,
        function: Callable[..., Result],
        description: str,
        *shared_arguments: Any,
        windows: Iterable[Window] | None = None,
        get_tile_arguments: Callable[[Window], tuple] = lambda window: (),
    ) -> Iterator[Result]:
        """Call `function` on each window in parallel, and yield the results in window order.

        The call is `function(classes, window, *get_tile_arguments(window), *shared_arguments)`,
        where `classes` is the result of `read`. `windows` defaults to `list_tiles()`, and
        `description` labels the progress bar.
        """
        windows = self.list_tiles() if windows is None else list(windows)
        executor.check_workers(self.paths)
        # Statistics that all chunks of a lazy prediction need are computed once, not for each tile.
        source = self.source.compute_shared_tasks(executor)
        pending_results: dict[int, Result] = {}
        next_index = 0
        for index, result in executor.map(
            _read_and_call,
            range(len(windows)),
            (function, self.raster.keys, shared_arguments),
            description,
            # The first argument selects the pixels, and the others are passed on to the task.
            lambda index: source.build_task_input(
                windows[index], windows[index], get_tile_arguments(windows[index])
            ),
        ):
            pending_results[index] = result
            while next_index in pending_results:
                yield pending_results.pop(next_index)
                next_index += 1
        self.source.verify()  # raises if the file changed while it was read

    @contextmanager
    def as_file(self, executor: Executor) -> Iterator[ClassMap]:
        """Yield this map as a file, so that repeated reads do not compute an array again.

        An array is written to a temporary file, which is deleted on exit.
        """
        if self.is_file:
            yield self
            return
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "map.tif")
            self.write(str(path), {"kind": metadata.MAP_KIND}, "zstd", executor)
            yield replace(ClassMap.open(path), name=self.name)

    def write(self, path: str, record: dict[str, Any], compress: str, executor: Executor) -> None:
        """Write this map to `path` atomically, with `record` as its metadata."""
        arguments = self.legend.code_table, self.grid.shape, compress
        tiles = self.map_tiles(executor, _compress_tile, "Computing the map", *arguments)
        write_compressed_tiles(path, tiles, self.grid, self.legend, record, compress)


def select_executor(executor: Executor, *maps: ClassMap) -> Executor:
    """Return an executor that can read `maps` after `as_file`.

    If any is an array, that is a local one, because a cluster cannot read a temporary file.
    """
    if all(class_map.is_file for class_map in maps):
        return executor
    return Executor(workers=executor.local_thread_count)


def _read_and_call(task: tuple[Mosaic | ArraySource, Window, tuple], common: tuple) -> Any:
    source, window, tile_arguments = task
    function, keys, shared_arguments = common
    classes = ClassRaster(source, keys).read(window, is_strict=True)
    return function(classes, window, *tile_arguments, *shared_arguments)


def _compress_tile(
    classes: np.ndarray,
    tile: Window,
    code_table: np.ndarray,
    map_shape: tuple[int, int],
    compress: str,
) -> tuple[Window, list[cog.Fragment]]:
    return tile, list(cog.compress_tile(classes, code_table, tile, map_shape, compress))
