"""Sums along a row that have the same bits whatever the width of a register.

A total is always 64 bytes wide, and element j of the row joins its lane j mod 16 (mod 8 in
float64). Where that takes several registers, a term goes to the first, which then moves to the
back. `vsum` folds by halves, so it gives the same result however far the registers have turned.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types

from ruda_np_cpu.runtime.compiler import intrinsic
from ruda_np_cpu.runtime.expressions import Value, shuffle
from ruda_np_cpu.runtime.vectors import Vector, vector_of

_BYTES = 64


class Total(types.Type):  # type: ignore[misc]
    """It takes a row's vectors in order, by `+=` or `add_product`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype, self.lanes = dtype, _BYTES * 8 // dtype.bitwidth
        super().__init__(f"Total({dtype})")


@extending.register_model(Total)
class _TotalModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Total) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


@intrinsic
def new_total(_typing: Any, array: Any) -> Any:
    """Zero, for the vectors that loads from the array give."""
    total = Total(vector_of(array).dtype)
    return total(array), lambda context, *_: context.get_value_type(total)(None)


def _advanced(builder: Any, total: Any, width: int, add: Callable[[Value], Value]) -> Any:
    lanes = total.type.count
    first = add(Value(builder, shuffle(builder, total, total, range(width)))).raw
    widened = shuffle(builder, first, first, [lane % width for lane in range(lanes)])
    return shuffle(builder, total, widened, range(width, width + lanes))


@intrinsic
def add_product(_typing: Any, total: Any, a: Any, b: Any) -> Any:
    """total + a·b, for two vectors."""

    def emit(_context: Any, builder: Any, _signature: Any, raws: Any) -> Any:
        left, right = Value(builder, raws[1]), Value(builder, raws[2])
        return _advanced(builder, raws[0], a.lanes, lambda first: left.fma(right, first))

    is_valid = isinstance(total, Total) and a == b == Vector(total.dtype)
    return (total(total, a, b), emit) if is_valid else None


def _sum_type(total: Any, term: Any) -> Any:
    is_valid = isinstance(total, Total) and term in (total, Vector(total.dtype))
    return total if is_valid else None


def _add(_context: Any, builder: Any, signature: Any, raws: Any) -> Any:
    """Totals may be added to a total if all of them have taken equally many vectors."""
    term = Value(builder, raws[1])
    return _advanced(builder, raws[0], signature.args[1].lanes, lambda first: first + term)


for _function in operator.add, operator.iadd:
    extending.type_callable(_function)(lambda _typing: _sum_type)
for _term in Vector, Total:
    extending.lower_builtin(operator.add, Total, _term)(_add)
