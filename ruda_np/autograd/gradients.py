"""Where gradients gather during a backward pass."""

from ruda_np.autograd.tensor import Tensor
from ruda_np.backend import Array, Backend, DType, Shape, work_dtype
from ruda_np.backend.portable.sums import add_into, wide_sum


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
        if self.grad is None:
            self.grad, self.is_ours = grad, is_fresh
        elif _is_small_and_wide(self.grad, grad):
            self.grad, self.is_ours = self.grad + grad, True
        elif self.is_ours and self.grad.dtype == work_dtype(self.dtype):
            add_into(backend, self.grad, grad)
        else:
            self.grad, self.is_ours = wide_sum(backend, self.grad, grad), True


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
    """Whether `+` gives the right array, and sooner than a kernel could be chosen."""
    return 1 < a.size < 4096 and a.dtype is b.dtype and a.itemsize > 2
