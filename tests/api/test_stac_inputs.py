"""STAC items, data cubes and container formats give the map of their files."""

import json
import threading
import zipfile
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pystac
import pytest
from catalogs import DATE, build_item, build_items, build_stackstac_mosaic, write_catalog
from mosaics import (
    FILE_WINDOWS,
    assert_expected_map,
    get_expected_map,
    get_mosaic_pixels,
    replace_mosaic_file,
    write_mosaic_file,
)

import mrhmm_geo as mg
from mrhmm_geo.imagery import header_reader
from mrhmm_geo.imagery.scan import scan_mosaic

COLOURS = "red", "green", "blue"
BOUNDS = 500_000, 3_999_470, 500_700, 4_000_000


@pytest.fixture
def band_items(tmp_path):
    """The mosaic as items with one asset for each band."""
    return [
        build_item(
            str(index),
            **{
                colour: write_mosaic_file(
                    tmp_path / colour / f"{index}.tif", band[None, *window.slices], *window[:2]
                )
                for colour, band in zip(COLOURS, get_mosaic_pixels(), strict=True)
            },
        )
        for index, window in enumerate(FILE_WINDOWS)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["list", "collection", "catalog", "path", "glob", "json"])
def test_classify_reads_stac(ortho, model_file, tmp_path, form):
    items = build_items(ortho)
    pystac.ItemCollection(items).save_object(str(tmp_path / "items.json"))
    path = write_catalog(tmp_path / "stac", items)
    images = {
        "list": items,
        "collection": pystac.ItemCollection(items),
        "catalog": pystac.read_file(path),
        "path": path,
        "glob": tmp_path / "stac/*/*.json",
        "json": tmp_path / "items.json",
    }[form]
    mg.classify(images, model_file, tmp_path / "map.tif")
    assert_expected_map(tmp_path / "map.tif")


@pytest.mark.slow
def test_classify_reads_a_search(ortho, model_file, tmp_path):
    from pystac_client import ItemSearch

    content = json.dumps(pystac.ItemCollection(build_items(ortho)).to_dict()).encode()

    class SearchHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(content)

    with HTTPServer(("127.0.0.1", 0), SearchHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        search = ItemSearch(f"http://127.0.0.1:{server.server_port}/search", method="GET")
        try:
            mg.classify(search, model_file, tmp_path / "map.tif")
        finally:
            server.shutdown()
    assert_expected_map(tmp_path / "map.tif")


def test_scan_mosaic_opens_one_file_of_each_asset(ortho, monkeypatch):
    opened = []
    read_header = header_reader._read_header
    monkeypatch.setattr(
        header_reader, "_read_header", lambda group: opened.append(group) or read_header(group)
    )
    mosaic = scan_mosaic(build_items(ortho))
    assert len(opened) == 1
    assert mosaic.compute_token() == scan_mosaic(ortho).compute_token()


def test_mosaic_refuses_a_file_that_contradicts_its_item(ortho):
    items = build_items(ortho)
    items[2].properties["proj:transform"] = [1, 0, 500_510, 0, -1, 4_000_000]
    mosaic = scan_mosaic(items)
    with pytest.raises(mg.InputError, match=r"2\.tif has another shape, transform or CRS"):
        mosaic.read(mosaic.georeference.window)


def test_scan_mosaic_refuses_two_dates_of_one_area(ortho):
    later = build_item("later", DATE + timedelta(9), image=ortho / "0.tif")
    with pytest.raises(mg.InputError, match=r"later \(2026-06-10\).*Select one date"):
        scan_mosaic([*build_items(ortho), later])


def test_scan_mosaic_accepts_neighbours_of_different_dates(ortho):
    items = build_items(ortho)
    items[0].datetime += timedelta(9)
    assert scan_mosaic(items).file_count == 6


@pytest.mark.parametrize("assets", [None, "red,nir"])
def test_scan_mosaic_lists_the_assets(band_items, assets):
    with pytest.raises(mg.InputError, match=r"`assets`.*red, green, blue"):
        scan_mosaic(band_items, assets=assets)


def test_scan_mosaic_stacks_the_assets_of_a_model(band_items):
    profile = scan_mosaic(band_items, assets="blue,red").profile
    stack = scan_mosaic(band_items, profile)
    pixels, valid = stack.read(stack.georeference.window)
    np.testing.assert_array_equal(pixels[:, valid], get_mosaic_pixels()[[2, 0]][:, valid])


@pytest.mark.slow
def test_classify_recomputes_only_the_tiles_of_a_changed_asset(ortho, model_file, tmp_path):
    options = {"tile_size": 128, "keep_tiles": True, "overwrite": "own", "adapt": "off"}
    arguments = build_items(ortho), model_file, tmp_path / "map.tif"
    mg.classify(*arguments, **options)
    assert mg.classify(*arguments, **options).up_to_date
    replace_mosaic_file(ortho, 0)
    summary = mg.classify(*arguments, **options)
    assert 0 < summary.tiles_run < summary.tiles_total


@pytest.mark.slow
@pytest.mark.parametrize("library", ["assets", "odc-stac", "stackstac"])
def test_predict_reads_band_assets_and_their_cubes(band_items, model_file, library):
    options = {}
    if library == "odc-stac":
        import odc.stac

        data = odc.stac.load(band_items, COLOURS, chunks={}, groupby="solar_day")
    elif library == "stackstac":
        data = build_stackstac_mosaic(band_items, COLOURS, 32617, BOUNDS, np.dtype("uint8"))
    else:
        data, options = band_items, {"assets": COLOURS}
    np.testing.assert_array_equal(mg.predict(data, model_file, **options), get_expected_map()[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["image.zip", "image.zarr", "image.nc"])
def test_classify_reads_a_container(ortho, model_file, tmp_path, name):
    path = tmp_path / name
    image = mg.open_mosaic(ortho).drop_encoding().assign_coords(band=["B1", "B2", "B3"])
    dataset = image.drop_attrs(deep=False).to_dataset("band").rio.write_crs(32617)
    for band in dataset.values():
        band.attrs["_FillValue"] = 0
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for file in ortho.iterdir():
                archive.write(file, file.name)
    elif path.suffix == ".zarr":
        dataset.to_zarr(path, consolidated=False)
    else:
        dataset.to_netcdf(path)
    mg.classify(path, model_file, tmp_path / "map.tif")
    assert_expected_map(tmp_path / "map.tif")
    assert mg.classify(path, model_file, tmp_path / "map.tif").up_to_date


@pytest.mark.slow
def test_featurize_refuses_a_cube_of_two_dates(band_items, tmp_path):
    import odc.stac

    band_items[0].datetime += timedelta(9)
    with pytest.raises(mg.InputError, match=r"2 dates.*median"):
        mg.featurize(odc.stac.load(band_items, COLOURS, chunks={}), tmp_path / "store.zarr")


@pytest.mark.parametrize(
    "fields",
    [
        {"proj:transform": [1, 0, 506_000, 0, -1, 4_000_000]},
        {"proj:transform": [500_000, 1, 0, 4_000_000, 0, -1]},
        {"proj:shape": [0, 0]},
    ],
)
def test_scan_mosaic_opens_a_file_whose_projection_fields_contradict_its_bbox(ortho, fields):
    items = build_items(ortho)
    items[1].properties |= fields
    assert scan_mosaic(items).footprints == scan_mosaic(ortho).footprints


@pytest.mark.parametrize(("damage", "message"), [("byte", "Bad CRC"), ("end", "is truncated")])
def test_scan_mosaic_refuses_a_damaged_zip_archive(ortho, tmp_path, damage, message):
    with zipfile.ZipFile(path := tmp_path / "ortho.zip", "w") as archive:
        archive.write(ortho / "0.tif", "0.tif")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content if damage == "byte" else content[:-200])
    with pytest.raises(mg.InputError, match=message):
        scan_mosaic(path)


def test_featurize_refuses_a_zarr_store_of_two_dates(ortho, tmp_path):
    cube = mg.open_mosaic(ortho)[:, :32, :32].expand_dims(time=2).drop_attrs()
    cube.to_dataset(name="image").to_zarr(path := tmp_path / "cube.zarr", consolidated=False)
    with pytest.raises(mg.InputError, match="2 time steps"):
        mg.featurize(path, tmp_path / "features.zarr")
