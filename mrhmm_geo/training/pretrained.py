"""Embeddings of training chips by a frozen, pretrained vision transformer, such as DINOv2.

Only pseudo-labelling uses them, so classifying needs neither the network nor its libraries, which
are the extra `pretrained`. A *token* is the network's feature vector of one square of pixels.
"""

from __future__ import annotations

import hashlib
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache, cached
from scipy import ndimage

from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.imagery.header import RGB
from mrhmm_geo.imagery.source import Profile
from mrhmm_geo.objects import import_extra
from mrhmm_geo.options import PathLike
from mrhmm_geo.storage.paths import resolve_path
from mrhmm_geo.training.dataset import TrainingChip, sample_valid_pixels
from mrhmm_geo.window import BLOCK_SIDE

DEFAULT_NETWORK = "facebook/dinov2-small"
_HUB_PREFIX = "hf:"

_PIXEL_SIZE_RANGE = 0.02, 2.5
"""Pixel sizes in metres at which a token covers an object or less, as in a photograph."""

_IMAGENET_MEANS = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STDS = np.array([0.229, 0.224, 0.225], np.float32)
"""The statistics of red, green and blue, from 0 to 1, by which such networks expect their input
to be standardized."""

_STRETCH_PERCENTILES = 0.1, 99.9
"""The values that become black and white, unless the imagery has 8 bits."""

_MAX_UNTAGGED_BAND_COUNT = 4
"""Untagged imagery of up to this many bands is taken to start with red, green and blue."""


def select_rgb_indices(profile: Profile) -> list[int]:
    """Return the indices of red, green and blue. Raise InputError for unsuitable imagery."""
    hint = "Omit `teacher`"
    size = max(profile.pixel_size or _PIXEL_SIZE_RANGE)
    if not _PIXEL_SIZE_RANGE[0] <= size <= _PIXEL_SIZE_RANGE[1]:
        raise InputError(
            f"The pixels are {size:.3g} m wide, but the pretrained teacher needs "
            f"{_PIXEL_SIZE_RANGE[0]} to {_PIXEL_SIZE_RANGE[1]} m. {hint}."
        )
    if profile.transform and not profile.transform.projection:
        profile = profile.input_profile  # derived bands follow these
    numbers = list(profile.rgb_numbers or ())
    if {1, 2, 3} <= set(numbers):
        return [numbers.index(number) for number in (1, 2, 3)]
    names = [(name or "").strip().casefold() for name in profile.names]
    if set(RGB) <= set(names):
        return list(map(names.index, RGB))
    has_other_name = any(name and not name[-1].isdigit() for name in names[:3])  # not "Band_1"
    if not (numbers or has_other_name) and 3 <= profile.band_count <= _MAX_UNTAGGED_BAND_COUNT:
        return [0, 1, 2]
    raise InputError(
        f"The pretrained teacher needs red, green and blue, but the {profile.band_count} band(s) "
        f"that are read are not tagged as such. {hint}, or name these three bands in the files."
    )


def resolve_network_name(weights: PathLike | None) -> str:
    """Return the name on Hugging Face, or the absolute directory, that `weights` stands for."""
    if weights is None:
        return DEFAULT_NETWORK
    if str(weights).startswith(_HUB_PREFIX):
        return str(weights).removeprefix(_HUB_PREFIX).lstrip("/")
    directory = resolve_path(weights)
    if not Path(directory, "config.json").is_file():
        raise InputError(
            f"`teacher_weights` is {directory}, which is no directory with a config.json. For a "
            f"model on Hugging Face, write {_HUB_PREFIX}//{DEFAULT_NETWORK}."
        )
    return directory


@dataclass(frozen=True, eq=False)
class Embeddings:
    """The tokens of each training chip. They serve every fold, since no label affects them."""

    tokens: dict[bytes, np.ndarray]
    """float16 (row, column, feature), which evenly cover a chip, by the digest of its pixels."""

    @classmethod
    def compute(
        cls, chips: list[TrainingChip], profile: Profile, network_name: str, executor: Executor
    ) -> Embeddings:
        """Run the network on the workers of `executor`, once for each chip."""
        indices = select_rgb_indices(profile)
        low, high = 0, 255
        if chips[0].pixels.dtype != np.uint8:
            sample = sample_valid_pixels(chips, 100_000)[indices]
            low, high = np.percentile(sample, _STRETCH_PERCENTILES, axis=1)[..., None, None]

        def build_image(digest: bytes) -> np.ndarray:
            chip = chips_by_digest[digest]
            image = np.where(chip.valid, chip.pixels[indices], 0).astype(np.float32)
            image = ((image - low) / np.maximum(high - low, 1e-30)).clip(0, 1)
            image = np.where(chip.valid, image, _IMAGENET_MEANS[:, None, None])
            return np.rint(255 * image).astype(np.uint8)

        chips_by_digest = {_hash_pixels(chip): chip for chip in chips}
        results = executor.map(embed_image, chips_by_digest, network_name, "Embedding", build_image)
        return cls(dict(results))

    def get_tokens(self, chip: TrainingChip) -> np.ndarray:
        """Return the tokens of a chip with the same pixels, as float32."""
        return self.tokens[_hash_pixels(chip)].astype(np.float32)


def _hash_pixels(chip: TrainingChip) -> bytes:
    return hashlib.sha1(chip.pixels.tobytes(), usedforsecurity=False).digest()


def interpolate_tokens(
    tokens: np.ndarray, chip: TrainingChip, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Interpolate `tokens` (row, column, n) at finest blocks of the padded `chip`, as (..., n).

    `rows` and `columns` are arrays of block indices that broadcast together.
    """
    coordinates = [
        ((indices + 0.5) * BLOCK_SIDE - start) * token_count / length - 0.5
        for indices, start, token_count, length in zip(
            (rows, columns), chip.interior, tokens.shape, chip.valid.shape, strict=False
        )
    ]
    points = np.broadcast_arrays(*coordinates)
    planes = np.moveaxis(tokens, -1, 0)
    return np.stack(
        [ndimage.map_coordinates(plane, points, order=1, mode="nearest") for plane in planes], -1
    )


def embed_image(image: np.ndarray, network_name: str) -> np.ndarray:
    """Return the float16 tokens (row, column, feature) of the uint8 RGB `image` (band, y, x)."""
    network = _load_network(network_name)
    import torch

    torch.set_num_threads(1)  # the executor supplies the threads
    side = network.config.patch_size
    rows, columns = (-(-length // side) for length in image.shape[1:])
    values = (image / np.float32(255) - _IMAGENET_MEANS[:, None, None]) / _IMAGENET_STDS[
        :, None, None
    ]
    with torch.inference_mode():
        resized = torch.nn.functional.interpolate(
            torch.from_numpy(values)[None], (rows * side, columns * side), mode="bilinear"
        )
        # The class token, and any register tokens, precede those of the image.
        tokens = network(resized).last_hidden_state[0, -rows * columns :]
    return tokens.numpy().reshape(rows, columns, -1).astype(np.float16)


@cached(LRUCache(1), condition=threading.Condition())
def _load_network(name: str) -> Any:
    """Load a model by its name on Hugging Face, or from a directory. No code of its own runs."""
    import_extra("torch", "pretrained", "On every worker, the pretrained teacher")
    transformers = import_extra(
        "transformers", "pretrained", "On every worker, the pretrained teacher"
    )
    transformers.logging.disable_progress_bar()

    source = "directory" if Path(name).is_absolute() else "Hugging Face model"
    try:
        network = transformers.AutoModel.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise InputError(
            f"The pretrained teacher cannot be loaded from the {source} {name}. Without network "
            f"access, download it and set `teacher_weights` to its directory. The cause: {error}"
        ) from None
    if not network.config.model_type.startswith("dino") or not hasattr(
        network.config, "patch_size"
    ):
        raise InputError(
            f"`teacher_weights` is a {network.config.model_type} model; expected a DINO vision "
            f"transformer, such as {DEFAULT_NETWORK}."
        )
    return network.float().eval()
