"""`featurize`: computing a mosaic's features once, into a feature store.

The store's *manifest* has a *fingerprint* of the source files of each written chunk. A run computes
the chunks whose fingerprint is missing or outdated, in tiles of several chunks.
"""

import time
from contextlib import AbstractContextManager
from dataclasses import replace
from math import ceil
from typing import Any, Unpack

import numpy as np

from mrhmm_geo.api.step import Step, Stopwatch, Summary
from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.feature_store import reader, writer
from mrhmm_geo.feature_store.reader import (
    FINGERPRINT_ENTRY,
    KIND,
    MAX_CHUNK_SIDE,
    SIZE_ENTRY,
    Layout,
    build_record,
)
from mrhmm_geo.features.config import FeatureConfig
from mrhmm_geo.model.model import Model
from mrhmm_geo.options import FeaturizeOptions, PathLike, accept_options
from mrhmm_geo.prediction import tiling
from mrhmm_geo.prediction.inputs import load_model
from mrhmm_geo.storage import filesystem
from mrhmm_geo.storage.paths import compute_digest
from mrhmm_geo.storage.provenance import Provenance, check_output, protect_inputs
from mrhmm_geo.window import Window

_CHECKPOINT_TIME_FRACTION = 0.02
"""The fraction of the client's time that may go into saving the manifest. A higher value loses
fewer finished chunks if the client is killed."""


@accept_options(FeaturizeOptions)
def featurize(
    images: Any,
    output: PathLike,
    *,
    model: Model | PathLike | None = None,
    **options: Unpack[FeaturizeOptions],
) -> Summary:
    """Write a Zarr feature store that `train`, `classify` and `predict` accept as imagery.

    An unfinished store is finished, and one that is overwritten keeps the chunks whose files have
    not changed. A `tile_size` below 1,024 is the chunk size of a new store.

    Parameters
    ----------
    images : path, list of paths, xarray.DataArray or xarray.Dataset
        Files, globs, directories or URLs that form one mosaic; or an array.
    output : path
        The store to write: a directory or an object storage URL that every worker can write to.
    model : Model or path, optional
        A model whose bands and wavelet the store takes.

    Returns
    -------
    Summary
        What was computed and reused.

    Raises
    ------
    InputError
        If an input or option is invalid, or `output` exists and may not be replaced. Anything
        other than a feature store is never replaced.
    OSError
        If a read or write fails, or an input changes during the run.

    Examples
    --------
    >>> mg.featurize("ortho/", "features.zarr")
    >>> mg.classify("features.zarr", "model.npz", "map.tif")
    """
    step = StoreStep(images, output, None if model is None else load_model(model), options)
    step.execute(lambda: Executor.from_options(options))
    return step.summary


class StoreStep(Step):
    """The step that writes or updates a feature store."""

    def __init__(
        self, images: Any, output: PathLike, model: Model | None, options: FeaturizeOptions
    ) -> None:
        self._stopwatch = Stopwatch()
        self.path = filesystem.resolve_output_path(output)
        super().__init__(images, model, options)
        source = self.source
        transform = source.profile.transform
        if transform and transform.projection and not transform.input_magnitudes:
            raise InputError(
                f"The imagery has {transform.input_profile.band_count} bands, which need the "
                "projection of a trained model. Pass `model`, or select fewer with `bands`."
            )
        self._is_pinned = bool(model and options["bands"])
        protect_inputs([self.path], source.paths)
        config = (
            model.classifier.feature_config
            if model
            else FeatureConfig(options["wavelet"] or "haar")
        )
        grid = source.georeference
        self._layout = Layout(grid, source.profile, config, block_offset=grid.block_offset)
        self._shared_provenance = Provenance(
            recipe=compute_digest(config.wavelet),
            grid=compute_digest(grid.compute_fingerprint(), grid.block_offset),
            bands=compute_digest(source.profile.to_json(), self._is_pinned),
        )
        """The provenance of everything that all chunks depend on."""
        self.provenance = self._shared_provenance.extend(imagery=source.compute_fingerprint())
        self.summary = Summary(self.path, grid.shape, seconds=self._stopwatch.seconds)
        self.up_to_date = self._inspect_store()
        self.summary.up_to_date = self.up_to_date
        self.summary.published = self.up_to_date
        self._stopwatch.record_phase("plan")

    def lock(self) -> AbstractContextManager:
        return filesystem.lock_output(filesystem.get_sibling_path(self.path, ".lock"), self.path)

    def plan(self, executor: Executor) -> None:
        """Group the missing and outdated chunks into tiles."""
        executor.check_workers([self.path])
        self._inspect_store()  # another run may have held the lock until now
        side = self._layout.chunk_side
        tile_size = self.options["tile_size"]
        shape = tiling.choose_tile_shape(
            self.source,
            halo=self._layout.feature_config.halo,
            bytes_per_pixel=4 * self._layout.profile.band_count + 4,
            thread_count=executor.thread_count,
            tile_size=None if tile_size is None else ceil(tile_size / side) * side,
            side_multiple=side,
        )
        is_pending = self._manifest[..., FINGERPRINT_ENTRY] != self._fingerprints
        self._pending_tiles = _group_chunks(is_pending, side, shape)
        occupied_count = len(_group_chunks(self._fingerprints > 0, side, shape))
        self.summary.dry_run = self.options["dry_run"]
        self.summary.tile_shape = shape
        self.summary.set_tile_counts(
            total=tiling.count_tiles(shape, self._layout.chunk_grid.scale(side)),
            run=len(self._pending_tiles),
            reused=occupied_count - len(self._pending_tiles),
        )
        self._stopwatch.record_phase("plan")

    def run(self, executor: Executor) -> None:
        """Mark the store unfinished, write the pending chunks, and mark it complete."""
        path = self.path
        layout = self._layout
        footprints = self.source.footprints
        record = build_record(self.provenance.to_record(), layout, footprints, self._is_pinned)
        if self._needs_reset:  # the previous manifest must not outlive its record
            writer.remove_manifest(path)
        writer.write_record(path, record)
        if self._needs_reset:
            writer.reset_arrays(path, layout)
        writer.write_manifest(path, self._manifest)
        executor.check_workers([path])  # the workers can see a new store only now
        try:
            with writer.acquire_token(path) as token:
                self._run_tiles(executor, token)
        finally:
            writer.write_manifest(path, self._manifest)
        if reader.find_damaged_chunks(path, layout, self._manifest).any():
            raise OSError(
                f"Chunks that workers wrote are missing from {path}. Mount the same file system "
                "at that path on every worker, or use s3://, and run again."
            )
        self.verify_imagery()
        writer.remove_unlisted_chunks(path, layout, self._manifest)
        writer.write_record(path, record, self._manifest)
        self.summary.published = True
        self._stopwatch.record_phase("tiles")

    def _inspect_store(self) -> bool:
        """Load the manifest of the reusable chunks, and return whether the store is up to date."""
        record = reader.read_record(self.path)
        if record is None and not filesystem.is_missing_or_empty(self.path):
            raise InputError(
                f"{self.path} exists and is not a feature store of mrhmm-geo, so it is never "
                "replaced, even with `overwrite=True`. Choose another path, or remove it."
            )
        is_current = False
        contents = None
        self.summary.reason = self._shared_provenance.describe_changes(record)
        if record:
            status = check_output(self.path, KIND, self.provenance, record, self.options)
            is_current = status.up_to_date and bool(record.get("complete"))
            if not self.summary.reason and not self.options["force"]:
                contents = reader.read_layout_and_manifest(self.path, record)
        self._needs_reset = contents is None
        if contents:
            self._layout, self._manifest = contents
        else:
            requested_side = min(self.options["tile_size"] or MAX_CHUNK_SIDE, MAX_CHUNK_SIDE)
            side, _ = tiling.choose_tile_shape(self.source, tile_size=requested_side)
            self._layout = replace(self._layout, chunk_side=side)
            self._manifest = np.zeros(self._layout.manifest_shape, np.uint64)
        self._fingerprints = self._compute_fingerprints()
        is_stale = self._manifest[..., FINGERPRINT_ENTRY] != self._fingerprints
        is_stale |= reader.find_damaged_chunks(self.path, self._layout, self._manifest)
        self._manifest[is_stale] = 0
        return is_current and not self._needs_reset and not is_stale.any()

    def _compute_fingerprints(self) -> np.ndarray:
        """Return uint64 (row, column): each chunk's fingerprint, or 0 if no file touches it."""
        layout = self._layout
        side = layout.chunk_side
        fingerprints = np.zeros(layout.chunk_grid.shape, np.uint64)
        parts = (
            part.intersect(layout.georeference.window) for part in self.source.occupied_windows
        )
        windows = [layout.extend_to_features(part) for part in parts if part.size]
        extent = layout.extend_to_features(layout.georeference.window)
        for chunk in tiling.list_occupied_tiles(windows, (side, side), extent):
            window = writer.get_input_window([chunk.snap(side)], layout)
            chunk_digest = compute_digest(
                tuple(map(int, chunk)), self.source.crop(window).compute_fingerprint()
            )
            # The lowest bit is set, so that no fingerprint is 0.
            fingerprints[layout.get_chunk_index(chunk)] = int(chunk_digest[:16], 16) | 1
        return fingerprints

    def _run_tiles(self, executor: Executor, token: bytes) -> None:
        def build_input(chunks: list[Window]) -> Any:
            return self.source.build_task_input(
                writer.get_input_window(chunks, self._layout), chunks
            )

        shared = self.path, self._layout, token, self.preprocessor.read
        next_checkpoint = 0.0
        for chunks, chunk_entries in executor.map(
            writer.write_tile, self._pending_tiles, shared, "Computing features", build_input
        ):
            for chunk, entries in zip(chunks, chunk_entries, strict=True):
                index = self._layout.get_chunk_index(chunk)
                self._manifest[*index, SIZE_ENTRY:] = entries or 0
                self._manifest[*index, FINGERPRINT_ENTRY] = self._fingerprints[index]
            now = time.monotonic()
            if now >= next_checkpoint:
                writer.write_manifest(self.path, self._manifest)
                next_checkpoint = now + (time.monotonic() - now) / _CHECKPOINT_TIME_FRACTION


def _group_chunks(
    is_selected: np.ndarray, chunk_side: int, tile_shape: tuple[int, int]
) -> list[list[Window]]:
    """Return the windows of the chunks in the mask `is_selected` (row, column), grouped by tile."""
    chunks_by_tile: dict[tuple[int, int], list[Window]] = {}
    for row, column in np.argwhere(is_selected).tolist():
        chunk = Window(row, column, row + 1, column + 1).scale(chunk_side)
        tile_index = chunk.top // tile_shape[0], chunk.left // tile_shape[1]
        chunks_by_tile.setdefault(tile_index, []).append(chunk)
    return list(chunks_by_tile.values())
