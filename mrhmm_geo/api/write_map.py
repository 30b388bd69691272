"""The public function `write_map`, which writes a DataArray of classes as a map file."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

from mrhmm_geo.analysis.class_map import ClassMap
from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.labels.legend_table import LegendTable
from mrhmm_geo.legend import GENERATED_CODES_KEY, Legend, make_name_key
from mrhmm_geo.maps import metadata, zarr_map
from mrhmm_geo.maps.attributes import parse_class_attributes
from mrhmm_geo.objects import build_type_error, is_data_array
from mrhmm_geo.options import PathLike, WriteMapOptions, accept_options
from mrhmm_geo.storage.filesystem import exists, is_zarr_path
from mrhmm_geo.storage.gdal import read_raster
from mrhmm_geo.storage.provenance import check_replaceable, validate_output_path

if TYPE_CHECKING:
    import xarray as xr

_FORMATS = ".tif", ".tiff", ".zarr"


@accept_options(WriteMapOptions)
def write_map(classes: xr.DataArray, output: PathLike, **options: Unpack[WriteMapOptions]) -> str:
    """Write an array of class codes as a Cloud Optimized GeoTIFF with its legend, or as Zarr.

    A lazy array is computed one chunk at a time. NaN is nodata.

    Parameters
    ----------
    classes : xarray.DataArray
        Class codes (y, x), such as the result of `predict` after any edits. The legend is that of
        its attributes, or of its CF flags. Without either, each code is its own name.
    output : str or path-like
        The .tif file or the .zarr group to write: a local path or an object storage URL.
    legend : path, dict or DataFrame, optional
        Names and colours by code. They add to those of the array, and replace them.

    Returns
    -------
    str
        The absolute path or the URL of the map.

    Raises
    ------
    InputError
        If a pixel has a code that the legend lacks, or if `output` exists and may not be replaced.

    Examples
    --------
    ::

        classes = mg.predict("ortho/", "model.npz")
        edited = classes.where(classes.x > 500_100, 9)
        mg.write_map(edited, "edited.tif", legend={9: "quarry"})
    """
    if not is_data_array(classes):
        raise build_type_error("classes", classes, "an xarray DataArray")
    path = validate_output_path(output, _FORMATS, ())
    kind = metadata.CLASS_RASTER_KIND
    record = metadata.read_record(path)
    check_replaceable(path, record, kind, options["overwrite"])
    if not record and exists(path) and _is_raster(path):
        # An array does not say which files it was computed from, so this may be one of them.
        raise InputError(
            f"{path} is a raster that mrhmm-geo did not write, and may be the array's own source. "
            "Choose another path, or delete it."
        )
    grid_mapping = classes.coords.get("spatial_ref")
    if grid_mapping is not None and not grid_mapping.attrs:
        raise InputError(
            "The array has lost its CRS and nodata value, as after xarray.where without "
            "keep_attrs. Edit it as in classes.where(condition, code), which keeps them."
        )
    if record and options["overwrite"] is not True:
        metadata.verify_map(path, record, options["overwrite"])
    class_map = ClassMap.open(_apply_legend(classes, options["legend"]))
    if is_zarr_path(path):
        zarr_map.check_target(path, class_map.grid)
    record = {"kind": kind, GENERATED_CODES_KEY: class_map.has_generated_codes}
    class_map.write(path, record, options["compress"], Executor.from_options(options))
    return path


def _is_raster(path: str) -> bool:
    try:
        return read_raster(path, lambda dataset: True)
    except OSError:
        return False


def _apply_legend(classes: xr.DataArray, legend_path: PathLike | None) -> xr.DataArray:
    """Return `classes` with its own classes and those of the legend file in its attributes."""
    stored = parse_class_attributes(classes.attrs) or Legend((), (), ())
    names = dict(zip(stored.codes, stored.names, strict=True))
    colours = dict(zip(stored.codes, stored.colours, strict=True))
    if legend_path:
        table = LegendTable.read(legend_path)
        for row in table.rows:
            if row.label not in (row.code, make_name_key(table.names[row.code])):
                raise InputError(
                    f"{table.file_name} maps the label {row.label!r} to the code {row.code}, but "
                    "write_map keeps the array's codes. Omit the labels, or edit the array."
                )
        nodata = classes.attrs.get("_FillValue", classes.attrs.get("nodata"))
        if nodata in table.names:
            raise InputError(
                f"`legend` has the code {nodata}, which is the array's nodata value. Give that "
                "class another code."
            )
        names |= table.names
        colours |= table.colours
    if not names:
        return classes
    default = Legend.from_names(names)
    legend = Legend(
        default.codes, default.names, tuple(map(colours.get, default.codes, default.colours))
    )
    attributes = legend.to_attributes()
    # Arithmetic may have dropped the nodata value of `predict` from the attributes.
    if not {"_FillValue", "nodata"} & classes.attrs.keys():
        attributes |= {"_FillValue": (stored or legend).nodata}  # type: ignore[dict-item]
    return classes.assign_attrs(attributes)
