"""Recognizing the objects of optional libraries, and passing them where a file is expected.

No library is imported to recognize its objects: if it is not loaded, none of them exists.
"""

import csv
import io
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from numbers import Integral
from typing import Any, Self

from mrhmm_geo.errors import InputError

_LEGEND_COLUMNS = "label", "code", "name", "colour"


class MemoryPath(str):
    """The name of an input that is held in memory. It is valid wherever a resolved path is.

    Attributes
    ----------
    content : bytes or Layer
        The bytes of a file, or the features of a vector layer. They are pickled with the name.
    """

    content: Any

    @classmethod
    def create(cls, name: str, content: Any) -> Self:
        """Return the path `<name>`, which no file has."""
        path = cls(f"<{name}>")
        path.content = content
        return path


def has_type(value: Any, module_name: str, *class_names: str) -> bool:
    """Return whether `value` is an instance of one of a module's classes, without importing it."""
    module = sys.modules.get(module_name)
    return bool(module) and isinstance(value, tuple(getattr(module, name) for name in class_names))


def is_vector_object(value: Any) -> bool:
    """Return whether `value` is a GeoDataFrame, a GeoSeries or a shapely geometry."""
    is_geometry = has_type(value, "shapely", "Geometry")
    return is_geometry or has_type(value, "geopandas", "GeoDataFrame", "GeoSeries")


def is_data_array(value: Any) -> bool:
    """Return whether `value` is an xarray DataArray."""
    return has_type(value, "xarray", "DataArray")


def import_extra(module_name: str, extra: str, purpose: str) -> Any:
    """Import an optional dependency. If it is missing, raise an InputError that names `extra`."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs the package {error.name}. Install mrhmm-geo with its extra [{extra}]."
        ) from None


def build_type_error(name: str, value: Any, expected: str) -> InputError:
    """Return the error for the parameter `name`, whose `value` has none of the `expected` types."""
    return InputError(f"`{name}` has the type {type(value).__name__}; expected {expected}.")


def convert_legend(legend: Any) -> MemoryPath:
    """Return a dict or a DataFrame as a legend file. Raise ValueError for an invalid dict."""
    text = io.StringIO()
    if isinstance(legend, Mapping):
        writer = csv.DictWriter(text, _LEGEND_COLUMNS)
        writer.writeheader()
        writer.writerows(_build_legend_row(key, value) for key, value in legend.items())
    else:
        legend.to_csv(text, index=any(legend.index.names))
    return MemoryPath.create("legend", text.getvalue().encode())


def _build_legend_row(key: Any, value: Any) -> dict[str, Any]:
    row: dict[str, Any] = {}
    if isinstance(value, Mapping):
        row = {"label" if "code" in value else "code": key, **value}
    elif isinstance(value, str):
        row = {"code": key, "name": value}
    elif isinstance(key, str) and isinstance(value, Integral):
        row = {"code": value, "name": key}
    elif isinstance(value, Sequence) and len(value) == 2:
        row = {"code": key, "name": value[0], "colour": value[1]}
    if "color" in row:
        row["colour"] = row.pop("color")
    if not row or not row.keys() <= set(_LEGEND_COLUMNS):
        raise ValueError(
            "expected entries such as 1: 'water', 'water': 1, 1: ('water', '#3174c4') or "
            "'lake': {'code': 1, 'name': 'water', 'colour': '#3174c4'}"
        )
    return row
