"""The public function `compare`, which tabulates and maps the differences between two maps."""

from typing import Any, Unpack

from mrhmm_geo.analysis.areas import PixelAreas
from mrhmm_geo.analysis.change import (
    CHANGE_MAP_KIND,
    ChangeDetector,
    Comparison,
    MergedClasses,
    restore_comparison,
)
from mrhmm_geo.analysis.change_filter import ChangeFilter
from mrhmm_geo.analysis.class_map import ClassMap, MapLike, select_executor
from mrhmm_geo.analysis.confidence import ConfidenceRaster
from mrhmm_geo.analysis.evaluation import Reference
from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.geo.alignment import has_geotransform
from mrhmm_geo.maps import metadata
from mrhmm_geo.options import CompareOptions, LabelsLike, PathLike, accept_options
from mrhmm_geo.storage.provenance import (
    OutputStatus,
    Provenance,
    check_output,
    validate_output_path,
)

KIND = CHANGE_MAP_KIND
FORMATS = ".tif", ".tiff"


@accept_options(CompareOptions)
def compare(
    old: MapLike,
    new: MapLike,
    output: PathLike | None = None,
    *,
    labels: LabelsLike = None,
    **options: Unpack[CompareOptions],
) -> Comparison:
    """Cross-tabulate the classes of two maps, over the pixels that have a class in both.

    Classes are matched by name, or by code where a class has no name. A change that `min_area`
    or `min_confidence` ignores keeps its old class, in the table and in the change map.

    Parameters
    ----------
    old, new : str, path-like or xarray.DataArray
        Map files, or the classes from `predict`. `old` is resampled to the grid of `new` if needed.
    output : str or path-like, optional
        A GeoTIFF to write, with one class for each pair of an old and a new class that occurs.
    labels : path, GeoDataFrame, DataArray or list of them, optional
        Reference labels, against which both maps are scored on the same pixels.

    Returns
    -------
    Comparison
        The from-to table and, with `labels`, the scores of both maps.

    Raises
    ------
    InputError
        If the maps have no class or no classified pixel in common, if `min_confidence` is given
        and the new map has no confidence raster, or if `output` exists and may not be replaced.

    Examples
    --------
    ::

        comparison = mg.compare("2023.tif", "2024.tif", "change.tif")
        print(comparison.changed_square_metres)
    """
    executor = Executor.from_options(options)
    old_map = ClassMap.open(old)
    new_map = ClassMap.open(new)
    _check_grids(old_map, new_map)
    classes = MergedClasses.from_legends(old_map.legend, new_map.legend)
    reference = None if labels is None else Reference.open(labels, new_map.grid, options)
    change_filter = _build_change_filter(old_map, new_map, options)
    status = None
    if output is not None:
        status = _check_change_map(output, old_map, new_map, reference, change_filter, options)
    file_runner = select_executor(executor, old_map, new_map)
    with old_map.as_file(executor) as old_file, new_map.as_file(executor) as new_file:
        file_runner.check_workers(
            [*old_file.paths, *(change_filter.paths if change_filter else ())]
        )
        detector = ChangeDetector(old_file.align_to_grid(new_file.grid), classes, change_filter)
        if status and status.up_to_date:
            comparison = restore_comparison(status.previous_record)
        else:
            small_parts = detector.find_small_parts(new_file, file_runner)
            comparison = detector.compute_comparison(new_file, small_parts, file_runner)
        if reference:
            comparison.scores = reference.compare_scores(detector.old, new_file, file_runner)
        if status and not status.up_to_date:
            detector.write_change_map(
                status.path,
                new_file,
                small_parts,
                comparison,
                status.record,
                file_runner,
                options["compress"],
            )
    comparison.output = status.path if status else None
    return comparison


def read_record(path: str) -> dict[str, Any] | None:
    """Return the record of a change map, or None if it is missing, edited or damaged."""
    record = metadata.read_record(path)
    if record and record.get("kind") == KIND:
        try:
            metadata.verify_map(path, record, overwrite=False)
        except InputError:
            return None
    return record


def _check_grids(old: ClassMap, new: ClassMap) -> None:
    """Raise InputError if the maps can be aligned neither by georeferencing nor pixel by pixel."""
    are_georeferenced = has_geotransform(old.grid) and has_geotransform(new.grid)
    if not are_georeferenced and old.grid.shape != new.grid.shape:
        raise InputError(
            f"{old.name} and {new.name} differ in size, {old.grid.shape} and {new.grid.shape}, and "
            "one has no geotransform to align it by. Georeference both."
        )


def _build_change_filter(
    old: ClassMap, new: ClassMap, options: CompareOptions
) -> ChangeFilter | None:
    """Return the filter that `options` request, or None if they ignore no change."""
    rasters = {}
    if options["min_confidence"]:
        candidates = {
            "old": ConfidenceRaster.find(old, options["old_confidence"], new.grid),
            "new": ConfidenceRaster.find(new, options["confidence"], new.grid),
        }
        rasters = {name: raster for name, raster in candidates.items() if raster}
        if "new" not in rasters:
            raise InputError(
                f"`min_confidence` needs the confidence raster of {new.name}, but none was found. "
                "Write one with the map, or pass its path as `confidence`."
            )
    elif options["confidence"] or options["old_confidence"]:
        raise InputError(
            "`confidence` and `old_confidence` have no effect without `min_confidence`."
        )
    elif not options["min_area"]:
        return None
    pixel_areas = PixelAreas.from_grid(new.grid)
    return ChangeFilter(options["min_area"], options["min_confidence"], rasters, pixel_areas)


def _check_change_map(
    output: PathLike,
    old: ClassMap,
    new: ClassMap,
    reference: Reference | None,
    change_filter: ChangeFilter | None,
    options: CompareOptions,
) -> OutputStatus:
    """Apply the overwrite policy to the change map at `output`."""
    label_paths = reference.labels.paths if reference else ()
    confidence_paths = change_filter.paths if change_filter else ()
    input_paths = [*old.paths, *new.paths, *label_paths, *confidence_paths]
    path = validate_output_path(output, FORMATS, input_paths)
    fingerprints = old.compute_fingerprint(), new.compute_fingerprint()
    provenance = Provenance(
        maps=fingerprints,
        compress=options["compress"],
        thresholds=change_filter and change_filter.compute_fingerprint(),
    )
    previous_record = metadata.read_record(path)
    return check_output(path, KIND, provenance, previous_record, options, metadata.verify_map)
