"""The lower and the upper triangle of matrices."""

from ruda_np.autograd import Operand, data_of
from ruda_np.backend import backend_of
from ruda_np.common.checks import Constraint, is_integer
from ruda_np.ops import checks as check
from ruda_np.ops import operands
from ruda_np.ops.elementwise.arithmetic import where

_DIAGONAL = Constraint("an integer", is_integer, int)


def _offsets(op: str, x: Operand, diagonal: int) -> Operand:
    """How far each element lies to the right of that diagonal."""
    operands.any_dtype(op, "x", x)
    check.shape(op, "x", x, (..., "rows", "columns"))
    arange = backend_of(data_of(x)).xp.arange
    return arange(x.shape[-1]) - arange(x.shape[-2])[:, None] - _DIAGONAL(op, "diagonal", diagonal)


def tril(x: Operand, diagonal: int = 0) -> Operand:
    """x [..., rows, columns] where column − row ≤ `diagonal`, and 0 elsewhere."""
    return where(_offsets("tril", x, diagonal) <= 0, x, operands.constant(0, x.dtype, beside=x))


def triu(x: Operand, diagonal: int = 0) -> Operand:
    """x [..., rows, columns] where column − row ≥ `diagonal`, and 0 elsewhere."""
    return where(_offsets("triu", x, diagonal) >= 0, x, operands.constant(0, x.dtype, beside=x))
