"""The linear layer's op."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ruda_np.autograd import Node, Operand, Tensor, current_tape
from ruda_np.autograd.lazy_gradients import LazyProduct
from ruda_np.autograd.quiet import ERROR_SETTINGS, IGNORE_ALL
from ruda_np.backend import Array, HostArray, host_backend
from ruda_np.backend.portable.sums import column_sums
from ruda_np.ops import checks as check
from ruda_np.ops.broadcasting import as_rows
from ruda_np.ops.operands import float_array


@dataclass
class _Linear(Node):
    """Saves x and weight."""

    stored_out_in: bool

    fresh_gradients = True

    def forward(self, x: Array, weight: Array, bias: Array | None) -> Array:
        self.save(x, weight)
        backend, rows, matrix = self.backend, as_rows(x), weight.T if self.stored_out_in else weight
        if bias is None:
            y = backend.matmul(rows, matrix)
        else:
            # Starting from the bias keeps it in the one rounding of a half-precision result.
            y = backend.copy(self.xp.broadcast_to(bias, (len(rows), len(bias))))
            backend.matmul(rows, matrix, out=y, accumulate=True)
        return y.reshape(*x.shape[:-1], matrix.shape[1])

    def backward(self, grad: Array) -> tuple[Array | None, ...]:
        backend, grad, (x, weight) = self.backend, as_rows(grad), self.saved
        dx = dweight = dbias = None
        if self.needs_grad[0]:
            matrix = weight if self.stored_out_in else weight.T
            dx = LazyProduct(grad, matrix, x.shape)
        if self.needs_grad[1]:
            left, right = (grad, as_rows(x)) if self.stored_out_in else (as_rows(x), grad)
            dweight = LazyProduct(left.T, right, weight.shape)
        if self.needs_grad[2]:
            dbias = column_sums(backend, grad)
        return dx, dweight, dbias


def _are_usual(x: Array | None, weight: Array | None) -> bool:
    if x is None or weight is None or x.dtype is not weight.dtype:
        return False
    return x.ndim > 1 and weight.shape[1:] == x.shape[-1:] and weight.size > 0


def _unrecorded(x: HostArray, weight: HostArray) -> Tensor:
    """Half of a decoded token's ops are these, and a node costs as much as a small product."""
    settings = ERROR_SETTINGS.get()
    try:
        ERROR_SETTINGS.set(IGNORE_ALL)
        y = host_backend().matmul(x.reshape(-1, x.shape[-1]), weight.T)
    finally:
        ERROR_SETTINGS.set(settings)
    return Tensor(y.reshape(*x.shape[:-1], len(weight)))


def linear(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    layout: Literal["out_in", "in_out"] = "out_in",
) -> Operand:
    """y = x·weightᵀ + bias.

    x [..., I] of rank 2 or more, weight [O, I], bias [O] → [..., O].
    With `layout="in_out"` the weight is [I, O] and is not transposed.
    """
    rows, matrix = float_array(x), float_array(weight)
    if bias is None and layout == "out_in" and _are_usual(rows, matrix):
        if type(rows) is type(matrix) is np.ndarray and current_tape() is None:
            return _unrecorded(rows, matrix)
        return _Linear(True).apply(x, weight, None)
    check.float_dtype("linear", x=x, weight=weight)
    check.option("linear", "layout", layout, ("out_in", "in_out"))
    check.shape("linear", "x", x, (..., "rows", "I"))
    stored_out_in, width = layout == "out_in", x.shape[-1]
    check.shape("linear", "weight", weight, ("O", width) if stored_out_in else (width, "O"))
    check.not_empty("linear", "weight", weight)
    if bias is not None:
        check.float_dtype("linear", x=x, bias=bias)
        check.shape("linear", "bias", bias, (weight.shape[0 if stored_out_in else 1],))
    return _Linear(stored_out_in).apply(x, weight, bias)
