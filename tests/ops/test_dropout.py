import numpy as np
import pytest

import ruda_np as rn
from ruda_np import ops
from tests.support import splitmix

ONES = np.ones((6, 700), np.float32)


def test_the_judge_gives_splitmix64s_known_first_outputs():
    assert [splitmix.output(0, n) for n in (0, 1)] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_seed_gives_one_mask_everywhere_and_again_in_backward(backend, dtype):
    key, ones = splitmix.output(0, 0), ONES.astype(dtype)
    expected = [4 * splitmix.is_kept(key, n, 0.75) for n in range(ones.size)]
    with rn.use_backend(backend):
        y, pullback = rn.vjp(lambda x: ops.dropout(x, 0.75, seed=0), np.asfortranarray(ones))
        assert y.ravel().tolist() == pullback(ones)[0].ravel().tolist() == expected


def test_masks_keep_the_right_share_and_are_unrelated():
    ones = np.ones(100_000, np.float32)
    first, second = (ops.dropout(ones, 0.3, seed) > 0 for seed in (1, 2))
    assert first.mean() == pytest.approx(0.7, abs=0.005)
    for a, b in [(first, second), (first[1:], first[:-1]), (first[1:], second[:-1])]:
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.015


def test_unseeded_calls_differ_and_repeat_after_manual_seed():
    first, second = ops.dropout(ONES, 0.5), ops.dropout(ONES, 0.5)
    rn.manual_seed(0)
    assert (first != second).any()
    np.testing.assert_array_equal(ops.dropout(ONES, 0.5), first)


def test_p_of_zero_returns_the_input_and_records_nothing():
    x = rn.tensor(ONES, requires_grad=True)
    with rn.Tape() as tape:
        assert ops.dropout(x, 0.0) is x
    assert tape._entries == []


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_dropped_nan_gives_zero(backend):
    with rn.use_backend(backend):
        dropped = ops.dropout(ONES * np.nan, 0.5, seed=1) == 0
    np.testing.assert_array_equal(dropped, ops.dropout(ONES, 0.5, seed=1) == 0)


def test_a_mask_does_not_depend_on_how_rows_and_columns_are_divided():
    def part(rows, columns):
        with rn.random_step(3, rows=rows):
            x = np.ones((len(rows), 2, len(columns)), np.float32)
            ops.dropout(x, 0.5)  # a second call site must line up too
            return ops.dropout(x, 0.5, columns=(columns.start, 50))

    row_parts, column_parts = [range(2), range(2, 2), range(2, 7)], [range(21), range(21, 50)]
    parts = [[part(rows, columns) for columns in column_parts] for rows in row_parts]
    joined = np.concatenate([np.concatenate(row, axis=2) for row in parts])
    np.testing.assert_array_equal(joined, part(range(7), range(50)))


def test_recomputation_replays_the_mask():
    def function(x):
        return ops.dropout(x, 0.5) * x

    y, pullback = rn.vjp(lambda x: rn.recompute(function, x), ONES)
    np.testing.assert_array_equal(pullback(ONES)[0], 2 * y)
