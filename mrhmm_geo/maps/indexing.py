"""Indexing the staged tiles of a map: which staged bytes form each block, and their total sizes.

A *cell* is a square of the map that one task indexes, on `_LEVELS_PER_PASS` levels: it is one block
at the coarsest of them. The task merges the blocks that several tiles share, and stages them with a
table of all the cell's blocks. It also stages the cell's fragment of each coarser level, and the
next *pass* treats the cells as its tiles, so no task reads more than about a thousand files.

A *run* is one row of a cell's blocks at one level. Its blocks are consecutive in COG order, and the
client receives only the size of each run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.maps import cog, staging
from mrhmm_geo.maps.staging import FragmentTable, StagedFile, WorkDirectory
from mrhmm_geo.window import Window

_LEVELS_PER_PASS = 5
"""More levels make larger cells: fewer runs on the client, but more memory for each task."""

_CELLS_PER_TASK = 64
"""The maximum batch size on a cluster. A cell takes only milliseconds."""


class BlockGrid:
    """The blocks of all levels of a map of `shape`, and their encoding in each layer.

    Attributes
    ----------
    side : int
        The side of a block in pixels.
    level_ranges : list of range
        The indices, in COG order, of the blocks of each level.
    """

    def __init__(
        self, shape: tuple[int, int], code_tables: Sequence[np.ndarray], compress: str
    ) -> None:
        self.shape = shape
        self.code_tables = code_tables
        self.compress = compress
        self.side = cog.choose_block_side(shape)
        self.level_ranges = cog.compute_level_ranges(shape)
        self._level_starts = np.array([blocks.start for blocks in self.level_ranges])
        self._column_counts = np.array(
            [level.to_cells(self.side).right for level in cog.compute_level_windows(shape)]
        )

    def get_block_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return the index in COG order of the block of each of `rows`, of `FRAGMENT_DTYPE`."""
        levels = rows["level"]
        block_rows, block_columns = rows["window"][:, :2].T // self.side
        return self._level_starts[levels] + block_rows * self._column_counts[levels] + block_columns

    def list_run_starts(self) -> np.ndarray:
        """Return the index of the first block of every run, and then the number of blocks."""
        starts = []
        for level in reversed(range(len(self.level_ranges))):
            blocks = self.level_ranges[level]
            column_count = self._column_counts[level]
            run_length = 1 << (_LEVELS_PER_PASS - 1 - level % _LEVELS_PER_PASS)
            row_starts = np.arange(blocks.start, blocks.stop, column_count)
            starts.append(np.add.outer(row_starts, np.arange(0, column_count, run_length)).ravel())
        return np.concatenate([*starts, [self.level_ranges[0].stop]])

    def merge_fragments(self, layer: int, fragments: list[cog.Fragment], target: Window) -> bytes:
        """Return the compressed pixels of `fragments` in `target`, with nodata in the gaps."""
        return cog.merge_fragments(fragments, target, self.code_tables[layer], self.compress)


class MapIndex(NamedTuple):
    """The size of every run of a map, and the staged cell that lists the run's blocks."""

    run_starts: np.ndarray
    """(run + 1,): the result of `BlockGrid.list_run_starts`."""
    byte_counts: np.ndarray
    """(layer, run): the total size of the staged blocks, with their frames."""
    block_counts: np.ndarray
    """(layer, run): the number of staged blocks. The others contain only nodata."""
    cell_indices: np.ndarray
    """(run,): an index into `cells`, or -1 if the run has no staged block."""
    cells: list[StagedFile]


class _Cell(NamedTuple):
    window: Window
    """In pixels of the map, not clipped to it."""
    first_level: int
    sources: list[StagedFile]
    """The staged tiles, or the cells of the previous pass, that intersect `window`."""


def build_index(
    tiles: Iterable[tuple[Window, StagedFile]],
    grid: BlockGrid,
    work_directory: WorkDirectory,
    executor: Executor,
) -> MapIndex:
    """Index the staged `tiles`, each with its window of the map, in tasks of `executor`."""
    run_starts = grid.list_run_starts()
    shape = len(grid.code_tables), len(run_starts) - 1
    index = MapIndex(
        run_starts, np.zeros(shape, np.int64), np.zeros(shape, np.uint8), np.full(shape[1], -1), []
    )
    sources = tiles
    for first_level in range(0, len(grid.level_ranges), _LEVELS_PER_PASS):
        cell_side = grid.side << (first_level + _LEVELS_PER_PASS - 1)
        files_by_window = defaultdict(list)
        for source_window, file in sources:
            for window in source_window.iter_tiles(cell_side, cell_side):
                files_by_window[window].append(file)
        cells = [_Cell(window, first_level, files) for window, files in files_by_window.items()]
        sources = []
        for cell, (file, run_sizes) in executor.map_with_fallback(
            _index_cell,
            cells,
            (grid, work_directory),
            None if first_level else "Indexing blocks",
            batch_size=1 if first_level else _CELLS_PER_TASK,
        ):
            layers, first_blocks, byte_counts, block_counts = run_sizes
            runs = run_starts.searchsorted(first_blocks, "right") - 1
            index.byte_counts[layers, runs] = byte_counts
            index.block_counts[layers, runs] = block_counts
            index.cell_indices[runs] = len(index.cells)
            index.cells.append(file)
            sources.append((cell.window, file))
    return index


def _index_cell(
    cell: _Cell, shared: tuple[BlockGrid, WorkDirectory]
) -> tuple[StagedFile, np.ndarray]:
    """Stage the table of `cell`. Return the file, and the result of `_measure_runs`."""
    grid, work_directory = shared
    stop_level = cell.first_level + _LEVELS_PER_PASS
    table = FragmentTable.concatenate(
        table.select(_is_in_cell(table.rows, cell))
        for table in work_directory.iter_tables(cell.sources)
    )
    windows = table.rows["window"]
    is_complete = (windows[:, 2:] - windows[:, :2] == grid.side).all(axis=1)
    is_complete &= table.rows["level"] < stop_level

    incomplete = table.select(~is_complete)
    fragments_by_target = defaultdict(list)
    for layer, level, edges, framed in zip(
        incomplete.rows["layer"].tolist(),
        incomplete.rows["level"].tolist(),
        incomplete.rows["window"].tolist(),
        work_directory.read_fragments(incomplete),
        strict=True,
    ):
        window = Window(*edges)
        if level < stop_level:
            target = window.snap(grid.side)
        else:
            target = Window(*(-(-edge >> level) for edge in cell.window))
        fragment = cog.Fragment(level, window, cog.remove_frame(framed))
        fragments_by_target[layer, level, target].append(fragment)

    layers: list[list[cog.Fragment]] = [[] for _ in grid.code_tables]
    for layer, level, target in sorted(fragments_by_target):
        data = grid.merge_fragments(layer, fragments_by_target.pop((layer, level, target)), target)
        layers[layer].append(cog.Fragment(level, target, data))
    name = staging.create_file_name(work_directory.run_id, staging.CELL_SUFFIX)
    references = table.select(is_complete).drop_unused_names()
    packed = staging.pack_file(name, layers, references=references)
    run_sizes = _measure_runs(packed.rows[packed.rows["level"] < stop_level], grid)
    return work_directory.save(packed), run_sizes


def _is_in_cell(rows: np.ndarray, cell: _Cell) -> np.ndarray:
    """Return whether each of `rows` intersects `cell`, at `cell.first_level` or a coarser one."""
    levels = rows["level"].astype(np.int64)
    cell_windows = -(-np.array(cell.window) >> levels[:, None])
    starts = np.maximum(rows["window"][:, :2], cell_windows[:, :2])
    stops = np.minimum(rows["window"][:, 2:], cell_windows[:, 2:])
    return (starts < stops).all(axis=1) & (levels >= cell.first_level)


def _measure_runs(rows: np.ndarray, grid: BlockGrid) -> np.ndarray:
    """Return (4, run) for the blocks of one cell: layer, a block's index, bytes and block count."""
    keys = (rows["window"][:, 0].astype(np.int64) << 16) + (rows["level"].astype(np.int64) << 8)
    _, first_rows, run_indices, block_counts = np.unique(
        keys + rows["layer"], return_index=True, return_inverse=True, return_counts=True
    )
    byte_counts = np.bincount(run_indices, rows["length"]).astype(np.int64)
    block_indices = grid.get_block_indices(rows[first_rows])
    return np.stack([rows["layer"][first_rows], block_indices, byte_counts, block_counts])
