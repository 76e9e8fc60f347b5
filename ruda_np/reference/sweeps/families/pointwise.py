"""Activations, softmaxes and reductions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ruda_np.reference.sweeps import spec, values
from ruda_np.reference.sweeps.spec import Dims, Hard, Option, Point, Sweep


def _activation(*names: str, options: Sequence[Option] = (), halves: int = 1) -> Sweep:
    """The first array is the one that is bent."""
    bent = names[0]
    return Sweep(
        [
            spec.width(lambda s: s[bent][-1] // halves, 1, 127, 1024, 4097, 11_008, 14_336),
            spec.rows(spec.leading(bent), 1, 129, 2049),
            *options,
        ],
        lambda p: dict.fromkeys(names, Dims(p.rows, halves * p.width)),
        {bent: values.normal(2)},
        [
            Hard("saturated", {bent: values.times(40)}),
            Hard("tiny_values", {bent: values.times(1e-3)}),
            Hard("beyond_float16", {names[-1]: values.beyond_float16}),
            Hard("zero_rows", {bent: values.in_rows(0)}),
        ],
        also=[{"rows": 129, "width": 1024}],
        cap=60_000,
    )


def _along_first(p: Point) -> bool:
    return p.dim in (0, -2)


def _reduced_length(shapes: Mapping[str, Any]) -> int:
    dim = shapes.get("dim", -1)
    return int(shapes["x"][dim if isinstance(dim, int) else -1])


def _along_an_axis(draw: spec.Draw, hard: Sequence[Hard], *options: Option) -> Sweep:
    """`width` is the length of the axis that is reduced, and `rows` that of the other."""
    return Sweep(
        [
            spec.width(_reduced_length, 1, 64, 127, 768, 1025, 4096, 4097, 32_000, 50_257),
            spec.rows(
                lambda s: int(np.prod(s["x"])) // _reduced_length(s), 1, 129, 2049, empty=False
            ),
            *options,
        ],
        lambda p: {"x": Dims(p.width, p.rows) if _along_first(p) else Dims(p.rows, p.width)},
        {"x": draw},
        hard,
        valid=lambda p: p.dim in (None, -2, -1, 0, 1),
        also=[{"rows": 129, "width": 1025}],
    )


_LOGITS = values.varied_rows(0.5, 1.5)
_EXPONENTIAL_HARD = [
    Hard("large_offset", {"x": values.plus(200)}),
    Hard("negative_offset", {"x": values.plus(-200)}),
    Hard("peaked", {"x": values.times(20)}),
    Hard("rising", {"x": values.rising(60)}),
    Hard("minus_infinity", {"x": values.hidden_blocks}, {"dim": -1}),
]
_DIM, _KEEP = Option("dim", -1, (0,)), Option("keepdim", None, (True,))
_SOFTMAX = _along_an_axis(_LOGITS, _EXPONENTIAL_HARD, _DIM)
# With a mean, terms do not cancel, and a lost block or a narrow accumulator shows.
_TERMS = values.normal(shift=0.5)
_SUM_HARD = [
    Hard("cancellation", {"x": values.plus(-0.5)}),
    Hard("outlier_channels", {"x": values.outlier_channels}),
]
_SUM = _along_an_axis(_TERMS, _SUM_HARD, replace(_DIM, values=(0, None)), _KEEP)
_PLAIN = _activation("x")

SWEEPS = {
    **dict.fromkeys(("silu", "relu", "tanh", "sigmoid", "logsigmoid", "mish", "softplus"), _PLAIN),
    "gelu": _activation("x", options=[Option("approximate", None, ("none",))]),
    **dict.fromkeys(
        ("leaky_relu", "elu"), _activation("x", options=[Option("alpha", None, (0.5,))])
    ),
    "swiglu": _activation("gate", "up"),
    "sigmoid_gate": _activation("gate", "x"),
    "silu_mul": _activation("x", halves=2),
    **dict.fromkeys(("softmax", "log_softmax"), _SOFTMAX),
    "logsumexp": _along_an_axis(_LOGITS, _EXPONENTIAL_HARD, _DIM, _KEEP),
    **dict.fromkeys(("sum", "mean"), _SUM),
    "cumsum": _along_an_axis(_TERMS, _SUM_HARD, _DIM),
}
