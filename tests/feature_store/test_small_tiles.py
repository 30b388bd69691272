"""Tiles that are smaller than a store's chunks."""

from collections import Counter

import pytest
from mosaics import get_mosaic_model

import mrhmm_geo as mg
from mrhmm_geo.storage import filesystem


@pytest.mark.slow
def test_classify_reads_each_chunk_once_for_many_small_tiles(ortho, tmp_path, monkeypatch):
    mg.featurize(ortho, store := tmp_path / "features.zarr")
    read_counts, read_files = Counter(), filesystem.read_files

    def count_reads(paths):
        read_counts.update(path for path in paths if "level_0/features/c" in path)
        return read_files(paths)

    monkeypatch.setattr(filesystem, "read_files", count_reads)
    summary = mg.classify(store, get_mosaic_model(), tmp_path / "map.tif", tile_size=64, workers=1)
    assert summary.tiles_run > 10
    assert set(read_counts.values()) == {1}
