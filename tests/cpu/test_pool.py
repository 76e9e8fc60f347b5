from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import types

from ruda_np_cpu.runtime import block_count, parallel
from tests.cpu.support import output_of, start_python, threads

HEAVY = 1 << 20

_sleep = types.ExternalFunction("usleep", types.intc(types.uintc))


@parallel
def count_visits(start, stop, visits, forbidden):
    for i in range(start, stop):
        if i == forbidden:
            raise ValueError("a forbidden item")
        visits[i] += 1


@parallel
def meet(start, stop, arrived, met):
    """Each item waits, for a bounded time, until all have begun."""
    for i in range(start, stop):
        arrived[i] = 1
        for _ in range(20_000):
            if arrived.sum() == len(arrived):
                met[i] = 1
                break
            _sleep(1000)


def visits_after(runs, count):
    visits = np.zeros(count, np.int64)
    for _ in range(runs):
        count_visits.run(count, HEAVY, visits, -1)
    return visits


def all_threads_meet(count):
    arrived, met = np.zeros((2, count), np.int64)
    meet.run(count, HEAVY, arrived, met)
    return met.all()


@pytest.mark.parametrize("thread_count", [1, 2, 3])
@pytest.mark.parametrize("count", [0, 1, 2, 7, 1000])
def test_each_item_runs_once(thread_count, count):
    with threads(thread_count):
        assert visits_after(20, count).tolist() == [20] * count


def test_two_threads_may_call_at_once():
    with threads(3), ThreadPoolExecutor(2) as callers:
        for visits in callers.map(visits_after, [300] * 2, [50, 61]):
            assert (visits == 300).all()


def test_an_error_in_any_piece_reaches_the_caller_and_leaves_the_pool_usable():
    with threads(3):
        for forbidden in 0, 99:
            with pytest.raises(ValueError, match="a forbidden item"):
                count_visits.run(100, HEAVY, np.zeros(100, np.int64), forbidden)
        assert (visits_after(1, 100) == 1).all()


def test_workers_run_together_sleep_wake_and_come_back_after_a_fork():
    code = """
        import os, time
        from ruda_np_cpu.runtime import pool
        from tests.cpu.test_pool import all_threads_meet

        assert all_threads_meet(3)
        while pool._board[pool._SLEEPERS] < 2:
            time.sleep(0.01)
        assert all_threads_meet(3)
        if not (child := os.fork()):
            raise SystemExit(0 if all_threads_meet(3) else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert all_threads_meet(3)
    """
    output_of(start_python(code, RUDA_NP_NUM_THREADS="3"))


def test_reductions_are_cut_the_same_way_for_any_thread_count():
    with threads(1):
        alone = block_count(5000, 128)
    with threads(7):
        assert block_count(5000, 128) == alone > 1
    assert block_count(0, 128) == block_count(3, 5) == 1
