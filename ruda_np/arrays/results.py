"""The members of `ArrayTensor`, the Tensor that a NumPy call gives.

Outside a tape the same call gives an array. So that code means the same in both places, this has an
array's operators and methods. For what arrays lack, it has a Tensor's.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ruda_np.arrays import operators
from ruda_np.arrays.dispatch import REFLECTIONS, call, keep_tensors
from ruda_np.autograd import Tensor, data_of
from ruda_np.autograd.tensor import ArrayTensor, recast

_PYTORCH_OPTIONS = frozenset(("dim", "keepdim", "unbiased", "correction", "descending"))
_LAYOUT = frozenset(("flags", "itemsize", "nbytes", "strides"))


def _as_result(value: Any) -> Any:
    return recast(value, ArrayTensor) if isinstance(value, Tensor) else value


def _operator(name: str, ufunc: np.ufunc, *, is_reflected: bool) -> Callable[[Tensor, Any], Any]:
    """The Tensor's, so that a number changes no dtype. NumPy takes what that refuses."""
    own, is_arithmetic = operators.MEMBERS[f"__{name}__"], REFLECTIONS[ufunc].startswith("r")

    def operate(self: Tensor, other: Any) -> Any:
        if isinstance(other, Tensor) and type(other) is not ArrayTensor:
            return own(self, other)
        if is_arithmetic:
            with suppress(ValueError):
                return _as_result(own(self, other))
        with keep_tensors():
            return call(ufunc, (other, self) if is_reflected else (self, other), {})

    return operate


def _numpys(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not _PYTORCH_OPTIONS.isdisjoint(kwargs):
            return _as_result(getattr(Tensor, name)(self, *args, **kwargs))
        with keep_tensors():
            return call(getattr(np, name), (self, *args), kwargs)

    return method


def _tensors(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: _as_result(getattr(Tensor, name)(self, *args, **kwargs))


def _transpose(self: Tensor, *axes: Any) -> Any:
    """Two axes of a matrix are NumPy's permutation. Of more, they can only be PyTorch's swap."""
    return _as_result(Tensor.transpose(self, *([axes] if len(axes) == 2 == self.ndim else axes)))


def _sort(self: Tensor, *args: Any, **kwargs: Any) -> Any:
    """In place, as an array's."""
    if not _PYTORCH_OPTIONS.isdisjoint(kwargs):
        return Tensor.sort(self, *args, **kwargs)
    self[...] = np.sort(self, *args, **kwargs)
    return None


def _getattr(self: Tensor, name: str) -> Any:
    """Any other member of an array. Converting warns, if a gradient would be lost."""
    if name.startswith("_") or not hasattr(np.ndarray, name):
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")
    return getattr(data_of(self) if name in _LAYOUT else np.asarray(self), name)


_NUMPYS = (
    "all any argmax argmin argsort clip cumprod cumsum diagonal dot max mean min nonzero prod "
    "ravel repeat round squeeze std sum take trace var"
)
_TENSORS = "__abs__ __getitem__ __neg__ astype copy flatten reshape swapaxes"
_MIRRORED = {"gt": "lt", "ge": "le", "lt": "gt", "le": "ge"}

MEMBERS: dict[str, Any] = {
    **{name: _numpys(name) for name in _NUMPYS.split()},
    **{name: _tensors(name) for name in _TENSORS.split()},
    "transpose": _transpose,
    "T": property(_transpose),
    "mT": property(lambda self: self.swapaxes(-2, -1)),
    "sort": _sort,
    "__getattr__": _getattr,
}
for _ufunc, _reflection in REFLECTIONS.items():
    _name = _MIRRORED.get(_reflection, _reflection.removeprefix("r"))
    MEMBERS[f"__{_name}__"] = _operator(_name, _ufunc, is_reflected=False)
    if _reflection.startswith("r"):
        MEMBERS[f"__{_reflection}__"] = _operator(_reflection, _ufunc, is_reflected=True)
