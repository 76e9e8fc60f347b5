"""The CUDA kernels against float64, at the sizes and layouts that they are written for."""

import functools

import numpy as np
import pytest

import ruda_np as rn
from ruda_np import ops
from ruda_np.backend import FLOAT32, to_host
from ruda_np.reference.evaluation import evaluate
from ruda_np.reference.records import Case
from tests.cuda import workloads
from tests.cuda.support import emulated_only, normal
from tests.cuda.workloads import CASES, record_and_case
from tests.support.catalogue_checks import assert_matches_float64


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("op", "name"), [(op, name) for op in CASES for name in CASES[op]])
def test_matches_float64(op, name, dtype):
    assert_matches_float64(*record_and_case(op, name), dtype, device="cuda")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rule", [workloads.delta, workloads.kda])
def test_a_strongly_decayed_state_keeps_its_gradient(rule, dtype):
    """It is near e^−28, which the float16 operand of a product cannot hold."""
    record, _ = record_and_case("chunk_gated_delta_rule", "strong decay")
    case = Case("with a state", workloads.with_decays(rule(70, 16, 16), -28.0))
    assert_matches_float64(record, case, dtype, device="cuda")


@pytest.mark.parametrize(
    ("op", "name", "kernels"),
    [
        ("chunk_gated_delta_rule", "heads of 64", "prepare scan_forward scan_backward gradients"),
        ("chunk_gated_delta_rule", "one token", "step forward backward gather gather"),
        (
            "chunk_gated_delta_rule",
            "KDA, odd heads",
            "forward forward backward gather gather gather",
        ),
        (
            "chunk_gated_delta_rule",
            "KDA, heads of 64",
            "prepare scan_forward scan_backward gradients",
        ),
        ("chunk_gated_delta_rule", "KDA, a step", "step forward backward gather gather"),
        ("flash_attention", "causal", "forward statistics key_gradients query_gradient"),
    ],
)
def test_the_intended_kernels_run(launched, op, name, kernels):
    record, case = record_and_case(op, name)
    evaluate(record, record.arguments(case, "float16"), device="cuda")
    for found, expected in zip(launched(), kernels.split(), strict=True):
        assert found.endswith(expected)


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
def test_views_of_one_projection_give_the_same_bits(backend, offset):
    """As layers pass them: token-major, and cut from one array."""
    arguments = workloads.delta(70, 16, 16, batch=2, heads=2, initial_state=None, l2norm=True)
    names = ("query", "key", "value")
    plain = {name: backend.asarray(arguments[name], "bfloat16") for name in names}
    gates = {name: backend.asarray(arguments[name], FLOAT32) for name in ("beta", "log_decay")}
    fused = backend.zeros((2, 70, 2, 56), plain["key"].dtype).swapaxes(1, 2)
    views = [fused[..., start : start + 16] for start in range(offset, 48, 16)]
    for view, array in zip(views, plain.values(), strict=True):
        view[...] = array

    for op in (
        functools.partial(ops.flash_attention, causal=True),
        lambda *arrays: ops.chunk_gated_delta_rule(*arrays, **gates, l2norm=True).output,
    ):
        found = op(*views)
        np.testing.assert_array_equal(to_host(found), to_host(op(*plain.values())))
        assert offset or found.swapaxes(1, 2).flags.c_contiguous


def test_backward_finds_the_weights_of_huge_scores_again(backend):
    """Each query sees its own key alone. A fused multiply-add would miss the peak by hundreds."""
    q = backend.asarray(1e5 * np.diag(1 + np.arange(8) / 8)[None, None], "bfloat16")
    v, grad = (backend.asarray(normal(1, 1, 8, 8, seed=seed), "bfloat16") for seed in (1, 2))
    _, pullback = rn.vjp(functools.partial(ops.flash_attention, causal=True), q, q, v)
    np.testing.assert_array_equal(to_host(pullback(grad)[2]), to_host(grad))


def test_the_stride_of_a_single_token_does_not_matter(backend):
    q = backend.asarray(normal(1, 1, 1, 9), "bfloat16")[..., :8]
    np.testing.assert_array_equal(to_host(ops.flash_attention(q, q, q, causal=True)), to_host(q))


@emulated_only
@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("chunk_gated_delta_rule", "heads of 128, grouped"),
        ("chunk_gated_delta_rule", "heads of 256"),
        ("chunk_gated_delta_rule", "KDA, heads of 128, grouped"),
        ("chunk_gated_delta_rule", "KDA, four slices of keys"),
        ("flash_attention", "heads of 128, grouped"),
        ("flash_attention", "heads of 256"),
    ],
)
def test_a_card_with_little_shared_memory(op, name):
    with workloads.little_shared_memory():
        assert_matches_float64(*record_and_case(op, name), "bfloat16", device="cuda")
