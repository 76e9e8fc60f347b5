"""The cases of the block-scaled formats catch the mistakes that they were chosen for."""

import functools

import pytest
import torch

from ruda_np import reference
from tests.peers.equivalents.block_scaled import products, quantizers
from tests.peers.equivalents.block_scaled.quantizers import e2m1, e4m3


def mx(round_off, largest, top_exponent, rule="floor"):
    def scales_of(amax):
        return quantizers.microscale(amax, rule, largest, top_exponent, 1)

    return lambda x: quantizers.quantize(x, (1, 32), scales_of, round_off)


def flushed(x):
    return x.where(x.abs() >= 2**-6, 0)


def divides_zero_by_zero(x):
    values, scales = quantizers.fp8_block_quantize(x)
    is_zero = (scales == 0).repeat_interleave(128, 1)[:, : x.shape[1]]
    return values.masked_fill(is_zero, torch.nan), scales


def divides_by_the_unrounded_scale(x):
    values, _ = quantizers.quantize(x, (1, 16), lambda amax: amax / 6, e2m1)
    return values, quantizers.nvfp4_quantize(x).scales


def sums_in_bfloat16(a, a_scales, b, b_scales):
    total = 0
    for block in range(a_scales.shape[1]):
        run, one = slice(32 * block, 32 * block + 32), slice(block, block + 1)
        part = products.mxfp8_matmul(
            a[:, run].float(), a_scales[:, one], b[:, run].float(), b_scales[:, one]
        )
        total = total + part.bfloat16()
    return total


def product(function, **changes):
    def kernel(a, a_scales, b, b_scales):
        given = {"a": a.float(), "a_scales": a_scales, "b": b.float(), "b_scales": b_scales}
        return function(**given | {name: change(given[name]) for name, change in changes.items()})

    return kernel


fp8 = functools.partial(product, products.fp8_block_matmul)
FAULTS = [
    ("mxfp4_quantize", "ties", mx(lambda x: e2m1(x * (1 + 2**-20)), 6, 2)),
    ("mxfp8_quantize", "ties", mx(lambda x: e4m3(x * (1 + 2**-20)), 448, 8)),
    ("mxfp8_quantize", "subnormal_values", mx(lambda x: flushed(e4m3(x)), 448, 8)),
    ("mxfp8_quantize", "saturation", mx(lambda x: e4m3(x).where(x < 464, torch.nan), 448, 8)),
    ("mxfp4_quantize", "saturation", mx(e2m1, 6, 2, "even")),
    ("fp8_block_quantize", "zero_block", divides_zero_by_zero),
    ("nvfp4_quantize", "plain", divides_by_the_unrounded_scale),
    ("fp8_block_matmul", "subnormal_values", fp8(a=flushed)),
    ("fp8_block_matmul", "two_tiles", fp8(b_scales=lambda scales: scales[:1].expand_as(scales))),
    ("fp8_block_matmul", "far_scales", fp8(a_scales=lambda scales: scales.half().float())),
    ("mxfp8_matmul", "long_sum", sums_in_bfloat16),
]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("op", "case", "kernel"), FAULTS, ids=[f"{f[0]}/{f[1]}" for f in FAULTS])
def test_a_fault_is_caught_by_its_case(op, case, kernel, dtype):
    report = reference.check(op, kernel, framework="torch", dtype=dtype, cases=[case])
    assert not all(tensor.passed for tensor in report.cases[0].tensors), report
