import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ruda_np as rn
from ruda_np import ops
from tests.support.catalogue_checks import strided
from tests.support.compare import assert_close
from tests.support.differentiate import assert_backends_agree, normals, value_and_gradients


def test_the_plan_is_a_stable_sort_by_expert():
    plan = ops.moe_expert_plan([[1, 0], [1, 2]], 3)
    assert {name: part.tolist() for name, part in plan._asdict().items()} == {
        "packed_slot": [1, 0, 2, 3],
        "packed_token": [0, 0, 1, 1],
        "packed_expert": [0, 1, 1, 2],
        "inverse": [1, 0, 2, 3],
        "counts": [1, 2, 1],
        "offsets": [0, 1, 3, 4],
    }


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@given(st.lists(st.sampled_from([-np.inf, -1, 0, 2, np.inf]), min_size=1), st.integers(1, 9))
def test_top_k_takes_the_lower_index_of_equals(backend, row, k):
    with rn.use_backend(backend):
        values, indices = ops.top_k(np.array(row, float), k)
    assert indices.tolist() == sorted(range(len(row)), key=lambda index: -row[index])[:k]
    assert values.tolist() == sorted(row, reverse=True)[:k]


def test_top_k_ranks_integers_exactly(each_backend):
    values, indices = ops.top_k(np.array([2**60, -1, 2**60 + 1, 2**60]), 3)
    assert values.tolist() == [2**60 + 1, 2**60, 2**60]
    assert indices.tolist() == [2, 0, 3]


def test_top_k_values_pass_their_gradient_to_the_chosen():
    _, pullback = rn.vjp(lambda x: ops.top_k(x, 2).values, np.array([1.0, 3, 2]))
    assert pullback(np.array([5.0, 7]))[0].tolist() == [0, 5, 7]


def test_a_lone_route_has_weight_one_and_passes_no_gradient():
    probs = np.array([[0.3, 0.7], [0.9, 0.1]])
    weights, dprobs = value_and_gradients(lambda p: ops.moe_route_weights(p, [[1], [0]]), probs)
    assert weights.tolist() == [[1], [1]]
    assert not dprobs.any()


@given(
    tokens=st.integers(0, 40),
    experts=st.integers(1, 300),
    routes=st.integers(1, 4),
    widths=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    layout=st.sampled_from([np.asarray, strided]),
)
def test_the_nodes_together_equal_a_sum_over_each_tokens_experts(
    tokens, experts, routes, widths, layout
):
    inputs, outputs = widths
    chosen = np.random.default_rng(0).integers(experts, size=(tokens, min(routes, experts)))
    shapes = (tokens, inputs), (tokens, experts), (experts, outputs, inputs), (experts, outputs)
    x, logits, weight, bias = map(layout, normals(*shapes))
    probs, plan = np.exp(logits), ops.moe_expert_plan(layout(chosen), experts)

    def mixture(x, probs, weight, bias):
        packed = ops.moe_gather(x, plan.packed_token, plan.inverse)
        packed = ops.grouped_linear_m(packed, weight, bias, plan.offsets)
        gate = ops.moe_route_weights(probs, chosen)
        return ops.moe_combine(packed, gate, plan.inverse, plan.packed_slot)

    gate = np.take_along_axis(probs, chosen, 1)
    results = np.einsum("tkoi,ti->tko", weight[chosen], x) + bias[chosen]
    expected = np.einsum("tk,tko->to", gate / gate.sum(1, keepdims=True), results)
    y, _, _, dweight, dbias = value_and_gradients(mixture, x, probs, weight, bias)
    assert_close(y, expected, 1e-12)
    assert not dweight[plan.counts == 0].any()
    assert not dbias[plan.counts == 0].any()
    rn.gradcheck(mixture, x, probs, weight, bias, directions=1)


def test_experts_larger_than_a_block():
    arrays = normals((800, 530), (3, 520, 530), (3, 520))
    assert_backends_agree(lambda *given: ops.grouped_linear_m(*given, [0, 1, 1, 800]), *arrays)
