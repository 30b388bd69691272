"""Masks and label rasters across longitude 180, and far larger than the imagery's CRS."""

import numpy as np
import pytest
from affine import Affine
from rasterio import warp
from rasters import make_noise, write_raster

from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.labels.opening import open_labels

SHAPE = 120, 160
FIJI = "EPSG:32760"
MERCATOR_EDGE = 20037508.342789244

IMAGE_GRIDS = {
    "utm_across_180": (FIJI, Affine(1000, 0, 740_000, 0, -1000, 8_200_000)),
    "utm_west": ("EPSG:32617", Affine(1000, 0, 440_000, 0, -1000, 4_400_000)),
    "degrees_across_180": ("EPSG:4326", Affine(0.01, 0, 179.2, 0, -0.01, -16)),
    "degrees_west": ("EPSG:4326", Affine(0.25, 0, -100, 0, -0.25, 40)),
}
# The CRS, the pixel size, and the left edge and column count of each file.
GLOBAL_LAYOUTS = {
    "one_file": ("EPSG:4326", 0.25, [(-180, 1440)]),
    "0_to_360": ("EPSG:4326", 0.25, [(0, 1440)]),
    "tiles": ("EPSG:4326", 0.25, [(-180, 480), (-60, 480), (60, 480)]),
    "mercator": ("EPSG:3857", MERCATOR_EDGE / 720, [(-MERCATOR_EDGE, 1440)]),
}


def compute_checkerboard(x, y, pixel_size):
    return ((x // pixel_size + y // pixel_size) % 2).astype("uint8")


@pytest.fixture(params=GLOBAL_LAYOUTS)
def layout(request):
    return GLOBAL_LAYOUTS[request.param]


@pytest.fixture(params=IMAGE_GRIDS)
def expected(request, layout, tmp_path):
    """Write image.tif and a global checkerboard, and return its value at each image pixel."""
    image_crs, image_transform = IMAGE_GRIDS[request.param]
    write_raster(
        tmp_path / "image.tif", make_noise((3, *SHAPE)), crs=image_crs, transform=image_transform
    )
    crs, pixel_size, files = layout
    for index, (left, column_count) in enumerate(files):
        transform = Affine(pixel_size, 0, left, 0, -pixel_size, 340 * pixel_size)
        rows, columns = np.indices((680, column_count)) + 0.5
        values = compute_checkerboard(*transform @ (columns, rows), pixel_size)
        write_raster(tmp_path / f"global/{index}.tif", values, crs=crs, transform=transform)
    rows, columns = np.indices(SHAPE).reshape(2, -1) + 0.5
    x, y = np.array(warp.transform(image_crs, crs, *image_transform @ (columns, rows)))
    return compute_checkerboard(x, y, pixel_size).reshape(SHAPE)


@pytest.mark.slow
def test_find_raster_window_positions_a_global_mask(expected, tmp_path):
    source = scan_mosaic(tmp_path / "image.tif", mask=tmp_path / "global")
    _, valid = source.read(source.georeference.window)
    assert np.mean(~valid == expected) > 0.9  # GDAL approximates the transform to 0.125 px


@pytest.mark.slow
def test_find_raster_window_positions_a_global_label_raster(expected, tmp_path):
    grid = scan_mosaic(tmp_path / "image.tif").georeference
    class_indices = open_labels(tmp_path / "global", grid).read(grid.window)
    assert class_indices.max() == 1
    assert np.mean(class_indices == expected) > 0.9
