"""Putting values at the places that an integer array names."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ruda_np.autograd import Node, Operand, Tensor, data_of
from ruda_np.backend import (
    Array,
    DTypeLike,
    HostArray,
    Shape,
    as_dtype,
    backend_of,
    is_float,
    work_dtype,
)
from ruda_np.ops import checks as check
from ruda_np.ops import operands


def key_along(op: str, shape: Shape, dim: int, index: Any) -> tuple[HostArray, ...]:
    """The key that takes index[i, j, …] along axis `dim`, and i, j, … along the others."""
    axis = check.axis(op, "dim", dim, len(shape))
    places = check.host_indices(op, "index", index, shape[axis])
    if places.ndim != len(shape) or any(
        places.shape[other] > size for other, size in enumerate(shape) if other != axis
    ):
        raise ValueError(
            f"{op}: index has shape {list(places.shape)}, expected the axes of x, {list(shape)}, "
            f"and no more along any of them but axis {axis}"
        )
    grid = np.indices(places.shape, sparse=True)
    return (*grid[:axis], places, *grid[axis + 1 :])


@dataclass
class _ScatterAdd(Node):
    """Saves the key."""

    key: tuple[HostArray, ...]
    used: tuple[slice, ...]

    def forward(self, x: Array, src: Array) -> Array:
        backend, self.shape = self.backend, src.shape
        self.places = tuple(map(backend.asarray, self.key))
        y = backend.copy(x, work_dtype(x.dtype) if is_float(x.dtype) else x.dtype)
        self.xp.add.at(y, self.places, backend.widen(src[self.used]))
        return backend.cast(y, x.dtype)

    def backward(self, grad: Array) -> tuple[Array, Array | None]:
        if not self.needs_grad[1]:
            return grad, None
        dsrc = self.backend.zeros(self.shape, grad.dtype)
        dsrc[self.used] = grad[self.places]
        return grad, dsrc


def scatter_add(x: Operand, dim: int, index: Any, src: Operand) -> Operand:
    """x, with each src[i, j] added at [index[i, j], j] if `dim` is 0, and likewise for other axes.

    All three have the same number of axes. Elements of src beyond index's shape are not used.
    """
    op = "scatter_add"
    if operands.any_dtype(op, "src", src) != (dtype := operands.any_dtype(op, "x", x)):
        raise ValueError(f"{op}: src has dtype {src.dtype}, expected {dtype} like x")
    key = key_along(op, x.shape, dim, index)
    shape = key[dim].shape
    if src.ndim != len(shape) or any(map(int.__lt__, src.shape, shape)):
        raise ValueError(f"{op}: src has shape {list(src.shape)}, expected at least {list(shape)}")
    return _ScatterAdd(key, tuple(map(slice, shape))).apply(x, src)


def one_hot(indices: Any, num_classes: int = -1, *, dtype: DTypeLike = "int64") -> Operand:
    """Integers [...] → [..., num_classes], with 1 at each index and 0 elsewhere.

    With −1, the classes go up to the largest index.
    """
    if num_classes == -1:
        num_classes = int(check.host_integers("one_hot", "indices", indices).max(initial=0)) + 1
    classes = check.integer("one_hot", "num_classes", num_classes)
    dtype = operands.supported("one_hot", "dtype is", as_dtype(dtype))
    backend = backend_of(data_of(indices))
    chosen = backend.asarray(check.host_indices("one_hot", "indices", indices, classes))
    rows = backend.cast(chosen[..., None] == backend.xp.arange(classes), dtype)
    return Tensor(rows) if isinstance(indices, Tensor) else rows
