"""Records for `ops/scattering.py`."""

import numpy as np

from ruda_np import ops
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import integers, normal

_ADD = Case(
    "plain", {"x": normal(3, 5), "dim": 0, "index": integers(7, 5, below=3), "src": normal(7, 5)}
)
_HOT = Case("plain", {"indices": integers(2, 5, below=7), "num_classes": 7})

RECORDS = [
    OpRecord(
        ops.scatter_add,
        [
            _ADD,
            _ADD.but("part_of_src", {"dim": -1, "index": integers(2, 4, below=5)}),
            _ADD.but(
                "many_repeats",
                {"index": integers(400, 5, below=2), "src": normal(400, 5)},
                hard=True,
            ),
        ],
        [
            BadInput({"index": np.full((7, 5), 3)}, "index holds 3", IndexError),
            BadInput({"index": integers(7, 6, below=3)}, r"index has shape \[7, 6\]"),
            BadInput({"src": normal(6, 5)}, r"expected at least \[7, 5\]"),
        ],
        torch="torch.scatter_add",
    ),
    OpRecord(
        ops.one_hot,
        [_HOT, _HOT.but("classes_from_indices", {"num_classes": -1})],
        [BadInput({"indices": np.array([7])}, "indices holds 7", IndexError)],
        torch="F.one_hot",
    ),
]
