"""Records for `ops/routing.py`."""

import numpy as np

from ruda_np import ops
from ruda_np.backend import HostArray
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import integers, normal, probabilities

# Five tokens and four experts, of which expert 2 is idle.
_CHOSEN = np.array([[1, 0], [1, 3], [3, 0], [0, 1], [3, 1]])
_NONE_CHOSEN = np.zeros((0, 2), np.int64)


def _gather(name: str, chosen: HostArray, width: int, *, hard: bool = False) -> Case:
    plan = ops.moe_expert_plan(chosen, 4)
    routes = {"packed_token": plan.packed_token, "inverse": plan.inverse}
    return Case(name, {"x": normal(len(chosen), width), **routes}, hard=hard)


def _combine(name: str, chosen: HostArray, width: int, *, hard: bool = False) -> Case:
    plan = ops.moe_expert_plan(chosen, 4)
    arrays = {"packed": normal(chosen.size, width), "gate": normal(*chosen.shape)}
    routes = {"inverse": plan.inverse, "packed_slot": plan.packed_slot}
    return Case(name, arrays | routes, hard=hard)


_TOP = Case("plain", {"x": normal(5, 7), "k": 3})
_PLAN = Case("plain", {"indices": _CHOSEN, "num_experts": 4})
_WEIGHTS = Case("plain", {"probs": probabilities(5, 4), "indices": _CHOSEN})

_BAD_INDICES = [
    BadInput({"indices": _CHOSEN + 1}, "indices holds 4, expected 0 to 3", IndexError),
    BadInput({"indices": _CHOSEN - 1}, "indices holds -1", IndexError),
    BadInput({"indices": _CHOSEN[0]}, r"indices has shape \[2\]"),
    BadInput({"indices": _CHOSEN / 1}, "indices has dtype float64"),
    BadInput({"indices": integers(5, 5, below=4)}, "5 routes for a token, expected 1 to 4"),
]
_BAD_INVERSES = [
    BadInput({"inverse": np.arange(10)}, "inverse does not undo"),
    BadInput({"inverse": np.arange(9)}, r"inverse has shape \[9\], expected \[10\]"),
    BadInput({"inverse": np.arange(1, 11)}, "inverse holds 10", IndexError),
]

RECORDS = [
    OpRecord(
        ops.top_k,
        [
            _TOP,
            _TOP.but("leading_axes", {"x": normal(2, 3, 7), "k": 1}),
            _TOP.but("whole_axis", {"x": normal(70), "k": 99}, hard=True),
            _TOP.but(
                "ties",
                {"x": integers(5, 7, below=2).then(lambda x: x / 1)},
                hard=True,
                smooth=False,
            ),
            _TOP.but(
                "not_finite",
                {"x": np.array([-np.inf, 1, np.nan, np.inf, np.nan]), "k": 4},
                smooth=False,
                hard=True,
            ),
            _TOP.but("empty_batch", {"x": normal(0, 7)}, hard=True),
        ],
        [
            BadInput({"k": 0}, "k is 0"),
            BadInput({"x": normal()}, r"x has shape \[\]"),
            BadInput({"x": normal(5, 0)}, "expected no empty axis"),
        ],
        torch="torch.topk",
        differences="Ties go to the lower index. k may exceed the axis.",
        constants=["x"],
    ),
    OpRecord(
        ops.moe_expert_plan,
        [
            _PLAN,
            _PLAN.but("many_tokens", {"indices": integers(99, 3, below=4)}),
            _PLAN.but("empty_batch", {"indices": _NONE_CHOSEN}, hard=True),
        ],
        [*_BAD_INDICES, BadInput({"num_experts": 0}, "num_experts is 0")],
    ),
    OpRecord(
        ops.moe_route_weights,
        [
            _WEIGHTS,
            _WEIGHTS.but("one_route", {"indices": _CHOSEN[:, :1]}, hard=True),
            _WEIGHTS.but("expert_twice", {"indices": _CHOSEN[:, [0, 1, 0]]}, hard=True),
            _WEIGHTS.but(
                "no_mass",
                {"probs": probabilities(5, 4).with_value(1, 0).with_value(2, -0.5)},
                hard=True,
                smooth=False,
            ),
            Case("empty_batch", {"probs": normal(0, 4), "indices": _NONE_CHOSEN}, hard=True),
        ],
        [*_BAD_INDICES, BadInput({"probs": normal(4)}, r"probs has shape \[4\]")],
        index_axes={"indices": ("probs", -1)},
    ),
    OpRecord(
        ops.moe_gather,
        [
            _gather("plain", _CHOSEN, 3),
            _gather("one_route", _CHOSEN[:, :1], 37),
            _gather("empty_batch", _NONE_CHOSEN, 3, hard=True),
        ],
        [
            *_BAD_INVERSES,
            BadInput({"x": normal(6, 3)}, "packed_token has 10 entries, expected K for each of 6"),
            BadInput({"x": normal(2, 3)}, "packed_token holds 2", IndexError),
        ],
    ),
    OpRecord(
        ops.moe_combine,
        [
            _combine("plain", _CHOSEN, 3),
            _combine("expert_twice", _CHOSEN[:, [0, 1, 0]], 37, hard=True),
            _combine("empty_batch", _NONE_CHOSEN, 3, hard=True),
        ],
        [
            *_BAD_INVERSES,
            BadInput({"packed": normal(9, 3)}, r"packed has shape \[9, 3\], expected \[10, D\]"),
            BadInput({"gate": np.ones((5, 2), np.float32)}, "gate has dtype float32"),
        ],
    ),
]
