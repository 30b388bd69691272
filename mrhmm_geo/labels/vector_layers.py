"""Selecting the layers of vector files that are labels, and the class field of each.

The options `layer` and `field` select them explicitly. Otherwise they are inferred, and ambiguous
input is rejected with the values to choose from. If no field holds classes, the class of a layer is
its *title*: the name of its file, layer or KML folder.

GDAL reads each KML folder as a layer. There, the class is either the field `Name` of the placemarks
or the name of a folder; the last functions of this module decide which.
"""

from __future__ import annotations

import logging
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import IO
from xml.etree import ElementTree

import numpy as np
import shapely

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.vector_layer import Layer
from mrhmm_geo.geo.vector_reader import VectorFile, select_names
from mrhmm_geo.labels.class_field import (
    ANSWER_FIELD,
    KEEP_FIELD,
    LabelLayer,
    can_hold_classes,
    find_spellings,
    get_distinct_values,
    has_duplicates,
    is_query_layer,
    is_text,
    match_columns,
    parse_column,
    read_label_layer,
)
from mrhmm_geo.legend import make_name_key
from mrhmm_geo.storage import filesystem
from mrhmm_geo.storage.listing import KML_SUFFIXES, has_suffix
from mrhmm_geo.storage.paths import is_remote

log = logging.getLogger(__name__)

_TITLE_FIELD = "layer"
"""The value of `field` that selects the layer's title, unless the layer has a field so named."""

_REMARK_FIELD = re.compile(f"descr.*|comments?|notes?|remarks?|{KEEP_FIELD}")
_CLASS_KEYWORD = re.compile("[ck]las|code|label|name|cover|type|kind|categ|lulc|use|value")
_NUMBERED_NAME = re.compile(r"(.*[^\W\d_])[\W_]*\d+\W*")
"""A name such as "forest 2". The group is its stem."""

_MAX_SINGLETON_CLASSES = 10
_MIN_SINGLETON_FRACTION = 0.75
"""A field is taken to hold ids if more than `_MAX_SINGLETON_CLASSES` of its values, and at least
this fraction of them, occur only once. Lower limits catch more id fields, but reject labels that
have one feature for each class."""

_KML_DISPLAY_FIELD = re.compile(
    "timestamp|begin|end|altitudemode|tessellate|extrude|visibility|draworder|icon|snippet"
)
_KML_DEFAULT_NAME = re.compile(
    r".*(untitled|sans titre|unbenannt|sin título|sem título|senza titolo|naamlo).*"
    r"|(polygon|placemark|point|line|path) ?\d*"
)


def read_vector_labels(
    paths_by_argument: dict[int, list[str]],
    field: str | None,
    layer_names: str | None,
    unlabelled: float | str | None,
) -> dict[int, list[LabelLayer]]:
    """Read the label layers of the files of each `labels` argument, keyed by its index.

    All arguments are read together, because the class field is inferred from all layers.
    `layer_names` is the value of the option `layer`.
    """
    files = [
        (argument_index, VectorFile.open(path))
        for argument_index, paths in paths_by_argument.items()
        for path in paths
    ]
    if layer_names:
        _check_layers_exist([file for _, file in files], layer_names)
    layers = [
        (argument_index, file, layer)
        for argument_index, file in files
        for layer in _read_layers(file, layer_names, field)
    ]
    user_layers = [layer for _, _, layer in layers if not is_query_layer(layer)]
    class_fields = iter(_select_class_fields(user_layers, field))
    label_layers: dict[int, list[LabelLayer]] = {index: [] for index in paths_by_argument}
    for argument_index, file, layer in layers:
        class_field = ANSWER_FIELD if is_query_layer(layer) else next(class_fields)
        if class_field in layer.fields:
            log.info("%s: the class comes from the field %r.", layer.name, class_field)
        else:
            log.info("%s: the class comes from the name %r.", layer.name, layer.title)
            layer = _set_constant_field(layer, _TITLE_FIELD, layer.title)
        label_layers[argument_index].append(
            read_label_layer(layer, class_field, unlabelled, file.paths)
        )
    _check_not_ids([layer for group in label_layers.values() for layer in group])
    return label_layers


def _set_constant_field(layer: Layer, field: str, value: str) -> Layer:
    """Return `layer` with `field` as its only field, and `value` in it for every feature."""
    return replace(layer, fields={field: np.full(len(layer.ids), value, object)})


def _check_layers_exist(files: list[VectorFile], layer_names: str) -> None:
    """Raise an error unless each name in `layer_names` is a layer of some file."""
    names = [entry.layer for file in files for entry in file.entries]
    if layer_names in names:  # one name, which may contain a comma
        return
    for requested in layer_names.split(","):
        if not select_names(names, requested):
            raise files[0].build_layer_error(f"has no layer {requested!r}")


def _read_layers(file: VectorFile, layer_names: str | None, field: str | None) -> list[Layer]:
    """Read the layers of `file` that `layer_names` selects.

    If it selects none in this file, return a review's query layer, the only non-empty layer, or
    all layers if they are KML folders or one class each.
    """
    requested_entries = file.find_entries(layer_names) if layer_names else []
    named_layers = [(entry.layer, file.read(entry)) for entry in requested_entries or file.entries]
    query_layers = [layer for _, layer in named_layers if is_query_layer(layer)]
    if query_layers and not requested_entries:
        return query_layers
    nonempty_layers = [(name, layer) for name, layer in named_layers if len(layer.ids)]
    named_layers = nonempty_layers or named_layers[:1]
    layers = [layer for _, layer in named_layers]
    if all(layer.is_kml for layer in layers):
        kml_layers = {name: _remove_kml_defaults(layer) for name, layer in named_layers}
        return _resolve_kml_nesting(file.path, kml_layers, field)
    if field == _TITLE_FIELD:
        return layers
    _check_has_dbf(file)
    if len(layers) > 1 and not requested_entries:
        candidates = {name for layer in layers for name in _list_candidate_fields(layer)}
        if field or candidates - _find_uninformative_fields(layers):
            raise file.build_layer_error(f"has {len(layers)} layers of features")
    return layers


def _check_has_dbf(file: VectorFile) -> None:
    is_local_shapefile = has_suffix(file.path, ".shp") and not is_remote(file.path)
    if is_local_shapefile and not any(has_suffix(path, ".dbf") for path in file.paths):
        raise InputError(
            f"{file.name} has no .dbf file, which would hold its classes. Copy all the files of "
            "the Shapefile."
        )


def _list_possible_fields(layer: Layer) -> list[str]:
    """Return the fields whose values can be classes."""
    return [
        field
        for field, values in layer.fields.items()
        if can_hold_classes(field, parse_column(values))
    ]


def _list_candidate_fields(layer: Layer) -> list[str]:
    """Return the possible class fields, except those of remarks and of feature ids."""
    return [
        field
        for field in _list_possible_fields(layer)
        if not _REMARK_FIELD.fullmatch(make_name_key(field)) and not _is_id_field(layer, field)
    ]


def _is_id_field(layer: Layer, field: str) -> bool:
    """Return whether `field` has a name such as `parcel_id`, and many values that never repeat."""
    key = make_name_key(field)
    if not key.endswith("_id") or _CLASS_KEYWORD.search(key):
        return False
    column = parse_column(layer.fields[field]) or []
    return len(get_distinct_values(column)) > _MAX_SINGLETON_CLASSES and not has_duplicates(column)


def _select_class_fields(layers: list[Layer], field: str | None) -> list[str]:
    """Return the class field of each layer: the first that `field` names, or an inferred one."""
    matches = [
        select_names(list(dict.fromkeys([*layer.fields, _TITLE_FIELD])), field) for layer in layers
    ]
    if field and layers and not any(matches):
        raise _build_field_error(layers[0], f"has no field {field!r}", list(layers[0].fields))
    unmatched_layers = [layer for layer, names in zip(layers, matches, strict=True) if not names]
    excluded_fields = _find_uninformative_fields(unmatched_layers)
    class_fields = [
        names[0] if names else _infer_class_field(layer, excluded_fields, len(layers) == 1)
        for layer, names in zip(layers, matches, strict=True)
    ]
    for layer, names, class_field in zip(layers, matches, class_fields, strict=True):
        if field and not names and class_field != _TITLE_FIELD:
            log.warning(
                "%s has no field %r; its classes come from %r.", layer.name, field, class_field
            )
    if not field:
        _check_field_or_titles(layers, class_fields)
    if not any(names[:1] == [_TITLE_FIELD] for names in matches):
        _check_titles_are_classes(layers, class_fields)
    return class_fields


def _build_field_error(layer: Layer, problem: str, fields: list[str]) -> InputError:
    if not fields:
        return InputError(f"{layer.name} has no field that can hold classes. Add one, and fill it.")
    return InputError(f"{layer.name} {problem}. Pass `field` with one of: {', '.join(fields)}.")


def _infer_class_field(layer: Layer, excluded_fields: set[str], is_only_layer: bool) -> str:
    """Return the only candidate field. One of several layers that has none uses its title."""
    candidates = [field for field in _list_candidate_fields(layer) if field not in excluded_fields]
    if not candidates and not is_only_layer:
        return _TITLE_FIELD
    candidates = candidates or _list_possible_fields(layer) or list(layer.fields)
    if len(candidates) == 2:  # a field of names and the paired field of codes count as one
        first, second = (parse_column(layer.fields[field]) or [] for field in candidates)
        if first and second and is_text(first) != is_text(second) and match_columns(first, second):
            return candidates[0] if is_text(first) else candidates[1]
    if len(candidates) != 1:
        raise _build_field_error(layer, "has several fields that may hold the class", candidates)
    return candidates[0]


def _find_uninformative_fields(layers: list[Layer]) -> set[str]:
    """Return the candidate fields that a comparison of several `layers` rules out.

    These are fields with one value in all layers, unless their name denotes classes, and the
    placemark names of a KML whose folders are the classes.
    """
    if len(layers) < 2:
        return set()
    values_by_field: dict[str, set[int | str]] = {}
    layer_counts: Counter[str] = Counter()
    for layer in layers:
        for field in _list_candidate_fields(layer):
            values = get_distinct_values(parse_column(layer.fields[field]) or [])
            values_by_field.setdefault(field, set()).update(values)
            layer_counts[field] += 1
    fields = {
        field
        for field, values in values_by_field.items()
        if len(values) == 1 and layer_counts[field] == len(layers)
        if not re.search("class|code|label", make_name_key(field))
    }
    kml_layers = [layer for layer in layers if layer.is_kml]
    if len(kml_layers) > 1 and _has_class_titles(kml_layers):
        fields.add("Name")
    return fields


def _check_field_or_titles(layers: list[Layer], class_fields: list[str]) -> None:
    """Raise an error if either the inferred field or the layers' titles may be the classes.

    Files of one class each may share an unrelated field, such as `surveyor`.
    """
    titles = list(dict.fromkeys(layer.title for layer in layers))
    if len(titles) < 2 or len(set(class_fields)) > 1:
        return
    field = class_fields[0]
    if _CLASS_KEYWORD.search(make_name_key(field)):
        return
    spellings = find_spellings(np.concatenate([layer.fields.get(field, []) for layer in layers]))
    if spellings.keys() - {""} and spellings.keys().isdisjoint(map(make_name_key, titles)):
        raise InputError(
            f"The classes of {layers[0].name} and the other labels may be the field {field!r} "
            f"({', '.join(sorted(spellings.values())[:5])}) or the names of the files "
            f"({', '.join(titles[:5])}). Pass `field={field!r}` or `field={_TITLE_FIELD!r}`."
        )


def _check_titles_are_classes(layers: list[Layer], class_fields: list[str]) -> None:
    """Require the title of a layer without a class field to be a value of those that have one."""
    pairs = list(zip(layers, class_fields, strict=True))
    with_field = [layer for layer, field in pairs if field in layer.fields]
    without_field = [layer for layer, field in pairs if field not in layer.fields]
    if not with_field or not without_field:
        return
    known_names = {
        key
        for layer in with_field
        for values in layer.fields.values()
        for key in find_spellings(values)
    }
    for layer in without_field:
        if len(layer.ids) and make_name_key(layer.title) not in known_names:
            raise InputError(
                f"{layer.name} has no filled field for the class, though other labels have, and "
                f"{layer.title!r} is none of their classes. Add that field, or pass "
                f"`field={_TITLE_FIELD!r}` if each file or folder is named after its class."
            )


def _check_not_ids(layers: list[LabelLayer]) -> None:
    """Raise an error if the class field gives nearly every feature a different class."""
    layers = [layer for layer in layers if layer.field != _TITLE_FIELD]
    part_counts: Counter[str] = Counter()
    for label_layer in layers:
        classes = label_layer.file_classes.classes
        weights = shapely.get_num_geometries(label_layer.layer.geometries)
        # The first bin holds the unlabelled features, whose index is -1.
        counts = np.bincount(label_layer.class_indices + 1, weights, len(classes) + 1)[1:]
        for entry, count in zip(classes, counts, strict=True):
            part_counts[make_name_key(str(entry.name or entry.code))] += int(count)
    class_count = len(part_counts)
    singletons = [name for name, count in part_counts.items() if count == 1]
    # "forest 1", "forest 2" and "water 1" have several stems, unlike "class 1" and "class 2".
    stems = Counter(match[1] for name in singletons if (match := _NUMBERED_NAME.fullmatch(name)))
    is_numbered = len(stems) > 1 and max(stems.values()) > 1 and 2 * stems.total() > class_count
    has_many_singletons = (
        len(singletons) > _MAX_SINGLETON_CLASSES
        and len(singletons) >= _MIN_SINGLETON_FRACTION * class_count
    )
    if is_numbered or has_many_singletons:
        raise InputError(
            f"Field {layers[0].field!r} of {layers[0].layer.name} would make nearly each feature a "
            f"class of its own: {class_count} classes ({', '.join(singletons[:3])}, ...) for "
            f"{part_counts.total()} features. Give the features of one class the same value, or "
            f"pass `field` with the field that holds the classes (`field={_TITLE_FIELD!r}` if each "
            "file or folder is one)."
        )


def _remove_kml_defaults(layer: Layer) -> Layer:
    """Remove the display fields that GDAL adds, and the names that Google Earth generates."""
    fields = {
        field: values
        for field, values in layer.fields.items()
        if not _KML_DISPLAY_FIELD.fullmatch(make_name_key(field))
    }
    names = fields["Name"]
    is_default = [bool(_KML_DEFAULT_NAME.fullmatch(make_name_key(name or ""))) for name in names]
    fields["Name"] = np.where(is_default, np.array(None), names)
    return replace(layer, fields=fields)


def _has_class_titles(kml_layers: list[Layer]) -> bool:
    """Return whether the KML folders are the classes, rather than sites with named placemarks.

    Raise `InputError` if both are plausible.
    """
    name_counts = [_count_placemark_names(layer) for layer in kml_layers]
    layer_counts = Counter(name for counts in name_counts for name in counts)
    if len(layer_counts) > 1 and max(layer_counts.values()) > 1:
        return False
    for layer, counts in zip(kml_layers, name_counts, strict=True):
        repeated_names = [name for name, count in counts.items() if count > 1]
        if len(repeated_names) > 1:
            raise InputError(
                f"{layer.name} holds placemarks named {', '.join(map(str, repeated_names))}, so "
                "either the names or the folders may be the classes. Pass `field='Name'` or "
                f"`field={_TITLE_FIELD!r}`."
            )
    return True


def _count_placemark_names(layer: Layer) -> dict[int | str, int]:
    """Count each name, except serial ones, which end in a digit and occur once."""
    counts = Counter(parse_column(layer.fields["Name"]) or [])
    return {
        name: count
        for name, count in counts.items()
        if name is not None and not (count == 1 and str(name)[-1].isdigit())
    }


def _resolve_kml_nesting(
    path: str, layers_by_name: dict[str, Layer], field: str | None
) -> list[Layer]:
    """Title the layers of nested KML folders with the folder names at the depth where they differ.

    `layers_by_name` is keyed by GDAL's layer names. If the folder names differ at several depths,
    `field` selects one as "folder1", "folder2" and so on.
    """
    layers = list(layers_by_name.values())
    hierarchy = _read_kml_hierarchy(path)
    if not layers_by_name.keys() <= hierarchy.keys():
        return layers
    ancestries = [hierarchy[name] for name in layers_by_name]
    # Below its innermost folder, a layer keeps that folder's name.
    titles_by_depth = [
        [ancestry[min(depth, len(ancestry) - 1)] for ancestry in ancestries]
        for depth in range(max(map(len, ancestries)))
    ]
    choices = [titles for titles in titles_by_depth if len(set(titles)) > 1]
    if len(choices) == 1:
        return [
            replace(layer, title=title) for layer, title in zip(layers, choices[0], strict=True)
        ]
    titles_by_field = {f"folder{number}": titles for number, titles in enumerate(choices, 1)}
    if field in titles_by_field:
        return [
            _set_constant_field(layer, field, title)
            for layer, title in zip(layers, titles_by_field[field], strict=True)
        ]
    if choices and not field and _has_class_titles(layers):
        suggestions = (
            f"`field={name!r}` ({', '.join(dict.fromkeys(titles))})"
            for name, titles in titles_by_field.items()
        )
        raise InputError(
            f"{layers[0].name} lies in another folder, and either may be the class. "
            f"Pass {' or '.join(suggestions)}."
        )
    return layers


def _read_kml_hierarchy(path: str) -> dict[str, tuple[str, ...]]:
    """Map GDAL's layer name for each KML folder to its ancestry, which GDAL does not report.

    An ancestry lists the names from the outermost folder down to the folder itself. The result is
    empty if `path` is not a well-formed KML or KMZ file.
    """
    if not has_suffix(path, *KML_SUFFIXES):
        return {}
    try:
        with filesystem.open_bytes(path) as file:
            text = _read_main_kml(file) if has_suffix(path, ".kmz") else file.read()
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError:  # GDAL's parser is more lenient
        return {}
    hierarchy = {}
    name_counts: Counter[str] = Counter()
    for ancestry in _iter_kml_ancestries(root, ()):
        name = ancestry[-1]
        name_counts[name] += 1
        hierarchy[name if name_counts[name] == 1 else f"{name} (#{name_counts[name]})"] = ancestry
    return hierarchy


def _iter_kml_ancestries(
    parent: ElementTree.Element, parent_ancestry: tuple[str, ...]
) -> Iterator[tuple[str, ...]]:
    for child in parent:
        if child.tag.rpartition("}")[2] in ("Folder", "Document"):
            ancestry = *parent_ancestry, child.findtext("{*}name", "").strip()
            yield ancestry
            yield from _iter_kml_ancestries(child, ancestry)


def _read_main_kml(kmz: IO[bytes]) -> bytes:
    """Return the first `.kml` member of a KMZ, which is the main file whatever its name."""
    archive = zipfile.ZipFile(kmz)
    return next((archive.read(name) for name in archive.namelist() if name.endswith(".kml")), b"")
