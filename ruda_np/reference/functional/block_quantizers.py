"""Quantizers to the block-scaled formats. They work in float32 whatever the dtype, as kernels do.

A block's scale follows from its largest magnitude, amax, by a rule on which stacks differ. Each
value is then x / scale, rounded to nearest with ties to even, and saturating. A last block may be
short. A block whose scale is 0 gives zeros, and one that holds a NaN or an infinity gives NaN.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from ruda_np.autograd import Node, Operand
from ruda_np.backend import FLOAT32, Array, HostArray, work_dtype
from ruda_np.ops import checks as check
from ruda_np.reference.functional.block_formats import (
    E4M3,
    FP8_BLOCK,
    MXFP4,
    MXFP8,
    NVFP4,
    BlockFormat,
    Element,
)

ScaleRule: TypeAlias = Literal["floor", "ceil", "even"]


class Quantized(NamedTuple):
    values: Operand
    scales: Operand


def fp8_block_quantize(
    x: Operand, *, block_rows: int = 1, power_of_two: bool = False, min_scale: float = 0.0
) -> Quantized:
    """E4M3 values, and the scale max(amax / 448, min_scale) of each `block_rows`×128.

    x [M, K] → values [M, K] and scales [⌈M/block_rows⌉, ⌈K/128⌉]. DeepSeek-V3 has 1 row for
    activations and 128 for weights. `power_of_two` rounds each scale up to E8M0. Values round to
    nearest even, in float32. A block of zeros gives zeros.
    """
    op = "fp8_block_quantize"
    block_rows = check.integer(op, "block_rows", block_rows)
    least = check.non_negative(op, "min_scale", min_scale)

    def scales_of(amax: HostArray) -> HostArray:
        scales = np.maximum(amax / E4M3.largest, least)
        return _rounded_up(scales) if power_of_two else scales

    return _quantize(FP8_BLOCK, x, scales_of, block_rows=block_rows)


def mxfp8_quantize(x: Operand, *, scale_rule: ScaleRule = "floor") -> Quantized:
    """E4M3 values, and a power of two from 2⁻¹²⁷ up for each 32 in a row.

    x [M, K] → values [M, K] and scales [M, ⌈K/32⌉]. Values round to nearest even, and saturate.
    - "floor" is the OCP's rule, 2^(⌊log₂ amax⌋ − 8), under which the largest values may saturate;
    - "ceil" is 2^⌈log₂(amax / 448)⌉, under which none does. It is MLX's, and torchao's RCEIL;
    - "even" is "floor" after amax is rounded to the values' precision.
    """
    return _microscaled(MXFP8, x, scale_rule)


def mxfp4_quantize(x: Operand, *, scale_rule: ScaleRule = "floor") -> Quantized:
    """E2M1 values, and a power of two from 2⁻¹²⁷ up for each 32 in a row.

    x [M, K] → values [M, K] and scales [M, ⌈K/32⌉]. Values round to nearest even, and saturate.
    - "floor" is the OCP's rule, 2^(⌊log₂ amax⌋ − 2), under which the largest values may saturate;
    - "ceil" is 2^⌈log₂(amax / 6)⌉, under which none does. It is MLX's, and torchao's RCEIL;
    - "even" is "floor" after amax is rounded to the values' precision.
    """
    return _microscaled(MXFP4, x, scale_rule)


def nvfp4_quantize(x: Operand, *, tensor_scale: float = 1.0, min_scale: float = 0.0) -> Quantized:
    """E2M1 values, and for each 16 in a row the E4M3 scale nearest to amax / 6 / tensor_scale.

    x [M, K] → values [M, K] and scales [M, ⌈K/16⌉], with x ≈ values·scales·tensor_scale. The usual
    `tensor_scale` is max|x| / (448·6). Scales are at least `min_scale`, which is 2⁻⁶ in torchao.
    Both round to nearest even, in float32, and saturate. A scale of 0 gives zeros.
    """
    outer = check.positive("nvfp4_quantize", "tensor_scale", tensor_scale)
    least = check.non_negative("nvfp4_quantize", "min_scale", min_scale)

    def scales_of(amax: HostArray) -> HostArray:
        return E4M3.rounded(np.maximum(amax / NVFP4.element.largest / outer, least))

    return _quantize(NVFP4, x, scales_of, tensor_scale=outer)


def _microscaled(form: BlockFormat, x: Operand, rule: ScaleRule) -> Quantized:
    check.option(f"{form.name}_quantize", "scale_rule", rule, get_args(ScaleRule))
    return _quantize(form, x, lambda amax: _shared_power(form.element, amax, rule))


def _shared_power(element: Element, amax: HostArray, rule: ScaleRule) -> HostArray:
    if rule == "ceil":
        return _rounded_up(amax / element.largest)
    fraction, exponent = np.frexp(amax)  # with the fraction from ½ up to 1
    if rule == "even":
        exponent += fraction >= 1 - 2.0 ** -(element.mantissa_bits + 2)
    return _e8m0(exponent - math.frexp(element.largest)[1], amax)


def _rounded_up(scales: HostArray) -> HostArray:
    fraction, exponent = np.frexp(scales)
    return _e8m0(exponent - (fraction == 0.5), scales)


def _e8m0(exponent: HostArray, magnitude: HostArray) -> HostArray:
    """E8M0 has no zero, so a magnitude of 0 gets its smallest power."""
    return np.ldexp(np.float32(1), np.where(magnitude == 0, -127, exponent.clip(-127, 127)))


@dataclass
class _Quantize(Node):
    """Runs on the host, which has the narrow dtypes and keeps subnormal scales."""

    form: BlockFormat
    scales_of: Callable[[HostArray], HostArray]
    block_rows: int
    tensor_scale: float

    constant_inputs = (0,)

    def forward(self, x: Array) -> tuple[Array, Array]:
        host = self.backend.to_host(x).astype(FLOAT32)
        row_blocks = np.arange(len(host)) // self.block_rows
        column_blocks = np.arange(host.shape[1]) // self.form.width
        amax = np.maximum.reduceat(np.abs(host), np.arange(0, host.shape[1], self.form.width), 1)
        amax = np.maximum.reduceat(amax, np.arange(0, len(host), self.block_rows), 0)
        scales = np.where(np.isfinite(amax), self.scales_of(amax), np.nan)

        divisors = (scales * self.tensor_scale)[np.ix_(row_blocks, column_blocks)]
        values = self.form.element.rounded(np.where(divisors == 0, 0, host / divisors))
        values[np.isnan(divisors)] = np.nan  # which E2M1 lacks
        return (
            self.backend.asarray(values.astype(x.dtype)),
            self.backend.asarray(scales.astype(work_dtype(x.dtype))),
        )


def _quantize(
    form: BlockFormat,
    x: Operand,
    scales_of: Callable[[HostArray], HostArray],
    *,
    block_rows: int = 1,
    tensor_scale: float = 1.0,
) -> Quantized:
    op = f"{form.name}_quantize"
    check.float_dtype(op, x=x)
    check.shape(op, "x", x, ("M", "K"))
    check.not_empty(op, "x", x, first_axis=1)
    check.constants(op, x=x)
    return Quantized(*_Quantize(form, scales_of, block_rows, tensor_scale).apply(x))
