"""Records for `ops/regularization.py`."""

from ruda_np import ops
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import normal

_PLAIN = Case("plain", {"x": normal(3, 41), "p": 0.3, "seed": 7})

RECORDS = [
    OpRecord(
        ops.dropout,
        [
            _PLAIN,
            _PLAIN.but("keeps_all", {"p": 0.0}),
            _PLAIN.but("some_columns", {"columns": (5, 50)}),
            _PLAIN.but("large_seed", {"seed": 2**63 + 5, "p": 0.9}, hard=True),
            _PLAIN.but("empty_batch", {"x": normal(0, 5)}, hard=True),
        ],
        [
            BadInput({"p": 1.0}, "p is 1.0, expected a number of at least 0 and below 1"),
            BadInput({"p": float("nan")}, "p is nan"),
            BadInput({"columns": 5}, "columns is 5"),
            BadInput({"seed": -1}, "seed is -1"),
            BadInput({"columns": (5, 45)}, "the width in columns is 45"),
        ],
        torch="F.dropout",
        differences="The mask comes from a seed, p is below 1, and `training` goes by name.",
    ),
]
