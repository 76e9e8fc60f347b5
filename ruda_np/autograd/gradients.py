"""Where gradients gather during a backward pass."""

from typing import TypeAlias

from ruda_np.autograd.tensor import Tensor
from ruda_np.backend import Array, Backend, DType, Shape, work_dtype
from ruda_np.backend.portable.sums import add_into, wide_sum

# Below this many elements, `+` is done sooner than a kernel could be chosen.
_SMALL = 4096


class Slot:
    """The identity of a value that a node made, and the sum of its gradient so far.

    A tape holds slots, not tensors, so it keeps no array alive that a node has not saved.
    """

    __slots__ = ("dtype", "grad", "is_ours", "owner", "shape")

    def __init__(self, owner: object, shape: Shape, dtype: DType) -> None:
        self.owner = owner
        self.shape = shape
        self.dtype = dtype
        self.grad: Array | None = None
        self.is_ours = False

    def add(self, backend: Backend, grad: Array, is_fresh: bool) -> None:
        """Add a term. An array is written to only if nobody else holds it."""
        total = self.grad
        if total is None:
            self.grad, self.is_ours = grad, is_fresh
        elif _is_small_and_wide(total, grad):
            self.grad, self.is_ours = total + grad, True
        elif self.is_ours and total.dtype == work_dtype(self.dtype):
            add_into(backend, total, grad)
        else:
            self.grad, self.is_ours = wide_sum(backend, total, grad), True


class Leaf:
    """A tensor that no node made, with the version that a tape first saw if it is a parameter."""

    __slots__ = ("shape", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape = tensor, tensor.shape
        self.version: int | None = getattr(tensor, "version", None)

    def add(self, backend: Backend, grad: Array, is_fresh: bool) -> None:
        add_to_leaf(backend, self.tensor, grad, is_fresh)


Target: TypeAlias = Slot | Leaf | None
"""Where an input's gradient goes: to the node that made the input, to a leaf, or nowhere."""


def add_to_leaf(backend: Backend, leaf: Tensor, grad: Array, is_fresh: bool) -> None:
    """Add a term to `leaf.grad`, which never shares memory with another array."""
    if not leaf._requires_grad:
        return
    if leaf.grad is not None:
        if _is_small_and_wide(leaf.grad, grad):
            leaf.grad += grad
        else:
            add_into(backend, leaf.grad, grad)
    elif is_fresh or grad.dtype != leaf.grad_dtype:
        leaf.grad = backend.contiguous(backend.cast(grad, leaf.grad_dtype))
    else:
        leaf.grad = backend.copy(grad)


def _is_small_and_wide(a: Array, b: Array) -> bool:
    return 1 < a.size < _SMALL and a.dtype is b.dtype and a.itemsize > 2
