"""Expansion of directories and glob patterns into files."""

from pathlib import Path

import pytest

from mrhmm_geo.errors import InputError
from mrhmm_geo.storage.listing import RASTER_SUFFIXES, Listing, expand_path, find_rasters


@pytest.fixture
def directory(tmp_path):
    directory = tmp_path / "tiles[1]"
    (directory / "nested.tif").mkdir(parents=True)
    for name in "B10.tif", "B2.tif", "B2.tfw", ".hidden.tif":
        (directory / name).touch()
    return directory


def test_expand_path_returns_none_for_a_file(directory):
    assert expand_path(str(directory / "B2.tif"), RASTER_SUFFIXES) is None


def test_expand_path_lists_every_entry_of_a_directory(directory):
    listing = expand_path(str(directory), RASTER_SUFFIXES)
    assert set(map(Path, listing.paths)) == set(directory.iterdir())
    assert not listing.is_pattern


def test_expand_path_accepts_brackets_in_a_directory_name(directory):
    expected = Listing([str(directory / "B2.tfw")], is_pattern=True)
    assert expand_path(f"{directory}/*.tfw", RASTER_SUFFIXES) == expected


@pytest.mark.parametrize("pattern", ["", "*"])
def test_find_rasters_returns_visible_rasters_in_natural_order(directory, pattern):
    paths = find_rasters(directory / pattern)
    assert [Path(path).name for path in paths] == ["B2.tif", "B10.tif"]


def test_find_rasters_names_an_argument_without_rasters(directory):
    with pytest.raises(InputError, match="absent"):
        find_rasters([directory, directory / "absent"])
