"""The alignment and reuse of pooled buffers."""

import numpy as np

from mrhmm_geo._numba import buffers

SHAPE = 3000, 3001


@buffers.reuse_buffers()
def test_reuse_buffers_recycles_a_buffer_only_after_its_last_view_is_deleted():
    first = buffers.allocate_filled(SHAPE, 7, np.uint8)
    address = first.ctypes.data
    view = first[5:]
    del first
    second = buffers.allocate_filled(SHAPE, 0, np.uint8)
    assert (view == 7).all()
    assert address % 64 == 0
    assert second.ctypes.data % 64 == 0
    del view
    later_arrays = [buffers.allocate_array(SHAPE, np.uint8) for _ in range(40)]
    assert address in [array.ctypes.data for array in later_arrays]


def test_allocate_array_reuses_buffers_only_within_a_tile_and_until_the_pool_expires(monkeypatch):
    monkeypatch.setattr(buffers, "_IDLE_SECONDS", 0)
    pool = buffers._thread.pool
    pool.clear()
    buffers.allocate_array(SHAPE, "uint8")
    assert not pool.returned
    with buffers.reuse_buffers():
        address = buffers.allocate_array(SHAPE, "uint8").ctypes.data
        assert pool.returned
        assert buffers.allocate_array(SHAPE, "uint8").ctypes.data == address
    buffers._thread.expiry.join()
    assert not pool.returned
