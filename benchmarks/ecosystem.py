"""Check that each kind of input gives the map of its file, and print the ratio of CPU times.

    python benchmarks/ecosystem.py MODEL IMAGE [--side 2048] [--runs 2]

IMAGE is any raster that fits MODEL. It is repeated to a mosaic of 4 x 4 files with `--side` pixels
a side. Each case runs on one thread, after a run that warms up imports.
"""

import argparse
import statistics
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import dask
import geopandas
import numpy as np
import odc.stac
import pystac
import rasterio
import rasterio.transform
import rioxarray
import shapely
from affine import Affine
from timing import measure_call

import mrhmm_geo as mg

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from catalogs import build_item, build_stackstac_mosaic

CRS = "EPSG:32633"
FILES_PER_AXIS = 4
CHUNK_SIDE = 2048
MAX_RATIO = 1.3


def write_raster(path, pixels, transform):
    path.parent.mkdir(exist_ok=True)
    count, height, width = pixels.shape
    options = {"tiled": True, "compress": "deflate", "photometric": "minisblack"}
    with rasterio.open(
        path, "w", "GTiff", width, height, count, CRS, transform, pixels.dtype, **options
    ) as dataset:
        dataset.write(pixels)
    return path


def build_imagery_cases(directory, pixels, transform):
    """Return the name, the arguments and the baseline's arguments of each kind of imagery."""
    side = pixels.shape[1] // FILES_PER_AXIS
    keys = [f"B{number}" for number in range(1, len(pixels) + 1)]
    items, band_items = [], []
    for row, column in np.ndindex(FILES_PER_AXIS, FILES_PER_AXIS):
        name = f"{row}_{column}"
        part = pixels[:, row * side : (row + 1) * side, column * side : (column + 1) * side]
        write = partial(
            write_raster, transform=transform @ Affine.translation(column * side, row * side)
        )
        items.append(build_item(name, image=write(directory / f"ortho/{name}.tif", part)))
        bands = zip(keys, part[:, None], strict=True)
        paths = {key: write(directory / f"{key}/{name}.tif", band) for key, band in bands}
        band_items.append(build_item(name, **paths))
    catalog = pystac.Catalog("imagery", "Imagery")
    catalog.add_items(items)
    catalog.normalize_and_save(str(directory / "catalog"), pystac.CatalogType.SELF_CONTAINED)
    with zipfile.ZipFile(directory / "ortho.zip", "w") as archive:
        for path in (directory / "ortho").iterdir():
            archive.write(path, path.name)
    image = mg.open_mosaic(directory / "ortho").drop_encoding().drop_attrs(deep=False)
    dataset = image.assign_coords(band=keys).to_dataset("band").rio.write_crs(CRS)
    dataset.to_zarr(directory / "image.zarr", consolidated=False)
    dataset.to_netcdf(directory / "image.nc")
    dtype = pixels.dtype
    odc_cube = odc.stac.load(
        band_items, keys, dtype=dtype.name, chunks={"x": CHUNK_SIDE, "y": CHUNK_SIDE}
    )
    bounds = rasterio.transform.array_bounds(*pixels.shape[1:], transform)
    cube = build_stackstac_mosaic(band_items, keys, 32633, bounds, dtype)
    files = {"images": directory / "ortho"}
    stack = {"images": [directory / key for key in keys], "stack": True}
    return [
        ("STAC ItemCollection", {"images": pystac.ItemCollection(items)}, files),
        ("STAC catalogue file", {"images": directory / "catalog/catalog.json"}, files),
        ("STAC band assets", {"images": band_items, "assets": keys}, stack),
        ("odc-stac cube", {"images": odc_cube}, stack),
        ("stackstac cube", {"images": cube}, stack),
        ("Zipped GeoTIFFs", {"images": directory / "ortho.zip"}, files),
        ("Zarr imagery", {"images": directory / "image.zarr"}, files),
        ("NetCDF imagery", {"images": directory / "image.nc"}, files),
    ]


def build_option_cases(directory, side, transform, legend):
    """Return the cases, as `build_imagery_cases` does, of the objects that options take."""
    area = shapely.Point(transform @ (side / 2, side / 2)).buffer(transform.a * side / 3)
    frame = geopandas.GeoDataFrame(geometry=[area], crs=CRS)
    frame.to_file(vector := directory / "area.gpkg")
    frame.to_parquet(directory / "area.parquet")
    stripes = np.broadcast_to(np.arange(side) % 300 < 40, (1, side, side)).astype(np.uint8)
    mask = write_raster(directory / "mask.tif", stripes, transform)
    names = dict(zip(legend.codes, legend.names, strict=True))
    rows = "".join(f"{code},{name}\n" for code, name in names.items())
    (table := directory / "legend.csv").write_text(f"code,name\n{rows}")
    files = {"images": directory / "ortho"}
    return [
        (name, files | {option: value}, files | {option: path})
        for name, option, value, path in (
            ("GeoDataFrame as aoi", "aoi", frame, vector),
            ("GeoParquet as aoi", "aoi", directory / "area.parquet", vector),
            ("Geometry as mask", "mask", area, vector),
            ("DataArray as mask", "mask", rioxarray.open_rasterio(mask).load(), mask),
            ("dict as legend", "legend", names, table),
        )
    ]


def measure_case(path, model, arguments, run_count):
    """Return the pixels and the transform of the map of `arguments`, and its median CPU seconds."""
    options = {"model": model, "output": path, "workers": 1, "force": True, "overwrite": True}
    seconds = [measure_call(mg.classify, **arguments, **options).cpu for _ in range(1 + run_count)]
    with rasterio.open(path) as dataset:
        return dataset.read(), dataset.transform, statistics.median(seconds[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("image")
    parser.add_argument("--side", type=int, default=2048)
    parser.add_argument("--runs", type=int, default=2)
    arguments = parser.parse_args()
    model = mg.Model.load(arguments.model)
    side = arguments.side // FILES_PER_AXIS * FILES_PER_AXIS
    with rasterio.open(arguments.image) as dataset:
        # The cubes take 0 for nodata.
        pixels = np.maximum(dataset.read(window=((0, side), (0, side))), 1)
    padding = (0, 0), (0, side - pixels.shape[1]), (0, side - pixels.shape[2])
    pixels = np.pad(pixels, padding, "symmetric")
    # The cubes snap their grids to multiples of the pixel size, which this makes exact.
    size = round((model.profile.pixel_size or (1,))[0] * 64) / 64
    transform = Affine(size, 0, 500_000 // size * size, 0, -size, 5_000_000 // size * size)
    are_equal = True
    with tempfile.TemporaryDirectory() as name, dask.config.set(scheduler="synchronous"):
        directory = Path(name)
        cases = build_imagery_cases(directory, pixels, transform)
        cases += build_option_cases(directory, side, transform, model.legend)
        print(f"{'Input':<22}{'Same map':<10}{'CPU s':>7}{'File':>7}{'Ratio':>7}")
        measure = partial(measure_case, directory / "map.tif", model, run_count=arguments.runs)
        baselines = {}
        for label, case, file_case in cases:
            if (key := repr(file_case)) not in baselines:
                baselines[key] = measure(file_case)
            expected, expected_transform, baseline = baselines[key]
            actual, actual_transform, seconds = measure(case)
            is_equal = np.array_equal(actual, expected) and actual_transform == expected_transform
            are_equal &= is_equal
            note = f"  above {MAX_RATIO}" if seconds > MAX_RATIO * baseline else ""
            figures = f"{seconds:>7.2f}{baseline:>7.2f}{seconds / baseline:>7.2f}"
            if note and dask.is_dask_collection(case["images"]):
                note += f"; the cube alone takes {measure_call(case['images'].compute).cpu:.2f}"
            print(f"{label:<22}{'yes' if is_equal else 'NO':<10}{figures}{note}", flush=True)
    sys.exit(not are_equal)


if __name__ == "__main__":
    main()
