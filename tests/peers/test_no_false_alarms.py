"""Honest implementations pass `reference.check`: PyTorch's, JAX's and transformers'."""

import inspect
import math

import jax
import jax.numpy as jnp
import pytest
import torch
from torch.nn import functional as F
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

from ruda_np import ops, reference
from tests.peers.equivalents import comparable_cases, equivalent_of
from tests.peers.honest import widening

DTYPES = ["float64", "float32", "bfloat16"]

# Hard cases on which a peer really is wrong. docs/checking.md lists each, with a minimal input that
# is tested below.
PYTORCH_IS_WRONG = {
    ("channel_norm", "bfloat16"): {"long"},
    ("layer_norm", "bfloat16"): {"many_rows"},
}
CHUNKED_IS_WRONG = {"one_huge_gate", "erased_state"}


def failed_cases(report):
    assert not any(case.not_run for case in report.cases), report
    return {case.case for case in report.failures}


@pytest.mark.parametrize("dtype", DTYPES)
def test_pytorch_passes(record, dtype):
    """PyTorch's own op runs in the dtype. A form that a test wrote widens, as a kernel would."""
    function = equivalent_of(record)
    if not record.torch or record.wide:
        function = widening(record, function)

    def by_name(*arrays, **options):
        return function(
            **dict(zip(inspect.signature(record.function).parameters, arrays, strict=False)),
            **options,
        )

    cases = [case.name for case in comparable_cases(record)]
    report = reference.check(record.name, by_name, framework="torch", dtype=dtype, cases=cases)
    excused = PYTORCH_IS_WRONG.get((record.name, dtype), set())
    assert all(record.case(name).hard for name in excused)
    assert failed_cases(report) <= excused, report


def test_a_plain_attention_kernel_passes_and_may_name_its_dtype_as_pytorch_does():
    def attention(q, k, v, scale=None, *, causal):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)

    report = reference.check("flash_attention", attention, framework="torch", dtype=torch.float32)
    assert report.passed, report


def jax_layer_norm(x, weight, bias=None, eps=1e-5):
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    y = jax.nn.standardize(wide, epsilon=eps, algorithm="stable") * weight
    return (y if bias is None else y + bias).astype(x.dtype)


JAX_OPS = {
    "bmm": jnp.matmul,
    "cumsum": lambda x, dim: jnp.cumsum(x, dim),
    "gelu": lambda x, approximate="tanh": jax.nn.gelu(x, approximate == "tanh"),
    "layer_norm": jax_layer_norm,
    "log_softmax": lambda x, dim=-1: jax.nn.log_softmax(x, dim),
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "softmax": lambda x, dim=-1: jax.nn.softmax(x, dim),
    "softplus": jax.nn.softplus,
    "tanh": jnp.tanh,
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", JAX_OPS)
def test_jax_passes(op, dtype):
    report = reference.check(op, JAX_OPS[op], framework="jax", dtype=dtype)
    assert failed_cases(report) == set(), report


def head_major(kernel):
    def function(query, key, value, *, beta, log_decay, initial_state=None, l2norm=False, **size):
        if size.keys() - {"chunk_size"}:
            raise NotImplementedError
        query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (query, key))
        query, key, value, beta, g = (
            x.transpose(1, 2) for x in (query, key, value, beta, log_decay)
        )
        output, state = kernel(
            query,
            key,
            value,
            g=g,
            beta=beta,
            initial_state=initial_state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=l2norm,
            **size,
        )
        return output.transpose(1, 2), state

    return function


@pytest.mark.parametrize(
    ("op", "kernel", "wrong"),
    [
        ("gated_delta_rule", qwen.torch_recurrent_gated_delta_rule, set()),
        ("chunk_gated_delta_rule", qwen.torch_chunk_gated_delta_rule, CHUNKED_IS_WRONG),
    ],
)
def test_the_gated_delta_rules_of_transformers_pass(op, kernel, wrong):
    report = reference.check(op, head_major(kernel), framework="torch", dtype="float32")
    assert {case.case for case in report.failures} == wrong, report
    assert sum(bool(case.tensors) for case in report.cases) >= 15


def test_pytorch_sums_the_bias_gradient_of_layer_norm_in_bfloat16():
    x, weight, bias = (torch.ones(n, dtype=torch.bfloat16) for n in ((65536, 2), 2, 2))
    F.layer_norm(x, (2,), weight, bias.requires_grad_()).sum().backward()
    assert bias.grad[0] <= 256 * torch.get_num_threads() < 65536


@pytest.mark.parametrize("gate", [-1e8, -math.inf])
def test_the_chunked_rule_of_transformers_loses_the_gates_after_a_huge_one(gate):
    ones, g = torch.ones(1, 1, 2, 1), torch.tensor([[[gate, -1.0]]])
    gates = {"beta": torch.tensor([[[1.0, 0.0]]]), "log_decay": g}
    theirs, _ = head_major(qwen.torch_chunk_gated_delta_rule)(ones, ones, ones, **gates)
    ours, _ = ops.chunk_gated_delta_rule(
        *[ones.numpy()] * 3, **{k: v.numpy() for k, v in gates.items()}
    )
    assert ours[0, 0, 1, 0] == pytest.approx(math.exp(-1))
    assert theirs[0, 0, 1, 0] == 1 or theirs.isnan().all()
