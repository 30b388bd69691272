"""The life cycle that `train`, `featurize` and `classify` share, and the summary of a run.

A *step* turns inputs into one output. Constructing it validates the inputs and determines whether
the output is up to date. Executing it plans the remaining work, and then does that work.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import PurePath
from typing import Any

from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.imagery.block_cache import shared_blocks
from mrhmm_geo.maps.metadata import read_record
from mrhmm_geo.model.model import Model
from mrhmm_geo.options import FeatureOptions, PlanOptions, ReadOptions, RunOptions, parse_options
from mrhmm_geo.prediction.inputs import add_computed_bands, list_files, open_source
from mrhmm_geo.prediction.tile_task import Preprocessor
from mrhmm_geo.storage.input_cache import InputCache
from mrhmm_geo.storage.provenance import Provenance, make_changed_error

_MAX_LISTED_FILES = 5


class Step(ABC):
    """The base class of steps. The constructor starts no cluster and writes nothing."""

    provenance: Provenance
    up_to_date: bool

    def __init__(
        self, images: Any, model: Model | None, options: Any, cache: InputCache | None = None
    ) -> None:
        self.options = options
        self._images = images
        self._initial_files = list_files(images)
        executor = Executor.from_options(parse_options(RunOptions, options))
        self.source = open_source(images, options, model, cache, executor)
        expressions = parse_options(FeatureOptions, options)["derived_bands"]
        self.source = add_computed_bands(self.source, expressions, model)
        allow_mismatch = parse_options(ReadOptions, options)["allow_mismatch"]
        self.preprocessor = Preprocessor.from_model(model, self.source, allow_mismatch)

    def execute(self, connect: Callable[[], Executor]) -> None:
        """Plan and run the step. `connect` is called for an executor only if there is work."""
        if self.up_to_date:
            return
        executor = connect()
        executor.check_workers(self.source.paths)
        if (expected := self.preprocessor.expected_magnitudes) is not None:
            self.source = self.source.run_deferred_scale_check(expected, executor)
        dry_run = parse_options(PlanOptions, self.options)["dry_run"]
        try:
            with nullcontext() if dry_run else self.lock():
                self.plan(executor)
                if not dry_run:
                    self.run(executor)
        finally:
            shared_blocks.clear()

    def lock(self) -> AbstractContextManager:
        """Return a context that excludes other runs with the same output."""
        return nullcontext()

    @abstractmethod
    def plan(self, executor: Executor) -> None:
        """Determine the remaining work, without writing anything."""

    @abstractmethod
    def run(self, executor: Executor) -> None:
        """Do the planned work, and publish the output."""

    def verify_imagery(self) -> None:
        """Raise OSError if a file was changed, added or removed since the step was constructed."""
        self.source.verify()
        for path in sorted(list_files(self._images) ^ self._initial_files):
            if not read_record(path):  # a map that another run wrote is not imagery
                raise make_changed_error(path)


class Stopwatch:
    """Accumulates the wall time of the named phases of a run."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._phase_start = time.perf_counter()

    def record_phase(self, name: str) -> None:
        """Add the time since the previous call to the phase `name`."""
        now = time.perf_counter()
        self.seconds[name] = round(self.seconds.get(name, 0) + now - self._phase_start, 3)
        self._phase_start = now


@dataclass
class Summary:
    """The result of `classify` or `featurize`.

    Attributes
    ----------
    output : str
        The path or URL of the map or the feature store.
    shape : tuple of int
        Its rows and columns.
    confidence : str or None
        The path or URL of the confidence raster, if one was requested.
    up_to_date : bool
        Whether `output` was already this result, so that nothing ran.
    dry_run : bool
        Whether the run only planned. `tiles_run` then counts the tiles that would run.
    published : bool
        Whether `output` now holds this result.
    held : str or None
        Why a quality gate prevented publication.
    tile_shape : tuple of int
        The rows and columns of a tile.
    tiles_total, tiles_run, tiles_reused, tiles_empty : int
        The number of all tiles, and of those that were computed, reused from an earlier run, and
        skipped because no file touches them.
    reason : str or None
        Why no tile of an earlier run could be reused.
    pixels : int
        The number of classified pixels.
    decided : dict
        The fraction of `pixels` that was decided at each block side; side 1 is the pixel level.
    unusual : list of str
        The files that remain anomalous after radiometric normalization, most severe first.
    alarms : list of dict
        For each of those, its `file`, `severity`, `cause`, whether it is `severe`, and a `stamp`
        that changes with the file.
    corrections : list of dict
        For each corrected radiometric group, its `files` and each band's `gain` and `offset`.
    overridden : list of dict
        For each entry of `overrides`, its `file` and the number of `pixels` that it determines.
    previous_map : str or None
        The path or URL of the map that was the prior.
    changed_share : float or None
        The fraction of the pixels in both maps that differ from `previous_map`, before overrides.
    seconds : dict
        The wall time of each phase: `plan`, `light` (radiometry), `tiles` and `write`.

    Examples
    --------
    >>> summary = mg.classify("ortho/", "model.npz", "map.tif")
    >>> print(summary.tiles_run, summary.unusual)
    """

    output: str
    shape: tuple[int, int]
    confidence: str | None = None
    up_to_date: bool = False
    dry_run: bool = False
    published: bool = False
    held: str | None = None
    tile_shape: tuple[int, int] = (0, 0)
    tiles_total: int = 0
    tiles_run: int = 0
    tiles_reused: int = 0
    tiles_empty: int = 0
    reason: str | None = None
    pixels: int = 0
    decided: dict[int, float] = field(default_factory=dict)
    unusual: list[str] = field(default_factory=list)
    alarms: list[dict[str, Any]] = field(default_factory=list)
    corrections: list[dict[str, Any]] = field(default_factory=list)
    overridden: list[dict[str, Any]] = field(default_factory=list)
    previous_map: str | None = None
    changed_share: float | None = None
    seconds: dict[str, float] = field(default_factory=dict)

    def set_tile_counts(self, total: int, run: int, reused: int) -> None:
        """Set the four tile counts. The tiles that are neither run nor reused are empty."""
        self.tiles_total = total
        self.tiles_run = run
        self.tiles_reused = reused
        self.tiles_empty = total - run - reused

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as JSON values."""
        return asdict(self)

    def __str__(self) -> str:
        if self.up_to_date:
            lines = [f"{self.output} is up to date."]
        elif not self.tiles_total:
            lines = [f"Held back {self.output}."]
        else:
            lines = self._describe_tiles()
        for group in self.corrections:
            gains = ", ".join(f"{gain:.3g}" for gain in group["gain"])
            offsets = ", ".join(f"{offset:.3g}" for offset in group["offset"])
            files = _format_file_names(group["files"])
            lines.append(f"Radiometry corrected in {files}: gain {gains}; offset {offsets}.")
        if self.previous_map:
            lines.append(f"Changed from {self.previous_map}: {self.changed_share:.1%}.")
        lines += ["Overridden by {file}: {pixels:,} px.".format(**row) for row in self.overridden]
        if self.unusual:
            lines.append(f"Unlike the training imagery: {_format_file_names(self.unusual)}.")
        if self.held:
            lines.append(self.held)
        return "\n".join(lines)

    def _describe_tiles(self) -> list[str]:
        target = f"{self.output}, {self.shape[1]:,} x {self.shape[0]:,} px"
        if self.dry_run:
            headline = f"Would write {target}."
        else:
            action = "Wrote" if self.published else "Held back"
            headline = f"{action} {target} in {sum(self.seconds.values()):.1f} s."
        lines = [
            headline,
            f"Tiles: {self.tiles_run:,} {'to run' if self.dry_run else 'run'}, "
            f"{self.tiles_reused:,} reused, {self.tiles_empty:,} empty.",
        ]
        if self.reason:
            lines.append(f"No tile is reused: {self.reason}.")
        if self.decided:
            levels = (f"{fraction:.0%} at {side} px" for side, fraction in self.decided.items())
            lines.append(f"Decided: {', '.join(levels)}.")
        return lines


def _format_file_names(paths: list[str]) -> str:
    """Return the names of the first few of `paths`, and the number of the others."""
    names = ", ".join(PurePath(path).name for path in paths[:_MAX_LISTED_FILES])
    omitted_count = len(paths) - _MAX_LISTED_FILES
    return f"{names} and {omitted_count:,} more" if omitted_count > 0 else names
