"""The experts' products, as single-threaded BLAS calls shared among the threads."""

import numpy as np

from ruda_np.backend import Array, Backend, HostArray, is_half
from ruda_np.backend.portable import experts as portable
from ruda_np_cpu.runtime import block_range, parallel
from ruda_np_cpu.runtime.blas import gemm

_BLOCK_ROWS = 384
_BLOCK_COLUMNS = 512


@parallel(blas=True)
def _products(
    start: int,
    stop: int,
    runs: Array,
    slabs: int,
    x: Array,
    weight: Array,
    transpose: bool,
    keep: float,
    y: Array,
) -> None:
    for item in range(start, stop):
        expert, top, bottom = runs[item // slabs]
        left, right = block_range(item % slabs, slabs, y.shape[1])
        out, matrix = y[top:bottom, left:right], weight[expert]
        if transpose:
            gemm(out, x[top:bottom], matrix[left:right].T, 1.0, keep)
        else:
            gemm(out, x[top:bottom], matrix[:, left:right], 1.0, keep)


def expert_products(
    backend: Backend,
    x: Array,
    weight: Array,
    bias: Array | None,
    offsets: HostArray,
    *,
    transpose: bool,
) -> Array:
    # The portable form widens only the experts that have rows.
    if is_half(x.dtype) or not len(x):
        return portable.expert_products.portable(
            backend, x, weight, bias, offsets, transpose=transpose
        )
    y = backend.empty((len(x), weight.shape[1 if transpose else 2]), x.dtype)
    if bias is not None:
        np.take(bias, np.repeat(np.arange(len(bias)), np.diff(offsets)), axis=0, out=y, mode="clip")
    runs, slabs = _row_runs(offsets), -(-y.shape[1] // _BLOCK_COLUMNS)
    items, keep = len(runs) * slabs, float(bias is not None)
    cost = (len(x) // 16 + len(runs)) * weight[0].size // items
    operands = backend.contiguous(x), backend.contiguous(weight)
    _products.run(items, cost, runs, slabs, *operands, transpose, keep, y)
    return y


def _row_runs(offsets: HostArray) -> HostArray:
    """Rows of (expert, start, stop), with a busy expert's rows cut into near-equal runs."""
    counts = np.diff(offsets)
    pieces = -(-counts // _BLOCK_ROWS)
    expert = np.repeat(np.arange(len(counts)), pieces)
    piece = np.arange(len(expert)) - (np.cumsum(pieces) - pieces)[expert]
    ends = (offsets[expert] + counts[expert] * k // pieces[expert] for k in (piece, piece + 1))
    return np.stack([expert, *ends], axis=1)


@parallel(blas=True)
def _outer_products(
    start: int, stop: int, offsets: Array, slabs: int, grad: Array, x: Array, sums: Array
) -> None:
    for item in range(start, stop):
        # Slab by slab, so that the threads share an expert that has most of the rows.
        expert = item % len(sums)
        left, right = block_range(item // len(sums), slabs, grad.shape[1])
        top, bottom = offsets[expert], offsets[expert + 1]
        # With no rows, BLAS writes zeros.
        gemm(sums[expert][left:right], grad[top:bottom, left:right].T, x[top:bottom], 1.0, 0.0)


def expert_outer_products(backend: Backend, grad: Array, x: Array, offsets: HostArray) -> Array:
    if is_half(x.dtype) or not len(x):
        return portable.expert_outer_products.portable(backend, grad, x, offsets)
    sums = backend.empty((len(offsets) - 1, grad.shape[1], x.shape[1]), x.dtype)
    slabs = -(-grad.shape[1] // _BLOCK_ROWS)
    items = len(sums) * slabs
    cost = (len(x) // 16 + len(sums)) * sums[0].size // items
    _outer_products.run(items, cost, offsets, slabs, *map(backend.contiguous, (grad, x)), sums)
    return sums
