"""Changing a tensor in place, which is for tensors that no tape is recording."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ruda_np import ops
from ruda_np.arrays.table import common
from ruda_np.autograd import Parameter, TapeError, Tensor, data_of, is_recorded
from ruda_np.autograd.recording import warn
from ruda_np.backend import backend_of, is_float, to_backend
from ruda_np.ops.indexing import array_key


def _require_unrecorded(call: str, instead: str, *values: Any) -> None:
    if any(map(is_recorded, values)):
        raise TapeError(
            f"{call} would change a tensor in place while the tape is recording it or its new "
            f"values; use {instead}, or update a weight inside `with rn.no_grad():`"
        )


def _write(self: Tensor, key: Any, values: Any) -> Tensor:
    if isinstance(self, Parameter):
        self.mark_updated()  # first, as a gathered weight refuses
    target = self.data
    with np.errstate(over="ignore"):
        target[key] = to_backend(data_of(values), backend_of(target), target.dtype)
    return self


def _setitem(self: Tensor, key: Any, value: Any) -> None:
    _require_unrecorded("x[key] = value", "x.masked_fill, np.where or np.concatenate", self, value)
    _write(self, array_key(key, self), value)


def _method(name: str, function: Callable[..., Any]) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        _require_unrecorded(
            f"{name}_", "an op that gives a new tensor", self, *args, *kwargs.values()
        )
        values = function(self, *args, **kwargs)
        if name not in ("copy", "fill") and is_float(values.dtype) and not is_float(self.dtype):
            raise ValueError(f"{name}_: the result has dtype {values.dtype}, expected {self.dtype}")
        return _write(self, ..., values)

    method.__name__ = f"{name}_"
    method.__doc__ = "In place, on a tensor that no tape is recording."
    return method


def _promoting(op: Callable[..., Any]) -> Callable[..., Any]:
    """A float32 gradient may update a half-precision weight, which is then rounded once."""
    return lambda self, other: op(*common(self, other, keep_numbers=True))


def _scaled(op: Callable[..., Any]) -> Callable[..., Any]:
    def combine(self: Tensor, other: Any, *, alpha: float = 1) -> Any:
        return _promoting(op)(self, other if alpha == 1 else other * alpha)

    return combine


def _augmented(sign: str, op: Callable[[Any, Any], Any]) -> Callable[[Tensor, Any], Any]:
    """Trainable leaves change in place. For any other tensor, `x += y` is `x = x + y`."""

    def augmented(self: Tensor, other: Any) -> Any:
        is_trainable = isinstance(self, Parameter) or (self._slot is None and self.requires_grad)
        if not is_trainable or np.broadcast_shapes(self.shape, np.shape(other)) != self.shape:
            return NotImplemented
        if not is_recorded(self) and not is_recorded(other):
            return _write(self, ..., _promoting(op)(self, other))
        warn(
            f"{{call}} leaves the weight as it is and makes a new tensor, since a tape is "
            f"recording; update it inside `with rn.no_grad():`, or write x = x {sign} y for a "
            "new tensor"
        )
        return NotImplemented

    return augmented


def _requires_grad(self: Tensor, requires_grad: bool = True) -> Tensor:
    """Set `requires_grad`, and return the tensor."""
    self.requires_grad = requires_grad
    return self


_UPDATES: dict[str, Callable[..., Any]] = {
    "add": _scaled(operator.add),
    "sub": _scaled(operator.sub),
    "mul": _promoting(operator.mul),
    "div": _promoting(operator.truediv),
    "lerp": lambda self, end, weight: self + (end - self) * weight,
    "clamp": ops.clamp,
    "masked_fill": lambda self, mask, value: self.masked_fill(mask, value),
    "copy": lambda self, src: src,
    "fill": lambda self, value: value,
    "zero": lambda self: np.zeros((), self.dtype),
}

MEMBERS: dict[str, Any] = {
    **{f"{name}_": _method(name, function) for name, function in _UPDATES.items()},
    "__iadd__": _augmented("+", operator.add),
    "__isub__": _augmented("-", operator.sub),
    "__imul__": _augmented("*", operator.mul),
    "__itruediv__": _augmented("/", operator.truediv),
    "__setitem__": _setitem,
    "requires_grad_": _requires_grad,
}
