"""The current model file format: NumPy arrays and a JSON header in a zip archive, with no pickle.

The header's `parts` describe the classifier, the legend, the imagery profile and the radiometric
model. Each object there is a node with a `type`, and `{"array": NAME}` refers to an archive entry,
which is named by its dotted path in `parts`.

Every stored key and type name is a literal in this module, in `record.py` or in `BandTransform`, so
classes and fields can be renamed without changing the format.
The order of the keys is part of `compute_digest`.
`migrations.py` reads the older versions.
"""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
from typing import IO, Any, NamedTuple

import numpy as np

from mrhmm_geo.features.config import FeatureConfig
from mrhmm_geo.features.pyramid import FeatureExtractor, Scaling
from mrhmm_geo.hmm.classifier import Classifier, check_array, check_equal
from mrhmm_geo.hmm.default import ContextClassifier, DefaultClassifier
from mrhmm_geo.hmm.gaussians import Gaussians
from mrhmm_geo.hmm.inference import Level
from mrhmm_geo.hmm.paper import MeshLevel, PaperClassifier
from mrhmm_geo.imagery.source import BandTransform, Profile
from mrhmm_geo.legend import Legend
from mrhmm_geo.model.sample import TrainingSample
from mrhmm_geo.radiometry.model import RadiometricModel

FORMAT_NAME = "mrhmm-geo model"
FORMAT_VERSION = 5

MAX_MODEL_BYTES = 256 * 2**20
"""Size limit of a model file and of its decompressed arrays. A typical file has about 4 MB."""

_SAMPLE_ENTRIES = "sample.pixels", "sample.valid", "sample.labels"
"""The optional archive entries of the training sample, which is not one of the `parts`."""

_ZIP_SIGNATURE = b"PK\x03\x04"

Node = dict[str, Any]
"""One object of the header, by stored key. In memory it holds arrays in place of references."""


class ModelParts(NamedTuple):
    """Everything that determines a model's maps."""

    classifier: Classifier
    legend: Legend
    profile: Profile
    radiometry: RadiometricModel | None


# Objects to nodes


def serialize_parts(parts: ModelParts) -> Node:
    """Return the header's `parts`, with arrays in place of references."""
    return {
        "classifier": _serialize_classifier(parts.classifier),
        "legend": _serialize_legend(parts.legend),
        "profile": serialize_profile(parts.profile),
        "light": _serialize_radiometry(parts.radiometry) if parts.radiometry else None,
    }


def _serialize_classifier(classifier: Classifier) -> Node:
    round_count = 0
    context = None
    if isinstance(classifier, PaperClassifier):
        levels = [_serialize_mesh_level(level) for level in classifier.levels]
        round_count = classifier.round_count
    else:
        levels = [_serialize_level(level) for level in classifier.levels]
    if isinstance(classifier, ContextClassifier):
        round_count = classifier.stored_round_count
        context = {"type": "Context", "prototypes": classifier.prototypes, "axes": classifier.axes}
    extractor = classifier.extractor
    return {
        "type": "Classifier",
        "recipe": {"type": "Recipe", "wavelet": extractor.config.wavelet},
        "scaling": _serialize_scaling(extractor.scaling),
        "levels": levels,
        "pixels": _serialize_gaussians(classifier.pixel_gaussians)
        if classifier.pixel_gaussians
        else None,
        "luminance": extractor.luminance_weights,
        "paper": isinstance(classifier, PaperClassifier),
        "rounds": round_count,
        "fine_grained": classifier.fine_grained,
        "sharpness": classifier.inverse_temperatures,
        "black": extractor.log_offset,
        "context": context,
    }


def _serialize_scaling(scaling: Scaling) -> Node:
    return {
        "type": "Scaling",
        "bands": scaling.band_count,
        "floor": scaling.epsilon,
        "centre": scaling.mean,
        "spread": scaling.std,
    }


def _serialize_gaussians(gaussians: Gaussians) -> Node:
    return {
        "type": "Gaussians",
        "whitening": gaussians.whitening,
        "weights": gaussians.weights,
        "shared": gaussians.shared_precision,
    }


def _serialize_level(level: Level) -> Node:
    return {
        "type": "Level",
        "gaussians": _serialize_gaussians(level.gaussians),
        "children": level.children,
        "prior": level.prior,
        "neighbours": level.neighbours,
        "composition": level.composition,
    }


def _serialize_mesh_level(level: MeshLevel) -> Node:
    return {
        "type": "MeshLevel",
        "gaussians": _serialize_gaussians(level.gaussians),
        "classes": level.classes,
        "mixed": level.mixed,
        "composition": level.composition,
        "groups": level.groups,
        "transitions": level.transitions,
        "prior": level.prior,
    }


def _serialize_legend(legend: Legend) -> Node:
    return {
        "type": "Legend",
        "codes": legend.codes,
        "names": legend.names,
        "colours": legend.colours,
    }


def serialize_profile(profile: Profile) -> Node:
    """Return the node of `profile`, which holds only JSON values and tuples."""
    return {
        "type": "Profile",
        "dtype": profile.dtype,
        "names": profile.names,
        "file_bands": profile.file_band_count,
        "selection": profile.selection,
        "pixel_size": profile.pixel_size,
        "scaling": profile.scaling,
        "layers": profile.layers,
        "mask": profile.mask,
        "rgb_numbers": profile.rgb_numbers,
    } | ({"transform": profile.transform.to_json()} if profile.transform else {})


def _serialize_radiometry(radiometry: RadiometricModel) -> Node:
    return {
        "type": "LightModel",
        "bands": radiometry.bands,
        "unit": radiometry.unit,
        "side": radiometry.cell_side,
        "weights": radiometry.weights,
        "means": radiometry.means,
        "covariances": radiometry.covariances,
    }


# Nodes to objects


def deserialize_parts(node: Node) -> ModelParts:
    """Build the objects from the header's `parts`, with arrays in place of references."""
    return ModelParts(
        classifier=_deserialize_classifier(node["classifier"]),
        legend=deserialize_legend(node["legend"]),
        profile=deserialize_profile(node["profile"]),
        radiometry=_deserialize_radiometry(node["light"]) if node["light"] else None,
    )


def _deserialize_classifier(node: Node) -> Classifier:
    check_array("paper", node["paper"], (), "b")
    extractor = deserialize_extractor(node)
    pixel_gaussians = deserialize_gaussians(node["pixels"]) if node["pixels"] else None
    if node["paper"]:
        return PaperClassifier(
            extractor,
            tuple(map(deserialize_mesh_level, node["levels"])),
            pixel_gaussians=pixel_gaussians,
            inverse_temperatures=node["sharpness"],
            fine_grained=node["fine_grained"],
            round_count=node["rounds"],
        )
    levels = tuple(map(_deserialize_level, node["levels"]))
    if context := node["context"]:
        return ContextClassifier(
            extractor,
            levels,
            pixel_gaussians=pixel_gaussians,
            inverse_temperatures=node["sharpness"],
            fine_grained=node["fine_grained"],
            prototypes=context["prototypes"],
            axes=context["axes"],
            stored_round_count=node["rounds"],
        )
    return DefaultClassifier(
        extractor,
        levels,
        pixel_gaussians=pixel_gaussians,
        inverse_temperatures=node["sharpness"],
        fine_grained=node["fine_grained"],
    )


def deserialize_extractor(classifier_node: Node) -> FeatureExtractor:
    """Build the feature extractor, whose keys are stored in the classifier's node."""
    scaling = classifier_node["scaling"]
    return FeatureExtractor(
        config=FeatureConfig(wavelet=classifier_node["recipe"]["wavelet"]),
        scaling=Scaling(
            band_count=scaling["bands"],
            epsilon=scaling["floor"],
            mean=scaling["centre"],
            std=scaling["spread"],
        ),
        luminance_weights=classifier_node["luminance"],
        log_offset=classifier_node["black"],
    )


def deserialize_gaussians(node: Node) -> Gaussians:
    return Gaussians(
        whitening=node["whitening"], weights=node["weights"], shared_precision=node["shared"]
    )


def _deserialize_level(node: Node) -> Level:
    return Level(
        gaussians=deserialize_gaussians(node["gaussians"]),
        children=node["children"],
        prior=node["prior"],
        neighbours=node["neighbours"],
        composition=node["composition"],
    )


def deserialize_mesh_level(node: Node) -> MeshLevel:
    return MeshLevel(
        gaussians=deserialize_gaussians(node["gaussians"]),
        classes=node["classes"],
        mixed=node["mixed"],
        composition=node["composition"],
        groups=node["groups"],
        transitions=node["transitions"],
        prior=node["prior"],
    )


def deserialize_legend(node: Node) -> Legend:
    return Legend(codes=node["codes"], names=node["names"], colours=node["colours"])


def deserialize_profile(node: Node) -> Profile:
    return Profile(
        dtype=node["dtype"],
        names=node["names"],
        file_band_count=node["file_bands"],
        selection=node["selection"],
        pixel_size=node["pixel_size"],
        scaling=node["scaling"],
        layers=node["layers"],
        mask=node["mask"],
        rgb_numbers=node["rgb_numbers"],
        transform=BandTransform.from_json(node.get("transform")),
    )


def _deserialize_radiometry(node: Node) -> RadiometricModel:
    return RadiometricModel(
        bands=node["bands"],
        unit=node["unit"],
        cell_side=node["side"],
        weights=node["weights"],
        means=node["means"],
        covariances=node["covariances"],
    )


# The archive


class Archive(NamedTuple):
    """The undecoded content of a model file of any version."""

    header: dict[str, Any]
    entries: dict[str, np.ndarray]
    """All arrays by name, including the header's bytes but not the checksum."""
    checksum: np.ndarray | None

    def verify_checksum(self) -> None:
        """Raise a ValueError if the checksum is missing or does not match the entries."""
        stored = None if self.checksum is None else self.checksum.tobytes().hex()
        check_equal("checksum", stored, _compute_checksum(self.entries).tobytes().hex())

    def get_sample(self) -> TrainingSample | None:
        """Return the training sample, or None if the file has none."""
        if _SAMPLE_ENTRIES[0] not in self.entries:
            return None
        return TrainingSample(*(self.entries[name] for name in _SAMPLE_ENTRIES))

    def resolve_parts(self) -> Node:
        """Return the header's `parts`, with arrays for references and tuples for lists."""
        return _resolve_references(self.header["parts"], self.entries)


def compute_digest(parts: ModelParts) -> str:
    """Return 32 hexadecimal digits that identify the stored values and arrays of `parts`."""
    nodes, arrays = _extract_arrays(serialize_parts(parts))
    # The nodes hold only built-in JSON types, so their text does not depend on any class.
    hasher = hashlib.sha256(repr(list(nodes.values())).encode())
    for array in arrays.values():
        hasher.update(array.tobytes())
    return hasher.hexdigest()[:32]


def write_archive(
    file: IO[bytes], parts: ModelParts, training: dict[str, Any], sample: TrainingSample | None
) -> None:
    """Write a model file of the current version. `training` is the serialized training record."""
    nodes, entries = _extract_arrays(serialize_parts(parts))
    if sample:
        entries |= zip(_SAMPLE_ENTRIES, (sample.pixels, sample.valid, sample.labels), strict=True)
    header = {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "parts": nodes,
        "training": training,
    }
    entries["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    np.savez_compressed(file, **entries, checksum=_compute_checksum(entries))


def read_archive(content: bytes) -> Archive:
    """Decompress a model file, unless its arrays exceed `MAX_MODEL_BYTES`."""
    file = io.BytesIO(content)
    with zipfile.ZipFile(file) as zip_file:
        _check_decompressed_size(zip_file.infolist())
    with np.lib.npyio.NpzFile(file) as npz_file:
        entries = dict(npz_file)
    checksum = entries.pop("checksum", None)
    return Archive(json.loads(entries["header"].tobytes()), entries, checksum)


def is_model_archive(file: IO[bytes]) -> bool:
    """Return whether `file` is a zip archive with a model's header, without decompressing it."""
    if not is_small_zip(file):
        return False
    try:
        with zipfile.ZipFile(file) as zip_file:
            return "header.npy" in zip_file.namelist()
    except zipfile.BadZipFile:
        return False


def is_small_zip(file: IO[bytes]) -> bool:
    """Return whether `file` has the zip signature and at most `MAX_MODEL_BYTES`, and rewind it."""
    signature = file.read(len(_ZIP_SIGNATURE))
    file_size = file.seek(0, io.SEEK_END)
    file.seek(0)
    return signature == _ZIP_SIGNATURE and file_size <= MAX_MODEL_BYTES


def _check_decompressed_size(members: list[zipfile.ZipInfo]) -> None:
    # zipfile stops at the declared size only for the two compression methods that NumPy writes.
    for member in members:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(
                f"{member.filename} has compression method {member.compress_type}; "
                "expected stored or deflated."
            )
    byte_count = sum(member.file_size for member in members)
    check_array("decompressed size", byte_count, (), "i", 0, MAX_MODEL_BYTES)


def _compute_checksum(entries: dict[str, np.ndarray]) -> np.ndarray:
    """Return the SHA-256, as uint8, of the name, dtype, shape and bytes of every entry."""
    hasher = hashlib.sha256()
    for name, array in sorted(entries.items()):
        hasher.update(f"{name} {array.dtype.str} {array.shape}".encode() + array.tobytes())
    return np.frombuffer(hasher.digest(), np.uint8)


def _extract_arrays(nodes: Node) -> tuple[Node, dict[str, Any]]:
    """Return `nodes` as JSON values with array references, and the arrays by dotted path."""
    arrays = {}

    def convert_value(value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray):
            arrays[path] = np.ascontiguousarray(value)
            return {"array": path}
        if isinstance(value, tuple | list):
            return [convert_value(item, f"{path}.{index}") for index, item in enumerate(value)]
        if isinstance(value, dict):
            return {key: convert_value(item, f"{path}.{key}") for key, item in value.items()}
        return value

    return {key: convert_value(node, key) for key, node in nodes.items()}, arrays


def _resolve_references(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return tuple(_resolve_references(item, arrays) for item in value)
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return arrays[value["array"]]
    return {key: _resolve_references(item, arrays) for key, item in value.items()}
