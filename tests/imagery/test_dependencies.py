"""The sidecars of a raster and the sources of an index are found, checked and fingerprinted."""

import os

import numpy as np
import pyproj
import pytest
from affine import Affine
from rasterio.crs import CRS
from rasters import (
    UTM,
    make_noise,
    make_transform,
    read_entire_mosaic,
    write_index,
    write_raster,
    write_vrt,
)
from servers import BUCKET, run_http_server, run_s3_server

import mrhmm_geo as mg
from mrhmm_geo.errors import InputError
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.window import Window

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


def format_esri_wkt(crs):
    return pyproj.CRS(crs).to_wkt("WKT1_ESRI")


def write_with_sidecars(path, pixels, prj_text, transform=None, prj_suffix=".prj"):
    """Write a raster that is georeferenced only by a world file and a .prj file."""
    write_raster(path, pixels, crs=None, transform=None)
    a, b, x, d, e, y = ((transform or make_transform()) @ Affine.translation(0.5, 0.5))[:6]
    path.with_suffix(".wld").write_text("\n".join(map(str, (a, d, b, e, x, y))))
    path.with_suffix(prj_suffix).write_text(prj_text, encoding="utf-8")
    return path


@pytest.mark.parametrize("suffix", [".tif", ".png", ".jpg"])
@pytest.mark.parametrize(
    ("prj_suffix", "prj_text"),
    [
        (".prj", format_esri_wkt(UTM)),
        (".PRJ", f"\ufeff{pyproj.CRS(UTM).to_wkt(pretty=True)}\n"),
        (".prj", "+proj=utm +zone=33 +datum=WGS84"),
    ],
    ids=["esri", "wkt2", "proj_string"],
)
def test_apply_prj_sidecar_sets_the_crs(tmp_path, suffix, prj_suffix, prj_text):
    write_with_sidecars(tmp_path / f"tile{suffix}", make_noise(), prj_text, prj_suffix=prj_suffix)
    assert CRS.from_wkt(scan_mosaic(tmp_path).georeference.crs).to_epsg() == 32633


@pytest.mark.slow
def test_apply_prj_sidecar_reads_remote_files(tmp_path):
    write_with_sidecars(tmp_path / "tile.tif", make_noise(), format_esri_wkt(UTM))
    with run_http_server(tmp_path) as url, run_s3_server() as storage:
        storage.pipe({f"{BUCKET}/{path.name}": path.read_bytes() for path in tmp_path.iterdir()})
        for prefix in url, f"s3://{BUCKET}":
            assert (
                CRS.from_wkt(scan_mosaic(f"{prefix}/tile.tif").georeference.crs).to_epsg() == 32633
            )


def test_apply_prj_sidecar_changes_the_fingerprint(tmp_path):
    path = write_with_sidecars(tmp_path / "tile.tif", make_noise(), format_esri_wkt(UTM))
    previous = scan_mosaic(path).compute_fingerprint()
    path.with_suffix(".prj").write_text(format_esri_wkt("EPSG:32634"))
    assert scan_mosaic(path).compute_fingerprint() != previous


def test_apply_prj_sidecar_keeps_an_embedded_crs(tmp_path):
    path = write_raster(tmp_path / "tile.tif", make_noise())
    path.with_suffix(".prj").write_text(format_esri_wkt("EPSG:32634"))
    assert CRS.from_wkt(scan_mosaic(path).georeference.crs).to_epsg() == 32633


@pytest.mark.parametrize("prj_text", ["", "no CRS", format_esri_wkt(4326)], ids=range(3))
def test_apply_prj_sidecar_ignores_an_unusable_file(tmp_path, prj_text):
    path = write_with_sidecars(tmp_path / "tile.tif", make_noise(), prj_text)
    assert scan_mosaic(path).georeference.crs is None


@pytest.mark.slow
def test_apply_prj_sidecar_covers_masks_labels_and_maps(tmp_path):
    image = write_raster(tmp_path / "image.tif", make_noise())
    transform = Affine(0.01, 0, 14.9, 0, -0.01, 45.3)
    ones = np.ones((30, 30), "uint8")
    path = write_with_sidecars(tmp_path / "ones.png", ones, format_esri_wkt(4326), transform)
    source = scan_mosaic(image, mask=path)
    grid = source.georeference
    assert not source.read(grid.window)[1].any()
    assert (open_labels(path, grid).read(grid.window) == 0).all()
    assert mg.areas(path).square_metres[0] == pytest.approx(23_570 * 33_340, rel=0.01)


def trim_file(path):
    os.truncate(path, path.stat().st_size * 3 // 4)


@pytest.mark.parametrize("index_format", ["vrt", "gpkg", "gti"])
def test_list_dependencies_tracks_the_sources_of_an_index(tmp_path, index_format, monkeypatch):
    monkeypatch.setenv("GDAL_NUM_THREADS", "ALL_CPUS")
    monkeypatch.setenv("VRT_NUM_THREADS", "4")

    def write_source(position, seed):
        transform = make_transform(0, 1024 * position)
        pixels = make_noise((1024, 1024), seed=seed)
        return write_raster(tmp_path / f"{position}.tif", pixels, transform=transform)

    names = [write_source(position, seed=position).name for position in range(3)]
    index = write_index(tmp_path, index_format, names, 1024)
    before = scan_mosaic(index)
    last_source = write_source(2, seed=9)
    after = scan_mosaic(index)
    corner = Window(0, 0, 99, 99)
    assert after.compute_fingerprint() != before.compute_fingerprint()
    assert after.crop(corner).compute_fingerprint() == before.crop(corner).compute_fingerprint()
    trim_file(last_source)
    for nodata in None, "none":
        with pytest.raises(OSError, match=r"2\.tif"):
            read_entire_mosaic(index, nodata=nodata)


def test_list_dependencies_gives_each_vrt_source_its_window(tmp_path):
    near = write_raster(tmp_path / "near.tif", make_noise((8, 8)))
    far = write_raster(tmp_path / "far.tif", make_noise((8, 8)))
    sources = [("near.tif", 0, 0, 8, 8), ("far.tif", 900, 900, 8, 8)]
    vrt = write_vrt(tmp_path / "all.vrt", (908, 908), sources, nodata=0)
    before = scan_mosaic(vrt)
    assert before.paths == [str(vrt), str(near), str(far)]
    assert [window for _, window in before.footprints] == [(0, 0, 8, 8), (900, 900, 908, 908)]
    assert read_entire_mosaic(vrt)[1].sum() == 128
    os.utime(far, (0, 0))
    after = scan_mosaic(vrt)
    corner = Window(0, 0, 9, 9)
    assert after.compute_fingerprint() != before.compute_fingerprint()
    assert after.crop(corner).compute_fingerprint() == before.crop(corner).compute_fingerprint()
    far.unlink()
    with pytest.raises(InputError, match=r"far\.tif"):
        scan_mosaic(vrt)


@pytest.mark.parametrize(("driver", "name"), [("ENVI", "a.dat"), ("PCIDSK", "a.pix")])
def test_list_dependencies_rejects_a_truncated_raw_file(tmp_path, driver, name):
    pixels = make_noise((1, 400, 400))
    path = write_raster(tmp_path / name, pixels, driver=driver)
    vrt = write_index(tmp_path, "vrt", [name], 400)
    for images in path, vrt:
        np.testing.assert_array_equal(read_entire_mosaic(images)[0], pixels)
    trim_file(path)
    for images in path, vrt:
        with pytest.raises(InputError, match=f"{name} is truncated"):
            scan_mosaic(images)


@pytest.mark.parametrize(
    ("index_format", "is_downsampled", "sidecar", "is_dependency"),
    [
        ("vrt", False, "a.tif.msk", True),
        ("vrt", False, "a.tif.aux.xml", True),
        ("vrt", False, "a.tif.ovr", False),
        ("vrt", True, "a.tif.ovr", True),
        ("gpkg", False, "a.tif.msk", True),
        ("gpkg", False, "a.tfw", True),
    ],
)
def test_list_dependencies_tracks_the_sidecars_of_sources(
    tmp_path, index_format, is_downsampled, sidecar, is_dependency
):
    write_raster(tmp_path / "a.tif", make_noise((64, 64)))
    index = write_index(tmp_path, index_format, ["a.tif"], 64)
    if is_downsampled:
        index.write_text(index.read_text().replace('"64" ySize="64"/></', '"32" ySize="32"/></'))
    fingerprints = {scan_mosaic(index).compute_fingerprint()}
    for seed in range(2):
        if sidecar.endswith((".msk", ".ovr")):
            write_raster(tmp_path / sidecar, make_noise((64, 64), seed=seed), driver="GTiff")
        else:
            (tmp_path / sidecar).write_text(f"<PAMDataset>{' ' * seed}</PAMDataset>")
        fingerprints.add(scan_mosaic(index).compute_fingerprint())
    assert len(fingerprints) == (3 if is_dependency else 1)
