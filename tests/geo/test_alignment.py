"""Equivalent definitions of one CRS are aligned, and pixel sizes are in true metres."""

import numpy as np
import pyproj
import pytest
from affine import Affine
from rasterio import warp
from rasterio.crs import CRS
from rasters import make_noise, write_raster

from mrhmm_geo.errors import InputError
from mrhmm_geo.imagery.scan import scan_mosaic

NAD83_PROJ_STRING = "+proj=utm +zone=17 +ellps=GRS80 +towgs84=0,0,0 +units=m"
CENTRES = {26917: (-81, 40), 2193: (173, -41), 4326: (15, 45), 2263: (-74, 40.7), 27700: (-2, 53)}


def format_esri_wkt(crs):
    return pyproj.CRS(crs).to_wkt("WKT1_ESRI")


def write_adjacent_tiles(directory, code, definitions):
    """Write a VRT for each CRS definition, since GeoTIFF would normalize some of them."""
    (x,), (y,) = warp.transform("EPSG:4326", f"EPSG:{code}", *np.array(CENTRES[code])[:, None])
    size = 1e-5 if code == 4326 else 1
    source = write_raster(directory / "source/pixels.tif", make_noise((1, 20, 20)))
    for index, definition in enumerate(definitions):
        (directory / f"{index}.vrt").write_text(
            f'<VRTDataset rasterXSize="20" rasterYSize="20"><SRS>{definition}</SRS>'
            f"<GeoTransform>{x + 20 * index * size},{size},0,{y},0,{-size}</GeoTransform>"
            '<VRTRasterBand dataType="Byte" band="1"><SimpleSource>'
            f"<SourceFilename>{source}</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>"
        )
    return directory


@pytest.mark.parametrize(
    ("code", "definition"),
    [
        (26917, "EPSG:26917+5703"),
        (26917, NAD83_PROJ_STRING),
        (26917, "+proj=tmerc +lon_0=-81 +k=0.9996 +x_0=500000 +ellps=GRS80"),
        (4326, "OGC:CRS84"),
        (4326, "EPSG:4326+3855"),
        (27700, pyproj.CRS(27700).to_wkt()),
        *((code, format_esri_wkt(code)) for code in CENTRES),
    ],
    ids=lambda value: str(value)[:24],
)
def test_has_equivalent_crs_accepts_other_definitions(tmp_path, code, definition):
    directory = write_adjacent_tiles(tmp_path, code, [definition, f"EPSG:{code}", definition])
    grid = scan_mosaic(directory).georeference
    assert grid.shape == (20, 60)
    assert CRS.from_wkt(grid.crs) == CRS.from_epsg(code)


@pytest.mark.parametrize(
    "definitions",
    [
        ["EPSG:26918"],
        ["EPSG:32617"],
        ["EPSG:26717"],
        ["EPSG:6346+5703"],
        ["+proj=utm +zone=17 +ellps=clrk66"],
        ["+proj=utm +zone=17 +ellps=GRS80 +towgs84=100,0,0"],
        ["+proj=utm +zone=17 +ellps=GRS80 +units=us-ft"],
        [NAD83_PROJ_STRING, NAD83_PROJ_STRING, "EPSG:32617"],
    ],
    ids=str,
)
@pytest.mark.slow
def test_has_equivalent_crs_rejects_another_datum_zone_or_unit(tmp_path, definitions):
    directory = write_adjacent_tiles(tmp_path, 26917, ["EPSG:26917", *definitions])
    with pytest.raises(InputError, match="`resample=True`"):
        scan_mosaic(directory)


@pytest.mark.parametrize(
    ("crs", "transform", "expected", "tolerance"),
    [
        (4326, Affine(2e-5, 0, 9, 0, -1e-5, 60), (1.116, 1.114), 1e-3),
        (3857, Affine(2, 0, 0, 0, -2, 8_399_738), (1, 1), 0.01),
    ],
)
def test_compute_metric_pixel_size_corrects_distortion_at_latitude_60(
    tmp_path, crs, transform, expected, tolerance
):
    path = write_raster(tmp_path / "a.tif", make_noise(), crs=crs, transform=transform)
    assert scan_mosaic(path).profile.pixel_size == pytest.approx(expected, abs=tolerance)
