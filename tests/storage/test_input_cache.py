"""A repeated run opens only the files that changed, and never uses what it knew of those."""

import io
import os
from dataclasses import replace

import numpy as np
import pytest
from mosaics import assert_expected_map, get_mosaic_model, read_first_band, replace_mosaic_file
from rasters import make_noise, make_transform, write_raster
from read_counts import count_reads
from servers import BUCKET, pop_s3_requests, run_s3_server

import mrhmm_geo as mg
from mrhmm_geo.execution.executor import Executor
from mrhmm_geo.imagery import header_reader
from mrhmm_geo.imagery.header_reader import read_headers
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.radiometry.estimation import estimate_radiometry
from mrhmm_geo.storage import input_cache
from mrhmm_geo.storage.input_cache import InputCache
from mrhmm_geo.storage.paths import compute_digest

KEY = compute_digest("key")


def serialize_entry():
    cache = InputCache()
    cache.put(KEY, b"value\0")
    return cache.serialize()


def cache_headers(paths):
    """Return a cache with the headers of `paths`, as the next run loads it."""
    cache = InputCache()
    read_headers(paths, cache)
    return InputCache(cache.serialize())


def test_serialize_writes_no_pickle():
    with np.load(io.BytesIO(serialize_entry()), allow_pickle=False) as archive:
        assert dict(archive)["values"].tobytes() == b"value\0"


def test_serialize_returns_none_if_nothing_changed():
    cache = InputCache(serialize_entry())
    assert cache.get(KEY) == b"value\0"
    assert cache.serialize() is None


def test_serialize_drops_unused_entries():
    assert InputCache(InputCache(serialize_entry()).serialize()).get(KEY) is None


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-30], lambda data: data.replace(b"value\0", b"VALUE\0")]
)
def test_input_cache_ignores_damaged_content(damage):
    assert InputCache(damage(serialize_entry())).get(KEY) is None


def test_input_cache_ignores_another_format(monkeypatch):
    content = serialize_entry()
    monkeypatch.setattr(input_cache, "FORMAT_VERSION", 2)
    assert InputCache(content).get(KEY) is None


def test_input_cache_ignores_other_gdal_settings(monkeypatch):
    content = serialize_entry()
    monkeypatch.setenv("GTIFF_POINT_GEO_IGNORE", "YES")
    assert InputCache(content).get(KEY) is None


def test_read_headers_restores_every_field_without_opening_a_file(tmp_path, monkeypatch):
    bands = {"scales": (0.1, 2, 3), "descriptions": ("blue", "green", "red")}
    paths = [
        write_raster(
            tmp_path / "a.tif", make_noise(dtype="float32"), nodata=np.nan, settings=bands
        ),
        write_raster(tmp_path / "b.tif", make_noise((9, 9)), palette={1: (1, 2, 3, 255)}),
        write_raster(tmp_path / "c.png", make_noise((4, 9, 9))),
        write_raster(tmp_path / "d.tif", make_noise(), tags={"AREA_OR_POINT": "Point"}),
    ]
    paths = list(map(str, paths))
    expected = read_headers(paths)
    cache = cache_headers(paths)
    counts = count_reads(monkeypatch)
    assert repr(read_headers(paths, cache)) == repr(expected)
    assert counts["opens"] == 0


def test_read_headers_notices_a_new_sidecar(tmp_path):
    paths = [str(write_raster(tmp_path / "a.tif", make_noise()))]
    (tmp_path / "notes.txt").touch()
    cache = cache_headers(paths)
    (tmp_path / "a.tif.aux.xml").write_text(
        "<PAMDataset><GeoTransform>7, 1, 0, 9, 0, -1</GeoTransform></PAMDataset>"
    )
    (header,), _ = read_headers(paths, cache)
    assert header.georeference.transform.c == 7


@pytest.mark.slow
def test_read_headers_needs_one_listing_for_unchanged_objects(tmp_path):
    content = write_raster(tmp_path / "a.tif", make_noise()).read_bytes()
    urls = [f"s3://{BUCKET}/in/{index}.tif" for index in range(64)]
    with run_s3_server() as s3:
        s3.pipe(dict.fromkeys(urls, content))
        cache = cache_headers(urls)
        pop_s3_requests(os.environ["AWS_ENDPOINT_URL"])
        headers, _ = read_headers(urls, cache)
        assert len(pop_s3_requests(os.environ["AWS_ENDPOINT_URL"])) == 1
    assert len(headers) == len(urls)


@pytest.mark.slow
def test_read_headers_runs_on_the_cluster(tmp_path, local_client, monkeypatch):
    monkeypatch.setattr(header_reader, "_FILES_PER_TASK", 2)
    paths = [
        str(write_raster(tmp_path / f"{index}.tif", make_noise(), transform=make_transform(index)))
        for index in range(5)
    ]
    paths.insert(2, str(tmp_path / "missing.tif"))
    assert read_headers(paths, executor=Executor(local_client)) == read_headers(paths)
    assert sum(worker.state.executed_count for worker in local_client.cluster.workers.values()) >= 6


@pytest.mark.slow
def test_estimate_radiometry_samples_only_a_changed_file(ortho, monkeypatch):
    model = get_mosaic_model().radiometry
    executor = Executor(workers=1)
    cache = InputCache()
    estimate_radiometry(scan_mosaic(ortho), model, executor, cache=cache)
    replace_mosaic_file(ortho, 4, lambda values: values // 2)
    source = scan_mosaic(ortho)
    counts = count_reads(monkeypatch)
    actual = estimate_radiometry(source, model, executor, cache=InputCache(cache.serialize()))
    assert counts["opens"] == 1
    expected = estimate_radiometry(source, model, executor)
    assert actual.anomalies == expected.anomalies
    assert actual.correction.list_signatures() == expected.correction.list_signatures()


@pytest.mark.slow
def test_estimate_radiometry_samples_again_for_another_unit(ortho, monkeypatch):
    model = get_mosaic_model().radiometry
    cache = InputCache()
    source = scan_mosaic(ortho)
    estimate_radiometry(source, model, Executor(workers=1), cache=cache)
    cache = InputCache(cache.serialize())
    estimate_radiometry(
        source, replace(model, unit=2 * model.unit), Executor(workers=1), cache=cache
    )
    assert cache.serialize() is not None


@pytest.mark.slow
def test_classify_opens_no_file_if_all_tiles_are_kept(ortho, tmp_path, monkeypatch):
    output = tmp_path / "map.tif"
    options = {"keep_tiles": True, "overwrite": True, "tile_size": 256}
    mg.classify(ortho, get_mosaic_model(), output, **options)
    output.unlink()
    counts = count_reads(monkeypatch)
    mg.classify(ortho, get_mosaic_model(), output, **options)
    assert counts["opens"] == 0
    assert_expected_map(output)

    replace_mosaic_file(ortho, 4)
    mg.classify(ortho, get_mosaic_model(), output, **options)
    mg.classify(ortho, get_mosaic_model(), tmp_path / "expected.tif")
    assert np.array_equal(read_first_band(output), read_first_band(tmp_path / "expected.tif"))
