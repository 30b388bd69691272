"""The sieve filter of the minimum mapping unit."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rasterio.crs import CRS
from rasters import UTM, make_transform
from scipy import ndimage

from mrhmm_geo.errors import InputError
from mrhmm_geo.geo.georeference import Georeference
from mrhmm_geo.hmm.inference import DecodedTile
from mrhmm_geo.legend import NO_CLASS, Legend
from mrhmm_geo.options import MapOptions, parse_options
from mrhmm_geo.prediction.sieve import (
    MAX_AREA,
    compute_first_pass_halo,
    parse_min_area,
    resolve_min_area,
    sieve_classes,
    sieve_tile,
)
from mrhmm_geo.window import Window


def generate_speckle(seed, shape):
    noise = np.random.default_rng(seed).normal(size=(3, *shape))
    return ndimage.gaussian_filter(noise, (0, 1, 1)).argmax(0).astype("u1")


def compute_component_sizes(classes):
    """Return the size of each pixel's component."""
    sizes = np.zeros(classes.shape, int)
    for value in np.unique(classes):
        labels, _ = ndimage.label(classes == value)
        sizes += np.where(labels, np.bincount(labels.ravel())[labels], 0)
    return sizes


def check_sieved_tile(classes, tile, min_area):
    """Assert that `tile` equals the sieved full map, and return the classified windows."""
    windows = []

    def classify_window(window):
        windows.append(window)
        return DecodedTile(classes[window.slices], np.full(window.shape, 70, np.uint8), None, {})

    actual = sieve_tile(classify_window, tile, Window.from_shape(classes.shape), min_area)
    expected = sieve_classes(classes, min_area)[0][tile.slices]
    np.testing.assert_array_equal(actual.classes, expected)
    np.testing.assert_array_equal(actual.confidence, 70 * (expected == classes[tile.slices]))
    return windows


@given(seed=st.integers(0, 99), min_area=st.integers(2, 60))
def test_sieve_classes_removes_only_small_components(seed, min_area):
    classes = generate_speckle(seed, (70, 90))
    sieved, _ = sieve_classes(classes, min_area)
    is_large = compute_component_sizes(classes) >= min_area
    assert not is_large.all()
    np.testing.assert_array_equal(sieved[is_large], classes[is_large])
    assert compute_component_sizes(sieved).min() >= min_area


@given(seed=st.integers(0, 99), min_areas=st.tuples(*[st.integers(0, 40)] * 3))
def test_sieve_classes_applies_the_area_of_each_class(seed, min_areas):
    classes = generate_speckle(seed, (70, 90))
    sieved, _ = sieve_classes(classes, min_areas)
    is_large = compute_component_sizes(classes) >= np.take(min_areas, classes)
    np.testing.assert_array_equal(sieved[is_large], classes[is_large])
    assert (compute_component_sizes(sieved) >= np.take(min_areas, sieved)).all()
    check_sieved_tile(classes, Window(30, 40, 60, 70), min_areas)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("Roof=20m2", (80, 0, 0)),
        ("10, roof = 20 m², 7=0", (80, 10, 0)),
        ("sand, dry=5", (0, 5, 0)),
        ({"*": 4, 7: "2m2"}, (4, 4, 8)),
        ({"*": 4}, 4),
    ],
)
def test_resolve_min_area_finds_classes_by_name_or_code(value, expected):
    legend = Legend.from_names({1: "roof", 2: "sand, dry", 7: "road"})
    grid = Georeference((10, 10), make_transform(size=0.5), CRS.from_user_input(UTM).to_wkt())
    option = parse_options(MapOptions, {"min_area": value})["min_area"]
    assert resolve_min_area(option, legend, grid) == expected


def test_parse_options_rejects_a_decimal_comma_in_min_area():
    with pytest.raises(InputError, match="decimal point"):
        parse_options(MapOptions, {"min_area": "roof=20,5m2"})


def test_resolve_min_area_names_an_unknown_class():
    grid = Georeference((10, 10), make_transform(), None)
    with pytest.raises(InputError, match="'rof'; expected one of roof"):
        resolve_min_area({"rof": 5}, Legend.from_names({1: "roof"}), grid)


def test_sieve_classes_keeps_a_component_of_exactly_min_area():
    classes = np.zeros((9, 30), np.uint8)
    classes[2, 1:11] = 1
    classes[6, 1:10] = 2
    np.testing.assert_array_equal(sieve_classes(classes, 10)[0], np.where(classes == 2, 0, classes))


def test_sieve_classes_keeps_nodata_and_islands_in_it():
    classes = np.full((9, 20), NO_CLASS, np.uint8)
    classes[4, 2] = 1
    classes[:, 10:] = 0
    classes[4, 15] = NO_CLASS
    np.testing.assert_array_equal(sieve_classes(classes, 5)[0], classes)


@pytest.mark.slow
@given(seed=st.integers(0, 99), min_area=st.integers(2, 400), top=st.sampled_from([0, 300]))
def test_sieve_tile_equals_the_full_map(seed, min_area, top):
    classes, first, second = (generate_speckle(seed + index, (650, 450)) for index in range(3))
    classes[first + second == 0] = NO_CLASS
    check_sieved_tile(classes, Window(top, 290, top + 50, 360), min_area)


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize(("length", "pass_count"), [(200, 1), (599, 2), (600, 2)])
def test_sieve_tile_needs_a_second_pass_only_for_a_long_component(
    quarter_turns, length, pass_count
):
    classes = np.zeros((1500, 1500), np.uint8)
    classes[750, 790 : 790 + length] = 1
    tile = Window(700, 700, 800, 800)
    windows = check_sieved_tile(np.rot90(classes, quarter_turns), tile, 600)
    assert len(windows) == pass_count
    assert windows[0] == tile.pad(compute_first_pass_halo(600))


def test_parse_min_area_converts_square_metres_up_to_the_limit():
    grid = Georeference((9, 9), make_transform(size=0.3), CRS.from_string(UTM).to_wkt())
    pixel_counts = [parse_min_area(area, grid) for area in (7, "0.9m2", "1m2", "90m2")]
    assert pixel_counts == [7, 10, 12, 1000]
    for area in MAX_AREA + 1, "91m2":
        with pytest.raises(InputError, match=str(MAX_AREA)):
            parse_min_area(area, grid)
    with pytest.raises(InputError, match="no CRS"):
        parse_min_area("20m2", Georeference((9, 9), make_transform()))
