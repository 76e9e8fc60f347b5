"""Records for `ops/shapes/triangles.py`."""

from ruda_np import ops
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import normal

_CASES = [
    Case("plain", {"x": normal(4, 4)}),
    Case("above", {"x": normal(2, 3, 5), "diagonal": 1}),
    Case("below", {"x": normal(5, 3), "diagonal": -2}),
]
_BAD = [BadInput({"x": normal(4)}, r"x has shape \[4\]"), BadInput({"diagonal": 0.5}, "is 0.5")]

RECORDS = [
    OpRecord(ops.tril, _CASES, _BAD, torch="torch.tril"),
    OpRecord(ops.triu, _CASES, _BAD, torch="torch.triu"),
]
