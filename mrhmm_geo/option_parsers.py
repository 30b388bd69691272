"""The parsers of option values. Each takes a Python value or a command-line string.

A parser's ValueError says what is expected. Parsing a parsed value again does not change it.
"""

import math
import os
import re
from collections.abc import Mapping, Sequence, Set
from numbers import Integral, Real
from typing import Any, Literal

from mrhmm_geo.objects import convert_legend, has_type, is_data_array, is_vector_object

MAX_CONFIDENCE = 100

_VECTOR_TYPES = "a path, a GeoDataFrame, a GeoSeries or a shapely geometry"

OTHER_CLASSES = "*"
"""The key of a `min_area` for each class that stands for all classes without their own."""

_OVERRIDE_SETTING_PATTERN = re.compile(r",\s*(class|field|layer|width)\s*=")


def is_instance(value: Any, expected_type: Any) -> bool:
    """Return `isinstance(value, expected_type)`, except that a boolean is not a number."""
    return isinstance(value, expected_type) and not isinstance(value, bool)


def _parse_numbers(value: Any) -> tuple[float, ...]:
    """Parse a sequence of numbers or a string such as "1,2,3". Return () for any other value."""
    if isinstance(value, bytes | Mapping):
        return ()
    try:
        numbers = tuple(map(float, value.split(","))) if isinstance(value, str) else tuple(value)
    except (TypeError, ValueError):
        return ()
    return numbers if all(is_instance(number, Real) for number in numbers) else ()


def parse_bands(value: Any) -> tuple[int, ...]:
    bands = () if isinstance(value, Set) else _parse_numbers(value)
    if not bands or len(set(bands)) < len(bands) or any(band < 1 or band % 1 for band in bands):
        raise ValueError("expected different bands counted from 1, such as 1,2,3")
    return tuple(map(int, bands))


def parse_bounds(value: Any) -> tuple[float, ...]:
    bounds = () if isinstance(value, Set) else _parse_numbers(value)
    if len(bounds) != 4 or not all(map(math.isfinite, bounds)):
        raise ValueError("expected left, bottom, right and top as four numbers")
    return tuple(map(float, bounds))


def parse_area_of_interest(value: Any) -> Any:
    if is_vector_object(value):
        return value
    if _parse_numbers(value):
        return parse_bounds(value)
    if isinstance(value, str | os.PathLike):
        return value
    raise ValueError(f"expected left, bottom, right and top as four numbers, {_VECTOR_TYPES}")


def parse_zones(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike) and not is_vector_object(value):
        raise ValueError(f"expected {_VECTOR_TYPES}")
    return value


def parse_legend(value: Any) -> str | os.PathLike[str]:
    if isinstance(value, Mapping) or has_type(value, "pandas", "DataFrame"):
        return convert_legend(value)
    if not isinstance(value, str | os.PathLike):
        raise ValueError("expected a path, a dict or a DataFrame")
    return value


def parse_nodata(value: Any) -> float | str:
    if str(value).lower() == "none":
        return "none"
    if len(numbers := _parse_numbers(str(value))) != 1:
        raise ValueError("expected a number, or none")
    return numbers[0]


def parse_mask(value: Any) -> Any:
    """Return a band number as an integer, and other masks unchanged. "none" becomes band 0."""
    if is_vector_object(value) or is_data_array(value):
        return value
    text = str(value).lower()
    if text == "none":
        return 0
    if text.isdecimal():
        return int(text)
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"expected a band number, a DataArray, {_VECTOR_TYPES}")
    return value


def parse_mask_values(value: Any) -> tuple[float, ...]:
    if not (values := _parse_numbers([value] if isinstance(value, Real) else value)):
        raise ValueError("expected numbers, such as 2,4")
    return tuple(map(float, values))


def parse_positive_integer(value: Any) -> int:
    if not is_instance(value, Integral) or int(value) < 1:
        raise ValueError("expected a whole number of at least 1")
    return int(value)


def parse_model(value: Any) -> Any:
    # `Model` is slow to import, so it is recognized by an attribute.
    if not isinstance(value, str | os.PathLike) and not hasattr(value, "classifier"):
        raise ValueError("expected a Model or its path")
    return value


def parse_min_area(value: Any) -> int | str:
    """Return a pixel count as an integer, and square metres as a string such as "20m2"."""
    text = str(value)
    if re.fullmatch(r"\d+", text):
        return int(text)
    if match := re.fullmatch(r"(\d*\.?\d+) ?m[2²]", text):
        return f"{match[1]}m2"
    raise ValueError("expected a whole number of pixels, or square metres such as 20m2")


def parse_class_min_areas(value: Any) -> int | str | dict[str, int | str]:
    """Parse one area, or those of classes, from a mapping or a text such as "10,building=20m2".

    The key `OTHER_CLASSES` has the area of the classes that are not named.
    """
    if isinstance(value, Mapping):
        pairs = [(str(name), str(area)) for name, area in value.items()]
    elif "=" in (text := str(value)):
        # A comma separates entries only after an area, so that a name may contain one.
        entries = re.split(r"(?:(?<=\d)|(?<=²))\s*,\s*", text)
        if not all("=" in entry for entry in entries[1:]):  # "20,5m2" may have a decimal comma
            raise ValueError("expected a class for each area but the first, and a decimal point")
        pairs = [(entry.rpartition("=")[0], entry.rpartition("=")[2]) for entry in entries]
    else:
        return parse_min_area(value)
    areas = {name.strip() or OTHER_CLASSES: parse_min_area(area.strip()) for name, area in pairs}
    if not pairs or len(areas) < len(pairs):
        raise ValueError("expected one area for each class, such as building=20m2,road=0")
    return areas


def split_override_settings(argument: Any) -> tuple[Any, dict[str, str]]:
    """Split a text such as "roads.gpkg,class=road,width=6" into its path and its settings.

    Any other value of the option `overrides` has no settings.
    """
    if not isinstance(argument, str | os.PathLike):
        return argument, {}
    path, *parts = _OVERRIDE_SETTING_PATTERN.split(os.fspath(argument))
    return path, dict(zip(parts[::2], map(str.strip, parts[1::2]), strict=True))


def parse_overrides(value: Any) -> list[Any]:
    arguments = list(value) if isinstance(value, list | tuple) else [value]
    for argument in arguments:
        is_object = is_data_array(argument) or has_type(argument, "geopandas", "GeoDataFrame")
        if not is_object and not isinstance(argument, str | os.PathLike):
            raise ValueError("expected a path, a GeoDataFrame, a DataArray, or a list of them")
    return arguments


def parse_previous_map(value: Any) -> Any:
    if not isinstance(value, str | os.PathLike) and not is_data_array(value):
        raise ValueError("expected a path or a DataArray")
    return value


def parse_change_probability(value: Any) -> float:
    numbers = _parse_numbers(str(value))
    if len(numbers) != 1 or not 0.001 <= numbers[0] <= 0.5:
        raise ValueError("expected a probability from 0.001 to 0.5")
    return numbers[0]


def parse_shift_tolerance(value: Any) -> int:
    if not is_instance(value, Integral) or not 0 <= int(value) <= 16:
        raise ValueError("expected 0 to 16 pixels")
    return int(value)


def parse_classes(value: Any) -> tuple[int | str, ...]:
    names = value.split(",") if isinstance(value, str) else value
    is_list = isinstance(names, Sequence) and not isinstance(names, bytes)
    if not is_list or not names or not all(is_instance(name, Real | str) for name in names):
        raise ValueError("expected names or codes, such as building,road")
    return tuple(names)


def parse_assets(value: Any) -> tuple[str, ...]:
    keys = value.split(",") if isinstance(value, str) else value
    is_list = isinstance(keys, Sequence) and all(isinstance(key, str) and key for key in keys)
    if not is_list or not keys or len(set(keys)) < len(keys):
        raise ValueError("expected different asset keys, such as red,green,blue")
    return tuple(key.strip() for key in keys)


def parse_derived_bands(value: Any) -> dict[str, str]:
    """Return the expressions by name, from a mapping or from texts such as "a=b1/b2; c=b3-b2"."""
    pairs: list[Sequence[Any]] = []
    if isinstance(value, Mapping):
        pairs = list(value.items())
    elif isinstance(value, Sequence):
        text = value if isinstance(value, str) else ";".join(map(str, value))
        definitions = re.split(r"[;,](?=\s*\w+\s*=(?!=))", text)
        pairs = [definition.partition("=")[::2] for definition in definitions]
    is_text = all(isinstance(part, str) and part.strip() for pair in pairs for part in pair)
    expressions = {name.strip(): text.strip() for name, text in pairs} if is_text else {}
    if not pairs or len(expressions) < len(pairs) or not all(map(str.isidentifier, expressions)):
        raise ValueError("expected different names with expressions, such as ndvi=(b4-b1)/(b4+b1)")
    return expressions


def parse_distance(value: Any) -> float:
    numbers = _parse_numbers(str(value))
    if len(numbers) != 1 or not 0 <= numbers[0] < math.inf:
        raise ValueError("expected a distance in metres, such as 1.5")
    return numbers[0]


def parse_min_confidence(value: Any) -> int:
    if not is_instance(value, Integral) or not 0 <= int(value) <= MAX_CONFIDENCE:
        raise ValueError(f"expected a whole number from 0 to {MAX_CONFIDENCE}")
    return int(value)


def parse_confidence_input(value: Any) -> str | os.PathLike[str] | Literal[False]:
    """Return a path unchanged. "none" becomes False."""
    if value is False or (isinstance(value, str) and value.lower() == "none"):
        return False
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("expected the path of a confidence raster, or none")
    return value
