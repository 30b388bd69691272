"""The interface of all imagery: files, feature stores and Dask arrays.

A *source* returns the pixels and the validity of any window of its grid. Its *profile* describes
its bands, and a *footprint* is the window that one of its files covers. In a *stack*, each *layer*
is a set of files that supplies some of the bands.

Preprocessing for a model is a later stage: see `prediction.preprocessing`.
"""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import reduce
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from mrhmm_geo.features.config import FeatureConfig
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.geo.global_grid import compute_geometry_digests
from mrhmm_geo.imagery.nodata import Mask, MaskValues, RasterMask, ShapeMask, get_working_dtype
from mrhmm_geo.imagery.scales import Scale, apply_conversions, check_file_scale
from mrhmm_geo.imagery.window_index import pack_windows
from mrhmm_geo.storage.paths import compute_digest, redact_urls
from mrhmm_geo.window import Window, count_covered_pixels

if TYPE_CHECKING:
    from dask.delayed import Delayed

    from mrhmm_geo.execution.executor import Executor

_MIN_LAYER_OVERLAP = 0.8
"""The fraction of the smallest file that band files of one image have in common. A lower value
tolerates ragged layers, but takes overlapping tiles for layers."""

_MAX_READS_PER_FILE = 16
"""Small windows of one file that a task reads. More save task overhead, but limit parallelism."""

_MAX_FILES_PER_TASK = 64
_MIN_TASK_COUNT = 16
"""Files share a task only while this many tasks remain. More occupy more threads, but a task
overlaps the requests only for its own files."""

Layers = tuple[tuple[str, int], ...]
"""For each band of a stack, the name of its layer and its 1-based number within that layer."""


def has_common_extent(windows: Sequence[Window]) -> bool:
    """Return whether `windows` cover nearly the same area, as band files of one image do."""
    intersection = reduce(Window.intersect, windows)
    return intersection.size >= _MIN_LAYER_OVERLAP * min(window.size for window in windows)


def format_layer_name(path: str) -> str:
    """Return the name of a layer: the last two components of its file, directory or glob."""
    return "/".join(PurePath(redact_urls(path)).parts[-2:])


def find_layers(available: Layers, expected: Layers) -> list[int | None]:
    """Return the index in `available` of each `expected` band, or None if no layer name matches.

    A layer is identified by the words that no other expected layer has, such as "B04" or "ndsm".
    Words that all layers share, such as a date, change with every delivery.
    """
    words = {name: _split_words(name) for name, _ in (*available, *expected)}
    word_counts = Counter(word for name in dict(expected) for word in words[name])
    matches = {}
    for name in dict(expected):
        unique_words = {word for word in words[name] if word_counts[word] == 1}
        scores = {other: len(unique_words & words[other]) for other in dict(available)}
        best = [other for other, score in scores.items() if score == max(scores.values()) > 0]
        matches[name] = best[0] if len(best) == 1 else None
    bands = [(matches[name], number) for name, number in expected]
    return [available.index(band) if band in available else None for band in bands]


def _split_words(name: str) -> set[str]:
    """Return the normalized words of a layer name: "B02" gives b2, and "ortho2026" two words."""
    stem = re.sub(r"(?<=[\w*])\.[a-z]\w{1,6}$", "", name.casefold())
    words = re.findall(r"[^\W\d_]{3,}(?=\d{4})|[^\W_]+", stem)
    return {re.sub(r"(?<!\d)0+(?=\d)", "", word) for word in words}


@dataclass(frozen=True)
class Profile:
    """The bands and resolution of imagery. A model stores its profile to validate later input."""

    dtype: str
    names: tuple[str | None, ...]
    """The name of each band that is read."""
    file_band_count: int
    """The number of data bands in the files, before any selection."""
    selection: tuple[int, ...] | None = None
    """The 1-based numbers of the selected bands, or None if all are read."""
    pixel_size: tuple[float, float] | None = None
    """The width and height of a pixel in metres, if known."""
    scaling: tuple[Scale, ...] | None = None
    """Each band's scale and offset. None in files of 0.1.0, whose values are not converted."""
    layers: Layers | None = None
    """The layer of each band, if the imagery is a stack."""
    mask: tuple[int, MaskValues, tuple[str, int] | None] | None = None
    """The number of the mask band, the values that it excludes and, in a stack, its layer."""
    rgb_numbers: tuple[int, ...] | None = None
    """Each band's number if its file were ordered red, green, blue, others; 0 without colour tags.

    None if no band has such tags, and in models and stores of 0.2.0 and earlier.
    """
    transform: BandTransform | None = None
    """How these bands are computed from the imagery's, unless they are read as they are."""

    @property
    def input_profile(self) -> Profile:
        """The profile of the imagery before any `transform`."""
        if not self.transform:
            return self
        return replace(self.transform.input_profile, pixel_size=self.pixel_size)

    @property
    def computed_indices(self) -> range:
        """The 0-based indices of the principal components and the derived bands."""
        start = len(self.transform.unchanged_indices) if self.transform else self.band_count
        return range(start, self.band_count)

    @property
    def band_count(self) -> int:
        """The number of bands that are read."""
        return len(self.names)

    @property
    def band_numbers(self) -> tuple[int, ...]:
        """The 1-based number of each band in the files."""
        return self.selection or tuple(range(1, self.band_count + 1))

    def select(self, indices: Sequence[int]) -> Profile:
        """Return the profile of the bands at the 0-based `indices`."""

        def select_values(values: Any) -> Any:
            return values and tuple(values[index] for index in indices)

        return replace(
            self,
            names=select_values(self.names),
            selection=select_values(self.band_numbers),
            scaling=select_values(self.scaling),
            layers=select_values(self.layers),
            rgb_numbers=select_values(self.rgb_numbers),
        )

    def to_json(self) -> dict[str, Any]:
        """Return values for `json.dumps`. Feature stores hold these keys, so they are fixed."""
        return {
            "dtype": self.dtype,
            "names": self.names,
            "file_bands": self.file_band_count,
            "selection": self.selection,
            "pixel_size": self.pixel_size,
            "scaling": self.scaling,
            "layers": self.layers,
            "mask": self.mask,
            "rgb_numbers": self.rgb_numbers,
        } | ({"transform": self.transform.to_json()} if self.transform else {})

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Profile:
        """Build a profile from the parsed JSON of `to_json`."""
        return cls(
            dtype=values["dtype"],
            names=to_tuples(values["names"]),
            file_band_count=values["file_bands"],
            selection=to_tuples(values["selection"]),
            pixel_size=to_tuples(values["pixel_size"]),
            scaling=to_tuples(values["scaling"]),
            layers=to_tuples(values["layers"]),
            mask=to_tuples(values["mask"]),
            rgb_numbers=to_tuples(values["rgb_numbers"]),
            transform=BandTransform.from_json(values.get("transform")),
        )


@dataclass(frozen=True)
class BandTransform:
    """The definition of computed bands: unchanged ones, principal components, then derived ones."""

    input_profile: Profile
    """The bands that are read. Its `pixel_size` is None."""
    derived_bands: tuple[tuple[str, str], ...] = ()
    """The name and the expression of each derived band."""
    kept_indices: tuple[int, ...] = ()
    """With a `projection`, the 0-based indices of the input bands that bypass it."""
    projection: tuple[tuple[float, ...], ...] = ()
    """For each component, the weight of each input band and then an offset."""
    input_magnitudes: tuple[float, ...] = ()
    """With a fitted `projection`, each input band's absolute mean plus standard deviation."""

    @property
    def unchanged_indices(self) -> Sequence[int]:
        """The 0-based indices of the input bands that are also output bands."""
        return self.kept_indices if self.projection else range(self.input_profile.band_count)

    @property
    def output_names(self) -> tuple[str | None, ...]:
        return (
            *(self.input_profile.names[index] for index in self.unchanged_indices),
            *(f"pc{index + 1}" for index in range(len(self.projection))),
            *(name for name, _ in self.derived_bands),
        )

    def to_json(self) -> dict[str, Any]:
        """Return values for `json.dumps`. Models and feature stores hold these keys."""
        return {
            "input": self.input_profile.to_json(),
            "derived_bands": self.derived_bands,
            "kept": self.kept_indices,
            "projection": self.projection,
            "input_magnitudes": self.input_magnitudes,
        }

    @classmethod
    def from_json(cls, values: Mapping[str, Any] | None) -> BandTransform | None:
        """Build a transform from the parsed JSON of `to_json`, if there is any."""
        if values is None:
            return None
        return cls(
            input_profile=Profile.from_json(values["input"]),
            derived_bands=to_tuples(values["derived_bands"]),
            kept_indices=to_tuples(values["kept"]),
            projection=to_tuples(values["projection"]),
            input_magnitudes=to_tuples(values["input_magnitudes"]),
        )


def to_tuples(value: Any) -> Any:
    """Return a parsed JSON value with its nested lists converted to tuples."""
    return tuple(map(to_tuples, value)) if isinstance(value, list) else value


class Footprint(NamedTuple):
    """The window of the grid that one file covers."""

    name: str
    """A path or URL without credentials, which logs and reports may show."""
    window: Window


class GraphInputs(NamedTuple):
    """What a Dask graph needs to give each of its tasks a source for one window."""

    arguments: list[Any]
    """For each window, a task argument that evaluates to the source."""
    tasks: dict[Any, Any]
    """Further tasks that `arguments` refer to."""
    dependencies: list[Any]
    """The Dask collections that `arguments` and `tasks` refer to."""


@dataclass(frozen=True, eq=False, repr=False)
class Source(ABC):
    """Imagery that any worker can read by window."""

    georeference: Georeference
    profile: Profile

    _: KW_ONLY
    masks: tuple[Mask, ...] = ()
    conversions: tuple[Scale, ...] = ()
    """Each band's factor and offset from its stored scale to that of `profile`, if they differ."""

    # Reading

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return new C-ordered arrays of the pixels (band, y, x) and the validity (y, x).

        `window` may extend beyond the grid, where no pixel is valid. The values of invalid pixels
        are undefined.
        """
        pixels, valid = self._read(window)
        for mask in self.masks:
            valid &= ~mask.read_excluded(window)
        if self.conversions:
            pixels = pixels.astype(np.float32, copy=False)
            apply_conversions(pixels, self.conversions)
        return pixels, valid

    def read_features(self, window: Window, level_count: int) -> list[np.ndarray] | None:
        """Return each level's stored features, or None if they have to be computed.

        `window` must be a result of `Georeference.snap_to_blocks`.
        """
        return None

    def crop(self, window: Window) -> Self:
        """Return a source on the same grid with only the files that touch `window`."""
        masks = tuple(mask.crop(window) for mask in self.masks)
        return replace(self._crop(window), masks=masks)

    def share_blocks(self, tile: Window, halo: int) -> Self:
        """Return a source for reading `tile` with its `halo`, as other tasks read its neighbours.

        The tasks of one process then decode each block between them once.
        """
        return self

    def preload_files(self) -> Self:
        """Return a source whose reads cache entire files for later tasks, if all of them fit."""
        return self

    @abstractmethod
    def select(self, indices: Sequence[int]) -> Self:
        """Return a source with the bands at the 0-based `indices`."""

    def apply_band_mask(self, index: int, values: MaskValues) -> Self:
        """Return a source that is invalid where the band at the 0-based `index` has `values`."""
        mask = RasterMask(self.drop_masks().select([index]), values)
        return replace(self, masks=(*self.masks, mask))

    def drop_masks(self) -> Self:
        """Return the source without the user's masks. Nodata stays invalid."""
        return replace(self, masks=())

    # Change detection

    def list_signatures(self) -> list[str]:
        """Return a signature for each file and mask, which changes whenever its pixels could.

        The signatures do not depend on the origin of the grid.
        """
        signatures = list(self._list_imagery_signatures())
        for mask in self.masks:
            if isinstance(mask, ShapeMask):  # its coordinates are relative to that origin
                offset = self.georeference.global_offset
                signatures += compute_geometry_digests(mask.shapes.parts, offset)
            else:
                signatures += mask.list_signatures()
        return signatures

    def compute_fingerprint(self) -> str:
        """Return a digest that changes whenever the result of `read` could."""
        return compute_digest(self.profile.dtype, self.conversions, self.list_signatures())

    def verify(self) -> None:
        """Raise an OSError that names a file which has changed since it was opened."""
        for mask in self.masks:
            mask.verify()

    # Metadata

    @property
    def dtype(self) -> np.dtype:
        """The data type that `read` returns."""
        return get_working_dtype(self.profile.dtype)

    @property
    def untransformed(self) -> Source:
        """The source of the bands from which this one's are computed, or else itself."""
        return self

    @property
    def bytes_per_pixel(self) -> int:
        """The memory that reading takes, including the validity."""
        return self.profile.band_count * np.dtype(self.profile.dtype).itemsize + 1

    @property
    def block_shape(self) -> tuple[int, int]:
        """The rows and columns that the storage format decodes at once."""
        return 1, 1

    @property
    def paths(self) -> list[str]:
        """The paths of all files that are read, including those of masks."""
        return [path for mask in self.masks for path in mask.paths]

    @property
    @abstractmethod
    def footprints(self) -> Sequence[Footprint]:
        """The window of each file. No pixel outside them is valid."""

    @property
    def occupied_windows(self) -> list[Window]:
        """Windows that contain all valid pixels. They may be smaller than the footprints."""
        return [window for _, window in self.footprints]

    @property
    def file_count(self) -> int:
        return len({footprint.name for footprint in self.footprints})

    @property
    def mask_coverage(self) -> float:
        """The fraction of the footprints that mask files cover, for the least complete mask."""
        windows = [window for _, window in self.footprints]
        uncovered_pixels = max(
            (
                count_covered_pixels(windows + mask.covered_windows)
                - count_covered_pixels(mask.covered_windows)
                for mask in self.masks
            ),
            default=0,
        )
        return 1 - uncovered_pixels / count_covered_pixels(windows) if uncovered_pixels else 1.0

    @property
    def feature_config(self) -> FeatureConfig | None:
        """The configuration of the stored features, or None if the source stores none."""
        return None

    @property
    def input_coordinates(self) -> dict[str, np.ndarray]:
        """The `y` and `x` coordinates of an input array, with which a result must align exactly."""
        return {}

    def describe_nodata(self) -> list[str]:
        """Return a phrase for each way in which the imagery marks invalid pixels."""
        return ["mask"]

    # Tasks. These defaults suit files, which a task reads itself and the client can sample cheaply.
    # `ArraySource` overrides them all, because its pixels exist only as results of Dask tasks.

    def build_task_input(self, window: Window, *arguments: Any) -> Any:
        """Return an input for `Executor.map`, whose task gets `(source for window, *arguments)`."""
        return self.crop(window), *arguments

    def limit_batch_size(self, batch_size: int) -> int:
        """Return how many task inputs, up to `batch_size`, one cluster task may process."""
        return batch_size

    def select_halo(self, typical_halo: int, max_halo: int) -> int:
        """Return the halo that a tile's task holds in memory, if only rare tiles read the wider."""
        return typical_halo

    def group_reads(self, reads: Sequence[tuple[int, Window]], side: int) -> list[list[int]]:
        """Group small reads into tasks, and return the indices in `reads` for each task.

        Each read is a footprint index and a window about `side` pixels wide. A task reads a file
        from the top down, and all of a striped file, whose rows may be reachable only in sequence.
        In a mosaic of many files, a task reads several neighbouring ones.
        """
        block_rows, block_columns = self.block_shape
        is_striped = block_rows < side < block_columns
        max_reads = len(reads) if is_striped else _MAX_READS_PER_FILE
        indices_by_file: dict[int, list[int]] = {}
        for index in sorted(range(len(reads)), key=reads.__getitem__):
            indices_by_file.setdefault(reads[index][0], []).append(index)
        groups = [
            indices[start : start + max_reads]
            for indices in indices_by_file.values()
            for start in range(0, len(indices), max_reads)
        ]
        files_per_task = min(len(indices_by_file) // _MIN_TASK_COUNT, _MAX_FILES_PER_TASK) or 1
        return [
            [index for member in members for index in groups[member]]
            for members in pack_windows([reads[group[0]][1] for group in groups], files_per_task)
        ]

    def list_probe_windows(self) -> list[Window]:
        """Return the windows that the client may read for a diagnosis without running tasks."""
        return [window for _, window in self.footprints]

    def check_scale(self, expected: np.ndarray) -> Self:
        """Check the values against the magnitudes `expected` (band,), or defer that to a task.

        Returns the source with the `conversions` that fit. Raises ScaleMismatch.
        """
        unconverted = replace(self, conversions=())
        return replace(self, conversions=check_file_scale(unconverted, self.conversions, expected))

    def run_deferred_scale_check(self, expected: np.ndarray, executor: Executor) -> Self:
        """Run the check on `executor` if `check_scale` deferred it."""
        return self

    def attach_deferred_scale_check(self, expected: np.ndarray) -> Self:
        """Make the pixels depend on a Dask task for the check, if `check_scale` deferred it."""
        return self

    # Dask graphs

    def compute_token(self) -> str:
        """Return a deterministic token for Dask keys. No pixel is read."""
        from dask.base import tokenize

        windows = [tuple(window) for _, window in self.footprints]
        grid = self.georeference.compute_fingerprint()
        return tokenize(
            grid, self.profile.to_json(), self.compute_fingerprint(), self.paths, windows
        )

    def build_delayed_crop(self, window: Window) -> Delayed:
        """Return a delayed source for a sample `window`, which shares no chunk with other tasks."""
        import dask

        cropped = self.crop(window)
        return dask.delayed(cropped, name=f"source-{cropped.compute_token()}", traverse=False)

    def build_graph_inputs(self, windows: Sequence[Window]) -> GraphInputs:
        """Return the parts of a Dask graph that supply a source for each of `windows`."""
        return GraphInputs([self.crop(window) for window in windows], {}, [])

    def compute_shared_tasks(self, executor: Executor) -> Self:
        """Return an equivalent source that can be read in parts without repeating shared work."""
        return self

    # Storage-specific parts

    @abstractmethod
    def _read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the result of `read` before `masks` and `conversions` are applied."""

    @abstractmethod
    def _crop(self, window: Window) -> Self:
        """Return the result of `crop` before `masks` are cropped."""

    @abstractmethod
    def _list_imagery_signatures(self) -> list[str]:
        """Return the signatures of the imagery without those of `masks`."""


WindowReader = Callable[[Source, Window], tuple[np.ndarray, np.ndarray]]
"""A function that returns the pixels and validity of a window, as `Source.read` does."""
