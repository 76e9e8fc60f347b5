"""Optimizer updates in one pass over memory, a vector at a time. float64 is portable.

They are bound by memory, which is quickest with all of an update's arrays in flight at once. So
each is one loop on the arrays as they are stored, compiled for each mix of dtypes that it meets.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ruda_np.backend import BFLOAT16, FLOAT32, FLOAT64, Array, Backend, replaces
from ruda_np.backend.portable import updates as portable
from ruda_np.backend.portable.updates import DITHER_STEP, AdamWStep, MomentumStep
from ruda_np_cpu.kernels._fetching import prefetch_element
from ruda_np_cpu.kernels._spans import forward_is_tuned
from ruda_np_cpu.runtime import (
    SPAN,
    Rows,
    block_count,
    block_range,
    fma,
    inline,
    lanes,
    maximum,
    new_total,
    parallel,
    read,
    scratch,
    select,
    span_count,
    sqrt,
    vload,
    vstore,
    vsum,
)
from ruda_np_cpu.runtime.expressions import F32, I32, Value
from ruda_np_cpu.runtime.vectors import elementwise

_PREFETCH_DISTANCE = 512
"""In elements. A processor's own prefetching stops at the end of each page."""

_STRIP = 512

_Numbers = tuple[float, ...]


def _bits(array: Array | None) -> Array | None:
    """The array as `vload` and `vstore` take it."""
    if array is None or array.dtype == FLOAT32:
        return array
    return array.view(np.uint16 if array.dtype == BFLOAT16 else np.int16)


@inline
def _next(array: Array, j: int, count: int | None) -> Any:
    """The vector at `j`, in a pass over the array."""
    prefetch_element(array, j + _PREFETCH_DISTANCE)
    return vload(array, j, count)


@inline
def _cover(start: int, stop: int, array: Array) -> tuple[int, int, int]:
    """Where these spans begin, where their whole vectors end, and how many elements are left."""
    end = min(stop * SPAN, len(array))
    return start * SPAN, end - end % lanes(array), end % lanes(array)


@elementwise
def _round_dithered(x: Value) -> Value:
    bits = x.convert("bitcast", I32)
    dither = ((bits >> 16) * DITHER_STEP) & 0xFFFF
    return ((bits + dither) & -0x10000).convert("bitcast", F32).unless(x.is_nan(), x)


@inline
def _set_weight(
    weight: Array, working: Array, theta: Any, dithered: float, j: int, count: int | None
) -> None:
    vstore(weight, j, theta, count)
    if working is not None:
        prefetch_element(working, j + _PREFETCH_DISTANCE)
        vstore(working, j, _round_dithered(theta) if dithered else theta, count)


@inline
def _adamw_vector(
    weight: Array,
    working: Array,
    grad: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    max_exp_avg_sq: Array,
    numbers: _Numbers,
    j: int,
    count: int | None,
) -> None:
    beta1, beta2, eps, keep, rate, root_correction, keep_if_opposed, scale, dithered = numbers
    g, theta = scale * _next(grad, j, count), _next(weight, j, count)
    m = fma(beta1, _next(exp_avg, j, count), (1 - beta1) * g)
    v = fma(beta2, _next(exp_avg_sq, j, count), (1 - beta2) * g * g)
    vstore(exp_avg, j, m, count)
    vstore(exp_avg_sq, j, v, count)
    if max_exp_avg_sq is not None:
        v = maximum(_next(max_exp_avg_sq, j, count), v)
        vstore(max_exp_avg_sq, j, v, count)
    kept = select(
        m >= 0, select(theta >= 0, keep, keep_if_opposed), select(theta >= 0, keep_if_opposed, keep)
    )
    theta = fma(kept, theta, -rate * m / fma(root_correction, sqrt(v), eps))
    _set_weight(weight, working, theta, dithered, j, count)


@parallel
def _adamw(
    start: int,
    stop: int,
    weight: Array,
    working: Array,
    grad: Array,
    m: Array,
    v: Array,
    largest: Array,
    numbers: _Numbers,
) -> None:
    first, last, rest = _cover(start, stop, weight)
    for j in range(first, last, lanes(weight)):
        _adamw_vector(weight, working, grad, m, v, largest, numbers, j, None)
    if rest:
        _adamw_vector(weight, working, grad, m, v, largest, numbers, last, rest)


@replaces(portable.adamw_update, when=forward_is_tuned)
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
    dithered: bool = False,
) -> None:
    numbers = *step[:-1], 1.0 if step.cautious else step.keep, float(grad_scale), float(dithered)
    arrays = map(_bits, (weight, working, grad, exp_avg, exp_avg_sq, max_exp_avg_sq))
    _adamw.run(span_count(weight.size), 4 * SPAN, *arrays, numbers)


@inline
def _momentum_vector(
    momentum: Array, grad: Array, direction: Array, numbers: _Numbers, j: int, count: int | None
) -> None:
    decay, inflow, ahead, direct = numbers
    g = _next(grad, j, count)
    m = fma(decay, _next(momentum, j, count), inflow * g)
    vstore(momentum, j, m, count)
    prefetch_element(direction, j + _PREFETCH_DISTANCE)
    vstore(direction, j, fma(ahead, m, direct * g), count)


@parallel
def _momentum(
    start: int, stop: int, momentum: Array, grad: Array, direction: Array, numbers: _Numbers
) -> None:
    first, last, rest = _cover(start, stop, momentum)
    for j in range(first, last, lanes(momentum)):
        _momentum_vector(momentum, grad, direction, numbers, j, None)
    if rest:
        _momentum_vector(momentum, grad, direction, numbers, last, rest)


@replaces(portable.momentum_update, when=forward_is_tuned)
def momentum_update(
    backend: Backend,
    momentum: Array,
    grad: Array,
    grad_scale: Array,
    direction: Array,
    step: MomentumStep,
) -> None:
    scale = float(grad_scale)
    numbers = step.decay, step.inflow * scale, step.ahead, step.direct * scale
    arrays = map(_bits, (momentum, grad, direction))
    _momentum.run(span_count(momentum.size), 3 * SPAN, *arrays, numbers)


@inline
def _descend_vector(
    weight: Array, working: Array, direction: Array, numbers: _Numbers, j: int, count: int | None
) -> None:
    keep, rate, dithered = numbers
    theta = keep * _next(weight, j, count)
    if direction is not None:
        theta = fma(-rate, _next(direction, j, count), theta)
    _set_weight(weight, working, theta, dithered, j, count)


@parallel
def _descend(
    start: int, stop: int, weight: Array, working: Array, direction: Array, numbers: _Numbers
) -> None:
    first, last, rest = _cover(start, stop, weight)
    for j in range(first, last, lanes(weight)):
        _descend_vector(weight, working, direction, numbers, j, None)
    if rest:
        _descend_vector(weight, working, direction, numbers, last, rest)


@replaces(portable.direction_update, when=forward_is_tuned)
def direction_update(
    backend: Backend,
    weight: Array,
    working: Array | None,
    direction: Array,
    keep: float,
    rate: float,
    dithered: bool = False,
) -> None:
    arrays = map(_bits, (weight, working, direction))
    _descend.run(span_count(weight.size), 2 * SPAN, *arrays, (keep, rate, float(dithered)))


def _can_scale(_backend: Backend, array: Array, _factor: Array) -> bool:
    return array.dtype != FLOAT64 and array.flags.writeable  # NumPy refuses a read-only one


@replaces(portable.scale_in_place, when=_can_scale)
def scale_in_place(backend: Backend, array: Array, factor: Array) -> None:
    if factor != 1:
        numbers = float(factor), 0.0, 0.0
        _descend.run(span_count(array.size), SPAN, _bits(array), None, None, numbers)


@parallel
def _squares(start: int, stop: int, x: Rows, partial: Array) -> None:
    """In float64, where the square of a float32 neither overflows nor vanishes.

    A block's four quarters are read side by side, as one stream leaves the memory half idle.
    """
    buffers, columns = scratch((4, _STRIP), x.dtype), scratch(_STRIP, np.float64)
    for block in range(start, stop):
        begin, end = block_range(block, len(partial), x.width)
        quarter, total = (end - begin) // 4, new_total(columns)
        for j in range(_STRIP):
            columns[j] = 0
        for first in range(begin, begin + quarter, _STRIP):
            size = min(_STRIP, begin + quarter - first)
            a = read(x, 0, buffers[0, :size], first)
            b = read(x, 0, buffers[1, :size], first + quarter)
            c = read(x, 0, buffers[2, :size], first + 2 * quarter)
            d = read(x, 0, buffers[3, :size], first + 3 * quarter)
            for j in range(size):
                columns[j] = _added(_added(_added(_added(columns[j], a[j]), b[j]), c[j]), d[j])
        rest = read(x, 0, buffers[0, : (end - begin) % 4], begin + 4 * quarter)
        for j in range(len(rest)):
            columns[j] = _added(columns[j], rest[j])
        for j in range(0, _STRIP, lanes(columns)):
            total += vload(columns, j)
        partial[block] = vsum(total)


@inline
def _added(total: float, value: float) -> Any:
    return fma(np.float64(value), np.float64(value), total)


def _norm(array: Array) -> float:
    if array.dtype == FLOAT64:
        return float(portable.safe_norm(np, array)) if array.size else 0.0
    # Blocks of several pages a quarter, or the streams never get going.
    partial = np.empty(block_count(array.size // 4, 1))
    _squares.run(len(partial), array.size // len(partial), Rows(array), partial)
    return math.sqrt(math.fsum(partial.tolist()))


@replaces(portable.euclidean_norms)
def euclidean_norms(backend: Backend, arrays: Sequence[Array]) -> Array:
    return np.array([_norm(array) for array in arrays])
