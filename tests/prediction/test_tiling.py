"""The choice of tile shapes, and the tiles that cover a mosaic."""

from types import SimpleNamespace

import numpy as np
import pytest
from affine import Affine

from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.imagery.source import Footprint, Profile
from mrhmm_geo.prediction import tiling
from mrhmm_geo.window import Window


def make_source(shape, block_shape=(512, 512), band_count=3, dtype="uint8"):
    return SimpleNamespace(
        georeference=Georeference(shape, Affine.identity()),
        profile=Profile(dtype, (None,) * band_count, band_count),
        bytes_per_pixel=band_count * np.dtype(dtype).itemsize + 1,
        block_shape=block_shape,
        footprints=[Footprint("file", Window.from_shape(shape))],
    )


def test_tile_shape_is_large_unless_workers_would_idle():
    assert tiling.choose_tile_shape(make_source((30_000, 30_000)), thread_count=2) == (3072, 3072)
    small_shape = tiling.choose_tile_shape(make_source((30_000, 30_000)), thread_count=100)
    assert tiling.count_tiles(small_shape, Window(0, 0, 30_000, 30_000)) >= 400


@pytest.mark.parametrize("block_shape", [(512, 512), (1, 90_000)])
def test_tile_shape_fits_the_memory_budget(block_shape):
    source = make_source((90_000, 90_000), block_shape, 16, "float32")
    rows, columns = tiling.choose_tile_shape(source, halo=192, bytes_per_pixel=30)
    assert tiling.MAX_TILE_BYTES / 3 < (rows + 384) * (columns + 384) * 95 <= tiling.MAX_TILE_BYTES


def test_tile_shape_follows_strips():
    assert tiling.choose_tile_shape(make_source((9000, 20_000), (1, 20_000)), halo=128)[1] >= 20_000


def test_occupied_tiles_cover_the_footprints_in_an_area_once():
    area = Window(5, 7, 95, 70)
    footprints = [Window(0, 0, 40, 30), Window(80, 60, 200, 200)]
    count = np.zeros((200, 200), int)
    for tile in tiling.list_occupied_tiles(footprints, (32, 32), area):
        count[tile.slices] += 1
    for window in footprints:
        assert (count[window.intersect(area).slices] == 1).all()
    assert count.sum() == count[area.slices].sum()
    assert count.sum() == 64 * 32 + 26 * 31
