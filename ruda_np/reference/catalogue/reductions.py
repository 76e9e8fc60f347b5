"""Records for `ops/reductions.py`."""

import numpy as np

from ruda_np import ops
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import booleans, normal, uniform

_ALL = Case("all", {"x": normal(3, 4, 5, shift=1)})
_CASES = [
    _ALL,
    _ALL.but("last_axis", {"dim": -1}),
    _ALL.but("two_axes_kept", {"dim": (0, 2), "keepdim": True}),
    _ALL.but("no_axes", {"x": normal()}),
]
# A running total in bfloat16 stops growing at 256.
_LONG = Case("long", {"x": uniform(1000, 2), "dim": 0}, hard=True)
_TIES = Case(
    "ties", {"x": np.array([[1.0, 3, 3], [2, 2, 2], [0, 0, 5]]), "dim": 1}, hard=True, smooth=False
)
_BAD = [
    BadInput({"dim": 3}, "dim is 3, expected an integer from -3 to 2"),
    BadInput({"dim": (1, -2)}, "expected each axis once"),
    BadInput({"x": normal(0, 4)}, "expected no empty axis"),
]
_EMPTY = "An empty input is refused."

RECORDS = [
    OpRecord(ops.sum, [*_CASES, _LONG], _BAD, torch="torch.sum", differences=_EMPTY),
    OpRecord(
        ops.mean,
        [*_CASES, _LONG],
        [*_BAD, BadInput({"x": booleans(3)}, "x has dtype bool")],
        torch="torch.mean",
        differences=_EMPTY,
    ),
    OpRecord(ops.max, [*_CASES, _TIES], _BAD, torch="torch.amax"),
    OpRecord(ops.min, [*_CASES, _TIES], _BAD, torch="torch.amin"),
    OpRecord(
        ops.cumsum,
        [_ALL.but("plain", {"dim": -2}), _LONG],
        _BAD[:1],
        torch="torch.cumsum",
        leeway=1.3,  # A parallel scan rounds at each of its levels.
    ),
    OpRecord(
        ops.logsumexp,
        [
            *_CASES,
            _LONG,
            _ALL.but("large", {"x": normal(3, 5, scale=300), "dim": 1}, hard=True),
            Case(
                "hidden", {"x": normal(3, 5).with_value(np.s_[:, 2:], -np.inf), "dim": 1}, hard=True
            ),
        ],
        _BAD,
        torch="torch.logsumexp",
        differences="Where every term is −∞ the gradient is 0, not NaN.",
        leeway=2,  # Kernels form the gradient from the rounded result, which is large.
    ),
]
