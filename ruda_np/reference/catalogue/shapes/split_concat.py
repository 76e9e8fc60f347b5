"""Records for `ops/pieces.py`."""

import numpy as np

from ruda_np import ops
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import normal

_X = normal(3, 7, 2)
_SLICE = Case("plain", {"x": _X, "dim": 1, "start": 2, "end": 5})
_SPLIT = Case("sizes", {"x": _X, "sizes": (2, 0, 5), "dim": 1})
_CONCAT = Case("plain", {"xs": [normal(3, 2), normal(3, 4), normal(3, 1)], "dim": -1})
_STACK = Case("plain", {"xs": [normal(3, 2), normal(3, 2)]})
_PAD = Case("last_axis", {"x": _X, "padding": (1, 2)})
_REPEAT = Case("plain", {"x": _X, "repeats": 3, "dim": 1})
_BAD_LISTS = [
    BadInput({"xs": []}, "expected a list of at least one array"),
    BadInput({"xs": [normal(3, 2), normal(4, 2)]}, r"xs\[1\] has shape \[4, 2\]"),
    BadInput({"xs": [normal(3, 2), np.ones((3, 2), np.float32)]}, r"xs\[1\] has dtype float32"),
    BadInput({"dim": 3}, "dim is 3"),
]

RECORDS = [
    OpRecord(
        ops.slice,
        [_SLICE, _SLICE.but("whole_last_axis", {"dim": -1, "start": 0, "end": 2})],
        [
            BadInput({"start": -1}, "start is -1"),
            BadInput({"end": 2}, "end is 2, expected an integer of at least 3"),
            BadInput({"end": 8}, "end is 8, expected at most the axis's size, 7"),
        ],
        torch="torch.narrow",
        differences="Takes an end, not a length, and gives a copy.",
    ),
    OpRecord(
        ops.split,
        [_SPLIT, _SPLIT.but("short_last_piece", {"sizes": 3, "dim": -2})],
        [BadInput({"sizes": (2, 4)}, "add up to 7"), BadInput({"sizes": 0}, "sizes is 0")],
        torch="torch.split",
    ),
    OpRecord(
        ops.concat,
        [
            _CONCAT,
            _CONCAT.but("one_piece", {"xs": [normal(3, 2)]}),
            _CONCAT.but("empty_piece", {"xs": [normal(0, 2), normal(3, 2)], "dim": 0}, hard=True),
        ],
        _BAD_LISTS,
        torch="torch.cat",
        differences="`dim` is required.",
    ),
    OpRecord(
        ops.stack,
        [_STACK, _STACK.but("last", {"dim": -1}), _STACK.but("numbers", {"xs": [normal()] * 3})],
        _BAD_LISTS,
        torch="torch.stack",
    ),
    OpRecord(
        ops.pad,
        [_PAD, _PAD.but("all_axes", {"padding": (0, 1, 2, 0, 1, 3), "value": -1.5})],
        [
            BadInput({"padding": (1, 2, 3)}, r"expected \(before, after\) for up to 3 axes"),
            BadInput({"padding": (1, -1)}, "a width is -1"),
            BadInput({"value": None}, "value is None"),
        ],
        torch="F.pad",
        differences="Constant padding only, and no negative widths.",
    ),
    OpRecord(
        ops.repeat_interleave,
        [_REPEAT, _REPEAT.but("once", {"repeats": 1}), _REPEAT.but("last_axis", {"dim": -1})],
        [BadInput({"repeats": 0}, "repeats is 0"), BadInput({"dim": None}, "dim is None")],
        torch="torch.repeat_interleave",
        differences="One count for all elements, and `dim` is required.",
    ),
]
