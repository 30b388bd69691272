"""Sampling imagery to estimate its radiometry, and applying and reporting the result.

Training fits a radiometric model to a sample of the training imagery. Classification samples each
file, and estimates a correction and an anomaly score for it from that model.

A file is divided into *patches*. Each patch is sampled by a few *reads*, which are small windows,
and each read yields *cells*: squares of valid pixels, which the radiometric model describes. The
reads depend only on the footprints and the global grid, so files, arrays and feature stores give
the same estimate.

A *radiometric group* is a set of files that share one correction: a gain and an offset for each
band. Group 0 is the identity.
"""

from __future__ import annotations

import logging
import math
import operator
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mrhmm_geo._numba.jit import kernel
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.execution.worker import limit_blas_threads
from mrhmm_geo.geo.global_grid import (
    compute_grid_digest,
)
from mrhmm_geo.imagery.source import Source, WindowReader
from mrhmm_geo.imagery.window_index import WindowIndex
from mrhmm_geo.radiometry.anchoring import READ_SIDE, draw_cells, snap_read
from mrhmm_geo.radiometry.anomalies import UNUSUAL_SEVERITY, Anomaly, detect_anomalies
from mrhmm_geo.radiometry.grouping import find_groups
from mrhmm_geo.radiometry.model import CELL_SIDE, MAX_CELL_COUNT, RadiometricModel
from mrhmm_geo.radiometry.sample import CELLS_PER_PATCH, MosaicSample, PatchSample
from mrhmm_geo.storage.concurrency import map_requests
from mrhmm_geo.storage.gdal import cache_datasets, reuse_local_config
from mrhmm_geo.storage.input_cache import InputCache
from mrhmm_geo.storage.paths import compute_digest, is_remote
from mrhmm_geo.window import Window, compute_union, find_intersecting

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Correction:
    """The correction of each file of a mosaic. Where files overlap, the first one's applies."""

    boxes: np.ndarray
    """(file, 4): the window of each file."""
    group_indices: np.ndarray
    """(file,): the radiometric group of each file."""
    coefficients: np.ndarray
    """float32 (group, band, 3): the gain, the offset, and the value for a saturated pixel."""
    global_offset: tuple[int, int] = (0, 0)
    """The position of the mosaic's corner on the global grid, for `list_signatures`."""

    def crop(self, window: Window) -> Correction | None:
        """Return the correction of the files that touch `window`, or None if it is the identity."""
        if self._is_identity:
            return None
        indices = self._window_index.find_intersecting(window)
        if not self.group_indices[indices].any():
            return None
        return replace(self, boxes=self.boxes[indices], group_indices=self.group_indices[indices])

    @cached_property
    def _is_identity(self) -> bool:
        return not self.group_indices.any()

    @cached_property
    def _window_index(self) -> WindowIndex:
        return WindowIndex(self.boxes)

    def list_signatures(self) -> list[str]:
        """Return a text for each file that changes with its global window and its coefficients."""
        global_boxes = self.boxes + np.tile(self.global_offset, 2)
        return [
            f"{box} {self.coefficients[group].tolist()}"
            for box, group in zip(global_boxes.tolist(), self.group_indices, strict=True)
        ]

    def apply(self, pixels: np.ndarray, window: Window) -> None:
        """Correct `pixels` (band, y, x) of `window` in place. Integers are rounded and clipped."""
        is_float = pixels.dtype.kind == "f"
        limits = np.finfo(pixels.dtype) if is_float else np.iinfo(pixels.dtype)
        low = np.float32(limits.min)
        high = np.float32(limits.max)
        indices = find_intersecting(self.boxes, window)
        parts = [
            Window(*box).intersect(window).relative_to(window)
            for box in self.boxes[indices].tolist()
        ]
        boxes = np.array(parts, np.int64)
        has_overlap = any(
            find_intersecting(boxes[:index], part).size for index, part in enumerate(parts)
        )
        original = pixels.copy() if has_overlap else pixels
        # The first file is written last, so that it overwrites the files that it overlaps.
        for part, group in reversed(list(zip(parts, self.group_indices[indices], strict=True))):
            if group or has_overlap:
                coefficients = self.coefficients[group]
                _correct_window(original, *part, coefficients, low, high, not is_float, pixels)


@kernel
def _correct_window(
    pixels: np.ndarray,
    top: int,
    left: int,
    bottom: int,
    right: int,
    coefficients: np.ndarray,
    low: np.float32,
    high: np.float32,
    should_round: bool,
    out: np.ndarray,
) -> None:
    """Write a corrected window of `pixels`, clipped to `low` and `high`, into `out`."""
    # A separate row buffer lets the loops vectorize although `out` may be `pixels`.
    values = np.empty(right - left, np.float32)
    for band in range(len(pixels)):
        gain = coefficients[band, 0]
        offset = coefficients[band, 1]
        saturated_value = coefficients[band, 2]
        for y in range(top, bottom):
            source = pixels[band, y, left:right]
            target = out[band, y, left:right]
            for x in range(len(values)):
                value = np.float32(source[x])
                values[x] = saturated_value if value >= high else value * gain + offset
            for x in range(len(values)):
                value = min(max(values[x], low), high)
                target[x] = np.rint(value) if should_round else value


_MAX_FULL_READ_PIXELS = 512**2
"""A patch of up to this many pixels is read completely, which costs no more than sampling it."""

_MAX_RUN_PIXELS = 1024**2
"""Adjoining reads are made as one up to this size. A larger size takes more memory."""

_PATCH_PIXELS = 1008**2
"""The smallest area of a patch into which a large file is divided. It is a little below a common
file size, so that a small crop does not change the number of patches."""

_PATCHES_PER_AXIS_BY_FILE_COUNT = (4, 4), (32, 2)
"""Pairs of a largest file count and the most patches along a file's axis. A larger mosaic has one
patch for each file. More patches give a better estimate for each file, but cost reads."""

_MAX_DENSELY_SAMPLED_FILES = 256
"""Up to this many files, a file that is one patch gets eight reads instead of four."""

_MAX_TRAINING_FILES = 128
"""Files sampled to fit the model. More cover more of the training area, but cost reads."""

_MIN_TRAINING_CELLS = MAX_CELL_COUNT // 8
"""If the files yield fewer cells, they are mostly nodata, and the training windows are sampled."""

_READS_PER_BATCH = 256
"""Reads in one cluster task. Fewer balance the load better, but add to Dask's overhead."""

_MAX_RELAYED_READS = 4096
"""Up to this many samples go to one worker for the estimate. More would burden the scheduler."""

_CONCURRENT_FILE_COUNT = 24
"""Remote files that one task samples at once. More hide more latency, but take more memory."""

_MAX_NAMED_FILES = 5
"""Anomalous files that a message or the log names."""

_NON_SPECTRAL_NAME = re.compile(r"(?i)dsm|dtm|dem\b|chm|height|elev|slope|lidar|nd[vwsb]i")
"""Matches the names of bands that do not depend on illumination, and so are never corrected."""


class Read(NamedTuple):
    """One window of the sample."""

    file_index: int
    patch_index: int
    window: Window
    """The planned window, which follows the corner of the file. `find_window` anchors it."""
    max_cells: int
    bounds: Window
    """The footprint of the file, or `window` if that is an entire patch."""

    def find_window(self, global_offset: tuple[int, int]) -> Window:
        """Return the pixels to read: the entire patch, or a square of the global grid."""
        if self.window == self.bounds:
            return self.window
        return snap_read(self.window, global_offset).intersect(self.bounds)


@dataclass(frozen=True)
class RadiometryEstimate:
    """The estimated correction of a source, and the anomaly of each of its footprints."""

    correction: Correction
    anomalies: list[Anomaly]


# Planning the sample


def plan_reads(footprints: Sequence[Window]) -> list[Read]:
    """Return the reads that sample `footprints`: up to 16 patches each, and fewer if many."""
    max_patches_per_axis = next(
        (count for limit, count in _PATCHES_PER_AXIS_BY_FILE_COUNT if len(footprints) <= limit), 1
    )
    reads = []
    for file_index, footprint in enumerate(footprints):
        patches_per_axis = max(math.isqrt(footprint.size // _PATCH_PIXELS), 1)
        patches_per_axis = min(patches_per_axis, max_patches_per_axis)
        is_dense = patches_per_axis == 1 and len(footprints) <= _MAX_DENSELY_SAMPLED_FILES
        height, width = (
            math.ceil(length / (patches_per_axis * READ_SIDE)) * READ_SIDE
            for length in footprint.shape
        )
        for patch_index, tile in enumerate(
            Window.from_shape(footprint.shape).iter_tiles(height, width)
        ):
            patch = tile.shift(footprint.top, footprint.left).intersect(footprint)
            if patch.size <= _MAX_FULL_READ_PIXELS:
                windows, bounds = [patch], patch
            else:
                windows, bounds = _plan_latin_hypercube(patch, 8 if is_dense else 4), footprint
            max_cells = CELLS_PER_PATCH // len(windows)
            reads += [
                Read(file_index, patch_index, window, max_cells, bounds) for window in windows
            ]
    return reads


def _plan_latin_hypercube(patch: Window, count: int) -> list[Window]:
    """Return `count` squares in distinct row and column strata, so that a few represent `patch`.

    They start on multiples of their side, so that they stay distinct when they are anchored.
    """
    max_top, max_left = (max(length - READ_SIDE, 0) for length in patch.shape)
    squares = []
    for row_stratum in range(count):
        column_stratum = (3 * row_stratum + 1) % count
        row = round((row_stratum + 0.5) * max_top / count / READ_SIDE)
        column = round((column_stratum + 0.5) * max_left / count / READ_SIDE)
        square = Window(row, column, row + 1, column + 1).scale(READ_SIDE)
        squares.append(square.shift(patch.top, patch.left).intersect(patch))
    return squares


def plan_tasks(source: Source, reads: Sequence[Read]) -> list[tuple[Window, list[Read]]]:
    """Group `reads` into tasks. Return the bounding window and the reads of each task."""
    offset = source.georeference.global_offset
    windows = [read.find_window(offset) for read in reads]
    groups = source.group_reads(
        [(read.file_index, window) for read, window in zip(reads, windows, strict=True)], READ_SIDE
    )
    return [
        (compute_union([windows[index] for index in group]), [reads[index] for index in group])
        for group in groups
    ]


# Reading the sample


def _run_tasks(
    function: Callable, reads: list[Read], shared: Any, source: Source, executor: Executor
) -> list[list[tuple[Read, Any]]]:
    """Return `function((source, reads of the task), shared)` for each task, in any order."""
    tasks = plan_tasks(source, reads)
    results = executor.map(
        function,
        tasks,
        shared,
        "Estimating radiometry",
        lambda task: source.build_task_input(*task),
        source.limit_batch_size(math.ceil(_READS_PER_BATCH * len(tasks) / max(len(reads), 1))),
    )
    return [result for _, result in results]


def _sort_results(reads: list[Read], task_results: list[list[tuple[Read, Any]]]) -> list[Any]:
    """Return the result of each of `reads`, in their order."""
    results = dict(chain.from_iterable(task_results))
    return [results[read] for read in reads]


def _read_window(source: Source, window: Window) -> tuple[np.ndarray, np.ndarray]:
    return source.read(window)


def _sample_cells(
    task_input: tuple[Source, list[Read]], side: int, read_window: WindowReader = _read_window
) -> list[tuple[Read, np.ndarray]]:
    """Return each read with its cells (cell, band, side, side)."""
    source, reads = task_input
    offset = source.georeference.global_offset
    windows = {read: read.find_window(offset) for read in reads}

    def sample_run(run: list[Read]) -> Iterator[tuple[Read, np.ndarray]]:
        union = compute_union([windows[read] for read in run])
        pixels, valid = read_window(source, union)
        for read in run:
            slices = windows[read].relative_to(union).slices
            corner = windows[read].shift(*offset)[:2]
            yield read, draw_cells(pixels[:, *slices], valid[slices], corner, side, read.max_cells)

    def sample_reads(batch: list[Read]) -> list[tuple[Read, np.ndarray]]:
        with cache_datasets(defer_verification=True):
            return [result for run in _group_runs(batch, windows) for result in sample_run(run)]

    is_concurrent = any(map(is_remote, source.paths))
    batches = [reads]
    if is_concurrent:
        batches = [list(batch) for _, batch in groupby(reads, operator.attrgetter("file_index"))]
    with reuse_local_config():
        results = map_requests(
            sample_reads, batches, is_concurrent=is_concurrent, thread_count=_CONCURRENT_FILE_COUNT
        )
    return list(chain.from_iterable(results))


def _group_runs(reads: list[Read], windows: Mapping[Read, Window]) -> list[list[Read]]:
    """Group the reads whose `windows` adjoin in a row, because each call has a fixed cost."""
    runs: list[list[Read]] = []
    runs_by_right_edge: dict[tuple[int, int, int], list[Read]] = {}
    for read in reads:
        top, left, bottom, right = windows[read]
        run = runs_by_right_edge.pop((top, bottom, left), [])
        if not run or (right - windows[run[0]].left) * (bottom - top) > _MAX_RUN_PIXELS:
            runs.append(run := [])
        run.append(read)
        runs_by_right_edge[top, bottom, right] = run
    return runs


def sample_patches(
    task_input: tuple[Source, list[Read]], shared: tuple[RadiometricModel, WindowReader]
) -> list[tuple[Read, PatchSample]]:
    """Return each read of one task with its sample of the bands that the model describes."""
    model, read_window = shared
    return [
        (read, PatchSample.from_cells(cells[:, model.bands], model.unit))
        for read, cells in _sample_cells(task_input, model.cell_side, read_window)
    ]


# Fitting and estimating


def fit_radiometric_model(
    source: Source,
    windows: Sequence[Window],
    executor: Executor,
    initial: RadiometricModel | None = None,
) -> RadiometricModel | None:
    """Fit a radiometric model to the files under the training `windows`, or extend `initial`.

    If those files yield too few cells, the windows themselves are sampled.
    """
    footprints = {file.window for window in windows for file in source.crop(window).footprints}
    side = initial.cell_side if initial else CELL_SIDE
    for regions in sorted(footprints), windows:
        reads = plan_reads(regions[:: len(regions) // _MAX_TRAINING_FILES + 1])
        max_cells = MAX_CELL_COUNT // len(reads) + 1
        reads = [read._replace(max_cells=max_cells) for read in reads]
        cells = _sort_results(reads, _run_tasks(_sample_cells, reads, side, source, executor))
        if sum(map(len, cells)) >= _MIN_TRAINING_CELLS:
            break
    profile = source.profile
    layers = profile.layers or [("", 0)] * profile.band_count
    non_spectral_bands = [
        index
        for index, (band_name, (layer_name, _)) in enumerate(
            zip(profile.names, layers, strict=True)
        )
        if index in profile.computed_indices
        or _NON_SPECTRAL_NAME.search(f"{band_name} {layer_name}")
    ]
    with limit_blas_threads():
        return initial.extend(cells) if initial else RadiometricModel.fit(cells, non_spectral_bands)


def estimate_radiometry(
    source: Source,
    model: RadiometricModel,
    executor: Executor,
    read_window: WindowReader = _read_window,
    cache: InputCache | None = None,
    reader_key: Hashable = None,
) -> RadiometryEstimate:
    """Sample `source` through `read_window`, and estimate each file's correction and anomaly.

    A file whose sample is in `cache` is not read. `reader_key` holds built-in values that
    identify the behaviour of `read_window`.
    """
    footprints = [window for _, window in source.footprints]
    reads = plan_reads(footprints)
    keys = _compute_sample_keys(source, model, reads, reader_key) if cache else {}
    samples = {}
    for read, key in keys.items():
        if cache and (content := cache.get(key)) is not None:
            samples[read] = PatchSample.from_bytes(content, model)
    pending = [read for read in reads if read not in samples]
    if executor.client is None and not samples:  # on a cluster, every worker would load the files
        source = source.preload_files()
    for read, sample in chain.from_iterable(
        _run_tasks(sample_patches, pending, (model, read_window), source, executor)
    ):
        samples[read] = sample
        if cache:
            cache.put(keys[read], sample.to_bytes())
    estimate = partial(
        estimate_from_samples, model, source.profile.band_count, source.dtype, footprints, reads
    )
    all_samples = [list(samples.items())]
    if executor.client is None or len(reads) > _MAX_RELAYED_READS:
        result = estimate(all_samples)
    else:
        ((_, result),) = executor.map(operator.call, [estimate], all_samples, None)
    offset = source.georeference.global_offset
    return replace(result, correction=replace(result.correction, global_offset=offset))


def _compute_sample_keys(
    source: Source, model: RadiometricModel, reads: list[Read], reader_key: Hashable
) -> dict[Read, str]:
    """Return the key of each read's sample in an `InputCache`, whatever the mosaic's extent."""
    measurement = (
        list(map(int, model.bands)),
        float(model.unit),
        model.cell_side,
        model.means.shape[1],
    )
    grid = source.georeference
    offset = grid.global_offset
    grid_digest = compute_grid_digest(grid.transform, grid.crs)
    shared_digest = compute_digest(grid_digest, measurement, reader_key)
    footprints = source.footprints
    keys = {}
    for file_index, file_reads in groupby(reads, operator.attrgetter("file_index")):
        fingerprint = source.crop(footprints[file_index].window).compute_fingerprint()
        for read in file_reads:
            edges = list(map(int, read.find_window(offset).shift(*offset)))
            keys[read] = compute_digest("sample", shared_digest, fingerprint, edges, read.max_cells)
    return keys


def estimate_from_samples(
    model: RadiometricModel,
    band_count: int,
    dtype: np.dtype,
    footprints: Sequence[Window],
    reads: list[Read],
    samples: list[list[tuple[Read, PatchSample]]],
) -> RadiometryEstimate:
    """Estimate corrections and anomalies from `samples`, the results of `sample_patches`."""
    patches_by_file: list[dict[int, list[PatchSample]]] = [{} for _ in footprints]
    for read, sample in zip(reads, _sort_results(reads, samples), strict=True):
        patches_by_file[read.file_index].setdefault(read.patch_index, []).append(sample)
    # Subsamples follow the order of the files, which must therefore depend on position alone.
    order = sorted(range(len(footprints)), key=footprints.__getitem__)
    ranks = np.argsort(order)
    with limit_blas_threads():
        files = [
            [PatchSample.from_parts(parts) for parts in patches_by_file[index].values()]
            for index in order
        ]
        mosaic_sample = MosaicSample(model, files)
        grouping = find_groups(mosaic_sample)
        anomalies = detect_anomalies(mosaic_sample, grouping)

    transforms = grouping.transforms
    max_value = float((np.finfo if dtype.kind == "f" else np.iinfo)(dtype).max)
    identity = np.array([1, 0, max_value], np.float32)
    coefficients = np.tile(identity, (len(transforms), band_count, 1))
    is_corrected = np.array(
        [(transform.gains != 1).any() or transform.offsets.any() for transform in transforms]
    )
    for group in np.flatnonzero(is_corrected):
        gains = transforms[group].gains
        offsets = transforms[group].offsets
        saturated = model.compute_tail_means(max_value / model.unit * gains + offsets) * model.unit
        coefficients[group, list(model.bands)] = np.column_stack(
            [gains, offsets * model.unit, np.minimum(saturated, max_value)]
        )
    group_indices = grouping.group_indices[ranks]
    group_indices = np.where(is_corrected[group_indices], group_indices, 0)
    correction = Correction(np.array(footprints), group_indices, coefficients)
    return RadiometryEstimate(correction, [anomalies[rank] for rank in ranks])


# Reporting


def describe_corrections(source: Source, correction: Correction) -> list[dict[str, Any]]:
    """Return the files, and each band's gain and offset, of each group that is corrected."""
    names = [name for name, _ in source.footprints]
    descriptions = []
    for group in sorted(set(correction.group_indices.tolist()) - {0}):
        files = (names[index] for index in np.flatnonzero(correction.group_indices == group))
        gains, offsets, _ = correction.coefficients[group].T
        descriptions.append(
            {
                "files": list(dict.fromkeys(files)),
                "gain": [float(f"{gain:.4g}") for gain in gains],
                "offset": [float(f"{offset:.4g}") for offset in offsets],
            }
        )
    return descriptions


def report_anomalies(
    source: Source, anomalies: Sequence[Anomaly], area: Window
) -> list[dict[str, Any]]:
    """Log the anomalous files within `area`, and return a record of each, most severe first.

    An anomaly is `severe` if its bands are wrong, or if `area` is anomalous on average.
    """
    files = [
        (name, part, anomaly)
        for (name, window), anomaly in zip(source.footprints, anomalies, strict=True)
        if (part := window.intersect(area)).size
    ]
    pixel_count = sum(part.size for _, part, _ in files)
    weighted_severity = sum(part.size * anomaly.severity for _, part, anomaly in files)
    is_widespread = bool(weighted_severity > UNUSUAL_SEVERITY * pixel_count)
    records: dict[str, dict[str, Any]] = {}
    # A file with several footprints keeps the record of its most severe one.
    for name, part, anomaly in sorted(files, key=lambda file: file[2].severity):
        if anomaly.severity >= UNUSUAL_SEVERITY:
            centre = part.pad(-min(part.shape) // 2 + 1)
            records[name] = {
                "file": name,
                "severity": anomaly.severity,
                "cause": anomaly.cause,
                "severe": anomaly.has_wrong_bands or is_widespread,
                "stamp": source.crop(centre).compute_fingerprint(),
            }
    log_anomalies([name for name, _, _ in files], [anomaly for _, _, anomaly in files])
    return sorted(records.values(), key=lambda record: (-record["severity"], record["file"]))


def log_anomalies(names: Sequence[str], anomalies: Sequence[Anomaly]) -> list[str]:
    """Log a warning for each of the most anomalous files, and return the messages."""
    ranked = sorted(zip(names, anomalies, strict=True), key=lambda pair: -pair[1].severity)
    unique_messages = dict.fromkeys(
        f"{name} looks unlike the training imagery: {anomaly.cause}."
        for name, anomaly in ranked
        if anomaly.severity >= UNUSUAL_SEVERITY
    )
    messages = list(unique_messages)[:_MAX_NAMED_FILES]
    for message in messages:
        log.warning("%s", message)
    return messages


def find_anomaly_failure(
    anomalies: list[dict[str, Any]],
    published_record: Mapping[str, Any] | None,
    *,
    hold_unusual: bool,
    hold_severe: bool,
) -> str | None:
    """Return why `anomalies`, from `report_anomalies`, hold the map; or None if they do not.

    An anomalous file that is unchanged since the published map has been accepted, and is ignored.
    """
    accepted = {anomaly["stamp"] for anomaly in (published_record or {}).get("alarms", ())}
    new_anomalies = [anomaly for anomaly in anomalies if anomaly["stamp"] not in accepted]
    severe_anomalies = [anomaly for anomaly in new_anomalies if anomaly["severe"]]
    if hold_severe and severe_anomalies:
        causes = severe_anomalies
        hint = "pass `skip_gates=True`"
    elif hold_unusual and new_anomalies:
        causes = new_anomalies
        hint = "turn hold_unusual off"
    else:
        return None
    details = [f"{Path(cause['file']).name}: {cause['cause']}" for cause in causes]
    if len(causes) > _MAX_NAMED_FILES:
        details[_MAX_NAMED_FILES:] = [f"and {len(causes) - _MAX_NAMED_FILES:,} more"]
    return (
        f"Parts of the map would be wrong ({'; '.join(details)}). "
        f"Fix or mask these files, or {hint}."
    )
