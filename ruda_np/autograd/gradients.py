"""Where gradients gather during a backward pass."""

import weakref
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ruda_np.autograd.lazy_gradients import LazyGradient
from ruda_np.autograd.recording import current_tape, warn_of_escape
from ruda_np.autograd.tensor import _NDARRAY, Tensor
from ruda_np.backend import Array, Backend, DType, Shape, backend_of, work_dtype
from ruda_np.backend.lookup import warn_if_exact
from ruda_np.backend.portable.sums import add_into, wide_sum

if TYPE_CHECKING:
    from ruda_np.autograd.tape import Tape

Owner: TypeAlias = "weakref.ref[Tape]"
"""The tape that made a value, which that value does not keep alive."""

# Below this many elements, `+` is done sooner than a kernel could be chosen.
_SMALL = 4096


class Slot:
    """The identity of a value that a node made, and the sum of its gradient so far.

    A tape holds slots, not tensors, so it keeps no array alive that a node has not saved.
    """

    __slots__ = ("dtype", "grad", "owner", "owns_grad", "shape", "uses")

    owner: Owner
    shape: Shape
    dtype: DType
    grad: Array | None
    owns_grad: bool
    """Whether nobody else holds `grad`, so that it may be written to."""

    uses: int
    """How many terms to expect. A lone one needs no wider dtype to be summed in."""

    def add(self, backend: Backend, grad: Array | LazyGradient, is_fresh: bool) -> None:
        """Add a term."""
        total = self.grad
        if type(grad) is not _NDARRAY and isinstance(grad := _as_array(grad), LazyGradient):
            dtype = self.dtype if self.uses == 1 else work_dtype(self.dtype)
            if total is not None and self.owns_grad and total.dtype == work_dtype(self.dtype):
                grad.add_to(backend, total)
                return
            grad, is_fresh = grad.materialize(backend, dtype), True
        if total is None:
            self.grad, self.owns_grad = grad, is_fresh
        elif 1 < total.size < _SMALL and total.dtype is grad.dtype and total.itemsize > 2:
            self.grad, self.owns_grad = total + grad, True
        elif self.owns_grad and total.dtype == work_dtype(self.dtype):
            add_into(backend, total, grad)
        else:
            self.grad, self.owns_grad = wide_sum(backend, total, grad), True

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy of a tensor is on no tape."""
        if (tape := current_tape()) and tape._identity is self.owner:
            warn_of_escape("{call} copies a tensor that the tape is recording", "use .clone()")
        return Slot, (), (None, {"owner": type(None)})  # which gives None, as a dead tape does

    def take(self, may_be_wide: bool) -> Array | None:
        """Hand over the sum, rounded to the value's dtype unless it may be wider."""
        grad, self.grad = self.grad, None
        if grad is None or may_be_wide or grad.dtype is self.dtype:
            return grad
        return backend_of(grad).cast(grad, self.dtype)


class Leaf:
    """A tensor that no node made, with the version that a tape first saw if it is a parameter."""

    __slots__ = ("shape", "tensor", "version")

    takes_slices = False
    """Whether terms are for a flat slice by design, as those that FSDP has summed are."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape = tensor, tensor.shape
        self.version: int | None = getattr(tensor, "version", None)

    def add(self, backend: Backend, grad: Array | LazyGradient, is_fresh: bool) -> None:
        """Add a term to the tensor's `.grad`, which never shares memory with another array."""
        leaf = self.tensor
        if not leaf._requires_grad:
            return
        if backend.is_exact and not self.takes_slices:
            _warn_if_slice(leaf)
        if isinstance(total := leaf.grad, Tensor):  # as PyTorch's users set it
            total = leaf.grad = backend.copy(total.data)
        if type(grad) is not _NDARRAY and isinstance(grad := _as_array(grad), LazyGradient):
            if total is None:
                leaf.grad = grad.materialize(backend, leaf.grad_dtype)
            else:
                grad.add_to(backend, total)
        elif total is None:
            dtype = leaf.grad_dtype
            if grad.dtype != dtype:
                grad, is_fresh = backend.cast(grad, dtype), True
            leaf.grad = grad if is_fresh and grad.flags.c_contiguous else backend.copy(grad)
        elif 1 < total.size < _SMALL and total.dtype is grad.dtype and total.itemsize > 2:
            total += grad
        else:
            add_into(backend, total, grad)


Target: TypeAlias = Slot | Leaf | None
"""Where an input's gradient goes: to the node that made the input, to a leaf, or nowhere."""


def _warn_if_slice(leaf: Any) -> None:
    if (placement := getattr(leaf, "placement", None)) and placement._is_flat:
        problem = f"an op took this rank's slice of {leaf._describe()}"
        warn_if_exact(problem, "read the weight inside `forward` or dist.gathered")


def _as_array(grad: Array | LazyGradient) -> Array | LazyGradient:
    """NumPy answers with a scalar where the shape is ()."""
    return np.asarray(grad) if isinstance(grad, np.generic) else grad
