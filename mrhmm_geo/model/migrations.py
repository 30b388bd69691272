"""Reading model files of every supported format version.

- Version 2 (release 0.1.0) has no checksum, and stores every model as Markov meshes. Its default
  models become `ContextClassifier`s, and its anomaly detector becomes the radiometric model.
- Version 3 (release 0.2.0) lacks only the profile's `rgb_numbers`, and has no training sample.
- Version 4 lacks only the profile's optional `transform`.
- Version 5 is the current one, which `schema.py` defines.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mrhmm_geo.features.pyramid import Scaling
from mrhmm_geo.hmm.classifier import Classifier, check_array, check_gaussians
from mrhmm_geo.hmm.default import ContextClassifier
from mrhmm_geo.hmm.gaussians import Gaussians
from mrhmm_geo.hmm.inference import DIRECTIONS, EFFORTS, Level
from mrhmm_geo.hmm.paper import MeshLevel, PaperClassifier, check_mesh_level
from mrhmm_geo.model import schema
from mrhmm_geo.model.schema import Archive, ModelParts, Node
from mrhmm_geo.radiometry.model import RadiometricModel
from mrhmm_geo.window import ALIGNMENT

SUPPORTED_VERSIONS = range(2, schema.FORMAT_VERSION + 1)

_ADDED_IN_VERSION_3 = {"scaling": None, "layers": None, "mask": None}
"""The keys that a profile of version 2 lacks, with the values that they get."""

_ADDED_IN_VERSION_4 = {"rgb_numbers": None}
"""The keys that a profile of version 2 or 3 lacks, with the values that they get."""


def load_parts(archive: Archive) -> ModelParts:
    """Verify and decode an archive of one of the `SUPPORTED_VERSIONS`."""
    version = archive.header["version"]
    if version > 2 or archive.checksum is not None:
        archive.verify_checksum()
    nodes = archive.resolve_parts()
    if version < 4:
        nodes["profile"] = _ADDED_IN_VERSION_4 | nodes["profile"]
    if version < 3:
        return _migrate_version_2(nodes)
    return schema.deserialize_parts(nodes)


def _migrate_version_2(nodes: Node) -> ModelParts:
    classifier = _migrate_classifier(nodes["classifier"])
    anomaly_states = schema.deserialize_gaussians(nodes["classifier"]["familiarity"]["gaussians"])
    return ModelParts(
        classifier=classifier,
        legend=schema.deserialize_legend(nodes["legend"]),
        profile=schema.deserialize_profile(_ADDED_IN_VERSION_3 | nodes["profile"]),
        radiometry=_derive_radiometry(anomaly_states, classifier.scaling),
    )


def _migrate_classifier(node: Node) -> Classifier:
    mesh_levels = tuple(map(schema.deserialize_mesh_level, node["levels"]))
    couplings = [level_node["coupling"] for level_node in node["levels"]]
    for level, coupling in zip(mesh_levels, couplings, strict=True):
        check_mesh_level(level, len(level.prior))
        check_array("coupling", coupling, (), "f", 0, 1)
    check_array("paper", node["paper"], (), "b")
    extractor = schema.deserialize_extractor({"luminance": None, "black": None} | node)
    pixel_gaussians = schema.deserialize_gaussians(node["pixels"]) if node["pixels"] else None
    inverse_temperatures = (node["sharpness"],) * len(EFFORTS)
    if node["paper"]:
        return PaperClassifier(
            extractor,
            mesh_levels,
            pixel_gaussians=pixel_gaussians,
            inverse_temperatures=inverse_temperatures,
            fine_grained=node["fine_grained"],
            round_count=node["rounds"],
        )
    discriminant = node["discriminant"] or {"looks": None, "axes": None}
    return ContextClassifier(
        extractor,
        _migrate_levels(mesh_levels, couplings),
        pixel_gaussians=pixel_gaussians,
        inverse_temperatures=inverse_temperatures,
        fine_grained=node["fine_grained"],
        prototypes=discriminant["looks"],
        axes=discriminant["axes"],
        stored_round_count=node["rounds"],
    )


def _migrate_levels(
    mesh_levels: tuple[MeshLevel, ...], couplings: list[float]
) -> tuple[Level, ...]:
    """Convert the levels of a version 2 default model to levels of the current default model.

    A level's coupling, from 0 to 1, is the weight that its neighbours had. Children send no
    messages in the result. The coarsest level's mesh becomes one round of neighbour messages, and
    the influence of siblings in the other levels is folded into their tables.
    """
    levels: list[Level] = []
    parent_mixing = None
    for index, mesh_level in reversed(list(enumerate(mesh_levels))):
        state_count = mesh_level.state_count
        gaussians = mesh_level.gaussians
        neighbours = np.zeros((1, len(DIRECTIONS), state_count, state_count))
        if parent_mixing is None:  # the coarsest level, whose prior moves into its densities
            weights = gaussians.weights.copy()
            weights[-1, 0] += np.log(mesh_level.prior[0] + 1e-12)
            gaussians = replace(gaussians, weights=weights)
            neighbours[0, 1:] = _compute_neighbour_potentials(mesh_level, couplings[index])
            prior = np.empty((0, state_count))
            mixing = np.eye(state_count)
        else:
            prior = parent_mixing @ mesh_level.prior
            mixing = _compute_sibling_mixing(mesh_level, couplings[index])
        child_state_count = mesh_levels[index - 1].state_count if index else 0
        level = Level(
            gaussians=gaussians,
            children=np.zeros((child_state_count, state_count), np.float32),
            prior=prior.astype(np.float32),
            neighbours=neighbours.astype(np.float32),
            composition=(mixing @ mesh_level.composition).astype(np.float32),
        )
        levels.insert(0, level)
        parent_mixing = mixing
    return tuple(levels)


def _compute_neighbour_potentials(level: MeshLevel, coupling: float) -> list[np.ndarray]:
    """Return the mesh's horizontal and vertical log-potentials (neighbour state, state)."""
    transitions = level.transitions[0]
    prior = level.prior[0]
    tempered = prior * (transitions / transitions[-1, -1]) ** coupling
    tempered /= tempered.sum(axis=-1, keepdims=True)
    group_prior = np.bincount(level.groups, prior)
    conditional_on_left = np.einsum("m,mns->ns", group_prior, tempered[:-1, :-1])
    conditional_on_above = np.einsum("n,mns->ms", group_prior, tempered[:-1, :-1])
    potentials = []
    for conditional in conditional_on_left, conditional_on_above:
        log_ratios = np.log(conditional[level.groups] / prior)
        potentials.append((log_ratios + log_ratios.T) / 2)
    return potentials


def _compute_sibling_mixing(level: MeshLevel, coupling: float) -> np.ndarray:
    """Return the matrix (state, state) that mixes a belief with the siblings' prediction of it.

    Siblings mostly have the same belief as the block, so the block's own stands in for theirs.
    """
    pair_transitions = (level.transitions[:, -1, :-1] + level.transitions[:, :-1, -1]) / 2
    parent_posterior = (level.prior + 1e-12) / (level.prior + 1e-12).sum(axis=0)
    predicted = np.einsum("ps,pst->st", parent_posterior, pair_transitions[:, level.groups])
    return (np.eye(level.state_count) + coupling * predicted) / (1 + coupling)


def _derive_radiometry(anomaly_states: Gaussians, scaling: Scaling) -> RadiometricModel | None:
    """Build a radiometric model from Gaussians over the coarsest blocks' standardized features."""
    check_gaussians(anomaly_states, len(scaling.mean))
    if anomaly_states.state_count == 1:  # the training imagery was too small
        return None
    bands = slice(scaling.band_count)
    means, covariances = anomaly_states.compute_moments()
    standard_deviations = scaling.std[bands]
    return RadiometricModel.from_band_means(
        means[:, bands] * standard_deviations + scaling.mean[bands],
        covariances[:, bands, bands] * np.outer(standard_deviations, standard_deviations),
        ALIGNMENT,
    )
