"""The public function `polygons`, which converts a map to vector polygons."""

from typing import Any, Unpack

from mrhmm_geo.analysis.class_map import ClassMap, MapLike, select_executor
from mrhmm_geo.analysis.confidence import ConfidenceRaster
from mrhmm_geo.analysis.polygons import PolygonFile, polygonize_map
from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.geo.alignment import compute_metric_pixel_size
from mrhmm_geo.labels.classes import select_classes
from mrhmm_geo.maps import styles, vector_exports, vector_writer
from mrhmm_geo.options import PathLike, PolygonsOptions, accept_options
from mrhmm_geo.storage.gdal import configure_rasterio
from mrhmm_geo.storage.listing import has_suffix
from mrhmm_geo.storage.provenance import Provenance, check_output, validate_output_path

KIND = "polygon file"
FORMATS = ".gpkg", ".fgb", *vector_exports.SUFFIXES


@accept_options(PolygonsOptions)
def polygons(
    map: MapLike, output: PathLike | None = None, **options: Unpack[PolygonsOptions]
) -> PolygonFile:
    """Write each patch of a map as one polygon.

    A patch is a 4-connected set of pixels of one class. Its fields are "code", "name" and
    "square_metres", the area of its pixels. If the map has a confidence raster, the field
    "confidence" is the mean over those pixels, from 0 to 100.

    Parameters
    ----------
    map : str, path-like or xarray.DataArray
        A map file, or the classes from `predict`.
    output : str or path-like, optional
        The GeoPackage (.gpkg), FlatGeobuf (.fgb), GeoParquet (.parquet) or Shapefile (.shp) to
        write. By default the polygons are held in memory.

    Returns
    -------
    PolygonFile
        The path and the number of polygons. Its `to_geopandas` returns them.

    Raises
    ------
    InputError
        If one of `classes` or `regularize` is not in the map, if `simplify` is given for a map
        without a CRS, if `confidence` does not fit the map, or if `output` exists and may not be
        replaced.

    Examples
    --------
    ::

        mg.polygons("map.tif", "cover.gpkg")
        mg.polygons("map.tif", "water.fgb", classes=["water"], simplify=1.5)
        mg.polygons("map.tif", "cover.gpkg", regularize=["building"])
    """
    if output is None:
        return PolygonFile.compute_in_memory(lambda path: polygons(map, path, **options))
    executor = Executor.from_options(options)
    class_map = ClassMap.open(map)
    crs = vector_writer.get_feature_crs(class_map.grid, class_map.name)
    class_indices = select_classes(class_map.legend, options["classes"], class_map.name)
    metres = options["simplify"]
    tolerance = _convert_to_pixels(metres, class_map) if metres else 0
    regularized_indices = _select_regularized_classes(class_map, class_indices, options)
    confidence = ConfidenceRaster.find(class_map, options["confidence"], class_map.grid)
    confidence_paths = confidence.source.paths if confidence else []
    path = validate_output_path(output, FORMATS, [*class_map.paths, *confidence_paths])
    provenance = Provenance(
        map=class_map.compute_fingerprint(),
        classes=class_indices,
        simplify=metres,
        regularization=regularized_indices,
        confidence=confidence and confidence.source.compute_fingerprint(),
    )
    status = check_output(path, KIND, provenance, read_record(path), options)
    if status.up_to_date:
        return PolygonFile(path, True, status.previous_record["features"])
    style = styles.build_polygon_style(class_map.legend.select(class_indices))
    with class_map.as_file(executor) as map_file:
        batches = polygonize_map(
            map_file,
            select_executor(executor, class_map),
            class_indices,
            tolerance,
            confidence,
            regularized_indices,
        )
        if has_suffix(path, *vector_exports.SUFFIXES):
            count = vector_exports.write_polygons(path, batches, crs, status.record, style)
        else:
            count = vector_writer.write_features(
                path, batches, "Polygon", crs, status.record, style
            )
    return PolygonFile(path, False, count)


def read_record(path: str) -> dict[str, Any] | None:
    """Return the record of an unmodified polygon file, and None for any other file."""
    if has_suffix(path, *vector_exports.SUFFIXES):
        return vector_exports.read_unmodified_record(path)
    return vector_writer.read_unmodified_record(path)


def _select_regularized_classes(
    class_map: ClassMap, class_indices: list[int], options: PolygonsOptions
) -> list[int]:
    """Return the legend indices of `regularize`, which must be among `class_indices`."""
    if not options["regularize"]:
        return []
    indices = select_classes(class_map.legend, options["regularize"], class_map.name, "regularize")
    if omitted := [index for index in indices if index not in class_indices]:
        raise InputError(
            f"`regularize` has the class {class_map.legend.names[omitted[0]]!r}, which `classes` "
            "omits. Add it to `classes`."
        )
    return indices


def _convert_to_pixels(metres: float, class_map: ClassMap) -> float:
    """Return `metres` in multiples of a pixel's longer side."""
    with configure_rasterio():
        pixel_size = compute_metric_pixel_size(class_map.grid)
    if pixel_size is None:
        raise InputError(
            f"`simplify` is in metres, but {class_map.name} has no CRS to give its pixels a size. "
            "Georeference it, or omit `simplify`."
        )
    return metres / max(pixel_size)
