"""Encoding a DataArray of labels or mask values as a compressed GeoTIFF in memory.

The array is then validated, resampled and sent to workers by the code that reads files.
"""

import hashlib

import rasterio
import xarray as xr

from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.imagery.array_layout import open_array
from mrhmm_geo.imagery.decode_cache import to_ranges
from mrhmm_geo.objects import MemoryPath
from mrhmm_geo.storage.gdal import configure_rasterio
from mrhmm_geo.window import build_chunk_windows

_BLOCK_SIDE = 256


def encode_array(array: xr.DataArray, description: str = "") -> MemoryPath:
    """Compute `array` by rows of chunks, and return it as a file that is named by its content.

    `description` is the value of the TIFF's ImageDescription tag.
    """
    source = open_array(array).compute_shared_tasks(Executor())
    grid = source.georeference
    pixels = source.pixels.astype("uint8") if source.stored_dtype == "bool" else source.pixels
    with configure_rasterio(), rasterio.MemoryFile() as file:
        with file.open(
            driver="GTiff",
            height=grid.shape[0],
            width=grid.shape[1],
            count=len(pixels),
            dtype=pixels.dtype,
            nodata=source.nodata,
            crs=None if grid.gcps else grid.crs,
            transform=None if grid.transform.is_identity else grid.transform,
            tiled=True,
            blockxsize=_BLOCK_SIDE,
            blockysize=_BLOCK_SIDE,
            compress="zstd",
            zstd_level=1,
        ) as dataset:
            dataset.update_tags(TIFFTAG_IMAGEDESCRIPTION=description)
            for window in build_chunk_windows(pixels.chunks[1], grid.shape[1:]).values():
                dataset.write(pixels[:, *window.slices].compute(), window=to_ranges(window))
        content = file.read()
    return MemoryPath.create(f"DataArray {hashlib.sha256(content).hexdigest()[:16]}", content)
