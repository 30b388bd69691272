"""The class names and colours that rasters store."""

import numpy as np
import pytest
from labelled import BOXES, GRID, STRIPES, read_codes
from rasters import write_features, write_raster

from mrhmm_geo.errors import InputError
from mrhmm_geo.labels.opening import open_labels
from mrhmm_geo.labels.raster import open_class_raster


def write_vat(raster_path, **columns):
    shapefile = write_features(
        raster_path.with_name(f"{raster_path.name}.vat.shp"), BOXES, **columns
    )
    for suffix in ".shp", ".shx", ".prj":
        shapefile.with_suffix(suffix).unlink()


def test_read_stored_legend_reads_palette_and_category_names(tmp_path):
    path = write_raster(
        tmp_path / "a.tif", np.array([[1, 2]], "uint8"), palette={1: (1, 2, 3), 2: (4, 5, 6)}
    )
    names = "".join(f"<Category>{name}</Category>" for name in ("", "wood"))
    (tmp_path / "a.tif.aux.xml").write_text(
        f'<PAMDataset><PAMRasterBand band="1"><CategoryNames>{names}</CategoryNames>'
        "</PAMRasterBand></PAMDataset>"
    )
    legend = open_labels(path, GRID).legend
    assert (legend.names, legend.colours) == (("wood", "2"), ((1, 2, 3), (4, 5, 6)))


def test_read_stored_legend_reads_an_envi_header(tmp_path):
    path = write_raster(tmp_path / "a.dat", STRIPES, driver="ENVI")
    with (tmp_path / "a.hdr").open("a") as header:
        header.write("classes = 3\nclass names = {Unclassified,\n bare soil, water}\n")
    labels = open_labels(path, GRID)
    assert labels.legend.names == ("bare soil", "water")
    assert np.array_equal(read_codes(labels), np.where(STRIPES, STRIPES.astype(int), -1))
    assert open_labels(path, GRID, unlabelled="Water").legend.codes == (1,)
    assert open_class_raster(path)[1].names == ("Unclassified", "bare soil", "water")


def test_read_stored_legend_reads_an_attribute_table(tmp_path):
    path = write_raster(tmp_path / "a.tif", STRIPES * 5)
    fields = "".join(
        f'<FieldDefn index="{index}"><Name>{name}</Name>'
        f"<Type>{kind}</Type><Usage>0</Usage></FieldDefn>"
        for index, (name, kind) in enumerate([("VALUE", 0), ("COVER", 2)])
    )
    rows = "".join(
        f'<Row index="{index}"><F>{5 * index}</F><F>{name}</F></Row>'
        for index, name in enumerate(["wood", "wet&#9;land", "wood"])
    )
    (tmp_path / "a.tif.aux.xml").write_text(
        f'<PAMDataset><PAMRasterBand band="1"><GDALRasterAttributeTable>{fields}{rows}'
        "</GDALRasterAttributeTable></PAMRasterBand></PAMDataset>"
    )
    assert open_labels(path, GRID).legend.names == ("wood (0)", "wet land", "wood (10)")
    with pytest.raises(InputError, match="the labels have no such class"):
        open_labels(path, GRID, unlabelled="cloud")


def test_read_stored_legend_reads_a_vat_sidecar(tmp_path):
    path = write_raster(tmp_path / "a.tif", STRIPES)
    colours = {"Red": [0, 10, 20], "Green": [1, 11, 21], "Blue": [2, 12, 22]}
    names = ["forêt", "eau", "pré"]
    write_vat(path, Value=[2, 1, 0], Source=["x", "y", "z"], Class_Name=names, **colours)
    legend = open_labels(tmp_path, GRID).legend
    assert legend.names == ("pré", "eau", "forêt")
    assert legend.colours[0] == (20, 21, 22)


def test_add_vat_sidecar_makes_the_fingerprint_follow_edits(tmp_path):
    path = write_raster(tmp_path / "a.tif", STRIPES)
    write_vat(path, Value=[0, 1, 2], Count=[5, 5, 5])
    labels = open_labels(path, GRID)
    assert labels.legend.names == ("0", "1", "2")
    write_vat(path, VALUE=[0, 1, 2], LULC=["a", "b", "c"])
    assert open_labels(path, GRID).compute_fingerprint() != labels.compute_fingerprint()
