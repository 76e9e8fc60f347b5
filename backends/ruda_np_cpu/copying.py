"""Threaded copies and casts among float32, float16 and bfloat16."""

from ruda_np.backend import Array
from ruda_np_cpu.runtime import (
    SPAN,
    Rows,
    parallel,
    read,
    read_tile,
    scratch,
    span_count,
    target,
    target_tile,
    transpose,
    write,
    write_tile,
)
from ruda_np_cpu.runtime.rows import fetch, has_contiguous_rows

_SQUARE = 64
_LEAST_WIDTH = 8  # a row costs about as much as this many elements do in NumPy


def copy_into(out: Array, source: Array) -> None:
    """Fill a C-ordered array from another of its shape."""
    if source.flags.c_contiguous:
        _copy.run(span_count(out.size), SPAN, Rows.flat(source), Rows.flat(out))
    elif has_contiguous_rows(source) and source.shape[-1] >= _LEAST_WIDTH:
        rows = Rows(source)
        _copy.run(rows.count * span_count(rows.width), min(rows.width, SPAN), rows, Rows(out))
    elif (
        source.ndim > 1
        and has_contiguous_rows(source.mT)
        and min(source.shape[-2:]) >= _LEAST_WIDTH
    ):
        rows, (height, width) = Rows(source.mT), source.shape[-2:]
        strips = rows.count // width * -(-height // _SQUARE)
        _copy_transposed.run(strips, _SQUARE * width, rows, Rows(out))
    else:
        out[...] = source


@parallel
def _copy(start: int, stop: int, source: Rows, out: Rows) -> None:
    buffer = scratch(SPAN, out.dtype)
    spans = -(-out.width // SPAN)
    for item in range(start, stop):
        row, first = item // spans, item % spans * SPAN
        part = buffer[: min(SPAN, out.width - first)]
        if out.storage:
            write(out, row, read(source, row, part, first), first)
        else:
            fetch(source, row, target(out, row, part, first), first)


@parallel
def _copy_transposed(start: int, stop: int, source: Rows, out: Rows) -> None:
    """An item is a strip of rows of one of `out`'s matrices."""
    buffers = scratch((2, _SQUARE, _SQUARE), out.dtype)
    height, width = source.width, out.width
    strips = -(-height // _SQUARE)
    for item in range(start, stop):
        matrix, top = item // strips, item % strips * _SQUARE
        rows = min(_SQUARE, height - top)
        for left in range(0, width, _SQUARE):
            columns = min(_SQUARE, width - left)
            square = read_tile(source, matrix * width + left, buffers[0, :columns, :rows], top)
            turned = target_tile(out, matrix * height + top, buffers[1, :rows, :columns], left)
            transpose(turned, square)
            write_tile(out, matrix * height + top, turned, left)
