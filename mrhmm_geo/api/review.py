"""`review`: find label noise by cross-validation, and select windows for active learning."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import shapely

from mrhmm_geo.active_learning.layers import (
    PixelLayer,
    build_agreement_layer,
    build_query_layer,
    build_style_table,
)
from mrhmm_geo.active_learning.queries import (
    Query,
    compute_labelled_descriptors,
    find_candidates,
    get_query_size,
    select_queries,
)
from mrhmm_geo.api.train import TrainStep
from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.geo.reprojection import project_points
from mrhmm_geo.geo.vector_reader import VectorFile
from mrhmm_geo.labels.class_field import AGREEMENT_LAYER, ANSWER_FIELD, QUERY_LAYER, is_query_layer
from mrhmm_geo.labels.source import Labels, RemappedLabels
from mrhmm_geo.maps import vector_writer
from mrhmm_geo.maps.vector_result import VectorResult
from mrhmm_geo.model.record import HeldOutScore, format_score_lines
from mrhmm_geo.options import LabelsLike, PathLike, ReviewOptions, accept_options
from mrhmm_geo.prediction.tile_task import Preprocessor
from mrhmm_geo.radiometry.estimation import estimate_radiometry
from mrhmm_geo.storage.provenance import (
    OutputStatus,
    Provenance,
    check_output,
    validate_output_path,
)
from mrhmm_geo.tables import format_text_table
from mrhmm_geo.training.pipeline import TrainingResult

if TYPE_CHECKING:
    import geopandas

KIND = "review"

_MAX_DOUBTFUL_FEATURES = 20
"""The number of features that the result lists. The file has all of them."""


@dataclass
class Review(VectorResult):
    """The result of `review`. Printing it shows the score and a table of doubtful features.

    Attributes
    ----------
    output : str or None
        The path or URL of the file, or None if only `to_geopandas` gives the features.
    up_to_date : bool
        Whether the file was already up to date, so that nothing was trained or written.
    held_out : dict or None
        The cross-validation score, as a trained model reports it. None if there are too few
        labels to hold any out.
    doubtful : list of dict
        Up to 20 features for which another class is more probable than their label, by ascending
        agreement. Each is a row of the layer `labels`, with the keys `source` (the file name),
        `source_fid`, `label`, `likely` (the most probable class), `agreement` (the probability of
        `label`) and `contradicted`.
    squares : int
        The number of query windows in the layer `next`.
    """

    held_out: HeldOutScore | None
    doubtful: list[dict[str, Any]]
    squares: int

    def to_geopandas(self, layer: str = QUERY_LAYER) -> geopandas.GeoDataFrame:
        """Return the query windows or, with `layer="labels"`, the features and their agreement."""
        if layer not in (QUERY_LAYER, AGREEMENT_LAYER):
            raise InputError(f"`layer` is {layer!r}; expected {QUERY_LAYER} or {AGREEMENT_LAYER}.")
        return self._read_layer(layer)

    def describe_content(self) -> str:
        """Return the number of query windows, the score and the doubtful features as text."""
        summary = f"with {self.squares} squares to label in its layer {QUERY_LAYER!r}."
        if self.squares:
            summary += (
                f" Fill in their field {ANSWER_FIELD!r}, and pass the file as further `labels`."
            )
        lines = [summary, "", *format_score_lines(self.held_out)]
        if self.doubtful:
            lines += [
                "",
                "The most doubtful features. Correct wrong ones; keep hard ones.",
                _format_doubtful_features(self.doubtful),
            ]
        elif self.held_out and self.held_out["of"] == "whole features":
            lines += ["", "No feature that could be held out is likelier to be of another class."]
        return "\n".join(lines)


@accept_options(ReviewOptions)
def review(
    images: Any,
    labels: LabelsLike,
    output: PathLike | None = None,
    **options: Unpack[ReviewOptions],
) -> Review:
    """Find doubtful labels, and suggest where to label next.

    This trains as `train` does, and writes a GeoPackage with two layers that are styled for QGIS.
    The layer "labels" shows how well each feature agrees with classifiers that were trained
    without it. The layer "next" holds the query windows that active learning selects. Once their
    field "class" is filled in, the file can be passed to `train` or `review` as further labels.

    Parameters
    ----------
    images : path, sequence of paths, xarray.DataArray or xarray.Dataset
        The imagery: files, globs, directories or URLs that form one mosaic, or a feature store.
    labels : path, GeoDataFrame, DataArray or list of them
        Vector files or rasters. Each argument corrects those before it.
    output : path, optional
        The GeoPackage to write, with the suffix ".gpkg". By default it is held in memory.
    **options
        `count`, the number of query windows, `save_model`, and all options of `train`.

    Returns
    -------
    Review
        The cross-validation score, the most doubtful features and the number of query windows.

    Raises
    ------
    InputError
        If the imagery, the labels or an option is invalid, or if `output` exists and may not be
        replaced. A review with answers is replaced only with `overwrite=True`.

    Examples
    --------
    ::

        result = mg.review("ortho/", "labels.gpkg", "review.gpkg", count=50)
        for feature in result.doubtful:
            print(feature["source_fid"], feature["label"], feature["likely"])

        # After filling in the layer "next":
        model = mg.train("ortho/", ["labels.gpkg", "review.gpkg"], "model.npz")
    """
    if output is None:
        return Review.compute_in_memory(lambda path: review(images, labels, path, **options))
    step = TrainStep(images, labels, options["save_model"], options)
    executor = Executor.from_options(options)
    grid = step.source.georeference
    crs = vector_writer.get_feature_crs(grid, "The imagery")
    other_paths = [*step.source.paths, *step.labels.paths, *filter(None, [step.output])]
    path = validate_output_path(output, (".gpkg",), other_paths)
    provenance = step.provenance.extend(
        imagery=step.source.compute_fingerprint(), count=options["count"]
    )
    status = _check_review_output(path, provenance, options)
    if status.up_to_date:
        if step.output:
            step.execute(lambda: executor)
        return _build_review(path, True, status.previous_record["result"])

    step.up_to_date = False  # a model file lacks the fold classifiers
    step.execute(lambda: executor)
    assert step.result
    model = step.result.model
    agreement_layer = build_agreement_layer(step.labels, step.result.label_quality)
    queries = _find_queries(step, step.result, options["count"], executor)
    query_size = get_query_size(model.classifier)
    query_layer = build_query_layer(queries, step.labels.legend.names, query_size)
    result = {
        "held_out": model.training.held_out,
        "doubtful": _list_doubtful_features(agreement_layer),
        "squares": len(queries),
    }
    # A legend file applies to the answers too, so they must use the names from before it.
    original = step.user_labels
    original = original.original if isinstance(original, RemappedLabels) else original
    answer_names = original.legend.names
    if step.initial_model and not options["legend"]:  # few labels lack most of the classes
        answer_names = model.legend.names
    layers = {AGREEMENT_LAYER: agreement_layer, QUERY_LAYER: query_layer}
    step.verify_imagery()
    vector_writer.write_layers(
        path,
        {name: (layer.geometry_type, layer.to_features(grid)) for name, layer in layers.items()},
        build_style_table(agreement_layer.dimension, answer_names),
        crs,
        status.record | {"result": result},
    )
    return _build_review(path, False, result)


def _build_review(path: str, up_to_date: bool, result: dict[str, Any]) -> Review:
    """Build the result from the entry "result" of a review's record, whose keys are stored."""
    return Review(path, up_to_date, result["held_out"], result["doubtful"], result["squares"])


def _check_review_output(path: str, provenance: Provenance, options: ReviewOptions) -> OutputStatus:
    """Apply the overwrite policy. Answers are expected edits, but must not be lost."""
    record = vector_writer.read_record(path, layer_count=2)
    has_answers = bool(record) and _has_answers(path)
    if record and not has_answers:
        record = vector_writer.read_unmodified_record(path, layer_count=2)
    is_replaced = options["force"] or not provenance.match_record(record)
    if has_answers and is_replaced and options["overwrite"] is not True:
        raise InputError(
            f"{path} has been labelled, and a new review would erase those answers. Choose "
            "another path, and pass this file as further `labels`."
        )
    return check_output(path, KIND, provenance, record, options)


def _has_answers(path: str) -> bool:
    file = VectorFile.open(path)
    layers = map(file.read, file.entries)
    return any(layer.fields[ANSWER_FIELD].any() for layer in layers if is_query_layer(layer))


def _find_queries(
    step: TrainStep, fitted: TrainingResult, count: int, executor: Executor
) -> list[Query]:
    """Select up to `count` query windows that no review among the labels has suggested."""
    classifier = fitted.model.classifier
    correction = None
    if radiometry := fitted.model.radiometry:
        correction = estimate_radiometry(step.source, radiometry, executor).correction
    candidates = find_candidates(
        step.source,
        Preprocessor(correction=correction),
        step.labels,
        [classifier, *fitted.fold_classifiers],
        step.settings.seed,
        executor,
    )
    if candidates is None:
        return []
    size = get_query_size(classifier)
    # A query that the user left unanswered once would be left unanswered again.
    previous_corners = _find_previous_queries(step.labels, step.source.georeference, size)
    is_new = [(top, left) not in previous_corners for top, left in candidates.corners.tolist()]
    if not any(is_new):
        return []
    labelled_descriptors = compute_labelled_descriptors(fitted.chips, classifier)
    return select_queries(candidates.select(np.array(is_new)), labelled_descriptors, count, size)


def _find_previous_queries(
    labels: Labels, grid: Georeference, size: int
) -> set[tuple[float, float]]:
    """Return the top and left of the window of `size` that holds each previous query's centre."""
    corners = set()
    for layer, *_ in labels.origins:
        if is_query_layer(layer):
            centres = shapely.get_coordinates(shapely.centroid(layer.geometries))
            for x, y in project_points(centres, layer, grid).tolist():
                corners.add((y // size * size, x // size * size))
    return corners


def _list_doubtful_features(agreement_layer: PixelLayer) -> list[dict[str, Any]]:
    """Return the first rows whose most probable class differs from their label, as JSON values."""
    fields = agreement_layer.fields
    is_doubtful = fields["likely"].astype(bool) & (fields["likely"] != fields["label"])
    indices = np.flatnonzero(is_doubtful)[:_MAX_DOUBTFUL_FEATURES]
    rows = zip(*(values[indices].tolist() for values in fields.values()), strict=True)
    return [dict(zip(fields, row, strict=True)) for row in rows]


def _format_doubtful_features(features: list[dict[str, Any]]) -> str:
    rows = [
        [
            feature["source"],
            feature["source_fid"],
            feature["label"],
            feature["likely"],
            f"{feature['agreement']:.2f}",
            "yes" if feature["contradicted"] else "",
        ]
        for feature in features
    ]
    return format_text_table(["File", "FID", "Label", "Likely", "Agreement", "Contradicted"], rows)
