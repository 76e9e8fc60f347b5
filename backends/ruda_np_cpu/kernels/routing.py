"""Choosing experts, and moving rows between token order and expert order."""

import numpy as np

from ruda_np.backend import Array, Backend, replaces, work_dtype
from ruda_np.backend.portable import routing as portable
from ruda_np_cpu.kernels._spans import take
from ruda_np_cpu.runtime import (
    Rows,
    add_product,
    fma,
    lanes,
    new_total,
    parallel,
    read,
    scratch,
    vsum,
)

_MAX_INSERTED = 64  # beyond it, sorting the row is quicker


@parallel
def _largest_columns(start: int, stop: int, rows: Rows, columns: Array) -> None:
    buffer, count = scratch(rows.width, rows.dtype), columns.shape[1]
    for i in range(start, stop):
        row, best = read(rows, i, buffer), columns[i]
        for j in range(rows.width):
            place = min(j, count)
            while place:
                rival = row[best[place - 1]]
                if row[j] <= rival or rival != rival:
                    break
                if place < count:
                    best[place] = best[place - 1]
                place -= 1
            if place < count:
                best[place] = j


@replaces(portable.largest_columns, when=lambda _, rows, count: count <= _MAX_INSERTED)
def largest_columns(backend: Backend, rows: Array, count: int) -> Array:
    columns = backend.empty((len(rows), count), np.dtype(np.int64))
    _largest_columns.run(len(rows), 8 * rows.shape[1], Rows(rows), columns)
    return columns


@parallel
def _sum_routes(start: int, stop: int, packed: Rows, routes: Array, gate: Array, y: Array) -> None:
    buffer = scratch(packed.width, packed.dtype)
    for t in range(start, stop):
        for j in range(packed.width):
            y[t, j] = 0
        for k in range(routes.shape[1]):
            row, weight = read(packed, routes[t, k], buffer), gate[t, k]
            for j in range(packed.width):
                y[t, j] = fma(weight, row[j], y[t, j])


@replaces(portable.sum_routes)
def sum_routes(backend: Backend, packed: Array, routes: Array, gate: Array | None) -> Array:
    y = backend.empty((len(routes), packed.shape[1]), work_dtype(packed.dtype))
    weights = np.ones(routes.shape, y.dtype) if gate is None else backend.copy(gate, y.dtype)
    cost = routes.shape[1] * packed.shape[1]
    _sum_routes.run(len(y), cost, Rows(packed), backend.contiguous(routes), weights, y)
    return y


@parallel
def _spread_routes(
    start: int, stop: int, grad: Rows, routes: Array, gate: Array, packed: Array
) -> None:
    buffer = scratch(grad.width, grad.dtype)
    for t in range(start, stop):
        row = read(grad, t, buffer)
        for k in range(routes.shape[1]):
            out, weight = packed[routes[t, k]], gate[t, k]
            for j in range(grad.width):
                out[j] = weight * row[j]


@replaces(portable.spread_routes)
def spread_routes(backend: Backend, grad: Array, routes: Array, gate: Array) -> Array:
    packed = backend.empty((routes.size, grad.shape[1]), work_dtype(grad.dtype))
    weights, cost = backend.copy(gate, packed.dtype), routes.shape[1] * grad.shape[1]
    _spread_routes.run(len(grad), cost, Rows(grad), backend.contiguous(routes), weights, packed)
    return packed


@parallel
def _route_products(
    start: int, stop: int, grad: Rows, routes: Array, packed: Rows, products: Array
) -> None:
    buffers = scratch((2, grad.width), grad.dtype)
    for t in range(start, stop):
        row = read(grad, t, buffers[0])
        for k in range(routes.shape[1]):
            other, total = read(packed, routes[t, k], buffers[1]), new_total(row)
            for j in range(0, grad.width, lanes(row)):
                total = add_product(total, take(row, j), take(other, j))
            products[t, k] = vsum(total)


@replaces(portable.route_products)
def route_products(backend: Backend, grad: Array, routes: Array, packed: Array) -> Array:
    products = backend.empty(routes.shape, work_dtype(grad.dtype))
    cost = routes.shape[1] * grad.shape[1]
    _route_products.run(
        len(grad), cost, Rows(grad), backend.contiguous(routes), Rows(packed), products
    )
    return products
