"""The public function `sample`, which draws a stratified random sample of a map's pixels."""

from typing import Any, Unpack

from mrhmm_geo.analysis.change import Transitions
from mrhmm_geo.analysis.class_map import ClassMap, MapLike
from mrhmm_geo.analysis.estimates import MIN_POINTS_PER_STRATUM
from mrhmm_geo.analysis.sampling import SAMPLE_KIND, SampleFile, draw_sample, is_labelled_sample
from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.maps import styles, vector_writer
from mrhmm_geo.options import PathLike, SampleOptions, accept_options
from mrhmm_geo.storage.provenance import Provenance, check_output, validate_output_path

KIND = SAMPLE_KIND
FORMATS = (".gpkg",)


@accept_options(SampleOptions)
def sample(
    map: MapLike, output: PathLike | None = None, **options: Unpack[SampleOptions]
) -> SampleFile:
    """Draw random points within each mapped class, to be labelled and passed to `evaluate`.

    The points are in random order, and nothing in the file shows their mapped class.

    Parameters
    ----------
    map : str, path-like or xarray.DataArray
        A map file, or the classes from `predict`.
    output : str or path-like, optional
        The GeoPackage to write. Enter each point's true class in its field "reference". By default
        the points are held in memory.

    Returns
    -------
    SampleFile
        The path, the number of points and the class names. Its `to_geopandas` returns the points.

    Raises
    ------
    InputError
        If `per_class` is below 2, if the map has only nodata, or if `output` exists and may not be
        replaced. A sample that has been labelled is replaced only with `overwrite=True`.

    Examples
    --------
    ::

        mg.sample("map.tif", "points.gpkg", per_class=100, seed=0)
    """
    if output is None:
        return SampleFile.compute_in_memory(lambda path: sample(map, path, **options))
    executor = Executor.from_options(options)
    class_map = ClassMap.open(map)
    per_class = options["per_class"]
    if per_class < MIN_POINTS_PER_STRATUM:
        raise InputError(
            f"`per_class` is {per_class}; expected at least {MIN_POINTS_PER_STRATUM}, or no "
            "confidence interval can be estimated."
        )
    crs = vector_writer.get_feature_crs(class_map.grid, class_map.name)
    path = validate_output_path(output, FORMATS, class_map.paths)
    provenance = Provenance(
        map=class_map.compute_fingerprint(), per_class=per_class, seed=options["seed"]
    )
    status = check_output(path, KIND, provenance, read_record(path), options)
    if status.up_to_date:
        point_count = status.previous_record["features"]
    elif options["overwrite"] is not True and is_labelled_sample(path):
        raise InputError(
            f"{path} has been labelled. Choose another path, or pass `overwrite=True`."
        )
    else:
        points = draw_sample(class_map, executor, per_class, options["seed"])
        style = styles.build_sample_style(_list_label_names(class_map))
        point_count = vector_writer.write_features(
            path, [points], "Point", crs, status.record, style
        )
    return SampleFile(path, status.up_to_date, point_count, list(class_map.legend.names))


def _list_label_names(class_map: ClassMap) -> list[str]:
    """Return the possible true classes. Those of a change map include unmapped transitions."""
    if transitions := Transitions.from_record(class_map.record):
        return [transition.name for transition in transitions.list_all()]
    return list(class_map.legend.names)


def read_record(path: str) -> dict[str, Any] | None:
    """Return the record of an unmodified or labelled sample, and None for any other file."""
    if is_labelled_sample(path):
        return vector_writer.read_record(path)
    return vector_writer.read_unmodified_record(path)
