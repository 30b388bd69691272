"""Assembling one layer of an indexed map into a Cloud Optimized GeoTIFF, in parts of equal size.

After its header, the file has three *sections*: the offsets of the blocks, their byte counts, and
the blocks. The client computes where each run of blocks (see `indexing`) starts in each section.
The task for a part gets one *span* of runs for each section that the part intersects, reads the
tables of those runs, and writes the bytes. The client combines the checksums of the parts.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

import google_crc32c
import numpy as np

from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.maps import cog, metadata
from mrhmm_geo.maps.indexing import BlockGrid, MapIndex
from mrhmm_geo.maps.staging import FragmentTable, StagedFile, WorkDirectory
from mrhmm_geo.storage.multipart import PendingFile, choose_part_size
from mrhmm_geo.window import Window

_MAX_EMPTY_BLOCKS = 2048
"""libtiff cannot read an omitted block, so nodata blocks are written unless they outnumber both
this limit and the other blocks. A higher limit trades file size for compatibility."""

_PARTS_PER_TASK = 32
"""The maximum batch size on a cluster. More save the scheduler's time, but balance less well."""

_Section = Literal["offsets", "byte counts", "blocks"]


class _Span(NamedTuple):
    """The consecutive runs that supply one part's bytes of one section."""

    section: _Section
    blocks: range
    """The indices of the runs' blocks, in COG order."""
    first_offset: int
    """The offset in the file of the first of those blocks."""
    cells: list[StagedFile]
    byte_range: slice
    """The bytes that belong to the part, of those that `blocks` have in the section."""


class _Part(NamedTuple):
    part_index: int
    offset: int
    header: bytes
    """The bytes of the file's header that belong to the part."""
    spans: list[_Span]
    preceding_checksum: int | None
    """For the last part, which ends in the trailer, the CRC-32C of all other parts."""


class _PartSettings(NamedTuple):
    """What the tasks for all parts of a file share."""

    file: PendingFile
    work_directory: WorkDirectory
    grid: BlockGrid
    layer: int
    entry_dtype: np.dtype
    empty_block: bytes
    """The framed block that stands for one that is not staged. It is empty if those are omitted."""


class FileLayout:
    """The position of every run in the file of one `layer`.

    Attributes
    ----------
    size : int
        The size of the file in bytes, with its trailer.
    """

    def __init__(
        self, index: MapIndex, grid: BlockGrid, layer: int, tags: dict[int, cog.Tag]
    ) -> None:
        self._index = index
        self._grid = grid
        self._layer = layer
        empty_counts = np.diff(index.run_starts) - index.block_counts[layer]
        self._empty_block = b""
        if empty_counts.sum() <= max(_MAX_EMPTY_BLOCKS, index.block_counts[layer].sum()):
            block = Window(0, 0, grid.side, grid.side)
            self._empty_block = cog.add_frame(grid.merge_fragments(layer, [], block))
        run_sizes = index.byte_counts[layer] + empty_counts * len(self._empty_block)
        run_offsets = np.concatenate([[0], np.cumsum(run_sizes)])

        single_blocks = {
            level: range(*run_offsets[index.run_starts.searchsorted([blocks.start, blocks.stop])])
            for level, blocks in enumerate(grid.level_ranges)
            if len(blocks) == 1
        }
        data_size = int(run_offsets[-1]) + metadata.TRAILER_BYTES
        self._header = cog.build_header(grid.shape, tags, data_size, single_blocks)
        entry_offsets = index.run_starts * self._header.entry_dtype.itemsize
        array_size = int(entry_offsets[-1])
        header_size = len(self._header.data)
        self._run_offsets: dict[_Section, np.ndarray] = {
            "offsets": header_size + entry_offsets,
            "byte counts": header_size + array_size + entry_offsets,
            "blocks": header_size + 2 * array_size + run_offsets,
        }
        self.size = header_size + 2 * array_size + data_size

    def write(self, file: PendingFile, work_directory: WorkDirectory, executor: Executor) -> str:
        """Write all parts in tasks of `executor`, seal `file`, and return its checksum."""
        settings = _PartSettings(
            file,
            work_directory,
            self._grid,
            self._layer,
            self._header.entry_dtype,
            self._empty_block,
        )
        part_size = choose_part_size(self.size)
        last_index = (self.size - metadata.TRAILER_BYTES - 1) // part_size
        results = dict(
            executor.map_with_fallback(
                _write_part,
                range(last_index),
                settings,
                f"Writing the {metadata.LAYER_KINDS[self._layer].split()[0]}",
                lambda part_index: self._plan_part(part_index, part_size),
                _PARTS_PER_TASK,
            )
        )
        checksum = 0
        for part_index in range(last_index):
            checksum = metadata.combine_checksums(checksum, results[part_index][1], part_size)
        last_part = self._plan_part(last_index, part_size)._replace(preceding_checksum=checksum)
        [(_, results[last_index])] = executor.map_with_fallback(
            _write_part, [last_part], settings, None
        )
        file.seal([results[part_index][0] for part_index in range(last_index + 1)])
        return metadata.format_checksum(results[last_index][1])

    def _plan_part(self, part_index: int, part_size: int) -> _Part:
        start, stop = part_index * part_size, (part_index + 1) * part_size
        spans = list(self._iter_spans(start, stop))
        return _Part(part_index, start, self._header.data[start:stop], spans, None)

    def _iter_spans(self, part_start: int, part_stop: int) -> Iterator[_Span]:
        """Yield a span for each section that has bytes from `part_start` to `part_stop`."""
        index = self._index
        for section, offsets in self._run_offsets.items():
            start, stop = max(part_start, int(offsets[0])), min(part_stop, int(offsets[-1]))
            if start < stop:
                first_run = offsets.searchsorted(start, "right") - 1
                stop_run = offsets.searchsorted(stop)
                cell_indices = np.unique(index.cell_indices[first_run:stop_run]).tolist()
                origin = int(offsets[first_run])
                yield _Span(
                    section,
                    range(index.run_starts[first_run], index.run_starts[stop_run]),
                    int(self._run_offsets["blocks"][first_run]),
                    [index.cells[cell_index] for cell_index in cell_indices if cell_index >= 0],
                    slice(start - origin, stop - origin),
                )


def _write_part(part: _Part, settings: _PartSettings) -> tuple[str, int]:
    """Write `part`. Return its ETag and its CRC-32C or, for the last part, that of the file."""
    chunks: list[bytes | memoryview] = [part.header]
    for span in part.spans:
        table = _read_table(span, settings)
        if span.section == "blocks":
            chunks += _read_blocks(span, table, settings)
        else:
            chunks.append(_encode_array(span, table, settings))
    data = b"".join(chunks)
    del chunks
    checksum = google_crc32c.extend(part.preceding_checksum or 0, data)
    if part.preceding_checksum is not None:
        trailer = metadata.format_checksum(checksum).encode()
        checksum = google_crc32c.extend(checksum, trailer)
        data += trailer
    return settings.file.write_part(part.part_index, part.offset, data), checksum


def _read_table(span: _Span, settings: _PartSettings) -> FragmentTable:
    """Return the staged blocks of `span`, in COG order."""

    def select_blocks(table: FragmentTable) -> FragmentTable:
        rows = table.rows
        indices = settings.grid.get_block_indices(rows)
        is_selected = (indices >= span.blocks.start) & (indices < span.blocks.stop)
        # A cell's fragments for the next pass are smaller than a block.
        is_selected &= rows["window"][:, 2] - rows["window"][:, 0] == settings.grid.side
        return table.select(is_selected & (rows["layer"] == settings.layer))

    tables = settings.work_directory.iter_tables(span.cells)
    table = FragmentTable.concatenate(map(select_blocks, tables))
    return table.select(np.argsort(settings.grid.get_block_indices(table.rows)))


def _encode_array(span: _Span, table: FragmentTable, settings: _PartSettings) -> bytes:
    """Return the part's bytes of the offsets or byte counts. Both are 0 for an omitted block."""
    lengths = np.full(len(span.blocks), len(settings.empty_block), np.int64)
    lengths[settings.grid.get_block_indices(table.rows) - span.blocks.start] = table.rows["length"]
    if span.section == "offsets":
        values = span.first_offset + cog.FRAME_BYTES // 2 + np.cumsum(lengths) - lengths
    else:
        values = lengths - cog.FRAME_BYTES
    values[lengths == 0] = 0
    return values.astype(settings.entry_dtype).tobytes()[span.byte_range]


def _read_blocks(span: _Span, table: FragmentTable, settings: _PartSettings) -> list[memoryview]:
    """Return the part's bytes of the framed blocks, in chunks."""
    empty_block = settings.empty_block
    start, stop = span.byte_range.start, span.byte_range.stop
    lengths = table.rows["length"].astype(np.int64)
    positions = settings.grid.get_block_indices(table.rows) - span.blocks.start
    preceding_empty_counts = positions - np.arange(len(lengths))
    offsets = np.cumsum(lengths) - lengths + preceding_empty_counts * len(empty_block)
    ends = offsets + lengths
    is_needed = (offsets < stop) & (ends > start)
    fragments = settings.work_directory.read_fragments(table.select(is_needed))

    chunks = []
    # Empty blocks follow the last staged block that ends before the part.
    position = int(ends[ends <= start].max(initial=0))

    def append_chunk(data: bytes | memoryview) -> None:
        nonlocal position
        chunks.append(memoryview(data)[max(start - position, 0) : max(stop - position, 0)])
        position += len(data)

    for offset, fragment in zip(offsets[is_needed].tolist(), fragments, strict=True):
        while position < offset:
            append_chunk(empty_block)
        append_chunk(fragment)
    while position < stop:
        append_chunk(empty_block)
    return chunks
