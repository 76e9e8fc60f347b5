"""Norms of x [N, C, L], with vectors along L."""

from typing import Any

import numpy as np

from ruda_np.backend import FLOAT32, FLOAT64, Array, Backend, replaces
from ruda_np.backend.portable import channel_norms as portable
from ruda_np_cpu.kernels._moments import moments
from ruda_np_cpu.kernels._spans import TUNED_DTYPES, put, span_of, take
from ruda_np_cpu.runtime import (
    SPAN,
    Rows,
    add_product,
    fetch_tile,
    fma,
    inline,
    lanes,
    like,
    new_total,
    parallel,
    read,
    row_of,
    scratch,
    span_count,
    splat,
    sqrt,
    target,
    vload,
    vstore,
    vsum,
    write,
    write_tile,
)

_MIN_LENGTH = 8  # shorter rows leave most of a vector idle
_STRIP = 64


def _is_tuned(x: Array) -> bool:
    return x.dtype in TUNED_DTYPES and x.shape[2] >= _MIN_LENGTH


def _strip_count(x: Array) -> int:
    return len(x) * -(-x.shape[2] // _STRIP)


@inline
def _fetch_strip(x: Rows, item: int, tile: Array) -> tuple[int, int, int]:
    """Fills the tile [C, _STRIP], padded with zeros. Gives its first row and column, and width."""
    strips = -(-x.width // _STRIP)
    top, left = item // strips * len(tile), item % strips * _STRIP
    size = min(_STRIP, x.width - left)
    fetch_tile(x, top, tile[:, :size], left)
    for c in range(len(tile)):
        for j in range(size, _STRIP):
            tile[c, j] = 0
    return top, left, size


@inline
def _centre_columns(tile: Array, j: int, eps: float) -> tuple[Any, Any]:
    """Takes most of the mean out of one vector of columns. Gives the rest of it, and rstd."""
    total = rest = squares = splat(like(0, tile))
    for c in range(len(tile)):
        total += vload(tile, (c, j))
    high = total / len(tile)
    for c in range(len(tile)):
        x = vload(tile, (c, j)) - high
        vstore(tile, (c, j), x)
        rest += x
        squares = fma(x, x, squares)
    low = rest / len(tile)
    return low, 1 / sqrt(abs(squares / len(tile) - low * low) + eps)


@parallel
def _channel_norm(start: int, stop: int, x: Rows, affine: Array, eps: float, out: Rows) -> None:
    tile = scratch((affine.shape[1], _STRIP), x.dtype)
    for item in range(start, stop):
        top, left, size = _fetch_strip(x, item, tile)
        for j in range(0, size, lanes(tile)):
            low, rstd = _centre_columns(tile, j, eps)
            for c in range(len(tile)):
                x_hat = (vload(tile, (c, j)) - low) * rstd
                vstore(tile, (c, j), fma(x_hat, affine[0, c], affine[1, c]))
        write_tile(out, top, tile[:, :size], left)


@parallel
def _channel_norm_gradients(
    start: int, stop: int, grad: Rows, x: Rows, affine: Array, eps: float, dx: Rows, sums: Array
) -> None:
    channels = affine.shape[1]
    tile, grads = scratch((channels, _STRIP), x.dtype), scratch((channels, _STRIP), x.dtype)
    for item in range(start, stop):
        top, left, size = _fetch_strip(x, item, tile)
        _fetch_strip(grad, item, grads)
        for j in range(0, size, lanes(tile)):
            low, rstd = _centre_columns(tile, j, eps)
            level = along = splat(like(0, x))
            for c in range(channels):
                g, x_hat = vload(grads, (c, j)), (vload(tile, (c, j)) - low) * rstd
                sums[item, 0, c] += vsum(g * x_hat)
                sums[item, 1, c] += vsum(g)
                h = g * affine[0, c]
                level, along = level + h, fma(h, x_hat, along)
            level, along = level / channels, along * rstd / channels
            for c in range(channels):
                h = vload(grads, (c, j)) * affine[0, c]
                vstore(grads, (c, j), fma(vload(tile, (c, j)) - low, -along, h - level) * rstd)
        write_tile(dx, top, grads[:, :size], left)


def _table(channels: int, *vectors: Array | None) -> Array:
    """The vectors as float32 rows, with zeros for None."""
    table = np.zeros((len(vectors), channels), FLOAT32)
    for row, vector in zip(table, vectors, strict=True):
        if vector is not None:
            row[...] = vector
    return table


@replaces(portable.channel_norm_forward, when=lambda _, x, *rest: _is_tuned(x))
def channel_norm_forward(
    backend: Backend, x: Array, weight: Array, bias: Array | None, eps: float
) -> Array:
    y, affine = backend.empty(x.shape, x.dtype), _table(len(weight), weight, bias)
    _channel_norm.run(_strip_count(x), 2 * _STRIP * len(weight), Rows(x), affine, eps, Rows(y))
    return y


@replaces(portable.channel_norm_backward, when=lambda _, grad, x, *rest: _is_tuned(x))
def channel_norm_backward(
    backend: Backend, grad: Array, x: Array, weight: Array, eps: float
) -> tuple[Array, Array, Array]:
    dx, channels = backend.empty(x.shape, x.dtype), len(weight)
    sums = backend.zeros((_strip_count(x), 2, channels), FLOAT32)
    arguments = Rows(grad), Rows(x), _table(channels, weight), eps, Rows(dx), sums
    _channel_norm_gradients.run(len(sums), 4 * _STRIP * channels, *arguments)
    dweight, dbias = sums.sum(axis=0, dtype=FLOAT64)
    return dx, dweight, dbias


def _span_sums(kernel: Any, x: Array, *arguments: Any) -> Array:
    """Three float64 numbers for each span of each plane: [3, N, C, spans]."""
    sums = np.zeros((3, *x.shape[:2], span_count(x.shape[2])))
    kernel.run(sums[0].size, 2 * min(x.shape[2], SPAN), Rows(x), *arguments, sums.reshape(3, -1))
    return sums


@parallel
def _span_moments(start: int, stop: int, x: Rows, sums: Array) -> None:
    buffers = scratch((1, SPAN), x.dtype)
    for item in range(start, stop):
        i, first, size = span_of(item, x)
        high, low, variance = moments(read(x, i, row_of(buffers, 0)[:size], first), True)
        sums[0, item], sums[1, item], sums[2, item] = size, like(high, sums) + low, variance


@replaces(portable.channel_moments, when=lambda _, x, *rest: _is_tuned(x))
def channel_moments(backend: Backend, x: Array) -> tuple[Array, Array]:
    sizes, means, variances = _span_sums(_span_moments, x)
    shares = sizes / (x.shape[0] * x.shape[2])
    mean = (shares * means).sum(axis=(0, 2))
    return mean, (shares * (variances + (means - mean[:, None]) ** 2)).sum(axis=(0, 2))


@parallel
def _span_products(start: int, stop: int, x: Rows, grad: Rows, high: Array, sums: Array) -> None:
    """Σg and Σg·(x − high)."""
    buffers = scratch((2, SPAN), x.dtype)
    for item in range(start, stop):
        i, first, size = span_of(item, x)
        row = read(x, i, row_of(buffers, 0)[:size], first)
        grads = read(grad, i, row_of(buffers, 1)[:size], first)
        total = along = new_total(x)
        centre = high[i % len(high)]
        for j in range(0, size, lanes(row)):
            g = take(grads, j)
            total += g
            along = add_product(along, g, take(row, j) - centre)
        sums[0, item], sums[1, item] = vsum(total), vsum(along)


@parallel
def _mix(start: int, stop: int, x: Rows, grad: Rows, table: Array, out: Rows) -> None:
    """(x − table[0])·table[1] + table[2] for each channel, + grad·table[3] if that row exists."""
    buffers, has_grad = scratch((3, SPAN), x.dtype), len(table) > 3
    for item in range(start, stop):
        i, first, size = span_of(item, x)
        c = i % table.shape[1]
        centre, slope, level, gain = table[0, c], table[1, c], table[2, c], table[len(table) - 1, c]
        row = read(x, i, row_of(buffers, 0)[:size], first)
        grads = read(grad, i, row_of(buffers, 1)[:size], first) if has_grad else row
        y = target(out, i, row_of(buffers, 2)[:size], first)
        for j in range(0, size, lanes(row)):
            value = fma(take(row, j) - centre, slope, level)
            put(y, j, fma(take(grads, j), gain, value) if has_grad else value)
        write(out, i, y, first)


def _mixed(
    backend: Backend, x: Array, grad: Array, mean: Array, slope: Array, level: Array, *gain: Array
) -> Array:
    """(x − mean)·slope + level + grad·gain. What float32 loses of the mean goes into the level."""
    out, high = backend.empty(x.shape, x.dtype), mean.astype(FLOAT32)
    table = _table(len(mean), high, slope, level - (mean - high) * slope, *gain)
    rows = Rows(x)
    items, cost = rows.count * span_count(rows.width), min(rows.width, SPAN)
    _mix.run(items, cost, rows, rows if grad is x else Rows(grad), table, Rows(out))
    return out


@replaces(portable.batch_norm_forward, when=lambda _, x, *rest: _is_tuned(x))
def batch_norm_forward(
    backend: Backend, x: Array, weight: Array, bias: Array | None, mean: Array, rstd: Array
) -> Array:
    gain, level = _table(len(mean), weight, bias)
    return _mixed(backend, x, x, mean, gain * rstd, level)


@replaces(portable.batch_norm_backward, when=lambda _, grad, x, *rest: _is_tuned(x) and len(x))
def batch_norm_backward(
    backend: Backend, grad: Array, x: Array, weight: Array, mean: Array, rstd: Array, training: bool
) -> tuple[Array, Array, Array]:
    high = mean.astype(FLOAT32)
    dbias, along, _ = _span_sums(_span_products, x, Rows(grad), high).sum(axis=(1, 3))
    dweight, gain = (along - (mean - high) * dbias) * rstd, weight.astype(FLOAT64) * rstd
    pull = -gain / (x.shape[0] * x.shape[2]) if training else 0.0
    return _mixed(backend, x, grad, mean, pull * dweight * rstd, pull * dbias, gain), dweight, dbias
