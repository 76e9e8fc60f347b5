"""NumPy's two protocols on Tensor: `__array_ufunc__` (NEP 13) and `__array_function__` (NEP 18).

A call on a tensor that the tape is recording goes to the table. Any other call gets the arrays.
"""

import functools
import inspect
import numbers
import sys
from collections.abc import Callable, Iterator, Sized
from opcode import opmap
from typing import Any

import numpy as np

from ruda_np.arrays.functions.reductions import UFUNC_METHODS
from ruda_np.arrays.table import FUNCTIONS, Unsupported, numpy_function
from ruda_np.autograd import Tensor, current_tape, data_of, is_recorded, trees
from ruda_np.autograd.recording import warn_of_escape
from ruda_np.backend import is_half
from ruda_np.backend.lookup import is_any_device_in_use

FLAT_FUNCTIONS = (
    *("angle", "around", "ceil", "empty_like", "fix", "floor", "floor_divide", "imag", "ones_like"),
    *("rint", "round", "sign", "spacing", "trunc", "zeros_like"),
)
"""They give floats, but their derivative is 0 wherever they have one, so nothing is lost."""

_FLAT = frozenset(map(numpy_function, FLAT_FUNCTIONS))

# NumPy makes these from a tensor's own methods, so they have always given Tensors.
_KEEPING_TENSORS = (np.flip, np.squeeze)

_OPERATORS = (opmap["BINARY_OP"], opmap["COMPARE_OP"])


class _ArrayUfunc:
    """`__array_ufunc__`, which is there only for a call that needs it.

    NumPy sends `array += tensor` through it as `np.add(array, tensor, out=array)`, and says nothing
    of the difference. Without it, operators go to the tensor's own, by `__array_priority__`, and
    ufuncs convert the tensor, which is all that they need on the host and outside a tape.
    """

    def __get__(self, tensor: Tensor | None, _: type) -> Callable[..., Any] | None:
        if tensor is not None:
            return None  # which tells CuPy's operators to leave the work to ours
        caller = sys._getframe(1)
        is_operator = caller.f_code.co_code[caller.f_lasti] in _OPERATORS
        if is_operator or not (current_tape() or is_any_device_in_use()):
            raise AttributeError("__array_ufunc__")
        return _array_ufunc


def _array_ufunc(_: Tensor, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    if method == "__call__":
        return _call(ufunc, FUNCTIONS.get(ufunc), args, kwargs)
    ours = UFUNC_METHODS.get(method) if ufunc in FUNCTIONS else None
    return _call(getattr(ufunc, method), ours and functools.partial(ours, ufunc), args, kwargs)


def _array_function(
    _: Tensor, function: Any, _types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if not any(True for _ in _tensors_in((args, kwargs))):  # They lie in a deque or the like.
        args, kwargs = tuple(map(_listed, args)), {k: _listed(v) for k, v in kwargs.items()}
    if function in _KEEPING_TENSORS:
        return FUNCTIONS[function](*args, **kwargs)
    return _call(function, FUNCTIONS.get(function), args, kwargs)


def _listed(value: Any) -> Any:
    holds_any = isinstance(value, Sized) and getattr(value, "dtype", object) == object  # noqa: E721
    return list(value) if holds_any and not isinstance(value, str | dict | type) else value


def _call(
    theirs: Any, ours: Callable[..., Any] | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    tensors = list(_tensors_in((args, kwargs)))
    records, form = any(map(is_recorded, tensors)), ""
    # NumPy adds half precision in half precision, and has no bfloat16 form of many functions.
    if ours and (records or any(is_half(tensor.dtype) for tensor in tensors)):
        try:
            return _unwrapped(_attempt(ours, args, kwargs), keep=is_recorded)
        except Unsupported as reason:
            form = f" with {reason}"
    result = theirs(*_unwrapped(args), **_unwrapped(kwargs))
    if records and (form or theirs not in _FLAT) and not _is_discrete(result):
        warn_of_escape(
            f"{_name_of(theirs)}{form} cannot be differentiated, and gets a tensor that the tape "
            "is recording",
            "write it with the functions that docs/ops.md lists or as an rn.Node",
        )
    return result


def _attempt(ours: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Our forms leave out the arguments that they cannot honour, and write to no `out`."""
    most, names, out_place = _parameters(
        getattr(ours, "func", ours), len(getattr(ours, "args", ()))
    )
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


def _tensors_in(value: Any) -> Iterator[Tensor]:
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple | dict):
            yield from _tensors_in(item)


def _unwrapped(tree: Any, keep: Callable[[Tensor], bool] | None = None) -> Any:
    if isinstance(tree, Tensor):
        return tree if keep and keep(tree) else tree.data
    if not isinstance(tree, list | tuple | dict):
        return tree
    return trees.map_leaves(lambda _, leaf: _unwrapped(leaf, keep), tree)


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


MEMBERS = {"__array_ufunc__": _ArrayUfunc(), "__array_function__": _array_function}
