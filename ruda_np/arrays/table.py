"""The table of the NumPy functions that have a gradient, and how they take their operands."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ruda_np import ops
from ruda_np.autograd import Operand, Tensor, data_of
from ruda_np.backend import (
    BFLOAT16,
    FLOAT16,
    Array,
    Backend,
    DType,
    backend_for,
    backend_of,
    is_float,
    is_half,
    to_backend,
    to_host,
)
from ruda_np.common.checks import kind_of
from ruda_np.ops import operands
from ruda_np.ops.elementwise.cast import widened

Function = TypeVar("Function", bound=Callable[..., Any])

FUNCTIONS: dict[Any, Callable[..., Any]] = {}
"""Our form of each of NumPy's functions and ufuncs."""

NAMES: dict[str, str] = {}
"""Their names under `np`, each with the module that implements it, for the docs."""


class Unsupported(Exception):
    """A form of a function that has no gradient here. Its text completes "np.f with …"."""


def implements(*names: str) -> Callable[[Function], Function]:
    """Enter a function in the table, under those of the names that this NumPy has."""

    def enter(function: Function) -> Function:
        for name in names:
            NAMES[name] = function.__module__.rpartition(".")[2]
            if theirs := numpy_function(name):
                FUNCTIONS[theirs] = function
        return function

    return enter


def numpy_function(name: str) -> Any:
    try:
        return operator.attrgetter(name)(np)
    except AttributeError:
        return None


def require(option: str, value: Any, *allowed: Any) -> None:
    if not any(value is each or (type(value) is str and value == each) for each in allowed):
        raise Unsupported(f"{option}={value!r}" if isinstance(value, str) else f"{option}=")


def common(*values: Any, dtype: Any = None, keep_numbers: bool = False) -> list[Any]:
    """Operands on one device, in `dtype` or else in the one that NumPy would promote them to."""
    items = list(map(_operand, values))
    arrays = [item for item in items if not isinstance(item, int | float)]
    dtype = _promoted(items) if dtype is None else np.dtype(dtype)
    if not is_float(dtype) and dtype.kind not in "biu":
        raise Unsupported(f"dtype {dtype}")
    backend = _backend_among(arrays)

    def converted(item: Any) -> Any:
        if isinstance(item, int | float):
            return item if keep_numbers else backend.asarray(_number_in(item, dtype))
        return ops.cast(item if isinstance(item, Tensor) else to_backend(item, backend), dtype)

    return list(map(converted, items))


def operand(value: Any, dtype: Any = None) -> Any:
    return value if dtype is None and isinstance(value, Tensor) else common(value, dtype=dtype)[0]


def _operand(value: Any) -> Any:
    """A Tensor, an array, or a Python number, which takes the dtype of the arrays that it meets."""
    if type(value) in (bool, int, float) or isinstance(value, Tensor):
        return value
    if isinstance(value, list | tuple) and next(tensors_in(value), None) is not None:
        return ops.stack(common(*value))
    if isinstance(value, np.ma.MaskedArray | np.matrix):
        raise Unsupported(f"a {kind_of(value)}")
    return backend_of(value).asarray(value)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Those inside nested lists, tuples and dicts."""
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple | dict):
            yield from tensors_in(item)


def _promoted(items: list[Any]) -> DType:
    """NumPy has no rules for bfloat16, so it takes float16's. Together they give float32."""
    kinds = [getattr(item, "dtype", item) for item in items]
    dtypes = {kind for kind in kinds if isinstance(kind, np.dtype)}
    if BFLOAT16 not in dtypes:
        return np.result_type(*kinds)
    stand_in = np.float32 if FLOAT16 in dtypes else FLOAT16
    dtype = np.result_type(stand_in, *[kind for kind in kinds if kind is not BFLOAT16])
    return BFLOAT16 if dtype == FLOAT16 else dtype


def _number_in(number: float, dtype: DType) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(number, dtype)


def _backend_among(arrays: list[Any]) -> Backend:
    devices = (x.device if isinstance(x, Tensor) else backend_of(x).device for x in arrays)
    return backend_for(next((device for device in devices if device != "cpu"), "cpu"))


def beside(values: Any, x: Operand, dtype: Any = None) -> Array:
    """Values that get no gradient, such as a mask, on x's device."""
    return to_backend(data_of(values), backend_of(data_of(x)), dtype)


def wide_values(x: Operand) -> tuple[Any, Array]:
    """x's array library, and its values in a dtype that all of that library's functions take."""
    backend = backend_of(data_of(x))
    return backend.xp, backend.widen(data_of(x))


def on_host(values: Any) -> Any:
    """Indices, sizes or shifts as NumPy can read them."""
    is_array = isinstance(values, Tensor) or backend_of(values).device != "cpu"
    return to_host(data_of(values)) if is_array else values


def axes_of(x: Operand, axis: Any) -> tuple[int, ...]:
    if axis is None or (not x.ndim and axis in (0, -1)):
        return tuple(range(x.ndim))
    return tuple(normalize_axis_tuple(axis, x.ndim))


def full(shape: Any, value: float, *, like: Operand) -> Array:
    constant = operands.constant(value, like.dtype, beside=like)
    return backend_of(constant).xp.broadcast_to(constant, tuple(shape))


def rounded_once(function: Function) -> Function:
    """For a chain of ops on the first argument: half precision goes through it in float32."""

    @functools.wraps(function)
    def in_float32(*args: Any, **kwargs: Any) -> Any:
        x = operand(args[0] if args else kwargs.pop(function.__code__.co_varnames[0]))
        result = function(widened(x), *args[1:], **kwargs)
        given = dict(zip(function.__code__.co_varnames, args, strict=False)) | kwargs
        if not is_half(x.dtype) or given.get("dtype") is not None:
            return result
        if isinstance(result, tuple):
            return getattr(result, "_make", tuple)([ops.cast(y, x.dtype) for y in result])
        return ops.cast(result, x.dtype)

    return in_float32  # type: ignore[return-value]
