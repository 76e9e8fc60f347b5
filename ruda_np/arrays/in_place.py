"""Changing a tensor in place."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ruda_np import ops
from ruda_np.arrays.table import common
from ruda_np.autograd import Parameter, TapeError, Tensor, current_tape, data_of, is_recorded
from ruda_np.autograd.recording import is_in_module_call, open_tapes, warn
from ruda_np.autograd.tape import note_write
from ruda_np.backend import Array, backend_of, is_float, to_backend
from ruda_np.ops.indexing import Assign, array_key


def _writable(self: Tensor) -> Array:
    if isinstance(self, Parameter):
        self.mark_updated()  # first, as a gathered weight refuses
    else:
        note_write(data_of(self))
    if not getattr((array := self.data).flags, "writeable", True):
        raise ValueError(
            "the tensor is read-only, as a single element or a broadcast view is; assign to the "
            "tensor that it came from, as in x[i] = value"
        )
    return array


def _require_own_result(self: Tensor) -> None:
    """On a tape the tensor takes new memory, so nothing else may depend on its sharing the old."""
    tape = current_tape()
    is_new = getattr(self, "_is_new", False)
    if tape is None or not tape._made(self) or (not is_new and tape._is_view(self)):
        raise TapeError(
            "while a tape is recording, only its own results can change in place, and no leaf or "
            "view; update a weight inside `with rn.no_grad():`, and build other tensors with "
            "np.stack, np.concatenate, np.where or .clone()"
        )


def _setitem(self: Tensor, key: Any, value: Any) -> None:
    key, has_arrays = array_key(key, self)
    if is_recorded(self) or is_recorded(value):
        _require_own_result(self)
        changed = Assign(key, has_arrays).apply(*common(self, value, dtype=self.dtype))
        self._data, self._slot = changed._data, changed._slot
        return
    target = _writable(self)
    with np.errstate(over="ignore"):
        target[key] = to_backend(data_of(value), backend_of(target), target.dtype)


def prepare_for_numpy(self: Tensor) -> None:
    """For a function without a gradient that writes to the tensor. A result leaves the tape."""
    if is_recorded(self):
        _require_own_result(self)
        self._data, self._slot = backend_of(self._data).copy(self._data), None
        self.requires_grad = False
    _writable(self)


def _method(name: str, function: Callable[..., Any]) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        values = function(self, *args, **kwargs)
        if name not in ("copy", "fill") and is_float(values.dtype) and not is_float(self.dtype):
            raise ValueError(f"{name}_: the result has dtype {values.dtype}, expected {self.dtype}")
        _setitem(self, ..., values)
        return self

    return method


def _lerp(self: Tensor, end: Any, weight: Any) -> Any:
    start, end, weight = common(self, end, weight, keep_numbers=True)
    return start + (end - start) * weight


def _promoting(op: Callable[..., Any]) -> Callable[..., Any]:
    """A float32 gradient may update a half-precision weight, which is then rounded once."""
    return lambda self, other: op(*common(self, other, keep_numbers=True))


def _scaled(op: Callable[..., Any]) -> Callable[..., Any]:
    def combine(self: Tensor, other: Any, *, alpha: float = 1) -> Any:
        return _promoting(op)(self, other if alpha == 1 else other * alpha)

    return combine


def _augmented(sign: str, op: Callable[[Any, Any], Any]) -> Callable[[Tensor, Any], Any]:
    """`x += y` is `x = x + y`, but for a Parameter that is being updated.

    Inside a module's call, `h = self.start; h += x` is part of the forward pass, and no update.
    """

    def augmented(self: Tensor, other: Any) -> Any:
        if self._slot is not None or not (self.requires_grad or isinstance(self, Parameter)):
            return NotImplemented
        if is_in_module_call():
            return NotImplemented
        if not isinstance(self, Parameter):
            obstacle = "it is no rn.Parameter" if open_tapes.stack[-1:] == [None] else ""
        elif current_tape():
            obstacle = "a tape is recording" if self.requires_grad else ""
        elif np.broadcast_shapes(self.shape, np.shape(other)) != self.shape:
            obstacle = f"the result does not have its shape, {list(self.shape)}"
        else:
            _setitem(self, ..., _promoting(op)(self, other))
            return self
        if obstacle:
            warn(
                f"{{call}} makes a new tensor and leaves the weight as it is, since {obstacle}; "
                "to update it, use a method such as sub_ inside `with rn.no_grad():`, and for a "
                f"new tensor write x = x {sign} y"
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
    "lerp": _lerp,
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
    "__ipow__": _augmented("**", operator.pow),
    "__setitem__": _setitem,
    "requires_grad_": _requires_grad,
}
