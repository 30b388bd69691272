"""The public function `evaluate`, which scores a map against reference labels."""

from dataclasses import replace
from typing import Unpack

from mrhmm_geo.analysis.class_map import ClassMap, MapLike, select_executor
from mrhmm_geo.analysis.evaluation import Reference
from mrhmm_geo.analysis.object_matching import score_objects
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.metrics import Evaluation
from mrhmm_geo.options import EvaluateOptions, LabelsLike, accept_options


@accept_options(EvaluateOptions)
def evaluate(map: MapLike, labels: LabelsLike, **options: Unpack[EvaluateOptions]) -> Evaluation:
    """Score a map against reference labels.

    Only pixels that have both a class and a label count. Text labels are matched to the map's
    classes by name, and numeric labels by code.

    Parameters
    ----------
    map : str, path-like or xarray.DataArray
        A map file, or the classes from `predict`.
    labels : path, GeoDataFrame, DataArray or list of them
        Labels of any kind that `train` accepts, or a labelled file from `sample`.

    Returns
    -------
    Evaluation
        The confusion matrix and the scores. For a file from `sample`, or with `stratified=True`, it
        is a `StratifiedEvaluation`: points are weighted by area, and accuracy and class areas are
        estimated with 95% confidence intervals. With `objects=True`, its attribute `objects` has
        the scores by object.

    Raises
    ------
    InputError
        If the labels and the map have no class or no pixel in common, if a stratum of a sample
        has fewer than two labelled points, or if `objects` is set for points or sparse polygons.

    Examples
    --------
    ::

        scores = mg.evaluate("map.tif", "reference.gpkg", field="cover")
        print(scores.accuracy, scores.mean_iou)
    """
    executor = Executor.from_options(options)
    class_map = ClassMap.open(map)
    reference = Reference.open(labels, class_map.grid, options)
    if not options["objects"]:
        return reference.score_map(class_map, executor)[0]
    with class_map.as_file(executor) as map_file:  # The map is read twice.
        map_file = replace(map_file, has_generated_codes=class_map.has_generated_codes)
        file_executor = select_executor(executor, class_map)
        evaluation, class_indices = reference.score_map(map_file, file_executor)
        evaluation.objects = score_objects(
            map_file, reference.labels, class_indices, list(evaluation.names), file_executor
        )
    return evaluation
