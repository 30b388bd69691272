"""Helpers that write small synthetic rasters and vector files, and read them back.

The test area is a grid of 1 m pixels in the CRS `UTM`, with its origin at (`WEST`, `NORTH`).
"""

import numpy as np
import pyogrio.raw
import rasterio
import rasterio.warp
import shapely
from affine import Affine

from mrhmm_geo.imagery.scan import scan_mosaic

UTM = "EPSG:32633"
WEST = 500_000
NORTH = 5_000_000


def make_transform(row=0, column=0, size=1.0):
    """Return the transform of `size` m pixels that start `row` and `column` m into the area."""
    return Affine(size, 0, WEST + column, 0, -size, NORTH - row)


def make_noise(shape=(3, 40, 50), dtype="uint8", seed=0):
    """Return uniform noise from 1 to 199, so that no pixel is taken for nodata."""
    return np.random.default_rng(seed).integers(1, 200, shape).astype(dtype)


def write_raster(path, pixels, *, mask=None, palette=None, tags=None, settings=None, **profile):
    """Write `pixels` and return `path`. `settings` are dataset attributes, such as `scales`."""
    pixels = pixels.reshape(-1, *pixels.shape[-2:])
    count, height, width = pixels.shape
    profile = {"transform": make_transform(), "crs": UTM, "dtype": pixels.dtype} | profile
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", count=count, height=height, width=width, **profile) as dataset:
        for name, value in (settings or {}).items():
            setattr(dataset, name, value)
        if palette:
            dataset.write_colormap(1, palette)
        dataset.write(pixels)
        dataset.update_tags(**tags or {})
        if mask is not None:
            dataset.write_mask(mask)
    return path


def write_vrt(path, shape, sources, nodata=None):
    """Write a one-band VRT. Each source is a tuple (name, top, left, height, width)."""
    source_elements = "".join(
        f'<SimpleSource><SourceFilename relativeToVRT="1">{name}</SourceFilename>'
        f'<SourceBand>1</SourceBand><SrcRect xOff="0" yOff="0" xSize="{width}" ySize="{height}"/>'
        f'<DstRect xOff="{left}" yOff="{top}" xSize="{width}" ySize="{height}"/></SimpleSource>'
        for name, top, left, height, width in sources
    )
    nodata_element = "" if nodata is None else f"<NoDataValue>{nodata}</NoDataValue>"
    path.write_text(
        f'<VRTDataset rasterXSize="{shape[1]}" rasterYSize="{shape[0]}"><SRS>{UTM}</SRS>'
        f"<GeoTransform>{WEST},1,0,{NORTH},0,-1</GeoTransform>"
        f'<VRTRasterBand dataType="Byte" band="1">{nodata_element}{source_elements}'
        "</VRTRasterBand></VRTDataset>"
    )
    return path


def write_index(directory, index_format, names, side):
    """Write an index of square files in a row: a "vrt", a "gpkg" tile index, or its "gti" file."""
    if index_format == "vrt":
        sources = [(name, 0, side * index, side, side) for index, name in enumerate(names)]
        return write_vrt(directory / "all.vrt", (side, side * len(names)), sources)
    footprints = [
        make_box(0, left, side, left + side) for left in range(0, side * len(names), side)
    ]
    table = write_features(directory / "all.gti.gpkg", footprints, location=names)
    if index_format == "gpkg":
        return table
    path = directory / "all.gti"
    path.write_text(
        f"<GDALTileIndexDataset><IndexDataset>{table}</IndexDataset></GDALTileIndexDataset>"
    )
    return path


def read_entire_mosaic(images, model_profile=None, **options):
    """Scan `images`, and return the pixels (band, y, x) and validity (y, x) of the entire grid."""
    mosaic = scan_mosaic(images, model_profile, **options)
    return mosaic.read(mosaic.georeference.window)


def make_box(top, left, bottom, right):
    """Return a rectangle in pixels of the test area, for `write_features`."""
    return shapely.box(left, top, right, bottom)


def to_map_coordinates(geometries, crs=UTM):
    """Transform geometries from pixels of the test area to the coordinates of `crs`."""

    def transform_points(points):
        xs, ys = make_transform() @ tuple(points.T)
        return np.column_stack(rasterio.warp.transform(UTM, crs or UTM, xs, ys))

    return shapely.transform(np.array(geometries, object), transform_points)


def write_features(path, geometries, *, crs=UTM, layer=None, z=False, **fields):
    """Write geometries in pixels of the test area, with a list of values for each field."""
    geometries = to_map_coordinates(geometries, crs)
    columns = [
        np.array(values, object if any(isinstance(value, str) for value in values) else None)
        for values in fields.values()
    ]
    pyogrio.raw.write(
        path,
        shapely.to_wkb(shapely.force_3d(geometries, 7) if z else geometries),
        columns,
        list(fields),
        layer=layer,
        crs=crs,
        geometry_type="Unknown",
    )
    return path
