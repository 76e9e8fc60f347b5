import numpy as np

from ruda_np.backend import BFLOAT16, FLOAT32, get_backend
from ruda_np_cpu import buffers
from ruda_np_cpu.buffers import BufferPool

MEGA = 1 << 18  # float32 elements in a megabyte


def test_a_block_is_reused_only_when_its_last_view_is_gone():
    pool = BufferPool()
    array = pool.take(MEGA, FLOAT32)
    address, view = array.ctypes.data, array.reshape(64, -1).T[3:].view(np.int32)
    assert address % 64 == 0
    del array
    other = pool.take(MEGA, FLOAT32)
    assert not np.shares_memory(other, view)
    del view
    assert pool.take(2 * MEGA - 10, BFLOAT16).ctypes.data == address


def test_memory_stays_flat_over_varying_shapes():
    pool, rng = BufferPool(), np.random.default_rng(0)
    for _ in range(1000):
        arrays = [pool.take(int(size), FLOAT32) for size in rng.integers(MEGA, 20 * MEGA, 4)]
        assert pool.held_bytes <= (4 * 30 + 32) << 20
        del arrays


def test_small_blocks_make_room_before_an_older_large_one():
    pool = BufferPool()
    large, small = pool.take(40 * MEGA, FLOAT32), [pool.take(MEGA, FLOAT32) for _ in range(40)]
    large[...] = 7
    del large, small
    others = [pool.take(2 * MEGA, FLOAT32) for _ in range(30)]
    assert pool.held_bytes <= (80 + 32) << 20
    del others
    assert (pool.take(40 * MEGA, FLOAT32) == 7).all()


def test_blocks_that_stay_idle_are_freed(monkeypatch):
    pool = BufferPool()
    pool.take(8 * MEGA, FLOAT32)
    monkeypatch.setattr(buffers, "_IDLE_SECONDS", 0.0)
    pool.take(MEGA, FLOAT32)
    assert pool.held_bytes == 1 << 20


def test_idle_blocks_are_freed_on_request_and_lent_ones_are_not():
    pool = BufferPool()
    kept = pool.take(MEGA, FLOAT32)
    pool.take(8 * MEGA, FLOAT32)
    pool.free_idle()
    assert pool.held_bytes == kept.nbytes


def test_zeros_are_zero_in_a_reused_block():
    backend = get_backend("cpu")
    backend.empty((300, 301), FLOAT32)[...] = np.nan
    zeros = backend.zeros((np.int64(300), 301), FLOAT32)
    assert zeros.shape == (300, 301)
    assert zeros.flags.c_contiguous
    assert not zeros.any()
