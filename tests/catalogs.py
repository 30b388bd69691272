"""STAC items and catalogues that describe raster files."""

from datetime import UTC, datetime
from unittest import mock

import pandas as pd
import pystac
import rasterio
import rasterio.warp
import shapely
from pystac.extensions.projection import ProjectionExtension

DATE = datetime(2026, 6, 1, tzinfo=UTC)


def build_item(name, date=DATE, **paths):
    """Return an item with projection metadata, and one asset for each of `paths`."""
    with rasterio.open(next(iter(paths.values()))) as dataset:
        bounds = rasterio.warp.transform_bounds(dataset.crs, "EPSG:4326", *dataset.bounds)
        item = pystac.Item(name, shapely.box(*bounds).__geo_interface__, list(bounds), date, {})
        ProjectionExtension.ext(item, add_if_missing=True).apply(
            epsg=dataset.crs.to_epsg(), shape=list(dataset.shape), transform=dataset.transform[:6]
        )
        band = {"data_type": dataset.dtypes[0], "nodata": dataset.nodata}
    item.stac_extensions.append("https://stac-extensions.github.io/raster/v1.1.0/schema.json")
    for key, path in paths.items():
        asset = pystac.Asset(str(path), media_type=pystac.MediaType.GEOTIFF, roles=["data"])
        asset.extra_fields["raster:bands"] = [band]
        item.add_asset(key, asset)
    return item


def build_items(directory):
    """Return an item with the asset "image" for each GeoTIFF in `directory`."""
    return [build_item(path.stem, image=path) for path in sorted(directory.glob("*.tif"))]


def write_catalog(directory, items):
    """Write a static catalogue with relative links, and return the path of its root."""
    catalog = pystac.Catalog("imagery", "Imagery")
    catalog.add_items(items)
    catalog.normalize_hrefs(str(directory))
    catalog.make_all_asset_hrefs_relative()
    catalog.save(pystac.CatalogType.SELF_CONTAINED)
    return directory / "catalog.json"


def build_stackstac_mosaic(items, assets, epsg, bounds, dtype):
    """Return stackstac's mosaic (band, y, x) of `items`, with 0 as nodata."""
    import stackstac

    resolution = items[0].properties["proj:transform"][0]
    to_datetime = pd.to_datetime

    def parse_dates(values, infer_datetime_format=None, **options):
        """Ignore the keyword that stackstac 0.5.0 passes, and that pandas 3 has removed."""
        return to_datetime(values, **options)

    options = {"dtype": dtype, "fill_value": dtype.type(0), "rescale": False, "chunksize": 2048}
    with mock.patch.object(pd, "to_datetime", parse_dates):
        cube = stackstac.stack(items, list(assets), epsg, resolution, bounds, **options)
    return stackstac.mosaic(cube, nodata=0).assign_attrs(nodata=0)
