"""A source whose bands are computed from those of another: derived bands, and a projection.

Its profile describes the computed bands, and holds the `BandTransform`. A model or a feature store
therefore keeps the transform with its profile, and later stages see an ordinary float32 source.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from mrhmm_geo.errors import InputError
from mrhmm_geo.features.config import FeatureConfig
from mrhmm_geo.imagery.band_math import evaluate_expression, normalize_expression
from mrhmm_geo.imagery.band_projection import fit_components, project_pixels
from mrhmm_geo.imagery.bands import MAX_MODEL_BANDS
from mrhmm_geo.imagery.source import BandTransform, Footprint, GraphInputs, Profile, Source
from mrhmm_geo.storage.paths import compute_digest
from mrhmm_geo.window import Window, sample_windows

if TYPE_CHECKING:
    from dask.delayed import Delayed

    from mrhmm_geo.execution.executor import Executor

log = logging.getLogger(__name__)

_MAX_COMPONENTS = 8
"""Principal components that a projection keeps. More keep fainter spectral differences, but also
more noise, and slow every level of the model."""

_MAX_KEPT_BANDS = 5
"""Layers of a stack that have at most this many bands in all, such as an orthophoto and its
heights, are not projected. More leave less room for components and derived bands."""

_MAX_DERIVED_BANDS = 8

_READ_SIDE = 512
"""Side in pixels of the parts in which many bands are read. It trades memory for calls."""

_MAX_SAMPLED_WINDOWS = 64
_PATCH_SIDE = 48
_PATCH_STRIDE = 3
"""A projection is fitted to every third pixel of patches in the training windows. A larger sample
steadies the weak components, but takes more memory and reads."""


def parse_derived_bands(
    expressions: Mapping[str, str], profile: Profile
) -> tuple[tuple[str, str], ...]:
    """Return the name and the normalized expression of each derived band of `profile`."""
    numbers_by_name = {}
    layer_names = [name for name, _ in profile.layers or ()]
    for names in layer_names, profile.names:
        for name, number in zip(names, profile.band_numbers, strict=False):
            if name and name.isidentifier() and names.count(name) == 1:
                numbers_by_name[name.lower()] = number
    for number in profile.band_numbers:
        if numbers_by_name.setdefault(f"b{number}", number) != number:
            del numbers_by_name[f"b{number}"]  # it would also be the name of another band
            numbers_by_name[f"band{number}"] = number
    derived_bands = []
    for name, text in expressions.items():
        try:
            derived_bands.append((name, normalize_expression(text, numbers_by_name)))
        except ValueError as error:
            raise InputError(f"`derived_bands` has {name}={text}, but {error}.") from None
    return tuple(derived_bands)


def plan_transform(profile: Profile, expressions: Mapping[str, str] | None) -> BandTransform | None:
    """Return the transform that imagery of `profile` needs, if any. A projection is all zeros."""
    derived_bands = parse_derived_bands(expressions or {}, profile)
    if len(derived_bands) > _MAX_DERIVED_BANDS:
        raise InputError(
            f"`derived_bands` has {len(derived_bands)} bands; the limit is {_MAX_DERIVED_BANDS}."
        )
    transform = BandTransform(replace(profile, pixel_size=None), derived_bands)
    if profile.band_count + len(derived_bands) <= MAX_MODEL_BANDS:
        return transform if derived_bands else None
    layer_names = [name for name, _ in profile.layers or ()]
    band_counts = Counter(layer_names)
    kept = [index for index, name in enumerate(layer_names) if band_counts[name] <= _MAX_KEPT_BANDS]
    kept = kept if len(kept) <= _MAX_KEPT_BANDS else []
    component_count = min(
        _MAX_COMPONENTS,
        MAX_MODEL_BANDS - len(kept) - len(derived_bands),
        profile.band_count - len(kept),
    )
    zeros = ((0.0,) * (profile.band_count + 1),) * component_count
    return replace(transform, kept_indices=tuple(kept), projection=zeros)


def check_transform(profile: Profile) -> None:
    """Raise ValueError unless the transform of a stored `profile` is safe and gives its bands."""
    if not (transform := profile.transform):
        return
    inputs = transform.input_profile
    numbers_by_name = {f"b{number}": number for number in inputs.band_numbers}
    for _, expression in transform.derived_bands:
        if normalize_expression(expression, numbers_by_name) != expression:
            raise ValueError(f"The expression {expression!r} is not normalized.")
    is_valid = len(transform.output_names) == profile.band_count
    if transform.projection:
        rows = [*transform.projection, (*transform.input_magnitudes, 0)]
        matrix = np.array(rows, np.float32)
        is_valid &= matrix.shape[1] == inputs.band_count + 1 and bool(np.isfinite(matrix).all())
        is_valid &= set(transform.kept_indices) <= set(range(inputs.band_count))
    if not is_valid:
        raise ValueError("The band transform does not fit the bands of its profile.")


def apply_transform(source: Source, transform: BandTransform | None) -> Source:
    """Return `source`, which has the input bands of `transform`, with the computed bands."""
    if transform is None:
        return source
    names = transform.output_names
    layers = None
    if input_layers := transform.input_profile.layers:
        layers = tuple(input_layers[index] for index in transform.unchanged_indices)
        layers += tuple((str(name), 1) for name in names[len(layers) :])
    profile = Profile(
        "float32",
        names,
        len(names),
        pixel_size=source.profile.pixel_size,
        layers=layers,
        transform=transform,
    )
    return _wrap_source(profile, source)


def fit_projection(source: Source, windows: Sequence[Window], executor: Executor) -> Source:
    """Fit the projection of `source` to the imagery in `windows`, if it has an unfitted one."""
    transform = source.profile.transform
    if not transform or not transform.projection or transform.input_magnitudes:
        return source
    inputs = source.untransformed
    windows = windows[:: len(windows) // _MAX_SAMPLED_WINDOWS + 1]
    patches_per_axis = int((_MAX_SAMPLED_WINDOWS / len(windows)) ** 0.5) + 1
    patches = sorted(
        {
            patch
            for window in windows
            for patch in sample_windows(
                window.intersect(source.georeference.window), patches_per_axis, _PATCH_SIDE
            )
        }
    )
    samples = dict(
        executor.map(
            _sample_patch,
            patches,
            None,
            "Fitting the projection",
            lambda patch: inputs.build_task_input(patch, patch),
        )
    )
    sample = np.concatenate([samples[patch] for patch in patches], axis=1)
    if not sample.size:
        raise InputError(
            f"The labelled imagery has no pixel that is valid in all {len(sample)} bands. Select "
            "the bands that have data with `bands`."
        )
    indices = [index for index in range(len(sample)) if index not in transform.kept_indices]
    matrix = np.zeros((len(transform.projection), len(sample) + 1), np.float32)
    matrix[:, [*indices, -1]] = fit_components(sample[indices], len(matrix))
    log.info("%d bands are projected to %d principal components.", len(indices), len(matrix))
    magnitudes = abs(sample.mean(axis=1, dtype=float)) + sample.std(axis=1, dtype=float)
    fitted = replace(
        transform,
        projection=tuple(map(tuple, matrix.tolist())),
        input_magnitudes=tuple(np.where(magnitudes > 0, magnitudes, 1).tolist()),
    )
    return apply_transform(inputs, fitted)


def _sample_patch(task_input: tuple[Source, Window], _: None) -> np.ndarray:
    source, patch = task_input
    pixels, valid = source.read(patch)
    subsample = np.s_[::_PATCH_STRIDE, ::_PATCH_STRIDE]
    return pixels[:, *subsample][:, valid[subsample]]


def _wrap_source(profile: Profile, source: Source) -> TransformedSource:
    return TransformedSource(source.georeference, profile, source)


def _wrap_task_input(profile: Profile, task_input: tuple) -> tuple:
    return _wrap_source(profile, task_input[0]), *task_input[1:]


@dataclass(frozen=True, eq=False, repr=False)
class TransformedSource(Source):
    """The bands that `profile.transform` computes from `source`. All else is that of `source`."""

    source: Source

    @property
    def _transform(self) -> BandTransform:
        assert self.profile.transform
        return self.profile.transform

    def _read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        pixels = np.empty((self.profile.band_count, *window.shape), np.float32)
        valid = np.empty(window.shape, bool)
        parts = [window]
        if self._transform.projection and window.size > 2 * _READ_SIDE**2:
            parts = [tile.intersect(window) for tile in window.iter_tiles(_READ_SIDE, _READ_SIDE)]
        for part in parts:
            slices = part.relative_to(window).slices
            inputs, valid[slices] = self.source.read(part)
            self._compute_bands(inputs, pixels[:, *slices])
        if not valid.all():
            np.copyto(pixels, 0, where=~valid)
        return pixels, valid

    def _compute_bands(self, inputs: np.ndarray, out: np.ndarray) -> None:
        transform = self._transform
        for band, index in zip(out, transform.unchanged_indices, strict=False):
            band[:] = inputs[index]
        start = len(transform.unchanged_indices)
        if transform.projection:
            matrix = np.array(transform.projection, np.float32)
            components = np.empty((len(matrix), *out.shape[1:]), np.float32)
            project_pixels(np.ascontiguousarray(inputs), matrix, components)
            out[start : start + len(matrix)] = components
            start += len(matrix)
        bands = dict(zip(transform.input_profile.band_numbers, inputs, strict=True))
        for band, (_, expression) in zip(out[start:], transform.derived_bands, strict=True):
            band[:] = evaluate_expression(expression, bands)

    def _crop(self, window: Window) -> TransformedSource:
        return replace(self, source=self.source.crop(window))

    def _list_imagery_signatures(self) -> list[str]:
        transform = self._transform
        suffix = compute_digest(
            transform.derived_bands,
            transform.kept_indices,
            transform.input_magnitudes,  # identifies the fit, at a fraction of the matrix's cost
            self.source.conversions,
        )
        return [f"{signature} {suffix}" for signature in self.source.list_signatures()]

    def select(self, indices: Sequence[int]) -> TransformedSource:
        raise InputError("Computed bands cannot be selected. Apply `bands` to the imagery.")

    def share_blocks(self, tile: Window, halo: int) -> TransformedSource:
        if self._transform.projection:  # the block cache would hold too few blocks to be of use
            return self
        return replace(self, source=self.source.share_blocks(tile, halo))

    def preload_files(self) -> TransformedSource:
        return replace(self, source=self.source.preload_files())

    def verify(self) -> None:
        self.source.verify()

    # Metadata

    @property
    def untransformed(self) -> Source:
        return self.source

    @property
    def bytes_per_pixel(self) -> int:
        return super().bytes_per_pixel + self.source.bytes_per_pixel

    @property
    def block_shape(self) -> tuple[int, int]:
        return self.source.block_shape

    @property
    def paths(self) -> list[str]:
        return self.source.paths

    @property
    def footprints(self) -> Sequence[Footprint]:
        return self.source.footprints

    @property
    def occupied_windows(self) -> list[Window]:
        return self.source.occupied_windows

    @property
    def file_count(self) -> int:
        return self.source.file_count

    @property
    def mask_coverage(self) -> float:
        return self.source.mask_coverage

    @property
    def feature_config(self) -> FeatureConfig | None:
        return self.source.feature_config

    @property
    def input_coordinates(self) -> dict[str, np.ndarray]:
        return self.source.input_coordinates

    def describe_nodata(self) -> list[str]:
        return self.source.describe_nodata()

    # The scale is checked on the input bands, because a ratio of bands hides it.

    def check_scale(self, expected: np.ndarray) -> TransformedSource:
        return self._check_inputs(self.source.check_scale, expected)

    def run_deferred_scale_check(
        self, expected: np.ndarray, executor: Executor
    ) -> TransformedSource:
        check = partial(self.source.run_deferred_scale_check, executor=executor)
        return self._check_inputs(check, expected)

    def attach_deferred_scale_check(self, expected: np.ndarray) -> TransformedSource:
        return self._check_inputs(self.source.attach_deferred_scale_check, expected)

    def _check_inputs(
        self, check: Callable[[np.ndarray], Source], expected: np.ndarray
    ) -> TransformedSource:
        magnitudes = self._transform.input_magnitudes or expected[: self.source.profile.band_count]
        return replace(self, source=check(np.asarray(magnitudes)))

    # Tasks and Dask graphs

    def build_task_input(self, window: Window, *arguments: Any) -> Any:
        task_input = self.source.build_task_input(window, *arguments)
        if isinstance(task_input, tuple):
            return _wrap_task_input(self.profile, task_input)
        import dask

        return dask.delayed(partial(_wrap_task_input, self.profile))(task_input)

    def limit_batch_size(self, batch_size: int) -> int:
        return self.source.limit_batch_size(batch_size)

    def select_halo(self, typical_halo: int, max_halo: int) -> int:
        return self.source.select_halo(typical_halo, max_halo)

    def group_reads(self, reads: Sequence[tuple[int, Window]], side: int) -> list[list[int]]:
        return self.source.group_reads(reads, side)

    def list_probe_windows(self) -> list[Window]:
        return self.source.list_probe_windows()

    def compute_token(self) -> str:
        return compute_digest(self.source.compute_token(), self.profile.to_json())

    def build_delayed_crop(self, window: Window) -> Delayed:
        import dask

        crop = self.source.build_delayed_crop(window)
        key = f"source-{compute_digest(crop.key, self.profile.to_json())}"
        wrap = dask.delayed(partial(_wrap_source, self.profile), name=f"function-{key}")
        return wrap(crop, dask_key_name=key)

    def build_graph_inputs(self, windows: Sequence[Window]) -> GraphInputs:
        inputs = self.source.build_graph_inputs(windows)
        wrap = partial(_wrap_source, self.profile)
        return inputs._replace(arguments=[(wrap, argument) for argument in inputs.arguments])

    def compute_shared_tasks(self, executor: Executor) -> TransformedSource:
        return replace(self, source=self.source.compute_shared_tasks(executor))
