"""The attributes that describe the classes of a DataArray or a Zarr array, as CF flags."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from mrhmm_geo.errors import InputError
from mrhmm_geo.legend import Legend


def build_class_attributes(legend: Legend) -> dict[str, Any]:
    """Return the legend's exact attributes, and CF's flags, whose meanings are single words."""
    meanings = (re.sub(r"[^\w.+@-]", "_", name) for name in legend.names)
    return legend.to_attributes() | {
        "flag_values": list(legend.codes),
        "flag_meanings": " ".join(meanings),
    }


def parse_class_attributes(attributes: Mapping[Any, Any]) -> Legend | None:
    """Return the legend of `build_class_attributes`, or that of any CF flags; otherwise None."""
    if legend := Legend.from_attributes(attributes):
        return legend
    if not {"flag_values", "flag_meanings"} <= attributes.keys():
        return None
    codes = np.ravel(attributes["flag_values"]).tolist()
    names = " ".join(np.ravel(attributes["flag_meanings"])).split()
    if len(codes) != len(names):
        raise InputError(
            f"The array has {len(codes)} flag_values and {len(names)} flag_meanings; expected one "
            "word for each value."
        )
    nodata = attributes.get("_FillValue", attributes.get("nodata"))
    pairs = zip(map(int, codes), names, strict=True)
    return Legend.from_names({code: name for code, name in pairs if code != nodata})
