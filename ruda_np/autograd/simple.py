"""A shorter way onto the tape for the library's simplest nodes, which are many and often tiny.

`Node.apply` serves any inputs and outputs on any device, and on small arrays costs several times
the arithmetic. Here there are one or two host arrays and one output, so nothing needs a loop or a
check. Both ways run the same `forward` and `backward`.
"""

from typing import Any

import numpy as np

from ruda_np.autograd.gradients import Slot
from ruda_np.autograd.node import Node
from ruda_np.autograd.parameter import Parameter
from ruda_np.autograd.quiet import ERROR_SETTINGS, IGNORE_ALL
from ruda_np.autograd.tape import open_tapes
from ruda_np.autograd.tensor import _NDARRAY, Operand, Tensor
from ruda_np.backend import FLOAT32, FLOAT64, host_backend

_blank = object.__new__


def plain_array(x: object) -> Any:
    """The array of a Tensor of float32 or float64 on the host, with an axis. Otherwise None.

    Such a tensor is called plain. It passes every check of dtypes, so ops may skip those.
    """
    if type(x) is Tensor or type(x) is Parameter:  # a subclass may fetch its data
        array = x._data
        if type(array) is _NDARRAY and array.ndim and x._refetch is None:
            return array if array.dtype is FLOAT32 or array.dtype is FLOAT64 else None
    return None


class SimpleNode(Node):
    """A node of one or two inputs and one output, all of one dtype if the inputs are plain.

    Its gradients have the shapes of its inputs, which nothing checks on the short way.
    """

    def apply_to_one(self, x: Operand) -> Operand:
        return self.apply(x) if plain_array(x) is None else self.apply_to_plain(x)

    def apply_to_plain(self, a: Any, b: Any = None) -> Operand:
        """`apply`, for one plain tensor, or two of one dtype."""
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
        if type(array) is not _NDARRAY:  # NumPy answers with a scalar where the shape is ()
            array = np.asarray(array)

        # Filling these in here takes half the time of their `__init__`.
        slot, output = _blank(Slot), _blank(Tensor)
        slot.owner, slot.shape, slot.dtype = tape._identity, array.shape, array.dtype
        output._data, output._slot, output._requires_grad = array, slot, True
        slot.grad = output.grad = output._refetch = None
        slot.uses = 0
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
