"""The Dask graph of `predict`.

Each chunk of the result that has imagery is one task, which reads its tile with a halo and
classifies it. All of them depend on one shared task that estimates the radiometric correction.
Keys are tokens of the inputs, so equal calls give equal graphs.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

import dask
import dask.array
import numpy as np
from dask.base import tokenize
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph

from mrhmm_geo._numba import buffers
from mrhmm_geo.hmm.inference import DecodingOptions
from mrhmm_geo.imagery.array_source import build_shared_task
from mrhmm_geo.imagery.source import Source
from mrhmm_geo.legend import NO_CLASS, Legend
from mrhmm_geo.model.model import Model
from mrhmm_geo.prediction import states, tiling
from mrhmm_geo.prediction.tile_task import Preprocessor, classify_window, estimate_merge_bytes
from mrhmm_geo.radiometry import estimation
from mrhmm_geo.window import Window, build_chunk_windows

_Chunks = tuple[tuple[int, ...], tuple[int, ...]]
"""The heights and the widths of the result's chunks."""


@dataclass(frozen=True, eq=False)
class PredictionRequest:
    """What `predict` computes for each tile."""

    output: str
    """One of "classes", "confidence", "probabilities" and "states"."""
    decoder: str
    effort: str
    legend: Legend
    class_mapping: Sequence[int]
    """The legend's class index for each class of the model, if some of them are merged."""
    should_correct: bool
    """Whether the radiometric correction is applied. Anomalies are reported in either case."""
    level_count: int = 0

    @property
    def nodata(self) -> Any:
        """The NumPy scalar that marks invalid pixels. It has the result's data type."""
        if self.output == "classes":
            return self.legend.dtype.type(self.legend.nodata)
        if self.output == "states":
            return states.NODATA
        return np.uint8(NO_CLASS) if self.output == "confidence" else np.float32("nan")

    @property
    def leading_shape(self) -> tuple[int, ...]:
        """The lengths of the result's axes before y and x."""
        if self.output == "states":
            return (self.level_count,)
        return (len(self.legend),) if self.output == "probabilities" else ()

    @property
    def decoding(self) -> DecodingOptions:
        return DecodingOptions(
            self.decoder,
            self.effort,
            confidence=self.output == "confidence",
            probabilities=self.output == "probabilities",
        )

    def __dask_tokenize__(self) -> tuple:
        legend = self.legend.codes, self.legend.names, self.legend.colours
        mapping = list(self.class_mapping)
        decoding = self.decoder, self.effort, self.level_count
        return self.output, decoding, legend, mapping, self.should_correct


def plan_chunks(
    source: Source,
    model: Model,
    request: PredictionRequest,
    tile_size: int | None,
    thread_count: int,
) -> _Chunks:
    """Return the chunk sizes of the result. No chunk is narrower than the model's halo."""
    halo = model.classifier.halo
    result_bytes = 2 + 4 * sum(request.leading_shape)
    rows, columns = tiling.choose_tile_shape(
        source,
        halo=halo,
        classifier=model.classifier,
        bytes_per_pixel=result_bytes + estimate_merge_bytes(request.class_mapping),
        thread_count=thread_count,
        tile_size=tile_size and max(tile_size, halo),
    )
    height, width = source.georeference.shape
    return _split_axis(height, rows, halo), _split_axis(width, columns, halo)


def _split_axis(length: int, side: int, min_side: int) -> tuple[int, ...]:
    """Split `length` into chunks of `side`. A remainder below `min_side` joins the last chunk."""
    edges = [*range(0, max(length - min_side + 1, 1), side), length]
    return tuple(end - start for start, end in pairwise(edges))


def build_prediction(
    source: Source,
    preprocessor: Preprocessor,
    model: Model,
    request: PredictionRequest,
    chunks: _Chunks,
) -> dask.array.Array:
    """Return the lazy result. Its chunks without imagery are constants that take no memory."""
    if preprocessor.expected_magnitudes is not None:
        source = source.attach_deferred_scale_check(preprocessor.expected_magnitudes)
    input_token = tokenize(source.compute_token(), preprocessor.expected_magnitudes, model.digest)
    token = tokenize(input_token, request, chunks)
    name = f"predict-{token}"
    shared = [
        dask.delayed(model, name=f"model-{model.digest}", traverse=False),
        dask.delayed(request, name=f"request-{tokenize(request)}", traverse=False),
        _build_preprocessor_task(source, preprocessor, model, request.should_correct, input_token),
    ]
    shared_keys = [value.key for value in shared]

    tiles = build_chunk_windows(*chunks)
    occupied = _find_occupied_chunks(source, chunks)
    halo = model.classifier.halo
    inputs = source.build_graph_inputs(
        [source.georeference.snap_to_blocks(tiles[index].pad(halo)) for index in occupied]
    )
    source_arguments = dict(zip(occupied, inputs.arguments, strict=True))
    get_nodata_block = cache(partial(np.broadcast_to, request.nodata))
    leading_index = (0,) * len(request.leading_shape)
    tasks = dict(inputs.tasks)
    for index, tile in tiles.items():
        key = name, *leading_index, *index
        if index in source_arguments:
            tasks[key] = partial(_predict_tile, tile), source_arguments[index], *shared_keys
        else:
            tasks[key] = get_nodata_block((*request.leading_shape, *tile.shape))
    graph = HighLevelGraph.from_collections(name, tasks, [*shared, *inputs.dependencies])
    leading_chunks = [(length,) for length in request.leading_shape]
    return dask.array.Array(graph, name, (*leading_chunks, *chunks), request.nodata.dtype)


def _find_occupied_chunks(source: Source, chunks: _Chunks) -> list[tuple[int, int]]:
    """Return the row and column of each chunk that may have valid pixels."""
    heights, widths = chunks
    shape = heights[0], widths[0]
    # The last chunk of each axis also covers the remainder of the grid.
    indices = {
        (min(tile.top // shape[0], len(heights) - 1), min(tile.left // shape[1], len(widths) - 1))
        for tile in tiling.list_occupied_tiles(
            source.occupied_windows, shape, source.georeference.window
        )
    }
    return sorted(indices)


def _build_preprocessor_task(
    source: Source, preprocessor: Preprocessor, model: Model, should_correct: bool, token: str
) -> Delayed:
    """Return `preprocessor` with the correction that a shared task estimates, if there is one."""
    if not model.radiometry:
        return dask.delayed(preprocessor, name=f"preprocessor-{token}", traverse=False)
    names = [name for name, _ in source.footprints]
    footprints = [window for _, window in source.footprints]
    reads = estimation.plan_reads(footprints)
    shared = dask.delayed(
        (model.radiometry, preprocessor.read), name=f"radiometric-model-{token}", traverse=False
    )
    samples = []
    for index, (window, task_reads) in enumerate(estimation.plan_tasks(source, reads)):
        sample = dask.delayed(partial(_sample_patches, task_reads), name="sample-patches")
        key = f"radiometric-sample-{token}-{index}"
        samples.append(sample(source.build_delayed_crop(window), shared, dask_key_name=key))
    estimate = partial(
        estimation.estimate_from_samples,
        model.radiometry,
        source.profile.band_count,
        source.dtype,
        footprints,
        reads,
    )
    finalize = partial(_finalize_preprocessor, preprocessor, estimate, names, should_correct)
    return build_shared_task(f"radiometry-{tokenize(token, should_correct)}", finalize, samples)


def _sample_patches(reads: list[estimation.Read], source: Source, shared: Any) -> list:
    return estimation.sample_patches((source, reads), shared)


def _finalize_preprocessor(
    preprocessor: Preprocessor,
    estimate: partial[estimation.RadiometryEstimate],
    names: list[str],
    should_correct: bool,
    samples: list,
) -> Preprocessor:
    """Estimate the radiometry, log the anomalous files, and return the tiles' preprocessor."""
    radiometry = estimate(samples)
    for message in estimation.log_anomalies(names, radiometry.anomalies):
        _warn_client(message)
    correction = radiometry.correction if should_correct else None
    return replace(preprocessor, correction=correction)


def _warn_client(message: str) -> None:
    """On a Dask worker, whose log the user does not see, send a warning to the client."""
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):  # this process is not a worker
            distributed.get_worker()
            distributed.warn(message)


@buffers.reuse_buffers()
def _predict_tile(
    tile: Window,
    source: Source,
    model: Model,
    request: PredictionRequest,
    preprocessor: Preprocessor,
) -> np.ndarray:
    """Return one chunk of the result."""
    classifier = model.classifier
    window = source.georeference.snap_to_blocks(tile.pad(classifier.halo))
    preprocessor = preprocessor.crop(window)
    source = source.share_blocks(tile, classifier.halo)
    if request.output == "states":
        pixels, valid = preprocessor.read(source, window)
        interior = tile.relative_to(window)
        return states.decode_states(classifier, pixels, valid, interior, request.decoder)
    decoded = classify_window(
        source, tile, classifier, request.decoding, request.class_mapping, preprocessor
    )
    if decoded is None:
        return np.broadcast_to(request.nodata, (*request.leading_shape, *tile.shape))
    if request.output == "classes":
        return request.legend.code_table[decoded.classes]
    values = decoded.confidence if request.output == "confidence" else decoded.probabilities
    return np.array(values)  # a copy, so that no pooled buffer stays in use
