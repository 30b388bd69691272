"""Label rasters: codes, colours, grids, precedence and blended edges."""

import numpy as np
import pytest
import rasterio.shutil
from affine import Affine
from labelled import BOXES, GRID, STRIPES, read_codes
from rasters import make_noise, make_transform, write_features, write_raster
from scipy.ndimage import uniform_filter

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.labels.opening import open_labels

ROWS, COLUMNS = np.indices(GRID.shape)
DISC = np.hypot(ROWS - 20, COLUMNS - 25) < 13


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float32"])
def test_read_label_rasters_treats_zero_as_a_class(tmp_path, dtype):
    values = (make_noise(GRID.shape) % 4).astype(dtype)
    path = write_raster(tmp_path / "a.tif", values, nodata=3)
    labels = open_labels(path, GRID)
    assert not labels.is_vector
    assert labels.legend.codes == (0, 1, 2)
    assert np.array_equal(read_codes(labels), np.where(values == 3, -1, values.astype(int)))
    assert np.array_equal(
        read_codes(open_labels(path, GRID, unlabelled=0)) > 0, np.isin(values, (1, 2))
    )


def test_read_label_rasters_resamples_other_grids(tmp_path):
    coarse = make_noise((10, 10)) % 3 * 9
    write_raster(tmp_path / "a.tif", coarse, transform=make_transform(0, 0, 2.0))
    degrees = Affine(1e-5, 0, 15.0004, 0, -1e-5, 45.1534)
    write_raster(tmp_path / "b.tif", np.full((10, 10), 5, "uint8"), crs=4326, transform=degrees)
    write_raster(
        tmp_path / "outside.tif", np.full((4, 4), 77, "uint8"), transform=make_transform(900, 900)
    )
    labels = open_labels(tmp_path, GRID)
    actual = read_codes(labels)
    assert labels.legend.codes == (0, 5, 9, 18)
    assert len(labels.footprints) == 2
    assert np.array_equal(actual[:20, :20], coarse.repeat(2, 0).repeat(2, 1))
    assert (actual == 5).sum() == pytest.approx(87, abs=10)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_read_label_rasters_reads_an_rgb_mask_without_georeferencing(tmp_path):
    plain_grid = Georeference((2, 2), Affine.identity())
    mask = np.zeros((3, 2, 2), "uint8")
    mask[0, 0, 0] = mask[2, 1] = 255
    path = write_raster(tmp_path / "mask.png", mask, crs=None, transform=None)
    labels = open_labels(path, plain_grid, unlabelled="#000000")
    assert labels.legend.names == ("#0000ff", "#ff0000")
    assert labels.legend.colours[1] == (255, 0, 0)
    assert read_codes(labels, plain_grid.window).tolist() == [[2, -1], [1, 1]]
    with pytest.raises(InputError, match="50 x 40"):
        open_labels(path, GRID)


def test_read_label_rasters_rejects_imagery(tmp_path):
    for pixels in (
        make_noise(),
        make_noise((1, 40, 50)),
        make_noise((2, 4, 4)),
        np.full((4, 4), 0.5),
    ):
        with pytest.raises(InputError, match="not the imagery"):
            open_labels(write_raster(tmp_path / "a.tif", pixels), GRID)


def test_read_label_rasters_rejects_files_that_hide_each_other(tmp_path):
    for name in "wood.tif", "lake.tif":
        write_raster(tmp_path / name, make_noise(GRID.shape) % 2)
    with pytest.raises(InputError, match=r"lake\.tif labels every pixel of .*wood\.tif"):
        open_labels(tmp_path, GRID)
    write_features(tmp_path / "a.shp", BOXES, kind=[1, 1, 2])
    with pytest.raises(InputError, match="both rasters"):
        open_labels(tmp_path, GRID)


@pytest.mark.parametrize("names", ["abc", "cba", "bca"])
def test_read_label_rasters_ranks_files_regardless_of_name(tmp_path, names):
    sparse = np.zeros(GRID.shape, np.uint8)
    sparse[:20] = 2
    write_raster(tmp_path / f"{names[0]}.tif", np.ones(GRID.shape, np.uint8))
    write_raster(tmp_path / f"{names[1]}.tif", sparse, nodata=0)
    write_raster(tmp_path / f"{names[2]}.tif", np.full((5, 5), 3, np.uint8))
    assert read_codes(open_labels(tmp_path, GRID))[[0, 10, 30], 0].tolist() == [3, 2, 1]


@pytest.mark.parametrize("colour", [(255,), (200, 30, 90)])
@pytest.mark.parametrize("width", [2, 3, 5])
def test_read_label_rasters_rejects_smoothed_edges(tmp_path, colour, width):
    smoothed = uniform_filter(DISC * 1.0, width) * np.reshape(colour, (-1, 1, 1))
    with pytest.raises(InputError, match=r"a\.png has smoothed edges"):
        open_labels(write_raster(tmp_path / "a.png", smoothed.round().astype("uint8")), GRID)


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
@pytest.mark.parametrize("value", [4, 255])
def test_read_label_rasters_rejects_jpeg_compression(tmp_path, name, value):
    options = {"compress": "jpeg"} if name == "a.tif" else {}
    with pytest.raises(InputError, match="lossy compression"):
        open_labels(write_raster(tmp_path / name, DISC * np.uint8(value), **options), GRID)


def test_read_label_rasters_accepts_thin_and_boundary_classes(tmp_path):
    values = np.where(DISC, 255, np.where(uniform_filter(DISC * 1.0, 3) > 0.01, 128, 0))
    values[3], values[:, 4] = 60, 90
    labels = open_labels(write_raster(tmp_path / "a.png", values.astype("uint8")), GRID)
    assert np.array_equal(read_codes(labels), values)


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("is_copy", [False, True])
def test_read_label_rasters_reads_a_geopackage(tmp_path, dtype, is_copy):
    path = tmp_path / "labels" / "a.gpkg"
    path.parent.mkdir()
    if is_copy:
        rasterio.shutil.copy(
            write_raster(tmp_path / "a.tif", STRIPES.astype(dtype)), path, driver="GPKG"
        )
    else:
        write_raster(path, STRIPES.astype(dtype), driver="GPKG")
    assert np.array_equal(read_codes(open_labels(path, GRID)), STRIPES)
    assert open_labels(path.parent, GRID, unlabelled=1).legend.names == ("0", "2")


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_read_label_rasters_rejects_a_geopackage_with_jpeg_or_two_rasters(tmp_path):
    source = write_raster(tmp_path / "a.tif", STRIPES)
    rasterio.shutil.copy(source, tmp_path / "a.gpkg", driver="GPKG", TILE_FORMAT="JPEG")
    with pytest.raises(InputError, match="lossy compression"):
        open_labels(tmp_path / "a.gpkg", GRID)
    options = {"APPEND_SUBDATASET": "YES", "RASTER_TABLE": "B"}
    rasterio.shutil.copy(source, tmp_path / "a.gpkg", driver="GPKG", **options)
    with pytest.raises(InputError, match=r"2 raster tables \(a, B\)"):
        open_labels(tmp_path / "a.gpkg", GRID)
