"""Sums of whole arrays."""

from ruda_np.backend import FLOAT64, Array, Backend, work_dtype
from ruda_np.backend.portable import sums as portable
from ruda_np_cpu.runtime import (
    SPAN,
    Rows,
    block_count,
    block_range,
    lanes,
    parallel,
    read,
    scratch,
    span_count,
    target,
    vload,
    vstore,
    write,
)

_LEAST_SIZE = 1 << 14  # below it NumPy is as quick


@parallel
def _add(start: int, stop: int, a: Rows, b: Rows, out: Rows) -> None:
    """Explicit vectors, because the auto-vectoriser gives up when `out` is `a`."""
    buffers = scratch((3, SPAN), a.dtype)
    spans = -(-a.width // SPAN)
    for item in range(start, stop):
        row, first = item // spans, item % spans * SPAN
        size = min(SPAN, a.width - first)
        x, y = read(a, row, buffers[0, :size], first), read(b, row, buffers[1, :size], first)
        total = target(out, row, buffers[2, :size], first)
        whole = size - size % lanes(x)
        for j in range(0, whole, lanes(x)):
            vstore(total, j, vload(x, j) + vload(y, j))
        for j in range(whole, size):
            total[j] = x[j] + y[j]
        write(out, row, total, first)


def _is_tuned(*arrays: Array) -> bool:
    return arrays[0].size >= _LEAST_SIZE and all(array.dtype != FLOAT64 for array in arrays)


def _add_arrays(*arrays: Array) -> None:
    as_rows = Rows.flat if all(array.flags.c_contiguous for array in arrays) else Rows
    a, b, out = map(as_rows, arrays)
    _add.run(a.count * span_count(a.width), min(a.width, SPAN), a, b, out)


def wide_sum(backend: Backend, a: Array, b: Array) -> Array:
    if not _is_tuned(a, b):
        return portable.wide_sum.portable(backend, a, b)
    total = backend.empty(a.shape, work_dtype(a.dtype, b.dtype))
    _add_arrays(a, b, total)
    return total


def add_into(backend: Backend, total: Array, term: Array) -> None:
    if _is_tuned(total, term) and total.flags.c_contiguous and total.flags.writeable:
        _add_arrays(total, term, total)
    else:
        portable.add_into.portable(backend, total, term)


@parallel
def _column_sums(start: int, stop: int, x: Rows, partial: Array) -> None:
    buffer = scratch(x.width, x.dtype)
    for block in range(start, stop):
        total = partial[block]
        for j in range(x.width):
            total[j] = 0
        first, last = block_range(block, len(partial), x.count)
        for i in range(first, last):
            row = read(x, i, buffer)
            for j in range(x.width):
                total[j] += row[j]


def column_sums(backend: Backend, rows: Array) -> Array:
    if not _is_tuned(rows):
        return portable.column_sums.portable(backend, rows)
    x = Rows(rows)
    blocks = block_count(x.count // 8, 8 * x.width)
    partial = backend.empty((blocks, x.width), x.dtype)
    _column_sums.run(blocks, rows.size // blocks, x, partial)
    return partial.sum(axis=0)
