"""NumPy's two protocols on Tensor: `__array_ufunc__` (NEP 13) and `__array_function__` (NEP 18).

A call on a tensor that the tape is recording goes to the table. Any other call gets the arrays.
"""

import functools
import inspect
import numbers
import sys
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from opcode import opmap
from types import FrameType
from typing import Any

import numpy as np

from ruda_np.arrays import in_place
from ruda_np.arrays.functions.reductions import UFUNC_METHODS
from ruda_np.arrays.table import FUNCTIONS, Unsupported, numpy_function, tensors_in
from ruda_np.autograd import Tensor, data_of, is_recorded, trees
from ruda_np.autograd.recording import is_in_module_call, warn, warn_of_escape
from ruda_np.autograd.tensor import ArrayTensor, recast
from ruda_np.backend import backend_of, is_float, is_half


def _functions(names: str) -> frozenset[Any]:
    return frozenset(map(numpy_function, names.split()))


# They give floats, but their derivative is 0 wherever they have one, so nothing is lost.
_FLAT = _functions(
    "angle around ceil empty_like fix floor floor_divide imag ones_like rint round sign spacing "
    "trunc zeros_like"
)
# NumPy's own add half precision in half precision, where a sum of ones stops at 256.
_SUMMING = _functions("sum mean var std cumsum einsum")
# NumPy makes these from a tensor's own methods, so they have always given Tensors.
_GIVING_TENSORS = _functions("flip squeeze take_along_axis")
_WRITING = _functions("copyto fill_diagonal place put put_along_axis putmask")

REFLECTIONS = {
    np.add: "radd",
    np.subtract: "rsub",
    np.multiply: "rmul",
    np.divide: "rtruediv",
    np.floor_divide: "rfloordiv",
    np.remainder: "rmod",
    np.power: "rpow",
    np.matmul: "rmatmul",
    np.bitwise_and: "rand",
    np.bitwise_or: "ror",
    np.bitwise_xor: "rxor",
    np.less: "gt",
    np.less_equal: "ge",
    np.greater: "lt",
    np.greater_equal: "le",
    np.equal: "eq",
    np.not_equal: "ne",
}
"""For the ufunc of each operator, the method of its right operand that does the same."""

_OPERATOR_CODES = (opmap["BINARY_OP"], opmap["COMPARE_OP"])

_keeps_tensors = ContextVar("keeps_tensors", default=False)


@contextmanager
def keep_tensors() -> Iterator[None]:
    """Inside the block, NumPy's functions give Tensors for Tensors even if nothing is recorded.

    A model written in NumPy calls then computes in evaluation exactly what it does in training.
    """
    token = _keeps_tensors.set(True)
    try:
        yield
    finally:
        _keeps_tensors.reset(token)


def _array_ufunc(_: Tensor, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    if method != "__call__":
        ours = UFUNC_METHODS.get(method) if ufunc in FUNCTIONS else None
        return call(getattr(ufunc, method), args, kwargs, ours and functools.partial(ours, ufunc))
    if ufunc in REFLECTIONS and not isinstance(args[0], Tensor) and trees.is_array(args[0]):
        result = _as_operator(sys._getframe(1), ufunc, *args, **kwargs)
        if result is not NotImplemented:
            return result
    return call(ufunc, args, kwargs)


def _as_operator(caller: FrameType, ufunc: np.ufunc, array: Any, other: Any, **options: Any) -> Any:
    """`array + tensor` and `array += tensor` are the tensor's own `+`, as they are on its right.

    NumPy brings both here as calls of `np.add`, and only the caller's code tells them from such a
    call. Where that shows neither, as in `sum([array, tensor])`, the operator is tried first.
    """
    code = caller.f_code
    is_operator = code.co_code[caller.f_lasti] in _OPERATOR_CODES
    is_named = ufunc.__name__ in code.co_names and "operator" not in code.co_names
    if isinstance(other, Tensor) and (is_operator or not (is_named or options)):
        # A NumPy scalar reaches a comparison as an array.
        array = array[()] if not array.ndim and not REFLECTIONS[ufunc].startswith("r") else array
        with suppress(*(() if is_operator else (ValueError,))):
            return getattr(other, f"__{REFLECTIONS[ufunc]}__")(array)
    return NotImplemented


def _array_function(
    _: Tensor, function: Any, _types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if next(tensors_in((args, kwargs)), None) is None:  # They lie in a deque or the like.
        args, kwargs = tuple(map(_listed, args)), {k: _listed(v) for k, v in kwargs.items()}
    first = args[0] if args else None
    if function in _GIVING_TENSORS and isinstance(first, Tensor) and type(first) is not ArrayTensor:
        return FUNCTIONS[function](*args, **kwargs)
    return call(function, args, kwargs)


def _listed(value: Any) -> Any:
    holds_any = isinstance(value, Sized) and getattr(value, "dtype", object) == object  # noqa: E721
    return list(value) if holds_any and not isinstance(value, str | dict | type) else value


def call(theirs: Any, args: tuple[Any, ...], kwargs: dict[str, Any], ours: Any = None) -> Any:
    """One of NumPy's functions, on arguments among which are Tensors."""
    out = kwargs.get("out")
    if isinstance(out := out[0] if type(out) is tuple else out, Tensor) and "where" not in kwargs:
        out[...] = call(theirs, args, {k: v for k, v in kwargs.items() if k != "out"}, ours)
        return out
    tensors = list(tensors_in((args, kwargs)))
    records, ours, form = any(map(is_recorded, tensors)), ours or FUNCTIONS.get(theirs), ""
    keeps = records or (_keeps_tensors.get() and any(is_float(x.dtype) for x in tensors))
    has_halves = any(is_half(tensor.dtype) for tensor in tensors)
    if ours and has_halves and not keeps and is_in_module_call():
        warn(
            "{call} gives a plain array, since no tape is recording, and NumPy sums half precision "
            "in half precision; run the model inside `with rn.keep_tensors():`"
        )
    if ours and (keeps or (has_halves and theirs in _SUMMING)):
        try:
            result = _attempt(ours, *_mapped(lambda x: recast(x, Tensor), (args, kwargs)))
            return _mapped(functools.partial(_result, tensors) if keeps else _plain_result, result)
        except Unsupported as reason:
            form = f" with {reason}"
    is_writing = theirs in _WRITING or getattr(theirs, "__name__", "") == "at"
    written = args[0] if is_writing and args else out
    if isinstance(written, Tensor):
        in_place.prepare_for_numpy(written)
    result = theirs(*_mapped(_handed_out, args), **_mapped(_handed_out, kwargs))
    if records and (form or theirs not in _FLAT) and not _is_discrete(result):
        warn_of_escape(
            f"{_name_of(theirs)}{form} cannot be differentiated, and gets a tensor that the tape "
            "is recording",
            "write it with the functions that docs/ops.md lists or as an rn.Node",
        )
    return result


def _attempt(ours: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Our forms leave out the arguments that they cannot honour, and write to no plain array."""
    bound = len(getattr(ours, "args", ()))
    most, names, out_place = _parameters(getattr(ours, "func", ours), bound)
    kwargs = {name: value for name, value in kwargs.items() if name != "out" or value is not None}
    if "out" in kwargs or (out_place < len(args) and args[out_place] is not None):
        raise Unsupported("out=")
    if names is not None and (unknown := [name for name in kwargs if name not in names]):
        raise Unsupported(f"{unknown[0]}=")
    if len(args) > most:
        raise Unsupported(f"{len(args)} positional arguments")
    return ours(*args, **kwargs)


@functools.cache
def _parameters(function: Callable[..., Any], bound: int) -> tuple[int, set[str] | None, int]:
    """How many arguments may go by position, which by name, and the position of `out`."""
    spec = inspect.getfullargspec(inspect.unwrap(function))
    positional = spec.args[bound:]
    return (
        sys.maxsize if spec.varargs else len(positional),
        None if spec.varkw else {*positional, *spec.kwonlyargs},
        positional.index("out") if "out" in positional else sys.maxsize,
    )


def _mapped(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return trees.map_leaves(lambda _, x: function(x) if isinstance(x, Tensor) else x, tree)


def _handed_out(tensor: Tensor) -> Any:
    return tensor.data


def _result(inputs: list[Tensor], tensor: Tensor) -> Any:
    if not is_recorded(tensor) and not (_keeps_tensors.get() and is_float(tensor.dtype)):
        return tensor.data
    if isinstance(result := recast(tensor, ArrayTensor), ArrayTensor):
        backend = backend_of(result._data)
        arrays = [x._data for x in inputs if backend.owns(x._data)]
        result._is_new = not any(backend.xp.may_share_memory(result._data, x) for x in arrays)
    return result


def _plain_result(tensor: Tensor) -> Any:
    """With a scalar where the shape is (), as NumPy gives."""
    array = tensor.data
    return array if array.ndim or backend_of(array).device != "cpu" else array[()]


def _is_discrete(result: Any) -> bool:
    """Whether it is made of indices, flags, sizes and text, which have no gradient to lose."""
    return all(
        isinstance(leaf, numbers.Integral | str | np.dtype)
        or (trees.is_array(leaf) and data_of(leaf).dtype.kind in "biu")
        for leaf in trees.leaves(result).values()
    )


def _name_of(function: Any) -> str:
    name: str = function.__name__
    if isinstance(ufunc := getattr(function, "__self__", None), np.ufunc):
        return f"{_name_of(ufunc)}.{name}"
    module = "numpy" if getattr(np, name, None) is function else getattr(function, "__module__", "")
    return f"{module.replace('numpy', 'np')}.{name}" if module else name


MEMBERS = {"__array_ufunc__": _array_ufunc, "__array_function__": _array_function}
