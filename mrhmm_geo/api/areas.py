"""The public function `areas`, which measures the mapped area of each class."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

from mrhmm_geo.analysis.areas import (
    Areas,
    ZoneAreas,
    is_unmodified_table,
    measure_class_areas,
    serialize_table,
    write_table,
)
from mrhmm_geo.analysis.class_map import ClassMap, MapLike
from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.options import AreasOptions, PathLike, accept_options
from mrhmm_geo.storage.filesystem import read_files
from mrhmm_geo.storage.provenance import (
    Provenance,
    check_output,
    check_replaceable,
    validate_output_path,
)

if TYPE_CHECKING:
    from mrhmm_geo.analysis.zonal import Zones

KIND = "table of areas"
_TEXT_FORMATS = ".csv", ".json"
FORMATS = (*_TEXT_FORMATS, ".gpkg")


@accept_options(AreasOptions)
def areas(map: MapLike, output: PathLike | None = None, **options: Unpack[AreasOptions]) -> Any:
    """Measure the area of each class of a map, in total or within each of `zones`.

    Pixels are counted as they were mapped, errors included. Use `sample` and `evaluate` to
    estimate the true areas.

    Parameters
    ----------
    map : str, path-like or xarray.DataArray
        A map file, or the classes from `predict`.
    output : str or path-like, optional
        A CSV or JSON file to write or, with `zones`, a GeoPackage.

    Returns
    -------
    Areas or ZoneAreas
        The pixels and square metres of each class; with `zones`, those of each zone.

    Raises
    ------
    InputError
        If the map or the zones are invalid, if `id` or `layer` is given without `zones`, or if
        `output` exists and may not be replaced.

    Examples
    --------
    ::

        print(mg.areas("map.tif").to_csv())
        mg.areas("map.tif", "parcel_areas.gpkg", zones="parcels.gpkg", id="parcel")
    """
    executor = Executor.from_options(options)
    class_map = ClassMap.open(map)
    zones = _open_zones(class_map, options)
    path = None if output is None else _validate_output(output, class_map, zones, options)
    if not zones:
        total_areas = measure_class_areas(class_map, executor)
        if path:
            _update_text_output(path, total_areas, options)
        return total_areas
    zone_areas = zones.measure_areas(class_map, executor)
    if path and _is_geopackage(path):
        provenance = Provenance(
            map=class_map.compute_fingerprint(), zones=zones.compute_fingerprint()
        )
        status = check_output(path, KIND, provenance, read_record(path), options)
        if not status.up_to_date:
            zones.write_geopackage(path, zone_areas, status.record)
    elif path:
        _update_text_output(path, zone_areas, options)
    return zone_areas


def read_record(path: str) -> dict[str, Any] | None:
    """Return the record of an unmodified table of areas, and None for any other file.

    A text file stores no provenance, so its record holds only the kind.
    """
    if _is_geopackage(path):
        from mrhmm_geo.maps.vector_writer import read_unmodified_record

        return read_unmodified_record(path)
    return {"kind": KIND} if is_unmodified_table(path) else None


def _is_geopackage(path: str) -> bool:
    return path.lower().endswith(".gpkg")


def _open_zones(class_map: ClassMap, options: AreasOptions) -> Zones | None:
    if options["zones"] is None:
        if options["id"] or options["layer"]:
            raise InputError("`id` and `layer` describe a file of zones. Pass `zones` with them.")
        return None
    from mrhmm_geo.analysis.zonal import Zones

    return Zones.open(options["zones"], options["id"], options["layer"], class_map.grid)


def _validate_output(
    output: PathLike, class_map: ClassMap, zones: Zones | None, options: AreasOptions
) -> str:
    """Return the canonical output path, before any tile is read.

    An existing file without a provenance record was edited or written by another program, and is
    rejected unless `overwrite` is set.
    """
    if zones:
        path = validate_output_path(output, FORMATS, [*class_map.paths, *zones.paths])
    else:
        path = validate_output_path(output, _TEXT_FORMATS, class_map.paths)
    if read_record(path) is None:
        check_replaceable(path, None, KIND, options["overwrite"])
    return path


def _update_text_output(path: str, result: Areas | ZoneAreas, options: AreasOptions) -> None:
    """Write a CSV or JSON file, unless it is up to date, which means that its content is equal."""
    content = serialize_table(result, path)
    provenance = Provenance()
    previous_record = read_record(path)
    if previous_record and read_files([path]) == [content]:
        previous_record |= provenance.to_record()  # so that `check_output` finds it up to date
    if not check_output(path, KIND, provenance, previous_record, options).up_to_date:
        write_table(path, content)
