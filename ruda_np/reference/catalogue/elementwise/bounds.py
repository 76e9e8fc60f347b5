"""Records for `ops/elementwise/bounds.py`."""

import numpy as np

from ruda_np import ops
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import normal

_PAIR = Case("plain", {"a": normal(3, 5), "b": normal(3, 5)})
_PAIRS = [
    _PAIR,
    _PAIR.but("broadcast", {"a": normal(3, 1), "b": normal(5)}),
    _PAIR.but("number", {"b": 0.25}),
    Case(
        "ties",
        {"a": np.array([1.0, 2, -np.inf]), "b": np.array([1.0, 3, -np.inf])},
        hard=True,
        smooth=False,
    ),
]
_BAD_PAIRS = [
    BadInput({"b": normal(4)}, "expected shapes that broadcast"),
    BadInput({"b": np.ones(5, np.float32)}, "b has dtype float32"),
]
_CLAMP = Case("plain", {"x": normal(3, 5), "min": -0.5, "max": 0.25})

RECORDS = [
    OpRecord(ops.maximum, _PAIRS, _BAD_PAIRS, torch="torch.maximum"),
    OpRecord(ops.minimum, _PAIRS, _BAD_PAIRS, torch="torch.minimum"),
    OpRecord(
        ops.clamp,
        [
            _CLAMP,
            _CLAMP.but("one_bound", {"min": None}),
            _CLAMP.but("arrays", {"min": normal(5, shift=-1), "max": normal(3, 1, shift=4)}),
            _CLAMP.but("edges", {"x": np.array([-0.5, 0.25, np.inf])}, hard=True, smooth=False),
        ],
        [
            BadInput({"min": None, "max": None}, "expected at least one bound"),
            BadInput({"max": normal(4)}, "expected shapes that broadcast"),
        ],
        torch="torch.clamp",
    ),
]
