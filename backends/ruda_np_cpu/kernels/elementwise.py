"""Arithmetic on whole arrays, in one pass and into pooled memory."""

import numpy as np

from ruda_np.backend import Array, Backend, replaces
from ruda_np.backend.portable import elementwise as portable
from ruda_np_cpu.kernels._spans import TUNED_DTYPES, put, run_spans, span_of, take
from ruda_np_cpu.runtime import (
    SPAN,
    Rows,
    fma,
    lanes,
    parallel,
    read,
    row_of,
    scratch,
    target,
    write,
)
from ruda_np_cpu.runtime.rows import has_contiguous_rows

_MIN_SIZE = 1 << 14  # below it NumPy is as quick
_MIN_WIDTH = 16
_SUM, _PRODUCT, _AFFINE = range(3)


@parallel
def _combine(
    start: int, stop: int, a: Rows, b: Rows, out: Rows, form: int, factor: float, shift: float
) -> None:
    """a + factor·b, a·b or factor·a + shift."""
    buffers = scratch((3, SPAN), a.dtype)
    for item in range(start, stop):
        i, first, size = span_of(item, a)
        x = read(a, i, row_of(buffers, 0)[:size], first)
        y = x if form == _AFFINE else read(b, i, row_of(buffers, 1)[:size], first)
        result = target(out, i, row_of(buffers, 2)[:size], first)
        for j in range(0, size, lanes(x)):
            u, v = take(x, j), take(y, j)
            if form == _SUM:
                u = fma(v, factor, u)
            elif form == _PRODUCT:
                u = u * v
            else:
                u = fma(u, factor, shift)
            put(result, j, u)
        write(out, i, result, first)


def write_sum(out: Array, a: Array, b: Array) -> None:
    """out = a + b. `out` is C-ordered, and may be `a`. The dtypes may differ; none is float64."""
    run_spans(_combine, 1, (a, b, out), _SUM, 1.0, 0.0)


def _has_long_rows(array: Array) -> bool:
    return array.flags.c_contiguous or (
        has_contiguous_rows(array) and array.shape[-1] >= _MIN_WIDTH
    )


def _combined(
    backend: Backend, a: Array, b: Array, form: int, factor: float = 1.0, shift: float = -0.0
) -> Array:
    """NotImplemented where NumPy does better."""
    if max(a.size, b.size) < _MIN_SIZE or a.dtype not in TUNED_DTYPES:
        return NotImplemented
    if a.shape != b.shape:
        a, b = np.broadcast_arrays(a, b)
    if not (_has_long_rows(a) and _has_long_rows(b)):
        return NotImplemented
    out = backend.empty(a.shape, a.dtype)
    run_spans(_combine, 1, (a, b, out), form, factor, shift)
    return out


@replaces(portable.add)
def add(backend: Backend, a: Array, b: Array) -> Array:
    return _combined(backend, a, b, _SUM)


@replaces(portable.subtract)
def subtract(backend: Backend, a: Array, b: Array) -> Array:
    return _combined(backend, a, b, _SUM, -1.0)


@replaces(portable.multiply)
def multiply(backend: Backend, a: Array, b: Array) -> Array:
    return _combined(backend, a, b, _PRODUCT)


@replaces(portable.affine)
def affine(backend: Backend, x: Array, factor: float, shift: float) -> Array:
    # Adding −0 changes nothing, not even the sign of a zero.
    return _combined(backend, x, x, _AFFINE, float(factor), float(shift) or -0.0)


def _can_copy(_backend: Backend, target: Array, source: Array) -> bool:
    is_large = source.size >= _MIN_SIZE and source.dtype in TUNED_DTYPES
    return is_large and _has_long_rows(target) and _has_long_rows(source)


@replaces(portable.copy_into, when=_can_copy)
def copy_into(backend: Backend, target: Array, source: Array) -> None:
    run_spans(_combine, 1, (source, source, target), _AFFINE, 1.0, -0.0)
