"""The same values in other storage."""

from dataclasses import dataclass

from ruda_np.autograd import Node, Operand
from ruda_np.backend import (
    FLOAT32,
    Array,
    DType,
    DTypeLike,
    as_dtype,
    backend_for,
    is_half,
    to_backend,
    work_dtype,
)
from ruda_np.ops import operands


class _Copy(Node):
    """Saves nothing."""

    takes_wide_gradients = True

    def forward(self, x: Array) -> Array:
        return self.backend.copy(x)

    def backward(self, grad: Array) -> Array:
        return grad


def copy(x: Operand) -> Operand:
    """x in new, C-ordered storage."""
    operands.any_dtype("copy", "x", x)
    return _Copy().apply(x)


@dataclass
class _Convert(Node):
    """To another dtype, and to another device if one is named. Saves nothing."""

    dtype: DType
    device: str | None = None

    takes_wide_gradients = True

    def forward(self, x: Array) -> Array:
        self.source_dtype = x.dtype
        y = self.backend.cast(x, self.dtype)
        return y if self.device is None else to_backend(y, backend_for(self.device))

    def backward(self, grad: Array) -> Array:
        if self.device is not None:
            grad = to_backend(grad, self.backend)
        return self.backend.cast(grad, work_dtype(self.source_dtype))


def converted(op: str, x: Operand, dtype: DTypeLike, device: str | None = None) -> Operand:
    """What `cast` and `Tensor.to` share. None leaves x on its device."""
    target = operands.supported(op, "dtype is", as_dtype(dtype))
    if operands.any_dtype(op, "x", x) == target and device is None:
        return x
    return _Convert(target, device).apply(x)


def cast(x: Operand, dtype: DTypeLike) -> Operand:
    """x in another dtype, or x itself if it has that dtype. Integers carry no gradient."""
    return converted("cast", x, dtype)


def widened(x: Operand) -> Operand:
    """Half precision as float32, for a chain of ops that should round only once."""
    return _Convert(FLOAT32).apply(x) if is_half(x.dtype) else x
