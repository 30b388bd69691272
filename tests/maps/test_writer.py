"""The map writer, from compressed blocks through staged tiles to the published COG."""

from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import google_crc32c
import numpy as np
import pytest
import rasterio
import tifffile
from affine import Affine
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from rasterio.crs import CRS
from rasterio.rpc import RPC
from rasterio.shutil import copy
from rio_cogeo.cogeo import cog_validate

from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.header import read_dataset_georeference
from mrhmm_geo.legend import NO_CLASS, Legend
from mrhmm_geo.maps import assembly, cog, indexing, metadata, writer
from mrhmm_geo.storage import multipart
from mrhmm_geo.window import Window

LEGEND = Legend.from_names({0: "forêt", 1: '<b> & "c"', 9: "=SUM(A1)"})
UINT16_LEGEND = Legend.from_names({0: "a", 255: "b", 22531: "c"})
GRID = Georeference((40, 50), Affine(0.6, 0, 5e5, 0, -0.6, 4e6), CRS.from_epsg(32617).to_wkt())


def generate_indices(shape):
    return np.random.default_rng(0).choice(np.uint8([0, 1, 2, NO_CLASS]), shape)


def write_indices(directory, indices, tile_shape=(512, 512), legend=LEGEND, grid=GRID):
    """Write `indices` as a map, in tiles of `tile_shape`, and return its path."""
    extent = Window.from_shape(indices.shape)
    tiles = []
    for unclipped_tile in extent.iter_tiles(*tile_shape):
        tile = unclipped_tile.intersect(extent)
        fragments = cog.compress_tile(
            indices[tile.slices], legend.code_table, tile, extent.shape, "deflate"
        )
        tiles.append((tile, list(fragments)))
    path = directory / "map.tif"
    writer.write_compressed_tiles(
        str(path), tiles, replace(grid, shape=indices.shape), legend, {}, "deflate"
    )
    return path


def assert_valid_cog(path, expected):
    assert cog_validate(path, strict=True, quiet=True) == (True, [], [])
    with rasterio.open(path) as dataset:
        np.testing.assert_array_equal(dataset.read(1), expected)
        assert dataset.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        overview_count = len(dataset.overviews(1))
    for level in range(overview_count):
        with rasterio.open(path, overview_level=level) as overview:
            np.testing.assert_array_equal(overview.read(1), expected[:: 2 << level, :: 2 << level])


@pytest.mark.slow
@settings(max_examples=15)
@example(shape=(2100, 1024), tile_shape=(512, 512), legend=LEGEND)
@example(shape=(1, 1), tile_shape=(512, 512), legend=LEGEND)
@given(
    shape=st.tuples(*[st.sampled_from([2, 5, 263, 512, 513, 1025, 2100])] * 2),
    tile_shape=st.tuples(*[st.sampled_from([97, 160, 512, 1024, 4096])] * 2),
    legend=st.sampled_from([LEGEND, UINT16_LEGEND]),
)
def test_map_writer_gives_the_same_valid_cog_for_any_tiling(
    tmp_path_factory, shape, tile_shape, legend
):
    indices = generate_indices(shape)
    path = write_indices(tmp_path_factory.mktemp("cog"), indices, tile_shape, legend)
    assert_valid_cog(path, legend.code_table[indices])


@pytest.mark.slow
@settings(max_examples=30)
@given(
    shape=st.tuples(*[st.sampled_from([5, 513, 1100, 2100])] * 2),
    tile_shape=st.tuples(*[st.sampled_from([160, 512, 1536, 4096])] * 2),
    levels_per_pass=st.integers(1, 3),
    part_size=st.sampled_from([67, 1000, 30_011]),
    max_empty_blocks=st.sampled_from([0, 2048]),
    is_bigtiff=st.booleans(),
)
def test_map_writer_gives_the_same_bytes_for_any_tiles_cells_and_parts(
    tmp_path_factory, shape, tile_shape, levels_per_pass, part_size, max_empty_blocks, is_bigtiff
):
    indices = np.full(shape, NO_CLASS, np.uint8)
    for top, left in (0, 0), (490, 1000), (1030, 500), (2040, 2040):
        patch = indices[top : top + 40, left : left + 40]
        patch[:] = generate_indices(patch.shape)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(assembly, "_MAX_EMPTY_BLOCKS", max_empty_blocks)
        monkeypatch.setattr(cog, "CLASSIC_TIFF_MAX_BYTES", 0 if is_bigtiff else 2**32)
        expected = write_indices(tmp_path_factory.mktemp("expected"), indices, shape)
        monkeypatch.setattr(indexing, "_LEVELS_PER_PASS", levels_per_pass)
        monkeypatch.setattr(multipart, "MIN_PART_BYTES", part_size)
        actual = write_indices(tmp_path_factory.mktemp("actual"), indices, tile_shape)
    assert actual.read_bytes() == expected.read_bytes()
    assert metadata.verify_map(str(actual), metadata.read_record(actual), False)
    assert_valid_cog(actual, LEGEND.code_table[indices])


@given(first=st.binary(), second=st.binary(max_size=5000))
def test_combine_checksums_equals_the_checksum_of_the_concatenation(first, second):
    checksums = map(google_crc32c.value, (first, second))
    combined = metadata.combine_checksums(*checksums, len(second))
    assert combined == google_crc32c.value(first + second)


def test_map_writer_uses_bigtiff_only_past_the_limit(tmp_path, monkeypatch):
    indices = generate_indices((700, 1100))
    with tifffile.TiffFile(path := write_indices(tmp_path, indices)) as tiff:
        assert not tiff.is_bigtiff
    monkeypatch.setattr(cog, "CLASSIC_TIFF_MAX_BYTES", path.stat().st_size)
    with tifffile.TiffFile(write_indices(tmp_path, indices)) as tiff:
        assert tiff.is_bigtiff
    assert_valid_cog(path, LEGEND.code_table[indices])


@pytest.mark.parametrize("valid_pixels", [0, 1])
def test_map_writer_omits_the_empty_blocks_of_a_large_sparse_map(
    tmp_path, monkeypatch, valid_pixels
):
    monkeypatch.setattr(assembly, "_MAX_EMPTY_BLOCKS", 4)
    indices = np.full((1500, 1500), NO_CLASS, np.uint8)
    indices[1401, 701 : 701 + valid_pixels] = 2
    path = write_indices(tmp_path, indices)
    assert_valid_cog(path, LEGEND.code_table[indices])
    with tifffile.TiffFile(path) as tiff:
        assert np.count_nonzero(tiff.pages.first.databytecounts) == valid_pixels


@pytest.mark.parametrize("legend", [LEGEND, UINT16_LEGEND])
@pytest.mark.parametrize("valid_pixels", [0, 1])
def test_map_writer_stores_empty_blocks_for_libtiff(tmp_path, legend, valid_pixels):
    indices = np.full((1500, 1500), NO_CLASS, np.uint8)
    indices[1401, 701 : 701 + valid_pixels] = 2
    path = write_indices(tmp_path, indices, legend=legend)
    assert_valid_cog(path, legend.code_table[indices])
    with tifffile.TiffFile(path) as tiff:
        assert min(min(page.databytecounts) for page in tiff.pages) > 0
    if legend is LEGEND:  # Pillow has no 16-bit palette mode
        with Image.open(path) as image:
            np.testing.assert_array_equal(image, legend.code_table[indices])


RPCS = RPC(
    **dict.fromkeys(["height_off", "lat_off", "line_off", "long_off", "samp_off"], 10.0),
    **dict.fromkeys(["height_scale", "lat_scale", "line_scale", "long_scale", "samp_scale"], 2.0),
    **{f"{a}_{b}_coeff": [1.0] + [0.25] * 19 for a in ("line", "samp") for b in ("num", "den")},
    err_bias=0.5,
    err_rand=0.25,
).to_dict()
GCPS = (0, 0, 5e5, 4e6, 0), (0, 50, 5.1e5, 4e6, 0), (40, 0, 5e5, 3.9e6, 7)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"transform": Affine(0.6, 0.1, 5e5, 0.2, -0.6, 4e6)},
        {"transform": Affine(0.6, 0, 5e5, 0, 0.6, 4e6)},
        {"pixel_is_point": True},
        {"crs": None},
        {"crs": None, "transform": Affine.identity()},
        {"transform": Affine.identity(), "gcps": GCPS},
        {"crs": None, "transform": Affine.identity(), "gcps": GCPS},
        {"crs": None, "transform": Affine.identity(), "rpcs": RPCS},
    ],
)
def test_map_writer_preserves_georeferencing(tmp_path, changes):
    grid = replace(GRID, **changes)
    path = write_indices(tmp_path, generate_indices(grid.shape), grid=grid)
    path.with_name(path.name + metadata.SIDECAR_SUFFIX).unlink()  # The TIFF alone must suffice.
    with rasterio.open(path) as dataset:
        assert read_dataset_georeference(dataset) == grid


@pytest.mark.parametrize("legend", [LEGEND, UINT16_LEGEND])
def test_map_writer_embeds_the_legend(tmp_path, legend):
    path = write_indices(tmp_path, generate_indices((9, 9)), legend=legend)
    assert metadata.read_legend(path) == legend
    with rasterio.open(path) as dataset:
        assert dataset.nodata == legend.nodata
        assert tuple(dataset.colormap(1)[code][:3] for code in legend.codes) == legend.colours
    # A VRT copy holds the category names as GDAL, and so QGIS, reads them.
    copy(path, tmp_path / "copy.vrt", driver="VRT")
    names = [
        category.text for category in ElementTree.parse(tmp_path / "copy.vrt").iter("Category")
    ]
    assert tuple(names[code] for code in legend.codes) == legend.names


def test_read_record_ignores_foreign_and_truncated_files(tmp_path):
    path = write_indices(tmp_path, generate_indices((600, 600)))
    original = path.read_bytes()
    assert metadata.read_record(path)["kind"] == "map"
    for content in b"", b"II*", b"some text", original[:8], original[:300], original[:-100]:
        path.write_bytes(content)
        assert metadata.read_record(path) is None
    tifffile.imwrite(path, np.zeros((4, 4), np.uint8))
    assert metadata.read_legend(path) is None


def test_map_writer_handles_empty_blocks_inside_a_tile(tmp_path):
    indices = generate_indices((1100, 3000))
    indices[:512, 512:1024] = indices[512:1024, 1536:2560] = NO_CLASS
    assert_valid_cog(
        write_indices(tmp_path, indices, tile_shape=(1024, 2048)), LEGEND.code_table[indices]
    )


def test_serialized_record_does_not_depend_on_key_order():
    first = metadata.serialize_record({"kind": "map", "pixels": 1}, LEGEND)
    assert metadata.serialize_record({"pixels": 1, "kind": "map"}, LEGEND) == first


def test_serialized_record_rejects_a_key_outside_the_schema():
    with pytest.raises(ValueError, match="unexpected_key"):
        metadata.serialize_record({"unexpected_key": 1}, LEGEND)


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("method", ["write_part", "seal", "commit"])
def test_publish_keeps_the_previous_files_if_interrupted(tmp_path, monkeypatch, method):
    write_indices(tmp_path, generate_indices(GRID.shape))
    expected = read_directory(tmp_path)
    original = getattr(multipart._PartialFile, method)

    def interrupt_for_the_map(file, *arguments):
        if file.path.endswith(".tif"):
            raise KeyboardInterrupt
        return original(file, *arguments)

    monkeypatch.setattr(multipart._PartialFile, method, interrupt_for_the_map)
    with pytest.raises(KeyboardInterrupt):
        write_indices(tmp_path, np.zeros(GRID.shape, np.uint8))
    assert read_directory(tmp_path) == expected


def test_publish_never_pairs_a_map_with_the_sidecar_of_another(tmp_path, monkeypatch):
    path = write_indices(tmp_path, generate_indices(GRID.shape))
    original = Path.replace
    states = []

    def rename_and_check(source, target):
        original(source, target)
        states.append(metadata.is_intact(str(path)))

    monkeypatch.setattr(Path, "replace", rename_and_check)
    write_indices(tmp_path, np.zeros(GRID.shape, np.uint8))
    assert set(states) == {True}
    assert metadata.verify_map(str(path), metadata.read_record(path), False)


def test_publish_keeps_the_permissions_of_the_previous_files(tmp_path):
    write_indices(tmp_path, generate_indices(GRID.shape))
    for path in tmp_path.iterdir():
        path.chmod(0o640)
    write_indices(tmp_path, np.zeros(GRID.shape, np.uint8))
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o640}


def test_publish_replaces_the_file_and_removes_external_overviews(tmp_path):
    path = write_indices(tmp_path, generate_indices(GRID.shape))
    content = path.read_bytes()
    (tmp_path / "map.tif.ovr").touch()
    with path.open("rb") as reader:
        write_indices(tmp_path, np.zeros(GRID.shape, np.uint8))
        assert reader.read() == content, "the map was modified in place"
    assert path.read_bytes() != content
    assert {file.name for file in tmp_path.iterdir()} == {"map.tif", "map.tif.aux.xml", "map.qml"}
