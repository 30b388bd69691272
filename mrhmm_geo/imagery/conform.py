"""Adapting a source to the read options and to a model: its masks, its bands and its scale.

The same steps apply to files, arrays and feature stores. `model_profile` is always the profile of
a model's training imagery, or None if there is no model.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from mrhmm_geo.errors import InputError, InvalidFilesError
from mrhmm_geo.geo.alignment import (
    build_no_overlap_error,
    compute_grid_bounds,
    find_raster_window,
    has_geotransform,
)
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.bands import (
    MAX_BANDS,
    Mismatch,
    find_band_indices,
    find_mismatches,
    match_model_bands,
)
from mrhmm_geo.imagery.header import Header
from mrhmm_geo.imagery.header_reader import read_headers
from mrhmm_geo.imagery.mosaic import Mosaic, find_common_dtype
from mrhmm_geo.imagery.mosaic_layout import build_raster_source, sort_by_precedence
from mrhmm_geo.imagery.nodata import Mask, MaskValues, ShapeMask
from mrhmm_geo.imagery.raster_source import RasterSource
from mrhmm_geo.imagery.scales import UNTAGGED, compute_conversion, format_scales
from mrhmm_geo.imagery.source import Profile, Source, find_layers
from mrhmm_geo.objects import is_data_array, is_vector_object
from mrhmm_geo.options import ReadOptions
from mrhmm_geo.storage.gdal import configure_rasterio
from mrhmm_geo.storage.listing import find_rasters, is_vector
from mrhmm_geo.storage.paths import redact_urls, resolve_path
from mrhmm_geo.storage.provenance import InputFile, read_signature

log = logging.getLogger(__name__)

SourceT = TypeVar("SourceT", bound=Source)


def apply_read_options(
    source: SourceT,
    name: str,
    options: ReadOptions,
    model_profile: Profile | None,
    is_user_ordered: bool = False,
    has_explicit_layers: bool = True,
) -> SourceT:
    """Apply the mask and the band selection of `options`, then match the model's bands and scale.

    Parameters
    ----------
    source : Source
        The imagery, with all of its data bands.
    name : str
        The imagery's name in messages.
    options : ReadOptions
        The options `bands`, `mask`, `mask_values` and `allow_mismatch` are used.
    model_profile : Profile or None
        The profile to match.
    is_user_ordered : bool
        Whether the user has already put the bands in the model's order.
    has_explicit_layers : bool
        Whether the user listed each layer of a stack, so that their order is meaningful.

    Raises
    ------
    InputError
        If the options name bands that `source` lacks, or if it does not match the model.
    """
    band_numbers = options["bands"]
    mask_band, mask_values = _resolve_mask_band(source.profile, options, model_profile)
    if mask_band and (source.profile.mask or ())[:2] != (mask_band, mask_values):
        source = _apply_mask_band(source, name, mask_band, mask_values)
        if not band_numbers and not model_profile:
            band_numbers = [number for number in source.profile.band_numbers if number != mask_band]
    if band_numbers:
        source = source.select(find_band_indices(source.profile, name, band_numbers))
    if model_profile:
        is_user_ordered = is_user_ordered or bool(band_numbers)
        indices = match_model_bands(source.profile, name, model_profile, is_user_ordered)
        if indices != list(range(source.profile.band_count)):
            source = source.select(indices)
        source, mismatches = _convert_to_model_scale(source, model_profile)
        has_explicit_order = has_explicit_layers or bool(band_numbers)
        mismatches += find_mismatches(source.profile, model_profile, has_explicit_order)
        _report_mismatches(name, mismatches, options["allow_mismatch"])
    if (band_count := source.profile.band_count) > MAX_BANDS:
        raise InputError(
            f"{name} has {band_count} bands; the limit is {MAX_BANDS}. Select some with `bands`."
        )
    if not isinstance(mask := options["mask"], int | None):
        masks = open_mask(mask, options["mask_values"], source.georeference)
        source = replace(source, masks=(*source.masks, *masks))
    return source


def _resolve_mask_band(
    profile: Profile, options: ReadOptions, model_profile: Profile | None
) -> tuple[int | None, MaskValues]:
    """Return the number of the mask band, or None, and the values that exclude a pixel.

    Without the option `mask`, it is the band that the model was trained with.
    """
    mask = options["mask"]
    values = tuple(options["mask_values"] or ()) or None
    if mask is not None:
        return (mask if isinstance(mask, int) else None), values
    if profile.mask:  # a mask band has already been applied
        return None, None
    if model_profile and model_profile.mask:
        band, model_values, layer = model_profile.mask
        if layer and profile.layers and model_profile.layers:
            index = find_layers(profile.layers, (layer, *model_profile.layers))[0]
            if index is not None:
                return profile.band_numbers[index], values or model_values
        if (
            profile.file_band_count == model_profile.file_band_count
            and band in profile.band_numbers
        ):
            return band, values or model_values
        log.warning("The model was trained with `mask=%d`, a band that this imagery lacks.", band)
    elif values:
        raise InputError("`mask_values` needs `mask`: a band number, a raster or a vector file.")
    return None, None


def _apply_mask_band(source: SourceT, name: str, band_number: int, values: MaskValues) -> SourceT:
    """Exclude the pixels at which a band has one of `values`, and record that in the profile."""
    (index,) = find_band_indices(source.profile, name, [band_number])
    layer = source.profile.layers[index] if source.profile.layers else None
    source = source.apply_band_mask(index, values)
    return replace(source, profile=replace(source.profile, mask=(band_number, values, layer)))


def _convert_to_model_scale(
    source: SourceT, model_profile: Profile
) -> tuple[SourceT, list[Mismatch]]:
    """Return `source` on the model's scale, or unchanged with a mismatch if that is ambiguous."""
    profile = source.profile
    if not model_profile.scaling or not profile.scaling or model_profile.scaling == profile.scaling:
        return source, []
    conversions = [
        compute_conversion(scale, profile.dtype, model_scale, model_profile.dtype)
        for scale, model_scale in zip(profile.scaling, model_profile.scaling, strict=True)
    ]
    if None in conversions:
        description = (
            f"has {format_scales(profile.scaling)}, but the model's imagery had "
            f"{format_scales(model_profile.scaling)}, and untagged values may or may not include "
            "that offset"
        )
        return source, [Mismatch(description, "Give both their tags (gdal_edit -scale -offset)")]
    if set(conversions) == {UNTAGGED}:
        return source, []
    profile = replace(profile, dtype="float32", scaling=model_profile.scaling)
    return replace(source, profile=profile, conversions=tuple(filter(None, conversions))), []


def _report_mismatches(name: str, mismatches: list[Mismatch], allow_mismatch: bool) -> None:
    """Raise one error for all `mismatches`, or log each as a warning if they are allowed."""
    if mismatches and not allow_mismatch:
        errors = [
            f"{name} {description}. {hint}, or pass `allow_mismatch=True` to continue."
            for description, hint in mismatches
        ]
        raise InvalidFilesError(errors)
    for mismatch in mismatches:
        log.warning("%s %s.", name, mismatch.description)


def open_mask(mask: Any, values: Sequence[float] | None, grid: Georeference) -> list[Mask]:
    """Open features, or one-band rasters or a DataArray on any grid, as a mask on `grid`.

    The list is empty for a vector file without features, such as the clouds of a clear day.
    """
    path = _resolve_mask(mask)
    if not is_vector(path):
        return [_open_raster_mask(path, tuple(values) if values else None, grid)]
    if values:
        raise InputError(
            f"{redact_urls(path)} is a vector file, but `mask_values` applies to rasters."
        )
    return _open_vector_mask(path, grid)


def _resolve_mask(mask: Any) -> str:
    if is_data_array(mask):
        from mrhmm_geo.imagery.array_file import encode_array

        return encode_array(mask)
    if is_vector_object(mask):
        from mrhmm_geo.geo.vector_objects import resolve_vector

        return resolve_vector(mask)
    return resolve_path(mask)


def _open_raster_mask(path: str, values: MaskValues, grid: Georeference) -> Mask:
    headers, errors = read_headers(sorted(find_rasters(path)))
    with configure_rasterio():
        sources = [_build_mask_source(header, grid, errors) for header in headers]
    for source in sources:
        name = source.header.name
        raster = source.header.georeference
        if len(source.bands) != 1:
            errors.append(f"{name} has {len(source.bands)} bands; a mask has one.")
        elif not has_geotransform(raster) and raster.shape != grid.shape:
            errors.append(
                f"{name} has no geotransform, and its shape is {raster.shape}; expected the "
                f"imagery's shape {grid.shape}."
            )
    if errors:
        raise InvalidFilesError(errors)
    sources = sort_by_precedence(sources, grid)
    mosaic = Mosaic(grid, Profile(find_common_dtype(sources), (None,), 1), tuple(sources))
    if not mosaic.footprints:
        raster = headers[0].georeference
        raise build_no_overlap_error(headers[0].name, compute_grid_bounds(raster), raster.crs, grid)
    return mosaic.as_mask(values)


def _build_mask_source(header: Header, grid: Georeference, errors: list[str]) -> RasterSource:
    """Position a mask file on `grid`. Its window is empty if it lies elsewhere."""
    header = replace(header, palette=None)  # mask values are the indices, and not their colours
    raster = header.georeference
    if not (has_geotransform(raster) and raster.crs and grid.crs):
        return build_raster_source(header, grid, errors, alpha_is_mask=True, resample=True)
    window, is_aligned = find_raster_window(raster, grid)
    bands = tuple(band for band in range(1, len(header.dtypes) + 1) if band != header.alpha)
    return RasterSource(header, window, bands, header.alpha, None if is_aligned else "nearest")


def _open_vector_mask(path: str, grid: Georeference) -> list[Mask]:
    from mrhmm_geo.geo.area_of_interest import build_layer_shapes
    from mrhmm_geo.geo.vector_reader import read_layer

    layer, paths = read_layer(path)
    # SQLite's journal files change whenever a program opens the GeoPackage.
    files = tuple(
        InputFile(part, read_signature(part))
        for part in paths
        if not part.endswith(("-wal", "-shm"))
    )
    return [ShapeMask(build_layer_shapes(layer, grid), files)] if len(layer.ids) else []
