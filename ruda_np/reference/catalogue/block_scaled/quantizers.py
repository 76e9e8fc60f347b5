"""Records for `functional/block_quantizers.py`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ruda_np.backend import HostArray
from ruda_np.reference.functional import block_quantizers as functions
from ruda_np.reference.functional.block_formats import FP8_BLOCK, MXFP4, MXFP8, NVFP4, BlockFormat
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import Sample, integers, normal


def off_ties(x: HostArray) -> HostArray:
    """Rows and runs of columns of several sizes, with significands of 8 bits that end in 1.

    Honest kernels divide by a scale or multiply by its reciprocal, and so part at a tie, which
    bfloat16 inputs often meet. No quotient of such numbers by their scale is within 1e-4 of one.
    """
    rows, columns = np.arange(len(x))[:, None], np.arange(x.shape[-1])
    x = x * 2.0 ** ((rows + columns // 16 + columns // 128) % 4 - 1)
    fraction, exponent = np.frexp(x)
    odd = np.ldexp(np.floor(fraction * 128) * 2 + 1, exponent - 8)
    return np.where(np.abs(x) < 2.0**-9, 0.0, odd)  # The ties of subnormal values have fewer bits.


def _drawn(rows: int, columns: int) -> Sample:
    return normal(rows, columns).then(off_ties)


def _in_blocks(form: BlockFormat, numbers: HostArray) -> HostArray:
    """Both signs, four blocks to a row. Each starts with the largest value, so its scale is 1."""
    signed = np.concatenate([numbers, -numbers])
    rows = -(-len(signed) // (4 * (form.width - 1)))
    rest = np.resize(signed, (rows, 4, form.width - 1))
    return np.insert(rest, 0, form.element.largest, axis=2).reshape(rows, -1)


def _cases(form: BlockFormat) -> list[Case]:
    width, magnitudes = 4 * form.width, form.element.magnitudes()
    ties = (magnitudes[1:] + magnitudes[:-1]) / 2
    # In float32, these become ties for a kernel that rounds to half precision on the way.
    beside_ties = np.concatenate([ties * (1 - 2.0**-13), ties * (1 + 2.0**-13)])
    # Blocks whose amax runs through a binade in steps, over the edges of every scale rule.
    amax = np.array([128, 192, 224, 248, *range(129, 256, 2)]) / 128
    steps = np.outer(amax, np.resize([1, -0.5, 0, 0.25], form.width)).reshape(-1, width)
    plain = _drawn(4, width)
    hard = {
        "every_value": _in_blocks(form, magnitudes),
        "subnormal_values": _in_blocks(form, magnitudes[: 2**form.element.mantissa_bits]),
        "ties": _in_blocks(form, ties),
        "beside_ties": _in_blocks(form, beside_ties),
        "saturation": steps,
        "zero_block": plain.with_value(np.s_[:, form.width : 2 * form.width], 0),
        "negative_outlier": plain.with_value(np.s_[:, form.width - 1], -201),
        "no_rows": _drawn(0, width),
    }
    return [
        Case("plain", {"x": plain}),
        Case("many_rows", {"x": _drawn(130, width)}),
        Case("ragged_block", {"x": _drawn(4, width + 6)}, hard=True, optional=True),
        *(Case(name, {"x": x}, hard=True) for name, x in hard.items()),
    ]


def _with_rules(form: BlockFormat) -> list[Case]:
    cases = _cases(form)
    return cases + [
        case.but(f"{case.name}_{rule}", {"scale_rule": rule})
        for rule in ("ceil", "even")
        for case in cases
        if case.name in ("plain", "saturation")
    ]


def _record(function: Callable[..., Any], cases: Sequence[Case], *bad: BadInput) -> OpRecord:
    return OpRecord(
        function,
        cases,
        [
            BadInput({"x": normal(32)}, r"x has shape \[32\], expected \[M, K\]"),
            BadInput({"x": normal(4, 0)}, "no empty axis"),
            BadInput({"x": integers(4, 32, below=3)}, "x has dtype int64"),
            *bad,
        ],
        differences="For checking only. Values and scales are held as ordinary floats.",
        constants=["x"],
        wide=["scales"],
    )


_FP8, _NVFP4 = _cases(FP8_BLOCK), _cases(NVFP4)
_SMALL = _drawn(4, 64).then(lambda x: x * 2.0**-8)
_WRONG_RULE = BadInput({"scale_rule": "round"}, "scale_rule is 'round'")
_WRONG_LEAST = BadInput({"min_scale": -1.0}, "min_scale is -1.0")

RECORDS = [
    _record(
        functions.fp8_block_quantize,
        [
            *_FP8,
            Case("weight", {"x": _drawn(256, 256), "block_rows": 128}),
            Case(
                "ragged_weight",
                {"x": _drawn(131, 134), "block_rows": 128},
                hard=True,
                optional=True,
            ),
            _FP8[0].but("power_of_two", {"power_of_two": True}),
            _FP8[0].but("min_scale", {"min_scale": 2.0**-6}),
        ],
        BadInput({"block_rows": 0}, "block_rows is 0"),
        _WRONG_LEAST,
    ),
    _record(functions.mxfp8_quantize, _with_rules(MXFP8), _WRONG_RULE),
    _record(functions.mxfp4_quantize, _with_rules(MXFP4), _WRONG_RULE),
    _record(
        functions.nvfp4_quantize,
        [
            *_NVFP4,
            # 257 is a prime that divides no significand here, so it makes no ties either.
            _NVFP4[0].but("tensor_scale", {"tensor_scale": 257 * 2.0**-15}),
            _NVFP4[0].but("scales_saturate", {"tensor_scale": 2.0**-10}, hard=True),
            Case("subnormal_scales", {"x": _SMALL}, hard=True),
            Case("min_scale", {"x": _SMALL, "min_scale": 2.0**-6}),
        ],
        BadInput({"tensor_scale": 0.0}, "tensor_scale is 0.0"),
        _WRONG_LEAST,
    ),
]
