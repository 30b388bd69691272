"""Reading a vector layer of overrides: the class of each feature, and the width of its lines.

The classes of the map are known, so the class field is recognized by its values. A layer without
one takes its class from the setting `class`, or from its title.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import shapely

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo import alignment
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.geo.reprojection import project_layer
from mrhmm_geo.geo.shapes import split_multipart
from mrhmm_geo.geo.vector_layer import Layer
from mrhmm_geo.geo.vector_reader import VectorFile, select_names
from mrhmm_geo.labels.class_field import parse_column
from mrhmm_geo.labels.classes import format_classes, has_name
from mrhmm_geo.legend import NO_CLASS, Legend, make_name_key, parse_integer

MAX_WIDTH = 1000
"""The largest width of a line in metres. A larger value is probably in another unit."""

_CLASS_FIELD_PATTERN = re.compile(
    r"(class|klasse|classe|clase)[ _]?(name|code|value|id)?|label|code"
)
"""The names of fields that hold classes even if their values are integers or are misspelt."""

_WIDTH_FIELDS = "width,width_m,width_ft"
_FEET_FIELD_PATTERN = re.compile(r"[ _](ft|feet)$")
_METRES_PER_FOOT = 0.3048

_MIN_BUFFERED_WIDTH = 1.5
"""A narrower line, in pixels, is drawn one pixel wide, because its outline would leave gaps."""

_UNKNOWN = -1
_SETTING_HINT = "',field=NAME' or, for a single class, ',class=NAME' to the path"


def read_override_layer(
    file: VectorFile, settings: Mapping[str, str], legend: Legend, grid: Georeference
) -> tuple[np.ndarray, np.ndarray]:
    """Return the parts of the features in pixel coordinates of `grid`, and their legend indices.

    `settings` may have the keys "class", "field", "layer" and "width".
    """
    layer = _read_layer(file, settings.get("layer"))
    if not len(layer.ids):
        return np.empty(0, object), np.empty(0, np.uint8)
    classes = _read_classes(layer, settings, legend)
    layer.log_features(classes == NO_CLASS, "have no class and are skipped")
    parts, rows = split_multipart(layer.geometries)
    is_used = (classes[rows] != NO_CLASS) & ~shapely.is_empty(parts)
    has_geometry = np.isin(np.arange(len(classes)), rows[~shapely.is_empty(parts)])
    layer.log_features(~has_geometry, "have no geometry and are skipped")
    if not is_used.any():
        return np.empty(0, object), np.empty(0, np.uint8)
    rows = rows[is_used]
    part_layer = replace(layer.select(rows), geometries=parts[is_used])
    _check_no_duplicates(part_layer, classes[rows])
    geometries = _project_parts(part_layer, settings.get("width"), grid)
    is_on_grid = ~shapely.is_missing(geometries)
    return geometries[is_on_grid], classes[rows][is_on_grid].astype(np.uint8)


def _read_layer(file: VectorFile, layer_name: str | None) -> Layer:
    entries = file.find_entries(layer_name)
    if len(entries) != 1:
        problem = f"has {len(entries)} layers" if entries else f"has no layer {layer_name!r}"
        raise InputError(
            f"{file.name} {problem}. Append ',layer=NAME' to its path, with one of: "
            f"{', '.join(entry.layer for entry in file.entries)}."
        )
    return file.read(entries[0])


def _index_classes(legend: Legend) -> dict[int | str | None, int]:
    """Return the legend index for each value of a column that denotes a class."""
    indices: dict[int | str | None, int] = {None: NO_CLASS}
    for index, (code, name) in enumerate(zip(legend.codes, legend.names, strict=True)):
        indices |= {code: index, str(code): index}
        indices[make_name_key(name)] = index
    return indices


def find_class(class_name: str, legend: Legend, file_name: str) -> int:
    """Return the legend index of the setting `class` of the file `file_name`."""
    if (index := _index_classes(legend).get(make_name_key(class_name))) is None:
        raise InputError(
            f"The class of {file_name} is {class_name!r}; expected {format_classes(legend, True)}."
        )
    return index


def check_title(file_name: str, title: str, classes: Collection[int], legend: Legend) -> None:
    """Raise InputError if `title` names one class, but the file's values give other `classes`.

    The integers in "roads.shp" may be categories of road, and the ones in "water.tif" a mask.
    """
    key = make_name_key(title).replace("_", " ")
    named_indices = {
        index
        for index, name in enumerate(legend.names)
        if has_name(legend, index) and re.search(rf"\b{re.escape(make_name_key(name))}s?\b", key)
    }
    if len(named_indices) == 1 and (others := sorted(set(classes) - named_indices - {NO_CLASS})):
        name = legend.names[named_indices.pop()]
        raise InputError(
            f"{file_name} is named after the class {name!r}, but its values give "
            f"{legend.names[others[0]]!r}. Append ',class={name}' to its path or, if the values "
            "are right, rename it or append ',field=NAME' for a vector file."
        )


def _read_classes(layer: Layer, settings: Mapping[str, str], legend: Legend) -> np.ndarray:
    """Return the legend index of each feature, or `NO_CLASS` if its class is empty."""
    if class_name := settings.get("class"):
        return np.full(len(layer.ids), find_class(class_name, legend, layer.name))
    indices = _index_classes(legend)
    columns = {
        field: np.array([indices.get(value, _UNKNOWN) for value in parsed])
        for field, values in layer.fields.items()
        if (parsed := parse_column(values))
    }
    fields = _select_class_fields(layer, columns, settings.get("field"))
    if not fields:
        title = make_name_key(layer.title)
        index = indices.get(title, indices.get(title.removesuffix("s")))
        if index is None or not has_name(legend, index) or title.isdecimal():
            raise InputError(
                f"{layer.name} has no field with the map's classes: "
                f"{format_classes(legend, True)}. Add a field 'class', or append {_SETTING_HINT}."
            )
        return np.full(len(layer.ids), index)

    classes = _merge_columns(layer, {field: columns[field] for field in fields}, legend)
    is_explicit = "field" in settings or any(
        _is_class_field(field) and _has_class_names(layer, field, columns[field])
        for field in fields
    )
    if not is_explicit:
        check_title(layer.name, layer.title, np.unique(classes).tolist(), legend)
    return classes


def _merge_columns(layer: Layer, columns: dict[str, np.ndarray], legend: Legend) -> np.ndarray:
    """Return the legend index on which all `columns` that are not empty agree, for each feature."""
    classes = np.full(len(layer.ids), NO_CLASS)
    for field, column in columns.items():
        if len(rows := np.flatnonzero(column == _UNKNOWN)):
            value = layer.fields[field].tolist()[rows[0]]
            raise InputError(
                f"Feature {layer.ids[rows[0]]} of {layer.name} has {value!r} in the field "
                f"{field!r}; expected a class of the map: {format_classes(legend, True)}. Correct "
                f"it, or append {_SETTING_HINT}."
            )
        is_conflict = (column != classes) & (column != NO_CLASS) & (classes != NO_CLASS)
        if is_conflict.any():
            raise InputError(
                f"Feature {layer.ids[is_conflict][0]} of {layer.name} has different classes in the "
                f"fields {', '.join(columns)}. Correct it, or append ',field=NAME' to the path."
            )
        classes = np.minimum(classes, column)
    return classes


def _select_class_fields(
    layer: Layer, columns: dict[str, np.ndarray], requested: str | None
) -> list[str]:
    """Return the fields that hold classes. `columns` has the legend indices of each field."""
    if requested:
        if not (fields := select_names(list(columns), requested)):
            raise InputError(
                f"{layer.name} has no field {requested!r} of names or integers; expected one of: "
                f"{', '.join(columns)}."
            )
        return fields
    return [
        field
        for field, column in columns.items()
        if _is_class_field(field) or _has_class_names(layer, field, column)
    ]


def _is_class_field(field: str) -> bool:
    return bool(_CLASS_FIELD_PATTERN.fullmatch(make_name_key(field)))


def _has_class_names(layer: Layer, field: str, column: np.ndarray) -> bool:
    """Return whether most values are names of classes. Integers could be ids or counts."""
    values = layer.fields[field][(column != _UNKNOWN) & (column != NO_CLASS)].tolist()
    has_names = any(parse_integer(value) is None for value in values)
    return has_names and len(values) >= int(np.sum(column == _UNKNOWN))


def _check_no_duplicates(layer: Layer, classes: np.ndarray) -> None:
    """Raise InputError if two polygons of `layer` are equal, but differ in their class."""
    rows = np.flatnonzero(shapely.get_dimensions(layer.geometries) == 2)
    bounds = shapely.bounds(layer.geometries[rows])
    order = rows[np.lexsort(bounds.T)]
    first, second = order[:-1], order[1:]
    is_conflict = classes[first] != classes[second]
    is_conflict[is_conflict] = shapely.equals_exact(
        layer.geometries[first[is_conflict]], layer.geometries[second[is_conflict]], normalize=True
    )
    if is_conflict.any():
        raise InputError(
            f"The features {layer.ids[first[is_conflict][0]]} and "
            f"{layer.ids[second[is_conflict][0]]} of {layer.name} have the same polygon, but "
            "different classes. Delete one of them."
        )


def _project_parts(layer: Layer, width_setting: str | None, grid: Georeference) -> np.ndarray:
    """Return each part in pixel coordinates, with lines and points widened, or None if off grid."""
    all_parts = np.ones(len(layer.ids), bool)
    needs_width = shapely.get_dimensions(layer.geometries) < 2
    if not needs_width.any():
        return project_layer(layer, grid, all_parts)
    widths = np.zeros(len(layer.ids))
    widths[needs_width] = _read_widths(layer.select(needs_width), width_setting)
    if not (pixel_size := alignment.compute_metric_pixel_size(grid)):
        raise InputError(
            f"{layer.name} has lines or points, but the imagery has no CRS to convert their width "
            "from metres. Draw polygons."
        )
    # A line that runs just outside the grid covers some of it.
    padding = int(widths.max() / min(pixel_size)) + 1
    geometries = project_layer(
        layer, alignment.crop_grid(grid, grid.window.pad(padding)), all_parts
    )
    geometries = shapely.transform(geometries, lambda xy: xy - padding)
    needs_width &= ~shapely.is_missing(geometries)
    if needs_width.any():
        geometries[needs_width] = _buffer_lines(geometries[needs_width], widths[needs_width], grid)
    return geometries


def _read_widths(layer: Layer, setting: str | None) -> np.ndarray:
    """Return each feature's width in metres. `setting` is a field, or a width for empty values."""
    default_width = _parse_width(setting)
    field_names = setting if setting and np.isnan(default_width) else _WIDTH_FIELDS
    fields = select_names(list(layer.fields), field_names)
    values = layer.fields[fields[0]].tolist() if fields else [None] * len(layer.ids)
    widths = np.array(list(map(_parse_width, values)))
    if fields and _FEET_FIELD_PATTERN.search(make_name_key(fields[0])):
        widths *= _METRES_PER_FOOT
    # Road data marks an unknown width as empty, 0, -1 or a text.
    widths[~(widths > 0)] = default_width
    if len(rows := np.flatnonzero(~((widths > 0) & (widths <= MAX_WIDTH)))):
        value = values[rows[0]] if fields else setting
        raise InputError(
            f"Feature {layer.ids[rows[0]]} of {layer.name} is a line or point with "
            f"{'no width' if value is None else f'the width {value!r}'}; expected over 0 and up to "
            f"{MAX_WIDTH} metres. Fill in a field 'width', or append ',width=METRES' or "
            "',width=FIELD' to the path."
        )
    return widths


def _parse_width(value: object) -> float:
    """Parse a number such as 6, "6.5 m" or "6,5". Return NaN for any other value."""
    with suppress(ValueError):
        return float(str(value).strip().removesuffix("m").replace(",", "."))
    return np.nan


def _buffer_lines(geometries: np.ndarray, widths: np.ndarray, grid: Georeference) -> np.ndarray:
    """Return the outlines of lines and points of `widths` metres, in pixel coordinates."""
    columns, rows = shapely.get_coordinates(shapely.centroid(geometries)).T
    pixel_sizes = alignment.compute_local_pixel_sizes(grid, rows, columns)
    assert pixel_sizes is not None

    def scale_geometries(source: np.ndarray, factors: np.ndarray) -> np.ndarray:
        coordinates, indices = shapely.get_coordinates(source, return_index=True)
        return shapely.set_coordinates(source.copy(), coordinates * factors[indices])

    outlines = shapely.buffer(scale_geometries(geometries, pixel_sizes), widths / 2, quad_segs=4)
    is_wide = widths >= _MIN_BUFFERED_WIDTH * pixel_sizes.max(axis=1)
    return np.where(is_wide, scale_geometries(outlines, 1 / pixel_sizes), geometries)
