"""Tensor's operators."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda_np import ops
from ruda_np.arrays.table import common
from ruda_np.autograd import Node, Operand, Parameter, Tensor, data_of, trees
from ruda_np.backend import Array, is_float
from ruda_np.ops import operands
from ruda_np.ops.elementwise.ufuncs import Ufunc


def _reflected(op: Callable[[Any, Any], Operand]) -> Callable[[Tensor, Any], Operand]:
    return lambda self, other: op(other, self)


@dataclass
class _Stepwise(Node):
    """Its result moves only in steps, so it has no backward."""

    relation: Callable[[Any, Any], Any]

    constant_inputs = (0, 1)

    def forward(self, a: Array, b: Array) -> Array:
        return self.relation(self.backend.widen(a), self.backend.widen(b))


def _comparison(relation: Callable[[Any, Any], Any]) -> Callable[[Tensor, Any], Any]:
    def compare(self: Tensor, other: Any) -> Any:
        if operands.is_number(other):
            # Rounded as the tensor was, so that a tensor made from 0.1 equals 0.1.
            dtype = self.dtype if is_float(self.dtype) else np.asarray(other).dtype
            return _Stepwise(relation).apply(self, operands.constant(other, dtype, beside=self))
        a, b = operands.in_one_dtype(relation.__name__, self, other)
        operands.broadcast_shape(relation.__name__, a=a.shape, b=b.shape)
        return _Stepwise(relation).apply(a, b)

    return compare


def _equality(relation: Callable[[Any, Any], Any]) -> Callable[[Tensor, Any], Any]:
    """Element by element, but two Parameters by identity, so that `parameter in list` works."""
    compare = _comparison(relation)

    def equality(self: Tensor, other: Any) -> Any:
        if isinstance(self, Parameter) and isinstance(other, Parameter):
            return relation(id(self), id(other))
        if operands.is_number(other) or trees.is_array(other):
            return compare(self, other)
        return NotImplemented

    return equality


def _logical(relation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Operand]:
    """On booleans, or on the bits of integers."""

    def combine(a: Any, b: Any) -> Operand:
        a, b = common(a, b)
        _require_no_floats(relation.__name__.rstrip("_"), a)
        return _Stepwise(relation).apply(a, b)

    return combine


def _invert(self: Tensor) -> Tensor:
    _require_no_floats("invert", self)
    return Tensor(~data_of(self))


def _require_no_floats(op: str, x: Operand) -> None:
    if is_float(x.dtype):
        raise ValueError(
            f"{op}: an operand has dtype {x.dtype}, expected booleans or integers; compare it "
            "first, as in (x > 0) & (x < 1)"
        )


def _floor_divide(a: Any, b: Any) -> Operand:
    first, second = operands.pair("floor_divide", a, b)
    return ops.cast(_Stepwise(operator.floordiv).apply(first, second), first.dtype)


def _with_counts(op: Callable[[Any, Any], Operand]) -> Callable[[Any, Any], Operand]:
    """One integer, such as `(pred == y).sum()`, becomes float64 where the op needs a float."""

    def operate(a: Any, b: Any) -> Operand:
        try:
            return op(a, b)
        except ValueError:
            arrays = [x for x in (a, b) if not operands.is_number(x)]
            if all(isinstance(x, Tensor) and not x.shape and x.dtype.kind in "biu" for x in arrays):
                return op(*common(a, b, dtype=np.float64, keep_numbers=True))
            raise

    return operate


_BINARY: dict[str, Callable[[Any, Any], Operand]] = {
    "add": ops.add,
    "sub": ops.sub,
    "mul": _with_counts(ops.mul),
    "truediv": _with_counts(ops.div),
    "floordiv": _floor_divide,
    "mod": lambda a, b: Ufunc("remainder").apply(*operands.pair("remainder", a, b)),
    "pow": ops.pow,
    "matmul": ops.matmul,
    "and": _logical(operator.and_),
    "or": _logical(operator.or_),
    "xor": _logical(operator.xor),
}

MEMBERS: dict[str, Any] = {
    **{f"__{name}__": op for name, op in _BINARY.items()},
    **{f"__r{name}__": _reflected(op) for name, op in _BINARY.items()},
    **{f"__{name}__": _comparison(getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
    "__eq__": _equality(operator.eq),
    "__ne__": _equality(operator.ne),
    "__neg__": lambda self: ops.scale(self, -1),
    "__pos__": lambda self: self,
    "__abs__": ops.abs,
    "__invert__": _invert,
    "__getitem__": ops.index,
}
