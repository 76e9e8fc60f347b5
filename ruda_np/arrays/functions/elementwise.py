"""The ufuncs, and the other functions that work element by element."""

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from ruda_np import ops
from ruda_np.arrays.table import (
    Unsupported,
    beside,
    common,
    implements,
    operand,
    require,
    wide_values,
)
from ruda_np.autograd import Operand, Tensor, data_of
from ruda_np.backend import FLOAT64, backend_of, is_float
from ruda_np.ops.elementwise.ufuncs import RULES, Ufunc

_ON_OPS: dict[str, Callable[..., Operand]] = {
    "add": ops.add,
    "subtract": ops.sub,
    "multiply": ops.mul,
    "divide": ops.div,
    "power": ops.pow,
    "float_power": lambda a, b: ops.pow(*common(a, b, dtype=FLOAT64)),
    "negative": lambda x: ops.scale(x, -1),
    "positive": ops.copy,
    "conjugate": ops.copy,
    "absolute": ops.abs,
    "fabs": ops.abs,
    "reciprocal": ops.reciprocal,
    "sqrt": ops.sqrt,
    "exp": ops.exp,
    "log": ops.log,
    "sin": ops.sin,
    "cos": ops.cos,
    "tanh": ops.tanh,
}


def by_rule(name: str, *arrays: Operand) -> Operand:
    return Ufunc(name).apply(*arrays)


def as_ufunc(op: Callable[..., Operand], *, takes_numbers: bool = True) -> Callable[..., Operand]:
    """The op, with NumPy's promotion and the options that every ufunc takes."""

    def ufunc(
        *inputs: Any, dtype: Any = None, casting: str = "same_kind", where: Any = True
    ) -> Any:
        require("where", where, True)
        require("casting", casting, "same_kind", "unsafe")
        if dtype is not None and not is_float(np.dtype(dtype)):
            raise Unsupported("dtype=")
        return op(*common(*inputs, dtype=dtype, keep_numbers=takes_numbers))

    return ufunc


for _name, _op in _ON_OPS.items():
    implements(_name)(as_ufunc(_op))
for _name in RULES:
    implements(_name)(as_ufunc(functools.partial(by_rule, _name), takes_numbers=False))


@implements("ldexp")
def ldexp(x: Any, exponents: Any) -> Operand:
    return ops.mul(x, ops.cast(beside(2.0, x) ** beside(exponents, x), x.dtype))


@implements("where")
def where(condition: Any, x: Any = None, y: Any = None) -> Operand:
    if x is None or y is None:
        raise Unsupported("one argument")
    x, y = common(x, y)
    condition = operand(condition)
    if backend_of(data_of(condition)).device != "cpu":
        x, y = (z if isinstance(z, Tensor) else beside(z, condition) for z in (x, y))
    return ops.where(beside(condition, x, bool), x, y)


@implements("select")
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Operand:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = where(condition, choice, default)
    return default


@implements("clip")
def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: None = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Operand:
    bounds = {"min": min if a_min is None else a_min, "max": max if a_max is None else a_max}
    given = {name: bound for name, bound in bounds.items() if bound is not None}
    x, *limits = common(a, *given.values(), keep_numbers=not isinstance(a, int | float))
    return ops.clamp(x, **dict(zip(given, limits, strict=True))) if given else ops.copy(x)


def is_nan(x: Operand) -> Any:
    xp, values = wide_values(x)
    return xp.isnan(values)


@implements("nan_to_num")
def nan_to_num(
    x: Any, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None
) -> Operand:
    require("copy", copy, True)
    largest = float(ml_dtypes.finfo(x.dtype).max)  # type: ignore[no-untyped-call]
    x = ops.where(is_nan(x), nan, x)
    x = ops.where(x == np.inf, largest if posinf is None else posinf, x)
    return ops.where(x == -np.inf, -largest if neginf is None else neginf, x)


@implements("real", "real_if_close")
def real(val: Any, tol: float = 100) -> Operand:
    return val


@implements("astype")
def astype(x: Any, dtype: Any, *, copy: bool = True) -> Operand:
    y = operand(x, dtype)
    return ops.copy(y) if copy and y is x else y


@implements("copy")
def copy(a: Any, order: str = "K") -> Operand:
    return ops.copy(a)


# NumPy brings these two here, and `np.full`, only if they are given a tensor as `like=`.


@implements("array")
def array(object: Any, dtype: Any = None) -> Operand:
    return ops.copy(operand(object, dtype))


@implements("asarray")
def asarray(a: Any, dtype: Any = None) -> Operand:
    return operand(a, dtype)
