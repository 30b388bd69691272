"""Opening raster files as one image. All checks of the files run here, before the first tile.

A mosaic joins files that cover different areas. With the option `stack`, each argument is a layer:
a mosaic that supplies some of the image's bands. Functions with an `errors` parameter append
messages to it, so that one exception reports every invalid file.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from mrhmm_geo.errors import InputError, InvalidFilesError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.geo.alignment import compute_metric_pixel_size
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.bands import is_8_bit, is_alpha_mask
from mrhmm_geo.imagery.conform import apply_read_options
from mrhmm_geo.imagery.header import RGB, BandTexts, compute_rgb_numbers
from mrhmm_geo.imagery.header_reader import read_headers
from mrhmm_geo.imagery.mosaic import Mosaic, Stack, find_common_dtype
from mrhmm_geo.imagery.mosaic_layout import (
    build_raster_source,
    compute_mosaic_grid,
    find_occluded_files,
    sort_by_precedence,
    sort_headers,
)
from mrhmm_geo.imagery.raster_source import RasterSource
from mrhmm_geo.imagery.scales import UNTAGGED, Scale, compute_conversion, format_scales
from mrhmm_geo.imagery.source import Profile, format_layer_name, has_common_extent
from mrhmm_geo.imagery.stac import Assets, find_assets, is_stac
from mrhmm_geo.options import ReadOptions, parse_options
from mrhmm_geo.storage.gdal import configure_rasterio
from mrhmm_geo.storage.input_cache import InputCache
from mrhmm_geo.storage.listing import find_imagery, resolve_paths

T = TypeVar("T", bound=Hashable)

_MOSAIC_HINT = (
    "If the files are the bands of one image, pass `stack=True`. If they are different dates of "
    "one area, classify each separately, or choose among them with a VRT."
)
_STACK_HINT = (
    "If the files cover different areas and each band comes in tiles, pass one glob for each "
    "band, such as '*_B1.tif' and '*_B2.tif', with `stack=True`."
)


def scan_mosaic(
    images: Any,
    model_profile: Profile | None = None,
    *,
    cache: InputCache | None = None,
    executor: Executor | None = None,
    **read_options: Any,
) -> Mosaic | Stack:
    """Read the headers of raster files, and check that they form one image.

    Parameters
    ----------
    images : path, STAC object or sequence of them
        Files, globs, directories, URLs, or whatever `stac.is_stac` accepts.
    model_profile : Profile, optional
        The profile of a model's training imagery. The result then has the model's bands, in the
        model's order and on its scale.
    cache : InputCache, optional
        It supplies the headers of unchanged files, and receives the others.
    executor : Executor, optional
        If it has a cluster, the headers of many files are read there.
    **read_options
        The options of `ReadOptions`.

    Returns
    -------
    Mosaic or Stack
        The image. It is a `Stack` with the option `stack`.

    Raises
    ------
    InputError
        If files are unreadable or inconsistent. The message lists all of them.
    """
    options = parse_options(ReadOptions, read_options)
    assets = _find_stac_assets(images, options, model_profile)
    if assets:
        options["stack"] = len(assets.layers) > 1
        paths = list(dict.fromkeys(path for layer in assets.layers.values() for path in layer))
    else:
        paths = find_imagery(images)
    headers, errors = read_headers(
        paths if options["stack"] else sorted(paths),
        cache,
        executor,
        assets.declarations if assets else None,
    )
    layer_arguments = []
    if options["stack"]:
        layer_arguments = list(assets.layers) if assets else resolve_paths(images)
    # A map that was written next to its imagery is skipped, unless it is named as a layer.
    imagery = [header for header in headers if not header.is_map or header.path in layer_arguments]
    headers = imagery or headers
    if not headers:
        raise InvalidFilesError(errors)

    sorted_headers = sort_headers(headers)
    with configure_rasterio():
        alpha_is_mask = is_alpha_mask(sorted_headers, options["alpha"], model_profile)
        grid = compute_mosaic_grid(sorted_headers, options, model_profile, errors)
        pixel_size = compute_metric_pixel_size(grid)
        sources = [
            build_raster_source(
                header, grid, errors, alpha_is_mask=alpha_is_mask, resample=options["resample"]
            )
            for header in headers
        ]
    sources = [_apply_nodata_option(source, options["nodata"]) for source in sources]
    if not layer_arguments:
        groups = {"": sources}
    elif assets:
        groups = _group_by_asset(assets, sources)
    else:
        groups = _group_by_layer(layer_arguments, sources)
    layers = [_build_mosaic(group, grid, pixel_size, errors) for group in groups.values()]
    if errors:
        raise InvalidFilesError(errors)

    name = headers[0].name + (f" (with {len(headers) - 1} more)" if len(headers) > 1 else "")
    image = (
        _stack_layers(layers, list(map(format_layer_name, groups)))
        if layer_arguments
        else layers[0]
    )
    has_explicit_layers = set(groups) <= set(layer_arguments)
    try:
        image = apply_read_options(
            image, name, options, model_profile, has_explicit_layers=has_explicit_layers
        )
    except (
        InvalidFilesError
    ) as error:  # the bands that the model lacks may be those of occluded files
        raise InvalidFilesError(_list_unused_file_errors(image) or error.faults) from None
    if errors := _list_unused_file_errors(image):
        raise InvalidFilesError(errors)
    return image


def _find_stac_assets(
    images: Any, options: ReadOptions, model_profile: Profile | None
) -> Assets | None:
    if is_stac(images):
        return find_assets(images, options["assets"], model_profile)
    if options["assets"]:
        raise InputError("`assets` selects among STAC assets, but the imagery is not STAC.")
    return None


def _group_by_asset(assets: Assets, sources: list[RasterSource]) -> dict[str, list[RasterSource]]:
    """Return the sources of each asset that has a readable file."""
    by_path = {source.header.path: source for source in sources}
    groups = {
        key: [by_path[path] for path in dict.fromkeys(paths) if path in by_path]
        for key, paths in assets.layers.items()
    }
    return {key: group for key, group in groups.items() if group}


def _apply_nodata_option(source: RasterSource, nodata: float | str | None) -> RasterSource:
    """Override the file's declared nodata with `nodata`, or enable fill detection if it is None."""
    header = source.header
    dtype = np.dtype(header.dtypes[0])
    if isinstance(nodata, float) and dtype.kind != "f":
        limits = np.iinfo(dtype)
        if not limits.min <= nodata <= limits.max:
            nodata = None  # the value is meant for files of another dtype
    if nodata is not None:
        values = (None if nodata == "none" else float(nodata),) * len(header.nodata)
        return replace(source, header=replace(header, nodata=values))
    source = replace(source, finds_fill=not header.palette)
    if source.finds_fill and header.is_index:
        return replace(source, fixed_statistics=source.get_fill_statistics())
    return source


def _group_by_layer(
    arguments: list[str], sources: list[RasterSource]
) -> dict[str, list[RasterSource]]:
    """Return the sources of each layer, by its argument or path.

    The files of one argument form one layer. If they all cover the same area, each is a layer.
    """
    remaining = {source.header.path: source for source in sources}
    layers: dict[str, list[RasterSource]] = {}
    for argument in arguments:
        matches = [remaining.pop(path) for path in find_imagery(argument) if path in remaining]
        if len(matches) > 1 and has_common_extent([source.window for source in matches]):
            layers |= {source.header.path: [source] for source in matches}
        elif matches:
            layers[argument] = matches
    return layers


def _build_mosaic(
    sources: list[RasterSource],
    grid: Georeference,
    pixel_size: tuple[float, float] | None,
    errors: list[str],
) -> Mosaic:
    """Join `sources` in order of precedence, with one band order and one scale."""
    if not errors:  # breaking ties reads pixels, which is wasted on input that will be rejected
        sources = sort_by_precedence(sources, grid)
    sources = _filter_by_band_format(sources, errors)
    sources, names, rgb_numbers = _align_bands(sources)
    scalings = list(map(_get_scaling, sources))
    scaling = _find_mode(scalings)
    reference = sources[scalings.index(scaling)]
    sources = [_convert_to_scale(source, reference, errors) for source in sources]
    profile = Profile(
        find_common_dtype(sources),
        names,
        len(names),
        None,
        pixel_size,
        scaling,
        rgb_numbers=rgb_numbers,
    )
    return Mosaic(grid, profile, tuple(sources))


def _filter_by_band_format(sources: list[RasterSource], errors: list[str]) -> list[RasterSource]:
    """Return the sources with the most common band count and bit depth, and report the others."""
    formats = list(map(_describe_band_format, sources))
    expected = _find_mode(formats)
    example = sources[formats.index(expected)]
    pairs = list(zip(sources, formats, strict=True))
    errors += [
        f"{source.header.name} has {actual}, but {example.header.name} has {expected}. Leave it "
        "out, or pass `stack=True` if the files are the bands of one image."
        for source, actual in pairs
        if actual != expected
    ]
    return [source for source, actual in pairs if actual == expected]


def _align_bands(
    sources: list[RasterSource],
) -> tuple[list[RasterSource], BandTexts, tuple[int, ...] | None]:
    """Put each source's bands in the most common order, by their names or else their colour tags.

    Also return the names and the RGB numbers of the bands in that order.
    """
    names = _find_mode(map(_get_band_names, sources))
    if any(set(_get_band_names(source)) != set(names) for source in sources):
        names = (None,) * len(names)
    is_named = all(names) and len(set(names)) == len(names)
    if is_named:
        sources = [_reorder_bands(source, _get_band_names(source), names) for source in sources]
    orders = list(map(_get_rgb_numbers, sources))
    counts = Counter(filter(None, orders))
    if not counts:
        return sources, names, None
    common_order = min(counts, key=lambda order: (-counts[order], order))  # RGB wins a tie
    if not is_named:
        sources = [
            _reorder_bands(source, order, common_order) if order else source
            for source, order in zip(sources, orders, strict=True)
        ]
    is_mostly_tagged = counts.total() >= orders.count(None)
    return sources, names, common_order if is_mostly_tagged else None


def _reorder_bands(source: RasterSource, keys: tuple, expected_keys: tuple) -> RasterSource:
    """Permute the bands of `source`, which have `keys`, so that they have `expected_keys`."""
    if keys == expected_keys:
        return source
    return replace(source, bands=tuple(source.bands[keys.index(key)] for key in expected_keys))


def _convert_to_scale(
    source: RasterSource, reference: RasterSource, errors: list[str]
) -> RasterSource:
    """Return `source` with the conversions that put its values on the scale of `reference`."""
    scaling = _get_scaling(source)
    target_scaling = _get_scaling(reference)
    if scaling == target_scaling:
        return source
    dtype = source.header.dtypes[0]
    target_dtype = reference.header.dtypes[0]
    by_band = {
        band: compute_conversion(scale, dtype, target_scale, target_dtype)
        for band, scale, target_scale in zip(source.bands, scaling, target_scaling, strict=True)
    }
    if None in by_band.values():
        errors.append(
            f"{source.header.name} has {format_scales(scaling)}, but {reference.header.name} has "
            f"{format_scales(target_scaling)}. Give every file its tags (gdal_edit -scale -offset)."
        )
    bands = range(1, max(source.bands) + 1)
    return replace(source, conversions=tuple(by_band.get(band) or UNTAGGED for band in bands))


def _stack_layers(layers: list[Mosaic], names: list[str]) -> Stack:
    """Stack `layers`, and keep their colour tags in the profile."""
    stack = Stack.from_layers(layers, names)
    rgb_numbers = tuple(
        number
        for layer in layers
        for number in layer.profile.rgb_numbers or (0,) * layer.profile.band_count
    )
    profile = replace(stack.profile, rgb_numbers=rgb_numbers if any(rgb_numbers) else None)
    return replace(stack, profile=profile)


def _list_unused_file_errors(image: Mosaic | Stack) -> list[str]:
    """Return error messages for files that are occluded, or that lie outside the other layers."""
    if isinstance(image, Mosaic):
        return _list_occlusion_errors([image], _MOSAIC_HINT)
    if errors := _list_occlusion_errors(image.layers, _STACK_HINT):
        return errors
    if _has_common_area(image):
        return []
    return [
        f"{image.rasters[0].header.name} and the other files cover different areas, so they are "
        f"not the bands of one image. Omit `stack=True` to read them as a mosaic. {_STACK_HINT}"
    ]


def _list_occlusion_errors(mosaics: Iterable[Mosaic], hint: str) -> list[str]:
    return [
        f"{occluded} would be ignored: {covering} covers it with other values. {hint}"
        for mosaic in mosaics
        for occluded, covering in find_occluded_files(mosaic)
    ]


def _has_common_area(stack: Stack) -> bool:
    """Return whether the layers overlap. Layers of one file each must overlap almost entirely."""
    if not stack.footprints:
        return False
    if len(stack.layers) < len(stack.rasters):
        return True
    return has_common_extent(
        [source.window.intersect(stack.georeference.window) for source in stack.rasters]
    )


def _find_mode(values: Iterable[T]) -> T:
    """Return the mode, or most common, of `values`. The first one wins a tie."""
    return Counter(values).most_common(1)[0][0]


def _describe_band_format(source: RasterSource) -> str:
    depth = "8 bits" if all(map(is_8_bit, source.dtypes)) else "more than 8 bits"
    return f"{len(source.bands)} band(s) of {depth}"


def _get_band_names(source: RasterSource) -> BandTexts:
    header = source.header
    return tuple(None if header.palette else header.names[band - 1] for band in source.bands)


def _get_scaling(source: RasterSource) -> tuple[Scale, ...]:
    header = source.header
    return tuple(UNTAGGED if header.palette else header.scaling[band - 1] for band in source.bands)


def _get_rgb_numbers(source: RasterSource) -> tuple[int, ...] | None:
    colours = RGB if source.header.palette else source.header.colours
    return compute_rgb_numbers(tuple(colours[band - 1] for band in source.bands))
