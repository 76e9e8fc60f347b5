"""Records for `ops/activations.py`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ruda_np import ops
from ruda_np.backend import FLOAT64, HostArray
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import integers, normal, uniform

_PLAIN = Case("plain", {"x": normal(3, 5, scale=2)})
_LONG = _PLAIN.but("long", {"x": normal(3, 201, scale=3)})
_SATURATED = np.array([-1e4, -200, -90, -30, -1, 1, 30, 90, 200, 1e4])
_CASES = [
    _PLAIN,
    _LONG,
    _PLAIN.but("saturated", {"x": np.tile(_SATURATED, 60)}, hard=True),
    _PLAIN.but("at_zero", {"x": np.array([-1.0, 0, 1])}, hard=True, smooth=False),
    _PLAIN.but("tiny", {"x": normal(601, scale=1e-3)}, hard=True, smooth=False),
    _PLAIN.but("empty", {"x": normal(0, 5)}, hard=True),
]
# ln(1 + eˣ) as written rounds to 0 in float32 from about −17 on.
_FAR_TAIL = _PLAIN.but("far_tail", {"x": uniform(601, low=-30, high=-20)}, hard=True)
_BAD = [BadInput({"x": integers(3, below=9)}, "x has dtype int64")]


def _gate_cases(value: str) -> list[Case]:
    return [
        Case("plain", {"gate": normal(3, 5, scale=2), value: normal(3, 5)}),
        Case("long", {"gate": normal(2, 3, 101, scale=3), value: normal(2, 3, 101)}),
        Case("no_axes", {"gate": normal(), value: normal()}),
        Case("saturated", {"gate": np.tile(_SATURATED / 4, 60), value: normal(600)}, hard=True),
        Case("empty", {"gate": normal(0, 5), value: normal(0, 5)}, hard=True),
    ]


def _from_a_rounded_tanh(
    arguments: Mapping[str, Any], cotangents: Mapping[str, Any]
) -> dict[str, HostArray]:
    """Autograd through the formula takes 1 − tanh² from the rounded tanh, until that is ±1."""
    x, seed = np.abs(arguments["x"].astype(FLOAT64)), cotangents.get("output", 0)
    return {"grad.x": np.abs(seed) * np.where(x < 5, x * (0.8 + 0.107 * x * x), 0)}


RECORDS = [
    OpRecord(
        ops.gelu,
        [*_CASES, *(case.but(f"erf_{case.name}", {"approximate": "none"}) for case in _CASES[:3])],
        [*_BAD, BadInput({"approximate": "erf"}, "approximate is 'erf'")],
        torch="F.gelu",
        differences='The default is the tanh form; PyTorch\'s is `approximate="none"`.',
        allowance=_from_a_rounded_tanh,
    ),
    OpRecord(ops.silu, _CASES, _BAD, torch="F.silu"),
    OpRecord(ops.relu, _CASES, _BAD, torch="F.relu"),
    OpRecord(ops.tanh, _CASES, _BAD, torch="torch.tanh"),
    OpRecord(ops.sigmoid, _CASES, _BAD, torch="torch.sigmoid"),
    OpRecord(
        ops.leaky_relu,
        [*_CASES, _LONG.but("negative_alpha", {"alpha": -0.5})],
        [*_BAD, BadInput({"alpha": float("inf")}, "alpha is inf")],
        torch="F.leaky_relu",
        differences="`negative_slope` is called `alpha`.",
    ),
    OpRecord(
        ops.elu,
        [*_CASES, _LONG.but("alpha", {"alpha": 0.5})],
        [*_BAD, BadInput({"alpha": -1.0}, "alpha is -1.0, expected a finite number of at least 0")],
        torch="F.elu",
        differences="A negative `alpha` is refused.",
    ),
    OpRecord(ops.logsigmoid, _CASES, _BAD, torch="F.logsigmoid"),
    OpRecord(ops.mish, _CASES, _BAD, torch="F.mish"),
    OpRecord(
        ops.softplus,
        [*_CASES, _FAR_TAIL],
        _BAD,
        torch="F.softplus",
        differences="β is 1, and there is no switch to y = x above 20.",
    ),
    OpRecord(
        ops.swiglu,
        _gate_cases("up"),
        [
            BadInput({"up": normal(5)}, r"up has shape \[5\], expected \[3, 5\]"),
            BadInput({"up": np.ones((3, 5), np.float32)}, "up has dtype float32"),
        ],
    ),
    OpRecord(
        ops.sigmoid_gate,
        _gate_cases("x"),
        [BadInput({"gate": normal(5)}, r"gate has shape \[5\], expected \[3, 5\]")],
    ),
    OpRecord(
        ops.silu_mul,
        [
            Case("plain", {"x": normal(3, 6)}),
            Case("long", {"x": normal(2, 3, 202, scale=2)}),
            Case("empty", {"x": normal(0, 6)}, hard=True),
        ],
        [*_BAD, BadInput({"x": normal(3, 5)}, "expected an even last axis")],
    ),
]
