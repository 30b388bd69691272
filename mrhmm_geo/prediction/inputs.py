"""Opening the inputs of an API function: its model, and files, a feature store or an array."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mrhmm_geo.errors import InputError, InvalidFilesError
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.feature_store.reader import FeatureStore, is_store, open_store, read_record
from mrhmm_geo.imagery.bands import match_model_bands
from mrhmm_geo.imagery.conform import apply_read_options
from mrhmm_geo.imagery.containers import Container, is_container, open_container
from mrhmm_geo.imagery.scales import ScaleMismatch
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.imagery.source import Profile, Source
from mrhmm_geo.imagery.stac import is_stac
from mrhmm_geo.imagery.transformed_source import (
    apply_transform,
    check_transform,
    parse_derived_bands,
    plan_transform,
)
from mrhmm_geo.model.model import Model
from mrhmm_geo.objects import build_type_error, has_type
from mrhmm_geo.options import PathLike, ReadOptions, parse_options
from mrhmm_geo.prediction.tile_task import compute_expected_magnitudes
from mrhmm_geo.storage.input_cache import InputCache
from mrhmm_geo.storage.listing import find_rasters
from mrhmm_geo.storage.paths import resolve_path

log = logging.getLogger(__name__)

_IMAGERY_TYPES = (
    "a path, a list of paths, one xarray DataArray or Dataset, or a STAC Item, ItemCollection, "
    "Catalog or ItemSearch. Wrap a NumPy array in DataArray(array, dims=('band', 'y', 'x'))"
)


def open_source(
    images: Any,
    options: Mapping[str, Any],
    model: Model | None = None,
    cache: InputCache | None = None,
    executor: Executor | None = None,
) -> Source:
    """Open and validate `images`, with the bands that `options` and `model` select.

    Only the `ReadOptions` in `options` are used. Those that align files on a grid have no effect
    on a feature store, to which they were applied when it was written. `cache` and `executor` are
    those of `scan_mosaic`.
    """
    read_options = parse_options(ReadOptions, options)
    profile = model.profile.input_profile if model else None
    paths = _to_paths(images)
    source: Source
    if is_stac(images) or (paths is not None and not _is_one_dataset(paths)):
        source = scan_mosaic(images, profile, cache=cache, executor=executor, **read_options)
    elif paths is None:
        source = _open_array(images, read_options, profile)
    elif is_store(paths[0]) and read_record(resolve_path(paths[0])) is not None:
        source = _open_store(paths[0], read_options, model)
    else:
        dataset, container = open_container(resolve_path(paths[0]).rstrip("/"))
        source = _open_array(dataset, read_options, profile, container)
    if model and not source.profile.transform:
        source = apply_transform(source, model.profile.transform)
    expected = compute_expected_magnitudes(source, model)
    if expected is None:
        return source
    try:
        return source.check_scale(expected)
    except ScaleMismatch:
        if read_options["allow_mismatch"]:
            return source
        raise


def add_computed_bands(
    source: Source, expressions: Mapping[str, str] | None, model: Model | None
) -> Source:
    """Return `source` with the derived bands `expressions`, and the projection that it needs.

    `source` is from `open_source`. A `model`, or a store that has computed bands, already
    determines them. A new projection must be fitted with `fit_projection`.
    """
    transform = source.profile.transform
    if not model and not transform:
        return apply_transform(source, plan_transform(source.profile, expressions))
    existing = transform.derived_bands if transform else ()
    inputs = (model or source).profile.input_profile
    if expressions and parse_derived_bands(expressions, inputs) != existing:
        raise InputError(
            f"`derived_bands` differs from those of the {'model' if model else 'feature store'}, "
            f"which has {dict(existing) or 'none'}. Omit it."
        )
    return source


def list_files(images: Any) -> set[str]:
    """Return the rasters that `images` matches now; none for STAC, a store or an array."""
    paths = _to_paths(images)
    if paths is None or _is_one_dataset(paths):
        return set()
    return set(find_rasters(paths))


def load_model(model: Model | PathLike) -> Model:
    """Return `model`, loading it first if it is a path."""
    return model if isinstance(model, Model) else Model.load(model)


def _to_paths(images: Any) -> Sequence[PathLike] | None:
    """Return `images` as a sequence of paths, or None if it is an array or STAC."""
    if is_stac(images) or has_type(images, "xarray", "DataArray", "Dataset"):
        return None
    paths = images if isinstance(images, Sequence) and not isinstance(images, str) else [images]
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise build_type_error("images", path, _IMAGERY_TYPES)
    return paths


def _is_one_dataset(paths: Sequence[PathLike]) -> bool:
    """Return whether `paths` name one feature store, Zarr group or NetCDF dataset."""
    return len(paths) == 1 and (is_store(paths[0]) or is_container(resolve_path(paths[0])))


def _open_store(path: PathLike, options: ReadOptions, model: Model | None) -> Source:
    store = open_store(path)
    if model and store.feature_config.wavelet != model.classifier.feature_config.wavelet:
        raise InputError(
            f"{store.path} was made with the wavelet {store.feature_config.wavelet}, but the "
            f"model uses {model.classifier.feature_config.wavelet}. Run featurize again with "
            "`model`."
        )
    if store.profile.transform:
        return _open_transformed_store(store, options, model)
    model_profile = model.profile.input_profile if model else None
    return apply_read_options(
        store, store.path, options, model_profile, store.is_pinned(model_profile)
    )


def _open_transformed_store(
    store: FeatureStore, options: ReadOptions, model: Model | None
) -> Source:
    """Open a store of computed bands. Its input bands were selected and masked when it was made."""
    check_transform(store.profile)
    inputs = store.profile.input_profile
    mask = options["mask"]
    is_mask_band = isinstance(mask, int)
    if model:
        is_compatible = model.profile.transform == store.profile.transform
    else:
        is_compatible = options["bands"] in (None, inputs.band_numbers)
    if not is_compatible or (is_mask_band and mask != (inputs.mask or (0,))[0]):
        raise InputError(
            f"{store.path} holds derived or projected bands that do not fit the model, `bands` or "
            "`mask`. Run featurize again with `model` and those options."
        )
    options = options.copy()
    options["bands"] = None
    if is_mask_band or mask is None:
        options["mask"] = options["mask_values"] = None
    return apply_read_options(store, store.path, options, model.profile if model else None, True)


def _open_array(
    data: Any,
    options: ReadOptions,
    model_profile: Profile | None,
    container: Container | None = None,
) -> Source:
    """Open a DataArray or Dataset. An unchanged result of `open_mosaic` is read from its files."""
    from mrhmm_geo.imagery.array_layout import open_array
    from mrhmm_geo.imagery.array_source import find_file_source

    if options["stack"] or options["resample"] or options["extent"]:
        raise InputError(
            "`stack`, `resample` and `extent` apply to files, but an array was given. "
            "Pass them to open_mosaic, or give the files."
        )
    if options["assets"]:
        raise InputError("`assets` selects among STAC assets, but an array was given.")
    array = replace(open_array(data, options["nodata"]), container=container)
    _check_variable_order(data, array.profile, options, model_profile)
    files = find_file_source(data, array) if options["nodata"] is None else None
    is_pinned = bool(array.profile.selection)
    return apply_read_options(files or array, "The array", options, model_profile, is_pinned)


def _check_variable_order(
    data: Any, profile: Profile, options: ReadOptions, model_profile: Profile | None
) -> None:
    """Reject a Dataset whose variable order is unknown, if the result would depend on it."""
    from mrhmm_geo.imagery.array_layout import get_variable_order

    order = get_variable_order(data)
    if order.is_known:
        return
    names = list(map(str, order.names))
    masks_by_number = (
        model_profile
        and model_profile.mask
        and model_profile.file_band_count == profile.file_band_count
    )
    if not (options["bands"] or isinstance(options["mask"], int) or masks_by_number):
        if model_profile and _is_matched_by_name(profile, model_profile):
            return
        if not model_profile and not order.may_be_explicit:
            log.warning(
                "Zarr stores no variable order, so the bands are %s. Files without band names "
                "must have that order; set the attribute band_order to choose another.",
                ", ".join(names),
            )
            return
    raise InputError(
        f"The band order of the variables {names} is ambiguous, because Zarr does not store it. "
        "List the variables in the order of the training imagery's bands, as in "
        f"data.assign_attrs(band_order={names}), and drop those that are not bands."
    )


def _is_matched_by_name(profile: Profile, model_profile: Profile) -> bool:
    """Return whether the model gets the same bands of `profile` in whatever order they are."""
    rotated = replace(profile, names=(*profile.names[1:], profile.names[0]))
    try:
        original_names, rotated_names = (
            [variant.names[index] for index in match_model_bands(variant, "", model_profile, False)]
            for variant in (profile, rotated)
        )
    except InvalidFilesError:
        return False
    return all(original_names) and original_names == rotated_names
