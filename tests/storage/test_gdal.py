"""Remote rasters are read like local ones, with retries and without exposing credentials."""

import logging
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from rasters import make_box, make_noise, make_transform, write_features, write_raster, write_vrt
from servers import BUCKET, inject_faults, run_http_server, run_s3_server

from mrhmm_geo.errors import InputError
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.storage import gdal

pytestmark = pytest.mark.slow

LARGE_SCENE = make_noise((3, 300, 300))


@pytest.fixture(autouse=True)
def short_retry_delays(monkeypatch):
    monkeypatch.setenv("GDAL_HTTP_RETRY_DELAY", "0.01")
    monkeypatch.setattr(gdal, "RETRY_DELAYS", (0, 0))


@pytest.fixture(scope="module")
def served_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("served_directory")
    with run_http_server(directory) as url:
        yield directory, url


def read_pixels(source):
    return source.read(source.georeference.window)[0]


def test_read_raster_reads_imagery_and_labels_in_s3(tmp_path):
    write_raster(tmp_path / "ortho/a é.tif", make_noise(), profile="BASELINE")
    write_raster(tmp_path / "ortho/b.tif", make_noise(seed=1), transform=make_transform(0, 50))
    write_raster(tmp_path / "classes.tif", make_noise((40, 50)) % 2)
    write_features(tmp_path / "labels.gpkg", [make_box(0, 0, 4, 4)], kind=[3])
    with run_s3_server() as s3:
        s3.put(f"{tmp_path}/", BUCKET, recursive=True)
        for images in "ortho", "ortho/", "ortho/*.tif":
            mosaic = scan_mosaic(f"s3://{BUCKET}/{images}")
            assert np.array_equal(read_pixels(mosaic), read_pixels(scan_mosaic(tmp_path / "ortho")))
        grid = mosaic.georeference
        for name in "classes.tif", "labels.gpkg":
            remote, local = (
                open_labels(f"{root}/{name}", grid) for root in (f"s3://{BUCKET}", tmp_path)
            )
            assert np.array_equal(remote.read(grid.window), local.read(grid.window))

        changed = write_raster(
            tmp_path / "ortho/b.tif", make_noise(seed=2), transform=make_transform(0, 50)
        )
        s3.put(str(changed), f"{BUCKET}/ortho/b.tif")
        rescanned = scan_mosaic(f"s3://{BUCKET}/ortho")
        assert rescanned.compute_fingerprint() != mosaic.compute_fingerprint()
        assert np.array_equal(read_pixels(rescanned)[:, :, 50:], make_noise(seed=2))
        for missing_name in "nothing", "nothing.tif":
            with pytest.raises(InputError, match=missing_name):
                scan_mosaic(f"s3://{BUCKET}/{missing_name}")


def test_read_raster_reads_a_vrt_and_labels_over_http(served_directory):
    directory, url = served_directory
    write_raster(directory / "band.tif", make_noise((8, 8)))
    write_vrt(directory / "all.vrt", (8, 8), [("band.tif", 0, 0, 8, 8)])
    write_features(directory / "labels.fgb", [make_box(0, 0, 4, 4)], kind=[3])
    mosaic = scan_mosaic(f"{url}/all.vrt")
    assert np.array_equal(read_pixels(mosaic)[0], make_noise((8, 8)))
    assert f"{url}/band.tif" in mosaic.paths
    assert open_labels(f"{url}/labels.fgb?key=1", mosaic.georeference).legend.codes == (3,)


@pytest.mark.parametrize("fault", [503, 429, "truncated"])
@pytest.mark.parametrize("success_count", [0, 1])
def test_read_raster_retries_transient_faults(served_directory, fault, success_count):
    directory, url = served_directory
    path = write_raster(directory / f"transient{fault}{success_count}.tif", LARGE_SCENE, tiled=True)
    mosaic = scan_mosaic(f"{url}/{path.name}")
    inject_faults(path, *[""] * success_count, fault, fault)
    assert np.array_equal(read_pixels(mosaic), LARGE_SCENE)


@pytest.mark.parametrize("fault", [503, 403, "truncated"])
def test_read_raster_reports_a_persistent_fault_without_credentials(
    served_directory, fault, caplog
):
    directory, url = served_directory
    path = write_raster(directory / f"persistent{fault}.tif", LARGE_SCENE, tiled=True)
    with caplog.at_level(logging.INFO):
        mosaic = scan_mosaic(f"{url.replace('//', '//me:hunter2@')}/{path.name}?token=hunter2")
        inject_faults(path, "", *[fault] * 500)
        with pytest.raises(OSError, match=path.name) as failure:
            read_pixels(mosaic)
    messages = [*traceback.format_exception(failure.value), caplog.text, mosaic.footprints[0].name]
    assert "hunter2" not in "".join(messages)


@pytest.mark.parametrize("fault", [403, 404])
def test_read_raster_reports_a_failed_download_without_credentials(
    served_directory, fault, monkeypatch
):
    monkeypatch.setattr(gdal, "RETRY_DELAYS", (0,))
    directory, url = served_directory
    expected = make_noise()
    path = write_raster(directory / f"small{fault}.tif", expected)
    mosaic = scan_mosaic(f"{url.replace('//', '//me:hunter2@')}/{path.name}?token=hunter2")
    inject_faults(path, fault)
    assert np.array_equal(read_pixels(mosaic), expected)
    inject_faults(path, *[fault] * 50)
    with pytest.raises(OSError, match=f"{path.name} cannot be read") as failure:
        read_pixels(mosaic)
    assert "hunter2" not in "".join(traceback.format_exception(failure.value))


def test_read_raster_retries_the_sources_of_a_local_vrt(served_directory, tmp_path):
    directory, url = served_directory
    parts = [make_noise((1024, 1024), seed=n) for n in range(2)]
    paths = [write_raster(directory / f"source{n}.tif", parts[n], tiled=True) for n in range(2)]
    sources = [(f"/vsicurl/{url}/{paths[n].name}", 0, 1024 * n, 1024, 1024) for n in range(2)]
    mosaic = scan_mosaic(write_vrt(tmp_path / "all.vrt", (1024, 2048), sources))
    inject_faults(paths[1], "", *[503] * 6)
    assert np.array_equal(read_pixels(mosaic)[0], np.hstack(parts))
    inject_faults(paths[1], "", *[503] * 500)
    with pytest.raises(OSError, match="source1"):
        read_pixels(mosaic)


def test_read_raster_uses_the_s3_endpoint_for_vrt_sources(tmp_path):
    parts = [make_noise((1024, 1024), seed=n) for n in range(2)]
    sources = [(f"/vsis3/{BUCKET}/{n}.tif", 0, 1024 * n, 1024, 1024) for n in range(2)]
    with run_s3_server() as s3, ThreadPoolExecutor(1) as pool:
        for n, part in enumerate(parts):
            s3.put(str(write_raster(tmp_path / "part.tif", part)), f"{BUCKET}/{n}.tif")
        mosaic = scan_mosaic(write_vrt(tmp_path / "all.vrt", (1024, 2048), sources))
        # Threads of GDAL would not see the endpoint, and would leave this machine.
        assert gdal.build_config()["VRT_NUM_THREADS"] == "1"
        assert np.array_equal(pool.submit(read_pixels, mosaic).result()[0], np.hstack(parts))


def test_read_signature_is_unique_without_an_etag_or_date(served_directory):
    directory, url = served_directory
    write_raster(directory / "undated.tif", make_noise())
    first, second = (scan_mosaic(f"{url}/undated.tif") for _ in range(2))
    assert first.compute_fingerprint() != second.compute_fingerprint()
    assert np.array_equal(read_pixels(first), make_noise())
    write_raster(directory / "undated.tif", make_noise(seed=1))
    with pytest.raises(OSError, match="changed during the run"):
        read_pixels(first)
