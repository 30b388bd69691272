"""The legend of a map: the code, name and colour of each class.

A class *code* is the user's number for a class, and is the pixel value in map files. A class
*index* is its position in the legend, and is what arrays inside the package hold.
"""

from __future__ import annotations

import colorsys
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from mrhmm_geo.errors import InputError

MAX_CLASSES = 64
MAX_CODE = 65534

NO_CLASS = 255
"""The uint8 class index of a pixel that has no class: it is nodata or unlabelled."""

Colour = tuple[int, int, int]

GENERATED_CODES_KEY = "codes_made_up"
"""Stored key that is true in a model, and in its maps, if the labels had names but no codes."""

_ATTRIBUTE_KEYS = "class_codes", "class_names", "class_colours"

_CONVENTIONAL_COLOURS: dict[tuple[str, ...], Colour] = {
    ("water", "river", "lake", "sea"): (49, 116, 196),
    ("forest", "tree", "trees", "wood"): (31, 110, 53),
    ("vegetation", "grass", "herbaceous", "meadow"): (131, 190, 88),
    ("building", "buildings", "urban", "roof"): (200, 62, 52),
    ("road", "roads", "street"): (88, 88, 96),
    ("land", "bare land", "barren", "soil", "sand"): (218, 190, 138),
    ("field", "crop", "crops"): (232, 214, 90),
}

_FIRST_HUE, _GOLDEN_ANGLE, _SATURATION = 0.78, 0.382, 0.45
"""Other classes get pale colours whose hues, in turns, start at violet and are spread evenly."""


def normalize_name(name: str) -> str:
    """Return `name` in Unicode NFC, without control characters or redundant whitespace."""
    visible = re.sub("[\u200b\ufeff\ufffe\uffff]", "", unicodedata.normalize("NFC", name))
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", visible).split())


def make_name_key(name: str) -> str:
    """Return a comparison key for a class name that ignores case, Unicode form and extra spaces."""
    return unicodedata.normalize("NFKC", normalize_name(name)).casefold()


def parse_integer(value: float | str) -> int | None:
    """Parse a table cell such as 1, "1.0" or "1,00" as an integer. Return None if it is not one."""
    try:  # a decimal comma has up to two zeros, whereas "1,000" may be a thousand
        number = float(re.sub(r",0{1,2}$", "", str(value)))
    except ValueError:
        return None
    return int(number) if number.is_integer() else None


def choose_default_colour(name: str, index: int) -> Colour:
    """Return the conventional colour of a land cover, or a hue far from those of nearby indices."""
    for names, colour in _CONVENTIONAL_COLOURS.items():
        if name.casefold() in names:
            return colour
    hue = (_FIRST_HUE + index * _GOLDEN_ANGLE) % 1
    brightness = 0.9 - 0.2 * (index // 5 % 3)  # three levels, which change every five classes
    red, green, blue = colorsys.hsv_to_rgb(hue, _SATURATION, brightness)
    return round(255 * red), round(255 * green), round(255 * blue)


@dataclass(frozen=True)
class Legend:
    """The classes of a model or a map, in index order.

    Attributes
    ----------
    codes : tuple of int
        The pixel value of each class in map files, from 0 to 65534.
    names : tuple of str
        The name of each class.
    colours : tuple of (int, int, int)
        The red, green and blue components of each class's colour, from 0 to 255.

    Raises
    ------
    InputError
        If there are more than 64 classes, or a code is out of range.

    Examples
    --------
    ::

        dict(zip(model.legend.codes, model.legend.names))
    """

    codes: tuple[int, ...]
    names: tuple[str, ...]
    colours: tuple[Colour, ...]

    def __post_init__(self) -> None:
        if len(self.codes) > MAX_CLASSES:
            raise InputError(
                f"The labels hold {len(self.codes)} classes; the limit is {MAX_CLASSES}. "
                "Check that the field or raster holds classes and not ids, or merge some classes."
            )
        if invalid_codes := [code for code in self.codes if not 0 <= code <= MAX_CODE]:
            raise InputError(
                f"Class codes must lie between 0 and {MAX_CODE}, but the labels hold "
                f"{invalid_codes}. Renumber these classes, or mark them as unlabelled."
            )

    @classmethod
    def from_names(cls, classes: dict[int, str]) -> Legend:
        """Build a legend with default colours from a mapping of codes to names."""
        colours = (
            choose_default_colour(name, index) for index, name in enumerate(classes.values())
        )
        return cls(tuple(classes), tuple(classes.values()), tuple(colours))

    @classmethod
    def from_attributes(cls, attributes: Mapping[Any, Any]) -> Legend | None:
        """Read the legend from xarray attributes. Return None if they have none."""
        if not set(_ATTRIBUTE_KEYS) <= set(attributes):
            return None
        codes, names, colours = (np.ravel(attributes[key]).tolist() for key in _ATTRIBUTE_KEYS)
        rgb = (bytes.fromhex(colour[1:]) for colour in colours)
        return cls(tuple(codes), tuple(names), tuple((r, g, b) for r, g, b in rgb))

    def select(self, indices: Sequence[int]) -> Legend:
        """Return a legend of the classes at `indices`, in that order."""
        codes, names, colours = (tuple(column[n] for n in indices) for column in astuple(self))
        return Legend(codes, names, colours)

    def to_attributes(self) -> dict[str, list[Any]]:
        """Return the legend as xarray attributes, which `from_attributes` reads."""
        lists = list(self.codes), list(self.names), self.hex_colours
        return dict(zip(_ATTRIBUTE_KEYS, lists, strict=True))

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def hex_colours(self) -> list[str]:
        """The colour of each class as "#rrggbb"."""
        return [f"#{bytes(colour).hex()}" for colour in self.colours]

    @property
    def dtype(self) -> np.dtype:
        """The dtype of map files: the smallest one whose maximum is not a class code."""
        return np.dtype(np.uint8 if max(self.codes, default=0) < 255 else np.uint16)

    @property
    def nodata(self) -> int:
        """The nodata value of map files, which is the maximum of `dtype`."""
        return int(np.iinfo(self.dtype).max)

    @property
    def code_table(self) -> np.ndarray:
        """A lookup table (256,) from class index to code. Unused indices give `nodata`."""
        table = np.full(256, self.nodata, self.dtype)
        table[: len(self)] = self.codes
        return table
