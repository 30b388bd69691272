"""Reading the class of each feature from an attribute field of a vector layer.

A *column* is the normalized content of a field: integers if every value is one, and otherwise
normalized names, with None for empty values. A *paired field* gives each name of the class field
one code, or each code one name, so that the classes get both.

This module also defines the layer and field names of a review file. Its *query layer* holds the
windows that `review` suggests, and is read as labels once the user has filled in their classes.
"""

from __future__ import annotations

import logging
import math
import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import shapely

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.vector_layer import Layer
from mrhmm_geo.labels.classes import FileClasses, LabelClass
from mrhmm_geo.legend import MAX_CODE, Colour, make_name_key, normalize_name, parse_integer
from mrhmm_geo.storage.paths import compute_digest

log = logging.getLogger(__name__)

Value = int | str | None
Column = list[Value]
_Pairs = dict[int | str, int | str]

AGREEMENT_LAYER = "labels"
QUERY_LAYER = "next"
ANSWER_FIELD = "class"
"""The field of the query layer that the user fills in."""
KEEP_FIELD = "keep"
"""An optional field of any layer. A true value silences the report of a contradicted feature."""

_TRUE_TEXTS = {"1", "1.0", "-1", "true", "t", "yes", "y", "x", "ok", KEEP_FIELD}
_FALSE_TEXTS = {"", "none", "nan", "0", "0.0", "false", "f", "no", "n"}

_METADATA_FIELD = re.compile(
    r"(\w+_)?fid|gid|gml_id|osm_(way_)?id|objectid.*|globalid|uuid|system:index"
    r"|shape_(area|len.*)|area|perimeter|red|green|blue|count|npixels"
)
"""The names of fields that GIS software and data providers add, and that never hold classes."""
_FRACTION_OR_DATE = re.compile(r"[-+]?\d+([.,]\d+)?|\d+([-/.])\d+\2\d+([ t].*)?")
"""A number or a date in text, which is how a CSV stores them."""
_PAIRED_FIELD_NAME = re.compile(r".*(class|code|label|name|value).*|m?c_?id")


class LabelLayer(NamedTuple):
    """A vector layer with the class of each feature."""

    layer: Layer
    field: str
    """The name of the class field."""
    file_classes: FileClasses
    class_indices: np.ndarray
    """The index in `file_classes` of each feature's class, or -1 if it is unlabelled."""
    paths: list[str]
    has_unlabelled_value: bool
    """Whether some feature has the value of the `unlabelled` option."""

    def compute_fingerprint(self) -> str:
        """Return a digest of the classes and of the labelled features."""
        is_labelled = self.class_indices >= 0
        return compute_digest(
            [tuple(entry) for entry in self.file_classes.classes],
            self.file_classes.is_named,
            self.class_indices[is_labelled].tolist(),
            shapely.to_wkb(self.layer.geometries[is_labelled]).tolist(),
            self.layer.crs,
            read_keep_flags(self.layer)[is_labelled].tolist(),
        )


def read_label_layer(
    layer: Layer, field: str, unlabelled: float | str | None, paths: list[str]
) -> LabelLayer:
    """Read the classes in `field`, with names or codes from the paired field if there is one.

    Features whose code or name equals `unlabelled` get no class.
    """
    column = parse_column(layer.fields[field])
    if column is None:
        raise InputError(
            f"Field {field!r} of {layer.name} holds fractions or dates; expected integers or "
            "names. Pass `field` with the field that holds the classes."
        )
    _warn_of_unknown_keep_value(layer)
    ignored = (
        set() if unlabelled is None else {parse_integer(unlabelled), make_name_key(str(unlabelled))}
    )
    has_unlabelled_value = not ignored.isdisjoint(column)
    column = [None if value in ignored else value for value in column]
    is_named = is_text(column)
    paired_field, pairs = (None, {}) if is_query_layer(layer) else _find_paired_field(layer, column)
    name_field = field if is_named else paired_field or field
    spellings = find_spellings(layer.fields[name_field])
    colours = _read_colours(layer, column)

    classes: dict[Value, LabelClass] = {}
    for value in sorted(get_distinct_values(column)):
        code, name = (pairs.get(value), value) if is_named else (value, pairs.get(value))
        if name is not None and name in ignored:
            has_unlabelled_value = True
            continue
        classes[value] = LabelClass(
            None if code is None else int(code),
            None if name is None else spellings[str(name)],
            colours.get(value),
        )
    indices_by_value = {value: index for index, value in enumerate(classes)}
    class_indices = np.array([indices_by_value.get(value, -1) for value in column], np.int64)
    file_classes = FileClasses(layer.name, list(classes.values()), is_named)
    return LabelLayer(layer, field, file_classes, class_indices, paths, has_unlabelled_value)


def parse_column(values: np.ndarray) -> Column | None:
    """Return `values` as a column, or None for fractions, dates and other non-class types."""
    if values.dtype.kind not in "biufOU":
        return None
    texts = [_format_value(value) for value in values.tolist()]
    integers = {text: parse_integer(text) for text in set(texts) - {""}}
    if None not in integers.values():
        return [integers.get(text) for text in texts]
    if values.dtype.kind == "f":
        return None
    keys = {text: make_name_key(text) for text in integers}
    return [keys.get(text) for text in texts]


def is_text(column: Column) -> bool:
    """Return whether `column` holds names rather than integers."""
    return any(isinstance(value, str) for value in column)


def get_distinct_values(column: Column) -> set[int | str]:
    """Return the set of the non-empty values of `column`."""
    return {value for value in column if value is not None}


def has_duplicates(column: Column) -> bool:
    """Return whether a non-empty value occurs more than once."""
    return len(get_distinct_values(column)) < len(column) - column.count(None)


def can_hold_classes(field: str, column: Column | None) -> bool:
    """Return False for a field that is empty, or holds ids, measurements or dates."""
    if column is None or _METADATA_FIELD.fullmatch(make_name_key(field)):
        return False
    values = get_distinct_values(column)
    if not values:
        return False
    if is_text(column) and all(_FRACTION_OR_DATE.fullmatch(str(value)) for value in values):
        return False
    # A GIS adds the field `id` to a new layer, and users often leave it at 0.
    return make_name_key(field) != "id" or (has_duplicates(column) and len(values) > 1)


def find_spellings(values: np.ndarray) -> dict[str, str]:
    """Map each normalized name to its most frequent spelling; in a tie, the first when sorted."""
    counts = Counter(map(_format_value, values.tolist()))
    by_ascending_preference = sorted(sorted(counts, reverse=True), key=counts.__getitem__)
    return {make_name_key(text): text for text in by_ascending_preference}


def match_columns(column: Column, other: Column) -> _Pairs:
    """Map each value of `column` to that of `other`. Return {} unless this is one-to-one."""
    pairs = {
        (value, other_value)
        for value, other_value in zip(column, other, strict=True)
        if value is not None and other_value is not None
    }
    mapping = dict(pairs)
    is_one_to_one = len(pairs) == len(mapping) == len(set(mapping.values()))
    return mapping if is_one_to_one and len(mapping) == len(get_distinct_values(column)) else {}


def is_query_layer(layer: Layer) -> bool:
    """Return whether `layer` has the fields of a review's query layer."""
    return {"rank", "reason", "mapped", ANSWER_FIELD} <= layer.fields.keys()


def read_keep_flags(layer: Layer) -> np.ndarray:
    """Return a mask of the features whose field `keep` is true.

    Such a feature is never reported as contradicted. The flag does not affect the model.
    """
    return np.array([text in _TRUE_TEXTS for text in _read_keep_texts(layer)], bool)


def _warn_of_unknown_keep_value(layer: Layer) -> None:
    """Log the first value of the field `keep` that is neither true nor false."""
    for fid, text in zip(layer.ids.tolist(), _read_keep_texts(layer), strict=True):
        if text not in _TRUE_TEXTS and text not in _FALSE_TEXTS:
            log.warning(
                "Feature %s of %s has %r in its field %r, which is read as no. To stop a feature "
                "from being reported as contradicted, write 1, x, yes or true.",
                fid,
                layer.name,
                text,
                KEEP_FIELD,
            )
            return


def _read_keep_texts(layer: Layer) -> list[str]:
    for field, values in layer.fields.items():
        if make_name_key(field) == KEEP_FIELD:
            return [make_name_key(str(value)) for value in values.tolist()]
    return [""] * len(layer.ids)


def _format_value(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(int(value)) if isinstance(value, bool) else normalize_name(str(value))


def _find_paired_field(layer: Layer, column: Column) -> tuple[str | None, _Pairs]:
    """Return the only field that pairs with `column`, and the pairs; or None and no pairs."""
    is_named = is_text(column)
    candidates = {
        field: other
        for field, values in layer.fields.items()
        if (other := parse_column(values)) and can_hold_classes(field, other)
    }
    pairs_by_field = {
        field: pairs
        for field, other in candidates.items()
        if is_text(other) != is_named and (pairs := match_columns(column, other))
        if not is_named or all(0 <= int(code) <= MAX_CODE for code in pairs.values())
    }
    # With one feature per class, any field of unique values pairs, so the field's name must decide.
    if len(pairs_by_field) > 1 or (len(candidates) > 2 and not has_duplicates(column)):
        pairs_by_field = {
            field: pairs
            for field, pairs in pairs_by_field.items()
            if _PAIRED_FIELD_NAME.fullmatch(make_name_key(field))
        }
    return pairs_by_field.popitem() if len(pairs_by_field) == 1 else (None, {})


def _read_colours(layer: Layer, column: Column) -> dict[Value, Colour]:
    """Return the class colours in the fields RED, GREEN and BLUE of ArcGIS training samples.

    Each class must have one distinct colour, which excludes fields of sampled band values.
    """
    red, green, blue = (layer.fields.get(field) for field in ("RED", "GREEN", "BLUE"))
    if red is None or green is None or blue is None:
        return {}
    rgb = np.column_stack([red, green, blue])
    if rgb.dtype.kind not in "iu" or not np.isin(rgb, range(256)).all():
        return {}
    pairs = {(value, (r, g, b)) for value, (r, g, b) in zip(column, rgb.tolist(), strict=True)}
    colours = dict(pairs)
    return colours if len(pairs) == len(colours) == len(set(colours.values())) else {}
