"""Honest implementations pass the catalogue's cases: PyTorch's, JAX's and transformers'.

tests/sweeps runs them at real sizes.
"""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

import ruda_np as rn
from ruda_np import ops, reference
from tests.peers.equivalents import comparable_cases
from tests.peers.equivalents.scans import gated_delta
from tests.peers.honest import JAX_OPS, check_pytorch, head_major

DTYPES = ["float64", "float32", "bfloat16"]

# Hard cases that a peer may fail, for the faults that docs/peers.md lists. The tests at the end
# imitate each fault, so they hold whether or not the peer still has it.
PYTORCH_IS_WRONG = {("channel_norm", "bfloat16"): {"long"}}
CHUNKED_IS_WRONG = {"one_huge_gate", "erased_state"}


def failed_cases(report):
    assert not any(case.not_run for case in report.cases), report
    return {case.case for case in report.failures}


@pytest.mark.parametrize("dtype", DTYPES)
def test_pytorch_passes(record, dtype):
    cases = [case.name for case in comparable_cases(record)]
    report = check_pytorch(record, dtype, cases=cases)
    excused = PYTORCH_IS_WRONG.get((record.name, dtype), set())
    assert all(record.case(name).hard for name in excused)
    assert failed_cases(report) <= excused, report


def test_a_plain_attention_kernel_passes_and_may_name_its_dtype_as_pytorch_does():
    def attention(q, k, v, scale=None, *, causal):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)

    report = reference.check(
        "flash_attention", attention, framework="torch", dtype=torch.float32, sweep=False
    )
    assert report.passed, report


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", JAX_OPS)
def test_jax_passes(op, dtype):
    report = reference.check(op, JAX_OPS[op], framework="jax", dtype=dtype, sweep=False)
    assert failed_cases(report) == set(), report


@pytest.mark.parametrize(
    ("op", "kernel", "wrong"),
    [
        ("gated_delta_rule", qwen.torch_recurrent_gated_delta_rule, set()),
        ("chunk_gated_delta_rule", qwen.torch_chunk_gated_delta_rule, CHUNKED_IS_WRONG),
    ],
)
def test_the_gated_delta_rules_of_transformers_pass(op, kernel, wrong):
    report = reference.check(
        op, head_major(kernel), framework="torch", dtype="float32", sweep=False, save=False
    )
    assert {case.case for case in report.failures} <= wrong, report
    assert sum(bool(case.tensors) for case in report.cases) >= 15


class RunningSumOfRows(torch.autograd.Function):
    """A vector repeated for each row, whose gradient is rounded after each row's term."""

    @staticmethod
    def forward(context, vector, rows):
        return vector.repeat(rows, 1)

    @staticmethod
    def backward(context, grad):
        return sum(grad), None


def layer_norm_with_running_sums(x, weight, bias=None, eps=1e-5):
    rows = F.layer_norm(x.float(), weight.shape, eps=eps).reshape(-1, len(weight))
    y = rows * RunningSumOfRows.apply(weight, len(rows))
    if bias is not None:
        y = y + RunningSumOfRows.apply(bias, len(rows))
    return y.reshape(x.shape).to(x.dtype)


def channel_norm_with_running_sums(x, weight, bias=None, eps=1e-5):
    return layer_norm_with_running_sums(x.mT, weight, bias, eps).mT


@pytest.mark.parametrize(
    ("op", "function", "long"),
    [
        ("layer_norm", layer_norm_with_running_sums, "width=24,rows=1025"),
        ("channel_norm", channel_norm_with_running_sums, "channels=8,positions=1025"),
    ],
)
def test_a_norm_that_sums_its_gradients_in_bfloat16_is_caught(op, function, long):
    options = {"framework": "torch", "dtype": "bfloat16", "save": False}
    report = reference.check(op, function, cases=["plain", long], **options)
    assert failed_cases(report) == {long}, report
    assert not any(case.failure for case in report.cases), report


def test_our_layer_norm_counts_every_row_in_its_bias_gradient():
    x, weight, bias = (np.ones(shape, rn.bfloat16) for shape in ((65536, 2), 2, 2))
    _, pullback = rn.vjp(ops.layer_norm, x, weight, bias)
    assert pullback(x)[2][0] == 65536
    theirs = [torch.ones(n, dtype=torch.bfloat16, requires_grad=True) for n in ((512, 2), 2, 2)]
    layer_norm_with_running_sums(*theirs).sum().backward()
    assert theirs[2].grad[0] == 256


def from_running_sums(query, key, value, *, beta, log_decay, initial_state=None):
    """Takes each decay as a difference of running sums."""
    decays = log_decay.cumsum(2).diff(dim=2, prepend=torch.zeros_like(log_decay[:, :, :1]))
    return gated_delta.gated_delta_rule(
        query, key, value, beta=beta, log_decay=decays, initial_state=initial_state
    )


def test_a_chunked_rule_that_subtracts_running_sums_is_caught():
    cases = ["plain", "long", *CHUNKED_IS_WRONG]
    report = reference.check(
        "chunk_gated_delta_rule",
        from_running_sums,
        framework="torch",
        dtype="float32",
        cases=cases,
        save=False,
    )
    assert failed_cases(report) == CHUNKED_IS_WRONG, report
    assert not any(case.failure for case in report.cases), report


@pytest.mark.parametrize("gate", [-1e8, -math.inf])
def test_our_chunked_rule_keeps_the_gates_after_a_huge_one(gate):
    ones, g = torch.ones(1, 1, 2, 1), torch.tensor([[[gate, -1.0]]])
    gates = {"beta": torch.tensor([[[1.0, 0.0]]]), "log_decay": g}
    faulty, _ = from_running_sums(ones, ones, ones, **gates)
    ours, _ = ops.chunk_gated_delta_rule(
        *[ones.numpy()] * 3, **{k: v.numpy() for k, v in gates.items()}
    )
    assert ours[0, 0, 1, 0] == pytest.approx(math.exp(-1))
    assert faulty[0, 0, 1, 0] == 1 or faulty[0, 0, 1, 0].isnan()
