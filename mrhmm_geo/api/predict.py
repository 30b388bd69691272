"""`predict`: classifying lazily into a DataArray. `prediction.graph` builds its Dask graph."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.imagery.array_layout import align_with_input, build_georeferenced_array
from mrhmm_geo.labels.legend_table import resolve_map_legend
from mrhmm_geo.legend import GENERATED_CODES_KEY
from mrhmm_geo.maps.attributes import build_class_attributes
from mrhmm_geo.options import PredictOptions, accept_options
from mrhmm_geo.prediction.graph import PredictionRequest, build_prediction, plan_chunks
from mrhmm_geo.prediction.inputs import load_model, open_source
from mrhmm_geo.prediction.tile_task import Preprocessor
from mrhmm_geo.window import get_block_side

if TYPE_CHECKING:
    import xarray as xr

    from mrhmm_geo.model.model import Model
    from mrhmm_geo.options import PathLike

_OUTPUTS = "classes", "confidence", "probabilities", "states"
_LEADING_DIMENSIONS = {"probabilities": ("class",), "states": ("level",)}


@accept_options(PredictOptions)
def predict(
    data: Any,
    model: Model | PathLike,
    *,
    output: str = "classes",
    **options: Unpack[PredictOptions],
) -> xr.DataArray:
    """Classify imagery lazily, into a georeferenced DataArray.

    Nothing is computed until the result is. `tile_size` is the side of the result's chunks.

    Parameters
    ----------
    data : xarray.DataArray, xarray.Dataset, path or list of paths
        An array, a Dataset with one variable for each band, or any `images` of `classify`.
    model : Model or path
        The trained model.
    output : {"classes", "confidence", "probabilities", "states"}, default "classes"
        The values to return.

    Returns
    -------
    xarray.DataArray
        For "classes", the class codes (y, x), with the legend in the attributes `class_codes`,
        `class_names` and `class_colours`. For "confidence", uint8 (y, x) from 0 to 100. For
        "probabilities", float32 (class, y, x). For "states", int16 (level, y, x): the most probable
        hidden state of the block over each pixel, or -1. Classes also have CF's flag attributes.

    Raises
    ------
    InputError
        If an input or option is invalid, or the imagery does not match the model. An array whose
        values are on another scale raises it only when the result is computed.

    Examples
    --------
    >>> classes = mg.predict(mg.open_mosaic("ortho/"), "model.npz")
    >>> corner = classes[:512, :512].compute()
    """
    if output not in _OUTPUTS:
        raise InputError(f"`output` is {output!r}; expected one of {', '.join(_OUTPUTS)}.")
    model = load_model(model)
    source = open_source(data, options, model)
    preprocessor = Preprocessor.from_model(model, source, options["allow_mismatch"])
    legend, class_mapping = resolve_map_legend(model.legend, options["legend"])
    request = PredictionRequest(
        output=output,
        decoder=options["decoder"],
        effort=options["effort"],
        legend=legend,
        class_mapping=class_mapping,
        should_correct=options["adapt"] == "auto",
        level_count=len(model.classifier.levels),
    )
    chunks = plan_chunks(source, model, request, options["tile_size"], Executor().thread_count)
    model = replace(model, sample=None)  # the graph holds the model, and is sent to the scheduler
    values = build_prediction(source, preprocessor, model, request, chunks)

    dimensions = (*_LEADING_DIMENSIONS.get(output, ()), "y", "x")
    result = build_georeferenced_array(values, source.georeference, dimensions).rename(output)
    result = align_with_input(result, source.input_coordinates)
    if output == "probabilities":
        result = result.assign_coords(
            {"class": list(legend.codes), "class_name": ("class", list(legend.names))}
        )
    elif output == "states":
        levels = list(range(request.level_count))
        sides = list(map(get_block_side, levels))
        result = result.assign_coords(level=levels, block_side=("level", sides))
    elif output == "classes":
        result.attrs |= build_class_attributes(legend)
        result.attrs[GENERATED_CODES_KEY] = int(model.has_generated_codes(options["legend"]))
    return result.rio.write_nodata(request.nodata, inplace=True)
