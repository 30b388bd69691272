"""A read of a large VRT parses only the sources under its window, and gets GDAL's pixels."""

import numpy as np
import pytest
import rasterio
from counting_server import run_counting_server
from rasters import make_noise, write_raster, write_vrt
from read_counts import count_reads

from mrhmm_geo.imagery import vrt_document
from mrhmm_geo.imagery.scan import scan_mosaic
from mrhmm_geo.window import Window

SOURCE_COUNT = 40
SHAPE = 200, 150 * SOURCE_COUNT + 50


@pytest.fixture
def vrt(tmp_path, monkeypatch):
    """A VRT of overlapping sources in a row, whose scale has more digits than GDAL writes."""
    monkeypatch.setattr(vrt_document, "MAX_UNCROPPED_SOURCES", 10)
    for index in range(SOURCE_COUNT):
        write_raster(tmp_path / f"in/{index}.tif", make_noise((200, 200), seed=index))
    sources = [(f"{index}.tif", 0, 150 * index, 200, 200) for index in range(SOURCE_COUNT)]
    path = write_vrt(tmp_path / "in/all.vrt", SHAPE, sources)
    scale = "<ScaleOffset>0</ScaleOffset><ScaleRatio>1.00000123</ScaleRatio><SourceBand>"
    text = path.read_text().replace("SimpleSource", "ComplexSource").replace("Byte", "Float32")
    path.write_text(text.replace("<SourceBand>", scale))
    return path


def assert_pixels_match(images, vrt):
    mosaic = scan_mosaic(images)
    with rasterio.open(vrt) as dataset:
        expected = dataset.read()
    for tile in Window.from_shape(SHAPE).iter_tiles(200, 1210):
        assert np.array_equal(mosaic.crop(tile).read(tile)[0], expected[:, *tile.slices])


def test_crop_keeps_the_pixels(vrt):
    assert_pixels_match(vrt, vrt)


@pytest.mark.slow
def test_crop_resolves_the_sources_of_a_remote_vrt(vrt):
    with run_counting_server(vrt.parent) as url:
        assert_pixels_match(f"{url}/all.vrt", vrt)


def test_crop_omits_distant_sources(vrt, monkeypatch):
    mosaic = scan_mosaic(vrt)
    counts = count_reads(monkeypatch)
    mosaic.read(Window(0, 3000, 200, 3100))
    assert counts["xml_sources"] == 6


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("</VRTRasterBand>", "<!-- <SimpleSource></SimpleSource> --></VRTRasterBand>"),
        (
            'band="1">',
            'band="1" subClass="VRTDerivedRasterBand"><PixelFunctionType>sum</PixelFunctionType>',
        ),
    ],
    ids=["comment", "derived_band"],
)
def test_read_file_declines_a_document_that_cannot_be_cropped(vrt, old, new):
    vrt.write_text(vrt.read_text().replace(old, new))
    assert scan_mosaic(vrt).rasters[0].header.vrt is None


@pytest.mark.parametrize("name", ["all.vrt", "20.tif"])
def test_read_detects_a_changed_file(vrt, name):
    mosaic = scan_mosaic(vrt)
    with vrt.with_name(name).open("ab") as file:
        file.write(b" ")
    with pytest.raises(OSError, match=f"{name} changed during the run"):
        mosaic.read(Window(0, 3000, 200, 3100))
