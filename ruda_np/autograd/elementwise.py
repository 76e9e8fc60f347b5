"""A shorter way onto the tape for element-by-element nodes, which are many and often tiny.

`Node.apply` serves any inputs and outputs on any device, and on small arrays costs several times
the arithmetic. Here there are one or two host arrays and one output, all of one shape and dtype,
so nothing needs a loop or a check. Both ways run the same `forward` and `backward`.
"""

from typing import Any

from ruda_np.autograd.gradients import Slot
from ruda_np.autograd.node import Node
from ruda_np.autograd.parameter import Parameter
from ruda_np.autograd.quiet import ERROR_SETTINGS, IGNORE_ALL
from ruda_np.autograd.tape import open_tapes
from ruda_np.autograd.tensor import _NDARRAY, Operand, Tensor
from ruda_np.backend import FLOAT32, FLOAT64, host_backend

_blank = object.__new__


def is_plain(x: object) -> bool:
    """Whether it is a Tensor of float32 or float64 values on the host, with at least one axis."""
    if type(x) is Tensor or type(x) is Parameter:  # a subclass may fetch its data
        array = x._data
        if type(array) is _NDARRAY and array.ndim:
            return array.dtype is FLOAT32 or array.dtype is FLOAT64
    return False


def are_plain_and_alike(a: Any, b: object) -> bool:
    """Whether both are plain, and of one shape and dtype."""
    if (type(b) is Tensor or type(b) is Parameter) and is_plain(a):
        x, y = a._data, b._data
        return type(y) is _NDARRAY and x.dtype is y.dtype and x.shape == y.shape
    return False


class ElementwiseNode(Node):
    """A node of one or two inputs. Given plain ones that are alike, its output is like them."""

    def apply_to_one(self, x: Operand) -> Operand:
        return self.apply_to_plain(x) if is_plain(x) else self.apply(x)

    def apply_to_plain(self, a: Any, b: Any = None) -> Operand:
        """`apply`, for one plain tensor, or two that are alike."""
        tapes = open_tapes.stack
        tape = tapes[-1] if tapes else None
        if tape is None or tape._needs_records:
            return self.apply(a) if b is None else self.apply(a, b)

        self.backend = host_backend()
        first, second = tape._target_of(a), None
        token = ERROR_SETTINGS.set(IGNORE_ALL)
        try:
            if b is None:
                self.needs_grad = [first is not None]
                array = self.forward(a._data)
            else:
                second = tape._target_of(b)
                self.needs_grad = [first is not None, second is not None]
                array = self.forward(a._data, b._data)
        finally:
            ERROR_SETTINGS.reset(token)
        if first is None and second is None:
            return Tensor(array)

        # Filling these in here takes half the time of their `__init__`.
        slot, output = _blank(Slot), _blank(Tensor)
        slot.owner, slot.shape, slot.dtype = tape._identity, array.shape, array.dtype
        output._data, output._slot, output._requires_grad = array, slot, True
        slot.grad = output.grad = output._refetch = None
        self._route = slot, first, second
        tape._entries.append(self._pass_back)
        return output

    def _pass_back(self) -> None:
        slot, first, second = self._route
        grad, slot.grad = slot.grad, None
        if grad is None:
            return
        backend, is_fresh = self.backend, self.fresh_gradients
        if grad.dtype is not slot.dtype:
            grad = backend.cast(grad, slot.dtype)
        grad, other = self.backward(grad), None
        if type(grad) is tuple:
            grad, other = grad
        if first is not None:
            first.add(backend, grad, is_fresh)
        if second is not None:
            second.add(backend, other, is_fresh)
