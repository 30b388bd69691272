"""The spatial index agrees with a linear search, and packing keeps neighbours together."""

from hypothesis import given
from hypothesis import strategies as st

from mrhmm_geo.imagery.window_index import UNBOUNDED_WINDOW, WindowIndex, pack_windows
from mrhmm_geo.window import Window, compute_union

WINDOWS = st.builds(
    lambda top, left, height, width: Window(top, left, top + height, left + width),
    *[st.integers(-20, 20)] * 2,
    *[st.integers(1, 15)] * 2,
)


@given(st.lists(WINDOWS | st.just(UNBOUNDED_WINDOW), max_size=30), WINDOWS)
def test_find_intersecting_matches_a_linear_search(windows, query):
    expected = [index for index, window in enumerate(windows) if window.intersect(query).size]
    assert WindowIndex(windows).find_intersecting(query) == expected


def test_pack_windows_forms_squares_on_a_grid():
    windows = list(Window(0, 0, 16, 16).iter_tiles(1, 1))
    groups = pack_windows(windows, 16)
    unions = [compute_union([windows[index] for index in group]) for group in groups]
    assert unions == list(Window(0, 0, 16, 16).iter_tiles(4, 4))
