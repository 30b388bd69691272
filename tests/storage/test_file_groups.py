"""Sidecars are found with one listing for each directory, or with a few probes for each URL."""

import numpy as np
import pytest
import rasterio
from counting_server import fetch_counts, run_counting_server
from rasters import make_noise, make_transform, write_raster
from servers import BUCKET, run_s3_server

from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.storage import file_groups
from mrhmm_geo.storage.file_groups import list_file_groups
from mrhmm_geo.storage.provenance import read_signature

NAMES = "a.tif", "A.TFW", "a.tif.aux.xml", "a_rpc.txt", "ab.tif", "b.tif"


def write_row(directory, file_count):
    return [
        write_raster(
            directory / f"{index}.tif", make_noise(), transform=make_transform(0, 50 * index)
        )
        for index in range(file_count)
    ]


def test_list_file_groups_finds_the_siblings_of_a_stem(tmp_path):
    for name in NAMES:
        (tmp_path / name).touch()
    (group,) = list_file_groups([str(tmp_path / "a.tif")]).values()
    assert {path for path, _ in group.siblings} == {str(tmp_path / name) for name in NAMES[1:4]}


def test_list_file_groups_rules_out_sidecars_among_rasters(tmp_path):
    groups = list_file_groups(map(str, write_row(tmp_path, 2)))
    assert [group.may_have_sidecars for group in groups.values()] == [False, False]


@pytest.mark.slow
@pytest.mark.parametrize("min_files_per_listing", [1, 100])
def test_list_file_groups_takes_signatures_from_the_listing(min_files_per_listing, monkeypatch):
    monkeypatch.setattr(file_groups, "_MIN_FILES_PER_LISTING", min_files_per_listing)
    urls = [f"s3://{BUCKET}/in/{name}" for name in ("a.tif", "b.tif", "a.tif.msk")]
    with run_s3_server() as s3:
        s3.pipe({url: url.encode() for url in urls})
        signatures = list(map(read_signature, urls))
        groups = list_file_groups(urls[:2])
    assert [group.signature for group in groups.values()] == signatures[:2]
    assert [group.siblings for group in groups.values()] == [((urls[2], signatures[2]),), ()]


@pytest.mark.slow
def test_scan_mosaic_overlaps_a_few_requests_for_each_url(tmp_path):
    paths = write_row(tmp_path, 40)
    with run_counting_server(tmp_path, latency=0.2) as url:
        scan_mosaic([f"{url}/{path.name}" for path in paths])
        counts = fetch_counts(url)
    assert counts["requests"] <= 8 * len(paths)
    assert counts["max_concurrent"] >= 16


@pytest.mark.slow
def test_scan_mosaic_applies_the_sidecars_of_a_georeferenced_url(tmp_path):
    mask = np.tri(40, 50, dtype=bool)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        write_raster(tmp_path / "a.tif", make_noise(), mask=mask)
    (tmp_path / "a.tif.aux.xml").write_text(
        "<PAMDataset><GeoTransform>7, 1, 0, 9, 0, -1</GeoTransform></PAMDataset>"
    )
    with run_counting_server(tmp_path) as url:
        mosaic = scan_mosaic(f"{url}/a.tif")
        assert fetch_counts(url)["requests"] <= 20
        _, valid = mosaic.read(mosaic.georeference.window)
    assert mosaic.georeference.transform.c == 7
    np.testing.assert_array_equal(valid, mask)
