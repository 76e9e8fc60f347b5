"""Matrix products straight on cuBLAS.

`cupy.matmul` refuses batches of bfloat16, computes batches of float16 off the tensor cores, copies
strided operands, and can neither accumulate nor give float32 from half-precision operands.
"""

import itertools
import math
import threading
from typing import NamedTuple

import cupy
import numpy as np

from ruda_np.backend import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, is_float, work_dtype

cublas = cupy.cuda.cublas

_CUDA_TYPES = {
    FLOAT64: cupy.cuda.runtime.CUDA_R_64F,
    FLOAT32: cupy.cuda.runtime.CUDA_R_32F,
    FLOAT16: cupy.cuda.runtime.CUDA_R_16F,
    BFLOAT16: cupy.cuda.runtime.CUDA_R_16BF,
}
# cuBLAS reads its two factors from host memory, in the type that it computes in.
_ZERO_AND_ONE = {dtype: np.array([0, 1], dtype) for dtype in (FLOAT32, FLOAT64)}
# CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION: partial sums stay in float32.
_EXACT_REDUCTIONS = 16
_LARGEST_INT = 2**31 - 1
_MOST_CALLS = 16  # for one product; beyond it, copying the operands is cheaper


class _Layout(NamedTuple):
    """How the matrices of an array lie in memory."""

    by_rows: bool
    leading: int
    """Elements from one row to the next, or from one column to the next."""


class _BatchAxis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """In bytes, for a, b and the result."""


class Products:
    """A cuBLAS handle apart from CuPy's, whose settings others may change."""

    def __init__(self, *, has_bfloat16: bool) -> None:
        self._has_bfloat16 = has_bfloat16
        self._handle = cublas.create()
        cublas.setMathMode(self._handle, _EXACT_REDUCTIONS)
        self._lock = threading.Lock()  # CuPy points the handle at the caller's stream in each call

    def multiply(self, a: Array, b: Array, out: Array, *, accumulate: bool, tf32: bool) -> None:
        """out = a·b, or out += a·b."""
        _check_operands(a, b, out)
        if out.size == 0 or a.shape[-1] == 0:
            if not accumulate:
                out.fill(0)
            return
        if a.dtype == BFLOAT16 and not self._has_bfloat16:
            a, b = a.astype(FLOAT32), b.astype(FLOAT32)

        if out.dtype in (a.dtype, work_dtype(a.dtype)) and _layout(out):
            self._multiply_strided(a, b, out, accumulate, tf32)
        else:
            product = cupy.empty(out.shape, work_dtype(a.dtype))
            self._multiply_strided(a, b, product, False, tf32)
            out[...] = product + out.astype(work_dtype(out.dtype)) if accumulate else product

    def _multiply_strided(
        self, a: Array, b: Array, out: Array, accumulate: bool, tf32: bool
    ) -> None:
        a, b = (x if _layout(x) else x.copy() for x in (a, b))
        if b.ndim == 2 and a.ndim == out.ndim > 2 and _stacks(a, out):
            a, out = a.reshape(-1, a.shape[-1]), out.reshape(-1, out.shape[-1])
        *outer, inner = _batch_axes(a, b, out)
        if math.prod(axis.size for axis in outer) > _MOST_CALLS or min(inner.strides) < 0:
            a, b = (cupy.broadcast_to(x, out.shape[:-2] + x.shape[-2:]).copy() for x in (a, b))
            dense = cupy.ascontiguousarray(out)
            self._multiply_strided(a, b, dense, accumulate, tf32)
            out[...] = dense
            return

        for place in itertools.product(*(range(axis.size) for axis in outer)):
            offsets = [
                sum(i * axis.strides[operand] for i, axis in zip(place, outer, strict=True))
                for operand in range(3)
            ]
            with self._lock:
                self._gemm((a, b, out), offsets, inner, accumulate, tf32)

    def _gemm(
        self,
        arrays: tuple[Array, Array, Array],
        offsets: list[int],
        batch: _BatchAxis,
        accumulate: bool,
        tf32: bool,
    ) -> None:
        a, b, _ = arrays
        layouts = [layout for layout in map(_layout, arrays) if layout]
        operands = [
            (x.data.ptr + offset, _CUDA_TYPES[x.dtype], layout.leading, stride // x.itemsize)
            for x, offset, layout, stride in zip(
                arrays, offsets, layouts, batch.strides, strict=True
            )
        ]
        # cuBLAS stores by columns, so a result stored by rows is formed as outᵀ = bᵀ·aᵀ.
        by_rows = layouts[2].by_rows
        left, right = (1, 0) if by_rows else (0, 1)
        rows, columns = (b.shape[-1], a.shape[-2]) if by_rows else (a.shape[-2], b.shape[-1])
        transposes = [
            cublas.CUBLAS_OP_N if layouts[i].by_rows == by_rows else cublas.CUBLAS_OP_T
            for i in (left, right)
        ]
        factors = _ZERO_AND_ONE[work_dtype(a.dtype)]
        zero = factors.ctypes.data
        one = zero + factors.itemsize
        if a.dtype == FLOAT64:
            precision = cublas.CUBLAS_COMPUTE_64F
        elif a.dtype == FLOAT32 and tf32:
            precision = cublas.CUBLAS_COMPUTE_32F_FAST_TF32
        else:
            precision = cublas.CUBLAS_COMPUTE_32F

        start = (self._handle, *transposes, rows, columns, a.shape[-1], one)
        first, second, result = operands[left], operands[right], operands[2]
        keep, end = one if accumulate else zero, (precision, cublas.CUBLAS_GEMM_DEFAULT)
        if batch.size == 1:
            cublas.gemmEx(*start, *first[:3], *second[:3], keep, *result[:3], *end)
        else:
            cublas.gemmStridedBatchedEx(*start, *first, *second, keep, *result, batch.size, *end)


def _check_operands(a: Array, b: Array, out: Array) -> None:
    """cuBLAS would read or write out of bounds."""
    if a.dtype != b.dtype or not is_float(a.dtype):
        raise TypeError(f"matmul: operands are {a.dtype} and {b.dtype}, expected one float dtype")
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2], out.shape[:-2])
    if a.shape[-1] != b.shape[-2] or out.shape != (*batch, a.shape[-2], b.shape[-1]):
        raise ValueError(f"matmul: {a.shape} times {b.shape} does not give {out.shape}")


def _layout(array: Array) -> _Layout | None:
    """None if neither the rows nor the columns are dense, or if they overlap."""
    rows, columns = array.shape[-2:]
    row_step, column_step = (stride // array.itemsize for stride in array.strides[-2:])
    for by_rows, count, step, length, inner_step in (
        (True, rows, row_step, columns, column_step),
        (False, columns, column_step, rows, row_step),
    ):
        leading = step if count > 1 else length
        if (length == 1 or inner_step == 1) and length <= leading <= _LARGEST_INT:
            return _Layout(by_rows, leading)
    return None


def _stacks(a: Array, out: Array) -> bool:
    """Whether a batch times one matrix is a single product of all the batch's rows."""
    return a.flags.c_contiguous and out.flags.c_contiguous and a.shape[:-1] == out.shape[:-1]


def _batch_axes(a: Array, b: Array, out: Array) -> list[_BatchAxis]:
    """The leading axes, merged where all three arrays allow it. The longest comes last."""
    axes: list[_BatchAxis] = []
    for axis in range(-out.ndim, -2):
        size = out.shape[axis]
        if size == 1:
            continue
        strides = tuple(
            x.strides[axis] if x.ndim >= -axis and x.shape[axis] > 1 else 0 for x in (a, b, out)
        )
        if axes and axes[-1].strides == tuple(size * stride for stride in strides):
            size *= axes.pop().size
        axes.append(_BatchAxis(size, strides))
    return sorted(axes) or [_BatchAxis(1, (0, 0, 0))]
