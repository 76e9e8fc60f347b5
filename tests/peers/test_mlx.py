"""MLX's ops on the CPU pass `reference.check`, but for what docs/peers.md lists."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import ruda_np as rn
from ruda_np import ops, reference
from tests.peers import mlx_kernels as kernels

NAMES = "rms_norm layer_norm rope attention softmax logsumexp matmul cross_entropy_terms kl_terms"
KERNELS = {
    **{name: getattr(kernels, name) for name in NAMES.split()},
    **{f"{mode}_matmul": partial(kernels.quantized_matmul, mode) for mode in kernels.FORMATS},
    **{f"{mode}_quantize": partial(kernels.microscaled, mode) for mode in ("mxfp8", "mxfp4")},
    "nvfp4_quantize": partial(kernels.quantize, "nvfp4"),
}
OPTIONS = {
    "attention": {"outputs": ["output"]},
    "mxfp8_quantize": {"inputs": {"scale_rule": "ceil"}},
    "mxfp4_quantize": {"inputs": {"scale_rule": "ceil"}},
}
MLX_MAY_FAIL = {"kl_terms": {"minus_infinity"}}


def check(op, kernel, dtype, **options):
    return reference.check(op, kernel, framework="mlx", dtype=dtype, save=False, **options)


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with mx.stream(mx.cpu):
        yield


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("op", KERNELS)
def test_mlx_passes_the_catalogues_cases(op, dtype):
    report = check(op, KERNELS[op], dtype, sweep=False, **OPTIONS.get(op, {}))
    assert {case.case for case in report.failures} <= MLX_MAY_FAIL.get(op, set()), report
    assert any(case.tensors and not case.failed for case in report.cases), report


@pytest.mark.parametrize("op", ["rms_norm", "softmax", "mxfp4_matmul"])
def test_mlx_passes_at_real_sizes(op):
    report = check(op, KERNELS[op], "bfloat16")
    assert report.passed, report


def softmax_with_a_running_sum(x, dim):
    """It imitates MLX's fault, so the tests hold whether or not MLX still has it."""
    weights = np.exp(x - x.max(dim, keepdims=True))
    return weights / np.add.accumulate(weights, dim).take([-1], dim)


def test_a_softmax_that_sums_in_bfloat16_is_caught_on_long_rows_alone():
    def passes(width):
        options = {"framework": "numpy", "dtype": "bfloat16", "shapes": {"x": (4, width)}}
        return reference.check("softmax", softmax_with_a_running_sum, save=False, **options).passed

    assert passes(4)
    assert not passes(4096)


def test_our_softmax_counts_every_class_of_a_long_row():
    zeros = np.zeros((1, 4096), rn.bfloat16)
    assert ops.softmax(zeros)[0, 0] == 1 / 4096
    assert softmax_with_a_running_sum(zeros, -1)[0, 0] == 1 / 256


def test_mlxs_softmax_fails_the_check_if_and_only_if_it_has_the_fault():
    has_fault = mx.softmax(mx.zeros((1, 4096), mx.bfloat16))[0, 0].item() != 1 / 4096
    report = check("softmax", lambda x, dim: mx.softmax(x, dim), "bfloat16")
    assert report.passed != has_fault, report
