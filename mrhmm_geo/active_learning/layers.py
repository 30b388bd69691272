"""The content of a review GeoPackage: two feature layers, and their styles for QGIS.

The *agreement layer* has the user's features. The *agreement* of each is the cross-validated
probability of its label. The *query layer* has the windows to label next. Field names are part of
the file format.
"""

from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np
import shapely

from mrhmm_geo.active_learning.queries import Query
from mrhmm_geo.geo.alignment import has_geotransform
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.labels.class_field import AGREEMENT_LAYER, ANSWER_FIELD, KEEP_FIELD, QUERY_LAYER
from mrhmm_geo.labels.source import Labels
from mrhmm_geo.legend import NO_CLASS
from mrhmm_geo.maps import style_files, styles
from mrhmm_geo.maps.vector_writer import Features
from mrhmm_geo.training.label_noise import LabelQuality
from mrhmm_geo.window import BLOCK_SIDE


class PixelLayer(NamedTuple):
    """Features whose geometries are in pixel coordinates."""

    geometries: np.ndarray
    fields: dict[str, np.ndarray]

    @property
    def dimension(self) -> int:
        """0 for points, 1 for lines, and 2 for polygons or an empty layer."""
        return int(shapely.get_dimensions(self.geometries).max()) if len(self.geometries) else 2

    @property
    def geometry_type(self) -> str:
        return ("Point", "MultiLineString", "MultiPolygon")[self.dimension]

    def to_features(self, grid: Georeference) -> Features:
        """Return the features in the CRS of `grid`, ready to be written."""

        def transform_points(xy: np.ndarray) -> np.ndarray:
            if has_geotransform(grid):
                return np.column_stack(grid.transform @ tuple(xy.T))
            return xy * (1, -1)  # a GIS shows a raster without georeferencing at negative y

        geometries = shapely.transform(self.geometries, transform_points)
        return Features(shapely.to_wkb(geometries), self.fields)


def build_agreement_layer(labels: Labels, quality: LabelQuality) -> PixelLayer:
    """Return the agreement layer: one row for each part of a feature, by ascending agreement.

    Parts that could not be scored come last, with NaN as their agreement.
    """
    names = np.array(labels.legend.names, object)
    origins = labels.origins
    geometries = np.array([part for origin in origins for part in origin.geometries], object)
    dimensions = shapely.get_dimensions(geometries)
    if len(set(dimensions)) > 1:  # QGIS would split a layer of mixed geometry types
        has_no_area = dimensions < 2
        geometries[has_no_area] = shapely.buffer(geometries[has_no_area], 0.5, cap_style="square")
    file_names = [PurePath(layer.name).name for layer, rows, _ in origins for _ in rows]
    ids = [fid for layer, rows, _ in origins for fid in layer.ids[rows].tolist()]
    indices = np.flatnonzero(labels.part_classes != NO_CLASS)
    classes = labels.part_classes[indices]
    agreement = quality.probabilities[indices, classes]
    predicted_names = names[quality.probabilities[indices].argmax(axis=1)]
    fields = {
        "source": np.array(file_names, object)[indices],
        "source_fid": np.array(ids, np.int64)[indices],
        "label": names[classes],
        "likely": np.where(np.isnan(agreement), np.array(None), predicted_names),
        "agreement": agreement.round(3),
        "contradicted": quality.contradicted[indices],
    }
    order = np.argsort(agreement, kind="stable")
    sorted_fields = {name: values[order] for name, values in fields.items()}
    return PixelLayer(geometries[indices][order], sorted_fields)


def build_query_layer(queries: list[Query], class_names: Sequence[str], size: int) -> PixelLayer:
    """Return the query layer: a square of `size` pixels for each query, with an empty answer."""
    # Training treats labels smaller than a block differently, so answers must stay smaller too.
    if size == BLOCK_SIDE:
        size -= 1
    reasons = [
        "unlike any label"
        if query.runner_up_class is None
        else f"may be {class_names[query.runner_up_class]}"
        for query in queries
    ]
    boxes = [shapely.box(left, top, left + size, top + size) for top, left, *_ in queries]
    fields = {
        "rank": np.arange(1, len(queries) + 1, dtype=np.int32),
        "reason": np.array(reasons, object),
        "mapped": np.array([class_names[query.mapped_class] for query in queries], object),
        ANSWER_FIELD: np.full(len(queries), None),
        KEEP_FIELD: np.zeros(len(queries), bool),
    }
    return PixelLayer(np.array(boxes, object), fields)


_AGREEMENT_RULES = (
    styles.StyleRule('"agreement" < 0.2', "Doubtful", "255,30,30", 1.0),
    styles.StyleRule('"agreement" >= 0.2 AND "agreement" < 0.5', "Unsure", "255,170,0", 0.6),
    styles.StyleRule('"agreement" >= 0.5', "Agrees", "80,190,255", 0.3),
    styles.StyleRule('"agreement" IS NULL', "Not judged", "200,200,200", 0.3),
)
_AGREEMENT_CAPTION = (
    """CASE WHEN "label" != "likely" THEN "label" || ' or ' || "likely" || '?' END"""
)
_QUERY_CAPTION = f"""coalesce("{ANSWER_FIELD}", "rank")"""


def build_style_table(dimension: int, class_names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the columns of the table `layer_styles`, which QGIS applies when it opens the file.

    `dimension` is that of the agreement layer. `class_names` are the answers that are offered.
    """
    agreement_style = styles.build_outline_style(_AGREEMENT_RULES, dimension, _AGREEMENT_CAPTION)
    agreement_style.set("readOnly", "1")  # corrections belong in the user's label file
    query_rules = styles.build_labelling_rules(ANSWER_FIELD)
    query_style = styles.build_outline_style(query_rules, 2, _QUERY_CAPTION)
    styles.add_class_menu(query_style, ANSWER_FIELD, class_names)
    return style_files.build_style_table(
        {AGREEMENT_LAYER: agreement_style, QUERY_LAYER: query_style}
    )
