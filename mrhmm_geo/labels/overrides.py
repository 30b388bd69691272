"""Overrides: known classes, from vector files and rasters, that replace those of the model.

An *argument* is one value of the option `overrides`: a path, to which settings such as
",class=road,width=6" may be appended, or an object. Later arguments take precedence.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import shapely

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.geo.shapes import Shapes
from mrhmm_geo.geo.vector_reader import VectorFile
from mrhmm_geo.labels.aligned_raster import AlignedRaster
from mrhmm_geo.labels.classes import format_classes, has_name, match_map_classes, merge_classes
from mrhmm_geo.labels.opening import find_labels
from mrhmm_geo.labels.override_layer import check_title, find_class, read_override_layer
from mrhmm_geo.labels.raster import RasterLabels
from mrhmm_geo.labels.raster_files import RasterFile, read_label_rasters
from mrhmm_geo.legend import NO_CLASS, Legend
from mrhmm_geo.option_parsers import split_override_settings
from mrhmm_geo.storage.paths import compute_digest, redact_urls
from mrhmm_geo.window import Window

_DIGEST_STEPS_PER_PIXEL = 256
"""Vertices are rounded to this many steps per pixel in a fingerprint."""


@dataclass(frozen=True, eq=False)
class _VectorOverride:
    """The features of one vector file. Where they overlap, the smaller one takes precedence."""

    shapes: Shapes
    """The parts, in ascending precedence."""
    paths: list[str]

    @classmethod
    def open(
        cls, path: str, settings: Mapping[str, str], legend: Legend, grid: Georeference
    ) -> _VectorOverride:
        file = VectorFile.open(path)
        geometries, classes = read_override_layer(file, settings, legend, grid)
        # The order does not depend on that of the file, which some formats change.
        order = np.lexsort((classes, -shapely.area(geometries).round(1)))
        shapes = Shapes.from_geometries(
            geometries[order], classes[order], grid.window, grid.global_offset
        )
        return cls(shapes, file.paths)

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(self.shapes.parts)

    def crop(self, window: Window) -> _VectorOverride | None:
        top, left, bottom, right = window.pad(2)  # a thin line is drawn up to 1.5 px from its path
        indices = self._tree.query(shapely.box(left, top, right, bottom), predicate="intersects")
        return replace(self, shapes=self.shapes.select(np.sort(indices))) if len(indices) else None

    def read(self, window: Window) -> np.ndarray:
        return self.shapes.rasterize(window, self.shapes.classes, NO_CLASS)

    def compute_fingerprint(self, window: Window) -> str:
        parts = self.shapes.parts
        coordinates = shapely.get_coordinates(parts) - (window.left, window.top)
        return compute_digest(
            np.rint(coordinates * _DIGEST_STEPS_PER_PIXEL).astype(np.int64).tobytes(),
            shapely.get_num_coordinates(parts).tolist(),
            shapely.get_type_id(parts).tolist(),
            self.shapes.classes.tobytes(),
        )


class _Member(NamedTuple):
    argument_index: int
    file: _VectorOverride | AlignedRaster


@dataclass(frozen=True, eq=False)
class Overrides:
    """All overrides of a map, on the mosaic's grid."""

    names: tuple[str, ...]
    """The path of each argument, without credentials."""
    members: tuple[_Member, ...]
    """The files, in ascending precedence."""

    @classmethod
    def open(cls, arguments: Sequence[Any], legend: Legend, grid: Georeference) -> Overrides:
        """Read `arguments`. Raise InputError if one has a class that `legend` lacks."""
        names = []
        members = []
        for index, argument in enumerate(arguments):
            source, settings = split_override_settings(argument)
            ((paths, is_vector),) = find_labels([source])
            names.append(redact_urls(source if isinstance(source, str) else paths[0]))
            files: list[_VectorOverride | AlignedRaster]
            if is_vector:
                files = [_VectorOverride.open(path, settings, legend, grid) for path in paths]
            else:
                (rasters,) = read_label_rasters({index: paths}, grid, None).values()
                files = [
                    _open_raster(file, settings, legend, grid) for file in rasters if file.keys
                ]
            members += [_Member(index, file) for file in files]
        return cls(tuple(names), tuple(members))

    @property
    def paths(self) -> list[str]:
        """All files that the overrides were read from."""
        return [path for _, file in self.members for path in file.paths]

    @property
    def rasters(self) -> list[AlignedRaster]:
        """The files that workers read. Features are sent with the tasks."""
        return [file for _, file in self.members if isinstance(file, AlignedRaster)]

    def crop(self, window: Window) -> Overrides:
        """Return only the overrides that may cover a pixel of `window`."""
        members = [
            _Member(index, cropped)
            for index, file in self.members
            if (cropped := file.crop(window))
        ]
        return replace(self, members=tuple(members))

    def compute_fingerprint(self, window: Window) -> list[tuple[int, str]]:
        """Return values that identify the overrides of `window`, whatever the grid's corner."""
        members = self.crop(window).members
        return [(index, file.compute_fingerprint(window)) for index, file in members]

    def apply(self, classes: np.ndarray, window: Window) -> np.ndarray:
        """Overwrite the valid pixels of `classes` (y, x), which covers `window`, in place.

        Return int16 (y, x): the index of the argument that gave each pixel its class, or -1.
        """
        argument_indices = np.full(window.shape, -1, np.int16)
        is_valid = classes != NO_CLASS
        for index, file in self.members:
            known_classes = file.read(window)
            is_known = (known_classes != NO_CLASS) & is_valid
            np.copyto(classes, known_classes, where=is_known)
            np.copyto(argument_indices, index, where=is_known)
        return argument_indices


def _open_raster(
    file: RasterFile, settings: Mapping[str, str], legend: Legend, grid: Georeference
) -> AlignedRaster:
    name = file.source.header.name
    if invalid_settings := sorted(settings.keys() - {"class"}):
        raise InputError(
            f"{name} is a raster, which has no {invalid_settings[0]}. Remove that setting."
        )
    merged = merge_classes([file.file_classes])
    if class_name := settings.get("class"):
        class_index = find_class(class_name, legend, name)
        indices = merged.get_indices(file.file_classes)[np.array(file.keys) != 0]
        matches = dict.fromkeys(indices.tolist(), class_index)
    else:
        matches = _match_raster_classes(file, merged.legend, legend)
    return AlignedRaster.from_matches(RasterLabels.from_file(file, merged, grid).raster, matches)


def _match_raster_classes(file: RasterFile, file_legend: Legend, legend: Legend) -> dict[int, int]:
    """Return the index in `legend` of each class of a raster that holds the map's classes."""
    name = file.source.header.name
    if file.is_fully_labelled and 0 in file.keys and file.source.header.nodata[0] is None:
        raise InputError(
            f"{name} has no nodata value, so its zeros may mean either class 0 or no override. "
            "Declare 0 as nodata (gdal_edit -a_nodata 0), or an unused value if 0 is a class. For "
            "a mask, append ',class=NAME' to its path."
        )
    matches = match_map_classes(file_legend, legend)
    if unknown := [name for index, name in enumerate(file_legend.names) if index not in matches]:
        raise InputError(
            f"{name} has the class {unknown[0]!r}; expected a class of the map, "
            f"{format_classes(legend, True)}, or the raster's nodata value. For a mask, append "
            "',class=NAME' to its path."
        )
    unnamed = [match for index, match in matches.items() if not has_name(file_legend, index)]
    check_title(name, PurePath(name).stem, unnamed, legend)
    return matches
