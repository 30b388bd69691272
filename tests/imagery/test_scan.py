"""Files, directories and globs are opened as one mosaic or as a stack of layers."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from rasters import make_noise, make_transform, read_entire_mosaic, write_raster, write_vrt

from mrhmm_geo.errors import InputError
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.window import Window

PIXELS = make_noise()


def test_scan_mosaic_finds_only_the_rasters_of_a_directory(tmp_path):
    directory = tmp_path / "léto [2020], final"
    first = write_raster(directory / "a, b [1].TIF", PIXELS, profile="BASELINE", tfw="YES")
    second = write_raster(directory / "é.tiff", PIXELS, transform=make_transform(0, 50))
    for name in "notes.txt", "._é.tiff", "other.tif.ovr", "other.tif.msk", "other.tif.aux.xml":
        (directory / name).write_text("not a raster")
    for images in directory, directory / "*", [first, second, first], [*directory.glob("[!.]*")]:
        mosaic = scan_mosaic(images)
        assert [name for name, _ in mosaic.footprints] == [str(first), str(second)]
    assert f"{first}.aux.xml" in mosaic.paths
    with pytest.raises(InputError, match="nonexistent"):
        scan_mosaic([directory, tmp_path / "nonexistent"])


@pytest.mark.parametrize("name", ["scene.dat", "scene"])
def test_scan_mosaic_finds_an_envi_file_in_a_directory(tmp_path, name):
    write_raster(tmp_path / name, PIXELS, driver="ENVI")
    np.testing.assert_array_equal(read_entire_mosaic(tmp_path)[0], PIXELS)


def test_scan_mosaic_names_an_unsupported_protocol():
    with pytest.raises(InputError, match=r"not supported \(ftp://\)"):
        scan_mosaic("ftp://bucket/a.tif")


def test_scan_mosaic_limits_the_pixel_count(tmp_path):
    assert (
        scan_mosaic(write_vrt(tmp_path / "limit.vrt", (10**6, 10**6), [])).profile.band_count == 1
    )
    with pytest.raises(InputError, match="the limit is"):
        scan_mosaic(write_vrt(tmp_path / "larger.vrt", (10**6, 10**6 + 1), []))


def test_scan_mosaic_stacks_band_files_in_natural_order(tmp_path):
    first = make_noise((8, 8))
    first[0, 0] = 0
    second = make_noise((8, 8), "int16") * 100
    second[1, 1] = -1
    write_raster(tmp_path / "B2.tif", first, nodata=0)
    write_raster(tmp_path / "B10.tif", second, nodata=-1)
    pixels, valid = read_entire_mosaic(tmp_path, stack=True)
    assert pixels.dtype == "int16"
    np.testing.assert_array_equal(pixels, [first, second])
    assert np.argwhere(~valid).tolist() == [[0, 0], [1, 1]]
    reordered, _ = read_entire_mosaic(tmp_path, stack=True, bands=[2, 1])
    np.testing.assert_array_equal(reordered, [second, first])
    assert read_entire_mosaic(tmp_path, stack=True, bands=[2])[1].sum() == 63
    with pytest.raises(InputError, match="`stack=True`"):
        scan_mosaic(tmp_path)


def test_scan_mosaic_needs_one_glob_for_each_tiled_band(tmp_path):
    for tile, left in ("T1", 0), ("T2", 20):
        for number, band in enumerate(PIXELS[..., left : left + 30], 1):
            path = tmp_path / f"{tile}_B{number}.tif"
            write_raster(path, band, transform=make_transform(0, left))
    for images in tmp_path, sorted(tmp_path.iterdir()):
        with pytest.raises(InputError, match=r"different areas.*'\*_B1.tif'"):
            scan_mosaic(images, stack=True)
    globs = [tmp_path / f"*_B{number}.tif" for number in (1, 2, 3)]
    np.testing.assert_array_equal(read_entire_mosaic(globs, stack=True)[0], PIXELS)


@pytest.mark.slow
def test_scan_mosaic_stacks_a_height_model_with_another_grid(tmp_path):
    write_raster(tmp_path / "ortho/a.tif", PIXELS * (np.arange(50) >= 8))
    heights = np.zeros((11, 14), "float32")
    heights[3:8, 4:10] = 9
    for left in 0, 7:
        transform = make_transform(-2, 4 * left - 2, 4)
        write_raster(
            tmp_path / f"ndsm/{left}.tif", heights[:, left : left + 7], transform=transform
        )
    layers = [tmp_path / "ortho", tmp_path / "ndsm"]
    with pytest.raises(InputError, match="`resample=True`"):
        scan_mosaic(layers, stack=True)
    profile = scan_mosaic(layers, stack=True, resample=True).profile
    for images in layers, layers[::-1]:
        pixels, valid = read_entire_mosaic(images, profile, stack=True, resample=True)
        assert pixels.shape == (4, 40, 50)
        np.testing.assert_array_equal(pixels[:3, :, 8:], PIXELS[..., 8:])
        assert valid[:, 8:].all()
        assert not valid[:, :8].any()
        assert pixels[3, 20, 25] == 9
        assert pixels[3, 0, 49] == 0
    with pytest.raises(InputError, match=r"ortho.*ndsm.*`stack=True`"):
        scan_mosaic(layers[0], profile)


def test_crop_keeps_only_the_files_of_its_window(tmp_path):
    near = write_raster(tmp_path / "near.tif", PIXELS)
    far = write_raster(tmp_path / "far.tif", PIXELS, transform=make_transform(199_960, 199_950))
    before = scan_mosaic(tmp_path)
    corner = Window(0, 0, 99, 99)
    assert before.georeference.shape == (200_000, 200_000)
    assert before.crop(corner).paths == [str(near)]
    assert len(pickle.dumps(before.crop(corner))) < 3000
    os.utime(far, (0, 0))
    after = scan_mosaic(tmp_path)
    assert after.compute_fingerprint() != before.compute_fingerprint()
    assert after.crop(corner).compute_fingerprint() == before.crop(corner).compute_fingerprint()


@pytest.mark.slow
def test_scan_mosaic_imports_no_slow_library(tmp_path):
    script = (
        f"import sys; from {scan_mosaic.__module__} import {scan_mosaic.__name__} as open_image; "
        "image = open_image(sys.argv[1]); image.read(image.georeference.window); "
        "print(*sys.modules)"
    )
    path = write_raster(tmp_path / "a.tif", PIXELS)
    modules = subprocess.check_output([sys.executable, "-c", script, path], text=True).split()
    assert not {"xarray", "pandas", "dask", "pyproj", "shapely", "fsspec", "pyogrio"} & set(modules)
