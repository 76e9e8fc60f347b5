"""Walking rows vector by vector, and arrays span by span."""

from typing import Any

import numpy as np

from ruda_np.backend import BFLOAT16, FLOAT16, FLOAT32, Array, Backend
from ruda_np_cpu.runtime import SPAN, Rows, inline, lanes, select, span_count, vload, vstore
from ruda_np_cpu.runtime.launch import RangeKernel

TUNED_DTYPES = frozenset((FLOAT32, FLOAT16, BFLOAT16))
"""float64 is for checking results, and stays with the portable kernels."""

_LANE_NUMBERS = np.arange(16, dtype=np.float32)


def forward_is_tuned(_backend: Backend, x: Array, *_: Any) -> bool:
    """A `when` for kernels whose first array decides."""
    return x.dtype in TUNED_DTYPES


def backward_is_tuned(_backend: Backend, _grad: Array, saved: Array, *_: Any) -> bool:
    return saved.dtype in TUNED_DTYPES


@inline
def take(row: Array, j: int) -> Any:
    """The vector at j, with zeros past the row's end. Only the last one pays for a mask."""
    if j + lanes(row) <= row.size:
        return vload(row, j)
    return vload(row, j, row.size - j)


@inline
def put(row: Array, j: int, vector: Any) -> None:
    if j + lanes(row) <= row.size:
        vstore(row, j, vector)
    else:
        vstore(row, j, vector, row.size - j)


@inline
def is_inside(row: Array, j: int) -> Any:
    """Which lanes of the float32 vector at j lie within the row."""
    return vload(_LANE_NUMBERS, 0) < row.size - j


@inline
def take_or(row: Array, j: int, fill: float) -> Any:
    """`take` of float32, with another number past the row's end."""
    if j + lanes(row) <= row.size:
        return vload(row, j)
    return select(is_inside(row, j), vload(row, j, row.size - j), fill)


@inline
def span_of(item: int, x: Rows) -> tuple[int, int, int]:
    """The row, first column and size of an item of `run_spans`."""
    spans = -(-x.width // SPAN)
    first = item % spans * SPAN
    return item // spans, first, min(SPAN, x.width - first)


def run_spans(kernel: RangeKernel, cost: int, arrays: tuple[Array, ...], *options: Any) -> None:
    """Run an element-wise kernel on arrays of one shape. `cost` is that of one element."""
    size = width = arrays[0].size
    for array in arrays:
        if not array.flags.c_contiguous:
            width = array.shape[-1]
            break
    else:
        arrays = tuple([array.ravel() for array in arrays])
    count = size // width * span_count(width) if size else 0
    kernel.run(count, cost * min(width, SPAN), *map(Rows, arrays), *options)
