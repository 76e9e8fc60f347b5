"""Matrix products, split over the thread pool.

Halves are widened block by block as they are packed, so they are never copied whole. No sum is
split between threads, so results do not depend on how many there are.
"""

import functools
import math

import numpy as np

from ruda_np.backend import FLOAT64, Array, Backend, DType, is_half, work_dtype
from ruda_np_cpu.runtime import (
    Rows,
    fetch_tile,
    inline,
    lanes,
    like,
    parallel,
    product,
    read_tile,
    row_of,
    scratch,
    splat,
    target_tile,
    transpose,
    vload,
    vsum,
    write_tile,
)
from ruda_np_cpu.runtime.rows import AS_BFLOAT16, NATIVE, as_single, has_contiguous_rows, stored
from ruda_np_cpu.runtime.tiles import WIDE_VECTORS
from ruda_np_cpu.runtime.vectors import REGISTERS
from ruda_np_cpu.threads import thread_count

# A block of b, _DEPTH × _WIDTH, stays in the L2 cache while strips of a pass over it. Processors
# with 32 vector registers have 1 MB of that cache or more, and others often half as much.
_DEPTH, _WIDTH, _STRIP = (256, 512, 48) if REGISTERS >= 32 else (192, 576, 96)
_PADDING = 16  # keeps the rows of a buffer out of each other's cache sets
_COLUMN_STEP = 64
_MOST_HALF_ROWS = 960  # a half-precision result is summed in a buffer of this height
_MOST_SKINNY_ROWS = 6
_DOT_BLOCK = 16
_ROW_BLOCK, _MOST_ROW_WIDTH = 8, 1024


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
    batch, (m, n), k = out.shape[:-2], out.shape[-2:], a.shape[-1]
    count = math.prod(batch)
    right, b_turned = _operand(backend, b, batch)
    if m <= _MOST_SKINNY_ROWS:
        left = Rows(a if a.shape[:-2] == batch else np.broadcast_to(a, (*batch, m, k)))
        if b_turned:
            blocks = count * -(-n // _DOT_BLOCK)
            _dot_rows.run(blocks, _DOT_BLOCK * k, left, right, Rows(out), m, accumulate)
        else:
            width = min(_task_shape(count, 1, n, thread_count())[1], _MOST_ROW_WIDTH)
            tasks = count * -(-n // width)
            _add_rows.run(tasks, k * width, left, right, Rows(out), m, width, accumulate)
        return
    left, a_turned = _operand(backend, a, batch)
    height, width = _task_shape(count, m, n, thread_count())
    if is_half(out.dtype) and k > _DEPTH:
        height = min(height, _MOST_HALF_ROWS)
    tasks = count * -(-m // height) * -(-n // width)
    cost = max(height, 16) * width * k // 16
    sizes = m, k, height, width
    _multiply_blocks.run(
        tasks, cost, left, a_turned, right, b_turned, Rows(out), *sizes, accumulate
    )


@functools.lru_cache(maxsize=1024)
def _task_shape(count: int, m: int, n: int, threads: int) -> tuple[int, int]:
    """Cut each result into as few blocks as keep all threads busy, since each packs its inputs."""
    wanted = 1 if count >= 4 * threads else threads // math.gcd(count, threads)

    def shape(row_parts: int) -> tuple[int, int]:
        column_steps = -(-n // (_COLUMN_STEP * (wanted // row_parts)))
        return -(-m // row_parts), min(column_steps * _COLUMN_STEP, n)

    shapes = [shape(parts) for parts in range(1, wanted + 1) if wanted % parts == 0]
    # Packing a column of b costs about as much as multiplying it by 16 rows.
    return min(shapes, key=lambda block: (block[0] + 16) * (block[1] + 4))


@inline
def _pack(
    panels: Array,
    buffer: Array,
    b: Rows,
    turned: bool,
    base: int,
    front: int,
    left: int,
    depth: int,
    width: int,
) -> None:
    """Lay a block of b out as panels one register tile wide. `base` is its matrix's first row."""
    step = panels.shape[2]
    if turned:
        for column in range(0, width, step):
            size = min(step, width - column)
            columns = read_tile(b, base + left + column, buffer[:size, :depth], front)
            transpose(panels[column // step, :depth, :size], columns)
    else:
        # A few rows at a time, so that memory is read in order.
        for top in range(0, depth, 8):
            for column in range(0, width, step):
                size = min(step, width - column)
                part = panels[column // step, top : min(top + 8, depth), :size]
                fetch_tile(b, base + front + top, part, left + column)


@parallel
def _multiply_blocks(
    start: int,
    stop: int,
    a: Rows,
    a_turned: bool,
    b: Rows,
    b_turned: bool,
    out: Rows,
    m: int,
    k: int,
    task_height: int,
    task_width: int,
    accumulate: bool,
) -> None:
    n, most_depth = out.width, min(k, _DEPTH)
    a_buffer = scratch((_DEPTH, _STRIP) if a_turned else (_STRIP, _DEPTH + _PADDING), out.dtype)
    step = WIDE_VECTORS * lanes(a_buffer)
    panel_count = -(-min(task_width, _WIDTH) // step)
    panels = scratch((panel_count, most_depth, step), out.dtype)
    b_buffer = scratch((step, _DEPTH + _PADDING), out.dtype)
    keeps_sums = out.storage != NATIVE and k > _DEPTH
    sums = scratch(
        (task_height if keeps_sums else _STRIP, panel_count * step + _PADDING), out.dtype
    )
    down, across = -(-m // task_height), -(-n // task_width)

    for task in range(start, stop):
        matrix, first_row = task // (down * across), task // across % down * task_height
        first_column = task % across * task_width
        last_row, last_column = min(first_row + task_height, m), min(first_column + task_width, n)
        b_base = matrix * (n if b_turned else k)
        for left in range(first_column, last_column, _WIDTH):
            width = min(_WIDTH, last_column - left)
            for front in range(0, k, _DEPTH):
                depth = min(_DEPTH, k - front)
                _pack(panels, b_buffer, b, b_turned, b_base, front, left, depth, width)
                beta = 1.0 if front or accumulate else 0.0
                for top in range(first_row, last_row, _STRIP):
                    height, row = min(_STRIP, last_row - top), matrix * m + top
                    if a_turned:
                        fetch_tile(a, matrix * k + front, a_buffer[:depth, :height], top)
                        strip = a_buffer[:depth, :height].T
                    else:
                        strip = read_tile(a, row, a_buffer[:height, :depth], front)
                    offset = top - first_row if keeps_sums else 0
                    buffer = sums[offset : offset + height, :width]
                    if accumulate and not front:
                        c = read_tile(out, row, buffer, left)
                    else:
                        c = target_tile(out, row, buffer, left)
                    for column in range(0, width, step):
                        panel = panels[column // step, :depth]
                        product(c[:, column : column + step], strip, panel, 1.0, beta)
                    if front + depth == k:
                        write_tile(out, row, c, left)


@inline
def _add_dots(totals: Array, x: Array, b: Array) -> None:
    """totals += b·x, four rows at a time."""
    size, step, last = x.size, lanes(x), totals.size - 1
    whole = size - size % step
    for j in range(0, totals.size, 4):
        b0, b1 = row_of(b, j), row_of(b, min(j + 1, last))
        b2, b3 = row_of(b, min(j + 2, last)), row_of(b, min(j + 3, last))
        s0 = s1 = s2 = s3 = splat(like(0, x))
        for i in range(0, whole, step):
            factor = vload(x, i)
            s0, s1 = s0 + factor * vload(b0, i), s1 + factor * vload(b1, i)
            s2, s3 = s2 + factor * vload(b2, i), s3 + factor * vload(b3, i)
        if whole < size:
            rest = size - whole
            factor = vload(x, whole, rest)
            s0, s1 = s0 + factor * vload(b0, whole, rest), s1 + factor * vload(b1, whole, rest)
            s2, s3 = s2 + factor * vload(b2, whole, rest), s3 + factor * vload(b3, whole, rest)
        found = vsum(s0), vsum(s1), vsum(s2), vsum(s3)
        for i in range(min(4, totals.size - j)):
            totals[j + i] += found[i]


@parallel
def _dot_rows(start: int, stop: int, a: Rows, b: Rows, out: Rows, m: int, accumulate: bool) -> None:
    """out = a·bᵀ for a few rows of a, as in decoding, where reading b once is the whole cost."""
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
        for i in range(m):
            totals = sums[i, :width]
            if not accumulate:
                for j in range(width):
                    totals[j] = 0
            x, first, shape = a_buffer[i], matrix * n + left, (width, a.width)
            if b.storage == NATIVE:
                _add_dots(totals, x, stored(b, first, 0, shape, b.dtype))
            elif b.storage == AS_BFLOAT16:
                _add_dots(totals, as_single(x), stored(b, first, 0, shape, np.uint16))
            else:
                _add_dots(totals, as_single(x), stored(b, first, 0, shape, np.int16))
        write_tile(out, matrix * m, sums[:, :width], left)


@parallel
def _add_rows(
    start: int, stop: int, a: Rows, b: Rows, out: Rows, m: int, task_width: int, accumulate: bool
) -> None:
    """out = a·b for a few rows of a. b is read in memory order and is not packed."""
    k, n = a.width, out.width
    across = -(-n // task_width)
    a_buffer = scratch((m, k), out.dtype)
    b_buffer = scratch((_ROW_BLOCK, task_width), out.dtype)
    sums = scratch((m, task_width), out.dtype)
    for task in range(start, stop):
        matrix, left = task // across, task % across * task_width
        width = min(task_width, n - left)
        x = read_tile(a, matrix * m, a_buffer, 0)
        if accumulate:
            fetch_tile(out, matrix * m, sums[:, :width], left)
        for front in range(0, k, _ROW_BLOCK):
            depth = min(_ROW_BLOCK, k - front)
            rows = read_tile(b, matrix * k + front, b_buffer[:depth, :width], left)
            beta = 1.0 if front or accumulate else 0.0
            product(sums[:, :width], x[:, front : front + depth], rows, 1.0, beta)
        write_tile(out, matrix * m, sums[:, :width], left)
