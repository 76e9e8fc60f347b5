"""Products of arrays. Those that sum over an axis reach the backend's tuned matrix product."""

import functools
import string
from typing import Any

import numpy as np

from ruda_np import ops
from ruda_np.arrays.functions import shapes
from ruda_np.arrays.functions.elementwise import as_ufunc
from ruda_np.arrays.table import Unsupported, axes_of, common, full, implements, operand
from ruda_np.autograd import Operand
from ruda_np.ops import operands

_LETTERS = string.ascii_uppercase + string.ascii_lowercase


def _subscripts(sublist: Any) -> str:
    return "".join("..." if label is ... else _LETTERS[label] for label in sublist)


@implements("einsum")
def einsum(*arguments: Any, optimize: Any = False, dtype: Any = None, casting: str = "safe") -> Any:
    equation, *arrays = arguments
    if not isinstance(equation, str):  # Each array is followed by a list of its labels.
        pairs = len(arguments) // 2 * 2
        arrays, equation = list(arguments[:pairs:2]), ",".join(map(_subscripts, arguments[1::2]))
        equation += "".join(f"->{_subscripts(output)}" for output in arguments[pairs:])
    return ops.einsum(equation, common(*arrays, dtype=dtype))


def _enter_gufunc(op: Any, *names: str) -> None:
    function = as_ufunc(op)
    function.__module__ = __name__
    implements(*names)(function)


_enter_gufunc(ops.matmul, "matmul", "linalg.matmul")
_enter_gufunc(lambda a, b: ops.matmul(a, b[..., None])[..., 0], "matvec")
_enter_gufunc(lambda a, b: ops.matmul(a[..., None, :], b)[..., 0, :], "vecmat")


@implements("vecdot", "linalg.vecdot")
def vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Operand:
    a, b = (shapes.moveaxis(x, axis, -1) for x in common(x1, x2))
    _require_equal("vecdot", a.shape[-1:], b.shape[-1:])
    return ops.einsum("...i,...i", a, b)


def _require_equal(op: str, first: Any, second: Any) -> None:
    """`einsum` would broadcast an axis of size 1."""
    if first != second:
        raise ValueError(
            f"{op}: the summed axes have sizes {first} and {second}, expected the same"
        )


@implements("tensordot", "linalg.tensordot")
def tensordot(a: Any, b: Any, axes: Any = 2) -> Operand:
    a, b = common(a, b)
    sides = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = (axes_of(x, operands.listed(side)) for x, side in zip((a, b), sides, strict=True))
    _require_equal("tensordot", [a.shape[i] for i in left], [b.shape[i] for i in right])
    labels = [left[right.index(i)] if i in right else a.ndim + i for i in range(b.ndim)]
    return einsum(a, range(a.ndim), b, labels)


@implements("dot")
def dot(a: Any, b: Any, out: None = None) -> Operand:
    a, b = common(a, b)
    if not a.ndim or not b.ndim:
        return ops.mul(a, b)
    return ops.matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@implements("inner")
def inner(a: Any, b: Any) -> Operand:
    a, b = common(a, b)
    return tensordot(a, b, (-1, -1) if a.ndim and b.ndim else 0)


@implements("vdot")
def vdot(a: Any, b: Any) -> Operand:
    return ops.matmul(*map(shapes.ravel, common(a, b)))


@implements("outer", "linalg.outer")
def outer(a: Any, b: Any, out: None = None) -> Operand:
    a, b = map(shapes.ravel, common(a, b))
    return ops.mul(a[:, None], b)


@implements("kron")
def kron(a: Any, b: Any) -> Operand:
    a, b = common(a, b)
    rank = max(a.ndim, b.ndim)
    pairs = list(zip(*((1,) * (rank - x.ndim) + x.shape for x in (a, b)), strict=True))
    a = ops.reshape(a, [size for own, _ in pairs for size in (own, 1)])
    b = ops.reshape(b, [size for _, own in pairs for size in (1, own)])
    return ops.reshape(ops.mul(a, b), [first * second for first, second in pairs])


@implements("cross", "linalg.cross")
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None
) -> Operand:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else [axis] * 3
    a, b = common(a, b)
    a, b = shapes.moveaxis(a, axisa, -1), shapes.moveaxis(b, axisb, -1)
    if not a.shape[-1] == b.shape[-1] == 3:
        raise Unsupported("vectors that are not of size 3")
    terms = (ops.mul(shapes.roll(a, step, -1), shapes.roll(b, -step, -1)) for step in (-1, 1))
    return shapes.moveaxis(ops.sub(*terms), -1, axisc)


@implements("linalg.multi_dot")
def multi_dot(arrays: Any) -> Operand:
    factors = common(*arrays)
    labels = [[place, place + 1] for place in range(len(factors))]
    labels[0], labels[-1] = labels[0][-factors[0].ndim :], labels[-1][: factors[-1].ndim]
    _require_equal("multi_dot", [x.shape[-1] for x in factors[:-1]], [len(x) for x in factors[1:]])
    return einsum(*(part for pair in zip(factors, labels, strict=True) for part in pair))


@implements("correlate")
def correlate(a: Any, v: Any, mode: str = "valid") -> Operand:
    a, v = common(a, v)
    if not a.ndim == v.ndim == 1 or mode not in ("valid", "same", "full"):
        raise Unsupported("these arguments")
    if len(v) > len(a):
        return correlate(v, a, mode)[::-1]
    extra = len(v) - 1
    sides = {"valid": (0, 0), "same": (extra - extra // 2, extra // 2), "full": (extra, extra)}
    return ops.conv1d(ops.pad(a, sides[mode])[None, None], v[None, None])[0, 0]


@implements("convolve")
def convolve(a: Any, v: Any, mode: str = "full") -> Operand:
    longer, shorter = sorted((shapes.ravel(x) for x in common(a, v)), key=len, reverse=True)
    return correlate(longer, shorter[::-1], mode)


@implements("polyval")
def polyval(p: Any, x: Any) -> Operand:
    p, x = common(operand(p), x)
    zeros = full(x.shape, 0, like=x)
    return functools.reduce(lambda y, term: ops.add(ops.mul(y, x), term), shapes.unstack(p), zeros)
