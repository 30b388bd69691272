"""The options of `open_labels` that apply to every format."""

import numpy as np
import pytest
from labelled import BOX_NAMES, BOXES, GRID, STRIPES, read_box_names, read_codes
from rasterio.crs import CRS
from rasters import UTM, make_box, make_noise, make_transform, write_features, write_raster

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.labels.opening import open_labels

ENGINEERING_CRS = CRS.from_wkt('LOCAL_CS["site grid",UNIT["metre",1]]').to_wkt()


def write_legend(directory, text):
    (directory / "legend.csv").write_bytes(text.encode())
    return directory / "legend.csv"


def test_open_labels_rejects_an_unknown_unlabelled_name(tmp_path):
    path = write_features(tmp_path / "a.gpkg", BOXES, name=BOX_NAMES, code=[1, 2, 1])
    for field in "name", "code":
        assert open_labels(path, GRID, field=field, unlabelled="Eau").legend.names == ("forêt",)
        assert read_box_names(open_labels(path, GRID, field=field, unlabelled="0")) == BOX_NAMES
        with pytest.raises(InputError, match=r"'eua'.*forêt, eau"):
            open_labels(path, GRID, field=field, unlabelled="eua")


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
def test_open_labels_reports_both_extents_for_labels_off_the_grid(tmp_path):
    path = write_features(tmp_path / "a.shp", [make_box(900, 900, 910, 910)], crs=None, kind=[1])
    with pytest.raises(InputError, match=r"500900.*no CRS.*500000.*EPSG:32633"):
        open_labels(path, GRID)
    with pytest.raises(InputError, match=r"500900.*500000"):
        open_labels(
            write_raster(
                tmp_path / "a.tif", make_noise((4, 4)), transform=make_transform(900, 900)
            ),
            GRID,
        )
    for name in "b.gpkg", "b.geojson":
        overlapping_path = write_features(tmp_path / name, BOXES, crs=None, kind=[1, 1, 1])
        assert (read_codes(open_labels(overlapping_path, GRID)) == 1).sum() == 48


def test_open_labels_lists_the_supported_formats(tmp_path):
    with pytest.raises(InputError, match=r"a\.xlsx.*GeoPackage.*CSV.*GeoTIFF"):
        (tmp_path / "a.xlsx").write_bytes(b"PK")
        open_labels(tmp_path / "a.xlsx", GRID)


def test_open_labels_applies_a_legend_file(tmp_path):
    path = write_features(tmp_path / "a.gpkg", BOXES, name=["oak", "lake", "pine"])
    legend = write_legend(tmp_path, "label,code,name\noak,3,Wood\npine,3,\nlake,7,Water")
    labels = open_labels(path, GRID, legend=legend)
    assert read_box_names(labels) == ["Wood", "Water", "Wood"]
    assert labels.part_classes.tolist() == [0, 1, 0]
    write_legend(tmp_path, "label,code,name\noak,3,Wood\npine,7,\nlake,7,Water")
    assert (
        open_labels(path, GRID, legend=legend).compute_fingerprint() != labels.compute_fingerprint()
    )


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize("is_imagery_local", [False, True])
def test_open_labels_treats_an_engineering_crs_as_no_crs(tmp_path, scale, is_imagery_local):
    grid = Georeference(GRID.shape, make_transform(), ENGINEERING_CRS) if is_imagery_local else GRID
    crs = UTM if is_imagery_local else ENGINEERING_CRS
    pixels = STRIPES.repeat(scale, 0).repeat(scale, 1)
    path = write_raster(
        tmp_path / "a.tif", pixels, crs=crs, transform=make_transform(size=1 / scale)
    )
    assert np.array_equal(read_codes(open_labels(path, grid)), STRIPES)


def test_open_labels_accepts_imagery_in_an_engineering_crs(tmp_path):
    path = write_features(tmp_path / "a.gpkg", BOXES, kind=BOX_NAMES)
    assert (
        read_box_names(
            open_labels(path, Georeference(GRID.shape, make_transform(), ENGINEERING_CRS))
        )
        == BOX_NAMES
    )
