"""A model's parameters as an xarray DataTree with named dimensions."""

from typing import Any

import numpy as np
import xarray as xr

from mrhmm_geo.hmm.classifier import Classifier
from mrhmm_geo.hmm.inference import DIRECTIONS, Level
from mrhmm_geo.hmm.paper import MeshLevel
from mrhmm_geo.legend import Legend
from mrhmm_geo.window import get_block_side

_Variables = dict[str, tuple[tuple[str, ...], np.ndarray, dict[str, str]]]


def build_tree(classifier: Classifier, legend: Legend) -> xr.DataTree:
    """Return a tree with the classes at its root, and a node `level_N` for each block level."""
    root = xr.Dataset(
        coords={"class": list(legend.codes), "class_name": ("class", list(legend.names))},
        attrs={"preset": classifier.preset, "wavelet": classifier.feature_config.wavelet},
    )
    names = classifier.feature_config.list_feature_names(classifier.scaling.band_count)
    nodes = {"/": root}
    for level_index, level in enumerate(classifier.levels):
        node = _build_level(level, names).assign_coords(root.coords)
        nodes[f"level_{level_index}"] = node.assign_attrs(block_side=get_block_side(level_index))
    return xr.DataTree.from_dict(nodes)


def _build_level(level: Level | MeshLevel, feature_names: list[str]) -> xr.Dataset:
    means, covariances = level.gaussians.compute_moments()
    context_count = means.shape[1] - len(feature_names)
    features = [*feature_names, *(f"context_{index + 1}" for index in range(context_count))]
    variables: _Variables = {}

    def add_variable(name: str, dimensions: str, values: np.ndarray, description: str) -> None:
        if values.size:
            variables[name] = tuple(dimensions.split()), values.copy(), {"long_name": description}

    add_variable("composition", "state class", level.composition, "P(class | state)")
    add_variable("mean", "state feature", means, "mean of b_s(x), in standardized features")
    add_variable("covariance", "state feature other_feature", covariances, "covariance of b_s(x)")
    add_variable("prior", "parent_state state", level.prior, "P(state | parent state)")
    coordinates: dict[str, Any] = {"feature": features, "other_feature": features}
    if isinstance(level, MeshLevel):
        dimensions = "parent_state above left state"
        description = "a_{m,n,l}(s); the last group means no neighbour"
        add_variable("transitions", dimensions, level.transitions, description)
        add_variable("group", "state", level.groups, "index of the state in above and left")
        add_variable("mixed", "state", level.mixed, "whether the state is of the mixed class")
    else:
        dimensions = "round direction neighbour_state state"
        add_variable("neighbours", dimensions, level.neighbours, "log-potential of a neighbour")
        add_variable("children", "child_state state", level.children, "log-potential of a child")
        coordinates["direction"] = list(DIRECTIONS)
    dataset = xr.Dataset(variables, coordinates)
    return dataset.assign_coords(
        {name: np.arange(size) for name, size in dataset.sizes.items() if "state" in str(name)}
    )
