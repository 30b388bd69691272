"""Reading the headers of thousands of files, on threads or a cluster, and from an `InputCache`.

The signatures of each file and its possible sidecars are recorded first. They are the key of its
header in the cache, so only the files that are new or changed are opened. Of the GeoTIFFs that
differ only in their position, GDAL opens one.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from affine import Affine

from mrhmm_geo.errors import InputError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.geo.alignment import find_aligned_window, has_geotransform
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.decode_cache import may_need_decode_cache
from mrhmm_geo.imagery.dependencies import list_overriding_sidecars
from mrhmm_geo.imagery.header import UNREADABLE_FILE_HINT, Declaration, Header, parse_header
from mrhmm_geo.imagery.source import to_tuples
from mrhmm_geo.imagery.tiff_layout import PREFIX_BYTES, TiffLayout, parse_tiff_layout
from mrhmm_geo.objects import MemoryPath
from mrhmm_geo.storage.concurrency import map_requests
from mrhmm_geo.storage.file_groups import FileGroup, list_file_groups
from mrhmm_geo.storage.filesystem import read_start
from mrhmm_geo.storage.gdal import read_raster, reuse_local_config
from mrhmm_geo.storage.input_cache import InputCache
from mrhmm_geo.storage.listing import has_suffix, is_vector, verify_zipped_file
from mrhmm_geo.storage.paths import compute_digest, is_remote, redact_urls
from mrhmm_geo.storage.provenance import InputFile

T = TypeVar("T")

_GEOREFERENCED_SUFFIXES = ".tif", ".tiff", ".jp2"
"""The formats that are one file and usually hold their own georeferencing."""

_FILES_PER_TASK = 192
"""Headers that one cluster task reads. Fewer occupy more workers, but add to Dask's overhead."""

_PROBED_FILE_COUNT = 8
"""The layouts of further files are read only if two of this many files share one. More find rarer
layouts, but waste requests on files that all differ."""

_MAX_LAYOUT_FILE_BYTES = 4 << 20
"""The largest file whose layout is read. The header of a larger one is a negligible part of its
cost, and a server that ignores ranges would send all of it."""

_PLAIN_FIELDS = (
    *("dtypes", "names", "colours", "nodata", "scaling", "alpha", "has_mask", "block_shape"),
    *("is_map", "is_lossy", "uses_decode_cache"),
)
"""The fields of a `Header` that are JSON values. They are stored under these names."""


def read_headers(
    paths: list[str],
    cache: InputCache | None = None,
    executor: Executor | None = None,
    declarations: Mapping[str, Declaration] | None = None,
) -> tuple[list[Header], list[str]]:
    """Return the headers of the readable `paths` in order, and an error message for each other.

    A file whose header is in `cache` is not opened. Many files are read on the cluster of
    `executor`, if it has one. Of similar files with `declarations`, only one is opened.
    """
    groups = list(list_file_groups(paths).values())
    recorded = _map_groups(_record_groups, groups, executor, "Checking files")
    results: dict[str, Header | str] = {}
    if declarations:
        results |= _derive_headers(recorded, declarations, cache)
    for group in recorded:
        if cache and group.path not in results and (cached := _load_header(group, cache)):
            results[group.path] = cached
    pending = [group for group in recorded if group.path not in results]
    new_results = _map_groups(_read_headers_by_layout, pending, executor, "Reading headers")
    for group, result in zip(pending, new_results, strict=True):
        results[group.path] = result
        if cache and isinstance(result, Header):
            _store_header(result, group, cache)
    headers = [result for path in paths if isinstance(result := results[path], Header)]
    errors = [result for path in paths if isinstance(result := results[path], str)]
    return headers, errors


def _map_groups(
    function: Callable[[Sequence[Any]], list[T]],
    groups: Sequence[Any],
    executor: Executor | None,
    description: str,
) -> list[T]:
    """Return `function(groups)`, computed in batches on the cluster if the groups are many."""
    if executor is None or executor.client is None or len(groups) <= _FILES_PER_TASK:
        return _run_batch(groups, function)
    executor.check_workers([groups[0].path])
    starts = range(0, len(groups), _FILES_PER_TASK)
    results = dict(
        executor.map(
            _run_batch,
            starts,
            function,
            description,
            lambda start: groups[start : start + _FILES_PER_TASK],
        )
    )
    return [result for start in starts for result in results[start]]


@reuse_local_config()
def _run_batch(groups: Sequence[Any], function: Callable[[Sequence[Any]], list[T]]) -> list[T]:
    return function(groups)


def _map_files(function: Callable[[Any], T], groups: Sequence[Any]) -> list[T]:
    return map_requests(
        function, groups, is_concurrent=any(is_remote(each.path) for each in groups)
    )


class _RecordedGroup(NamedTuple):
    """A file group with its signatures, taken before the header so that any change is detected."""

    path: str
    files: list[InputFile]
    """The raster's file and its possible sidecars. It is empty if the file cannot be read."""
    is_listed: bool
    may_have_sidecars: bool
    error: OSError | None = None
    """Why it is unknown which sidecars exist."""

    def compute_key(self) -> str:
        """Return the key of the header in an `InputCache`."""
        signatures = [(file.path, file.signature) for file in self.files]
        return compute_digest("header", signatures, self.is_listed, self.may_have_sidecars)


def _record_groups(groups: Sequence[FileGroup]) -> list[_RecordedGroup]:
    return _map_files(_record_group, groups)


def _record_group(group: FileGroup) -> _RecordedGroup:
    recorded = _RecordedGroup(group.path, [], group.siblings is not None, group.may_have_sidecars)
    try:
        file = group.record_file()
    except OSError:  # GDAL describes the error
        return recorded
    try:
        siblings = group.record_siblings(list_overriding_sidecars(group.path))
    except OSError as error:
        return recorded._replace(error=error)
    return recorded._replace(files=[file, *siblings])


def _derive_headers(
    groups: list[_RecordedGroup], declarations: Mapping[str, Declaration], cache: InputCache | None
) -> dict[str, Header]:
    """Return the headers that follow from the `declarations` and from one file of each kind.

    A file with sidecars is left out, because they may override its metadata.
    """
    similar_groups: dict[str, list[_RecordedGroup]] = {}
    for group in groups:
        has_sidecars = not all(has_suffix(file.path, ".json") for file in group.files[1:])
        if group.path in declarations and group.files and not has_sidecars:
            similar_groups.setdefault(declarations[group.path].group_key, []).append(group)
    headers: dict[str, Header] = {}
    for members in similar_groups.values():
        # Only the widest file tells strips from tiles.
        first = max(members, key=lambda group: (declarations[group.path].shape[1], group.path))
        template = (cache and _load_header(first, cache)) or _read_header_or_error(first)
        if isinstance(template, str) or len(template.files) > 1 or template.uses_decode_cache:
            continue
        if cache:
            _store_header(template, first, cache)
        derived = {
            group.path: _derive_header(template, group.files[0], declarations[group.path])
            for group in members
        }
        grid = template.georeference
        if (
            not grid.rpcs
            and find_aligned_window(derived[first.path].georeference, grid) == grid.window
        ):
            headers |= derived
        headers[first.path] = template
    return headers


def _derive_header(template: Header, file: InputFile, declaration: Declaration) -> Header:
    _, shape, transform = declaration
    block_rows, block_columns = template.block_shape
    is_striped = block_columns == template.georeference.shape[1]
    return replace(
        template,
        path=file.path,
        files=(file,),
        georeference=replace(template.georeference, shape=shape, transform=transform),
        block_shape=(block_rows, shape[1] if is_striped else block_columns),
        assumed_format=template.describe_format(),
    )


def _read_headers_by_layout(groups: Sequence[_RecordedGroup]) -> list[Header | str]:
    """Return the header or the error of each group. GDAL opens one file of each TIFF layout."""
    layouts = _read_layouts(groups)
    first_groups: dict[Hashable, _RecordedGroup] = {}
    for group in groups:
        if layout := layouts.get(group.path):
            first_groups.setdefault(layout.key, group)
    results = _read_with_gdal(list(first_groups.values()))
    templates = {
        key: header
        for key, group in first_groups.items()
        if isinstance(header := results[group.path], Header)
        and _is_template(header, layouts[group.path])
    }
    for group in groups:
        if (layout := layouts.get(group.path)) and (template := templates.get(layout.key)):
            grid = template.georeference
            results[group.path] = replace(
                template,
                path=group.path,
                files=(group.files[0],),
                georeference=replace(grid, transform=layout.compute_transform(grid)),
            )
    results |= _read_with_gdal([group for group in groups if group.path not in results])
    return [results[group.path] for group in groups]


def _read_layouts(groups: Sequence[_RecordedGroup]) -> dict[str, TiffLayout]:
    """Return, by path, the layouts of the TIFFs that have no sidecars."""
    candidates = list(filter(_is_plain_tiff, groups))
    if len(candidates) < _PROBED_FILE_COUNT:
        return {}
    layouts = _map_files(_read_layout, candidates[:_PROBED_FILE_COUNT])
    keys = [layout.key for layout in layouts if layout]
    if len(set(keys)) < len(keys):
        layouts += _map_files(_read_layout, candidates[_PROBED_FILE_COUNT:])
    pairs = zip(candidates, layouts, strict=False)
    return {group.path: layout for group, layout in pairs if layout}


def _is_plain_tiff(group: _RecordedGroup) -> bool:
    """Return whether `group` is a small TIFF that `_read_header` would open without a sidecar."""
    path = group.path
    if isinstance(path, MemoryPath) or path.startswith("/vsi") or len(group.files) != 1:
        return False
    if group.files[0].size > _MAX_LAYOUT_FILE_BYTES:
        return False
    is_probed = is_remote(path) and not group.is_listed
    return has_suffix(path, ".tif", ".tiff") and (is_probed or not group.may_have_sidecars)


def _read_layout(group: _RecordedGroup) -> TiffLayout | None:
    try:
        layout = parse_tiff_layout(read_start(group.path, PREFIX_BYTES))
        if not layout and not is_remote(group.path):  # an update moves the tags to the file's end
            layout = parse_tiff_layout(read_start(group.path, group.files[0].size))
    except Exception:  # GDAL describes the error when it opens the file
        return None
    return layout


def _is_template(header: Header, layout: TiffLayout) -> bool:
    """Return whether all of `header`, which GDAL has read, follows from the file's `layout`."""
    grid = header.georeference
    return (
        len(header.files) == 1
        and bool(grid.crs)
        and has_geotransform(grid)
        and grid.transform == layout.compute_transform(grid)
        and not may_need_decode_cache(grid.shape, header.block_shape)
    )


def _read_with_gdal(groups: Sequence[_RecordedGroup]) -> dict[str, Header | str]:
    results = _map_files(_read_header_or_error, groups)
    return {group.path: result for group, result in zip(groups, results, strict=True)}


def _read_header_or_error(group: _RecordedGroup) -> Header | str:
    path = group.path
    try:
        if group.error:
            raise group.error
        verify_zipped_file(path)
        return _read_header(group)
    except InputError as error:
        return str(error)
    except OSError as error:
        if is_vector(path) and Path(path).exists():
            return f"{redact_urls(path)} holds no raster. Pass a vector file as `labels` or `aoi`."
        return f"{str(error).rstrip('.')}.{UNREADABLE_FILE_HINT}"


def _read_header(group: _RecordedGroup) -> Header:
    """Avoid GDAL's search for sidecars where possible: it costs a URL about fifty requests."""
    path = group.path

    def read_header(sidecars: bool | list[str]) -> Header:
        parse = partial(parse_header, path, group.files, sidecars is True)
        return read_raster(path, parse, sidecars=sidecars)

    if not group.may_have_sidecars:
        return read_header(sidecars=has_suffix(path, ".vrt") and group.is_listed)
    if is_remote(path) and not group.is_listed and has_suffix(path, *_GEOREFERENCED_SUFFIXES):
        header = read_header(sidecars=[file.path for file in group.files[1:]])
        if header.georeference.crs and has_geotransform(header.georeference):
            return header
    return read_header(sidecars=True)


def _store_header(header: Header, group: _RecordedGroup, cache: InputCache) -> None:
    """Store `header`, unless it depends on files that are not in `group`, or might do so later."""
    grid = header.georeference
    if not set(header.files) <= set(group.files) or grid.rpcs:
        return
    if not grid.crs or not has_geotransform(grid):
        return
    crs_key = compute_digest("crs", grid.crs)
    cache.put(crs_key, grid.crs.encode())
    values = {
        "shape": grid.shape,
        "transform": grid.transform[:6],
        "crs": crs_key,
        "pixel_is_point": grid.pixel_is_point,
        "files": list(map(group.files.index, header.files)),  # paths may hold credentials
        "palette": header.palette and header.palette.hex(),
        "fields": {name: getattr(header, name) for name in _PLAIN_FIELDS},
    }
    cache.put(group.compute_key(), json.dumps(values).encode())


def _load_header(group: _RecordedGroup, cache: InputCache) -> Header | None:
    if not (content := cache.get(group.compute_key())):
        return None
    values = json.loads(content)
    grid = Georeference(
        to_tuples(values["shape"]),
        Affine(*values["transform"]),
        sys.intern((cache.get(values["crs"]) or b"").decode()),
        pixel_is_point=values["pixel_is_point"],
    )
    return Header(
        group.path,
        grid,
        files=tuple(group.files[index] for index in values["files"]),
        palette=values["palette"] and bytes.fromhex(values["palette"]),
        is_index=False,
        **{name: to_tuples(value) for name, value in values["fields"].items()},
    )
