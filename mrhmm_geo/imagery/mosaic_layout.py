"""The layout of a mosaic: its grid, each file's window on it, and the precedence of the files.

Where files overlap, the first in order of precedence that has a valid pixel supplies it. That
order depends on neither the files' names nor the order of the arguments. A file is occluded if
files of higher precedence cover nearly all of it with other values, which indicates that they are
separate bands or dates, and not a mosaic.

Functions with an `errors` parameter append messages to it, so that all files are reported at once.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from affine import Affine

from mrhmm_geo.errors import InvalidFilesError
from mrhmm_geo.geo import alignment
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.geo.global_grid import compute_nominal_axes
from mrhmm_geo.imagery.bands import is_similar_pixel_size
from mrhmm_geo.imagery.header import Header, list_size_errors
from mrhmm_geo.imagery.mosaic import Mosaic
from mrhmm_geo.imagery.raster_source import RasterSource, list_stored_tiles
from mrhmm_geo.imagery.source import Profile
from mrhmm_geo.options import ReadOptions
from mrhmm_geo.window import Window, count_covered_pixels, sample_windows

_FINEST_AREA_RATIO = 1.02
"""Pixel areas within this ratio of the smallest count as equally fine, as across UTM zones."""

_SCALE_STEP_COUNT = 32
"""Resampling factors for each doubling, where a pixel's size in metres varies with its position, as
in degrees. More match the model's pixel size better, but a crop then changes the factor sooner."""

_HASH_PATCHES_PER_AXIS = 2
_HASH_PATCH_SIDE = 64
"""Side in pixels of the patches that break a tie. If they are equal, entire files are hashed."""

_MIN_OCCLUDED_FRACTION = 0.9
"""The covered fraction of a file's valid pixels from which it counts as occluded.

A lower fraction detects band files with larger offsets, but rejects heavily overlapping tiles.
"""

_MAX_DUPLICATE_DIFFERENCE = 0.1
"""Mean absolute difference, in standard deviations, up to which a covered file is a harmless copy.

A larger value accepts stronger recompression, but also similar bands and dates.
"""

_OCCLUSION_PATCHES_PER_AXIS = 6
_OCCLUSION_PATCH_SIDE = 32
"""Side in pixels of the patches in which a covered file is compared with those that cover it."""

_MAX_REPORTED_FILE_COUNT = 8
"""Occluded files after which the search stops, because each one costs reads."""


def compute_mosaic_grid(
    headers: list[Header], options: ReadOptions, model_profile: Profile | None, errors: list[str]
) -> Georeference:
    """Return the grid that covers all files, or the option `extent` if it is set.

    With the option `resample`, the grid has the pixel size of `model_profile`.
    """
    all_rasters = [header.georeference for header in headers]
    rasters = [raster for raster in all_rasters if alignment.has_geotransform(raster)]
    has_one_shape = len({raster.shape for raster in all_rasters}) == 1
    is_single_image = len(all_rasters) == 1 or (options["stack"] and has_one_shape)
    if not rasters and is_single_image and not options["extent"]:
        return all_rasters[0]
    errors += [
        f"{header.name} has no geotransform, so its position in a mosaic is unknown. "
        "Georeference it, or process it separately."
        for header in headers
        if not alignment.has_geotransform(header.georeference)
    ]
    if not rasters:
        raise InvalidFilesError(errors)
    if options["stack"] and options["resample"]:
        rasters = _select_finest_rasters(alignment.normalize_equivalent_crss(rasters))
    reference = alignment.select_reference_grid(rasters)
    if options["resample"] and model_profile and model_profile.pixel_size:
        reference = _scale_to_pixel_size(reference, model_profile.pixel_size)
    if options["extent"]:
        grid = alignment.compute_extent_grid(reference, options["extent"])
        windows = (alignment.compute_covering_window(raster, grid) for raster in rasters)
        if not any(window.intersect(grid.window).size for window in windows):
            bounds = alignment.compute_grid_bounds(alignment.compute_union_grid(rasters, reference))
            errors.append(
                f"The extent {options['extent']} misses the imagery, which covers "
                f"{alignment.format_extent(bounds, grid.crs)}. Give it in the imagery's CRS."
            )
    else:
        readable_rasters = [
            raster
            for raster in rasters
            if options["resample"] or alignment.find_aligned_window(raster, reference)
        ]
        grid = alignment.compute_union_grid(readable_rasters, reference)
    errors += list_size_errors("The mosaic", grid.shape)
    return grid


def _select_finest_rasters(rasters: list[Georeference]) -> list[Georeference]:
    """Return the rasters with the smallest pixel area that share the CRS of the first of them."""
    keys = [(raster.crs, alignment.get_resolution(raster)) for raster in rasters]
    pixel_areas = {
        (crs, resolution): np.prod(alignment.compute_metric_pixel_size(example) or resolution)
        for (crs, resolution), example in dict(zip(keys, rasters, strict=True)).items()
    }
    max_area = _FINEST_AREA_RATIO * min(pixel_areas.values())
    finest = [
        raster for raster, key in zip(rasters, keys, strict=True) if pixel_areas[key] <= max_area
    ]
    return [raster for raster in finest if raster.crs == finest[0].crs]


def _scale_to_pixel_size(grid: Georeference, target_size: tuple[float, float]) -> Georeference:
    """Return `grid` with pixels of `target_size` metres, unless its size is similar or unknown.

    The new pixels start at the origin of the CRS, so they do not depend on the corner of `grid`.
    """
    size = alignment.compute_metric_pixel_size(grid)
    if not size or is_similar_pixel_size(size, target_size):
        return grid
    factors = np.divide(target_size, size)
    nominal_size = np.multiply(
        alignment.get_resolution(grid), alignment.get_projected_unit_length(grid)
    )
    if not np.allclose(size, nominal_size, rtol=alignment.MAX_SCALE_DISTORTION / 10, atol=0):
        factors = 2 ** (np.round(np.log2(factors) * _SCALE_STEP_COUNT) / _SCALE_STEP_COUNT)
    axes = compute_nominal_axes(
        compute_nominal_axes(grid.transform) @ Affine.scale(*factors.tolist())
    )
    origin = map(round, ~axes @ (grid.transform.c, grid.transform.f))
    return replace(grid, transform=axes @ Affine.translation(*origin), rpcs=None)


def build_raster_source(
    header: Header, grid: Georeference, errors: list[str], *, alpha_is_mask: bool, resample: bool
) -> RasterSource:
    """Position a file on `grid`, with all of its data bands.

    An alpha band that is a mask is no data band, and a palette counts as three.
    """
    raster = header.georeference
    alpha = header.alpha if alpha_is_mask else None
    band_count = 3 if header.palette else len(header.dtypes)
    bands = tuple(band for band in range(1, band_count + 1) if band != alpha)
    if not alignment.has_geotransform(raster):
        return RasterSource(header, raster.window, bands, alpha)
    if window := alignment.find_aligned_window(raster, grid):
        return RasterSource(header, window, bands, alpha)
    window = alignment.compute_covering_window(raster, grid)
    if bool(raster.crs) != bool(grid.crs) or not window.size:
        errors.append(
            f"{header.name} is in {alignment.format_crs(raster.crs)}, which cannot be transformed "
            f"to the mosaic's {alignment.format_crs(grid.crs)}. Give every file its correct CRS."
        )
    elif not resample:
        misalignment = _describe_misalignment(raster, grid)
        errors.append(f"{header.name} {misalignment}. Pass `resample=True` to resample it.")
    return RasterSource(header, window, bands, alpha, "smooth")


def _describe_misalignment(raster: Georeference, grid: Georeference) -> str:
    """Return why `raster` is not aligned with `grid`, as the predicate of a sentence."""
    if not alignment.has_equivalent_crs(raster, grid.crs):
        raster_crs = alignment.format_crs(raster.crs)
        return f"is in {raster_crs}, the mosaic in {alignment.format_crs(grid.crs)}"
    a, b, column, d, e, row = (~grid.transform @ raster.transform)[:6]
    tolerance = alignment.ALIGNMENT_TOLERANCE / max(raster.shape)
    if np.allclose((a, b, d, e), (1, 0, 0, 1), rtol=0, atol=tolerance):
        offset = max(abs(column - round(column)), abs(row - round(row)))
        return f"lies {offset:.2f} px off the mosaic's grid"
    actual = "{:.9g} x {:.9g}".format(*alignment.get_resolution(raster))
    expected = "{:.9g} x {:.9g}".format(*alignment.get_resolution(grid))
    if actual == expected:
        return "is rotated or flipped relative to the mosaic's grid"
    return f"has pixels of {actual}, the mosaic of {expected}"


def sort_headers(headers: Iterable[Header]) -> list[Header]:
    """Sort by georeferencing and metadata, for the decisions that precede the mosaic's grid."""
    return sorted(headers, key=_get_header_key)


def sort_by_precedence(sources: Sequence[RasterSource], grid: Georeference) -> list[RasterSource]:
    """Sort by precedence: smaller footprints first, then north to south, then west to east.

    Among identical footprints the finer file is first. Further ties are broken by metadata, then
    by a sample of the pixels, then by all of them, so only tied files are read.
    """

    def get_footprint_key(source: RasterSource) -> tuple:
        left, _, _, top = alignment.compute_window_bounds(source.window, grid)
        pixel_count = source.header.georeference.window.size
        return source.window.size, -top, left, -pixel_count, _get_header_key(source.header)

    return _sort_lazily(sources, [get_footprint_key, _hash_sample, _hash_all_pixels])


def _sort_lazily(
    sources: Sequence[RasterSource], key_functions: Sequence[Callable[[RasterSource], Any]]
) -> list[RasterSource]:
    """Sort by the first key, and evaluate each further key only for the sources still tied."""
    if len(sources) < 2 or not key_functions:
        return list(sources)
    get_key, *tie_breakers = key_functions
    groups = defaultdict(list)
    for source in sources:
        groups[get_key(source)].append(source)
    return [source for key in sorted(groups) for source in _sort_lazily(groups[key], tie_breakers)]


def _get_header_key(header: Header) -> tuple:
    raster = header.georeference
    bands = header.dtypes, header.names, header.colours, header.nodata, header.scaling
    metadata = repr((bands, header.alpha, header.is_lossy))  # None and NaN have no order
    return raster.crs or "", raster.transform[:6], raster.shape, metadata


def _hash_sample(source: RasterSource) -> bytes:
    window = source.header.georeference.window
    return _hash_windows(source, sample_windows(window, _HASH_PATCHES_PER_AXIS, _HASH_PATCH_SIDE))


def _hash_all_pixels(source: RasterSource) -> bytes:
    window = source.header.georeference.window
    return _hash_windows(source, list_stored_tiles(source.header, window))


def _hash_windows(source: RasterSource, windows: Iterable[Window]) -> bytes:
    """Hash the decoded values and the declared validity of windows on the file's grid."""
    raster = source.header.georeference
    native = RasterSource(source.header, raster.window, source.bands, source.alpha)
    digest = hashlib.sha256()
    for window in windows:
        pixels = np.zeros((len(source.bands), *window.shape), np.result_type(*native.dtypes))
        valid = native.read(window, raster, pixels)
        digest.update(pixels.tobytes())
        digest.update(valid.tobytes())
    return digest.digest()


def find_occluded_files(mosaic: Mosaic) -> list[tuple[str, str]]:
    """Return the names of the first few occluded files, each with the file that covers it most."""
    sources = mosaic.rasters
    name_pairs = []
    for index, source in enumerate(sources):
        window = source.window.intersect(mosaic.georeference.window)
        overlapping = mosaic.window_index.find_intersecting(window)
        covering = tuple(sources[other] for other in overlapping if other < index)
        if not covering or not window.size:
            continue
        overlaps = [other.window.intersect(window) for other in covering]
        if count_covered_pixels(overlaps) < _MIN_OCCLUDED_FRACTION * window.size:
            continue
        if _is_occluded(
            replace(mosaic, rasters=(source,)), replace(mosaic, rasters=covering), window
        ):
            largest_index = np.argmax([overlap.size for overlap in overlaps])
            name_pairs.append((source.header.name, covering[largest_index].header.name))
            if len(name_pairs) == _MAX_REPORTED_FILE_COUNT:
                break
    return name_pairs


def _is_occluded(lower: Mosaic, upper: Mosaic, window: Window) -> bool:
    """Return whether `upper` has other valid values at nearly all valid pixels of `lower`."""
    valid_count = 0
    samples = []
    for patch in sample_windows(window, _OCCLUSION_PATCHES_PER_AXIS, _OCCLUSION_PATCH_SIDE):
        lower_pixels, lower_valid = lower.read(patch)
        upper_pixels, upper_valid = upper.read(patch)
        valid_count += int(lower_valid.sum())
        covered = lower_valid & upper_valid
        samples.append(np.array([lower_pixels[:, covered], upper_pixels[:, covered]], np.float32))
    lower_values, upper_values = np.concatenate(samples, axis=2)
    if not valid_count or lower_values.shape[1] < _MIN_OCCLUDED_FRACTION * valid_count:
        return False
    difference = abs(lower_values - upper_values).mean()
    return bool(difference > _MAX_DUPLICATE_DIFFERENCE * lower_values.std(axis=1).mean())
