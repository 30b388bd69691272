"""The public reader of a map's legend."""

from mrhmm_geo.maps.metadata import read_legend

__all__ = ["read_legend"]
