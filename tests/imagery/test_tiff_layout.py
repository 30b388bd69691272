"""Headers that are derived from a TIFF of the same layout equal those that GDAL reads."""

import numpy as np
import pytest
import rasterio
from affine import Affine
from counting_server import fetch_counts, run_counting_server
from rasters import make_noise, write_raster
from read_counts import count_reads

from mrhmm_geo.imagery.header_reader import read_headers
from mrhmm_geo.imagery.tiff_layout import parse_tiff_layout

FILE_COUNT = 10


def write_file(directory, index, shape=(3, 40, 50), dtype="uint8", **options):
    transform = Affine(0.3, 0, 500_000.1 + 15.3 * index, 0, -0.7, 4e6 / 3 - 0.1 * index)
    pixels = make_noise(shape, dtype, seed=index)
    options = {"transform": transform, "compress": "deflate"} | options
    return str(write_raster(directory / f"{index}.tif", pixels, **options))


def assert_headers_equal_those_of_gdal(paths):
    results = [read_headers([path]) for path in paths]
    headers, errors = read_headers(paths)
    assert repr(headers) == repr([header for single, _ in results for header in single])
    assert errors == [error for _, single in results for error in single]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bigtiff": "YES", "endianness": "BIG"},
        {"driver": "COG", "blocksize": 16, "overview_count": 2},
        {"tags": {"AREA_OR_POINT": "Point"}},
        {"mask": np.tri(40, 50, dtype=bool)},
        {"shape": (3, 100, 100), "tags": {"appended": "after the pixels"}},
        {"dtype": "float32", "nodata": np.nan, "settings": {"scales": (0.1, 2, 3)}},
        {"shape": (40, 50), "palette": {1: (1, 2, 3, 255)}},
    ],
    ids=lambda options: "-".join(options),
)
def test_read_headers_opens_one_file_of_a_layout(tmp_path, monkeypatch, options):
    paths = [write_file(tmp_path, index, **options) for index in range(FILE_COUNT)]
    assert_headers_equal_those_of_gdal(paths)
    counts = count_reads(monkeypatch)
    read_headers(paths)
    assert counts["opens"] == 1


def test_read_headers_notices_every_difference_between_files(tmp_path):
    differences = [
        *[{}] * FILE_COUNT,
        {"crs": "EPSG:32701"},
        {"crs": None},
        {"nodata": 3},
        {"shape": (3, 41, 50)},
        {"dtype": "int8"},
        {"transform": Affine(0.6, 0, 5e5, 0, -0.7, 4e6)},
        {"transform": Affine(0.3, 0.1, 5e5, 0.1, -0.7, 4e6)},
        {"settings": {"descriptions": ("blue", "green", "red")}},
        {"mask": np.tri(40, 50, dtype=bool)},
        {"tags": {"AREA_OR_POINT": "Point"}},
    ]
    paths = [write_file(tmp_path, index, **options) for index, options in enumerate(differences)]
    with rasterio.open(paths[2], "r+") as dataset:  # this appends a directory
        dataset.write_mask(np.tri(40, 50, dtype=bool))
    (tmp_path / "3.tif").write_bytes((tmp_path / "3.tif").read_bytes()[:100])
    assert_headers_equal_those_of_gdal(paths)


@pytest.mark.slow
def test_read_headers_finds_the_sidecar_of_one_url_among_many(tmp_path):
    for index in range(FILE_COUNT):
        write_file(tmp_path, index)
    (tmp_path / "9.tif.aux.xml").write_text(
        "<PAMDataset><GeoTransform>7, 1, 0, 9, 0, -1</GeoTransform></PAMDataset>"
    )
    with run_counting_server(tmp_path) as url:
        urls = [f"{url}/{index}.tif" for index in range(FILE_COUNT)]
        read_headers(urls[:9])
        assert fetch_counts(url)["requests"] <= 6 * 9 + 3
        assert_headers_equal_those_of_gdal(urls)
        assert read_headers(urls)[0][9].georeference.transform.c == 7


def test_parse_tiff_layout_rejects_damage_without_an_error(tmp_path):
    write_file(tmp_path, 0, shape=(1, 2, 2), compress="none")
    content = (tmp_path / "0.tif").read_bytes()
    assert parse_tiff_layout(content).origin == (500_000.1, 4e6 / 3)
    for length in range(len(content) - 4):
        assert parse_tiff_layout(content[:length]) is None
    directory_start = int.from_bytes(content[4:8], "little")
    directory_end = directory_start + 2 + 12 * content[directory_start]
    cycle = content[:directory_end] + content[4:8] + content[directory_end + 4 :]
    assert parse_tiff_layout(cycle) is None
