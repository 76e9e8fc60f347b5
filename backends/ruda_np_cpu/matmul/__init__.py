"""Matrix products, split over the thread pool: which kernel takes which operands."""

import numpy as np

from ruda_np.backend import FLOAT64, Array, Backend, DType, work_dtype
from ruda_np_cpu.matmul import few_rows, in_lanes, in_vectors, on_unit
from ruda_np_cpu.matmul.tasks import Product
from ruda_np_cpu.runtime import Rows
from ruda_np_cpu.runtime.rows import has_contiguous_rows
from ruda_np_cpu.units import unit_for


def matmul(
    backend: Backend, a: Array, b: Array, dtype: DType | None, out: Array | None, accumulate: bool
) -> Array:
    batch = () if a.ndim == b.ndim == 2 else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if a.shape[-1] != b.shape[-2] or (out is not None and out.shape != shape):
        into = "" if out is None else f" into {list(out.shape)}"
        raise ValueError(f"matmul: cannot multiply {list(a.shape)} by {list(b.shape)}{into}")
    work = work_dtype(a.dtype, b.dtype)
    if work == FLOAT64:
        a, b = backend.cast(a, work), backend.cast(b, work)
    accumulate = bool(accumulate)
    if out is None:
        out, accumulate = backend.empty(shape, a.dtype if dtype is None else dtype), False
    elif np.may_share_memory(out, a) or np.may_share_memory(out, b) or not out.flags.writeable:
        return _through_buffer(backend, a, b, out, accumulate)
    if work_dtype(out.dtype) != work:
        return _through_buffer(backend, a, b, out, accumulate)
    if has_contiguous_rows(out):
        _multiply(backend, a, b, out, accumulate)
    elif has_contiguous_rows(out.mT):
        _multiply(backend, b.mT, a.mT, out.mT, accumulate)
    else:
        _through_buffer(backend, a, b, out, accumulate)
    return out


def _through_buffer(backend: Backend, a: Array, b: Array, out: Array, accumulate: bool) -> Array:
    total = matmul(backend, a, b, work_dtype(a.dtype), None, False)
    out[...] = total + backend.widen(out) if accumulate else total
    return out


def _operand(backend: Backend, matrix: Array, batch: tuple[int, ...]) -> tuple[Rows, bool]:
    """The rows of each matrix of the batch or, if the flag is set, its columns."""
    if matrix.shape[:-2] != batch:
        matrix = np.broadcast_to(matrix, (*batch, *matrix.shape[-2:]))
    if has_contiguous_rows(matrix.mT) and (
        matrix.shape[-1] == 1 or not has_contiguous_rows(matrix)
    ):
        return Rows(matrix.mT), True
    return Rows(matrix if has_contiguous_rows(matrix) else backend.copy(matrix)), False


def _multiply(backend: Backend, a: Array, b: Array, out: Array, accumulate: bool) -> None:
    if a.ndim > 2 and b.ndim == 2 and a.flags.c_contiguous and out.flags.c_contiguous:
        a, out = a.reshape(-1, a.shape[-1]), out.reshape(-1, out.shape[-1])
    batch, (m, k) = out.shape[:-2], a.shape[-2:]
    if backend.is_exact:  # the kernels for few rows order their sums by the width of a register
        gemm(backend, a, b, out, beta=float(accumulate))
    elif not batch and _suits_lanes(a, b):
        in_lanes.multiply(Rows(a), Rows(b.T), Rows(out), accumulate)
    elif m > few_rows.MAX_ROWS:
        gemm(backend, a, b, out, beta=float(accumulate))
    else:
        left = Rows(a if a.shape[:-2] == batch else np.broadcast_to(a, (*batch, m, k)))
        few_rows.multiply(left, *_operand(backend, b, batch), Rows(out), m, accumulate)


def _suits_lanes(a: Array, b: Array) -> bool:
    if not in_lanes.MIN_ROWS <= len(a) <= in_lanes.MAX_ROWS or a.size > in_lanes.MAX_SIZE:
        return False
    if a.shape[1] % 2 or a.dtype == FLOAT64:
        return False
    return b.flags.f_contiguous and (len(a) <= few_rows.MAX_ROWS or not unit_for(a.dtype, b.dtype))


def gemm(
    backend: Backend,
    a: Array,
    b: Array,
    out: Array,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: Array | None = None,
    is_lower: bool = False,
) -> None:
    """out = alpha·a@b + beta·c, rounded once, as `Product` describes it. c is `out` by default.

    Nothing is checked: no axis is empty, and `out` and c have contiguous rows.
    """
    batch, (m, k), result = out.shape[:-2], a.shape[-2:], Rows(out)
    operands = *_operand(backend, a, batch), *_operand(backend, b, batch)
    addend = result if c is None else Rows(c)
    work = Product(*operands, addend, result, m, k, alpha, beta, is_lower)
    if k >= on_unit.MIN_DEPTH and (unit := unit_for(a.dtype, b.dtype)):
        on_unit.multiply(unit, work)
    else:
        in_vectors.multiply(work, is_exact=backend.is_exact)
