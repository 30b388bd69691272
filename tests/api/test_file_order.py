"""File names and argument order change neither a mosaic nor its map."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from affine import Affine
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from models import generate_scene
from mosaics import get_mosaic_model, read_first_band
from rasters import make_transform, write_raster

import mrhmm_geo as mg
from mrhmm_geo.errors import InputError
from mrhmm_geo.imagery.scan import scan_mosaic

SIZE = 160
# Top, left and size. They overlap, leave gaps, and include a patch and one footprint twice.
FOOTPRINTS = [
    (0, 0, SIZE),
    (0, 120, SIZE),
    (130, 60, SIZE),
    (330, 0, SIZE),
    (330, 0, SIZE),
    (40, 20, 64),
    (200, 300, SIZE),
]
FILE_INDICES = range(len(FOOTPRINTS))


def write_files(directory, gains, seed):
    """Write each footprint with different imagery, and a hole of nodata at a random position."""
    rng = np.random.default_rng(seed)
    paths = []
    for index, ((top, left, size), gain) in enumerate(zip(FOOTPRINTS, gains, strict=True)):
        pixels = (generate_scene(size, size, seed + index)[0] * gain).clip(1, 255).astype("uint8")
        row, column = rng.integers(0, size - 20, 2)
        pixels[:, row : row + 20, column : column + 20] = 0
        if FOOTPRINTS.count((top, left, size)) > 1:  # so that neither hides the other
            pixels[:, :, slice(0, 50) if index % 2 else slice(-50, None)] = 0
        paths.append(
            write_raster(
                directory / f"{index}.tif", pixels, transform=make_transform(top, left), nodata=0
            )
        )
    return paths


def read_mosaic(paths, **options):
    source = scan_mosaic(paths, **options)
    return source.read(source.georeference.window)[0]


@pytest.mark.slow
@settings(max_examples=6, phases=[Phase.generate])
@given(
    gains=st.tuples(*(st.sampled_from([1.0, 0.7, 1.3]) for _ in FILE_INDICES)),
    names=st.permutations(FILE_INDICES).filter(lambda names: names != sorted(names)),
    argument_order=st.permutations(FILE_INDICES),
    seed=st.integers(0, 1000),
)
def test_classify_is_independent_of_file_names_and_order(gains, names, argument_order, seed):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        paths = write_files(directory, gains, seed)
        renamed = [
            shutil.copy(paths[index], directory / f"renamed_{names[index]}.tif")
            for index in argument_order
        ]
        expected = mg.predict(paths, get_mosaic_model()).values
        mg.classify(renamed, get_mosaic_model(), directory / "map.tif", workers=1)
        np.testing.assert_array_equal(read_first_band(directory / "map.tif"), expected)
        np.testing.assert_array_equal(
            mg.predict(mg.open_mosaic(renamed), get_mosaic_model()), expected
        )


@pytest.mark.parametrize("names", ["abcd", "dcba"])
def test_scan_orders_files_by_size_then_row_then_column(tmp_path, names):
    expected = [(20, 20, 24, 24), (0, 0, 16, 16), (0, 12, 16, 28), (12, 0, 28, 16)]
    for name, (top, left, bottom, right) in zip(names, expected, strict=True):
        pixels = np.full((bottom - top, right - left), 9, "uint8")
        write_raster(tmp_path / f"{name}.tif", pixels, transform=make_transform(top, left))
    assert [window for _, window in scan_mosaic(tmp_path).footprints] == expected


def test_scan_orders_identical_footprints_by_their_pixels(tmp_path):
    first = generate_scene(400, 400, 0)[0]
    second = first.copy()
    second[:, 0, 0] += 1
    for name, pixels in ("x/a", first), ("x/b", second), ("y/a", second), ("y/b", first):
        write_raster(tmp_path / f"{name}.tif", pixels)
    np.testing.assert_array_equal(read_mosaic(tmp_path / "x"), read_mosaic(tmp_path / "y"))


def test_scan_breaks_a_tie_for_the_reference_grid_regardless_of_names(tmp_path):
    transforms = make_transform(), make_transform(0, 40) @ Affine.translation(0.4, 0)
    for directory, names in ("x", "ab"), ("y", "ba"):
        for name, transform in zip(names, transforms, strict=True):
            write_raster(
                tmp_path / directory / f"{name}.tif",
                generate_scene(40, 40, 0)[0],
                transform=transform,
            )
    first, second = (scan_mosaic(tmp_path / name, resample=True).georeference for name in "xy")
    assert first == second


def test_scan_rejects_a_second_date_of_the_same_footprint(tmp_path):
    for seed in range(2):
        write_raster(tmp_path / f"{seed}.tif", generate_scene(64, 64, seed)[0])
    with pytest.raises(InputError, match="would be ignored"):
        scan_mosaic(tmp_path)
