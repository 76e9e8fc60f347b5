"""What `functional.attention` promises beyond the catalogue's routine tests."""

import tracemalloc

import numpy as np

import ruda_np as rn
from ruda_np import ops
from ruda_np.reference.functional.attention import attention
from tests.support.compare import assert_close
from tests.support.differentiate import normals


def test_a_query_that_sees_nothing_gives_zeros_and_its_sink():
    q, k, v = normals(*[(1, 2, 3, 4)] * 3)
    hidden = {"causal": True, "key_mask": np.zeros((1, 3), bool)}
    for sinks, expected in (None, [-np.inf, -np.inf]), (np.array([0.5, -2]), [0.5, -2]):
        output, log_sum_exp = attention(q, k, v, sinks=sinks, **hidden)
        assert not output.any()
        assert log_sum_exp[0].T.tolist() == [expected] * 3


def test_the_log_sum_exp_merges_two_halves_of_the_keys():
    q, k, v = normals((2, 5, 4), (2, 8, 4), (2, 8, 4))
    halves = [attention(q, k[:, part], v[:, part], causal=False) for part in np.s_[:3, 3:]]
    total = np.logaddexp(halves[0].log_sum_exp, halves[1].log_sum_exp)
    merged = sum(np.exp(lse - total)[..., None] * output for output, lse in halves)
    assert_close(merged, ops.flash_attention(q, k, v, causal=False), 1e-13)


def test_a_long_sequence_needs_no_square_array():
    length = 2048
    q, k, v, sinks = normals(*[(1, 1, length, 8)] * 3, (1,))

    def function(q, k, v, sinks):
        return attention(q, k, v, causal=True, sinks=sinks, soft_cap=30.0)

    with rn.use_backend("portable"):
        tracemalloc.start()
        try:
            results, pullback = rn.vjp(function, q, k, v, sinks)
            pullback(results)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < length * length * q.itemsize * 0.75
