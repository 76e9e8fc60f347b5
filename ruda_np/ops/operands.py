"""Checks for the array ops, which also take integer arrays, Python numbers and several axes."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ruda_np.autograd import Operand, Parameter, Tensor, data_of
from ruda_np.backend import FLOAT_NAMES, Array, DType, Shape, backend_of, is_float
from ruda_np.backend.dtypes import FLOATS
from ruda_np.common.checks import kind_of
from ruda_np.ops import checks as check

Axes: TypeAlias = int | Sequence[int] | None


def float_array(x: object) -> Any:
    """The array of a Tensor or a Parameter of floats, if it is at hand. Otherwise None.

    On small arrays an op's checks cost more than its work. So the commonest ops accept their usual
    operands by a look at these arrays, and leave the others to checks that say what is wrong.
    """
    if type(x) is Tensor or type(x) is Parameter:  # a subclass may have to gather its data
        array = x._data
        if array is not None and array.dtype in FLOATS:
            return array
    return None


def is_number(value: object) -> bool:
    """NumPy's scalars count as Python's, so they too leave an array's dtype alone."""
    kind = type(value)
    if kind is Tensor or kind is np.ndarray:
        return False
    return kind is float or isinstance(value, numbers.Real | np.generic)


def listed(value: Any) -> Any:
    """A sequence of sizes or axes as it is, and a lone one as a sequence."""
    return value if isinstance(value, tuple | list | range) or np.ndim(value) == 1 else (value,)


def supported(op: str, subject: str, dtype: DType) -> DType:
    if not is_float(dtype) and dtype.kind not in "biu":
        raise ValueError(f"{op}: {subject} {dtype}, expected booleans, integers, or {FLOAT_NAMES}")
    return dtype


def any_dtype(op: str, name: str, operand: Operand) -> DType:
    """The dtype of an array of floats, integers or booleans."""
    dtype = getattr(operand, "dtype", None)
    if not isinstance(dtype, np.dtype):
        return check.float_dtype(op, **{name: operand})  # says what it is instead
    return dtype if is_float(dtype) else supported(op, f"{name} has dtype", dtype)


def first_of(op: str, name: str, xs: Sequence[Operand]) -> Operand:
    """The first array of a list whose arrays have one dtype."""
    if not isinstance(xs, list | tuple) or not xs:
        found = repr(xs) if isinstance(xs, list | tuple | None) else f"a {kind_of(xs)}"
        raise ValueError(f"{op}: {name} is {found}, expected a list of at least one array")
    for position, x in enumerate(xs):
        if any_dtype(op, f"{name}[{position}]", x) != xs[0].dtype:
            raise ValueError(
                f"{op}: {name}[{position}] has dtype {x.dtype}, expected {xs[0].dtype} like "
                f"{name}[0]; cast one of them with .to(dtype)"
            )
    return xs[0]


def in_one_dtype(op: str, a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """Two arrays in a common dtype: that of the floats, if there are any."""
    first, second = any_dtype(op, "a", a), any_dtype(op, "b", b)
    if first == second:
        return a, b
    if is_float(first) and is_float(second):
        check.float_dtype(op, a=a, b=b)
    floats = [dtype for dtype in (first, second) if is_float(dtype)]
    dtype = floats[0] if floats else np.promote_types(first, second)
    return _constant_in(a, dtype), _constant_in(b, dtype)


def pair(op: str, a: Operand | float, b: Operand | float) -> tuple[Operand, Operand]:
    """Two arrays of one dtype whose shapes broadcast. Either may be given as a number."""
    if is_number(a):
        a = number_like(op, a, b)
    elif is_number(b):
        b = number_like(op, b, a)
    first, second = in_one_dtype(op, a, b)
    if first.shape != second.shape:
        broadcast_shape(op, a=first.shape, b=second.shape)
    return first, second


def number_like(op: str, value: Operand | float, other: Operand) -> Array:
    return constant(number_for(op, value, other), other.dtype, beside=other)


def _constant_in(operand: Operand, dtype: DType) -> Operand:
    if operand.dtype == dtype:
        return operand
    array = backend_of(data_of(operand)).cast(data_of(operand), dtype)
    return Tensor(array) if isinstance(operand, Tensor) else array


def number_for(op: str, value: Any, beside: Operand) -> Any:
    """The Python number that keeps the dtype of the array it meets."""
    if float_array(beside) is not None:
        return float(value)
    dtype = any_dtype(op, "the array", beside)
    if is_float(dtype):
        return float(value)
    if dtype.kind == "b" or not isinstance(value, numbers.Integral):
        raise ValueError(
            f"{op}: {value!r} meets an array of dtype {dtype}, expected {FLOAT_NAMES}; a number "
            "never changes a dtype, so cast the array with .to(dtype)"
        )
    return int(value)


def constant(value: Any, dtype: DType, *, beside: Operand) -> Array:
    """A number as an array of shape () on the device of `beside`."""
    with np.errstate(over="ignore"):  # a mask value such as −1e9 is −∞ in float16
        return backend_of(data_of(beside)).asarray(np.asarray(value, dtype))


def broadcast_shape(op: str, **shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        found = " and ".join(f"{name} has shape {list(shape)}" for name, shape in shapes.items())
        raise ValueError(f"{op}: {found}, expected shapes that broadcast") from None


def broadcasts_to(op: str, name: str, found: Shape, target: Shape) -> None:
    pairs = zip(reversed(found), reversed(target), strict=False)
    if len(found) > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"{op}: {name} has shape {list(found)}, expected one that broadcasts to {list(target)}"
        )


def axes(op: str, name: str, value: Axes, ndim: int) -> tuple[int, ...]:
    """Distinct non-negative axes. None stands for all of them."""
    if value is None:
        return tuple(range(ndim))
    found = tuple([check.axis(op, name, axis, ndim) for axis in listed(value)])
    if len(set(found)) != len(found):
        raise ValueError(f"{op}: {name} is {value!r}, expected each axis once")
    return found
