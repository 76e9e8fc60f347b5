"""Records for `functional/block_products.py`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ruda_np.backend import FLOAT32, FLOAT64, HostArray
from ruda_np.reference.functional import block_products as functions
from ruda_np.reference.functional.block_formats import (
    E4M3,
    FP8_BLOCK,
    MXFP4,
    MXFP8,
    NVFP4,
    BlockFormat,
)
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import Sample, normal, uniform

_SCALE_ROUNDINGS: dict[BlockFormat, Callable[[HostArray], HostArray]] = {
    FP8_BLOCK: lambda scales: scales.astype(FLOAT32),
    MXFP8: lambda scales: np.exp2(np.round(np.log2(scales))),
    MXFP4: lambda scales: np.exp2(np.round(np.log2(scales))),
    NVFP4: E4M3.rounded,
}


def _values(form: BlockFormat, *shape: int, spread: float = 0.4, mean: float = 0.0) -> Sample:
    """Exact in the format. `spread` and `mean` are shares of its largest value."""
    top = form.element.largest
    drawn = normal(*shape, scale=spread * top, shift=mean * top)
    return drawn.then(lambda x: form.element.rounded(x).astype(FLOAT64))


def _scales(form: BlockFormat, shape: tuple[int, int], factor: float = 1.0) -> Sample:
    """They bring the values to about `factor`, and differ enough that a wrong one shows."""
    drawn = uniform(*shape, low=-0.5, high=2.5).then(np.exp2)
    round_off = _SCALE_ROUNDINGS[form]
    return drawn.then(lambda x: round_off(x * factor / form.element.largest).astype(FLOAT64))


def _operands(
    form: BlockFormat,
    rows: int,
    columns: int,
    width: int,
    factors: tuple[float, float] = (1.0, 1.0),
    **distribution: float,
) -> dict[str, Any]:
    return {
        "a": _values(form, rows, width, **distribution),
        "a_scales": _scales(form, form.scales_shape(rows, width), factors[0]),
        "b": _values(form, columns, width, **distribution),
        "b_scales": _scales(form, form.scales_shape(columns, width, form.weight_rows), factors[1]),
    }


def _cases(form: BlockFormat) -> list[Case]:
    width, magnitudes = 4 * form.width, form.element.magnitudes()
    plain = Case("plain", _operands(form, 4, 16, width))

    # Each row of a repeats one value, so that the smallest are judged by themselves.
    every_value = _operands(form, len(magnitudes), 16, width, mean=0.5)
    every_value["a"] = np.outer(magnitudes * (-1) ** np.arange(len(magnitudes)), np.ones(width))
    subnormals = magnitudes[: 2**form.element.mantissa_bits]
    small = _operands(form, 4, 16, width, (form.element.largest / subnormals[-1], 1.0))
    small["a"] = Sample(lambda rng: rng.choice(subnormals, (4, width)))
    zeros = np.s_[:, form.width : 2 * form.width]
    return [
        plain,
        Case("two_tiles", _operands(form, 130, 256, width)),
        Case("one_row", _operands(form, 1, 128, width)),
        Case("one_block", _operands(form, 4, 16, form.width)),
        Case("ragged_columns", _operands(form, 3, 131, width), hard=True, optional=True),
        Case("ragged_block", _operands(form, 4, 16, width + 6), hard=True, optional=True),
        Case("every_value", every_value, hard=True),
        Case("subnormal_values", small, hard=True),
        plain.but("zero_block", {"a": plain.arguments["a"].with_value(zeros, 0)}, hard=True),
        # A block's sum before its scales overflows float16, if the values are E4M3.
        Case("largest_values", _operands(form, 4, 16, width, mean=2.0), hard=True),
        # Terms of one sign, of which a narrow accumulator drops the later ones.
        Case("long_sum", _operands(form, 4, 16, 7168, mean=0.4, spread=0.2), hard=True),
        Case("no_rows", _operands(form, 0, 16, width), hard=True),
    ]


def _far_scales(form: BlockFormat) -> Case:
    """Scales far outside float16's range, whose products are ordinary."""
    return Case(
        "far_scales", _operands(form, 4, 16, 4 * form.width, (2.0**-60, 2.0**60)), hard=True
    )


def _record(
    function: Callable[..., Any], form: BlockFormat, *more: Case, bad: tuple[BadInput, ...] = ()
) -> OpRecord:
    width = 4 * form.width
    return OpRecord(
        function,
        [*_cases(form), *more],
        [
            BadInput({"a": normal(width)}, rf"a has shape \[{width}\], expected \[M, K\]"),
            BadInput({"b": normal(width, 16)}, rf"expected \[N, {width}\]"),
            BadInput({"a": np.zeros((4, width), np.uint8)}, "a has dtype uint8"),
            BadInput({"a_scales": normal(4, 3)}, r"a_scales has shape \[4, 3\], expected \[4, 4\]"),
            BadInput({"b_scales": normal(4, 16)}, r"b_scales has shape \[4, 16\]"),
            *bad,
        ],
        differences="For checking only. Values and scales are held as ordinary floats.",
        constants=["a", "a_scales", "b", "b_scales"],
        wide=["a_scales", "b_scales"],
    )


_TWO_LEVELS = {**_operands(NVFP4, 4, 16, 64, (400.0, 400.0)), "tensor_scale": 11 * 2.0**-21}

RECORDS = [
    _record(functions.fp8_block_matmul, FP8_BLOCK, _far_scales(FP8_BLOCK)),
    _record(functions.mxfp8_matmul, MXFP8, _far_scales(MXFP8)),
    _record(functions.mxfp4_matmul, MXFP4, _far_scales(MXFP4)),
    _record(
        functions.nvfp4_matmul,
        NVFP4,
        Case("tensor_scale", _TWO_LEVELS),
        Case("subnormal_scales", _operands(NVFP4, 4, 16, 64, (2.0**-6, 64.0)), hard=True),
        bad=(BadInput({"tensor_scale": 0.0}, "tensor_scale is 0.0"),),
    ),
]
