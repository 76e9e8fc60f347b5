"""The larger or smaller of two, and keeping values within bounds."""

from typing import Any

from ruda_np.autograd import Operand
from ruda_np.backend import is_float
from ruda_np.ops import operands
from ruda_np.ops.elementwise.elementary import clamp_max, clamp_min
from ruda_np.ops.elementwise.ufuncs import Ufunc


def maximum(a: Operand | float, b: Operand | float) -> Operand:
    """The larger of a and b, which broadcast. A tie shares the gradient evenly."""
    return Ufunc("maximum").apply(*operands.pair("maximum", a, b))


def minimum(a: Operand | float, b: Operand | float) -> Operand:
    """The smaller of a and b, which broadcast. A tie shares the gradient evenly."""
    return Ufunc("minimum").apply(*operands.pair("minimum", a, b))


def clamp(
    x: Operand, min: Operand | float | None = None, max: Operand | float | None = None
) -> Operand:
    """x, raised to `min` and then lowered to `max`, which are numbers or arrays that broadcast.

    Where x equals a bound, the gradient goes to x.
    """
    dtype = operands.any_dtype("clamp", "x", x)
    if min is None and max is None:
        raise ValueError("clamp: min and max are both None, expected at least one bound")
    sides: list[Any] = [("min", min, clamp_min, "at_least"), ("max", max, clamp_max, "at_most")]
    for name, bound, *_ in sides:
        if bound is not None and not operands.is_number(bound):
            operands.any_dtype("clamp", name, bound)
            operands.broadcast_shape("clamp", x=x.shape, **{name: bound.shape})
    for _, bound, by_number, rule in sides:
        if operands.is_number(bound) and is_float(dtype):
            x = by_number(x, bound)
        elif bound is not None:
            x = Ufunc(rule).apply(*operands.pair("clamp", x, bound))
    return x
