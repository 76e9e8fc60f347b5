"""Sums, products and extremes, their cumulative forms, and the methods of the ufuncs."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ruda_np import ops
from ruda_np.arrays.functions import shapes
from ruda_np.arrays.functions.elementwise import is_nan
from ruda_np.arrays.table import (
    FUNCTIONS,
    Unsupported,
    axes_of,
    beside,
    common,
    full,
    implements,
    operand,
)
from ruda_np.autograd import Operand
from ruda_np.ops.elementwise.cast import widened
from ruda_np.ops.reductions import Cumprod, Extreme, LogSumExp, Sum

_NODES: dict[Any, Callable[..., Any]] = {
    np.add: Sum,
    np.maximum: functools.partial(Extreme, largest=True),
    np.minimum: functools.partial(Extreme, largest=False),
    np.logaddexp: LogSumExp,
}
_ASSOCIATIVE = {*_NODES, np.multiply, np.fmax, np.fmin, np.hypot, np.logaddexp2}


def axes_last(x: Operand, axes: tuple[int, ...]) -> Operand:
    """With those axes as one, which comes last."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    shape = *(x.shape[axis] for axis in others), math.prod(x.shape[axis] for axis in axes)
    return ops.reshape(ops.permute(x, [*others, *axes]), shape)


def kept_shape(x: Operand, axes: tuple[int, ...]) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(x.shape)]


def reduce(
    ufunc: Any,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Operand:
    x = operand(array, dtype)
    axes = axes_of(x, axis)
    if initial is None and ufunc is not np.add and math.prod(x.shape[axis] for axis in axes) < 2:
        initial = ufunc.identity
    if where is not True:
        if ufunc not in _ASSOCIATIVE or (initial is None and ufunc.identity is None):
            raise Unsupported("where=")
        left_out = initial if ufunc.identity is None else ufunc.identity
        mask = shapes.broadcast_to(beside(where, x, bool), x.shape)
        x = ops.where(mask, *common(x, left_out, dtype=x.dtype))
    if ufunc in _NODES and initial is None:
        return _NODES[ufunc](axes, bool(keepdims)).apply(x)
    if len(axes) > 1 and ufunc not in _ASSOCIATIVE:
        raise Unsupported("several axes")
    rows = axes_last(widened(x), axes)
    if initial is not None:
        first = common(rows, initial, dtype=rows.dtype)[1]
        rows = ops.concat([shapes.broadcast_to(first, (*rows.shape[:-1], 1)), rows], -1)
    y = ops.cast(_folded(ufunc, rows), x.dtype)
    return ops.reshape(y, kept_shape(x, axes)) if keepdims else y


def _folded(ufunc: Any, rows: Operand) -> Operand:
    """Over the last axis. Halving it again and again takes few nodes."""
    if not rows.shape[-1]:
        raise ValueError(f"{ufunc.__name__}.reduce: the axis is empty, expected an `initial`")
    if ufunc in _NODES:
        return _NODES[ufunc]((rows.ndim - 1,), False).apply(rows)
    if ufunc is np.multiply:
        return ops.copy(Cumprod(-1).apply(rows)[..., -1])
    if ufunc not in _ASSOCIATIVE:
        return functools.reduce(FUNCTIONS[ufunc], shapes.unstack(rows, axis=-1))
    while (size := rows.shape[-1]) > 1:
        left, right, odd = ops.split(rows, [size // 2, size // 2, size % 2], -1)
        rows = ops.concat([FUNCTIONS[ufunc](left, right), odd], -1)
    return ops.squeeze(rows, -1)


def accumulate(ufunc: Any, array: Any, axis: int = 0, dtype: Any = None) -> Operand:
    x = operand(array, dtype)
    if ufunc is np.add or not x.size:
        return ops.cumsum(x, axis)
    if ufunc is np.multiply:
        return Cumprod(normalize_axis_index(axis, x.ndim)).apply(x)
    y, combine = widened(x), FUNCTIONS[ufunc]
    if ufunc not in _ASSOCIATIVE:
        y = ops.stack(list(itertools.accumulate(shapes.unstack(y, axis=axis), combine)), axis)
        return ops.cast(y, x.dtype)
    # Each round doubles the reach: Hillis and Steele, "Data Parallel Algorithms", 1986.
    y, reach = shapes.moveaxis(y, axis, 0), 1
    while reach < len(y):
        y, reach = ops.concat([y[:reach], combine(y[:-reach], y[reach:])], 0), 2 * reach
    return ops.cast(shapes.moveaxis(y, 0, axis), x.dtype)


def outer(ufunc: Any, a: Any, b: Any) -> Operand:
    a, b = common(a, b)
    return FUNCTIONS[ufunc](ops.reshape(a, a.shape + (1,) * b.ndim), b)


UFUNC_METHODS: dict[str, Callable[..., Operand]] = {
    "reduce": reduce,
    "accumulate": accumulate,
    "outer": outer,
}


def _without_nan(x: Operand, value: float) -> Operand:
    return ops.where(is_nan(x), value, x)


def _enter_total(name: str, cumulative: str, standard: str, ufunc: Any) -> None:
    """A sum or a product in its five forms. `standard` is the array API's name."""

    def total(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Operand:
        return reduce(ufunc, a, axis, dtype, keepdims, initial, where)

    def running(a: Any, axis: Any = None, dtype: Any = None, out: None = None) -> Operand:
        x = shapes.ravel(a) if axis is None or not a.ndim else a
        return accumulate(ufunc, x, axis or 0, dtype)

    def from_identity(
        x: Any, *, axis: Any = None, dtype: Any = None, include_initial: bool = False
    ) -> Operand:
        if axis is None and x.ndim > 1:
            raise ValueError(f"{standard}: x has {x.ndim} axes, expected `axis` to name one")
        y, axis = running(x, axis, dtype), axis or 0
        first = full(kept_shape(y, axes_of(y, axis)), ufunc.identity, like=y)
        return ops.concat([first, y], axis) if include_initial else y

    def skipping_nan(function: Callable[..., Operand]) -> Callable[..., Operand]:
        @functools.wraps(function)
        def skipping(a: Any, *args: Any, **kwargs: Any) -> Operand:
            return function(_without_nan(a, ufunc.identity), *args, **kwargs)

        return skipping

    for own, function in ((name, total), (cumulative, running)):
        implements(own)(function)
        implements(f"nan{own}")(skipping_nan(function))
    implements(standard)(from_identity)


def _enter_extreme(ufunc: Any, *names: str) -> None:
    @implements(*names)
    def extreme(
        a: Any,
        axis: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Operand:
        return reduce(ufunc, a, axis, None, keepdims, initial, where)


_enter_total("sum", "cumsum", "cumulative_sum", np.add)
_enter_total("prod", "cumprod", "cumulative_prod", np.multiply)
_enter_extreme(np.maximum, "max", "amax")
_enter_extreme(np.minimum, "min", "amin")
_enter_extreme(np.fmax, "nanmax")
_enter_extreme(np.fmin, "nanmin")


@implements("ptp")
def ptp(a: Any, axis: Any = None, out: None = None, keepdims: bool = False) -> Operand:
    return ops.sub(*(reduce(ufunc, a, axis, None, keepdims) for ufunc in (np.maximum, np.minimum)))


@implements("trace")
def trace(
    a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: None = None
) -> Operand:
    return reduce(np.add, shapes.diagonal(a, offset, axis1, axis2), -1, dtype)
