"""Softmax and log-softmax, one row at a time."""

import math

import numpy as np

from ruda_np.backend import Array, Backend, replaces
from ruda_np.backend.portable import softmax as portable
from ruda_np_cpu.kernels._spans import backward_is_tuned, forward_is_tuned, is_inside, put, take
from ruda_np_cpu.runtime import (
    Rows,
    exp,
    fma,
    lanes,
    like,
    log,
    new_total,
    parallel,
    read,
    row_max,
    row_of,
    scratch,
    select,
    target,
    vsum,
    write,
)

_PLAIN, _LOG, _SCALED, _MASKED = range(4)


@parallel
def _forward(
    start: int, stop: int, x: Rows, mask: Rows, out: Rows, scale: float, form: int
) -> None:
    buffers, zero = scratch((3, x.width), x.dtype), like(0, x)
    for i in range(start, stop):
        row, y = read(x, i, row_of(buffers, 0)), target(out, i, row_of(buffers, 1))
        if form >= _SCALED:
            terms = read(mask, i, row_of(buffers, 2)) if form == _MASKED else row
            for j in range(0, x.width, lanes(row)):
                score = take(row, j) * scale
                put(y, j, score + take(terms, j) if form == _MASKED else score)
            row = y
        peak = row_max(row)
        is_hidden = form >= _SCALED and peak == -math.inf
        peak = zero if is_hidden else peak
        totals = new_total(x)
        for j in range(0, x.width, lanes(row)):
            shifted = take(row, j) - peak
            weight = select(is_inside(row, j), exp(shifted), 0.0)
            totals += weight
            put(y, j, shifted if form == _LOG else weight)
        total = like(1, x) if is_hidden else vsum(totals)
        factor, shift = (like(1, x), log(total)) if form == _LOG else (like(1, x) / total, zero)
        for j in range(0, x.width, lanes(row)):
            put(y, j, fma(take(y, j), factor, -shift))
        write(out, i, y)


@parallel
def _backward(
    start: int, stop: int, grad: Rows, y: Rows, out: Rows, scale: float, is_log: bool
) -> None:
    buffers = scratch((3, y.width), y.dtype)
    for i in range(start, stop):
        grads, row = read(grad, i, row_of(buffers, 0)), read(y, i, row_of(buffers, 1))
        dx, totals = target(out, i, row_of(buffers, 2)), new_total(y)
        for j in range(0, y.width, lanes(row)):
            totals += take(grads, j) if is_log else take(grads, j) * take(row, j)
        total = vsum(totals)
        for j in range(0, y.width, lanes(row)):
            g, value = take(grads, j), take(row, j)
            put(dx, j, g - exp(value) * total if is_log else value * scale * (g - total))
        write(out, i, dx)


def _values(backend: Backend, x: Array, form: int, mask: Array = None, scale: float = 1.0) -> Array:
    y, rows = backend.empty(x.shape, x.dtype), Rows(x)
    terms = rows if mask is None else Rows(np.broadcast_to(mask, x.shape))
    _forward.run(rows.count, 3 * rows.width, rows, terms, Rows(y), scale, form)
    return y


def _gradient(backend: Backend, grad: Array, y: Array, scale: float, *, is_log: bool) -> Array:
    dx, rows = backend.empty(y.shape, y.dtype), Rows(y)
    _backward.run(rows.count, 2 * rows.width, Rows(grad), rows, Rows(dx), scale, is_log)
    return dx


@replaces(portable.softmax_forward, when=forward_is_tuned)
def softmax_forward(backend: Backend, x: Array) -> Array:
    return _values(backend, x, _PLAIN)


@replaces(portable.masked_softmax_forward, when=forward_is_tuned)
def masked_softmax_forward(backend: Backend, x: Array, mask: Array | None, scale: float) -> Array:
    return _values(backend, x, _SCALED if mask is None else _MASKED, mask, scale)


@replaces(portable.softmax_backward, when=backward_is_tuned)
def softmax_backward(backend: Backend, grad: Array, y: Array, scale: float) -> Array:
    return _gradient(backend, grad, y, scale, is_log=False)


@replaces(portable.log_softmax_forward, when=forward_is_tuned)
def log_softmax_forward(backend: Backend, x: Array) -> Array:
    return _values(backend, x, _LOG)


@replaces(portable.log_softmax_backward, when=backward_is_tuned)
def log_softmax_backward(backend: Backend, grad: Array, y: Array) -> Array:
    return _gradient(backend, grad, y, 1.0, is_log=True)
