"""Opening vector and raster labels as one `Labels` object on the imagery's grid.

The steps are: find the files, read each file's classes, merge them into one legend, overlay the
arguments in order, and apply the legend file.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.labels.classes import MergedClasses, merge_classes
from mrhmm_geo.labels.legend_table import LegendTable
from mrhmm_geo.labels.source import SUPPORTED_FORMATS, CombinedLabels, Labels, RemappedLabels
from mrhmm_geo.legend import GENERATED_CODES_KEY, NO_CLASS
from mrhmm_geo.maps.attributes import parse_class_attributes
from mrhmm_geo.maps.metadata import CLASS_RASTER_KIND, MAP_KIND, serialize_record
from mrhmm_geo.objects import build_type_error, has_type, is_data_array
from mrhmm_geo.options import LabelsLike, PathLike
from mrhmm_geo.storage.gdal import read_raster
from mrhmm_geo.storage.listing import (
    RASTER_SUFFIXES,
    VECTOR_SUFFIXES,
    expand_path,
    find_rasters,
    has_suffix,
    is_unambiguous_vector,
    is_vector,
    resolve_arguments,
    select_vectors,
)
from mrhmm_geo.storage.paths import redact_urls, resolve_path

if TYPE_CHECKING:
    from mrhmm_geo.labels.class_field import LabelLayer
    from mrhmm_geo.labels.raster_files import RasterFile

log = logging.getLogger(__name__)


_SIDECAR_SUFFIXES = (
    *(".shx", ".dbf", ".cpg", ".qix", ".sbn", ".sbx", ".qmd", ".qml", ".csvt", ".gfs", ".xsd"),
    *(".prj", ".xml", ".aux", ".ovr", ".rrd", ".msk", ".hdr", ".wld", ".tfw", ".tifw", ".pgw"),
    *(".jgw", ".md", "-wal", "-shm"),
)


class LabelFiles(NamedTuple):
    """The files of one `labels` argument."""

    paths: list[str]
    is_vector: bool
    """Whether they are vector files. Otherwise all are rasters."""


def resolve_labels(labels: LabelsLike) -> list[str]:
    """Return the resolved path of each argument in `labels`. An object becomes a `MemoryPath`."""
    if isinstance(labels, str | bytes) or not isinstance(labels, Iterator | Sequence | Set):
        return [_resolve_argument(labels, "")]
    return [_resolve_argument(value, f" {number}") for number, value in enumerate(labels, 1)]


def _resolve_argument(value: Any, name_suffix: str) -> str:
    if isinstance(value, str | os.PathLike):
        return resolve_path(value)
    if has_type(value, "geopandas", "GeoDataFrame"):
        from mrhmm_geo.geo.vector_objects import resolve_vector

        return resolve_vector(value, name_suffix)
    if not is_data_array(value):
        raise build_type_error(
            "labels", value, "a path, a GeoDataFrame, a DataArray, or a list of them"
        )
    from mrhmm_geo.imagery.array_file import encode_array

    if not (legend := parse_class_attributes(value.attrs)):
        return encode_array(value)
    # Only the result of `predict`, or a map that was opened again, has this attribute.
    record: dict[str, Any] = {"kind": CLASS_RASTER_KIND}
    if GENERATED_CODES_KEY in value.attrs:
        record = {"kind": MAP_KIND, GENERATED_CODES_KEY: bool(value.attrs[GENERATED_CODES_KEY])}
    return encode_array(value, serialize_record(record, legend))


def find_labels(labels: LabelsLike) -> list[LabelFiles]:
    """Return the files of each distinct file, directory, glob or URL in `labels`, in order."""
    arguments = resolve_arguments(resolve_labels(labels), _SIDECAR_SUFFIXES)
    if not arguments:
        raise InputError("No labels were given. Name a file, a directory, a glob or a URL.")
    return [_expand_argument(path) for path in arguments]


def _expand_argument(path: str) -> LabelFiles:
    is_geodatabase = (
        has_suffix(path, ".gdb") and Path(path).is_dir()
    )  # a directory, but one dataset
    listing = None if is_geodatabase else expand_path(path, (*RASTER_SUFFIXES, *VECTOR_SUFFIXES))
    if listing is None:
        return LabelFiles([path], is_vector(path) and not _is_raster_geopackage(path))
    entries = sorted({entry for entry in listing.paths if not Path(entry).name.startswith(".")})
    raster_geopackages = list(filter(_is_raster_geopackage, entries))
    entries = [entry for entry in entries if entry not in raster_geopackages]
    vectors = select_vectors(entries)
    rasters = _find_label_rasters(path) + raster_geopackages
    if not vectors and not rasters:
        raise InputError(
            f"No labels were found at {redact_urls(path)}. Check the path. Labels may be "
            f"{SUPPORTED_FORMATS}."
        )
    if rasters and any(map(is_unambiguous_vector, vectors)):
        raise InputError(
            f"{redact_urls(path)} holds both rasters ({Path(rasters[0]).name}) and vector files "
            f"({Path(vectors[0]).name}). Name those that are labels, with a glob such as "
            "'directory/*.shp', and give `labels` once for each kind to use both."
        )
    files = rasters or vectors
    stems = {Path(file).stem for file in files}
    for entry in entries:
        # A table or JSON with the stem of a selected file is that file's metadata.
        if is_vector(entry) and entry not in files and Path(entry).stem not in stems:
            log.info("%s is not read as labels; name it if it holds some.", redact_urls(entry))
    return LabelFiles(sorted(files), not rasters)


def _find_label_rasters(path: str) -> list[str]:
    """Return the rasters in the directory or glob `path`, except GeoPackages; possibly none."""
    try:
        files = find_rasters(path)
    except InputError:
        return []
    return [file for file in files if not has_suffix(file, *VECTOR_SUFFIXES, *_SIDECAR_SUFFIXES)]


def _is_raster_geopackage(path: str) -> bool:
    """Return whether `path` is a GeoPackage with a raster table and no feature table."""
    if not has_suffix(path, ".gpkg"):
        return False
    from mrhmm_geo.geo.vector_reader import VectorFile

    with suppress(InputError):
        VectorFile.open(path)
        return False
    try:
        tables = read_raster(path, lambda dataset: dataset.subdatasets, sidecars=False)
    except OSError:  # the vector reader reports why the file cannot be read
        return False
    if len(tables) > 1:
        names = ", ".join(table.rpartition(":")[2] for table in tables)
        raise InputError(
            f"{redact_urls(path)} has {len(tables)} raster tables ({names}); expected one. Export "
            "the table of labels as a GeoTIFF."
        )
    return True


_NUMBER = re.compile(r"[-+]?\d+(\.\d*)?")


def open_labels(
    labels: LabelsLike,
    georeference: Georeference,
    *,
    field: str | None = None,
    layer: str | None = None,
    unlabelled: float | str | None = None,
    legend: PathLike | None = None,
) -> Labels:
    """Open vector files and rasters as labels on the grid of `georeference`.

    Parameters
    ----------
    labels : path, GeoDataFrame, DataArray or sequence of them
        Files, directories, globs, URLs or objects. Each argument corrects those before it.
    georeference : Georeference
        The pixel grid of the imagery or the map.
    field, layer : str, optional
        The class field and the layer of vector files, needed only if there are several. Each may
        be a comma-separated list.
    unlabelled : float or str, optional
        A code, name or "#rrggbb" colour that means no label, as a raster's nodata value does.
    legend : path, optional
        A CSV of the codes, names and colours that the classes get.

    Returns
    -------
    Labels

    Raises
    ------
    InputError
        If a file is unreadable, lies outside the grid, or has ambiguous classes.
    """
    original = _open_files(labels, georeference, field, layer, unlabelled)
    if legend is None:
        return original
    new_legend, indices = LegendTable.read(legend).apply(original.legend, original.has_user_codes)
    return RemappedLabels.from_indices(
        original, new_legend, indices, has_user_codes=True, legend_paths=(resolve_path(legend),)
    )


def _open_files(
    labels: LabelsLike,
    grid: Georeference,
    field: str | None,
    layer_names: str | None,
    unlabelled: float | str | None,
) -> Labels:
    """Open `labels` with the classes that their files define."""
    arguments = dict(enumerate(find_labels(labels)))
    vector_paths = {index: files.paths for index, files in arguments.items() if files.is_vector}
    raster_paths = {index: files.paths for index, files in arguments.items() if not files.is_vector}
    layers: dict[int, list[LabelLayer]] = {}
    rasters: dict[int, list[RasterFile]] = {}
    # Each reader imports slow libraries that the other does not need.
    if vector_paths:
        from mrhmm_geo.labels.vector import VectorLabels
        from mrhmm_geo.labels.vector_layers import read_vector_labels

        layers = read_vector_labels(vector_paths, field, layer_names, unlabelled)
    if raster_paths:
        from mrhmm_geo.labels.raster import RasterLabels
        from mrhmm_geo.labels.raster_files import read_label_rasters

        rasters = read_label_rasters(raster_paths, grid, unlabelled)
    all_layers = [layer for group in layers.values() for layer in group]
    all_rasters = [file for group in rasters.values() for file in group]

    merged = merge_classes(
        [file.file_classes for index in arguments for file in layers.get(index) or rasters[index]]
    )
    if all_layers:
        _check_review_answers(all_layers, all_rasters, merged)
    _check_unlabelled_name(unlabelled, all_layers, all_rasters, merged)

    members: list[Labels] = []
    for index in arguments:
        if index in rasters:
            members += [RasterLabels.from_file(file, merged, grid) for file in rasters[index]]
        elif any(layer.file_classes.classes for layer in layers[index]):
            members.append(VectorLabels.from_layers(layers[index], merged, grid))
        else:
            log.warning("%s has no feature with a class.", layers[index][0].layer.name)
    if len(members) == 1:
        return members[0]
    combined = CombinedLabels.from_members(members, grid.window)
    _warn_of_hidden_files(combined, {file.path for file in all_rasters if file.is_fully_labelled})
    return _remove_hidden_classes(combined) if len(arguments) > 1 else combined


def _check_review_answers(
    layers: list[LabelLayer], rasters: list[RasterFile], merged: MergedClasses
) -> None:
    """Raise an error if an answer in a review has a class that no other label has.

    Otherwise a typing error in one query window would create a class.
    """
    from mrhmm_geo.labels.class_field import is_query_layer

    query_layers = [layer for layer in layers if is_query_layer(layer.layer)]
    other_classes = [layer.file_classes for layer in layers if not is_query_layer(layer.layer)]
    other_classes += [file.file_classes for file in rasters]
    known_indices = {index for classes in other_classes for index in merged.get_indices(classes)}
    if not known_indices:
        return
    for answers in query_layers:
        for class_index, legend_index in enumerate(merged.get_indices(answers.file_classes)):
            if legend_index not in known_indices:
                rank = answers.layer.fields["rank"][answers.class_indices == class_index][0]
                known_names = ", ".join(merged.legend.select(sorted(known_indices)).names)
                raise InputError(
                    f"Square {rank} of {answers.layer.name} has the class "
                    f"{merged.legend.names[legend_index]!r}, which the other labels lack: "
                    f"{known_names}. Answer with one of those, also if a legend renames them, or "
                    "add the new class to your own label file too."
                )


def _check_unlabelled_name(
    unlabelled: float | str | None,
    layers: list[LabelLayer],
    rasters: list[RasterFile],
    merged: MergedClasses,
) -> None:
    """Raise an error if `unlabelled` is a name that matches nothing, and so may be misspelt."""
    if not isinstance(unlabelled, str) or _NUMBER.fullmatch(unlabelled):
        return
    if any(file.ignored_keys for file in rasters):
        return
    if not any(layer.has_unlabelled_value for layer in layers):
        raise InputError(
            f"`unlabelled` is {unlabelled!r}, and the labels have no such class. Give a number, a "
            f"colour such as '#000000', or one of: {', '.join(merged.legend.names)}."
        )


def _remove_hidden_classes(labels: CombinedLabels) -> Labels:
    """Remove from the legend the classes that later labels replace everywhere."""
    hidden = labels.find_hidden_classes()
    if not hidden:
        return labels
    names = ", ".join(labels.legend.names[index] for index in hidden)
    log.warning("Later labels replace all that was labelled as %s, so it is removed.", names)
    old_indices = range(len(labels.legend))
    visible = [index for index in old_indices if index not in hidden]
    new_indices = [visible.index(index) if index in visible else NO_CLASS for index in old_indices]
    legend = labels.legend.select(visible)
    return RemappedLabels.from_indices(labels, legend, new_indices, labels.has_user_codes)


def _warn_of_hidden_files(labels: CombinedLabels, fully_labelled_paths: set[str]) -> None:
    """Log each raster without unlabelled pixels that covers all of a preceding member."""
    for index, member in enumerate(labels.members):
        box = labels.boxes[index]
        preceding_boxes = labels.boxes[:index]
        starts_inside = (preceding_boxes[:, :2] >= box[:2]).all(axis=1)
        ends_inside = (preceding_boxes[:, 2:] <= box[2:]).all(axis=1)
        is_covered = starts_inside & ends_inside
        if is_covered.any() and member.paths[0] in fully_labelled_paths:
            log.warning(
                "%s labels every pixel, so it replaces all of %s. To correct only parts, put it "
                "first, or pass `unlabelled` with the value of its background.",
                redact_urls(member.paths[0]),
                redact_urls(labels.members[is_covered.argmax()].paths[0]),
            )
