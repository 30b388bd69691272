"""The step of a job that finds the locations for its report."""

import logging
from collections.abc import Callable
from typing import TypeVar

from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.analysis.confidence import ConfidenceRaster
from mrhmm_geo.analysis.evaluation import Reference
from mrhmm_geo.analysis.locations import ComparedLayer
from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.imagery.source import Source
from mrhmm_geo.jobs.job_file import Job
from mrhmm_geo.jobs.results import has_shared_files
from mrhmm_geo.maps.metadata import read_record
from mrhmm_geo.report.locations import Inspection, Location
from mrhmm_geo.storage.paths import redact_urls

log = logging.getLogger(__name__)

Layer = TypeVar("Layer")


def open_inspection(job: Job, imagery: Source, map_path: str, is_published: bool) -> Inspection:
    """Open the layers of `job` on its map's grid. A held map is compared with the published one."""
    class_map = ClassMap.open(map_path)
    reference = old_map = confidence = None
    if table := job.reference:
        reference = _open_optional_layer(
            lambda: ComparedLayer.from_reference(
                Reference.open(table.labels, class_map.grid, dict(table)), class_map
            )
        )
    old_path = job.compare.old if job.compare else job.previous_map
    if not is_published and read_record(job.output):
        old_path = job.output
    if old_path:
        old_map = _open_optional_layer(lambda: _open_old_map(old_path, class_map))
    if job.confidence and is_published:
        confidence = _open_optional_layer(
            lambda: ConfidenceRaster.find(class_map, None, class_map.grid)
        )
    return Inspection(class_map, imagery, reference, old_map, confidence)


def find_locations(inspection: Inspection, executor: Executor) -> dict[str, list[Location]]:
    """Search on the workers of `executor` if they read the same files, and otherwise locally."""
    if not (inspection.reference or inspection.old_map or inspection.confidence):
        return {}
    try:
        if has_shared_files(executor, inspection.raster_paths):
            return inspection.find_locations(executor)
    except (OSError, InputError) as error:  # a worker that joined later may lack a file
        log.info("The search failed on the cluster, and runs here: %s", redact_urls(error))
    try:
        return inspection.find_locations(Executor(workers=executor.local_thread_count))
    except InputError as error:  # such as an edited published map, which must not hide a hold
        log.warning("The report shows no locations: %s", redact_urls(error))
        return {}


def _open_old_map(path: str, class_map: ClassMap) -> ComparedLayer | None:
    """Return the layer of the old map, or None if it is a Zarr group, which cannot be aligned."""
    old_map = ClassMap.open(path)
    return ComparedLayer.from_old_map(old_map, class_map) if old_map.is_file else None


def _open_optional_layer(open_layer: Callable[[], Layer | None]) -> Layer | None:
    """Return None for a layer that does not fit the map, such as a sample without labels.

    The result steps reject invalid inputs, but they do not run for a held map.
    """
    try:
        return open_layer()
    except InputError as error:
        log.info("The report omits a list of locations: %s", redact_urls(error))
        return None
