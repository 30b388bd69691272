"""The variables of a Dataset are read in a defined band order, which Zarr does not store."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from models import train_small_model

from mrhmm_geo.errors import InputError
from mrhmm_geo.prediction.inputs import open_source

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

UNSORTABLE_NAMES = ["vv", "height", "vh"]


def build_dataset(names):
    """Return a Dataset in which each variable holds its position in `names`, counted from 1."""
    variables = {
        name: (("y", "x"), np.full((64, 64), number, "uint8"))
        for number, name in enumerate(names, 1)
    }
    return xr.Dataset(variables, {"y": np.arange(64.0), "x": np.arange(64.0)})


def open_through_zarr(directory, names, consolidated=False):
    build_dataset(names).to_zarr(directory / "cube.zarr", consolidated=consolidated)
    return xr.open_zarr(directory / "cube.zarr", consolidated=consolidated)


def read_band_values(data, model=None, **options):
    return open_source(data, options, model).pixels[:, 0, 0].compute().tolist()


def build_named_model(names):
    return replace(
        train_small_model(), profile=replace(train_small_model().profile, names=tuple(names))
    )


@pytest.mark.parametrize("consolidated", [False, True])
@pytest.mark.parametrize(
    "names", [["B2", "B8A", "B10"], ["red", "green", "blue"], ["SR_B1", "SR_B2", "SR_B3"]]
)
def test_open_source_sorts_zarr_variables_by_name(tmp_path, names, consolidated):
    dataset = open_through_zarr(tmp_path, names, consolidated).isel(x=slice(5, None))
    assert read_band_values(dataset, train_small_model()) == [1, 2, 3]
    assert read_band_values(dataset) == [1, 2, 3]


def test_open_source_matches_variables_to_model_band_names(tmp_path):
    dataset = open_through_zarr(tmp_path, UNSORTABLE_NAMES)[["vh", "vv", "height"]]
    assert read_band_values(dataset, build_named_model(UNSORTABLE_NAMES)) == [1, 2, 3]


def test_open_source_keeps_the_order_of_an_in_memory_dataset():
    dataset = build_dataset(["B2", "B3", "B4"])[["B4", "B3", "B2"]]
    assert read_band_values(dataset, train_small_model()) == [3, 2, 1]


@pytest.mark.parametrize(
    "transform_dataset",
    [
        lambda dataset: dataset,
        lambda dataset: dataset.where(dataset > 0).compute().astype("uint8"),
        lambda dataset: dataset.to_dataarray(),
    ],
)
@pytest.mark.parametrize("model", [None, train_small_model()], ids=["train", "classify"])
def test_open_source_requires_band_order_if_ambiguous(tmp_path, transform_dataset, model):
    order = ["B4", "B2", "B3"]
    data = transform_dataset(open_through_zarr(tmp_path, ["B2", "B3", "B4"])[order])
    with pytest.raises(InputError, match="band_order"):
        read_band_values(data, model)
    assert read_band_values(data.assign_attrs(band_order=order), model) == [3, 1, 2]


def test_open_source_sorts_unknown_names_but_never_selects_them_by_number(tmp_path):
    dataset = open_through_zarr(tmp_path, UNSORTABLE_NAMES)
    assert open_source(dataset, {}).profile.names == ("height", "vh", "vv")
    with pytest.raises(InputError, match="ambiguous"):
        read_band_values(dataset, train_small_model())
    with pytest.raises(InputError, match="ambiguous"):
        read_band_values(dataset, bands=[1, 2])


def test_open_source_rejects_an_incomplete_band_order():
    with pytest.raises(InputError, match=r"lacks the variables \['vh'\]"):
        read_band_values(build_dataset(UNSORTABLE_NAMES).assign_attrs(band_order=["vv", "height"]))
