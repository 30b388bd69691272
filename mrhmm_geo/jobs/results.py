"""The *result steps* of a job, which read its map: areas, scores, sample, polygons, zones, change.

They run on the cluster that made the map if its workers see the same files as the client, and
otherwise on local threads. The modules of optional steps are imported only for a job that has
their table.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import mrhmm_geo as mg
from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.analysis.confidence import ConfidenceRaster
from mrhmm_geo.analysis.evaluation import Reference
from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.jobs.job_file import Job
from mrhmm_geo.options import LabelOptions, Overwrite, get_declarations
from mrhmm_geo.storage.filesystem import exists, resolve_output_path
from mrhmm_geo.storage.paths import compute_digest, redact_urls
from mrhmm_geo.storage.provenance import check_replaceable, read_signature, validate_output_path

log = logging.getLogger(__name__)

_TABLE_NAMES = "sample", "polygons", "areas", "compare"
"""The job tables that have an `output`. Each is named after a module of `mrhmm_geo.api`."""


def list_outputs(job: Job) -> list[str]:
    """Return the paths that the result steps write."""
    return [table.output for table in job.get_values(*_TABLE_NAMES) if table.output]


def list_inputs(job: Job) -> list[str]:
    """Return the paths that the result steps read, other than the map and the reference labels."""
    paths = [job.areas and job.areas.zones]
    if job.compare:
        paths += job.compare.old, job.compare.old_confidence
    return [path for path in paths if path]


def check_paths(job: Job, overwrite: Overwrite) -> None:
    """Raise now the InputError that a result step would raise for a path after the map is made."""
    for path in list_inputs(job):
        if not exists(path):
            raise InputError(f"{redact_urls(path)} does not exist. Check its path in the job.")
    for name in _TABLE_NAMES:
        table = getattr(job, name)
        if table and table.output:
            module = import_module(f"mrhmm_geo.api.{name}")
            path = validate_output_path(table.output, module.FORMATS, ())
            check_replaceable(path, module.read_record(path), module.KIND, overwrite)


def compute_input_digest(job: Job, grid: Georeference) -> str:
    """Return a digest of the settings and inputs of the result steps, other than the map.

    This opens the reference labels and the zones on the map's `grid`, and so validates them.
    """
    parts: list[Any] = [job.model_dump(include={*_TABLE_NAMES, "reference"})]
    if reference_options := _get_reference_options(job):
        reference = Reference.open(reference_options["labels"], grid, reference_options)
        parts.append(reference.compute_fingerprint())
    if job.areas:
        from mrhmm_geo.analysis.zonal import Zones

        parts.append(
            Zones.open(job.areas.zones, job.areas.id, job.areas.layer, grid).compute_fingerprint()
        )
    if job.compare:
        old_map = ClassMap.open(job.compare.old)
        parts.append(old_map.compute_fingerprint())
        if job.compare.min_confidence:
            raster = ConfidenceRaster.find(old_map, job.compare.old_confidence, old_map.grid)
            parts.append(raster and raster.source.compute_fingerprint())
    return compute_digest(parts)


def read_output_signatures(job: Job) -> list[str | None]:
    """Return the file signature of each output, or None for one that does not exist."""
    return _read_signatures(list_outputs(job))


def iter_steps(
    job: Job, write_options: Mapping[str, Any], executor: Executor | None = None
) -> Iterator[tuple[str, Callable[[], dict[str, Any]]]]:
    """Yield each step's field of `JobResult`, and a function that runs it and returns the value.

    `executor` is the one that made the map, if the job has just done that.
    """
    local_options = {"workers": executor.local_thread_count if executor else job.cluster.workers}
    labels = job.reference.labels if job.reference else []
    paths = [*job.get_values("output", "confidence"), *list_inputs(job), *labels]
    client = executor.client if executor and has_shared_files(executor, paths) else None

    def run_step(function: Callable[..., dict[str, Any]]) -> dict[str, Any]:
        if client is not None:
            try:
                return function(client=client, timeout=job.cluster.timeout)
            except (OSError, InputError) as error:  # a worker that joined later may lack a file
                log.info("The step failed on the cluster, and runs here: %s", redact_urls(error))
        return function(**local_options)

    for name, function in _iter_functions(job, write_options):
        yield name, partial(run_step, function)


def _iter_functions(
    job: Job, write_options: Mapping[str, Any]
) -> Iterator[tuple[str, Callable[..., dict[str, Any]]]]:
    """Yield the name of each step, and a function that takes the keywords of `RunOptions`."""
    options = {"overwrite": write_options["overwrite"], "force": write_options["force"]}
    yield "areas", partial(_call_for_json, mg.areas, job.output)
    if reference := _get_reference_options(job):
        yield "evaluation", partial(_call_for_json, mg.evaluate, job.output, **reference)
    if job.sample:
        yield "sample", partial(_draw_sample, job.output, **dict(job.sample, **options))
    if job.polygons:
        arguments = dict(job.polygons, **options)
        yield "polygons", partial(_call_for_json, mg.polygons, job.output, **arguments)
    if job.areas:
        yield "zones", partial(_measure_zones, job.output, **dict(job.areas, **options))
    if job.compare:
        arguments = dict(job.compare, new=job.output, compress=job.compress, **options)
        if not reference.get("stratified"):  # stratum weights apply to one of the two maps only
            label_keys = {"labels", *get_declarations(LabelOptions)}
            arguments |= {key: value for key, value in reference.items() if key in label_keys}
        yield "comparison", partial(_call_for_json, mg.compare, **arguments)


def has_shared_files(executor: Executor, paths: list[str]) -> bool:
    """Return whether `executor` has workers, and each reads the same `paths` as the client."""
    if executor.client is None:
        return False
    replies = executor.call_workers(_read_signatures, paths)
    expected = _read_signatures(paths)
    return bool(replies) and all(reply == expected for reply in replies)


def _read_signatures(paths: list[str]) -> list[str | None]:
    return [read_signature(path) if exists(path) else None for path in paths]


def _get_reference_options(job: Job) -> dict[str, Any]:
    """Return the `[reference]` table, or {} while it names the job's still unlabelled sample."""
    if job.reference and job.sample and job.reference.labels == [job.sample.output]:
        from mrhmm_geo.analysis.sampling import is_labelled_sample

        if not is_labelled_sample(resolve_output_path(job.sample.output)):
            return {}
    return dict(job.reference or {})


def _call_for_json(function: Callable, *args: Any, **kwargs: Any) -> dict[str, Any]:
    return function(*args, **kwargs).to_dict()


def _draw_sample(map_path: str, **options: Any) -> dict[str, Any]:
    """Run `sample`, but keep a labelled sample: its weights apply to later maps of that area."""
    from mrhmm_geo.analysis.sampling import SampleFile, is_labelled_sample
    from mrhmm_geo.api.sample import read_record

    path = resolve_output_path(options["output"])
    if is_labelled_sample(path):
        point_count = (read_record(path) or {})["features"]
        return SampleFile(path, True, point_count, []).to_dict()
    return mg.sample(map_path, **options).to_dict()


def _measure_zones(map_path: str, **options: Any) -> dict[str, Any]:
    """Run `areas` for the zones, and return only the output path and the number of zones."""
    return {"output": options["output"], "zones": len(mg.areas(map_path, **options).zones)}
