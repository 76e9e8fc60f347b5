"""Matrix products, plain and block-scaled, and convolutions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from ruda_np.backend import FLOAT64, HostArray, Shape
from ruda_np.reference.functional.block_formats import FP8_BLOCK, MXFP4, MXFP8, NVFP4, BlockFormat
from ruda_np.reference.sweeps import spec, values
from ruda_np.reference.sweeps.spec import Array, Dims, Form, Hard, Option, Point, Size, Sweep, axis

_WEIGHTS = values.fan_in(lambda p: p.inputs)


def _sizes(rows: spec.Reader, inputs: spec.Reader, outputs: spec.Reader) -> list[Size]:
    return [
        spec.width(inputs, 1, 64, 127, 576, 896, 1025, 4096, 8192, name="inputs"),
        spec.width(outputs, 1, 64, 129, 576, 2048, 5120, name="outputs"),
        spec.rows(rows, 1, 31, 128, 257, 4099, empty=False),
    ]


def _product(sizes: Sequence[spec.Factor], layout: Any, left: str, right: str) -> Sweep:
    return Sweep(
        sizes,
        layout,
        {right: _WEIGHTS},
        [
            Hard("outlier_channels", {left: values.outlier_channels}),
            # A narrow accumulator drops the later terms.
            Hard("one_sign", dict.fromkeys((left, right), lambda _, x, __: np.abs(x))),
            Hard("beyond_float16", {left: values.beyond_float16}),
            Hard("zero_rows", {left: values.in_rows(0)}),
        ],
        also=[
            {"rows": 257, "inputs": 576, "outputs": 129},
            {"rows": 128, "inputs": 896, "outputs": 576},
            {"rows": 4099, "inputs": 127, "outputs": 64},
            # Tiles are launched in groups, and a square weight hides its layout.
            {"rows": 1100, "inputs": 64, "outputs": 300},
            {"rows": 31, "inputs": 576, "outputs": 576},
        ],
        work=lambda p: getattr(p, "batch", 1) * p.rows * p.outputs * (1 + p.inputs / 200),
        cap=800_000,
    )


def _matmul(left: str, right: str, *, batched: bool) -> Sweep:
    """The operands' last two axes, as in "mk" and "kn"."""

    def layout(p: Point) -> dict[str, Any]:
        sizes, leading = {"m": p.rows, "k": p.inputs, "n": p.outputs}, [p.batch] if batched else []
        return {
            name: Dims(*leading, *(sizes[letter] for letter in letters))
            for name, letters in (("a", left), ("b", right))
        }

    readers = axis("a", left.index("m") - 2), axis("a", left.index("k") - 2)
    sizes = _sizes(*readers, axis("b", right.index("n") - 2))
    return _product([*sizes, *[spec.batch(spec.leading("a", 2))] * batched], layout, "a", "b")


def _linear_layout(p: Point) -> dict[str, Any]:
    weight = Dims(p.inputs, p.outputs) if p.layout == "in_out" else Dims(p.outputs, p.inputs)
    return {"x": Dims(p.rows, p.inputs), "weight": weight, "bias": Dims(p.outputs)}


def _block_scaled(form: BlockFormat, *options: Option) -> Sweep:
    top = form.element.largest

    def elements(mean: float) -> spec.Draw:
        return lambda rng, shape, _: form.element.rounded(
            rng.normal(mean * top, 0.4 * top, shape)
        ).astype(FLOAT64)

    def scales(rng: Generator, shape: Shape, _: Point) -> HostArray:
        """Exact in the format, and so different that a wrong one shows."""
        powers = np.exp2(rng.integers(-2, 2, shape) - np.round(np.log2(top)))
        return np.asarray(
            powers * (1 if form in (MXFP8, MXFP4) else rng.integers(8, 16, shape) / 8)
        )

    def layout(p: Point) -> dict[str, Any]:
        return {
            "a": Dims(p.rows, p.inputs),
            "a_scales": Dims(*form.scales_shape(p.rows, p.inputs)),
            "b": Dims(p.outputs, p.inputs),
            "b_scales": Dims(*form.scales_shape(p.outputs, p.inputs, form.weight_rows)),
        }

    return Sweep(
        [
            Size(
                "inputs",
                128,
                (384, 896, 2048, 7168),
                optional=(1030,),
                read=axis("a", 1),
                large=896,
            ),
            Size(
                "outputs", 16, (128, 384, 576, 2048), optional=(257,), read=axis("b", 0), large=384
            ),
            spec.rows(axis("a", 0), 1, 31, 128, 257, 2049),
            *options,
        ],
        layout,
        {**dict.fromkeys("ab", elements(0)), **dict.fromkeys(("a_scales", "b_scales"), scales)},
        [
            Hard("one_sign", dict.fromkeys("ab", values.redrawn(elements(0.5)))),
            Hard("zero_rows", {"a": values.in_rows(0)}),
        ],
        also=[{"rows": 257, "inputs": 896, "outputs": 384}],
        work=lambda p: p.rows * p.outputs * (1 + p.inputs / 500),
        cap=800_000,
    )


def _convolution(*sides: Size) -> Sweep:
    def layout(p: Point) -> dict[str, Any]:
        return {
            "x": Dims(p.batch, p.inputs, *(getattr(p, side.name) for side in sides)),
            "weight": Dims(p.outputs, p.inputs // (p.groups or 1), *[p.taps] * len(sides)),
            "bias": Dims(p.outputs),
        }

    def is_valid(p: Point) -> bool:
        span = np.max(p.dilation or 1) * (p.taps - 1)
        fits = all(getattr(p, side.name) > span for side in sides)
        strides = p.padding != "same" or np.max(p.stride or 1) == 1
        return bool(
            fits and strides and not (p.inputs % (p.groups or 1) or p.outputs % (p.groups or 1))
        )

    def work(p: Point) -> float:
        windows = np.prod([p.taps * getattr(p, side.name) for side in sides], dtype=float)
        return float(p.batch * windows * p.inputs * (0.3 + p.outputs / 200))

    return Sweep(
        [
            *sides,
            Size("inputs", 4, (3, 32, 65, 256), read=axis("x", 1), large=64),
            Size("outputs", 6, (32, 65, 256), read=axis("weight", 0)),
            Size("taps", 3, (1, 4, 7), read=axis("weight", -1)),
            spec.batch(axis("x", 0)),
            Array("bias", True),
            Option("stride", None, (2,)),
            Option("padding", None, (2,)),
            Option("dilation", None, (2,)),
            Option("groups", None, (2,)),
        ],
        layout,
        {"weight": values.fan_in(lambda p: p.inputs * p.taps ** len(sides))},
        [Hard("large_offset", {"x": values.plus(30)}), Hard("zero_rows", {"x": values.in_rows(0)})],
        valid=is_valid,
        work=work,
        cap=300_000,
    )


def _outputs(shapes: Mapping[str, Any]) -> int:
    return int(shapes["weight"][shapes.get("layout") == "in_out"])


_MATMUL = _matmul("mk", "kn", batched=True)

SWEEPS = {
    "linear": _product(
        [
            *_sizes(spec.leading("x"), axis("x", -1), _outputs),
            Array("bias", True),
            Option("layout", None, ("in_out",)),
        ],
        _linear_layout,
        "x",
        "weight",
    ),
    # Many a kernel for matmul takes matrices alone.
    "matmul": replace(
        _MATMUL,
        factors=[*_MATMUL.factors[:3], Form("batch", 0, optional=(3,))],
        layout=lambda p: _matmul("mk", "kn", batched=bool(p.batch)).layout(p),
        work=lambda p: (p.batch or 1) * p.rows * p.outputs * (1 + p.inputs / 200),
    ),
    "matmul_nt": _matmul("mk", "nk", batched=False),
    "bmm": _MATMUL,
    "bmm_nt": _matmul("mk", "nk", batched=True),
    "bmm_tn": _matmul("km", "kn", batched=True),
    "fp8_block_matmul": _block_scaled(FP8_BLOCK),
    "mxfp8_matmul": _block_scaled(MXFP8),
    "mxfp4_matmul": _block_scaled(MXFP4),
    "nvfp4_matmul": _block_scaled(NVFP4, Option("tensor_scale", None, (0.375,))),
    "conv1d": _convolution(
        replace(
            spec.length(axis("x", 2), name="length"), usual=15, values=(63, 128, 385, 4096, 4097)
        )
    ),
    "conv2d": _convolution(
        Size("width", 9, (16, 33, 64, 129), read=axis("x", 3), large=64, blocked=True),
        Size("height", 8, (17, 32, 65), read=axis("x", 2)),
    ),
}
