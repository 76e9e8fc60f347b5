"""Optimizer updates in one pass over memory, a cache-sized span at a time. float64 is portable."""

import math
from collections.abc import Sequence

import numpy as np

from ruda_np.backend import FLOAT64, Array, Backend
from ruda_np.backend.portable import updates as portable
from ruda_np.backend.portable.updates import AdamWStep, MomentumStep
from ruda_np_cpu.runtime import (
    SPAN,
    Rows,
    block_count,
    block_range,
    like,
    maximum,
    parallel,
    read,
    scratch,
    select,
    span_count,
    sqrt,
    target,
    write,
)

_ABSENT = Rows(np.empty(0, np.float32))


def _rows(*arrays: Array | None) -> list[Rows]:
    """An absent array becomes an empty one, so that one compiled kernel serves every option."""
    return [_ABSENT if array is None else Rows(array) for array in arrays]


@parallel
def _adamw(
    start: int,
    stop: int,
    weight: Rows,
    working: Rows,
    grad: Rows,
    exp_avg: Rows,
    exp_avg_sq: Rows,
    max_exp_avg_sq: Rows,
    numbers: Array,
) -> None:
    beta1, beta2, eps, keep = numbers[0], numbers[1], numbers[2], numbers[3]
    rate, root_correction, scale = numbers[4], numbers[5], numbers[7]
    inflow1, inflow2 = numbers[8], numbers[9]
    keep_if_opposed = like(1, keep) if numbers[6] else keep
    buffers = scratch((5, SPAN), weight.dtype)
    for first in range(start * SPAN, min(stop * SPAN, weight.width), SPAN):
        size = min(SPAN, weight.width - first)
        g = read(grad, 0, buffers[0, :size], first)
        m = read(exp_avg, 0, buffers[1, :size], first)
        v = read(exp_avg_sq, 0, buffers[2, :size], first)
        for j in range(size):
            scaled = g[j] * scale
            m[j] = beta1 * m[j] + inflow1 * scaled
            v[j] = beta2 * v[j] + inflow2 * scaled * scaled
        write(exp_avg, 0, m, first)
        write(exp_avg_sq, 0, v, first)
        if max_exp_avg_sq.width:
            largest = read(max_exp_avg_sq, 0, buffers[3, :size], first)
            for j in range(size):
                largest[j] = maximum(largest[j], v[j])
            write(max_exp_avg_sq, 0, largest, first)
            v = largest
        theta = read(weight, 0, buffers[4, :size], first)
        for j in range(size):
            kept = select((theta[j] >= 0) == (m[j] >= 0), keep, keep_if_opposed)
            theta[j] = kept * theta[j] - rate * m[j] / (root_correction * sqrt(v[j]) + eps)
        write(weight, 0, theta, first)
        if working.width:
            write(working, 0, theta, first)


def adamw_update(
    backend: Backend,
    weight: Array,
    working: Array | None,
    grad: Array,
    grad_scale: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    max_exp_avg_sq: Array | None,
    step: AdamWStep,
) -> None:
    moments = exp_avg, exp_avg_sq, max_exp_avg_sq
    if weight.dtype == FLOAT64:
        portable.adamw_update.portable(backend, weight, working, grad, grad_scale, *moments, step)
        return
    numbers = np.array([*step, float(grad_scale), 1 - step.beta1, 1 - step.beta2], np.float32)
    _adamw.run(span_count(weight.size), 4 * SPAN, *_rows(weight, working, grad, *moments), numbers)


@parallel
def _momentum(
    start: int, stop: int, momentum: Rows, grad: Rows, direction: Rows, numbers: Array
) -> None:
    decay, inflow, ahead, direct = numbers[0], numbers[1], numbers[2], numbers[3]
    buffers = scratch((3, SPAN), momentum.dtype)
    for first in range(start * SPAN, min(stop * SPAN, momentum.width), SPAN):
        size = min(SPAN, momentum.width - first)
        g = read(grad, 0, buffers[0, :size], first)
        m = read(momentum, 0, buffers[1, :size], first)
        u = target(direction, 0, buffers[2, :size], first)
        for j in range(size):
            m[j] = decay * m[j] + inflow * g[j]
            u[j] = ahead * m[j] + direct * g[j]
        write(momentum, 0, m, first)
        write(direction, 0, u, first)


def momentum_update(
    backend: Backend,
    momentum: Array,
    grad: Array,
    grad_scale: Array,
    direction: Array,
    step: MomentumStep,
) -> None:
    if momentum.dtype == FLOAT64:
        portable.momentum_update.portable(backend, momentum, grad, grad_scale, direction, step)
        return
    scale = float(grad_scale)
    numbers = np.array(
        [step.decay, step.inflow * scale, step.ahead, step.direct * scale], np.float32
    )
    _momentum.run(span_count(momentum.size), 3 * SPAN, *_rows(momentum, grad, direction), numbers)


@parallel
def _descend(
    start: int, stop: int, weight: Rows, working: Rows, direction: Rows, keep: float, rate: float
) -> None:
    kept, step = like(keep, weight), like(rate, weight)
    buffers = scratch((2, SPAN), weight.dtype)
    for first in range(start * SPAN, min(stop * SPAN, weight.width), SPAN):
        size = min(SPAN, weight.width - first)
        theta = read(weight, 0, buffers[0, :size], first)
        if direction.width:
            u = read(direction, 0, buffers[1, :size], first)
            for j in range(size):
                theta[j] = kept * theta[j] - step * u[j]
        else:
            for j in range(size):
                theta[j] *= kept
        write(weight, 0, theta, first)
        if working.width:
            write(working, 0, theta, first)


def direction_update(
    backend: Backend,
    weight: Array,
    working: Array | None,
    direction: Array,
    keep: float,
    rate: float,
) -> None:
    if weight.dtype == FLOAT64:
        portable.direction_update.portable(backend, weight, working, direction, keep, rate)
        return
    _descend.run(span_count(weight.size), 2 * SPAN, *_rows(weight, working, direction), keep, rate)


def scale_in_place(backend: Backend, array: Array, factor: Array) -> None:
    if array.dtype == FLOAT64 or not array.flags.writeable:  # NumPy refuses the latter
        portable.scale_in_place.portable(backend, array, factor)
    elif factor != 1:
        _descend.run(span_count(array.size), SPAN, *_rows(array, None, None), float(factor), 0.0)


@parallel
def _squares(start: int, stop: int, x: Rows, partial: Array) -> None:
    """In float64, where the square of a float32 neither overflows nor vanishes."""
    buffer = scratch(SPAN, x.dtype)
    for block in range(start, stop):
        begin, end = block_range(block, len(partial), x.width)
        total = 0.0
        for first in range(begin, end, SPAN):
            values = read(x, 0, buffer[: min(SPAN, end - first)], first)
            for j in range(len(values)):
                total += np.float64(values[j]) * np.float64(values[j])
        partial[block] = total


def _norm(backend: Backend, array: Array) -> float:
    if array.dtype == FLOAT64:
        return float(portable.euclidean_norms.portable(backend, [array])[0])
    partial = np.empty(block_count(array.size, 1))
    _squares.run(len(partial), array.size // len(partial), Rows(array), partial)
    return math.sqrt(sum(partial.tolist()))


def euclidean_norms(backend: Backend, arrays: Sequence[Array]) -> Array:
    return np.array([_norm(backend, array) for array in arrays])
