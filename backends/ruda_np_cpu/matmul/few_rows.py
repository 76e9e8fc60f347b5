"""Products with a few rows of a, as in decoding, where reading b once is the whole cost."""

import functools
from typing import Any

import numpy as np

from ruda_np.backend import Array
from ruda_np_cpu.kernels._fetching import prefetcher
from ruda_np_cpu.matmul.in_vectors import GRAIN
from ruda_np_cpu.matmul.tasks import task_shape
from ruda_np_cpu.runtime import (
    Rows,
    fetch_tile,
    fma,
    inline,
    lanes,
    like,
    parallel,
    product,
    read_tile,
    row_of,
    scratch,
    splat,
    vload,
    vsum,
    write_tile,
)
from ruda_np_cpu.runtime.launch import streaming_cost
from ruda_np_cpu.runtime.rows import AS_BFLOAT16, NATIVE, as_single, stored

MAX_ROWS = 6
_DOT_BLOCK, _AHEAD = 48, 1024
_ROW_BLOCK, _MAX_ROW_WIDTH, _MIN_BLOCK_SIZE = 8, 1024, 4096
_fetch_ahead = prefetcher(_AHEAD)


def multiply(a: Rows, b: Rows, b_transposed: bool, out: Rows, m: int, accumulate: bool) -> None:
    count, k, n = out.count // m, a.width, out.width
    if b_transposed:
        _dot_rows.run(count * -(-n // _DOT_BLOCK), _DOT_BLOCK * k, a, b, out, m, accumulate)
    else:
        width = min(task_shape(count, 1, n, GRAIN)[1], _MAX_ROW_WIDTH)
        _add_rows.run(count * -(-n // width), k * width, a, b, out, m, width, accumulate)


@functools.lru_cache(maxsize=64)
def _work_of(k: int, n: int) -> tuple[int, int]:
    count = -(-n // _DOT_BLOCK)
    return count, streaming_cost(count, _DOT_BLOCK * k)


def times_row(a: Array, b: Array) -> Array:
    """a @ b for one row, and for a b that is the transpose of a C-ordered matrix."""
    (k, n), out = b.shape, np.empty((1, b.shape[1]), a.dtype)
    _dot_rows.run(*_work_of(k, n), Rows(a), Rows(b.T), Rows(out), 1, False)
    return out


@inline
def _streamed(row: Array, i: int) -> Any:
    _fetch_ahead(row, i)
    return vload(row, i)


@inline
def _add_dots(totals: Array, a: Array, b: Array) -> None:
    """totals += a·bᵀ. Each quarter of b is a stream: one alone keeps too few loads in flight."""
    size, step, last, quarter = a.shape[1], lanes(a), len(b) - 1, -(-len(b) // 4)
    whole = size - size % step
    for j in range(quarter):
        b0, b1 = row_of(b, j), row_of(b, min(j + quarter, last))
        b2, b3 = row_of(b, min(j + 2 * quarter, last)), row_of(b, min(j + 3 * quarter, last))
        for n in range(len(a)):
            x = row_of(a, n)
            s0 = s1 = s2 = s3 = splat(like(0, x))
            for i in range(0, whole, step):
                factor = vload(x, i)
                s0, s1 = fma(factor, _streamed(b0, i), s0), fma(factor, _streamed(b1, i), s1)
                s2, s3 = fma(factor, _streamed(b2, i), s2), fma(factor, _streamed(b3, i), s3)
            if whole < size:
                rest = size - whole
                factor = vload(x, whole, rest)
                s0 = fma(factor, vload(b0, whole, rest), s0)
                s1 = fma(factor, vload(b1, whole, rest), s1)
                s2 = fma(factor, vload(b2, whole, rest), s2)
                s3 = fma(factor, vload(b3, whole, rest), s3)
            found = vsum(s0), vsum(s1), vsum(s2), vsum(s3)
            for stream in range(4):
                if j + stream * quarter <= last:
                    totals[n, j + stream * quarter] += found[stream]


@parallel
def _dot_rows(start: int, stop: int, a: Rows, b: Rows, out: Rows, m: int, accumulate: bool) -> None:
    """out = a·bᵀ."""
    n = out.width
    blocks = -(-n // _DOT_BLOCK)
    a_buffer, sums = scratch((m, a.width), out.dtype), scratch((m, _DOT_BLOCK), out.dtype)
    for item in range(start, stop):
        matrix, left = item // blocks, item % blocks * _DOT_BLOCK
        width = min(_DOT_BLOCK, n - left)
        if item == start or not left:
            fetch_tile(a, matrix * m, a_buffer, 0)
        if accumulate:
            fetch_tile(out, matrix * m, sums[:, :width], left)
        else:
            for i in range(m):
                for j in range(width):
                    sums[i, j] = 0
        first, shape = matrix * n + left, (width, a.width)
        if b.storage == NATIVE:
            _add_dots(sums, a_buffer, stored(b, first, 0, shape, b.dtype))
        elif b.storage == AS_BFLOAT16:
            _add_dots(sums, as_single(a_buffer), stored(b, first, 0, shape, np.uint16))
        else:
            _add_dots(sums, as_single(a_buffer), stored(b, first, 0, shape, np.int16))
        write_tile(out, matrix * m, sums[:, :width], left)


@parallel
def _add_rows(
    start: int, stop: int, a: Rows, b: Rows, out: Rows, m: int, task_width: int, accumulate: bool
) -> None:
    """out = a·b. b is read in memory order and is not packed."""
    k, n = a.width, out.width
    across = -(-n // task_width)
    a_buffer = scratch((m, k), out.dtype)
    block = max(_ROW_BLOCK, _MIN_BLOCK_SIZE // n)  # Narrow rows would not repay the call.
    b_buffer = scratch((block, task_width), out.dtype)
    sums = scratch((m, task_width), out.dtype)
    for task in range(start, stop):
        matrix, left = task // across, task % across * task_width
        width = min(task_width, n - left)
        x = read_tile(a, matrix * m, a_buffer, 0)
        if accumulate:
            fetch_tile(out, matrix * m, sums[:, :width], left)
        for front in range(0, k, block):
            depth = min(block, k - front)
            rows = read_tile(b, matrix * k + front, b_buffer[:depth, :width], left)
            beta = 1.0 if front or accumulate else 0.0
            product(sums[:, :width], x[:, front : front + depth], rows, 1.0, beta)
        write_tile(out, matrix * m, sums[:, :width], left)
