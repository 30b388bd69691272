"""Finding the imagery of STAC items, item collections, catalogues and searches.

Each chosen asset is one layer, and each item supplies one file of every layer. pystac is imported
only if the input is STAC.
"""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from affine import Affine

from mrhmm_geo.errors import InputError
from mrhmm_geo.imagery.header import Declaration
from mrhmm_geo.imagery.source import Profile
from mrhmm_geo.objects import has_type, import_extra
from mrhmm_geo.storage import filesystem
from mrhmm_geo.storage.concurrency import map_requests
from mrhmm_geo.storage.listing import RASTER_SUFFIXES, expand_path, has_suffix
from mrhmm_geo.storage.paths import is_remote, redact_urls, resolve_path

if TYPE_CHECKING:
    import pystac

_MAX_DATE_OVERLAP = 0.5
"""The fraction of the smaller item that items of different dates may share. A lower value also
refuses neighbouring flight lines, and a higher one mixes more dates in silence."""

_PREVIEW_ROLES = {"thumbnail", "overview", "metadata"}


class Assets(NamedTuple):
    """The files of the chosen assets."""

    layers: dict[str, list[str]]
    """The resolved paths, by asset key."""
    declarations: dict[str, Declaration]
    """The metadata of those paths whose items have a shape, a transform and a CRS."""


def is_stac(images: Any) -> bool:
    """Return whether `images` are STAC objects, or paths that all end in .json."""
    arguments = _list_arguments(images)
    return bool(arguments) and all(
        has_suffix(os.fspath(argument), ".json")
        if isinstance(argument, str | os.PathLike)
        else has_type(argument, "pystac", "Item", "ItemCollection", "Catalog")
        or has_type(argument, "pystac_client", "ItemSearch")
        for argument in arguments
    )


def list_items(images: Any) -> list[pystac.Item]:
    """Return all items of `images`, for which `is_stac` is true."""
    items = [item for argument in _list_arguments(images) for item in _expand_argument(argument)]
    if not items:
        raise InputError("The STAC input has no item. Check the path, or widen the search.")
    return items


def get_time_range(item: pystac.Item) -> tuple[datetime, datetime]:
    """Return the start and the end of an item's acquisition."""
    metadata = item.common_metadata
    start, end = metadata.start_datetime or item.datetime, metadata.end_datetime or item.datetime
    assert start and end  # pystac requires a datetime or a range
    return start, end


def find_assets(images: Any, keys: Sequence[str] | None, model_profile: Profile | None) -> Assets:
    """Return the files of the assets `keys`, or by default of the model's or of the only one."""
    items = list_items(images)
    keys = keys or _choose_keys(items[0], model_profile)
    for item in items:
        if missing_keys := [key for key in keys if key not in item.assets]:
            raise InputError(
                f"The STAC item {item.id} has no asset {missing_keys[0]!r}. Pass `assets` with "
                f"some of: {', '.join(item.assets)}."
            )
    _check_dates(items)
    assets = Assets({key: [] for key in keys}, {})
    for item in items:
        for key in keys:
            asset = item.assets[key]
            path = resolve_path((asset.get_absolute_href() or asset.href).removeprefix("file://"))
            assets.layers[key].append(path)
            if declaration := _parse_declaration(
                key, item.properties | asset.extra_fields, item.bbox
            ):
                assets.declarations[path] = declaration
    return assets


def _list_arguments(images: Any) -> Sequence[Any]:
    return images if isinstance(images, Sequence) and not isinstance(images, str) else [images]


def _expand_argument(argument: Any) -> list[pystac.Item]:
    if isinstance(argument, str | os.PathLike):
        path = resolve_path(argument)
        listing = expand_path(path, (".json",))
        if listing and not listing.paths:
            raise InputError(f"There is no STAC file at {redact_urls(path)}. Check the path.")
        paths = sorted(listing.paths) if listing else [path]
        item_lists = map_requests(_read_items, paths, is_concurrent=is_remote(path))
        return [item for items in item_lists for item in items]
    if has_type(argument, "pystac_client", "ItemSearch"):
        return list(argument.item_collection())
    if has_type(argument, "pystac", "Catalog"):
        return list(argument.get_items(recursive=True))
    return [argument] if has_type(argument, "pystac", "Item") else list(argument)


def _read_items(path: str) -> list[pystac.Item]:
    """Read an item, an item collection or a static catalogue, in any supported storage."""
    pystac = import_extra("pystac", "stac", "Reading STAC")

    class StorageReader(pystac.stac_io.DefaultStacIO):  # type: ignore[name-defined]
        def read_text_from_href(self, href: str) -> str:
            return filesystem.read_files([resolve_path(href)])[0].decode("utf-8-sig")

    reader = StorageReader()
    try:
        document = reader.read_json(path)
        if document["type"] != "FeatureCollection":
            root = reader.stac_object_from_dict(document, path, preserve_dict=False)
            return _expand_argument(root)
        items = list(pystac.ItemCollection.from_dict(document, preserve_dict=False))
        for item in items:
            item.set_self_href(item.get_self_href() or path)
        return items
    except (
        FileNotFoundError,
        LookupError,
        TypeError,
        ValueError,
        pystac.STACError,
        pystac.STACTypeError,
    ) as error:
        raise InputError(
            f"{redact_urls(path)} cannot be read as a STAC item, item collection or catalogue: "
            f"{redact_urls(error)[:200].rstrip('.')}. Check the file and its links."
        ) from None


def _choose_keys(item: pystac.Item, model_profile: Profile | None) -> list[str]:
    model_keys = list(dict(model_profile.layers or ())) if model_profile else []
    if model_profile and model_profile.mask and (mask_layer := model_profile.mask[2]):
        model_keys = list(dict.fromkeys([*model_keys, mask_layer[0]]))
    if model_keys and set(model_keys) <= item.assets.keys():
        return model_keys
    keys = [
        key
        for key, asset in item.assets.items()
        if (has_suffix(asset.href, *RASTER_SUFFIXES) or "image/" in (asset.media_type or ""))
        and key not in _PREVIEW_ROLES
        and not _PREVIEW_ROLES.intersection(asset.roles or ())
    ]
    if len(keys) != 1:
        raise InputError(
            f"The STAC item {item.id} has {len(keys)} raster assets. Pass `assets` with those to "
            f"read, in band order, from: {', '.join(keys or item.assets)}."
        )
    return keys


def _check_dates(items: list[pystac.Item]) -> None:
    """Raise InputError if items of different days cover mostly the same area."""
    items = [item for item in items if item.geometry]
    dates = [get_time_range(item)[0].date() for item in items]
    if len(set(dates)) < 2:
        return
    import shapely

    footprints = shapely.make_valid(shapely.from_geojson([json.dumps(i.geometry) for i in items]))
    areas = shapely.area(footprints)
    for first, second in shapely.STRtree(footprints).query(footprints).T.tolist():
        if dates[first] >= dates[second]:
            continue
        overlap = footprints[first].intersection(footprints[second]).area
        if overlap > _MAX_DATE_OVERLAP * min(areas[first], areas[second]):
            raise InputError(
                f"The STAC items {items[first].id} ({dates[first]}) and {items[second].id} "
                f"({dates[second]}) show one area on different dates. Select one date, as with the "
                "search's datetime, or pass a composite, such as odc.stac.load(...).median('time')."
            )


def _contains_centre(
    crs: str, shape: Sequence[int], transform: Affine, bbox: Sequence[float]
) -> bool:
    """Return whether a grid contains the centre of `bbox`, which is in degrees and may be 3-D."""
    transformer = _create_transformer(crs)
    if transformer is None or transform.is_degenerate:
        return False
    longitude, latitude = ((bbox[axis] + bbox[len(bbox) // 2 + axis]) / 2 for axis in (0, 1))
    column, row = ~transform @ transformer.transform(longitude, latitude)
    return 0 < row < shape[0] and 0 < column < shape[1]


@lru_cache
def _create_transformer(crs: str) -> Any:
    import pyproj

    try:
        target = int(crs) if crs.isdecimal() else crs
        return pyproj.Transformer.from_crs("EPSG:4326", target, always_xy=True)
    except pyproj.exceptions.ProjError:
        return None


def _parse_declaration(
    key: str, fields: dict[str, Any], bbox: Sequence[float] | None
) -> Declaration | None:
    """Return the asset's projection metadata, unless it is incomplete or contradicts `bbox`."""
    crs = fields.get("proj:code") or fields.get("proj:epsg") or fields.get("proj:wkt2")
    shape, transform = fields.get("proj:shape"), fields.get("proj:transform")
    if not (crs and shape and transform) or len(shape) != 2 or len(transform) < 6:
        return None
    if not bbox or not _contains_centre(str(crs), shape, Affine(*transform[:6]), bbox):
        return None
    bands = [
        [band.get(name) for name in ("data_type", "nodata", "scale", "offset")]
        for band in fields.get("raster:bands") or fields.get("bands") or [fields]
    ]
    group_key = json.dumps([key, crs, bands])
    return Declaration(group_key, (int(shape[0]), int(shape[1])), Affine(*transform[:6]))
