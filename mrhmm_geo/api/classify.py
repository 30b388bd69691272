"""`classify`: classifying a mosaic into a Cloud Optimized GeoTIFF.

A worker *stages* each finished tile in a work directory, under a *fingerprint* of its inputs. A
later run reuses the tiles whose fingerprints are unchanged. When all tiles are staged and the
quality gates pass, workers assemble them into the map; otherwise the map is *held*.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, Unpack

from mrhmm_geo.api.ancillary import AncillaryInputs
from mrhmm_geo.api.step import Step, Stopwatch, Summary
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.execution.worker import StorageAccess
from mrhmm_geo.geo.alignment import crop_grid
from mrhmm_geo.geo.area_of_interest import open_area_of_interest
from mrhmm_geo.geo.global_grid import compute_grid_digest
from mrhmm_geo.hmm.inference import DecodingOptions
from mrhmm_geo.imagery import stac
from mrhmm_geo.labels.legend_table import resolve_map_legend
from mrhmm_geo.legend import GENERATED_CODES_KEY
from mrhmm_geo.maps import metadata, stac_item, staging, writer, zarr_map
from mrhmm_geo.maps.staging import INPUT_CACHE_NAME, PackedFile, WorkDirectory
from mrhmm_geo.model.model import Model
from mrhmm_geo.options import ClassifyOptions, PathLike, accept_options, check_path_characters
from mrhmm_geo.prediction import tile_reuse, tiling
from mrhmm_geo.prediction.diagnosis import check_has_valid_pixels
from mrhmm_geo.prediction.imagery_sample import SAMPLE_KEY, sample_fingerprints
from mrhmm_geo.prediction.inputs import load_model
from mrhmm_geo.prediction.sieve import resolve_min_area
from mrhmm_geo.prediction.tile_task import MapSettings, run_tile
from mrhmm_geo.radiometry import estimation
from mrhmm_geo.storage import filesystem
from mrhmm_geo.storage.input_cache import InputCache
from mrhmm_geo.storage.paths import compute_digest, redact_urls, resolve_path
from mrhmm_geo.storage.provenance import Provenance, check_output, protect_inputs
from mrhmm_geo.window import Window

log = logging.getLogger(__name__)

_BATCH_SIZE = 16
"""The most tiles in one cluster task. Dask's overhead for a task is about 2% of a tile's time, but
a killed worker loses its whole batch. Batches shrink towards the end of a run."""

_VERIFY_BATCH_SIZE = 256
"""The most staged tiles that one cluster task verifies. Each takes only milliseconds."""


@accept_options(ClassifyOptions)
def classify(
    images: Any, model: Model | PathLike, output: PathLike, **options: Unpack[ClassifyOptions]
) -> Summary:
    """Classify imagery, and write the map as a Cloud Optimized GeoTIFF or a Zarr group.

    Tiles that an interrupted run finished are reused. If `output` was made from the same inputs
    and settings, nothing runs. `overwrite="own"` replaces only an earlier, unedited map.

    Parameters
    ----------
    images : path, list of paths, xarray.DataArray or xarray.Dataset
        Files, globs, directories or URLs that form one mosaic; a feature store; an array; or
        STAC items, as a pystac object, a pystac-client search or a JSON file.
    model : Model or path
        The trained model.
    output : path
        The map to write: a local path or an object storage URL. The suffix .zarr selects Zarr.

    Returns
    -------
    Summary
        What was computed, reused, corrected and published.

    Raises
    ------
    InputError
        If an input or option is invalid, the imagery does not match the model, or `output`
        exists and may not be replaced.
    OSError
        If a read or write fails, or an input changes during the run.

    Examples
    --------
    >>> summary = mg.classify("ortho/", "model.npz", "map.tif", confidence="confidence.tif")
    >>> print(summary)
    """
    step = MapStep(images, model, output, options)
    step.execute(lambda: Executor.from_options(options))
    return step.summary


class QualityGate(Protocol):
    """A check that a map must pass, after its tiles are classified, to be published."""

    def find_failure(self, step: MapStep) -> str | None:
        """Return why the map of `step` must be held, or None if it passes."""


class MapStep(Step):
    """The step that writes a map and, optionally, its confidence raster.

    A map that fails one of `gates` is held, as is one with a severe radiometric anomaly if
    `hold_severe_anomalies` is true. With `skip_gates`, failures are only logged.
    """

    def __init__(
        self,
        images: Any,
        model: Model | PathLike,
        output: PathLike,
        options: ClassifyOptions,
        *,
        gates: Sequence[QualityGate] = (),
        hold_severe_anomalies: bool = False,
        skip_gates: bool = False,
    ) -> None:
        self._stopwatch = Stopwatch()
        self._gates = gates
        self._hold_severe_anomalies = hold_severe_anomalies
        self._skip_gates = skip_gates
        self.model = load_model(model)
        self.outputs = [
            filesystem.resolve_output_path(path)
            for path in (output, options["confidence"])
            if path is not None
        ]
        check_path_characters(options["work_dir"] or "")
        self._work_directory = WorkDirectory.for_output(self.outputs[0], options["work_dir"])
        self._input_cache = InputCache(
            None if options["force"] else self._work_directory.read_file(INPUT_CACHE_NAME)
        )
        super().__init__(images, self.model, options, self._input_cache)
        grid = self.source.georeference
        has_confidence = len(self.outputs) > 1
        area = None if options["aoi"] is None else open_area_of_interest(options["aoi"], grid)
        other_inputs = [
            resolve_path(path)
            for path in (model, options["legend"])
            if path and not isinstance(path, Model)
        ]
        other_inputs += area.paths if area else ()
        self.legend, class_mapping = resolve_map_legend(self.model.legend, options["legend"])
        is_fine_grained = self.model.classifier.fine_grained
        self.ancillary = AncillaryInputs(options, self.legend, grid, is_fine_grained)
        other_inputs += self.ancillary.paths
        item_path = options["stac_item"]
        self._item_path = filesystem.resolve_output_path(item_path) if item_path else None
        all_outputs = [*self.outputs, *filter(None, [self._item_path])]
        protect_inputs(all_outputs, [*self.source.paths, *other_inputs])
        for path in filter(filesystem.is_zarr_path, self.outputs):
            zarr_map.check_target(path, grid)
        if self._item_path:
            stac_item.check_target(self._item_path, grid, options["overwrite"])
        min_area = resolve_min_area(options["min_area"], self.legend, grid)
        prior = self.ancillary.prior
        code_tables = self.legend.code_table, writer.CONFIDENCE_TABLE
        self._settings = MapSettings(
            classifier=self.model.classifier,
            decoding=DecodingOptions(
                options["decoder"], options["effort"], has_confidence, probabilities=bool(prior)
            ),
            min_area=min_area,
            area=area,
            grid=grid,
            window=area.window if area else grid.window,
            code_tables=code_tables[: len(self.outputs)],
            compress=options["compress"],
            class_mapping=class_mapping,
            prior=prior,
        )
        self._shared_provenance = self._build_shared_provenance()
        self.provenance = self._shared_provenance.extend(
            grid=grid.compute_fingerprint(),
            area=area.compute_fingerprint() if area else None,
            imagery=self.source.compute_fingerprint(),
            overrides=self.ancillary.compute_override_fingerprint(self._settings.window),
        )
        self.summary = Summary(
            self.outputs[0],
            self._settings.window.shape,
            confidence=self.outputs[1] if has_confidence else None,
            seconds=self._stopwatch.seconds,
        )
        self.up_to_date = self._check_outputs()
        if self.up_to_date:
            self._restore_summary()
        self._file_stems: dict[Window, str] = {}
        self._staged_tiles: dict[Window, tile_reuse.StagedTile] = {}
        self._tile_inputs = tile_reuse.TileInputs(self.source, self._settings)
        self._stopwatch.record_phase("plan")

    def execute(self, connect: Callable[[], Executor]) -> None:
        """Make the map unless it is up to date, and then its STAC item."""
        super().execute(connect)
        if self._item_path and self.summary.published and not self.options["dry_run"]:
            self._write_stac_item(self._item_path)

    def _write_stac_item(self, path: str) -> None:
        time_range = None
        if stac.is_stac(self._images):
            starts, ends = zip(
                *map(stac.get_time_range, stac.list_items(self._images)), strict=True
            )
            time_range = min(starts), max(ends)
        grid = crop_grid(self.source.georeference, self._settings.window)
        digest = self.provenance.digest
        stac_item.write_item(path, self.outputs, grid, self.legend, digest, time_range)

    def lock(self) -> AbstractContextManager:
        return self._work_directory.lock(self.outputs[0])

    def plan(self, executor: Executor) -> None:
        """Estimate the radiometry, and list the tiles and those of them that are staged."""
        settings = self._settings
        executor.check_workers(self.ancillary.raster_paths)
        previous_plan = self._work_directory.read_plan()
        self._estimate_radiometry(executor)
        tile_provenance = self._shared_provenance.extend(confidence=settings.decoding.confidence)
        previous_shape = previous_plan.get("settings", {}).get("tile_shape")
        can_resume = tile_provenance.extend(tile_shape=previous_shape).match_record(previous_plan)
        if can_resume and not self.options["tile_size"]:
            # The shape is kept although the number of workers may have changed.
            shape = tuple(previous_shape)
        else:
            shape = self._choose_tile_shape(executor)
        self._plan = tile_provenance.extend(tile_shape=shape)
        # The tiles start at the map's corner, as its blocks do, unless staged ones can be reused.
        top, left, _, _ = settings.global_edges
        origin = previous_plan.get("tile_origin", (top, left)) if can_resume else (top, left)
        kept_offset = (top - origin[0]) % shape[0], (left - origin[1]) % shape[1]
        for offset in dict.fromkeys([kept_offset, (0, 0)]):
            self._list_tiles(shape, offset, tile_provenance)
            if not self.options["force"]:
                self._find_staged_tiles(executor)
            if self._staged_tiles:
                break
        self._tile_origin = top - offset[0], left - offset[1]

        summary = self.summary
        summary.dry_run = self.options["dry_run"]
        summary.tile_shape = shape
        summary.set_tile_counts(
            total=tiling.count_tiles(shape, settings.window, offset),
            run=len(self._file_stems) - len(self._staged_tiles),
            reused=len(self._staged_tiles),
        )
        if self.options["force"]:
            summary.reason = "the run is forced"
        elif not self._staged_tiles and (
            previous := previous_plan or metadata.read_record(self.outputs[0])
        ):
            default_reason = "none was kept, or the imagery changed under every one"
            summary.reason = self._plan.describe_changes(previous) or default_reason
            log.info("No tile is reused: %s.", summary.reason)
        self._stopwatch.record_phase("plan")

    def run(self, executor: Executor) -> None:
        """Classify the tiles that are not staged, apply the quality gates, and publish the map."""
        self._executor = executor
        with self._open_work_directory():
            writer.discard_pending_files(self.outputs, self._work_directory)
            self._work_directory.write_plan(
                self._plan.to_record() | {"tile_origin": self._tile_origin}
            )
            self._save_input_cache()
            self._retile_staged_tiles(executor)
            self._run_tiles(executor)
            self._apply_gates()
            if not self.summary.held:
                self._publish(executor)

    def write_held_map(self) -> str:
        """Write a held map into the work directory, and return its path."""
        paths = [self._work_directory.held_map_path]
        with self.lock(), self._open_work_directory():
            writer.discard_pending_files(paths, self._work_directory)
            with self._build_staged_map().publish(paths, self._executor):
                return paths[0]

    def describe_model_classes(self) -> list[dict[str, Any]]:
        """Return the code and name of each class of the model, and its code in the map."""
        legend = self.model.legend
        indices = self._settings.class_mapping or range(len(legend))
        return [
            {"code": code, "name": name, "map_code": self.legend.codes[index]}
            for code, name, index in zip(legend.codes, legend.names, indices, strict=True)
        ]

    # Planning

    def _build_shared_provenance(self) -> Provenance:
        """Return the provenance of everything that all tiles depend on."""
        settings = self._settings
        legend_digest = None
        if self.options["legend"]:
            legend = self.legend
            class_mapping = list(settings.class_mapping)
            legend_digest = compute_digest(
                legend.codes, legend.names, legend.colours, class_mapping
            )
        return Provenance(
            model=self.model.digest,
            georeferencing=compute_grid_digest(settings.grid.transform, settings.grid.crs),
            decoder=self.options["decoder"],
            effort=self.options["effort"],
            min_area=settings.min_area,
            adapt=self.options["adapt"],
            compress=settings.compress,
            legend=legend_digest,
            prior=settings.prior and settings.prior.compute_fingerprint(),
        )

    def _check_outputs(self) -> bool:
        """Return whether all outputs are up to date. Raise InputError if one must be kept."""
        statuses = [
            check_output(
                path,
                kind,
                self.provenance,
                metadata.read_record(path),
                self.options,
                verify=metadata.verify_map,
            )
            for path, kind in zip(self.outputs, metadata.LAYER_KINDS, strict=False)
        ]
        return all(status.up_to_date for status in statuses)

    def _restore_summary(self) -> None:
        """Fill in the summary from the record of the map that is up to date."""
        record = metadata.read_record(self.outputs[0]) or {}
        summary = self.summary
        summary.up_to_date = True
        summary.published = True
        summary.pixels = record["pixels"]
        summary.decided = {int(side): fraction for side, fraction in record["decided"].items()}
        summary.unusual = record["unusual"]
        summary.alarms = record["alarms"]
        summary.corrections = record["corrections"]
        summary.overridden = record["overridden"]
        summary.previous_map = record["previous_map"]
        summary.changed_share = record["changed_share"]

    def _estimate_radiometry(self, executor: Executor) -> None:
        """Report the anomalies that remain after correction, even if `adapt` is "off"."""
        source = self.source
        summary = self.summary
        if self.model.radiometry:
            # A cached sample has passed the range check with the same `allow_mismatch`.
            check_key = self.model.digest, self.options["allow_mismatch"]
            estimate = estimation.estimate_radiometry(
                source,
                self.model.radiometry,
                executor,
                self.preprocessor.read,
                self._input_cache,
                check_key,
            )
            area = self._settings.window
            summary.alarms = estimation.report_anomalies(source, estimate.anomalies, area)
            summary.unusual = [anomaly["file"] for anomaly in summary.alarms]
            if self.options["adapt"] == "auto":
                self.preprocessor = replace(self.preprocessor, correction=estimate.correction)
                summary.corrections = estimation.describe_corrections(source, estimate.correction)
        self._stopwatch.record_phase("light")

    def _choose_tile_shape(self, executor: Executor) -> tuple[int, int]:
        settings = self._settings
        return tiling.choose_tile_shape(
            self.source,
            halo=self.source.select_halo(settings.first_pass_halo, settings.max_halo),
            classifier=settings.classifier,
            bytes_per_pixel=settings.bytes_per_pixel,
            thread_count=executor.thread_count,
            tile_size=self.options["tile_size"],
            area=settings.window,
        )

    def _list_tiles(
        self, shape: tuple[int, int], offset: tuple[int, int], provenance: Provenance
    ) -> None:
        """Fill `_file_stems` with the tiles that start `offset` before the map's corner."""
        area = self._settings.area
        windows = self.source.occupied_windows
        tiles = tiling.list_occupied_tiles(windows, shape, self._settings.window, offset)
        self._file_stems = {
            tile: staging.format_tile_stem(tile, self._compute_tile_fingerprint(tile, provenance))
            for tile in tiling.sort_for_sharing(tiles, shape, self.source)
            if area is None or area.has_overlap(tile)
        }

    def _compute_tile_fingerprint(self, tile: Window, provenance: Provenance) -> str:
        """Return a digest of the inputs of `tile`. No part of it may depend on the corner."""
        covered, inputs = self._tile_inputs.describe_tile(tile)
        window = self._settings.get_input_window(covered)
        return compute_digest(
            provenance.digest,
            inputs,
            self.preprocessor.crop(window).list_signatures(),
            self.ancillary.compute_override_fingerprint(covered),
        )

    def _find_staged_tiles(self, executor: Executor) -> None:
        """Fill `_staged_tiles` with the undamaged files that were made from the same inputs."""
        get_fingerprint = staging.get_tile_fingerprint
        tiles = {get_fingerprint(stem): tile for tile, stem in self._file_stems.items()}
        names = self._work_directory.list_names(staging.TILE_SUFFIX)
        for name, (file, statistics) in executor.map_with_fallback(
            staging.verify_tile,
            [name for name in names if get_fingerprint(name) in tiles],
            self._work_directory,
            "Verifying tiles",
            batch_size=_VERIFY_BATCH_SIZE,
        ):
            if file:
                self._staged_tiles[tiles[get_fingerprint(name)]] = file, statistics

    # Running

    def _open_work_directory(self) -> AbstractContextManager:
        return self._work_directory.open(file.name for file, _ in self._staged_tiles.values())

    def _save_input_cache(self) -> None:
        if content := self._input_cache.serialize():
            with suppress(OSError):  # without the cache, the next run only reads more
                self._work_directory.write_file(INPUT_CACHE_NAME, content)
        self._input_cache = InputCache()  # releases the memory

    def _retile_staged_tiles(self, executor: Executor) -> None:
        """Convert the reused tiles that hold the blocks of a map with another extent."""
        outdated = [
            (tile, self._file_stems[tile], staged)
            for tile, staged in self._staged_tiles.items()
            if tile_reuse.needs_retiling(staged, self._settings)
        ]
        if not outdated:
            return
        shared = self._settings, self._work_directory
        for (tile, _, _), staged in executor.map_with_fallback(
            tile_reuse.retile_staged_tile, outdated, shared, "Retiling", batch_size=_BATCH_SIZE
        ):
            self._staged_tiles[tile] = staged
        self._work_directory.discard_files([file.name for _, _, (file, _) in outdated])

    def _run_tiles(self, executor: Executor) -> None:
        def build_input(tile: Window) -> Any:
            window = self._settings.get_input_window(tile)
            preprocessor = self.preprocessor.crop(window)
            arguments = tile, self._file_stems[tile], self.ancillary.crop_overrides(tile)
            return self.source.build_task_input(window, preprocessor, *arguments)

        pending = [tile for tile in self._file_stems if tile not in self._staged_tiles]
        shared = self._settings, self._work_directory, StorageAccess()
        batch_size = self.source.limit_batch_size(_BATCH_SIZE)
        relayed_count = 0
        for tile, (file, statistics) in executor.map(
            run_tile, pending, shared, "Classifying", build_input, batch_size
        ):
            if isinstance(file, PackedFile):
                file = self._work_directory.save(file)
                relayed_count += 1
            self._staged_tiles[tile] = file, statistics
        if relayed_count:
            message = "The client staged %d tiles for workers that cannot write to %s."
            log.info(message, relayed_count, self._work_directory.path)
        self._summarize_tiles()
        self.ancillary.update_summary(self.summary, [row for _, row in self._staged_tiles.values()])
        self._stopwatch.record_phase("tiles")

    def _summarize_tiles(self) -> None:
        """Set the summary's `pixels` and `decided` from the staged tiles."""
        summary = self.summary
        counts_by_side: dict[int, float] = defaultdict(float)
        for tile in self._file_stems:
            _, statistics = self._staged_tiles[tile]
            summary.pixels += statistics["pixels"]
            for side, count in statistics["decided"]:
                counts_by_side[side] += count
        summary.decided = {
            side: round(counts_by_side[side] / max(summary.pixels, 1), 4)
            for side in sorted(counts_by_side, reverse=True)
        }

    def _apply_gates(self) -> None:
        summary = self.summary
        for gate in self._gates:
            self._handle_gate_result(gate.find_failure(self))
        if not summary.pixels and not summary.held:
            check_has_valid_pixels(self.source, self.source.list_probe_windows())
        anomaly_failure = estimation.find_anomaly_failure(
            summary.alarms,
            metadata.read_record(self.outputs[0]),
            hold_unusual=self.options["hold_unusual"],
            hold_severe=self._hold_severe_anomalies,
        )
        self._handle_gate_result(anomaly_failure)

    def _handle_gate_result(self, failure_reason: str | None) -> None:
        """Hold the map for the first failure or, with `skip_gates`, log every failure."""
        if failure_reason and self._skip_gates:
            log.warning("Skipped a failed quality gate: %s", failure_reason)
        else:
            self.summary.held = self.summary.held or failure_reason

    def _publish(self, executor: Executor) -> None:
        with self._build_staged_map().publish(self.outputs, executor):
            self.verify_imagery()
            self.ancillary.verify()
            self._check_outputs()  # another program may have written one during a long run
        self.summary.published = True
        self._work_directory.delete_held_map()
        if not self.options["keep_tiles"]:
            self._work_directory.clear(executor)
        self._stopwatch.record_phase("write")

    def _build_staged_map(self) -> writer.StagedMap:
        area = self._settings.window
        tiles = [
            (tile.relative_to(area), self._staged_tiles[tile][0])
            for tile in self._file_stems
            if self._staged_tiles[tile][1]["pixels"]
        ]
        return writer.StagedMap(
            self._work_directory,
            tiles,
            crop_grid(self.source.georeference, area),
            self.legend,
            self._build_record(),
            self._settings.compress,
        )

    def _build_record(self) -> dict[str, Any]:
        """Return the metadata that the map embeds, which `docs/formats.md` describes."""
        area = self._settings.window
        summary = self.summary
        files = [
            (Path(name).name, *map(int, part.relative_to(area)))
            for name, window in self.source.footprints
            if (part := window.intersect(area)).size
        ]
        listed_names = {name for name, *_ in files}
        all_names = dict.fromkeys(Path(redact_urls(path)).name for path in self.source.paths)
        return self.provenance.to_record() | {
            "pixels": summary.pixels,
            "decided": summary.decided,
            "unusual": summary.unusual,
            "alarms": summary.alarms,
            "corrections": summary.corrections,
            "overridden": summary.overridden,
            "previous_map": summary.previous_map,
            "changed_share": summary.changed_share,
            "files": files,
            "other_files": [
                name for name in all_names if name not in listed_names and ".aux" not in name
            ],
            SAMPLE_KEY: sample_fingerprints(self.source, area),
            GENERATED_CODES_KEY: self.model.has_generated_codes(self.options["legend"]),
            "model_classes": self.describe_model_classes(),
            "confidence": summary.confidence and metadata.format_confidence_path(*self.outputs),
            "mask_reach": round(self.source.mask_coverage, 4),
        }
