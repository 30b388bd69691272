"""Describe the demo's imagery as the static STAC catalogue that `stac_to_map.ipynb` reads.

Run it inside the directory that `mrhmm-geo demo` wrote. It needs the extra `stac`.
"""

from datetime import UTC, datetime
from pathlib import Path

import pystac
import rasterio
import rasterio.warp
import shapely

catalog = pystac.Catalog("demo", "The synthetic orthophoto of the demo")
for path in sorted(Path("ortho").absolute().glob("*.tif")):
    with rasterio.open(path) as dataset:
        bounds = rasterio.warp.transform_bounds(dataset.crs, "EPSG:4326", *dataset.bounds)
        footprint = shapely.geometry.mapping(shapely.box(*bounds))
        item = pystac.Item(path.stem, footprint, list(bounds), datetime(2026, 6, 1, tzinfo=UTC), {})
        item.ext.add("proj")
        item.ext.proj.apply(
            epsg=dataset.crs.to_epsg(), shape=list(dataset.shape), transform=dataset.transform[:6]
        )
    item.add_asset("image", pystac.Asset(str(path), media_type=pystac.MediaType.GEOTIFF))
    catalog.add_item(item)
catalog.normalize_and_save("catalog", pystac.CatalogType.SELF_CONTAINED)
