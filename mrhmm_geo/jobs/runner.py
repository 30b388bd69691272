"""Run a job: train, featurize, classify, measure and report, skipping what is up to date.

Every run writes its `JobResult` to the job's JSON *summary* file. The next run reads that file to
reuse the results of the steps whose inputs have not changed.
"""

import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Unpack

import mrhmm_geo as mg
from mrhmm_geo import _version
from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.analysis.estimates import format_fraction_estimate
from mrhmm_geo.api.classify import MapStep, QualityGate
from mrhmm_geo.api.featurize import StoreStep
from mrhmm_geo.api.step import Summary
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.imagery.header import read_dataset_georeference
from mrhmm_geo.imagery.source import Source
from mrhmm_geo.imagery.stac import is_stac
from mrhmm_geo.jobs import inspection, results
from mrhmm_geo.jobs.class_shift_gate import ClassShiftGate
from mrhmm_geo.jobs.cluster import open_cluster
from mrhmm_geo.jobs.gates import (
    ClassLossGate,
    ClassMatch,
    CoverageGate,
    PublishedMap,
    compute_area_change,
    measure_published_areas,
)
from mrhmm_geo.jobs.job_file import Job, load_job
from mrhmm_geo.maps.metadata import LAYER_KINDS, read_record, verify_map
from mrhmm_geo.option_parsers import split_override_settings
from mrhmm_geo.options import (
    ClassifyOptions,
    FeaturizeOptions,
    JobOptions,
    Overwrite,
    PathLike,
    TrainOptions,
    accept_options,
    parse_options,
)
from mrhmm_geo.prediction.inputs import list_files, open_source
from mrhmm_geo.report import page
from mrhmm_geo.report.locations import Location
from mrhmm_geo.storage.filesystem import (
    get_canonical_path,
    get_sibling_path,
    lock_output,
    read_prefix,
    resolve_output_path,
    write_atomically,
)
from mrhmm_geo.storage.gdal import read_raster
from mrhmm_geo.storage.paths import redact_urls
from mrhmm_geo.storage.provenance import (
    check_marked_file,
    check_replaceable,
    protect_inputs,
)

log = logging.getLogger(__name__)

JobStatus = Literal["published", "up to date", "held", "failed", "stopped", "planned"]

_SUMMARY_MARKER = b'"generator": "mrhmm-geo '
"""Identifies a summary file that this package wrote."""

_MAX_SUMMARY_BYTES = 64 << 20
"""A longer previous summary is ignored, so the results are computed again."""

_ACCURACY_LINE = "Accuracy {accuracy:.1%} on {pixels:,} reference pixels."
_STRATIFIED_ACCURACY_LINE = "Accuracy {estimate} from {pixels:,} stratified points."


@dataclass
class JobResult:
    """The result of `run`. Its attributes are the fields of the job's summary file.

    The attribute of a step that did not run is None.

    Attributes
    ----------
    status : {"published", "up to date", "held", "failed", "stopped", "planned"}
        "held" means that the map failed a quality gate, and "planned" is for a dry run. "failed"
        and "stopped" occur only in the summary file, because `run` then raises.
    error : str or None
        Why the run failed or stopped.
    started : str
        The start time in UTC, in ISO 8601 format.
    seconds : dict
        The wall time of each step that began.
    files : int
        The number of files that `images` named.
    training : {"trained", "up to date", "would train"} or None
        None if the job has no `[train]` table.
    model : dict or None
        The result of `Model.to_dict`.
    store : Summary or None
        The result of `featurize`.
    map : Summary or None
        The result of `classify`. `map.held` says why a map was held.
    areas : dict or None
        The result of `areas` for the entire map, as JSON values.
    evaluation : dict or None
        The result of `evaluate`, as JSON values.
    sample : dict or None
        The result of `sample`, as JSON values.
    polygons : dict or None
        The result of `polygons`, as JSON values.
    zones : dict or None
        The `output` of the `[areas]` table, and the number of `zones` in it.
    comparison : dict or None
        The result of `compare`, as JSON values.
    area_change : list of dict or None
        For each class, its `name`, its area `before` and `now` in `unit`, and the relative
        `change` from the previously published map.
    locations : dict or None
        The report's lists of `errors`, `low_confidence` and `changes`, with their coordinates.
    report : str or None
        The path of the HTML report.
    published : str or None
        The provenance digest of the map that `areas` describes.
    making : str or None
        The provenance digest of `areas` and the other results.

    Examples
    --------
    ::

        result = mg.run("job.toml")
        if result.status == "held":
            print(result.map.held)
    """

    status: JobStatus = "failed"
    error: str | None = None
    started: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    seconds: dict[str, float] = field(default_factory=dict)
    files: int = 0
    training: Literal["trained", "up to date", "would train"] | None = None
    model: dict[str, Any] | None = None
    store: Summary | None = None
    map: Summary | None = None
    areas: dict[str, Any] | None = None
    evaluation: dict[str, Any] | None = None
    sample: dict[str, Any] | None = None
    polygons: dict[str, Any] | None = None
    zones: dict[str, Any] | None = None
    comparison: dict[str, Any] | None = None
    area_change: list[dict[str, Any]] | None = None
    locations: dict[str, list[dict[str, Any]]] | None = None
    report: str | None = None
    published: str | None = None
    making: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as JSON values, with the package version under "generator"."""
        return {"generator": f"mrhmm-geo {_version.VERSION}", **asdict(self)}

    def to_json(self) -> bytes:
        """Return the content of the summary file."""
        return json.dumps(self.to_dict(), indent=2).encode() + b"\n"

    def __str__(self) -> str:
        lines = [f"Imagery: {self.files:,} file(s).", f"Model: {self.training or 'given'}."]
        lines += [str(summary) for summary in (self.store, self.map) if summary]
        if self.training == "would train":
            lines.append("If the new model differs, every tile of the map runs.")
        accuracy_line = _ACCURACY_LINE, self.evaluation
        if self.evaluation and "stratified" in self.evaluation:
            estimate = format_fraction_estimate(self.evaluation, "accuracy")
            accuracy_line = _STRATIFIED_ACCURACY_LINE, self.evaluation | {"estimate": estimate}
        for template, values in (
            accuracy_line,
            ("Sample: {points:,} points in {output}", self.sample),
            ("Polygons: {polygons:,} in {output}", self.polygons),
            ("Zones: {zones:,} in {output}", self.zones),
            ("{changed_share:.1%} differs from the old map, errors included.", self.comparison),
        ):
            if values:
                lines.append(template.format(**values))
        if self.report:
            lines.append(f"Report: {self.report}")
        return "\n".join(lines)


@accept_options(JobOptions)
def run(job: PathLike | Mapping[str, Any], **options: Unpack[JobOptions]) -> JobResult:
    """Run a job, recomputing only the outputs whose inputs or settings changed.

    A job trains or loads a model, classifies the imagery, measures the map and writes an HTML
    report. It writes its JSON summary even if it fails.

    Parameters
    ----------
    job : path or mapping
        A TOML job file, or its keys: `images`, `model`, `output`, the options of `classify`, and
        the further keys and tables that the manual's page on jobs describes.
    overwrite : bool, default=False
        Also replace edited outputs and unrelated files. A job always replaces the unedited
        outputs of an earlier run.

    Returns
    -------
    JobResult
        Its `status` is "held" if the map failed a quality gate, which raises no error.

    Raises
    ------
    InputError
        If the job or one of its inputs is invalid, an output may not be replaced, or another run
        of the job is in progress.
    OSError
        If a file cannot be read or written, or an input changes during the run.

    Examples
    --------
    ::

        result = mg.run({"images": "ortho", "model": "model.npz", "output": "map.tif"})
        print(result.status, result.report)
    """
    settings = load_job(job)
    result = JobResult()
    overwrite: Overwrite = options["overwrite"] or "own"
    is_dry_run = options["dry_run"]
    _check_path_conflicts(settings)
    check_marked_file(settings.summary_path, _SUMMARY_MARKER, overwrite)
    with nullcontext() if is_dry_run else _record_summary(result, settings.summary_path):
        _check_outputs(settings, overwrite)
        with open_cluster(settings.cluster, is_dry_run) as get_executor:
            job_run = _JobRun(settings, result, get_executor, {**options, "overwrite": overwrite})
            if is_dry_run:
                job_run.plan()
            else:
                job_run.execute()
    return result


class _JobRun:
    """The steps of one run of a job, which fill in `result` as they finish."""

    def __init__(
        self,
        job: Job,
        result: JobResult,
        get_executor: Callable[[], Executor],
        run_options: Mapping[str, Any],
    ) -> None:
        self._job = job
        self._result = result
        self._get_executor = get_executor
        self._options = dict(job, **run_options, keep_tiles=True)
        self._published = PublishedMap.read(job.output)
        self._training_legend = job.train.legend if job.train else None
        self._previous_summary: dict[str, Any] = {}
        with suppress(ValueError, TypeError):
            content = read_prefix(job.summary_path, _MAX_SUMMARY_BYTES)
            self._previous_summary = dict(json.loads(content))
        output_paths = set(map(get_canonical_path, job.get_values("output", "confidence")))
        result.files = len(list_files(job.images) - output_paths) or 1

    def execute(self) -> None:
        """Run every step that is not up to date."""
        job = self._job
        if source := self._check_missing_files():
            self._result.status = "held"
            self._write_report(source, None, {})
            return
        with self._measure_time("model"):
            model = self._load_or_train_model()
            assert model is not None
        if job.store:
            with self._measure_time("features"):
                self._update_store(job.store, model)
        with self._measure_time("map"):
            step = self._create_map_step(job.store or job.images, model)
            old_areas = None
            if not step.up_to_date:  # measure the published map before it is replaced
                old_areas = measure_published_areas(
                    job.output, self._previous_summary, job.cluster.workers
                )
            self._update_map(step)
        if step.summary.published:
            self._report_published_map(step, old_areas)
        else:
            self._report_held_map(step, old_areas)

    def plan(self) -> None:
        """Validate the inputs and count the work, without writing anything."""
        job = self._job
        self._result.status = "planned"
        if self._check_missing_files():
            return
        model = self._load_or_train_model()
        grid = open_source(job.images, self._options, model).georeference
        results.compute_input_digest(job, grid)  # validates the reference labels and the zones
        is_store_current = job.store and self._update_store(job.store, model).up_to_date
        if model:
            images = job.store if is_store_current else job.images
            self._update_map(self._create_map_step(images, model))

    def _check_missing_files(self) -> Source | None:
        """Hold the map if too many of its source files are missing, and then return the imagery.

        This runs first, so that an incomplete upload changes no model, store or tile.
        """
        job = self._job
        if self._options["skip_gates"]:  # MapStep evaluates the same gate, and logs its failure
            return None
        if is_stac(job.images) and not job.assets:  # only the model says which files are read
            return None
        present_names = {Path(redact_urls(path)).name for path in list_files(job.images)}
        if not self._published or present_names >= {name for name, _ in self._published.footprints}:
            return None
        source = open_source(job.images, self._options)
        failure = CoverageGate(self._published, job.max_loss).find_source_failure(source)
        if not failure:
            return None
        self._result.map = Summary(job.output, source.georeference.shape, held=failure)
        return source

    def _load_or_train_model(self) -> mg.Model | None:
        """Return the job's model, or None in a dry run that would train it."""
        model = self._update_model() if self._job.train else mg.Model.load(self._job.model)
        self._result.model = model.to_dict() if model else None
        return model

    def _update_model(self) -> mg.Model | None:
        from mrhmm_geo.api.train import TrainStep

        job = self._job
        assert job.train is not None
        options = parse_options(TrainOptions, self._options | dict(job.train))
        # A mask file describes the job's imagery, and does not apply to other training imagery.
        if job.train.images and not isinstance(job.mask, int):
            options |= {"mask": None, "mask_values": None}
        if job.train.images and not is_stac(job.train.images):
            options["assets"] = None
        options["dry_run"] = self._options["dry_run"]
        images = job.train.images or job.images
        step = TrainStep(images, job.train.labels, job.model, options, map_output=job.output)
        step.execute(self._get_executor)
        if step.up_to_date:
            self._result.training = "up to date"
        else:
            self._result.training = "trained" if step.model else "would train"
        return step.model

    def _update_store(self, store: str, model: mg.Model | None) -> StoreStep:
        step = StoreStep(
            self._job.images, store, model, parse_options(FeaturizeOptions, self._options)
        )
        step.execute(self._get_executor)
        self._result.store = step.summary
        return step

    def _create_map_step(self, images: Any, model: mg.Model) -> MapStep:
        job = self._job
        gates: list[QualityGate] = []
        if self._published:
            gates.append(CoverageGate(self._published, job.max_loss))
            if job.train and job.max_loss < 1:
                gates.append(ClassLossGate(self._published, self._training_legend))
            if job.max_class_shift < 1:
                gates.append(
                    ClassShiftGate(
                        self._published,
                        job.max_class_shift,
                        self._training_legend,
                        self._get_executor,
                    )
                )
        return MapStep(
            images,
            model,
            job.output,
            parse_options(ClassifyOptions, self._options),
            gates=gates,
            hold_severe_anomalies=True,
            skip_gates=self._options["skip_gates"],
        )

    def _update_map(self, step: MapStep) -> None:
        step.execute(self._get_executor)
        self._result.map = step.summary

    def _report_held_map(self, step: MapStep, old_areas: dict[str, Any] | None) -> None:
        preview_path = step.write_held_map()
        areas = mg.areas(preview_path, workers=self._job.cluster.workers).to_dict()
        self._result.area_change = compute_area_change(old_areas, areas, self._match_classes(step))
        self._result.status = "held"
        self._inspect_map(step, preview_path)

    def _report_published_map(self, step: MapStep, old_areas: dict[str, Any] | None) -> None:
        job = self._job
        result = self._result
        result.status = "up to date" if step.up_to_date else "published"
        are_results_reused = self._update_results(step)
        result.published = step.provenance.digest
        if step.up_to_date and self._previous_summary.get("published") == result.published:
            result.area_change = self._previous_summary.get("area_change")
        else:
            class_match = self._match_classes(step)
            result.area_change = compute_area_change(old_areas, result.areas or {}, class_match)
        is_report_current = are_results_reused and "locations" in self._previous_summary
        if is_report_current and step.up_to_date and read_prefix(job.report_path, 1):
            result.locations = self._previous_summary["locations"]
            result.report = job.report_path
        else:
            self._inspect_map(step, job.output)

    def _match_classes(self, step: MapStep) -> ClassMatch | None:
        """Match the classes of `step` with the published map's. Return None if there is none."""
        if not self._published:
            return None
        return ClassMatch.from_record(self._published.record, step, self._training_legend)

    def _update_results(self, step: MapStep) -> bool:
        """Run the result steps, or copy them from the previous summary. Return whether copied."""
        job = self._job
        previous = self._previous_summary
        input_digest = results.compute_input_digest(
            job, read_raster(job.output, read_dataset_georeference)
        )
        provenance = step.provenance.extend(report=job.report_path, results=input_digest)
        # The signatures of the outputs are included, so that a deleted one is written again.
        is_unchanged = provenance.extend(files=results.read_output_signatures(job)).match_record(
            previous
        )
        is_reusable = is_unchanged and not self._options["force"] and not previous["error"]
        executor = None if step.up_to_date else self._get_executor()
        for name, run_step in results.iter_steps(job, self._options, executor):
            if is_reusable:
                setattr(self._result, name, previous[name])
            else:
                with self._measure_time(name):
                    setattr(self._result, name, run_step())
        self._result.making = provenance.extend(files=results.read_output_signatures(job)).digest
        return is_reusable

    def _inspect_map(self, step: MapStep, map_path: str) -> None:
        """Find the worst locations of the published or held map, and write the report."""
        job = self._job
        with self._measure_time("locations"):
            layers = inspection.open_inspection(job, step.source, map_path, step.summary.published)
            executor = (
                Executor(workers=job.cluster.workers) if step.up_to_date else self._get_executor()
            )
            sections = inspection.find_locations(layers, executor)
        self._result.locations = {
            key: [location.description for location in section] for key, section in sections.items()
        }
        self._write_report(step.source, layers.class_map, sections)

    def _write_report(
        self, source: Source, class_map: ClassMap | None, sections: dict[str, list[Location]]
    ) -> None:
        path = self._job.report_path
        with self._measure_time("report"):
            content = page.render_report(self._result.to_dict(), source, class_map, sections)
            _write_file(path, content)
        self._result.report = path

    @contextmanager
    def _measure_time(self, step_name: str) -> Iterator[None]:
        start_time = time.perf_counter()
        try:
            yield
        finally:
            self._result.seconds[step_name] = round(time.perf_counter() - start_time, 3)


@contextmanager
def _record_summary(result: JobResult, path: str) -> Iterator[None]:
    """Lock the job against other runs, and write `result` to `path` however the block ends."""
    with lock_output(get_sibling_path(path, ".lock"), path):
        try:
            yield
        except BaseException as error:
            result.status = "failed" if isinstance(error, Exception) else "stopped"
            result.error = redact_urls(f"{type(error).__name__}: {error}")
            try:
                _write_file(path, result.to_json())
            except OSError as write_error:  # the original error is the one to raise
                log.warning("The summary was not written: %s", redact_urls(write_error))
            raise
        _write_file(path, result.to_json())


def _check_path_conflicts(job: Job) -> None:
    """Reject an output that is a file of another step. Each step checks only its inputs."""
    outputs = [*job.get_values("output", "confidence", "store", "stac_item"), job.summary_path]
    inputs = list(job.reference.labels) if job.reference else []
    sources = [job.aoi, job.mask, job.previous_map]
    sources += [split_override_settings(argument)[0] for argument in job.overrides or ()]
    inputs += [path for path in sources if isinstance(path, str)]
    if job.train:
        outputs.append(job.model)
        # Fine-tuning may read the published map and the model that this run then replaces.
        replaced_paths = map(get_canonical_path, job.get_values("output", "model"))
        exempt_paths = set(replaced_paths) if job.train.initial_model else set()
        initial_model = job.train.initial_model
        paths = [*job.train.labels, *([initial_model] if isinstance(initial_model, str) else [])]
        inputs += [path for path in paths if get_canonical_path(path) not in exempt_paths]
    else:
        inputs.append(job.model)
    if job.sample:  # once it is labelled, the sample may also be the reference
        sample_path = resolve_output_path(job.sample.output)
        inputs = [path for path in inputs if get_canonical_path(path) != sample_path]
    inputs += results.list_inputs(job)
    outputs += [*results.list_outputs(job), job.report_path]
    input_files = [path for path in inputs if not Path(path).is_dir()]
    protect_inputs(map(resolve_output_path, outputs), input_files)


def _check_outputs(job: Job, overwrite: Overwrite) -> None:
    """Raise now the InputError that a later step would raise for a file that must be kept."""
    check_marked_file(job.report_path, page.REPORT_MARKER, overwrite)
    results.check_paths(job, overwrite)
    for path, kind in zip((job.output, job.confidence), LAYER_KINDS, strict=True):
        if path:
            record = read_record(path)
            check_replaceable(path, record, kind, overwrite)
            if record and overwrite is not True:
                verify_map(path, record, overwrite)


def _write_file(path: str, content: bytes) -> None:
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(content)
