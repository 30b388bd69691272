"""Imagery that is read from a Dask array.

An `ArraySource` has three states. On the client it is *lazy*, and holds the whole Dask array. A
*template* is a copy without Dask collections, which can be pickled into a task. There, `assemble`
turns it into a *computed* source, which holds one window as NumPy arrays.

*Fill* is nodata that the array does not declare, such as a black collar. It is detected from
statistics of the whole array, which one shared task computes.

A *shared task* computes a statistic of a whole array, such as its radiometric correction, on which
every chunk of a result depends. If that result is computed in several parts, each part would run
the shared task again. `inline_shared_tasks` prevents that.
"""

from __future__ import annotations

import logging
import uuid
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import dask
import dask.array
import numpy as np
import xarray as xr
from dask.array.chunk import getitem
from dask.base import clone_key, tokenize
from dask.core import literal
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from mrhmm_geo.imagery import fill
from mrhmm_geo.imagery.array_gaps import MosaicChunks, find_gaps
from mrhmm_geo.imagery.collars import ARTEFACT_WIDTH, RasterLayout, detect_collars, plan_samples
from mrhmm_geo.imagery.nodata import (
    MaskValues,
    compute_valid_mask,
    find_sentinels,
    get_working_dtype,
    match_mask_values,
)
from mrhmm_geo.imagery.scales import (
    Scale,
    check_array_samples,
    plan_array_patches,
    read_valid_pixels,
)
from mrhmm_geo.imagery.source import Footprint, GraphInputs, Source
from mrhmm_geo.window import Window

if TYPE_CHECKING:
    from mrhmm_geo.execution.executor import Executor
    from mrhmm_geo.imagery.containers import Container

log = logging.getLogger(__name__)


class _SharedTaskLayer(dict):
    """A graph layer that holds one shared task. Its type marks it in any derived array."""

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def build_shared_task(key: str, function: Callable, inputs: list) -> Delayed:
    """Return the shared task `function(inputs)`, where `inputs` may nest delayed values."""
    graph = dask.delayed(function, name=f"function-{key}")(inputs, dask_key_name=key).dask
    layers = {**graph.layers, key: _SharedTaskLayer(graph.layers[key])}
    return Delayed(key, HighLevelGraph(layers, graph.dependencies))


def inline_shared_tasks(array: dask.array.Array, executor: Executor) -> dask.array.Array:
    """Compute the shared tasks of `array`, and return an equal array that holds their results.

    The tasks that depend on them get new keys, because a scheduler may still know the old ones.
    """
    graph = array.dask
    shared_keys = [
        name
        for name, layer in graph.layers.items()
        if isinstance(getattr(layer, "mapping", None), _SharedTaskLayer)
    ]
    if not shared_keys:
        return array
    layers = dict(graph.layers)
    dependencies = dict(graph.dependencies)
    results = executor.map(
        _get_input, shared_keys, None, "Estimating radiometry", partial(Delayed, dsk=graph)
    )
    for key, result in results:
        layers[key] = {key: (literal(result),)}
        dependencies[key] = set()
    graph = HighLevelGraph(layers, dependencies).cull_layers([array.name])
    seed = tokenize(shared_keys)
    graph = _rename_dependents(graph, graph.layers.keys() & shared_keys, seed)
    return dask.array.Array(graph, clone_key(array.name, seed), array.chunks, array.dtype)


def _get_input(task_input: Any, _: None) -> Any:
    return task_input


def _rename_dependents(graph: HighLevelGraph, roots: set[str], seed: str) -> HighLevelGraph:
    """Return `graph` with new keys for the layers `roots` and all layers that depend on them."""
    new_names: dict[str, Any] = {}
    pending = list(roots)
    while pending:
        if (name := pending.pop()) not in new_names:
            new_names[name] = clone_key(name, seed)
            pending.extend(graph.dependents[name])
    keys = {key for name in new_names for key in graph.layers[name]}
    layers = {}
    dependencies = {}
    for name, layer in graph.layers.items():
        new_name = new_names.get(name, name)
        layers[new_name] = _rename_tasks(layer, keys, seed) if name in new_names else layer
        dependencies[new_name] = {new_names.get(other, other) for other in graph.dependencies[name]}
    return HighLevelGraph(layers, dependencies)


def _rename_tasks(layer: Mapping, keys: set, seed: str) -> dict:
    """Return the tasks of `layer` with each of `keys` replaced by its `clone_key`.

    Dask's `Layer.clone` rewrites references only in tuples, and not in `Task` objects.
    """
    renamed = {}
    tuple_tasks = {}
    for key, task in layer.items():
        if hasattr(task, "substitute"):
            new_key = clone_key(key, seed)
            references = {other: clone_key(other, seed) for other in task.dependencies & keys}
            renamed[new_key] = task.substitute(references, key=new_key)
        else:
            tuple_tasks[key] = task
    cloned, _ = MaterializedLayer(tuple_tasks).clone(keys, seed)
    return renamed | dict(cloned)


def slice_chunks(array: dask.array.Array, windows: Sequence[Window]) -> tuple[list[list], dict]:
    """Build the tasks that slice each of `windows` from the chunks of `array` (plane, y, x).

    Returns the keys of each window's blocks, nested as `np.block` takes them, and the new tasks.
    Unlike Dask's overlap, this allows a halo that is wider than a chunk.
    """
    row_edges, column_edges = (list(accumulate(sizes, initial=0)) for sizes in array.chunks[1:])
    tasks = {}

    def list_indices(edges: list[int], start: int, stop: int) -> range:
        return range(bisect_right(edges, start) - 1, bisect_left(edges, stop))

    def add_task(window: Window, plane: int, row: int, column: int) -> tuple:
        chunk_key = array.name, plane, row, column
        chunk = Window(
            row_edges[row], column_edges[column], row_edges[row + 1], column_edges[column + 1]
        )
        part = window.intersect(chunk)
        if part == chunk:
            return chunk_key
        key = f"halo-{array.name}", plane, *part
        index = slice(None), *part.relative_to(chunk).slices
        tasks[key] = partial(getitem, index=index), chunk_key
        return key

    def add_tasks(window: Window) -> list:
        rows = list_indices(row_edges, window.top, window.bottom)
        columns = list_indices(column_edges, window.left, window.right)
        return [
            [[add_task(window, plane, row, column) for column in columns] for row in rows]
            for plane in range(array.numblocks[0])
        ]

    return [add_tasks(window) for window in windows], tasks


_NAME = "The array"
"""What messages call an array, where they would name a file."""

_FILL_DETECTION_BANDS = 3
"""Fill is detected in this many leading bands of the input, even if they are not selected."""


@dataclass(frozen=True, eq=False, repr=False)
class ArraySource(Source):
    """A whole Dask array on the client, or one computed window of it in a task."""

    pixels: Any
    """(band, y, x), with one chunk along band."""
    window: Window
    """The part of the grid that `pixels` covers."""
    nodata: float | None
    stored_dtype: str
    """The data type that the values had in their file."""
    finds_fill: bool
    """Whether undeclared fill is detected."""
    coords: dict[str, np.ndarray] = field(default_factory=dict)
    """The input's `y` and `x` coordinates, where it has them."""
    declares_nan: bool = False
    """Whether NaN is, or replaces, a declared nodata value."""
    band_indices: tuple[int, ...] | None = None
    """The input's index of each band of `pixels`, after a selection."""
    context_bands: tuple[Any, ...] = ()
    """The unselected bands that fill detection needs, each (1, y, x)."""
    band_mask: Any = None
    """(1, y, x), true where a mask band excludes the pixel."""
    validity: np.ndarray | None = None
    """(y, x), in a computed source only."""
    input_arrays: tuple[Any, ...] = ()
    """The Dask arrays (band, y, x) from which `pixels` was concatenated, before any selection."""
    container: Container | None = None
    """The Zarr store or the NetCDF file that the array is the unchanged content of."""

    @property
    def paths(self) -> list[str]:
        return ([self.container.path] if self.container else []) + super().paths

    def verify(self) -> None:
        super().verify()
        if self.container:
            self.container.verify()

    @property
    def footprints(self) -> list[Footprint]:
        return [Footprint(_NAME, self.window)]

    @cached_property
    def occupied_windows(self) -> list[Window]:
        gaps = find_gaps(self.input_arrays) if self.input_arrays else None
        if gaps is None:
            return [self.window]
        pixel = gaps.pixel[list(self.band_indices or range(len(gaps.pixel)))]
        pixel = pixel.astype(get_working_dtype(pixel.dtype))
        is_valid = compute_valid_mask(pixel, [self.nodata] * len(pixel), self.stored_dtype)
        return [self.window] if is_valid.item() else gaps.other_chunks

    @property
    def block_shape(self) -> tuple[int, int]:
        return self.pixels.chunksize[1:]

    @property
    def input_coordinates(self) -> dict[str, np.ndarray]:
        return self.coords

    def compute_validity(self, block: np.ndarray) -> np.ndarray:
        """Return the validity (y, x) that each pixel's values determine, ignoring collars."""
        valid = compute_valid_mask(block, [self.nodata] * len(block), self.stored_dtype)
        if self.finds_fill:
            for band in block:
                for is_sentinel in find_sentinels(band):
                    valid &= ~is_sentinel
        return valid

    def apply_band_mask(self, index: int, values: MaskValues) -> ArraySource:
        mask = match_mask_values(self.pixels[index : index + 1], values)
        return replace(self, band_mask=mask if self.band_mask is None else mask | self.band_mask)

    def drop_masks(self) -> ArraySource:
        return replace(self, masks=(), band_mask=None)

    def select(self, indices: Sequence[int]) -> ArraySource:
        input_indices = self.band_indices or range(self.profile.band_count)
        selected = tuple(input_indices[index] for index in indices)
        context_bands = [
            self.pixels[index : index + 1]
            for index, input_index in enumerate(input_indices)
            if self.finds_fill
            and input_index < _FILL_DETECTION_BANDS
            and input_index not in selected
        ]
        return replace(
            self,
            pixels=self.pixels[list(indices)].rechunk({0: -1}),
            profile=self.profile.select(indices),
            band_indices=selected,
            context_bands=(*self.context_bands, *context_bands),
        )

    def to_template(self) -> ArraySource:
        """Return a copy without Dask collections, which can be pickled into a task."""
        context_bands = (None,) * len(self.context_bands)
        return replace(
            self,
            pixels=None,
            coords={},
            context_bands=context_bands,
            band_mask=None,
            input_arrays=(),
        )

    # Tasks

    def build_task_input(self, window: Window, *arguments: Any) -> Delayed:
        # Blocks keep their keys, so that tiles in one graph compute each common chunk once.
        assemble, blocks = self._plan_assembly(window, fuse_chunks=False)

        def build_input(blocks: list, statistics: fill.FillStatistics | None) -> tuple:
            return assemble(blocks, statistics), *arguments

        # The key is random, because `arguments` may be expensive or unsafe to tokenize.
        task = dask.delayed(build_input, name=f"task-input-{uuid.uuid4().hex}")
        return task(blocks, self._fill_statistics)

    def limit_batch_size(self, batch_size: int) -> int:
        """Return 1, because the executor cannot batch lazy inputs."""
        return 1

    def select_halo(self, typical_halo: int, max_halo: int) -> int:
        """Return `max_halo`, because a task cannot read more than it was given."""
        return max_halo

    def group_reads(self, reads: Sequence[tuple[int, Window]], side: int) -> list[list[int]]:
        """Group the reads by the chunk that they start in."""
        chunk_rows, chunk_columns = self.block_shape
        indices_by_chunk: dict[tuple[int, int], list[int]] = {}
        for index in sorted(range(len(reads)), key=reads.__getitem__):
            _, window = reads[index]
            chunk = window.top // chunk_rows, window.left // chunk_columns
            indices_by_chunk.setdefault(chunk, []).append(index)
        return list(indices_by_chunk.values())

    def list_probe_windows(self) -> list[Window]:
        return []

    def check_scale(self, expected: np.ndarray) -> ArraySource:
        """Defer the check, because sampling would compute the array."""
        return self

    def run_deferred_scale_check(self, expected: np.ndarray, executor: Executor) -> ArraySource:
        unconverted = replace(self, conversions=())
        results = executor.map(
            _read_patch,
            plan_array_patches(self.georeference.window),
            None,
            "Checking the value range",
            lambda window: unconverted.build_task_input(window, window),
        )
        samples = [sample for _, sample in results]
        return replace(self, conversions=check_array_samples(samples, self.conversions, expected))

    def attach_deferred_scale_check(self, expected: np.ndarray) -> ArraySource:
        unconverted = replace(self, conversions=())
        token = tokenize(self.compute_token(), expected)
        samples = [
            dask.delayed(partial(read_valid_pixels, window=window))(
                unconverted.build_delayed_crop(window), dask_key_name=f"patch-{token}-{index}"
            )
            for index, window in enumerate(plan_array_patches(self.georeference.window))
        ]
        check = partial(check_array_samples, conversions=self.conversions, expected=expected)
        selected = build_shared_task(f"scale-check-{token}", check, samples)
        pixels = self.pixels.astype(np.float32) if self.conversions else self.pixels
        cancel = partial(
            _cancel_rejected_conversions, self.conversions, self.to_template().compute_validity
        )
        checked = pixels.map_blocks(cancel, selected, name=f"checked-{token}", meta=pixels._meta)
        return replace(self, pixels=checked)

    # Dask graphs

    def compute_token(self) -> str:
        return self._token

    def build_delayed_crop(self, window: Window) -> Delayed:
        # With shared keys, Dask would keep each sampled chunk in memory until its tile runs.
        assemble, blocks = self._plan_assembly(window, fuse_chunks=True)
        key = f"source-{tokenize(self._token, tuple(window))}"
        task = dask.delayed(assemble, name=f"function-{key}")
        return task(blocks, self._fill_statistics, dask_key_name=key)

    def build_graph_inputs(self, windows: Sequence[Window]) -> GraphInputs:
        windows = [window.intersect(self.window) for window in windows]
        blocks, tasks = slice_chunks(self._planes, [self._pad_window(w) for w in windows])
        statistics = self._fill_statistics
        statistics_key = None if statistics is None else statistics.key
        template = self.to_template()
        arguments = [
            (partial(ArraySource.assemble, template.crop(window), window), keys, statistics_key)
            for window, keys in zip(windows, blocks, strict=True)
        ]
        dependencies = [self._planes] if statistics is None else [self._planes, statistics]
        return GraphInputs(arguments, tasks, dependencies)

    def compute_shared_tasks(self, executor: Executor) -> ArraySource:
        return replace(self, pixels=inline_shared_tasks(self.pixels, executor))

    @cached_property
    def _token(self) -> str:
        """A token of the array's Dask name and of every setting that affects `read`."""
        return tokenize(
            self._planes.name,
            self.georeference.compute_fingerprint(),
            self.profile.to_json(),
            [self.nodata, self.stored_dtype, self.finds_fill, self.declares_nan, self.conversions],
            len(self.context_bands),
            [mask.list_signatures() for mask in self.masks],
        )

    @cached_property
    def _planes(self) -> dask.array.Array:
        """(plane, y, x): `pixels`, `context_bands` and `band_mask`, as `assemble` takes them."""
        mask = [] if self.band_mask is None else [self.band_mask]
        planes = [self.pixels, *self.context_bands, *mask]
        return dask.array.concatenate(planes) if len(planes) > 1 else self.pixels

    @cached_property
    def _fill_statistics(self) -> Delayed | None:
        """The shared task that computes the fill statistics, or None if fill is not detected."""
        if not self.finds_fill:
            return None
        samples = [
            self._planes[:, *window.slices].to_delayed(optimize_graph=False).tolist()
            for window in plan_samples(self.georeference.window)
        ]
        compute = partial(ArraySource._compute_fill_statistics, self.to_template())
        return build_shared_task(f"fill-statistics-{self._token}", compute, samples)

    def _pad_window(self, window: Window) -> Window:
        """Return the window of `_planes` that determines the pixels and validity of `window`."""
        halo = fill.DETECTION_RADIUS if self.finds_fill else 0
        return window.pad(halo).intersect(self.georeference.window)

    def _plan_assembly(self, window: Window, fuse_chunks: bool) -> tuple[Callable, list]:
        """Return `assemble` bound to a template and `window`, and the delayed blocks it takes."""
        template = self.crop(window).to_template()
        window = window.intersect(self.window)
        planes = self._planes[:, *self._pad_window(window).slices]
        blocks = planes.to_delayed(optimize_graph=fuse_chunks).tolist()
        return partial(ArraySource.assemble, template, window), blocks

    # Reading, inside tasks

    def assemble(
        self, window: Window, blocks: list, statistics: fill.FillStatistics | None
    ) -> ArraySource:
        """Return a computed source for `window`, from the blocks of its padded `_planes`."""
        planes = np.block(blocks)
        padded = self._pad_window(window)
        interior = planes[:, *window.relative_to(padded).slices]
        band_count = self.profile.band_count
        pixels = interior[:band_count]
        valid = compute_valid_mask(pixels, [self.nodata] * band_count, self.stored_dtype)
        has_band_mask = len(planes) > band_count + len(self.context_bands)
        if has_band_mask:
            valid &= interior[-1] == 0
        if statistics and window.size:
            for is_fill in self._detect_fill(planes, window, statistics):
                valid &= ~is_fill
        return replace(self, pixels=pixels, window=window, validity=valid)

    def _detect_fill(
        self, planes: np.ndarray, window: Window, statistics: fill.FillStatistics
    ) -> list[np.ndarray]:
        """Return a mask (y, x) of `window` for each kind of fill, given its padded `planes`."""
        padded = self._pad_window(window)
        band_count = self.profile.band_count
        numbers = range(1, band_count + 1)

        def read_planes(part: Window) -> tuple[np.ndarray, np.ndarray]:
            return self._decode_planes(planes[:, *part.relative_to(padded).slices])

        def read_bands(part: Window) -> np.ndarray:
            return self._to_stored_dtype(planes[:band_count, *part.relative_to(padded).slices])

        detector = fill.NodataDetector(self._layout, read_planes, lambda: statistics)
        values = read_bands(window)
        masks = [*detector.find_sentinel_pixels(values, numbers)]
        masks += detector.find_zero_fill(values, window, numbers, statistics.collars)
        if statistics.collars:
            values = read_bands(window.pad(ARTEFACT_WIDTH).intersect(padded))
            masks += detector.find_collar_pixels(values, window, numbers, statistics.collars)
        return masks

    def _compute_fill_statistics(self, blocks: list) -> fill.FillStatistics:
        """Return the fill statistics, given the blocks of each window of `plan_samples`."""
        extent = self.georeference.window
        samples = dict(zip(plan_samples(extent), map(np.block, blocks), strict=True))

        def read_planes(part: Window) -> tuple[np.ndarray, np.ndarray]:
            window = next(window for window in samples if part.intersect(window) == part)
            return self._decode_planes(samples[window][:, *part.relative_to(window).slices])

        collars = detect_collars(self._layout, read_planes, [extent])
        statistics = fill.compute_fill_statistics(self._layout, read_planes, [extent], collars)
        if description := str(statistics):
            log.info("The array has fill, which is read as nodata: %s.", description)
        return statistics

    @property
    def _layout(self) -> RasterLayout:
        """The array as fill detection sees it: the selected bands, then `context_bands`."""
        numbers = tuple(range(1, self.profile.band_count + len(self.context_bands) + 1))
        nodata = np.nan if self.nodata is None and self.declares_nan else self.nodata
        dtype = np.dtype(self.stored_dtype)
        return RasterLayout(_NAME, self.georeference.window, dtype, (nodata,), numbers)

    def _decode_planes(self, planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the bands of `_layout`, and the mask of the pixels that are declared valid."""
        bands = planes[: self.profile.band_count + len(self.context_bands)]
        valid = compute_valid_mask(bands, [self.nodata] * len(bands), self.stored_dtype)
        return self._to_stored_dtype(bands), valid

    def _to_stored_dtype(self, values: np.ndarray) -> np.ndarray:
        """Undo xarray's conversion to float, so that fill detection sees the file's values."""
        with np.errstate(invalid="ignore"):  # NaN is declared invalid, so any integer will do
            return values.astype(get_working_dtype(self.stored_dtype), copy=False)

    def _read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        if self.validity is None:
            (computed,) = self.build_task_input(window).compute()
            return computed._read(window)
        pixels = np.zeros((self.profile.band_count, *window.shape), self.dtype)
        valid = np.zeros(window.shape, bool)
        intersection = window.intersect(self.window)
        target = intersection.relative_to(window).slices
        origin = intersection.relative_to(self.window).slices
        values = self.pixels[:, *origin]
        valid[target] = self.validity[origin]
        if values.dtype.kind == "f" and self.dtype.kind != "f":
            # xarray decodes a file's integers to floats, but saturation is known by the data type.
            limits = np.iinfo(self.dtype)
            values = np.where(valid[target], values, 0).round().clip(limits.min, limits.max)
        pixels[:, *target] = values
        return pixels, valid

    def _crop(self, window: Window) -> ArraySource:
        return self

    def _list_imagery_signatures(self) -> list[str]:
        """Without a container, it is random: an array's files can change while its name stays."""
        if self.container:
            settings = self.profile.to_json(), self.nodata, self.finds_fill
            return [f"{self.container.signature} {settings}"]
        return [uuid.uuid4().hex]


def _read_patch(task_input: tuple[Source, Window], _: None) -> np.ndarray:
    return read_valid_pixels(*task_input)


def _cancel_rejected_conversions(
    declared: Sequence[Scale], get_valid: Callable, block: np.ndarray, selected: Sequence[Scale]
) -> np.ndarray:
    """Divide `block` by the factors that `Source.read` applies, if the check rejected them."""
    if selected or not declared:
        return block
    factors = np.array([factor for factor, _ in declared], np.float32)[:, None, None]
    return np.where(get_valid(block), block / factors, block)


def find_file_source(data: Any, array: ArraySource) -> Source | None:
    """Return the files behind an array from `open_mosaic`, given its source `array`.

    Returns None for any other `data`, and if its values, grid or nodata value were changed.
    """
    if not isinstance(data, xr.DataArray) or not data.chunks:
        return None
    layer = getattr(data.data.dask.layers[data.data.name], "mapping", None)
    if not isinstance(layer, MosaicChunks):
        return None
    nodata = None if layer.nodata is None or np.isnan(layer.nodata) else layer.nodata
    is_unchanged = (
        array.georeference == layer.source.georeference
        and array.nodata == nodata
        and array.profile == replace(layer.source.profile, mask=None)
    )
    return layer.source if is_unchanged else None
