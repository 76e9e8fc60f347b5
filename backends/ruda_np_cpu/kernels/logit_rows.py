"""Row kernels of the losses on logits, for float32 arithmetic. float64 is portable.

A row is read from memory once each way. Sums run in float32 over a span and in float64 over spans.
"""

import math
from typing import Any

import numpy as np

from ruda_np.backend import FLOAT32, FLOAT64, Array, Backend, DType, replaces
from ruda_np.backend.portable import logit_rows as portable
from ruda_np_cpu.runtime import (
    SPAN,
    Rows,
    exp,
    fma,
    inline,
    lanes,
    like,
    log,
    maximum,
    parallel,
    read,
    row_max,
    scratch,
    select,
    splat,
    target,
    vload,
    vstore,
    write,
)
from ruda_np_cpu.units import unit_for

# What stands beside the logits.
_NOTHING, _COEFFICIENTS, _MASSES, _LOG_MASSES = range(4)

_FORWARD_KL, _REVERSE_KL, _JSD = range(3)
_DIVERGENCES = {"forward_kl": _FORWARD_KL, "reverse_kl": _REVERSE_KL, "jsd": _JSD}
_SMALLEST_NORMAL = 2.0**-126


@inline
def _times(factor: float, value: float) -> float:
    return select(factor == 0, factor, factor * value)


@inline
def _span_statistics(z: Array, t: Array, kind: int, level: float) -> tuple[float, float, float]:
    total = mass = gap = like(0, z)
    if kind == _NOTHING:
        for j in range(len(z)):
            total += exp(z[j] - level)
    elif kind == _COEFFICIENTS:
        for j in range(len(z)):
            shifted = z[j] - level
            total += exp(shifted)
            mass += t[j]
            gap -= _times(t[j], shifted)
    elif kind == _MASSES:
        for j in range(len(z)):
            shifted = z[j] - level
            total += exp(shifted)
            mass += t[j]
            gap += _times(t[j], log(t[j]) - shifted)
    else:
        for j in range(len(z)):
            shifted, m = z[j] - level, exp(t[j])
            total += exp(shifted)
            mass += m
            gap += _times(m, t[j] - shifted)
    return total, mass, gap


@parallel
def _statistics(
    start: int, stop: int, logits: Rows, targets: Rows, kind: int, classes: int, out: Array
) -> None:
    row_buffer, buffer = scratch(classes, logits.dtype), scratch(SPAN, logits.dtype)
    for i in range(start, stop):
        row = read(logits, i, row_buffer)
        peak = row_max(row)
        level = like(0, row) if peak == -math.inf else peak
        total = mass = gap = 0.0
        for first in range(0, classes, SPAN):
            z = t = row[first : first + SPAN]
            if kind != _NOTHING:
                t = read(targets, i % targets.count, buffer[: len(z)], first)
            sums = _span_statistics(z, t, kind, level)
            total, mass, gap = total + sums[0], mass + sums[1], gap + sums[2]
        out[0, i], out[1, i], out[2, i], out[3, i] = peak, total, mass, gap


def _measure(logits: Array, targets: Array | None, kind: int, classes: int) -> Array:
    out, rows = np.empty((4, len(logits))), Rows(logits)
    beside = (rows, _NOTHING) if targets is None else (Rows(targets), kind)
    _statistics.run(len(logits), 4 * classes, rows, *beside, classes, out)
    return out


def _works_in_float32(*call: Any) -> bool:
    return call[-1] != FLOAT64


@replaces(portable.softmax_statistics, when=_works_in_float32)
def softmax_statistics(
    backend: Backend, logits: Array, classes: int, coefficients: Array | None, dtype: DType
) -> Array:
    return _measure(logits, coefficients, _COEFFICIENTS, classes)


@replaces(portable.kl_statistics, when=_works_in_float32)
def kl_statistics(
    backend: Backend, logits: Array, targets: Array, classes: int, log_target: bool, dtype: DType
) -> Array:
    return _measure(logits, targets, _LOG_MASSES if log_target else _MASSES, classes)


@inline
def _slope(z: Array, t: Array, kind: int, row: tuple[float, float, float]) -> Array:
    peak, scale, target_scale = row
    slope = _times(splat(scale), exp(z - peak))
    if kind == _COEFFICIENTS:
        return fma(-target_scale, t, slope)
    if kind == _LOG_MASSES:
        return fma(-target_scale, exp(t), slope)
    return slope


@parallel
def _gradient(
    start: int,
    stop: int,
    logits: Rows,
    targets: Rows,
    kind: int,
    classes: int,
    factors: Array,
    labels: Array,
    out: Rows,
) -> None:
    """Explicit vectors, because the auto-vectoriser gives up when `out` is `logits`."""
    buffers = scratch((3, SPAN), logits.dtype)
    step = lanes(buffers)
    for i in range(start, stop):
        row = factors[0, i], factors[1, i], factors[2, i]
        row_kind = _NOTHING if factors[2, i] == 0 else kind
        for first in range(0, classes, SPAN):
            size = min(SPAN, classes - first)
            z = t = read(logits, i, buffers[0, :size], first)
            if row_kind != _NOTHING:
                t = read(targets, i % targets.count, buffers[1, :size], first)
            grad, whole = target(out, i, buffers[2, :size], first), size - size % step
            for j in range(0, whole, step):
                vstore(grad, j, _slope(vload(z, j), vload(t, j), row_kind, row))
            if whole < size:
                rest = size - whole
                tail = _slope(vload(z, whole, rest), vload(t, whole, rest), row_kind, row)
                vstore(grad, whole, tail, rest)
            if first <= labels[i] < first + size:
                grad[labels[i] - first] -= factors[3, i]
            write(out, i, grad, first)


@replaces(
    portable.softmax_gradient, when=lambda _, logits, classes, peak, *rest: peak.dtype != FLOAT64
)
def softmax_gradient(
    backend: Backend,
    logits: Array,
    classes: int,
    peak: Array,
    scale: Array,
    coefficients: Array | None,
    coefficient_scale: Array,
    labels: Array | None,
    label_scale: Array | None,
    out: Array,
    log_coefficients: bool = False,
) -> None:
    rows, kind = Rows(logits), _LOG_MASSES if log_coefficients else _COEFFICIENTS
    beside = (rows, _NOTHING) if coefficients is None else (Rows(coefficients), kind)
    labels = np.full(len(logits), -1, np.int64) if labels is None else np.array(labels, np.int64)
    factors = [peak, scale, coefficient_scale, *([] if label_scale is None else [label_scale])]
    numbers = np.array(factors, FLOAT32)
    _gradient.run(len(logits), 4 * classes, rows, *beside, classes, numbers, labels, Rows(out))
    out[:, classes:] = 0


@inline
def _span_divergence(log_p: Array, log_q: Array, a: Array, kind: int, share: float) -> float:
    """Fills in the coefficients, and gives this span's part of the divergence."""
    value = like(0, a)
    if kind == _FORWARD_KL:
        for j in range(len(a)):
            a[j] = exp(log_q[j])
            value += _times(a[j], log_q[j] - log_p[j])
    elif kind == _REVERSE_KL:
        for j in range(len(a)):
            a[j] = _times(exp(log_p[j]), log_q[j] - log_p[j])
            value -= a[j]
    else:
        theirs, ours, least = like(share, a), like(1 - share, a), like(_SMALLEST_NORMAL, a)
        for j in range(len(a)):
            p, q = ours * exp(log_p[j]), theirs * exp(log_q[j])
            log_mix = log(maximum(p + q, least))
            a[j] = _times(p, log_mix - log_p[j])
            value += _times(q, log_q[j] - log_mix) - a[j]
    return value


@parallel
def _divergence(
    start: int,
    stop: int,
    student: Rows,
    teacher: Rows,
    classes: int,
    normalizers: Array,
    kind: int,
    share: float,
    out: Array,
) -> None:
    buffers = scratch((2, SPAN), student.dtype)
    for i in range(start, stop):
        value = mass = 0.0
        for first in range(0, classes, SPAN):
            size = min(SPAN, classes - first)
            log_p, log_q = buffers[0, :size], buffers[1, :size]
            _normalize(log_p, read(student, i, log_p, first), normalizers[0, i], normalizers[1, i])
            _normalize(log_q, read(teacher, i, log_q, first), normalizers[2, i], normalizers[3, i])
            a = target(teacher, i, log_q, first)
            value += _span_divergence(log_p, log_q, a, kind, share)
            span_mass = like(0, a)
            for j in range(size):
                span_mass += a[j]
            mass += span_mass
        out[0, i], out[1, i] = value, mass


@inline
def _normalize(out: Array, z: Array, peak: float, log_total: float) -> None:
    """Two loops, or the compiler would add the constants first and lose the second's digits."""
    for j in range(len(z)):
        out[j] = z[j] - peak
    for j in range(len(z)):
        out[j] -= log_total


@replaces(portable.divergence_in_place, when=lambda _, student, *rest: student.dtype != FLOAT64)
def divergence_in_place(
    backend: Backend,
    student: Array,
    teacher: Array,
    classes: int,
    normalizers: Array,
    divergence: str,
    teacher_share: float,
) -> Array:
    out, kind = np.empty((2, len(student))), _DIVERGENCES[divergence]
    arguments = Rows(student), Rows(teacher), classes, normalizers, kind, teacher_share
    _divergence.run(len(student), 4 * classes, *arguments, out)
    return out


@replaces(portable.head_operand, when=lambda _, array: unit_for(array.dtype))
def head_operand(backend: Backend, array: Array) -> Array:
    return array
