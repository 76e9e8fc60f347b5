"""Records for `ops/linear_algebra/einsum.py`."""

from ruda_np import ops
from ruda_np.reference.records import BadInput, Case, OpRecord
from ruda_np.reference.samples import normal


def _case(name: str, equation: str, *shapes: tuple[int, ...]) -> Case:
    return Case(name, {"equation": equation, "operands": [normal(*shape) for shape in shapes]})


RECORDS = [
    OpRecord(
        ops.einsum,
        [
            _case("scores", "bqhd,bkhd->bhqk", (2, 5, 3, 7), (2, 4, 3, 7)),
            _case("grouped_values", "bhgqk,bkhd->bqhgd", (2, 3, 2, 5, 4), (2, 4, 3, 7)),
            _case("implicit_output", "...ij,...jk", (2, 1, 3, 4), (5, 4, 2)),
            _case("row_products", "bi,bi->b", (3, 7), (3, 7)),
            _case("outer", "i,j->ji", (3,), (5,)),
            _case("diagonal", "iij->i", (4, 4, 3)),
            _case("bilinear", "bi,oij,bj->bo", (2, 3), (5, 3, 4), (2, 4)),
        ],
        [
            BadInput({"equation": "bqd,bkhd->bqk"}, r"4 subscripts for operands\[0\]"),
            BadInput({"equation": "bqhd,bkhd->bz"}, "output subscripts"),
            BadInput({"equation": "bqhd,bqhd->b"}, "expected 5 along the axis 'q'"),
        ],
        torch="torch.einsum",
        differences="The output names `...` if an input has axes under it, as in NumPy.",
    )
]
